//! Giving each write its version and remembering it: this node's own, and those that recovery replays.

use super::Database;
use crate::proto::msgpack::{self, Token};
use crate::proto::{
    Dml, Header, IndexId, MemberSet, Recorded, ReplicaId, Report, Result, RowMeta, RowRole,
    SpaceId, Statement, Timestamp, Vclock, Wait, Write,
};
use crate::storage::Author;
use crate::storage::dml::Record;
use crate::storage::key::KeyId;
use crate::storage::pending::{Change, ChangeCount};
use crate::storage::schema::system;
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;
use crate::storage::versions::{
    self, Label, Newcomer, Op, Rank, Roster, RowAuthor, Rules, Version, Versions,
};

/// What a write is about.
#[derive(Clone, Copy)]
pub(super) enum Subject {
    Key,
    /// It truncates or drops this space.
    Space(SpaceId, Op),
    /// It is about nothing that the nodes must agree on.
    Other,
}

impl Subject {
    #[inline(always)]
    pub fn of(dml: &Dml) -> Self {
        let whole = |op| Database::subject_of(dml).map_or(Self::Other, |id| Self::Space(id, op));
        match (dml.space, &dml.write) {
            (system::SEQUENCE_DATA, _) | (system::TRUNCATE, Write::Delete { .. }) => Self::Other,
            (system::TRUNCATE, _) => whole(Op::Truncate),
            (_, Write::Delete { index, .. } | Write::Update { index, .. })
                if *index != IndexId::PRIMARY =>
            {
                Self::Other
            }
            (system::INDEX, Write::Delete { key, .. })
                if msgpack::item(key, 1) == Some(Token::Uint(0)) =>
            {
                whole(Op::Drop)
            }
            (_, Write::DeleteRange { .. }) => Self::Other,
            _ => Self::Key,
        }
    }
}

/// A row's version, and whether every node gives it that one.
#[derive(Clone, Copy)]
pub(super) struct Stamped {
    pub version: Version,
    pub is_ordered: bool,
}

impl Stamped {
    #[inline]
    pub fn author(self) -> RowAuthor {
        RowAuthor { origin: self.version.origin, has_context: self.is_ordered }
    }

    #[inline]
    pub fn label(self, space: SpaceId, op: Op) -> Label {
        Label { version: self.version, is_ordered: self.is_ordered, space, op }
    }
}

#[inline]
pub(super) fn op_of(write: &Write) -> Op {
    match write {
        Write::Insert { .. } => Op::Insert,
        Write::Replace { .. } => Op::Replace,
        Write::Delete { .. } | Write::DeleteRange { .. } => Op::Delete,
        Write::DeleteIf { .. } => Op::DeleteIf,
        Write::Update { .. } => Op::Update,
        Write::Upsert { .. } => Op::Upsert,
    }
}

#[inline]
fn put_key(space: &Space, write: &Write, out: &mut Vec<u8>) {
    match (write, space.indexes().first()) {
        (
            Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. },
            primary,
        ) => {
            primary.inspect(|primary| primary.order.put_key_of(tuple, out));
        }
        (
            Write::Delete { key, .. } | Write::DeleteIf { key, .. } | Write::Update { key, .. },
            _,
        ) => out.extend_from_slice(key),
        (Write::DeleteRange { .. }, _) => {}
    }
}

/// The primary key that a write names.
pub(super) struct Key {
    pub bytes: Vec<u8>,
    pub id: KeyId,
}

impl Database {
    /// A lone member has nobody to cross, and while the synchronous queue has an owner, nobody else may write.
    #[inline]
    pub(super) fn is_versioned(&self) -> bool {
        self.keeps_versions
            && self.schema.registry.member_ids.len() > 1
            && self.limbo.ownership().owner.is_none()
            && self.limbo.is_empty()
    }

    pub fn versions(&self) -> &Versions {
        &self.versions
    }

    pub(super) fn roster(&self) -> Roster {
        Roster { own: self.schema.registry.own_id, members: self.schema.registry.member_ids }
    }

    pub fn set_version_rules(&mut self, rules: Rules) {
        self.versions.set_rules(rules);
    }

    /// Takes what a member has said of itself, to `sender` if that is another.
    pub fn hear(&mut self, sender: Option<ReplicaId>, report: Report, now: Timestamp) {
        if self.roster().members.without(self.roster().own).contains(report.member) {
            let is_first_hand = sender == Some(report.member);
            self.versions.hear(report, is_first_hand, now);
        }
    }

