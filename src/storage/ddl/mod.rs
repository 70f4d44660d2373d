//! What a change to a system space means for the schema.
//!
//! DDL is plain DML on `_space`, `_index` and their kin. Any request type can make a given change,
//! so the rules look only at the old tuple and the new.

mod clock;
mod constraints;
mod objects;

use std::cell::RefCell;
use std::sync::Arc;

use super::catalog::Catalog;
use super::registry::Registry;
use super::schema::{
    Engine, IndexDef, Object, Privileges, Scope, SpaceDef, Strictness, small_number, system,
};
use super::space::{Builds, Definitions, Space};
use super::tuple::Tuple;
use crate::proto::msgpack::{self, Malformed, Reader};
use crate::proto::{Code, Error, IndexId, Result, SpaceId, UserId};

pub use clock::BuildClock;
pub use objects::is_named_in;

/// A change that has been made to the system space `space`.
pub struct SystemChange<'a> {
    pub space: SpaceId,
    pub old: Option<&'a Tuple>,
    pub new: Option<&'a Tuple>,
    /// This is `None` for a row from a log, which is held to fewer rules.
    pub client: Option<UserId>,
    /// This is the registry from before the change.
    pub registry: &'a Registry,
    pub builds: RefCell<&'a mut Builds>,
}

/// A space's new form, or `None` if it is dropped.
pub type Redefinition = (SpaceId, Option<Space>);

/// The space that a tuple of `_space`, `_index` or `_truncate` is about.
pub fn subject(tuple: &[u8]) -> Result<SpaceId> {
    Ok(SpaceId(number(tuple, 0)?))
}

fn number(tuple: &[u8], field: u32) -> Result<u32> {
    let value = msgpack::items(tuple).nth(field as usize).ok_or(Malformed)?;
    small_number(&mut Reader::new(value), field + 1)
}

