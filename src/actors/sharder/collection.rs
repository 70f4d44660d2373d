//! Deleting the tuples of the buckets that have left.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use super::master::Master;
use super::recovery::MAX_SURVEYS;
use super::rows;
use super::send::REPLICA_TIMEOUT;
use super::services::Round;
use crate::client::shards::StorageCall;
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::vshard::{Bucket, Fault, Objections, PAGE, Status};
use crate::proto::{Dml, IndexId, Write};
use crate::storage::Atomic;
use crate::storage::buckets::ShardIndex;
use crate::txn::Environment;
use crate::txn::SharderState;

const TEST_TIMEOUT: Duration = Duration::from_secs(5);

impl Master {
    pub(super) async fn collect(&self) {
        self.watch_buckets("gc", async || {
            let sent = self.unmarked(|status| status == Status::Sent);
            let condemned =
                if sent.is_empty() { Ok(Round::Done) } else { self.condemn(sent).await };
            let mut deleted = Ok(());
            for row in self.unmarked(|status| status == Status::Garbage) {
                deleted = deleted.and(self.delete(&row).await);
            }
            deleted.and(condemned).unwrap_or_else(|fault| {
                Round::Again(Some(format!(
                    "the tuples of buckets that have left are kept: {fault}"
                )))
            })
        })
        .await
    }

    /// vshard deletes a `sent` bucket on the strength of its own row, which a deposed master may have written.
    async fn check_handed_over(&self, row: &Bucket) -> Result<(), Fault> {
        if self.handed_over.borrow().contains(&(row.id, row.generation)) {
            return Ok(());
        }
        let (survey, trouble) = self.survey(row).await;
        let is_unclaimed = trouble.is_none() && survey.heir_of(row).is_none();
        self.sharder_state.send_if_modified(|SharderState { unclaimed, .. }| {
            let key = (row.id, row.generation);
            if is_unclaimed { unclaimed.insert(key) } else { unclaimed.remove(&key) }
        });
        survey.heir_of(row).map(drop).ok_or_else(|| {
            let reason =
                "it is sent, but no other replica set serves it; if that lasts, see docs/alarms.md";
            trouble.unwrap_or_else(|| Fault::corrupted(row.id, reason))
        })
    }

    /// Turns `sent` buckets into `garbage`, once no replica reads them any more.
    async fn condemn(&self, sent: Vec<Bucket>) -> Result<Round, Fault> {
        let (count, check) =
            (sent.len(), async |row: Bucket| self.check_handed_over(&row).await.map(|()| row));
        let checked: Vec<_> = stream::iter(sent).map(check).buffered(MAX_SURVEYS).collect().await;
        let mut rows: Vec<_> = checked.iter().flatten().take(PAGE).cloned().collect();
        rows.retain(|row| !self.node.resources.bucket_refs.has_calls(row.id));
        if !rows.is_empty() {
            self.await_successors(&self.shard_identity, REPLICA_TIMEOUT).await?;
            let request = StorageCall::service(
                "bucket_test_gc",
                &[Vec::from_iter(rows.iter().map(|row| row.id))],
            );
            for (_, reply) in self.ask_replicas(&request, TEST_TIMEOUT).await? {
                let Objections { bids_not_ok } = reply.get(0, "a map")?;
                rows.retain(|row| !bids_not_ok.contains(&row.id));
            }
        }
        let is_all = rows.len() == count;
        self.transact(move |atomic| {
            rows.iter().try_for_each(|row| rows::change(atomic, row, &[row.with(Status::Garbage)]))
        })
        .await?;
        checked.into_iter().try_for_each(|checked| checked.map(drop))?;
        Ok(if is_all { Round::Done } else { Round::Again(None) })
    }

    pub(super) async fn delete(&self, row: &Bucket) -> Result<(), Fault> {
        // This comes first, so that routers are redirected from the moment that the row is gone.
        if let Some(peer) = &row.peer {
            self.sharder_state.send_modify(|sharder_state| {
                _ = sharder_state.hints.departed.insert(row.id, (peer.clone(), Instant::now()))
            });
        }
        self.handed_over.borrow_mut().remove(&(row.id, row.generation));
        loop {
            let (row, config) = (row.clone(), self.node.config());
            if self.transact(move |atomic| delete_some(atomic, &row, &config.shard_index)).await? {
                return Ok(());
            }
        }
    }
}

/// Returns whether that was the last of it, and so its row has gone too.
fn delete_some(atomic: &mut Atomic, row: &Bucket, index: &ShardIndex) -> Result<bool, Fault> {
    rows::expect(atomic, row.id, Some(row))?;
    rows::note_move(atomic, row.id, None)?;
    let to_undo = atomic.spaces().flat_map(|space| {
        let deletion = |tuple| Some(Dml::delete(space.def.id, space.key_of(tuple)?.into()));
        index.tuples(space, row.id).filter_map(deletion)
    });
    let deletions: Vec<_> = to_undo.take(PAGE).collect();
    deletions.iter().try_for_each(|deletion| atomic.write(deletion).map(drop))?;
    if deletions.len() < PAGE {
        rows::write(
            atomic,
            Write::Delete {
                index: IndexId::PRIMARY,
                key: encoded(|out| out.array(1).uint(row.id.0)),
            },
        )?;
    }
    Ok(deletions.len() < PAGE)
}
