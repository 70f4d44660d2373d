//! A space: one set of tuples, kept in step in all of its indexes.

mod build;
mod bulk;
mod map;
mod search;
mod special;

use std::sync::{Arc, Weak};

use super::format::Format;
use super::index::{Collision, Index};
use super::key::{KeyId, Part};
use super::schema::{IndexDef, SpaceDef, system};
use super::serial;
use super::special::SpecialIndex;
use super::tree::{CLONE_SIZE, Epoch, Family, LeafCursor, Tree};
use super::tuple::Tuple;
use crate::proto::{Code, Error, IndexId, Result};

pub use build::{Build, Builds, Definitions, Requester};
pub use map::SpaceMap;

/// An entry of 16 bytes in nodes that random keys leave about four fifths full. Sparser ones count as they are.
const MEMORY_PER_ENTRY: usize = 22;

/// Cloning is cheap, and gives a view that later changes do not reach.
#[derive(Clone)]
pub struct Space {
    pub def: Arc<SpaceDef>,
    pub format: Arc<Format>,
    /// These are by rising id, so the primary index is first.
    indexes: Vec<Index>,
    special: Vec<SpecialIndex>,
    /// Some index may have [twins](Index::twin_of).
    may_have_twins: bool,
    tuple_memory: usize,
    /// Shared by all its clones and redefinitions, up to a truncation.
    content: Arc<()>,
    /// Its memory as its catalog last counted it.
    counted: usize,
    /// This is kept through every change of the space. Unlike its id, it is never given to another.
    serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnExisting {
    Refuse,
    Replace,
}

impl Space {
    fn empty(def: Arc<SpaceDef>, mut index_defs: Vec<Arc<IndexDef>>) -> Result<Self> {
        index_defs.sort_by_key(|index| index.id);
        let on_fields = index_defs.iter().filter(|index| index.function.is_none());
        let format = Arc::new(Format::new(&def, on_fields.flat_map(|index| &index.parts))?);
        let (special, plain): (Vec<_>, Vec<_>) =
            index_defs.into_iter().partition(|index| index.is_special());
        let indexes: Vec<_> =
            plain.iter().map(|index| Index::empty(index.clone(), &plain[0].parts)).collect();
        let special = (special.into_iter())
            .filter_map(|index| Some(SpecialIndex::empty(index, &def, indexes.first()?)))
            .collect();
        Ok(Self {
            def,
            format,
            may_have_twins: indexes.iter().any(|index| index.order.may_have_twins()),
            indexes,
            special,
            tuple_memory: 0,
            content: Arc::default(),
            counted: 0,
            serial: serial::next(),
        })
    }

    /// The same tuples under other definitions. An index whose order is unchanged is not rebuilt.
    pub fn redefined(
        &self,
        def: Arc<SpaceDef>,
        index_defs: Vec<Arc<IndexDef>>,
        checks_tuples: bool,
    ) -> Result<Self> {
        let mut space = Self { serial: self.serial, ..Self::empty(def, index_defs)? };
        if space.indexes.is_empty() {
            return Ok(space);
        }
        // Tarantool meets the tuples in order, so a duplicate before the first misfit is its error.
        let misfit = (checks_tuples && space.format != self.format).then(|| {
            self.tuples().enumerate().find_map(|(position, tuple)| {
                Some((position, space.format.check(tuple.bytes()).err()?))
            })
        });
        let (fitting, misfit) = misfit
            .flatten()
            .map_or((usize::MAX, None), |(position, error)| (position, Some(error)));
        (space.tuple_memory, space.content) = (self.tuple_memory, self.content.clone());
        for index in &mut space.indexes {
            match self.indexes.iter().find(|old| old.order == index.order) {
                Some(old) => index.entries = old.entries.clone(),
                None => index
                    .fill(self.tuples().take(fitting))
                    .map_err(|collision| duplicate(&space.def, &index.def, &collision))?,
            }
        }
        if checks_tuples && misfit.is_none() && space.may_have_twins {
            space.tuples().try_for_each(|tuple| space.check_twins(tuple, Some(tuple)))?;
        }
        misfit.map_or(Ok(()), Err)?;
        space.fill_special(&self.special, checks_tuples)?;
        Ok(space)
    }

    pub fn truncated(&self) -> Result<Self> {
        Ok(Self { serial: self.serial, ..Self::empty(self.def.clone(), self.index_defs())? })
    }

