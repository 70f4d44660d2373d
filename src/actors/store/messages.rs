//! What the Store is sent.

use std::sync::Arc;

use actix::{Addr, Message};
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

use super::consensus::Synchro;
use super::routed::Function;
use crate::actors::session::{Caller, Session};
use crate::actors::wal_writer::BatchId;
use crate::proto::replication::Join;
use crate::proto::vshard::{self, Routed};
use crate::proto::{Batch, Command, Result, Rows, Timestamp, Vclock};
use crate::replication::gate::ReadOnly;
use crate::replication::links::Failure;
use crate::storage::files::WalPosition;
use crate::storage::files::recovery::Loss;
use crate::storage::{Database, Dialect, ReadView, Sender};
use crate::typed::Hooks;

/// The node has loaded, and the WAL is open at the database's position.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Open {
    pub database: Database,
    pub is_orphan: bool,
    /// From a backup, so it does not vote while it is an orphan.
    pub is_restored: bool,
    pub is_anonymous: bool,
    /// It has just founded its replica set.
    pub is_founder: bool,
    /// Writes wait until [`FollowersHeard`](super::FollowersHeard).
    pub awaits_followers: bool,
    pub loss: Option<Loss>,
    pub default_memory: usize,
}

/// Requests of one connection, in order. Answered by one `Executed`, before which the session
/// sends no more.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Execute {
    pub session: Addr<Session>,
    pub caller: Caller,
    pub requests: Batch,
    /// How the wait ended that a linearizable BEGIN among them needs, once it has.
    pub linearized: Option<Result<()>>,
}

/// Whatever its mode says.
fn is_bucket_write(command: &Command, hooks: &Hooks) -> bool {
    let Command::Call { function, arguments } = command else { return false };
    function == vshard::CALL
        && Routed::decode(arguments)
            .and_then(|routed| Function::named(routed.function, routed.arguments, hooks))
            .is_ok_and(|function| !function.only_reads())
}

impl Execute {
    fn commands(&self) -> impl Iterator<Item = Command<'_>> {
        self.requests.iter().filter_map(|request| request.command.ok())
    }

    pub(super) fn has_writes(&self, hooks: &Hooks) -> bool {
        self.commands().any(|command| match command {
            Command::Write(_) | Command::Truncate(_) | Command::Commit { .. } => true,
            Command::Call { ref function, .. } if hooks.procedures.contains_key(function) => true,
            command => is_bucket_write(&command, hooks),
        })
    }

    pub(super) fn has_bucket_writes(&self, hooks: &Hooks) -> bool {
        self.commands().any(|command| is_bucket_write(&command, hooks))
    }

    pub(super) fn needs_linearizing(&self) -> bool {
        self.linearized.is_none()
            && self.requests.may_begin()
            && self
                .commands()
                .any(|command| matches!(command, Command::Begin { is_linearizable: true, .. }))
    }

    /// A peer's VOTE must never wait: the node may be loading because it waits for that peer.
    pub(super) fn needs_data(&self) -> bool {
        self.commands().any(|command| match command {
            Command::Ping | Command::Id | Command::Vote => false,
            Command::Call { .. } => !self.caller.is_operator,
            _ => true,
        })
    }
}

/// Transactions from one subscription, in order. `credit` is given back when they are written,
/// which bounds the bytes that a link has in flight.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Apply {
    pub transactions: Rows,
    pub dialect: Dialect,
    /// The peer's position when the subscription began.
    pub offered: Arc<Vclock>,
    pub sender: Sender,
    pub feed: Feed,
    pub credit: OwnedSemaphorePermit,
}

/// How the batches of one subscription have fared: the timestamp of the last row written, or the
/// first failure. After a failure the Store ignores the batches that were already on their way.
#[derive(Clone)]
pub struct Feed(watch::Sender<Result<Option<Timestamp>, Failure>>);

impl Feed {
    pub fn new() -> (Self, watch::Receiver<Result<Option<Timestamp>, Failure>>) {
        let (sender, receiver) = watch::channel(Ok(None));
        (Self(sender), receiver)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.0.borrow().is_err()
    }

    pub(super) fn written(&self, timestamp: Option<Timestamp>) {
        self.report(Ok(timestamp));
    }

    pub(super) fn fail(&self, failure: Failure) {
        self.report(Err(failure));
    }

    fn report(&self, outcome: Result<Option<Timestamp>, Failure>) {
        if !self.has_failed() {
            _ = self.0.send_replace(outcome);
        }
    }
}

/// From the WalWriter: this batch and all before it are in the log.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Written {
    pub up_to: BatchId,
}

/// From the WalWriter: no batch after the last [`Written`] is in the log, or will be.
#[derive(Message)]
#[rtype(result = "()")]
pub struct WriteFailed {
    pub cause: String,
}

/// Asks for committed data.
#[derive(Message)]
#[rtype(result = "()")]
pub struct TakeView {
    pub purpose: Purpose,
    pub reply: oneshot::Sender<Result<ReadView>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// All the data as it is now, once that has committed. An xlog ends at its position.
    Snapshot,
    /// It leaves out what waits for a quorum, which the joining node may be needed for.
    Join,
}

/// Gives a joining node an id. Answered with a position at which its row in `_cluster` has committed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Register {
    pub join: Join,
    pub reply: oneshot::Sender<Result<WalPosition>>,
}

/// From the ReplicasetManager: the options have changed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct OptionsChanged;

/// The node is an orphan no longer.
#[derive(Message)]
#[rtype(result = "()")]
pub struct CaughtUp;

/// Refuses all further work. Answered once what is pending has been written or undone.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Drain(pub oneshot::Sender<Result<()>>);

/// The Store's part of a ballot or of `box.info`, taken in the request's turn.
#[derive(Debug, Clone)]
pub struct StoreStatus {
    pub vclock: Vclock,
    pub schema_version: u64,
    pub read_only: Option<ReadOnly>,
    pub is_orphan: bool,
    /// The bytes of rows that are on their way to the log.
    pub unwritten: usize,
    pub memory: usize,
    pub memory_limit: usize,
    /// Since the start.
    pub conflicts: u64,
    pub synchro: Synchro,
}
