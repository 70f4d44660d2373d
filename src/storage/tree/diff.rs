//! What has changed between two clones of one tree. The cost is that of the nodes which they no longer share.

use std::collections::HashSet;
use std::iter;

use super::{Item, Node, Tree};

impl<T: Item, const N: usize> Node<T, N> {
    fn children(&self) -> impl Iterator<Item = &Self> {
        let children = if let Self::Branch(branch) = self { branch.items() } else { &[] };
        children.iter().map(|child| &child.node)
    }

    fn height(&self) -> usize {
        iter::successors(Some(self), |node| node.children().next()).count()
    }
}

impl<T: Item, const N: usize> Tree<T, N> {
    /// The items in the leaves that only this tree has, and in those that only `other` has. Both lists may have
    /// an item. Gives `None` if one of the trees has more than `max_nodes` such nodes on a level.
    pub fn unshared<'a>(&'a self, other: &'a Self, max_nodes: usize) -> Option<[Vec<&'a T>; 2]> {
        let (roots, mut levels) = ([&self.root, &other.root], [Vec::new(), Vec::new()]);
        let heights = roots.map(Node::height);
        for height in (1..=heights[0].max(heights[1])).rev() {
            levels = [0, 1].map(|side| match heights[side] == height {
                true => vec![roots[side]],
                false => levels[side].iter().copied().flat_map(Node::children).collect(),
            });
            let addresses =
                |nodes: &Vec<&Node<T, N>>| nodes.iter().map(|it| it.address()).collect();
            let addresses: [HashSet<_>; 2] = levels.each_ref().map(addresses);
            for (nodes, others) in levels.iter_mut().zip(addresses.iter().rev()) {
                nodes.retain(|node| !others.contains(&node.address()));
                if nodes.len() > max_nodes {
                    return None;
                }
            }
        }
        let items =
            |node: &'a Node<T, N>| if let Node::Leaf(leaf) = node { leaf.items() } else { &[] };
        Some(levels.map(|leaves| leaves.into_iter().flat_map(items).collect()))
    }
}
