//! Rows that expire.

use std::process::Stdio;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::client::INSERT;
use crate::support::server::{Program, lycosa_command};
use crate::support::sites::Sites;
use crate::support::trio::{Trio, others};
use crate::support::*;
use crate::synchronous::lone_owner;
use crate::tail::Tail;

/// No test runs until then.
const LATER: u64 = 1 << 40;
const LOCAL: u32 = 600;

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn format_with(kind: &str) -> Json {
    let time = json!({"name": "until", "type": kind, "is_nullable": true, "expire_by": true});
    json!([{"name": "id", "type": "unsigned"}, time])
}

/// Makes the second field of `space` the time at which a row expires.
fn expire_by(client: &mut Client, space: u32, kind: &str) {
    client.update(280, json!([space]), json!([["=", 6, format_with(kind)]])).unwrap();
}

fn index_expiry(client: &mut Client, space: u32, kind: &str) {
    let parts = json!([{"field": 1, "type": kind, "is_nullable": true}]);
    client.insert(288, json!([space, 1, "until", "tree", {"unique": false}, parts])).unwrap();
}

#[track_caller]
fn wait_for_ids(server: &Server, space: u32, expected: &[u64]) {
    wait_until("rows to expire", || ids(&server.client().tuples(space)) == expected);
}

#[test]
fn a_row_goes_once_its_time_has_come_whatever_its_type_and_with_or_without_an_index() {
    let server = Server::lycosa().started();
    let mut client = server.client();
    let datetime = |seconds: u64| json!({"$ext": [4, seconds.to_le_bytes()]});
    let cases = [
        ("unsigned", json!(1), json!(LATER)),
        ("number", json!(-0.5), json!(LATER as f64)),
        ("datetime", datetime(now() as u64), datetime(LATER)),
    ];
    let cases = cases.iter().flat_map(|case| [(case, true), (case, false)]);
    for (space, ((kind, past, future), is_indexed)) in (SPACE..).zip(cases) {
        client.create_space(space, json!({}));
        expire_by(&mut client, space, kind);
        if is_indexed {
            index_expiry(&mut client, space, kind);
        }
        for row in
            [json!([1]), json!([2, future]), json!([3, past]), json!([4, null]), json!([5, past])]
        {
            client.insert(space, row).unwrap();
        }
    }
    (SPACE..SPACE + 6).for_each(|space| wait_for_ids(&server, space, &[1, 2, 4]));
}

#[test]
fn many_rows_go_in_bounded_transactions_that_a_stream_shows_with_their_old_rows() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    let row = |id| json!({"16": SPACE, "33": [id, if id % 6 == 0 { 1 } else { LATER }]});
    for first in (1..=6000).step_by(500) {
        let outcomes = client.pipeline((first..first + 500).map(|id| (INSERT, row(id))));
        assert!(outcomes.iter().all(Result::is_ok));
    }
    let mut tail = Tail::start(&[&server.uri(), "--after", &format!("1:{}", server.vclock()["1"])]);
    expire_by(&mut client, SPACE, "unsigned");
    assert_eq!(tail.line()["changes"][0]["operation"], "alter");
    let mut gone = Vec::new();
    while gone.len() < 1000 {
        let changes = tail.line()["changes"].as_array().unwrap().clone();
        assert!(changes.len() <= 512, "{}", changes.len());
        gone.extend(changes.iter().map(|change| change["old"].clone()));
    }
    assert_eq!(gone, Vec::from_iter((1..=1000).map(|sixth| json!([6 * sixth, 1]))));
    assert_eq!(server.tuples().len(), 5000);
}

#[test]
fn only_one_field_of_a_type_that_holds_a_time_is_accepted() {
    let server = Server::lycosa().with_space();
    let refusal = |format: Json| {
        server.client().update(280, json!([SPACE]), json!([["=", 6, format]])).unwrap_err().1
    };
    assert_has(refusal(format_with("string")), "use a datetime, or a number of seconds");
    let mut both = format_with("number");
    both[0]["expire_by"] = json!(true);
    assert_has(refusal(both), "rows expire by field 1 (id) already");
}

