//! Old data: what has left the indexes, but is still held by a transaction or a view.
//!
//! A reader may let go on any thread, and a tuple does not know its node. So the node keeps a reference
//! of its own to each old tuple that somebody else holds, and frees those that it finds only it has left.

use std::collections::VecDeque;
use std::sync::Weak;

use super::pending::Change;
use super::space::Space;
use super::tree::{Family, Item, LANES};
use super::tuple::Tuple;

/// A sweep is not worth starting for less.
const MIN_SWEEP_SIZE: usize = 256 << 10;

/// The Store bounds it, by ending transactions and by holding writes back.
#[derive(Default)]
pub struct Retained {
    tuples: VecDeque<Tuple>,
    tuples_size: usize,
    /// How many of the first `tuples` the current sweep has yet to look at.
    unswept: usize,
    /// `tuples_size` when the last sweep ended.
    swept_size: usize,
    /// The tuples of spaces that were truncated or dropped, and their bytes.
    contents: Vec<(Weak<()>, usize)>,
    /// Indexes that were dropped, emptied or rebuilt.
    indexes: Vec<Family>,
    /// This is the size of the last two, when they were last looked at.
    dropped_size: usize,
}

fn size_of_entry(tuple: &Tuple) -> usize {
    tuple.memory() + size_of::<Tuple>()
}

impl Retained {
    /// `old` has left the indexes for good. Each is added once, or it would keep itself alive.
    #[inline]
    pub fn add(&mut self, old: &Tuple) {
        if old.is_shared() {
            self.tuples_size += size_of_entry(old);
            self.tuples.push_back(old.clone());
        }
    }

    pub fn add_displaced_by(&mut self, changes: &[Change]) {
        for (at, change) in changes.iter().enumerate() {
            // The caller is about to drop both of its tuples.
            changes.get(at + LANES).inspect(|later| later.prefetch());
            if let Change::Tuple { old: Some(old), .. } = change {
                self.add(old);
            }
        }
    }

    /// Adds what `before` had and `after` has not.
    pub fn add_space(&mut self, before: &Space, after: Option<&Space>) {
        let (content, size) = before.content();
        if after.is_none_or(|after| !after.content().0.ptr_eq(&content)) {
            self.dropped_size += size;
            self.contents.push((content, size));
        }
        let kept = after.map(Space::families).unwrap_or_default();
        for family in before.families() {
            if !kept.iter().any(|kept| kept.is(&family)) {
                self.dropped_size += family.memory();
                self.indexes.push(family);
            }
        }
    }

    /// Gives an upper bound of the bytes that are held. It is exact after a whole sweep.
    pub fn size(&self) -> usize {
        self.tuples_size + self.dropped_size
    }

    /// Sweeping each time that it has doubled costs a constant for each tuple.
    pub fn has_doubled(&self) -> bool {
        self.tuples_size > 2 * self.swept_size + MIN_SWEEP_SIZE
    }

    pub fn is_sweeping(&self) -> bool {
        self.unswept > 0
    }

    pub fn begin_sweep(&mut self) {
        self.unswept = self.tuples.len();
        self.contents.retain(|(content, _)| content.strong_count() > 0);
        self.indexes.retain(|family| family.memory() > 0);
        self.dropped_size = self.contents.iter().map(|(_, size)| size).sum::<usize>()
            + self.indexes.iter().map(Family::memory).sum::<usize>();
    }

    /// Looks at up to `count` more tuples, and frees those that no reader holds.
    pub fn sweep(&mut self, count: usize) {
        let count = count.min(self.unswept);
        for _ in 0..count {
            if let Some(later) = self.tuples.get(LANES) {
                later.prefetch();
            }
            let tuple = self.tuples.pop_front().expect("the unswept ones are there");
            match tuple.is_shared() {
                true => self.tuples.push_back(tuple),
                false => self.tuples_size -= size_of_entry(&tuple),
            }
        }
        self.unswept -= count;
        if self.unswept == 0 {
            self.swept_size = self.tuples_size;
            self.tuples.shrink_to(2 * self.tuples.len());
        }
    }
}
