//! Configuring a storage, and switching its master.

use super::*;

fn read(cluster: &Cluster, at: At) -> client::Outcome {
    cluster.call(at, "call", json!([1, "read", "box.space._bucket:get", [1]]))
}

/// How many tasks do the recovery, the collection and the rebalancing, and how often the first has started.
fn services(cluster: &Cluster, at: At) -> ([u64; 3], u64) {
    let services =
        cluster.call(at, "info", json!([{"with_services": true}])).unwrap()[0]["services"].clone();
    let figure = |name: &str, figure: &str| services[name][figure].as_u64().unwrap_or(0);
    (
        ["recovery", "gc", "rebalancer"].map(|name| figure(name, "running")),
        figure("recovery", "starts"),
    )
}

#[test]
fn a_replica_that_is_configured_before_its_master_is_disabled_until_the_schema_arrives() {
    let mut cluster = Cluster::of(&[2], 4);
    cluster.node_mut(A1).start();
    let master = cluster.node(A1).uri();
    cluster.node_mut(A2).set("replication", master);
    cluster.node_mut(A2).start();
    assert_has(read(&cluster, A2).unwrap_err().1, "storage is not configured");

    cluster.configure(A2);
    assert_eq!(fault(read(&cluster, A2)), "STORAGE_IS_DISABLED");
    assert_eq!(fault(cluster.call(A2, "buckets_count", json!([]))), "STORAGE_IS_DISABLED");
    assert_eq!(
        cluster.node(A2).client().call("box.space._bucket:len", json!([])).unwrap_err().0,
        33
    );
    cluster.configure(A1);
    assert_eq!(fault(read(&cluster, A1)), "WRONG_BUCKET");
    let first = wait_for("the schema", || {
        Some(fault(read(&cluster, A2))).filter(|name| name != "STORAGE_IS_DISABLED")
    });
    assert_eq!(first, "WRONG_BUCKET");

    assert_eq!(route(&cluster.router(), "bootstrap", json!([])), yes());
    wait_until("a read on the replica", || read(&cluster, A2) == Ok(json!([true, [1, "active"]])));
    assert_eq!(services(&cluster, A2), ([0; 3], 0));
}

#[test]
fn a_masters_work_runs_once_there_and_nowhere_else_through_switches_and_restarts() {
    let mut cluster = Cluster::of(&[2, 1], 8);
    cluster.options["rebalancer_mode"] = "manual".into();
    cluster.options["rebalancer_disbalance_threshold"] = 1000.into();
    cluster.sets[A].options["rebalancer"] = true.into();
    let mut cluster = cluster.bootstrapped();
    for (bucket, (master, replica)) in (1..).zip([(A1, A2), (A2, A1), (A1, A2), (A2, A1)]) {
        cluster.sets[A].master = Some(master.1);
        cluster.configure_all();
        if bucket > 2 {
            cluster.node_mut(master).kill();
            cluster.start(master);
        }
        let (_, starts) = wait_for("the services", || {
            Some(services(&cluster, master)).filter(|(running, _)| *running == [1; 3])
        });
        (0..3).for_each(|_| cluster.configure_all());
        assert_eq!(
            [master, replica].map(|at| services(&cluster, at)),
            [([1; 3], starts), ([0; 3], 0)]
        );
        assert_eq!(services(&cluster, B1), ([1, 1, 0], 1));

        assert_eq!(cluster.write(replica, bucket, bucket).unwrap()[1]["master"], member_id(master));
        assert_eq!(cluster.write(master, bucket, bucket).unwrap()[0], true);
        assert_eq!(cluster.send(bucket, A, B), yes());
        assert_eq!(
            cluster.settled(&[4 - bucket as usize, 4 + bucket as usize]).len() as u64,
            bucket
        );
    }
}

#[test]
fn with_elections_the_master_and_its_work_follow_the_leader() {
    let mut cluster = Cluster::of(&[3], 2).elective().bootstrapped();
    let (router, old) = (cluster.router(), cluster.master(A));
    let write = |key: u64| {
        route(&router, "callrw", json!([1, "box.space.kv:replace", [[key, 1]], patiently()]))
            .unwrap()[0]
            == json!([key, 1])
    };
    assert!(write(1));
    let successor = (A, (old.1 + 1) % 3);
    cluster.node(successor).promote().unwrap();
    assert!(write(2));
    assert_eq!(fault(cluster.write(old, 1, 9)), "NON_MASTER");
    wait_until("the work to move", || {
        [old, successor].map(|at| services(&cluster, at).0) == [[0; 3], [1, 1, 0]]
    });

    cluster.node_mut(successor).kill();
    wait_until("a write on the next leader", || write(3));
    assert_eq!(ids(&cluster.ready_master(A).client().tuples(KV)), [1, 2, 3]);
}

