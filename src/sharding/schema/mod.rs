//! The schema of a cluster, in a form that means the same on each of its nodes.
//!
//! Every replica set has its own ids for spaces, users, functions and sequences. So the rows of the system spaces
//! travel with names in the place of the ids that they refer to.

mod edit;
pub mod journal;
mod mirror;
pub mod soundness;
mod tables;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::proto::msgpack::{self, Encode, NIL, Reader, encoded};

pub use edit::{Edit, apply, apply_what_fits};
pub use mirror::{Scratch, catch_up, mirror};
pub use tables::{Tables, edits_since};

pub const SHARDING_KEYS: &str = "_ddl_sharding_key";
pub const SHARDING_FUNCTIONS: &str = "_ddl_sharding_func";
/// The start of a [mark](Kind::Mark)'s key.
const MARK: &str = "shared_";

/// Each may refer only to those before it, and a space to another space.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    User,
    Function,
    Sequence,
    Space,
    Index,
    IndexFunction,
    SpaceSequence,
    ShardingKey,
    ShardingFunction,
    Grant,
    /// On a storage, a row of `_schema` that names a user whom the routers have too. On a router, one that names
    /// something that it has from the storages.
    Mark,
    Truncation,
}

impl Kind {
    const ALL: [Self; 12] = {
        use Kind::*;
        [
            User,
            Function,
            Sequence,
            Space,
            Index,
            IndexFunction,
            SpaceSequence,
            ShardingKey,
            ShardingFunction,
            Grant,
            Mark,
            Truncation,
        ]
    };

    /// The space that has its rows.
    fn table(self) -> &'static str {
        match self {
            Self::User => "_user",
            Self::Function => "_func",
            Self::Sequence => "_sequence",
            Self::Space => "_space",
            Self::Index => "_index",
            Self::IndexFunction => "_func_index",
            Self::SpaceSequence => "_space_sequence",
            Self::ShardingKey => SHARDING_KEYS,
            Self::ShardingFunction => SHARDING_FUNCTIONS,
            Self::Grant => "_priv",
            Self::Mark => "_schema",
            Self::Truncation => "_truncate",
        }
    }

    pub fn has_table(name: &str) -> bool {
        Self::ALL.iter().any(|kind| kind.table() == name)
    }

    /// Its rows start with an id, an owner and a name.
    fn is_named(self) -> bool {
        self <= Self::Space
    }

    /// The key of the mark for the object with this name.
    pub fn mark(self, name: &str) -> String {
        format!("{MARK}{}/{name}", &self.table()[1..])
    }
}

fn field(row: &[u8], position: usize) -> &[u8] {
    msgpack::items(row).nth(position).unwrap_or(NIL)
}

fn text(row: &[u8], position: usize) -> &str {
    Reader::new(field(row, position)).text().unwrap_or_default()
}

fn is_primary(index: &[u8]) -> bool {
    Reader::new(field(index, 1)).uint() == Ok(0u32)
}

/// A row with names for ids. Its own id is only the one to prefer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub kind: Kind,
    row: ByteBuf,
}

impl Object {
    fn new(kind: Kind, row: Vec<u8>) -> Self {
        Self { kind, row: row.into() }
    }

    fn mark_of((kind, name): (Kind, &str)) -> Self {
        Self::new(Kind::Mark, encoded(|out| out.array(1).str(kind.mark(name))))
    }

    /// What tells it from all others.
    fn key(&self) -> (Kind, [&[u8]; 3]) {
        let field = |position| field(&self.row, position);
        let key = match self.kind {
            kind if kind.is_named() => [field(2), NIL, NIL],
            Kind::Index if !is_primary(&self.row) => [field(0), field(2), NIL],
            Kind::IndexFunction => [field(0), field(1), NIL],
            Kind::Grant => [field(1), field(2), field(3)],
            _ => [field(0), NIL, NIL],
        };
        (self.kind, key)
    }

    /// The user, function, sequence or space that it is, or is a part of.
    fn subject(&self) -> (Kind, &str) {
        match self.kind {
            kind if kind.is_named() => (kind, text(&self.row, 2)),
            Kind::Grant => (Kind::User, text(&self.row, 1)),
            Kind::Mark => (Kind::Mark, text(&self.row, 0)),
            _ => (Kind::Space, text(&self.row, 0)),
        }
    }

    /// Its own id and its owner may differ from one node to the next, and so may a function's `setuid`.
    fn is_like(&self, other: &Self) -> bool {
        let skipped = match self.kind {
            Kind::Function => 4,
            Kind::Grant | Kind::Mark => 1,
            Kind::User | Kind::Sequence | Kind::Space | Kind::Index => 2,
            _ => 0,
        };
        // Later releases have more fields in some system spaces.
        let mut pairs = msgpack::items(&self.row).zip(msgpack::items(&other.row));
        self.key() == other.key() && pairs.by_ref().skip(skipped).all(|(a, b)| a == b)
    }
}

/// All that a node has of a cluster's schema, in the order of [`Kind`].
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description(Vec<Object>);

impl Description {
    pub fn digest(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&msgpack::serialize(self))
    }

    fn find(&self, like: &Object) -> Option<&Object> {
        self.0.iter().find(|object| object.kind == like.kind && object.key() == like.key())
    }

    fn has(&self, subject: (Kind, &str)) -> bool {
        self.0.iter().any(|object| object.kind == subject.0 && object.subject() == subject)
    }

    fn is_marked(&self, subject: (Kind, &str)) -> bool {
        self.find(&Object::mark_of(subject)).is_some()
    }
}
