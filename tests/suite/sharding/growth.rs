//! A cluster grows and shrinks under its users' work, while masters are killed at each step of a transfer.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use super::crud::with_spiders;
use super::users::Users;
use super::*;
use crate::support::client::CALL;
use crate::support::proxy::contains;

const BUCKETS: u64 = 90;
/// Enough for two chunks.
const ROWS: u64 = 1001;
const WRITERS: u64 = 2;

#[derive(Debug, Clone, Copy)]
enum Victim {
    Sender,
    Receiver,
}

struct Writes {
    is_over: AtomicBool,
    acknowledged: AtomicUsize,
}

/// Ends the writers even if the test fails.
struct Ending<'a>(&'a Writes, &'a Users);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
        self.1.is_over.store(true, Ordering::Relaxed);
    }
}

impl Writes {
    /// Gives the keys that were acknowledged, and those whose outcome is unknown.
    fn make(&self, mut router: Client, lane: u64) -> [Vec<u64>; 2] {
        let mut keys = [Vec::new(), Vec::new()];
        for key in (0..)
            .map(|count| 1_000_000_000 + WRITERS * count + lane)
            .take_while(|_| !self.is_over.load(Ordering::Relaxed))
        {
            let bucket = 1 + key / WRITERS % BUCKETS;
            let arguments =
                json!([bucket, "box.space.kv:insert", [[key, bucket]], {"timeout": 0.05}]);
            let results = router
                .request(CALL, json!({"34": "vshard.router.callrw", "33": arguments}))
                .unwrap();
            let is_acknowledged = results[0] == json!([key, bucket]);
            assert!(
                !results[1]["message"].to_string().contains("Duplicate"),
                "a write was repeated: {results}"
            );
            keys[usize::from(!is_acknowledged)].push(key);
            self.acknowledged.fetch_add(is_acknowledged.into(), Ordering::Relaxed);
        }
        keys
    }

    fn wait_for_more(&self) {
        let before = self.acknowledged.load(Ordering::Relaxed);
        wait_until("writes to go on", || self.acknowledged.load(Ordering::Relaxed) > before + 20);
    }
}

/// `begin` starts a rebalance in which every bucket goes to set C, or comes from it.
fn kill_at_each_step(
    cluster: &mut Cluster,
    writes: &Writes,
    is_growing: bool,
    begin: impl FnOnce(&Cluster),
) {
    let steps = [READONLY, FIRST_CHUNK, SECOND_CHUNK, CONFIRMATION, LAST_MESSAGE];
    let kills =
        steps.into_iter().flat_map(|step| [(step, Victim::Sender), (step, Victim::Receiver)]);
    let mut kills = kills.chain([(COLLECTION, Victim::Sender)]).peekable();
    let mut next = kills.peek().map(|(step, _)| cluster.trap(step));
    begin(cluster);
    while let (Some(trap), Some((step, victim))) = (next.take(), kills.next()) {
        let (address, request) = trap.first_catch();
        let (called, _) =
            cluster.places().into_iter().find(|at| cluster.node(*at).address == address).unwrap();
        let is_to_receiver = [FIRST_CHUNK, SECOND_CHUNK, LAST_MESSAGE].contains(&step);
        let set = match (victim, is_to_receiver) {
            (Victim::Sender, false) | (Victim::Receiver, true) => called,
            (Victim::Sender, true) if is_growing => {
                usize::from(contains(&request, set_id(B).as_bytes()))
            }
            (Victim::Receiver, false) if !is_growing => A,
            _ => C,
        };
        let master = cluster.master(set);
        cluster.node_mut(master).kill();
        next = kills.peek().map(|(step, _)| cluster.trap(step));
        trap.open();
        if cluster.sets[set].master.is_none() {
            assert_ne!(cluster.master(set), master);
        }
        cluster.start(master);
        writes.wait_for_more();
    }
}

