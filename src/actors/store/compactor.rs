//! Starting compaction, and running this node's part of it.
//!
//! The nodes of one process share their slabs, so they decide on their sum, and all take part.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use actix::{Context, Handler, Message, WeakAddr};
use tracing::debug;

use super::{Data, Store};
use crate::actors::Core;
use crate::storage::{Budget, Compacting, Compaction, Evacuation, Fragmentation};

/// How long one turn compacts.
const SLICE: Duration = Duration::from_millis(3);
/// A node's part of the sum is cut to this, so that no `memtx_memory` can make the sum wrap.
const MAX_TOLERANCE: usize = 1 << 48;

/// The sum of [`Budget::tolerance`] for the nodes of this process.
static TOLERANCE: AtomicUsize = AtomicUsize::new(0);

fn stores() -> MutexGuard<'static, Vec<WeakAddr<Store>>> {
    static STORES: Mutex<Vec<WeakAddr<Store>>> = Mutex::new(Vec::new());
    STORES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub struct Compactor {
    /// Its part of [`TOLERANCE`]. It is 0 before the first check.
    tolerance: usize,
    running: Option<Compaction>,
    pub is_urgent: bool,
}

/// The evacuation ends when the last node has dropped it.
#[derive(Message)]
#[rtype(result = "()")]
struct Evacuate(Arc<Evacuation>);

impl Compactor {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn check(&mut self, budget: &Budget, core: &Core) {
        if self.tolerance == 0 {
            let mut stores = stores();
            stores.retain(|store| store.upgrade().is_some());
            stores.push(core.store.downgrade());
        }
        let own = budget.tolerance().min(MAX_TOLERANCE);
        let change = own.wrapping_sub(std::mem::replace(&mut self.tolerance, own));
        let total = TOLERANCE.fetch_add(change, Ordering::Relaxed).wrapping_add(change);
        let compacting = budget.compacting(Fragmentation::now(), total);
        self.is_urgent = compacting == Compacting::Urgent && self.is_running();
        // Under readers that hold too much, the old copies of what moves would only add to that.
        if compacting != Compacting::Needless
            && !budget.is_exceeded()
            && let Some(evacuation) = Evacuation::begin().map(Arc::new)
        {
            for store in stores().iter().filter_map(WeakAddr::upgrade) {
                store.do_send(Evacuate(evacuation.clone()));
            }
        }
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        TOLERANCE.fetch_sub(self.tolerance, Ordering::Relaxed);
    }
}

impl Data {
    pub(super) fn compact(&mut self) {
        let Some(compaction) = &mut self.memory.compactor.running else { return };
        let deadline = Instant::now() + SLICE;
        let moves = self.database.compact(compaction, &|| Instant::now() < deadline);
        match &mut self.publisher {
            Some(publisher) => publisher.compact(&mut self.database, compaction, moves, SLICE),
            None => self.database.retained().add_displaced_by(&moves),
        }
        if compaction.is_done() || self.memory.is_under_pressure() {
            self.memory.compactor.running = None;
            debug!("compacted; {} bytes in slabs are free", Fragmentation::now().free);
            // The published `_bucket` has the old copies.
            self.announce();
        }
    }
}

impl Handler<Evacuate> for Store {
    type Result = ();

    fn handle(&mut self, Evacuate(evacuation): Evacuate, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        data.memory.compactor.running = Some(data.database.begin_compaction(evacuation));
        self.request_turn();
    }
}
