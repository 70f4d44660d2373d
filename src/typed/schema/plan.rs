//! From a declaration and what exists to the writes that are missing.

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::existing::{Existing, field_at, number, with_field};
use super::{Field, Grant, IndexSchema, Part, Schema, SpaceSchema, Subject, User};
use crate::proto::auth::{self, PasswordHash};
use crate::proto::msgpack::{self, Encode, Token, encoded};
use crate::proto::{Code, Dml, IndexId, Operations, SpaceId, Write};
use crate::storage::schema::{EXPIRE_BY, Privileges, Scope, SpaceDef, system};
use crate::storage::{FieldType, Tuple, expiry};
use crate::typed::{Error, ErrorKind, Result};

const FIRST_SPACE_ID: u32 = 512;
/// Tarantool gives the ids from here on to spaces whose very definition is temporary.
const FIRST_UNRECORDED_ID: u32 = 1 << 30;
pub(super) const FIRST_USER_ID: u32 = 32;
const PUBLIC_ROLE: u32 = 2;
const AUTH_FIELD: usize = 4;

pub(super) struct Plan {
    /// With the effect of `writes`.
    pub existing: Existing,
    pub writes: Vec<Dml<'static>>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Declaration,
    /// It may make a space stricter too.
    Migration,
    /// A migration is about to fill the new fields, so they are optional for now.
    Filling,
}

impl Schema {
    /// None if all of it exists. After any number of them, planning again gives the rest.
    pub(crate) fn plan(&self, existing: &Existing) -> Result<Vec<Dml<'static>>> {
        Ok(self.plan_for(Purpose::Declaration, existing)?.writes)
    }

    pub(super) fn plan_for(&self, purpose: Purpose, existing: &Existing) -> Result<Plan> {
        let mut plan = Plan { purpose, ..Plan::new(existing.clone()) };
        for space in &self.spaces {
            plan.space(space)
                .map_err(|error| error.within(format_args!("space '{}'", space.name)))?;
        }
        for user in &self.users {
            plan.user(user).map_err(|error| error.within(format_args!("user '{}'", user.name)))?;
        }
        Ok(plan)
    }

    pub(crate) async fn carry_out<
        E: Future<Output = Result<Existing>>,
        W: Future<Output = Result<()>>,
    >(
        &self,
        existing: impl Fn() -> E,
        write: impl Fn(Dml<'static>) -> W,
    ) -> Result<()> {
        let advise = |error: Error| {
            match error.is(Code::FIELD_MISSING) {
            true => error.advising(
                "a new field of a space that has rows must be optional, or be declared and filled by a migration",
            ),
            false => error,
        }
        };
        carry_out(|existing| self.plan(existing), existing, write).await.map_err(advise)
    }
}

/// Plans and writes, and again if another process has made some of the same meanwhile.
pub async fn carry_out<E: Future<Output = Result<Existing>>, W: Future<Output = Result<()>>>(
    plan: impl Fn(&Existing) -> Result<Vec<Dml<'static>>>,
    existing: impl Fn() -> E,
    write: impl Fn(Dml<'static>) -> W,
) -> Result<()> {
    let mut refused = Vec::new();
    'round: loop {
        for dml in plan(&existing().await?)? {
            match write(dml.clone()).await {
                // The same again is no race, but rows that do not fit a new unique index.
                Err(error)
                    if error.kind() == ErrorKind::DuplicateKey && !refused.contains(&dml) =>
                {
                    refused.push(dml);
                    continue 'round;
                }
                written => written?,
            }
        }
        return Ok(());
    }
}

fn invalid(problem: impl Into<Box<str>>) -> Error {
    Error::new(ErrorKind::Invalid, problem)
}

pub(super) fn mismatch(problem: String) -> Error {
    Error::new(
        ErrorKind::SchemaMismatch,
        format!("{problem}; correct the declaration, or migrate what exists"),
    )
}

impl Plan {
    pub fn new(existing: Existing) -> Self {
        Self { existing, writes: Vec::new(), purpose: Purpose::Declaration }
    }

    /// Later releases have more fields in some system spaces, and all may be empty.
    pub fn padded(&self, space: SpaceId, fields: impl Serialize) -> Result<Tuple> {
        let fields = msgpack::serialize(&fields);
        let def =
            self.existing.about(system::SPACE, space.0).next().map(SpaceDef::parse).transpose()?;
        let count = msgpack::items(&fields).count();
        let more: Vec<_> =
            def.iter().flat_map(|def| &def.fields).skip(count).map(|field| field.kind).collect();
        let mut tuple = Vec::new();
        tuple.array(count + more.len());
        msgpack::items(&fields).for_each(|field| _ = tuple.raw(field));
        for kind in more {
            match kind {
                FieldType::Array => tuple.array(0),
                FieldType::Map => tuple.map(0),
                FieldType::String => tuple.str(""),
                _ => tuple.uint(0u8),
            };
        }
        Ok(Tuple::new(&tuple))
    }

