//! Definitions that cross the drop of their object.
//!
//! An id can be given again, so a grant or a password must not outlive the user or space that it was meant for. A drop
//! therefore wins over the changes that it has not seen, whatever their times.

use crate::proto::msgpack::{self, Encode, Token, encoded};
use crate::proto::{Code, Dml, Result, SequenceId, SpaceId, UserId, Vclock, Write};
use crate::storage::database::Database;
use crate::storage::database::remember::Stamped;
use crate::storage::ddl;
use crate::storage::schema::{Grant, Object, system};
use crate::storage::tuple::Tuple;

/// These hold one row for each object, under its id.
const REGISTERS: [SpaceId; 4] = [system::SPACE, system::USER, system::FUNC, system::SEQUENCE];

/// An object, by its register and its id there.
type ObjectId = (SpaceId, u32);

fn first_field(write: &Write) -> Option<u32> {
    let array = match write {
        Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. } => tuple,
        Write::Update { key, .. } | Write::Delete { key, .. } => key,
        Write::DeleteRange { .. } | Write::DeleteIf { .. } => return None,
    };
    match msgpack::item(array, 0)? {
        Token::Uint(id) => id.try_into().ok(),
        _ => None,
    }
}

fn dropped_by(dml: &Dml) -> Option<ObjectId> {
    let is_drop = REGISTERS.contains(&dml.space) && matches!(dml.write, Write::Delete { .. });
    first_field(&dml.write).filter(|_| is_drop).map(|id| (dml.space, id))
}

/// Gives the objects that a write to a system space is about.
fn objects_of(dml: &Dml) -> Vec<ObjectId> {
    let first = |register| Vec::from_iter(first_field(&dml.write).map(|id| (register, id)));
    match (dml.space, &dml.write) {
        (_, Write::Delete { .. }) => Vec::new(),
        (system::PRIV, Write::Insert { tuple } | Write::Replace { tuple }) => {
            let Ok(grant) = Grant::parse(&Tuple::new(tuple)) else { return Vec::new() };
            let object = match grant.object {
                Object::Space(id) => id.map(|id| (system::SPACE, id.0)),
                Object::Function(id) => id.map(|id| (system::FUNC, id)),
                Object::Sequence(id) => id.map(|id| (system::SEQUENCE, id.0)),
                Object::User(id) | Object::Role(id) => id.map(|id| (system::USER, id.0)),
                Object::Universe | Object::Other => None,
            };
            object.into_iter().chain([(system::USER, grant.grantee.0)]).collect()
        }
        (system::INDEX | system::SPACE_SEQUENCE, _) => first(system::SPACE),
        (register, _) if REGISTERS.contains(&register) => first(register),
        _ => Vec::new(),
    }
}

impl Database {
    /// Whether a write is about an object whose drop its author had not `seen`.
    pub(in crate::storage::database) fn is_of_dropped_object(
        &mut self,
        row: Stamped,
        dml: &Dml,
        seen: &Vclock,
    ) -> bool {
        let is_dropped = |(register, id): ObjectId| {
            let key: Vec<u8> = encoded(|out| out.array(1).uint(id));
            let key = self.catalog.find(register).and_then(|space| space.identify(&key));
            key.is_some_and(|key| {
                self.versions.has_unseen_delete(register, key, seen, &self.catalog)
            })
        };
        row.is_ordered && objects_of(dml).into_iter().any(is_dropped)
    }

    /// Tarantool refuses such a drop too, so no follower gets one.
    pub(super) fn check_drop(&self, dml: &Dml) -> Result<()> {
        let Some((register, id)) = dropped_by(dml) else { return Ok(()) };
        let (code, kind, object) = match register {
            system::SPACE => (Code::DROP_SPACE, "space", Object::Space(Some(SpaceId(id)))),
            system::FUNC => (Code::DROP_FUNCTION, "function", Object::Function(Some(id))),
            system::SEQUENCE => {
                (Code::DROP_SEQUENCE, "sequence", Object::Sequence(Some(SequenceId(id))))
            }
            _ => (Code::DROP_USER, "user or role", Object::Role(Some(UserId(id)))),
        };
        let is_grantee =
            register == system::USER && ddl::is_named_in(&self.catalog, system::PRIV, 1, id);
        match is_grantee || self.schema.registry.access.has_grants(object) {
            true => Err(code.error(format!(
                "Another master has dropped {kind} {id}, which has got grants here meanwhile; revoke those"
            ))),
            false => Ok(()),
        }
    }

    /// This must precede a drop that may have crossed changes of its object.
    pub(in crate::storage::database) fn forget_changes_of_dropped(&mut self, dml: &Dml) {
        if let Some(key) = dropped_by(dml).and_then(|_| self.key_of(dml)) {
            self.versions.keep_only_deletes(dml.space, key.id, &self.catalog);
        }
    }
}
