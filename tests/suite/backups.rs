//! `lycosa cat`, `verify`, `backup` and `restore`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::operations::{fail, lycosa_with, succeed};
use crate::support::client::{BEGIN, COMMIT};
use crate::support::load::Load;
use crate::support::trio::Trio;
use crate::support::*;
use crate::synchronous::lone_owner;

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn cat(server: &Server, filters: &[&str]) -> Vec<Json> {
    let xlogs = server.files("xlog");
    let arguments = Vec::from_iter(
        ["cat"]
            .into_iter()
            .chain(xlogs.iter().map(|xlog| text(xlog)))
            .chain(filters.iter().copied()),
    );
    succeed(&arguments).lines().map(|line| line.parse().unwrap()).collect()
}

/// A node that runs on the result.
#[track_caller]
pub fn restored(source: &Path, bound: &[&str]) -> Server {
    let server = Server::lycosa();
    succeed(&[&["restore", text(source), "--out", text(&server.data_dir())], bound].concat());
    server.started()
}

fn contents(directory: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .map(|path| (path.clone(), fs::read(path).ok()))
        .collect()
}

#[test]
fn a_restore_goes_back_to_just_before_a_truncate_and_cannot_rejoin_the_old_replica_set() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    master.client().fill(1..=10);
    master.snapshot();
    let mut client = master.client();
    client.stream = 1;
    client.request(BEGIN, json!({})).unwrap();
    client.fill(11..=12);
    client.request(COMMIT, json!({})).unwrap();
    master.client().call("box.space.s512:truncate", json!([])).unwrap();
    master.client().fill([13]);
    let (source, before) = (master.data_dir(), contents(&master.data_dir()));

    let lsn = cat(&master, &["--space", "_truncate"])[0]["lsn"].as_u64().unwrap();
    let last_good = cat(
        &master,
        &[
            "--space",
            "s512",
            "--origin",
            "1",
            "--from",
            &(lsn - 1).to_string(),
            "--to",
            &lsn.to_string(),
        ],
    );
    assert_eq!(
        Vec::from_iter(last_good.iter().map(|row| (&row["tuple"][0], &row["commit"]))),
        [(&json!(12), &json!(true))]
    );
    let up_to = |bound: &[&str]| ids(&restored(&source, bound).tuples());
    assert_eq!(
        up_to(&["--to-time", last_good[0]["time"].as_str().unwrap()]),
        Vec::from_iter(1..=12)
    );
    assert_eq!(up_to(&["--to-vclock", &format!("1:{}", lsn - 2)]), Vec::from_iter(1..=10));
    assert_eq!(up_to(&["--to-vclock", &format!("1:{}", lsn - 5)]), Vec::from_iter(1..=8));
    assert_eq!(up_to(&[]), [13]);

    let mut node = restored(&source, &["--to-vclock", &format!("1:{}", lsn - 1)]);
    node.client().fill([14]);
    node.configure("replication", replica.uri());
    node.wait_for_log("Replica set UUID mismatch");
    assert_eq!((node.tuples().len(), ids(&converged(&[&master, &replica]))), (13, vec![13]));
    assert_eq!(converged(&[&node, &Server::lycosa().following(&[&node]).started()]).len(), 13);
    assert!(contents(&source) == before);

    let out = tempfile::tempdir().unwrap();
    for (bound, complaint) in [
        (["--to-vclock", "1:9999"], "the log ends at"),
        (["--to-time", "2001-01-01T00:00:00Z"], "does not reach back"),
    ] {
        fail(
            &[&["restore", text(&source), "--out", text(out.path())], &bound[..]].concat(),
            1,
            complaint,
        );
    }
    fail(&["restore", text(&source), "--out", text(&source)], 1, "is not empty");
}

