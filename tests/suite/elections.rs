//! Elections: who leads, what a change of leader does to writes, and how the old leader returns.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;

use crate::support::client::{INSERT, Refusal};
use crate::support::load::Load;
use crate::support::server::{PASSWORD, Program, lycosa_command};
use crate::support::trio::{ASYNC_SPACE, NEVER, Trio, id, member, others, read_linearizably};
use crate::support::*;
use crate::wal::limit_the_wal;
use crate::watchers::next_event;

/// A leader that is cut off goes on taking writes.
fn unfenced(node: Server) -> Server {
    node.with("election_fencing_mode", "off")
}

#[track_caller]
fn assert_holds(server: &Server, acknowledged: &[u64]) {
    let held = ids(&server.tuples());
    let lost = acknowledged.iter().find(|key| held.binary_search(key).is_err());
    assert_eq!(lost, None, "an acknowledged row is lost");
}

/// Kills the leader under load, and returns its successor, which has every acknowledged row.
#[track_caller]
fn fail_over(trio: &mut Trio, leader: usize, lane: u64) -> usize {
    let load = Load::start(&trio.nodes[leader], lane);
    load.wait_for_more(300);
    trio.nodes[leader].kill();
    let (acknowledged, successor) = (load.finish(), trio.leader_among(&others(leader)));
    assert!(acknowledged.len() >= 300);
    assert_holds(&trio.nodes[successor], &acknowledged);
    successor
}

#[test]
fn three_fresh_candidates_form_a_replica_set_with_one_leader() {
    form_a_replica_set(json!("N / 2 + 1"));
}

#[test]
fn fresh_candidates_form_a_replica_set_though_their_quorum_is_a_fixed_number() {
    [2, 3].map(Json::from).into_iter().for_each(form_a_replica_set);
}

fn form_a_replica_set(quorum: Json) {
    let candidate = |()| {
        let node = member(Program::Lycosa).with("election_mode", "candidate");
        node.with("replication_synchro_quorum", quorum.clone())
    };
    let mut nodes = [(); 3].map(candidate).map(|node| node.with("election_timeout", 1));
    let list = server::uris(&nodes.each_ref());
    for node in &mut nodes {
        node.set("replication", list.clone());
        node.spawn();
    }
    nodes.iter_mut().for_each(Server::wait_until_loaded);
    nodes.iter().for_each(Server::wait_until_running);
    let leader = wait_for("a leader", || nodes.iter().find(|node| node.info()["ro"] == false));
    leader.create_both_spaces();
    leader.client().fill([1]);
    assert_eq!(ids(&converged(&nodes.each_ref())), [1]);
    assert_eq!(nodes.iter().filter(|node| node.election()["state"] == "leader").count(), 1);
}

#[test]
fn candidates_agree_on_a_leader_and_a_followers_refusal_names_its_address() {
    let mut trio = Trio::start();
    trio.set_modes(["candidate"; 3]);
    let leader = trio.leader();
    trio.nodes[leader].client().fill([1]);
    assert_eq!(trio.converged()[0], [1]);
    let has_voted = |node: &&Server| node.election()["vote"] == id(leader);
    assert!(trio.nodes.iter().filter(has_voted).count() >= 2);
    for at in others(leader) {
        let info = trio.nodes[at].info();
        assert_eq!([&info["election"]["state"], &info["ro_reason"]], ["follower", "election"]);
        let (code, message) = trio.nodes[at].client().insert(ASYNC_SPACE, json!([1])).unwrap_err();
        assert_eq!((code, message.contains(PASSWORD)), (7, false));
        assert_has(&message, &format!("leader is {}", id(leader)));
        assert_has(&message, &trio.wires.between(at, leader).address);
    }
}

