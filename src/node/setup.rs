//! What an application does at every start: declaring its schema, and migrating.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::Handle;
use crate::actors::streamer::Forward;
use crate::proto::{Dml, Write};
use crate::storage::schema::system;
use crate::txn::Job;
use crate::typed::schema::{Existing, Migration, Schema, carry_out};
use crate::typed::{Error, ErrorKind, Position, Result, Transaction, Work};

/// How often a read-only node looks whether a peer has done the work.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_DEFERRED: usize = 1024;

/// The declarations and migrations that have returned without being done.
#[derive(Default)]
pub(super) struct Deferred {
    /// The oldest is the first.
    steps: VecDeque<Step>,
    /// One of them has failed. A later migration may build on it, and so must not run.
    failure: Option<Error>,
}

struct Step {
    what: String,
    attempt: Box<dyn Fn(Handle) -> BoxFuture<'static, Result<()>> + Send + Sync>,
}

/// A migration's closure before it has run, and its result after that.
struct Once<R> {
    migration: Migration,
    work: Mutex<Option<Work<R>>>,
    result: Mutex<Option<R>>,
}

fn lock<T>(slot: &Mutex<T>) -> MutexGuard<'_, T> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<R> Once<R> {
    /// It has run here, and its commit has failed or is in doubt. Taking the lead would then only disturb a peer that runs it.
    fn is_spent(&self) -> bool {
        lock(&self.work).is_none() && lock(&self.result).is_none()
    }

    fn run(&self, transaction: &mut Transaction) -> Result<Vec<Dml<'static>>> {
        if !self.migration.has_committed(&transaction.existing()?) {
            let undone = || {
                Error::abort("the migration was undone when its node lost the lead; start again")
            };
            let work = lock(&self.work).take().ok_or_else(undone)?;
            let result = self.migration.run(transaction, work)?;
            *lock(&self.result) = Some(result);
        }
        self.migration.remainder(&transaction.existing()?)
    }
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
            let is_behind = self.finish_deferred().await.is_ok_and(|is_done| !is_done);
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
    /// | Is any other, or this handle is [`local`](Self::local) | Gives `None`. It runs the migration once it can write, unless a peer has by then. If it fails then, so does every later `once` |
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
            if self.finish_deferred().await? {
                let Err(error) = self.try_migration(&once).await else {
                    return Ok(lock(&once.result).take());
                };
                let term = self.0.events.borrow().state.election_state.vote.term;
                let is_led =
                    error.kind() == ErrorKind::ReadOnly && !self.possible_leaders().is_empty();
                led_since = led_since
                    .filter(|(known, _)| *known == term)
                    .or(Some((term, Instant::now())))
                    .filter(|_| is_led);
                if once.is_spent()
                    || led_since.is_none_or(|(_, since)| since.elapsed() < self.time_for_leader())
                {
                    self.pause_after(error, &what, since).await?;
                    continue;
                }
                if self.can_lead() && self.1.is_some() {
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
        if !once.migration.has_committed(&self.existing().await?) {
            let shared = once.clone();
            let ran = self.run_job::<()>(Job::Migration(Box::new(move |it| shared.run(it)))).await;
            ran.inspect_err(|_| *lock(&once.result) = None)?;
        }
        let remainder = |existing: &Existing| once.migration.remainder(existing);
        let advise = |error: Error| {
            match error.kind() {
            ErrorKind::Invalid | ErrorKind::DuplicateKey => error.advising(
                "the migration has committed, and a later row does not fit its declaration; mend that row, and the next start finishes it",
            ),
            _ => error,
        }
        };
        carry_out(remainder, || self.existing(), |dml| self.define(dml)).await.map_err(advise)
    }

    /// Gives `error` back, unless it is worth another try.
    async fn pause_after(&self, error: Error, what: &str, since: Instant) -> Result<()> {
        let config = self.0.config.borrow().clone();
        if !self.expects_leader() || !may_pass_off(&error) {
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
        let steps = &mut self.0.deferred.lock().await.steps;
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
                if handle.finish_deferred().await.unwrap_or(true) {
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
    async fn finish_deferred(&self) -> Result<bool> {
        let Deferred { steps, failure } = &mut *self.0.deferred.lock().await;
        while let Some(Step { what, attempt }) = steps.front() {
            match attempt(self.clone()).await {
                Ok(()) => _ = steps.pop_front(),
                Err(error) if may_pass_off(&error) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Stopped => {
                    steps.clear();
                    return Err(error);
                }
                Err(error) => {
                    let error = error.within(format_args!(
                        "{what} has failed, and no later migration is tried; mend it and restart"
                    ));
                    error!("{error}");
                    *failure = Some(error);
                    steps.clear();
                }
            }
        }
        failure.clone().map_or(Ok(true), Err)
    }
}
