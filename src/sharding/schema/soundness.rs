//! The changes that one node would take, and that a cluster cannot: they would lose rows, double them, or never end.

use super::{Description, Edit, Kind, Object, Scratch, field};
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::{Code, Result};
use crate::sharding::placement::Placement;
use crate::storage::buckets::ShardIndex;
use crate::storage::{Database, Space};

fn refuse(problem: String) -> Result<()> {
    Err(Code::UNSUPPORTED.error(problem))
}

/// Adds the edits with which a renamed space keeps its sharding key. It has that under both names meanwhile.
pub fn with_sharding_keys(cluster: &Description, edits: Vec<Edit>) -> Vec<Edit> {
    let (mut all, mut rows) = (Vec::new(), cluster.0.clone());
    rows.retain(|row| matches!(row.kind, Kind::ShardingKey | Kind::ShardingFunction));
    for edit in edits {
        let pair = edit.old.as_ref().zip(edit.new.as_ref());
        let renamed = pair.filter(|(old, new)| old.kind == Kind::Space && old.key() != new.key());
        let mut removals = Vec::new();
        for (old, new) in renamed.iter() {
            for row in rows.iter_mut().filter(|row| row.subject() == old.subject()) {
                let rest: Vec<_> = msgpack::items(&row.row).skip(1).collect();
                let moved = encoded(|out| {
                    out.array(1 + rest.len()).raw(field(&new.row, 2)).raw(&rest.concat())
                });
                removals.push(Edit::removal(&std::mem::replace(row, Object::new(row.kind, moved))));
                all.push(Edit::put(row, None));
            }
        }
        all.extend([edit].into_iter().chain(removals));
    }
    all
}

/// `sharding` has the options `shard_index` and `bucket_count`.
pub fn check(
    cluster: &Description,
    edits: &[Edit],
    (index, bucket_count): (&ShardIndex, u32),
) -> Result<()> {
    if !edits.iter().any(|edit| edit.is_of(&[Kind::Space, Kind::Index, Kind::Truncation])) {
        return Ok(());
    }
    let may_fail = edits.iter().enumerate().any(|(at, edit)| edit.may_build(&edits[..at]));
    if may_fail && edits.iter().any(|edit| edit.emptied_space().is_some()) {
        return refuse("A change that deletes tuples cannot be undone if an index or a format in it fails on some replica set; make them one by one".into());
    }
    let mut before = Scratch::new()?;
    before.follow(cluster)?;
    let (after, before) = (&before.after(edits)?, before.database());
    let placement =
        |database: &Database, space: &Space| Placement::new(database, space, index, bucket_count);
    for name in edits.iter().filter_map(Edit::emptied_space) {
        let Some(id) = after.latest_space(name).map(|space| space.def.id) else { continue };
        let is_child =
            |it: &&Space| it.def.id != id && it.def.foreign_keys.iter().any(|key| key.parent == id);
        if let Some(child) = after.spaces().find(is_child) {
            return refuse(format!(
                "Space '{}' has a foreign key to '{name}', so emptying that could work on some replica sets only; delete its rows instead",
                child.def.name
            ));
        }
    }
    for object in edits.iter().filter_map(|edit| edit.new.as_ref()) {
        let is_definition = matches!(object.kind, Kind::Space | Kind::Index);
        let Some(space) = after.latest_space(object.subject().1).filter(|_| is_definition) else {
            continue;
        };
        let (now, name) = (placement(after, space), &space.def.name);
        let is_emptied = edits.iter().any(|edit| edit.emptied_space() == Some(name));
        let old = before.space(space.def.id).ok().filter(|_| !is_emptied);
        if old.is_some_and(|old| now.moves_rows_of(&placement(before, old))) {
            return refuse(format!(
                "The rows of space '{name}' would no longer be where their keys say; create another space, and copy them into it"
            ));
        }
        let mut indexes = space.index_defs().into_iter();
        let made =
            indexes.find(|it| object.kind == Kind::Index && it.name == super::text(&object.row, 2));
        let looks_sharded =
            index.of(space).is_some() || space.def.fields.iter().any(|it| it.name == index.name());
        made.filter(|_| looks_sharded).map_or(Ok(()), |made| now.check_unique(&made))?;
    }
    Ok(())
}
