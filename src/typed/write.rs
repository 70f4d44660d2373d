//! Saying what to write, and what came of it.

use std::fmt;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Index, Position, Result, Space, Tuple, codec};
use crate::proto::msgpack::{self, Encode, Encoded};
use crate::proto::{self, Dml, IndexId, Operations};
use crate::storage::Part;
use crate::storage::schema::SpaceDef;

/// One write as a value: for an actor to send, or for code that serves both a node and a client.
///
/// The methods of the same names on [`Handle`](crate::Handle), [`Client`](crate::Client) and
/// [`Transaction`](crate::Transaction) make one and carry it out.
#[must_use]
pub struct Write<T> {
    pub(crate) request: WriteRequest,
    rows: PhantomData<fn() -> T>,
}

/// A write whose names have not been looked up.
#[derive(Debug, Clone)]
pub(crate) struct WriteRequest {
    pub space: String,
    pub index: Option<String>,
    /// A value that cannot be encoded fails the write.
    action: Result<Action>,
}

#[derive(Debug, Clone)]
enum Action {
    Insert(codec::Row),
    Replace(codec::Row),
    Upsert(codec::Row, Operations<'static>),
    Update(Encoded<'static>, Operations<'static>),
    Delete(Encoded<'static>),
}

impl WriteRequest {
    /// The fields of a REPLACE.
    pub fn replacement(&self, space: &SpaceDef) -> Result<Option<codec::Placed<'_>>> {
        let Ok(Action::Replace(row)) = &self.action else { return Ok(None) };
        row.place(&space.fields).map(Some)
    }

    /// `parts` are those of `index`.
    pub fn resolved(&self, space: &SpaceDef, index: IndexId, parts: &[Part]) -> Result<Dml<'_>> {
        let tuple = |row: &codec::Row| row.place(&space.fields).map(|row| row.over(None).into());
        fn operations<'a>(own: &'a Operations, space: &SpaceDef) -> Operations<'a> {
            Operations {
                list: codec::native_operations(&own.list, &space.fields),
                index_base: own.index_base,
            }
        }
        let write = match self.action.as_ref().map_err(Clone::clone)? {
            Action::Insert(row) => proto::Write::Insert { tuple: tuple(row)? },
            Action::Replace(row) => proto::Write::Replace { tuple: tuple(row)? },
            Action::Upsert(row, own) => {
                proto::Write::Upsert { tuple: tuple(row)?, operations: operations(own, space) }
            }
            Action::Update(key, own) => proto::Write::Update {
                index,
                key: codec::native_key(key, parts),
                operations: operations(own, space),
            },
            Action::Delete(key) => {
                proto::Write::Delete { index, key: codec::native_key(key, parts) }
            }
        };
        Ok(Dml { space: space.id, write })
    }
}

impl<T> Write<T> {
    fn new(index: Index<T>, action: impl FnOnce() -> Result<Action>) -> Self {
        let (space, index) = (index.space.name.to_owned(), index.name.map(str::to_owned));
        Self { request: WriteRequest { space, index, action: action() }, rows: PhantomData }
    }

    /// Adds `row`. Fails if its key is taken.
    pub fn insert(space: Space<T>, row: &T) -> Self
    where
        T: Serialize,
    {
        Self::new(space.into(), || codec::encode_row(row).map(Action::Insert))
    }

    /// Adds `row`, in place of any that has its primary key. Of that one it keeps the fields that `T` does
    /// not know, as [`Space`] describes.
    pub fn replace(space: Space<T>, row: &T) -> Self
    where
        T: Serialize,
    {
        Self::new(space.into(), || codec::encode_row(row).map(Action::Replace))
    }

    /// Changes the row that has `key` in a unique index, if there is one.
    pub fn update<'a>(index: impl Into<Index<'a, T>>, key: impl Serialize, update: Update) -> Self {
        Self::new(index.into(), || Ok(Action::Update(checked_key(&key)?, update.finish()?)))
    }

    /// Adds `row`, or if its primary key is taken, changes the row that has it. As in Tarantool, it gives
    /// no row back, and skips an operation that fails.
    pub fn upsert(space: Space<T>, row: &T, update: Update) -> Self
    where
        T: Serialize,
    {
        Self::new(space.into(), || Ok(Action::Upsert(codec::encode_row(row)?, update.finish()?)))
    }

    /// Removes the row that has `key` in a unique index, if there is one.
    pub fn delete<'a>(index: impl Into<Index<'a, T>>, key: impl Serialize) -> Self {
        Self::new(index.into(), || checked_key(&key).map(Action::Delete))
    }
}

/// Unlike a read's, this key goes into the log.
fn checked_key(key: &impl Serialize) -> Result<Encoded<'static>> {
    codec::checked(codec::encode_key(key)?).map(Into::into)
}

impl<T> Clone for Write<T> {
    fn clone(&self) -> Self {
        Self { request: self.request.clone(), rows: PhantomData }
    }
}

impl<T> fmt::Debug for Write<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Write").field("space", &self.request.space).finish_non_exhaustive()
    }
}

