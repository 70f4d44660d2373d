//! `lycosa diff`.

use crate::support::client::UPSERT;
use crate::support::load::Load;
use crate::support::server::{Program, lycosa_command};
use crate::support::*;

fn masters(first: Program) -> (Server, Server) {
    let mut a = Server::new(first).with_space();
    let mut b = Server::lycosa().following(&[&a]).started();
    mesh([&mut a, &mut b]);
    (a, b)
}

pub fn diff_lists_the_keys_that_differ_and_never_a_write_in_flight(first: Program) {
    let (a, mut b) = masters(first);
    b.client().create_space(600, json!({}));
    b.client().create_space(601, json!({"group_id": 1}));
    b.client().insert(601, json!([1])).unwrap();
    converged(&[&a, &b]);
    let loads = [Load::start(&a, 0), Load::start(&b, 1)];
    for _ in 0..2 {
        loads.iter().for_each(|load| load.wait_for_more(200));
        b.client().request(UPSERT, json!({"16": 600, "33": [0, 0], "40": [["+", 1, 1]]})).unwrap();
        let (status, text) = diff(&a, &b, &["--wait", "60"]);
        assert!(status == 0 && text.starts_with("no differences in "), "{text}");
    }
    loads.into_iter().for_each(|load| drop(load.finish()));

    // A skipped conflict leaves them different at equal vclocks.
    b.configure("replication", json!([]));
    a.client().insert(600, json!([1, "of A"])).unwrap();
    a.client().call("box.cfg", json!([{"replication_skip_conflict": true}])).unwrap();
    b.client().insert(600, json!([1, "of B"])).unwrap();
    b.configure("replication_skip_conflict", true);
    b.configure("replication", a.uri());
    converged(&[&a, &b]);
    let (status, text) = diff(&a, &b, &[]);
    let line =
        "space \"s600\" key [1]: A has [1, \"of A\"], B has [1, \"of B\"]\n1 key differs in 1 of ";
    assert!(status == 1 && text.starts_with(line), "{text}");
    assert_eq!(diff(&a, &b, &["--space", "s512"]).0, 0);
}

#[test]
fn diff_of_two_lycosa_nodes_lists_the_keys_that_differ_and_never_a_write_in_flight() {
    diff_lists_the_keys_that_differ_and_never_a_write_in_flight(Program::Lycosa);
}

#[test]
fn nodes_that_replication_does_not_bring_level_are_compared_as_they_are() {
    let (a, mut b) = masters(Program::Lycosa);
    b.configure("replication", json!([]));
    a.client().fill([1]);
    a.client().create_space(600, json!({}));
    let hash = client::password_hash("secret");
    a.client().insert(304, json!([32, 1, "reader", "user", {"chap-sha1": hash}])).unwrap();
    let (status, text) = diff(&a, &b, &["--wait", "0.1", "--json"]);
    assert_eq!(status, 1);
    assert_has(
        &text,
        r#"{"space": "s512", "space_id": 512, "key": [1], "a": [1, "row 1"], "b": null}"#,
    );
    assert_has(&text, r#"{"space": "s600", "space_id": 600, "only_on": "A"}"#);
    assert_has(&text, "replication did not bring them level");
    assert!(text.contains(r#""key": [32], "a": "hidden""#) && !text.contains(&hash), "{text}");
}

#[test]
fn nodes_of_two_replica_sets_are_compared_by_their_user_spaces() {
    let [a, b] = [(); 2].map(|()| Server::lycosa().with_space());
    [&a, &b].iter().for_each(|node| node.client().fill([1]));
    assert_eq!(diff(&a, &b, &[]), (0, "no differences in 1 spaces, in two replica sets\n".into()));
    b.client().fill([2]);
    assert_has(diff(&a, &b, &[]).1, "key [2]: only B has [2, \"row 2\"]");
}

#[test]
fn what_keeps_it_from_comparing_is_named_and_is_never_taken_for_a_difference() {
    let a = Server::lycosa().with_space();
    let wrong = a.uri().replace("admin:", "admin:hunter2");
    for (other, flag, problem) in [
        (wrong, "--json", "the role 'replication'"),
        (Server::lycosa().uri(), "--json", "refused"),
        ("nowhere".into(), "--json", "an address is invalid"),
        (a.uri(), "--space=none", "neither node has a replicated space"),
    ] {
        let output = lycosa_command().args(["diff", &a.uri(), &other, flag]).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && text.contains(problem) && !text.contains("hunter2"),
            "{text}"
        );
    }
}
