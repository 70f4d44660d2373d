//! The manager's side of the followers: admitting them, and keeping a relay for each.

use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;
use tracing::{debug, error, info, warn};

use super::{AwaitRelays, Handover, RelayEnded, ReplicasetManager, WatchAcks};
use crate::actors::checkpointer::{Collect, FollowerLeft, HoldOnlyFor};
use crate::actors::relay::{self, Challenge, Dismiss, Downstream, Relay, RelayParams};
use crate::actors::store::PeerHolds;
use crate::actors::{Thread, stopping};
use crate::client::Connection;
use crate::proto::replication::Attach;
use crate::proto::{Code, Error, InstanceUuid, Result, Vclock};
use crate::replication::admission::{self, Master};
use crate::replication::pace::{LastDisconnect, followers_period};
use crate::replication::registration::Registration;
use crate::txn::Accuracy;

/// When a peer connects a second time, its first connection has this long to show that it is alive.
const CHALLENGE_TIME: Duration = Duration::from_secs(1);

/// An anonymous Tarantool replica that hangs up is remembered for this long, if they are no more than this many.
const PARTING_MEMORY: Duration = Duration::from_secs(60);
const MAX_PARTINGS: usize = 1024;

/// A peer that has joined or subscribed since this node started.
#[derive(Default)]
pub struct Follower {
    pub relay: Option<RelayHandle>,
    /// Why its last relay ended.
    pub error: Option<Error>,
    pub subscribed_at: Vclock,
    is_tarantool: bool,
    /// When it last hung up, and after how long a silence.
    parting: Option<(Instant, Duration)>,
    /// A second connection, which takes over if the relay ends.
    rival: Option<Handover>,
}

pub struct RelayHandle {
    address: Addr<Relay>,
    /// `None` while it joins.
    pub downstream: watch::Receiver<Option<Downstream>>,
    pub is_anonymous: bool,
    is_joining: bool,
    started: Instant,
    _thread: Thread,
}

impl RelayHandle {
    fn last_heard(&self) -> Instant {
        self.downstream.borrow().as_ref().map_or(self.started, |downstream| downstream.heard)
    }
}

fn replaced() -> Error {
    Code::TIMEOUT.error("the peer has connected anew, and this connection was silent")
}

impl ReplicasetManager {
    fn served(&self) -> Vec<InstanceUuid> {
        self.followers
            .iter()
            .filter(|(_, follower)| follower.relay.is_some())
            .map(|(peer, _)| *peer)
            .collect()
    }

    pub(super) fn anonymous_followers(&self) -> impl Iterator<Item = (&InstanceUuid, &Follower)> {
        self.followers
            .iter()
            .filter(|(_, follower)| follower.relay.as_ref().is_some_and(|relay| relay.is_anonymous))
    }

    fn admit(&mut self, request: &Attach) -> Result<()> {
        if !self.is_running() {
            return Err(stopping());
        }
        self.rejoin_state.check_serves(matches!(request, Attach::Subscribe(_)))?;
        let config = self.core.config();
        let followed = self.links.iter().filter(|link| link.state.is_working());
        let master = Master {
            instance: self.core.instance,
            membership: &self.membership,
            wal_mode: config.wal_mode,
            is_anonymous: self.registration != Registration::Member,
            is_partial: !config.replication_spaces.is_empty(),
            served: &self.served(),
            anonymous_count: self.anonymous_followers().count(),
            followed: &followed.filter_map(|link| link.peer).collect::<Vec<_>>(),
        };
        admission::admit(&master, request)?;
        let Attach::Subscribe(request) = request else { return Ok(()) };
        let Some(known) =
            self.divergences.from(request.instance, &request.vclock, request.extras.is_some())
        else {
            return Ok(());
        };
        let follower = self.followers.entry(request.instance).or_default();
        follower.subscribed_at = request.vclock.clone();
        Err(follower.error.insert(known.into()).clone())
    }

    pub(super) fn refuse(
        &self,
        Handover { socket, input, address, attached }: Handover,
        error: Error,
    ) {
        // It will ask again and again, and its own log says why it is refused.
        debug!(peer = %attached.request.instance(), %address, "refused a replica: {error}");
        let (Ok(socket), time_limit) = (socket.attach(), self.core.config().disconnect_timeout())
        else {
            return;
        };
        actix_rt::spawn(async move {
            relay::refuse(Connection::new(socket, input), &attached, error, time_limit).await
        });
    }

