//! The BITSET index: for each bit of a value, a bitmap of the tuples that have it set.

use std::borrow::Cow;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::chunks::{CAPACITY, Chunk, Chunks, Layout, Slot};
use crate::proto::msgpack::{Reader, Token};
use crate::storage::key::KeyDef;
use crate::storage::path::{self, Step};
use crate::storage::schema::IndexDef;
use crate::storage::tuple::Tuple;

/// Each bit of so many bytes has a bitmap. The rest of a longer value is tested on its tuple.
const MAPPED_BYTES: usize = 32;
const MAPPED_BITS: usize = 8 * MAPPED_BYTES;
/// This is for a number of 64 bits, in chunks that are two thirds full.
const MEMORY_PER_TUPLE: usize = 48;

pub type Bitset = Chunks<Bits>;

#[derive(Clone, PartialEq)]
pub struct Bits {
    path: Arc<[Step]>,
    primary: Arc<KeyDef>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BitTest {
    /// As in Tarantool, only as many bytes count as the key has.
    Equal,
    AllSet,
    AnySet,
    NoneSet,
}

pub struct BitQuery<'a> {
    test: BitTest,
    key: Cow<'a, [u8]>,
}

fn bytes_of(value: Token<'_>) -> Cow<'_, [u8]> {
    match value {
        Token::Uint(number) => number.to_le_bytes().to_vec().into(),
        Token::Str(bytes) | Token::Bin(bytes) => bytes.into(),
        _ => Cow::default(),
    }
}

/// Gives the number of each bit that has a bitmap, and whether it is set.
fn mapped_bits(bytes: &[u8]) -> impl Iterator<Item = (usize, bool)> {
    (0..MAPPED_BITS.min(8 * bytes.len())).map(|bit| (bit, bytes[bit / 8] >> (bit % 8) & 1 == 1))
}

impl Bits {
    fn value<'a>(&self, tuple: &'a Tuple) -> Cow<'a, [u8]> {
        let value = path::follow(&self.path, Reader::new(tuple.bytes()));
        bytes_of(value.and_then(|value| value.peek().ok()).unwrap_or(Token::Nil))
    }

    fn mark(&self, bitmaps: &mut Vec<FixedBitSet>, slot: Slot, tuple: &Tuple, is_there: bool) {
        for (bit, _) in mapped_bits(&self.value(tuple)).filter(|(_, is_set)| *is_set) {
            bitmaps.resize_with(bitmaps.len().max(bit + 1), FixedBitSet::new);
            bitmaps[bit].grow(CAPACITY);
            bitmaps[bit].set(slot.into(), is_there);
        }
    }
}

impl Layout for Bits {
    type Filter = Vec<FixedBitSet>;
    type Outline = ();

    fn rank(&self, tuple: &Tuple) -> Option<u64> {
        Some(self.primary.entry(tuple).hint)
    }

    fn filter<'a>(&self, tuples: impl Iterator<Item = (Slot, &'a Tuple)>) -> Self::Filter {
        let mut bitmaps = Vec::new();
        tuples.for_each(|(slot, tuple)| self.add(&mut bitmaps, slot, tuple));
        bitmaps
    }

    fn add(&self, bitmaps: &mut Self::Filter, slot: Slot, tuple: &Tuple) {
        self.mark(bitmaps, slot, tuple, true);
    }

    fn remove(&self, bitmaps: &mut Self::Filter, slot: Slot, tuple: &Tuple) {
        self.mark(bitmaps, slot, tuple, false);
    }

    fn outline(_: &Self::Filter) {}
}

impl<'a> BitQuery<'a> {
    pub fn new(test: BitTest, key: Token<'a>) -> Self {
        Self { test, key: bytes_of(key) }
    }

    fn holds_for(&self, value: &[u8]) -> bool {
        let mut pairs = self.key.iter().zip(value.iter().chain(std::iter::repeat(&0)));
        match self.test {
            BitTest::Equal => pairs.all(|(key, value)| key == value),
            BitTest::AllSet => pairs.all(|(key, value)| key & value == *key),
            BitTest::AnySet => pairs.any(|(key, value)| key & value != 0),
            BitTest::NoneSet => pairs.all(|(key, value)| key & value == 0),
        }
    }

    /// Gives the slots that the bitmaps do not rule out. `bits` are those of the key that matter.
    fn pick(&self, bits: &[(usize, bool)], chunk: &Chunk<Vec<FixedBitSet>>) -> Option<FixedBitSet> {
        let mut slots = chunk.taken.clone();
        let bitmap = |bit: usize| chunk.filter.get(bit);
        match self.test {
            BitTest::AnySet if self.key.len() > MAPPED_BYTES => {}
            BitTest::AnySet => {
                slots.clear();
                bits.iter().filter_map(|(bit, _)| bitmap(*bit)).for_each(|it| slots.union_with(it));
            }
            _ => {
                for &(bit, is_set) in bits {
                    match is_set && self.test != BitTest::NoneSet {
                        true => slots.intersect_with(bitmap(bit)?),
                        false => bitmap(bit).into_iter().for_each(|it| slots.difference_with(it)),
                    }
                }
            }
        }
        Some(slots)
    }
}

impl Bitset {
    pub fn new(def: &IndexDef, primary: Arc<KeyDef>) -> Self {
        Self::empty(
            Bits { path: def.parts[0].full_path().into(), primary: primary.clone() },
            primary,
        )
    }

    pub fn memory(&self) -> usize {
        self.len() * MEMORY_PER_TUPLE
    }

    /// Gives the tuples in the order of their primary keys.
    pub fn matching<'a>(
        &'a self,
        query: &'a BitQuery,
        after: Option<&Tuple>,
    ) -> impl Iterator<Item = &'a Tuple> + use<'a> {
        let matters = |(_, is_set): &(usize, bool)| *is_set || query.test == BitTest::Equal;
        let bits: Vec<_> = mapped_bits(&query.key).filter(matters).collect();
        // To Tarantool, no value has all of no bits.
        let is_void = query.test == BitTest::AllSet && query.key.iter().all(|byte| *byte == 0);
        let is_decided = query.key.len() <= MAPPED_BYTES;
        self.scan(after, move |(), chunk| query.pick(&bits, chunk).filter(|_| !is_void))
            .filter(move |tuple| is_decided || query.holds_for(&self.layout.value(tuple)))
    }
}
