//! What a node takes hold of before it has threads: its directory, its UUID and its addresses.

use std::io;
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use tracing::info;

use super::error::Cause;
use crate::actors::listener::Listener;
use crate::client::socket::keep_alive;
use crate::config::{CONTROL_SOCKET, Config, Endpoint};
use crate::proto::InstanceUuid;
use crate::storage::files::{Directory, FileError};

/// A standby that is started together with the owner waits this long for the owner's first snapshot.
const OWNER_WAIT: Duration = Duration::from_secs(3);
const OWNER_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Site {
    /// A standby has not locked this.
    pub directory: Option<Directory>,
    pub instance: InstanceUuid,
    pub has_files: bool,
    /// This is `None` for a standby, which binds when it takes over.
    pub sockets: Option<Sockets>,
    pub addresses: Vec<String>,
}

pub struct Sockets {
    /// These are for the addresses of `listen`, in their order, and then for the control socket.
    pub listeners: Vec<Listener>,
    pub http: Option<TcpListener>,
}

impl Site {
    pub fn claim(config: &Config) -> Result<Self, Cause> {
        let directory = (!config.in_memory).then(|| open_directory(config)).transpose()?;
        let is_standby = directory.as_ref().is_some_and(|directory| !directory.is_locked());
        let joiner = directory.as_ref().and_then(Directory::joiner);
        let owner = directory
            .as_ref()
            .map(Directory::owner)
            .transpose()?
            .flatten()
            .or(joiner.filter(|_| is_standby));
        if let (Some(expected), Some(found)) = (config.instance_uuid, owner)
            && expected != found
        {
            return Err(Cause::OtherInstance { expected, found, path: config.data_dir.clone() });
        }
        let instance =
            owner.or(config.instance_uuid).or(joiner).unwrap_or_else(InstanceUuid::random);
        let data_dir =
            directory.as_ref().map(|directory| tracing::field::display(directory.path().display()));
        info!(data_dir, "lycosa {} is starting", env!("CARGO_PKG_VERSION"));
        let sockets = (!is_standby).then(|| listen(config, directory.as_ref())).transpose()?;
        let addresses = match &sockets {
            Some(bound) => bound.listeners[..config.listen.len()]
                .iter()
                .map(|listener| listener.endpoint.to_string())
                .collect(),
            None => {
                info!("another node has the directory; standing by until it dies");
                config.listen.iter().map(|address| address.endpoint.to_string()).collect()
            }
        };
        Ok(Self { directory, instance, has_files: owner.is_some(), sockets, addresses })
    }
}

fn open_directory(config: &Config) -> Result<Directory, Cause> {
    let started = Instant::now();
    loop {
        let directory = match Directory::lock(&config.data_dir) {
            Err(FileError::Locked { .. }) if config.hot_standby => {
                Directory::peek(&config.data_dir)?
            }
            locked => return Ok(locked?),
        };
        if directory.joiner().is_some() || directory.owner()?.is_some() {
            return Ok(directory);
        }
        if started.elapsed() >= OWNER_WAIT {
            return Err(Cause::NoOwner(config.data_dir.clone()));
        }
        thread::sleep(OWNER_POLL_INTERVAL);
    }
}

pub fn listen(config: &Config, directory: Option<&Directory>) -> Result<Sockets, Cause> {
    let mut listeners = Vec::new();
    for address in &config.listen {
        let bound = Listener::bind(address).map_err(Cause::listen("listen", &address.endpoint))?;
        info!(
            "listening on {}{}",
            bound.endpoint,
            if address.tls.is_some() { ", with TLS" } else { "" }
        );
        listeners.push(bound);
    }
    if let Some(directory) = directory {
        let path = directory.path().join(CONTROL_SOCKET);
        listeners.push(
            Listener::bind_control(directory)
                .map_err(|source| Cause::ControlSocket { path, source })?,
        );
    }
    let http = config
        .http_listen
        .as_ref()
        .map(|endpoint| bind_http(endpoint).map_err(Cause::listen("http_listen", endpoint)));
    Ok(Sockets { listeners, http: http.transpose()? })
}

fn bind_http(endpoint: &Endpoint) -> io::Result<TcpListener> {
    let (Endpoint::Tcp { host, port }, true) = (endpoint, cfg!(feature = "http")) else {
        return Err(io::Error::other("lycosa has been built without its feature http"));
    };
    let listener = TcpListener::bind((host.as_deref().unwrap_or("0.0.0.0"), *port))?;
    keep_alive(&listener)?;
    info!("serving the status page on http://{}/", listener.local_addr()?);
    Ok(listener)
}
