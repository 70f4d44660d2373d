//! The Store: the single writer of the data. This is the shell of [`StoreCore`], which makes every decision.
//!
//! The shell keeps the addresses and channels that the core's tokens stand for, and carries out its effects.

mod alarm;
mod authorizations;
mod effects;
mod environment;
mod messages;
mod worker;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use actix::WeakAddr;
use actix::prelude::*;
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};

use super::session::Session;
use super::{Core, DeathGuard};
use crate::txn::{BucketView, Effect, Events, HostChannels, Input, RaftState};
use crate::txn::{SessionId, StoreCore, Token, Value};
use crate::typed::{self, Error, ErrorKind, Position};
use authorizations::Authorizations;

pub use authorizations::{Authorization, Revocation};
pub use messages::*;

pub struct Store {
    core: Core,
    logic: StoreCore,
    /// This is empty between two messages, and is kept for its capacity.
    effects: Vec<Effect>,
    sessions: foldhash::HashMap<SessionId, Addr<Session>>,
    waiting: HashMap<Token, Waiting, foldhash::fast::RandomState>,
    last_token: Token,
    authorizations: Authorizations,
    publishers: Publishers,
    _death_guard: DeathGuard,
}

/// The sending ends of the values that the Store publishes.
pub struct Publishers {
    pub events: watch::Sender<Events>,
    pub raft_state: watch::Sender<RaftState>,
    pub bucket_view: watch::Sender<BucketView>,
}

/// What a token stands for. A credit goes back to its sender when this is dropped.
enum Waiting {
    Question(OnAnswer),
    Job { reply: oneshot::Sender<typed::Result<(Value, Position)>>, _credit: OwnedSemaphorePermit },
    Rows { feed: Feed, _credit: OwnedSemaphorePermit },
}

/// The Stores of this process, which share their slabs and so compact them together.
fn stores() -> MutexGuard<'static, Vec<WeakAddr<Store>>> {
    static STORES: Mutex<Vec<WeakAddr<Store>>> = Mutex::new(Vec::new());
    STORES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store {
    pub fn new(core: Core, publishers: Publishers, host_channels: Option<HostChannels>) -> Self {
        Self {
            logic: StoreCore::new(Arc::new(core.clone()), host_channels),
            _death_guard: DeathGuard::new("Store", &core),
            core,
            effects: Vec::new(),
            sessions: HashMap::default(),
            waiting: HashMap::default(),
            last_token: Token(0),
            authorizations: Authorizations::default(),
            publishers,
        }
    }

    fn token_for(&mut self, waiting: Waiting) -> Token {
        self.last_token.0 += 1;
        self.waiting.insert(self.last_token, waiting);
        self.last_token
    }

    fn step(&mut self, input: Input) {
        self.logic.handle(input);
        self.carry_out_effects();
        while self.logic.work() {
            self.carry_out_effects();
        }
    }
}

impl Actor for Store {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.core.meters.builds.attach();
        let mut stores = stores();
        stores.retain(|store| store.upgrade().is_some());
        stores.push(ctx.address().downgrade());
        ctx.spawn(alarm::Alarm::default());
    }
}

/// A transaction that has run is owed an answer even if the node fails.
impl Drop for Store {
    fn drop(&mut self) {
        for token in self.logic.jobs_in_doubt() {
            if let Some(Waiting::Job { reply, .. }) = self.waiting.remove(&token) {
                let text = "the node failed while this was on its way to the log";
                _ = reply.send(Err(Error::new(ErrorKind::OutcomeUnknown, text)));
            }
        }
    }
}
