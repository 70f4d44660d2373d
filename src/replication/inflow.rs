//! Assembling the rows that a master sends into whole transactions.

use std::mem;

use crate::proto::{Code, Lsn, ReplicaId, Result, Row, Statement};

/// A transaction is held in memory whole before any of it is applied.
const MAX_TRANSACTION_SIZE: usize = 1 << 30;

/// Whole transactions, each with one origin and consecutive LSNs.
#[derive(Debug, Default)]
pub struct Transactions {
    statements: Vec<Statement>,
    /// Roughly the memory that they take.
    pub size: usize,
}

impl Transactions {
    pub fn iter(&self) -> impl Iterator<Item = &[Statement]> {
        self.statements.split_inclusive(|statement| statement.row.header.ends_transaction())
    }

    pub fn last(&self) -> Option<&Row> {
        self.statements.last().map(|statement| &statement.row)
    }
}

#[derive(Debug, Default)]
pub struct Inflow {
    whole: Transactions,
    open: Transactions,
}

impl Inflow {
    /// Takes a row that has an LSN.
    pub fn push(&mut self, row: Row) -> Result<()> {
        let header = row.header;
        let violation = |what: &str| {
            Err(Code::PROTOCOL
                .error(format!("{what} (row {} of instance {})", header.lsn, header.origin)))
        };
        if header.origin == ReplicaId::LOCAL || header.is_local || header.lsn == Lsn(0) {
            return violation("The peer sent a row that should not have left it");
        }
        match self.open.last().map(|row| row.header) {
            None if header.tsn_offset.is_some_and(|offset| offset != 0) => {
                return violation("A transaction starts in its middle");
            }
            Some(last)
                if (header.origin, header.lsn) != (last.origin, last.lsn.next())
                    || header.tsn_offset.is_none() =>
            {
                return violation("Transactions are interleaved");
            }
            _ => {}
        }
        let size = row.body.len() + mem::size_of::<Statement>();
        if self.open.size + size > MAX_TRANSACTION_SIZE {
            return violation("A transaction is over the limit of 1 GiB");
        }
        self.open.statements.push(Statement::decode(row)?);
        self.open.size += size;
        if header.ends_transaction() {
            self.whole.statements.append(&mut self.open.statements);
            self.whole.size += mem::take(&mut self.open.size);
        }
        Ok(())
    }

    pub fn take(&mut self) -> Transactions {
        mem::take(&mut self.whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Header, Kind};

    fn row(origin: u64, lsn: u64, tsn_offset: Option<u64>, flags: u64) -> Row {
        let origin = ReplicaId::new(origin).unwrap();
        Row {
            header: Header { origin, lsn: Lsn(lsn), tsn_offset, flags, ..Header::of(Kind::NOP) },
            body: Default::default(),
        }
    }

    #[test]
    fn a_transaction_is_released_only_with_its_last_row() {
        let mut inflow = Inflow::default();
        let lengths =
            |inflow: &mut Inflow| inflow.take().iter().map(<[_]>::len).collect::<Vec<_>>();
        inflow.push(row(1, 1, None, 0)).unwrap();
        inflow.push(row(2, 5, Some(0), 0)).unwrap();
        assert_eq!(lengths(&mut inflow), [1]);
        inflow.push(row(2, 6, Some(1), 1)).unwrap();
        inflow.push(row(1, 2, None, 0)).unwrap();
        assert_eq!(lengths(&mut inflow), [2, 1]);
    }

    #[test]
    fn a_stream_that_breaks_a_transaction_is_refused() {
        for intruder in [row(2, 2, Some(1), 1), row(1, 3, Some(2), 1), row(1, 2, None, 0)] {
            let mut inflow = Inflow::default();
            inflow.push(row(1, 1, Some(0), 0)).unwrap();
            assert_eq!(inflow.push(intruder).unwrap_err().code, Code::PROTOCOL);
            assert!(inflow.take().last().is_none());
        }
        assert!(Inflow::default().push(row(1, 2, Some(1), 1)).is_err());
        assert!(Inflow::default().push(row(0, 1, None, 0)).is_err());
    }
}
