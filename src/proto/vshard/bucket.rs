//! A row of `_bucket`, and the maps in which storages tell of one.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{SetId, misuse};
use crate::proto::Result;
use crate::proto::msgpack::{self, Encode, Malformed, NIL, Reader, Token};

/// One of the `bucket_count` parts into which a sharded cluster's rows are divided. The first is 1.
///
/// In a row it is a plain number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BucketId(pub u32);

impl fmt::Display for BucketId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How often a bucket has set out for another replica set. vshard 0.1.40 and older drop it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Generation(pub u32);

impl Generation {
    pub const NONE: Self = Self(0);

    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let found = [Self::Read, Self::Write].into_iter().find(|mode| mode.name() == name);
        found
            .ok_or_else(|| misuse(format_args!("the mode must be 'read' or 'write', not {name:?}")))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Active,
    Pinned,
    Readonly,
    Sending,
    Sent,
    Receiving,
    Garbage,
}

impl Status {
    pub const ALL: [Self; 7] = {
        use Status::*;
        [Active, Pinned, Readonly, Sending, Sent, Receiving, Garbage]
    };

    pub fn name(self) -> &'static str {
        ["active", "pinned", "readonly", "sending", "sent", "receiving", "garbage"][self as usize]
    }

    fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let name = Reader::new(value).text()?;
        Self::ALL.into_iter().find(|status| status.name() == name).ok_or(Malformed)
    }

    pub fn is_writable(self) -> bool {
        matches!(self, Self::Active | Self::Pinned)
    }

    pub fn is_readable(self) -> bool {
        self.is_writable() || matches!(self, Self::Readonly | Self::Sending)
    }

    pub fn is_in_transfer(self) -> bool {
        matches!(self, Self::Readonly | Self::Sending | Self::Receiving)
    }

    pub fn is_gone(self) -> bool {
        matches!(self, Self::Sent | Self::Garbage)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bucket {
    pub id: BucketId,
    pub status: Status,
    /// `destination`: the other end of its transfer, which for a receiver is the sender.
    pub peer: Option<SetId>,
    pub generation: Generation,
}

/// Nil or an empty array stand for an empty map. Keys that are not text are passed over.
fn entries(map: &[u8]) -> impl Iterator<Item = (&str, &[u8])> {
    msgpack::pairs(map).filter_map(|(key, value)| Some((Reader::new(key).text().ok()?, value)))
}

fn generation_in(map: &[u8]) -> Result<Generation, Malformed> {
    let found = entries(map).find(|(key, value)| *key == "generation" && *value != NIL);
    found.map_or(Ok(0), |(_, value)| Reader::new(value).uint()).map(Generation)
}

fn peer(value: &[u8]) -> Option<SetId> {
    Reader::new(value).text().ok().map(SetId::from)
}

impl Bucket {
    pub fn decode(tuple: &[u8]) -> Result<Self, Malformed> {
        let mut fields = msgpack::items(tuple);
        let mut next = || fields.next().unwrap_or(NIL);
        Ok(Self {
            id: BucketId(Reader::new(next()).uint()?),
            status: Status::decode(next())?,
            peer: peer(next()),
            generation: generation_in(next())?,
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let has_options = self.generation != Generation::NONE;
        let (mut tuple, len) =
            (Vec::new(), if has_options { 4 } else { 2 + self.peer.iter().len() });
        tuple.array(len).uint(self.id.0).str(self.status.name());
        match &self.peer {
            Some(peer) => _ = tuple.str(peer.as_str()),
            None if has_options => _ = tuple.raw(NIL),
            None => {}
        }
        if has_options {
            tuple.map(1).str("generation").uint(self.generation.0);
        }
        tuple
    }

    /// The next row of this bucket, with the same peer if that status has one.
    pub fn with(&self, status: Status) -> Self {
        let has_peer = !status.is_writable() && status != Status::Readonly;
        Self { status, peer: self.peer.clone().filter(|_| has_peer), ..*self }
    }

    pub fn sending_to(&self, receiver: &SetId) -> Self {
        Self {
            id: self.id,
            status: Status::Sending,
            peer: Some(receiver.clone()),
            generation: self.generation.next(),
        }
    }
}

/// What a storage says of its row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BucketStat {
    pub row: Bucket,
    /// It is being sent or received at this moment.
    pub is_transferring: bool,
}

/// vshard's spelling.
const IS_TRANSFERRING: &str = "is_transfering";

impl BucketStat {
    /// Decodes any of the three forms below.
    pub fn decode(map: &[u8]) -> Result<Self, Malformed> {
        let field =
            |name| entries(map).find(|(key, _)| *key == name).map_or(NIL, |(_, value)| value);
        let row = Bucket {
            id: BucketId(Reader::new(field("id")).uint()?),
            status: Status::decode(field("status"))?,
            peer: peer(field("destination")),
            generation: generation_in(map)?.max(generation_in(field("opts"))?),
        };
        let is_transferring = Reader::new(field(IS_TRANSFERRING)).token()? == Token::Bool(true);
        Ok(Self { row, is_transferring })
    }

    /// For `bucket_stat`: each field under its name and its number.
    pub fn encode_stat(&self) -> Vec<u8> {
        let (tuple, mut map) = (self.row.encode(), Vec::new());
        let fields =
            (1u8..).zip(["id", "status", "destination", "opts"]).zip(msgpack::items(&tuple));
        let fields: Vec<_> = fields.filter(|(_, value)| *value != NIL).collect();
        map.map(2 * fields.len() + usize::from(self.is_transferring));
        for ((number, name), value) in fields {
            map.uint(number).raw(value).str(name).raw(value);
        }
        self.end(map)
    }

    /// Encodes the answer to `recovery_bucket_stat`.
    pub fn encode_brief(&self) -> Vec<u8> {
        self.end(self.begin(usize::from(self.is_transferring)))
    }

    /// Encodes an item of `buckets_info`.
    pub fn encode_info(&self) -> Vec<u8> {
        let mut map = self.begin(self.row.peer.iter().len());
        if let Some(peer) = &self.row.peer {
            map.str("destination").str(peer.as_str());
        }
        map
    }

    fn begin(&self, more: usize) -> Vec<u8> {
        let Bucket { id, status, generation, .. } = self.row;
        msgpack::encoded(|out| {
            out.map(3 + more)
                .str("id")
                .uint(id.0)
                .str("status")
                .str(status.name())
                .str("generation")
                .uint(generation.0)
        })
    }

    fn end(&self, mut map: Vec<u8>) -> Vec<u8> {
        if self.is_transferring {
            map.str(IS_TRANSFERRING).bool(true);
        }
        map
    }
}
