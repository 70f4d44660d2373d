//! Reading tuples from one replica set, or from all.
//!
//! A read from all goes in rounds. Each asks every set for a page after the last tuple so far, and counts only if the
//! sets have served each bucket exactly once between them. So it meets each tuple once, and keeps no bucket from moving.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Core;
use super::calls::{Options, Retries, may_pass};
use super::catalog::{Refusal, Table};
use super::writes::Caller;
use crate::proto::Code;
use crate::proto::msgpack;
use crate::proto::vshard::{Action, BucketId, Fault, Query, Served, Values};
use crate::sharding::query::{self, Page};
use crate::sharding::routes::Favourite;
use crate::sharding::schema::Kind;
use crate::storage::Tuple;

/// The most tuples that a storage is asked for at once.
pub const PAGE: usize = 1000;
/// The most bytes of tuples in the answer to one read, which is built whole in memory.
const MAX_SIZE: usize = 256 << 20;

/// Which of the tuples that a query finds are wanted.
#[derive(Clone, Copy)]
pub struct Window {
    pub offset: usize,
    pub limit: usize,
    pub page: usize,
}

impl Window {
    pub fn first(limit: usize) -> Self {
        Self { offset: 0, limit, page: PAGE }
    }
}

fn unserved() -> Fault {
    let text = "The replica sets do not serve each bucket exactly once; if that lasts, see 'lycosa shards'";
    Fault::from(Code::TIMEOUT.error(text)).undelivered()
}

impl Core {
    pub(super) async fn get(
        &self,
        table: &Table,
        (bucket, key): (BucketId, &[u8]),
        caller: Caller<'_>,
    ) -> Result<Values, Fault> {
        let request = caller.request(table, Action::Get { bucket, key });
        self.send(bucket, caller.mode, &request, caller.options).await.map_err(Fault::harmless)
    }

    /// Gives the results of each set that has a part in it. With a `bucket`, that is the one that has it.
    async fn round(
        &self,
        table: &Table,
        (bucket, query): (Option<BucketId>, &Query),
        Caller { user, mode, mut options }: Caller<'_>,
    ) -> Result<Vec<Values>, Fault> {
        // Every replica set has all the rows of such a space.
        let bucket = bucket.or(Kind::has_table(&table.space.def.name).then_some(BucketId(1)));
        let action = Action::Scan { bucket, query: &msgpack::serialize(query) };
        let request = &Caller { user, mode, options }.request(table, action);
        if let Some(bucket) = bucket {
            return Ok(vec![
                self.send(bucket, mode, request, options).await.map_err(Fault::harmless)?,
            ]);
        }
        let (mut retries, is_sharded) =
            (Retries::within(options.timeout), table.placement.bucket_field().is_ok());
        loop {
            let (cluster, within) =
                (self.cluster.load_full(), Options { timeout: retries.left(), ..options });
            let mut answers: FuturesUnordered<_> =
                cluster.sets.values().map(|set| self.ask(set, mode, request, within)).collect();
            let (mut served, mut results, mut failure) =
                (Served::default(), Vec::new(), None::<Fault>);
            while let Some(answer) = answers.next().await {
                match answer {
                    Ok(reply) => {
                        served = served.plus(reply.get(0, "a number")?);
                        results.push(reply);
                    }
                    Err(fault) => failure = failure.filter(|it| !may_pass(it)).or(Some(fault)),
                }
                // A set without buckets may be down, or lack the space.
                if is_sharded && served == self.all_buckets {
                    return Ok(results);
                }
            }
            match failure {
                None if !is_sharded => return Ok(results),
                Some(fault) if !fault.is_in_doubt() && !may_pass(&fault) => return Err(fault),
                failure => retries.pause(failure.map_or_else(unserved, Fault::harmless)).await?,
            }
            // A replica may not have heard of a move yet.
            options.favourite = Favourite::Master;
        }
    }

    pub(super) async fn count(
        &self,
        table: &Table,
        read: (Option<BucketId>, &Query),
        caller: Caller<'_>,
    ) -> Result<u64, Fault> {
        let results = self.round(table, read, caller).await?;
        Ok(results.iter().map(|it| it.get::<u64>(1, "a count")).sum::<Result<_, _>>()?)
    }

    /// The caller's timeout is for each round.
    pub(super) async fn select(
        &self,
        table: &Table,
        (bucket, mut query): (Option<BucketId>, Query),
        Window { mut offset, limit, page }: Window,
        caller: Caller<'_>,
    ) -> Result<Vec<Tuple>, Refusal> {
        let order =
            query::merge_order(&table.space, query::index_named(&table.space, &query.index)?);
        let (mut found, mut size) = (Vec::new(), 0);
        while found.len() < limit {
            let wanted = offset.saturating_add(limit - found.len());
            query.limit = Some(wanted.min(page).min(PAGE) as u32);
            let page_in = |results: &Values| {
                let tuples = msgpack::items(results.raw(1)).map(Tuple::new).collect();
                Ok(Page { tuples, has_more: results.get(2, "a boolean")? })
            };
            let results = self.round(table, (bucket, &query), caller).await?;
            let pages = results.iter().map(page_in).collect::<Result<_, Fault>>()?;
            let Page { tuples, has_more } =
                query::merge(pages, &order, query::direction_of(query.iterator));
            query.after = tuples.last().map(|last| last.bytes().to_vec().into());
            let skipped = offset.min(tuples.len());
            let taken = tuples.into_iter().take(wanted).skip(skipped);
            found.extend(taken.inspect(|tuple| size += tuple.memory()));
            offset -= skipped;
            if size > MAX_SIZE {
                let text = format!(
                    "The reply would be over the limit of {MAX_SIZE} bytes; select in pages, with 'first' and 'after'"
                );
                return Err(Code::MEMORY_ISSUE.error(text).into());
            }
            if !has_more {
                break;
            }
        }
        Ok(found)
    }
}
