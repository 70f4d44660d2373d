//! Who may do what: `_user`, `_priv` and `_func`.

use std::collections::BTreeMap;
use std::ops::BitOr;

use foldhash::{HashMap, HashSet};
use itertools::Itertools;

use super::{Options, Sequence, SpaceDef, identifier};
use crate::proto::auth::{self, PasswordHash};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Error, Login, Result, Salt, SequenceId, SpaceId, UserId};
use crate::storage::serial;
use crate::storage::tuple::Tuple;

/// Users and roles together. Tarantool's limit: a replica of its kind could not apply one more.
pub const MAX_USERS: usize = 32;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Privileges(pub(super) u32);

impl Privileges {
    pub const READ: Self = Self(1);
    pub const WRITE: Self = Self(2);
    /// On a role, this means holding the role.
    pub const EXECUTE: Self = Self(4);
    pub const SESSION: Self = Self(8);
    pub const USAGE: Self = Self(16);
    pub const CREATE: Self = Self(32);
    pub const DROP: Self = Self(64);
    pub const ALTER: Self = Self(128);
    /// What `admin` and the role `super` have, of the above.
    pub const EVERYTHING: Self = Self(255);
    pub(super) const ALL_BITS: Self = Self(u32::MAX);

    pub fn bits(self) -> u32 {
        self.0
    }

    fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The name of the lowest one.
    fn name(self) -> &'static str {
        let names = ["Read", "Write", "Execute", "Session", "Usage", "Create", "Drop", "Alter"];
        names.get(self.0.trailing_zeros() as usize).unwrap_or(&"Any")
    }
}

impl BitOr for Privileges {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a privilege is held on. `None` stands for every object of the type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Object {
    Universe,
    Space(Option<SpaceId>),
    Function(Option<u32>),
    Sequence(Option<SequenceId>),
    User(Option<UserId>),
    Role(Option<UserId>),
    /// Lua and SQL, which have no ids.
    Other,
}

impl Object {
    fn whole_type(self) -> Self {
        match self {
            Self::Space(_) => Self::Space(None),
            Self::Function(_) => Self::Function(None),
            Self::Sequence(_) => Self::Sequence(None),
            Self::User(_) => Self::User(None),
            Self::Role(_) => Self::Role(None),
            other => other,
        }
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Universe | Self::Other => "universe",
            Self::Space(_) => "space",
            Self::Function(_) => "function",
            Self::Sequence(_) => "sequence",
            Self::User(_) => "user",
            Self::Role(_) => "role",
        }
    }
}

/// An object, with what a check of rights needs to know of it.
#[derive(Clone, Copy)]
pub struct Owned<'a> {
    pub object: Object,
    pub owner: Option<UserId>,
    pub name: &'a str,
}

impl<'a> From<&'a Sequence> for Owned<'a> {
    fn from(sequence: &'a Sequence) -> Self {
        Self {
            object: Object::Sequence(Some(sequence.id)),
            owner: Some(sequence.owner),
            name: &sequence.name,
        }
    }
}

/// A tuple of `_priv`.
pub struct Grant {
    pub grantor: UserId,
    pub grantee: UserId,
    pub object: Object,
    pub privileges: Privileges,
    lua: Option<LuaRight>,
}

/// What a grant of `lua_eval` or `lua_call` allows.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum LuaRight {
    Eval,
    /// Without a name, every global that is not built in.
    Call(Option<Vec<u8>>),
}

/// A name that starts with one of these is built in, and would give more than the application's own functions.
const BUILT_IN_GLOBALS: &str = "_G _TARANTOOL _VERSION arg assert bit box collectgarbage coroutine debug dofile \
    dostring error gcinfo getfenv getmetatable io ipairs jit load loadfile loadstring math misc module newproxy next os \
    package pairs pcall print rawequal rawget rawset require select setfenv setmetatable string table tonumber \
    tonumber64 tostring type unpack utf8 vshard xpcall";

pub fn is_built_in(function: &str) -> bool {
    let global = function.split(['.', ':', '[']).next().unwrap_or_default().trim();
    global.is_empty() || BUILT_IN_GLOBALS.split(' ').any(|name| name == global)
}

