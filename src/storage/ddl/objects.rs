//! The rules for clients' changes to users, grants, functions, sequences and collations.

use super::{SystemChange, cannot_alter, constraints, number};
use crate::proto::msgpack::{self, Reader, Token};
use crate::proto::{Code, Error, Result, SequenceId, SpaceId, UserId};
use crate::storage::catalog::Catalog;
use crate::storage::field::FieldType;
use crate::storage::schema::{
    Binding, Collation, FunctionId, Grant, Known, Object, Options, Owned, Privileges, Sequence,
    Value, system,
};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;

/// The ids of `guest`, `admin`, `public`, `replication` and `super`.
const BUILT_IN_USERS: [u32; 5] = [0, 1, 2, 3, 31];

const FUNCTION_OPTIONS: &Known = &[("is_multikey", Value::Flag), ("takes_raw_args", Value::Flag)];
const COLLATION_OPTIONS: &Known = &[
    ("strength", Value::Text),
    ("case_first", Value::Text),
    ("case_level", Value::Text),
    ("french_collation", Value::Text),
    ("numeric_collation", Value::Text),
    ("alternate_handling", Value::Text),
    ("normalization_mode", Value::Text),
];

/// Whether some tuple of the system space `space` has the number `value` in `field`.
pub fn is_named_in(catalog: &Catalog, space: SpaceId, field: u32, value: u32) -> bool {
    catalog.tuples_with(space, field, value).next().is_some()
}

/// A logged row must not name a space whose definition is not logged: it would outlive the space.
fn recorded_space<'a>(catalog: &'a Catalog, id: SpaceId, feature: &str) -> Result<&'a Space> {
    let space = Some(catalog.space(id)?).filter(|space| space.def.is_recorded);
    space.ok_or_else(|| {
        Code::UNSUPPORTED.error(format!("temporary space does not support {feature}"))
    })
}

/// The id, owner and name with which the tuples of several system spaces start.
fn owned(tuple: &Tuple) -> Result<(u32, UserId, &str)> {
    let mut reader = Reader::new(tuple.bytes());
    reader.array()?;
    Ok((reader.uint()?, UserId(reader.uint()?), reader.text()?))
}

