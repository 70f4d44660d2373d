//! The content of one node: items in order, each with its hint.

use std::cmp::Ordering;
use std::mem;
use std::ops::Range;

use arrayvec::ArrayVec;

use crate::storage::prefetch;

/// The hints past the last item have this value. No hint is above it, so a search needs no length.
const VACANT: u64 = u64::MAX;

/// The hints lie apart from the items, so that a search reads half of the cache lines.
#[derive(Clone)]
#[repr(C)]
pub struct Slots<T, const N: usize> {
    hints: [u64; N],
    items: ArrayVec<T, N>,
}

/// What is looked for in a tree.
pub trait Sought<T> {
    /// A number that never contradicts the order. `None` in a tree whose hints are no such numbers.
    fn hint(&self) -> Option<u64>;

    /// How an item, of which the hints tell nothing, compares with it.
    fn break_tie(&self, hint: u64, item: &T) -> Ordering;
}

impl<T, const N: usize> Default for Slots<T, N> {
    fn default() -> Self {
        Self { hints: [VACANT; N], items: ArrayVec::new() }
    }
}

impl<T, const N: usize> FromIterator<(u64, T)> for Slots<T, N> {
    fn from_iter<I: IntoIterator<Item = (u64, T)>>(pairs: I) -> Self {
        let mut slots = Self::default();
        pairs.into_iter().for_each(|(hint, item)| slots.push(hint, item));
        slots
    }
}

impl<T, const N: usize> Slots<T, N> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn room(&self) -> usize {
        N - self.len()
    }

    #[inline(always)]
    pub fn items(&self) -> &[T] {
        &self.items
    }

    #[inline(always)]
    pub fn items_mut(&mut self) -> &mut [T] {
        &mut self.items
    }

    #[inline(always)]
    pub fn get(&self, at: usize) -> (u64, &T) {
        (self.hints[at], &self.items[at])
    }

    pub fn set_hint(&mut self, at: usize, hint: u64) {
        self.hints[at] = hint;
    }

    #[inline]
    pub fn replace(&mut self, at: usize, hint: u64, item: T) -> T {
        self.hints[at] = hint;
        mem::replace(&mut self.items[at], item)
    }

    #[inline]
    pub fn push(&mut self, hint: u64, item: T) {
        self.hints[self.items.len()] = hint;
        self.items.push(item);
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.items.into_iter()
    }

    pub fn into_pairs(self) -> impl DoubleEndedIterator<Item = (u64, T)> {
        self.hints.into_iter().zip(self.items)
    }

    #[inline]
    pub fn insert(&mut self, at: usize, hint: u64, item: T) {
        self.hints.copy_within(at..self.items.len(), at + 1);
        self.hints[at] = hint;
        self.items.insert(at, item);
    }

    pub fn remove(&mut self, at: usize) -> T {
        self.hints.copy_within(at + 1.., at);
        self.hints[N - 1] = VACANT;
        self.items.remove(at)
    }

    /// Moves items across the border to `right`, until `len` are left of it.
    pub fn shift_border(&mut self, right: &mut Self, len: usize) {
        let old_len = self.len();
        if let Some(count) = len.checked_sub(old_len) {
            self.hints[old_len..len].copy_from_slice(&right.hints[..count]);
            right.hints.copy_within(count.., 0);
            right.hints[N - count..].fill(VACANT);
            self.items.extend(right.items.drain(..count));
        } else {
            let count = old_len - len;
            right.hints.copy_within(..N - count, count);
            right.hints[..count].copy_from_slice(&self.hints[len..old_len]);
            self.hints[len..].fill(VACANT);
            right.items.extend(self.items.drain(len..));
            right.items.rotate_right(count);
        }
    }

    /// If there is no room, what lies from `cut` on is moved out first and returned.
    pub fn insert_or_split(&mut self, at: usize, hint: u64, item: T, cut: usize) -> Option<Self> {
        if self.room() > 0 {
            self.insert(at, hint, item);
            return None;
        }
        let mut right = Self::default();
        self.shift_border(&mut right, cut);
        match at.checked_sub(cut) {
            Some(at) => right.insert(at, hint, item),
            None => self.insert(at, hint, item),
        }
        Some(right)
    }

    /// The items whose hint equals `hint`; without one, all. Only these need a real comparison.
    #[inline(always)]
    pub fn ties(&self, hint: Option<u64>) -> Range<usize> {
        let Some(hint) = hint else { return 0..self.len() };
        let start = self.count(|other| other < hint);
        match self.hints.get(start) == Some(&hint) {
            false => start..start,
            true => start..self.count(|other| other <= hint).min(self.len()),
        }
    }

    /// A binary search is five loads that each wait for the last, in a loop whose length the processor
    /// must guess. This is two rounds of loads that wait for nothing, and has no branch to guess.
    #[inline(always)]
    fn count(&self, is_before: impl Fn(u64) -> bool) -> usize {
        const STRIDE: usize = 4;
        const { assert!(N % STRIDE == STRIDE - 1) };
        let vote = |at: usize| usize::from(is_before(self.hints[at]));
        let start = STRIDE * (1..=N / STRIDE).map(|group| vote(STRIDE * group - 1)).sum::<usize>();
        start + (0..STRIDE - 1).map(|offset| vote(start + offset)).sum::<usize>()
    }

    /// The position of the item that equals `sought`, or else of the first above it.
    #[inline(always)]
    pub fn find(&self, sought: &impl Sought<T>) -> Result<usize, usize> {
        let mut window = self.ties(sought.hint());
        while !window.is_empty() {
            if let Some(at) = self.narrow(&mut window, sought) {
                return Ok(at);
            }
        }
        Err(window.start)
    }

    /// Compares the item in the middle of `window`. If it is equal, returns its position and leaves
    /// the window empty, just past it.
    #[inline(always)]
    pub fn narrow(&self, window: &mut Range<usize>, sought: &impl Sought<T>) -> Option<usize> {
        let middle = window.start.midpoint(window.end);
        let (hint, item) = self.get(middle);
        match sought.break_tie(hint, item) {
            Ordering::Less => window.start = middle + 1,
            Ordering::Greater => window.end = middle,
            Ordering::Equal => {
                *window = middle + 1..middle + 1;
                return Some(middle);
            }
        }
        None
    }

    /// How many items are before a point, of which `is_before` tells what the hints do not.
    #[inline(always)]
    pub fn rank(&self, hint: Option<u64>, is_before: impl Fn(u64, &T) -> bool) -> usize {
        let Range { mut start, mut end } = self.ties(hint);
        while start < end {
            let middle = start.midpoint(end);
            let (hint, item) = self.get(middle);
            if is_before(hint, item) { start = middle + 1 } else { end = middle }
        }
        start
    }

    /// Starts to fetch the hints, and the length that follows them.
    #[inline(always)]
    pub fn prefetch_hints(&self) {
        prefetch::bytes(self.hints.as_ptr().cast(), size_of::<[u64; N]>() + 2 * size_of::<u64>());
    }
}
