//! Showing other threads what has committed.

use std::mem;

use super::Database;
use crate::proto::SpaceId;
use crate::storage::committed::Committed;
use crate::storage::mirror::{Difference, Mirror};
use crate::storage::pending::Change;
use crate::storage::tree::Epoch;

impl Database {
    /// Starts to keep a mirror, and to record the changes that commit. Gives the data as it is now.
    pub fn open_mirror(&mut self) -> Committed {
        let mut mirror = Mirror::of(&self.pending.without(&self.catalog));
        self.pending.iter().for_each(|change| mirror.note(change));
        (self.pending.mirror, self.pending.recorded) = (Some(mirror.into()), Some(Vec::new()));
        self.mirrored(None).expect("a new mirror has news")
    }

    /// The recorded changes must have been taken.
    pub fn close_mirror(&mut self) {
        self.pending.recorded = None;
        self.pending.mirror.take().into_iter().for_each(|it| it.close(&mut self.catalog));
    }

    /// A batch ends here. If it commits as a whole, the mirror need not repeat its changes.
    pub fn cut(&mut self) {
        let changes = self.pending.count();
        if let Some(mirror) = &mut self.pending.mirror {
            mirror.cut(&mut self.catalog, changes);
        }
    }

    /// Gives the committed data, unless `shown` is still the same.
    pub fn mirrored(&mut self, shown: Option<&Committed>) -> Option<Committed> {
        if !self.has_pending() {
            // This drops what the mirror has repeated by itself, or holds from before a compaction.
            self.cut();
            self.pending.commit(self.pending.count(), &self.catalog);
        }
        let (mirror, super::Committed { vclock, schema }) =
            (self.pending.mirror.as_mut()?, &self.committed);
        let is_new = mem::take(&mut mirror.has_news) || shown.is_none_or(|it| it.vclock != *vclock);
        is_new.then(|| Committed {
            catalog: mirror.catalog.clone(),
            registry: schema.registry.clone(),
            epoch: mirror.epoch,
            schema_version: schema.version,
            shapes: mirror.shapes.clone(),
            vclock: vclock.clone(),
        })
    }

    /// Frees the nodes that were copied before `epoch`, or counts them if a reader still has them.
    pub fn settle_mirror(&mut self, epoch: Epoch) {
        if let Some(mirror) = &mut self.pending.mirror {
            mirror.settle(&mut self.catalog, epoch);
        }
    }

    /// Lets go of the nodes that only the cuts of pending batches hold.
    pub fn forget_cuts(&mut self) {
        if let Some(mirror) = &mut self.pending.mirror {
            mirror.drop_cuts(|_| true);
        }
    }

    /// The nodes of this space may have been copied, although it has no change.
    #[cold]
    pub(super) fn note_copies(&mut self, space: SpaceId) {
        if let Some(mirror) =
            self.pending.mirror.as_mut().filter(|_| self.catalog.find(space).is_some())
        {
            mirror.note_space(space, Difference::Tuples);
        }
    }

    /// The changes that have committed since the last call.
    pub fn take_committed(&mut self) -> Vec<Change> {
        let Some(recorded) = &mut self.pending.recorded else { return Vec::new() };
        // The next batches are likely to be as large.
        let room = Vec::with_capacity(recorded.len().min(1 << 12));
        mem::replace(recorded, room)
    }
}
