//! Receiving a bucket. A chunk is acknowledged only once every member that can become master has logged it, so that no
//! later master can complete the transfer with tuples missing.

use std::time::{Duration, Instant};

use super::master::Master;
use super::rows;
use super::schema::progress_in;
use super::send::REPLICA_TIMEOUT;
use crate::actors::messages::SessionAddress;
use crate::client::shards::StorageCall;
use crate::config::Config;
use crate::proto::vshard::{Bucket, BucketStat, Chunk, Fault, Handover, Seconds, Status};
use crate::proto::{Code, Dml, Write};
use crate::sharding::scheduler::Party;
use crate::storage::Atomic;
use crate::txn::Environment;

/// Short, since a router that holds a ref here may be waiting for the sender.
const TURN_TIMEOUT: Duration = Duration::from_secs(1);

impl Master {
    pub(super) async fn receive(&self, chunk: Chunk, session: SessionAddress) -> Result<(), Fault> {
        self.cluster().set(&chunk.sender)?;
        let _mark = self.mark(chunk.bucket)?;
        let (id, label) = (chunk.bucket, chunk.label);
        let found = self.bucket_view().buckets()?.get(id);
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
                Some(self.enter(Party::Move, TURN_TIMEOUT).await?)
            }
            false => None,
        };
        let config = self.node.config();
        self.transact(move |atomic| take(atomic, &chunk, &row, is_first, &config)).await?;
        if !label.is_last {
            self.await_successors(&self.shard_identity, REPLICA_TIMEOUT).await?;
            self.intakes.borrow_mut().taken(id, before + 1, session, Instant::now());
        }
        Ok(())
    }

    /// A late first chunk would make a row that recovery can hardly tell from a real one. So a lycosa sender must
    /// confirm its transfer. vshard expects no such call, and is refused only on evidence.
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
        let late = || {
            Fault::wrong_bucket(
                row.id,
                "this chunk is late, and its transfer is over",
                Some(sender),
            )
        };
        let is_sending = |seen: &BucketStat| {
            seen.row.status == Status::Sending && seen.row.generation == row.generation
        };
        match self.ask_about(row.id, sender).await {
            Ok(Some(seen)) if is_sending(&seen) => {}
            answer if !is_from_lua => return Err(answer.err().unwrap_or_else(late)),
            _ if self.survey(row).await.0.has_overtaken(row) => return Err(late()),
            _ => return Ok(()),
        }
        if is_from_lua {
            // vshard does not wait until its replicas have `sending`.
            let request = StorageCall::storage("sync", &[Seconds(REPLICA_TIMEOUT / 2)]);
            let (_, line) = cluster.set(sender)?.call_master(&request, REPLICA_TIMEOUT).await?;
            self.check_spaces(sender, &line, REPLICA_TIMEOUT).await?;
        }
        Ok(())
    }
}

fn take(
    atomic: &mut Atomic,
    chunk: &Chunk,
    row: &Bucket,
    is_first: bool,
    config: &Config,
) -> Result<(), Fault> {
    rows::expect(atomic, row.id, (!is_first).then_some(row))?;
    if is_first {
        if rows::buckets(atomic)?.with_status(Status::Receiving).count()
            >= config.rebalancer_max_receiving
        {
            return Err(Fault::too_many_receiving());
        }
        rows::note_first_bucket(atomic)?;
        rows::insert(atomic, row)?;
    }
    let from = chunk.handover.as_ref().map(|it| (chunk.sender.clone(), it.position.clone()));
    rows::note_move(atomic, row.id, from)?;
    // The last chunk has no tuples, and comes when the sender has let go.
    if let Some(Handover { schema, keys, .. }) =
        chunk.handover.as_ref().filter(|_| !chunk.label.is_last)
    {
        let own = progress_in(atomic)?.version;
        if own != *schema {
            return Err(Fault::plain(format!(
                "the schema is at change {schema} on the sender, and at {own} here"
            )));
        }
        for (space, key) in keys.iter().filter(|_| is_first) {
            atomic.pass_key(atomic.space(space)?.def.id, *key)?;
        }
    }
    for (name, tuples) in chunk.parts() {
        let space = atomic.space(name)?;
        let is_sharded = config.shard_index.of(space).is_some();
        let space = space.def.id;
        for tuple in tuples {
            // It would stay behind at the bucket's next move.
            if !is_sharded {
                let error = Code::NO_SUCH_INDEX_NAME
                    .error("the space is not sharded here; give it the shard_index");
                return Err(Fault::unfit_tuple(row.id, name, tuple, &error));
            }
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
