//! Who leads: Raft's elections as Tarantool holds them, with vclocks in the place of log positions.
//!
//! Peers announce their whole state, so each rule here is a condition on what they last said. The
//! leader counts as seen for exactly as long as the link from it works. That link fails at once when the
//! leader's process dies, and a node stands only when no peer sees the leader either.

use std::time::{Duration, Instant};

use super::peers::{Peer, Peers};
use super::{NodeState, Rules, Wakeup};
use crate::config::{ElectionMode, Fencing};
use crate::planted::Bug;
use crate::proto::{Announcement, RaftRole, ReplicaId, Term, Vote};

/// Members stand in the order of their ids, this fraction of `replication_timeout` apart.
const STAGGER: u32 = 8;
/// The random part of a wait is at most this fraction of `election_timeout`.
const SPREAD: u32 = 10;

pub struct Election {
    /// The newest term, and the vote in it. Neither is announced until it is stored.
    vote: Vote,
    /// This vote is on its way to the log, if it differs from the next.
    storing: Vote,
    stored: Vote,
    role: RaftRole,
    /// This is the leader of this term. It stays known after it is lost.
    leader: Option<ReplicaId>,
    /// This node stands at this time if nobody has won this term by then.
    round_ends: Instant,
    /// It stands at this time, having found that nobody leads this term or ever will.
    stands_at: Option<Instant>,
    /// It has resigned or its log has failed, and leaves the next election to the others.
    abstains_until: Instant,
    /// After a failed write, no vote or decision is tried before this time.
    pub retries_log_at: Instant,
    /// A write has failed since a vote was last stored.
    has_log_failed: bool,
    /// A write to its log has taken too long, and has not ended.
    pub is_log_stalled: bool,
    pub abstains: bool,
    /// The elections in which it has stood since it last knew a leader.
    attempts: u32,
    /// The quorum of healthy members that it has had. A larger one does not fence it until it has that too.
    fenced_by: usize,
    random: fastrand::Rng,
}

