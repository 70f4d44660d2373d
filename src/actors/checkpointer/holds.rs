//! The Checkpointer's side of retention: remembering what the followers need, and removing the rest.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use actix::prelude::*;
use tracing::{error, warn};

use super::Checkpointer;
use crate::actors::manager::Retained;
use crate::actors::slot::Slot;
use crate::proto::{InstanceUuid, Vclock};
use crate::replication::retention::{Budget, Fate, Retention};
use crate::storage::files::collection::Spare;
use crate::storage::files::{FileError, FileKind, collection, followers};

/// Anonymous replicas may come by the thousand, so they reach the file together, this much later.
const GUEST_DELAY: Duration = Duration::from_millis(200);
/// The wall clock may be set meanwhile, and a timer has a limited range.
const MAX_REVIEW_INTERVAL: u64 = 3600;

/// `peer` needs every row after `vclock`. When this is answered for a member, that is so after a restart too.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Hold {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
    pub is_anonymous: bool,
}

/// An anonymous replica has disconnected. Its files are held for `replication_anon_ttl`.
#[derive(Message)]
#[rtype(result = "()")]
pub struct FollowerLeft(pub InstanceUuid);

/// Of the peers that are not anonymous, nothing is held for any but these.
#[derive(Message)]
#[rtype(result = "()")]
pub struct HoldOnlyFor(pub Vec<InstanceUuid>);

/// Some xlogs may have gone by another hand.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Collect;

#[derive(Default)]
pub struct Holds {
    retention: Retention,
    /// As last listed, less those removed since. There may be thousands, and a follower that catches up
    /// releases some with each acknowledgement.
    spares: VecDeque<Spare>,
    /// Where the oldest xlog starts.
    start_of_log: Option<Vclock>,
    review: Slot,
    is_store_due: bool,
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn report(removal: Result<(), FileError>) {
    if let Err(failure) = removal {
        error!("cannot remove old files: {failure}");
    }
}

impl Checkpointer {
    /// Returns the members that have followed this node.
    pub(super) fn recall_holds(
        &mut self,
        peers: &[InstanceUuid],
        is_new: bool,
        ctx: &mut Context<Self>,
    ) -> Vec<InstanceUuid> {
        let (Some(directory), config) = (&self.core.directory, self.core.config()) else {
            return Vec::new();
        };
        let known = if is_new { None } else { followers::load(directory) };
        let (is_stored, now) = (known.is_some(), unix_time());
        let mut retention = match known {
            Some(followers) => {
                Retention::recall(followers, now + config.replication_anon_ttl.as_secs())
            }
            None if is_new => Retention::default(),
            None => {
                Retention::presume(peers.iter().copied(), now + config.wal_cleanup_delay.as_secs())
            }
        };
        let has_changed = retention.keep_only(peers, now) || !is_stored;
        let members = retention.followers().iter().filter(|(_, follower)| !follower.is_anonymous);
        let members = members.map(|(peer, _)| *peer).collect();
        self.holds = Some(Holds { retention, ..Holds::default() });
        if has_changed {
            self.store_followers();
        }
        self.collect_xlogs(ctx);
        members
    }

    /// After a checkpoint.
    pub(super) fn collect(&mut self, ctx: &mut Context<Self>) {
        let (Some(holds), Some(directory)) = (&self.holds, &self.core.directory) else {
            return;
        };
        report(collection::remove_old_snapshots(directory, self.core.config().checkpoint_count));
        // If this fails, the older positions in the file only keep more.
        _ = followers::store(directory, holds.retention.followers());
        self.collect_xlogs(ctx);
    }

    pub(super) fn collect_xlogs(&mut self, ctx: &mut Context<Self>) {
        report(self.list_spare_xlogs().and_then(|()| self.remove_spare_xlogs(ctx)));
    }

    fn list_spare_xlogs(&mut self) -> Result<(), FileError> {
        if let (Some(holds), Some(directory)) = (&mut self.holds, &self.core.directory) {
            holds.spares = collection::spare_xlogs(directory)?.into();
            holds.start_of_log = directory.start_of_log()?;
        }
        Ok(())
    }

