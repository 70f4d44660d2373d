//! `box.ctl.promote` and `box.ctl.demote`, from the call to its answer.

use std::time::{Duration, Instant};

use super::{Consensus, NodeState, Wakeup};
use crate::config::ElectionMode;
use crate::proto::{Code, Error, RaftRole, Result, SynchroOp, Term};

/// A call that needs no quorum waits only for the disk. That gets this long, however little time a quorum has.
const MIN_WRITE_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RoleChange {
    Promote,
    Demote,
}

pub(super) struct Call {
    request: RoleChange,
    stage: Stage,
    /// The stage began at this time.
    since: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The call waits for a quorum of links, or for the queue to empty.
    Preparing,
    /// The call runs in this term.
    Running(Term),
}

impl Call {
    pub fn is_for(&self, request: RoleChange) -> bool {
        self.request == request
    }

    pub fn is_campaigning(&self) -> bool {
        self.is_for(RoleChange::Promote) && self.stage != Stage::Preparing
    }

    /// What it writes in `term` with elections off.
    pub fn op(&self, term: Term) -> Option<SynchroOp> {
        (self.stage == Stage::Running(term)).then_some(match self.request {
            RoleChange::Promote => SynchroOp::Promote(term),
            RoleChange::Demote => SynchroOp::Demote(term),
        })
    }
}

impl Consensus {
    /// One like the call in progress shares its outcome.
    pub fn call(&mut self, request: RoleChange, now: Instant) -> Result<()> {
        let call = self.call.get_or_insert(Call { request, stage: Stage::Preparing, since: now });
        match call.is_for(request) {
            true => Ok(()),
            false => Err(Error::unsupported("box.ctl.promote and box.ctl.demote at the same time")),
        }
    }

    /// Returns the outcome of the call, once it has one.
    pub(super) fn advance_call<T>(
        &mut self,
        node_state: &NodeState<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Result<()>> {
        let Call { request, stage, since } = *self.call.as_ref()?;
        let outcome = match (request, stage) {
            (RoleChange::Promote, Stage::Preparing) => {
                self.prepare_promotion(since, node_state, wakeup)
            }
            (RoleChange::Demote, Stage::Preparing) => {
                self.prepare_demotion(since, node_state, wakeup)
            }
            (_, Stage::Running(term)) => self.await_decision(term, since, node_state, wakeup),
        };
        outcome.inspect(|_| self.call = None)
    }

    fn run_in_current_term(&mut self, now: Instant) {
        let stage = Stage::Running(self.election.term());
        if let Some(call) = &mut self.call {
            (call.stage, call.since) = (stage, now);
        }
    }

    fn prepare_promotion<T>(
        &mut self,
        since: Instant,
        node_state: &NodeState<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Result<()>> {
        let NodeState { rules, now, .. } = *node_state;
        let (term, healthy, needed) =
            (self.election.term(), self.peers.healthy(rules), rules.election_quorum());
        match rules.mode {
            ElectionMode::Voter => {
                return Some(Err(Code::UNSUPPORTED.error(
                    "election_mode='voter' does not support manual elections; set it to 'manual' or 'candidate'",
                )));
            }
            _ if self.queue.owns_queue(term, node_state)
                || self.election.role() != RaftRole::Follower => {}
            ElectionMode::Off if self.election.is_leader_seen_by_any(&self.peers, rules) => {
                return Some(Err(Code::UNSUPPORTED.error(
                    "election_mode='off' does not support deposing an elected leader; set it to 'manual' or 'candidate'",
                )));
            }
            ElectionMode::Off => self.election.enter(term.next(), rules, now),
            _ if healthy >= needed => self.election.stand(rules, now),
            _ => {
                return wakeup.has_come(since + rules.time_limit(), now).then(|| {
                    Err(Code::NO_ELECTION_QUORUM.error(format!(
                        "Not enough peers connected to start elections: {healthy} out of minimal required \
                         {needed}; members count only if they and this node follow each other"
                    )))
                });
            }
        }
        self.run_in_current_term(now);
        self.await_decision(self.election.term(), now, node_state, wakeup)
    }

    fn prepare_demotion<T>(
        &mut self,
        since: Instant,
        node_state: &NodeState<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Result<()>> {
        let NodeState { rules, now, limbo, .. } = *node_state;
        let (term, is_elected) = (self.election.term(), rules.mode != ElectionMode::Off);
        match limbo.ownership().owner {
            _ if is_elected && self.election.role() != RaftRole::Leader => return Some(Ok(())),
            None if !is_elected => return Some(Ok(())),
            Some(owner) if !is_elected && Some(owner) != rules.own => {
                return Some(Err(Code::NOT_LEADER
                    .error(format!("The instance is not a leader. New leader is {owner}"))));
            }
            _ => {}
        }
        // It takes no more writes meanwhile, so every client gets its answer.
        let is_draining = !limbo.is_empty() && self.queue.owns_queue(term, node_state);
        if is_draining && !wakeup.has_come(since + rules.queue_timeout, now) {
            return None;
        }
        if is_elected {
            self.election.resign(rules, now);
            return Some(Ok(()));
        }
        self.election.enter(term.next(), rules, now);
        self.run_in_current_term(now);
        self.await_decision(term.next(), now, node_state, wakeup)
    }

    fn await_decision<T>(
        &mut self,
        term: Term,
        since: Instant,
        node_state: &NodeState<T>,
        wakeup: &mut Wakeup,
    ) -> Option<Result<()>> {
        let NodeState { rules, now, limbo, logged, .. } = *node_state;
        let (ownership, current) = (limbo.ownership(), self.election.term());
        let is_own = |id| Some(id) == rules.own;
        let has_stood_again = self.election.vote().candidate.is_some_and(is_own);
        let term = if has_stood_again { current } else { term };
        let is_promotion = self.call.as_ref().is_some_and(|call| call.is_for(RoleChange::Promote));
        if ownership.term == term && ownership.owner == rules.own.filter(|_| is_promotion) {
            let is_written = rules.own.is_some_and(|own| logged.get(own) >= ownership.since);
            return is_written.then_some(Ok(()));
        }
        let is_counting =
            rules.mode != ElectionMode::Off && self.election.role() != RaftRole::Leader;
        let timeout = match rules.mode {
            ElectionMode::Off if limbo.is_empty() => rules.queue_timeout.max(MIN_WRITE_TIME),
            ElectionMode::Off => rules.queue_timeout,
            _ => rules.queue_timeout + rules.election_timeout,
        };
        let rival = self.election.leader().or(ownership.owner.filter(|_| ownership.term >= term));
        let error = match rival.filter(|id| !is_own(*id)) {
            Some(rival) => Code::INTERFERING_PROMOTE
                .error(format!("Instance with replica id {rival} was promoted first")),
            None if current != term => {
                Code::OLD_TERM.error(format!("The term is outdated: old - {term}, new - {current}"))
            }
            None if !wakeup.has_come(since + timeout, now) => return None,
            None if is_counting => Code::TIMEOUT.error(
                "Timeout exceeded: this node was not elected; the others need an election_mode other \
                 than 'off', and no rows that it lacks",
            ),
            None => Code::QUORUM_WAIT.error(format!(
                "Couldn't wait for quorum {}: too few members have the last synchronous transaction; \
                 bring them up, or lower replication_synchro_quorum",
                rules.quorum
            )),
        };
        Some(Err(error))
    }
}
