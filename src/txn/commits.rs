//! The batches that wait for the WAL and then for a quorum, and who waits for each.

use std::collections::VecDeque;
use std::time::Instant;

use super::arrivals::Source;
use super::held::Held;
use super::scripts::Waiting;
use super::{Answer, Token, Value};
use crate::proto::{Error, Timestamp, Vote};
use crate::storage::limbo::SeqNo;
use crate::storage::{Mark, ReadView};
use crate::typed;

/// Numbers the Store's batches in the order in which it sends them to the log.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(u64);

impl BatchId {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Who waits for a batch.
pub enum Waiter {
    /// These are the batches of one or more connections.
    Sessions(Vec<Held>),
    /// A transaction of the host, which has run and has this outcome.
    Host(Token, typed::Result<Value>),
    Scripts(Waiting),
    /// `is_last` is false while the rest of the peer's batch waits.
    Applier {
        source: Source,
        timestamp: Option<Timestamp>,
        is_last: bool,
    },
    View(Token, Box<ReadView>),
    /// It gets this once all that is pending has committed.
    Answer(Token, Box<Answer>),
    /// It gets a copy of the committed data.
    Fork(Token),
    /// It waits for the log alone.
    Done(Token),
    /// It waits for the quorum too.
    Confirmed(Token),
    /// It waits until the batch is written or undone, and does not care which.
    Settled(Token),
    /// Raft waits to hear that this vote is on the disk.
    Vote(Vote),
    Nobody,
}

/// Why the waiters behind some point of the queue get no good answer.
pub struct Loss {
    /// Whoever has seen no more than this is not concerned.
    pub safe: SeqNo,
    /// The first who is concerned gets this error.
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
    /// Whether it shows somebody data that was pending.
    fn needs_decision(&self) -> bool {
        matches!(
            self,
            Self::Sessions(_)
                | Self::Host(..)
                | Self::Scripts(_)
                | Self::View(..)
                | Self::Answer(..)
                | Self::Confirmed(_)
        )
    }
}

struct Commit {
    batch: BatchId,
    /// The batch's changes end here.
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
    /// Both queues have the oldest batch first.
    queue: VecDeque<Commit>,
    unconfirmed: VecDeque<Unconfirmed>,
    /// Lines for `undone.jsonl`, which go with the next batch.
    pub undone: Vec<u8>,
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

    /// The waiter of the batch stays here if it must wait for a quorum too.
    pub fn pop_written(&mut self, up_to: BatchId, now: Instant) -> Option<(Mark, Option<Waiter>)> {
        let Commit { batch, mark, size, waiter } =
            self.queue.pop_front_if(|commit| commit.batch <= up_to)?;
        self.size -= size;
        let seq_no = mark.limbo.end;
        if !waiter.needs_decision() || seq_no == mark.limbo.decided && self.unconfirmed.is_empty() {
            return Some((mark, Some(waiter)));
        }
        self.unconfirmed_size += size;
        self.unconfirmed.push_back(Unconfirmed { batch, seq_no, size, since: now, waiter });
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

    /// Takes out those who have seen more than `kept`, oldest first.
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
        let writers = waiters.filter(|waiter| {
            matches!(waiter, Waiter::Sessions(_) | Waiter::Host(..) | Waiter::Scripts(_))
        });
        writers.map(|waiter| std::mem::replace(waiter, Waiter::Nobody)).collect()
    }

    pub fn is_unwritten(&self, batch: BatchId) -> bool {
        self.queue.front().is_some_and(|oldest| oldest.batch <= batch)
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

    fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        let written = self.unconfirmed.iter().map(|batch| &batch.waiter);
        written.chain(self.queue.iter().map(|commit| &commit.waiter))
    }

    /// Whether a view waits to be handed out.
    pub fn has_view(&self) -> bool {
        self.waiters().any(|waiter| matches!(waiter, Waiter::View(..)))
    }

    pub fn jobs(&self) -> impl Iterator<Item = Token> {
        self.waiters().filter_map(|waiter| {
            if let Waiter::Host(token, _) = waiter { Some(*token) } else { None }
        })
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
