//! A copy-on-write B+tree whose order is an argument.
//!
//! A clone costs one reference count and may move to another thread. Nodes are copied only while a
//! clone shares them, so a tree without open views is changed in place. The ordered maps on
//! crates.io either cannot be cloned this way, need `Ord` keys, or take twice the memory.
//!
//! Each item has a *hint*: 64 bits of its key, kept in the node, at which most comparisons end.

mod build;
mod deferred;
mod diff;
mod footprint;
mod iter;
mod relocate;
mod slots;
mod warm;

use std::mem;

use super::prefetch;
use super::tuple::Counted;
use deferred::Nodes;
use footprint::Footprint;
use slots::Slots;

pub use build::Builder;
pub use deferred::Epoch;
pub use footprint::{CLONE_SIZE, Family, copied_on_write, note_copy};
pub use iter::Direction;
pub use relocate::LeafCursor;
pub use slots::Sought;
pub use warm::{LANES, warm};

/// With items of 8 bytes a leaf then takes 512 bytes and a branch 1,024, which fill their slots.
const FANOUT: usize = 31;

/// What a tree holds.
pub trait Item: Clone {
    /// Starts to fetch what it points to.
    fn prefetch(&self);

    /// The bytes that it points to.
    #[inline]
    fn size(&self) -> usize {
        0
    }

    /// Drops it. One that holds nodes has them counted.
    #[inline]
    fn release(self, _: &Footprint) {}
}

/// `N` is the number of items in a full leaf and of children in a full branch: 7, 11, 15 and so on.
#[derive(Clone)]
pub struct Tree<T: Item, const N: usize = FANOUT> {
    root: Node<T, N>,
    len: usize,
    nodes: Nodes<T, N>,
}

#[derive(Clone)]
enum Node<T, const N: usize> {
    Leaf(Counted<Slots<T, N>>),
    /// A branch has at least two children, all of one height.
    Branch(Counted<Branch<T, N>>),
}

type Branch<T, const N: usize> = Slots<Child<T, N>, N>;

#[derive(Clone)]
struct Child<T, const N: usize> {
    /// The first item in `node`. An equal one would do for searching, but would keep a replaced item
    /// alive. On the tree's left edge it is `None`, with the hint 0.
    bound: Option<T>,
    node: Node<T, N>,
}

impl<T: Item, const N: usize> Default for Tree<T, N> {
    fn default() -> Self {
        let mut footprint = Footprint::default();
        Self { root: Node::Leaf(footprint.add(Slots::default())), len: 0, nodes: footprint.into() }
    }
}

impl<T: Item, const N: usize> Tree<T, N> {
    /// The bytes in the nodes of an empty one.
    pub const MIN_SIZE: usize = Counted::<Slots<T, N>>::SIZE;

    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes in its nodes.
    #[inline]
    pub fn size(&self) -> usize {
        self.nodes.footprint.own
    }

    /// What the memory of its [`Family`] would be if it had no clones.
    pub fn family_share(&self) -> usize {
        self.size() + CLONE_SIZE
    }

    pub fn family(&self) -> Family {
        self.nodes.footprint.family()
    }

