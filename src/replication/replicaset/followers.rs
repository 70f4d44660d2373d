//! The peers that follow this node: admitting them, and keeping one relay for each.

use std::collections::BTreeMap;
use std::mem;
use std::task::Poll;
use std::time::{Duration, Instant};

use tracing::{debug, error, info, warn};

use super::gaps::Gaps;
use super::this_node::ThisNode;
use super::{Context, Effect};
use crate::config::Address;
use crate::durability::checkpoints;
use crate::machine::{BallotRequest, Slot, Wire};
use crate::proto::replication::Attach;
use crate::proto::{Code, Error, InstanceUuid, Result, RunId, Vclock};
use crate::replication::admission::{self, Master};
use crate::replication::downstream::pace::{LastDisconnect, followers_period};
use crate::replication::downstream::{Admission, Downstream, Input, Progress};
use crate::session::Handover;

/// When a peer connects a second time, its first connection has this long to show that it is alive.
const CHALLENGE_TIME: Duration = Duration::from_secs(1);

/// The node that a link leads to may well be dead, so it gets only this long to say which run it is.
const TWIN_TIMEOUT: Duration = Duration::from_secs(1);

/// An anonymous Tarantool replica that hangs up is remembered for this long, if there are no more than this many.
const DISCONNECT_MEMORY: Duration = Duration::from_secs(60);
const MAX_DISCONNECTS: usize = 1024;

/// A peer that has joined or subscribed since this node started.
#[derive(Default)]
pub struct Follower {
    pub relay: Option<Relay>,
    /// Its last relay ended with this.
    pub error: Option<Error>,
    pub subscribed_at: Vclock,
    /// Its last relay has served a join.
    pub has_joined: bool,
    is_tarantool: bool,
    gaps: Gaps,
    /// It last hung up at this time, after so long a silence.
    disconnect: Option<(Instant, Duration)>,
}

pub struct Relay {
    pub progress: Slot<Option<Progress>>,
    pub is_anonymous: bool,
    /// The connection has come from here.
    pub address: String,
    pub takes_reports: bool,
    is_joining: bool,
    started: Instant,
    /// A second connection of the same peer takes over if the relay ends.
    rival: Option<Handover>,
    challenged_at: Option<Instant>,
}

impl Relay {
    fn last_heard(&self) -> Instant {
        self.progress.update(|progress| progress.as_ref().map_or(self.started, |it| it.heard))
    }
}

/// A member has subscribed as another run than the one that this node follows. It may merely have restarted,
/// so its address is asked who runs there now.
struct TwinCheck {
    handover: Handover,
    address: Address,
    run: RunId,
    request: BallotRequest,
}

#[derive(Default)]
pub struct Ended {
    /// These connections of the same peer are to be served next.
    pub waiting: Vec<Handover>,
    pub error_with_tarantool: Option<Error>,
}

#[derive(Default)]
pub struct Followers {
    pub peers: BTreeMap<InstanceUuid, Follower>,
    twin_checks: Vec<TwinCheck>,
    /// These connections are being sent their last frame, each until its deadline.
    closing: Vec<(Wire, Instant)>,
}

fn replaced() -> Error {
    Code::TIMEOUT.error("the peer has connected anew, and this connection was silent")
}

impl Followers {
    pub fn served(&self) -> Vec<InstanceUuid> {
        self.peers
            .iter()
            .filter(|(_, follower)| follower.relay.is_some())
            .map(|(peer, _)| *peer)
            .collect()
    }

    pub fn is_served(&self, peer: InstanceUuid) -> bool {
        self.peers.get(&peer).is_some_and(|follower| follower.relay.is_some())
    }

    pub fn anonymous(&self) -> impl Iterator<Item = (&InstanceUuid, &Follower)> {
        self.peers
            .iter()
            .filter(|(_, follower)| follower.relay.as_ref().is_some_and(|relay| relay.is_anonymous))
    }

    /// `followed` has the peers that this node follows now.
    pub fn admit(
        &mut self,
        request: &Attach,
        followed: &[InstanceUuid],
        node: &ThisNode,
    ) -> Result<()> {
        let master = Master {
            instance: node.uuid,
            membership: &node.membership,
            wal_mode: node.config.wal_mode,
            is_anonymous: node.is_anonymous(),
            is_partial: !node.config.replication_spaces.is_empty(),
            served: &self.served(),
            anonymous_count: self.anonymous().count(),
            followed,
        };
        admission::admit(&master, request)?;
        let Attach::Subscribe(request) = request else { return Ok(()) };
        let known =
            node.divergences.from(request.instance, &request.vclock, request.extras.is_some());
        let Some(known) = known else { return Ok(()) };
        let follower = self.peers.entry(request.instance).or_default();
        follower.subscribed_at = request.vclock.clone();
        Err(follower.error.insert(known.into()).clone())
    }

