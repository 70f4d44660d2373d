//! The batches that wait for the WAL and then for a quorum, and who waits for each.

use std::collections::VecDeque;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

use super::Feed;
use super::held::Held;
use super::host::Finished;
use crate::actors::wal_writer::BatchId;
use crate::proto::{Error, Result, Timestamp, Vote};
use crate::replication::links::Failure;
use crate::storage::files::WalPosition;
use crate::storage::limbo::SeqNo;
use crate::storage::{Database, Mark, ReadView, Visibility};

pub enum Waiter {
    Session(Held),
    Host(Finished),
    /// Without a credit while the rest of its batch is parked.
    Applier {
        feed: Feed,
        timestamp: Option<Timestamp>,
        _credit: Option<OwnedSemaphorePermit>,
    },
    View {
        view: Box<ReadView>,
        reply: oneshot::Sender<Result<ReadView>>,
    },
    Fork(oneshot::Sender<Result<Box<Database>>>),
    /// For the log alone.
    Done(oneshot::Sender<Result<()>>),
    Registered {
        /// An old member may be needed for the very quorum.
        needs_decision: bool,
        position: watch::Receiver<WalPosition>,
        reply: oneshot::Sender<Result<WalPosition>>,
    },
    Vote(Vote),
    Nobody,
}

/// Why the waiters behind some point of the queue get no good answer.
pub struct Loss {
    /// Whoever has seen no more than this is not concerned.
    pub safe: SeqNo,
    /// For the first who is.
    pub first: Option<Error>,
    pub others: Error,
}

impl Loss {
    pub fn total(error: Error) -> Self {
        Self { safe: SeqNo::default(), first: None, others: error }
    }

    pub fn next_error(&mut self) -> Error {
        self.first.take().unwrap_or_else(|| self.others.clone())
    }
}

impl Waiter {
    /// It shows somebody data that it has seen pending.
    fn needs_decision(&self) -> bool {
        matches!(
            self,
            Self::Session(_)
                | Self::Host(_)
                | Self::View { .. }
                | Self::Registered { needs_decision: true, .. }
        )
    }

    pub fn succeed(self, database: &Database) {
        match self {
            Self::Host(finished) => finished.release(database),
            Self::Session(held) => held.release(),
            Self::Applier { feed, timestamp, .. } => feed.written(timestamp),
            Self::View { view, reply } => _ = reply.send(Ok(*view)),
            Self::Fork(reply) => _ = reply.send(Ok(database.fork(Visibility::Committed).into())),
            Self::Done(reply) => _ = reply.send(Ok(())),
            Self::Registered { position, reply, .. } => {
                _ = reply.send(Ok(position.borrow().clone()))
            }
            Self::Vote(_) | Self::Nobody => {}
        }
    }

