//! A row as it is stored.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Result, codec};
use crate::storage;
use crate::storage::schema::SpaceDef;

/// A row as it is stored: a MessagePack array. Cloning it copies nothing.
///
/// It displays as JSON, in the form of `lycosa export`.
#[derive(Clone)]
pub struct Tuple(pub(crate) storage::Tuple, Names);

/// What is known of the names of its fields.
#[derive(Clone)]
enum Names {
    Unknown,
    OfSpace(Arc<SpaceDef>),
    OfValue(Arc<codec::Kind>),
}

impl Tuple {
    /// A tuple with the fields of `row`, in their order.
    pub fn encode(row: &impl Serialize) -> Result<Self> {
        let codec::Row { tuple, kind } = codec::encode_row(row)?;
        Ok(Self(storage::Tuple::new(&tuple), Names::OfValue(kind.into())))
    }

    /// Reads it as a row of a [`Space`](crate::Space) is read. `T` may borrow its strings.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let format = if let Names::OfSpace(space) = &self.1 { &space.fields[..] } else { &[] };
        codec::decode_row(self.as_bytes(), format)
    }

    /// The MessagePack, as its writer sent it.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    pub(crate) fn of(array: &[u8]) -> Self {
        Self(storage::Tuple::new(array), Names::Unknown)
    }

    pub(crate) fn stored(tuple: storage::Tuple, space: Option<&Arc<SpaceDef>>) -> Self {
        Self(tuple, space.cloned().map_or(Names::Unknown, Names::OfSpace))
    }

    /// Gives this as a tuple of `space`, with the fields of `old` that its Rust value did not know.
    pub(crate) fn placed(&self, space: Option<&Arc<SpaceDef>>, old: Option<&Self>) -> Result<Self> {
        let (Names::OfValue(kind), Some(def)) = (&self.1, space) else { return Ok(self.clone()) };
        let row = codec::Row { tuple: self.as_bytes().to_vec(), kind: (**kind).clone() };
        let tuple = row.place(&def.fields)?.over(old.map(Self::as_bytes));
        Ok(Self::stored(storage::Tuple::new(&tuple), space))
    }
}

impl PartialEq for Tuple {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Tuple {}

impl std::hash::Hash for Tuple {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_bytes().hash(state);
    }
}

impl fmt::Display for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut json = Vec::new();
        storage::export::write_json(self.as_bytes(), &mut json).map_err(|_| fmt::Error)?;
        f.write_str(&String::from_utf8_lossy(&json))
    }
}

impl fmt::Debug for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
