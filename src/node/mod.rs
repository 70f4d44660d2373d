//! Starting and stopping a node.

mod builder;
mod error;
mod gateway;
mod handle;
#[cfg_attr(not(feature = "http"), path = "http/absent.rs")]
mod http;
#[cfg(feature = "cli")]
pub mod interpreter;
mod memory;
mod passing;
#[cfg_attr(not(feature = "lua"), path = "scripts/absent.rs")]
mod scripts;
mod setup;
mod site;
mod status;
mod subscriptions;
mod supervisor;
mod wiring;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use actix_rt::ArbiterHandle;
use tokio::sync::{oneshot, watch};

use crate::config::{CONTROL_SOCKET, Config};
use crate::proto::PeerToken;
use crate::storage::files::WalMode;
use crate::typed::Hooks;
use error::Cause;
use site::Site;
use supervisor::State;

pub use builder::Builder;
pub use error::NodeError;
pub use gateway::{Gateway, Subscribe, Transact, WaitFor};
pub use handle::Handle;
pub(crate) use memory::default_quota;
pub use status::{Link, LinkState, Member, NodeEvent, Role, Status};
pub use subscriptions::Changed;

/// A running node. It has threads of its own, and needs no runtime from its host.
///
/// It is used through its [`handle`](Self::handle), and over any sockets that it listens on. Dropping it
/// shuts it down, as [`shutdown`](Self::shutdown) does.
#[derive(Debug)]
pub struct Node {
    addresses: Vec<String>,
    http_address: Option<SocketAddr>,
    control_socket: Option<PathBuf>,
    handle: Handle,
    state: watch::Receiver<State>,
    /// Dropping the sender asks the node to stop.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Node {
    /// A builder for a node that listens nowhere, with all other options at their defaults.
    pub fn builder() -> Builder {
        let mut config = Config::default();
        config.listen.clear();
        config.into()
    }

    /// Short for [`Builder::start`] with these options.
    pub fn start(config: Config) -> Result<Self, NodeError> {
        Builder::from(config).start()
    }

    /// With a `store_thread`, the Store joins the Lua runtime that is there.
    fn launch(
        mut config: Config,
        mut hooks: Hooks,
        has_views: bool,
        store_thread: Option<ArbiterHandle>,
    ) -> Result<Self, Cause> {
        config.complete()?;
        let script = scripts::script_of(&config, &mut hooks)?;
        hooks.peer_token = Some(PeerToken::random()?);
        if config.in_memory {
            config.wal_mode = WalMode::None;
        }
        let site = Site::claim(&config)?;
        if !site.has_files {
            config.read_admin_password()?;
        }
        let addresses = site.addresses.clone();
        let http_address =
            site.sockets.as_ref().and_then(|sockets| sockets.http.as_ref()?.local_addr().ok());
        let control_socket =
            site.directory.as_ref().map(|directory| directory.path().join(CONTROL_SOCKET));
        let ((publish, state), (stop, stop_requested)) =
            (watch::channel(State::Loading), oneshot::channel());
        let parts =
            wiring::wire(config, site, hooks, has_views, state.clone(), (script, store_thread));
        let handle = parts.handle.clone();
        let thread = thread::Builder::new()
            .name("manager".into())
            .spawn(move || supervisor::run(parts, stop_requested, &publish))?;
        Ok(Self {
            addresses,
            http_address,
            control_socket,
            handle,
            state,
            running: Some((stop, thread)),
        })
    }

    /// What the application reads, writes and subscribes through.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// The addresses of the `listen` option as they were bound, with real ports in place of 0.
    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Tells where the `http_listen` option is bound. A hot standby binds only when it takes over, and has none here.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http_address
    }

    /// The unix socket on which a client is `admin` without a password. A node without a disk has none.
    pub fn control_socket(&self) -> Option<&Path> {
        self.control_socket.as_deref()
    }

    /// Waits until the node has recovered, founded or joined, and serves requests.
    /// It may still be read-only then. A [script](Builder::app) has ended by then, or waits for something other than its writes.
    pub async fn loaded(&self) -> Result<(), NodeError> {
        self.wait_for(|state| matches!(state, State::Serving | State::Stopped(_))).await.outcome()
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
        self.join()
    }

    /// This is like [`shutdown`](Self::shutdown), without blocking the caller's runtime meanwhile.
    pub async fn stop(mut self) -> Result<(), NodeError> {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // Should this wait be cancelled, dropping the node still waits for the thread.
            self.running = Some((oneshot::channel().0, thread));
        }
        self.wait_for(|state| matches!(state, State::Stopped(_))).await;
        self.join()
    }

    fn join(&mut self) -> Result<(), NodeError> {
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
        _ = self.join();
    }
}
