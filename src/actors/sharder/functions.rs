//! The functions `vshard.storage.*`, with the arguments and results that vshard gives them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use tokio::time::timeout;
use tracing::warn;

use super::recovery::cannot_delete;
use super::{Client, Storage, rows};
use crate::config::Form;
use crate::proto::msgpack::{self, NIL};
use crate::proto::vshard::{
    BOOTSTRAP_MARK, Bucket, BucketId, Chunk, Fault, FaultKind, PAGE, Seconds, Status, Values,
    misuse,
};
use crate::proto::{Error, Result};
use crate::txn::Environment;

const DEFAULT_SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// The buckets that one transaction creates.
const CREATION_STEP: usize = 100 * PAGE;

/// How a function fails.
pub enum Refusal {
    /// The reply reports success, and has nil and the error as its values.
    Returned(Fault),
    Raised(Error),
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Returned(fault)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Raised(error)
    }
}

type Outcome = Result<Values, Refusal>;

fn yes(_: impl Sized) -> Outcome {
    Ok(Values::yes())
}

fn one(value: impl serde::Serialize) -> Outcome {
    Ok(Values::of(&[value]))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    timeout: Option<Seconds>,
    from: Option<BucketId>,
    with_services: bool,
    /// Only lycosa sends this.
    for_transfer: bool,
}

fn options(arguments: &Values, position: usize) -> Result<Option<Options>> {
    arguments.get(position, "a map of options")
}

impl Storage {
    /// `function` is without its prefix.
    pub(super) async fn serve(
        self: Rc<Self>,
        function: &str,
        arguments: Values,
        client: Client,
    ) -> Result<Values> {
        let outcome = match function {
            "cfg" => self.configure(arguments).await,
            "enable" | "disable" => {
                self.sharder_state
                    .send_modify(|sharder_state| sharder_state.is_disabled = function == "disable");
                Ok(Values::none())
            }
            "info" => {
                let with_services = options(&arguments, 0)?.unwrap_or_default().with_services;
                one(self.describe(with_services).await.map_err(|fault| fault.raised())?)
            }
            _ => {
                self.bucket_view()
                    .buckets()
                    .and_then(|_| self.sharder_state.borrow().check_enabled())
                    .map_err(|fault| fault.raised())?;
                match function {
                    "_call" => {
                        self.serve_peer(
                            arguments.get(0, "a function's name")?,
                            arguments.without_first(),
                            client,
                        )
                        .await
                    }
                    _ => self.serve_enabled(function, arguments, client).await,
                }
            }
        };
        outcome.or_else(|refusal| match refusal {
            Refusal::Returned(fault) => Ok(fault.returned()),
            Refusal::Raised(error) => Err(error),
        })
    }

