//! Three candidates under seeded faults, with clients of each that write registers and read them
//! linearizably. Porcupine judges their history. `LINEARIZABLE_SECONDS` and `LINEARIZABLE_SEED` give
//! another run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use porcupine_rs::{CheckResult, Model, Operation};
use rustix::process::Signal;

use crate::support::client::{AUTH, REPLACE};
use crate::support::server::PASSWORD;
use crate::support::trio::{Trio, others, read_linearizably};
use crate::support::*;

const CLIENTS_PER_NODE: u64 = 3;
const REGISTERS_IN_USE: u64 = 3;
/// Then the clients move on to fresh registers: the checker's memory is quadratic in the history of one.
const SECONDS_PER_REGISTER: u64 = 5;
/// When a write with an unknown outcome returns. It may take effect at any later time, or after all reads.
const UNKNOWN: i64 = i64::MAX;

/// A register starts as 0, and no value is written twice.
#[derive(Clone, Debug)]
struct Register;

#[derive(Clone, Copy, Debug)]
enum Access {
    Write(u64),
    Read(u64),
}

impl Model for Register {
    type State = u64;
    type Op = Access;
    type Metadata = ();

    fn init() -> u64 {
        0
    }

    fn step(held: &u64, access: &Access) -> (bool, u64) {
        match *access {
            Access::Write(value) => (true, value),
            Access::Read(value) => (value == *held, *held),
        }
    }
}

fn operation(op: Access, call_time: i64, return_time: i64) -> Operation<Register> {
    Operation { client_id: None, call_time, return_time, op, metadata: None }
}

fn check(history: &[Operation<Register>]) -> CheckResult {
    let value_read = |operation: &Operation<_>| match operation.op {
        Access::Read(value) => Some(value),
        Access::Write(_) => None,
    };
    let seen = BTreeSet::from_iter(history.iter().filter_map(value_read));
    // An unknown write that nobody read fits at the end of any order, yet each would double the search.
    let matters = |operation: &&Operation<_>| match operation.op {
        Access::Write(value) => operation.return_time != UNKNOWN || seen.contains(&value),
        Access::Read(_) => true,
    };
    let history = Vec::from_iter(history.iter().filter(matters).cloned());
    porcupine_rs::check_operations_timeout(&history, TIMEOUT)
}

/// What the clients share.
struct Record {
    started: Instant,
    is_stopping: AtomicBool,
    last_value: AtomicU64,
    acknowledged: AtomicU64,
    by_register: Mutex<BTreeMap<u64, Vec<Operation<Register>>>>,
}

impl Record {
    fn now(&self) -> i64 {
        self.started.elapsed().as_nanos() as i64
    }

    fn add(&self, key: u64, operation: Operation<Register>) {
        self.by_register.lock().unwrap().entry(key).or_default().push(operation);
    }

    /// `None` if the connection is lost.
    fn write(&self, client: &mut Client, key: u64) -> Option<()> {
        let (value, called) = (self.last_value.fetch_add(1, Ordering::Relaxed) + 1, self.now());
        let reply = client.exchange(REPLACE, json!({"16": SPACE, "33": [key, value]}));
        let outcome = reply.ok().map(|reply| reply.outcome());
        match outcome {
            Some(Ok(_)) => {
                self.add(key, operation(Access::Write(value), called, self.now()));
                self.acknowledged.fetch_add(1, Ordering::Relaxed);
            }
            // A read-only node promises that nothing was written, so no read may show this value.
            Some(Err((7, _))) => {}
            _ => self.add(key, operation(Access::Write(value), called, UNKNOWN)),
        }
        outcome.map(drop)
    }

    /// Whether there was an answer. `None` if the connection is lost.
    fn read(&self, client: &mut Client, key: u64) -> Option<bool> {
        let called = self.now();
        let Ok(tuples) = read_linearizably(client, key, 1.0).ok()? else { return Some(false) };
        let value = tuples[0][1].as_u64().unwrap_or(0);
        self.add(key, operation(Access::Read(value), called, self.now()));
        Some(true)
    }

