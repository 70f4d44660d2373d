//! A cluster as a whole: its backup, its change stream, and its moves past a dead replica.

use std::collections::BTreeMap;
use std::path::Path;

use lycosa::{ChangeEvent, Changes, ErrorKind, Position, Subscription};

use super::crud::{fill, with_spiders};
use super::*;
use crate::operations::{fail, succeed};
use crate::support::crud::{crud, rows};

/// The rows of a space in all replica sets of a backup, by their ids. No id may come twice.
pub fn restored_rows(backup: &Path, space: &str) -> BTreeMap<u64, Json> {
    let (out, mut rows) = (tempfile::tempdir().unwrap(), BTreeMap::new());
    succeed(&["restore", backup.to_str().unwrap(), "--out", out.path().to_str().unwrap()]);
    for set in std::fs::read_dir(out.path()).unwrap() {
        let lines = succeed(&["export", set.unwrap().path().to_str().unwrap()]);
        let lines = lines.lines().filter_map(|line| line.parse::<Json>().ok());
        for line in lines.filter(|line| line["name"] == space) {
            assert_eq!(
                rows.insert(line["tuple"][0].as_u64().unwrap(), line["tuple"].clone()),
                None
            );
        }
    }
    rows
}

/// A copy of one space that is kept by a change stream.
#[derive(Default)]
pub struct Copy {
    pub rows: BTreeMap<u64, lycosa::Tuple>,
    pub position: Option<Position>,
    /// Each change's operation, in lower case.
    pub operations: Vec<String>,
}

impl Copy {
    pub fn take(&mut self, event: ChangeEvent) {
        // It goes through its text, as in a position file.
        self.position = event.position().map(|it| it.to_string().parse().unwrap());
        let changes = match event {
            ChangeEvent::Content(rows) => rows,
            ChangeEvent::Commit(commit) => commit.changes,
            _ => Vec::new(),
        };
        for change in changes {
            self.operations.push(change.operation().to_string());
            match change.key().map(|key| key.decode::<(u64,)>().unwrap().0) {
                Some(key) => match change.apply(self.rows.get(&key)).unwrap() {
                    Some(row) => _ = self.rows.insert(key, row),
                    None => _ = self.rows.remove(&key),
                },
                None if change.operation().empties_space() => self.rows.clear(),
                None => {}
            }
        }
    }

    pub async fn follow(&mut self, changes: &mut Changes, is_enough: impl Fn(&Self) -> bool) {
        while !is_enough(self) {
            self.take(tokio::time::timeout(TIMEOUT, changes.recv()).await.unwrap().unwrap());
        }
    }

    pub fn json(&self) -> Json {
        self.rows.values().map(|row| row.to_string().parse::<Json>().unwrap()).collect()
    }
}

#[test]
fn a_backup_waits_for_a_transfer_and_its_restored_cluster_serves_every_row() {
    let (mut cluster, router) = with_spiders(Cluster::of(&[1, 1], 2));
    fill(&mut router.client(), MANY);
    let folder = tempfile::tempdir().unwrap();
    let [backup, restored] =
        ["backup", "restored"].map(|name| folder.path().join(name).display().to_string());
    let (transfer, hold) = (cluster.trap(SECOND_CHUNK), proxy::Trap::new(b"storage_ref"));
    let _sender = cluster.begin_send(1, A, B);
    transfer.first_catch();
    cluster.proxy(A1).arm(&hold);
    std::thread::scope(|scope| {
        let uri = router.uri();
        let backup = &backup;
        scope.spawn(move || succeed(&["backup", &uri, "--out", backup]));
        hold.first_catch();
        [hold, transfer].iter().for_each(|trap| trap.open());
    });
    assert_eq!(restored_rows(backup.as_ref(), "spiders").len() as u64, MANY);
    assert_has(succeed(&["verify", &backup]), "No problems");
    fail(&["restore", &backup, "--to-vclock", "1:5", "--out", &restored], 1, "has one state");

    let report = succeed(&["restore", &backup, "--out", &restored, "--json"]);
    let report: Json = report.lines().find_map(|line| line.parse().ok()).unwrap();
    let mut config = cluster.config().to_string();
    for at in [A1, B1] {
        let set = &report["replicasets"][at.0];
        config = config.replace(&member_id(at), set["instance"].as_str().unwrap());
        config = config.replace(&set_id(at.0), set["replicaset"].as_str().unwrap());
    }
    let config: Json = config.parse().unwrap();
    for at in [A1, B1] {
        let (node, set) = (cluster.node_mut(at), &report["replicasets"][at.0]);
        node.stop();
        std::fs::remove_dir_all(node.data_dir()).unwrap();
        std::fs::rename(Path::new(&restored).join(set_id(at.0)), node.data_dir()).unwrap();
        node.set("instance_uuid", set["instance"].clone());
        node.set("replicaset_uuid", set["replicaset"].clone());
        Cluster::give(&config, node);
        node.start();
    }
    route(&router, "cfg", json!([config])).unwrap();
    let client = &mut router.client();
    rows(client, "insert", json!(["spiders", [MANY, "new"], patiently()]));
    assert_eq!(crud(client, "len", json!(["spiders", patiently()]))[0], MANY + 1);
}

