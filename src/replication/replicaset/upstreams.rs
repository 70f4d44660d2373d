//! The links of a node: starting and closing appliers as [`Links`] decides, and leaving the orphan state.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use tracing::{error, info, warn};

use super::gaps::Gaps;
use super::load::note_caught_up;
use super::permits::Unchecked;
use super::this_node::{LinkReport, ThisNode};
use super::{Context, Effect};
use crate::config::{Address, ElectionMode};
use crate::machine::Slot;
use crate::proto::replication::{Attach, Ballot};
use crate::proto::{Code, InstanceUuid, ReplicaId, RunId, Vclock};
use crate::replication::links::{self, Link, LinkId, LinkState, Links, Quorum};
use crate::replication::upstream::{Input, Progress, Upstream};
use crate::txn::{Claim, Followed};

/// What is known of the applier of one link.
pub struct Applier {
    pub progress: Slot<Progress>,
    /// This is from the last attempt that got one.
    pub ballot: Option<Ballot>,
    /// A peer that must know this node has refused it as a stranger this often in a row. The first time may only be early.
    pub denials: u32,
    /// The peer has a row that `force_recovery` dropped here.
    pub fills_hole: bool,
    /// The link last led to a twin that goes before this node.
    pub is_twin: bool,
    gaps: Gaps,
}

#[derive(Default)]
pub struct Upstreams {
    pub links: Links,
    pub appliers: BTreeMap<LinkId, Applier>,
    /// While the node is an orphan, its links must meet this.
    pub awaited_quorum: Option<Quorum>,
    /// These peers followed this node before it started, and have not come back yet.
    pub unsettled: BTreeSet<InstanceUuid>,
    pub unchecked: BTreeMap<InstanceUuid, Unchecked>,
    pub has_asked_for_name: bool,
    /// The Store has last been told these two.
    is_disowned: bool,
    twin: Option<String>,
}

impl Upstreams {
    pub fn configure(&mut self, addresses: &[Address], cx: &mut Context) {
        self.change_links(cx, |links, effects| links.configure(addresses, effects));
    }

    pub fn change_links<T>(
        &mut self,
        cx: &mut Context,
        change: impl FnOnce(&mut Links, &mut Vec<links::Effect>) -> T,
    ) -> T {
        let mut effects = Vec::new();
        let result = change(&mut self.links, &mut effects);
        for effect in effects {
            match effect {
                links::Effect::Open(link, address) => {
                    let (core, progress) = Upstream::new(link, address, cx.now());
                    let applier = Applier {
                        progress,
                        ballot: None,
                        denials: 0,
                        fills_hole: false,
                        is_twin: false,
                        gaps: Gaps::default(),
                    };
                    self.appliers.insert(link, applier);
                    cx.emit(Effect::StartApplier(link, core.into()));
                }
                links::Effect::Readdress(link, address) => {
                    info!("{address} leads to a peer that is followed already; that link is kept");
                    cx.emit(Effect::Applier(link, Input::Readdress(address)));
                }
                links::Effect::Close(link) => {
                    self.appliers.remove(&link);
                    cx.emit(Effect::Applier(link, Input::Close));
                }
            }
        }
        result
    }

    pub fn subscribed(
        &mut self,
        link: LinkId,
        peer_id: ReplicaId,
        ballot: Ballot,
        fills_hole: bool,
    ) {
        self.links.subscribed(link, peer_id);
        if let Some(applier) = self.appliers.get_mut(&link) {
            (applier.ballot, applier.fills_hole) = (Some(ballot), fills_hole);
        }
    }

    pub fn changed(&mut self, link: LinkId, state: LinkState, cx: &mut Context) {
        if let Some((link, applier)) = self.links.get(link).zip(self.appliers.get_mut(&link))
            && applier.gaps.should_log(state.error(), link.state != state)
        {
            log_change(&link.address, &state);
        }
        self.change_links(cx, |links, effects| links.changed(link, state, effects));
    }

