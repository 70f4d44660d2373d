//! The `credentials` option: the users and roles that a writable node keeps as they are declared.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use toml::Value;

use super::Secret;
use super::keys::{Found, Keys, Mistake, by_id};
use super::values::{self, Parsed};
use crate::storage::schema::{MAX_USERS, Privileges};

const PERMISSIONS: [(&str, Privileges); 8] = [
    ("read", Privileges::READ),
    ("write", Privileges::WRITE),
    ("execute", Privileges::EXECUTE),
    ("session", Privileges::SESSION),
    ("usage", Privileges::USAGE),
    ("create", Privileges::CREATE),
    ("drop", Privileges::DROP),
    ("alter", Privileges::ALTER),
];
const BUILT_IN_ROLES: [&str; 3] = ["public", "replication", "super"];
/// Tarantool makes this role by itself. Here a storage gives the user of its `uri` the rest of it.
const SHARDING_ROLE: &str = "sharding";

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Credentials {
    pub users: BTreeMap<String, Grantee>,
    pub roles: BTreeMap<String, Grantee>,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Grantee {
    pub password: Option<Secret>,
    pub rights: BTreeMap<Target, Privileges>,
}

/// What a right is on. The name is empty where there is none.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    /// This is the word that `_priv` has.
    pub kind: &'static str,
    pub name: String,
}

impl Credentials {
    pub fn is_empty(&self) -> bool {
        self.users.is_empty() && self.roles.is_empty()
    }
}

impl Grantee {
    fn allow(&mut self, kind: &'static str, name: &str, privileges: Privileges) {
        let held = self.rights.entry(Target { kind, name: name.into() }).or_default();
        *held = *held | privileges;
    }

    fn roles(&self) -> impl Iterator<Item = &str> {
        self.rights.keys().filter(|target| target.kind == "role").map(|target| &*target.name)
    }

    fn read(keys: &mut Keys) -> Found<Self> {
        let mut grantee = Self::default();
        for role in keys.take("roles", values::names)?.unwrap_or_default() {
            grantee.allow("role", &role, Privileges::EXECUTE);
        }
        keys.take("privileges", |value| {
            let list = value.as_array().ok_or("it must be a list of tables")?;
            list.iter().try_for_each(|entry| grantee.read_privilege(Keys::of(entry)?))
        })?;
        Ok(grantee)
    }

    fn read_privilege(&mut self, mut keys: Keys) -> Found<()> {
        let privileges = keys.take("permissions", |value| {
            let named = |name: String| values::one_of(&name.into(), &PERMISSIONS);
            values::names(value)?
                .into_iter()
                .map(named)
                .fold_ok(Privileges::default(), |a, b| a | b)
        })?;
        let mut targets = Vec::new();
        for kind in ["universe", "lua_eval"] {
            let is_on = keys.take(kind, values::flag)?.unwrap_or_default();
            targets.extend(is_on.then_some((kind, String::new())));
        }
        let lists = [
            ("spaces", "space"),
            ("functions", "function"),
            ("sequences", "sequence"),
            ("lua_call", "lua_call"),
            ("sql", "sql"),
        ];
        for (key, kind) in lists {
            for name in keys.take(key, values::names)?.unwrap_or_default() {
                let is_all = name == "all" && matches!(kind, "lua_call" | "sql");
                targets.push((kind, if is_all { String::new() } else { name }));
            }
        }
        keys.finish()?;
        let privileges = privileges.ok_or("each entry needs permissions, such as [\"read\"]")?;
        targets.iter().for_each(|(kind, name)| self.allow(kind, name, privileges));
        Ok(())
    }
}

fn user(mut keys: Keys) -> Found<Grantee> {
    let text = |value: &Value| value.as_str().map(Secret::new).ok_or("it must be text");
    let in_file = |value: &Value| Secret::read("file", &values::path(value)?);
    let (given, read) = (keys.take("password", text)?, keys.take("password_file", in_file)?);
    let grantee = Grantee::read(&mut keys)?;
    keys.finish()?;
    match (given, read) {
        (Some(_), Some(_)) => Err("give password or password_file, and not both".into()),
        (given, read) => Ok(Grantee { password: given.or(read), ..grantee }),
    }
}

fn role(mut keys: Keys) -> Found<Grantee> {
    let grantee = Grantee::read(&mut keys)?;
    keys.finish().map(|()| grantee)
}

fn reaches_itself(name: &str, roles: &BTreeMap<String, Grantee>) -> bool {
    let (mut due, mut seen) = (Vec::from_iter(roles[name].roles()), BTreeSet::new());
    while let Some(role) = due.pop() {
        due.extend(
            roles.get(role).filter(|_| seen.insert(role)).into_iter().flat_map(Grantee::roles),
        );
    }
    seen.contains(name)
}

pub fn parse(value: &Value) -> Found<Credentials> {
    let mut keys = Keys::of(value)?;
    let users: BTreeMap<String, _> = keys.take("users", |it| by_id(it, user))?.unwrap_or_default();
    let mut roles: BTreeMap<String, _> =
        keys.take("roles", |it| by_id(it, role))?.unwrap_or_default();
    keys.finish()?;
    if users.len() + roles.len() > MAX_USERS {
        return Err(format!("a replica set may have {MAX_USERS} users and roles").into());
    }
    if users.values().chain(roles.values()).any(|it| it.roles().contains(&SHARDING_ROLE)) {
        let sharding = roles.entry(SHARDING_ROLE.into()).or_default();
        sharding.allow("role", "replication", Privileges::EXECUTE);
    }
    for (name, user) in &users {
        let problem = match () {
            () if roles.contains_key(name) || BUILT_IN_ROLES.contains(&&**name) => {
                "a role has that name"
            }
            () if name == "guest" && user.password.is_some() => "guest has no password",
            () => continue,
        };
        return Err(Mistake::from(problem).under(name).under("users"));
    }
    let is_user = |name: &&str| users.contains_key(*name) || ["admin", "guest"].contains(name);
    for (section, (name, grantee)) in
        users.iter().map(|it| ("users", it)).chain(roles.iter().map(|it| ("roles", it)))
    {
        let problem = match grantee.roles().find(is_user) {
            Some(user) => format!("'{user}' is a user, and no role"),
            None if section == "roles" && reaches_itself(name, &roles) => {
                "the role would contain itself".into()
            }
            None => continue,
        };
        return Err(Mistake::from(problem).under("roles").under(name).under(section));
    }
    Ok(Credentials { users, roles })
}

pub fn credentials(value: &Value) -> Parsed<Credentials> {
    parse(value).map_err(Mistake::describe)
}
