//! The real node, as the Store's core reads it.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::actors::{Core, now};
use crate::changes::History;
use crate::config::Config;
use crate::proto::replication::Ballot;
use crate::proto::{InstanceUuid, Timestamp, Version};
use crate::txn::{Environment, SharderState, SharedHistory};
use crate::typed::Hooks;

impl Environment for Core {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn timestamp(&self) -> Timestamp {
        now()
    }

    fn instance(&self) -> InstanceUuid {
        self.instance
    }

    fn directory(&self) -> Option<&Path> {
        self.directory.as_deref().map(|directory| directory.path())
    }

    fn hooks(&self) -> &Hooks {
        &self.hooks
    }

    fn config(&self) -> Arc<Config> {
        Core::config(self)
    }

    fn oldest_peer(&self) -> Option<Version> {
        self.standing.borrow().oldest_peer
    }

    fn ballot(&self) -> Ballot {
        Core::ballot(self)
    }

    fn sharder_state(&self) -> Box<dyn Deref<Target = SharderState> + '_> {
        Box::new(self.sharder_state.borrow())
    }

    fn wal_busy_since(&self) -> Option<Instant> {
        self.meters.wal_busy.since()
    }

    fn build_time(&self) -> Option<Duration> {
        self.meters.builds.total()
    }
}

impl SharedHistory for watch::Sender<History> {
    fn modify(&self, change: &mut dyn FnMut(&mut History)) {
        self.send_modify(change);
    }
}
