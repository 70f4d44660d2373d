//! The background comparison finds what nothing else notices, and raises no false alarm.

use crate::conflicts::journal;
use crate::divergence::{fork, splice};
use crate::monitoring::Site;
use crate::operations::lycosa_with;
use crate::rejoin::salvage;
use crate::support::load::Load;
use crate::support::server::Program;
use crate::support::sites::Sites;
use crate::support::*;

const INTERVAL: &str = "replication_check_interval";

/// Waits until `server` knows of so many keys in which it differs from member `id`.
#[track_caller]
pub fn wait_for_differences(server: &Server, id: u32, count: usize) -> Json {
    wait_for(&format!("{count} differences from member {id}"), || {
        Some(server.link(id)["comparison"].clone()).filter(|it| it["differences"] == count)
    })
}

/// Waits for a whole round that has begun after the call, and has found nothing.
#[track_caller]
pub fn wait_for_agreement(server: &Server, id: u32) {
    for _ in 0..2 {
        let agreed_at = || server.link(id)["comparison"]["agreed_at"].as_f64();
        let before = agreed_at();
        wait_until("the two to agree", || agreed_at() > before);
    }
}

pub fn a_write_that_crosses_a_tarantool_masters_is_checked_when_the_link_returns(
    tarantool: Program,
) {
    let (ours, site) = Site::with(Server::lycosa().with(INTERVAL, 0));
    let sites = Sites::new(Server::new(tarantool), ours);
    let Sites { a: theirs, b: ours, .. } = &sites;
    (1..=2).for_each(|key| theirs.put(json!([key, 0])));
    sites.cut();
    for (master, value) in [(theirs, 1), (ours, 2)] {
        master.put(json!([1, value]));
        master.client().update(SPACE, json!([2]), json!([["+", 1, value]])).unwrap();
    }
    sites.mend();
    let found = wait_for_differences(ours, 1, 1);
    assert_eq!((&found["space"], &found["key"]), (&json!("s512"), &json!("[1]")));
    let (status, text) = lycosa_with(&["status", &ours.uri()], "");
    assert!(status == 1 && text.contains("differ in key [1] of space \"s512\""), "{text}");
    assert_has(text, "lycosa repair");
    let lost = journal(&ours.data_dir());
    assert_eq!(
        json!([lost.len(), lost[0]["action"], lost[0]["local"]]),
        json!([1, "unordered", [1, 2]])
    );
    assert_eq!(site.metrics()[r#"comparison_differences{member="1",name=""}"#], 1.0);

    theirs.put(json!([1, 3]));
    wait_for_differences(ours, 1, 0);
    assert_eq!(sites.heal(), json!([[1, 3], [2, 3]]));
}

pub fn two_masters_under_load_agree_and_a_row_that_differs_is_found(first: Program) {
    let often = |server: Server| server.with(INTERVAL, 0.1);
    let first = match first {
        Program::Lycosa => often(Server::lycosa()),
        tarantool => Server::new(tarantool),
    };
    let (second, site) = Site::with(often(Server::lycosa()));
    let mut sites = Sites::new(first.with("replication_skip_conflict", true), second);
    sites.b.configure("replication_skip_conflict", true);
    let mut client = sites.a.client();
    client.insert(280, json!([600, 1, "hashed", "memtx", 0, {}, []])).unwrap();
    client.insert(288, json!([600, 0, "pk", "hash", {"unique": true}, [[0, "string"]]])).unwrap();
    (0..50).for_each(|id| _ = client.insert(600, json!([format!("key {id}")])).unwrap());
    let loads = [Load::start_at(&sites.a, 0, 2000), Load::start_at(&sites.b, 1, 2000)];
    loads.iter().for_each(|load| load.wait_for_more(200));
    wait_for_agreement(&sites.b, 1);
    assert!(site.metrics()[r#"comparison_agreed_timestamp_seconds{member="1",name=""}"#] > 1e9);
    assert_has(lycosa_with(&["status", &sites.b.uri()], "").1, " s ago");
    assert_eq!(sites.b.logged("differs"), 0);
    loads.into_iter().for_each(|load| drop(load.finish()));

    // The restart makes it forget its doubts about the skipped rows.
    sites.cut();
    for (master, text) in [(&sites.a, "of A"), (&sites.b, "of B")] {
        master.client().insert(600, json!(["skipped", text])).unwrap();
    }
    sites.heal();
    sites.b.restart();
    let found = wait_for_differences(&sites.b, 1, 1);
    assert_eq!((&found["space"], &found["key"]), (&json!("hashed"), &json!("[\"skipped\"]")));
    assert_eq!(found["agreed_at"], Json::Null);
}

#[test]
fn two_lycosa_masters_under_load_agree_and_a_row_that_differs_is_found() {
    two_masters_under_load_agree_and_a_row_that_differs_is_found(Program::Lycosa);
}

pub fn a_fork_with_tarantool_whose_last_rows_are_alike_is_found(tarantool: Program) {
    let (mut a, mut b, _) = fork(Program::Lycosa, tarantool, [100, 101, 102, 103, 5]);
    a.set(INTERVAL, 0.1);
    a.restart();
    b.start();
    assert_eq!(wait_for_differences(&a, 2, 8)["key"], "[1]");
}

pub fn a_tarantool_that_has_both_sides_of_a_fork_is_found_after_a_restart(tarantool: Program) {
    let (mut b, third, _) = splice(tarantool);
    b.set(INTERVAL, 0.1);
    b.restart();
    b.configure("replication", third.uri());
    assert_eq!(wait_for_differences(&b, 3, 4)["key"], "[1]");
}

pub fn a_hole_that_a_tarantool_has_inherited_is_found(tarantool: Program) {
    let mut master = Server::lycosa().with(INTERVAL, 0.1).with_space();
    let mut salvaged = Server::lycosa().following(&[&master]).started();
    let heir = Server::new(tarantool).with("replication_connect_quorum", 1);
    let mut heir = heir.following(&[&master]).started();
    heir.set("instance_uuid", heir.info()["uuid"].clone());
    heir.stop();
    for id in 1..=4 {
        master.client().fill([id]);
        converged(&[&master, &salvaged]);
    }
    salvaged.set("replication", json!([]));
    salvage(&mut salvaged);
    heir.empty_directory();
    let heir = heir.following(&[&salvaged]).started();
    master.configure("replication", heir.uri());
    assert_eq!(wait_for_differences(&master, 3, 1)["key"], "[3]");
}

#[test]
fn a_replica_that_is_far_behind_or_holds_only_some_spaces_is_not_taken_to_differ() {
    let master = Server::lycosa().with_space();
    master.client().create_space(600, json!({}));
    master.client().insert(600, json!([1])).unwrap();
    let replica = Server::lycosa().with("replication_anon", true).with(INTERVAL, 0.1);
    let mut replica =
        replica.with("replication_spaces", json!(["s512"])).following(&[&master]).started();
    replica.stop();
    master.client().fill(0..50_000);
    replica.start();
    wait_for_agreement(&replica, 1);
    assert_eq!(replica.logged("differs"), 0);
}
