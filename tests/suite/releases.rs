//! The same data as every Tarantool release, and no write that stops one.

use std::fs;

use crate::operations::succeed;
use crate::support::client::{INSERT, REPLACE};
use crate::support::server::Program;
use crate::support::*;

const CALL_16: u32 = 6;

pub fn decimal(text: &str) -> Json {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = format!("{whole}{fraction}c");
    let packed = hex::decode(format!("{digits:0>0$}", digits.len().next_multiple_of(2))).unwrap();
    let payload = [vec![fraction.len() as u8], packed].concat();
    json!({"$ext": [1, payload]})
}

fn copy_into(server: &Server, case: &str) {
    for file in fs::read_dir(shared(&format!("fixtures/newer/{case}"))).unwrap() {
        let file = file.unwrap();
        fs::copy(file.path(), server.data_dir().join(file.file_name())).unwrap();
    }
}

fn raw_export(server: &Server) -> Vec<(Json, Json)> {
    parse_export(&succeed(&["export", "--raw", server.data_dir().to_str().unwrap()]))
}

fn parse_export(lines: &str) -> Vec<(Json, Json)> {
    let lines = lines.lines().filter_map(|line| line.parse::<Json>().ok());
    let mut rows = Vec::from_iter(lines.map(|line| (line["space"].clone(), line["hex"].clone())));
    rows.sort_by_key(|row| format!("{row:?}"));
    rows
}

