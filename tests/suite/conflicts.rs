//! Two masters write one key.

use std::path::Path;

use crate::support::client::{BEGIN, COMMIT};
use crate::support::*;

/// The lines of a directory's journal, without their times.
pub fn journal(directory: &Path) -> Vec<Json> {
    let text = std::fs::read_to_string(directory.join("conflicts.jsonl")).unwrap_or_default();
    let parse = |line| {
        let mut entry: Json = serde_json::from_str(line).unwrap();
        assert!(entry.as_object_mut().unwrap().remove("time").unwrap().is_f64());
        entry
    };
    text.lines().map(parse).collect()
}

/// B follows A, and has a tuple of its own under key 1.
pub fn rivals() -> (Server, Server) {
    let a = Server::lycosa().with_space();
    let b = Server::lycosa().following(&[&a]).started();
    b.wait_until_running();
    b.client().insert(SPACE, json!([1, "of B"])).unwrap();
    (a, b)
}

#[test]
fn a_stop_is_journalled_once_with_both_tuples_and_the_link_resumes_on_request() {
    let (a, b) = rivals();
    a.client().fill([1, 2]);
    assert_has(b.wait_for_upstream(1, "stopped")["remedy"].to_string(), "lycosa resume");
    let entry = json!({
        "origin": 1, "lsn": a.vclock()["1"] - 1, "space": SPACE, "name": "s512", "index": "primary",
        "action": "stopped", "local": [1, "of B"], "remote": [1, "row 1"],
    });
    assert_eq!(journal(&b.data_dir()), std::slice::from_ref(&entry));

    b.client().call("box.ctl.resume", json!([])).unwrap();
    wait_until("a second attempt", || a.logged("a relay ended") > 1);
    b.client().delete(SPACE, json!([1])).unwrap();
    wait_until("the link to resume", || {
        b.client().call("box.ctl.resume", json!([])).unwrap();
        b.link(1)["upstream"]["status"] == "follow"
    });
    assert_eq!(b.tuples(), a.tuples());
    assert_eq!((journal(&b.data_dir()), &b.info()["conflicts"]["count"]), (vec![entry], &json!(1)));
}

#[test]
fn a_skip_spares_the_rest_of_its_transaction_and_is_in_the_journal_after_a_crash() {
    let (a, mut b) = rivals();
    a.client()
        .insert(288, json!([SPACE, 1, "text", "tree", {"unique": true}, [[1, "string"]]]))
        .unwrap();
    b.configure("replication_skip_conflict", true);
    let mut client = a.client();
    client.stream = 1;
    client.request(BEGIN, json!({})).unwrap();
    client.fill([1, 2, 3]);
    client.update(SPACE, json!([3]), json!([["=", 1, "of B"]])).unwrap();
    client.request(COMMIT, json!({})).unwrap();
    wait_until("the transaction", || b.vclock()["1"] == a.vclock()["1"]);
    b.kill();
    b.start();
    assert_eq!(json!(b.tuples()), json!([[1, "of B"], [2, "row 2"], [3, "row 3"]]));
    let brief =
        |entry: Json| json!([entry["action"], entry["index"], entry["local"], entry["remote"]]);
    assert_eq!(
        Json::from_iter(journal(&b.data_dir()).into_iter().map(brief)),
        json!([
            ["skipped", "primary", [1, "of B"], [1, "row 1"]],
            ["skipped", "text", [1, "of B"], [3, "of B"]]
        ])
    );
}

#[test]
fn nothing_is_skipped_while_the_journal_cannot_be_written() {
    let (a, mut b) = rivals();
    let obstacle = b.data_dir().join("conflicts.jsonl");
    std::fs::create_dir(&obstacle).unwrap();
    b.configure("replication_skip_conflict", true);
    a.client().fill([1]);
    assert_has(b.wait_for_upstream(1, "loading")["message"].to_string(), "conflicts.jsonl");
    assert!(b.vclock()["1"] < a.vclock()["1"]);
    std::fs::remove_dir(obstacle).unwrap();
    b.wait_for_upstream(1, "follow");
    assert_eq!(journal(&b.data_dir()).len(), 1);
}
