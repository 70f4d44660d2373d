//! The writes to `_space` and `_index` that change a space's fields and options.

use itertools::Itertools;
use serde_json::json;

use super::definition::Definition;
use super::invalid;
use super::spaces::{insert, replace};
use crate::proto::msgpack::{self, Encode, Reader, encoded};
use crate::proto::{self, Dml, IndexId};
use crate::sharding::placement::with_field;
use crate::storage::schema::{EXPIRE_BY, IndexKind, system};
use crate::storage::{FieldType, expiry};
use crate::typed::Result;

/// The first two are fields of a row of `_space`, and the last of `_index`.
const OPTIONS_FIELD: u32 = 5;
const FORMAT_FIELD: u32 = 6;
const PARTS_FIELD: u32 = 5;

/// The refusal of an expiry by a field that a sequence or a router fills in.
pub const NO_TIME: &str = "a generated number is no time, and each tuple would expire at once; give --expire-by another field";

/// A field, as the commands take it.
#[derive(Debug, Clone)]
pub struct FieldSpec {
    /// Its name.
    pub name: String,
    /// Its type's name.
    pub kind: &'static str,
    /// It may be null.
    pub is_optional: bool,
}

/// What `lycosa alter-space` changes, in this order.
#[derive(Debug, Default)]
pub struct Alteration {
    /// Each is a field's name, and its new one.
    pub renamed: Vec<(String, String)>,
    /// These fields get another type, or become optional or required.
    pub changed: Vec<FieldSpec>,
    /// These come after the last field.
    pub added: Vec<FieldSpec>,
    /// These are set in the space's options, such as `is_sync`. Null removes one.
    pub options: serde_json::Map<String, serde_json::Value>,
    /// The primary key gets a sequence.
    pub adds_sequence: bool,
    /// Rows expire by this field from now on, or with `Some(None)` by none.
    pub expiry: Option<Option<String>>,
}

fn field(row: &[u8], position: u32) -> &[u8] {
    msgpack::items(row).nth(position as usize).unwrap_or(msgpack::NIL)
}

fn array_of(items: &[Vec<u8>]) -> Vec<u8> {
    encoded(|out| out.array(items.len()).raw(&items.concat()))
}

/// Gives `map` with these entries set, or removed if they are null. The others keep their bytes.
fn with_entries(map: &[u8], entries: &serde_json::Value) -> Vec<u8> {
    let is_kept = |(key, _): &(&[u8], _)| {
        Reader::new(key).text().ok().and_then(|key| entries.get(key)).is_none()
    };
    let kept = msgpack::pairs(map).filter(is_kept).map(|(key, value)| [key, value].concat());
    let set = entries.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let set = set.map(|(key, value)| [msgpack::serialize(key), msgpack::serialize(value)].concat());
    let pairs = kept.chain(set).collect_vec();
    encoded(|out| out.map(pairs.len()).raw(&pairs.concat()))
}

impl FieldSpec {
    fn entries(&self) -> serde_json::Value {
        json!({"type": self.kind, "is_nullable": self.is_optional, "nullable_action": null})
    }

    fn is_like(&self, kind: FieldType, is_optional: bool) -> bool {
        (FieldType::named(self.kind), self.is_optional) == (Some(kind), is_optional)
    }
}

/// The writes of an alteration, in their order.
pub(super) struct Plan {
    /// An index and its field must have types of which one contains the other. So on the way from `unsigned` to
    /// `string`, these make the index a `scalar` one.
    pub widening: Vec<Dml<'static>>,
    /// The space's own row comes first. It is the write that the tuples may refuse.
    pub writes: Vec<Dml<'static>>,
}

