//! Sorted tuples in copy-on-write chunks, each with a filter that finds some of them quickly.
//!
//! No crate's R-tree or bitmap can be cloned at no cost, as a read view needs. So each covers one chunk only, and a write
//! copies only that.

use std::cmp::Ordering;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use crate::storage::key::KeyDef;
use crate::storage::tuple::Tuple;

/// Larger chunks take longer to copy, and smaller ones make a query look at more of them.
pub const CAPACITY: usize = if cfg!(test) { 16 } else { 1024 };
/// A smaller chunk joins its neighbour.
const MIN_LEN: usize = CAPACITY / 8;

/// A tuple's number within its chunk, which stays while others come and go.
pub type Slot = u16;

/// How one kind of index sorts and filters its tuples.
pub trait Layout: Clone + PartialEq {
    type Filter: Clone;
    /// It lets a query pass over a chunk without reading it.
    type Outline: Clone;

    /// Tuples are sorted by this, and then by their primary keys. One that has none is left out.
    fn rank(&self, tuple: &Tuple) -> Option<u64>;

    fn filter<'a>(&self, tuples: impl Iterator<Item = (Slot, &'a Tuple)>) -> Self::Filter;

    fn add(&self, filter: &mut Self::Filter, slot: Slot, tuple: &Tuple);

    fn remove(&self, filter: &mut Self::Filter, slot: Slot, tuple: &Tuple);

    fn outline(filter: &Self::Filter) -> Self::Outline;
}

#[derive(Clone)]
pub struct Row {
    rank: u64,
    pub slot: Slot,
    pub tuple: Tuple,
}

#[derive(Clone)]
pub struct Chunk<F> {
    /// There is at least one.
    pub rows: Vec<Row>,
    pub taken: FixedBitSet,
    pub filter: F,
}

type Outlined<L> = (<L as Layout>::Outline, Arc<Chunk<<L as Layout>::Filter>>);

#[derive(Clone)]
pub struct Chunks<L: Layout> {
    pub layout: L,
    pub primary: Arc<KeyDef>,
    list: Arc<Vec<Outlined<L>>>,
    len: usize,
}

impl<L: Layout> Chunks<L> {
    pub(super) fn empty(layout: L, primary: Arc<KeyDef>) -> Self {
        Self { layout, primary, list: Arc::default(), len: 0 }
    }

    pub fn has_layout_of(&self, other: &Self) -> bool {
        self.layout == other.layout && self.primary == other.primary
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub(super) fn outlined(&self) -> &[Outlined<L>] {
        &self.list
    }

    pub(super) fn compare_keys(&self, a: &Tuple, b: &Tuple) -> Ordering {
        self.primary.sort_order(self.primary.entry(a), self.primary.entry(b))
    }

    fn compare(&self, row: &Row, rank: u64, tuple: &Tuple) -> Ordering {
        row.rank.cmp(&rank).then_with(|| self.compare_keys(&row.tuple, tuple))
    }

    /// Gives the chunk that has the tuple or would have it, and its place there.
    fn locate(&self, rank: u64, tuple: &Tuple) -> Option<(usize, Result<usize, usize>)> {
        let compare = |row: &Row| self.compare(row, rank, tuple);
        let at =
            self.list.partition_point(|(_, it)| compare(&it.rows[0]).is_le()).saturating_sub(1);
        Some((at, self.list.get(at)?.1.rows.binary_search_by(compare)))
    }

    /// Cuts sorted rows into chunks of even size that have room to grow.
    fn cut(&self, rows: &[Row]) -> Vec<Outlined<L>> {
        let count = rows.len().div_ceil(CAPACITY * 3 / 4).max(1);
        let chunk = |rows: &[Row]| {
            let rows = Vec::from_iter((0..).zip(rows).map(|(slot, it)| Row { slot, ..it.clone() }));
            let mut taken = FixedBitSet::with_capacity(CAPACITY);
            taken.insert_range(..rows.len());
            let filter = self.layout.filter(rows.iter().map(|row| (row.slot, &row.tuple)));
            (L::outline(&filter), Arc::new(Chunk { rows, taken, filter }))
        };
        rows.chunks(rows.len().div_ceil(count).max(1)).map(chunk).collect()
    }

    pub fn fill<'a>(&mut self, tuples: impl Iterator<Item = &'a Tuple>) {
        let row =
            |it: &Tuple| Some(Row { rank: self.layout.rank(it)?, slot: 0, tuple: it.clone() });
        let mut rows: Vec<_> = tuples.filter_map(row).collect();
        rows.sort_by(|a, b| self.compare(a, b.rank, &b.tuple));
        (self.list, self.len) = (self.cut(&rows).into(), rows.len());
    }

