//! The core of an Applier, which is one upstream link.
//!
//! It connects and subscribes ([`handshake`]), passes whole transactions to the Store and acknowledges them
//! ([`subscription`]), and after a failure it tries again ([`retry`]).

mod catch_up;
mod comparison;
mod handshake;
pub mod probes;
mod retry;
mod silence;
mod subscription;
#[cfg(test)]
mod tests;

use std::task::Poll;
use std::time::{Duration, Instant};

use super::links::{LinkId, LinkState};
use super::registration::Approach;
use crate::config::Address;
use crate::machine::{self, Dialog, ReplyToken, Slot, StateMachine, Wire};
use crate::proto::replication::Ballot;
use crate::proto::status::StatusReport;
use crate::proto::{
    Code, Holes, InstanceUuid, Lsn, ReplicaId, ReplicasetUuid, Result, Vclock, Version,
};
use crate::txn::{Failure, SubscriptionId};
use handshake::Handshake;
use probes::Scope;
use retry::{Phase, RetryState};
use subscription::Subscription;

/// A diverged link is tried this many times less often, since each try may cost the peer a search of its log.
const DIVERGED_PAUSES: u32 = 5;

type Context = machine::Context<Upstream>;

pub enum Input {
    /// This address is to be used from the next connection on.
    Readdress(Address),
    /// The peer holds this node's own rows up to `lsn`. A subscription brings back only those that the
    /// peer had when it began, so an older one must be made anew.
    FetchOwnRows {
        own: ReplicaId,
        lsn: Lsn,
    },
    /// A link that is not connected connects at once, unless it has failed within this time.
    RetryNow {
        unless_within: Duration,
    },
    /// The node wants an id now, which an anonymous subscription cannot get it.
    Reconnect,
    /// The peer has subscribed to this node anew. See [`Permit::is_unsettled`].
    PeerSettled,
    /// These are to go out with an acknowledgement, if the link is subscribed.
    Send(Vec<StatusReport>),
    Close,
}

pub enum Effect {
    /// The ReplicasetManager is to hear of this.
    Report(LinkId, Box<Event>),
    Closed,
}

pub enum Event {
    /// The peer has greeted and voted. The token is dropped if the link is to go no further.
    Identified {
        peer: InstanceUuid,
        version: Version,
        ballot: Ballot,
        token: ReplyToken<Result<Permit>>,
    },
    /// The peer has answered REGISTER.
    Registered {
        has_id: bool,
    },
    /// With `fills_hole`, the peer has a row that `force_recovery` dropped here, and lacks none that way.
    Subscribed {
        peer_id: ReplicaId,
        ballot: Ballot,
        fills_hole: bool,
    },
    /// With `is_outdated`, the link failed at the PROMOTE of a later term, which this node's rows do not fit.
    Changed {
        state: LinkState,
        is_outdated: bool,
    },
    Heard(Vec<StatusReport>),
}

/// What a link needs in order to subscribe.
#[derive(Clone)]
pub struct Permit {
    pub replicaset: ReplicasetUuid,
    pub approach: Approach,
    /// The peer may still be applying rows that this node sent before it restarted, and has lost. It
    /// subscribes anew only after the last of them.
    pub is_unsettled: bool,
    pub scope: Scope,
    pub holes: Holes,
    /// Rows up to here may differ from the peer's.
    pub accepted: Vclock,
    pub is_master_former: bool,
}

/// What changes with every batch.
#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub heard: Instant,
    /// This is the age of the newest row or heartbeat when it arrived.
    pub lag: Option<Duration>,
}

/// What outlasts one connection.
struct Link {
    id: LinkId,
    address: Address,
    progress: Slot<Progress>,
    attempts: u64,
    retry: RetryState,
    phase: Phase,
    /// An [`Input::FetchOwnRows`] waits here for an answer to SUBSCRIBE that is on its way.
    wanted: Option<(ReplicaId, Lsn)>,
    is_peer_settled: bool,
}

impl Link {
    fn report(&self, event: Event, cx: &mut Context) {
        cx.emit(Effect::Report(self.id, event.into()));
    }

    fn subscription_id(&self) -> SubscriptionId {
        SubscriptionId(self.id.get() << 40 | self.attempts)
    }
}

enum State {
    /// A link that has stopped has no time for its next attempt.
    Waiting {
        since: Instant,
        until: Option<Instant>,
    },
    Connecting(Box<Handshake>),
    Following(Box<Subscription>),
    Closed,
}