#[test]
fn with_two_writers_a_restore_before_a_row_or_to_a_time_has_the_rows_of_both() {
    let mut one = Server::lycosa().with_space();
    let two = Server::lycosa().following(&[&one]).started();
    two.wait_until_writable();
    one.client().create_space(600, json!({}));
    one.client().insert(600, json!([1, "old"])).unwrap();
    // The row of two comes to one after a later row of one's own.
    two.client().fill([20]);
    let time = cat(&two, &["--origin", "2"])[0]["time"].as_str().unwrap().to_owned();
    one.client().fill([10]);
    one.configure("replication", two.uri());
    converged(&[&one, &two]);
    one.client().call("box.space.s512:truncate", json!([])).unwrap();
    one.client().update(600, json!([1]), json!([["=", 1, "new"]])).unwrap();
    let (source, lsn) =
        (one.data_dir(), cat(&one, &["--space", "_truncate"])[0]["lsn"].as_u64().unwrap());
    assert_eq!(ids(&restored(&source, &["--to-time", &time]).tuples()), [20]);
    assert_eq!(
        ids(&restored(&source, &["--to-vclock", &format!("{{1: {}, 2: 1}}", lsn - 1)]).tuples()),
        [10, 20]
    );

    let folder = tempfile::tempdir().unwrap();
    let [before, partial] = ["before", "partial"].map(|name| folder.path().join(name));
    assert_has(
        succeed(&[
            "restore",
            text(&source),
            "--to-vclock",
            &format!("1:{}", lsn + 1),
            "--out",
            text(&partial),
        ]),
        "leaves out 1 transactions",
    );
    succeed(&["restore", text(&source), "--before", &format!("1:{lsn}"), "--out", text(&before)]);
    assert_eq!(
        lycosa_with(
            &["import", text(&source)],
            &succeed(&["export", text(&before), "--space", "s512"])
        )
        .0,
        0
    );
    assert_eq!(
        (ids(&one.tuples()), one.client().tuples(600)),
        (vec![10, 20], vec![json!([1, "new"])])
    );
    for (bound, status, complaint) in [
        (["--before", "1:999"], 1, "no xlog here has the row"),
        (["--to-vclock", "1:5,1:2"], 2, "once"),
        (["--to-time", "202612252300"], 2, "in the future"),
    ] {
        fail(
            &[&["restore", text(&source), "--out", text(&folder.path().join("no"))], &bound[..]]
                .concat(),
            status,
            complaint,
        );
    }
    fail(&["verify", &one.uri()], 2, "cannot open admin@");
}

#[test]
fn a_restore_to_a_time_between_the_only_snapshot_and_the_next_row_is_that_snapshot() {
    let server = Server::lycosa().with("checkpoint_count", 1).with_space();
    server.client().fill([1]);
    let time = cat(&server, &["--space", "512"])[0]["time"].as_str().unwrap().to_owned();
    server.snapshot();
    server.client().delete(SPACE, json!([1])).unwrap();
    assert_eq!(ids(&restored(&server.data_dir(), &["--to-time", &time]).tuples()), [1]);
}

#[test]
fn a_restore_ends_the_rows_of_local_spaces_at_its_goal_too() {
    const LOCAL: u32 = 600;
    let server = Server::lycosa().with("checkpoint_count", 3).with_space();
    let mut client = server.client();
    client.create_space(LOCAL, json!({"group_id": 1}));
    (1..=3).for_each(|id| _ = client.insert(LOCAL, json!([id])).unwrap());
    client.call("box.space.s600:truncate", json!([])).unwrap();
    client.insert(LOCAL, json!([9])).unwrap();
    server.snapshot();
    let (second, truncation) =
        (&cat(&server, &["--space", "600"])[1], &cat(&server, &["--space", "_truncate"])[0]);
    let shared = format!("1:{}", server.vclock()["1"]);
    for (flag, bound, expected) in [
        ("--before", format!("{}:{}", truncation["origin"], truncation["lsn"]), &[1, 2, 3][..]),
        ("--before", "0:1".into(), &[]),
        ("--to-time", second["time"].as_str().unwrap().into(), &[1, 2]),
        ("--to-vclock", format!("0:{},{shared}", second["lsn"]), &[1, 2]),
        ("--to-vclock", shared, &[9]),
    ] {
        assert_eq!(
            ids(&restored(&server.data_dir(), &[flag, &bound]).client().tuples(LOCAL)),
            expected,
            "{bound}"
        );
    }
}

