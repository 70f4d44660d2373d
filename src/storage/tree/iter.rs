//! Walking a tree. Leaves have no sibling links, which copy-on-write could not keep.

use std::ops::Range;
use std::slice;

use arrayvec::ArrayVec;

use super::{Child, FANOUT, Item, Node, Slots, Tree};
use crate::storage::prefetch;

/// Away from the right edge a branch has 7 children or more, so this is deeper than memory allows.
const MAX_DEPTH: usize = 20;
/// What the items point to lies anywhere in memory, so it is asked for this many steps ahead.
const LOOKAHEAD: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::Forward { Self::Backward } else { Self::Forward }
    }

    /// What a walk visits of `len` things, given the ranges on the two sides of its starting point.
    fn side(self, len: usize, before: usize, from: usize) -> Range<usize> {
        match self {
            Self::Forward => from..len,
            Self::Backward => 0..before,
        }
    }

    #[inline]
    fn nth<I: DoubleEndedIterator>(self, items: &mut I, skipped: usize) -> Option<I::Item> {
        match self {
            Self::Forward => items.nth(skipped),
            Self::Backward => items.nth_back(skipped),
        }
    }
}

pub struct Iter<'a, T, const N: usize = FANOUT> {
    direction: Direction,
    /// This has the children still to visit, for each level above the leaf.
    path: ArrayVec<slice::Iter<'a, Child<T, N>>, MAX_DEPTH>,
    leaf: &'a Slots<T, N>,
    unvisited: Range<usize>,
}

impl<T: Item, const N: usize> Tree<T, N> {
    pub fn iter(&self) -> Iter<'_, T, N> {
        self.walk(Direction::Forward, None, |_, _| false)
    }

    /// Walks away from the point at which `is_before` turns false. With a `hint`, that is asked only
    /// about the items that have it.
    pub fn walk(
        &self,
        direction: Direction,
        hint: Option<u64>,
        is_before: impl Fn(u64, &T) -> bool,
    ) -> Iter<'_, T, N> {
        let mut path = ArrayVec::new();
        let mut node = &self.root;
        loop {
            match node {
                Node::Branch(branch) => {
                    let at = branch.route_by(hint, &is_before);
                    path.push(branch.items()[direction.side(branch.len(), at, at + 1)].iter());
                    node = &branch.items()[at].node;
                }
                Node::Leaf(leaf) => {
                    let at = leaf.rank(hint, is_before);
                    let unvisited = direction.side(leaf.len(), at, at);
                    let iter = Iter { direction, path, leaf, unvisited };
                    iter.look_ahead();
                    return iter;
                }
            }
        }
    }
}

impl<T: Item, const N: usize> Iter<'_, T, N> {
    #[inline]
    fn prefetch_item(&self, skipped: usize) {
        if let Some(at) = self.direction.nth(&mut self.unvisited.clone(), skipped) {
            self.leaf.items()[at].prefetch();
        }
    }

    /// On entering a leaf: asks for its first items, and for the leaf after it.
    fn look_ahead(&self) {
        (0..LOOKAHEAD).for_each(|skipped| self.prefetch_item(skipped));
        let siblings = self.path.last().cloned();
        if let Some(Child { node: Node::Leaf(next), .. }) =
            siblings.and_then(|mut siblings| self.direction.nth(&mut siblings, 0))
        {
            prefetch::value(&**next);
        }
    }

    fn enter_next_leaf(&mut self) -> Option<()> {
        loop {
            match self.direction.nth(self.path.last_mut()?, 0).map(|child| &child.node) {
                Some(Node::Leaf(leaf)) => {
                    (self.leaf, self.unvisited) = (leaf, 0..leaf.len());
                    self.look_ahead();
                    return Some(());
                }
                Some(Node::Branch(branch)) => self.path.push(branch.items().iter()),
                None => _ = self.path.pop(),
            }
        }
    }
}

impl<'a, T: Item, const N: usize> Iterator for Iter<'a, T, N> {
    type Item = (u64, &'a T);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(at) = self.direction.nth(&mut self.unvisited, 0) {
                self.prefetch_item(LOOKAHEAD - 1);
                return Some(self.leaf.get(at));
            }
            self.enter_next_leaf()?;
        }
    }
}
