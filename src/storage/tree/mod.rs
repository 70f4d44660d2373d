//! A copy-on-write B+tree whose order is an argument.
//!
//! A clone costs one reference count and may move to another thread. Nodes are copied only while a
//! clone shares them, so a tree without open views is changed in place. The ordered maps on
//! crates.io either cannot be cloned this way, need `Ord` keys, or take twice the memory.

mod iter;

use std::cmp::Ordering;
use std::mem;

use arrayvec::ArrayVec;
use triomphe::Arc;

pub use iter::Direction;

/// `N` is the number of items in a full leaf and of children in a full branch; at least 4.
#[derive(Clone)]
pub struct Tree<T, const N: usize = 32> {
    root: Node<T, N>,
    len: usize,
}

#[derive(Clone)]
enum Node<T, const N: usize> {
    Leaf(Arc<ArrayVec<T, N>>),
    Branch(Arc<Branch<T, N>>),
}

#[derive(Clone)]
struct Branch<T, const N: usize> {
    /// `separators[i]` is above all of `children[i]`, and not above any of `children[i + 1]`.
    separators: ArrayVec<T, N>,
    /// At least two, all of one height.
    children: ArrayVec<Node<T, N>, N>,
}

enum Inserted<T, const N: usize> {
    Added,
    Replaced(T),
    /// Added, and the node overflowed into a new right neighbour with this separator.
    Split(T, Node<T, N>),
}

impl<T, const N: usize> Default for Tree<T, N> {
    fn default() -> Self {
        Self { root: Node::Leaf(Arc::default()), len: 0 }
    }
}

impl<T: Clone, const N: usize> Tree<T, N> {
    /// Builds full nodes from items in strictly rising order.
    pub fn from_sorted(items: Vec<T>) -> Self {
        let len = items.len();
        let mut level = regroup(items, N, Node::leaf_of);
        while level.len() > 1 {
            level = regroup(level, N, Node::branch_of);
        }
        level.pop().map_or_else(Self::default, |(_, root)| Self { root, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// `order` says how an item compares with the one sought.
    pub fn get(&self, order: impl Fn(&T) -> Ordering) -> Option<&T> {
        let mut node = &self.root;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.children[branch.route(&order)],
                Node::Leaf(leaf) => return leaf.binary_search_by(order).ok().map(|at| &leaf[at]),
            }
        }
    }

    /// Returns the equal item that was displaced, if any.
    pub fn insert(&mut self, item: T, compare: impl Fn(&T, &T) -> Ordering) -> Option<T> {
        match self.root.insert(item, &compare, true) {
            Inserted::Replaced(old) => return Some(old),
            Inserted::Added => {}
            Inserted::Split(separator, right) => {
                let left = mem::replace(&mut self.root, Node::Leaf(Arc::default()));
                self.root = Node::Branch(Arc::new(Branch {
                    separators: [separator].into_iter().collect(),
                    children: [left, right].into_iter().collect(),
                }));
            }
        }
        self.len += 1;
        None
    }

    pub fn remove(&mut self, order: impl Fn(&T) -> Ordering) -> Option<T> {
        let removed = self.root.remove(&order)?;
        self.len -= 1;
        if let Node::Branch(branch) = &self.root
            && let [only] = branch.children.as_slice()
        {
            self.root = only.clone();
        }
        Some(removed)
    }
}

/// Cuts `items` into the fewest groups of at most `max`, as even in size as they can be.
fn regroup<T, G>(
    items: Vec<T>,
    max: usize,
    group: impl Fn(&mut dyn Iterator<Item = T>) -> G,
) -> Vec<G> {
    let count = items.len().div_ceil(max);
    let mut items = items.into_iter();
    let next = |groups_left| {
        let size = items.len().div_ceil(groups_left);
        group(&mut items.by_ref().take(size))
    };
    (1..=count).rev().map(next).collect()
}

impl<T: Clone, const N: usize> Node<T, N> {
    /// Makes a leaf of one item or more, and returns it with its lower bound.
    fn leaf_of(items: &mut dyn Iterator<Item = T>) -> (T, Self) {
        let leaf: ArrayVec<T, N> = items.collect();
        (leaf[0].clone(), Self::Leaf(Arc::new(leaf)))
    }

    /// Makes a branch of nodes that each come with their lower bound, and returns it with its own.
    fn branch_of(nodes: &mut dyn Iterator<Item = (T, Self)>) -> (T, Self) {
        let (mut separators, children): (ArrayVec<T, N>, _) = nodes.unzip();
        (separators.remove(0), Self::Branch(Arc::new(Branch { separators, children })))
    }

