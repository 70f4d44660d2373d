//! What the manager makes of a peer's ballot before a link subscribes, and of the outcome after.

use std::time::Instant;

use tokio::sync::watch;

use super::upstream::ApplierHandle;
use super::{ReplicasetManager, SubscribePermit};
use crate::actors::store::PeerHolds;
use crate::proto::replication::Ballot;
use crate::proto::{Code, InstanceUuid, ReplicasetUuid, Result, Vclock, Version};
use crate::replication::links::{LinkId, LinkState};
use crate::replication::probes::Scope;
use crate::replication::registration::{Approach, Registrar, must_know};
use crate::txn::{Accuracy, Claim};

/// Where a Tarantool peer has subscribed since its rows were last compared; see [`Scope::earlier`].
pub struct Unchecked {
    vclock: Vclock,
    /// The time, if this node's link to it seemed to work then.
    linked_at: Option<Instant>,
}

impl ReplicasetManager {
    pub(super) fn note_unchecked(&mut self, peer: InstanceUuid, vclock: &Vclock) {
        let link =
            self.links.iter().find(|link| link.peer == Some(peer) && link.state.is_working());
        let linked_at = link.map(|_| Instant::now());
        // While a link works it shows the peer's rows, so only the newest position can still matter.
        let older = self.unchecked.remove(&peer).filter(|_| linked_at.is_none());
        let vclock = older.map_or_else(|| vclock.clone(), |older| older.vclock.common(vclock));
        self.unchecked.insert(peer, Unchecked { vclock, linked_at });
    }

    /// A ballot needs no login and names no replica set, so it counts only from a known member.
    pub(super) fn heed_ballot(&self, peer: InstanceUuid, ballot: &Ballot) {
        let is_mutual = match &ballot.members[..] {
            [] => self.membership.id_of(peer).is_some(),
            members => members.contains(&self.core.instance),
        };
        if is_mutual && !ballot.is_anonymous && peer != self.core.instance {
            let (vclock, accuracy) = (ballot.vclock.clone(), Accuracy::AtLeast);
            self.core.store.do_send(PeerHolds { peer, vclock, accuracy });
        }
    }

    pub(super) fn clear(
        &mut self,
        peer: InstanceUuid,
        version: Version,
        ballot: &Ballot,
    ) -> Result<SubscribePermit> {
        self.divergences.from(peer, &ballot.vclock, ballot.is_lycosa).map_or(Ok(()), Err)?;
        let (config, lists_this_node) =
            (self.core.config(), ballot.members.contains(&self.core.instance));
        let registrar =
            Registrar { uuid: peer, is_writable: ballot.is_writable(), lists_this_node };
        let mut approach = self.registration.approach(!config.replication_anon, registrar);
        // A member that cannot write its name asks a peer to, once.
        let lacks_name =
            config.instance_name.is_some() && self.membership.name_of(self.core.instance).is_none();
        let can_name = registrar.is_writable && lists_this_node && version >= Version::new(3, 0, 0);
        if approach == Approach::Member
            && lacks_name
            && config.read_only
            && can_name
            && !self.has_asked_for_name
        {
            (approach, self.has_asked_for_name) = (Approach::Register, true);
        }
        let unsettled = self
            .unsettled
            .get(&peer)
            .filter(|_| self.awaited_quorum.is_some() && self.own_id().is_some());
        Ok(SubscribePermit {
            // A schema without the set's UUID is, to Tarantool too, one with the nil UUID.
            replicaset: self.membership.replicaset.unwrap_or(ReplicasetUuid(uuid::Uuid::nil())),
            approach,
            unsettled: unsettled.map(watch::Sender::subscribe),
            scope: Scope {
                own: self.own_id(),
                master: self.membership.id_of(peer),
                earlier: self.unchecked.get(&peer).map_or_else(
                    || ballot.vclock.clone(),
                    |noted| noted.vclock.common(&ballot.vclock),
                ),
                has_others: true,
            },
            holes: self.divergences.holes.clone(),
            accepted: self.divergences.accepted().clone(),
            is_master_former: self.membership.former_masters.contains(&peer),
        })
    }

    pub(super) fn note_outcome(&mut self, link: LinkId, state: &LinkState) {
        let Some(peer) = self.links.get(link).and_then(|link| link.peer) else { return };
        let Some(ApplierHandle { ballot: Some(ballot), denials, upstream, .. }) =
            self.applier_handles.get_mut(&link)
        else {
            return;
        };
        // A link that has been heard since led to the same run of the peer.
        let linked_at = self.unchecked.get_mut(&peer).and_then(|noted| noted.linked_at.take());
        if state.is_working() || linked_at.is_some_and(|at| upstream.borrow().heard > at) {
            self.unchecked.remove(&peer);
        }
        match state.error() {
            Some(error)
                if matches!(error.code, Code::TOO_EARLY_SUBSCRIBE | Code::UNKNOWN_REPLICA) =>
            {
                // Tarantool 2.6 answers so to a node of another replica set too.
                let own =
                    self.membership.id_of(peer).and(self.membership.id_of(self.core.instance));
                let is_denial =
                    own.is_some_and(|own| must_know(&ballot.vclock, own, &self.registered_by));
                *denials = if is_denial { *denials + 1 } else { 0 };
            }
            Some(error) if error.code == Code::REPLICASET_UUID_MISMATCH => {
                self.core.claim(Claim::Retract(peer))
            }
            Some(error) if !ballot.is_lycosa => self.note_fork_with_tarantool(peer, error),
            Some(_) => {}
            None => *denials = 0,
        }
    }
}
