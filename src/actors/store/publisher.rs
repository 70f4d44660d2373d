//! Showing the host what has committed: as a view, and as a history for its change streams.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tokio::sync::watch;

use crate::changes::History;
use crate::storage::{Committed, Database, Mirror, Visibility};

pub struct Outlets {
    /// `None` while the node loads, and once it has stopped.
    pub view: Arc<ArcSwapOption<Committed>>,
    /// Changed after the view, so whoever it wakes finds the view at least as far.
    pub history: watch::Sender<History>,
}

pub struct Publisher {
    outlets: Outlets,
    mirror: Mirror,
}

impl Publisher {
    pub fn new(outlets: Outlets, database: &mut Database) -> Self {
        let mirror = database.mirror();
        // The other way round this once: whoever has a view may start a stream from it.
        outlets.history.send_replace(History::starting_at(&mirror.shown().vclock));
        outlets.view.store(Some(mirror.shown().clone()));
        Self { outlets, mirror }
    }

    /// For other data altogether. The view is first, so that no stream of the new history starts from the old.
    pub fn restart(&mut self, database: &mut Database) {
        self.mirror = database.mirror();
        self.outlets.view.store(Some(self.mirror.shown().clone()));
        self.outlets.history.send_modify(|history| history.break_off(&self.mirror.shown().vclock));
    }

    pub fn publish(&mut self, database: &mut Database, history_limit: usize) {
        let (changes, vclock) = (database.take_committed(), database.vclock(Visibility::Committed));
        let before = self.mirror.shown();
        if changes.is_empty() && before.vclock == *vclock {
            return;
        }
        let (shapes, is_local) = (before.shapes.clone(), before.vclock.covers(vclock));
        let changes = self.mirror.advance(changes, vclock);
        self.outlets.view.store(Some(self.mirror.shown().clone()));
        if !is_local {
            let mut gone = Vec::new();
            self.outlets
                .history
                .send_modify(|history| gone = history.push(shapes, changes, vclock, history_limit));
        }
    }
}

/// A handle that outlives its node keeps none of the data alive.
impl Drop for Publisher {
    fn drop(&mut self) {
        self.outlets.view.store(None);
        self.outlets.history.send_modify(|history| history.clear());
    }
}
