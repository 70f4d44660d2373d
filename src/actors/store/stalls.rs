//! What the Store does while its disk hangs, and what it tells of its own health.

use std::time::{Duration, Instant};

use actix::{Context, Handler, Message, MessageResult};
use tracing::{info, warn};

use super::commits::Loss;
use super::outcomes::timed_out;
use super::{Data, Store, requests};
use crate::config::ElectionMode;
use crate::proto::Error;
use crate::replication::consensus::Wakeup;

/// The followers need no extra time for a build that was shorter.
const NOTABLE_BUILD: Duration = Duration::from_millis(100);
/// At most this fraction of `memtx_memory` is free on a node that counts as full.
const FULL_MARGIN: usize = 16;

/// From the watchdog and the health checks. It also wakes a Store that waits in vain for its log.
#[derive(Message)]
#[rtype(result = "Health")]
pub struct HealthCheck;

#[derive(Debug, Default, Clone, Copy)]
pub struct Health {
    /// A tuple of an allowed size may not fit, or readers hold so much old data that writes are refused.
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only a health check reads it"))]
    pub is_memory_full: bool,
}

impl Data {
    /// A leader whose log hangs resigns, and those who wait for it learn that the outcome is unknown.
    pub(super) fn review_log(&mut self, now: Instant, wakeup: &mut Wakeup) {
        let since = self.core.meters.wal_busy.since();
        let limit = self.core.config.borrow().stall_limit();
        let is_stalled = since.is_some_and(|since| wakeup.has_come(since + limit, now));
        let has_changed =
            std::mem::replace(&mut self.raft.is_log_stalled, is_stalled) != is_stalled;
        if has_changed {
            self.raft.consensus.set_log_stalled(is_stalled);
            // First, since the node's own log may be on that very disk.
            self.publish_raft_state(now);
            match is_stalled {
                true => warn!("a write to the WAL has not ended in {limit:?}; check the disk"),
                false => info!("the write to the WAL has ended"),
            }
        }
        let rules = &self.raft.rules;
        let has_deadline = rules.mode != ElectionMode::Off || self.database.has_unconfirmed();
        if has_deadline
            && since.is_some_and(|since| wakeup.has_come(since + rules.queue_timeout, now))
        {
            let mut loss = Loss::total(timed_out());
            for waiter in self.commits.abandon_unwritten() {
                self.rollbacks.of_queue += 1;
                waiter.fail(&mut loss, false, &mut self.database);
            }
        }
    }

    /// The followers must repeat a build before they can acknowledge it.
    pub(super) fn allow_for_builds(&mut self, now: Instant) {
        let Some(total) = self.core.meters.builds.total() else { return };
        let spent = total - std::mem::replace(&mut self.raft.build_time, total);
        if spent >= NOTABLE_BUILD {
            self.raft.consensus.extend_timeouts(now, 2 * spent);
        }
    }

    fn health(&self) -> Health {
        let status = self.status();
        let margin = self.core.config().memtx_max_tuple_size.min(status.memory_limit / FULL_MARGIN);
        let is_full = status.memory + margin > status.memory_limit;
        Health { is_memory_full: is_full || self.memory.refuses_writes() }
    }
}

impl Store {
    /// Writers that the hung log keeps out had better go to the new leader.
    fn refuse_parked(&mut self) {
        let stalled = self.data.as_ref().filter(|data| data.raft.is_log_stalled);
        let Some(refusal) = stalled.and_then(Data::write_block).map(Error::from) else { return };
        let (writes, others) = std::mem::take(&mut self.parked)
            .into_iter()
            .partition(|(_, batch)| batch.has_writes(&self.core.hooks));
        self.parked = others;
        for (_, batch) in writes {
            self.take_turn(|store, deadline| {
                requests::serve(&store.core, Err(refusal.clone()), batch, deadline)
            });
        }
        for transaction in self.parked_for_host.drain(..) {
            _ = transaction.reply.send(Err(refusal.clone().into()));
        }
    }
}

impl Handler<HealthCheck> for Store {
    type Result = MessageResult<HealthCheck>;

    fn handle(&mut self, _: HealthCheck, _: &mut Context<Self>) -> Self::Result {
        self.announce();
        self.resume();
        self.refuse_parked();
        MessageResult(self.data.as_ref().map(Data::health).unwrap_or_default())
    }
}
