//! lycosa beside the unmodified vshard in `VSHARD_DIR`, on Debian's Tarantool 2.6 and on the 3.x in `TARANTOOL_BIN`.

use std::collections::BTreeSet;

use super::*;
use crate::support::server::Program;

macro_rules! on {
    ($release:ident, $binary:expr, [$($test:ident),* $(,)?]) => {
        mod $release {
            $(#[test]
            #[ignore = "needs TARANTOOL_BIN and VSHARD_DIR"]
            fn $test() { super::$test(&super::Program::Tarantool($binary)) })*
        }
    };
}

macro_rules! releases {
    (both: [$($both:ident),* $(,)?], newer: [$($newer:ident),* $(,)?] $(,)?) => {
        on!(on_2_6, "tarantool".into(), [$($both),*]);
        on!(on_3, std::env::var_os("TARANTOOL_BIN").expect("TARANTOOL_BIN"), [$($both,)* $($newer),*]);
    };
}

releases!(
    both: [
        a_lua_router_bootstraps_discovers_calls_and_maps_lycosa_storages,
        a_lua_router_follows_a_bucket_that_has_moved_and_a_new_configured_master,
        a_lua_router_skips_a_replica_that_is_configured_before_its_master,
        a_lua_connection_outlives_a_call_that_is_denied,
        lycosas_router_and_overview_use_lua_storages,
        a_bucket_of_several_chunks_moves_both_ways_with_its_bytes,
        a_lua_rebalancer_moves_buckets_both_ways,
        lycosas_rebalancer_moves_buckets_both_ways,
        a_transfer_from_lua_is_recovered_whichever_side_is_killed,
        a_transfer_to_lua_is_recovered_whichever_side_is_killed,
        a_lua_replica_follows_a_lycosa_master_through_transfers,
        a_lycosa_replica_follows_a_lua_master_through_transfers,
    ],
    newer: [a_lua_router_finds_the_master_by_itself_among_named_storages],
);

/// `[key, bucket_id, value]`, for the keys that are not numbers.
const BLOBS: u32 = 601;

fn is_2_6(tarantool: &Program) -> bool {
    matches!(tarantool, Program::Tarantool(binary) if binary == "tarantool")
}

fn load_vshard() -> String {
    let folder =
        std::fs::canonicalize(std::env::var_os("VSHARD_DIR").expect("VSHARD_DIR")).unwrap();
    format!(
        "package.path = [[{0}/?.lua;{0}/?/init.lua;]] .. package.path rawset(_G, 'vshard', require('vshard'))",
        folder.display()
    )
}

/// Makes Lua storages of these members.
fn with_lua(mut cluster: Cluster, tarantool: &Program, places: &[At]) -> Cluster {
    for at in places {
        let server = cluster.node_mut(*at);
        server.program = tarantool.clone();
        server.lua_cfg = format!(
            "function(options) {} vshard.storage.cfg(options, options.instance_uuid) end",
            load_vshard()
        );
    }
    cluster
}

fn lua_router(tarantool: &Program, config: Json) -> Server {
    let router = Server::new(tarantool.clone()).started();
    router.client().eval(&load_vshard());
    route(&router, "cfg", json!([config])).unwrap();
    router
}

/// All results of a routed method of `kv`.
#[track_caller]
fn kv(router: &Server, function: &str, bucket: u64, method: &str, arguments: Json) -> Json {
    let method = format!("box.space.kv:{method}");
    route(router, function, json!([bucket, method, arguments, patiently()])).unwrap()
}

#[track_caller]
fn assert_writes(router: &Server, bucket: u64, key: u64) {
    assert_eq!(
        kv(router, "callrw", bucket, "insert", json!([[key, bucket]])),
        json!([[key, bucket]])
    );
}

/// How many tuples each master has, among those that own one of `buckets` if it is not nil.
#[track_caller]
fn lengths(router: &Server, buckets: Json) -> Json {
    let mut options = patiently();
    if !buckets.is_null() {
        options["bucket_ids"] = buckets;
    }
    route(router, "map_callrw", json!(["box.space.kv:len", [], options])).unwrap()
}

