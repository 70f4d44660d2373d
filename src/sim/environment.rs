//! What the cores of one simulated node read of it. Unit tests of a single core use this too.

use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::agenda::Clock;
use crate::config::Config;
use crate::proto::{InstanceUuid, RunId, Timestamp};
use crate::replication::replicaset::initial_standing;
use crate::storage::disk::simulated::Simulated;
use crate::storage::files::{Directory, FileError, WalPosition};
use crate::txn::{Borrowed, Environment, Events, RaftState, Resources, SharderState, Standing};
use crate::typed::Hooks;

pub const DATA_DIR: &str = "/data";
const LONE_INSTANCE: InstanceUuid = InstanceUuid(uuid::Uuid::from_u128(1));

pub fn open_directory(disk: &Simulated) -> Result<Directory, FileError> {
    let disk = disk.clone();
    let directory = Directory::peek_on(DATA_DIR.as_ref(), move || Box::new(disk.clone()))?;
    directory.take_lock()?;
    directory.owner().map(|_| directory)
}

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
    pub fn new(
        (clock, wall_clock_start): (Clock, SystemTime),
        instance: InstanceUuid,
        config: Config,
        directory: Option<Directory>,
    ) -> Arc<Self> {
        let has_data = directory.as_ref().is_some_and(|it| it.owner().unwrap().is_some());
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
        Self::new((Clock::default(), epoch()), LONE_INSTANCE, Config::default(), None)
    }

    /// Gives such a node with an empty disk.
    pub fn on_disk() -> (Arc<Self>, Simulated) {
        let disk = Simulated::with_directory(DATA_DIR.as_ref());
        (Self::on(&disk), disk)
    }

    pub fn on(disk: &Simulated) -> Arc<Self> {
        let directory = Some(open_directory(disk).unwrap());
        Self::new((Clock::default(), epoch()), LONE_INSTANCE, Config::default(), directory)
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