pub struct Upstream {
    link: Link,
    state: State,
    dialog: Option<Dialog>,
}

fn stale_subscription() -> Failure {
    Code::LOADING.error("subscribing again, for rows that this node has lost").into()
}

impl Upstream {
    /// Also gives the place where the link's progress can be read.
    pub fn new(id: LinkId, address: Address, now: Instant) -> (Self, Slot<Progress>) {
        let progress = Slot::new(Progress { heard: now, lag: None });
        let link = Link {
            id,
            address,
            progress: progress.clone(),
            attempts: 0,
            retry: RetryState::default(),
            phase: Phase::Connecting,
            wanted: None,
            is_peer_settled: false,
        };
        (
            Self { link, state: State::Waiting { since: now, until: Some(now) }, dialog: None },
            progress,
        )
    }

    fn disconnect(&mut self, next: State, cx: &mut Context) {
        if let State::Following(mut subscription) = std::mem::replace(&mut self.state, next) {
            subscription.leave(&self.link, cx);
        }
        (self.dialog, self.link.phase) = (None, Phase::Connecting);
    }

    fn fail(&mut self, failure: Failure, cx: &mut Context) {
        let is_outdated = matches!(failure, Failure::Promotion(_));
        let (state, pause) = (LinkState::from(failure), cx.config().replication_timeout);
        self.link.retry.learn(&state, self.link.phase);
        let until = match state {
            LinkState::Stopped(_) => None,
            LinkState::Diverged(_) => Some(cx.now() + pause * DIVERGED_PAUSES),
            _ => Some(cx.now() + pause),
        };
        self.disconnect(State::Waiting { since: cx.now(), until }, cx);
        self.link.report(Event::Changed { state, is_outdated }, cx);
    }
}

impl StateMachine for Upstream {
    type Input = Input;
    type Effect = Effect;

    fn handle(&mut self, input: Input, cx: &mut Context) {
        match (input, &mut self.state) {
            (_, State::Closed) => {}
            (Input::Readdress(address), _) => self.link.address = address,
            (Input::FetchOwnRows { own, lsn }, State::Following(subscription)) => {
                if subscription.offered().get(own) < lsn {
                    self.fail(stale_subscription(), cx);
                }
            }
            (Input::FetchOwnRows { own, lsn }, State::Connecting(_)) => {
                self.link.wanted = Some((own, lsn))
            }
            (Input::RetryNow { unless_within }, State::Waiting { since, until })
                if cx.now() - *since >= unless_within =>
            {
                *until = Some(cx.now())
            }
            (Input::Send(reports), State::Following(subscription)) => subscription.unsent = reports,
            (Input::FetchOwnRows { .. } | Input::RetryNow { .. } | Input::Send(_), _) => {}
            (Input::Reconnect, _) => {
                self.fail(Code::LOADING.error("subscribing again, to be registered").into(), cx)
            }
            (Input::PeerSettled, _) => self.link.is_peer_settled = true,
            (Input::Close, _) => {
                self.disconnect(State::Closed, cx);
                cx.emit(Effect::Closed);
            }
        }
    }

    fn poll(&mut self, cx: &mut Context) {
        loop {
            match (&mut self.state, &mut self.dialog) {
                (State::Waiting { until: Some(until), .. }, _) if cx.timer.has_come(*until) => {
                    let time_limit = cx.config().disconnect_timeout();
                    self.dialog = Some(Dialog::dial(&self.link.address, time_limit));
                    self.state = State::Connecting(Box::default());
                    (self.link.attempts, self.link.is_peer_settled) =
                        (self.link.attempts + 1, false);
                }
                (State::Connecting(handshake), Some(dialog)) => {
                    match handshake.poll(dialog, &mut self.link, cx) {
                        Poll::Ready(Ok(subscription)) => {
                            self.state = State::Following(subscription)
                        }
                        Poll::Ready(Err(failure)) => self.fail(failure, cx),
                        Poll::Pending => return,
                    }
                }
                (State::Following(subscription), Some(dialog)) => {
                    match subscription.poll(&mut dialog.wire, &mut self.link, cx) {
                        Poll::Ready(failure) => self.fail(failure, cx),
                        Poll::Pending => return,
                    }
                }
                _ => return,
            }
        }
    }

    fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if let Some(dialog) = &mut self.dialog {
            visit(&mut dialog.wire);
        }
        if let State::Following(subscription) = &mut self.state {
            subscription.side_wires(visit);
        }
    }
}