    pub fn insert(&mut self, space: SpaceId, fields: impl Serialize) -> Result<Tuple> {
        let tuple = self.padded(space, fields)?;
        self.put(space, None, tuple.clone());
        Ok(tuple)
    }

    /// Writes `new` in the place of `old`.
    pub fn put(&mut self, space: SpaceId, old: Option<&Tuple>, new: Tuple) {
        let tuple = new.bytes().to_vec().into();
        let write = if old.is_some() { Write::Replace { tuple } } else { Write::Insert { tuple } };
        self.writes.push(Dml { space, write });
        self.existing.put(space, old, new);
    }

    /// Changes one field of a tuple whose key is its first.
    pub fn update(
        &mut self,
        space: SpaceId,
        old: &Tuple,
        field: usize,
        operation: (&str, &[u8]),
        result: &[u8],
    ) -> Tuple {
        let list = encoded(|out| {
            out.array(1).array(3).str(operation.0).uint(field as u64).raw(operation.1)
        });
        let (key, operations) =
            (encoded(|out| out.array(1).raw(field_at(old, 0))), Operations { list, index_base: 0 });
        self.writes
            .push(Dml { space, write: Write::Update { index: IndexId::PRIMARY, key, operations } });
        let new = with_field(old, field, result);
        self.existing.put(space, Some(old), new.clone());
        new
    }

    fn next_id(&self, space: SpaceId, first: u32) -> u32 {
        let ids = self.existing.of(space).filter_map(|tuple| number(tuple, 0));
        let next =
            ids.filter(|id| *id < FIRST_UNRECORDED_ID).map(|id| id + 1).fold(first, u32::max);
        let is_own = |id: &u32| self.existing.master.is_none_or(|master| master.owns(*id));
        (next..).find(is_own).unwrap_or(next)
    }

    fn space(&mut self, space: &SpaceSchema) -> Result<()> {
        space.mistake.clone().map_or(Ok(()), Err)?;
        let aligned = self.aligned(space)?;
        let space = aligned.as_ref().unwrap_or(space);
        self.plain_space(self.with_bucket(space)?.as_ref().unwrap_or(space))
    }

    pub fn plain_space(&mut self, space: &SpaceSchema) -> Result<()> {
        let primary = space.primary.as_ref().ok_or_else(|| invalid("it needs a primary_key"))?;
        let tuple = match self.existing.named(system::SPACE, &space.name).cloned() {
            Some(tuple) => self.evolve(space, tuple)?,
            None => self.create_space(space)?,
        };
        let def = SpaceDef::parse(&tuple)?;
        if def.scope != space.scope {
            return Err(mismatch(
                format!("it is {:?}, not {:?}", def.scope, space.scope).to_lowercase(),
            ));
        }
        self.sharding_key(space, def.id)?;
        self.index(space, &def, primary, true)?;
        space.secondaries.iter().try_for_each(|index| self.index(space, &def, index, false))?;
        self.expiry_index(space, &def)?;
        if space.has_sequence
            && self.existing.about(system::SPACE_SEQUENCE, def.id.0).next().is_none()
        {
            let (name, owner) = (format!("{}_seq", space.name), self.existing.user);
            let id = self.id_or_insert(system::SEQUENCE, &name, 1, |id| {
                json!([id, owner, name, 1, 1, i64::MAX, 1, 0, false])
            })?;
            let path = primary.parts[0].path.as_ref().map_or("", |(path, _)| path);
            self.insert(
                system::SPACE_SEQUENCE,
                (def.id, id, true, space.field_of(&primary.parts[0])?.0, path),
            )?;
        }
        Ok(())
    }

    pub fn id_or_insert(
        &mut self,
        space: SpaceId,
        name: &str,
        first: u32,
        tuple: impl FnOnce(u32) -> Json,
    ) -> Result<u32> {
        if let Some(id) = self.existing.id_named(space, name) {
            return Ok(id);
        }
        let id = self.next_id(space, first);
        self.insert(space, tuple(id)).map(|_| id)
    }

