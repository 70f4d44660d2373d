//! Applying rows that some node has logged already: a peer's, or this node's own at recovery.

use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use super::{Database, Mark, OnConflict, Resolution, Schema, Visibility};
use crate::proto::{
    Code, Error, Fork, Header, Kind, Lsn, Result, Rows, SpaceId, Stamp, Stamps, Statement, Vclock,
    Verdict,
};
use crate::storage::WARM_BATCH;
use crate::storage::dml::{Record, Source};
use crate::storage::update::Dialect;

/// Replayed transactions that a later row may still undo, oldest first: a synchronous one, and all
/// that came after it.
#[derive(Default)]
pub struct Undecided(VecDeque<Queued>);

impl Undecided {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

struct Queued {
    last_lsn: Lsn,
    needs_quorum: bool,
    before: Mark,
}

/// Statements that are applied in order, with the cache warmed a little ahead of them.
struct Lookahead<'a> {
    cold: &'a [Statement<'a>],
    /// How many have been warmed and not yet applied.
    warm: usize,
}

impl Lookahead<'_> {
    /// Moves past one statement, which is about to be applied.
    #[inline]
    fn step(&mut self, database: &Database) {
        if self.warm == 0 {
            let run;
            (run, self.cold) = self.cold.split_at(WARM_BATCH.min(self.cold.len()));
            let is_new =
                |Header { origin, lsn, .. }: &Header| *lsn > database.journal.vclock.get(*origin);
            let fresh = run.iter().filter(|statement| is_new(statement.row.header));
            database.warm(None, fresh.filter_map(Statement::write).map(Into::into));
            self.warm = WARM_BATCH;
        }
        self.warm -= 1;
    }
}

