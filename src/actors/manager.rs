//! The ReplicasetManager starts and ends the Appliers and the Relays, and publishes the options.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::applier::Applier;
use super::published::Published;
use super::relay::{self, Relay};
use super::shell::{Pump, Shell, handles_input};
use super::store::{DescribeStore, Store};
use super::threads::{DeathGuard, Thread};
use crate::config::{Config, SessionOptions};
use crate::durability::{checkpoints, log};
use crate::machine::Driver;
use crate::proto::status::{Link, StatusReport};
use crate::proto::{InstanceUuid, Vclock};
use crate::replication::downstream::Downstream;
use crate::replication::links::LinkId;
use crate::replication::replicaset::{
    Effect, Input, Lifecycle, REPORT_INTERVAL, ReplicaSet, Report,
};
use crate::replication::upstream;
use crate::txn::Standing;

/// The changes that come within this time go out in one report.
const REPORT_DELAY: Duration = Duration::from_millis(50);
/// However many links change, as while a large mesh forms, no report follows another within this time.
const REPORT_PAUSE: Duration = Duration::from_millis(250);

/// The ReplicasetManager sends and publishes through these.
pub struct Outputs {
    pub store: Addr<Store>,
    pub wal: Recipient<log::Input>,
    pub checkpointer: Recipient<checkpoints::Input>,
    pub config: watch::Sender<Arc<Config>>,
    pub standing: watch::Sender<Standing>,
    pub report: watch::Sender<Report>,
    pub lifecycle: mpsc::UnboundedSender<Lifecycle>,
}

pub struct ReplicasetManager {
    driver: Driver<ReplicaSet>,
    node: Arc<Published>,
    outputs: Outputs,
    appliers: HashMap<LinkId, Addr<Applier>>,
    applier_thread: Thread,
    relays: HashMap<InstanceUuid, RelayHandle>,
    /// The peers are to hear of a change before the next report is due.
    has_news: Arc<Notify>,
    _death_guard: DeathGuard,
}

struct RelayHandle {
    address: Addr<Relay>,
    acknowledged: watch::Receiver<Option<Vclock>>,
    _thread: Thread,
}

impl ReplicasetManager {
    pub fn new(
        core: ReplicaSet,
        node: Arc<Published>,
        outputs: Outputs,
        applier_thread: Thread,
    ) -> Self {
        let (driver, _death_guard) =
            (Driver::new(core, node.clone()), node.death_guard("ReplicasetManager"));
        let (appliers, relays, has_news) = Default::default();
        Self { driver, node, outputs, appliers, applier_thread, relays, has_news, _death_guard }
    }

    /// Has the core send its reports. It does not wait long for the Store, since the peers are to hear if that is stuck.
    fn keep_reporting(&self, manager: Addr<Self>) -> impl Future<Output = ()> + use<> {
        let (store, has_news) = (self.outputs.store.clone(), self.has_news.clone());
        let mut events = self.node.events.clone();
        async move {
            loop {
                tokio::select! {
                    () = sleep(REPORT_INTERVAL - REPORT_DELAY - REPORT_PAUSE) => {}
                    () = has_news.notified() => {}
                    Ok(()) = events.changed() => {}
                }
                sleep(REPORT_DELAY).await;
                match timeout(REPORT_INTERVAL, store.send(DescribeStore)).await {
                    Ok(Ok(Some(status))) => {
                        manager.do_send(Input::SendReports(Some(status.into())))
                    }
                    // The node loads or stops.
                    Ok(_) => {}
                    Err(_) => manager.do_send(Input::SendReports(None)),
                }
                sleep(REPORT_PAUSE).await;
            }
        }
    }

    fn start_relay(&mut self, peer: InstanceUuid, core: Box<Downstream>, ctx: &mut Context<Self>) {
        let threads =
            Thread::start("relay").and_then(|it| Ok((it, relay::start_reader(self.node.clone())?)));
        let (thread, reader) = match threads {
            Ok(threads) => threads,
            Err(error) => return self.driver.handle(Input::RelayNotStarted(core, error.into())),
        };
        let (sender, acknowledged) = watch::channel(None);
        let address = thread.start_actor(Relay {
            driver: Driver::new(*core, self.node.clone()),
            store: self.outputs.store.clone(),
            manager: ctx.address().recipient(),
            checkpointer: self.outputs.checkpointer.clone(),
            reader,
            acknowledged: sender,
            node: self.node.clone(),
            listener: Default::default(),
            changes: relay::changes(&self.node),
            death_guard: self.node.death_guard("Relay"),
        });
        self.relays.insert(peer, RelayHandle { address, acknowledged, _thread: thread });
    }
}

