//! The life of a node's actors: watching them, and stopping them in order.

use std::sync::atomic::Ordering;
use std::time::Duration;

use actix_rt::System;
use tokio::sync::{oneshot, watch};
use tracing::info;

use super::error::Cause;
use super::http::HttpListener;
use super::site::Sockets;
use super::wiring::Parts;
use super::{NodeError, memory, site};
use crate::actors::checkpointer::PauseCheckpoints;
use crate::actors::manager::boot::boot;
use crate::actors::manager::{AwaitRelays, StopReplication};
use crate::actors::wal_writer::CloseLog;
use crate::actors::{Core, ask};
use crate::txn::Question;

/// How long a stopping node waits for clients to take their last replies, and again for replicas to
/// take their last rows.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub enum State {
    Loading,
    Serving,
    /// It does no more work, and its threads are ending.
    Stopping(Result<(), NodeError>),
    /// Every thread has ended, and the directory is unlocked.
    Stopped(Result<(), NodeError>),
}

impl State {
    /// `None` until it stops.
    pub fn ending(&self) -> Option<&Result<(), NodeError>> {
        if let Self::Stopping(outcome) | Self::Stopped(outcome) = self {
            Some(outcome)
        } else {
            None
        }
    }

    pub fn outcome(self) -> Result<(), NodeError> {
        self.ending().cloned().unwrap_or(Ok(()))
    }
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
    state.send_replace(State::Stopped(outcome));
}

async fn supervise(
    mut parts: Parts,
    stop_requested: oneshot::Receiver<()>,
    state: &watch::Sender<State>,
) -> Result<(), NodeError> {
    let (core, has_files, sockets) = (parts.core.clone(), parts.has_files, parts.sockets.take());
    let (stop_sessions, is_standby) = (watch::Sender::new(false), sockets.is_none());
    let mut http = HttpListener::new(parts.handle.clone());
    let (threads, mut death) = parts.start().map_err(NodeError::new)?;
    let mut open = |Sockets { listeners, http: socket }| {
        threads.serve(listeners, &core, &stop_sessions);
        socket.into_iter().try_for_each(|socket| http.serve(socket))
    };
    sockets.into_iter().try_for_each(&mut open).map_err(NodeError::new)?;

    let serve = async {
        boot(&core, has_files, memory::default_quota()).await?;
        if is_standby {
            open(site::listen(&core.config(), core.directory.as_deref())?)?;
        }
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
        Some(death) = death.recv() => Err(death.into()),
    };
    core.cancel.store(true, Ordering::Relaxed);
    let outcome = outcome.map_err(NodeError::new);
    state.send_replace(State::Stopping(outcome.clone()));
    http.stop().await;
    outcome
}

/// Stops the sources of writes, then the log, then its readers.
async fn shut_down(core: &Core, stop_sessions: &watch::Sender<bool>) -> Result<(), Cause> {
    core.cancel.store(true, Ordering::Relaxed);
    stop_sessions.send_replace(true);
    // Clients that watch `box.shutdown` are served until they close.
    _ = tokio::time::timeout(FAREWELL, stop_sessions.closed()).await;
    _ = core.manager.send(StopReplication).await;
    _ = core.ask_store(Question::Drain, drop).await;
    let closed = core.wal.send(CloseLog).await.map_err(|_| Cause::Died("WalWriter"))?;

    _ = ask(|reply| core.checkpointer.do_send(PauseCheckpoints(reply))).await;

    let relays_ended = ask(|reply| core.manager.do_send(AwaitRelays(reply)));
    _ = tokio::time::timeout(FAREWELL, relays_ended).await;
    Ok(closed?)
}
