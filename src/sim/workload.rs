//! What the clients ask for, and the course of a whole run.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;
use tracing::{debug, info};

use super::agenda::{Event, MICROSECOND, MILLISECOND, SECOND};
use super::checks::{Key, Rows, Survivor};
use super::client::{ClientRequest, Outcome};
use super::faults::Repair;
use super::model;
use super::scenario::{Host, Role, Writers};
use super::world::World;
use crate::proto::status::{LinkStatus, NodeState, Status};
use crate::proto::{Code, Detail, Kind, ReplicaId, SpaceId, msgpack};
use crate::storage::schema::system;

/// Each row here is `[key, key]`, and no key is written twice. A transaction writes `2n` and `2n + 1`.
pub const SHARED: SpaceId = SpaceId(512);
pub const LOCAL: SpaceId = SpaceId(513);
/// Several masters insert the same few keys here. The second field tells their rows apart.
pub const CONTESTED: SpaceId = SpaceId(514);

const BIRTH_FAULTS: Duration = Duration::from_secs(3);
const FAULTS: Duration = Duration::from_secs(15);
/// A join whose master has lost power is given up only after a minute.
const HEALING: Duration = Duration::from_secs(200);
/// Nodes that show the same alarm for this long wait for an operator.
const ALARM: Duration = Duration::from_secs(40);

pub enum Purpose {
    /// A transaction writes these keys into this space.
    Write(SpaceId, Vec<Key>),
    /// A linearizable read must show these keys.
    Read(BTreeSet<Key>),
    Schema,
    Operation,
}

#[derive(Default)]
pub struct Workload {
    pub has_schema: bool,
    /// This node has acknowledged the last write.
    pub writer: Option<Host>,
    /// The operator has chosen this node to take over from the first.
    pub successor: Option<Host>,
    transactions: u64,
}

impl World {
    /// Panics if a promise is broken.
    pub fn run(&mut self) {
        info!("{:#?}", self.scenario);
        for host in self.scenario.founders() {
            self.machine(host).peers = self.scenario.founders().collect();
            self.agenda.after(MILLISECOND..SECOND, Event::Repair(Repair::Start(host)));
        }
        if self.scenario.has_faults_at_birth {
            self.agenda.after(MILLISECOND..SECOND, Event::Fault);
            self.disturb(BIRTH_FAULTS);
        }
        if !self.converge() {
            return;
        }
        self.create_schema();
        let arrivals = [
            (self.scenario.has_latecomer, Event::Repair(Repair::Add(Role::Latecomer))),
            (self.scenario.has_anonymous, Event::Repair(Repair::Add(Role::Anonymous))),
            (true, Event::Fault),
            (true, Event::Request),
        ];
        for (_, event) in arrivals.into_iter().filter(|(is_due, _)| *is_due) {
            let latest = if matches!(event, Event::Repair(_)) { FAULTS } else { SECOND };
            self.agenda.after(100 * MILLISECOND..latest, event);
        }
        self.disturb(FAULTS);
        let has_converged = self.converge() && {
            self.workload.writer = None;
            self.repeat_until(
                "take a write",
                |world| world.workload.writer.is_some(),
                Self::write_shared,
            );
            self.converge()
        };
        self.check_data(has_converged);
    }

    fn disturb(&mut self, duration: Duration) {
        self.calm_from = self.agenda.now() + duration;
        self.run_for(duration);
        self.heal();
    }

    fn create_schema(&mut self) {
        let options = json!({"is_sync": self.scenario.is_synchronous()});
        let spaces = [(SHARED, options), (LOCAL, json!({"group_id": 1})), (CONTESTED, json!({}))];
        let rows = spaces.map(|(id, options)| {
            [
                (system::SPACE, json!([id, 1, format!("s{id}"), "memtx", 0, options, []])),
                (system::INDEX, json!([id, 0, "pk", "tree", {}, [[0, "unsigned"]]])),
            ]
        });
        let rows =
            [rows.concat(), model::definitions(self.scenario.has_unique_tags).into()].concat();
        self.repeat_until(
            "take a schema",
            |world| world.workload.has_schema,
            |world, host| {
                let put = |(space, row): &(_, _)| ClientRequest::put(Kind::REPLACE, *space, row);
                world.send(host, rows.iter().map(put).collect(), Purpose::Schema);
            },
        );
        if self.scenario.writers == Writers::QueueOwner {
            self.operate(Host(1), "box.ctl.promote", json!([]));
        }
        assert!(self.converge(), "the nodes disagree before any write");
        // Only a snapshot keeps the schema through a power cut in every `wal_mode`.
        for host in
            self.scenario.founders().filter(|_| !self.scenario.is_durable).collect::<Vec<_>>()
        {
            self.operate(host, "box.snapshot", json!([]));
        }
        self.await_clients();
    }

