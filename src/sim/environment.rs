//! What the cores of one simulated node read of it. Unit tests of a single core use this too.

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::agenda::Clock;
use crate::config::Config;
use crate::proto::{InstanceUuid, RunId, Timestamp};
use crate::replication::replicaset::initial_standing;
use crate::storage::files::{Directory, WalPosition};
use crate::txn::{Borrowed, Environment, Events, RaftState, Resources, SharderState, Standing};
use crate::typed::Hooks;

/// A right wall clock shows this when a run starts.
pub fn epoch() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

/// A value that one core publishes for the others.
#[derive(Default)]
pub struct Published<T>(RwLock<T>);

impl<T> Published<T> {
    pub fn get(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap()
    }

    pub fn edit(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap()
    }

    pub fn set(&self, value: T) {
        *self.edit() = value;
    }
}

pub struct Surroundings {
    pub clock: Clock,
    /// By this node's wall clock, the run started at this time.
    pub wall_clock_start: Published<SystemTime>,
    pub config: Published<Arc<Config>>,
    pub standing: Published<Standing>,
    pub position: Published<WalPosition>,
    pub events: Published<Events>,
    pub raft_state: Published<RaftState>,
    resources: Resources,
    sharder_state: SharderState,
}

impl Surroundings {
    /// `has_data` says whether `directory` has a snapshot.
    pub fn new(
        (clock, wall_clock_start): (Clock, SystemTime),
        instance: InstanceUuid,
        config: Config,
        directory: Option<Directory>,
        has_data: bool,
    ) -> Arc<Self> {
        let run = RunId::at(wall_clock_start + clock.elapsed());
        Arc::new(Self {
            clock,
            wall_clock_start: Published(wall_clock_start.into()),
            standing: Published(initial_standing(directory.as_ref().filter(|_| has_data)).into()),
            position: Published::default(),
            events: Published(Events::loading(config.read_only).into()),
            config: Published(Arc::new(config).into()),
            raft_state: Published::default(),
            resources: Resources::new(instance, run, directory, Hooks::default()),
            sharder_state: SharderState::default(),
        })
    }

    /// Gives a node with the default options, a clock of its own, and no disk.
    pub fn alone() -> Arc<Self> {
        let instance = InstanceUuid(uuid::Uuid::from_u128(1));
        Self::new((Clock::default(), epoch()), instance, Config::default(), None, false)
    }

    pub fn set_option(&self, name: &str, value: &str) {
        Arc::make_mut(&mut self.config.edit()).set(name, value).unwrap();
    }
}

impl Environment for Surroundings {
    fn now(&self) -> Instant {
        self.clock.now()
    }

    fn timestamp(&self) -> Timestamp {
        (*self.wall_clock_start.get() + self.clock.elapsed()).into()
    }

    fn resources(&self) -> &Resources {
        &self.resources
    }

    fn config(&self) -> Arc<Config> {
        self.config.get().clone()
    }

    fn standing(&self) -> Borrowed<'_, Standing> {
        Box::new(self.standing.get())
    }

    fn position(&self) -> WalPosition {
        self.position.get().clone()
    }

    fn events(&self) -> Borrowed<'_, Events> {
        Box::new(self.events.get())
    }

    fn raft_state(&self) -> RaftState {
        self.raft_state.get().clone()
    }

    fn sharder_state(&self) -> Borrowed<'_, SharderState> {
        Box::new(&self.sharder_state)
    }
}