#[test]
#[ignore = "needs ../shared"]
fn the_directories_of_other_releases_open_with_their_own_data() {
    let cases = ["apostrophe-2.6", "upsert-2.11", "decimal-round-3.8", "decimal-overflow-3.8"];
    for case in cases.into_iter().chain(["decimal64-3.8"]) {
        let mut server = Server::lycosa();
        copy_into(&server, case);
        let expected = fs::read_to_string(server.data_dir().join("expected.jsonl")).unwrap();
        assert_eq!(raw_export(&server), parse_export(&expected), "{case}");
        server.spawn();
        wait_until("a checkpoint", || server.operator().call("box.snapshot", json!([])).is_ok());
        server.stop();
        assert_eq!(raw_export(&server), parse_export(&expected), "{case}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn clients_have_wide_and_fixed_decimals_once_the_schema_is_of_a_release_that_has_them() {
    let (mut server, wide) = (Server::lycosa(), "3".repeat(60));
    copy_into(&server, "decimal64-3.8");
    server.spawn();
    let mut client = server.operator();
    wait_until("a write", || client.insert(SPACE, json!([2, decimal("1.50")])).is_ok());
    assert_eq!(client.insert(SPACE, json!([3, decimal("1.505")])).unwrap_err().0, 296);
    client.create_space(600, json!({}));
    client.insert(600, json!([1, decimal(&wide)])).unwrap();
    let sum = json!([[1, decimal(&format!("{wide}.5"))]]);
    assert_eq!(client.update(600, json!([1]), json!([["+", 1, decimal("0.5")]])), Ok(sum.clone()));
    server.kill();
    server.spawn();
    wait_until("the same sum", || {
        server.operator().select(600, 0, 0, json!([1])).map(Json::from) == Ok(sum.clone())
    });

    let founded = Server::lycosa().with_space();
    assert_has(
        founded.client().insert(SPACE, json!([1, decimal(&wide)])).unwrap_err().1,
        "over 38 digits",
    );
}

#[test]
fn values_that_tarantool_cannot_decode_are_refused() {
    let server = Server::lycosa().with_space();
    let datetime = |seconds: i64, tail: &[u8]| {
        let payload = [&seconds.to_le_bytes(), tail].concat();
        json!({"$ext": [4, payload]})
    };
    server
        .client()
        .insert(SPACE, json!([1, datetime(1_700_000_000, &[1, 0, 0, 0, 60, 0, 0, 0])]))
        .unwrap();
    for (value, cause) in [
        (datetime(1_700_000_000_000_000_000, &[]), "in seconds"),
        (datetime(0, &[0xff; 8]), "datetime"),
        (datetime(0, &[0, 0, 0, 0, 0, 9, 0, 0]), "datetime"),
        (datetime(0, &[0, 0, 0, 0, 0, 0, 0, 9]), "datetime"),
        (json!({"$ext": [6, [1, 8, 3]]}), "extension"),
        (json!({"$ext": [3, [1]]}), "extension"),
        (json!({"$ext": [7, [1, 1]]}), "extension"),
    ] {
        assert_has(server.client().insert(SPACE, json!([2, [value]])).unwrap_err().1, cause);
    }
}

/// On a space whose keys have two parts.
pub fn a_float_and_the_decimal_that_it_rounds_to_are_one_key(program: Program) {
    let server = Server::new(program).started();
    let (mut client, float) = (server.client(), 0.1 + 0.2);
    client.insert(280, json!([SPACE, 1, "s", "memtx", 0, {}, []])).unwrap();
    client
        .insert(288, json!([SPACE, 0, "pk", "tree", {}, [[0, "number"], [1, "number"]]]))
        .unwrap();
    client
        .insert(288, json!([SPACE, 1, "sk", "tree", {}, [[2, "unsigned"], [3, "scalar"]]]))
        .unwrap();
    let replica = Server::lycosa().following(&[&server]).started();
    client.insert(SPACE, json!([float, decimal("1.5"), 1, float])).unwrap();
    for twin in [json!([decimal("0.3"), 1.5, 2, 0]), json!([7, 7, 1, decimal("0.3")])] {
        assert_eq!(client.insert(SPACE, twin).unwrap_err().0, 3);
    }
    let twin = json!([decimal("0.3"), decimal("1.5"), 1, decimal("0.3")]);
    client.request(REPLACE, json!({"16": SPACE, "33": twin})).unwrap();
    assert_eq!(converged(&[&server, &replica]), [twin]);
    client.delete(SPACE, json!([float, 1.5])).unwrap();
    assert_eq!(converged(&[&server, &replica]).len(), 0);
}

#[test]
fn a_float_and_the_decimal_that_it_rounds_to_are_one_key_here() {
    a_float_and_the_decimal_that_it_rounds_to_are_one_key(Program::Lycosa);
}

#[test]
#[ignore = "needs Tarantool"]
fn writes_that_would_stop_an_older_follower_are_refused_until_it_is_removed() {
    let mut master = Server::lycosa().with_space();
    let mut client = master.client();
    let format = json!([{"name": "k", "type": "scalar"}, {"name": "d", "type": "double"}, {"name": "x", "is_nullable": true}]);
    client.insert(280, json!([600, 1, "typed", "memtx", 0, {}, format])).unwrap();
    client.insert(288, json!([600, 0, "pk", "tree", {}, [[0, "scalar"]]])).unwrap();
    let mut old =
        Server::new(Program::Tarantool("tarantool".into())).following(&[&master]).started();
    old.wait_for_upstream(1, "follow");
    let uuid = json!({"$ext": [2, vec![0x80; 16]]});
    let part = json!({"field": 1, "type": "string", "is_nullable": true, "exclude_null": true});
    let writes = [
        (600, json!([uuid, 1.5])),
        (600, json!([1, 2])),
        (280, json!([601, 1, "a", "memtx", 0, {}, [{"name": "t", "type": "datetime"}]])),
        (280, json!([602, 1, "b", "memtx", 0, {"type": "normal"}, []])),
        (288, json!([SPACE, 1, "sk", "tree", {"unique": false}, [part]])),
        (600, json!([2, 1.5, {"$ext": [-1, [0, 0, 0, 1]]}])),
    ];
    let attempt = |master: &Server| {
        let requests =
            writes.iter().map(|(space, tuple)| (INSERT, json!({"16": space, "33": tuple})));
        master.client().pipeline(requests)
    };
    attempt(&master).into_iter().for_each(|it| assert_has(it.unwrap_err().1, "Tarantool 2.6.0"));
    client.delete(600, json!([uuid])).unwrap();
    client.upsert(SPACE, json!([1, "a"]), json!([[":", 1, 0, 0, {"$bin": [98]}]])).unwrap();
    client.upsert(SPACE, json!([1, "a"]), json!([[":", 1, 0, 0, {"$bin": [98]}]])).unwrap();
    assert_eq!(converged(&[&master, &old]), [json!([1, "ba"])]);

    old.stop();
    master.restart();
    assert!(attempt(&master).iter().all(Result::is_err));
    succeed(&["remove-member", &master.uri(), "2"]);
    wait_until("the writes to be taken", || attempt(&master).iter().all(Result::is_ok));
}

pub fn the_call_of_1_6_gives_tuples(program: Program) {
    let server = Server::new(program).with_space();
    let mut client = server.client();
    let mut call = |method: &str, arguments: Json| {
        client.request(CALL_16, json!({"34": format!("box.space.s512:{method}"), "33": arguments}))
    };
    assert_eq!(call("select", json!([])), Ok(json!([[]])));
    assert_eq!(call("insert", json!([[1, "a"]])), Ok(json!([[1, "a"]])));
    assert_eq!(call("insert", json!([[2]])), Ok(json!([[2]])));
    assert_eq!(call("insert", json!([[2]])).unwrap_err().0, 3);
    assert_eq!(call("select", json!([])), Ok(json!([[1, "a"], [2]])));
    assert_eq!(call("len", json!([])), Ok(json!([[2]])));
    assert_eq!(call("get", json!([3])), Ok(json!([])));
}

#[test]
fn the_call_of_1_6_gives_tuples_here() {
    the_call_of_1_6_gives_tuples(Program::Lycosa);
}

#[test]
#[ignore = "needs Node.js and the packages of tests/node"]
fn nodes_tarantool_driver_reads_writes_and_calls() {
    let server = Server::lycosa().with_space();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node/client.js");
    let output = std::process::Command::new("node").args([script, &server.uri()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(server.tuples(), [json!([1, "changed"]), json!([2, "called"])]);
}

#[test]
fn a_row_that_lycosa_cannot_apply_is_not_damage_and_no_flag_drops_it() {
    let mut server = Server::lycosa().started();
    let format = json!([{"name": "id", "type": "unsigned"}]);
    server.client().insert(280, json!([SPACE, 1, "s", "memtx", 0, {}, format])).unwrap();
    server.stop();
    let xlog = server.files("xlog").remove(0);
    let mut bytes = fs::read(&xlog).unwrap();
    let find = |what: &[u8]| bytes.windows(what.len()).rposition(|it| it == what).unwrap();
    let (block, kind) = (find(b"\xd5\xba\x0b\xab"), find(b"unsigned"));
    bytes[kind..kind + 8].copy_from_slice(b"vector16");
    let checksum = !crc32c::crc32c_append(!0, &bytes[block + 19..bytes.len() - 4]);
    let at = block + bytes[block..].iter().position(|byte| *byte == 0xce).unwrap() + 1;
    bytes[at..at + 4].copy_from_slice(&checksum.to_be_bytes());
    fs::write(&xlog, &bytes).unwrap();
    for is_forced in [false, true] {
        server.set("force_recovery", is_forced);
        let log = server.fail_to_start();
        assert_has(&log, "unknown field type");
        assert!(!log.contains("force_recovery") && fs::read(&xlog).unwrap() == bytes, "{log}");
    }
}

#[test]
fn a_snapshots_sort_data_goes_with_it() {
    let server = Server::lycosa().with("checkpoint_count", 1).with_space();
    fs::write(server.files("snap")[0].with_extension("sortdata"), "").unwrap();
    server.snapshot();
    wait_until("the old snapshot to go", || server.files("snap").len() == 1);
    assert_eq!(server.files("sortdata").len(), 0);
}
