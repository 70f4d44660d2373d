//! The life of a node's actors: wiring them up, watching them, and stopping them in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix::Context;
use actix_rt::System;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{error, info};

use super::error::Cause;
use super::{NodeError, memory};
use crate::actors::checkpointer::Checkpointer;
use crate::actors::listener::Listener;
use crate::actors::manager::boot::boot;
use crate::actors::manager::{AwaitRelays, ReplicasetManager, Standing, StopReplication};
use crate::actors::store::{Drain, Events, Store};
use crate::actors::wal_writer::{CloseLog, WalWriter};
use crate::actors::{Core, Thread, mailbox};
use crate::config::Config;
use crate::proto::InstanceUuid;
use crate::storage::files::{Directory, WalPosition};

/// How long a stopping node waits for clients to take their last replies, and again for replicas to
/// take their last rows.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub enum State {
    Loading,
    Serving,
    /// Every thread has ended, and the directory is unlocked.
    Stopped(Result<(), NodeError>),
}

impl State {
    pub fn outcome(self) -> Result<(), NodeError> {
        if let Self::Stopped(outcome) = self { outcome } else { Ok(()) }
    }
}

pub struct Parts {
    pub config: Config,
    pub directory: Directory,
    pub instance: InstanceUuid,
    pub has_files: bool,
    pub listeners: Vec<Listener>,
    pub addresses: Vec<String>,
}

/// Runs a node on this thread, in an actix `System` of its own, until it is asked to stop or fails.
pub fn run(parts: Parts, stop_requested: oneshot::Receiver<()>, state: &watch::Sender<State>) {
    let system = System::new();
    let outcome = system.block_on(supervise(parts, stop_requested, state));
    // This drops the manager, and with it the threads of the appliers and the relays.
    drop(system);
    if outcome.is_ok() {
        info!("stopped");
    }
    state.send_replace(State::Stopped(outcome.map_err(NodeError::new)));
}

async fn supervise(
    parts: Parts,
    stop_requested: oneshot::Receiver<()>,
    state: &watch::Sender<State>,
) -> Result<(), Cause> {
    let has_files = parts.has_files;
    let (deaths, mut death) = mpsc::unbounded_channel();
    let stop_sessions = watch::Sender::new(false);
    let (core, _threads) = start_actors(parts, deaths, &stop_sessions)?;

    let serve = async {
        boot(&core, has_files, memory::default_quota()).await?;
        state.send_replace(State::Serving);
        std::future::pending().await
    };
    let life = async {
        let outcome = tokio::select! {
            failed = serve => failed,
            _ = stop_requested => Ok(()),
        };
        outcome.and(shut_down(&core, &stop_sessions).await)
    };
    // The others may be waiting for the dead one, so nothing is stopped in order then.
    let outcome = tokio::select! {
        outcome = life => outcome,
        Some(name) = death.recv() => Err(Cause::Died(name)),
    };
    core.cancel.store(true, Ordering::Relaxed);
    outcome
}

fn start_actors(
    parts: Parts,
    deaths: mpsc::UnboundedSender<&'static str>,
    stop_sessions: &watch::Sender<bool>,
) -> Result<(Core, [Thread; 3]), Cause> {
    let Parts { config, directory, instance, has_files, listeners, addresses } = parts;
    let ((store, store_mailbox), (wal, wal_mailbox)) = (mailbox(), mailbox());
    let ((checkpointer, checkpointer_mailbox), (manager, manager_mailbox)) = (mailbox(), mailbox());
    let (publish_standing, standing) =
        watch::channel(Standing { is_member: has_files, ..Standing::default() });
    let (publish_events, events) = watch::channel(Events::loading(config.read_only));
    let (publish_config, config) = watch::channel(Arc::new(config));
    let (publish_position, position) = watch::channel(WalPosition::default());
    let (directory, cancel) = (Arc::new(directory), Arc::new(AtomicBool::new(false)));
    let core = Core {
        instance,
        directory,
        store,
        wal,
        checkpointer,
        manager,
        config,
        standing,
        position,
        events,
        cancel,
        deaths,
    };

    let threads = [Thread::start("store")?, Thread::start("wal")?, Thread::start("checkpointer")?];
    let [store, wal, checkpointer] = &threads;
    store.run_actor(Store::new(core.clone(), publish_events), store_mailbox);
    wal.run_actor(WalWriter::new(core.clone(), publish_position), wal_mailbox);
    checkpointer.run_actor(Checkpointer::new(core.clone()), checkpointer_mailbox);
    let manager = ReplicasetManager::new(
        core.clone(),
        publish_config,
        addresses,
        publish_standing,
        Thread::start("appliers")?,
    );
    Context::with_receiver(manager_mailbox).run(manager);
    for listener in listeners {
        let (core, stop) = (core.clone(), stop_sessions.clone());
        let serve = async move {
            listener
                .serve(core, stop)
                .await
                .unwrap_or_else(|failure| error!("a listener failed: {failure}"))
        };
        // On the Store's thread: waking another for each batch costs more than the overlap gains.
        store.run(|| _ = actix_rt::spawn(serve));
    }
    Ok((core, threads))
}

/// Stops the sources of writes, then the log, then its readers.
async fn shut_down(core: &Core, stop_sessions: &watch::Sender<bool>) -> Result<(), Cause> {
    core.cancel.store(true, Ordering::Relaxed);
    stop_sessions.send_replace(true);
    // Clients that watch `box.shutdown` are served until they close.
    _ = tokio::time::timeout(FAREWELL, stop_sessions.closed()).await;
    _ = core.manager.send(StopReplication).await;
    let (reply, drained) = oneshot::channel();
    core.store.do_send(Drain(reply));
    _ = drained.await;
    let closed = core.wal.send(CloseLog).await.map_err(|_| Cause::Died("WalWriter"))?;

    let (reply, relays_ended) = oneshot::channel();
    core.manager.do_send(AwaitRelays(reply));
    _ = tokio::time::timeout(FAREWELL, relays_ended).await;
    Ok(closed?)
}
