//! Giving a node's actors the addresses that each needs, and their threads.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::SystemTime;
use std::{io, thread};

use actix::{Addr, Context};
use actix_rt::ArbiterHandle;
use arc_swap::ArcSwap;
use tokio::sync::{Semaphore, mpsc, watch};
use tracing::info;

use super::error::Cause;
use super::gateway::Gateway;
use super::handle::{Handle, MAX_SUBSCRIPTIONS, MAX_WRITES_IN_FLIGHT, Shared};
use super::memory;
use super::passing::Passing;
use super::scripts::{self, Script};
use super::site::{Site, Sockets};
use super::supervisor::State;
use crate::actors::checkpointer::Checkpointer;
use crate::actors::comparer::Comparer;
use crate::actors::io_threads::IoThreads;
use crate::actors::listener::Listener;
use crate::actors::manager::{self, ReplicasetManager};
use crate::actors::session::Handles;
use crate::actors::sharder::Sharder;
use crate::actors::store::{self, Store};
use crate::actors::streamer::Streamer;
use crate::actors::wal_writer::{WalWriter, choose_disk};
use crate::actors::watchdog::watch_store;
use crate::actors::{Death, Published, Thread, mailbox};
use crate::changes::History;
use crate::client::DEFAULT_TIMEOUT;
use crate::config::{Config, SessionOptions};
use crate::durability::checkpoints::CheckpointerCore;
use crate::durability::log::LogCore;
use crate::machine::Driver;
use crate::proto::RunId;
use crate::replication::replicaset::{Lifecycle, ReplicaSet, Report, initial_standing};
use crate::txn::{Audience, Events, Resources};
use crate::typed::Hooks;

/// A node before it runs.
pub struct Parts {
    pub handle: Handle,
    pub handles: Handles,
    pub sockets: Option<Sockets>,
    pub deaths: mpsc::UnboundedReceiver<Death>,
    pub lifecycle: mpsc::UnboundedReceiver<Lifecycle>,
    /// The node's script stops it through this.
    pub exits: mpsc::UnboundedReceiver<Cause>,
    /// This starts the actors. It must be called on the node's own thread, where the manager will run.
    pub start: Box<dyn FnOnce() -> io::Result<Threads> + Send>,
}