    /// A client stays with one node, so that a deposed leader is still asked.
    fn use_node(&self, address: &str, random: &mut fastrand::Rng) -> Option<()> {
        let mut client = Client::connect(address).ok()?;
        client.exchange(AUTH, client.login_body("admin", PASSWORD)).ok()?.outcome().ok()?;
        while !self.is_stopping.load(Ordering::Relaxed) {
            let generation = self.started.elapsed().as_secs() / SECONDS_PER_REGISTER;
            let key = generation * REGISTERS_IN_USE + random.u64(..REGISTERS_IN_USE);
            if random.bool() {
                self.write(&mut client, key)?;
            } else {
                self.read(&mut client, key)?;
            }
            thread::sleep(Duration::from_millis(random.u64(..10)));
        }
        Some(())
    }
}

struct Clients {
    record: Arc<Record>,
    threads: Vec<JoinHandle<()>>,
}

impl Clients {
    fn start(trio: &Trio, random: &mut fastrand::Rng) -> Self {
        let record = Arc::new(Record {
            started: Instant::now(),
            is_stopping: false.into(),
            last_value: 0.into(),
            acknowledged: 0.into(),
            by_register: Mutex::default(),
        });
        let start = |node: &Server| {
            let (record, address, mut random) =
                (record.clone(), node.address.clone(), random.fork());
            thread::spawn(move || {
                while !record.is_stopping.load(Ordering::Relaxed) {
                    record.use_node(&address, &mut random);
                    thread::sleep(Duration::from_millis(10));
                }
            })
        };
        let threads = (0..CLIENTS_PER_NODE).flat_map(|_| &trio.nodes).map(start).collect();
        Self { record, threads }
    }

    #[track_caller]
    fn wait_for_writes(&self) {
        let count = || self.record.acknowledged.load(Ordering::Relaxed);
        let goal = count() + 20;
        wait_until("writes to resume", || count() >= goal);
    }

    fn stop(&mut self) {
        self.record.is_stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().unwrap());
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.record.is_stopping.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillAll,
    Pause,
    /// Its connections are closed.
    Isolate,
    /// Its connections stay open and carry nothing.
    Silence,
    Mute,
    Deafen,
    /// It dies when only one of its peers has its last rows.
    CutThenKill,
}

const FAULTS: [Fault; 8] = {
    use Fault::*;
    [Kill, KillAll, Pause, Isolate, Silence, Mute, Deafen, CutThenKill]
};

/// Lets the fault last for `time`, and undoes it.
fn strike(trio: &mut Trio, fault: Fault, at: usize, time: Duration) {
    let (Trio { nodes, wires }, last) = (trio, || thread::sleep(time));
    match fault {
        Fault::Kill => {
            nodes[at].kill();
            last();
        }
        Fault::KillAll => nodes.iter_mut().for_each(Server::kill),
        Fault::Pause => {
            nodes[at].signal(Signal::STOP);
            last();
            nodes[at].signal(Signal::CONT);
        }
        Fault::Isolate => {
            wires.isolate(at);
            last();
        }
        Fault::Silence | Fault::Mute | Fault::Deafen => {
            let _outgoing = (!matches!(fault, Fault::Deafen)).then(|| wires.mute(at));
            let _incoming = (!matches!(fault, Fault::Mute)).then(|| wires.deafen(at));
            last();
        }
        Fault::CutThenKill => {
            wires.isolate(others(at)[0]);
            last();
            nodes[at].kill();
        }
    }
    wires.heal();
    nodes.iter_mut().filter(|node| !node.is_spawned()).for_each(Server::spawn);
    nodes.iter_mut().for_each(Server::wait_until_loaded);
}

