//! The synchronous queue, with elections off.

use std::fs;

use crate::support::client::{BEGIN, CALL, COMMIT, DELETE, PING, UPDATE};
use crate::support::load::Load;
use crate::support::server::{PASSWORD, Program};
use crate::support::trio::{ASYNC_SPACE, NEVER, Pending, Trio, id, member, others};
use crate::support::*;

const QUORUM: &str = "replication_synchro_quorum";
/// With this quorum the rows reach every node, and are not confirmed.
const MORE_THAN_ALL: u64 = 4;
const JOIN: u32 = 65;
const CLUSTER: u32 = 320;

pub fn lone_owner() -> Server {
    let owner = member(Program::Lycosa).started();
    owner.create_both_spaces();
    owner.promote().unwrap();
    owner
}

fn owner_and_term(server: &Server) -> Json {
    json!([server.queue()["owner"], server.queue()["term"], server.term()])
}

#[test]
fn a_synchronous_write_is_taken_only_between_a_promote_and_a_demote() {
    let server = member(Program::Lycosa).started();
    server.create_both_spaces();
    let mut client = server.client();
    let unowned = "The synchronous transaction queue doesn't belong to any instance";
    let (code, message) = client.insert(SPACE, json!([1])).unwrap_err();
    assert_eq!((code, owner_and_term(&server)), (227, json!([0, 0, 1])));
    assert_has(message, unowned);
    client.insert(ASYNC_SPACE, json!([1])).unwrap();

    for _ in 0..2 {
        server.promote().unwrap();
        assert_eq!(owner_and_term(&server), json!([1, 2, 2]));
    }
    client.insert(SPACE, json!([2])).unwrap();
    assert_eq!((&server.queue()["len"], &server.queue()["busy"]), (&json!(0), &json!(false)));

    server.demote().unwrap();
    assert_eq!(owner_and_term(&server), json!([0, 3, 3]));
    assert_eq!(client.insert(SPACE, json!([3])).unwrap_err().0, 227);
    client.insert(ASYNC_SPACE, json!([3])).unwrap();
    assert_eq!(server.keys(), [vec![2], vec![1, 3]]);
}

#[test]
fn a_write_is_acknowledged_once_a_quorum_has_it_and_then_so_is_the_asynchronous_one_behind() {
    let trio = Trio::start().owned();
    trio.wires.isolate(0);
    let writes = [SPACE, ASYNC_SPACE].map(|space| trio.nodes[0].begin_write(space, 1));
    assert!(trio.nodes[0].keys().iter().all(Vec::is_empty));

    trio.wires.mend(0, 1);
    writes.into_iter().for_each(|write| assert_eq!(write.outcome(), Ok(json!([[1, "row 1"]]))));
    assert_eq!(trio.nodes[0].keys(), [[1], [1]]);
    trio.wires.heal();
    assert_eq!(trio.converged(), [[1], [1]]);
}

#[test]
fn a_timeout_undoes_the_write_and_those_behind_it_everywhere_and_calls_the_outcome_unknown() {
    let mut trio = Trio::start().owned();
    trio.nodes[0].client().fill([1]);
    trio.nodes[0].configure(QUORUM, MORE_THAN_ALL);
    let [first, behind] = [SPACE, ASYNC_SPACE].map(|space| trio.nodes[0].begin_write(space, 2));
    assert_eq!(ids(&converged(&trio.nodes.each_ref())), [1]);

    let refusals = [trio.nodes[0].time_out(first), behind.outcome().unwrap_err()];
    assert_eq!(refusals.each_ref().map(|(code, _)| *code), [216, 217]);
    assert_has(&refusals[0].1, "Quorum collection for a synchronous transaction is timed out");
    assert_has(&refusals[1].1, "A rollback for a synchronous transaction is received");
    assert_eq!(trio.converged(), [vec![1], vec![]]);

    trio.nodes[0].configure(QUORUM, 2);
    trio.nodes[0].client().insert(SPACE, json!([2, "again"])).unwrap();
    for node in &mut trio.nodes {
        node.kill();
        node.start();
    }
    assert_eq!(trio.converged(), [vec![1, 2], vec![]]);
    assert_eq!(trio.nodes[0].tuples()[1], json!([2, "again"]));
    refusals.iter().for_each(|(_, message)| assert_has(message, "unknown"));
}

