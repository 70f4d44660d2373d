//! The split-brain filter: which rows fit the history that the limbo has followed.

use super::{Limbo, Ownership};
use crate::proto::{Code, Decision, Error, Lsn, ReplicaId, Result, SynchroOp, Term, Vclock, Wait};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Apply,
    /// A former owner wrote it, and a later decision has settled it. It is logged as NOPs.
    Void,
}

fn split_brain(details: &str) -> Error {
    Code::SPLIT_BRAIN.error(format!("Split-Brain discovered: {details}"))
}

impl<T> Limbo<T> {
    /// What a transaction of this node waits for. The gate keeps out all but the owner, if there is one.
    #[inline]
    pub fn admit_own(&self, own: ReplicaId, is_synchronous: bool) -> Result<Wait> {
        match (is_synchronous, self.ownership.owner) {
            (false, _) if self.is_empty() => Ok(Wait::Nothing),
            (false, _) => self.check_turn(own).map(|()| Wait::Turn),
            (true, Some(owner)) if owner == own => Ok(Wait::Quorum),
            (true, Some(owner)) => Err(Code::SYNC_QUEUE_FOREIGN.error(format!(
                "The synchronous transaction queue belongs to other instance with id {owner}"
            ))),
            (true, None) => Err(Code::SYNC_QUEUE_UNCLAIMED.error(
                "The synchronous transaction queue doesn't belong to any instance; \
                 run 'lycosa promote' on the node that is to write, or set election_mode",
            )),
        }
    }

    /// A ROLLBACK undoes all that is queued, so nobody else's rows may be among it.
    #[inline]
    fn check_turn(&self, origin: ReplicaId) -> Result<()> {
        match self.oldest().filter(|entry| entry.origin != origin) {
            Some(entry) => Err(Code::UNCOMMITTED_FOREIGN_SYNC_TXNS.error(format!(
                "Found uncommitted sync transactions from other instance with id {}",
                entry.origin
            ))),
            None => Ok(()),
        }
    }

    /// Checks a peer's transaction that changes data.
    #[inline]
    pub fn admit(&self, origin: ReplicaId, wait: Wait) -> Result<Admission> {
        match self.ownership.owner {
            _ if self.ownership.term == Term(0) => {
                self.check_turn(origin).map(|()| Admission::Apply)
            }
            Some(owner) if owner == origin => Ok(Admission::Apply),
            _ if wait != Wait::Nothing => Ok(Admission::Void),
            None => Ok(Admission::Apply),
            Some(_) => Err(split_brain("got an async transaction from an old term")),
        }
    }

    /// Checks a decision of `author`, which arrives at the position `held`. The history that a PROMOTE continues
    /// reaches no further than `bound`, if that is known.
    pub fn admit_decision(
        &self,
        decision: &Decision,
        author: ReplicaId,
        held: &Vclock,
        bound: Option<&Vclock>,
    ) -> Result<Admission> {
        let Ownership { owner, term, confirmed, .. } = &*self.ownership;
        let (lsn, confirmed) = (decision.lsn, confirmed.get(decision.owner));
        let is_promote = matches!(decision.op, SynchroOp::Promote(_));
        if decision.owner == ReplicaId::LOCAL && !is_promote {
            return Err(Error::unsupported("synchronous requests with zero replica_id"));
        }
        if decision.op.term().map_or(lsn == Lsn(0), |term| term == Term(0)) {
            return Err(Error::unsupported("synchronous requests with zero lsn or term"));
        }
        let is_stale = *owner != Some(author);
        let is_foreign = *term > Term(0) && decision.owner != owner.unwrap_or(ReplicaId::LOCAL);
        let problem = match decision.op {
            SynchroOp::Confirm | SynchroOp::Rollback if *term == Term(0) => None,
            SynchroOp::Confirm if is_stale && lsn <= confirmed => return Ok(Admission::Void),
            SynchroOp::Rollback if is_stale && lsn > confirmed => return Ok(Admission::Void),
            _ if is_foreign => Some("got a request from a foreign synchro queue owner"),
            // A snapshot may hold transactions whose CONFIRM comes after it.
            SynchroOp::Confirm if lsn <= held.get(decision.owner) => None,
            SynchroOp::Promote(new) | SynchroOp::Demote(new) if new <= *term => {
                Some("got a PROMOTE/DEMOTE with an obsolete term")
            }
            SynchroOp::Promote(_) | SynchroOp::Demote(_) if lsn == confirmed => None,
            _ if lsn <= confirmed => Some("got a request with lsn from an already processed range"),
            _ => match self.oldest().zip(self.newest()) {
                Some((first, last)) if (first.last_lsn..=last.last_lsn).contains(&lsn) => None,
                Some(_) => Some("got a request lsn out of queue range"),
                // The data may come from a snapshot that did not keep the queue's state.
                None if *term == Term(0) && lsn <= held.get(decision.owner) => None,
                None => Some("got a request mentioning future lsn"),
            },
        };
        problem.map_or(Ok(()), |details| Err(split_brain(details)))?;
        match decision.basis.as_deref().or(bound).filter(|_| is_promote) {
            Some(basis) => self.check_basis(decision, author, basis),
            None => Ok(Admission::Apply),
        }
    }

    /// The new owner will never take a row that it lacked. To follow it with that row would be a silent fork.
    fn check_basis(
        &self,
        decision: &Decision,
        author: ReplicaId,
        basis: &Vclock,
    ) -> Result<Admission> {
        let kept = self.effects_before(self.seq_no_at(decision.lsn));
        match ReplicaId::members().find(|id| kept.get(*id) > basis.get(*id)) {
            Some(origin) => Err(split_brain(&format!(
                "member {author} was promoted without the rows {} to {} of member {origin}, \
                 which this node has committed",
                basis.get(origin).next(),
                kept.get(origin)
            ))),
            None => Ok(Admission::Apply),
        }
    }
}
