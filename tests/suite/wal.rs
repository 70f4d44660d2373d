//! What the WAL promises, on io_uring and on plain system calls.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::{fs, io};

use rustix::process::{Resource, Rlimit, prlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::operations::succeed;
use crate::support::client::{DELETE, INSERT, SELECT, UPDATE, select_body};
use crate::support::load::Load;
use crate::support::server::Program;
use crate::support::*;

on_both_wal_paths!(
    kill_9_under_concurrent_writes_loses_no_acknowledged_row,
    a_failed_write_undoes_what_is_pending_and_answers_each_with_an_error,
    a_replica_whose_wal_fails_skips_nothing_and_resumes,
    fsync_mode_keeps_every_row_through_rotations,
    a_clean_stop_under_load_keeps_every_acknowledged_row,
    what_a_power_cut_takes_from_the_xlog_comes_back_from_the_redo_file,
);

fn assert_holds(server: &Server, acknowledged: &BTreeSet<u64>) {
    let held = BTreeSet::from_iter(ids(&server.tuples()));
    assert_eq!(acknowledged.difference(&held).next(), None, "an acknowledged row is lost");
}

fn kill_9_under_concurrent_writes_loses_no_acknowledged_row(wal_io: &str) {
    let server = Server::lycosa().with("wal_io", wal_io).with("wal_max_size", 16 << 10);
    let mut server = server.with("checkpoint_interval", 0.02).with_space();
    let (mut acknowledged, mut random) = (BTreeSet::new(), fastrand::Rng::with_seed(9));
    for round in 0..20 {
        let loads = [0, 1, 2].map(|lane| Load::start(&server, round * 3 + lane));
        loads[0].wait_for_more(random.u64(1..200));
        if round % 2 == 0 {
            server.snapshot();
        }
        loads[1].wait_for_more(random.u64(1..200));
        server.kill();
        acknowledged.extend(loads.into_iter().flat_map(Load::finish));
        server.start();
        assert_holds(&server, &acknowledged);
    }
    assert!(server.logged(".snap in") > 10 && server.logged("removed") > 20);
}

/// Lets the newest xlog grow by `room` bytes at most, or without limit.
pub fn limit_the_wal(server: &Server, room: Option<u64>) {
    let len = fs::metadata(server.files("xlog").last().unwrap()).unwrap().len();
    prlimit(
        Some(server.pid()),
        Resource::Fsize,
        Rlimit { current: room.map(|room| len + room), maximum: None },
    )
    .unwrap();
}

fn a_failed_write_undoes_what_is_pending_and_answers_each_with_an_error(wal_io: &str) {
    for wal_mode in ["write", "fsync"] {
        let mut server =
            Server::lycosa().with("wal_io", wal_io).with("wal_mode", wal_mode).with_space();
        let mut client = server.client();
        // The limit applies to the log file too, which must stay the smaller.
        client.fill(1..=1000);
        let (before, vclock) = (server.tuples(), server.vclock());
        // Room for part of a block, so that the write is short before it fails.
        limit_the_wal(&server, Some(10));

        let outcomes = client.pipeline([
            (UPDATE, json!({"16": SPACE, "32": [1], "33": [["=", 1, "changed"]]})),
            (DELETE, json!({"16": SPACE, "32": [1]})),
            (INSERT, json!({"16": SPACE, "33": [1, "again"]})),
            (INSERT, json!({"16": 288, "33": [SPACE, 1, "name", "tree", {}, [[1, "string"]]]})),
            (INSERT, json!({"16": 330, "33": [SPACE, 1]})),
            (INSERT, json!({"16": 280, "33": [600, 1, "new", "memtx", 0, {}, []]})),
            (SELECT, select_body(SPACE, 0, 0, json!([1]))),
        ]);
        let (read, writes) = outcomes.split_last().unwrap();
        for outcome in writes {
            let (code, message) = outcome.clone().unwrap_err();
            assert_eq!(code, 40);
            assert_has(message, "Failed to write to disk");
        }
        assert_eq!(
            *read,
            Ok(json!([[1, "row 1"]])),
            "a read behind the failed writes sees none of them"
        );
        assert_eq!((server.tuples(), server.vclock()), (before, vclock));
        assert_eq!(client.select(SPACE, 1, 2, json!([])).unwrap_err().0, 35);
        assert_eq!(client.select(600, 0, 2, json!([])).unwrap_err().0, 36);

        limit_the_wal(&server, None);
        client.fill([1001]);
        server.kill();
        server.start();
        assert_eq!(ids(&server.tuples()), Vec::from_iter(1..=1001));
        assert_eq!(server.logged("torn"), 0, "the short write was cut off again");
    }
}

fn a_replica_whose_wal_fails_skips_nothing_and_resumes(wal_io: &str) {
    let master = Server::lycosa().with_space();
    let mut replica = Server::lycosa().with("wal_io", wal_io).following(&[&master]).started();
    master.client().fill(1..=1000);
    converged(&[&master, &replica]);
    limit_the_wal(&replica, Some(3000));
    master.client().fill(1001..=3000);
    assert_has(
        replica.wait_for_upstream(1, "loading")["message"].to_string(),
        "Failed to write to disk",
    );

    limit_the_wal(&replica, None);
    assert_eq!(converged(&[&master, &replica]).len(), 3000);
    replica.restart();
    converged(&[&master, &replica]);
}

fn fsync_mode_keeps_every_row_through_rotations(wal_io: &str) {
    let mut server = Server::lycosa()
        .with("wal_io", wal_io)
        .with("wal_mode", "fsync")
        .with("wal_max_size", 1000)
        .with_space();
    (0..10).for_each(|batch| server.client().fill(batch * 50..(batch + 1) * 50));
    assert!(server.files("xlog").len() >= 10);
    server.kill();
    server.start();
    assert_eq!(ids(&server.tuples()), Vec::from_iter(0..500));
}

fn a_clean_stop_under_load_keeps_every_acknowledged_row(wal_io: &str) {
    let mut server = Server::lycosa().with("wal_io", wal_io).with_space();
    let replica = Server::lycosa().following(&[&server]).started();
    replica.wait_for_upstream(1, "follow");
    let load = Load::start(&server, 0);
    load.wait_for_more(500);
    server.stop();
    let acknowledged = load.finish();
    wait_until("the replica to have the master's last rows", || {
        replica.tuples().len() >= acknowledged.len()
    });
    server.start();
    assert_holds(&server, &acknowledged.into_iter().collect());
    assert_eq!(server.logged("torn"), 0);
}

fn what_a_power_cut_takes_from_the_xlog_comes_back_from_the_redo_file(wal_io: &str) {
    let mut server = Server::lycosa().with("wal_io", wal_io).with_space();
    let xlog = server.files("xlog").pop().unwrap();
    let start = fs::metadata(&xlog).unwrap().len() as usize;
    (0..100).for_each(|key| server.client().fill([key]));
    server.kill();
    let mut bytes = fs::read(&xlog).unwrap();
    bytes[start + 100..start + 600].fill(0);
    bytes.truncate(bytes.len() - 1000);
    fs::write(&xlog, &bytes).unwrap();

    let (directory, folder) = (server.data_dir(), tempfile::tempdir().unwrap());
    let (directory, backup) = (directory.to_str().unwrap(), folder.path().to_str().unwrap());
    succeed(&["verify", directory]);
    succeed(&["backup", directory, "--out", backup]);
    for source in [directory, backup] {
        assert_eq!(succeed(&["export", source]).matches("row ").count(), 100);
    }
    assert_eq!(fs::read(&xlog).unwrap(), bytes, "the commands change no file");
    server.start();
    assert_eq!((ids(&server.tuples()), server.logged("torn")), (Vec::from_iter(0..100), 0));
    server.stop();
    assert_eq!(server.files("redo").len(), 0);
}

/// One acknowledged row is in the redo file alone, and the xlog has only its header.
fn after_a_power_cut() -> Server {
    let mut server = Server::lycosa().with_space();
    server.snapshot();
    let xlog = server.files("xlog").pop().unwrap();
    let header = fs::read(&xlog).unwrap();
    server.client().fill([1]);
    server.kill();
    fs::write(&xlog, header).unwrap();
    server
}

#[test]
fn a_start_that_finds_no_snapshot_keeps_the_rows_of_the_redo_file() {
    let mut server = after_a_power_cut();
    let snapshots = server.files("snap");
    snapshots.iter().for_each(|file| fs::rename(file, file.with_extension("moved")).unwrap());
    assert!(!server.command().output().unwrap().status.success());
    snapshots.iter().for_each(|file| fs::rename(file.with_extension("moved"), file).unwrap());
    server.start();
    assert_eq!(ids(&server.tuples()), [1]);
}

#[test]
fn a_stale_redo_file_overwrites_no_row_that_another_program_has_logged() {
    for text in [String::new(), "x".repeat(1000)] {
        let mut server = after_a_power_cut();
        let redo = server.files("redo").pop().unwrap();
        let stale = fs::read(&redo).unwrap();
        server.remove_redo_file();
        server.start();
        server.client().insert(SPACE, json!([2, text])).unwrap();
        server.kill();
        fs::write(&redo, stale).unwrap();
        server.start();
        assert_eq!((ids(&server.tuples()), server.files("aside").len()), (vec![2], 1));
    }
}

#[test]
fn a_node_whose_last_xlog_is_deleted_after_a_crash_knows_that_it_has_lost_rows() {
    let mut server = Server::lycosa().with_space();
    server.snapshot();
    server.client().fill([1]);
    server.kill();
    fs::remove_file(server.files("xlog").pop().unwrap()).unwrap();
    server.start();
    assert_has(server.client().insert(SPACE, json!([2])).unwrap_err().1, "once wrote up to");
}

pub fn a_default_master_that_is_killed_keeps_a_million_rows_and_tarantool_opens_them(
    tarantool: Program,
) {
    let mut master = Server::lycosa().started();
    let roomy =
        |server: Server| server.with("memtx_memory", 1 << 30).with("replication_timeout", 5);
    let follower = roomy(Server::new(tarantool.clone())).following(&[&master]).started();
    succeed(&[
        "bench",
        &master.uri(),
        "--rows",
        "1000000",
        "--mix",
        "select",
        "--duration",
        "0.1",
        "--keep",
        "--space",
        "bench",
    ]);
    assert_eq!(master.info()["wal"]["io"], "io_uring");
    master.kill();
    master.start();
    wait_until("the follower", || follower.vclock() == master.vclock());
    let count = "return box.space.bench:len()";
    assert_eq!(follower.client().eval(count), 1_000_000);
    assert_eq!(diff(&master, &follower, &[]).0, 0);

    master.kill();
    master.program = tarantool;
    assert_eq!(roomy(master).started().client().eval(count), 1_000_000);
}

#[test]
fn with_wal_mode_none_only_a_checkpoint_lasts_and_no_replica_is_served() {
    let mut server = Server::lycosa().with("wal_mode", "none").with_space();
    server.client().fill([1]);
    server.snapshot();
    server.client().fill([2]);
    server.restart();
    assert_eq!((ids(&server.tuples()), server.files("xlog").len()), (vec![1], 0));

    let mut replica = Server::lycosa().following(&[&server]);
    replica.spawn();
    wait_until("the refusal", || {
        replica.logged("Replication does not support wal_mode = 'none'") > 0
    });
}

#[test]
fn a_second_node_cannot_open_a_directory_that_is_in_use() {
    let server = Server::lycosa().with_space();
    let output = server.command().args(["--listen", "127.0.0.1:0"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_has(String::from_utf8_lossy(&output.stderr), "is locked by another running node");
    server.operator().fill([1]);
}

/// Starts the server under a filter that refuses one system call, as a container runtime does.
#[allow(unsafe_code)]
fn spawn_without(server: &mut Server, system_call: i64) {
    let (rules, refusal) =
        (BTreeMap::from([(system_call, Vec::new())]), SeccompAction::Errno(libc::EPERM as u32));
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refusal,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let mut command = server.command();
    // SAFETY: between fork and exec this makes two system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            seccompiler::apply_filter(&program).map_err(|_| io::Error::last_os_error())
        })
    };
    server.spawn_with(command);
}

