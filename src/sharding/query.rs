//! A read across replica sets: the index that it uses, what each storage makes of it, and the merge of their pages.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3Default;

use crate::proto::msgpack::{self, EMPTY_ARRAY, EXT_UUID, Encode, Preview, Reader, Token, encoded};
use crate::proto::vshard::{Condition, Operator, Query};
use crate::proto::{After, Code, Error, Query as Iterators, Result, Select, Shape};
use crate::storage::schema::IndexKind;
use crate::storage::{Comparison, Direction, FieldType, Filter, Index, KeyDef, Part, Space, Tuple};

pub fn direction_of(iterator: u8) -> Direction {
    match iterator {
        Iterators::REQ | Iterators::LE | Iterators::LT => Direction::Backward,
        _ => Direction::Forward,
    }
}

fn is_equality(iterator: u8) -> bool {
    matches!(iterator, Iterators::EQ | Iterators::REQ)
}

/// The order of an index among the tuples of all replica sets. Each has its own unique keys, so here they may repeat.
pub fn merge_order(space: &Space, index: &Index) -> KeyDef {
    KeyDef::new(&index.def.parts, false, &space.indexes()[0].def.parts)
}

fn stamp(index: &Index) -> u64 {
    let mut hasher = Xxh3Default::new();
    for part in &index.def.parts {
        (part.field, &part.path, part.is_descending, part.collation.is_some()).hash(&mut hasher);
    }
    hasher.finish()
}

/// Gives the index, if a router can merge by it.
pub fn index_named<'a>(space: &'a Space, name: &str) -> Result<&'a Index> {
    let id = space.index_named(name)?;
    let found = space.position_of(id).map(|position| &space.indexes()[position]);
    found.filter(|index| !index.order.is_multikey()).ok_or_else(|| {
        Error::unsupported(format_args!(
            "reading by index '{name}' through a router: it is multikey, functional, BITSET or RTREE; use vshard.router.map_callrw"
        ))
    })
}

/// Every tuple that this iterator finds for `key`.
pub fn by_key(index: &Index, iterator: u8, key: &[u8]) -> Query {
    let (index, stamp) = (index.def.name.clone(), stamp(index));
    Query { index, stamp, iterator, key: key.to_vec().into(), ..Query::default() }
}

/// As in crud, the first condition that names a TREE index, or the first field of one, gives the order.
/// A query that `is_reversed` reads the same tuples from the other end. Gives `None` if no index fits.
pub fn plan(space: &Space, mut conditions: Vec<Condition>, is_reversed: bool) -> Option<Query> {
    let is_fit = |index: &&Index| index.def.kind == IndexKind::Tree && !index.order.is_multikey();
    let index_for = |Condition { operand, .. }: &Condition| {
        let starts_with_it = |index: &&Index| {
            let first = &index.def.parts[0];
            first.path.is_empty()
                && space.def.fields.get(first.field as usize).is_some_and(|it| it.name == *operand)
        };
        let mut indexes = space.indexes().iter().filter(is_fit);
        indexes
            .clone()
            .find(|index| index.def.name == *operand)
            .or_else(|| indexes.find(starts_with_it))
    };
    let chosen = conditions.iter().enumerate().find_map(|(at, it)| Some((at, index_for(it)?)));
    let (index, operator, key) = match chosen {
        Some((position, index)) => {
            let Condition { operator, values, .. } = conditions.remove(position);
            (index, operator, values)
        }
        None => (
            space.indexes().first().filter(is_fit)?,
            Operator::AtLeast,
            EMPTY_ARRAY.to_vec().into(),
        ),
    };
    let iterator = match (operator, is_reversed) {
        (Operator::Equal, false) => Iterators::EQ,
        (Operator::Equal, true) => Iterators::REQ,
        (Operator::Less, false) => Iterators::LT,
        (Operator::Greater, false) => Iterators::GT,
        (Operator::AtMost, false) | (Operator::Greater | Operator::AtLeast, true) => Iterators::LE,
        (Operator::AtLeast, false) | (Operator::Less | Operator::AtMost, true) => Iterators::GE,
    };
    Some(match is_reversed && operator != Operator::Equal {
        true => {
            Query { conditions, end: Some((operator, key)), ..by_key(index, iterator, EMPTY_ARRAY) }
        }
        false => Query { conditions, ..by_key(index, iterator, &key) },
    })
}

