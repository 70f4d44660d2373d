//! What a node has done since it started. It is `box.info.stat`, and behind `/metrics`.
//!
//! The actors add to these once a batch, not once a request.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;

use super::requests::{REQUEST_KINDS, Tally};
use crate::config::{MAX_IO_THREADS, MIN_STALL};
use crate::proto::status::{Counts, Histogram, Text};
use crate::storage::BuildClock;

/// The upper bounds of a histogram's buckets, before the last, which has none.
pub const DURATION_BOUNDS: [Duration; 19] = {
    let (mut bounds, mut at) = ([Duration::ZERO; 19], 0);
    while at < bounds.len() {
        bounds[at] = Duration::from_micros(10 << at);
        at += 1;
    }
    bounds
};

#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct Durations {
    /// How many fell into each bucket of [`DURATION_BOUNDS`].
    counts: [Count; DURATION_BOUNDS.len() + 1],
    nanoseconds: Count,
}

impl Durations {
    pub fn add(&self, duration: Duration) {
        self.add_many(duration, 1);
    }

    pub fn add_many(&self, duration: Duration, count: u64) {
        self.counts[DURATION_BOUNDS.partition_point(|bound| *bound < duration)].add(count);
        self.nanoseconds.add((duration.as_nanos() as u64).wrapping_mul(count));
    }

    fn histogram<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Histogram {
        let count = |bucket: usize| parts.clone().map(|part| part.counts[bucket].get()).sum();
        Histogram {
            counts: (0..=DURATION_BOUNDS.len()).map(count).collect(),
            nanoseconds: parts.fold(0, |sum, part| sum.wrapping_add(part.nanoseconds.get())),
        }
    }
}

/// Why the last attempt at something failed, until one succeeds.
#[derive(Debug, Default)]
pub struct Failure(ArcSwapOption<String>);

impl Failure {
    pub fn set(&self, cause: Option<String>) {
        self.0.store(cause.map(Into::into));
    }

    pub fn get(&self) -> Option<Text> {
        self.0.load().as_deref().map(Text::of)
    }
}

/// This says since when some work has been under way. Other threads see by it that the work hangs.
#[derive(Debug, Default)]
pub struct Busy(Mutex<Option<Instant>>);

/// The work ends when this is dropped.
pub struct BusyGuard<'a>(&'a Busy);

impl Busy {
    pub fn set(&self, since: Option<Instant>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }

    pub fn enter(&self, now: Instant) -> BusyGuard<'_> {
        self.set(Some(now));
        BusyGuard(self)
    }

    pub fn since(&self) -> Option<Instant> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells for how long, if that is longer than any healthy machine takes.
    pub fn stall(&self, now: Instant) -> Option<Duration> {
        self.since().map(|since| now - since).filter(|busy| *busy >= MIN_STALL)
    }
}

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.set(None);
    }
}

#[derive(Debug, Default)]
pub struct Requests([Count; REQUEST_KINDS.len()]);

impl Requests {
    pub fn add(&self, Tally(counts): &Tally) {
        for (total, count) in self.0.iter().zip(counts).filter(|(_, count)| **count > 0) {
            total.add((*count).into());
        }
    }
}

/// What one thread counts of the clients' requests. It has cache lines of its own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Traffic {
    /// This counts them whether they succeeded or not.
    pub requests: Requests,
    pub failures: Count,
    pub times: Durations,
}

#[derive(Debug, Default)]
pub struct Meters {
    /// There is one for each I/O thread, and one for the Store.
    traffic: [Traffic; MAX_IO_THREADS + 1],
    /// The clients' that are open now.
    pub connections: Count,
    pub wal_writes: Durations,
    pub wal_bytes: Count,
    pub wal_failures: Count,
    pub wal_failure: Failure,
    pub checkpoints: Count,
    pub checkpoint_failures: Count,
    pub checkpoint_failure: Failure,
    pub credentials_failure: Failure,
    pub wal_busy: Busy,
    /// This is set while the watchdog waits for the Store.
    pub store_busy: Busy,
    /// The Store's.
    pub builds: Arc<BuildClock>,
}

impl Meters {
    /// Gives the calling thread's part. Two threads share one only in a process with more of them than one node has.
    #[inline]
    pub fn traffic(&self) -> &Traffic {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static NUMBER: usize = THREADS.fetch_add(1, Ordering::Relaxed);
        }
        &self.traffic[NUMBER.with(|number| number % self.traffic.len())]
    }

    pub fn counts(&self) -> Counts {
        let traffic = self.traffic.iter();
        let requests = REQUEST_KINDS.iter().enumerate().map(|(at, kind)| {
            (kind.to_string(), traffic.clone().map(|it| it.requests.0[at].get()).sum())
        });
        Counts {
            requests: requests.collect(),
            connections: self.connections.get(),
            request_failures: traffic.clone().map(|it| it.failures.get()).sum(),
            request_times: Durations::histogram(traffic.map(|it| &it.times)),
            wal_writes: Durations::histogram([&self.wal_writes].into_iter()),
            wal_bytes: self.wal_bytes.get(),
            wal_failures: self.wal_failures.get(),
            wal_failure: self.wal_failure.get(),
            checkpoints: self.checkpoints.get(),
            checkpoint_failures: self.checkpoint_failures.get(),
            checkpoint_failure: self.checkpoint_failure.get(),
            credentials_failure: self.credentials_failure.get(),
        }
    }
}
