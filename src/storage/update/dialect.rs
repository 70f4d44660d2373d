//! The rules that differ between releases. The log holds requests, so the same row can give two results.

use serde::{Deserialize, Serialize};

use crate::proto::msgpack::{self, Encode, Malformed};
use crate::proto::{Header, Kind, Precision, Version, frame};

/// A dialect says by whose rules a logged request is run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dialect {
    release: Version,
    pub author: Author,
}

/// The program that has logged a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Author {
    Lycosa,
    /// lycosa's first release, whose collations are a later ICU's, and which holds a float and a
    /// decimal apart in a key of several parts.
    FirstLycosa,
    Tarantool,
}

impl Author {
    pub fn new(is_lycosa: bool, is_first_release: bool) -> Self {
        match (is_lycosa, is_first_release) {
            (false, _) => Self::Tarantool,
            (true, true) => Self::FirstLycosa,
            (true, false) => Self::Lycosa,
        }
    }
}

/// What an UPSERT of an older release skips.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Extension {
    PastTheEnd,
    SecondChange,
    BinarySplice,
}

impl From<Version> for Dialect {
    fn from(release: Version) -> Self {
        Self { release, author: Author::Lycosa }
    }
}

impl Dialect {
    /// Any release gives the same result for the requests that lycosa logs.
    pub const OURS: Self = Self { release: Version::OURS, author: Author::Lycosa };
    /// This is for clients of a replica set in which every member has wide decimals.
    pub const WIDE: Self = Self { release: Precision::WIDE_SINCE, author: Author::Lycosa };

    pub fn new(release: Version, author: Author) -> Self {
        Self { release, author }
    }

    /// Appends the frame by which a relay tells its follower that the next rows are in this dialect.
    pub fn announce(self, out: &mut Vec<u8>) {
        let value = msgpack::serialize(&(self.release.to_string(), self.author));
        frame::put(out, &Header::of(Kind::DIALECT), |out| _ = out.map(1).uint(0u8).raw(&value));
    }

    pub fn decode(body: &[u8]) -> Result<Self, Malformed> {
        let (_, value) = msgpack::pairs(body).next().ok_or(Malformed)?;
        let (release, author) = msgpack::deserialize(value).map_err(|_| Malformed)?;
        Ok(Self { release: Version::parse(release).ok_or(Malformed)?, author })
    }

    pub fn allows(self, extension: Extension) -> bool {
        let since = match extension {
            Extension::PastTheEnd => Version::new(2, 8, 1),
            Extension::SecondChange => Version::new(3, 0, 0),
            Extension::BinarySplice => Version::new(3, 2, 0),
        };
        self.release >= since
    }

    pub fn precision(self) -> Precision {
        if self.release >= Precision::WIDE_SINCE { Precision::Wide } else { Precision::Narrow }
    }

    /// Otherwise a row is synchronous if its space is, and does not say so.
    pub fn flags_synchronous_rows(self) -> bool {
        self.release >= Version::new(2, 7, 0)
    }
}