#[test]
fn no_reader_sees_an_unconfirmed_change_or_waits_for_it_not_even_on_the_writers_connection() {
    let mut trio = Trio::start().owned();
    let mut writer = trio.nodes[0].client();
    writer.insert(288, json!([SPACE, 1, "name", "tree", {}, [[1, "string"]]])).unwrap();
    writer.fill([1, 2]);
    trio.converged();
    trio.nodes[0].configure(QUORUM, MORE_THAN_ALL);
    let mut writer = trio.nodes[0].begin_write(SPACE, 3).0;
    writer.queue(UPDATE, json!({"16": SPACE, "32": [1], "33": [["=", 1, "changed"]]}));
    writer.queue(DELETE, json!({"16": SPACE, "32": [2]}));
    writer.flush().unwrap();
    trio.nodes.iter().for_each(|node| node.wait_for_queue(3));

    let assert_reads_old_rows = |reader: &mut Client| {
        for index in [0, 1] {
            let tuples = reader.select(SPACE, index, 2, json!([])).unwrap();
            assert_eq!(json!(tuples), json!([[1, "row 1"], [2, "row 2"]]));
        }
        assert_eq!(reader.select(SPACE, 0, 0, json!([3])), Ok(vec![]));
        assert_eq!(reader.call("box.space.s512:count", json!([3])), Ok(json!(0)));
    };
    trio.nodes.iter().for_each(|node| assert_reads_old_rows(&mut node.client()));
    assert_reads_old_rows(&mut writer);

    trio.nodes[0].configure(QUORUM, 3);
    (0..3).for_each(|_| _ = writer.receive().unwrap().outcome().unwrap());
    trio.converged();
    assert_eq!(json!(trio.nodes[2].tuples()), json!([[1, "changed"], [3, "row 3"]]));
}

#[test]
fn a_transaction_on_an_asynchronous_space_waits_for_a_quorum_if_its_begin_or_commit_asks() {
    let mut owner = lone_owner();
    let is_sync = |is_asked| if is_asked { json!({"97": true}) } else { json!({}) };
    for (key, asks_at_begin) in [(1, true), (2, false)] {
        owner.configure(QUORUM, 2);
        let mut client = owner.client();
        client.stream = 1;
        client.request(BEGIN, is_sync(asks_at_begin)).unwrap();
        client.insert(ASYNC_SPACE, json!([key])).unwrap();
        client.queue(COMMIT, is_sync(!asks_at_begin));
        client.flush().unwrap();
        owner.wait_for_queue(1);
        assert!(!owner.keys()[1].contains(&key));
        owner.configure(QUORUM, 1);
        Pending(client).outcome().unwrap();
    }
    owner.configure(QUORUM, 2);
    owner.client().insert(ASYNC_SPACE, json!([3])).unwrap();
    assert_eq!(owner.keys()[1], [1, 2, 3]);
}

#[test]
fn a_writer_waits_outside_a_full_queue_and_is_let_in_when_there_is_room() {
    let mut trio = Trio::start().owned();
    trio.nodes[0].configure("replication_synchro_queue_max_size", 1);
    trio.wires.isolate(0);
    let first = trio.nodes[0].begin_write(SPACE, 1);
    let second = Pending::send(&trio.nodes[0], SPACE, 2);
    trio.nodes[0].configure(QUORUM, MORE_THAN_ALL);
    trio.wires.heal();
    trio.wait_for_mesh();
    trio.nodes.iter().for_each(|node| node.wait_for_queue(1));

    trio.nodes[0].configure(QUORUM, 2);
    [first, second].into_iter().for_each(|write| _ = write.outcome().unwrap());
    assert_eq!(trio.converged()[0], [1, 2]);
}

#[test]
fn only_the_owner_takes_writes_and_the_others_say_where_it_is() {
    let trio = Trio::start();
    for owner in [0, 1] {
        trio.nodes[owner].promote().unwrap();
        trio.nodes[owner].client().fill([owner as u64]);
        trio.converged();
        for at in others(owner) {
            assert_eq!(trio.nodes[at].info()["ro_reason"], "synchro");
            for space in [SPACE, ASYNC_SPACE] {
                let (code, message) =
                    trio.nodes[at].client().insert(space, json!([9])).unwrap_err();
                assert_eq!((code, message.contains(PASSWORD)), (7, false));
                assert_has(&message, &format!("belongs to {}", id(owner)));
                assert_has(&message, &trio.wires.between(at, owner).address);
            }
        }
    }
    trio.nodes[1].demote().unwrap();
    trio.converged();
    trio.nodes[2].client().insert(ASYNC_SPACE, json!([2])).unwrap();
    assert_eq!(trio.converged(), [vec![0, 1], vec![2]]);
}

