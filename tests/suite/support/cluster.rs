//! A sharded cluster of processes. Storages and routers reach each member through a proxy of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::client::{CALL, INSERT, Outcome};
use super::proxy::{Proxy, Trap};
use super::server::{Program, lycosa_command};
use super::*;

/// `[id, bucket_id, value]`.
pub const KV: u32 = 600;

/// A replica set by its number, and a member of it by its own.
pub type At = (usize, usize);

pub struct Cluster {
    pub sets: Vec<Set>,
    /// vshard's other options.
    pub options: Json,
}

pub struct Set {
    pub members: Vec<Member>,
    /// `None` for elections.
    pub master: Option<usize>,
    /// Such as `weight`.
    pub options: Json,
}

pub struct Member {
    pub server: Server,
    pub proxy: Proxy,
    pub is_listed: bool,
}

/// As in the recorded conversations: the first set is `aaaaaaaa-...-000000000000`.
pub fn set_id(set: usize) -> String {
    format!("{}-0000-4000-8000-000000000000", format!("{:x}", 10 + set).repeat(8))
}

pub fn member_id((set, member): At) -> String {
    format!("{}{}", &set_id(set)[..35], member + 1)
}

/// All results of `vshard.storage.FUNCTION`.
pub fn storage_call(client: &mut Client, function: &str, arguments: Json) -> Outcome {
    client.request(CALL, json!({"34": format!("vshard.storage.{function}"), "33": arguments}))
}

/// The name of the sharding error that an outcome has, returned or raised.
pub fn fault(outcome: Outcome) -> String {
    let error = outcome.map_or_else(
        |(_, text)| text.parse().unwrap_or(json!({"name": text})),
        |results| results[1].clone(),
    );
    error["name"].as_str().unwrap_or("none").to_owned()
}

impl Cluster {
    /// Nothing runs yet. The first member of each set is its master, and nothing rebalances.
    pub fn of(sizes: &[usize], bucket_count: u64) -> Self {
        let mut cluster = Self {
            sets: Vec::new(),
            options: json!({"bucket_count": bucket_count, "rebalancer_mode": "off"}),
        };
        sizes.iter().for_each(|size| cluster.add_set(*size));
        cluster
    }

    pub fn elective(mut self) -> Self {
        self.sets.iter_mut().for_each(|set| set.master = None);
        self
    }

    /// Like the others, and not yet running.
    pub fn add_set(&mut self, size: usize) {
        let member = |at| {
            let server = Server::lycosa().with("instance_uuid", member_id((self.sets.len(), at)));
            let server = server
                .with("replicaset_uuid", set_id(self.sets.len()))
                .with("replication_timeout", 0.3);
            Member { proxy: Proxy::to(&server), server, is_listed: true }
        };
        let master = self.sets.first().is_none_or(|set| set.master.is_some()).then_some(0);
        self.sets.push(Set {
            members: (0..size).map(member).collect(),
            master,
            options: json!({}),
        });
    }

    pub fn bucket_count(&self) -> u64 {
        self.options["bucket_count"].as_u64().unwrap()
    }

    /// As `vshard.storage.cfg` takes it.
    pub fn config(&self) -> Json {
        let mut config = self.options.clone();
        for (number, set) in self.sets.iter().enumerate() {
            let mut entry = set.options.clone();
            if set.master.is_none() {
                entry["master"] = "auto".into();
            }
            for (at, member) in
                set.members.iter().enumerate().filter(|(_, member)| member.is_listed)
            {
                let uri = format!("storage:secret@{}", member.proxy.address);
                let replica = &mut entry["replicas"][member_id((number, at))];
                *replica = json!({"uri": uri});
                // vshard refuses even `master = false` beside `auto`.
                if let Some(master) = set.master {
                    replica["master"] = (master == at).into();
                }
            }
            config["sharding"][set_id(number)] = entry;
        }
        config
    }

    /// For its next start.
    pub fn give(config: &Json, server: &mut Server) {
        let is_lua = matches!(server.program, Program::Tarantool(_));
        for (name, value) in config.as_object().unwrap() {
            server.set(
                name,
                if value.is_object() && !is_lua { value.to_string().into() } else { value.clone() },
            );
        }
    }

    pub fn node(&self, (set, member): At) -> &Server {
        &self.sets[set].members[member].server
    }

