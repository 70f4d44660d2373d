//! The machines of one run, and the loop that gives each event to its owner.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tracing::{info, info_span};

use super::agenda::{Agenda, Event, MICROSECOND, MILLISECOND, SECOND};
use super::checks::Checks;
use super::client::{Client, ClientRequest};
use super::environment::{DATA_DIR, Surroundings, epoch, open_directory};
use super::faults::Repair;
use super::network::{Network, SocketId};
use super::process::{Exit, Outside, Process};
use super::scenario::{Host, Scenario};
use super::shell::{Actor, RunQueue, Shell, Task};
use super::workload::{Purpose, Workload};
use crate::config::Config;
use crate::machine::Effect;
use crate::proto::InstanceUuid;
use crate::storage::disk::simulated::Simulated;
use crate::txn::{self, Environment};

pub struct Machine {
    pub instance: InstanceUuid,
    pub disk: Simulated,
    /// These are in the `replication` of its file. A machine with none is not in use.
    pub peers: Vec<Host>,
    pub process: Option<Process>,
    pub has_power: bool,
    /// The disk is full or has been told to fail, so a start may fail too.
    pub has_bad_disk: bool,
    /// A sync may have failed, after which the log takes no writes.
    pub needs_restart: bool,
    pub wall_clock_start: SystemTime,
    /// Until this time, none of its threads runs.
    pub paused_until: Instant,
    /// Until this time, neither its WalWriter nor a worker gets anything done.
    pub hung_until: Instant,
    starts: u32,
}