/// Which member serves a read.
#[track_caller]
fn reader(router: &Server, function: &str, bucket: u64) -> Json {
    route(router, function, json!([bucket, "box.info", [], patiently()])).unwrap()[0]["uuid"]
        .clone()
}

/// vshard's services sleep for seconds between their rounds, so this wakes them.
#[track_caller]
fn settled(cluster: &Cluster, counts: &[usize]) -> BTreeSet<u64> {
    wait_until("the buckets to come to rest", || {
        let is_at_rest = |(set, count): (usize, &usize)| {
            let master = cluster.master(set);
            if let Program::Tarantool(_) = cluster.node(master).program {
                for service in ["recovery", "garbage_collector", "rebalancer"] {
                    cluster.call(master, &format!("{service}_wakeup"), json!([])).unwrap();
                }
            }
            let rows = cluster.call(master, "buckets_info", json!([])).unwrap();
            let rows = rows[0].as_object().unwrap();
            rows.len() == *count && rows.values().all(|row| row["status"] == "active")
        };
        counts.iter().enumerate().map(is_at_rest).filter(|is_so| *is_so).count() == counts.len()
    });
    cluster.settled(counts)
}

/// What either router does with either kind of storage. There are two sets of two, and 3000 buckets.
fn bootstrap_and_use(cluster: &Cluster, router: &Server) {
    assert_eq!(route(router, "bootstrap", json!([patiently()])), yes());
    assert_eq!(fault(route(router, "bootstrap", json!([patiently()]))), "NON_EMPTY");
    cluster.settled(&[1500, 1500]);
    wait_until("the discovery", || {
        route(router, "discovery_wakeup", json!([])).unwrap();
        route(router, "info", json!([])).unwrap()[0]["bucket"]["available_rw"] == 3000
    });

    // vshard deals the ranges in no fixed order.
    let [on_a, on_b] = if cluster.status(A1, 1) == "active" { [1, 3000] } else { [3000, 1] };
    [(on_a, 1), (on_b, 2), (on_b, 3)]
        .into_iter()
        .for_each(|(bucket, key)| assert_writes(router, bucket, key));
    assert_eq!(cluster.settled(&[1500, 1500]), [1, 2, 3].into());
    for function in ["callro", "callre", "callbro", "callbre"] {
        assert_eq!(kv(router, function, on_b, "get", json!([2])), json!([[2, on_b]]), "{function}");
        let tuples = json!([[[2, on_b], [3, on_b]]]);
        assert_eq!(kv(router, function, on_b, "select", json!([])), tuples, "{function}");
    }
    assert_eq!(kv(router, "callro", on_a, "get", json!([9]))[0], Json::Null);
    let duplicate = kv(router, "callrw", on_a, "insert", json!([[1, on_a]]));
    assert_eq!(duplicate[0], Json::Null);
    assert_has(duplicate[1].to_string(), "Duplicate key exists");

    let both = json!([{set_id(A): [1], set_id(B): [2]}]);
    assert_eq!(lengths(router, Json::Null), both);
    assert_eq!(lengths(router, json!([on_a, on_b])), both);
    assert_eq!(lengths(router, json!([on_b])), json!([{set_id(B): [2]}]));
    let failure = route(router, "map_callrw", json!(["nope", [], patiently()])).unwrap();
    assert_has(failure[1].to_string(), "Procedure 'nope' is not defined");
    wait_until("no alerts", || route(router, "info", json!([])).unwrap()[0]["alerts"] == json!([]));
}

fn a_lua_router_bootstraps_discovers_calls_and_maps_lycosa_storages(tarantool: &Program) {
    let mut cluster = Cluster::of(&[2, 2], 3000);
    [A, B].into_iter().for_each(|set| cluster.start_set(set));
    let router = lua_router(tarantool, cluster.config());
    bootstrap_and_use(&cluster, &router);

    // Only the replica is left to serve these.
    let bucket = if cluster.status(A1, 1) == "active" { 1 } else { 3000 };
    cluster.call(A1, "disable", json!([])).unwrap();
    assert_eq!(kv(&router, "callro", bucket, "get", json!([1])), json!([[1, bucket]]));
    cluster.node_mut(A1).kill();
    assert_eq!(kv(&router, "callre", bucket, "get", json!([1])), json!([[1, bucket]]));
}

