//! Remembering which xlogs the followers need, and removing the rest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use tracing::{error, warn};

use super::checkpoints::{Context, Hold};
use super::retention::{Budget, Fate, Retention};
use crate::proto::status::{Consumer, Retained, Text};
use crate::proto::{InstanceUuid, Vclock};
use crate::storage::files::collection::Spare;
use crate::storage::files::{Directory, FileError, FileKind, collection, followers};

/// Anonymous replicas may come by the thousand, so they reach the file together, this much later.
const STORE_DELAY: Duration = Duration::from_millis(200);

/// A file is looked at again after at most this many seconds, since the wall clock may be set meanwhile.
const MAX_REVIEW_INTERVAL: u64 = 3600;

/// A status names this many followers, and the members first.
const MAX_SHOWN: usize = 64;

pub struct Holds {
    directory: Arc<Directory>,
    retention: Retention,
    /// These are as last listed, less those removed since. There may be thousands, and a follower that
    /// catches up releases some with each acknowledgement.
    spares: VecDeque<Spare>,
    /// The oldest xlog starts here.
    start_of_log: Option<Vclock>,
    review_at: Option<Instant>,
    store_at: Option<Instant>,
}

fn unix_time(cx: &Context) -> u64 {
    SystemTime::from(cx.env.timestamp()).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn report(removal: Result<(), FileError>) {
    if let Err(failure) = removal {
        error!("cannot remove old files: {failure}");
    }
}

impl Holds {
    /// A node without a disk has none.
    pub fn recall(peers: &[InstanceUuid], is_new: bool, cx: &mut Context) -> Option<Self> {
        let (directory, config, now) =
            (cx.env.directory().ok()?.clone(), cx.config(), unix_time(cx));
        let known = if is_new { None } else { followers::load(&directory) };
        let is_stored = known.is_some();
        let retention = match known {
            Some(known) => Retention::recall(known, now + config.replication_anon_ttl.as_secs()),
            None if is_new => Retention::default(),
            None => {
                Retention::presume(peers.iter().copied(), now + config.wal_cleanup_delay.as_secs())
            }
        };
        let (spares, start_of_log, review_at, store_at) = Default::default();
        let mut holds = Self { directory, retention, spares, start_of_log, review_at, store_at };
        if holds.retention.keep_only(peers, now) || !is_stored {
            holds.store();
        }
        holds.collect(cx);
        Some(holds)
    }

    /// Gives the members that have followed this node.
    pub fn members(&self) -> impl Iterator<Item = InstanceUuid> {
        let followers = self.retention.followers().iter();
        followers.filter(|(_, follower)| !follower.is_anonymous).map(|(peer, _)| *peer)
    }

    pub fn poll(&mut self, cx: &mut Context) {
        while self.review_at.take_if(|due| cx.timer.has_come(*due)).is_some() {
            self.collect(cx);
        }
        if self.store_at.is_some_and(|due| cx.timer.has_come(due)) {
            self.store();
        }
    }

    pub fn place(&mut self, Hold { peer, vclock, is_anonymous }: &Hold, cx: &mut Context) {
        if self.retention.place(*peer, vclock, *is_anonymous) {
            if *is_anonymous {
                self.store_soon(cx)
            } else {
                self.store()
            }
            self.publish(cx);
        }
        let is_released =
            |oldest: &Spare| self.retention.holders(&oldest.end, unix_time(cx)).next().is_none();
        if self.spares.front().is_some_and(is_released) {
            report(self.remove_spares(cx));
        }
    }

    pub fn see_off(&mut self, peer: InstanceUuid, cx: &mut Context) {
        self.retention.see_off(peer, unix_time(cx) + cx.config().replication_anon_ttl.as_secs());
        if !self.spares.is_empty() {
            report(self.remove_spares(cx));
        }
        self.store_soon(cx);
    }

    pub fn forget(&mut self, peer: InstanceUuid, cx: &mut Context) {
        self.retention.forget(peer);
        self.store();
        self.collect(cx);
    }

    pub fn keep_only(&mut self, peers: &[InstanceUuid], cx: &mut Context) {
        if self.retention.keep_only(peers, unix_time(cx)) {
            self.store_soon(cx);
            self.collect(cx);
        }
    }

    pub fn collect_after_checkpoint(&mut self, cx: &mut Context) {
        report(collection::remove_old_snapshots(&self.directory, cx.config().checkpoint_count));
        // If this fails, the older positions in the file only keep more.
        _ = followers::store(&self.directory, self.retention.followers());
        self.collect(cx);
    }

    pub fn collect(&mut self, cx: &mut Context) {
        self.retention.limit_anonymous(unix_time(cx) + cx.config().replication_anon_ttl.as_secs());
        report(self.list_spares().and_then(|()| self.remove_spares(cx)));
    }

    pub fn store(&mut self) {
        self.store_at = None;
        if let Err(failure) = followers::store(&self.directory, self.retention.followers()) {
            error!("after a restart, xlogs may be removed that a replica needs: {failure}");
        }
    }

    fn store_soon(&mut self, cx: &Context) {
        self.store_at.get_or_insert(cx.now() + STORE_DELAY);
    }

    fn list_spares(&mut self) -> Result<(), FileError> {
        self.spares = collection::spare_xlogs(&self.directory)?.into();
        self.start_of_log = self.directory.start_of_log()?;
        Ok(())
    }

    fn remove_spares(&mut self, cx: &mut Context) -> Result<(), FileError> {
        let (config, now) = (cx.config(), unix_time(cx));
        let budget = Budget {
            bytes: config.replication_retention_size as u64,
            seconds: config.replication_retention_age.as_secs(),
        };
        self.review_at = None;
        while let Some(fate) = self.retention.fate(self.spares.make_contiguous(), budget, now) {
            let oldest = self.spares[0].signature;
            match fate {
                Fate::Kept { until } => {
                    let wait = Duration::from_secs((until - now).min(MAX_REVIEW_INTERVAL));
                    self.review_at = Some(cx.now() + wait);
                    break;
                }
                Fate::GivenUp(peer, option) => warn!(
                    "gave up {} at {option}; instance {peer} needs it, and must join again unless another peer has the rows",
                    self.directory.file(FileKind::Xlog, oldest).display()
                ),
                Fate::Unneeded => {}
            }
            // A file that cannot be removed is tried again at the next listing, and no later one goes before it.
            collection::remove(&self.directory, FileKind::Xlog, oldest)
                .inspect_err(|_| self.spares.clear())?;
            self.start_of_log = self.spares.pop_front().map(|removed| removed.end);
        }
        self.publish(cx);
        Ok(())
    }

    fn publish(&self, cx: &mut Context) {
        let now = unix_time(cx);
        let members = self.retention.followers().iter().filter(|(_, it)| !it.is_anonymous);
        let anonymous = self.retention.followers().iter().filter(|(_, it)| it.is_anonymous);
        let known = members.clone().chain(anonymous).filter(|(_, it)| it.presumed_until.is_none());
        let consumers = known.take(MAX_SHOWN).map(|(peer, follower)| Consumer {
            name: Text(format!("replica {peer}")),
            vclock: follower.vclock.clone(),
            signature: follower.vclock.signature(),
        });
        let newest = self.spares.back().into_iter();
        let holders = newest.flat_map(|newest| self.retention.holders(&newest.end, now));
        cx.emit(Box::new(Retained {
            vclock: Some(self.start_of_log.clone().unwrap_or_else(|| cx.env.position().vclock)),
            held_size: Some(self.spares.iter().map(|spare| spare.size).sum()),
            held_for: holders.map(|(peer, _)| *peer).collect(),
            consumers: consumers.collect(),
            is_paused: members.clone().any(|(_, it)| it.presumed_until > Some(now)),
        }));
    }
}
