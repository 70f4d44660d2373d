//! A storage's part in the cluster's schema: telling its own, and making the routers' changes.

use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::Storage;
use super::master::Master;
use crate::proto::msgpack::{self, Encode};
use crate::proto::vshard::{FIRST_BUCKET_MARK, Fault, SchemaVersion, SetId};
use crate::proto::{Code, Dml, Error};
use crate::sharding::schema::journal::{self, Entry, Failure, Progress, SchemaState};
use crate::sharding::schema::{self, Description, Kind, Tables};
use crate::storage::{Atomic, Space};
use crate::txn::Job;
use crate::typed::Transaction;

/// How often a master looks for replica sets that lack a change.
const SPREAD_INTERVAL: Duration = Duration::from_secs(1);

/// What is left to do after one transaction of a change.
enum Next {
    Nothing,
    Transaction,
    /// These may have to build an index, which no transaction can wait for.
    Definitions(Vec<Dml<'static>>),
}

/// What has come of the last [`Next::Definitions`].
type Built = Option<Result<(), Error>>;

/// The same write may well work in a moment, or on the next master.
fn may_pass(error: &Error) -> bool {
    let codes = [
        Code::READONLY,
        Code::WAL_IO,
        Code::LOADING,
        Code::SYNC_QUORUM_TIMEOUT,
        Code::SYNC_ROLLBACK,
        Code::SYNC_QUEUE_UNCLAIMED,
        Code::SYNC_QUEUE_FOREIGN,
        Code::TRANSACTION_CONFLICT,
    ];
    codes.contains(&error.code)
}

pub fn progress_in(atomic: &Atomic) -> Result<Progress, Error> {
    Ok(Progress::of(atomic.space("_schema")?).unwrap_or_default())
}

fn step(atomic: &mut Atomic, set: &SetId, built: Built) -> Result<Next, Error> {
    let mut progress = progress_in(atomic)?;
    let SchemaVersion { changes, edits: done } = progress.version;
    let entry = journal::entry(atomic.space("_schema")?, changes + 1);
    let Some(entry) = entry else { return Ok(Next::Nothing) };
    let next = journal::entry(atomic.space("_schema")?, changes + 2);
    if built.is_none() && next.is_some_and(|next| next.reverts.is_some()) {
        progress.turn_back(&entry);
        return progress.store(atomic).map(|()| Next::Transaction);
    }
    if progress.failure.is_some() {
        return Ok(Next::Nothing);
    }
    let ((range, builds), reverts) = (entry.step(done), entry.reverts.is_some());
    let start = atomic.savepoint()?;
    let made = match built {
        Some(outcome) => outcome,
        None if builds => match entry.edits[done].writes(atomic.data(), reverts) {
            Ok(writes) => return Ok(Next::Definitions(writes)),
            Err(error) => Err(error),
        },
        None => schema::apply(atomic, &entry.edits[range.clone()], reverts),
    };
    let advanced = match range.end == entry.edits.len() {
        true => SchemaVersion::after(entry.number),
        false => SchemaVersion { changes, edits: range.end },
    };
    match made {
        Ok(()) => progress.version = advanced,
        Err(error) if may_pass(&error) || !reverts && !entry.can_be_reverted() => {
            return Err(error);
        }
        Err(error) if reverts => {
            warn!("change {changes} of the schema cannot be reverted here, and stays: {error}");
            atomic.roll_back_to(&start);
            progress.version = advanced;
        }
        Err(error) => {
            atomic.roll_back_to(&start);
            progress.failure = Some(Failure::new(set, &error));
        }
    }
    progress.store(atomic).map(|()| Next::Transaction)
}

impl Storage {
    /// The spaces that have the schema, as committed at one moment.
    async fn tables(&self) -> Result<Vec<Space>, Fault> {
        let work = |it: &mut Transaction| {
            let tables = it.0.spaces().filter(|space| Kind::has_table(&space.def.name));
            Ok(Box::new(Vec::from_iter(tables.cloned())) as _)
        };
        self.run(Job::Read(Box::new(work))).await
    }

    async fn notes(&self) -> Result<Space, Fault> {
        self.run(Job::Read(Box::new(|it| Ok(Box::new(it.0.space("_schema")?.clone()))))).await
    }

    pub(super) async fn description(&self) -> Result<Description, Fault> {
        let tables = self.tables().await?;
        Ok(Tables::new(|name| tables.iter().find(|space| space.def.name == name)).describe())
    }

