//! The conflicts between masters, on their way to the journal.

use std::collections::HashMap;

use tracing::warn;

use crate::planted::Bug;
use crate::proto::{Lsn, ReplicaId, Timestamp};
use crate::storage::Incident;
use crate::storage::files::conflicts;

#[derive(Default)]
pub struct Conflicts {
    pub count: u64,
    lines: Vec<u8>,
    /// The row at which each origin last stopped. Every link and every retry meets it again.
    stops: HashMap<ReplicaId, Lsn>,
}

impl Conflicts {
    #[inline]
    pub fn note(&mut self, met: Vec<Incident>, now: Timestamp) {
        for incident in met {
            let (space, origin, lsn) = match &incident {
                Incident::Settled(it, _) => (&it.space.name, it.origin, it.lsn),
                Incident::Overridden(it) => (&it.name, it.version.origin, it.version.lsn),
                Incident::Repaired(_) => {
                    conflicts::put_line(&incident, now.into(), &mut self.lines);
                    continue;
                }
            };
            if incident.is_stop() && self.stops.insert(origin, lsn) == Some(lsn) {
                continue;
            }
            self.count += 1;
            // The log tells of them ever more rarely, since two masters can conflict with every row.
            if self.count.is_power_of_two() {
                warn!(?space, %origin, "conflict number {} between masters; {} has each with both tuples", self.count, conflicts::NAME);
            }
            if !Bug::ForgetConflicts.is_planted() {
                conflicts::put_line(&incident, now.into(), &mut self.lines);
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
