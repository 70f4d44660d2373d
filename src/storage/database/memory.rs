//! The memory of one database: its limit, the old data that readers hold, and compaction.

use std::sync::Arc;

use super::Database;
use crate::proto::{Code, Error, Result};
use crate::storage::compaction::Compaction;
use crate::storage::dml::{Source, Writer};
use crate::storage::pending::Change;
use crate::storage::retained::Retained;
use crate::storage::tuple::Evacuation;

/// This is about how many bytes of nodes one change copies, in a few indexes.
const NODES_PER_CHANGE: usize = 4096;

impl Database {
    /// The bytes in tuples and indexes.
    pub fn memory(&self) -> usize {
        self.catalog.memory()
    }

    /// A client's write may not grow the data beyond the quota. One that shrinks it is always fine.
    #[inline]
    pub(super) fn check_memory(&self, source: Source, before: usize) -> Result<()> {
        let (Source::Client(Writer { quota, .. }), after) = (source, self.catalog.memory()) else {
            return Ok(());
        };
        if after > quota.memory.max(before) {
            return Err(out_of_memory(after - before, quota.memory));
        }
        // A rewritten row takes no more than before, but the view keeps the old one too.
        if self.is_pinned_by_views && after >= before && quota.memory != usize::MAX {
            return Err(pinned_by_views());
        }
        Ok(())
    }

    /// While the host's views hold too much old data, clients may only shrink the data.
    pub fn set_pinned_by_views(&mut self, is_pinned: bool) {
        self.is_pinned_by_views = is_pinned;
    }

    /// Old data is tracked from the first call on, which spares a load and a fork the cost.
    pub fn retained(&mut self) -> &mut Retained {
        self.pending.retained.get_or_insert_default()
    }

    /// The bytes of the tree nodes that only readers hold. It looks at every index.
    pub fn retained_nodes(&self) -> usize {
        let is_mirrored = self.pending.mirror.is_some();
        let nodes: usize = self.spaces().map(|space| space.retained_nodes(is_mirrored)).sum();
        if !is_mirrored {
            return nodes;
        }
        // No reader could let go of what the mirror holds until the pending changes commit.
        let changes = self.pending.iter().filter(|it| matches!(it, Change::Tuple { .. })).count();
        let indexes = self.spaces().flat_map(|space| space.indexes());
        nodes.saturating_sub(
            (changes * NODES_PER_CHANGE).min(indexes.map(|it| it.entries.size()).sum()),
        )
    }

    /// Frees what is kept only to make reads behind many pending changes cheap.
    pub fn forget_committed_copy(&mut self) {
        self.pending.forget_copy();
    }

    /// How many changes have committed.
    pub fn committed_changes(&self) -> usize {
        self.pending.committed_count()
    }

    /// The bytes of the tuples that pending changes have displaced.
    pub fn displaced_size(&self) -> usize {
        self.pending.displaced_size()
    }

    /// Whether a checkpoint or a join is reading.
    pub fn has_read_views(&self) -> bool {
        self.catalog.read_views.are_any()
    }

    /// Asks them to give up; see [`ReadView::is_revoked`](crate::storage::ReadView::is_revoked).
    pub fn revoke_read_views(&self) {
        self.catalog.read_views.revoke();
    }

    pub fn begin_compaction(&self, evacuation: Arc<Evacuation>) -> Compaction {
        Compaction::new(evacuation, &self.catalog)
    }

    /// Goes on while it `has_time`. Returns the moves of tuples.
    pub fn compact(
        &mut self,
        compaction: &mut Compaction,
        has_time: &impl Fn() -> bool,
    ) -> Vec<Change> {
        self.forget_committed_copy();
        compaction.move_nodes(&mut self.catalog, has_time);
        let moves = compaction.move_tuples(&mut self.catalog, &self.pending, has_time);
        compaction.take_touched().into_iter().for_each(|space| self.note_copies(space));
        if self.has_pending() {
            // A cut would keep the old tuples until those commit, which may take long.
            self.forget_cuts();
            self.pending.mirror.iter_mut().for_each(|mirror| mirror.repeat(moves.iter()));
        }
        moves
    }
}

#[cold]
fn out_of_memory(size: usize, limit: usize) -> Error {
    Code::MEMORY_ISSUE.error(format!(
        "Failed to allocate {size} bytes in memtx_memory for tuple: all {limit} are in use; raise the option or delete data"
    ))
}

#[cold]
fn pinned_by_views() -> Error {
    Code::MEMORY_ISSUE.error(
        "Failed to allocate memory in memtx_memory for tuple: the views that the application keeps hold too many old rows; drop them, or raise the option",
    )
}
