//! Replicas without an id, on both sides.

use std::fs;

use crate::library::{Embedded, run};
use crate::support::load::Load;
use crate::support::server::Program;
use crate::support::*;

fn anonymous(program: Program, master: &Server) -> Server {
    Server::new(program).with("replication_anon", true).with("read_only", true).following(&[master])
}

fn member_count(server: &Server) -> usize {
    server.client().tuples(320).len()
}

pub fn follows_without_an_id_and_later_registers(master: Program, replica: Program) {
    let master = Server::new(master).with_space();
    let load = Load::start(&master, 0);
    load.wait_for_more(5000);
    let mut replica = anonymous(replica, &master).started();
    replica.wait_for_upstream(1, "follow");
    replica.kill();
    replica.start();
    let mut written = load.finish();
    assert_eq!(ids(&converged(&[&master, &replica])), written);
    assert_eq!((member_count(&master), replica.info()["id"].as_u64()), (1, Some(0)));

    replica.wait_for_upstream(1, "follow");
    replica.configure("replication_anon", false);
    assert_eq!((member_count(&master), replica.info()["id"].as_u64()), (2, Some(2)));
    replica.configure("read_only", false);
    written.push(u64::from(u32::MAX));
    master.client().fill([u64::from(u32::MAX)]);
    replica.restart();
    assert_eq!(ids(&converged(&[&master, &replica])), written);
    replica.wait_until_running();
    replica.client().delete(SPACE, json!([0])).unwrap();
}

#[test]
fn lycosa_follows_lycosa_without_an_id_and_later_registers() {
    follows_without_an_id_and_later_registers(Program::Lycosa, Program::Lycosa);
}

#[test]
fn more_replicas_than_there_are_ids_follow_one_master() {
    let master = Server::lycosa().with("replication_timeout", 10).with_space();
    let start = |_| {
        Embedded::start(|node| {
            node.replication([master.uri()])
                .anonymous()
                .in_memory()
                .option("replication_timeout", 10)
        })
    };
    let replicas: Vec<_> = (0..70).map(start).collect();
    replicas.iter().for_each(|replica| run(replica.caught_up()).unwrap());
    master.client().fill([1]);
    for replica in &replicas {
        run(replica.wait_for(&format!("1:{}", master.vclock()["1"]).parse().unwrap())).unwrap();
        assert_eq!(replica.count(lycosa::Space::<()>::new("s512")).unwrap(), 1);
    }
    assert_eq!(
        (member_count(&master), master.info()["replication_anon"]["count"].as_u64()),
        (1, Some(70))
    );
    Server::lycosa().following(&[&master]).started().wait_for_upstream(1, "follow");
}

#[test]
fn an_anonymous_replica_takes_no_writes_and_serves_only_its_own_kind() {
    let master = Server::lycosa().with_space();
    let mut middle =
        Server::lycosa().with("replication_anon", true).following(&[&master]).started();
    assert_has(
        middle.client().insert(SPACE, json!([1])).unwrap_err().1,
        "it is an anonymous replica",
    );
    let last = anonymous(Program::Lycosa, &middle).started();
    master.client().fill(0..3);
    assert_eq!(ids(&converged(&[&master, &middle, &last])), [0, 1, 2]);

    // Turned off across a restart, it registers too; and there is no way back.
    middle.stop();
    middle.set("replication_anon", false);
    middle.start();
    wait_until("an id", || middle.info()["ro"] == false);
    assert_has(
        middle.operator().call("box.cfg", json!([{"replication_anon": true}])).unwrap_err().1,
        "cannot be turned on",
    );
    middle.stop();
    middle.set("replication_anon", true);
    assert_has(middle.fail_to_start(), "is member 2");
}

#[test]
fn a_replica_of_chosen_spaces_never_passes_for_a_whole_one() {
    let master = Server::lycosa().with_space();
    let mut client = master.client();
    client.create_space(513, json!({}));
    client.insert(513, json!([1, "left out of the fetch"])).unwrap();
    let mut replica =
        anonymous(Program::Lycosa, &master).with("replication_spaces", ["s512", "later"]).started();
    client.insert(513, json!([2, "left out of the log"])).unwrap();
    client.fill([1]);
    converged(&[&master, &replica]);
    replica.restart();
    assert_eq!(ids(&replica.tuples()), [1]);
    assert_has(
        replica.client().select(513, 0, 2, json!([])).unwrap_err().1,
        "not in replication_spaces",
    );
    for file in replica.files("xlog") {
        assert!(!fs::read(file).unwrap().windows(8).any(|bytes| bytes == b"left out"));
    }
    assert_has(
        replica.operator().call("box.cfg", json!([{"replication_anon": false}])).unwrap_err().1,
        "a member must hold every space",
    );
    let mut follower = anonymous(Program::Lycosa, &replica);
    follower.spawn();
    wait_until("a refusal", || follower.logged("does not support followers") > 0);

    client.update(280, json!([513]), json!([["=", 2, "later"]])).unwrap();
    assert_has(replica.wait_for_upstream(1, "stopped").to_string(), "its tuples were left out");
    replica.stop();
    replica.set("replication_spaces", json!([]));
    assert_has(
        replica.fail_to_start(),
        r#"holds only {"later", "s512"}, but replication_spaces asks for every space"#,
    );
}

#[test]
fn files_are_kept_for_a_while_for_a_replica_that_has_gone_and_a_gap_is_never_skipped() {
    let mut master = Server::lycosa().with("checkpoint_count", 1).with_space();
    let mut replica =
        anonymous(Program::Lycosa, &master).with("replication_rejoin_delay", 3600).started();
    for (id, is_kept) in [(1, true), (2, false)] {
        replica.wait_for_upstream(1, "follow");
        master.configure("replication_anon_ttl", if is_kept { 3600 } else { 0 });
        replica.stop();
        wait_until("the master to notice", || master.info()["replication_anon"]["count"] == 0);
        master.client().fill([id]);
        master.snapshot();
        replica.start();
        match is_kept {
            true => _ = converged(&[&master, &replica]),
            false => assert_has(
                replica.wait_for_upstream(1, "loading").to_string(),
                "Missing .xlog file",
            ),
        }
    }
}

#[test]
fn a_replica_that_is_ahead_of_its_master_stops_and_leaves_the_master_writable() {
    let mut master = Server::lycosa().with_space();
    let mut replica = anonymous(Program::Lycosa, &master).started();
    master.snapshot();
    master.client().fill(0..3);
    converged(&[&master, &replica]);
    replica.stop();
    master.kill();
    master.remove_redo_file();
    fs::remove_file(master.files("xlog").pop().unwrap()).unwrap();
    master.start();
    replica.start();
    assert_has(replica.wait_for_upstream(1, "diverged").to_string(), "has lost the row");
    assert_eq!(master.info()["ro"], false);
}
