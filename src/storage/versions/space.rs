//! The remembered writes to one space, by key: where a new row belongs among them.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::chain::{Chain, Entry, fields_of};
use super::record::{Label, Op, Record, Version};
use crate::proto::{Dml, ReplicaId, Vclock, Write};
use crate::storage::key::KeyId;
use crate::storage::space::Space;

/// A row with more later writes than this is not worth a replay of its own. One replay then serves its whole batch.
const NEAR: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Local,
    Remote,
}

/// A peer's row, as its place is looked for.
#[derive(Clone, Copy)]
pub struct Newcomer<'a> {
    pub version: Version,
    pub is_ordered: bool,
    /// Its author had seen these rows.
    pub seen: &'a Vclock,
    /// This node has this id.
    pub own: Option<ReplicaId>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Rank {
    /// Nothing here comes after it, so it can simply run.
    #[default]
    Last,
    /// A few writes must run again after it.
    Near,
    /// Many must, or they must anyway for an earlier row of its batch.
    Far,
    /// It cannot change the result.
    Moot,
}

/// Whose writes a row has crossed.
#[derive(Debug, Default, Clone, Copy)]
pub struct Crossed {
    pub any: bool,
    pub own_write: bool,
    pub own_fixup: bool,
    pub unordered: bool,
}

impl Crossed {
    fn add(&mut self, (origin, is_ordered): (ReplicaId, bool), row: Newcomer) {
        self.any = true;
        self.own_write |= Some(origin) == row.own;
        self.unordered |= !is_ordered || !row.is_ordered;
    }
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Place {
    pub rank: Rank,
    pub crossed: Crossed,
    /// This side has a write of which little or nothing will be left.
    pub loser: Option<Side>,
    /// A later write has replaced or deleted the whole row.
    pub is_replaced: bool,
    /// The key was free by then, and has not been inserted since.
    pub was_free: bool,
    /// The row had been replaced or deleted by then, and its author did not know.
    pub follows_replacement: bool,
}

/// The keys that a peer's truncation meets.
#[derive(Default)]
pub struct Truncation {
    /// These have a write that its author had not seen, and none that is later.
    pub lost: Vec<Box<[u8]>>,
    /// These keep what they hold.
    pub kept: Vec<Box<[u8]>>,
    pub crossed: Vec<(Box<[u8]>, Crossed)>,
    /// These get a DELETE in its place, and then their later writes again.
    pub(super) replayed: Vec<(KeyId, Box<[u8]>)>,
}

/// The truncations and the drops of a space.
#[derive(Default)]
pub struct Emptyings {
    pub all: Vec<Label>,
    /// These are the last of each origin and kind, which are all that a new row must be compared with.
    heads: Vec<Label>,
}

impl Emptyings {
    fn push(&mut self, label: Label) {
        self.all.push(label);
        self.heads.retain(|it| (it.version.origin, it.op) != (label.version.origin, label.op));
        self.heads.push(label);
    }

    pub fn retain(&mut self, keep: impl Fn(&Label) -> bool) {
        std::mem::take(self).all.into_iter().filter(keep).for_each(|label| self.push(label));
    }
}

#[derive(Default)]
pub struct SpaceVersions {
    pub(super) chains: HashMap<KeyId, Chain>,
    pub(super) emptyings: Emptyings,
    /// This has every entry, while a write may be refused for a unique key that another row holds.
    pub(super) timeline: Option<BTreeSet<(Version, KeyId)>>,
    /// These chains must run again from these versions on.
    pub(super) stale: HashMap<KeyId, Version>,
    /// This is the space without its tuples and its secondary indexes.
    pub(super) scratch: Option<Space>,
}

impl SpaceVersions {
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.emptyings.all.is_empty()
    }

    pub fn set_timeline(&mut self, is_wanted: bool) {
        if is_wanted != self.timeline.is_some() {
            self.chains.values_mut().for_each(Chain::sort);
            let versions = |(id, chain): (&KeyId, &Chain)| {
                Vec::from_iter(chain.entries.iter().map(|entry| (entry.version, *id)))
            };
            self.timeline = is_wanted.then(|| self.chains.iter().flat_map(versions).collect());
        }
    }

