//! The data of one node, from a request to its commit or its undoing.
//!
//! A write changes the indexes and adds a row to the journal at once. Its owner takes the rows,
//! notes a [`Mark`], and later either reports the rows before it as written or rolls back all that
//! are not. Written changes commit, up to the first transaction that still waits for a quorum.

mod atomic;
mod backlog;
mod completion;
mod conflict;
mod crossing;
mod effects;
mod fixups;
mod forks;
mod functions;
mod guest;
mod keys;
mod local;
mod members;
mod memory;
mod mirroring;
mod queue;
mod remember;
mod repair;
mod replay;
mod spellings;
mod transaction;
mod triggers;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::buckets::{self, Buckets, ShardIndex};
use super::catalog::{Catalog, Selection};
use super::ddl::{self, SystemChange};
use super::dml::{self, Effect, Record, Source};
use super::journal::Journal;
use super::key::KeyId;
use super::limbo::{self, Limbo};
use super::pending::{Change, ChangeCount, Pending, Visible};
use super::read_view::Lease;
use super::read_view::{ConsensusMeta, ReadView};
use super::registry::Registry;
use super::schema::{Access, Engine, Membership, system};
use super::select::{Effort, Found, get_each, select};
use super::space::{Build, Builds, Requester, Space};
use super::tuple::Tuple;
use super::versions::{Image, Versions};
use super::warm::{Touch, warm_for};
use super::{portability, serial};
use crate::proto::reply::Data;
use crate::proto::vshard::{Bucket, Status};
use crate::proto::{Code, Dml, IndexId, InstanceUuid, Lsn, Names, ReplicaId, Result, Select};
use crate::proto::{SequenceId, SpaceId, Stamps, UserId, Vclock, Vote};

pub use atomic::{Atomic, Savepoint};
pub use backlog::Backlog;
pub use conflict::{Conflict, ConflictKind, Incident, OnConflict, Override, Resolution, Resolver};
pub use effects::MAX_ROWS_AT_ONCE;
pub use fixups::{Doubts, Keys};
pub use forks::TransactionMemory;
pub use functions::FunctionCall;
pub use queue::{Before, Undone};
pub use repair::{Reach, Replacement, Touched};
pub use replay::{Arrival, Progress, Sender};
pub use transaction::Transaction;
pub use triggers::Ending;
pub use triggers::{Observer, RowChange, TriggerTerms, Triggers, Verdict, Watch};
pub use write::Answer;

pub struct Database {
    instance: InstanceUuid,
    catalog: Catalog,
    pending: Pending,
    journal: Journal,
    recording: effects::Recording,
    schema: Schema,
    limbo: Limbo<Before>,
    vote: Vote,
    written: Mark,
    committed: Committed,
    versions: Versions,
    /// This is false in a copy whose changes reach nobody.
    keeps_versions: bool,
    /// These two have come up since they were last taken.
    incidents: Vec<Incident>,
    doubts: Doubts,
    /// These keys wait for a fixup.
    owed: Keys,
    replayed: usize,
    /// The next row of each of these origins is an INSERT of this key, which is taken.
    stops: BTreeMap<ReplicaId, (SpaceId, KeyId)>,
    is_pinned_by_views: bool,
    spellings: spellings::Spellings,
    moving_buckets: Option<ShardIndex>,
    /// A storage has these: its `shard_index` and `bucket_count`.
    sharding: Option<(ShardIndex, u32)>,
    pub builds: Builds,
    /// Large spaces as they were before a change, each with the place of that change among the pending ones.
    retired: Vec<(ChangeCount, Space)>,
    /// This belongs to the transaction that is open.
    observer: Option<Observer>,
    is_writing: bool,
}

/// What readers see.
struct Committed {
    vclock: Vclock,
    schema: Schema,
}

#[derive(Clone)]
struct Schema {
    registry: Arc<Registry>,
    version: u64,
    /// Unlike the version, this is never given again after a change has been undone.
    edition: u64,
}

impl Schema {
    /// This is like `clone_from`, but it touches no reference count unless the schema has changed.
    #[inline]
    fn follow(&mut self, current: &Self) {
        if self.version != current.version || !Arc::ptr_eq(&self.registry, &current.registry) {
            *self = current.clone();
        }
    }
}

/// A moment in the order of changes.
#[derive(Clone)]
pub struct Mark {
    pub vclock: Vclock,
    /// These are exact only if the rows before the mark had been taken.
    pub stamps: Stamps,
    pub limbo: limbo::Savepoint,
    changes: ChangeCount,
    schema: Schema,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Committed,
    /// Pending changes too. What is read so must be held back until they commit.
    Latest,
}

