//! Telling whether two nodes hold the same row under one LSN.
//!
//! A node takes a row only after the one before it has matched its sender's. So, as in Raft, two
//! logs that agree on one row of an origin agree on all earlier ones, and the last row stands for them all.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use itertools::Itertools;

use super::msgpack::Malformed;
use super::{
    Code, Dml, Error, Header, Kind, Lsn, ReplicaId, RowMeta, RowRef, RowRole, Vclock, Write,
};

/// What identifies one row. Either half may be unknown, and then proves nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub origin: ReplicaId,
    pub lsn: Lsn,
    /// The bits of its author's timestamp. Tarantool gives every row that it logs a time of its own.
    time: Option<u64>,
    /// This is the digest of the content, unless a conflict or a filter has replaced that.
    digest: Option<u32>,
}

impl Stamp {
    pub fn of(RowRef { header, body }: RowRef) -> Self {
        let time = header.timestamp.filter(|_| header.has_authors_time());
        Self {
            origin: header.origin,
            lsn: header.lsn,
            time: time.map(|time| time.to_bits()),
            digest: digest(header, body),
        }
    }

    #[cfg(feature = "cli")]
    pub fn time(&self) -> Option<super::Timestamp> {
        self.time.map(|bits| super::Timestamp(f64::from_bits(bits)))
    }

    pub fn is_at(&self, origin: ReplicaId, lsn: Lsn) -> bool {
        (self.origin, self.lsn) == (origin, lsn)
    }

    /// Fails if the two are of different rows under one LSN.
    pub fn check(&self, other: &Self) -> Result<(), ForkPoint> {
        fn differ<T: PartialEq>(a: Option<T>, b: Option<T>) -> bool {
            a.zip(b).is_some_and(|(a, b)| a != b)
        }
        let is_other = differ(self.time, other.time) || differ(self.digest, other.digest);
        match is_other && self.is_at(other.origin, other.lsn) {
            true => Err(ForkPoint { origin: self.origin, lsn: self.lsn }),
            false => Ok(()),
        }
    }
}

/// The digest covers the values alone, since Tarantool encodes each body anew. Vinyl renumbers an UPSERT's operations.
fn digest(header: &Header, body: &[u8]) -> Option<u32> {
    let of_kind = |kind: Kind| crc32c::crc32c(&kind.0.to_le_bytes());
    let is_intact = header.kind != Kind::NOP && !header.is_rewritten();
    let Ok((effect, meta)) = Dml::decode_logged(header.kind, body) else {
        return is_intact.then(|| of_kind(header.kind));
    };
    let dml = match meta.map(RowMeta::decode).unwrap_or_default() {
        RowMeta { role: RowRole::Imposed | RowRole::Fixup, .. } => return None,
        RowMeta { original, .. } => original.or(is_intact.then_some(effect))?,
    };
    let Dml { space, write } = &dml;
    let parts: [&[u8]; 3] = match write {
        Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. } => {
            [&space.0.to_le_bytes(), tuple, &[]]
        }
        Write::DeleteRange { begin, end } => [&space.0.to_le_bytes(), begin, end],
        Write::Delete { key, .. } | Write::DeleteIf { key, .. } => {
            [&space.0.to_le_bytes(), key, &[]]
        }
        Write::Update { key, operations, .. } => [&space.0.to_le_bytes(), key, &operations.list],
    };
    Some(parts.into_iter().fold(of_kind(dml.kind()), crc32c::crc32c_append))
}

/// The last row of each origin at some position, as far as it is known.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Stamps(Arc<[Stamp]>);

impl Stamps {
    pub fn iter(&self) -> impl Iterator<Item = &Stamp> {
        self.0.iter()
    }

    pub fn at(&self, origin: ReplicaId, lsn: Lsn) -> Option<&Stamp> {
        self.iter().find(|stamp| stamp.is_at(origin, lsn))
    }

    /// Puts `stamp` in the place of its origin's.
    pub fn set(&mut self, stamp: Stamp) {
        let own = Arc::get_mut(&mut self.0)
            .and_then(|stamps| stamps.iter_mut().find(|old| old.origin == stamp.origin));
        match own {
            Some(old) => *old = stamp,
            None => {
                let others = self.iter().filter(|old| old.origin != stamp.origin);
                *self = others.copied().chain([stamp]).collect();
            }
        }
    }

    /// Keeps only the stamps of the last rows before `position`.
    pub fn ending(&self, position: &Vclock) -> Self {
        self.iter().filter(|stamp| stamp.lsn == position.get(stamp.origin)).copied().collect()
    }

    /// Keeps only the stamps of rows that come after `position`.
    pub fn after(&self, position: &Vclock) -> Self {
        self.iter().filter(|stamp| stamp.lsn > position.get(stamp.origin)).copied().collect()
    }

    pub fn check(&self, other: &Stamp) -> Result<(), ForkPoint> {
        self.iter().try_for_each(|stamp| stamp.check(other))
    }