    pub fn node_mut(&mut self, (set, member): At) -> &mut Server {
        &mut self.sets[set].members[member].server
    }

    pub fn proxy(&self, (set, member): At) -> &Proxy {
        &self.sets[set].members[member].proxy
    }

    pub fn places(&self) -> Vec<At> {
        let members = |(number, set): (usize, &Set)| {
            (0..set.members.len()).map(move |member| (number, member))
        };
        self.sets.iter().enumerate().flat_map(members).collect()
    }

    /// With the present configuration in its file.
    pub fn spawn(&mut self, at: At) {
        let (config, is_elective) = (self.config(), self.sets[at.0].master.is_none());
        let server = self.node_mut(at);
        Self::give(&config, server);
        if is_elective {
            server.set("election_mode", "candidate");
        }
        server.spawn();
    }

    pub fn start(&mut self, at: At) {
        self.spawn(at);
        self.node_mut(at).wait_until_loaded();
    }

    /// Only a node that is no storage lets a client write to `_bucket`.
    pub fn plant_bucket(&mut self, at: At, row: Json) {
        let node = self.node_mut(at);
        node.unset("sharding");
        node.restart();
        node.client().call("box.space._bucket:replace", json!([row])).unwrap();
        node.stop();
        self.start(at);
    }

    /// Returns once its master may move buckets, and has the space [`KV`].
    pub fn start_set(&mut self, set: usize) {
        let members = 0..self.sets[set].members.len();
        members.clone().for_each(|member| self.spawn((set, member)));
        members.for_each(|member| self.node_mut((set, member)).wait_until_loaded());
        let (mut client, is_sync) =
            (self.ready_master(set).client(), self.sets[set].master.is_none());
        client.insert(280, json!([KV, 1, "kv", "memtx", 0, {"is_sync": is_sync}, []])).unwrap();
        client
            .insert(288, json!([KV, 0, "pk", "tree", {"unique": true}, [[0, "scalar"]]]))
            .unwrap();
        client
            .insert(288, json!([KV, 1, "bucket_id", "tree", {"unique": false}, [[1, "unsigned"]]]))
            .unwrap();
        self.sync(set);
    }

    /// Started, with equal runs of buckets.
    pub fn bootstrapped(mut self) -> Self {
        let share = self.bucket_count() / self.sets.len() as u64;
        for set in 0..self.sets.len() {
            self.start_set(set);
            assert_eq!(
                self.call(
                    self.master(set),
                    "bucket_force_create",
                    json!([1 + set as u64 * share, share])
                ),
                Ok(json!([true]))
            );
            self.sync(set);
        }
        self
    }

    pub fn sync(&self, set: usize) {
        assert_eq!(
            self.call(self.master(set), "sync", json!([TIMEOUT.as_secs()])),
            Ok(json!([true]))
        );
    }

    pub fn configure(&self, at: At) {
        let mut config = self.config();
        // Or vshard would listen where the proxy does.
        if let Program::Tarantool(_) = self.node(at).program {
            config["listen"] = self.node(at).address.clone().into();
        }
        self.call(at, "cfg", json!([config, member_id(at)])).unwrap();
    }

    /// Those that run and are listed.
    pub fn configure_all(&self) {
        let is_due = |(set, member): &At| {
            self.sets[*set].members[*member].is_listed && self.node((*set, *member)).is_spawned()
        };
        self.places().into_iter().filter(is_due).for_each(|at| self.configure(at));
    }

    pub fn router(&self) -> Server {
        let mut router = Server::new(Program::Router).with("failover_interval", 0.1);
        Self::give(&self.config(), &mut router);
        router.started()
    }

    #[track_caller]
    pub fn call(&self, at: At, function: &str, arguments: Json) -> Outcome {
        storage_call(&mut self.node(at).client(), function, arguments)
    }

    #[track_caller]
    pub fn master(&self, set: usize) -> At {
        let is_leader = |member: &usize| {
            let server = self.node((set, *member));
            server.is_spawned() && server.info()["ro"] == false
        };
        let elected = || wait_for("a leader", || (0..self.sets[set].members.len()).find(is_leader));
        (set, self.sets[set].master.unwrap_or_else(elected))
    }

    #[track_caller]
    pub fn ready_master(&self, set: usize) -> &Server {
        wait_for("a master that may move buckets", || {
            let master = self.master(set);
            (fault(self.call(master, "_call", json!(["recovery_bucket_stat", 1]))) == "none")
                .then(|| self.node(master))
        })
    }

