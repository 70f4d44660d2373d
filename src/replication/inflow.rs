//! Assembling the rows that a master sends into whole transactions.

use std::mem;

use crate::proto::{Code, Lsn, MAX_TRANSACTION_SIZE, ReplicaId, Result, RowRef, Rows};

/// After a larger batch, no room is prepared for another like it.
const MAX_PREPARED: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Inflow {
    rows: Rows,
    /// The size of the whole transactions at the front of `rows`.
    whole_size: usize,
}

impl Inflow {
    /// Takes a row that has an LSN.
    #[inline]
    pub fn push(&mut self, row: RowRef) -> Result<()> {
        let header = row.header;
        let violation = |what: &str| {
            Err(Code::PROTOCOL
                .error(format!("{what} (row {} of instance {})", header.lsn, header.origin)))
        };
        if header.origin == ReplicaId::LOCAL || header.is_local || header.lsn == Lsn(0) {
            return violation("The peer sent a row that should not have left it");
        }
        match self.rows.last_header().filter(|last| !last.ends_transaction()) {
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
        if self.rows.size() - self.whole_size + row.body.len() > MAX_TRANSACTION_SIZE {
            return violation("A transaction is over the limit of 1 GiB");
        }
        self.rows.push(row);
        if header.ends_transaction() {
            self.whole_size = self.rows.size();
        }
        Ok(())
    }

    pub fn whole_size(&self) -> usize {
        self.whole_size
    }

    /// Whole transactions, each with one origin and consecutive LSNs.
    pub fn take(&mut self) -> Rows {
        if mem::take(&mut self.whole_size) == 0 {
            return Rows::default();
        }
        let whole = self.rows.take_transactions();
        if self.rows.is_empty() && whole.size() <= MAX_PREPARED {
            self.rows = whole.empty_like();
        }
        whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Header, Kind};

    fn row(origin: u64, lsn: u64, tsn_offset: Option<u64>, flags: u64) -> RowRef<'static> {
        let origin = ReplicaId::new(origin).unwrap();
        let header = Header { origin, lsn: Lsn(lsn), tsn_offset, flags, ..Header::of(Kind::NOP) };
        RowRef { header: Box::leak(header.into()), body: &[] }
    }

    #[test]
    fn a_transaction_is_released_only_with_its_last_row() {
        let mut inflow = Inflow::default();
        let lsns = |inflow: &mut Inflow| {
            inflow.take().iter().map(|row| row.header.lsn.0).collect::<Vec<_>>()
        };
        inflow.push(row(1, 1, None, 0)).unwrap();
        inflow.push(row(2, 5, Some(0), 0)).unwrap();
        assert_eq!(lsns(&mut inflow), [1]);
        inflow.push(row(2, 6, Some(1), 1)).unwrap();
        inflow.push(row(1, 2, None, 0)).unwrap();
        assert_eq!(lsns(&mut inflow), [5, 6, 2]);
    }

    #[test]
    fn a_stream_that_breaks_a_transaction_is_refused() {
        for intruder in [row(2, 2, Some(1), 1), row(1, 3, Some(2), 1), row(1, 2, None, 0)] {
            let mut inflow = Inflow::default();
            inflow.push(row(1, 1, Some(0), 0)).unwrap();
            assert_eq!(inflow.push(intruder).unwrap_err().code, Code::PROTOCOL);
            assert!(inflow.take().is_empty());
        }
        assert!(Inflow::default().push(row(1, 2, Some(1), 1)).is_err());
        assert!(Inflow::default().push(row(0, 1, None, 0)).is_err());
    }
}
