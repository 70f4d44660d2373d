//! Who may do what: `_user`, `_priv` and `_func`.

use std::collections::BTreeMap;
use std::ops::BitOr;

use foldhash::HashMap;

use super::{Options, SpaceDef, identifier};
use crate::proto::auth::{self, PasswordHash};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Error, Login, Result, Salt, SpaceId, UserId};
use crate::storage::tuple::Tuple;

/// Users and roles together. Tarantool's limit: a replica of its kind could not apply one more.
const MAX_USERS: usize = 32;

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
    Role(UserId),
}

impl Object {
    fn whole_type(self) -> Self {
        match self {
            Self::Space(_) => Self::Space(None),
            Self::Function(_) => Self::Function(None),
            other => other,
        }
    }
}

#[derive(Default)]
struct User {
    name: String,
    is_role: bool,
    password: Option<PasswordHash>,
    /// Its own and those of its roles.
    rights: HashMap<Object, Privileges>,
    /// Kept apart because most checks end here.
    universe: Privileges,
}

struct Function {
    id: u32,
    owner: UserId,
}

#[derive(Default)]
pub struct Access {
    users: BTreeMap<UserId, User>,
    functions: HashMap<String, Function>,
}

impl Access {
    pub(in crate::storage) fn parse<'a>(
        users: impl Iterator<Item = &'a Tuple>,
        grants: impl Iterator<Item = &'a Tuple>,
        functions: impl Iterator<Item = &'a Tuple>,
    ) -> Result<Self> {
        let mut access =
            Self { users: users.map(parse_user).collect::<Result<_>>()?, ..Self::default() };
        if access.users.len() > MAX_USERS {
            return Err(Code::USER_MAX.error(format!(
                "A limit on the total number of users has been reached: {MAX_USERS}"
            )));
        }
        for tuple in functions {
            let (id, owner, name, _) = parse_owned(tuple)?;
            access.functions.insert(name, Function { id, owner });
        }
        let grants: Vec<_> = grants.filter_map(parse_grant).collect();
        for (id, user) in &mut access.users {
            let mut holders = vec![*id];
            while let Some(holder) = holders.pop() {
                for (_, object, privileges) in
                    grants.iter().filter(|(grantee, ..)| *grantee == holder)
                {
                    let held = user.rights.entry(*object).or_default();
                    // A role is expanded once, so a loop of roles ends.
                    if let Object::Role(role) = object
                        && privileges.contains(Privileges::EXECUTE)
                        && !held.contains(Privileges::EXECUTE)
                    {
                        holders.push(*role);
                    }
                    *held = *held | *privileges;
                }
            }
            user.universe = user.rights.get(&Object::Universe).copied().unwrap_or_default();
        }
        Ok(access)
    }

    pub fn has_user(&self, id: UserId) -> bool {
        self.users.contains_key(&id)
    }

    pub fn log_in(&self, login: &Login, salt: &Salt) -> Result<UserId> {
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
                user.password.as_ref().is_some_and(|hash| hash.accepts(salt, scramble))
            }
            None => *id == UserId::GUEST,
        };
        if !is_proven {
            return Err(refusal());
        }
        if !user.universe.contains(Privileges::SESSION) {
            return Err(denied(Privileges::SESSION, "universe", "", user));
        }
        Ok(*id)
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
        self.check(user, needed, Object::Universe, None, ("universe", ""))
    }

    #[inline]
    pub fn check_space(&self, user: UserId, needed: Privileges, space: &SpaceDef) -> Result<()> {
        // Whoever creates a space names its owner, so owning it is no right to create it.
        let owner = (needed != Privileges::CREATE).then_some(space.owner);
        self.check(user, needed, Object::Space(Some(space.id)), owner, ("space", &space.name))
    }

    pub fn check_call(&self, user: UserId, name: &str) -> Result<()> {
        let function = self.functions.get(name);
        let object = Object::Function(function.map(|function| function.id));
        self.check(
            user,
            Privileges::EXECUTE,
            object,
            function.map(|function| function.owner),
            ("function", name),
        )
    }

    #[inline]
    fn check(
        &self,
        id: UserId,
        needed: Privileges,
        object: Object,
        owner: Option<UserId>,
        (kind, name): (&str, &str),
    ) -> Result<()> {
        let user = self
            .users
            .get(&id)
            .ok_or_else(|| Code::NO_SUCH_USER.error(format!("User '{id}' is not found")))?;
        if !user.universe.contains(Privileges::USAGE) {
            return Err(denied(Privileges::USAGE, "universe", "", user));
        }
        let held = self.privileges(id, object);
        if held.contains(needed) || owner == Some(id) {
            return Ok(());
        }
        Err(denied(Privileges(needed.0 & !held.0), kind, name, user))
    }
}

fn denied(missing: Privileges, kind: &str, name: &str, user: &User) -> Error {
    Code::ACCESS_DENIED.error(format!(
        "{} access to {kind} '{name}' is denied for user '{}'",
        missing.name(),
        user.name
    ))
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

/// `None` for a grant on something that no request here can touch.
fn parse_grant(tuple: &Tuple) -> Option<(UserId, Object, Privileges)> {
    let number = |field| match tuple.field(field) {
        Token::Uint(value) => u32::try_from(value).ok(),
        _ => None,
    };
    let id = if tuple.field(3) == Token::Str(b"") { None } else { Some(number(3)?) };
    let object = match tuple.field(2) {
        Token::Str(b"universe") => Object::Universe,
        Token::Str(b"space") => Object::Space(id.map(SpaceId)),
        Token::Str(b"function") => Object::Function(id),
        Token::Str(b"role") => Object::Role(UserId(id?)),
        _ => return None,
    };
    Some((UserId(number(1)?), object, Privileges(number(4)?)))
}