    pub fn refuse(
        &mut self,
        Handover { mut wire, address, attachment }: Handover,
        error: Error,
        cx: &Context,
    ) {
        // The peer will ask again and again, and its own log says why it is refused.
        debug!(peer = %attachment.request.instance(), %address, "refused a replica: {error}");
        admission::encode_refusal(&attachment, error, &mut wire.output);
        self.close(wire, cx);
    }

    pub fn close(&mut self, wire: Wire, cx: &Context) {
        self.closing.push((wire, cx.now() + cx.config().disconnect_timeout()));
    }

    pub fn dismiss(&self, peer: InstanceUuid, reason: Error, cx: &mut Context) {
        if self.is_served(peer) {
            cx.emit(Effect::Relay(peer, Input::Dismiss(reason)));
        }
    }

    pub fn check_for_twin(
        &mut self,
        handover: Handover,
        (address, run): (Address, RunId),
        cx: &Context,
    ) {
        self.twin_checks.push(TwinCheck {
            handover,
            address,
            run,
            request: BallotRequest::at(cx.now()),
        });
    }

    /// Gives the connections that have turned out not to come from a twin.
    pub fn poll_twin_checks(&mut self, cx: &mut Context) -> Vec<Handover> {
        let mut cleared = Vec::new();
        for mut check in mem::take(&mut self.twin_checks) {
            let peer = check.handover.attachment.request.instance();
            match check.request.poll(&check.address, TWIN_TIMEOUT, &mut cx.timer) {
                Poll::Ready(Ok((greeting, ballot)))
                    if greeting.instance == peer && ballot.run != Some(check.run) =>
                {
                    self.refuse(check.handover, admission::duplicate(), cx)
                }
                Poll::Pending if !cx.timer.has_passed(check.request.start, TWIN_TIMEOUT) => {
                    self.twin_checks.push(check)
                }
                _ => cleared.push(check.handover),
            }
        }
        cleared
    }

    /// The peer has a relay already. A join cannot be challenged, so it always gives way.
    pub fn contest(&mut self, handover: Handover, cx: &mut Context) {
        let peer = handover.attachment.request.instance();
        let Some(relay) = self.peers.get_mut(&peer).and_then(|follower| follower.relay.as_mut())
        else {
            return;
        };
        match relay.rival.replace(handover) {
            Some(earlier) => self.refuse(earlier, admission::duplicate(), cx),
            None if relay.is_joining => self.dismiss(peer, replaced(), cx),
            None => {
                relay.challenged_at = Some(cx.now());
                cx.emit(Effect::Relay(peer, Input::Challenge));
            }
        }
    }

    pub fn poll(&mut self, cx: &mut Context) {
        let mut duplicates = Vec::new();
        for (peer, relay) in
            self.peers.iter_mut().filter_map(|(peer, it)| Some((*peer, it.relay.as_mut()?)))
        {
            match relay.challenged_at.take_if(|at| cx.timer.has_passed(*at, CHALLENGE_TIME)) {
                Some(challenged_at) if relay.last_heard() > challenged_at => {
                    duplicates.extend(relay.rival.take())
                }
                Some(_) => cx.emit(Effect::Relay(peer, Input::Dismiss(replaced()))),
                None => {}
            }
        }
        for duplicate in duplicates {
            self.refuse(duplicate, admission::duplicate(), cx);
        }
        self.closing
            .retain_mut(|(wire, deadline)| wire.poll_close(*deadline, &mut cx.timer).is_pending());
    }

