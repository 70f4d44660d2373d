//! Giving a node's actors each other's addresses, and their threads.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use actix::Context;
use actix::dev::channel::AddressReceiver;
use tokio::sync::{Semaphore, mpsc, watch};
use tracing::error;

use super::gateway::Gateway;
use super::handle::{Handle, MAX_SUBSCRIPTIONS, MAX_WRITES_IN_FLIGHT, Shared};
use super::site::{Site, Sockets};
use super::supervisor::State;
use crate::actors::checkpointer::Checkpointer;
use crate::actors::listener::Listener;
use crate::actors::manager::{ReplicasetManager, Report, Standing};
use crate::actors::sharder::Sharder;
use crate::actors::store::Publishers;
use crate::actors::store::Store;
use crate::actors::streamer::Streamer;
use crate::actors::wal_writer::WalWriter;
use crate::actors::watchdog::watch_store;
use crate::actors::{Core, Death, Shipped, Thread, mailbox};
use crate::changes::History;
use crate::config::Config;
use crate::proto::RunId;
use crate::storage::files::WalPosition;
use crate::txn::SharderState;
use crate::txn::{BucketView, Events, HostChannels, RaftState};
use crate::typed::Hooks;

/// The actors, before they run.
pub struct Parts {
    pub core: Core,
    pub has_files: bool,
    pub sockets: Option<Sockets>,
    pub handle: Handle,
    deaths: mpsc::UnboundedReceiver<Death>,
    store: (Store, AddressReceiver<Store>),
    /// For the watchdog.
    raft_state: watch::Sender<RaftState>,
    wal: (WalWriter, AddressReceiver<WalWriter>),
    checkpointer: (Checkpointer, AddressReceiver<Checkpointer>),
    streamer: (Streamer, AddressReceiver<Streamer>),
    gateway: (Gateway, AddressReceiver<Gateway>),
    /// It is made on its own thread, which it cannot leave.
    sharder: (watch::Sender<SharderState>, AddressReceiver<Sharder>),
    /// It needs the appliers' thread, which only the node's own can start.
    manager:
        (Box<dyn FnOnce(Thread) -> ReplicasetManager + Send>, AddressReceiver<ReplicasetManager>),
}

