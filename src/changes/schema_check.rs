//! Noticing that today's definitions are not those under which old rows were written.
//!
//! A stream that resumes from a log knows the spaces only as they are when it opens. A log says when a
//! space is dropped or redefined, but not what it was called before. So the rows up to there may have been
//! passed over, or given under another space's name.

use foldhash::HashSet;

use crate::proto::{Header, SpaceId, Vclock};

#[derive(Default)]
pub struct SchemaCheck {
    /// The definitions are no newer than this.
    pub known_at: Vclock,
    /// The spaces that have been created since the stream's start, and so are known for what they were.
    created: HashSet<SpaceId>,
    /// Some space has lost a name that is not known, and that may be a chosen one.
    has_lost_name: bool,
}

/// A logged change to `_space`.
pub struct Redefinition {
    pub id: SpaceId,
    pub is_creation: bool,
    pub may_end_name: bool,
    /// The rows before it have been taken for those of a space that they must be kept apart from.
    pub was_taken: bool,
    /// The space has a chosen name after it.
    pub is_chosen: bool,
}

impl SchemaCheck {
    pub fn new(known_at: Vclock) -> Self {
        Self { known_at, ..Self::default() }
    }

    pub fn applies_to(&self, row: &Header) -> bool {
        row.lsn <= self.known_at.get(row.origin)
    }

    /// Whether the stream, as far as this change, may have been wrong.
    pub fn casts_doubt(&mut self, change: Redefinition) -> bool {
        if change.is_creation {
            self.created.insert(change.id);
        } else if change.may_end_name && !self.created.contains(&change.id) {
            self.has_lost_name = true;
            return change.was_taken || change.is_chosen;
        }
        change.is_creation && change.is_chosen && self.has_lost_name
    }
}
