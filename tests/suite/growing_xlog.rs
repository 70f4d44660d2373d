//! A relay can read the xlog that is being written.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, fallocate};

use crate::support::client::{INSERT, encode};
use crate::support::*;

pub const TRANSACTIONS: u64 = 100;
pub const ROWS_EACH: u64 = 100;
pub const ROW_BYTES: usize = 1000;

on_both_wal_paths!(
    a_relay_reads_the_xlog_that_its_applier_is_writing,
    space_is_reserved_without_growing_the_file
);

/// The replica follows the master, and both the master and a third node follow the replica.
pub fn ring_through(mut master: Server, wal_io: &str) -> [Server; 3] {
    let mut replica = Server::lycosa().with("wal_io", wal_io).following(&[&master]).started();
    mesh([&mut master, &mut replica]);
    let third = Server::lycosa().following(&[&replica]).started();
    third.wait_for_upstream(2, "follow");
    converged(&[&master, &replica, &third]);
    [master, replica, third]
}

pub fn assert_no_link_stopped([master, replica, third]: &[Server; 3]) {
    assert_eq!(converged(&[master, replica, third]).len() as u64, TRANSACTIONS * ROWS_EACH);
    for (follower, peer) in [(replica, 1), (master, 2), (third, 2)] {
        follower.wait_for_upstream(peer, "follow");
    }
    assert_eq!(third.logged("following "), 1, "the third node never had to reconnect");
    assert_eq!(
        replica.logged("damaged") + replica.logged("Missing") + replica.logged("stopped following"),
        0
    );
}

/// A client cannot make a transaction of several rows, so the test writes them into the stopped
/// master's log, each as one block.
fn append_transactions(master: &Server, first_lsn: u64) {
    let xlog = master.files("xlog").pop().unwrap();
    let mut content = fs::read(&xlog).unwrap();
    assert_eq!(content.split_off(content.len() - 4), b"\xd5\x10\xad\xed", "the end marker");
    let mut random = fastrand::Rng::with_seed(4);
    for transaction in 0..TRANSACTIONS {
        let mut rows = Vec::new();
        for row in 0..ROWS_EACH {
            let (id, is_last) = (transaction * ROWS_EACH + row, row + 1 == ROWS_EACH);
            let bytes: Vec<u8> = (0..ROW_BYTES).map(|_| random.u8(..)).collect();
            encode(
                &json!({"0": INSERT, "2": 1, "3": first_lsn + id, "8": row, "9": u8::from(is_last)}),
                &mut rows,
            );
            encode(&json!({"16": SPACE, "33": [id, {"$bin": bytes}]}), &mut rows);
        }
        let (len, checksum) = (rows.len() as u32, !crc32c::crc32c_append(!0, &rows));
        let header: [&[u8]; 5] = [
            b"\xd5\xba\x0b\xab\xce",
            &len.to_be_bytes(),
            b"\x00\xce",
            &checksum.to_be_bytes(),
            b"\xa3\0\0\0",
        ];
        content.extend(header.concat());
        content.extend(rows);
    }
    fs::write(xlog, content).unwrap();
}

fn a_relay_reads_the_xlog_that_its_applier_is_writing(wal_io: &str) {
    let mut nodes = ring_through(Server::lycosa().with_space(), wal_io);
    let [master, replica, third] = &mut nodes;
    let first_lsn = master.vclock()["1"] + 1;
    replica.configure("replication", json!([]));
    master.stop();
    append_transactions(master, first_lsn);
    master.start();
    master.wait_for_upstream(2, "follow");
    let relays_ended = replica.logged("a relay ended");

    replica.configure("replication", master.uri());
    wait_until("the third node to catch up", || {
        let applied = third.vclock()["1"] + 1 - first_lsn;
        assert_eq!(applied % ROWS_EACH, 0, "half a transaction is visible");
        applied == TRANSACTIONS * ROWS_EACH
    });
    assert_eq!(replica.logged("a relay ended"), relays_ended);
    assert_no_link_stopped(&nodes);
}

fn space_is_reserved_without_growing_the_file(wal_io: &str) {
    let mut server = Server::lycosa().with("wal_io", wal_io).with_space();
    server.client().fill([7]);
    let xlog = server.files("xlog").pop().unwrap();
    assert!(fs::read(&xlog).unwrap().ends_with(b"row 7"), "the file ends where its data ends");

    let probe = File::create(server.data_dir().join("probe")).unwrap();
    let allocated = || fs::metadata(&xlog).unwrap().blocks() * 512;
    if fallocate(probe, FallocateFlags::KEEP_SIZE, 0, 1).is_ok() {
        assert!(allocated() >= 1 << 20);
    }
    server.stop();
    assert!(allocated() < 1 << 20, "the reserve is given back when the file is closed");
}
