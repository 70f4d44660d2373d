//! Five masters under load, through seeded rounds of faults. After each round they are healed, and must
//! come to hold what one node would, with no operator. `CHAOS_SECONDS` and `CHAOS_SEED` give another run.

mod crossing;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::client::{AUTH, BEGIN, CALL, COMMIT, REPLACE, UPSERT};
use crate::support::proxy::Proxy;
use crate::support::server::PASSWORD;
use crate::support::*;
use crossing::History;

const NODES: usize = 5;
const MIN_ROUNDS: u64 = 2;
const FAULTS_PER_ROUND: usize = 24;
/// In [`SPACE`], each node writes keys of its own, and all of them add to the tuple with key 0.
const KEYS_PER_NODE: u64 = 200;

/// The last version that was acknowledged for each key.
type Acknowledged = BTreeMap<u64, u64>;

struct Writers {
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Acknowledged>>,
}

impl Writers {
    fn start(nodes: &[Server], round: u64, history: &Arc<History>) -> Self {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let start = |(node, lane): (&Server, u64)| {
            let (address, is_stopping) = (node.address.clone(), is_stopping.clone());
            let (history, mut random) =
                (history.clone(), fastrand::Rng::with_seed(round << 8 | lane));
            thread::spawn(move || {
                let (mut acknowledged, mut versions) = (Acknowledged::new(), round << 32..);
                while !is_stopping.load(Ordering::Relaxed) {
                    _ = log_in(&address).and_then(|mut client| {
                        (0..20).try_for_each(|_| history.write(&mut client, &mut random))?;
                        write(&mut client, lane, versions.by_ref().take(10), &mut acknowledged)
                    });
                    thread::sleep(Duration::from_millis(10));
                }
                acknowledged
            })
        };
        Self { threads: nodes.iter().zip(1..).map(start).collect(), is_stopping }
    }

    fn finish(mut self) -> Vec<Acknowledged> {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).map(|thread| thread.join().unwrap()).collect()
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }
}

fn log_in(address: &str) -> Option<Client> {
    let mut client = Client::connect(address).ok()?;
    client.exchange(AUTH, client.login_body("admin", PASSWORD)).ok()?.outcome().ok()?;
    Some(client)
}

fn write(
    client: &mut Client,
    lane: u64,
    versions: impl Iterator<Item = u64>,
    acknowledged: &mut Acknowledged,
) -> Option<()> {
    let mut request = |stream, kind, body| {
        client.stream = stream;
        client.exchange(kind, body).ok()?.outcome().ok()
    };
    for version in versions {
        let (key, stream) = (lane * 1000 + version % KEYS_PER_NODE, version % 2);
        (stream == 0 || request(stream, BEGIN, json!({})).is_some()).then_some(())?;
        request(stream, REPLACE, json!({"16": SPACE, "33": [key, version]}))?;
        request(
            stream,
            UPSERT,
            json!({"16": SPACE, "33": [0, 0], "40": [["+", 1, version % 100]]}),
        )?;
        (stream == 0 || request(stream, COMMIT, json!({})).is_some()).then_some(())?;
        acknowledged.insert(key, version);
    }
    Some(())
}

struct Cluster {
    nodes: Vec<Server>,
    /// By follower and master.
    wires: BTreeMap<(usize, usize), Proxy>,
    is_paused: [bool; NODES],
    /// It has lost the end of its log in this round. Without all its peers in its list, or beside a second
    /// such node, it could be made to fork, and that takes an operator to mend.
    victim: Option<usize>,
    random: fastrand::Rng,
    faults: BTreeMap<&'static str, u64>,
}

impl Cluster {
    fn start(seed: u64) -> Self {
        let node = |_| {
            let node = Server::lycosa()
                .with("replication_timeout", 0.2)
                .with("replication_rejoin_delay", 0.3)
                .with("replication_resolve_conflict", true)
                .with("replication_check_interval", 1);
            node.with("wal_max_size", 20_000).with("checkpoint_interval", 0.7)
        };
        let mut nodes: Vec<_> = (0..NODES).map(node).collect();
        let pairs = (0..NODES).flat_map(|from| (0..NODES).map(move |to| (from, to)));
        let wires =
            pairs.map(|(from, to)| ((from, to), Proxy::to(&nodes[to]))).collect::<BTreeMap<_, _>>();
        for (from, node) in nodes.iter_mut().enumerate() {
            node.set("replication", Vec::from_iter((0..NODES).map(|to| wires[&(from, to)].uri())));
            node.spawn();
        }
        let (random, faults) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        let mut cluster =
            Self { nodes, wires, is_paused: [false; NODES], victim: None, random, faults };
        cluster.heal();
        cluster.nodes[0].client().create_space(SPACE, json!({}));
        cluster.nodes[0].client().insert(SPACE, json!([0, 0])).unwrap();
        crossing::create_spaces(&cluster.nodes[0]);
        cluster.converge();
        cluster
    }

    /// A node that is down, or cannot answer, takes the list at its next start.
    fn follow(&mut self, at: usize, mut is_listed: impl FnMut(&mut fastrand::Rng) -> bool) {
        let masters = (0..NODES).filter(|_| is_listed(&mut self.random));
        let list = Vec::from_iter(masters.map(|to| self.wires[&(at, to)].uri()));
        self.nodes[at].set("replication", list.clone());
        if let Some(mut client) =
            (!self.is_paused[at]).then(|| self.nodes[at].try_client()).flatten()
        {
            _ = client.exchange(CALL, json!({"34": "box.cfg", "33": [{"replication": list}]}));
        }
    }

    fn kill(&mut self, at: usize) {
        self.nodes[at].is_spawned().then(|| self.nodes[at].kill());
        self.is_paused[at] = false;
    }

