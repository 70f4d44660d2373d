//! Weights, pins and locks, and map refs against transfers.

use super::*;

#[test]
fn the_rebalancer_follows_weights_and_leaves_pinned_buckets_and_locked_sets_alone() {
    let mut cluster = Cluster::of(&[1, 1], 60).bootstrapped();
    (1..=60).for_each(|bucket| cluster.fill(usize::from(bucket > 30), bucket, 2));
    (1..=24).for_each(|bucket| assert_eq!(cluster.call(A1, "bucket_pin", json!([bucket])), yes()));
    assert_eq!(fault(cluster.send(1, A, B)), "BUCKET_IS_PINNED");
    cluster.add_set(1);
    cluster.start_set(C);
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.options["rebalancer_max_sending"] = 4.into();
    cluster.configure_all();
    let keys = cluster.settled(&[24, 18, 18]);

    cluster.sets[B].options["lock"] = true.into();
    cluster.sets[C].options["weight"] = 6.into();
    cluster.configure_all();
    assert_eq!(fault(cluster.send(1, C, B)), "WRONG_BUCKET");
    (1..=24)
        .for_each(|bucket| assert_eq!(cluster.call(A1, "bucket_unpin", json!([bucket])), yes()));
    cluster.call(A1, "rebalancer_wakeup", json!([])).unwrap();
    assert_eq!(cluster.settled(&[6, 18, 36]), keys);
    assert_eq!(fault(cluster.send(24, A, B)), "REPLICASET_IS_LOCKED");
    assert_eq!((keys.len(), cluster.settled(&[6, 18, 36])), (120, keys));
}

#[test]
fn a_map_ref_holds_transfers_back_until_it_is_used_expires_or_loses_its_connection() {
    let cluster = Cluster::of(&[1, 1], 8).bootstrapped();
    for bucket in 1..=3 {
        let (mut router, lifetime) =
            (cluster.node(A1).client(), if bucket == 2 { 0.3 } else { 1e9 });
        let take = |router: &mut Client| {
            storage_call(router, "_call", json!(["storage_ref", 1, lifetime]))
                == Ok(json!([5 - bucket]))
        };
        wait_until("a ref", || take(&mut router));
        if bucket != 2 {
            let refusal = cluster
                .call(A1, "bucket_send", json!([bucket, set_id(B), {"timeout": 0.2}]))
                .unwrap();
            assert_eq!(
                (&refusal[1]["code"], cluster.status(A1, bucket)),
                (&json!(78), "active".into())
            );
        }
        match bucket {
            1 => assert_eq!(
                storage_call(&mut router, "_call", json!(["storage_map", 1, "box.space.kv:len"])),
                Ok(json!([true, 0]))
            ),
            2 => {}
            _ => router = cluster.node(A1).client(),
        }
        assert_eq!(cluster.send(bucket, A, B), yes());
        assert_eq!(
            fault(storage_call(&mut router, "_call", json!(["storage_unref", 1]))),
            "STORAGE_REF_DEL"
        );
    }
}

#[test]
fn map_reduce_meets_every_row_once_throughout_a_rebalance() {
    let mut cluster = Cluster::of(&[1, 1], 40).bootstrapped();
    (1..=40).for_each(|bucket| cluster.fill(usize::from(bucket > 20), bucket, 5));
    let router = cluster.router();
    cluster.sets[A].options["weight"] = 0.into();
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.options["sched_ref_quota"] = 1.into();
    cluster.configure_all();
    wait_until("the rebalance", || {
        let counts =
            route(&router, "map_callrw", json!(["box.space.kv:len", [], patiently()])).unwrap();
        let [a, b] = [A, B]
            .map(|set| counts[0][set_id(set)][0].as_u64().unwrap_or_else(|| panic!("{counts}")));
        assert_eq!(a + b, 200);
        a == 0
    });
}

#[test]
fn a_space_that_the_receiver_lacks_stops_the_rebalance_and_is_named() {
    let mut cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    let create = |node: &Server| {
        let index = json!([700, 1, "bucket_id", "tree", {"unique": false}, [[1, "unsigned"]]]);
        node.client().create_space(700, json!({}));
        node.client().insert(288, index).unwrap();
    };
    create(cluster.node(A1));
    cluster.sets[A].options["weight"] = 0.into();
    cluster.options["rebalancer_mode"] = "auto".into();
    cluster.configure_all();
    wait_until("the cause", || {
        shards(&[&cluster.node(B1).uri()]).1.contains("Space 's700' does not exist")
    });
    create(cluster.node(B1));
    cluster.settled(&[0, 4]);
}

#[test]
fn a_storage_that_is_full_can_still_give_buckets_away() {
    let mut cluster = Cluster::of(&[1, 1], 4).bootstrapped();
    cluster.fill(A, 1, 10);
    cluster.node_mut(A1).configure("memtx_memory", 1);
    assert_eq!(cluster.send(1, A, B), yes());
    assert_eq!(cluster.settled(&[1, 3]).len(), 10);
}
