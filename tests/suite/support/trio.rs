//! Three members in a full mesh, whose every link can be cut or held back.

use std::collections::BTreeMap;
use std::sync::RwLockWriteGuard;

use super::client::{BEGIN, INSERT, Outcome, ROLLBACK, SELECT, select_body};
use super::proxy::Proxy;
use super::server::Program;
use super::{Client, Json, SPACE, Server, converged, json, wait_for, wait_until};

/// Here [`SPACE`] is synchronous, and this space is not.
pub const ASYNC_SPACE: u32 = 513;
/// Seconds that no test waits for.
pub const NEVER: u64 = 1000;

/// The node at index `at` has the id `at + 1`.
pub struct Trio {
    pub nodes: [Server; 3],
    pub wires: Wires,
}

/// By follower and master. Rows and votes go to the follower, and acknowledgements come back.
pub struct Wires(BTreeMap<(usize, usize), Proxy>);

/// A write whose answer has not been read.
pub struct Pending(pub Client);

pub fn others(at: usize) -> [usize; 2] {
    [(at + 1) % 3, (at + 2) % 3]
}

pub fn id(at: usize) -> u32 {
    at as u32 + 1
}

/// A node whose synchronous writes wait until the test says otherwise.
pub fn member(program: Program) -> Server {
    Server::new(program).with("replication_synchro_timeout", NEVER)
}

impl Trio {
    /// With elections off and no owner.
    pub fn start() -> Self {
        Self::with(|node| node)
    }

    pub fn with(options: impl Fn(Server) -> Server) -> Self {
        Self::of([(); 3].map(|()| options(member(Program::Lycosa))))
    }

    pub fn of(mut nodes: [Server; 3]) -> Self {
        let pairs = (0..3).flat_map(|at| others(at).map(|master| (at, master)));
        let wires = Wires(pairs.map(|pair| (pair, Proxy::to(&nodes[pair.1]))).collect());
        nodes[0].start();
        nodes[0].create_both_spaces();
        for at in others(0) {
            let members = Vec::from_iter((0..at).map(|master| wires.between(at, master).uri()));
            nodes[at].set("replication", members);
            // So that the first node registers both.
            nodes[at].set("read_only", true);
            nodes[at].start();
            converged(&Vec::from_iter(&nodes[..=at]));
        }
        for (at, node) in nodes.iter_mut().enumerate() {
            let peers = others(at).map(|master| wires.between(at, master).uri());
            node.configure("replication", json!([node.uri(), peers[0], peers[1]]));
            node.configure("read_only", false);
        }
        let trio = Self { nodes, wires };
        trio.wait_for_mesh();
        trio
    }

    /// The first node has taken the queue.
    pub fn owned(self) -> Self {
        self.nodes[0].promote().unwrap();
        self.converged();
        self
    }

    /// The first node leads, and then all three are in this `election_mode`.
    pub fn led(mut self, mode: &str) -> Self {
        self.set_modes(["manual"; 3]);
        self.nodes[0].promote().unwrap();
        assert_eq!(self.leader(), 0);
        self.set_modes([mode; 3]);
        self.converged();
        self
    }

    /// The last node first, so that its voters are ready when the first node stands.
    pub fn set_modes(&mut self, modes: [&str; 3]) {
        for (node, mode) in self.nodes.iter_mut().zip(modes).rev() {
            node.configure("election_timeout", 1);
            node.configure("election_mode", mode);
        }
    }

    pub fn configure(&mut self, option: &str, value: impl Into<Json> + Copy) {
        self.nodes.iter_mut().for_each(|node| node.configure(option, value));
    }

    #[track_caller]
    pub fn leader(&self) -> usize {
        self.leader_among(&[0, 1, 2])
    }

    /// Waits until one of these nodes takes writes as the leader and the rest know of it.
    #[track_caller]
    pub fn leader_among(&self, nodes: &[usize]) -> usize {
        wait_for("a leader", || {
            let infos = Vec::from_iter(nodes.iter().map(|at| self.nodes[*at].info()));
            let is_leading = |info: &Json| info["election"]["state"] == "leader";
            let (at, leader) = nodes
                .iter()
                .zip(&infos)
                .find(|(_, info)| is_leading(info) && info["ro"] == false)?;
            let agrees = |info: &Json| {
                let (election, queue) = (&info["election"], &info["synchro"]["queue"]);
                [&election["leader"], &queue["owner"]] == [&leader["id"]; 2]
                    && [&election["term"], &queue["term"]] == [&leader["election"]["term"]; 2]
            };
            infos.iter().all(agrees).then_some(*at)
        })
    }

    #[track_caller]
    pub fn wait_for_mesh(&self) {
        for (at, node) in self.nodes.iter().enumerate() {
            for peer in others(at) {
                node.wait_for_upstream(id(peer), "follow");
                node.wait_for_downstream(id(peer), "follow");
            }
            node.wait_until_running();
        }
    }