/// In its last block.
fn damage(xlog: &Path) {
    let mut bytes = fs::read(xlog).unwrap();
    let at = bytes.len() - 10;
    bytes[at] ^= 1;
    fs::write(xlog, bytes).unwrap();
}

#[test]
fn a_restore_to_a_time_passes_over_damage_that_a_snapshot_covers_and_warns_of_any_after_the_goal() {
    let mut server = Server::lycosa().with_space();
    server.client().fill([1]);
    server.snapshot();
    (2..=4).for_each(|id| server.client().fill([id]));
    server.stop();
    let (source, rows, out) =
        (server.data_dir(), cat(&server, &["--space", "512"]), tempfile::tempdir().unwrap());
    let time = |row: usize| rows[row - 1]["time"].as_str().unwrap();
    let restore = |row: usize| {
        let out = out.path().join(row.to_string());
        lycosa_with(&["restore", text(&source), "--to-time", time(row), "--out", text(&out)], "")
    };
    damage(&server.files("xlog")[0]);
    assert_eq!(ids(&restored(&source, &["--to-time", time(3)]).tuples()), [1, 2, 3]);
    damage(&server.files("xlog")[1]);
    // This one's header would show that the damage hides no other master's row.
    fs::remove_file(&server.files("xlog")[2]).unwrap();
    for (row, status, complaint) in
        [(2, 0, "after that time cannot be read"), (3, 1, "is damaged at byte")]
    {
        let (found, said) = restore(row);
        assert_has(said, complaint);
        assert_eq!(found, status);
    }
}

#[test]
fn a_backup_that_has_lost_anything_since_is_refused() {
    let (server, folder) = (Server::lycosa().with_space(), tempfile::tempdir().unwrap());
    server.snapshot();
    (1..=3).for_each(|id| server.client().fill([id]));
    let (mut successor, new) = (Server::lycosa(), folder.path().join("new"));
    let backup = successor.data_dir();
    succeed(&["backup", text(&server.data_dir()), "--out", text(&backup)]);
    assert_has(succeed(&["verify", text(&backup)]), "has all that was backed up");
    let xlog = successor.files("xlog").pop().unwrap();
    let whole = fs::read(&xlog).unwrap();
    let cut = &whole[..whole.len() - 9];
    for (content, complaint) in [
        (Some(cut), "bytes instead of"),
        (Some(&[cut, &[0; 9]].concat()), "has changed"),
        (None, "is missing"),
    ] {
        content
            .map_or_else(|| fs::remove_file(&xlog), |content| fs::write(&xlog, content))
            .unwrap();
        fail(&["verify", text(&backup)], 1, complaint);
        fail(&["restore", text(&backup), "--out", text(&new)], 1, complaint);
    }

    let (manifest, aside) = (backup.join("backup.toml"), folder.path().join("aside"));
    fs::write(&xlog, cut).unwrap();
    fs::rename(&manifest, &aside).unwrap();
    fail(&["restore", text(&backup), "--out", text(&new)], 1, "but it was taken at");
    fs::rename(aside, manifest).unwrap();
    for _ in 0..2 {
        assert_has(successor.fail_to_start(), "bytes instead of");
    }

    fs::write(&xlog, whole).unwrap();
    successor.start();
    successor.client().fill([4]);
    assert!(!succeed(&["verify", text(&backup)]).contains("backup"));
}