pub struct World {
    pub scenario: Scenario,
    pub agenda: Agenda,
    pub network: Network,
    pub checks: Checks,
    pub workload: Workload,
    pub machines: BTreeMap<Host, Machine>,
    /// Faults and requests go on until this time.
    pub calm_from: Instant,
    clients: BTreeMap<u64, (Shell<Client>, Host, Purpose)>,
    client_count: u64,
    client_env: Arc<Surroundings>,
    queue: RunQueue,
    /// These have been woken, and have their time.
    runnable: BTreeSet<Task>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut agenda = Agenda::new(seed);
        let (scenario, now) = (Scenario::choose(&mut agenda), agenda.now());
        let machine = |host| {
            let machine = Machine {
                instance: InstanceUuid(uuid::Uuid::from_u128(agenda.random.u128(1..))),
                disk: Simulated::with_directory(DATA_DIR.as_ref()),
                peers: Vec::new(),
                process: None,
                has_power: true,
                has_bad_disk: false,
                needs_restart: false,
                wall_clock_start: epoch(),
                paused_until: now,
                hung_until: now,
                starts: 0,
            };
            (host, machine)
        };
        let machines = BTreeMap::from_iter(scenario.hosts().map(machine));
        let clock = (agenda.clock.clone(), epoch());
        Self {
            network: Network::new(scenario.max_latency, scenario.window),
            checks: Checks::new(&scenario, machines.iter().map(|(host, it)| (*host, it.instance))),
            client_env: Surroundings::new(clock, Default::default(), Config::default(), None),
            workload: Workload::default(),
            calm_from: now,
            clients: BTreeMap::new(),
            client_count: 0,
            queue: RunQueue::default(),
            runnable: BTreeSet::new(),
            scenario,
            agenda,
            machines,
        }
    }

    pub fn machine(&mut self, host: Host) -> &mut Machine {
        self.machines.get_mut(&host).expect("the scenario has that host")
    }

    pub fn process(&self, host: Host) -> Option<&Process> {
        self.machines[&host].process.as_ref()
    }

    pub fn hosts_in_use(&self) -> Vec<Host> {
        let in_use = self.machines.iter().filter(|(_, machine)| !machine.peers.is_empty());
        in_use.map(|(host, _)| *host).collect()
    }

    pub fn has_clients(&self) -> bool {
        !self.clients.is_empty()
    }

    /// Does nothing if the node runs already.
    pub fn start(&mut self, host: Host) {
        let machine = self.machines.get_mut(&host).expect("the scenario has that host");
        if machine.process.is_some() || machine.peers.is_empty() {
            return;
        }
        info!("{host} starts");
        (machine.starts, machine.has_power) = (machine.starts + 1, true);
        self.checks.started(host);
        match open_directory(&machine.disk) {
            Ok(directory) => {
                let clock = (self.agenda.clock.clone(), machine.wall_clock_start);
                let config = self.scenario.config(host, &machine.peers);
                let env = Surroundings::new(clock, machine.instance, config, Some(directory));
                let disk = machine.disk.clone();
                machine.process =
                    Some(Process::start((host, machine.starts), env, disk, &self.queue));
            }
            Err(failure) => self.fail(host, &failure.to_string()),
        }
    }

    /// Ends the process at once, and has it started again later.
    pub fn kill(&mut self, host: Host) {
        let now = self.agenda.now();
        let machine = self.machine(host);
        machine.paused_until = now;
        if machine.process.take().is_some_and(|process| process.is_doomed) {
            machine.disk.revive();
        }
        machine.disk.forget_process();
        self.agenda.after(10 * MILLISECOND..15 * SECOND, Event::Repair(Repair::Start(host)));
    }

    fn fail(&mut self, host: Host, cause: &str) {
        info!("{host} has failed: {cause}");
        assert!(self.machines[&host].has_bad_disk, "{host} has failed on a good disk: {cause}");
        self.kill(host);
    }

    pub fn send(&mut self, server: Host, requests: Vec<ClientRequest>, purpose: Purpose) {
        self.client_count += 1;
        let task =
            Task { host: Host::CLIENTS, process: 0, actor: Actor::Client(self.client_count) };
        let client =
            Shell::start(Client::new(server, requests), self.client_env.clone(), task, &self.queue);
        self.clients.insert(self.client_count, (client, server, purpose));
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.agenda.now() + duration;
        loop {
            self.network.close_dropped(&mut self.agenda);
            self.schedule_woken();
            let Some(event) = self.agenda.next_until(end) else { return };
            let _span = info_span!("at", time = ?self.agenda.clock.elapsed()).entered();
            self.happen(event);
        }
    }

    /// A thread mostly runs at once, and now and then much later.
    fn schedule_woken(&mut self) {
        for task in self.queue.update(mem::take) {
            if self.runnable.insert(task) {
                let longest = match task.actor {
                    Actor::WalWriter => self.scenario.max_write_time,
                    _ if self.agenda.one_in(50) => 50 * MILLISECOND,
                    _ => 100 * MICROSECOND,
                };
                self.agenda.after(2 * MICROSECOND..longest, Event::Wake(task));
            }
        }
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Wake(Task { actor: Actor::Client(id), .. }) => self.run_client(id),
            Event::Wake(task) | Event::Work(task, _) => self.run_task(task, event),
            Event::Arrive(socket) => {
                if self.network.arrive(socket, &mut self.agenda) {
                    self.connect(socket);
                }
            }
            Event::HealthCheck(host) => {
                if let Some(process) = self.process(host) {
                    process.tell_store(txn::Input::HealthCheck);
                }
            }
            Event::ClientsGone(host) => {
                if let Some(process) = self.process(host).filter(|process| process.is_stopping) {
                    process.stop_manager();
                }
            }
            Event::Request => self.make_request(),
            Event::Fault => self.inject_fault(),
            Event::Ambush(host) => self.strike_at(host),
            Event::Repair(repair) => self.repair(repair),
        }
    }

    fn connect(&mut self, socket: SocketId) {
        let machine = self.machines.get_mut(&self.network.host_of(socket)).expect("it is listed");
        match machine.process.as_mut().filter(|process| !process.is_stopping) {
            Some(process) => {
                let wire = self.network.accept(socket, &mut self.agenda);
                process.accept(wire, self.network.peer_of(socket));
            }
            None => self.network.refuse(socket, machine.has_power, &mut self.agenda),
        }
    }

    fn run_task(&mut self, task: Task, event: Event) {
        let Self { agenda, network, checks, .. } = self;
        let (now, host) = (agenda.now(), task.host);
        let machine = self.machines.get_mut(&host).expect("the scenario has that host");
        let Some(process) = machine.process.as_mut().filter(|it| it.task(task.actor) == task)
        else {
            return;
        };
        if now < machine.paused_until {
            let time = agenda.time_within(2 * MICROSECOND..MILLISECOND);
            return agenda.at(time + (machine.paused_until - now), event);
        }
        let wal_busy = &process.env.resources().meters.wal_busy;
        if now < machine.hung_until
            && (task.actor == Actor::WalWriter || matches!(event, Event::Work(..)))
        {
            if process.has_work_for_the_log() && wal_busy.since().is_none() {
                wal_busy.set(Some(now));
                agenda.after(MILLISECOND..SECOND / 2, Event::HealthCheck(host));
            }
            return agenda.at(machine.hung_until, event);
        }
        let _span = info_span!("on", node = host.0).entered();
        machine.disk.set_time(machine.wall_clock_start + agenda.clock.elapsed());
        if let Event::Work(_, job) = event {
            job(&*process.env);
        } else {
            if task.actor == Actor::WalWriter {
                wal_busy.set(None);
            }
            self.runnable.remove(&task);
            process.run(task.actor, &mut Outside { agenda, network, checks });
        }
        // Faults at random times would seldom hit the few milliseconds of an election or a rejoin.
        if mem::take(&mut checks.is_delicate) && agenda.one_in(8) {
            agenda.after(10 * MICROSECOND..300 * MILLISECOND, Event::Ambush(host));
        }
        match process.exit.take() {
            _ if process.is_dead() => self.die_in_a_write(host),
            Some(Exit::Stopped) => self.kill(host),
            Some(Exit::Failed(cause)) => self.fail(host, &cause),
            None => {}
        }
    }

    fn run_client(&mut self, id: u64) {
        self.runnable.remove(&Task { host: Host::CLIENTS, process: 0, actor: Actor::Client(id) });
        let Some((client, ..)) = self.clients.get_mut(&id) else { return };
        while client.step(&mut self.network, &mut self.agenda) {
            if let Some(Effect::Own(outcome)) = client.driver.next_effect() {
                let (_, server, purpose) = self.clients.remove(&id).expect("it has just run");
                return self.take_answer(server, purpose, outcome);
            }
        }
    }
}
