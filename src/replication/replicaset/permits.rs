//! What a peer's ballot means before a link subscribes, and what the outcome means after.

use std::time::Instant;

use tracing::warn;

use super::Context;
use super::this_node::ThisNode;
use super::upstreams::Upstreams;
use crate::proto::replication::{Ballot, Subscribe};
use crate::proto::{Code, Error, InstanceUuid, Result, RunId, Vclock, Version};
use crate::replication::links::{LinkId, LinkState, Peer};
use crate::replication::registration::{Approach, Registrar, must_know};
use crate::replication::upstream::Permit;
use crate::replication::upstream::probes::Scope;
use crate::txn::gate::TWIN_REMEDY;
use crate::txn::{Accuracy, Claim};

/// A Tarantool peer has subscribed here since its rows were last compared. See [`Scope::earlier`].
pub struct Unchecked {
    vclock: Vclock,
    /// This is the time of that, if this node's link to the peer seemed to work then.
    linked_at: Option<Instant>,
}

/// Whether this node must leave the writing to its twin, which is another process with the same UUID.
/// A node that already writes goes on, unless the twin writes too and was there first.
pub(super) fn yields(own: RunId, is_starting: bool, twin: &Ballot) -> bool {
    twin.is_booted && (is_starting || twin.is_writable() && twin.run < Some(own))
}

/// A ballot needs no login and names no replica set, so it counts only from a known member.
fn heed_ballot(peer: InstanceUuid, ballot: &Ballot, node: &ThisNode, cx: &mut Context) {
    let is_mutual = match &ballot.members[..] {
        [] => node.is_member(peer),
        members => members.contains(&node.uuid),
    };
    if is_mutual && !ballot.is_anonymous && peer != node.uuid {
        cx.claim(Claim::PeerHolds(peer, ballot.vclock.clone().into(), Accuracy::AtLeast));
    }
}

impl Upstreams {
    /// Gives `None` if the link is being closed.
    pub fn identified(
        &mut self,
        link: LinkId,
        (peer, version): (InstanceUuid, Version),
        ballot: Ballot,
        node: &mut ThisNode,
        cx: &mut Context,
    ) -> Option<Result<Permit>> {
        heed_ballot(peer, &ballot, node, cx);
        if node.is_member(peer) {
            node.note_release(peer, (!ballot.is_lycosa).then_some(version), cx);
        }
        let run = cx.env.resources().run;
        let is_own = peer == node.uuid && ballot.run == Some(run);
        let (is_twin, applier) = (peer == node.uuid && !is_own, self.appliers.get_mut(&link)?);
        applier.is_twin =
            is_twin && (applier.is_twin || yields(run, self.awaited_quorum.is_some(), &ballot));
        applier.ballot = Some(ballot.clone());
        let found = Peer { uuid: peer, is_own, is_empty: !ballot.is_booted };
        let may_subscribe =
            self.change_links(cx, |links, effects| links.identified(link, found, effects));
        if let Some(link) = self.links.get(link).filter(|link| link.state == LinkState::Duplicate) {
            warn!(
                "{} leads to the same instance as another address in 'replication', and is not used",
                link.address
            );
        }
        may_subscribe.then(|| match is_twin {
            true => Err(Code::CFG
                .error(format!("it is a twin of this node, with the same UUID; {TWIN_REMEDY}"))),
            false => self.permit(peer, version, &ballot, node),
        })
    }

    fn permit(
        &mut self,
        peer: InstanceUuid,
        version: Version,
        ballot: &Ballot,
        node: &mut ThisNode,
    ) -> Result<Permit> {
        node.divergences.from(peer, &ballot.vclock, ballot.is_lycosa).map_or(Ok(()), Err)?;
        let (config, lists_this_node) = (&node.config, ballot.members.contains(&node.uuid));
        let registrar =
            Registrar { uuid: peer, is_writable: ballot.is_writable(), lists_this_node };
        let mut approach = node.registration.approach(!config.replication_anon, registrar);
        // A member that cannot write its name asks a peer to, once.
        let lacks_name =
            config.instance_name.is_some() && node.membership.name_of(node.uuid).is_none();
        let can_name = registrar.is_writable && lists_this_node && version >= Version::new(3, 0, 0);
        if approach == Approach::Member
            && lacks_name
            && config.read_only
            && can_name
            && !self.has_asked_for_name
        {
            (approach, self.has_asked_for_name) = (Approach::Register, true);
        }
        let earlier = self.unchecked.get(&peer).map_or(&ballot.vclock, |noted| &noted.vclock);
        Ok(Permit {
            // A schema without the set's UUID is, to Tarantool too, one with the nil UUID.
            replicaset: node.membership.replicaset.unwrap_or_default(),
            approach,
            is_unsettled: self.unsettled.contains(&peer) && self.awaited_quorum.is_some(),
            scope: Scope {
                own: node.id(),
                master: node.membership.id_of(peer),
                earlier: earlier.common(&ballot.vclock),
                has_others: true,
            },
            holes: node.divergences.holes.clone(),
            accepted: node.divergences.accepted().clone(),
            is_master_former: node.membership.former_masters.contains(&peer),
        })
    }

    /// A member whose word counts has subscribed to this node.
    pub fn note_subscription(&mut self, subscribe: &Subscribe, node: &ThisNode, cx: &mut Context) {
        let Subscribe { instance: peer, vclock, .. } = subscribe;
        self.fetch_own_rows(*peer, vclock, node, cx);
        if subscribe.extras.is_none() {
            let linked_at = self.working_link_to(*peer).map(|_| cx.now());
            // While a link works it shows the peer's rows, so only the newest position can still matter.
            let older = self.unchecked.remove(peer).filter(|_| linked_at.is_none());
            let vclock = older.map_or_else(|| vclock.clone(), |older| older.vclock.common(vclock));
            self.unchecked.insert(*peer, Unchecked { vclock, linked_at });
        }
    }

    /// Gives the peer and the error if a link to Tarantool has failed in a way that may show a fork.
    pub fn note_outcome<'a>(
        &mut self,
        link: LinkId,
        state: &'a LinkState,
        node: &ThisNode,
        cx: &mut Context,
    ) -> Option<(InstanceUuid, &'a Error)> {
        let (peer, applier) = (self.links.get(link)?.peer?, self.appliers.get_mut(&link)?);
        let ballot = applier.ballot.as_ref()?;
        // A link that has been heard since then led to the same run of the peer.
        let linked_at = self.unchecked.get_mut(&peer).and_then(|noted| noted.linked_at.take());
        if state.is_working() || linked_at.is_some_and(|at| applier.progress.get().heard > at) {
            self.unchecked.remove(&peer);
        }
        match state.error() {
            Some(error)
                if matches!(error.code, Code::TOO_EARLY_SUBSCRIBE | Code::UNKNOWN_REPLICA) =>
            {
                // Tarantool 2.6 answers so to a node of another replica set too.
                let own = node.id().filter(|_| node.is_member(peer));
                let is_denial =
                    own.is_some_and(|own| must_know(&ballot.vclock, own, &node.registered_by));
                applier.denials = if is_denial { applier.denials + 1 } else { 0 };
            }
            Some(error) if error.code == Code::REPLICASET_UUID_MISMATCH => {
                cx.claim(Claim::Retract(peer))
            }
            Some(error) => return (!ballot.is_lycosa).then_some((peer, error)),
            None => applier.denials = 0,
        }
        None
    }
}
