//! Whether this node may write rows of its own, and if not, why.

use std::fmt;
use std::path::PathBuf;

use crate::proto::{Code, Error, InstanceUuid, Lsn, ReplicaId, Vclock};

/// What shows that this node once wrote rows that it no longer has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Witness {
    Peer(InstanceUuid),
    /// The header of an xlog that followed the lost one.
    Marker(PathBuf),
}

impl fmt::Display for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peer(peer) => write!(f, "instance {peer}"),
            Self::Marker(path) => path.display().fmt(f),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReadOnly {
    Configured,
    /// It has not caught up with its peers since it started. They may hold rows that it lost.
    Orphan,
    /// A write now would give an LSN to a second row.
    MissingOwnRows {
        has: Lsn,
        wrote: Lsn,
        witness: Witness,
    },
    /// A peer holds more of its own rows than it does, though it has written since it started.
    Diverged {
        since: Lsn,
        witness: Witness,
    },
    Removed,
    /// It has no id, and never had one.
    Anonymous,
}

impl ReadOnly {
    /// For `box.info.ro_reason`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Configured => "config",
            Self::Orphan | Self::MissingOwnRows { .. } => "orphan",
            Self::Diverged { .. } => "diverged",
            Self::Removed => "removed",
            Self::Anonymous => "anonymous",
        }
    }
}

impl fmt::Display for ReadOnly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Configured => f.write_str("box.cfg.read_only is true"),
            Self::Orphan => f.write_str(
                "it is an orphan: it has not caught up with the peers in 'replication'; \
                 bring them up, take them off the list, or lower replication_connect_quorum",
            ),
            Self::MissingOwnRows { has, wrote, witness } => {
                write!(f, "it has its own rows up to LSN {has}, but once wrote up to {wrote}; ")?;
                match witness {
                    Witness::Peer(peer) => write!(
                        f,
                        "instance {peer} holds them and will send them if it is in 'replication'; \
                         if it is gone for good, restart this node"
                    ),
                    Witness::Marker(path) => {
                        write!(
                            f,
                            "if no peer sends them, restore the missing xlog, or delete {} and restart to accept the loss",
                            path.display()
                        )
                    }
                }
            }
            Self::Diverged { since, witness } => write!(
                f,
                "it lost rows and has used their LSNs again from {since} on, so its data differs from that of {witness}; \
                 export both, keep one, and empty the other's directory to join again"
            ),
            Self::Anonymous => f.write_str("it is an anonymous replica; write to a member, or turn replication_anon off and let it register"),
            Self::Removed => {
                f.write_str("it was deleted from _cluster; empty its data directory to join again")
            }
        }
    }
}

impl From<ReadOnly> for Error {
    fn from(reason: ReadOnly) -> Self {
        Code::READONLY.error(format!("Can't modify data on a read-only instance - {reason}"))
    }
}

#[derive(Debug, Default)]
pub struct Gate {
    pub is_orphan: bool,
    pub is_anonymous: bool,
    /// The highest own LSN known to exist elsewhere.
    claim: Option<(Lsn, Witness)>,
    /// Set for good once a claim has come too late.
    diverged_since: Option<Lsn>,
}

impl Gate {
    /// Notes that `witness` has seen this node's rows up to `lsn`. Returns whether that is news.
    pub fn witness(&mut self, lsn: Lsn, witness: Witness) -> bool {
        let is_higher = self.claim.as_ref().is_none_or(|(known, _)| lsn > *known);
        if is_higher {
            self.claim = Some((lsn, witness));
        }
        is_higher
    }

    /// The node has been writing from `since` on, and has now learnt that it should not have.
    pub fn diverge(&mut self, since: Lsn) {
        self.diverged_since = Some(since);
    }

    /// What keeps this node from writing even where the operator allows it.
    pub fn hazard(&self, own: Option<ReplicaId>, vclock: &Vclock) -> Result<ReplicaId, ReadOnly> {
        let own =
            own.ok_or(if self.is_anonymous { ReadOnly::Anonymous } else { ReadOnly::Removed })?;
        if let (Some(since), Some((_, witness))) = (self.diverged_since, &self.claim) {
            return Err(ReadOnly::Diverged { since, witness: witness.clone() });
        }
        match &self.claim {
            Some((wrote, witness)) if *wrote > vclock.get(own) => Err(ReadOnly::MissingOwnRows {
                has: vclock.get(own),
                wrote: *wrote,
                witness: witness.clone(),
            }),
            _ if self.is_orphan => Err(ReadOnly::Orphan),
            _ => Ok(own),
        }
    }

    /// The id to write under.
    pub fn check(
        &self,
        read_only: bool,
        own: Option<ReplicaId>,
        vclock: &Vclock,
    ) -> Result<ReplicaId, ReadOnly> {
        if read_only { Err(ReadOnly::Configured) } else { self.hazard(own, vclock) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_refused_until_the_highest_witnessed_own_row_is_back() {
        let (own, peer) = (ReplicaId::new(1), Witness::Peer(InstanceUuid::random()));
        let mut gate = Gate::default();
        assert!(gate.witness(Lsn(8), peer.clone()));
        assert!(!gate.witness(Lsn(6), Witness::Peer(InstanceUuid::random())));
        let check = |vclock: &str| gate.check(false, own, &vclock.parse().unwrap());
        assert_eq!(
            check("{1: 7, 2: 99}"),
            Err(ReadOnly::MissingOwnRows { has: Lsn(7), wrote: Lsn(8), witness: peer })
        );
        assert_eq!(check("{1: 8}").ok(), own);
    }
}
