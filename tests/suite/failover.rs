//! What a failover keeps with default options, and the leaders and sets that could not fail over.

use std::fs::File;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::monitoring::Site;
use crate::operations::{fail, lycosa_with, succeed};
use crate::support::client::{DELETE, INSERT, UPSERT};
use crate::support::server::{Program, uris};
use crate::support::trio::{ASYNC_SPACE, Pending, Trio, member};
use crate::support::*;

/// It says nothing of `is_sync`.
const ORDINARY: u32 = 514;
const PRIV: u32 = 312;

/// The first node leads. Returns once all have a space that says nothing of quorums, and a grant on it.
fn with_an_ordinary_space(programs: [Program; 3]) -> Trio {
    let trio = Trio::of(programs.map(member)).led("candidate");
    let mut client = trio.nodes[0].client();
    client.create_space(ORDINARY, json!({}));
    client.insert(ORDINARY, json!([1])).unwrap();
    client.insert(PRIV, json!([1, 0, "space", ORDINARY, 1])).unwrap();
    succeed(&["create-space", &trio.nodes[0].uri(), "fast", "id:unsigned", "--async"]);
    trio.converged();
    trio
}

fn no_write_is_acknowledged_without_its_quorum_and_each_is_undone_whole(follower: Program) {
    let mut trio = with_an_ordinary_space([Program::Lycosa, follower.clone(), follower]);
    let system =
        |node: &Server| [272, 280, 304, PRIV, 320, ORDINARY].map(|id| node.client().tuples(id));
    let before = system(&trio.nodes[0]);
    trio.nodes[0].configure("election_fencing_mode", "off");
    trio.configure("replication_timeout", 1000);
    trio.nodes[0].configure("replication_synchro_timeout", 0.05);
    let muted = trio.wires.mute(0);
    let mut client = trio.nodes[0].client();
    for (kind, body) in [
        (INSERT, json!({"16": ORDINARY, "33": [2]})),
        (DELETE, json!({"16": PRIV, "32": [0, "space", ORDINARY]})),
        (INSERT, json!({"16": 280, "33": [900, 1, "new", "memtx", 0, {}, []]})),
        (INSERT, json!({"16": 304, "33": [9, 1, "readers", "role", {}, [], 0]})),
        (UPSERT, json!({"16": 330, "33": [ORDINARY, 1], "40": [["+", 1, 1]]})),
        (DELETE, json!({"16": 320, "32": [3]})),
    ] {
        assert_eq!(client.request(kind, body.clone()).unwrap_err().0, 216, "{body}");
    }
    wait_until("an empty queue", || trio.nodes[0].queue()["len"] == 0);
    client.insert(ASYNC_SPACE, json!([1])).unwrap();
    succeed(&["put", &trio.nodes[0].uri(), "fast", "[1]"]);
    drop(muted);
    assert_eq!(trio.converged()[1], [1]);
    trio.nodes[0].restart();
    trio.nodes.iter().for_each(|node| assert_eq!(system(node), before));
}

#[test]
fn with_elections_no_write_is_acknowledged_without_its_quorum_and_each_is_undone_whole() {
    no_write_is_acknowledged_without_its_quorum_and_each_is_undone_whole(Program::Lycosa);
}

fn a_successor_has_the_rows_the_schema_the_grants_and_the_members(program: Program) {
    let mut trio = with_an_ordinary_space([Program::Lycosa, program.clone(), program.clone()]);
    let leader = &trio.nodes[0];
    let fourth = Server::new(program).following(&trio.nodes.each_ref()).started();
    drop(fourth);
    succeed(&["remove-member", &leader.uri(), "4", "--force"]);
    let mut client = leader.client();
    client.create_space(900, json!({}));
    client.insert(900, json!([1])).unwrap();
    client.delete(PRIV, json!([0, "space", ORDINARY])).unwrap();
    trio.nodes[0].kill();
    let mut client = trio.nodes[trio.leader_among(&[1, 2])].client();
    assert_eq!((ids(&client.tuples(900)), client.tuples(320).len()), (vec![1], 3));
    assert_eq!(client.select(PRIV, 0, 0, json!([0, "space", ORDINARY])), Ok(vec![]));
    trio.nodes[0].start();
    trio.converged();
    assert_eq!(trio.nodes[0].logged("before-rejoin"), 0);
}

