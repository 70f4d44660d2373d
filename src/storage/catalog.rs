//! All spaces of a node, and what is derived from its system spaces.

use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;

use super::pending::Change;
use super::schema::{Access, Membership, Scope, system};
use super::space::Space;
use super::tuple::Tuple;
use crate::proto::{Code, Error, InstanceUuid, ReplicaId, Result, SpaceId, Vclock};

/// A clone costs a few reference counts for each index, and later changes do not reach it.
#[derive(Default, Clone)]
pub struct Catalog {
    spaces: HashMap<SpaceId, Space>,
    /// The sum of [`Space::memory`].
    memory: usize,
}

impl Catalog {
    pub fn find(&self, id: SpaceId) -> Option<&Space> {
        self.spaces.get(&id)
    }

    #[inline]
    pub fn space(&self, id: SpaceId) -> Result<&Space> {
        self.find(id).ok_or_else(|| no_such_space(id))
    }

    #[inline]
    pub fn modify<T>(
        &mut self,
        id: SpaceId,
        change: impl FnOnce(&mut Space) -> Result<T>,
    ) -> Result<T> {
        let space = self.spaces.get_mut(&id).ok_or_else(|| no_such_space(id))?;
        self.memory -= space.memory();
        let result = change(space);
        self.memory += space.memory();
        result
    }

    /// Adds, replaces or removes a space, and returns the one that had the id.
    pub fn install(&mut self, id: SpaceId, space: Option<Space>) -> Option<Space> {
        self.memory += space.as_ref().map_or(0, Space::memory);
        let old = match space {
            Some(space) => self.spaces.insert(id, space),
            None => self.spaces.remove(&id),
        };
        self.memory -= old.as_ref().map_or(0, Space::memory);
        old
    }

    /// Reverts `change`, which must be the newest one still in effect.
    pub fn undo(&mut self, change: &Change) {
        match change {
            Change::Tuple { space, old, new } => {
                let undone = self.modify(*space, |space| {
                    space.exchange(new.as_ref(), old.as_ref());
                    Ok(())
                });
                assert!(undone.is_ok(), "changes are undone newest first, so the space is there");
            }
            Change::Space { id, before } => _ = self.install(*id, before.as_deref().cloned()),
        }
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    /// None if there is no such space.
    pub fn tuples(&self, id: SpaceId) -> impl Iterator<Item = &Tuple> {
        self.find(id).into_iter().flat_map(Space::tuples)
    }

    pub fn view(&self, vclock: Vclock) -> ReadView {
        let spaces =
            self.spaces.values().filter(|space| space.def.scope != Scope::Temporary).cloned();
        // A reader needs the definitions before the data.
        let spaces = spaces.sorted_by_key(|space| (!system::contains(space.def.id), space.def.id));
        ReadView { vclock, spaces: spaces.collect() }
    }
}

fn no_such_space(id: SpaceId) -> Error {
    Code::NO_SUCH_SPACE.error(format!("Space '{id}' does not exist"))
}

/// The system tuples that requests consult, in parsed form. Replaced whole when one of them changes.
pub struct Registry {
    pub access: Access,
    pub membership: Membership,
    /// `None` once this node has been deleted from `_cluster`.
    pub own_id: Option<ReplicaId>,
}

impl Registry {
    pub fn depends_on(space: SpaceId) -> bool {
        matches!(
            space,
            system::USER | system::PRIV | system::FUNC | system::SCHEMA | system::CLUSTER
        )
    }

    pub fn read(catalog: &Catalog, instance: InstanceUuid) -> Result<Arc<Self>> {
        let tuples = |space| catalog.tuples(space);
        let access =
            Access::parse(tuples(system::USER), tuples(system::PRIV), tuples(system::FUNC))?;
        let membership = Membership::parse(tuples(system::SCHEMA), tuples(system::CLUSTER))?;
        Ok(Arc::new(Self { access, own_id: membership.id_of(instance), membership }))
    }
}

/// The durable data as it was at one position, for a snapshot or a joining replica to read on
/// another thread. It costs only the tree nodes and tuples that are replaced while it is open.
#[derive(Clone)]
pub struct ReadView {
    pub vclock: Vclock,
    spaces: Vec<Space>,
}

pub struct StoredTuple<'a> {
    pub space: SpaceId,
    pub is_local: bool,
    pub bytes: &'a [u8],
}

impl ReadView {
    /// In the order of a snapshot.
    pub fn tuples(&self) -> impl Iterator<Item = StoredTuple<'_>> {
        self.spaces.iter().flat_map(|space| {
            let (id, is_local) = (space.def.id, space.def.scope == Scope::Local);
            space.tuples().map(move |tuple| StoredTuple {
                space: id,
                is_local,
                bytes: tuple.bytes(),
            })
        })
    }
}
