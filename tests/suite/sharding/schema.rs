//! Spaces, users and grants, made once for a whole cluster.

use super::crud::{fill, with_spiders};
use super::*;
use crate::operations::{fail, lycosa_with, succeed};
use crate::support::crud::{crud, rows};

fn has_index(cluster: &Cluster, at: At, name: &str) -> bool {
    cluster
        .node(at)
        .client()
        .eval(&format!("return box.space.spiders ~= nil and box.space.spiders.index.{name} ~= nil"))
        == true
}

fn log_in(server: &Server, user: &str) -> Option<Client> {
    let mut client = Client::connect(&server.address).unwrap();
    client.log_in(user, "its own").ok().map(|_| client)
}

#[test]
fn a_user_that_is_made_on_one_router_has_just_its_rights_on_all() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 30));
    let (other, uri) = (cluster.router(), &router.uri());
    fill(&mut router.client(), 3);
    assert_eq!(lycosa_with(&["create-user", uri, "app"], "its own\n").0, 0);
    succeed(&["grant", uri, "app", "--read", "spiders"]);
    let app = &mut wait_for("the other router to have the user", || log_in(&other, "app"));
    wait_until("the grant", || app.call("crud.len", json!(["spiders"])) == Ok(json!(3)));
    for (function, arguments) in [
        ("delete", json!(["spiders", 1])),
        ("truncate", json!(["spiders"])),
        ("get", json!(["kv", 1])),
    ] {
        assert_eq!(
            app.call(&format!("crud.{function}"), arguments).unwrap_err().0,
            42,
            "{function}"
        );
    }
    assert_eq!(app.insert(280, json!([700, 32, "own", "memtx", 0, {}, []])).unwrap_err().0, 42);
    // The right to call is no right to the space.
    succeed(&["grant", uri, "app", "--call", "crud.delete", "--call", "crud.truncate"]);
    let app = &mut log_in(&router, "app").unwrap();
    for (function, arguments) in
        [("delete", json!(["spiders", 1])), ("truncate", json!(["spiders"]))]
    {
        assert_has(
            crud(app, function, arguments)[1].to_string(),
            "Write access to space 'spiders' is denied",
        );
    }
    let mut late = Server::new(server::Program::Router);
    let unstarted = Cluster::of(&[1], 2);
    Cluster::give(&unstarted.config(), &mut late);
    let late = late.started();
    assert_has(
        Client::connect(&late.address).unwrap().log_in("app", "its own").unwrap_err().1,
        "try again",
    );
    // The storages' own user may not come in, or be changed.
    assert!(Client::connect(&router.address).unwrap().log_in("storage", "secret").is_err());
    assert_has(lycosa_with(&["create-user", uri, "storage"], "x\n").1, "log in to each other");
    succeed(&["drop-user", uri, "app"]);
    assert!(log_in(cluster.node(B1), "app").is_none());
    wait_until("the other router to forget the user", || log_in(&other, "app").is_none());
}

#[test]
fn a_change_that_one_sets_rows_do_not_allow_is_made_on_none() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 2));
    let client = &mut router.client();
    rows(client, "insert", json!(["spiders", [1, "x", null, 2]]));
    let alter = "box.space.spiders:format{{'id', 'unsigned'}, {'name', 'string'}, {'age', 'unsigned'}, {'bucket_id', 'unsigned'}}";
    assert_has(client.try_eval(alter).unwrap_err().1, &format!("on replica set {}", set_id(B)));
    for server in [cluster.node(A1), cluster.node(B1), &router] {
        assert_eq!(server.client().eval("return box.space.spiders:format()[3].is_nullable"), true);
    }
    rows(client, "delete", json!(["spiders", 1, {"bucket_id": 2}]));
    client.eval(alter);
    assert_has(
        crud(client, "insert", json!(["spiders", [1, "x", null, 1]]))[1].to_string(),
        "expected unsigned",
    );
}

