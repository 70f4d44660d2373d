//! Counting requests by their kind.

use crate::proto::{Command, Write};

pub const REQUEST_KINDS: [&str; 8] =
    ["select", "insert", "replace", "update", "upsert", "delete", "call", "other"];

/// The requests of one batch, by [`REQUEST_KINDS`].
#[derive(Default)]
pub struct Tally(pub [u32; REQUEST_KINDS.len()]);

impl Tally {
    pub fn count_selects(&mut self, count: usize) {
        self.0[0] += count as u32;
    }

    #[inline]
    pub fn count(&mut self, command: &Command) {
        self.0[match command {
            Command::Select(_) => 0,
            Command::Write(dml) => match dml.write {
                Write::Insert { .. } => 1,
                Write::Replace { .. } => 2,
                Write::Update { .. } => 3,
                Write::Upsert { .. } => 4,
                Write::Delete { .. } | Write::DeleteRange { .. } | Write::DeleteIf { .. } => 5,
            },
            Command::Call { .. } | Command::Eval { .. } => 6,
            _ => 7,
        }] += 1;
    }
}
