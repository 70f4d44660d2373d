//! Naming spaces and indexes, and saying what to read from them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use serde::Serialize;

use super::{Result, codec};
use crate::storage::{Direction, Span};

/// The name of a space whose rows are `T`s. It is usually a constant, and works with any node or client.
///
/// A row is a struct or a Rust tuple. Structs within it are stored as maps, and [`values`](crate::values)
/// has Tarantool's own types.
///
/// A struct's fields are matched with the space's format by name, whatever their order and letter case.
/// Those beyond the format, and a Rust tuple's, go by position. If the struct and the format each have a
/// name that the other lacks, the read or write is refused.
///
/// So that a newer program can add a field, reading ignores those that `T` does not know, and takes an
/// absent or null one for `None` or its `#[serde(default)]`. A replace keeps the format's fields that `T`
/// does not know. On an embedded node it keeps those after a struct's last field too.
pub struct Space<'a, T> {
    pub(crate) name: &'a str,
    rows: PhantomData<fn() -> T>,
}

/// The name of an index of a [`Space`]. A space converts to its primary index.
///
/// A *key* is any value that serde can write: `7` or `"Lycosa"` for one part, a Rust tuple for several.
pub struct Index<'a, T> {
    pub(crate) space: Space<'a, T>,
    /// This is `None` for the primary index.
    pub(crate) name: Option<&'a str>,
}

/// A query says which rows to read, in the order of which index. A space or an index converts to all its rows.
#[must_use]
pub struct Query<'a, T> {
    pub(crate) index: Index<'a, T>,
    /// A key that cannot be encoded fails the read.
    pub(crate) span: Result<Span>,
    pub(crate) limit: usize,
}

impl<'a, T> Space<'a, T> {
    /// Nothing is checked until it is used.
    pub const fn new(name: &'a str) -> Self {
        Self { name, rows: PhantomData }
    }

    /// One of its indexes.
    pub const fn index(self, name: &'a str) -> Index<'a, T> {
        Index { space: self, name: Some(name) }
    }

    /// Calls [`Index::all`] on the primary index.
    pub fn all(self) -> Query<'a, T> {
        Index::from(self).all()
    }

    /// Calls [`Index::matching`] on the primary index.
    pub fn matching(self, key: impl Serialize) -> Query<'a, T> {
        Index::from(self).matching(key)
    }

    /// Calls [`Index::range`] on the primary index.
    pub fn range<K: Serialize>(self, keys: impl RangeBounds<K>) -> Query<'a, T> {
        Index::from(self).range(keys)
    }
}

impl<'a, T> Index<'a, T> {
    /// Every row that is in it.
    pub fn all(self) -> Query<'a, T> {
        self.range::<()>(..)
    }

    /// The rows that have this key, or whose key starts with these parts.
    pub fn matching(self, key: impl Serialize) -> Query<'a, T> {
        let bound = codec::encode_key(&key).map(Bound::Included);
        let span =
            bound.map(|lower| Span { upper: lower.clone(), lower, direction: Direction::Forward });
        Query { index: self, span, limit: usize::MAX }
    }

    /// The rows between two keys, in the index's own order: `10..20`, `"a"..="m"`, `(1, 5)..`.
    ///
    /// A bound may have fewer parts than the index, and then stands for all keys that start with them.
    /// A key that is null is in no range with a bound, as in SQL.
    pub fn range<K: Serialize>(self, keys: impl RangeBounds<K>) -> Query<'a, T> {
        let encode = |bound: Bound<&K>| -> Result<_> {
            Ok(match bound {
                Bound::Included(key) => Bound::Included(codec::encode_key(key)?),
                Bound::Excluded(key) => Bound::Excluded(codec::encode_key(key)?),
                Bound::Unbounded => Bound::Unbounded,
            })
        };
        let span = encode(keys.start_bound()).and_then(|lower| {
            Ok(Span { lower, upper: encode(keys.end_bound())?, direction: Direction::Forward })
        });
        Query { index: self, span, limit: usize::MAX }
    }
}

impl<T> Query<'_, T> {
    /// The same rows from the other end.
    pub fn rev(mut self) -> Self {
        if let Ok(Span { direction, .. }) = &mut self.span {
            *direction = direction.opposite();
        }
        self
    }

    /// At most this many, counted from the end at which reading starts.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }
}

impl<'a, T> From<Space<'a, T>> for Index<'a, T> {
    fn from(space: Space<'a, T>) -> Self {
        Self { space, name: None }
    }
}

impl<'a, T> From<Space<'a, T>> for Query<'a, T> {
    fn from(space: Space<'a, T>) -> Self {
        space.all()
    }
}

impl<'a, T> From<Index<'a, T>> for Query<'a, T> {
    fn from(index: Index<'a, T>) -> Self {
        index.all()
    }
}

/// Its name.
impl<T> AsRef<str> for Space<'_, T> {
    fn as_ref(&self) -> &str {
        self.name
    }
}

// These are written out, since deriving would ask the same of `T`.

impl<T> Copy for Space<'_, T> {}

impl<T> Clone for Space<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Index<'_, T> {}

impl<T> Clone for Index<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Clone for Query<'_, T> {
    fn clone(&self) -> Self {
        Self { index: self.index, span: self.span.clone(), limit: self.limit }
    }
}

impl<T> fmt::Debug for Space<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Space").field(&self.name).finish()
    }
}

impl<T> fmt::Debug for Index<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Index").field(&self.space.name).field(&self.name).finish()
    }
}

impl<T> fmt::Debug for Query<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query").field("index", &self.index).finish_non_exhaustive()
    }
}
