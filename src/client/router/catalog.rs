//! What the router knows of the cluster's spaces, and changing that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use itertools::Itertools;
use tokio::time::Instant;

use super::calls::{Options, Retries};
use super::{Core, Router};
use crate::client::shards::{Set, States, state_in, state_request};
use crate::config::Config;
use crate::proto::vshard::{Fault, SchemaVersion};
use crate::proto::{Code, Error, Result, msgpack};
use crate::sharding::placement::{Placement, Unplaced};
use crate::sharding::schema::journal::foremost;
use crate::sharding::schema::{Description, Edit, Kind, Scratch, soundness};
use crate::storage::Space;
use crate::storage::schema::system;

/// A request that finds the catalog older than this has it fetched again.
pub const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// One that finds it older than this waits for that.
const MAX_AGE: Duration = Duration::from_secs(5);
const FETCH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Table {
    /// It has no tuples.
    pub space: Space,
    pub placement: Placement,
    /// A sequence fills this field.
    pub generated: Option<u32>,
}

#[derive(Default, Clone)]
pub struct Catalog {
    pub tables: Arc<HashMap<String, Arc<Table>>>,
    /// The names of the collations, by their ids.
    pub collations: Arc<HashMap<u32, String>>,
    /// This is `None` until a storage has answered.
    pub description: Option<Arc<Description>>,
    digest: u64,
    version: SchemaVersion,
    /// When the last try to fetch it began, and why that failed.
    asked_at: Option<Instant>,
    trouble: Option<Fault>,
}

/// Why a read or a write has not been made.
#[derive(Debug, Clone)]
pub enum Refusal {
    NoSuchSpace(String),
    Unplaced(Unplaced),
    /// The request does not fit the space. The text is as crud has it.
    Unfit(String),
    Fault(Fault),
}

impl From<Unplaced> for Refusal {
    fn from(unplaced: Unplaced) -> Self {
        Self::Unplaced(unplaced)
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Fault(error.into())
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoSuchSpace(name) => {
                Code::NO_SUCH_SPACE.error(format!("Space '{name}' does not exist")).into()
            }
            Refusal::Unplaced(unplaced) => Error::from(unplaced).into(),
            Refusal::Unfit(problem) => Code::ILLEGAL_PARAMS.error(problem).into(),
            Refusal::Fault(fault) => fault,
        }
    }
}

/// The storage has done nothing, since it has another schema than the router, as it may while a change spreads.
pub fn is_stale(fault: &Fault) -> bool {
    let code = fault.to_error().code;
    matches!(code, Code::WRONG_SCHEMA_VERSION | Code::NO_SUCH_SPACE | Code::NO_SUCH_INDEX_NAME)
}

fn tables_of(scratch: &Scratch, config: &Config) -> HashMap<String, Arc<Table>> {
    let database = scratch.database();
    let table = |space: &Space| {
        let placement = Placement::new(database, space, &config.shard_index, config.bucket_count);
        let generated = database.binding(space.def.id).and_then(|binding| binding.field());
        (space.def.name.clone(), Arc::new(Table { space: space.clone(), placement, generated }))
    };
    database.spaces().filter(|space| !system::contains(space.def.id)).map(table).collect()
}

