//! Transactions that run in one go: a host's closures and procedures, and Lua code between two yields.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

use super::transaction::Fork;
use super::triggers::{Observer, RowChange, Triggers};
use super::{Before, Database, Schema, Visibility};
use crate::proto::reply::Data;
use crate::proto::{
    Code, Dml, Error, ReplicaId, Result, Select, SpaceId, Timestamp, Vclock, Wait, Write, msgpack,
};
use crate::storage::dml::{Source, Writer};
use crate::storage::pending::{Change, ChangeCount};
use crate::storage::schema::{Privileges, system};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;

/// The rows of one transaction. A replica takes up to 1 GiB, counted with its own overhead.
const MAX_SIZE: usize = 128 << 20;

/// An open transaction. Nothing else touches the data meanwhile.
pub struct Atomic<'a> {
    pub(super) database: &'a mut Database,
    /// The statements run on this instead, if they are part of a client's transaction.
    pub(super) fork: Option<&'a mut Fork>,
    pub writer: Writer,
    pub(super) origin: &'a Result<ReplicaId>,
    pub(super) now: Timestamp,
    /// Its rows start here in the journal.
    pub(super) start: usize,
    pub(super) triggers: Option<&'a dyn Triggers>,
    /// Why it may write nothing, not even to a local space.
    pub refusal: Option<Error>,
}

/// A moment in an open transaction, to which the data can go back.
pub struct Savepoint {
    pub(super) changes: ChangeCount,
    pub(super) rows_len: usize,
    schema: Schema,
    pub(super) vclock: Vclock,
    /// A fork commits each statement, so it goes back to a copy of itself. This is that and its number.
    pub(super) copy: Option<(Box<Database>, usize)>,
}

impl Savepoint {
    /// Its transaction has rows if [`Database::rows_len`] is greater.
    pub fn rows_len(&self) -> usize {
        self.rows_len
    }

    /// Whether nothing has been written between `earlier` and this. A fork's savepoints cannot tell.
    pub fn is_as_early_as(&self, earlier: &Self) -> bool {
        self.copy.is_none() && self.changes == earlier.changes
    }
}

impl Database {
    /// If `work` fails or panics, nothing of it has happened.
    pub fn transact<T, E>(
        &mut self,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
        work: impl FnOnce(Atomic) -> Result<T, E>,
    ) -> thread::Result<Result<T, E>> {
        let start = self.savepoint();
        let outcome = self.resume(&start, writer, origin, now).catching_panics(work);
        match outcome {
            Ok(Ok(_)) => self.end(start, Wait::Nothing),
            _ => self.abort(&start),
        }
        outcome
    }

    /// A transaction may begin with this, and must then [end](Self::end) or [abort](Self::abort) before
    /// the rows are taken.
    #[inline]
    pub fn savepoint(&self) -> Savepoint {
        Savepoint {
            changes: self.pending.count(),
            rows_len: self.journal.len(),
            schema: self.schema.clone(),
            vclock: self.journal.vclock.clone(),
            copy: None,
        }
    }

