//! What `lycosa bench` shows: progress on stderr, and the result as a table or as JSON.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use lycosa::internal::load::{Latency, Length, Report};
use serde_json::json;

use super::Options;

const TICK: Duration = Duration::from_millis(200);
/// The time over which the rate is shown, and between two lines where there is no terminal.
const WINDOW: Duration = Duration::from_secs(1);
/// A fixed rate counts as missed below this part of it.
const RATE_TOLERANCE: f64 = 0.98;

/// A bar on a terminal, and a line a second elsewhere.
pub struct Meter {
    bar: ProgressBar,
    length: Length,
    row_count: u32,
    /// When the current window began, and how many requests were answered by then.
    window: (Instant, u64),
}

impl Meter {
    pub fn new(name: &'static str, length: Length, row_count: u32) -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:40} {pos:>3}% {msg}");
        let bar = ProgressBar::new(100).with_style(style.expect("the template is valid"));
        let bar = bar.with_prefix(name).with_finish(ProgressFinish::AndClear);
        Self { bar, length, row_count, window: (Instant::now(), 0) }
    }

    pub fn ticks() -> tokio::time::Interval {
        tokio::time::interval(TICK)
    }

    pub fn show(&mut self, answered: u64) {
        let done = match self.length {
            Length::Time(duration) => self.bar.elapsed().div_duration_f64(duration),
            Length::Requests(count) => answered as f64 / count as f64,
            Length::EachRow => answered as f64 / f64::from(self.row_count),
        };
        self.bar.set_position((100.0 * done.min(1.0)) as u64);
        let (since, before) = self.window;
        if since.elapsed() < WINDOW {
            return;
        }
        self.window = (Instant::now(), answered);
        let rate = whole((answered - before) as f64 / since.elapsed().as_secs_f64());
        self.bar.set_message(format!("{} answered, {rate} a second", HumanCount(answered)));
        if self.bar.is_hidden() {
            let (name, percent) = (self.bar.prefix(), self.bar.position());
            _ = writeln!(io::stderr(), "{name}: {percent}%, {}", self.bar.message());
        }
    }
}

fn whole(number: f64) -> String {
    HumanCount(number.round() as u64).to_string()
}

fn percentiles(latency: &Latency) -> [String; 5] {
    let Latency { p50_us, p90_us, p99_us, p999_us, max_us, .. } = *latency;
    [p50_us, p90_us, p99_us, p999_us, max_us].map(whole)
}

fn line(name: &str, first: &str, second: &str, rest: [String; 5]) -> String {
    format!("{name:<22}{first:>14}{second:>14}{}", rest.map(|cell| format!("{cell:>11}")).concat())
}

/// One request more or less decides nothing, however short the run.
fn has_reached(rate: f64, report: &Report) -> bool {
    (report.latency.count + 1) as f64 / report.seconds >= RATE_TOLERANCE * rate
}

pub fn table(options: &Options, fill: Option<&Report>, report: &Report) -> String {
    let heading = |name, first, second| {
        line(
            name,
            first,
            second,
            ["p50", "p90", "p99", "p99.9", "max"].map(|name| format!("{name} µs")),
        )
    };
    let row = |name: &str, latency: &Latency, seconds| {
        let count = latency.count as f64;
        line(name, &whole(count), &whole(count / seconds), percentiles(latency))
    };
    let Options { workload, row_count, tuple_size, .. } = options;
    let mut lines = vec![
        format!(
            "{} rows of {tuple_size} bytes; connections: {}, depth: {}; {:.2} s, every reply checked\n",
            HumanCount((*row_count).into()),
            workload.connections,
            workload.depth,
            report.seconds
        ),
        heading("", "requests", "per second"),
    ];
    lines.extend(fill.map(|fill| row("(filling)", &fill.latency, fill.seconds)));
    for (operation, latency) in &report.operations {
        lines.push(row(&operation.to_string(), latency, report.seconds));
    }
    if report.operations.len() != 1 {
        lines.push(row("all", &report.latency, report.seconds));
    }
    if !report.replicas.is_empty() {
        lines.extend([String::new(), heading("replica lag", "most rows", "caught up in")]);
    }
    for lag in &report.replicas {
        let (rows, seconds) =
            (whole(lag.max_rows as f64), format!("{:.3} s", lag.catch_up_seconds));
        lines.push(line(&lag.address, &rows, &seconds, percentiles(&lag.delay)));
    }
    if let Some(rate) = workload.rate.filter(|rate| !has_reached(*rate, report)) {
        lines.push(format!(
            "\nThe rate of {} a second was not reached, so the latencies include time spent queueing.",
            whole(rate)
        ));
    }
    lines.join("\n")
}

pub fn json(options: &Options, fill: Option<&Report>, report: &Report) -> String {
    let Options { workload, .. } = options;
    let mut object = json!(report);
    object["fill"] = json!(fill);
    object["rate_reached"] = json!(workload.rate.map(|rate| has_reached(rate, report)));
    object["options"] = json!({
           "rows": options.row_count,
           "tuple_size": options.tuple_size,
           "keys": options.layout,
           "skew": workload.skew,
           "connections": workload.connections,
           "depth": workload.depth,
           "rate": workload.rate,
           "threads": workload.threads.min(workload.connections),
    "mix": workload.mix.to_string(),
    "scan_length": workload.scan_length,
           "seed": workload.seed,
       });
    object.to_string()
}