    pub(super) fn dismiss(&self, peer: InstanceUuid, reason: Error) {
        if let Some(relay) = self.followers.get(&peer).and_then(|follower| follower.relay.as_ref())
        {
            relay.address.do_send(Dismiss(reason));
        }
    }

    /// For a peer that has a relay. A join cannot be challenged, so it always gives way.
    fn contest(&mut self, handover: Handover, ctx: &mut Context<Self>) {
        let peer = handover.attached.request.instance();
        let Some(Follower { relay: Some(relay), rival, .. }) = self.followers.get_mut(&peer) else {
            return;
        };
        match rival.replace(handover) {
            Some(earlier) => self.refuse(earlier, admission::duplicate()),
            None if relay.is_joining => relay.address.do_send(Dismiss(replaced())),
            None => {
                // First, since the answer may come before this thread runs again.
                let challenged = Instant::now();
                relay.address.do_send(Challenge);
                ctx.run_later(CHALLENGE_TIME, move |manager, _| {
                    manager.settle_contest(peer, challenged)
                });
            }
        }
    }

    fn settle_contest(&mut self, peer: InstanceUuid, challenged: Instant) {
        let Some(Follower { relay: Some(relay), rival, .. }) = self.followers.get_mut(&peer) else {
            return;
        };
        if relay.started > challenged {
            return;
        }
        match rival.take_if(|_| relay.last_heard() > challenged) {
            Some(duplicate) => self.refuse(duplicate, admission::duplicate()),
            None => relay.address.do_send(Dismiss(replaced())),
        }
    }

    /// A peer counts for as long as it is a member or is being served.
    pub(super) fn forget_departed_followers(&mut self) {
        let is_present = |peer: &InstanceUuid, follower: &Follower| {
            follower.relay.is_some() || self.membership.id_of(*peer).is_some()
        };
        let mut partings = 0;
        self.followers.retain(|peer, follower| {
            let is_expected = follower.is_tarantool
                && follower.parting.is_some_and(|(at, _)| at.elapsed() < PARTING_MEMORY);
            partings += usize::from(is_expected);
            is_present(peer, follower) || is_expected && partings <= MAX_PARTINGS
        });
        self.forget_departed_releases();
        let members = self.membership.members.values().map(|member| member.uuid);
        self.core.checkpointer.do_send(HoldOnlyFor(members.chain(self.served()).collect()));
    }

    fn report_if_relays_ended(&mut self) {
        if self.served().is_empty()
            && let Some(reply) = self.awaiting_relays.take()
        {
            _ = reply.send(Ok(()));
        }
    }
}

impl Handler<Handover> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, handover: Handover, ctx: &mut Context<Self>) {
        match self.other_run_of(&handover.attached.request) {
            Some(other) => self.serve_unless_twin(handover, other, ctx),
            None => self.serve(handover, ctx),
        }
    }
}

