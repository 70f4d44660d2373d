//! Which bucket a tuple of a space belongs in, as crud has it.

use std::hash::{Hash as _, Hasher};

use xxhash_rust::xxh3::Xxh3Default;

use super::schema::{SHARDING_FUNCTIONS, SHARDING_KEYS};
use crate::proto::msgpack::{self, Encode, NIL, Preview, Reader, Token, encoded};
use crate::proto::vshard::BucketId;
use crate::proto::vshard::Hash;
use crate::proto::{Code, Error, IndexId, Result};
use crate::storage::buckets::ShardIndex;
use crate::storage::schema::IndexDef;
use crate::storage::{Database, Part, Space, Tuple};

/// Why a request has no bucket.
#[derive(Debug, Clone)]
pub enum Unplaced {
    NotSharded(String),
    Bucket(String),
    Key(String),
}

impl From<Unplaced> for Error {
    fn from(unplaced: Unplaced) -> Self {
        Code::ILLEGAL_PARAMS.error(match unplaced {
            Unplaced::NotSharded(problem) => format!(
                "The space is not sharded: {problem}; create it with 'lycosa create-space' through a router"
            ),
            Unplaced::Bucket(problem) | Unplaced::Key(problem) => problem,
        })
    }
}

pub struct Placement {
    /// The router and the storages must agree on this.
    pub stamp: u64,
    space: String,
    bucket_count: u32,
    bucket_field: Result<u32, Unplaced>,
    primary: Vec<Part>,
    key: Result<Vec<Part>, Unplaced>,
    hash: Result<Hash, Unplaced>,
}

/// The space's rows of `_ddl_sharding_key` and `_ddl_sharding_func`.
fn declarations<'a>(database: &'a Database, space: &Space) -> [Option<&'a Tuple>; 2] {
    [SHARDING_KEYS, SHARDING_FUNCTIONS]
        .map(|name| database.latest_space(name)?.get(Vec::new().array(1).str(&space.def.name)))
}

/// The parts of the sharding key that `_ddl_sharding_key` gives the space.
pub fn declared_key(database: &Database, space: &Space) -> Vec<Part> {
    let [key, _] = declarations(database, space);
    let names =
        key.and_then(|row| msgpack::items(row.bytes()).nth(1)).into_iter().flat_map(msgpack::items);
    names.filter_map(|name| Part::named(&space.def, Reader::new(name).text().ok()?)).collect()
}

pub fn stamp(database: &Database, space: &Space, (index, bucket_count): (&ShardIndex, u32)) -> u64 {
    let mut hasher = Xxh3Default::new();
    hasher.write_u32(bucket_count);
    let bucket = index.of(space).map(|index| &index.def.parts[0]);
    let primary = space.indexes().first().into_iter().flat_map(|index| &index.def.parts);
    primary.chain(bucket).for_each(|part| (part.field, &part.path).hash(&mut hasher));
    declarations(database, space).into_iter().flatten().for_each(|row| hasher.write(row.bytes()));
    hasher.finish()
}

/// `place` says where the value was given.
pub fn bucket_in(value: &[u8], place: &str) -> Result<BucketId, Unplaced> {
    let kind = match Reader::new(value).token() {
        Ok(Token::Uint(id @ 1..)) => return Ok(BucketId(id.try_into().unwrap_or(u32::MAX))),
        Ok(Token::Uint(_) | Token::Int(_) | Token::F32(_) | Token::F64(_)) => "number",
        Ok(Token::Str(_)) => "string",
        Ok(Token::Bool(_)) => "boolean",
        Ok(Token::Array(_) | Token::Map(_)) => "table",
        _ => "cdata",
    };
    Err(Unplaced::Bucket(format!("Invalid bucket_id in {place}: expected unsigned, got {kind}")))
}

/// Gives `tuple` with `value` in a field, and with nil in the fields before it that it lacks.
pub fn with_field(tuple: &[u8], position: u32, value: &[u8]) -> Vec<u8> {
    let len = Reader::new(tuple).array().unwrap_or_default().max(position + 1);
    let mut out = Vec::with_capacity(tuple.len() + value.len() + 8);
    out.array(len as usize);
    for (at, field) in (0..len).zip(msgpack::items(tuple).chain(std::iter::repeat(NIL))) {
        out.raw(if at == position { value } else { field });
    }
    out
}

fn is_same_field(a: &Part, b: &Part) -> bool {
    (a.field, &a.path) == (b.field, &b.path)
}

impl Placement {
    pub fn new(database: &Database, space: &Space, index: &ShardIndex, bucket_count: u32) -> Self {
        let (name, [key, function]) = (&space.def.name, declarations(database, space));
        let primary = space.indexes().first().map(|it| it.def.parts.clone()).unwrap_or_default();
        let part = |field: &[u8]| {
            let found = Reader::new(field).text().ok().and_then(|it| Part::named(&space.def, it));
            found.ok_or_else(|| {
                Unplaced::Key(format!(
                    "No such field ({}) in a space format ({name})",
                    Preview(field)
                ))
            })
        };
        let fields = key.and_then(|row| msgpack::items(row.bytes()).nth(1));
        let hash = match function.map(|row| (row.field(1), row.field(2))) {
            None | Some((Token::Str(b"vshard.router.bucket_id_strcrc32"), Token::Nil)) => {
                Ok(Hash::OfText)
            }
            Some((Token::Str(b"vshard.router.bucket_id_mpcrc32"), Token::Nil)) => {
                Ok(Hash::OfMessagePack)
            }
            Some(_) => Err(Unplaced::Key(format!(
                "The sharding function of space {name:?} is not one of vshard's two; give the option bucket_id"
            ))),
        };
        let bucket = index.of(space).map(|it| &it.def.parts[0]).filter(|it| it.path.is_empty());
        let missing = || Unplaced::NotSharded(format!("{:?} index is not found", index.name()));
        Self {
            stamp: stamp(database, space, (index, bucket_count)),
            space: name.clone(),
            bucket_count,
            bucket_field: bucket.map(|part| part.field).ok_or_else(missing),
            key: fields.map_or(Ok(primary.clone()), |it| msgpack::items(it).map(part).collect()),
            primary,
            hash,
        }
    }

