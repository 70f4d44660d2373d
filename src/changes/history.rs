//! The newest commits, with their old tuples. All streams of a node read the same one, so its limit
//! holds however many there are and however slow.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{CHUNK_SIZE, EVENT_SIZE};
use crate::proto::Vclock;
use crate::storage::{Change, Shapes, Tuple};

/// Transactions that committed together.
pub struct Batch {
    /// The spaces had these shapes before the batch.
    pub(super) shapes: Shapes,
    pub(super) changes: Arc<[Change]>,
    pub(super) end: Vclock,
    size: usize,
}

#[derive(Default)]
pub struct History {
    /// The position before the oldest batch.
    start: Vclock,
    batches: VecDeque<Arc<Batch>>,
    size: usize,
    /// How many times the data has been replaced as a whole. No stream goes on across that.
    pub breaks: u64,
}

pub enum Recent {
    /// The next few. None if there is nothing new.
    Batches(Vec<Arc<Batch>>),
    /// What comes next is older than this position, at which the history starts.
    Before(Box<Vclock>),
}

impl History {
    pub fn starting_at(start: &Vclock) -> Self {
        Self { start: start.clone(), ..Self::default() }
    }

    pub fn clear(&mut self) {
        *self = Self { breaks: self.breaks, ..Self::starting_at(self.end()) };
    }

    pub fn break_off(&mut self, start: &Vclock) {
        *self = Self { breaks: self.breaks + 1, ..Self::starting_at(start) };
    }

    pub fn end(&self) -> &Vclock {
        self.batches.back().map_or(&self.start, |batch| &batch.end)
    }

    pub fn has_all_after(&self, position: &Vclock) -> bool {
        position.covers(&self.start)
    }

    /// Keeps at least this batch. Returns those that go, for the caller to free at its leisure.
    pub fn push(
        &mut self,
        shapes: Shapes,
        changes: Arc<[Change]>,
        end: &Vclock,
        limit: usize,
    ) -> Vec<Arc<Batch>> {
        let tuples = changes.iter().flat_map(|change| match change {
            Change::Tuple { old, new, .. } => [old.as_ref(), new.as_ref()],
            _ => [None; 2],
        });
        let size = size_of::<Batch>()
            + size_of_val(&*changes)
            + tuples.flatten().map(Tuple::memory).sum::<usize>();
        self.size += size;
        let mut gone = Vec::new();
        while let Some(oldest) = self.batches.pop_front_if(|_| self.size > limit) {
            (self.size, self.start) = (self.size - oldest.size, oldest.end.clone());
            gone.push(oldest);
        }
        self.batches.push_back(Arc::new(Batch { shapes, changes, end: end.clone(), size }));
        gone
    }

    pub fn after(&self, position: &Vclock) -> Recent {
        if !self.has_all_after(position) {
            return Recent::Before(self.start.clone().into());
        }
        let mut size = 0;
        let fresh =
            self.batches.range(self.batches.partition_point(|batch| position.covers(&batch.end))..);
        let fits = |batch: &&Arc<Batch>| {
            let has_room = size < CHUNK_SIZE;
            size += batch.size + batch.changes.len() * EVENT_SIZE;
            has_room
        };
        Recent::Batches(fresh.take_while(fits).cloned().collect())
    }
}
