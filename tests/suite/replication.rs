//! Joining and following, in each topology.

use std::fs;

use rustix::process::Signal;

use crate::support::client::password_hash;
use crate::support::load::Load;
use crate::support::server::{PASSWORD, unused_address, uris};
use crate::support::*;

#[test]
fn box_info_shows_both_ends_of_a_link_and_no_password() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    master.client().fill(1..=5);
    let upstream = replica.wait_for_upstream(1, "follow");
    assert_eq!(upstream["peer"], format!("admin@{}", master.address));
    assert!(upstream["lag"].is_f64() && upstream["idle"].is_f64());
    wait_until("an acknowledgement", || {
        master.link(2)["downstream"]["vclock"] == master.info()["vclock"]
    });
    assert_eq!(master.link(2)["downstream"]["status"], "follow");
    assert_eq!(replica.link(1)["lsn"], master.info()["lsn"]);
    assert_eq!(replica.info()["replicaset"]["uuid"], master.info()["cluster"]["uuid"]);
    assert!(!format!("{}{}{}", replica.info(), replica.log(), master.log()).contains(PASSWORD));
}

#[test]
fn a_read_only_replica_applies_rows_and_refuses_clients_except_in_local_spaces() {
    let master = Server::lycosa().with_space();
    master.client().create_space(600, json!({"group_id": 1}));
    master.client().insert(600, json!([1])).unwrap();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    master.client().insert(600, json!([2])).unwrap();
    master.client().fill([1]);
    converged(&[&master, &replica]);
    let refusal = replica.client().insert(SPACE, json!([2])).unwrap_err();
    assert_eq!(
        refusal,
        (7, "Can't modify data on a read-only instance - box.cfg.read_only is true".to_owned())
    );
    replica.client().insert(600, json!([3])).unwrap();
    assert_eq!(ids(&replica.client().tuples(600)), [3]);

    replica.configure("read_only", false);
    replica.wait_until_running();
    replica.client().fill([2]);
}

#[test]
fn fresh_nodes_with_one_list_form_one_full_mesh_and_all_write() {
    let mut nodes = [(); 3].map(|()| Server::lycosa());
    let list = uris(&nodes.each_ref());
    for node in &mut nodes {
        node.set("replication", list.clone());
        node.spawn();
    }
    nodes.iter_mut().for_each(Server::wait_until_loaded);
    nodes.iter().for_each(Server::wait_until_running);
    assert_eq!(nodes.iter().map(|node| node.logged("founding")).sum::<usize>(), 1);
    nodes[0].client().create_space(SPACE, json!({}));
    converged(&nodes.each_ref());

    let loads = [0, 1, 2].map(|lane| Load::start(&nodes[lane], lane as u64));
    loads.iter().for_each(|load| load.wait_for_more(2000));
    let written: Vec<_> = loads.into_iter().flat_map(Load::finish).collect();
    assert_eq!(ids(&converged(&nodes.each_ref())), written);

    nodes.iter_mut().for_each(Server::stop);
    nodes.iter_mut().for_each(Server::start);
    nodes.iter().for_each(Server::wait_until_running);
    assert_eq!(ids(&converged(&nodes.each_ref())), written);
}

#[test]
fn rows_and_schema_changes_flow_down_a_cascade_and_between_two_masters() {
    let mut a = Server::lycosa().with_space();
    let mut b = Server::lycosa().following(&[&a]).started();
    mesh([&mut a, &mut b]);
    let c = Server::lycosa().following(&[&b]).started();
    a.client().fill(1..=3);
    converged(&[&a, &b]);
    b.client().insert(288, json!([SPACE, 1, "name", "tree", {}, [[1, "string"]]])).unwrap();
    converged(&[&a, &b]);
    let update = json!({"16": SPACE, "17": 1, "32": ["row 2"], "33": [["=", 1, "a"]]});
    a.client().request(client::UPDATE, update).unwrap();
    converged(&[&a, &b, &c]);
    assert_eq!(ids(&c.client().select(SPACE, 1, 2, json!([])).unwrap()), [2, 1, 3]);
}

#[test]
fn one_reachable_member_is_enough_to_join() {
    let master = Server::lycosa().with_space();
    let replica =
        Server::lycosa().with("replication", [unused_address(), master.uri()].to_vec()).started();
    replica.wait_until_running();
    assert_eq!(replica.info()["replication_unidentified"][0]["status"], "disconnected");
}

#[test]
fn an_emptied_member_joins_again_even_if_its_only_peer_has_just_restarted() {
    let uuid = "aaaaaaaa-0000-4000-8000-000000000002";
    let mut a = Server::lycosa().with_space();
    let mut b = Server::lycosa().with("instance_uuid", uuid).following(&[&a]).started();
    mesh([&mut a, &mut b]);
    b.client().fill([1]);
    converged(&[&a, &b]);
    b.stop();
    fs::remove_dir_all(b.data_dir()).unwrap();
    a.restart();
    b.start();
    b.wait_until_running();
    b.client().fill([2]);
    assert_eq!((converged(&[&a, &b]).len(), &b.info()["id"]), (2, &json!(2)));
}

