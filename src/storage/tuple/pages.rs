//! Slabs of memory from the kernel, and back to it.

#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

/// A slab starts at a multiple of its size. No kernel has larger pages.
pub const SLAB_SIZE: usize = 64 << 10;
/// Address space is mapped this much at a time. What has not been used takes no memory.
const REGION_SIZE: usize = 64 << 20;
/// Empty slabs beyond this many go back to the kernel.
const MAX_RESIDENT_SPARES: usize = 64;

/// The address of a slab, whose provenance is exposed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slab(pub usize);

struct Spares {
    resident: Vec<Slab>,
    unbacked: Vec<Slab>,
    mapped: usize,
}

static SPARES: Mutex<Spares> =
    Mutex::new(Spares { resident: Vec::new(), unbacked: Vec::new(), mapped: 0 });

/// The bytes in the slabs of the whole process, free slots included.
pub fn slab_memory() -> usize {
    let spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
    spares.mapped - spares.unbacked.len() * SLAB_SIZE
}

pub fn take() -> Slab {
    let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(slab) = spares.resident.pop() {
        return slab;
    }
    let slab = loop {
        match spares.unbacked.pop() {
            Some(slab) => break slab,
            None => {
                spares.unbacked.extend(map_region().rev());
                spares.mapped += REGION_SIZE;
            }
        }
    };
    drop(spares);
    // One call costs less than a fault for each page. Where it is refused, the faults do the same.
    let start = ptr::with_exposed_provenance_mut(slab.0);
    // SAFETY: the range is ours, and this advice changes no content.
    _ = unsafe { madvise(start, SLAB_SIZE, Advice::LinuxPopulateWrite) };
    slab
}

/// `slab` came from [`take`], and none of its slots is in use.
pub fn give_back(slab: Slab) {
    let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
    if spares.resident.len() < MAX_RESIDENT_SPARES {
        return spares.resident.push(slab);
    }
    let start = ptr::with_exposed_provenance_mut(slab.0);
    // SAFETY: the range is ours and nothing points into it. It stays mapped, and reads as zeros.
    _ = unsafe { madvise(start, SLAB_SIZE, Advice::LinuxDontNeed) };
    spares.unbacked.push(slab);
}

fn map_region() -> impl DoubleEndedIterator<Item = Slab> {
    let (len, access) = (REGION_SIZE + SLAB_SIZE, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel picks a range that is not in use.
    let mapped = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
    let Ok(start) = mapped else { handle_alloc_error(Layout::new::<[u8; REGION_SIZE]>()) };
    let first = start.expose_provenance().next_multiple_of(SLAB_SIZE);
    (first..first + REGION_SIZE).step_by(SLAB_SIZE).map(Slab)
}