    pub fn send(&self, bucket: u64, from: usize, to: usize) -> Outcome {
        self.call(
            self.master(from),
            "bucket_send",
            json!([bucket, set_id(to), {"timeout": TIMEOUT.as_secs()}]),
        )
    }

    /// Begins that call. Its results are the next frame.
    pub fn begin_send(&self, bucket: u64, from: usize, to: usize) -> Client {
        let mut client = self.node(self.master(from)).client();
        client.queue(CALL, json!({"34": "vshard.storage.bucket_send", "33": [bucket, set_id(to), {"timeout": TIMEOUT.as_secs()}]}));
        client.flush().unwrap();
        client
    }

    pub fn write(&self, at: At, bucket: u64, key: u64) -> Outcome {
        self.call(
            at,
            "call",
            json!([bucket, "write", "box.space.kv:replace", [[key, bucket, "x"]]]),
        )
    }

    /// The keys are the bucket's id times a million, and on.
    pub fn fill(&self, set: usize, bucket: u64, count: u64) {
        let insert =
            |row| (INSERT, json!({"16": KV, "33": [bucket * 1_000_000 + row, bucket, "x"]}));
        assert!(
            self.node(self.master(set))
                .client()
                .pipeline((0..count).map(insert))
                .iter()
                .all(Result::is_ok)
        );
    }

    pub fn tuples(&self, at: At, bucket: u64) -> Vec<Json> {
        self.node(at).client().select(KV, 1, 0, json!([bucket])).unwrap()
    }

    /// `none` if it has no row.
    pub fn status(&self, at: At, bucket: u64) -> String {
        let rows = self.call(at, "buckets_info", json!([bucket])).unwrap();
        rows[0][bucket.to_string()]["status"].as_str().unwrap_or("none").to_owned()
    }

    #[track_caller]
    pub fn wait_for_status(&self, at: At, bucket: u64, status: &str) {
        wait_until(&format!("bucket {bucket} to be {status} on {at:?}"), || {
            self.status(at, bucket) == status
        });
    }

    /// On the way to every member.
    pub fn trap(&self, bait: &[u8]) -> Arc<Trap> {
        let trap = Trap::new(bait);
        self.places().into_iter().for_each(|at| self.proxy(at).arm(&trap));
        trap
    }

    /// Waits until no bucket is in transfer or uncollected, and the sets have these many. Checks that each
    /// bucket has one owner, and that every member of that set, and no other, has its tuples. Gives all keys.
    #[track_caller]
    pub fn settled(&self, counts: &[usize]) -> BTreeSet<u64> {
        let owned = wait_for("the buckets to settle", || {
            let owned = |set| {
                let rows = self.call(self.master(set), "buckets_info", json!([])).ok()?[0]
                    .as_object()?
                    .clone();
                let is_at_rest =
                    rows.values().all(|row| row["status"] == "active" || row["status"] == "pinned");
                (is_at_rest && rows.len() == counts[set])
                    .then(|| BTreeSet::from_iter(rows.keys().map(|id| id.parse::<u64>().unwrap())))
            };
            (0..self.sets.len()).map(owned).collect::<Option<Vec<_>>>()
        });
        assert_eq!(
            BTreeSet::from_iter(owned.iter().flatten().copied()),
            BTreeSet::from_iter(1..=self.bucket_count())
        );
        let mut keys = BTreeMap::new();
        for (set, owned) in owned.iter().enumerate() {
            self.sync(set);
            let tuples = self.node(self.master(set)).client().tuples(KV);
            for member in self.sets[set].members.iter().filter(|member| member.is_listed) {
                wait_until("a replica to show its master's tuples", || {
                    member.server.client().tuples(KV) == tuples
                });
            }
            for tuple in tuples {
                assert!(
                    owned.contains(&tuple[1].as_u64().unwrap()),
                    "{tuple} is on set {set}, which lacks its bucket"
                );
                assert_eq!(
                    keys.insert(tuple[0].as_u64().unwrap(), set),
                    None,
                    "{tuple} is on two sets"
                );
            }
        }
        keys.into_keys().collect()
    }
}

/// Runs `lycosa shards`. Returns its exit status and all that it prints.
pub fn shards(arguments: &[&str]) -> (i32, String) {
    let output = lycosa_command().arg("shards").args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}