    /// On the tree's right edge a full node is left nearly full, so that rising keys waste nothing.
    fn insert(
        &mut self,
        item: T,
        compare: &impl Fn(&T, &T) -> Ordering,
        is_edge: bool,
    ) -> Inserted<T, N> {
        match self {
            Self::Leaf(leaf) => {
                let leaf = Arc::make_mut(leaf);
                let at = match leaf.binary_search_by(|other| compare(other, &item)) {
                    Ok(at) => return Inserted::Replaced(mem::replace(&mut leaf[at], item)),
                    Err(at) => at,
                };
                let cut = if is_edge && at == N { N } else { N / 2 };
                match insert_or_split(leaf, at, item, cut) {
                    None => Inserted::Added,
                    Some(right) => Inserted::Split(right[0].clone(), Self::Leaf(Arc::new(right))),
                }
            }
            Self::Branch(branch) => {
                let branch = Arc::make_mut(branch);
                let at = branch.route(&|other| compare(other, &item));
                let is_edge = is_edge && at + 1 == branch.children.len();
                let (separator, child) = match branch.children[at].insert(item, compare, is_edge) {
                    Inserted::Split(separator, child) => (separator, child),
                    done => return done,
                };
                branch.separators.insert(at, separator);
                let cut = if is_edge { N - 1 } else { N / 2 };
                let Some(children) = insert_or_split(&mut branch.children, at + 1, child, cut)
                else {
                    return Inserted::Added;
                };
                let separators = branch.separators.drain(branch.children.len()..).collect();
                let middle = branch.separators.remove(branch.children.len() - 1);
                Inserted::Split(middle, Self::Branch(Arc::new(Branch { separators, children })))
            }
        }
    }

    fn remove(&mut self, order: &impl Fn(&T) -> Ordering) -> Option<T> {
        match self {
            Self::Leaf(leaf) => {
                let at = leaf.binary_search_by(order).ok()?;
                Some(Arc::make_mut(leaf).remove(at))
            }
            Self::Branch(branch) => {
                let branch = Arc::make_mut(branch);
                let at = branch.route(order);
                let removed = branch.children[at].remove(order)?;
                if branch.children[at].is_sparse() {
                    branch.rebalance(at.saturating_sub(1));
                }
                Some(removed)
            }
        }
    }

    fn is_sparse(&self) -> bool {
        match self {
            Self::Leaf(leaf) => leaf.len() < N / 4,
            Self::Branch(branch) => branch.children.len() < (N / 4).max(2),
        }
    }
}

/// Inserts into `left`. If it is full, what lies from `cut` on is moved out first and returned.
fn insert_or_split<T, const N: usize>(
    left: &mut ArrayVec<T, N>,
    at: usize,
    item: T,
    cut: usize,
) -> Option<ArrayVec<T, N>> {
    if !left.is_full() {
        left.insert(at, item);
        return None;
    }
    let mut right: ArrayVec<T, N> = left.drain(cut..).collect();
    match at.checked_sub(cut) {
        Some(at) => right.insert(at, item),
        None => left.insert(at, item),
    }
    Some(right)
}

impl<T: Clone, const N: usize> Branch<T, N> {
    #[inline]
    fn route(&self, order: &impl Fn(&T) -> Ordering) -> usize {
        self.separators.partition_point(|separator| order(separator).is_le())
    }

    /// Merges children `at` and `at + 1`, or shares their content evenly if it does not fit in one.
    fn rebalance(&mut self, at: usize) {
        let separator = self.separators.remove(at);
        let nodes = match (self.children.remove(at), self.children.remove(at)) {
            (Node::Leaf(left), Node::Leaf(right)) => {
                let items = [left, right].into_iter().flat_map(Arc::unwrap_or_clone).collect();
                regroup(items, N, Node::leaf_of)
            }
            (Node::Branch(left), Node::Branch(right)) => {
                // The left branch's lower bound is dropped below, so any value can stand in for it.
                let bounded = |(bound, branch): (T, Arc<Self>)| {
                    let Self { separators, children } = Arc::unwrap_or_clone(branch);
                    [bound].into_iter().chain(separators).zip(children)
                };
                let halves = [(separator.clone(), left), (separator, right)];
                regroup(halves.into_iter().flat_map(bounded).collect(), N, Node::branch_of)
            }
            _ => unreachable!("siblings have the same height"),
        };
        for (offset, (bound, node)) in nodes.into_iter().enumerate() {
            self.children.insert(at + offset, node);
            if offset > 0 {
                self.separators.insert(at, bound);
            }
        }
    }
}

#[cfg(test)]
mod tests;