    /// The log of the member `id` has been at `vclock`.
    pub fn note_position(&mut self, id: ReplicaId, vclock: &Vclock) {
        self.versions.note_position(id, vclock);
    }

    /// Whether the next row of `origin` will be compared with the remembered writes.
    pub fn may_cross(&mut self, origin: ReplicaId) -> bool {
        self.is_versioned() && self.versions.may_cross(RowAuthor { origin, has_context: false })
    }

    pub fn index_versions(&mut self, count: usize) {
        self.versions.index_some(count, &self.catalog);
    }

    /// Drops the versions that are needed no more.
    pub fn prune_versions(&mut self) {
        self.versions.commit(&self.written.vclock, self.roster());
    }

    /// This must follow whatever undoes rows, once the data and the position are as they were before those.
    pub(super) fn rewind_versions(&mut self) {
        self.versions.rewind(&self.journal.vclock, &self.catalog);
    }

    /// Whether it has the version of a write that it has undone.
    #[cfg(test)]
    #[allow(dead_code, reason = "the benches have this file too, and no simulator")]
    pub fn remembers_undone_write(&self) -> bool {
        self.versions.has_write_past(&self.journal.vclock)
    }

    /// This must follow each batch of a peer's rows.
    pub fn advance_clock(&mut self, now: Timestamp) {
        self.versions.advance_clock(now);
    }

    /// The members that take writes, less those that are on record as former masters.
    pub fn masters(&self) -> MemberSet {
        let membership = &self.schema.registry.membership;
        let is_current = |id: &ReplicaId| {
            membership
                .members
                .get(id)
                .is_some_and(|it| !membership.former_masters.contains(&it.uuid))
        };
        self.versions.writers().iter().filter(is_current).collect()
    }

    /// Gives this node's id, if another master may be choosing keys and ids at the same time.
    pub fn id_among_masters(&self) -> Option<ReplicaId> {
        self.schema.registry.own_id.filter(|own| !self.masters().without(Some(*own)).is_empty())
    }

    pub(super) fn key_of(&self, dml: &Dml) -> Option<Key> {
        let (space, mut bytes) = (self.catalog.find(dml.space)?, Vec::new());
        put_key(space, &dml.write, &mut bytes);
        Some(Key { id: space.identify(&bytes)?, bytes })
    }

    pub(super) fn value_of(&self, space: SpaceId, key: &[u8]) -> Option<Tuple> {
        self.catalog.find(space)?.get(key).cloned()
    }

    /// Remembers a write that has run after all the others of its key. Its changes start at `at`.
    #[inline]
    pub(super) fn remember_from(&mut self, at: ChangeCount, row: Stamped, dml: &Dml) {
        let space = match (Subject::of(dml), self.catalog.find(dml.space)) {
            (Subject::Key, Some(space)) => space,
            (Subject::Space(id, op), _) => {
                return self.versions.record(row.label(id, op), |_| {}, None, dml);
            }
            _ => return,
        };
        let (op, key) = (op_of(&dml.write), |out: &mut Vec<u8>| put_key(space, &dml.write, out));
        if op.is_absolute() && !self.versions.keeps_whole_writes(space) {
            return self.versions.record(row.label(dml.space, Op::Overwrite), key, None, dml);
        }
        let changed = self.pending.since(at).find_map(|change| match change {
            Change::Tuple { space, old, .. } if *space == dml.space => Some(old.as_ref()),
            _ => None,
        });
        // Of the writes that find a row, only these can leave it alone.
        let untouched = || match &dml.write {
            Write::DeleteIf { key, .. } => space.get(key),
            Write::Upsert { tuple, .. } => space.find_like(tuple),
            _ => None,
        };
        let before = changed.unwrap_or_else(untouched).map(Tuple::bytes);
        self.versions.record(row.label(dml.space, op), key, before, dml);
    }

