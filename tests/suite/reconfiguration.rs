//! Reconfiguring keeps working links.

use crate::support::load::Load;
use crate::support::server::{PASSWORD, Program, unused_address, uris};
use crate::support::*;

/// Changes the replica's list in every way that keeps the master on it, under load.
pub fn change_the_list_around(master: &Server, replica: &mut Server) {
    replica.wait_for_upstream(1, "follow");
    let load = Load::start(master, 0);
    let (theirs, own, dead) = (master.uri(), replica.uri(), unused_address());
    let respelt = format!("admin:{PASSWORD}@{}", master.address.replace(':', ":0"));
    let as_another_user = format!("guest:@{}", master.address);
    let lists: [&[&String]; 8] = [
        &[&theirs, &own],
        &[&own, &theirs],
        &[&dead, &theirs, &own],
        &[&theirs],
        &[&as_another_user],
        &[&theirs, &as_another_user],
        &[&own, &respelt],
        &[&theirs],
    ];
    for list in lists {
        replica.configure("replication", json!(list));
        let info = replica.info();
        assert_eq!(info["replication"]["1"]["upstream"]["status"], "follow", "{list:?}");
        assert_eq!((&info["status"], &info["ro"]), (&json!("running"), &json!(false)));
        load.wait_for_more(100);
    }
    let written = load.finish();
    assert_eq!(ids(&converged(&[master, replica])), written);
    assert_eq!(
        replica.logged(&format!("following {}", theirs.replace(&format!(":{PASSWORD}"), ""))),
        1
    );
    assert_eq!(replica.logged("duplicate connection"), 0);
}

#[test]
fn reconfiguring_keeps_a_working_link_untouched() {
    let master = Server::lycosa().with_space();
    let mut replica = Server::new(Program::Lycosa).following(&[&master]).started();
    change_the_list_around(&master, &mut replica);
    assert_eq!((master.logged("a replica subscribed"), master.logged("a relay ended")), (1, 0));
}

#[test]
fn reconfiguring_closes_removed_peers_and_opens_new_ones() {
    let a = Server::lycosa().with_space();
    let b = Server::lycosa().following(&[&a]).started();
    let mut c = Server::lycosa().following(&[&a]).started();
    c.wait_for_upstream(1, "follow");
    wait_until("the relay", || a.link(3)["downstream"]["status"] == "follow");

    c.configure("replication", uris(&[&b]));
    assert_eq!(c.link(1)["upstream"], Json::Null);
    c.wait_for_upstream(2, "follow");
    wait_until("the old relay to end", || a.link(3)["downstream"]["status"] == "stopped");
    a.client().fill(1..=5);
    assert_eq!(converged(&[&a, &b, &c]).len(), 5);
}

#[test]
fn a_refused_change_changes_nothing() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    replica.wait_until_running();
    for (change, code, text) in [
        (
            json!({"read_only": true, "replication": "nowhere"}),
            59,
            "Incorrect value for option 'replication'",
        ),
        (
            json!({"read_only": true, "wal_mode": "none"}),
            58,
            "Can't set option 'wal_mode' dynamically",
        ),
        (json!({"read_only": true, "replicatoin": []}), 59, "did you mean 'replication'?"),
    ] {
        let refusal = replica.client().call("box.cfg", json!([change])).unwrap_err();
        assert_eq!(refusal.0, code);
        assert_has(refusal.1, text);
    }
    assert_eq!(replica.info()["ro"], false);
    assert_eq!(replica.link(1)["upstream"]["status"], "follow");
}

#[test]
fn an_operator_can_correct_the_list_of_a_node_that_waits_to_join() {
    let master = Server::lycosa().with_space();
    let dead = unused_address();
    let mut replica = Server::lycosa().with("replication", dead.clone());
    replica.spawn();
    let mut operator = replica.operator();
    let mut details = || operator.call("box.info", json!([])).unwrap()["ro_details"].to_string();
    wait_until("the node to say what it waits for", || {
        details().contains(&format!("waiting for {dead}"))
    });
    let refusal = Client::connect(&replica.address).unwrap().log_in("admin", PASSWORD).unwrap_err();
    assert_eq!(refusal, (116, "Instance bootstrap hasn't finished yet".to_owned()));

    operator.call("box.cfg", json!([{"replication": master.uri()}])).unwrap();
    replica.wait_until_loaded();
    replica.wait_for_upstream(1, "follow");
}
