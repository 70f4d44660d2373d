//! Keeping a log's synchronous transactions from a stream until their decision.

use std::collections::VecDeque;

use crate::proto::{Decision, Header, Lsn, Rows, Statement, SynchroOp, Vclock, Wait};

/// A log's transactions from the first undecided one on. Unlike a node's limbo, it may start in the middle
/// of the queue. A transaction that waits for its turn then shares the fate of one that is not known.
#[derive(Default)]
pub struct Withheld {
    transactions: VecDeque<Transaction>,
    /// The last LSN of each origin in them.
    pub reach: Vclock,
    pub size: usize,
    /// This is `None` once it knows every undecided transaction.
    blind_spot: Option<Box<BlindSpot>>,
}

struct BlindSpot {
    /// Undecided transactions may lie anywhere before this.
    end: Vclock,
    /// The log has their decisions by here, if that is known.
    decided_by: Option<Vclock>,
}

pub struct Transaction {
    pub rows: Rows,
    pub last: Header,
    pub is_undone: bool,
    awaits: Awaits,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaits {
    /// It waits only for the transactions before it.
    Nothing,
    Quorum,
    BlindSpot,
}

/// A new leader has decided the blind spot, and its row does not show how.
pub struct Undecidable;

impl Withheld {
    /// For a start at any position.
    pub fn blind_up_to(end: Vclock) -> Self {
        Self { blind_spot: Some(BlindSpot { end, decided_by: None }.into()), ..Self::default() }
    }

    /// A node whose log ends at `logged` shows its readers the rows up to `shown`.
    pub fn learn(&mut self, shown: &Vclock, logged: &Vclock) {
        self.blind_spot.take_if(|spot| spot.end.replicated() == shown.replicated());
        if let Some(spot) = self.blind_spot.as_mut().filter(|spot| shown.covers(&spot.end)) {
            spot.decided_by.get_or_insert_with(|| logged.clone());
        }
    }

    /// Forgets the transactions, which will come again.
    pub fn clear(&mut self) {
        *self = Self { blind_spot: self.blind_spot.take(), ..Self::default() };
    }

    /// A transaction that waits for nothing need not pass through it.
    pub fn is_idle(&self) -> bool {
        self.transactions.is_empty() && self.blind_spot.is_none()
    }

    /// `last` is its last replicated row. The stream has been given the rows up to `given`.
    pub fn push(
        &mut self,
        statements: &[Statement],
        (last, wait): (Header, Wait),
        given: &Vclock,
    ) -> Result<(), Undecidable> {
        statements
            .iter()
            .filter_map(Statement::decision)
            .try_for_each(|decision| self.decide(&decision))?;
        let awaits = match wait {
            Wait::Quorum => Awaits::Quorum,
            Wait::Turn if self.blind_spot.is_some() => Awaits::BlindSpot,
            // Tarantool also marks those that it logs while a CONFIRM is on its way.
            Wait::Turn | Wait::Nothing => Awaits::Nothing,
        };
        let mut rows = Rows::default();
        statements.iter().for_each(|statement| rows.push(statement.row));
        self.size += rows.size();
        self.reach.set(last.origin, last.lsn);
        self.reach.merge(given);
        self.transactions.push_back(Transaction { rows, last, is_undone: false, awaits });
        let has_met_empty_queue =
            wait == Wait::Nothing && statements.iter().any(|statement| statement.write().is_some());
        let decided_by = self.blind_spot.as_ref().and_then(|spot| spot.decided_by.as_ref());
        if has_met_empty_queue || decided_by.is_some_and(|end| self.reach.covers(end)) {
            self.close_blind_spot();
        }
        Ok(())
    }

    /// What has not been undone with it stands.
    fn close_blind_spot(&mut self) {
        if self.blind_spot.take().is_some() {
            let waiting =
                self.transactions.iter_mut().filter(|waiting| waiting.awaits == Awaits::BlindSpot);
            waiting.for_each(|transaction| transaction.awaits = Awaits::Nothing);
        }
    }

