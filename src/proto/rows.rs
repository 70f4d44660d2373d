//! Many rows in one buffer, and what each of them does to the data.
//!
//! They are read by borrowing. A counted handle for each would cost several atomic operations a row,
//! and each of those waits for every store before it to reach the cache.

use std::ops::Range;

use super::msgpack::{Malformed, Reader};
use super::{Decision, Dml, Header, Kind, Result, Row, Vote};

/// A transaction from a peer is held in memory whole before any of it is used.
pub const MAX_TRANSACTION_SIZE: usize = 1 << 30;

#[derive(Debug, Default)]
pub struct Rows {
    bytes: Vec<u8>,
    rows: Vec<(Header, Range<usize>)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RowRef<'a> {
    pub header: &'a Header,
    /// One encoded map, or nothing.
    pub body: &'a [u8],
}

impl From<RowRef<'_>> for Row {
    fn from(RowRef { header, body }: RowRef) -> Self {
        Self { header: *header, body: body.to_vec().into() }
    }
}

impl Rows {
    /// Parses a file's block, where rows have no length prefix.
    pub fn of_block(bytes: Vec<u8>) -> Result<Self, Malformed> {
        const TYPICAL_ROW_SIZE: usize = 96;
        let mut rows = Vec::with_capacity((bytes.len() / TYPICAL_ROW_SIZE).min(1 << 12));
        let mut reader = Reader::new(&bytes);
        while !reader.rest().is_empty() {
            let header = Header::decode(&mut reader)?;
            let start = bytes.len() - reader.rest().len();
            let len = if header.kind == Kind::NOP { 0 } else { reader.value()?.len() };
            rows.push((header, start..start + len));
        }
        Ok(Self { bytes, rows })
    }

    /// Applies `look` to the rows of a block's `bytes`, up to the first for which it gives something.
    pub fn find_in<T>(bytes: &[u8], mut look: impl FnMut(RowRef) -> Option<T>) -> Option<T> {
        let mut reader = Reader::new(bytes);
        loop {
            let header = Header::decode(&mut reader).ok()?;
            let body = if header.kind == Kind::NOP { &[] } else { reader.value().ok()? };
            if let found @ Some(_) = look(RowRef { header: &header, body }) {
                return found;
            }
        }
    }

    /// Gives an empty one with as much room as `self` fills.
    pub fn empty_like(&self) -> Self {
        Self { bytes: Vec::with_capacity(self.bytes.len()), rows: Vec::with_capacity(self.len()) }
    }

    #[inline]
    pub fn push(&mut self, RowRef { header, body }: RowRef) {
        self.rows.push((*header, self.bytes.len()..self.bytes.len() + body.len()));
        self.bytes.extend_from_slice(body);
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Roughly the memory that they take.
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.rows[..])
    }

    #[inline]
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = RowRef<'_>> + ExactSizeIterator {
        self.rows.iter().map(|(header, body)| RowRef { header, body: &self.bytes[body.clone()] })
    }

    #[inline]
    pub fn last_header(&self) -> Option<&Header> {
        self.rows.last().map(|(header, _)| header)
    }

    /// Takes out the whole transactions, and keeps the rows of one that has only begun.
    pub fn take_transactions(&mut self) -> Self {
        let Some(last) = self.iter().rposition(|row| row.header.ends_transaction()) else {
            return Self::default();
        };
        let mut begun = Self::default();
        self.iter().skip(last + 1).for_each(|row| begun.push(row));
        self.rows.truncate(last + 1);
        std::mem::replace(self, begun)
    }

    pub fn statements(&self) -> Vec<Statement<'_>> {
        self.iter().map(Statement::decode).collect()
    }
}

/// A row of the log, with what it does to the data.
#[derive(Debug)]
pub struct Statement<'a> {
    pub row: RowRef<'a>,
    /// This is `None` for a row that changes no tuple by itself. A malformed row fails in its turn.
    pub dml: Result<Option<Dml<'a>>>,
    /// This is its encoded [metadata](super::RowMeta).
    pub meta: Option<&'a [u8]>,
}

impl<'a> Statement<'a> {
    #[inline]
    fn decode(mut row: RowRef<'a>) -> Self {
        let mut meta = None;
        let dml = match row.header.kind {
            kind if kind.is_dml() => Dml::decode_logged(kind, row.body).map(|(dml, attached)| {
                meta = attached;
                Some(dml)
            }),
            Kind::DELETE_RANGE => Dml::decode_range(row.body).map(Some),
            // A body after a NOP would be read back from the file as the next row.
            Kind::NOP => {
                row.body = &[];
                Ok(None)
            }
            Kind::RAFT => Vote::decode(row.body).map(|_| None),
            kind => Decision::decode(kind, row.body)
                .map_or_else(|| Err(kind.unknown()), |decision| decision.map(|_| None)),
        };
        Self { row, dml, meta }
    }

    /// Its change, if it has one and is well formed.
    #[inline]
    pub fn write(&self) -> Option<&Dml<'a>> {
        self.dml.as_ref().ok()?.as_ref()
    }

    #[inline]
    pub fn decision(&self) -> Option<Decision> {
        Decision::decode(self.row.header.kind, self.row.body)?.ok()
    }

    #[inline]
    pub fn vote(&self) -> Option<Vote> {
        (self.row.header.kind == Kind::RAFT).then(|| Vote::decode(self.row.body).ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::msgpack::Encode;
    use crate::proto::{Lsn, ReplicaId};

    #[test]
    fn a_nop_has_no_body_in_a_block() {
        let origin = ReplicaId::new(1).unwrap();
        let nop = Header { origin, lsn: Lsn(1), ..Header::of(Kind::NOP) };
        let insert = Header { origin, lsn: Lsn(2), ..Header::of(Kind::INSERT) };
        let mut block = Vec::new();
        nop.encode(&mut block);
        insert.encode(&mut block);
        assert_eq!(block, [0x83, 0, 12, 2, 1, 3, 1, 0x83, 0, 2, 2, 1, 3, 2]);
        block.map(0);

        let expected =
            [RowRef { header: &nop, body: &[] }, RowRef { header: &insert, body: &[0x80] }];
        assert!(Rows::of_block(block).unwrap().iter().eq(expected));
    }
}
