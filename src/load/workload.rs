//! What a load asks for, and what each reply must be.

use std::fmt;
use std::slice;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Zipf};

use super::rows::{Key, Rows, Version};
use crate::proto::msgpack::{self, Encode, Preview};
use crate::proto::{
    Dml, Header, IndexId, Kind, Operations, Query, SpaceId, SyncId, Write, encode_call, frame,
};

const GE: u8 = 5;
/// The server must have this procedure for [`Operation::Call`].
const PROCEDURE: &str = "bench_call";

/// A kind of request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    /// One tuple by its primary key.
    Select,
    /// Consecutive tuples from a primary key on.
    Scan,
    /// A whole tuple.
    Replace,
    /// The version field, by the primary key.
    Update,
    /// A procedure, which is given two keys and a version. It gives the first row that version, and returns the row.
    Call,
}

impl Operation {
    pub(super) const ALL: [Self; 5] =
        [Self::Select, Self::Scan, Self::Replace, Self::Update, Self::Call];
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["select", "scan", "replace", "update", "call"][*self as usize])
    }
}

/// How often each operation occurs, written as `select=9,replace=1`. A name alone has weight 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mix([u16; Operation::ALL.len()]);

impl From<Operation> for Mix {
    fn from(only: Operation) -> Self {
        Self(Operation::ALL.map(|operation| (operation == only).into()))
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let weights = Operation::ALL.into_iter().zip(self.0).filter(|(_, weight)| *weight > 0);
        f.write_str(
            &weights
                .map(|(operation, weight)| format!("{operation}={weight}"))
                .collect::<Vec<_>>()
                .join(","),
        )
    }
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut weights = [0; _];
        for part in text.split(',') {
            let (name, weight) = part.split_once('=').unwrap_or((part, "1"));
            let operation = Operation::ALL
                .into_iter()
                .find(|operation| operation.to_string().eq_ignore_ascii_case(name.trim()))
                .ok_or(
                    "the operations are select, scan, replace, update and call, as in select=9,replace=1",
                )?;
            weights[operation as usize] =
                weight.trim().parse().map_err(|_| "a weight is a whole number up to 65535")?;
        }
        if weights == [0; _] { Err("every weight is 0".into()) } else { Ok(Self(weights)) }
    }
}

impl Mix {
    fn draw(&self, random: &mut SmallRng) -> Operation {
        let mut left = random.random_range(0..self.0.iter().copied().map(i32::from).sum());
        let is_drawn = |operation: &Operation| {
            left -= i32::from(self.0[*operation as usize]);
            left < 0
        };
        Operation::ALL.into_iter().find(is_drawn).expect("the draw is below the sum")
    }
}

/// This says when a load ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Length {
    /// The load ends after this time.
    Time(Duration),
    /// The load ends after this many requests.
    Requests(u64),
    /// The load ends when it has met each row once, in the order of their numbers.
    EachRow,
}

/// A load.
#[derive(Debug, Clone)]
pub struct Workload {
    /// This says which requests are sent.
    pub mix: Mix,
    /// How many.
    pub length: Length,
    /// The exponent of the keys' Zipf distribution; 0 for uniform.
    pub skew: f64,
    /// The tuples in one scan.
    pub scan_length: u32,
    /// There is at least one.
    pub connections: usize,
    /// The requests in flight on each connection: at least 1, at most [`Self::MAX_DEPTH`].
    pub depth: usize,
    /// Requests a second, over all connections. Without it, each reply sends the next request.
    pub rate: Option<f64>,
    /// The threads among which the connections are divided.
    pub threads: usize,
    /// The same seed draws the same requests.
    pub seed: u64,
}

/// One thread's part of a load.
#[derive(Debug, Clone, Copy)]
pub(super) struct Share {
    pub position: usize,
    pub among: usize,
}

impl Share {
    /// This part of `total` things that are dealt out in turn.
    pub fn of(self, total: u64) -> u64 {
        total.saturating_sub(self.position as u64).div_ceil(self.among as u64)
    }

    /// The number, among all things dealt out, of this part's `own`th.
    pub fn number(self, own: u64) -> u64 {
        own * self.among as u64 + self.position as u64
    }
}