#[test]
fn the_masters_complete_a_change_whose_router_and_whose_last_master_have_died() {
    let (mut cluster, mut router) = with_spiders(Cluster::of(&[1, 1], 2));
    let trap = proxy::Trap::new(b"schema_make");
    cluster.proxy(B1).arm(&trap);
    router
        .client()
        .begin_eval("box.space.spiders:create_index('age', {parts = {'age'}, unique = false})");
    trap.first_catch();
    router.kill();
    cluster.node_mut(B1).kill();
    trap.open();
    assert!(has_index(&cluster, A1, "age"));
    router.start();
    wait_until("the router to have the space", || {
        router.client().eval("return box.space.spiders ~= nil") == true
    });
    fail(&["create-index", &router.uri(), "spiders", "other", "age"], 1, "The schema is as it was");
    cluster.start(B1);
    wait_until("the index", || has_index(&cluster, B1, "age"));
    assert!(!has_index(&cluster, A1, "other"));
}

#[test]
fn two_routers_that_change_the_schema_at_once_leave_every_set_with_all_changes() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 2));
    let other = cluster.router();
    std::thread::scope(|scope| {
        for (lane, uri) in [router.uri(), other.uri()].into_iter().enumerate() {
            scope.spawn(move || {
                (0..4).for_each(|it| {
                    _ = succeed(&["create-space", &uri, &format!("s{lane}{it}"), "id:unsigned"])
                })
            });
        }
    });
    let count = "local n = 0 for name, it in pairs(box.space) do
                     n = n + (tostring(name):match('^s%d%d$') and it.index.bucket_id and 1 or 0)
                 end return n";
    assert_eq!([A1, B1].map(|at| cluster.node(at).client().eval(count)), [8, 8]);
}

#[test]
fn a_new_set_gets_the_whole_schema_before_its_first_bucket() {
    let (mut cluster, router) = with_spiders(Cluster::of(&[1], 2));
    fill(&mut router.client(), 50);
    assert_eq!(lycosa_with(&["create-user", &router.uri(), "app"], "its own\n").0, 0);
    succeed(&["grant", &router.uri(), "app", "--read", "spiders"]);
    cluster.add_set(1);
    cluster.start(B1);
    cluster.ready_master(B);
    cluster.configure_all();
    assert_eq!(cluster.send(1, A, B), yes());
    // `kv` was made on the first master by hand.
    assert_eq!(cluster.node(B1).client().eval("return box.space.kv.index.bucket_id ~= nil"), true);
    route(&router, "cfg", json!([cluster.config()])).unwrap();
    let app = &mut log_in(&router, "app").unwrap();
    assert_eq!(crud(app, "count", json!(["spiders", [[">=", "name", ""]], patiently()]))[0], 50);
}

#[test]
fn a_change_that_would_misplace_rows_or_never_end_is_refused_and_a_failed_one_swaps_nothing() {
    let (cluster, router) = with_spiders(Cluster::of(&[1, 1], 2));
    let client = &mut router.client();
    rows(client, "insert", json!(["spiders", [1, "x", null, 2]]));
    client.eval(
        "local format = {{'id', 'string'}, {'bucket_id', 'unsigned'}, {'spider', 'unsigned', foreign_key = {space = 'spiders', field = 'id'}}}
         box.schema.space.create('webs', {format = format})",
    );
    for (code, text) in [
        ("box.space.spiders.index.primary:alter{parts = {'name'}}", "no longer be where their keys say"),
        ("box.space.webs:create_index('pk', {parts = {{'id', collation = 'unicode_ci'}}})", "in one spelling"),
        ("box.space.spiders:truncate()", "has a foreign key"),
        ("box.begin() box.space.spiders.index.name:rename('n') box.space.kv:drop() box.commit()", "one by one"),
        (
            "box.begin()
             local spiders, kv, webs = box.space.spiders, box.space.kv, box.space.webs
             spiders:format{{'id', 'unsigned'}, {'name', 'string'}, {'age', 'unsigned'}, {'bucket_id', 'unsigned'}}
             kv:rename('tmp') webs:rename('kv') kv:rename('webs')
             box.commit()",
            "on replica set",
        ),
    ] {
        assert_has(client.try_eval(code).unwrap_err().1, text);
    }
    for server in [cluster.node(A1), cluster.node(B1), &router] {
        assert_eq!(
            server.client().eval("return {#box.space.kv:format(), #box.space.webs:format()}"),
            json!([0, 3])
        );
    }
}