impl SystemChange<'_> {
    /// Checks the change, and builds the space that it redefines, if any.
    pub fn plan(&self, catalog: &Catalog) -> Result<Option<Redefinition>> {
        let Some(tuple) = self.old.or(self.new) else { return Ok(None) };
        let id = || subject(tuple.bytes());
        let space = match (self.space, self.client) {
            (system::SPACE, _) => clock::timed(|| self.define_space(catalog.find(id()?), catalog))?,
            (system::INDEX, _) => {
                let (id, index) = (id()?, IndexId(number(tuple.bytes(), 1)?));
                let space = catalog.space(id)?;
                Some(clock::timed(|| self.define_index(space, index, catalog))?)
            }
            // The row counts truncations. It is deleted when its space is dropped.
            (system::TRUNCATE, _) if self.new.is_some() => {
                Some(self.truncate(catalog.space(id()?)?, catalog)?)
            }
            (system::TRUNCATE, Some(_)) => {
                return self
                    .check_client(Privileges::DROP, &catalog.space(id()?)?.def)
                    .map(|()| None);
            }
            (_, Some(user)) => {
                return self.check_object(tuple, catalog, user).map(|()| None);
            }
            (_, None) => return Ok(None),
        };
        Ok(Some((id()?, space)))
    }

    fn strictness(&self) -> Strictness {
        if self.client.is_some() { Strictness::Request } else { Strictness::Log }
    }

    /// The right that making, dropping or altering something takes.
    fn needed(&self) -> Privileges {
        match (self.old, self.new) {
            (None, _) => Privileges::CREATE,
            (_, None) => Privileges::DROP,
            _ => Privileges::ALTER,
        }
    }

    /// The author of a logged change has checked them, and an index can always be dropped.
    fn checks_tuples(&self) -> bool {
        self.client.is_some() && self.new.is_some()
    }

    fn check_client(&self, needed: Privileges, space: &SpaceDef) -> Result<()> {
        let Some(user) = self.client else { return Ok(()) };
        self.registry.access.check_space(user, needed, space)?;
        if system::contains(space.id) {
            return Err(cannot_alter(
                space,
                "ids from 257 to 510 belong to system spaces, which are fixed",
            ));
        }
        Ok(())
    }

    fn define_space(&self, old: Option<&Space>, catalog: &Catalog) -> Result<Option<Space>> {
        let refuse = if old.is_some() { SpaceDef::cannot_alter } else { SpaceDef::cannot_create };
        let def = self.new.map(|tuple| SpaceDef::read(tuple, self.strictness(), refuse));
        let def = def.transpose()?.map(Arc::new);
        if let Some(subject) = old.map(|old| &old.def).or(def.as_ref()) {
            self.check_client(self.needed(), subject)?;
        }
        if self.client.is_some() {
            check_space_request(old, def.as_deref(), catalog, self.registry)?;
            self.check_owner_exists()?;
        }
        let check_fields = |def: &SpaceDef| match self.client {
            Some(_) => def
                .check_fields(|id| catalog.collation(id).is_some())
                .and_then(|()| constraints::check_definition(def, catalog)),
            None => Ok(()),
        };
        match (old, def) {
            (None, Some(def)) => {
                check_fields(&def)?;
                Space::build(def, Vec::new(), Vec::new()).map(Some)
            }
            (Some(old), Some(def)) => {
                let is_temporary = |def: &SpaceDef| def.scope == Scope::Temporary;
                if def.engine != old.def.engine {
                    return Err(cannot_alter(&old.def, "can not change space engine"));
                }
                if def.is_recorded != old.def.is_recorded {
                    return Err(cannot_alter(
                        &old.def,
                        "can not change space type to or from 'temporary'",
                    ));
                }
                if is_temporary(&def) != is_temporary(&old.def) && old.tuples().next().is_some() {
                    return Err(cannot_alter(
                        &old.def,
                        "can not change data-temporariness of a non-empty space",
                    ));
                }
                if self.client.is_some() && def.is_local != old.def.is_local {
                    return Err(cannot_alter(&old.def, "replication group is immutable"));
                }
                check_fields(&def)?;
                let new = self.redefine(catalog, old, def, old.index_defs())?;
                if self.checks_tuples() {
                    constraints::check_tuples(&old.def, &new, catalog)?;
                }
                Ok(Some(new))
            }
            (Some(old), None) if !old.indexes().is_empty() => Err(Code::DROP_SPACE
                .error(format!("Can't drop space '{}': the space has indexes", old.def.name))),
            (_, None) => Ok(None),
        }
    }

    fn define_index(&self, space: &Space, id: IndexId, catalog: &Catalog) -> Result<Space> {
        let name = &space.def.name;
        let mut defs = space.index_defs();
        defs.retain(|def| def.id != id);
        if self.new.is_some() && id != IndexId::PRIMARY && space.primary().is_err() {
            return Err(cannot_alter(&space.def, "can not add a secondary key before primary"));
        }
        if self.new.is_none() && id == IndexId::PRIMARY {
            if system::contains(space.def.id) {
                return Err(Code::LAST_DROP.error(format!(
                    "Can't drop the primary key in a system space, space '{name}'"
                )));
            }
            if !defs.is_empty() {
                let text =
                    format!("Can't drop primary key in space '{name}' while secondary keys exist");
                return Err(Code::DROP_PRIMARY_KEY.error(text));
            }
        }
        self.check_client(self.needed(), &space.def)?;
        if self.client.is_some() && self.new.is_none() && id == IndexId::PRIMARY {
            constraints::check_unreferenced(&space.def, catalog, |_| true)?;
        }
        let def = self
            .new
            .map(|tuple| {
                IndexDef::read(tuple, &space.def, self.strictness(), |id| catalog.collation(id))
            })
            .transpose()?
            .map(|def| def.with_function(|id| catalog.function(id)));
        if let Some(def) = def.as_ref().filter(|_| self.client.is_some()) {
            def.check_function(|id| catalog.function(id))?;
        }
        if self.client.is_some()
            && def.is_none()
            && id == IndexId::PRIMARY
            && self.registry.binding(space.def.id).is_some()
        {
            return Err(cannot_alter(
                &space.def,
                "can not drop primary key while space sequence exists",
            ));
        }
        defs.extend(def.map(Arc::new));
        self.redefine(catalog, space, space.def.clone(), defs)
    }

    fn redefine(
        &self,
        catalog: &Catalog,
        old: &Space,
        def: Arc<SpaceDef>,
        indexes: Vec<Arc<IndexDef>>,
    ) -> Result<Space> {
        if self.checks_tuples() {
            IndexDef::check_actions(&def, &indexes)?;
        }
        let target = Definitions {
            row: self.new.cloned(),
            def,
            indexes,
            checks_tuples: self.checks_tuples(),
        };
        self.builds.borrow_mut().redefine(old, target, || catalog.read_views.lease())
    }

    fn truncate(&self, space: &Space, catalog: &Catalog) -> Result<Space> {
        if system::contains(space.def.id) {
            let text = format!("Can't truncate a system space, space '{}'", space.def.name);
            return Err(Code::TRUNCATE_SYSTEM_SPACE.error(text));
        }
        self.check_client(Privileges::WRITE, &space.def)?;
        if self.client.is_some() {
            constraints::check_unreferenced(&space.def, catalog, |child| child.len() > 0)?;
        }
        space.truncated()
    }

    /// Refuses a change that would cut this node off from its replica set or from its operator.
    pub fn check_registry(&self, new: &Registry) -> Result<()> {
        let old = self.registry;
        let (old_set, new_set) = (old.membership.replicaset, new.membership.replicaset);
        if old_set.is_some() && old_set != new_set && (new_set.is_some() || self.client.is_some()) {
            return Err(Code::REPLICASET_UUID_IS_RO
                .error("Can't reset replica set UUID: it is already assigned"));
        }
        if self.client.is_none() {
            return Ok(());
        }
        if let Some(id) = old.own_id.filter(|id| new.own_id != Some(*id)) {
            return Err(Code::LOCAL_INSTANCE_ID_IS_READ_ONLY
                .error(format!("The local instance id {id} is read-only")));
        }
        Ok(())
    }
}

/// What a peer of Tarantool's kind would refuse in a client's change to `_space`.
fn check_space_request(
    old: Option<&Space>,
    new: Option<&SpaceDef>,
    catalog: &Catalog,
    registry: &Registry,
) -> Result<()> {
    match (old, new) {
        (None, Some(new)) if new.engine == Engine::Vinyl => Err(Error::unsupported(format_args!(
            "creating a vinyl space: '{}' would be in memory, so make it memtx",
            new.name
        ))),
        (Some(old), None) if old.indexes().is_empty() => {
            constraints::check_unreferenced(&old.def, catalog, |_| true)?;
            let reason = match old.def.id {
                id if registry.access.has_grants(Object::Space(Some(id))) => "the space has grants",
                id if is_named_in(catalog, system::TRUNCATE, 0, id.0) => {
                    "the space has truncate record"
                }
                _ => return Ok(()),
            };
            Err(Code::DROP_SPACE.error(format!("Can't drop space '{}': {reason}", old.def.name)))
        }
        _ => Ok(()),
    }
}

fn cannot_alter(space: &SpaceDef, reason: &str) -> Error {
    SpaceDef::cannot_alter(&space.name, reason)
}
