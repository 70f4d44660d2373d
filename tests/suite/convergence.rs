//! Masters write the same rows while they are apart, and end with what one node would have had.

use crate::conflicts::journal;
use crate::monitoring::Site;
use crate::operations::{lycosa_with, succeed};
use crate::support::client::{BEGIN, COMMIT, REPLACE, UPDATE, UPSERT};
use crate::support::server::Program;
use crate::support::sites::Sites;
use crate::support::*;

fn add(server: &Server, key: u64, amount: u64) {
    server.client().update(SPACE, json!([key]), json!([["+", 2, amount]])).unwrap();
}

fn truncate(server: &Server) {
    server.client().call("box.space.s512:truncate", json!([])).unwrap();
}

/// Gives these fields of each line of the journal.
fn brief(server: &Server, fields: &[&str]) -> Json {
    let line = |entry: Json| Json::from_iter(fields.iter().map(|field| entry[field].clone()));
    journal(&server.data_dir()).into_iter().map(line).collect()
}

/// Each of the keys 1 to 6 meets another pair of writes. Gives the rows that one node would end with.
fn cross(sites: &Sites) -> Json {
    let Sites { a, b, .. } = sites;
    (1..=6).for_each(|key| a.put(json!([key, "old", 0])));
    sites.cut();
    a.put(json!([1, "of A", 0]));
    b.put(json!([1, "of B", 0]));
    b.put(json!([2, "of B", 0]));
    a.client().delete(SPACE, json!([2])).unwrap();
    a.client().delete(SPACE, json!([3])).unwrap();
    b.put(json!([3, "of B", 0]));
    a.client().update(SPACE, json!([4]), json!([["=", 1, "of A"]])).unwrap();
    add(b, 4, 7);
    [(a, 1), (b, 10), (a, 100)].into_iter().for_each(|(site, amount)| add(site, 5, amount));
    add(a, 6, 1);
    b.put(json!([6, "of B", 10]));
    add(a, 6, 100);
    json!([[1, "of B", 0], [3, "of B", 0], [4, "of A", 7], [5, "old", 111], [6, "of B", 110]])
}

#[test]
fn each_key_ends_as_on_one_node_and_each_overridden_write_is_journalled_and_counted() {
    let (a, site) = Site::with(Server::lycosa());
    let sites = Sites::new(a, Server::lycosa());
    let expected = cross(&sites);
    assert_eq!(sites.heal(), expected);
    assert_eq!(
        brief(&sites.a, &["action", "key", "loser", "local", "remote", "stored"]),
        json!([
            ["overridden", [1], "local", [1, "of A", 0], [1, "of B", 0], [1, "of B", 0]],
            ["overridden", [2], "remote", null, [2, "of B", 0], null],
            ["overridden", [3], "local", null, [3, "of B", 0], [3, "of B", 0]],
            ["overridden", [6], "local", [6, "old", 101], [6, "of B", 10], [6, "of B", 110]]
        ])
    );
    assert_eq!(
        brief(&sites.b, &["key", "loser"]),
        json!([[[1], "remote"], [[2], "local"], [[3], "remote"], [[6], "remote"]])
    );
    assert_eq!(site.metrics()["conflicts_total"], 4.0);
    let xlog = sites.a.files("xlog").pop().unwrap();
    let rows = succeed(&["cat", xlog.to_str().unwrap(), "--space", "s512", "--origin", "2"]);
    let last: Json = rows.lines().rfind(|it| !it.contains("fixup")).unwrap().parse().unwrap();
    assert_eq!(
        [&last["tuple"], &last["original"]["tuple"]],
        [&json!([6, "of B", 110]), &json!([6, "of B", 10])]
    );
    wait_until("the versions to go", || site.metrics()["versions_bytes"] == 0.0);
    assert_has(succeed(&["status", &sites.a.uri()]), "No problems");
}

#[test]
fn it_holds_through_checkpoints_and_kills_before_and_after_the_links_return() {
    for has_checkpoint in [false, true] {
        let mut sites = Sites::of_lycosa(|it| it.with("checkpoint_count", 1));
        let expected = cross(&sites);
        for _ in 0..2 {
            for site in [&mut sites.a, &mut sites.b] {
                has_checkpoint.then(|| site.snapshot());
                site.kill();
                site.start();
            }
            assert_eq!(sites.heal(), expected);
        }
    }
}

