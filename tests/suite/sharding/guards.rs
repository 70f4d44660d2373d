//! What a cluster refuses, so that no data is altered, lost or shown to the wrong user.

use super::*;
use crate::operations::{fail, succeed};
use crate::rights::{create_user, log_in};
use crate::support::client::CALL;
use crate::support::cluster::shards;
use crate::support::server::Program;

fn router_with_files(cluster: &Cluster) -> Server {
    let mut router = Server::new(Program::Router);
    router.set("data_dir", router.data_dir().to_str().unwrap());
    Cluster::give(&cluster.config(), &mut router);
    router.started()
}

#[test]
fn a_routers_user_reaches_no_more_than_it_was_granted() {
    let cluster = Cluster::of(&[1], 2).bootstrapped();
    let mut router = router_with_files(&cluster);
    cluster.fill(A, 1, 3);
    create_user(&router, "app", &[]);
    for function in ["callro", "callrw", "map_callrw"] {
        succeed(&["grant", &router.uri(), "app", "--call", &format!("vshard.router.{function}")]);
    }
    router.restart();
    let mut app = log_in(&router, "app");
    let mut call = |function: &str, arguments: Json| {
        app.request(CALL, json!({"34": format!("vshard.router.{function}"), "33": arguments}))
    };
    assert_eq!(call("callro", json!([1, "box.space.kv:len", [], patiently()])), Ok(json!([3])));
    assert_has(
        call("callro", json!([1, "box.space.kv:delete", [1]])).unwrap_err().1,
        "may not write",
    );
    for function in ["box.space._user:select", "box.space._bucket:select", "box.space.kv:truncate"]
    {
        assert_eq!(call("callro", json!([1, function, []])).unwrap_err().0, 42);
        assert_eq!(call("callrw", json!([1, function, []])).unwrap_err().0, 42);
        assert_eq!(call("map_callrw", json!([function, []])).unwrap_err().0, 42);
    }
    let direct = cluster.call(A1, "call", json!([1, "read", "box.space.kv:truncate", []])).unwrap();
    assert_has(direct[1]["message"].as_str().unwrap(), "may not write");
    assert_eq!(cluster.tuples(A1, 1).len(), 3);
}

#[test]
fn a_router_takes_no_write_that_it_would_lose() {
    let cluster = Cluster::of(&[1], 2).bootstrapped();
    let (bare, mut with_files) = (cluster.router(), router_with_files(&cluster));
    for router in [&bare, &with_files] {
        assert_has(
            router.client().insert(272, json!(["note"])).unwrap_err().1,
            "on the master of each replica set",
        );
    }
    fail(&["grant", &bare.uri(), "guest", "--role", "replication"], 1, "start it with a data_dir");
    succeed(&["grant", &with_files.uri(), "guest", "--role", "replication"]);
    with_files.restart();
    let has_role =
        |server: &Server| server.client().select(312, 0, 0, json!([0, "role", 3])).unwrap().len();
    assert_eq!([&with_files, cluster.node(A1)].map(has_role), [1, 0]);
}

fn create_accounts(cluster: &Cluster, at: At, names: [&str; 2], is_indexed: bool) {
    let fields = ["id", "bucket_id", names[0], names[1]]
        .map(|name| json!({"name": name, "type": "unsigned"}));
    let mut client = cluster.node(at).client();
    client.insert(280, json!([700, 1, "accounts", "memtx", 0, {}, fields])).unwrap();
    client.insert(288, json!([700, 0, "pk", "tree", {}, [[0, "unsigned"]]])).unwrap();
    if is_indexed {
        client
            .insert(288, json!([700, 1, "bucket_id", "tree", {"unique": false}, [[1, "unsigned"]]]))
            .unwrap();
    }
}

