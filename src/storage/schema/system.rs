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

pub fn contains(id: SpaceId) -> bool {
    (257..511).contains(&id.0)
}

/// The space whose tuples a system view shows. Each view has the id after its source's.
pub fn source_of_view(view: SpaceId) -> Option<SpaceId> {
    let sources = [COLLATION, SPACE, SEQUENCE, INDEX, FUNC, USER, PRIV, SPACE_SEQUENCE];
    sources.into_iter().find(|source| source.0 + 1 == view.0)
}
