//! Elections and the synchronous queue, as one state machine.
//!
//! Its owner tells it what the links bring, and then calls [`Consensus::poll`] until that gives nothing
//! more to do. Time comes in [`NodeState`], and randomness from a seed.

mod calls;
mod election;
mod peers;
mod queue;
mod reads;

use std::time::{Duration, Instant};

use crate::config::{Config, ElectionMode, Fencing};
use crate::proto::{
    Announcement, Decision, RaftRole, ReplicaId, Result, Round, SynchroOp, Term, Vclock, Vote,
};
use crate::storage::limbo::Limbo;
use calls::Call;
use election::Election;
use peers::Peers;
use queue::Queue;

pub use calls::RoleChange;
pub use peers::Ack;
pub use reads::Read;

/// The options and the membership.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rules {
    /// This is `None` on a node that is no member.
    pub own: Option<ReplicaId>,
    pub members: Vec<ReplicaId>,
    pub mode: ElectionMode,
    pub fencing: Fencing,
    /// The members that must have a synchronous transaction. At least 1.
    pub quorum: usize,
    pub is_read_only: bool,
    /// `replication_timeout`.
    pub period: Duration,
    pub election_timeout: Duration,
    pub queue_timeout: Duration,
}

impl Rules {
    pub fn new(config: &Config, own: Option<ReplicaId>, members: Vec<ReplicaId>) -> Self {
        Self {
            own,
            mode: config.election_mode,
            fencing: config.election_fencing_mode,
            quorum: config.replication_synchro_quorum.of(members.len()),
            members,
            is_read_only: config.read_only,
            period: config.replication_timeout,
            election_timeout: config.election_timeout,
            queue_timeout: config.replication_synchro_timeout,
        }
    }

    fn time_limit(&self) -> Duration {
        4 * self.period
    }

    /// A founder that is short of its quorum must still write the grants with which the others join.
    pub fn is_synchronous_by_default(&self) -> bool {
        self.mode != ElectionMode::Off && (self.members.len() > 1 || self.quorum == 1)
    }

    pub fn election_quorum(&self) -> usize {
        self.quorum.min(self.members.len())
    }

    /// It shares a member with every quorum, and is one itself.
    pub fn read_quorum(&self) -> usize {
        self.election_quorum().max(self.members.len() + 1 - self.election_quorum())
    }
}

/// The node as it is now.
pub struct NodeState<'a, T> {
    pub now: Instant,
    pub rules: &'a Rules,
    /// The limbo has seen the rows up to `held`.
    pub limbo: &'a Limbo<T>,
    /// This includes the rows that are on their way to the log.
    pub held: &'a Vclock,
    pub logged: &'a Vclock,
    /// Nothing speaks against its giving out LSNs.
    pub may_write: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Log it, and report that with [`Consensus::logged`].
    Store(Vote),
    /// Log it, and record it in the limbo.
    Write(Decision),
    /// The outcome of the [`Consensus::call`] in progress.
    Answer(Result<()>),
}

/// The earliest of the times that something waits for.
#[derive(Debug, Default)]
pub struct Wakeup(pub Option<Instant>);

impl Wakeup {
    /// If not, it is noted.
    pub fn has_come(&mut self, time: Instant, now: Instant) -> bool {
        if time > now {
            self.0 = Some(self.0.map_or(time, |earliest| earliest.min(time)));
        }
        time <= now
    }
}

/// Why this node may not write, whatever its options say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteBlock {
    /// Elections are on, and it is not their winner.
    Election {
        role: RaftRole,
        term: Term,
        leader: Option<ReplicaId>,
    },
    /// It has won, and waits to claim the queue.
    Claiming {
        term: Term,
    },
    Owner {
        term: Term,
        owner: ReplicaId,
    },
    /// It owns the queue, but a later term has begun, or it has restarted.
    Frozen {
        term: Term,
        owner: ReplicaId,
        is_fenced: bool,
    },
    Resigning,
}

/// `box.info.election` and the `box.election` event show this.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct ElectionState {
    pub vote: Vote,
    pub role: RaftRole,
    /// This is `None` if the leader is known to be lost.
    pub leader: Option<ReplicaId>,
}

pub struct Consensus {
    peers: Peers,
    election: Election,
    queue: Queue,
    call: Option<Call>,
    round: Round,
}

impl Consensus {
    /// `vote` is the last in the log.
    pub fn new(vote: Vote, rules: &Rules, now: Instant, seed: u64) -> Self {
        Self {
            peers: Peers::default(),
            election: Election::new(vote, rules, now, seed),
            queue: Queue::default(),
            call: None,
            round: Round::default(),
        }
    }

    /// `None`: the link from `peer` has failed.
    pub fn heard(&mut self, peer: ReplicaId, announcement: Option<Announcement>) {
        let peer = self.peers.get_mut(peer);
        peer.is_heard = announcement.is_some();
        peer.said = announcement.or(peer.said.take());
    }

    /// `None`: `peer` follows this node no longer, and may come back with fewer rows.
    pub fn acked(&mut self, peer: ReplicaId, ack: Option<Ack>, now: Instant) {
        self.peers.get_mut(peer).ack = ack.map(|ack| (ack, now));
    }

    /// Its id may go to another node.
    pub fn forget(&mut self, peer: ReplicaId) {
        *self.peers.get_mut(peer) = Default::default();
    }

    pub fn logged(&mut self, vote: Vote) {
        self.election.logged(vote);
    }

    /// Nothing that was on its way to the log is in it.
    pub fn log_failed(&mut self, rules: &Rules, logged: &Vclock, now: Instant) {
        self.election.log_failed(rules, now);
        self.queue.log_failed(rules.own.map(|own| logged.get(own)).unwrap_or_default());
    }