#[test]
fn a_lycosa_successor_has_the_rows_the_schema_the_grants_and_the_members() {
    a_successor_has_the_rows_the_schema_the_grants_and_the_members(Program::Lycosa);
}

mod tarantool_3 {
    use super::*;

    fn tarantool() -> Program {
        Program::Tarantool(std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"))
    }

    #[test]
    #[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
    fn tarantool_followers_undo_each_write_that_got_no_quorum() {
        no_write_is_acknowledged_without_its_quorum_and_each_is_undone_whole(tarantool());
    }

    #[test]
    #[ignore = "needs a Tarantool 3 binary in TARANTOOL_BIN"]
    fn a_tarantool_successor_has_the_rows_the_schema_the_grants_and_the_members() {
        a_successor_has_the_rows_the_schema_the_grants_and_the_members(tarantool());
    }
}

/// Makes the next write hang on a node with `wal_max_size = 1`. It starts a new xlog, and opening a pipe waits
/// for a reader.
fn hang_the_disk(server: &Server) -> PathBuf {
    let draft = server
        .data_dir()
        .join(format!("{:020}.xlog.inprogress", server.info()["signature"].as_u64().unwrap()));
    mkfifoat(CWD, &draft, Mode::RWXU).unwrap();
    draft
}

#[test]
fn a_leader_whose_disk_hangs_is_replaced_answers_its_writers_and_follows_afterwards() {
    let (first, site) = Site::with(member(Program::Lycosa).with("wal_max_size", 1));
    let mut trio =
        Trio::of([first, member(Program::Lycosa), member(Program::Lycosa)]).led("candidate");
    trio.nodes[0].configure("replication_synchro_timeout", 1);
    let (old, pipe) = (&trio.nodes[0], hang_the_disk(&trio.nodes[0]));
    assert_eq!(Pending::send(old, SPACE, 1).outcome().unwrap_err().0, 216);
    trio.nodes[trio.leader_among(&[1, 2])].client().fill([2]);
    assert_eq!(old.client().insert(SPACE, json!([3])).unwrap_err().0, 7);
    assert_eq!(site.health(), [200, 503, 503]);
    fail(&["status", &old.uri()], 1, "for a write to its log");

    File::open(pipe).unwrap();
    assert_eq!(trio.converged()[0], [2]);
}

#[test]
fn a_master_whose_disk_hangs_is_not_writable() {
    let (server, site) = Site::with(Server::lycosa().with("wal_max_size", 1));
    let server = server.with_space();
    let (pipe, write) = (hang_the_disk(&server), Pending::send(&server, SPACE, 1));
    wait_until("the hang to show", || site.health() == [200, 200, 503]);
    assert!(site.metrics()["wal_stalled_seconds"] > 0.0);
    File::open(pipe).unwrap();
    assert_eq!(write.outcome().unwrap_err().0, 40);
    wait_until("a writable node, with no write to find that out", || site.health() == [200; 3]);
}

#[test]
fn the_status_says_that_a_member_whom_the_others_do_not_list_disables_failover() {
    let mut trio = Trio::start().led("candidate");
    let mut fourth = member(Program::Lycosa).following(&trio.nodes.each_ref()).started();
    fourth.wait_until_running();
    let (leader, directory) = (trio.nodes[0].uri(), trio.nodes[0].data_dir());
    let says = |text: &str| {
        wait_until(text, || lycosa_with(&["status", &leader], "").1.contains(text));
    };
    says("would not survive its leader");
    says("member 2 does not follow member 4");
    fail(&["status", directory.to_str().unwrap()], 1, "not survive its leader");

    let list = [uris(&trio.nodes.each_ref()), vec![fourth.uri()]].concat();
    trio.nodes.iter_mut().for_each(|node| node.configure("replication", list.clone()));
    says("and vote: member 4 has election_mode off");
    fourth.configure("election_mode", "voter");
    says("No problems");
    trio.nodes[0].kill();
    trio.leader_among(&[1, 2]);
}

#[test]
fn a_node_with_elections_off_is_not_promoted_over_an_elected_leader_nor_while_it_is_read_only() {
    let mut trio = Trio::start().led("manual");
    trio.nodes[2].configure("election_mode", "off");
    fail(&["promote", &trio.nodes[2].uri()], 1, "deposing an elected leader");
    trio.nodes[2].configure("read_only", true);
    fail(&["promote", &trio.nodes[2].uri()], 1, "nobody could write");
    trio.nodes[trio.leader()].client().fill([1]);
    assert_eq!(trio.leader(), 0);
}

#[test]
fn what_a_rejoin_sets_aside_is_a_problem_until_it_is_acknowledged_or_deleted() {
    let master = Server::lycosa().with_space();
    let (replica, site) =
        Site::with(Server::lycosa().with("read_only", true).following(&[&master]));
    let mut replica = replica.started();
    let node = replica.uri();
    let rejoin = |replica: &Server| {
        replica.wait_for_upstream(1, "follow");
        succeed(&["rejoin", &node]);
        assert_eq!(site.metrics()["rejoins_unacknowledged"], 1.0);
    };
    rejoin(&replica);
    replica.restart();
    fail(&["status", &node], 1, "before-rejoin-1; save the rows");
    succeed(&["acknowledge", &node]);
    replica.restart();
    assert_eq!(site.metrics()["rejoins_unacknowledged"], 0.0);
    succeed(&["export", replica.data_dir().join("before-rejoin-1").to_str().unwrap()]);

    rejoin(&replica);
    std::fs::remove_dir_all(replica.data_dir().join("before-rejoin-2")).unwrap();
    wait_until("no problems", || lycosa_with(&["status", &node], "").0 == 0);
}

#[test]
fn the_status_says_that_no_follower_could_stand() {
    let mut trio = Trio::start().led("candidate");
    trio.nodes[1].configure("read_only", true);
    trio.nodes[2].configure("election_mode", "voter");
    let uris = trio.nodes.each_ref().map(Server::uri);
    let status = ["status", &uris[0], &uris[1], &uris[2]];
    fail(&status, 1, "each of member 2, member 3 is read_only or a voter");
    trio.nodes[1].configure("read_only", false);
    wait_until("no problems", || lycosa_with(&status, "").0 == 0);
}

#[test]
fn a_member_that_is_restored_from_a_backup_elects_nobody_who_lacks_an_acknowledged_row() {
    let mut trio = Trio::start().led("candidate");
    let (folder, directory) = (tempfile::tempdir().unwrap(), trio.nodes[1].data_dir());
    succeed(&["backup", directory.to_str().unwrap(), "--out", folder.path().to_str().unwrap()]);
    trio.nodes[2].kill();
    trio.nodes[0].client().fill([1]);
    trio.nodes[..2].iter_mut().for_each(Server::kill);
    std::fs::remove_dir_all(&directory).unwrap();
    std::fs::rename(folder.path(), &directory).unwrap();
    trio.nodes[1].start();
    trio.nodes[1].restart();
    trio.nodes[2].set("election_timeout", 0.1);
    let term = trio.nodes[1].term();
    trio.nodes[2].start();
    wait_until("three elections in vain", || trio.nodes[2].term() >= term + 4);
    assert_eq!(trio.nodes[1].info()["status"], "orphan");
    trio.nodes[0].start();
    trio.leader();
    assert_eq!(trio.converged()[0], [1]);
}