#[test]
fn a_manual_node_stands_only_when_it_is_promoted_and_a_voter_never() {
    let mut trio = Trio::start();
    trio.set_modes(["manual", "manual", "voter"]);
    assert_has(trio.nodes[2].promote().unwrap_err().1, "voter");
    for node in &trio.nodes {
        assert_eq!((node.term(), &node.info()["ro"]), (1, &json!(true)));
    }
    for (at, term) in [(1, 2), (0, 3)] {
        trio.nodes[at].promote().unwrap();
        assert_eq!((trio.leader(), trio.nodes[2].term()), (at, term));
        trio.nodes[at].client().fill([term]);
        trio.converged();
    }
    trio.nodes[0].configure("election_mode", "voter");
    wait_until("the leader to resign", || trio.nodes[0].election()["state"] == "follower");
    assert_eq!(trio.nodes[0].client().insert(SPACE, json!([9])).unwrap_err().0, 7);
}

#[test]
fn a_node_with_elections_off_follows_the_term_and_gives_no_vote() {
    let mut trio = Trio::start();
    trio.set_modes(["candidate", "off", "off"]);
    wait_until("a round to fail", || trio.nodes.iter().all(|node| node.term() >= 3));
    for node in &trio.nodes[1..] {
        assert_eq!([&node.election()["vote"], &node.election()["leader"]], [0, 0]);
    }
    trio.nodes[1].configure("election_mode", "voter");
    assert_eq!(trio.leader(), 0);
}

#[test]
fn a_node_that_reaches_too_few_peers_cannot_be_promoted() {
    let trio = Trio::start().led("manual");
    trio.wires.isolate(2);
    [1, 2].into_iter().for_each(|peer| _ = trio.nodes[2].wait_for_downstream(peer, "stopped"));
    assert_eq!(trio.nodes[2].promote().unwrap_err().0, 242);
    trio.wires.heal();
    trio.converged();
    trio.nodes[2].promote().unwrap();
    assert_eq!(trio.leader(), 2);
}

#[test]
fn a_node_remembers_its_term_and_its_vote_from_the_wal_and_from_a_snapshot() {
    let mut trio = Trio::start();
    // With the third node off, the leader needs the vote of the second.
    trio.set_modes(["candidate", "voter", "off"]);
    let term = trio.nodes[trio.leader()].term();
    trio.wires.isolate(1);
    let voter = &mut trio.nodes[1];
    voter.set("replication_connect_timeout", 0.1);
    for _ in 0..2 {
        voter.kill();
        voter.start();
        assert_eq!((voter.term(), &voter.election()["vote"]), (term, &json!(1)));
        voter.snapshot();
    }
}

#[test]
fn a_killed_leader_is_replaced_without_waiting_for_missed_heartbeats() {
    let mut trio = Trio::with(|node| node.with("replication_timeout", NEVER)).led("candidate");
    let successor = fail_over(&mut trio, 0, 1);
    trio.nodes[successor].client().fill([1]);
}

#[test]
fn leaders_that_are_killed_in_turn_lose_no_acknowledged_write_and_return_as_followers() {
    let (mut trio, mut leader) = (Trio::start().led("candidate"), 0);
    for lane in 0..3 {
        let successor = fail_over(&mut trio, leader, lane);
        let term = trio.nodes[successor].term();
        trio.nodes[leader].start();
        trio.converged();
        leader = trio.leader();
        assert_eq!((leader, trio.nodes[leader].term()), (successor, term));
    }
}

#[test]
fn a_paused_leader_is_replaced_and_follows_when_it_wakes() {
    let trio = Trio::start().led("candidate");
    trio.nodes[0].client().fill([1]);
    trio.nodes[0].signal(Signal::STOP);
    let successor = trio.leader_among(&[1, 2]);
    trio.nodes[successor].client().fill([2]);
    trio.nodes[0].signal(Signal::CONT);
    assert_eq!((trio.converged(), trio.leader()), ([vec![1, 2], vec![]], successor));
}

#[test]
fn a_node_that_lacks_a_confirmed_row_gets_it_before_it_leads() {
    let mut trio = Trio::start().led("candidate");
    trio.nodes[1].configure("election_mode", "voter");
    trio.wires.isolate(2);
    trio.nodes[0].client().fill(1..=1000);
    trio.nodes[0].kill();
    trio.wires.heal();
    assert_eq!(trio.leader_among(&[1, 2]), 2);
    assert_eq!(trio.nodes[2].tuples().len(), 1000);
}

