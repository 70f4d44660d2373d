//! Spaces by id, in a map that is cheap to clone.

use foldhash::HashMap;
use triomphe::Arc;

use super::Space;
use crate::proto::SpaceId;
use crate::storage::tree::note_copy;

/// A clone takes this many counts, and the first write after it copies one shard.
const SHARDS: usize = 32;
/// What a shard takes for each space, with the room that a hash table leaves.
const ENTRY_SIZE: usize = 40;

type Shard = HashMap<SpaceId, Arc<Space>>;

/// Every open transaction has a clone, so its size must hardly grow with the number of spaces.
#[derive(Default, Clone)]
pub struct SpaceMap([Arc<Shard>; SHARDS]);

impl SpaceMap {
    #[inline]
    fn entry(&self, id: SpaceId) -> Option<&Arc<Space>> {
        self.0[id.0 as usize % SHARDS].get(&id)
    }

    #[inline]
    fn shard_mut(&mut self, id: SpaceId) -> &mut Shard {
        unshared(&mut self.0[id.0 as usize % SHARDS])
    }

    #[inline]
    pub fn get(&self, id: SpaceId) -> Option<&Space> {
        self.entry(id).map(|space| &**space)
    }

    #[inline]
    pub fn get_mut(&mut self, id: SpaceId) -> Option<&mut Space> {
        self.shard_mut(id).get_mut(&id).map(unshared)
    }

    pub fn insert(&mut self, id: SpaceId, space: Space) {
        self.shard_mut(id).insert(id, Arc::new(space));
    }

    pub fn remove(&mut self, id: SpaceId) -> Option<Space> {
        self.shard_mut(id).remove(&id).map(Arc::unwrap_or_clone)
    }

    pub fn values(&self) -> impl Iterator<Item = &Space> {
        self.0.iter().flat_map(|shard| shard.values()).map(|space| &**space)
    }

    /// Whether neither this map nor its clone `other` has touched the space since they parted.
    pub fn shares(&self, other: &Self, id: SpaceId) -> bool {
        self.entry(id).zip(other.entry(id)).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
    }

    /// What a clone comes to hold of the map itself when one space is written.
    pub fn shard_size(&self) -> usize {
        self.0.iter().map(|shard| shard.len()).max().unwrap_or(0) * ENTRY_SIZE
    }
}

/// This is like `Arc::make_mut`, with the copying out of line.
#[inline(always)]
fn unshared<T: Clone>(shared: &mut Arc<T>) -> &mut T {
    #[cold]
    fn copy<T: Clone>(shared: &mut Arc<T>) {
        note_copy(size_of::<Space>());
        *shared = Arc::new(T::clone(shared));
    }
    if !shared.is_unique() {
        copy(shared);
    }
    Arc::get_mut(shared).expect("it is not shared")
}
