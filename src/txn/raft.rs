//! Driving [`Consensus`]: giving it the facts, and logging what it decides.
//!
//! A vote depends on the rows that the node holds, and a confirmation on its term. So both are decided
//! here, between two batches, where neither can change meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::commits::Waiter;
use super::data::Data;
use super::{Answer, Effect, Environment, Token};
use crate::config::ElectionMode;
use crate::consensus::{
    Action, Consensus, ElectionState, NodeState, RoleChange, Rules, Wakeup, WriteBlock,
};
use crate::proto::status::{Queue, Synchro};
use crate::proto::{
    Announcement, Decision, InstanceUuid, RaftRole, ReplicaId, Result, Round, SynchroOp, Term,
};
use crate::storage::{Before, Database, Visibility};
use crate::txn::gate::{Leader, ReadOnly};

/// What the Store publishes for the relays and the appliers.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct RaftState {
    /// Acknowledgements carry this term. It is published before any vote in it is cast.
    pub term: Term,
    /// The term of the last PROMOTE or DEMOTE.
    pub queue_term: Term,
    /// No majority has elected the author of that row.
    pub is_imposed: bool,
    pub announcement: Announcement,
    pub round: Round,
    /// If this is false, a relay reports only the first acknowledgement of each round and term.
    pub wants_acks: bool,
}

impl RaftState {
    /// Announces that this node leads no longer. Returns whether it did lead.
    pub fn step_down(&mut self) -> bool {
        let is_leader = self.announcement.role == RaftRole::Leader;
        if is_leader {
            self.announcement = Announcement::follower(self.announcement.vote);
        }
        is_leader
    }
}

/// A peer's last RAFT message.
pub struct RaftMessage {
    pub peer: InstanceUuid,
    /// The peer's address, without a login.
    pub address: Arc<str>,
    /// This is `None` once the subscription has ended.
    pub announcement: Option<Announcement>,
}

/// [`Consensus`], and what it takes to drive it.
pub struct RaftDriver {
    pub consensus: Consensus,
    pub rules: Rules,
    /// The members whose ids `rules` has.
    members: BTreeMap<ReplicaId, InstanceUuid>,
    addresses: BTreeMap<ReplicaId, Arc<str>>,
    /// The last node that this one has registered as the owner of the queue, until that subscribes or the members
    /// change again. It is in no quorum meanwhile. If that lasted longer, this node's quorums might not overlap the other nodes'.
    newcomer: Option<InstanceUuid>,
    /// Messages from peers whose registration has not come here yet. Each link has at most one.
    early: BTreeMap<InstanceUuid, RaftMessage>,
    /// Those who wait for a promotion or demotion, and the outcomes that they are yet to be told.
    callers: Vec<Token>,
    pub outcomes: Vec<Result<()>>,
    /// This and the next three are as of the last [`Data::step_raft`].
    pub block: Option<WriteBlock>,
    pub election_state: ElectionState,
    pub owns_queue: bool,
    pub wakeup: Option<Instant>,
    pub is_log_stalled: bool,
    /// The time of the index builds that the queue's timeout has been extended for.
    pub build_time: Duration,
    published: RaftState,
    /// Someone else may have published another state since.
    is_stale: bool,
    random: fastrand::Rng,
}

impl RaftDriver {
    pub fn new(env: &dyn Environment, database: &Database, seed: u64) -> Self {
        let (rules, mut random) =
            (Rules::new(&env.config(), None, Vec::new()), fastrand::Rng::with_seed(seed));
        Self {
            consensus: Consensus::new(database.vote(), &rules, env.now(), random.u64(..)),
            rules,
            members: BTreeMap::new(),
            addresses: BTreeMap::new(),
            early: BTreeMap::new(),
            newcomer: None,
            callers: Vec::new(),
            outcomes: Vec::new(),
            block: None,
            election_state: ElectionState::default(),
            owns_queue: false,
            wakeup: None,
            is_log_stalled: false,
            build_time: Duration::ZERO,
            published: RaftState::default(),
            is_stale: false,
            random,
        }
    }

    pub fn republish(&mut self) {
        self.is_stale = true;
    }

    pub fn hear(&mut self, heard: RaftMessage) {
        match self.members.iter().find(|(_, uuid)| **uuid == heard.peer) {
            Some((id, _)) => {
                self.addresses.insert(*id, heard.address);
                self.consensus.heard(*id, heard.announcement);
            }
            None if heard.announcement.is_some() => _ = self.early.insert(heard.peer, heard),
            None => _ = self.early.remove(&heard.peer),
        }
    }

