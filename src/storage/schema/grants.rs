//! The tuples of `_priv`, by what they give a right on.

use std::collections::BTreeMap;
use std::hash::Hash;

use super::{Object, Privileges, system};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Result, SequenceId, SpaceId, UserId};
use crate::storage::persistent::HashMap;
use crate::storage::tuple::Tuple;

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
pub(super) enum LuaRight {
    Eval,
    /// Without a name, every global that is not built in.
    Call(Option<Vec<u8>>),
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

    /// Whether it gives more than reading, and writing the system spaces that guard themselves.
    fn opens_node(&self) -> bool {
        match self.object {
            Object::Space(Some(id)) if system::contains(id) => false,
            Object::Role(_) => false,
            Object::Universe => self.privileges.intersects(Privileges::WRITE | Privileges::EXECUTE),
            _ => self.privileges.intersects(Privileges::WRITE),
        }
    }
}

/// Who has been given what on one thing. There are few users, so the list is short.
type Grantees = Vec<(UserId, Privileges)>;

/// In the questions here, `holders` are a user and all its roles.
#[derive(Default, Clone)]
pub(super) struct Grants {
    objects: HashMap<Object, Grantees>,
    lua: HashMap<LuaRight, Grantees>,
    /// How many of each grantee's grants [open the node](Grant::opens_node).
    openings: BTreeMap<UserId, isize>,
}

impl Grants {
    /// Adds a tuple, or takes it out. One that makes no sense gives no right.
    pub fn set(&mut self, tuple: &Tuple, is_there: bool) {
        let Ok(grant) = Grant::parse(tuple) else { return };
        if grant.opens_node() {
            *self.openings.entry(grant.grantee).or_default() += if is_there { 1 } else { -1 };
        }
        let entry = (grant.grantee, grant.privileges);
        match (grant.lua, grant.object) {
            (Some(right), _) => set_in(&mut self.lua, right, entry, is_there),
            (None, Object::Other) => {}
            (None, object) => set_in(&mut self.objects, object, entry, is_there),
        }
    }

    pub fn grantees(&self, object: Object) -> &[(UserId, Privileges)] {
        self.objects.get(&object).map_or(&[], Vec::as_slice)
    }

    #[inline]
    pub fn on(&self, object: Object, holders: &[UserId]) -> Privileges {
        held(self.grantees(object), holders)
    }

    pub fn allow(&self, right: &LuaRight, holders: &[UserId]) -> bool {
        self.lua.get(right).is_some_and(|all| held(all, holders).intersects(Privileges::EXECUTE))
    }

    pub fn open_node_to(&self, holders: &[UserId]) -> bool {
        holders.iter().any(|id| self.openings.get(id).is_some_and(|count| *count > 0))
    }
}

#[inline]
fn held(grantees: &[(UserId, Privileges)], holders: &[UserId]) -> Privileges {
    let own = grantees.iter().filter(|(grantee, _)| holders.contains(grantee));
    own.fold(Privileges::default(), |all, (_, privileges)| all | *privileges)
}

fn set_in<K: Eq + Hash>(
    map: &mut HashMap<K, Grantees>,
    key: K,
    entry: (UserId, Privileges),
    is_there: bool,
) {
    let mut grantees = map.get(&key).cloned().unwrap_or_default();
    if is_there {
        grantees.push(entry);
    } else if let Some(at) = grantees.iter().position(|other| *other == entry) {
        grantees.swap_remove(at);
    }
    match grantees.is_empty() {
        true => _ = map.remove_mut(&key),
        false => map.insert_mut(key, grantees),
    }
}