    fn revive(&mut self, at: usize) {
        if self.nodes[at].is_spawned() {
            self.nodes[at].signal(Signal::CONT)
        } else {
            self.nodes[at].spawn()
        }
        self.is_paused[at] = false;
    }

    fn lose_tail(&mut self, at: usize) {
        self.kill(at);
        self.nodes[at].remove_redo_file();
        let xlog = self.nodes[at].files("xlog").pop().unwrap();
        let mut content = fs::read(&xlog).unwrap();
        content.truncate(self.random.usize(..=content.len()));
        fs::write(xlog, content).unwrap();
        self.follow(at, |_| true);
        self.victim = Some(at);
    }

    fn strike(&mut self) {
        let (at, other, kind) =
            (self.random.usize(..NODES), self.random.usize(..NODES), self.random.u8(..14));
        let (is_up, wire) = (self.nodes[at].is_spawned(), &self.wires[&(at, other)]);
        let (name, ()) = match kind {
            0 | 1 if is_up => ("kills", self.kill(at)),
            2 if is_up => ("pauses", {
                self.nodes[at].signal(Signal::STOP);
                self.is_paused[at] = true;
            }),
            3 | 4 => ("cut links", wire.cut()),
            5 => ("lost connections", wire.lose_connections()),
            6 => ("mended links", (0..NODES).for_each(|to| self.wires[&(at, to)].mend())),
            7 | 8 if self.victim.is_none() => ("lost tails", self.lose_tail(at)),
            9 if self.victim != Some(at) => {
                ("reconfigurations", self.follow(at, fastrand::Rng::bool))
            }
            _ => (
                "revivals",
                (0..NODES)
                    .filter(|node| [at, other].contains(node))
                    .for_each(|node| self.revive(node)),
            ),
        };
        *self.faults.entry(name).or_default() += 1;
        thread::sleep(Duration::from_millis(self.random.u64(..300)));
    }

    /// One node is down while the others write on and give up the xlogs that it needs.
    fn exile(&mut self) {
        let at = self.random.usize(..NODES);
        self.kill(at);
        let mut others: Vec<_> = self.nodes.iter_mut().filter(|node| node.is_spawned()).collect();
        for _ in 0..3 {
            others[0].client().upsert(SPACE, json!([0, 0]), json!([["+", 1, 1]])).unwrap();
            converged(&others.iter().map(|node| &**node).collect::<Vec<_>>());
            others.iter().for_each(|node| node.snapshot());
        }
        for size in [0, 1 << 30] {
            others.iter_mut().for_each(|node| node.configure("replication_retention_size", size));
            wait_until("the files to go", || {
                others.iter().all(|node| node.info()["gc"]["held_size"] == 0)
            });
        }
        *self.faults.entry("exiles").or_default() += 1;
    }

    fn heal(&mut self) {
        self.wires.values().for_each(Proxy::mend);
        (0..NODES).for_each(|at| self.revive(at));
        self.nodes.iter_mut().for_each(Server::wait_until_loaded);
        (0..NODES).for_each(|at| self.follow(at, |_| true));
        let is_well = |node: &Server| {
            let info = node.info();
            let links = info["replication"].as_object().unwrap().values();
            info["ro"] == false
                && links.filter(|link| link["upstream"]["status"] == "follow").count() == NODES - 1
        };
        wait_until("every node to write and every link to follow", || {
            self.nodes.iter().all(is_well)
        });
    }

    fn converge(&self) -> Vec<Json> {
        converged(&self.nodes.iter().collect::<Vec<_>>())
    }
}

#[test]
fn five_masters_come_through_kills_pauses_cuts_lost_tails_and_reconfiguration_with_the_rows_of_one_node()
 {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let (seed, seconds) =
        (setting("CHAOS_SEED").unwrap_or(1), setting("CHAOS_SECONDS").unwrap_or(0));
    let (mut cluster, started) = (Cluster::start(seed), Instant::now());
    let (model, history) = (Server::lycosa().with("wal_mode", "none").started(), Arc::default());
    crossing::create_spaces(&model);
    for round in
        (1..).take_while(|round| *round <= MIN_ROUNDS || started.elapsed().as_secs() < seconds)
    {
        (round % 2 == 0).then(|| cluster.exile());
        let writers = Writers::start(&cluster.nodes, round, &history);
        (0..FAULTS_PER_ROUND).for_each(|_| cluster.strike());
        cluster.heal();
        let (acknowledged, tuples) = (writers.finish(), cluster.converge());
        let version = |tuple: &Json| (tuple[0].as_u64().unwrap(), tuple[1].as_u64().unwrap());
        let (held, victim) =
            (Acknowledged::from_iter(tuples.iter().map(version)), cluster.victim.take());
        for (_, writes) in acknowledged.iter().enumerate().filter(|(at, _)| Some(*at) != victim) {
            assert!(
                writes.iter().all(|(key, version)| held.get(key) >= Some(version)),
                "a write is lost"
            );
        }
        assert!(acknowledged.iter().any(|writes| !writes.is_empty()));
        let crossing = history.check(&cluster.nodes, &model);
        assert!(crossing > 0);
        cluster.converge();
        println!(
            "seed {seed}, round {round}: {crossing} writes to shared keys, at {:?} after {:?}",
            cluster.nodes[0].vclock(),
            cluster.faults
        );
    }
    let logged = |text| cluster.nodes.iter().map(|node| node.logged(text)).sum::<usize>();
    println!("{} rejoins", logged("has joined again"));
    assert!(logged("has joined again") > 0 && logged("diverged") + logged("differs") == 0);
    cluster.nodes[1..].iter().for_each(|node| assert_eq!(diff(&cluster.nodes[0], node, &[]).0, 0));
}
