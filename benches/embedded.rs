//! An embedded read beside a SELECT to Tarantool, and what views and streams cost the writer:
//! `cargo bench --bench embedded`.

#[path = "../tests/suite/support/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "the tests use more of it")]
mod support;

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use lycosa::internal::load::{Layout, Length, Operation, Report, Rows, Target, Workload};
use lycosa::{Builder, Handle, Node, Space, Subscription};
use serde::Deserialize;

use support::server::{PASSWORD, Program};
use support::{Server, TIMEOUT};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROWS: u32 = 1_000_000;
const RUNS: usize = 7;
const SPACE: Space<Row> = Space::new("bench");

#[derive(Deserialize)]
struct Row {
    bench_key: u32,
    #[allow(dead_code, reason = "decoding it is part of what is timed")]
    bench_version: u32,
    #[allow(dead_code, reason = "likewise")]
    bench_text: String,
}

fn workload(operation: Operation, connections: usize, depth: usize) -> Workload {
    let (mix, length) = (operation.into(), Length::Time(Duration::from_secs(1)));
    Workload {
        mix,
        length,
        skew: 0.0,
        scan_length: 1,
        connections,
        depth,
        rate: None,
        threads: 1,
        seed: fastrand::u64(..),
    }
}

async fn run(target: &Target, workload: Workload) -> Report {
    target.run(&workload, &Arc::default()).await.unwrap()
}

async fn filled(uri: &str) -> Target {
    let rows = Rows::new(Layout::Integer, ROWS, 93).unwrap();
    let target = Target::open(uri, SPACE.as_ref(), rows, true, TIMEOUT).await.unwrap();
    run(&target, workload(Operation::Replace, 4, 256).filling()).await;
    target
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The mean time of one read, on each of `threads` that read at once.
fn nanoseconds_per_read(replica: &Handle, keys: &[u32], threads: usize) -> f64 {
    let started = Instant::now();
    thread::scope(|scope| {
        for keys in keys.chunks(keys.len() / threads) {
            scope.spawn(move || {
                keys.iter().for_each(|key| {
                    assert_eq!(black_box(replica.get(SPACE, key).unwrap().unwrap()).bench_key, *key)
                })
            });
        }
    });
    started.elapsed().as_nanos() as f64 * threads as f64 / keys.len() as f64
}

async fn reads() {
    println!(
        "| Master | One SELECT to it, median µs | One embedded read, ns | On two threads | Of 1,000 keys | Times faster |\n|---|--:|--:|--:|--:|--:|"
    );
    for binary in [Some("tarantool".into()), env::var_os("TARANTOOL_BIN")].into_iter().flatten() {
        let master = Server::new(Program::Tarantool(binary))
            .with("memtx_memory", 1 << 30)
            .with("replication_timeout", 10)
            .started();
        let target = filled(&master.uri()).await;
        let node = Node::builder()
            .replication([master.uri()])
            .anonymous()
            .in_memory()
            .option("replication_timeout", 10)
            .start()
            .unwrap();
        let replica = node.handle();
        replica.caught_up().await.unwrap();
        let mut keys: Vec<_> = replica
            .view()
            .unwrap()
            .iter(SPACE)
            .unwrap()
            .map(|row| row.unwrap().bench_key)
            .collect();
        let mut figures = [(); 4].map(|()| Vec::new());
        for _ in 0..RUNS {
            fastrand::shuffle(&mut keys);
            figures[0].push(run(&target, workload(Operation::Select, 1, 1)).await.latency.p50_us);
            (1..=2).for_each(|threads| {
                figures[threads].push(nanoseconds_per_read(&replica, &keys, threads))
            });
            figures[3].push(nanoseconds_per_read(&replica, &keys[..1000].repeat(1000), 1));
        }
        let ([select, one, two, hot], version) =
            (figures.map(median), master.info()["version"].take());
        let version = version.as_str().and_then(|version| version.split('-').next()).unwrap();
        println!(
            "| Tarantool {version} | {select:.1} | {one:.0} | {two:.0} | {hot:.0} | {:.0} |",
            1000.0 * select / one
        );
    }
}

/// Of the threads that run a Store, in nanoseconds.
fn writer_time() -> f64 {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let stores = tasks
        .filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "store\n"));
    let first_number = |text: String| text.split(' ').next().unwrap().parse::<f64>().unwrap();
    stores.map(|task| first_number(fs::read_to_string(task.join("schedstat")).unwrap())).sum()
}

