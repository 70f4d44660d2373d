//! Starting compaction, and running this node's part of it.
//!
//! The nodes of one process share their slabs, so they decide on their sum, and all take part.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tracing::debug;

use super::data::Data;
use crate::storage::{Budget, Compacting, Compaction, Evacuation, Fragmentation};

/// How long one turn compacts.
const SLICE: Duration = Duration::from_millis(3);
/// A node's part of the sum is cut to this, so that no `memtx_memory` can make the sum wrap.
const MAX_TOLERANCE: usize = 1 << 48;

/// The sum of [`Budget::tolerance`] for the nodes of this process.
static TOLERANCE: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub struct Compactor {
    /// Its part of [`TOLERANCE`].
    tolerance: usize,
    running: Option<Compaction>,
    pub is_urgent: bool,
}

impl Compactor {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Returns an evacuation if one is to begin. It ends when the last node has dropped it.
    pub fn check(&mut self, budget: &Budget) -> Option<Arc<Evacuation>> {
        let own = budget.tolerance().min(MAX_TOLERANCE);
        let change = own.wrapping_sub(std::mem::replace(&mut self.tolerance, own));
        let total = TOLERANCE.fetch_add(change, Ordering::Relaxed).wrapping_add(change);
        let compacting = budget.compacting(Fragmentation::now(), total);
        self.is_urgent = compacting == Compacting::Urgent && self.is_running();
        // Under readers that hold too much, the old copies of what moves would only add to that.
        (compacting != Compacting::Needless && !budget.is_exceeded())
            .then(Evacuation::begin)?
            .map(Arc::new)
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        TOLERANCE.fetch_sub(self.tolerance, Ordering::Relaxed);
    }
}

impl Data {
    pub(super) fn join_evacuation(&mut self, evacuation: Arc<Evacuation>) {
        self.memory.compactor.running = Some(self.database.begin_compaction(evacuation));
        self.memory.wants_turn = true;
    }

    pub(super) fn compact(&mut self) {
        let Some(compaction) = &mut self.memory.compactor.running else { return };
        let deadline = self.env.now() + SLICE;
        let moves = self.database.compact(compaction, &|| self.env.now() < deadline);
        let is_done = compaction.is_done();
        self.publish_data();
        self.database.retained().add_displaced_by(&moves);
        if is_done
            || self.memory.is_under_pressure()
            || self.memory.budget.is_exceeded() && self.publisher.is_showing()
        {
            self.memory.compactor.running = None;
            debug!("compacted; {} bytes in slabs are free", Fragmentation::now().free);
            // The published `_bucket` has the old copies.
            self.settle();
        }
    }
}