fn a_lua_router_follows_a_bucket_that_has_moved_and_a_new_configured_master(tarantool: &Program) {
    let mut cluster = Cluster::of(&[1, 2], 8);
    cluster.options["discovery_mode"] = "off".into();
    let mut cluster = cluster.bootstrapped();
    let router = lua_router(tarantool, cluster.config());
    follow_moves(&cluster, &router);

    cluster.sets[B].master = Some(1);
    cluster.configure_all();
    let refusal = &kv(&router, "callrw", 1, "insert", json!([[5, 1]]))[1];
    assert_eq!(
        (&refusal["name"], &refusal["master"]),
        (&json!("NON_MASTER"), &json!(member_id(B2)))
    );
    route(&router, "cfg", json!([cluster.config()])).unwrap();
    assert_writes(&router, 1, 5);
    assert_eq!(cluster.settled(&[1, 7]).len(), 5);
}

/// Moves the buckets 1 to 3 from the first set to the second, behind the router's back.
fn follow_moves(cluster: &Cluster, router: &Server) {
    for bucket in 1..=3 {
        assert_writes(router, bucket, bucket);
        assert_eq!(cluster.send(bucket, A, B), yes());
    }
    assert_writes(router, 1, 4);
    settled(
        cluster,
        &[cluster.bucket_count() as usize / 2 - 3, cluster.bucket_count() as usize / 2 + 3],
    );
    assert_eq!(kv(router, "callro", 2, "get", json!([2])), json!([[2, 2]]));
    assert_eq!(lengths(router, json!([3])), json!([{set_id(B): [4]}]));
}

fn a_lua_router_skips_a_replica_that_is_configured_before_its_master(tarantool: &Program) {
    let mut cluster = Cluster::of(&[2], 4);
    cluster.node_mut(A1).start();
    // With the user, so that the router gets as far as its call.
    let password = json!({"chap-sha1": client::password_hash("secret")});
    let mut master = cluster.node(A1).client();
    master.insert(304, json!([32, 1, "storage", "user", password])).unwrap();
    master.insert(312, json!([1, 32, "universe", 0, u32::MAX])).unwrap();
    let link = proxy::Proxy::to(cluster.node(A1));
    cluster.node_mut(A2).set("replication", link.uri());
    cluster.node_mut(A2).start();
    // Its own way to the master, by which the schema can be kept from it.
    let mut own = cluster.config();
    own["sharding"][set_id(A)]["replicas"][member_id(A1)]["uri"] =
        format!("storage:secret@{}", link.address).into();
    cluster.call(A2, "cfg", json!([own, member_id(A2)])).unwrap();
    link.cut();
    cluster.configure(A1);
    assert_eq!(cluster.call(A1, "bucket_force_create", json!([1, 4])), yes());
    let read = || cluster.call(A2, "call", json!([1, "read", "box.space._bucket:get", [1]]));
    assert_eq!(fault(read()), "STORAGE_IS_DISABLED");

    let router = lua_router(tarantool, cluster.config());
    for function in ["callre", "callbre", "callbro", "callbro"] {
        let row = route(&router, function, json!([1, "box.space._bucket:get", [1], patiently()]));
        assert_eq!(row, Ok(json!([[1, "active"]])), "{function}");
    }
    assert_eq!(fault(read()), "STORAGE_IS_DISABLED");
    link.mend();
    wait_until("a read on the replica", || read() == Ok(json!([true, [1, "active"]])));
    cluster.node_mut(A1).kill();
    wait_until("the router to use the replica", || {
        route(&router, "callre", json!([1, "box.space._bucket:get", [1]]))
            == Ok(json!([[1, "active"]]))
    });
}

