//! Linearizable reads: waiting until this node shows every write that was acknowledged before.
//!
//! Such a write is on a quorum, so enough members, asked anew, include one that has it. They also show
//! that the last PROMOTE has a quorum, without which a later leader could undo what it confirmed.

use super::peers::Peers;
use super::{Ack, NodeState};
use crate::planted::Bug;
use crate::proto::{Round, Term, Vclock};

/// One read, or several that began together.
#[derive(Debug)]
pub struct Read {
    round: Round,
    /// What readers must be shown, as found in that term of the queue.
    goal: Option<(Term, Vclock)>,
}

impl Read {
    pub(super) fn new(round: Round) -> Self {
        Self { round, goal: None }
    }

    /// `term` is this node's, and `shown` is what its readers see.
    pub(super) fn is_due<T>(
        &mut self,
        term: Term,
        shown: &Vclock,
        peers: &Peers,
        node_state: &NodeState<T>,
    ) -> bool {
        let ownership = node_state.limbo.ownership();
        self.goal.take_if(|(found_in, _)| *found_in != ownership.term);
        if self.goal.is_none() {
            self.goal = self.find_goal(term, peers, node_state).map(|goal| (ownership.term, goal));
        }
        self.goal.as_ref().is_some_and(|(_, goal)| shown.covers(goal))
    }

    fn find_goal<T>(&self, term: Term, peers: &Peers, node_state: &NodeState<T>) -> Option<Vclock> {
        let NodeState { limbo, rules, logged, .. } = *node_state;
        let (ownership, own) = (
            limbo.ownership(),
            Ack { vclock: logged.clone(), term, queue_term: None, round: self.round },
        );
        let is_loyal = |ack: &Ack| {
            ownership.owner.is_none_or(|owner| {
                ack.term <= ownership.term
                    && ack.has_taken(ownership)
                    && ack.vclock.get(owner) >= ownership.since
            })
        };
        let acks = peers.members(rules).filter_map(|(_, peer)| Some(&peer.ack.as_ref()?.0));
        let answers = acks
            .chain(rules.own.map(|_| &own))
            .filter(|ack| ack.round >= self.round && is_loyal(ack));
        let (mut goal, mut count) = (Vclock::default(), 0);
        for Ack { vclock, .. } in answers {
            count += 1;
            match ownership.owner {
                Some(owner) => goal.set(owner, goal.get(owner).max(vclock.get(owner))),
                None => goal.merge(vclock),
            }
        }
        (count >= rules.read_quorum() || Bug::ReadWithoutQuorum.is_planted()).then_some(goal)
    }
}