#[test]
fn a_new_leader_commits_the_rows_that_the_old_one_left_unconfirmed() {
    let mut trio = Trio::start().led("candidate");
    trio.nodes[0].configure("replication_synchro_quorum", 4);
    let _writes = [ASYNC_SPACE, SPACE].map(|space| trio.nodes[0].begin_write(space, 1));
    trio.nodes.iter().for_each(|node| node.wait_for_queue(1));
    assert_eq!(trio.nodes[1].keys(), [vec![], vec![1]]);
    trio.nodes[0].kill();
    let successor = trio.leader_among(&[1, 2]);
    assert_eq!(trio.nodes[successor].keys(), [[1], [1]]);
    trio.nodes[0].start();
    assert_eq!(trio.converged(), [[1], [1]]);
}

#[test]
fn a_watcher_is_told_of_each_new_leader() {
    let trio = Trio::start().led("manual");
    let (mut guest, term) =
        (Client::connect(&trio.nodes[1].address).unwrap(), trio.nodes[1].term());
    assert_eq!(
        next_event(&mut guest, "box.election"),
        json!({"term": term, "role": "follower", "is_ro": true, "leader": 1})
    );
    for (at, role) in [(1, "leader"), (2, "follower")] {
        trio.nodes[at].promote().unwrap();
        trio.converged();
        let term = trio.nodes[trio.leader()].term();
        let expected = json!({"term": term, "role": role, "is_ro": at != 1, "leader": id(at)});
        wait_until("the event", || {
            let mut event = next_event(&mut guest, "box.election");
            event.as_object_mut().unwrap().remove("leader_name");
            event == expected
        });
    }
}

#[test]
fn a_leader_that_nobody_hears_resigns_and_its_waiting_write_gets_an_unknown_outcome() {
    for mode in ["soft", "strict"] {
        let mut trio = Trio::with(|node| node.with("election_fencing_mode", mode)).led("manual");
        let silence = trio.wires.mute(0);
        let write = trio.nodes[0].begin_write(SPACE, 1);
        wait_until("the leader to resign", || trio.nodes[0].election()["state"] == "follower");
        assert_eq!(trio.nodes[0].client().insert(ASYNC_SPACE, json!([1])).unwrap_err().0, 7);
        let (code, message) = trio.nodes[0].time_out(write);
        assert_eq!(code, 216);
        assert_has(message, "unknown");
        assert_eq!((&trio.nodes[0].queue()["len"], trio.nodes[0].tuples()), (&json!(1), vec![]));

        // The queue was frozen, so the row is still there for the next leader to commit.
        drop(silence);
        trio.wait_for_mesh();
        trio.nodes[0].promote().unwrap();
        assert_eq!(trio.converged()[0], [1]);
    }
}

#[test]
fn without_fencing_a_leader_outlasts_the_loss_of_its_peers() {
    let trio = Trio::with(unfenced).led("manual");
    let term = trio.nodes[0].term();
    trio.wires.isolate(0);
    [2, 3].into_iter().for_each(|peer| _ = trio.nodes[0].wait_for_downstream(peer, "stopped"));
    let write = trio.nodes[0].begin_write(SPACE, 1);
    trio.wires.heal();
    write.outcome().unwrap();
    assert_eq!((trio.leader(), trio.nodes[0].term()), (0, term));
}

#[test]
fn one_cut_link_does_not_unseat_a_leader() {
    let trio = Trio::start().led("candidate");
    let (term, mut client, mut written) = (trio.nodes[0].term(), trio.nodes[0].client(), 0);
    trio.wires.cut(0, 1);
    // For longer than the four heartbeats after which the second node gives the leader up.
    let cut_at = Instant::now();
    wait_until("the cut to last", || {
        written += 1;
        client.fill([written]);
        cut_at.elapsed() > Duration::from_secs(3)
    });
    assert_eq!(converged(&trio.nodes.each_ref()).len() as u64, written);
    trio.wires.heal();
    trio.converged();
    assert_eq!((trio.leader(), trio.nodes[0].term()), (0, term));
}

