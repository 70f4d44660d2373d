//! The everyday commands, and what a service manager expects.

use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;
use std::{fs, thread};

use rustix::process::Signal;

use crate::support::server::{PASSWORD, Program, lycosa_command};
use crate::support::*;

/// Returns the exit status and all that it prints.
pub fn lycosa_with(arguments: &[&str], input: &str) -> (i32, String) {
    let mut command = lycosa_command();
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_owned());
    thread::spawn(move || stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!text.contains(PASSWORD), "{text}");
    (output.status.code().unwrap(), text)
}

#[track_caller]
pub fn succeed(arguments: &[&str]) -> String {
    let (status, text) = lycosa_with(arguments, "");
    assert_eq!(status, 0, "{text}");
    text
}

#[track_caller]
pub fn fail(arguments: &[&str], status: i32, complaint: &str) {
    let (found, text) = lycosa_with(arguments, "");
    assert_has(&text, complaint);
    assert_eq!(found, status, "{text}");
}

fn everyday_commands_work(server: &Server, node: &str) {
    let space = ["create-space", node, "spiders", "id:unsigned", "name:string", "size:number?"];
    for command in [&space[..], &["create-index", node, "spiders", "name", "--unique"]].repeat(2) {
        succeed(command);
    }
    fail(&["create-index", node, "spiders", "name"], 1, "another index of that name");
    fail(&["create-index", node, "spiders", "legs"], 1, "no field \"legs\"");
    assert_eq!(succeed(&["put", node, "spiders", r#"[1, "wolf", 2.5]"#]), "[1, \"wolf\", 2.5]\n");
    fail(&["put", node, "spiders", r#"[2, "wolf"]"#], 1, "Duplicate key");
    fail(&["put", node, "spider", "[2]"], 1, "there is no space \"spider\"");
    assert_eq!(
        succeed(&["get", node, "spiders", "wolf", "--index", "name"]),
        "[1, \"wolf\", 2.5]\n"
    );
    assert_eq!(lycosa_with(&["get", node, "spiders", "2"], ""), (1, String::new()));

    let lines = String::from_iter((2..2000).map(|id| format!("[{id}, \"n{id}\"]\r\n")));
    let (status, said) =
        lycosa_with(&["import", node, "--space", "spiders"], &format!("\u{feff}{lines}\n"));
    // A busy machine adds lines of progress.
    let said = Vec::from_iter(said.lines().filter(|line| !line.contains("importing: ")));
    assert_eq!((status, said), (0, vec!["imported 1998 tuples"]));
    for (input, complaint) in [
        ("[2000, \"a\"]\n\n[1, \"b\"]\n", "line 3, with 1 tuples imported: Duplicate"),
        ("[2001, \"c\"]\n[1,]\n", "line 2, with 1"),
    ] {
        assert_has(lycosa_with(&["import", node, "--space", "spiders"], input).1, complaint);
    }
    assert_has(
        succeed(&["select", node, "spiders", "3", "--iterator", "LT", "--limit", "1"]),
        "[2, \"n2\"]\nnote: there are more",
    );
    assert_eq!(succeed(&["select", node, "spiders", "--limit", "9999"]).lines().count(), 2001);
    assert_eq!(succeed(&["delete", node, "spiders", "2"]), "[2, \"n2\"]\n");

    let uuid = "00000000-0000-4000-8000-000000000001";
    for (kind, key, stored) in [
        ("string", "17", r#""17""#),
        ("string", "true", r#""true""#),
        ("double", "2", "2.0"),
        ("decimal", "1.50", r#"{"$dec": "1.50"}"#),
        ("uuid", uuid, &format!(r#"{{"$uuid": "{uuid}"}}"#)),
        ("scalar", "17", "17"),
        ("scalar", "wolf", r#""wolf""#),
    ] {
        succeed(&["create-space", node, kind, &format!("key:{kind}")]);
        let tuple = succeed(&["put", node, kind, &format!("[{stored}]")]);
        for command in ["get", "select", "delete"] {
            assert_eq!(succeed(&[command, node, kind, key]), tuple);
        }
    }
    fail(&["get", node, "uuid", "17"], 2, "\"17\" in \"key\" is not of the type uuid");

    let guide = format!("guide:pass word@{}", server.address);
    assert_eq!(lycosa_with(&["create-user", node, "guide"], "pass word\n"), (0, String::new()));
    fail(&["grant", node, "gide", "--read", "spiders"], 1, "there is no user");
    succeed(&["grant", node, "guide", "--write", "spiders"]);
    succeed(&["put", &guide, "spiders", r#"[2, "x"]"#]);
    succeed(&["revoke", node, "guide", "--write", "spiders"]);
    fail(&["put", &guide, "spiders", r#"[2, "y"]"#], 1, "Write access");
    assert_eq!(succeed(&["get", &guide, "spiders", "2"]), "[2, \"x\"]\n");
    fail(&["get", &server.address, "spiders", "2"], 2, "give user:password@");
    succeed(&["drop-user", node, "guide"]);
    fail(&["drop-user", node, "admin"], 1, "");
    assert_eq!(lycosa_with(&["get", &guide, "spiders", "2"], "").0, 2);

    succeed(&["checkpoint", node]);
    assert_eq!(server.files("snap").len(), 2);
    succeed(&["set", node, "read-only=true", "replication_timeout=0.7"]);
    fail(&["create-space", node, "more", "id:unsigned"], 1, "is read-only");
}

#[test]
fn the_everyday_commands_work_through_a_data_directory() {
    let mut server = Server::lycosa().started();
    let directory = server.data_dir().display().to_string();
    everyday_commands_work(&server, &directory);
    succeed(&["set", &directory, "read_only="]);
    assert_has(succeed(&["diff", &directory, &server.uri()]), "no differences");
    for (command, owner) in [("promote", 1), ("demote", 0)] {
        succeed(&[command, &directory]);
        assert_eq!(server.info()["synchro"]["queue"]["owner"], owner);
    }
    server.stop();
    fail(&["checkpoint", &directory], 1, "no node of this user runs in");
}

#[test]
fn indexes_that_are_asked_for_at_once_are_all_made() {
    let server = Server::lycosa().started();
    let node = &server.data_dir().display().to_string();
    succeed(&["create-space", node, "spiders", "id:unsigned", "name:string", "legs:unsigned"]);
    let rows: String = (0..30_000).map(|id| format!("[{id}, \"wolf {id}\", 8]\n")).collect();
    assert_eq!(lycosa_with(&["import", node, "--space", "spiders"], &rows).0, 0);
    thread::scope(|scope| {
        for index in ["name", "name", "legs", "legs"] {
            scope.spawn(move || succeed(&["create-index", node, "spiders", index]));
        }
    });
    let found = succeed(&["select", node, "spiders", "wolf 7", "--index", "name"]);
    assert_eq!(found, "[7, \"wolf 7\", 8]\n");
    let found = succeed(&["select", node, "spiders", "8", "--index", "legs", "--limit", "1"]);
    assert_eq!(found.lines().next(), Some("[0, \"wolf 0\", 8]"));
}

#[test]
fn what_export_prints_import_writes_into_a_space_of_the_same_name() {
    let (from, to) = (Server::lycosa().with_space(), Server::lycosa().started());
    let tuple = json!([1, 2.0, {"$bin": [0, 255]}, {"7": {"$ext": [1, [2, 21, 12]]}}, {"b": "\n"}]);
    from.client().insert(SPACE, tuple.clone()).unwrap();
    to.client().create_space(600, json!({}));
    to.client().update(280, json!([600]), json!([["=", 2, "s512"]])).unwrap();
    let source = from.data_dir().display().to_string();
    assert_eq!(lycosa_with(&["import", &to.uri()], &succeed(&["export", &source])).0, 0);
    assert_eq!(to.client().delete(600, json!([1])), Ok(json!([tuple])));
    assert_eq!(
        lycosa_with(
            &["import", &to.uri(), "--space", "s512"],
            &succeed(&["export", &source, "--raw"])
        )
        .0,
        0
    );
    assert_eq!(to.client().tuples(600), [tuple]);
}

fn status_shows_the_set_and_never_a_dead_links_lag(program: Program) {
    let mut master = Server::new(program.clone()).with_space();
    let mut replica = Server::new(program).with("read_only", true).following(&[&master]).started();
    let status = |server: &Server| {
        let (code, text) = lycosa_with(&["status", &server.uri(), "--json"], "");
        (code, text.parse::<Json>().unwrap())
    };
    converged(&[&master, &replica]);
    let members = wait_for("a good status", || {
        Some(status(&replica)).filter(|(code, _)| *code == 0)
    })
    .1["members"]
        .clone();
    assert_eq!([&members[0]["role"], &members[1]["role"]], ["master", "replica"]);
    assert!(
        members[1]["lag_seconds"].is_f64()
            && members[1]["lag_rows"] == 0
            && members[0]["wal_rows"].is_u64(),
        "{members}"
    );
    wait_until("the replica as its master sees it", || {
        status(&master).1["members"][1]["lag_rows"] == 0
    });
    assert_has(succeed(&["status", &replica.uri()]), "1 follow");
    fail(&["remove-member", &master.uri(), "2"], 1, "is connected");

    master.kill();
    let (_, report) = wait_for("a bad status", || {
        Some(status(&replica)).filter(|(_, report)| report["problems"][1].is_string())
    });
    assert_eq!(report["members"][1]["lag_seconds"], Json::Null);
    fail(&["status", &replica.uri()], 1, "has no working link");
    fail(&["status", &replica.uri()], 1, "problem: no member takes writes");
    fail(&["status", &master.uri()], 2, "cannot reach");

    replica.kill();
    master.start();
    master.wait_until_writable();
    fail(&["status", &master.uri()], 1, "lycosa remove-member NODE 2");
    succeed(&["remove-member", &master.uri(), "2"]);
    assert_has(succeed(&["status", &master.uri()]), "No problems.");
}

#[test]
fn status_shows_a_replica_set_and_its_problems() {
    status_shows_the_set_and_never_a_dead_links_lag(Program::Lycosa);
}

#[test]
fn status_raises_no_alarm_for_members_that_it_cannot_see_and_one_for_two_masters_apart() {
    let master = Server::lycosa().with_space();
    let replica = || Server::lycosa().with("read_only", true).following(&[&master]).started();
    let (mut middle, mut last) = (replica(), replica());
    middle.wait_until_running();
    wait_until("a good status, with the other replica", || {
        let (code, report) = lycosa_with(&["status", last.data_dir().to_str().unwrap()], "");
        code == 0 && report.matches(" replica ").count() == 2
    });

    last.configure("replication", middle.uri());
    let all = [master.uri(), middle.uri(), last.uri()];
    let status = || lycosa_with(&["status", &all[0], &all[1], &all[2]], "");
    wait_until("a good cascade", || status().0 == 0);
    middle.configure("replication", json!([]));
    middle.configure("read_only", false);
    for (reader, writer) in [(1, 2), (2, 1), (3, 1)] {
        assert_has(
            status().1,
            &format!("problem: member {reader} does not get the rows of member {writer}"),
        );
    }
}

#[test]
fn a_member_that_runs_behind_another_is_not_removed_and_a_stranger_is_only_named() {
    let mut master = Server::lycosa().with_space();
    let middle = Server::lycosa().following(&[&master]).started();
    middle.wait_until_writable();
    let last = Server::lycosa().with("read_only", true).following(&[&middle]).started();
    master.configure("replication", middle.uri());
    converged(&[&master, &middle, &last]);
    wait_until("a good status", || lycosa_with(&["status", &master.uri()], "").0 == 0);
    fail(&["remove-member", &master.uri(), "3"], 1, "is connected");
    succeed(&["remove-member", &master.uri(), "3", "--force"]);

    let stranger = Server::lycosa().started();
    fail(&["status", &master.uri(), &stranger.uri()], 1, "ask for it by itself");
}

#[test]
fn status_names_a_full_disk_full_memory_and_a_missing_quorum_until_each_is_mended() {
    let server = Server::lycosa().on_a_disk_of(100_000).with_space();
    let (node, row) = (server.uri(), |size| json!([1, "x".repeat(size)]));
    server.client().insert(SPACE, row(500_000)).unwrap_err();
    fail(&["status", &node], 1, "has failed to write its log");
    server.client().insert(SPACE, row(1)).unwrap();
    succeed(&["promote", &node]);
    for (option, value, problem) in [
        ("memtx_memory", 1000, "% of its memtx_memory"),
        ("replication_synchro_quorum", 2, "1 of a quorum of 2"),
    ] {
        succeed(&["set", &node, &format!("{option}={value}")]);
        fail(&["status", &node], 1, problem);
        succeed(&["set", &node, &format!("{option}=")]);
    }
    assert_has(succeed(&["status", &node]), "No problems.");
}

#[test]
fn resume_and_rejoin_mend_a_link_that_has_stopped() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    replica.wait_until_writable();
    for key in [1, 2] {
        [&replica, &master].iter().for_each(|server| server.client().fill([key]));
        replica.wait_for_upstream(1, "stopped");
        let (_, report) = lycosa_with(&["status", replica.data_dir().to_str().unwrap()], "");
        assert!(
            report.contains("lycosa resume") && report.matches("problem: ").count() == 1,
            "{report}"
        );
        if key == 1 {
            succeed(&["delete", &replica.uri(), "s512", "1"]);
            succeed(&["resume", &replica.uri()]);
        } else {
            succeed(&["rejoin", &replica.uri(), &master.address]);
        }
        replica.wait_for_upstream(1, "follow");
        wait_until("the master's row", || replica.vclock()["1"] == master.vclock()["1"]);
    }
    assert_eq!(replica.tuples(), master.tuples());
}

fn the_commands_work_on(tarantool: Program) {
    let server = Server::new(tarantool.clone()).started();
    everyday_commands_work(&server, &server.uri());
    status_shows_the_set_and_never_a_dead_links_lag(tarantool);
}

#[test]
#[ignore = "needs Tarantool"]
fn the_commands_work_on_tarantool_2() {
    the_commands_work_on(Program::Tarantool("tarantool".into()));
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn the_commands_work_on_tarantool_3() {
    the_commands_work_on(Program::Tarantool(std::env::var_os("TARANTOOL_BIN").unwrap()));
}

#[test]
fn sighup_applies_what_has_changed_in_the_file_and_of_a_bad_file_nothing() {
    let server = Server::lycosa().with_space();
    let file = server.data_dir().with_file_name("lycosa.toml");
    let text = fs::read_to_string(&file).unwrap();
    let reload = |more: &str, outcome: &str| {
        fs::write(&file, format!("{text}{more}")).unwrap();
        server.signal(Signal::HUP);
        server.wait_for_log(outcome);
    };
    let line = text.lines().count() + 2;
    for (mistake, complaint) in [
        ("wal_mode = 'write'", "restart the node for that"),
        (
            "checkpoint_count = 0",
            &format!("line {line}: Incorrect value for option 'checkpoint_count'"),
        ),
        (
            "memtx_dir = '/x'",
            "Tarantool's option 'memtx_dir' does not apply here: all files are in data_dir",
        ),
    ] {
        reload(&format!("read_only = true\n{mistake}"), complaint);
        assert_eq!(server.info()["ro"], false);
    }
    succeed(&["set", &server.uri(), "memtx_memory=123456789"]);
    reload("read_only = true", "the configuration is reloaded");
    assert_eq!(
        (&server.info()["ro"], &server.info()["memtx"]["limit"]),
        (&json!(true), &json!(123456789))
    );
    succeed(&["set", &server.uri(), "read_only=false"]);
    reload("read_only = true", "read_only is not as configured");
}

#[test]
fn a_reload_names_the_options_in_which_a_flag_overrides_the_file() {
    let mut server = Server::lycosa();
    let mut command = server.command();
    command.arg("--read-only=false");
    server.spawn_with(command);
    server.wait_until_loaded();
    let file = server.data_dir().with_file_name("lycosa.toml");
    fs::write(&file, fs::read_to_string(&file).unwrap() + "read_only = true").unwrap();
    server.signal(Signal::HUP);
    server.wait_for_log("read_only in the file has no effect");
    server.wait_for_log("the configuration is reloaded");
    assert_eq!(server.info()["ro"], false);
}

#[test]
fn a_service_manager_hears_when_the_node_is_ready_and_can_have_its_log_as_json() {
    let mut server = Server::lycosa().with("log_format", "json");
    let path = server.data_dir().with_file_name("notify");
    let (socket, mut command) = (UnixDatagram::bind(&path).unwrap(), server.command());
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hear = || {
        let mut message = [0; 64];
        socket
            .recv(&mut message)
            .map(|len| String::from_utf8_lossy(&message[..len]).trim().to_owned())
            .unwrap()
    };
    command.env("NOTIFY_SOCKET", &path);
    server.spawn_with(command);
    assert_eq!((hear(), &server.info()["status"]), ("READY=1".into(), &json!("running")));
    server.stop();
    assert_eq!(hear(), "STOPPING=1");
    let lines: Vec<Json> = server.log().lines().map(|line| line.parse().unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "stopped" && line["level"] == "INFO"),
        "{lines:?}"
    );
}
