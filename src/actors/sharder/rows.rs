//! The Sharder's reads of `_bucket`, and its transactions.

use std::any::Any;
use std::time::Instant;

use tokio::sync::oneshot;

use super::Storage;
use crate::actors::stopping;
use crate::actors::store::{Job, Transact, no_schema};
use crate::proto::vshard::{Bucket, BucketId, Fault, Mode};
use crate::proto::{Dml, Write};
use crate::storage::buckets::{self, Buckets};
use crate::storage::{Atomic, Space};
use crate::typed::{Error, Transaction};

impl Storage {
    /// As committed.
    pub(super) fn row(&self, bucket: BucketId) -> Result<Bucket, Fault> {
        let row = self.shelf().buckets()?.get(bucket);
        row.ok_or_else(|| self.notices.borrow().hints.not_found(bucket, Instant::now()))
    }

    pub(super) fn writable_row(&self, bucket: BucketId) -> Result<Bucket, Fault> {
        let row = self.row(bucket)?;
        self.notices.borrow().hints.check(&row, Mode::Write).map(|()| row)
    }

    pub(super) async fn run<T: 'static>(&self, job: Job) -> Result<T, Fault> {
        let (credit, (reply, outcome)) =
            (self.credits.clone().acquire_owned().await, oneshot::channel());
        self.core.store.do_send(Transact { job, reply, credit: credit.map_err(|_| stopping())? });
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
        let work = |transaction: &mut Transaction| match work(&mut transaction.0) {
            Ok(value) => Ok(Box::new(value) as Box<dyn Any + Send>),
            Err(fault) => Err(Error::abort(fault)),
        };
        self.run(Job::Closure(Box::new(work))).await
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

/// Past `memtx_memory`, since a node that is full must be able to give buckets away.
pub fn write(atomic: &mut Atomic, write: Write) -> Result<(), Fault> {
    let space = atomic.space(buckets::NAME)?.def.id;
    Ok(atomic.write_unmetered(&Dml { space, write }).map(drop)?)
}

/// As they are at this moment, by rising id.
pub fn sharded_spaces(atomic: &Atomic, index: &buckets::ShardIndex) -> Vec<Space> {
    let mut spaces: Vec<_> =
        atomic.spaces().filter(|space| index.of(space).is_some()).cloned().collect();
    spaces.sort_by_key(|space| space.def.id);
    spaces
}
