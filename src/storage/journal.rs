//! Rows on their way to the WAL, and the LSNs that they take.

use super::dml::Record;
use crate::proto::{Dml, Header, Kind, ReplicaId, Row, SpaceId, Timestamp, Vclock};

#[derive(Default)]
pub struct Journal {
    /// Covers every row added so far, whether or not it has been written.
    pub vclock: Vclock,
    /// Whole transactions, encoded as in a block.
    pub rows: Vec<u8>,
}

impl Journal {
    /// Adds a transaction of one row that starts on this node.
    pub fn add_own(&mut self, origin: ReplicaId, dml: &Dml, record: Record, now: Timestamp) {
        let lsn = self.vclock.advance(origin);
        let is_local = origin == ReplicaId::LOCAL;
        let header =
            Header { origin, lsn, is_local, timestamp: Some(now), ..Header::of(dml.kind()) };
        self.add(header, dml.space, record, |out| dml.encode_body(out));
    }

    /// Adds a row from a peer, under its own origin, LSN and timestamp. The caller moves the vclock
    /// once the whole transaction is in.
    pub fn add_replicated(&mut self, header: Header, row: &Row, space: SpaceId, record: Record) {
        self.add(Header { sync: Default::default(), ..header }, space, record, |out| {
            out.extend_from_slice(&row.body)
        });
    }

    fn add(
        &mut self,
        header: Header,
        space: SpaceId,
        record: Record,
        request: impl FnOnce(&mut Vec<u8>),
    ) {
        match record {
            Record::Request => {
                header.encode(&mut self.rows);
                request(&mut self.rows);
            }
            Record::Instead(write) => {
                let dml = Dml { space, write };
                Header { kind: dml.kind(), ..header }.encode(&mut self.rows);
                dml.encode_body(&mut self.rows);
            }
            Record::Nop => Header { kind: Kind::NOP, ..header }.encode(&mut self.rows),
        }
    }
}
