//! The RTREE index, of points and boxes.
//!
//! Tuples are sorted along a Z-order curve, so that each chunk covers a small area, and has an R-tree of its own.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::sync::Arc;

use arrayvec::ArrayVec;
use fixedbitset::FixedBitSet;
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, Envelope as _, ParentNode, RTree, RTreeNode, RTreeObject};

use super::chunks::{CAPACITY, Chunk, Chunks, Layout, Slot};
use crate::proto::msgpack::{self, NIL, Reader, Token};
use crate::proto::{Code, Error, Result};
use crate::storage::field::{FieldType, encoding_name};
use crate::storage::key::KeyDef;
use crate::storage::path::{self, Step};
use crate::storage::schema::{Distance, IndexDef, MAX_DIMENSION};
use crate::storage::tuple::Tuple;

/// The R-trees have this many axes. Any further ones are tested on the tuple.
const AXES: usize = 3;
/// The R-trees compute volumes, which must not overflow.
const MAX_COORDINATE: f64 = 1e90;
const MEMORY_PER_TUPLE: usize = 160;

pub type Rtree = Chunks<Shapes>;
type Envelope = AABB<[f64; AXES]>;
type Item = GeomWithData<Rectangle<[f64; AXES]>, Slot>;

/// It has the lower and the upper end on each axis.
#[derive(Debug, Clone, PartialEq)]
pub struct Rect(ArrayVec<(f64, f64), MAX_DIMENSION>);

/// How a tuple's box stands to the key's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Equals,
    Contains,
    StrictlyContains,
    Within,
    StrictlyWithin,
    Overlaps,
}

#[derive(Clone, PartialEq)]
pub struct Shapes {
    path: Arc<[Step]>,
    dimension: usize,
    distance: Distance,
}

fn coordinate(value: &[u8]) -> Option<f64> {
    match Reader::new(value).token().ok()? {
        Token::Uint(number) => Some(number as f64),
        Token::Int(number) => Some(number as f64),
        Token::F32(number) => Some(number.into()),
        Token::F64(number) => Some(number),
        _ => None,
    }
}

impl Rect {
    /// `array` has a point, or two opposite corners. `mistyped` is given the position of an item that is no number.
    fn read(
        array: &[u8],
        (dimension, what): (usize, &str),
        mistyped: impl Fn(usize, &[u8]) -> Error,
    ) -> Result<Self> {
        let count = Reader::new(array).array().unwrap_or_default() as usize;
        if ![dimension, 2 * dimension].contains(&count) {
            return Err(Code::RTREE_RECT.error(format!(
                "RTree: {what} must be an array with {dimension} (point) or {} (rectangle/box) numeric coordinates",
                2 * dimension
            )));
        }
        let mut sides = ArrayVec::<(f64, f64), _>::new();
        for (position, item) in msgpack::items(array).enumerate() {
            let value = coordinate(item).ok_or_else(|| mistyped(position, item))?;
            match position.checked_sub(dimension).map(|axis| &mut sides[axis]) {
                None => sides.push((value, value)),
                Some((low, _)) if value < *low => *low = value,
                Some((_, high)) => *high = value,
            }
        }
        Ok(Self(sides))
    }

    /// An axis that it lacks has length 1, since a box without volume misleads the R-tree.
    fn envelope(&self) -> Envelope {
        let bounded =
            |it: f64| if it.is_nan() { 0.0 } else { it.clamp(-MAX_COORDINATE, MAX_COORDINATE) };
        let side = |axis: usize| self.0.get(axis).copied().unwrap_or((0.0, 1.0));
        let sides: [_; AXES] = std::array::from_fn(side);
        AABB::from_corners(sides.map(|it| bounded(it.0)), sides.map(|it| bounded(it.1)))
    }

    fn stands_to(&self, relation: Relation, key: &Self) -> bool {
        self.0.iter().zip(&key.0).all(|((low, high), (key_low, key_high))| match relation {
            Relation::Equals => low == key_low && high == key_high,
            Relation::Contains => low <= key_low && high >= key_high,
            Relation::StrictlyContains => low < key_low && high > key_high,
            Relation::Within => low >= key_low && high <= key_high,
            Relation::StrictlyWithin => low > key_low && high < key_high,
            Relation::Overlaps => low <= key_high && high >= key_low,
        })
    }
}

