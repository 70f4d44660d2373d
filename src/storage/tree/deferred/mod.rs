//! Deferred reference counting, which makes a short-lived clone of a tree cheap for its writer.
//!
//! A write after a clone copies the nodes on its path. Most of that cost is in counting: each item of a copy gets
//! one more reference, and loses one when the clone goes, and each count is a cache miss. A tree that *defers* copies
//! only the bytes, and puts the old node into a queue. If nobody else has the node by the time it leaves the
//! queue, the two changes cancel out, and neither is made. Otherwise its items are counted then.
//!
//! Clones are ordinary trees, on any thread and for any time. They are safe because of three rules:
//!
//! 1. While a tree defers, every reference that it gives up goes through the queue, in order. So all counts are
//!    those of an earlier state of the tree, plus those of the nodes made since. Nothing that it has reached since is
//!    freed, or looks unshared to a clone.
//! 2. The children of a copied branch may look unshared to the tree itself. Its pointers to them are marked, and it
//!    copies a marked node too.
//! 3. The queue is emptied before the tree is dropped or taken apart.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::{mem, ptr};

use super::footprint::{Footprint, Shared};
use super::{Branch, Item, Node, Slots, Tree};
use crate::storage::prefetch;
use crate::storage::tuple::{Counted, Tuple};

/// A queue may keep twice the bytes of its tree's nodes alive, within these bounds. Beyond that, its oldest entries are
/// settled at once. A node counts in the [`Footprint`] only if it outlives its entry.
const MIN_ROOM: usize = 256 << 10;
const MAX_ROOM: usize = 16 << 20;

/// By its turn, an entry has left the nearest caches. Its count is fetched so many entries ahead.
const LOOK_AHEAD: usize = 16;

/// An item whose count can be raised through a copy of its bytes.
///
/// # Safety
///
/// A clone must have the same bytes as the original, and dropping either must do the same.
pub unsafe trait Countable: Item {}

// SAFETY: it is one pointer to counted bytes.
unsafe impl Countable for Tuple {}

/// Numbers the moments from which a tree has been told to defer.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

impl Epoch {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

enum Entry<T, const N: usize> {
    Start(Epoch),
    /// A copy has taken this node's place. One count stands for the references of both to each item.
    Copied(Node<T, N>),
    Removed(T),
}

struct Queue<T, const N: usize> {
    entries: VecDeque<Entry<T, N>>,
    size: usize,
}

/// Every node of a tree is changed through this.
pub(super) struct Nodes<T: Item, const N: usize> {
    pub footprint: Footprint,
    /// Only a tree of [`Countable`] items has one, and only while it defers.
    queue: Option<Box<Queue<T, N>>>,
}

impl<T: Countable, const N: usize> Tree<T, N> {
    /// Defers from now on, until the tree is [settled](Self::settle) past `epoch`. A clone does not inherit this.
    pub fn defer(&mut self, epoch: Epoch) {
        let empty = || Box::new(Queue { entries: VecDeque::new(), size: 0 });
        self.nodes.queue.get_or_insert_with(empty);
        self.nodes.push(Entry::Start(epoch));
    }
}

impl<T: Item, const N: usize> Tree<T, N> {
    #[inline]
    pub fn defers(&self) -> bool {
        self.nodes.queue.is_some()
    }

