//! Between one node's rows, which have ids, and [`Object`]s, which have names.

use std::collections::HashMap;

use itertools::Itertools;

use super::{Description, Edit, Kind, MARK, Object, field, is_primary, text};
use crate::proto::msgpack::{self, Encode, Reader, Token, encoded};
use crate::proto::{Code, Error, Result, SpaceId, UserId};
use crate::storage::schema::system;
use crate::storage::{Change, Database, FieldType, Savepoint, Space, Tuple, buckets};

const FIRST_USER_ID: u32 = 32;
const FIRST_SPACE_ID: u32 = 512;
/// Tarantool gives the ids from here on to spaces whose very definition is temporary.
const FIRST_UNRECORDED_ID: u32 = 1 << 30;
const SETUID_FIELD: usize = 3;

/// What a value in a row refers to.
#[derive(Clone, Copy)]
enum Reference {
    /// The user who owns an object, or has made a grant.
    Owner,
    To(Kind),
}

type Translate<'a> = &'a dyn Fn(Reference, &[u8]) -> Result<Vec<u8>>;

fn array(items: Vec<Vec<u8>>) -> Vec<u8> {
    encoded(|out| out.array(items.len()).raw(&items.concat()))
}

/// Gives `map` with other values. Anything but a map is left as it is.
fn with_values(map: &[u8], value: impl Fn(&str, &[u8]) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Ok(len) = Reader::new(map).map() else { return Ok(map.into()) };
    let mut out = Vec::new();
    out.map(len as usize);
    for (key, old) in msgpack::pairs(map) {
        out.raw(key).raw(&value(Reader::new(key).text().unwrap_or_default(), old)?);
    }
    Ok(out)
}

/// The options of a space, a field or an index.
fn translated_options(options: &[u8], translate: Translate) -> Result<Vec<u8>> {
    let function = |id: &[u8]| translate(Reference::To(Kind::Function), id);
    let parent = |key: &str, value: &[u8]| match key {
        "space" => translate(Reference::To(Kind::Space), value),
        _ => Ok(value.into()),
    };
    with_values(options, |key, value| match key {
        "func" | "default_func" => function(value),
        "constraint" => with_values(value, |_, id| function(id)),
        "foreign_key" => with_values(value, |_, key| with_values(key, parent)),
        _ => Ok(value.into()),
    })
}

/// What a grant is on, if that has a name.
pub(super) fn granted_kind(grant: &[u8]) -> Option<Kind> {
    match text(grant, 2) {
        "space" => Some(Kind::Space),
        "function" => Some(Kind::Function),
        "sequence" => Some(Kind::Sequence),
        "user" | "role" => Some(Kind::User),
        _ => None,
    }
}

fn translated(kind: Kind, row: &[u8], translate: Translate) -> Result<Vec<Vec<u8>>> {
    let to = |kind, value| translate(Reference::To(kind), value);
    let translate_field = |(position, value)| match (kind, position) {
        (Kind::Grant, 0) => translate(Reference::Owner, value),
        (kind, 1) if kind.is_named() => translate(Reference::Owner, value),
        (Kind::Space, 5) | (Kind::Index, 4) => translated_options(value, translate),
        (Kind::Space, 6) => {
            let fields = msgpack::items(value).map(|it| translated_options(it, translate));
            fields.try_collect().map(array)
        }
        (Kind::Index | Kind::IndexFunction | Kind::SpaceSequence | Kind::Truncation, 0) => {
            to(Kind::Space, value)
        }
        (Kind::IndexFunction, 2) => to(Kind::Function, value),
        (Kind::SpaceSequence, 1) => to(Kind::Sequence, value),
        (Kind::Grant, 1) => to(Kind::User, value),
        (Kind::Grant, 3) => granted_kind(row).map_or(Ok(value.into()), |kind| to(kind, value)),
        _ => Ok(value.into()),
    };
    msgpack::items(row).enumerate().map(translate_field).collect()
}

pub(super) fn number(value: &[u8]) -> Option<u32> {
    Reader::new(value).uint().ok()
}

/// The spaces in which a node has its schema.
pub struct Tables<'a> {
    spaces: [Option<&'a Space>; Kind::ALL.len()],
    /// These names take the place of those in the spaces.
    earlier: HashMap<(Kind, u32), String>,
}

impl<'a> Tables<'a> {
    pub fn new(named: impl Fn(&str) -> Option<&'a Space>) -> Self {
        Self { spaces: Kind::ALL.map(|kind| named(kind.table())), earlier: HashMap::new() }
    }

    pub fn of(database: &'a Database) -> Self {
        Self::new(|name| database.latest_space(name))
    }