#[test]
fn s13_an_unconfirmed_row_stays_invisible_across_a_restart_until_it_is_confirmed() {
    let mut trio = Trio::start().owned();
    trio.nodes[0].client().fill([1]);
    trio.converged();
    trio.wires.isolate(0);
    let owner = &mut trio.nodes[0];
    let _write = owner.begin_write(SPACE, 2);
    owner.set("replication_connect_quorum", 0);
    owner.set("replication_connect_timeout", 0.1);
    for _ in 0..2 {
        owner.kill();
        owner.start();
        assert_eq!((ids(&owner.tuples()), &owner.queue()["len"]), (vec![1], &json!(1)));
    }
    let (code, message) = owner.client().insert(ASYNC_SPACE, json!([1])).unwrap_err();
    assert_eq!(code, 7);
    assert_has(message, "frozen until promotion");

    trio.wires.heal();
    trio.nodes.iter().for_each(|node| node.wait_for_queue(1));
    trio.nodes.iter().for_each(|node| assert_eq!(ids(&node.tuples()), [1]));
    let owner = &mut trio.nodes[0];
    let is_acknowledged = || owner.link(2)["downstream"]["vclock"]["1"] == owner.vclock()["1"];
    wait_until("an acknowledgement", is_acknowledged);
    // A promotion first gives the queue twice this long to drain.
    owner.configure("replication_synchro_timeout", 0.2);
    owner.promote().unwrap();
    assert_eq!(trio.converged()[0], [1, 2]);
}

#[test]
fn a_snapshot_alone_keeps_the_owner_and_the_term_and_so_does_a_join() {
    let mut trio = Trio::start().owned();
    trio.nodes[1].promote().unwrap();
    trio.nodes[1].client().fill([1]);
    trio.converged();
    trio.wires.isolate(2);
    let node = &mut trio.nodes[2];
    node.snapshot();
    node.kill();
    node.files("xlog").into_iter().for_each(|xlog| fs::remove_file(xlog).unwrap());
    node.set("replication_connect_timeout", 0.1);
    node.start();
    assert_eq!((owner_and_term(node), ids(&node.tuples())), (json!([2, 3, 3]), vec![1]));

    trio.wires.heal();
    let joiner = member(Program::Lycosa).following(&trio.nodes.each_ref()).started();
    assert_eq!((owner_and_term(&joiner), &joiner.info()["ro"]), (json!([2, 3, 3]), &json!(true)));
    trio.nodes[1].configure(QUORUM, 4);
    trio.nodes[1].client().fill([2]);
    assert_eq!(ids(&converged(&[&trio.nodes[1], &trio.nodes[2], &joiner])), [1, 2]);
}

#[test]
fn a_checkpoint_that_begins_while_a_write_waits_does_not_decide_its_fate() {
    for is_confirmed in [true, false] {
        let mut owner = lone_owner();
        owner.configure(QUORUM, 2);
        let (write, mut operator) = (owner.begin_write(SPACE, 1), owner.client());
        operator.queue(CALL, json!({"34": "box.snapshot", "33": []}));
        // Once the ping is answered, the call before it has begun.
        operator.queue(PING, json!({}));
        let first_reply = operator.receive().unwrap();
        if is_confirmed {
            owner.configure(QUORUM, 1);
            write.outcome().unwrap();
        } else {
            assert_eq!(owner.time_out(write).0, 216);
        }
        let replies = [first_reply.outcome(), Pending(operator).outcome()];
        assert!(replies.iter().all(Result::is_ok) || !is_confirmed, "{replies:?}");
        owner.kill();
        owner.start();
        assert_eq!((owner.tuples().len(), &owner.queue()["len"]), (is_confirmed.into(), &json!(0)));
    }
}

