//! Past each limit comes a quick refusal, and the node is unharmed.

use crate::support::client::{
    AUTH, BEGIN, DELETE, INSERT, PING, REPLACE, ROLLBACK, SELECT, UPDATE, UPSERT, select_body,
};
use crate::support::server::PASSWORD;
use crate::support::*;

#[test]
fn a_large_request_needs_a_login_but_may_follow_it_at_once() {
    let server = Server::lycosa().with_space();
    let large = json!({"16": SPACE, "33": [1, "x".repeat(100_000)]});
    let mut stranger = Client::connect(&server.address).unwrap();
    stranger.queue_bytes(b"\xce\x00\x02\x00\x00");
    assert_has(stranger.receive().unwrap().outcome().unwrap_err().1, "log in first");

    let mut client = Client::connect(&server.address).unwrap();
    let login = (AUTH, client.login_body("admin", PASSWORD));
    assert!(client.pipeline([login, (INSERT, large.clone())]).iter().all(Result::is_ok));

    client.insert(312, json!([1, 0, "space", SPACE, 2])).unwrap();
    assert_eq!(
        Client::connect(&server.address).unwrap().request(INSERT, large).unwrap_err().0,
        3,
        "it got as far as the key"
    );
}

#[test]
fn values_nested_too_deep_and_malformed_extensions_are_refused() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    let mut upsert = |value: &[u8]| {
        client.queue_payload(
            &[b"\x81\x00\x09\x83\x10\xcd\x02\x00\x28\x90\x21\x92\x01", value].concat(),
        );
        client.receive().unwrap().outcome().map(drop).map_err(|(code, _)| code)
    };
    let nested = |depth| [vec![0x91; depth], vec![0]].concat();
    assert_eq!([upsert(&nested(990)), upsert(&nested(500_000))], [Ok(()), Err(20)]);
    for extension in
        [&b"\xd4\x02\x00"[..], b"\xd5\x01\x00\x12", b"\xd4\x04\x00", b"\xd5\x06\x01\x09"]
    {
        assert_eq!(upsert(extension), Err(20), "{extension:x?}");
    }
    assert_eq!(upsert(b"\xd4\x63\x00"), Ok(()), "an unknown extension is stored as it is");
}

#[test]
fn a_malformed_extension_is_refused_wherever_it_stands_in_a_short_or_long_request() {
    let server = Server::lycosa().with_space();
    let (mut client, bad) = (server.client(), json!({"$ext": [2, [0]]}));
    client.fill([1]);
    for padding in [String::new(), "x".repeat(5000)] {
        let outcomes = client.pipeline([
            (INSERT, json!({"16": SPACE, "33": [2, [{"a": bad}], padding]})),
            (UPDATE, json!({"16": SPACE, "32": [1], "33": [["=", 1, [bad, padding]]]})),
            (UPSERT, json!({"16": SPACE, "33": [1], "40": [["=", 1, [bad, padding]]]})),
            (DELETE, json!({"16": SPACE, "32": [bad, padding]})),
            (SELECT, select_body(SPACE, 0, 0, json!([bad, padding]))),
        ]);
        let codes: Vec<_> = outcomes.into_iter().map(|outcome| outcome.unwrap_err().0).collect();
        assert_eq!(codes, [20; 5]);
    }
    assert_eq!(server.tuples(), [json!([1, "row 1"])]);
}

