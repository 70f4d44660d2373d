//! The binary: its options, its signals and its demo.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::support::server::{PASSWORD, lycosa_command};
use crate::support::*;

#[test]
fn flags_win_over_variables_and_variables_over_the_file() {
    let mut server = Server::lycosa()
        .with("wal_mode", "none")
        .with("wal_io", "io_uring")
        .with("memtx_memory", 1 << 30);
    let mut command = server.command();
    command
        .env("LYCOSA_WAL_MODE", "write")
        .env("LYCOSA_WAL_IO", "plain")
        .args(["--wal-mode", "fsync"]);
    server.spawn_with(command);
    server.wait_until_loaded();
    assert_eq!(
        server.info()["wal"],
        json!({"mode": "fsync", "io": "plain", "queue_size": 0, "stalled": 0.0})
    );
    assert_eq!(server.info()["memtx"]["limit"], 1 << 30);
}

#[test]
fn a_mistake_in_the_options_is_named_with_the_nearest_and_creates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("bad.toml"), "\nreplicaton = []\n").unwrap();
    for (arguments, expected) in [
        (
            &["--config", "bad.toml"][..],
            "bad.toml, line 2: unknown option 'replicaton'; did you mean 'replication'?",
        ),
        (&["--config", "none.toml"], "none.toml: cannot read"),
        (&["--wal-mod", "none"], "--wal-mode"),
        (&["--wal-mode", "always"], "one of the following strings: 'none', 'write', 'fsync'"),
        (&["--replication", "bob:hunter2@nowhere"], "address 1: it does not end in a port"),
        (&["--read-only", "maybe"], "it must be true or false"),
    ] {
        let output =
            lycosa_command().arg("run").args(arguments).current_dir(&folder).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{error}");
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_read_only_node_with_nobody_to_join_says_so() {
    assert_has(
        Server::lycosa().with("read_only", true).fail_to_start(),
        "a read_only node cannot found a replica set",
    );
}

#[test]
fn the_control_socket_is_private_and_needs_no_password() {
    let mut server = Server::lycosa();
    let mut command = server.command();
    command.env_remove("LYCOSA_ADMIN_PASSWORD");
    server.spawn_with(command);
    server.operator().create_space(SPACE, json!({}));
    let socket = server.data_dir().join("control.sock");
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o600);
    for password in ["", PASSWORD] {
        assert_eq!(
            Client::connect(&server.address).unwrap().log_in("admin", password).unwrap_err().0,
            47
        );
    }
    server.stop();
    assert!(!socket.exists());
}

#[test]
fn a_data_directory_may_have_a_longer_path_than_a_socket_can() {
    let mut server = Server::lycosa();
    let directory = server.data_dir().join("long".repeat(40));
    let mut command = server.command();
    command.arg("--data-dir").arg(&directory);
    server.spawn_with(command);
    server.wait_until_loaded();
    assert!(directory.join("control.sock").exists());
}

#[test]
fn sigterm_and_sigint_close_the_log_and_exit_cleanly() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = Server::lycosa().with_space();
        let _idle_client = server.client();
        server.signal(signal);
        assert!(server.wait_for_exit().success());
        assert!(
            server
                .files("xlog")
                .iter()
                .all(|xlog| fs::read(xlog).unwrap().ends_with(b"\xd5\x10\xad\xed"))
        );
        assert!(server.log().trim_end().ends_with("stopped"));
    }
}

#[test]
fn a_node_that_waits_to_join_stops_on_a_signal_and_leaves_only_its_uuid() {
    let mut server = Server::lycosa().following(&[&Server::lycosa()]);
    server.spawn();
    wait_until("it to wait", || server.logged("waiting for") > 0);
    server.stop();
    assert_eq!(
        (fs::read_dir(server.data_dir()).unwrap().count(), server.files("uuid").len()),
        (1, 1)
    );
}

#[test]
fn the_demo_shows_a_node_catching_up_and_cleans_up_after_itself() {
    let folder = tempfile::tempdir().unwrap();
    let output = lycosa_command().arg("demo").env("TMPDIR", folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for line in ["Stopping c", "c caught up", "All three nodes hold the same 320000 rows"] {
        assert_has(String::from_utf8_lossy(&output.stdout), line);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn export_prints_the_user_spaces_of_a_running_node_as_json_lines() {
    let server = Server::lycosa().with_space();
    let tuple = json!([1, "a\"\n", -2.5, null, {"$bin": [0, 255]}, {"k": [true]}, {"7": 8}]);
    server.client().insert(SPACE, tuple).unwrap();
    let export = |directory| lycosa_command().arg("export").arg(directory).output().unwrap();
    let line: Json = serde_json::from_slice(&export(server.data_dir()).stdout).unwrap();
    let tuple =
        json!([1, "a\"\n", -2.5, null, {"$bin": "00ff"}, {"k": [true]}, {"$map": [[7, 8]]}]);
    assert_eq!(line, json!({"space": SPACE, "name": "s512", "tuple": tuple}));

    let absent = server.data_dir().join("absent");
    assert_eq!((export(absent.clone()).status.code(), absent.exists()), (Some(1), false));
}
