//! Map-reduce: a ref on each master first, which keeps its buckets in place, and then the calls.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::Core;
use super::calls::{Retries, may_pass};
use crate::client::shards::{Line, Set, StorageCall};
use crate::proto::vshard::{BucketId, Coverage, Fault, Mode, Seconds, SetId, Values};
use crate::sharding::routes::Route;

const UNREF_TIMEOUT: Duration = Duration::from_secs(1);
/// A ref that takes longer may be waiting for a transfer whose receiver waits for another of these refs. That
/// receiver gives up after a second, so calls that kept their refs could keep every bucket from moving.
const GIVE_WAY_AFTER: Duration = Duration::from_millis(250);

/// A fault comes with the replica set that it came from, if there is one.
pub type Failure = (Fault, Option<SetId>);

/// The refs of one map-reduce. Those that are not used are given back, even if the caller has gone.
struct Refs<'a> {
    core: &'a Core,
    id: usize,
    /// Each line comes with the buckets that its set has been asked for.
    held: BTreeMap<SetId, (Line, Vec<BucketId>)>,
}

impl Drop for Refs<'_> {
    fn drop(&mut self) {
        for (line, _) in std::mem::take(&mut self.held).into_values() {
            let request = StorageCall::service("storage_unref", &[self.id]);
            self.core.runtime.spawn(async move { line.call(&request, UNREF_TIMEOUT).await });
        }
    }
}

impl Set {
    /// A replica grants a ref too. Its reply is then an error, and its connection is where to give the ref back.
    async fn call_proven_master(
        &self,
        request: &StorageCall,
        time_limit: Duration,
    ) -> Result<(Result<Values, Fault>, Line), Fault> {
        let (reply, line) = self.call_master(request, time_limit).await?;
        let proven = line.info(time_limit).await.and_then(|info| {
            self.peer(&line.member).inspect(|peer| self.learn(peer, Some(info.is_master)));
            if info.is_master {
                Ok(reply)
            } else {
                Err(Fault::non_master(&line.member, &self.id, None))
            }
        });
        Ok((proven, line))
    }
}

impl Core {
    /// `arguments` gives those for a master that has these of `buckets`.
    pub(super) async fn map(
        &self,
        buckets: Option<&[BucketId]>,
        function: &str,
        arguments: impl Fn(&[BucketId]) -> Values,
        timeout: Duration,
    ) -> Result<BTreeMap<SetId, Values>, Failure> {
        let mut retries = Retries::within(timeout);
        let mut refs = loop {
            let mut refs = Refs {
                core: self,
                id: self.counter.fetch_add(1, Ordering::Relaxed),
                held: BTreeMap::new(),
            };
            let taken = match buckets {
                None => refs.take_all(retries.left()).await,
                Some(buckets) => refs.take_for(buckets, &mut retries).await,
            };
            match taken {
                Ok(()) => break refs,
                Err((fault, set)) if may_pass(&fault) => {
                    drop(refs);
                    retries.pause(fault).await.map_err(|fault| (fault, set))?
                }
                Err((fault, set)) => {
                    return Err((
                        if fault.is_in_doubt() { fault.undelivered() } else { fault },
                        set,
                    ));
                }
            }
        };
        let (head, left) = (Values::of(&(refs.id, function)), retries.left());
        let call = |(set, (line, buckets)): (SetId, (Line, Vec<BucketId>))| {
            let request = StorageCall::encoded_service(
                "storage_map",
                head.items().chain([&arguments(&buckets).0[..]]),
            );
            async move {
                let reply = line.call(&request, left).await;
                reply
                    .map(|reply| (set.clone(), reply.without_first()))
                    .map_err(|fault| (fault, Some(set)))
            }
        };
        let calls: Vec<_> = std::mem::take(&mut refs.held).into_iter().map(call).collect();
        join_all(calls).await.into_iter().collect()
    }
}

impl Core {
    /// Takes a ref on every master that lasts as long as its connection. `patience` is for trying again.
    pub(super) async fn take_lasting_refs(&self, patience: Duration) -> Result<Vec<Line>, Fault> {
        const LIFETIME: Duration = Duration::from_secs(86_400);
        let mut retries = Retries::within(patience);
        loop {
            let id = self.counter.fetch_add(1, Ordering::Relaxed);
            let mut refs = Refs { core: self, id, held: BTreeMap::new() };
            let Err((fault, _)) = refs.take_all(LIFETIME).await else {
                return Ok(std::mem::take(&mut refs.held)
                    .into_values()
                    .map(|(line, _)| line)
                    .collect());
            };
            drop(refs);
            retries.pause(fault).await?;
        }
    }
}

