//! What an application does at every start: declaring its schema, and migrating.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::Handle;
use crate::actors::streamer::Forward;
use crate::config::ElectionMode;
use crate::proto::{Dml, Write};
use crate::storage::schema::system;
use crate::txn::Job;
use crate::typed::schema::{Existing, Migration, Schema};
use crate::typed::{Error, ErrorKind, Position, Result, Transaction, Work};

/// How often a read-only node looks whether a peer has done the work.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_DEFERRED: usize = 1024;

/// The declarations and migrations that have returned without being done, oldest first.
pub(super) type Deferred = tokio::sync::Mutex<VecDeque<Step>>;

pub(super) struct Step {
    what: String,
    attempt: Box<dyn Fn(Handle) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

/// A migration's closure before it has run, and its result after that.
struct Once<R> {
    migration: Migration,
    work: Mutex<Option<Work<R>>>,
    result: Mutex<Option<R>>,
}

fn take<T>(slot: &Mutex<Option<T>>) -> Option<T> {
    slot.lock().unwrap_or_else(PoisonError::into_inner).take()
}

/// Another try may succeed, or find that a peer has done it.
fn may_pass_off(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ReadOnly | ErrorKind::AccessDenied | ErrorKind::OutcomeUnknown
    )
}

/// Setting up.
///
/// Every member can call these at every start, in any order, beside members that run an older or a newer program. With
/// nothing to do, neither needs a leader. Otherwise they wait for one for up to `replication_connect_timeout`, and then
/// fail with [`ReadOnly`](ErrorKind::ReadOnly).
impl Handle {
    /// Creates whatever [`schema`](crate::schema) declares and the replica set lacks. A follower has the leader do that.
    ///
    /// If only fields are missing and no leader takes the change, it returns, and the node keeps trying.
    pub async fn declare(&self, schema: &Schema) -> Result<()> {
        let (schema, mut since) = (Arc::new(schema.clone()), Instant::now());
        loop {
            let is_behind = !self.finish_deferred().await;
            let Err(error) = self.try_declare(&schema).await else { return Ok(()) };
            let alters_space = |dml: &Dml| {
                dml.space == system::SPACE && !matches!(dml.write, Write::Insert { .. })
            };
            let is_deferred = match error.kind() {
                ErrorKind::ReadOnly | ErrorKind::AccessDenied => {
                    schema.plan(&self.existing().await?)?.iter().all(alters_space)
                }
                // It may need a migration that is yet to run.
                ErrorKind::Invalid | ErrorKind::DuplicateKey | ErrorKind::SchemaMismatch => {
                    is_behind
                }
                // This node may be building the index that the leader has.
                ErrorKind::OutcomeUnknown if !self.is_writable() => {
                    since = Instant::now();
                    false
                }
                _ => false,
            };
            if is_deferred {
                let attempt = move |handle: Self| {
                    let schema = schema.clone();
                    async move { handle.try_declare(&schema).await }.boxed()
                };
                return self
                    .defer(Step { what: "the declared schema".into(), attempt: Box::new(attempt) })
                    .await;
            }
            self.pause_after(error, "the declared schema", since).await?;
        }
    }

    async fn existing(&self) -> Result<Existing> {
        Ok(self.run(Job::Read, |transaction| transaction.existing()).await?.0)
    }

    /// Each is a transaction, since Tarantool replicas build an index only at the start of one.
    async fn define(&self, dml: Dml<'static>) -> Result<()> {
        self.run_job::<()>(Job::Definition(dml.into())).await.map(drop)
    }

    async fn try_declare(&self, schema: &Arc<Schema>) -> Result<()> {
        let local = || async {
            schema.carry_out(|| self.existing(), |dml| self.define(dml)).await?;
            Ok(((), Position::default()))
        };
        let remote = |leader: crate::Client| {
            let schema = schema.clone();
            async move { leader.declare(&schema).await }
        };
        let hasty =
            Self(self.0.clone(), self.1.map(|_| self.0.config.borrow().replication_timeout));
        hasty.on_leader(local, remote).await.map(drop).map_err(Error::for_host)
    }

