//! The ways in which vshard has lost or doubled data.

use std::fs;

use super::*;
use crate::support::client::{INSERT, SELECT, encode, select_body};
use crate::support::proxy::contains;

fn chunk(client: &mut Client, bucket: u64, keys: &[u64], options: Json) -> client::Outcome {
    let tuples = Vec::from_iter(keys.iter().map(|key| json!([key, bucket])));
    storage_call(client, "bucket_recv", json!([bucket, set_id(A), [["kv", tuples]], options]))
}

fn make_master(cluster: &mut Cluster, (set, member): At) {
    cluster.sets[set].master = Some(member);
    cluster.configure_all();
}

#[test]
fn a_transfer_aborts_and_the_source_keeps_its_data_if_the_receivers_master_changes() {
    for step in [SECOND_CHUNK, FIRST_CHUNK] {
        let mut cluster = Cluster::of(&[1, 2], 4).bootstrapped();
        cluster.fill(A, 1, MANY);
        let trap = cluster.trap(step);
        let mut sending = cluster.begin_send(1, A, B);
        trap.first_catch();
        make_master(&mut cluster, B2);
        trap.open();
        assert_eq!(fault(sending.receive().unwrap().outcome()), "NON_MASTER");
        assert_eq!(cluster.settled(&[2, 2]).len() as u64, MANY);
        assert_eq!(cluster.tuples(A1, 1).len() as u64, MANY);

        assert_eq!(cluster.send(1, A, B), yes());
        assert_eq!(cluster.settled(&[1, 3]).len() as u64, MANY);
    }
}

/// vshard's sender goes on with the next chunk on the new master, and numbers none.
#[test]
fn a_new_master_refuses_the_rest_of_a_transfer_whose_beginning_it_has_not_seen() {
    let mut cluster = Cluster::of(&[1, 2], 4).bootstrapped();
    cluster.node_mut(A1).kill();
    assert_eq!(chunk(&mut cluster.node(B1).client(), 1, &[1], json!({"generation": 1})), yes());
    make_master(&mut cluster, B2);
    let mut client = cluster.ready_master(B).client();
    for options in [json!({"generation": 1}), json!({"generation": 1, "is_last": true})] {
        assert_has(
            chunk(&mut client, 1, &[3], options).unwrap()[1]["reason"].to_string(),
            "a chunk may be missing",
        );
    }
    cluster.start(A1);
    assert_eq!(cluster.settled(&[2, 2]), [].into());
}

#[test]
fn a_chunk_is_not_acknowledged_before_the_receivers_replica_has_it() {
    let mut cluster = Cluster::of(&[1, 2], 4).bootstrapped();
    cluster.fill(A, 1, MANY);
    let trap = cluster.trap(SECOND_CHUNK);
    let mut sending = cluster.begin_send(1, A, B);
    trap.first_catch();
    cluster.node_mut(B2).kill();
    trap.open();
    assert_has(
        sending.receive().unwrap().outcome().unwrap()[1]["reason"].to_string(),
        "has not logged the rows",
    );
    cluster.node_mut(B1).kill();
    cluster.sets[B].members[0].is_listed = false;
    cluster.sets[B].master = Some(1);
    cluster.start(B2);
    cluster.configure_all();
    assert_eq!(cluster.settled(&[2, 2]).len() as u64, MANY);
}

#[test]
fn no_tuple_leaves_while_a_replica_lags_so_that_its_promotion_doubles_nothing() {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.fill(A, 1, 10);
    cluster.sync(A);
    cluster.node(A2).client().call("box.cfg", json!([{"replication": []}])).unwrap();
    cluster.fill(A, 2, 1);
    let refusal = cluster.call(A1, "bucket_send", json!([1, set_id(B), {"timeout": 0.2}])).unwrap();
    assert_has(
        refusal[1]["reason"].to_string(),
        &format!("replica {} has not logged", member_id(A2)),
    );
    assert_eq!([A1, A2, B1].map(|at| cluster.status(at, 1)), ["active", "active", "none"]);

    cluster.node_mut(A1).kill();
    cluster.sets[A].members[0].is_listed = false;
    make_master(&mut cluster, A2);
    assert_eq!(cluster.settled(&[2, 2]).len(), 10);
}

