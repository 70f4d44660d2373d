//! A space as a server has it: reading that from the system spaces, describing it, and counting its tuples.

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::tuples::{as_array, matching};
use super::{Place, Session};
use crate::proto::msgpack::{self, EMPTY_ARRAY, Encode, NIL, Reader, Token, encoded};
use crate::proto::{self, Code, IndexId, Kind, Query, SpaceId};
use crate::sharding::schema::SHARDING_KEYS;
use crate::storage::schema::{Binding, IndexDef, Scope, SpaceDef, system};
use crate::storage::{FieldType, Part, Tuple};
use crate::typed::{ErrorKind, Result};

/// This is the key of the offset in the body of a SELECT.
const OFFSET_KEY: u64 = 0x13;
const COUNT: &str = "local space, index, key, iterator = ...
index = box.space[space].index[index]
return index and index:count(key, {iterator = iterator}) or 0";

pub struct Definition {
    pub def: SpaceDef,
    /// Each has its row of `_index`.
    pub indexes: Vec<(IndexDef, Tuple)>,
    /// The outer `None` means that this user may not know.
    pub sequence: Option<Option<Binding>>,
    /// The server is a router, and fills in the field of the index with this name.
    pub shard_index: Option<String>,
    collations: Vec<Tuple>,
}

/// What `lycosa spaces` and `lycosa describe` show.
#[derive(Debug, Serialize)]
pub struct SpaceReport {
    /// It is this server's own.
    pub id: u32,
    /// Its name.
    pub name: String,
    /// It is `None` if this user may not count them.
    pub rows: Option<u64>,
    /// Words such as "synchronous".
    pub properties: Vec<String>,
    /// They are in the order of a tuple.
    pub fields: Vec<FieldReport>,
    /// The primary one is first.
    pub indexes: Vec<IndexReport>,
}

/// One field of a space's format.
#[derive(Debug, Serialize)]
pub struct FieldReport {
    /// Its name.
    pub name: String,
    /// Its type.
    #[serde(rename = "type")]
    pub kind: String,
    /// It may be null.
    pub optional: bool,
    /// A sequence fills it in.
    pub auto_increment: bool,
    /// This is in the form of `lycosa export`.
    pub default: Option<String>,
}

/// One index of a space.
#[derive(Debug, Serialize)]
pub struct IndexReport {
    /// Its name.
    pub name: String,
    /// TREE, HASH, BITSET or RTREE.
    #[serde(rename = "type")]
    pub kind: String,
    /// No two tuples have one key.
    pub unique: bool,
    /// Each is a field's name, with any path, collation and order.
    pub parts: Vec<String>,
}

impl Definition {
    pub fn primary_part(&self) -> Option<&Part> {
        self.indexes.first().and_then(|(index, _)| index.parts.first())
    }

    /// Gives a space whose fields are the parts of an index, so that a key can be read like a tuple.
    pub fn of_key(&self, index: IndexId) -> Result<Self> {
        let index = self.indexes.iter().map(|(index, _)| index).find(|it| it.id == index);
        let parts = index.into_iter().flat_map(|it| it.parts.iter().map(move |part| (it, part)));
        let format = Json::from_iter(parts.map(|(index, part)| {
            let (name, kind) = (self.describe_part(index, part), part.kind.unsized_form());
            json!({"name": name, "type": kind.to_string(), "is_nullable": part.is_nullable})
        }));
        let row = json!([self.def.id.0, self.def.owner.0, self.def.name, "memtx", 0, {}, format]);
        let def = SpaceDef::parse(&Tuple::new(&msgpack::serialize(&row)))?;
        let (indexes, shard_index, collations) = Default::default();
        Ok(Self { def, indexes, sequence: Some(None), shard_index, collations })
    }

    pub fn is_generated(&self, field: usize) -> bool {
        let first = self.primary_part().map(|part| part.field);
        self.sequence.iter().flatten().any(|it| it.field().or(first) == Some(field as u32))
    }

    /// Whether the router fills this field in.
    pub fn is_bucket(&self, field: usize) -> bool {
        let index = self.indexes.iter().find(|(it, _)| self.shard_index.as_ref() == Some(&it.name));
        index.is_some_and(|(index, _)| index.parts.iter().any(|part| part.field as usize == field))
    }

    /// Whether a row may come without a value for this field.
    pub fn may_omit(&self, field: usize) -> bool {
        let Some(def) = self.def.fields.get(field) else { return true };
        let may_be_generated = self.sequence.is_none()
            && FieldType::Integer.contains(def.kind)
            && self.primary_part().is_some_and(|part| part.field as usize == field);
        def.is_nullable
            || def.default.is_some()
            || self.def.default_functions.iter().any(|it| it.field as usize == field)
            || self.is_generated(field)
            || may_be_generated
            || self.is_bucket(field)
    }

