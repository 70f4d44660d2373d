//! The router of a sharded cluster.

mod bootstrap;
mod calls;
mod catalog;
pub mod crud;
mod discovery;
pub mod holds;
mod map;
mod plain;
mod reads;
mod service;
mod typed;
mod writes;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::shards::Cluster;
use crate::config::Config;
use crate::proto::msgpack::NIL;
use crate::proto::vshard::Hash;
use crate::proto::vshard::{BucketId, Fault, FaultKind, Mode, Routed, Served, Values};
use crate::sharding::overview::Overview;
use crate::sharding::routes::{Favourite, Routes};
use crate::sharding::schema::Scratch;
use crate::typed::{Error, ErrorKind, Result, codec};
use calls::Options;
use catalog::Catalog;
pub use catalog::REFRESH_INTERVAL;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads and writes a sharded cluster as one database, and sends calls to the replica set that has a bucket. For those, the
/// storages may be vshard's too.
///
/// It runs on the tokio runtime that made it. Clones share the connections and the routes, which go
/// with the last of them.
///
/// ```no_run
/// use lycosa::schema::{Schema, SpaceSchema, Type};
/// use lycosa::{Config, Router, Space};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Spider {
///     id: u64,
///     name: String,
/// }
/// const SPIDERS: Space<Spider> = Space::new("spiders");
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let mut config = Config::default();
/// config.read_file("cluster.toml".as_ref())?;
/// let router = Router::new(&config)?;
///
/// let spiders = SpaceSchema::new(SPIDERS).field("id", Type::Unsigned).field("name", Type::String);
/// router.declare(&Schema::new().space(spiders.primary_key(["id"]))).await?;
/// router.replace(SPIDERS, &Spider { id: 7, name: "Lycosa".into() }).await?;
/// let first_ten = router.select(SPIDERS.range(1..).limit(10)).await?;
/// let count: u64 = router.crud("count", ("spiders", [("==", "name", "Lycosa")])).await?;
///
/// let bucket = router.bucket_id_strcrc32(7)?;
/// let _: bool = router.write(bucket, "feed", (7, "cricket")).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Router {
    core: Arc<Core>,
    /// The health checks and the discovery, which stop when this is dropped.
    chores: Arc<Mutex<JoinSet<()>>>,
    options: Options,
}

struct Core {
    cluster: ArcSwap<Cluster>,
    routes: Mutex<Routes>,
    /// Starts the next round of discovery.
    wakeup: Notify,
    /// Numbers the map refs, and the reads that take turns.
    counter: AtomicUsize,
    runtime: tokio::runtime::Handle,
    all_buckets: Served,
    catalog: ArcSwap<Catalog>,
    /// The catalog is made from this, which is held while that is fetched.
    scratch: tokio::sync::Mutex<Option<Scratch>>,
    /// This is held during a change of the schema.
    changing: tokio::sync::Mutex<()>,
    leases: Mutex<holds::Leases>,
}

impl Core {
    fn routes(&self) -> MutexGuard<'_, Routes> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn invalid(problem: &str) -> Error {
    Error::new(ErrorKind::Invalid, problem)
}

