//! Which fields an update changes, to tell whether one update overrides another.

use super::parse::{Action, Operation, Program};

/// Fields from this one on share a bit.
const LAST_FIELD: u32 = 39;
/// The bits after those of the fields stand for paths, and for fields that are counted from the end.
const OTHER_BITS: u32 = u64::BITS - LAST_FIELD - 1;

/// Two sets of fields, a bit for each. Where fields share a bit, updates may seem to meet that do not.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Fields {
    changed: u64,
    assigned: u64,
}

impl Fields {
    /// Whether this update leaves nothing of one of the changes of `earlier`.
    pub fn overrides(self, earlier: Self) -> bool {
        self.assigned & earlier.changed != 0
    }

    /// Gives an update for each field that this one assigns.
    pub fn assigned_each(self) -> impl Iterator<Item = Self> {
        let bits = (0..u64::BITS - self.assigned.leading_zeros()).map(|position| 1 << position);
        bits.filter(move |bit| self.assigned & bit != 0)
            .map(|bit| Self { changed: bit, assigned: bit })
    }
}

fn bit(Operation { field, path, .. }: &Operation) -> u64 {
    1 << match (u32::try_from(*field), path) {
        (Ok(field), None) => field.min(LAST_FIELD),
        _ => {
            let hash = crc32c::crc32c_append(*field as u32, path.unwrap_or_default().as_bytes());
            LAST_FIELD + 1 + hash % OTHER_BITS
        }
    }
}

impl Program<'_> {
    pub fn fields(&self) -> Fields {
        let union = |is_counted: fn(&&Operation) -> bool| {
            self.operations.iter().filter(is_counted).fold(0, |bits, it| bits | bit(it))
        };
        Fields {
            changed: union(|_| true),
            assigned: union(|operation| matches!(operation.action, Action::Assign(_))),
        }
    }

    /// Whether it may change the top-level `field`.
    pub fn may_change(&self, field: u32) -> bool {
        (self.operations.iter())
            .any(|it| it.field == i64::from(field) || it.field < 0 || it.reshapes())
    }
}
