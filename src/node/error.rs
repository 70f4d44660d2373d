//! Why a node did not start, or stopped by itself.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use crate::config::{ConfigError, Endpoint};
use crate::proto::InstanceUuid;
use crate::replication::replicaset::BootError;
use crate::storage::files::FileError;

/// Why a node did not start, or stopped by itself. Its text names the cause and the remedy.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct NodeError(Arc<Cause>);

/// This is what a `main` that returns the error prints.
impl fmt::Debug for NodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error(transparent)]
    File(#[from] FileError),

    #[error(transparent)]
    Config(#[from] ConfigError),

    #[error("the procedure name {0:?} is taken twice, or starts with 'box.', which is reserved")]
    ProcedureName(String),

    #[error(transparent)]
    Boot(#[from] BootError),

    #[error("cannot listen on {endpoint}: {source}; {}", match source.kind() {
        io::ErrorKind::AddrInUse => format!("stop what uses that address, or set the option {option} to another"),
        _ => format!("check the option {option}"),
    })]
    Listen { option: &'static str, endpoint: Endpoint, source: io::Error },

    #[error(
        "cannot create the control socket {path}: {source}; the data directory must be writable and allow sockets"
    )]
    ControlSocket { path: PathBuf, source: io::Error },

    #[error(
        "Instance UUID mismatch: expected {expected}, got {found} in {path}; correct or remove the option instance_uuid"
    )]
    OtherInstance { expected: InstanceUuid, found: InstanceUuid, path: PathBuf },

    #[error("cannot start the node's threads: {0}")]
    Threads(#[from] io::Error),

    #[error(
        "the {0} died, which is a bug; the data on disk is intact, so restart the node and report the panic above"
    )]
    Died(&'static str),

    #[error(
        "cannot finish a rejoin: {0}; nothing is lost, so mend that and restart the node, which finishes it"
    )]
    Rejoin(FileError),

    #[error(
        "{0} is locked by a process that has written no data there; start the standby once its owner has loaded"
    )]
    NoOwner(PathBuf),

    #[error("the script has failed: {0}")]
    Script(String),

    #[error("the script has called os.exit({0})")]
    Exited(i32),
}

impl Cause {
    pub(super) fn listen(
        option: &'static str,
        endpoint: &Endpoint,
    ) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Listen { option, endpoint: endpoint.clone(), source }
    }
}

impl NodeError {
    /// The status that the node's script has given to `os.exit`, if that is why the node has stopped.
    pub fn exit_status(&self) -> Option<i32> {
        if let Cause::Exited(status) = *self.0 { Some(status) } else { None }
    }

    #[cfg(feature = "cli")]
    pub(super) fn is_file_missing(&self) -> bool {
        matches!(&*self.0, Cause::File(error) if error.is_not_found())
    }

    pub(super) fn new(cause: impl Into<Cause>) -> Self {
        Self(Arc::new(cause.into()))
    }
}
