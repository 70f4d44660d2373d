//! Letting a follower hear from its relay in time, whatever that waits for.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::Stop;
use super::subscribe::Subscription;
use crate::actors::now;
use crate::client::Outbox;
use crate::proto::replication::encode_heartbeat;
use crate::proto::{Round, Version};

pub struct Heartbeats<'a> {
    subscription: &'a Subscription<'a>,
    last: Instant,
}

impl<'a> Heartbeats<'a> {
    pub fn new(subscription: &'a Subscription<'a>) -> Self {
        Self { subscription, last: Instant::now() }
    }

    pub fn period(&self) -> Duration {
        let Subscription { context, params, .. } = self.subscription;
        context.core.config.borrow().replication_timeout.min(params.period)
    }

    pub fn is_due(&self) -> bool {
        self.last.elapsed() >= self.period()
    }

    /// Until one is due.
    pub async fn wait(&self) {
        sleep_until(self.last + self.period()).await;
    }

    /// Appends one. It has the time only if the follower has been sent every row.
    pub fn put(&mut self, round: Round, is_at_end: bool, out: &mut Vec<u8>) {
        let Subscription { context, request, .. } = self.subscription;
        // Tarantool 2.6 takes a heartbeat without a time for one sent in 1970.
        let is_old = request.version < Version::new(2, 11, 0);
        let round = Some(round).filter(|round| round.0 > 0 && !is_old);
        encode_heartbeat(context.own, (is_at_end || is_old).then(now), round, context.sync, out);
        self.last = Instant::now();
    }

    /// Sends them until `work` is done, behind what `outbox` has gathered.
    pub async fn during<T>(
        &mut self,
        work: impl Future<Output = T>,
        outbox: &mut Outbox,
    ) -> Result<T, Stop> {
        let (mut work, Subscription { context, challenge, .. }) = (pin!(work), self.subscription);
        let round = context.core.raft_state.borrow().round;
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                () = self.wait() => {}
                () = challenge.notified() => {}
            }
            self.put(round, false, &mut outbox.buffer);
            outbox.flush(Duration::MAX).await.map_err(Stop::Broken)?;
        }
    }
}
