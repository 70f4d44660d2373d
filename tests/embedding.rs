//! The library, used from a host's own process.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, net, thread};

use lycosa::schema::Schema;
use lycosa::{Client, Config, Handle, Node, Space, Subscription};

fn config(directory: &Path) -> Config {
    let mut config = Config::default();
    config.set("data_dir", directory.to_str().unwrap()).unwrap();
    config.set("listen", "127.0.0.1:0").unwrap();
    config
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// The signals that the process has handlers for.
fn caught_signals() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find(|line| line.starts_with("SigCgt")).unwrap().to_owned()
}

/// One test, since it counts the threads of the whole process.
#[test]
fn a_node_runs_inside_a_hosts_actix_system_and_gives_everything_back() {
    let directory = tempfile::tempdir().unwrap();
    actix_rt::System::new().block_on(async {
        let (before, signals, mut leftovers) = (threads(), caught_signals(), Vec::new());
        for _ in 0..2 {
            let node = Node::start(config(directory.path())).unwrap();
            node.loaded().await.unwrap();
            let db = node.handle();
            db.checkpoint().await.unwrap();
            leftovers.push((
                db.view().unwrap(),
                db.changes(Subscription::with_content()).unwrap(),
                db.events(),
                db,
            ));
            assert!(threads() > before && caught_signals() == signals);
            assert!(
                Node::start(config(directory.path()))
                    .unwrap_err()
                    .to_string()
                    .contains("is locked")
            );
            let address = node.addresses()[0].clone();
            let _client = net::TcpStream::connect(&address).unwrap();
            node.shutdown().unwrap();
            assert!(net::TcpStream::connect(address).is_err());
            // The kernel lists a thread for a moment after it has been joined.
            let started = Instant::now();
            while threads() > before {
                assert!(started.elapsed() < Duration::from_secs(5), "a thread is left");
                thread::yield_now();
            }
        }

        let mut other_set = config(directory.path());
        other_set.set("replicaset_uuid", "aaaaaaaa-0000-4000-8000-000000000001").unwrap();
        let node = Node::start(other_set).unwrap();
        assert!(node.failure().await.to_string().contains("Replica set UUID mismatch"));
        assert!(node.loaded().await.is_err());
        Node::start(config(directory.path())).expect("a failed node has unlocked its directory");

        assert_eq!(actix_rt::spawn(async { 7 }).await.unwrap(), 7, "the host's system runs on");
    });
}

/// A host's runtime may move any of these between its threads.
#[expect(dead_code, reason = "that it compiles is the check")]
fn handles_streams_and_futures_are_send(node: Node, db: Handle, client: Client, schema: Schema) {
    fn shared<T: Send + Sync + Clone>(value: T) -> T {
        value
    }
    fn sent(_: impl Send) {}

    const ROWS: Space<(u64, String)> = Space::new("rows");
    let (db, client, row) = (shared(db), shared(client), &(1, String::new()));
    sent((shared(db.view()), db.changes(Subscription::from_now()), db.events(), node.stop()));
    sent((db.insert(ROWS, row), db.delete(ROWS, 1), db.transaction(|_| Ok(())), db.checkpoint()));
    sent((
        db.declare(&schema),
        db.once("", |_| Ok(())),
        db.configure("", 1),
        db.caught_up(),
        db.writable(),
    ));
    sent((
        client.insert(ROWS, row),
        client.get(ROWS, "key"),
        client.select(ROWS),
        client.declare(&schema),
    ));
    sent((
        client.call::<()>("", ()),
        client.changes(Subscription::from_now()),
        Client::connect([""]),
    ));
    sent(async {
        client.begin().await?.commit().await?;
        db.wait_for(&client.delete(ROWS, 1).await?.position().await?).await
    });
}
