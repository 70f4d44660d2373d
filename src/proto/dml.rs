//! The requests that change data. The log stores them as they were asked, not their results.

use super::msgpack::{self, Encode, Encoded, Malformed, Reader, SmallMap};
use super::{Error, IndexId, Kind, Names, Result, SpaceId, key};

/// Tuples, keys and operation lists are well-formed MessagePack arrays.
#[derive(Debug, Clone, PartialEq)]
pub struct Dml<'a> {
    pub space: SpaceId,
    pub write: Write<'a>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Write<'a> {
    Insert {
        tuple: Encoded<'a>,
    },
    Replace {
        tuple: Encoded<'a>,
    },
    Delete {
        index: IndexId,
        key: Encoded<'a>,
    },
    Update {
        index: IndexId,
        key: Encoded<'a>,
        operations: Operations<'a>,
    },
    Upsert {
        tuple: Encoded<'a>,
        operations: Operations<'a>,
    },
    /// This occurs only in the log of a recent Tarantool. The primary keys from `begin` up to `end`, or with an empty
    /// one to the last.
    DeleteRange {
        begin: Encoded<'a>,
        end: Encoded<'a>,
    },
    /// Expiry deletes a row by its primary key, if the field with its time still has this value. So a write of another
    /// master that comes before it in their order can save the row. It is logged as its effect, with this beside it.
    DeleteIf {
        key: Encoded<'a>,
        field: u32,
        value: Encoded<'a>,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Operations<'a> {
    pub list: Encoded<'a>,
    /// The number of a tuple's first field in `list`.
    pub index_base: u32,
}

impl Write<'_> {
    /// Gives the whole tuple that the request brings, if it does.
    #[inline]
    pub fn offered_tuple(&self) -> Option<&[u8]> {
        match self {
            Self::Insert { tuple } | Self::Replace { tuple } | Self::Upsert { tuple, .. } => {
                Some(tuple)
            }
            _ => None,
        }
    }

    /// Gives the same request with `tuple` as its [offered](Self::offered_tuple) one.
    pub fn with_tuple(&self, tuple: Vec<u8>) -> Self {
        match self {
            Self::Insert { .. } => Self::Insert { tuple: tuple.into() },
            Self::Upsert { operations, .. } => {
                Self::Upsert { tuple: tuple.into(), operations: operations.clone() }
            }
            _ => Self::Replace { tuple: tuple.into() },
        }
    }

    /// Gives the one of its two tuples that it is answered with.
    #[inline]
    pub fn answer<T>(&self, old: Option<T>, new: Option<T>) -> Option<T> {
        new.or(old).filter(|_| !matches!(self, Self::Upsert { .. }))
    }
}

impl<'a> Dml<'a> {
    /// Deletes by the primary key.
    pub fn delete(space: SpaceId, key: Encoded<'a>) -> Self {
        Self { space, write: Write::Delete { index: IndexId::PRIMARY, key } }
    }

    /// Replaces the tuple under `key`, or with `None` deletes it.
    pub fn set(space: SpaceId, key: &[u8], tuple: Option<&[u8]>) -> Dml<'static> {
        match tuple {
            Some(tuple) => Dml { space, write: Write::Replace { tuple: tuple.to_vec().into() } },
            None => Dml::delete(space, key.to_vec().into()),
        }
    }

    #[inline]
    pub fn decode(kind: Kind, body: &'a [u8]) -> Result<Self> {
        Self::decode_logged(kind, body).map(|(dml, _)| dml)
    }

    /// This is like [`decode`](Self::decode), for a request that stands beside a row or among the versions.
    pub fn decode_original(kind: Kind, body: &'a [u8]) -> Result<Self> {
        let (dml, mut condition) = (Self::decode(kind, body)?, None);
        let Write::Delete { index: IndexId::PRIMARY, key } = dml.write else { return Ok(dml) };
        msgpack::body_entries(body, |name, reader| match name {
            key::CONDITION if reader.array()? == 2 => {
                condition = Some((reader.uint()?, reader.value()?.into()));
                Ok(())
            }
            key::CONDITION => Err(Malformed),
            _ => reader.skip(1),
        })?;
        Ok(match condition {
            Some((field, value)) => {
                Self { space: dml.space, write: Write::DeleteIf { key, field, value } }
            }
            None => Self::delete(dml.space, key),
        })
    }

    /// Gives the row's [metadata](super::RowMeta) too, if it has any.
    #[inline]
    pub fn decode_logged(kind: Kind, body: &'a [u8]) -> Result<(Self, Option<&'a [u8]>)> {
        let (mut names, mut meta) = (Names::default(), None);
        let dml = Self::decode_whole(kind, body, (&mut names, &mut meta), Reader::value)?;
        // A log names spaces and indexes by id.
        if names.is_empty() { Ok((dml, meta)) } else { Err(Error::missing_field("SPACE_ID")) }
    }

    #[cold]
    pub fn decode_range(body: &'a [u8]) -> Result<Self> {
        let (mut space, mut begin, mut end) = (None, None, None);
        msgpack::body_entries(body, |name, reader| {
            match name {
                key::SPACE_ID => space = Some(SpaceId(reader.uint()?)),
                key::BEGIN_KEY => begin = Some(reader.array_value()?.into()),
                key::END_KEY => end = Some(reader.array_value()?.into()),
                key::INDEX_ID if reader.peek()? != msgpack::Token::Uint(0) => {
                    return Err(Malformed);
                }
                _ => reader.skip(1)?,
            }
            Ok(())
        })?;
        let ((space, begin), end) = space.zip(begin).zip(end).ok_or(Malformed)?;
        Ok(Self { space, write: Write::DeleteRange { begin, end } })
    }

    /// `value` steps over one value, as strictly as the caller needs.
    #[inline(always)]
    pub(super) fn decode_named(
        kind: Kind,
        body: &'a [u8],
        names: &mut Names,
        value: impl Fn(&mut Reader<'a>) -> Result<&'a [u8], Malformed>,
    ) -> Result<Self> {
        Self::decode_whole(kind, body, (names, &mut None), value)
    }

    #[inline(always)]
    fn decode_whole(
        kind: Kind,
        body: &'a [u8],
        (names, meta): (&mut Names, &mut Option<&'a [u8]>),
        value: impl Fn(&mut Reader<'a>) -> Result<&'a [u8], Malformed>,
    ) -> Result<Self> {
        let (mut space, mut index, mut index_base) = (None, IndexId::PRIMARY, 0);
        let (mut key, mut tuple, mut list) = (None, None, None);
        let array = |reader: &mut Reader<'a>| reader.clone().array().and_then(|_| value(reader));
        msgpack::body_entries(body, |name, reader| {
            match name {
                key::SPACE_ID => space = Some(SpaceId(reader.uint()?)),
                key::INDEX_ID => index = IndexId(reader.uint()?),
                key::INDEX_BASE => index_base = reader.uint()?,
                key::KEY => key = Some(array(reader)?),
                key::TUPLE => tuple = Some(array(reader)?),
                key::OPS => list = Some(array(reader)?),
                key::TUPLE_META => *meta = Some(value(reader)?),
                _ => names.read(name, value(reader)?)?,
            }
            Ok(())
        })?;
        let space = names.space_or(space)?;
        let required = |part: Option<&'a [u8]>, name| {
            part.map(Encoded::Borrowed).ok_or_else(|| Error::missing_field(name))
        };
        let write = match kind {
            Kind::INSERT => Write::Insert { tuple: required(tuple, "TUPLE")? },
            Kind::REPLACE => Write::Replace { tuple: required(tuple, "TUPLE")? },
            Kind::DELETE => Write::Delete { index, key: required(key, "KEY")? },
            // An UPDATE carries its operations under the key that elsewhere means the tuple.
            Kind::UPDATE => Write::Update {
                index,
                key: required(key, "KEY")?,
                operations: Operations { list: required(tuple, "TUPLE")?, index_base },
            },
            Kind::UPSERT => Write::Upsert {
                tuple: required(tuple, "TUPLE")?,
                operations: Operations { list: required(list, "OPS")?, index_base },
            },
            kind => return Err(kind.unknown()),
        };
        Ok(Self { space, write })
    }

    /// The space and the tuple of an INSERT whose body is known to be one well-formed value, if it has
    /// the usual layout. The tuple then ends where the body does, and need not be walked again.
    #[inline]
    pub fn split_checked_insert(body: &'a [u8]) -> Option<(SpaceId, &'a [u8])> {
        let mut reader = Reader::new(body.strip_prefix(&[0x82, key::SPACE_ID as u8])?);
        let space = SpaceId(reader.uint().ok()?);
        let tuple = reader.rest().strip_prefix(&[key::TUPLE as u8])?;
        Reader::new(tuple).array().ok().map(|_| (space, tuple))
    }

    /// A copy that borrows nothing, and the bytes in it.
    pub fn detached(&self) -> (Dml<'static>, usize) {
        let mut size = 0;
        let mut copy = |part: &[u8]| {
            size += part.len();
            Encoded::Owned(part.to_vec())
        };
        let write = match &self.write {
            Write::Insert { tuple } => Write::Insert { tuple: copy(tuple) },
            Write::Replace { tuple } => Write::Replace { tuple: copy(tuple) },
            Write::Delete { index, key } => Write::Delete { index: *index, key: copy(key) },
            Write::Update { index, key, operations: Operations { list, index_base } } => {
                let operations = Operations { list: copy(list), index_base: *index_base };
                Write::Update { index: *index, key: copy(key), operations }
            }
            Write::Upsert { tuple, operations: Operations { list, index_base } } => {
                let operations = Operations { list: copy(list), index_base: *index_base };
                Write::Upsert { tuple: copy(tuple), operations }
            }
            Write::DeleteRange { begin, end } => {
                Write::DeleteRange { begin: copy(begin), end: copy(end) }
            }
            Write::DeleteIf { key, field, value } => {
                Write::DeleteIf { key: copy(key), field: *field, value: copy(value) }
            }
        };
        (Dml { space: self.space, write }, size)
    }

    pub fn kind(&self) -> Kind {
        match self.write {
            Write::Insert { .. } => Kind::INSERT,
            Write::Replace { .. } => Kind::REPLACE,
            Write::Delete { .. } | Write::DeleteIf { .. } => Kind::DELETE,
            Write::Update { .. } => Kind::UPDATE,
            Write::Upsert { .. } => Kind::UPSERT,
            Write::DeleteRange { .. } => Kind::DELETE_RANGE,
        }
    }

    pub fn encode_body(&self, out: &mut Vec<u8>) {
        let (index, key, tuple, operations) = match &self.write {
            Write::Insert { tuple } | Write::Replace { tuple } => {
                return Self::encode_tuple_body(self.space, tuple, out);
            }
            Write::DeleteRange { begin, end } => {
                out.map(3).uint(key::SPACE_ID).uint(self.space.0);
                out.uint(key::BEGIN_KEY).raw(begin).uint(key::END_KEY).raw(end);
                return;
            }
            Write::DeleteIf { key, field, value } => {
                out.map(3).uint(key::SPACE_ID).uint(self.space.0).uint(key::KEY).raw(key);
                out.uint(key::CONDITION).array(2).uint(*field).raw(value);
                return;
            }
            Write::Delete { index, key } => (*index, Some(key), None, None),
            Write::Update { index, key, operations } => {
                (*index, Some(key), None, Some((key::TUPLE, operations)))
            }
            Write::Upsert { tuple, operations } => {
                (IndexId::PRIMARY, None, Some(tuple), Some((key::OPS, operations)))
            }
        };
        let mut map = SmallMap::begin(out);
        map.key(key::SPACE_ID).uint(self.space.0);
        if index != IndexId::PRIMARY {
            map.key(key::INDEX_ID).uint(index.0);
        }
        if let Some(key) = key {
            map.key(key::KEY).raw(key);
        }
        if let Some((name, operations)) = operations {
            if operations.index_base != 0 {
                map.key(key::INDEX_BASE).uint(operations.index_base);
            }
            map.key(name).raw(&operations.list);
        }
        if let Some(tuple) = tuple {
            map.key(key::TUPLE).raw(tuple);
        }
    }

    /// The body of an INSERT or a REPLACE.
    #[inline]
    pub fn encode_tuple_body(space: SpaceId, tuple: &[u8], out: &mut Vec<u8>) {
        out.map(2).uint(key::SPACE_ID).uint(space.0).uint(key::TUPLE).raw(tuple);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_write_survives_encoding() {
        let (tuple, key) = (Encoded::Borrowed(&[0x92, 1, 2]), Encoded::Borrowed(&[0x91, 1]));
        let operations = Operations { list: Encoded::Borrowed(&[0x90]), index_base: 1 };
        for write in [
            Write::Insert { tuple: tuple.clone() },
            Write::Replace { tuple: tuple.clone() },
            Write::Delete { index: IndexId(2), key: key.clone() },
            Write::Update { index: IndexId::PRIMARY, key, operations: operations.clone() },
            Write::Upsert { tuple, operations },
            Write::DeleteIf { key: vec![0x91, 1].into(), field: 2, value: vec![7].into() },
        ] {
            let dml = Dml { space: SpaceId(512), write };
            let mut body = Vec::new();
            dml.encode_body(&mut body);
            assert_eq!(Dml::decode_original(dml.kind(), &body), Ok(dml));
        }
    }
}
