//! The old and new rows that the log keeps for change streams.

use std::fs;

use crate::support::client::REPLACE;
use crate::support::server::Program;
use crate::support::sites::Sites;
use crate::support::*;
use crate::tail::Tail;

fn position_of(server: &Server) -> String {
    let parts = server.vclock().into_iter().filter(|(id, _)| id != "0");
    Vec::from_iter(parts.map(|(id, lsn)| format!("{id}:{lsn}"))).join(",")
}

fn tail_after(server: &Server, position: &str) -> Tail {
    Tail::start(&[&server.uri(), "--after", position])
}

/// Gives the operation, the old row and the new one of the next transaction's only change.
fn next_change(tail: &mut Tail) -> Json {
    let line = tail.line();
    let [change] = &line["changes"].as_array().unwrap()[..] else { panic!("{line}") };
    json!([change["operation"], change["old"], change["new"]])
}

/// Makes every kind of write, with and without a row to find. Returns the changes that they are.
fn write_every_kind(master: &Server) -> Vec<Json> {
    let (mut client, long) = (master.client(), "x".repeat(1000));
    let replace = |tuple: Json| json!({"16": SPACE, "33": tuple});
    client.insert(SPACE, json!([1, 10])).unwrap();
    client.update(SPACE, json!([1]), json!([["+", 1, 1]])).unwrap();
    client.update(SPACE, json!([2]), json!([["+", 1, 1]])).unwrap();
    client.delete(SPACE, json!([2])).unwrap();
    for _ in 0..2 {
        client.upsert(SPACE, json!([2, 20]), json!([["+", 1, 5]])).unwrap();
    }
    client.request(REPLACE, replace(json!([3, long]))).unwrap();
    client.request(REPLACE, replace(json!([3, 30]))).unwrap();
    client.delete(SPACE, json!([1])).unwrap();
    vec![
        json!(["insert", null, [1, 10]]),
        json!(["replace", [1, 10], [1, 11]]),
        json!(["insert", null, [2, 20]]),
        json!(["replace", [2, 20], [2, 25]]),
        json!(["insert", null, [3, long]]),
        json!(["replace", [3, long], [3, 30]]),
        json!(["delete", [1, 11], null]),
    ]
}

#[track_caller]
fn assert_gives(server: &Server, start: &str, expected: &[Json]) {
    let mut tail = tail_after(server, start);
    assert_eq!(Vec::from_iter(expected.iter().map(|_| next_change(&mut tail))), expected);
}

pub fn every_replica_gives_the_same_old_and_new_rows_after_a_crash(program: Program) {
    let master = Server::new(program).with_space();
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let mut cascaded = Server::lycosa()
        .with("read_only", true)
        .with("replication_anon", true)
        .following(&[&replica])
        .started();
    converged(&[&master, &replica, &cascaded]);
    let start = position_of(&master);
    let expected = write_every_kind(&master);
    converged(&[&master, &replica, &cascaded]);
    cascaded.kill();
    cascaded.start();
    assert_gives(&replica, &start, &expected);
    assert_gives(&cascaded, &start, &expected);
    if matches!(master.program, Program::Lycosa) {
        assert_gives(&master, &start, &expected);
    }
}

#[test]
fn behind_lycosa_every_replica_gives_the_same_old_and_new_rows_after_a_crash() {
    every_replica_gives_the_same_old_and_new_rows_after_a_crash(Program::Lycosa);
}