    pub fn start_relay(&mut self, handover: Handover, node: &ThisNode, cx: &mut Context) {
        let (request, address) = (&*handover.attachment.request, &handover.address);
        let (peer, is_anonymous) = (request.instance(), request.is_anonymous());
        let (follower, is_joining) =
            (self.peers.entry(peer).or_default(), !matches!(request, Attach::Subscribe(_)));
        follower.error.take_if(|error| {
            is_joining || !matches!(error.code, Code::XLOG_GAP | Code::SPLIT_BRAIN)
        });
        let mut period = Duration::MAX;
        match request {
            Attach::Join(_) => info!(%peer, %address, "a replica is joining"),
            Attach::Fetch(_) => info!(%peer, %address, "an anonymous replica is fetching the data"),
            Attach::Register(..) => {}
            Attach::Subscribe(request) => {
                // Anonymous replicas may be many, and one with a lasting error comes back every second.
                if is_anonymous {
                    debug!(%peer, %address, "an anonymous replica subscribed");
                } else if follower.error.is_none() {
                    info!(%peer, %address, vclock = %request.vclock, "a replica subscribed");
                }
                let last = follower
                    .disconnect
                    .take()
                    .map(|(at, silence)| LastDisconnect { silence, pause: cx.now() - at });
                period = followers_period(request, last);
                (follower.is_tarantool, follower.subscribed_at) =
                    (request.extras.is_none(), request.vclock.clone());
            }
        }
        let progress = Slot::default();
        let admission = Admission {
            membership: node.membership.clone(),
            holes: node.divergences.holes.clone(),
            accepted: node.divergences.accepted().clone(),
            period,
            progress: progress.clone(),
        };
        follower.relay = Some(Relay {
            progress,
            is_anonymous,
            address: address.clone(),
            takes_reports: matches!(request, Attach::Subscribe(it) if it.takes_reports()),
            is_joining,
            started: cx.now(),
            rival: None,
            challenged_at: None,
        });
        cx.emit(Effect::StartRelay(peer, Downstream::new(node.uuid, handover, admission).into()));
    }

    pub fn relay_ended(
        &mut self,
        peer: InstanceUuid,
        outcome: Result<Option<Box<Handover>>>,
        cx: &mut Context,
    ) -> Ended {
        let Some(follower) = self.peers.get_mut(&peer) else { return Ended::default() };
        let Some(relay) = follower.relay.take() else { return Ended::default() };
        cx.emit(Effect::ForgetRelay(peer));
        if relay.is_anonymous {
            cx.emit(Effect::Checkpointer(checkpoints::Input::FollowerLeft(peer)));
        }
        follower.has_joined = relay.is_joining && outcome.is_ok();
        let earlier = mem::replace(&mut follower.error, outcome.as_ref().err().cloned());
        let is_worth_a_warning =
            follower.gaps.should_log(follower.error.as_ref(), earlier != follower.error);
        if let Err(error) = &outcome {
            match error.code {
                Code::NO_CONNECTION | Code::SYSTEM if !relay.is_joining => {
                    follower.disconnect = Some((cx.now(), cx.now() - relay.last_heard()));
                }
                // The ballot may promise xlogs that have been deleted by hand.
                Code::XLOG_GAP => cx.emit(Effect::Checkpointer(checkpoints::Input::Collect)),
                _ => {}
            }
            match error.code {
                _ if relay.is_anonymous => {
                    debug!(%peer, "an anonymous replica's relay ended: {error}")
                }
                _ if !is_worth_a_warning => debug!(%peer, "a relay ended: {error}"),
                Code::SPLIT_BRAIN => error!(%peer, "not serving a replica: {error}"),
                _ => warn!(%peer, "a relay ended: {error}"),
            }
        }
        let sequel = outcome.ok().flatten().map(|handover| *handover);
        Ended {
            waiting: sequel.into_iter().chain(relay.rival).collect(),
            error_with_tarantool: follower.error.clone().filter(|_| follower.is_tarantool),
        }
    }

    pub fn forget_errors(&mut self) {
        for follower in self.peers.values_mut() {
            follower.error = None;
        }
    }

    /// A peer counts for as long as it is a member or is being served.
    pub fn forget_departed(&mut self, node: &mut ThisNode, cx: &mut Context) {
        let mut disconnects = 0;
        self.peers.retain(|peer, follower| {
            let is_recent = |(at, _)| cx.now() - at < DISCONNECT_MEMORY;
            let is_expected = follower.is_tarantool && follower.disconnect.is_some_and(is_recent);
            disconnects += usize::from(is_expected);
            follower.relay.is_some()
                || node.is_member(*peer)
                || is_expected && disconnects <= MAX_DISCONNECTS
        });
        node.forget_releases(|peer| self.peers.contains_key(peer), cx);
        let present =
            node.membership.members.values().map(|member| member.uuid).chain(self.served());
        cx.emit(Effect::Checkpointer(checkpoints::Input::HoldOnlyFor(present.collect())));
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        for check in &mut self.twin_checks {
            check.request.wires(visit);
        }
        for (wire, _) in &mut self.closing {
            visit(wire);
        }
    }
}
