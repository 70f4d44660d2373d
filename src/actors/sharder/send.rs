//! Sending a bucket.
//!
//! Two rules go beyond vshard's. Every member of this set that can become master has logged `sending` before a tuple
//! leaves, so none can do that with the bucket `active`. And all chunks go over one connection, whose end must show
//! the same of them, before `sent` is written.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;
use tracing::debug;

use super::master::{Master, sighting_in};
use super::rows;
use super::schema::progress_in;
use crate::client::shards::{Line, StorageCall, rows_of};
use crate::proto::vshard::{
    Bucket, BucketId, ChunkBuilder, Fault, Handover, Info, Label, Seconds, SetId, Status,
};
use crate::sharding::scheduler::Party;
use crate::storage::{Atomic, Space, Visibility};
use crate::txn::Environment;
use crate::typed::Position;

/// For one step at the other end, which may itself wait for replicas.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
pub const REPLICA_TIMEOUT: Duration = Duration::from_secs(5);

struct Transfer<'a> {
    master: &'a Master,
    deadline: Instant,
}

/// `spaces` are the sharded ones.
fn handover(atomic: &Atomic, spaces: &[Space]) -> Result<Handover, Fault> {
    let database = atomic.data();
    let keys =
        spaces.iter().filter_map(|it| Some((it.def.name.clone(), database.last_key(it.def.id)?)));
    let position = Position::new(None, database.vclock(Visibility::Latest)).to_string();
    Ok(Handover { schema: progress_in(atomic)?.version, keys: keys.collect(), position })
}

impl Master {
    /// After a failure, recovery settles whatever state the bucket is left in.
    pub(super) async fn send(
        &self,
        bucket: BucketId,
        receiver: &SetId,
        timeout: Duration,
    ) -> Result<(), Fault> {
        let row = self.sendable(bucket, receiver)?;
        let _mark = self.mark(bucket)?;
        let transfer = Transfer { master: self, deadline: Instant::now() + timeout };
        self.while_master(transfer.run(row, receiver)).await?;
        debug!(%bucket, %receiver, "a bucket has been sent");
        Ok(())
    }

    fn sendable(&self, bucket: BucketId, receiver: &SetId) -> Result<Bucket, Fault> {
        let row = self.writable_row(bucket)?;
        match () {
            () if row.status == Status::Pinned => Err(Fault::pinned(bucket)),
            () if self.is_locked() => Err(Fault::set_is_locked()),
            () if *receiver == self.shard_identity.set => {
                Err(Fault::move_to_self(bucket, receiver))
            }
            () => self.cluster().set(receiver).map(|_| row),
        }
    }
}