    /// Resets the election state when a rejoin replaces the data. All links have ended by then.
    pub fn restart(&mut self, database: &Database, now: Instant, effects: &mut Vec<Effect>) {
        self.consensus = Consensus::new(database.vote(), &self.rules, now, self.random.u64(..));
        self.is_log_stalled = false;
        self.answer_callers(Err(ReadOnly::Rejoining.into()), effects);
    }

    pub fn answer_callers(&mut self, outcome: Result<()>, effects: &mut Vec<Effect>) {
        let answer = |token| Effect::Reply(token, outcome.clone().map(|()| Answer::Done));
        effects.extend(self.callers.drain(..).map(answer));
    }
}

pub(super) fn node_state<'a>(
    database: &'a Database,
    rules: &'a Rules,
    may_write: bool,
    now: Instant,
) -> NodeState<'a, Before> {
    let (held, logged) = (database.vclock(Visibility::Latest), database.logged_vclock());
    NodeState { now, rules, limbo: database.limbo(), held, logged, may_write }
}

impl Data {
    /// Follows a change of the options. A change of the membership is noticed without a call.
    pub(super) fn revise_rules(&mut self) {
        let Self { raft, database, .. } = self;
        let members = database.membership(Visibility::Committed).members.iter();
        let members: BTreeMap<_, _> = members.map(|(id, member)| (*id, member.uuid)).collect();
        for (id, _) in raft.members.iter().filter(|(id, uuid)| members.get(id) != Some(uuid)) {
            raft.consensus.forget(*id);
        }
        raft.newcomer.take_if(|newcomer| {
            let is_other = |uuid: &&InstanceUuid| *uuid != newcomer;
            !members.values().filter(is_other).eq(raft.members.values().filter(is_other))
        });
        let own = database.own_id(Visibility::Committed);
        let joined = members.iter().filter(|(_, uuid)| Some(**uuid) != raft.newcomer);
        raft.rules = Rules::new(&self.env.config(), own, joined.map(|(id, _)| *id).collect());
        raft.members = members;
        std::mem::take(&mut raft.early).into_values().for_each(|heard| raft.hear(heard));
    }

    pub(super) fn welcome(&mut self, newcomer: InstanceUuid) {
        self.raft.newcomer = self.raft.owns_queue.then_some(newcomer);
        self.revise_rules();
    }

    pub(super) fn count_newcomer(&mut self, is_due: impl FnOnce(&mut InstanceUuid) -> bool) {
        if self.raft.newcomer.take_if(is_due).is_some() {
            self.revise_rules();
        }
    }

