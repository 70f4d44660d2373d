//! The work. Each stage starts its own servers, and is the same code for every contender.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use lycosa::internal::load::{Layout, Length, Operation, Progress, Report, Rows, Target, Workload};

use crate::Contender;
use crate::process::{cpu_time, peak_bytes, reset_peak, resident_bytes, thread_time};
use crate::support::client::{INSERT, PING, SELECT};
use crate::support::server::Program;
use crate::support::{Json, SPACE, Server, TIMEOUT, diff, json, mesh, wait_for, wait_until};
use crate::table::Figure;

pub(crate) const TUPLE_SIZE: usize = 93;
/// A rate that every contender keeps up, so that latencies can be compared.
const FIXED_RATE: f64 = 50_000.0;
const MB: f64 = 1e6;
const SPACES: u32 = 280;
const INDEXES: u32 = 288;
const TRUNCATIONS: u32 = 330;
const CLUSTER: u32 = 320;
/// A synchronous space beside the loaded one.
const PROBE: u32 = 600;
const FAILOVERS: usize = 5;

type Stage = fn(&mut Trial);

pub(crate) const STAGES: [(&str, Stage); 14] = [
    ("defaults", defaults),
    ("requests", requests),
    ("threads", threads),
    ("old-rows", old_rows),
    ("files", files),
    ("fsync", fsync),
    ("strings", strings),
    ("lua", lua),
    ("schema", schema),
    ("replicas", replicas),
    ("masters", masters),
    ("quorum", quorum),
    ("scaling", crate::scaling::scaling),
    ("sharded", crate::sharded::sharded),
];

/// One contender's turn at one stage.
pub(crate) struct Trial<'a> {
    pub contender: &'a Contender,
    pub rows: u32,
    pub duration: Duration,
    pub record: &'a mut dyn FnMut(Figure, f64),
}

impl Trial<'_> {
    pub fn record(&mut self, figure: Figure, value: f64) {
        (self.record)(figure, value);
    }

    pub fn server(&self) -> Server {
        self.server_in_default_mode().with("wal_mode", "write")
    }

    /// lycosa's `wal_mode` is then `fsync`, and Tarantool's `write`.
    fn server_in_default_mode(&self) -> Server {
        let server = Server::new(self.contender.program.clone())
            .with("readahead", 1 << 20)
            .with("net_msg_max", 8192)
            .with("memtx_memory", (1 << 30) + 512 * u64::from(self.rows))
            // With less, Tarantool 2.6 drops a replica that it is busy feeding.
            .with("replication_timeout", 10);
        self.contender.wal_io.into_iter().fold(server, |server, io| server.with("wal_io", io))
    }

    fn replica_of(&self, members: &[&Server]) -> Server {
        self.server().with("read_only", true).following(members)
    }

    fn target(&self, server: &Server, layout: Layout) -> Target {
        self.open(server, layout, true)
    }

    fn open(&self, server: &Server, layout: Layout, is_fresh: bool) -> Target {
        let rows = Rows::new(layout, self.rows, TUPLE_SIZE).unwrap();
        block_on(Target::open(&server.uri(), "bench", rows, is_fresh, TIMEOUT)).unwrap()
    }

    fn workload(&self, operation: Operation) -> Workload {
        Workload {
            mix: operation.into(),
            length: Length::Time(self.duration),
            skew: 0.0,
            scan_length: 100,
            connections: 4,
            depth: 256,
            rate: None,
            threads: 1,
            seed: 1,
        }
    }

    fn writes(&self) -> Workload {
        self.workload(Operation::Replace)
    }

    fn throughput(&mut self, figure: Figure, target: &Target, workload: &Workload) -> Report {
        let report = run(target, workload);
        self.record(figure, report.per_second / 1000.0);
        report
    }

    /// Records a throughput, and the server's CPU time for each request.
    fn cost(
        &mut self,
        figures: [Figure; 2],
        server: &Server,
        target: &Target,
        workload: &Workload,
    ) -> Report {
        let before = cpu_time(server);
        let report = self.throughput(figures[0], target, workload);
        let used = cpu_time(server) - before;
        self.record(figures[1], 1e6 * used.as_secs_f64() / report.latency.count as f64);
        report
    }

    fn one_at_a_time(&mut self, figure: Figure, target: &Target) {
        let workload = Workload { connections: 1, depth: 1, ..self.writes() };
        self.record(figure, run(target, &workload).latency.p50_us);
    }
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