/// The followers take A's side from its snapshot, and B's through A or from both.
pub fn followers_end_with_the_same_rows_whenever_they_join_and_whomever_they_follow(kind: Program) {
    let sites = Sites::of_lycosa(|it| it);
    let follower = |program: &Program, masters: &[&Server]| {
        let server = Server::new(program.clone()).with("read_only", true);
        let server = server.with("replication_anon", matches!(program, Program::Lycosa));
        // Tarantool 3 otherwise insists on a link to every member.
        server.with("replication_connect_quorum", 1).following(masters).started()
    };
    let mut of_both = follower(&kind, &[&sites.a, &sites.b]);
    let early = follower(&kind, &[&sites.b]);
    of_both.stop();
    let expected = cross(&sites);
    sites.a.snapshot();
    let late = follower(&kind, &[&sites.a]);
    of_both.start();
    assert_eq!(sites.heal(), expected);
    for follower in [&of_both, &early, &late] {
        wait_until("a follower's rows", || json!(follower.tuples()) == expected);
    }
    assert_eq!(json!(converged(&[&sites.a, &sites.b, &of_both, &early, &late])), expected);
}

#[test]
fn lycosa_followers_end_with_the_same_rows_whenever_they_join_and_whomever_they_follow() {
    followers_end_with_the_same_rows_whenever_they_join_and_whomever_they_follow(Program::Lycosa);
}

pub fn tarantool_recovers_the_same_rows_from_a_master_whose_writes_have_crossed(
    tarantool: Program,
) {
    let mut sites = Sites::of_lycosa(|it| it);
    let expected = cross(&sites);
    sites.a.snapshot();
    assert_eq!(sites.heal(), expected);
    for site in [&mut sites.a, &mut sites.b] {
        site.stop();
        site.program = tarantool.clone();
        site.set("replication", json!([]));
        site.start();
        assert_eq!(json!(site.tuples()), expected);
    }
}

#[test]
fn a_master_that_joins_or_rejoins_during_a_split_places_the_other_sides_rows_too() {
    let sites = Sites::of_lycosa(|it| it);
    let third = Server::lycosa().following(&[&sites.a]).started();
    let expected = cross(&sites);
    converged(&[&sites.a, &third]);
    third.client().call("box.ctl.rejoin", json!([])).unwrap();
    let fourth = Server::lycosa().following(&[&sites.a]).started();
    [&third, &fourth].into_iter().for_each(Server::wait_until_writable);
    sites.heal();
    assert_eq!(json!(converged(&[&sites.a, &third, &fourth])), expected);
}

#[test]
fn a_truncate_removes_the_earlier_writes_of_the_other_side_and_spares_the_later() {
    let sites = Sites::of_lycosa(|it| it);
    let Sites { a, b, .. } = &sites;
    a.client().fill([1]);
    sites.cut();
    b.put(json!([2, "before"]));
    truncate(a);
    b.put(json!([3, "after"]));
    b.client().update(SPACE, json!([1]), json!([["=", 1, "of a row that is gone"]])).unwrap();
    assert_eq!(sites.heal(), json!([[3, "after"]]));
    assert!(brief(b, &["key", "loser"]).as_array().unwrap().contains(&json!([[2], "local"])));
    sites.cut();
    [a, b].into_iter().for_each(truncate);
    a.put(json!([4, "after both"]));
    assert_eq!(sites.heal(), json!([[4, "after both"]]));
}

