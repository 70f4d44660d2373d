//! Keeping a former master read-only: `read_only` outlasts a restart, and a takeover goes on record.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{AsyncContext, Context, Handler, Message};
use tracing::{error, info, warn};

use super::ReplicasetManager;
use crate::proto::replication::Subscribe;
use crate::proto::{InstanceUuid, Lsn, ReplicaId};
use crate::replication::links::LinkId;
use crate::storage::files::FileError;
use crate::storage::files::role::{self, Role};
use crate::txn::Claim;

/// For a follower to connect, log in and subscribe, once its pause between two attempts is over.
const SUBSCRIBE_TIME: Duration = Duration::from_secs(1);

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
    /// When `read_only` last turned false.
    writable_since: Option<Instant>,
    /// The operator has told it to write since it started, which a follower may not know yet.
    is_reinstated: bool,
    awaits_followers: bool,
}

impl RoleMemory {
    pub fn new(configured: bool) -> Self {
        Self { configured, ..Self::default() }
    }
}

impl ReplicasetManager {
    /// For a node whose `read_only` has just been set to false.
    pub(super) fn take_over(&mut self, was_read_only: bool) {
        self.role.is_reinstated = true;
        self.core.claim(Claim::Reinstate);
        self.stop_awaiting_followers();
        if was_read_only {
            self.role.writable_since = Some(Instant::now());
            self.core.claim(Claim::Supersede(self.lost_masters()));
        }
    }

    /// For a link that has just failed. It seemed to work at the takeover if its master had only just hung.
    pub(super) fn take_over_if_hung(&self, link: LinkId) {
        let Some(handle) = self.applier_handles.get(&link) else { return };
        let heard = handle.upstream.borrow().heard;
        let was_hung = self.role.writable_since.is_some_and(|since| heard < since)
            && heard.elapsed() >= self.core.config().disconnect_timeout() / 2;
        let peer = self.links.get(link).and_then(|link| link.peer);
        if let Some(peer) = peer.filter(|peer| was_hung && self.has_written(*peer)) {
            self.core.claim(Claim::Supersede(vec![peer]));
        }
    }

    /// Writes wait at a start, since any former follower may be the master now. It says so when it subscribes.
    pub(super) fn await_followers(&mut self, ctx: &mut Context<Self>) {
        self.role.awaits_followers = !self.unsettled.is_empty();
        if self.role.awaits_followers {
            ctx.run_later(self.core.config().replication_timeout + SUBSCRIBE_TIME, |manager, _| {
                if manager.role.awaits_followers {
                    info!("writes wait no longer for the followers that have not come back");
                }
                manager.stop_awaiting_followers();
            });
        }
    }

    /// A node that follows others is an orphan until it has their rows, and so any record of a takeover.
    pub(super) fn review_awaited_followers(&mut self) {
        if self.unsettled.is_empty() || !self.follows_nobody() {
            self.stop_awaiting_followers();
        }
    }

    fn stop_awaiting_followers(&mut self) {
        if std::mem::take(&mut self.role.awaits_followers) {
            self.core.claim(Claim::FollowersHeard);
        }
    }

    /// No link has reached another member yet.
    fn follows_nobody(&self) -> bool {
        self.links.iter().all(|link| link.peer.is_none_or(|peer| peer == self.core.instance))
    }

    /// A master that follows nobody gets no record of a takeover, so its successor tells it.
    pub(super) fn heed_successor(&self, request: &Subscribe) {
        let is_told = request.extras.as_ref().is_some_and(|extras| extras.is_master_former);
        let is_ahead = |id| request.vclock.get(id) > self.core.position().vclock.get(id);
        if is_told
            && !self.role.is_reinstated
            && self.follows_nobody()
            && self.membership.members.keys().copied().any(is_ahead)
        {
            self.core.claim(Claim::Supersede(vec![self.core.instance]));
        }
    }

    fn has_written(&self, member: InstanceUuid) -> bool {
        self.membership.id_of(member).is_some_and(|id| self.core.position().vclock.get(id) > Lsn(0))
    }

    /// The members that have written rows, and with which no link works.
    fn lost_masters(&self) -> Vec<InstanceUuid> {
        let own = self.core.instance;
        let links = || self.links.iter().filter(|link| link.peer != Some(own));
        // Such a node may get a live master's rows through another member.
        let is_well = links().next().is_some() && links().all(|link| link.state.is_working());
        let is_linked = |uuid| {
            links().any(|link| link.peer == Some(uuid) && link.state.is_working())
                || self.followers.get(&uuid).is_some_and(|follower| follower.relay.is_some())
        };
        let members = self.membership.members.iter().map(|(id, member)| (*id, member.uuid));
        members
            .filter(|(_, uuid)| *uuid != own && self.has_written(*uuid) && !is_linked(*uuid))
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
        self.recall_releases();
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