    /// Logs a write of this node, whose changes start at `at`.
    #[inline]
    pub(super) fn log_own(
        &mut self,
        author @ (origin, wait): (ReplicaId, Wait),
        (request, record): (&Dml, Record),
        (at, dialect): (ChangeCount, Dialect),
        now: Timestamp,
    ) -> Header {
        if origin == ReplicaId::LOCAL {
            return self.journal.add_own(author, request, (record, Recorded::Nothing), now);
        }
        let recorded = self.recorded_for(request.space, at);
        if wait != Wait::Nothing || !self.is_versioned() {
            let is_verbatim = matches!(record, Record::Request);
            let header = self.journal.add_own(author, request, (record, recorded), now);
            self.attach_effects(recorded, (request, is_verbatim), at);
            return header;
        }
        let instead;
        let (dml, original) = match record {
            Record::Request => (request, None),
            Record::Instead(write) => {
                instead = Dml { space: request.space, write: *write };
                (&instead, self.original_of(request, &instead, dialect))
            }
            Record::Nop => return self.journal.add_own(author, request, (record, recorded), now),
        };
        let (version, needs_meta) = self.versions.stamp(origin, &self.journal.vclock, now);
        let is_withdrawal = !self.stops.is_empty() && original.is_none() && self.withdraws(dml);
        if !is_withdrawal {
            let row = Stamped { version, is_ordered: true };
            self.remember_from(at, row, original.as_ref().unwrap_or(dml));
        }
        let header = self.journal.add_own(author, dml, (Record::Request, recorded), now);
        if needs_meta || is_withdrawal || original.is_some() {
            let role = if is_withdrawal { RowRole::Withdrawal } else { RowRole::Write };
            let meta = self.versions.meta_of(version, &self.journal.vclock, now);
            self.journal.attach(&RowMeta { role, original, ..meta });
        }
        self.attach_effects(recorded, (dml, true), at);
        header
    }