    fn decide(&mut self, Decision { op, owner, lsn, .. }: &Decision) -> Result<(), Undecidable> {
        let blind_end = self.blind_spot.as_ref().map_or(Lsn(0), |spot| spot.end.get(*owner));
        if *lsn > blind_end || *lsn == blind_end && *op != SynchroOp::Rollback {
            self.close_blind_spot();
        }
        let mut is_undoing = false;
        for transaction in &mut self.transactions {
            let is_owners = transaction.last.origin == *owner;
            match (transaction.awaits, op) {
                (Awaits::Nothing, _) => {}
                (_, SynchroOp::Rollback) => is_undoing |= is_owners && transaction.last.lsn >= *lsn,
                (Awaits::Quorum, _) if is_owners && transaction.last.lsn <= *lsn => {
                    transaction.awaits = Awaits::Nothing
                }
                (_, SynchroOp::Confirm) => break,
                (Awaits::BlindSpot, _) => return Err(Undecidable),
                (Awaits::Quorum, _) => is_undoing = true,
            }
            if is_undoing {
                (transaction.is_undone, transaction.awaits) = (true, Awaits::Nothing);
            }
        }
        if *op != SynchroOp::Confirm {
            self.close_blind_spot();
        }
        Ok(())
    }

    /// The oldest, if it is decided.
    pub fn pop(&mut self) -> Option<Transaction> {
        let oldest = self.transactions.pop_front_if(|oldest| oldest.awaits == Awaits::Nothing)?;
        self.size -= oldest.rows.size();
        Some(oldest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Kind, ReplicaId, RowRef, Term};

    enum Row {
        Queued,
        Decision(SynchroOp, u64),
    }
    use Row::Queued;
    use SynchroOp::{Confirm, Promote, Rollback};

    fn at(lsn: u64) -> Vclock {
        format!("{{1: {lsn}}}").parse().unwrap()
    }

    /// The log goes on after LSN 10. Gives the LSNs of the queued rows that come out and stand.
    fn standing(mut withheld: Withheld, log: &[Row]) -> Option<Vec<u64>> {
        let origin = ReplicaId::new(1).unwrap();
        for (lsn, row) in (11..).zip(log) {
            let (mut body, mut rows) = (Vec::new(), Rows::default());
            let (kind, wait) = match row {
                Queued => (Kind::NOP, Wait::Turn),
                Row::Decision(op, lsn) => {
                    Decision::new(*op, origin, Lsn(*lsn)).encode_body(&mut body);
                    (op.kind(), Wait::Nothing)
                }
            };
            let header = Header { origin, lsn: Lsn(lsn), ..Header::of(kind) };
            rows.push(RowRef { header: &header, body: &body });
            withheld.push(&rows.statements(), (header, wait), &at(10)).ok()?;
        }
        let decided = std::iter::from_fn(|| withheld.pop());
        let standing = decided.filter(|done| !done.is_undone && done.last.kind == Kind::NOP);
        Some(standing.map(|done| done.last.lsn.0).collect())
    }

    #[test]
    fn a_queued_transaction_shares_the_fate_of_those_before_the_start() {
        let decision = Row::Decision;
        for (log, expected) in [
            (vec![Queued], Some(vec![])),
            (vec![Queued, decision(Confirm, 10), Queued], Some(vec![11, 13])),
            (vec![Queued, decision(Confirm, 9), Queued], Some(vec![])),
            (vec![decision(Confirm, 9), Queued, decision(Rollback, 10), Queued], Some(vec![14])),
            (vec![Queued, decision(Confirm, 9), decision(Rollback, 12)], Some(vec![11])),
            (vec![Queued, decision(Promote(Term(3)), 10)], Some(vec![11])),
            (vec![Queued, decision(Promote(Term(3)), 9)], None),
        ] {
            assert_eq!(standing(Withheld::blind_up_to(at(10)), &log), expected);
        }
    }

    #[test]
    fn a_node_that_shows_the_start_has_logged_the_decisions_on_all_before_it() {
        for (last, expected) in
            [(Row::Decision(Confirm, 9), vec![11]), (Row::Decision(Rollback, 9), vec![])]
        {
            let mut withheld = Withheld::blind_up_to(at(10));
            withheld.learn(&at(12), &at(12));
            assert_eq!(standing(withheld, &[Queued, last]), Some(expected));
        }
    }
}