impl Database {
    pub(super) fn new(
        catalog: Catalog,
        instance: InstanceUuid,
        vclock: Vclock,
        (consensus_meta, versions): (&ConsensusMeta, &Image),
    ) -> Result<Self> {
        // Differs after most restarts with another schema, for clients that keep theirs.
        let version =
            (catalog.tuples(system::SPACE).count() + catalog.tuples(system::INDEX).count()) as u64;
        let registry = Registry::read(&catalog, instance, &Access::default())?;
        let schema = Schema { registry, version, edition: serial::next() };
        let limbo = Limbo::restore(consensus_meta.summary.as_ref(), &vclock);
        let database = Self::settled(instance, catalog, schema, vclock, limbo);
        Ok(Self { vote: consensus_meta.vote, ..database.with_versions(versions) })
    }

    fn with_versions(self, image: &Image) -> Self {
        Self { versions: Versions::restore(image, self.roster()), keeps_versions: true, ..self }
    }

    fn settled(
        instance: InstanceUuid,
        catalog: Catalog,
        schema: Schema,
        vclock: Vclock,
        limbo: Limbo<Before>,
    ) -> Self {
        let committed = Committed { vclock: vclock.clone(), schema: schema.clone() };
        let written = Mark {
            limbo: limbo.savepoint(),
            vclock: vclock.clone(),
            stamps: Stamps::default(),
            changes: ChangeCount::default(),
            schema: schema.clone(),
        };
        Self {
            instance,
            catalog,
            pending: Pending::default(),
            journal: Journal::at(vclock),
            recording: Default::default(),
            schema,
            limbo,
            vote: Vote::default(),
            written,
            committed,
            versions: Versions::default(),
            keeps_versions: false,
            incidents: Vec::new(),
            doubts: Doubts::default(),
            owed: Keys::new(),
            replayed: 0,
            stops: BTreeMap::new(),
            is_pinned_by_views: false,
            spellings: Default::default(),
            moving_buckets: None,
            sharding: None,
            builds: Builds::default(),
            retired: Vec::new(),
            observer: None,
            is_writing: false,
        }
    }

    /// A copy that costs little, and whose changes reach nobody.
    pub fn fork(&self, visibility: Visibility) -> Self {
        let catalog = if visibility == Visibility::Committed {
            self.pending.without(&self.catalog)
        } else {
            self.catalog.clone()
        };
        let (schema, vclock) = (self.schema(visibility).clone(), self.vclock(visibility).clone());
        let limbo = Limbo::new(self.limbo.ownership().clone(), Vclock::default());
        let versions = self.versions.without_writes();
        Self {
            vote: self.vote,
            versions,
            ..Self::settled(self.instance, catalog, schema, vclock, limbo)
        }
    }

    /// Puts ids in the place of the names that a request gave, and checks that its space exists.
    pub fn resolve(
        &self,
        names: &Names,
        space: &mut SpaceId,
        index: Option<&mut IndexId>,
    ) -> Result<()> {
        self.catalog.resolve(names, space, index)
    }

    /// The name of a vinyl space, if there is one.
    pub fn vinyl_space(&self) -> Option<&str> {
        self.catalog
            .spaces()
            .find(|space| space.def.engine == Engine::Vinyl)
            .map(|space| space.def.name.as_str())
    }

    fn schema(&self, visibility: Visibility) -> &Schema {
        match visibility {
            Visibility::Committed => &self.committed.schema,
            Visibility::Latest => &self.schema,
        }
    }

    pub fn schema_version(&self, visibility: Visibility) -> u64 {
        self.schema(visibility).version
    }

    /// It differs after any change to a definition, a user or a member, pending or not.
    #[inline]
    pub fn schema_edition(&self) -> u64 {
        self.schema.edition
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.pending.iter().next().is_some()
    }

    /// Whether a read of this space can show a pending change. Any change of a system space may decide on its rights.
    #[cold]
    pub fn has_pending_for(&mut self, space: SpaceId) -> bool {
        self.pending.has_changed(&self.catalog, |id| id == space || system::contains(id))
    }

    pub fn space(&self, id: SpaceId) -> Result<&Space> {
        self.catalog.space(id)
    }

    pub fn access(&self, visibility: Visibility) -> &Access {
        &self.schema(visibility).registry.access
    }

    pub fn membership(&self, visibility: Visibility) -> &Membership {
        &self.schema(visibility).registry.membership
    }

    /// Returns `None` if this node is not in `_cluster`.
    pub fn own_id(&self, visibility: Visibility) -> Option<ReplicaId> {
        self.schema(visibility).registry.own_id
    }

