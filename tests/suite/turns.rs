//! A client with much slow work leaves the others their turns.

use crate::support::client::{BEGIN, COMMIT, INSERT, PING, ROLLBACK, SELECT, select_body};
use crate::support::*;

const ENTRIES: u64 = 1_000_000;
const OTHER: u32 = 600;

/// Index 1 of [`SPACE`] has a million entries, from a few arrays.
fn with_large_index() -> Server {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.create_space(OTHER, json!({}));
    for id in 0..10 {
        client.insert(SPACE, json!([id, Vec::from_iter(0..ENTRIES / 10)])).unwrap();
    }
    let part = json!({"field": 1, "type": "unsigned", "path": "[*]"});
    client.insert(288, json!([SPACE, 1, "items", "tree", {"unique": false}, [part]])).unwrap();
    server
}

/// It walks the whole index, and finds nothing.
fn slow_read() -> (u32, Json) {
    let mut body = select_body(SPACE, 1, 2, json!([]));
    body["19"] = ENTRIES.into();
    (SELECT, body)
}

#[test]
fn others_are_served_and_a_replica_is_fed_in_the_middle_of_a_slow_pipeline() {
    let server = with_large_index();
    let (mut slow, mut other) = (server.client(), server.client());
    let replica = Server::lycosa().following(&[&server]).started();
    for (kind, body) in vec![slow_read(); 1500] {
        slow.queue(kind, body);
    }
    slow.queue(INSERT, json!({"16": OTHER, "33": [1]}));
    slow.receive().unwrap().outcome().unwrap();

    other.request(PING, json!({})).unwrap();
    server.client().insert(OTHER, json!([2])).unwrap();
    let mut follower = replica.client();
    wait_until("the replica to get the row", || !follower.tuples(OTHER).is_empty());
    assert_eq!(ids(&other.tuples(OTHER)), [2], "the pipeline has not reached its end");
}

#[test]
fn a_commit_repeats_only_reads_of_changed_spaces_and_gives_up_on_too_many() {
    let server = with_large_index();
    let mut clients = [server.client(), server.client()];
    for (id, client) in clients.iter_mut().enumerate() {
        client.stream = 1;
        client.request(BEGIN, json!({})).unwrap();
        client.insert(OTHER, json!([id])).unwrap();
    }
    // Enough of them to take three times what a commit may, however fast this machine is.
    for client in &mut clients {
        let started = cpu_time(&server);
        while cpu_time(&server) - started < 150 {
            assert!(client.pipeline(vec![slow_read(); 10]).iter().all(Result::is_ok));
        }
    }
    clients[0].request(COMMIT, json!({})).unwrap();
    server.client().insert(SPACE, json!([10, []])).unwrap();
    let (code, message) = clients[1].request(COMMIT, json!({})).unwrap_err();
    assert_has(message, "read less in it");
    assert_eq!((code, ids(&server.client().tuples(OTHER))), (97, vec![0]));
}

#[test]
fn a_commit_takes_as_long_as_its_index_builds_need() {
    let server = Server::lycosa().with_space();
    server.client().create_space(OTHER, json!({}));
    let (mut client, part) =
        (server.client(), json!({"field": 1, "type": "unsigned", "path": "[*]"}));
    let index = json!([SPACE, 2, "more", "tree", {"unique": false}, [part]]);
    client.stream = 1;
    // The space doubles until one build takes twice what a commit may, however fast this machine is.
    for rows in (0..).map(|doublings| 1 << doublings) {
        client.request(BEGIN, json!({})).unwrap();
        let started = cpu_time(&server);
        client.insert(288, index.clone()).unwrap();
        if cpu_time(&server) - started >= 100 {
            break;
        }
        client.request(ROLLBACK, json!({})).unwrap();
        for id in rows..2 * rows {
            client.insert(SPACE, json!([id, Vec::from_iter(0..ENTRIES / 10)])).unwrap();
        }
    }
    client.insert(OTHER, json!([1])).unwrap();
    client.request(COMMIT, json!({})).unwrap();
}

/// In hundredths of a second, spent outside the kernel.
fn cpu_time(server: &Server) -> u64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", server.pid().as_raw_pid()));
    stat.unwrap().split_whitespace().nth(13).unwrap().parse().unwrap()
}

#[test]
fn an_index_that_is_built_under_writes_is_the_same_on_a_replica_and_after_a_restart() {
    let mut master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    master.client().fill(0..20_000);
    let mut builder = master.client();
    let part = json!({"field": 1, "type": "string", "collation": 2});
    builder.queue(INSERT, json!({"16": 288, "33": [SPACE, 1, "text", "tree", {}, [part]]}));
    builder.queue(SELECT, select_body(SPACE, 1, 0, json!(["ROW 7"])));
    builder.flush().unwrap();
    master.client().fill(20_000..25_000);
    builder.receive().unwrap().outcome().unwrap();
    assert_eq!(builder.receive().unwrap().outcome(), Ok(json!([[7, "row 7"]])));
    converged(&[&master, &replica]);
    let by_text = |server: &Server| server.client().select(SPACE, 1, 2, json!([])).unwrap();
    let built = by_text(&master);
    master.restart();
    assert!(built.len() == 25_000 && built == by_text(&replica) && built == by_text(&master));
}