impl SystemChange<'_> {
    /// `tuple` is the old one if there is one.
    pub(super) fn check_object(
        &self,
        tuple: &Tuple,
        catalog: &Catalog,
        user: UserId,
    ) -> Result<()> {
        let access = &self.registry.access;
        if matches!(self.space, system::USER | system::FUNC | system::SEQUENCE) {
            self.check_owner_exists()?;
        }
        self.check_options()?;
        match self.space {
            system::USER => self.check_user(tuple, catalog, user),
            system::PRIV => self.check_grant(self.new.unwrap_or(tuple), catalog, user),
            system::FUNC => {
                let (id, owner, name) = owned(tuple)?;
                let object = Object::Function(Some(id));
                access.check(user, self.needed(), Owned { object, owner: Some(owner), name })?;
                if self.new.is_none() && self.registry.access.has_grants(object) {
                    return Err(Code::DROP_FUNCTION
                        .error(format!("Can't drop function {id}: function has grants")));
                }
                if let Some(user) =
                    self.old.and_then(|_| constraints::user_of_function(FunctionId(id), catalog))
                {
                    return Err(Code::DROP_FUNCTION
                        .error(format!("Can't drop function {id}: function {user}")));
                }
                let is_known = |language: &[u8]| {
                    [&b"LUA"[..], b"C", b"SQL_EXPR"]
                        .iter()
                        .any(|known| known.eq_ignore_ascii_case(language))
                };
                if let Some(Token::Str(language)) = self.new.map(|new| new.field(4))
                    && !is_known(language)
                {
                    let language = String::from_utf8_lossy(language);
                    return Err(Code::FUNCTION_LANGUAGE.error(format!(
                        "Unsupported language '{language}' specified for function '{name}'"
                    )));
                }
                self.check_owner(user)
            }
            system::SEQUENCE => self.check_sequence(&Sequence::parse(tuple)?, catalog, user),
            system::SEQUENCE_DATA => {
                let sequence = self.registry.sequence(SequenceId(number(tuple.bytes(), 0)?))?;
                access.check(user, Privileges::WRITE, sequence.into())
            }
            system::SPACE_SEQUENCE => {
                self.check_binding(&Binding::parse(self.new.unwrap_or(tuple))?, catalog, user)
            }
            system::CLUSTER if self.new.is_some_and(|new| new.field(1) != tuple.field(1)) => {
                Err(Code::UNSUPPORTED
                    .error("Space _cluster does not support updates of instance uuid"))
            }
            system::COLLATION => self.check_collation(tuple, catalog, user),
            _ => Ok(()),
        }
    }

    /// Whoever got that id later would own the object. A user may own itself.
    pub(super) fn check_owner_exists(&self) -> Result<()> {
        let Some(new) =
            self.new.filter(|new| self.old.is_none_or(|old| old.field(1) != new.field(1)))
        else {
            return Ok(());
        };
        match (number(new.bytes(), 0)?, number(new.bytes(), 1)?) {
            (id, owner) if self.space == system::USER && id == owner => Ok(()),
            (_, owner) => self.registry.access.account(UserId(owner)).map(drop),
        }
    }

    /// A function may run with its owner's rights, so nobody may make one in another's name.
    /// An option that Tarantool does not know would stop such a follower.
    fn check_options(&self) -> Result<()> {
        let (position, known, code, title) = match self.space {
            system::FUNC => (15, FUNCTION_OPTIONS, Code::WRONG_SPACE_OPTIONS, "function"),
            system::COLLATION => (5, COLLATION_OPTIONS, Code::WRONG_COLLATION_OPTIONS, "collation"),
            _ => return Ok(()),
        };
        let options =
            self.new.and_then(|new| Options::read(&mut msgpack::seek(new.bytes(), position)?).ok());
        let checked = options.map_or(Ok(()), |options| options.check(known));
        checked.map_err(|problem| code.error(format!("Wrong {title} options: {problem}")))
    }

    fn check_owner(&self, user: UserId) -> Result<()> {
        match self.new.map(owned).transpose()? {
            Some((_, owner, _)) if owner != user => {
                self.registry.access.check_universe(user, Privileges::EVERYTHING)
            }
            _ => Ok(()),
        }
    }

    fn check_user(&self, tuple: &Tuple, catalog: &Catalog, user: UserId) -> Result<()> {
        let (id, owner, name) = owned(tuple)?;
        let object = if tuple.field(3) == Token::Str(b"role") {
            Object::Role(Some(UserId(id)))
        } else {
            Object::User(Some(UserId(id)))
        };
        // Every user may change their own password.
        let is_own_row = id == user.0
            && self
                .new
                .is_some_and(|new| (0..4).all(|field| new.field(field) == tuple.field(field)));
        self.registry.access.check(
            user,
            self.needed(),
            Owned { object, owner: Some(if is_own_row { user } else { owner }), name },
        )?;
        if self.new.is_some_and(|new| {
            new.field(3) == Token::Str(b"role") && matches!(new.field(4), Token::Map(1..))
        }) {
            return Err(Code::CREATE_ROLE.error(format!(
                "Failed to create role '{name}': authentication data can not be set for a role"
            )));
        }
        let cannot_drop = |reason| {
            Err(Code::DROP_USER.error(format!("Failed to drop user or role '{name}': {reason}")))
        };
        let places = [
            (system::SPACE, 1),
            (system::FUNC, 1),
            (system::SEQUENCE, 1),
            (system::COLLATION, 2),
            (system::PRIV, 0),
            (system::PRIV, 1),
        ];
        let owns_another =
            |user: &Tuple| user.field(1) == Token::Uint(id.into()) && !user.is(tuple);
        match self.new {
            None if BUILT_IN_USERS.contains(&id) => cannot_drop("the user or the role is a system"),
            None if places
                .iter()
                .any(|(space, field)| is_named_in(catalog, *space, *field, id))
                || catalog.tuples(system::USER).any(owns_another)
                || self.registry.access.has_grants(Object::User(Some(UserId(id))))
                || self.registry.access.has_grants(Object::Role(Some(UserId(id)))) =>
            {
                cannot_drop("the user has objects")
            }
            _ => Ok(()),
        }
    }

    /// Only an object's owner and `admin` can give rights on it, and only a user with every right can
    /// act in another's name.
    fn check_grant(&self, tuple: &Tuple, catalog: &Catalog, user: UserId) -> Result<()> {
        let (grant, access) = (Grant::parse(tuple)?, &self.registry.access);
        let (grantor, grantee) = (access.name_of(grant.grantor)?, access.name_of(grant.grantee)?);
        let find =
            |space, id: u32| catalog.tuples_with(space, 0, id).find_map(|tuple| owned(tuple).ok());
        let (owner, name) = match grant.object {
            Object::Space(Some(id)) => recorded_space(catalog, id, "privileges")
                .map(|space| (space.def.owner, space.def.name.as_str()))?,
            Object::Sequence(Some(id)) => self
                .registry
                .sequence(id)
                .map(|sequence| (sequence.owner, sequence.name.as_str()))?,
            Object::Function(Some(id)) => {
                let function = find(system::FUNC, id).map(|(_, owner, name)| (owner, name));
                function.ok_or_else(|| {
                    Code::NO_SUCH_FUNCTION.error(format!("Function '{id}' does not exist"))
                })?
            }
            Object::Role(Some(id)) => {
                let role = find(system::USER, id.0)
                    .filter(|_| access.is_role(id))
                    .map(|(_, owner, name)| (owner, name));
                role.ok_or_else(|| Code::NO_SUCH_ROLE.error(format!("Role '{id}' is not found")))?
            }
            Object::User(Some(id)) => (
                find(system::USER, id.0).map_or(UserId::ADMIN, |(_, owner, _)| owner),
                access.name_of(id)?,
            ),
            _ => (UserId::ADMIN, ""),
        };
        let denied = |who: &str| {
            let (verb, kind) =
                (if self.new.is_some() { "Grant" } else { "Revoke" }, grant.object.kind());
            Err(Error::denied(verb, kind, name, who))
        };
        let is_almighty = access.check_universe(user, Privileges::EVERYTHING).is_ok();
        // A REPLACE overwrites whatever another grantor had given.
        let grantors =
            [Some(grant.grantor), self.old.map(Grant::parse).transpose()?.map(|old| old.grantor)];
        if !is_almighty && grantors.into_iter().flatten().any(|grantor| grantor != user) {
            return denied(access.name_of(user)?);
        }
        let is_public = grant.object == Object::Role(Some(UserId::PUBLIC))
            && grant.privileges == Privileges::EXECUTE;
        if ![owner, UserId::ADMIN].contains(&grant.grantor) && !is_public {
            return denied(grantor);
        }
        match grant.object {
            Object::Role(Some(role))
                if self.new.is_some() && access.holds_role(role, grant.grantee) =>
            {
                Err(Code::ROLE_LOOP.error(format!(
                    "Granting role '{name}' to role '{grantee}' would create a loop"
                )))
            }
            Object::Universe if grant.grantee == UserId::ADMIN && self.old.is_some() => {
                Err(Code::GRANT
                    .error("Incorrect grant arguments: can't revoke universe from the admin user"))
            }
            _ if self.new.is_some() && grant.privileges == Privileges::default() => {
                Err(Code::GRANT
                    .error("Incorrect grant arguments: the grant tuple has no privileges"))
            }
            _ => Ok(()),
        }
    }

    fn check_sequence(&self, sequence: &Sequence, catalog: &Catalog, user: UserId) -> Result<()> {
        self.registry.access.check(user, self.needed(), sequence.into())?;
        let reason = match sequence.id {
            _ if self.new.is_some() => return Ok(()),
            id if is_named_in(catalog, system::SEQUENCE_DATA, 0, id.0) => "the sequence has data",
            id if is_named_in(catalog, system::SPACE_SEQUENCE, 1, id.0) => "the sequence is in use",
            id if self.registry.access.has_grants(Object::Sequence(Some(id))) => {
                "the sequence has grants"
            }
            _ => return Ok(()),
        };
        Err(Code::DROP_SEQUENCE.error(format!("Can't drop sequence '{}': {reason}", sequence.name)))
    }

    fn check_binding(&self, binding: &Binding, catalog: &Catalog, user: UserId) -> Result<()> {
        let (space, sequence) = (
            recorded_space(catalog, binding.space, "sequences")?,
            self.registry.sequence(binding.sequence)?,
        );
        self.registry.access.check(user, Privileges::READ | Privileges::WRITE, sequence.into())?;
        self.registry.access.check_space(user, Privileges::ALTER, &space.def)?;
        if self.new.is_none() {
            return Ok(());
        }
        if system::contains(space.def.id) {
            return Err(cannot_alter(&space.def, "a system space cannot have a sequence"));
        }
        let primary = &space.primary()?.def;
        match primary
            .parts
            .iter()
            .find(|part| binding.path.is_empty() || part.full_path() == binding.path)
        {
            None => Err(primary.invalid(&space.def, "sequence field must be a part of the index")),
            Some(part) if !FieldType::Integer.contains(part.kind) => {
                Err(primary.invalid(&space.def, "sequence cannot be used with a non-integer key"))
            }
            Some(_) => Ok(()),
        }
    }

    /// Every user may write `_collation`, so the right to create or drop is all that guards it.
    fn check_collation(&self, tuple: &Tuple, catalog: &Catalog, user: UserId) -> Result<()> {
        self.registry.access.check_universe(user, self.needed())?;
        let id = number(tuple.bytes(), 0)?;
        match (self.old, self.new) {
            (Some(_), Some(_)) => {
                Err(Error::unsupported("altering a collation: drop it and create another"))
            }
            (None, _) => Collation::parse(tuple).map(drop),
            _ if catalog.spaces().any(|space| space.uses_collation(id)) => {
                Err(Code::DROP_COLLATION.error(format!(
                    "Can't drop collation '{id}': collation is referenced by a space or an index"
                )))
            }
            _ => Ok(()),
        }
    }
}
