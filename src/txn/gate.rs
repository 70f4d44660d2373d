//! Whether this node may write rows of its own, and if not, why.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::consensus::WriteBlock;
use crate::planted::Bug;
use crate::proto::status::ReadOnlyReason;
use crate::proto::{Code, Error, ForkPoint, InstanceUuid, Lsn, ReplicaId, Vclock};

pub const TWIN_REMEDY: &str =
    "stop the one that runs from a copied directory, and empty that to let it join as a new member";

/// What shows that this node once wrote rows that it no longer has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Evidence {
    Peer(InstanceUuid),
    /// The header of an xlog that followed the lost one.
    Marker(PathBuf),
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peer(peer) => write!(f, "instance {peer}"),
            Self::Marker(path) => path.display().fmt(f),
        }
    }
}

/// The member that a [`WriteBlock`] names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Leader {
    pub id: ReplicaId,
    pub uuid: Option<InstanceUuid>,
    /// This is the address that this node has in `replication`.
    pub address: Option<Arc<str>>,
}

impl fmt::Display for Leader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)?;
        if let Some(uuid) = self.uuid {
            write!(f, " ({uuid})")?;
        }
        match &self.address {
            Some(address) => write!(f, "; write to {address}"),
            None => Ok(()),
        }
    }
}

fn explain(block: WriteBlock, leader: Option<&Leader>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let name = leader.map(ToString::to_string).unwrap_or_default();
    match block {
        WriteBlock::Election { role, term, leader } => {
            write!(f, "state is election {} with term {term}", role.name())?;
            match leader {
                Some(_) => write!(f, ", leader is {name}"),
                None => f.write_str("; there is no leader now, and an election needs a quorum of members that follow each other"),
            }
        }
        WriteBlock::Claiming { term } => write!(
            f,
            "it is the leader of term {term}, and waits until a quorum has the last leader's transactions"
        ),
        WriteBlock::Owner { term, .. } => {
            write!(f, "synchro queue with term {term} belongs to {name}")
        }
        WriteBlock::Frozen { term, is_fenced, .. } => write!(
            f,
            "synchro queue with term {term} belongs to {name} and is frozen {}; run 'lycosa promote' on the node that is to write",
            if is_fenced { "due to fencing" } else { "until promotion" }
        ),
        WriteBlock::Resigning => f.write_str("it is giving up the synchro queue"),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReadOnly {
    Blocked(WriteBlock, Option<Leader>),
    Configured,
    /// It is configured so, and has been asked to take the queue.
    Unfit,
    /// Another member has taken over its writes.
    Superseded,
    /// The process at this address is the same member.
    Twin(String),
    /// It has not caught up with its peers since it started. They may hold rows that it lost.
    Orphan,
    /// A write now would give an LSN to a second row.
    MissingOwnRows {
        has: Lsn,
        wrote: Lsn,
        evidence: Evidence,
    },
    /// A peer holds more of its own rows than it does, though it has written since it started.
    Diverged {
        since: Lsn,
        evidence: Evidence,
    },
    Removed,
    /// Its peers do not list it, though its own `_cluster` does.
    Disowned,
    /// It is fetching all its data anew.
    Rejoining,
    /// It has no id, and never had one.
    Anonymous,
}

impl ReadOnly {
    /// It needs an operator or says that the data is changing, so no other reason may hide it.
    pub fn is_urgent(&self) -> bool {
        matches!(
            self,
            Self::Diverged { .. }
                | Self::Removed
                | Self::Disowned
                | Self::Rejoining
                | Self::Twin(_)
        )
    }

    pub fn leader_address(&self) -> Option<&Arc<str>> {
        let Self::Blocked(_, leader) = self else { return None };
        leader.as_ref()?.address.as_ref()
    }

    /// Gives the word for `box.info.ro_reason`.
    pub fn name(&self) -> ReadOnlyReason {
        match self {
            Self::Blocked(WriteBlock::Election { .. }, _) => ReadOnlyReason::Election,
            Self::Blocked(..) => ReadOnlyReason::Synchro,
            Self::Configured | Self::Unfit | Self::Superseded => ReadOnlyReason::Config,
            Self::Twin(_) => ReadOnlyReason::Twin,
            Self::Orphan | Self::MissingOwnRows { .. } => ReadOnlyReason::Orphan,
            Self::Diverged { .. } => ReadOnlyReason::Diverged,
            Self::Removed | Self::Disowned => ReadOnlyReason::Removed,
            Self::Rejoining => ReadOnlyReason::Rejoining,
            Self::Anonymous => ReadOnlyReason::Anonymous,
        }
    }
}

impl fmt::Display for ReadOnly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocked(block, leader) => explain(*block, leader.as_ref(), f),
            Self::Configured => f.write_str("box.cfg.read_only is true"),
            Self::Unfit => f.write_str(
                "box.cfg.read_only is true, so nobody could write once it is promoted; \
                 set read_only=false first, and an election_mode if the others have one",
            ),
            Self::Superseded => f.write_str(
                "another member has taken over its writes; write there, or run 'lycosa switchover', \
                 or for two masters 'lycosa set NODE read_only=false'",
            ),
            Self::Twin(address) => write!(
                f,
                "it has a twin at {address}, with the same UUID; {TWIN_REMEDY}. \
                 If that twin is gone for good, take it off 'replication'"
            ),
            Self::Orphan => f.write_str(
                "it is an orphan: it has not caught up with the peers in 'replication'; \
                 bring them up, take them off the list, or lower replication_connect_quorum",
            ),
            Self::MissingOwnRows { has, wrote, evidence } => {
                write!(f, "it has its own rows up to LSN {has}, but once wrote up to {wrote}; ")?;
                match evidence {
                    Evidence::Peer(peer) => write!(
                        f,
                        "instance {peer} holds them and will send them if it is in 'replication'; \
                         if it is gone for good, restart this node"
                    ),
                    Evidence::Marker(path) => {
                        write!(
                            f,
                            "if no peer sends them, restore the missing xlog, or delete {} and restart to accept the loss",
                            path.display()
                        )
                    }
                }
            }
            Self::Diverged { since, evidence } => write!(
                f,
                "it lost rows and has used their LSNs again from {since} on, so its data differs from that of {evidence}; {}",
                ForkPoint::REMEDY
            ),
            Self::Disowned => f.write_str(
                "it was deleted from _cluster while it was away, or the member that registered it has lost rows; \
                 see what only it has with 'lycosa diff', then run 'lycosa rejoin' or empty its data directory",
            ),
            Self::Rejoining => f.write_str("it is joining its replica set again, and takes writes once that is done"),
            Self::Anonymous => f.write_str("it is an anonymous replica; write to a member, or turn replication_anon off and let it register"),
            Self::Removed => {
                f.write_str("it was deleted from _cluster; to join again, run 'lycosa rejoin' or empty its data directory")
            }
        }
    }
}