#[test]
fn triggers_see_each_deletion_and_a_row_that_must_stay_holds_up_no_other() {
    let server = Server::lycosa().with_space();
    let mut client = server.client();
    client.eval(
        "seen = {}
        box.space.s512:on_replace(function(old, new)
            if not new then
                assert(old[1] > 600, 'it is still needed')
                table.insert(seen, old[1])
                if old[1] == 601 then box.space.s512:replace{602, 2^40} end
            end
        end)
        box.atomic(function() for id = 1, 603 do box.space.s512:insert{id, 1} end end)",
    );
    index_expiry(&mut client, SPACE, "unsigned");
    expire_by(&mut client, SPACE, "unsigned");
    wait_for_ids(&server, SPACE, &Vec::from_iter((1..=600).chain([602])));
    assert_eq!(client.eval("return seen"), json!([601, 603]));
    assert_eq!(server.logged("an expired row stays"), 1);
}

pub fn a_follower_loses_only_the_rows_that_its_master_deletes(program: Program) {
    let mut master = Server::lycosa().with_space();
    let replica = Server::new(program).with("read_only", true).following(&[&master]).started();
    let mut client = master.client();
    expire_by(&mut client, SPACE, "number");
    index_expiry(&mut client, SPACE, "number");
    [json!([1, 0]), json!([2, LATER])].into_iter().for_each(|row| master.put(row));
    wait_for_ids(&master, SPACE, &[2]);
    converged(&[&master, &replica]);

    master.put(json!([3, now() + 1.0]));
    master.restart();
    wait_for_ids(&master, SPACE, &[2]);
    converged(&[&master, &replica]);
    assert!(!replica.vclock().contains_key("2"), "the replica has written");
}

#[test]
fn a_lycosa_follower_loses_only_the_rows_that_its_master_deletes() {
    a_follower_loses_only_the_rows_that_its_master_deletes(Program::Lycosa);
}

#[test]
fn a_read_only_node_expires_the_rows_of_its_local_spaces() {
    let mut node = Server::lycosa().started();
    let mut client = node.client();
    create_local_space(&mut client);
    node.configure("read_only", true);
    for row in [json!([1, 0]), json!([2, LATER])] {
        client.insert(LOCAL, row).unwrap();
    }
    wait_for_ids(&node, LOCAL, &[2]);
}

#[test]
fn a_new_leader_goes_on_with_the_expiry() {
    let mut trio = Trio::start().led("candidate");
    let old = trio.leader();
    let mut client = trio.nodes[old].client();
    expire_by(&mut client, SPACE, "number");
    client.insert(SPACE, json!([1, LATER])).unwrap();
    client.insert(SPACE, json!([2, now() + 1.5])).unwrap();
    trio.nodes[old].kill();
    others(old).into_iter().for_each(|at| wait_for_ids(&trio.nodes[at], SPACE, &[1]));
}

#[test]
fn a_row_that_another_master_has_given_more_time_while_apart_outlasts_its_expiry() {
    let sites = Sites::of_lycosa(|node| node);
    let Sites { a, b, .. } = &sites;
    (1..=3).for_each(|id| a.put(json!([id, 1])));
    sites.cut();
    b.client().update(SPACE, json!([1]), json!([["=", 1, LATER]])).unwrap();
    b.put(json!([2, LATER]));
    expire_by(&mut a.client(), SPACE, "number");
    wait_for_ids(a, SPACE, &[]);
    assert_eq!(sites.heal(), json!([[1, LATER], [2, LATER]]));
    assert!([a, b].iter().all(|node| !node.data_dir().join("conflicts.jsonl").exists()));
}