#[actix::test]
async fn a_stream_has_no_moves_and_each_truncation_once_and_resumes_across_growth() {
    let (mut cluster, router) = with_spiders(Cluster::of(&[1, 1], 2));
    let (client, reader) = (&mut router.client(), lycosa::Client::new([router.uri()]).unwrap());
    fill(client, 200);
    let (mut copy, spiders) = (Copy::default(), |it: Subscription| it.space("spiders"));
    let mut changes = reader.changes(spiders(Subscription::with_content())).await.unwrap();
    copy.follow(&mut changes, |copy| copy.position.is_some()).await;
    assert_eq!(copy.rows.len(), 200);
    drop(changes);
    let shard = lycosa::Client::new([cluster.node(A1).uri()]).unwrap();
    let mut of_shard = shard.changes(spiders(Subscription::from_now())).await.unwrap();

    cluster.add_set(1);
    cluster.start(C1);
    cluster.ready_master(C);
    cluster.configure_all();
    route(&router, "cfg", json!([cluster.config()])).unwrap();
    let write_all = |client: &mut Client, age: u64| {
        let all = Vec::from_iter((0..200).map(|id| json!([id, "x", age])));
        rows(client, "replace_many", json!(["spiders", all, patiently()]));
    };
    for (age, (bucket, from, to)) in (0..).zip([(1, A, C), (2, B, A), (1, C, B)]) {
        assert_eq!(cluster.send(bucket, from, to), yes());
        if age == 1 {
            rows(client, "truncate", json!(["spiders"]));
        }
        write_all(client, age);
    }
    rows(client, "delete", json!(["spiders", 5]));

    let position = copy.position.clone().unwrap();
    let foreign = shard.changes(Subscription::after(position.clone())).await.unwrap_err();
    assert_eq!(foreign.kind(), ErrorKind::ForeignPosition);
    copy.operations.clear();
    let mut changes = reader.changes(spiders(Subscription::after(position))).await.unwrap();
    copy.follow(&mut changes, |copy| copy.operations.len() >= 602).await;
    assert_eq!(copy.json(), rows(client, "select", json!(["spiders", [], patiently()])));
    let count = |name: &str| copy.operations.iter().filter(|it| *it == name).count();
    assert_eq!(["replace", "truncate", "insert", "delete"].map(count), [400, 1, 200, 1]);
    loop {
        if let ChangeEvent::Commit(commit) = of_shard.recv().await.unwrap() {
            break assert!(commit.is_move(), "{commit:?}");
        }
    }
}

#[test]
fn with_elections_buckets_move_past_a_dead_replica_and_it_is_reported() {
    let (mut cluster, router) = with_spiders(Cluster::of(&[3, 3], 2).elective());
    fill(&mut router.client(), 100);
    let dead = [A, B].map(|set| (set, (cluster.master(set).1 + 1) % 3));
    dead.iter().for_each(|at| cluster.node_mut(*at).kill());
    assert_eq!(cluster.send(1, A, B), yes());
    cluster.wait_for_status(cluster.master(A), 1, "none");
    assert_has(shards(&[&router.uri()]).1, &format!("{}, a replica of", member_id(dead[A])));
    // The member that has missed the bucket cannot take over without it.
    let leader = cluster.master(B);
    cluster.node_mut(leader).kill();
    cluster.start(dead[B]);
    cluster.ready_master(B);
    assert_eq!(crud(&mut router.client(), "len", json!(["spiders", patiently()]))[0], 100);
}

#[actix::test]
async fn a_stream_ends_with_the_error_of_any_of_its_sets() {
    let (_cluster, router) = with_spiders(Cluster::of(&[1, 1], 2));
    let (client, reader) = (&mut router.client(), lycosa::Client::new([router.uri()]).unwrap());
    let mut changes = reader.changes(Subscription::from_now().space("spiders")).await.unwrap();
    fill(client, 10);
    client.eval("box.space.spiders:rename('hunters')");
    let failure = loop {
        if let Err(failure) = tokio::time::timeout(TIMEOUT, changes.recv()).await.unwrap() {
            break failure;
        }
    };
    assert_eq!(failure.kind(), ErrorKind::PositionGone);
}
