//! The budget for xlogs that only replicas need, and a disk that is full.

use std::fs;

use crate::support::*;

/// With a registered replica that has stopped.
pub fn deserted(master: Server) -> (Server, Server) {
    let master = master.with("checkpoint_count", 1).with_space();
    let mut replica =
        Server::lycosa().with("replication_rejoin_delay", 0).following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    replica.stop();
    (master, replica)
}

/// Adds about 50 kB to the log and nothing to the data.
pub fn churn(server: &Server) -> client::Outcome {
    let mut client = server.client();
    (0..10).try_fold(Json::Null, |_, _| {
        client.request(client::REPLACE, json!({"16": SPACE, "33": [1, "x".repeat(5000)]}))
    })
}

fn held_size(master: &Server) -> u64 {
    master.info()["gc"]["held_size"].as_u64().unwrap()
}

#[test]
fn past_the_budget_of_bytes_the_oldest_files_go_and_the_replica_joins_again() {
    let (master, mut replica) =
        deserted(Server::lycosa().with("replication_retention_size", 120_000));
    for round in 1..=4 {
        churn(&master).unwrap();
        master.snapshot();
        assert_eq!(held_size(&master) / 50_000, round.min(2));
    }
    assert_eq!(master.info()["gc"]["held_for"], json!([master.link(2)["uuid"]]));
    assert_has(master.log(), "at replication_retention_size");
    replica.start();
    converged(&[&master, &replica]);
    wait_until("the files to go", || held_size(&master) == 0);
}

#[test]
fn files_go_when_they_grow_too_old_with_no_checkpoint_to_prompt_it() {
    let (mut master, _replica) = deserted(Server::lycosa());
    churn(&master).unwrap();
    master.snapshot();
    assert_eq!(master.files("xlog").len(), 2);
    master.configure("replication_retention_age", 2);
    master.wait_for_log("at replication_retention_age");
    wait_until("the file to go", || master.files("xlog").len() == 1);
}

#[test]
fn an_anonymous_replica_is_remembered_across_its_masters_restart() {
    let mut master = Server::lycosa().with("checkpoint_count", 1).with_space();
    let mut replica =
        Server::lycosa().with("replication_anon", true).following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    replica.stop();
    master.restart();
    master.client().fill([1]);
    master.snapshot();
    replica.start();
    assert_eq!((converged(&[&master, &replica]).len(), replica.logged("Missing .xlog")), (1, 0));
}

#[test]
fn a_full_disk_refuses_writes_cleanly_through_a_restart_and_takes_them_again_when_there_is_room() {
    let mut server = Server::lycosa().on_a_disk_of(1 << 20).with_space();
    server.client().fill([1]);
    let ballast = server.data_dir().join("ballast");
    fs::write(&ballast, vec![0; 1 << 20]).unwrap();
    for _ in 0..2 {
        let (code, message) = server.client().insert(SPACE, json!([2])).unwrap_err();
        assert!(code == 40 && message.contains("No space left"), "{message}");
        assert!(server.client().call("box.snapshot", json!([])).is_err());
        assert_eq!(ids(&server.tuples()), [1]);
        server.restart();
    }
    fs::remove_file(ballast).unwrap();
    server.client().fill([3]);
    server.kill();
    server.start();
    assert_eq!(ids(&server.tuples()), [1, 3]);
}