#[test]
fn the_commands_judge_the_end_of_a_log_as_recovery_does() {
    let mut server = Server::lycosa().with_space();
    (1..=3).for_each(|id| server.client().fill([id]));
    server.stop();
    let (directory, xlog, out) =
        (server.data_dir(), server.files("xlog").remove(0), tempfile::tempdir().unwrap());
    let whole = fs::read(&xlog).unwrap();
    let blocks =
        Vec::from_iter((0..whole.len()).filter(|at| whole[*at..].starts_with(b"\xd5\xba\x0b\xab")));
    server.files("xlog")[1..].iter().for_each(|later| fs::remove_file(later).unwrap());

    // A length that runs past the end, though the end marker is there.
    let mut damaged = whole.clone();
    damaged[blocks.last().unwrap() + 4] = 0x7f;
    fs::write(&xlog, damaged).unwrap();
    for command in ["backup", "restore"] {
        fail(
            &[command, text(&directory), "--out", text(&out.path().join(command))],
            1,
            "is damaged at byte",
        );
    }
    fail(&["verify", text(&directory)], 1, "runs past the end");

    // A torn last block, and an xlog that has not got its header.
    fs::write(&xlog, &whole[..whole.len() - 9]).unwrap();
    let restore = ["restore", text(&directory), "--out", &format!("{}/cut", out.path().display())];
    assert_has(succeed(&restore), "ends within a block");
    fs::write(directory.join("00000000000000000099.xlog"), "").unwrap();
    assert_has(succeed(&["verify", text(&directory)]), "has no header yet");
    succeed(&["backup", text(&directory), "--out", text(&out.path().join("torn"))]);
    assert_eq!(ids(&restored(&out.path().join("torn"), &[]).tuples()), [1, 2]);
}

#[test]
fn a_node_without_a_log_is_backed_up_as_it_is_now_and_never_restored_to_less_than_its_newest_snapshot()
 {
    let (server, out) =
        (Server::lycosa().with("wal_mode", "none").with_space(), tempfile::tempdir().unwrap());
    server.snapshot();
    server.client().fill([1]);
    succeed(&["backup", text(&server.data_dir()), "--out", text(&out.path().join("now"))]);
    assert_eq!(ids(&restored(&out.path().join("now"), &[]).tuples()), [1]);
    let newest = server.files("snap").pop().unwrap();
    fs::write(&newest, &fs::read(&newest).unwrap()[..500]).unwrap();
    fail(
        &["restore", text(&server.data_dir()), "--out", text(&out.path().join("less"))],
        1,
        "the newest snapshot is damaged",
    );
}

#[test]
fn a_restore_has_a_synchronous_transaction_only_if_the_log_confirms_it_however_late() {
    let mut owner = lone_owner();
    owner.client().fill([1]);
    let confirmed = cat(&owner, &["--space", "512"])[0]["lsn"].to_string();
    owner.configure("replication_synchro_quorum", 2);
    let write = owner.begin_write(SPACE, 2);
    owner.wait_for_queue(1);
    wait_until("the row in the log", || cat(&owner, &["--space", "512"]).len() == 2);
    let undone = cat(&owner, &["--space", "512"])[1]["lsn"].to_string();
    assert_eq!(ids(&restored(&owner.data_dir(), &[]).tuples()), [1]);
    owner.time_out(write);
    for lsn in [confirmed, undone] {
        assert_eq!(
            ids(&restored(&owner.data_dir(), &["--to-vclock", &format!("1:{lsn}")]).tuples()),
            [1]
        );
    }
    let node = restored(&owner.data_dir(), &[]);
    fail(&["status", &node.uri()], 1, "nobody owns their queue");
    node.promote().unwrap();
    succeed(&["status", &node.uri()]);
}

