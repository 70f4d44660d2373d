//! The remembered writes by space and key. It is made from the recent ones when a row may have crossed some.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::recent::Recent;
use super::record::{Label, Op, Record, Version};
use super::space::SpaceVersions;
use crate::proto::{ReplicaId, SpaceId, Vclock};
use crate::storage::catalog::Catalog;
use crate::storage::key::KeyId;
use crate::storage::space::Space;

/// A write takes about this many bytes here, beside its key, request and tuple.
pub const ENTRY_SIZE: usize = 256;

/// Leads from a row to what is remembered of it.
struct Expiry {
    version: Version,
    space: SpaceId,
    /// A truncation has none.
    key: Option<KeyId>,
    size: u32,
}

#[derive(Default)]
pub struct Index {
    pub spaces: BTreeMap<SpaceId, SpaceVersions>,
    /// Each origin's are in the order of their LSNs.
    queues: BTreeMap<ReplicaId, VecDeque<Expiry>>,
    pub size: usize,
}

impl Index {
    /// Adds a write that has run after all the others of its key.
    pub fn append(&mut self, record @ Record { label, key, .. }: Record, catalog: &Catalog) {
        if matches!(label.op, Op::Truncate | Op::Drop) {
            return self.add_emptying(label);
        }
        // Otherwise the space is dropped by now, or has another kind of key.
        if let Some(space) = catalog.find(label.space)
            && let Some(id) = space.identify(key)
        {
            let version = self.spaces.entry(label.space).or_default().append(id, record, space);
            self.enqueue(Label { version, ..label }, Some(id), size_of_bytes(record));
        }
    }

    pub fn insert_stale(&mut self, id: KeyId, record: Record, space: &Space) {
        self.spaces.entry(record.label.space).or_default().insert_stale(id, record, space);
        self.enqueue(record.label, Some(id), size_of_bytes(record));
    }

    pub fn add_emptying(&mut self, label: Label) {
        self.spaces.entry(label.space).or_default().add_emptying(label);
        self.enqueue(label, None, 0);
    }

    fn enqueue(&mut self, Label { version, space, .. }: Label, key: Option<KeyId>, bytes: usize) {
        let size = u32::try_from(ENTRY_SIZE + bytes).unwrap_or(u32::MAX);
        self.size += size as usize;
        let queue = self.queues.entry(version.origin).or_default();
        queue.push_back(Expiry { version, space, key, size });
    }

    /// Gives the earliest version that is within `position`, of those that are next to go.
    pub fn oldest_within(&self, position: &Vclock) -> Option<Version> {
        let oldest = self.queues.values().filter_map(|queue| Some(queue.front()?.version));
        oldest.filter(|version| version.is_within(position)).min()
    }

    /// Drops the oldest write of `origin`, and the earlier writes to its key.
    pub fn expire(&mut self, origin: ReplicaId) {
        let Some(queue) = self.queues.get_mut(&origin) else { return };
        let Some(Expiry { version, space, key, size }) = queue.pop_front() else { return };
        self.size -= size as usize;
        if queue.is_empty() {
            self.queues.remove(&origin);
        }
        if let Some(versions) = self.spaces.get_mut(&space) {
            versions.expire(key, version);
            if versions.is_empty() {
                self.spaces.remove(&space);
            }
        }
    }

    /// Drops the writes past `position`. Their changes must be undone in `catalog`.
    ///
    /// With `stays_stale`, their keys are left stale, since earlier rows of the batch may be owed a replay.
    pub fn rewind(&mut self, position: &Vclock, catalog: &Catalog, stays_stale: bool) {
        let is_kept = |version: Version| version.is_within(position);
        let mut undone = BTreeMap::<_, BTreeSet<_>>::new();
        for queue in self.queues.values_mut() {
            while let Some(last) = queue.pop_back_if(|last| !is_kept(last.version)) {
                self.size -= last.size as usize;
                undone.entry(last.space).or_default().extend(last.key);
            }
        }
        for (id, keys) in undone {
            let Some(versions) = self.spaces.get_mut(&id) else { continue };
            versions.emptyings.retain(|emptying| is_kept(emptying.version));
            // The later writes must run again without them, from what they found before.
            for key in &keys {
                let Some(chain) = versions.chains.get_mut(key) else { continue };
                chain.retain(|_| true);
                let gone = chain.entries.iter_mut().filter(|entry| !is_kept(entry.version));
                let gone = gone.map(|entry| {
                    entry.op = Op::Fixup;
                    entry.version
                });
                if let Some(first) = gone.min() {
                    versions.mark_stale(*key, first);
                }
            }
            let still_stale = stays_stale.then(|| versions.stale.clone());
            if let Some(space) = catalog.find(id) {
                versions.replay(None, space, space);
            }
            keys.iter().for_each(|key| versions.retain(*key, |entry| is_kept(entry.version)));
            versions.stale = still_stale.unwrap_or_default();
        }
    }

    /// Gives all its writes, in no order. None may be stale.
    pub fn to_records(&self) -> Recent {
        let mut all = Recent::default();
        for (space, versions) in &self.spaces {
            for label in &versions.emptyings.all {
                all.push_record(Record { label: *label, key: &[], before: None, request: &[] });
            }
            for chain in versions.chains.values() {
                for entry in &chain.entries {
                    let (version, is_ordered, op) = (entry.version, entry.is_ordered, entry.op);
                    let label = Label { version, is_ordered, space: *space, op };
                    let (before, request) = (entry.before.as_deref(), &*entry.request);
                    all.push_record(Record { label, key: &chain.key, before, request });
                }
            }
        }
        all
    }
}

fn size_of_bytes(Record { key, before, request, .. }: Record) -> usize {
    key.len() + before.map_or(0, <[u8]>::len) + request.len()
}