#[test]
fn s12_a_leader_whose_wal_fails_resigns_and_another_takes_writes() {
    let trio = Trio::start().led("candidate");
    let mut client = trio.nodes[0].client();
    // The limit applies to the log file too, which must stay the smaller.
    client.fill(1..=2000);
    trio.converged();
    limit_the_wal(&trio.nodes[0], Some(0));
    assert_eq!(client.insert(SPACE, json!([0])).unwrap_err().0, 40);
    let successor = trio.leader_among(&[1, 2]);
    trio.nodes[successor].client().fill([2001]);
    assert_eq!(client.insert(SPACE, json!([0])).unwrap_err().0, 7);

    limit_the_wal(&trio.nodes[0], None);
    assert_eq!(trio.converged()[0], Vec::from_iter(1..=2001));
}

#[test]
fn s14_an_acknowledgement_from_a_newer_term_does_not_let_the_old_leader_confirm() {
    let trio = Trio::with(|node| unfenced(node).with("replication_timeout", 1)).led("manual");
    let [old, new, voter] = &trio.nodes;
    trio.wires.cut(0, 1);
    let (to_old, to_voter) = (trio.wires.between(0, 2).hold(), trio.wires.between(2, 0).hold());
    let write = old.begin_write(SPACE, 1);
    new.promote().unwrap();
    assert_eq!(trio.leader_among(&[1, 2]), 1);

    // All that the old leader hears of the new term is in the voter's acknowledgements.
    drop(to_voter);
    let is_acknowledged = || old.link(3)["downstream"]["vclock"]["1"] == old.vclock()["1"];
    wait_until("the voter's acknowledgement", || is_acknowledged() && old.term() == voter.term());
    assert_eq!(old.tuples().len(), 0);

    drop(to_old);
    trio.wires.heal();
    assert_eq!(write.outcome().unwrap_err().0, 217);
    new.client().fill([2]);
    assert_eq!(trio.converged()[0], [2]);
    trio.nodes.iter().for_each(|node| assert_eq!(node.logged("Split-Brain"), 0));
}

/// The first node writes row 2 into `space` while it is cut off, and returns to a leader with row 3.
fn return_with_a_row_that_nobody_got(space: u32, is_restarted: bool) -> Trio {
    let options = |node| unfenced(node).with("replication_rejoin_delay", 0);
    let mut trio = Trio::with(options).led("candidate");
    trio.nodes[0].client().fill([1]);
    trio.converged();
    trio.wires.isolate(0);
    let _write = trio.nodes[0].begin_write(space, 2);
    is_restarted.then(|| trio.nodes[0].kill());
    let successor = trio.leader_among(&[1, 2]);
    trio.nodes[successor].client().fill([3]);
    trio.wires.heal();
    is_restarted.then(|| trio.nodes[0].start());
    assert_eq!(trio.converged(), [vec![1, 3], vec![]]);

    // It is a full member again: it can lead, and the others take its rows.
    trio.nodes[0].promote().unwrap();
    trio.nodes[trio.leader()].client().fill([4]);
    assert_eq!(trio.converged(), [vec![1, 3, 4], vec![]]);
    trio
}