/// Defines the five writes in terms of a method `write`.
macro_rules! write_methods {
    ($self:ident: $receiver:ty, $at:ty $(, $async:ident, $await:ident)?) => {
        /// Carries out a [`Write::insert`].
        pub $($async)? fn insert<T: Serialize>($self: $receiver, space: Space<'_, T>, row: &T) -> Result<Written<T, $at>> {
            $self.write(Write::insert(space, row))$(.$await)?
        }

        /// Carries out a [`Write::replace`].
        pub $($async)? fn replace<T: Serialize>($self: $receiver, space: Space<'_, T>, row: &T) -> Result<Written<T, $at>> {
            $self.write(Write::replace(space, row))$(.$await)?
        }

        /// Carries out a [`Write::update`].
        pub $($async)? fn update<'a, T>(
            $self: $receiver,
            index: impl Into<Index<'a, T>>,
            key: impl Serialize,
            update: Update,
        ) -> Result<Written<T, $at>> {
            $self.write(Write::update(index, key, update))$(.$await)?
        }

        /// Carries out a [`Write::upsert`].
        pub $($async)? fn upsert<T: Serialize>(
            $self: $receiver,
            space: Space<'_, T>,
            row: &T,
            update: Update,
        ) -> Result<Written<T, $at>> {
            $self.write(Write::upsert(space, row, update))$(.$await)?
        }

        /// Carries out a [`Write::delete`].
        pub $($async)? fn delete<'a, T>(
            $self: $receiver,
            index: impl Into<Index<'a, T>>,
            key: impl Serialize,
        ) -> Result<Written<T, $at>> {
            $self.write(Write::delete(index, key))$(.$await)?
        }
    };
}
pub(crate) use write_methods;

/// A write that has happened. `At` is what is known of its position: all on a node, and nothing yet
/// within a transaction.
pub struct Written<T, At = Position> {
    tuple: Option<Tuple>,
    pub(crate) at: At,
    rows: PhantomData<fn() -> T>,
}

impl<T, At> Written<T, At> {
    pub(crate) fn new(tuple: Option<Tuple>, at: At) -> Self {
        Self { tuple, at, rows: PhantomData }
    }

    /// The row as it now is, with any generated key, or the one that was deleted. `None` after an
    /// upsert, and if an update or a delete found none.
    pub fn row(&self) -> Result<Option<T>>
    where
        T: DeserializeOwned,
    {
        self.tuple.as_ref().map(Tuple::decode).transpose()
    }

    /// The same row as it is stored.
    pub fn tuple(&self) -> Option<&Tuple> {
        self.tuple.as_ref()
    }
}

impl<T> Written<T> {
    /// A position that includes this write. Any node of the replica set can
    /// [wait for](crate::Handle::wait_for) it.
    pub fn position(&self) -> &Position {
        &self.at
    }
}

impl<T, At> fmt::Debug for Written<T, At> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Written").field(&self.tuple).finish()
    }
}

/// What an [`Update`] changes: a name from the space's format, a JSON path that starts with one, or a
/// position counted from 0, or from the end if it is negative.
#[derive(Debug, Clone)]
pub struct Field(Vec<u8>);

impl From<&str> for Field {
    fn from(name: &str) -> Self {
        Self(msgpack::encoded(|out| out.str(name)))
    }
}

impl From<i32> for Field {
    fn from(position: i32) -> Self {
        Self(msgpack::encoded(|out| out.int(position.into())))
    }
}

/// The operations of an update or an upsert, which apply in order.
///
/// ```
/// lycosa::Update::new().add("visits", 1).set("last.place", "Taranto");
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Update {
    operations: Result<Vec<u8>>,
    count: usize,
}

impl Default for Update {
    fn default() -> Self {
        Self { operations: Ok(Vec::new()), count: 0 }
    }
}

impl Update {
    /// Gives an update with no operations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Assigns a value.
    pub fn set(self, field: impl Into<Field>, value: impl Serialize) -> Self {
        self.with("=", field.into(), &(value,))
    }

    /// Adds to a number.
    pub fn add(self, field: impl Into<Field>, amount: impl Serialize) -> Self {
        self.with("+", field.into(), &(amount,))
    }

    /// Subtracts from a number.
    pub fn subtract(self, field: impl Into<Field>, amount: impl Serialize) -> Self {
        self.with("-", field.into(), &(amount,))
    }

    /// Keeps only the bits of `mask`.
    pub fn and(self, field: impl Into<Field>, mask: u64) -> Self {
        self.with("&", field.into(), &(mask,))
    }

    /// Sets the bits of `mask`.
    pub fn or(self, field: impl Into<Field>, mask: u64) -> Self {
        self.with("|", field.into(), &(mask,))
    }

    /// Flips the bits of `mask`.
    pub fn xor(self, field: impl Into<Field>, mask: u64) -> Self {
        self.with("^", field.into(), &(mask,))
    }

    /// Puts a value before a field or an item of an array, or under a new key of a map.
    pub fn insert(self, field: impl Into<Field>, value: impl Serialize) -> Self {
        self.with("!", field.into(), &(value,))
    }

    /// Removes `count` fields or items, from this one on.
    pub fn remove(self, field: impl Into<Field>, count: u32) -> Self {
        self.with("#", field.into(), &(count,))
    }

    /// Puts `text` in place of `len` bytes of a string, from `offset` on.
    pub fn splice(self, field: impl Into<Field>, offset: i32, len: i32, text: &str) -> Self {
        self.with(":", field.into(), &(offset, len, text))
    }

    fn with(self, operator: &str, Field(field): Field, arguments: &impl Serialize) -> Self {
        let operations = self.operations.and_then(|mut out| {
            let arguments = codec::encode_list(arguments)?;
            out.array(2 + msgpack::items(&arguments).count()).str(operator).raw(&field);
            msgpack::items(&arguments).for_each(|argument| _ = out.raw(argument));
            Ok(out)
        });
        Self { operations, count: self.count + 1 }
    }

    fn finish(self) -> Result<Operations<'static>> {
        let operations = self.operations?;
        Ok(Operations {
            list: msgpack::encoded(|out| out.array(self.count).raw(&operations)),
            index_base: 0,
        })
    }
}