    /// Does what was deferred before `epoch` began. That costs least once the clones from before then have gone.
    pub fn settle(&mut self, epoch: Epoch) {
        self.nodes.settle_while(
            |queue| !matches!(queue.entries.front(), Some(Entry::Start(start)) if *start >= epoch),
        );
    }
}

impl<T: Item, const N: usize> From<Footprint> for Nodes<T, N> {
    fn from(footprint: Footprint) -> Self {
        Self { footprint, queue: None }
    }
}

impl<T: Item, const N: usize> Clone for Nodes<T, N> {
    fn clone(&self) -> Self {
        self.footprint.clone().into()
    }
}

impl<T: Item, const N: usize> Nodes<T, N> {
    /// This and the next are like `Arc::make_mut`.
    #[inline(always)]
    pub fn leaf<'a>(&mut self, leaf: &'a mut Shared<T, N>) -> &'a mut Slots<T, N> {
        leaf.make_mut(|leaf| self.unshare(leaf, |_| {}, Node::Leaf))
    }

    #[inline(always)]
    pub fn branch<'a>(&mut self, branch: &'a mut Counted<Branch<T, N>>) -> &'a mut Branch<T, N> {
        let mark_children = |copy: &mut Branch<T, N>| {
            for child in copy.items_mut() {
                match &mut child.node {
                    Node::Leaf(leaf) => leaf.mark(),
                    Node::Branch(branch) => branch.mark(),
                }
            }
        };
        branch.make_mut(|branch| self.unshare(branch, mark_children, Node::Branch))
    }

    #[inline(never)]
    fn unshare<I: Item>(
        &mut self,
        node: &mut Shared<I, N>,
        mark_children: impl FnOnce(&mut Slots<I, N>),
        to_node: fn(Shared<I, N>) -> Node<T, N>,
    ) {
        if self.queue.is_none() {
            return self.footprint.unshare(node);
        }
        // SAFETY: the old node goes into the queue, which either forgets its items or counts them again.
        let mut copy = unsafe { node.duplicate() };
        mark_children(copy.make_mut(|_| {}));
        self.push(Entry::Copied(to_node(mem::replace(node, copy))));
    }

    /// Gives the caller an item that has left the tree.
    #[inline(always)]
    pub fn hand_out(&mut self, item: T) -> T {
        if self.queue.is_some() {
            self.push(Entry::Removed(item.clone()));
        }
        item
    }

    /// Drops a bound that has left the tree.
    #[inline]
    pub fn discard(&mut self, bound: Option<T>) {
        if let Some(bound) = bound {
            self.push(Entry::Removed(bound));
        }
    }

    /// Drops `entry` at once if the tree does not defer.
    #[inline]
    fn push(&mut self, entry: Entry<T, N>) {
        if let Some(queue) = &mut self.queue {
            queue.size += entry.size();
            queue.entries.push_back(entry);
        }
    }

    /// A write calls this before it begins.
    #[inline(always)]
    pub fn make_room(&mut self) {
        let Some(queue) = &self.queue else { return };
        let room = (2 * self.footprint.own).clamp(MIN_ROOM, MAX_ROOM);
        if queue.size > room {
            self.settle_while(|queue| queue.size > room);
        }
    }

    pub fn settle_all(&mut self) {
        self.settle_while(|_| true);
    }

    fn settle_while(&mut self, is_due: impl Fn(&Queue<T, N>) -> bool) {
        let Some(queue) = &mut self.queue else { return };
        while is_due(queue)
            && let Some(entry) = queue.entries.pop_front()
        {
            queue.entries.get(LOOK_AHEAD).inspect(|later| later.prefetch());
            queue.size -= entry.size();
            match entry {
                Entry::Copied(Node::Leaf(leaf)) => settle_copy(leaf, &self.footprint),
                Entry::Copied(Node::Branch(branch)) => settle_copy(branch, &self.footprint),
                Entry::Start(_) | Entry::Removed(_) => {}
            }
        }
        self.queue.take_if(|queue| queue.entries.is_empty());
    }
}

#[inline]
fn settle_copy<I: Item, const N: usize>(old: Shared<I, N>, footprint: &Footprint) {
    if let Err(old) = old.forget_if_unique() {
        old.items().iter().for_each(I::prefetch);
        old.items().iter().for_each(|item| mem::forget(item.clone()));
        footprint.count_copy::<I, N>();
        footprint.release(old);
    }
}

impl<T: Item, const N: usize> Entry<T, N> {
    #[inline]
    fn prefetch(&self) {
        match self {
            Self::Start(_) => {}
            Self::Copied(node) => prefetch::bytes(ptr::without_provenance(node.address()), 1),
            Self::Removed(item) => item.prefetch(),
        }
    }

    #[inline]
    fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Start(_) => 0,
                Self::Copied(node) => node.size(),
                Self::Removed(item) => item.size(),
            }
    }
}

#[cfg(test)]
mod tests;
