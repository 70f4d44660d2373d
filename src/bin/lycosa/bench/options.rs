//! The command line of `lycosa bench`.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::builder::{RangedU64ValueParser, TypedValueParser};
use clap::{ArgAction, ArgMatches, Command, value_parser};
use lycosa::internal::load::{Layout, Length, LoadError, Mix, Rows, Workload};

use crate::arguments::{address, flag, option};

const MAX_TUPLE_SIZE: u64 = 16 << 20;
const MAX_CONNECTIONS: u64 = 10_000;
/// This limit is for all connections together. Each takes some memory here, whether it is in flight or not.
const MAX_IN_FLIGHT: usize = 1 << 22;
const SECONDS: RangeInclusive<f64> = 0.001..=1e7;

const NOTES: &str = "It creates a space, fills it, applies the load and drops the space again. Every \
reply is checked, and the first error or wrong reply ends the run with exit code 1. Ctrl-C ends the load \
early and still reports.

Examples:
  lycosa bench admin:secret@3301 --mix select=9,replace=1 --skew 0.99
  lycosa bench admin:secret@3301 --mix replace --rate 50000 --replica 3302 --json";

pub struct Options {
    pub address: String,
    pub replicas: Vec<String>,
    pub space: String,
    pub layout: Layout,
    pub row_count: u32,
    pub tuple_size: usize,
    pub rows: Rows,
    pub workload: Workload,
    pub time_limit: Duration,
    pub fills: bool,
    pub keeps_space: bool,
    pub prints_json: bool,
}

fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser {
    value_parser!(u64).range(range)
}

fn number(range: RangeInclusive<f64>) -> impl TypedValueParser<Value = f64> {
    move |text: &str| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or(format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

pub fn command() -> Command {
    Command::new("bench")
        .about("Load a lycosa or Tarantool server, and report throughput and latency")
        .after_help(NOTES)
        .arg(address("address", "The server, as user:password@host:port, or its data directory").value_name("NODE").required(true))
        .args([
            option("mix", "WEIGHTS", "The weights of select, scan, replace, update and call")
                .default_value("select=1,replace=1")
                .value_parser(value_parser!(Mix)),
            option("rows", "COUNT", "The rows in the space")
                .default_value("1000000")
                .value_parser(count(1..=Rows::MAX_COUNT.into())),
            option("tuple-size", "BYTES", "The size of each")
                .default_value("93")
                .value_parser(count(1..=MAX_TUPLE_SIZE)),
            option("keys", "KIND", "String keys come with two secondary indexes")
                .default_value("integer")
                .value_parser(["integer", "string"]),
            option("skew", "EXPONENT", "Draw keys by Zipf's law, as with 0.99; 0 is uniform")
                .default_value("0")
                .value_parser(number(0.0..=10.0)),
            option("scan-length", "COUNT", "The tuples in one scan")
                .default_value("100")
                .value_parser(count(1..=u32::MAX.into())),
            option("connections", "COUNT", "The connections to open")
                .default_value("4")
                .value_parser(count(1..=MAX_CONNECTIONS)),
            option("depth", "COUNT", "The most requests in flight on each")
                .default_value("256")
                .value_parser(count(1..=Workload::MAX_DEPTH as u64)),
            option("rate", "PER_SECOND", "Send at this rate, and count latency from when each request was due [default: as fast as the replies come]")
                .value_parser(number(0.001..=1e9)),
            option("duration", "SECONDS", "How long to run")
                .default_value("10")
                .value_parser(number(SECONDS)),
            option("requests", "COUNT", "Run for this many requests instead")
                .conflicts_with("duration")
                .value_parser(count(1..=1 << 40)),
            option("threads", "COUNT", "The threads that share the connections")
                .default_value("1")
                .value_parser(count(1..=256)),
            option("replica", "ADDRESS", "Report this replica's lag; may be repeated")
                .action(ArgAction::Append),
            option("space", "NAME", "The space to use").default_value("lycosa_bench"),
            option("seed", "NUMBER", "The same seed draws the same requests")
                .default_value("1")
                .value_parser(value_parser!(u64)),
            option("timeout", "SECONDS", "How long a server or a replica may stall")
                .default_value("30")
                .value_parser(number(SECONDS)),
            flag("keep", "Leave the space on the server"),
            flag("no-fill", "Use the rows that a run with --keep has left"),
            flag("json", "Print one JSON object instead of a table"),
        ])
}

impl Options {
    pub fn read(arguments: &ArgMatches) -> Result<Self, LoadError> {
        const HAS_DEFAULT: &str = "clap requires it, or has a default";
        let text = |name| arguments.get_one::<String>(name).expect(HAS_DEFAULT).clone();
        let count = |name| *arguments.get_one::<u64>(name).expect(HAS_DEFAULT);
        let number = |name| *arguments.get_one::<f64>(name).expect(HAS_DEFAULT);
        let workload = Workload {
            mix: *arguments.get_one("mix").expect(HAS_DEFAULT),
            length: match arguments.get_one("requests") {
                Some(requests) => Length::Requests(*requests),
                None => Length::Time(Duration::from_secs_f64(number("duration"))),
            },
            skew: number("skew"),
            scan_length: count("scan-length") as u32,
            connections: count("connections") as usize,
            depth: count("depth") as usize,
            rate: arguments.get_one("rate").copied(),
            threads: count("threads") as usize,
            seed: count("seed"),
        };
        if workload.connections * workload.depth > MAX_IN_FLIGHT {
            let problem = format!("--connections times --depth must be at most {MAX_IN_FLIGHT}");
            return Err(LoadError::Request(problem));
        }
        let layout = if text("keys") == "string" { Layout::String } else { Layout::Integer };
        let (row_count, tuple_size) = (count("rows") as u32, count("tuple-size") as usize);
        Ok(Self {
            address: text("address"),
            replicas: arguments.get_many("replica").into_iter().flatten().cloned().collect(),
            space: text("space"),
            layout,
            row_count,
            tuple_size,
            rows: Rows::new(layout, row_count, tuple_size)?,
            workload,
            time_limit: Duration::from_secs_f64(number("timeout")),
            fills: !arguments.get_flag("no-fill"),
            keeps_space: arguments.get_flag("keep"),
            prints_json: arguments.get_flag("json"),
        })
    }
}
