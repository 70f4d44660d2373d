//! A replica that has fallen behind every peer's WAL.

use std::fs;

use crate::support::proxy::Proxy;
use crate::support::server::{Program, lycosa_command};
use crate::support::*;

const LOCAL: u32 = 600;

/// The replica follows through a proxy, has row 1, and a tuple in a local space.
fn pair(master: Program) -> (Server, Proxy, Server) {
    let master = Server::new(master).with("checkpoint_count", 1).with_space();
    master.client().create_space(LOCAL, json!({"group_id": 1}));
    master.client().fill([1]);
    let proxy = Proxy::to(&master);
    let replica = Server::lycosa()
        .with("replication_rejoin_delay", 0)
        .with("replication", proxy.uri())
        .started();
    replica.wait_until_running();
    replica.client().insert(LOCAL, json!([7])).unwrap();
    (master, proxy, replica)
}

/// Writes rows 2 and 3, and leaves no xlog from before them.
pub fn outrun(master: &mut Server) {
    outrun_with(master, [2, 3]);
}

pub fn outrun_with(master: &mut Server, ids: [u64; 2]) {
    for id in ids {
        master.client().fill([id]);
        master.snapshot();
    }
    master.stop();
    let newest = master.files("snap").pop().unwrap();
    let old = master.files("xlog").into_iter().filter(|xlog| *xlog < newest);
    old.for_each(|xlog| fs::remove_file(xlog).unwrap());
    master.start();
    master.wait_until_writable();
}

pub fn a_replica_behind_the_wal_joins_again_while_it_runs_and_destroys_nothing(master: Program) {
    let (mut master, proxy, mut replica) = pair(master);
    let (before, mut client) = (replica.info(), replica.client());
    proxy.cut();
    outrun(&mut master);
    proxy.mend();
    master.client().fill([4]);
    assert_eq!(converged(&[&master, &replica]).len(), 4);
    replica.wait_for_upstream(1, "follow");
    assert_eq!(
        ["id", "uuid", "pid"].map(|key| replica.info()[key].clone()),
        ["id", "uuid", "pid"].map(|key| before[key].clone())
    );
    client.insert(LOCAL, json!([8])).unwrap();
    client.fill([5]);

    let old = lycosa_command()
        .arg("export")
        .arg(replica.data_dir().join("before-rejoin-1"))
        .output()
        .unwrap();
    assert_eq!(
        String::from_utf8(old.stdout).unwrap().lines().count(),
        2,
        "row 1 and the local tuple"
    );
    replica.kill();
    replica.start();
    assert_eq!((replica.tuples().len(), ids(&replica.client().tuples(LOCAL))), (5, vec![7, 8]));
}

#[test]
fn a_replica_behind_lycosas_wal_joins_again_while_it_runs_and_destroys_nothing() {
    a_replica_behind_the_wal_joins_again_while_it_runs_and_destroys_nothing(Program::Lycosa);
}

#[test]
fn a_node_with_rows_that_no_peer_holds_waits_until_one_does() {
    let (mut master, proxy, replica) = pair(Program::Lycosa);
    proxy.cut();
    replica.client().fill([100]);
    outrun(&mut master);
    proxy.mend();
    wait_until("the reason", || {
        replica.link(1)["upstream"]["remedy"].to_string().contains("holds rows that its peers lack")
    });
    assert_eq!((ids(&replica.tuples()), replica.logged(" again, ")), (vec![1, 100], 0));

    master.configure("replication", replica.uri());
    assert_eq!(ids(&converged(&[&master, &replica])), [1, 2, 3, 100]);
}

#[test]
fn a_rejoin_that_fails_leaves_the_node_as_it_was_and_is_tried_again() {
    let (mut master, proxy, replica) = pair(Program::Lycosa);
    proxy.cut();
    wait_until("the link to fail", || replica.link(1)["upstream"]["status"] == "disconnected");
    assert!(replica.client().call("box.ctl.rejoin", json!([proxy.address])).is_err());
    assert_has(
        replica.client().call("box.ctl.rejoin", json!(["nobody"])).unwrap_err().1,
        "No peer in 'replication'",
    );
    assert_eq!((replica.tuples().len(), &replica.info()["ro"]), (1, &json!(false)));
    replica.snapshot();

    outrun(&mut master);
    // A dangling link takes the folder's name.
    let obstacle = replica.data_dir().join("before-rejoin-1");
    std::os::unix::fs::symlink("nowhere", &obstacle).unwrap();
    proxy.mend();
    replica.wait_for_log("cannot create");
    replica.client().insert(LOCAL, json!([8])).unwrap();
    replica.snapshot();
    assert_eq!(replica.tuples().len(), 1);
    fs::remove_file(obstacle).unwrap();
    assert_eq!(
        (converged(&[&master, &replica]).len(), replica.client().tuples(LOCAL).len()),
        (3, 2)
    );
}

#[test]
fn the_replicas_of_a_node_that_has_rejoined_follow_it_in_turn() {
    let (mut master, proxy, replica) = pair(Program::Lycosa);
    let last = Server::lycosa()
        .with("replication_rejoin_delay", 0)
        .with("replication_anon", true)
        .with("in_memory", true);
    let last = last.following(&[&replica]).started();
    proxy.cut();
    outrun(&mut master);
    proxy.mend();
    assert_eq!(converged(&[&master, &replica, &last]).len(), 3);
    master.client().fill([4]);
    assert_eq!(converged(&[&master, &replica, &last]).len(), 4);
}

#[test]
fn a_node_that_force_recovery_has_left_with_a_hole_gets_whole_again_from_a_peer() {
    let (master, _proxy, mut replica) = pair(Program::Lycosa);
    for id in 2..=4 {
        master.client().fill([id]);
        converged(&[&master, &replica]);
    }
    replica.kill();
    let xlog = replica.files("xlog").pop().unwrap();
    let mut content = fs::read(&xlog).unwrap();
    let at = content.windows(5).position(|bytes| bytes == b"row 3").unwrap();
    content[at] ^= 1;
    fs::write(xlog, content).unwrap();
    replica.set("force_recovery", true);
    replica.start();
    replica.wait_for_upstream(1, "follow");
    assert_eq!(converged(&[&master, &replica]).len(), 4);
    assert_has(
        fs::read_to_string(replica.data_dir().join("dropped.txt")).unwrap(),
        "checksum mismatch",
    );
}
