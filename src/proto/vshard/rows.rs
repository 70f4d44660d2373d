//! The function of `_call` with which a lycosa router reads and writes tuples for one of its users.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{BucketId, Fault, Values};
use crate::proto::msgpack::{self, Encode, Malformed, NIL, Reader, Token, encoded};
use crate::proto::{IndexId, Operations, Write};

const ROWS: &str = "rows";

pub struct RowsCall<'a> {
    pub user: &'a str,
    pub space: &'a str,
    /// It stands for how the router finds a tuple's bucket. The storage refuses another.
    pub stamp: u64,
    pub needs_master: bool,
    pub action: Action<'a>,
}

/// The reply has true, and then the results that are named here.
pub enum Action<'a> {
    /// The tuple, if there is one.
    Get { bucket: BucketId, key: &'a [u8] },
    /// An [`Outcome`] for each of an array of [`Statement`]s, which are one transaction.
    Write { on_error: OnError, statements: &'a [u8] },
    /// [`Served`], and then a count, or a list of tuples and whether more may follow. The query is an encoded [`Query`].
    Scan { bucket: Option<BucketId>, query: &'a [u8] },
    /// So many values of the space's sequence, from the storage that has `bucket`.
    Keys { bucket: BucketId, count: u32 },
}

/// What becomes of a batch's other statements if one fails.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct OnError {
    pub stops: bool,
    pub rolls_back: bool,
}

impl<'a> RowsCall<'a> {
    pub fn is_in(arguments: &[u8]) -> bool {
        msgpack::item(arguments, 0) == Some(Token::Str(ROWS.as_bytes()))
    }

    pub fn encode(&self) -> Values {
        let mut out = Vec::with_capacity(256);
        out.array(8)
            .str(ROWS)
            .str(self.user)
            .str(self.space)
            .uint(self.stamp)
            .bool(self.needs_master);
        match self.action {
            Action::Get { bucket, key } => out.uint(0u8).uint(bucket.0).raw(key),
            Action::Write { on_error: OnError { stops, rolls_back }, statements } => {
                out.uint(1u8).uint(u8::from(stops) + 2 * u8::from(rolls_back)).raw(statements)
            }
            Action::Scan { bucket, query } => {
                out.uint(2u8).uint(bucket.map_or(0, |it| it.0)).raw(query)
            }
            Action::Keys { bucket, count } => out.uint(3u8).uint(bucket.0).uint(count),
        };
        Values(out)
    }

    pub fn decode(arguments: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(arguments);
        reader.array().and_then(|_| reader.text())?;
        let (user, space, stamp, needs_master) =
            (reader.text()?, reader.text()?, reader.uint()?, reader.bool()?);
        let action = match (reader.uint::<u8>()?, reader.uint()?) {
            (0, bucket) => Action::Get { bucket: BucketId(bucket), key: reader.array_value()? },
            (1, flags) => Action::Write {
                on_error: OnError { stops: flags & 1 != 0, rolls_back: flags & 2 != 0 },
                statements: reader.array_value()?,
            },
            (2, bucket) => Action::Scan {
                bucket: (bucket > 0).then_some(BucketId(bucket)),
                query: reader.value()?,
            },
            (3, bucket) => Action::Keys { bucket: BucketId(bucket), count: reader.uint()? },
            _ => return Err(Malformed),
        };
        Ok(Self { user, space, stamp, needs_master, action })
    }

    pub fn only_reads(&self) -> bool {
        matches!(self.action, Action::Get { .. } | Action::Scan { .. })
    }
}

pub struct Statement<'a> {
    pub bucket: BucketId,
    /// It takes the place of the id in `write`. It is empty for the primary index.
    pub index: &'a str,
    pub write: Write<'a>,
}

