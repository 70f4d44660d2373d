//! A header and a body: the shape of every request, reply, replicated row and row on disk.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::{Buf, Bytes};

use super::msgpack::{Encode, Malformed, Reader, SmallMap, Token};
use super::{Code, Error, Lsn, ReplicaId, Result, Wait, key};

/// What a row is or asks for.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Kind(pub u32);

impl Kind {
    pub const OK: Self = Self(0);
    pub const SELECT: Self = Self(1);
    pub const INSERT: Self = Self(2);
    pub const REPLACE: Self = Self(3);
    pub const UPDATE: Self = Self(4);
    pub const DELETE: Self = Self(5);
    pub const CALL_16: Self = Self(6);
    pub const AUTH: Self = Self(7);
    pub const EVAL: Self = Self(8);
    pub const UPSERT: Self = Self(9);
    pub const CALL: Self = Self(10);
    pub const EXECUTE: Self = Self(11);
    pub const NOP: Self = Self(12);
    pub const PREPARE: Self = Self(13);
    pub const BEGIN: Self = Self(14);
    pub const COMMIT: Self = Self(15);
    pub const ROLLBACK: Self = Self(16);
    pub const DELETE_RANGE: Self = Self(18);
    /// lycosa's own, between two of its nodes: the rows that follow were logged by this program.
    pub const DIALECT: Self = Self(0xe0);
    pub const RAFT: Self = Self(30);
    pub const PROMOTE: Self = Self(31);
    pub const DEMOTE: Self = Self(32);
    pub const SYNC_CONFIRM: Self = Self(40);
    pub const SYNC_ROLLBACK: Self = Self(41);
    pub const PING: Self = Self(64);
    pub const JOIN: Self = Self(65);
    pub const SUBSCRIBE: Self = Self(66);
    pub const VOTE: Self = Self(68);
    pub const FETCH_SNAPSHOT: Self = Self(69);
    pub const REGISTER: Self = Self(70);
    pub const JOIN_META: Self = Self(71);
    pub const JOIN_SNAPSHOT: Self = Self(72);
    pub const ID: Self = Self(73);
    pub const WATCH: Self = Self(74);
    pub const UNWATCH: Self = Self(75);
    pub const EVENT: Self = Self(76);
    pub const WATCH_ONCE: Self = Self(77);
    /// Pushed to the caller ahead of a CALL's reply.
    pub const CHUNK: Self = Self(128);

    const ERROR_BIT: u32 = 0x8000;

    pub(super) fn error(code: Code) -> Self {
        Self(Self::ERROR_BIT | u32::from(code.0))
    }

    pub fn is_dml(self) -> bool {
        matches!(self, Self::INSERT | Self::REPLACE | Self::UPDATE | Self::DELETE | Self::UPSERT)
    }

    /// Whether it turns a connection into a replication stream.
    pub fn attaches(self) -> bool {
        matches!(self, Self::JOIN | Self::FETCH_SNAPSHOT | Self::REGISTER | Self::SUBSCRIBE)
    }

    pub fn unknown(self) -> Error {
        Code::UNKNOWN_REQUEST_TYPE.error(format!("Unknown request type {}", self.0))
    }
}

/// The number by which a client matches a reply to its request.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SyncId(pub u64);

/// A sequence of one connection's requests, in which a transaction can be open.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId(pub NonZeroU64);

/// Seconds since the Unix epoch, on the clock of the row's author or of the last Tarantool that logged it.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Timestamp(pub(super) f64);

impl Timestamp {
    /// Zero if `self` is the later one, as happens when clocks disagree.
    pub fn age(self, now: Self) -> Duration {
        Duration::try_from_secs_f64(now.0 - self.0).unwrap_or_default()
    }

    pub(super) fn to_bits(self) -> u64 {
        self.0.to_bits()
    }
}

impl From<Timestamp> for SystemTime {
    fn from(Timestamp(seconds): Timestamp) -> Self {
        Duration::try_from_secs_f64(seconds)
            .ok()
            .and_then(|age| UNIX_EPOCH.checked_add(age))
            .unwrap_or(UNIX_EPOCH)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64())
    }
}