pub fn wire(
    config: Config,
    Site { directory, instance, has_files, sockets, addresses }: Site,
    hooks: Hooks,
    has_views: bool,
    state: watch::Receiver<State>,
) -> (Parts, Handle) {
    let ((store, store_mailbox), (wal, wal_mailbox)) = (mailbox(), mailbox());
    let ((checkpointer, checkpointer_mailbox), (manager, manager_mailbox)) = (mailbox(), mailbox());
    let ((streamer, streamer_mailbox), (gateway, gateway_mailbox)) = (mailbox(), mailbox());
    let (sharder, sharder_mailbox) = mailbox();
    let (publish_bucket_view, bucket_view) = watch::channel(BucketView::default());
    let (publish_sharder_state, sharder_state) = watch::channel(SharderState::default());
    let (publish_standing, standing) =
        watch::channel(Standing { is_member: has_files, ..Standing::default() });
    let (publish_events, events) = watch::channel(Events::loading(config.read_only));
    let (publish_raft_state, raft_state) = watch::channel(RaftState::default());
    let (publish_config, config) = watch::channel(Arc::new(config));
    let (publish_position, position) = watch::channel(WalPosition::default());
    let (publish_links, links) = watch::channel(Report::default());
    let (publish_history, history) = watch::channel(History::default());
    let (report_death, deaths) = mpsc::unbounded_channel();
    let core = Core {
        instance,
        run: RunId::at(SystemTime::now()),
        directory: directory.map(Arc::new),
        hooks: hooks.into(),
        store,
        wal,
        checkpointer,
        manager,
        sharder,
        bucket_view,
        sharder_state,
        config,
        standing,
        position,
        events,
        raft_state,
        cancel: Arc::default(),
        shipped: Shipped::default(),
        meters: Arc::default(),
        deaths: report_death,
    };
    let host_channels = HostChannels { view: Arc::default(), history: Box::new(publish_history) };
    // Not `core` itself, which would keep the directory locked for as long as any handle lives.
    let handle = Handle(Arc::new(Shared {
        instance,
        has_views,
        view: host_channels.view.clone(),
        history: history.clone(),
        state,
        links,
        events: core.events.clone(),
        config: core.config.clone(),
        position: core.position.clone(),
        store: core.store.clone(),
        manager: core.manager.clone(),
        checkpointer: core.checkpointer.clone(),
        streamer,
        gateway,
        #[cfg(feature = "http")]
        sharder: core.sharder.clone(),
        #[cfg(feature = "http")]
        meters: core.meters.clone(),
        #[cfg(feature = "http")]
        last_survey: Default::default(),
        credits: Semaphore::new(MAX_WRITES_IN_FLIGHT).into(),
        seats: Semaphore::new(MAX_SUBSCRIPTIONS).into(),
    }));
    let managed = core.clone();
    let manager = move |appliers| {
        ReplicasetManager::new(
            managed,
            publish_config,
            addresses,
            publish_standing,
            publish_links,
            appliers,
        )
    };
    let parts = Parts {
        store: (
            Store::new(
                core.clone(),
                Publishers {
                    events: publish_events,
                    raft_state: publish_raft_state.clone(),
                    bucket_view: publish_bucket_view,
                },
                has_views.then_some(host_channels),
            ),
            store_mailbox,
        ),
        raft_state: publish_raft_state,
        wal: (WalWriter::new(core.clone(), publish_position), wal_mailbox),
        checkpointer: (Checkpointer::new(core.clone()), checkpointer_mailbox),
        streamer: (Streamer::new(core.clone(), history), streamer_mailbox),
        gateway: (Gateway(handle.clone()), gateway_mailbox),
        sharder: (publish_sharder_state, sharder_mailbox),
        manager: (Box::new(manager), manager_mailbox),
        core,
        has_files,
        sockets,
        handle: handle.clone(),
        deaths,
    };
    (parts, handle)
}

impl Parts {
    /// On the node's own thread. Also returns where the news of a death will arrive.
    pub fn start(self) -> io::Result<(Threads, mpsc::UnboundedReceiver<Death>)> {
        let threads = [
            Thread::start("streams")?,
            Thread::start("store")?,
            Thread::start("wal")?,
            Thread::start("checkpointer")?,
            Thread::start("shards")?,
        ];
        let [streams, store, wal, checkpointer, shards] = &threads;
        streams.run_actor(self.streamer.0, self.streamer.1);
        streams.run_actor(self.gateway.0, self.gateway.1);
        store.run_actor(self.store.0, self.store.1);
        wal.run_actor(self.wal.0, self.wal.1);
        checkpointer.run_actor(self.checkpointer.0, self.checkpointer.1);
        // No work on that thread waits for the disk.
        let (appliers, watchdog) =
            (Thread::start("appliers")?, watch_store(self.core.clone(), self.raft_state));
        appliers.run(|| _ = actix_rt::spawn(watchdog));
        let (core, (sharder_state, mailbox)) = (self.core, self.sharder);
        shards.run(|| _ = Context::with_receiver(mailbox).run(Sharder::new(core, sharder_state)));
        Context::with_receiver(self.manager.1).run(self.manager.0(appliers));
        Ok((Threads(threads), self.deaths))
    }
}

pub struct Threads([Thread; 5]);

impl Threads {
    pub fn serve(
        &self,
        listeners: Vec<Listener>,
        core: &Core,
        stop_sessions: &watch::Sender<bool>,
    ) {
        let [_, store, ..] = &self.0;
        for listener in listeners {
            let serve = listener.serve(core.clone(), stop_sessions.clone());
            let serve = async {
                serve.await.unwrap_or_else(|failure| error!("a listener failed: {failure}"))
            };
            // On the Store's thread: waking another for each batch costs more than the overlap gains.
            store.run(|| _ = actix_rt::spawn(serve));
        }
    }
}
