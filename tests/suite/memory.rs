//! Resident memory stays within one and a half times `memtx_memory`, plus a constant.

use std::fs;
use std::ops::Range;

use crate::support::client::{BEGIN, COMMIT, DELETE, INSERT, REPLACE};
use crate::support::*;

const FETCH_SNAPSHOT: u32 = 69;
const MIB: u64 = 1 << 20;
const LIMIT: u64 = 16 * MIB;
/// As `docs/configuration.md` states it.
const CONSTANT: u64 = 64 * MIB;
/// Of 1,000 bytes each, they nearly fill the limit.
const ROWS: Range<u64> = 0..14_000;

fn limited() -> Server {
    Server::lycosa().with("memtx_memory", LIMIT).with("wal_mode", "none")
}

#[track_caller]
fn assert_peak_is_bounded(server: &Server) {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak = peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10;
    assert!(peak <= LIMIT * 3 / 2 + CONSTANT, "the peak was {} MiB", peak / MIB);
}

fn slabs(server: &Server) -> u64 {
    server.info()["memtx"]["slabs"].as_u64().unwrap()
}

fn row(id: u64, size: u64) -> Json {
    json!([id, format!("{id:08}"), "x".repeat(size as usize)])
}

/// In pipelines whose replies the node need not hold back.
#[track_caller]
fn send(client: &mut Client, size: u64, requests: impl IntoIterator<Item = (u32, Json)>) {
    let mut requests = requests.into_iter().peekable();
    while requests.peek().is_some() {
        let count = (MIB / size).clamp(1, 2000) as usize;
        for outcome in client.pipeline(requests.by_ref().take(count)) {
            outcome.unwrap();
        }
    }
}

#[track_caller]
fn write(client: &mut Client, ids: Range<u64>, size: u64) {
    send(client, size, ids.map(|id| (REPLACE, json!({"16": SPACE, "33": row(id, size)}))));
}

#[track_caller]
fn delete(client: &mut Client, ids: impl Iterator<Item = u64>, size: u64) {
    send(client, size, ids.map(|id| (DELETE, json!({"16": SPACE, "32": [id]}))));
}

fn add_index(client: &mut Client, id: u32) {
    let index = json!([SPACE, id, format!("i{id}"), "tree", {}, [[1, "string"]]]);
    client.insert(288, index).unwrap();
}

/// A transaction that has read, and is left open.
fn reader(server: &Server) -> Client {
    let mut client = server.client();
    client.stream = 1;
    client.request(BEGIN, json!({})).unwrap();
    client.select(SPACE, 0, 0, json!([0])).unwrap();
    client
}

#[track_caller]
fn assert_aborted(reader: &mut Client) {
    let (code, message) = reader.select(SPACE, 0, 0, json!([0])).unwrap_err();
    assert_has(message, "raise memtx_memory");
    assert_eq!((code, reader.request(COMMIT, json!({})).unwrap_err().0), (97, 97));
}

#[test]
fn idle_readers_over_rewritten_rows_are_aborted_on_a_master_and_on_its_replica() {
    let master = limited().with("wal_mode", "write").with_space();
    let replica = limited().with("wal_mode", "write").following(&[&master]).started();
    let (mut client, mut readers) = (master.client(), Vec::new());
    for _ in 0..8 {
        write(&mut client, ROWS, 1000);
        wait_until("the replica", || replica.vclock() == master.vclock());
        readers.extend([reader(&master), reader(&replica)]);
    }
    for server in [&master, &replica] {
        assert_peak_is_bounded(server);
    }
    let (old, newest) = readers.split_at_mut(14);
    old.iter_mut().for_each(assert_aborted);
    for reader in newest {
        reader.request(COMMIT, json!({})).unwrap();
    }
}

#[test]
fn a_reader_that_holds_little_outlives_any_number_of_rewrites_and_of_other_readers() {
    let server = limited().with_space();
    let mut client = server.client();
    write(&mut client, ROWS, 1000);
    let mut oldest = reader(&server);
    for round in 0..100 {
        let _brief = reader(&server);
        write(&mut client, 0..300, 900 + round);
    }
    assert_eq!(oldest.select(SPACE, 0, 0, json!([7])), Ok(vec![row(7, 1000)]));
}

#[test]
fn a_truncated_or_dropped_space_counts_while_a_reader_holds_it() {
    let server = limited().with_space();
    let (mut client, mut readers) = (server.client(), Vec::new());
    for round in 0..10 {
        write(&mut client, 0..140, 100_000);
        readers.push(reader(&server));
        if round % 2 == 0 {
            client.call("box.space.s512:truncate", json!([])).unwrap();
        } else {
            let primary = client.delete(288, json!([SPACE, 0])).unwrap();
            client.insert(288, primary[0].clone()).unwrap();
        }
    }
    assert_peak_is_bounded(&server);
    assert_aborted(&mut readers[0]);
}

