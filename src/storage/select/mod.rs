//! Answering SELECT.

mod filter;
mod lookups;
mod special;

use std::cmp::Ordering;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use itertools::{Either, Itertools};

use super::index::{Index, Range};
use super::key::{Entry, Key};
use super::pending::{Shadow, Visible};
use super::schema::{Access, Engine, IndexDef, IndexKind, Object, Privileges, SpaceDef, system};
use super::tree::Direction;
use super::tuple::Tuple;
use crate::planted;
use crate::proto::msgpack::{Encode, Token};
use crate::proto::reply::Data;
use crate::proto::{
    After, Code, Error, IndexId, Result, Select, SequenceId, Shape, SpaceId, UserId,
};

pub use filter::{Comparison, Filter, select_where};
pub use lookups::{Found, get_each};

/// The most tuple bytes in one reply, which is built whole in memory.
const MAX_REPLY_SIZE: usize = 1 << 30;

const EQ: u64 = 0;
/// The iterator ALL, which to a TREE index is GE.
const ALL: u64 = 2;

/// A read that would do more than this fails with [`Code::SUSPENDED`].
#[derive(Clone, Copy)]
pub struct Effort {
    entries: usize,
    bytes: usize,
}

impl Effort {
    /// This takes about a millisecond.
    pub const BRIEF: Self = Self { entries: 16 << 10, bytes: 4 << 20 };
    pub const UNLIMITED: Self = Self { entries: usize::MAX, bytes: usize::MAX };
}

fn suspended() -> Error {
    Code::SUSPENDED.error("The read is too long for one turn")
}

pub fn select(
    effort: Effort,
    visible: &Visible,
    access: &Access,
    user: UserId,
    request: &Select,
    reply: &mut Data,
) -> Result<()> {
    let asked = visible.catalog.space(request.space)?;
    access.check_space(user, Privileges::READ, &asked.def)?;
    visible.catalog.selection.check(&asked.def)?;
    let space = match asked.def.engine {
        Engine::View { source } => asked.index(request.index).and(visible.catalog.space(source))?,
        _ => asked,
    };
    let Some(position) = space.position_of(request.index) else {
        return special::select(effort, visible.without_pending(space), request, reply);
    };
    let index = &space.indexes()[position];
    let is_paged = request.fetches_position || request.after.is_some();
    if index.def.kind == IndexKind::Hash && is_paged && request.shape != Shape::Step {
        return Err(index.def.lacks("pagination", &asked.def));
    }
    let after = request
        .after
        .as_ref()
        .map(|after| position_bytes(after, index, &space.indexes()[0]))
        .transpose()?;
    let (range, key, after) = plan(request, after.as_deref(), index, &asked.def)?;

    let shadow = visible.shadow(space.def.id);
    let sees_all = space.def.id == asked.def.id
        || access.check_space(user, Privileges::READ, &space.def).is_ok();
    let is_plain = matches!(request.shape, Shape::Tuples | Shape::Unique)
        && request.offset == 0
        && request.limit > 0
        && !request.fetches_position
        && after.is_none();
    // Most requests: one tuple by its key, which no pending change has touched.
    if is_plain && sees_all && range.is_equality() && index.order.names_one(&key) {
        let found = index.get(&key);
        if shadow.is_none_or(|shadow| found.is_some_and(|tuple| shadow.is_committed(tuple))) {
            if let Some(tuple) = found {
                reply.push(tuple.bytes());
            }
            return Ok(());
        }
    }
    if request.shape == Shape::Count
        && (request.index == IndexId::PRIMARY || shadow.is_none())
        && key.len == 0
        && sees_all
        && after.is_none()
    {
        let len = index.entries.len();
        push_count(shadow.map_or(len, |shadow| shadow.committed_len(len)), request, reply);
        return Ok(());
    }
    let entries = visible_entries(index, shadow.zip(Some(position)), (range, &key, after.as_ref()));
    let is_shown = |row: &&Tuple| sees_all || concerns(user, space.def.id, row, visible, access);
    let paged_by = request.fetches_position.then_some(index);
    answer(entries, |it| Some(it.tuple).filter(is_shown), paged_by, (request, effort), reply)
}