    async fn serve_enabled(
        self: &Rc<Self>,
        function: &str,
        arguments: Values,
        client: Client,
    ) -> Outcome {
        let bucket = || arguments.get::<BucketId>(0, "a bucket id");
        match function {
            "bucket_stat" => Ok(self.stat(bucket()?)?),
            "buckets_count" => one(self.bucket_view().buckets()?.len()),
            "buckets_info" => Ok(self.list(arguments.get(0, "a bucket id")?)?),
            "buckets_discovery" => match options(&arguments, 0)? {
                Some(options) => one(self.page(options.from.unwrap_or(BucketId(1)), PAGE)?),
                None => one(self.page(BucketId(1), usize::MAX)?.buckets),
            },
            "bucket_collect" => Ok(self.tuples_of(bucket()?).await?),
            "sharded_spaces" => one(self.sharded_spaces().await?),
            "sync" => {
                let time_limit: Option<Seconds> = arguments.get(0, "a timeout")?;
                let time_limit =
                    time_limit.map_or(self.node.config().sync_timeout, |given| given.0);
                let own = self.bucket_view().shard_identity()?.clone();
                match options(&arguments, 1)?.unwrap_or_default().for_transfer {
                    true => yes(self.await_successors(&own, time_limit).await?),
                    false => yes(self.await_replicas(&own, time_limit).await?),
                }
            }
            "bucket_force_create" => {
                self.create(bucket()?, arguments.get::<Option<u32>>(1, "a count")?.unwrap_or(1))
                    .await
            }
            "bucket_force_drop" => self.force_drop(bucket()?).await,
            "bucket_pin" => yes(self.pin(bucket()?, Status::Pinned).await?),
            "bucket_unpin" => yes(self.pin(bucket()?, Status::Active).await?),
            "bucket_send" => {
                let (bucket, receiver) = (bucket()?, arguments.get(1, "a replica set's id")?);
                let timeout = options(&arguments, 2)?
                    .and_then(|options| options.timeout)
                    .map_or(DEFAULT_SEND_TIMEOUT, |given| given.0);
                yes(self.synced_master().await?.send(bucket, &receiver, timeout).await?)
            }
            "bucket_recv" => {
                let (chunk, master) = (Chunk::decode(arguments)?, self.synced_master().await?);
                yes(master.while_master(master.receive(chunk, client.session)).await?)
            }
            "rebalancer_request_state" => one(self.synced_master().await?.holding()?),
            "rebalancer_apply_routes" => {
                let is_empty = arguments.raw(0) == msgpack::EMPTY_ARRAY;
                let debts = if is_empty {
                    BTreeMap::new()
                } else {
                    arguments.get(0, "a map of replica sets to counts")?
                };
                yes(self.synced_master().await?.start_moves(debts)?)
            }
            "rebalancing_is_in_progress" => one(self.is_applying_moves.get()),
            "rebalancer_enable" | "rebalancer_disable" => {
                self.is_rebalancer_enabled.set(function == "rebalancer_enable");
                self.rebalancer_wakeup.notify_one();
                Ok(Values::none())
            }
            "rebalancer_wakeup" | "recovery_wakeup" | "garbage_collector_wakeup" => {
                self.rebalancer_wakeup.notify_one();
                self.marks.send_modify(|_| {});
                Ok(Values::none())
            }
            "is_locked" => one(self
                .cluster()
                .config
                .sharding
                .sets
                .get(&self.bucket_view().shard_identity()?.set)
                .is_some_and(|set| set.is_locked)),
            _ => Err(Error::no_such_procedure(&format!("vshard.storage.{function}")).into()),
        }
    }

    async fn serve_peer(
        self: &Rc<Self>,
        function: &str,
        arguments: Values,
        client: Client,
    ) -> Outcome {
        let id = || arguments.get::<u64>(0, "a ref's number");
        let seconds =
            |position| arguments.get::<Seconds>(position, "a timeout").map(|given| given.0);
        let buckets = |position| arguments.get::<Vec<BucketId>>(position, "a list of bucket ids");
        match function {
            "info" => one(self
                .introduce(arguments.get::<Option<_>>(0, "a map of options")?.unwrap_or_default())
                .await?),
            BOOTSTRAP_MARK => one(self.mark_bootstrap(arguments.get(0, "a boolean")?).await?),
            "schema" => one(self.schema_state(arguments.get(0, "a boolean")?).await?),
            "schema_entries" => one(self.schema_entries(arguments.get(0, "a number")?).await?),
            "schema_make" => one(self.master()?.make_changes(arguments.get(0, "a list")?).await?),
            "schema_copy" => yes(self.master()?.copy_schema(arguments.get(0, "a map")?).await?),
            "shards" => one(self.cluster().overview().await),
            "storage_ref" => one(self.add_ref(&client, id()?, seconds(1)?).await?),
            "storage_ref_make_with_buckets" => {
                one(self.add_ref_for(&client, id()?, seconds(1)?, &buckets(2)?).await?)
            }
            "storage_ref_check_with_buckets" => {
                one(self.check_ref_for(&client, id()?, &buckets(1)?)?)
            }
            "storage_unref" => yes(self.take_ref(&client, id()?, FaultKind::STORAGE_REF_DEL)?),
            "storage_map" => Ok(self
                .map(
                    &client,
                    id()?,
                    arguments.get(1, "a function's name")?,
                    Values(arguments.list(2)?.into()),
                )
                .await?),
            "recovery_bucket_stat" => Ok(self
                .synced_master()
                .await?
                .bucket_stat(arguments.get(0, "a bucket id")?)
                .await?),
            "bucket_test_send" => {
                self.test_send(&buckets(0)?).await.map_err(|fault| fault.raised())?;
                Ok(Values::none())
            }
            "bucket_test_gc" => one(self.test_collection(buckets(0)?).await?),
            "storage_bucket_checkpoint" => {
                let mut bucket_view = self.node.bucket_view.clone();
                let demoted = timeout(seconds(0)?, async {
                    _ = bucket_view.wait_for(|bucket_view| !bucket_view.is_master).await
                });
                demoted.await.map_err(|_| Fault::timeout("waiting for non-master"))?;
                self.flush().await?;
                one(BTreeMap::from([("vclock", self.node.position().vclock)]))
            }
            "bucket_recv" | "rebalancer_request_state" | "rebalancer_apply_routes" => {
                self.serve_enabled(function, arguments, client).await
            }
            _ => {
                Err(misuse(format_args!("vshard.storage._call has no function {function:?}"))
                    .into())
            }
        }
    }