#[test]
fn a_replica_reconnects_after_its_master_is_killed_or_falls_silent() {
    let mut master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    master.kill();
    assert_eq!(replica.wait_for_upstream(1, "disconnected")["lag"], Json::Null);
    master.start();
    replica.wait_for_upstream(1, "follow");

    master.signal(Signal::STOP);
    assert_has(replica.wait_for_upstream(1, "disconnected")["message"].to_string(), "timed out");
    assert_eq!(replica.info()["status"], "running", "losing a link later makes no orphan");
    master.signal(Signal::CONT);
    master.client().fill([1]);
    assert_eq!(converged(&[&master, &replica]).len(), 1);
}

#[test]
fn a_frozen_replica_is_dropped_holds_up_no_writer_and_catches_up() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    replica.signal(Signal::STOP);
    master.client().fill(0..20_000);
    wait_until("the relay to give up", || master.link(2)["downstream"]["status"] == "stopped");
    replica.signal(Signal::CONT);
    assert_eq!(converged(&[&master, &replica]).len(), 20_000);
}

#[test]
fn heartbeats_and_acknowledgements_keep_an_idle_link_alive() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    // Six heartbeats span more than the four periods after which a silent link is dropped.
    let (mut heartbeats, mut last_idle) = (0, 0.0);
    wait_until("six heartbeats", || {
        let idle = replica.link(1)["upstream"]["idle"].as_f64().unwrap();
        heartbeats += u32::from(idle < std::mem::replace(&mut last_idle, idle));
        heartbeats == 6
    });
    assert_eq!((master.logged("a relay ended"), replica.logged("no connection")), (0, 0));
}

#[test]
fn a_conflict_stops_the_link_until_it_is_resolved_or_skipped() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.wait_until_running();
    for id in [1, 2] {
        replica.client().insert(SPACE, json!([id, "mine"])).unwrap();
    }
    master.client().fill(1..=3);
    let message = replica.wait_for_upstream(1, "stopped")["message"].to_string();
    assert_has(message, r#"old tuple - [1, \"mine\"] and new tuple - [1, \"row 1\"]"#);
    assert_eq!(ids(&replica.tuples()), [1, 2], "nothing after the conflict is applied");

    replica.client().delete(SPACE, json!([1])).unwrap();
    replica.configure("replication_skip_conflict", true);
    replica.configure("replication", master.uri());
    replica.wait_for_upstream(1, "follow");
    replica.set("replication_skip_conflict", false);
    replica.restart();
    replica.wait_for_upstream(1, "follow");
    assert_eq!(replica.tuples(), [json!([1, "row 1"]), json!([2, "mine"]), json!([3, "row 3"])]);
}

#[test]
fn a_user_with_the_role_replication_may_follow_and_others_are_told_why_not() {
    let master = Server::lycosa().with_space();
    let mut admin = master.client();
    admin.insert(304, json!([32, 1, "repl", "user", {"chap-sha1": password_hash("pw")}])).unwrap();
    admin.insert(312, json!([1, 32, "universe", 0, 24])).unwrap();
    let mut replica = Server::lycosa().with("replication", format!("repl:pw@{}", master.address));
    replica.spawn();
    wait_until("the refusal", || {
        replica.logged("Read access to universe '' is denied for user 'repl'") > 0
    });
    admin.insert(312, json!([1, 32, "role", 3, 4])).unwrap();
    replica.wait_until_loaded();
    replica.wait_for_upstream(1, "follow");
}

#[test]
fn nodes_of_different_replica_sets_exchange_nothing() {
    let (mut a, b) = (Server::lycosa().with_space(), Server::lycosa().with_space());
    b.client().fill(1..=5);
    a.configure("replication", b.uri());
    let link = a.info()["replication_unidentified"][0].clone();
    assert_eq!(link["status"], "stopped");
    assert_has(link["message"].to_string(), "Replica set UUID mismatch");
    a.client().fill([9]);
    assert_eq!(ids(&a.tuples()), [9]);
}

#[test]
fn a_member_that_is_deleted_from_the_cluster_turns_read_only_and_says_so() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    assert_eq!(master.client().delete(320, json!([1])).unwrap_err().0, 128);
    master.client().delete(320, json!([2])).unwrap();
    converged(&[&master, &replica]);
    replica.restart();
    assert_has(
        replica.client().insert(SPACE, json!([1])).unwrap_err().1,
        "it was deleted from _cluster",
    );
}

#[test]
fn starts_that_fail_after_registration_use_up_one_id_between_them() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa()
        .with("replicaset_uuid", "aaaaaaaa-0000-4000-8000-000000000001")
        .following(&[&master]);
    (0..3).for_each(|_| assert_has(replica.fail_to_start(), "Replica set UUID mismatch"));
    replica.set("replicaset_uuid", "");
    replica.start();
    assert_eq!(ids(&master.client().tuples(320)), [1, 2]);
}
