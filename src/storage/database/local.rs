//! Carrying what no peer has over into data that has been fetched anew.

use itertools::Itertools;

use super::{Database, Visibility};
use crate::planted::Bug;
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::{Dml, IndexId, Operations, ReplicaId, SpaceId, UserId, Write};
use crate::storage::dml::Source;
use crate::storage::registry::Registry;
use crate::storage::schema::{Scope, system};
use crate::storage::space::{OnExisting, Space};
use crate::storage::{Dialect, ddl};

impl Database {
    /// Takes the place of `old`, with the tuples of its local and temporary spaces. Neither may have
    /// pending changes. Returns the spaces of which some no longer fit, and how many.
    pub fn take_over_from(&mut self, old: &Self) -> Vec<(String, usize)> {
        let mut left_behind = Vec::new();
        for space in old.catalog.spaces().filter(|space| space.def.scope != Scope::Replicated) {
            let kept = match space.def.is_recorded {
                _ if Bug::RejoinWithoutLocalSpaces.is_planted() => 0,
                true => self.refill(space, old),
                false => self.redefine(space, old),
            };
            let missing = space.tuples().count() - kept;
            left_behind.extend((missing > 0).then(|| (space.def.name.clone(), missing)));
        }
        let local = old.vclock(Visibility::Committed).get(ReplicaId::LOCAL);
        self.journal.vclock.set(ReplicaId::LOCAL, local);
        // A node that forgot its vote could vote twice.
        if old.vote.term >= self.vote.term {
            self.vote = old.vote;
        }
        let users = old.access(Visibility::Committed);
        if let Ok(registry) = Registry::read(&self.catalog, self.instance, users) {
            self.schema.registry = registry;
        }
        let owners = old.spaces().map(|space| space.def.owner).unique();
        for owner in owners.filter(|owner| old.is_dropped_in(self, *owner)).collect_vec() {
            self.disown_unrecorded_spaces(owner);
        }
        // Clients must load the schema again.
        self.schema.version = old.schema.version + 1;
        self.settle();
        left_behind
    }

    /// Whether `user` of this data is gone from `later`, though another may have its id there.
    pub(super) fn is_dropped_in(&self, later: &Self, user: UserId) -> bool {
        let account = self.access(Visibility::Latest).account(user);
        account.is_ok_and(|account| later.access(Visibility::Latest).user_of(account).is_err())
    }

    /// The master that dropped `owner` knew nothing of these, and the next holder of the id must not get them.
    pub(super) fn disown_unrecorded_spaces(&mut self, owner: UserId) {
        let owned =
            self.spaces().filter(|space| !space.def.is_recorded && space.def.owner == owner);
        for id in owned.map(|space| space.def.id).collect_vec() {
            let list =
                encoded(|out| out.array(1).array(3).str("=").uint(1u8).uint(UserId::ADMIN.0));
            let write = Write::Update {
                index: IndexId::PRIMARY,
                key: encoded(|out| out.array(1).uint(id.0)),
                operations: Operations { list, index_base: 0 },
            };
            _ = self.execute(&Dml { space: system::SPACE, write }, Source::Log(Dialect::OURS));
        }
    }

    /// Returns how many tuples it has taken, as the next does.
    fn refill(&mut self, space: &Space, old: &Self) -> usize {
        let is_own = |heir: &&Space| heir.def.scope != Scope::Replicated;
        let renamed = || {
            let heir = self.catalog.find(space.def.id).filter(is_own);
            heir.filter(|heir| !old.has_space(&heir.def.name))
        };
        let heir = self.catalog.space_named(&space.def.name).ok().filter(is_own).or_else(renamed);
        let Some(id) = heir.map(|heir| heir.def.id) else { return 0 };
        let sequence = |database: &Self, id: SpaceId| {
            database.schema.registry.binding(id).map(|binding| binding.sequence)
        };
        if let Some((from, to)) = sequence(old, space.def.id).zip(sequence(self, id))
            && let value @ Some(_) = old.catalog.sequence_value(from)
        {
            self.catalog.set_sequence_value(to, value);
        }
        let fill = |heir: &mut Space| {
            let fitting = space.tuples().filter(|tuple| {
                heir.format.check(tuple.bytes()).is_ok()
                    && heir.put(&mut (*tuple).clone(), OnExisting::Refuse).is_ok()
            });
            Ok(fitting.count())
        };
        self.catalog.modify(id, fill).unwrap_or(0)
    }

    /// Takes over a space whose very definition is this node's own.
    fn redefine(&mut self, space: &Space, old: &Self) -> usize {
        let id = space.def.id;
        if self.catalog.find(id).is_some() || self.has_space(&space.def.name) {
            return 0;
        }
        for table in [system::SPACE, system::INDEX, system::TRUNCATE] {
            let rows = old.catalog.tuples(table).filter(|row| ddl::subject(row.bytes()) == Ok(id));
            _ = self.catalog.modify(table, |table| {
                rows.for_each(|row| table.exchange(None, Some(row)));
                Ok(())
            });
        }
        self.catalog.install(id, Some(space.clone()));
        space.tuples().count()
    }
}