impl Router {
    /// Takes `sharding`, `bucket_count` and the routers' other options from `config`. It connects in the background.
    pub fn new(config: &Config) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| invalid("a Router must be made within a tokio runtime"))?;
        let (cluster, wakeup, counter, catalog, scratch, changing, leases) = Default::default();
        let core = Core {
            cluster,
            routes: Routes::new(config.bucket_count).into(),
            wakeup,
            counter,
            runtime,
            all_buckets: Served::of((1..=config.bucket_count).map(BucketId)),
            catalog,
            scratch,
            changing,
            leases,
        };
        let router = Self {
            core: core.into(),
            chores: Arc::default(),
            options: Options::within(DEFAULT_TIMEOUT),
        };
        router.reconfigure(config).map(|()| router)
    }

    /// Changes the options of all clones. Calls in progress go on, and so do the connections and routes that are still
    /// good.
    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        let mut chores = self.chores.lock().unwrap_or_else(PoisonError::into_inner);
        if config.sharding.sets.is_empty() {
            return Err(invalid("a router needs the option 'sharding'"));
        }
        if self.core.routes().iter().count() != config.bucket_count as usize {
            return Err(invalid("bucket_count is fixed for the life of a cluster"));
        }
        let cluster = Arc::new(self.core.cluster.load().reconfigured(config.clone().into()));
        self.core.cluster.store(cluster.clone());
        self.core.routes().retain(|set| cluster.sets.contains_key(set));
        *chores = discovery::start(&self.core, &cluster);
        Ok(())
    }

    /// A clone whose calls give up after this long, retries included. The default is 10 seconds.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        let timeout = timeout.min(Duration::from_secs(86_400));
        Self { options: Options { timeout, ..self.options }, ..self.clone() }
    }

    /// A clone whose reads go to a master only if no replica is fit. They may then miss the latest writes.
    #[must_use]
    pub fn preferring_replicas(&self) -> Self {
        Self { options: Options { favourite: Favourite::Replica, ..self.options }, ..self.clone() }
    }

    /// A clone whose reads take turns among the fit members, instead of going to the nearest.
    #[must_use]
    pub fn balancing(&self) -> Self {
        Self { options: Options { is_balanced: true, ..self.options }, ..self.clone() }
    }

    /// The option.
    pub fn bucket_count(&self) -> u32 {
        self.core.cluster.load().config.bucket_count
    }

    /// The bucket of a key, as vshard's function of this name gives it. A Rust tuple is a key of several parts.
    pub fn bucket_id_strcrc32(&self, key: impl Serialize) -> Result<BucketId> {
        self.bucket_id(Hash::OfText, &key)
    }

    /// The same with vshard's other function. A cluster must keep to one of them.
    pub fn bucket_id_mpcrc32(&self, key: impl Serialize) -> Result<BucketId> {
        self.bucket_id(Hash::OfMessagePack, &key)
    }

    fn bucket_id(&self, hash: Hash, key: &impl Serialize) -> Result<BucketId> {
        hash.bucket(&codec::encode_value(key)?, self.bucket_count())
            .map_err(|error| invalid(&error.message))
    }

    /// Deals out the buckets of a new cluster by weight. Gives `false`, and does nothing, if it has them already.
    pub async fn bootstrap(&self) -> Result<bool> {
        match self.core.bootstrap(self.options.timeout).await {
            Err(fault) if fault.is(FaultKind::NON_EMPTY) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// Calls `function` on the master that has `bucket`, and gives its first result.
    ///
    /// The function is a [procedure](crate::Builder::procedure), or a method such as `box.space.NAME:replace`.
    /// Its `arguments` are a Rust tuple or array. The call is repeated only where it certainly was not carried
    /// out, so it can end with [`OutcomeUnknown`](ErrorKind::OutcomeUnknown).
    pub async fn write<R: DeserializeOwned>(
        &self,
        bucket: BucketId,
        function: &str,
        arguments: impl Serialize,
    ) -> Result<R> {
        self.call(bucket, Mode::Write, function, arguments_of(&arguments)?).await
    }

    /// This is like [`write`](Self::write), on the nearest member that answers. It may run on more than one.
    pub async fn read<R: DeserializeOwned>(
        &self,
        bucket: BucketId,
        function: &str,
        arguments: impl Serialize,
    ) -> Result<R> {
        self.call(bucket, Mode::Read, function, arguments_of(&arguments)?).await
    }

    async fn call<R: DeserializeOwned>(
        &self,
        bucket: BucketId,
        mode: Mode,
        function: &str,
        arguments: Vec<u8>,
    ) -> Result<R> {
        crate::sharding::reach::check_mode(function, mode)?;
        let routed = Routed { bucket, mode, function, arguments: &arguments };
        first(&self.core.call(&routed, self.options).await?.checked()?)
    }

    /// Calls `function` on every master while no bucket can move, so that it meets each row once. Gives the
    /// results by replica set. If it fails, it may have run on some of them.
    pub async fn map<R: DeserializeOwned>(
        &self,
        function: &str,
        arguments: impl Serialize,
    ) -> Result<BTreeMap<String, R>> {
        self.map_over(None, function, arguments_of(&arguments)?).await
    }

    /// This is like [`map`](Self::map), on just the masters that have these buckets.
    pub async fn map_buckets<R: DeserializeOwned>(
        &self,
        buckets: &[BucketId],
        function: &str,
        arguments: impl Serialize,
    ) -> Result<BTreeMap<String, R>> {
        self.map_over(Some(buckets), function, arguments_of(&arguments)?).await
    }

    async fn map_over<R: DeserializeOwned>(
        &self,
        buckets: Option<&[BucketId]>,
        function: &str,
        arguments: Vec<u8>,
    ) -> Result<BTreeMap<String, R>> {
        let mapped = self
            .core
            .map(buckets, function, |_| Values(arguments.clone()), self.options.timeout)
            .await;
        let results = mapped.map_err(|(fault, _)| fault)?;
        results.into_iter().map(|(set, results)| Ok((set.into(), first(&results)?))).collect()
    }

    /// What the router knows to be wrong, in words: sets that it cannot reach, and buckets that are missing or doubled.
    pub fn alerts(&self) -> Vec<String> {
        self.core.alerts().iter().map(ToString::to_string).collect()
    }

    /// Gives what `lycosa shards` shows.
    #[doc(hidden)]
    pub async fn overview(&self) -> Overview {
        self.core.cluster.load_full().overview().await
    }
}

/// `()` stands for none.
fn arguments_of(arguments: &impl Serialize) -> Result<Vec<u8>> {
    codec::encode_list(arguments).or_else(|error| match codec::encode_value(arguments) {
        Ok(value) if value == NIL => Ok(Values::none().0),
        _ => Err(error),
    })
}

fn first<R: DeserializeOwned>(results: &Values) -> Result<R> {
    codec::decode_value(results.raw(0))
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let error = Self::from(fault.to_error()).for_router();
        let kind = match () {
            () if fault.is_in_doubt() => ErrorKind::OutcomeUnknown,
            () if fault.is(FaultKind::BUCKET_IS_CORRUPTED) => ErrorKind::BucketDoubled,
            () if fault.is_of_sharding() || fault.is_undelivered() => ErrorKind::Unavailable,
            () => return error,
        };
        Self::new(kind, error.into_wire().message)
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router")
            .field("replicasets", &self.core.cluster.load().sets.keys())
            .finish_non_exhaustive()
    }
}
