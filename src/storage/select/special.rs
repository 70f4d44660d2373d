//! Answering SELECT from a BITSET, RTREE or functional index.

use itertools::Itertools;

use super::{ALL, Effort, answer, invalid_iterator, partial_key, plan, position_bytes};
use crate::proto::msgpack::{self, Reader, Token};
use crate::proto::reply::Data;
use crate::proto::{After, Code, Result, Select, Shape};
use crate::storage::key::{Entry, KeyDef};
use crate::storage::space::Space;
use crate::storage::special::{BitQuery, BitTest, Content, Functional, Relation, SpecialIndex};
use crate::storage::tuple::Tuple;

const NEIGHBOR: u64 = 11;
const LAST_ITERATOR: u64 = 13;

/// `space` has only the changes that the reader may see.
#[cold]
pub fn select(effort: Effort, space: &Space, request: &Select, reply: &mut Data) -> Result<()> {
    let index @ SpecialIndex { def, content } = space.special_index(request.index)?;
    let unsupported = |what| Err(def.lacks(what, &space.def));
    if let Content::Functional(index) = content {
        return by_function(effort, space, index, request, reply);
    } else if request.shape == Shape::Unique {
        return space.find_special(index, &request.key).map(drop);
    } else if request.iterator > LAST_ITERATOR {
        return Err(invalid_iterator());
    }
    let after = match request.after.as_deref() {
        None if !request.fetches_position => None,
        Some(After::Tuple(tuple)) if request.shape == Shape::Step => Some(Tuple::new(tuple)),
        _ => return unsupported("pagination"),
    };
    let (after, is_keyless) = (after.as_ref(), Reader::new(&request.key).array()? == 0);
    let (query, rect);
    let tuples: Box<dyn Iterator<Item = &Tuple>> = match content {
        Content::Bitset(bitset) => {
            KeyDef::new(&def.parts, true, &[]).prefix(&request.key)?;
            let test = match request.iterator {
                ALL => None,
                _ if is_keyless => return Err(partial_key(def, 0)),
                0 => Some(BitTest::Equal),
                7 => Some(BitTest::AllSet),
                8 => Some(BitTest::AnySet),
                9 => Some(BitTest::NoneSet),
                _ => return unsupported("requested iterator type"),
            };
            let key = msgpack::item(&request.key, 0).unwrap_or(Token::Nil);
            query = test.map(|test| BitQuery::new(test, key));
            match &query {
                Some(query) => Box::new(bitset.matching(query, after)),
                None if is_whole_count(request) => return count(bitset.len(), request, reply),
                None => Box::new(bitset.all(after)),
            }
        }
        Content::Rtree(rtree) if request.iterator == ALL => match is_whole_count(request) {
            true => return count(rtree.len(), request, reply),
            false => Box::new(rtree.all(after)),
        },
        Content::Rtree(rtree) => {
            rect = rtree.key(&request.key)?;
            let matching = |relation| Box::new(rtree.matching((relation, &rect), after));
            match request.iterator {
                0 => matching(Relation::Equals),
                3 => matching(Relation::StrictlyWithin),
                4 => matching(Relation::Within),
                5 => matching(Relation::Contains),
                6 => matching(Relation::StrictlyContains),
                10 => matching(Relation::Overlaps),
                NEIGHBOR => Box::new(rtree.nearest(&rect, after)),
                _ => return unsupported("requested iterator type"),
            }
        }
        Content::Functional(_) => unreachable!("it has been answered above"),
    };
    let entries = in_familiar_order(tuples, space, request).map(|tuple| Entry { hint: 0, tuple });
    answer(entries, |entry| Some(entry.tuple), None, (request, effort), reply)
}

/// Tarantool promises no order, but gives few tuples as they were inserted. Their primary keys mostly rise that way too.
fn in_familiar_order<'a>(
    mut tuples: impl Iterator<Item = &'a Tuple>,
    space: &Space,
    request: &Select,
) -> impl Iterator<Item = &'a Tuple> {
    const FEW: usize = 32;
    let is_free =
        request.iterator != NEIGHBOR && matches!(request.shape, Shape::Tuples | Shape::List);
    let mut first = tuples.by_ref().take(if is_free { FEW } else { 0 }).collect_vec();
    if let Ok(primary) = space.primary().map(|primary| &primary.order) {
        first.sort_by(|a, b| primary.sort_order(primary.entry(a), primary.entry(b)));
    }
    first.into_iter().chain(tuples)
}

fn is_whole_count(request: &Select) -> bool {
    request.shape == Shape::Count && request.after.is_none()
}

fn count(len: usize, request: &Select, reply: &mut Data) -> Result<()> {
    super::push_count(len, request, reply);
    Ok(())
}

fn by_function(
    effort: Effort,
    space: &Space,
    functional: &Functional,
    request: &Select,
    reply: &mut Data,
) -> Result<()> {
    let index = functional.usable()?;
    let after = match request.after.as_deref() {
        Some(After::Tuple(_)) => {
            return Err(
                Code::UNSUPPORTED.error("Functional index does not support position by tuple")
            );
        }
        after => after.map(|after| position_bytes(after, index, index)).transpose()?,
    };
    let (range, key, after) = plan(request, after.as_deref(), index, &space.def)?;
    if key.len == 0 && is_whole_count(request) {
        return count(index.entries.len(), request, reply);
    }
    let entries = index.scan(&index.entries, range, &key, after.as_ref());
    let row_of = |entry: Entry| space.get(&functional.primary_key(entry.tuple));
    answer(entries, row_of, request.fetches_position.then_some(index), (request, effort), reply)
}