pub fn tarantool_opens_and_serves_a_log_with_old_rows_and_a_stream_ends_at_its_rows(
    program: Program,
) {
    let mut node = Server::lycosa().with_space();
    let start = position_of(&node);
    let expected = write_every_kind(&node);
    let rows = node.tuples();
    node.stop();
    let ours = std::mem::replace(&mut node.program, program);
    node.start();
    node.wait_until_writable();
    assert_eq!(node.tuples(), rows);
    let mut tail = tail_after(&node, &start);
    let operations = [(); 3].map(|()| next_change(&mut tail)[0].clone());
    assert_eq!(operations, ["insert", "update", "update"]);
    drop(tail);
    node.client().update(SPACE, json!([2]), json!([["=", 1, 0]])).unwrap();
    node.stop();
    node.program = ours;
    node.start();
    let mut tail = tail_after(&node, &start);
    expected.iter().for_each(|change| assert_eq!(next_change(&mut tail), *change));
    assert_has(tail.last_words(), "no old row for the next change to 's512': Tarantool or");
}

#[test]
fn a_space_that_opts_out_logs_no_old_row_and_a_stream_does_not_change_its_form_there() {
    let mut node = Server::lycosa().with_space();
    let (start, secret) = (position_of(&node), "an old value that differs at both ends");
    node.put(json!([1, secret]));
    node.set("wal_without_old_rows", json!(["s512"]));
    node.restart();
    let opted_out = position_of(&node);
    node.client().update(SPACE, json!([1]), json!([["=", 1, 0]])).unwrap();
    let newest = fs::read(node.files("xlog").last().unwrap()).unwrap();
    assert!(!String::from_utf8_lossy(&newest).contains(secret));
    let mut tail = tail_after(&node, &start);
    assert_eq!(next_change(&mut tail), json!(["insert", null, [1, secret]]));
    assert_has(tail.last_words(), "wal_without_old_rows");

    node.unset("wal_without_old_rows");
    node.restart();
    node.client().update(SPACE, json!([1]), json!([["=", 1, 1]])).unwrap();
    assert_gives(
        &node,
        &opted_out,
        &[json!(["update", null, null]), json!(["update", null, null])],
    );
}

#[test]
fn each_of_two_masters_gives_the_rows_that_a_crossing_write_has_met_there() {
    let sites = Sites::of_lycosa(|node| node);
    sites.a.put(json!([1, 0, 0]));
    sites.cut();
    let start = position_of(&sites.a);
    sites.a.client().update(SPACE, json!([1]), json!([["=", 1, "a"]])).unwrap();
    sites.b.client().update(SPACE, json!([1]), json!([["=", 2, "b"]])).unwrap();
    sites.heal();
    for (node, own) in [(&sites.a, json!([1, "a", 0])), (&sites.b, json!([1, 0, "b"]))] {
        let (first, both) = (json!([1, 0, 0]), json!([1, "a", "b"]));
        assert_gives(
            node,
            &start,
            &[json!(["replace", first, own]), json!(["replace", own, both])],
        );
    }
}

#[test]
fn a_replica_catches_up_on_short_updates_of_a_large_tuple_with_all_their_old_rows() {
    let master = Server::lycosa().with("wal_without_old_rows", ["s512"]).with_space();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    master.put(json!([1, 0, "x".repeat(1_000_000)]));
    converged(&[&master, &replica]);
    replica.stop();
    let mut client = master.client();
    // They make more rows than a replica logs at once.
    let mut add = || client.update(SPACE, json!([1]), json!([["+", 1, 1]])).map(drop).unwrap();
    (0..79).for_each(|_| add());
    let before_last = position_of(&master);
    add();
    replica.start();
    converged(&[&master, &replica]);
    let change = next_change(&mut tail_after(&replica, &before_last));
    assert_eq!([&change[1][1], &change[2][1]], [79, 80]);
}

#[test]
fn old_rows_do_not_count_towards_the_size_of_a_transaction() {
    let server = Server::lycosa().with_app("require('fiber').set_max_slice(100)");
    let server = server.with("wal_mode", "write").with_space();
    let count = server.client().eval(
        "local space = box.space.s512
        space:insert{1, 0, ('x'):rep(1e6)}
        return box.atomic(function()
            for _ = 1, 140 do space:update(1, {{'+', 2, 1}}) end
            return space:get(1)[2]
        end)",
    );
    assert_eq!(count, 140);
}