    /// Runs `migration` as a transaction, unless one with this `name` has ever committed in the replica
    /// set. Gives its result if it ran now. It shares its names with Tarantool's `box.once`.
    ///
    /// It may [declare](Transaction::declare) before and after it writes. So it can add a field, fill it and index it:
    ///
    /// ```
    /// # use lycosa::schema::{Schema, SpaceSchema, Type};
    /// # use lycosa::{Node, Space, Update};
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Spider {
    ///     id: u64,
    ///     name: String,
    ///     genus: String,
    /// }
    ///
    /// const SPIDERS: Space<Spider> = Space::new("spiders");
    /// const BEFORE: Space<(u64, String)> = Space::new("spiders");
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let node = Node::builder().in_memory().start()?;
    /// # let db = node.handle();
    /// # let old = SpaceSchema::new(BEFORE).field("id", Type::Unsigned).field("name", Type::String);
    /// # db.declare(&Schema::new().space(old.primary_key(["id"]))).await?;
    /// # db.insert(BEFORE, &(1, "Lycosa tarantula".into())).await?;
    /// db.once("add the genus", |transaction| {
    ///     let spiders = SpaceSchema::of(SPIDERS).primary_key(["id"]).index("genus", ["genus"]);
    ///     transaction.declare(&Schema::new().space(spiders))?;
    ///     for (id, name) in transaction.select(BEFORE)? {
    ///         transaction.update(BEFORE, id, Update::new().set("genus", name.split(' ').next()))?;
    ///     }
    ///     Ok(())
    /// })
    /// .await?;
    /// assert_eq!(db.count(SPIDERS.index("genus").matching("Lycosa"))?, 1);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// A closure cannot be passed to the leader, whose program may be older. A follower waits for the leader to run
    /// it, for about three times `replication_timeout`. After that:
    ///
    /// | The follower | It |
    /// |---|---|
    /// | Is a `candidate` | Takes the lead, as [`promote`](Self::promote) does, and runs the migration |
    /// | Is any other, or this handle is [`local`](Self::local) | Gives `None`. It runs the migration once it can write, unless a peer has by then |
    pub async fn once<R: Send + 'static>(
        &self,
        name: &str,
        migration: impl FnOnce(&mut Transaction) -> Result<R> + Send + 'static,
    ) -> Result<Option<R>> {
        let work = Mutex::new(Some(Box::new(migration) as Work<R>));
        let once =
            Arc::new(Once { migration: Migration::named(name), work, result: Mutex::default() });
        let (what, since) = (format!("the migration {name:?}"), Instant::now());
        let mut led_since = None;
        loop {
            let is_behind = !self.finish_deferred().await;
            if !is_behind {
                let Err(error) = self.try_migration(&once).await else {
                    return Ok(take(&once.result));
                };
                let term = self.0.events.borrow().state.election_state.vote.term;
                let is_led =
                    error.kind() == ErrorKind::ReadOnly && !self.possible_leaders().is_empty();
                led_since = led_since
                    .filter(|(known, _)| *known == term)
                    .or(Some((term, Instant::now())))
                    .filter(|_| is_led);
                if led_since.is_none_or(|(_, since)| since.elapsed() < self.time_for_leader()) {
                    self.pause_after(error, &what, since).await?;
                    continue;
                }
                let config = self.0.config.borrow().clone();
                if config.election_mode == ElectionMode::Candidate
                    && !config.read_only
                    && self.1.is_some()
                {
                    info!("the leader has not run {what}, so this node takes the lead to run it");
                    if let Err(error) = self.promote().await {
                        info!("this node has not taken the lead: {error}");
                        self.pause_after(
                            Error::new(ErrorKind::ReadOnly, error.to_string()),
                            &what,
                            since,
                        )
                        .await?;
                    }
                    led_since = None;
                    continue;
                }
            }
            let attempt = move |handle: Self| {
                let once = once.clone();
                async move { handle.try_migration(&once).await }.boxed()
            };
            return self.defer(Step { what, attempt: Box::new(attempt) }).await.map(|()| None);
        }
    }

