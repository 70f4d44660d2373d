//! What goes wrong, what an operator does meanwhile, and putting it all right again.

use std::io::ErrorKind;
use std::time::Duration;

use serde_json::{Value as Json, json};
use tracing::info;

use super::agenda::{Event, MILLISECOND, SECOND};
use super::client::ClientRequest;
use super::environment::{DATA_DIR, epoch};
use super::scenario::{Host, Role, Scenario, Writers};
use super::workload::Purpose;
use super::world::World;
use crate::proto::status::NodeState;
use crate::storage::disk::simulated::{self, Simulated};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Kill,
    /// The node stops in order.
    Restart,
    PowerCut,
    /// Every machine loses power at once.
    Blackout,
    /// The node is killed or loses power between two of its operations on files.
    DeathInAWrite,
    /// The process is stopped for a while, as by SIGSTOP.
    Pause,
    HungDisk,
    FullDisk,
    /// One operation on a file fails.
    DiskError,
    /// A read-only member starts again with an empty directory.
    LostDisk,
    Twin,
    Isolation,
    /// One link is cut, in one direction or both.
    Partition,
    Reset,
    ClockJump,
    Checkpoint,
    /// The operator takes a peer off a node's list for a while.
    Reconfiguration,
    /// The operator has a read-only node join again.
    Rejoin,
    /// The master is killed, and the operator makes another node writable.
    Takeover,
    /// The latecomer is stopped for good, and its row in `_cluster` is deleted.
    Removal,
    Promote,
    Demote,
}

impl Fault {
    pub const ALL: [Self; 22] = {
        use Fault::*;
        [
            Kill,
            Restart,
            PowerCut,
            Blackout,
            DeathInAWrite,
            Pause,
            HungDisk,
            FullDisk,
            DiskError,
            LostDisk,
            Twin,
            Isolation,
            Partition,
            Reset,
            ClockJump,
            Checkpoint,
            Reconfiguration,
            Rejoin,
            Takeover,
            Removal,
            Promote,
            Demote,
        ]
    };

    pub fn fits(self, scenario: &Scenario) -> bool {
        match self {
            Self::LostDisk | Self::Rejoin | Self::Takeover => {
                scenario.writers == Writers::OneMaster
            }
            Self::Twin => !scenario.is_synchronous() && !scenario.is_impatient,
            Self::Removal => scenario.has_latecomer && scenario.writers != Writers::AllMasters,
            Self::Promote => scenario.is_synchronous(),
            Self::Demote => scenario.writers == Writers::ElectedLeader,
            _ => true,
        }
    }

    /// Whether it can happen to nodes that are still forming their replica set.
    fn fits_birth(self) -> bool {
        use Fault::*;
        !matches!(
            self,
            LostDisk | Twin | Reconfiguration | Rejoin | Takeover | Removal | Promote | Demote
        )
    }
}

pub enum Repair {
    Start(Host),
    Mend(Host, Host),
    MakeRoom(Host),
    RestoreList(Host),
    TakeOver(Host),
    /// A node with this role is started for the first time.
    Add(Role),
}

/// Most faults end after this long. A link is dropped after 4 seconds, and a quorum is given up after 5.
const DURATION: std::ops::Range<Duration> = Duration::from_millis(100)..Duration::from_secs(15);

impl World {
    pub fn inject_fault(&mut self) {
        if self.agenda.now() < self.calm_from {
            let (hosts, writer) =
                (self.hosts_in_use(), self.workload.writer.filter(|_| self.agenda.one_in(2)));
            let host = writer.unwrap_or_else(|| self.agenda.pick(&hosts));
            self.strike_at(host);
            self.agenda.after(100 * MILLISECOND..5 * SECOND, Event::Fault);
        }
    }

    pub fn strike_at(&mut self, host: Host) {
        let (fault, mut others) = (self.agenda.pick(&self.scenario.faults), self.hosts_in_use());
        let is_in_use = others.extract_if(.., |other| *other == host).count() > 0;
        if is_in_use
            && self.agenda.now() < self.calm_from
            && (self.workload.has_schema || fault.fits_birth())
        {
            info!("{fault:?} on {host}");
            self.strike(fault, host, &others);
        }
    }