    /// An update that Tarantool would run otherwise is logged as a REPLACE, which must not undo another master's changes.
    #[cold]
    fn original_of(&self, request: &Dml, logged: &Dml, dialect: Dialect) -> Option<Dml<'static>> {
        // Nobody asks for an expiry, so it also happens on a master that has not yet heard of its successor.
        if matches!(request.write, Write::DeleteIf { .. }) {
            return Some(request.detached().0);
        }
        if self.versions.writers().len() < 2
            || dialect != Dialect::OURS
            || !matches!(logged.write, Write::Replace { .. })
        {
            return None;
        }
        let write = match request.detached().0.write {
            Write::Update { operations, .. } => Write::Update {
                index: IndexId::PRIMARY,
                key: self.key_of(logged)?.bytes.into(),
                operations,
            },
            upsert @ Write::Upsert { .. } => upsert,
            _ => return None,
        };
        Some(Dml { space: request.space, write })
    }

    /// An operator deletes the row at which a link has stopped so that the peer's row can take its place. As a
    /// later write, that DELETE would override the peer's row instead.
    #[cold]
    fn withdraws(&mut self, dml: &Dml) -> bool {
        let key = self.key_of(dml).filter(|_| matches!(dml.write, Write::Delete { .. }));
        let stopped = key.filter(|key| self.stops.values().any(|at| *at == (dml.space, key.id)));
        let Some(Key { id, .. }) = stopped else { return false };
        self.versions.withdraw(dml.space, id, &self.journal.vclock, &self.catalog);
        true
    }

    /// Takes in the metadata of a row that has been logged before, and gives the row its version.
    #[inline]
    pub(super) fn stamp_logged(&mut self, header: &Header, meta: &RowMeta) -> Stamped {
        if let Some(context) = &meta.context {
            self.versions.set_context(header.origin, header.lsn, context.clone());
        }
        let (version, is_ordered) = self.versions.version_of(header, meta);
        self.versions.arrive(version);
        Stamped { version, is_ordered }
    }

    /// Applies a row of this node's own log. The data gets the logged effects, and the versions the author's request.
    #[inline]
    pub(super) fn recover_write(
        &mut self,
        statement: &Statement,
        effect: &Dml,
        dialect: Dialect,
    ) -> Result<()> {
        let (header, at) = (statement.row.header, self.pending.count());
        if header.is_local || statement.meta.is_none() && !self.is_versioned() {
            return self.execute_logged(effect, dialect, false).map(drop);
        }
        let mut meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
        // Tarantool has applied each row's own request, and nothing else.
        if dialect.author == Author::Tarantool {
            meta = RowMeta { context: meta.context, ..RowMeta::default() };
        }
        let row = self.stamp_logged(header, &meta);
        let dml = meta.original.as_ref().unwrap_or(effect);
        if self.versions.has_stale && matches!(Subject::of(dml), Subject::Space(..)) {
            self.refresh_stale();
        }
        let is_remembered = !self.is_versioned() || self.recover_version(row, dml, &meta);
        if meta.original.is_some() {
            self.follow_sequence(dml)?;
        }
        if meta.role != RowRole::Fixup {
            self.execute_logged(effect, dialect, false)?;
        }
        if !is_remembered {
            self.remember_from(at, row, dml);
        }
        meta.also
            .iter()
            .try_for_each(|dml| self.execute_logged(dml, Dialect::OURS, false).map(drop))
    }

    /// Returns false for a write that has simply run in its turn.
    #[inline]
    fn recover_version(&mut self, row: Stamped, dml: &Dml, meta: &RowMeta) -> bool {
        let subject = Subject::of(dml);
        if system::contains(dml.space) && row.is_ordered && self.versions.may_cross(row.author()) {
            self.refresh_stale();
            self.forget_changes_of_dropped(dml);
        }
        let is_in_turn = match subject {
            Subject::Key => {
                matches!(meta.role, RowRole::Write | RowRole::Imposed) && meta.original.is_none()
            }
            Subject::Space(..) => !self.versions.may_cross(row.author()),
            Subject::Other => true,
        };
        if !is_in_turn {
            self.recover_crossing(row, dml, (subject, meta.role));
        }
        !is_in_turn
    }

    #[cold]
    fn recover_crossing(&mut self, row: Stamped, dml: &Dml, (subject, role): (Subject, RowRole)) {
        let seen = self.versions.seen_by(row.author());
        let newcomer = self.newcomer(row, &seen);
        let space = if let Subject::Space(space, _) = subject { space } else { dml.space };
        self.versions.has_stale = true;
        if self.versions.is_dropped_for(newcomer, space, &self.catalog)
            || self.is_of_dropped_object(row, dml, &seen)
        {
            return;
        }
        if let Subject::Space(_, op) = subject {
            self.versions.empty(newcomer, row.label(space, op), &self.catalog);
            return;
        }
        let Some(key) = self.key_of(dml) else { return };
        let before = self.value_of(space, &key.bytes);
        match role {
            RowRole::Fixup if newcomer.own == Some(row.version.origin) => {
                self.remember_fixup(row.version, dml, &key.bytes, before.as_ref())
            }
            RowRole::Fixup => {}
            RowRole::Withdrawal => _ = self.versions.withdraw(space, key.id, &seen, &self.catalog),
            _ if self.versions.place(newcomer, key.id, dml, &self.catalog).rank == Rank::Moot => {}
            _ => self.insert_stale(row, dml, &key, before.as_ref()),
        }
    }

    pub(super) fn newcomer<'a>(&self, row: Stamped, seen: &'a Vclock) -> Newcomer<'a> {
        let Stamped { version, is_ordered } = row;
        Newcomer { version, is_ordered, seen, own: self.schema.registry.own_id }
    }

    /// Remembers a write that has yet to run in its place. Its key held `before` when it came.
    pub(super) fn insert_stale(
        &mut self,
        row: Stamped,
        dml: &Dml,
        key: &Key,
        before: Option<&Tuple>,
    ) {
        let (label, mut request) = (row.label(dml.space, op_of(&dml.write)), Vec::new());
        dml.encode_body(&mut request);
        let before = before.map(Tuple::bytes);
        let record = versions::Record { label, key: &key.bytes, before, request: &request };
        self.versions.insert_stale(key.id, record, &self.catalog);
    }

    pub(super) fn remember_fixup(
        &mut self,
        version: Version,
        dml: &Dml,
        key: &[u8],
        value: Option<&Tuple>,
    ) {
        let label = Stamped { version, is_ordered: true }.label(dml.space, Op::Fixup);
        self.versions.record(label, |out| out.extend(key), value.map(Tuple::bytes), dml);
    }

    /// Runs the stale writes again, for data that has their results already.
    pub(super) fn refresh_stale(&mut self) {
        if std::mem::take(&mut self.versions.has_stale) {
            for id in self.versions.stale_spaces(&self.catalog) {
                self.catalog.find(id).map(|space| self.versions.replay(None, space, space));
            }
        }
    }
}
