//! What a client may not write while a Tarantool follows, whose link would stop at the row.

use super::dml::Quota;
use super::field::FieldType;
use super::key::Part;
use super::schema::{Binding, Grant, IndexDef, IndexKind, Object, Scope, SpaceDef, system};
use super::space::Space;
use super::tuple::Tuple;
use super::{ddl, format};
use crate::proto::msgpack::{self, EXT_DATETIME, EXT_UUID, Reader, Token};
use crate::proto::{Code, Precision, Result, SpaceId, Version};

/// Something that not every release has, with the first that does.
type Feature = (&'static str, Version);

const V2_8: Version = Version::new(2, 8, 1);
const V2_10: Version = Version::new(2, 10, 0);
const V3: Version = Version::new(3, 0, 0);
/// This stands for a feature that no release has.
const NEVER: Version = Version::new(99, 0, 0);

fn refuse(peer: Version, features: impl IntoIterator<Item = Feature>) -> Result<()> {
    let Some((feature, since)) = features.into_iter().find(|(_, since)| peer < *since) else {
        return Ok(());
    };
    let remedy = if since == NEVER {
        "leave that out".into()
    } else {
        format!("upgrade it to {since} or later")
    };
    Err(Code::UNSUPPORTED.error(format!(
        "Tarantool {peer}, which is in this replica set, does not support {feature}, and its \
         replication would stop; {remedy}, or remove that member"
    )))
}

fn of_value(kind: FieldType, value: Token) -> Option<Feature> {
    Some(match (kind, value) {
        (FieldType::Scalar, Token::Ext(EXT_UUID, _)) => ("a uuid in a scalar field", V2_8),
        (FieldType::Scalar, Token::Ext(EXT_DATETIME, _)) => ("a datetime in a scalar field", V2_10),
        (FieldType::Double, Token::Uint(_) | Token::Int(_) | Token::F32(_)) => {
            ("an integer or a float32 in a double field", V3)
        }
        (FieldType::Any, Token::Ext(kind, _)) if !(1..32).contains(&kind) => {
            ("an extension type outside 1 to 31 in a field of type any", NEVER)
        }
        (FieldType::Any, Token::Nil) => ("nil in a field that is not nullable", V3),
        _ => return None,
    })
}

fn of_type(kind: FieldType) -> Option<Feature> {
    Some(match kind {
        FieldType::Datetime | FieldType::Interval => ("the types datetime and interval", V2_10),
        FieldType::Sized { .. } | FieldType::Float { .. } => {
            ("numeric types of a fixed size", Version::new(3, 2, 0))
        }
        _ => return None,
    })
}

/// Gives the feature that one field needs in order to have both types.
fn of_pair(wider: FieldType, narrower: FieldType) -> Option<Feature> {
    match (wider, narrower) {
        (FieldType::Scalar, FieldType::Uuid) => Some(("a uuid in a scalar field", V2_8)),
        (FieldType::Double, _) if FieldType::Integer.contains(narrower) => {
            Some(("an integer in a double field", V3))
        }
        _ => None,
    }
}

/// A release refuses an option that it does not know, whatever its value.
fn of_options(map: &[u8]) -> impl Iterator<Item = Feature> {
    const OPTIONS: [Feature; 7] = [
        ("takes_raw_args", V2_10),
        ("hint", Version::new(2, 6, 1)),
        ("exclude_null", V2_8),
        ("defer_deletes", V2_10),
        ("constraint", V2_10),
        ("foreign_key", V2_10),
        ("type", V3),
    ];
    keys_in(map).filter_map(|key| OPTIONS.into_iter().find(|(name, _)| *name == key))
}

fn keys_in(map: &[u8]) -> impl Iterator<Item = &str> {
    msgpack::pairs(map).filter_map(|(key, _)| Reader::new(key).text().ok())
}

fn field(tuple: &Tuple, number: usize) -> &[u8] {
    msgpack::items(tuple.bytes()).nth(number).unwrap_or(msgpack::NIL)
}

fn of_space(def: &SpaceDef) -> Vec<Feature> {
    let mut features: Vec<_> = def.fields.iter().filter_map(|field| of_type(field.kind)).collect();
    let is_typed = |default: &Vec<u8>| Reader::new(default).text().is_err();
    if def.fields.iter().filter_map(|field| field.default.as_ref()).any(is_typed) {
        features.push(("a default that is not a string", V3));
    }
    let has_rules = !def.constraints.is_empty() || !def.foreign_keys.is_empty();
    features.extend(has_rules.then_some(("constraints and foreign keys", V2_10)));
    features.extend(def.default_functions.first().map(|_| ("a default from a function", V3)));
    features
}

fn of_index(index: &IndexDef, space: &Space) -> Vec<Feature> {
    let mut features: Vec<_> = index.parts.iter().filter_map(|part| of_type(part.kind)).collect();
    let defs = space.index_defs();
    for part in &index.parts {
        let is_nullable =
            || space.def.fields.get(part.field as usize).is_some_and(|it| it.is_nullable);
        if index.kind == IndexKind::Bitset && part.kind == FieldType::Varbinary {
            features.push(("a BITSET index on varbinary", V2_8));
        }
        features.extend(part.is_descending.then_some(("a descending index part", V3)));
        let others = defs.iter().flat_map(|other| &other.parts);
        let others = others.filter(|it| (it.field, &it.path) == (part.field, &part.path));
        let declared = space.def.fields.get(part.field as usize).map(|field| field.kind);
        let kinds = others.map(|other| other.kind).chain(declared);
        features
            .extend(kinds.filter_map(|kind| of_pair(kind, part.kind).or(of_pair(part.kind, kind))));
        if part.around_each().is_some() && is_nullable() {
            features.push(("a multikey index on a nullable field", V3));
        }
    }
    features
}

/// Tarantool fills in the defaults of a REPLACE that it gets from its master, though not those of an UPDATE.
pub fn check_defaults(peer: Version, space: &Space, tuple: &[u8]) -> Result<()> {
    let is_unset = space.format.with_defaults(tuple).is_some()
        || space.def.default_functions.iter().any(|it| format::is_unset(tuple, it.field));
    refuse(
        peer,
        is_unset.then_some((
            "these operations where they leave nil in a field that has a default",
            NEVER,
        )),
    )
}

/// Checks a tuple that has passed the format of `space`.
pub fn check_tuple(peer: Version, space: &Space, tuple: &[u8]) -> Result<()> {
    let mut features = Vec::new();
    space.format.visit(tuple, &mut |kind, value| features.extend(of_value(kind, value)));
    // Beside a decimal, Tarantool takes such a float for one that it is not.
    for index in space.indexes().iter().filter(|index| index.order.may_have_twins()) {
        let has_float = |is_so: fn(f64) -> bool| {
            index.order.has_part(&Tuple::new(tuple), |part, value| match value {
                _ if !matches!(part.kind, FieldType::Number | FieldType::Scalar) => false,
                Token::F32(value) => is_so(value.into()),
                Token::F64(value) => is_so(value),
                _ => false,
            })
        };
        if has_float(|value| value != 0.0 && value.abs() < 1e-23) {
            features.push((
                "a float below 1e-23 in a unique key that may hold decimals",
                Precision::WIDE_SINCE,
            ));
        }
        if has_float(|value| !value.is_finite()) {
            features.push(("infinity and NaN in a unique key that may hold decimals", V2_10));
        }
    }
    refuse(peer, features)?;
    // Every release takes such a tuple if another index lets the same path be nil, and crashes on comparing it.
    let mut indexes = space.indexes().iter().filter(|index| has_paths(&index.def));
    let is_missing = |part: &Part, value: Token| !part.is_nullable && value == Token::Nil;
    match indexes.find(|index| index.order.has_part(&Tuple::new(tuple), is_missing)) {
        None => Ok(()),
        Some(index) => Err(Code::FIELD_MISSING.error(format!(
            "A tuple has no value for a part of the index '{}' that is not nullable, which would crash \
             Tarantool {peer} in this replica set; give it one, or make the part nullable",
            index.def.name
        ))),
    }
}

fn has_paths(index: &IndexDef) -> bool {
    index.parts.iter().any(|part| !part.path.is_empty())
}

/// Whether `peer` takes this key of the primary index.
pub fn takes_key(peer: Version, space: &Space, key: &[u8]) -> bool {
    let parts = space.primary().into_iter().flat_map(|primary| &primary.def.parts);
    let values = msgpack::items(key).filter_map(|value| Reader::new(value).token().ok());
    refuse(peer, parts.zip(values).filter_map(|(part, value)| of_value(part.kind, value))).is_ok()
}

/// Checks a space under new definitions, with the tuples that it has.
pub fn check_space(quota: Quota, space: &Space) -> Result<()> {
    let indexes = space.index_defs();
    let parts = indexes.iter().flat_map(|index| &index.parts).map(|part| part.kind);
    let mut kinds = space.def.fields.iter().map(|field| field.kind).chain(parts);
    if quota.dialect.precision() == Precision::Narrow
        && let Some(kind) = kinds.find(|kind| matches!(kind, FieldType::FixedDecimal { .. }))
    {
        return Err(Code::WRONG_SPACE_FORMAT.error(format!(
            "Wrong space format: the type {kind} takes a replica set with the schema of Tarantool 3.5 or later; use decimal"
        )));
    }
    let Some(peer) = quota.oldest_peer.filter(|_| space.def.is_recorded) else { return Ok(()) };
    refuse(peer, of_space(&space.def))?;
    refuse(peer, indexes.iter().flat_map(|index| of_index(index, space)))?;
    if space.def.scope != Scope::Replicated || peer >= V3 && !indexes.iter().any(|it| has_paths(it))
    {
        return Ok(());
    }
    space.tuples().try_for_each(|tuple| check_tuple(peer, space, tuple.bytes()))
}

/// Checks a new tuple of a system space. `find` gives a space by its id.
pub fn check_row<'a>(
    peer: Version,
    (table, tuple): (SpaceId, &Tuple),
    find: impl Fn(SpaceId) -> Option<&'a Space>,
) -> Result<()> {
    let feature = match table {
        system::SPACE if SpaceDef::parse(tuple)?.is_recorded => {
            return refuse(peer, of_options(field(tuple, 5)));
        }
        system::INDEX
            if find(ddl::subject(tuple.bytes())?).is_some_and(|it| it.def.is_recorded) =>
        {
            let parts = msgpack::items(field(tuple, 5)).flat_map(of_options);
            let parts = parts.filter(|(name, _)| *name != "type");
            return refuse(peer, parts.chain(of_options(field(tuple, 4))));
        }
        system::FUNC => return refuse(peer, of_options(field(tuple, 15))),
        _ if system::OF_SQL.contains(&table) => {
            Some(("rows of SQL's system spaces from a client", NEVER))
        }
        system::PRIV => (Grant::parse(tuple)?.object == Object::Other)
            .then_some(("grants of lua_call, lua_eval and sql", V3)),
        system::SPACE_SEQUENCE => {
            let binding = Binding::parse(tuple)?;
            let primary = find(binding.space).and_then(|space| space.primary().ok());
            let mut parts = primary.into_iter().flat_map(|primary| &primary.def.parts);
            let part =
                parts.find(|part| binding.path.is_empty() || part.full_path() == binding.path);
            part.filter(|part| !matches!(part.kind, FieldType::Unsigned | FieldType::Integer))
                .map(|_| ("a sequence on such a key", Version::new(3, 2, 0)))
        }
        _ => None,
    };
    refuse(peer, feature)
}
