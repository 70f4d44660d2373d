//! A relay's heartbeats while it is busy, its cost behind many xlogs, and the lag that it reports.

use std::fs;
use std::mem::MaybeUninit;
use std::time::Instant;

use rustix::fs::{CWD, Mode, inotify, mkfifoat};

use crate::retention::deserted;
use crate::support::proxy::Proxy;
use crate::support::server::Program;
use crate::support::trio::{ASYNC_SPACE, NEVER, Trio};
use crate::support::*;

const SUBSCRIBE: u32 = 66;

/// Opening a named pipe waits for a writer, as opening a file on a hung disk does.
fn heartbeats_and_acks_flow_while_it_waits_for(xlog: usize) {
    let master = Server::lycosa().with("wal_max_size", 2).with_space();
    (1..=8).for_each(|id| master.client().fill([id]));
    let xlog = &master.files("xlog")[xlog];
    fs::remove_file(xlog).unwrap();
    mkfifoat(CWD, xlog, Mode::RUSR).unwrap();

    let (mut follower, replicaset) = (master.client(), &master.info()["replicaset"]["uuid"]);
    let uuid = "11111111-1111-4111-8111-111111111111";
    follower.queue(SUBSCRIBE, json!({"36": uuid, "37": replicaset, "38": {}, "80": true}));
    follower.flush().unwrap();
    assert_eq!(follower.receive().unwrap().header["0"], 0);
    // A relay that read no acknowledgement would hang up after four of them.
    for _ in 0..6 {
        let heartbeat = loop {
            let frame = follower.receive().unwrap();
            if frame.header["3"].is_null() {
                break frame;
            }
        };
        assert_eq!(heartbeat.header["0"], 0, "{}", heartbeat.body);
        follower.queue(0, json!({"38": {}}));
        follower.flush().unwrap();
    }
    drop(follower);
    wait_until("the relay to end", || master.info()["replication_anon"]["count"] == 0);
}

#[test]
fn heartbeats_and_acks_flow_while_a_relay_searches_for_its_start() {
    heartbeats_and_acks_flow_while_it_waits_for(0);
}

#[test]
fn heartbeats_and_acks_flow_while_a_relay_reads() {
    heartbeats_and_acks_flow_while_it_waits_for(3);
}

/// How often `work` has the server list its directory, and open an xlog.
fn listings_and_opened_xlogs(server: &Server, work: impl FnOnce()) -> (usize, usize) {
    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    // Equal events in a row would be merged, so the closes are watched too.
    let events = inotify::WatchFlags::OPEN | inotify::WatchFlags::CLOSE_NOWRITE;
    inotify::add_watch(&watcher, server.data_dir(), events).unwrap();
    work();
    let (mut buffer, mut listings, mut xlogs) = ([MaybeUninit::uninit(); 4096], 0, 0);
    let mut reader = inotify::Reader::new(&watcher, &mut buffer);
    while let Ok(event) = reader.next() {
        match event.file_name() {
            _ if event.events().contains(inotify::ReadFlags::CLOSE_NOWRITE) => {}
            None => listings += 1,
            Some(name) => xlogs += usize::from(name.to_bytes().ends_with(b".xlog")),
        }
    }
    (listings, xlogs)
}

#[test]
fn catching_up_through_many_xlogs_opens_each_once_and_seldom_lists_them() {
    const COUNT: usize = 300;
    let (master, mut replica) = deserted(Server::lycosa().with("wal_max_size", 2));
    let mut client = master.client();
    (0..COUNT as u64).for_each(|id| client.fill([id]));
    master.snapshot();
    assert!(master.files("xlog").len() > COUNT);
    let (listings, xlogs) = listings_and_opened_xlogs(&master, || {
        replica.start();
        assert_eq!(converged(&[&master, &replica]).len(), COUNT);
        wait_until("the files to go", || master.info()["gc"]["held_size"] == 0);
    });
    assert!(listings < 10 && (COUNT..COUNT + 30).contains(&xlogs), "{listings}, {xlogs}");
    assert_eq!(master.files("xlog").len(), 1);
    assert_eq!(master.info()["gc"]["vclock"], master.info()["vclock"]);
}

fn lag_of_second(master: &Server) -> f64 {
    master.wait_for_downstream(2, "follow")["lag"].as_f64().unwrap()
}

