//! Memory from the kernel, and back to it.

#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// A slab starts at a multiple of its size. No kernel has larger pages.
pub const SLAB_SIZE: usize = 64 << 10;
/// Address space is mapped this much at a time. What has not been used takes no memory.
pub const REGION_SIZE: usize = 64 << 20;
/// Empty slabs beyond this many go back to the kernel.
const MAX_RESIDENT_SPARES: usize = 64;

/// The address of a slab, whose provenance is exposed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slab(pub usize);

impl Slab {
    #[inline]
    pub fn around(address: usize) -> Self {
        Self(address - address % SLAB_SIZE)
    }

    fn range(self) -> Range<usize> {
        self.0..self.0 + SLAB_SIZE
    }
}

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
    populate(slab.range());
    slab
}

/// `slab` came from [`take`], and none of its slots is in use.
pub fn give_back(slab: Slab) {
    let mut spares = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
    if spares.resident.len() < MAX_RESIDENT_SPARES {
        return spares.resident.push(slab);
    }
    discard(slab.range());
    spares.unbacked.push(slab);
}

fn map_region() -> impl DoubleEndedIterator<Item = Slab> {
    let first = map(REGION_SIZE + SLAB_SIZE).next_multiple_of(SLAB_SIZE);
    (first..first + REGION_SIZE).step_by(SLAB_SIZE).map(Slab)
}

fn map(len: usize) -> usize {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks a range that is not in use.
    let mapped = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
    let Ok(start) = mapped else { handle_alloc_error(Layout::new::<[u8; REGION_SIZE]>()) };
    start.expose_provenance()
}

/// A huge page would make the freed runs around a live one resident again.
pub(super) fn map_small_pages(len: usize) -> usize {
    let start = map(len);
    // SAFETY: the range is ours, and this advice changes no content.
    _ = unsafe { madvise(ptr::with_exposed_provenance_mut(start), len, Advice::LinuxNoHugepage) };
    start
}

/// One call costs less than a fault for each page. Where it is refused, the faults do the same.
pub(super) fn populate(range: Range<usize>) {
    let start = ptr::with_exposed_provenance_mut(range.start);
    // SAFETY: this advice changes no content.
    _ = unsafe { madvise(start, range.len(), Advice::LinuxPopulateWrite) };
}

/// `range` was mapped here, and nothing points into it.
pub(super) fn discard(range: Range<usize>) {
    let start = ptr::with_exposed_provenance_mut(range.start);
    // SAFETY: the range is ours and not in use. It stays mapped, and reads as zeros.
    _ = unsafe { madvise(start, range.len(), Advice::LinuxDontNeed) };
}

/// `range` is a whole mapping that was made here, and nothing points into it.
pub(super) fn unmap(range: Range<usize>) {
    // SAFETY: the range is ours and not in use.
    _ = unsafe { munmap(ptr::with_exposed_provenance_mut(range.start), range.len()) };
}
