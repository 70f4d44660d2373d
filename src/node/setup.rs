//! What an application does at every start: declaring its schema, and migrating.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::Handle;
use crate::actors::streamer::Forward;
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::{Dml, Write};
use crate::storage::schema::system;
use crate::txn::Job;
use crate::typed::schema::{Existing, Schema};
use crate::typed::{ErrorKind, Result, Transaction};

/// How often a read-only node looks whether a peer has done the work.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Setting up.
///
/// On a read-only node with peers, each of these waits for up to `replication_connect_timeout` until the
/// node can write or a peer's work has arrived, and then fails with [`ReadOnly`](ErrorKind::ReadOnly). So the
/// same code can run on every member, as long as only one is writable. With nothing to do, neither needs a
/// quorum. `declare` does not wait for new fields alone: the node adds them once it can write, unless a peer has.
impl Handle {
    /// Creates whatever [`schema`](crate::schema) declares and the node lacks.
    pub async fn declare(&self, schema: &Schema) -> Result<()> {
        let attempt = || async {
            let outcome = self.carry_out(schema).await;
            let is_refused =
                outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ReadOnly);
            let alters_space = |dml: &Dml| {
                dml.space == system::SPACE && !matches!(dml.write, Write::Insert { .. })
            };
            if is_refused && schema.plan(&self.existing().await?)?.iter().all(alters_space) {
                self.declare_once_writable(schema.clone());
                return Ok(());
            }
            outcome
        };
        self.until_done("the declared schema", attempt).await
    }

    async fn existing(&self) -> Result<Existing> {
        Ok(self.run(Job::Read, |transaction| transaction.existing()).await?.0)
    }

    async fn carry_out(&self, schema: &Schema) -> Result<()> {
        // One transaction each, since Tarantool replicas build an index only at the start of one.
        let write = |dml: Dml<'static>| async {
            self.run_job::<()>(Job::Definition(dml.into())).await.map(drop)
        };
        schema.carry_out(|| self.existing(), write).await
    }

    /// A follower that is upgraded before its leader must start, and reads its new fields as absent.
    fn declare_once_writable(&self, schema: Schema) {
        info!(
            "this node is read-only, and will declare its new fields if no peer has by the time that it can write"
        );
        let handle = self.clone();
        let declare = async move {
            while handle.writable().await.is_ok() {
                match handle.carry_out(&schema).await {
                    Err(error) if error.kind() == ErrorKind::ReadOnly => {}
                    Err(error) => return warn!("cannot declare the schema: {error}"),
                    Ok(()) => return,
                }
            }
        };
        self.0.streamer.do_send(Forward(declare.boxed()));
    }

    /// Runs `migration` as a transaction, unless one with this `name` has ever committed in the replica
    /// set. Gives its result if it ran now. It shares its names with Tarantool's `box.once`.
    ///
    /// ```
    /// # use lycosa::{Handle, Space, Update};
    /// # const SPIDERS: Space<(u64, String)> = Space::new("spiders");
    /// # async fn example(db: Handle) -> lycosa::Result<()> {
    /// db.once("lower-case names", |transaction| {
    ///     for (id, name) in transaction.select(SPIDERS)? {
    ///         transaction.update(SPIDERS, id, Update::new().set("name", name.to_lowercase()))?;
    ///     }
    ///     Ok(())
    /// })
    /// .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn once<R: Send + 'static>(
        &self,
        name: &str,
        migration: impl FnOnce(&mut Transaction) -> Result<R> + Send + 'static,
    ) -> Result<Option<R>> {
        let key = format!("once{name}");
        if self.run(Job::Read, move |transaction| Ok(transaction.has_run(&key))).await?.0 {
            return Ok(None);
        }
        let migration = Arc::new(Mutex::new(Some(migration)));
        let attempt = || {
            let (key, migration) = (format!("once{name}"), migration.clone());
            self.run(Job::Closure, move |transaction| {
                if transaction.has_run(&key) {
                    return Ok(None);
                }
                transaction.check_writable()?;
                let migration = migration.lock().unwrap_or_else(PoisonError::into_inner).take();
                // Only a migration that has made up a ReadOnly error of its own can be gone.
                let result = migration
                    .ok_or_else(|| crate::Error::abort("the migration has failed"))?(
                    transaction
                )?;
                let tuple = encoded(|out| out.array(1).str(&key));
                transaction
                    .carry_out([Dml { space: system::SCHEMA, write: Write::Insert { tuple } }])?;
                Ok(Some(result))
            })
        };
        Ok(self.until_done(&format!("the migration {name:?}"), attempt).await?.0)
    }

    async fn until_done<T, F: Future<Output = Result<T>>>(
        &self,
        what: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut waiting_since = None;
        loop {
            let (outcome, config) = (attempt().await, self.0.config.borrow().clone());
            if config.replication.is_empty()
                || !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ReadOnly)
            {
                return outcome;
            }
            let since = waiting_since.get_or_insert_with(|| {
                info!("this node is read-only, and waits for {what}");
                std::time::Instant::now()
            });
            if since.elapsed() >= config.replication_connect_timeout {
                return outcome
                    .map_err(|error| error.within(format_args!("no peer has sent {what}")));
            }
            // The wait is on the node's clock, since the host's executor may have none.
            let (wake, woken) = oneshot::channel::<()>();
            let sleep = async move {
                tokio::time::sleep(POLL_INTERVAL).await;
                drop(wake);
            };
            self.0.streamer.do_send(Forward(sleep.boxed()));
            self.while_running(woken.map(Some)).await.map(drop)?;
        }
    }
}