#[test]
fn a_clock_far_ahead_is_a_problem_and_wins_no_write_that_has_seen_it_nor_any_later_split() {
    let sites = Sites::new(Server::lycosa().with_a_clock_ahead(86_400), Server::lycosa());
    let Sites { a, b, .. } = &sites;
    let status = || lycosa_with(&["status", &b.uri()], "");
    wait_until("the alarm", || status().1.contains("s ahead of that of"));
    assert_eq!(status().0, 1);
    a.put(json!([1, "of A"]));
    sites.cut();
    b.put(json!([1, "of B, which has seen A's"]));
    assert_eq!(sites.heal(), json!([[1, "of B, which has seen A's"]]));

    // The two hybrid clocks are now apart by one message's time, which a restart outlasts.
    let mut sites = sites;
    sites.cut();
    sites.a.put(json!([1, "of A, earlier"]));
    sites.b.restart();
    wait_until("A to try its link again", || {
        sites.a.link(2)["upstream"]["idle"].as_f64() > Some(1.0)
    });
    sites.b.put(json!([1, "of B, later"]));
    assert_eq!(sites.heal(), json!([[1, "of B, later"]]));
}

fn with_unique_texts(sites: &Sites) {
    let index = json!([SPACE, 1, "text", "tree", {"unique": true}, [[1, "string"]]]);
    sites.a.client().insert(288, index).unwrap();
}

#[test]
fn a_clash_in_a_unique_index_stops_the_link_until_the_option_lets_the_earlier_write_win() {
    let mut sites = Sites::of_lycosa(|it| it);
    with_unique_texts(&sites);
    sites.cut();
    sites.b.put(json!([2, "taken"]));
    sites.a.put(json!([1, "taken"]));
    sites.mend();
    for (site, peer) in [(&sites.a, 2), (&sites.b, 1)] {
        assert_has(site.wait_for_upstream(peer, "stopped")["message"].to_string(), "\\\"text\\\"");
    }
    for site in [&mut sites.a, &mut sites.b] {
        site.configure("replication_resolve_conflict", true);
        site.client().call("box.ctl.resume", json!([])).unwrap();
    }
    assert_eq!(sites.heal(), json!([[2, "taken"]]));
}

#[test]
fn with_the_option_a_transaction_loses_only_the_writes_that_one_node_would_refuse() {
    let sites = Sites::of_lycosa(|it| it.with("replication_resolve_conflict", true));
    with_unique_texts(&sites);
    sites.cut();
    sites.b.client().insert(SPACE, json!([1, "first"])).unwrap();
    let mut client = sites.a.client();
    client.stream = 1;
    client.request(BEGIN, json!({})).unwrap();
    client.insert(SPACE, json!([1, "second"])).unwrap();
    client.insert(SPACE, json!([2, "first"])).unwrap();
    client.insert(SPACE, json!([3, "unopposed"])).unwrap();
    client.request(COMMIT, json!({})).unwrap();
    assert_eq!(sites.heal(), json!([[1, "first"], [3, "unopposed"]]));
    for (site, loser) in [(&sites.a, "local"), (&sites.b, "remote")] {
        assert_eq!(
            brief(site, &["action", "key", "loser"]),
            json!([["overridden", [1], loser], ["overridden", [2], loser]])
        );
    }
}

#[test]
fn masters_that_are_apart_generate_neither_the_same_key_nor_the_same_space_id() {
    let mut sites = Sites::of_lycosa(|it| it);
    succeed(&["create-space", &sites.a.uri(), "orders", "id:unsigned", "--auto-increment"]);
    sites.cut();
    sites.b.restart();
    for (site, name) in [(&sites.a, "of_a"), (&sites.b, "of_b")] {
        site.wait_until_writable();
        succeed(&["create-space", &site.uri(), name, "id:unsigned", "--auto-increment"]);
        for _ in 0..40 {
            site.client().call("box.space.orders:insert", json!([[null]])).unwrap();
        }
    }
    sites.heal();
    for site in [&sites.a, &sites.b] {
        let len = |name| site.client().call(&format!("box.space.{name}:len"), json!([])).unwrap();
        assert_eq!(["orders", "of_a", "of_b"].map(len), [80, 0, 0]);
    }
    assert_eq!(diff(&sites.a, &sites.b, &[]).0, 0);
}

#[test]
fn a_hot_counter_loses_no_increment_of_either_side() {
    let sites = Sites::of_lycosa(|it| it);
    sites.a.put(json!([1, "hot", 0]));
    sites.cut();
    let increment = (UPDATE, json!({"16": SPACE, "32": [1], "33": [["+", 2, 1]]}));
    for site in [&sites.a, &sites.b].repeat(20) {
        assert!(site.client().pipeline(vec![increment.clone(); 500]).iter().all(Result::is_ok));
    }
    assert_eq!(sites.heal(), json!([[1, "hot", 20_000]]));
    assert_eq!(journal(&sites.a.data_dir()).len(), 0);
}

