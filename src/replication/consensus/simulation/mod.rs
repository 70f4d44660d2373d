//! A deterministic simulation of a replica set, around the production state machines.
//!
//! The faults: a process is killed, which closes its sockets; a machine loses power, which does not; either
//! loses what was not yet synced. A node pauses, or a write to its log fails. Packets are delayed, or held
//! back in one direction or both. Members come and go, one at a time. An operator promotes and demotes.
//! A synced row is never lost, as with `wal_mode = "fsync"`.
//!
//! `LYCOSA_SEEDS=FIRST..END` chooses the seeds.

mod link;
mod node;
mod promises;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{RoleChange, Rules};
use crate::config::{ElectionMode, Fencing};
use crate::proto::{ReplicaId, Vote};
use link::{Break, Link};
use node::{Disk, Item, Node, founding_row};
use promises::{Decision, Promises};

type Tick = u32;

const TICK: Duration = Duration::from_millis(10);
/// `replication_timeout`.
const PERIOD: Tick = 5;
const TROUBLED: Tick = 500;
const HEALING: Tick = 3000;
const MAX_NODES: usize = 7;

/// Faults in how a node uses the state machines, which the simulation must expose.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bug {
    AckWithoutTerm,
    AckBeforeWriting,
    ForgetVote,
}

struct Machine {
    rules: Rules,
    node: Option<Node>,
    /// While it is down.
    disk: Disk,
    /// When it is back, or is no longer paused.
    back_at: Tick,
}

/// The master, then the follower.
type Pair = (usize, usize);

struct World {
    random: fastrand::Rng,
    bug: Option<Bug>,
    start: Instant,
    tick: Tick,
    machines: Vec<Machine>,
    links: BTreeMap<Pair, Link>,
    /// Until when nothing gets from the one to the other.
    blocked: [[Tick; MAX_NODES]; MAX_NODES],
    /// The most that a packet or a sync takes.
    delay: Tick,
    runs: u64,
    rejoins: usize,
    promises: Promises,
}

fn id(position: usize) -> ReplicaId {
    ReplicaId::new(position as u64 + 1).unwrap()
}