fn resident_bytes() -> f64 {
    let pages = fs::read_to_string("/proc/self/statm")
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap();
    pages * rustix::param::page_size() as f64
}

/// What the host does while the writes go on. It never ends.
type Host = fn(Handle) -> LocalBoxFuture<'static, ()>;

fn holding<T: 'static>(held: T) -> LocalBoxFuture<'static, ()> {
    std::future::pending().map(|()| drop(held)).boxed_local()
}

const HOSTS: [(&str, Host); 5] = [
    ("No view or stream open", holding),
    ("One view kept throughout", |db| holding(db.view().unwrap())),
    ("A new view kept every 10 ms", |db| {
        Box::pin(async move {
            loop {
                let _view = db.view().unwrap();
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        })
    }),
    ("One stream that is read", |db| {
        Box::pin(async move {
            let mut changes = db.changes(Subscription::from_now()).unwrap();
            loop {
                black_box(changes.recv().await.unwrap());
            }
        })
    }),
    ("100 streams that are not", |db| {
        holding([(); 100].map(|()| db.changes(Subscription::from_now()).unwrap()))
    }),
];

async fn writes() {
    let mut nodes = Vec::new();
    for options in [Builder::without_views, |builder| builder] {
        let (folder, before) =
            (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), resident_bytes());
        let builder =
            Node::builder().data_dir(folder.path()).listen("127.0.0.1:0").admin_password(PASSWORD);
        let builder = builder.option("readahead", 1 << 20).option("wal_mode", "write");
        let node = options(builder).start().unwrap();
        node.loaded().await.unwrap();
        let target = filled(&format!("admin:{PASSWORD}@{}", node.addresses()[0])).await;
        nodes.push((node, target, (resident_bytes() - before) / f64::from(ROWS), folder));
    }
    let cases: Vec<_> = [(&nodes[0], ("`without_views`", holding as Host))]
        .into_iter()
        .chain(HOSTS.map(|host| (&nodes[1], host)))
        .collect();
    let mut figures = vec![[Vec::new(), Vec::new()]; cases.len()];
    for _ in 0..RUNS {
        for (((node, target, ..), (_, host)), [rates, costs]) in cases.iter().zip(&mut figures) {
            rustix::fs::sync();
            let before = writer_time();
            let report = tokio::select! {
                report = run(target, workload(Operation::Replace, 4, 256)) => report,
                () = host(node.handle()) => unreachable!(),
            };
            rates.push(report.per_second / 1000.0);
            costs.push((writer_time() - before) / 1000.0 / report.latency.count as f64);
        }
    }
    println!(
        "| The host has | REPLACE, thousands/s | The writer's CPU for each, µs |\n|---|--:|--:|"
    );
    for ((_, (name, _)), figures) in cases.iter().zip(figures) {
        let [rate, cost] = figures.map(median);
        println!("| {name} | {rate:.0} | {cost:.2} |");
    }
    println!("\nResident bytes a row: {:.0} without views, {:.0} with.\n", nodes[0].2, nodes[1].2);
}

fn main() {
    // `cargo test --all-targets` runs this without the flag, and `cargo bench NAME` with another's name.
    let arguments: Vec<_> = env::args().skip(1).collect();
    if arguments == ["--bench"] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(writes());
        runtime.block_on(reads());
    }
}
