//! The writes that a peer's row may yet cross, with their versions.
//!
//! All nodes agree on one order of writes, that of their [`Version`]s. A row that arrives after a later write to its
//! key is put in its place, and the writes from there on run again. A write is remembered until every member has seen
//! it, since a row that has seen it comes after it.
//!
//! Nothing here changes the data. [`Database`](super::Database) asks where a row belongs, and carries the answer out.

mod chain;
mod image;
mod index;
mod members;
mod recent;
mod record;
mod replay;
mod space;

use std::sync::Arc;

use super::catalog::Catalog;
use super::key::KeyId;
use super::schema::system;
use super::space::Space;
use crate::planted::{self, Bug};
use crate::proto::{
    CausalContext, Dml, Header, HybridTime, Lead, Lsn, MemberSet, ReplicaId, Report, RowMeta,
    RowRole, SpaceId, Timestamp, Vclock,
};
use index::{ENTRY_SIZE, Index};
use members::Members;
use recent::Recent;

pub use image::Image;
pub use members::RowAuthor;
pub use record::{Label, Op, Record, Version};
pub use replay::{KeyValue, Refusal, Replayed};
pub use space::{Crossed, Newcomer, Place, Rank, Side};

/// So many bytes of writes are kept for members that are read-only, since one may be made a master while it is cut off.
const RESERVE: usize = 16 << 20;

/// What the node's options and peers say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rules {
    /// The versions may take this many bytes.
    pub limit: usize,
    /// Duplicate keys converge too.
    pub resolves: bool,
    pub is_writer: bool,
    /// A Tarantool is among this node's own peers.
    pub has_tarantool: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self { limit: 256 << 20, resolves: false, is_writer: false, has_tarantool: false }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Roster {
    pub own: Option<ReplicaId>,
    pub members: MemberSet,
}

/// Covers some writes, both by their LSNs and by their versions.
#[derive(Default, Clone)]
struct Bound {
    vclock: Vclock,
    newest: Version,
}

impl Bound {
    #[inline]
    fn add(&mut self, version @ Version { origin, lsn, .. }: Version) {
        self.vclock.set(origin, lsn.max(self.vclock.get(origin)));
        self.newest = self.newest.max(version);
    }
}

#[derive(Default)]
pub struct Versions {
    rules: Rules,
    roster: Roster,
    members: Members,
    /// These two follow from the three above.
    writers: MemberSet,
    has_tarantool: bool,
    recent: Recent,
    index: Index,
    all: Bound,
    dropped: Bound,
    lead: Lead,
    /// This node's next row needs no new context.
    is_context_current: bool,
    /// This author has seen every write here.
    in_step: Option<RowAuthor>,
    /// Some writes wait for the end of their batch to run again.
    pub has_stale: bool,
}

/// These are about the members and the clock.
impl Versions {
    pub fn restore(image: &Image, roster: Roster) -> Self {
        let (all, dropped) = (image.all.clone(), image.dropped.clone());
        let mut versions =
            Self { recent: image.to_recent(), all, dropped, roster, ..Self::default() };
        for (origin, context) in &image.contexts {
            versions.set_context(*origin, Lsn(0), context.clone());
        }
        versions
    }

    /// Gives a copy that knows only who writes.
    pub fn without_writes(&self) -> Self {
        Self { writers: self.writers, ..Self::default() }
    }

    /// This costs time for the indexed writes only.
    pub fn image(&self) -> Image {
        let indexed = self.index.to_records();
        Image {
            contexts: self.members.contexts().map(|(id, it)| (id, it.clone())).collect(),
            all: self.all.clone(),
            dropped: self.dropped.clone(),
            unsorted: indexed.len(),
            chunks: indexed.share().chain(self.recent.share()).collect(),
        }
    }

    pub fn rules(&self) -> Rules {
        self.rules
    }

    pub fn set_rules(&mut self, rules: Rules) {
        if std::mem::replace(&mut self.rules, rules) != rules {
            self.review();
        }
    }

    fn review(&mut self) {
        let Roster { own, members } = self.roster;
        let others = self.members.writers(members.without(own));
        let writers = others.iter().chain(own.filter(|_| self.rules.is_writer)).collect();
        self.is_context_current &= std::mem::replace(&mut self.writers, writers) == writers;
        self.has_tarantool =
            self.rules.has_tarantool || self.reports().any(|report| report.has_tarantool);
    }

