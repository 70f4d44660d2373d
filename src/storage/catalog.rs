//! All spaces of a node.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;

use super::pending::Change;
use super::persistent::{HashMap, OrderedMap};
use super::read_view::{ConsensusMeta, ReadView, Readers};
use super::schema::{Engine, FunctionId, Scope, SpaceDef, system};
use super::space::{Space, SpaceMap};
use super::tuple::Tuple;
use crate::proto::msgpack::Encode;
use crate::proto::{Code, Error, IndexId, Names, Result, SequenceId, SpaceId, Stamps, Vclock};

/// The replicated spaces whose tuples a node holds. Of the others it has only the definitions.
#[derive(Debug, Default, Clone)]
pub struct Selection(Option<Arc<[String]>>);

impl Selection {
    /// No names stand for all.
    pub fn of(names: &[String]) -> Self {
        Self((!names.is_empty()).then(|| names.into()))
    }

    #[inline]
    pub fn is_partial(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn has(&self, space: &SpaceDef) -> bool {
        self.0.as_ref().is_none_or(|names| {
            system::contains(space.id)
                || space.scope != Scope::Replicated
                || names.contains(&space.name)
        })
    }

    /// Such a space must not pass for an empty one.
    #[inline]
    pub fn check(&self, space: &SpaceDef) -> Result<()> {
        if self.has(space) {
            return Ok(());
        }
        Err(Code::NO_SUCH_SPACE.error(format!(
            "Space '{}' is not held by this replica: it is not in replication_spaces",
            space.name
        )))
    }
}

/// A clone costs a few dozen reference counts, and later changes do not reach it.
#[derive(Default, Clone)]
pub struct Catalog {
    pub(super) spaces: SpaceMap,
    ids: HashMap<String, SpaceId>,
    /// This has the parent and the child of each foreign key.
    references: Arc<BTreeSet<(SpaceId, SpaceId)>>,
    /// So many spaces call stored functions.
    with_functions: usize,
    /// These are those spaces, and the ones with a functional index.
    function_users: Arc<BTreeSet<SpaceId>>,
    pub selection: Selection,
    /// The last value of each sequence. `_sequence_data` has only those that were set outright.
    sequence_values: OrderedMap<SequenceId, i64>,
    /// The sum of [`Space::memory`].
    memory: usize,
    pub(super) read_views: Readers,
}

impl Catalog {
    #[inline]
    pub fn find(&self, id: SpaceId) -> Option<&Space> {
        self.spaces.get(id)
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
        let space = self.spaces.get_mut(id).ok_or_else(|| no_such_space(id))?;
        let result = change(space);
        let (before, after) = space.recount();
        self.memory = self.memory - before + after;
        result
    }

    /// This is like [`Space::repeat`], for a space that is there.
    #[inline]
    pub fn repeat(&mut self, id: SpaceId, old: Option<&Tuple>, new: Option<&Tuple>) {
        let repeated = self.modify(id, |space| {
            space.repeat(old, new);
            Ok(())
        });
        repeated.expect("every change of a space has been repeated, so it is there");
    }

    /// This is like [`install`](Self::install), for a space that is there under the same definitions.
    pub fn refresh(&mut self, mut space: Space) {
        let id = space.def.id;
        self.memory += space.recount().1;
        self.memory -= self.find(id).map_or(0, Space::memory);
        self.spaces.insert(id, space);
    }

    /// Adds, replaces or removes a space, and returns the one that had the id.
    pub fn install(&mut self, id: SpaceId, mut space: Option<Space>) -> Option<Space> {
        self.memory += space.as_mut().map_or(0, |space| space.recount().1);
        let ids = &mut self.ids;
        let old = self.spaces.remove(id).inspect(|old| _ = ids.remove_mut(&old.def.name));
        for key in old.iter().flat_map(|old| &old.def.foreign_keys) {
            Arc::make_mut(&mut self.references).remove(&(key.parent, id));
        }
        self.with_functions -=
            usize::from(old.as_ref().is_some_and(|old| old.def.calls_functions()));
        let is_user = |space: &Space| {
            space.def.calls_functions() || space.index_defs().iter().any(|it| it.function.is_some())
        };
        match (old.as_ref().is_some_and(is_user), space.as_ref().is_some_and(is_user)) {
            (false, true) => _ = Arc::make_mut(&mut self.function_users).insert(id),
            (true, false) => _ = Arc::make_mut(&mut self.function_users).remove(&id),
            _ => {}
        }
        if let Some(space) = space {
            ids.insert_mut(space.def.name.clone(), id);
            for key in &space.def.foreign_keys {
                Arc::make_mut(&mut self.references).insert((key.parent, id));
            }
            self.with_functions += usize::from(space.def.calls_functions());
            self.spaces.insert(id, space);
        }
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
            Change::Fixup(_) | Change::Observed(_) | Change::End { .. } => {}
            Change::Space { id, before, .. } => _ = self.install(*id, before.as_deref().cloned()),
            Change::Sequence { id, before, .. } => _ = self.set_sequence_value(*id, *before),
        }
    }

    /// Makes a change that has been made to a copy of this catalog.
    #[inline]
    pub fn redo(&mut self, change: &Change) {
        match change {
            Change::Tuple { space, old, new } => self.repeat(*space, old.as_ref(), new.as_ref()),
            Change::Fixup(_) | Change::Observed(_) | Change::End { .. } => {}
            Change::Space { id, after, .. } => _ = self.install(*id, after.as_deref().cloned()),
            Change::Sequence { id, after, .. } => _ = self.set_sequence_value(*id, *after),
        }
    }