    /// Waits until every link follows and nothing is queued, checks that the nodes agree, and
    /// returns the keys of [`SPACE`] and of [`ASYNC_SPACE`].
    #[track_caller]
    pub fn converged(&self) -> [Vec<u64>; 2] {
        self.wait_for_mesh();
        wait_until("equal vclocks and empty queues", || {
            let is_level = |node: &Server| node.vclock() == self.nodes[0].vclock();
            self.nodes.iter().all(|node| is_level(node) && node.queue()["len"] == 0)
        });
        converged(&self.nodes.each_ref());
        let keys = self.nodes.each_ref().map(Server::keys);
        assert!(keys.iter().all(|own| *own == keys[0]), "the nodes differ: {keys:?}");
        keys[0].clone()
    }
}

impl Wires {
    pub fn between(&self, follower: usize, master: usize) -> &Proxy {
        &self.0[&(follower, master)]
    }

    /// Closes both links between two nodes.
    pub fn cut(&self, a: usize, b: usize) {
        self.between(a, b).cut();
        self.between(b, a).cut();
    }

    pub fn mend(&self, a: usize, b: usize) {
        self.between(a, b).mend();
        self.between(b, a).mend();
    }

    pub fn isolate(&self, at: usize) {
        others(at).into_iter().for_each(|peer| self.cut(at, peer));
    }

    pub fn heal(&self) {
        self.0.values().for_each(Proxy::mend);
    }

    /// No row or vote reaches the node until the guards are dropped.
    pub fn deafen(&self, at: usize) -> [RwLockWriteGuard<'_, ()>; 2] {
        others(at).map(|peer| self.between(at, peer).hold())
    }

    /// No row or vote leaves the node until the guards are dropped.
    pub fn mute(&self, at: usize) -> [RwLockWriteGuard<'_, ()>; 2] {
        others(at).map(|peer| self.between(peer, at).hold())
    }
}

impl Server {
    pub fn create_both_spaces(&self) {
        self.client().create_space(SPACE, json!({"is_sync": true}));
        self.client().create_space(ASYNC_SPACE, json!({"is_sync": false}));
    }

    /// What a reader sees of [`SPACE`] and of [`ASYNC_SPACE`].
    pub fn keys(&self) -> [Vec<u64>; 2] {
        let mut client = self.client();
        [SPACE, ASYNC_SPACE].map(|space| super::ids(&client.tuples(space)))
    }

    pub fn promote(&self) -> Outcome {
        self.client().call("box.ctl.promote", json!([]))
    }

    pub fn demote(&self) -> Outcome {
        self.client().call("box.ctl.demote", json!([]))
    }

    pub fn election(&self) -> Json {
        self.info()["election"].take()
    }

    pub fn term(&self) -> u64 {
        self.election()["term"].as_u64().unwrap()
    }

    pub fn queue(&self) -> Json {
        self.info()["synchro"]["queue"].take()
    }

    #[track_caller]
    pub fn wait_for_queue(&self, len: u64) {
        wait_until(&format!("{len} queued transactions"), || self.queue()["len"] == len);
    }

    /// Inserts a row, and returns once it is in the WAL.
    #[track_caller]
    pub fn begin_write(&self, space: u32, key: u64) -> Pending {
        let own = self.info()["id"].to_string();
        let before = self.vclock().get(&own).copied();
        let pending = Pending::send(self, space, key);
        wait_until("a row to be written", || self.vclock().get(&own).copied() > before);
        pending
    }

    /// Ends the wait of the queued writes, and of no later one.
    #[track_caller]
    pub fn time_out(&mut self, pending: Pending) -> (u64, String) {
        self.configure("replication_synchro_timeout", 0.05);
        let refusal = pending.outcome().unwrap_err();
        self.configure("replication_synchro_timeout", NEVER);
        refusal
    }
}

impl Pending {
    pub fn send(server: &Server, space: u32, key: u64) -> Self {
        let mut client = server.client();
        client.queue(INSERT, json!({"16": space, "33": [key, format!("row {key}")]}));
        client.flush().unwrap();
        Self(client)
    }

    pub fn outcome(mut self) -> Outcome {
        self.0.receive().unwrap().outcome()
    }
}

/// The tuples of [`SPACE`] under `key`, in a linearizable transaction that may take `seconds`.
pub fn read_linearizably(client: &mut Client, key: u64, seconds: f64) -> std::io::Result<Outcome> {
    client.stream = 1;
    let mut outcome = client.exchange(BEGIN, json!({"86": seconds, "89": 4}))?.outcome();
    if outcome.is_ok() {
        outcome = client.exchange(SELECT, select_body(SPACE, 0, 0, json!([key])))?.outcome();
    }
    client.exchange(ROLLBACK, json!({}))?;
    client.stream = 0;
    Ok(outcome)
}
