//! The manager's side of the links: starting and closing appliers as [`Links`] decides.
//!
//! [`Links`]: crate::replication::links::Links

use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::{
    Identified, LinkChanged, LinkReport, LinkSubscribed, PeerIsAhead, ReplicasetManager, Report,
    SubscribePermit,
};
use crate::actors::applier::{Applier, CloseLink, FetchOwnRows, Readdress, RetryNow, Upstream};
use crate::actors::session::Responder;
use crate::actors::store::PeerHolds;
use crate::config::ElectionMode;
use crate::proto::replication::{Attach, Ballot};
use crate::proto::{Code, InstanceUuid, ReplicaId, Result, Vclock};
use crate::replication::links::{Effect, Link, LinkState, Peer, Quorum};
use crate::storage::files::manifest;
use crate::txn::{Accuracy, Claim};

/// The applier of one link.
pub struct ApplierHandle {
    pub applier: Addr<Applier>,
    pub upstream: watch::Receiver<Upstream>,
    /// From its last attempt that got one.
    pub ballot: Option<Ballot>,
    /// In a row, by a peer that must know this node, and does not. The first may only be early.
    pub denials: u32,
    /// See [`LinkSubscribed`].
    pub fills_hole: bool,
    /// It last led to a twin that goes before this node.
    pub is_twin: bool,
}

/// A `box.cfg` call that waits for its links.
pub struct PendingCall {
    responder: Responder,
    /// Until then it also waits for them to catch up.
    sync_deadline: Instant,
}

impl ReplicasetManager {
    pub(super) fn configure_links(&mut self) {
        let config = self.core.config();
        let mut effects = Vec::new();
        self.links
            .configure(if self.has_links() { &config.replication } else { &[] }, &mut effects);
        self.perform(effects);
    }

    pub(super) fn answer_when_linked(&mut self, responder: Responder, ctx: &mut Context<Self>) {
        let timeout = self.core.config().replication_sync_timeout;
        self.pending_calls.push(PendingCall { responder, sync_deadline: Instant::now() + timeout });
        ctx.run_later(timeout, |manager, _| manager.review_links());
    }

    fn perform(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Open(link, address) => {
                    let (sender, upstream) = watch::channel(Upstream::default());
                    let applier = self.applier_thread.start_actor(Applier::new(
                        self.core.clone(),
                        link,
                        address,
                        sender,
                    ));
                    self.applier_handles.insert(
                        link,
                        ApplierHandle {
                            applier,
                            upstream,
                            ballot: None,
                            denials: 0,
                            fills_hole: false,
                            is_twin: false,
                        },
                    );
                }
                Effect::Readdress(link, address) => {
                    info!("{address} leads to a peer that is followed already; that link is kept");
                    if let Some(handle) = self.applier_handles.get(&link) {
                        handle.applier.do_send(Readdress(address.clone()));
                    }
                }
                Effect::Close(link) => {
                    if let Some(handle) = self.applier_handles.remove(&link) {
                        handle.applier.do_send(CloseLink);
                    }
                }
            }
        }
        self.review_links();
    }

    /// A peer that asks to be served is up, and has finished with any earlier subscription.
    pub(super) fn note_request(&mut self, request: &Attach, is_believed: bool) {
        let peer = request.instance();
        if let (Attach::Subscribe(subscribe), true) = (request, is_believed) {
            self.fetch_own_rows(peer, &subscribe.vclock);
            self.heed_successor(subscribe);
            if subscribe.extras.is_none() {
                self.note_unchecked(peer, &subscribe.vclock);
            }
        }
        self.unsettled.remove(&peer);
        self.review_awaited_followers();
        let has_new_data = matches!(request, Attach::Join(_) | Attach::Fetch(_));
        for link in self.links.iter().filter(|link| link.peer == Some(peer)) {
            // A link that stopped is tried again since the peer may have been rebuilt. Two that both
            // stop again would go on waking each other, if they did not pause.
            let unless_within = match link.state {
                LinkState::Stopped(_) | LinkState::Diverged(_) if !has_new_data => {
                    self.core.config().replication_timeout
                }
                LinkState::Stopped(_) | LinkState::Diverged(_) | LinkState::Disconnected(_) => {
                    Duration::ZERO
                }
                _ => continue,
            };
            if let Some(handle) = self.applier_handles.get(&link.id) {
                handle.applier.do_send(RetryNow { unless_within });
            }
        }
    }

    pub(super) fn retry_links(&self, is_due: impl Fn(&Link) -> bool) {
        let applier_handles = self
            .links
            .iter()
            .filter(|link| is_due(link))
            .filter_map(|link| self.applier_handles.get(&link.id));
        applier_handles
            .for_each(|handle| handle.applier.do_send(RetryNow { unless_within: Duration::ZERO }));
    }

    fn fetch_own_rows(&self, peer: InstanceUuid, vclock: &Vclock) {
        let is_ahead =
            |own: &ReplicaId| vclock.get(*own) > self.core.position.borrow().vclock.get(*own);
        let Some(own) = self.own_id().filter(is_ahead) else { return };
        for handle in self
            .links
            .iter()
            .filter(|link| link.peer == Some(peer))
            .filter_map(|link| self.applier_handles.get(&link.id))
        {
            handle.applier.do_send(FetchOwnRows { own, lsn: vclock.get(own) });
        }
    }

    /// Ends the waits that the links' states now allow to end.
    pub(super) fn review_links(&mut self) {
        if self.rejoin_state.is_under_way() {
            return;
        }
        let is_disowned = self.applier_handles.values().any(|handle| handle.denials > 1);
        if std::mem::replace(&mut self.is_disowned, is_disowned) != is_disowned {
            self.core.claim(Claim::Disowned(is_disowned));
        }
        self.review_twins();
        self.review_awaited_followers();
        let will_rejoin = self.review_rejoin();
        if self.rejoin_state.is_under_way() {
            return;
        }
        let links = self
            .links
            .iter()
            .filter(|link| !matches!(link.state, LinkState::Own | LinkState::Duplicate));
        let report = |link: &Link| LinkReport {
            address: link.address.to_string(),
            peer: link.peer,
            state: link.state.clone(),
        };
        let reports = links.map(report).collect();
        self.reports.send_if_modified(|old| {
            let new = Report { activity: old.activity.clone(), links: reports, will_rejoin };
            std::mem::replace(old, new) != *old
        });
        let configured = self.core.config().replication_connect_quorum;
        // With elections, a member that stays down must not keep the others from having a leader.
        let (config, members) = (self.core.config(), self.membership.members.len());
        let voters = (configured.is_none() && config.election_mode != ElectionMode::Off)
            .then(|| config.replication_synchro_quorum.of(members).max(members / 2 + 1));
        let is_met = |quorum: &mut Quorum| {
            let peers = voters.map(|voters| match quorum {
                // One of so many is in every quorum.
                Quorum::Restored => (voters - 1).max((members + 1).saturating_sub(voters)),
                _ => voters - 1,
            });
            self.links.has_quorum(*quorum, configured)
                || peers.is_some_and(|peers| self.links.has_caught_up_with_some(peers))
                || *quorum == Quorum::Members
                    && self.links.has_caught_up_with(&self.membership.others(self.core.instance))
        };
        if self.awaited_quorum.take_if(is_met).is_some() {
            info!("caught up with the peers; no longer an orphan");
            self.core.claim(Claim::CaughtUp);
            if let Some(Err(failure)) = self.core.directory.as_deref().map(manifest::note_caught_up)
            {
                warn!("{failure}; the next start will wait for more peers than it needs");
            }
        }
        if self.links.is_settled() {
            let (is_synced, now) =
                (self.links.has_quorum(Quorum::Configured, configured), Instant::now());
            let done =
                self.pending_calls.extract_if(.., |call| is_synced || call.sync_deadline <= now);
            done.for_each(|call| call.responder.returns(Ok(None)));
        }
    }
}