impl Actor for ReplicasetManager {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Pump::default());
        ctx.spawn(fut::wrap_future(self.keep_reporting(ctx.address())));
    }
}

handles_input!(ReplicasetManager, Input);

impl Shell for ReplicasetManager {
    type Core = ReplicaSet;

    fn parts(&mut self) -> (&mut Driver<ReplicaSet>, &Addr<Store>) {
        (&mut self.driver, &self.outputs.store)
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        if matches!(
            effect,
            Effect::PublishConfig(_)
                | Effect::PublishReport(_)
                | Effect::StartRelay(..)
                | Effect::ForgetRelay(_)
        ) {
            self.has_news.notify_one();
        }
        match effect {
            Effect::PublishConfig(config) => {
                self.node.session_options.store(SessionOptions::of(&config).into());
                self.outputs.config.send_replace(config);
            }
            Effect::PublishStanding(standing) => _ = self.outputs.standing.send_replace(*standing),
            Effect::PublishReport(report) => _ = self.outputs.report.send_replace(report),
            Effect::StartApplier(link, core) => {
                let applier = Applier {
                    driver: Driver::new(*core, self.node.clone()),
                    store: self.outputs.store.clone(),
                    manager: ctx.address().recipient(),
                    death_guard: self.node.death_guard("Applier"),
                };
                self.appliers.insert(link, self.applier_thread.start_actor(applier));
            }
            Effect::Applier(link, input) => {
                let applier = match input {
                    upstream::Input::Close => self.appliers.remove(&link),
                    _ => self.appliers.get(&link).cloned(),
                };
                if let Some(applier) = applier {
                    applier.do_send(input);
                }
            }
            Effect::StartRelay(peer, core) => self.start_relay(peer, core, ctx),
            Effect::Relay(peer, input) => {
                if let Some(relay) = self.relays.get(&peer) {
                    relay.address.do_send(input);
                }
            }
            Effect::ForgetRelay(peer) => _ = self.relays.remove(&peer),
            Effect::Log(input) => self.outputs.wal.do_send(input),
            Effect::Checkpointer(input) => self.outputs.checkpointer.do_send(input),
            Effect::Lifecycle(event) => _ = self.outputs.lifecycle.send(event),
        }
    }
}

/// The Sharder asks for the acknowledgements of this follower, if it has a relay.
#[derive(Message)]
#[rtype(result = "Option<watch::Receiver<Option<Vclock>>>")]
pub struct WatchAcks(pub InstanceUuid);

impl Handler<WatchAcks> for ReplicasetManager {
    type Result = Option<watch::Receiver<Option<Vclock>>>;

    fn handle(&mut self, WatchAcks(peer): WatchAcks, _: &mut Context<Self>) -> Self::Result {
        Some(self.relays.get(&peer)?.acknowledged.clone())
    }
}

/// See [`ReplicaSet::upstream_to`].
#[derive(Message)]
#[rtype(result = "Option<Link>")]
pub struct DescribeUpstream(pub Option<InstanceUuid>);

impl Handler<DescribeUpstream> for ReplicasetManager {
    type Result = Option<Link>;

    fn handle(
        &mut self,
        DescribeUpstream(master): DescribeUpstream,
        _: &mut Context<Self>,
    ) -> Option<Link> {
        self.driver.core.upstream_to(master, Instant::now())
    }
}

/// See [`ReplicaSet::reports`].
#[derive(Message)]
#[rtype(result = "Vec<StatusReport>")]
pub struct DescribePeers;

impl Handler<DescribePeers> for ReplicasetManager {
    type Result = Vec<StatusReport>;

    fn handle(&mut self, _: DescribePeers, _: &mut Context<Self>) -> Self::Result {
        self.driver.core.reports(Instant::now())
    }
}

/// See [`ReplicaSet::status`].
#[derive(Message)]
#[rtype(result = "crate::proto::status::Status")]
pub struct Describe(pub Option<crate::txn::StoreStatus>);

impl Handler<Describe> for ReplicasetManager {
    type Result = MessageResult<Describe>;

    fn handle(&mut self, Describe(store): Describe, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.driver.core.status(store, &*self.node))
    }
}
