//! The generated keys of a sharded space.
//!
//! A storage gives only the values whose own bucket it holds, and a bucket comes with its sender's last values.
//! So no two replica sets give the same one, and none has to ask another.

use super::{Atomic, Database};
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::vshard::Hash;
use crate::proto::vshard::Status;
use crate::proto::{Code, Dml, ReplicaId, Result, SpaceId, UserId};
use crate::storage::buckets::{self, Buckets, ShardIndex};
use crate::storage::ddl;
use crate::storage::schema::{Binding, Sequence, system};

/// A sequence tries this many values for each bucket of the cluster. A cyclic one may have none that fits.
const TRIES: usize = 32;

impl Database {
    /// `sharding` has a storage's `shard_index` and `bucket_count`.
    pub fn set_sharding(&mut self, sharding: Option<(ShardIndex, u32)>) {
        self.sharding = sharding;
    }

    pub fn binding(&self, space: SpaceId) -> Option<&Binding> {
        self.schema.registry.binding(space)
    }

    pub fn last_key(&self, space: SpaceId) -> Option<i64> {
        self.catalog.sequence_value(self.binding(space)?.sequence)
    }

    pub(super) fn next_value(
        &self,
        sequence: &Sequence,
        master: Option<ReplicaId>,
        last: Option<i64>,
    ) -> Result<i64> {
        let mut value = sequence.next_for(master, last)?;
        let Some((buckets, bucket_count)) = self.buckets_for(sequence) else { return Ok(value) };
        for _ in 0..TRIES * bucket_count as usize {
            let bucket = Hash::OfText.bucket(Vec::new().int(value), bucket_count)?;
            if buckets.get(bucket).is_some_and(|row| row.status.is_writable()) {
                return Ok(value);
            }
            value = sequence.next_for(master, Some(value))?;
        }
        Err(Code::SEQUENCE_OVERFLOW.error(format!(
            "Sequence '{}' has no value for the buckets of this replica set; give it a wider range",
            sequence.name
        )))
    }

    /// Gives `None` unless the sequence fills a sharded space, and this storage has buckets.
    fn buckets_for(&self, sequence: &Sequence) -> Option<(Buckets<'_>, u32)> {
        let (index, bucket_count) = self.sharding.as_ref()?;
        let binding = self.catalog.tuples_with(system::SPACE_SEQUENCE, 1, sequence.id.0).next()?;
        index.of(self.catalog.find(ddl::subject(binding.bytes()).ok()?)?)?;
        let buckets = Buckets::of(self.latest_space(buckets::NAME)?)?;
        buckets.has_any(Status::is_writable).map(|_| (buckets, *bucket_count))
    }
}

impl Atomic<'_> {
    /// Spends the next values of the space's sequence.
    pub fn take_keys(&mut self, space: SpaceId, count: u32) -> Result<Vec<i64>> {
        let mut keys = Vec::new();
        if let Some(id) = self.data().binding(space).map(|binding| binding.sequence) {
            for _ in 0..count {
                let key = self.data().sequence_values(id, UserId::ADMIN)?.1?;
                self.database.set_sequence(id, Some(key));
                keys.push(key);
            }
        }
        keys.last().map_or(Ok(()), |last| self.log_key(space, *last)).map(|()| keys)
    }

    /// Moves the space's sequence on to `key`, unless it is past that.
    pub fn pass_key(&mut self, space: SpaceId, key: i64) -> Result<()> {
        let (data, Some(binding)) = (self.data(), self.data().binding(space)) else {
            return Ok(());
        };
        match data.schema.registry.sequence(binding.sequence)?.is_ahead(key, data.last_key(space)) {
            true => self.log_key(space, key),
            false => Ok(()),
        }
    }

    fn log_key(&mut self, space: SpaceId, key: i64) -> Result<()> {
        let Some(id) = self.data().binding(space).map(|it| it.sequence.0) else { return Ok(()) };
        let row: Vec<u8> = encoded(|out| out.array(2).uint(id).int(key));
        self.write_unmetered(&Dml::set(system::SEQUENCE_DATA, &[], Some(&row))).map(drop)
    }
}
