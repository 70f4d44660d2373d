//! The manager's side of a rejoin: starting one when [`Rejoin`] or the operator says so, and linking up after it.

use std::time::Instant;

use actix::prelude::*;
use tokio::sync::oneshot;
use tracing::{error, warn};

use super::{AwaitRelays, DismissRelays, ReplicasetManager};
use crate::actors::applier::rejoin::{Order, RejoinReason, rejoin};
use crate::actors::session::Responder;
use crate::actors::{DeathGuard, stopping};
use crate::config::{Address, ElectionMode};
use crate::proto::{Code, Error, InstanceUuid, Result, msgpack};
use crate::replication::links::{Link, LinkId, LinkState, Quorum};
use crate::replication::registration::Registration;
use crate::replication::rejoin::{Candidate, Rejoin, RejoinPlan, source_for_operator};
use crate::storage::files;
use crate::storage::files::divergences::{Cause, Divergences};

const BLOCKED: &str = "this node holds rows that its peers lack, so it does not join again by itself; \
                      let a peer follow it, or run 'lycosa rejoin' to give those rows up";

/// CALL `box.ctl.rejoin`. Answered once the node has the new data.
#[derive(Message)]
#[rtype(result = "()")]
pub struct StartRejoin {
    /// The address, UUID or name of a peer in `replication`.
    pub source: Option<String>,
    pub responder: Responder,
}

impl StartRejoin {
    pub fn of_call(arguments: &[u8], responder: Responder) -> Result<Self> {
        let source = msgpack::items(arguments)
            .next()
            .map_or(Ok(None), msgpack::deserialize)
            .map_err(|_| {
                Code::ILLEGAL_PARAMS
                    .error("box.ctl.rejoin takes nothing, or the address, UUID or name of a peer")
            })?;
        Ok(Self { source, responder })
    }
}

/// CALL `box.ctl.acknowledge`: the files that rejoins have set aside are a problem no longer.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Acknowledge(pub Responder);

#[derive(Message)]
#[rtype(result = "()")]
struct RejoinEnded(Order, Result<Divergences>);

#[derive(Default)]
pub struct RejoinState {
    rule: Rejoin,
    plan: RejoinPlan,
    run: Option<Run>,
    failed_at: Option<Instant>,
}

struct Run {
    /// The files are about to be exchanged, so no relay may read them.
    is_exchanging: bool,
    responder: Option<Responder>,
    /// Dropping it abandons the rejoin.
    _abandon: oneshot::Sender<()>,
}

impl RejoinState {
    pub fn is_under_way(&self) -> bool {
        self.run.is_some()
    }

    /// Followers are served until the exchange, since the source may need this node's last rows.
    pub fn check_serves(&self, is_subscription: bool) -> Result<()> {
        match self.run.as_ref().is_some_and(|run| run.is_exchanging || !is_subscription) {
            true => Err(busy()),
            false => Ok(()),
        }
    }

    /// For a link that has met a gap.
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
}

fn busy() -> Error {
    Code::LOADING.error("This node is joining its replica set again; try again later")
}

impl ReplicasetManager {
    fn candidate<'a>(&'a self, link: &'a Link) -> Option<Candidate<'a>> {
        let handle = self.applier_handles.get(&link.id)?;
        let ballot = handle.ballot.as_ref();
        let known = link.peer.zip(ballot).and_then(|(peer, ballot)| {
            self.divergences.from(peer, &ballot.vclock, ballot.is_lycosa)
        });
        let is_dropped =
            handle.fills_hole || known.is_some_and(|known| known.cause == Cause::Dropped);
        let has_dropped_rows = is_dropped && matches!(link.state, LinkState::Diverged(_));
        Some(Candidate { link: link.id, state: &link.state, ballot, has_dropped_rows })
    }

