//! One master, unless two were asked for: after a switchover, beside a copied directory, and after a removal.

use std::fs;

use crate::operations::{fail, succeed};
use crate::support::proxy::Proxy;
use crate::support::server::Program;
use crate::support::*;

/// A master and its read-only replica, which follow each other.
fn pair(master: Program) -> (Server, Server) {
    let mut master = Server::new(master).with_space();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    mesh([&mut master, &mut replica]);
    master.wait_until_writable();
    (master, replica)
}

fn wait_until_well(server: &Server) {
    wait_until("no problems", || {
        crate::operations::lycosa_with(&["status", &server.uri()], "").0 == 0
    });
}

#[test]
fn both_nodes_keep_their_roles_after_a_switchover_whatever_they_are_configured_as() {
    let (mut old, mut new) = pair(Program::Lycosa);
    succeed(&["switchover", &old.uri(), &new.uri()]);
    for _ in 0..2 {
        [&mut old, &mut new].into_iter().for_each(Server::kill);
        [&mut old, &mut new].into_iter().for_each(Server::start);
        new.wait_until_writable();
        old.wait_until_running();
        assert_eq!(old.client().insert(SPACE, json!([1])).unwrap_err().0, 7);
    }
    wait_until_well(&new);

    succeed(&["switchover", &new.uri(), &old.uri()]);
    old.restart();
    old.wait_until_writable();
    assert_eq!(new.info()["ro"], true);
    wait_until_well(&new);
}

#[test]
fn a_remembered_role_needs_no_peer_and_ends_once_the_configuration_agrees() {
    let mut node = Server::lycosa().with_space();
    succeed(&["set", &node.uri(), "read_only=true"]);
    node.restart();
    assert_eq!(node.info()["ro"], true);
    for read_only in [true, false] {
        node.set("read_only", read_only);
        node.restart();
        assert_eq!(node.info()["ro"], read_only);
    }
}

#[test]
fn a_dead_master_whose_replica_has_taken_over_returns_read_only_until_two_are_asked_for() {
    let (mut old, new) = pair(Program::Lycosa);
    old.kill();
    new.wait_for_upstream(1, "disconnected");
    new.wait_for_downstream(1, "stopped");
    assert_has(succeed(&["set", &new.uri(), "read_only=false"]), "member 1 cannot be reached");
    old.start();
    old.wait_until_running();
    assert_has(old.client().insert(SPACE, json!([1])).unwrap_err().1, "has taken over its writes");

    succeed(&["set", &old.uri(), "read_only=false"]);
    old.client().fill([1]);
    new.client().fill([2]);
    assert_eq!(ids(&converged(&[&old, &new])), [1, 2]);
    wait_until_well(&new);
    old.restart();
    old.wait_until_writable();
}

pub fn a_tarantool_that_returns_writable_after_a_switchover_is_a_problem(tarantool: Program) {
    let (mut old, new) = pair(tarantool);
    succeed(&["switchover", &old.uri(), &new.uri()]);
    old.restart();
    old.wait_until_writable();
    new.wait_for_upstream(1, "follow");
    for node in [&old, &new] {
        fail(&["status", &node.uri()], 1, "member 1 takes writes again");
    }
    succeed(&["set", &old.uri(), "read_only=false"]);
    wait_until_well(&new);
}

fn copy_of(original: &mut Server) -> Server {
    let copy = Server::lycosa();
    original.stop();
    for file in ["snap", "xlog"].into_iter().flat_map(|kind| original.files(kind)) {
        fs::copy(&file, copy.data_dir().join(file.file_name().unwrap())).unwrap();
    }
    original.start();
    original.wait_until_writable();
    copy
}

pub fn a_copy_of_a_masters_directory_takes_no_writes_and_the_status_sees_twins(program: Program) {
    let mut original = Server::new(program).with_space();
    let mut copy = copy_of(&mut original).following(&[&original]).started();
    let is_twin = |copy: &Server| copy.info()["ro_reason"] == "twin";
    wait_until("it to meet its twin", || is_twin(&copy));
    assert_has(copy.client().insert(SPACE, json!([1])).unwrap_err().1, "twin");
    fail(&["status", &original.uri(), &copy.uri()], 1, "are twins");
    fail(&["status", copy.data_dir().to_str().unwrap()], 1, "has a twin");
    original.client().fill([2]);

    // Even one that has been writing stops once it meets the other.
    copy.set("replication", json!([]));
    copy.restart();
    copy.configure("replication", original.uri());
    wait_until("it to meet its twin", || is_twin(&copy));
    original.kill();
    copy.wait_for_upstream(1, "disconnected");
    assert!(is_twin(&copy));
    copy.configure("replication", json!([]));
    copy.wait_until_writable();
}

#[test]
fn a_copy_of_a_lycosa_masters_directory_takes_no_writes_and_the_status_sees_twins() {
    a_copy_of_a_masters_directory_takes_no_writes_and_the_status_sees_twins(Program::Lycosa);
}

#[test]
fn a_copy_that_lists_only_the_masters_replica_takes_no_writes_either() {
    let mut master = Server::lycosa().with_space();
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let mut copy = copy_of(&mut master).following(&[&replica]);
    master.client().fill([1]);
    converged(&[&master, &replica]);
    copy.start();
    assert_has(copy.wait_for_upstream(2, "loading")["message"].to_string(), "duplicate connection");
    assert_eq!(copy.info()["ro_reason"], "orphan");
}

