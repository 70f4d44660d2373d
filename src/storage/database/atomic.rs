//! Transactions that run in one go on the real data: a host's closures and procedures.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use super::{Before, Database, Visibility};
use crate::proto::{Code, Dml, Error, ReplicaId, Result, SpaceId, Timestamp, Wait, Write};
use crate::storage::dml::Writer;
use crate::storage::schema::{Privileges, system};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;

/// The rows of one transaction. A replica takes up to 1 GiB, counted with its own overhead.
const MAX_SIZE: usize = 128 << 20;

/// An open transaction. Nothing else touches the data meanwhile.
pub struct Atomic<'a> {
    database: &'a mut Database,
    writer: Writer,
    origin: &'a Result<ReplicaId>,
    now: Timestamp,
    /// Its rows start here in the journal.
    start: usize,
    is_writing: &'a Cell<bool>,
    /// Why it may write nothing, not even to a local space.
    pub refusal: Option<Error>,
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
        let (before, start, is_writing) = (self.mark(), self.journal.len(), &Cell::new(false));
        let atomic =
            Atomic { database: self, writer, origin, now, start, is_writing, refusal: None };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(atomic)));
        // Only a panic between two writes leaves the indexes in order.
        assert!(!is_writing.get(), "a write panicked");
        if matches!(outcome, Ok(Ok(_))) {
            self.bundle_from(
                start,
                Wait::Nothing,
                Before { changes: before.changes, schema: before.schema },
            );
        } else {
            self.pending.undo(before.changes, &mut self.catalog);
            self.journal.truncate(start);
            (self.schema, self.journal.vclock) = (before.schema, before.vclock);
            self.rewind_versions();
        }
        outcome
    }

    /// Ends a transaction whose rows start at `start` in the journal.
    pub(super) fn bundle_from(&mut self, start: usize, least: Wait, before: Before) {
        if self.journal.len() > start
            && let Some((first, last)) = self.journal.bundle_from(start, least)
        {
            self.enqueue((first, &last), |_| before);
        }
    }

    /// A Tarantool peer can check or index existing tuples only at the start of a transaction.
    pub(super) fn check_order(&self, dml: &Dml, has_written: impl FnOnce() -> bool) -> Result<()> {
        if matches!(dml.space, system::SPACE | system::INDEX)
            && !matches!(dml.write, Write::Delete { .. })
            && Self::subject_of(dml).is_some_and(|id| self.catalog.tuples(id).next().is_some())
            && has_written()
        {
            return Err(Error::unsupported(
                "altering a space that has tuples after another write of the same transaction",
            ));
        }
        Ok(())
    }
}

impl Atomic<'_> {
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
    pub fn write(&mut self, dml: &Dml) -> Result<Option<Tuple>> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let size = self.database.journal.len() - self.start;
        if size > MAX_SIZE {
            return Err(Code::MEMORY_ISSUE
                .error(format!("A transaction may log {MAX_SIZE} bytes; split it into several")));
        }
        self.database.check_order(dml, || size > 0)?;
        assert!(!self.is_writing.replace(true), "an earlier write panicked");
        let answer = self.database.write_within(dml, self.writer, self.origin, self.now);
        self.is_writing.set(false);
        Ok(self.database.tuple(answer?.0).cloned())
    }
}
