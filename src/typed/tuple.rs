//! A row as it is stored.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Result, codec};
use crate::storage;

/// A row as it is stored: a MessagePack array. Cloning it copies nothing.
///
/// It displays as JSON, in the form of `lycosa export`.
#[derive(Clone)]
pub struct Tuple(pub(crate) storage::Tuple);

impl Tuple {
    /// The tuple that writing `row` would store.
    pub fn encode(row: &impl Serialize) -> Result<Self> {
        codec::encode_row(row).map(|bytes| Self::of(&bytes))
    }

    /// Reads it as a row of a [`Space`](crate::Space) is read. `T` may borrow its strings.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        codec::decode_row(self.as_bytes())
    }

    /// The MessagePack, as its writer sent it.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    pub(crate) fn of(array: &[u8]) -> Self {
        Self(storage::Tuple::new(array))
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