    pub fn writers(&self) -> MemberSet {
        self.writers
    }

    pub fn lead(&self) -> Lead {
        self.lead
    }

    /// Gives what is known of the other members.
    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        let others = self.roster.members.without(self.roster.own);
        self.members.reports().filter(move |report| others.contains(report.member))
    }

    pub fn hear(&mut self, report: Report, is_first_hand: bool, now: Timestamp) {
        // Writers keep their clocks together even while idle, so that none gains by a wall clock that is ahead.
        if is_first_hand && report.is_writer && self.rules.is_writer {
            self.raise_lead(report.time.lead_at(now));
        }
        self.members.hear(report, is_first_hand);
        self.review();
    }

    pub fn note_position(&mut self, id: ReplicaId, vclock: &Vclock) {
        self.members.note_position(id, vclock);
    }

    /// Sets the hybrid clock past every write here. It then runs on from there at the wall clock's pace.
    pub fn advance_clock(&mut self, now: Timestamp) {
        self.is_context_current = false;
        if !Bug::IgnorePeersClocks.is_planted() {
            self.raise_lead(self.all.newest.time.next().lead_at(now));
        }
    }

    fn raise_lead(&mut self, lead: Lead) {
        if lead > self.lead {
            (self.lead, self.is_context_current) = (lead, false);
        }
    }

    pub fn set_context(&mut self, origin: ReplicaId, lsn: Lsn, context: Arc<CausalContext>) {
        if Some(origin) == self.roster.own {
            self.raise_lead(context.lead);
        }
        self.members.set_context(origin, lsn, context);
        self.review();
    }

    /// Gives the version of this node's next row, and whether it needs [metadata](Self::meta_of). `position` is the one before it.
    #[inline]
    pub fn stamp(
        &mut self,
        origin: ReplicaId,
        position: &Vclock,
        now: Timestamp,
    ) -> (Version, bool) {
        let lsn = position.get(origin).next();
        let mut version = Version { time: HybridTime::at(now, self.lead), origin, lsn };
        if version <= self.all.newest {
            self.advance_clock(now);
            version.time = HybridTime::at(now, self.lead);
        }
        self.all.vclock.set(origin, lsn);
        (self.all.newest, self.in_step) = (version, None);
        (version, !self.is_context_current || self.needs_timestamps())
    }

    /// A Tarantool that passes a row on gives it a new time.
    #[inline]
    fn needs_timestamps(&self) -> bool {
        self.has_tarantool && self.writers.len() > 1
    }

    #[cold]
    pub fn meta_of(&mut self, row: Version, position: &Vclock, now: Timestamp) -> RowMeta<'static> {
        let context = (!self.is_context_current).then(|| self.renew_context(row, position));
        let timestamp = self.needs_timestamps().then_some(now);
        RowMeta { context: context.flatten(), timestamp, ..RowMeta::default() }
    }

    fn renew_context(&mut self, row: Version, position: &Vclock) -> Option<Arc<CausalContext>> {
        let mut seen = position.replicated();
        seen.set(row.origin, Lsn(0));
        let context = Arc::new(CausalContext { seen, lead: self.lead, writers: self.writers });
        let is_new = self.members.context(row.origin) != Some(&context);
        if is_new {
            self.set_context(row.origin, row.lsn, context.clone());
        }
        self.is_context_current = true;
        is_new.then_some(context)
    }

    /// Gives the version of a row that has been logged before, and whether all nodes give it that one. Otherwise
    /// it comes after every write here. Its context must have been set.
    #[inline]
    pub fn version_of(&self, header: &Header, meta: &RowMeta) -> (Version, bool) {
        let Header { origin, lsn, .. } = *header;
        let is_imposed = match meta.role {
            RowRole::Write | RowRole::Late => header.is_rewritten() && meta.original.is_none(),
            role => role == RowRole::Imposed,
        };
        let timestamp = meta.timestamp.or(header.timestamp.filter(|_| header.has_authors_time()));
        let known = timestamp.zip(self.members.context(origin)).filter(|_| !is_imposed);
        let time = known.map(|(timestamp, context)| HybridTime::at(timestamp, context.lead));
        let guess = || self.all.newest.time.next();
        (Version { time: time.unwrap_or_else(guess), origin, lsn }, time.is_some())
    }

    /// Gives a row a new version, which comes after every write here.
    pub fn after_all(&mut self, version: Version) -> Version {
        self.all.add(Version { time: self.all.newest.time.next(), ..version });
        self.all.newest
    }

    /// Notes a row that has been logged before.
    #[inline]
    pub fn arrive(&mut self, version: Version) {
        self.all.add(version);
        self.is_context_current = false;
        self.in_step.take_if(|author| author.origin != version.origin);
    }

    /// Whether there is a write here that the author of a row may not have seen.
    #[inline]
    pub fn may_cross(&mut self, author: RowAuthor) -> bool {
        if self.in_step != Some(author) && self.seen_by(author).covers(&self.all.vclock) {
            self.in_step = Some(author);
        }
        self.in_step != Some(author)
    }

    pub fn seen_by(&self, author: RowAuthor) -> Vclock {
        self.members.seen_by(author)
    }

    /// Whether a write that `row` may have crossed is not remembered any more.
    pub fn is_too_late(&self, row: Newcomer) -> bool {
        (!row.is_ordered || row.version <= self.dropped.newest)
            && !row.seen.covers(&self.dropped.vclock)
    }
}