    /// False if this one has been dropped, and `later` has got its id.
    pub fn has_become(&self, later: &Self) -> bool {
        self.serial == later.serial
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn uses_collation(&self, id: u32) -> bool {
        let indexes = self.index_defs();
        let mut parts = indexes.iter().flat_map(|index| &index.parts);
        parts.any(|part| part.collation.as_ref().is_some_and(|collation| collation.id == id))
            || self.def.fields.iter().any(|field| field.collation == Some(id))
    }

    pub fn index_named(&self, name: &str) -> Result<IndexId> {
        self.defs().find(|index| index.name == name).map(|index| index.id).ok_or_else(|| {
            Code::NO_SUCH_INDEX_NAME
                .error(format!("No index '{name}' is defined in space '{}'", self.def.name))
        })
    }

    /// Without a name, the primary index.
    #[inline]
    pub fn index_called(&self, name: Option<&str>) -> Result<&Index> {
        self.index(name.map_or(Ok(IndexId::PRIMARY), |name| self.index_named(name))?)
    }

    pub fn index_defs(&self) -> Vec<Arc<IndexDef>> {
        self.defs().cloned().collect()
    }

    fn defs(&self) -> impl Iterator<Item = &Arc<IndexDef>> {
        self.indexes.iter().map(|it| &it.def).chain(self.special.iter().map(|it| &it.def))
    }

    pub fn indexes(&self) -> &[Index] {
        &self.indexes
    }

    pub fn primary(&self) -> Result<&Index> {
        self.index(IndexId::PRIMARY)
    }

    #[inline]
    pub fn index(&self, id: IndexId) -> Result<&Index> {
        self.position_of(id).map(|position| &self.indexes[position]).ok_or_else(|| {
            self.special_index(id).map_or_else(
                |missing| missing,
                |index| {
                    index
                        .def
                        .lacks("this API; select from it in Lua or with a connector", &self.def)
                },
            )
        })
    }

    /// A special index has none.
    #[inline]
    pub fn position_of(&self, id: IndexId) -> Option<usize> {
        self.indexes.iter().position(|index| index.def.id == id)
    }

    /// `self` must be a clone that was made of `current` earlier.
    pub fn is_unchanged_in(&self, current: &Self) -> bool {
        let mut pairs = self.indexes.iter().zip(&current.indexes);
        self.indexes.len() == current.indexes.len() && pairs.all(|(a, b)| a.entries.is(&b.entries))
    }

    pub fn key_of(&self, tuple: &Tuple) -> Option<Vec<u8>> {
        self.primary().ok().map(|index| index.order.position_of(index.order.entry(tuple)))
    }

    /// Gives the tuple that has this primary key.
    pub fn get(&self, key: &[u8]) -> Option<&Tuple> {
        let primary = self.indexes.first()?;
        primary.get(&primary.order.exact(key).ok()?)
    }

    /// Two spaces sort their primary keys alike if this is the same.
    pub fn key_definition(&self) -> String {
        let parts = self.indexes.iter().take(1).flat_map(|primary| &primary.def.parts);
        let describe = |part: &Part| {
            let Part { field, path, kind, is_descending, is_hashed, .. } = part;
            let collation = part.collation.as_ref().map(|collation| collation.id);
            format!("{field} {path:?} {kind} {collation:?} {is_descending} {is_hashed};")
        };
        parts.map(describe).collect()
    }

    /// Returns `None` unless `key` is a primary key of this space.
    pub fn identify(&self, key: &[u8]) -> Option<KeyId> {
        self.indexes.first()?.order.identify(key)
    }

    #[inline]
    pub fn unique_secondaries(&self) -> impl Iterator<Item = &Index> {
        self.indexes.iter().skip(1).filter(|index| index.def.is_unique)
    }

    #[inline]
    pub fn has_unique_secondary(&self) -> bool {
        self.unique_secondaries().next().is_some() || self.has_unique_function()
    }

    /// Gives an empty space that takes the same tuples, and refuses none for a secondary key.
    pub fn emptied_of_all_but_primary(&self) -> Option<Self> {
        let empty = Self::empty(self.def.clone(), vec![self.indexes.first()?.def.clone()]).ok()?;
        Some(Self { format: self.format.clone(), ..empty })
    }

    /// The tuple that has the primary key of `tuple`, which need not fit the format.
    pub fn find_like(&self, tuple: &[u8]) -> Option<&Tuple> {
        self.get(&self.key_of(&Tuple::new(tuple))?)
    }

    /// Gives the tuples in the order of the primary key.
    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.indexes.iter().take(1).flat_map(Index::tuples)
    }