impl Grant {
    pub fn parse(tuple: &Tuple) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        reader.array()?;
        let (grantor, grantee, kind) =
            (UserId(reader.uint()?), UserId(reader.uint()?), reader.text()?);
        let id = Reader::new(reader.value()?).uint().ok();
        let is_named = id.is_none() && tuple.field(3) != Token::Str(b"");
        let object = match kind {
            "lua_call" | "lua_eval" | "sql" => Object::Other,
            _ if is_named => Object::Other,
            "universe" => Object::Universe,
            "space" => Object::Space(id.map(SpaceId)),
            "function" => Object::Function(id),
            "sequence" => Object::Sequence(id.map(SequenceId)),
            "user" => Object::User(id.map(UserId)),
            "role" => Object::Role(id.map(UserId)),
            _ => {
                return Err(
                    Code::UNKNOWN_SCHEMA_OBJECT.error(format!("Unknown object type '{kind}'"))
                );
            }
        };
        let lua = match (kind, tuple.field(3)) {
            ("lua_eval", _) => Some(LuaRight::Eval),
            ("lua_call", Token::Str(name @ [_, ..])) => Some(LuaRight::Call(Some(name.into()))),
            ("lua_call", _) => Some(LuaRight::Call(None)),
            _ => None,
        };
        Ok(Self { grantor, grantee, object, privileges: Privileges(reader.uint()?), lua })
    }
}

/// A user, for whoever remembers one. Its id may pass to another user once it is dropped, and this does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Account {
    id: UserId,
    serial: u64,
}

impl Account {
    /// These two cannot be dropped.
    pub const GUEST: Self = Self { id: UserId::GUEST, serial: 0 };
    pub const ADMIN: Self = Self { id: UserId::ADMIN, serial: 0 };

    /// Without asking whether it still exists; see [`Access::user_of`].
    pub fn unchecked_id(self) -> UserId {
        self.id
    }
}

#[derive(Default)]
struct User {
    /// See [`Account`].
    serial: u64,
    name: String,
    is_role: bool,
    password: Option<PasswordHash>,
    /// Its own and those of its roles.
    rights: HashMap<Object, Privileges>,
    lua_rights: HashSet<LuaRight>,
    /// This is kept apart because most checks end here.
    universe: Privileges,
}

struct Function {
    id: u32,
    owner: UserId,
    /// It runs with its owner's rights.
    is_setuid: bool,
    /// The row only declares a global of the script.
    is_global: bool,
}

#[derive(Default)]
pub struct Access {
    users: BTreeMap<UserId, User>,
    functions: HashMap<String, Function>,
    edition: u64,
}

