//! The ways to name a place in an index.

use std::cmp::Ordering;

use super::{Entry, Key, KeyDef, Place};
use crate::proto::msgpack::Reader;
use crate::storage::tree::Sought;
use crate::storage::tuple::Tuple;

/// The place of an entry, or of a key that has every part.
pub struct Like<'a, T>(pub &'a KeyDef, pub T);

impl Sought<Tuple> for Like<'_, Entry<'_>> {
    #[inline(always)]
    fn hint(&self) -> Option<u64> {
        self.0.ordered(self.1.hint)
    }

    #[inline(always)]
    fn break_tie(&self, hint: u64, tuple: &Tuple) -> Ordering {
        self.0.compare(Entry { hint, tuple }, self.1)
    }
}

impl Sought<Tuple> for Like<'_, &Key<'_>> {
    #[inline(always)]
    fn hint(&self) -> Option<u64> {
        self.0.ordered(self.1.hint)
    }

    #[inline(always)]
    fn break_tie(&self, hint: u64, tuple: &Tuple) -> Ordering {
        self.0.compare_with_key(Entry { hint, tuple }, self.1)
    }
}

/// What a request will look for, read from bytes that nothing has checked yet.
pub struct Probe<'a> {
    order: &'a KeyDef,
    hint: u64,
    target: Target<'a>,
}

enum Target<'a> {
    Key(Key<'a>),
    Tuple(&'a [u8]),
}

impl KeyDef {
    /// With a collation, comparing twice costs more than the cache misses do. A multikey index has no hints.
    #[inline]
    fn is_worth_probing(&self) -> bool {
        !self.is_multikey() && self.parts[0].collation.is_none()
    }

    #[inline(always)]
    pub fn probe_for_key<'a>(&'a self, array: &'a [u8]) -> Option<Probe<'a>> {
        let mut parts = Reader::new(array);
        let len = (parts.array().ok()? as usize).min(self.own_len);
        let first = parts.clone().token().ok().filter(|_| len > 0 && self.is_worth_probing())?;
        let hint = self.parts[0].hint(first);
        Some(Probe { order: self, hint, target: Target::Key(Key { hint, parts, len }) })
    }

    #[inline(always)]
    pub fn probe_for_tuple<'a>(&'a self, tuple: &'a [u8]) -> Option<Probe<'a>> {
        let probe =
            || Probe { order: self, hint: self.hint_of(tuple), target: Target::Tuple(tuple) };
        self.is_worth_probing().then(probe)
    }
}

impl Sought<Tuple> for Probe<'_> {
    #[inline(always)]
    fn hint(&self) -> Option<u64> {
        Some(self.hint)
    }

    #[inline(always)]
    fn break_tie(&self, hint: u64, tuple: &Tuple) -> Ordering {
        let entry = Entry { hint, tuple };
        match &self.target {
            _ if self.order.is_decided_by_hint => Ordering::Equal,
            Target::Key(key) => self.order.compare_with_key(entry, key),
            Target::Tuple(tuple) => {
                self.order.compare_past_hints(entry.into(), Place { tuple, item: 0 })
            }
        }
    }
}