/// The first of the members is the owner.
fn assert_joins_under_load(members: &[&Server]) {
    let owner = members[0];
    // Several, so that the registration is likely to find writes queued ahead of it.
    let loads = [0, 1, 2].map(|lane| Load::start(owner, lane));
    loads[0].wait_for_more(1000);
    let mut joiner = member(Program::Lycosa).following(members).started();
    loads[0].wait_for_more(200);
    joiner.kill();
    joiner.start();
    loads[0].wait_for_more(200);
    let written = Vec::from_iter(loads.into_iter().flat_map(Load::finish));
    assert!(written == ids(&converged(&[owner, &joiner])), "the rows are not the written ones");
    assert_eq!(owner_and_term(&joiner), owner_and_term(owner));
}

#[test]
fn a_fourth_node_joins_under_synchronous_load_and_misses_no_row() {
    assert_joins_under_load(&Trio::start().owned().nodes.each_ref());
}

#[test]
fn a_second_node_joins_under_synchronous_load_though_the_quorum_then_needs_it() {
    assert_joins_under_load(&[&lone_owner()]);
}

#[test]
fn an_anonymous_replica_counts_in_no_quorum_and_shows_only_confirmed_rows() {
    let mut owner = lone_owner();
    let replica = member(Program::Lycosa).with("replication_anon", true).with("read_only", true);
    let replica = replica.following(&[&owner]).started();
    owner.client().fill([1]);
    assert_eq!(owner.info()["synchro"]["quorum"], 1);

    owner.configure(QUORUM, 2);
    let write = owner.begin_write(SPACE, 2);
    replica.wait_for_queue(1);
    assert_eq!(ids(&converged(&[&owner, &replica])), [1]);
    assert_eq!(owner.time_out(write).0, 216);
    replica.wait_for_queue(0);
    assert_eq!(ids(&converged(&[&owner, &replica])), [1]);
}

#[test]
fn two_nodes_that_promoted_themselves_apart_report_a_split_brain_and_mix_no_rows() {
    let trio = Trio::with(|node| node.with(QUORUM, 1));
    (0..3).for_each(|at| trio.wires.isolate(at));
    for at in [0, 1] {
        trio.nodes[at].promote().unwrap();
        trio.nodes[at].client().fill([at as u64]);
    }
    trio.wires.mend(0, 1);
    for (at, peer) in [(0, 1), (1, 0)] {
        let link = trio.nodes[at].wait_for_upstream(id(peer), "diverged");
        assert_has(link["message"].to_string(), "Split-Brain discovered");
        assert_eq!(ids(&trio.nodes[at].tuples()), [at as u64]);
    }
}

#[test]
fn the_quorum_is_a_formula_of_the_members_and_a_bad_one_changes_nothing() {
    let quorum = |server: &Server| server.info()["synchro"]["quorum"].as_u64().unwrap();
    let mut first = Server::lycosa().started();
    let mut joiners = Vec::new();
    for expected in [1, 2, 2] {
        assert_eq!(quorum(&first), expected);
        let members = Vec::from_iter([&first].into_iter().chain(&joiners));
        joiners.push(Server::lycosa().with("read_only", true).following(&members).started());
    }
    assert_eq!(quorum(&first), 3);
    for (formula, expected) in [(json!(31), 31), (json!("(N * 2) / 3 + 1"), 3), (json!("N"), 4)] {
        first.configure(QUORUM, formula);
        assert_eq!(quorum(&first), expected);
    }
    for bad in [json!(0), json!(32), json!("N - 1"), json!("N + 1"), json!("N /"), json!("most")] {
        let outcome = first.client().call("box.cfg", json!([{QUORUM: bad}]));
        assert_has(outcome.expect_err(&bad.to_string()).1, QUORUM);
    }
    joiners.pop();
    first.wait_for_downstream(4, "stopped");
    first.client().delete(320, json!([4])).unwrap();
    assert_eq!(quorum(&first), 3);
}

