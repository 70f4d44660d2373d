//! What a node knows of the other members: what each last announced, and what it has acknowledged.

use std::time::Instant;

use arrayvec::ArrayVec;

use super::{NodeState, Rules};
use crate::planted::Bug;
use crate::proto::{Announcement, Lsn, ReplicaId, Round, Term, Vclock};
use crate::storage::limbo::Ownership;

/// A follower's acknowledgement.
#[derive(Debug, Clone)]
pub struct Ack {
    pub vclock: Vclock,
    /// Its term, read after `vclock`. 0 from Tarantool 2.6.
    pub term: Term,
    /// The term of its last PROMOTE, read after `vclock`. Tarantool does not say.
    pub queue_term: Option<Term>,
    /// The last round that it had been asked in before it read `vclock`.
    pub round: Round,
}

impl Ack {
    /// A follower without the owner's PROMOTE may have older rows under the owner's LSNs.
    pub fn has_taken(&self, ownership: &Ownership) -> bool {
        self.queue_term.is_none_or(|term| term == ownership.term)
    }
}

#[derive(Debug, Default, Clone)]
pub struct Peer {
    /// It outlasts the link, since a vote that has been cast stays cast.
    pub said: Option<Announcement>,
    /// The link from it works, so `said` is current.
    pub is_heard: bool,
    /// The acknowledgement comes with the time of its arrival. `None` unless it follows this node now.
    pub ack: Option<(Ack, Instant)>,
}

impl Peer {
    pub fn says(&self) -> Option<&Announcement> {
        self.said.as_ref().filter(|_| self.is_heard)
    }

    pub fn is_healthy(&self) -> bool {
        self.is_heard && self.ack.is_some()
    }

    pub fn term(&self) -> Term {
        let announced = self.said.as_ref().map(|said| said.vote.term);
        announced.max(self.ack.as_ref().map(|(ack, _)| ack.term)).unwrap_or_default()
    }
}

pub struct Peers(Vec<Peer>);

impl Default for Peers {
    fn default() -> Self {
        Self(vec![Peer::default(); ReplicaId::COUNT])
    }
}

impl Peers {
    pub fn get_mut(&mut self, id: ReplicaId) -> &mut Peer {
        &mut self.0[usize::from(id.get())]
    }

    /// Nobody else counts for anything.
    pub fn members<'a>(
        &'a self,
        rules: &'a Rules,
    ) -> impl Iterator<Item = (ReplicaId, &'a Peer)> + Clone {
        let others = rules.members.iter().filter(|id| Some(**id) != rules.own);
        others.map(|id| (*id, &self.0[usize::from(id.get())]))
    }

    /// This node included.
    pub fn healthy(&self, rules: &Rules) -> usize {
        1 + self.members(rules).filter(|(_, peer)| peer.is_healthy()).count()
    }

    /// The last row of `origin` that a quorum has logged, if this node is in `term`.
    pub fn quorum_lsn<T>(&self, origin: ReplicaId, term: Term, node_state: &NodeState<T>) -> Lsn {
        let NodeState { rules, limbo, logged, .. } = *node_state;
        let acks = self.members(rules).filter_map(|(_, peer)| Some(&peer.ack.as_ref()?.0));
        // One in a newer term may have voted for a node that lacks these rows.
        let valid = acks.filter(|ack| ack.term <= term && ack.has_taken(limbo.ownership()));
        let (valid, logged) = (valid.map(|ack| ack.vclock.get(origin)), logged.get(origin));
        let mut lsns: ArrayVec<_, { ReplicaId::COUNT }> = valid.chain([logged]).collect();
        lsns.sort_unstable_by(|a, b| b.cmp(a));
        let quorum = if Bug::ConfirmWithoutQuorum.is_planted() { 1 } else { rules.quorum };
        lsns.get(quorum - 1).map_or(Lsn(0), |lsn| logged.min(*lsn))
    }
}
