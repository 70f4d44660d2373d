//! Keeping `read_only` as a call has set it, across restarts. Otherwise a former master would return writable.

use std::collections::BTreeSet;
use std::sync::Arc;

use actix::{Context, Handler, Message};
use tracing::{error, warn};

use super::ReplicasetManager;
use crate::proto::{InstanceUuid, Lsn, ReplicaId};
use crate::storage::files::FileError;
use crate::storage::files::role::{self, Role};

/// The directory is locked, and the node about to serve.
#[derive(Message)]
#[rtype(result = "Result<(), FileError>")]
pub struct RecallRole {
    /// A role that an earlier node has left in an empty directory means nothing.
    pub has_files: bool,
}

#[derive(Debug, Default)]
pub struct RoleMemory {
    /// `read_only` as the node's file, variables and flags give it.
    pub configured: bool,
    /// What the directory holds, once that has been read.
    stored: Option<Option<Role>>,
    /// The members that this node has followed since it started.
    pub followed: BTreeSet<ReplicaId>,
}

impl RoleMemory {
    pub fn new(configured: bool) -> Self {
        Self { configured, ..Self::default() }
    }
}

impl ReplicasetManager {
    /// Those whose place this node takes if it becomes writable now: members that have written rows,
    /// and with which no link works.
    pub(super) fn lost_masters(&self) -> Vec<InstanceUuid> {
        if !self.core.config().read_only {
            return Vec::new();
        }
        let own = self.core.instance;
        let links = || self.links.iter().filter(|link| link.peer != Some(own));
        // Such a node may get a live master's rows through another member.
        let is_well = links().next().is_some() && links().all(|link| link.state.is_working());
        let is_linked = |uuid| {
            links().any(|link| link.peer == Some(uuid) && link.state.is_working())
                || self.followers.get(&uuid).is_some_and(|follower| follower.relay.is_some())
        };
        let vclock = self.core.position().vclock;
        let members = self.membership.members.iter().map(|(id, member)| (*id, member.uuid));
        members
            .filter(|(id, uuid)| *uuid != own && vclock.get(*id) > Lsn(0) && !is_linked(*uuid))
            .filter(|(id, _)| !is_well || self.role.followed.contains(id))
            .map(|(_, uuid)| uuid)
            .collect()
    }

    fn store_role(&mut self) -> Result<(), FileError> {
        let (Some(directory), Some(stored)) = (&self.core.directory, &mut self.role.stored) else {
            return Ok(());
        };
        let read_only = self.core.config().read_only;
        let role = (read_only != self.role.configured).then_some(Role { read_only });
        if role != *stored {
            role::store(directory, role)?;
            *stored = role;
        }
        Ok(())
    }

    /// The change stands even so, since a master with a full disk must be able to step down.
    pub(super) fn remember_role(&mut self) {
        if let Err(failure) = self.store_role() {
            error!("{failure}; put read_only into this node's configuration before it restarts");
        }
    }
}

impl Handler<RecallRole> for ReplicasetManager {
    type Result = Result<(), FileError>;

    fn handle(
        &mut self,
        RecallRole { has_files }: RecallRole,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let Some(directory) = &self.core.directory else { return Ok(()) };
        let (stored, mut config) = (role::load(directory)?, self.core.config());
        if let Some(Role { read_only }) =
            stored.filter(|role| has_files && role.read_only != self.role.configured)
        {
            warn!(
                "read_only is {read_only}, as it was last set, and not as configured; change it with 'lycosa set'"
            );
            Arc::make_mut(&mut config).recall_read_only(read_only);
            self.config.send_replace(config);
        }
        self.role.stored = Some(stored);
        self.remember_role();
        Ok(())
    }
}
