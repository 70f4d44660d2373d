//! Giving nodes their ids and names in `_cluster`, and keeping out those that have lost them.

use super::replay::Sender;
use super::{Database, Visibility};
use crate::proto::msgpack::{Encode, Token, encoded};
use crate::proto::replication::Join;
use crate::proto::{
    Code, Dml, Header, IndexId, InstanceUuid, Lsn, ReplicaId, Result, Timestamp, UserId, Vclock,
    Write,
};
use crate::storage::schema::{FORMER_MASTER, Privileges, REMOVED_MEMBER, system};
use crate::storage::tuple::Tuple;

impl Database {
    /// Gives a joining node an id: the one that it has, the one that goes with its name, or a free one.
    /// A member that has no name gets the one that it asks for, if this node can write.
    pub fn register(
        &mut self,
        join: &Join,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        match self.registration(join, origin.is_ok())? {
            Some(dml) => self.write_own(dml, origin.clone()?, now),
            None => Ok(()),
        }
    }

    /// Gives the write that [`register`](Self::register) would make.
    pub fn registration(&self, join: &Join, can_write: bool) -> Result<Option<Dml<'static>>> {
        let membership = &self.schema.registry.membership;
        let id = membership.id_for(join, &self.journal.vclock)?;
        let holder = membership.members.get(&id);
        if let Some(member) = holder.filter(|member| member.uuid == join.instance)
            && (member.name.is_some() || join.name.is_none() || !can_write)
        {
            return Ok(None);
        }
        let tuple = encoded(|out| {
            out.array(2 + join.name.iter().len()).uint(id.get()).str(join.instance.to_string());
            join.name.iter().fold(out, |out, name| out.str(name))
        });
        // Two members that hand out one free id must meet a conflict.
        let write =
            if holder.is_some() { Write::Replace { tuple } } else { Write::Insert { tuple } };
        Ok(Some(Dml { space: system::CLUSTER, write }))
    }

    /// Registers in a set that has fewer members than its quorum, where nobody could confirm the row.
    pub fn register_without_quorum(
        &mut self,
        join: &Join,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        let default = std::mem::take(&mut self.limbo.is_synchronous_by_default);
        let registered = self.register(join, origin, now);
        self.limbo.is_synchronous_by_default = default;
        registered
    }

    /// Records that another member has taken over the writes of `master`.
    pub fn supersede(
        &mut self,
        master: InstanceUuid,
        own: ReplicaId,
        now: Timestamp,
    ) -> Result<()> {
        let tuple = encoded(|out| {
            out.array(2).str(format!("{FORMER_MASTER}{master}")).str(master.to_string())
        });
        self.write_own(Dml { space: system::SCHEMA, write: Write::Replace { tuple } }, own, now)
    }

    /// Deletes the record that this node is the master no longer.
    pub fn reinstate(&mut self, own: ReplicaId, now: Timestamp) -> Result<()> {
        let key = encoded(|out| out.array(1).str(format!("{FORMER_MASTER}{}", self.instance)));
        let write = Write::Delete { index: IndexId::PRIMARY, key };
        self.write_own(Dml { space: system::SCHEMA, write }, own, now)
    }

    fn write_own(&mut self, dml: Dml, origin: ReplicaId, now: Timestamp) -> Result<()> {
        let before = self.before();
        let row = self.write_system(dml, origin, now)?;
        self.enqueue((row.lsn, &row), |_| before);
        Ok(())
    }

    /// Records that a tuple has been deleted from `_cluster`. Its node may not know that, and go on writing under its
    /// id.
    pub(super) fn record_removal(
        &mut self,
        member: &Tuple,
        origin: ReplicaId,
        now: Timestamp,
    ) -> Option<Header> {
        let (Token::Uint(id), Token::Str(uuid)) = (member.field(0), member.field(1)) else {
            return None;
        };
        let tuple = encoded(|out| out.array(2).str(format!("{REMOVED_MEMBER}{id}")).str(uuid));
        let write = Write::Replace { tuple };
        self.write_system(Dml { space: system::SCHEMA, write }, origin, now).ok()
    }

    /// Refuses new rows that a removed member sends as its own. Any that another member took earlier come from that one.
    #[cold]
    pub(super) fn check_stranger(&self, sender: Sender, offered: Option<&Vclock>) -> Result<()> {
        // Otherwise its registration may be among the rows that are yet to come.
        let has_its_history = offered.is_some_and(|offered| {
            let mut held = self.journal.vclock.clone();
            held.set(sender.id, Lsn::MAX);
            held.covers(offered)
        });
        let removed = &self.membership(Visibility::Latest).removed;
        if !has_its_history && removed.get(&sender.id) != Some(&sender.uuid) {
            return Ok(());
        }
        Err(Code::UNKNOWN_REPLICA.error(format!(
            "Replica {} has been removed from the replica set, and its later rows are not taken; \
             stop it and take it off replication, or run 'lycosa rejoin' on it",
            sender.uuid
        )))
    }

    /// Whether `user` may make this node register a new member.
    pub fn check_may_register(&self, user: UserId) -> Result<()> {
        let cluster = self.catalog.space(system::CLUSTER)?;
        self.access(Visibility::Committed).check_space(user, Privileges::WRITE, &cluster.def)
    }
}