/// `shadow` comes with the index's position in its space.
#[inline(always)]
fn visible_entries<'a>(
    index: &'a Index,
    shadow: Option<(&'a Shadow, usize)>,
    (range, key, after): (Range, &'a Key, Option<&'a Key>),
) -> impl Iterator<Item = Entry<'a>> {
    let current = index.scan(&index.entries, range, key, after);
    let Some((shadow, position)) = shadow else { return Either::Left(current) };
    let goes_first = move |a: &Entry, b: &Entry| match range.direction() {
        Direction::Forward => index.order.compare(*a, *b).is_le(),
        Direction::Backward => index.order.compare(*a, *b).is_ge(),
    };
    let displaced = index.scan(shadow.displaced(position), range, key, after);
    let merged = current.merge_by(displaced, goes_first);
    Either::Right(merged.filter(|entry| shadow.is_committed(entry.tuple)))
}

/// Checks the request's iterator and key, and the position after which it goes on.
#[inline(always)]
fn plan<'a>(
    request: &'a Select,
    after: Option<&'a [u8]>,
    index: &Index,
    space: &SpaceDef,
) -> Result<(Range, Key<'a>, Option<Key<'a>>)> {
    let after = after
        .filter(|bytes| !bytes.is_empty())
        .map(|bytes| index.order.position(bytes).ok_or_else(invalid_position))
        .transpose()?;
    let key = if request.shape == Shape::Unique {
        index.order.exact(&request.key)?
    } else {
        index.order.prefix(&request.key)?
    };
    let range = range_of(request.iterator, &key, index, space)?;
    if after.as_ref().is_some_and(|position| !is_within(position, index, range, &key)) {
        return Err(invalid_position());
    }
    Ok((range, key, after))
}

fn push_count(len: usize, request: &Select, reply: &mut Data) {
    reply.push(Vec::new().uint((len as u64).saturating_sub(request.offset).min(request.limit)));
}