    pub fn vclock(&self, visibility: Visibility) -> &Vclock {
        match visibility {
            Visibility::Committed => &self.committed.vclock,
            Visibility::Latest => &self.journal.vclock,
        }
    }

    /// The LSN of the first replicated row that this node has written since it started, if any.
    pub fn resumed_at(&self) -> Option<Lsn> {
        let own = self.own_id(Visibility::Latest)?;
        self.journal.first_own.filter(|first| *first <= self.journal.vclock.get(own))
    }

    /// The operator has accepted that peers hold other rows under those LSNs.
    pub fn forget_resumption(&mut self) {
        self.journal.first_own = None;
    }

    /// Gives the stamps of the last rows that have been taken or loaded.
    pub fn stamps(&self) -> &Stamps {
        &self.journal.stamps
    }

    /// Sets the stamps of rows that came from a snapshot or a log.
    pub fn set_stamps(&mut self, stamps: &Stamps) {
        self.journal.stamps = stamps.ending(&self.journal.vclock);
        self.written.stamps = self.journal.stamps.clone();
    }

    pub fn select(
        &mut self,
        user: UserId,
        request: &Select,
        visibility: Visibility,
        reply: &mut Data,
    ) -> Result<()> {
        self.select_within(Effort::UNLIMITED, user, request, visibility, reply)
    }

    pub fn select_within(
        &mut self,
        effort: Effort,
        user: UserId,
        request: &Select,
        visibility: Visibility,
        reply: &mut Data,
    ) -> Result<()> {
        let (visible, schema) = match visibility {
            Visibility::Committed => (self.pending.hide(&self.catalog), &self.committed.schema),
            Visibility::Latest => (Visible::all_of(&self.catalog), &self.schema),
        };
        select(effort, &visible, &schema.registry.access, user, request, reply)
    }