    fn create_space(&mut self, space: &SpaceSchema) -> Result<Tuple> {
        // Tarantool 2.6 takes its next id from this counter, and fails if that one is in use.
        let counter = self.existing.named(system::SCHEMA, "max_id").cloned();
        let last = counter
            .as_ref()
            .and_then(|counter| number(counter, 1))
            .filter(|last| *last < FIRST_UNRECORDED_ID);
        let id = self.next_id(system::SPACE, last.map_or(0, |last| last + 1).max(FIRST_SPACE_ID));
        if let Some((counter, last)) = counter.zip(last) {
            self.update(
                system::SCHEMA,
                &counter,
                1,
                ("+", Vec::new().uint(id - last)),
                Vec::new().uint(id),
            );
        }
        let options = match space.scope {
            Scope::Replicated if space.is_synchronous.is_some() => {
                json!({"is_sync": space.is_synchronous})
            }
            _ if space.is_synchronous == Some(true) => {
                return Err(mismatch("a local or temporary space cannot be synchronous".into()));
            }
            Scope::Replicated => json!({}),
            Scope::Local => json!({"group_id": 1}),
            Scope::Temporary => json!({"temporary": true}),
        };
        let mut format: Vec<_> = space.fields.iter().map(Field::describe).collect();
        if let Some(at) = space.expiry_position()? {
            format[at][EXPIRE_BY] = json!(true);
        }
        self.insert(
            system::SPACE,
            (id, self.existing.user, &space.name, "memtx", 0, options, format),
        )
    }

    fn index(
        &mut self,
        space: &SpaceSchema,
        def: &SpaceDef,
        index: &IndexSchema,
        is_primary: bool,
    ) -> Result<()> {
        let (found, id) =
            self.place_of_index(def.id, Some(index.name.as_bytes()).filter(|_| !is_primary));
        let parts = index
            .parts
            .iter()
            .map(|part| self.describe(space, def, part))
            .collect::<Result<Vec<_>>>()?;
        let fields = (def.id, id, &index.name, "tree", json!({"unique": index.is_unique}), parts);
        let declared = self.existing.index_def(&Tuple::new(&msgpack::serialize(&fields)), def)?;
        let Some(found) = found else { return self.insert(system::INDEX, fields).map(drop) };
        self.compare_indexes(def, &self.existing.index_def(found, def)?, &declared)
    }

    /// Gives the index of this name, or with `None` the primary one, and the id that it has or is to get.
    pub fn place_of_index(&self, space: SpaceId, name: Option<&[u8]>) -> (Option<&Tuple>, u32) {
        let others = || self.existing.about(system::INDEX, space.0);
        let found = others().find(|tuple| match name {
            None => number(tuple, 1) == Some(0),
            Some(name) => tuple.field(2) == Token::Str(name),
        });
        let next = others().filter_map(|tuple| number(tuple, 1)).max().map_or(0, |last| last + 1);
        (found, found.and_then(|found| number(found, 1)).unwrap_or(next))
    }

    fn expiry_index(&mut self, space: &SpaceSchema, def: &SpaceDef) -> Result<()> {
        let Some(at) = space.expiry_position()? else { return Ok(()) };
        let indexes = self.existing.about(system::INDEX, def.id.0);
        let indexes: Vec<_> = indexes.map(|it| self.existing.index_def(it, def)).try_collect()?;
        let field = space.fields[at].name.as_str();
        match expiry::missing_index(&indexes, at as u32, field) {
            Some(name) => self.index(space, def, &IndexSchema::new(&name, false, [field]), false),
            None => Ok(()),
        }
    }

    fn describe(&self, space: &SpaceSchema, def: &SpaceDef, part: &Part) -> Result<Json> {
        let (number, field) = space.field_of(part)?;
        let kind = part.path.as_ref().map_or(field.kind.to_string(), |(_, kind)| kind.name());
        // A newer program may have made the field optional.
        let is_nullable = def.fields.get(number).map_or(field.is_nullable, |it| it.is_nullable);
        let mut described = json!({"field": number, "type": kind, "is_nullable": is_nullable});
        if let Some((path, _)) = &part.path {
            described["path"] = json!(path);
        }
        if let Some(name) = &part.collation {
            let id = self.existing.id_named(system::COLLATION, name);
            described["collation"] =
                json!(id.ok_or_else(|| invalid(format!("there is no collation '{name}'")))?);
        }
        Ok(described)
    }

