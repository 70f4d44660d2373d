//! What members tell their peers of themselves.

use super::Site;
use crate::operations::{lycosa_with, succeed};
use crate::support::*;

impl Site {
    /// Gives `status` of `/status.json`, once it is so.
    #[track_caller]
    fn wait_for_status(&self, what: &str, is_so: impl Fn(&Json) -> bool) -> Json {
        wait_for(what, || {
            let report: Json = self.get("/status.json").1.parse().ok()?;
            Some(report["status"].clone()).filter(&is_so)
        })
    }

    #[track_caller]
    fn wait_for_problem(&self, text: &str) -> Json {
        self.wait_for_status(text, |status| status["problems"].to_string().contains(text))
    }
}

/// By its directory, so that no other node can be asked.
fn status_of(server: &Server) -> String {
    lycosa_with(&["status", server.data_dir().to_str().unwrap()], "").1
}

#[test]
fn a_master_that_follows_nobody_shows_its_replicas_role_memory_and_duplicate_key() {
    let (master, site) = Site::with(Server::lycosa());
    let mut master = master.with_space();
    let mut replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let status = site.wait_for_status("the replica", |it| it["members"][1]["role"] == "replica");
    let shown = &status["members"][1];
    assert_eq!([&shown["health"], &shown["address"]], ["good", &replica.address]);
    assert_eq!((&shown["lag_rows"], &status["problems"]), (&json!(0), &json!([])));

    replica.configure("memtx_memory", 1000);
    let status = site.wait_for_problem("% of its memtx_memory");
    assert_eq!(status["members"][1]["health"], "problem");
    assert_has(status_of(&master), "or delete tuples on the node that writes");
    replica.configure("memtx_memory", 1 << 30);

    replica.configure("read_only", false);
    replica.client().insert(SPACE, json!([1, "a secret"])).unwrap();
    replica.configure("read_only", true);
    master.client().fill([1]);
    let journal = replica.data_dir().join("conflicts.jsonl");
    let remedy = format!("line of {} on that node", journal.display());
    let status = site.wait_for_problem(&remedy);
    assert_eq!(status["problems"].as_array().unwrap().len(), 1, "{status}");
    let status = status.to_string();
    ["its link is stopped: Duplicate key", "lycosa rejoin"]
        .iter()
        .for_each(|it| assert_has(&status, it));
    assert!(!status.contains("network") && !status.contains("a secret"), "{status}");
    assert_has(std::fs::read_to_string(journal).unwrap(), "a secret");

    // The stopped link carries nothing, and yet each end goes on hearing of the other.
    master.restart();
    wait_until("the replica's report", || status_of(&master).contains(&remedy));
    wait_until("the master's report", || status_of(&replica).contains(" master "));
    succeed(&["rejoin", &replica.uri()]);
    succeed(&["acknowledge", &replica.uri()]);
    wait_until("no problems", || status_of(&master).contains("No problems"));

    replica.kill();
    let status = site.wait_for_problem("has no working link");
    let shown = &status["members"][1];
    assert_eq!([&shown["health"], &shown["upstreams"][0]["status"]], ["down", "disconnected"]);
}

#[test]
fn both_ends_of_a_cascade_hear_of_each_other_with_no_right_but_the_role_replication() {
    let (first, site) = Site::with(Server::lycosa().with("instance_name", "first"));
    let first = first.with_space();
    assert_eq!(lycosa_with(&["create-user", &first.uri(), "copier"], "silk\n").0, 0);
    succeed(&["grant", &first.uri(), "copier", "--role", "replication"]);
    let follower = |name| Server::lycosa().with("instance_name", name).with("read_only", true);
    let [mut middle, mut last] =
        ["middle", "last"].map(|it| follower(it).following(&[&first]).started());
    converged(&[&first, &middle, &last]);
    middle.configure("replication", format!("copier:silk@{}", first.address));
    last.configure("replication", format!("copier:silk@{}", middle.address));
    // A working link keeps its old login until it connects anew.
    middle.restart();
    last.configure("memtx_memory", 1000);
    let _anonymous = Server::lycosa().with("replication_anon", true).following(&[&last]).started();
    let status = site.wait_for_status("the far end", |status| {
        status["problems"].as_array().unwrap().len() == 1 && status["anonymous"][0]["lag_rows"] == 0
    });
    assert_has(status["problems"][0].to_string(), "last uses ");
    assert_eq!(status["anonymous"][0]["upstreams"][0]["from"], "3");
    wait_until("the near end", || status_of(&last).contains(" master "));
    assert_has(status_of(&last), " anonymous ");

    last.kill();
    let status = site.wait_for_problem("last has no working link");
    assert_eq!(
        (&status["members"][2]["has_answered"], &status["anonymous"]),
        (&json!(false), &json!([]))
    );
}

#[test]
fn a_gap_that_another_peer_fills_is_not_logged_and_one_that_lasts_is() {
    let founder = Server::lycosa().with("replication_timeout", 0.1).with_space();
    let member = || Server::lycosa().with("read_only", true).following(&[&founder]).started();
    let mut early = member();
    early.stop();
    // Its xlogs begin after the row that registers it, which `early` lacks.
    let late = member();
    early.set("replication", late.uri());
    early.set("replication_timeout", 2);
    early.start();
    assert_has(early.wait_for_upstream(3, "loading").to_string(), "Missing .xlog");
    early.configure("replication", json!([late.uri(), founder.uri()]));
    early.wait_for_upstream(3, "follow");
    assert_eq!([&early, &late].map(|node| node.logged("Missing .xlog")), [0, 0]);

    early.stop();
    let latest = member();
    early.set("replication", latest.uri());
    early.set("replication_timeout", 0.2);
    early.start();
    [&early, &latest].iter().for_each(|node| node.wait_for_log("Missing .xlog"));
}