/// Writes back the page cache, so that no step pays for the one before it.
fn settle() {
    rustix::fs::sync();
}

fn run(target: &Target, workload: &Workload) -> Report {
    settle();
    block_on(target.run(workload, &Arc::default())).unwrap()
}

fn seconds(work: impl FnOnce()) -> f64 {
    settle();
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// With its files in the page cache, from which Tarantool evicts those that it writes.
fn seconds_to_start(server: &mut Server) -> f64 {
    for file in ["snap", "xlog"].into_iter().flat_map(|extension| server.files(extension)) {
        io::copy(&mut io::BufReader::new(fs::File::open(file).unwrap()), &mut io::sink()).unwrap();
    }
    seconds(|| server.start())
}

/// Writes at the fixed rate for just as long as `work` takes, so that a faster server dilutes nothing
/// with quiet time. Also returns the megabytes by which the server grew at most.
fn during(
    trial: &Trial,
    server: &Server,
    target: &Target,
    work: impl FnOnce() + Send,
) -> (Report, f64) {
    let steady =
        Workload { rate: Some(FIXED_RATE), length: Length::Time(TIMEOUT), ..trial.writes() };
    let (progress, before) = (Arc::new(Progress::default()), reset_peak(server));
    settle();
    let report = thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the load to start", || progress.answered() > 0);
            work();
            progress.stop();
        });
        block_on(target.run(&steady, &progress)).unwrap()
    });
    (report, (peak_bytes(server) - before).max(0.0) / MB)
}

fn defaults(trial: &mut Trial) {
    let server = trial.server_in_default_mode().started();
    let target = trial.target(&server, Layout::Integer);
    trial.throughput(Figure::DefaultFill, &target, &trial.writes().filling());
}

fn requests(trial: &mut Trial) {
    let server = trial.server().started();
    let (target, empty) = (trial.target(&server, Layout::Integer), resident_bytes(&server));
    trial.cost([Figure::Fill, Figure::FillCpu], &server, &target, &trial.writes().filling());
    trial.record(Figure::Memory, (resident_bytes(&server) - empty) / f64::from(trial.rows));
    trial.throughput(Figure::Select, &target, &trial.workload(Operation::Select));
    trial.throughput(
        Figure::Scan,
        &target,
        &Workload { depth: 16, ..trial.workload(Operation::Scan) },
    );
    let report =
        trial.cost([Figure::Replace, Figure::ReplaceCpu], &server, &target, &trial.writes());
    trial.record(Figure::ReplaceTail, report.latency.p999_us / 1000.0);
    let mixed = Workload { mix: "select,replace".parse().unwrap(), skew: 0.99, ..trial.writes() };
    trial.throughput(Figure::Mixed, &target, &mixed);
    trial.one_at_a_time(Figure::Single, &target);
    let crowd = Workload { connections: 50, depth: 1, ..trial.writes() };
    trial.cost([Figure::Crowd, Figure::CrowdCpu], &server, &target, &crowd);

    let (report, growth) = during(trial, &server, &target, || server.snapshot());
    trial.record(Figure::CheckpointLatency, report.latency.p99_us / 1000.0);
    trial.record(Figure::CheckpointMemory, growth);
    let mut joiner = trial.replica_of(&[&server]);
    let (_, growth) = during(trial, &server, &target, || joiner.start());
    trial.record(Figure::JoinMemory, growth);
}

/// Two cores cannot show what more would give, so this shows what each kind of thread has to do.
fn threads(trial: &mut Trial) {
    use Figure::*;
    if !matches!(trial.contender.program, Program::Lycosa) {
        return;
    }
    let server = trial.server().with("io_threads", 2).started();
    let target = trial.target(&server, Layout::Integer);
    run(&target, &trial.writes().filling());
    let (writes, reads) = (trial.writes(), trial.workload(Operation::Select));
    let mut measure = |[rate, on_store, on_io]: [Figure; 3], workload: &Workload| {
        let times = || ["store", "io"].map(|name| thread_time(&server, name));
        let (before, report, after) = (times(), trial.throughput(rate, &target, workload), times());
        for (figure, used) in [(on_store, after[0] - before[0]), (on_io, after[1] - before[1])] {
            trial.record(figure, 1e6 * used.as_secs_f64() / report.latency.count as f64);
        }
    };
    // Opening the target has read the schema, and the Store shows each commit for five seconds after a read.
    thread::sleep(Duration::from_secs(7));
    measure([ThreadedReplace, ReplaceOnStore, ReplaceOnIo], &writes);
    measure([ThreadedSelect, SelectOnStore, SelectOnIo], &reads);
    // A few reads are enough to make the Store show each commit.
    let trickle = Workload { connections: 1, rate: Some(100.0), ..reads };
    thread::scope(|scope| {
        scope.spawn(|| run(&target, &trickle));
        measure([ReadReplace, ReadReplaceOnStore, ReadReplaceOnIo], &writes);
    });
}