fn a_lua_router_finds_the_master_by_itself_among_named_storages(tarantool: &Program) {
    let mut cluster = Cluster::of(&[2], 4);
    let uri = |at| json!({"uri": format!("storage:secret@{}", cluster.proxy(at).address)});
    let config = json!({
        "identification_mode": "name_as_key",
        "bucket_count": 4,
        "sharding": {"a": {"master": "auto", "replicas": {"a1": uri(A1), "a2": uri(A2)}}},
    });
    for (at, name) in [(A1, "a1"), (A2, "a2")] {
        let server = cluster.node_mut(at);
        Cluster::give(&config, server);
        server.set("instance_name", name);
        server.set("read_only", at == A2);
        server.spawn();
    }
    [A1, A2].into_iter().for_each(|at| cluster.node_mut(at).wait_until_loaded());
    cluster.ready_master(A).client().create_space(KV, json!({}));
    let router = lua_router(tarantool, config);
    wait_until("the bootstrap", || route(&router, "bootstrap", json!([patiently()])) == yes());
    for (key, (old, new)) in [(A1, A2), (A2, A1)].into_iter().enumerate() {
        assert_eq!(cluster.call(old, "sync", json!([TIMEOUT.as_secs()])), yes());
        cluster.node_mut(old).configure("read_only", true);
        cluster.node_mut(new).configure("read_only", false);
        let written =
            route(&router, "callrw", json!([1, "box.space.s600:insert", [[key]], patiently()]));
        assert_eq!(written, Ok(json!([[key]])));
        let mapped = route(&router, "map_callrw", json!(["box.space.s600:len", [], patiently()]));
        assert_eq!(mapped, Ok(json!([{"a": [key + 1]}])));
    }
}

/// As a Lua master's first call is, by a replica that has the user and not yet the grants.
fn a_lua_connection_outlives_a_call_that_is_denied(tarantool: &Program) {
    let (cluster, lua) =
        (Cluster::of(&[1], 1).bootstrapped(), Server::new(tarantool.clone()).started());
    let outcome = lua.client().eval(&format!(
        "local link = require('net.box').connect('storage:secret@{}')
         local _, denial = pcall(link.call, link, 'vshard.storage.info')
         return {{link.state, denial.code, denial.access_type, denial.object_type, denial.object_name}}",
        cluster.node(A1).address
    ));
    assert_eq!(outcome, json!(["active", 42, "Execute", "function", "vshard.storage.info"]));
}

fn lycosas_router_and_overview_use_lua_storages(tarantool: &Program) {
    let mut cluster = with_lua(Cluster::of(&[2, 2], 3000), tarantool, &[A1, A2, B1, B2]);
    [A, B].into_iter().for_each(|set| cluster.start_set(set));
    let router = cluster.router();
    bootstrap_and_use(&cluster, &router);
    assert_eq!(
        [reader(&router, "callro", 1), reader(&router, "callre", 1)],
        [A1, A2].map(member_id)
    );

    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!(
        "bucket_count = 3000\nsharding = {}",
        json!(cluster.config()["sharding"].to_string())
    );
    std::fs::write(&file, text).unwrap();
    let (status, table) = shards(&["--config", file.path().to_str().unwrap()]);
    assert_has(&table, "All 3000 buckets are in place.");
    assert_eq!((status, table.matches(" 1500 ").count()), (0, 4), "{table}");

    let mut cluster = with_lua(Cluster::of(&[1, 2], 8), tarantool, &[A1, B1, B2]).bootstrapped();
    cluster.options["discovery_mode"] = "off".into();
    let router = cluster.router();
    cluster.options.as_object_mut().unwrap().remove("discovery_mode");
    follow_moves(&cluster, &router);
    cluster.sets[B].master = Some(1);
    cluster.configure_all();
    assert_writes(&router, 1, 5);
    assert_eq!(settled(&cluster, &[1, 7]).len(), 5);
}

