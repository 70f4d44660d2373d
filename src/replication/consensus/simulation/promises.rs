//! What must hold after every step.

use std::collections::BTreeMap;
use std::time::Instant;

use super::node::{Item, Node, RowId};
use crate::proto::{RaftRole, ReplicaId, Term};

pub type Decision = Result<(), String>;

#[derive(Default)]
pub struct Promises {
    leaders: BTreeMap<Term, ReplicaId>,
    /// The synchronous writes that a client has been told of or has read, in their order.
    confirmed: Vec<RowId>,
    /// How many of them there were by the end of each term.
    confirmed_by: BTreeMap<Term, usize>,
}

fn synchronous(data: &[Item]) -> impl Iterator<Item = RowId> {
    data.iter().filter_map(|item| if let Item::Synchronous(id) = item { Some(*id) } else { None })
}

impl Promises {
    pub fn count(&self) -> usize {
        self.confirmed.len()
    }

    pub fn params(&self) -> usize {
        self.leaders.len()
    }

    /// A client has learnt what `node` shows, up to the write `last` if one is given.
    pub fn learn(&mut self, node: &Node, last: Option<RowId>) -> Decision {
        let mut seen: Vec<_> = synchronous(node.shown()).collect();
        if let Some(last) = last {
            let position = seen.iter().position(|id| *id == last);
            seen.truncate(
                1 + position.ok_or("a write was acknowledged that its node does not show")?,
            );
        }
        if seen.iter().zip(&self.confirmed).any(|(seen, confirmed)| seen != confirmed) {
            return Err(format!("node {} has changed a confirmed write", node.id));
        }
        if seen.len() > self.confirmed.len() {
            self.confirmed_by.insert(node.queue_term(), seen.len());
            self.confirmed = seen;
        }
        Ok(())
    }

    pub fn read(&mut self, node: &Node, needed: usize) -> Decision {
        match synchronous(node.shown()).count() < needed {
            true => Err(format!("a linearizable read on node {} has missed a write", node.id)),
            false => self.learn(node, None),
        }
    }

    pub fn check(&mut self, node: &Node, now: Instant) -> Decision {
        let election_state = node.consensus.election_state(&node.rules);
        let term = election_state.vote.term;
        if election_state.role == RaftRole::Leader
            && *self.leaders.entry(term).or_insert(node.id) != node.id
        {
            return Err(format!("term {term} has two leaders"));
        }
        if node.owns_queue(now) {
            let owed = self.confirmed_by.range(..=term).map(|(_, count)| *count).max().unwrap_or(0);
            if !synchronous(&node.data).take(owed).eq(self.confirmed[..owed].iter().copied()) {
                return Err(format!(
                    "node {} leads term {term} without a confirmed write",
                    node.id
                ));
            }
        }
        Ok(())
    }
}