#[test]
fn a_replaced_master_that_returns_with_its_old_configuration_writes_only_if_told_to() {
    let mut cluster = Cluster::of(&[2], 2).bootstrapped();
    cluster.node_mut(A1).kill();
    cluster.node(A2).wait_for_upstream(1, "disconnected");
    cluster.sets[A].master = Some(1);
    cluster.configure_all();
    wait_until("the record", || cluster.node(A2).info()["former_masters"] != json!([]));
    cluster.node_mut(A1).start();
    cluster.node(A1).wait_until_running();
    assert_has(
        cluster.node(A1).client().insert(KV, json!([1, 1])).unwrap_err().1,
        "has taken over",
    );

    let (old, new) = (cluster.node(A1).uri(), cluster.node(A2).uri());
    crate::operations::succeed(&["set", &old, "read_only=false"]);
    wait_until("the record to go", || cluster.node(A2).info()["former_masters"] == json!([]));
    crate::operations::fail(&["status", &old, &new], 1, "a storage has one master");
}

#[test]
fn a_new_master_serves_writes_but_moves_nothing_while_its_predecessor_is_silent_and_says_so() {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.node_mut(A1).kill();
    cluster.sets[A].master = Some(1);
    cluster.configure_all();
    assert_eq!(cluster.write(A2, 1, 1).unwrap()[0], true);
    assert_eq!(fault(cluster.send(1, A, B)), "MASTER_NOT_SYNCED");
    let storage = format!("storage:secret@{}", cluster.node(B1).address);
    wait_until("the remedy", || shards(&[&storage]).1.contains("or take it out of sharding"));

    cluster.sets[A].members[0].is_listed = false;
    cluster.configure_all();
    cluster.ready_master(A);
    assert_eq!(cluster.send(1, A, B), yes());
}

#[test]
fn a_refused_configuration_names_its_mistake_and_no_password_and_changes_nothing() {
    let cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    let (a, b) = (format!("/sharding/{}", set_id(A)), format!("/sharding/{}", set_id(B)));
    let (a1, a2) =
        (format!("{a}/replicas/{}", member_id(A1)), format!("{a}/replicas/{}", member_id(A2)));
    let taken = cluster.config().pointer(&a1).unwrap()["uri"].clone();
    for (place, key, value, complaint) in [
        (&*a2, "master", json!(true), "only one replica may have master"),
        (&a, "master", json!("auto"), "no replica may have master"),
        (&a2, "uri", taken, "two members have the address"),
        (&a2, "uri", json!("storage:secret@nowhere"), "does not end in a port"),
        (&a1, "uri", json!("127.0.0.1:1"), "needs a user:password@"),
        (&a1, "mastr", json!(true), "mastr: unknown key"),
        (&b, "weight", json!(-1), "weight: it must be a number"),
        (&b, "bucket_count", json!(4), "top-level option"),
        (&format!("{b}/replicas"), "bucket_count", json!(4), "top-level option"),
        ("", "bucket_count", json!(5), "for the life of the cluster"),
        ("", "rebalancer_max_sendin", json!(5), "did you mean 'rebalancer_max_sending'"),
        ("", "sharding", json!([]), "at least one replica set"),
    ] {
        let mut config = cluster.config();
        config["read_only"] = true.into();
        config.pointer_mut(place).unwrap()[key] = value;
        let (_, refusal) = cluster.call(A1, "cfg", json!([config, member_id(A1)])).unwrap_err();
        assert_has(&refusal, complaint);
        assert!(!refusal.contains("secret"), "{refusal}");
    }
    assert_has(
        cluster.call(A1, "cfg", json!([cluster.config(), member_id(B1)])).unwrap_err().1,
        "UUID mismatch",
    );
    assert_eq!(cluster.write(A1, 1, 1).unwrap()[0], true);
    assert!(
        !(cluster.call(A1, "info", json!([])).unwrap().to_string() + &cluster.node(A1).log())
            .contains("secret")
    );
}

