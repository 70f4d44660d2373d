//! Snapshots, and which files are removed after them.

use std::fs;

use crate::support::load::Load;
use crate::support::*;

fn write_and_checkpoint(server: &Server, ids: std::ops::Range<u64>) {
    for id in ids {
        server.client().fill([id]);
        server.snapshot();
    }
}

#[test]
fn a_snapshot_taken_under_load_holds_exactly_the_rows_of_its_vclock() {
    let mut server = Server::lycosa().with_space();
    let before_rows = server.vclock()["1"];
    let load = Load::start(&server, 0);
    load.wait_for_more(5000);
    server.snapshot();
    load.wait_for_more(100);
    server.kill();
    let written = load.finish().len() as u64;

    server.files("xlog").iter().for_each(|xlog| fs::remove_file(xlog).unwrap());
    server.start();
    let rows = server.vclock()["1"] - before_rows;
    assert!((5000..written).contains(&rows));
    assert_eq!(ids(&server.tuples()), Vec::from_iter(0..rows));
}

#[test]
fn checkpoints_come_by_interval_and_old_files_go() {
    let mut server = Server::lycosa().with("checkpoint_count", 2).with_space();
    server.configure("checkpoint_interval", 0.01);
    for id in 0..4 {
        server.client().fill([id]);
        let name = format!("{:020}.snap", server.vclock()["1"]);
        wait_until("a checkpoint", || server.data_dir().join(&name).exists());
    }
    wait_until("old files to go", || {
        (server.files("snap").len(), server.files("xlog").len()) == (2, 2)
    });
    assert_eq!(server.files("xlog")[0].file_stem(), server.files("snap")[0].file_stem());
    server.restart();
    assert_eq!(server.tuples().len(), 4);
}

#[test]
fn an_xlog_that_a_stopped_replica_needs_is_kept_across_a_restart_and_goes_once_it_has_caught_up() {
    let mut master = Server::lycosa().with("checkpoint_count", 1).with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.stop();
    write_and_checkpoint(&master, 0..3);
    master.kill();
    master.start();
    write_and_checkpoint(&master, 3..6);
    assert_eq!(master.files("snap").len(), 1);

    replica.start();
    assert_eq!(converged(&[&master, &replica]).len(), 6);
    wait_until("the xlogs to go", || master.files("xlog").len() == 1);
}

#[test]
fn deleting_a_member_frees_the_xlogs_that_were_kept_for_it() {
    let master = Server::lycosa().with("checkpoint_count", 1).with_space();
    Server::lycosa().following(&[&master]).started().stop();
    write_and_checkpoint(&master, 0..3);
    assert_eq!(master.files("xlog").len(), 4);
    master.client().delete(320, json!([2])).unwrap();
    wait_until("the xlogs to go", || master.files("xlog").len() == 1);
}

#[test]
fn members_that_never_followed_a_node_hold_none_of_its_files() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().with("checkpoint_count", 1).following(&[&master]).started();
    replica.restart();
    replica.wait_until_running();
    write_and_checkpoint(&replica, 0..3);
    assert_eq!(replica.files("xlog").len(), 1);
}

#[test]
fn a_directory_that_does_not_say_who_follows_it_keeps_xlogs_for_every_member() {
    let mut master = Server::lycosa().with("checkpoint_count", 1).with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.stop();
    master.stop();
    fs::remove_file(master.data_dir().join("followers.toml")).unwrap();
    master.start();
    write_and_checkpoint(&master, 0..3);
    replica.start();
    assert_eq!(converged(&[&master, &replica]).len(), 3);
}

#[test]
fn a_failed_checkpoint_is_reported_and_removes_nothing() {
    let server = Server::lycosa().with("checkpoint_count", 1).with_space();
    let obstacle = server.data_dir().join(format!("{:020}.snap.inprogress", server.vclock()["1"]));
    fs::create_dir(&obstacle).unwrap();
    assert_has(server.client().call("box.snapshot", json!([])).unwrap_err().1, "cannot write");
    assert_eq!((server.files("snap").len(), server.files("xlog").len()), (1, 2));
    fs::remove_dir(obstacle).unwrap();
    server.snapshot();
}
