//! The ids of the system spaces that have a meaning here.

use crate::proto::SpaceId;

pub const SCHEMA: SpaceId = SpaceId(272);
pub const COLLATION: SpaceId = SpaceId(276);
pub const SPACE: SpaceId = SpaceId(280);
pub const SEQUENCE: SpaceId = SpaceId(284);
pub const SEQUENCE_DATA: SpaceId = SpaceId(285);
pub const INDEX: SpaceId = SpaceId(288);
pub const FUNC: SpaceId = SpaceId(296);
pub const USER: SpaceId = SpaceId(304);
pub const PRIV: SpaceId = SpaceId(312);
pub const CLUSTER: SpaceId = SpaceId(320);
pub const TRUNCATE: SpaceId = SpaceId(330);
pub const SPACE_SEQUENCE: SpaceId = SpaceId(340);
/// `_trigger`, `_fk_constraint` and `_ck_constraint`.
pub const OF_SQL: [SpaceId; 3] = [SpaceId(328), SpaceId(356), SpaceId(364)];

pub fn contains(id: SpaceId) -> bool {
    (257..511).contains(&id.0)
}

/// Each system view, and the space whose tuples it shows.
pub const VIEWS: [(SpaceId, SpaceId); 8] = [
    (SpaceId(277), COLLATION),
    (SpaceId(281), SPACE),
    (SpaceId(286), SEQUENCE),
    (SpaceId(289), INDEX),
    (SpaceId(297), FUNC),
    (SpaceId(305), USER),
    (SpaceId(313), PRIV),
    (SpaceId(341), SPACE_SEQUENCE),
];

pub fn view_of(id: SpaceId) -> Option<SpaceId> {
    VIEWS.iter().find(|(_, source)| *source == id).map(|(view, _)| *view)
}

pub fn source_of_view(id: SpaceId) -> Option<SpaceId> {
    VIEWS.iter().find(|(view, _)| *view == id).map(|(_, source)| *source)
}