    fn strike(&mut self, fault: Fault, host: Host, others: &[Host]) {
        let other = self.agenda.pick(others);
        let (end, operations) = (self.agenda.time_within(DURATION), self.agenda.random.usize(..25));
        match fault {
            Fault::Kill => self.kill(host),
            Fault::Restart => {
                let process = self.machines.get_mut(&host).and_then(|it| it.process.as_mut());
                if let Some(process) = process.filter(|process| !process.is_stopping) {
                    process.stop(&mut self.agenda);
                }
            }
            Fault::PowerCut => self.cut_power(host),
            Fault::Blackout => {
                for host in self.hosts_in_use() {
                    self.cut_power(host);
                }
            }
            Fault::DeathInAWrite => {
                let machine = self.machine(host);
                if let Some(process) = machine.process.as_mut().filter(|_| !machine.has_bad_disk) {
                    process.is_doomed = true;
                    machine.disk.plan(operations, simulated::Fault::Halt);
                }
            }
            Fault::Pause => self.machine(host).paused_until = end,
            Fault::HungDisk => self.machine(host).hung_until = end,
            Fault::FullDisk => {
                self.checks.may_shed_xlogs(host);
                self.machine(host).has_bad_disk = true;
                self.machine(host).disk.set_room(Some(operations * operations));
                self.agenda.at(end, Event::Repair(Repair::MakeRoom(host)));
            }
            Fault::DiskError => {
                if self.process(host).is_none_or(|process| !process.is_doomed) {
                    self.checks.may_shed_xlogs(host);
                    let machine = self.machine(host);
                    (machine.has_bad_disk, machine.needs_restart) = (true, true);
                    machine.disk.plan(operations, simulated::Fault::Error(ErrorKind::Other));
                }
            }
            // A twin whose original has lost its data is the member, and is right to write.
            Fault::LostDisk if self.is_mere_replica(host) && !self.has_twin(host) => {
                self.kill(host);
                self.checks.lost_disk(host);
                self.machine(host).disk = Simulated::with_directory(DATA_DIR.as_ref());
            }
            Fault::Twin => self.start_twin(host),
            Fault::Isolation => {
                for other in others {
                    self.cut_until(host, *other, end);
                    self.cut_until(*other, host, end);
                }
            }
            Fault::Partition => {
                let ways = self
                    .agenda
                    .pick(&[
                        &[(host, other)][..],
                        &[(other, host)],
                        &[(host, other), (other, host)],
                    ])
                    .to_vec();
                for (from, to) in ways {
                    self.cut_until(from, to, end);
                }
            }
            Fault::Reset => self.network.reset((host, other), &mut self.agenda),
            Fault::ClockJump => {
                let skew = self.agenda.time_within(MILLISECOND..600 * SECOND) - self.agenda.now();
                self.set_wall_clock(host, skew);
            }
            Fault::Checkpoint => self.operate(host, "box.snapshot", json!([])),
            // An orphan with a shorter list would be right to write without its lost rows.
            Fault::Reconfiguration if self.is_running(host) => {
                let rest = self.machines[&host].peers.iter().filter(|peer| **peer != other);
                self.set_list(host, rest.copied().collect());
                self.agenda.at(end, Event::Repair(Repair::RestoreList(host)));
            }
            Fault::Rejoin if self.is_mere_replica(host) => {
                self.checks.may_rejoin_backwards(host);
                self.operate(host, "box.ctl.rejoin", json!([]));
            }
            Fault::Takeover if self.workload.successor.is_none() && self.is_mere_replica(other) => {
                self.workload.successor = Some(other);
                self.kill(Host(1));
                self.agenda
                    .after(100 * MILLISECOND..SECOND, Event::Repair(Repair::TakeOver(other)));
            }
            Fault::Removal => self.remove_latecomer(),
            Fault::Promote => self.operate(host, "box.ctl.promote", json!([])),
            Fault::Demote => self.operate(host, "box.ctl.demote", json!([])),
            Fault::LostDisk | Fault::Reconfiguration | Fault::Rejoin | Fault::Takeover => {}
        }
    }

    fn is_running(&self, host: Host) -> bool {
        self.process(host).is_some_and(|it| it.env.events.get().state.status == NodeState::Running)
    }

    /// Such a node has never been writable, so it has no rows that only it can give.
    fn is_mere_replica(&self, host: Host) -> bool {
        let is_member = self.scenario.role(host) == Role::Founding;
        is_member && host != Host(1) && self.workload.successor != Some(host)
    }

    fn has_twin(&self, host: Host) -> bool {
        let twin = &self.machines[&self.scenario.host_with(Role::Twin)];
        !twin.peers.is_empty() && twin.instance == self.machines[&host].instance
    }

    pub fn operate(&mut self, host: Host, function: &str, arguments: Json) {
        self.send(host, vec![ClientRequest::call(function, arguments)], Purpose::Operation);
    }

    fn set_list(&mut self, host: Host, peers: Vec<Host>) {
        let addresses = Vec::from_iter(peers.into_iter().map(Host::address));
        self.operate(host, "box.cfg", json!([{"replication": addresses}]));
    }

    fn set_wall_clock(&mut self, host: Host, skew: Duration) {
        let start = if self.agenda.one_in(2) { epoch() + skew } else { epoch() - skew };
        self.machine(host).wall_clock_start = start;
        self.checks.clock_jumped(host);
        if let Some(process) = self.process(host) {
            process.env.wall_clock_start.set(start);
        }
    }