/// The parts that a condition's values are compared with.
pub fn parts_of(space: &Space, operand: &str) -> Result<Vec<Part>> {
    if space.index_named(operand).is_ok() {
        let parts = index_named(space, operand)?.def.parts.iter();
        return Ok(parts
            .map(|part| Part { is_descending: false, is_hashed: false, ..part.clone() })
            .collect());
    }
    Part::named(&space.def, operand).map(|part| vec![part]).ok_or_else(|| {
        Code::NO_SUCH_FIELD_NAME.error(format!(
            "Space '{}' has no field or index '{operand}'; correct the condition",
            space.def.name
        ))
    })
}

/// A value that could only be compared by its type is a mistake. Clients may send a UUID as text.
fn comparable(part: &Part, operator: Operator, value: &[u8]) -> Result<Vec<u8>> {
    let token = Reader::new(value).token()?;
    if let (FieldType::Uuid, Token::Str(text)) = (part.kind, token)
        && let Ok(uuid) = uuid::Uuid::try_parse_ascii(text)
    {
        return Ok(encoded(|out| out.ext(EXT_UUID, uuid.as_bytes())));
    }
    let is_number = |token| FieldType::Number.accepts(token);
    let is_numeric = [Token::Uint(0), Token::F64(0.0)].iter().any(|it| part.kind.accepts(it));
    let fits = token == Token::Nil
        || part.kind.accepts(&token)
        || is_number(&token) && (is_numeric || part.kind == FieldType::Decimal)
        || operator == Operator::Equal && part.kind != FieldType::Datetime;
    fits.then(|| value.into()).ok_or_else(|| {
        Code::KEY_PART_TYPE.error(format!(
            "A condition compares a field of type {} with {}; give a value of that type",
            part.kind,
            Preview(value)
        ))
    })
}

fn comparison(
    space: &Space,
    query: &Query,
    index: &Index,
    condition: &Condition,
) -> Result<Comparison> {
    let Condition { operator, operand, values } = condition;
    let parts = parts_of(space, operand)?;
    if msgpack::items(values).count() > parts.len() {
        let text = format!("The condition on '{operand}' has more than {} values", parts.len());
        return Err(Code::KEY_PART_COUNT.error(text));
    }
    let values =
        parts.iter().zip(msgpack::items(values)).map(|(part, it)| comparable(part, *operator, it));
    let values: Vec<_> = values.try_collect()?;
    let is_in_order = parts.len() <= index.def.parts.len()
        && parts.iter().zip(&index.def.parts).all(|(ours, its)| {
            (ours.field, &ours.path, &ours.collation, false)
                == (its.field, &its.path, &its.collation, its.is_descending)
        });
    let is_far_end = match direction_of(query.iterator) {
        Direction::Forward => matches!(operator, Operator::Less | Operator::AtMost),
        Direction::Backward => matches!(operator, Operator::Greater | Operator::AtLeast),
    };
    let values = encoded(|out| out.array(values.len()).raw(&values.concat()));
    Ok(Comparison { parts, operator: *operator, values, ends_scan: is_in_order && is_far_end })
}

/// Checks a tuple after which a read goes on, and gives its position in `order`.
pub fn position_in(order: &KeyDef, after: &[u8]) -> Result<Vec<u8>> {
    let mut position = Vec::new();
    order.put_key_of(after, &mut position);
    let is_valid = order.position(&position).is_some();
    is_valid.then_some(position).ok_or_else(|| {
        Code::ITERATOR_POSITION
            .error("Iterator position is invalid; 'after' takes a row that a select has given")
    })
}