    /// For rows that `later` has gone past, and can no longer show. An author's next rows are not older,
    /// unless its clock was set back, so this is a last resort.
    pub fn check_order(&self, later: &Self) -> Result<(), ForkPoint> {
        // The bits of positive floats are in the order of their values.
        let is_reversed = |(a, b): &(&Stamp, &Stamp)| {
            a.origin == b.origin && a.lsn < b.lsn && a.time.zip(b.time).is_some_and(|(a, b)| a > b)
        };
        let reversed = self.0.iter().cartesian_product(later.0.iter()).find(is_reversed);
        reversed.map_or(Ok(()), |(&Stamp { origin, lsn, .. }, _)| Err(ForkPoint { origin, lsn }))
    }

    pub fn check_all(&self, others: &Self) -> Result<(), ForkPoint> {
        others.iter().try_for_each(|other| self.check(other))
    }
}

impl FromIterator<Stamp> for Stamps {
    fn from_iter<I: IntoIterator<Item = Stamp>>(stamps: I) -> Self {
        Self(stamps.into_iter().collect())
    }
}

/// `ORIGIN:LSN:TIME:DIGEST` for each, with commas between. The last two are in hex, or empty.
impl fmt::Display for Stamps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex =
            |number: Option<u64>| number.map(|number| format!("{number:x}")).unwrap_or_default();
        let text = |Stamp { origin, lsn, time, digest }: &Stamp| {
            format!("{origin}:{lsn}:{}:{}", hex(*time), hex(digest.map(u64::from)))
        };
        self.iter().sorted_by_key(|stamp| stamp.origin).map(text).format(",").fmt(f)
    }
}

impl FromStr for Stamps {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let hex = |text: &str| match text {
            "" => Some(None),
            _ => u64::from_str_radix(text, 16).ok().map(Some),
        };
        let stamp = |text: &str| {
            let (origin, lsn, time, digest) = text.split(':').collect_tuple()?;
            Some(Stamp {
                origin: ReplicaId::new(origin.parse().ok()?)?,
                lsn: Lsn(lsn.parse().ok()?),
                time: hex(time)?,
                digest: hex(digest)?.map(u32::try_from).transpose().ok()?,
            })
        };
        let stamps = text.split_terminator(',').take(ReplicaId::COUNT);
        stamps.map(stamp).collect::<Option<_>>().ok_or(Malformed)
    }
}

/// An LSN under which two nodes hold different rows. They may differ before it too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ForkPoint {
    pub origin: ReplicaId,
    pub lsn: Lsn,
}

impl ForkPoint {
    pub const REMEDY: &str = "compare them with 'lycosa diff', then run 'lycosa repair SOURCE TARGET', \
                              or 'lycosa rejoin' on the one whose data is to go";

    pub fn because(self, cause: &str) -> Error {
        let Self { origin, lsn } = self;
        Code::SPLIT_BRAIN
            .error(format!(
                "The nodes have diverged at LSN {lsn} of member {origin}: {cause}; {}",
                Self::REMEDY
            ))
            .with(super::Detail::Fork(self))
    }

    /// The fork that an error of this node or of a peer is about.
    pub fn named_by(error: &Error) -> Option<Self> {
        if let Some(super::Detail::Fork(fork)) = error.detail() { Some(*fork) } else { None }
    }
}

impl From<ForkPoint> for Error {
    fn from(fork: ForkPoint) -> Self {
        fork.because("that member lost rows and used their LSNs again")
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;
    use crate::proto::SpaceId;

    fn header(second: u64) -> Header {
        let timestamp = Some((UNIX_EPOCH + Duration::from_secs(second)).into());
        let origin = ReplicaId::new(2).unwrap();
        Header { origin, lsn: Lsn(7), timestamp, ..Header::of(Kind::INSERT) }
    }

    fn stamp(header: Header, key: u8) -> Stamp {
        let mut body = Vec::new();
        Dml::encode_tuple_body(SpaceId(512), &[0x91, key], &mut body);
        Stamp::of(RowRef { header: &header, body: &body })
    }

    #[test]
    fn rows_differ_by_their_authors_time_or_by_their_content_and_by_nothing_else() {
        let original = stamp(header(10).by_author(), 1);
        let is_same = |other| original.check(&other).is_ok();
        assert!(is_same(original));
        assert!(!is_same(stamp(header(11).by_author(), 1)), "the same request, made again");
        assert!(is_same(stamp(header(11), 1)), "as Tarantool logs it");
        assert!(!is_same(stamp(header(11), 2)));
        assert!(is_same(stamp(header(10).by_author().to_nop(), 0)), "skipped");
        assert!(is_same(stamp(header(11).rewritten(), 2)), "resolved");
        assert!(is_same(stamp(Header { lsn: Lsn(8), ..header(11).by_author() }, 2)));
    }

    #[test]
    fn stamps_and_forks_survive_as_text() {
        let other = Header { origin: ReplicaId::new(3).unwrap(), ..header(1).to_nop() };
        let stamps = Stamps::from_iter([stamp(header(10).by_author(), 1), stamp(other, 0)]);
        assert_eq!(stamps.to_string().parse(), Ok(stamps));
        assert_eq!("".parse(), Ok(Stamps::default()));
        for text in ["1:2", "32:1::", "1:1:x:", "1:1::fffffffff"] {
            assert_eq!(text.parse::<Stamps>(), Err(Malformed), "{text}");
        }
        let fork = ForkPoint { origin: other.origin, lsn: Lsn(9) };
        assert_eq!(ForkPoint::named_by(&fork.into()), Some(fork));
    }
}