    pub fn spaces(&self) -> impl Iterator<Item = &Space> {
        self.spaces.values()
    }

    /// The tuple of a system space that has this key of one part in its index `index`.
    fn look_up(&self, space: SpaceId, index: u32, key: &[u8]) -> Option<&Tuple> {
        let index = self.find(space)?.index(IndexId(index)).ok()?;
        index.get(&index.order.exact(Vec::new().array(1).raw(key)).ok()?)
    }

    #[inline]
    pub fn find_named(&self, name: &str) -> Option<&Space> {
        self.find(*self.ids.get(name)?)
    }

    #[inline]
    pub fn space_named(&self, name: &str) -> Result<&Space> {
        self.find_named(name).ok_or_else(|| no_such_space(name))
    }

    /// Puts ids in the place of the names that a request gave, and checks that its space exists.
    pub fn resolve(
        &self,
        names: &Names,
        space: &mut SpaceId,
        index: Option<&mut IndexId>,
    ) -> Result<()> {
        let found = names
            .space
            .as_ref()
            .map_or_else(|| self.space(*space), |name| self.space_named(name))?;
        *space = found.def.id;
        if let (Some(index), Some(name)) = (index, &names.index) {
            *index = found.index_named(name)?;
        }
        Ok(())
    }

    /// The space that holds the tuples of the one with this name, which may be a system view.
    #[inline]
    pub fn source_named(&self, name: &str) -> Result<&Space> {
        let space = self.space_named(name)?;
        self.selection.check(&space.def)?;
        if let Engine::View { source } = space.def.engine { self.space(source) } else { Ok(space) }
    }

    pub fn collation(&self, id: u32) -> Option<&Tuple> {
        self.look_up(system::COLLATION, 0, Vec::new().uint(id))
    }

    pub fn function(&self, id: FunctionId) -> Option<&Tuple> {
        self.look_up(system::FUNC, 0, Vec::new().uint(id.0))
    }

    #[inline]
    pub fn has_stored_functions(&self) -> bool {
        self.with_functions > 0
    }

    pub fn function_users(&self) -> impl Iterator<Item = &Space> {
        self.function_users.iter().filter_map(|id| self.find(*id))
    }

    #[inline]
    pub fn has_foreign_keys(&self) -> bool {
        !self.references.is_empty()
    }

    /// Gives the spaces that have a foreign key to `parent`.
    pub fn children_of(&self, parent: SpaceId) -> impl Iterator<Item = &Space> {
        let pairs = self.references.range((parent, SpaceId(0))..=(parent, SpaceId(u32::MAX)));
        pairs.filter_map(|(_, child)| self.find(*child))
    }

    pub fn sequence_value(&self, id: SequenceId) -> Option<i64> {
        self.sequence_values.get(&id).copied()
    }

    /// Returns the value before.
    pub fn set_sequence_value(&mut self, id: SequenceId, value: Option<i64>) -> Option<i64> {
        let before = self.sequence_value(id);
        match value {
            Some(value) => self.sequence_values.insert_mut(id, value),
            None => _ = self.sequence_values.remove_mut(&id),
        }
        before
    }

    pub fn memory(&self) -> usize {
        self.memory
    }

    /// None if there is no such space.
    pub fn tuples(&self, id: SpaceId) -> impl Iterator<Item = &Tuple> {
        self.find(id).into_iter().flat_map(Space::tuples)
    }

    /// This is like [`Space::tuples_with`], and gives none if there is no such space.
    pub fn tuples_with(&self, id: SpaceId, field: u32, value: u32) -> impl Iterator<Item = &Tuple> {
        self.find(id).into_iter().flat_map(move |space| space.tuples_with(field, value))
    }

    pub fn view(&self, vclock: Vclock, stamps: Stamps, consensus_meta: ConsensusMeta) -> ReadView {
        let spaces = self
            .spaces()
            .filter(|space| space.def.scope != Scope::Temporary)
            .map(|space| self.as_stored(space));
        // A reader needs the definitions before the data.
        let spaces = spaces.sorted_by_key(|space| (!system::contains(space.def.id), space.def.id));
        ReadView {
            vclock,
            stamps,
            consensus_meta,
            versions: Default::default(),
            spaces: spaces.collect(),
            lease: self.read_views.lease(),
        }
    }

    /// What a snapshot holds of `space`.
    pub fn as_stored(&self, space: &Space) -> Space {
        let mut stored = space.clone();
        let unwanted: Vec<_> = match space.def.id {
            system::SEQUENCE_DATA => space.tuples().collect(),
            system::SPACE | system::INDEX | system::TRUNCATE => {
                space.tuples().filter(|tuple| self.is_about_unrecorded(tuple.bytes())).collect()
            }
            _ => Vec::new(),
        };
        unwanted.into_iter().for_each(|tuple| stored.exchange(Some(tuple), None));
        if space.def.id == system::SEQUENCE_DATA {
            for (id, value) in self.sequence_values.iter() {
                stored
                    .exchange(None, Some(&Tuple::new(Vec::new().array(2).uint(id.0).int(*value))));
            }
        }
        stored
    }

    /// Whether the first field of `tuple` is the id of a space whose very definition is temporary.
    pub fn is_about_unrecorded(&self, tuple: &[u8]) -> bool {
        super::ddl::subject(tuple)
            .is_ok_and(|id| self.find(id).is_some_and(|space| !space.def.is_recorded))
    }
}

fn no_such_space(id: impl std::fmt::Display) -> Error {
    Code::NO_SUCH_SPACE.error(format!("Space '{id}' does not exist"))
}