    /// Whether the space was dropped after the author of `row` last saw it. The id may be another space's by now.
    pub fn is_dropped_for(&self, row: Newcomer) -> bool {
        let is_unseen_drop = |it: &Label| it.op == Op::Drop && !it.version.is_within(row.seen);
        row.is_ordered && self.emptyings.heads.iter().any(is_unseen_drop)
    }

    fn crossed(&self, chain: Option<&Chain>, row: Newcomer) -> Crossed {
        let mut crossed = Crossed::default();
        for emptying in self.emptyings.heads.iter().filter(|it| !it.version.is_within(row.seen)) {
            crossed.add((emptying.version.origin, emptying.is_ordered), row);
        }
        if let Some(summary) = chain.map(Chain::summary) {
            summary.unseen(row.seen).for_each(|head| crossed.add(head, row));
            crossed.own_fixup = summary.fixup.is_some_and(|fixup| !fixup.is_within(row.seen));
            crossed.unordered |= crossed.own_fixup && !row.is_ordered;
        }
        crossed
    }

    pub fn place(&self, id: KeyId, row: Newcomer, write: &Write, space: &Space) -> Place {
        let (chain, version) = (self.chains.get(&id), row.version);
        let mut place = Place { crossed: self.crossed(chain, row), ..Place::default() };
        let moot =
            Place { rank: Rank::Moot, loser: Some(Side::Remote), is_replaced: true, ..place };
        if self.emptyings.heads.iter().any(|it| it.version > version) {
            return moot;
        }
        place.follows_replacement =
            self.emptyings.heads.iter().any(|it| !it.version.is_within(row.seen));
        if let Some(timeline) = &self.timeline {
            let is_last = timeline.last().is_none_or(|(last, _)| *last < version);
            place.rank = if is_last && self.stale.is_empty() { Rank::Last } else { Rank::Far };
        }
        let Some(chain) = chain else { return place };
        let summary = chain.summary();
        if summary.last_overwrite > Some(version) {
            return moot;
        }
        place.is_replaced = summary.last_absolute > Some(version);
        place.was_free = summary.last_insert < Some(version)
            && !self.stale.contains_key(&id)
            && chain.entries.get(chain.position_of(version)).is_some_and(|it| it.before.is_none());
        place.rank = match chain.entries.len() - chain.position_of(version) {
            _ if self.timeline.is_some() => place.rank,
            _ if self.stale.contains_key(&id) => Rank::Far,
            0 => Rank::Last,
            1..=NEAR => Rank::Near,
            _ => Rank::Far,
        };
        if !place.crossed.any {
            return place;
        }
        let fields = fields_of(write, &space.format);
        let is_absolute = matches!(write, Write::Replace { .. } | Write::Delete { .. });
        let mut overrides = false;
        for earlier in chain.standing_before(version) {
            let is_unseen = !earlier.version.is_within(row.seen);
            // An expiry has no value to lose.
            if earlier.op == Op::DeleteIf {
                place.follows_replacement |= is_unseen;
                continue;
            }
            place.follows_replacement |= is_unseen && earlier.op.is_absolute();
            overrides |= is_unseen && (is_absolute || fields.overrides(earlier.fields));
            // What lies before another assignment has been overridden by that one.
            if !is_absolute && earlier.fields.overrides(fields) {
                break;
            }
        }
        place.loser = match () {
            () if place.is_replaced || summary.reassigns(version, fields) => Some(Side::Remote),
            () => overrides.then_some(Side::Local),
        };
        place
    }

    fn insert(&mut self, id: KeyId, record: Record, space: &Space) {
        let version = record.label.version;
        let chain = self.chains.entry(id).or_insert_with(|| Chain::new(record.key));
        chain.insert(Entry::new(record, &space.format));
        if let Some(timeline) = &mut self.timeline {
            timeline.insert((version, id));
        }
    }

