//! What scripts have to send, and the fibers that wait for a commit.

use std::collections::BTreeSet;
use std::mem;

use bytes::Bytes;
use tracing::warn;

use super::{FiberId, Notice, SessionEvent, Task};
use crate::proto::msgpack::EMPTY_ARRAY;
use crate::proto::reply::Reply;
use crate::proto::vshard::Values;
use crate::proto::{Code, Error, Result, SyncId, msgpack};
use crate::storage::Visibility;
use crate::storage::limbo::SeqNo;
use crate::txn::commits::{Loss, Waiter};
use crate::txn::data::Data;
use crate::txn::requests::put_routed_results;
use crate::txn::{Answered, Effect, SessionId, Token, Value, host};

/// New calls wait while this many bytes do.
const MAX_HELD: usize = 64 << 20;
/// A push fails while this many bytes wait.
const MAX_PUSHED: usize = 256 << 20;

/// Who gets the outcome of a fiber.
#[derive(Clone, Copy)]
pub enum Recipient {
    Client {
        session: SessionId,
        sync: SyncId,
        takes_errors: bool,
        is_routed: bool,
    },
    /// The Sharder has made the call, for a map-reduce.
    Host(Token),
    Verdict(SessionId, SessionEvent),
}

/// Counts the times that the outbox has been emptied.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Round(u64);

#[derive(Default)]
pub struct Outbox {
    /// These wait for all that is pending. The others need not.
    held: Vec<Item>,
    free: Vec<Item>,
    /// Triggers have pushed these, for the caller of the write that is under way. This has their bytes too.
    trigger_pushes: (Vec<Vec<u8>>, usize),
    last: Round,
    /// The rounds up to this one have committed or failed.
    released: Round,
    /// Some script has seen changes that were pending in this round.
    seen: Round,
    /// The bytes of this round's items, and of those in earlier ones that still wait.
    size: usize,
    held_size: usize,
}

enum Item {
    /// The fiber waits for its transaction, which comes after this much of the synchronous queue.
    Writer(FiberId, SeqNo),
    Reader(FiberId),
    /// `has_committed` says that the call has committed a write.
    Outcome {
        recipient: Recipient,
        values: Result<Vec<u8>>,
        has_committed: bool,
    },
    Push(SessionId, SyncId, Vec<u8>),
    /// `is_doubtful` says that the value may show a pending change.
    Broadcast {
        key: String,
        value: Option<Bytes>,
        is_doubtful: bool,
    },
}

/// The items of one round, on their way through the log.
pub struct Waiting {
    round: Round,
    items: Vec<Item>,
    size: usize,
    seq_no: SeqNo,
}

impl Outbox {
    pub(super) fn round(&self) -> Round {
        Round(self.last.0 + 1)
    }

    #[inline]
    pub(super) fn note_seen(&mut self) {
        self.seen = self.round();
    }

    fn is_pending(&self, round: Round) -> bool {
        round > self.released
    }

    /// Whether a script's variables may hold something that has not committed.
    pub fn has_seen_pending(&self) -> bool {
        self.is_pending(self.seen)
    }

