//! A copy-on-write B+tree whose order is an argument.
//!
//! A clone costs one reference count and may move to another thread. Nodes are copied only while a
//! clone shares them, so a tree without open views is changed in place. The ordered maps on
//! crates.io either cannot be cloned this way, need `Ord` keys, or take twice the memory.
//!
//! Each item has a *hint*: 64 bits of its key, kept in the node, at which most comparisons end.

mod build;
mod iter;
mod slots;
mod warm;

use triomphe::Arc;

use super::prefetch;
use slots::Slots;

pub use build::Builder;
pub use iter::Direction;
pub use slots::Sought;
pub use warm::{LANES, warm};

/// With items of 8 bytes a leaf then takes 512 bytes and a branch 1,024, which allocators do not round up.
const FANOUT: usize = 31;

/// What a tree holds.
pub trait Item: Clone {
    /// Starts to fetch what it points to.
    fn prefetch(&self);
}

/// `N` is the number of items in a full leaf and of children in a full branch: 7, 11, 15 and so on.
#[derive(Clone)]
pub struct Tree<T, const N: usize = FANOUT> {
    root: Node<T, N>,
    len: usize,
}

#[derive(Clone)]
enum Node<T, const N: usize> {
    Leaf(Arc<Slots<T, N>>),
    /// At least two children, all of one height.
    Branch(Arc<Branch<T, N>>),
}

type Branch<T, const N: usize> = Slots<Child<T, N>, N>;

#[derive(Clone)]
struct Child<T, const N: usize> {
    /// Above all that is left of `node`, and not above anything in it. On the tree's left edge it is
    /// `None`, with the hint 0.
    bound: Option<T>,
    node: Node<T, N>,
}

impl<T, const N: usize> Default for Tree<T, N> {
    fn default() -> Self {
        Self { root: Node::Leaf(Arc::default()), len: 0 }
    }
}

impl<T: Item, const N: usize> Tree<T, N> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether one is a clone of the other, and neither has been changed since.
    pub fn is(&self, other: &Self) -> bool {
        match (&self.root, &other.root) {
            (Node::Leaf(a), Node::Leaf(b)) => Arc::ptr_eq(a, b),
            (Node::Branch(a), Node::Branch(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }

    #[inline]
    pub fn get(&self, sought: &impl Sought<T>) -> Option<&T> {
        let mut node = &self.root;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.items()[branch.route(sought)].node,
                Node::Leaf(leaf) => return leaf.find(sought).ok().map(|at| &leaf.items()[at]),
            }
        }
    }

    /// As [`get`](Self::get), for a path that nothing has warmed. Each node is asked for whole, so that
    /// its items do not make a second wait after its hints.
    #[inline]
    pub fn get_cold(&self, sought: &impl Sought<T>) -> Option<&T> {
        let mut node = &self.root;
        loop {
            match node {
                Node::Branch(branch) => {
                    prefetch::value(&**branch);
                    node = &branch.items()[branch.route(sought)].node;
                }
                Node::Leaf(leaf) => {
                    prefetch::value(&**leaf);
                    return leaf
                        .find(sought)
                        .ok()
                        .map(|at| &leaf.items()[at])
                        .inspect(|item| item.prefetch());
                }
            }
        }
    }

    /// Puts `item` where `place` leads. Returns the equal item that was displaced, if any.
    #[inline]
    pub fn insert(&mut self, hint: u64, item: T, place: &impl Sought<T>) -> Option<T> {
        // Most insertions change one leaf, and need no way back up.
        let mut node = &mut self.root;
        let leaf = loop {
            match node {
                Node::Branch(branch) => {
                    let at = branch.route(place);
                    node = &mut exclusive(branch).items_mut()[at].node;
                }
                Node::Leaf(leaf) => break exclusive(leaf),
            }
        };
        match leaf.find(place) {
            Ok(at) => return Some(leaf.replace(at, hint, item)),
            Err(at) if leaf.room() > 0 => leaf.insert(at, hint, item),
            Err(_) => self.grow(hint, item, place),
        }
        self.len += 1;
        None
    }

    #[inline(never)]
    fn grow(&mut self, hint: u64, item: T, place: &impl Sought<T>) {
        if let Some(right) = self.root.add(hint, item, place, true) {
            let left = Child { bound: None, node: self.root.clone() };
            self.root =
                Node::Branch(Arc::new([(0, left), right.into_child()].into_iter().collect()));
        }
    }

    pub fn remove(&mut self, sought: &impl Sought<T>) -> Option<T> {
        let removed = self.root.remove(sought)?;
        self.len -= 1;
        if let Node::Branch(branch) = &self.root
            && let [only] = branch.items()
        {
            self.root = only.node.clone();
        }
        Some(removed)
    }
}

/// As `Arc::make_mut`, with the copying out of line.
#[inline(always)]
fn exclusive<T: Item, const N: usize>(node: &mut Arc<Slots<T, N>>) -> &mut Slots<T, N> {
    #[cold]
    fn copy<T: Item, const N: usize>(node: &mut Arc<Slots<T, N>>) {
        // Each clone waits for a count, and holds up the loads behind it.
        node.items().iter().for_each(T::prefetch);
        *node = Arc::new(Slots::clone(node));
    }
    if !node.is_unique() {
        copy(node);
    }
    Arc::get_mut(node).expect("it is not shared")
}

