//! A master's epoch: the one place where a master's services start and stop.

use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Storage;
use crate::client::shards::StorageCall;
use crate::config::ShardIdentity;
use crate::proto::msgpack::NIL;
use crate::proto::vshard::{Bucket, SetId};
use crate::proto::vshard::{BucketId, BucketStat, Fault, Values};
use crate::sharding::ownership::Survey;
use crate::txn::Environment;
use crate::txn::MasterEpoch;

/// How long a call waits for a new master to be sure of its rows, before it is refused.
const SYNC_GRACE: Duration = Duration::from_millis(500);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);

/// The storage, during one epoch.
#[derive(Clone)]
pub struct Master {
    storage: Rc<Storage>,
    pub shard_identity: ShardIdentity,
    pub epoch: MasterEpoch,
}

impl Deref for Master {
    type Target = Storage;

    fn deref(&self) -> &Storage {
        &self.storage
    }
}

/// While it lives, no other task works on its bucket, and peers are told to wait.
pub struct Mark<'a>(&'a Storage, BucketId);

impl Drop for Mark<'_> {
    fn drop(&mut self) {
        self.0.marks.send_modify(|marks| _ = marks.remove(&self.1));
    }
}

impl Storage {
    pub(super) fn master(self: &Rc<Self>) -> Result<Master, Fault> {
        let bucket_view = self.node.bucket_view.borrow();
        let shard_identity = bucket_view.shard_identity()?.clone();
        match bucket_view.epoch {
            Some(epoch) => Ok(Master { storage: self.clone(), shard_identity, epoch }),
            None if bucket_view.is_master => {
                Err(Fault::not_synced(&shard_identity.member, &shard_identity.set))
            }
            None => Err(shard_identity.non_master()),
        }
    }

    /// A master that may move buckets, and speak for them.
    pub(super) async fn synced_master(self: &Rc<Self>) -> Result<Master, Fault> {
        let master = self.master()?;
        timeout(SYNC_GRACE, master.until_synced()).await.map_err(|_| {
            Fault::not_synced(&master.shard_identity.member, &master.shard_identity.set)
        })?;
        Ok(master)
    }

    pub(super) async fn govern(self: Rc<Self>) {
        let mut bucket_view = self.node.bucket_view.clone();
        while bucket_view
            .wait_for(|bucket_view| bucket_view.epoch.is_some())
            .await
            .map(drop)
            .is_ok()
        {
            let Ok(master) = self.master() else { continue };
            let services = async {
                tokio::join!(master.audit(), master.spread_schema(), async {
                    master.catch_up_with_predecessors().await;
                    self.synced.send_replace(master.epoch);
                    tokio::join!(master.recover(), master.collect(), master.rebalance())
                });
                std::future::pending::<Result<(), _>>().await
            };
            _ = master.while_master(services).await;
            self.intakes.take();
            self.handed_over.take();
            if bucket_view.has_changed().is_err() {
                return;
            }
        }
    }
}

impl Master {
    async fn until_synced(&self) {
        _ = self.synced.subscribe().wait_for(|synced| *synced == self.epoch).await;
    }

    /// Drops `work` when the epoch ends.
    pub async fn while_master<T>(
        &self,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let mut bucket_view = self.node.bucket_view.clone();
        let ended = async {
            _ = bucket_view.wait_for(|bucket_view| bucket_view.epoch != Some(self.epoch)).await
        };
        tokio::select! {
            biased;
            () = ended => Err(self.bucket_view().shard_identity()?.non_master()),
            outcome = work => outcome,
        }
    }

    pub fn is_locked(&self) -> bool {
        self.node
            .config()
            .sharding
            .sets
            .get(&self.shard_identity.set)
            .is_some_and(|set| set.is_locked)
    }

    pub fn mark(&self, bucket: BucketId) -> Result<Mark<'_>, Fault> {
        match self.marks.send_if_modified(|marks| marks.insert(bucket)) {
            true => Ok(Mark(self, bucket)),
            false => Err(Fault::wrong_bucket(bucket, "transfer is already in progress", None)),
        }
    }

    /// Asks the masters of the other sets about the bucket of `row`. Also gives the first reason why that is incomplete.
    pub async fn survey(&self, row: &Bucket) -> (Survey, Option<Fault>) {
        let cluster = self.cluster();
        let others: Vec<&SetId> =
            cluster.sets.keys().filter(|set| **set != self.shard_identity.set).collect();
        let answers = join_all(others.iter().map(|set| self.ask_about(row.id, set))).await;
        let (mut sightings, mut trouble) =
            (Vec::new(), row.peer.as_ref().and_then(|peer| cluster.set(peer).err()));
        for (set, answer) in others.into_iter().zip(answers) {
            match answer {
                Ok(seen) => sightings.extend(seen.map(|seen| (set.clone(), seen))),
                Err(fault) => _ = trouble.get_or_insert(fault),
            }
        }
        (Survey { sightings, is_complete: trouble.is_none() }, trouble)
    }

    pub async fn ask_about(
        &self,
        bucket: BucketId,
        set: &SetId,
    ) -> Result<Option<BucketStat>, Fault> {
        let request = StorageCall::service("recovery_bucket_stat", &[bucket]);
        sighting_in(&self.cluster().set(set)?.call_master(&request, SURVEY_TIMEOUT).await?.0)
    }
}

pub fn sighting_in(reply: &Values) -> Result<Option<BucketStat>, Fault> {
    Ok(Some(reply.raw(0)).filter(|seen| *seen != NIL).map(BucketStat::decode).transpose()?)
}