const FLAG_COMMIT: u64 = 0x01;
const FLAG_WAIT_SYNC: u64 = 0x02;
const FLAG_WAIT_ACK: u64 = 0x04;
const FLAGS_SYNCHRONOUS: u64 = FLAG_WAIT_SYNC | FLAG_WAIT_ACK;

const MARK_AUTHORS_TIME: u64 = 0x01;
const MARK_REWRITTEN: u64 = 0x02;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Header {
    pub kind: Kind,
    pub sync: SyncId,
    /// The schema that a client believes in; 0 if it does not say. A log's row has lycosa's marks here,
    /// since Tarantool reads this key and never passes it on.
    pub schema_version: u64,
    pub stream: Option<StreamId>,
    /// The node that first wrote the row. Forwarding does not change it.
    pub origin: ReplicaId,
    pub lsn: Lsn,
    /// The row belongs to a replica-local space.
    pub is_local: bool,
    pub timestamp: Option<Timestamp>,
    /// The distance from the transaction's first LSN. `None` for a transaction of one row.
    pub tsn_offset: Option<u64>,
    pub flags: u64,
}

impl Header {
    pub fn of(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn ends_transaction(&self) -> bool {
        self.tsn_offset.is_none() || self.flags & FLAG_COMMIT != 0
    }

    /// This means something only in the last row of a transaction. Tarantool 2.6 does not say.
    #[inline]
    pub fn wait(&self) -> Wait {
        match self.flags & FLAGS_SYNCHRONOUS {
            0 => Wait::Nothing,
            FLAG_WAIT_SYNC => Wait::Turn,
            _ => Wait::Quorum,
        }
    }

    #[inline]
    pub fn waiting_for(self, wait: Wait) -> Self {
        let flags = match wait {
            Wait::Nothing => 0,
            Wait::Turn => FLAG_WAIT_SYNC,
            Wait::Quorum => FLAGS_SYNCHRONOUS,
        };
        Self { flags: self.flags & !FLAGS_SYNCHRONOUS | flags, ..self }
    }

    /// Marks the timestamp as the author's own. The mark lasts for as long as that is so.
    pub fn by_author(self) -> Self {
        Self { schema_version: self.schema_version | MARK_AUTHORS_TIME, ..self }
    }

    /// Marks the body as not the author's.
    pub fn rewritten(self) -> Self {
        Self { schema_version: self.schema_version | MARK_REWRITTEN, ..self }
    }

    pub fn unmarked(self) -> Self {
        Self { schema_version: 0, ..self }
    }

    /// Takes back [`rewritten`](Self::rewritten).
    pub fn restored(self) -> Self {
        Self { schema_version: self.schema_version & !MARK_REWRITTEN, ..self }
    }

    #[inline]
    pub fn has_authors_time(&self) -> bool {
        self.schema_version & MARK_AUTHORS_TIME != 0
    }

    #[inline]
    pub fn is_rewritten(&self) -> bool {
        self.schema_version & MARK_REWRITTEN != 0
    }

    /// Makes this a row of the transaction that spans LSNs `first` to `last`. `closing` is the
    /// row that ended the transaction before rows were taken out of it.
    pub fn place_in_transaction(&mut self, first: Lsn, last: Lsn, closing: &Self) {
        let commit = if first == last { 0 } else { FLAG_COMMIT };
        self.tsn_offset = (first != last).then(|| self.lsn.0.wrapping_sub(first.0));
        self.flags = if self.lsn == last { commit | closing.flags & FLAGS_SYNCHRONOUS } else { 0 };
    }

    /// Makes this a row of a transaction of several, which is named by the LSN `first`. A local row counts in another
    /// component, so its offset may wrap.
    pub fn within_transaction(self, first: Lsn, is_last: bool) -> Self {
        Self {
            tsn_offset: Some(self.lsn.0.wrapping_sub(first.0)),
            flags: if is_last { FLAG_COMMIT } else { 0 },
            ..self
        }
    }

    /// Splits the payload of one network frame into its header and its body.
    #[inline(always)]
    pub fn of_frame(frame: &[u8]) -> Result<(Self, &[u8])> {
        let mut reader = Reader::new(frame);
        let header =
            Self::decode(&mut reader).map_err(|_| Error::invalid_msgpack("packet header"))?;
        Ok((header, reader.rest()))
    }

    /// Fails with the error that a reply with this header and `body` reports, if it does.
    #[inline]
    pub fn check(&self, body: &[u8]) -> Result<()> {
        match self.kind.0 {
            kind if kind & Kind::ERROR_BIT == 0 => Ok(()),
            kind => Err(Error::decode_body(Code((kind & !Kind::ERROR_BIT) as u16), body)),
        }
    }

    /// Gives the header of a row without a body, which takes the same LSN and changes nothing.
    pub fn to_nop(self) -> Self {
        Self { kind: Kind::NOP, is_local: false, ..self }
    }

    #[inline(always)]
    pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let mut header = Self::default();
        for _ in 0..reader.map()? {
            match reader.uint()? {
                key::TYPE => header.kind = Kind(reader.uint()?),
                key::SYNC => header.sync = SyncId(reader.uint()?),
                key::REPLICA_ID => header.origin = ReplicaId::decode(reader)?,
                key::LSN => header.lsn = Lsn::decode(reader)?,
                key::TIMESTAMP => match reader.token()? {
                    Token::F64(seconds) => header.timestamp = Some(Timestamp(seconds)),
                    _ => return Err(Malformed),
                },
                key::SCHEMA_VERSION => header.schema_version = reader.uint()?,
                key::STREAM_ID => header.stream = NonZeroU64::new(reader.uint()?).map(StreamId),
                key::GROUP_ID => header.is_local = reader.uint::<u64>()? != 0,
                key::TSN => header.tsn_offset = Some(reader.uint()?),
                key::FLAGS => header.flags = reader.uint()?,
                _ => reader.skip(1)?,
            }
        }
        Ok(header)
    }

