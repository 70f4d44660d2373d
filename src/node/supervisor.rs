//! The life of a node's actors: watching them, and stopping them in order.

use std::sync::atomic::Ordering;
use std::time::Duration;

use actix_rt::System;
use futures_util::future::OptionFuture;
use tokio::sync::{oneshot, watch};
use tracing::info;

use super::error::Cause;
use super::http::HttpListener;
use super::site::Sockets;
use super::wiring::Parts;
use super::{NodeError, site};
use crate::actors::Death;
use crate::actors::store::HealthCheck;
use crate::replication::replicaset::{self, Lifecycle};
use crate::txn::{self, Environment, ScriptRequest};

/// A stopping node waits this long for clients to take their last replies.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(3);
/// Before that, it waits at most this long for its script's shutdown triggers.
const TRIGGER_TIMEOUT: Duration = Duration::from_secs(60);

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
    /// Returns `None` until it stops.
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
    parts: Parts,
    stop_requested: oneshot::Receiver<()>,
    state: &watch::Sender<State>,
) -> Result<(), NodeError> {
    let Parts { handle, handles, sockets, mut deaths, mut lifecycle, mut exits, start } = parts;
    let (node, stop_sessions, is_standby) = (&handles.node, &handles.stop, sockets.is_none());
    let mut http = HttpListener::new(handle);
    let threads = start().map_err(NodeError::new)?;
    let mut open = |Sockets { listeners, http: socket }| {
        threads.serve(listeners, &handles);
        socket.map_or(Ok(()), |socket| http.serve(socket))
    };
    sockets.map_or(Ok(()), &mut open).map_err(NodeError::new)?;
    let life = async {
        let (mut stop_requested, mut script_start) = (stop_requested, None);
        let ask_scripts = |request: fn(Box<dyn Send>) -> ScriptRequest| {
            let (done, dropped) = oneshot::channel::<()>();
            handles.store.do_send(txn::Input::Script(request(Box::new(done))));
            dropped
        };
        let outcome = loop {
            let event = tokio::select! {
                biased;
                Some(cause) = exits.recv() => break Err(cause),
                Some(_) = OptionFuture::from(script_start.as_mut()) => {
                    script_start = None;
                    state.send_replace(State::Serving);
                    continue;
                }
                Some(event) = lifecycle.recv() => event,
                _ = &mut stop_requested => break Ok(()),
            };
            let Some(loaded) = check(event)? else { continue };
            let serve = async {
                loaded?;
                // The Store has its data once it answers.
                _ = handles.store.send(HealthCheck).await;
                if is_standby {
                    open(site::listen(&node.config(), node.resources.directory.as_deref())?)?;
                }
                Ok(())
            };
            match serve.await {
                Ok(()) => script_start = Some(ask_scripts(ScriptRequest::AwaitStart)),
                failed => break failed,
            }
        };
        _ = tokio::time::timeout(TRIGGER_TIMEOUT, ask_scripts(ScriptRequest::RunShutdownTriggers))
            .await;
        node.resources.cancel.store(true, Ordering::Relaxed);
        stop_sessions.send_replace(true);
        // Clients that watch `box.shutdown` are served until they close.
        _ = tokio::time::timeout(CLIENT_TIMEOUT, stop_sessions.closed()).await;
        handles.manager.do_send(replicaset::Input::Stop);
        loop {
            match lifecycle.recv().await.ok_or(Cause::Died("ReplicasetManager"))? {
                Lifecycle::Stopped(closed) => return outcome.and(closed.map_err(Into::into)),
                event => _ = check(event)?,
            }
        }
    };
    // The others may be waiting for a dead actor, so nothing is stopped in order then.
    let outcome = tokio::select! {
        outcome = life => outcome,
        Some(Death(name)) = deaths.recv() => Err(Cause::Died(name)),
    };
    node.resources.cancel.store(true, Ordering::Relaxed);
    let outcome = outcome.map_err(NodeError::new);
    state.send_replace(State::Stopping(outcome.clone()));
    http.stop().await;
    outcome
}

/// Fails if the node must stop at once. Gives the outcome of loading, if the event is about that.
fn check(event: Lifecycle) -> Result<Option<Result<(), Cause>>, Cause> {
    match event {
        Lifecycle::Loaded(loaded) => Ok(Some(loaded.map_err(Into::into))),
        Lifecycle::Broken(failure) => Err(Cause::Rejoin(failure)),
        Lifecycle::Stopped(_) => Ok(None),
    }
}
