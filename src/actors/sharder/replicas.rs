//! A master and the other members of its replica set. Without elections all that are configured count, since any of them
//! may be made the next master. With them, only one that has every committed row can be, so a quorum is enough.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::Storage;
use super::master::Master;
use crate::actors::manager::WatchAcks;
use crate::client::shards::{Peer, StorageCall};
use crate::config::ShardIdentity;
use crate::proto::vshard::{self, BucketId, Fault, MemberId, Objections, Seconds, Status, Values};
use crate::proto::{InstanceUuid, Vclock};
use crate::txn::Environment;

/// How often a member that does not follow this node is looked for.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const CHECKPOINT_WAIT: Duration = Duration::from_secs(1);
/// How long a leader waits for a member that is not needed for its quorum.
const OPTIONAL_WAIT: Duration = Duration::from_millis(500);
pub const REMEDY: &str = "bring it back, or take it out of sharding";

impl Storage {
    fn replicas(&self, shard_identity: &ShardIdentity) -> Result<Vec<Arc<Peer>>, Fault> {
        Ok(self
            .cluster()
            .set(&shard_identity.set)?
            .peers
            .iter()
            .filter(|peer| peer.id != shard_identity.member)
            .cloned()
            .collect())
    }

    pub(super) fn instance_of(&self, member: &MemberId) -> Option<InstanceUuid> {
        let config = self.node.config();
        let listed = config
            .sharding
            .members()
            .find(|(_, id, _)| *id == member)
            .and_then(|(_, id, member)| config.uuid_of(id, member));
        let events = self.node.events.borrow();
        let named = events
            .membership
            .members
            .values()
            .find(|known| known.name.as_deref() == Some(member.as_str()));
        listed.or(named.map(|known| known.uuid))
    }

    /// Whether a majority has each committed change of `_bucket`, and so has every later master.
    fn commits_by_majority(&self) -> bool {
        let (bucket_view, config) = (self.bucket_view(), self.node.config());
        let count = self.node.events.borrow().membership.members.len();
        let set =
            bucket_view.shard_identity.as_ref().and_then(|own| config.sharding.sets.get(&own.set));
        bucket_view.is_elected
            && bucket_view.epoch.is_some()
            && set.is_some_and(|set| set.is_elective)
            && bucket_view.buckets().is_ok_and(|buckets| !buckets.space.def.is_asynchronous)
            && 2 * config.replication_synchro_quorum.of(count) > count
    }

    /// Returns once no member can become master without this node's changes of `_bucket`, and all rows before them.
    pub(super) async fn await_successors(
        &self,
        own: &ShardIdentity,
        time_limit: Duration,
    ) -> Result<(), Fault> {
        if !self.commits_by_majority() {
            return self.await_replicas(own, time_limit).await;
        }
        let late = |_| {
            Fault::timeout(format_args!("{} has no quorum; bring its replicas back", own.member))
        };
        timeout(time_limit, self.flush()).await.map_err(late)?
    }

    /// Returns once they all have logged what this node has now.
    pub(super) async fn await_replicas(
        &self,
        shard_identity: &ShardIdentity,
        time_limit: Duration,
    ) -> Result<(), Fault> {
        let goal = &self.node.position().vclock;
        let wait = async |peer: Arc<Peer>| {
            let late = |_| {
                Fault::timeout(format_args!(
                    "replica {} has not logged the rows of {}; {REMEDY}",
                    peer.id, shard_identity.member
                ))
            };
            timeout(time_limit, self.await_ack(&peer, goal)).await.map_err(late)
        };
        try_join_all(self.replicas(shard_identity)?.into_iter().map(wait)).await.map(drop)
    }