#[test]
fn a_master_that_has_not_heard_of_its_successor_deletes_no_row_that_was_renewed_there() {
    let mut sites = Sites::new(Server::lycosa(), Server::lycosa());
    sites.b.configure("read_only", true);
    (1..=2).for_each(|id| sites.a.put(json!([id, 1])));
    sites.cut();
    sites.b.wait_for_upstream(1, "disconnected");
    sites.b.configure("read_only", false);
    sites.b.put(json!([1, LATER]));
    expire_by(&mut sites.a.client(), SPACE, "number");
    wait_for_ids(&sites.a, SPACE, &[]);
    sites.mend();
    assert_eq!(converged(&[&sites.a, &sites.b]), [json!([1, LATER])]);
    sites.a.restart();
    assert_eq!(sites.a.tuples(), [json!([1, LATER])]);
}

/// Returns once the node has looked at its expiring spaces twice, as a local one shows.
fn wait_for_passes(node: &Server) {
    for id in 0..2 {
        node.client().insert(LOCAL, json!([id, 0])).unwrap();
        wait_for_ids(node, LOCAL, &[]);
    }
}

fn create_local_space(client: &mut Client) {
    client.create_space(LOCAL, json!({"group_id": 1}));
    expire_by(client, LOCAL, "unsigned");
}

pub fn a_replica_that_is_left_writable_does_not_start_to_write(program: Program) {
    let mut master = Server::new(program).with_space();
    let replica = Server::lycosa().following(&[&master]).started();
    let mut client = master.client();
    create_local_space(&mut client);
    expire_by(&mut client, SPACE, "number");
    master.put(json!([1, now() + 0.5]));
    wait_until("the row", || replica.vclock().get("1") == master.vclock().get("1"));
    master.stop();
    wait_for_passes(&replica);
    assert!(!replica.vclock().contains_key("2"), "the replica has written");
}

#[test]
fn a_replica_of_lycosa_that_is_left_writable_does_not_start_to_write() {
    a_replica_that_is_left_writable_does_not_start_to_write(Program::Lycosa);
}

#[test]
fn a_synchronous_space_keeps_its_rows_while_it_has_no_quorum() {
    let mut owner = lone_owner();
    let mut client = owner.client();
    create_local_space(&mut client);
    owner.put(json!([1, 1]));
    owner.configure("replication_synchro_quorum", 2);
    expire_by(&mut client, SPACE, "number");
    let before = owner.vclock()["1"];
    wait_for_passes(&owner);
    assert_eq!(owner.vclock()["1"], before);
    owner.configure("replication_synchro_quorum", 1);
    wait_for_ids(&owner, SPACE, &[]);
}

#[test]
fn the_commands_set_show_and_end_an_expiry_and_ask_before_rows_go() {
    let server = Server::lycosa().started();
    let uri = server.uri();
    let run = |command: &str, rest: &str| {
        let words = [command, &uri, "sessions"].into_iter().chain(rest.split_whitespace());
        let output = lycosa_command().args(words).stdin(Stdio::null()).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let create = |field| {
        run("create-space", &format!("id:unsigned until:datetime? made:number --expire-by {field}"))
    };
    assert_has(create("untl").1, "untl");
    assert!(create("until").0 && create("until").0);
    assert_has(run("describe", "").1, "expires by until");
    server.put(json!([1, {"$ext": [4, 1u64.to_le_bytes()]}, 0]));
    server.put(json!([2, null, 0]));
    server.put(json!([3, null, LATER]));
    wait_for_ids(&server, SPACE, &[2, 3]);

    assert!(!create("made").0);
    assert_has(run("alter-space", "--expire-by made").1, "any of the 2 tuples");
    assert!(run("alter-space", "--expire-by made --yes").0);
    wait_for_ids(&server, SPACE, &[3]);
    server.put(json!([4, null, 1_600_000_000_000u64]));
    server.wait_for_log("seems to be in milliseconds");
    let indexes = server.client().tuples(288).into_iter().filter(|index| index[0] == SPACE);
    assert_eq!(
        Json::from_iter(indexes.skip(1).map(|index| index[2].clone())),
        json!(["until", "made"])
    );
    assert!(run("alter-space", "--no-expiry").0);
    assert!(!run("describe", "").1.contains("expires"));
}
