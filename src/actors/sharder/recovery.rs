//! Settling the transfers that have broken off.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use tracing::info;

use super::master::Master;
use super::services::Round;
use crate::proto::vshard::{Bucket, Fault, SetId, Status};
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
        let bucket_view = self.bucket_view();
        let Ok(buckets) = bucket_view.buckets() else { return Vec::new() };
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
        // The sets answer one by one, so a bucket that is on the move can slip between them once.
        let is_claim =
            row.status != Status::Readonly && steps.iter().any(|step| step.status.is_writable());
        if is_claim && self.survey(row).await.0.resolve(row) != Resolution::Become(steps.clone()) {
            return Ok(());
        }
        // A chunk has come meanwhile, or another task has changed the row. The next round looks again.
        let is_unchanged = self.bucket_view().buckets()?.get(row.id).as_ref() == Some(row);
        let Some(_mark) = self.mark(row.id).ok().filter(|_| is_unchanged) else { return Ok(()) };
        self.intakes.borrow_mut().forget(row.id);
        self.change(row, &steps[..]).await?;
        steps.last().inspect(|new| {
            info!("bucket {} was left {}, and is now {}", row.id, row.status, new.status)
        });
        Ok(())
    }

    /// Gives up this set's copy of a bucket that is active twice.
    pub(super) async fn surrender(&self, row: Bucket) -> Result<(), Fault> {
        let _mark = self.mark(row.id)?;
        let owner = self.other_owner(&row).await?;
        // It asks twice, so that two sets which are both told to give it up cannot both do so.
        let readonly = row.with(Status::Readonly);
        self.change(&row, [row.with(Status::Active), readonly.clone()]).await?;
        self.other_owner(&row).await?;
        self.change(&readonly, ownership::surrender(&readonly, &owner)).await?;
        self.handed_over.borrow_mut().insert((row.id, row.generation.next()));
        info!("bucket {} is given up to {owner}, and its tuples here will be deleted", row.id);
        Ok(())
    }

    async fn other_owner(&self, row: &Bucket) -> Result<SetId, Fault> {
        let owners = self
            .survey(row)
            .await
            .0
            .sightings
            .into_iter()
            .filter(|(_, seen)| seen.row.status.is_writable());
        match owners.max_by_key(|(_, seen)| seen.row.generation) {
            Some((set, seen)) if seen.row.generation >= row.generation => Ok(set),
            Some((set, _)) => Err(Fault::invalid_update(
                row.id,
                format_args!("this is the later copy; drop the one on {set}"),
            )),
            None => Err(cannot_delete(row)),
        }
    }
}

pub fn cannot_delete(row: &Bucket) -> Fault {
    Fault::invalid_update(row.id, format_args!("can't delete '{}' bucket", row.status))
}
