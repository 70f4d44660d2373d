//! A request to read tuples.

use super::msgpack::{self, Encode, Encoded, Reader};
use super::{Error, IndexId, Result, SpaceId, key};

#[derive(Debug, Clone)]
pub struct Select<'a> {
    pub space: SpaceId,
    pub index: IndexId,
    /// The index checks this, since each index type allows other iterators.
    pub iterator: u64,
    pub key: Encoded<'a>,
    pub offset: u64,
    pub limit: u64,
    /// The previous page ended here.
    pub after: Option<Box<After>>,
    /// The reply is to say where this page ends.
    pub fetches_position: bool,
    pub shape: Shape,
}

#[derive(Debug, Clone)]
pub enum After {
    /// An earlier reply gave this.
    Position(Vec<u8>),
    Tuple(Vec<u8>),
}

/// What is made of the tuples found. All but the first are for the methods of CALL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Tuples,
    /// The tuples as one value.
    List,
    /// This is like `Tuples`, but the key must name one tuple.
    Unique,
    /// This is like `Tuples`, for a script's iterator, which can go on in a HASH index too.
    Step,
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
    pub const REQ: u8 = 1;
    pub const ALL: u8 = 2;
    pub const LT: u8 = 3;
    pub const LE: u8 = 4;
    pub const GE: u8 = 5;
    pub const GT: u8 = 6;

    /// Asks for every tuple whose key starts with `key`.
    pub fn by_key(space: SpaceId, index: IndexId, key: &'a [u8]) -> Self {
        Self { space, index, iterator: Self::EQ, limit: u32::MAX, key }
    }

    pub fn encode_body(&self, out: &mut Vec<u8>) {
        out.map(5).uint(key::SPACE_ID).uint(self.space.0).uint(key::INDEX_ID).uint(self.index.0);
        out.uint(key::ITERATOR).uint(self.iterator).uint(key::LIMIT).uint(self.limit);
        out.uint(key::KEY).raw(self.key);
    }

    /// The read goes on after the tuple, if there is one.
    pub fn encode_body_after(&self, tuple: Option<&[u8]>, out: &mut Vec<u8>) {
        let start = out.len();
        self.encode_body(out);
        if let Some(tuple) = tuple {
            msgpack::extend_map(start, out).uint(key::AFTER_TUPLE).raw(tuple);
        }
    }
}

impl<'a> Select<'a> {
    /// Every tuple with this key.
    pub fn by_key(space: SpaceId, index: IndexId, key: Encoded<'a>) -> Self {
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

    /// `value` steps over one value, as strictly as the caller needs.
    #[inline(always)]
    pub(super) fn decode_with(
        body: &'a [u8],
        names: &mut super::Names,
        value: impl Fn(&mut Reader<'a>) -> Result<&'a [u8], msgpack::Malformed>,
    ) -> Result<Self> {
        let mut select = Self::by_key(SpaceId::default(), IndexId::PRIMARY, Encoded::Borrowed(&[]));
        let (mut space, mut limit) = (None, None);
        let array = |reader: &mut Reader<'a>| reader.clone().array().and_then(|_| value(reader));
        msgpack::body_entries(body, |name, reader| {
            match name {
                key::SPACE_ID => space = Some(SpaceId(reader.uint()?)),
                key::INDEX_ID => select.index = IndexId(reader.uint()?),
                key::ITERATOR => select.iterator = reader.uint()?,
                key::KEY => select.key = array(reader)?.into(),
                key::OFFSET => select.offset = reader.uint()?,
                key::LIMIT => limit = Some(reader.uint()?),
                key::FETCH_POSITION => select.fetches_position = reader.bool()?,
                key::AFTER_POSITION => {
                    select.after = Some(After::Position(reader.blob()?.into()).into())
                }
                key::AFTER_TUPLE => select.after = Some(After::Tuple(array(reader)?.into()).into()),
                _ => names.read(name, value(reader)?)?,
            }
            Ok(())
        })?;
        select.space = names.space_or(space)?;
        select.limit = limit.ok_or_else(|| Error::missing_field("LIMIT"))?;
        if select.key.is_empty() { Err(Error::missing_field("KEY")) } else { Ok(select) }
    }

    /// A copy that borrows nothing.
    pub fn detached(&self) -> Select<'static> {
        let Self { space, index, iterator, offset, limit, fetches_position, shape, .. } = *self;
        let (key, after) = (self.key.to_vec().into(), self.after.clone());
        Select { space, index, iterator, key, offset, limit, after, fetches_position, shape }
    }
}