    pub fn user(&mut self, user: &User) -> Result<()> {
        let hash =
            user.password.as_ref().map(|password| PasswordHash::of(password.expose()).to_base64());
        let auth = hash.as_ref().map_or(json!({}), |hash| json!({auth::METHOD: hash}));
        if let Some(found) = self.existing.named(system::USER, &user.name).cloned() {
            let auth = msgpack::serialize(&auth);
            if found.field(3) != Token::Str(b"user") {
                return Err(mismatch("it is a role".into()));
            }
            let stored =
                msgpack::items(found.bytes()).nth(AUTH_FIELD).map(msgpack::deserialize::<Json>);
            if hash.is_some()
                && stored
                    .and_then(Result::ok)
                    .is_none_or(|stored| stored[auth::METHOD] != json!(hash))
            {
                self.update(system::USER, &found, AUTH_FIELD, ("=", &auth), &auth);
            }
        }
        let owner = self.existing.user;
        let id = self.id_or_insert(system::USER, &user.name, FIRST_USER_ID, |id| {
            json!([id, owner, user.name, "user", auth])
        })?;
        // Only for a new user, or one whose creation was cut short: an operator may have disabled it since.
        let is_set_up = self.held(id, "role", PUBLIC_ROLE).or(self.held(id, "user", id)).is_some();
        if id >= FIRST_USER_ID && !is_set_up {
            self.allow(id, "universe", 0, Privileges::SESSION | Privileges::USAGE)?;
            self.allow(id, "role", PUBLIC_ROLE, Privileges::EXECUTE)?;
            self.allow(id, "user", id, Privileges::ALTER)?;
        }
        user.grants.iter().try_for_each(|grant| self.grant(id, grant))
    }

    fn grant(&mut self, user: u32, Grant { subject, privileges }: &Grant) -> Result<()> {
        let missing = |kind, name| invalid(format!("there is no {kind} '{name}' to grant"));
        let (kind, id) = match subject {
            Subject::Space(name) => (
                "space",
                self.existing
                    .id_named(system::SPACE, name)
                    .ok_or_else(|| missing("space", name))?,
            ),
            Subject::Role(name) => (
                "role",
                self.existing.id_named(system::USER, name).ok_or_else(|| missing("role", name))?,
            ),
            Subject::Function { name, is_setuid } => {
                let owner = self.existing.user;
                // A function without a body, as Tarantool records one that its application defines.
                let tuple = |id| {
                    json!([
                        id,
                        owner,
                        name,
                        u8::from(*is_setuid),
                        "LUA",
                        "",
                        "function",
                        [],
                        "any",
                        "none",
                        "none",
                        false,
                        false,
                        true,
                        ["LUA"]
                    ])
                };
                ("function", self.id_or_insert(system::FUNC, name, 1, tuple)?)
            }
        };
        self.allow(user, kind, id, *privileges)
    }

    fn held(&self, user: u32, kind: &str, object: u32) -> Option<&Tuple> {
        let is_it = |grant: &&Tuple| {
            (number(grant, 1), grant.field(2), number(grant, 3))
                == (Some(user), Token::Str(kind.as_bytes()), Some(object))
        };
        self.existing.of(system::PRIV).find(is_it)
    }

    fn allow(&mut self, user: u32, kind: &str, object: u32, privileges: Privileges) -> Result<()> {
        let old = self.held(user, kind, object).cloned();
        let held = old.as_ref().and_then(|old| number(old, 4)).unwrap_or(0);
        if held | privileges.bits() != held {
            let mut new = self.padded(
                system::PRIV,
                (self.existing.user, user, kind, object, held | privileges.bits()),
            )?;
            // The sixth field says which of the old bits the option credentials has given.
            if let Some(origins) = old.as_ref().and_then(|old| msgpack::items(old.bytes()).nth(5)) {
                let fields = Vec::from_iter(msgpack::items(new.bytes()).take(5).chain([origins]));
                new = Tuple::new(Vec::new().array(6).raw(&fields.concat()));
            }
            self.writes.push(Dml {
                space: system::PRIV,
                write: Write::Replace { tuple: new.bytes().to_vec().into() },
            });
            self.existing.put(system::PRIV, old.as_ref(), new);
        }
        Ok(())
    }
}

impl SpaceSchema {
    pub(super) fn expiry_position(&self) -> Result<Option<usize>> {
        let position = |name: &str| {
            let position = self.fields.iter().position(|field| field.name == name);
            position.ok_or_else(|| {
                invalid(format!("it is to expire by the field '{name}', which is not declared"))
            })
        };
        let first = self.primary.iter().flat_map(|index| index.parts.first());
        if self.has_sequence && first.map(|part| &part.field).eq(&self.expiry_field) {
            return Err(invalid(
                "its generated key is no time, so each row would expire at once; name another field",
            ));
        }
        self.expiry_field.as_deref().map(position).transpose()
    }

    fn field_of(&self, part: &Part) -> Result<(usize, &Field)> {
        let found = self.fields.iter().enumerate().find(|(_, field)| field.name == part.field);
        found.ok_or_else(|| {
            invalid(format!("an index names the field '{}', which is not declared", part.field))
        })
    }
}