    /// A rejoin has replaced the data. If that has dropped rows, the peers must be heard again before a write.
    pub fn start_anew(&mut self, has_dropped_rows: bool) {
        self.unchecked.clear();
        self.awaited_quorum = self.awaited_quorum.or(has_dropped_rows.then_some(Quorum::AnyPeer));
    }

    /// Gives the links that lead to other nodes, one for each.
    pub fn shown(&self) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| !matches!(link.state, LinkState::Own | LinkState::Duplicate))
    }

    pub fn reports(&self) -> Vec<LinkReport> {
        let report = |link: &Link| LinkReport {
            address: link.address.to_string(),
            peer: link.peer,
            state: link.state.clone(),
        };
        self.shown().map(report).collect()
    }

    pub fn peers(&self) -> Vec<Followed> {
        let peer = |link: &Link| {
            let ballot = self.ballot(link.id);
            Some(Followed {
                uuid: link.peer?,
                address: link.address.clone(),
                is_following: link.state == LinkState::Follow,
                answers_queries: ballot.is_some_and(|it| it.is_lycosa && !it.is_first_lycosa()),
                token_digest: ballot.and_then(|it| it.token_digest),
            })
        };
        self.shown().filter_map(peer).collect()
    }

    pub fn followed(&self) -> Vec<InstanceUuid> {
        self.links
            .iter()
            .filter(|link| link.state.is_working())
            .filter_map(|link| link.peer)
            .collect()
    }

    pub fn working_link_to(&self, peer: InstanceUuid) -> Option<&Link> {
        self.links.iter().find(|link| link.peer == Some(peer) && link.state.is_working())
    }

    pub fn ballot(&self, link: LinkId) -> Option<&Ballot> {
        self.appliers.get(&link)?.ballot.as_ref()
    }

    pub fn retry(&self, is_due: impl Fn(&LinkState) -> bool, cx: &mut Context) {
        for link in self.links.iter().filter(|link| is_due(&link.state)) {
            cx.emit(Effect::Applier(link.id, Input::RetryNow { unless_within: Duration::ZERO }));
        }
    }

    /// A peer that asks to be served is up, and has finished with any earlier subscription.
    pub fn note_request(&mut self, request: &Attach, cx: &mut Context) {
        let peer = request.instance();
        if self.unsettled.remove(&peer) {
            let leads_there =
                |id: &&LinkId| self.links.get(**id).is_some_and(|link| link.peer == Some(peer));
            for link in self.appliers.keys().filter(leads_there) {
                cx.emit(Effect::Applier(*link, Input::PeerSettled));
            }
        }
        let has_new_data = matches!(request, Attach::Join(_) | Attach::Fetch(_));
        for link in self.links.iter().filter(|link| link.peer == Some(peer)) {
            // A link that has stopped is tried again, since the peer may have been rebuilt. Two that both
            // stop again would go on waking each other, if they did not pause.
            let unless_within = match link.state {
                LinkState::Stopped(_) | LinkState::Diverged(_) if !has_new_data => {
                    cx.config().replication_timeout
                }
                LinkState::Stopped(_) | LinkState::Diverged(_) | LinkState::Disconnected(_) => {
                    Duration::ZERO
                }
                _ => continue,
            };
            cx.emit(Effect::Applier(link.id, Input::RetryNow { unless_within }));
        }
    }

    pub fn fetch_own_rows(
        &self,
        peer: InstanceUuid,
        vclock: &Vclock,
        node: &ThisNode,
        cx: &mut Context,
    ) {
        let held = cx.env.position().vclock;
        let Some(own) = node.id().filter(|own| vclock.get(*own) > held.get(*own)) else { return };
        for link in self.links.iter().filter(|link| link.peer == Some(peer)) {
            cx.emit(Effect::Applier(link.id, Input::FetchOwnRows { own, lsn: vclock.get(own) }));
        }
    }

    /// If this node follows another run of the member that subscribes, gives where, and the subscriber's own run.
    pub fn other_run_of(&self, request: &Attach) -> Option<(Address, RunId)> {
        let Attach::Subscribe(subscribe) = request else { return None };
        let (run, link) =
            (subscribe.extras.as_ref()?.run?, self.working_link_to(subscribe.instance)?);
        (self.ballot(link.id)?.run != Some(run)).then(|| (link.address.clone(), run))
    }

    /// A twin counts even once it is down, since it may hold rows under this node's next LSNs.
    pub fn review_alarms(&mut self, cx: &mut Context) {
        let is_disowned = self.appliers.values().any(|applier| applier.denials > 1);
        if mem::replace(&mut self.is_disowned, is_disowned) != is_disowned {
            cx.claim(Claim::Disowned(is_disowned));
        }
        let is_twin =
            |link: &&Link| self.appliers.get(&link.id).is_some_and(|applier| applier.is_twin);
        let twin = self.links.iter().find(is_twin).map(|link| link.address.endpoint.to_string());
        if self.twin != twin {
            self.twin.clone_from(&twin);
            cx.claim(Claim::TwinFound(twin));
        }
    }

    pub fn await_quorum(&mut self, node: &ThisNode, cx: &mut Context) {
        if self.awaited_quorum.is_none() && !has_quorum(&self.links, Quorum::Configured, node) {
            info!("an orphan, and read-only, until it has caught up with its new peers");
            self.awaited_quorum = Some(Quorum::Configured);
            cx.claim(Claim::Orphaned);
        }
    }

    pub fn review_quorum(&mut self, node: &ThisNode, cx: &mut Context) {
        if self.awaited_quorum.take_if(|quorum| has_quorum(&self.links, *quorum, node)).is_some() {
            info!("caught up with the peers; no longer an orphan");
            cx.claim(Claim::CaughtUp);
            note_caught_up(cx);
        }
    }
}

