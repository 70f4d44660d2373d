//! Choosing the sparse slabs that compaction empties.
//!
//! The slabs belong to the process, so there is one evacuation at a time, and every node takes part.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::cache;
use super::pages::Slab;
use super::slabs::{self, Class};

static IS_UNDER_WAY: AtomicBool = AtomicBool::new(false);
/// The fewest free bytes since the last one ended. Another could not reclaim those either.
static RESIDUE: AtomicUsize = AtomicUsize::new(0);

/// While it lasts, its slabs give out no slots.
pub struct Evacuation {
    /// These are in order.
    slabs: Vec<Slab>,
}

/// The bytes in the free slots of slabs that are in use.
#[derive(Debug, Clone, Copy)]
pub struct Fragmentation {
    pub free: usize,
    /// The part that has come about since the last evacuation.
    pub fresh: usize,
}

impl Fragmentation {
    pub fn now() -> Self {
        let (free, residue) = (slabs::free_size(), RESIDUE.load(Ordering::Relaxed));
        if free < residue {
            RESIDUE.store(free, Ordering::Relaxed);
        }
        Self { free, fresh: free.saturating_sub(residue) }
    }
}

impl Evacuation {
    /// Returns `None` while another is under way.
    pub fn begin() -> Option<Self> {
        if IS_UNDER_WAY.swap(true, Ordering::AcqRel) {
            return None;
        }
        cache::flush();
        let mut slabs: Vec<_> = Class::all().flat_map(Class::close_sparsest).collect();
        slabs.sort_unstable();
        Some(Self { slabs })
    }

    #[inline]
    pub(super) fn is_under_way() -> bool {
        IS_UNDER_WAY.load(Ordering::Relaxed)
    }

    /// Whether what lies at `address` is to move.
    #[inline]
    pub fn covers(&self, address: usize) -> bool {
        self.slabs.binary_search(&Slab::around(address)).is_ok()
    }
}

impl Drop for Evacuation {
    fn drop(&mut self) {
        Class::all().for_each(Class::reopen);
        RESIDUE.store(slabs::free_size(), Ordering::Relaxed);
        IS_UNDER_WAY.store(false, Ordering::Release);
    }
}
