//! Identifiers, each with a type of its own.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};
use uuid::Uuid;

use super::msgpack::{Malformed, Reader};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

numbers! {
    /// A row's position among the rows first written by one node. The first is 1.
    Lsn(u64);
    /// A period with at most one leader.
    Term(u64);
    /// A master's number for one asking of its followers' positions. They repeat it in the answer.
    Round(u64);
    /// The id of a space.
    SpaceId(u32);
    /// The id of an index within its space.
    IndexId(u32);
    /// The id of a user or a role.
    UserId(u32);
    /// The id of a sequence.
    SequenceId(u32);
}

impl Lsn {
    /// Keeps the sum of a vclock's 32 components from overflowing.
    pub const MAX: Self = Self(u64::MAX / 64);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        Some(Self(reader.uint()?)).filter(|lsn| *lsn <= Self::MAX).ok_or(Malformed)
    }
}

impl Term {
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// Leaves room for more elections than can ever be held.
    pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        Some(Self(reader.uint()?)).filter(|term| term.0 <= u64::MAX / 2).ok_or(Malformed)
    }
}

impl IndexId {
    pub const PRIMARY: Self = Self(0);
}

impl UserId {
    pub const GUEST: Self = Self(0);
    pub const ADMIN: Self = Self(1);
    /// The role that every user is given.
    pub const PUBLIC: Self = Self(2);
}

/// A member's number in its replica set, which is also its component of every vclock.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct ReplicaId(u8);

impl ReplicaId {
    /// The component that counts rows which never leave their node.
    pub const LOCAL: Self = Self(0);
    pub const COUNT: usize = 32;

    pub fn new(id: u64) -> Option<Self> {
        (id < Self::COUNT as u64).then_some(Self(id as u8))
    }

    /// Every id that a member can have.
    pub fn members() -> impl Iterator<Item = Self> {
        (1..Self::COUNT as u8).map(Self)
    }

    pub fn get(self) -> u8 {
        self.0
    }

    /// Whether only this master gives a new object the id `id`. The first has 512, as a lone one does.
    pub fn owns(self, id: u32) -> bool {
        (id as usize + 1) % Self::COUNT == usize::from(self.0)
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        Self::new(reader.uint()?).ok_or(Malformed)
    }
}

impl<'a> Deserialize<'a> for ReplicaId {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        Self::new(u64::deserialize(input)?).ok_or_else(|| de::Error::custom("not a member's id"))
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! uuids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub Uuid);

        impl $name {
            pub fn random() -> Self {
                Self(Uuid::new_v4())
            }

            pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
                reader.text()?.parse()
            }
        }

        /// This takes only the hyphenated form, which is all that Tarantool reads.
        impl FromStr for $name {
            type Err = Malformed;

            fn from_str(text: &str) -> Result<Self, Malformed> {
                let uuid = uuid::fmt::Hyphenated::from_str(text).map_err(|_| Malformed)?;
                Ok(Self(uuid.into_uuid()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'a> Deserialize<'a> for $name {
            fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(|_| de::Error::custom("not a UUID"))
            }
        }
    )*};
}

uuids! {
    /// Names one node for as long as its data directory lives.
    InstanceUuid;
    /// Names a replica set.
    ReplicasetUuid;
}

/// Tells one run of a node from any other: the Unix time of its start, in nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId(pub u64);

impl RunId {
    pub fn at(start: std::time::SystemTime) -> Self {
        Self(start.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64)
    }
}
