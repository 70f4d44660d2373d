//! A gap in a peer's WAL is retried, never fatal and never skipped.

use std::fs;
use std::path::PathBuf;

use crate::support::server::{Program, uris};
use crate::support::*;

#[track_caller]
pub fn assert_retries_at_gap(follower: &Server, peer: u32, text: &str) {
    let has_gap = |upstream: &Json| {
        upstream["status"] == "loading"
            && upstream["message"].as_str().is_some_and(|message| message.contains(text))
    };
    wait_until(&format!("the link to report {text:?}"), || {
        has_gap(&follower.link(peer)["upstream"])
    });
    // Each attempt hears from the peer, and so sets `idle` back.
    let mut longest = 0.0;
    wait_until("another attempt", || {
        let idle = follower.link(peer)["upstream"]["idle"].as_f64().unwrap();
        idle < std::mem::replace(&mut longest, idle)
    });
}

/// The replica is stopped, and lacks row 1, whose xlog the master has been robbed of. Returns the
/// file's name and content too.
pub fn master_without_an_xlog(
    master: Program,
    replica: Program,
) -> (Server, Server, (PathBuf, Vec<u8>)) {
    let master = Server::new(master).with("wal_max_size", 2).with_space();
    let mut replica =
        Server::new(replica).following(&[&master]).with("replication_connect_quorum", 0).started();
    converged(&[&master, &replica]);
    replica.stop();
    master.client().fill([1]);
    let has_row =
        |xlog: &&PathBuf| fs::read(xlog).unwrap().windows(5).any(|bytes| bytes == b"row 1");
    let xlog = master.files("xlog").iter().find(has_row).unwrap().clone();
    (2..=3).for_each(|id| master.client().fill([id]));
    let content = fs::read(&xlog).unwrap();
    fs::remove_file(&xlog).unwrap();
    (master, replica, (xlog, content))
}

#[test]
fn a_gap_in_a_newer_peers_wal_is_retried_until_another_peer_fills_it() {
    let a = Server::lycosa().with_space();
    let mut b = Server::lycosa().with("replication_rejoin_delay", 3600).following(&[&a]).started();
    converged(&[&a, &b]);
    b.configure("replication", json!([]));
    let c = Server::lycosa().following(&[&a]).started();
    let (behind, ahead) = (b.vclock()["1"], c.vclock()["1"]);
    assert_eq!(behind + 1, ahead, "the row that B lacks is the one that registered C");

    b.configure("replication", c.uri());
    let text = format!(
        "Missing .xlog file between LSN {behind} {{1: {behind}}} and {ahead} {{1: {ahead}}}"
    );
    assert_retries_at_gap(&b, 3, &text);
    assert_eq!(b.vclock()["1"], behind);

    b.configure("replication", uris(&[&a, &c]));
    assert_eq!(b.wait_for_upstream(3, "follow")["message"], Json::Null);
    c.client().fill([1]);
    assert_eq!(converged(&[&b, &c]).len(), 1);
}

#[test]
fn a_deleted_xlog_is_retried_until_it_is_put_back() {
    let (master, mut replica, (xlog, content)) =
        master_without_an_xlog(Program::Lycosa, Program::Lycosa);
    replica.start();
    assert_retries_at_gap(&replica, 1, "Missing .xlog file between LSN");
    assert_eq!(replica.tuples().len(), 0);

    fs::write(xlog, content).unwrap();
    replica.wait_for_upstream(1, "follow");
    assert_eq!(converged(&[&master, &replica]).len(), 3);
}

#[test]
fn force_recovery_on_the_master_never_makes_its_relay_skip_a_gap() {
    let (mut master, mut replica, _) = master_without_an_xlog(Program::Lycosa, Program::Lycosa);
    master.stop();
    assert_has(master.fail_to_start(), "Missing .xlog file between LSN");
    master.set("force_recovery", true);
    master.start();
    assert_eq!(ids(&master.tuples()), [2, 3]);

    replica.start();
    assert_retries_at_gap(&replica, 1, "Missing .xlog file between LSN");
    assert_eq!(replica.tuples().len(), 0);
}

#[test]
fn a_damaged_block_is_a_gap_too_even_after_a_forced_recovery() {
    let mut master = Server::lycosa().with("force_recovery", true).with_space();
    let mut replica = Server::lycosa().following(&[&master]).started();
    replica.stop();
    (1..=3).for_each(|id| master.client().fill([id]));
    master.kill();
    master.remove_redo_file();
    let xlog = master.files("xlog").pop().unwrap();
    let mut content = fs::read(&xlog).unwrap();
    let at = content.windows(5).position(|bytes| bytes == b"row 2").unwrap();
    content[at] ^= 1;
    fs::write(xlog, content).unwrap();
    master.start();
    assert_eq!(ids(&master.tuples()), [1, 3]);

    replica.start();
    assert_retries_at_gap(&replica, 1, "Missing .xlog file between LSN");
    assert_eq!(ids(&replica.tuples()), [1]);
}
