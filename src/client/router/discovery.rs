//! Learning where the buckets are, and how the storages do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{error, info, warn};

use super::Core;
use super::calls::Options;
use crate::client::shards::{Cluster, Peer, Set, StorageCall};
use crate::config::Discovery;
use crate::proto::vshard::{
    Bucket, BucketId, BucketStat, Fault, FaultKind, Info, InfoOptions, Page, SetId, Upstream,
};
use crate::sharding::routes::{self, MemberHealth, Route};

/// Rounds are this far apart while some bucket is unknown or doubled. The next constant is for the other times.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Once one set has claimed a bucket, how long a call waits to hear whether another does too.
const GRACE: Duration = Duration::from_millis(200);
/// How many doubtful buckets are looked up at once, and how many doubled ones get an alert each.
const MAX_LOOKUPS: usize = 32;

pub fn start(core: &Arc<Core>, cluster: &Arc<Cluster>) -> JoinSet<()> {
    let mut chores = JoinSet::new();
    for (set, peer) in
        cluster.sets.values().flat_map(|set| set.peers.iter().map(move |peer| (set, peer)))
    {
        chores.spawn_on(core.clone().check_health(set.clone(), peer.clone()), &core.runtime);
    }
    if cluster.config.discovery_mode != Discovery::Off {
        chores.spawn_on(core.clone().discover(cluster.config.discovery_mode), &core.runtime);
    }
    chores
}

/// What the sets have said of one bucket.
#[derive(Default)]
struct Poll {
    rows: Vec<(SetId, Bucket)>,
    /// The sets whose masters have answered.
    answered: BTreeSet<SetId>,
    trouble: Option<Fault>,
}

impl Core {
    async fn check_health(self: Arc<Self>, set: Arc<Set>, peer: Arc<Peer>) {
        let (config, mut was_down, mut line) =
            (self.cluster.load().config.clone(), false, peer.open_line());
        loop {
            let answer = peer
                .info(
                    InfoOptions { with_health: true, ..Default::default() },
                    config.failover_ping_timeout,
                )
                .await;
            set.learn(&peer, answer.as_ref().ok().map(|info| info.is_master));
            let fitness =
                fitness_after(*peer.fitness(), &answer, config.failover_replica_lag_limit);
            *peer.fitness() = fitness;
            let is_down = !fitness.is_up(config.failover_sequential_fail_count);
            match (std::mem::replace(&mut was_down, is_down), &answer) {
                (false, Err(fault)) if is_down => warn!("the router avoids {}: {fault}", peer.id),
                (true, Ok(_)) => info!("the router uses {} again", peer.id),
                _ => {}
            }
            // It may have come back with other data.
            if let Some(new) =
                peer.open_line().filter(|new| line.as_ref().is_none_or(|old| !old.is(new)))
            {
                line = Some(new);
                self.wakeup.notify_one();
            }
            sleep(config.failover_interval).await;
        }
    }

    async fn discover(self: Arc<Self>, mode: Discovery) {
        loop {
            let claims = self.cluster.load_full().for_each(None, |set| self.claims_of(set)).await;
            let claims: BTreeMap<_, _> =
                claims.into_iter().filter_map(|(set, claims)| Some((set, claims.ok()?))).collect();
            let suspects = self.routes().discover(&claims);
            let look_up = |bucket| self.locate(bucket, TIMEOUT, true).map(drop);
            stream::iter(suspects).for_each_concurrent(MAX_LOOKUPS, look_up).await;
            let is_complete = self.routes().iter().all(|(_, route)| matches!(route, Route::At(_)));
            if is_complete && mode == Discovery::Once {
                return;
            }
            _ = timeout(
                if is_complete { IDLE_INTERVAL } else { BUSY_INTERVAL },
                self.wakeup.notified(),
            )
            .await;
        }
    }

    async fn claims_of(&self, set: Arc<Set>) -> Result<BTreeSet<BucketId>, Fault> {
        let (mut claims, mut next) = (BTreeSet::new(), Some(BucketId(1)));
        let last = BucketId(self.cluster.load().config.bucket_count);
        while let Some(from) = next {
            let request =
                StorageCall::storage("buckets_discovery", &[BTreeMap::from([("from", from)])]);
            let page: Page = self
                .read(&set, &request, Options::of_master(TIMEOUT))
                .await?
                .0
                .get(0, "a page of buckets")?;
            claims.extend(page.buckets);
            next = page.next_from.filter(|next| from < *next && *next <= last);
        }
        Ok(claims)
    }