    /// Logs all the votes and decisions that are due, and publishes what has changed. Rows that have been
    /// added but not submitted go with the first of them.
    pub(super) fn step_raft(&mut self) {
        let members = self.database.membership(Visibility::Committed).members.iter();
        if !members.map(|(id, member)| (id, &member.uuid)).eq(&self.raft.members) {
            self.revise_rules();
        }
        let (now, may_write) =
            (self.env.now(), self.raft.rules.own.is_some() && self.hazard().is_none());
        let mut wakeup = Wakeup::default();
        self.database.set_synchronous_by_default(self.raft.rules.is_synchronous_by_default());
        self.raft.consensus.set_abstaining(self.gate.is_restored);
        self.allow_for_inline_builds(now);
        self.review_log(now, &mut wakeup);
        // While the data is exchanged or the node stops, not even a vote can be logged.
        while !self.is_suspended && !self.is_closed {
            let node_state = node_state(&self.database, &self.raft.rules, may_write, now);
            let Some(action) = self.raft.consensus.poll(&node_state, &mut wakeup) else { break };
            self.publish_raft_state(now);
            self.act(action);
        }
        self.publish_raft_state(now);
        let Self { raft, database, .. } = self;
        let node_state = node_state(database, &raft.rules, may_write, now);
        (raft.block, raft.owns_queue) =
            (raft.consensus.block(&node_state), raft.consensus.owns_queue(&node_state));
        let election_state = raft.consensus.election_state(&raft.rules);
        log_change(
            std::mem::replace(&mut raft.election_state, election_state),
            election_state,
            &raft.rules,
        );
        let owns_queue = raft.owns_queue;
        self.count_newcomer(|_| !owns_queue);
        self.expire_waiters(now, &mut wakeup);
        self.review_reads(now, &mut wakeup);
        self.raft.wakeup = wakeup.0;
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Store(vote) => {
                self.database.write_vote(vote, self.env.timestamp());
                self.append(Waiter::Vote(vote));
            }
            Action::Write(decision) => {
                let own = self.raft.rules.own.expect("only a member writes decisions");
                log_decision(&decision);
                self.database.write_decision(&decision, own, self.env.timestamp());
                self.append(Waiter::Nobody);
            }
            Action::Answer(outcome) => self.raft.outcomes.push(outcome),
        }
    }

    pub(super) fn publish_raft_state(&mut self, now: Instant) {
        let RaftDriver { consensus, rules, published, is_stale, .. } = &mut self.raft;
        let node_state = node_state(&self.database, rules, false, now);
        let new = RaftState {
            term: consensus.term().max(node_state.limbo.ownership().term),
            queue_term: node_state.limbo.ownership().term,
            is_imposed: node_state.limbo.ownership().is_imposed,
            announcement: consensus
                .announcement(&node_state)
                .unwrap_or_else(|| published.announcement.clone()),
            round: consensus.round(),
            wants_acks: consensus.wants_acks(&node_state) || !self.reads.is_empty(),
        };
        if std::mem::take(is_stale) || *published != new {
            *published = new.clone();
            self.effects.push(Effect::PublishRaftState(new.into()));
        }
    }

    /// Why the elections or the queue keep this node from writing, if they do.
    pub(super) fn write_block(&self) -> Option<ReadOnly> {
        let block = self.raft.block?;
        let leader = match block {
            WriteBlock::Election { leader, .. } => leader,
            WriteBlock::Owner { owner, .. } | WriteBlock::Frozen { owner, .. } => Some(owner),
            WriteBlock::Claiming { .. } | WriteBlock::Resigning => None,
        };
        let leader = leader.map(|id| Leader {
            id,
            uuid: self.raft.members.get(&id).copied(),
            address: self.raft.addresses.get(&id).cloned(),
        });
        Some(ReadOnly::Blocked(block, leader))
    }

    pub(super) fn synchro(&self) -> Synchro {
        let limbo = self.database.limbo();
        let queue = Queue {
            owner: limbo
                .ownership()
                .owner
                .or(limbo.oldest().map(|entry| entry.origin))
                .unwrap_or_default(),
            term: limbo.ownership().term,
            len: limbo.undecided().len(),
            size: self.commits.unconfirmed_size(),
            busy: limbo.is_undoing() || !self.raft.callers.is_empty(),
            unclaimed: limbo.ownership().owner.is_none()
                && self.database.spaces().any(|space| space.def.is_synchronous),
        };
        Synchro { quorum: self.raft.rules.quorum, queue }
    }

    pub(super) fn change_role(&mut self, request: RoleChange, caller: Option<Token>) {
        // A read-only node would unseat a leader that writes, and then nobody would.
        let Rules { is_read_only, mode, .. } = self.raft.rules;
        let is_unfit = is_read_only && mode != ElectionMode::Voter;
        let obstacle = self.hazard().or(is_unfit.then_some(ReadOnly::Unfit));
        let called = match obstacle.filter(|_| request == RoleChange::Promote) {
            Some(hazard) => Err(hazard.into()),
            None => self.raft.consensus.call(request, self.env.now()),
        };
        match called {
            Ok(()) => self.raft.callers.extend(caller),
            Err(refusal) => {
                self.effects.extend(caller.map(|token| Effect::Reply(token, Err(refusal))))
            }
        }
    }
}

fn log_change(old: ElectionState, new: ElectionState, rules: &Rules) {
    let term = new.vote.term;
    match (new.role, new.leader) {
        _ if old == new || rules.mode == ElectionMode::Off => {}
        (RaftRole::Leader, _) => info!(%term, "this node is the leader"),
        (RaftRole::Candidate, _) => info!(%term, "standing for election"),
        _ if old.role == RaftRole::Leader => warn!(%term, "this node is the leader no longer"),
        (_, Some(leader)) if old.leader != new.leader => {
            info!(%term, "member {leader} is the leader")
        }
        (_, None) if old.leader.is_some() && old.vote.term == term => {
            warn!(%term, "the leader is lost")
        }
        _ => {
            if let Some(candidate) = new.vote.candidate
                && old.vote != new.vote
                && Some(candidate) != rules.own
            {
                info!(%term, "voting for member {candidate}");
            }
        }
    }
}

fn log_decision(Decision { op, lsn, .. }: &Decision) {
    match op {
        SynchroOp::Confirm => {}
        SynchroOp::Rollback => warn!(
            "no quorum within replication_synchro_timeout; undoing the transactions from LSN {lsn} on"
        ),
        SynchroOp::Promote(term) => info!(%term, "this node owns the synchronous queue"),
        SynchroOp::Demote(term) => info!(%term, "the synchronous queue has no owner"),
    }
}