/// What a storage reads for `query`.
pub fn compile(space: &Space, query: &Query) -> Result<(Select<'static>, Filter)> {
    let index = index_named(space, &query.index)?;
    if stamp(index) != query.stamp {
        let text = format!("The index '{}' differs from the router's", query.index);
        return Err(Code::WRONG_SCHEMA_VERSION.error(text));
    }
    let mut select = Select {
        iterator: query.iterator.into(),
        limit: query.limit.map_or(u64::MAX, u64::from),
        shape: if query.limit.is_some() { Shape::Tuples } else { Shape::Count },
        ..Select::by_key(space.def.id, index.def.id, query.key.to_vec().into())
    };
    let comparisons = query.conditions.iter().map(|it| comparison(space, query, index, it));
    let mut filter = Filter { comparisons: comparisons.try_collect()?, ..Filter::default() };
    let mut end_at = |operator, key: &[u8]| {
        let (parts, values) = (index.def.parts.clone(), key.into());
        filter.comparisons.push(Comparison { parts, operator, values, ends_scan: true });
        index.order.prefix(key).map(drop)
    };
    if let Some((operator, key)) = &query.end {
        end_at(*operator, key)?;
    }
    let Some(after) = &query.after else { return Ok((select, filter)) };
    let order = merge_order(space, index);
    position_in(&order, after)?;
    let (after, key) = (Tuple::new(after), index.order.prefix(&query.key)?);
    let (ahead, inclusive) = match direction_of(query.iterator) {
        Direction::Forward => (Ordering::Greater, Iterators::GE),
        Direction::Backward => (Ordering::Less, Iterators::LE),
    };
    let side = index.order.compare_with_key(index.order.entry(&after), &key);
    let is_strict = matches!(query.iterator, Iterators::GT | Iterators::LT) && key.len > 0;
    if side == ahead.reverse() || side.is_eq() && is_strict {
        return Ok((select, filter));
    }
    if is_equality(query.iterator) && index.def.kind == IndexKind::Tree {
        end_at(Operator::Equal, &query.key)?;
        select.iterator = inclusive.into();
    }
    if index.order.may_repeat() || index.def.kind == IndexKind::Hash || index.def.id.0 == 0 {
        select.after = Some(After::Tuple(after.bytes().into()).into());
    } else {
        // Another replica set may have had the same unique key, with a lower primary key.
        select.iterator = inclusive.into();
        select.key = index.order.position_of(index.order.entry(&after)).into();
        filter.beyond = Some((order, after, ahead));
    }
    Ok((select, filter))
}

/// One storage's answer to a query.
pub struct Page {
    pub tuples: Vec<Tuple>,
    pub has_more: bool,
}

/// Gives the tuples before which no storage can have another. The rest are asked for again, since buckets may move meanwhile.
pub fn merge(mut pages: Vec<Page>, order: &KeyDef, direction: Direction) -> Page {
    if pages.len() == 1 {
        return pages.remove(0);
    }
    let compare = |a, b| match direction {
        Direction::Forward => order.sort_order(a, b),
        Direction::Backward => order.sort_order(b, a),
    };
    let ends = pages.iter().filter(|page| page.has_more).filter_map(|page| page.tuples.last());
    let end = ends.map(|tuple| order.entry(tuple)).min_by(|a, b| compare(*a, *b));
    let entries = pages.iter().map(|page| page.tuples.iter().map(|tuple| order.entry(tuple)));
    let merged = entries.kmerge_by(|a, b| compare(*a, *b).is_lt());
    let sure = merged.take_while(|entry| end.is_none_or(|end| compare(*entry, end).is_le()));
    Page { tuples: sure.map(|entry| entry.tuple.clone()).collect(), has_more: end.is_some() }
}