impl<'a> Statement<'a> {
    pub fn encode(bucket: BucketId, index: &str, write: &Write, out: &mut Vec<u8>) {
        let (kind, first, operations) = match write {
            Write::Insert { tuple } => (0u8, &tuple[..], None),
            Write::Replace { tuple } => (1, &tuple[..], None),
            Write::Delete { key, .. } => (2, &key[..], None),
            Write::Update { key, operations, .. } => (3, &key[..], Some(operations)),
            Write::Upsert { tuple, operations } => (4, &tuple[..], Some(operations)),
            Write::DeleteRange { .. } | Write::DeleteIf { .. } => {
                unreachable!("no client can ask for it")
            }
        };
        out.array(if operations.is_some() { 6 } else { 4 })
            .uint(bucket.0)
            .str(index)
            .uint(kind)
            .raw(first);
        if let Some(Operations { list, index_base }) = operations {
            out.raw(list).uint(*index_base);
        }
    }

    pub fn decode(statement: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(statement);
        reader.array()?;
        let (bucket, index, kind, first) = (
            BucketId(reader.uint()?),
            reader.text()?,
            reader.uint::<u8>()?,
            reader.array_value()?.into(),
        );
        let mut operations =
            || Ok(Operations { list: reader.array_value()?.into(), index_base: reader.uint()? });
        let write = match kind {
            0 => Write::Insert { tuple: first },
            1 => Write::Replace { tuple: first },
            2 => Write::Delete { index: IndexId::PRIMARY, key: first },
            3 => Write::Update { index: IndexId::PRIMARY, key: first, operations: operations()? },
            4 => Write::Upsert { tuple: first, operations: operations()? },
            _ => return Err(Malformed),
        };
        Ok(Self { bucket, index, write })
    }
}

/// What has become of one statement. `T` is an encoded tuple.
#[derive(Debug, Clone)]
pub enum Outcome<T = Vec<u8>> {
    Done(Option<T>),
    Failed(Fault),
    NotPerformed,
    RolledBack(Option<T>),
}

impl Outcome {
    pub fn decode(value: &[u8]) -> Result<Self, Malformed> {
        Ok(match Reader::new(value).token()? {
            Token::Nil => Self::Done(None),
            Token::Array(_) => Self::Done(Some(value.into())),
            Token::Bool(false) => Self::NotPerformed,
            Token::Bin(tuple) => Self::RolledBack((!tuple.is_empty()).then(|| tuple.into())),
            _ => Self::Failed(Fault::decode(value)),
        })
    }
}

impl Outcome<&[u8]> {
    pub fn push_to(&self, results: &mut crate::proto::reply::Data) {
        match self {
            Self::Done(tuple) => results.push(tuple.unwrap_or(NIL)),
            Self::Failed(fault) => results.push(&fault.encode()),
            Self::NotPerformed => results.push(&encoded::<Vec<u8>>(|out| out.bool(false))),
            Self::RolledBack(tuple) => results.push(Vec::new().bin(tuple.unwrap_or_default())),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    #[serde(rename = "==", alias = "=")]
    Equal,
    #[serde(rename = "<")]
    Less,
    #[serde(rename = "<=")]
    AtMost,
    #[serde(rename = ">")]
    Greater,
    #[serde(rename = ">=")]
    AtLeast,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub operator: Operator,
    /// The name of an index or of a field, or a path.
    pub operand: String,
    /// An array with a value for each of the first parts.
    pub values: ByteBuf,
}

/// One page of a read, as each storage is asked for it.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Query {
    pub index: String,
    /// It stands for the index's order, in which the router merges.
    pub stamp: u64,
    pub iterator: u8,
    pub key: ByteBuf,
    /// The read ends at the first tuple whose key does not compare with this one so.
    pub end: Option<(Operator, ByteBuf)>,
    pub conditions: Vec<Condition>,
    /// It goes on after this tuple.
    pub after: Option<ByteBuf>,
    /// Without one, the tuples are counted.
    pub limit: Option<u32>,
}

/// Stands for some buckets. The sum of those that the storages have served tells whether each was served once.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served(u64);

impl Served {
    pub fn of(buckets: impl IntoIterator<Item = BucketId>) -> Self {
        let hash = |bucket: BucketId| Self(xxhash_rust::xxh3::xxh3_64(&bucket.0.to_le_bytes()));
        buckets.into_iter().map(hash).fold(Self::default(), Self::plus)
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}
