//! The data's side of the synchronous queue: logging decisions and votes, and undoing what they undo.

use super::{Database, Schema, Visibility};
use crate::proto::{
    Decision, Header, Kind, Lsn, ReplicaId, SpaceId, Timestamp, Vclock, Vote, Wait,
};
use crate::storage::limbo::{Entry, Limbo, Savepoint, SeqNo};
use crate::storage::pending::{Change, ChangeCount};
use crate::storage::read_view::{ConsensusMeta, ReadView};
use crate::storage::schema::Scope;
use crate::storage::tuple::Tuple;

/// The data before a transaction.
#[derive(Clone)]
pub struct Before {
    pub(super) changes: ChangeCount,
    pub(super) schema: Schema,
}

/// A change of a tuple that a decision undoes.
pub struct Undone<'a> {
    /// The last row of its transaction.
    pub origin: ReplicaId,
    pub lsn: Lsn,
    pub space: SpaceId,
    pub space_name: &'a str,
    pub old: Option<&'a Tuple>,
    pub new: Option<&'a Tuple>,
}

impl Database {
    /// Gives the limbo as of the last row, written or not.
    pub fn limbo(&self) -> &Limbo<Before> {
        &self.limbo
    }

    pub fn set_synchronous_by_default(&mut self, is_so: bool) {
        self.limbo.is_synchronous_by_default = is_so;
    }

    /// Gives the limbo as of the last row that is written.
    pub fn logged_limbo(&self) -> &Savepoint {
        &self.written.limbo
    }

    /// Unlike the committed position, this covers the transactions that wait for a quorum.
    pub fn logged_vclock(&self) -> &Vclock {
        &self.written.vclock
    }

    /// Some transaction is hidden from readers until a decision is written.
    #[inline]
    pub fn has_unconfirmed(&self) -> bool {
        self.written.limbo.decided < self.limbo.end()
    }

    pub fn vote(&self) -> Vote {
        self.vote
    }

    /// Data that came from another node has a vote that is not this one's.
    pub fn forget_vote(&mut self) {
        self.vote.candidate = None;
    }

    pub fn write_vote(&mut self, vote: Vote, now: Timestamp) {
        self.vote = vote;
        self.journal.add_note(Kind::RAFT, ReplicaId::LOCAL, now, |out| vote.encode_body(out));
    }

    pub fn write_decision(&mut self, decision: &Decision, own: ReplicaId, now: Timestamp) {
        let lsn =
            self.journal.add_note(decision.op.kind(), own, now, |out| decision.encode_body(out));
        self.limbo.record(decision, (own, lsn));
    }

    /// Ends a transaction that changes data, whose replicated rows are `first` to `last`.
    #[inline]
    pub(super) fn enqueue(
        &mut self,
        (first, last): (Lsn, &Header),
        before: impl FnOnce(&Self) -> Before,
    ) {
        let Header { origin, lsn, timestamp, .. } = *last;
        match last.wait() {
            Wait::Quorum => self.limbo.push(origin, (first, lsn), before(self)),
            Wait::Turn | Wait::Nothing => self.limbo.note(origin, lsn),
        }
        if self.pending.recorded.is_some() || !self.limbo.is_empty() {
            self.pending.push(Change::End { origin, lsn, time: timestamp.unwrap_or_default() });
        }
    }

    /// Tells where the data must return to if the next transaction is undone.
    pub(super) fn before(&self) -> Before {
        Before { changes: self.pending.count(), schema: self.schema.clone() }
    }

    /// What [`apply_decision`](Self::apply_decision) is going to undo of the replicated spaces, oldest first.
    pub fn to_undo(&self) -> impl Iterator<Item = Undone<'_>> {
        let from = self.limbo.first_to_undo().map_or(self.pending.count(), |at| at.before.changes);
        let mut end = (ReplicaId::LOCAL, Lsn(0));
        let undone = self.pending.since(from).rev().filter_map(|change| match change {
            Change::End { origin, lsn, .. } => {
                end = (*origin, *lsn);
                None
            }
            Change::Tuple { space, old, new } => {
                let def = self.catalog.find(*space).map(|space| &space.def);
                def.is_none_or(|def| def.scope == Scope::Replicated).then(|| Undone {
                    origin: end.0,
                    lsn: end.1,
                    space: *space,
                    space_name: def.map_or("", |def| &def.name),
                    old: old.as_ref(),
                    new: new.as_ref(),
                })
            }
            Change::Space { .. }
            | Change::Sequence { .. }
            | Change::Fixup(_)
            | Change::Observed(_) => None,
        });
        undone.collect::<Vec<_>>().into_iter().rev()
    }

    /// Undoes what the last decision undoes, and commits the rest of what is decided. Every row must be
    /// written. Whoever holds a later number than the one returned has seen changes that are gone.
    pub fn apply_decision(&mut self) -> Option<SeqNo> {
        let (kept, _) = self.undo_rejected()?;
        self.commit(self.mark());
        Some(kept)
    }

    pub(super) fn undo_rejected(&mut self) -> Option<(SeqNo, Entry<Before>)> {
        let (kept, first) = self.limbo.apply_decision()?;
        self.pending.undo(first.before.changes, &mut self.catalog);
        self.schema = first.before.schema.clone();
        Some((kept, first))
    }

    /// Goes back to before the undecided transactions, whose rows are in no log here and will come again.
    pub fn drop_unconfirmed(&mut self) {
        self.limbo.doom_all();
        if let Some((_, Entry { origin, first_lsn, .. })) = self.undo_rejected() {
            self.journal.vclock.set(origin, Lsn(first_lsn.0 - 1));
            self.journal.stamps = self.journal.stamps.ending(&self.journal.vclock);
            self.written.vclock = self.journal.vclock.clone();
            self.rewind_versions();
            self.settle();
        }
    }

    /// Lets the undecided transactions stand. Returns how many they are.
    pub fn accept_unconfirmed(&mut self) -> usize {
        let count = self.limbo.undecided().len();
        self.limbo.confirm_all();
        self.settle();
        count
    }

    /// What readers see. Unlike [`view`](Self::view) it can be used at once, but no xlog ends at its position.
    pub fn committed_view(&self) -> ReadView {
        let vclock = self.vclock(Visibility::Committed);
        let summary = self.limbo.summary_at(&self.written.limbo, vclock);
        let (stamps, consensus_meta) =
            (self.written.stamps.ending(vclock), ConsensusMeta { vote: self.vote, summary });
        self.pending.without(&self.catalog).view(vclock.clone(), stamps, consensus_meta)
    }
}