    /// Gives the tuple with the highest primary key.
    #[cfg(feature = "lua")]
    pub fn last(&self) -> Option<&Tuple> {
        let mut walk =
            self.indexes.first()?.entries.walk(super::Direction::Backward, None, |_, _| true);
        walk.next().map(|(_, tuple)| tuple)
    }

    pub fn len(&self) -> usize {
        self.indexes.first().map_or(0, |primary| primary.entries.len())
    }

    #[inline]
    pub fn memory(&self) -> usize {
        let mut memory = self.tuple_memory;
        for Index { entries, .. } in &self.indexes {
            let nodes = entries.size() - Tree::<Tuple>::MIN_SIZE;
            memory += nodes.max(MEMORY_PER_ENTRY * entries.len());
        }
        memory + self.special.iter().map(SpecialIndex::memory).sum::<usize>()
    }

    /// Returns its memory at the last call, and now.
    #[inline]
    pub fn recount(&mut self) -> (usize, usize) {
        let now = self.memory();
        (std::mem::replace(&mut self.counted, now), now)
    }

    /// Each once. Indexes with the same order start as clones of one tree.
    pub fn families(&self) -> Vec<Family> {
        let mut families: Vec<Family> = Vec::new();
        for family in self.indexes.iter().map(|index| index.entries.family()) {
            if !families.iter().any(|other| other.is(&family)) {
                families.push(family);
            }
        }
        families
    }

    /// The bytes of the tree nodes that only its clones hold. A mirror's clone is not counted for being there.
    pub fn retained_nodes(&self, is_mirrored: bool) -> usize {
        let own =
            |index: &Index| index.entries.family_share() + usize::from(is_mirrored) * CLONE_SIZE;
        let own: usize = self.indexes.iter().map(own).sum();
        self.families().iter().map(Family::memory).sum::<usize>().saturating_sub(own)
    }

    /// This is like [`Tree::defer`], for each ordered index.
    pub fn defer_counts(&mut self, epoch: Epoch) {
        self.indexes.iter_mut().for_each(|index| index.entries.defer(epoch));
    }

    pub fn defers_counts(&self) -> bool {
        self.indexes.iter().any(|index| index.entries.defers())
    }

    pub fn settle_counts(&mut self, epoch: Epoch) {
        self.indexes.iter_mut().for_each(|index| index.entries.settle(epoch));
    }

    /// Gives a clone whose special indexes are empty, since each write to a shared one would copy a whole chunk.
    pub fn with_ordered_indexes(&self) -> Self {
        let empty = |index: &SpecialIndex| {
            Some(SpecialIndex::empty(index.def.clone(), &self.def, self.indexes.first()?))
        };
        Self {
            def: self.def.clone(),
            format: self.format.clone(),
            indexes: self.indexes.clone(),
            special: self.special.iter().filter_map(empty).collect(),
            content: self.content.clone(),
            ..*self
        }
    }

    /// What is alive for as long as any clone holds its tuples, and their bytes.
    pub fn content(&self) -> (Weak<()>, usize) {
        (Arc::downgrade(&self.content), self.tuple_memory)
    }

    /// This is like [`Tree::relocate`], for the index at `position` if there still is one.
    pub fn relocate_nodes(
        &mut self,
        position: usize,
        cursor: &mut LeafCursor,
        must_move: impl Fn(usize) -> bool,
    ) -> bool {
        self.indexes
            .get_mut(position)
            .is_some_and(|index| index.entries.relocate(cursor, must_move))
    }

    /// Adds `new`, which has passed the format, and returns the tuple that had its primary key.
    /// On an error the space is as it was.
    pub fn put(&mut self, new: &mut Tuple, on_existing: OnExisting) -> Result<Option<Tuple>> {
        self.primary()?;
        let (shared, new) = (new.share(), &*new);
        let old = self.indexes[0].insert(new, shared);
        if let Some(old) = old.as_ref().filter(|_| on_existing == OnExisting::Refuse) {
            self.indexes[0].insert(old, old.clone());
            let collision = Collision { old: old.clone(), new: new.clone() };
            return Err(duplicate(&self.def, &self.indexes[0].def, &collision));
        }
        for position in 1..self.indexes.len() {
            if let Err(other) = self.indexes[position].replace(old.as_ref(), new) {
                self.indexes[..position]
                    .iter_mut()
                    .for_each(|index| index.exchange(Some(new), old.as_ref()));
                return Err(duplicate(
                    &self.def,
                    &self.indexes[position].def,
                    &Collision { old: other, new: new.clone() },
                ));
            }
        }
        if !self.special.is_empty() {
            self.put_special(old.as_ref(), new)?;
        }
        self.account(old.as_ref(), Some(new));
        Ok(old)
    }