    /// Asks every set for `bucket`, and notes its route. Returns why some set has not answered, if one has not.
    pub(super) async fn locate(
        &self,
        bucket: BucketId,
        time_limit: Duration,
        is_thorough: bool,
    ) -> Option<Fault> {
        let deadline = Instant::now() + time_limit;
        let first = self.poll(bucket, deadline, is_thorough).await;
        let is_contested =
            first.rows.iter().filter(|(_, row)| row.status.is_writable()).count() > 1;
        let second =
            if is_contested { self.poll(bucket, deadline, true).await } else { Poll::default() };
        if is_contested && !first.rows.iter().all(|(set, _)| second.answered.contains(set)) {
            return second.trouble;
        }
        let route = Route::of(&first.rows, &second.rows);
        let is_news =
            self.routes().settle(bucket, route.clone(), |set| first.answered.contains(set));
        if let (true, Route::Doubled(sets)) = (is_news, route) {
            error!("{}", routes::doubled(bucket, &sets));
        }
        first.trouble
    }

    async fn poll(&self, bucket: BucketId, mut deadline: Instant, is_thorough: bool) -> Poll {
        let (request, time_limit) =
            (&StorageCall::storage("bucket_stat", &[bucket]), deadline - Instant::now());
        let ask = |set: Arc<Set>| async move {
            let answer = match self.read(&set, request, Options::of_master(time_limit)).await {
                Ok((reply, peer)) => BucketStat::decode(reply.raw(0))
                    .map(|seen| (Some(seen.row), set.is_master(&peer)))
                    .map_err(Fault::from),
                Err(fault) if fault.is(FaultKind::WRONG_BUCKET) => Ok((None, true)),
                Err(fault) => Err(fault),
            };
            (set.id.clone(), answer)
        };
        let mut answers: FuturesUnordered<_> =
            self.cluster.load().sets.values().cloned().map(ask).collect();
        let mut poll = Poll::default();
        while let Ok(Some((set, answer))) = timeout_at(deadline, answers.next()).await {
            match answer {
                Ok((row, is_from_master)) => {
                    if !is_thorough && row.as_ref().is_some_and(|row| row.status.is_readable()) {
                        deadline = deadline.min(Instant::now() + GRACE.min(time_limit / 2));
                    }
                    poll.answered.extend(is_from_master.then(|| set.clone()));
                    poll.rows.extend(row.map(|row| (set, row)));
                }
                Err(fault) => poll.trouble = Some(fault),
            }
        }
        poll
    }

    /// This goes by the router's own checks, since one caller's short timeout says nothing of a storage.
    pub(super) fn is_up(&self, peer: &Peer) -> bool {
        peer.open_line().is_some()
            && peer.fitness().failures < self.cluster.load().config.failover_sequential_fail_count
    }

    pub(super) fn alerts(&self) -> Vec<Fault> {
        let mut alerts = Vec::new();
        for set in self.cluster.load().sets.values() {
            if !set.peers.iter().any(|peer| self.is_up(peer)) {
                alerts.push(Fault::unreachable_set(&set.id));
            } else if !set.known_master().is_some_and(|master| self.is_up(&master)) {
                alerts.push(Fault::unreachable_master(&set.id, "disconnected"));
            }
        }
        let routes = self.routes();
        let doubled = routes.iter().filter_map(|(bucket, route)| match route {
            Route::Doubled(sets) => Some(routes::doubled(bucket, sets)),
            _ => None,
        });
        alerts.extend(doubled.take(MAX_LOOKUPS));
        let unknown = routes.iter().filter(|(_, route)| **route == Route::Unknown).count();
        alerts.extend((unknown > 0).then(|| Fault::unknown_buckets(unknown as i64)));
        alerts
    }
}

fn fitness_after(
    old: MemberHealth,
    answer: &Result<Info, Fault>,
    lag_limit: Duration,
) -> MemberHealth {
    match answer {
        Ok(Info { health, .. }) => {
            let keeps_up = |upstream: &Upstream| {
                upstream.status == "follow"
                    && upstream.lag.max(upstream.idle) <= lag_limit.as_secs_f64()
            };
            let is_lagging = health
                .as_ref()
                .is_some_and(|health| !health.master_upstream.as_ref().is_some_and(keeps_up));
            MemberHealth { is_lagging, ..MemberHealth::default() }
        }
        Err(fault) if fault.is_in_doubt() => MemberHealth { failures: old.failures + 1, ..old },
        Err(_) => MemberHealth { is_shunned: true, ..old },
    }
}
