//! A master gets its own lost rows back.

use std::fs;

use crate::support::client::SUBSCRIBE;
use crate::support::proxy::Proxy;
use crate::support::server::Program;
use crate::support::*;

/// A and B follow each other. A has written rows 1 to 10 into an xlog of their own, and B has them.
pub fn pair_with_shared_rows(b: Program) -> (Server, Server) {
    let mut a = Server::lycosa().with_space();
    let mut b = Server::new(b).following(&[&a]).started();
    mesh([&mut a, &mut b]);
    a.snapshot();
    a.client().fill(1..=10);
    converged(&[&a, &b]);
    (a, b)
}

/// Removes the xlog that the last checkpoint started.
pub fn lose_rows(a: &Server) {
    a.remove_redo_file();
    fs::remove_file(a.files("snap").last().unwrap().with_extension("xlog")).unwrap();
}

/// Writes from the first moment that A allows it, and checks that the rows were back by then.
pub fn assert_rows_return_before_a_write(a: &mut Server, b: &Server) {
    a.start();
    let mut client = a.client();
    let mut insert =
        || client.insert(SPACE, json!([11])).inspect_err(|(code, _)| assert_eq!(*code, 7));
    wait_until("a write to be accepted", || insert().is_ok());
    assert_eq!(ids(&client.tuples(SPACE)), Vec::from_iter(1..=11));
    assert_eq!(converged(&[a, b]).len(), 11);
}

#[test]
fn a_stopped_master_gets_its_own_lost_rows_back_before_it_accepts_a_write() {
    let (mut a, b) = pair_with_shared_rows(Program::Lycosa);
    a.stop();
    lose_rows(&a);
    assert_rows_return_before_a_write(&mut a, &b);
    a.restart();
    assert_eq!(a.tuples().len(), 11);
    assert_eq!(a.files("missing"), Vec::<std::path::PathBuf>::new());
}

#[test]
fn a_master_that_lost_every_xlog_gets_its_schema_and_its_members_back_too() {
    let mut a = Server::lycosa().with_space();
    let mut b = Server::lycosa().following(&[&a]).started();
    // Otherwise A would need rows from before B joined, which B has only in its snapshot.
    a.snapshot();
    mesh([&mut a, &mut b]);
    let c = Server::lycosa().following(&[&a]).started();
    a.client().create_space(600, json!({}));
    a.client().fill(1..=10);
    converged(&[&a, &b]);
    a.kill();
    a.files("xlog").iter().for_each(|xlog| fs::remove_file(xlog).unwrap());
    assert_rows_return_before_a_write(&mut a, &b);
    assert_eq!(a.client().tuples(600).len(), 0);
    converged(&[&a, &c]);
}

/// A's lost rows are still on their way to B when A returns and asks B what it has.
pub fn assert_a_backlog_is_waited_for(b: Program) {
    let mut a = Server::lycosa().with("replication_timeout", 2).with_space();
    let proxy = Proxy::to(&a);
    let b =
        Server::new(b).with("replication_timeout", 2).with("replication", proxy.uri()).started();
    a.configure("replication", b.uri());
    b.wait_for_upstream(1, "follow");
    a.snapshot();

    let held = proxy.hold();
    a.client().fill(1..=10);
    // A clean stop sends the relay's last rows. The xlog that would prove the loss goes too.
    a.stop();
    lose_rows(&a);
    fs::remove_file(a.files("xlog").pop().unwrap()).unwrap();
    a.start();
    wait_until("the subscription", || a.link(2)["upstream"]["lag"].is_f64());
    assert_eq!((b.tuples().len(), &a.info()["status"]), (0, &json!("orphan")));

    drop(held);
    a.wait_until_running();
    a.client().fill([11]);
    assert_eq!(ids(&converged(&[&a, &b])), Vec::from_iter(1..=11));
}

#[test]
fn a_master_waits_for_the_rows_that_its_peer_has_received_but_not_yet_applied() {
    assert_a_backlog_is_waited_for(Program::Lycosa);
}

#[test]
fn a_master_gets_its_rows_back_even_if_a_later_xlog_survived() {
    let (mut a, b) = pair_with_shared_rows(Program::Lycosa);
    a.restart();
    b.client().create_space(600, json!({}));
    converged(&[&a, &b]);
    a.stop();
    lose_rows(&a);
    assert_rows_return_before_a_write(&mut a, &b);
    assert_eq!((a.client().tuples(600).len(), a.files("aside").len()), (0, 1));
}