/// Tarantool logs no old rows, so both halves are the same work for it.
fn old_rows(trial: &mut Trial) {
    use Figure::*;
    let with = [[KeptReplace, KeptReplaceSize], [KeptUpdate, KeptUpdateSize]];
    let without = [[BareReplace, BareReplaceSize], [BareUpdate, BareUpdateSize]];
    for (figures, opts_out) in [(with, false), (without, true)] {
        let mut server = trial.server();
        if opts_out && matches!(trial.contender.program, Program::Lycosa) {
            server.set("wal_without_old_rows", json!(["bench"]));
        }
        let server = server.started();
        let target = trial.target(&server, Layout::Integer);
        run(&target, &trial.writes().filling());
        let logged = || -> u64 {
            server.files("xlog").iter().map(|file| file.metadata().unwrap().len()).sum()
        };
        for ([rate, size], operation) in
            figures.into_iter().zip([Operation::Replace, Operation::Update])
        {
            let before = logged();
            let report = trial.throughput(rate, &target, &trial.workload(operation));
            trial.record(size, (logged() - before) as f64 / report.latency.count as f64);
        }
    }
}

fn files(trial: &mut Trial) {
    let (mut master, rows) = (trial.server().started(), f64::from(trial.rows));
    let target = trial.target(&master, Layout::Integer);
    let mut behind = trial.replica_of(&[&master]).started();
    behind.stop();
    run(&target, &trial.writes().filling());
    let end = master.vclock();

    let elapsed = seconds(|| {
        behind.start();
        wait_until("the replica to catch up", || behind.vclock() == end);
    });
    trial.record(Figure::CatchUp, rows / elapsed / 1000.0);
    drop(behind);

    master.kill();
    trial.record(Figure::StartFromWal, seconds_to_start(&mut master));
    trial.record(Figure::Checkpoint, seconds(|| master.snapshot()));
    let snapshot = master.files("snap").pop().unwrap();
    trial.record(Figure::SnapshotSize, fs::metadata(snapshot).unwrap().len() as f64 / MB);
    // This write starts a new xlog, which spares Tarantool a pass over the old one. And Tarantool 3
    // takes no new replica while a member is missing.
    master.client().delete(CLUSTER, json!([2])).unwrap();
    master.kill();
    trial.record(Figure::StartFromSnapshot, seconds_to_start(&mut master));

    let mut joiner = trial.replica_of(&[&master]);
    let elapsed = seconds(|| {
        joiner.start();
        joiner.wait_until_running();
    });
    trial.record(Figure::Join, elapsed);
    trial.record(Figure::JoinerMemory, peak_bytes(&joiner) / rows);

    // It has come by way of the WAL, a snapshot and a join, and must have every row.
    let each_row = Workload { length: Length::EachRow, ..trial.workload(Operation::Select) };
    run(&trial.open(&joiner, Layout::Integer, false), &each_row);
}

fn fsync(trial: &mut Trial) {
    let server = trial.server().with("wal_mode", "fsync").started();
    let target = trial.target(&server, Layout::Integer);
    run(&target, &Workload { depth: 1024, ..trial.writes().filling() });
    trial.throughput(Figure::Fsync, &target, &Workload { depth: 64, ..trial.writes() });
    let shallow = Workload { connections: 1, depth: 64, ..trial.writes() };
    trial.throughput(Figure::FsyncShallow, &target, &shallow);
    trial.one_at_a_time(Figure::FsyncSingle, &target);
}

fn strings(trial: &mut Trial) {
    let server = trial.server().started();
    let target = trial.target(&server, Layout::String);
    trial.throughput(Figure::StringFill, &target, &trial.writes().filling());
    trial.throughput(Figure::StringUpdate, &target, &trial.workload(Operation::Update));
}

