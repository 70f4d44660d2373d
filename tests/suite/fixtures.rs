//! Data directories and requests that were recorded from Tarantool, and from released versions of lycosa.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::backups::text;
use crate::freshness::now;
use crate::operations::{fail, succeed};
use crate::support::client::{SELECT, select_body};
use crate::support::server::{PASSWORD, lycosa_command};
use crate::support::*;

/// The directories that are refused, each with what the error says.
const REFUSED: [(&str, &str); 3] = [
    ("2.6-vinyl", "join it as a replica"),
    ("3.3-vinyl", "join it as a replica"),
    ("public-1.6.8", "does not support the schema of Tarantool 1.6.8"),
];

fn files_in(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files_in(&path)
            } else {
                [(path.clone(), fs::read(path).unwrap())].into()
            }
        })
        .collect()
}

/// A server over a copy of the recorded directory, and the lines of what it should hold.
fn copy_of(case: &str) -> (Server, Vec<Json>) {
    copy_from(&shared(&format!("fixtures/data/{case}")))
}

fn copy_from(source: &Path) -> (Server, Vec<Json>) {
    let server = Server::lycosa();
    for (path, content) in files_in(source) {
        let copy = server.data_dir().join(path.strip_prefix(source).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, content).unwrap();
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

/// The tuples of an index in its order, in hex.
fn scan(client: &mut Client, space: &Json, index: &Json) -> Vec<String> {
    let number = |value: &Json| value.as_u64().unwrap() as u32;
    let reply =
        client.exchange(SELECT, select_body(number(space), number(index), 2, json!([]))).unwrap();
    assert_eq!(reply.header["0"], 0, "{}", reply.body);
    // The tuples follow the map's head, the key DATA and the array's head.
    let mut rest = &reply.raw_body[7..];
    let next = || {
        let start = rest;
        rmpv::decode::read_value(&mut rest)
            .ok()
            .map(|_| hex::encode(&start[..start.len() - rest.len()]))
    };
    std::iter::from_fn(next).collect()
}

fn lines<'a>(expected: &'a [Json], kind: &'a str) -> impl Iterator<Item = &'a Json> {
    expected.iter().filter(move |line| line["kind"] == kind)
}

fn assert_holds(client: &mut Client, expected: &[Json], case: &str) {
    let info = client.call("box.info", json!([])).unwrap();
    assert_eq!(
        (&info["vclock"], &info["uuid"]),
        (&expected[0]["vclock"], &expected[0]["instance_uuid"]),
        "{case}"
    );
    let user_spaces = ids(&client.tuples(280)).into_iter().filter(|id| *id >= SPACE.into());
    assert!(
        user_spaces.eq(lines(expected, "space").map(|space| space["id"].as_u64().unwrap())),
        "{case}"
    );
    for index in
        lines(expected, "index").filter(|index| index["type"] == "TREE" || index["type"] == "HASH")
    {
        let tuples = lines(expected, "tuple").filter(|line| line["space"] == index["space"]);
        let mut tuples: Vec<_> = tuples.map(|line| line["hex"].as_str().unwrap()).collect();
        let mut held = scan(client, &index["space"], &index["iid"]);
        if let Some(order) = index["order"].as_array() {
            tuples =
                order.iter().map(|position| tuples[position.as_u64().unwrap() as usize]).collect();
        } else if index["type"] == "HASH" {
            held.sort();
            tuples.sort();
        }
        assert_eq!(held, tuples, "{case}: {index}");
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn every_recorded_directory_recovers_to_what_tarantool_shows_also_after_a_checkpoint() {
    let folders = fs::read_dir(shared("fixtures/data"))
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.path().is_dir());
    let cases: Vec<_> = folders.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert!(cases.len() > 30);
    for case in cases.iter().filter(|case| REFUSED.iter().all(|(refused, _)| refused != case)) {
        let (mut server, expected) = copy_of(case);
        let mut client = loaded(&mut server);
        assert_holds(&mut client, &expected, case);
        client.call("box.snapshot", json!([])).unwrap();
        server.stop();

        let mut client = loaded(&mut server);
        assert_holds(&mut client, &expected, case);
        // As in Tarantool, `_sequence_data` shows every sequence's value once it is loaded from a snapshot.
        let used = lines(&expected, "sequence").filter(|line| !line["value"].is_null());
        assert_eq!(
            client.select(285, 0, 2, json!([])).unwrap_or_default(),
            used.map(|line| json!([line["id"], line["value"]])).collect::<Vec<_>>(),
            "{case}"
        );
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn vinyl_files_and_a_schema_from_before_1_7_5_are_refused_even_when_forced() {
    for (case, remedy) in REFUSED {
        assert_has(copy_of(case).0.with("force_recovery", true).fail_to_start(), remedy);
    }
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn export_prints_the_recorded_tuples_and_changes_no_file() {
    for case in ["2.6-types", "3.3-types", "2.6-torn-tail", "3.3-sync"] {
        let (server, expected) = copy_of(case);
        let before = files_in(&server.data_dir());
        let export = |flags: &[&str]| {
            let output =
                lycosa_command().arg("export").arg(server.data_dir()).args(flags).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout)
                .unwrap()
                .lines()
                .map(|line| serde_json::from_str(line).unwrap())
                .collect::<Vec<Json>>()
        };
        let tuples: Vec<_> = lines(&expected, "tuple")
            .map(|line| json!({"space": line["space"], "hex": line["hex"]}))
            .collect();
        assert_eq!(export(&["--raw"]), tuples, "{case}");
        assert_eq!(export(&[]).len(), tuples.len());
        assert!(before == files_in(&server.data_dir()));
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
        let mut tuples = ours.tuples(space);
        // The recorded schema has only the first collations. A live Tarantool is compared with the rest.
        if matches!(space, 276 | 277) {
            tuples.truncate(4);
        }
        assert_eq!(tuples, theirs.tuples(space), "space {space}");
    }
}

/// By an export, which changes no file, and by a node that runs on it.
fn assert_opens_whole(server: &mut Server, expected: &[Json]) {
    let (directory, before) = (server.data_dir(), files_in(&server.data_dir()));
    let exported = succeed(&["export", text(&directory), "--raw"]);
    assert_eq!(
        Vec::from_iter(exported.lines().map(|line| line.parse::<Json>().unwrap())),
        expected
    );
    assert_has(succeed(&["verify", text(&directory)]), "No problems.");
    assert!(before == files_in(&directory));

    let mut client = loaded(server);
    let spaces = ids(&client.tuples(280)).into_iter().filter(|id| *id >= SPACE.into());
    let held = spaces.flat_map(|space| {
        let tuples = scan(&mut client, &json!(space), &json!(0));
        tuples.into_iter().map(move |hex| json!({"space": space, "hex": hex}))
    });
    assert_eq!(Vec::from_iter(held), expected);
}

#[test]
#[ignore = "needs the recorded data in ../shared"]
fn every_directory_of_a_released_version_opens_whole_and_so_do_its_backup_and_its_restore() {
    let folders = |parent: PathBuf| {
        let entries = fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
        entries.filter(|path| path.is_dir())
    };
    let cases = Vec::from_iter(folders(shared("fixtures/released")).flat_map(folders));
    assert!(cases.len() >= 3);
    for case in cases {
        eprintln!("{}", case.display());
        let (mut server, expected) = copy_from(&case);
        let directory = server.data_dir();
        assert!(!expected.is_empty());
        let verdict = succeed(&["verify", text(&directory)]);
        assert_eq!(
            verdict.contains("has all that was backed up"),
            case.join("backup.toml").exists()
        );
        for command in ["backup", "restore"] {
            let mut copy = Server::lycosa();
            succeed(&[command, text(&directory), "--out", text(&copy.data_dir())]);
            assert_opens_whole(&mut copy, &expected);
        }
        let late = directory.join("late");
        let restore = ["restore", text(&directory), "--to-time", &now(), "--out", text(&late)];
        fail(&restore, 1, "the files do not reach that time");

        assert_opens_whole(&mut server, &expected);
        server.operator().call("box.snapshot", json!([])).unwrap();
        server.stop();
        assert_opens_whole(&mut server, &expected);
    }
}

/// Runs `iproto-cases` in `mode`. Returns whether every request passed, and its output.
pub fn run_cases(mode: &str, server: &Server, files: &[PathBuf]) -> (bool, String) {
    let mut tool = python();
    tool.arg(shared("tools/iproto-cases")).args([
        mode,
        &server.address,
        "--user",
        "admin",
        "--password",
        PASSWORD,
    ]);
    let output = tool.args(files).output().unwrap();
    (
        output.status.success(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    )
}

#[test]
#[ignore = "needs the recorded data in ../shared, and Python with msgpack"]
fn every_recorded_request_gets_tarantools_reply() {
    let mut server = Server::lycosa().started();
    let files = files_in(&shared("fixtures/requests"))
        .into_keys()
        .filter(|file| file.extension().unwrap() == "jsonl");
    let (has_passed, output) = run_cases("check", &server, &files.collect::<Vec<_>>());
    assert!(has_passed, "{output}");
    assert_has(output, "4234 passed, 0 failed");
    server.restart();
}
