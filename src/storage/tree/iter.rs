//! Walking a tree. Leaves have no sibling links, which copy-on-write could not keep.

use std::slice;

use arrayvec::ArrayVec;

use super::{Node, Tree};

/// Away from the right edge a branch has 8 children or more, so this is deeper than memory allows.
const MAX_DEPTH: usize = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// What a walk visits of `items`, given the ranges on the two sides of its starting point.
    fn side<T>(self, items: &[T], before: usize, from: usize) -> slice::Iter<'_, T> {
        match self {
            Self::Forward => items[from..].iter(),
            Self::Backward => items[..before].iter(),
        }
    }

    #[inline]
    fn step<'a, T>(self, items: &mut slice::Iter<'a, T>) -> Option<&'a T> {
        match self {
            Self::Forward => items.next(),
            Self::Backward => items.next_back(),
        }
    }
}

pub struct Iter<'a, T, const N: usize = 32> {
    direction: Direction,
    /// For each level above the leaf, the children still to visit.
    path: ArrayVec<slice::Iter<'a, Node<T, N>>, MAX_DEPTH>,
    leaf: slice::Iter<'a, T>,
}

impl<T, const N: usize> Tree<T, N> {
    pub fn iter(&self) -> Iter<'_, T, N> {
        self.walk(Direction::Forward, |_| false)
    }

    /// Walks away from the point at which `is_before` turns false.
    pub fn walk(&self, direction: Direction, is_before: impl Fn(&T) -> bool) -> Iter<'_, T, N> {
        let mut path = ArrayVec::new();
        let mut node = &self.root;
        loop {
            match node {
                Node::Branch(branch) => {
                    let at = branch.separators.partition_point(&is_before);
                    path.push(direction.side(&branch.children, at, at + 1));
                    node = &branch.children[at];
                }
                Node::Leaf(leaf) => {
                    let at = leaf.partition_point(is_before);
                    return Iter { direction, path, leaf: direction.side(leaf, at, at) };
                }
            }
        }
    }
}

impl<'a, T, const N: usize> Iterator for Iter<'a, T, N> {
    type Item = &'a T;

    #[inline]
    fn next(&mut self) -> Option<&'a T> {
        loop {
            if let Some(item) = self.direction.step(&mut self.leaf) {
                return Some(item);
            }
            match self.direction.step(self.path.last_mut()?) {
                Some(Node::Leaf(leaf)) => self.leaf = leaf.iter(),
                Some(Node::Branch(branch)) => self.path.push(branch.children.iter()),
                None => _ = self.path.pop(),
            }
        }
    }
}