impl Shapes {
    fn rect_in(&self, tuple: &[u8]) -> Result<Rect> {
        let value = path::follow(&self.path, Reader::new(tuple)).map_or(NIL, |value| value.rest());
        Rect::read(value, (self.dimension, "Field"), |position, item| {
            Code::FIELD_TYPE.error(format!(
                "Tuple field {} type does not match one required by operation: expected number, got {}",
                position + 1,
                encoding_name(&Reader::new(item).peek().unwrap_or(Token::Nil))
            ))
        })
    }

    fn item(&self, slot: Slot, tuple: &Tuple) -> Option<Item> {
        Some(Item::new(self.rect_in(tuple.bytes()).ok()?.envelope().into(), slot))
    }

    /// Gives the distance from the lower corner of `key`. A Euclidean one stays squared.
    fn distance(&self, key: &Rect, sides: impl Iterator<Item = (f64, f64)>) -> f64 {
        let gaps =
            sides.zip(&key.0).map(|((low, high), (at, _))| (low - at).max(at - high).max(0.0));
        gaps.map(|gap| if self.distance == Distance::Euclid { gap * gap } else { gap }).sum()
    }

    /// Gives the least distance of anything in `envelope`, and the greatest. They hold for what has been clamped too.
    fn reach(&self, key: &Rect, envelope: &Envelope) -> (f64, f64) {
        let widened = |end: f64| if end.abs() < MAX_COORDINATE { end } else { end * f64::INFINITY };
        let ends = || envelope.lower().into_iter().zip(envelope.upper());
        let outer = ends().map(|(low, high)| (widened(low).min(low), widened(high).max(high)));
        let least = self.distance(key, outer.clone());
        match self.dimension > AXES {
            true => (least, f64::INFINITY),
            false => (least, self.distance(key, outer.map(|(low, high)| (high, low)))),
        }
    }
}

impl Layout for Shapes {
    type Filter = RTree<Item>;
    type Outline = Envelope;

    /// Interleaves the leading bits of the coordinates of its centre.
    fn rank(&self, tuple: &Tuple) -> Option<u64> {
        let centre = self.rect_in(tuple.bytes()).ok()?.envelope().center();
        let sortable =
            centre.map(f64::to_bits).map(|it| if it >> 63 == 1 { !it } else { it | 1 << 63 });
        let axes = self.dimension.min(AXES);
        let bit = |place: usize| sortable[place % axes] >> (63 - place / axes) & 1;
        Some((0..64).fold(0, |rank, place| rank << 1 | bit(place)))
    }

    fn filter<'a>(&self, tuples: impl Iterator<Item = (Slot, &'a Tuple)>) -> Self::Filter {
        RTree::bulk_load(tuples.filter_map(|(slot, tuple)| self.item(slot, tuple)).collect())
    }

    fn add(&self, tree: &mut Self::Filter, slot: Slot, tuple: &Tuple) {
        self.item(slot, tuple).into_iter().for_each(|item| tree.insert(item));
    }

    fn remove(&self, tree: &mut Self::Filter, slot: Slot, tuple: &Tuple) {
        self.item(slot, tuple).and_then(|item| tree.remove(&item));
    }

    fn outline(tree: &Self::Filter) -> Envelope {
        tree.root().envelope()
    }
}

impl Rtree {
    pub fn new(def: &IndexDef, primary: Arc<KeyDef>) -> Self {
        let (path, dimension) =
            (def.parts[0].full_path().into(), def.dimension.clamp(1, MAX_DIMENSION));
        Self::empty(Shapes { path, dimension, distance: def.distance }, primary)
    }

    pub fn memory(&self) -> usize {
        self.len() * MEMORY_PER_TUPLE
    }

    pub fn check(&self, tuple: &[u8]) -> Result<()> {
        self.layout.rect_in(tuple).map(drop)
    }