fn transactions<'a>(statements: &'a [Statement<'a>]) -> impl Iterator<Item = &'a [Statement<'a>]> {
    statements.split_inclusive(|statement| statement.row.header.ends_transaction())
}

impl Database {
    /// Applies and logs what is new in a peer's transactions, up to the first that fails: of that
    /// one, nothing. The rows of each must have one origin and consecutive LSNs.
    pub fn replicate(
        &mut self,
        rows: &Rows,
        dialect: Dialect,
        on_conflict: OnConflict,
    ) -> Result<()> {
        let (statements, mut schema) = (rows.statements(), self.schema.clone());
        let mut lookahead = Lookahead { cold: &statements, warm: 0 };
        transactions(&statements).try_for_each(|transaction| {
            schema.follow(&self.schema);
            self.replicate_one(transaction, &schema, &mut lookahead, dialect, on_conflict)
        })
    }

    #[inline]
    fn replicate_one(
        &mut self,
        transaction: &[Statement],
        schema: &Schema,
        lookahead: &mut Lookahead,
        dialect: Dialect,
        on_conflict: OnConflict,
    ) -> Result<()> {
        let Some(closing) = transaction.last().map(|statement| statement.row.header) else {
            return Ok(());
        };
        let held = self.journal.vclock.get(closing.origin);
        let (known, fresh) = transaction
            .split_at(transaction.partition_point(|statement| statement.row.header.lsn <= held));
        known.iter().for_each(|_| lookahead.step(self));
        // Another link has brought these. This one's next row must not follow a different last one.
        if let Some(last) = known.last().filter(|last| last.row.header.lsn == held) {
            self.journal.stamps.check(&Stamp::of(last.row))?;
        }
        let Some(first) = fresh.first().map(|statement| statement.row.header.lsn) else {
            return Ok(());
        };
        if first != held.next() {
            return Err(Error::hole(&self.journal.vclock.replicated(), closing.origin, first));
        }
        if let Some(resumed) =
            self.resumed_at().filter(|_| self.own_id(Visibility::Latest) == Some(closing.origin))
        {
            return Err(Fork { origin: closing.origin, lsn: resumed }.into());
        }
        // Applying it would show readers a write that its quorum may yet undo.
        if closing.kind == Kind::SYNC_ROLLBACK
            || fresh.iter().any(|statement| self.needs_quorum(statement))
        {
            return Err(Error::unsupported("synchronous transactions"));
        }
        let met = self.conflicts.len();
        self.atomically(schema, |database| {
            for statement in fresh {
                lookahead.step(database);
                let mut header = *statement.row.header;
                let record = match (database.execute_logged(statement, dialect), statement.write())
                {
                    (Err(error), Some(dml)) if error.code == Code::TUPLE_FOUND => {
                        header = header.rewritten();
                        database.settle_conflict(&header, dml, dialect, on_conflict, error)?
                    }
                    (record, _) => record?,
                };
                header.place_in_transaction(first, closing.lsn, closing);
                let space = statement.write().map_or(SpaceId(0), |dml| dml.space);
                database.journal.add_replicated(header, statement.row.body, space, record);
            }
            Ok(())
        })
        .inspect_err(|_| {
            let is_undone = |(_, resolution): &mut _| !matches!(resolution, Resolution::Stop);
            self.conflicts.extract_if(met.., is_undone).for_each(drop);
        })?;
        self.journal.vclock.set(closing.origin, closing.lsn);
        self.end_transaction(closing.origin, closing.timestamp.unwrap_or(UNIX_EPOCH.into()));
        Ok(())
    }

    #[inline]
    fn execute_logged(&mut self, statement: &Statement, dialect: Dialect) -> Result<Record> {
        let Some(dml) = statement.dml.as_ref().map_err(Error::clone)? else {
            return Ok(Record::Request);
        };
        let selection = &self.catalog.selection;
        if selection.is_partial()
            && self.catalog.find(dml.space).is_some_and(|space| !selection.has(&space.def))
        {
            return Ok(Record::Nop);
        }
        self.follow_sequence(dml)?;
        self.execute(dml, Source::Log(dialect)).map(|(_, record)| record)
    }

    /// Tarantool 2.6 marks the space, and Tarantool 3 the row.
    #[inline]
    fn needs_quorum(&self, statement: &Statement) -> bool {
        statement.row.header.needs_quorum()
            || (statement.write().and_then(|dml| self.catalog.find(dml.space)))
                .is_some_and(|space| space.def.is_synchronous)
    }

    /// Applies transactions of this node's own log, less the rows that are applied already.
    /// `on_error` decides whether a row that fails ends the replay; its LSN counts as used either way.
    pub fn replay<E>(
        &mut self,
        statements: &[Statement],
        dialect: Dialect,
        undecided: &mut Undecided,
        mut on_error: impl FnMut(&Header, Error) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut lookahead, mut schema) =
            (Lookahead { cold: statements, warm: 0 }, self.schema.clone());
        for transaction in transactions(statements) {
            let changes = self.pending.count();
            schema.follow(&self.schema);
            let (mut has_writes, mut needs_quorum, mut last_lsn) = (false, false, Lsn(0));
            for statement in transaction {
                lookahead.step(self);
                let Header { origin, lsn, is_local, .. } = *statement.row.header;
                if lsn <= self.journal.vclock.get(origin) {
                    continue;
                }
                self.journal.vclock.set(origin, lsn);
                last_lsn = if is_local { last_lsn } else { lsn };
                has_writes |= statement.write().is_some();
                needs_quorum |= self.needs_quorum(statement);
                statement.verdict().into_iter().for_each(|verdict| self.decide(verdict, undecided));
                self.execute_logged(statement, dialect)
                    .map(drop)
                    .or_else(|error| on_error(statement.row.header, error))?;
            }
            if has_writes && (needs_quorum || !undecided.0.is_empty()) {
                let (vclock, stamps) = (Vclock::default(), Stamps::default());
                let before = Mark { vclock, stamps, changes, schema: schema.clone() };
                undecided.0.push_back(Queued { last_lsn, needs_quorum, before });
            }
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
        if self.journal.len() > 0 {
            self.journal.take();
        }
        self.commit(self.mark());
    }

    /// Counts the LSNs up to `vclock` as used, though their rows are lost.
    pub fn skip_to(&mut self, vclock: &Vclock) {
        self.journal.vclock.merge(vclock);
    }
}
