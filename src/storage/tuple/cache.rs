//! Each thread's list of free slots, which spares all but a few allocations the lock of their class.

use std::cell::RefCell;

use super::evacuation::Evacuation;
use super::slabs::{Class, Slot};
use crate::storage::prefetch;

/// The most bytes that a thread stocks of one class: what a batch of writes frees, and the next takes.
const MAX_FREE: usize = 256 << 10;
/// A batch that copies its paths frees, and takes again, so many bytes of nodes.
const MAX_RECYCLED: usize = 2 << 20;
/// How many slots are fetched at a time. A thread that only frees keeps no more than this, since
/// each may be all that keeps a slab from going back.
const HANDFUL: usize = 64;
const MAX_PREFETCHED: usize = 128;

#[derive(Default)]
struct FreeList {
    slots: Vec<Slot>,
    /// It has overflowed, and nothing has been taken since.
    is_draining: bool,
}

struct FreeLists([FreeList; Class::COUNT]);

impl FreeLists {
    fn flush(&mut self) {
        for (class, free_list) in Class::all().zip(&mut self.0) {
            if !free_list.slots.is_empty() {
                class.give_back(free_list.slots.drain(..));
            }
        }
    }
}

impl Drop for FreeLists {
    fn drop(&mut self) {
        self.flush();
    }
}

thread_local! {
    static FREE_LISTS: RefCell<FreeLists> = const {
        RefCell::new(FreeLists([const { FreeList { slots: Vec::new(), is_draining: false } }; _]))
    };
}

/// A thread that is ending has no stocks any more, and gets one for a single use.
#[inline]
fn with_free_list<T>(class: Class, work: impl Fn(&mut FreeList) -> T) -> T {
    FREE_LISTS
        .try_with(|free_lists| work(&mut free_lists.borrow_mut().0[class.position()]))
        .unwrap_or_else(|_| {
            let mut free_list = FreeList::default();
            let result = work(&mut free_list);
            class.give_back(free_list.slots);
            result
        })
}

/// Gives back all that this thread stocks.
pub fn flush() {
    FREE_LISTS.with_borrow_mut(FreeLists::flush);
}

#[inline]
pub fn allocate(class: Class) -> Slot {
    with_free_list(class, |free_list| {
        free_list.is_draining = false;
        if free_list.slots.is_empty() {
            class.take(HANDFUL, &mut free_list.slots);
        }
        let slot = free_list.slots.pop().expect("a class gives at least one slot");
        // A slot has mostly left the cache since it was freed.
        if let Some(next) = free_list.slots.last() {
            prefetch::bytes(next.as_ptr(), class.size().min(MAX_PREFETCHED) + 1);
        }
        slot
    })
}

#[inline]
pub fn release(class: Class, slot: Slot) {
    release_up_to(MAX_FREE, class, slot);
}

/// This is like [`release`], for a node that the next writes will need again.
#[inline]
pub fn recycle(class: Class, slot: Slot) {
    release_up_to(MAX_RECYCLED, class, slot);
}

#[inline]
fn release_up_to(max_size: usize, class: Class, slot: Slot) {
    // From the list, a slot of a slab that is being emptied would be used again.
    if Evacuation::is_under_way() {
        return class.give_back([slot]);
    }
    with_free_list(class, |free_list| {
        free_list.slots.push(slot);
        let len = free_list.slots.len();
        if len * class.size() > max_size || free_list.is_draining && len > HANDFUL {
            free_list.is_draining = true;
            class.give_back(free_list.slots.drain(..));
        }
    });
}
