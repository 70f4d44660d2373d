//! This node's own writes: whether one may be made, how far it goes, and the row that it logs.

use super::{Before, Database};
use crate::proto::msgpack::{Encode, Token, encoded};
use crate::proto::{
    Dml, Header, IndexId, Operations, ReplicaId, Result, SpaceId, Timestamp, UserId, Wait, Write,
};
use crate::storage::dml::{self, Source, Writer};
use crate::storage::pending::ChangeCount;
use crate::storage::schema::{Privileges, Scope, SpaceDef, system};
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;
use crate::storage::{ddl, foreign_keys};

/// Stands for the tuple that a write is answered with; see [`Database::tuple`].
#[derive(Debug, Clone, Copy)]
pub struct Answer {
    change: Option<ChangeCount>,
    is_shown: bool,
}

impl Database {
    /// Carries out a client's write. `origin` is the id under which this node may write replicated
    /// rows now, or the reason why it may not.
    pub fn write(
        &mut self,
        dml: &Dml,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<Answer> {
        if system::contains(dml.space) {
            return self.write_definition(dml, writer, origin, now);
        }
        let changes = self.pending.count();
        let (answer, row) = self.write_within(dml, writer, origin, now)?;
        if let Some(row) = row.filter(|row| !row.is_local) {
            self.enqueue((row.lsn, &row), |this| Before { changes, schema: this.schema.clone() });
        }
        Ok(answer)
    }

    /// A write to a system space may change the schema, and may log a second row.
    #[cold]
    fn write_definition(
        &mut self,
        dml: &Dml,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<Answer> {
        let (before, start) = (self.before(), self.journal.len());
        let (answer, row) = self.write_within(dml, writer, origin, now)?;
        match row.filter(|row| !row.is_local) {
            // One decision must decide both rows, on every member.
            Some(row) if row.wait() == Wait::Quorum => {
                self.bundle_from(start, Wait::Quorum, before)
            }
            Some(row) => self.enqueue((row.lsn, &row), |_| before),
            None => {}
        }
        Ok(answer)
    }

    /// This is like [`write`](Self::write), for one statement of a transaction. Also returns its last row, if it has
    /// one.
    #[inline]
    pub(super) fn write_within(
        &mut self,
        dml: &Dml,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<(Answer, Option<Header>)> {
        let author = self.admit(dml, writer.user, origin)?;
        let completed = self.complete(dml, writer.user)?;
        let dml = completed.as_ref().unwrap_or(dml);
        // A bucket's spaces move one at a time, and only a Tarantool follower would mind that.
        if self.catalog.has_foreign_keys()
            && (!writer.quota.may_move_buckets || writer.quota.oldest_peer.is_some())
        {
            foreign_keys::check_write(&self.catalog, dml, Source::Client(writer))?;
        }
        let at = self.pending.count();
        let (change, record) = self.execute(dml, Source::Client(writer))?;
        // Every user may write some system spaces, and must not fill the log with requests that miss.
        let is_idle =
            system::contains(dml.space) && dml.space != system::SEQUENCE_DATA && change.is_none();
        let row = author.filter(|_| !is_idle).map(|author| {
            let row = self.log_own(author, (dml, record), (at, writer.quota.dialect), now);
            let has_sequel = matches!(dml.space, system::SPACE | system::CLUSTER);
            let sequel = match change.filter(|_| has_sequel).map(|at| self.pending.tuples_at(at)) {
                Some((None, Some(created))) if dml.space == system::SPACE => {
                    self.raise_max_id(&created.clone(), row.origin, now)
                }
                Some((Some(removed), None)) if dml.space == system::CLUSTER => {
                    self.record_removal(&removed.clone(), row.origin, now)
                }
                _ => None,
            };
            sequel.unwrap_or(row)
        });
        Ok((Answer { change, is_shown: !matches!(dml.write, Write::Upsert { .. }) }, row))
    }

    /// The tuple that a write is answered with: the new one, or the one that it deleted. The write
    /// must still be pending.
    #[inline]
    pub fn tuple(&self, answer: Answer) -> Option<&Tuple> {
        let (old, new) = self.tuples(answer);
        new.or(old).filter(|_| answer.is_shown)
    }

    /// Gives the old tuple and the new.
    #[inline]
    pub(super) fn tuples(&self, Answer { change, .. }: Answer) -> (Option<&Tuple>, Option<&Tuple>) {
        change.map_or((None, None), |change| self.pending.tuples_at(change))
    }

    /// Checks that `user` may make this write now. If it is logged, returns under which origin, and what it
    /// then waits for.
    pub(super) fn admit(
        &self,
        dml: &Dml,
        user: UserId,
        origin: &Result<ReplicaId>,
    ) -> Result<Option<(ReplicaId, Wait)>> {
        let space = self.catalog.space(dml.space)?;
        self.schema.registry.access.check_space(user, Privileges::WRITE, &space.def)?;
        let scope = match dml.space {
            system::SPACE | system::INDEX | system::TRUNCATE => self.scope_of_definition(dml),
            _ => space.def.scope,
        };
        match scope {
            Scope::Temporary => Ok(None),
            Scope::Local => Ok(Some((ReplicaId::LOCAL, Wait::Nothing))),
            Scope::Replicated => {
                let own = origin.clone()?;
                Ok(Some((own, self.limbo.admit_own(own, self.is_synchronous(dml, &space.def))?)))
            }
        }
    }

    /// A truncation waits as a write to its space does.
    #[inline]
    fn is_synchronous(&self, dml: &Dml, space: &SpaceDef) -> bool {
        let is_truncation =
            dml.space == system::TRUNCATE && !matches!(dml.write, Write::Delete { .. });
        let emptied = is_truncation.then(|| self.catalog.find(Self::subject_of(dml)?));
        self.waits_for_quorum(emptied.flatten().map_or(space, |emptied| &emptied.def))
    }

    #[inline]
    pub fn waits_for_quorum(&self, space: &SpaceDef) -> bool {
        space.is_synchronous || self.limbo.is_synchronous_by_default && !space.is_asynchronous
    }

    /// A change to a space's definition, or a truncation, goes only as far as that space does.
    fn scope_of_definition(&self, dml: &Dml) -> Scope {
        let found;
        let tuple = match &dml.write {
            Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. } => {
                &tuple[..]
            }
            Write::DeleteRange { .. } | Write::DeleteIf { .. } => return Scope::Replicated,
            Write::Update { index, key, .. } | Write::Delete { index, key } => {
                found = self
                    .catalog
                    .space(dml.space)
                    .and_then(|space| dml::find(space, *index, key))
                    .ok()
                    .flatten();
                found.as_ref().map_or(&key[..], Tuple::bytes)
            }
        };
        let is_new_and_unrecorded =
            || SpaceDef::parse(&Tuple::new(tuple)).is_ok_and(|def| !def.is_recorded);
        match ddl::subject(tuple).ok().and_then(|id| self.catalog.find(id)).map(|space| &space.def)
        {
            Some(def) if !def.is_recorded => Scope::Temporary,
            // Deleting the counter is part of a drop, which every member needs.
            Some(def)
                if dml.space == system::TRUNCATE
                    && def.scope != Scope::Replicated
                    && !matches!(dml.write, Write::Delete { .. }) =>
            {
                Scope::Local
            }
            None if dml.space == system::SPACE && is_new_and_unrecorded() => Scope::Temporary,
            _ => Scope::Replicated,
        }
    }

    /// The space that a write to `_space`, `_index` or `_truncate` is about.
    pub fn subject_of(dml: &Dml) -> Option<SpaceId> {
        match &dml.write {
            Write::Insert { tuple }
            | Write::Replace { tuple }
            | Write::Upsert { tuple, .. }
            | Write::Update { key: tuple, .. }
            | Write::Delete { key: tuple, .. } => ddl::subject(tuple).ok(),
            Write::DeleteRange { .. } | Write::DeleteIf { .. } => None,
        }
    }

    /// The request that empties `space`.
    pub fn truncation(space: SpaceId) -> Dml<'static> {
        let tuple = encoded(|out| out.array(2).uint(space.0).uint(1u8));
        Dml {
            space: system::TRUNCATE,
            write: Write::Upsert { tuple, operations: add_to_second_field(1) },
        }
    }

    /// Tarantool 2.6 takes the id of its next space from `max_id`, and fails if that one is in use.
    /// An addition, unlike an assignment, gives the same result in whichever order two masters' rows meet.
    fn raise_max_id(
        &mut self,
        created: &Tuple,
        origin: ReplicaId,
        now: Timestamp,
    ) -> Option<Header> {
        const KEY: &[u8] = b"max_id";
        let key: Vec<u8> = encoded(|out| out.array(1).str(KEY));
        let row = self.catalog.find(system::SCHEMA)?.get(&key);
        let (Some(Token::Uint(max)), Token::Uint(id)) =
            (row.map(|row| row.field(1)), created.field(0))
        else {
            return None;
        };
        if id <= max {
            return None;
        }
        let write = Write::Update {
            index: IndexId::PRIMARY,
            key: key.into(),
            operations: add_to_second_field(id - max),
        };
        // The space exists whether or not this hint can be kept.
        self.write_system(Dml { space: system::SCHEMA, write }, origin, now).ok()
    }

    pub(super) fn write_system(
        &mut self,
        dml: Dml,
        origin: ReplicaId,
        now: Timestamp,
    ) -> Result<Header> {
        let wait = self.limbo.admit_own(origin, self.limbo.is_synchronous_by_default)?;
        let at = self.pending.count();
        let (_, record) = self.execute(&dml, Source::Log(Dialect::OURS))?;
        Ok(self.log_own((origin, wait), (&dml, record), (at, Dialect::OURS), now))
    }
}

fn add_to_second_field(amount: u64) -> Operations<'static> {
    Operations {
        list: encoded(|out| out.array(1).array(3).str("+").uint(1u8).uint(amount)),
        index_base: 0,
    }
}
