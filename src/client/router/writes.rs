//! Writing tuples: each statement goes to the replica set that has its bucket, and follows that if it moves.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;

use super::Core;
use super::calls::{Options, Retries};
use super::catalog::{Refusal, Table, is_stale};
use crate::client::shards::StorageCall;
use crate::proto::Write;
use crate::proto::msgpack::{self, Encode, NIL, encoded};
use crate::proto::vshard::{
    self, Action, BucketId, Fault, Mode, OnError, Outcome, RowsCall, SetId, Statement,
};
use crate::sharding::placement::with_field;
use crate::txn::MAX_KEYS;

/// Who reads or writes, and on which members.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub user: &'a str,
    /// A read in the mode for writes goes to masters only.
    pub mode: Mode,
    pub options: Options,
}

impl Caller<'_> {
    pub fn within(self, timeout: Duration) -> Self {
        Self { options: Options { timeout, ..self.options }, ..self }
    }

    pub fn request(&self, table: &Table, action: Action) -> StorageCall {
        let (user, space, stamp) = (self.user, &*table.space.def.name, table.placement.stamp);
        let call = RowsCall { user, space, stamp, needs_master: self.mode == Mode::Write, action };
        StorageCall::new(vshard::SERVICE, &call.encode())
    }
}

pub struct Item<'a> {
    pub write: Write<'a>,
    /// It is empty for the primary index.
    pub index: &'a str,
    /// Without one, it follows from the tuple or the key.
    pub bucket: Option<BucketId>,
}

/// An outcome, with the replica set that was asked last.
pub type Report = (Outcome, Option<SetId>);

impl Table {
    /// The field that a sequence is to fill in for `write`.
    fn lacking_key(&self, write: &Write) -> Option<u32> {
        let (Write::Insert { tuple } | Write::Replace { tuple }) = write else { return None };
        self.generated.filter(|field| msgpack::items(tuple).nth(*field as usize) == Some(NIL))
    }

    fn place(&self, item: &mut Item) -> Result<BucketId, Refusal> {
        let (placement, given) = (&self.placement, item.bucket);
        placement.bucket_field()?;
        Ok(match &mut item.write {
            Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. } => {
                let (bucket, filled) = placement.place(tuple, given)?;
                filled.into_iter().for_each(|filled| *tuple = filled.into());
                bucket
            }
            Write::Update { key, .. } | Write::Delete { key, .. } => {
                given.map_or_else(|| placement.bucket_of_key(key), Ok)?
            }
            Write::DeleteRange { .. } | Write::DeleteIf { .. } => {
                unreachable!("no client can ask for it")
            }
        })
    }
}

impl Core {
    /// Takes them from the replica sets in turn. It also checks that the caller may write the space.
    pub(super) async fn take_keys(
        &self,
        table: &Table,
        count: u32,
        caller: Caller<'_>,
    ) -> Result<Vec<i64>, Fault> {
        // Bootstrap gives each set a run of buckets, and this step leaves a run at once.
        const STEP: usize = 7919;
        let turn = self.counter.fetch_add(1, Ordering::Relaxed).wrapping_mul(STEP);
        let bucket = BucketId(1 + (turn % self.cluster.load().config.bucket_count as usize) as u32);
        let request = caller.request(table, Action::Keys { bucket, count });
        Ok(msgpack::deserialize(&self.send(bucket, Mode::Write, &request, caller.options).await?.0)
            .map_err(|_| msgpack::Malformed)?)
    }

