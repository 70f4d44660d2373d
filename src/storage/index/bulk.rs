//! Filling an index by sorting, which leaves its nodes full.

use std::{mem, vec};

use super::{Collision, Index};
use crate::storage::key::Entry;
use crate::storage::space::OnExisting;
use crate::storage::tree::{Builder, Item, LANES};
use crate::storage::tuple::Tuple;
use crate::storage::workers::sort;

/// A tuple on its way into a primary index, among many others.
pub struct Arrival {
    hint: u64,
    pub tuple: Tuple,
    /// Its turn among the others, doubled, and 1 more if it may take another's place.
    rank: u32,
    /// This says where the tuple came from, in the caller's terms.
    pub source: u32,
}

impl Arrival {
    #[inline]
    fn entry(&self) -> Entry<'_> {
        Entry { hint: self.hint, tuple: &self.tuple }
    }

    #[inline]
    pub fn on_existing(&self) -> OnExisting {
        if self.rank & 1 == 1 { OnExisting::Replace } else { OnExisting::Refuse }
    }
}

impl Index {
    /// Turns only order arrivals that may replace each other, of which there are never billions.
    #[inline]
    pub fn arrival(
        &self,
        tuple: Tuple,
        on_existing: OnExisting,
        turn: usize,
        source: u32,
    ) -> Arrival {
        let rank = (turn as u32) << 1 | u32::from(on_existing == OnExisting::Replace);
        Arrival { hint: self.order.entry(&tuple).hint, tuple, rank, source }
    }

    /// Replaces the content of a primary index with the first `tuples`, as far as their keys rise.
    /// Returns their memory.
    pub fn fill_while_rising(&mut self, tuples: &mut vec::IntoIter<Tuple>) -> usize {
        let (mut tree, mut memory) = (Builder::default(), 0);
        while let [tuple, later @ ..] = tuples.as_slice() {
            if let Some(value) = later.get(LANES) {
                Tuple::prefetch(value);
            }
            let entry = self.order.entry(tuple);
            if tree.last().is_some_and(|last| self.order.compare(last.into(), entry).is_ge()) {
                break;
            }
            let hint = entry.hint;
            memory += tuple.memory();
            if let Some(tuple) = tuples.next() {
                tree.push(hint, tuple);
            }
        }
        self.entries = tree.finish();
        memory
    }

    /// Has the effect on a primary index of adding `arrivals` in their turns. Shows `displaced` each
    /// tuple that goes. A collision comes with the source of its arrival, and leaves the index empty.
    pub fn merge(
        &mut self,
        mut arrivals: Vec<Arrival>,
        mut displaced: impl FnMut(Tuple),
    ) -> Result<(), (u32, Collision)> {
        if arrivals.is_empty() {
            return Ok(());
        }
        let order = &*self.order;
        sort(&mut arrivals, |a, b| {
            order.sort_order(a.entry(), b.entry()).then(a.rank.cmp(&b.rank))
        });
        let mut residents = mem::take(&mut self.entries).into_items().peekable();
        let mut tree = Builder::default();
        for arrival in arrivals {
            let compare =
                |hint, tuple: &Tuple| order.compare(Entry { hint, tuple }, arrival.entry());
            while let Some((hint, tuple)) =
                residents.next_if(|(hint, tuple)| compare(*hint, tuple).is_le())
            {
                tree.push(hint, tuple);
            }
            match tree.last().filter(|(hint, tuple)| compare(*hint, tuple).is_eq()) {
                None => tree.push(arrival.hint, arrival.tuple),
                Some((_, old)) if arrival.on_existing() == OnExisting::Refuse => {
                    return Err((
                        arrival.source,
                        Collision { old: old.clone(), new: arrival.tuple },
                    ));
                }
                Some(_) => displaced(tree.replace_last(arrival.hint, arrival.tuple)),
            }
        }
        residents.for_each(|(hint, tuple)| tree.push(hint, tuple));
        self.entries = tree.finish();
        Ok(())
    }

    /// Replaces the content with `tuples`, in any order.
    pub fn fill<'a>(&mut self, tuples: impl Iterator<Item = &'a Tuple>) -> Result<(), Collision> {
        let order = &*self.order;
        let mut entries: Vec<_> = tuples.flat_map(|tuple| order.entries(tuple)).collect();
        sort(&mut entries, |a, b| order.sort_order(*a, *b));
        let mut tree = Builder::default();
        for (position, entry) in entries.iter().copied().enumerate() {
            // Cloning it waits for its count.
            if let Some(later) = entries.get(position + LANES) {
                later.tuple.prefetch();
            }
            match tree.last().map(Entry::from).filter(|last| order.compare(*last, entry).is_eq()) {
                None => tree.push(entry.hint, entry.tuple.clone()),
                // An array may hold one key twice.
                Some(last) if last.tuple.is(entry.tuple) => {}
                Some(last) => {
                    return Err(Collision { old: last.tuple.clone(), new: entry.tuple.clone() });
                }
            }
        }
        self.entries = tree.finish();
        Ok(())
    }
}
