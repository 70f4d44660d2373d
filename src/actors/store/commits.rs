//! The batches that wait for the WAL, and who waits for each.

use std::collections::VecDeque;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Feed;
use super::host::Finished;
use super::requests::Held;
use crate::actors::wal_writer::BatchId;
use crate::proto::{Error, Result, Timestamp};
use crate::replication::links::Failure;
use crate::storage::{Database, Mark, ReadView, Visibility};

pub enum Waiter {
    Session(Held),
    Host(Finished),
    Applier { feed: Feed, timestamp: Option<Timestamp>, _credit: OwnedSemaphorePermit },
    View { view: ReadView, reply: oneshot::Sender<Result<ReadView>> },
    Fork(oneshot::Sender<Result<Box<Database>>>),
    Done(oneshot::Sender<Result<()>>),
}

impl Waiter {
    pub fn succeed(self, database: &Database) {
        match self {
            Self::Host(finished) => finished.release(database),
            Self::Session(held) => held.release(),
            Self::Applier { feed, timestamp, .. } => feed.written(timestamp),
            Self::View { view, reply } => _ = reply.send(Ok(view)),
            Self::Fork(reply) => _ = reply.send(Ok(database.fork(Visibility::Committed).into())),
            Self::Done(reply) => _ = reply.send(Ok(())),
        }
    }

    /// `database` has been rolled back.
    pub fn fail(self, error: &Error, database: &mut Database) {
        match self {
            Self::Session(held) => held.fail(error, database),
            Self::Host(finished) => finished.fail(error),
            Self::Applier { feed, .. } => feed.fail(Failure::Row(error.clone())),
            Self::View { reply, .. } => _ = reply.send(Err(error.clone())),
            Self::Fork(reply) => _ = reply.send(Err(error.clone())),
            Self::Done(reply) => _ = reply.send(Err(error.clone())),
        }
    }
}

struct Commit {
    batch: BatchId,
    /// Where the batch's changes end.
    mark: Mark,
    size: usize,
    waiter: Waiter,
}

#[derive(Default)]
pub struct Commits {
    /// Oldest first.
    queue: VecDeque<Commit>,
    last: BatchId,
    size: usize,
}

impl Commits {
    /// The id that the next batch will get.
    pub fn next_batch(&self) -> BatchId {
        self.last.next()
    }

    pub fn push(&mut self, mark: Mark, size: usize, waiter: Waiter) -> BatchId {
        self.last = self.last.next();
        self.size += size;
        self.queue.push_back(Commit { batch: self.last, mark, size, waiter });
        self.last
    }

    pub fn pop_written(&mut self, up_to: BatchId) -> Option<(Mark, Waiter)> {
        self.queue.front().filter(|commit| commit.batch <= up_to)?;
        let Commit { mark, size, waiter, .. } = self.queue.pop_front()?;
        self.size -= size;
        Some((mark, waiter))
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Waiter> {
        self.size = 0;
        self.queue.drain(..).map(|commit| commit.waiter)
    }

    pub fn is_pending(&self, batch: BatchId) -> bool {
        self.queue.front().is_some_and(|oldest| oldest.batch <= batch)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The bytes of rows that are on their way to the WAL.
    pub fn size(&self) -> usize {
        self.size
    }
}
