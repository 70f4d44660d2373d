//! What can be wrong with a data directory, each with its remedy.

use std::io;
use std::path::{Path, PathBuf};

use crate::proto::{self, InstanceUuid, Lsn, ReplicaId};

const SALVAGE: &str = "restore the file from a backup, empty the directory to join a peer again, \
                       or start with force_recovery to keep what is readable";

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot {action} {path}: {source}")]
    Io { action: &'static str, path: PathBuf, source: io::Error },

    #[error(
        "{path} is locked by another running node; stop that node, choose another data directory, or wait for it with hot_standby"
    )]
    Locked { path: PathBuf },

    #[error("{}; restore the file or move it out of the directory", self.cause())]
    Header { path: PathBuf, problem: &'static str },

    #[error("{}; move it out of the directory", self.cause())]
    ForeignFile { path: PathBuf, found: InstanceUuid, expected: InstanceUuid },

    #[error("{}; {SALVAGE}", self.cause())]
    Damaged { path: PathBuf, offset: u64, problem: &'static str },

    #[error(
        "{}; no older snapshot with its xlogs can stand in, so {SALVAGE}", self.cause()
    )]
    DamagedSnapshot { path: PathBuf, offset: u64, problem: &'static str },

    #[error(
        "cannot load {path}: {source}; the file is unchanged, so go on using it with the program that wrote it"
    )]
    Unloadable { path: PathBuf, source: proto::Error },

    #[error("{}; {SALVAGE}", self.cause())]
    Row { path: PathBuf, offset: u64, source: proto::Error },

    #[error("{}; {SALVAGE}", self.cause())]
    Gap { path: PathBuf, source: proto::Error },

    #[error(
        "{}; {SALVAGE}", self.cause()
    )]
    Hole { path: PathBuf, offset: u64, origin: ReplicaId, first: Lsn, last: Lsn },

    #[error("{}; copy the backup again, or {remedy}", self.cause())]
    IncompleteBackup { path: PathBuf, flaw: String, remedy: String },

    #[error("{path} no longer continues the rows that have been read")]
    Replaced { path: PathBuf },

    #[error(
        "{}; restore the snapshot, or empty the directory to start afresh", self.cause()
    )]
    NoSnapshot { path: PathBuf },

    #[error(
        "the WAL takes no more writes after this: {cause}; check the disk, then restart the node"
    )]
    Poisoned { cause: String },

    #[error(
        "the WAL takes no more writes after this: {cause}; the outcome of this one is unknown, so check the disk, restart the node, and read to find out"
    )]
    InDoubt { cause: String },

    #[error(
        "the vinyl space '{space}' keeps its tuples in .run files, which lycosa does not read; instead of opening {path}, \
             start its Tarantool and join it as a replica"
    )]
    Vinyl { path: PathBuf, space: String },

    #[error("the kernel refuses io_uring: {0}; set wal_io to auto or plain")]
    NoRing(io::Error),

    #[error("this node has no files, since it runs with in_memory")]
    NoDisk,

    #[error("the node is stopping")]
    Cancelled,
}

impl From<FileError> for proto::Error {
    fn from(error: FileError) -> Self {
        proto::Code::SYSTEM.error(error.to_string())
    }
}

impl FileError {
    /// Gives the message without its advice, for when recovery goes on.
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Header { path, problem } => {
                format!("{} has no valid header ({problem})", path.display())
            }
            Self::ForeignFile { path, found, expected } => {
                format!("{} belongs to instance {found}, not to {expected}", path.display())
            }
            Self::Damaged { path, offset, problem }
            | Self::DamagedSnapshot { path, offset, problem } => {
                format!("{} is damaged at byte {offset}: {problem}", path.display())
            }
            Self::Row { path, offset, source } => format!(
                "{}: cannot apply a row of the block at byte {offset}: {source}",
                path.display()
            ),
            Self::Gap { path, source } => format!("{source}, before {}", path.display()),
            Self::Hole { path, offset, origin, first, last } => format!(
                "{} lacks the rows {first} to {last} of member {origin}, before byte {offset}",
                path.display()
            ),
            Self::IncompleteBackup { path, flaw, .. } => {
                format!("the backup {} is not whole: {flaw}", path.display())
            }
            Self::NoSnapshot { path } => format!("{} holds xlogs but no snapshot", path.display()),
            other => other.to_string(),
        }
    }

    fn io_kind(&self) -> Option<io::ErrorKind> {
        if let Self::Io { source, .. } = self { Some(source.kind()) } else { None }
    }

    pub fn is_disk_full(&self) -> bool {
        matches!(self.io_kind(), Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.io_kind() == Some(io::ErrorKind::NotFound)
    }

    pub(super) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }
}