    /// `is_written`: its rows are in the log, so what it did before `loss` stands.
    pub fn fail(self, loss: &mut Loss, is_written: bool, database: &mut Database) {
        match self {
            Self::Session(held) => held.fail(loss, is_written, database),
            Self::Host(finished) => finished.fail(&loss.next_error()),
            Self::Applier { feed, .. } => feed.fail(Failure::Row(loss.others.clone())),
            Self::View { reply, .. } => _ = reply.send(Err(loss.others.clone())),
            Self::Fork(reply) => _ = reply.send(Err(loss.others.clone())),
            Self::Registered { reply, .. } => _ = reply.send(Err(loss.others.clone())),
            Self::Done(reply) => _ = reply.send(Err(loss.others.clone())),
            Self::Vote(_) | Self::Nobody => {}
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

/// A batch that is written, and waits for a decision.
struct Unconfirmed {
    batch: BatchId,
    seq_no: SeqNo,
    size: usize,
    since: Instant,
    waiter: Waiter,
}

#[derive(Default)]
pub struct Commits {
    /// Oldest first, like the next.
    queue: VecDeque<Commit>,
    unconfirmed: VecDeque<Unconfirmed>,
    last: BatchId,
    size: usize,
    unconfirmed_size: usize,
    /// No writes are taken until this batch is answered.
    write_barrier: BatchId,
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

    /// Its waiter stays here if it waits for more.
    pub fn pop_written(&mut self, up_to: BatchId) -> Option<(Mark, Option<Waiter>)> {
        let Commit { batch, mark, size, waiter } =
            self.queue.pop_front_if(|commit| commit.batch <= up_to)?;
        self.size -= size;
        let seq_no = mark.limbo.end;
        if !waiter.needs_decision() || seq_no == mark.limbo.decided && self.unconfirmed.is_empty() {
            return Some((mark, Some(waiter)));
        }
        self.unconfirmed_size += size;
        self.unconfirmed.push_back(Unconfirmed {
            batch,
            seq_no,
            size,
            since: Instant::now(),
            waiter,
        });
        Some((mark, None))
    }

    fn pop_unconfirmed(&mut self, is_due: impl FnOnce(&mut Unconfirmed) -> bool) -> Option<Waiter> {
        let Unconfirmed { size, waiter, .. } = self.unconfirmed.pop_front_if(is_due)?;
        self.unconfirmed_size -= size;
        Some(waiter)
    }

    pub fn pop_confirmed(&mut self, decided: SeqNo) -> Option<Waiter> {
        self.pop_unconfirmed(|oldest| oldest.seq_no <= decided)
    }

    /// `is_late` is given the time at which the oldest was written.
    pub fn pop_late(&mut self, is_late: impl FnOnce(Instant) -> bool) -> Option<Waiter> {
        self.pop_unconfirmed(|oldest| is_late(oldest.since))
    }

    /// Those that have seen more than `kept`, oldest first.
    pub fn take_undone(&mut self, kept: SeqNo) -> Vec<Waiter> {
        let first = self.unconfirmed.partition_point(|waiting| waiting.seq_no <= kept);
        let undone = self.unconfirmed.drain(first..);
        undone
            .inspect(|undone| self.unconfirmed_size -= undone.size)
            .map(|undone| undone.waiter)
            .collect()
    }

    pub fn take_unwritten(&mut self) -> impl Iterator<Item = Waiter> {
        self.size = 0;
        self.queue.drain(..).map(|commit| commit.waiter)
    }

    /// The writers whose rows are on their way to the log. The rows stay on it.
    pub fn abandon_unwritten(&mut self) -> Vec<Waiter> {
        let waiters = self.queue.iter_mut().map(|commit| &mut commit.waiter);
        let writers =
            waiters.filter(|waiter| matches!(waiter, Waiter::Session(_) | Waiter::Host(_)));
        writers.map(|waiter| std::mem::replace(waiter, Waiter::Nobody)).collect()
    }

    pub fn is_pending(&self, batch: BatchId) -> bool {
        let unconfirmed = self.unconfirmed.front().map(|oldest| oldest.batch);
        unconfirmed
            .or(self.queue.front().map(|oldest| oldest.batch))
            .is_some_and(|oldest| oldest <= batch)
    }

    /// The next batch is to find the synchronous queue empty when it is answered.
    pub fn begin_write_barrier(&mut self) {
        self.write_barrier = self.next_batch();
    }

    /// Whether a view waits to be handed out.
    pub fn has_view(&self) -> bool {
        let written = self.unconfirmed.iter().map(|batch| &batch.waiter);
        let mut waiters = self.queue.iter().map(|commit| &commit.waiter).chain(written);
        waiters.any(|waiter| matches!(waiter, Waiter::View { .. }))
    }

    pub fn is_in_write_barrier(&self) -> bool {
        self.is_pending(self.write_barrier)
    }

    /// Nothing is on its way to the WAL.
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The bytes of rows that are on their way to the WAL.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes of this node's rows whose writers wait for a decision.
    pub fn unconfirmed_size(&self) -> usize {
        self.unconfirmed_size
    }
}
