//! One write as it is remembered.

use crate::proto::{Dml, HybridTime, Kind, Lsn, ReplicaId, SpaceId, Vclock};

/// A write's place in the order on which all nodes agree. The fields are compared from the first to the last.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub time: HybridTime,
    pub origin: ReplicaId,
    pub lsn: Lsn,
}

impl Version {
    #[inline]
    pub fn is_within(self, position: &Vclock) -> bool {
        self.lsn <= position.get(self.origin)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// A REPLACE or a DELETE of which only the key is kept, since no earlier write can change its result.
    Overwrite = 0,
    Insert,
    Replace,
    Delete,
    Update,
    Upsert,
    /// It changes nothing, and only shows which rows it has crossed.
    Fixup,
    Truncate,
    /// The primary index is dropped, as it is before its space.
    Drop,
    DeleteIf,
}

impl Op {
    pub const ALL: [Self; 10] = {
        use Op::*;
        [Overwrite, Insert, Replace, Delete, Update, Upsert, Fixup, Truncate, Drop, DeleteIf]
    };

    /// Whether its result is the same whatever the key held before.
    pub fn is_absolute(self) -> bool {
        matches!(self, Self::Overwrite | Self::Replace | Self::Delete)
    }

    /// Gives the kind of its request, if that is kept.
    #[inline]
    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Insert => Some(Kind::INSERT),
            Self::Replace => Some(Kind::REPLACE),
            Self::Delete | Self::DeleteIf => Some(Kind::DELETE),
            Self::Update => Some(Kind::UPDATE),
            Self::Upsert => Some(Kind::UPSERT),
            Self::Overwrite | Self::Fixup | Self::Truncate | Self::Drop => None,
        }
    }

    pub fn decode(self, request: &[u8]) -> Option<Dml<'_>> {
        Dml::decode_original(self.kind()?, request).ok()
    }
}

/// All of a record but its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Label {
    pub version: Version,
    /// Otherwise its time is this node's guess, since Tarantool or a resolver has made the row.
    pub is_ordered: bool,
    pub space: SpaceId,
    pub op: Op,
}

#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    pub label: Label,
    pub key: &'a [u8],
    /// The key held this tuple just before. It means nothing for an [`Op::Overwrite`].
    pub before: Option<&'a [u8]>,
    /// This is the body of its request, if that is kept.
    pub request: &'a [u8],
}