    /// Each replica set checks a unique index by itself. That is enough only if equal keys are in one bucket.
    pub fn check_unique(&self, index: &IndexDef) -> Result<()> {
        let Some(key) = self.key.as_ref().ok().filter(|_| index.is_unique) else { return Ok(()) };
        let part_for = |field: &Part| index.parts.iter().find(|part| is_same_field(part, field));
        let has_bucket =
            index.parts.iter().any(|part| Some(&part.field) == self.bucket_field.as_ref().ok());
        let remedy = match () {
            () if has_bucket => return Ok(()),
            () if key.iter().filter_map(part_for).any(|part| part.collation.is_some()) => {
                "its collation makes keys of different buckets equal, so store the key in one spelling"
            }
            // crud's own users often have a sharding key outside the primary key.
            () if index.id == IndexId::PRIMARY || key.iter().all(|it| part_for(it).is_some()) => {
                return Ok(());
            }
            () => "add the sharding key or the bucket field to it, or make it not unique",
        };
        Err(Code::UNSUPPORTED.error(format!(
            "The index '{}' of space '{}' would be unique only within each replica set; {remedy}",
            index.name, self.space
        )))
    }

    /// Whether it gives some row another bucket than `earlier` did.
    pub fn moves_rows_of(&self, earlier: &Self) -> bool {
        let fields =
            |it: &Self| Some(Vec::from_iter(it.key.as_ref().ok()?.iter().map(Part::full_path)));
        let [field, old_field] = [self, earlier].map(|it| it.bucket_field.as_ref().ok());
        old_field.is_some()
            && fields(earlier).is_some()
            && (fields(self) != fields(earlier) || field.is_some() && field != old_field)
    }

    pub fn bucket_field(&self) -> Result<u32, Unplaced> {
        self.bucket_field.clone()
    }

    /// Gives `None` unless `value` knows each part of the sharding key.
    pub fn bucket_by<'a>(
        &self,
        value: impl Fn(&Part) -> Option<&'a [u8]>,
    ) -> Result<Option<BucketId>, Unplaced> {
        let parts = self.key.as_ref().map_err(Clone::clone)?;
        let mut key = Vec::with_capacity(32);
        key.array(parts.len());
        for part in parts {
            let Some(value) = value(part) else { return Ok(None) };
            key.raw(value);
        }
        let bucket = self.hash.clone()?.bucket(&key, self.bucket_count);
        bucket.map(Some).map_err(|error| Unplaced::Key(error.message.into()))
    }

    /// The same for the values of a key that has these parts.
    pub fn bucket_by_key(&self, parts: &[Part], key: &[u8]) -> Result<Option<BucketId>, Unplaced> {
        self.bucket_by(|wanted| {
            let position = parts.iter().position(|part| is_same_field(part, wanted))?;
            msgpack::items(key).nth(position)
        })
    }

    /// A key that is too short gets some bucket, whose storage says what is wrong with it.
    pub fn bucket_of_key(&self, key: &[u8]) -> Result<BucketId, Unplaced> {
        let value = |wanted: &Part| {
            let position = self.primary.iter().position(|part| is_same_field(part, wanted))?;
            Some(msgpack::items(key).nth(position).unwrap_or(NIL))
        };
        self.bucket_by(value)?.ok_or_else(|| {
            Unplaced::Key(format!(
                "Sharding key for space {:?} is missed in primary index, specify bucket_id",
                self.space
            ))
        })
    }

    /// The bucket of its sharding key, whichever it names.
    pub fn bucket_of_tuple(&self, tuple: &[u8]) -> Result<BucketId, Unplaced> {
        let mut values = self.key.iter().flatten().map(|part| part.value_in(tuple));
        if let Some(value) = values.find(|value| !Hash::is_sole_form(value)) {
            return Err(Unplaced::Key(format!(
                "The sharding key has {}, which equals a value of another bucket; give a decimal without trailing zeros, a large whole number as an integer, and a datetime in UTC",
                Preview(value)
            )));
        }
        Ok(self.bucket_by(|part| Some(part.value_in(tuple)))?.expect("each part has a value"))
    }

    pub fn bucket_named_in(&self, tuple: &[u8]) -> Result<Option<BucketId>, Unplaced> {
        let value = msgpack::items(tuple).nth(self.bucket_field()? as usize);
        value.filter(|value| *value != NIL).map(|value| bucket_in(value, "data")).transpose()
    }

    /// Gives a tuple's bucket, and the tuple with that filled in if it lacked it.
    pub fn place(
        &self,
        tuple: &[u8],
        given: Option<BucketId>,
    ) -> Result<(BucketId, Option<Vec<u8>>), Unplaced> {
        match (self.bucket_named_in(tuple)?, given) {
            (Some(named), Some(given)) if named != given => Err(Unplaced::Bucket(format!(
                "Tuple and opts.bucket_id contain different bucket_id values: {named} and {given}"
            ))),
            (Some(named), _) => Ok((named, None)),
            (None, _) => {
                let bucket = given.map_or_else(|| self.bucket_of_tuple(tuple), Ok)?;
                let value: Vec<u8> = encoded(|out| out.uint(bucket.0));
                Ok((bucket, Some(with_field(tuple, self.bucket_field()?, &value))))
            }
        }
    }
}
