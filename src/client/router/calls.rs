//! A call for one bucket: finding its replica set, choosing a member, and following redirects.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until, timeout};

use super::Core;
use crate::client::shards::{Peer, Set, StorageCall, is_misdirected};
use crate::config::Config;
use crate::proto::Code;
use crate::proto::vshard::{self, BucketId, Fault, FaultKind, Mode, Routed, Values};
use crate::sharding::routes::{self, Candidate, Favourite, Preference};

/// The pauses between a call's tries double from the first to the second. A bucket's move takes a few.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];
/// However long its timeout, a read waits no longer for one member before it also asks the next.
const MAX_HEAD_START: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub timeout: Duration,
    /// In place of a share of `timeout`: how long a read waits before it also asks the next member.
    pub head_start: Option<Duration>,
    pub favourite: Favourite,
    pub is_balanced: bool,
}

impl Options {
    pub fn within(timeout: Duration) -> Self {
        Self { timeout, head_start: None, favourite: Favourite::Nearest, is_balanced: false }
    }

    pub fn is_for_replicas(&self) -> bool {
        self.is_balanced || self.favourite == Favourite::Replica
    }

    pub fn of_master(timeout: Duration) -> Self {
        Self { favourite: Favourite::Master, ..Self::within(timeout) }
    }
}

pub struct Retries {
    deadline: Instant,
    pause: Duration,
}

impl Retries {
    pub fn within(timeout: Duration) -> Self {
        Self { deadline: Instant::now() + timeout, pause: Duration::ZERO }
    }

    pub fn left(&self) -> Duration {
        self.deadline - Instant::now()
    }

    /// Gives `fault` back if there is no time for another try. One that is cut short could only end in doubt.
    pub async fn pause(&mut self, fault: Fault) -> Result<(), Fault> {
        let [shortest, longest] = PAUSES;
        let pause = self.pause;
        self.pause = (2 * pause).clamp(shortest, longest);
        if self.left() <= 2 * self.pause {
            return Err(fault);
        }
        if !pause.is_zero() {
            Box::pin(sleep_until(Instant::now() + pause)).await;
        }
        Ok(())
    }
}

fn has_moved(fault: &Fault) -> bool {
    let kinds =
        [FaultKind::WRONG_BUCKET, FaultKind::TRANSFER_IS_IN_PROGRESS, FaultKind::BUCKET_IS_LOCKED];
    kinds.into_iter().any(|kind| fault.is(kind))
}

pub fn may_pass(fault: &Fault) -> bool {
    has_moved(fault) || is_misdirected(fault) || fault.is(FaultKind::NO_ROUTE_TO_BUCKET)
}

impl Core {
    /// Gives the function's results.
    pub(super) async fn call(
        &self,
        routed: &Routed<'_>,
        options: Options,
    ) -> Result<Values, Fault> {
        let request = StorageCall::new(vshard::CALL, &routed.encode());
        self.send(routed.bucket, routed.mode, &request, options).await
    }