pub fn wire(
    config: Config,
    site: Site,
    hooks: Hooks,
    has_views: bool,
    state: watch::Receiver<State>,
    (script, store_thread): (Script, Option<ArbiterHandle>),
) -> Parts {
    let Site { directory, instance, has_files, sockets, addresses } = site;
    let standing = watch::Sender::new(initial_standing(directory.as_ref().filter(|_| has_files)));
    let events = watch::Sender::new(Events::loading(config.read_only));
    let io_threads =
        config.io_threads_on(thread::available_parallelism().map_or(1, NonZeroUsize::get));
    let session_options = ArcSwap::from_pointee(SessionOptions::of(&config));
    let (config, report) =
        (watch::Sender::new(Arc::new(config)), watch::Sender::new(Report::default()));
    let (position, raft_state) = (watch::Sender::default(), watch::Sender::default());
    let (bucket_view, sharder_state) = (watch::Sender::default(), watch::Sender::default());
    let (report_death, deaths) = mpsc::unbounded_channel();
    let (report_lifecycle, lifecycle) = mpsc::unbounded_channel();
    let passing = Passing::new(hooks.peer_token);
    let node = Arc::new(Published {
        resources: Resources::new(instance, RunId::at(SystemTime::now()), directory, hooks),
        config: config.subscribe(),
        session_options,
        standing: standing.subscribe(),
        position: position.subscribe(),
        growth: Default::default(),
        events: events.subscribe(),
        raft_state: raft_state.subscribe(),
        bucket_view: bucket_view.subscribe(),
        sharder_state: sharder_state.subscribe(),
        deaths: report_death,
    });

    let ((store, store_mailbox), (wal, wal_mailbox)) = (mailbox::<Store>(), mailbox::<WalWriter>());
    let (checkpointer, checkpointer_mailbox) = mailbox::<Checkpointer>();
    let (manager, manager_mailbox) = mailbox::<ReplicasetManager>();
    let (sharder, sharder_mailbox) = mailbox::<Sharder>();
    let (comparer, comparer_mailbox) = mailbox::<Comparer>();
    let ((streamer, streamer_mailbox), (gateway, gateway_mailbox)) = (mailbox(), mailbox());
    let (publish_history, history) = watch::channel(History::default());
    let audience = match (has_views, io_threads) {
        (true, _) => Audience::Host(Box::new(publish_history)),
        (false, 0) => Audience::Nobody,
        (false, _) => Audience::Sessions,
    };

    // A handle must not hold `node`, which would keep the directory locked for as long as any handle lives.
    let shared = Shared {
        instance,
        has_views,
        view: if has_views { node.resources.view.clone() } else { Arc::default() },
        history: history.clone(),
        state,
        links: report.subscribe(),
        events: events.subscribe(),
        config: config.subscribe(),
        position: position.subscribe(),
        store: store.clone(),
        manager: manager.clone(),
        checkpointer: checkpointer.clone(),
        streamer,
        gateway,
        #[cfg(feature = "http")]
        sharder: sharder.clone(),
        #[cfg(feature = "http")]
        meters: node.resources.meters.clone(),
        #[cfg(feature = "http")]
        last_survey: Default::default(),
        credits: Semaphore::new(MAX_WRITES_IN_FLIGHT).into(),
        seats: Semaphore::new(MAX_SUBSCRIPTIONS).into(),
        passing,
        deferred: Default::default(),
    };
    let handle = Handle(shared.into(), Some(DEFAULT_TIMEOUT));
    let handles = Handles {
        node: node.clone(),
        store: store.clone(),
        manager: manager.clone().recipient(),
        stop: watch::Sender::new(false),
        listeners: Default::default(),
        io_threads: IoThreads::up_to(io_threads),
    };
    let callees = store::Callees {
        store: store.clone(),
        checkpointer: checkpointer.clone().recipient(),
        manager: manager.clone().recipient(),
        router: sharder.clone().recipient(),
    };
    let ((report_exit, exits), for_scripts) = (mpsc::unbounded_channel(), handles.clone());
    let store_outputs = store::Outputs {
        callees,
        wal: wal.clone().recipient(),
        comparer,
        sharder: sharder.recipient(),
        events,
        raft_state: raft_state.clone(),
        bucket_view,
    };
    let manager_outputs = manager::Outputs {
        store: store.clone(),
        wal: wal.recipient(),
        checkpointer: checkpointer.clone().recipient(),
        config,
        standing,
        report,
        lifecycle: report_lifecycle,
    };
    let gateway = Gateway::new(handle.clone());

    let start = move || {
        if io_threads > 0 {
            info!("up to {io_threads} I/O threads will serve the clients");
        }
        let threads = Threads {
            io: for_scripts.io_threads.clone(),
            streams: Thread::start("streams")?,
            store: store_thread
                .map_or_else(|| Thread::start("store"), |thread| Ok(thread.into()))?,
            wal: Thread::start("wal")?,
            checkpointer: Thread::start("checkpointer")?,
            shards: Thread::start("shards")?,
            comparer: Thread::start("comparer")?,
        };
        let appliers = Thread::start("appliers")?;
        threads.streams.run_actor(Streamer::new(node.clone(), history), streamer_mailbox);
        threads.streams.run_actor(gateway, gateway_mailbox);
        threads.store.run(move || {
            let (node, callees) = (for_scripts.node.clone(), store_outputs.callees.clone());
            let scripts = scripts::start(script, for_scripts, callees, report_exit);
            Context::with_receiver(store_mailbox).run(Store::new(
                node,
                store_outputs,
                audience,
                scripts,
            ));
        });
        threads.wal.run_actor(wal_writer(&node, &store, checkpointer, position), wal_mailbox);
        threads
            .checkpointer
            .run_actor(new_checkpointer(&node, &store, &manager), checkpointer_mailbox);
        // No work on the appliers' thread waits for the disk.
        let watchdog = watch_store(node.clone(), store.clone(), raft_state);
        appliers.run(|| _ = actix_rt::spawn(watchdog));
        let (shared, own_store) = (node.clone(), store.clone());
        threads.comparer.run(|| {
            _ = Context::with_receiver(comparer_mailbox).run(Comparer::new(shared, own_store))
        });
        let (core, shared) =
            (ReplicaSet::new(&*node, addresses, memory::default_quota()), node.clone());
        threads.shards.run(|| {
            Context::with_receiver(sharder_mailbox).run(Sharder::new(
                shared,
                store,
                manager,
                sharder_state,
            ));
        });
        Context::with_receiver(manager_mailbox).run(ReplicasetManager::new(
            core,
            node,
            manager_outputs,
            appliers,
        ));
        Ok(threads)
    };
    Parts { handle, handles, sockets, deaths, lifecycle, exits, start: Box::new(start) }
}

fn wal_writer(
    node: &Arc<Published>,
    store: &Addr<Store>,
    checkpointer: Addr<Checkpointer>,
    position: watch::Sender<crate::storage::files::WalPosition>,
) -> WalWriter {
    WalWriter {
        driver: Driver::new(LogCore::new(Box::new(choose_disk)), node.clone()),
        store: store.clone(),
        checkpointer: checkpointer.recipient(),
        node: node.clone(),
        position,
        _death_guard: node.death_guard("WalWriter"),
    }
}

fn new_checkpointer(
    node: &Arc<Published>,
    store: &Addr<Store>,
    manager: &Addr<ReplicasetManager>,
) -> Checkpointer {
    Checkpointer {
        driver: Driver::new(CheckpointerCore::default(), node.clone()),
        store: store.clone(),
        manager: manager.clone().recipient(),
        _death_guard: node.death_guard("Checkpointer"),
    }
}

/// Dropping this ends the threads, in this order.
pub struct Threads {
    io: IoThreads,
    streams: Thread,
    store: Thread,
    wal: Thread,
    checkpointer: Thread,
    shards: Thread,
    comparer: Thread,
}

impl Threads {
    pub fn serve(&self, listeners: Vec<Listener>, handles: &Handles) {
        let handles = handles.clone();
        // A script changes the listeners, so they are on its thread.
        self.store.run(move || {
            listeners.into_iter().for_each(|it| handles.listeners.start(it, &handles))
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.io.stop();
    }
}