fn has_quorum(links: &Links, quorum: Quorum, node: &ThisNode) -> bool {
    let (config, members) = (&node.config, node.membership.members.len());
    let configured = config.replication_connect_quorum;
    // With elections, a member that stays down must not keep the others from having a leader.
    let voters = (configured.is_none() && config.election_mode != ElectionMode::Off)
        .then(|| config.replication_synchro_quorum.of(members).max(members / 2 + 1));
    let peers = voters.map(|voters| match quorum {
        // One of so many peers is in every quorum.
        Quorum::Restored => (voters - 1).max((members + 1).saturating_sub(voters)),
        _ => voters - 1,
    });
    links.has_quorum(quorum, configured)
        || peers.is_some_and(|peers| links.has_caught_up_with_some(peers))
        || quorum == Quorum::Members && links.has_caught_up_with(&node.membership.others(node.uuid))
}

fn log_change(address: &Address, state: &LinkState) {
    match state {
        LinkState::Sync => info!("subscribed to {address}; catching up"),
        LinkState::Follow => info!("following {address}"),
        LinkState::Disconnected(error) => {
            warn!("no connection to {address}: {error}; will keep trying")
        }
        LinkState::Loading(error) => {
            let remedy = match error.code {
                Code::XLOG_GAP => {
                    "will keep trying until a peer supplies these rows, or this node joins again"
                }
                code if code.refuses_user() => {
                    "will keep trying; the address needs the user and password of someone with the role 'replication'"
                }
                _ => "will keep trying",
            };
            warn!(code = %error.code, "cannot follow {address} yet: {error}; {remedy}");
        }
        LinkState::Stopped(error) => {
            error!(
                code = %error.code,
                "stopped following {address}: {error}; remove the cause, then run 'lycosa resume'"
            );
        }
        LinkState::Diverged(error) => {
            error!(code = %error.code, "not following {address}: {error}")
        }
        LinkState::Connect | LinkState::Own | LinkState::Duplicate => {}
    }
}