    /// Encodes a client's request, which has other keys than a row.
    pub fn encode_request(&self, out: &mut Vec<u8>) {
        let mut map = SmallMap::begin(out);
        map.key(key::TYPE).uint(self.kind.0);
        map.key(key::SYNC).uint(self.sync.0);
        map.uint_unless_zero(key::SCHEMA_VERSION, self.schema_version);
        map.uint_unless_zero(key::STREAM_ID, self.stream.map_or(0, |stream| stream.0.get()));
    }

    /// Leaves out the keys whose value is 0, as Tarantool does.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut map = SmallMap::begin(out);
        map.key(key::TYPE).uint(self.kind.0);
        map.uint_unless_zero(key::SYNC, self.sync.0);
        map.uint_unless_zero(key::REPLICA_ID, self.origin.get().into());
        map.uint_unless_zero(key::GROUP_ID, self.is_local.into());
        map.uint_unless_zero(key::LSN, self.lsn.0);
        if let Some(Timestamp(seconds)) = self.timestamp {
            map.key(key::TIMESTAMP).f64(seconds);
        }
        if let Some(offset) = self.tsn_offset {
            map.key(key::TSN).uint(offset);
        }
        map.uint_unless_zero(key::FLAGS, self.flags);
        map.uint_unless_zero(key::SCHEMA_VERSION, self.schema_version);
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub header: Header,
    /// One encoded map, or nothing. It keeps the buffer that it was read into alive.
    pub body: Bytes,
}

impl Row {
    /// Decodes the payload of one network frame. The body is not looked at.
    pub fn from_frame(mut frame: Bytes) -> Result<Self> {
        let (header, body) = Header::of_frame(&frame)?;
        frame.advance(frame.len() - body.len());
        Ok(Self { header, body: frame })
    }

    /// The row, or the error that it reports.
    pub fn into_result(self) -> Result<Self> {
        self.header.check(&self.body).map(|()| self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_cut_to_one_row_loses_its_framing_but_not_its_synchronous_flags() {
        let closing = Header { flags: 0x07, ..Header::default() };
        let mut header = Header { lsn: Lsn(5), tsn_offset: Some(0), ..Header::default() };
        header.place_in_transaction(Lsn(5), Lsn(5), &closing);
        assert_eq!((header.tsn_offset, header.flags), (None, 0x06));
        header.place_in_transaction(Lsn(3), Lsn(5), &closing);
        assert_eq!((header.tsn_offset, header.flags), (Some(2), 0x07));
        header.place_in_transaction(Lsn(5), Lsn(6), &closing);
        assert_eq!((header.tsn_offset, header.flags), (Some(0), 0));
    }
}