    /// Gives the committed tuples for the first of these requests, as far as each asks for one by a unique key.
    #[inline]
    pub fn get_each<'r>(
        &mut self,
        user: UserId,
        requests: impl Iterator<Item = &'r Select<'r>>,
    ) -> Found<'_> {
        let access = &self.committed.schema.registry.access;
        get_each(&self.pending.hide(&self.catalog), (access, user), requests)
    }

    /// This is like [`select_within`](Self::select_within) for the committed tuples that pass a filter.
    pub fn select_where(
        &mut self,
        effort: Effort,
        user: UserId,
        request: (&Select, &super::Filter),
        reply: &mut Data,
    ) -> Result<()> {
        let (visible, access) =
            (self.pending.hide(&self.catalog), &self.committed.schema.registry.access);
        super::select::select_where(effort, &visible, (access, user), request, reply)
    }

    /// Brings into the cache what the first [`WARM_BATCH`](super::WARM_BATCH) of these requests will
    /// touch. `user` is `None` for rows from a log.
    pub fn warm<'a>(&'a self, user: Option<UserId>, touches: impl Iterator<Item = Touch<'a>>) {
        warm_for(&self.catalog, (&self.schema.registry.access, user), touches);
    }

    /// Includes pending changes, so it may be used only once they have committed.
    pub fn view(&self) -> ReadView {
        let consensus_meta = ConsensusMeta { vote: self.vote, summary: self.limbo.summary() };
        let (vclock, stamps) = (self.journal.vclock.clone(), self.journal.stamps.clone());
        ReadView {
            versions: self.versions.image(),
            ..self.catalog.view(vclock, stamps, consensus_meta)
        }
    }

    /// If `work` fails, its changes and its rows are gone. `schema` is the one before it.
    #[inline]
    fn atomically(
        &mut self,
        schema: &Schema,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (changes, rows_len) = (self.pending.count(), self.journal.len());
        work(self).inspect_err(|_| {
            self.pending.undo(changes, &mut self.catalog);
            self.schema = schema.clone();
            self.journal.truncate(rows_len);
        })
    }

    /// One statement, with the schema change that it implies. On an error nothing has changed.
    /// Returns where its change of a tuple stands among the pending ones, if it made one.
    #[inline]
    fn execute(&mut self, dml: &Dml, source: Source) -> Result<(Option<ChangeCount>, Record)> {
        let (before, memory_before) = (self.pending.count(), self.catalog.memory());
        let Effect { old, new, record } = (self.catalog)
            .modify(dml.space, |space| dml::execute(space, &dml.write, source))
            .inspect_err(|_| self.note_copies(dml.space))?;
        if let Some(new) = new.as_ref().filter(|_| !self.spellings.is_empty()) {
            self.spellings.note(self.catalog.space(dml.space)?, new);
        }
        let system_tuples = system::contains(dml.space).then(|| (old.clone(), new.clone()));
        let change = (old.is_some() || new.is_some()).then(|| {
            self.pending.push(Change::Tuple { space: dml.space, old, new });
            before
        });
        let checked = match system_tuples {
            Some((old, new)) => {
                self.change_schema(dml, old.as_ref(), new.as_ref(), source, memory_before)
            }
            None if change.is_none() => Ok(()),
            None if self.moving_buckets.is_some() => self
                .check_buckets(dml.space, before, source)
                .and_then(|()| self.check_memory(source, memory_before)),
            None => self.check_memory(source, memory_before),
        };
        checked.inspect_err(|_| self.pending.undo(before, &mut self.catalog))?;
        Ok((change, record))
    }

    /// With a `requester`, these statements may fail with [`Code::SUSPENDED`].
    pub fn suspendable<T>(
        &mut self,
        requester: Option<Requester>,
        statements: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.builds.requester = requester;
        let outcome = statements(self);
        self.builds.requester = None;
        outcome
    }

    pub fn finish_build_round(&mut self, build: Box<Build>) -> Option<Box<Build>> {
        self.builds.finish_round(build, |def| self.catalog.find(def.id))
    }

    /// Gives the last references to the tuples and indexes that committed changes have dropped, for another
    /// thread to free. Until then they count as a checkpoint's old data does.
    pub fn take_retired(&mut self) -> Option<impl Send + use<>> {
        let spaces =
            Vec::from_iter(self.retired.extract_if(.., |(at, _)| !self.pending.is_pending(*at)));
        (!spaces.is_empty()).then(|| (spaces, self.lease()))
    }

    /// While this exists, the node expects old data to be let go of soon.
    pub fn lease(&self) -> Lease {
        self.catalog.read_views.lease()
    }

    /// `index` is the `shard_index` for as long as some bucket is not writable.
    pub fn set_moving_buckets(&mut self, index: Option<ShardIndex>) {
        self.moving_buckets = index;
    }

    /// A write that bypasses the router, or names another bucket to it, would be lost in a move.
    #[cold]
    fn check_buckets(&self, space: SpaceId, change: ChangeCount, source: Source) -> Result<()> {
        let buckets = self.latest_space(buckets::NAME).and_then(Buckets::of);
        let (Source::Client(writer), Some(index), Some(buckets)) =
            (source, &self.moving_buckets, buckets)
        else {
            return Ok(());
        };
        let (space, (old, new)) = (self.catalog.space(space)?, self.pending.tuples_at(change));
        let mut rows =
            old.into_iter().chain(new).filter_map(|it| buckets.get(index.bucket_of(space, it)?));
        // A transfer waits in this state for the calls that have begun.
        let is_held = |row: &Bucket| {
            row.status == Status::Readonly && writer.quota.held_bucket == Some(row.id)
        };
        match rows.find(|row| !row.status.is_writable() && !writer.quota.may_move_buckets && !is_held(row)) {
            None => Ok(()),
            Some(row) => Err(Code::UNSUPPORTED.error(format!(
                "The tuple is in bucket {}, which is {}; write it through a router, with that bucket id",
                row.id,
                row.status.name()
            ))),
        }
    }

    /// The caller undoes the changes on an error, so `schema` is set only when nothing can fail.
    fn change_schema(
        &mut self,
        dml: &Dml,
        old: Option<&Tuple>,
        new: Option<&Tuple>,
        source: Source,
        memory_before: usize,
    ) -> Result<()> {
        let writer = if let Source::Client(writer) = source { Some(writer) } else { None };
        let (space, client) = (dml.space, writer.map(|writer| writer.user));
        let quota = writer.map(|writer| writer.quota).filter(|_| new.is_some());
        let change = SystemChange {
            space,
            old,
            new,
            client,
            registry: &self.schema.registry,
            builds: (&mut self.builds).into(),
        };
        let plan = change.plan(&self.catalog)?;
        if let Some((peer, new)) = quota.and_then(|quota| quota.oldest_peer).zip(new) {
            portability::check_row(peer, (space, new), |id| self.catalog.find(id))?;
        }
        if let Some((id, redefined)) = plan {
            self.check_selection(self.catalog.find(id), redefined.as_ref())?;
            if let (Some(quota), Some(redefined)) = (quota, &redefined) {
                portability::check_space(quota, redefined)?;
            }
            let after = redefined.clone().map(Box::new);
            let before = self.catalog.install(id, redefined).map(Box::new);
            let large = before
                .as_deref()
                .filter(|before| before.is_large() && self.pending.retained.is_some());
            self.retired.extend(large.map(|before| (self.pending.count(), before.clone())));
            self.pending.push(Change::Space { id, before, after });
            // Truncating and dropping must work on a full node, though each adds a row.
            if space == system::INDEX {
                self.check_memory(source, memory_before)?;
            }
            if space != system::TRUNCATE {
                (self.schema.version, self.schema.edition) =
                    (self.schema.version + 1, serial::next());
            }
        } else if Registry::depends_on(space) && old.or(new).is_some() {
            let registry =
                self.schema.registry.after((space, old, new), &self.catalog, self.instance)?;
            change.check_registry(&registry)?;
            (self.schema.registry, self.schema.edition) = (registry, serial::next());
            // The views show a user more or less after a grant, so clients must load them again.
            self.schema.version += u64::from(space == system::PRIV);
            if let (system::SEQUENCE, Some(dropped), None) = (space, old, new) {
                self.set_sequence(SequenceId(ddl::subject(dropped.bytes())?.0), None);
            }
            if let (system::USER, Some(dropped), None) = (space, old, new) {
                self.disown_unrecorded_spaces(UserId(ddl::subject(dropped.bytes())?.0));
            }
        }
        self.mirror_sequence_data(dml, new);
        Ok(())
    }

    fn check_selection(&self, old: Option<&Space>, new: Option<&Space>) -> Result<()> {
        let selection = &self.catalog.selection;
        match old.zip(new).filter(|(old, new)| !selection.has(&old.def) && selection.has(&new.def)) {
            Some((old, new)) => Err(Code::ALTER_SPACE.error(format!(
                "Space '{}' is renamed to '{}', but its tuples were left out by replication_spaces; start this replica afresh",
                old.def.name, new.def.name
            ))),
            None => Ok(()),
        }
    }

    /// From now on, rows of other spaces are logged as NOPs, and reading those spaces is an error.
    pub fn hold_only(&mut self, selection: Selection) {
        self.catalog.selection = selection;
    }

    pub fn spaces(&self) -> impl Iterator<Item = &Space> {
        self.catalog.spaces()
    }

    #[inline]
    pub fn latest_space(&self, name: &str) -> Option<&Space> {
        self.catalog.find_named(name)
    }

    /// A copy that later changes do not reach.
    pub fn committed_space(&self, name: &str) -> Option<Space> {
        self.pending.space_without(&self.catalog, name)
    }

    pub fn has_space(&self, name: &str) -> bool {
        self.catalog.space_named(name).is_ok()
    }

    /// The rows logged since the last call: whole transactions, in order.
    pub fn take_rows(&mut self) -> Vec<u8> {
        self.journal.take()
    }

    pub fn mark(&self) -> Mark {
        Mark {
            vclock: self.journal.vclock.clone(),
            stamps: self.journal.stamps.clone(),
            limbo: self.limbo.savepoint(),
            changes: self.pending.count(),
            schema: self.schema.clone(),
        }
    }

    /// The rows before `mark` are written. Shows readers their changes, up to the first that waits for
    /// a quorum. Marks must be committed in the order they were made.
    pub fn commit(&mut self, mark: Mark) {
        assert!(mark.vclock.reaches(&self.written.vclock), "marks commit in their order");
        assert!(self.journal.vclock.reaches(&mark.vclock), "only rows that exist are written");
        self.committed.vclock = mark.vclock.clone();
        let (changes, schema) = match self.limbo.release(&mark.limbo) {
            Some(hidden) => {
                self.committed.vclock.set(hidden.origin, Lsn(hidden.first_lsn.0 - 1));
                (hidden.before.changes, &hidden.before.schema)
            }
            None => (mark.changes, &mark.schema),
        };
        self.committed.schema.follow(schema);
        self.pending.commit(changes, &self.catalog);
        assert!(mark.vclock.reaches(&self.committed.vclock), "only written rows commit");
        self.written = mark;
        if self.keeps_versions {
            self.prune_versions();
        }
    }

    /// Undoes every change that is not written, newest first, and frees their LSNs.
    pub fn roll_back(&mut self) {
        self.pending.undo(self.written.changes, &mut self.catalog);
        self.schema = self.written.schema.clone();
        self.spellings.clear();
        self.limbo.rewind(&self.written.limbo, &self.written.vclock);
        self.journal.truncate(0);
        self.journal.vclock = self.written.vclock.clone();
        self.journal.stamps = self.written.stamps.clone();
        self.journal.first_own = self.resumed_at();
        self.rewind_versions();
    }
}

#[cfg(test)]
mod tests;