    pub fn field_names(&self) -> String {
        match self.def.fields.is_empty() {
            true => "[1], [2] and so on".into(),
            false => self.def.fields.iter().map(|field| &field.name).join(", "),
        }
    }

    fn describe_part(&self, index: &IndexDef, part: &Part) -> String {
        let mut text = match index.function {
            Some(_) => format!("value {} of its function", part.field + 1),
            None => super::cells::name_of(&self.def, part.field as usize).into_owned(),
        };
        text.extend(part.path.iter().map(ToString::to_string));
        let collation = part.collation.as_ref().and_then(|it| with_id(&self.collations, it.id));
        if let Some(Token::Str(name)) = collation.map(|row| row.field(1)) {
            text += &format!(" collate {}", String::from_utf8_lossy(name));
        }
        text + if part.is_descending { " desc" } else { "" }
    }

    fn report(&self, rows: Option<u64>, sharding_key: Option<Vec<String>>) -> SpaceReport {
        let def = &self.def;
        let properties = [
            (def.is_synchronous, "synchronous"),
            (def.is_asynchronous, "asynchronous"),
            (def.is_local, "local"),
            (def.scope == Scope::Temporary, "temporary"),
        ];
        let properties = properties.into_iter().filter(|(is_so, _)| *is_so);
        let sharding = sharding_key.map(|key| format!("sharded by {}", key.join(",")));
        let expiry =
            def.expiry_field.map(|at| format!("expires by {}", def.fields[at as usize].name));
        let fields = def.fields.iter().enumerate().map(|(at, field)| FieldReport {
            name: field.name.clone(),
            kind: field.kind.to_string(),
            optional: field.is_nullable,
            auto_increment: self.is_generated(at),
            default: field.default.as_deref().map(super::show),
        });
        let indexes = self.indexes.iter().map(|(index, _)| IndexReport {
            name: index.name.clone(),
            kind: index.kind.to_string(),
            unique: index.is_unique,
            parts: index.parts.iter().map(|part| self.describe_part(index, part)).collect(),
        });
        SpaceReport {
            id: def.id.0,
            name: def.name.clone(),
            rows,
            properties: properties
                .map(|(_, word)| word.into())
                .chain(sharding)
                .chain(expiry)
                .collect(),
            fields: fields.collect(),
            indexes: indexes.collect(),
        }
    }
}

fn with_id(rows: &[Tuple], id: u32) -> Option<&Tuple> {
    rows.iter().find(|row| row.field(0) == Token::Uint(id.into()))
}

