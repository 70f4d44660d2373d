//! The rows of `_schema` with which a storage says what a transaction is for. Only lycosa writes them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{BucketId, SetId};
use crate::proto::msgpack;

/// Each transaction that brings or collects a bucket's tuples writes this.
pub const MOVE_MARK: &str = "bucket_move";
/// Each transaction of a router's change to the schema writes this.
pub const SCHEMA_MARK: &str = "cluster_schema";
/// This has the replica set's position just before its first bucket came.
pub const FIRST_BUCKET_MARK: &str = "first_bucket_after";

/// How many of the routers' changes a replica set has made, and how many edits of the next.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SchemaVersion {
    pub changes: u64,
    pub edits: usize,
}

impl SchemaVersion {
    pub fn after(changes: u64) -> Self {
        Self { changes, edits: 0 }
    }
}

impl fmt::Display for SchemaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.changes, self.edits)
    }
}

impl FromStr for SchemaVersion {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (changes, edits) = text.split_once('.').unwrap_or((text, ""));
        Ok(Self { changes: changes.parse()?, edits: edits.parse()? })
    }
}

/// What a lycosa sender adds to each chunk. It is of the moment at which the bucket stopped taking writes.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    pub schema: SchemaVersion,
    /// The last key that each sharded space's sequence has given.
    pub keys: BTreeMap<String, i64>,
    pub position: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub bucket: BucketId,
    /// For an arrival, the sender and its position after the bucket's last write there.
    pub from: Option<(SetId, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mark {
    Move(Move),
    Schema(SchemaVersion),
}

impl Mark {
    /// Parses a row of `_schema`.
    pub fn decode(row: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: SchemaVersion,
        }
        let mut fields = msgpack::items(row);
        match (msgpack::deserialize(fields.next()?).ok()?, fields.next()?) {
            (MOVE_MARK, value) => msgpack::deserialize(value).ok().map(Self::Move),
            (SCHEMA_MARK, value) => {
                msgpack::deserialize(value).ok().map(|it: Versioned| Self::Schema(it.version))
            }
            _ => None,
        }
    }
}
