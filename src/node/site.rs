//! What a node takes hold of before it has threads: its directory, its UUID and its addresses.

use std::thread;
use std::time::{Duration, Instant};

use tracing::info;

use super::error::Cause;
use crate::actors::listener::{CONTROL_SOCKET, Listener};
use crate::config::Config;
use crate::proto::InstanceUuid;
use crate::storage::files::{Directory, FileError};

/// A standby that is started together with the owner waits this long for the owner's first snapshot.
const OWNER_WAIT: Duration = Duration::from_secs(3);
const OWNER_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct Site {
    /// Not locked, for a standby.
    pub directory: Option<Directory>,
    pub instance: InstanceUuid,
    pub has_files: bool,
    /// `None` for a standby, which binds when it takes over.
    pub listeners: Option<Vec<Listener>>,
    pub addresses: Vec<String>,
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
        let listeners = (!is_standby).then(|| listen(config, directory.as_ref())).transpose()?;
        let addresses = match &listeners {
            Some(bound) => bound[..config.listen.len()]
                .iter()
                .map(|listener| listener.endpoint.to_string())
                .collect(),
            None => {
                info!("another node has the directory; standing by until it dies");
                config.listen.iter().map(|address| address.endpoint.to_string()).collect()
            }
        };
        Ok(Self { directory, instance, has_files: owner.is_some(), listeners, addresses })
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

/// Binds the addresses of `listen`, in their order, and then the control socket.
pub fn listen(config: &Config, directory: Option<&Directory>) -> Result<Vec<Listener>, Cause> {
    let mut listeners = Vec::new();
    for endpoint in config.listen.iter().map(|address| &address.endpoint) {
        let bound = Listener::bind(endpoint)
            .map_err(|source| Cause::Listen { endpoint: endpoint.clone(), source })?;
        info!("listening on {}", bound.endpoint);
        listeners.push(bound);
    }
    if let Some(directory) = directory {
        let path = directory.path().join(CONTROL_SOCKET);
        listeners.push(
            Listener::bind_control(directory)
                .map_err(|source| Cause::ControlSocket { path, source })?,
        );
    }
    Ok(listeners)
}
