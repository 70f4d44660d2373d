//! Showing the host what has committed: as a view, and as a history for its change streams.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;

use super::Environment;
use crate::changes::History;
use crate::storage::{Change, Committed, Compaction, Database, Mirror, Visibility};

/// The history that change streams read on other threads. A change wakes them.
pub trait SharedHistory: Send {
    fn modify(&self, change: &mut dyn FnMut(&mut History));
}

pub struct HostChannels {
    /// This is `None` while the node loads, and once it has stopped.
    pub view: Arc<ArcSwapOption<Committed>>,
    /// It is changed after the view, so whoever it wakes finds the view at least as far.
    pub history: Box<dyn SharedHistory>,
}

pub struct Publisher {
    host_channels: HostChannels,
    mirror: Mirror,
    /// The batches in the history, oldest first. What they displaced counts as retained once they leave it.
    in_history: VecDeque<Arc<[Change]>>,
}

impl Publisher {
    pub fn new(host_channels: HostChannels, database: &mut Database) -> Self {
        let mirror = database.mirror();
        // The other way round this once: whoever has a view may start a stream from it.
        host_channels
            .history
            .modify(&mut |history| *history = History::starting_at(&mirror.shown().vclock));
        host_channels.view.store(Some(mirror.shown().clone()));
        Self { host_channels, mirror, in_history: VecDeque::new() }
    }

    /// Starts anew when a rejoin replaces the data. The view goes first, so that no stream of the new history starts from the old.
    pub fn restart(&mut self, database: &mut Database) {
        self.mirror = database.mirror();
        self.in_history.clear();
        self.host_channels.view.store(Some(self.mirror.shown().clone()));
        self.host_channels
            .history
            .modify(&mut |history| history.break_off(&self.mirror.shown().vclock));
    }

    /// Ends every change stream, since the data has changed in a way that none can show.
    pub fn end_streams(&self) {
        self.host_channels.history.modify(&mut |history| history.breaks += 1);
    }

    pub fn publish(&mut self, database: &mut Database, history_limit: usize) {
        let (changes, vclock) = (database.take_committed(), database.vclock(Visibility::Committed));
        let before = self.mirror.shown();
        if changes.is_empty() && before.vclock == *vclock {
            return;
        }
        let (shapes, is_local) = (before.shapes.clone(), before.vclock.covers(vclock));
        let changes = self.mirror.advance(changes, vclock);
        self.host_channels.view.store(Some(self.mirror.shown().clone()));
        if is_local {
            return database.retained().add_displaced_by(&changes);
        }
        self.in_history.push_back(changes.clone());
        let mut gone = Vec::new();
        self.host_channels.history.modify(&mut |history| {
            gone = history.push(shapes.clone(), changes.clone(), vclock, history_limit)
        });
        for changes in self.in_history.drain(..gone.len()) {
            database.retained().add_displaced_by(&changes);
        }
    }

    /// Repeats the `moves` of tuples in both copies, and moves their nodes for about `time`.
    pub fn compact(
        &mut self,
        database: &mut Database,
        compaction: &mut Compaction,
        moves: Vec<Change>,
        (time, env): (Duration, &dyn Environment),
    ) {
        let [moves, _] = [moves, Vec::new()].map(|moves| {
            let deadline = env.now() + time / 2;
            let moves = self.mirror.compact(compaction, moves, &|| env.now() < deadline);
            self.host_channels.view.store(Some(self.mirror.shown().clone()));
            moves
        });
        database.retained().add_displaced_by(&moves);
    }
}

/// A handle that outlives its node keeps none of the data alive.
impl Drop for Publisher {
    fn drop(&mut self) {
        self.host_channels.view.store(None);
        self.host_channels.history.modify(&mut |history| history.clear());
    }
}
