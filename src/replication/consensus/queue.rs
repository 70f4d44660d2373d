//! Which verdicts this node writes: it claims the synchronous queue, then confirms or rolls back.

use std::collections::VecDeque;
use std::time::Instant;

use super::peers::{Peer, Peers};
use super::{Facts, Wakeup};
use crate::config::ElectionMode;
use crate::proto::{Lsn, ReplicaId, Ruling, Term, Verdict};

#[derive(Default)]
pub struct Queue {
    /// The term of the PROMOTE that it wrote since it started, unless it has stepped down since. A node
    /// that merely finds itself the owner in its log may have been replaced meanwhile.
    reign: Option<Term>,
    /// The term of the claim that it is making, and since when.
    claim: Option<(Term, Instant)>,
    /// By when the transactions up to each LSN had been queued, oldest first.
    ages: VecDeque<(Lsn, Instant)>,
    /// No timeout starts before this.
    pub extended_to: Option<Instant>,
}

impl Queue {
    /// Otherwise a queue that it owns is frozen.
    pub fn reigns<T>(&self, term: Term, Facts { ledger, rules, .. }: &Facts<T>) -> bool {
        let tenure = ledger.tenure();
        self.reign == Some(term) && tenure.term == term && tenure.owner == rules.own
    }

    pub fn start_of_timeout(&self, queued_at: Instant) -> Instant {
        self.extended_to.map_or(queued_at, |extended| extended.max(queued_at))
    }

    pub fn freeze(&mut self) {
        self.reign = None;
    }

    /// The PROMOTE or DEMOTE with which it takes over in `term`, once that is safe.
    pub fn claim<T>(
        &mut self,
        (ruling, term): (Ruling, Term),
        peers: &Peers,
        facts: &Facts<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Verdict> {
        let Facts { ledger, rules, now, held, .. } = *facts;
        self.claim.take_if(|(claimed, _)| *claimed != term);
        let (_, since) = *self.claim.get_or_insert((term, now));
        let owner = ledger.oldest().map(|entry| entry.origin).or(ledger.tenure().owner);
        // A live owner announces the term after its last row, so waiting for that loses none of its writes.
        let is_writing = |(id, peer): (ReplicaId, &Peer)| {
            Some(id) == owner && peer.says().is_some_and(|said| said.vote.term < term)
        };
        if peers.members(rules).any(is_writing) && !wakeup.has_come(since + rules.period, now) {
            return None;
        }
        let owner = owner.unwrap_or(ReplicaId::LOCAL);
        let lsn = match ledger.newest().map(|entry| entry.last_lsn) {
            // Any of them may have been acknowledged to a client, so none may be undone.
            Some(last) if peers.quorum_lsn(owner, term, facts) < last => return None,
            last => last.unwrap_or(ledger.tenure().confirmed.get(owner)),
        };
        self.reign = Some(term);
        self.ages.clear();
        let is_imposed =
            rules.mode == ElectionMode::Off || 2 * rules.election_quorum() <= rules.members.len();
        Some(Verdict {
            is_imposed,
            basis: Some(held.replicated().into()),
            ..Verdict::new(ruling, owner, lsn)
        })
    }

    /// The CONFIRM or ROLLBACK that is due while it reigns.
    pub fn decide<T>(
        &mut self,
        term: Term,
        peers: &Peers,
        facts: &Facts<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Verdict> {
        let Facts { ledger, rules, now, .. } = facts;
        let (oldest, newest) = ledger.oldest().zip(ledger.newest())?;
        let own = oldest.origin;
        while self.ages.pop_front_if(|(lsn, _)| *lsn < oldest.last_lsn).is_some() {}
        if self.ages.back().is_none_or(|(lsn, _)| *lsn < newest.last_lsn) {
            self.ages.push_back((newest.last_lsn, *now));
        }
        if let Some(entry) = ledger.newest_up_to(peers.quorum_lsn(own, term, facts)) {
            return Some(Verdict::new(Ruling::Confirm, own, entry.last_lsn));
        }
        let (_, queued_at) = self.ages.front()?;
        wakeup
            .has_come(self.start_of_timeout(*queued_at) + rules.queue_timeout, *now)
            .then(|| Verdict::new(Ruling::Rollback, own, oldest.last_lsn))
    }

    /// The LSNs of the rows that were not written will be used again.
    pub fn log_failed(&mut self, logged: Lsn) {
        self.ages.iter_mut().for_each(|(lsn, _)| *lsn = logged.min(*lsn));
    }
}