/// These are about the writes.
impl Versions {
    /// Whether even a REPLACE or a DELETE must be kept whole, since a unique index may yet refuse it, or it may be a drop.
    #[inline]
    pub fn keeps_whole_writes(&self, space: &Space) -> bool {
        (self.writers.len() > 1 || self.rules.resolves) && space.has_unique_secondary()
            || system::contains(space.def.id)
    }

    /// Remembers a write that has run after all the others of its key. `key` appends that.
    #[inline]
    pub fn record(
        &mut self,
        label: Label,
        key: impl FnOnce(&mut Vec<u8>),
        before: Option<&[u8]>,
        dml: &Dml,
    ) {
        self.recent.push(label, key, before, dml);
    }

    pub fn unindexed(&self) -> usize {
        self.recent.len()
    }

    /// Indexes about `count` of the recent writes, or all if they are fewer.
    pub fn index_some(&mut self, count: usize, catalog: &Catalog) {
        let rest = self.recent.len().saturating_sub(count);
        while self.recent.len() > rest {
            let index = &mut self.index;
            self.recent.pop(|chunk| chunk.records().for_each(|it| index.append(it, catalog)));
        }
    }

    fn indexed(&mut self, space: SpaceId, catalog: &Catalog) -> Option<&mut space::SpaceVersions> {
        self.index_some(usize::MAX, catalog);
        let versions = self.index.spaces.get_mut(&space)?;
        let is_unique = || catalog.find(space).is_some_and(Space::has_unique_secondary);
        versions.set_timeline(self.rules.resolves && is_unique());
        Some(versions)
    }

    pub fn is_dropped_for(&mut self, row: Newcomer, space: SpaceId, catalog: &Catalog) -> bool {
        self.indexed(space, catalog).is_some_and(|versions| versions.is_dropped_for(row))
    }

    pub fn place(&mut self, row: Newcomer, id: KeyId, dml: &Dml, catalog: &Catalog) -> Place {
        let found = self.indexed(dml.space, catalog).zip(catalog.find(dml.space));
        found
            .map(|(versions, space)| versions.place(id, row, &dml.write, space))
            .unwrap_or_default()
    }

    /// Remembers a write that has been given its [place](Self::place), and has yet to run there.
    pub fn insert_stale(&mut self, id: KeyId, record: Record, catalog: &Catalog) {
        if let Some(space) = catalog.find(record.label.space) {
            self.index.insert_stale(id, record, space);
            self.indexed(record.label.space, catalog);
        }
    }

    /// Remembers a truncation or a drop. The keys that have later writes are stale after it.
    pub fn empty(&mut self, row: Newcomer, label: Label, catalog: &Catalog) -> space::Truncation {
        let versions = self.indexed(label.space, catalog);
        let met = versions.map(|it| it.meet_emptying(row, label.op)).unwrap_or_default();
        self.index.add_emptying(label);
        for (id, key) in &met.replayed {
            let (label, request) = (Label { op: Op::Delete, ..label }, space::deletion(label, key));
            self.insert_stale(*id, Record { label, key, before: None, request: &request }, catalog);
        }
        met
    }

    /// Takes out the key's writes that are within `seen`. Returns whether any others are left, which are then stale.
    pub fn withdraw(
        &mut self,
        space: SpaceId,
        id: KeyId,
        seen: &Vclock,
        catalog: &Catalog,
    ) -> bool {
        self.indexed(space, catalog).is_some_and(|versions| versions.withdraw(id, seen))
    }