/// `row_of` gives the tuple to show for an entry, if any.
#[inline]
fn answer<'a, 'b>(
    entries: impl Iterator<Item = Entry<'a>>,
    row_of: impl Fn(Entry<'a>) -> Option<&'b Tuple>,
    paged_by: Option<&Index>,
    (request, effort): (&Select, Effort),
    reply: &mut Data,
) -> Result<()> {
    let (mut visited, max_entries) = (0, planted::scaled(effort.entries));
    let entries = entries
        .take_while(|_| {
            visited += 1;
            visited <= max_entries
        })
        .filter_map(|entry| Some((entry, row_of(entry)?)));
    let entries = entries.skip(request.offset as usize).take(request.limit as usize);
    match request.shape {
        Shape::Tuples | Shape::Unique | Shape::Step => {
            push_tuples(entries, paged_by, effort, reply)?
        }
        Shape::List => reply.push_list(|list| push_tuples(entries, paged_by, effort, list))?,
        Shape::Count => reply.push(Vec::new().uint(entries.count() as u64)),
        Shape::Size => reply
            .push(Vec::new().uint(entries.map(|(_, row)| row.bytes().len() as u64).sum::<u64>())),
    }
    if visited > max_entries { Err(suspended()) } else { Ok(()) }
}

fn push_tuples<'a, 'b>(
    entries: impl Iterator<Item = (Entry<'a>, &'b Tuple)>,
    paged_by: Option<&Index>,
    effort: Effort,
    reply: &mut Data,
) -> Result<()> {
    let mut last = None;
    for (entry, row) in entries {
        if reply.size() > effort.bytes {
            return Err(suspended());
        }
        if reply.size() + row.bytes().len() > MAX_REPLY_SIZE {
            let text = format!(
                "The reply would be over the limit of {MAX_REPLY_SIZE} bytes; select in pages"
            );
            return Err(Code::MEMORY_ISSUE.error(text));
        }
        reply.push(row.bytes());
        last = Some(entry);
    }
    reply.position =
        paged_by.zip(last).map(|(index, last)| BASE64.encode(index.order.position_of(last)));
    Ok(())
}

fn invalid_position() -> Error {
    Code::ITERATOR_POSITION.error("Iterator position is invalid")
}

/// Empty for the start.
fn position_bytes(after: &After, index: &Index, primary: &Index) -> Result<Vec<u8>> {
    match after {
        After::Position(text) => BASE64.decode(text).map_err(|_| invalid_position()),
        After::Tuple(_) if index.order.is_multikey() => {
            Err(Code::UNSUPPORTED.error("Multikey index does not support position by tuple"))
        }
        After::Tuple(tuple) => {
            let tuple = Tuple::new(tuple);
            let key_in = |index: &Index| index.order.position_of(index.order.entry(&tuple));
            if !index.order.may_repeat() && primary.order.position(&key_in(primary)).is_none() {
                return Err(invalid_position());
            }
            Ok(key_in(index))
        }
    }
}

/// A position on the wrong side of the key belongs to another query.
fn is_within(position: &Key, index: &Index, range: Range, key: &Key) -> bool {
    match index.order.compare_keys(position, key) {
        Ordering::Equal => true,
        _ if range.is_equality() => false,
        order => order.is_gt() == (range.direction() == Direction::Forward),
    }
}

fn invalid_iterator() -> Error {
    Code::ILLEGAL_PARAMS.error("Invalid iterator type")
}

fn partial_key(index: &IndexDef, len: usize) -> Error {
    Code::PARTIAL_KEY.error(format!(
        "{} index  does not support selects via a partial key (expected {} parts, got {len}). \
         Please Consider changing index type to TREE.",
        index.kind,
        index.parts.len(),
    ))
}

fn range_of(iterator: u64, key: &Key, index: &Index, space: &SpaceDef) -> Result<Range> {
    let def = &index.def;
    let last_part = key.len.checked_sub(1).map(|last| &def.parts[last]);
    let range = match iterator {
        EQ => Some(Range::Eq),
        1 => Some(Range::ReverseEq),
        ALL | 5 => Some(Range::Ge),
        3 => Some(Range::Lt),
        4 => Some(Range::Le),
        6 => Some(Range::Gt),
        7..=11 => None,
        12 | 13 if last_part.is_some_and(|part| part.collation.is_some() || part.is_descending) => {
            None
        }
        12 => Some(Range::NextPrefix),
        // The strings that start with the key are not below it.
        13 => Some(Range::Lt),
        _ => return Err(invalid_iterator()),
    };
    if def.kind != IndexKind::Hash {
        return range.ok_or_else(|| def.lacks("requested iterator type", space));
    }
    let is_whole_scan = key.len == 0 && (iterator == ALL || range == Some(Range::Gt));
    if key.len < def.parts.len() && !is_whole_scan {
        return Err(partial_key(def, key.len));
    }
    match iterator {
        ALL if key.len > 0 => Ok(Range::All),
        _ => range
            .filter(|range| iterator == ALL || matches!(range, Range::Eq | Range::Gt))
            .ok_or_else(|| def.lacks("requested iterator type", space)),
    }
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
    let (id, changing) = (id as u32, Privileges::DROP | Privileges::ALTER);
    let holds = |object, revealing| access.privileges(user, object).intersects(revealing);
    match source {
        system::COLLATION => true,
        system::SPACE | system::INDEX | system::SPACE_SEQUENCE => {
            holds(Object::Space(Some(SpaceId(id))), Privileges::READ | Privileges::WRITE | changing)
                || visible.catalog.find(SpaceId(id)).is_some_and(|space| space.def.owner == user)
        }
        system::FUNC => {
            names_user(1) || holds(Object::Function(Some(id)), Privileges::EXECUTE | changing)
        }
        system::SEQUENCE => {
            names_user(1)
                || holds(
                    Object::Sequence(Some(SequenceId(id))),
                    Privileges::READ | Privileges::WRITE | changing,
                )
        }
        system::USER => {
            names_user(1) || UserId(id) == UserId::PUBLIC || access.holds_role(user, UserId(id))
        }
        _ => names_user(0) || names_user(1),
    }
}
