//! Building a tree of full nodes from items that come in order, and taking one apart.

use std::{iter, mem};

use super::{Child, FANOUT, Footprint, Item, Node, Slots, Tree};

pub struct Builder<T, const N: usize = FANOUT> {
    leaves: Vec<Node<T, N>>,
    /// This is empty only before the first item.
    open: Slots<T, N>,
    len: usize,
    footprint: Footprint,
}

impl<T: Item, const N: usize> Tree<T, N> {
    /// Takes the tree apart, in order. Each leaf is freed as it is reached.
    pub fn into_items(mut self) -> impl Iterator<Item = (u64, T)> {
        let mut unvisited = vec![self.take_root()];
        let footprint = mem::take(&mut self.nodes.footprint);
        let leaves = iter::from_fn(move || {
            loop {
                match unvisited.pop()? {
                    Node::Leaf(leaf) => return Some(footprint.unwrap(leaf)),
                    Node::Branch(branch) => unvisited.extend(
                        footprint.unwrap(branch).into_pairs().rev().map(|(_, child)| child.node),
                    ),
                }
            }
        });
        leaves.flat_map(Slots::into_pairs)
    }
}

impl<T, const N: usize> Default for Builder<T, N> {
    fn default() -> Self {
        Self { leaves: Vec::new(), open: Slots::default(), len: 0, footprint: Footprint::default() }
    }
}

impl<T: Item, const N: usize> Builder<T, N> {
    #[inline]
    pub fn last(&self) -> Option<(u64, &T)> {
        self.open.len().checked_sub(1).map(|at| self.open.get(at))
    }

    /// `item` is above all before it.
    #[inline]
    pub fn push(&mut self, hint: u64, item: T) {
        if self.open.room() == 0 {
            self.leaves.push(Node::Leaf(self.footprint.add(mem::take(&mut self.open))));
        }
        self.open.push(hint, item);
        self.len += 1;
    }

    /// `item` equals the last one, which is returned.
    pub fn replace_last(&mut self, hint: u64, item: T) -> T {
        self.open.replace(self.open.len() - 1, hint, item)
    }

    pub fn finish(mut self) -> Tree<T, N> {
        let last = Node::Leaf(self.footprint.add(self.open));
        if self.leaves.is_empty() {
            return Tree { root: last, len: self.len, nodes: self.footprint.into() };
        }
        self.leaves.push(last);
        let mut level = self.leaves;
        while level.len() > 1 {
            let (mut left, count) = (level.len(), level.len().div_ceil(N));
            let mut nodes = level.into_iter();
            let first = nodes.next().map(|node| (0, Child { bound: None, node }));
            let mut children = first.into_iter().chain(nodes.map(Node::into_child));
            // The branches are as even in size as they can be, so that none has a single child.
            let branch = |branches_left| {
                let size = left.div_ceil(branches_left);
                left -= size;
                Node::Branch(self.footprint.add(children.by_ref().take(size).collect()))
            };
            level = (1..=count).rev().map(branch).collect();
        }
        Tree { root: level.remove(0), len: self.len, nodes: self.footprint.into() }
    }
}