#[test]
fn the_survivors_of_changing_sizes_are_moved_together_and_keep_their_bytes() {
    let server = limited().with_space();
    let (mut client, mut expected, mut next) = (server.client(), Vec::new(), 0);
    add_index(&mut client, 1);
    for size in [300, 450, 700, 1000, 1500, 2200, 3300, 5000, 7000, 20_000, 30_000, 60_000] {
        let ids = next..next + 9 * MIB / size;
        write(&mut client, ids.clone(), size);
        delete(&mut client, ids.clone().filter(|id| id % 24 != 0), size);
        expected.extend(ids.clone().filter(|id| id % 24 == 0).map(|id| row(id, size)));
        next = ids.end;
    }
    assert_peak_is_bounded(&server);
    assert!(slabs(&server) <= LIMIT * 3 / 2 + 8 * MIB);
    for index in [0, 1] {
        assert!(client.select(SPACE, index, 2, json!([])).unwrap() == expected);
    }
}

#[test]
fn what_deletes_leave_of_indexes_is_moved_together_too() {
    let server = limited().with_space();
    let mut client = server.client();
    (1..16).for_each(|id| add_index(&mut client, id));
    write(&mut client, 0..38_000, 1);
    delete(&mut client, (0..38_000).filter(|id| id % 100 >= 5), 1);
    write(&mut client, 40_000..40_140, 100_000);
    // Before the deletes they took 12 MiB, and up to 4 MiB of empty ones are kept.
    wait_until("the slabs to be freed", || slabs(&server) <= 10 * MIB);
    assert_eq!(client.select(SPACE, 15, 3, json!(["00040000"])).unwrap().len(), 1900);
}

#[test]
fn an_index_keeps_no_tuple_that_has_been_replaced() {
    let server = limited().with_space();
    let mut client = server.client();
    // Rising keys fill each leaf with 31 tuples, so each large one starts a leaf.
    for first in (0..150).map(|leaf| leaf * 31) {
        write(&mut client, first..first + 1, 1_000_000);
        write(&mut client, first..first + 31, 1);
    }
    assert_peak_is_bounded(&server);
}

#[test]
fn many_transactions_beside_many_spaces_are_small_and_keep_no_writer_out() {
    let server = limited().with_space();
    let mut client = server.client();
    (1000..2000).for_each(|id| client.create_space(id, json!({})));
    let (mut readers, mut open) = (server.client(), 0);
    for id in 0..3000 {
        client.insert(1000 + id % 1000, json!([id])).unwrap();
        readers.stream = u64::from(id) + 1;
        readers.request(BEGIN, json!({})).unwrap();
        let read = readers.select(SPACE, 0, 0, json!([0]));
        open += read.inspect_err(|(code, _)| assert_eq!(*code, 2)).iter().count();
    }
    assert!(open >= 300, "{open}");
    assert_peak_is_bounded(&server);

    client.stream = 1;
    let insert = (INSERT, json!({"16": SPACE, "33": row(1, 10_000)}));
    send(&mut client, 1, [(BEGIN, json!({})), insert, (COMMIT, json!({}))]);
    readers.stream = 1;
    assert_aborted(&mut readers);
}

#[test]
fn short_updates_of_a_long_tuple_count_what_their_commit_will_hold() {
    let server = limited().with_space();
    write(&mut server.client(), 0..1, 1_000_000);
    let mut client = reader(&server);
    let mut add = || client.upsert(SPACE, json!([0]), json!([["!", 3, 0]]));
    let refusal = (0..200).find_map(|done| Some((done, add().err()?.0)));
    assert_eq!(refusal, Some((4, 2)));
    client.request(COMMIT, json!({})).unwrap();
    assert_eq!(server.tuples()[0].as_array().unwrap().len(), 3 + 4);
}

#[test]
fn a_replicas_rows_wait_for_a_join_that_holds_too_much_until_it_is_ended() {
    let roomy = || limited().with("memtx_memory", 2 * LIMIT).with("wal_mode", "write");
    let master = roomy().with_space();
    let replica = roomy().following(&[&master]).started();
    write(&mut master.client(), 0..300, 100_000);
    wait_until("the replica", || replica.vclock() == master.vclock());
    let mut stalled = replica.client();
    stalled.queue(FETCH_SNAPSHOT, json!({}));
    stalled.receive().unwrap();
    write(&mut master.client(), 0..300, 99_000);
    wait_until("the replica", || replica.vclock() == master.vclock());
    assert_eq!(replica.logged("readers have let go of old data"), 1, "it has not waited");
}

#[test]
fn writes_wait_for_a_join_that_holds_too_much_and_go_on_when_it_ends() {
    let server = limited().with("memtx_memory", 2 * LIMIT).with("wal_mode", "write").with_space();
    let (mut client, mut stalled) = (server.client(), server.client());
    write(&mut client, 0..300, 100_000);
    stalled.queue(FETCH_SNAPSHOT, json!({}));
    stalled.receive().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| write(&mut client, 0..300, 99_000));
        server.wait_for_log("writes wait for a checkpoint or a join");
        assert_eq!(server.client().select(SPACE, 0, 0, json!([0])), Ok(vec![row(0, 99_000)]));
        drop(stalled);
    });
    assert_eq!(client.select(SPACE, 0, 0, json!([299])), Ok(vec![row(299, 99_000)]));
}