/// Gives `None` in the place of a refusal for lack of rights.
pub fn if_allowed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::AccessDenied => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Session {
    /// Gives what this user may see of a system space: all of it, or the rows whose first field is `id`.
    pub(super) async fn system_rows(
        &mut self,
        space: SpaceId,
        id: Option<u32>,
    ) -> Result<Vec<Tuple>> {
        // Tarantool 2.6 has no view of the sequences' bindings.
        let view = system::view_of(space).filter(|_| space != system::SPACE_SEQUENCE);
        let key = id.map_or(EMPTY_ARRAY.to_vec(), |id| encoded(|out| out.array(1).uint(id)));
        let iterator = if id.is_some() { Query::EQ } else { Query::ALL };
        let query =
            Query { iterator, ..Query::by_key(view.unwrap_or(space), IndexId::PRIMARY, &key) };
        let rows = self.ask(Kind::SELECT, |out| query.encode_body(out)).await?;
        Ok(rows.iter().map(|row| Tuple::new(row)).collect())
    }

    pub(super) async fn user_spaces(&mut self) -> Result<Vec<SpaceDef>> {
        let rows = self.system_rows(system::SPACE, None).await?;
        let mut spaces = rows.iter().map(SpaceDef::parse).collect::<proto::Result<Vec<_>>>()?;
        spaces.retain(|space| !system::contains(space.id));
        Ok(spaces)
    }

    pub(super) async fn definition(&mut self, name: &str) -> Result<Definition> {
        let SpaceId(id) = self.space_id(name).await?;
        let row = self.system_rows(system::SPACE, Some(id)).await?.pop();
        let def = SpaceDef::parse(&row.ok_or_else(|| self.no_such_space(name))?)?;
        let indexes = self.system_rows(system::INDEX, Some(id)).await?;
        // There are hundreds of collations, which few spaces need.
        let collations =
            match indexes.iter().all(|row| IndexDef::parse(row, &def, |_| None).is_ok()) {
                true => Vec::new(),
                false => self.system_rows(system::COLLATION, None).await?,
            };
        let indexes = indexes
            .into_iter()
            .map(|row| Ok((IndexDef::parse(&row, &def, |id| with_id(&collations, id))?, row)))
            .collect::<Result<_>>()?;
        let sequence = if_allowed(self.system_rows(system::SPACE_SEQUENCE, Some(id)).await)?;
        let sequence = sequence.map(|rows| rows.first().and_then(|row| Binding::parse(row).ok()));
        let shard_index = self.remote.ballot().await?.shard_index;
        Ok(Definition { def, indexes, sequence, shard_index, collations })
    }

    /// The fields that `_ddl_sharding_key` names for a space.
    pub(super) async fn sharding_key(&mut self, space: &str) -> Result<Option<Vec<String>>> {
        match self.select_json((SHARDING_KEYS, None), &json!([space])).await {
            Err(error)
                if matches!(error.kind(), ErrorKind::NoSuchSpace | ErrorKind::AccessDenied) =>
            {
                Ok(None)
            }
            rows => Ok(rows?.pop().and_then(|row| serde_json::from_value(row[1].clone()).ok())),
        }
    }

    /// It may be a system space too.
    pub async fn describe(&mut self, name: &str) -> Result<SpaceReport> {
        let space = self.definition(name).await?;
        let rows = match space.indexes.is_empty() {
            true => Some(0),
            false => match self.count_at_once((name, None), Query::ALL, EMPTY_ARRAY).await {
                // A router cannot count a space that is not sharded, or while a replica set is down.
                Err(_) if space.shard_index.is_some() => None,
                count => if_allowed(count)?,
            },
        };
        Ok(space.report(rows, self.sharding_key(name).await?))
    }

    /// Describes each user space that this user may see, in the order of their names.
    pub async fn spaces(&mut self) -> Result<Vec<SpaceReport>> {
        let mut reports = Vec::new();
        for name in self.user_spaces().await?.into_iter().map(|space| space.name).sorted() {
            match self.describe(&name).await {
                Err(error) if error.kind() == ErrorKind::NoSuchSpace => {}
                report => reports.push(report?),
            }
        }
        Ok(reports)
    }

    /// Counts what [`select`](Self::select) would give.
    pub async fn count(
        &mut self,
        place: Place<'_>,
        iterator: Option<u8>,
        key: &[u8],
    ) -> Result<u64> {
        let key = as_array(key);
        let iterator = iterator.unwrap_or(matching(&key));
        match self.count_at_once(place, iterator, &key).await {
            // A router would fetch all the tuples before each offset.
            Err(error)
                if error.kind() == ErrorKind::AccessDenied
                    && self.remote.ballot().await?.shard_index.is_none() =>
            {
                self.count_by_offsets(place, iterator, &key).await
            }
            count => count,
        }
    }

    /// Bisects for the first offset at which there is no tuple. That takes only the right to read the space.
    async fn count_by_offsets(
        &mut self,
        place: Place<'_>,
        iterator: u8,
        key: &[u8],
    ) -> Result<u64> {
        let (space, index) = self.locate(place).await?;
        let query = Query { space, index, iterator, limit: 1, key };
        let (mut least, mut most) = (0, u32::MAX);
        while least < most {
            let offset = least.midpoint(most);
            let found = self.ask(Kind::SELECT, |out| {
                let start = out.len();
                query.encode_body(out);
                msgpack::extend_map(start, out).uint(OFFSET_KEY).uint(offset);
            });
            match found.await?.is_empty() {
                true => most = offset,
                false => least = offset + 1,
            }
        }
        Ok(least.into())
    }

    /// This takes the right to call a function, or on Tarantool to run Lua.
    async fn count_at_once(&mut self, place: Place<'_>, iterator: u8, key: &[u8]) -> Result<u64> {
        let (space, index) = self.locate(place).await?;
        let reply = if self.remote.ballot().await?.is_lycosa {
            let method = format!("box.space[{space}].index[{}]:count", index.0);
            let arguments: Vec<u8> = encoded(|out| out.array(2).raw(key).uint(iterator));
            self.ask(Kind::CALL, |out| proto::encode_call(&method, &arguments, out)).await?
        } else {
            let arguments: Vec<u8> =
                encoded(|out| out.array(4).uint(space.0).uint(index.0).raw(key).uint(iterator));
            self.ask(Kind::EVAL, |out| proto::encode_eval(COUNT, &arguments, out)).await?
        };
        let count = reply.first().map_or(NIL, Vec::as_slice);
        Ok(Reader::new(count).uint().map_err(|_| {
            Code::PROTOCOL.error(format!("the server gave {} for a count", msgpack::Preview(count)))
        })?)
    }
}