fn create_blobs(cluster: &Cluster) {
    for set in [A, B] {
        let mut client = cluster.node(cluster.master(set)).client();
        client.insert(280, json!([BLOBS, 1, "blobs", "memtx", 0, {}, []])).unwrap();
        client
            .insert(288, json!([BLOBS, 0, "pk", "tree", {"unique": true}, [[0, "scalar"]]]))
            .unwrap();
        let index = json!([BLOBS, 1, "bucket_id", "tree", {"unique": false}, [[1, "unsigned"]]]);
        client.insert(288, index).unwrap();
    }
}

/// A tuple that a passage through Lua values would alter. On 2.6, vshard cannot collect one whose key is binary.
fn blob(tarantool: &Program, bucket: u64) -> Json {
    let binary = json!({"$bin": [0xff, 0, bucket]});
    json!([if is_2_6(tarantool) { json!(bucket) } else { binary.clone() }, bucket, 2.0, binary])
}

/// In bucket 1. The first set is Lua's, and on 2.6 it makes text of the binary that it receives, and 2 of 2.0.
#[track_caller]
fn assert_has_received_blob(cluster: &Cluster, tarantool: &Program, set: usize) {
    let altered = json!([1, 1, 2, String::from_utf8_lossy(&[0xff, 0, 1])]);
    let expected = if set == A && is_2_6(tarantool) { altered } else { blob(tarantool, 1) };
    let blobs = |set| cluster.node((set, 0)).client().select(BLOBS, 1, 0, json!([1])).unwrap();
    assert_eq!([blobs(set), blobs(1 - set)], [vec![expected], vec![]]);
}

fn a_bucket_of_several_chunks_moves_both_ways_with_its_bytes(tarantool: &Program) {
    let cluster = with_lua(Cluster::of(&[2, 2], 4), tarantool, &[A1, A2]).bootstrapped();
    create_blobs(&cluster);
    cluster.fill(A, 1, MANY);
    cluster.node(A1).client().insert(BLOBS, blob(tarantool, 1)).unwrap();
    let tuples = cluster.tuples(A1, 1);
    for (from, to, counts) in [(A, B, [1, 3]), (B, A, [2, 2])] {
        assert_eq!(cluster.send(1, from, to), yes());
        settled(&cluster, &counts);
        assert!(cluster.tuples((to, 0), 1) == tuples);
        assert_has_received_blob(&cluster, tarantool, to);
    }
    assert_eq!(cluster.call(A1, "buckets_info", json!([1])).unwrap()[0]["1"]["generation"], 2);
}

/// The first set is Lua's.
fn rebalance_both_ways(tarantool: &Program, planner: usize) {
    let mut cluster = with_lua(Cluster::of(&[1, 1], 8), tarantool, &[A1]).bootstrapped();
    create_blobs(&cluster);
    for bucket in 1..=8 {
        let set = usize::from(bucket > 4);
        cluster.fill(set, bucket, if bucket == 1 { MANY } else { 3 });
        cluster.node((set, 0)).client().insert(BLOBS, blob(tarantool, bucket)).unwrap();
    }
    let keys = cluster.settled(&[4, 4]);
    // In `manual` mode, vshard heeds the flag of a set only if its master is `auto`.
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.sets[planner].options["rebalancer"] = true.into();
    for (counts, receiver) in [([1, 7], B), ([7, 1], A)] {
        [A, B].into_iter().for_each(|set| cluster.sets[set].options["weight"] = counts[set].into());
        // The planner last: a donor drops its routes when it is configured.
        [1 - planner, planner].into_iter().for_each(|set| cluster.configure((set, 0)));
        assert!(settled(&cluster, &counts) == keys);
        // A donor begins with its lowest bucket.
        assert_has_received_blob(&cluster, tarantool, receiver);
    }
}

fn a_lua_rebalancer_moves_buckets_both_ways(tarantool: &Program) {
    rebalance_both_ways(tarantool, A);
}

fn lycosas_rebalancer_moves_buckets_both_ways(tarantool: &Program) {
    rebalance_both_ways(tarantool, B);
}

