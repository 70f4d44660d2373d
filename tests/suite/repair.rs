//! `lycosa repair`.

use std::path::Path;

use crate::conflicts::journal;
use crate::divergence::fork;
use crate::drift::wait_for_differences;
use crate::operations::{fail, lycosa_with, succeed};
use crate::support::load::Load;
use crate::support::server::Program;
use crate::support::sites::Sites;
use crate::support::*;

/// Returns its exit status and all that it prints. What a Tarantool loses is journalled in its directory.
fn repair(source: &Server, target: &Server, flags: &[&str]) -> (i32, String) {
    let file = target.data_dir().join("conflicts.jsonl");
    let arguments = ["repair", &source.uri(), &target.uri(), "--journal", file.to_str().unwrap()];
    lycosa_with(&[&arguments, flags].concat(), "")
}

#[track_caller]
fn mend(source: &Server, target: &Server, flags: &[&str]) -> String {
    let (status, text) = repair(source, target, flags);
    assert_eq!(status, 0, "{text}");
    text
}

/// Gives the key, the old row and the new one of each repair in a journal.
fn repairs(directory: &Path) -> Json {
    let lines = journal(directory).into_iter().filter(|line| line["action"] == "repaired");
    lines.map(|line| json!([line["key"], line["local"], line["stored"]])).collect()
}

/// Each has skipped the other's rows of the space 600, whose texts are unique, and one of the space 601.
fn rivals(first: Program) -> Sites {
    let skipping = |program| Server::new(program).with("replication_skip_conflict", true);
    let sites = Sites::new(skipping(first), skipping(Program::Lycosa));
    let mut client = sites.a.client();
    (600..=601).for_each(|id| client.create_space(id, json!({})));
    client.insert(288, json!([600, 1, "text", "tree", {"unique": true}, [[1, "string"]]])).unwrap();
    sites.cut();
    let rows = [json!([[1, "x", 1.0], [2, "y"], [3, "z"]]), json!([[1, "y"], [2, "x"], [4, "z"]])];
    for (site, rows) in [&sites.a, &sites.b].into_iter().zip(rows) {
        let mut client = site.client();
        rows.as_array()
            .unwrap()
            .iter()
            .for_each(|row| _ = client.insert(600, row.clone()).unwrap());
        client.insert(601, json!([1, site.address])).unwrap();
    }
    sites.heal();
    sites
}

pub fn either_master_is_repaired_under_load_and_the_old_rows_are_journalled(first: Program) {
    for is_first_right in [true, false] {
        let mut sites = rivals(first.clone());
        wait_for_differences(&sites.b, 1, 5);
        let loads = [Load::start_at(&sites.a, 0, 2000), Load::start_at(&sites.b, 1, 2000)];
        let (source, target) =
            if is_first_right { (&sites.a, &mut sites.b) } else { (&sites.b, &mut sites.a) };
        let (right, wrong) = (source.client().tuples(600), target.client().tuples(600));

        let (status, text) = repair(source, target, &["--dry-run"]);
        assert!(status == 1 && text.ends_with("5 rows would be changed\n"), "{text}");
        assert_eq!(target.client().tuples(600), wrong);

        assert_has(mend(source, target, &["--space", "s600"]), "4 rows changed; ");
        assert_eq!([&right; 2], [source, target].map(|it| it.client().tuples(600)).each_ref());
        assert_ne!(source.client().tuples(601), target.client().tuples(601));
        let lines = repairs(&target.data_dir());
        for row in &wrong {
            assert!(lines.as_array().unwrap().iter().any(|line| line[1] == *row), "{lines}");
        }

        assert_has(mend(source, target, &[]), "1 row changed; ");
        assert_eq!(mend(source, target, &[]), "no rows differ\n");
        loads.into_iter().for_each(|load| drop(load.finish()));
        target.kill();
        target.start();
        sites.heal();
        assert_eq!(diff(&sites.a, &sites.b, &[]).0, 0);
        wait_for_differences(&sites.b, 1, 0);
    }
}

#[test]
fn either_lycosa_master_is_repaired_under_load_and_the_old_rows_are_journalled() {
    either_master_is_repaired_under_load_and_the_old_rows_are_journalled(Program::Lycosa);
}

