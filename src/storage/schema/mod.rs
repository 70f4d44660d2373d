//! The schema, which lives in system spaces as ordinary tuples. This module reads those tuples.

mod access;
pub(super) mod bootstrap;
mod constraints;
mod grants;
mod index_def;
mod membership;
mod options;
mod sequence;
mod space_def;
pub mod system;

pub use super::collation::Collation;
pub use access::{Access, Account, MAX_USERS, Object, Owned, Privileges, is_built_in};
pub use constraints::{Constraint, DefaultFunction, FieldName, ForeignKey, FunctionId};
pub use grants::Grant;
pub use index_def::{Distance, IndexDef, IndexKind, KeySource, MAX_DIMENSION};
pub use membership::{FORMER_MASTER, Membership, REMOVED_MEMBER, is_instance_name};
pub use sequence::{Binding, Sequence, integer};
pub use space_def::{EXPIRE_BY, Engine, FieldDef, Scope, SpaceDef};

pub(super) use options::{Known, Options, Value};

use crate::proto::msgpack::Reader;
use crate::proto::{Code, Result};

const MAX_NAME_LEN: usize = 65_000;

/// How strictly a definition is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    /// Whatever Tarantool 3 would refuse is refused, with its error, since the row would stop such a follower.
    Request,
    /// Any release may have accepted the row, so it need only make sense.
    Log,
}

impl Strictness {
    /// Runs `check` for a request.
    fn require<E>(self, check: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        if self == Self::Request { check() } else { Ok(()) }
    }
}

fn ensure<E>(holds: bool, error: impl FnOnce() -> E) -> Result<(), E> {
    if holds { Ok(()) } else { Err(error()) }
}

fn is_too_long(name: &Reader) -> bool {
    name.clone().blob().is_ok_and(|name| name.len() > MAX_NAME_LEN)
}

/// Reads the field with this ordinal, which the system space's format lets be any unsigned number.
pub(super) fn small_number(reader: &mut Reader, ordinal: u32) -> Result<u32> {
    reader.uint::<u64>()?.try_into().map_err(|_| {
        Code::FIELD_TYPE.error(format!(
            "Tuple field {ordinal} type does not match one required by operation: expected uint32_t, got uint64_t"
        ))
    })
}

/// Reads the name of a space, an index, a field or a user.
pub(super) fn identifier(reader: &mut Reader) -> Result<String> {
    let bytes = reader.blob()?;
    match str::from_utf8(bytes) {
        Ok(name)
            if (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains(char::is_control) =>
        {
            Ok(name.to_owned())
        }
        _ => Err(Code::IDENTIFIER.error(format!(
            "Invalid identifier '{}' (expected printable symbols only or it is too long)",
            String::from_utf8_lossy(&bytes[..bytes.len().min(256)])
        ))),
    }
}
