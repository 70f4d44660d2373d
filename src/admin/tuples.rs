//! Reading and writing single tuples. These are plain requests, so rights on the space are enough.

use serde_json::Value as Json;

use super::Session;
use crate::proto::msgpack::{self, EMPTY_ARRAY, Encode, Reader};
use crate::proto::{self, Dml, IndexId, Kind, Query, SpaceId, Write, reply};
use crate::typed::{Error, ErrorKind, Result};

const VISIBLE_SPACES: SpaceId = SpaceId(281);
const VISIBLE_INDEXES: SpaceId = SpaceId(289);
const BY_NAME: IndexId = IndexId(2);

/// How the tuples that are selected relate to the key, each with its number in a request.
pub const ITERATORS: [(&str, u8); 6] = [
    ("EQ", Query::EQ),
    ("REQ", Query::REQ),
    ("GE", Query::GE),
    ("GT", Query::GT),
    ("LE", Query::LE),
    ("LT", Query::LT),
];

/// A space, and one of its indexes if not the primary one.
pub type Place<'a> = (&'a str, Option<&'a str>);

/// A key of one part need not be an array.
pub(super) fn as_array(key: &[u8]) -> Vec<u8> {
    let mut array = Vec::new();
    if Reader::new(key).array().is_err() {
        array.array(1);
    }
    array.extend(key);
    array
}

/// Gives the iterator for the tuples that have `key`. A HASH index refuses EQ without one.
pub(super) fn matching(key: &[u8]) -> u8 {
    if key == EMPTY_ARRAY { Query::ALL } else { Query::EQ }
}

/// Tuples and keys are encoded.
impl Session {
    /// `iterator` is one of [`ITERATORS`]. Without it, this gives the tuples that have the key.
    pub async fn select(
        &mut self,
        place: Place<'_>,
        iterator: Option<u8>,
        key: &[u8],
        limit: u32,
    ) -> Result<Vec<Vec<u8>>> {
        let ((space, index), key) = (self.locate(place).await?, &as_array(key));
        let query = Query { space, index, iterator: iterator.unwrap_or(matching(key)), limit, key };
        self.ask(Kind::SELECT, |out| query.encode_body(out)).await
    }

    /// All that have this key, for a look at a system space.
    pub async fn select_json(&mut self, place: Place<'_>, key: &Json) -> Result<Vec<Json>> {
        let found = self.select(place, None, &msgpack::serialize(key), u32::MAX).await?;
        Ok(found.iter().map(|tuple| proto::loosely(tuple)).collect())
    }

    /// Gives the tuple as it is stored. Unless it `replaces`, a key that is taken is an error.
    pub async fn put(
        &mut self,
        space: &str,
        tuple: Vec<u8>,
        replaces: bool,
    ) -> Result<Option<Vec<u8>>> {
        let dml = Dml { space: self.space_id(space).await?, write: writing(tuple, replaces) };
        Ok(self.ask(dml.kind(), |out| dml.encode_body(out)).await?.pop())
    }

    /// Gives the tuple that there was.
    pub async fn delete(&mut self, place: Place<'_>, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let (space, index) = self.locate(place).await?;
        let dml = Dml { space, write: Write::Delete { index, key: as_array(key).into() } };
        Ok(self.ask(dml.kind(), |out| dml.encode_body(out)).await?.pop())
    }

    pub(super) async fn locate(&mut self, (space, index): Place<'_>) -> Result<(SpaceId, IndexId)> {
        let id = self.space_id(space).await?;
        let Some(index) = index else { return Ok((id, IndexId(0))) };
        let found = self.look_up(VISIBLE_INDEXES, &msgpack::serialize(&(id.0, index)), 1).await?;
        let missing = || {
            Error::new(
                ErrorKind::NoSuchIndex,
                format!("the space {space:?} has no index {index:?}"),
            )
        };
        Ok((id, IndexId(found.ok_or_else(missing)?)))
    }

    pub(super) async fn space_id(&mut self, name: &str) -> Result<SpaceId> {
        let found = self.look_up(VISIBLE_SPACES, &msgpack::serialize(&[name]), 0).await?;
        found.map(SpaceId).ok_or_else(|| self.no_such_space(name))
    }

    pub(super) fn no_such_space(&self, name: &str) -> Error {
        let remedy = if self.is_guest {
            super::LOGIN_REMEDY
        } else {
            "check the name with `lycosa spaces`, create it, or grant rights on it"
        };
        Error::new(
            ErrorKind::NoSuchSpace,
            format!("there is no space {name:?} that this user may use; {remedy}"),
        )
    }

    /// The id in this `field` of the definition with a name.
    async fn look_up(&mut self, view: SpaceId, name: &[u8], field: u32) -> Result<Option<u32>> {
        let found = self
            .ask(Kind::SELECT, |out| Query::by_key(view, BY_NAME, name).encode_body(out))
            .await?;
        Ok(found.first().and_then(|tuple| msgpack::seek(tuple, field)?.uint().ok()))
    }

    /// Gives the values of the reply.
    pub(super) async fn ask(
        &mut self,
        kind: Kind,
        body: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Vec<Vec<u8>>> {
        let reply = self.remote.ask(kind, body).await.map_err(|error| self.explain(error))?;
        Ok(msgpack::items(reply::data_of(&reply.body)?).map(<[u8]>::to_vec).collect())
    }
}

pub(super) fn writing(tuple: Vec<u8>, replaces: bool) -> Write<'static> {
    let tuple = tuple.into();
    if replaces { Write::Replace { tuple } } else { Write::Insert { tuple } }
}
