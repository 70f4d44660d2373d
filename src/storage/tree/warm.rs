//! Many descents at once, so that their cache misses overlap.
//!
//! One lookup in a large tree is a chain of waits for memory. Here each of several lookups takes one
//! step, asks for what its next step needs, and lets the others go on while that arrives.

use std::cmp::Ordering;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::{Child, FANOUT, Item, Node, Sought, Tree};
use crate::storage::prefetch;

/// How many descents are interleaved: enough to keep the memory busy, few enough for the first cache.
pub const LANES: usize = 16;

/// Looks for the same in a branch.
struct Bound<'a, S>(&'a S);

impl<T, S: Sought<T>> Sought<Child<T, FANOUT>> for Bound<'_, S> {
    fn hint(&self) -> Option<u64> {
        self.0.hint()
    }

    #[inline]
    fn break_tie(&self, hint: u64, child: &Child<T, FANOUT>) -> Ordering {
        child.bound.as_ref().map_or(Ordering::Less, |bound| self.0.break_tie(hint, bound))
    }
}

struct Lane<'a, 's, T, S> {
    sought: &'s S,
    node: &'a Node<T, FANOUT>,
    /// The first item above the sought may be anywhere in this part of the node.
    window: Range<usize>,
    found: Option<&'a T>,
    /// A write would copy each node on the path, and so reads all of it.
    copies: bool,
    /// The node with its neighbours.
    siblings: &'a [Child<T, FANOUT>],
}

/// Brings the path to each of at most [`LANES`] sought items into the cache, with what an equal item
/// points to. Returns the equal items.
pub fn warm<'a, T: Item, S: Sought<T>>(
    descents: &[(&'a Tree<T>, S)],
) -> ArrayVec<Option<&'a T>, LANES> {
    let mut lanes: ArrayVec<_, LANES> = (descents.iter())
        .map(|(tree, sought)| Lane {
            sought,
            node: &tree.root,
            window: 0..0,
            found: None,
            copies: tree.defers(),
            siblings: &[],
        })
        .collect();
    // Every lane takes the step, so none of this may stop at the first `true`.
    macro_rules! any {
        ($step:ident) => {
            lanes.iter_mut().fold(false, |any, lane| lane.$step() | any)
        };
    }
    loop {
        let mut has_ties = any!(search);
        while has_ties {
            has_ties = any!(narrow);
        }
        if !any!(descend) {
            return lanes.iter().map(Lane::finish).collect();
        }
    }
}

impl<'a, T: Item, S: Sought<T>> Lane<'a, '_, T, S> {
    /// What is missing may be about to be inserted, and a full leaf then turns to its neighbours.
    #[inline(always)]
    fn finish(&self) -> Option<&'a T> {
        if self.found.is_none() && self.node.len() == FANOUT {
            self.siblings.iter().for_each(|sibling| sibling.node.prefetch_for_search());
        }
        self.found
    }

    /// Finds the items that have the same hint. Returns whether there are any.
    #[inline(always)]
    fn search(&mut self) -> bool {
        self.window = match self.node {
            Node::Branch(branch) => branch.ties(self.sought.hint()),
            Node::Leaf(leaf) => leaf.ties(self.sought.hint()),
        };
        self.prefetch_middle()
    }

    /// One step of a binary search among them. Returns whether any are left.
    #[inline(always)]
    fn narrow(&mut self) -> bool {
        match self.node {
            _ if self.window.is_empty() => {}
            Node::Branch(branch) => _ = branch.narrow(&mut self.window, &Bound(self.sought)),
            Node::Leaf(leaf) => {
                self.found = leaf.narrow(&mut self.window, self.sought).map(|at| &leaf.items()[at])
            }
        }
        self.prefetch_middle()
    }

    /// Asks for the item that the next step compares. Returns whether there is such a step.
    #[inline(always)]
    fn prefetch_middle(&self) -> bool {
        let middle = self.window.start.midpoint(self.window.end);
        match self.node {
            _ if self.window.is_empty() => return false,
            Node::Branch(branch) => branch.items()[middle].prefetch(),
            Node::Leaf(leaf) => leaf.items()[middle].prefetch(),
        }
        true
    }

    /// Returns whether it has come to another node.
    #[inline(always)]
    fn descend(&mut self) -> bool {
        let Node::Branch(branch) = self.node else { return false };
        let at = self.window.start.saturating_sub(1);
        self.node = &branch.items()[at].node;
        self.siblings = &branch.items()[at.saturating_sub(1)..branch.len().min(at + 2)];
        match self.node {
            Node::Branch(branch) if self.copies => prefetch::value(&**branch),
            node => node.prefetch_for_search(),
        }
        true
    }
}

impl<T> Node<T, FANOUT> {
    #[inline(always)]
    fn prefetch_for_search(&self) {
        match self {
            Self::Branch(branch) => branch.prefetch_hints(),
            Self::Leaf(leaf) => prefetch::value(&**leaf),
        }
    }
}
