use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A key, and a value that tells one insertion from another.
type Item = (u16, usize);

#[derive(Debug, Clone)]
enum Step {
    Insert(u16),
    Append,
    Remove(u16),
    OpenView,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..300u16).prop_map(Step::Insert),
        4 => Just(Step::Append),
        12 => (0..300u16).prop_map(Step::Remove),
        1 => Just(Step::OpenView),
    ]
}

fn assert_same<const N: usize>(tree: &Tree<Item, N>, model: &BTreeMap<u16, usize>, from: u16) {
    let pairs = |(key, value): (&u16, &usize)| (*key, *value);
    assert_eq!(tree.len(), model.len());
    assert!(tree.iter().copied().eq(model.iter().map(pairs)));
    let walk = |direction| tree.walk(direction, |item| item.0 < from).copied();
    assert!(walk(Direction::Forward).eq(model.range(from..).map(pairs)));
    assert!(walk(Direction::Backward).eq(model.range(..from).rev().map(pairs)));
    assert_eq!(tree.get(|item| item.0.cmp(&from)).map(|item| &item.1), model.get(&from));
}

fn run<const N: usize>(initial: u16, steps: &[Step]) {
    let mut model: BTreeMap<u16, usize> = (0..initial).map(|key| (key, 0)).collect();
    let mut tree = Tree::<Item, N>::from_sorted(model.clone().into_iter().collect());
    let mut views = Vec::new();
    for (value, step) in steps.iter().enumerate() {
        let key = match *step {
            Step::Insert(key) | Step::Remove(key) => key,
            Step::Append | Step::OpenView => model.keys().next_back().map_or(0, |last| last + 1),
        };
        match step {
            Step::Insert(_) | Step::Append => {
                let old = tree.insert((key, value), |a, b| a.0.cmp(&b.0));
                assert_eq!(old.map(|item| item.1), model.insert(key, value));
            }
            Step::Remove(_) => {
                let old = tree.remove(|item| item.0.cmp(&key));
                assert_eq!(old.map(|item| item.1), model.remove(&key));
            }
            Step::OpenView => views.push((tree.clone(), model.clone())),
        }
        assert_same(&tree, &model, key);
    }
    while let Some((key, _)) = model.pop_first() {
        assert!(tree.remove(|item| item.0.cmp(&key)).is_some());
    }
    assert!(matches!(&tree.root, Node::Leaf(leaf) if leaf.is_empty()));
    views.iter().for_each(|(view, model)| assert_same(view, model, 150));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_tree_and_its_old_views_match_a_btreemap(
        initial in 0..300u16,
        steps in prop::collection::vec(step(), 0..1000),
    ) {
        run::<4>(initial, &steps);
        run::<9>(initial, &steps);
    }
}

#[test]
fn rising_keys_fill_the_leaves() {
    fn leaves(node: &Node<u32, 32>) -> usize {
        match node {
            Node::Leaf(_) => 1,
            Node::Branch(branch) => branch.children.iter().map(leaves).sum(),
        }
    }
    let mut tree = Tree::default();
    (0..3200).for_each(|key| _ = tree.insert(key, u32::cmp));
    assert_eq!(leaves(&tree.root), 100);
}
