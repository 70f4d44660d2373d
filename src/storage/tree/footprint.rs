//! Counting the nodes of a tree, and those that only its clones still hold.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use super::{Item, Slots};
use crate::storage::tuple::Counted;

/// What a clone of a tree takes outside its nodes, with its part of the space around it.
pub const CLONE_SIZE: usize = 256;

thread_local! {
    static COPIED: Cell<usize> = const { Cell::new(0) };
}

/// The bytes that this thread has ever copied on write. No [`Family`] grows apart from its tree faster.
pub fn copied_on_write() -> usize {
    COPIED.get()
}

pub fn note_copy(size: usize) {
    COPIED.set(COPIED.get() + size);
}

/// Every node of a tree is counted in this.
#[derive(Default, Clone)]
pub struct Footprint {
    /// The bytes in this tree's nodes.
    pub own: usize,
    /// The bytes in the nodes of this tree and all its clones, on whichever thread.
    family: Arc<AtomicUsize>,
}

/// A tree and its clones. It keeps none of them alive.
pub struct Family(Weak<AtomicUsize>);

impl Family {
    /// 0 once the last of them has gone.
    pub fn memory(&self) -> usize {
        let nodes = self.0.upgrade().map_or(0, |size| size.load(Ordering::Relaxed));
        nodes + self.0.strong_count() * CLONE_SIZE
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

pub(super) type Shared<T, const N: usize> = Counted<Slots<T, N>>;

impl Footprint {
    pub fn family(&self) -> Family {
        Family(Arc::downgrade(&self.family))
    }

    pub(super) fn add<T, const N: usize>(&mut self, slots: Slots<T, N>) -> Shared<T, N> {
        self.own += Shared::<T, N>::SIZE;
        self.family.fetch_add(Shared::<T, N>::SIZE, Ordering::Relaxed);
        Counted::new(slots)
    }

    /// Lets go of a node, and of all below it that nobody else holds.
    pub(super) fn release<T: Item, const N: usize>(&self, node: Shared<T, N>) {
        if let Some(slots) = node.into_inner() {
            self.family.fetch_sub(Shared::<T, N>::SIZE, Ordering::Relaxed);
            slots.into_items().for_each(|item| item.release(self));
        }
    }

    /// Takes the content out of a node, or copies it if a clone has the node too.
    pub(super) fn unwrap<T: Item, const N: usize>(&self, mut node: Shared<T, N>) -> Slots<T, N> {
        let slots = mem::take(node.make_mut(|node| self.unshare(node)));
        self.release(node);
        slots
    }

    #[inline]
    pub(super) fn count_copy<T, const N: usize>(&self) {
        self.family.fetch_add(Shared::<T, N>::SIZE, Ordering::Relaxed);
        note_copy(Shared::<T, N>::SIZE);
    }

    /// In a tree that does not defer, a mark means nothing any more.
    pub(super) fn unshare<T: Item, const N: usize>(&self, node: &mut Shared<T, N>) {
        if node.is_unique() { node.unmark() } else { self.copy(node) }
    }

    #[cold]
    fn copy<T: Item, const N: usize>(&self, node: &mut Shared<T, N>) {
        // Each clone waits for a count, and holds up the loads behind it.
        node.items().iter().for_each(T::prefetch);
        let copy = Counted::new(Slots::clone(node));
        self.count_copy::<T, N>();
        self.release(mem::replace(node, copy));
    }
}