impl Transfer<'_> {
    fn time_limit(&self, most: Duration) -> Duration {
        most.min(self.deadline - Instant::now())
    }

    async fn await_replicas(&self) -> Result<(), Fault> {
        self.master
            .await_successors(&self.master.shard_identity, self.time_limit(REPLICA_TIMEOUT))
            .await
    }

    async fn await_replicas_at(&self, line: &Line) -> Result<(), Fault> {
        let options = BTreeMap::from([("for_transfer", true)]);
        let request =
            StorageCall::storage("sync", &(Seconds(self.time_limit(REPLICA_TIMEOUT)), options));
        line.call(&request, self.time_limit(STEP_TIMEOUT)).await.map(drop)
    }

    async fn run(&self, active: Bucket, receiver: &SetId) -> Result<(), Fault> {
        let master = self.master;
        // This is done while the bucket still takes writes, so that a member which is down costs it nothing.
        let (line, ()) = tokio::try_join!(self.reach(active.id, receiver), self.await_replicas())?;
        let _place = master.enter(Party::Move, self.time_limit(STEP_TIMEOUT)).await?;

        let readonly = active.with(Status::Readonly);
        master.change(&active, [readonly.clone()]).await?;
        if let Err(fault) = self.await_writers(active.id).await {
            return master.change(&readonly, [active]).await.and(Err(fault));
        }
        let (sending, index) =
            (readonly.sending_to(receiver), master.node.config().shard_index.clone());
        let steps = [sending.clone()];
        let spaces = master.transact(move |atomic| {
            rows::change(atomic, &readonly, &steps)?;
            let spaces = rows::sharded_spaces(atomic, &index);
            handover(atomic, &spaces).map(|handover| (spaces, handover))
        });
        let (spaces, handover) = spaces.await?;
        self.await_replicas().await?;

        let chunks = self.send_tuples(&sending, (spaces, &handover), &line).await?;
        tokio::try_join!(self.await_replicas_at(&line), self.confirm(&sending))?;
        master.change(&sending, [sending.with(Status::Sent)]).await?;

        let label = Label { generation: sending.generation, is_last: true, sequence: Some(chunks) };
        line.call(
            &self.chunk(&mut ChunkBuilder::default(), sending.id, label, &handover),
            STEP_TIMEOUT,
        )
        .await?;
        master.handed_over.borrow_mut().insert((sending.id, sending.generation));
        Ok(())
    }

    /// The connection to a master that is ready for the bucket.
    async fn reach(&self, bucket: BucketId, receiver: &SetId) -> Result<Line, Fault> {
        let (cluster, request) =
            (self.master.cluster(), StorageCall::service("recovery_bucket_stat", &[bucket]));
        let (reply, line) =
            cluster.set(receiver)?.call_master(&request, self.time_limit(STEP_TIMEOUT)).await?;
        if let Some(seen) = sighting_in(&reply)? {
            return Err(Fault::wrong_bucket(
                bucket,
                format_args!("replicaset {receiver} has it as {}", seen.row.status),
                None,
            ));
        }
        if let Some(own) = self.master.schema_progress().await?
            && cluster.set(receiver)?.schema_state(false).await?.version() != own.version
        {
            cluster.settle_schema(false).await?;
        }
        self.master.check_spaces(receiver, &line, self.time_limit(STEP_TIMEOUT)).await?;
        self.await_replicas_at(&line).await.map(|()| line)
    }

    /// A script may still be running a write, here or on a replica that was the master.
    async fn await_writers(&self, bucket: BucketId) -> Result<(), Fault> {
        self.master.await_routed_writers(&[bucket], self.time_limit(REPLICA_TIMEOUT)).await?;
        self.await_replicas().await?;
        let options = BTreeMap::from([("timeout", Seconds(self.time_limit(REPLICA_TIMEOUT)))]);
        let request = StorageCall::service("bucket_test_send", &([bucket], options));
        self.master.ask_replicas(&request, self.time_limit(STEP_TIMEOUT)).await.map(drop)
    }

    fn chunk(
        &self,
        tuples: &mut ChunkBuilder,
        bucket: BucketId,
        label: Label,
        handover: &Handover,
    ) -> StorageCall {
        StorageCall::new(
            "vshard.storage.bucket_recv",
            &tuples.take(bucket, &self.master.shard_identity.set, label, handover),
        )
    }

    /// Returns how many chunks they took.
    async fn send_tuples(
        &self,
        row: &Bucket,
        (spaces, handover): (Vec<Space>, &Handover),
        line: &Line,
    ) -> Result<u64, Fault> {
        let (config, mut tuples, mut chunks) =
            (self.master.node.config(), ChunkBuilder::default(), 0);
        let mut send = async |tuples: &mut ChunkBuilder| {
            let label =
                Label { generation: row.generation, is_last: false, sequence: Some(chunks) };
            line.call(&self.chunk(tuples, row.id, label, handover), self.time_limit(STEP_TIMEOUT))
                .await
                .map(|_| chunks += 1)
        };
        for space in spaces {
            tuples.begin_space(&space.def.name);
            for tuple in config.shard_index.tuples(&space, row.id) {
                tuples.push(tuple.bytes());
                if tuples.is_full() {
                    send(&mut tuples).await?;
                    tuples.begin_space(&space.def.name);
                }
            }
        }
        send(&mut tuples).await?;
        Ok(chunks)
    }

    /// The receiver has a row by now, which any later master of this set will find and abide by.
    /// What is left to rule out is one that has come already, and found none.
    async fn confirm(&self, sending: &Bucket) -> Result<(), Fault> {
        let (master, time_limit) = (self.master, self.time_limit(STEP_TIMEOUT));
        let rival = |member| {
            Fault::wrong_bucket(
                sending.id,
                format_args!("{member} has taken over as the master"),
                None,
            )
        };
        for (member, reply) in
            master.ask_replicas(&StorageCall::service("info", &[(); 0]), time_limit).await?
        {
            if reply.get::<Info>(0, "a map")?.is_master {
                return Err(rival(member));
            }
        }
        for (member, reply) in master
            .ask_replicas(&StorageCall::storage("buckets_info", &[sending.id]), time_limit)
            .await?
        {
            // It has logged `sending`, and may not show it yet.
            let is_ours = |row: &Bucket| {
                row == sending
                    || row.status == Status::Readonly && row.generation < sending.generation
            };
            if !rows_of(&reply)?.first().is_some_and(is_ours) {
                return Err(rival(member));
            }
        }
        Ok(())
    }
}
