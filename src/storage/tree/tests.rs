use std::cmp::Ordering;
use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A key, and a value that tells one insertion from another.
type Pair = (u32, usize);

impl Item for Pair {
    fn prefetch(&self) {}
}

/// How much of a key its hint holds.
#[derive(Debug, Clone, Copy)]
enum Hints {
    Exact,
    /// Runs of keys share one, the lowest and the highest possible among them.
    Coarse,
    Unordered,
}

struct Place(Hints, u32);

impl Place {
    fn stored_hint(&self) -> u64 {
        match self.0 {
            Hints::Exact => self.1.into(),
            Hints::Coarse => u64::from(self.1 / 40).saturating_mul(u64::MAX / 5 + 1),
            Hints::Unordered => self.1.reverse_bits().into(),
        }
    }
}

impl Sought<Pair> for Place {
    fn hint(&self) -> Option<u64> {
        (!matches!(self.0, Hints::Unordered)).then(|| self.stored_hint())
    }

    fn break_tie(&self, hint: u64, item: &Pair) -> Ordering {
        assert_eq!(hint, Self(self.0, item.0).stored_hint(), "a hint has left its item");
        item.0.cmp(&self.1)
    }
}

#[derive(Debug, Clone)]
enum Step {
    Insert(u32),
    Append,
    Remove(u32),
    OpenView,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..500u32).prop_map(Step::Insert),
        4 => Just(Step::Append),
        12 => (0..500u32).prop_map(Step::Remove),
        1 => Just(Step::OpenView),
    ]
}

fn insert<const N: usize>(tree: &mut Tree<Pair, N>, hints: Hints, pair: Pair) -> Option<Pair> {
    let place = Place(hints, pair.0);
    tree.insert(place.stored_hint(), pair, &place)
}

fn assert_same<const N: usize>(tree: &Tree<Pair, N>, model: &BTreeMap<u32, usize>, place: Place) {
    let (pairs, from) = (|(key, value): (&u32, &usize)| (*key, *value), place.1);
    assert_eq!(tree.len(), model.len());
    assert!(tree.iter().map(|(_, pair)| *pair).eq(model.iter().map(pairs)));
    let walk = |direction| {
        tree.walk(direction, place.hint(), |_, pair| pair.0 < from).map(|(_, pair)| *pair)
    };
    assert!(walk(Direction::Forward).eq(model.range(from..).map(pairs)));
    assert!(walk(Direction::Backward).eq(model.range(..from).rev().map(pairs)));
    assert_eq!(tree.get(&place).map(|pair| &pair.1), model.get(&from));
}

/// Checks that each bound is the very first item below it, and adds each node's size to `nodes`.
fn survey<const N: usize>(
    node: &Node<Pair, N>,
    nodes: &mut BTreeMap<usize, usize>,
) -> Option<Pair> {
    let (size, first) = match node {
        Node::Leaf(leaf) => (Counted::<Slots<Pair, N>>::SIZE, leaf.items().first().copied()),
        Node::Branch(branch) => {
            let firsts = branch.items().iter().map(|child| {
                let first = survey(&child.node, nodes);
                assert!(child.bound.is_none() || child.bound == first);
                first
            });
            (Counted::<Branch<Pair, N>>::SIZE, firsts.collect::<Vec<_>>()[0])
        }
    };
    nodes.insert(node.address(), size);
    first
}

/// The bytes in the nodes that these trees reach, each counted once.
fn size_of_all<'a, const N: usize>(trees: impl IntoIterator<Item = &'a Tree<Pair, N>>) -> usize {
    let mut nodes = BTreeMap::new();
    trees.into_iter().for_each(|tree| _ = survey(&tree.root, &mut nodes));
    nodes.values().sum()
}