fn grow_and_shrink(cluster: Cluster) {
    let (mut cluster, router) = with_spiders(cluster);
    (1..=BUCKETS).for_each(|bucket| cluster.fill(usize::from(bucket > BUCKETS / 2), bucket, ROWS));
    let (filled, size) = (cluster.settled(&[45, 45]), cluster.sets[A].members.len());
    cluster.add_set(size);
    cluster.start_set(C);
    cluster.options["rebalancer_mode"] = "auto".into();
    let (users, is_streaming) = (&Users::new(&router), &AtomicBool::new(false));
    let writes = &Writes { is_over: false.into(), acknowledged: 0.into() };

    let outcomes: Vec<_> = thread::scope(|scope| {
        let ending = Ending(writes, users);
        let stream = scope.spawn(|| users.follow(is_streaming));
        wait_until("the stream to begin", || is_streaming.load(Ordering::Relaxed));
        route(&router, "cfg", json!([cluster.config()])).unwrap();
        let [for_writes, for_selects] = [(); 2].map(|()| router.client());
        let (updater, selector) =
            (scope.spawn(|| users.write(for_writes)), scope.spawn(|| users.select(for_selects)));
        let clients = (0..WRITERS).map(|lane| (router.client(), lane));
        let writers: Vec<_> =
            clients.map(|(client, lane)| scope.spawn(move || writes.make(client, lane))).collect();
        let mut administrator = None;
        let await_balance = |counts: [u64; 3]| {
            let (status, report) =
                shards(&[&router.uri(), "--json", "--wait", &TIMEOUT.as_secs().to_string()]);
            assert_eq!(status, 0, "{report}");
            assert_eq!(
                [A, B, C].map(|set| report.parse::<Json>().unwrap()["replicasets"][set]["buckets"]
                    ["active"]
                    .clone()),
                counts
            );
        };
        kill_at_each_step(&mut cluster, writes, true, |cluster| {
            cluster.configure_all();
            administrator = Some(scope.spawn(|| users.administer()));
        });
        administrator.unwrap().join().unwrap();
        await_balance([30, 30, 30]);
        cluster.sets[C].options["weight"] = 0.into();
        route(&router, "cfg", json!([cluster.config()])).unwrap();
        kill_at_each_step(&mut cluster, writes, false, Cluster::configure_all);
        await_balance([45, 45, 0]);
        drop(ending);
        let (updates, ()) =
            (BTreeSet::from_iter(updater.join().unwrap()), selector.join().unwrap());
        users.finish(router.client());
        assert_eq!(
            &updates - &BTreeSet::from_iter(stream.join().unwrap()),
            BTreeSet::new(),
            "the stream lacks these"
        );
        assert!(!updates.is_empty() && users.selects.load(Ordering::Relaxed) > 0);
        writers.into_iter().map(|writer| writer.join().unwrap()).collect()
    });

    let found = cluster.settled(&[45, 45, 0]);
    for at in cluster.places() {
        assert_eq!(
            cluster.node(at).client().eval("return box.space.spiders.index.age ~= nil"),
            true
        );
    }
    let [acknowledged, unknown] =
        [0, 1].map(|kind| BTreeSet::from_iter(outcomes.iter().flat_map(|keys| keys[kind].clone())));
    let expected = &filled | &acknowledged;
    assert_eq!(&expected - &found, BTreeSet::new(), "these are lost");
    assert_eq!(&(&found - &expected) - &unknown, BTreeSet::new(), "nobody wrote these");
}

#[test]
fn every_acknowledged_row_exists_once_though_masters_are_killed_and_restarted_at_each_step() {
    grow_and_shrink(Cluster::of(&[2, 2], BUCKETS));
}

#[test]
fn every_acknowledged_row_exists_once_though_leaders_are_killed_and_replaced_at_each_step() {
    grow_and_shrink(Cluster::of(&[3, 3], BUCKETS).elective());
}
