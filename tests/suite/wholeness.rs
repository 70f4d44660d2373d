//! Snapshots and backups show by themselves that they are whole.

use std::fs;
use std::path::{Path, PathBuf};

use crate::backups::{restored, text};
use crate::operations::{fail, succeed};
use crate::support::server::Program;
use crate::support::*;

const END_MARKER: &[u8] = b"\xd5\x10\xad\xed";
/// Enough for five blocks of a snapshot.
const ROWS: u64 = 30_000;

/// Of some of these xlogs.
type Loss = fn(&[PathBuf]);
type Blocks<'a> = Vec<&'a [u8]>;
/// With what the error says.
type Edit = (fn(&mut Blocks), &'static str);

/// Those that Tarantool's snapshots show too.
const EDITS: [Edit; 5] = [
    (|blocks| _ = blocks.remove(0), "rows are missing before this block"),
    (|blocks| _ = blocks.remove(2), "rows are missing before this block"),
    (|blocks| blocks.insert(0, blocks[0]), "repeats an earlier one"),
    (|blocks| blocks.push(blocks[blocks.len() - 1]), "repeats an earlier one"),
    (|blocks| blocks.swap(1, 2), "rows are missing before this block"),
];
const CUT_LAST: Edit = (|blocks| _ = blocks.pop(), "the last row that its header counts");

pub fn tarantool_3() -> Program {
    Program::Tarantool(std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"))
}

/// The header stays, and so does an end marker.
fn edit_blocks(path: &Path, edit: fn(&mut Blocks)) {
    let bytes = fs::read(path).unwrap();
    let header_len = bytes.windows(2).position(|pair| pair == b"\n\n").unwrap() + 2;
    let (header, mut rest) = bytes.split_at(header_len);
    let mut blocks = Blocks::new();
    while !rest.is_empty() && rest != END_MARKER {
        let len = rmpv::decode::read_value(&mut &rest[4..]).unwrap().as_u64().unwrap();
        blocks.push(rest.split_off(..19 + len as usize).unwrap());
    }
    edit(&mut blocks);
    fs::write(path, [header, &blocks.concat(), rest].concat()).unwrap();
}

/// Stopped, with all its rows in its one snapshot.
fn with_one_snapshot(program: Program) -> (Server, PathBuf) {
    let mut server = Server::new(program).with("checkpoint_count", 1).with_space();
    server.client().fill(0..ROWS);
    server.snapshot();
    wait_until("the old snapshot to go", || server.files("snap").len() == 1);
    server.stop();
    server.program = Program::Lycosa;
    let snapshot = server.files("snap").remove(0);
    (server, snapshot)
}

#[track_caller]
fn assert_refused(server: &mut Server, complaint: &str) {
    let (directory, out) = (server.data_dir(), tempfile::tempdir().unwrap());
    assert_has(server.fail_to_start(), complaint);
    for command in ["verify", "export"] {
        fail(&[command, text(&directory)], 1, complaint);
    }
    for command in ["backup", "restore"] {
        fail(&[command, text(&directory), "--out", text(out.path())], 1, complaint);
    }
}

fn each_edit_is_refused(writer: Program, edits: &[Edit]) {
    let (mut server, snapshot) = with_one_snapshot(writer);
    let whole = fs::read(&snapshot).unwrap();
    for (edit, complaint) in edits {
        edit_blocks(&snapshot, *edit);
        assert_refused(&mut server, complaint);
        fail(&["cat", text(&snapshot), "--space", "1"], 1, complaint);
        fs::write(&snapshot, &whole).unwrap();
    }
    assert_eq!(server.started().tuples().len() as u64, ROWS);
}

#[test]
fn a_snapshot_with_a_block_cut_doubled_or_moved_is_refused_by_a_start_and_by_every_command() {
    let cut_all: Edit = (|blocks| blocks.clear(), CUT_LAST.1);
    each_edit_is_refused(Program::Lycosa, &[&EDITS[..], &[CUT_LAST, cut_all]].concat());
}

#[test]
fn force_recovery_keeps_each_block_of_such_a_snapshot_once_and_says_what_it_found() {
    for ((edit, complaint), is_all) in
        [(EDITS[1], false), (EDITS[3], true), (EDITS[4], true), (CUT_LAST, false)]
    {
        let (server, snapshot) = with_one_snapshot(Program::Lycosa);
        edit_blocks(&snapshot, edit);
        let mut server = server.with("force_recovery", true).started();
        let kept = server.tuples().len() as u64;
        assert!(kept > ROWS / 2 && (kept == ROWS) == is_all, "{kept}");
        assert_has(fs::read_to_string(server.data_dir().join("dropped.txt")).unwrap(), complaint);
        server.set("force_recovery", false);
        server.restart();
        assert_eq!(server.tuples().len() as u64, kept);
    }
}

#[test]
fn the_snapshot_before_one_that_lacks_a_block_stands_in_for_it() {
    let mut server = Server::lycosa().with_space();
    server.client().fill(0..ROWS);
    server.snapshot();
    server.stop();
    edit_blocks(&server.files("snap")[1], CUT_LAST.0);
    assert_eq!(restored(&server.data_dir(), &[]).tuples().len() as u64, ROWS);
    assert_eq!(server.started().tuples().len() as u64, ROWS);
}

/// Two snapshots, and three xlogs with the rows 1 and 2, 3 and 4, and 5 and 6, each in a block.
fn source(program: Program) -> Server {
    let mut server = Server::new(program).with_space();
    for id in 1..=6 {
        server.wait_until_writable();
        server.client().fill([id]);
        match id {
            2 => server.snapshot(),
            4 => server.restart(),
            _ => {}
        }
    }
    server
}

/// A server that has not started on a backup of `node`, which has lost its manifest.
fn on_backup_of(node: &str) -> Server {
    let server = Server::lycosa();
    succeed(&["backup", node, "--out", text(&server.data_dir())]);
    fs::remove_file(server.data_dir().join("backup.toml")).unwrap();
    server
}

fn a_backup_without_its_manifest_shows_lost_rows(writer: Program) {
    let source = source(writer);
    let losses: [(Loss, u64); 3] = [
        (|xlogs| edit_blocks(&xlogs[2], CUT_LAST.0), 5),
        (|xlogs| fs::remove_file(&xlogs[2]).unwrap(), 4),
        (|xlogs| xlogs.iter().for_each(|xlog| fs::remove_file(xlog).unwrap()), 2),
    ];
    for (lose, left) in losses {
        let mut server = on_backup_of(text(&source.data_dir()));
        let backup = server.data_dir();
        assert_has(succeed(&["verify", text(&backup)]), "has all that was backed up");
        lose(&server.files("xlog"));
        assert_refused(&mut server, "but it was taken at");
        server.set("replication", source.uri());
        let complaint = server.fail_to_start();
        server.set("replication", json!([]));

        let position = complaint.rsplit_once("--to-vclock ").unwrap().1.trim_end_matches('`');
        let left = Vec::from_iter(1..=left);
        assert_eq!(ids(&restored(&backup, &["--to-vclock", position]).tuples()), left);
        let mut server = server.with("force_recovery", true).started();
        server.set("force_recovery", false);
        server.restart();
        assert_eq!(ids(&server.tuples()), left);
    }
}

#[test]
fn a_backup_without_its_manifest_is_refused_once_it_lacks_rows_and_the_rest_can_be_had() {
    a_backup_without_its_manifest_shows_lost_rows(Program::Lycosa);
}

#[test]
fn a_backup_without_its_manifest_shows_the_loss_of_a_file_that_others_make_up_for() {
    let source = source(Program::Lycosa);
    for (kind, position) in [("snap", 0), ("snap", 1), ("xlog", 0)] {
        let server = on_backup_of(text(&source.data_dir()));
        fs::remove_file(&server.files(kind)[position]).unwrap();
        let complaint = "it has 4 of its 5 snapshots and xlogs";
        fail(&["verify", text(&server.data_dir())], 1, complaint);
        assert_eq!(restored(&server.data_dir(), &[]).tuples().len(), 6);
        let server = server.started();
        assert_eq!((server.tuples().len(), server.logged(complaint)), (6, 1));
    }
}

#[test]
fn a_backup_that_has_lost_a_middle_xlog_does_not_start_even_with_peers() {
    let source = source(Program::Lycosa);
    let mut server = on_backup_of(text(&source.data_dir())).following(&[&source]);
    fs::remove_file(&server.files("xlog")[1]).unwrap();
    assert_has(server.fail_to_start(), "Missing .xlog file");
    assert_eq!(server.files("xlog").len(), 2);
}

#[test]
fn a_manifest_alone_is_never_taken_for_an_empty_directory() {
    let (source, mut server) = (Server::lycosa().with_space(), Server::lycosa());
    succeed(&["backup", &source.uri(), "--out", text(&server.data_dir())]);
    for file in [server.files("snap"), server.files("xlog")].concat() {
        fs::remove_file(file).unwrap();
    }
    for _ in 0..2 {
        assert_has(server.fail_to_start(), ".snap is missing");
    }
}

#[test]
fn a_node_that_runs_on_a_backup_may_remove_its_files_and_be_backed_up_in_turn() {
    let source = source(Program::Lycosa);
    let mut server = on_backup_of(text(&source.data_dir())).started();
    server.client().fill([7]);
    server.snapshot();
    server.restart();
    assert_eq!((server.files("snap").len(), server.logged("is not whole")), (2, 0));
    assert!(!succeed(&["verify", text(&server.data_dir())]).contains("backup"));
    let second = on_backup_of(text(&server.data_dir()));
    assert_has(succeed(&["verify", text(&second.data_dir())]), "has all that was backed up");
    assert_eq!(second.started().tuples().len(), 7);
}

fn its_files_are_checked_and_it_opens_every_backup(tarantool: Program) {
    each_edit_is_refused(tarantool.clone(), &EDITS);
    a_backup_without_its_manifest_shows_lost_rows(tarantool.clone());
    for writer in [Program::Lycosa, tarantool.clone()] {
        let source = source(writer);
        source.client().fill(7..=ROWS);
        source.snapshot();
        for node in [text(&source.data_dir()), &source.uri()] {
            let mut server = Server::new(tarantool.clone());
            succeed(&["backup", node, "--out", text(&server.data_dir())]);
            server.start();
            assert_eq!(server.logged("Unknown meta item"), 0);
            server.wait_until_writable();
            server.client().fill([0]);
            server.snapshot();
            server.stop();
            // Tarantool has left the manifest there.
            server.program = Program::Lycosa;
            assert_eq!(ids(&server.started().tuples()), Vec::from_iter(0..=ROWS));
        }
    }
}

#[test]
#[ignore = "needs Debian's tarantool 2.6"]
fn the_files_of_tarantool_2_are_checked_and_it_opens_every_backup() {
    its_files_are_checked_and_it_opens_every_backup(Program::Tarantool("tarantool".into()));
}

#[test]
#[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
fn the_files_of_tarantool_3_are_checked_and_it_opens_every_backup() {
    its_files_are_checked_and_it_opens_every_backup(tarantool_3());
}