fn the_lag_is_true_after_a_handover_whatever_the_clocks(follower: Program) {
    for skew in [0, 3600, -3600] {
        let mut old = Server::lycosa().with("replication_timeout", 100).with_space();
        let proxy = Proxy::to(&old);
        let new = Server::new(follower.clone())
            .with("replication_timeout", 100)
            .with("replication_sync_lag", 9999)
            .with("replication", proxy.uri());
        let new = new.with_a_clock_ahead(skew).started();
        old.client().fill([1]);
        converged(&[&old, &new]);
        wait_until("an acknowledgement", || {
            old.link(2)["downstream"]["vclock"]["1"] == old.vclock()["1"]
        });
        assert_eq!(lag_of_second(&old), 0.0);

        let (hold, since) = (proxy.hold(), Instant::now());
        old.client().fill([2]);
        let lag = wait_for("a lag", || Some(lag_of_second(&old)).filter(|lag| *lag > 0.05));
        assert!(lag <= since.elapsed().as_secs_f64(), "{lag}");
        drop(hold);
        wait_until("no lag again", || lag_of_second(&old) == 0.0);

        // Only a heartbeat makes the new master acknowledge its own row.
        old.configure("replication_timeout", 0.5);
        old.configure("replication", new.uri());
        new.wait_until_writable();
        new.client().fill([3]);
        converged(&[&old, &new]);
        wait_until("an acknowledgement of the new master's row", || {
            let link = old.wait_for_downstream(2, "follow");
            assert_eq!(link["lag"], 0.0);
            link["vclock"]["2"] == 1
        });
    }
}

#[test]
fn the_lag_of_a_lycosa_follower_is_true_after_a_handover_whatever_the_clocks() {
    the_lag_is_true_after_a_handover_whatever_the_clocks(Program::Lycosa);
}

#[test]
#[ignore = "needs Debian's tarantool 2.6"]
fn the_lag_of_a_tarantool_2_follower_is_true_after_a_handover_whatever_the_clocks() {
    the_lag_is_true_after_a_handover_whatever_the_clocks(Program::Tarantool("tarantool".into()));
}

#[test]
#[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
fn the_lag_of_a_tarantool_3_follower_is_true_after_a_handover_whatever_the_clocks() {
    the_lag_is_true_after_a_handover_whatever_the_clocks(crate::wholeness::tarantool_3());
}

#[test]
fn a_follower_is_sent_only_the_last_of_the_rows_that_it_has_got_from_their_author() {
    const DIRECT: &str = "245";
    let master = Server::lycosa().with_space();
    let middle = Server::lycosa().with("read_only", true).following(&[&master]).started();
    converged(&[&master, &middle]);
    let (mut follower, replicaset) = (middle.client(), &middle.info()["replicaset"]["uuid"]);
    let (uuid, start) = ("11111111-1111-4111-8111-111111111111", master.vclock()["1"]);
    let request = json!({"36": uuid, "37": replicaset, "38": {"1": start}, "80": true});
    follower.exchange(SUBSCRIBE, request).unwrap();
    let ack = json!({"38": {"1": start + 90}, DIRECT: 1 << 1});
    let mut next_lsn = || {
        follower.queue(0, ack.clone());
        follower.receive().unwrap().header["3"].as_u64()
    };
    wait_until("the acknowledgement", || {
        assert_eq!(next_lsn(), None);
        middle.info()["replication_anon"]["replicas"][uuid]["vclock"]["1"] == start + 90
    });
    master.client().fill(0..100);
    let lsns = std::iter::repeat_with(next_lsn).flatten().take(11);
    assert_eq!(Vec::from_iter(lsns), Vec::from_iter(start + 90..=start + 100));
}

#[test]
fn in_a_mesh_a_row_finds_another_way_before_its_authors_link_is_known_to_be_lost() {
    let trio = Trio::with(|node| node.with("replication_timeout", NEVER));
    trio.wires.between(1, 0).lose_connections();
    for key in 1..=2 {
        trio.nodes[0].client().insert(ASYNC_SPACE, json!([key])).unwrap();
        wait_until("the row", || trio.nodes[1].client().tuples(ASYNC_SPACE).len() == key);
    }
    assert_eq!(trio.nodes[1].link(1)["upstream"]["status"], "follow");
}