impl Alteration {
    pub(super) fn plan(&self, space: &Definition) -> Result<Plan> {
        let (old, fields) = (space.def.tuple.bytes(), &space.def.fields);
        let mut format = msgpack::items(field(old, FORMAT_FIELD)).map(Vec::from).collect_vec();
        let mut names = fields.iter().map(|field| &field.name).collect_vec();
        let find = |names: &[&String], name: &String| {
            names.iter().position(|known| *known == name).ok_or_else(|| {
                invalid(format!(
                    "there is no field {name:?}; the fields are {}",
                    space.field_names()
                ))
            })
        };
        let find_own = |names: &[&String], name: &String| match find(names, name)? {
            at if space.is_bucket(at) => Err(invalid(format!(
                "the router keeps each tuple's bucket in {name:?}, so that field must stay as it is"
            ))),
            at => Ok(at),
        };
        for (from, to) in &self.renamed {
            let at = find_own(&names, from)?;
            (names[at], format[at]) = (to, with_entries(&format[at], &json!({"name": to})));
        }
        let mut changed = Vec::new();
        for spec in &self.changed {
            let at = find_own(&names, &spec.name)?;
            if !spec.is_like(fields[at].kind, fields[at].is_nullable) {
                format[at] = with_entries(&format[at], &spec.entries());
            }
            changed.push((at as u32, spec));
        }
        for spec in &self.added {
            match find(&names, &spec.name).map(|at| fields.get(at)) {
                Ok(Some(found)) if spec.is_like(found.kind, found.is_nullable) => {}
                Ok(_) => {
                    let problem = format!("there is a field {:?} already; use --change", spec.name);
                    return Err(invalid(problem));
                }
                Err(_) => {
                    let named = msgpack::serialize(&json!({"name": spec.name}));
                    format.push(with_entries(&named, &spec.entries()));
                    names.push(&spec.name);
                }
            }
        }
        let (mut expiry_field, mut expiry_index) =
            (space.def.expiry_field.map(|at| at as usize), None);
        if let Some(name) = &self.expiry {
            let new = name.as_ref().map(|name| find(&names, name)).transpose()?;
            let old = std::mem::replace(&mut expiry_field, new);
            for at in old.into_iter().chain(new).filter(|_| old != new) {
                let option = json!({EXPIRE_BY: (Some(at) == new).then_some(true)});
                format[at] = with_entries(&format[at], &option);
            }
            expiry_index = new.and_then(|at| plan_expiry_index(space, at as u32, &format[at]));
        }
        let key = space.primary_part().map(|part| part.field as usize);
        let is_generated = |at| {
            space.is_generated(at) || space.is_bucket(at) || self.adds_sequence && key == Some(at)
        };
        if expiry_field.is_some_and(is_generated) {
            return Err(invalid(NO_TIME));
        }
        let mut row = with_field(old, FORMAT_FIELD, &array_of(&format));
        let options = proto::loosely(field(old, OPTIONS_FIELD));
        if self.options.iter().any(|(name, value)| options[name] != *value) {
            let options = with_entries(field(old, OPTIONS_FIELD), &self.options.clone().into());
            row = with_field(&row, OPTIONS_FIELD, &options);
        }
        let is_same =
            msgpack::items(&row).map(super::show).eq(msgpack::items(old).map(super::show));
        let own = (!is_same).then(|| replace(system::SPACE, row));
        let writes = own.into_iter().chain(plan_indexes(space, &changed)?).chain(expiry_index);
        Ok(Plan { widening: plan_widening(space, &changed)?, writes: writes.collect() })
    }
}

fn plan_widening(space: &Definition, changed: &[(u32, &FieldSpec)]) -> Result<Vec<Dml<'static>>> {
    let indexes = space.indexes.iter().filter(|(index, _)| index.function.is_none());
    let parts = indexes.flat_map(|(index, _)| &index.parts).filter(|part| part.path.is_empty());
    let scalar = |(at, spec): &(u32, &FieldSpec)| {
        let kind = FieldType::named(spec.kind)?;
        let is_foreign = |old: FieldType| !old.contains(kind) && !kind.contains(old);
        let part = parts.clone().find(|part| part.field == *at && is_foreign(part.kind))?;
        let name = spec.name.clone();
        Some((*at, FieldSpec { name, kind: "scalar", is_optional: part.is_nullable }))
    };
    let scalars = changed.iter().filter_map(scalar).collect_vec();
    plan_indexes(space, &scalars.iter().map(|(at, spec)| (*at, spec)).collect_vec())
}

/// Gives the index by which the expired rows are found, unless there is one. `field` is the entry of the format at `at`.
fn plan_expiry_index(space: &Definition, at: u32, field: &[u8]) -> Option<Dml<'static>> {
    let indexes = space.indexes.iter().map(|(index, _)| index);
    let (field, last) = (proto::loosely(field), indexes.clone().next_back()?.id);
    let name = expiry::missing_index(indexes, at, field["name"].as_str()?)?;
    let part =
        json!({"field": at, "type": field["type"], "is_nullable": field["is_nullable"] == true});
    Some(insert(
        system::INDEX,
        json!([space.def.id.0, last.0 + 1, name, "tree", {"unique": false}, [part]]),
    ))
}

/// An index has a type of its own for each part, which would go on refusing what the field now allows.
fn plan_indexes(space: &Definition, changed: &[(u32, &FieldSpec)]) -> Result<Vec<Dml<'static>>> {
    let mut writes = Vec::new();
    for (index, row) in space.indexes.iter().filter(|(index, _)| index.function.is_none()) {
        let (mut parts, mut differs) = (Vec::new(), false);
        for (part, old) in index.parts.iter().zip(msgpack::items(field(row.bytes(), PARTS_FIELD))) {
            // An old part is an array of the field and the type.
            let own = json!({"field": part.field, "type": part.kind.to_string()});
            let old = with_entries(old, &own);
            let is_changed = |(at, spec): &&(u32, &FieldSpec)| {
                *at == part.field
                    && part.path.is_empty()
                    && !spec.is_like(part.kind, part.is_nullable)
            };
            let Some((_, spec)) = changed.iter().find(is_changed) else {
                parts.push(old);
                continue;
            };
            let takes_null = index.id != IndexId::PRIMARY && index.kind == IndexKind::Tree;
            let is_indexable = FieldType::named(spec.kind).is_some_and(FieldType::is_indexable);
            if spec.is_optional && !takes_null || !is_indexable {
                let what = if is_indexable { "optional" } else { spec.kind };
                return Err(invalid(format!(
                    "the field {:?} cannot be {what} while it is in the index {:?}",
                    spec.name, index.name
                )));
            }
            parts.push(with_entries(&old, &spec.entries()));
            differs = true;
        }
        let row = || with_field(row.bytes(), PARTS_FIELD, &array_of(&parts));
        writes.extend(differs.then(|| replace(system::INDEX, row())));
    }
    Ok(writes)
}
