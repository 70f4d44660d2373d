//! Naming spaces and indexes, and saying what to read from them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::bounds::{Bounds, LastRow, Rest};
use super::{Result, codec};

/// The name of a space whose rows are `T`s. It is usually a constant, and works with any node or client.
///
/// A row is a struct or a Rust tuple. Structs within it are stored as maps. [`values`](crate::values) says how UUIDs,
/// times and decimals are stored.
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
///
/// ```
/// # use lycosa::schema::{Schema, SpaceSchema};
/// # use lycosa::{Index, Node, Space};
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Booking {
///     id: u64,
///     room: String,
///     day: u32,
/// }
///
/// const BOOKINGS: Space<Booking> = Space::new("bookings");
/// const BY_ROOM: Index<Booking> = BOOKINGS.index("room");
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let node = Node::builder().in_memory().start()?;
/// # let db = node.handle();
/// let bookings = SpaceSchema::of(BOOKINGS).primary_key(["id"]).index("room", ["room", "day"]);
/// db.declare(&Schema::new().space(bookings)).await?;
/// for (id, room, day) in [(1, "attic", 5), (2, "attic", 5), (3, "attic", 9), (4, "cellar", 7)] {
///     db.insert(BOOKINGS, &Booking { id, room: room.into(), day }).await?;
/// }
///
/// let from_day_five = BY_ROOM.matching("attic").range(5..).limit(2);
/// let first = db.select(from_day_five.clone())?;
/// let second = db.select(from_day_five.after(first.last()))?;
/// assert_eq!((first.len(), second.len(), second[0].id), (2, 1, 3));
/// assert_eq!(db.count(BY_ROOM.starting_with("cel"))?, 1);
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct Query<'a, T> {
    pub(crate) index: Index<'a, T>,
    /// A key that cannot be encoded fails the read.
    pub(crate) bounds: Result<Bounds>,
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

    /// Calls [`Index::starting_with`] on the primary index.
    pub fn starting_with(self, text: &str) -> Query<'a, T> {
        Index::from(self).starting_with(text)
    }
}

impl<'a, T> Index<'a, T> {
    /// Every row that is in it.
    pub fn all(self) -> Query<'a, T> {
        Query { index: self, bounds: Ok(Bounds::default()), limit: usize::MAX }
    }

    /// The rows that have this key, or whose key starts with these parts.
    pub fn matching(self, key: impl Serialize) -> Query<'a, T> {
        self.all().with(|bounds| codec::encode_key(&key).map(|key| bounds.prefix = Some(key)))
    }

    /// The rows between two keys, in the index's own order: `10..20`, `"a"..="m"`, `(1, 5)..`.
    ///
    /// A bound may have fewer parts than the index, and then stands for all keys that start with them.
    /// A key that is null is in no range with a bound, as in SQL.
    pub fn range<K: Serialize>(self, keys: impl RangeBounds<K>) -> Query<'a, T> {
        self.all().range(keys)
    }

    /// The rows whose key starts with this text. With a collation, that says which letters are the same. One that tells
    /// case or accents apart is refused, since it does not keep such keys together.
    pub fn starting_with(self, text: &str) -> Query<'a, T> {
        self.all().starting_with(text)
    }
}

impl<T> Query<'_, T> {
    /// This is like [`Index::range`], for the parts after those given to [`matching`](Index::matching). An open end stays
    /// within those rows.
    pub fn range<K: Serialize>(self, keys: impl RangeBounds<K>) -> Self {
        let encode = |bound: Bound<&K>| -> Result<_> {
            Ok(match bound {
                Bound::Included(key) => Bound::Included(codec::encode_key(key)?),
                Bound::Excluded(key) => Bound::Excluded(codec::encode_key(key)?),
                Bound::Unbounded => Bound::Unbounded,
            })
        };
        self.with(|bounds| {
            bounds.rest = Rest::Between(encode(keys.start_bound())?, encode(keys.end_bound())?);
            Ok(())
        })
    }

    /// This is like [`Index::starting_with`], for the part after those given to [`matching`](Index::matching).
    pub fn starting_with(self, text: &str) -> Self {
        self.with(|bounds| {
            bounds.rest = Rest::StartingWith(text.to_owned());
            Ok(())
        })
    }

    /// The next page: the rows that come after `row`, which is the last of the page before. With `None`, the first page.
    ///
    /// Rows with the same key are in the order of their primary keys, so none is skipped or repeated. Only the fields of
    /// those two keys count, and the row need not exist any more. A multikey index has no such order. An optional field of
    /// the key must be an `Option`, since a `#[serde(default)]` does not tell where its row is.
    pub fn after<'r>(self, row: impl Into<Option<&'r T>>) -> Self
    where
        T: Serialize + DeserializeOwned + 'r,
    {
        self.with(|bounds| row.into().map(LastRow::new).transpose().map(|row| bounds.after = row))
    }

    /// The same rows from the other end.
    pub fn rev(mut self) -> Self {
        if let Ok(Bounds { direction, .. }) = &mut self.bounds {
            *direction = direction.opposite();
        }
        self
    }

    fn with(self, change: impl FnOnce(&mut Bounds) -> Result<()>) -> Self {
        let bounds = self.bounds.and_then(|mut bounds| change(&mut bounds).map(|()| bounds));
        Self { bounds, ..self }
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
        Self { index: self.index, bounds: self.bounds.clone(), limit: self.limit }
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
