//! Which slots are free. Each slab is cut into slots of one size, and goes back once all are free.
//!
//! The books are kept outside the slabs, so freeing touches no cold memory and a full slab costs nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::pages::{self, SLAB_SIZE, Slab};

/// Sizes rise in this step at first, and then in sixteen steps for each doubling. Finer ones would
/// round less, but strand more memory in the slabs of sizes that a growing tuple has left behind.
const MIN_STEP: usize = 8;
const STEPS: usize = 16;
const MAX_SIZE: usize = 16 << 10;
/// Up to this size, the end of a slab that holds no whole slot is too small to count.
const MAX_SMALL_SIZE: usize = 4096;

static FREE_SIZE: AtomicUsize = AtomicUsize::new(0);

/// The bytes in the free slots of all slabs that are in use.
pub fn free_size() -> usize {
    FREE_SIZE.load(Ordering::Relaxed)
}

/// A size of slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Class(usize);

/// The address of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slot(usize);

impl Class {
    pub const COUNT: usize = Self::holding(MAX_SIZE).0 + 1;
    /// Every slot starts at a multiple of this.
    pub const ALIGNMENT: usize = MIN_STEP;

    /// The smallest that holds `size` bytes, at least one. Larger things are not kept in slabs.
    #[inline]
    pub const fn of(size: usize) -> Option<Self> {
        if size <= MAX_SIZE { Some(Self::holding(size)) } else { None }
    }

    #[inline]
    const fn holding(size: usize) -> Self {
        let steps = (size - 1) / MIN_STEP;
        let doublings = ((steps / STEPS) | 1).ilog2() as usize;
        Self(doublings * STEPS + (steps >> doublings))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }

    #[inline]
    pub fn position(self) -> usize {
        self.0
    }

    #[inline]
    pub const fn size(self) -> usize {
        let doublings = (self.0 / STEPS).saturating_sub(1);
        ((self.0 - doublings * STEPS + 1) * MIN_STEP) << doublings
    }

    /// The memory that one slot stands for.
    #[inline]
    pub fn footprint(self) -> usize {
        const FOOTPRINTS: [u16; Class::COUNT] = {
            let (mut all, mut at) = ([0; Class::COUNT], 0);
            while at < all.len() {
                let (size, slots) = (Class(at).size(), Class(at).slots_per_slab());
                all[at] = if size <= MAX_SMALL_SIZE { size } else { SLAB_SIZE / slots } as u16;
                at += 1;
            }
            all
        };
        FOOTPRINTS[self.0].into()
    }

    const fn slots_per_slab(self) -> usize {
        SLAB_SIZE / self.size()
    }

    fn free_slots(self) -> MutexGuard<'static, FreeSlots> {
        static BOOKS: [Mutex<FreeSlots>; Class::COUNT] =
            [const { Mutex::new(FreeSlots::new()) }; _];
        BOOKS[self.0].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds from one to `most` free slots to `slots`. The lowest slabs are filled first, which lets
    /// the others empty.
    pub fn take(self, most: usize, slots: &mut Vec<Slot>) {
        self.take_from(&mut self.free_slots(), most, slots);
    }

    fn take_from(self, free_slots: &mut FreeSlots, most: usize, slots: &mut Vec<Slot>) {
        let (slab, mut free) = free_slots.open.pop_first().unwrap_or_else(|| {
            FREE_SIZE.fetch_add(self.slots_per_slab() * self.size(), Ordering::Relaxed);
            let offsets = (0..self.slots_per_slab()).rev().map(|slot| (slot * self.size()) as u16);
            (pages::take(), offsets.collect())
        });
        let taken = free.drain(free.len().saturating_sub(most)..);
        FREE_SIZE.fetch_sub(taken.len() * self.size(), Ordering::Relaxed);
        slots.extend(taken.map(|offset| Slot(slab.0 + usize::from(offset))));
        if !free.is_empty() {
            free_slots.open.insert(slab, free);
        }
    }

    /// Each of `slots` came from [`take`](Self::take), and is no longer in use.
    pub fn give_back(self, slots: impl IntoIterator<Item = Slot>) {
        self.give_back_to(&mut self.free_slots(), slots);
    }

