//! The system tuples that a declaration is compared with.

use std::collections::BTreeMap;

use crate::proto::msgpack::{self, Encode, Token, encoded};
use crate::proto::{Dml, ReplicaId, SpaceId, UserId};
use crate::sharding::schema::SHARDING_KEYS;
use crate::storage::Tuple;
use crate::storage::schema::{IndexDef, SpaceDef, system};
use crate::typed::{Error, ErrorKind, Result};

#[derive(Clone)]
pub struct Existing {
    tuples: BTreeMap<SpaceId, Vec<Tuple>>,
    /// Who declares, and so owns what is created.
    pub(super) user: UserId,
    /// The node has this id, and other masters may be creating objects meanwhile.
    pub(super) master: Option<ReplicaId>,
    /// The node is a router, so each space is sharded, by an index of this name.
    pub shard_index: Option<String>,
}

pub(super) fn number(tuple: &Tuple, field: u32) -> Option<u32> {
    if let Token::Uint(number) = tuple.field(field) { number.try_into().ok() } else { None }
}

pub(super) fn field_at(tuple: &Tuple, at: usize) -> &[u8] {
    msgpack::items(tuple.bytes()).nth(at).unwrap_or(msgpack::NIL)
}

pub(super) fn with_field(tuple: &Tuple, at: usize, value: &[u8]) -> Tuple {
    let fields = msgpack::items(tuple.bytes()).enumerate();
    let fields = Vec::from_iter(fields.map(|(own, old)| if own == at { value } else { old }));
    Tuple::new(Vec::new().array(fields.len()).raw(&fields.concat()))
}

impl Existing {
    pub const SPACES: [SpaceId; 9] = {
        use system::*;
        [SCHEMA, COLLATION, SPACE, SEQUENCE, INDEX, FUNC, USER, PRIV, SPACE_SEQUENCE]
    };

    /// `tuples` are those of each of [`SPACES`](Self::SPACES).
    pub fn new(user: &str, master: Option<ReplicaId>, tuples: [Vec<Tuple>; 9]) -> Result<Self> {
        let mut existing = Self {
            tuples: Self::SPACES.into_iter().zip(tuples).collect(),
            user: UserId::GUEST,
            master,
            shard_index: None,
        };
        let id = existing.id_named(system::USER, user);
        existing.user = UserId(id.ok_or_else(|| {
            Error::new(ErrorKind::AccessDenied, format!("there is no user '{user}'"))
        })?);
        Ok(existing)
    }

    pub(super) fn of(&self, space: SpaceId) -> impl DoubleEndedIterator<Item = &Tuple> {
        self.tuples.get(&space).into_iter().flatten()
    }

    /// The space whose tuples are still to be [added](Self::add), if there is one.
    pub fn sharding_keys(&self) -> Option<SpaceId> {
        self.id_named(system::SPACE, SHARDING_KEYS).map(SpaceId)
    }

    pub fn add(&mut self, space: SpaceId, tuples: Vec<Tuple>) {
        self.tuples.insert(space, tuples);
    }

    /// The tuples whose first field is `id`.
    pub(super) fn about(&self, space: SpaceId, id: u32) -> impl DoubleEndedIterator<Item = &Tuple> {
        self.of(space).filter(move |tuple| number(tuple, 0) == Some(id))
    }

    pub(super) fn named(&self, space: SpaceId, name: &str) -> Option<&Tuple> {
        let field = match space {
            system::SCHEMA => 0,
            system::COLLATION => 1,
            _ => 2,
        };
        self.of(space).find(|tuple| tuple.field(field) == Token::Str(name.as_bytes()))
    }

    pub(super) fn id_named(&self, space: SpaceId, name: &str) -> Option<u32> {
        number(self.named(space, name)?, 0)
    }

    /// Notes a tuple that will have been written, in place of `old`.
    pub(super) fn put(&mut self, space: SpaceId, old: Option<&Tuple>, new: Tuple) {
        let tuples = self.tuples.entry(space).or_default();
        tuples.retain(|tuple| old.is_none_or(|old| !old.is(tuple)));
        tuples.push(new);
    }

    pub(super) fn index_def(&self, tuple: &Tuple, space: &SpaceDef) -> Result<IndexDef> {
        Ok(IndexDef::parse(tuple, space, |id| self.about(system::COLLATION, id).next())?)
    }

    /// The writes that drop a space, in an order that Tarantool accepts.
    pub fn removal_of(&self, name: &str) -> Result<Vec<Dml<'static>>> {
        let Some(id) = self.id_named(system::SPACE, name) else { return Ok(Vec::new()) };
        let by_fields = |space, tuple: &Tuple, fields: std::ops::Range<usize>| {
            let parts = msgpack::items(tuple.bytes()).take(fields.end).skip(fields.start);
            Dml::delete(
                space,
                encoded(|out| parts.fold(out.array(fields.len()), |out, part| out.raw(part))),
            )
        };
        let by_id = |space, id: u32| Dml::delete(space, encoded(|out| out.array(1).uint(id)));
        let grants = |kind: &'static str, id| {
            let is_on = move |grant: &&Tuple| {
                grant.field(2) == Token::Str(kind.as_bytes()) && number(grant, 3) == Some(id)
            };
            self.of(system::PRIV).filter(is_on).map(|grant| by_fields(system::PRIV, grant, 1..4))
        };
        let mut writes = Vec::new();
        for binding in self.about(system::SPACE_SEQUENCE, id) {
            writes.push(by_id(system::SPACE_SEQUENCE, id));
            if let (Some(sequence), Token::Bool(true)) = (number(binding, 1), binding.field(2)) {
                writes.extend(grants("sequence", sequence));
                writes.extend(
                    [system::SEQUENCE_DATA, system::SEQUENCE].map(|space| by_id(space, sequence)),
                );
            }
        }
        writes.extend(
            self.about(system::INDEX, id).rev().map(|index| by_fields(system::INDEX, index, 0..2)),
        );
        writes.extend(grants("space", id));
        writes.extend([system::TRUNCATE, system::SPACE].map(|space| by_id(space, id)));
        Ok(writes)
    }
}
