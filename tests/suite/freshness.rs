//! A backup says when its node may lack rows, and a restore refuses a time that the files do not reach.

use std::fs;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use tempfile::TempDir;

use crate::backups::{cat, restored, text};
use crate::divergence::fork;
use crate::operations::{fail, succeed};
use crate::support::proxy::Proxy;
use crate::support::server::Program;
use crate::support::*;

pub fn now() -> String {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64().to_string()
}

fn time_of_last_row(server: &Server) -> String {
    cat(server, &["--space", "512"]).pop().unwrap()["time"].as_str().unwrap().to_owned()
}

/// With its report.
fn backup(node: &str) -> (TempDir, Json) {
    let out = tempfile::tempdir().unwrap();
    let report = succeed(&["backup", node, "--out", text(out.path()), "--json"]);
    (out, report.parse().unwrap())
}

/// From its directory, and from its address.
fn backups(server: &Server) -> [(TempDir, Json); 2] {
    [backup(text(&server.data_dir())), backup(&server.uri())]
}

#[track_caller]
fn assert_warns(server: &Server, warning: &str) {
    for (_, report) in backups(server) {
        assert_has(report["warnings"].to_string(), warning);
    }
}

#[track_caller]
fn assert_ends_at(source: &Path, last: &str, refused: &str) {
    let out = tempfile::tempdir().unwrap();
    let restore = ["restore", text(source), "--to-time", refused, "--out", text(out.path())];
    fail(&restore, 1, &format!("every row only up to {last};"));
}

#[track_caller]
fn ids_at(source: &Path, time: &str) -> Vec<u64> {
    ids(&restored(source, &["--to-time", time]).tuples())
}

fn lose_login(replica: &mut Server, master: &Server) {
    // A link that works would be kept.
    replica.configure("replication", json!([]));
    replica.configure("replication", format!("admin:wrong@{}", master.address));
    wait_until("a refusal", || replica.info().to_string().contains("credentials"));
}

/// Both have row 1.
fn pair(program: Program) -> (Server, Server) {
    let master = Server::lycosa().with_space();
    let replica = Server::new(program).with("read_only", true).following(&[&master]).started();
    master.client().fill([1]);
    converged(&[&master, &replica]);
    replica.wait_for_upstream(1, "follow");
    (master, replica)
}

#[test]
fn a_backup_of_a_master_or_of_a_replica_in_step_reaches_the_moment_at_which_it_began() {
    let (master, replica) = pair(Program::Lycosa);
    let idle = now();
    let taken = [backups(&master), backups(&replica)];
    master.client().fill([2]);
    for (backup, report) in taken.iter().flatten() {
        assert_eq!(report["warnings"], json!([]));
        let (backup, last) = (backup.path(), report["time"].as_str().unwrap());
        assert_has(succeed(&["verify", text(backup)]), last);
        assert_ends_at(backup, last, &now());
        assert_eq!(ids_at(backup, &idle), [1]);
        fs::remove_file(backup.join("backup.toml")).unwrap();
        assert_ends_at(backup, last, &now());
        assert_eq!(ids_at(backup, last), [1]);
    }
}

#[test]
fn a_data_directory_reaches_the_present_while_its_node_runs_and_else_its_last_row() {
    let (mut master, mut replica) = pair(Program::Lycosa);
    let (last, idle) = (time_of_last_row(&master), now());
    for server in [&mut replica, &mut master] {
        assert_eq!(ids_at(&server.data_dir(), &idle), [1]);
        server.stop();
        assert_ends_at(&server.data_dir(), &last, &idle);
        assert_eq!(ids_at(&server.data_dir(), &last), [1]);
        let (_, report) = backup(text(&server.data_dir()));
        assert_eq!(report["time"], last);
        assert_has(report["warnings"].to_string(), "no lycosa node answers");
    }
}

#[test]
fn a_replica_that_can_no_longer_log_in_says_so_and_reaches_only_its_last_shared_row() {
    let (master, mut replica) = pair(Program::Lycosa);
    master.client().create_space(600, json!({"group_id": 1}));
    master.client().fill([2]);
    converged(&[&master, &replica]);
    lose_login(&mut replica, &master);
    let last = time_of_last_row(&master);
    master.client().fill([3]);
    let missed = now();
    replica.client().insert(600, json!([1])).unwrap();

    assert_ends_at(&replica.data_dir(), &last, &missed);
    for (backup, report) in backups(&replica) {
        assert_has(report["warnings"].to_string(), "does not follow");
        assert_has(report["warnings"].to_string(), "lacks 1 rows");
        assert_ends_at(backup.path(), &last, &missed);
        assert_eq!(ids_at(backup.path(), &last), [1, 2]);
    }
    let out = tempfile::tempdir().unwrap();
    let said = succeed(&["backup", &replica.uri(), "--out", text(out.path())]);
    assert_has(said, "warning: the node does not follow");
    replica.stop();
    assert_ends_at(&replica.data_dir(), &last, &missed);
}

