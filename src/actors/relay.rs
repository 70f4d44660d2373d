//! A Relay serves one follower, on a thread of its own. A second thread does the reading that may take long.

use std::sync::Arc;
use std::{io, task, thread};

use actix::prelude::*;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::growth::Listener;
use super::published::Published;
use super::shell::{Pump, Shell, handles_input};
use super::sockets;
use super::store::Store;
use super::threads::DeathGuard;
use crate::durability::checkpoints;
use crate::machine::{Driver, Job};
use crate::proto::{MemberSet, Vclock};
use crate::replication::downstream::{Downstream, Effect, Event, Input};
use crate::replication::replicaset;

pub struct Relay {
    pub driver: Driver<Downstream>,
    pub store: Addr<Store>,
    pub manager: Recipient<replicaset::Input>,
    pub checkpointer: Recipient<checkpoints::Input>,
    pub reader: crossbeam_channel::Sender<Job>,
    pub acknowledged: watch::Sender<Option<Vclock>>,
    pub node: Arc<Published>,
    pub listener: Listener,
    /// This is made by [`changes`].
    pub changes: BoxFuture<'static, ()>,
    pub death_guard: DeathGuard,
}

/// Starts a thread that runs the jobs which it is sent, and that ends when the sender is dropped.
///
/// The runtime's own blocking threads would not do. Whoever ends the relay would wait for them, on a hung
/// disk for ever, and a failure to start one is a panic.
pub fn start_reader(node: Arc<Published>) -> io::Result<crossbeam_channel::Sender<Job>> {
    let (sender, jobs) = crossbeam_channel::unbounded::<Job>();
    // A job that hangs may keep the directory locked, but an idle thread must not.
    let node = Arc::downgrade(&node);
    thread::Builder::new().name("relay-reader".into()).spawn(move || {
        for (job, node) in jobs.into_iter().map_while(|job| Some((job, node.upgrade()?))) {
            let mut death_guard = node.death_guard("Relay");
            job(&*node);
            death_guard.release();
        }
    })?;
    Ok(sender)
}

/// Gives a future that never ends, and that is woken by each change that a relay must see, but those of the log.
pub fn changes(node: &Published) -> BoxFuture<'static, ()> {
    let (mut standing, mut raft_state) = (node.standing.clone(), node.raft_state.clone());
    let (mut config, mut events) = (node.config.clone(), node.events.clone());
    Box::pin(async move {
        loop {
            tokio::select! {
                Ok(()) = standing.changed() => {}
                Ok(()) = raft_state.changed() => {}
                Ok(()) = config.changed() => {}
                Ok(()) = events.changed() => {}
                else => std::future::pending().await,
            }
        }
    })
}

impl Actor for Relay {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.node.growth.listen(&self.listener, MemberSet::default());
        ctx.spawn(Pump::default());
    }
}

handles_input!(Relay, Input);

impl Shell for Relay {
    type Core = Downstream;

    fn parts(&mut self) -> (&mut Driver<Downstream>, &Addr<Store>) {
        (&mut self.driver, &self.store)
    }

    fn watch(&mut self, task: &mut task::Context) {
        self.listener.register(task.waker());
        _ = self.changes.poll_unpin(task);
    }

    fn start_work(&mut self, job: Job, _: &mut Context<Self>) {
        _ = self.reader.send(job);
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Report(peer, mut event) => {
                if let Event::Ended(outcome) = &mut *event {
                    if let Ok(Some(handover)) = outcome
                        && let Err(error) = sockets::detach(&mut handover.wire)
                    {
                        *outcome = Err(error.into());
                    }
                    self.death_guard.release();
                    ctx.terminate();
                }
                self.manager.do_send(replicaset::Input::Downstream(peer, event));
            }
            Effect::Checkpointer(input) => self.checkpointer.do_send(input),
            Effect::Defer(origins) => self.node.growth.listen(&self.listener, origins),
            Effect::Acknowledged(vclock) => _ = self.acknowledged.send_replace(Some(*vclock)),
        }
    }
}
