//! What peers say of this node's own rows and of its membership, and what that does to its writes.

use tracing::{error, info, warn};

use super::commits::Waiter;
use super::data::Data;
use crate::config::ElectionMode;
use crate::planted::Bug;
use crate::proto::status::ReadOnlyReason;
use crate::proto::{ForkPoint, InstanceUuid, Vclock};
use crate::storage::Visibility;
use crate::txn::gate::{Evidence, ReadOnly};

/// News that bears on whether this node may write.
pub enum Claim {
    /// A peer is at this position. If that is ahead in this node's own component, the node has lost rows, and
    /// writes no more until it has them again.
    PeerHolds(InstanceUuid, Box<Vclock>, Accuracy),
    /// What this peer said no longer counts: it has left the replica set, or never was in it.
    Retract(InstanceUuid),
    Orphaned,
    /// The node is an orphan no longer.
    CaughtUp,
    /// Whether peers that must know this node refuse it as a stranger.
    Disowned(bool),
    /// The operator has accepted that peers hold other rows under this node's LSNs.
    AcceptDivergence,
    /// The address of another process that runs as this member and goes before it, if there is one.
    TwinFound(Option<String>),
    /// `read_only` has been set to false, which overrules a record that this node is the master no longer.
    Reinstate,
    /// These members are to go on record as former masters. This node may be one of them.
    Supersede(Vec<InstanceUuid>),
    /// No follower is waited for any more. One that has taken over has had its `Supersede` sent before this.
    FollowersHeard,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Accuracy {
    /// The peer may be further, as one that is recovering is.
    AtLeast,
    /// It takes the place of whatever that peer said before.
    Exact,
}

impl Data {
    pub(super) fn consider(&mut self, claim: Claim) {
        match claim {
            Claim::PeerHolds(peer, vclock, accuracy) => {
                self.count_newcomer(|newcomer| *newcomer == peer && accuracy == Accuracy::Exact);
                if accuracy == Accuracy::Exact {
                    self.consider(Claim::Retract(peer));
                }
                self.evidence(&vclock, Evidence::Peer(peer));
            }
            Claim::Retract(peer) => self.gate.retract(|evidence| *evidence == Evidence::Peer(peer)),
            Claim::Orphaned => self.gate.is_orphan = true,
            Claim::CaughtUp => {
                (self.gate.is_orphan, self.gate.is_restored) = (false, false);
                self.name_itself();
            }
            Claim::Disowned(is_so) => self.gate.is_disowned = is_so,
            Claim::AcceptDivergence => {
                self.database.forget_resumption();
                self.gate.retract(|evidence| matches!(evidence, Evidence::Peer(_)));
            }
            Claim::TwinFound(address) => {
                self.gate.twin = address;
                self.publish_hearsay();
            }
            Claim::Reinstate => self.gate.is_reinstated = true,
            Claim::Supersede(masters) => self.gate.lost_masters.extend(masters),
            Claim::FollowersHeard => self.gate.awaits_followers = false,
        }
    }

    /// Fails if a peer at `vclock` holds other rows under this node's LSNs.
    pub(super) fn check_peer(&self, peer: InstanceUuid, vclock: &Vclock) -> Result<(), ForkPoint> {
        // Any other peer may name a position that it has merely been told of.
        match self.members_at_boot.contains(&peer) {
            true => self.author().check_peer(vclock, self.env.resources().shipped.get()),
            false => Ok(()),
        }
    }

    /// The answer to SUBSCRIBE names only rows that are in the log. So it must wait for these, or the peer would think
    /// that it has caught up, and give their LSNs to other rows.
    pub(super) fn is_writing_rows_lost_by(&self, peer: InstanceUuid, vclock: &Vclock) -> bool {
        self.database.membership(Visibility::Latest).id_of(peer).is_some_and(|id| {
            let lsn = |visibility| self.database.vclock(visibility).get(id);
            lsn(Visibility::Latest) > lsn(Visibility::Committed).max(vclock.get(id))
        })
    }

    fn is_former_master(&self) -> bool {
        self.database.membership(Visibility::Latest).former_masters.contains(&self.env.instance())
    }

    /// Elections and the queue's owner decide by themselves who writes.
    fn is_role_manual(&self) -> bool {
        self.raft.rules.mode == ElectionMode::Off
            && self.database.limbo().ownership().owner.is_none()
    }

    pub(super) fn is_superseded(&self) -> bool {
        self.is_former_master()
            && !self.gate.is_reinstated
            && self.is_role_manual()
            && !Bug::IgnoreFormerMasters.is_planted()
    }

    /// Brings the records of former masters up to date, as soon as this node can write.
    pub(super) fn reinstate(&mut self) {
        self.gate.is_reinstated = self.gate.is_reinstated && self.is_former_master();
        if !self.gate.is_reinstated && self.gate.lost_masters.is_empty() {
            return;
        }
        if self.env.config().read_only || !self.is_role_manual() {
            self.gate.lost_masters.clear();
        }
        let recorded = &self.database.membership(Visibility::Latest).former_masters;
        self.gate.lost_masters.retain(|master| !recorded.contains(master));
        let Some(own) = self.origin().ok().filter(|_| !(self.is_congested() || self.is_closed))
        else {
            return;
        };
        if self.gate.is_reinstated && self.database.reinstate(own, self.env.timestamp()).is_ok() {
            self.gate.is_reinstated = false;
            self.append(Waiter::Nobody);
        }
        for master in std::mem::take(&mut self.gate.lost_masters) {
            if self.database.supersede(master, own, self.env.timestamp()).is_ok() {
                info!(
                    "instance {master} is on record as a former master, and is to stay read-only"
                );
                self.append(Waiter::Nobody);
            }
        }
    }

    /// It counts only if `vclock` is ahead in this node's own rows.
    pub(super) fn evidence(&mut self, vclock: &Vclock, evidence: Evidence) {
        let author = self.author();
        if let Some(own) = author.id.filter(|own| vclock.get(*own) > author.vclock.get(*own)) {
            self.gate.evidence(vclock.get(own), evidence);
        }
    }

    pub(super) fn log_alarm(&mut self) {
        let is_alarm = |reason: &ReadOnly| {
            matches!(
                reason,
                ReadOnly::MissingOwnRows { .. }
                    | ReadOnly::Diverged { .. }
                    | ReadOnly::Removed
                    | ReadOnly::Disowned
                    | ReadOnly::Twin(_)
            )
        };
        let alarm = self.hazard().filter(is_alarm);
        let name = alarm.as_ref().map(ReadOnly::name);
        match (alarm, std::mem::replace(&mut self.published.alarm, name.clone())) {
            (_, before) if before == name => {}
            (Some(reason @ ReadOnly::MissingOwnRows { .. }), _) => {
                warn!("this node is read-only: {reason}")
            }
            (Some(reason), _) => error!("this node is read-only: {reason}"),
            (None, Some(ReadOnlyReason::Orphan)) if !self.gate.is_rejoining => {
                info!(vclock = %self.author().vclock, "no peer is known to hold own rows that this node lacks")
            }
            (None, _) => {}
        }
    }
}