    /// Goes on with the transaction that has begun at `start`.
    #[inline]
    pub fn resume<'a>(
        &'a mut self,
        start: &Savepoint,
        writer: Writer,
        origin: &'a Result<ReplicaId>,
        now: Timestamp,
    ) -> Atomic<'a> {
        Atomic { start: start.rows_len, ..self.atomic(writer, origin, now) }
    }

    /// Without a [savepoint](Self::savepoint), this serves to read.
    #[inline]
    pub fn atomic<'a>(
        &'a mut self,
        writer: Writer,
        origin: &'a Result<ReplicaId>,
        now: Timestamp,
    ) -> Atomic<'a> {
        let (start, fork, triggers, refusal) = (self.journal.len(), None, None, None);
        Atomic { database: self, fork, writer, origin, now, start, triggers, refusal }
    }

    pub fn changes_since(&self, savepoint: &Savepoint) -> impl DoubleEndedIterator<Item = &Change> {
        self.pending.since(savepoint.changes)
    }

    pub(super) fn roll_back_to(&mut self, savepoint: &Savepoint) {
        self.pending.undo(savepoint.changes, &mut self.catalog);
        self.journal.truncate(savepoint.rows_len);
        (self.schema, self.journal.vclock) = (savepoint.schema.clone(), savepoint.vclock.clone());
        self.rewind_versions();
    }

    pub fn abort(&mut self, start: &Savepoint) {
        drop(self.take_observer(start.changes));
        self.roll_back_to(start);
    }

    /// The transaction waits for `least`, or for what any of its rows does.
    #[inline]
    pub fn end(&mut self, Savepoint { changes, rows_len, schema, .. }: Savepoint, least: Wait) {
        self.bundle_from(rows_len, least, Before { changes, schema });
    }

    /// The bytes of the rows that have not been taken.
    #[inline]
    pub fn rows_len(&self) -> usize {
        self.journal.len()
    }

    /// Ends a transaction whose rows start at `start` in the journal.
    pub(super) fn bundle_from(&mut self, start: usize, least: Wait, before: Before) {
        if let Some(observer) = self.take_observer(before.changes) {
            self.pending.push(Change::Observed(observer));
        }
        if self.journal.len() > start
            && let Some((first, last)) = self.journal.bundle_from(start, least)
        {
            self.enqueue((first, &last), |_| before);
        }
    }

    /// A Tarantool peer can check or index existing tuples only at the start of a transaction.
    pub(super) fn check_order(
        &self,
        dml: &Dml,
        writer: Writer,
        has_written: impl FnOnce() -> bool,
    ) -> Result<()> {
        if matches!(dml.space, system::SPACE | system::INDEX)
            && !matches!(dml.write, Write::Delete { .. })
            && Self::subject_of(dml).is_some_and(|id| self.catalog.tuples(id).next().is_some())
            && has_written()
            && !self.only_renames(dml, writer)
        {
            return Err(Error::unsupported(
                "altering a space that has tuples after another write of the same transaction",
            ));
        }
        Ok(())
    }

    /// Whether a write to `_space` or `_index` leaves every field but the name as it is.
    fn only_renames(&self, dml: &Dml, writer: Writer) -> bool {
        const NAME: usize = 2;
        let Ok(Some(RowChange { old: Some(old), new: Some(new), .. })) =
            self.preview(dml, Source::Client(writer))
        else {
            return false;
        };
        let [old, new] = [&old, &new]
            .map(|row| msgpack::items(row.bytes()).enumerate().filter(|(at, _)| *at != NAME));
        old.eq(new)
    }
}

impl<'a> Atomic<'a> {
    #[inline]
    pub fn with_triggers(self, triggers: Option<&'a dyn Triggers>) -> Self {
        Self { triggers, ..self }
    }

