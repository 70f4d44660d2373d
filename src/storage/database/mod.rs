//! The data of one node, from a request to its commit or its undoing.
//!
//! A write changes the indexes and adds a row to the journal at once. Its owner takes the rows,
//! notes a [`Mark`], and later either commits up to that mark or rolls back everything pending.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;

use super::catalog::{Catalog, ReadView, Registry};
use super::ddl::{self, SystemChange};
use super::dml::{self, Effect, Record, Source, Writer};
use super::journal::Journal;
use super::pending::{Change, ChangeCount, Pending, Visible};
use super::schema::{Access, Membership, Privileges, Scope, system};
use super::select::select;
use super::tuple::Tuple;
use super::update::Dialect;
use crate::proto::msgpack::{Encode, Token};
use crate::proto::replication::Join;
use crate::proto::reply::Data;
use crate::proto::{
    Code, Dml, Error, Header, IndexId, InstanceUuid, Operations, ReplicaId, Result,
};
use crate::proto::{Row, Select, SpaceId, Statement, Timestamp, UserId, Vclock, Write};

pub struct Database {
    instance: InstanceUuid,
    catalog: Catalog,
    pending: Pending,
    journal: Journal,
    schema: Schema,
    committed: Mark,
}

#[derive(Clone)]
struct Schema {
    registry: Arc<Registry>,
    version: u64,
}

/// A moment in the order of changes.
#[derive(Clone)]
pub struct Mark {
    pub vclock: Vclock,
    changes: ChangeCount,
    schema: Schema,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Visibility {
    Committed,
    /// Pending changes too. What is read so must be held back until they commit.
    Latest,
}

/// What a replicated row does when its key is taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    Stop,
    Skip,
}