pub fn a_removed_member_that_has_not_heard_of_it_gets_no_row_in_and_shares_no_id(program: Program) {
    let mut master = Server::lycosa().with_space();
    let wire = Proxy::to(&master);
    let removed = Server::new(program).with("replication", wire.uri()).started();
    master.set("replication_connect_quorum", 0);
    master.configure("replication", removed.uri());
    master.wait_for_upstream(2, "follow");
    removed.wait_until_writable();
    wire.cut();
    succeed(&["remove-member", &master.uri(), "2", "--force"]);
    let newcomer = Server::lycosa().following(&[&master]).started();
    assert_eq!(newcomer.info()["id"], 3);

    removed.client().fill([1]);
    for _ in 0..2 {
        assert_has(
            master.wait_for_upstream(2, "stopped")["message"].to_string(),
            "has been removed",
        );
        assert_eq!(converged(&[&master, &newcomer]).len(), 0);
        master.snapshot();
        master.restart();
    }
}

#[test]
fn a_removed_lycosa_that_has_not_heard_of_it_gets_no_row_in_and_shares_no_id() {
    a_removed_member_that_has_not_heard_of_it_gets_no_row_in_and_shares_no_id(Program::Lycosa);
}

#[test]
fn a_dead_master_returns_read_only_however_its_replica_was_made_writable() {
    let preparations: [fn(&mut Server); 3] =
        [|_| {}, |new| new.configure("replication", json!([])), Server::restart];
    for prepare in preparations {
        let (mut old, mut new) = pair(Program::Lycosa);
        new.set("replication_connect_quorum", 0);
        old.kill();
        new.wait_for_upstream(1, "disconnected");
        new.wait_for_downstream(1, "stopped");
        prepare(&mut new);
        new.configure("read_only", false);
        new.wait_until_writable();
        new.client().fill([1]);
        old.start();
        old.wait_until_running();
        assert_has(old.client().insert(SPACE, json!([2])).unwrap_err().1, "has taken over");
    }
}

#[test]
fn a_replica_that_is_made_writable_beside_a_live_master_is_a_second_one() {
    let master = Server::lycosa().with_space();
    let middle = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let mut last = Server::lycosa().with("read_only", true).following(&[&master]).started();
    last.set("replication", middle.uri());
    last.restart();
    last.wait_for_upstream(2, "follow");
    last.configure("read_only", false);
    last.client().fill([1]);
    assert_eq!(last.info()["former_masters"], json!([]));
}

#[test]
fn a_reload_makes_a_former_master_the_master_again() {
    let (old, new) = pair(Program::Lycosa);
    succeed(&["switchover", &old.uri(), &new.uri()]);
    converged(&[&old, &new]);
    let file = old.data_dir().with_file_name("lycosa.toml");
    let text = fs::read_to_string(&file).unwrap();
    for (count, read_only) in [(1, true), (2, false)] {
        fs::write(&file, format!("{text}read_only = {read_only}")).unwrap();
        old.signal(rustix::process::Signal::HUP);
        wait_until("the reload", || old.logged("the configuration is reloaded") == count);
    }
    old.wait_until_writable();
}

#[test]
fn a_master_that_follows_nobody_learns_of_the_takeover_from_its_successor() {
    let mut old = Server::lycosa().with_space();
    let new = Server::lycosa().with("read_only", true).following(&[&old]).started();
    new.wait_for_upstream(1, "follow");
    old.kill();
    new.wait_for_upstream(1, "disconnected");
    succeed(&["set", &new.uri(), "read_only=false"]);
    // The first start hears it from the successor, and the second from its own log.
    old.start();
    assert_has(old.client().insert(SPACE, json!([1])).unwrap_err().1, "has taken over");
    old.restart();
    assert_has(old.client().insert(SPACE, json!([1])).unwrap_err().1, "has taken over");

    succeed(&["set", &old.uri(), "read_only=false"]);
    wait_until("the record to go", || new.info()["former_masters"] == json!([]));
    old.restart();
    new.wait_for_upstream(1, "follow");
    old.client().fill([1]);
    wait_until("the status to name the other master", || {
        let (code, report) = crate::operations::lycosa_with(&["status", &old.uri()], "");
        code == 1 && report.contains("member 1 does not get the rows of member 2")
    });
}

#[test]
fn status_names_the_read_only_owner_of_the_queue() {
    let mut node = Server::lycosa().with_space();
    succeed(&["promote", &node.uri()]);
    node.configure("read_only", true);
    fail(&["status", &node.uri()], 1, "owns the queue, and is read-only");
}

#[test]
fn a_master_that_starts_without_its_follower_takes_writes() {
    let mut master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    replica.kill();
    master.restart();
    master.client().fill([1]);
    assert_eq!(master.logged("writes wait no longer"), 1);
}

#[test]
fn a_master_that_had_only_just_hung_at_the_takeover_returns_read_only() {
    let (mut old, mut new) = pair(Program::Lycosa);
    new.configure("replication_timeout", 1);
    old.signal(rustix::process::Signal::STOP);
    let idle = || new.info()["replication"]["1"]["upstream"]["idle"].as_f64().unwrap();
    wait_until("its last heartbeat to be read", || idle() > 1.5);
    new.configure("read_only", false);
    wait_until("the record", || new.info()["former_masters"] != json!([]));
    old.kill();
    old.start();
    old.wait_until_running();
    assert_has(old.client().insert(SPACE, json!([1])).unwrap_err().1, "has taken over");
}

#[test]
fn a_copy_is_not_made_writable_by_the_role_of_its_original() {
    let (old, mut new) = pair(Program::Lycosa);
    succeed(&["switchover", &old.uri(), &new.uri()]);
    let copy = copy_of(&mut new).with("read_only", true);
    fs::copy(new.data_dir().join("role.toml"), copy.data_dir().join("role.toml")).unwrap();
    assert_eq!(copy.started().info()["ro"], true);
}