    fn give_back_to(self, free_slots: &mut FreeSlots, slots: impl IntoIterator<Item = Slot>) {
        let (mut freed, mut emptied) = (0, 0);
        for Slot(address) in slots {
            let slab = Slab::around(address);
            let slabs = match free_slots.closed.contains_key(&slab) {
                true => &mut free_slots.closed,
                false => &mut free_slots.open,
            };
            let free = slabs.entry(slab).or_default();
            free.push((address % SLAB_SIZE) as u16);
            freed += 1;
            if free.len() == self.slots_per_slab() {
                emptied += free.len();
                slabs.remove(&slab);
                pages::give_back(slab);
            }
        }
        FREE_SIZE.fetch_add(freed * self.size(), Ordering::Relaxed);
        FREE_SIZE.fetch_sub(emptied * self.size(), Ordering::Relaxed);
    }

    /// Returns the slabs that give out no slots from now until [`reopen`](Self::reopen).
    pub fn close_sparsest(self) -> Vec<Slab> {
        self.free_slots().close_sparsest(self)
    }

    pub fn reopen(self) {
        let FreeSlots { open, closed } = &mut *self.free_slots();
        open.append(closed);
    }
}

/// The offsets of the free slots, for each slab of one class that has any.
struct FreeSlots {
    open: BTreeMap<Slab, Vec<u16>>,
    /// These are being emptied.
    closed: BTreeMap<Slab, Vec<u16>>,
}

impl FreeSlots {
    const fn new() -> Self {
        Self { open: BTreeMap::new(), closed: BTreeMap::new() }
    }

    /// Closes as many slabs as the free slots add up to. Their content then fits into the others, so
    /// moving it takes no new memory.
    fn close_sparsest(&mut self, class: Class) -> Vec<Slab> {
        let count = self.open.values().map(Vec::len).sum::<usize>() / class.slots_per_slab();
        let mut slabs: Vec<_> = self.open.iter().map(|(slab, free)| (free.len(), *slab)).collect();
        slabs.sort_unstable_by_key(|slab| Reverse(*slab));
        let slabs: Vec<_> = slabs.into_iter().take(count).map(|(_, slab)| slab).collect();
        self.closed.extend(slabs.iter().filter_map(|slab| self.open.remove_entry(slab)));
        slabs
    }
}

impl Slot {
    #[inline]
    pub fn at(start: *mut u8) -> Self {
        Self(start.addr())
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_gets_the_smallest_class_that_holds_it() {
        for size in 1..=MAX_SIZE + 1 {
            assert_eq!(Class::of(size), Class::all().find(|class| class.size() >= size), "{size}");
        }
    }

    #[test]
    fn no_slot_is_given_twice_and_a_slab_leaves_the_books_with_its_last() {
        // The books are the process's, and other tests make tuples of every size.
        let (class, mut free_slots, mut slots) =
            (Class::of(100).unwrap(), FreeSlots::new(), Vec::new());
        while slots.len() < 3 * class.slots_per_slab() {
            class.take_from(&mut free_slots, 50, &mut slots);
        }
        slots.sort_by_key(|slot| slot.0);
        assert!(slots.windows(2).all(|pair| pair[1].0 - pair[0].0 >= class.size()));
        assert!(slots.iter().all(|slot| slot.0 % SLAB_SIZE + class.size() <= SLAB_SIZE));

        fastrand::Rng::with_seed(1).shuffle(&mut slots);
        let last = slots.pop();
        class.give_back_to(&mut free_slots, slots);
        assert_eq!(free_slots.open.len(), 1);
        class.give_back_to(&mut free_slots, last);
        assert!(free_slots.open.is_empty());
    }

    #[test]
    fn the_sparsest_slabs_are_closed_as_far_as_the_others_can_take_their_content() {
        let (class, mut free_slots, mut slots) =
            (Class::of(1024).unwrap(), FreeSlots::new(), Vec::new());
        (0..4).for_each(|_| class.take_from(&mut free_slots, 64, &mut slots));
        let slabs: Vec<_> = slots.chunks(64).collect();
        for (slab, free) in slabs.iter().zip([10, 60, 30, 50]) {
            class.give_back_to(&mut free_slots, slab[..free].iter().copied());
        }
        let closed = free_slots.close_sparsest(class);
        assert_eq!(closed, [1, 3].map(|at| Slab::around(slabs[at][0].0)));

        let mut taken = Vec::new();
        (0..18).for_each(|_| class.take_from(&mut free_slots, 1, &mut taken));
        assert!(taken.iter().all(|slot| slabs[0].contains(slot) || slabs[2].contains(slot)));
        class.give_back_to(&mut free_slots, [&slabs[1][60..], &slabs[3][50..]].concat());
        assert!(free_slots.closed.is_empty());
    }
}