    /// Gives the same transaction, for as long as this is borrowed.
    #[inline]
    pub fn reborrow(&mut self) -> Atomic<'_> {
        let Self { writer, origin, now, start, triggers, .. } = *self;
        let (fork, refusal) = (self.fork.as_deref_mut(), self.refusal.clone());
        Atomic { database: self.database, fork, writer, origin, now, start, triggers, refusal }
    }

    /// Gives the data as this transaction sees it.
    #[inline]
    pub fn data(&self) -> &Database {
        self.fork.as_ref().map_or(self.database, |fork| &fork.database)
    }

    pub fn is_on_fork(&self) -> bool {
        self.fork.is_some()
    }

    pub fn savepoint(&mut self) -> Result<Savepoint> {
        let copy = self.fork.as_mut().map(|fork| fork.save()).transpose()?;
        Ok(Savepoint { copy, ..self.database.savepoint() })
    }

    pub fn roll_back_to(&mut self, savepoint: &Savepoint) {
        match self.fork.as_mut().zip(savepoint.copy.as_ref()) {
            Some((fork, (copy, number))) => fork.restore(copy, *number),
            None => self.database.roll_back_to(savepoint),
        }
    }

    /// `observer` is told how the transaction ends. A transaction has one.
    pub fn observe(&mut self, observer: impl FnOnce() -> Observer) -> &Observer {
        match &mut self.fork {
            Some(fork) => fork.observer.get_or_insert_with(observer),
            None => self.database.observer.get_or_insert_with(observer),
        }
    }

    /// The caller must undo what `work` has done if that fails or panics.
    pub fn catching_panics<T>(&mut self, work: impl FnOnce(Atomic) -> T) -> thread::Result<T> {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(self.reborrow())));
        // Only a panic between two writes leaves the indexes in order.
        assert!(!self.database.is_writing, "a write panicked");
        outcome
    }

    #[inline]
    pub fn select(&mut self, select: &Select, out: &mut Data) -> Result<()> {
        let user = self.writer.user;
        match &mut self.fork {
            Some(fork) => fork.select(self.database, user, select, out),
            None => self.database.select(user, select, Visibility::Latest, out),
        }
    }

    /// Gives a space for its definition, whatever the user's rights.
    pub fn space(&self, name: &str) -> Result<&Space> {
        self.database.catalog.space_named(name)
    }

    /// This ignores the user's rights.
    pub fn spaces(&self) -> impl Iterator<Item = &Space> {
        self.database.catalog.spaces()
    }

    pub fn readable(&self, name: &str) -> Result<&Space> {
        let space = self.database.catalog.source_named(name)?;
        self.database.access(Visibility::Latest).check_space(
            self.writer.user,
            Privileges::READ,
            &space.def,
        )?;
        Ok(space)
    }

    /// This ignores the user's rights, so the tuples must not be shown.
    pub fn system_tuples(&self, space: SpaceId) -> impl Iterator<Item = &Tuple> {
        self.database.catalog.tuples(space)
    }

    pub fn check_writable(&self) -> Result<()> {
        self.origin.clone().map(drop)
    }

    pub fn id_among_masters(&self) -> Option<ReplicaId> {
        self.database.id_among_masters()
    }

    pub fn user_name(&self) -> &str {
        self.database.access(Visibility::Latest).name_of(self.writer.user).unwrap_or_default()
    }

    /// This is like [`write`](Self::write), even past the limit on memory.
    pub fn write_unmetered(&mut self, dml: &Dml) -> Result<Option<Tuple>> {
        let limit = std::mem::replace(&mut self.writer.quota.memory, usize::MAX);
        let written = self.write(dml);
        self.writer.quota.memory = limit;
        written
    }

    pub fn allow_moving_buckets(&mut self) {
        self.writer.quota.may_move_buckets = true;
    }

    /// Returns the tuple that a client would be answered with.
    #[inline]
    pub fn write(&mut self, dml: &Dml) -> Result<Option<Tuple>> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let calls_functions = self.data().calls_functions(dml);
        match self.triggers.filter(|triggers| calls_functions || triggers.watch(dml.space).is_any())
        {
            Some(triggers) => self.write_with(triggers, dml),
            None if calls_functions => Err(Error::unsupported(
                "the functions of constraints and defaults where no Lua runs; make this write through a node that has it",
            )),
            None => self.write_plainly(dml, |old, new| dml.write.answer(old, new).cloned()),
        }
    }

    /// Runs no trigger. `look` is given the old tuple and the new.
    #[inline]
    pub(super) fn write_plainly<T>(
        &mut self,
        dml: &Dml,
        look: impl FnOnce(Option<&Tuple>, Option<&Tuple>) -> T,
    ) -> Result<T> {
        if let Some(fork) = &mut self.fork {
            let (old, new) = fork.write(self.database, dml, self.writer, self.origin, self.now)?;
            return Ok(look(old.as_ref(), new.as_ref()));
        }
        let size = self.database.journal.len() - self.start;
        // Old rows have a limit of their own.
        if size > MAX_SIZE + self.database.journal.effects_len {
            return Err(Code::MEMORY_ISSUE
                .error(format!("A transaction may log {MAX_SIZE} bytes; split it into several")));
        }
        self.database.check_order(dml, self.writer, || size > 0)?;
        assert!(
            !std::mem::replace(&mut self.database.is_writing, true),
            "an earlier write panicked"
        );
        let answer = self.database.write_within(dml, self.writer, self.origin, self.now);
        self.database.is_writing = false;
        let (old, new) = self.database.tuples(answer?.0);
        Ok(look(old, new))
    }
}
