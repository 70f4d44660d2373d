//! What a crossing leaves to be done: fixups for those who know no versions, and doubts for the comparison with the peers.
//!
//! A Tarantool or a change stream may get some rows from one master and the rest from another, and applies them in that
//! order. So the author of a crossed write repeats the key's value in a *fixup*, which comes after both writes on every
//! link. If a fixup is crossed by a write in turn, the two authors each make another. Two fixups that cross need none.

use std::collections::BTreeSet;

use super::Database;
use super::crossing::{Outcome, PeerRow};
use crate::proto::{Dml, ReplicaId, Result, RowMeta, RowRole, SpaceId, Timestamp};
use crate::storage::dml::Record;
use crate::storage::pending::Change;
use crate::storage::schema::{Scope, system};
use crate::storage::tuple::Tuple;
use crate::storage::versions::Crossed;

/// Past this many keys that wait for a fixup, further ones get none. The comparison finds what that leaves.
const MAX_OWED: usize = 1 << 21;
/// One batch has at most this many fixups.
const FIXUPS_PER_BATCH: usize = 4096;
/// Past this many doubtful keys, all the data is compared instead.
const MAX_DOUBTS: usize = 4096;

pub type Keys = BTreeSet<(SpaceId, Box<[u8]>)>;

/// Where this node may have come to differ from a peer.
#[derive(Debug, Default, Clone)]
pub struct Doubts {
    pub keys: Keys,
    /// It may be anywhere.
    pub is_broad: bool,
    /// So many rows came after the versions that they needed were gone.
    pub too_late: u64,
}

impl Doubts {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && !self.is_broad
    }

    pub fn note_key(&mut self, space: SpaceId, key: &[u8]) {
        match self.keys.len() < MAX_DOUBTS {
            true => _ = self.keys.insert((space, key.into())),
            false => self.is_broad = true,
        }
    }

    pub(super) fn note_lateness(&mut self, is_too_late: bool, is_ordered: bool) {
        self.is_broad |= is_too_late;
        self.too_late += u64::from(is_too_late && is_ordered);
    }
}

impl Database {
    pub fn take_doubts(&mut self) -> Doubts {
        std::mem::take(&mut self.doubts)
    }

    pub(super) fn follow_up(&mut self, space: SpaceId, key: &[u8], crossed: Crossed) {
        if crossed.unordered {
            self.doubts.note_key(space, key);
        } else if crossed.own_write || crossed.own_fixup {
            self.owe_fixup(space, key);
        }
    }

    /// Only lycosa reads a row's further effects, and Tarantool may open these files one day.
    pub(super) fn owe_fixups_for(&mut self, effects: &[Dml]) {
        for dml in effects {
            self.key_of(dml).inspect(|key| self.owe_fixup(dml.space, &key.bytes));
        }
    }

    /// Tarantool refuses some definitions a second time, so system spaces get none.
    pub(super) fn owe_fixup(&mut self, space: SpaceId, key: &[u8]) {
        if self.versions.rules().is_writer && !system::contains(space) && self.owed.len() < MAX_OWED
        {
            self.owed.insert((space, key.into()));
        }
    }

    pub fn owes_fixups(&self) -> bool {
        !self.owed.is_empty()
    }

    /// Logs one batch of the fixups that are owed.
    pub fn write_fixups(&mut self, origin: ReplicaId, now: Timestamp) {
        if !self.is_versioned() {
            return self.owed.clear();
        }
        let mut keys =
            Vec::from_iter(std::iter::from_fn(|| self.owed.pop_first()).take(FIXUPS_PER_BATCH));
        // A row that goes may have a unique key that another needs.
        keys.sort_by_cached_key(|(space, key)| self.value_of(*space, key).is_some());
        // They are refused only once the synchronous queue has an owner, and then no write crosses another.
        _ = self.write_fixups_of(keys.iter().map(|(space, key)| (*space, &**key)), origin, now);
    }

    pub fn write_fixups_of<'a>(
        &mut self,
        keys: impl Iterator<Item = (SpaceId, &'a [u8])>,
        origin: ReplicaId,
        now: Timestamp,
    ) -> Result<()> {
        let wait = self.limbo.admit_own(origin, self.limbo.is_synchronous_by_default)?;
        for (id, key) in keys.filter(|(id, _)| !system::contains(*id)) {
            let space = self.catalog.find(id).filter(|space| space.def.scope == Scope::Replicated);
            let Some(space) = space.filter(|space| space.identify(key).is_some()) else { continue };
            let (value, before) = (space.get(key).cloned(), self.before());
            let (dml, mut meta) =
                (Dml::set(id, key, value.as_ref().map(Tuple::bytes)), RowMeta::default());
            if self.is_versioned() {
                let (version, _) = self.versions.stamp(origin, &self.journal.vclock, now);
                meta = self.versions.meta_of(version, &self.journal.vclock, now);
                self.remember_fixup(version, &dml, key, value.as_ref());
            }
            let at = self.pending.count();
            let recorded = self.recorded_for(id, at);
            let row = self.journal.add_own((origin, wait), &dml, (Record::Request, recorded), now);
            self.journal.attach(&RowMeta { role: RowRole::Fixup, ..meta });
            self.attach_effects(recorded, (&dml, true), at);
            self.record_fixup(&dml);
            self.enqueue((row.lsn, &row), |_| before);
        }
        Ok(())
    }

    /// A peer's fixup changes nothing here. It is logged with this node's value, for this node's followers.
    pub(super) fn take_fixup(&mut self, row: &PeerRow) -> Outcome {
        let (space, seen) = (row.dml.space, self.versions.seen_by(row.stamped.author()));
        let Some(key) = self.key_of(row.dml) else { return Outcome::imposed(Record::Nop) };
        let newcomer = self.newcomer(row.stamped, &seen);
        if self.versions.place(newcomer, key.id, row.dml, &self.catalog).crossed.own_write {
            self.owe_fixup(space, &key.bytes);
        }
        let value = self.value_of(space, &key.bytes);
        let effect = Dml::set(space, &key.bytes, value.as_ref().map(Tuple::bytes));
        self.record_fixup(&effect);
        Outcome { record: Record::Instead(effect.write.into()), ..Outcome::default() }
    }

    fn record_fixup(&mut self, dml: &Dml) {
        if self.pending.recorded.is_some() {
            self.pending.push(Change::Fixup(dml.detached().0.into()));
        }
    }
}