impl Core {
    /// Gives the catalog as a storage has had it at `since` or later.
    pub(super) fn refresh(&self, since: Instant) -> BoxFuture<'_, Result<Arc<Catalog>, Fault>> {
        // Every request's future would otherwise have room for this one, which is large.
        Box::pin(self.fetch_unless_fetched(since))
    }

    async fn fetch_unless_fetched(&self, since: Instant) -> Result<Arc<Catalog>, Fault> {
        let mut scratch = self.scratch.lock().await;
        let mut catalog = self.catalog.load_full();
        if catalog.asked_at.is_none_or(|at| at < since) {
            let asked_at = Some(Instant::now());
            let (fetched, trouble) = match self.fetch(&catalog, &mut scratch).await {
                Ok(fetched) => (fetched, None),
                Err(fault) => (None, Some(fault)),
            };
            let fetched = fetched.unwrap_or_else(|| Catalog::clone(&catalog));
            catalog = Arc::new(Catalog { asked_at, trouble, ..fetched });
            self.catalog.store(catalog.clone());
        }
        catalog.trouble.clone().map_or(Ok(catalog), Err)
    }

    /// Gives `None` if there is nothing newer than `known`.
    async fn fetch(
        &self,
        known: &Catalog,
        scratch: &mut Option<Scratch>,
    ) -> Result<Option<Catalog>, Fault> {
        let cluster = self.cluster.load_full();
        let is_up = |set: &Set| set.peers.iter().any(|peer| self.is_up(peer));
        let knows_some = known.description.is_some() && cluster.sets.values().any(|set| is_up(set));
        let ask = |set: Arc<Set>, with_description| async move {
            if knows_some && !is_up(&set) {
                return Err(Fault::unreachable_set(&set.id));
            }
            let request = state_request(with_description);
            let reply = self.read(&set, &request, Options::of_master(FETCH_TIMEOUT)).await;
            state_in(&set.id, reply.map(|(reply, _)| reply))
        };
        let (mut states, mut absence) = (States::new(), None);
        for (id, state) in cluster.for_each(None, |set| ask(set, false)).await {
            match state {
                Ok(state) => _ = states.insert(id, state),
                Err(fault) => absence = Some(fault),
            }
        }
        // A set that lags, or is new, must not make the router forget anything.
        states.retain(|_, it| absence.is_none() || it.has_buckets && it.version() >= known.version);
        let Some((first, state)) = foremost(&states) else { return absence.map_or(Ok(None), Err) };
        if known.description.is_some() && state.digest == known.digest {
            return Ok(None);
        }
        let state = ask(cluster.sets[first].clone(), true).await?;
        let (version, description) = (state.version(), state.description.unwrap_or_default());
        let scratch = match scratch {
            Some(scratch) => scratch,
            None => scratch.insert(Scratch::new()?),
        };
        scratch.follow(&description)?;
        let (tables, description) =
            (tables_of(scratch, &cluster.config).into(), Some(description.into()));
        let rows = scratch.database().space(system::COLLATION)?.tuples();
        let parse = |(id, name)| msgpack::deserialize(id).ok().zip(msgpack::deserialize(name).ok());
        let collations = Arc::new(
            rows.filter_map(|row| parse(msgpack::items(row.bytes()).next_tuple()?)).collect(),
        );
        Ok(Some(Catalog {
            tables,
            collations,
            description,
            digest: state.digest,
            version,
            ..Catalog::default()
        }))
    }

    async fn table(
        self: &Arc<Self>,
        name: &str,
        retries: &mut Retries,
    ) -> Result<Arc<Table>, Refusal> {
        let (catalog, now) = (self.catalog.load_full(), Instant::now());
        let (found, age) = (catalog.tables.get(name), catalog.asked_at.map(|at| now - at));
        match (found, age) {
            (Some(table), Some(age)) if age < REFRESH_INTERVAL => return Ok(table.clone()),
            (Some(table), Some(age)) if age < MAX_AGE => {
                if self.scratch.try_lock().is_ok() {
                    let core = self.clone();
                    self.runtime
                        .spawn(async move { core.refresh(now - REFRESH_INTERVAL).await.map(drop) });
                }
                return Ok(table.clone());
            }
            _ => {}
        }
        loop {
            match (self.refresh(Instant::now()).await, found) {
                (Ok(catalog), _) => {
                    return catalog
                        .tables
                        .get(name)
                        .cloned()
                        .ok_or_else(|| Refusal::NoSuchSpace(name.into()));
                }
                (Err(_), Some(table)) => return Ok(table.clone()),
                (Err(fault), None) if fault.to_error().code == Code::UNSUPPORTED => {
                    return Err(fault.into());
                }
                (Err(fault), None) => retries.pause(fault.undelivered()).await?,
            }
        }
    }

    /// Runs `work`, and again if it may have failed for an old definition. It is given the time that is left.
    pub(super) async fn with_table<T, F: Future<Output = Result<T, Refusal>>>(
        self: &Arc<Self>,
        name: &str,
        timeout: Duration,
        work: impl Fn(Arc<Table>, Duration) -> F,
    ) -> Result<T, Refusal> {
        let mut retries = Retries::within(timeout);
        loop {
            let table = self.table(name, &mut retries).await?;
            let refusal = match work(table.clone(), retries.left()).await {
                Err(Refusal::Fault(fault)) if !is_stale(&fault) => return Err(fault.into()),
                Err(refusal) => refusal,
                done => return done,
            };
            let catalog = self.refresh(Instant::now()).await;
            let is_same = |now: &Arc<Table>| Arc::ptr_eq(now, &table);
            if catalog.ok().is_none_or(|catalog| catalog.tables.get(name).is_some_and(is_same)) {
                let Refusal::Fault(fault) = refusal else { return Err(refusal) };
                retries.pause(fault).await?;
            }
        }
    }

    /// See [`Cluster::change_schema`](crate::client::shards::Cluster::change_schema).
    pub(super) async fn change_schema(
        &self,
        edits: impl Fn(&Description) -> Result<Vec<Edit>>,
    ) -> Result<()> {
        let (_turn, cluster) = (self.changing.lock().await, self.cluster.load_full());
        let is_in_use = |name: &str| {
            let mut logins =
                cluster.config.sharding.members().filter_map(|(.., it)| it.address.login.as_ref());
            logins.any(|(user, _)| user == name)
        };
        let checked = |description: &Description| {
            let mut edits = soundness::with_sharding_keys(description, edits(description)?);
            soundness::check(
                description,
                &edits,
                (&cluster.config.shard_index, cluster.config.bucket_count),
            )?;
            if let Some(name) = edits.iter().flat_map(Edit::users).find(|name| is_in_use(name)) {
                return Err(Code::UNSUPPORTED.error(format!(
                    "The cluster's nodes log in to each other as '{name}', so a router does not change that user; change the option sharding"
                )));
            }
            edits.extend(Vec::from_iter(
                edits.iter().flat_map(|edit| edit.marks(|kind| kind == Kind::User)),
            ));
            Ok(edits)
        };
        let changed = cluster.change_schema(checked).await;
        _ = self.refresh(Instant::now()).await;
        changed
    }
}

impl Router {
    /// Gives the schema that the storages have had at `since` or later.
    pub(crate) async fn description(&self, since: Instant) -> Result<Arc<Description>, Fault> {
        Ok(self.core.refresh(since).await?.description.clone().unwrap_or_default())
    }

    /// Whether some storage serves only vshard's own calls.
    pub(crate) async fn has_plain_storages(&self) -> bool {
        let cluster = self.core.cluster.load_full();
        let states =
            cluster.for_each(None, |set| async move { set.schema_state(false).await }).await;
        states
            .values()
            .any(|it| it.as_ref().is_err_and(|fault| fault.to_error().code == Code::UNSUPPORTED))
    }

    /// Makes the edits of someone who has seen the schema in the router's copy.
    pub(crate) async fn edit_schema(&self, edits: &[Edit], is_superuser: bool) -> Result<()> {
        let checked = |cluster: &Description| {
            let mut numbered = edits.iter().enumerate();
            numbered.try_for_each(|(at, edit)| {
                edit.check_against(&edits[..at], cluster, is_superuser)
            })?;
            Ok(edits.to_vec())
        };
        self.core.change_schema(checked).await
    }
}