    /// A tuple's bucket follows from its key, so the router must have that first.
    async fn generate_keys(
        &self,
        table: &Table,
        items: &mut [Item<'_>],
        caller: Caller<'_>,
    ) -> Result<(), Fault> {
        let mut lacking: Vec<_> = items
            .iter_mut()
            .filter_map(|item| Some((table.lacking_key(&item.write)?, item)))
            .collect();
        for some in lacking.chunks_mut(MAX_KEYS as usize) {
            let keys =
                self.take_keys(table, some.len() as u32, caller).await.map_err(Fault::harmless)?;
            for ((field, item), key) in some.iter_mut().zip(keys) {
                let tuple = item.write.offered_tuple().unwrap_or_default();
                let tuple = with_field(tuple, *field, Vec::new().int(key));
                // As on any node, a generated key never replaces a tuple.
                item.write = Write::Insert { tuple: tuple.into() };
            }
        }
        Ok(())
    }

    /// Fills the items in, and gives a report on each. Those for one replica set are one transaction. After a
    /// refusal nothing has been written.
    pub(super) async fn write_rows(
        &self,
        table: &Table,
        items: &mut [Item<'_>],
        on_error: OnError,
        caller: Caller<'_>,
    ) -> Result<Vec<Report>, Refusal> {
        let mut retries = Retries::within(caller.options.timeout);
        self.generate_keys(table, items, caller).await?;
        let buckets =
            items.iter_mut().map(|item| table.place(item)).collect::<Result<Vec<_>, _>>()?;
        let (items, mut reports) = (&*items, vec![(Outcome::NotPerformed, None); buckets.len()]);
        let mut pending: Vec<_> = (0..items.len()).collect();
        while !pending.is_empty() {
            let mut groups = BTreeMap::<_, (_, Vec<_>)>::new();
            let mut unrouted = BTreeMap::<_, Fault>::new();
            for &at in &pending {
                // A later write of the same key must not get ahead.
                let route = match unrouted.get(&buckets[at]) {
                    Some(fault) => Err(fault.clone()),
                    None => self.route(buckets[at], Mode::Write, retries.left()).await,
                };
                match route {
                    Ok(set) => groups.entry(set.id.clone()).or_insert((set, Vec::new())).1.push(at),
                    Err(fault) => {
                        let fault = unrouted.entry(buckets[at]).or_insert(fault.harmless());
                        reports[at] = (Outcome::Failed(fault.clone()), None)
                    }
                }
            }
            let left = retries.left();
            let calls = groups.values().map(|(set, members)| {
                let statements: Vec<u8> = encoded(|out| {
                    out.array(members.len());
                    for &at in members {
                        Statement::encode(buckets[at], items[at].index, &items[at].write, out);
                    }
                    out
                });
                let request =
                    caller.request(table, Action::Write { on_error, statements: &statements });
                async move { set.call_master(&request, left).await }
            });
            let replies = join_all(calls.collect::<Vec<_>>()).await;
            for ((id, (_, members)), reply) in groups.into_iter().zip(replies) {
                let mut values = reply.iter().flat_map(|(reply, _)| reply.items().skip(1));
                for at in members {
                    let outcome = reply.as_ref().map_err(Fault::clone).and_then(|_| {
                        let outcome =
                            values.next().ok_or(msgpack::Malformed).and_then(Outcome::decode);
                        outcome.map_err(|malformed| Fault::from(malformed).in_doubt())
                    });
                    reports[at] = (outcome.unwrap_or_else(Outcome::Failed), Some(id.clone()));
                }
            }
            let mut obstacle = None;
            pending.retain(|at| match &reports[*at].0 {
                Outcome::Failed(fault) if self.may_try_again(fault, Mode::Write) => {
                    obstacle.get_or_insert_with(|| fault.clone());
                    true
                }
                _ => false,
            });
            if let Some(fault) = obstacle
                && retries.pause(fault).await.is_err()
            {
                break;
            }
        }
        let mut faults = reports.iter().map(|(outcome, _)| match outcome {
            Outcome::Failed(fault) if is_stale(fault) => Some(fault),
            _ => None,
        });
        match faults.next().flatten() {
            Some(fault) if faults.all(|it| it.is_some()) => Err(fault.clone().into()),
            _ => Ok(reports),
        }
    }

    /// Gives the tuple that a node would answer the statement with.
    pub(super) async fn write_row(
        &self,
        table: &Table,
        mut item: Item<'_>,
        caller: Caller<'_>,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        if table.lacking_key(&item.write).is_some() {
            Box::pin(self.generate_keys(table, std::slice::from_mut(&mut item), caller)).await?;
        }
        let (bucket, mut statements) = (table.place(&mut item)?, Vec::with_capacity(256));
        Statement::encode(bucket, item.index, &item.write, statements.array(1));
        // With this option, a bucket that has moved is a fault of the whole call, which is then sent again.
        let on_error = OnError { stops: true, rolls_back: false };
        let request = caller.request(table, Action::Write { on_error, statements: &statements });
        let reply = self.send(bucket, Mode::Write, &request, caller.options).await?;
        match reply.items().next().map(Outcome::decode) {
            Some(Ok(Outcome::Done(tuple))) => Ok(tuple),
            Some(Ok(Outcome::Failed(fault))) => Err(fault.into()),
            _ => Err(Fault::from(msgpack::Malformed).in_doubt().into()),
        }
    }
}
