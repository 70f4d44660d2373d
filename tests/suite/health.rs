//! Health checks and states that must tell the truth.

use crate::monitoring::Site;
use crate::operations::{lycosa_with, succeed};
use crate::support::load::Load;
use crate::support::server::Program;
use crate::support::*;
use crate::wal::limit_the_wal;

#[test]
fn a_node_is_not_writable_while_its_disk_is_full() {
    let (server, site) = Site::with(Server::lycosa());
    let server = server.with_space();
    server.client().fill(0..1000);
    limit_the_wal(&server, Some(0));
    assert_eq!(server.client().insert(SPACE, json!([1000])).unwrap_err().0, 40);
    assert_eq!(site.health(), [200, 200, 503]);
    assert_has(site.get("/health/writable").1, "cannot write its log");
    limit_the_wal(&server, None);
    wait_until("a writable node, with no write to find that out", || site.health() == [200; 3]);
}

#[test]
fn a_node_is_not_writable_while_its_memory_is_full() {
    let (server, site) = Site::with(Server::lycosa().with("memtx_memory", 4 << 20));
    let server = server.with_space();
    let (mut client, text) = (server.client(), "x".repeat(100_000));
    let count = (0..).take_while(|key| client.insert(SPACE, json!([key, text])).is_ok()).count();
    assert_eq!(site.health(), [200, 200, 503]);
    (0..count / 4).for_each(|key| _ = client.delete(SPACE, json!([key])).unwrap());
    assert_eq!(site.health(), [200; 3]);
}

#[test]
fn a_replica_is_not_ready_once_it_cannot_log_in_or_follows_nobody() {
    let mut master = Server::lycosa().with_space();
    assert_eq!(lycosa_with(&["create-user", &master.uri(), "repl"], "pw").0, 0);
    succeed(&["grant", &master.uri(), "repl", "--role", "replication"]);
    let (replica, site) = Site::with(Server::lycosa().with("read_only", true));
    let mut replica = replica.with("replication", format!("repl:pw@{}", master.address)).started();
    wait_until("a ready replica", || site.health() == [200, 200, 503]);
    succeed(&["drop-user", &master.uri(), "repl"]);
    master.restart();
    wait_until("the refusal to show", || site.get("/health/ready").1.contains("refuse its login"));
    replica.configure("replication", master.uri());
    wait_until("a ready replica", || site.health() == [200, 200, 503]);
    replica.configure("replication", json!([]));
    assert_eq!(site.get("/health/ready").0, 503);
}

#[test]
fn a_replica_that_starts_without_its_master_says_that_it_is_an_orphan() {
    let mut master = Server::lycosa().with_space();
    let (replica, site) = Site::with(Server::lycosa().with("read_only", true));
    let mut replica = replica.following(&[&master]).started();
    master.stop();
    replica.restart();
    let (status, text) = site.get("/health/ready");
    assert_eq!(status, 503);
    assert_has(text, "it is an orphan: it has not caught up with its peers");
}

pub fn a_clock_that_is_ahead_keeps_no_node_an_orphan(master: Program) {
    let master = Server::new(master).with_space();
    let mut node = Server::lycosa().with_a_clock_ahead(60).following(&[&master]).started();
    node.restart();
    node.wait_until_writable();
    let load = Load::start(&master, 0);
    node.restart();
    node.wait_until_writable();
    assert!(node.link(1)["upstream"]["lag"].as_f64() >= Some(59.0), "the clock is not ahead");
    load.finish();
}

#[test]
fn a_clock_that_is_ahead_of_lycosas_keeps_no_node_an_orphan() {
    a_clock_that_is_ahead_keeps_no_node_an_orphan(Program::Lycosa);
}
