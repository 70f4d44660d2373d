//! Dealing out the buckets of a new cluster.
//!
//! The sets cannot create them in one step. So each notes first that a bootstrap is under way, which tells
//! one that was cut short, and may be completed, from a cluster that has lost a replica set.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;
use tracing::info;

use super::Core;
use super::calls::Retries;
use crate::client::shards::{Set, StorageCall, is_misdirected, rows_of};
use crate::proto::vshard::{BOOTSTRAP_MARK, Fault, Values};
use crate::sharding::balance;

async fn ask(set: &Set, request: &StorageCall, retries: &mut Retries) -> Result<Values, Fault> {
    loop {
        match set.call_master(request, retries.left()).await {
            Err(fault) if is_misdirected(&fault) => retries.pause(fault).await?,
            answer => return Ok(answer?.0),
        }
    }
}

/// Sets or clears the note, or with `None` only reads it. Gives whether it was there. vshard keeps none.
async fn mark(set: &Set, is_under_way: Option<bool>, time_limit: Duration) -> Result<bool, Fault> {
    match set.call_master(&StorageCall::service(BOOTSTRAP_MARK, &[is_under_way]), time_limit).await
    {
        Ok((reply, _)) => Ok(reply.get(0, "a boolean")?),
        Err(fault) if fault.is_in_doubt() || fault.is_undelivered() => Err(fault),
        Err(_) => Ok(false),
    }
}

impl Core {
    /// Every master must answer first, so that it is rarely cut short.
    pub(super) async fn bootstrap(&self, time_limit: Duration) -> Result<(), Fault> {
        let (cluster, mut retries) = (self.cluster.load_full(), Retries::within(time_limit));
        let (mut has_buckets, mut is_cut_short) = (false, false);
        for set in cluster.sets.values() {
            let count =
                ask(set, &StorageCall::storage("buckets_count", &[(); 0]), &mut retries).await?;
            has_buckets |= count.get::<u32>(0, "a count")? > 0;
        }
        let mut present = BTreeSet::new();
        for set in cluster.sets.values().filter(|_| has_buckets) {
            is_cut_short |= mark(set, None, time_limit).await?;
        }
        if has_buckets && !is_cut_short {
            return Err(Fault::non_empty());
        }
        for set in cluster.sets.values() {
            mark(set, Some(true), time_limit).await?;
            if has_buckets {
                let rows =
                    ask(set, &StorageCall::storage("buckets_info", &[(); 0]), &mut retries).await?;
                present.extend(rows_of(&rows)?.iter().map(|row| row.id.0));
            }
        }
        let weights = cluster.config.sharding.sets.iter().map(|(id, set)| (id, set.weight));
        let mut first = 1;
        for (set, share) in balance::shares(cluster.config.bucket_count, weights) {
            let missing = (first..first + share).filter(|id| !present.contains(id));
            let runs = missing.map(|id| (id, 1)).coalesce(|(start, count), next| {
                if start + count == next.0 {
                    Ok((start, count + 1))
                } else {
                    Err(((start, count), next))
                }
            });
            for (start, count) in runs.collect_vec() {
                let request = StorageCall::storage("bucket_force_create", &(start, count));
                cluster.set(&set)?.call_master(&request, time_limit).await?;
                info!("the buckets {start} to {} are on {set}", start + count - 1);
            }
            first += share;
        }
        for set in cluster.sets.values() {
            mark(set, Some(false), time_limit).await?;
        }
        self.wakeup.notify_one();
        Ok(())
    }
}