impl From<ReadOnly> for Error {
    fn from(reason: ReadOnly) -> Self {
        Code::READONLY.error(format!("Can't modify data on a read-only instance - {reason}"))
    }
}

/// This node as a writer.
#[derive(Debug, Clone, Copy)]
pub struct Author<'a> {
    pub id: Option<ReplicaId>,
    pub vclock: &'a Vclock,
    /// The first LSN that it has given since it started.
    pub resumed_at: Option<Lsn>,
}

impl Author<'_> {
    /// Fails if a peer at `vclock` holds own LSNs that were given since the start, and are past `shipped`,
    /// the last that has left this node. It must then hold rows from before the start under them.
    pub fn check_peer(&self, vclock: &Vclock, shipped: Lsn) -> Result<(), ForkPoint> {
        match self.id.zip(self.resumed_at) {
            Some((origin, lsn)) if vclock.get(origin) >= lsn && vclock.get(origin) > shipped => {
                Err(ForkPoint { origin, lsn })
            }
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Default)]
pub struct Gate {
    pub is_orphan: bool,
    /// It is an orphan that has started on a backup.
    pub is_restored: bool,
    pub is_anonymous: bool,
    pub is_rejoining: bool,
    /// Its peers no longer count it as a member, though the row that says so has not come here.
    pub is_disowned: bool,
    /// See [`ReadOnly::Twin`].
    pub twin: Option<String>,
    /// The operator wants it to write, though it is on record as a former master.
    pub is_reinstated: bool,
    /// It has just started, and a follower may yet come to say that it has taken over.
    pub awaits_followers: bool,
    /// The members that it is yet to put on record as former masters.
    pub lost_masters: BTreeSet<InstanceUuid>,
    /// The own LSNs that exist elsewhere, and were ahead when that became known.
    claims: Vec<(Lsn, Evidence)>,
}

