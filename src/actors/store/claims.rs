//! What peers say of this node's own rows and of its membership, and what that does to its writes.

use actix::{Context, Handler, Message};
use tracing::{error, info, warn};

use super::commits::Waiter;
use super::{Data, Store};
use crate::actors::now;
use crate::config::ElectionMode;
use crate::proto::{ForkPoint, InstanceUuid, Vclock};
use crate::replication::gate::{Evidence, ReadOnly};
use crate::storage::Visibility;

/// A peer is at `vclock`. If that is ahead in this node's own component, the node has lost rows, and
/// writes no more until it has them again. Fails if it has given their LSNs to other rows.
#[derive(Message)]
#[rtype(result = "Result<(), ForkPoint>")]
pub struct PeerHolds {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
    pub accuracy: Accuracy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Accuracy {
    /// The peer may be further, as one that is recovering is.
    AtLeast,
    /// It takes the place of whatever that peer said before.
    Exact,
}

/// What this peer said no longer counts: it has left the replica set, or never was in it.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Retract(pub InstanceUuid);

/// Whether peers that must know this node refuse it as a stranger.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Disowned(pub bool);

/// The operator has accepted that peers hold other rows under this node's LSNs.
#[derive(Message)]
#[rtype(result = "()")]
pub struct AcceptDivergence;

/// The address of another process that runs as this member and goes before it, if there is one.
#[derive(Message)]
#[rtype(result = "()")]
pub struct TwinFound(pub Option<String>);

/// `read_only` has been set to false, which overrules a record that this node is the master no longer.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reinstate;

/// These members are to go on record as former masters. This node may be one of them.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Supersede(pub Vec<InstanceUuid>);

/// No follower is waited for any more. One that has taken over has had its [`Supersede`] sent before this.
#[derive(Message)]
#[rtype(result = "()")]
pub struct FollowersHeard;

impl Data {
    fn is_former_master(&self) -> bool {
        self.database.membership(Visibility::Latest).former_masters.contains(&self.core.instance)
    }

    /// Elections and the queue's owner decide by themselves who writes.
    fn is_role_manual(&self) -> bool {
        self.raft.rules.mode == ElectionMode::Off
            && self.database.limbo().ownership().owner.is_none()
    }

    pub(super) fn is_superseded(&self) -> bool {
        self.is_former_master() && !self.gate.is_reinstated && self.is_role_manual()
    }

    /// Brings the records of former masters up to date, as soon as this node can write.
    pub(super) fn reinstate(&mut self) {
        self.gate.is_reinstated = self.gate.is_reinstated && self.is_former_master();
        if !self.gate.is_reinstated && self.gate.lost_masters.is_empty() {
            return;
        }
        if self.core.config.borrow().read_only || !self.is_role_manual() {
            self.gate.lost_masters.clear();
        }
        let recorded = &self.database.membership(Visibility::Latest).former_masters;
        self.gate.lost_masters.retain(|master| !recorded.contains(master));
        let Some(own) = self.origin().ok().filter(|_| !(self.is_congested() || self.is_closed))
        else {
            return;
        };
        if self.gate.is_reinstated && self.database.reinstate(own, now()).is_ok() {
            self.gate.is_reinstated = false;
            self.append(Waiter::Nobody);
        }
        for master in std::mem::take(&mut self.gate.lost_masters) {
            if self.database.supersede(master, own, now()).is_ok() {
                info!(
                    "instance {master} is on record as a former master, and is to stay read-only"
                );
                self.append(Waiter::Nobody);
            }
        }
    }

    /// Returns whether `vclock` is ahead.
    pub(super) fn evidence(&mut self, vclock: &Vclock, evidence: Evidence) -> bool {
        let author = self.author();
        let ahead = author.id.filter(|own| vclock.get(*own) > author.vclock.get(*own));
        ahead.inspect(|own| self.gate.evidence(vclock.get(*own), evidence)).is_some()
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
        match (alarm, std::mem::replace(&mut self.alarm, name)) {
            (_, before) if before == name => {}
            (Some(reason @ ReadOnly::MissingOwnRows { .. }), _) => {
                warn!("this node is read-only: {reason}")
            }
            (Some(reason), _) => error!("this node is read-only: {reason}"),
            (None, Some("orphan")) if !self.gate.is_rejoining => {
                info!(vclock = %self.author().vclock, "no peer is known to hold own rows that this node lacks")
            }
            (None, _) => {}
        }
    }
}

impl Store {
    pub(super) fn with_gate(&mut self, change: impl FnOnce(&mut Data)) {
        if let Some(data) = &mut self.data {
            change(data);
        }
        self.announce();
    }
}

impl Handler<PeerHolds> for Store {
    type Result = Result<(), ForkPoint>;

    fn handle(
        &mut self,
        PeerHolds { peer, vclock, accuracy }: PeerHolds,
        _: &mut Context<Self>,
    ) -> Self::Result {
        self.with_gate(|data| {
            data.count_newcomer(|newcomer| *newcomer == peer && accuracy == Accuracy::Exact);
            let is_ahead = data.evidence(&vclock, Evidence::Peer(peer));
            if accuracy == Accuracy::Exact && !is_ahead {
                data.gate.retract(|evidence| *evidence == Evidence::Peer(peer));
            }
        });
        // Anyone else may name a position that it has merely been told of.
        let data = self.data.as_ref().filter(|data| data.members_at_boot.contains(&peer));
        data.iter().try_for_each(|data| data.author().check_peer(&vclock, self.core.shipped.get()))
    }
}

impl Handler<Retract> for Store {
    type Result = ();

    fn handle(&mut self, Retract(peer): Retract, _: &mut Context<Self>) {
        self.with_gate(|data| data.gate.retract(|evidence| *evidence == Evidence::Peer(peer)));
    }
}

impl Handler<Disowned> for Store {
    type Result = ();

    fn handle(&mut self, Disowned(is_so): Disowned, _: &mut Context<Self>) {
        self.with_gate(|data| data.gate.is_disowned = is_so);
    }
}

impl Handler<AcceptDivergence> for Store {
    type Result = ();

    fn handle(&mut self, _: AcceptDivergence, _: &mut Context<Self>) {
        self.with_gate(|data| {
            data.database.forget_resumption();
            data.gate.retract(|evidence| matches!(evidence, Evidence::Peer(_)));
        });
    }
}

impl Handler<TwinFound> for Store {
    type Result = ();

    fn handle(&mut self, TwinFound(address): TwinFound, _: &mut Context<Self>) {
        self.with_gate(|data| data.gate.twin = address);
    }
}

impl Handler<Reinstate> for Store {
    type Result = ();

    fn handle(&mut self, _: Reinstate, _: &mut Context<Self>) {
        self.with_gate(|data| data.gate.is_reinstated = true);
    }
}

impl Handler<Supersede> for Store {
    type Result = ();

    fn handle(&mut self, Supersede(lost_masters): Supersede, _: &mut Context<Self>) {
        self.with_gate(|data| {
            data.gate.lost_masters.extend(lost_masters);
        });
    }
}

impl Handler<FollowersHeard> for Store {
    type Result = ();

    fn handle(&mut self, _: FollowersHeard, _: &mut Context<Self>) {
        self.with_gate(|data| data.gate.awaits_followers = false);
        self.resume();
    }
}