    pub fn exchange(&mut self, out: Option<&Tuple>, back: Option<&Tuple>) {
        out.into_iter().for_each(|tuple| _ = self.remove(tuple));
        back.into_iter().for_each(|tuple| _ = self.insert(tuple));
    }

    fn recut(&mut self, range: std::ops::Range<usize>, extra: Option<(usize, Row)>) {
        let chunks = self.list[range.clone()].iter();
        let mut rows: Vec<_> = chunks.flat_map(|(_, chunk)| &chunk.rows).cloned().collect();
        extra.into_iter().for_each(|(place, row)| rows.insert(place, row));
        let chunks = self.cut(&rows);
        Arc::make_mut(&mut self.list).splice(range, chunks);
    }

    fn insert(&mut self, tuple: &Tuple) -> Option<()> {
        let mut row = Row { rank: self.layout.rank(tuple)?, slot: 0, tuple: tuple.clone() };
        self.len += 1;
        let Some((at, Ok(place) | Err(place))) = self.locate(row.rank, tuple) else {
            self.recut(0..0, Some((0, row)));
            return Some(());
        };
        let Some(slot) = self.list[at].1.taken.zeroes().next() else {
            self.recut(at..at + 1, Some((place, row)));
            return Some(());
        };
        let (outline, chunk) = &mut Arc::make_mut(&mut self.list)[at];
        let chunk = Arc::make_mut(chunk);
        row.slot = slot as Slot;
        chunk.taken.insert(slot);
        self.layout.add(&mut chunk.filter, row.slot, tuple);
        chunk.rows.insert(place, row);
        *outline = L::outline(&chunk.filter);
        Some(())
    }

    fn remove(&mut self, tuple: &Tuple) -> Option<()> {
        let (at, place) = self.locate(self.layout.rank(tuple)?, tuple)?;
        let place = place.ok()?;
        let (outline, chunk) = &mut Arc::make_mut(&mut self.list)[at];
        let chunk = Arc::make_mut(chunk);
        let row = chunk.rows.remove(place);
        chunk.taken.remove(row.slot.into());
        self.layout.remove(&mut chunk.filter, row.slot, &row.tuple);
        *outline = L::outline(&chunk.filter);
        self.len -= 1;
        match (chunk.rows.len(), self.list.len()) {
            (0, _) => self.recut(at..at + 1, None),
            (..MIN_LEN, count @ 2..) => self.recut(at.min(count - 2)..count.min(at + 2), None),
            _ => {}
        }
        Some(())
    }

    /// Gives the tuples past `after` that are in the slots which `pick` chooses in each chunk.
    pub(super) fn scan<'a, P: FnMut(&L::Outline, &Chunk<L::Filter>) -> Option<FixedBitSet>>(
        &'a self,
        after: Option<&Tuple>,
        mut pick: P,
    ) -> impl Iterator<Item = &'a Tuple> + use<'a, L, P> {
        let start = after.and_then(|tuple| self.locate(self.layout.rank(tuple)?, tuple));
        let (first, mut skipped) =
            start.map_or((0, 0), |(at, place)| (at, place.map_or_else(|it| it, |it| it + 1)));
        let picked = self.list[first..].iter().filter_map(move |(outline, chunk)| {
            let skipped = std::mem::take(&mut skipped);
            let slots = pick(outline, chunk).filter(|slots| !slots.is_clear())?;
            Some(chunk.rows[skipped..].iter().filter(move |row| slots.contains(row.slot.into())))
        });
        picked.flatten().map(|row| &row.tuple)
    }

    pub fn all<'a>(
        &'a self,
        after: Option<&Tuple>,
    ) -> impl Iterator<Item = &'a Tuple> + use<'a, L> {
        self.scan(after, |_, chunk| Some(chunk.taken.clone()))
    }
}
