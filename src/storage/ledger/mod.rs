//! What a log says of synchronous transactions: who owns the queue, and which are still undecided.
//!
//! It follows the rows in the order in which they are logged, and reads no clock. A running node and a
//! recovery each keep one. Which verdicts to *write* is decided in
//! `replication::consensus`.

mod filter;

use std::collections::VecDeque;
use std::sync::Arc;

use super::update::Dialect;
use crate::proto::{Lsn, ReplicaId, Ruling, SpaceId, Statement, Term, Vclock, Verdict, Wait};

pub use filter::Admission;

/// The outcome of the last PROMOTE or DEMOTE, and of the confirmations since.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Tenure {
    pub owner: Option<ReplicaId>,
    /// 0 before the first. The queue then serves whoever writes to it, as in Tarantool 2.6.
    pub term: Term,
    /// See [`Verdict::is_imposed`].
    pub is_imposed: bool,
    /// The LSN of the owner's PROMOTE, or a later one of its rows.
    pub since: Lsn,
    /// The last confirmed transaction of each owner, past or present.
    pub confirmed: Vclock,
}

/// Counts synchronous transactions in log order. What has seen the first N of them holds ticket N.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(usize);

/// A synchronous transaction. The asynchronous ones behind it share its fate, and need no entry.
#[derive(Debug, Clone)]
pub struct Entry<T> {
    pub origin: ReplicaId,
    pub first_lsn: Lsn,
    pub last_lsn: Lsn,
    /// Where the data must return to if it is undone.
    pub before: T,
    effect_before: Lsn,
}

/// A moment of the ledger, to publish once the rows before it are written, or to return to.
#[derive(Debug, Default, Clone)]
pub struct Bookmark {
    pub tenure: Arc<Tenure>,
    pub decided: Ticket,
    pub end: Ticket,
    doomed: Option<Ticket>,
}

impl Bookmark {
    /// Whether what was undecided at `earlier` may be lost though it is confirmed here. A PROMOTE confirms
    /// before a quorum has it, and the leader of a term in between could then return and undo that.
    pub fn casts_doubt_on(&self, earlier: &Self) -> bool {
        let (old, new) = (earlier.tenure.term, self.tenure.term);
        old != new && new != old.next()
    }
}

#[derive(Debug, Clone)]
pub struct Ledger<T> {
    tenure: Arc<Tenure>,
    /// Oldest first. A confirmed one stays until its verdict is written, since that may fail.
    entries: VecDeque<Entry<T>>,
    /// Of the place before `entries`.
    start: Ticket,
    decided: Ticket,
    /// A verdict that is not written yet undoes the entries after this.
    doomed: Option<Ticket>,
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

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self::new(Arc::default(), Vclock::default())
    }
}

impl<T> Ledger<T> {
    pub fn new(tenure: Arc<Tenure>, effects: Vclock) -> Self {
        let (entries, start, decided, doomed, is_synchronous_by_default) = Default::default();
        Self { tenure, entries, start, decided, doomed, effects, is_synchronous_by_default }
    }

    /// From what [`summary`](Self::summary) or Tarantool gave for the data at `vclock`.
    pub fn restore(summary: Option<&Verdict>, vclock: &Vclock) -> Self {
        let term = summary.and_then(|summary| summary.ruling.term()).unwrap_or_default();
        let Some(Verdict { owner, lsn, confirmed, basis, is_imposed, .. }) =
            summary.filter(|_| term > Term(0))
        else {
            return Self::new(Arc::default(), vclock.replicated());
        };
        let mut confirmed = confirmed.as_deref().cloned().unwrap_or_default();
        confirmed.set(*owner, *lsn);
        let (since, confirmed) = (vclock.replicated().get(*owner), confirmed.replicated());
        let owner = (*owner != ReplicaId::LOCAL).then_some(*owner);
        let effects = basis.as_deref().cloned().unwrap_or_default();
        Self::new(Tenure { owner, term, is_imposed: *is_imposed, since, confirmed }.into(), effects)
    }

    /// The row that stands for it in a snapshot or a join, once all its entries are confirmed.
    pub fn summary(&self) -> Option<Verdict> {
        let mut tenure = Tenure::clone(&self.tenure);
        self.newest().into_iter().for_each(|last| tenure.confirmed.set(last.origin, last.last_lsn));
        summarize(&tenure, self.effects.clone())
    }

    /// As [`summary`](Self::summary), for the data that readers saw at `bookmark`, which is at `vclock`.
    pub fn summary_at(&self, bookmark: &Bookmark, vclock: &Vclock) -> Option<Verdict> {
        summarize(&bookmark.tenure, self.effects_before(bookmark.decided).common(vclock))
    }

    pub fn tenure(&self) -> &Arc<Tenure> {
        &self.tenure
    }

    pub fn end(&self) -> Ticket {
        Ticket(self.start.0 + self.entries.len())
    }

