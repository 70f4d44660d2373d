//! Keeping a former master read-only: `read_only` outlasts a restart, and a takeover goes on record.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::Context;
use super::followers::Followers;
use super::this_node::ThisNode;
use super::upstreams::Upstreams;
use crate::config::Config;
use crate::proto::replication::Subscribe;
use crate::proto::{InstanceUuid, Lsn, ReplicaId};
use crate::replication::links::LinkId;
use crate::storage::files::role;
use crate::txn::Claim;

/// A follower gets this long to connect, log in and subscribe, once its pause between two attempts is over.
const SUBSCRIBE_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Role {
    /// This is `read_only` as the node's file, variables and flags give it.
    pub configured: bool,
    /// The directory's record has been read, and so may be replaced.
    is_recalled: bool,
    /// This node has followed these members since it started.
    pub followed: BTreeSet<ReplicaId>,
    /// `read_only` last turned false at this time.
    writable_since: Option<Instant>,
    /// The operator has told the node to write since it started, which a follower may not know yet.
    is_reinstated: bool,
    awaits_followers_until: Option<Instant>,
}

fn has_written(member: InstanceUuid, node: &ThisNode, cx: &Context) -> bool {
    node.membership.id_of(member).is_some_and(|id| cx.env.position().vclock.get(id) > Lsn(0))
}

/// Whether no link has reached another member yet.
fn follows_nobody(upstreams: &Upstreams, node: &ThisNode) -> bool {
    upstreams.links.iter().all(|link| link.peer.is_none_or(|peer| peer == node.uuid))
}

impl Role {
    pub fn new(configured: bool) -> Self {
        Self { configured, ..Self::default() }
    }

    pub fn recall(&mut self, stored: Option<role::Role>, node: &mut ThisNode, cx: &mut Context) {
        if let Some(role::Role { read_only }) =
            stored.filter(|role| role.read_only != self.configured)
        {
            warn!(
                "read_only is {read_only}, as it was last set, and not as configured; change it with 'lycosa set'"
            );
            let mut config = Config::clone(&node.config);
            config.recall_read_only(read_only);
            node.set_config(config, cx);
        }
        self.is_recalled = true;
        self.remember(node, cx);
    }

    /// The change stands even if this fails, since a master with a full disk must be able to step down.
    pub fn remember(&self, node: &ThisNode, cx: &mut Context) {
        let read_only = node.config.read_only;
        let role = (read_only != self.configured).then_some(role::Role { read_only });
        if self.is_recalled {
            cx.save(
                "put read_only into this node's configuration before it restarts",
                move |directory| match role::load(directory).is_ok_and(|stored| stored == role) {
                    true => Ok(()),
                    false => role::store(directory, role),
                },
            );
        }
    }

    /// `read_only` has just been set to false.
    pub fn take_over(
        &mut self,
        was_read_only: bool,
        peers: (&Upstreams, &Followers),
        node: &ThisNode,
        cx: &mut Context,
    ) {
        self.is_reinstated = true;
        cx.claim(Claim::Reinstate);
        self.stop_awaiting_followers(cx);
        if was_read_only {
            self.writable_since = Some(cx.now());
            cx.claim(Claim::Supersede(self.lost_masters(peers, node, cx)));
        }
    }

    /// `link` has just been disconnected. It seemed to work at the takeover if its master had only just hung.
    pub fn take_over_if_hung(
        &self,
        link: LinkId,
        upstreams: &Upstreams,
        node: &ThisNode,
        cx: &mut Context,
    ) {
        let working = upstreams.links.get(link).filter(|link| link.state.is_working());
        let Some((peer, applier)) =
            working.and_then(|link| link.peer).zip(upstreams.appliers.get(&link))
        else {
            return;
        };
        let heard = applier.progress.get().heard;
        let was_hung = self.writable_since.is_some_and(|since| heard < since)
            && cx.now() - heard >= node.config.disconnect_timeout() / 2;
        if was_hung && has_written(peer, node, cx) {
            cx.claim(Claim::Supersede(vec![peer]));
        }
    }

    /// Writes wait at a start, since any former follower may be the master now. It says so when it subscribes.
    pub fn await_followers(&mut self, has_any: bool, cx: &Context) {
        self.awaits_followers_until =
            has_any.then(|| cx.now() + cx.config().replication_timeout + SUBSCRIBE_TIME);
    }

    /// A node that follows others is an orphan until it has their rows, and so any record of a takeover.
    pub fn review_awaited_followers(
        &mut self,
        upstreams: &Upstreams,
        node: &ThisNode,
        cx: &mut Context,
    ) {
        if upstreams.unsettled.is_empty() || !follows_nobody(upstreams, node) {
            self.stop_awaiting_followers(cx);
        }
    }

    pub fn poll(&mut self, cx: &mut Context) {
        if self.awaits_followers_until.is_some_and(|end| cx.timer.has_come(end)) {
            info!("writes wait no longer for the followers that have not come back");
            self.stop_awaiting_followers(cx);
        }
    }

    fn stop_awaiting_followers(&mut self, cx: &mut Context) {
        if self.awaits_followers_until.take().is_some() {
            cx.claim(Claim::FollowersHeard);
        }
    }

    /// A master that follows nobody gets no record of a takeover, so its successor tells it.
    pub fn heed_successor(
        &self,
        request: &Subscribe,
        upstreams: &Upstreams,
        node: &ThisNode,
        cx: &mut Context,
    ) {
        let is_told = request.extras.as_ref().is_some_and(|extras| extras.is_master_former);
        let held = cx.env.position().vclock;
        let is_ahead =
            node.membership.members.keys().any(|id| request.vclock.get(*id) > held.get(*id));
        if is_told && is_ahead && !self.is_reinstated && follows_nobody(upstreams, node) {
            cx.claim(Claim::Supersede(vec![node.uuid]));
        }
    }

    /// Gives the members that have written rows, and with which no link works.
    fn lost_masters(
        &self,
        (upstreams, followers): (&Upstreams, &Followers),
        node: &ThisNode,
        cx: &Context,
    ) -> Vec<InstanceUuid> {
        let links = || upstreams.links.iter().filter(|link| link.peer != Some(node.uuid));
        // Such a node may get a live master's rows through another member.
        let is_well = links().next().is_some() && links().all(|link| link.state.is_working());
        let is_linked =
            |uuid| upstreams.working_link_to(uuid).is_some() || followers.is_served(uuid);
        (node.membership.members.iter())
            .filter(|(id, _)| !is_well || self.followed.contains(id))
            .map(|(_, member)| member.uuid)
            .filter(|uuid| *uuid != node.uuid && has_written(*uuid, node, cx) && !is_linked(*uuid))
            .collect()
    }
}
