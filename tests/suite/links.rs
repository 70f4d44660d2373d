//! Dead connections, and peers whose timeouts differ.

use std::fs;

use crate::support::proxy::Proxy;
use crate::support::server::Program;
use crate::support::*;

pub fn a_new_link_replaces_a_dead_duplicate(replica: Program) {
    // By its own timeout, the master would keep the dead one for longer than this test waits.
    let master = Server::lycosa().with("replication_timeout", 100).with_space();
    let proxy = Proxy::to(&master);
    let mut replica = Server::new(replica)
        .with("replication_timeout", 100)
        .with("replication", proxy.uri())
        .started();
    master.wait_for_downstream(2, "follow");
    proxy.lose_connections();
    replica.kill();
    master.client().fill([1]);
    replica.start();
    assert_eq!(converged(&[&master, &replica]).len(), 1);
    assert_has(master.log(), "the peer has connected anew");
}

#[test]
fn a_new_lycosa_link_replaces_a_dead_duplicate() {
    a_new_link_replaces_a_dead_duplicate(Program::Lycosa);
}

#[test]
fn a_live_link_is_not_replaced_by_a_copy_of_its_node() {
    let master = Server::lycosa().with("replication_timeout", 100).with_space();
    let replica = Server::lycosa().with("replication_timeout", 100).following(&[&master]).started();
    master.wait_for_downstream(2, "follow");
    let copy = Server::lycosa().following(&[&master]);
    let snapshot = &replica.files("snap")[0];
    fs::copy(snapshot, copy.data_dir().join(snapshot.file_name().unwrap())).unwrap();
    copy.started().wait_for_log("duplicate connection with the same replica UUID");
    assert_eq!(master.logged("a replica subscribed"), 1);
}

/// The link is left idle until it has been up for ten of the impatient side's timeouts.
pub fn assert_unequal_timeouts_settle(master: Program, replica: Program) {
    for [masters, replicas] in [[100.0, 0.1], [0.1, 100.0]] {
        let master = Server::new(master.clone()).with("replication_timeout", masters).with_space();
        let replica = Server::new(replica.clone())
            .with("replication_timeout", replicas)
            .following(&[&master])
            .started();
        let mut since = std::time::Instant::now();
        wait_until("the link to stay up", || {
            if replica.link(1)["upstream"]["status"] != "follow" {
                since = std::time::Instant::now();
            }
            since.elapsed().as_secs_f64() > 1.0
        });
        master.client().fill([1]);
        converged(&[&master, &replica]);
    }
}

#[test]
fn unequal_timeouts_cause_no_endless_reconnects() {
    assert_unequal_timeouts_settle(Program::Lycosa, Program::Lycosa);
}

pub fn unequal_timeouts_cause_no_endless_reconnects_with_tarantool(tarantool: Program) {
    assert_unequal_timeouts_settle(tarantool.clone(), Program::Lycosa);
    assert_unequal_timeouts_settle(Program::Lycosa, tarantool);
}

pub fn a_lost_connection_to_a_live_tarantool_is_made_anew(tarantool: Program) {
    let master = Server::new(tarantool).with_space();
    let proxy = Proxy::to(&master);
    let replica = Server::lycosa()
        .with("replication_timeout", 0.1)
        .with("replication", proxy.uri())
        .started();
    replica.wait_for_upstream(1, "follow");
    proxy.lose_connections();
    master.client().fill([1]);
    assert_eq!(converged(&[&master, &replica]).len(), 1);
}