    fn await_clients(&mut self) {
        while self.has_clients() {
            self.run_for(20 * MILLISECOND);
        }
    }

    /// Makes one attempt at a time, on a node that is writable.
    fn repeat_until(
        &mut self,
        goal: &str,
        is_done: fn(&Self) -> bool,
        attempt: impl Fn(&mut Self, Host),
    ) {
        let end = self.agenda.now() + HEALING;
        while !is_done(self) {
            assert!(self.agenda.now() < end, "no node would {goal}:\n{}", self.describe());
            self.tend();
            match self.writable().first() {
                Some(host) => attempt(self, *host),
                None => self.run_for(SECOND / 2),
            }
            self.await_clients();
        }
    }

    fn writable(&self) -> Vec<Host> {
        let is_writable = |host: &Host| {
            self.process(*host).is_some_and(|it| it.env.events.get().state.read_only.is_none())
        };
        self.hosts_in_use().into_iter().filter(is_writable).collect()
    }

    /// Waits until all nodes follow each other and have the same rows. Returns false if they wait for an
    /// operator instead, and have both a right to that and an alarm that says so.
    fn converge(&mut self) -> bool {
        let (start, mut alarmed_since) = (self.agenda.now(), None);
        loop {
            self.run_for(SECOND / 2);
            self.tend();
            let (now, hosts) = (self.agenda.now(), self.hosts_in_use());
            let statuses = hosts.iter().filter_map(|host| Some(self.process(*host)?.status()));
            let statuses = Vec::from_iter(statuses);
            if statuses.len() == hosts.len()
                && !self.has_clients()
                && have_converged(&statuses, self.scenario.is_durable)
            {
                return true;
            }
            alarmed_since = statuses
                .iter()
                .any(|it| self.checks.excuses(it))
                .then(|| alarmed_since.unwrap_or(now));
            if alarmed_since.is_some_and(|since| now - since > ALARM) {
                self.checks.count("a wait for an operator");
                return false;
            }
            assert!(now - start < HEALING, "the nodes have not converged:\n{}", self.describe());
        }
    }

    fn describe(&self) -> String {
        let describe = |host: Host| {
            let Some(status) = self.process(host).map(|process| process.status()) else {
                return format!("{host} is down\n");
            };
            let failed = upstreams(&status).filter(|link| link.status != LinkStatus::Follow);
            let links =
                failed.map(|it| format!("  {:?} {} {:?}\n", it.peer, it.status, it.message));
            let Status { id, vclock, status: state, synchro, ro_details, .. } = &status;
            let queued = synchro.as_ref().map_or(0, |synchro| synchro.queue.len);
            format!(
                "{host} is {id:?}, {state} at {vclock} with {queued} queued, {ro_details:?}\n{}",
                String::from_iter(links)
            )
        };
        self.hosts_in_use().into_iter().map(describe).collect()
    }

    fn check_data(&mut self, has_converged: bool) {
        let loaded = self.machines.iter().filter_map(|(host, machine)| {
            let process = machine.process.as_ref()?;
            let is_alarmed = upstreams(&process.status()).any(|link| link.message.is_some());
            Some(Survivor {
                host: *host,
                database: process.database()?,
                disk: &machine.disk,
                is_alarmed,
            })
        });
        self.checks.ended(&Vec::from_iter(loaded), has_converged);
    }

    pub fn make_request(&mut self) {
        if self.agenda.now() >= self.calm_from {
            return;
        }
        let (any, writable) = (self.hosts_in_use(), self.writable());
        let any = self.agenda.pick(&any);
        let writer = if writable.is_empty() { any } else { self.agenda.pick(&writable) };
        let kinds = if self.scenario.is_synchronous() { 12 } else { 24 };
        match self.agenda.random.u8(..kinds) {
            0 => self.send(
                any,
                vec![ClientRequest::select_all(SHARED)],
                Purpose::Read(BTreeSet::new()),
            ),
            1 | 2 if self.scenario.is_synchronous() => {
                let purpose = Purpose::Read(self.checks.acknowledged());
                self.send(
                    any,
                    ClientRequest::linearizable(ClientRequest::select_all(SHARED)),
                    purpose,
                );
            }
            1..=3 if self.scenario.has_conflicts => self.write(any, CONTESTED, 1),
            3 if self.scenario.is_synchronous() && self.agenda.one_in(3) => {
                self.change_index(writer)
            }
            4 => self.write(any, LOCAL, 1),
            5 => self.write_shared(any),
            6 if self.scenario.writers == Writers::QueueOwner => self.tend(),
            12.. => self.write_crossed(writer),
            _ => self.write_shared(writer),
        }
        // Requests come in bursts too, so that several are on their way to the log.
        let pause = if self.agenda.one_in(4) {
            10 * MICROSECOND..MILLISECOND
        } else {
            10 * MILLISECOND..SECOND
        };
        self.agenda.after(pause, Event::Request);
    }

