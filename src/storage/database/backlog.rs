//! Recovery's short cut for long runs of INSERT and REPLACE: collect the tuples, sort them once, and
//! merge them into full leaves. That takes under half the time of a descent for each.

use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::Database;
use crate::proto::{Dml, Error, Header, RowMeta, SpaceId, Statement, Wait, Write};
use crate::storage::Author;
use crate::storage::Dialect;
use crate::storage::index::Arrival;
use crate::storage::schema::{Engine, system};
use crate::storage::space::{OnExisting, Space};
use crate::storage::tuple::Tuple;

/// A tuple that a later one replaces is freed only at the merge, and its slab may stay for good. So
/// within these sizes a backlog is kept in proportion to the data, unless its rows have proved new.
const SIZES: RangeInclusive<usize> = 4 << 20..=256 << 20;

/// Rows that count as applied, but that are in no index yet. Nothing else may touch the data until
/// it is flushed.
#[derive(Default)]
pub struct Backlog {
    /// Each space's arrivals come with the memory of their tuples.
    spaces: HashMap<SpaceId, (Vec<Arrival>, usize)>,
    /// Each block came from this offset.
    offsets: Vec<u64>,
    size: usize,
    limit: usize,
}

impl Backlog {
    pub fn is_full(&self) -> bool {
        self.size >= self.limit.clamp(*SIZES.start(), *SIZES.end())
    }
}

#[inline]
fn whole_tuple<'a>(statement: &'a Statement) -> Option<(SpaceId, &'a [u8], OnExisting)> {
    match statement.write()? {
        Dml { space, write: Write::Insert { tuple } } => Some((*space, tuple, OnExisting::Refuse)),
        Dml { space, write: Write::Replace { tuple } } => {
            Some((*space, tuple, OnExisting::Replace))
        }
        _ => None,
    }
}

/// Whether a row with this metadata has simply run after the one before it.
#[cold]
fn is_in_turn(meta: &[u8]) -> bool {
    RowMeta { context: None, timestamp: None, ..RowMeta::decode(meta) }.is_empty()
}

impl Database {
    /// `id`, if a tuple that is put there has no effect beyond its indexes, and stands for good.
    fn plain_space(&self, id: SpaceId, dialect: Dialect) -> Option<&Space> {
        self.catalog.find(id).filter(|space| {
            !system::contains(id)
                && space.def.engine == Engine::Memtx
                && !space.def.is_synchronous
                && self.schema.registry.binding(id).is_none()
                && space.primary().is_ok()
                && !space.may_have_twins()
                && !(dialect.author == Author::FirstLycosa && space.has_collated_key())
        })
    }

    /// Adds the block from `offset` to `backlog`, if all its statements qualify; otherwise none of
    /// them. No change may be pending.
    pub fn defer(
        &mut self,
        (block, dialect): (&[Statement], Dialect),
        offset: u64,
        backlog: &mut Backlog,
    ) -> bool {
        let runs =
            block.chunk_by(|a, b| a.write().map(|dml| dml.space) == b.write().map(|dml| dml.space));
        let space_of = |run: &[Statement]| self.plain_space(run[0].write()?.space, dialect);
        let mut vclock = self.journal.vclock.clone();
        let needs_old_tuples =
            |space: &Space| self.is_versioned() && self.versions.keeps_whole_writes(space);
        let mut qualifies = |space: &Space, statement: &Statement| {
            let header @ Header { origin, lsn, .. } = statement.row.header;
            let is_new = *lsn > vclock.get(*origin);
            vclock.set(*origin, *lsn);
            is_new
                && header.wait() == Wait::Nothing
                && statement.meta.is_none_or(is_in_turn)
                && whole_tuple(statement).is_some_and(|(_, tuple, on_existing)| {
                    space.format.check(tuple).is_ok()
                        && !(on_existing == OnExisting::Replace && needs_old_tuples(space))
                })
        };
        let is_plain = |run: &[Statement]| {
            space_of(run)
                .is_some_and(|space| run.iter().all(|statement| qualifies(space, statement)))
        };
        if !runs.clone().all(is_plain) {
            return false;
        }

        let source = backlog.offsets.len() as u32;
        backlog.offsets.push(offset);
        for (space, run) in runs.filter_map(|run| Some((space_of(run)?, run))) {
            let (arrivals, memory) = backlog.spaces.entry(space.def.id).or_default();
            for (_, tuple, on_existing) in run.iter().filter_map(whole_tuple) {
                let tuple = Tuple::new(tuple);
                *memory += tuple.memory();
                backlog.size += tuple.memory() + size_of::<Arrival>();
                arrivals.push(space.arrival(tuple, on_existing, arrivals.len(), source));
            }
        }
        let advanced = vclock.components().filter(|(id, lsn)| *lsn > self.journal.vclock.get(*id));
        advanced.for_each(|(origin, lsn)| self.limbo.note(origin, lsn));
        self.journal.vclock = vclock;
        self.remember_deferred(block);
        true
    }

    fn remember_deferred(&mut self, block: &[Statement]) {
        let is_versioned = self.is_versioned();
        let statements = block.iter().filter(|it| is_versioned || it.meta.is_some());
        for statement in statements.filter(|it| !it.row.header.is_local) {
            let meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
            let row = self.stamp_logged(statement.row.header, &meta);
            if let Some(dml) = statement.write().filter(|_| is_versioned) {
                self.remember_from(self.pending.count(), row, dml);
            }
        }
        self.versions.commit(&self.journal.vclock, self.roster());
    }

    /// Empties `backlog` into the indexes. An error comes with the offset of the block that caused
    /// it, or where that cannot be told, of the last. The data is then of no further use.
    pub fn flush(&mut self, backlog: &mut Backlog) -> Result<(), (u64, Error)> {
        backlog.spaces.keys().for_each(|id| self.spellings.forget(*id));
        let (before, mut source) = (self.memory(), backlog.offsets.len().saturating_sub(1) as u32);
        for (id, (arrivals, memory)) in backlog.spaces.drain() {
            let absorbed =
                self.catalog.modify(id, |space| space.absorb(arrivals, memory, &mut source));
            absorbed.map_err(|error| (backlog.offsets[source as usize], error))?;
        }
        (backlog.size, backlog.offsets) = (0, Vec::new());
        backlog.limit = (self.memory() / 4).max(2 * self.memory().saturating_sub(before));
        Ok(())
    }
}