    fn candidates(&self) -> Vec<Candidate<'_>> {
        self.links.iter().filter_map(|link| self.candidate(link)).collect()
    }

    /// Returns whether a rejoin is to come, or has begun.
    pub(super) fn review_rejoin(&mut self) -> bool {
        let (mut rule, held) =
            (std::mem::take(&mut self.rejoin_state.rule), self.core.position().vclock);
        let plan = rule.review(
            &self.candidates(),
            &held,
            self.core.config().replication_rejoin_delay,
            Instant::now(),
        );
        self.rejoin_state.rule = rule;
        if std::mem::replace(&mut self.rejoin_state.plan, plan) != plan
            && plan == RejoinPlan::Blocked
        {
            error!("{BLOCKED}");
        }
        if let RejoinPlan::Now(source) = plan {
            self.begin_rejoin(source, RejoinReason::Behind, None);
        }
        matches!(plan, RejoinPlan::Soon | RejoinPlan::Now(_))
    }

    /// A leader is elected only with every confirmed write. So what this node holds against the history
    /// of a later term was never confirmed, and can be set aside. Without elections nothing says that.
    pub(super) fn yield_if_outdated(&mut self, link: LinkId, has_refused_promotion: bool) {
        let own = self.core.raft_state.borrow().queue_term;
        let ballot = self.applier_handles.get(&link).and_then(|handle| handle.ballot.as_ref());
        let is_outdated = ballot.is_some_and(|ballot| match ballot.is_lycosa {
            true => ballot.elected_term > own,
            // Tarantool does not say whether it was elected, but only whether it can be.
            false => has_refused_promotion && ballot.can_lead,
        });
        let config = self.core.config();
        let is_rested = self
            .rejoin_state
            .failed_at
            .is_none_or(|at| at.elapsed() >= config.replication_rejoin_delay);
        if is_outdated && is_rested && self.has_links() && config.election_mode != ElectionMode::Off
        {
            self.begin_rejoin(link, RejoinReason::Outdated, None);
        }
    }

    fn begin_rejoin(&mut self, source: LinkId, ground: RejoinReason, responder: Option<Responder>) {
        let Some(source) = self.links.get(source).map(|link| link.address.clone()) else { return };
        let order =
            Order { source, is_anonymous: self.registration != Registration::Member, ground };
        let reason = match ground {
            RejoinReason::Behind => "since no peer's WAL can make this node whole",
            RejoinReason::Operator => "as the operator asks",
            RejoinReason::Outdated => {
                "since a later leader was elected without rows that this node has"
            }
        };
        warn!("joining {} again, {reason}; the old files will be set aside", order.source);
        let (core, (_abandon, abandoned)) = (self.core.clone(), oneshot::channel());
        self.rejoin_state.run = Some(Run { is_exchanging: false, responder, _abandon });
        self.reports.send_modify(|report| report.will_rejoin = true);
        self.configure_links();
        let run = async move {
            let mut vital = DeathGuard::new("rejoin", &core);
            tokio::select! {
                biased;
                _ = abandoned => {}
                outcome = rejoin(&core, &order) => core.manager.do_send(RejoinEnded(order, outcome)),
            }
            vital.release();
        };
        self.applier_thread.run(|| _ = actix_rt::spawn(run));
    }

    pub(super) fn find_set_aside(&mut self) {
        match self.core.directory.as_deref().map(files::rejoin::unacknowledged).transpose() {
            Ok(folders) => self.set_aside = folders.unwrap_or_default(),
            Err(failure) => error!("{failure}"),
        }
    }

    fn link_named(&self, name: &str) -> Option<LinkId> {
        let endpoint = name.parse::<Address>().ok().map(|address| address.endpoint);
        let is_named = |link: &&Link| {
            let is_peer = |peer: InstanceUuid| {
                peer.to_string() == name || self.membership.name_of(peer) == Some(name)
            };
            Some(&link.address.endpoint) == endpoint.as_ref() || link.peer.is_some_and(is_peer)
        };
        self.links
            .iter()
            .filter(|link| self.applier_handles.contains_key(&link.id))
            .find(is_named)
            .map(|link| link.id)
    }
}

impl Handler<StartRejoin> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, StartRejoin { source, responder }: StartRejoin, _: &mut Context<Self>) {
        let link = source
            .as_deref()
            .map_or_else(|| source_for_operator(&self.candidates()), |name| self.link_named(name));
        let refusal = match link {
            _ if !self.is_running() => stopping(),
            _ if self.rejoin_state.is_under_way() => busy(),
            Some(link) => return self.begin_rejoin(link, RejoinReason::Operator, Some(responder)),
            None if source.is_some() => Code::ILLEGAL_PARAMS
                .error("No peer in 'replication' has that address, UUID or name"),
            None => Code::ILLEGAL_PARAMS.error(
                "No peer in 'replication' has answered yet; name or add the one whose data this node is to take",
            ),
        };
        responder.returns(Err(&refusal));
    }
}

impl Handler<DismissRelays> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, DismissRelays(reply): DismissRelays, ctx: &mut Context<Self>) {
        let Some(run) = &mut self.rejoin_state.run else { return };
        run.is_exchanging = true;
        self.followers.keys().for_each(|peer| self.dismiss(*peer, busy()));
        self.handle(AwaitRelays(reply), ctx);
    }
}

impl Handler<RejoinEnded> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, RejoinEnded(order, outcome): RejoinEnded, _: &mut Context<Self>) {
        let Some(Run { responder, .. }) = self.rejoin_state.run.take() else { return };
        self.find_set_aside();
        self.rejoin_state.rule.ended(outcome.is_err());
        self.rejoin_state.failed_at = outcome.is_err().then(Instant::now);
        match &outcome {
            Ok(inherited) => {
                (self.divergences, self.registered_by) =
                    (inherited.clone(), self.core.position().vclock);
                self.unchecked.clear();
                self.followers.values_mut().for_each(|follower| follower.error = None);
                self.awaited_quorum =
                    self.awaited_quorum.or(order.ground.drops_rows().then_some(Quorum::AnyPeer));
            }
            Err(failure) => error!(
                "cannot join {} again: {failure}; this node keeps its old data",
                order.source
            ),
        }
        self.configure_links();
        if let Some(responder) = responder {
            responder.returns(outcome.as_ref().map(|_| None));
        }
    }
}

impl Handler<Acknowledge> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, Acknowledge(responder): Acknowledge, _: &mut Context<Self>) {
        let mut folders = self.set_aside.iter().filter(|folder| folder.exists());
        let outcome = folders
            .try_for_each(|folder| files::rejoin::acknowledge(self.core.directory()?, folder))
            .map_err(Error::from);
        self.find_set_aside();
        responder.returns(outcome.as_ref().map(|()| None));
    }
}
