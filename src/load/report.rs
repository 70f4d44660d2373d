//! What a load has measured.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::Operation;

/// Durations in nanoseconds, to three significant digits. Longer ones than an hour count as an hour.
#[derive(Clone)]
pub(super) struct Durations(Histogram<u64>);

impl Default for Durations {
    fn default() -> Self {
        Self(Histogram::new_with_max(3600 * 1_000_000_000, 3).expect("the bounds are valid"))
    }
}

impl Durations {
    pub fn record(&mut self, duration: Duration) {
        self.0.saturating_record(duration.as_nanos() as u64);
    }

    fn add(mut self, other: &Self) -> Self {
        self.0.add(&other.0).expect("both have the same bounds");
        self
    }

    pub fn summary(&self) -> Latency {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1000.0;
        Latency {
            count: self.0.len(),
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p999_us: at(0.999),
            max_us: at(1.0),
        }
    }
}

/// The latencies of each operation.
#[derive(Default)]
pub(super) struct Tally([Durations; Operation::ALL.len()]);

impl Tally {
    pub fn record(&mut self, operation: Operation, latency: Duration) {
        self.0[operation as usize].record(latency);
    }
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, tally| {
            Self(std::array::from_fn(|at| sum.0[at].clone().add(&tally.0[at])))
        })
    }
}

/// Percentiles of a duration, in microseconds.
#[derive(Debug, Clone, Serialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Latency {
    pub count: u64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}

/// How far one replica was behind.
#[derive(Debug, Clone, Serialize)]
pub struct Lag {
    /// The address has no login in it.
    pub address: String,
    /// This runs from when the server was seen at a position until the replica was.
    pub delay: Latency,
    /// The most rows that it was seen to lack.
    pub max_rows: u64,
    /// How long it took to catch up once the load had ended.
    pub catch_up_seconds: f64,
}

/// The result of one load.
#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// This runs from the first request to the last reply.
    pub seconds: f64,
    /// Requests answered.
    pub per_second: f64,
    /// This covers all requests.
    pub latency: Latency,
    /// This has each kind of request that occurred.
    pub operations: BTreeMap<Operation, Latency>,
    /// The replicas are in the order in which they were given.
    pub replicas: Vec<Lag>,
}

impl Report {
    pub(super) fn new(Tally(each): Tally, elapsed: Duration, replicas: Vec<Lag>) -> Self {
        let latency = each.iter().fold(Durations::default(), Durations::add).summary();
        let operations = Operation::ALL.into_iter().zip(each.iter().map(Durations::summary));
        Self {
            seconds: elapsed.as_secs_f64(),
            per_second: latency.count as f64 / elapsed.as_secs_f64(),
            latency,
            operations: operations.filter(|(_, latency)| latency.count > 0).collect(),
            replicas,
        }
    }
}
