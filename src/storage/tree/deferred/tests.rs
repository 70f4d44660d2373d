use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use super::*;
use crate::storage::tree::{LeafCursor, Sought};

/// An item that counts its references as a tuple does, and that shows a use after its last.
struct Probe<'a> {
    key: u32,
    count: &'a AtomicIsize,
}

impl Clone for Probe<'_> {
    fn clone(&self) -> Self {
        assert!(self.count.fetch_add(1, Relaxed) > 0, "a freed item was cloned");
        Self { ..*self }
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        assert!(self.count.fetch_sub(1, Relaxed) > 0 || thread::panicking(), "freed twice");
    }
}

impl Item for Probe<'_> {
    fn prefetch(&self) {}
}

// SAFETY: a clone has the same key and the same count.
unsafe impl Countable for Probe<'_> {}

impl Sought<Probe<'_>> for u32 {
    fn hint(&self) -> Option<u64> {
        Some((*self / 8).into())
    }

    fn break_tie(&self, _: u64, item: &Probe) -> Ordering {
        assert!(item.count.load(Relaxed) > 0, "a freed item was compared");
        item.key.cmp(self)
    }
}

/// A tree, and for each of its keys the number of the count that its item should have.
#[derive(Clone, Default)]
struct Checked<'a>(Tree<Probe<'a>, 7>, BTreeMap<u32, usize>);

impl<'a> Checked<'a> {
    fn write(&mut self, key: u32, count: Option<&'a AtomicIsize>) {
        let address = |count| std::ptr::from_ref::<AtomicIsize>(count).addr();
        let (old, expected) = match count {
            Some(count) => {
                count.store(1, Relaxed);
                let old = self.0.insert((key / 8).into(), Probe { key, count }, &key);
                (old, self.1.insert(key, address(count)))
            }
            None => (self.0.remove(&key), self.1.remove(&key)),
        };
        assert_eq!(old.map(|old| address(old.count)), expected);
    }

    fn check(&self) {
        let items = self.0.iter().map(|(_, Probe { key, count })| {
            assert!(count.load(Relaxed) > 0, "a freed item is in a tree");
            (*key, std::ptr::from_ref(*count).addr())
        });
        assert!(items.eq(self.1.clone()));
    }
}

fn counts(len: usize) -> Vec<AtomicIsize> {
    (0..len).map(|_| AtomicIsize::new(0)).collect()
}

#[test]
fn any_clones_may_be_written_deferred_settled_and_dropped_in_any_order() {
    for seed in 0..60 {
        let (counts, mut random) = (counts(1500), fastrand::Rng::with_seed(seed));
        let (mut trees, mut epoch) = (vec![Checked::default()], Epoch::default());
        for (step, count) in counts.iter().enumerate() {
            // Most steps go to the first tree, as they do to an index.
            let at = if random.u8(..4) == 0 { random.usize(..trees.len()) } else { 0 };
            let (len, is_growing) = (trees.len(), step / 400 % 2 == 0);
            let tree = &mut trees[at];
            match random.u8(..100) {
                0..72 => {
                    let inserts = (random.u8(..8) > 0) == is_growing;
                    tree.write(random.u32(..300), inserts.then_some(count))
                }
                72..82 => {
                    epoch = epoch.next();
                    tree.0.defer(epoch);
                    let clone = tree.clone();
                    trees.push(clone);
                }
                82..87 => tree.0.settle(Epoch(random.u64(..=epoch.0 + 1))),
                87 => {
                    let mut cursor = LeafCursor::default();
                    while tree.0.relocate(&mut cursor, |address| address / 1024 % 2 == 0) {}
                }
                88 if len > 1 => {
                    let Checked(tree, model) = trees.swap_remove(at);
                    assert!(tree.into_items().map(|(_, item)| item.key).eq(model.into_keys()));
                }
                _ if len > 1 => drop(trees.remove(random.usize(usize::from(step % 16 > 0)..len))),
                _ => {}
            }
            if step % 8 == 0 {
                trees.iter().for_each(Checked::check);
            }
        }
        trees.truncate(1);
        let tree = &mut trees[0].0;
        tree.settle(epoch.next());
        assert_eq!(tree.family().memory(), tree.family_share(), "seed {seed}");
        drop(trees);
        assert!(counts.iter().all(|count| count.load(Relaxed) == 0), "seed {seed}");
    }
}

#[test]
fn readers_on_other_threads_keep_or_write_their_clones_while_the_tree_goes_on() {
    let (counts, mut random) = (counts(40_000), fastrand::Rng::with_seed(1));
    thread::scope(|scope| {
        let readers = [1, 2].map(|seed| {
            let (sender, clones) = mpsc::sync_channel::<Checked>(2);
            scope.spawn(move || {
                let (mut random, mut kept) = (fastrand::Rng::with_seed(seed), Checked::default());
                for mut clone in clones {
                    clone.check();
                    clone.write(random.u32(..400), None);
                    kept.check();
                    if random.u8(..10) == 0 {
                        kept = clone;
                    }
                }
            });
            sender
        });
        let (mut tree, mut epoch) = (Checked::default(), Epoch::default());
        for batch in counts.chunks(20) {
            for count in batch {
                tree.write(random.u32(..400), (random.u8(..4) > 0).then_some(count));
            }
            epoch = epoch.next();
            tree.0.defer(epoch);
            readers[random.usize(..2)].send(tree.clone()).unwrap();
            tree.0.settle(Epoch(epoch.0.saturating_sub(random.u64(..6))));
        }
    });
    assert!(counts.iter().all(|count| count.load(Relaxed) == 0));
}

#[test]
fn a_clone_that_goes_in_time_costs_no_count_and_one_that_stays_keeps_its_items() {
    let (counts, mut tree) = (counts(1002), Checked::default());
    (0..1000).for_each(|key| tree.write(key, Some(&counts[key as usize])));
    let (neighbour, before) = (&counts[501], counts[501].load(Relaxed));
    for (epoch, stays) in [(1, false), (2, true)] {
        tree.0.defer(Epoch(epoch));
        let clone = Some(tree.clone());
        tree.write(500, Some(&counts[999 + epoch as usize]));
        assert_eq!(neighbour.load(Relaxed), before);
        let clone = clone.filter(|_| stays);
        tree.0.settle(Epoch(epoch + 1));
        assert_eq!(neighbour.load(Relaxed) > before, stays);
        clone.iter().for_each(Checked::check);
    }
}

#[test]
fn a_queue_that_nobody_settles_stays_within_its_room() {
    let (counts, mut tree) = (counts(50_000), Checked::default());
    tree.0.defer(Epoch(1));
    counts.iter().for_each(|count| tree.write(1, Some(count)));
    let alive = counts.iter().filter(|count| count.load(Relaxed) > 0).count();
    assert!(alive <= MIN_ROOM / size_of::<Entry<Probe, 7>>() + 2, "{alive}");
}