#[test]
fn a_returning_leader_sets_its_unconfirmed_rows_aside_in_a_file_and_says_so() {
    for is_restarted in [false, true] {
        let mut trio = return_with_a_row_that_nobody_got(SPACE, is_restarted);
        let node = &mut trio.nodes[0];
        node.wait_for_log("undone.jsonl");
        node.restart();
        let undone = fs::read_to_string(node.data_dir().join("undone.jsonl")).unwrap();
        assert_eq!(undone.lines().count(), 1, "recovery adds nothing to:\n{undone}");
        assert_has(serde_json::from_str::<Json>(&undone).unwrap().to_string(), r#"[2,"row 2"]"#);
        assert!(!node.data_dir().join("before-rejoin-1").exists());
    }
}

#[test]
fn a_returning_leader_with_asynchronous_rows_that_nobody_got_keeps_its_old_files_and_rejoins() {
    for is_restarted in [false, true] {
        let trio = return_with_a_row_that_nobody_got(ASYNC_SPACE, is_restarted);
        let old_files = trio.nodes[0].data_dir().join("before-rejoin-1");
        let export = lycosa_command().arg("export").arg(old_files).output().unwrap();
        assert_has(String::from_utf8(export.stdout).unwrap(), "row 2");
        assert_has(trio.nodes[0].log(), "before-rejoin-1");
    }
}

/// Inserts rising keys, many at a time, up to the first refusal. Returns the acknowledged keys too.
fn write_until_refused(mut client: Client, first: u64) -> (Vec<u64>, Vec<Refusal>) {
    const IN_FLIGHT: u64 = 32;
    let (mut acknowledged, mut refusals) = (Vec::new(), Vec::new());
    for first in (first..first + 1_000_000).step_by(IN_FLIGHT as usize) {
        let insert = |key| (INSERT, json!({"16": SPACE, "33": [key]}));
        for (key, outcome) in (first..).zip(client.pipeline((first..first + IN_FLIGHT).map(insert)))
        {
            match outcome {
                Ok(_) => acknowledged.push(key),
                Err(refusal) => refusals.push(refusal),
            }
        }
        if !refusals.is_empty() {
            break;
        }
    }
    (acknowledged, refusals)
}

/// Passes the lead round the three nodes under load. Each write must be acknowledged and kept, or
/// else refused and absent.
fn assert_hands_over(hand_over: impl Fn(&Server, &Server)) {
    let (trio, mut written) = (Trio::start().led("manual"), Vec::new());
    for at in 0..3 {
        let (old, new) = (&trio.nodes[at], &trio.nodes[others(at)[0]]);
        let (client, before) = (old.client(), old.tuples().len());
        let writer = thread::spawn(move || write_until_refused(client, at as u64 * 1_000_000));
        wait_until("the load", || old.tuples().len() >= before + 300);
        hand_over(old, new);
        let (acknowledged, refusals) = writer.join().unwrap();
        assert_eq!(refusals.iter().find(|(code, _)| *code != 7), None);
        written.extend(acknowledged);
        assert_eq!(trio.leader(), others(at)[0]);
        assert!(trio.converged()[0] == written, "the rows are not the acknowledged ones");
    }
}

#[test]
fn promoting_a_follower_under_load_leaves_no_write_with_an_unknown_outcome() {
    assert_hands_over(|_, new| _ = new.promote().unwrap());
}

#[test]
fn a_leader_that_is_demoted_under_load_first_confirms_what_it_has_taken() {
    assert_hands_over(|old, new| {
        old.demote().unwrap();
        assert_eq!(old.election()["state"], "follower");
        assert_eq!((&old.queue()["len"], &old.info()["ro"]), (&json!(0), &json!(true)));
        converged(&[old, new]);
        new.promote().unwrap();
    });
}

#[test]
fn a_linearizable_read_on_a_lagging_follower_waits_for_what_was_acknowledged() {
    let mut trio = Trio::with(|node| node.with("replication_timeout", NEVER)).led("manual");
    let (lag, mut reader) = (trio.wires.deafen(2), trio.nodes[2].client());
    trio.nodes[0].client().fill([1]);
    assert_eq!(reader.tuples(SPACE).len(), 0);
    trio.nodes[2].configure("replication_synchro_timeout", 0.2);
    read_linearizably(&mut reader, 1, 0.2).unwrap().unwrap_err();
    trio.nodes[2].configure("replication_synchro_timeout", NEVER);
    drop(lag);
    for key in 1..=50 {
        for node in &trio.nodes {
            let read = read_linearizably(&mut node.client(), key, NEVER as f64).unwrap();
            assert_eq!(read, Ok(json!([[key, format!("row {key}")]])));
        }
        trio.nodes[0].client().fill([key + 1]);
    }
}

#[test]
fn a_leader_that_does_not_know_it_was_replaced_serves_no_linearizable_read() {
    let mut trio = Trio::with(unfenced).led("manual");
    trio.wires.isolate(0);
    trio.nodes[1].promote().unwrap();
    trio.nodes[trio.leader_among(&[1, 2])].client().fill([1]);
    let old = &mut trio.nodes[0];
    old.configure("replication_synchro_timeout", 0.2);
    assert_eq!((&old.election()["state"], old.tuples().len()), (&json!("leader"), 0));
    read_linearizably(&mut old.client(), 1, 0.2).unwrap().unwrap_err();

    trio.wires.heal();
    let read = || read_linearizably(&mut old.client(), 1, 0.2).unwrap().ok();
    assert_eq!(wait_for("a read", read), json!([[1, "row 1"]]));
}

mod tarantool_3 {
    use super::*;

    fn tarantool() -> Program {
        Program::Tarantool(std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"))
    }

    /// The third node only votes, so each failover has one possible winner.
    fn fail_over_and_back(programs: [Program; 3]) {
        let mut trio = Trio::of(programs.map(member)).led("candidate");
        trio.nodes[2].configure("election_mode", "voter");
        for (leader, successor) in [(0, 1), (1, 0)] {
            assert_eq!(fail_over(&mut trio, leader, id(leader).into()), successor);
            trio.nodes[successor].client().fill([leader as u64]);
            trio.nodes[leader].start();
            trio.converged();
            assert_eq!(trio.leader(), successor);
        }
        trio.nodes.iter().for_each(|node| assert_eq!(node.logged("Split-Brain"), 0));
    }

    #[test]
    #[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
    fn a_mixed_set_fails_over_from_lycosa_to_tarantool_and_back_on_lycosas_vote() {
        fail_over_and_back([Program::Lycosa, tarantool(), Program::Lycosa]);
    }

    #[test]
    #[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
    fn a_mixed_set_fails_over_from_tarantool_to_lycosa_and_back_on_tarantools_vote() {
        fail_over_and_back([tarantool(), Program::Lycosa, tarantool()]);
    }

    #[test]
    #[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
    fn each_recovers_the_term_the_owner_and_the_unconfirmed_row_that_the_other_left() {
        for [first, second] in [[Program::Lycosa, tarantool()], [tarantool(), Program::Lycosa]] {
            let mut node = member(first).started();
            node.create_both_spaces();
            node.promote().unwrap();
            node.client().fill([1]);
            node.snapshot();
            node.client().fill([2]);
            node.configure("replication_synchro_quorum", 2);
            let _write = node.begin_write(SPACE, 3);
            node.kill();

            node.program = second;
            node.start();
            let queue = node.queue();
            assert_eq!([&queue["owner"], &queue["term"], &queue["len"]], [1, 2, 1]);
            node.configure("replication_synchro_quorum", 1);
            node.configure("election_mode", "candidate");
            node.wait_until_writable();
            assert_eq!((node.term(), ids(&node.tuples())), (3, vec![1, 2, 3]));
        }
    }
}

#[test]
fn a_majority_does_not_give_way_to_a_node_that_was_promoted_without_an_election() {
    let mut trio = Trio::start().led("manual");
    trio.nodes[2].configure("election_mode", "off");
    trio.wires.isolate(2);
    trio.nodes[0].client().fill([1, 2]);
    trio.nodes[2].promote().unwrap();
    trio.wires.heal();
    for node in &trio.nodes[..2] {
        node.wait_for_upstream(3, "diverged");
        assert_eq!((node.keys()[0].len(), node.logged("again, since")), (2, 0));
    }
}

#[test]
fn a_read_only_node_is_not_promoted_over_a_leader_that_writes() {
    let mut trio = Trio::start().led("candidate");
    trio.nodes[1].configure("read_only", true);
    assert_has(trio.nodes[1].promote().unwrap_err().1, "read_only is true");
    assert_eq!(trio.leader(), 0);
}