impl Database {
    pub(super) fn new(catalog: Catalog, instance: InstanceUuid, vclock: Vclock) -> Result<Self> {
        // Differs after most restarts with another schema, for clients that keep theirs.
        let version =
            (catalog.tuples(system::SPACE).count() + catalog.tuples(system::INDEX).count()) as u64;
        let schema = Schema { registry: Registry::read(&catalog, instance)?, version };
        let committed = Mark {
            vclock: vclock.clone(),
            changes: ChangeCount::default(),
            schema: schema.clone(),
        };
        let journal = Journal { vclock, rows: Vec::new() };
        Ok(Self { instance, catalog, pending: Pending::default(), journal, schema, committed })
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

    pub fn access(&self, visibility: Visibility) -> &Access {
        &self.schema(visibility).registry.access
    }

    pub fn membership(&self, visibility: Visibility) -> &Membership {
        &self.schema(visibility).registry.membership
    }

    /// `None` if this node is not in `_cluster`.
    pub fn own_id(&self, visibility: Visibility) -> Option<ReplicaId> {
        self.schema(visibility).registry.own_id
    }

    pub fn vclock(&self, visibility: Visibility) -> &Vclock {
        match visibility {
            Visibility::Committed => &self.committed.vclock,
            Visibility::Latest => &self.journal.vclock,
        }
    }

    /// An estimate of the bytes in tuples and indexes.
    pub fn memory(&self) -> usize {
        self.catalog.memory()
    }

    pub fn select(
        &mut self,
        user: UserId,
        request: &Select,
        visibility: Visibility,
        reply: &mut Data,
    ) -> Result<()> {
        let (visible, schema) = match visibility {
            Visibility::Committed => (self.pending.hide(&self.catalog), &self.committed.schema),
            Visibility::Latest => (Visible::all_of(&self.catalog), &self.schema),
        };
        select(&visible, &schema.registry.access, user, request, reply)
    }

    /// Includes pending changes, so it may be used only once they have committed.
    pub fn view(&self) -> ReadView {
        self.catalog.view(self.journal.vclock.clone())
    }

    /// Carries out a client's write, and returns the tuple to answer with. `origin` is the id under
    /// which this node may write replicated rows now, or the reason why it may not.
    pub fn write(
        &mut self,
        dml: &Dml,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<Option<Tuple>> {
        let space = self.catalog.space(dml.space)?;
        self.schema.registry.access.check_space(writer.user, Privileges::WRITE, &space.def)?;
        let origin = match space.def.scope {
            Scope::Temporary => None,
            Scope::Local => Some(ReplicaId::LOCAL),
            Scope::Replicated if self.truncates_unreplicated_space(dml) => Some(ReplicaId::LOCAL),
            Scope::Replicated => Some(origin.clone()?),
        };
        let Effect { old, new, record } = self.execute(dml, Source::Client(writer))?;
        if let Some(origin) = origin {
            self.journal.add_own(origin, dml, record, now);
            if let (system::SPACE, None, Some(created)) = (dml.space, &old, &new) {
                self.raise_max_id(created, origin, now);
            }
        }
        Ok(match dml.write {
            Write::Upsert { .. } => None,
            Write::Delete { .. } => old,
            _ => new,
        })
    }

    fn truncates_unreplicated_space(&self, dml: &Dml) -> bool {
        let (
            system::TRUNCATE,
            Write::Insert { tuple }
            | Write::Replace { tuple }
            | Write::Upsert { tuple, .. }
            | Write::Update { key: tuple, .. },
        ) = (dml.space, &dml.write)
        else {
            return false;
        };
        ddl::subject(tuple)
            .and_then(|id| self.catalog.space(id))
            .is_ok_and(|space| space.def.scope != Scope::Replicated)
    }

    /// Tarantool 2.6 takes the id of its next space from `max_id`, and fails if that one is in use.
    /// An addition, unlike an assignment, gives the same result in whichever order two masters' rows meet.
    fn raise_max_id(&mut self, created: &Tuple, origin: ReplicaId, now: Timestamp) {
        const KEY: &[u8] = b"max_id";
        let row =
            self.catalog.tuples(system::SCHEMA).find(|tuple| tuple.field(0) == Token::Str(KEY));
        let (Some(Token::Uint(max)), Token::Uint(id)) =
            (row.map(|row| row.field(1)), created.field(0))
        else {
            return;
        };
        if id <= max {
            return;
        }
        let key = encoded(|out| out.array(1).str(KEY));
        let list = encoded(|out| out.array(1).array(3).str("+").uint(1u8).uint(id - max));
        let write = Write::Update {
            index: IndexId::PRIMARY,
            key,
            operations: Operations { list, index_base: 0 },
        };
        // The space exists whether or not this hint can be kept.
        _ = self.write_system(Dml { space: system::SCHEMA, write }, origin, now);
    }

    /// Gives a joining node an id, unless it has one.
    pub fn register(
        &mut self,
        join: &Join,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        let membership = &self.schema.registry.membership;
        if membership.id_of(join.instance).is_some() {
            return Ok(());
        }
        let id = membership.lowest_free_id()?;
        let tuple = encoded(|out| {
            out.array(2 + join.name.iter().len()).uint(id.get()).str(join.instance.to_string());
            join.name.iter().fold(out, |out, name| out.str(name))
        });
        self.write_system(
            Dml { space: system::CLUSTER, write: Write::Insert { tuple } },
            origin.clone()?,
            now,
        )
    }

    /// Whether `user` may make this node register a new member.
    pub fn check_may_register(&self, user: UserId) -> Result<()> {
        let cluster = self.catalog.space(system::CLUSTER)?;
        self.access(Visibility::Committed).check_space(user, Privileges::WRITE, &cluster.def)
    }

    fn write_system(&mut self, dml: Dml, origin: ReplicaId, now: Timestamp) -> Result<()> {
        let effect = self.execute(&dml, Source::Log(Dialect::Current))?;
        self.journal.add_own(origin, &dml, effect.record, now);
        Ok(())
    }

    /// Applies and logs what is new in a peer's transaction: all of it or, on an error, none.
    /// Its rows must have one origin and consecutive LSNs.
    pub fn replicate(
        &mut self,
        transaction: &[Statement],
        dialect: Dialect,
        on_conflict: OnConflict,
    ) -> Result<()> {
        let Some(closing) = transaction.last().map(|statement| statement.row.header) else {
            return Ok(());
        };
        let held = self.journal.vclock.get(closing.origin);
        let fresh = &transaction
            [transaction.partition_point(|statement| statement.row.header.lsn <= held)..];
        let Some(first) = fresh.first().map(|statement| statement.row.header.lsn) else {
            return Ok(());
        };
        if first != held.next() {
            return Err(Error::hole(&self.journal.vclock.replicated(), closing.origin, first));
        }

        let (changes, schema, rows_len) =
            (self.pending.count(), self.schema.clone(), self.journal.rows.len());
        for Statement { row, dml } in fresh {
            let record = match dml.as_ref().map(|dml| self.execute(dml, Source::Log(dialect))) {
                None => Record::Request,
                Some(Ok(effect)) => effect.record,
                Some(Err(error))
                    if error.code == Code::TUPLE_FOUND && on_conflict == OnConflict::Skip =>
                {
                    tracing::warn!(origin = %row.header.origin, lsn = %row.header.lsn, "skipped a conflicting row: {error}");
                    Record::Nop
                }
                Some(Err(error)) => {
                    self.pending.undo(changes, &mut self.catalog);
                    self.schema = schema;
                    self.journal.rows.truncate(rows_len);
                    return Err(error);
                }
            };
            let mut header = row.header;
            header.place_in_transaction(first, closing.lsn, &closing);
            self.journal.add_replicated(
                header,
                row,
                dml.as_ref().map_or(SpaceId(0), |dml| dml.space),
                record,
            );
        }
        self.journal.vclock.set(closing.origin, closing.lsn);
        Ok(())
    }

    /// Applies a row of this node's own log, unless it is applied already. The row's LSN counts as
    /// used even if it fails, so that a forced recovery can go on.
    pub fn replay(&mut self, row: Row, dialect: Dialect) -> Result<()> {
        let Header { origin, lsn, .. } = row.header;
        if lsn <= self.journal.vclock.get(origin) {
            return Ok(());
        }
        self.journal.vclock.set(origin, lsn);
        match Statement::decode(row)?.dml {
            Some(dml) => self.execute(&dml, Source::Log(dialect)).map(drop),
            None => Ok(()),
        }
    }

    /// Commits everything and drops its rows, which are in a file already or will be in a snapshot.
    pub fn settle(&mut self) {
        self.journal.rows.clear();
        self.commit(self.mark());
    }

    /// Counts the LSNs up to `vclock` as used, though their rows are lost.
    pub fn skip_to(&mut self, vclock: &Vclock) {
        self.journal.vclock.merge(vclock);
    }

    /// One statement, with the schema change that it implies. On an error nothing has changed.
    fn execute(&mut self, dml: &Dml, source: Source) -> Result<Effect> {
        let (before, memory_before) = (self.pending.count(), self.catalog.memory());
        let effect =
            self.catalog.modify(dml.space, |space| dml::execute(space, &dml.write, source))?;
        if effect.old.is_none() && effect.new.is_none() {
            return Ok(effect);
        }
        self.pending.push(Change::Tuple {
            space: dml.space,
            old: effect.old.clone(),
            new: effect.new.clone(),
        });
        let checked = match source {
            _ if system::contains(dml.space) => self.change_schema(dml.space, &effect, source),
            Source::Client(Writer { quota, .. }) if self.catalog.memory() > quota.memory.max(memory_before) => {
                Err(Code::MEMORY_ISSUE.error(format!(
                    "Failed to allocate {} bytes in memtx_memory for tuple: all {} are in use; raise the option or delete data",
                    self.catalog.memory() - memory_before,
                    quota.memory
                )))
            }
            _ => Ok(()),
        };
        checked.inspect_err(|_| self.pending.undo(before, &mut self.catalog)).map(|()| effect)
    }

    fn change_schema(&mut self, space: SpaceId, effect: &Effect, source: Source) -> Result<()> {
        let client = match source {
            Source::Client(writer) => Some((writer.user, &self.schema.registry.access)),
            Source::Log(_) => None,
        };
        let change =
            SystemChange { space, old: effect.old.as_ref(), new: effect.new.as_ref(), client };
        if let Some((id, redefined)) = change.plan(&self.catalog)? {
            let before = self.catalog.install(id, redefined).map(Box::new);
            self.pending.push(Change::Space { id, before });
            self.schema.version += 1;
        } else if Registry::depends_on(space) {
            let registry = Registry::read(&self.catalog, self.instance)?;
            change.check_registry(&self.schema.registry, &registry)?;
            self.schema.registry = registry;
            // The views show a user more or less after a grant, so clients must load them again.
            self.schema.version += u64::from(space == system::PRIV);
        }
        Ok(())
    }

    /// The rows logged since the last call: whole transactions, in order.
    pub fn take_rows(&mut self) -> Vec<u8> {
        mem::take(&mut self.journal.rows)
    }

    pub fn mark(&self) -> Mark {
        Mark {
            vclock: self.journal.vclock.clone(),
            changes: self.pending.count(),
            schema: self.schema.clone(),
        }
    }

    /// Shows readers the changes before `mark`. Marks must be committed in the order they were made.
    pub fn commit(&mut self, mark: Mark) {
        self.pending.commit(mark.changes, &self.catalog);
        self.committed = mark;
    }

    /// Undoes every pending change, newest first, and frees their LSNs.
    pub fn roll_back(&mut self) {
        self.pending.undo(self.committed.changes, &mut self.catalog);
        self.schema = self.committed.schema.clone();
        self.journal = Journal { vclock: self.committed.vclock.clone(), rows: Vec::new() };
    }
}

fn encoded(encode: impl FnOnce(&mut Vec<u8>) -> &mut Vec<u8>) -> Bytes {
    mem::take(encode(&mut Vec::new())).into()
}

#[cfg(test)]
mod tests;