    fn cut_until(&mut self, from: Host, to: Host, end: std::time::Instant) {
        self.network.cut(from, to);
        self.agenda.at(end, Event::Repair(Repair::Mend(from, to)));
    }

    fn cut_power(&mut self, host: Host) {
        self.network.cut_power(host);
        self.kill(host);
        self.checks.lost_power(host);
        let machine = self.machines.get_mut(&host).expect("the scenario has that host");
        machine.has_power = false;
        // Without syncs, a log whose middle is lost counts as damaged.
        machine.disk.cut_power(&mut self.agenda.random, self.scenario.is_durable);
    }

    pub fn die_in_a_write(&mut self, host: Host) {
        info!("{host} dies in a write");
        self.checks.count("a death in a write");
        if self.agenda.one_in(2) { self.kill(host) } else { self.cut_power(host) }
    }

    fn start_twin(&mut self, original: Host) {
        let twin = self.scenario.host_with(Role::Twin);
        let is_due = self.machines[&twin].peers.is_empty() && self.is_running(original);
        if is_due && self.scenario.role(original) == Role::Founding {
            let source = &self.machines[&original];
            let copy = (source.instance, source.disk.duplicate(), source.peers.clone());
            let machine = self.machine(twin);
            (machine.instance, machine.disk, machine.peers) = copy;
            self.checks.copied(original);
            self.start(twin);
        }
    }

    fn remove_latecomer(&mut self) {
        let (host, Some(writer)) = (self.scenario.host_with(Role::Latecomer), self.workload.writer)
        else {
            return;
        };
        let instance = self.machines[&host].instance;
        let Some(id) =
            self.process(writer).and_then(|it| it.env.events.get().membership.id_of(instance))
        else {
            return;
        };
        self.checks.count("a removed member");
        self.machine(host).peers.clear();
        self.kill(host);
        self.operate(writer, "box.space._cluster:delete", json!([[id]]));
        for founder in self.scenario.founders() {
            self.machine(founder).peers.retain(|peer| *peer != host);
            self.repair(Repair::RestoreList(founder));
        }
    }

    pub fn repair(&mut self, repair: Repair) {
        match repair {
            Repair::Start(host) => self.start(host),
            Repair::Mend(from, to) => self.network.mend(from, to, &mut self.agenda),
            Repair::MakeRoom(host) => self.machine(host).disk.set_room(None),
            Repair::RestoreList(host) => self.set_list(host, self.machines[&host].peers.clone()),
            Repair::TakeOver(host) => self.operate(host, "box.cfg", json!([{"read_only": false}])),
            Repair::Add(role) => self.add(role),
        }
    }

    /// A new node lists the members and itself. If it is to be a member, they list it too.
    fn add(&mut self, role: Role) {
        let (host, founders) =
            (self.scenario.host_with(role), Vec::from_iter(self.scenario.founders()));
        self.machine(host).peers = founders.iter().copied().chain([host]).collect();
        self.start(host);
        for founder in founders.into_iter().filter(|_| role == Role::Latecomer) {
            self.machine(founder).peers.push(host);
            self.repair(Repair::RestoreList(founder));
        }
    }

    /// Ends every fault. A node whose disk has failed is restarted, since it may take no writes until then.
    pub fn heal(&mut self) {
        info!("the faults end");
        let (twin, now) = (self.scenario.host_with(Role::Twin), self.agenda.now());
        self.machine(twin).peers.clear();
        self.kill(twin);
        for host in self.hosts_in_use() {
            let is_doomed = self.process(host).is_some_and(|it| it.is_doomed || it.is_stopping);
            if std::mem::take(&mut self.machine(host).needs_restart) || is_doomed {
                self.kill(host);
            }
            let machine = self.machine(host);
            machine.disk.end_plan();
            machine.disk.set_room(None);
            machine.paused_until = now;
            machine.hung_until = now;
            for other in self.scenario.hosts() {
                self.network.mend(host, other, &mut self.agenda);
            }
            self.start(host);
        }
    }

    /// Does what the documents ask of an operator once the faults are over.
    pub fn tend(&mut self) {
        for host in self.hosts_in_use() {
            let Some(process) = self.process(host) else { continue };
            // Calls that a paused node has received may have run in any order.
            let listed = Vec::from_iter(process.env.config.get().replication.iter().map(Host::at));
            let is_listed = listed == self.machines[&host].peers;
            let is_frozen =
                self.workload.has_schema && self.is_running(host) && process.status().ro;
            if !is_listed {
                self.repair(Repair::RestoreList(host));
            } else if is_frozen && host == Host(1) && self.scenario.writers == Writers::QueueOwner {
                self.operate(host, "box.ctl.promote", json!([]));
            } else if is_frozen && Some(host) == self.workload.successor {
                self.repair(Repair::TakeOver(host));
            }
        }
    }
}