/// Tarantool 2.6 has no PROMOTE and marks no row: whoever writes to a synchronous space is the owner.
pub fn lycosa_makes_tarantools_quorum_and_shows_only_what_it_confirms(tarantool: Program) {
    let mut master = Server::new(tarantool).with("replication_synchro_timeout", NEVER).started();
    master.create_both_spaces();
    let mut replica = Server::lycosa().following(&[&master]).started();
    master.configure(QUORUM, 2);
    master.client().eval("if box.ctl.promote then box.ctl.promote() end");
    master.client().fill(1..=2);
    assert_eq!(ids(&converged(&[&master, &replica])), [1, 2]);

    for (key, is_confirmed) in [(3, false), (4, true)] {
        master.configure(QUORUM, 3);
        let [first, behind] = [SPACE, ASYNC_SPACE].map(|space| master.begin_write(space, key));
        wait_until("the rows", || replica.vclock() == master.vclock());
        assert_eq!(replica.keys(), [vec![1, 2], vec![]]);
        replica.kill();
        replica.start();
        assert_eq!(replica.keys(), [vec![1, 2], vec![]]);
        if is_confirmed {
            master.configure(QUORUM, 2);
            first.outcome().unwrap();
        } else {
            assert_eq!(master.time_out(first).0, 216);
        }
        assert_eq!(behind.outcome().is_ok(), is_confirmed);
        converged(&[&master, &replica]);
    }
    replica.restart();
    assert_eq!(replica.keys(), [vec![1, 2, 4], vec![4]]);
}

#[test]
fn a_transaction_that_makes_its_space_asynchronous_waits_for_no_quorum_anywhere() {
    let mut trio = Trio::start().owned();
    let mut client = trio.nodes[0].client();
    client.stream = 1;
    client.request(BEGIN, json!({})).unwrap();
    client.update(280, json!([SPACE]), json!([["=", 5, {}]])).unwrap();
    client.insert(SPACE, json!([1])).unwrap();
    client.request(COMMIT, json!({})).unwrap();
    trio.nodes[0].demote().unwrap();
    trio.nodes[0].restart();
    assert_eq!(trio.converged()[0], [1]);
}

#[test]
fn a_timeout_spares_an_open_transaction_that_has_read_only_confirmed_rows() {
    let mut owner = lone_owner();
    owner.configure(QUORUM, 2);
    let (write, mut reader) = (owner.begin_write(SPACE, 1), owner.client());
    reader.stream = 1;
    reader.request(BEGIN, json!({})).unwrap();
    assert!(reader.tuples(SPACE).is_empty());
    assert_eq!(owner.time_out(write).0, 216);
    assert!(reader.tuples(SPACE).is_empty());
    reader.request(COMMIT, json!({})).unwrap();
}

#[test]
fn a_node_that_has_joined_and_not_subscribed_counts_once_the_members_change_again() {
    let trio = Trio::start().owned();
    let (owner, mut client) = (&trio.nodes[0], trio.nodes[0].client());
    client.exchange(JOIN, json!({"36": "aaaaaaaa-0000-4000-8000-000000000009"})).unwrap();
    wait_until("the registration", || owner.client().tuples(CLUSTER).len() == 4);
    assert_eq!(owner.info()["synchro"]["quorum"], 2);
    for id in [2, 3] {
        owner.client().delete(CLUSTER, json!([id])).unwrap();
        assert_eq!(owner.info()["synchro"]["quorum"], 2);
    }
}

#[test]
#[ignore = "needs TARANTOOL_BIN"]
fn tarantool_3_joins_under_synchronous_load_as_a_member_again_and_anonymously_from_any_node() {
    let tarantool = Program::Tarantool(std::env::var_os("TARANTOOL_BIN").unwrap());
    let trio = Trio::start().owned();
    let owner = &trio.nodes[0];
    let loads = [0, 1, 2].map(|lane| Load::start(owner, lane));
    loads[0].wait_for_more(100);
    let mut joiners = Vec::<Server>::new();
    for (key, (source, is_anonymous)) in (1..).zip([(0, true), (1, true), (0, false), (0, false)]) {
        let mut joiner = member(tarantool.clone())
            .with("read_only", true)
            .with("replication_anon", is_anonymous);
        if !is_anonymous {
            joiner.set("instance_uuid", "aaaaaaaa-0000-4000-8000-000000000009");
            joiner.set("bootstrap_strategy", "legacy");
            joiners.retain(|earlier| earlier.info()["id"] == 0);
        }
        let joiner = joiner.following(&[&trio.nodes[source]]).started();
        owner.client().insert(ASYNC_SPACE, json!([key])).unwrap();
        wait_until("a later row to arrive", || joiner.client().tuples(ASYNC_SPACE).len() == key);
        joiners.push(joiner);
    }
    let written: usize = loads.map(|load| load.finish().len()).iter().sum();
    wait_until("every row to arrive", || {
        joiners.iter().all(|joiner| joiner.tuples().len() == written)
    });
}