#[test]
fn a_masters_own_later_rows_do_not_vouch_for_those_that_it_lacks_of_another() {
    let one = Server::lycosa().with_space();
    let mut two = Server::lycosa().following(&[&one]).started();
    one.client().fill([1]);
    converged(&[&one, &two]);
    lose_login(&mut two, &one);
    two.wait_until_writable();
    let last = time_of_last_row(&one);
    one.client().fill([2]);
    let missed = now();
    two.client().fill([3]);
    assert_ends_at(backup(text(&two.data_dir())).0.path(), &last, &missed);
}

#[test]
fn a_replica_that_follows_nobody_says_so_whether_it_is_read_only_or_not() {
    let (_master, mut replica) = pair(Program::Lycosa);
    replica.configure("replication", json!([]));
    for is_read_only in [true, false] {
        replica.configure("read_only", is_read_only);
        assert_warns(&replica, "follows nobody");
    }
}

#[test]
fn a_replica_that_is_behind_on_a_link_that_seems_to_work_says_so() {
    let master = Server::lycosa().with("replication_timeout", 100).with_space();
    let proxy = Proxy::to(&master);
    let replica = Server::lycosa()
        .with("replication_timeout", 100)
        .with("replication", proxy.uri())
        .started();
    replica.wait_for_upstream(1, "follow");
    proxy.lose_connections();
    master.client().fill(1..=5);
    assert_has(backup(&replica.uri()).1["warnings"].to_string(), "the backup lacks 5 rows");
    assert_eq!(replica.link(1)["upstream"]["status"], "follow");
}

#[test]
fn a_replica_of_a_replica_cannot_vouch_for_it() {
    let (master, mut middle) = pair(Program::Lycosa);
    let last = Server::lycosa().with("read_only", true).following(&[&master]).started();
    converged(&[&master, &middle, &last]);
    middle.configure("replication", last.uri());
    middle.wait_for_upstream(3, "follow");
    assert_warns(&middle, "follows only read-only nodes");
}

#[test]
fn an_orphan_and_a_diverged_node_say_so() {
    let (mut master, mut replica) = pair(Program::Lycosa);
    master.stop();
    replica.set("replication_connect_timeout", 0.1);
    replica.restart();
    assert_warns(&replica, "has the status orphan");

    let (a, mut b, _) = fork(Program::Lycosa, Program::Lycosa, 100..105);
    b.start();
    a.wait_for_upstream(2, "diverged");
    b.wait_for_upstream(1, "diverged");
    assert_warns(&a, "its link is diverged");
    assert_warns(&b, "its link is diverged");
}

#[test]
fn a_user_who_may_not_ask_gets_the_backup_and_a_warning() {
    let (master, _replica) = pair(Program::Lycosa);
    crate::operations::lycosa_with(&["create-user", &master.uri(), "copier"], "spinneret\n");
    succeed(&["grant", &master.uri(), "copier", "--role", "replication"]);
    let login = format!("copier:spinneret@{}", master.address);
    assert_has(backup(&login).1["warnings"].to_string(), "let this user call box.info");
    succeed(&["grant", &master.uri(), "copier", "--call", "box.info"]);
    assert_eq!(backup(&login).1["warnings"], json!([]));
}

fn it_warns_only_once_its_link_is_broken(tarantool: Program) {
    let (mut master, replica) = pair(tarantool);
    let (whole, report) = backup(&replica.uri());
    assert_eq!(report["warnings"], json!([]));
    let last = report["time"].as_str().unwrap();
    assert_ends_at(whole.path(), last, &now());
    assert_eq!(ids_at(whole.path(), last), [1]);
    master.stop();
    replica.wait_for_upstream(1, "disconnected");
    assert_has(backup(&replica.uri()).1["warnings"].to_string(), "its link is disconnected");
}

#[test]
#[ignore = "needs Debian's tarantool 2.6"]
fn a_backup_of_a_tarantool_2_replica_warns_only_once_its_link_is_broken() {
    it_warns_only_once_its_link_is_broken(Program::Tarantool("tarantool".into()));
}

#[test]
#[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
fn a_backup_of_a_tarantool_3_replica_warns_only_once_its_link_is_broken() {
    it_warns_only_once_its_link_is_broken(crate::wholeness::tarantool_3());
}
