//! What a log says of synchronous transactions: who owns the queue, and which are still undecided.
//!
//! It follows the rows in the order in which they are logged, and reads no clock. A running node and a
//! recovery each keep one. Which decisions to *write* is decided in
//! `consensus`.

mod filter;

use std::collections::VecDeque;
use std::sync::Arc;

use super::update::Dialect;
use crate::proto::{Decision, Lsn, ReplicaId, SpaceId, Statement, SynchroOp, Term, Vclock, Wait};

pub use filter::Admission;

/// The outcome of the last PROMOTE or DEMOTE, and of the confirmations since.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Ownership {
    pub owner: Option<ReplicaId>,
    /// 0 before the first. The queue then serves whoever writes to it, as in Tarantool 2.6.
    pub term: Term,
    /// See [`Decision::is_imposed`].
    pub is_imposed: bool,
    /// The LSN of the owner's PROMOTE, or a later one of its rows.
    pub since: Lsn,
    /// The last confirmed transaction of each owner, past or present.
    pub confirmed: Vclock,
}

/// Counts synchronous transactions in log order. What has seen the first N of them holds number N.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeqNo(usize);

/// A synchronous transaction. The asynchronous ones behind it share its fate, and need no entry.
#[derive(Debug, Clone)]
pub struct Entry<T> {
    pub origin: ReplicaId,
    pub first_lsn: Lsn,
    pub last_lsn: Lsn,
    /// The data must return here if the transaction is undone.
    pub before: T,
    effect_before: Lsn,
}

/// A moment of the limbo, to publish once the rows before it are written, or to return to.
#[derive(Debug, Default, Clone)]
pub struct Savepoint {
    pub ownership: Arc<Ownership>,
    pub decided: SeqNo,
    pub end: SeqNo,
    to_undo: Option<SeqNo>,
}

impl Savepoint {
    /// Whether what was undecided at `earlier` may be lost though it is confirmed here. A PROMOTE confirms
    /// before a quorum has it, and the leader of a term in between could then return and undo that.
    pub fn casts_doubt_on(&self, earlier: &Self) -> bool {
        let (old, new) = (earlier.ownership.term, self.ownership.term);
        old != new && new != old.next()
    }
}

#[derive(Debug, Clone)]
pub struct Limbo<T> {
    ownership: Arc<Ownership>,
    /// The oldest is first. A confirmed one stays until its decision is written, since that may fail.
    entries: VecDeque<Entry<T>>,
    /// This numbers the place before `entries`.
    start: SeqNo,
    decided: SeqNo,
    /// A decision that is not written yet undoes the entries after this.
    to_undo: Option<SeqNo>,
    /// For each origin, the last row that changed data or the owner, and has not been undone.
    effects: Vclock,
    /// This node's writes wait for a quorum unless their space says otherwise, as with elections on.
    pub is_synchronous_by_default: bool,
}

/// What a logged transaction waits for. Tarantool 2.6 marks the space, and Tarantool 3 the last row.
#[inline]
pub fn wait_of(
    transaction: &[Statement],
    dialect: Dialect,
    is_synchronous: impl Fn(SpaceId) -> bool,
) -> Wait {
    let mut writes = transaction.iter().filter_map(Statement::write);
    match transaction.last().map_or(Wait::Nothing, |last| last.row.header.wait()) {
        Wait::Nothing
            if !dialect.flags_synchronous_rows() && writes.any(|dml| is_synchronous(dml.space)) =>
        {
            Wait::Quorum
        }
        wait => wait,
    }
}

impl<T> Default for Limbo<T> {
    fn default() -> Self {
        Self::new(Arc::default(), Vclock::default())
    }
}

impl<T> Limbo<T> {
    pub fn new(ownership: Arc<Ownership>, effects: Vclock) -> Self {
        let (entries, start, decided, to_undo, is_synchronous_by_default) = Default::default();
        Self { ownership, entries, start, decided, to_undo, effects, is_synchronous_by_default }
    }

