//! Some of the positions that the log has had, so that a reader need not start at the top of an xlog.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Signature, WalPosition};
use crate::planted;
use crate::proto::Vclock;

/// A reader passes over about this many bytes that it has already.
const STEP: usize = 256 << 10;
/// A reader that is further back than these reach has much more to read than one xlog.
const MAX_POSITIONS: usize = 4096;

/// It is in memory only, and so knows nothing of the files from before the node's start.
#[derive(Default)]
pub struct SparseIndex(Mutex<VecDeque<WalPosition>>);

impl SparseIndex {
    fn positions(&self) -> MutexGuard<'_, VecDeque<WalPosition>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        self.positions().clear();
    }

    /// A block of `len` bytes has brought the log to `position`.
    pub fn note_block(&self, len: usize, position: &WalPosition) {
        if position.len as usize % planted::scaled(STEP) < len {
            let mut positions = self.positions();
            if positions.len() == MAX_POSITIONS {
                positions.pop_front();
            }
            positions.push_back(position.clone());
        }
    }

    /// Gives the last position in `file` before which a reader at `from` lacks nothing.
    pub fn find(&self, file: Signature, from: &Vclock) -> Option<WalPosition> {
        let positions = self.positions();
        let count = positions.partition_point(|it| it.file <= file && from.covers(&it.vclock));
        positions.get(count.checked_sub(1)?).filter(|it| it.file == file).cloned()
    }
}