    fn remove_spare_xlogs(&mut self, ctx: &mut Context<Self>) -> Result<(), FileError> {
        let (Some(holds), Some(directory)) = (&mut self.holds, &self.core.directory) else {
            return Ok(());
        };
        let (config, now) = (self.core.config(), unix_time());
        let budget = Budget {
            bytes: config.replication_retention_size as u64,
            seconds: config.replication_retention_age.as_secs(),
        };
        holds.review.cancel();
        while let Some(fate) = holds.retention.fate(holds.spares.make_contiguous(), budget, now) {
            let oldest = holds.spares[0].signature;
            match fate {
                Fate::Kept { until } => {
                    let wait = Duration::from_secs((until - now).min(MAX_REVIEW_INTERVAL));
                    holds.review.after(ctx, wait, Self::collect_xlogs);
                    break;
                }
                Fate::GivenUp(peer, option) => warn!(
                    "gave up {} at {option}; instance {peer} needs it, and must join again unless another peer has the rows",
                    directory.file(FileKind::Xlog, oldest).display()
                ),
                Fate::Unneeded => {}
            }
            // One that cannot be removed is tried again at the next listing, and no later one goes before it.
            collection::remove(directory, FileKind::Xlog, oldest)
                .inspect_err(|_| holds.spares.clear())?;
            holds.start_of_log = holds.spares.pop_front().map(|removed| removed.end);
        }
        let left = &holds.spares;
        let holders =
            left.back().into_iter().flat_map(|newest| holds.retention.holders(&newest.end, now));
        self.core.manager.do_send(Retained {
            vclock: holds.start_of_log.clone().unwrap_or_else(|| self.core.position().vclock),
            held_size: left.iter().map(|spare| spare.size).sum(),
            held_for: holders.map(|(peer, _)| *peer).collect(),
        });
        Ok(())
    }

    pub(super) fn store_followers(&mut self) {
        let (Some(holds), Some(directory)) = (&mut self.holds, &self.core.directory) else {
            return;
        };
        holds.is_store_due = false;
        if let Err(failure) = followers::store(directory, holds.retention.followers()) {
            error!("after a restart, xlogs may be removed that a replica needs: {failure}");
        }
    }

    fn store_followers_soon(&mut self, ctx: &mut Context<Self>) {
        if self
            .holds
            .as_mut()
            .is_some_and(|holds| !std::mem::replace(&mut holds.is_store_due, true))
        {
            ctx.run_later(GUEST_DELAY, |this, _| this.store_followers());
        }
    }

    fn collect_if_released(&mut self, ctx: &mut Context<Self>) {
        if let Some(Holds { retention, spares, .. }) = &self.holds
            && let Some(oldest) = spares.front()
            && retention.holders(&oldest.end, unix_time()).next().is_none()
        {
            report(self.remove_spare_xlogs(ctx));
        }
    }
}

impl Handler<Hold> for Checkpointer {
    type Result = ();

    fn handle(&mut self, Hold { peer, vclock, is_anonymous }: Hold, ctx: &mut Context<Self>) {
        let Some(holds) = &mut self.holds else { return };
        match holds.retention.place(peer, &vclock, is_anonymous) {
            true if is_anonymous => self.store_followers_soon(ctx),
            true => self.store_followers(),
            false => {}
        }
        self.collect_if_released(ctx);
    }
}

impl Handler<FollowerLeft> for Checkpointer {
    type Result = ();

    fn handle(&mut self, FollowerLeft(peer): FollowerLeft, ctx: &mut Context<Self>) {
        let Some(holds) = &mut self.holds else { return };
        holds
            .retention
            .see_off(peer, unix_time() + self.core.config().replication_anon_ttl.as_secs());
        if !holds.spares.is_empty() {
            report(self.remove_spare_xlogs(ctx));
        }
        self.store_followers_soon(ctx);
    }
}

impl Handler<HoldOnlyFor> for Checkpointer {
    type Result = ();

    fn handle(&mut self, HoldOnlyFor(peers): HoldOnlyFor, ctx: &mut Context<Self>) {
        if self.holds.as_mut().is_some_and(|holds| holds.retention.keep_only(&peers, unix_time())) {
            self.store_followers_soon(ctx);
            self.collect_xlogs(ctx);
        }
    }
}

impl Handler<Collect> for Checkpointer {
    type Result = ();

    fn handle(&mut self, _: Collect, ctx: &mut Context<Self>) {
        self.collect_xlogs(ctx);
    }
}
