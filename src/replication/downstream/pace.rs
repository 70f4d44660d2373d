//! How often a follower is sent a heartbeat. It drops the link after four of its own periods of
//! silence, so a master that went by its own `replication_timeout` alone might never be heard in time.

use std::time::Duration;

use crate::proto::replication::Subscribe;

const MIN_STATED: Duration = Duration::from_millis(1);
const MIN_GUESSED: Duration = Duration::from_millis(5);

/// How a follower's last subscription ended.
#[derive(Debug, Clone, Copy)]
pub struct LastDisconnect {
    /// For how long it had been idle.
    pub silence: Duration,
    /// This runs from then to the next subscription.
    pub pause: Duration,
}

/// The follower's own period, as far as it is known. Tarantool does not state it, but hangs up after four
/// periods and comes back after one.
pub fn followers_period(request: &Subscribe, parting: Option<LastDisconnect>) -> Duration {
    match (&request.extras, parting) {
        (Some(extras), _) => extras.heartbeat_period.max(MIN_STATED),
        (None, Some(LastDisconnect { silence, pause })) => {
            (silence / 4).max(pause).max(MIN_GUESSED)
        }
        (None, None) => Duration::MAX,
    }
}
