//! Keeping a log's synchronous transactions from a stream until their verdict.

use std::collections::VecDeque;

use crate::proto::{Header, Lsn, Rows, Ruling, Statement, Vclock, Verdict, Wait};

/// A log's transactions from the first undecided one on. Unlike a node's ledger, it may start in the middle
/// of the queue, and then takes the first verdict to be about what came before.
#[derive(Default)]
pub struct Withheld {
    transactions: VecDeque<Transaction>,
    /// The last LSN of each origin in them.
    pub reach: Vclock,
    pub size: usize,
    /// It has met a row that shows the queue to be as it knows it.
    pub has_bearings: bool,
}

pub struct Transaction {
    pub rows: Rows,
    pub last: Header,
    pub is_undone: bool,
    /// The LSN that must be confirmed for it to count.
    awaits: Option<Lsn>,
}

impl Withheld {
    pub fn is_empty(&self) -> bool {
        self.transactions.is_empty()
    }

    /// `last` is its last replicated row.
    pub fn push(&mut self, statements: &[Statement], last: Header, wait: Wait) {
        statements.iter().filter_map(Statement::verdict).for_each(|verdict| self.decide(&verdict));
        let awaits = match wait {
            Wait::Quorum => Some(last.lsn),
            // Tarantool also marks those that it logs while a CONFIRM is on its way.
            Wait::Turn if self.is_empty() && !self.has_bearings => Some(Lsn(0)),
            Wait::Turn | Wait::Nothing => None,
        };
        let mut rows = Rows::default();
        statements.iter().for_each(|statement| rows.push(statement.row));
        self.size += rows.size();
        self.reach.set(last.origin, last.lsn);
        self.transactions.push_back(Transaction { rows, last, is_undone: false, awaits });
    }

    fn decide(&mut self, Verdict { ruling, owner, lsn, .. }: &Verdict) {
        self.has_bearings = true;
        let mut is_undoing = false;
        for transaction in &mut self.transactions {
            let is_owners = transaction.last.origin == *owner;
            match (transaction.awaits, ruling) {
                (None, _) => {}
                (Some(_), Ruling::Rollback) => {
                    is_undoing |= is_owners && transaction.last.lsn >= *lsn
                }
                (Some(awaited), _) if is_owners && awaited <= *lsn => transaction.awaits = None,
                (Some(_), Ruling::Confirm) => break,
                (Some(_), Ruling::Promote(_) | Ruling::Demote(_)) => is_undoing = true,
            }
            if is_undoing {
                (transaction.is_undone, transaction.awaits) = (true, None);
            }
        }
    }

    /// The oldest, if it is decided.
    pub fn pop(&mut self) -> Option<Transaction> {
        let oldest = self.transactions.pop_front_if(|oldest| oldest.awaits.is_none())?;
        self.size -= oldest.rows.size();
        Some(oldest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Kind, ReplicaId, RowRef};

    #[test]
    fn a_transaction_that_is_marked_as_queued_after_the_last_confirm_waits_for_nothing() {
        let (origin, mut withheld, mut confirm) =
            (ReplicaId::new(1).unwrap(), Withheld::default(), Vec::new());
        Verdict::new(Ruling::Confirm, origin, Lsn(7)).encode_body(&mut confirm);
        let mut released = |lsn, kind, body: &[u8], wait| {
            let (header, mut rows) =
                (Header { origin, lsn: Lsn(lsn), ..Header::of(kind) }, Rows::default());
            rows.push(RowRef { header: &header, body });
            withheld.push(&rows.statements(), header, wait);
            std::iter::from_fn(|| withheld.pop()).count()
        };
        assert_eq!(released(7, Kind::NOP, &[], Wait::Turn), 0);
        assert_eq!(released(8, Kind::SYNC_CONFIRM, &confirm, Wait::Nothing), 2);
        assert_eq!(released(9, Kind::NOP, &[], Wait::Turn), 1);
    }
}