    /// A node that may have lost rows would vote for a candidate that lacks them too.
    pub fn set_abstaining(&mut self, abstains: bool) {
        self.election.abstains = abstains;
    }

    /// While its log hangs, it neither leads nor stands.
    pub fn set_log_stalled(&mut self, is_stalled: bool) {
        self.election.is_log_stalled = is_stalled;
    }

    /// The queue's timeout starts no sooner than `extra` from now, or from the end of an earlier extension.
    pub fn extend_timeouts(&mut self, now: Instant, extra: Duration) {
        self.queue.extended_to = Some(self.queue.start_of_timeout(now) + extra);
    }

    /// Tells when the timeout starts for a transaction that was queued at `queued_at`.
    pub fn start_of_timeout(&self, queued_at: Instant) -> Instant {
        self.queue.start_of_timeout(queued_at)
    }

    /// What to do next. Once that is nothing, `wakeup` has the time at which to ask again.
    pub fn poll<T>(&mut self, node_state: &NodeState<T>, wakeup: &mut Wakeup) -> Option<Action> {
        let is_elected = node_state.rules.mode != ElectionMode::Off;
        let is_asked = self.call.as_ref().is_some_and(Call::is_campaigning);
        self.election.review(&self.peers, node_state, is_asked, wakeup);
        if is_elected && self.election.role() != RaftRole::Leader {
            self.queue.freeze();
        }
        if let Some(outcome) = self.advance_call(node_state, wakeup) {
            return Some(Action::Answer(outcome));
        }
        if let Some(vote) = self.election.take_unstored(node_state.now, wakeup) {
            return Some(Action::Store(vote));
        }
        if !node_state.may_write
            || node_state.limbo.is_undoing()
            || !wakeup.has_come(self.election.retries_log_at, node_state.now)
        {
            return None;
        }
        let term = self.election.term();
        if self.queue.owns_queue(term, node_state) {
            return self.queue.decide(term, &self.peers, node_state, wakeup).map(Action::Write);
        }
        let op = match self.election.role() {
            RaftRole::Leader => Some(SynchroOp::Promote(term)),
            _ => self.call.as_ref().and_then(|call| call.op(term)).filter(|_| !is_elected),
        };
        let op =
            op.filter(|_| self.election.is_stored() && node_state.limbo.ownership().term < term)?;
        self.queue.claim((op, term), &self.peers, node_state, wakeup).map(Action::Write)
    }

    /// Every acknowledgement of this node must carry this, or a later one.
    pub fn term(&self) -> Term {
        self.election.term()
    }

    /// Returns `None` while the last one is to stand.
    pub fn announcement<T>(&self, node_state: &NodeState<T>) -> Option<Announcement> {
        self.election.announcement(&self.peers, node_state)
    }

    pub fn election_state(&self, rules: &Rules) -> ElectionState {
        let (vote, role) = (self.election.vote(), self.election.role());
        let is_led =
            role == RaftRole::Leader || self.election.is_leader_seen_by_any(&self.peers, rules);
        ElectionState { vote, role, leader: self.election.leader().filter(|_| is_led) }
    }

    /// It confirms, and rolls back what has waited too long.
    pub fn owns_queue<T>(&self, node_state: &NodeState<T>) -> bool {
        self.queue.owns_queue(self.term(), node_state)
    }

    pub fn block<T>(&self, node_state: &NodeState<T>) -> Option<WriteBlock> {
        let (ownership, term) = (node_state.limbo.ownership(), self.term());
        let is_elected = node_state.rules.mode != ElectionMode::Off;
        match ownership.owner {
            _ if is_elected && self.election.role() != RaftRole::Leader => {
                let ElectionState { role, leader, .. } = self.election_state(node_state.rules);
                Some(WriteBlock::Election { role, term, leader })
            }
            _ if self.owns_queue(node_state) => self
                .call
                .as_ref()
                .filter(|call| call.is_for(RoleChange::Demote))
                .map(|_| WriteBlock::Resigning),
            _ if is_elected => Some(WriteBlock::Claiming { term }),
            Some(owner) if Some(owner) == node_state.rules.own => Some(WriteBlock::Frozen {
                term: ownership.term,
                owner,
                is_fenced: term > ownership.term,
            }),
            owner => owner.map(|owner| WriteBlock::Owner { term: ownership.term, owner }),
        }
    }

    /// Acknowledgements matter now, beyond showing that a link works.
    pub fn wants_acks<T>(&self, NodeState { limbo, rules, .. }: &NodeState<T>) -> bool {
        let owns = limbo.ownership().owner.is_some_and(|owner| Some(owner) == rules.own);
        let may_claim = self.election.role() != RaftRole::Follower || self.call.is_some();
        owns || may_claim
    }

    /// The number that followers are to be asked to repeat.
    /// Whether enough members follow this node now to confirm a write.
    pub fn has_quorum(&self, rules: &Rules) -> bool {
        1 + self.peers.members(rules).filter(|(_, peer)| peer.ack.is_some()).count() >= rules.quorum
    }

    pub fn round(&self) -> Round {
        self.round
    }

    /// Asks the followers for their positions anew.
    pub fn begin_read(&mut self) -> Read {
        self.round.0 += 1;
        Read::new(self.round)
    }

    /// Whether readers, who see the rows up to `shown`, see all that was acknowledged before `read` began.
    pub fn may_read<T>(&self, read: &mut Read, shown: &Vclock, node_state: &NodeState<T>) -> bool {
        read.is_due(self.term(), shown, &self.peers, node_state)
    }
}

#[cfg(test)]
mod recordings;