#[test]
fn where_the_kernel_refuses_io_uring_the_node_falls_back_and_says_so() {
    for system_call in [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter] {
        let mut server = Server::lycosa();
        spawn_without(&mut server, system_call);
        server.wait_until_loaded();
        assert_eq!(server.info()["wal"]["io"], "plain");
        assert_has(server.log(), "falling back to plain system calls");
        server.client().create_space(SPACE, json!({}));
        server.stop();

        server.set("wal_io", "io_uring");
        spawn_without(&mut server, system_call);
        assert_eq!(server.wait_for_exit().code(), Some(1));
        assert_has(server.log(), "set wal_io to auto or plain");
    }
}

#[test]
#[ignore = "needs a kernel that allows io_uring; shows that the tests above ran on it"]
fn the_wal_is_synced_through_the_ring_by_default() {
    let unsynced = Server::lycosa().with("wal_mode", "write").started();
    assert_eq!(unsynced.info()["wal"]["io"], "io_uring+plain");
    let server = Server::lycosa().with_space();
    assert_eq!([&server.info()["wal"]["mode"], &server.info()["wal"]["io"]], ["fsync", "io_uring"]);
    let descriptors = fs::read_dir(format!("/proc/{}/fd", server.pid().as_raw_pid())).unwrap();
    let mut targets = descriptors.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    assert!(targets.any(|target| target.to_string_lossy().contains("[io_uring]")));
}
