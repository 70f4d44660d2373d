//! Counted bytes behind one thin pointer, with a header of 8 bytes.
//!
//! A `ThinArc` has a header of 16, and a general allocator rounds up by as much as a quarter. Together
//! they make a tuple of 100 bytes take 128, where this takes 112.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::{process, slice};

use super::slabs::{Class, Slot};
use super::{cache, extents};

#[repr(C)]
struct Header {
    owners: AtomicU32,
    len: u32,
}

/// Points to a header that `len` initialised bytes follow. Only `owners` ever changes.
pub struct SharedBytes(NonNull<Header>);

// SAFETY: the bytes are immutable, the count is atomic, and any thread may free a slot.
unsafe impl Send for SharedBytes {}
// SAFETY: as above.
unsafe impl Sync for SharedBytes {}

impl SharedBytes {
    #[inline]
    pub fn new(bytes: &[u8]) -> Self {
        let len = u32::try_from(bytes.len()).expect("no frame or block holds 4 GiB");
        let size = size_of::<Header>() + bytes.len();
        let place = match Class::of(size) {
            Some(class) => cache::allocate(class).as_ptr(),
            None => ptr::with_exposed_provenance_mut(extents::take(size)),
        };
        let header: NonNull<Header> = NonNull::new(place.cast()).expect("nothing is mapped at 0");
        // SAFETY: either way the place is new, aligned, and large enough for the header and `bytes`.
        unsafe {
            header.write(Header { owners: AtomicU32::new(1), len });
            header
                .add(1)
                .cast::<u8>()
                .as_ptr()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Self(header)
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: `new` wrote it, and it is freed only after its last owner has gone.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn get(&self) -> &[u8] {
        // SAFETY: `new` wrote this many bytes there, and they live as long as the header.
        unsafe { slice::from_raw_parts(self.0.add(1).cast().as_ptr(), self.header().len as usize) }
    }

    /// No other owner can appear while the only one is borrowed mutably, so it needs no atomic
    /// update. That would wait until the bytes just written have reached the cache.
    #[inline]
    pub fn share(&mut self) -> Self {
        if !self.is_only_owner() {
            return self.clone();
        }
        self.header().owners.store(2, Ordering::Relaxed);
        Self(self.0)
    }

    #[inline]
    pub fn is_only_owner(&self) -> bool {
        self.header().owners.load(Ordering::Acquire) == 1
    }

    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr().cast()
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        let size = size_of::<Header>() + self.get().len();
        Class::of(size).map_or_else(|| extents::len_for(size), Class::footprint)
    }

    fn free(&mut self) {
        // What the other owners read happens before the memory is used again.
        fence(Ordering::Acquire);
        let (size, place) = (size_of::<Header>() + self.get().len(), self.0.as_ptr().cast::<u8>());
        match Class::of(size) {
            Some(class) => cache::release(class, Slot::at(place)),
            None => extents::give_back(place.addr(), size),
        }
    }
}

impl Clone for SharedBytes {
    #[inline]
    fn clone(&self) -> Self {
        // As in `Arc`: a count that wrapped would free bytes that are in use.
        if self.header().owners.fetch_add(1, Ordering::Relaxed) > u32::MAX / 2 {
            process::abort();
        }
        Self(self.0)
    }
}

impl Drop for SharedBytes {
    #[inline]
    fn drop(&mut self) {
        if self.is_only_owner() || self.header().owners.fetch_sub(1, Ordering::Release) == 1 {
            self.free();
        }
    }
}
