//! Moving a tree's nodes to other memory, a leaf at a time.

use super::{Item, Node, Tree};

/// The position of a leaf: which child to take on each level. Changes to the tree between two steps
/// shift it by a few leaves, which are then left out or seen twice.
#[derive(Default)]
pub struct LeafCursor(Vec<usize>);

impl<T: Item, const N: usize> Tree<T, N> {
    /// Copies the nodes on the way to one leaf whose addresses `must_move`, and steps to the next leaf.
    /// Returns whether there is one.
    pub fn relocate(&mut self, cursor: &mut LeafCursor, must_move: impl Fn(usize) -> bool) -> bool {
        let LeafCursor(path) = cursor;
        // Looking first spares the copying of a path that a view shares.
        let (mut node, mut depth) = (&self.root, 0);
        let (mut is_needed, mut last_fork) = (must_move(node.address()), None);
        while let Node::Branch(branch) = node {
            path.resize(path.len().max(depth + 1), 0);
            path[depth] = path[depth].min(branch.len() - 1);
            if path[depth] + 1 < branch.len() {
                last_fork = Some(depth);
            }
            node = &branch.items()[path[depth]].node;
            is_needed |= must_move(node.address());
            depth += 1;
        }
        if is_needed {
            self.relocate_path(path, must_move);
        }
        path.truncate(last_fork.map_or(0, |depth| depth + 1));
        path.last_mut().map(|at| *at += 1).is_some()
    }

    fn relocate_path(&mut self, path: &[usize], must_move: impl Fn(usize) -> bool) {
        self.nodes.make_room();
        let (mut node, nodes) = (&mut self.root, &mut self.nodes);
        let mut path = path.iter();
        loop {
            // A node that is shared gets copied.
            let old = must_move(node.address()).then(|| node.clone());
            let below = match node {
                Node::Leaf(leaf) if old.is_some() => {
                    nodes.leaf(leaf);
                    None
                }
                Node::Leaf(_) => None,
                Node::Branch(branch) => {
                    let at = *path.next().expect("the path leads to a leaf");
                    Some(&mut nodes.branch(branch).items_mut()[at].node)
                }
            };
            old.into_iter().for_each(|old| old.release(&nodes.footprint));
            let Some(below) = below else { return };
            node = below;
        }
    }
}
