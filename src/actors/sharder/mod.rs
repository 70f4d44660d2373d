//! The Sharder: all that a storage does beyond running routers' calls, and a node's router.
//!
//! Each call and each of a master's services is a task on the Sharder's thread. They read `_bucket` from
//! what the Store publishes, and change it in transactions that first check the row to be as they saw it.

mod audit;
mod collection;
mod functions;
mod maps;
mod master;
#[cfg(feature = "http")]
mod overview;
mod rebalancer;
mod receive;
mod recovery;
mod replicas;
mod reports;
mod routing;
mod rows;
mod schema;
mod send;
mod services;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use actix::prelude::*;
use tokio::sync::{Mutex, Notify, Semaphore, watch};

use super::manager::ReplicasetManager;
use super::messages::{Client, Route, SessionAddress, ShardCall, ask};
use super::published::Published;
use super::store::Store;
use super::threads::DeathGuard;
use crate::client::Router;
use crate::client::shards::Cluster;
use crate::config::{Config, Form};
use crate::proto::vshard::{BucketId, Fault, Generation, Values};
use crate::proto::{Error, Result};
use crate::replication::replicaset;
use crate::session;
use crate::sharding::intake::Intakes;
use crate::sharding::schema::Description;
use crate::txn::Environment;
use crate::txn::{Answered, BucketView, ManagerCall, MasterEpoch, RouterRequest, SharderState};
use maps::Traffic;
#[cfg(feature = "http")]
pub use overview::DescribeCluster;
use services::Services;

/// Further transactions of the Sharder wait for one of these.
const MAX_TRANSACTIONS: usize = 256;

/// `vshard.router.info` or `vshard.storage.info`, whichever this node is. Null on any other.
#[cfg(feature = "http")]
#[derive(Message)]
#[rtype(result = "serde_json::Value")]
pub struct DescribeRole;

pub struct Sharder {
    storage: Rc<Storage>,
    /// Made at the start of a node that only routes, and on any other at the first call.
    router: Option<(Router, Arc<Config>)>,
    #[cfg(feature = "http")]
    last_overview: Rc<overview::LastOverview>,
    _death_guard: DeathGuard,
}

/// What the tasks share.
pub struct Storage {
    node: Arc<Published>,
    store: Addr<Store>,
    manager: Addr<ReplicasetManager>,
    sharder_state: watch::Sender<SharderState>,
    cluster: RefCell<Arc<Cluster>>,
    credits: Arc<Semaphore>,
    /// The last epoch in which this node has been sure of every earlier master's rows.
    synced: watch::Sender<MasterEpoch>,
    /// The buckets that a task is sending or receiving.
    marks: watch::Sender<BTreeSet<BucketId>>,
    intakes: RefCell<Intakes<SessionAddress>>,
    /// The `sent` buckets that are known to be served elsewhere.
    handed_over: RefCell<BTreeSet<(BucketId, Generation)>>,
    traffic: Rc<Traffic>,
    services: Services,
    is_rebalancer_enabled: Cell<bool>,
    is_applying_moves: Cell<bool>,
    rebalancer_wakeup: Notify,
    /// This is held while a master changes its schema for a router.
    schema_turn: Mutex<()>,
    /// The schema that a router has last copied. This is held while the copy changes.
    copied_schema: Mutex<Option<Arc<Description>>>,
}

impl Storage {
    fn bucket_view(&self) -> BucketView {
        self.node.bucket_view.borrow().clone()
    }

    fn cluster(&self) -> Arc<Cluster> {
        let (config, mut cluster) = (self.node.config(), self.cluster.borrow_mut());
        if !Arc::ptr_eq(&cluster.config, &config) {
            *cluster = cluster.reconfigured(config).into();
        }
        cluster.clone()
    }

    fn is_marked(&self, bucket: BucketId) -> bool {
        self.marks.borrow().contains(&bucket)
    }

    /// A panic in a task would otherwise go unnoticed.
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        // Each move of a large future into the runtime's task would copy it.
        let (mut death_guard, task) = (self.node.death_guard("Sharder"), Box::pin(task));
        actix_rt::spawn(async move {
            task.await;
            death_guard.release();
        });
    }

    async fn reconfigure(&self, form: Form, Values(arguments): Values) -> Result<()> {
        let call = ManagerCall::Configure(form, arguments);
        ask(|token| self.manager.do_send(replicaset::Input::Call(call, token))).await.map(drop)
    }
}

