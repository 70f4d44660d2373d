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

    // An anonymous replica hears of it too. It is not behind for lack of the replica's stray row.
    let anonymous = Server::lycosa().with("replication_anon", true).following(&[&master]).started();
    wait_until("the report that is passed on", || status_of(&anonymous).contains(&remedy));
    let seen = lycosa_with(&["status", "--json", anonymous.data_dir().to_str().unwrap()], "").1;
    assert_eq!(seen.parse::<Json>().unwrap()["members"][0]["lag_rows"], 0, "{seen}");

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
fn a_user_without_the_role_replication_cannot_report_in_a_members_name() {
    let master = Server::lycosa().with_space();
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let (replicaset, uuid) = (&master.info()["replicaset"]["uuid"], &replica.info()["uuid"]);
    let delivery = json!({"36": uuid, "37": replicaset, "38": {}, "234": []});
    let deliver = |mut client: Client| client.request(client::SUBSCRIBE, delivery.clone());
    let guest = || Client::connect(&master.address).unwrap();
    assert_has(format!("{:?}", deliver(guest())), "denied for user 'guest'");
    master.client().eval("box.schema.user.grant('guest', 'read', 'universe')");
    assert_has(format!("{:?}", deliver(guest())), "Only a member with the role 'replication'");
    deliver(master.client()).unwrap();
}

#[test]
fn what_a_trigger_says_of_a_row_reaches_no_peer() {
    let (master, site) = Site::with(Server::lycosa());
    let master = master.with_space();
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    let trigger = "box.space.s512:before_replace(function(_, new) error(new[2], 0) end)";
    replica.client().eval(trigger);
    master.put(json!([1, "a secret"]));
    assert_has(replica.wait_for_upstream(1, "stopped").to_string(), "a secret");
    let status = site.wait_for_problem("its link is stopped: A trigger").to_string();
    assert!(!status.contains("a secret"), "{status}");
}

#[test]
fn a_master_that_a_duplicate_key_keeps_an_orphan_is_not_told_to_give_up_its_rows() {
    let first = Server::lycosa().with_space();
    let mut second = Server::lycosa().following(&[&first]).started();
    second.wait_until_writable();
    second.configure("replication", json!([]));
    second.client().fill([1, 2]);
    first.client().insert(SPACE, json!([1, "first"])).unwrap();
    second.set("replication", first.uri());
    second.restart();
    second.wait_for_upstream(1, "stopped");
    let status = status_of(&second);
    assert!(status.contains(" orphan ") && !status.contains("rejoin"), "{status}");
    assert_has(status, "`lycosa set NODE replication_connect_quorum=0`");

    succeed(&["set", &second.uri(), "replication_connect_quorum=0"]);
    second.wait_until_writable();
    succeed(&["delete", &second.uri(), "s512", "1"]);
    succeed(&["resume", &second.uri()]);
    second.wait_for_upstream(1, "follow");
    assert_eq!(client::ids(&second.tuples()), [1, 2]);
}

#[tokio::test]
async fn a_member_whose_store_is_stuck_says_so() {
    let (master, site) = Site::with(Server::lycosa());
    let master = master.with_space();
    let node = lycosa::Node::builder().data_dir(master.data_dir().with_file_name("embedded"));
    let node = node.option("replication", master.uri()).start().unwrap();
    node.handle().writable().await.unwrap();
    site.wait_for_status("its report", |it| it["members"][1]["role"] == "master");

    let (db, (release, released)) = (node.handle(), std::sync::mpsc::channel::<()>());
    let seen = tokio::task::spawn_blocking(move || {
        let status = site.wait_for_problem("member 2 is stuck: it has served no request for");
        drop(release);
        site.wait_for_status("its recovery", |it| it["members"][1]["role"] == "master");
        status
    });
    let (_, status) = tokio::join!(db.transaction(move |_| Ok(released.recv().ok())), seen);
    let shown = &status.unwrap()["members"][1];
    assert_eq!([&shown["role"], &shown["health"]], ["stuck", "problem"]);
    node.stop().await.unwrap();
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