    /// The time is longer for each id, so that two followers with the same migration do not both stand.
    fn time_for_leader(&self) -> Duration {
        let id = self.0.events.borrow().membership.id_of(self.0.instance).map_or(0, |id| id.get());
        let config = self.0.config.borrow();
        (config.replication_timeout * (10 + u32::from(id)) / 4)
            .min(config.replication_connect_timeout / 2)
    }

    async fn try_migration<R: Send + 'static>(&self, once: &Arc<Once<R>>) -> Result<()> {
        let migration = once.migration.clone();
        let remainder = match self.run(Job::Read, move |it| migration.remainder(it)).await?.0 {
            Some(remainder) => remainder,
            None => {
                let shared = once.clone();
                let run = move |transaction: &mut Transaction| {
                    let mut result = None;
                    if shared.migration.remainder(transaction)?.is_none() {
                        let undone = || {
                            Error::abort(
                                "the migration was undone when its node lost the lead; start again",
                            )
                        };
                        result = Some(
                            shared
                                .migration
                                .run(transaction, take(&shared.work).ok_or_else(undone)?)?,
                        );
                    }
                    Ok((result, shared.migration.remainder(transaction)?.unwrap_or_default()))
                };
                let ((result, remainder), _) = self.run(Job::Write, run).await?;
                *once.result.lock().unwrap_or_else(PoisonError::into_inner) = result;
                remainder
            }
        };
        for dml in remainder {
            self.define(dml).await?;
        }
        Ok(())
    }

    /// Gives `error` back, unless it is worth another try.
    async fn pause_after(&self, error: Error, what: &str, since: Instant) -> Result<()> {
        let config = self.0.config.borrow().clone();
        if config.replication.is_empty() || !may_pass_off(&error) {
            return Err(error);
        }
        if since.elapsed() >= config.replication_connect_timeout {
            return Err(error.within(format_args!("no peer has sent {what}")));
        }
        let pause = if error.kind() == ErrorKind::ReadOnly {
            POLL_INTERVAL
        } else {
            config.replication_timeout / 4
        };
        self.on_node(async move { sleep(pause).await }).await
    }

    /// A follower that is upgraded before its leader must start.
    async fn defer(&self, step: Step) -> Result<()> {
        let mut steps = self.0.deferred.lock().await;
        if steps.len() >= MAX_DEFERRED {
            let problem = format!(
                "{MAX_DEFERRED} declarations and migrations wait for this node to lead; call each once"
            );
            return Err(Error::new(ErrorKind::Limit, problem));
        }
        info!(
            "this node is read-only, and goes on without {}; it carries that out once it can, unless a peer has",
            step.what
        );
        steps.push_back(step);
        let handle = self.clone();
        let finish = async move {
            loop {
                let period = handle.0.config.borrow().replication_timeout;
                sleep(POLL_INTERVAL).await;
                _ = timeout(period, handle.writable()).await;
                if handle.finish_deferred().await {
                    return;
                }
            }
        };
        if steps.len() == 1 {
            self.0.streamer.do_send(Forward(finish.boxed()));
        }
        Ok(())
    }

    /// Does as many of them as it can, in order. Returns whether none is left.
    async fn finish_deferred(&self) -> bool {
        let mut steps = self.0.deferred.lock().await;
        while let Some(Step { what, attempt }) = steps.front() {
            match attempt(self.clone()).await {
                Ok(()) => _ = steps.pop_front(),
                Err(error) if may_pass_off(&error) => return false,
                Err(error) => {
                    if error.kind() != ErrorKind::Stopped {
                        error!(
                            "{what} has failed, and what came after it is not tried; mend it and restart: {error}"
                        );
                    }
                    steps.clear();
                }
            }
        }
        true
    }
}
