//! Rows on their way to the WAL, and the LSNs that they take.

use super::dml::Record;
use super::prefetch;
use super::schema::system;
use crate::proto::{
    Dml, EffectsWriter, Header, Kind, Lsn, Recorded, ReplicaId, RowMeta, RowRef, Rows, SpaceId,
    Stamp, Stamps, Timestamp, TupleEffect, Vclock, Wait,
};

#[derive(Default)]
pub struct Journal {
    /// Covers every row added so far, whether or not it has been written.
    pub vclock: Vclock,
    /// Whole transactions, encoded as in a block.
    rows: Vec<u8>,
    /// These are from the last time that the rows were taken.
    pub stamps: Stamps,
    /// For each origin in `rows`, the start of its last row or of some row before that.
    tails: Vec<(ReplicaId, usize)>,
    /// The first LSN that this node gave to a replicated row since it started.
    pub first_own: Option<Lsn>,
    /// The body of the last row starts here.
    last_body: usize,
    /// At most so many bytes of `rows` are old and new tuples.
    pub effects_len: usize,
}

impl Journal {
    pub fn at(vclock: Vclock) -> Self {
        Self { vclock, ..Self::default() }
    }

    /// The bytes of the rows that have not been taken.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Drops the rows that were added since it had this length.
    pub fn truncate(&mut self, len: usize) {
        self.rows.truncate(len);
        self.effects_len = self.effects_len.min(len);
        self.tails.iter_mut().filter(|(_, at)| *at >= len).for_each(|(_, at)| *at = 0);
    }

    /// The rows, for the WAL. Only the last of each origin is stamped, so a row costs nothing for it.
    pub fn take(&mut self) -> Vec<u8> {
        for (origin, at) in self.tails.drain(..).filter(|(origin, _)| *origin != ReplicaId::LOCAL) {
            let last = (origin, self.vclock.get(origin));
            let stamp =
                |row: RowRef| ((row.header.origin, row.header.lsn) == last).then(|| Stamp::of(row));
            if let Some(stamp) = Rows::find_in(&self.rows[at..], stamp) {
                self.stamps.set(stamp);
            }
        }
        self.effects_len = 0;
        // The next batch is likely to be as large, and then is not copied as it grows.
        let room = Vec::with_capacity(self.rows.len().min(1 << 20));
        std::mem::replace(&mut self.rows, room)
    }

    /// Adds a transaction of one row that starts on this node, and returns its header.
    #[inline]
    pub fn add_own(
        &mut self,
        (origin, wait): (ReplicaId, Wait),
        dml: &Dml,
        (record, recorded): (Record, Recorded),
        now: Timestamp,
    ) -> Header {
        prefetch::for_appends(&self.rows);
        let header =
            self.next_header(dml.kind(), origin, now).waiting_for(wait).recording(recorded);
        self.add(header, dml.space, record, |out| dml.encode_body(out));
        header
    }

    /// Adds a row of this node that changes no tuple by itself.
    pub fn add_note(
        &mut self,
        kind: Kind,
        origin: ReplicaId,
        now: Timestamp,
        body: impl FnOnce(&mut Vec<u8>),
    ) -> Lsn {
        let header = self.next_header(kind, origin, now);
        self.add(header, SpaceId(0), Record::Request, body);
        header.lsn
    }

    #[inline]
    fn next_header(&mut self, kind: Kind, origin: ReplicaId, now: Timestamp) -> Header {
        let lsn = self.vclock.advance(origin);
        let is_local = origin == ReplicaId::LOCAL;
        if !is_local {
            self.first_own.get_or_insert(lsn);
        }
        Header { origin, lsn, is_local, timestamp: Some(now), ..Header::of(kind) }.by_author()
    }

    /// Adds a row from a peer, under its own origin, LSN and timestamp. The caller moves the vclock
    /// once the whole transaction is in.
    pub fn add_replicated(&mut self, header: Header, body: &[u8], space: SpaceId, record: Record) {
        let header = if matches!(record, Record::Instead(_)) { header.rewritten() } else { header };
        self.add(Header { sync: Default::default(), ..header }, space, record, |out| {
            out.extend_from_slice(body)
        });
    }

    /// This is like [`add_replicated`](Self::add_replicated), for a row whose body is made here.
    pub fn add_effect(&mut self, header: Header, effect: &Dml, meta: &RowMeta) {
        let header = Header { kind: effect.kind(), sync: Default::default(), ..header };
        self.add(header, effect.space, Record::Request, |out| effect.encode_body(out));
        self.attach(meta);
    }