impl Gate {
    /// Notes that `evidence` has seen this node's rows up to `lsn`.
    pub fn evidence(&mut self, lsn: Lsn, evidence: Evidence) {
        match self.claims.iter_mut().find(|(_, known)| *known == evidence) {
            Some((known, _)) => *known = lsn.max(*known),
            None => self.claims.push((lsn, evidence)),
        }
    }

    pub fn retract(&mut self, is_due: impl Fn(&Evidence) -> bool) {
        self.claims.retain(|(_, evidence)| !is_due(evidence));
    }

    /// What keeps this node from writing even where the operator allows it.
    pub fn hazard(&self, author: Author) -> Result<ReplicaId, ReadOnly> {
        let own = match author.id {
            _ if self.is_rejoining => return Err(ReadOnly::Rejoining),
            None if self.is_anonymous => return Err(ReadOnly::Anonymous),
            Some(_) if self.is_disowned => return Err(ReadOnly::Disowned),
            id => id.ok_or(ReadOnly::Removed)?,
        };
        if let Some(twin) = &self.twin {
            return Err(ReadOnly::Twin(twin.clone()));
        }
        let has = author.vclock.get(own);
        let highest = self.claims.iter().filter(|(lsn, _)| *lsn > has).max_by_key(|(lsn, _)| *lsn);
        match (highest.cloned(), author.resumed_at) {
            (Some((_, evidence)), Some(since)) => Err(ReadOnly::Diverged { since, evidence }),
            (Some((wrote, evidence)), None) => {
                Err(ReadOnly::MissingOwnRows { has, wrote, evidence })
            }
            (None, _) if self.is_orphan && !Bug::WriteAsOrphan.is_planted() => {
                Err(ReadOnly::Orphan)
            }
            (None, _) => Ok(own),
        }
    }

    /// The id to write under. The option does not hide a reason that is an alarm.
    pub fn check(&self, read_only: bool, author: Author) -> Result<ReplicaId, ReadOnly> {
        match self.hazard(author) {
            Err(alarm) if alarm.is_urgent() => Err(alarm),
            _ if read_only => Err(ReadOnly::Configured),
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn author(vclock: &str, resumed_at: Option<u64>) -> Author<'static> {
        let vclock = Box::leak(Box::new(vclock.parse().unwrap()));
        Author { id: ReplicaId::new(1), vclock, resumed_at: resumed_at.map(Lsn) }
    }

    #[test]
    fn writes_are_refused_until_the_highest_witnessed_own_row_is_back() {
        let (peer, mut gate) = (Evidence::Peer(InstanceUuid::random()), Gate::default());
        gate.evidence(Lsn(8), peer.clone());
        gate.evidence(Lsn(5), peer.clone());
        gate.evidence(Lsn(6), Evidence::Peer(InstanceUuid::random()));
        assert_eq!(
            gate.check(false, author("{1: 7, 2: 99}", None)),
            Err(ReadOnly::MissingOwnRows { has: Lsn(7), wrote: Lsn(8), evidence: peer })
        );
        assert_eq!(gate.check(false, author("{1: 8}", None)).ok(), ReplicaId::new(1));
    }

    #[test]
    fn a_claim_that_comes_after_a_write_is_a_divergence_for_as_long_as_it_stands() {
        let (peer, mut gate) = (Evidence::Peer(InstanceUuid::random()), Gate::default());
        gate.evidence(Lsn(8), peer.clone());
        assert_eq!(
            gate.check(true, author("{1: 7}", Some(6))),
            Err(ReadOnly::Diverged { since: Lsn(6), evidence: peer.clone() })
        );
        gate.retract(|evidence| *evidence == peer);
        assert!(gate.check(false, author("{1: 7}", Some(6))).is_ok());
    }

    #[test]
    fn a_peer_cannot_hold_a_new_row_that_was_never_shipped() {
        let check = |peer: &str, shipped| {
            author("{1: 9}", Some(6)).check_peer(&peer.parse().unwrap(), Lsn(shipped))
        };
        assert_eq!((check("{1: 5}", 0), check("{1: 7}", 7)), (Ok(()), Ok(())));
        assert_eq!(check("{1: 6}", 0).unwrap_err().lsn, Lsn(6));
        assert_eq!(check("{1: 9}", 8).unwrap_err().lsn, Lsn(6));
    }
}
