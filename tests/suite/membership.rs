//! Forming a replica set, and the names and places of its members.

use crate::support::server::{Program, uris};
use crate::support::*;

fn named(program: Program, name: &str) -> Server {
    Server::new(program).with("instance_name", name)
}

fn members(server: &Server) -> Vec<(u64, Json)> {
    server
        .client()
        .tuples(320)
        .iter()
        .map(|row| (row[0].as_u64().unwrap(), row[2].clone()))
        .collect()
}

/// Each starts only once the one before it is waiting. The second has the lowest UUID.
pub fn nodes_that_start_far_apart_form_one_replica_set(second: Program) {
    for order in [[0, 1, 2], [1, 2, 0], [2, 0, 1]] {
        let mut nodes = [Server::lycosa(), Server::new(second.clone()), Server::lycosa()];
        let list = uris(&nodes.each_ref());
        for at in order {
            let node = &mut nodes[at];
            node.set(
                "instance_uuid",
                format!("aaaaaaaa-0000-4000-8000-00000000000{}", [2, 1, 3][at]),
            );
            node.set("replication", list.clone());
            if at == 1 {
                node.spawn();
                wait_until("it to listen", || Client::connect(&node.address).is_ok());
            } else {
                node.set("replication_connect_timeout", 0);
                node.spawn();
                (at != order[2]).then(|| node.wait_for_log("waiting for"));
            }
        }
        nodes.iter_mut().for_each(Server::wait_until_loaded);
        nodes.iter().for_each(Server::wait_until_running);
        nodes[0].client().create_space(SPACE, json!({}));
        converged(&nodes.each_ref());
        assert!(nodes.iter().all(|node| members(node).len() == 3));
    }
}

#[test]
fn lycosa_nodes_that_start_far_apart_form_one_replica_set() {
    nodes_that_start_far_apart_form_one_replica_set(Program::Lycosa);
}

#[test]
fn a_new_node_that_restarts_while_it_waits_keeps_its_uuid() {
    let absent = Server::lycosa();
    let mut node = Server::lycosa().following(&[&absent]);
    let mut uuid_of_a_run = || {
        node.spawn();
        let info = || node.operator().call("box.info", json!([])).unwrap();
        wait_until("it to wait", || info()["ro_details"].to_string().contains("waiting for"));
        let uuid = info()["uuid"].clone();
        node.kill();
        uuid
    };
    assert_eq!(uuid_of_a_run(), uuid_of_a_run());
}

#[test]
fn a_name_is_taken_at_the_founding_at_a_join_or_later_and_then_checked() {
    let a = named(Program::Lycosa, "Alpha").with_space();
    let mut b = named(Program::Lycosa, "beta").following(&[&a]).started();
    assert_eq!(
        (&a.info()["name"], &b.link(1)["name"], &b.info()["name"]),
        (&json!("alpha"), &json!("alpha"), &json!("beta"))
    );
    for (name, read_only) in [("gamma", false), ("delta", true)] {
        let mut late = Server::lycosa().with("read_only", read_only).following(&[&a]).started();
        late.set("instance_name", name);
        late.restart();
        wait_until("the name", || late.info()["name"] == name);
    }
    b.stop();
    b.set("instance_name", "other");
    assert_has(b.fail_to_start(), "Instance name mismatch: expected other, got beta");
}

pub fn a_new_node_with_the_name_of_a_dead_member_replaces_it(program: Program) {
    let mut a = Server::lycosa().with_space();
    let mut old = named(Program::Lycosa, "beta").following(&[&a]).started();
    mesh([&mut a, &mut old]);
    old.client().fill([1]);
    converged(&[&a, &old]);
    let mut new = named(program, "beta").following(&[&a]);
    if matches!(new.program, Program::Lycosa) {
        new.spawn();
        new.wait_for_log("Duplicate replica name beta");
        old.kill();
    } else {
        old.kill();
        a.wait_for_upstream(2, "disconnected");
        a.wait_for_downstream(2, "stopped");
        new.set("bootstrap_strategy", "legacy");
        new.spawn();
    }
    new.wait_until_loaded();
    new.wait_until_running();
    assert_eq!(
        (&new.info()["id"], members(&a)),
        (&json!(2), vec![(1, Json::Null), (2, json!("beta"))])
    );
    a.configure("replication", new.uri());
    new.client().fill([2]);
    assert_eq!(ids(&converged(&[&a, &new])), [1, 2]);

    old.start();
    wait_until("the old one to learn of it", || old.info()["ro_reason"] == "removed");
}

#[test]
fn a_new_lycosa_node_with_the_name_of_a_dead_member_replaces_it() {
    a_new_node_with_the_name_of_a_dead_member_replaces_it(Program::Lycosa);
}

#[test]
#[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
fn a_new_tarantool_3_with_the_name_of_a_dead_member_replaces_it() {
    a_new_node_with_the_name_of_a_dead_member_replaces_it(Program::Tarantool(
        std::env::var_os("TARANTOOL_BIN").unwrap(),
    ));
}

#[test]
fn a_replacement_waits_for_the_members_that_may_hold_its_forerunners_rows_and_not_for_that_one() {
    let a = Server::lycosa().with_space();
    let mut old = named(Program::Lycosa, "beta").following(&[&a]).started();
    let mut c = Server::lycosa().with("replication_connect_quorum", 0).following(&[&a]).started();
    c.configure("replication", uris(&[&a, &old]));
    old.wait_until_writable();
    old.client().fill([1]);
    converged(&[&old, &c]);
    old.kill();
    c.stop();
    let new = named(Program::Lycosa, "beta").following(&[&a, &old, &c]).started();
    new.wait_for_upstream(1, "follow");
    wait_until("the others to be tried", || new.logged("no connection to") == 2);
    assert_eq!(new.info()["ro_reason"], "orphan");
    c.start();
    new.wait_until_writable();
    assert_eq!(ids(&new.tuples()), [1]);
}

pub fn a_member_that_was_removed_while_it_was_away_turns_read_only_and_can_join_again(
    master: Program,
) {
    let master = Server::new(master).with_space();
    let mut removed =
        Server::lycosa().with("replication_connect_quorum", 0).following(&[&master]).started();
    removed.stop();
    master.client().delete(320, json!([2])).unwrap();
    removed.start();
    wait_until("it to learn of it", || removed.info()["ro_reason"] == "removed");
    assert_has(removed.client().insert(SPACE, json!([1])).unwrap_err().1, "deleted from _cluster");
    assert_has(removed.log(), "deleted from _cluster");

    removed.client().call("box.ctl.rejoin", json!([master.address])).unwrap();
    removed.wait_for_upstream(1, "follow");
    removed.wait_until_writable();
}

#[test]
fn a_member_that_lycosa_removed_while_it_was_away_turns_read_only_and_can_join_again() {
    a_member_that_was_removed_while_it_was_away_turns_read_only_and_can_join_again(Program::Lycosa);
}
