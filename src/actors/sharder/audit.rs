//! A new master's check that its `_bucket` is not older than a transfer, as after a restore from a backup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{sleep, timeout};

use super::master::Master;
use crate::actors::store::Audited;
use crate::client::shards::Set;
use crate::proto::vshard::{BucketId, Sighting};
use crate::sharding::ownership::Survey;

/// The longest that a replica set which hangs holds up this one's writes.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(1);

impl Master {
    /// Goes on until every set has answered, and for as long as any bucket here is outdated.
    pub(super) async fn audit(&self) {
        let (service, mut patience) = (self.services.start("audit"), FIRST_PATIENCE);
        loop {
            let is_complete =
                self.compare_generations(std::mem::replace(&mut patience, PATIENCE)).await;
            self.core.store.do_send(Audited);
            let outdated: Vec<_> = self.notices.borrow().hints.usurped.keys().copied().collect();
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

    async fn compare_generations(&self, patience: Duration) -> bool {
        // The rows that began this reign may be pending still.
        _ = timeout(patience, self.flush()).await;
        let is_empty = !self.shelf().buckets().is_ok_and(|buckets| buckets.len() > 0);
        let (mut surveys, mut is_complete) = (BTreeMap::<BucketId, Survey>::new(), true);
        if !is_empty {
            let ask = async |set: Arc<Set>| set.rows(patience).await;
            for (set, answer) in self.cluster().for_each(Some(&self.post.set), ask).await {
                is_complete &= answer.is_ok();
                for row in answer.into_iter().flatten() {
                    surveys
                        .entry(row.id)
                        .or_default()
                        .sightings
                        .push((set.clone(), Sighting { row, is_transferring: false }));
                }
            }
        }
        let shelf = self.shelf();
        let own = shelf
            .buckets()
            .into_iter()
            .flat_map(|buckets| buckets.from(BucketId(0)))
            .filter(|row| row.status.is_readable());
        let usurped = own.filter_map(|row| {
            let (owner, generation) = surveys.get(&row.id)?.usurper_of(&row)?;
            Some((row.id, (owner.clone(), generation)))
        });
        self.notices.send_modify(|notices| {
            if is_complete {
                notices.hints.usurped.clear();
            }
            notices.hints.usurped.extend(usurped);
            notices.audited = self.reign;
        });
        is_complete
    }
}
