//! The library, used from a host's own process.

use std::path::Path;
use std::{fs, net};

use lycosa::{Config, Node};

fn config(directory: &Path) -> Config {
    let mut config = Config::default();
    config.set("data_dir", directory.to_str().unwrap()).unwrap();
    config.set("listen", "127.0.0.1:0").unwrap();
    config
}

fn node_threads() -> usize {
    let names = fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names
        .filter(|name| {
            ["manager", "store", "wal", "checkpointer", "appliers"].contains(&name.trim())
        })
        .count()
}

/// One test, since it counts the threads of the whole process.
#[test]
fn a_node_runs_inside_a_hosts_actix_system_and_gives_everything_back() {
    let directory = tempfile::tempdir().unwrap();
    actix_rt::System::new().block_on(async {
        for _ in 0..2 {
            let node = Node::start(config(directory.path())).unwrap();
            node.loaded().await.unwrap();
            assert_eq!(node_threads(), 5);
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