    /// Creates or drops a secondary index. Several masters would conflict in that.
    fn change_index(&mut self, host: Host) {
        let row = json!([SHARED, 1, "sk", "tree", {}, [[1, "unsigned"]]]);
        match self.agenda.one_in(3) {
            true => self.operate(host, "box.space._index:delete", json!([[SHARED, 1]])),
            false => self.operate(host, "box.space._index:insert", json!([row])),
        }
    }

    fn write_crossed(&mut self, host: Host) {
        let (count, inserts) = (self.agenda.pick(&[1, 1, 3]), self.scenario.resolves_conflicts);
        let write =
            |_| ClientRequest::write(&model::random_write(&mut self.agenda.random, 3, inserts));
        let writes = Vec::from_iter((0..count).map(write));
        let requests =
            if self.agenda.one_in(4) { ClientRequest::transaction(writes) } else { writes };
        self.send(host, requests, Purpose::Operation);
    }

    fn write_shared(&mut self, host: Host) {
        let count = self.agenda.pick(&[1, 1, 2]);
        self.write(host, SHARED, count);
    }

    fn write(&mut self, host: Host, space: SpaceId, count: u64) {
        self.workload.transactions += 1;
        let first = 2 * self.workload.transactions;
        let keys = Vec::from_iter((first..first + count).map(Key));
        let insert = |Key(key): &Key| {
            let primary = if space == CONTESTED { key / 16 } else { *key };
            ClientRequest::put(Kind::INSERT, space, &json!([primary, key]))
        };
        let inserts = keys.iter().map(insert);
        let requests =
            if count > 1 { ClientRequest::transaction(inserts) } else { inserts.collect() };
        self.checks.sent(host, space, &keys);
        self.send(host, requests, Purpose::Write(space, keys));
    }

    pub fn take_answer(&mut self, server: Host, purpose: Purpose, outcome: Outcome) {
        if let Err(error) = &outcome {
            if error.detail() == Some(&Detail::InDoubt) {
                return self.checks.count("a write in doubt");
            }
            debug!("a client of {server} has got: {error}");
        }
        match (purpose, outcome.map_err(|error| error.code)) {
            (Purpose::Write(space, keys), Ok(_)) => {
                if space == SHARED {
                    self.workload.writer = Some(server);
                }
                self.checks.written(&keys);
            }
            (Purpose::Write(_, keys), Err(Code::READONLY | Code::WAL_IO | Code::TUPLE_FOUND)) => {
                self.checks.refused(&keys)
            }
            (Purpose::Read(due), Ok(data)) => {
                let rows: Rows = msgpack::deserialize(&data).unwrap();
                self.checks.read(server, &rows, &due);
            }
            (Purpose::Schema, Ok(_)) => self.workload.has_schema = true,
            (_, Err(Code::SYNC_QUORUM_TIMEOUT)) => self.checks.count("a quorum that timed out"),
            _ => {}
        }
    }
}

pub fn upstreams(status: &Status) -> impl Iterator<Item = &crate::proto::status::Link> {
    let identified = status.replication.0.values().filter_map(|member| member.upstream.as_ref());
    identified.chain(&status.replication_unidentified)
}

fn have_converged(statuses: &[Status], is_durable: bool) -> bool {
    let first = statuses[0].vclock.replicated();
    statuses.iter().all(|status| {
        // Without syncs, every member may lose a row that an anonymous replica keeps, and none can fetch it back.
        let may_be_ahead = !is_durable && status.id == Some(ReplicaId::LOCAL);
        let own = status.vclock.replicated();
        status.status == NodeState::Running
            && (own == first || may_be_ahead && own.covers(&first))
            && status.synchro.as_ref().is_some_and(|synchro| synchro.queue.len == 0)
            && status.wal.as_ref().is_some_and(|wal| wal.queue_size == 0)
            && upstreams(status).all(|link| link.status == LinkStatus::Follow)
    })
}
