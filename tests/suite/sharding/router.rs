//! `lycosa router`.

use rustix::process::Signal;

use super::*;

fn get(router: &Server, function: &str, timeout: f64) -> Json {
    route(router, function, json!([1, "box.space.kv:get", [1], {"timeout": timeout}])).unwrap()
}

#[test]
fn it_bootstraps_by_weight_once_and_serves_vshards_functions() {
    let mut cluster = Cluster::of(&[1, 1], 3000);
    cluster.sets[B].options["weight"] = 2.into();
    (0..2).for_each(|set| cluster.start_set(set));
    let router = cluster.router();
    assert_eq!(
        fault(route(&router, "callro", json!([1, "f", [], {"timeout": 0.3}]))),
        "NO_ROUTE_TO_BUCKET"
    );
    assert_eq!(route(&router, "bootstrap", json!([])), yes());
    assert_eq!(fault(route(&router, "bootstrap", json!([]))), "NON_EMPTY");
    assert_eq!(route(&router, "bootstrap", json!([{"if_not_bootstrapped": true}])), yes());
    cluster.settled(&[1000, 2000]);
    wait_until("the discovery", || {
        route(&router, "info", json!([])).unwrap()[0]["bucket"]["available_rw"] == 3000
    });

    for (function, arguments, results) in [
        ("bucket_count", json!([]), json!([3000])),
        ("bucket_id_strcrc32", json!(["123456789"]), json!([541])),
        ("bucket_id_mpcrc32", json!([1]), json!([1614])),
        (
            "callrw",
            json!([2000, "box.space.kv:insert", [[1, 2000]], patiently()]),
            json!([[1, 2000]]),
        ),
        (
            "call",
            json!([2000, {"mode": "read", "balance": true}, "box.space.kv:get", [1], patiently()]),
            json!([[1, 2000]]),
        ),
        ("call", json!([1, "read", "box.space.kv:get", [1], patiently()]), json!([null])),
        (
            "map_callrw",
            json!(["box.space.kv:len", [], patiently()]),
            json!([{set_id(A): [0], set_id(B): [1]}]),
        ),
        (
            "map_callrw",
            json!(["box.space.kv:len", [], {"bucket_ids": [2000], "timeout": 100}]),
            json!([{set_id(B): [1]}]),
        ),
    ] {
        assert_eq!(route(&router, function, arguments), Ok(results), "{function}");
    }
    let duplicate =
        route(&router, "callrw", json!([2000, "box.space.kv:insert", [[1, 2000]], patiently()]))
            .unwrap();
    assert_eq!((&duplicate[0], &duplicate[1]["code"]), (&Json::Null, &json!(32)));
    assert_has(route(&router, "callrw", json!([3001, "f"])).unwrap_err().1, "out of range");
    let mut guest = Client::connect(&router.address).unwrap();
    assert_eq!(guest.call("vshard.router.callro", json!([1, "f"])).unwrap_err().0, 42);
    assert!(router.files("snap").is_empty());
}

#[test]
fn calls_follow_a_bucket_that_has_moved_and_a_master_that_the_configuration_does_not_name() {
    let mut cluster = Cluster::of(&[1, 2], 4);
    cluster.options["discovery_mode"] = "off".into();
    let mut cluster = cluster.bootstrapped();
    let router = cluster.router();
    let write = |key: u64| {
        assert_eq!(
            route(&router, "callrw", json!([1, "box.space.kv:insert", [[key, 1]], patiently()])),
            Ok(json!([[key, 1]]))
        )
    };
    write(1);
    assert_eq!(
        route(&router, "callro", json!([2, "box.space.kv:len", [], patiently()])),
        Ok(json!([1]))
    );
    assert_eq!((cluster.send(1, A, B), cluster.send(2, A, B)), (yes(), yes()));
    write(2);
    let mapped = route(
        &router,
        "map_callrw",
        json!(["box.space.kv:len", [], {"bucket_ids": [1, 2], "timeout": 100}]),
    );
    assert_eq!(mapped, Ok(json!([{set_id(B): [2]}])));
    cluster.sets[B].master = Some(1);
    cluster.configure_all();
    let mapped = route(&router, "map_callrw", json!(["box.space.kv:delete", [2], patiently()]));
    assert_eq!(mapped, Ok(json!([{set_id(B): [[2, 1]]}])));
    write(2);
    cluster.sets[B].master = Some(0);
    cluster.configure_all();
    write(3);
    assert_eq!(cluster.settled(&[0, 4]), [1, 2, 3].into());
}

#[test]
fn reads_skip_a_member_that_is_hung_dead_or_disabled_and_writes_say_why_they_fail() {
    let mut cluster = Cluster::of(&[2], 1).bootstrapped();
    let (router, row) = (cluster.router(), json!([[1, 1, "x"]]));
    cluster.write(A1, 1, 1).unwrap();
    cluster.sync(A);
    wait_until("the row on the replica", || cluster.tuples(A2, 1).len() == 1);
    let assert_reads = || {
        ["callro", "callre", "callbro", "callbre"]
            .map(|function| assert_eq!(get(&router, function, 60.0), row, "{function}"))
    };
    for at in [A1, A2] {
        cluster.node(at).signal(Signal::STOP);
        assert_reads();
        cluster.node(at).signal(Signal::CONT);
        cluster.call(at, "disable", json!([])).unwrap();
        assert_reads();
        cluster.call(at, "enable", json!([])).unwrap();
    }
    cluster.node_mut(A1).kill();
    assert_reads();
    let failure = wait_for("a refusal", || {
        Some(get(&router, "callrw", 0.3)[1].clone()).filter(|failure| failure["code"] == 77)
    });
    assert_has(failure["message"].to_string(), &member_id(A1));
    wait_until("the alert", || {
        route(&router, "info", json!([])).unwrap()[0]["alerts"][0][0] == "UNREACHABLE_MASTER"
    });
    assert!(!router.log().contains("secret"));
}

#[test]
fn a_write_whose_connection_breaks_is_not_sent_again() {
    let cluster = Cluster::of(&[1], 1).bootstrapped();
    let (router, trap) = (cluster.router(), cluster.trap(b"kv:upsert"));
    let mut client = router.client();
    let arguments = json!([1, "box.space.kv:upsert", [[1, 1, 0], [["+", 3, 1]]], patiently()]);
    client.queue(client::CALL, json!({"34": "vshard.router.callrw", "33": arguments}));
    client.flush().unwrap();
    trap.first_catch();
    cluster.proxy(A1).cut();
    cluster.proxy(A1).mend();
    trap.open();
    assert_eq!(client.receive().unwrap().outcome().unwrap()[1]["code"], 77);
    assert_eq!(cluster.tuples(A1, 1), [(); 0].map(Json::from));
}

#[test]
fn a_former_master_that_has_not_heard_of_the_change_gets_no_write() {
    let mut cluster = Cluster::of(&[2], 1).bootstrapped();
    cluster.sets[A].master = Some(1);
    cluster.configure(A2);
    let router = cluster.router();
    let write = |timeout: f64| {
        route(&router, "callrw", json!([1, "box.space.kv:replace", [[1, 1]], {"timeout": timeout}]))
            .unwrap()
    };
    cluster.node(A1).client().call("box.cfg", json!([{"replication": []}])).unwrap();
    assert_eq!(write(60.0), json!([[1, 1]]));
    cluster.node_mut(A2).kill();
    router.wait_for_log("the router avoids");
    assert_eq!(write(0.5)[0], Json::Null);
    assert!(cluster.tuples(A1, 1).is_empty());
}
