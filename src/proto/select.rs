//! A request to read tuples.

use bytes::Bytes;

use super::msgpack::{self, Encode};
use super::{Error, IndexId, Result, SpaceId, key};

#[derive(Debug, Clone)]
pub struct Select {
    pub space: SpaceId,
    pub index: IndexId,
    /// Checked by the index, since each index type allows other iterators.
    pub iterator: u64,
    pub key: Bytes,
    pub offset: u64,
    pub limit: u64,
    /// Where the previous page ended.
    pub after: Option<After>,
    /// The reply is to say where this page ends.
    pub fetches_position: bool,
    pub shape: Shape,
}

#[derive(Debug, Clone)]
pub enum After {
    /// As an earlier reply gave it.
    Position(Bytes),
    Tuple(Bytes),
}

/// What is made of the tuples found. All but the first are for the methods of CALL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Tuples,
    /// The tuples as one value.
    List,
    /// As `Tuples`, but the key must name one tuple.
    Unique,
    Count,
    /// The sum of their sizes.
    Size,
}

/// A SELECT as a client sends it.
pub struct Query<'a> {
    pub space: SpaceId,
    pub index: IndexId,
    pub iterator: u8,
    pub limit: u32,
    pub key: &'a [u8],
}

impl<'a> Query<'a> {
    pub const EQ: u8 = 0;

    /// For every tuple whose key starts with `key`.
    pub fn by_key(space: SpaceId, index: IndexId, key: &'a [u8]) -> Self {
        Self { space, index, iterator: Self::EQ, limit: u32::MAX, key }
    }

    pub fn encode_body(&self, out: &mut Vec<u8>) {
        out.map(5).uint(key::SPACE_ID).uint(self.space.0).uint(key::INDEX_ID).uint(self.index.0);
        out.uint(key::ITERATOR).uint(self.iterator).uint(key::LIMIT).uint(self.limit);
        out.uint(key::KEY).raw(self.key);
    }
}

impl Select {
    /// Every tuple with this key.
    pub(super) fn by_key(space: SpaceId, index: IndexId, key: Bytes) -> Self {
        Self {
            space,
            index,
            key,
            iterator: 0,
            offset: 0,
            limit: u64::MAX,
            after: None,
            fetches_position: false,
            shape: Shape::Tuples,
        }
    }

    pub(super) fn decode(body: &Bytes, names: &mut super::Names) -> Result<Self> {
        let mut select = Self::by_key(SpaceId::default(), IndexId::PRIMARY, Bytes::new());
        let (mut space, mut limit) = (None, None);
        msgpack::body_entries(body, |name, reader| {
            match name {
                key::SPACE_ID => space = Some(SpaceId(reader.uint()?)),
                key::INDEX_ID => select.index = IndexId(reader.uint()?),
                key::ITERATOR => select.iterator = reader.uint()?,
                key::KEY => select.key = body.slice_ref(reader.array_value()?),
                key::OFFSET => select.offset = reader.uint()?,
                key::LIMIT => limit = Some(reader.uint()?),
                key::FETCH_POSITION => select.fetches_position = reader.bool()?,
                key::AFTER_POSITION => {
                    select.after = Some(After::Position(body.slice_ref(reader.blob()?)))
                }
                key::AFTER_TUPLE => {
                    select.after = Some(After::Tuple(body.slice_ref(reader.array_value()?)))
                }
                _ => names.read(name, reader)?,
            }
            Ok(())
        })?;
        select.space = names.space_or(space)?;
        select.limit = limit.ok_or_else(|| Error::missing_field("LIMIT"))?;
        if select.key.is_empty() { Err(Error::missing_field("KEY")) } else { Ok(select) }
    }

    /// A copy that keeps no network buffer alive.
    pub fn detached(&self) -> Self {
        let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
        let after = self.after.as_ref().map(|after| match after {
            After::Position(position) => After::Position(copy(position)),
            After::Tuple(tuple) => After::Tuple(copy(tuple)),
        });
        Self { key: copy(&self.key), after, ..*self }
    }
}
