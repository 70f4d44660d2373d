//! Starting a rejoin when [`Rejoin`] or the operator says so, and keeping the list of what rejoins have set aside.

mod run;

use std::mem;
use std::path::PathBuf;
use std::task::{Poll, ready};
use std::time::Instant;

use tracing::{error, warn};

use super::Context;
use super::followers::Followers;
use super::this_node::ThisNode;
use super::upstreams::Upstreams;
use crate::config::{Address, ElectionMode};
use crate::machine::{CallToken, Pending, Wire};
use crate::proto::replication::Attach;
use crate::proto::{Code, Error, InstanceUuid, Result};
use crate::replication::links::{Link, LinkId, LinkState};
use crate::replication::rejoin::{Candidate, Rejoin, RejoinPlan, source_for_operator};
use crate::storage::files::divergences::Cause;
use crate::storage::files::{FileError, rejoin};
use crate::txn::stopping;
use run::{Reason, Run};

const BLOCKED: &str = "this node holds rows that its peers lack, so it does not join again by itself; \
    let a peer follow it, or run 'lycosa rejoin' to give those rows up";

#[derive(Default)]
pub struct Rejoining {
    rule: Rejoin,
    plan: RejoinPlan,
    run: Option<(Box<Run>, Option<CallToken>)>,
    failed_at: Option<Instant>,
    /// Rejoins have left these folders, and nobody had acknowledged them at the last look.
    pub set_aside: Vec<PathBuf>,
    listing: Option<Pending<Result<Vec<PathBuf>, FileError>>>,
}

pub struct End {
    pub outcome: Result<()>,
    pub has_dropped_rows: bool,
    pub token: Option<CallToken>,
}

fn busy() -> Error {
    Code::LOADING.error("This node is joining its replica set again; try again later")
}

fn candidates<'a>(upstreams: &'a Upstreams, node: &ThisNode) -> Vec<Candidate<'a>> {
    let candidate = |link: &'a Link| {
        let applier = upstreams.appliers.get(&link.id)?;
        let ballot = applier.ballot.as_ref();
        let known = link
            .peer
            .zip(ballot)
            .and_then(|(peer, it)| node.divergences.from(peer, &it.vclock, it.is_lycosa));
        let is_dropped =
            applier.fills_hole || known.is_some_and(|known| known.cause == Cause::Dropped);
        let has_dropped_rows = is_dropped && matches!(link.state, LinkState::Diverged(_));
        Some(Candidate { link: link.id, state: &link.state, ballot, has_dropped_rows })
    };
    upstreams.links.iter().filter_map(candidate).collect()
}

fn link_named(name: &str, upstreams: &Upstreams, node: &ThisNode) -> Option<LinkId> {
    let endpoint = name.parse::<Address>().ok().map(|address| address.endpoint);
    let is_peer = |peer: InstanceUuid| {
        peer.to_string() == name || node.membership.name_of(peer) == Some(name)
    };
    let is_named = |link: &&Link| {
        Some(&link.address.endpoint) == endpoint.as_ref() || link.peer.is_some_and(is_peer)
    };
    upstreams.shown().find(is_named).map(|link| link.id)
}

impl Rejoining {
    pub fn is_under_way(&self) -> bool {
        self.run.is_some()
    }

    /// Subscribers are served until the files are exchanged, since the source may need this node's last rows.
    pub fn check_serves(&self, request: &Attach) -> Result<()> {
        let refuses = |(run, _): &(Box<Run>, _)| {
            run.is_exchanging() || !matches!(request, Attach::Subscribe(_))
        };
        if self.run.as_ref().is_some_and(refuses) { Err(busy()) } else { Ok(()) }
    }

