//! Keeping a space's BITSET, RTREE and functional indexes in step with the others.

use super::{Space, duplicate};
use crate::proto::{Code, IndexId, Result};
use crate::storage::index::Collision;
use crate::storage::key::KeyDef;
use crate::storage::schema::IndexDef;
use crate::storage::special::{Content, SpecialIndex};
use crate::storage::tuple::Tuple;

impl Space {
    pub fn special_index(&self, id: IndexId) -> Result<&SpecialIndex> {
        self.special.iter().find(|index| index.def.id == id).ok_or_else(|| {
            Code::NO_SUCH_INDEX_ID
                .error(format!("No index #{id} is defined in space '{}'", self.def.name))
        })
    }

    /// Gives the tuple that has `key`. Only a functional index can be unique.
    pub fn find_special(&self, index: &SpecialIndex, key: &[u8]) -> Result<Option<&Tuple>> {
        let Content::Functional(functional) = &index.content else {
            return Err(KeyDef::not_unique());
        };
        let keys = functional.usable()?;
        let entry = keys.get(&keys.order.exact(key)?);
        Ok(entry.and_then(|entry| self.get(&functional.primary_key(entry))))
    }

    #[inline]
    pub fn has_unique_function(&self) -> bool {
        self.special.iter().any(|index| index.def.is_unique)
    }

    /// Refuses a client's tuple that some special index cannot take.
    #[inline]
    pub fn check_special(&self, tuple: &[u8]) -> Result<()> {
        self.special.iter().try_for_each(|index| index.check(tuple))
    }

    /// Gives a special index in which `new` cannot take the place of `old`, and the tuple that is in its way.
    pub fn special_collision(
        &self,
        old: Option<&Tuple>,
        new: &Tuple,
    ) -> Option<(&IndexDef, &Tuple)> {
        self.special.iter().filter(|index| index.def.is_unique).find_map(|index| {
            Some((&*index.def, self.get(&index.clone().replace(old, new).err()?)?))
        })
    }

    fn special_duplicate(
        &self,
        position: usize,
        holder: &[u8],
        new: &Tuple,
    ) -> crate::proto::Error {
        let collision =
            Collision { old: self.get(holder).unwrap_or(new).clone(), new: new.clone() };
        duplicate(&self.def, &self.special[position].def, &collision)
    }

    /// The other indexes have taken `new` already. On an error, all are as they were before that.
    pub(super) fn put_special(&mut self, old: Option<&Tuple>, new: &Tuple) -> Result<()> {
        for position in 0..self.special.len() {
            if let Err(holder) = self.special[position].replace(old, new) {
                self.special[..position].iter_mut().for_each(|it| it.exchange(Some(new), old));
                self.indexes.iter_mut().for_each(|it| it.exchange(Some(new), old));
                return Err(self.special_duplicate(position, &holder, new));
            }
        }
        Ok(())
    }

    /// Fills them from the primary index, but for those that one of `earlier` can stand for.
    pub(super) fn fill_special(
        &mut self,
        earlier: &[SpecialIndex],
        checks_tuples: bool,
    ) -> Result<()> {
        let Some(primary) = self.indexes.first() else { return Ok(()) };
        for position in 0..self.special.len() {
            let index = &mut self.special[position];
            if let Some(old) = earlier.iter().find(|old| old.can_stand_for(index)) {
                index.take_entries_of(old);
                continue;
            }
            if checks_tuples {
                primary.tuples().try_for_each(|tuple| index.check(tuple.bytes()))?;
            }
            if let Err((new, holder)) = index.fill(primary.tuples()) {
                return Err(self.special_duplicate(position, &holder, new));
            }
        }
        Ok(())
    }
}
