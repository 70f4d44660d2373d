//! Keeping `read_only` as a call has set it, across restarts. Otherwise a former master would return writable.

use std::sync::Arc;

use actix::{Context, Handler, Message};
use tracing::{error, warn};

use super::ReplicasetManager;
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
}

impl RoleMemory {
    pub fn new(configured: bool) -> Self {
        Self { configured, stored: None }
    }
}

impl ReplicasetManager {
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
