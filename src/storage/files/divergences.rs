//! `diverged.toml`: the differences from peers that comparing last rows would not find again, and
//! those that the operator has accepted.

use serde::{Deserialize, Serialize};

use super::{Directory, FileError, records};
use crate::proto::{Error, ForkPoint, Holes, InstanceUuid, Vclock};

pub(super) const NAME: &str = "diverged.toml";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// The LSN was used again, and the peer, a Tarantool, may since have taken later rows unchecked.
    Reused,
    /// `force_recovery` left the row out here. It counts if the peer is a Tarantool, which knows no [`Holes`].
    Dropped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Divergence {
    pub peer: InstanceUuid,
    pub cause: Cause,
    #[serde(flatten)]
    pub fork: ForkPoint,
}

impl From<Divergence> for Error {
    fn from(Divergence { cause, fork, .. }: Divergence) -> Self {
        match cause {
            Cause::Reused => fork.into(),
            Cause::Dropped => fork.because("force_recovery dropped that row on the lycosa node"),
        }
    }
}

/// There is at most one entry for each peer and origin.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Divergences {
    known: Vec<Divergence>,
    #[serde(with = "records::text")]
    pub holes: Holes,
    /// Rows up to here are not compared.
    #[serde(with = "records::text")]
    accepted: Vclock,
}

impl Divergences {
    /// Gives the record of data that has been fetched from a peer.
    pub fn inherited(holes: Holes) -> Self {
        Self { holes, ..Self::default() }
    }

    pub fn load(directory: &Directory) -> Result<Self, FileError> {
        let remedy = "compare this node with its peers by 'lycosa diff', then delete the file";
        records::load(directory, NAME, remedy).map(Option::unwrap_or_default)
    }

    pub fn store(&self, directory: &Directory) -> Result<(), FileError> {
        self.store_as(directory, NAME)
    }

    pub(super) fn store_as(&self, directory: &Directory, name: &str) -> Result<(), FileError> {
        records::store(directory, name, Some(self).filter(|all| **all != Self::default()))
    }

    pub fn accepted(&self) -> &Vclock {
        &self.accepted
    }

    /// Tells where this node differs from `peer`, which is at `vclock`.
    pub fn from(&self, peer: InstanceUuid, vclock: &Vclock, is_lycosa: bool) -> Option<Divergence> {
        let mut known =
            self.known.iter().copied().filter(|known| !is_lycosa || known.cause == Cause::Reused);
        known.find(|known| known.peer == peer && vclock.get(known.fork.origin) >= known.fork.lsn)
    }

    pub fn add(&mut self, new: Divergence) {
        let is_alike =
            |old: &&mut Divergence| (old.peer, old.fork.origin) == (new.peer, new.fork.origin);
        match self.known.iter_mut().find(is_alike) {
            Some(old) if old.fork.lsn > new.fork.lsn => *old = new,
            Some(_) => {}
            None => self.known.push(new),
        }
    }

    /// For peers that have taken this node's data, or have left the replica set.
    pub fn forget(&mut self, is_due: impl Fn(InstanceUuid) -> bool) {
        self.known.retain(|known| !is_due(known.peer));
    }

    pub fn accept(&mut self, up_to: &Vclock) {
        (self.known, self.holes) = Default::default();
        self.accepted.merge(up_to);
    }
}