#[test]
fn a_replica_that_missed_sent_takes_no_write_as_the_master() {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.fill(A, 1, 10);
    let (before_sent, after_sent) = (cluster.trap(CONFIRMATION), cluster.trap(LAST_MESSAGE));
    let mut sending = cluster.begin_send(1, A, B);
    before_sent.first_catch();
    cluster.node(A2).client().call("box.cfg", json!([{"replication": []}])).unwrap();
    before_sent.open();
    after_sent.first_catch();
    after_sent.open();
    assert_eq!(sending.receive().unwrap().outcome(), yes());

    cluster.node_mut(A1).kill();
    assert_eq!(cluster.status(A2, 1), "sending");
    cluster.sets[A].members[0].is_listed = false;
    make_master(&mut cluster, A2);
    assert_ne!(fault(cluster.write(A2, 1, 7)), "none");
    assert_eq!(cluster.settled(&[1, 3]).len(), 10);
}

#[test]
fn a_replica_that_missed_the_whole_transfer_takes_no_write_as_the_master() {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.node_mut(A2).kill();
    cluster.sets[A].members[1].is_listed = false;
    cluster.configure_all();
    assert_eq!(cluster.send(1, A, B), yes());

    cluster.node_mut(A1).kill();
    cluster.sets[A].members.iter_mut().for_each(|member| member.is_listed ^= true);
    cluster.sets[A].master = Some(1);
    cluster.start(A2);
    assert_eq!(cluster.status(A2, 1), "active");
    assert_eq!(cluster.write(A2, 1, 7).unwrap()[1]["destination"], set_id(B));
    assert_eq!(cluster.write(A2, 2, 7).unwrap()[0], true);
}

#[test]
fn a_deposed_master_cannot_complete_a_transfer_that_its_successor_has_called_off() {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.fill(A, 1, 10);
    let trap = cluster.trap(FIRST_CHUNK);
    let mut sending = cluster.begin_send(1, A, B);
    trap.first_catch();
    cluster.node(A1).client().call("box.cfg", json!([{"replication": []}])).unwrap();
    cluster.sets[A].members[0].is_listed = false;
    cluster.sets[A].master = Some(1);
    cluster.configure(A2);
    cluster.wait_for_status(A2, 1, "active");
    trap.open();
    assert_has(
        sending.receive().unwrap().outcome().unwrap()[1]["message"].to_string(),
        "has taken over",
    );
    cluster.configure(B1);
    assert_eq!(cluster.settled(&[2, 2]).len(), 10);
}

#[test]
fn a_chunk_that_comes_after_the_bucket_has_moved_on_leaves_no_trace() {
    let mut cluster = Cluster::of(&[1, 1, 1], 3).bootstrapped();
    cluster.fill(A, 1, 3);
    assert_eq!((cluster.send(1, A, B), cluster.send(1, B, C)), (yes(), yes()));
    let keys = cluster.settled(&[0, 1, 2]);
    cluster.node_mut(B1).restart();
    let mut client = cluster.node(B1).client();
    for options in [
        json!({"generation": 1}),
        json!({"generation": 1, "sequence": 1}),
        json!({"generation": 1, "is_last": true}),
    ] {
        assert_eq!(fault(chunk(&mut client, 1, &[9], options)), "WRONG_BUCKET");
    }
    assert_eq!(cluster.status(B1, 1), "none");

    // While the owner cannot be asked, one from vshard is taken, but never made active.
    cluster.node_mut(C1).stop();
    assert_eq!(
        fault(chunk(&mut client, 1, &[9], json!({"generation": 1, "sequence": 0}))),
        "WRONG_BUCKET"
    );
    assert_eq!(chunk(&mut client, 1, &[9], json!({"generation": 1})), yes());
    cluster.node(B1).wait_for_log("bucket 1 stays receiving");
    cluster.start(C1);
    assert_eq!(cluster.settled(&[0, 1, 2]), keys);
}