fn lua(trial: &mut Trial) {
    let server = trial.server().started();
    let target = trial.target(&server, Layout::Integer);
    run(&target, &trial.writes().filling());
    server.client().eval(include_str!("call.lua"));
    trial.cost([Figure::Call, Figure::CallCpu], &server, &target, &trial.workload(Operation::Call));
}

/// Returns the seconds that `work` takes, and the milliseconds of the slowest PING until a moment after.
fn under_pings(server: &Server, work: impl FnOnce()) -> (f64, f64) {
    let (mut client, is_over) = (server.client(), &AtomicBool::new(false));
    settle();
    thread::scope(|scope| {
        let pings = scope.spawn(move || {
            let mut worst = Duration::ZERO;
            while !is_over.load(Ordering::Relaxed) {
                let sent = Instant::now();
                client.request(PING, json!({})).unwrap();
                worst = worst.max(sent.elapsed());
                thread::sleep(Duration::from_millis(1));
            }
            1000.0 * worst.as_secs_f64()
        });
        let started = Instant::now();
        work();
        let took = started.elapsed().as_secs_f64();
        thread::sleep(Duration::from_secs(1));
        is_over.store(true, Ordering::Relaxed);
        (took, pings.join().unwrap())
    })
}

fn schema(trial: &mut Trial) {
    let server = trial.server().with_space();
    let mut client = server.client();
    for first in (0..u64::from(trial.rows)).step_by(1000) {
        let row = |key: u64| json!([key, format!("Name {}", key * 2_654_435_761 % (1 << 32))]);
        let rows = (first..first + 1000).map(|key| (INSERT, json!({"16": SPACE, "33": row(key)})));
        assert!(client.pipeline(rows).iter().all(Result::is_ok));
    }
    let index =
        json!([SPACE, 1, "name", "tree", {}, [{"field": 1, "type": "string", "collation": 2}]]);
    let (took, worst) = under_pings(&server, || _ = client.insert(INDEXES, index).unwrap());
    trial.record(Figure::Build, took);
    trial.record(Figure::BuildPing, worst);
    let last = json!({"16": SPACE, "17": 1, "18": 1, "19": trial.rows - 1, "20": 2, "32": []});
    let (_, worst) = under_pings(&server, || _ = client.request(SELECT, last).unwrap());
    trial.record(Figure::ScanPing, worst);
    let (_, worst) =
        under_pings(&server, || _ = client.insert(TRUNCATIONS, json!([SPACE, 1])).unwrap());
    trial.record(Figure::TruncatePing, worst);
}

fn replicas(trial: &mut Trial) {
    let mut master = trial.server().started();
    let mut target = trial.target(&master, Layout::Integer);
    let first = trial.replica_of(&[&master]).started();
    // Tarantool 3 joins only if it is given every member.
    let mut second = trial.replica_of(&[&master, &first]).started();
    second.configure("replication", master.uri());
    let mut replicas = [first, second];
    replicas.iter().for_each(|replica| target.watch_replica(&replica.uri()).unwrap());

    let report = run(&target, &trial.writes().filling());
    let behind = report.replicas.iter().map(|lag| lag.catch_up_seconds).fold(0.0, f64::max);
    trial.record(Figure::Replicated, f64::from(trial.rows) / (report.seconds + behind) / 1000.0);
    let report = run(&target, &Workload { rate: Some(FIXED_RATE), ..trial.writes() });
    let lag = report.replicas.iter().map(|lag| lag.delay.p99_us).fold(0.0, f64::max);
    trial.record(Figure::ReplicaLag, lag / 1000.0);

    replicas
        .iter_mut()
        .chain([&mut master])
        .for_each(|node| node.configure("replication_timeout", 1));
    let used = || replicas.iter().chain([&master]).map(cpu_time).sum::<Duration>();
    let before = used();
    thread::sleep(trial.duration);
    trial.record(Figure::IdleCpu, 1000.0 * (used() - before).div_duration_f64(trial.duration));
}