impl Refs<'_> {
    /// Gives up the refs that it has, and returns their sets.
    async fn give_back(&mut self) -> Vec<SetId> {
        let request = StorageCall::service("storage_unref", &[self.id]);
        join_all(self.held.values().map(|(line, _)| line.call(&request, UNREF_TIMEOUT))).await;
        std::mem::take(&mut self.held).into_keys().collect()
    }

    async fn take_all(&mut self, time_limit: Duration) -> Result<(), Failure> {
        let (cluster, request) = (
            self.core.cluster.load_full(),
            &StorageCall::service("storage_ref", &(self.id, Seconds(time_limit))),
        );
        let ask = |set: &Arc<Set>| {
            let set = set.clone();
            async move { (set.id.clone(), set.call_proven_master(request, time_limit).await) }
        };
        let (mut counts, mut failure) = (BTreeMap::new(), None);
        let mut pending = FuturesUnordered::from_iter(cluster.sets.values().map(ask));
        let (mut give_way, mut has_given_way) = (pin!(tokio::time::sleep(GIVE_WAY_AFTER)), false);
        let mut given_back = Vec::new();
        loop {
            let answer = tokio::select! {
                answer = pending.next() => answer,
                () = &mut give_way, if !has_given_way => {
                    (given_back, has_given_way) = (self.give_back().await, true);
                    continue;
                }
            };
            let (set, answer) = match answer {
                Some(answer) => answer,
                None if given_back.is_empty() || failure.is_some() => break,
                None => {
                    pending.extend(given_back.drain(..).map(|set| ask(&cluster.sets[&set])));
                    continue;
                }
            };
            let count = answer.and_then(|(reply, line)| {
                self.held.insert(set.clone(), (line, Vec::new()));
                Ok(reply?.get::<u32>(0, "a count")?)
            });
            match count {
                Ok(count) => _ = counts.insert(set, i64::from(count)),
                Err(fault) => failure = Some((fault, Some(set))),
            }
        }
        let missing = i64::from(cluster.config.bucket_count) - counts.values().sum::<i64>();
        let doubled = self
            .core
            .routes()
            .iter()
            .find_map(|(bucket, route): (_, &Route)| route.target(bucket, Mode::Write).err());
        let miscount = (missing != 0).then(|| Fault::unknown_buckets(missing));
        failure.or(doubled.or(miscount).map(|fault| (fault, None))).map_or(Ok(()), Err)
    }

    async fn take_for(
        &mut self,
        buckets: &[BucketId],
        retries: &mut Retries,
    ) -> Result<(), Failure> {
        let mut unplaced: BTreeSet<_> = buckets.iter().copied().collect();
        loop {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            for bucket in std::mem::take(&mut unplaced) {
                let set = self
                    .core
                    .route(bucket, Mode::Write, retries.left())
                    .await
                    .map_err(|fault| (fault, None))?;
                groups.entry(set.id.clone()).or_default().push(bucket);
            }
            for (set, mut buckets) in groups {
                let moved = self
                    .cover(&set, &buckets, retries.left())
                    .await
                    .map_err(|fault| (fault, Some(set.clone())))?
                    .moved;
                for moved in moved.iter().filter(|moved| buckets.contains(&moved.id)) {
                    self.core.redirect(moved.id, moved.dst.as_ref());
                    unplaced.insert(moved.id);
                }
                buckets.retain(|bucket| !unplaced.contains(bucket));
                match self.held.get_mut(&set) {
                    Some((_, covered)) => covered.extend(buckets),
                    None => unplaced.extend(buckets),
                }
            }
            let Some(bucket) = unplaced.first() else { return Ok(()) };
            retries.pause(Fault::no_route(*bucket)).await.map_err(|fault| (fault, None))?;
        }
    }

    async fn cover(
        &mut self,
        set: &SetId,
        buckets: &[BucketId],
        time_limit: Duration,
    ) -> Result<Coverage, Fault> {
        if let Some((line, _)) = self.held.get(set) {
            let request =
                StorageCall::service("storage_ref_check_with_buckets", &(self.id, buckets));
            return Ok(line.call(&request, time_limit).await?.get(0, "a map")?);
        }
        let request = StorageCall::service(
            "storage_ref_make_with_buckets",
            &(self.id, Seconds(time_limit), buckets),
        );
        let (reply, line) = self
            .core
            .cluster
            .load_full()
            .set(set)?
            .call_proven_master(&request, time_limit)
            .await?;
        self.held.insert(set.clone(), (line, Vec::new()));
        let coverage: Coverage = reply?.get(0, "a map")?;
        if !coverage.is_done {
            self.held.remove(set);
        }
        Ok(coverage)
    }
}
