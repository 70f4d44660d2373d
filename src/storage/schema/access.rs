//! Who may do what: `_user`, `_priv` and `_func`.

use std::collections::BTreeMap;
use std::ops::BitOr;

use super::grants::{Grants, LuaRight};
use super::{Options, Sequence, SpaceDef, identifier};
use crate::proto::auth::{self, PasswordHash};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Error, Login, Result, Salt, SequenceId, SpaceId, UserId};
use crate::storage::persistent::HashMap;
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

/// A name that starts with one of these is built in, and would give more than the application's own functions.
const BUILT_IN_GLOBALS: &str = "_G _TARANTOOL _VERSION arg assert bit box collectgarbage coroutine debug dofile \
    dostring error gcinfo getfenv getmetatable io ipairs jit load loadfile loadstring math misc module newproxy next os \
    package pairs pcall print rawequal rawget rawset require select setfenv setmetatable string table tonumber \
    tonumber64 tostring type unpack utf8 vshard xpcall";

pub fn is_built_in(function: &str) -> bool {
    let global = function.split(['.', ':', '[']).next().unwrap_or_default().trim();
    global.is_empty() || BUILT_IN_GLOBALS.split(' ').any(|name| name == global)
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

#[derive(Default, Clone)]
struct User {
    /// See [`Account`].
    serial: u64,
    name: String,
    is_role: bool,
    password: Option<PasswordHash>,
    /// Its own id, and that of each role that it has by any route.
    holders: Vec<UserId>,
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

#[derive(Default, Clone)]
pub struct Access {
    users: BTreeMap<UserId, User>,
    grants: Grants,
    functions: HashMap<String, Function>,
    edition: u64,
}

impl Access {
    /// A user keeps its [`Account`] if `earlier` has it under the same id and name.
    pub(in crate::storage) fn parse<'a>(
        earlier: &Self,
        users: impl Iterator<Item = &'a Tuple>,
        grants: impl Iterator<Item = &'a Tuple>,
        mut functions: impl Iterator<Item = &'a Tuple>,
    ) -> Result<Self> {
        let mut access = Self { users: earlier.users.clone(), ..Self::default() };
        grants.for_each(|tuple| access.grants.set(tuple, true));
        functions.try_for_each(|tuple| access.exchange_function(None, Some(tuple)))?;
        access.set_users(users).map(|()| access)
    }

    pub(in crate::storage) fn set_users<'a>(
        &mut self,
        tuples: impl Iterator<Item = &'a Tuple>,
    ) -> Result<()> {
        let mut users: BTreeMap<_, _> = tuples.map(parse_user).collect::<Result<_>>()?;
        if users.len() > MAX_USERS {
            return Err(Code::USER_MAX.error(format!(
                "A limit on the total number of users has been reached: {MAX_USERS}"
            )));
        }
        for (id, user) in &mut users {
            user.serial = match self.users.get(id) {
                _ if matches!(*id, UserId::GUEST | UserId::ADMIN) => 0,
                Some(old) if (&old.name, old.is_role) == (&user.name, user.is_role) => old.serial,
                _ => serial::next(),
            };
        }
        self.users = users;
        self.expand_roles();
        Ok(())
    }

    pub(in crate::storage) fn exchange_grant(&mut self, old: Option<&Tuple>, new: Option<&Tuple>) {
        old.inspect(|old| self.grants.set(old, false));
        new.inspect(|new| self.grants.set(new, true));
        self.expand_roles();
    }

    pub(in crate::storage) fn exchange_function(
        &mut self,
        old: Option<&Tuple>,
        new: Option<&Tuple>,
    ) -> Result<()> {
        self.edition = serial::next();
        if let Some(old) = old {
            self.functions.remove_mut(&parse_owned(old)?.2);
        }
        let Some(new) = new else { return Ok(()) };
        let (id, owner, name, mut rest) = parse_owned(new)?;
        let is_setuid = rest.uint::<u64>().is_ok_and(|flag| flag != 0);
        let is_global = !matches!(new.field(5), Token::Str([_, ..]));
        self.functions.insert_mut(name, Function { id, owner, is_setuid, is_global });
        Ok(())
    }

    fn expand_roles(&mut self) {
        self.edition = serial::next();
        let mut memberships = Vec::new();
        for &role in self.users.keys() {
            let grantees = self.grants.grantees(Object::Role(Some(role))).iter();
            let holders = grantees.filter(|(_, held)| held.contains(Privileges::EXECUTE));
            memberships.extend(holders.map(|(holder, _)| (*holder, role)));
        }
        for (id, user) in &mut self.users {
            user.holders = vec![*id];
            // A role is taken once, so a loop of roles ends.
            while let Some((_, role)) = (memberships.iter()).find(|(holder, role)| {
                user.holders.contains(holder) && !user.holders.contains(role)
            }) {
                user.holders.push(*role);
            }
            // Schemas from before 1.7.7 give `admin` fewer bits than there are now.
            let innate =
                if *id == UserId::ADMIN { Privileges::EVERYTHING } else { Privileges::default() };
            user.universe = innate | self.grants.on(Object::Universe, &user.holders);
        }
    }

    pub fn has_grants(&self, object: Object) -> bool {
        !self.grants.grantees(object).is_empty()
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
        holder == role || self.user(holder).is_ok_and(|user| user.holders.contains(&role))
    }

    /// Whether `guest` can do more than read the views and write what every user may.
    pub fn is_open_to_guest(&self) -> bool {
        self.user(UserId::GUEST).is_ok_and(|guest| self.grants.open_node_to(&guest.holders))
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
        let on = |object| self.grants.on(object, &user.holders);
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
            user.universe.contains(Privileges::USAGE) && self.grants.allow(right, &user.holders)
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