    /// Sends `request` to the replica set that has `bucket`. Gives the reply without its first value, as the next does.
    pub(super) async fn send(
        &self,
        bucket: BucketId,
        mode: Mode,
        request: &StorageCall,
        options: Options,
    ) -> Result<Values, Fault> {
        let mut retries = Retries::within(options.timeout);
        loop {
            let attempt = async {
                let set = self.route(bucket, mode, retries.left()).await?;
                self.ask(&set, mode, request, Options { timeout: retries.left(), ..options }).await
            };
            match attempt.await {
                Err(fault) if self.may_try_again(&fault, mode) => retries.pause(fault).await?,
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn ask(
        &self,
        set: &Set,
        mode: Mode,
        request: &StorageCall,
        options: Options,
    ) -> Result<Values, Fault> {
        Ok(match mode {
            Mode::Write => set.call_master(request, options.timeout).await?.0.without_first(),
            Mode::Read => Box::pin(self.read(set, request, options)).await?.0.without_first(),
        })
    }

    /// It also notes where a bucket has gone.
    pub(super) fn may_try_again(&self, fault: &Fault, mode: Mode) -> bool {
        if let Some(bucket) = fault.bucket().filter(|_| has_moved(fault)) {
            self.redirect(bucket, fault.destination());
        }
        // A master that has restarted is read-only until it has heard from its replicas.
        may_pass(fault) || mode == Mode::Write && fault.is_undone_as_read_only()
    }

    pub(super) fn redirect(&self, bucket: BucketId, to: Option<&vshard::SetId>) {
        let known = to.filter(|set| self.cluster.load().sets.contains_key(set));
        self.routes().redirect(bucket, known.cloned());
    }

    pub(super) async fn route(
        &self,
        bucket: BucketId,
        mode: Mode,
        time_limit: Duration,
    ) -> Result<Arc<Set>, Fault> {
        let known = || -> Result<_, Fault> {
            let (cluster, routes) = (self.cluster.load(), self.routes());
            let route = routes.get(bucket).ok_or_else(|| {
                Code::ILLEGAL_PARAMS.error(format!(
                    "Bucket is unreachable: bucket id is out of range; it must be from 1 to {}",
                    cluster.config.bucket_count
                ))
            })?;
            Ok(route.target(bucket, mode)?.and_then(|set| cluster.sets.get(set)).cloned())
        };
        if let Some(set) = known()? {
            return Ok(set);
        }
        let trouble = Box::pin(self.locate(bucket, time_limit, false)).await;
        known()?.ok_or_else(|| trouble.unwrap_or_else(|| Fault::no_route(bucket)))
    }

    /// Asks the best member, and the next as well whenever one fails or keeps it waiting. Also gives who answered.
    pub(super) async fn read(
        &self,
        set: &Set,
        request: &StorageCall,
        options: Options,
    ) -> Result<(Values, Arc<Peer>), Fault> {
        let turn = options.is_balanced.then(|| self.counter.fetch_add(1, Ordering::Relaxed));
        let ranked = ranked(
            &self.cluster.load().config,
            set,
            Preference { favourite: options.favourite, turn },
        );
        let head_start = options
            .head_start
            .unwrap_or((options.timeout / ranked.len() as u32).min(MAX_HEAD_START));
        let (deadline, mut failure) = (Instant::now() + options.timeout, None);
        let (mut calls, mut asked) = (FuturesUnordered::new(), 0);
        loop {
            if let Some(peer) = ranked.get(asked) {
                let at = asked;
                calls
                    .push(async move { (at, peer.call(request, deadline - Instant::now()).await) });
                asked += 1;
            }
            let answer = match asked < ranked.len() {
                true => timeout(head_start, calls.next()).await,
                false => Ok(calls.next().await),
            };
            match answer {
                Err(_) => {}
                Ok(None) => return Err(failure.unwrap_or_else(|| Fault::unreachable_set(&set.id))),
                Ok(Some((at, Err(fault)))) if fault.is_in_doubt() || is_misdirected(&fault) => {
                    ranked[at].fitness().is_shunned = true;
                    failure.get_or_insert(fault.undelivered());
                }
                Ok(Some((at, outcome))) => {
                    ranked[..at].iter().for_each(|overtaken| overtaken.fitness().is_shunned = true);
                    return outcome.map(|values| (values, ranked[at].clone()));
                }
            }
        }
    }
}

pub fn ranked(config: &Config, set: &Set, preference: Preference) -> Vec<Arc<Peer>> {
    let distances = config.zone.as_ref().and_then(|own| config.weights.get(own));
    let candidate = |peer: &Arc<Peer>| {
        let zone = config
            .sharding
            .sets
            .get(&set.id)
            .and_then(|set| set.members.get(&peer.id)?.zone.as_ref());
        let unlisted =
            if zone.is_some() && zone == config.zone.as_ref() { 0.0 } else { f64::INFINITY };
        let fitness = *peer.fitness();
        Candidate {
            member: peer.clone(),
            is_up: fitness.is_up(config.failover_sequential_fail_count),
            is_lagging: fitness.is_lagging,
            is_master: set.is_master(peer),
            distance: distances
                .zip(zone)
                .and_then(|(distances, zone)| distances.get(zone))
                .copied()
                .unwrap_or(unlisted),
        }
    };
    routes::rank(set.peers.iter().map(candidate).collect(), preference)
}
