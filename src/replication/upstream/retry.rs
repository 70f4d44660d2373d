//! What the earlier attempts of a link have shown about a Tarantool master.

use crate::proto::Code;
use crate::replication::links::LinkState;

/// With this many doublings, a Tarantool master is waited for a thousand times as long.
const MAX_TIMEOUTS: u32 = 10;

/// How far an attempt has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Connecting,
    /// A gap is reported only after the subscription is accepted, so this is no success yet.
    Subscribed,
    Sync,
    Follow,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct RetryState {
    pub has_compared: bool,
    /// These are the gaps in a row. A gap may lie in no rows but those that were asked for again.
    gaps: u32,
    /// These are the timeouts since the link last caught up.
    timeouts: u32,
}

impl RetryState {
    pub fn learn(&mut self, failure: &LinkState, reached: Phase) {
        let code = failure.error().map(|error| error.code);
        self.has_compared =
            (self.has_compared || reached > Phase::Subscribed) && code != Some(Code::SPLIT_BRAIN);
        self.gaps =
            if code == Some(Code::XLOG_GAP) && !self.skips_probes() { self.gaps + 1 } else { 0 };
        let earlier = if reached == Phase::Follow { 0 } else { self.timeouts };
        let has_timed_out = code == Some(Code::TIMEOUT) && reached > Phase::Connecting;
        self.timeouts = MAX_TIMEOUTS.min(earlier + u32::from(has_timed_out));
    }

    /// One gap is not enough, since it may come of a ballot that was out of date.
    pub fn skips_probes(&self) -> bool {
        self.gaps == 2
    }

    /// For how many timeouts the master may be silent though it is up and has rows to send.
    pub fn excuses(&self) -> u32 {
        (1 << self.timeouts) - 1
    }
}