fn masters(trial: &mut Trial) {
    let mut first = trial.server().with_space();
    let target = trial.target(&first, Layout::Integer);
    run(&target, &trial.writes().filling());
    let mut second = trial.server().following(&[&first]).started();
    mesh([&mut first, &mut second]);
    let targets = [target, trial.open(&second, Layout::Integer, false)];
    // Different seeds give a row different contents.
    let on_both = |workload: Workload| {
        let load = |side: usize| {
            let workload = Workload { connections: 2, seed: side as u64 + 2, ..workload.clone() };
            block_on(targets[side].run(&workload, &Arc::default())).unwrap().latency.count
        };
        thread::scope(|scope| {
            [0, 1].map(|side| scope.spawn(move || load(side))).map(|it| it.join().unwrap())
        })
    };
    let level = |a: &Server, b: &Server| wait_until("equal vclocks", || a.vclock() == b.vclock());

    let mut counts = [0; 2];
    let elapsed = seconds(|| {
        counts = on_both(trial.writes());
        level(&first, &second);
    });
    trial.record(Figure::Crossing, (counts[0] + counts[1]) as f64 / elapsed / 1000.0);

    let list = json!([first.uri(), second.uri()]);
    [&mut first, &mut second].into_iter().for_each(|it| it.configure("replication", json!([])));
    on_both(Workload { length: Length::EachRow, ..trial.writes() });
    let elapsed = seconds(|| {
        thread::scope(|scope| {
            for node in [&mut first, &mut second] {
                scope.spawn(|| node.configure("replication", list.clone()));
            }
        });
        level(&first, &second);
    });
    trial.record(Figure::Heal, elapsed);
    let (status, text) = diff(&first, &second, &["--space", "bench"]);
    assert!(status < 2, "{text}");
    trial.record(Figure::Forked, (text.lines().count() - 1) as f64 / 1000.0);
}

/// Returns the position of the leader, once all follow each other.
fn leader_of(nodes: &[Server; 3]) -> usize {
    let follows = |node: &Server| {
        let links = node.info()["replication"].as_object().unwrap().clone();
        let works = |link: &&Json| {
            link["upstream"]["status"] == "follow" && link["downstream"]["status"] == "follow"
        };
        links.values().filter(works).count() == 2
    };
    wait_until("a full mesh", || nodes.iter().all(follows));
    wait_for("a leader", || nodes.iter().position(|node| node.info()["ro"] == false))
}

fn quorum(trial: &mut Trial) {
    let server = || trial.server().with("replication_timeout", 1);
    let first = server().with_space();
    // Tarantool 2.6 has no elections.
    if first.info()["election"].is_null() {
        return;
    }
    // Read-only, so that the first node registers both.
    let joiner =
        |members: &[&Server]| server().with("read_only", true).following(members).started();
    let second = joiner(&[&first]);
    let third = joiner(&[&first, &second]);
    let mut nodes = [first, second, third];
    mesh(nodes.each_mut());
    nodes.iter_mut().for_each(|node| node.configure("read_only", false));
    nodes.iter_mut().for_each(|node| node.configure("election_mode", "candidate"));
    let leader = &nodes[leader_of(&nodes)];
    let (target, mut client) = (trial.target(leader, Layout::Integer), leader.client());
    let space = client.tuples(SPACES).into_iter().find(|space| space[2] == "bench").unwrap();
    client.update(SPACES, json!([space[0]]), json!([["=", 5, {"is_sync": true}]])).unwrap();
    client.create_space(PROBE, json!({"is_sync": true}));
    trial.throughput(Figure::Quorum, &target, &trial.writes().filling());
    trial.one_at_a_time(Figure::QuorumSingle, &target);

    nodes.iter_mut().for_each(|node| node.configure("replication_timeout", 0.2));
    let mut times = [(); FAILOVERS].map(|()| {
        // A link has the new timeout only after its next heartbeat.
        thread::sleep(Duration::from_secs(2));
        let dead = leader_of(&nodes);
        let mut clients = [1, 2].map(|step| nodes[(dead + step) % 3].client());
        let elapsed = seconds(|| {
            nodes[dead].signal(rustix::process::Signal::KILL);
            wait_until("a write to succeed", || {
                clients.iter_mut().any(|client| client.upsert(PROBE, json!([1]), json!([])).is_ok())
            });
        });
        nodes[dead].wait_for_exit();
        nodes[dead].start();
        elapsed
    });
    times.sort_by(f64::total_cmp);
    trial.record(Figure::Failover, 1000.0 * times[FAILOVERS / 2]);
}