#[test]
fn past_the_limit_of_versions_the_rows_are_journalled_and_the_difference_is_a_problem() {
    let options = |it: Server| it.with("replication_versions_size", 1000);
    let sites = Sites::of_lycosa(|it| options(it).with("replication_check_interval", 0));
    sites.cut();
    for (site, text) in [(&sites.a, "of A"), (&sites.b, "of B")] {
        let write = |key| (REPLACE, json!({"16": SPACE, "33": [key, text]}));
        assert!(site.client().pipeline((0..5000).map(write)).iter().all(Result::is_ok));
        assert!(site.info()["convergence"]["versions_size"].as_u64().unwrap() <= 1000);
    }
    sites.mend();
    wait_until("the problem", || {
        lycosa_with(&["status", &sites.a.uri()], "").1.contains(" differ in key")
    });
    assert!(sites.b.info()["convergence"]["unordered"].as_u64().unwrap() > 0);
    let lost = &journal(&sites.b.data_dir())[0];
    assert_eq!((&lost["action"], &lost["local"]), (&json!("unordered"), &json!([0, "of B"])));
}

#[test]
fn a_set_with_one_writer_keeps_no_version_and_logs_no_more_bytes_than_a_lone_node() {
    let logged = |master: &Server| {
        master.client().fill([0]);
        master.snapshot();
        (1..1000).for_each(|id| master.client().fill([id]));
        master.snapshot();
        let sizes = master.files("xlog").into_iter().map(|xlog| xlog.metadata().unwrap().len());
        sizes.max().unwrap()
    };
    let (lone, master) = (Server::lycosa().with_space(), Server::lycosa().with_space());
    let replica = Server::lycosa().with("read_only", true).following(&[&master]).started();
    replica.wait_for_upstream(1, "follow");
    // The headers of the two files differ by a few bytes.
    assert!(logged(&master).abs_diff(logged(&lone)) < 100);
    wait_until("the versions to go", || {
        [&master, &replica].iter().all(|it| it.info()["convergence"]["versions_size"] == 0)
    });
}

#[test]
#[ignore = "needs Python with the package tarantool"]
fn the_manual_cuts_two_sites_apart_and_heals_them() {
    use crate::support::server::unused_address;
    use crate::support::shell::{Shell, blocks};
    let manual = include_str!("../../docs/masters.md");
    let mut shell = Shell::new(3301, [(); 2].map(|()| unused_address()));
    let output = shell.run(&blocks(manual, "sh").concat());
    assert!(blocks(manual, "text").len() >= 2);
    blocks(manual, "text").iter().for_each(|shown| assert_has(&output, shown));
}

#[test]
fn many_truncates_against_many_later_writes_log_those_rows_no_more_than_once() {
    let sites = Sites::of_lycosa(|it| it);
    sites.cut();
    (0..100).for_each(|_| truncate(&sites.b));
    let upsert = |key| (UPSERT, json!({"16": SPACE, "33": [key, 0], "40": [["+", 1, 1]]}));
    assert!(sites.a.client().pipeline((0..1000).map(upsert)).iter().all(Result::is_ok));
    let logged =
        || sites.a.files("xlog").iter().map(|it| it.metadata().unwrap().len()).sum::<u64>();
    let before = logged();
    assert_eq!(sites.heal().as_array().unwrap().len(), 1000);
    assert!(logged() < 10 * before, "{} after {before}", logged());
}

#[test]
fn writes_that_cross_a_new_format_are_compared_at_once() {
    let sites = Sites::of_lycosa(|it| it.with("replication_check_interval", 0));
    let Sites { a, b, .. } = &sites;
    a.put(json!([1, "x", 5]));
    sites.cut();
    let format = json!(
        [("id", "unsigned"), ("text", "string"), ("count", "unsigned")]
            .map(|(name, kind)| json!({"name": name, "type": kind}))
    );
    b.client().update(280, json!([SPACE]), json!([["=", 6, format]])).unwrap();
    a.client().update(SPACE, json!([1]), json!([["=", 1, "y"], ["=", 2, "text"]])).unwrap();
    a.client().update(SPACE, json!([1]), json!([["=", 2, 6]])).unwrap();
    sites.mend();
    crate::drift::wait_for_differences(a, 2, 1);
}