impl Workload {
    /// The limit on `depth`.
    pub const MAX_DEPTH: usize = 1 << 16;

    /// The load that writes every row, over these connections.
    pub fn filling(&self) -> Self {
        Self { mix: Operation::Replace.into(), length: Length::EachRow, rate: None, ..*self }
    }

    pub(super) fn keys_to_check(&self, rows: &Rows) -> Arc<[Key]> {
        let count = if self.mix.0[Operation::Scan as usize] > 0 { rows.count } else { 0 };
        let mut keys: Vec<_> = (0..count).map(Key::of_row).collect();
        keys.sort_unstable();
        keys.into()
    }

    pub(super) fn shares(&self) -> impl Iterator<Item = Share> {
        let among = self.threads.min(self.connections);
        (0..among).map(move |position| Share { position, among })
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct LoadRequest {
    pub operation: Operation,
    key: Key,
    version: Version,
}

/// One thread's source of requests, and judge of replies.
pub(super) struct Requests {
    workload: Workload,
    share: Share,
    space: SpaceId,
    rows: Rows,
    /// Every key in order, if there are scans to check.
    keys: Arc<[Key]>,
    random: SmallRng,
    ranks: Option<Zipf<f64>>,
    drawn: u64,
    scratch: Vec<u8>,
}

impl Requests {
    pub fn new(
        workload: &Workload,
        share: Share,
        space: SpaceId,
        rows: Rows,
        keys: Arc<[Key]>,
    ) -> Self {
        Self {
            workload: workload.clone(),
            share,
            space,
            keys,
            random: SmallRng::seed_from_u64(workload.seed ^ (share.position as u64) << 32),
            ranks: Zipf::new(rows.count.into(), workload.skew).ok().filter(|_| workload.skew > 0.0),
            rows,
            drawn: 0,
            scratch: Vec::new(),
        }
    }

    /// How many this thread is to send, if a number ends the load.
    pub fn quota(&self) -> Option<u64> {
        match self.workload.length {
            Length::Time(_) => None,
            Length::Requests(count) => Some(self.share.of(count)),
            Length::EachRow => Some(self.share.of(self.rows.count.into())),
        }
    }

    pub fn draw(&mut self) -> LoadRequest {
        let row = match (self.workload.length, &self.ranks) {
            (Length::EachRow, _) => self.share.number(self.drawn) as u32,
            (_, Some(ranks)) => {
                (ranks.sample(&mut self.random) as u32).clamp(1, self.rows.count) - 1
            }
            (_, None) => self.random.random_range(0..self.rows.count),
        };
        self.drawn += 1;
        LoadRequest {
            operation: self.workload.mix.draw(&mut self.random),
            key: Key::of_row(row),
            version: Version::new(self.random.random()),
        }
    }

    pub fn encode(&mut self, request: LoadRequest, sync: SyncId, out: &mut Vec<u8>) {
        let (LoadRequest { operation, key, version }, space) = (request, self.space);
        let header = |kind| Header { sync, ..Header::of(kind) };
        let scratch = &mut self.scratch;
        scratch.clear();
        if operation == Operation::Replace {
            self.rows.put_tuple(key, version, scratch);
            return frame::put(out, &header(Kind::REPLACE), |out| {
                Dml::encode_tuple_body(space, scratch, out)
            });
        }
        if operation == Operation::Call {
            let other = Key::of_row(self.random.random_range(0..self.rows.count));
            version.encode(self.rows.put_key(other, self.rows.put_key(key, scratch.array(3))));
            return frame::put(out, &header(Kind::CALL), |out| {
                encode_call(PROCEDURE, scratch, out)
            });
        }
        let key = &self.rows.put_key(key, scratch.array(1))[..];
        if operation == Operation::Update {
            let list = msgpack::encoded(|out| {
                version.encode(out.array(1).array(3).str("=").uint(Version::FIELD))
            });
            let (key, operations) = (key.into(), Operations { list, index_base: 0 });
            let dml =
                Dml { space, write: Write::Update { index: IndexId::PRIMARY, key, operations } };
            return frame::put(out, &header(Kind::UPDATE), |out| dml.encode_body(out));
        }
        let (iterator, limit) = if operation == Operation::Scan {
            (GE, self.workload.scan_length)
        } else {
            (Query::EQ, 1)
        };
        let query = Query { space, index: IndexId::PRIMARY, iterator, limit, key };
        frame::put(out, &header(Kind::SELECT), |out| query.encode_body(out));
    }

    /// Fails with what is wrong, unless the array `tuples` answers `request`.
    pub fn check(&mut self, request: LoadRequest, tuples: &[u8]) -> Result<(), String> {
        let LoadRequest { operation, key: asked, version: written } = request;
        let is_write =
            matches!(operation, Operation::Replace | Operation::Update | Operation::Call);
        let expected = match operation {
            Operation::Scan => {
                let rest = &self.keys[self.keys.partition_point(|key| *key < asked)..];
                &rest[..rest.len().min(self.workload.scan_length as usize)]
            }
            _ => slice::from_ref(&asked),
        };
        let found = msgpack::items(tuples).map(|tuple| {
            let (key, version) = self.rows.recognize(tuple, &mut self.scratch)?;
            (version == written || !is_write).then_some(key)
        });
        if found.eq(expected.iter().copied().map(Some)) {
            return Ok(());
        }
        let mut key = Vec::new();
        self.rows.put_key(asked, &mut key);
        let hint = "; if it was filled with other --rows or --tuple-size, or by another program, fill it again";
        let hint = if operation == Operation::Replace { "" } else { hint };
        Err(format!("{operation} of the key {} gave {}{hint}", Preview(&key), Preview(tuples)))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::load::Layout;

    const ROWS: u32 = 1000;

    fn requests(mix: &str, skew: f64) -> Requests {
        let workload = Workload {
            mix: mix.parse().unwrap(),
            length: Length::Requests(1),
            skew,
            scan_length: 3,
            connections: 1,
            depth: 1,
            rate: None,
            threads: 1,
            seed: 1,
        };
        let rows = Rows::new(Layout::Integer, ROWS, 93).unwrap();
        let keys = workload.keys_to_check(&rows);
        Requests::new(&workload, Share { position: 0, among: 1 }, SpaceId(512), rows, keys)
    }

    #[test]
    fn operations_follow_their_weights_and_keys_their_skew() {
        for (skew, hottest) in [(0.0, 10..40), (1.0, 1200..1500)] {
            let mut requests = requests("select=3, UPDATE", skew);
            let drawn: Vec<_> = (0..10_000).map(|_| requests.draw()).collect();
            let reads = drawn.iter().filter(|drawn| drawn.operation == Operation::Select).count();
            assert!((7300..7700).contains(&reads), "{reads}");
            let runs = drawn.iter().map(|drawn| drawn.key).sorted().dedup_with_count();
            let most = runs.map(|(count, _)| count).max().unwrap();
            assert!(hottest.contains(&most), "{skew}: {most}");
        }
    }

    #[test]
    fn only_the_right_tuples_pass_the_check() {
        use Operation::{Replace, Scan, Select, Update};
        let mut requests = requests("scan", 0.0);
        let keys: Vec<_> = (0..ROWS).map(Key::of_row).sorted().collect();
        for (operation, asked, answer, version, is_right) in [
            (Select, 5, &[5][..], 2, true),
            (Select, 5, &[6], 1, false),
            (Select, 5, &[], 1, false),
            (Select, 5, &[5, 6], 1, false),
            (Replace, 5, &[5], 1, true),
            (Replace, 5, &[5], 2, false),
            (Update, 5, &[5], 2, false),
            (Scan, 5, &[5, 6, 7], 2, true),
            (Scan, 5, &[5, 7, 6], 2, false),
            (Scan, 5, &[5, 6], 2, false),
            (Scan, 5, &[5, 6, 8], 2, false),
            (Scan, 5, &[5, 6, 7, 8], 2, false),
            (Scan, 998, &[998, 999], 2, true),
        ] {
            let mut tuples = Vec::new();
            tuples.array(answer.len());
            for at in answer {
                requests.rows.put_tuple(keys[*at], Version::new(version), &mut tuples);
            }
            let request = LoadRequest { operation, key: keys[asked], version: Version::new(1) };
            assert_eq!(
                requests.check(request, &tuples).is_ok(),
                is_right,
                "{operation} {answer:?}"
            );
        }
    }
}
