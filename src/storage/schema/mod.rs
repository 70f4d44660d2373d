//! The schema, which lives in system spaces as ordinary tuples. This module reads those tuples.

mod access;
pub(super) mod bootstrap;
mod collation;
mod index_def;
mod membership;
mod sequence;
mod space_def;
pub mod system;

pub use access::{Access, Grant, Object, Owned, Privileges};
pub use collation::Collation;
pub use index_def::{IndexDef, IndexKind};
pub use membership::{FORMER_MASTER, Membership, REMOVED_MEMBER, is_instance_name};
pub use sequence::{Binding, Sequence, integer};
pub use space_def::{Engine, Scope, SpaceDef};

use crate::proto::msgpack::{Malformed, Reader};
use crate::proto::{Code, Result};

const MAX_NAME_LEN: usize = 65_000;

/// A map with string keys, such as the options of a space. Unknown keys are ignored.
#[derive(Clone, Copy)]
struct Options<'a>(&'a [u8]);

impl<'a> Options<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        reader.clone().map()?;
        reader.value().map(Self)
    }

    /// A reader at the value of `name`.
    fn get(self, name: &str) -> Option<Reader<'a>> {
        let mut reader = Reader::new(self.0);
        for _ in 0..reader.map().ok()? {
            if Reader::new(reader.value().ok()?).text() == Ok(name) {
                return Some(reader);
            }
            reader.skip(1).ok()?;
        }
        None
    }

    /// The error is a phrase for the caller's own message.
    fn typed<T>(
        self,
        name: &str,
        type_name: &str,
        read: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
    ) -> Result<Option<T>, String> {
        let value = self.get(name).map(|mut reader| read(&mut reader));
        value.transpose().map_err(|_| format!("'{name}' must be {type_name}"))
    }

    fn flag(self, name: &str) -> Result<Option<bool>, String> {
        self.typed(name, "boolean", Reader::bool)
    }

    fn number(self, name: &str) -> Result<Option<u32>, String> {
        self.typed(name, "unsigned", Reader::uint)
    }

    fn text(self, name: &str) -> Result<Option<&'a str>, String> {
        self.typed(name, "string", Reader::text)
    }
}

/// Reads the name of a space, an index, a field or a user.
fn identifier(reader: &mut Reader) -> Result<String> {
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