    /// Rebuilds the limbo from what [`summary`](Self::summary) or Tarantool gave for the data at `vclock`.
    pub fn restore(summary: Option<&Decision>, vclock: &Vclock) -> Self {
        let term = summary.and_then(|summary| summary.op.term()).unwrap_or_default();
        let Some(Decision { owner, lsn, confirmed, basis, is_imposed, .. }) =
            summary.filter(|_| term > Term(0))
        else {
            return Self::new(Arc::default(), vclock.replicated());
        };
        let mut confirmed = confirmed.as_deref().cloned().unwrap_or_default();
        confirmed.set(*owner, *lsn);
        let (since, confirmed) = (vclock.replicated().get(*owner), confirmed.replicated());
        let owner = (*owner != ReplicaId::LOCAL).then_some(*owner);
        let effects = basis.as_deref().cloned().unwrap_or_default();
        Self::new(
            Ownership { owner, term, is_imposed: *is_imposed, since, confirmed }.into(),
            effects,
        )
    }

    /// The row that stands for it in a snapshot or a join, once all its entries are confirmed.
    pub fn summary(&self) -> Option<Decision> {
        let mut ownership = Ownership::clone(&self.ownership);
        if let Some(last) = self.newest() {
            ownership.confirmed.set(last.origin, last.last_lsn);
        }
        summarize(&ownership, self.effects.clone())
    }

    /// This is like [`summary`](Self::summary), for the data that readers saw at `savepoint`, which is at `vclock`.
    pub fn summary_at(&self, savepoint: &Savepoint, vclock: &Vclock) -> Option<Decision> {
        summarize(&savepoint.ownership, self.effects_before(savepoint.decided).common(vclock))
    }

    pub fn ownership(&self) -> &Arc<Ownership> {
        &self.ownership
    }

    pub fn end(&self) -> SeqNo {
        SeqNo(self.start.0 + self.entries.len())
    }

    /// Gives the oldest first.
    pub fn undecided(&self) -> impl DoubleEndedIterator<Item = &Entry<T>> + ExactSizeIterator {
        self.entries.range(self.decided.0 - self.start.0..)
    }

    #[inline]
    pub fn oldest(&self) -> Option<&Entry<T>> {
        self.entry_after(self.decided)
    }

    pub fn newest(&self) -> Option<&Entry<T>> {
        self.undecided().next_back()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.decided == self.end()
    }

    /// The newest undecided transaction that ends no later than `lsn`.
    pub fn newest_up_to(&self, lsn: Lsn) -> Option<&Entry<T>> {
        let seq_no = self.seq_no_at(lsn);
        (seq_no > self.decided).then(|| &self.entries[seq_no.0 - self.start.0 - 1])
    }

    /// Nothing may be logged meanwhile: it would build on changes that are about to go.
    pub fn is_undoing(&self) -> bool {
        self.to_undo.is_some()
    }

    #[inline]
    fn entry_after(&self, seq_no: SeqNo) -> Option<&Entry<T>> {
        self.entries.get(seq_no.0 - self.start.0)
    }