#[test]
fn the_history_of_three_nodes_under_kills_pauses_and_partitions_is_linearizable() {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seed = setting("LINEARIZABLE_SEED").unwrap_or(1);
    let seconds = setting("LINEARIZABLE_SECONDS").unwrap_or(8);
    let mut trio = Trio::with(|node| node.with("replication_rejoin_delay", 0.3)).led("candidate");
    trio.configure("replication_timeout", 0.1);
    trio.configure("election_timeout", 0.4);
    trio.configure("replication_synchro_timeout", 1);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut clients = Clients::start(&trio, &mut random);
    let (record, mut faults) = (clients.record.clone(), FAULTS);
    clients.wait_for_writes();

    // Each fault first strikes the leader once, however short the run.
    for turn in (0..)
        .take_while(|turn| *turn < FAULTS.len() || record.started.elapsed().as_secs() < seconds)
    {
        (turn % FAULTS.len() == 0).then(|| random.shuffle(&mut faults));
        let (anyone, spares_the_leader) =
            (random.usize(..3), turn >= FAULTS.len() && random.bool());
        let at = if spares_the_leader { anyone } else { trio.leader() };
        let (fault, time) =
            (faults[turn % FAULTS.len()], Duration::from_millis(random.u64(100..1200)));
        println!(
            "seed {seed}, at {:?}: {fault:?} node {at} for {time:?}",
            record.started.elapsed()
        );
        strike(&mut trio, fault, at, time);
        clients.wait_for_writes();
    }
    clients.stop();

    let keys = Vec::from_iter(record.by_register.lock().unwrap().keys().copied());
    for (node, key) in trio.nodes.iter().flat_map(|node| keys.iter().map(move |key| (node, *key))) {
        wait_until("a last read", || record.read(&mut node.client(), key) == Some(true));
    }
    // Such short timeouts make a busy machine hold elections, which would move the nodes as they are compared.
    trio.configure("replication_timeout", 1);
    trio.leader();
    trio.converged();

    let histories = std::mem::take(&mut *record.by_register.lock().unwrap());
    for (key, history) in &histories {
        let verdict = check(history);
        if verdict != CheckResult::Ok {
            history.iter().for_each(|operation| println!("{operation:?}"));
            panic!("seed {seed}: the history of register {key} is {verdict:?}");
        }
    }
    let operations = || histories.values().flatten();
    let reads = operations().filter(|operation| matches!(operation.op, Access::Read(1..))).count();
    let unknown = operations().filter(|operation| operation.return_time == UNKNOWN).count();
    let (writes, term) = (record.acknowledged.load(Ordering::Relaxed), trio.nodes[0].term());
    println!("{writes} writes, {unknown} unknown, {reads} reads, {term} terms");
    assert!(reads > 100 && term > 3);

    // The same history is rejected if its last read goes back to the first acknowledged value.
    let mut history = histories.into_values().max_by_key(Vec::len).unwrap();
    let is_acknowledged = |operation: &&Operation<_>| {
        matches!(operation.op, Access::Write(_)) && operation.return_time != UNKNOWN
    };
    let Access::Write(first) = history.iter().find(is_acknowledged).unwrap().op else {
        unreachable!()
    };
    history.last_mut().unwrap().op = Access::Read(first);
    assert_eq!(check(&history), CheckResult::Illegal);
}

#[test]
fn the_checker_rejects_stale_reads_and_lost_writes_and_allows_an_unknown_write_either_fate() {
    use Access::{Read, Write};
    let verdict = |second_write_returns, reads: &[u64]| {
        let writes = [operation(Write(1), 0, 1), operation(Write(2), 2, second_write_returns)];
        let reads = (2..).zip(reads).map(|(n, value)| operation(Read(*value), n * 2, n * 2 + 1));
        check(&Vec::from_iter(writes.into_iter().chain(reads)))
    };
    assert_eq!(verdict(3, &[2, 2]), CheckResult::Ok);
    assert_eq!(verdict(3, &[1, 2]), CheckResult::Illegal, "a stale read");
    assert_eq!(verdict(3, &[1, 1]), CheckResult::Illegal, "a lost write");
    assert_eq!(verdict(3, &[2, 3]), CheckResult::Illegal, "a write that was refused");
    for reads in [[1, 1], [1, 2], [2, 2]] {
        assert_eq!(verdict(UNKNOWN, &reads), CheckResult::Ok);
    }
    assert_eq!(verdict(UNKNOWN, &[2, 1]), CheckResult::Illegal, "a write that is seen and undone");
}