    /// Oldest first.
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
        let ticket = self.ticket_at(lsn);
        (ticket > self.decided).then(|| &self.entries[ticket.0 - self.start.0 - 1])
    }

    /// Nothing may be logged meanwhile: it would build on changes that are about to go.
    pub fn is_undoing(&self) -> bool {
        self.doomed.is_some()
    }

    #[inline]
    fn entry_after(&self, ticket: Ticket) -> Option<&Entry<T>> {
        self.entries.get(ticket.0 - self.start.0)
    }

    /// After the undecided entries that end no later than `lsn`. Only they are in order of LSN: the
    /// decided ones before them may be another owner's.
    fn ticket_at(&self, lsn: Lsn) -> Ticket {
        let (mut low, mut high) = (self.decided.0, self.end().0);
        while low < high {
            let middle = low.midpoint(high);
            match self.entries[middle - self.start.0].last_lsn <= lsn {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        Ticket(low)
    }

    fn effects_before(&self, ticket: Ticket) -> Vclock {
        let mut effects = self.effects.clone();
        self.entry_after(ticket).inspect(|entry| effects.set(entry.origin, entry.effect_before));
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

    /// Notes the verdict in the row `lsn` of `author`. What it undoes stays until [`enact`](Self::enact).
    pub fn record(&mut self, verdict: &Verdict, (author, lsn): (ReplicaId, Lsn)) {
        let is_about_queue = self.oldest().is_some_and(|entry| entry.origin == verdict.owner);
        if verdict.ruling == Ruling::Rollback {
            let kept = self.ticket_at(Lsn(verdict.lsn.0.saturating_sub(1)));
            self.doomed = (is_about_queue && kept < self.end()).then_some(kept);
            return;
        }
        if is_about_queue {
            self.decided = self.ticket_at(verdict.lsn);
        }
        let tenure = Arc::make_mut(&mut self.tenure);
        tenure.confirmed.set(verdict.owner, verdict.lsn.max(tenure.confirmed.get(verdict.owner)));
        if let Some(term) = verdict.ruling.term() {
            tenure.owner = (verdict.ruling == Ruling::Promote(term)).then_some(author);
            (tenure.term, tenure.since, tenure.is_imposed) = (term, lsn, verdict.is_imposed);
            self.doom_all();
            // A later owner who lacks this row will refuse it, as it would data.
            self.note(author, lsn);
        }
    }

    /// Takes out what the last verdict undoes. Returns the first such entry, and the ticket before it.
    pub fn enact(&mut self) -> Option<(Ticket, Entry<T>)> {
        let kept = self.doomed.take()?;
        self.effects = self.effects_before(kept);
        Some((kept, self.entries.drain(kept.0 - self.start.0..).next()?))
    }

    /// The first entry that [`enact`](Self::enact) will take out.
    pub fn first_doomed(&self) -> Option<&Entry<T>> {
        self.entry_after(self.doomed?)
    }

    /// Undoes all undecided entries at the next [`enact`](Self::enact).
    pub fn doom_all(&mut self) {
        self.doomed = (!self.is_empty()).then_some(self.decided);
    }

    /// Lets all undecided entries stand, though no row says so.
    pub fn confirm_all(&mut self) {
        if let Some(&Entry { origin, last_lsn, .. }) = self.newest() {
            self.record(&Verdict::new(Ruling::Confirm, origin, last_lsn), (origin, last_lsn));
        }
    }

    pub fn bookmark(&self) -> Bookmark {
        Bookmark {
            tenure: self.tenure.clone(),
            decided: self.decided,
            end: self.end(),
            doomed: self.doomed,
        }
    }

    /// The rows before `bookmark` are written. Returns the first of them that readers must not see yet.
    pub fn release(&mut self, bookmark: &Bookmark) -> Option<&Entry<T>> {
        self.entries.drain(..bookmark.decided.0 - self.start.0);
        self.start = bookmark.decided;
        self.entries.front().filter(|_| bookmark.decided < bookmark.end)
    }

    /// The rows after `bookmark`, which was released at `vclock`, will never be written.
    pub fn rewind(&mut self, bookmark: &Bookmark, vclock: &Vclock) {
        self.effects = self.effects_before(bookmark.end).common(vclock);
        self.entries.truncate(bookmark.end.0 - self.start.0);
        (self.tenure, self.decided) = (bookmark.tenure.clone(), bookmark.decided);
        self.doomed = bookmark.doomed;
    }
}

fn summarize(
    Tenure { owner, term, confirmed, is_imposed, .. }: &Tenure,
    effects: Vclock,
) -> Option<Verdict> {
    let owner = owner.unwrap_or(ReplicaId::LOCAL);
    (*term > Term(0)).then(|| Verdict {
        confirmed: Some(confirmed.clone().into()),
        basis: Some(effects.into()),
        is_imposed: *is_imposed,
        ..Verdict::new(Ruling::Promote(*term), owner, confirmed.get(owner))
    })
}
