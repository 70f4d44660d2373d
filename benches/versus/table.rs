//! The figures, and their medians as a Markdown table.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, PartialEq)]
enum Better {
    Higher,
    Lower,
}

macro_rules! figures {
    ($($name:ident: $title:literal, $better:ident, $goal:expr;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Figure { $($name),* }

        impl Figure {
            /// Its title, which way is better, and how many times better lycosa is to be.
            fn describe(self) -> (&'static str, Better, Option<f64>) {
                match self { $(Self::$name => ($title, Better::$better, $goal)),* }
            }
        }
    };
}

figures! {
    DefaultFill: "REPLACE of new rows in the default `wal_mode`, durable on lycosa alone, thousands/s", Higher, Some(2.7);
    Fill: "REPLACE of new rows, thousands/s", Higher, Some(3.5);
    FillCpu: "Server CPU for each, µs", Lower, Some(5.0);
    Replace: "REPLACE of existing rows, thousands/s", Higher, Some(3.5);
    ReplaceCpu: "Server CPU for each, µs", Lower, Some(5.0);
    ReplaceTail: "Their latency, p99.9 ms", Lower, None;
    Select: "SELECT by key, thousands/s", Higher, Some(2.5);
    Fsync: "REPLACE with `fsync`, 4 × 64 in flight, thousands/s", Higher, Some(3.0);
    FsyncShallow: "REPLACE with `fsync`, 1 × 64 in flight, thousands/s", Higher, None;
    Crowd: "One REPLACE at a time on each of 50 connections, thousands/s", Higher, None;
    CrowdCpu: "Server CPU for each, µs", Lower, Some(1.4);
    Single: "One REPLACE at a time, median µs", Lower, Some(1.4);
    FsyncSingle: "One REPLACE at a time with `fsync`, median µs", Lower, Some(1.3);
    CatchUp: "Replica catch-up from the WAL, thousand rows/s", Higher, Some(5.0);
    Join: "Join of an empty replica, s", Lower, Some(6.0);
    StartFromWal: "Start from the WAL, s", Lower, Some(6.0);
    StartFromSnapshot: "Start from a snapshot, s", Lower, Some(5.0);
    Checkpoint: "Checkpoint, s", Lower, Some(5.0);
    SnapshotSize: "Snapshot, MB", Lower, Some(1.0 / 1.15);
    Memory: "Resident bytes a row", Lower, Some(1.25);
    StringFill: "String keys, three indexes: REPLACE of new rows, thousands/s", Higher, Some(2.5);
    StringUpdate: "String keys, three indexes: UPDATE, thousands/s", Higher, Some(2.5);
    Scan: "Scans of 100 rows, thousands/s", Higher, Some(1.0);
    Mixed: "Half SELECT, half REPLACE, skewed keys, thousands/s", Higher, None;
    Call: "Calls of a Lua procedure that reads two rows and writes two, thousands/s", Higher, Some(1.5);
    CallCpu: "Server CPU for each, µs", Lower, None;
    Replicated: "REPLACE that has reached two live replicas, thousands/s", Higher, Some(1.0);
    Crossing: "Two masters that REPLACE the same rows, until both have all, thousands/s", Higher, Some(1.0);
    Heal: "Those masters after a split in which each has replaced every row, s until both have all", Lower, None;
    Forked: "Rows that then differ, thousands", Lower, None;
    Quorum: "REPLACE with a quorum of 2 of 3, thousands/s", Higher, Some(4.5);
    QuorumSingle: "One such REPLACE at a time, median µs", Lower, None;
    Failover: "From `kill -9` of the leader to the next such write, ms", Lower, None;
    ReplicaLag: "Their lag at 50,000 REPLACE/s, p99 ms", Lower, None;
    CheckpointLatency: "REPLACE at 50,000/s during a checkpoint, p99 ms", Lower, Some(1.0);
    CheckpointMemory: "Extra memory during that checkpoint, MB", Lower, None;
    JoinMemory: "Extra memory of the master during a join at that rate, MB", Lower, None;
    JoinerMemory: "Peak memory of the joining replica, bytes a row", Lower, None;
    Build: "Building a collated index, s", Lower, None;
    BuildPing: "The worst PING meanwhile, ms", Lower, None;
    ScanPing: "The worst PING during a SELECT that passes every row, ms", Lower, None;
    TruncatePing: "The worst PING during a truncate, ms", Lower, None;
    IdleCpu: "CPU of an idle master and two replicas, ms a second", Lower, None;
    RoutedGet: "`crud.get` through a router, thousands/s", Higher, Some(3.0);
    RoutedGetCpu: "CPU of the router and the storages for each, µs", Lower, None;
    RoutedWrite: "`crud.replace` through a router, thousands/s", Higher, Some(3.0);
    RoutedWriteCpu: "CPU of the router and the storages for each, µs", Lower, None;
    RoutedSelect: "`crud.select` of 10 rows from all replica sets, thousands/s", Higher, Some(3.0);
    RoutedSelectCpu: "CPU of the router and the storages for each, µs", Lower, None;
    KeptReplace: "REPLACE of existing rows, with lycosa's old rows, thousands/s", Higher, None;
    BareReplace: "The same without, thousands/s", Higher, None;
    KeptUpdate: "UPDATE of one field, with them, thousands/s", Higher, None;
    BareUpdate: "The same without, thousands/s", Higher, None;
    KeptReplaceSize: "Xlog bytes for each REPLACE, with them", Lower, None;
    BareReplaceSize: "The same without", Lower, None;
    KeptUpdateSize: "Xlog bytes for each UPDATE, with them", Lower, None;
    BareUpdateSize: "The same without", Lower, None;
    ThreadedSelect: "SELECT by key with two I/O threads, thousands/s", Higher, None;
    SelectOnStore: "The Store's CPU for each, µs", Lower, None;
    SelectOnIo: "The I/O threads' CPU for each, µs", Lower, None;
    ThreadedReplace: "REPLACE of existing rows with two I/O threads, thousands/s", Higher, None;
    ReplaceOnStore: "The Store's CPU for each, µs", Lower, None;
    ReplaceOnIo: "The I/O threads' CPU for each, µs", Lower, None;
    ReadReplace: "The same while somebody reads, thousands/s", Higher, None;
    ReadReplaceOnStore: "The Store's CPU for each, µs", Lower, None;
    ReadReplaceOnIo: "The I/O threads' CPU for each, µs", Lower, None;
    BesideFewSpaces: "A transaction of one row beside 100 spaces, µs", Lower, None;
    BesideManySpaces: "Beside 1,000", Lower, None;
    BehindShortQueue: "A SELECT and a transaction that reads, behind 16,000 synchronous writes, µs", Lower, None;
    BehindLongQueue: "Behind 160,000", Lower, None;
    BesideFewIdle: "A new space with an index, beside 500 idle connections, µs", Lower, None;
    BesideManyIdle: "Beside 5,000", Lower, None;
    AmongFewObjects: "An INSERT and a DELETE in each of seven system spaces of 1,000 rows, µs", Lower, None;
    AmongManyObjects: "Of 10,000", Lower, None;
    LuaAmongFewObjects: "A space with a sequence and a grant, made and dropped in Lua among 1,000, µs", Lower, None;
    LuaAmongManyObjects: "Among 10,000", Lower, None;
    AfterShortXlog: "A SUBSCRIBE to the last row of an xlog of 100,000, µs", Lower, None;
    AfterLongXlog: "Of 1,000,000", Lower, None;
    InSmallMesh: "Each member's CPU for one synchronous write in a full mesh of 3, µs", Lower, None;
    InLargeMesh: "Of 30", Lower, None;
}

pub struct Table {
    /// lycosa is the first.
    columns: Vec<String>,
    /// So many of the next are Tarantool, and so are compared with it.
    peers: usize,
    runs: BTreeMap<Figure, Vec<Vec<f64>>>,
}

impl Table {
    pub fn new(columns: Vec<String>, peers: usize) -> Self {
        Self { columns, peers, runs: BTreeMap::new() }
    }

    pub fn record(&mut self, figure: Figure, column: usize, value: f64) {
        eprintln!("    {}: {}", figure.describe().0, rounded(value));
        let runs = self.runs.entry(figure).or_insert_with(|| vec![Vec::new(); self.columns.len()]);
        runs[column].push(value);
        runs[column].sort_by(f64::total_cmp);
    }
}

/// `None` for a contender that lacks the feature.
fn median(sorted: &[f64]) -> Option<f64> {
    Some(sorted.get(sorted.len() / 2)?.midpoint(sorted[(sorted.len() - 1) / 2]))
}

/// To three significant digits, or to a whole number.
fn rounded(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.log10().floor()).clamp(0.0, 3.0) };
    format!("{value:.*}", decimals as usize)
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_peers = self.peers > 0;
        let mut columns = self.columns.clone();
        columns
            .extend(["Times better", "Goal"].map(String::from).into_iter().filter(|_| has_peers));
        write!(f, "| Figure | {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len()))?;
        for (figure, runs) in &self.runs {
            let (title, better, goal) = figure.describe();
            let medians: Vec<_> = runs.iter().map(|runs| median(runs)).collect();
            let mut cells: Vec<_> =
                medians.iter().map(|median| median.map(rounded).unwrap_or_default()).collect();
            let medians: Vec<_> = medians.into_iter().take(1 + self.peers).flatten().collect();
            let ratio = |peer: &f64| match better {
                Better::Higher => medians[0] / peer,
                Better::Lower => peer / medians[0],
            };
            if let Some(times) = medians.iter().skip(1).map(ratio).min_by(f64::total_cmp) {
                let decision =
                    |goal| format!("{goal:.2}{}", if times < goal { ", missed" } else { "" });
                cells.push(if goal.is_some() || medians.iter().all(|median| *median > 0.0) {
                    format!("{times:.2}")
                } else {
                    String::new()
                });
                cells.push(goal.map(decision).unwrap_or_default());
            }
            write!(f, "\n| {title} | {} |", cells.join(" | "))?;
        }
        Ok(())
    }
}
