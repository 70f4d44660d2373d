//! Masters as bare databases, which pass their logs on in random pieces.
//!
//! Without sockets and timers, a run has room for long partitions, and for checks after every step: against the
//! [`Model`], against what a log gives to a program that only runs it, and against a Tarantool that follows all masters.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use itertools::Itertools;
use serde_json::Value as Json;

use super::model::{self, ADMIN, Model, rows_of};
use crate::proto::msgpack::Preview;
use crate::proto::replication::Join;
use crate::proto::{
    Dml, Header, InstanceUuid, Kind, ReplicaId, Report, RowMeta, RowRef, Rows, Statement,
    Timestamp, TupleEffect, Vclock, Write, attach_versions, msgpack,
};
use crate::storage::schema::system;
use crate::storage::versions::Rules;
use crate::storage::{Database, Dialect, Loader, ReadView, Visibility};

#[derive(Clone, Copy, Debug)]
struct Setup {
    size: usize,
    keys: u64,
    resolves: bool,
    has_unique_tags: bool,
    has_tarantool: bool,
    /// A master writes up to this many rows in a row.
    burst: usize,
}

struct Node {
    id: ReplicaId,
    instance: InstanceUuid,
    database: Database,
    /// These are all its transactions since the set was founded.
    log: Vec<Rows>,
    /// This is its last snapshot, and the length of the log then.
    snapshot: (ReadView, usize),
    skew: Duration,
    /// A program that knows nothing of versions has run its log.
    reader: Reader,
    effects: Effects,
}

/// A change stream's consumer, which keeps the rows by their keys.
#[derive(Default)]
struct Effects(BTreeMap<Vec<u8>, Vec<u8>>);

impl Effects {
    /// It panics unless each old row is the one that the consumer has.
    fn follow(&mut self, transaction: &Rows) {
        for statement in transaction.statements() {
            let Some(dml) = statement.write() else { continue };
            if dml.space == system::TRUNCATE && Database::subject_of(dml) == Some(model::CROSSED) {
                self.0.clear();
            }
            let effects = statement.row.effects(dml).unwrap().into_iter();
            for TupleEffect { old, new, .. } in effects.filter(|it| it.space == model::CROSSED) {
                let Some(row) = new.or(old.as_deref()) else { continue };
                let key = msgpack::items(row).next().unwrap().to_vec();
                let had = match new {
                    Some(new) => self.0.insert(key, new.to_vec()),
                    None => self.0.remove(&key),
                };
                assert_eq!(had.as_deref(), old.as_deref(), "the old row");
            }
        }
    }

    fn is_copy_of(&self, database: &Database) -> bool {
        let rows = database.space(model::CROSSED).unwrap().tuples().map(|it| it.bytes());
        rows.sorted().eq(self.0.values().map(Vec::as_slice).sorted())
    }
}

/// It runs each row's request as it comes.
struct Reader {
    database: Database,
    vclock: Vclock,
}

impl Reader {
    /// Returns whether all of it could be run.
    fn run(&mut self, transaction: &Rows, reads_further_effects: bool) -> bool {
        let last = transaction.last_header().unwrap();
        if last.lsn <= self.vclock.get(last.origin) {
            return true;
        }
        self.vclock.set(last.origin, last.lsn);
        let mut is_whole = true;
        for statement in transaction.statements() {
            let meta = statement.meta.filter(|_| reads_further_effects).map(RowMeta::decode);
            for dml in statement.write().into_iter().chain(&meta.unwrap_or_default().also) {
                let origin = Ok(ReplicaId::new(1).unwrap());
                is_whole &= self.database.write(dml, ADMIN, &origin, Timestamp::default()).is_ok();
            }
        }
        self.database.settle();
        is_whole
    }
}

fn copy(rows: &[Rows]) -> Rows {
    let mut all = Rows::default();
    rows.iter().flat_map(Rows::iter).for_each(|row| all.push(row));
    all
}

/// Loads a view as a snapshot or a join does.
fn load(view: &ReadView, instance: InstanceUuid) -> Database {
    let (mut loader, mut parts) = (Loader::default(), view.versions.encode(view.tuple_count()));
    for tuple in view.tuples() {
        let mut body = Vec::new();
        Dml::encode_tuple_body(tuple.space, tuple.bytes, &mut body);
        parts.next().inspect(|part| attach_versions(part, 0, &mut body));
        loader.add_row(RowRef { header: &Header::of(Kind::INSERT), body: &body }).unwrap();
    }
    let mut database = loader.finish(instance, view.vclock.clone()).unwrap();
    database.record_effects_except(&[]);
    database
}

struct Set {
    setup: Setup,
    random: fastrand::Rng,
    now: Duration,
    nodes: Vec<Node>,
    model: Model,
    tarantool: Reader,
    is_traced: bool,
}

