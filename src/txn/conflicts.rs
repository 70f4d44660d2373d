//! The conflicts between masters, on their way to the journal.

use std::collections::HashMap;

use tracing::warn;

use crate::planted::Bug;
use crate::proto::{Lsn, ReplicaId, Timestamp};
use crate::storage::files::conflicts;
use crate::storage::{Conflict, Resolution};

#[derive(Default)]
pub struct Conflicts {
    pub count: u64,
    lines: Vec<u8>,
    /// The row at which each origin last stopped. Every link and every retry meets it again.
    stops: HashMap<ReplicaId, Lsn>,
}

impl Conflicts {
    #[inline]
    pub fn note(&mut self, met: Vec<(Conflict, Resolution)>, now: Timestamp) {
        for (conflict, resolution) in met {
            let is_stop = matches!(resolution, Resolution::Stop);
            if is_stop && self.stops.insert(conflict.origin, conflict.lsn) == Some(conflict.lsn) {
                continue;
            }
            self.count += 1;
            // The log tells of them ever more rarely, since two masters can conflict with every row.
            if self.count.is_power_of_two() {
                let Conflict { space, origin, .. } = &conflict;
                warn!(space = ?space.name, %origin, "conflict number {} between masters; {} has each with both tuples", self.count, conflicts::NAME);
            }
            if !Bug::ForgetConflicts.is_planted() {
                conflicts::put_line(&conflict, &resolution, now.into(), &mut self.lines);
            }
        }
    }

    pub fn take_lines(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.lines)
    }

    /// A failed write may have been that of their lines, so they must be journalled again.
    pub fn forget_stops(&mut self) {
        self.stops.clear();
    }
}