    #[inline]
    pub fn may_have_twins(&self) -> bool {
        self.may_have_twins
    }

    pub fn has_collated_key(&self) -> bool {
        self.primary().is_ok_and(|it| it.def.parts.iter().any(|part| part.collation.is_some()))
    }

    /// Fails if a tuple other than `old` has a twin of a unique key of `new`.
    fn check_twins(&self, new: &Tuple, old: Option<&Tuple>) -> Result<()> {
        self.indexes.iter().try_for_each(|index| {
            let twin = index.twin_of_tuple(new, &|tuple| old.is_some_and(|old| old.is(tuple)));
            let collision = twin.map(|twin| Collision { old: twin.clone(), new: new.clone() });
            collision.map_or(Ok(()), |collision| Err(duplicate(&self.def, &index.def, &collision)))
        })
    }

    /// This is like [`put`](Self::put), where a key and its twin are one.
    #[cold]
    pub fn put_among_twins(
        &mut self,
        new: &mut Tuple,
        on_existing: OnExisting,
    ) -> Result<Option<Tuple>> {
        let primary = self.primary()?;
        let equal = primary.get_like(new);
        let twin = primary.twin_of_tuple(new, &|_| equal.is_some()).cloned();
        let old = equal.or(twin.as_ref()).filter(|_| on_existing == OnExisting::Replace);
        self.check_twins(new, old)?;
        self.exchange(twin.as_ref(), None);
        match self.put(new, on_existing) {
            Ok(old) => Ok(old.or(twin)),
            Err(error) => {
                self.exchange(None, twin.as_ref());
                Err(error)
            }
        }
    }

    /// Fails if some tuple has the primary key of `new`.
    pub fn check_vacant(&self, new: &Tuple) -> Result<()> {
        let primary = self.primary()?;
        primary.get_like(new).map_or(Ok(()), |old| {
            Err(duplicate(
                &self.def,
                &primary.def,
                &Collision { old: old.clone(), new: new.clone() },
            ))
        })
    }

    /// Takes `out` out and puts `back` in, unchecked: for deleting, and for undoing a change.
    pub fn exchange(&mut self, out: Option<&Tuple>, back: Option<&Tuple>) {
        self.indexes.iter_mut().for_each(|index| index.exchange(out, back));
        self.special.iter_mut().for_each(|index| index.exchange(out, back));
        self.account(out, back);
    }

    /// Makes a change that has been made to a copy of this space.
    pub fn repeat(&mut self, old: Option<&Tuple>, new: Option<&Tuple>) {
        self.special.iter_mut().for_each(|index| index.exchange(old, new));
        self.repeat_in_ordered_indexes(old, new);
    }

    pub fn repeat_in_ordered_indexes(&mut self, old: Option<&Tuple>, new: Option<&Tuple>) {
        for index in &mut self.indexes {
            // One descent, where the key stays the same.
            if new.is_none_or(|new| index.replace(old, new).is_err()) {
                index.exchange(old, new);
            }
        }
        self.account(old, new);
    }

    fn account(&mut self, removed: Option<&Tuple>, added: Option<&Tuple>) {
        self.tuple_memory += added.map_or(0, Tuple::memory);
        self.tuple_memory -= removed.map_or(0, Tuple::memory);
    }
}

fn duplicate(space: &SpaceDef, index: &IndexDef, Collision { old, new }: &Collision) -> Error {
    let place = format!(
        "Duplicate key exists in unique index \"{}\" in space \"{}\"",
        index.name, space.name
    );
    // The tuples of `_user` hold password hashes, and the text may be logged. Every user may try to write those
    // of `_truncate`, but not read them.
    if matches!(space.id, system::USER | system::TRUNCATE) {
        return Code::TUPLE_FOUND.error(place);
    }
    let error = Code::TUPLE_FOUND
        .error(format!("{place} with old tuple - {old:?} and new tuple - {new:?}"));
    error.with(crate::proto::Detail::QuotesTuples(place.into()))
}