impl Access {
    /// A user keeps its [`Account`] if `earlier` has it under the same id and name.
    pub(in crate::storage) fn parse<'a>(
        earlier: &Self,
        users: impl Iterator<Item = &'a Tuple>,
        grants: impl Iterator<Item = &'a Tuple>,
        functions: impl Iterator<Item = &'a Tuple>,
    ) -> Result<Self> {
        let users = users.map(parse_user).collect::<Result<_>>()?;
        let mut access = Self { users, edition: serial::next(), ..Self::default() };
        if access.users.len() > MAX_USERS {
            return Err(Code::USER_MAX.error(format!(
                "A limit on the total number of users has been reached: {MAX_USERS}"
            )));
        }
        for tuple in functions {
            let (id, owner, name, mut rest) = parse_owned(tuple)?;
            let is_setuid = rest.uint::<u64>().is_ok_and(|flag| flag != 0);
            let is_global = !matches!(tuple.field(5), Token::Str([_, ..]));
            access.functions.insert(name, Function { id, owner, is_setuid, is_global });
        }
        let grants = grants
            .filter_map(|tuple| Grant::parse(tuple).ok())
            .into_group_map_by(|grant| grant.grantee);
        for (id, user) in &mut access.users {
            user.serial = match earlier.users.get(id) {
                _ if matches!(*id, UserId::GUEST | UserId::ADMIN) => 0,
                Some(old) if (&old.name, old.is_role) == (&user.name, user.is_role) => old.serial,
                _ => access.edition,
            };
            let mut holders = vec![*id];
            while let Some(holder) = holders.pop() {
                for Grant { object, privileges, lua, .. } in
                    grants.get(&holder).into_iter().flatten()
                {
                    user.lua_rights
                        .extend(lua.clone().filter(|_| privileges.contains(Privileges::EXECUTE)));
                    let held = user.rights.entry(*object).or_default();
                    // A role is expanded once, so a loop of roles ends.
                    if let Object::Role(Some(role)) = object
                        && privileges.contains(Privileges::EXECUTE)
                        && !held.contains(Privileges::EXECUTE)
                    {
                        holders.push(*role);
                    }
                    *held = *held | *privileges;
                }
            }
            // Schemas from before 1.7.7 give `admin` fewer bits than there are now.
            let innate =
                if *id == UserId::ADMIN { Privileges::EVERYTHING } else { Privileges::default() };
            user.universe =
                innate | user.rights.get(&Object::Universe).copied().unwrap_or_default();
        }
        Ok(access)
    }

    #[inline(always)]
    fn user(&self, id: UserId) -> Result<&User> {
        self.users
            .get(&id)
            .ok_or_else(|| Code::NO_SUCH_USER.error(format!("User '{id}' is not found")))
    }

    /// It differs after any change to the users, the grants or the functions.
    #[inline]
    pub fn edition(&self) -> u64 {
        self.edition
    }

    pub fn account(&self, id: UserId) -> Result<Account> {
        self.user(id).map(|user| Account { id, serial: user.serial })
    }

    #[inline]
    pub fn user_of(&self, Account { id, serial }: Account) -> Result<UserId> {
        if serial == 0 || self.users.get(&id).is_some_and(|user| user.serial == serial) {
            return Ok(id);
        }
        Err(Code::NO_SUCH_USER.error(format!(
            "User '{id}' is not found: it has been dropped or renamed since the login; log in again"
        )))
    }

    pub fn name_of(&self, id: UserId) -> Result<&str> {
        self.user(id).map(|user| user.name.as_str())
    }

    pub fn is_role(&self, id: UserId) -> bool {
        self.user(id).is_ok_and(|user| user.is_role)
    }

    /// Whether `holder` is `role`, or has it by any route.
    pub fn holds_role(&self, holder: UserId, role: UserId) -> bool {
        let on_role =
            self.user(holder).ok().and_then(|holder| holder.rights.get(&Object::Role(Some(role))));
        holder == role || on_role.is_some_and(|held| held.contains(Privileges::EXECUTE))
    }

    /// Whether `guest` can do more than read the views and write what every user may.
    pub fn is_open_to_guest(&self) -> bool {
        let Ok(guest) = self.user(UserId::GUEST) else { return false };
        guest.rights.iter().any(|(object, held)| match object {
            Object::Space(Some(id)) if super::system::contains(*id) => false,
            Object::Role(_) => false,
            _ => {
                held.intersects(Privileges::WRITE)
                    || *object == Object::Universe && held.intersects(Privileges::EXECUTE)
            }
        })
    }

    /// `spare` is a second password for one user.
    pub fn log_in(
        &self,
        login: &Login,
        salt: &Salt,
        spare: Option<&(String, PasswordHash)>,
    ) -> Result<Account> {
        let refusal =
            || Code::CREDS_MISMATCH.error("User not found or supplied credentials are invalid");
        if let Some((method, _)) = login.proof.as_ref().filter(|(method, _)| method != auth::METHOD)
        {
            return Err(Code::UNKNOWN_AUTH_METHOD
                .error(format!("Unknown authentication method '{method}'")));
        }
        let (id, user) = self
            .users
            .iter()
            .find(|(_, user)| user.name == login.user && !user.is_role)
            .ok_or_else(refusal)?;
        let is_proven = match &login.proof {
            Some((_, scramble)) => {
                let spare = spare.filter(|(name, _)| *name == user.name).map(|(_, hash)| hash);
                user.password.iter().chain(spare).any(|hash| hash.accepts(salt, scramble))
            }
            None => *id == UserId::GUEST,
        };
        if !is_proven {
            return Err(refusal());
        }
        if !user.universe.contains(Privileges::SESSION) {
            return Err(denied(Privileges::SESSION, "universe", "", user));
        }
        self.account(*id)
    }

    /// What `user` may do with `object`, by any route but ownership.
    #[inline]
    pub fn privileges(&self, user: UserId, object: Object) -> Privileges {
        let Some(user) = self.users.get(&user) else { return Privileges::default() };
        let on = |object| user.rights.get(&object).copied().unwrap_or_default();
        match user.universe {
            universe if universe.contains(Privileges::EVERYTHING) => universe,
            universe => universe | on(object) | on(object.whole_type()),
        }
    }

    pub fn check_universe(&self, user: UserId, needed: Privileges) -> Result<()> {
        self.check(user, needed, Owned { object: Object::Universe, owner: None, name: "" })
    }

    #[inline]
    pub fn check_space(&self, user: UserId, needed: Privileges, space: &SpaceDef) -> Result<()> {
        self.check(
            user,
            needed,
            Owned {
                object: Object::Space(Some(space.id)),
                owner: Some(space.owner),
                name: &space.name,
            },
        )
    }

    /// Returns the user whose rights the function runs with.
    pub fn check_call(&self, user: UserId, name: &str) -> Result<UserId> {
        let function = self.functions.get(name);
        let (object, owner) = (
            Object::Function(function.map(|function| function.id)),
            function.map(|function| function.owner),
        );
        self.check(user, Privileges::EXECUTE, Owned { object, owner, name }).or_else(|denial| {
            let is_granted = function.is_none_or(|it| it.is_global && !it.is_setuid)
                && (self.holds(user, &LuaRight::Call(Some(name.into())))
                    || !is_built_in(name) && self.holds(user, &LuaRight::Call(None)));
            if is_granted { Ok(()) } else { Err(denial) }
        })?;
        Ok(function.filter(|function| function.is_setuid).map_or(user, |function| function.owner))
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.functions.contains_key(name)
    }

    pub fn check_eval(&self, user: UserId) -> Result<()> {
        let checked = self.check_universe(user, Privileges::EXECUTE);
        checked
            .or_else(|denial| if self.holds(user, &LuaRight::Eval) { Ok(()) } else { Err(denial) })
    }

    fn holds(&self, user: UserId, right: &LuaRight) -> bool {
        let holds = |user: &User| {
            user.universe.contains(Privileges::USAGE) && user.lua_rights.contains(right)
        };
        self.user(user).is_ok_and(holds)
    }

    /// Gives the user of this name, if that may have a session.
    pub fn named(&self, name: &str) -> Result<Account> {
        let found = self.users.iter().find(|(_, user)| user.name == name && !user.is_role);
        let (id, user) =
            found.ok_or_else(|| Code::NO_SUCH_USER.error(format!("User '{name}' is not found")))?;
        match user.universe.contains(Privileges::SESSION) {
            true => self.account(*id),
            false => Err(denied(Privileges::SESSION, "universe", "", user)),
        }
    }

    #[inline]
    pub fn check(
        &self,
        id: UserId,
        needed: Privileges,
        Owned { object, owner, name }: Owned,
    ) -> Result<()> {
        let user = self.user(id)?;
        if !user.universe.contains(Privileges::USAGE) {
            return Err(denied(Privileges::USAGE, "universe", "", user));
        }
        if user.universe.contains(needed) {
            return Ok(());
        }
        let held = self.privileges(id, object);
        // Whoever creates something names its owner, so owning it is no right to create it.
        if held.contains(needed) || owner == Some(id) && needed != Privileges::CREATE {
            return Ok(());
        }
        Err(denied(Privileges(needed.0 & !held.0), object.kind(), name, user))
    }
}