#[test]
fn no_argument_of_any_function_harms_a_storage_or_a_router() {
    let cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    let (router, mut random) = (cluster.router(), fastrand::Rng::with_seed(1));
    let values = json!([null, 0, 3, -1, 0.001, u64::MAX, u32::MAX, "", "read", "x\n", set_id(B), [], {}, [[]], [["kv", [1]]], [0, 9], {"timeout": -1}, {"from": u32::MAX}, {"generation": u32::MAX}, {"bucket_ids": [0]}, {"$ext": [7, []]}]);
    let services = "info storage_ref storage_ref_make_with_buckets storage_ref_check_with_buckets storage_map storage_unref recovery_bucket_stat bucket_test_send bucket_test_gc nope";
    let storage = "call cfg sync info bucket_force_create bucket_force_drop bucket_collect bucket_send bucket_recv bucket_stat buckets_info buckets_discovery rebalancer_apply_routes bucket_unpin _call nope";
    let routing = "call callrw callro callbre map_callrw bucket_id bucket_id_mpcrc32 buckets_info cfg bootstrap nope";
    let mut client = cluster.node(A1).client();
    for _ in 0..40 {
        let mut arguments = |first: Option<&str>| {
            let rest = (0..random.usize(..5))
                .map(|_| random.choice(values.as_array().unwrap()).unwrap().clone());
            Json::from_iter(first.map(Json::from).into_iter().chain(rest.collect::<Vec<_>>()))
        };
        services
            .split(' ')
            .for_each(|name| _ = storage_call(&mut client, "_call", arguments(Some(name))));
        storage.split(' ').for_each(|name| _ = storage_call(&mut client, name, arguments(None)));
        routing.split(' ').for_each(|name| _ = route(&router, name, arguments(None)));
    }
    assert_eq!(
        route(&router, "callrw", json!([1, "box.space.kv:insert", [[1, 1]], patiently()])),
        Ok(json!([[1, 1]]))
    );
}

#[test]
fn nodes_take_their_names_from_a_call_and_then_belong_to_no_other_replica_set() {
    let mut master = Server::lycosa().started();
    let replica = Server::lycosa().following(&[&master]).started();
    let uri = |server: &Server| format!("storage:secret@{}", server.address);
    let replicas = json!({"replicas": {"one": {"uri": uri(&master), "master": true}, "two": {"uri": uri(&replica)}}});
    let configure = |server: &Server, set: &str, name: &str| {
        storage_call(
            &mut server.client(),
            "cfg",
            json!([{"identification_mode": "name_as_key", "sharding": {set: replicas}}, name]),
        )
    };
    configure(&master, "a", "one").unwrap();
    configure(&replica, "a", "two").unwrap();
    assert_eq!(storage_call(&mut master.client(), "sync", json!([TIMEOUT.as_secs()])), yes());
    assert_has(configure(&master, "a", "two").unwrap_err().1, "name mismatch");
    assert_has(
        configure(&master, "b", "one").unwrap_err().1,
        "its data is of the replica set \"a\"",
    );

    master.stop();
    master.set("sharding", json!({"b": replicas}).to_string());
    master.set("identification_mode", "name_as_key");
    master.set("instance_name", "one");
    assert_has(master.fail_to_start(), "its data is of the replica set \"a\"");
}

#[test]
fn a_set_that_becomes_elective_by_a_call_can_fail_over() {
    let mut cluster = Cluster::of(&[3], 2).bootstrapped();
    cluster.sets[A].master = None;
    cluster.options["election_mode"] = "candidate".into();
    cluster.configure_all();
    let old = cluster.master(A);
    cluster.node_mut(old).kill();
    assert_eq!(cluster.write(cluster.master(A), 1, 1).unwrap()[0], true);
}

#[test]
fn shards_tells_of_two_masters_of_differing_configurations_and_of_a_missing_rebalancer() {
    let mut cluster = Cluster::of(&[2, 1], 4).bootstrapped();
    cluster.sets[A].master = Some(1);
    cluster.configure(A2);
    cluster.sets[B].options["weight"] = 3.into();
    let (status, report) = shards(&[&cluster.router().uri()]);
    assert_eq!(status, 1);
    ["are masters of", "is configured with 4 buckets for", "nobody rebalances"]
        .iter()
        .for_each(|problem| assert_has(&report, problem));
}
