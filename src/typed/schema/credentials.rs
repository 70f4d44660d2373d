//! The writes that make users, roles and their rights what the option `credentials` says.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use tracing::info;

use super::User;
use super::existing::number;
use super::plan::{FIRST_USER_ID, PUBLIC_ROLE, Plan, mismatch};
use crate::config::{Config, Grantee, Target};
use crate::proto::msgpack::{self, Encode, Token, encoded};
use crate::proto::{Dml, UserId, Write};
use crate::storage::Tuple;
use crate::storage::schema::{Privileges, system};
use crate::typed::{Result, Transaction};

/// This is the object's id, or its name if it has none, as `_priv` has it.
type Object = Json;

impl Transaction<'_> {
    /// Gives the declared rights whose objects do not exist yet. Only with `revokes` does it take rights away.
    pub(crate) fn declare_credentials(
        &mut self,
        config: &Config,
        revokes: bool,
    ) -> Result<Vec<Target>> {
        let (mut plan, credentials) = (Plan::new(self.existing()?), &config.credentials);
        for name in credentials.roles.keys() {
            plan.role(name).map_err(|error| error.within(format_args!("role '{name}'")))?;
        }
        for (name, Grantee { password, .. }) in &credentials.users {
            let user = User { name: name.clone(), password: password.clone(), grants: Vec::new() };
            plan.user(&user).map_err(|error| error.within(format_args!("user '{name}'")))?;
        }
        let storage = config.shard_identity().map(|own| config.entries_of(&own).1.address.user());
        let mut missing = Vec::new();
        for (name, grantee) in credentials.roles.iter().chain(&credentials.users) {
            let is_shared = grantee.is_shared || storage == Some(name);
            plan.rights(name, grantee, revokes && !is_shared, &mut missing)?;
        }
        let is_named = plan.existing.named(system::SCHEMA, "replicaset_name").is_some();
        if let Some(name) = config.replicaset_name.as_ref().filter(|_| !is_named) {
            let tuple = encoded(|out| out.array(2).str("replicaset_name").str(name));
            plan.writes.push(Dml { space: system::SCHEMA, write: Write::Replace { tuple } });
        }
        self.carry_out(plan.writes).map(|()| missing)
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
            "universe" => return Some(json!(0)),
            "space" => system::SPACE,
            "function" => system::FUNC,
            "sequence" => system::SEQUENCE,
            "role" => system::USER,
            _ => return Some(json!(name)),
        };
        self.existing.id_named(list, name).map(Json::from)
    }

    fn rights(
        &mut self,
        name: &str,
        grantee: &Grantee,
        revokes: bool,
        missing: &mut Vec<Target>,
    ) -> Result<()> {
        let id = self.existing.id_named(system::USER, name).expect("it has just been declared");
        // By the kind, and the object as text. Each has the object, the bits that are held, and those that are wanted.
        let mut rights = BTreeMap::<_, (Object, u32, u32)>::new();
        for row in self.existing.of(system::PRIV).filter(|row| number(row, 1) == Some(id)) {
            if let Some((kind, object)) = declarable(row) {
                let held = number(row, 4).unwrap_or_default();
                let kept = if revokes { held & innate(id, kind, &object) } else { held };
                rights.insert((kind, object.to_string()), (object, held, kept));
            }
        }
        for (target, privileges) in &grantee.rights {
            match self.object_of(target) {
                Some(object) => {
                    let entry = rights.entry((target.kind, object.to_string()));
                    entry.or_insert((object, 0, 0)).2 |= privileges.bits();
                }
                None => missing.push(target.clone()),
            }
        }
        for ((kind, _), (object, held, wanted)) in rights {
            if held & !wanted != 0 {
                info!(user = ?name, %kind, %object, "revoking a right that the option credentials lacks");
            }
            let write = match wanted {
                _ if wanted == held => continue,
                0 => Dml::delete(system::PRIV, msgpack::serialize(&(id, kind, object)).into()),
                _ => {
                    let row =
                        self.padded(system::PRIV, (self.existing.user, id, kind, object, wanted))?;
                    let tuple = row.bytes().to_vec().into();
                    Dml { space: system::PRIV, write: Write::Replace { tuple } }
                }
            };
            self.writes.push(write);
        }
        Ok(())
    }
}

/// Gives the kind and the object of a row of `_priv`, unless no declaration could name that.
fn declarable(row: &Tuple) -> Option<(&'static str, Object)> {
    let kind =
        Target::KINDS.into_iter().find(|kind| row.field(2) == Token::Str(kind.as_bytes()))?;
    let object: Object = msgpack::deserialize(msgpack::items(row.bytes()).nth(3)?).ok()?;
    (object != "" || matches!(kind, "lua_call" | "lua_eval" | "sql")).then_some((kind, object))
}

/// Gives the bits that a user or a role has without any declaration.
fn innate(grantee: u32, kind: &str, object: &Object) -> u32 {
    match kind {
        _ if grantee < FIRST_USER_ID && grantee != UserId::GUEST.0 => u32::MAX,
        "universe" => (Privileges::SESSION | Privileges::USAGE).bits(),
        "role" if *object == PUBLIC_ROLE => u32::MAX,
        _ => 0,
    }
}