#[test]
fn the_tuples_of_a_sent_bucket_are_kept_while_no_other_set_serves_it() {
    let mut cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    cluster.fill(A, 1, 10);
    cluster.plant_bucket(A1, json!([1, "sent", set_id(B), {"generation": 1}]));
    cluster.node(A1).wait_for_log("no other replica set serves it");
    assert_eq!(cluster.tuples(A1, 1).len(), 10);
    let active = json!([[1, "active", null, {"generation": 1}]]);
    cluster.node(A1).client().call("box.space._bucket:replace", active).unwrap();
    assert_eq!(cluster.settled(&[2, 2]).len(), 10);
}

#[test]
fn a_restored_backup_raises_an_alert_and_stops_writes_until_one_copy_is_dropped() {
    let mut cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    cluster.fill(A, 1, 3);
    cluster.node(A1).snapshot();
    let snapshot = cluster.node(A1).files("snap").pop().unwrap();
    let (backup, running) = (fs::read(&snapshot).unwrap(), cluster.router());
    assert_eq!(cluster.send(1, A, B), yes());
    let write = |router, bucket| {
        route(router, "callrw", json!([bucket, "box.space.kv:replace", [[7, bucket]], patiently()]))
    };
    assert_eq!(write(&running, 1), Ok(json!([[7, 1]])));

    cluster.node_mut(A1).kill();
    cluster.node(A1).empty_directory();
    fs::write(snapshot, backup).unwrap();
    cluster.start(A1);
    let fresh = cluster.router();
    assert_eq!(fault(write(&fresh, 1)), "BUCKET_IS_CORRUPTED");
    for router in [&running, &fresh] {
        let alerts = || route(router, "info", json!([])).unwrap()[0]["alerts"].to_string();
        wait_until("the alert", || {
            alerts().contains("Bucket 1 is corrupted: it is active on bbbbbbbb")
        });
        assert_eq!(fault(write(router, 1)), "BUCKET_IS_CORRUPTED");
        assert_eq!(
            route(router, "callro", json!([1, "box.space.kv:get", [7], patiently()])),
            Ok(json!([[7, 1]]))
        );
        assert_eq!(
            fault(route(router, "map_callrw", json!(["box.space.kv:len", [], patiently()]))),
            "BUCKET_IS_CORRUPTED"
        );
    }
    let (status, report) = shards(&[&fresh.uri()]);
    assert_eq!(status, 1);
    assert_has(report, "bucket_force_drop");

    assert_has(
        cluster.call(B1, "bucket_force_drop", json!([1])).unwrap_err().1,
        "this is the later copy",
    );
    assert_eq!(fault(cluster.call(A1, "bucket_force_drop", json!([2]))), "BUCKET_INVALID_UPDATE");
    assert_eq!(cluster.call(A1, "bucket_force_drop", json!([1])), yes());
    assert_eq!(cluster.settled(&[1, 3]).len(), 4);
    wait_until("writes to resume", || write(&running, 1) == Ok(json!([[7, 1]])));
}

#[test]
fn tuples_arrive_as_the_bytes_that_they_were() {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    let tuples: [&[u8]; 3] = [
        b"\x93\xc4\x02\x00\xff\x01\xcb\x40\x00\x00\x00\x00\x00\x00\x00",
        b"\x93\xa2\x00\xff\xcd\x00\x01\x82\x02\xca\x3f\x80\x00\x00\x01\xc0",
        b"\xdc\x00\x03\xcb\x40\x08\x00\x00\x00\x00\x00\x00\x01\xd4\x2a\x01",
    ];
    let mut client = cluster.node(A1).client();
    for tuple in tuples {
        let mut request = Vec::new();
        encode(&json!({"0": INSERT}), &mut request);
        request
            .extend([0x82, 0x10, 0xcd].into_iter().chain((KV as u16).to_be_bytes()).chain([0x21]));
        client.queue_payload(&[&request, tuple].concat());
        client.flush().unwrap();
        client.receive().unwrap().outcome().unwrap();
    }
    assert_eq!(cluster.send(1, A, B), yes());
    let arrived =
        cluster.node(B1).client().exchange(SELECT, select_body(KV, 0, 2, json!([]))).unwrap();
    assert!(tuples.iter().all(|tuple| contains(&arrived.raw_body, tuple)), "{arrived:?}");
}

