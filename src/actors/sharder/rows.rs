//! The Sharder's reads of `_bucket`, and its transactions.

use std::any::Any;
use std::time::Instant;

use tokio::sync::oneshot;

use super::Storage;
use crate::txn::Environment;
use std::time::Duration;

use crate::actors::messages::Transact;
use crate::client::shards::Line;
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::vshard::{BOOTSTRAP_MARK, FIRST_BUCKET_MARK, MOVE_MARK, Move, SetId};
use crate::proto::vshard::{Bucket, BucketId, Fault, Mode};
use crate::proto::{Dml, Write};
use crate::sharding::layout;
use crate::storage::buckets::{self, Buckets};
use crate::storage::schema::system;
use crate::storage::{Atomic, Space};
use crate::txn::stopping;
use crate::txn::{Job, no_schema, position};
use crate::typed::{Error, Transaction};

impl Storage {
    /// Gives the committed row.
    pub(super) fn row(&self, bucket: BucketId) -> Result<Bucket, Fault> {
        let row = self.bucket_view().buckets()?.get(bucket);
        row.ok_or_else(|| self.sharder_state.borrow().hints.not_found(bucket, Instant::now()))
    }

    pub(super) fn writable_row(&self, bucket: BucketId) -> Result<Bucket, Fault> {
        let row = self.row(bucket)?;
        self.sharder_state.borrow().hints.check(&row, Mode::Write).map(|()| row)
    }

    pub(super) async fn run<T: 'static>(&self, job: Job) -> Result<T, Fault> {
        let (credit, (reply, outcome)) =
            (self.credits.clone().acquire_owned().await, oneshot::channel());
        self.store.do_send(Transact { job, reply, credit: credit.map_err(|_| stopping())? });
        match outcome.await.map_err(|_| stopping())? {
            Ok((value, _)) => Ok(*value.downcast().expect("it is what the job gives")),
            Err(error) => {
                Err(error.cause::<Fault>().cloned().unwrap_or_else(|| error.into_wire().into()))
            }
        }
    }

    pub(super) async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Atomic) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let work = |Transaction(atomic, ..): &mut Transaction| {
            atomic.allow_moving_buckets();
            work(atomic).map(|value| Box::new(value) as Box<dyn Any + Send>).map_err(Error::abort)
        };
        self.run(Job::Closure(Box::new(work))).await
    }

    /// All of them, as committed at one moment.
    pub(super) async fn spaces(&self) -> Result<Vec<Space>, Fault> {
        let work = |it: &mut Transaction| Ok(Box::new(Vec::from_iter(it.0.spaces().cloned())) as _);
        self.run(Job::Read(Box::new(work))).await
    }

    /// Refuses to exchange tuples with the master of `other` unless both sets mean the same by them.
    pub(super) async fn check_spaces(
        &self,
        other: &SetId,
        line: &Line,
        time_limit: Duration,
    ) -> Result<(), Fault> {
        let (ours, theirs) = tokio::try_join!(self.spaces(), line.spaces(time_limit))?;
        let (own, index) =
            (self.bucket_view().shard_identity()?.set.clone(), &self.node.config().shard_index);
        let mut problems = layout::misfits(ours.iter().chain(&theirs), index);
        problems
            .extend(layout::differences([(own.as_str(), &ours), (other.as_str(), &theirs)], index));
        problems.into_iter().next().map_or(Ok(()), |problem| Err(Fault::plain(problem)))
    }

    /// See [`BOOTSTRAP_MARK`].
    pub(super) async fn mark_bootstrap(&self, is_under_way: Option<bool>) -> Result<bool, Fault> {
        self.transact(move |atomic| {
            let key: Vec<u8> = encoded(|out| out.array(1).str(BOOTSTRAP_MARK));
            let was_marked = atomic.space("_schema")?.find_like(&key).is_some();
            let dml = match is_under_way.filter(|it| *it != was_marked) {
                Some(true) => {
                    Dml { space: system::SCHEMA, write: Write::Replace { tuple: key.into() } }
                }
                Some(false) => Dml::delete(system::SCHEMA, key.into()),
                None => return Ok(was_marked),
            };
            Ok(atomic.write_unmetered(&dml).map(|_| was_marked)?)
        })
        .await
    }

    /// Returns once all that was pending has committed.
    pub(super) async fn flush(&self) -> Result<(), Fault> {
        self.transact(|_| Ok(())).await
    }

    pub(super) async fn change(
        &self,
        old: &Bucket,
        steps: impl Into<Vec<Bucket>>,
    ) -> Result<(), Fault> {
        let (old, steps) = (old.clone(), steps.into());
        self.transact(move |atomic| change(atomic, &old, &steps)).await
    }
}

pub fn buckets<'a>(atomic: &'a Atomic) -> Result<Buckets<'a>, Fault> {
    Buckets::of(atomic.space(buckets::NAME)?).ok_or_else(no_schema)
}

pub fn expect(atomic: &Atomic, id: BucketId, expected: Option<&Bucket>) -> Result<(), Fault> {
    let found = buckets(atomic)?.get(id);
    if found.as_ref() == expected {
        return Ok(());
    }
    let name = |row: Option<&Bucket>| row.map_or("absent", |row| row.status.name());
    let reason =
        format!("bucket state is changed: was {}, became {}", name(expected), name(found.as_ref()));
    Err(Fault::wrong_bucket(id, reason, None))
}

pub fn change(atomic: &mut Atomic, old: &Bucket, steps: &[Bucket]) -> Result<(), Fault> {
    expect(atomic, old.id, Some(old))?;
    steps.iter().try_for_each(|row| write(atomic, Write::Replace { tuple: row.encode().into() }))
}

pub fn insert(atomic: &mut Atomic, row: &Bucket) -> Result<(), Fault> {
    write(atomic, Write::Insert { tuple: row.encode().into() })
}

/// Writes even past `memtx_memory`, since a node that is full must be able to give buckets away.
pub fn write(atomic: &mut Atomic, write: Write) -> Result<(), Fault> {
    let space = atomic.space(buckets::NAME)?.def.id;
    Ok(atomic.write_unmetered(&Dml { space, write }).map(drop)?)
}

/// Gives the sharded spaces as they are at this moment, by rising id.
pub fn sharded_spaces(atomic: &Atomic, index: &buckets::ShardIndex) -> Vec<Space> {
    let mut spaces: Vec<_> =
        atomic.spaces().filter(|space| index.of(space).is_some()).cloned().collect();
    spaces.sort_by_key(|space| space.def.id);
    spaces
}

fn put_note(atomic: &mut Atomic, key: &str, value: &impl serde::Serialize) -> Result<(), Fault> {
    let tuple = msgpack::serialize(&(key, value)).into();
    Ok(atomic
        .write_unmetered(&Dml { space: system::SCHEMA, write: Write::Replace { tuple } })
        .map(drop)?)
}

/// Tells change streams that this transaction changes nothing for the cluster.
pub fn note_move(
    atomic: &mut Atomic,
    bucket: BucketId,
    from: Option<(SetId, String)>,
) -> Result<(), Fault> {
    put_note(atomic, MOVE_MARK, &Move { bucket, from })
}

/// A cluster's stream that has not met this replica set yet starts there, and so needs no older xlog.
pub fn note_first_bucket(atomic: &mut Atomic) -> Result<(), Fault> {
    let is_noted =
        atomic.space("_schema")?.get(Vec::new().array(1).str(FIRST_BUCKET_MARK)).is_some();
    if is_noted || buckets(atomic)?.len() > 0 {
        return Ok(());
    }
    put_note(atomic, FIRST_BUCKET_MARK, &position(atomic.data()))
}
