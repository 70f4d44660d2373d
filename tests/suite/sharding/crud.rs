//! A router's crud, plain requests and Lua modules.

use std::collections::BTreeMap;

use lycosa::schema::{Schema, SpaceSchema, Type};
use lycosa::{Config, ErrorKind, Router, Space, Update};
use serde::{Deserialize, Serialize};

use super::*;
use crate::operations::{fail, lycosa_with, succeed};
use crate::support::client::{CALL, SELECT};
use crate::support::crud::{crud, rows};

pub fn with_spiders(cluster: Cluster) -> (Cluster, Server) {
    let cluster = cluster.bootstrapped();
    let router = cluster.router();
    succeed(&[
        "create-space",
        &router.uri(),
        "spiders",
        "id:unsigned",
        "name:string",
        "age:unsigned?",
    ]);
    succeed(&["create-index", &router.uri(), "spiders", "name"]);
    (cluster, router)
}

pub fn column(rows: &Json, field: usize) -> Vec<Json> {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

/// Their names are `n0` to `n6`, and their ages 0 to 9.
pub fn fill(client: &mut Client, count: u64) {
    let all = Vec::from_iter((0..count).map(|id| json!([id, format!("n{}", id % 7), id % 10])));
    rows(client, "insert_many", json!(["spiders", all, patiently()]));
}

#[test]
#[ignore = "needs Python with the packages of tests/python/requirements.txt"]
fn the_python_clients_crud_methods_work() {
    let (_cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    run_python("crud.py", &[&router.address, server::PASSWORD]);
}

#[test]
fn selects_give_what_one_sorted_list_would_in_pages_of_any_size_both_ways() {
    let (_cluster, router) = with_spiders(Cluster::of(&[1, 1, 1], 30));
    let client = &mut router.client();
    fill(client, 200);
    type Model = (Json, fn(u64) -> bool, fn(u64) -> (i64, i64));
    let cases: [Model; 6] = [
        (json!([]), |_| true, |id| (0, id as i64)),
        (
            json!([["<", "id", 150], [">=", "id", 20]]),
            |id| (20..150).contains(&id),
            |id| (0, -(id as i64)),
        ),
        (
            json!([["==", "name", "n3"], ["<", "age", 5]]),
            |id| id % 7 == 3 && id % 10 < 5,
            |id| (0, id as i64),
        ),
        (
            json!([[">", "age", 7], [">", "name", "n1"]]),
            |id| id % 7 > 1 && id % 10 > 7,
            |id| ((id % 7) as i64, id as i64),
        ),
        (json!([["<=", "name", "n1"]]), |id| id % 7 <= 1, |id| (-((id % 7) as i64), -(id as i64))),
        (json!([["==", "primary", [77]]]), |id| id == 77, |_| (0, 0)),
    ];
    for (conditions, is_found, rank) in cases {
        let mut expected = Vec::from_iter((0..200).filter(|id| is_found(*id)));
        expected.sort_by_key(|id| rank(*id));
        let all = rows(client, "select", json!(["spiders", conditions, {"batch_size": 3}]));
        assert_eq!(json!(column(&all, 0)), json!(expected), "{conditions}");
        assert_eq!(crud(client, "count", json!(["spiders", conditions]))[0], expected.len());
        for at in (0..expected.len()).step_by(13) {
            let mut page = |first: i64| {
                let options = json!({"first": first, "after": all[at]});
                json!(column(&rows(client, "select", json!(["spiders", conditions, options])), 0))
            };
            assert_eq!(
                page(9),
                json!(expected[at + 1..expected.len().min(at + 10)]),
                "{conditions}"
            );
            assert_eq!(page(-9), json!(expected[at.saturating_sub(9)..at]), "{conditions}");
        }
    }
    let options = |after: Json| json!({"first": 2, "fields": ["age"], "after": after});
    let first =
        rows(client, "select", json!(["spiders", [[">=", "name", "n6"]], options(Json::Null)]));
    assert_eq!(first, json!([[6, "n6", 6], [3, "n6", 13]]));
    let next = rows(
        client,
        "select",
        json!(["spiders", [[">=", "name", "n6"]], options(first[1].clone())]),
    );
    assert_eq!(next, json!([[0, "n6", 20], [7, "n6", 27]]));
}

#[test]
fn a_select_meets_each_row_once_at_every_step_of_a_transfer() {
    let (cluster, router) = with_spiders(Cluster::of(&[2, 2], 2));
    let client = &mut router.client();
    fill(client, MANY);
    for (step, from, to) in [(SECOND_CHUNK, A, B), (CONFIRMATION, B, A), (COLLECTION, A, B)] {
        let trap = cluster.trap(step);
        let _sender = cluster.begin_send(1, from, to);
        trap.first_catch();
        let options = json!({"timeout": TIMEOUT.as_secs(), "mode": "write"});
        let found = rows(client, "select", json!(["spiders", [], options]));
        assert_eq!(json!(column(&found, 0)), json!(Vec::from_iter(0..MANY)));
        assert_eq!(crud(client, "len", json!(["spiders", patiently()]))[0], MANY);
        trap.open();
        cluster.settled(if to == B { &[0, 2] } else { &[1, 1] });
    }
}

#[test]
fn a_batch_stops_or_rolls_back_on_each_replica_set_as_asked() {
    let (_cluster, router) = with_spiders(Cluster::of(&[1], 30));
    let client = &mut router.client();
    rows(client, "insert", json!(["spiders", [2, "taken"]]));
    for (options, written, errors) in [
        (json!({}), json!([1, 2, 3]), vec![("Duplicate", 2)]),
        (
            json!({"stop_on_error": true}),
            json!([1, 2]),
            vec![("Duplicate", 2), ("not performed", 3)],
        ),
        (
            json!({"rollback_on_error": true}),
            json!([2]),
            vec![("Duplicate", 2), ("rollback", 1), ("rollback", 3)],
        ),
    ] {
        let results = crud(
            client,
            "insert_many",
            json!(["spiders", [[1, "a"], [2, "b"], [3, "c"]], options]),
        );
        assert_eq!(results[1].as_array().unwrap().len(), errors.len());
        for (error, (text, key)) in results[1].as_array().unwrap().iter().zip(errors) {
            assert_has(error["err"].as_str().unwrap(), text);
            assert_eq!(error["operation_data"][0], key);
        }
        assert_eq!(json!(column(&rows(client, "select", json!(["spiders"])), 0)), written);
        [1, 3].iter().for_each(|key| _ = rows(client, "delete", json!(["spiders", key])));
    }
}

#[test]
fn each_mistake_is_named_and_no_argument_harms_the_router() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    let client = &mut router.client();
    fill(client, 5);
    for (function, arguments, text) in [
        ("get", json!(["nothing", 1]), "GetError: Space \"nothing\" doesn't exist"),
        (
            "insert_object",
            json!(["spiders", {"id": 9, "nam": "x"}]),
            "Unknown field \"nam\" is specified",
        ),
        ("insert_object", json!(["spiders", {"id": 9}]), "Field \"name\" isn't nullable"),
        ("insert", json!(["spiders", [9, "x", 1, 31]]), "out of range"),
        (
            "update",
            json!(["spiders", 1, [["+", "bucket_id", 1]]]),
            "cannot take a tuple out of bucket",
        ),
        (
            "upsert",
            json!(["spiders", [1, "x"], [["!", 3, 1000]]]),
            "cannot take a tuple out of bucket",
        ),
        ("select", json!(["spiders", [["==", "nam", 1]]]), "has no field or index 'nam'"),
        ("select", json!(["spiders", [[">", "age", "5"]]]), "give a value of that type"),
        ("select", json!(["spiders", [["!=", "id", 1]]]), "isn't a valid condition operator"),
        ("select", json!(["spiders", [], {"after": ["x"]}]), "position is invalid"),
        (
            "min",
            json!(["spiders", "nothing"]),
            "Index \"nothing\" of space \"spiders\" doesn't exist",
        ),
    ] {
        assert_has(crud(client, function, arguments)[1]["str"].as_str().unwrap(), text);
    }
    assert_has(
        client.call("crud.get", json!(["spiders", 1, {"timout": 1}])).unwrap_err().1,
        "\"timout\"",
    );
    succeed(&["create-space", &router.uri(), "prices", "amount:number"]);
    for key in [r#"{"$dec": "1.50"}"#, "1e14"] {
        fail(
            &["put", &router.uri(), "prices", &format!("[{key}]")],
            1,
            "equals a value of another bucket",
        );
    }
    let mut other = Server::new(server::Program::Router);
    Cluster::give(&cluster.config(), &mut other);
    let other = other.with("bucket_count", 7).started();
    assert_has(
        crud(&mut other.client(), "replace", json!(["spiders", [1, "x"]]))[1].to_string(),
        "same bucket_count",
    );
    let odd = [
        json!(null),
        json!(-1),
        json!([]),
        json!([[]]),
        json!([[null, null, null]]),
        json!({"first": 0}),
        json!("name"),
    ];
    for function in [
        "insert",
        "upsert_many",
        "replace_object_many",
        "update",
        "select",
        "count",
        "max",
        "schema",
        "unflatten_rows",
    ] {
        for (second, third) in itertools::iproduct!(&odd, &odd) {
            _ = client.request(
                CALL,
                json!({"34": format!("crud.{function}"), "33": ["spiders", second, third]}),
            );
        }
    }
    assert_eq!(crud(client, "len", json!(["spiders"]))[0], 5);
}

#[test]
fn the_everyday_commands_work_through_a_router() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    let uri = &router.uri();
    let lines: String = (0..600).map(|id| format!("[{id}, \"n{}\"]\n", id % 7)).collect();
    assert_has(lycosa_with(&["import", uri, "-", "--space", "spiders"], &lines).1, "600 tuples");
    assert_has(
        lycosa_with(&["import", uri, "-", "--space", "spiders"], "[600, \"x\"]\n[601, 5]").1,
        "line 2",
    );
    assert!([A1, B1].iter().all(|at| {
        cluster.node(*at).client().call("box.space.spiders:len", json!([])).unwrap().as_u64()
            > Some(200)
    }));
    assert_has(succeed(&["get", uri, "spiders", "77"]), "[77, \"n0\", null, ");
    assert_has(succeed(&["delete", uri, "spiders", "600"]), "[600, \"x\"");
    let selected = succeed(&["select", uri, "spiders", "n6", "--index", "name", "--limit", "3"]);
    assert_eq!(selected.lines().filter(|line| line.contains("\"n6\"")).count(), 3);
    let bucket = route(&router, "bucket_id_strcrc32", json!([700])).unwrap()[0].as_u64().unwrap();
    fail(
        &["put", uri, "spiders", &format!("[700, \"x\", 1, {}]", bucket % 30 + 1)],
        1,
        "leave that field null",
    );

    let exported = succeed(&["export", uri, "--space", "spiders"]);
    let ids = exported.lines().map(|line| line.parse::<Json>().unwrap()["tuple"][0].clone());
    assert_eq!(Json::from_iter(ids), json!(Vec::from_iter(0..600)));
    rows(&mut router.client(), "truncate", json!(["spiders"]));
    assert_has(lycosa_with(&["import", uri, "-"], &exported).1, "600 tuples");
    lycosa_with(
        &["import", uri, "-", "--space", "spiders", "--replace"],
        "[1, \"old\"]\n[2, \"b\"]\n[1, \"new\"]",
    );
    assert_has(succeed(&["get", uri, "spiders", "1"]), "new");

    let id = router.client().select(281, 2, 0, json!(["spiders"])).unwrap()[0][0].clone();
    let body = json!({"16": id, "17": 0, "18": 2, "19": 3, "20": 4, "32": [500]});
    assert_eq!(column(&router.client().request(SELECT, body).unwrap(), 0), [497, 496]);
}