#[test]
fn a_restarted_master_stays_read_only_while_the_peer_that_may_hold_its_rows_is_down() {
    let (mut a, mut b) = pair_with_shared_rows(Program::Lycosa);
    b.stop();
    a.kill();
    lose_rows(&a);
    a.start();
    wait_until("the link to fail", || {
        a.info()["replication_unidentified"][0]["status"] == "disconnected"
    });
    assert_eq!((&a.info()["status"], &a.info()["ro_reason"]), (&json!("orphan"), &json!("orphan")));
    assert_has(a.client().insert(SPACE, json!([11])).unwrap_err().1, "it is an orphan");

    b.start();
    a.wait_until_running();
    assert_eq!(a.tuples().len(), 10);
}

#[test]
fn a_master_stops_writing_when_a_replica_turns_out_to_hold_rows_that_it_lost() {
    let mut a = Server::lycosa().with_space();
    let b = Server::lycosa().following(&[&a]).started();
    a.snapshot();
    a.client().fill(1..=10);
    converged(&[&a, &b]);
    a.kill();
    lose_rows(&a);
    a.start();
    wait_until("the replica to be heard", || a.info()["ro"] == true);
    assert_has(
        a.client().insert(SPACE, json!([11])).unwrap_err().1,
        "will send them if it is in 'replication'",
    );

    a.configure("replication", b.uri());
    a.wait_until_running();
    assert_eq!(a.tuples().len(), 10);
}

#[test]
fn a_master_stops_writing_when_a_replica_is_ahead_whose_very_registration_it_has_lost() {
    let mut a = Server::lycosa().with_space();
    a.snapshot();
    let b = Server::lycosa().following(&[&a]).started();
    a.kill();
    lose_rows(&a);
    a.start();
    wait_until("the replica to be heard", || a.info()["ro"] == true);
    assert_has(a.info()["ro_details"].to_string(), b.info()["uuid"].as_str().unwrap());
}

#[test]
fn a_peers_ballot_alone_stops_a_master_that_is_behind_in_its_own_rows() {
    let (mut a, mut b) = pair_with_shared_rows(Program::Lycosa);
    b.configure("replication", json!([]));
    a.kill();
    lose_rows(&a);
    a.set("replication_connect_quorum", 0);
    a.set("replication", format!("nobody:wrong@{}", b.address));
    a.start();
    wait_until("the ballot to be heard", || a.info()["ro"] == true);
    assert_has(a.info()["ro_details"].to_string(), "once wrote up to");
}

#[test]
fn rows_that_no_peer_holds_keep_the_master_read_only_until_the_operator_accepts_the_loss() {
    let (mut a, mut b) = pair_with_shared_rows(Program::Lycosa);
    b.stop();
    a.client().fill([11]);
    a.stop();
    lose_rows(&a);
    b.start();
    a.start();
    a.wait_for_upstream(2, "follow");
    a.restart();
    a.wait_for_upstream(2, "follow");
    let (marker, refusal) =
        (&a.files("missing")[0], a.client().insert(SPACE, json!([12])).unwrap_err().1);
    assert_has(refusal, &format!("delete {} and restart", marker.display()));

    fs::remove_file(marker).unwrap();
    a.restart();
    a.wait_until_running();
    a.client().fill([12]);
    assert_eq!(converged(&[&a, &b]).len(), 11);
}

#[test]
fn a_relay_sends_a_peer_its_own_rows_up_to_the_subscription_and_none_later() {
    let mut a = Server::lycosa().with_space();
    let mut b = Server::lycosa().following(&[&a]).started();
    mesh([&mut a, &mut b]);
    b.configure("replication", json!([]));
    wait_until("the relay to end", || a.link(2)["downstream"]["status"] == "stopped");
    let (a_lsn, b_uuid) = (a.vclock()["1"], b.info()["uuid"].clone());
    b.client().fill(1..=3);
    converged(&[&a, &b]);

    // The test takes B's place, as a B that has lost the last two of its three rows.
    a.configure("replication_timeout", 60);
    let mut follower = a.client();
    follower.request(SUBSCRIBE, json!({"36": b_uuid, "38": {"1": a_lsn, "2": 1}})).unwrap();
    b.client().fill(4..=6);
    converged(&[&a, &b]);
    a.client().fill([7]);

    let frames = std::iter::repeat_with(|| follower.receive().unwrap().header);
    let rows: Vec<_> = frames
        .filter_map(|header| Some((header["2"].as_u64()?, header["3"].as_u64()?)))
        .take(3)
        .collect();
    assert_eq!(rows, [(2, 2), (2, 3), (1, a_lsn + 1)]);
}
