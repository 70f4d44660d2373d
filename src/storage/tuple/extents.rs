//! Runs of whole pages, for tuples that are too large for a slab.
//!
//! A freed run goes back to the kernel whatever its neighbours do, so these tuples never have to move.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::pages::{self, REGION_SIZE};

/// Freed runs stay resident up to this many bytes, since the next write often wants the same size.
const MAX_RESIDENT_SPARES: usize = 8 << 20;
/// A longer run is a mapping of its own. The kernel allows too few mappings for the shorter ones.
const MAX_IN_REGION: usize = 4 << 20;

struct Spares {
    /// The oldest is first.
    resident: VecDeque<Range<usize>>,
    resident_size: usize,
    /// The addresses, by length.
    unbacked: BTreeMap<usize, Vec<usize>>,
    /// What is left of the newest region.
    unused: Range<usize>,
}

fn spares() -> MutexGuard<'static, Spares> {
    static SPARES: Mutex<Spares> = Mutex::new(Spares {
        resident: VecDeque::new(),
        resident_size: 0,
        unbacked: BTreeMap::new(),
        unused: 0..0,
    });
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The length of the run that holds `size` bytes. It rises in sixteen steps for each doubling.
pub fn len_for(size: usize) -> usize {
    size.next_multiple_of((size.next_power_of_two() / 32).max(rustix::param::page_size()))
}

/// Returns the address, whose provenance is exposed.
pub fn take(size: usize) -> usize {
    let len = len_for(size);
    if len > MAX_IN_REGION {
        return pages::map_small_pages(len);
    }
    let mut spares = spares();
    let resident = spares.resident.iter().rposition(|run| run.len() == len);
    if let Some(run) = resident.and_then(|at| spares.resident.remove(at)) {
        spares.resident_size -= len;
        return run.start;
    }
    let start = spares.unbacked.get_mut(&len).and_then(Vec::pop).unwrap_or_else(|| {
        if spares.unused.len() < len {
            let region = pages::map_small_pages(REGION_SIZE);
            spares.unused = region..region + REGION_SIZE;
        }
        spares.unused.start += len;
        spares.unused.start - len
    });
    drop(spares);
    pages::populate(start..start + len);
    start
}

/// `start` came from [`take`] with this `size`, and nothing points into the run.
pub fn give_back(start: usize, size: usize) {
    let run = start..start + len_for(size);
    if run.len() > MAX_IN_REGION {
        return pages::unmap(run);
    }
    let mut spares = spares();
    spares.resident_size += run.len();
    spares.resident.push_back(run);
    while spares.resident_size > MAX_RESIDENT_SPARES
        && let Some(oldest) = spares.resident.pop_front()
    {
        spares.resident_size -= oldest.len();
        spares.unbacked.entry(oldest.len()).or_default().push(oldest.start);
        pages::discard(oldest);
    }
}
