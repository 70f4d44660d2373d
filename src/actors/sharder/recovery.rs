//! Settling the transfers that have broken off.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use tracing::info;

use super::master::Master;
use super::services::Round;
use crate::proto::vshard::{Bucket, BucketId, Fault, Status};
use crate::sharding::ownership::{self, Resolution};

/// How many buckets are asked about at once.
pub const MAX_SURVEYS: usize = 16;

impl Master {
    pub(super) async fn recover(&self) {
        self.watch_buckets("recovery", async || {
            let rows = self.unmarked(Status::is_in_transfer);
            if rows.is_empty() {
                return Round::Done;
            }
            let settle = async |row: Bucket| {
                let fault = self.settle(&row).await.err()?;
                Some(format!(
                    "bucket {} stays {} until every replica set's master answers: {fault}",
                    row.id, row.status
                ))
            };
            let troubles: Vec<_> =
                stream::iter(rows).map(settle).buffered(MAX_SURVEYS).collect().await;
            Round::Again(troubles.into_iter().flatten().next())
        })
        .await
    }

    pub(super) fn unmarked(&self, is_wanted: fn(Status) -> bool) -> Vec<Bucket> {
        let shelf = self.shelf();
        let Ok(buckets) = shelf.buckets() else { return Vec::new() };
        let rows = Status::ALL
            .into_iter()
            .filter(|status| is_wanted(*status))
            .flat_map(|status| buckets.with_status(status));
        rows.filter(|row| !self.is_marked(row.id)).collect()
    }

    async fn settle(&self, row: &Bucket) -> Result<(), Fault> {
        if self.intakes.borrow().is_lively(row.id, Instant::now()) {
            return Ok(());
        }
        let (survey, trouble) = self.survey(row).await;
        let Resolution::Become(steps) = survey.resolve(row) else {
            return trouble.map_or(Ok(()), Err);
        };
        // A chunk has come meanwhile, or another task has changed the row. The next round looks again.
        let is_unchanged = self.shelf().buckets()?.get(row.id).as_ref() == Some(row);
        let Some(_mark) = self.mark(row.id).ok().filter(|_| is_unchanged) else { return Ok(()) };
        self.intakes.borrow_mut().forget(row.id);
        self.change(row, &steps[..]).await?;
        steps.last().inspect(|new| {
            info!("bucket {} was left {}, and is now {}", row.id, row.status, new.status)
        });
        Ok(())
    }

    /// Gives up this set's copy of a bucket that is active twice. Returns whether it is.
    pub(super) async fn surrender(&self, bucket: BucketId) -> Result<bool, Fault> {
        let other_owner = async |row: &Bucket| {
            let sightings = self.survey(row).await.0.sightings;
            sightings
                .into_iter()
                .find(|(_, seen)| seen.row.status.is_writable())
                .map(|(set, _)| set)
        };
        let Some(row) = self.shelf().buckets()?.get(bucket).filter(|row| row.status.is_writable())
        else {
            return Ok(false);
        };
        let _mark = self.mark(bucket)?;
        let Some(owner) = other_owner(&row).await else { return Ok(false) };
        // In two steps, so that two sets which are both told to give it up cannot both do so.
        let mut steps = ownership::surrender(&row, &owner);
        let rest = steps.split_off(steps.len() - 2);
        let (readonly, sent) = (row.with(Status::Readonly), (bucket, rest[1].generation));
        self.change(&row, steps).await?;
        if other_owner(&readonly).await != Some(owner.clone()) {
            return Ok(false);
        }
        self.change(&readonly, rest).await?;
        self.handed_over.borrow_mut().insert(sent);
        info!("bucket {bucket} is given up to {owner}, and its tuples here will be deleted");
        Ok(true)
    }
}
