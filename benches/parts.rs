//! The hot parts, one at a time and without sockets: `cargo bench --bench parts`.

// Compiled in, since none of this is part of the crate's API.
#[path = "../src/planted.rs"]
#[allow(unused, reason = "the simulator uses more of it")]
mod planted;
#[path = "../src/proto/mod.rs"]
#[allow(unused, reason = "the node uses more of it")]
mod proto;
#[path = "../src/storage/mod.rs"]
#[allow(unused, reason = "the node uses more of it")]
mod storage;

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, UNIX_EPOCH};

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use serde_json::json;

use proto::msgpack::{self, Encode};
use proto::reply::Reply;
use proto::{
    Batch, Command, Dml, Header, IndexId, InstanceUuid, Kind, Query, ReplicaId, ReplicasetUuid,
    Rows, SpaceId, UserId, Vclock, Write,
};
use storage::disk::{Disk, File, Plain, Ring};
use storage::files::{Directory, Wal, WalMode, recovery, snapshot};
use storage::schema::system;
use storage::{Database, Loader, Quota, Visibility, WARM_BATCH, Writer};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SPACE: SpaceId = SpaceId(512);
const ROWS: u32 = 1_000_000;
const BATCH: usize = 256;
const INSTANCE: InstanceUuid = InstanceUuid(uuid::Uuid::max());

fn key(row: u32) -> u32 {
    row.wrapping_mul(0x9e37_79b1).rotate_left(13).wrapping_mul(0x85eb_ca6b)
}

/// About 93 bytes.
fn tuple(row: u32) -> Vec<u8> {
    let text: String = (0..85).map(|_| fastrand::char('a'..='p')).collect();
    msgpack::encoded(|out| out.array(2).uint(key(row)).str(text))
}

fn write(database: &mut Database, dml: &Dml) {
    let quota = Quota::UNLIMITED;
    let origin = Ok(ReplicaId::new(1).unwrap());
    database.write(dml, Writer { user: UserId::ADMIN, quota }, &origin, UNIX_EPOCH.into()).unwrap();
}

fn filled_database() -> Database {
    let loader = Loader::bootstrap(ReplicasetUuid(INSTANCE.0), INSTANCE, None);
    let mut database = loader.finish(INSTANCE, Vclock::default()).unwrap();
    let schema = [
        (system::SPACE, json!([SPACE, 1, "bench", "memtx", 0, {}, []])),
        (system::INDEX, json!([SPACE, 0, "primary", "tree", {}, [[0, "unsigned"]]])),
    ];
    let schema = schema.map(|(space, tuple)| (space, msgpack::serialize(&tuple)));
    for (space, tuple) in schema.into_iter().chain((0..ROWS).map(|row| (SPACE, tuple(row)))) {
        write(&mut database, &Dml { space, write: Write::Replace { tuple: tuple.into() } });
        database.settle();
    }
    database
}

fn random_batch(kind: Kind) -> Batch {
    let mut batch = Batch::default();
    for row in (0..BATCH).map(|_| fastrand::u32(..ROWS)) {
        let mut body = Vec::new();
        match kind {
            Kind::SELECT => {
                Query::by_key(SPACE, IndexId::PRIMARY, Vec::new().array(1).uint(key(row)))
                    .encode_body(&mut body)
            }
            _ => Dml::encode_tuple_body(SPACE, &tuple(row), &mut body),
        }
        batch.push(&Header::of(kind), &body);
    }
    batch
}

/// As the Store does it. Returns the replies to reads.
fn carry_out(database: &mut Database, batch: &Batch, warms: bool) -> Vec<u8> {
    let commands: Vec<_> = batch.iter().map(|request| request.command.unwrap()).collect();
    let mut replies = Vec::with_capacity(160 * BATCH);
    for run in commands.chunks(WARM_BATCH) {
        if warms {
            database.warm(Some(UserId::ADMIN), run.iter().filter_map(storage::Touch::of));
        }
        for command in run {
            match command {
                Command::Select(select) => Reply { sync: Default::default(), schema_version: 0 }
                    .data(&mut replies, |data| {
                        database.select(UserId::ADMIN, select, Visibility::Committed, data)
                    }),
                Command::Write(dml) => write(database, dml),
                _ => unreachable!(),
            }
        }
    }
    replies
}