    pub(super) fn table(&self, kind: Kind) -> Result<&'a Space> {
        self.spaces[kind as usize].ok_or_else(|| {
            Code::NO_SUCH_SPACE.error(format!("Space '{}' does not exist", kind.table()))
        })
    }

    pub(super) fn rows(&self, kind: Kind) -> impl Iterator<Item = &'a Tuple> + use<'a> {
        self.spaces[kind as usize].into_iter().flat_map(Space::tuples)
    }

    fn with_id(&self, kind: Kind, id: u32) -> Option<&'a Tuple> {
        self.spaces[kind as usize]?.get(Vec::new().array(1).uint(id))
    }

    fn with_name(&self, kind: Kind, name: &[u8]) -> Option<&'a Tuple> {
        let index = self.spaces[kind as usize]?.index_called(Some("name")).ok()?;
        index.get(&index.order.exact(Vec::new().array(1).raw(name)).ok()?)
    }

    fn name_of(&self, kind: Kind, id: u32) -> Option<&str> {
        let earlier = self.earlier.get(&(kind, id)).map(String::as_str);
        earlier.or_else(|| Some(text(self.with_id(kind, id)?.bytes(), 2)))
    }

    pub(super) fn object(&self, kind: Kind, row: &Tuple) -> Object {
        let name = |reference, id: &[u8]| {
            let kind = if let Reference::To(kind) = reference { kind } else { Kind::User };
            let name = number(id).and_then(|id| self.name_of(kind, id));
            Ok(name.map_or_else(|| id.into(), |name| encoded(|out| out.str(name))))
        };
        let fields = translated(kind, row.bytes(), &name).expect("naming cannot fail");
        Object::new(kind, array(fields))
    }

    /// It leaves out what every node has by itself.
    pub fn describe(&self) -> Description {
        let is_shared = |kind: Kind, row: &[u8]| {
            let id = number(field(row, 0)).unwrap_or_default();
            match kind {
                Kind::User => id >= FIRST_USER_ID,
                Kind::Function => text(row, 4) != "SQL_BUILTIN",
                Kind::Space | Kind::Index | Kind::IndexFunction | Kind::SpaceSequence => {
                    !system::contains(SpaceId(id))
                        && id < FIRST_UNRECORDED_ID
                        && self.name_of(Kind::Space, id) != Some(buckets::NAME)
                }
                Kind::Mark => text(row, 0).starts_with(MARK),
                Kind::Truncation => false,
                Kind::Sequence | Kind::ShardingKey | Kind::ShardingFunction | Kind::Grant => true,
            }
        };
        let rows = Kind::ALL.into_iter().flat_map(|kind| self.rows(kind).map(move |it| (kind, it)));
        let shared = rows.filter(|(kind, row)| is_shared(*kind, row.bytes()));
        Description(shared.map(|(kind, row)| self.object(kind, row)).collect())
    }

    /// Gives the id for a name. Any other value, such as that for all objects of a kind, is left as it is.
    fn id_for(&self, reference: Reference, name: &[u8]) -> Result<Vec<u8>> {
        let Ok(Token::Str(text @ [_, ..])) = Reader::new(name).token() else {
            return Ok(name.into());
        };
        let kind = if let Reference::To(kind) = reference { kind } else { Kind::User };
        match (self.with_name(kind, name), reference) {
            (Some(row), _) => Ok(field(row.bytes(), 0).into()),
            (None, Reference::Owner) => Ok(encoded(|out| out.uint(UserId::ADMIN.0))),
            (None, _) => Err(missing(kind, &String::from_utf8_lossy(text))),
        }
    }

    /// This node's row with the key of `object`.
    pub(super) fn find(&self, object: &Object) -> Option<&'a Tuple> {
        let (kind, row) = (object.kind, &object.row[..]);
        if kind.is_named() {
            return self.with_name(kind, field(row, 2));
        }
        let table = self.spaces[kind as usize]?;
        if kind == Kind::Index && !is_primary(row) {
            let space = self.id_for(Reference::To(Kind::Space), field(row, 0)).ok()?;
            let key: Vec<u8> = encoded(|out| out.array(2).raw(&space).raw(field(row, 2)));
            let index = table.index_called(Some("name")).ok()?;
            return index.get(&index.order.exact(&key).ok()?);
        }
        let lenient = |to, name: &[u8]| self.id_for(to, name).or(Ok(msgpack::NIL.into()));
        let local = array(translated(kind, row, &lenient).ok()?);
        let primary = table.primary().ok()?;
        let mut key = Vec::new();
        primary.order.put_key_of(&local, &mut key);
        primary.get(&primary.order.exact(&key).ok()?)
    }

    /// The id that `object` prefers, or else the next that is free.
    fn free_id(&self, object: &Object) -> u32 {
        let (kind, preferred) = (object.kind, number(field(&object.row, 0)).unwrap_or_default());
        let first = match kind {
            Kind::User => FIRST_USER_ID,
            Kind::Space => FIRST_SPACE_ID,
            _ => 1,
        };
        if self.with_id(kind, preferred).is_none() {
            return preferred;
        }
        let ids = self.rows(kind).filter_map(|row| number(field(row.bytes(), 0)));
        ids.filter(|id| *id < FIRST_UNRECORDED_ID).map(|id| id + 1).fold(first, u32::max)
    }

    /// The row that this node is to have for `object`, in the place of `existing`.
    pub(super) fn row_for(&self, object: &Object, existing: Option<&Tuple>) -> Result<Vec<u8>> {
        let (kind, row, existing) = (object.kind, &object.row[..], existing.map(Tuple::bytes));
        let own_id: Vec<u8> = match existing {
            Some(existing) => field(existing, 0).into(),
            None if kind.is_named() => encoded(|out| out.uint(self.free_id(object))),
            None => Vec::new(),
        };
        let translate = |reference, name: &[u8]| match reference {
            Reference::To(Kind::Space) if kind == Kind::Space && name == field(row, 2) => {
                Ok(own_id.clone())
            }
            _ => self.id_for(reference, name),
        };
        let mut fields = translated(kind, row, &translate)?;
        if fields.len() <= SETUID_FIELD && kind <= Kind::Index {
            return Err(Error::invalid_msgpack("a definition is too short"));
        }
        match (kind, existing) {
            (_, Some(existing)) if kind.is_named() || kind == Kind::Index => {
                (fields[0], fields[1]) = (own_id, field(existing, 1).into())
            }
            (_, None) if kind.is_named() => fields[0] = own_id,
            (Kind::Index, None) => fields[1] = self.free_index_id(&fields[0], &fields[1]),
            _ => {}
        }
        // Its stand-in owner has rights that the real one may have lacked.
        if kind == Kind::Function && self.with_name(Kind::User, field(row, 1)).is_none() {
            fields[SETUID_FIELD] = encoded(|out| out.uint(0u8));
        }
        let lacking = self.table(kind)?.def.fields.iter().skip(fields.len());
        fields.extend(lacking.take_while(|it| !it.is_nullable).map(|field| {
            encoded(|out| match field.kind {
                FieldType::Array => out.array(0),
                FieldType::Map => out.map(0),
                FieldType::String => out.str(""),
                _ => out.uint(0u8),
            })
        }));
        Ok(array(fields))
    }

    fn free_index_id(&self, space: &[u8], preferred: &[u8]) -> Vec<u8> {
        let own =
            self.rows(Kind::Index).filter(|row| number(field(row.bytes(), 0)) == number(space));
        let taken: Vec<_> = own.filter_map(|row| number(field(row.bytes(), 1))).collect();
        match number(preferred).filter(|id| taken.contains(id)).and(taken.last()) {
            Some(last) => encoded(|out| out.uint(last + 1)),
            None => preferred.into(),
        }
    }
}