impl Sharder {
    /// This must be called on the Sharder's own thread.
    pub fn new(
        node: Arc<Published>,
        store: Addr<Store>,
        manager: Addr<ReplicasetManager>,
        sharder_state: watch::Sender<SharderState>,
    ) -> Self {
        let storage = Storage {
            sharder_state,
            cluster: RefCell::default(),
            credits: Semaphore::new(MAX_TRANSACTIONS).into(),
            synced: watch::Sender::default(),
            marks: watch::Sender::default(),
            intakes: RefCell::default(),
            handed_over: RefCell::default(),
            traffic: Rc::default(),
            services: Services::default(),
            is_rebalancer_enabled: true.into(),
            is_applying_moves: false.into(),
            rebalancer_wakeup: Notify::new(),
            schema_turn: Mutex::default(),
            copied_schema: Mutex::default(),
            node,
            store,
            manager,
        };
        Self {
            _death_guard: storage.node.death_guard("Sharder"),
            storage: storage.into(),
            router: None,
            #[cfg(feature = "http")]
            last_overview: Rc::default(),
        }
    }

    fn router(&mut self) -> Result<Router> {
        let config = self.storage.node.config();
        let router = match self.router.take() {
            Some((router, seen)) if Arc::ptr_eq(&seen, &config) => Ok(router),
            Some((router, _)) => router.reconfigure(&config).map(|()| router),
            None => Router::new(&config),
        };
        let router =
            router.map_err(|_| Fault::router_disabled("router is not configured").raised())?;
        Ok(self.router.insert((router, config)).0.clone())
    }

    /// The receiver is passed on from one wait to the next, so that no change falls in between.
    fn follow_options(
        &mut self,
        mut options: watch::Receiver<Arc<Config>>,
        ctx: &mut Context<Self>,
    ) {
        let is_router = options.borrow_and_update().is_router;
        if is_router || self.router.is_some() {
            _ = self.router();
        }
        let changed = async move { options.changed().await.map(|()| options) };
        ctx.spawn(changed.into_actor(self).map(|options, sharder, ctx| {
            if let Ok(options) = options {
                sharder.follow_options(options, ctx)
            }
        }));
    }
}

impl Actor for Sharder {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.storage.spawn(self.storage.clone().govern());
        self.follow_options(self.storage.node.config.clone(), ctx);
        if let Some(router) =
            self.storage.node.config().only_routes.then(|| self.router().ok()).flatten()
        {
            let storage = self.storage.clone();
            self.storage.spawn(async move { storage.follow_schema(router).await });
        }
    }
}

#[cfg(feature = "http")]
impl Handler<DescribeRole> for Sharder {
    type Result = ResponseFuture<serde_json::Value>;

    fn handle(&mut self, _: DescribeRole, _: &mut Context<Self>) -> Self::Result {
        let storage = self.storage.clone();
        let router = storage.node.config().is_router.then(|| self.router().ok()).flatten();
        Box::pin(async move {
            match router {
                Some(router) => router.info(),
                None => storage.describe(false).await.unwrap_or_default(),
            }
        })
    }
}

impl Handler<ShardCall> for Sharder {
    type Result = ();

    fn handle(
        &mut self,
        ShardCall { function, arguments, caller, reply }: ShardCall,
        _: &mut Context<Self>,
    ) {
        let (storage, session) = (self.storage.clone(), caller.session.clone());
        let answer = move |outcome: Result<Values>| {
            let answered = Answered::to_call(reply, outcome.as_ref().map(Values::items));
            session.do_send(session::Input::Answered(answered))
        };
        self.storage.spawn(async move {
            answer(match function.strip_prefix("vshard.storage.") {
                Some(name) => storage.serve(name, arguments, caller).await,
                None => Err(Error::no_such_procedure(&function)),
            })
        })
    }
}

impl Handler<Route> for Sharder {
    type Result = ();

    fn handle(&mut self, Route(call, token): Route, _: &mut Context<Self>) {
        let storage = self.storage.clone();
        match call.request {
            RouterRequest::Function { name, arguments } if name == "vshard.router.cfg" => {
                self.storage.spawn(async move {
                    token.deliver(
                        storage.reconfigure(Form::Router, arguments).await.map(|()| Values::none()),
                    )
                })
            }
            _ => {
                let router = self.router();
                self.storage.spawn(async move {
                    token.deliver(match &router {
                        Ok(router) => storage.route(router, call).await,
                        Err(error) => Err(error.clone()),
                    })
                })
            }
        }
    }
}