#[test]
fn no_bucket_moves_between_sets_whose_spaces_differ_or_would_leave_tuples_behind() {
    let (right, swapped) = (["amount", "currency"], ["currency", "amount"]);
    for (names, is_indexed, problem) in
        [(swapped, true, "field 3 is \"amount\""), (right, false, "do not move with their buckets")]
    {
        let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
        create_accounts(&cluster, A1, right, is_indexed);
        create_accounts(&cluster, B1, names, is_indexed);
        cluster.node(A1).client().insert(700, json!([1, 1, 100, 978])).unwrap();
        assert_has(cluster.send(1, A, B).unwrap()[1]["message"].as_str().unwrap(), problem);
        assert_eq!(cluster.status(A1, 1), "active");
        let (status, report) = shards(&[&cluster.node(A1).uri()]);
        assert_has(report, problem);
        assert_eq!(status, 1);
    }
}

#[test]
fn tuples_whose_bucket_is_elsewhere_are_reported() {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    [1, 3, 4].into_iter().for_each(|bucket| cluster.fill(A, bucket, 2));
    assert_has(
        shards(&[&cluster.node(B1).uri()]).1,
        "tuples of 2 buckets that are not here, such as 3",
    );
}

#[test]
fn a_client_cannot_change_who_owns_a_bucket() {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    let mut client = cluster.node(A1).client();
    for (method, arguments) in
        [("replace", json!([[3, "active"]])), ("delete", json!([1])), ("truncate", json!([]))]
    {
        let function = format!("box.space._bucket:{method}");
        assert_has(
            client.call(&function, arguments.clone()).unwrap_err().1,
            "cannot change _bucket",
        );
        assert_eq!(
            cluster.call(A1, "call", json!([1, "write", function, arguments])).unwrap()[0],
            false
        );
    }
    cluster.settled(&[2, 2]);
}

#[test]
fn a_bootstrap_that_is_cut_short_is_completed_by_the_next_but_a_lost_set_is_not() {
    let mut cluster = Cluster::of(&[1, 1], 4);
    [A, B].into_iter().for_each(|set| cluster.start_set(set));
    let (router, trap) =
        (cluster.router(), crate::support::proxy::Trap::new(b"bucket_force_create"));
    cluster.proxy(B1).arm(&trap);
    let mut first = router.client();
    first.queue(CALL, json!({"34": "vshard.router.bootstrap", "33": [patiently()]}));
    first.flush().unwrap();
    trap.first_catch();
    cluster.node_mut(B1).kill();
    drop(router);
    trap.open();
    cluster.start(B1);
    assert_eq!(cluster.call(B1, "buckets_count", json!([])), Ok(json!([0])));
    let router = cluster.router();
    assert_eq!(route(&router, "bootstrap", json!([patiently()])), yes());
    cluster.settled(&[2, 2]);

    cluster.node_mut(B1).kill();
    cluster.node(B1).empty_directory();
    cluster.start_set(B);
    assert_eq!(fault(route(&cluster.router(), "bootstrap", json!([patiently()]))), "NON_EMPTY");
}

#[test]
fn a_new_password_in_the_uri_becomes_the_users() {
    let cluster = Cluster::of(&[2], 2).bootstrapped();
    let config: Json =
        cluster.config().to_string().replace("storage:secret", "storage:new").parse().unwrap();
    for at in [A1, A2] {
        cluster.call(at, "cfg", json!([config, member_id(at)])).unwrap();
    }
    let mut router = Server::new(Program::Router);
    Cluster::give(&config, &mut router);
    let written = route(
        &router.started(),
        "callrw",
        json!([1, "box.space.kv:insert", [[1, 1]], patiently()]),
    );
    assert_eq!(written, Ok(json!([[1, 1]])));
    cluster.settled(&[2]);
}

#[test]
fn a_new_password_in_the_uri_may_come_with_a_restart_of_every_member() {
    let mut cluster = Cluster::of(&[2], 2).bootstrapped();
    let config: Json =
        cluster.config().to_string().replace("storage:secret", "storage:new").parse().unwrap();
    for at in [A1, A2] {
        cluster.node_mut(at).stop();
        Cluster::give(&config, cluster.node_mut(at));
    }
    [A1, A2].into_iter().for_each(|at| cluster.node_mut(at).start());
    cluster.node(A1).wait_until_writable();
    cluster.node(A2).wait_for_upstream(1, "follow");
}
