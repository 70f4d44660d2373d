//! An Applier: one upstream link. It connects, subscribes, decodes whole transactions into batches
//! for the Store, and after a failure tries again.

mod follow;
pub mod join;

use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;

use super::manager::LinkChanged;
use super::{Core, Vital};
use crate::config::Address;
use crate::proto::{Code, Lsn, ReplicaId, Vclock};
use crate::replication::links::{Failure, LinkId, LinkState};
use follow::Attempt;

/// What changes with every batch. It is published, not sent, as it matters only when asked for.
#[derive(Debug, Clone)]
pub struct Upstream {
    pub heard: Instant,
    /// The age of the newest row or heartbeat when it arrived.
    pub lag: Option<Duration>,
    /// The peer's position when the current subscription began.
    pub offered: Option<Vclock>,
}

impl Default for Upstream {
    fn default() -> Self {
        Self { heard: Instant::now(), lag: None, offered: None }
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

#[derive(Message)]
#[rtype(result = "()")]
pub struct CloseLink;

pub struct Applier {
    attempt: Attempt,
    /// The attempt in progress, or the timer before the next.
    running: SpawnHandle,
    vital: Vital,
}

impl Applier {
    pub fn new(
        core: Core,
        link: LinkId,
        address: Address,
        upstream: watch::Sender<Upstream>,
    ) -> Self {
        let vital = Vital::new("Applier", &core);
        Self {
            attempt: Attempt { core, link, address, upstream },
            running: SpawnHandle::default(),
            vital,
        }
    }

    fn connect(&mut self, ctx: &mut Context<Self>) {
        let attempt = self.attempt.clone().run().into_actor(self);
        self.running =
            ctx.spawn(attempt.map(|Err(failure), applier, ctx| applier.failed(failure, ctx)));
    }

    fn failed(&mut self, failure: Failure, ctx: &mut Context<Self>) {
        let Attempt { core, link, upstream, .. } = &self.attempt;
        upstream.send_modify(|upstream| upstream.offered = None);
        let state = LinkState::from(failure);
        if !matches!(state, LinkState::Stopped(_)) {
            self.running = ctx.run_later(core.config().replication_timeout, Self::connect);
        }
        core.manager.do_send(LinkChanged { link: *link, state });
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
        if self
            .attempt
            .upstream
            .borrow()
            .offered
            .as_ref()
            .is_some_and(|offered| offered.get(own) < lsn)
        {
            ctx.cancel_future(self.running);
            let reason = Code::LOADING.error("subscribing again, for rows that this node has lost");
            self.failed(Failure::Link(reason), ctx);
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
