//! Data directories and requests that were recorded from Tarantool.

use std::fs;

use crate::support::client::{SELECT, select_body};
use crate::support::server::PASSWORD;
use crate::support::*;

/// A server over a copy of the recorded directory, and the lines of what it should hold.
fn copy_of(case: &str) -> (Server, Vec<Json>) {
    let (source, server) = (shared(&format!("fixtures/data/{case}")), Server::lycosa());
    for file in
        fs::read_dir(&source).unwrap().map(Result::unwrap).filter(|file| file.path().is_file())
    {
        fs::write(server.data_dir().join(file.file_name()), fs::read(file.path()).unwrap())
            .unwrap();
    }
    let expected = fs::read_to_string(source.join("expected.jsonl")).unwrap();
    (server, expected.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
}

/// Through the control socket, since the recorded users have other passwords.
fn loaded(server: &mut Server) -> Client {
    server.spawn();
    let mut client = server.operator();
    wait_until("it to load", || client.call("box.info", json!([])).unwrap()["status"] == "running");
    client
}

fn assert_holds(client: &mut Client, expected: &[Json], case: &str) {
    let info = client.call("box.info", json!([])).unwrap();
    assert_eq!(
        (&info["vclock"], &info["uuid"]),
        (&expected[0]["vclock"], &expected[0]["instance_uuid"]),
        "{case}"
    );
    for space in
        expected.iter().filter(|line| line["kind"] == "space" && line["name"] != "no_index")
    {
        let tuples =
            expected.iter().filter(|line| line["kind"] == "tuple" && line["space"] == space["id"]);
        let hex: String = tuples.map(|line| line["hex"].as_str().unwrap()).collect();
        let reply = client
            .exchange(SELECT, select_body(space["id"].as_u64().unwrap() as u32, 0, 2, json!([])))
            .unwrap();
        // The tuples follow the map's head, the key DATA and the array's head.
        let held: String = reply.raw_body[7..].iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(held, hex, "{case}: {}", space["name"]);
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn recorded_directories_recover_to_what_tarantool_shows_also_after_a_checkpoint() {
    let kinds = [
        "ddl",
        "dml",
        "killed",
        "local-temp",
        "rotation",
        "torn-tail",
        "two-writers-1",
        "two-writers-2",
        "upsert-past-end",
        "zstd",
    ];
    let recorded = itertools::iproduct!(["2.6", "3.3"], kinds)
        .map(|(release, kind)| format!("{release}-{kind}"));
    for case in recorded.chain(
        ["1.7.5", "2.1.3", "2.10.4", "2.11.0", "2.11.0-vshard", "3.0.0"]
            .map(|name| format!("public-{name}")),
    ) {
        let (mut server, expected) = copy_of(&case);
        for _ in 0..2 {
            let mut client = loaded(&mut server);
            assert_holds(&mut client, &expected, &case);
            client.call("box.snapshot", json!([])).unwrap();
            server.stop();
        }
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn a_directory_with_what_is_not_supported_is_refused_by_name() {
    for (kind, what) in [
        ("vinyl", "the vinyl engine"),
        ("sync", "synchronous"),
        ("updates", "arithmetic on decimals"),
    ] {
        for release in ["2.6", "3.3"] {
            assert_has(
                copy_of(&format!("{release}-{kind}"))
                    .0
                    .with("force_recovery", true)
                    .fail_to_start(),
                &format!("does not support {what}"),
            );
        }
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn a_new_replica_set_starts_with_the_schema_that_both_releases_open() {
    let (mut recorded, expected) = copy_of("made-common-schema");
    let fresh = Server::lycosa().with("instance_uuid", expected[0]["instance_uuid"].clone());
    let fresh = fresh.with("replicaset_uuid", expected[0]["replicaset_uuid"].clone()).started();
    let (mut theirs, mut ours) = (loaded(&mut recorded), fresh.client());
    ours.update(304, json!([1]), json!([["=", 4, {}]])).unwrap();
    for space in ids(&theirs.tuples(280)).into_iter().map(|id| id as u32).filter(|id| *id != 257) {
        assert_eq!(ours.tuples(space), theirs.tuples(space), "space {space}");
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared, and Python with msgpack"]
fn recorded_requests_on_secondary_indexes_get_tarantools_replies() {
    let server = Server::lycosa().started();
    let mut replay = python();
    replay.arg(shared("tools/iproto-cases")).args([
        "check",
        &server.address,
        "--user",
        "admin",
        "--password",
        PASSWORD,
    ]);
    let output = replay.arg(shared("fixtures/requests/secondary.jsonl")).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
}
