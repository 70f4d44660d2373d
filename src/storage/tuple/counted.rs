//! A counted value in a slab.
//!
//! Tree nodes are kept so because a general allocator cannot say which of its pages are sparse, and
//! what deleted rows leave of an index would stay resident.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::cache;
use super::slabs::{Class, Slot};

#[repr(C)]
struct Inner<T> {
    owners: AtomicUsize,
    value: T,
}

/// This bit of a pointer is its mark. Slots are aligned, so no address has it.
const MARK: usize = 1;

/// This is like `Arc`, without weak references. Each pointer can carry a mark, which its clones inherit.
pub struct Counted<T>(NonNull<Inner<T>>, PhantomData<T>);

// SAFETY: as for `Arc`. The count is atomic, and any thread may free a slot.
unsafe impl<T: Send + Sync> Send for Counted<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Counted<T> {}

impl<T> Counted<T> {
    const CLASS: Class = {
        assert!(align_of::<Inner<T>>() <= Class::ALIGNMENT);
        Class::of(size_of::<Inner<T>>()).expect("it fits a slot")
    };
    /// The memory that one takes.
    pub const SIZE: usize = Self::CLASS.size();

    #[inline]
    pub fn new(value: T) -> Self {
        let place = Self::free_slot();
        // SAFETY: the slot is free, and `CLASS` has checked its size and its alignment.
        unsafe { place.write(Inner { owners: AtomicUsize::new(1), value }) };
        Self(place, PhantomData)
    }

    /// Copies the bytes of the value to a new slot.
    ///
    /// # Safety
    ///
    /// The two values then own the same things. The caller must see to it that only one of them drops those.
    #[inline]
    pub unsafe fn duplicate(&self) -> Self {
        let place = Self::free_slot();
        // SAFETY: as in `new`. A shared value is not written to, so it can be read.
        unsafe {
            (&raw mut (*place.as_ptr()).owners).write(AtomicUsize::new(1));
            (&raw mut (*place.as_ptr()).value).copy_from_nonoverlapping(&**self, 1);
        }
        Self(place, PhantomData)
    }

    #[inline]
    fn free_slot() -> NonNull<Inner<T>> {
        NonNull::new(cache::allocate(Self::CLASS).as_ptr().cast()).expect("no slab is at address 0")
    }

    #[inline(always)]
    fn place(&self) -> *mut Inner<T> {
        self.0.as_ptr().map_addr(|address| address & !MARK)
    }

    #[inline(always)]
    pub fn is_marked(&self) -> bool {
        self.0.addr().get() & MARK != 0
    }

    #[inline(always)]
    pub fn mark(&mut self) {
        self.0 = self.0.map_addr(|address| address | MARK);
    }

    pub fn unmark(&mut self) {
        self.0 = NonNull::new(self.place()).expect("no slab is at address 0");
    }

    #[inline(always)]
    fn inner(&self) -> &Inner<T> {
        // SAFETY: `new` wrote it, and it is freed only after its last owner has gone.
        unsafe { &*self.place() }
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.place().addr()
    }

    #[inline(always)]
    pub fn is_unique(&self) -> bool {
        self.inner().owners.load(Ordering::Acquire) == 1
    }

    /// The value, after `unshare` has left an unshared pointer without a mark if that was needed.
    #[inline(always)]
    pub fn make_mut(&mut self, unshare: impl FnOnce(&mut Self)) -> &mut T {
        if self.is_marked() || !self.is_unique() {
            unshare(self);
            assert!(!self.is_marked() && self.is_unique());
        }
        // SAFETY: this is the only owner, and no other can appear while it is borrowed mutably.
        unsafe { &mut self.0.as_mut().value }
    }

    /// Frees the slot without dropping the value, if this is the only owner.
    #[inline]
    pub fn forget_if_unique(self) -> Result<(), Self> {
        if !self.is_unique() {
            return Err(self);
        }
        cache::recycle(Self::CLASS, Slot::at(ManuallyDrop::new(self).place().cast()));
        Ok(())
    }

    /// Of all owners that call this, the last gets the value.
    #[inline]
    pub fn into_inner(self) -> Option<T> {
        // SAFETY: it is neither used nor dropped afterwards.
        unsafe { ManuallyDrop::new(self).release() }
    }

    /// # Safety
    ///
    /// It must not be used afterwards.
    #[inline]
    unsafe fn release(&mut self) -> Option<T> {
        // What the other owners read happens before the memory is used again.
        if self.inner().owners.fetch_sub(1, Ordering::AcqRel) != 1 {
            return None;
        }
        // SAFETY: this was the last owner, so the value is moved out once.
        let Inner { value, .. } = unsafe { self.place().read() };
        cache::release(Self::CLASS, Slot::at(self.place().cast()));
        Some(value)
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner().value
    }
}

impl<T> Clone for Counted<T> {
    #[inline]
    fn clone(&self) -> Self {
        // The count has 64 bits, which no process lives long enough to wrap.
        const { assert!(usize::BITS >= 64) };
        self.inner().owners.fetch_add(1, Ordering::Relaxed);
        Self(self.0, PhantomData)
    }
}

impl<T> Drop for Counted<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: nothing follows a drop.
        drop(unsafe { self.release() });
    }
}