#[test]
fn a_password_that_is_overridden_is_not_in_the_journal() {
    let sites = Sites::of_lycosa(|it| it);
    let set = |site: &Server, word| {
        assert_eq!(lycosa_with(&["create-user", &site.uri(), "guide"], word).0, 0)
    };
    set(&sites.a, "first\n");
    sites.cut();
    set(&sites.a, "second\n");
    set(&sites.b, "third\n");
    sites.heal();
    let lines = journal(&sites.a.data_dir());
    assert!(
        lines[0]["hidden"] == true && !json!(lines).to_string().contains("chap-sha1"),
        "{lines:?}"
    );
    assert_eq!(diff(&sites.a, &sites.b, &[]).0, 0);
}

#[test]
fn an_update_that_is_logged_as_its_result_keeps_the_other_masters_change_too() {
    let mut sites = Sites::of_lycosa(|it| it);
    sites.a.put(json!([1, "old", 0]));
    let follower = Server::lycosa().with("read_only", true).following(&[&sites.b]).started();
    sites.cut();
    add(&sites.a, 1, 100);
    sites.b.client().update(SPACE, json!([1]), json!([["+", 2, 1], ["+", 2, 1]])).unwrap();
    sites.b.kill();
    sites.b.start();
    assert_eq!(sites.heal(), json!([[1, "old", 102]]));
    converged(&[&sites.b, &follower]);
}

#[test]
fn an_upsert_after_the_other_masters_insert_is_no_duplicate() {
    let sites = Sites::of_lycosa(|it| it);
    sites.cut();
    sites.a.client().insert(SPACE, json!([1, 10])).unwrap();
    sites.b.client().upsert(SPACE, json!([1, 0]), json!([["+", 1, 1]])).unwrap();
    assert_eq!(sites.heal(), json!([[1, 11]]));
}

#[test]
fn neither_a_grant_nor_a_password_of_a_dropped_user_passes_to_the_next_with_its_id() {
    let mut sites = Sites::of_lycosa(|it| it);
    let (a, b) = (sites.a.uri(), sites.b.uri());
    let create =
        |node, user, word| assert_eq!(lycosa_with(&["create-user", node, user], word).0, 0);
    create(&a, "old", "first\n");
    sites.cut();
    succeed(&["drop-user", &a, "old"]);
    create(&a, "intern", "second\n");
    create(&b, "old", "third\n");
    succeed(&["grant", &b, "old", "--role", "super"]);
    sites.mend();
    assert_has(sites.b.wait_for_upstream(1, "stopped")["message"].to_string(), "revoke those");
    succeed(&["revoke", &b, "old", "--role", "super"]);
    succeed(&["resume", &b]);
    for _ in 0..2 {
        sites.heal();
        for site in [&sites.a, &sites.b] {
            let mut client = Client::connect(&site.address).unwrap();
            assert!(client.log_in("intern", "third").is_err());
            client.log_in("intern", "second").unwrap();
            assert_eq!(client.insert(SPACE, json!([1])).unwrap_err().0, 42);
        }
        assert_eq!(diff(&sites.a, &sites.b, &[]).0, 0);
        sites.b.restart();
    }
}

#[test]
fn a_position_at_which_the_log_has_only_a_joint_effect_is_not_restored() {
    let sites = Sites::of_lycosa(|it| it);
    cross(&sites);
    let position = json!(sites.b.vclock()).to_string().replace(['{', '}', '"'], "");
    sites.heal();
    let (folder, source) = (tempfile::tempdir().unwrap(), sites.a.data_dir());
    let out = folder.path().join("out");
    let arguments = [
        "restore",
        source.to_str().unwrap(),
        "--out",
        out.to_str().unwrap(),
        "--to-vclock",
        &position,
    ];
    assert_has(lycosa_with(&arguments, "").1, "only their joint effect");
}
