//! A new master's check that its `_bucket` is not older than a transfer, as after a restore from a backup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{sleep, timeout};

use super::master::Master;
use crate::client::shards::Set;
use crate::proto::vshard::{BucketId, BucketStat};
use crate::sharding::ownership::Survey;
use crate::txn::Input;

/// The longest that a replica set which hangs holds up this one's writes.
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(1);

impl Master {
    /// Goes on until every set has answered, and for as long as any bucket here is outdated.
    pub(super) async fn audit(&self) {
        let (service, mut time_limit) = (self.services.start("audit"), FIRST_TIMEOUT);
        loop {
            let is_complete =
                self.compare_generations(std::mem::replace(&mut time_limit, TIMEOUT)).await;
            self.store.do_send(Input::Audited);
            let outdated: Vec<_> =
                self.sharder_state.borrow().hints.usurped.keys().copied().collect();
            if is_complete && outdated.is_empty() {
                return;
            }
            service.report((!outdated.is_empty()).then(|| {
                format!(
                    "other replica sets have later copies of {} buckets, among them {}, so this node's data is from before they \
                     moved; it refuses calls for them; CALL vshard.storage.bucket_force_drop here for each",
                    outdated.len(),
                    outdated.iter().take(10).join(", ")
                )
            }));
            sleep(INTERVAL).await;
        }
    }

    async fn compare_generations(&self, time_limit: Duration) -> bool {
        // The rows that began this epoch may be pending still.
        _ = timeout(time_limit, self.flush()).await;
        let is_empty = !self.bucket_view().buckets().is_ok_and(|buckets| buckets.len() > 0);
        let (mut surveys, mut is_complete) = (BTreeMap::<BucketId, Survey>::new(), true);
        if !is_empty {
            let ask = async |set: Arc<Set>| set.rows(time_limit).await;
            for (set, answer) in self.cluster().for_each(Some(&self.shard_identity.set), ask).await
            {
                is_complete &= answer.is_ok();
                for row in answer.into_iter().flatten() {
                    surveys
                        .entry(row.id)
                        .or_default()
                        .sightings
                        .push((set.clone(), BucketStat { row, is_transferring: false }));
                }
            }
        }
        let bucket_view = self.bucket_view();
        let own = bucket_view
            .buckets()
            .into_iter()
            .flat_map(|buckets| buckets.from(BucketId(0)))
            .filter(|row| row.status.is_readable());
        let usurped = own.filter_map(|row| {
            let (owner, generation) = surveys.get(&row.id)?.usurper_of(&row)?;
            Some((row.id, (owner.clone(), generation)))
        });
        self.sharder_state.send_modify(|sharder_state| {
            if is_complete {
                sharder_state.hints.usurped.clear();
            }
            sharder_state.hints.usurped.extend(usurped);
            sharder_state.audited = self.epoch;
        });
        is_complete
    }
}