    /// A request's key has the coordinates, or one array of them.
    pub fn key(&self, key: &[u8]) -> Result<Rect> {
        let mistyped = |position, expected: FieldType| {
            Code::KEY_PART_TYPE.error(format!(
                "Supplied key type of part {position} does not match index part type: expected {expected}"
            ))
        };
        let (mut parts, dimension) = (Reader::new(key), self.layout.dimension);
        let array = match parts.array()? as usize {
            1 if matches!(parts.peek()?, Token::Array(_)) => parts.rest(),
            count if [dimension, 2 * dimension].contains(&count) => key,
            1 => return Err(mistyped(0, FieldType::Array)),
            count => {
                return Err(Code::KEY_PART_COUNT.error(format!(
                    "Invalid key part count (expected [0..{}], got {count})",
                    2 * dimension
                )));
            }
        };
        Rect::read(array, (dimension, "Key"), |position, _| mistyped(position, FieldType::Number))
    }

    pub fn matching<'a>(
        &'a self,
        (relation, key): (Relation, &'a Rect),
        after: Option<&Tuple>,
    ) -> impl Iterator<Item = &'a Tuple> + use<'a> {
        let sought = key.envelope();
        let near = self.scan(after, move |outline, chunk| {
            outline.intersects(&sought).then(|| {
                let mut slots = FixedBitSet::with_capacity(CAPACITY);
                let items = chunk.filter.locate_in_envelope_intersecting(sought);
                slots.extend(items.map(|item| usize::from(item.data)));
                slots
            })
        });
        near.filter(move |tuple| {
            self.layout.rect_in(tuple.bytes()).is_ok_and(|rect| rect.stands_to(relation, key))
        })
    }

    /// Gives all tuples by their distance from `key`, and then by their primary keys.
    pub fn nearest<'a>(
        &'a self,
        key: &'a Rect,
        after: Option<&'a Tuple>,
    ) -> impl Iterator<Item = &'a Tuple> {
        let measured = move |tuple: &'a Tuple| {
            let rect = self.layout.rect_in(tuple.bytes()).ok()?;
            let distance = self.layout.distance(key, rect.0.into_iter());
            Some(Candidate { distance, find: Find::Tuple(self, tuple) })
        };
        let last = after.and_then(measured);
        let passed = last.as_ref().map_or(0.0, |last| last.distance);
        let bounded = move |envelope: &Envelope, find| {
            let (distance, greatest) = self.layout.reach(key, envelope);
            (greatest >= passed).then_some(Reverse(Candidate { distance, find }))
        };
        let roots = self.outlined().iter();
        let mut heap: BinaryHeap<_> =
            roots.filter_map(|(outline, chunk)| bounded(outline, Find::Chunk(chunk))).collect();
        std::iter::from_fn(move || {
            loop {
                let (chunk, node) = match heap.pop()?.0.find {
                    Find::Tuple(_, tuple) => return Some(tuple),
                    Find::Chunk(chunk) => (chunk, chunk.filter.root()),
                    Find::Node(chunk, node) => (chunk, node),
                    Find::Slot(chunk, slot) => {
                        let row = chunk.rows.iter().find(|row| row.slot == slot)?;
                        let is_later = |it: &Candidate| last.as_ref().is_none_or(|last| it > last);
                        heap.extend(measured(&row.tuple).filter(is_later).map(Reverse));
                        continue;
                    }
                };
                heap.extend(node.children().iter().filter_map(|child| match child {
                    RTreeNode::Parent(node) => bounded(&node.envelope(), Find::Node(chunk, node)),
                    RTreeNode::Leaf(item) => {
                        bounded(&item.envelope(), Find::Slot(chunk, item.data))
                    }
                }));
            }
        })
    }
}

/// Something that the search for neighbours has yet to look at. Nothing in it is nearer than `distance`.
struct Candidate<'a> {
    distance: f64,
    find: Find<'a>,
}

enum Find<'a> {
    Chunk(&'a Chunk<RTree<Item>>),
    Node(&'a Chunk<RTree<Item>>, &'a ParentNode<Item>),
    Slot(&'a Chunk<RTree<Item>>, Slot),
    Tuple(&'a Rtree, &'a Tuple),
}

impl Ord for Candidate<'_> {
    /// At one distance, all that may hold tuples is opened before the first of those is given.
    fn cmp(&self, other: &Self) -> Ordering {
        self.distance.total_cmp(&other.distance).then_with(|| match (&self.find, &other.find) {
            (Find::Tuple(index, a), Find::Tuple(_, b)) => index.compare_keys(a, b),
            (a, b) => matches!(a, Find::Tuple(..)).cmp(&matches!(b, Find::Tuple(..))),
        })
    }
}

impl PartialOrd for Candidate<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate<'_> {}