fn data(criterion: &mut Criterion) {
    fastrand::seed(1);
    let mut database = filled_database();
    for (name, kind) in [("select", Kind::SELECT), ("replace", Kind::REPLACE)] {
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(BATCH as u64));
        let batch = random_batch(kind);
        group.bench_function("decode", |bencher| {
            bencher.iter(|| batch.iter().for_each(|request| _ = black_box(&request)));
        });
        for (name, warms) in [("one descent at a time", false), ("interleaved descents", true)] {
            group.bench_function(name, |bencher| {
                let run = |batch: &mut Batch| {
                    let replies = carry_out(&mut database, batch, warms);
                    database.settle();
                    replies
                };
                bencher.iter_batched_ref(|| random_batch(kind), run, BatchSize::PerIteration);
            });
        }
    }

    carry_out(&mut database, &random_batch(Kind::REPLACE), true);
    let block = database.take_rows();
    database.settle();
    let mut group = criterion.benchmark_group("xlog");
    group.throughput(Throughput::Elements(BATCH as u64)).bench_function("parse", |bencher| {
        bencher.iter(|| Rows::of_block(block.clone()).unwrap().statements().len());
    });
    group.finish();

    let (_folder, directory) = scratch_directory();
    let (view, cancel) = (database.view(), AtomicBool::new(false));
    let save = || snapshot::write(&directory, INSTANCE, &view, &cancel).unwrap();
    save();
    let mut group = criterion.benchmark_group("snapshot");
    group.throughput(Throughput::Elements(ROWS.into())).sample_size(10);
    group.bench_function("write", |bencher| bencher.iter(save));
    group.bench_function("load", |bencher| {
        let load = |()| recovery::recover(&directory, Default::default(), &cancel).unwrap();
        bencher.iter_batched(|| (), load, BatchSize::PerIteration);
    });
}

/// Not in the usual place, which may be in memory, where a sync costs nothing.
fn scratch_directory() -> (tempfile::TempDir, Arc<Directory>) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let directory = Arc::new(Directory::lock(folder.path()).unwrap());
    (folder, directory)
}

fn disks() -> impl Iterator<Item = fn() -> Box<dyn Disk>> + Clone {
    let plain: fn() -> Box<dyn Disk> = || Box::new(Plain);
    let ring: fn() -> Box<dyn Disk> = || Box::new(Ring::new().unwrap());
    [plain].into_iter().chain(Ring::new().is_ok().then_some(ring))
}

/// Times `count` turns of `step`, starting afresh before what they write could fill a disk.
fn timed<S>(
    count: u64,
    size: usize,
    start: impl Fn() -> S,
    step: impl Fn(&mut S) -> Duration,
) -> Duration {
    let per_file = ((64 << 20) / size) as u64;
    let file = |first: u64| {
        let mut state = start();
        (first..count.min(first + per_file)).map(|_| step(&mut state)).sum::<Duration>()
    };
    (0..count).step_by(per_file as usize).map(file).sum()
}

fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// The ring beside plain calls.
fn disk(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("wal");
    group.sample_size(10);
    let modes = [WalMode::Write, WalMode::Fsync];
    for (mode, size, disk) in itertools::iproduct!(modes, [256, 32 << 10, 1 << 20], disks()) {
        let (rows, vclock) = (vec![1; size], Vclock::default());
        let open = || {
            let (folder, directory) = scratch_directory();
            (
                Wal::open(directory, disk(), INSTANCE, Default::default(), mode, u64::MAX).unwrap(),
                folder,
            )
        };
        let append = |(wal, _): &mut (Wal, _)| {
            time(|| wal.append([&rows[..]], &vclock, &Default::default()).unwrap())
        };
        group.bench_function(format!("append/{mode:?}/{size}/{}", disk().name()), |bencher| {
            bencher.iter_custom(|count| timed(count, size, open, append));
        });
    }
    for disk in disks() {
        let bytes = vec![1; 8 << 20];
        let open = || {
            (
                disk(),
                Arc::new(tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap()) as File,
                0,
            )
        };
        let step = |(disk, file, len): &mut (Box<dyn Disk>, _, u64)| {
            let range = *len..*len + bytes.len() as u64;
            Plain.write_all(file, &bytes, range.start).unwrap();
            *len = range.end;
            time(|| disk.start_writeback(file, range))
        };
        group.bench_function(
            format!("start writeback/{}/{}", bytes.len(), disk().name()),
            |bencher| {
                // The setup takes far longer than what is timed, so only a few turns are made.
                bencher.iter_custom(|count| {
                    timed(8, bytes.len(), open, step).mul_f64(count as f64 / 8.0)
                });
            },
        );
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(3));
    targets = data, disk
}
criterion_main!(benches);
