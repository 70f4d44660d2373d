//! Which slots are free. Each slab is cut into slots of one size, and goes back once all are free.
//!
//! The books are kept outside the slabs, so freeing touches no cold memory and a full slab costs nothing.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::pages::{self, SLAB_SIZE, Slab};

/// Sizes rise in this step at first, and then in sixteen steps for each doubling. Finer ones would
/// round less, but strand more memory in the slabs of sizes that a growing tuple has left behind.
const MIN_STEP: usize = 8;
const STEPS: usize = 16;
const MAX_SIZE: usize = 4096;

/// A size of slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Class(usize);

/// The address of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slot(usize);

impl Class {
    pub const COUNT: usize = Self::holding(MAX_SIZE).0 + 1;

    /// The smallest that holds `size` bytes, at least one. Larger things are not kept in slabs.
    #[inline]
    pub fn of(size: usize) -> Option<Self> {
        (size <= MAX_SIZE).then(|| Self::holding(size))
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
    pub fn size(self) -> usize {
        let doublings = (self.0 / STEPS).saturating_sub(1);
        ((self.0 - doublings * STEPS + 1) * MIN_STEP) << doublings
    }

    fn slots_per_slab(self) -> usize {
        SLAB_SIZE / self.size()
    }

    fn books(self) -> MutexGuard<'static, Books> {
        static BOOKS: [Mutex<Books>; Class::COUNT] = [const { Mutex::new(Books::new()) }; _];
        BOOKS[self.0].lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds from one to `most` free slots to `slots`. The lowest slabs are filled first, which lets
    /// the others empty.
    pub fn take(self, most: usize, slots: &mut Vec<Slot>) {
        self.take_from(&mut self.books(), most, slots);
    }

    fn take_from(self, books: &mut Books, most: usize, slots: &mut Vec<Slot>) {
        let (slab, mut free) = books.pop_first().unwrap_or_else(|| {
            let offsets = (0..self.slots_per_slab()).rev().map(|slot| (slot * self.size()) as u16);
            (pages::take(), offsets.collect())
        });
        let taken = free.drain(free.len().saturating_sub(most)..);
        slots.extend(taken.map(|offset| Slot(slab.0 + usize::from(offset))));
        if !free.is_empty() {
            books.insert(slab, free);
        }
    }

    /// Each of `slots` came from [`take`](Self::take), and is no longer in use.
    pub fn give_back(self, slots: impl IntoIterator<Item = Slot>) {
        self.give_back_to(&mut self.books(), slots);
    }

    fn give_back_to(self, books: &mut Books, slots: impl IntoIterator<Item = Slot>) {
        for Slot(address) in slots {
            let slab = Slab(address - address % SLAB_SIZE);
            let free = books.entry(slab).or_default();
            free.push((address % SLAB_SIZE) as u16);
            if free.len() == self.slots_per_slab() {
                books.remove(&slab);
                pages::give_back(slab);
            }
        }
    }
}

/// The offsets of the free slots, for each slab of one class that has any.
type Books = BTreeMap<Slab, Vec<u16>>;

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
        let (class, mut books, mut slots) = (Class::of(100).unwrap(), Books::new(), Vec::new());
        while slots.len() < 3 * class.slots_per_slab() {
            class.take_from(&mut books, 50, &mut slots);
        }
        slots.sort_by_key(|slot| slot.0);
        assert!(slots.windows(2).all(|pair| pair[1].0 - pair[0].0 >= class.size()));
        assert!(slots.iter().all(|slot| slot.0 % SLAB_SIZE + class.size() <= SLAB_SIZE));

        fastrand::Rng::with_seed(1).shuffle(&mut slots);
        let last = slots.pop();
        class.give_back_to(&mut books, slots);
        assert_eq!(books.len(), 1);
        class.give_back_to(&mut books, last);
        assert!(books.is_empty());
    }
}
