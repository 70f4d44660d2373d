//! A whole node in this process, driven over loopback: `cargo bench`.

use std::collections::BTreeMap;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use futures_util::future::try_join_all;
use lycosa::internal::Client;
use lycosa::{Config, Node};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const SPACE: u32 = 512;
const KEYS: u64 = 1_000_000;
const CONNECTIONS: usize = 4;
const ROWS_PER_CONNECTION: usize = 4096;

/// Connected to a node that has an empty [`SPACE`].
async fn clients_of(node: &Node) -> Vec<Client> {
    node.loaded().await.unwrap();
    let address = format!("admin:bench@{}", node.addresses()[0]);
    let connections = (0..CONNECTIONS).map(|_| Client::connect(&address, Duration::from_secs(60)));
    let mut clients = try_join_all(connections).await.unwrap();
    let options = BTreeMap::<(), ()>::new();
    clients[0].replace(280, [(SPACE, 1, "bench", "memtx", 0, &options, [(); 0])]).await.unwrap();
    clients[0].replace(288, [(SPACE, 0, "pk", "tree", &options, [(0, "unsigned")])]).await.unwrap();
    clients
}

fn replace(criterion: &mut Criterion) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let text = "x".repeat(85);
    let rows = |count| (0..count).map(|_| (fastrand::u64(0..KEYS), &text));
    fastrand::seed(1);
    for (wal_mode, wal_io) in itertools::iproduct!(["write", "fsync"], ["io_uring", "plain"]) {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut config = Config::default();
        let data_dir = directory.path().to_str().unwrap();
        for (name, value) in [
            ("data_dir", data_dir),
            ("listen", "127.0.0.1:0"),
            ("wal_mode", wal_mode),
            ("wal_io", wal_io),
        ] {
            config.set(name, value).unwrap();
        }
        config.set_admin_password("bench");
        let node = Node::start(config).unwrap();
        let mut clients = runtime.block_on(clients_of(&node));

        let mut group = criterion.benchmark_group(format!("replace/{wal_mode}/{wal_io}"));
        group.throughput(Throughput::Elements((CONNECTIONS * ROWS_PER_CONNECTION) as u64));
        group.bench_function("pipelined", |bencher| {
            bencher.iter(|| {
                let writes = clients
                    .iter_mut()
                    .map(|client| client.replace(SPACE, rows(ROWS_PER_CONNECTION)));
                runtime.block_on(try_join_all(writes)).unwrap()
            });
        });
        group.throughput(Throughput::Elements(1));
        group.bench_function("one at a time", |bencher| {
            bencher.iter(|| runtime.block_on(clients[0].replace(SPACE, rows(1))).unwrap());
        });
        group.finish();
    }
}

criterion_group!(benches, replace);
criterion_main!(benches);
