//! What lycosa adds to a row so that masters converge.
//!
//! A row's own request is always its effect on the node that logged it, so a program that knows nothing of this
//! gets the same data. The rest goes under the body key for a tuple's metadata, which Tarantool passes on unread.

use std::sync::Arc;
use std::time::Duration;

use super::msgpack::{self, Encode, Malformed, Reader, SmallMap, Token};
use super::{Dml, Kind, ReplicaId, Timestamp, Vclock, key};

/// A reading of a hybrid logical clock, in nanoseconds since the Unix epoch.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HybridTime(pub u64);

impl HybridTime {
    /// No wall clock counts as later than this, in the year 2262. That leaves the hybrid clocks room to go on.
    const LATEST_WALL: u64 = u64::MAX / 2;

    /// Reads a clock that runs `lead` ahead of the wall clock.
    #[inline]
    pub fn at(Timestamp(seconds): Timestamp, lead: Lead) -> Self {
        Self(((seconds * 1e9) as u64).min(Self::LATEST_WALL).saturating_add(lead.0))
    }

    #[inline]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// Gives the lead with which a clock reads at least this at `now`.
    #[inline]
    pub fn lead_at(self, now: Timestamp) -> Lead {
        Lead(self.0.saturating_sub(Self::at(now, Lead(0)).0))
    }
}

/// The nanoseconds by which a node's hybrid clock is ahead of its wall clock.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lead(pub u64);