    /// Gives `meta` to the request that has just been added.
    #[inline]
    pub fn attach(&mut self, meta: &RowMeta) {
        if !meta.is_empty() {
            meta.attach(self.last_body, &mut self.rows);
        }
    }

    /// Gives the rows, and where the body of the last one starts, if it has one.
    #[inline]
    pub fn last_body(&mut self) -> Option<(&mut Vec<u8>, usize)> {
        (self.last_body < self.rows.len()).then_some((&mut self.rows, self.last_body))
    }

    /// Gives further effects to the last write among the rows that were added since `rows` had the length `start`.
    /// `further` has their old and new tuples, if those are to be recorded.
    pub fn amend_last_write(
        &mut self,
        start: usize,
        also: Vec<Dml>,
        further: Option<Vec<TupleEffect>>,
    ) {
        let rows = Rows::of_block(self.rows.split_off(start)).expect("they were encoded here");
        self.tails.iter_mut().for_each(|(_, at)| *at = start.min(*at));
        let statements = rows.statements();
        let last = statements.iter().rposition(|statement| statement.write().is_some());
        for (position, statement) in statements.iter().enumerate() {
            let mut header = *statement.row.header;
            let Some(effect) = statement.write().filter(|_| Some(position) == last) else {
                header.encode(&mut self.rows);
                self.rows.extend_from_slice(statement.row.body);
                continue;
            };
            let earlier = statement.row.effects(effect).expect("they were encoded here");
            let mut meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
            let is_whole = header.recorded() != Recorded::Nothing
                || system::contains(effect.space) && meta.also.is_empty();
            let further = further.as_ref().filter(|_| is_whole);
            header = header.recording(further.map_or(Recorded::Nothing, |_| Recorded::Effects));
            header.encode(&mut self.rows);
            let body = self.rows.len();
            meta.also.extend(also.iter().cloned());
            effect.encode_body(&mut self.rows);
            meta.attach(body, &mut self.rows);
            if let Some(further) = further {
                EffectsWriter::attach(&mut self.rows, body, Some(effect), |writer| {
                    earlier.iter().chain(further).for_each(|it| writer.push(it))
                });
            }
        }
    }

    /// Makes one transaction of the rows that were added since `rows` had the length `start`. It waits
    /// for `least`, or for what any of them does. Returns its first replicated LSN and its last row, if it has one.
    pub fn bundle_from(&mut self, start: usize, least: Wait) -> Option<(Lsn, Header)> {
        let mut rows = Rows::of_block(self.rows.split_off(start)).expect("they were encoded here");
        self.tails.iter_mut().for_each(|(_, at)| *at = start.min(*at));
        let first_shared = rows.iter().map(|row| *row.header).find(|header| !header.is_local);
        // Tarantool 2.6 relays a transaction's end only if a replicated row carries it.
        if let Some(shared) =
            first_shared.filter(|_| rows.last_header().is_some_and(|last| last.is_local))
        {
            let header = Header { lsn: self.vclock.advance(shared.origin), ..shared.to_nop() };
            rows.push(RowRef { header: &header, body: &[] });
        }
        let first = first_shared.or(rows.iter().next().map(|row| *row.header))?.lsn;
        let wait = rows.iter().map(|row| row.header.wait()).fold(least, Wait::max);
        let wait = if first_shared.is_some() { wait } else { Wait::Nothing };
        for (position, row) in rows.iter().enumerate() {
            let is_last = position + 1 == rows.len();
            let header = match rows.len() {
                1 => *row.header,
                _ => row.header.within_transaction(first, is_last),
            };
            header.waiting_for(if is_last { wait } else { Wait::Nothing }).encode(&mut self.rows);
            self.rows.extend_from_slice(row.body);
        }
        first_shared.and(rows.last_header()).map(|last| (first, last.waiting_for(wait)))
    }

    #[inline]
    fn add(
        &mut self,
        header: Header,
        space: SpaceId,
        record: Record,
        request: impl FnOnce(&mut Vec<u8>),
    ) {
        match self.tails.iter_mut().find(|(origin, _)| *origin == header.origin) {
            Some((_, at)) => *at = self.rows.len(),
            None => self.tails.push((header.origin, self.rows.len())),
        }
        match record {
            Record::Request => {
                header.encode(&mut self.rows);
                self.last_body = self.rows.len();
                request(&mut self.rows);
            }
            Record::Instead(write) => {
                let dml = Dml { space, write: *write };
                Header { kind: dml.kind(), ..header }.encode(&mut self.rows);
                self.last_body = self.rows.len();
                dml.encode_body(&mut self.rows);
            }
            Record::Nop => {
                Header { kind: Kind::NOP, ..header }.encode(&mut self.rows);
                self.last_body = self.rows.len();
            }
        }
    }
}
