//! `lycosa cat`, `verify`, `backup` and `restore`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::operations::{fail, succeed};
use crate::support::client::{BEGIN, COMMIT};
use crate::support::load::Load;
use crate::support::trio::Trio;
use crate::support::*;
use crate::synchronous::lone_owner;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn cat(server: &Server, filters: &[&str]) -> Vec<Json> {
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
fn restored(source: &Path, bound: &[&str]) -> Server {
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
fn verify_names_a_damaged_block_and_a_missing_file_and_a_backup_refuses_the_first() {
    let mut server = Server::lycosa().with("wal_max_size", 1000).with_space();
    (0..4).for_each(|round| server.client().fill(100 * round..100 * round + 100));
    server.stop();
    let (directory, xlog, out) =
        (server.data_dir(), &server.files("xlog")[1], tempfile::tempdir().unwrap());
    let report: Json = succeed(&["verify", text(&directory), "--json"]).parse().unwrap();
    assert_eq!(report["files"].as_array().unwrap().len(), 1 + server.files("xlog").len());

    let mut bytes = fs::read(xlog).unwrap();
    let at = bytes.len() - 20;
    bytes[at] ^= 1;
    fs::write(xlog, bytes).unwrap();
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
        &["restore", text(&directory), "--out", text(&out.path().join("new"))],
        1,
        "Missing .xlog file",
    );
    fail(&["verify", text(&out.path().join("new"))], 2, "cannot open");
    fail(&["cat", env!("CARGO_MANIFEST_PATH")], 1, "no valid header");
}
