//! What vshard's routers and storages say to each other. All of it travels in CALL.

mod bucket;
mod chunk;
mod fault;
mod hash;
mod marks;
mod rows;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::msgpack::{self, Encode, NIL, Preview, Reader, Token};
use super::{Code, Error, Lsn, ReplicaId, Vclock};

pub use bucket::{Bucket, BucketId, BucketStat, Generation, Mode, Status};
pub use chunk::{Chunk, ChunkBuilder, Label};
pub use fault::{Fault, FaultKind};
pub use hash::Hash;
pub use marks::{FIRST_BUCKET_MARK, Handover, MOVE_MARK, Mark, Move, SCHEMA_MARK, SchemaVersion};
pub use rows::{Action, Condition, OnError, Operator, Outcome, Query, RowsCall, Served, Statement};

pub const CALL: &str = "vshard.storage.call";
/// Its first argument names the function.
pub const SERVICE: &str = "vshard.storage._call";

/// The rows of `_bucket` in one page of discovery, and the tuples in one chunk or transaction.
pub const PAGE: usize = 1000;

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text.into())
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.as_str().into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.escape_debug().fmt(f)
            }
        }
    )*};
}

names! {
    /// A replica set's key in the configuration: its UUID or its name.
    SetId;
    /// An instance's key there.
    MemberId;
}

/// The arguments of a call, or its results: a well-formed array. What is missing at its end is nil.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Values(pub Vec<u8>);

impl Values {
    /// Encodes a Rust tuple or array.
    pub fn of(values: &impl Serialize) -> Self {
        Self(msgpack::serialize(values))
    }

    pub fn encoded<'a>(values: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) -> Self {
        let values = values.into_iter();
        let (count, size) =
            values.clone().fold((0, 0), |(count, size), it| (count + 1, size + it.len()));
        let mut array = Vec::with_capacity(size + 5);
        values.fold(array.array(count), Encode::raw);
        Self(array)
    }

    pub fn none() -> Self {
        Self::encoded([])
    }

    pub fn yes() -> Self {
        Self::of(&[true])
    }

    pub fn items(&self) -> impl Iterator<Item = &[u8]> + Clone {
        msgpack::items(&self.0)
    }

    pub fn raw(&self, position: usize) -> &[u8] {
        self.items().nth(position).unwrap_or(NIL)
    }

    pub fn without_first(&self) -> Self {
        let mut reader = Reader::new(&self.0);
        let Ok(len) = reader.array().and_then(|len| reader.skip(1).map(|()| len)) else {
            return Self::none();
        };
        let mut array = Vec::with_capacity(self.0.len());
        array.array(len.saturating_sub(1) as usize).raw(reader.rest());
        Self(array)
    }

    /// `what` completes "must be ...".
    pub fn get<'a, T: Deserialize<'a>>(&'a self, position: usize, what: &str) -> Result<T, Error> {
        msgpack::deserialize(self.raw(position)).map_err(|_| {
            misuse(format!(
                "value {} must be {what}, not {}",
                position + 1,
                Preview(self.raw(position))
            ))
        })
    }

    /// An array that may be left out.
    pub fn list(&self, position: usize) -> Result<&[u8], Error> {
        list(self.raw(position))
    }

    /// Checks a function's results. Lua reports a failure as nil or false, and then the error.
    pub fn checked(self) -> Result<Self, Fault> {
        match (Reader::new(self.raw(0)).token(), self.raw(1)) {
            (_, NIL) => Ok(self),
            (Ok(Token::Nil | Token::Bool(false)), error) => Err(Fault::decode(error)),
            _ => Ok(self),
        }
    }
}

fn list(value: &[u8]) -> Result<&[u8], Error> {
    match Reader::new(value).token()? {
        Token::Array(_) => Ok(value),
        Token::Nil | Token::Map(0) => Ok(msgpack::EMPTY_ARRAY),
        _ => {
            Err(misuse(format!("a function's arguments must be an array, not {}", Preview(value))))
        }
    }
}

/// Gives the error as Lua raises it. Routers take the lowest codes for sharding errors, whatever their type.
pub fn misuse(problem: impl fmt::Display) -> Error {
    Code::PROC_LUA.error(format!("Usage: {problem}"))
}