impl<T: Item, const N: usize> Item for Child<T, N> {
    #[inline]
    fn prefetch(&self) {
        self.bound.iter().for_each(T::prefetch);
    }
}

impl<T: Item, const N: usize> Node<T, N> {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Leaf(leaf) => leaf.len(),
            Self::Branch(branch) => branch.len(),
        }
    }

    /// The bound of a node that is not empty, with its hint.
    fn bound(&self) -> (u64, Option<T>) {
        match self {
            Self::Leaf(leaf) => (leaf.get(0).0, Some(leaf.get(0).1.clone())),
            Self::Branch(branch) => (branch.get(0).0, branch.get(0).1.bound.clone()),
        }
    }

    fn into_child(self) -> (u64, Child<T, N>) {
        let (hint, bound) = self.bound();
        (hint, Child { bound, node: self })
    }

    /// Adds an item that has no equal, and returns a new right neighbour if the node overflows. On
    /// the tree's right edge a full node is left nearly full, so that rising keys waste nothing.
    fn add(&mut self, hint: u64, item: T, place: &impl Sought<T>, is_edge: bool) -> Option<Self> {
        match self {
            Self::Leaf(leaf) => {
                let (Ok(at) | Err(at)) = leaf.find(place);
                let cut = if is_edge && at == N { N } else { N / 2 };
                exclusive(leaf).insert_or_split(at, hint, item, cut).map(Arc::new).map(Self::Leaf)
            }
            Self::Branch(branch) => {
                let branch = exclusive(branch);
                let mut at = branch.route(place);
                if !(is_edge && at + 1 == branch.len()) && branch.relieve(at) {
                    at = branch.route(place);
                }
                let is_edge = is_edge && at + 1 == branch.len();
                let (hint, child) =
                    branch.items_mut()[at].node.add(hint, item, place, is_edge)?.into_child();
                let cut = if is_edge { N - 1 } else { N / 2 };
                branch.insert_or_split(at + 1, hint, child, cut).map(Arc::new).map(Self::Branch)
            }
        }
    }

    fn remove(&mut self, sought: &impl Sought<T>) -> Option<T> {
        match self {
            Self::Leaf(leaf) => {
                let at = leaf.find(sought).ok()?;
                Some(exclusive(leaf).remove(at))
            }
            Self::Branch(branch) => {
                let branch = exclusive(branch);
                let at = branch.route(sought);
                let child = &mut branch.items_mut()[at].node;
                let removed = child.remove(sought)?;
                if child.len() < (N / 4).max(2) {
                    branch.merge_or_share(at.saturating_sub(1));
                }
                Some(removed)
            }
        }
    }
}

impl<T: Item, const N: usize> Branch<T, N> {
    /// The child in which `sought` belongs.
    #[inline(always)]
    fn route(&self, sought: &impl Sought<T>) -> usize {
        self.route_by(sought.hint(), |hint, bound| sought.break_tie(hint, bound).is_le())
    }

    #[inline(always)]
    fn route_by(&self, hint: Option<u64>, is_before: impl Fn(u64, &T) -> bool) -> usize {
        let is_before = |hint, child: &Child<T, N>| {
            child.bound.as_ref().is_none_or(|bound| is_before(hint, bound))
        };
        self.rank(hint, is_before).saturating_sub(1)
    }

    /// If child `at` is a full leaf, moves items from it to a neighbour that has room to spare. Random
    /// keys then leave the leaves four fifths full, where splitting alone leaves them two thirds full.
    fn relieve(&mut self, at: usize) -> bool {
        let room = |at: usize| match &self.items().get(at)?.node {
            Node::Leaf(leaf) => Some((leaf.room(), at)),
            Node::Branch(_) => None,
        };
        if room(at) != Some((0, at)) {
            return false;
        }
        match room(at.wrapping_sub(1)).max(room(at + 1)) {
            Some((room, other)) if room >= (N / 5).max(2) => {
                let len = if other < at { N - room + room / 2 } else { N - room / 2 };
                self.share(at.min(other), len)
            }
            _ => return false,
        }
        true
    }

    /// Merges children `at` and `at + 1`, or shares their content evenly if it does not fit in one.
    fn merge_or_share(&mut self, at: usize) {
        let total = self.items()[at].node.len() + self.items()[at + 1].node.len();
        self.share(at, if total <= N { total } else { total / 2 });
    }

    /// Moves the border between children `at` and `at + 1`, so that the first has `len` items. The
    /// second goes if that leaves it none.
    fn share(&mut self, at: usize, len: usize) {
        let [left, right] = &mut self.items_mut()[at..=at + 1] else {
            unreachable!("these are two")
        };
        match (&mut left.node, &mut right.node) {
            (Node::Leaf(left), Node::Leaf(right)) => {
                exclusive(left).shift_border(exclusive(right), len)
            }
            (Node::Branch(left), Node::Branch(right)) => {
                exclusive(left).shift_border(exclusive(right), len)
            }
            _ => unreachable!("siblings have the same height"),
        }
        if right.node.len() == 0 {
            self.remove(at + 1);
        } else {
            let hint;
            (hint, right.bound) = right.node.bound();
            self.set_hint(at + 1, hint);
        }
    }
}

#[cfg(test)]
mod tests;