impl From<Lead> for Duration {
    fn from(Lead(nanoseconds): Lead) -> Self {
        Self::from_nanos(nanoseconds)
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct MemberSet(pub(super) u32);

impl MemberSet {
    #[inline]
    pub fn contains(self, id: ReplicaId) -> bool {
        self.0 >> id.get() & 1 != 0
    }

    #[inline]
    pub fn without(self, id: Option<ReplicaId>) -> Self {
        Self(self.0 & !id.map_or(0, |id| 1 << id.get()))
    }

    #[inline]
    pub fn len(self) -> u32 {
        self.0.count_ones()
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = ReplicaId> {
        ReplicaId::members().filter(move |id| self.contains(*id))
    }

    pub fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether only these have written the rows that `later` has beyond `earlier`, local ones aside.
    pub fn explains(self, earlier: &Vclock, later: &Vclock) -> bool {
        ReplicaId::members().all(|id| self.contains(id) || later.get(id) <= earlier.get(id))
    }
}

impl FromIterator<ReplicaId> for MemberSet {
    fn from_iter<I: IntoIterator<Item = ReplicaId>>(ids: I) -> Self {
        Self(ids.into_iter().fold(0, |bits, id| bits | 1 << id.get()))
    }
}

/// What holds for an author's rows, from the one that carries this up to the next that carries another. A lone
/// writer has nothing to change in it, so its rows stay as short as Tarantool's.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct CausalContext {
    /// The author had applied these rows of the other members.
    pub seen: Vclock,
    /// A row's hybrid time is its timestamp and this.
    pub lead: Lead,
    /// The author knew these members to take writes.
    pub writers: MemberSet,
}

impl CausalContext {
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.seen.encode(out.array(3));
        out.uint(self.lead.0).uint(self.writers.0);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let later_fields = reader.array()?.checked_sub(3).ok_or(Malformed)?;
        let (seen, lead) = (Vclock::decode(reader)?, Lead(reader.uint()?));
        let writers = MemberSet(reader.uint()?);
        reader.skip(later_fields.into()).map(|()| Self { seen, lead, writers })
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum RowRole {
    #[default]
    Write = 0,
    /// It came to the node that logged it after a later write to its key.
    Late = 1,
    /// A resolver or a skip has put it in the place of the author's write.
    Imposed = 2,
    /// It repeats a key's value for the followers that apply rows in the order of their arrival.
    Fixup = 3,
    /// It deletes a row at which a link had stopped, and so takes back only the writes that its author had seen.
    Withdrawal = 4,
}

impl RowRole {
    const ALL: [Self; 5] = [Self::Write, Self::Late, Self::Imposed, Self::Fixup, Self::Withdrawal];
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct RowMeta<'a> {
    pub context: Option<Arc<CausalContext>>,
    /// This is the author's own. Tarantool changes the one in the header.
    pub timestamp: Option<Timestamp>,
    pub role: RowRole,
    /// This is the author's request, if it had another effect here.
    pub original: Option<Dml<'a>>,
    /// These further effects follow the row's own.
    pub also: Vec<Dml<'a>>,
}

impl<'a> RowMeta<'a> {
    const CONTEXT: u64 = 0x70;
    const TIMESTAMP: u64 = 0x71;
    const ROLE: u64 = 0x72;
    const ORIGINAL: u64 = 0x73;
    const ALSO: u64 = 0x74;

    #[inline]
    pub fn is_empty(&self) -> bool {
        let Self { context, timestamp, role, original, also } = self;
        context.is_none()
            && timestamp.is_none()
            && *role == RowRole::Write
            && original.is_none()
            && also.is_empty()
    }

    /// Metadata that is not lycosa's reads as none.
    pub fn decode(map: &'a [u8]) -> Self {
        let mut meta = Self::default();
        let decoded = Reader::new(map).entries(|key, reader| {
            match (key, reader.peek()?) {
                (Self::CONTEXT, _) => meta.context = Some(CausalContext::decode(reader)?.into()),
                (Self::TIMESTAMP, Token::F64(seconds)) => {
                    meta.timestamp = reader.skip(1).map(|()| Some(Timestamp(seconds)))?
                }
                (Self::ROLE, _) => {
                    meta.role = *RowRole::ALL.get(reader.uint::<usize>()?).ok_or(Malformed)?
                }
                (Self::ORIGINAL, _) => meta.original = Some(decode_request(reader)?),
                (Self::ALSO, _) => {
                    let requests = (0..reader.array()?).map(|_| decode_request(reader));
                    meta.also = requests.collect::<Result<_, _>>()?
                }
                _ => reader.skip(1)?,
            }
            Ok(())
        });
        decoded.map(|()| meta).unwrap_or_default()
    }

    /// Adds this to the body that starts at `start` and ends `rows`. [`Dml::encode_body`] must have made that.
    pub fn attach(&self, start: usize, rows: &mut Vec<u8>) {
        if self.is_empty() {
            return;
        }
        let mut map = SmallMap::begin(msgpack::extend_map(start, rows).uint(key::TUPLE_META));
        if let Some(context) = &self.context {
            context.encode(map.key(Self::CONTEXT));
        }
        if let Some(Timestamp(seconds)) = self.timestamp {
            map.key(Self::TIMESTAMP).f64(seconds);
        }
        map.uint_unless_zero(Self::ROLE, self.role as u64);
        if let Some(original) = &self.original {
            encode_request(original, map.key(Self::ORIGINAL));
        }
        if !self.also.is_empty() {
            let out = map.key(Self::ALSO).array(self.also.len());
            self.also.iter().for_each(|dml| encode_request(dml, out));
        }
    }
}

fn encode_request(dml: &Dml, out: &mut Vec<u8>) {
    dml.encode_body(out.array(2).uint(dml.kind().0));
}

fn decode_request<'a>(reader: &mut Reader<'a>) -> Result<Dml<'a>, Malformed> {
    if reader.array()? != 2 {
        return Err(Malformed);
    }
    Dml::decode_original(Kind(reader.uint()?), reader.value()?).map_err(|_| Malformed)
}

/// The metadata of the first tuples of a snapshot or a join holds the versions of recent writes under this key.
/// A row of another kind would keep Tarantool from opening the file.
const VERSIONS: u64 = 0x75;

/// This is like [`RowMeta::attach`], for one part of the versions.
pub fn attach_versions(part: &[u8], start: usize, rows: &mut Vec<u8>) {
    msgpack::extend_map(start, rows).uint(key::TUPLE_META).map(1).uint(VERSIONS).bin(part);
}

/// Gives the part of the versions in a tuple's metadata, if there is one.
pub fn versions_in(map: &[u8]) -> Option<&[u8]> {
    let mut reader = Reader::new(map);
    (reader.map() == Ok(1) && reader.uint() == Ok(VERSIONS)).then(|| reader.blob().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{SpaceId, Write};

    #[test]
    fn metadata_survives_encoding_and_leaves_the_request_as_it_is() {
        let effect =
            Dml { space: SpaceId(512), write: Write::Replace { tuple: vec![0x90].into() } };
        let context = CausalContext {
            seen: "{2: 7}".parse().unwrap(),
            lead: Lead(5),
            writers: ReplicaId::members().step_by(30).collect(),
        };
        let meta = RowMeta {
            context: Some(context.into()),
            timestamp: Some(Timestamp(1.5)),
            role: RowRole::Withdrawal,
            original: Some(Dml::delete(SpaceId(512), vec![0x91, 1].into())),
            also: vec![effect.clone(), effect.clone()],
        };
        let mut body = Vec::new();
        effect.encode_body(&mut body);
        meta.attach(0, &mut body);
        let (dml, attached) = Dml::decode_logged(Kind::REPLACE, &body).unwrap();
        assert_eq!((dml, RowMeta::decode(attached.unwrap())), (effect, meta));
    }

    #[test]
    fn the_metadata_of_another_program_reads_as_none() {
        for map in [&[0x81, 0x01, 0x04][..], &[0x82, 0x72, 0x03, 0x73, 0xc0], &[0x81, 0x72, 0x7f]] {
            assert!(RowMeta::decode(map).is_empty(), "{map:x?}");
        }
    }

    #[test]
    fn no_wall_clock_leaves_the_hybrid_clock_without_a_next_time() {
        for seconds in [f64::NAN, -1.0, 1e300, f64::INFINITY] {
            let time = HybridTime::at(Timestamp(seconds), Lead(0));
            assert!(time.next() > time, "{seconds}");
        }
    }
}
