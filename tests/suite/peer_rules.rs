//! A client must not get into the log what a Tarantool peer would refuse or take otherwise.

use crate::support::client::{BEGIN, REPLACE};
use crate::support::*;

fn code<T: std::fmt::Debug>(outcome: Result<T, client::Refusal>) -> u64 {
    outcome.unwrap_err().0
}

/// The decimal `digit` / 10^`scale`.
fn decimal(digit: u8, scale: u8) -> Json {
    json!({"$ext": [1, [scale, digit << 4 | 0x0c]]})
}

fn keyed_by(server: &Server, kind: &str, part: Json) -> Client {
    let mut client = server.client();
    client.insert(280, json!([SPACE, 1, "s", "memtx", 0, {}, []])).unwrap();
    client.insert(288, json!([SPACE, 0, "primary", kind, {"unique": true}, [part]])).unwrap();
    client
}

#[test]
fn a_float_collides_with_the_decimal_that_it_rounds_to() {
    let server = Server::lycosa().started();
    let mut client = keyed_by(&server, "tree", json!([0, "number"]));
    client.insert(SPACE, json!([0.1 + 0.2])).unwrap();
    assert_eq!(code(client.insert(SPACE, json!([decimal(3, 1)]))), 3);
    client.request(REPLACE, json!({"16": SPACE, "33": [decimal(3, 1)]})).unwrap();
    assert_eq!(client.select(SPACE, 0, 0, json!([0.1 + 0.2])), Ok(vec![json!([decimal(3, 1)])]));
    assert_eq!(client.tuples(SPACE).len(), 1);
}

#[test]
fn a_hash_index_tells_an_integer_from_the_equal_decimal() {
    let server = Server::lycosa().started();
    let mut client = keyed_by(&server, "hash", json!([0, "number"]));
    client.insert(SPACE, json!([1])).unwrap();
    client.insert(SPACE, json!([decimal(1, 0)])).unwrap();
    assert_eq!(client.select(SPACE, 0, 0, json!([1])), Ok(vec![json!([1])]));
}

#[test]
fn french_collation_weighs_the_last_accent_first() {
    let server = Server::lycosa().started();
    let collation = json!([900, "french", 1, "ICU", "fr", {"french_collation": "on"}]);
    server.client().insert(276, collation).unwrap();
    let part = json!({"field": 0, "type": "string", "collation": 900});
    let mut client = keyed_by(&server, "tree", part);
    for word in ["côté", "coté", "côte", "cote"] {
        client.insert(SPACE, json!([word])).unwrap();
    }
    assert_eq!(json!(client.tuples(SPACE)), json!([["cote"], ["côte"], ["coté"], ["côté"]]));
}

#[test]
fn an_rtree_field_must_be_a_point_or_a_box() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client
        .insert(288, json!([SPACE, 1, "place", "rtree", {"unique": false}, [[1, "array"]]]))
        .unwrap();
    client.insert(SPACE, json!([1, [1, 2.5]])).unwrap();
    client.insert(SPACE, json!([2, [1, 2, 3, 4]])).unwrap();
    for (place, expected) in [(json!([]), 101), (json!([1, 2, 3]), 101), (json!([1, "x"]), 23)] {
        assert_eq!(code(client.insert(SPACE, json!([3, place]))), expected);
        assert_eq!(code(client.update(SPACE, json!([1]), json!([["=", 1, place]]))), expected);
    }
}

#[test]
fn definitions_that_tarantool_refuses_are_refused() {
    let server = Server::lycosa().started();
    let (mut client, vclock) = (server.client(), server.vclock());
    let space = |options, field| (280, json!([600, 1, "s", "memtx", 0, options, [field]]));
    let cases = [
        space(json!({}), json!({"name": "a", "type": "unsigned", "collation": 1})),
        space(json!({}), json!({"name": "a", "type": "unsigned", "default": "x"})),
        space(json!({}), json!({"name": "a", "is_nullable": true, "nullable_action": "abort"})),
        space(json!({"view": true}), json!({"name": "a"})),
        (304, json!([40, 1, "r", "role", {"chap-sha1": client::password_hash("pw")}])),
        (296, json!([100, 1, "f", 0, "COBOL"])),
    ];
    for (system_space, definition) in cases {
        assert!(client.insert(system_space, definition.clone()).is_err(), "{definition}");
    }
    assert_eq!(server.vclock(), vclock);
    let (system_space, sound) = space(json!({}), json!({"name": "a", "type": "unsigned"}));
    client.insert(system_space, sound).unwrap();
}

#[test]
fn no_logged_row_names_a_temporary_space() {
    let server = Server::lycosa().started();
    let (mut client, id) = (server.client(), 1 << 30);
    client.create_space(id, json!({"type": "temporary"}));
    client.insert(284, json!([1, 1, "ids", 1, 1, 1000, 1, 0, false])).unwrap();
    assert_eq!(code(client.insert(312, json!([1, 0, "space", id, 1]))), 5);
    assert_eq!(code(client.insert(340, json!([id, 1, true, 0, ""]))), 5);
}

#[test]
fn an_index_on_existing_tuples_must_open_its_transaction() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.fill([1]);
    let index = json!([SPACE, 1, "name", "tree", {}, [[1, "string"]]]);
    for (stream, writes_first) in [(1, true), (2, false)] {
        client.stream = stream;
        client.request(BEGIN, json!({})).unwrap();
        client.fill(writes_first.then_some(2));
        let refusal = client.insert(288, index.clone()).err().map(|(code, _)| code);
        assert_eq!(refusal, writes_first.then_some(5));
    }
}

#[test]
fn a_nested_deletion_past_the_end_counts_only_once_its_array_is_entered() {
    let server = Server::lycosa().with_space();
    let (mut client, delete) = (server.client(), json!(["#", "[2][3]", 1]));
    client.insert(SPACE, json!([1, [1, 2, 3]])).unwrap();
    assert_eq!(client.update(SPACE, json!([1]), json!([delete, delete])), Ok(json!([[1, [1, 2]]])));
    assert!(client.update(SPACE, json!([1]), json!([delete])).is_err());
}
