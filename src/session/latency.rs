//! Timing a connection's requests, from the read that brought them until their replies are ready to be sent.
//!
//! The requests of one batch share their start, and the replies that come together share their end. So the clock is
//! never read for this, and the meters are touched once a batch. A reply finds its batch by its sync, since a call
//! may be answered long after later requests.

use std::collections::VecDeque;
use std::time::Instant;

use crate::proto::{SyncId, reply};
use crate::txn::meters::Meters;

/// A batch with requests that are not answered yet.
struct Open {
    first: SyncId,
    received: Instant,
    unanswered: usize,
}

#[derive(Default)]
pub struct Latencies {
    /// The first request of the batch that is being gathered, and its time.
    next: Option<(SyncId, Instant)>,
    /// The oldest is first. Clients count their syncs up, and for one that does not, only the sum of the times is exact.
    open: VecDeque<Open>,
}

impl Latencies {
    #[inline]
    pub fn note_request(&mut self, sync: SyncId, now: Instant) {
        self.next.get_or_insert((sync, now));
    }

    pub fn note_batch(&mut self, len: usize, now: Instant) {
        let (first, received) = self.next.take().unwrap_or((SyncId(0), now));
        self.open.push_back(Open { first, received, unanswered: len });
    }

    pub fn note_replies(&mut self, replies: &[u8], now: Instant, meters: &Meters) {
        let mut outcomes = reply::outcomes(replies).peekable();
        while let Some(&(sync, _)) = outcomes.peek() {
            let at = self.open.partition_point(|batch| batch.first.0 <= sync.0).saturating_sub(1);
            let end = self.open.get(at + 1).map_or(u64::MAX, |next| next.first.0);
            let Some(batch) = self.open.get_mut(at) else { return };
            let (own, mut count) = (batch.first.0..end, 0);
            while count < batch.unanswered
                && let Some((_, has_failed)) =
                    outcomes.next_if(|(sync, _)| count == 0 || own.contains(&sync.0))
            {
                count += 1;
                if has_failed {
                    meters.traffic().failures.add(1);
                }
            }
            meters.traffic().times.add_many(now - batch.received, count as u64);
            batch.unanswered -= count;
            if batch.unanswered == 0 {
                self.open.remove(at);
            }
        }
    }

    /// No request is in progress, so one that has got no reply is not waited for.
    pub fn forget_unanswered(&mut self) {
        self.open.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::proto::reply::Reply;
    use crate::proto::{Code, msgpack};

    #[test]
    fn a_call_that_waits_long_does_not_slow_the_later_requests_and_a_push_is_no_reply() {
        let (mut latencies, meters, start) =
            (Latencies::default(), Meters::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let reply = |sync| Reply { sync: SyncId(sync), schema_version: 1 };
        for (first, len, seconds) in [(1, 1, 0), (2, 2, 100), (4, 1, 101)] {
            latencies.note_request(SyncId(first), at(seconds));
            latencies.note_batch(len, at(seconds));
        }
        let mut replies = Vec::new();
        reply(1).push(msgpack::NIL, &mut replies);
        reply(2).ok(&mut replies);
        reply(3).error(&Code::TUPLE_FOUND.error("taken"), &mut replies);
        reply(4).ok(&mut replies);
        latencies.note_replies(&replies, at(102), &meters);
        let figures = || {
            let counts = meters.counts();
            let times = counts.request_times;
            (times.counts.iter().sum(), times.nanoseconds / 1_000_000_000, counts.request_failures)
        };
        assert_eq!(figures(), (3, 2 + 2 + 1, 1));

        replies.clear();
        reply(1).ok(&mut replies);
        latencies.note_replies(&replies, at(200), &meters);
        assert_eq!((figures(), latencies.open.len()), ((4, 205, 1), 0));
    }
}