pub fn a_read_only_replica_is_repaired_from_its_master(replica: Program) {
    let mut master = Server::lycosa().with("replication_skip_conflict", true).with_space();
    let replica = Server::new(replica).with("replication_skip_conflict", true);
    let mut replica = replica.following(&[&master]).started();
    replica.wait_until_writable();
    replica.client().insert(SPACE, json!([1, "stray"])).unwrap();
    master.client().fill([1]);
    master.configure("replication", replica.uri());
    replica.configure("read_only", true);
    wait_until("equal vclocks", || master.vclock() == replica.vclock());
    assert_has(mend(&master, &replica, &[]), r#"key [1]: [1, "stray"] -> [1, "row 1"]"#);
    assert_eq!(json!(converged(&[&master, &replica])), json!([[1, "row 1"]]));
    assert_eq!(repairs(&replica.data_dir()), json!([[[1], [1, "stray"], [1, "row 1"]]]));
}

#[test]
fn a_read_only_lycosa_replica_is_repaired_from_its_master() {
    a_read_only_replica_is_repaired_from_its_master(Program::Lycosa);
}

pub fn a_repair_in_either_direction_ends_a_divergence(tarantool: Program) {
    end_divergences(Program::Lycosa, tarantool.clone());
    end_divergences(tarantool, Program::Lycosa);
}

fn end_divergences(forked: Program, other: Program) {
    for rewrite in [100..102, 100..105, 100..107] {
        for is_forked_right in [true, false] {
            let (mut a, mut b, _) = fork(forked.clone(), other.clone(), rewrite.clone());
            a.restart();
            b.start();
            for (node, peer) in [(&a, 2), (&b, 1)] {
                matches!(node.program, Program::Lycosa)
                    .then(|| node.wait_for_upstream(peer, "diverged"));
            }
            let (source, target) = if is_forked_right { (&a, &b) } else { (&b, &a) };
            let right = source.tuples();
            assert_has(repair(source, target, &["--dry-run"]).1, "a repair would end that");
            assert_has(mend(source, target, &[]), "the divergence has ended");
            assert_eq!(converged(&[&a, &b]), right, "{rewrite:?} {is_forked_right}");
            a.restart();
            a.wait_for_upstream(2, "follow");
            b.wait_for_upstream(1, "follow");
            a.wait_until_writable();
            a.client().fill([200]);
            assert_eq!(converged(&[&a, &b]).len(), right.len() + 1);
            assert!(!a.data_dir().join("before-rejoin-1").exists());
        }
    }
}

#[test]
fn a_repair_in_either_direction_ends_a_divergence_of_two_lycosa_nodes() {
    end_divergences(Program::Lycosa, Program::Lycosa);
}

#[test]
fn a_newer_write_is_never_taken_for_a_wrong_row() {
    let sites = Sites::of_lycosa(|it| it);
    sites.cut();
    sites.b.client().fill([1]);
    let (status, text) = repair(&sites.a, &sites.b, &["--wait", "0.1"]);
    assert!(status == 2 && text.contains("newer writes cannot be told from wrong ones"), "{text}");
    assert_eq!(sites.heal(), json!([[1, "row 1"]]));

    let loads = [Load::start(&sites.a, 1), Load::start(&sites.b, 2)];
    loads.iter().for_each(|load| load.wait_for_more(100));
    assert_eq!(mend(&sites.a, &sites.b, &["--wait", "60"]), "no rows differ\n");
    let written = loads.map(Load::finish).concat();
    assert_eq!(ids(&converged(&[&sites.a, &sites.b]))[1..], written);
}

#[test]
fn a_repair_from_another_replica_set_reaches_the_targets_replicas() {
    let [source, target] = [(); 2].map(|()| Server::lycosa().with_space());
    let replica = Server::lycosa().with("read_only", true).following(&[&target]).started();
    source.client().fill(0..3000);
    target.client().fill(2000..4000);
    assert_has(repair(&source, &replica, &[]).1, "read-only");
    assert_has(mend(&source, &target, &[]), "3000 rows changed");
    assert_eq!(converged(&[&target, &replica]), source.tuples());
    assert_eq!(journal(&target.data_dir()).len(), 3000);
}

#[test]
fn what_keeps_it_from_repairing_is_named_and_changes_nothing() {
    let sites = rivals(Program::Lycosa);
    let (a, b, before) = (sites.a.uri(), sites.b.uri(), sites.b.client().tuples(600));
    assert_eq!(lycosa_with(&["create-user", &a, "reader"], "word\n").0, 0);
    succeed(&["grant", &a, "reader", "--role", "replication"]);
    sites.heal();
    fail(&["repair", &a, &a], 2, "the same node");
    fail(&["repair", &a, &b, "--space", "none"], 2, "neither node has a replicated space");
    fail(&["repair", &a, &format!("reader:word@{}", sites.b.address)], 2, "denied");
    assert_eq!(sites.b.client().tuples(600), before);
}

#[test]
fn a_row_that_the_target_refuses_leaves_the_old_one_in_its_place() {
    let [source, target] = [(); 2].map(|()| Server::lycosa().with_space());
    let index = json!([SPACE, 1, "text", "tree", {"unique": true}, [[1, "string"]]]);
    target.client().insert(288, index).unwrap();
    for (server, texts) in [(&source, ["x", "x", "a", "b"]), (&target, ["x", "y", "b", "a"])] {
        (1..).zip(texts).for_each(|(key, text)| server.put(json!([key, text])));
    }
    let (status, text) = repair(&source, &target, &[]);
    assert!(status == 1 && text.contains("1 could not be repaired: the target refuses"), "{text}");
    assert_eq!(json!(target.tuples()), json!([[1, "x"], [2, "y"], [3, "a"], [4, "b"]]));
}

#[test]
fn one_shard_is_not_repaired_from_another() {
    let cluster = crate::support::cluster::Cluster::of(&[1, 1], 4).bootstrapped();
    let [a, b] = [0, 1].map(|set| cluster.node(cluster.master(set)).uri());
    fail(&["repair", &a, &b], 2, "which has other buckets");
}
