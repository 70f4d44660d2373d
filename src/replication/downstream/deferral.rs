//! Holding back the rows that a follower gets from their authors.
//!
//! In a full mesh each member would otherwise get each row from every other. The rows cannot just be left out: the
//! author's link may be broken with nobody knowing yet, and a later row of this node may depend on them. So they wait
//! until the follower has had time to acknowledge them, or until a row that it does need comes behind them.

use std::time::{Duration, Instant};

use crate::machine::Timer;
use crate::storage::files::WalPosition;

/// Rows wait for up to two such times, or two heartbeats if those are more frequent.
const MAX_INTERVAL: Duration = Duration::from_secs(1);

pub struct Deferral {
    /// The rows up to here have waited long enough.
    pub due: Option<WalPosition>,
    /// The log was here at this time, and the follower was then asked for its position.
    noted: Option<WalPosition>,
    noted_at: Instant,
}

impl Deferral {
    pub fn new(now: Instant) -> Self {
        Self { due: None, noted: None, noted_at: now }
    }

    /// Returns whether it is time to ask the follower for its position again.
    pub fn review(
        &mut self,
        end: &WalPosition,
        period: Duration,
        now: Instant,
        timer: &mut Timer,
    ) -> bool {
        let mut has_passed = false;
        while timer.has_passed(self.noted_at, period.min(MAX_INTERVAL)) {
            (self.due, self.noted_at, has_passed) = (self.noted.replace(end.clone()), now, true);
        }
        has_passed
    }
}