    /// Says what to do about a link that has met a gap.
    pub fn remedy(&self) -> &'static str {
        match self.plan {
            RejoinPlan::Blocked => BLOCKED,
            RejoinPlan::Soon | RejoinPlan::Now(_) => {
                "none: unless a peer supplies the rows, this node joins again by itself"
            }
            RejoinPlan::NotNeeded => {
                "if this lasts, an xlog of the peer is deleted, or damaged as its log says; put it back, or run 'lycosa rejoin'"
            }
        }
    }

    /// Returns whether a rejoin is to come, or has begun.
    pub fn review(&mut self, upstreams: &Upstreams, node: &mut ThisNode, cx: &mut Context) -> bool {
        let (held, delay) = (cx.env.position().vclock, node.config.replication_rejoin_delay);
        let plan = self.rule.review(&candidates(upstreams, node), &held, delay, cx.now());
        if mem::replace(&mut self.plan, plan) != plan && plan == RejoinPlan::Blocked {
            error!("{BLOCKED}");
        }
        if let RejoinPlan::Now(source) = plan {
            self.begin((source, Reason::Behind, None), upstreams, node, cx);
        }
        matches!(plan, RejoinPlan::Soon | RejoinPlan::Now(_))
    }

    /// A leader is elected only with every confirmed write. So what this node holds against the history
    /// of a later term was never confirmed, and can be set aside. Without elections nothing says that.
    pub fn begin_if_outdated(
        &mut self,
        link: LinkId,
        has_refused_promotion: bool,
        upstreams: &Upstreams,
        node: &mut ThisNode,
        cx: &mut Context,
    ) {
        let is_outdated = upstreams.ballot(link).is_some_and(|ballot| match ballot.is_lycosa {
            true => ballot.elected_term > cx.env.raft_state().queue_term,
            // Tarantool does not say whether it was elected, but only whether it can be.
            false => has_refused_promotion && ballot.can_lead,
        });
        let is_rested =
            self.failed_at.is_none_or(|at| cx.now() - at >= node.config.replication_rejoin_delay);
        // An anonymous replica has no part in elections, but follows their winners.
        let heeds_elections = node.config.election_mode != ElectionMode::Off || node.is_anonymous();
        if is_outdated && is_rested && heeds_elections {
            self.begin((link, Reason::Outdated, None), upstreams, node, cx);
        }
    }

    pub fn begin_for_operator(
        &mut self,
        source: Option<&str>,
        token: CallToken,
        upstreams: &Upstreams,
        node: &mut ThisNode,
        cx: &mut Context,
    ) {
        let link = match source {
            Some(name) => link_named(name, upstreams, node),
            None => source_for_operator(&candidates(upstreams, node)),
        };
        let refusal = match link {
            _ if self.is_under_way() => busy(),
            Some(link) => return self.begin((link, Reason::Operator, Some(token)), upstreams, node, cx),
            None if source.is_some() => Code::ILLEGAL_PARAMS.error("No peer in 'replication' has that address, UUID or name"),
            None => Code::ILLEGAL_PARAMS.error(
                "No peer in 'replication' has answered yet; name or add the one whose data this node is to take",
            ),
        };
        cx.reply(token, Err(refusal));
    }

    fn begin(
        &mut self,
        (link, reason, token): (LinkId, Reason, Option<CallToken>),
        upstreams: &Upstreams,
        node: &mut ThisNode,
        cx: &mut Context,
    ) {
        let Some(Link { address, .. }) = upstreams.links.get(link) else { return };
        warn!("joining {address} again, {reason}; the old files will be set aside");
        node.report(cx, |report| report.will_rejoin = true);
        self.run = Some((Run::new(address.clone(), reason).into(), token));
    }

    /// It is ready when a rejoin has ended.
    pub fn poll(
        &mut self,
        followers: &Followers,
        node: &mut ThisNode,
        cx: &mut Context,
    ) -> Poll<End> {
        match self.listing.as_mut().map(Pending::poll) {
            Some(Poll::Ready(Ok(folders))) => self.set_aside = folders,
            Some(Poll::Ready(Err(failure))) => error!("{failure}"),
            _ => {}
        }
        let Some((run, token)) = &mut self.run else { return Poll::Pending };
        let outcome = ready!(run.poll(followers, node, cx));
        if let Err(failure) = &outcome {
            error!("cannot join {} again: {failure}; this node keeps its old data", run.source);
        }
        let end = End { has_dropped_rows: run.reason.drops_rows(), token: token.take(), outcome };
        self.rule.ended(end.outcome.is_err());
        (self.run, self.failed_at) = (None, end.outcome.is_err().then_some(cx.now()));
        self.list_set_aside(cx);
        Poll::Ready(end)
    }

    pub fn abandon(&mut self, cx: &mut Context) {
        if let Some((_, Some(token))) = self.run.take() {
            cx.reply(token, Err(stopping()));
        }
    }

    pub fn acknowledge(&mut self, token: CallToken, cx: &mut Context) {
        let folders = self.set_aside.clone();
        cx.run(move |env| {
            let acknowledge = |folder: &PathBuf| match env.directory()? {
                directory if directory.has(folder) => rejoin::acknowledge(directory, folder),
                _ => Ok(()),
            };
            token.deliver(
                folders.iter().try_for_each(acknowledge).map(|()| None).map_err(Into::into),
            );
        });
        self.list_set_aside(cx);
    }

    fn list_set_aside(&mut self, cx: &mut Context) {
        self.listing =
            Some(cx.run(|env| {
                env.directory().map_or(Ok(Vec::new()), |it| rejoin::unacknowledged(it))
            }));
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if let Some((run, _)) = &mut self.run {
            run.wires(visit);
        }
    }
}