impl Set {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let resolves = random.bool();
        let setup = Setup {
            size: random.usize(2..=4),
            keys: random.choice([1, 3, 8]).unwrap(),
            resolves,
            has_unique_tags: resolves && random.bool(),
            has_tarantool: random.bool(),
            burst: random.choice([1, 4, 60]).unwrap(),
        };
        let instance = |number: usize| InstanceUuid(uuid::Uuid::from_u128(number as u128 + 1));
        let mut founder = model::lone_node(setup.has_unique_tags, instance(0));
        for number in 1..setup.size {
            let (join, origin) = (Join::by(instance(number), None), Ok(ReplicaId::new(1).unwrap()));
            founder.register(&join, &origin, Timestamp::default()).unwrap();
        }
        founder.settle();
        let (view, model) = (founder.view(), Model::new(setup.has_unique_tags));
        let reader = || Reader { database: model.empty_node(), vclock: view.vclock.clone() };
        let node = |(number, id)| Node {
            id,
            instance: instance(number),
            database: load(&view, instance(number)),
            log: Vec::new(),
            snapshot: (view.clone(), 0),
            skew: Duration::from_secs(random.choice([0, 0, 0, 1, 100_000]).unwrap()),
            reader: reader(),
            effects: Effects::default(),
        };
        let nodes = (0..setup.size).zip(ReplicaId::members()).map(node).collect();
        let (now, tarantool) = (Duration::from_secs(1 << 30), reader());
        let mut set = Self { setup, random, now, nodes, model, tarantool, is_traced: false };
        (0..setup.size).for_each(|at| set.nodes[at].database.set_version_rules(set_rules(setup)));
        (0..setup.size).permutations(2).for_each(|pair| set.gossip(pair[0], pair[1]));
        set
    }

    fn time(&mut self, at: usize) -> Timestamp {
        self.now += Duration::from_millis(self.random.u64(..3));
        (UNIX_EPOCH + self.now + self.nodes[at].skew).into()
    }

    /// Writes what the node has done, or now and then fails to.
    fn log(&mut self, at: usize, may_fail: bool) {
        let node = &mut self.nodes[at];
        let rows = Rows::of_block(node.database.take_rows()).unwrap();
        let has_failed = may_fail && self.random.u8(..12) == 0;
        if self.is_traced {
            for Statement { row: RowRef { header, body }, .. } in rows.statements() {
                let Header { origin, lsn, kind, timestamp, .. } = header;
                println!(
                    "node {at} {has_failed} {origin}:{lsn} {timestamp:?} {kind:?} {}",
                    Preview(body)
                );
            }
        }
        if has_failed {
            node.database.roll_back();
        } else {
            self.model.note(&rows, node.database.logged_vclock());
            node.database.settle();
            let rows = rows.iter().collect_vec();
            for transaction in rows.split_inclusive(|row| row.header.ends_transaction()) {
                let mut whole = Rows::default();
                transaction.iter().for_each(|row| whole.push(*row));
                node.effects.follow(&whole);
                assert!(node.reader.run(&whole, true), "a row of node {at} cannot be run");
                node.log.push(whole);
            }
        }
        assert_eq!(node.database.take_doubts().too_late, 0);
        node.database.take_incidents();
        assert!(node.effects.is_copy_of(&node.database), "the effects in the log of node {at}");
        assert_eq!(rows_of(&node.reader.database), rows_of(&node.database), "the log of node {at}");
    }

    fn write(&mut self, at: usize) {
        let (now, Setup { keys, resolves, burst, .. }) = (self.time(at), self.setup);
        let (Node { database, id, .. }, random) = (&mut self.nodes[at], &mut self.random);
        let count = random.usize(1..=burst);
        // Few of these reset the row, so that long runs of updates come about.
        let is_steady = random.bool();
        let write = |random: &mut fastrand::Rng| loop {
            let dml = match random.u8(..12) {
                0 => expiration(random, keys),
                _ => model::random_write(random, keys, resolves),
            };
            if !is_steady
                || matches!(dml.kind(), Kind::UPDATE | Kind::UPSERT) && dml.space == model::CROSSED
            {
                return dml;
            }
        };
        if random.u8(..4) == 0 {
            let work = |mut atomic: crate::storage::Atomic| {
                (0..count).for_each(|_| _ = atomic.write(&write(random)));
                if random.bool() { Ok(()) } else { Err(()) }
            };
            _ = database.transact(ADMIN, &Ok(*id), now, work).unwrap();
        } else {
            (0..count).for_each(|_| _ = database.write(&write(random), ADMIN, &Ok(*id), now));
        }
        self.log(at, true);
    }

    /// Gives up to `limit` of the transactions of `from` that are past `held`.
    fn news(&self, from: usize, held: &Vclock, limit: usize) -> Vec<Rows> {
        let is_new =
            |rows: &&Rows| rows.last_header().is_some_and(|it| it.lsn > held.get(it.origin));
        let news = self.nodes[from].log.iter().filter(is_new).take(limit);
        news.map(|rows| copy(std::slice::from_ref(rows))).collect()
    }

    /// Returns whether there was anything to pass on.
    fn pass_on(&mut self, from: usize, to: usize, limit: usize, may_fail: bool) -> bool {
        let news = copy(&self.news(from, self.nodes[to].database.logged_vclock(), limit));
        let (now, node) = (self.time(to), &mut self.nodes[to]);
        node.database.replicate(&news, Dialect::OURS.into()).unwrap();
        node.database.advance_clock(now);
        self.log(to, may_fail);
        let node = &mut self.nodes[to];
        node.database.write_fixups(node.id, now);
        self.log(to, false);
        !news.is_empty()
    }

    fn gossip(&mut self, from: usize, to: usize) {
        let (now, Node { id, database, .. }) = (self.time(to), &self.nodes[from]);
        let report = Report {
            member: *id,
            vclock: database.logged_vclock().clone(),
            is_writer: true,
            ..Report::default()
        };
        self.nodes[to].database.hear(Some(report.member), report, now);
        self.nodes[to].database.prune_versions();
    }

    fn restart(&mut self, at: usize) {
        if self.is_traced {
            println!("node {at} restarts");
        }
        let Node { snapshot: (view, start), log, instance, database, .. } = &mut self.nodes[at];
        let mut recovered = load(view, *instance);
        recovered.set_version_rules(set_rules(self.setup));
        for block in log[*start..].chunks(self.random.usize(1..200)) {
            recovered.replay(&copy(block).statements(), Dialect::OURS, |_, it| Err(it)).unwrap();
            recovered.settle();
        }
        assert_eq!(rows_of(&recovered), rows_of(database), "the recovery of node {at}");
        *database = recovered;
        (0..self.setup.size).filter(|from| *from != at).for_each(|from| self.gossip(from, at));
    }

    fn feed_tarantool(&mut self, from: usize, limit: usize) {
        for transaction in self.news(from, &self.tarantool.vclock.clone(), limit) {
            // A real one would stop at a request that fails in this order. Those that do not stop must converge.
            self.tarantool.run(&transaction, false);
        }
    }

    fn expected(&self, at: usize) -> Vec<Json> {
        let position = self.nodes[at].database.vclock(Visibility::Latest);
        self.model.rows_at(position)
    }

    fn run(&mut self) {
        let size = self.setup.size;
        for _ in 0..60 {
            let at = self.random.usize(..size);
            let (other, limit) =
                ((at + self.random.usize(1..size)) % size, 1 << self.random.u8(..9));
            match self.random.u8(..20) {
                0..8 => self.write(at),
                8..13 => {
                    self.pass_on(other, at, limit, true);
                    assert_eq!(rows_of(&self.nodes[at].database), self.expected(at), "node {at}");
                }
                13..15 => self.gossip(other, at),
                15 => {
                    self.nodes[at].snapshot =
                        (self.nodes[at].database.view(), self.nodes[at].log.len())
                }
                16 => self.restart(at),
                17 => self.nodes[at].skew = Duration::ZERO,
                _ => self.feed_tarantool(at, limit),
            }
        }
        let pairs = (0..size).permutations(2).collect_vec();
        let mut round = || {
            let passed = pairs.iter().map(|pair| {
                self.feed_tarantool(pair[0], 3);
                self.pass_on(pair[0], pair[1], 50, false)
            });
            passed.filter(|has_passed| *has_passed).count()
        };
        assert!((0..1000).any(|_| round() == 0), "the fixups never end");
        pairs.iter().for_each(|pair| self.gossip(pair[0], pair[1]));
        self.feed_tarantool(0, usize::MAX);
        for at in 0..size {
            assert_eq!(rows_of(&self.nodes[at].database), self.expected(0), "node {at} at the end");
            assert_eq!(self.nodes[at].database.versions().size(), 0, "the versions of node {at}");
        }
        // A unique key may move between rows that Tarantool gets in another order.
        if !self.setup.has_unique_tags {
            assert_eq!(rows_of(&self.tarantool.database), self.expected(0), "Tarantool");
        }
    }
}

/// The counter stands in for the time, and mostly has one of these values.
fn expiration(random: &mut fastrand::Rng, keys: u64) -> Dml<'static> {
    let key = msgpack::serialize(&[random.u64(..keys)]).into();
    let write =
        Write::DeleteIf { key, field: 2, value: msgpack::serialize(&random.u8(2..5)).into() };
    Dml { space: model::CROSSED, write }
}

fn set_rules(Setup { resolves, has_tarantool, .. }: Setup) -> Rules {
    Rules { resolves, has_tarantool, is_writer: true, ..Rules::default() }
}

#[test]
fn at_every_position_a_master_holds_what_one_node_would() {
    let seeds = super::seeds::chosen_seeds().unwrap_or(0..200);
    let failed = seeds.clone().filter(|seed| {
        let mut set = Set { is_traced: seeds.end == seeds.start + 1, ..Set::new(*seed) };
        let setup = set.setup;
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| set.run()));
        outcome.inspect_err(|_| println!("seed {seed}: {setup:?}")).is_err()
    });
    assert_eq!(failed.take(10).collect_vec(), [0; 0]);
}
