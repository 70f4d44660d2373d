//! Which requests are too quick to be worth a look at the clock, which costs a twentieth of one.

use crate::proto::{Command, Request, Select, Shape, Write};
use crate::storage::schema::system;

/// The longest tuple of a quick write. A multikey index has an entry for each item of an array.
const MAX_QUICK_TUPLE: usize = 4096;
/// The longest list of operations in a quick update. Each may have to search a long tuple.
const MAX_QUICK_OPERATIONS: usize = 64;

/// It reads no more than it answers with, and replies have a limit of their own.
#[inline]
pub fn is_quick_read(select: &Select) -> bool {
    select.offset == 0 && !matches!(select.shape, Shape::Count | Shape::Size)
}

#[inline]
pub fn is_quick(request: &Request) -> bool {
    request.stream.is_none()
        && match &request.command {
            Ok(Command::Select(select)) => is_quick_read(select),
            Ok(Command::Write(dml)) if !system::contains(dml.space) => match &dml.write {
                Write::Insert { tuple } | Write::Replace { tuple } => {
                    tuple.len() <= MAX_QUICK_TUPLE
                }
                Write::DeleteRange { .. } | Write::DeleteIf { .. } => false,
                Write::Update { operations, .. } | Write::Upsert { operations, .. } => {
                    operations.list.len() <= MAX_QUICK_OPERATIONS
                }
                Write::Delete { .. } => true,
            },
            Ok(Command::Ping) => true,
            _ => false,
        }
}
