//! A master that was forced to write after losing rows is found out, whatever the vclocks say.

use crate::own_rows::lose_rows;
use crate::support::server::Program;
use crate::support::*;

/// A has lost the rows 1 to 5, which B holds, and has written `rewrite` in their place. B is stopped.
/// Also returns the first LSN that was used twice.
pub fn fork(
    a: Program,
    b: Program,
    rewrite: impl IntoIterator<Item = u64>,
) -> (Server, Server, u64) {
    let (a, b) = (Server::new(a), Server::new(b));
    let mut a = a
        .with("replication_connect_quorum", 0)
        .with("replication_connect_timeout", 0.1)
        .with_space();
    let mut b = b.with("replication_connect_quorum", 0).following(&[&a]).started();
    mesh([&mut a, &mut b]);
    a.snapshot();
    let first = a.vclock()["1"] + 1;
    a.client().fill(1..=5);
    converged(&[&a, &b]);
    b.stop();
    a.kill();
    lose_rows(&a);
    a.start();
    a.wait_until_writable();
    a.client().fill(rewrite);
    (a, b, first)
}

#[track_caller]
fn assert_shows_fork(link: Json, first: u64) {
    assert_eq!(link["position"]["origin"], 1, "{link}");
    assert!((first..first + 5).contains(&link["position"]["lsn"].as_u64().unwrap()), "{link}");
    assert_has(link["remedy"].to_string(), "lycosa rejoin");
    assert_has(link["message"].to_string(), "have diverged at LSN");
}

/// Fewer rows, as many, and more.
const REWRITES: [std::ops::Range<u64>; 3] = [100..102, 100..105, 100..107];

#[test]
fn both_ends_show_it_and_take_no_row_of_each_other_whatever_the_vclocks_and_through_restarts() {
    for rewrite in REWRITES {
        let (mut a, mut b, first) = fork(Program::Lycosa, Program::Lycosa, rewrite.clone());
        b.start();
        for _ in 0..2 {
            assert_shows_fork(a.wait_for_upstream(2, "diverged"), first);
            assert_shows_fork(b.wait_for_upstream(1, "diverged"), first);
            assert_eq!(a.info()["ro"], rewrite.end < 105, "read-only while the peer is ahead");
            assert_eq!(
                (ids(&a.tuples()), ids(&b.tuples())),
                (rewrite.clone().collect(), (1..=5).collect())
            );
            a.restart();
            b.restart();
        }
    }
}

#[test]
fn it_is_found_when_the_last_rows_have_the_same_content_and_when_no_xlog_has_them_any_more() {
    let (mut a, mut b, first) = fork(Program::Lycosa, Program::Lycosa, [100, 101, 102, 103, 5]);
    let peers = [b.uri(), a.uri()];
    a.stop();
    for (node, peer) in [&mut a, &mut b].into_iter().zip(peers) {
        node.set("replication", json!([]));
        node.start();
        node.snapshot();
        node.stop();
        node.files("xlog").iter().for_each(|xlog| std::fs::remove_file(xlog).unwrap());
        node.set("replication", peer);
    }
    [&mut a, &mut b].into_iter().for_each(Server::start);
    assert_eq!(a.vclock(), b.vclock());
    assert_shows_fork(a.wait_for_upstream(2, "diverged"), first);
    assert_shows_fork(b.wait_for_upstream(1, "diverged"), first);
}

#[test]
fn a_forked_node_that_is_behind_its_peers_wal_does_not_give_up_its_rows() {
    let (mut a, mut b, first) = fork(Program::Lycosa, Program::Lycosa, 100..102);
    a.stop();
    b.set("replication", json!([]));
    b.start();
    crate::rejoin::outrun_with(&mut b, [50, 51]);
    a.set("replication_rejoin_delay", 0);
    a.start();
    assert_shows_fork(a.wait_for_upstream(2, "diverged"), first);
    assert_eq!(ids(&a.tuples()), [100, 101]);
    b.configure("replication", a.uri());
    assert_shows_fork(b.wait_for_upstream(1, "diverged"), first);
}

#[test]
fn either_side_can_give_way_while_it_runs_and_keeps_its_old_files() {
    for (rewrite, a_gives_way) in REWRITES.into_iter().zip([true, false, true]) {
        let (a, mut b, _) = fork(Program::Lycosa, Program::Lycosa, rewrite.clone());
        b.start();
        a.wait_for_upstream(2, "diverged");
        b.wait_for_upstream(1, "diverged");
        let (loser, kept) = if a_gives_way { (&a, 1..6) } else { (&b, rewrite) };
        loser.client().call("box.ctl.rejoin", json!([])).unwrap();
        a.wait_for_upstream(2, "follow");
        b.wait_for_upstream(1, "follow");
        a.wait_until_writable();
        a.client().fill([200]);
        assert_eq!(ids(&converged(&[&a, &b])), Vec::from_iter(kept.chain([200])));
        assert!(loser.data_dir().join("before-rejoin-1").is_dir());
    }
}

#[test]
fn emptying_one_side_ends_it_too() {
    let (a, mut b, _) = fork(Program::Lycosa, Program::Lycosa, 100..102);
    b.start();
    a.wait_for_upstream(2, "diverged");
    assert_eq!(a.info()["ro_reason"], "diverged");
    b.set("instance_uuid", b.info()["uuid"].clone());
    b.stop();
    b.empty_directory();
    b.start();
    a.wait_for_upstream(2, "follow");
    a.client().fill([102]);
    assert_eq!(ids(&converged(&[&a, &b])), [100, 101, 102]);
}

