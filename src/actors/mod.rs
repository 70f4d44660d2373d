//! Threads, sockets, timers and mailboxes. The actors decide little: they carry out what
//! `replication`, `sharding` and `storage` decide.
//!
//! Mailboxes bound nothing, since what must happen is sent with `do_send`. Each stream of messages
//! is bounded by its sender instead, and says how.

pub mod applier;
pub mod checkpointer;
pub mod listener;
pub mod manager;
pub mod meters;
pub mod relay;
pub mod session;
pub mod sharder;
mod slot;
pub mod store;
pub mod streamer;
pub mod wal_writer;
pub mod watchdog;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, Addr, Context};
use actix_rt::Arbiter;
use tokio::sync::{mpsc, oneshot, watch};

use crate::config::Config;
use crate::proto::replication::Ballot;
use crate::proto::{Error, InstanceUuid, Lsn, RunId, Term, Timestamp};
use crate::replication::gate::ReadOnly;
use crate::storage::files::{Directory, FileError, WalPosition};
use crate::txn::{self, stopping};
use crate::typed::Hooks;

/// What every actor of one node is given: the addresses of the others, and what they publish.
#[derive(Clone)]
pub struct Core {
    pub instance: InstanceUuid,
    pub run: RunId,
    /// `None` with `in_memory`.
    pub directory: Option<Arc<Directory>>,
    pub hooks: Arc<Hooks>,
    pub store: Addr<store::Store>,
    pub wal: Addr<wal_writer::WalWriter>,
    pub checkpointer: Addr<checkpointer::Checkpointer>,
    pub manager: Addr<manager::ReplicasetManager>,
    pub sharder: Addr<sharder::Sharder>,
    /// Published by the ReplicasetManager, like the next.
    pub config: watch::Receiver<Arc<Config>>,
    pub standing: watch::Receiver<manager::Standing>,
    /// Published by the WalWriter, which drops its end when it closes the log.
    pub position: watch::Receiver<WalPosition>,
    /// Published by the Store, like the next two.
    pub events: watch::Receiver<txn::Events>,
    pub raft_state: watch::Receiver<txn::RaftState>,
    pub bucket_view: watch::Receiver<txn::BucketView>,
    /// Published by the Sharder.
    pub sharder_state: watch::Receiver<txn::SharderState>,
    /// Tells long work on blocking threads that the node is stopping.
    pub cancel: Arc<AtomicBool>,
    pub shipped: Shipped,
    pub meters: Arc<meters::Meters>,
    pub deaths: mpsc::UnboundedSender<Death>,
}

/// What stops the whole node at once.
pub enum Death {
    /// Of the actor with this name.
    Actor(&'static str),
    /// The old files are being set aside, and the new ones are not in use yet.
    Rejoin(FileError),
}

/// The highest own LSN that has left this node since it started. Each relay raises it before it sends.
#[derive(Clone, Default)]
pub struct Shipped(Arc<AtomicU64>);

impl Shipped {
    fn get(&self) -> Lsn {
        Lsn(self.0.load(Ordering::SeqCst))
    }

    fn raise(&self, lsn: Lsn) {
        self.0.fetch_max(lsn.0, Ordering::SeqCst);
    }

    fn reset(&self) {
        self.0.store(0, Ordering::SeqCst);
    }
}

impl Core {
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn directory(&self) -> Result<&Arc<Directory>, FileError> {
        self.directory.as_ref().ok_or(FileError::NoDisk)
    }

    pub fn position(&self) -> WalPosition {
        self.position.borrow().clone()
    }

    /// Made from published values alone, so that it is at hand while the node loads.
    pub fn ballot(&self) -> Ballot {
        let (standing, events) = (self.standing.borrow().clone(), self.events.borrow().clone());
        let txn::RaftState { queue_term, is_imposed, .. } = *self.raft_state.borrow();
        let mut vclock = self.position().vclock;
        vclock.merge(&standing.recovering_to);
        let is_anonymous = self.config().replication_anon
            || events.state.read_only == Some(ReadOnly::Anonymous.name());
        Ballot {
            is_configured_read_only: self.config().never_writes() || is_anonymous,
            can_lead: self.config().election_mode.may_lead(),
            elected_term: if is_imposed { Term(0) } else { queue_term },
            leader_address: None,
            shown: None,
            run: Some(self.run),
            is_read_only: events.state.read_only.is_some(),
            is_booted: standing.is_member,
            is_anonymous,
            is_lycosa: true,
            vclock,
            oldest_vclock: standing.oldest_xlog,
            bootstrap_leader: standing.bootstrap_leader,
            members: events.membership.members.values().map(|member| member.uuid).collect(),
        }
    }
}

/// Held by an actor that the node cannot do without. A panic drops the actor and nothing else, so
/// without this the node would run on, silently not writing or not replicating.
pub struct DeathGuard {
    name: &'static str,
    deaths: Option<mpsc::UnboundedSender<Death>>,
}

impl DeathGuard {
    pub fn new(name: &'static str, core: &Core) -> Self {
        Self { name, deaths: Some(core.deaths.clone()) }
    }

    /// For an actor whose work is done.
    pub fn release(&mut self) {
        self.deaths = None;
    }
}

impl Drop for DeathGuard {
    fn drop(&mut self) {
        if let Some(deaths) = &self.deaths {
            _ = deaths.send(Death::Actor(self.name));
        }
    }
}

/// An address that works before its actor exists, for actors that need each other's.
pub fn mailbox<A: Actor>() -> (Addr<A>, AddressReceiver<A>) {
    // Capacity 0 is no limit, so a `send` never waits while a later `do_send` overtakes it.
    let (sender, receiver) = channel(0);
    (Addr::new(sender), receiver)
}

/// A thread for actors. Dropping it stops them and waits for it.
pub struct Thread(Option<Arbiter>);

impl Thread {
    pub fn start(name: &'static str) -> io::Result<Self> {
        Ok(Self(Some(Arbiter::builder().name(move |_, _| name.to_owned()).try_build()?)))
    }

    pub fn start_actor<A: Actor<Context = Context<A>> + Send>(&self, actor: A) -> Addr<A> {
        let (address, mailbox) = mailbox();
        self.run_actor(actor, mailbox);
        address
    }

    pub fn run_actor<A: Actor<Context = Context<A>> + Send>(
        &self,
        actor: A,
        mailbox: AddressReceiver<A>,
    ) {
        self.run(move || _ = Context::with_receiver(mailbox).run(actor));
    }

    pub fn run(&self, start: impl FnOnce() + Send + 'static) {
        if let Some(arbiter) = &self.0 {
            arbiter.spawn_fn(start);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some(arbiter) = self.0.take() {
            arbiter.stop();
            // A panic there has been reported already, by a `DeathGuard`.
            _ = arbiter.join();
        }
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Sends a message that carries its own reply channel, and waits for the reply.
pub async fn ask<T>(send: impl FnOnce(oneshot::Sender<Result<T, Error>>)) -> Result<T, Error> {
    let (reply, answer) = oneshot::channel();
    send(reply);
    answer.await.unwrap_or_else(|_| Err(stopping()))
}
