//! Starting and stopping a node.

mod error;
mod memory;
mod supervisor;

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use tokio::sync::{oneshot, watch};
use tracing::info;

use crate::actors::listener::{CONTROL_SOCKET, Listener};
use crate::config::Config;
use crate::proto::InstanceUuid;
use crate::storage::files::Directory;
use error::Cause;
use supervisor::{Parts, State};

pub use error::NodeError;

/// A running node. It has threads of its own, and needs no runtime from its host.
///
/// Dropping it shuts it down, as [`shutdown`](Self::shutdown) does.
#[derive(Debug)]
pub struct Node {
    addresses: Vec<String>,
    control_socket: PathBuf,
    state: watch::Receiver<State>,
    /// Dropping the sender asks the node to stop.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Node {
    /// Locks the data directory, binds the addresses, and returns while the node loads.
    pub fn start(config: Config) -> Result<Self, NodeError> {
        Self::try_start(config).map_err(NodeError::new)
    }

    fn try_start(config: Config) -> Result<Self, Cause> {
        let directory = Directory::lock(&config.data_dir)?;
        let owner = directory.owner()?;
        if let (Some(expected), Some(found)) = (config.instance_uuid, owner)
            && expected != found
        {
            return Err(Cause::OtherInstance { expected, found, path: config.data_dir });
        }
        let instance = owner
            .or(config.instance_uuid)
            .or_else(|| directory.joiner())
            .unwrap_or_else(InstanceUuid::random);

        let bind = |endpoint| {
            Listener::bind(endpoint)
                .map_err(|source| Cause::Listen { endpoint: endpoint.clone(), source })
        };
        let mut listeners = config
            .listen
            .iter()
            .map(|address| &address.endpoint)
            .map(bind)
            .collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> =
            listeners.iter().map(|listener| listener.endpoint.to_string()).collect();
        let control_socket = config.data_dir.join(CONTROL_SOCKET);
        let control = Listener::bind_control(&directory);
        listeners.push(
            control
                .map_err(|source| Cause::ControlSocket { path: control_socket.clone(), source })?,
        );
        info!(data_dir = %config.data_dir.display(), "lycosa {} is starting", env!("CARGO_PKG_VERSION"));
        addresses.iter().for_each(|address| info!("listening on {address}"));

        let ((publish, state), (stop, stop_requested)) =
            (watch::channel(State::Loading), oneshot::channel());
        let parts = Parts {
            config,
            directory,
            instance,
            has_files: owner.is_some(),
            listeners,
            addresses: addresses.clone(),
        };
        let thread = thread::Builder::new()
            .name("manager".into())
            .spawn(move || supervisor::run(parts, stop_requested, &publish))?;
        Ok(Self { addresses, control_socket, state, running: Some((stop, thread)) })
    }

    /// The addresses of the `listen` option as they were bound, with real ports in place of 0.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// The unix socket on which a client is `admin` without a password.
    pub fn control_socket(&self) -> &std::path::Path {
        &self.control_socket
    }

    /// Waits until the node has recovered, founded or joined, and serves requests.
    /// It may still be read-only then.
    pub async fn loaded(&self) -> Result<(), NodeError> {
        self.wait_for(|state| !matches!(state, State::Loading)).await.outcome()
    }

    /// Waits until the node stops by itself, which it does only on a failure.
    pub async fn failure(&self) -> NodeError {
        let stopped = self.wait_for(|state| matches!(state, State::Stopped(_))).await;
        stopped.outcome().err().unwrap_or_else(supervisor_died)
    }

    async fn wait_for(&self, is_due: impl Fn(&State) -> bool) -> State {
        let mut state = self.state.clone();
        let reached = state.wait_for(is_due).await.map(|state| state.clone());
        reached.unwrap_or_else(|_| State::Stopped(Err(supervisor_died())))
    }

    /// Answers the requests in progress, closes the log, ends every thread and unlocks the
    /// directory. Blocks until that is done.
    pub fn shutdown(mut self) -> Result<(), NodeError> {
        self.stop()
    }

    fn stop(&mut self) -> Result<(), NodeError> {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().map_err(|_| supervisor_died())?;
        }
        self.state.borrow().clone().outcome()
    }
}

fn supervisor_died() -> NodeError {
    NodeError::new(Cause::Died("supervisor"))
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.stop();
    }
}
