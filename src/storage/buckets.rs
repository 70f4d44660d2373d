//! Reading `_bucket`, and the tuples of one bucket.

use std::ops::Bound;

use super::field::FieldType;
use super::index::{Index, Span};
use super::schema::{Scope, system};
use super::space::Space;
use super::tree::Direction;
use super::tuple::Tuple;
use crate::proto::IndexId;
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::vshard::{Bucket, BucketId, Status};

pub const NAME: &str = "_bucket";
pub const STATUS_INDEX: &str = "status";

/// A row that vshard could not have written is as good as absent.
#[derive(Clone, Copy)]
pub struct Buckets<'a> {
    pub space: &'a Space,
}

fn between<'a>(
    index: &'a Index,
    lower: Vec<u8>,
    upper: Bound<Vec<u8>>,
) -> impl Iterator<Item = &'a Tuple> + use<'a> {
    index
        .within(&Span { lower: Bound::Included(lower), upper, direction: Direction::Forward })
        .into_iter()
        .flatten()
}

fn key(bucket: BucketId) -> Vec<u8> {
    encoded(|out| out.array(1).uint(bucket.0))
}

fn rows<'a>(tuples: impl Iterator<Item = &'a Tuple>) -> impl Iterator<Item = Bucket> {
    tuples.flat_map(|tuple| Bucket::decode(tuple.bytes()))
}

impl<'a> Buckets<'a> {
    /// Returns `None` until it has its indexes, which vshard creates one by one.
    pub fn of(space: &'a Space) -> Option<Self> {
        space.indexes().iter().any(|index| index.def.name == STATUS_INDEX).then_some(Self { space })
    }

    fn primary(self) -> &'a Index {
        &self.space.indexes()[0]
    }

    #[inline]
    pub fn get(self, bucket: BucketId) -> Option<Bucket> {
        let [a, b, c, d] = bucket.0.to_be_bytes();
        let (index, key) = (self.primary(), [0x91, 0xce, a, b, c, d]);
        Bucket::decode(index.get(&index.order.exact(&key).ok()?)?.bytes()).ok()
    }

    pub fn len(self) -> usize {
        self.primary().entries.len()
    }

    /// Gives buckets by rising id, as the next does.
    pub fn from(self, first: BucketId) -> impl Iterator<Item = Bucket> + use<'a> {
        rows(between(self.primary(), key(first), Bound::Unbounded))
    }

    pub fn with_status(self, status: Status) -> impl Iterator<Item = Bucket> + use<'a> {
        let (index, key) = (
            self.space.index_called(Some(STATUS_INDEX)),
            Vec::new().array(1).str(status.name()).clone(),
        );
        rows(
            index
                .into_iter()
                .flat_map(move |index| between(index, key.clone(), Bound::Included(key.clone()))),
        )
    }

    pub fn has_any(self, is_so: impl Fn(Status) -> bool) -> Option<Status> {
        Status::ALL
            .into_iter()
            .find(|status| is_so(*status) && self.with_status(*status).next().is_some())
    }
}

/// The `shard_index` option.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ShardIndex {
    Named(String),
    Numbered(IndexId),
}

impl ShardIndex {
    pub const DEFAULT_NAME: &str = "bucket_id";

    /// The name that a new space's index gets.
    pub fn name(&self) -> &str {
        if let Self::Named(name) = self { name } else { Self::DEFAULT_NAME }
    }

    fn find<'a>(&self, space: &'a Space) -> Option<&'a Index> {
        let index = match self {
            Self::Named(name) => space.index_called(Some(name)),
            Self::Numbered(id) => space.index(*id),
        };
        index.ok().filter(|_| !system::contains(space.def.id) && space.def.name != NAME)
    }

    /// Returns `None` if the space is not sharded.
    pub fn of<'a>(&self, space: &'a Space) -> Option<&'a Index> {
        self.find(space).filter(|index| {
            matches!(
                index.def.parts[0].kind,
                FieldType::Unsigned | FieldType::Integer | FieldType::Number
            )
        })
    }

    /// The space has an index or a field of this name, and so looks sharded, but is not.
    pub fn is_misfit_in(&self, space: &Space) -> bool {
        let Self::Named(name) = self else { return false };
        let has_field = space.def.scope == Scope::Replicated
            && space.def.fields.iter().any(|field| field.name == *name);
        (has_field && space.primary().is_ok() || self.find(space).is_some())
            && self.of(space).is_none()
    }

    pub fn bucket_of(&self, space: &Space, tuple: &Tuple) -> Option<BucketId> {
        let order = &self.of(space)?.order;
        let key = order.position_of(order.entries(tuple).next()?);
        msgpack::seek(&key, 0)?.uint().ok().map(BucketId)
    }

    /// Each bucket id that the tuples of `space` name, once and encoded.
    pub fn buckets_in<'a>(&self, space: &'a Space) -> impl Iterator<Item = Vec<u8>> + use<'a> {
        let (index, mut lower) = (self.of(space), Bound::Unbounded);
        std::iter::from_fn(move || {
            let span = Span {
                lower: lower.clone(),
                upper: Bound::Unbounded,
                direction: Direction::Forward,
            };
            let tuple = index?.within(&span).ok()?.next()?;
            let key = index?.order.position_of(index?.order.entries(tuple).next()?);
            let id = msgpack::items(&key).next()?.to_vec();
            lower = Bound::Excluded(encoded(|out| out.array(1).raw(&id)));
            Some(id)
        })
        // In a multikey index the first entry of a tuple need not be the one that was found.
        .take(space.len())
    }

    pub fn tuples<'a>(
        &self,
        space: &'a Space,
        bucket: BucketId,
    ) -> impl Iterator<Item = &'a Tuple> + use<'a> {
        self.of(space)
            .into_iter()
            .flat_map(move |index| between(index, key(bucket), Bound::Included(key(bucket))))
    }
}