/// A timeout. The longest is a day, since Go's router sends nanoseconds.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Seconds(pub Duration);

impl From<f64> for Seconds {
    fn from(seconds: f64) -> Self {
        Self(Duration::try_from_secs_f64(seconds.clamp(0.0, 86_400.0)).unwrap_or_default())
    }
}

impl From<Seconds> for f64 {
    fn from(Seconds(time): Seconds) -> Self {
        time.as_secs_f64()
    }
}

/// The arguments of [`CALL`].
pub struct Routed<'a> {
    pub bucket: BucketId,
    pub mode: Mode,
    pub function: &'a str,
    pub arguments: &'a [u8],
}

impl<'a> Routed<'a> {
    pub fn decode(arguments: &'a [u8]) -> Result<Self, Error> {
        let mut items = msgpack::items(arguments).map(Reader::new);
        let mut head = || {
            Some((
                items.next()?.uint().ok()?,
                items.next()?.text().ok()?,
                items.next()?.text().ok()?,
            ))
        };
        let (bucket, mode, function) =
            head().ok_or_else(|| misuse("call(bucket_id, mode, name, arguments)"))?;
        let arguments = list(items.next().map_or(NIL, |item| item.rest()))?;
        Ok(Self { bucket: BucketId(bucket), mode: Mode::named(mode)?, function, arguments })
    }

    pub fn encode(&self) -> Values {
        Values(msgpack::encoded(|out| {
            out.array(4)
                .uint(self.bucket.0)
                .str(self.mode.name())
                .str(self.function)
                .raw(self.arguments)
        }))
    }
}

/// A function of `_call` that only lycosa has, and the row of `_schema` that it sets, clears or reads.
/// The row is there while a bootstrap is under way.
pub const BOOTSTRAP_MARK: &str = "bootstrap_under_way";

/// The reply to `info`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub is_master: bool,
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<Health>,
    /// Only lycosa sends this, on request.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub troubles: Vec<String>,
    /// Likewise: what its configuration says of the balance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InfoOptions {
    pub with_health: bool,
    pub with_troubles: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Health {
    pub master_upstream: Option<Upstream>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Upstream {
    pub status: String,
    pub idle: f64,
    pub lag: f64,
}

impl Upstream {
    pub fn missing() -> Self {
        Self { status: "disconnected".into(), ..Self::default() }
    }
}

/// The reply to `buckets_discovery`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub buckets: Vec<BucketId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_from: Option<BucketId>,
}

/// The reply to `rebalancer_request_state`. The two do not overlap.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Holding {
    #[serde(rename = "bucket_active_count")]
    pub active: u32,
    #[serde(rename = "bucket_pinned_count")]
    pub pinned: u32,
}

/// The reply to a request for a map ref on some buckets.
#[derive(Debug, Serialize, Deserialize)]
pub struct Coverage {
    /// The ref has been made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_done: bool,
    pub moved: Vec<Moved>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Moved {
    pub id: BucketId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dst: Option<SetId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
}

/// The reply to `bucket_test_gc`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Objections {
    pub bids_not_ok: Vec<BucketId>,
}

/// Reads a reply to `storage_bucket_checkpoint`. Lua may send a vclock without component 0 as an array.
pub fn checkpoint_in(reply: &Values) -> Result<Vclock, msgpack::Malformed> {
    let found =
        msgpack::pairs(reply.raw(0)).find(|(key, _)| Reader::new(key).text() == Ok("vclock"));
    let (encoded, mut vclock) = (found.ok_or(msgpack::Malformed)?.1, Vclock::default());
    let keyed = msgpack::pairs(encoded).map(|(id, lsn)| (Reader::new(id).uint().ok(), lsn));
    for (id, lsn) in
        keyed.chain((1..).map(Some).zip(msgpack::items(encoded))).filter(|(_, lsn)| *lsn != NIL)
    {
        vclock.set(
            id.and_then(ReplicaId::new).ok_or(msgpack::Malformed)?,
            Lsn::decode(&mut Reader::new(lsn))?,
        );
    }
    Ok(vclock)
}
