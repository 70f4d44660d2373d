//! The rows that `force_recovery` has dropped from some data, though its vclock counts them. No last
//! row shows them, so they go wherever that data goes, and are compared on each link.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use super::msgpack::Malformed;
use super::{Error, ForkPoint, InstanceUuid, Lsn, ReplicaId, Vclock};

/// Past this many, the one with the highest LSN is forgotten.
const MAX_HOLES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hole {
    /// The node that was salvaged.
    pub made_by: InstanceUuid,
    /// The first row that it dropped.
    pub first: ForkPoint,
}

impl Hole {
    pub fn in_data_of(self, node: InstanceUuid) -> Error {
        self.first
            .because(&format!("force_recovery dropped that row, and instance {node} lacks it"))
    }
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Holes(Vec<Hole>);

impl Holes {
    pub fn add(&mut self, hole: Hole) {
        self.0.retain(|old| *old != hole);
        self.0.insert(self.0.partition_point(|old| old.first.lsn <= hole.first.lsn), hole);
        self.0.truncate(MAX_HOLES);
    }

    /// One whose row a node with the holes `theirs` holds at `vclock`. Rows up to `accepted` do not count.
    pub fn filled_at(&self, vclock: &Vclock, theirs: &Self, accepted: &Vclock) -> Option<Hole> {
        self.0.iter().copied().find(|hole @ Hole { first: ForkPoint { origin, lsn }, .. }| {
            accepted.get(*origin) < *lsn && *lsn <= vclock.get(*origin) && !theirs.0.contains(hole)
        })
    }
}

/// `UUID:ORIGIN:LSN` for each, with commas between.
impl fmt::Display for Holes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text =
            |Hole { made_by, first }: &Hole| format!("{made_by}:{}:{}", first.origin, first.lsn);
        self.0.iter().map(text).format(",").fmt(f)
    }
}

impl FromStr for Holes {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let hole = |text: &str| {
            let (made_by, origin, lsn) = text.split(':').collect_tuple()?;
            let first = ForkPoint {
                origin: ReplicaId::new(origin.parse().ok()?)?,
                lsn: Lsn(lsn.parse().ok()?),
            };
            Some(Hole { made_by: made_by.parse().ok()?, first })
        };
        text.split_terminator(',')
            .take(MAX_HOLES)
            .map(hole)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or(Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_is_filled_on_a_node_that_has_come_as_far_without_it() {
        let text = format!("{}:1:5", InstanceUuid::random());
        let (holes, none): (Holes, _) = (text.parse().unwrap(), Holes::default());
        assert_eq!(holes.to_string(), text);
        let is_filled = |at: &str, theirs, accepted: &str| {
            holes.filled_at(&at.parse().unwrap(), theirs, &accepted.parse().unwrap()).is_some()
        };
        assert!(is_filled("{1: 5}", &none, "{1: 4}"));
        assert!(!is_filled("{1: 4}", &none, "{}") && !is_filled("{1: 5}", &holes, "{}"));
        assert!(!is_filled("{1: 5}", &none, "{1: 5}"));
    }
}