impl Election {
    pub fn new(vote: Vote, rules: &Rules, now: Instant, seed: u64) -> Self {
        Self {
            vote,
            storing: vote,
            stored: vote,
            role: RaftRole::Follower,
            leader: None,
            // The links to a leader that is well may take this long to come up.
            round_ends: now + rules.time_limit(),
            stands_at: None,
            abstains_until: now,
            retries_log_at: now,
            has_log_failed: false,
            is_log_stalled: false,
            abstains: false,
            attempts: 0,
            fenced_by: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn vote(&self) -> Vote {
        self.vote
    }

    pub fn term(&self) -> Term {
        self.vote.term
    }

    pub fn role(&self) -> RaftRole {
        self.role
    }

    pub fn leader(&self) -> Option<ReplicaId> {
        self.leader
    }

    pub fn is_stored(&self) -> bool {
        self.stored == self.vote
    }

    /// The vote to write now, if any. [`logged`](Self::logged) or [`log_failed`](Self::log_failed) follows.
    pub fn take_unstored(&mut self, now: Instant, wakeup: &mut Wakeup) -> Option<Vote> {
        let is_due = self.storing == self.stored && !self.is_stored();
        (is_due && wakeup.has_come(self.retries_log_at, now)).then(|| {
            self.storing = self.vote;
            self.vote
        })
    }

    pub fn logged(&mut self, vote: Vote) {
        (self.stored, self.has_log_failed) = (vote, false);
    }

    pub fn log_failed(&mut self, rules: &Rules, now: Instant) {
        (self.storing, self.retries_log_at) = (self.stored, now + rules.period);
        self.has_log_failed = true;
        self.resign(rules, now);
    }

    pub fn resign(&mut self, rules: &Rules, now: Instant) {
        self.role = RaftRole::Follower;
        self.abstains_until = now + 2 * rules.time_limit();
    }

    /// Starts a term in which it neither stands nor has voted.
    pub fn enter(&mut self, term: Term, rules: &Rules, now: Instant) {
        (self.vote, self.role, self.leader) = (Vote::uncast(term), RaftRole::Follower, None);
        let spread = (rules.election_timeout / SPREAD).mul_f64(self.random.f64());
        (self.round_ends, self.stands_at) = (now + rules.election_timeout + spread, None);
    }

    pub fn stand(&mut self, rules: &Rules, now: Instant) {
        self.enter(self.term().next(), rules, now);
        (self.vote.candidate, self.role) = (rules.own, RaftRole::Candidate);
        self.attempts += 1;
    }

    /// `is_asked`: an operator waits for it to win, so it stands again after a split vote.
    pub fn review<T>(
        &mut self,
        peers: &Peers,
        node_state: &NodeState<T>,
        is_asked: bool,
        wakeup: &mut Wakeup,
    ) {
        let NodeState { rules, now, .. } = *node_state;
        let params = peers.members(rules).map(|(_, peer)| peer.term());
        let newest = params.fold(node_state.limbo.ownership().term, Term::max);
        if newest > self.term() {
            self.enter(newest, rules, now);
        }
        self.note_leader(peers, rules);
        let may_lead = rules.mode.may_lead() && node_state.may_write && !self.is_log_stalled;
        match self.role {
            _ if !may_lead => self.role = RaftRole::Follower,
            RaftRole::Candidate if self.has_won(peers, rules) => {
                (self.role, self.leader, self.attempts) = (RaftRole::Leader, rules.own, 0);
            }
            RaftRole::Leader if self.is_fenced(peers, rules, now, wakeup) => {
                self.role = RaftRole::Follower;
            }
            _ => {}
        }
        self.cast_vote(peers, node_state);

        let is_willing = is_asked || rules.mode == ElectionMode::Candidate && !rules.is_read_only;
        if self.role == RaftRole::Candidate && !is_willing {
            self.role = RaftRole::Follower;
        }
        let is_led = self.role == RaftRole::Leader || self.is_leader_seen_by_any(peers, rules);
        if is_led || !may_lead || !is_willing || peers.healthy(rules) < rules.election_quorum() {
            self.stands_at = None;
        } else if self.is_time_to_stand(peers, rules, now, wakeup) {
            self.stand(rules, now);
        }
        if peers.healthy(rules) >= rules.election_quorum()
            || self.fenced_by > rules.election_quorum()
        {
            self.fenced_by = rules.election_quorum();
        }
    }

    /// What the members that are heard now say of this term.
    fn current<'a>(
        &self,
        peers: &'a Peers,
        rules: &'a Rules,
    ) -> impl Iterator<Item = (ReplicaId, &'a Announcement)> + use<'a> {
        let term = self.term();
        let heard = peers.members(rules).filter_map(|(id, peer)| Some((id, peer.says()?)));
        heard.filter(move |(_, said)| said.vote.term == term)
    }

    fn note_leader(&mut self, peers: &Peers, rules: &Rules) {
        let named = |(id, said): (ReplicaId, &Announcement)| match said.role {
            RaftRole::Leader => Some(id),
            _ => said.leader,
        };
        if self.leader.is_none()
            && let Some(leader) = self.current(peers, rules).find_map(named)
        {
            (self.leader, self.role, self.attempts) = (Some(leader), RaftRole::Follower, 0);
        }
    }

    pub fn sees_leader(&self, peers: &Peers, rules: &Rules) -> bool {
        self.current(peers, rules).any(|(_, said)| said.role == RaftRole::Leader)
    }

    /// The pre-vote. A node whose own link is all that has broken finds a witness here.
    pub fn is_leader_seen_by_any(&self, peers: &Peers, rules: &Rules) -> bool {
        self.current(peers, rules)
            .any(|(_, said)| said.role == RaftRole::Leader || said.sees_leader)
    }

    /// The stored votes for `candidate` in this term.
    fn score(&self, candidate: Option<ReplicaId>, peers: &Peers, rules: &Rules) -> usize {
        let votes = peers.members(rules).filter_map(|(_, peer)| Some(peer.said.as_ref()?.vote));
        let wanted = Vote { term: self.term(), candidate };
        votes.chain([self.vote]).filter(|vote| *vote == wanted).count()
    }

    fn has_won(&self, peers: &Peers, rules: &Rules) -> bool {
        let is_enough = self.score(rules.own, peers, rules) >= rules.election_quorum();
        self.is_stored() && (is_enough || Bug::WinWithoutQuorum.is_planted())
    }

    fn is_fenced(&self, peers: &Peers, rules: &Rules, now: Instant, wakeup: &mut Wakeup) -> bool {
        let mut is_loyal = |peer: &Peer| match (&peer.ack, rules.fencing) {
            // It resigns before its followers, who wait twice as long, elect another.
            (Some((_, at)), Fencing::Strict) => !wakeup.has_come(*at + rules.time_limit() / 2, now),
            _ => true,
        };
        let loyal = peers.members(rules).filter(|(_, peer)| peer.is_healthy() && is_loyal(peer));
        let quorum = rules.election_quorum();
        rules.fencing != Fencing::Off && self.fenced_by == quorum && 1 + loyal.count() < quorum
    }

    fn cast_vote<T>(&mut self, peers: &Peers, NodeState { rules, held, .. }: &NodeState<T>) {
        let is_free = self.vote.candidate.is_none() && self.leader.is_none() && !self.abstains;
        if is_free && rules.mode != ElectionMode::Off && rules.own.is_some() {
            // `held` has the rows that are on their way to the log, which may yet be acknowledged.
            let is_worthy = |said: &Announcement| {
                said.role == RaftRole::Candidate
                    && said.vclock.as_ref().is_some_and(|vclock| vclock.covers(held))
            };
            self.vote.candidate =
                self.current(peers, rules).find(|(_, said)| is_worthy(said)).map(|(id, _)| id);
        }
    }

    /// Nobody can win this term any more, with the votes that are in reach.
    fn is_split(&self, peers: &Peers, rules: &Rules) -> bool {
        let rivals =
            self.current(peers, rules).filter(|(_, said)| said.role == RaftRole::Candidate);
        let own = rules.own.filter(|_| self.role == RaftRole::Candidate);
        let candidates = rivals.map(|(id, _)| id).chain(own);
        let Some(best) = candidates.map(|id| self.score(Some(id), peers, rules)).max() else {
            let has_heard_all = self.current(peers, rules).count() == peers.members(rules).count();
            let is_gone = |id| {
                peers
                    .members(rules)
                    .any(|(other, peer)| other == id && peer.said.is_some() && !peer.is_heard)
            };
            return has_heard_all || self.vote.candidate.is_some_and(is_gone);
        };
        let may_yet_vote = |vote: &Vote| vote.term < self.term() || vote.candidate.is_none();
        let votes = peers.members(rules).filter_map(|(_, peer)| Some(peer.says()?.vote));
        best + votes.chain([self.vote]).filter(may_yet_vote).count() < rules.election_quorum()
    }

    fn is_time_to_stand(
        &mut self,
        peers: &Peers,
        rules: &Rules,
        now: Instant,
        wakeup: &mut Wakeup,
    ) -> bool {
        let is_vacant = self.leader.is_some() || self.is_split(peers, rules);
        if !is_vacant {
            self.stands_at = None;
        } else if self.stands_at.is_none() {
            self.stands_at = Some(now + self.pause(peers, rules));
        }
        let due = self.stands_at.unwrap_or(self.round_ends);
        self.is_stored() && wakeup.has_come(due.max(self.abstains_until), now)
    }

    /// All followers lose a dead leader at the same instant, and would split the vote if all stood then.
    fn pause(&mut self, peers: &Peers, rules: &Rules) -> Duration {
        let is_ahead = |(id, peer): &(ReplicaId, &Peer)| {
            peer.is_healthy() && Some(*id) < rules.own && Some(*id) != self.leader
        };
        let (step, limit) = (rules.period / STAGGER, rules.election_timeout / SPREAD);
        let rank = peers.members(rules).filter(is_ahead).count() as u32;
        // A network that is slower than the stagger needs ever wider pauses.
        let spread = step.saturating_mul((1 << self.attempts.min(16)) - 1).min(limit);
        step.min(limit) * rank + spread.mul_f64(self.random.f64())
    }

    /// Returns `None` while the last one is to stand.
    pub fn announcement<T>(
        &self,
        peers: &Peers,
        node_state: &NodeState<T>,
    ) -> Option<Announcement> {
        let NodeState { rules, held, logged, .. } = node_state;
        // Neither a vote nor its last rows may ever be written, so nobody is to wait for them.
        if self.is_log_stalled {
            return Some(Announcement::follower(self.stored));
        }
        // A node that forgot its vote in a crash could vote twice. And to withdraw from the old term
        // before naming the new would look like a vacancy.
        if !self.is_stored() {
            return self.has_log_failed.then(|| Announcement::follower(self.stored));
        }
        // Its successor must get its last rows first.
        if self.role != RaftRole::Leader
            && rules.own.is_some_and(|own| held.get(own) > logged.get(own))
        {
            return None;
        }
        Some(Announcement {
            vote: self.vote,
            role: self.role,
            // It grows as the voters pass on the old leader's last rows, and so wins over those who were ahead.
            vclock: (self.role == RaftRole::Candidate).then(|| logged.replicated().into()),
            leader: self
                .leader
                .filter(|id| Some(*id) != rules.own || self.role == RaftRole::Leader),
            sees_leader: self.sees_leader(peers, rules),
        })
    }
}
