//! An Applier: one upstream link. It connects, subscribes, decodes whole transactions into batches
//! for the Store, and after a failure tries again.

mod attempt;
mod follow;
pub mod join;
pub mod rejoin;

use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;

use super::manager::LinkChanged;
use super::slot::Slot;
use super::{Core, DeathGuard};
use crate::config::Address;
use crate::proto::{Code, Lsn, ReplicaId, Vclock};
use crate::replication::links::{Failure, LinkId, LinkState};
use attempt::{Attempt, RetryState};
use follow::Phase;

/// A diverged link is tried this many times less often: each try may cost the peer a search of its log.
const DIVERGED_PAUSES: u32 = 5;

/// What changes with every batch. It is published, not sent, as it matters only when asked for.
#[derive(Debug, Clone)]
pub struct Upstream {
    pub heard: Instant,
    /// The age of the newest row or heartbeat when it arrived.
    pub lag: Option<Duration>,
    /// The peer's position when the current subscription began.
    pub offered: Option<Vclock>,
    phase: Phase,
    /// See [`FetchOwnRows`]. It waits here for an answer to SUBSCRIBE that is on its way.
    wanted: Option<(ReplicaId, Lsn)>,
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            heard: Instant::now(),
            lag: None,
            offered: None,
            phase: Phase::Connecting,
            wanted: None,
        }
    }
}

/// The address to use from the next connection on.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Readdress(pub Address);

/// The peer holds this node's own rows up to `lsn`. A subscription brings back only those that the
/// peer had when it began, so an older one must be made anew.
#[derive(Message)]
#[rtype(result = "()")]
pub struct FetchOwnRows {
    pub own: ReplicaId,
    pub lsn: Lsn,
}

/// Connects at once if the link is not connected, unless it has just failed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct RetryNow {
    pub unless_within: Duration,
}

/// The node wants an id now, which an anonymous subscription cannot get it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reconnect;

#[derive(Message)]
#[rtype(result = "()")]
pub struct CloseLink;

pub struct Applier {
    attempt: Attempt,
    /// The attempt in progress, or the timer before the next.
    running: Slot,
    /// `None` during an attempt.
    failed_at: Option<Instant>,
    vital: DeathGuard,
}

impl Applier {
    pub fn new(
        core: Core,
        link: LinkId,
        address: Address,
        upstream: watch::Sender<Upstream>,
    ) -> Self {
        let vital = DeathGuard::new("Applier", &core);
        Self {
            attempt: Attempt { core, link, address, upstream, retry_state: RetryState::default() },
            running: Slot::default(),
            failed_at: None,
            vital,
        }
    }

    fn connect(&mut self, ctx: &mut Context<Self>) {
        self.failed_at = None;
        self.running.run(ctx, self.attempt.clone().run(), |applier, Err(failure), ctx| {
            applier.failed(failure, ctx)
        });
    }

    fn failed(&mut self, failure: Failure, ctx: &mut Context<Self>) {
        let Attempt { core, link, upstream, retry_state, .. } = &mut self.attempt;
        let reached = upstream.borrow().phase;
        upstream
            .send_modify(|upstream| (upstream.offered, upstream.phase) = (None, Phase::Connecting));
        self.failed_at = Some(Instant::now());
        let is_outdated = matches!(failure, Failure::Promotion(_));
        let (state, pause) = (LinkState::from(failure), core.config().replication_timeout);
        retry_state.learn(&state, reached);
        match state {
            LinkState::Stopped(_) => self.running.cancel(),
            LinkState::Diverged(_) => {
                self.running.after(ctx, pause * DIVERGED_PAUSES, Self::connect)
            }
            _ => self.running.after(ctx, pause, Self::connect),
        }
        core.manager.do_send(LinkChanged { link: *link, state, is_outdated });
    }
}

impl Actor for Applier {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.connect(ctx);
    }
}

impl Handler<Readdress> for Applier {
    type Result = ();

    fn handle(&mut self, Readdress(address): Readdress, _: &mut Context<Self>) {
        self.attempt.address = address;
    }
}

impl Handler<FetchOwnRows> for Applier {
    type Result = ();

    fn handle(&mut self, FetchOwnRows { own, lsn }: FetchOwnRows, ctx: &mut Context<Self>) {
        let offered =
            self.attempt.upstream.borrow().offered.as_ref().map(|offered| offered.get(own));
        match offered {
            Some(offered) if offered < lsn => self.failed(follow::stale_subscription(), ctx),
            None if self.failed_at.is_none() => {
                self.attempt.upstream.send_modify(|upstream| upstream.wanted = Some((own, lsn)))
            }
            _ => {}
        }
    }
}

impl Handler<Reconnect> for Applier {
    type Result = ();

    fn handle(&mut self, _: Reconnect, ctx: &mut Context<Self>) {
        self.failed(Code::LOADING.error("subscribing again, to be registered").into(), ctx);
    }
}

impl Handler<RetryNow> for Applier {
    type Result = ();

    fn handle(&mut self, RetryNow { unless_within }: RetryNow, ctx: &mut Context<Self>) {
        if self.failed_at.is_some_and(|failed_at| failed_at.elapsed() >= unless_within) {
            self.connect(ctx);
        }
    }
}

impl Handler<CloseLink> for Applier {
    type Result = ();

    fn handle(&mut self, _: CloseLink, ctx: &mut Context<Self>) {
        self.vital.release();
        ctx.stop();
    }
}