#[test]
fn a_backup_of_a_node_under_load_has_every_row_up_to_some_point() {
    let trio = Trio::with(|node| node.with("wal_max_size", 20_000));
    let (master, folder) = (&trio.nodes[0], tempfile::tempdir().unwrap());
    master.promote().unwrap();
    let load = Load::start(master, 0);
    load.wait_for_more(500);
    let backups = [text(&master.data_dir()).to_owned(), master.uri()].map(|node| {
        let out = folder.path().join(node.starts_with('/').to_string());
        master.snapshot();
        succeed(&["backup", &node, "--out", text(&out)]);
        assert_has(succeed(&["verify", text(&out)]), "No problems.");
        out
    });
    load.wait_for_more(100);
    let written = load.finish();
    for backup in backups {
        let found = ids(&restored(&backup, &[]).tuples());
        assert!(found.len() >= 500 && written.starts_with(&found), "{} rows", found.len());
    }
}

#[test]
fn a_backup_from_an_address_restores_to_any_point_since_the_oldest_snapshot() {
    let server = Server::lycosa().with("wal_max_size", 1000).with_space();
    let mut client = server.client();
    for round in 0..3 {
        server.snapshot();
        client.fill(50 * round..50 * round + 50);
    }
    client.insert(SPACE, json!([150, "x".repeat(900_000)])).unwrap();
    client.insert(SPACE, json!([151, "y".repeat(900_000)])).unwrap();
    client.call("box.space.s512:truncate", json!([])).unwrap();
    let rows = cat(&server, &["--space", "s512"]);
    let time = rows.iter().find(|row| row["tuple"][0] == 70).unwrap()["time"].as_str().unwrap();
    let truncation = format!("1:{}", server.vclock()["1"]);

    let backup = tempfile::tempdir().unwrap();
    succeed(&["backup", &server.uri(), "--out", text(backup.path())]);
    let up_to = |bound: &[&str]| ids(&restored(backup.path(), bound).tuples());
    // Rows that are sent together may have one time.
    let last = rows.iter().rfind(|row| row["time"] == time).unwrap()["tuple"][0].as_u64().unwrap();
    assert_eq!(up_to(&["--to-time", time]), Vec::from_iter(0..=last));
    assert_eq!(up_to(&["--before", &truncation]), Vec::from_iter(0..=151));
    assert_eq!(up_to(&[]), [0; 0]);
    assert!(contents(backup.path()).values().all(Option::is_some), "a folder is left");

    // It leaves no hold on any xlog.
    let oldest = server.files("xlog").pop().unwrap();
    for id in [1, 2, 3] {
        client.fill([id]);
        server.snapshot();
    }
    wait_until("the oldest xlog to go", || !oldest.exists());
}

#[test]
fn verify_names_a_damaged_block_and_a_missing_file_and_a_backup_refuses_the_first() {
    let mut server = Server::lycosa().with("wal_max_size", 1000).with_space();
    (0..4).for_each(|round| server.client().fill(100 * round..100 * round + 100));
    server.stop();
    let (directory, xlog, out) =
        (server.data_dir(), &server.files("xlog")[1], tempfile::tempdir().unwrap());
    let report: Json = succeed(&["verify", text(&directory), "--json"]).parse().unwrap();
    assert_eq!(report["files"].as_array().unwrap().len(), 1 + server.files("xlog").len());

    damage(xlog);
    let complaint = format!("{} is damaged at byte", xlog.display());
    for command in [
        &["verify", text(&directory)][..],
        &["cat", text(xlog)],
        &["backup", text(&directory), "--out", text(out.path())],
    ] {
        fail(command, 1, &complaint);
    }
    fs::remove_file(xlog).unwrap();
    fail(&["verify", text(&directory)], 1, "are in no file");
    fail(
        &["backup", text(&directory), "--out", text(&out.path().join("gap"))],
        1,
        "Missing .xlog file",
    );
    fail(
        &["restore", text(&directory), "--out", text(&out.path().join("new"))],
        1,
        "Missing .xlog file",
    );
    fail(&["verify", text(&out.path().join("new"))], 2, "cannot open");
    fail(&["cat", env!("CARGO_MANIFEST_PATH")], 1, "no valid header");
}