/// A batch's keys are looked up ahead of their checks, once an index is large enough.
#[test]
fn bad_keys_and_tuples_in_a_batch_get_the_same_answers_from_a_large_space_as_from_a_small() {
    let values = json!([[], [null], ["a"], [-1], [1.5], [[1]], [{}], [1, 2, 3], [1], [1, null],
        [{"$bin": [1]}], [{"$ext": [99, [1]]}], [1, {"$ext": [1, [0, 28]]}], [true, "a"]]);
    let [small, large] = [10, 10_000].map(|rows| {
        let server = Server::lycosa().with_space();
        let mut client = server.client();
        client.insert(288, json!([SPACE, 1, "text", "tree", {}, [[1, "string"]]])).unwrap();
        client.fill(0..rows);
        let requests = values.as_array().unwrap().iter().flat_map(|value| {
            let by_key = (0..3).flat_map(move |index| {
                let mut body = select_body(SPACE, index, 0, value.clone());
                (body["18"], body["33"]) = (json!(1), json!([]));
                [SELECT, UPDATE, DELETE].map(|kind| (kind, body.clone()))
            });
            let whole = json!({"16": SPACE, "33": value, "40": []});
            [INSERT, REPLACE, UPSERT].map(|kind| (kind, whole.clone())).into_iter().chain(by_key)
        });
        client.pipeline(requests)
    });
    assert!(small.iter().any(Result::is_ok) && small.iter().any(Result::is_err));
    assert_eq!(small, large);
}

#[test]
fn a_connection_past_the_limit_is_told_why_and_the_operator_still_gets_in() {
    let server = Server::lycosa().started();
    let mut operator = server.operator();
    operator.call("box.cfg", json!([{"max_connections": 5}])).unwrap();
    let ping = || {
        let mut client = Client::connect(&server.address).unwrap();
        client.queue(PING, json!({}));
        client.receive().unwrap().outcome().map(|_| client)
    };
    let (admitted, refused): (Vec<_>, Vec<_>) = (0..10).map(|_| ping()).partition(Result::is_ok);
    assert_eq!(admitted.len(), 4, "the operator has the fifth");
    assert_has(refused[0].as_ref().err().unwrap().1.clone(), "max_connections is 5");
    server.operator().request(PING, json!({})).unwrap();
    drop(admitted);
    wait_until("room for another", || ping().is_ok());
}

#[test]
fn a_small_limit_on_requests_in_flight_only_slows_a_pipeline() {
    let server = Server::lycosa()
        .with("net_msg_max", 2)
        .with("wal_queue_max_size", 1)
        .with("readahead", 128)
        .with_space();
    server.client().fill(0..1000);
    assert_eq!(server.tuples().len(), 1000);
}

#[test]
fn a_full_node_builds_no_index_but_can_be_truncated() {
    let mut server = Server::lycosa().with_space();
    let mut client = server.client();
    client.fill(0..1000);
    server.configure("memtx_memory", 1000);
    assert_eq!(
        client.insert(288, json!([SPACE, 1, "name", "tree", {}, [[1, "string"]]])).unwrap_err().0,
        2
    );
    client.call("box.space.s512:truncate", json!([])).unwrap();
    assert_eq!(server.tuples().len(), 0);
}

#[test]
fn open_transactions_share_one_limit_and_a_stranger_opens_none() {
    let server = Server::lycosa().with("memtx_memory", 4 << 20).with_space();
    let mut stranger = Client::connect(&server.address).unwrap();
    stranger.stream = 1;
    assert_eq!(stranger.request(BEGIN, json!({})).unwrap_err().0, 42);

    let [mut first, mut second] = [server.client(), server.client()];
    let tuple = json!([1, "x".repeat(300_000)]);
    for client in [&mut first, &mut second] {
        client.stream = 1;
        client.request(BEGIN, json!({})).unwrap();
    }
    first.insert(SPACE, tuple.clone()).unwrap();
    assert_has(second.insert(SPACE, tuple.clone()).unwrap_err().1, "raise memtx_memory");
    first.request(ROLLBACK, json!({})).unwrap();
    second.insert(SPACE, tuple).unwrap();
}

#[test]
fn an_update_that_would_hold_up_the_node_is_refused() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.insert(SPACE, json!([1, vec![0; 100_000]])).unwrap();
    let mut insert =
        |count| client.update(SPACE, json!([1]), json!(vec![json!(["!", "[2][1]", 0]); count]));
    assert_has(insert(1000).unwrap_err().1, "replace the tuple instead");
    assert_eq!(insert(10).unwrap()[0][1].as_array().unwrap().len(), 100_010);
}