    /// A master that steps down waits a little for its replicas, so that the next one lacks nothing.
    async fn configure(&self, arguments: Values) -> Outcome {
        let was_master = self.bucket_view().is_master;
        self.reconfigure(Form::Storage, arguments).await?;
        let time_limit = self.node.config().sync_timeout;
        // A node that is loading, or has no quorum, does not get to it in time. It is configured all the same.
        _ = timeout(time_limit.max(Duration::from_secs(1)), self.flush()).await;
        let bucket_view = self.bucket_view();
        if let Some(shard_identity) =
            bucket_view.shard_identity.as_ref().filter(|_| was_master && !bucket_view.is_master)
            && let Err(fault) = self.await_replicas(shard_identity, time_limit).await
        {
            warn!("this storage has stepped down, but: {fault}");
        }
        Ok(Values::none())
    }

    async fn create(self: &Rc<Self>, first: BucketId, count: u32) -> Outcome {
        let (limit, end) = (self.node.config().bucket_count, first.0.saturating_add(count));
        if first.0 == 0 || end > limit + 1 {
            return Err(misuse(format_args!(
                "the buckets must be from 1 to bucket_count, which is {limit} here"
            ))
            .into());
        }
        let bucket_view = self.bucket_view();
        if !bucket_view.is_master {
            return Err(bucket_view.shard_identity()?.non_master().into());
        }
        for start in (first.0..end).step_by(CREATION_STEP) {
            let created = self.transact(move |atomic| {
                rows::note_first_bucket(atomic)?;
                (start..end).take(CREATION_STEP).try_for_each(|id| {
                    // vshard's replicas let a bucket begin in no other way.
                    let row = Bucket {
                        id: BucketId(id),
                        status: Status::Receiving,
                        peer: None,
                        generation: Default::default(),
                    };
                    rows::insert(atomic, &row)
                        .and_then(|()| rows::change(atomic, &row, &[row.with(Status::Active)]))
                })
            });
            if let Err(fault) = created.await {
                return Ok(Values::encoded([NIL, &msgpack::serialize(&fault.to_string())]));
            }
        }
        Ok(Values::yes())
    }

    async fn force_drop(self: &Rc<Self>, bucket: BucketId) -> Outcome {
        let master = self.master()?;
        match self.bucket_view().buckets()?.get(bucket) {
            None => yes(()),
            Some(row) if row.status == Status::Garbage => yes(master.delete(&row).await?),
            Some(row) if row.status.is_writable() => yes(master
                .while_master(master.surrender(row))
                .await
                .map_err(|fault| fault.raised())?),
            Some(row) => Err(cannot_delete(&row).raised().into()),
        }
    }

    async fn pin(self: &Rc<Self>, bucket: BucketId, status: Status) -> Result<(), Fault> {
        let (row, master) = (self.writable_row(bucket)?, self.master()?);
        if row.status == status { Ok(()) } else { master.change(&row, [row.with(status)]).await }
    }
}
