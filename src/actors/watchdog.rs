//! Noticing that the Store is stuck, from another thread.
//!
//! The relays have threads of their own, so their heartbeats say nothing of the Store. While it gives
//! no answer, they are made to announce that this node leads no longer.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::published::Published;
use super::store::{HealthCheck, Store};
use crate::txn::{Environment, RaftState};

const INTERVAL: Duration = Duration::from_millis(500);

/// Ends when the Store does. Its next turn publishes its own state again.
pub async fn watch_store(
    node: Arc<Published>,
    store: Addr<Store>,
    raft_state: watch::Sender<RaftState>,
) {
    let meters = &node.resources.meters;
    loop {
        sleep(INTERVAL).await;
        let (asked, built) = (Instant::now(), meters.builds.total());
        let _busy = meters.store_busy.enter(asked);
        let mut answer = pin!(store.send(HealthCheck));
        let outcome = loop {
            if let Ok(outcome) = timeout(INTERVAL, &mut answer).await {
                break outcome;
            }
            // A build that was under way at the question has no known start, so a new question is asked.
            let Some(built) = built else { break Ok(Default::default()) };
            let excused = meters.builds.total().map_or(Duration::MAX, |total| total - built);
            let limit = node.config().stall_limit();
            if asked.elapsed().saturating_sub(excused) >= limit
                && raft_state.send_if_modified(RaftState::step_down)
            {
                warn!(
                    "this node has served no request for {limit:?}; the others may elect a new leader"
                );
            }
        };
        if outcome.is_err() {
            return;
        }
    }
}