pub(super) fn missing(kind: Kind, name: &str) -> Error {
    match kind {
        Kind::User => Code::NO_SUCH_USER.error(format!("User '{name}' is not found")),
        Kind::Function => Code::NO_SUCH_FUNCTION.error(format!("Function '{name}' does not exist")),
        Kind::Sequence => Code::NO_SUCH_SEQUENCE.error(format!("Sequence '{name}' does not exist")),
        _ => Code::NO_SUCH_SPACE.error(format!("Space '{name}' does not exist")),
    }
}

/// What has been written to a router's `database` since `start`, as a change of the cluster's schema.
pub fn edits_since(database: &Database, start: &Savepoint) -> Result<Vec<Edit>> {
    let (mut tables, mut edits) = (Tables::of(database), Vec::new());
    // It goes backwards, so that each row gets the names of its own moment.
    for change in database.changes_since(start).rev() {
        let Change::Tuple { space, old, new } = change else { continue };
        let Some(row) = new.as_ref().or(old.as_ref()) else { continue };
        let is_its_table = |kind: &Kind| tables.table(*kind).is_ok_and(|it| it.def.id == *space);
        let kind = match (Kind::ALL.into_iter().find(is_its_table), *space, new) {
            // Each node keeps these by itself.
            (_, system::SEQUENCE_DATA | system::TRUNCATE, None) => continue,
            (Some(Kind::Mark), ..) if text(row.bytes(), 0) == "max_id" => continue,
            (Some(kind), ..) if kind != Kind::Mark => kind,
            _ => {
                let name = database.space(*space).map_or("", |space| &space.def.name);
                return Err(Code::UNSUPPORTED.error(format!(
                    "A router changes only spaces, indexes, sequences, functions, users and grants; write to '{name}' on the master of each replica set"
                )));
            }
        };
        let after = new.as_ref().map(|row| tables.object(kind, row));
        if let Some(old) = old.as_ref().filter(|_| kind.is_named()) {
            let id = number(field(old.bytes(), 0)).unwrap_or_default();
            tables.earlier.insert((kind, id), text(old.bytes(), 2).into());
        }
        let before = old.as_ref().filter(|_| kind != Kind::Truncation);
        edits.push(Edit { old: before.map(|row| tables.object(kind, row)), new: after });
    }
    edits.reverse();
    Ok(edits)
}