    /// Whether one is a clone of the other, and neither has been changed since.
    pub fn is(&self, other: &Self) -> bool {
        self.root.address() == other.root.address()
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

    /// This is like [`get`](Self::get), for a path that nothing has warmed. Each node is asked for whole, so that its
    /// items do not make a second wait after its hints.
    #[inline]
    pub fn get_cold(&self, sought: &impl Sought<T>) -> Option<&T> {
        /// So many levels are small enough to stay in the cache.
        const HOT_LEVELS: usize = 2;
        let (mut node, mut depth) = (&self.root, 0);
        loop {
            match node {
                Node::Branch(branch) => {
                    if depth >= HOT_LEVELS {
                        prefetch::value(&**branch);
                    }
                    depth += 1;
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
        self.nodes.make_room();
        // Most insertions change one leaf, and need no way back up.
        let (mut node, nodes) = (&mut self.root, &mut self.nodes);
        let leaf = loop {
            match node {
                Node::Branch(branch) => {
                    let at = branch.route(place);
                    node = &mut nodes.branch(branch).items_mut()[at].node;
                }
                Node::Leaf(leaf) => break nodes.leaf(leaf),
            }
        };
        match leaf.find(place) {
            Ok(0) => {
                let old = nodes.hand_out(leaf.replace(0, hint, item));
                self.root.renew_bounds(place, nodes);
                return Some(old);
            }
            Ok(at) => return Some(nodes.hand_out(leaf.replace(at, hint, item))),
            Err(at) if leaf.room() > 0 => leaf.insert(at, hint, item),
            Err(_) => self.grow(hint, item, place),
        }
        self.len += 1;
        None
    }

    #[inline(never)]
    fn grow(&mut self, hint: u64, item: T, place: &impl Sought<T>) {
        if let Some(right) = self.root.add(hint, item, place, true, &mut self.nodes) {
            let left = Child { bound: None, node: self.root.clone() };
            let children = [(0, left), right.into_child()].into_iter().collect();
            self.root = Node::Branch(self.nodes.footprint.add(children));
        }
    }

    pub fn remove(&mut self, sought: &impl Sought<T>) -> Option<T> {
        self.nodes.make_room();
        let (removed, _) = self.root.remove(sought, &mut self.nodes)?;
        self.len -= 1;
        if let Node::Branch(branch) = &self.root
            && let [only] = branch.items()
        {
            let only = only.node.clone();
            mem::replace(&mut self.root, only).discard(&mut self.nodes.footprint);
        }
        Some(removed)
    }

    /// Leaves a root that is not counted, in a tree that is about to go.
    fn take_root(&mut self) -> Node<T, N> {
        self.nodes.settle_all();
        mem::replace(&mut self.root, Node::Leaf(Counted::new(Slots::default())))
    }
}

impl<T: Item, const N: usize> Drop for Tree<T, N> {
    fn drop(&mut self) {
        let root = self.take_root();
        // `into_items` has taken the real one.
        if self.nodes.footprint.own > 0 {
            root.release(&self.nodes.footprint);
        }
    }
}

impl<T: Item, const N: usize> Item for Child<T, N> {
    #[inline]
    fn prefetch(&self) {
        if let Some(value) = &self.bound {
            T::prefetch(value);
        }
    }

    fn release(self, footprint: &Footprint) {
        self.node.release(footprint);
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

    fn address(&self) -> usize {
        match self {
            Self::Leaf(leaf) => leaf.address(),
            Self::Branch(branch) => branch.address(),
        }
    }

    fn release(self, footprint: &Footprint) {
        match self {
            Self::Leaf(leaf) => footprint.release(leaf),
            Self::Branch(branch) => footprint.release(branch),
        }
    }

    #[inline]
    fn size(&self) -> usize {
        match self {
            Self::Leaf(_) => Counted::<Slots<T, N>>::SIZE,
            Self::Branch(_) => Counted::<Branch<T, N>>::SIZE,
        }
    }

    /// Accounts for an unshared node that leaves a tree in which all that was below it stays.
    fn discard(self, footprint: &mut Footprint) {
        footprint.own -= self.size();
        self.release(footprint);
    }

    /// This follows when the first item of the leaf at `place` has been replaced. Returns whether that is this node's
    /// first.
    #[inline(never)]
    fn renew_bounds(&mut self, place: &impl Sought<T>, nodes: &mut Nodes<T, N>) -> bool {
        let Self::Branch(branch) = self else { return true };
        let (at, branch) = (branch.route(place), nodes.branch(branch));
        let is_first = branch.items_mut()[at].node.renew_bounds(place, nodes);
        if is_first {
            branch.renew_bound(at, nodes);
        }
        is_first && at == 0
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
    fn add(
        &mut self,
        hint: u64,
        item: T,
        place: &impl Sought<T>,
        is_edge: bool,
        nodes: &mut Nodes<T, N>,
    ) -> Option<Self> {
        match self {
            Self::Leaf(leaf) => {
                let (Ok(at) | Err(at)) = leaf.find(place);
                let cut = if is_edge && at == N { N } else { N / 2 };
                let right = nodes.leaf(leaf).insert_or_split(at, hint, item, cut)?;
                Some(Self::Leaf(nodes.footprint.add(right)))
            }
            Self::Branch(branch) => {
                let branch = nodes.branch(branch);
                let mut at = branch.route(place);
                if !(is_edge && at + 1 == branch.len()) && branch.relieve(at, nodes) {
                    at = branch.route(place);
                }
                let is_edge = is_edge && at + 1 == branch.len();
                let (hint, child) = branch.items_mut()[at]
                    .node
                    .add(hint, item, place, is_edge, nodes)?
                    .into_child();
                let cut = if is_edge { N - 1 } else { N / 2 };
                let right = branch.insert_or_split(at + 1, hint, child, cut)?;
                Some(Self::Branch(nodes.footprint.add(right)))
            }
        }
    }

    /// Also returns whether the item was this node's first.
    fn remove(&mut self, sought: &impl Sought<T>, nodes: &mut Nodes<T, N>) -> Option<(T, bool)> {
        match self {
            Self::Leaf(leaf) => {
                let at = leaf.find(sought).ok()?;
                let removed = nodes.leaf(leaf).remove(at);
                Some((nodes.hand_out(removed), at == 0))
            }
            Self::Branch(branch) => {
                let branch = nodes.branch(branch);
                let at = branch.route(sought);
                let child = &mut branch.items_mut()[at].node;
                let ((removed, was_first), len) = (child.remove(sought, nodes)?, child.len());
                if was_first && len > 0 {
                    branch.renew_bound(at, nodes);
                }
                if len < (N / 4).max(2) {
                    branch.merge_or_share(at.saturating_sub(1), nodes);
                }
                Some((removed, was_first && at == 0))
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

    /// For a child that is not empty, and has a new first item.
    fn renew_bound(&mut self, at: usize, nodes: &mut Nodes<T, N>) {
        let child = &mut self.items_mut()[at];
        if child.bound.is_some() {
            let (hint, bound) = child.node.bound();
            nodes.discard(mem::replace(&mut child.bound, bound));
            self.set_hint(at, hint);
        }
    }

    /// If child `at` is a full leaf, moves items from it to a neighbour that has room to spare. Random
    /// keys then leave the leaves four fifths full, where splitting alone leaves them two thirds full.
    fn relieve(&mut self, at: usize, nodes: &mut Nodes<T, N>) -> bool {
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
                self.share(at.min(other), len, nodes)
            }
            _ => return false,
        }
        true
    }

    /// Merges children `at` and `at + 1`, or shares their content evenly if it does not fit in one.
    fn merge_or_share(&mut self, at: usize, nodes: &mut Nodes<T, N>) {
        let total = self.items()[at].node.len() + self.items()[at + 1].node.len();
        self.share(at, if total <= N { total } else { total / 2 }, nodes);
    }

    /// Moves the border between children `at` and `at + 1`, so that the first has `len` items. The
    /// second goes if that leaves it none.
    fn share(&mut self, at: usize, len: usize, nodes: &mut Nodes<T, N>) {
        let [left, right] = &mut self.items_mut()[at..=at + 1] else {
            unreachable!("these are two")
        };
        match (&mut left.node, &mut right.node) {
            (Node::Leaf(left), Node::Leaf(right)) => {
                nodes.leaf(left).shift_border(nodes.leaf(right), len)
            }
            (Node::Branch(left), Node::Branch(right)) => {
                nodes.branch(left).shift_border(nodes.branch(right), len)
            }
            _ => unreachable!("siblings have the same height"),
        }
        if right.node.len() == 0 {
            let Child { bound, node } = self.remove(at + 1);
            nodes.discard(bound);
            node.discard(&mut nodes.footprint);
        } else {
            self.renew_bound(at + 1, nodes);
        }
    }
}

#[cfg(test)]
mod tests;
