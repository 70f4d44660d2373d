//! Planning moves, on one master of the cluster, and carrying them out, on each donor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::sleep;
use tracing::info;

use super::master::Master;
use crate::client::shards::{Set, StorageCall};
use crate::proto::vshard::{Bucket, BucketId, Fault, FaultKind, Holding, SetId, Status};
use crate::sharding::balance::{self, Dispenser, Holdings};
use crate::txn::Environment;

const TIMEOUT: Duration = Duration::from_secs(5);
/// The rebalancer looks at a balanced cluster this often.
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// A donor that has failed shows why for this long, and takes no new plan meanwhile.
const FAILURE_PAUSE: Duration = Duration::from_secs(2);
const DEFAULT_SEND_TIMEOUT: Duration = Duration::from_secs(86_400);

impl Master {
    fn is_rebalancer(&self) -> bool {
        self.node.config().rebalancer() == Some(&self.shard_identity.set)
    }

    pub(super) async fn rebalance(&self) {
        let (mut options, mut service) = (self.node.config.clone(), None);
        loop {
            options.mark_unchanged();
            service = self
                .is_rebalancer()
                .then(|| service.unwrap_or_else(|| self.services.start("rebalancer")));
            if let Some(service) = service.as_mut().filter(|_| self.is_rebalancer_enabled.get()) {
                match self.plan().await {
                    Ok(true) => service.succeed(),
                    outcome => {
                        service.retry(outcome.err()).await;
                        continue;
                    }
                }
            }
            tokio::select! {
                Ok(()) = options.changed() => {}
                () = self.rebalancer_wakeup.notified() => {}
                () = sleep(IDLE_INTERVAL), if service.is_some() => {}
            }
        }
    }

    /// Returns whether the cluster is in balance.
    async fn plan(&self) -> Result<bool, String> {
        let (cluster, request) =
            (self.cluster(), &StorageCall::storage("rebalancer_request_state", &[(); 0]));
        let ask = async |set: Arc<Set>| {
            Ok::<Holding, Fault>(set.call_master(request, TIMEOUT).await?.0.get(0, "two counts")?)
        };
        let mut holdings = Holdings::new();
        for (set, answer) in cluster.for_each(None, ask).await {
            match answer {
                Ok(holding) => _ = holdings.insert(set, holding),
                Err(fault) if fault.is_plain() => return Ok(false),
                Err(fault) => {
                    return Err(format!("the rebalancer waits for replica set {set}: {fault}"));
                }
            }
        }
        // The sum is wrong before the bootstrap, and in the middle of a move. If it lasts, `lycosa shards` tells more.
        if balance::total(&holdings) != u64::from(cluster.config.bucket_count) {
            return Ok(false);
        }
        let moves = balance::moves(
            &cluster.config.sharding,
            &holdings,
            cluster.config.rebalancer_disbalance_threshold,
        );
        for (donor, receivers) in &moves {
            info!(
                "{donor} is to send {}",
                receivers.iter().map(|(set, count)| format!("{count} buckets to {set}")).join(", ")
            );
            let request = StorageCall::storage("rebalancer_apply_routes", &[receivers]);
            let told = async { cluster.set(donor)?.call_master(&request, TIMEOUT).await };
            told.await
                .map_err(|fault| format!("replica set {donor} refuses to rebalance: {fault}"))?;
        }
        Ok(moves.is_empty())
    }

    pub(super) fn holding(&self) -> Result<Holding, Fault> {
        if !self.is_rebalancer_enabled.get() || self.is_applying_moves.get() {
            return Err(Fault::plain("Rebalancer is not active or is in progress"));
        }
        let bucket_view = self.bucket_view();
        let buckets = bucket_view.buckets()?;
        if let Some(status) =
            buckets.has_any(|status| status.is_in_transfer() || status == Status::Garbage)
        {
            return Err(Fault::plain(format!(
                "Replica {} has {status} buckets during rebalancing",
                self.shard_identity.member
            )));
        }
        let count = |status| buckets.with_status(status).count() as u32;
        Ok(Holding { active: count(Status::Active), pinned: count(Status::Pinned) })
    }

    pub(super) fn start_moves(self, debts: BTreeMap<SetId, u32>) -> Result<(), Fault> {
        if self.is_locked() {
            return Err(Fault::set_is_locked());
        }
        if self.is_applying_moves.replace(true) {
            return Err(Fault::plain("Rebalancer is not active or is in progress"));
        }
        self.clone().spawn(async move {
            _ = self.while_master(self.apply_moves(debts)).await;
            self.is_applying_moves.set(false);
        });
        Ok(())
    }

    /// A new configuration ends it, since the plan may be void.
    async fn apply_moves(&self, debts: BTreeMap<SetId, u32>) -> Result<(), Fault> {
        let (service, config) = (self.services.start("routes_applier"), self.node.config());
        let timeout = config.rebalancer_bucket_send_timeout.unwrap_or(DEFAULT_SEND_TIMEOUT);
        let dealer = RefCell::new(Dispenser::new(debts));
        let next = Cell::new(BucketId(1));
        let (sent, has_failed) = (Cell::new(0), Cell::new(false));
        let take = || {
            let bucket_view = self.bucket_view();
            let is_free = |row: &Bucket| row.status == Status::Active && !self.is_marked(row.id);
            let bucket = bucket_view.buckets().ok()?.from(next.get()).find(is_free)?.id;
            next.set(BucketId(bucket.0.checked_add(1)?));
            let is_current =
                self.node.config().sharding == config.sharding && self.is_rebalancer_enabled.get();
            Some((bucket, dealer.borrow_mut().deal().filter(|_| is_current)?))
        };
        let work = async |_| {
            while let Some((bucket, receiver)) = take() {
                match self.send(bucket, &receiver, timeout).await {
                    Ok(()) => sent.set(sent.get() + 1),
                    Err(fault) => {
                        service.report(Some(cannot_send(bucket, &receiver, &fault)));
                        has_failed.set(true);
                        dealer.borrow_mut().failed(receiver);
                    }
                }
            }
        };
        join_all((0..config.rebalancer_max_sending).map(work)).await;
        info!("{} buckets have been sent", sent.get());
        if has_failed.get() && sent.get() == 0 {
            sleep(FAILURE_PAUSE).await;
        }
        Ok(())
    }
}

/// The remedy comes first, since the status page cuts a text at its first tuple.
fn cannot_send(bucket: BucketId, receiver: &SetId, fault: &Fault) -> String {
    let remedy = match fault.is(FaultKind::BUCKET_RECV_DATA_ERROR) {
        true => {
            ", which refuses a tuple; if its key is taken there, give one of the two another key or delete it, and otherwise mend the receiver. The rebalancer keeps trying, and `lycosa shards` shows the tuple"
        }
        false => "",
    };
    format!("cannot send bucket {bucket} to {receiver}{remedy}: {fault}")
}