    pub fn has_unseen_delete(
        &mut self,
        space: SpaceId,
        id: KeyId,
        seen: &Vclock,
        catalog: &Catalog,
    ) -> bool {
        let chain = self.indexed(space, catalog).and_then(|versions| versions.chains.get(&id));
        chain.is_some_and(|it| {
            it.entries.iter().any(|it| it.op == Op::Delete && !it.version.is_within(seen))
        })
    }

    /// The key must be about to be deleted.
    pub fn keep_only_deletes(&mut self, space: SpaceId, id: KeyId, catalog: &Catalog) {
        if let Some(versions) = self.indexed(space, catalog) {
            versions.retain(id, |entry| entry.op == Op::Delete);
        }
    }

    pub fn stale_spaces(&mut self, catalog: &Catalog) -> Vec<SpaceId> {
        self.index_some(usize::MAX, catalog);
        let stale = self.index.spaces.iter().filter(|(_, versions)| !versions.stale.is_empty());
        stale.map(|(id, _)| *id).collect()
    }

    /// See [`SpaceVersions::replay`](space::SpaceVersions::replay).
    pub fn replay(&mut self, only: Option<KeyId>, current: &Space, others: &Space) -> Replayed {
        let versions = self.index.spaces.get_mut(&current.def.id);
        versions.map(|versions| versions.replay(only, current, others)).unwrap_or_default()
    }

    /// Takes out the stale write that lies past `position`. It has changed nothing.
    pub fn retract(&mut self, position: &Vclock, catalog: &Catalog) {
        self.index.rewind(position, catalog, self.has_stale);
    }

    /// The rows past `position` are undone, and so are their changes in `catalog`.
    pub fn rewind(&mut self, position: &Vclock, catalog: &Catalog) {
        if position.covers(&self.all.vclock) {
            return;
        }
        self.recent.rewind(position);
        if !Bug::KeepUndoneVersions.is_planted() {
            self.index.rewind(position, catalog, self.has_stale);
        }
        self.members.rewind(position);
        self.all.vclock = self.all.vclock.common(position);
        (self.is_context_current, self.in_step) = (false, None);
        self.review();
    }

    /// Whether it remembers a write that lies past `position`.
    #[cfg(test)]
    pub fn has_write_past(&self, position: &Vclock) -> bool {
        let has_one = |chunk: std::sync::Arc<recent::Chunk>| {
            chunk.records().any(|it| !it.label.version.is_within(position))
        };
        self.image().chunks.into_iter().any(has_one)
    }

    /// Gives the bytes that the writes would take if all were indexed. The limit is for these, so that no write has
    /// to go at the very moment when it is needed.
    pub fn size(&self) -> usize {
        self.index.size + self.recent.size() + ENTRY_SIZE * self.recent.len()
    }

    /// The rows up to `written` are in the log. This drops the writes that no row can cross any more, and then those
    /// that are over the limits.
    pub fn commit(&mut self, written: &Vclock, roster: Roster) {
        if std::mem::replace(&mut self.roster, roster) != roster {
            self.review();
        }
        self.members.commit(written);
        if self.size() == 0 {
            return;
        }
        let seen_by = |this: &Self, members: MemberSet| match Bug::ForgetUnseenWrites.is_planted() {
            true => written.clone(),
            false => this.members.seen_by_all(members.without(roster.own), written),
        };
        self.drop_while(&seen_by(self, roster.members), |_| true);
        let is_over_reserve =
            |it: &Self| it.index.size + it.recent.size() > planted::scaled(RESERVE);
        if is_over_reserve(self) {
            self.drop_while(&seen_by(self, self.writers), is_over_reserve);
        }
        self.drop_while(written, |this| this.size() > this.rules.limit);
    }

    /// Drops the oldest writes within `position`.
    fn drop_while(&mut self, position: &Vclock, goes_on: impl Fn(&Self) -> bool) {
        while goes_on(self) {
            if let Some(oldest) = self.index.oldest_within(position) {
                self.dropped.add(oldest);
                self.index.expire(oldest.origin);
            } else if self.recent.oldest().is_some_and(|chunk| position.covers(&chunk.end)) {
                self.recent.pop(|chunk| {
                    self.dropped.vclock.merge(&chunk.end);
                    self.dropped.newest = self.dropped.newest.max(chunk.newest);
                });
            } else {
                return;
            }
        }
    }
}