    pub(super) async fn schema_progress(&self) -> Result<Option<Progress>, Fault> {
        Ok(Progress::of(&self.notes().await?))
    }

    pub(super) async fn schema_state(&self, with_description: bool) -> Result<SchemaState, Fault> {
        let tables = self.tables().await?;
        let named = |name: &str| tables.iter().find(|space| space.def.name == name);
        let (description, notes) = (Tables::new(named).describe(), named("_schema"));
        let first_bucket =
            notes.and_then(|notes| notes.get(Vec::new().array(1).str(FIRST_BUCKET_MARK)));
        let first_bucket =
            first_bucket.and_then(|row| msgpack::deserialize::<(String, _)>(row.bytes()).ok());
        Ok(SchemaState {
            progress: notes.and_then(Progress::of),
            has_buckets: self.bucket_view().buckets()?.len() > 0,
            first_bucket: first_bucket.map(|(_, position)| position),
            digest: description.digest(),
            description: with_description.then_some(description),
        })
    }

    /// Gives those that it still has.
    pub(super) async fn schema_entries(&self, after: u64) -> Result<Vec<Entry>, Fault> {
        let notes = self.notes().await?;
        let numbers = after.saturating_add(1)..=Progress::of(&notes).unwrap_or_default().logged;
        let mut entries: Vec<_> =
            numbers.rev().map_while(|number| journal::entry(&notes, number)).collect();
        entries.reverse();
        Ok(entries)
    }
}

impl Master {
    /// Logs the changes, and makes all that are logged. Gives false if it has another with one of their numbers.
    pub(super) async fn make_changes(&self, entries: Vec<Entry>) -> Result<bool, Fault> {
        let _turn = self.schema_turn.lock().await;
        let logged = self.transact(move |atomic| {
            let mut progress = progress_in(atomic)?;
            entries
                .iter()
                .try_fold(true, |is_ours, entry| Ok(is_ours && progress.log(atomic, entry)?))
        });
        let (is_logged, mut built) = (logged.await?, None);
        loop {
            let (set, outcome) = (self.shard_identity.set.clone(), built.take());
            match self.transact(move |atomic| Ok(step(atomic, &set, outcome)?)).await? {
                Next::Nothing => return Ok(is_logged),
                Next::Transaction => {}
                Next::Definitions(writes) => {
                    let define = async {
                        for dml in writes {
                            self.run::<()>(Job::Definition(dml.into())).await?;
                        }
                        Ok(())
                    };
                    built = Some(define.await.map_err(|fault: Fault| fault.to_error()));
                }
            }
        }
    }

    /// Takes what it lacks of another replica set's schema, in the place of the changes that have led to that.
    pub(super) async fn copy_schema(&self, source: SchemaState) -> Result<(), Fault> {
        let _turn = self.schema_turn.lock().await;
        let progress = source.progress.unwrap_or_default();
        let description = source.description.unwrap_or_default();
        self.transact(move |atomic| {
            if Progress::of(atomic.space("_schema")?)
                .is_some_and(|own| own.logged >= progress.logged)
            {
                return Ok(());
            }
            let edits = schema::catch_up(&description, &Tables::of(atomic.data()).describe());
            let failures = schema::apply_what_fits(atomic, edits)?;
            // A grant may be on something that only the other set's release has.
            if let Some((_, error)) = failures.into_iter().find(|(kind, _)| *kind != Kind::Grant) {
                return Err(error.into());
            }
            info!("this replica set has got the cluster's schema");
            Ok(progress.store(atomic)?)
        })
        .await
    }

    /// Completes the changes that a router has left half made, and gives a new replica set the schema.
    pub(super) async fn spread_schema(&self) {
        while !matches!(self.schema_progress().await, Ok(Some(_))) {
            sleep(SPREAD_INTERVAL).await;
        }
        let mut service = self.services.start("schema");
        loop {
            let trouble = match self.is_first_with_changes().await {
                true => self.cluster().settle_schema(false).await.err(),
                false => None,
            };
            match trouble {
                Some(error) => service.retry(Some(error.message.into())).await,
                None => {
                    service.succeed();
                    sleep(SPREAD_INTERVAL).await
                }
            }
        }
    }

    /// One master is enough to ask all others.
    async fn is_first_with_changes(&self) -> bool {
        let cluster = self.cluster();
        for (_, set) in cluster.sets.range(..self.shard_identity.set.clone()).rev() {
            if set.schema_state(false).await.is_ok_and(|state| state.progress.is_some()) {
                return false;
            }
        }
        true
    }
}
