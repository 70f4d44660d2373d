//! Ways in which replication nodes have failed in public, by their numbers in the list of failure scenarios.

use std::fs;

use rustix::process::Signal;

use crate::conflicts::rivals;
use crate::own_rows::{assert_rows_return_before_a_write, lose_rows, pair_with_shared_rows};
use crate::retention::{churn, deserted};
use crate::support::client::{BEGIN, COMMIT};
use crate::support::load::Load;
use crate::support::server::{Program, uris};
use crate::support::*;

#[test]
fn s01_an_xlog_of_zero_length_does_not_block_the_next_of_the_same_name() {
    let mut server = Server::lycosa().with_space();
    server.client().fill([1]);
    server.stop();
    fs::write(server.files("xlog").pop().unwrap(), "").unwrap();
    server.start();
    server.client().fill([2]);
    server.restart();
    assert_eq!(ids(&server.tuples()), [1, 2]);
}

#[test]
fn s02_a_killed_master_gets_its_own_lost_rows_back_before_it_accepts_a_write() {
    let (mut a, b) = pair_with_shared_rows(Program::Lycosa);
    a.kill();
    lose_rows(&a);
    assert_rows_return_before_a_write(&mut a, &b);
}

#[test]
fn s03_wal_bytes_from_before_a_restart_count_towards_the_next_checkpoint() {
    let mut server = Server::lycosa().with("checkpoint_wal_threshold", 85_000).with_space();
    churn(&server).unwrap();
    server.restart();
    assert_eq!(server.files("snap").len(), 1);
    churn(&server).unwrap();
    wait_until("a checkpoint", || server.files("snap").len() == 2);
    assert_eq!(server.logged("checkpoint_wal_threshold"), 1);
}

#[test]
fn s04_a_new_node_waits_for_a_writable_member_and_never_founds_a_set_of_its_own() {
    let mut a = Server::lycosa().with_space();
    let mut b = Server::lycosa().following(&[&a]).started();
    [&mut a, &mut b].into_iter().for_each(|member| member.configure("read_only", true));
    let mut new = Server::lycosa()
        .with("replication_connect_quorum", 0)
        .with("replication_connect_timeout", 0);
    new.set("replication", uris(&[&a, &b, &new]));
    new.spawn();
    new.wait_for_log("no reachable member can register a new one");
    assert_eq!(new.files("snap").len(), 0);
    b.configure("read_only", false);
    new.wait_until_loaded();
    assert_eq!(
        (&new.info()["id"], &new.info()["replicaset"]),
        (&json!(3), &a.info()["replicaset"])
    );
}

#[test]
fn s05_a_replica_that_joins_under_load_has_no_hole_at_either_stage_border() {
    let master = Server::lycosa().with("wal_max_size", 64 << 10).with("checkpoint_count", 1);
    let master = master.with("checkpoint_interval", 0.05).with_space();
    let load = Load::start(&master, 0);
    load.wait_for_more(20_000);
    let replica = Server::lycosa().following(&[&master]).started();
    load.wait_for_more(1000);
    let written = load.finish();
    assert_eq!(ids(&converged(&[&master, &replica])), written);
    assert_eq!(
        master.client().tuples(320),
        [json!([1, master.info()["uuid"]]), json!([2, replica.info()["uuid"]])]
    );
    assert_eq!(replica.logged("Missing"), 0);
}

#[test]
fn s06_a_link_that_a_conflict_stopped_resumes_when_its_peer_is_rebuilt() {
    let mut a = Server::lycosa().with_space();
    let mut b = Server::lycosa()
        .with("instance_uuid", "aaaaaaaa-0000-4000-8000-000000000002")
        .following(&[&a])
        .started();
    mesh([&mut a, &mut b]);
    b.configure("replication", json!([]));
    a.client().fill([1]);
    b.client().fill([1]);
    a.wait_for_upstream(2, "stopped");
    b.stop();
    fs::remove_dir_all(b.data_dir()).unwrap();
    b.set("replication", a.uri());
    b.start();
    b.wait_until_running();
    b.client().fill([2]);
    assert_eq!(converged(&[&a, &b]).len(), 2);
    assert_eq!(a.wait_for_upstream(2, "follow")["message"], Json::Null);
}

#[test]
fn s07_a_transaction_that_ends_in_a_local_row_reaches_a_returning_replica_whole() {
    let (master, mut replica) = deserted(Server::lycosa());
    let mut client = master.client();
    client.create_space(600, json!({"group_id": 1}));
    client.stream = 1;
    for (ids, is_mixed) in [([1, 2], true), ([3, 4], false)] {
        client.request(BEGIN, json!({})).unwrap();
        client.fill(ids);
        is_mixed.then(|| client.insert(600, json!([1])).unwrap());
        client.request(COMMIT, json!({})).unwrap();
    }
    replica.start();
    replica.wait_for_upstream(1, "follow");
    assert_eq!((converged(&[&master, &replica]).len(), replica.client().tuples(600).len()), (4, 0));
    assert_eq!(replica.logged("WARN") + replica.logged("ERROR"), 0);
}

#[test]
fn s08_a_frozen_replica_catches_up_under_load_with_one_reconnect() {
    let master = Server::lycosa().with("replication_timeout", 1).with_space();
    let replica = Server::lycosa().with("replication_timeout", 1).following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    replica.signal(Signal::STOP);
    let load = Load::start(&master, 0);
    master.wait_for_downstream(2, "stopped");
    load.wait_for_more(20_000);
    let backlog = master.vclock()["1"];
    replica.signal(Signal::CONT);
    wait_until("it to catch up", || replica.vclock()["1"] >= backlog);
    assert_eq!(load.finish(), ids(&converged(&[&master, &replica])));
    assert_eq!(master.logged("a replica subscribed"), 2);
}

#[test]
fn s09_a_skipped_row_is_not_asked_for_again_after_a_restart() {
    let (a, mut b) = rivals();
    b.configure("replication_skip_conflict", true);
    a.client().fill([1]);
    wait_until("the skip", || b.vclock()["1"] == a.vclock()["1"]);
    b.configure("replication_skip_conflict", false);
    b.kill();
    b.start();
    b.wait_for_upstream(1, "follow");
    a.client().fill([2]);
    wait_until("the next row", || json!(b.tuples()) == json!([[1, "of B"], [2, "row 2"]]));
}

#[test]
fn s10_a_master_remembers_across_its_restart_which_xlogs_a_replica_needs() {
    let (mut master, mut replica) = deserted(Server::lycosa());
    master.client().fill([1]);
    master.snapshot();
    master.kill();
    master.start();
    master.client().fill([2]);
    master.snapshot();
    replica.start();
    assert_eq!(converged(&[&master, &replica]).len(), 2);
    assert_eq!(replica.logged("Missing .xlog") + replica.logged("joined again"), 0);
    wait_until("the files to go", || master.files("xlog").len() == 1);
}

#[test]
fn s11_a_full_disk_gives_up_the_files_of_a_replica_that_is_gone_and_takes_writes() {
    let (mut master, _replica) = deserted(Server::lycosa().on_a_disk_of(300_000));
    for _ in 0..12 {
        churn(&master).unwrap();
        master.snapshot();
    }
    assert_has(master.log(), "the disk is full: gave up");
    master.client().fill([2]);
    master.kill();
    master.start();
    assert_eq!(ids(&master.tuples()), [1, 2]);
}