impl ReplicasetManager {
    pub(super) fn serve(&mut self, handover: Handover, ctx: &mut Context<Self>) {
        let (request, address) = (&handover.attached.request, &handover.address);
        let peer = request.instance();
        if let Err(error) = self.admit(request) {
            // The rows that this node has lost may include the one that registered the peer.
            if let Attach::Subscribe(request) = request
                && handover.attached.is_believed()
                && error.code == Code::TOO_EARLY_SUBSCRIBE
            {
                let (vclock, accuracy) = (request.vclock.clone(), Accuracy::AtLeast);
                self.core.store.do_send(PeerHolds { peer, vclock, accuracy });
            }
            return self.refuse(handover, error);
        }
        if self.followers.get(&peer).is_some_and(|follower| follower.relay.is_some()) {
            return self.contest(handover, ctx);
        }
        let thread = match Thread::start("relay") {
            Ok(thread) => thread,
            Err(error) => return self.refuse(handover, error.into()),
        };
        self.note_release_of(request);
        self.note_request(request, handover.attached.is_believed());
        let follower = self.followers.entry(peer).or_default();
        let is_lasting = |error: &Error| matches!(error.code, Code::XLOG_GAP | Code::SPLIT_BRAIN);
        let is_retrying = matches!(request, Attach::Subscribe(_))
            && follower.error.as_ref().is_some_and(is_lasting);
        follower.error.take_if(|_| !is_retrying);
        match request {
            Attach::Join(_) => info!(%peer, %address, "a replica is joining"),
            Attach::Fetch(_) => info!(%peer, %address, "an anonymous replica is fetching the data"),
            Attach::Register(..) => {}
            // They may be many, and nothing is remembered of them by which to log a failure only once.
            Attach::Subscribe(request) if request.is_anonymous => {
                debug!(%peer, %address, "an anonymous replica subscribed")
            }
            // It comes back every second until the cause is gone, and that is logged once.
            Attach::Subscribe(_) if is_retrying => {}
            Attach::Subscribe(request) => {
                info!(%peer, %address, vclock = %request.vclock, "a replica subscribed")
            }
        }
        let (is_anonymous, mut is_joining, mut period) =
            (request.is_anonymous(), true, Duration::MAX);
        if let Attach::Subscribe(request) = request {
            let parting = follower
                .parting
                .take()
                .map(|(at, silence)| LastDisconnect { silence, pause: at.elapsed() });
            (is_joining, period) = (false, followers_period(request, parting));
            (follower.is_tarantool, follower.subscribed_at) =
                (request.extras.is_none(), request.vclock.clone());
        }
        let ((sender, downstream), started) = (watch::channel(None), Instant::now());
        let (membership, accepted) = (self.membership.clone(), self.divergences.accepted().clone());
        let params = RelayParams {
            membership,
            holes: self.divergences.holes.clone(),
            accepted,
            period,
            downstream: sender,
        };
        let address = thread.start_actor(Relay::new(self.core.clone(), handover, params));
        follower.relay = Some(RelayHandle {
            address,
            downstream,
            is_anonymous,
            is_joining,
            started,
            _thread: thread,
        });
    }
}

impl Handler<RelayEnded> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, RelayEnded { peer, outcome }: RelayEnded, ctx: &mut Context<Self>) {
        let Some(follower) = self.followers.get_mut(&peer) else { return };
        let Some(relay) = follower.relay.take() else { return };
        let (error, rival) = (outcome.as_ref().err().cloned(), follower.rival.take());
        let is_news = std::mem::replace(&mut follower.error, error.clone()) != error;
        let has_hung_up = |error: &Error| matches!(error.code, Code::NO_CONNECTION | Code::SYSTEM);
        if error.as_ref().is_some_and(has_hung_up) && !relay.is_joining {
            follower.parting = Some((Instant::now(), relay.last_heard().elapsed()));
        }
        if let Some(error) = error.as_ref().filter(|_| follower.is_tarantool) {
            self.note_fork_with_tarantool(peer, error);
        }
        if relay.is_anonymous {
            self.core.checkpointer.do_send(FollowerLeft(peer));
        }
        // The ballot may promise xlogs that have been deleted by hand.
        if error.as_ref().is_some_and(|error| error.code == Code::XLOG_GAP) {
            self.core.checkpointer.do_send(Collect);
        }
        match error {
            Some(error) if relay.is_anonymous => {
                debug!(%peer, "an anonymous replica's relay ended: {error}")
            }
            Some(error) if is_news && error.code == Code::SPLIT_BRAIN => {
                error!(%peer, "not serving a replica: {error}")
            }
            Some(error) if is_news => warn!(%peer, "a relay ended: {error}"),
            _ => {}
        }
        drop(relay);
        let sequel = outcome.ok().flatten().map(|handover| *handover);
        sequel.into_iter().chain(rival).for_each(|handover| self.handle(handover, ctx));
        self.forget_departed_followers();
        self.report_if_relays_ended();
    }
}

impl Handler<AwaitRelays> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, AwaitRelays(reply): AwaitRelays, _: &mut Context<Self>) {
        self.awaiting_relays = Some(reply);
        self.report_if_relays_ended();
    }
}

impl Handler<WatchAcks> for ReplicasetManager {
    type Result = Option<watch::Receiver<Option<Downstream>>>;

    fn handle(&mut self, WatchAcks(peer): WatchAcks, _: &mut Context<Self>) -> Self::Result {
        Some(self.followers.get(&peer)?.relay.as_ref()?.downstream.clone())
    }
}
