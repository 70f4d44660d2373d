//! What the Store does while its disk hangs.

use std::time::Instant;

use super::Effect;
use super::commits::Loss;
use super::data::Data;
use super::outcomes::timed_out;
use crate::config::ElectionMode;
use crate::consensus::Wakeup;

impl Data {
    /// A leader whose log hangs resigns, and those who wait for it learn that the outcome is unknown.
    pub(super) fn review_log(&mut self, now: Instant, wakeup: &mut Wakeup) {
        let since = self.env.resources().meters.wal_busy.since();
        let limit = self.env.config().stall_limit();
        let is_stalled = since.is_some_and(|since| wakeup.has_come(since + limit, now));
        let has_changed =
            std::mem::replace(&mut self.raft.is_log_stalled, is_stalled) != is_stalled;
        if has_changed {
            self.raft.consensus.set_log_stalled(is_stalled);
            self.publish_raft_state(now);
            self.effects.push(Effect::LogStalled(is_stalled.then_some(limit)));
        }
        let rules = &self.raft.rules;
        let has_deadline = rules.mode != ElectionMode::Off || self.database.has_unconfirmed();
        if has_deadline
            && since.is_some_and(|since| wakeup.has_come(since + rules.queue_timeout, now))
        {
            let mut loss = Loss::total(timed_out());
            for waiter in self.commits.abandon_unwritten() {
                self.rollbacks.of_queue += 1;
                self.refuse(waiter, &mut loss, false);
            }
        }
    }
}
