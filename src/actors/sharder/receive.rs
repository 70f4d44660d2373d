//! Receiving a bucket. A chunk is acknowledged only once every member of this set has logged it, so that no
//! later master can complete the transfer with tuples missing.

use std::time::{Duration, Instant};

use actix::Addr;

use super::master::Master;
use super::rows;
use super::send::REPLICA_PATIENCE;
use crate::actors::session::Session;
use crate::client::shards::Request;
use crate::proto::vshard::{Bucket, Chunk, Fault, Seconds, Status};
use crate::proto::{Dml, Write};
use crate::sharding::turnstile::Party;
use crate::storage::Atomic;

/// Short, since a router that holds a ref here may be waiting for the sender.
const TURN_PATIENCE: Duration = Duration::from_secs(1);

impl Master {
    pub(super) async fn receive(&self, chunk: Chunk, session: Addr<Session>) -> Result<(), Fault> {
        self.cluster().set(&chunk.sender)?;
        let (id, label, _mark) = (chunk.bucket, chunk.label, self.mark(chunk.bucket)?);
        let found = self.shelf().buckets()?.get(id);
        let before = self.intakes.borrow_mut().admit(&chunk, found.as_ref(), &session)?;
        let is_first = found.is_none();
        let row = Bucket {
            id,
            status: Status::Receiving,
            peer: Some(chunk.sender.clone()),
            generation: label.generation,
        };
        let _place = match is_first {
            true => {
                self.check_welcome(&row, label.sequence.is_none()).await?;
                Some(self.enter(Party::Move, TURN_PATIENCE).await?)
            }
            false => None,
        };
        let limit = self.core.config().rebalancer_max_receiving;
        self.transact(move |atomic| take(atomic, &chunk, &row, is_first.then_some(limit))).await?;
        if !label.is_last {
            self.await_replicas(&self.post, REPLICA_PATIENCE).await?;
            self.intakes.borrow_mut().taken(id, before + 1, session, Instant::now());
        }
        Ok(())
    }

    /// A set that cannot be asked does not stand in the way: recovery asks again before it keeps a bucket.
    async fn check_welcome(&self, row: &Bucket, is_from_lua: bool) -> Result<(), Fault> {
        let (cluster, Some(sender)) = (self.cluster(), &row.peer) else { return Ok(()) };
        if self.is_locked() {
            return Err(Fault::set_is_locked());
        }
        if !(1..=cluster.config.bucket_count).contains(&row.id.0) {
            return Err(Fault::wrong_bucket(
                row.id,
                format_args!("bucket_count is {} here", cluster.config.bucket_count),
                None,
            ));
        }
        let seen = self.ask_about(row.id, sender).await.ok().flatten();
        if !seen.is_some_and(|seen| {
            seen.row.status == Status::Sending && seen.row.generation == row.generation
        }) {
            return match self.survey(row).await.0.has_overtaken(row) {
                true => Err(Fault::wrong_bucket(
                    row.id,
                    "this chunk is late, and the bucket has moved on",
                    Some(sender),
                )),
                false => Ok(()),
            };
        }
        if is_from_lua {
            // vshard does not wait until its replicas have `sending`.
            let request = Request::storage("sync", &[Seconds(REPLICA_PATIENCE / 2)]);
            cluster.set(sender)?.call_master(&request, REPLICA_PATIENCE).await?;
        }
        Ok(())
    }
}

/// For a first chunk, `limit` is how many buckets may be `receiving`.
fn take(
    atomic: &mut Atomic,
    chunk: &Chunk,
    row: &Bucket,
    limit: Option<usize>,
) -> Result<(), Fault> {
    rows::expect(atomic, row.id, limit.is_none().then_some(row))?;
    if let Some(limit) = limit {
        if rows::buckets(atomic)?.with_status(Status::Receiving).count() >= limit {
            return Err(Fault::too_many_receiving());
        }
        rows::insert(atomic, row)?;
    }
    for (name, tuples) in chunk.parts() {
        let space = atomic.space(name)?.def.id;
        for tuple in tuples {
            let inserted =
                atomic.write(&Dml { space, write: Write::Insert { tuple: tuple.into() } });
            inserted.map_err(|error| Fault::unfit_tuple(row.id, name, tuple, &error))?;
        }
    }
    if chunk.label.is_last {
        rows::change(atomic, row, &[row.with(Status::Active)])
    } else {
        Ok(())
    }
}