    /// Adds a write that has run after all the others of its key, and gives the version that it is kept under.
    pub fn append(&mut self, id: KeyId, mut record: Record, space: &Space) -> Version {
        // A time that this node has had to guess may be later than that of the next write.
        let last = self.chains.get(&id).and_then(|chain| chain.entries.back());
        if let Some(last) = last.filter(|last| last.version >= record.label.version) {
            record.label.version.time = last.version.time.next();
        }
        self.insert(id, record, space);
        record.label.version
    }

    /// Adds a write that has yet to run in its place.
    pub fn insert_stale(&mut self, id: KeyId, record: Record, space: &Space) {
        self.insert(id, record, space);
        self.mark_stale(id, record.label.version);
    }

    pub(super) fn mark_stale(&mut self, id: KeyId, from: Version) {
        let known = self.stale.entry(id).or_insert(from);
        *known = from.min(*known);
    }

    pub fn add_emptying(&mut self, label: Label) {
        if label.op == Op::Drop {
            *self = Self { emptyings: std::mem::take(&mut self.emptyings), ..Self::default() };
        }
        self.emptyings.push(label);
    }

    /// Looks at every key, since a truncation meets them all. The results are in the order of the keys' bytes.
    pub fn meet_emptying(&self, row: Newcomer, op: Op) -> Truncation {
        let later =
            self.emptyings.heads.iter().map(|it| it.version).filter(|it| *it > row.version).max();
        let mut met = Truncation::default();
        for (id, chain) in &self.chains {
            let (crossed, key) = (self.crossed(Some(chain), row), || chain.key.clone());
            let newest = chain.entries.back().map(|entry| entry.version);
            match later {
                _ if op == Op::Drop => met.lost.extend(crossed.any.then(key)),
                Some(_) => met.kept.extend((newest > later).then(key)),
                None if newest > Some(row.version) => {
                    match self.timeline.is_none() && chain.is_unaffected_by_deletion_at(row.version)
                    {
                        true => met.kept.push(key()),
                        false => met.replayed.push((*id, key())),
                    }
                }
                None => met.lost.extend(chain.summary().unseen(row.seen).next().map(|_| key())),
            }
            met.crossed.extend((crossed.any || crossed.own_fixup).then(|| (key(), crossed)));
        }
        met.lost.sort();
        met.kept.sort();
        met.replayed.sort_by(|a, b| a.1.cmp(&b.1));
        met
    }

    /// Takes out the key's writes that are within `seen`, as if the key had been free before the others. Returns
    /// whether any others are there, which are then stale.
    pub fn withdraw(&mut self, id: KeyId, seen: &Vclock) -> bool {
        self.retain(id, |entry| !entry.version.is_within(seen));
        let Some(first) = self.chains.get_mut(&id).and_then(|it| it.entries.front_mut()) else {
            return false;
        };
        first.before = None;
        let from = first.version;
        self.mark_stale(id, from);
        true
    }

    pub(super) fn retain(&mut self, id: KeyId, keep: impl Fn(&Entry) -> bool) {
        let Some(chain) = self.chains.get_mut(&id) else { return };
        for gone in chain.retain(keep) {
            self.timeline.as_mut().map(|timeline| timeline.remove(&(gone.version, id)));
        }
        if chain.entries.is_empty() {
            self.chains.remove(&id);
        }
    }

    /// Drops the writes up to `version`, of the key or with `None` of the whole space. None may be stale.
    pub fn expire(&mut self, id: Option<KeyId>, version: Version) {
        let Some(id) = id else { return self.emptyings.retain(|it| it.version != version) };
        let Some(chain) = self.chains.get_mut(&id) else { return };
        while let Some(gone) = chain.entries.pop_front_if(|entry| entry.version <= version) {
            self.timeline.as_mut().map(|timeline| timeline.remove(&(gone.version, id)));
        }
        if chain.entries.is_empty() {
            self.chains.remove(&id);
        }
    }
}

/// The body of the DELETE that stands for a truncation in one key's chain.
pub fn deletion(label: Label, key: &[u8]) -> Vec<u8> {
    let mut request = Vec::new();
    Dml::delete(label.space, key.into()).encode_body(&mut request);
    request
}
