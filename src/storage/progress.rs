//! Telling how far long work has come.
//!
//! It goes out as `tracing` events, so it needs no way through the callers: a line of the log now and then,
//! and ten times a second an event at the level TRACE, from which the binary draws its bar.

use std::time::{Duration, Instant};

use tracing::{info, trace};

const TICK: Duration = Duration::from_millis(100);
const LINE_INTERVAL: Duration = Duration::from_secs(2);

/// One stage of work, which ends when this is dropped.
#[derive(Debug)]
pub struct Progress {
    what: &'static str,
    unit: Unit,
    total: Option<u64>,
    done: u64,
    last_tick: Instant,
    last_line: Instant,
}

/// What is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// The bytes of a file are counted.
    Bytes,
    /// Rows or tuples are counted.
    Rows,
}

impl Unit {
    /// Work of this size gets a line at each quarter, however fast it is.
    fn large(self) -> u64 {
        if self == Self::Bytes { 8 << 20 } else { 100_000 }
    }

    fn show(self, amount: u64) -> String {
        match self {
            Self::Bytes => format!("{:.1} MiB", amount as f64 / f64::from(1 << 20)),
            Self::Rows => format!("{amount} rows"),
        }
    }
}

impl Progress {
    /// Its events have this target.
    pub const TARGET: &str = "lycosa::progress";

    /// `what` is a phrase such as "loading the snapshot".
    pub fn new(what: &'static str, unit: Unit, total: Option<u64>) -> Self {
        let (now, total) = (Instant::now(), total.filter(|total| *total > 0));
        trace!(target: Progress::TARGET, total, "{what}");
        Self { what, unit, total, done: 0, last_tick: now, last_line: now }
    }

    /// What has been reached so far.
    pub fn done(&self) -> u64 {
        self.done
    }

    /// It reads the clock, so call it for a batch and not for a row.
    pub fn reach(&mut self, done: u64) {
        let (now, total) = (Instant::now(), self.total.map(|total| total.max(done)));
        let quarter = |done: u64| {
            total.filter(|total| *total >= self.unit.large()).map(|total| (4 * done / total).min(3))
        };
        let wants_line =
            quarter(done) > quarter(self.done) || now - self.last_line >= LINE_INTERVAL;
        self.done = done;
        if !wants_line && now - self.last_tick < TICK {
            return;
        }
        let (what, so_far) = (self.what, self.unit.show(done));
        self.last_tick = now;
        trace!(target: Progress::TARGET, done, total, "{what}: {so_far}");
        if wants_line {
            self.last_line = now;
            match total {
                Some(total) => {
                    info!(target: Progress::TARGET, "{what}: {}% of {}", 100 * done / total, self.unit.show(total))
                }
                None => info!(target: Progress::TARGET, "{what}: {so_far} so far"),
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        trace!(target: Progress::TARGET, is_over = true, "{}", self.what);
    }
}