/// Before `sent` the bucket stays with the sender, and after it the receiver gets it.
fn break_transfers(tarantool: &Program, lua: At) {
    let mut cluster = with_lua(Cluster::of(&[1, 1], 10), tarantool, &[lua]).bootstrapped();
    let mut counts = [5, 5];
    for (bucket, (victim, is_sent)) in (1..).zip([(A1, false), (B1, false), (A1, true), (B1, true)])
    {
        cluster.fill(A, bucket, MANY);
        let mut in_second_chunk = Vec::new();
        client::encode(&json!(bucket * 1_000_000 + 1500), &mut in_second_chunk);
        let trap = cluster.trap(if is_sent { LAST_MESSAGE } else { &in_second_chunk });
        let _sending = cluster.begin_send(bucket, A, B);
        trap.first_catch();
        assert_eq!(cluster.status(B1, bucket), "receiving");
        cluster.node_mut(victim).kill();
        // What was held back is lost.
        cluster.proxy(B1).cut();
        trap.open();
        cluster.proxy(B1).mend();
        cluster.start(victim);
        // Tarantool has loaded before vshard is configured.
        cluster.ready_master(victim.0);
        if is_sent {
            counts = [counts[A] - 1, counts[B] + 1];
        }
        assert_eq!(settled(&cluster, &counts).len() as u64, bucket * MANY);
    }
    // A bucket that has stayed can still leave.
    assert_eq!(cluster.send(1, A, B), yes());
    assert_eq!(settled(&cluster, &[2, 8]).len() as u64, 4 * MANY);
}

fn a_transfer_from_lua_is_recovered_whichever_side_is_killed(tarantool: &Program) {
    break_transfers(tarantool, A1);
}

fn a_transfer_to_lua_is_recovered_whichever_side_is_killed(tarantool: &Program) {
    break_transfers(tarantool, B1);
}

/// vshard checks each replicated change of `_bucket`, and stops its link at one that it would not have made.
fn move_through_a_mixed_set(tarantool: &Program, lua: At) {
    let mut cluster = with_lua(Cluster::of(&[2, 1], 4), tarantool, &[lua]);
    [A, B].into_iter().for_each(|set| cluster.start_set(set));
    let router = cluster.router();
    assert_eq!(route(&router, "bootstrap", json!([patiently()])), yes());
    cluster.fill(A, 1, MANY);
    cluster.fill(B, 3, MANY);
    let keys = cluster.settled(&[2, 2]);
    for (bucket, from, to, counts) in [(1, A, B, [1, 3]), (3, B, A, [2, 2]), (1, B, A, [3, 1])] {
        assert_eq!(cluster.send(bucket, from, to), yes());
        assert!(settled(&cluster, &counts) == keys);
    }
    assert_writes(&router, 3, 7);
    wait_until("a read on the replica", || {
        cluster.call(A2, "call", json!([3, "read", "box.space.kv:get", [7]]))
            == Ok(json!([true, [7, 3]]))
    });
    let rows = |at| cluster.node(at).client().call("box.space._bucket:select", json!([])).unwrap();
    assert_eq!(rows(A1), rows(A2));
    for (at, peer) in [(A1, A2), (A2, A1)] {
        let links = || cluster.node(at).info()["replication"].clone();
        // Lua gives a list where lycosa gives a map.
        wait_until("the link to follow", || {
            let links = links();
            let all = links
                .as_array()
                .into_iter()
                .flatten()
                .chain(links.as_object().into_iter().flat_map(|map| map.values()));
            all.filter(|link| link["uuid"] == member_id(peer))
                .any(|link| link["upstream"]["status"] == "follow")
        });
    }
}

fn a_lua_replica_follows_a_lycosa_master_through_transfers(tarantool: &Program) {
    move_through_a_mixed_set(tarantool, A2);
}

fn a_lycosa_replica_follows_a_lua_master_through_transfers(tarantool: &Program) {
    move_through_a_mixed_set(tarantool, A1);
}