fn denied(missing: Privileges, kind: &str, name: &str, user: &User) -> Error {
    Error::denied(missing.name(), kind, name, &user.name)
}

/// The id, owner and name with which users and functions start, and the fields after them.
fn parse_owned(tuple: &Tuple) -> Result<(u32, UserId, String, Reader<'_>)> {
    let mut reader = Reader::new(tuple.bytes());
    reader.array()?;
    Ok((reader.uint()?, UserId(reader.uint()?), identifier(&mut reader)?, reader))
}

fn parse_user(tuple: &Tuple) -> Result<(UserId, User)> {
    let (id, _, name, mut reader) = parse_owned(tuple)?;
    let invalid =
        |problem| Code::CREATE_USER.error(format!("Failed to create user '{name}': {problem}"));
    let is_role = match reader.text()? {
        "user" => false,
        "role" => true,
        _ => return Err(invalid("unknown user type")),
    };
    let password =
        match Options::read(&mut reader).ok().and_then(|methods| methods.get(auth::METHOD)) {
            Some(mut hash) => {
                let hash = hash.blob().ok().and_then(PasswordHash::from_base64);
                Some(hash.ok_or_else(|| {
                    invalid("the chap-sha1 value must be base64(sha1(sha1(password)))")
                })?)
            }
            None => None,
        };
    Ok((UserId(id), User { name, is_role, password, ..User::default() }))
}