    /// Gives the place after the undecided entries that end no later than `lsn`. Only they are in order of LSN: the
    /// decided ones before them may be another owner's.
    fn seq_no_at(&self, lsn: Lsn) -> SeqNo {
        let (mut low, mut high) = (self.decided.0, self.end().0);
        while low < high {
            let middle = low.midpoint(high);
            match self.entries[middle - self.start.0].last_lsn <= lsn {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        SeqNo(low)
    }

    fn effects_before(&self, seq_no: SeqNo) -> Vclock {
        let mut effects = self.effects.clone();
        self.entry_after(seq_no).inspect(|entry| effects.set(entry.origin, entry.effect_before));
        effects
    }

    /// Notes an asynchronous transaction that changes data.
    #[inline]
    pub fn note(&mut self, origin: ReplicaId, last_lsn: Lsn) {
        self.effects.set(origin, last_lsn);
    }

    /// Notes a synchronous one.
    #[inline]
    pub fn push(&mut self, origin: ReplicaId, (first_lsn, last_lsn): (Lsn, Lsn), before: T) {
        let effect_before = self.effects.get(origin);
        self.entries.push_back(Entry { origin, first_lsn, last_lsn, before, effect_before });
        self.note(origin, last_lsn);
    }

    /// Notes the decision in the row `lsn` of `author`. What it undoes stays until [`apply_decision`](Self::apply_decision).
    pub fn record(&mut self, decision: &Decision, (author, lsn): (ReplicaId, Lsn)) {
        let is_about_queue = self.oldest().is_some_and(|entry| entry.origin == decision.owner);
        if decision.op == SynchroOp::Rollback {
            let kept = self.seq_no_at(Lsn(decision.lsn.0.saturating_sub(1)));
            self.to_undo = (is_about_queue && kept < self.end()).then_some(kept);
            return;
        }
        if is_about_queue {
            self.decided = self.seq_no_at(decision.lsn);
        }
        let ownership = Arc::make_mut(&mut self.ownership);
        ownership
            .confirmed
            .set(decision.owner, decision.lsn.max(ownership.confirmed.get(decision.owner)));
        if let Some(term) = decision.op.term() {
            ownership.owner = (decision.op == SynchroOp::Promote(term)).then_some(author);
            (ownership.term, ownership.since, ownership.is_imposed) =
                (term, lsn, decision.is_imposed);
            self.doom_all();
            // A later owner who lacks this row will refuse it, as it would data.
            self.note(author, lsn);
        }
    }

    /// Takes out what the last decision undoes. Returns the first such entry, and the number before it.
    pub fn apply_decision(&mut self) -> Option<(SeqNo, Entry<T>)> {
        let kept = self.to_undo.take()?;
        self.effects = self.effects_before(kept);
        Some((kept, self.entries.drain(kept.0 - self.start.0..).next()?))
    }

    /// The first entry that [`apply_decision`](Self::apply_decision) will take out.
    pub fn first_to_undo(&self) -> Option<&Entry<T>> {
        self.entry_after(self.to_undo?)
    }

    /// Undoes all undecided entries at the next [`apply_decision`](Self::apply_decision).
    pub fn doom_all(&mut self) {
        self.to_undo = (!self.is_empty()).then_some(self.decided);
    }

    /// Lets all undecided entries stand, though no row says so.
    pub fn confirm_all(&mut self) {
        if let Some(&Entry { origin, last_lsn, .. }) = self.newest() {
            self.record(&Decision::new(SynchroOp::Confirm, origin, last_lsn), (origin, last_lsn));
        }
    }

    pub fn savepoint(&self) -> Savepoint {
        Savepoint {
            ownership: self.ownership.clone(),
            decided: self.decided,
            end: self.end(),
            to_undo: self.to_undo,
        }
    }

    /// The rows before `savepoint` are written. Returns the first of them that readers must not see yet.
    pub fn release(&mut self, savepoint: &Savepoint) -> Option<&Entry<T>> {
        self.entries.drain(..savepoint.decided.0 - self.start.0);
        self.start = savepoint.decided;
        self.entries.front().filter(|_| savepoint.decided < savepoint.end)
    }

    /// The rows after `savepoint`, which was released at `vclock`, will never be written.
    pub fn rewind(&mut self, savepoint: &Savepoint, vclock: &Vclock) {
        self.effects = self.effects_before(savepoint.end).common(vclock);
        self.entries.truncate(savepoint.end.0 - self.start.0);
        (self.ownership, self.decided) = (savepoint.ownership.clone(), savepoint.decided);
        self.to_undo = savepoint.to_undo;
    }
}

fn summarize(
    Ownership { owner, term, confirmed, is_imposed, .. }: &Ownership,
    effects: Vclock,
) -> Option<Decision> {
    let owner = owner.unwrap_or(ReplicaId::LOCAL);
    (*term > Term(0)).then(|| Decision {
        confirmed: Some(confirmed.clone().into()),
        basis: Some(effects.into()),
        is_imposed: *is_imposed,
        ..Decision::new(SynchroOp::Promote(*term), owner, confirmed.get(owner))
    })
}
