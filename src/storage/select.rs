//! Answering SELECT.

use itertools::{Either, Itertools};

use super::index::{Index, Range};
use super::key::{Entry, Key};
use super::pending::Visible;
use super::schema::{Access, Engine, IndexKind, Object, Privileges, SpaceDef, system};
use super::tree::Direction;
use super::tuple::Tuple;
use crate::proto::msgpack::Token;
use crate::proto::reply::Data;
use crate::proto::{Code, Error, Result, Select, SpaceId, UserId};

/// The most tuple bytes in one reply, which is built whole in memory.
const MAX_REPLY_SIZE: usize = 1 << 30;

/// The iterator ALL, which to a TREE index is GE.
const ALL: u64 = 2;

pub fn select(
    visible: &Visible,
    access: &Access,
    user: UserId,
    request: &Select,
    reply: &mut Data,
) -> Result<()> {
    let asked = visible.catalog.space(request.space)?;
    access.check_space(user, Privileges::READ, &asked.def)?;
    let space = match asked.def.engine {
        Engine::View { source } => asked.index(request.index).and(visible.catalog.space(source))?,
        _ => asked,
    };
    let position = space.position_of(request.index)?;
    let index = &space.indexes()[position];
    let key = index.order.prefix(&request.key)?;
    let range = range_of(request.iterator, &key, index, &asked.def)?;

    let current = index.scan(&index.entries, range, &key);
    let entries = match visible.shadow(space.def.id) {
        None => Either::Left(current),
        Some(shadow) => {
            let goes_first = |a: &&Entry, b: &&Entry| match range.direction() {
                Direction::Forward => index.order.compare(a, b).is_le(),
                Direction::Backward => index.order.compare(a, b).is_ge(),
            };
            let displaced = index.scan(shadow.displaced(position), range, &key);
            Either::Right(
                current
                    .merge_by(displaced, goes_first)
                    .filter(|entry| shadow.is_committed(&entry.tuple)),
            )
        }
    };
    let sees_all = space.def.id == asked.def.id
        || access.check_space(user, Privileges::READ, &space.def).is_ok();
    let tuples = entries.map(|entry| &entry.tuple);
    let tuples =
        tuples.filter(|tuple| sees_all || concerns(user, space.def.id, tuple, visible, access));
    for tuple in tuples.skip(request.offset as usize).take(request.limit as usize) {
        if reply.size() + tuple.bytes().len() > MAX_REPLY_SIZE {
            let text = format!(
                "The reply would be over the limit of {MAX_REPLY_SIZE} bytes; select in pages"
            );
            return Err(Code::MEMORY_ISSUE.error(text));
        }
        reply.push(tuple.bytes());
    }
    Ok(())
}

fn range_of(iterator: u64, key: &Key, index: &Index, space: &SpaceDef) -> Result<Range> {
    let def = &index.def;
    let is_hash = def.kind == IndexKind::Hash;
    let range = match iterator {
        0 => Some(Range::Eq),
        1 => Some(Range::ReverseEq),
        ALL | 5 => Some(Range::Ge),
        3 => Some(Range::Lt),
        4 => Some(Range::Le),
        6 => Some(Range::Gt),
        7..=11 => None,
        12 | 13 => return Err(Error::unsupported("the NP and PP iterators")),
        _ => return Err(Code::ILLEGAL_PARAMS.error("Invalid iterator type")),
    };
    let is_whole_scan = key.len == 0 && (iterator == ALL || range == Some(Range::Gt));
    if is_hash && key.len < def.parts.len() && !is_whole_scan {
        return Err(Code::PARTIAL_KEY.error(format!(
            "HASH index  does not support selects via a partial key (expected {} parts, got {}). \
             Please Consider changing index type to TREE.",
            def.parts.len(),
            key.len
        )));
    }
    range
        .filter(|range| !is_hash || iterator == ALL || matches!(range, Range::Eq | Range::Gt))
        .ok_or_else(|| {
            Code::UNSUPPORTED_INDEX_FEATURE.error(format!(
                "Index '{}' ({}) of space '{}' (memtx) does not support requested iterator type",
                def.name, def.kind, space.name
            ))
        })
}

/// Whether a view shows `tuple` of `source` to a user who may not read `source` itself.
fn concerns(
    user: UserId,
    source: SpaceId,
    tuple: &Tuple,
    visible: &Visible,
    access: &Access,
) -> bool {
    let names_user = |field| tuple.field(field) == Token::Uint(user.0.into());
    let Token::Uint(id) = tuple.field(0) else { return false };
    match source {
        system::COLLATION => true,
        system::SPACE | system::INDEX | system::SPACE_SEQUENCE => {
            let id = SpaceId(id as u32);
            let revealing =
                Privileges::READ | Privileges::WRITE | Privileges::DROP | Privileges::ALTER;
            access.privileges(user, Object::Space(Some(id))).intersects(revealing)
                || visible.catalog.find(id).is_some_and(|space| space.def.owner == user)
        }
        system::FUNC => {
            names_user(1)
                || access
                    .privileges(user, Object::Function(Some(id as u32)))
                    .intersects(Privileges::EXECUTE)
        }
        system::USER | system::PRIV => names_user(0) || names_user(1),
        _ => names_user(1),
    }
}
