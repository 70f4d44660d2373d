//! Giving nodes their ids and names in `_cluster`.

use super::{Database, Visibility};
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::replication::Join;
use crate::proto::{Dml, ReplicaId, Result, Timestamp, UserId, Write};
use crate::storage::schema::{Privileges, system};

impl Database {
    /// Gives a joining node an id: the one that it has, the one that goes with its name, or a free one.
    /// A member that has no name gets the one that it asks for, if this node can write.
    pub fn register(
        &mut self,
        join: &Join,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        let membership = &self.schema.registry.membership;
        let id = membership.id_for(join)?;
        let holder = membership.members.get(&id);
        if let Some(member) = holder.filter(|member| member.uuid == join.instance)
            && (member.name.is_some() || join.name.is_none() || origin.is_err())
        {
            return Ok(());
        }
        let tuple = encoded(|out| {
            out.array(2 + join.name.iter().len()).uint(id.get()).str(join.instance.to_string());
            join.name.iter().fold(out, |out, name| out.str(name))
        });
        // Two members that hand out one free id must meet a conflict.
        let write =
            if holder.is_some() { Write::Replace { tuple } } else { Write::Insert { tuple } };
        let changes = self.pending.count();
        let row = self.write_system(Dml { space: system::CLUSTER, write }, origin.clone()?, now)?;
        self.enqueue_own(&row, changes);
        Ok(())
    }

    /// Whether `user` may make this node register a new member.
    pub fn check_may_register(&self, user: UserId) -> Result<()> {
        let cluster = self.catalog.space(system::CLUSTER)?;
        self.access(Visibility::Committed).check_space(user, Privileges::WRITE, &cluster.def)
    }
}