#[test]
fn an_operator_can_accept_it_and_mend_the_data_by_hand() {
    let (mut a, mut b, _) = fork(Program::Lycosa, Program::Lycosa, 100..105);
    b.start();
    a.wait_for_upstream(2, "diverged");
    b.wait_for_upstream(1, "diverged");
    assert_eq!(a.client().call("box.ctl.resume", json!([{"accept": true}])).unwrap_err().0, 1);
    for node in [&a, &b] {
        node.client().call("box.ctl.resume", json!([{"accept_divergence": true}])).unwrap();
    }
    a.restart();
    a.wait_for_upstream(2, "follow");
    (1..=5).chain(100..105).for_each(|id| _ = a.client().delete(SPACE, json!([id])).unwrap());
    assert_eq!(converged(&[&a, &b]).len(), 0);
}

#[test]
fn a_reader_may_start_at_a_position_that_it_was_only_told_of() {
    let mut master = Server::lycosa().with_space();
    master.restart();
    master.client().fill([1]);
    let (mut reader, reader_uuid) = (master.client(), "aaaaaaaa-0000-4000-8000-000000000001");
    let request = json!({"36": reader_uuid, "38": master.vclock(), "80": true});
    reader.request(client::SUBSCRIBE, request).unwrap();
    assert!(reader.receive().unwrap().outcome().is_ok());
}

pub fn lycosa_finds_that_it_has_forked_from_tarantool(tarantool: Program) {
    for rewrite in REWRITES {
        let (mut a, mut b, first) = fork(Program::Lycosa, tarantool.clone(), rewrite.clone());
        // So that only comparing rows can tell.
        a.restart();
        b.start();
        assert_shows_fork(a.wait_for_upstream(2, "diverged"), first);
        a.restart();
        assert_shows_fork(a.wait_for_upstream(2, "diverged"), first);
        assert_eq!(ids(&a.tuples()), Vec::from_iter(rewrite));
    }
}

pub fn lycosa_finds_that_tarantool_has_forked(tarantool: Program) {
    for rewrite in REWRITES {
        let (_a, mut b, first) = fork(tarantool.clone(), Program::Lycosa, rewrite);
        b.start();
        assert_shows_fork(b.wait_for_upstream(1, "diverged"), first);
        assert_eq!(ids(&b.tuples()), Vec::from_iter(1..=5));
    }
}

/// The Tarantool is behind, and takes B's later rows before B looks. Its last row then matches. Gives B, the
/// Tarantool and the first LSN that was used twice.
pub fn splice(tarantool: Program) -> (Server, Server, u64) {
    let mut a = Server::lycosa().with("replication_connect_quorum", 0).with_space();
    let mut b = Server::lycosa().with("replication_connect_quorum", 0).following(&[&a]).started();
    let mut third =
        Server::new(tarantool).with("replication_connect_quorum", 0).following(&[&a]).started();
    third.set("replication_connect_timeout", 0.1);
    converged(&[&a, &b, &third]);
    third.stop();
    a.snapshot();
    let first = a.vclock()["1"] + 1;
    a.client().fill(1..=5);
    converged(&[&a, &b]);
    b.configure("replication", json!([]));
    a.kill();
    lose_rows(&a);
    a.start();
    a.client().fill(100..102);
    third.start();
    converged(&[&a, &third]);
    a.stop();
    third.configure("replication", b.uri());
    wait_until("the splice", || ids(&third.tuples()) == [3, 4, 5, 100, 101]);
    (b, third, first)
}

pub fn a_fork_is_found_in_a_tarantool_that_has_spliced_both_sides(tarantool: Program) {
    let (mut b, third, first) = splice(tarantool);
    b.configure("replication", third.uri());
    assert_shows_fork(b.wait_for_upstream(3, "diverged"), first);
    b.restart();
    assert_shows_fork(b.wait_for_upstream(3, "diverged"), first);
}

pub fn a_forked_master_refuses_a_replica_that_it_does_not_follow(replica: Program) {
    let (mut a, mut b, first) = fork(Program::Lycosa, replica, 100..107);
    a.configure("replication", json!([]));
    b.start();
    assert_shows_fork(a.wait_for_downstream(2, "diverged"), first);
    assert_eq!(ids(&b.tuples()), Vec::from_iter(1..=5));
}

#[test]
fn a_forked_master_refuses_a_lycosa_replica_that_it_does_not_follow() {
    a_forked_master_refuses_a_replica_that_it_does_not_follow(Program::Lycosa);
}

pub fn comparing_rows_with_tarantool_raises_no_false_alarm(tarantool: Program) {
    let mut theirs = Server::new(tarantool).with_space();
    let mut ours = Server::lycosa().following(&[&theirs]).started();
    mesh([&mut theirs, &mut ours]);
    theirs.client().eval("box.space.s512:create_index('text', {parts = {2, 'string'}})");
    for last_row in [
        "box.begin() s:insert{1, 'a', 0} s:insert{2, 'b', 0} box.commit()",
        "s.index.text:update('a', {{'+', 3, 1}})",
        "s:upsert({1, 'a', 0}, {{'+', 3, 1}})",
        "s.index.text:delete('b')",
        "s:delete(99)",
        "s:truncate()",
    ] {
        theirs.client().eval(&format!("local s = box.space.s512 {last_row}"));
        converged(&[&theirs, &ours]);
        ours.client().upsert(SPACE, json!([7, "c", 0]), json!([["+", 2, 1]])).unwrap();
        converged(&[&theirs, &ours]);
        ours.restart();
        ours.wait_for_upstream(1, "follow");
    }
    assert_eq!(ours.logged("diverged"), 0);
}