    pub(in crate::txn) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.free.is_empty() && self.seen <= self.last
    }

    pub(in crate::txn) fn size(&self) -> usize {
        self.size
    }

    pub(in crate::txn) fn is_full(&self) -> bool {
        self.held_size >= MAX_HELD
    }

    pub(super) fn await_commit(&mut self, fiber: FiberId, seq_no: SeqNo) {
        self.held.push(Item::Writer(fiber, seq_no));
    }

    pub(super) fn note_reader(&mut self, fiber: FiberId) {
        self.held.push(Item::Reader(fiber));
    }

    /// Returns the round that the item waits for, if any. It does not overtake the items of `after`.
    fn add(&mut self, item: Item, size: usize, after: Round) -> Option<Round> {
        let is_held = self.is_pending(self.seen.max(after));
        self.size += size;
        if is_held { &mut self.held } else { &mut self.free }.push(item);
        is_held.then(|| self.round())
    }

    pub(super) fn answer(
        &mut self,
        recipient: Recipient,
        values: Result<Vec<u8>>,
        has_committed: bool,
        after: Round,
    ) {
        let size = values.as_ref().map_or_else(|error| error.message.len(), Vec::len);
        self.add(Item::Outcome { recipient, values, has_committed }, size, after);
    }

    /// No fiber could be started for `task`.
    pub fn refuse(&mut self, task: Task, refusal: Error) {
        if let Some(recipient) = task.recipient() {
            self.answer(recipient, Err(refusal), false, Round::default());
        }
    }

    pub(super) fn push(
        &mut self,
        recipient: Option<Recipient>,
        value: Vec<u8>,
        after: Round,
    ) -> Result<Option<Round>> {
        let Some(Recipient::Client { session, sync, .. }) = recipient else {
            return Err(Error::unsupported("a push outside a client's call"));
        };
        self.check_room("pushes")?;
        let size = size_of::<Item>() + value.len();
        Ok(self.add(Item::Push(session, sync, value), size, after))
    }

    fn check_room(&self, what: &str) -> Result<()> {
        match self.size + self.held_size + self.trigger_pushes.1 > MAX_PUSHED {
            true => Err(Code::MEMORY_ISSUE.error(format!(
                "Over {MAX_PUSHED} bytes of {what} wait to be sent; yield between them"
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn push_from_trigger(&mut self, value: Vec<u8>) -> Result<()> {
        self.check_room("pushes")?;
        self.trigger_pushes.1 += size_of::<Item>() + value.len();
        self.trigger_pushes.0.push(value);
        Ok(())
    }

    /// Whoever makes a write for another caller takes these first, so that none reaches the wrong one.
    #[inline]
    pub fn take_trigger_pushes(&mut self) -> Vec<Vec<u8>> {
        mem::take(&mut self.trigger_pushes).0
    }

    /// Clients that watch `key` are to get `value`.
    pub fn broadcast(&mut self, key: String, value: Option<Bytes>) -> Result<()> {
        self.check_room("events")?;
        let size = size_of::<Item>() + key.len() + value.as_ref().map_or(0, Bytes::len);
        // An earlier value of the key may be in any round that still waits.
        let after = if self.held.is_empty() { self.last } else { self.round() };
        self.add(Item::Broadcast { key, value, is_doubtful: self.has_seen_pending() }, size, after);
        Ok(())
    }
}

impl Data {
    /// Sends the scripts' rows to the log, with whatever must wait for them.
    #[inline]
    pub(in crate::txn) fn flush_scripts(&mut self) {
        let Some(scripts) = self.scripts.get() else { return };
        let mut outbox = scripts.outbox().borrow_mut();
        if outbox.is_empty() {
            return;
        }
        let (free, size) = (mem::take(&mut outbox.free), mem::take(&mut outbox.size));
        let waiting = (!outbox.held.is_empty() || outbox.seen > outbox.last).then(|| {
            (outbox.last, outbox.held_size) = (outbox.round(), outbox.held_size + size);
            let (items, seq_no) = (mem::take(&mut outbox.held), self.database.limbo().end());
            Waiting { round: outbox.last, items, size, seq_no }
        });
        drop(outbox);
        self.deliver(free, |_| None);
        if let Some(waiting) = waiting {
            self.submit(Waiter::Scripts(waiting));
        }
    }

    /// `loss` comes with whether the round's rows are in the log.
    pub(in crate::txn) fn release_scripts(
        &mut self,
        waiting: Waiting,
        mut loss: Option<(&mut Loss, bool)>,
    ) {
        if let Some(scripts) = self.scripts.get() {
            let mut outbox = scripts.outbox().borrow_mut();
            outbox.released = outbox.released.max(waiting.round);
            outbox.held_size -= waiting.size;
        }
        self.deliver(waiting.items, |seq_no| {
            let (loss, is_written) = loss.as_mut()?;
            (!*is_written || seq_no.unwrap_or(waiting.seq_no) > loss.safe)
                .then(|| loss.next_error())
        });
    }

    /// `failure` gives the error for an item that has seen this much of the synchronous queue, or all of it.
    fn deliver(
        &mut self,
        items: Vec<Item>,
        mut failure: impl FnMut(Option<SeqNo>) -> Option<Error>,
    ) {
        let schema_version = self.database.schema_version(Visibility::Committed);
        let mut broadcast = BTreeSet::new();
        for item in items {
            match item {
                Item::Writer(fiber, seq_no) => self
                    .scripts
                    .notify(|| Notice::Committed(fiber, failure(Some(seq_no)).map_or(Ok(()), Err))),
                Item::Reader(fiber) => {
                    if let Some(error) = failure(None) {
                        self.scripts.notify(|| Notice::Undone(fiber, error));
                    }
                }
                Item::Outcome { recipient, values, has_committed } => {
                    let is_blank = values.as_deref() == Ok(EMPTY_ARRAY);
                    let failure = match failure(None) {
                        Some(_) if has_committed && is_blank => None,
                        Some(cause) if has_committed => Some(withheld(&cause)),
                        failure => failure,
                    };
                    self.answer_call(recipient, failure.map_or(values, Err), schema_version);
                }
                Item::Push(session, sync, value) if failure(None).is_none() => {
                    Reply { sync, schema_version }
                        .push(&value, &mut self.answers_to(session).replies)
                }
                Item::Push(..) => {}
                Item::Broadcast { key, is_doubtful: true, .. } if failure(None).is_some() => {
                    warn!(?key, "a broadcast is dropped, since it may show a write that has failed")
                }
                Item::Broadcast { key, value, .. } => {
                    broadcast.insert(key.clone());
                    self.env.resources().broadcasts.set(key, value);
                }
            }
        }
        self.effects.extend(broadcast.into_iter().map(Effect::Broadcast));
    }

    fn answer_call(&mut self, recipient: Recipient, values: Result<Vec<u8>>, schema_version: u64) {
        match recipient {
            Recipient::Client { session, sync, is_routed, .. } => {
                let answered = self.answers_to(session);
                answered.calls += 1;
                Reply { sync, schema_version }.data(&mut answered.replies, |data| {
                    let fill = |data: &mut crate::proto::reply::Data| {
                        values.map(|values| {
                            msgpack::items(&values).for_each(|value| data.push(value))
                        })
                    };
                    if is_routed {
                        put_routed_results(data, |data| Ok(fill(data)?))
                    } else {
                        fill(data)
                    }
                });
            }
            Recipient::Host(token) => {
                let outcome = values.map(|values| {
                    (Box::new(Values(values)) as Value, host::position(&self.database))
                });
                self.effects.push(Effect::Finished(token, outcome.map_err(Into::into).into()));
            }
            Recipient::Verdict(session, event) => {
                self.give_verdict(session, event, values.map(drop))
            }
        }
    }

    /// Replies to one connection that follow each other go in one message.
    fn answers_to(&mut self, session: SessionId) -> &mut Answered {
        if !matches!(self.effects.last(), Some(Effect::Answered(last, _)) if *last == session) {
            self.effects.push(Effect::Answered(session, Answered::default()));
        }
        let Some(Effect::Answered(_, answered)) = self.effects.last_mut() else { unreachable!() };
        answered
    }
}

/// A caller must not take a write that has committed for one that has failed. This code says that the outcome is unknown.
pub(super) fn withheld(cause: &Error) -> Error {
    Code::TIMEOUT.error(format!(
        "The call's own writes have committed, so do not repeat it. Its result is withheld, since it may show another's write that has failed: {}",
        cause.message
    ))
}