impl World {
    fn new(seed: u64, bug: Option<Bug>, start: Instant) -> Self {
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            bug,
            start,
            tick: 0,
            machines: Vec::new(),
            links: BTreeMap::new(),
            blocked: Default::default(),
            delay: 1,
            runs: 0,
            rejoins: 0,
            promises: Promises::default(),
        };
        let members: Vec<_> = (0..world.random.usize(3..=5)).map(id).collect();
        let disk = Disk { log: vec![founding_row(members.clone())], vote: Vote::default() };
        members.iter().for_each(|_| world.add_machine(disk.clone()));
        world
    }

    fn add_machine(&mut self, disk: Disk) {
        use ElectionMode::{Candidate, Manual, Voter};
        let modes = [Candidate, Candidate, Candidate, Candidate, Manual, Voter];
        let rules = Rules {
            own: None,
            members: Vec::new(),
            mode: if self.machines.is_empty() {
                Candidate
            } else {
                self.random.choice(modes).unwrap()
            },
            fencing: self.random.choice([Fencing::Off, Fencing::Soft, Fencing::Strict]).unwrap(),
            quorum: 1,
            is_read_only: false,
            period: TICK * PERIOD,
            election_timeout: TICK * self.random.u32(20..100),
            queue_timeout: TICK * self.random.u32(10..100),
        };
        self.machines.push(Machine { rules, node: None, disk, back_at: 0 });
    }

    fn now(&self) -> Instant {
        self.start + TICK * self.tick
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> + Clone {
        self.machines.iter().filter_map(|machine| machine.node.as_ref())
    }

    fn is_open(&self, from: usize, to: usize) -> bool {
        self.blocked[from][to] <= self.tick
    }

    /// Each half that is given notices.
    fn close(&mut self, pair @ (master, follower): Pair, (relay, applier): (bool, bool)) {
        let (now, Some(link)) = (self.now(), self.links.get_mut(&pair)) else { return };
        if link.relay.take_if(|_| relay).is_some()
            && let Some(node) = &mut self.machines[master].node
        {
            node.consensus.acked(id(follower), None, now);
        }
        if link.applier.take_if(|_| applier).is_some()
            && let Some(node) = &mut self.machines[follower].node
        {
            node.consensus.heard(id(master), None);
        }
        if link.relay.is_none() && link.applier.is_none() {
            self.links.remove(&pair);
        }
    }

    fn stop(&mut self, at: usize, closes_sockets: bool, downtime: Tick) {
        let machine = &mut self.machines[at];
        let Some(node) = machine.node.take() else { return };
        (machine.disk, machine.back_at) = (node.disk, self.tick + downtime);
        for peer in 0..self.machines.len() {
            let is_told = closes_sockets && self.is_open(at, peer);
            self.close((at, peer), (true, is_told));
            self.close((peer, at), (is_told, true));
        }
    }

    fn boot(&mut self, at: usize) {
        self.runs += 1;
        let (now, machine) = (self.now(), &mut self.machines[at]);
        let mut disk = std::mem::take(&mut machine.disk);
        disk.vote.candidate.take_if(|_| self.bug == Some(Bug::ForgetVote));
        machine.node = Some(Node::recover(id(at), disk, machine.rules.clone(), now, self.runs));
    }

    /// As the ReplicasetManager does when a link fails.
    fn link_failed(&mut self, pair @ (master, follower): Pair, failure: Break) {
        self.close(pair, (self.is_open(follower, master), true));
        let [Some(source), Some(node)] =
            [master, follower].map(|at| self.machines[at].node.as_ref())
        else {
            return;
        };
        if matches!(failure, Break::Diverged) && source.written_queue_term() > node.queue_term() {
            let log = source.disk.log.clone();
            self.rejoins += 1;
            self.stop(follower, true, 2);
            self.machines[follower].disk.log = log;
        }
    }

    fn connect(&mut self, pair @ (master, follower): Pair) {
        let [Some(source), Some(node)] =
            [master, follower].map(|at| self.machines[at].node.as_ref())
        else {
            return;
        };
        let is_reachable = self.is_open(master, follower) && self.is_open(follower, master);
        if is_reachable
            && self.machines[master].back_at <= self.tick
            && source.rules.members.contains(&node.id)
        {
            let subscribed = Link::subscribe(source, node, self.tick);
            self.close(pair, (true, true));
            match subscribed {
                Ok(link) => _ = self.links.insert(pair, link),
                Err(failure) => self.link_failed(pair, failure),
            }
        }
    }

    fn exchange(&mut self, at: usize, peer: usize) {
        let times = (self.tick, self.tick + self.random.u32(..=self.delay));
        let (now, is_open, retries) = (self.now(), self.is_open(peer, at), self.one_in(PERIOD));
        let Some(node) = &mut self.machines[at].node else { return };
        match self.links.get_mut(&(at, peer)).map(|link| link.relay(node, times, is_open)) {
            Some(Ok(Some(ack))) => node.consensus.acked(id(peer), Some(ack), now),
            Some(Err(_)) => self.close((at, peer), (true, self.is_open(at, peer))),
            _ => {}
        }
        let Some(node) = &mut self.machines[at].node else { return };
        let link = self.links.get_mut(&(peer, at)).filter(|link| link.applier.is_some());
        match link.map(|link| link.apply(node, times, is_open, self.bug)) {
            Some(Ok(Some(announcement))) => node.consensus.heard(id(peer), Some(announcement)),
            Some(Err(failure)) => self.link_failed((peer, at), failure),
            None if retries => self.connect((peer, at)),
            _ => {}
        }
    }

    fn step(&mut self, at: usize, has_clients: bool) -> Decision {
        if self.machines[at].back_at > self.tick {
            return Ok(());
        }
        if self.machines[at].node.is_none() {
            self.boot(at);
        }
        (0..self.machines.len())
            .filter(|peer| *peer != at)
            .for_each(|peer| self.exchange(at, peer));
        let (now, syncs, request) = (self.now(), self.one_in(self.delay), self.random.u32(..16));
        let Some(node) = &mut self.machines[at].node else { return Ok(()) };
        node.step_raft(now);
        match request {
            _ if !has_clients => {}
            0..6 if node.is_writable(now) => node.write(Item::Synchronous),
            6 if node.is_writable(now) => node.write(Item::Asynchronous),
            7 if node.reads.len() < 2 && node.rules.own.is_some() => {
                node.reads.push((node.consensus.begin_read(), self.promises.count()))
            }
            _ => {}
        }
        self.promises.check(node, now)?;
        if syncs && node.has_unwritten() {
            node.flush().into_iter().try_for_each(|last| self.promises.learn(node, Some(last)))?;
            node.step_raft(now);
            self.promises.check(node, now)?;
        }
        node.finish_reads(now).into_iter().try_for_each(|needed| self.promises.read(node, needed))
    }

    fn make_trouble(&mut self) {
        let (count, now) = (self.machines.len(), self.now());
        let leader = self
            .machines
            .iter()
            .position(|machine| machine.node.as_ref().is_some_and(|node| node.owns_queue(now)));
        let at =
            leader.filter(|_| self.random.bool()).unwrap_or_else(|| self.random.usize(..count));
        let longest = self.random.choice([3, 20, 100]).unwrap();
        let (peer, time) = (self.random.usize(..count), self.random.u32(1..=longest));
        let until = self.tick + time;
        match self.random.u32(..13) {
            kind @ (0..=2) => self.stop(at, kind != 0, time),
            3 => self.machines[at].back_at = until.max(self.machines[at].back_at),
            4 => self.blocked[at][peer] = until,
            5 => (self.blocked[at][peer], self.blocked[peer][at]) = (until, until),
            6 => self.blocked[at] = [until; MAX_NODES],
            7 => {
                let side = self.random.u8(..) | 1 << at;
                for (a, b) in itertools::iproduct!(0..count, 0..count) {
                    if side >> a & 1 != side >> b & 1 {
                        self.blocked[a][b] = until;
                    }
                }
            }
            8 => self.delay = self.random.u32(1..=PERIOD),
            9 => {
                self.machines[at]
                    .node
                    .iter_mut()
                    .filter(|node| node.has_unwritten())
                    .for_each(|node| node.fail_to_write(now));
                (0..count).for_each(|master| self.close((master, at), (true, true)));
            }
            10 | 11 => {
                let request = if self.one_in(4) { RoleChange::Demote } else { RoleChange::Promote };
                self.machines[peer]
                    .node
                    .iter_mut()
                    .for_each(|node| _ = node.consensus.call(request, now));
            }
            _ => leader.into_iter().for_each(|leader| self.change_members(leader, peer)),
        }
    }

    /// As a careful operator does: only once every member has logged the last change.
    fn change_members(&mut self, leader: usize, victim: usize) {
        let (now, count) = (self.now(), self.machines.len());
        let Some(node) = &self.machines[leader].node else { return };
        let mut members = node.rules.members.clone();
        let agreeing = self
            .nodes()
            .filter(|other| other.rules.own.is_some() && other.has_settled_on(&members));
        if agreeing.count() < members.len() || !node.is_writable(now) {
            return;
        }
        if members.len() > 3 && victim != leader && victim != 0 {
            members.retain(|member| *member != id(victim));
        } else if count < MAX_NODES {
            members.push(id(count));
            self.add_machine(Disk { vote: Vote::default(), ..node.disk.clone() });
        }
        self.machines[leader]
            .node
            .iter_mut()
            .for_each(|node| node.write(|_| Item::Members(members.clone())));
    }

    fn tick(&mut self, has_clients: bool) -> Decision {
        self.tick += 1;
        let mut order: Vec<_> = (0..self.machines.len()).collect();
        self.random.shuffle(&mut order);
        order.into_iter().try_for_each(|at| self.step(at, has_clients))
    }

    fn has_converged(&self) -> bool {
        let leader = self
            .nodes()
            .filter(|node| node.owns_queue(self.now()))
            .max_by_key(|node| node.queue_term());
        leader.is_some_and(|leader| {
            let members = self.nodes().filter(|node| leader.rules.members.contains(&node.id));
            members.filter(|node| node.shown() == leader.data).count() == leader.rules.members.len()
        })
    }

    fn run(&mut self) -> Decision {
        let odds = self.random.choice([4, 10, 30]).unwrap();
        while self.tick < TROUBLED {
            if self.one_in(odds) {
                self.make_trouble();
            }
            self.tick(true)?;
        }
        self.delay = 1;
        // The last faults end by themselves. Then writes must succeed again, and reach every member.
        let (mut before, calm) = (usize::MAX, TROUBLED + 100);
        while self.tick < TROUBLED + HEALING {
            let has_written = self.promises.count() > before;
            self.tick(self.tick >= calm && !has_written)?;
            if self.tick == calm {
                before = self.promises.count();
            }
            if has_written && self.has_converged() {
                return Ok(());
            }
        }
        let states = self.nodes().map(|node| {
            let (election_state, members) =
                (node.consensus.election_state(&node.rules), &node.rules.members);
            format!(
                "\n{} {:?} at {}, queue term {}, {} queued: {election_state:?}, {members:?}",
                node.id,
                node.rules.mode,
                node.held,
                node.queue_term(),
                node.limbo.undecided().len()
            )
        });
        Err(format!("no convergence after healing:{}", states.collect::<String>()))
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LYCOSA_SEEDS") else { return 0..500 };
    let (first, end) = text.split_once("..").expect("LYCOSA_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_term_has_two_leaders_no_confirmed_write_is_lost_and_all_converge() {
    let (start, (mut writes, mut params, mut rejoins)) = (Instant::now(), (0, 0, 0));
    for seed in seeds() {
        let mut world = World::new(seed, None, start);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| world.run()));
        if let Err(failure) = outcome.unwrap_or_else(|_| Err("a panic".into())) {
            panic!("LYCOSA_SEEDS={seed}..{} fails at tick {}: {failure}", seed + 1, world.tick);
        }
        (writes, params) = (writes + world.promises.count(), params + world.promises.params());
        rejoins += world.rejoins;
    }
    println!("{writes} confirmed writes, {params} terms with a leader, {rejoins} rejoins");
}

#[test]
fn each_planted_bug_breaks_a_promise() {
    let start = Instant::now();
    // Each with a seed that is tried first, to spare the search.
    for (bug, symptom, likely) in [
        (Bug::AckWithoutTerm, "confirmed write", 499),
        (Bug::AckBeforeWriting, "confirmed write", 59),
        (Bug::ForgetVote, "two leaders", 2274),
    ] {
        let is_caught = |seed: &u64| {
            World::new(*seed, Some(bug), start)
                .run()
                .is_err_and(|failure| failure.contains(symptom))
        };
        println!(
            "{bug:?} is caught by seed {}",
            [likely]
                .into_iter()
                .chain(0..20_000)
                .find(is_caught)
                .unwrap_or_else(|| panic!("{bug:?} is missed"))
        );
    }
}