    async fn await_ack(&self, peer: &Peer, goal: &Vclock) {
        while !self.follows_up_to(peer, goal).await {
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Gives false if `peer` does not follow this node, or stops before it has logged `goal`.
    async fn follows_up_to(&self, peer: &Peer, goal: &Vclock) -> bool {
        // A name that has been given by a call may not be in `_cluster` yet.
        let instance = match self.instance_of(&peer.id) {
            None => peer.instance().await.ok(),
            known => known,
        };
        let Some(instance) = instance else { return false };
        let Ok(Some(mut acks)) = self.manager.send(WatchAcks(instance)).await else { return false };
        acks.wait_for(|ack| ack.as_ref().is_some_and(|ack| ack.covers(goal))).await.is_ok()
    }
}

/// A replica's side. It acknowledges a row a moment before that commits, so each of these waits for that.
impl Storage {
    /// Waits for the scripts that routers have called to write in these buckets.
    pub(super) async fn await_routed_writers(
        &self,
        buckets: &[BucketId],
        time_limit: Duration,
    ) -> Result<(), Fault> {
        const POLL_INTERVAL: Duration = Duration::from_millis(2);
        let wait = async {
            while buckets.iter().any(|bucket| self.node.resources.bucket_refs.has_writers(*bucket))
            {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(time_limit, wait)
            .await
            .map_err(|_| Fault::timeout("waiting for the calls that write in the bucket"))
    }

    /// A second master could have taken a write that the sender has not got.
    pub(super) async fn test_send(&self, buckets: &[BucketId]) -> Result<(), Fault> {
        self.await_routed_writers(buckets, super::send::REPLICA_TIMEOUT).await?;
        self.flush().await?;
        let bucket_view = self.bucket_view();
        buckets.iter().try_for_each(|bucket| {
            let reason = match bucket_view.buckets()?.get(*bucket).map(|row| row.status) {
                Some(Status::Readonly) if bucket_view.is_master => {
                    "This replica is a master too".into()
                }
                Some(Status::Readonly) => return Ok(()),
                status => format!(
                    "Bucket is '{}' instead of 'readonly'",
                    status.map_or("nil", Status::name)
                ),
            };
            Err(Fault::wrong_bucket(
                *bucket,
                reason,
                Some(&bucket_view.shard_identity()?.member.as_str().into()),
            ))
        })
    }

    pub(super) async fn test_collection(
        &self,
        mut buckets: Vec<BucketId>,
    ) -> Result<Objections, Fault> {
        self.flush().await?;
        let bucket_view = self.bucket_view();
        let rows = bucket_view.buckets()?;
        buckets.retain(|id| {
            self.is_marked(*id)
                || self.node.resources.bucket_refs.has_calls(*id)
                || rows.get(*id).is_some_and(|row| !row.status.is_gone())
        });
        Ok(Objections { bids_not_ok: buckets })
    }
}

impl Master {
    /// Gives the replies of those that count.
    pub(super) async fn ask_replicas(
        &self,
        request: &StorageCall,
        time_limit: Duration,
    ) -> Result<Vec<(MemberId, Values)>, Fault> {
        let (is_optional, goal) = (self.commits_by_majority(), &self.node.position().vclock);
        let ask = async |peer: Arc<Peer>| {
            // Beside a quorum, a member that is down or far behind can do no harm.
            if is_optional
                && !timeout(OPTIONAL_WAIT, self.follows_up_to(&peer, goal)).await.unwrap_or(false)
            {
                return Ok(None);
            }
            match peer.call(request, time_limit).await {
                Err(fault) if is_optional && (fault.is_in_doubt() || fault.is_undelivered()) => {
                    Ok(None)
                }
                reply => reply.map(|reply| Some((peer.id.clone(), reply))),
            }
        };
        let replies =
            try_join_all(self.replicas(&self.shard_identity)?.into_iter().map(ask)).await?;
        Ok(replies.into_iter().flatten().collect())
    }

    /// Returns once no other member can have a change of `_bucket` that is yet to arrive here.
    pub(super) async fn catch_up_with_predecessors(&self) {
        // What an elected leader lacks is never applied to its data.
        if self.bucket_view().is_elected {
            while self.flush().await.is_err() {
                sleep(POLL_INTERVAL).await;
            }
            return;
        }
        let (mut service, mut done) = (self.services.start("master_sync"), BTreeSet::new());
        while let Some(peer) = self
            .replicas(&self.shard_identity)
            .into_iter()
            .flatten()
            .find(|peer| !done.contains(&peer.id))
        {
            match self.catch_up_with(&peer).await {
                Ok(()) => _ = done.insert(peer.id.clone()),
                Err(fault) => {
                    let trouble = format!(
                        "no bucket can move until {} answers as a replica ({fault}); {REMEDY}",
                        peer.id
                    );
                    service.retry(Some(trouble)).await
                }
            }
        }
    }

    async fn catch_up_with(&self, peer: &Peer) -> Result<(), Fault> {
        let request =
            StorageCall::service("storage_bucket_checkpoint", &[Seconds(CHECKPOINT_WAIT)]);
        let goal = vshard::checkpoint_in(&peer.call(&request, 2 * CHECKPOINT_WAIT).await?)?;
        let mut position = self.node.position.clone();
        let arrived =
            async { position.wait_for(|position| position.vclock.covers(&goal)).await.map(drop) };
        match timeout(CHECKPOINT_WAIT, arrived).await {
            Ok(Ok(())) => self.flush().await,
            _ => Err(Fault::timeout("its rows have not arrived here")),
        }
    }
}
