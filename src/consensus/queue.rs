//! Which decisions this node writes: it claims the synchronous queue, then confirms or rolls back.

use std::collections::VecDeque;
use std::time::Instant;

use super::peers::{Peer, Peers};
use super::{NodeState, Wakeup};
use crate::config::ElectionMode;
use crate::proto::{Decision, Lsn, ReplicaId, SynchroOp, Term};

#[derive(Default)]
pub struct Queue {
    /// The term of the PROMOTE that it wrote since it started, unless it has stepped down since. A node
    /// that merely finds itself the owner in its log may have been replaced meanwhile.
    epoch: Option<Term>,
    /// The term of the claim that it is making, and since when.
    claim: Option<(Term, Instant)>,
    /// The transactions up to each LSN had been queued by the time beside it. The oldest is first.
    ages: VecDeque<(Lsn, Instant)>,
    /// No timeout starts before this.
    pub extended_to: Option<Instant>,
}

impl Queue {
    /// If this is false, a queue that the node owns is frozen.
    pub fn owns_queue<T>(&self, term: Term, NodeState { limbo, rules, .. }: &NodeState<T>) -> bool {
        let ownership = limbo.ownership();
        self.epoch == Some(term) && ownership.term == term && ownership.owner == rules.own
    }

    pub fn start_of_timeout(&self, queued_at: Instant) -> Instant {
        self.extended_to.map_or(queued_at, |extended| extended.max(queued_at))
    }

    pub fn freeze(&mut self) {
        self.epoch = None;
    }

    /// The PROMOTE or DEMOTE with which it takes over in `term`, once that is safe.
    pub fn claim<T>(
        &mut self,
        (op, term): (SynchroOp, Term),
        peers: &Peers,
        node_state: &NodeState<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Decision> {
        let NodeState { limbo, rules, now, held, .. } = *node_state;
        self.claim.take_if(|(claimed, _)| *claimed != term);
        let (_, since) = *self.claim.get_or_insert((term, now));
        let owner = limbo.oldest().map(|entry| entry.origin).or(limbo.ownership().owner);
        // A live owner announces the term after its last row, so waiting for that loses none of its writes.
        let is_writing = |(id, peer): (ReplicaId, &Peer)| {
            Some(id) == owner && peer.says().is_some_and(|said| said.vote.term < term)
        };
        if peers.members(rules).any(is_writing) && !wakeup.has_come(since + rules.period, now) {
            return None;
        }
        let owner = owner.unwrap_or(ReplicaId::LOCAL);
        let lsn = match limbo.newest().map(|entry| entry.last_lsn) {
            // Any of them may have been acknowledged to a client, so none may be undone.
            Some(last) if peers.quorum_lsn(owner, term, node_state) < last => return None,
            last => last.unwrap_or(limbo.ownership().confirmed.get(owner)),
        };
        self.epoch = Some(term);
        self.ages.clear();
        let is_imposed =
            rules.mode == ElectionMode::Off || 2 * rules.election_quorum() <= rules.members.len();
        Some(Decision {
            is_imposed,
            basis: Some(held.replicated().into()),
            ..Decision::new(op, owner, lsn)
        })
    }

    /// The CONFIRM or ROLLBACK that is due while this node owns the queue.
    pub fn decide<T>(
        &mut self,
        term: Term,
        peers: &Peers,
        node_state: &NodeState<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Decision> {
        let NodeState { limbo, rules, now, .. } = node_state;
        let (oldest, newest) = limbo.oldest().zip(limbo.newest())?;
        let own = oldest.origin;
        while self.ages.pop_front_if(|(lsn, _)| *lsn < oldest.last_lsn).is_some() {}
        if self.ages.back().is_none_or(|(lsn, _)| *lsn < newest.last_lsn) {
            self.ages.push_back((newest.last_lsn, *now));
        }
        if let Some(entry) = limbo.newest_up_to(peers.quorum_lsn(own, term, node_state)) {
            return Some(Decision::new(SynchroOp::Confirm, own, entry.last_lsn));
        }
        let (_, queued_at) = self.ages.front()?;
        wakeup
            .has_come(self.start_of_timeout(*queued_at) + rules.queue_timeout, *now)
            .then(|| Decision::new(SynchroOp::Rollback, own, oldest.last_lsn))
    }

    /// The LSNs of the rows that were not written will be used again.
    pub fn log_failed(&mut self, logged: Lsn) {
        self.ages.iter_mut().for_each(|(lsn, _)| *lsn = logged.min(*lsn));
    }
}
