//! A server's spaces and indexes, by name. Tarantool 2 takes only their ids.

use std::collections::HashMap;
use std::ops::Bound;
use std::sync::Arc;

use itertools::Itertools;

use crate::proto::msgpack::{self, EMPTY_ARRAY, Token};
use crate::proto::{self, Code, IndexId, Query, Row, SpaceId, reply};
use crate::storage::schema::{IndexDef, SpaceDef, system};
use crate::storage::{Direction, Index, Shape, Shapes, Span, Tuple};
use crate::typed::{Error, ErrorKind, Result};

pub struct Definitions {
    /// Each request carries this, so that the server refuses one whose ids may have changed their meaning.
    pub version: u64,
    spaces: HashMap<String, Space>,
}

struct Space {
    def: Arc<SpaceDef>,
    shape: Shape,
    /// They hold no tuples, and serve to check and compare keys.
    indexes: Vec<Index>,
}

/// The body of a SELECT for all that the user may see of a system space.
pub fn query_all(space: SpaceId) -> Vec<u8> {
    let (space, mut body) = (
        system::view_of(space).filter(|_| space != system::SPACE_SEQUENCE).unwrap_or(space),
        Vec::new(),
    );
    Query { iterator: Query::ALL, ..Query::by_key(space, IndexId::PRIMARY, EMPTY_ARRAY) }
        .encode_body(&mut body);
    body
}

pub fn tuples_of(reply: &Row) -> proto::Result<Vec<Tuple>> {
    Ok(msgpack::items(reply::data_of(&reply.body)?).map(Tuple::new).collect())
}

impl Definitions {
    pub const SOURCES: [SpaceId; 3] = [system::SPACE, system::INDEX, system::COLLATION];

    /// Parses the replies to [`query_all`] for each of the sources. What cannot be understood is left out.
    pub fn parse([spaces, indexes, collations]: &[Row; 3]) -> proto::Result<Self> {
        let first =
            |tuple: &Tuple| if let Token::Uint(id) = tuple.field(0) { id } else { u64::MAX };
        let (indexes, collations) =
            (tuples_of(indexes)?.into_iter().into_group_map_by(first), tuples_of(collations)?);
        let collation = |id: u32| collations.iter().find(|tuple| first(tuple) == u64::from(id));
        let space = |tuple: &Tuple| {
            let def = Arc::new(SpaceDef::parse(tuple).ok()?);
            let own = indexes.get(&def.id.0.into()).map_or(&[][..], Vec::as_slice);
            let shape = Shape::unknown(def.id).defined_by(tuple).ok()?;
            let shape = own.first().map_or(shape.clone(), |primary| shape.keyed_by(primary));
            let own = Vec::from_iter(
                own.iter().filter_map(|tuple| IndexDef::parse(tuple, &def, collation).ok()),
            );
            let primary = own.iter().find(|index| index.id == IndexId::PRIMARY);
            let primary = primary.map(|index| index.parts.clone()).unwrap_or_default();
            let indexes = own
                .into_iter()
                .filter(|index| !index.is_special())
                .map(|index| Index::empty(Arc::new(index), &primary));
            Some((def.name.clone(), Space { def: def.clone(), shape, indexes: indexes.collect() }))
        };
        // The oldest, should the schema have changed between the replies: it is then refused.
        Ok(Self {
            version: spaces.header.schema_version,
            spaces: tuples_of(spaces)?.iter().filter_map(space).collect(),
        })
    }

    /// Without a name, the primary index.
    pub fn find(&self, space: &str, index: Option<&str>) -> Result<(&Arc<SpaceDef>, &Index)> {
        let missing = || {
            Code::NO_SUCH_SPACE
                .error(format!("Space '{space}' does not exist, or this user has no right on it"))
        };
        let Space { def, indexes, .. } = self.spaces.get(space).ok_or_else(missing)?;
        let found = indexes.iter().find(|found| {
            index.map_or(found.def.id == IndexId::PRIMARY, |name| found.def.name == name)
        });
        let missing = || {
            let index = index.unwrap_or("primary");
            Code::NO_SUCH_INDEX_NAME
                .error(format!("No TREE or HASH index '{index}' is defined in space '{space}'"))
        };
        Ok((def, found.ok_or_else(missing)?))
    }

    pub fn shapes(&self) -> Shapes {
        self.spaces.values().map(|space| space.shape.clone()).collect()
    }
}

/// The iterator and the key with which a SELECT starts `span`.
pub fn iterator_of(span: &Span) -> (u8, &[u8]) {
    let pick =
        |forward, backward| if span.direction == Direction::Forward { forward } else { backward };
    match span.ends() {
        [Bound::Included(start), Bound::Included(end)] if start == end => {
            (pick(Query::EQ, Query::REQ), start)
        }
        [Bound::Included(key), _] => (pick(Query::GE, Query::LE), key),
        [Bound::Excluded(key), _] => (pick(Query::GT, Query::LT), key),
        [Bound::Unbounded, _] => (pick(Query::ALL, Query::LE), EMPTY_ARRAY),
    }
}

/// The same, and whether the server knows where it ends.
pub fn start_of<'a>(span: &'a Span, index: &Index) -> Result<(u8, &'a [u8], bool)> {
    let (iterator, key) = iterator_of(span);
    if iterator <= Query::REQ {
        return Ok((iterator, key, true));
    }
    let is_open_ended = span.ends()[1] == Bound::Unbounded;
    if !is_open_ended
        && (index.order.is_multikey() || index.def.kind != crate::storage::schema::IndexKind::Tree)
    {
        let problem = "a server cannot tell where a range ends in a HASH or multikey index; leave its end open, and set a limit";
        return Err(Error::new(ErrorKind::Unsupported, problem));
    }
    Ok((iterator, key, is_open_ended))
}
