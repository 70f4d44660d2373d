//! Whether two replica sets mean the same by a tuple. It moves as its bytes, so its fields go by position.

use itertools::Itertools;

use crate::storage::Space;
use crate::storage::buckets::ShardIndex;

fn key_fields(space: &Space) -> Vec<String> {
    let parts = space.primary().into_iter().flat_map(|primary| &primary.def.parts);
    parts.map(|part| part.full_path().iter().join("")).collect()
}

/// A format may be longer on one set, as it is while a field is being added.
fn difference(ours: &Space, theirs: &Space, index: &ShardIndex) -> Option<String> {
    let bucket_field = |space| Some(index.of(space)?.def.parts[0].full_path().iter().join(""));
    let fields = (1..).zip(ours.def.fields.iter().zip(&theirs.def.fields));
    let mut unlike = fields.filter(|(_, (a, b))| (&a.name, a.kind) != (&b.name, b.kind));
    Some(match (bucket_field(ours), bucket_field(theirs), unlike.next()) {
        (None, None, _) => return None,
        (None, ..) | (_, None, _) => "only one has the shard_index".into(),
        (.., Some((number, (a, b)))) => {
            format!("field {number} is {:?} ({}) and {:?} ({})", a.name, a.kind, b.name, b.kind)
        }
        (Some(a), Some(b), _) if a != b => format!("the bucket id is in the fields {a} and {b}"),
        _ if key_fields(ours) != key_fields(theirs) => "the primary keys have other fields".into(),
        _ => return None,
    })
}

/// A problem, with its remedy, for each sharded space that the two sets define differently.
pub fn differences(
    [(our_set, ours), (their_set, theirs)]: [(&str, &[Space]); 2],
    index: &ShardIndex,
) -> Vec<String> {
    let describe = |space: &Space| {
        let other = theirs.iter().find(|other| other.def.name == space.def.name)?;
        let difference = difference(space, other, index)?;
        Some(format!(
            "the space {:?} differs between {our_set} and {their_set}: {difference}; no bucket moves between them until it is the same on both",
            space.def.name
        ))
    };
    ours.iter().filter_map(describe).collect()
}

/// A problem for each space that looks sharded, and whose tuples would stay behind.
pub fn misfits<'a>(spaces: impl IntoIterator<Item = &'a Space>, index: &ShardIndex) -> Vec<String> {
    let describe = |space: &Space| {
        format!(
            "the tuples of the space {:?} do not move with their buckets, so no bucket leaves; its shard_index must exist, and start with an unsigned, integer or number",
            space.def.name
        )
    };
    spaces.into_iter().filter(|space| index.is_misfit_in(space)).map(describe).collect()
}
