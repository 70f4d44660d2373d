//! The Store is the single writer of the data. This is the shell of [`StoreCore`].
//!
//! It keeps the addresses and channels that the core's tokens stand for, and carries out the core's effects.

mod effects;
mod messages;
#[cfg(feature = "lua")]
pub mod scripting;
mod worker;

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{self, Poll, ready};

use actix::WeakAddr;
use actix::prelude::*;
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

use super::alarm::Alarm;
use super::comparer::Comparer;
use super::messages::{SessionAddress, ShardCall};
use super::published::Published;
use super::threads::DeathGuard;
use crate::changes::History;
use crate::durability::log;
use crate::machine::ReplyToken;
use crate::proto::Result;
use crate::txn::scripts::LazyScripts;
use crate::txn::{Answer, Applied, Audience, BucketView, Effect, Events, Input, RaftState};
use crate::txn::{SessionId, SharedHistory, StoreCore, Token, Value};
use crate::typed::{self, Error, ErrorKind, Position};

pub use effects::Callees;
pub use messages::*;

pub struct Store {
    core: StoreCore,
    node: Arc<Published>,
    outputs: Outputs,
    /// This is empty between two messages, and is kept for its capacity.
    effects: Vec<Effect>,
    sessions: foldhash::HashMap<SessionId, SessionAddress>,
    /// These sessions watch each key. No other is woken when its value changes.
    watchers: foldhash::HashMap<String, foldhash::HashSet<SessionId>>,
    waiting: foldhash::HashMap<Token, Waiting>,
    last_token: Token,
    /// Batches have come since the core last worked.
    has_batches: bool,
    workers: worker::Workers,
    _death_guard: DeathGuard,
}

/// The Store sends and publishes through these.
pub struct Outputs {
    pub callees: Callees,
    pub wal: Recipient<log::Input>,
    pub comparer: Addr<Comparer>,
    pub sharder: Recipient<ShardCall>,
    pub events: watch::Sender<Events>,
    pub raft_state: watch::Sender<RaftState>,
    pub bucket_view: watch::Sender<BucketView>,
}

/// What a token stands for.
enum Waiting {
    Question(ReplyToken<Result<Answer>>),
    Job { reply: oneshot::Sender<typed::Result<(Value, Position)>>, _credit: OwnedSemaphorePermit },
    Rows(Box<dyn Fn(Applied) + Send>),
}

/// Gives the Stores of this process, which share their slabs and so compact them together.
fn stores() -> MutexGuard<'static, Vec<WeakAddr<Store>>> {
    static STORES: Mutex<Vec<WeakAddr<Store>>> = Mutex::new(Vec::new());
    STORES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store {
    pub fn new(
        node: Arc<Published>,
        outputs: Outputs,
        audience: Audience,
        scripts: LazyScripts,
    ) -> Self {
        let (mut core, _death_guard) =
            (StoreCore::new(node.clone(), audience), node.death_guard("Store"));
        core.scripts = scripts.into();
        let (effects, sessions, watchers, waiting, workers) = Default::default();
        Self {
            core,
            node,
            outputs,
            effects,
            sessions,
            watchers,
            waiting,
            last_token: Token(0),
            has_batches: false,
            workers,
            _death_guard,
        }
    }

    fn token_for(&mut self, waiting: Waiting) -> Token {
        self.last_token.0 += 1;
        self.waiting.insert(self.last_token, waiting);
        self.last_token
    }

    fn step(&mut self, input: Input) {
        self.core.handle(input);
        self.work();
    }

    fn work(&mut self) {
        self.has_batches = false;
        self.carry_out_effects();
        while self.core.work() {
            self.carry_out_effects();
        }
    }
}

impl Actor for Store {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.node.resources.meters.builds.attach();
        let mut stores = stores();
        stores.retain(|store| store.upgrade().is_some());
        stores.push(ctx.address().downgrade());
        ctx.spawn(Timer(Alarm::default()));
        // A script that has started the node may have fibers that are ready.
        if self.core.scripts.get().is_some() {
            ctx.notify(Input::NextTurn);
        }
    }
}

/// This is polled after each run of messages.
struct Timer(Alarm);

impl ActorFuture<Store> for Timer {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        store: &mut Store,
        _: &mut Context<Store>,
        task: &mut task::Context,
    ) -> Poll<()> {
        if store.has_batches {
            store.work();
        }
        loop {
            if !store.core.scripts.get().is_some_and(|scripts| scripts.poll_wakeups(task.waker())) {
                ready!(self.0.poll(store.core.next_wakeup(), task));
            }
            store.step(Input::Timer);
        }
    }
}

/// A transaction that has run is owed an answer even if the node fails.
impl Drop for Store {
    fn drop(&mut self) {
        if let Some(scripts) = self.core.scripts.get() {
            scripts.close();
        }
        for token in self.core.jobs_in_doubt() {
            if let Some(Waiting::Job { reply, .. }) = self.waiting.remove(&token) {
                let text = "the node failed while this was on its way to the log";
                _ = reply.send(Err(Error::new(ErrorKind::OutcomeUnknown, text)));
            }
        }
    }
}

impl SharedHistory for watch::Sender<History> {
    fn modify(&self, change: &mut dyn FnMut(&mut History)) {
        self.send_modify(change);
    }
}