#[test]
fn a_write_in_read_mode_is_refused_and_a_read_is_served_while_its_bucket_moves() {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    let write = |key: u64| {
        cluster.call(A1, "call", json!([1, "read", "box.space.kv:insert", [[key, 1]]])).unwrap()
    };
    assert_has(write(1)[1]["message"].to_string(), "may not write");
    assert_eq!(cluster.write(A1, 1, 1).unwrap()[0], true);
    assert_eq!(cluster.write(A1, 2, 8).unwrap()[0], true);
    let mut open = cluster.node(A1).client();
    open.stream = 1;
    open.request(client::BEGIN, json!({})).unwrap();
    open.insert(KV, json!([9, 1])).unwrap();
    let trap = cluster.trap(FIRST_CHUNK);
    let mut sending = cluster.begin_send(1, A, B);
    trap.first_catch();
    assert_eq!(open.request(client::COMMIT, json!({})).unwrap_err().0, 97);
    assert_eq!(write(2)[0], false);
    assert_eq!(fault(cluster.write(A1, 1, 3)), "TRANSFER_IS_IN_PROGRESS");
    let mut direct = cluster.node(A1).client();
    let moved = direct.update(KV, json!([8]), json!([["=", 1, 1]]));
    for outcome in [direct.insert(KV, json!([4, 1])), direct.delete(KV, json!([1])), moved] {
        assert_has(outcome.unwrap_err().1, "through a router");
    }
    let misrouted = json!([2, "write", "box.space.kv:insert", [[5, 1]]]);
    assert_eq!(cluster.call(A1, "call", misrouted).unwrap()[0], false);
    assert_eq!(
        cluster.call(A1, "call", json!([1, "read", "box.space.kv:get", [1]])),
        Ok(json!([true, [1, 1, "x"]]))
    );
    trap.open();
    assert_eq!(sending.receive().unwrap().outcome(), yes());
    assert_eq!(cluster.settled(&[1, 3]), [1, 8].into());
}

#[test]
fn an_old_row_of_a_master_that_returns_does_not_bring_back_a_bucket_that_has_left() {
    // Without versions, the old row is applied after the later ones.
    for (versions_size, status) in [(1 << 20, "none"), (0, "pinned")] {
        return_with_an_old_row(versions_size, status);
    }
}

fn return_with_an_old_row(versions_size: u32, status: &str) {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.node_mut(A2).configure("replication_versions_size", versions_size);
    cluster.node(A2).client().call("box.cfg", json!([{"replication": []}])).unwrap();
    assert_eq!(cluster.call(A1, "bucket_pin", json!([1])), yes());
    cluster.node_mut(A1).kill();
    cluster.sets[A].members[0].is_listed = false;
    make_master(&mut cluster, A2);
    cluster.ready_master(A);
    assert_eq!(cluster.send(1, A, B), yes());
    cluster.settled(&[1, 3]);

    cluster.sets[A].members[0].is_listed = true;
    cluster.configure_all();
    cluster.start(A1);
    wait_until("the old row", || cluster.node(A2).vclock() == cluster.node(A1).vclock());
    cluster.wait_for_status(A2, 1, status);
    assert_eq!(cluster.write(A2, 1, 7).unwrap()[1]["destination"], set_id(B));
}

#[test]
fn no_tuple_goes_into_a_space_that_is_not_sharded_there_and_one_that_only_looks_so_is_reported() {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    cluster.fill(A, 1, 3);
    cluster
        .node(B1)
        .client()
        .update(288, json!([KV, 1]), json!([["=", 5, [[1, "scalar"]]]]))
        .unwrap();
    assert_has(
        cluster.send(1, A, B).unwrap()[1]["message"].to_string(),
        "do not move with their buckets",
    );
    assert_eq!(cluster.settled(&[2, 2]).len(), 3);
    assert_has(shards(&[&cluster.node(A1).uri()]).1, "do not move with their buckets");
}
