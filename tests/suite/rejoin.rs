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
    // Longer than several attempts, none of which may set the wait back.
    replica.configure("replication_rejoin_delay", 1.5);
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

/// Kills it, damages the block with row 3, and starts it with `force_recovery`.
pub fn salvage(server: &mut Server) {
    server.kill();
    server.remove_redo_file();
    let xlog = server.files("xlog").pop().unwrap();
    let mut content = fs::read(&xlog).unwrap();
    let at = content.windows(5).position(|bytes| bytes == b"row 3").unwrap();
    content[at] ^= 1;
    fs::write(xlog, content).unwrap();
    server.set("force_recovery", true);
    server.start();
}

pub fn a_hole_that_force_recovery_left_is_filled_from_a_peer_on_each_node_that_it_has_reached(
    master: Program,
) {
    let (master, proxy, mut salvaged) = pair(master);
    for id in 2..=4 {
        master.client().fill([id]);
        converged(&[&master, &salvaged]);
    }
    proxy.cut();
    salvage(&mut salvaged);
    assert_has(
        fs::read_to_string(salvaged.data_dir().join("dropped.txt")).unwrap(),
        "checksum mismatch",
    );
    let heir = Server::lycosa().with("replication_rejoin_delay", 0).with("replication_anon", true);
    let mut heir = heir.following(&[&salvaged]).started();
    heir.restart();
    heir.wait_for_upstream(2, "follow");
    assert_eq!(ids(&heir.tuples()), [1, 2, 4]);

    proxy.mend();
    wait_until("both to be whole", || {
        [&salvaged, &heir].iter().all(|node| node.tuples().len() == 4)
    });
    heir.wait_for_upstream(2, "follow");
}

#[test]
fn a_hole_that_force_recovery_left_is_filled_from_lycosa_on_each_node_that_it_has_reached() {
    a_hole_that_force_recovery_left_is_filled_from_a_peer_on_each_node_that_it_has_reached(
        Program::Lycosa,
    );
}

#[test]
fn a_replica_that_has_a_row_which_its_master_has_dropped_keeps_it_until_it_is_told_to_rejoin() {
    let (mut master, _proxy, replica) = pair(Program::Lycosa);
    (2..=4).for_each(|id| master.client().fill([id]));
    converged(&[&master, &replica]);
    salvage(&mut master);
    let lacks = format!("instance {} lacks it", master.info()["uuid"].as_str().unwrap());
    assert_has(replica.wait_for_upstream(1, "diverged").to_string(), &lacks);
    assert_has(master.wait_for_downstream(2, "diverged").to_string(), &lacks);
    assert_eq!(replica.tuples().len(), 4);
    replica.client().call("box.ctl.rejoin", json!([])).unwrap();
    replica.wait_for_upstream(1, "follow");
    assert_eq!(ids(&converged(&[&master, &replica])), [1, 2, 4]);
}

#[test]
fn a_rejoin_from_a_silent_peer_ends_when_that_is_taken_off_the_list() {
    let (master, proxy, mut replica) = pair(Program::Lycosa);
    let (_held, mut client) = (proxy.hold(), replica.client());
    client.queue(client::CALL, json!({"34": "box.ctl.rejoin", "33": []}));
    client.flush().unwrap();
    wait_until("it to begin", || replica.info()["ro_reason"] == "rejoining");
    replica.configure("replication", master.uri());
    assert_has(client.receive().unwrap().outcome().unwrap_err().1, "taken off 'replication'");
    replica.wait_for_upstream(1, "follow");
}
