//! The calls by which two nodes' data is compared and repaired.
//!
//! A connection first opens a *cut*, which is the node's data at one position, and then asks about ranges of its keys.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::msgpack::{self, Malformed, Reader};
use super::{Code, Error, ReplicasetUuid, Result, SpaceId, Vclock};

/// This takes a [`Query`], from a user who may read everything.
pub const COMPARE: &str = "box.compare";
/// This takes a [`Repair`], from a user who may do everything.
pub const REPAIR: &str = "box.repair";

/// An encoded key or tuple.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "ByteBuf")]
pub struct Array(ByteBuf);

impl Array {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(ByteBuf::from(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<ByteBuf> for Array {
    type Error = &'static str;

    fn try_from(bytes: ByteBuf) -> Result<Self, Self::Error> {
        let is_array = Reader::new(&bytes).array_value() == Ok(&bytes[..]);
        is_array.then_some(Self(bytes)).ok_or("a key or a tuple is not an array")
    }
}

/// A vclock, which travels as its text.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct At(pub Box<Vclock>);

impl From<&Vclock> for At {
    fn from(vclock: &Vclock) -> Self {
        Self(vclock.replicated().into())
    }
}

impl From<At> for String {
    fn from(At(vclock): At) -> Self {
        vclock.to_string()
    }
}

impl TryFrom<String> for At {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(|vclock| Self::from(&vclock)).map_err(|Malformed| "not a vclock")
    }
}

/// The primary keys past `after`, up to and with `through`. An absent bound is the space's end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    pub space: SpaceId,
    pub after: Option<Array>,
    pub through: Option<Array>,
}

impl KeyRange {
    pub fn whole(space: SpaceId) -> Self {
        Self { space, after: None, through: None }
    }
}

/// Two ranges with the same fingerprint hold the same tuples, but for one chance in 2^64.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub count: u64,
    pub size: u64,
    /// This is the sum of the tuples' hashes.
    pub sum: u64,
}

/// A range in parts. Each of `bounds` is the last key of one, and one more part follows the last bound.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub range: KeyRange,
    pub bounds: Vec<Array>,
}

impl Partition {
    pub fn parts(&self) -> impl Iterator<Item = KeyRange> {
        let KeyRange { space, after, through } = &self.range;
        let bounds = || self.bounds.iter().cloned().map(Some);
        let (starts, ends) =
            ([after.clone()].into_iter().chain(bounds()), bounds().chain([through.clone()]));
        starts.zip(ends).map(|(after, through)| KeyRange { space: *space, after, through })
    }
}

/// What the two sides hold under one key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// The space's id.
    pub space: SpaceId,
    /// The primary key.
    pub key: Array,
    /// What each side has there.
    pub tuples: [Option<Array>; 2],
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpaceOutline {
    pub id: SpaceId,
    pub name: String,
    pub len: u64,
    /// Two spaces sort their keys alike if this is the same.
    pub key_definition: String,
}

/// What a cut holds.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline {
    pub replicaset: Option<ReplicasetUuid>,
    pub position: At,
    /// These are by rising id.
    pub spaces: Vec<SpaceOutline>,
    /// The node holds the tuples of only some spaces.
    pub is_partial: bool,
}

/// Each query but the first two is about the connection's cut. Each says which [`Finding`] it gives.
#[derive(Debug, Serialize, Deserialize)]
pub enum Query {
    /// Opens a cut, and gives its `Outline`. A member of `replicaset` first waits until it has the rows of `covering`,
    /// or has got no nearer for as long as `wait`.
    Open {
        replicaset: Option<ReplicasetUuid>,
        covering: At,
        wait: Duration,
    },
    Close,
    /// Applies the node's own log to the cut, up to `goal`, and gives its `Outline`.
    Advance {
        goal: At,
        wait: Duration,
    },
    /// Splits each range into parts of so many tuples, and gives these `Parts`.
    Split {
        seed: u64,
        ranges: Vec<(KeyRange, u64)>,
    },
    /// Gives the `Fingerprints` of the parts.
    Sum {
        seed: u64,
        partitions: Vec<Partition>,
    },
    /// Gives the `Rows` of each range.
    Rows(Vec<KeyRange>),
    /// Gives the `Differences` from the other side's tuples of each range. Its own tuple comes first in each.
    Match(Vec<(KeyRange, Vec<Array>)>),
    /// Tells which of these keys the node's log has `Written` since the cut.
    Written(Vec<(SpaceId, Array)>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Finding {
    Nothing,
    Outline(Outline),
    Written(Vec<bool>),
    Parts(Vec<(Vec<Array>, Vec<Fingerprint>)>),
    Fingerprints(Vec<Vec<Fingerprint>>),
    /// Each is a key and its tuple.
    Rows(Vec<Vec<(Array, Array)>>),
    Differences(Vec<Difference>),
    Repaired(Vec<Repaired>),
}

impl Finding {
    pub fn unexpected(self) -> Error {
        Code::PROTOCOL.error("The node has answered another question than it was asked")
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Repair {
    /// Puts the first tuple of each in the place of the second, and tells how each has been `Repaired`.
    ///
    /// A key is left alone if it has been written since the connection's cut, or by a row past `spares_after`. With
    /// `replicates`, the changes are ordinary writes. Otherwise no peer gets them.
    Rows { differences: Vec<Difference>, spares_after: Option<At>, replicates: bool },
    /// Logs the present values of these keys as fixups.
    Fixups(Vec<(SpaceId, Array)>),
    /// Logs a NOP for each row up to this position that the node lacks.
    Skip(At),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Repaired {
    Done,
    /// It has been written meanwhile.
    Spared,
    Refused(String),
}

impl Repaired {
    /// `outcomes` are of those rows of a batch that are not `spared`.
    pub fn among_spared(outcomes: Vec<Self>, spared: Vec<bool>) -> Vec<Self> {
        let mut outcomes = outcomes.into_iter();
        let outcome = |is_spared: bool| (!is_spared).then(|| outcomes.next()).flatten();
        spared.into_iter().map(outcome).map(|it| it.unwrap_or(Self::Spared)).collect()
    }
}

/// Unlike other records, these have no field names, since their traffic is what a comparison costs.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("our own records have a MessagePack form")
}

pub fn decode<T: DeserializeOwned>(function: &str, values: &[u8]) -> Result<T> {
    let value = msgpack::items(values).next().unwrap_or(msgpack::NIL);
    msgpack::deserialize(value).map_err(|error| {
        Code::ILLEGAL_PARAMS.error(format!(
            "{function} serves `lycosa diff` and `lycosa repair` of its own release: {error}"
        ))
    })
}
