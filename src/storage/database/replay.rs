//! Applying rows that some node has logged already: a peer's, or this node's own at recovery.

use std::collections::VecDeque;

use super::{Database, Mark, OnConflict, Visibility};
use crate::proto::{
    Code, Dml, Error, Header, Kind, Lsn, Result, Row, SpaceId, Statement, Vclock, Verdict,
};
use crate::storage::dml::{Record, Source};
use crate::storage::update::Dialect;

/// Replayed transactions that a later row may still undo, oldest first: a synchronous one, and all
/// that came after it.
#[derive(Default)]
pub struct Undecided(VecDeque<Queued>);

struct Queued {
    last_lsn: Lsn,
    needs_quorum: bool,
    before: Mark,
}

impl Database {
    /// Applies and logs what is new in a peer's transaction: all of it or, on an error, none.
    /// Its rows must have one origin and consecutive LSNs.
    pub fn replicate(
        &mut self,
        transaction: &[Statement],
        dialect: Dialect,
        on_conflict: OnConflict,
    ) -> Result<()> {
        let Some(closing) = transaction.last().map(|statement| statement.row.header) else {
            return Ok(());
        };
        let held = self.journal.vclock.get(closing.origin);
        let fresh = &transaction
            [transaction.partition_point(|statement| statement.row.header.lsn <= held)..];
        let Some(first) = fresh.first().map(|statement| statement.row.header.lsn) else {
            return Ok(());
        };
        if first != held.next() {
            return Err(Error::hole(&self.journal.vclock.replicated(), closing.origin, first));
        }
        if let Some(resumed) =
            self.resumed_at().filter(|_| self.own_id(Visibility::Latest) == Some(closing.origin))
        {
            return Err(Code::PROTOCOL.error(format!(
                "The nodes have diverged: the peer holds other rows under the LSNs that this node has used since {resumed}"
            )));
        }
        // Applying it would show readers a write that its quorum may yet undo.
        if closing.kind == Kind::SYNC_ROLLBACK
            || fresh
                .iter()
                .any(|statement| self.needs_quorum(&statement.row.header, statement.dml.as_ref()))
        {
            return Err(Error::unsupported("synchronous transactions"));
        }
        self.atomically(|database| {
            for Statement { row, dml } in fresh {
                let record = match dml.as_ref().map(|dml| database.execute_logged(dml, dialect)) {
                    None => Record::Request,
                    Some(Err(error)) if error.code == Code::TUPLE_FOUND && on_conflict == OnConflict::Skip => {
                        tracing::warn!(origin = %row.header.origin, lsn = %row.header.lsn, "skipped a conflicting row: {error}");
                        Record::Nop
                    }
                    Some(record) => record?,
                };
                let mut header = row.header;
                header.place_in_transaction(first, closing.lsn, &closing);
                database.journal.add_replicated(header, row, dml.as_ref().map_or(SpaceId(0), |dml| dml.space), record);
            }
            Ok(())
        })?;
        self.journal.vclock.set(closing.origin, closing.lsn);
        Ok(())
    }

    fn execute_logged(&mut self, dml: &Dml, dialect: Dialect) -> Result<Record> {
        self.follow_sequence(dml)?;
        self.execute(dml, Source::Log(dialect)).map(|effect| effect.record)
    }

    /// Tarantool 2.6 marks the space, and Tarantool 3 the row.
    fn needs_quorum(&self, header: &Header, dml: Option<&Dml>) -> bool {
        header.needs_quorum()
            || dml
                .and_then(|dml| self.catalog.find(dml.space))
                .is_some_and(|space| space.def.is_synchronous)
    }

    /// Applies a transaction of this node's own log, less the rows that are applied already.
    /// `on_error` decides whether a row that fails ends the replay; its LSN counts as used either way.
    pub fn replay<E>(
        &mut self,
        transaction: &[Row],
        dialect: Dialect,
        undecided: &mut Undecided,
        mut on_error: impl FnMut(Error) -> Result<(), E>,
    ) -> Result<(), E> {
        let (changes, schema) = (self.pending.count(), self.schema.clone());
        let (mut has_writes, mut needs_quorum, mut last_lsn) = (false, false, Lsn(0));
        for row in transaction {
            let Header { origin, lsn, is_local, .. } = row.header;
            if lsn <= self.journal.vclock.get(origin) {
                continue;
            }
            self.journal.vclock.set(origin, lsn);
            last_lsn = if is_local { last_lsn } else { lsn };
            let applied = Statement::decode(row.clone()).and_then(|statement| {
                has_writes |= statement.dml.is_some();
                needs_quorum |= self.needs_quorum(&row.header, statement.dml.as_ref());
                statement.verdict().into_iter().for_each(|verdict| self.decide(verdict, undecided));
                statement.dml.map_or(Ok(()), |dml| self.execute_logged(&dml, dialect).map(drop))
            });
            applied.or_else(&mut on_error)?;
        }
        if has_writes && (needs_quorum || !undecided.0.is_empty()) {
            undecided.0.push_back(Queued {
                last_lsn,
                needs_quorum,
                before: Mark { vclock: Vclock::default(), changes, schema },
            });
        }
        Ok(())
    }

    fn decide(&mut self, verdict: Verdict, Undecided(queue): &mut Undecided) {
        if let Verdict::Confirm(lsn) | Verdict::Handover(lsn) = verdict {
            queue.drain(
                ..queue
                    .iter()
                    .take_while(|queued| !queued.needs_quorum || queued.last_lsn <= lsn)
                    .count(),
            );
        }
        let first_undone = match verdict {
            Verdict::Confirm(_) => None,
            Verdict::Rollback(lsn) => {
                queue.iter().position(|queued| queued.needs_quorum && queued.last_lsn >= lsn)
            }
            Verdict::Handover(_) => Some(0),
        };
        if let Some(Queued { before, .. }) = first_undone.and_then(|at| queue.drain(at..).next()) {
            self.pending.undo(before.changes, &mut self.catalog);
            self.schema = before.schema;
        }
    }

    /// Lets go of what it takes to undo the replayed transactions, but for those in `undecided`.
    pub fn settle_before(&mut self, undecided: &Undecided) {
        match undecided.0.front() {
            Some(oldest) => self.commit(oldest.before.clone()),
            None => self.settle(),
        }
    }

    /// Commits everything and drops its rows, which are in a file already or will be in a snapshot.
    pub fn settle(&mut self) {
        self.journal.rows.clear();
        self.commit(self.mark());
    }

    /// Counts the LSNs up to `vclock` as used, though their rows are lost.
    pub fn skip_to(&mut self, vclock: &Vclock) {
        self.journal.vclock.merge(vclock);
    }
}
