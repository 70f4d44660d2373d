//! The real node, as its cores read it.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use arc_swap::ArcSwap;
use tokio::sync::{mpsc, watch};

use super::growth::Growth;
use super::threads::{Death, DeathGuard};
use crate::config::{Config, SessionOptions};
use crate::proto::Timestamp;
use crate::storage::files::WalPosition;
use crate::txn::{
    Borrowed, BucketView, Environment, Events, RaftState, Resources, SharderState, Standing,
};

/// The values that the actors publish. Through this, no actor can be reached.
pub struct Published {
    pub resources: Resources,
    pub config: watch::Receiver<Arc<Config>>,
    /// This is set together with `config`, whose readers share a lock.
    pub session_options: ArcSwap<SessionOptions>,
    pub standing: watch::Receiver<Standing>,
    pub position: watch::Receiver<WalPosition>,
    pub growth: Growth,
    pub events: watch::Receiver<Events>,
    pub raft_state: watch::Receiver<RaftState>,
    pub bucket_view: watch::Receiver<BucketView>,
    pub sharder_state: watch::Receiver<SharderState>,
    pub deaths: mpsc::UnboundedSender<Death>,
}

impl Published {
    pub fn death_guard(&self, name: &'static str) -> DeathGuard {
        DeathGuard::new(name, &self.deaths)
    }
}

impl Environment for Published {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn timestamp(&self) -> Timestamp {
        SystemTime::now().into()
    }

    fn resources(&self) -> &Resources {
        &self.resources
    }

    fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    fn session_options(&self) -> SessionOptions {
        **self.session_options.load()
    }

    fn standing(&self) -> Borrowed<'_, Standing> {
        Box::new(self.standing.borrow())
    }

    fn position(&self) -> WalPosition {
        self.position.borrow().clone()
    }

    fn events(&self) -> Borrowed<'_, Events> {
        Box::new(self.events.borrow())
    }

    fn raft_state(&self) -> RaftState {
        self.raft_state.borrow().clone()
    }

    fn sharder_state(&self) -> Borrowed<'_, SharderState> {
        Box::new(self.sharder_state.borrow())
    }
}