fn log_change(Link { address, .. }: &Link, state: &LinkState) {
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
            warn!("cannot follow {address} yet: {error}; {remedy}");
        }
        LinkState::Stopped(error) => {
            error!(
                "stopped following {address}: {error}; remove the cause, then run 'lycosa resume'"
            );
        }
        LinkState::Diverged(error) => error!("not following {address}: {error}"),
        LinkState::Connect | LinkState::Own | LinkState::Duplicate => {}
    }
}

impl Handler<Identified> for ReplicasetManager {
    type Result = Option<Result<SubscribePermit>>;

    fn handle(
        &mut self,
        Identified { link, peer, version, ballot }: Identified,
        _: &mut Context<Self>,
    ) -> Self::Result {
        self.heed_ballot(peer, &ballot);
        if self.membership.id_of(peer).is_some() {
            self.note_release(peer, (!ballot.is_lycosa).then_some(version));
        }
        let is_own = peer == self.core.instance && ballot.run == Some(self.core.run);
        let is_twin = peer == self.core.instance && !is_own;
        let handle = self.applier_handles.get_mut(&link)?;
        handle.ballot = Some(ballot.clone());
        handle.is_twin &= is_twin;
        let twin = is_twin.then(|| self.meet_twin(link, &ballot));
        let mut effects = Vec::new();
        let found = Peer { uuid: peer, is_own, is_empty: !ballot.is_booted };
        let may_subscribe = self.links.identified(link, found, &mut effects);
        if let Some(link) = self.links.get(link).filter(|link| link.state == LinkState::Duplicate) {
            warn!(
                "{} leads to the same instance as another address in 'replication', and is not used",
                link.address
            );
        }
        self.perform(effects);
        may_subscribe.then(|| twin.map_or_else(|| self.clear(peer, version, &ballot), Err))
    }
}

impl Handler<LinkSubscribed> for ReplicasetManager {
    type Result = ();

    fn handle(
        &mut self,
        LinkSubscribed { link, peer_id, ballot, fills_hole }: LinkSubscribed,
        _: &mut Context<Self>,
    ) {
        self.links.subscribed(link, peer_id);
        self.role.followed.insert(peer_id);
        if let Some(handle) = self.applier_handles.get_mut(&link) {
            (handle.ballot, handle.fills_hole) = (Some(ballot), fills_hole);
        }
    }
}

impl Handler<LinkChanged> for ReplicasetManager {
    type Result = ();

    fn handle(
        &mut self,
        LinkChanged { link, state, is_outdated }: LinkChanged,
        _: &mut Context<Self>,
    ) {
        // A failure that repeats with every retry is logged once.
        if let Some(link) = self.links.get(link).filter(|link| link.state != state) {
            log_change(link, &state);
        }
        self.note_outcome(link, &state);
        let has_worked = self.links.get(link).is_some_and(|link| link.state.is_working());
        if has_worked && matches!(state, LinkState::Disconnected(_)) {
            self.take_over_if_hung(link);
        }
        let mut effects = Vec::new();
        let has_diverged = matches!(state, LinkState::Diverged(_));
        self.links.changed(link, state, &mut effects);
        self.perform(effects);
        if has_diverged {
            self.yield_if_outdated(link, is_outdated);
        }
    }
}

impl Handler<PeerIsAhead> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, PeerIsAhead { peer, vclock }: PeerIsAhead, _: &mut Context<Self>) {
        self.fetch_own_rows(peer, &vclock);
        self.core.store.do_send(PeerHolds { peer, vclock, accuracy: Accuracy::AtLeast });
    }
}
