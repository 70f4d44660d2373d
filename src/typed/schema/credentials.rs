//! The writes that make users, roles and their rights what the option `credentials` says.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::User;
use super::existing::number;
use super::plan::{FIRST_USER_ID, Plan, mismatch};
use crate::config::{Config, Grantee, Target};
use crate::proto::msgpack::{self, Encode, Token, encoded};
use crate::proto::{self, Dml, Write};
use crate::storage::Tuple;
use crate::storage::schema::system;
use crate::typed::{Result, Transaction};

/// This is the object's id, or its name if it has none, as `_priv` has it.
type Object = Json;

/// A row of `_priv` may say in this field who has given which bits. Tarantool 3 keeps the same record.
const ORIGINS_FIELD: usize = 5;
const DECLARED: &str = "config";
const GRANTED: &str = "";

type Origins = BTreeMap<String, u32>;

/// What a declaration has done, and what it could not do yet.
#[derive(Default)]
pub struct Declared {
    pub missing: Vec<Target>,
    /// Each is in words.
    pub revoked: Vec<String>,
}

impl Transaction<'_> {
    /// Unless it `is_whole`, it only adds what is missing. Two masters whose files differ would otherwise undo each other for ever.
    pub(crate) fn declare_credentials(
        &mut self,
        config: &Config,
        is_whole: bool,
    ) -> Result<Declared> {
        let (mut plan, credentials) = (Plan::new(self.existing()?), &config.credentials);
        for name in credentials.roles.keys() {
            plan.role(name).map_err(|error| error.within(format_args!("role '{name}'")))?;
        }
        for (name, Grantee { password, .. }) in &credentials.users {
            let is_new = plan.existing.named(system::USER, name).is_none();
            let password = password.clone().filter(|_| is_whole || is_new);
            let user = User { name: name.clone(), password, grants: Vec::new() };
            plan.user(&user).map_err(|error| error.within(format_args!("user '{name}'")))?;
        }
        let mut declared = Declared::default();
        for (name, grantee) in credentials.roles.iter().chain(&credentials.users) {
            plan.rights(name, grantee, is_whole, &mut declared)?;
        }
        let is_named = plan.existing.named(system::SCHEMA, "replicaset_name").is_some();
        if let Some(name) = config.replicaset_name.as_ref().filter(|_| !is_named) {
            let tuple = encoded(|out| out.array(2).str("replicaset_name").str(name));
            plan.writes.push(Dml { space: system::SCHEMA, write: Write::Replace { tuple } });
        }
        self.carry_out(plan.writes).map(|()| declared)
    }
}

impl Plan {
    fn role(&mut self, name: &str) -> Result<()> {
        let found = self.existing.named(system::USER, name);
        if found.is_some_and(|found| found.field(3) != Token::Str(b"role")) {
            return Err(mismatch("it is a user".into()));
        }
        let owner = self.existing.user;
        let row = |id| json!([id, owner, name, "role", {}]);
        self.id_or_insert(system::USER, name, FIRST_USER_ID, row).map(drop)
    }

    fn object_of(&self, Target { kind, name }: &Target) -> Option<Object> {
        let list = match *kind {
            "universe" | "lua_eval" | "sql" => return Some(json!(0)),
            "space" => system::SPACE,
            "function" => system::FUNC,
            "sequence" => system::SEQUENCE,
            "role" => system::USER,
            _ => return Some(json!(name)),
        };
        self.existing.id_named(list, name).map(Json::from)
    }

    /// It takes away only what a declaration has given.
    fn rights(
        &mut self,
        name: &str,
        grantee: &Grantee,
        revokes: bool,
        declared: &mut Declared,
    ) -> Result<()> {
        let id = self.existing.id_named(system::USER, name).expect("it has just been declared");
        // By the kind, and the object as text. Each has the object, who has given what, and the bits that are declared.
        let mut rights = BTreeMap::new();
        for row in self.existing.of(system::PRIV).filter(|row| number(row, 1) == Some(id)) {
            let (kind, object, origins) = parse(row)?;
            let kept = origins.get(DECLARED).copied().filter(|_| !revokes).unwrap_or(0);
            rights.insert((kind, object.to_string()), (object, origins, kept));
        }
        for (target, privileges) in &grantee.rights {
            match self.object_of(target) {
                Some(object) => {
                    let entry = rights.entry((target.kind.into(), object.to_string()));
                    entry.or_insert((object, Origins::new(), 0)).2 |= privileges.bits();
                }
                None => declared.missing.push(target.clone()),
            }
        }
        let sum = |origins: &Origins| origins.values().fold(0, |sum, bits| sum | bits);
        for ((kind, _), (object, mut origins, wanted)) in rights {
            let held = sum(&origins);
            if origins.insert(DECLARED.into(), wanted).unwrap_or(0) == wanted {
                continue;
            }
            origins.retain(|_, bits| *bits != 0);
            if held & !sum(&origins) != 0 {
                declared.revoked.push(format!("a right of {name:?} on {kind} {object}"));
            }
            self.writes.push(match sum(&origins) {
                0 => Dml::delete(system::PRIV, msgpack::serialize(&(id, kind, object)).into()),
                bits => {
                    let row =
                        (self.existing.user, id, kind, object, bits, json!({"origins": origins}));
                    Dml {
                        space: system::PRIV,
                        write: Write::Replace { tuple: msgpack::serialize(&row).into() },
                    }
                }
            });
        }
        Ok(())
    }
}

/// Gives the kind, the object and the origins of a row of `_priv`. Whoever has last written it may not have kept the record.
fn parse(row: &Tuple) -> Result<(String, Object, Origins)> {
    let fields = Vec::from_iter(msgpack::items(row.bytes()).map(proto::loosely));
    let [_, _, Json::String(kind), object, held, ..] = &fields[..] else {
        return Err(mismatch("a row of _priv is malformed".into()));
    };
    let recorded =
        fields.get(ORIGINS_FIELD).and_then(|it| serde_json::from_value(it["origins"].clone()).ok());
    let (held, mut origins): (_, Origins) =
        (held.as_u64().unwrap_or_default() as u32, recorded.unwrap_or_default());
    origins.values_mut().for_each(|bits| *bits &= held);
    let unrecorded = origins.values().fold(held, |rest, bits| rest & !bits);
    *origins.entry(GRANTED.into()).or_default() |= unrecorded;
    Ok((kind.clone(), object.clone(), origins))
}