fn run<const N: usize>(hints: Hints, initial: u32, steps: &[Step]) {
    let mut model: BTreeMap<u32, usize> = (0..initial).map(|key| (key, 0)).collect();
    let mut builder = Builder::<Pair, N>::default();
    model.keys().for_each(|key| builder.push(Place(hints, *key).stored_hint(), (*key, 0)));
    let (mut tree, mut views) = (builder.finish(), Vec::new());
    for (value, step) in steps.iter().enumerate() {
        let key = match *step {
            Step::Insert(key) | Step::Remove(key) => key,
            Step::Append | Step::OpenView => model.keys().next_back().map_or(0, |last| last + 1),
        };
        match step {
            Step::Insert(_) | Step::Append => {
                let old = insert(&mut tree, hints, (key, value));
                assert_eq!(old.map(|pair| pair.1), model.insert(key, value));
            }
            Step::Remove(_) => {
                assert_eq!(tree.remove(&Place(hints, key)).map(|pair| pair.1), model.remove(&key));
            }
            Step::OpenView => views.push((tree.clone(), model.clone())),
        }
        assert_same(&tree, &model, Place(hints, key));
        assert_eq!(tree.size(), size_of_all([&tree]));
    }
    let (mut before, mut after, mut cursor) = Default::default();
    survey(&tree.root, &mut before);
    views.push((tree.clone(), model.clone()));
    while tree.relocate(&mut cursor, |address| BTreeMap::contains_key(&before, &address)) {}
    survey(&tree.root, &mut after);
    assert!(BTreeMap::keys(&after).all(|address| !before.contains_key(address)));
    assert!(tree.clone().into_items().map(|(_, pair)| pair).eq(model.clone()));
    while let Some((key, _)) = model.pop_first() {
        assert!(tree.remove(&Place(hints, key)).is_some());
    }
    assert!(matches!(&tree.root, Node::Leaf(leaf) if leaf.len() == 0));
    views.iter().for_each(|(view, model)| assert_same(view, model, Place(hints, 150)));

    let all = size_of_all(views.iter().map(|(view, _)| view).chain([&tree]));
    assert_eq!(tree.family().memory(), all + (views.len() + 1) * footprint::CLONE_SIZE);
    drop(views);
    assert_eq!(tree.family().memory(), tree.family_share());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_tree_and_its_old_views_match_a_btreemap(
        hints in prop::sample::select(&[Hints::Exact, Hints::Coarse, Hints::Unordered]),
        initial in 0..500u32,
        steps in prop::collection::vec(step(), 0..1000),
    ) {
        run::<7>(hints, initial, &steps);
        run::<FANOUT>(hints, initial, &steps);
    }
}

fn filled(hints: Hints, keys: impl IntoIterator<Item = u32>) -> Tree<Pair> {
    let mut tree = Tree::default();
    keys.into_iter().for_each(|key| _ = insert(&mut tree, hints, (key, 0)));
    tree
}

#[test]
fn rising_keys_fill_the_leaves_and_random_keys_three_quarters_of_them() {
    fn leaves(node: &Node<Pair, FANOUT>) -> usize {
        match node {
            Node::Leaf(_) => 1,
            Node::Branch(branch) => branch.items().iter().map(|child| leaves(&child.node)).sum(),
        }
    }
    let mut keys: Vec<_> = (0..1000 * FANOUT as u32).collect();
    assert_eq!(leaves(&filled(Hints::Exact, keys.clone()).root), 1000);
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    let count = leaves(&filled(Hints::Exact, keys).root);
    assert!(count < 1000 * 4 / 3, "{count}");
}

#[test]
fn interleaved_descents_into_trees_of_any_height_find_what_lookups_find() {
    let mut random = fastrand::Rng::with_seed(1);
    for hints in [Hints::Exact, Hints::Coarse, Hints::Unordered] {
        let trees = [0, 10, 200, 5000].map(|len| filled(hints, (0..len).map(|key| 2 * key)));
        for _ in 0..200 {
            let mut descent = |_| {
                let tree = &trees[random.usize(..trees.len())];
                (tree, Place(hints, random.u32(..=2 * tree.len() as u32)))
            };
            let descents: Vec<_> = (0..LANES).map(&mut descent).collect();
            let expected = descents.iter().map(|(tree, place)| tree.get(place));
            assert!(warm(&descents).into_iter().eq(expected));
        }
    }
}

#[test]
fn nodes_have_the_sizes_that_allocators_do_not_round_up() {
    let with_count = |size: usize| size + size_of::<usize>();
    assert_eq!(with_count(size_of::<Slots<Box<u8>, FANOUT>>()), 512);
    assert!(with_count(size_of::<Branch<Box<u8>, FANOUT>>()) <= 1024);
}