#[test]
fn tables_and_the_schema_commands_work_through_a_router() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    let uri = &router.uri();
    let rows: String = (0..300).map(|id| format!("n{id};{id}\n")).collect();
    let import = ["import", uri, "--space", "spiders", "--format", "csv"];
    assert_has(lycosa_with(&import, &format!("Name;ID\n{rows}")).1, "imported 300 tuples");
    let export = || succeed(&["export", uri, "--space", "spiders", "--format", "csv"]);
    let table = export();
    assert!(table.starts_with("id,name,age,bucket_id\n0,n0,,") && table.lines().count() == 301);
    fail(&["truncate", uri, "spiders"], 1, "the 300 tuples");
    succeed(&["truncate", uri, "spiders", "--yes"]);
    assert_eq!(succeed(&["count", uri, "spiders"]), "0\n");
    assert_eq!((lycosa_with(&import, &table).0, export()), (0, table));

    succeed(&["alter-space", uri, "spiders", "--add", "legs:unsigned?", "--auto-increment"]);
    succeed(&["alter-space", uri, "spiders", "--change", "name:string?"]);
    fail(&["alter-space", uri, "spiders", "--rename-field", "bucket_id=b"], 1, "must stay");
    fail(&["alter-space", uri, "spiders", "--expire-by", "bucket_id", "--yes"], 1, "is no time");
    succeed(&["create-space", uri, "webs", "id:unsigned", "size:unsigned"]);
    succeed(&["create-index", uri, "webs", "size"]);
    succeed(&["alter-space", uri, "webs", "--change", "size:string"]);
    assert_has(succeed(&["put", uri, "webs", r#"{"id": 1, "size": "wide"}"#]), "[1, \"wide\", ");
    succeed(&["drop-space", uri, "webs", "--yes"]);
    succeed(&["rename-space", uri, "spiders", "wolves"]);
    assert_has(lycosa_with(&["import", uri, "--space", "wolves"], r#"{"legs": 8}"#).1, "1 tuples");
    assert_eq!(succeed(&["count", uri, "wolves", "n7", "--index", "name"]), "1\n");
    fail(&["drop-index", uri, "wolves", "bucket_id"], 1, "must stay");
    succeed(&["drop-index", uri, "wolves", "name"]);
    assert_has(succeed(&["describe", uri, "wolves"]), "301 rows");
    let storages = [A1, B1].map(|at| cluster.node(at).uri());
    for storage in &storages {
        let described = succeed(&["describe", storage, "wolves"]);
        assert!(
            described.contains("legs") && described.matches("TREE").count() == 2,
            "{described}"
        );
        fail(&["truncate", storage, "_bucket", "--yes"], 1, "a system space");
    }
    succeed(&["drop-space", uri, "wolves", "--yes"]);
    for node in storages.iter().chain([uri]) {
        assert!(!succeed(&["spaces", node]).contains("wolves"));
    }
}

#[test]
fn rows_follow_their_sharding_key_and_no_index_is_unique_in_name_only() {
    let (_cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    let (uri, client) = (&router.uri(), &mut router.client());
    fail(&["create-index", uri, "spiders", "age", "--unique"], 1, "only within each replica set");
    let orders =
        ["create-space", uri, "orders", "id:unsigned", "buyer:string", "--shard-by", "buyer"];
    fail(&orders, 1, "only within each replica set");
    succeed(&[&orders[..], &["--key", "id,buyer", "--auto-increment"]].concat());
    fail(
        &["create-space", uri, "spiders", "id:unsigned", "name:string", "--shard-by", "name"],
        1,
        "sharded by its primary key",
    );
    let written =
        rows(client, "insert_object_many", json!(["orders", vec![json!({"buyer": "Ann"}); 20]]));
    let bucket = route(&router, "bucket_id_strcrc32", json!(["Ann"])).unwrap()[0].clone();
    assert_eq!(column(&written, 2), vec![bucket; 20]);
    client.eval("box.space.orders:rename('sales')");
    for id in column(&written, 0) {
        assert_eq!(rows(client, "get", json!(["sales", [id, "Ann"]]))[0][0], id);
    }
    assert_eq!(rows(client, "select", json!(["_ddl_sharding_key"])), json!([["sales", ["buyer"]]]));

    // As crud's users may have it: the sharding key is not in the primary key.
    succeed(&["create-space", uri, "notes", "id:unsigned", "author:string"]);
    client.eval("box.space._ddl_sharding_key:insert{'notes', {'author'}}");
    rows(client, "insert", json!(["notes", [1, "Ann"]]));
    assert_has(crud(client, "get", json!(["notes", 1]))[1].to_string(), "specify bucket_id");
    let id = client.select(281, 2, 0, json!(["notes"])).unwrap()[0][0].as_u64().unwrap() as u32;
    assert_has(
        client.update(id, json!([1]), json!([["=", 1, "Bob"]])).unwrap_err().1,
        "its sharding key",
    );
    assert_has(succeed(&["delete", uri, "notes", "1"]), "Ann");
}

#[test]
fn generated_keys_are_unique_across_the_sets_and_their_moves() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 4));
    let (client, mut seen) = (&mut router.client(), BTreeMap::new());
    succeed(&["create-space", &router.uri(), "notes", "id:unsigned", "--auto-increment"]);
    // The keys of deleted rows are spent too, and the sender's sequence is far ahead of the receiver's.
    let mut spend = |client: &mut Client, count| {
        for _ in 0..count {
            let id = rows(client, "insert", json!(["notes", [null], patiently()]))[0][0]
                .as_u64()
                .unwrap();
            assert_eq!(seen.insert(id, ()), None, "{id} is given again");
            rows(client, "delete", json!(["notes", id, patiently()]));
        }
    };
    spend(client, 20);
    let direct = cluster.node(A1).client().eval(
        "local ids = {} for i = 1, 50 do ids[i] = box.space.notes:insert{nil, 1}[1] box.space.notes:delete(ids[i]) end return ids",
    );
    assert_eq!(cluster.send(1, A, B), yes());
    spend(client, 200);
    assert!(direct.as_array().unwrap().iter().all(|id| !seen.contains_key(&id.as_u64().unwrap())));
}

#[test]
fn lua_on_a_router_has_crud_and_vshard_and_changes_the_clusters_schema() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    let client = &mut router.client();
    fill(client, 30);
    let found = client.eval(
        "local crud, vshard = require('crud'), require('vshard')
         local ids = {}
         for _, row in crud.pairs('spiders', {{'==', 'name', 'n1'}}, {batch_size = 2, use_tomap = true}) do
             table.insert(ids, row.id)
         end
         local _, failure = crud.insert('spiders', {1, 'again'})
         local bucket = vshard.router.bucket_id_strcrc32(8)
         return {ids, tostring(failure):match('^%a+'), vshard.router.callro(bucket, 'box.space.spiders:get', {8}, {timeout = 60})[2]}",
    );
    assert_eq!(found, json!([[1, 8, 15, 22, 29], "InsertError", "n1"]));
    assert_has(
        client.try_eval("return box.space.spiders:get(1)").unwrap_err().1,
        "are on the storages",
    );
    client.eval("box.space.spiders:rename('hunters') box.space.hunters.index.name:drop()");
    for at in [A1, B1] {
        assert_eq!(
            cluster.node(at).client().eval("return box.space.hunters.index.name == nil"),
            true
        );
    }
    assert_eq!(crud(client, "len", json!(["hunters"]))[0], 30);
    client.eval("box.space.hunters:drop()");
    assert_eq!(cluster.node(B1).client().eval("return box.space.hunters == nil"), true);
}

#[actix::test]
async fn the_library_declares_reads_and_writes_without_bucket_ids() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Spider {
        id: u64,
        name: String,
    }
    const SPIDERS: Space<Spider> = Space::new("spiders");
    let spider = |id, name: &str| Spider { id, name: name.into() };
    let (cluster, mut config) = (Cluster::of(&[1, 1], 30).bootstrapped(), Config::default());
    config.set("bucket_count", "30").unwrap();
    config.set("sharding", &cluster.config()["sharding"].to_string()).unwrap();
    let router = Router::new(&config).unwrap().with_timeout(TIMEOUT);
    let space = SpaceSchema::new(SPIDERS).field("id", Type::Unsigned).field("name", Type::String);
    let space = space.primary_key(["id"]).index("name", ["name"]);
    router.declare(&Schema::new().space(space.clone())).await.unwrap();
    for id in 0..20 {
        router.insert(SPIDERS, &spider(id, "Hogna")).await.unwrap();
    }
    assert_eq!(
        router.insert(SPIDERS, &spider(1, "x")).await.unwrap_err().kind(),
        ErrorKind::DuplicateKey
    );
    router.declare(&Schema::new().space(space.optional("age", Type::Unsigned))).await.unwrap();
    router.update(SPIDERS, 7, Update::new().set("age", 3)).await.unwrap();
    // The future is one that a host can spawn.
    let writer = router.clone();
    tokio::spawn(async move { writer.replace(SPIDERS, &spider(7, "Lycosa")).await })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(router.crud::<u64>("count", ("spiders", [("==", "age", 3)])).await.unwrap(), 1);
    assert_eq!(router.get(SPIDERS, 7).await.unwrap(), Some(spider(7, "Lycosa")));
    assert_eq!(router.delete(SPIDERS, 6).await.unwrap(), Some(spider(6, "Hogna")));
    let found = router.select(SPIDERS.range(4..9).rev()).await.unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.id)), [8, 7, 5, 4]);
    assert_eq!(router.select(SPIDERS.index("name").matching("Lycosa")).await.unwrap().len(), 1);
}
