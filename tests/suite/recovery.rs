//! What a node does with the files that it finds at start.

use std::fs;

use crate::support::*;

/// A killed node whose only xlog has rows 1 to 3, each in a block of its own.
fn killed() -> Server {
    let mut server = Server::lycosa().with_space();
    (1..=3).for_each(|id| server.client().fill([id]));
    server.kill();
    server
}

fn edit_last(server: &Server, extension: &str, edit: impl FnOnce(&mut Vec<u8>)) {
    server.remove_redo_file();
    let path = server.files(extension).pop().unwrap();
    let mut content = fs::read(&path).unwrap();
    edit(&mut content);
    fs::write(path, content).unwrap();
}

/// Where the block that holds `text` starts.
fn block_of(content: &[u8], text: &[u8]) -> usize {
    let at = content.windows(text.len()).position(|bytes| bytes == text).unwrap();
    content[..at].windows(4).rposition(|bytes| bytes == b"\xd5\xba\x0b\xab").unwrap()
}

/// The node starts with `expected`, and what it then writes survives another crash.
#[track_caller]
fn assert_recovers(server: &mut Server, expected: &[u64]) {
    server.start();
    assert_eq!(ids(&server.tuples()), expected);
    server.client().fill([100]);
    server.kill();
    server.start();
    assert_eq!(ids(&server.tuples()), [expected, &[100]].concat());
}

#[test]
fn a_torn_last_block_is_dropped_and_everything_before_it_is_kept() {
    for kept_bytes in [1, 4, 18, 19, 30] {
        let mut server = killed();
        edit_last(&server, "xlog", |content| {
            content.truncate(block_of(content, b"row 3") + kept_bytes)
        });
        assert_recovers(&mut server, &[1, 2]);
        assert_has(server.log(), "dropping a torn write");
    }
}

#[test]
fn zeros_after_the_last_block_are_dropped() {
    let mut server = killed();
    edit_last(&server, "xlog", |content| content.extend([0; 4096]));
    assert_recovers(&mut server, &[1, 2, 3]);
}

#[test]
fn a_last_block_whose_later_sectors_never_reached_the_disk_is_dropped() {
    let mut server = killed();
    server.start();
    server.client().insert(SPACE, json!([4, "x".repeat(10_000)])).unwrap();
    server.kill();
    edit_last(&server, "xlog", |content| content[4096..].fill(0));
    assert_recovers(&mut server, &[1, 2, 3]);
}

#[test]
fn damage_before_the_tail_stops_the_start_and_force_recovery_keeps_the_rest() {
    let flip_a_bit: fn(&mut [u8]) = |block| block[25] ^= 1;
    let lengthen: fn(&mut [u8]) = |block| block[4] = 0x7f;
    let unmark: fn(&mut [u8]) = |block| block[0] = 0;
    for (damage, problem) in [
        (flip_a_bit, "checksum mismatch"),
        (lengthen, "runs past the end"),
        (unmark, "no block starts here"),
    ] {
        let (mut server, mut offset) = (killed(), 0);
        edit_last(&server, "xlog", |content| {
            offset = block_of(content, b"row 2");
            damage(&mut content[offset..]);
        });
        let error = server.fail_to_start();
        for part in [&format!(".xlog is damaged at byte {offset}"), problem, "force_recovery"] {
            assert_has(&error, part);
        }
        server.set("force_recovery", true);
        assert_recovers(&mut server, &[1, 3]);
    }
}

#[test]
fn a_lost_last_xlog_is_noticed_after_a_clean_stop() {
    let mut server = killed();
    server.start();
    server.client().fill([4]);
    server.stop();
    fs::remove_file(&server.files("xlog")[1]).unwrap();
    assert_has(server.fail_to_start(), "Missing .xlog file between LSN");
}

#[test]
fn another_instances_xlog_stops_the_start_or_is_set_aside() {
    let (mut server, stranger) = (killed(), killed());
    stranger.files("xlog").iter().for_each(|xlog| {
        _ = fs::copy(xlog, server.data_dir().join("00000000000000000099.xlog")).unwrap()
    });
    assert_has(server.fail_to_start(), "does not add up to the file's name");
    fs::remove_file(server.files("xlog").pop().unwrap()).unwrap();

    fs::copy(&stranger.files("xlog")[0], &server.files("xlog")[0]).unwrap();
    assert_has(server.fail_to_start(), "belongs to instance");
    server.set("force_recovery", true);
    server.start();
    assert_eq!(server.files("corrupted").len(), 1);
}

#[test]
fn xlogs_without_a_snapshot_are_never_taken_for_an_empty_directory() {
    let mut server = killed();
    fs::remove_file(&server.files("snap")[0]).unwrap();
    assert_has(server.fail_to_start(), "holds xlogs but no snapshot");
}

#[test]
fn the_snapshot_before_a_damaged_one_stands_in_for_it() {
    let mut server = killed();
    server.start();
    server.snapshot();
    server.stop();
    edit_last(&server, "snap", |content| content.truncate(content.len() - 4));
    assert_recovers(&mut server, &[1, 2, 3]);
    assert_has(server.log(), "an older snapshot and its xlogs stand in for it");
    assert_eq!(server.files("corrupted").len(), 1);
}

#[test]
fn a_directory_is_not_opened_under_another_identity() {
    let other = "aaaaaaaa-0000-4000-8000-000000000001";
    assert_has(killed().with("instance_uuid", other).fail_to_start(), "Instance UUID mismatch");
    assert_has(
        killed().with("replicaset_uuid", other).fail_to_start(),
        "Replica set UUID mismatch",
    );
}

#[test]
fn local_spaces_survive_a_restart_and_temporary_ones_only_as_definitions() {
    let mut server = Server::lycosa().started();
    let mut client = server.client();
    client.create_space(600, json!({"group_id": 1}));
    client.create_space(601, json!({"temporary": true}));
    for id in [1, 2] {
        server.snapshot();
        [600, 601].iter().for_each(|space| _ = client.insert(*space, json!([id])).unwrap());
    }
    assert_eq!(server.info()["vclock"]["0"], 2);
    server.restart();
    assert_eq!(
        (ids(&server.client().tuples(600)), server.client().tuples(601).len()),
        (vec![1, 2], 0)
    );
}

#[test]
fn a_space_of_the_type_temporary_leaves_no_trace_even_in_a_snapshot() {
    const TEMPORARY: u32 = 1 << 30;
    let mut server = Server::lycosa().with_space();
    server.configure("read_only", true);
    let (mut client, vclock) = (server.client(), server.info()["vclock"].clone());
    client.create_space(TEMPORARY, json!({"type": "temporary"}));
    client.call(&format!("box.space[{TEMPORARY}]:truncate"), json!([])).unwrap();
    client.insert(TEMPORARY, json!([1])).unwrap();
    assert_eq!(server.info()["vclock"], vclock);
    server.snapshot();
    server.restart();
    assert_eq!(server.client().select(TEMPORARY, 0, 2, json!([])).unwrap_err().0, 36);
    assert_eq!(server.client().tuples(330).len(), 0);
}
