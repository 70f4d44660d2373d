//! The promises of `docs/guarantees.md`, checked against what the nodes do. A broken one is a panic.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use itertools::Itertools;

use super::environment::DATA_DIR;
use super::model::{self, CROSSED, Model};
use super::scenario::{Host, Role, Scenario};
use super::workload::{CONTESTED, LOCAL, SHARED, upstreams};
use crate::proto::status::{LinkStatus, ReadOnlyReason, Status};
use crate::proto::{
    self, Announcement, Code, Dml, Error, ForkPoint, InstanceUuid, Lsn, RaftRole, ReplicaId,
    SpaceId, Stamp, Term, Vclock, Write, msgpack,
};
use crate::storage::disk::Disk;
use crate::storage::disk::simulated::Simulated;
use crate::storage::files::{conflicts, rejoin};
use crate::storage::schema::{Membership, system};
use crate::storage::{Database, Doubts, Visibility};
use crate::txn::{self, Environment, Question};

/// No run has nearly so many requests and retries.
const MAX_FAILED_WRITES: u64 = 2000;

/// Names one row that a client has written. It is the row's second field.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
pub struct Key(pub u64);

pub type Rows = Vec<(u64, Key)>;

/// How often each thing of note has happened. A simulator in which one never does tests nothing of it.
pub type Coverage = BTreeMap<&'static str, u64>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fate {
    Unknown,
    Acknowledged,
    Refused,
}

/// One row that a client has sent.
struct Sent {
    server: Host,
    space: SpaceId,
    /// This is the other row of its transaction.
    partner: Option<Key>,
    fate: Fate,
    /// It has this place in the log, once the server has given it one.
    place: Option<(ReplicaId, Lsn)>,
    /// A power cut or the like has had a right to take it.
    may_be_lost: bool,
    /// A reader has been shown it.
    is_seen: bool,
}

/// A node at the end of a run.
pub struct Survivor<'a> {
    pub host: Host,
    pub database: &'a Database,
    pub disk: &'a Simulated,
    /// One of its links shows an error.
    pub is_alarmed: bool,
}

#[derive(Default)]
struct Node {
    instance: InstanceUuid,
    /// This is the last position that its WalWriter has published.
    logged: Vclock,
    /// Its next start has a right to find less than that.
    may_fall_back: bool,
    is_rejoining: bool,
    rejoins: usize,
    /// It was on record as a former master when it started.
    is_former_master: bool,
    /// It keeps xlogs for these.
    followers: BTreeSet<InstanceUuid>,
    /// The anonymous replica has followed since this time, which is too short for its hold to be on the disk.
    unstored_follower: Option<(InstanceUuid, Instant)>,
    may_shed_xlogs: bool,
    has_clock_jumped: bool,
}

pub struct Checks {
    pub coverage: Coverage,
    /// The node that has just run has taken a step of an election, a start, a join or a checkpoint.
    pub is_delicate: bool,
    scenario: Scenario,
    nodes: BTreeMap<Host, Node>,
    sent: BTreeMap<Key, Sent>,
    /// This has every row that has been given each LSN.
    history: BTreeMap<(ReplicaId, Lsn), Vec<Stamp>>,
    leaders: BTreeMap<Term, Host>,
    /// Synchronous writes have been acknowledged up to here.
    confirmed: Vclock,
    former_masters: BTreeSet<InstanceUuid>,
    founder: Option<Host>,
    /// These have gone back to an earlier position, for which nobody need have kept xlogs.
    fallen_back: BTreeSet<InstanceUuid>,
    model: Model,
    /// A node has had to apply a row without the versions that order it, and has said so.
    has_doubts: bool,
}

/// These note what the world has done to a node, and so which exceptions apply.
impl Checks {
    pub fn new(scenario: &Scenario, hosts: impl Iterator<Item = (Host, InstanceUuid)>) -> Self {
        let node = |instance| Node {
            instance,
            may_shed_xlogs: scenario.retains_nothing,
            ..Node::default()
        };
        Self {
            coverage: Coverage::new(),

            is_delicate: false,
            scenario: scenario.clone(),
            nodes: hosts.map(|(host, instance)| (host, node(instance))).collect(),
            sent: BTreeMap::new(),
            history: BTreeMap::new(),
            leaders: BTreeMap::new(),
            confirmed: Vclock::default(),
            former_masters: BTreeSet::new(),
            founder: None,
            fallen_back: BTreeSet::new(),
            model: Model::new(scenario.has_unique_tags),
            has_doubts: false,
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.coverage.entry(what).or_default() += 1;
    }

    fn node(&mut self, host: Host) -> &mut Node {
        self.nodes.get_mut(&host).expect("the scenario has that host")
    }

    fn is_twin(&self, host: Host) -> bool {
        self.scenario.role(host) == Role::Twin
    }

    pub fn started(&mut self, host: Host) {
        if let Some((follower, _)) = self.node(host).unstored_follower.take() {
            self.node(host).followers.remove(&follower);
        }
        let is_recorded = self.former_masters.contains(&self.nodes[&host].instance);
        // Without syncs, the successor may lose the record itself.
        self.node(host).is_former_master = is_recorded && self.scenario.is_durable;
    }

    pub fn lost_power(&mut self, host: Host) {
        if !self.scenario.is_durable {
            self.lose(host);
        }
    }

    pub fn lost_disk(&mut self, host: Host) {
        self.count("a replaced member");
        self.lose(host);
        let node = self.node(host);
        (node.logged, node.rejoins, node.followers) = Default::default();
    }

    fn lose(&mut self, host: Host) {
        self.node(host).may_fall_back = true;
        self.may_rejoin_backwards(host);
        for sent in self.sent.values_mut().filter(|sent| sent.server == host) {
            sent.may_be_lost = true;
        }
    }

    pub fn may_rejoin_backwards(&mut self, host: Host) {
        self.fallen_back.insert(self.nodes[&host].instance);
    }

    pub fn clock_jumped(&mut self, host: Host) {
        self.node(host).has_clock_jumped = true;
    }

    pub fn may_shed_xlogs(&mut self, host: Host) {
        self.node(host).may_shed_xlogs = true;
    }

    /// The twin acknowledges rows in the name of its original, which may not have them yet.
    pub fn copied(&mut self, original: Host) {
        self.count("a twin");
        self.may_rejoin_backwards(original);
    }

    /// Whether `status` has an alarm that only an operator can end, and which this run has given cause for.
    pub fn excuses(&self, status: &Status) -> bool {
        let has_gaps =
            self.nodes.values().any(|node| node.may_shed_xlogs) || !self.fallen_back.is_empty();
        let has_wrong_times = |fork: ForkPoint| {
            let author = status.replication.0.get(&fork.origin).map(|member| member.uuid);
            self.nodes.values().any(|node| Some(node.instance) == author && node.has_clock_jumped)
        };
        let is_anonymous = status.id == Some(ReplicaId::LOCAL);
        // The member that registered it has lost that row, and has written on without it.
        let is_disowned = self.scenario.is_impatient
            && !self.scenario.is_durable
            && status.ro_reason == Some(ReadOnlyReason::Removed);
        is_disowned
            || upstreams(status).any(|link| match link.status {
                // Nobody waits for an anonymous replica, and where the rows are gone their times are compared.
                LinkStatus::Diverged => {
                    self.scenario.is_impatient
                        || is_anonymous && !self.scenario.is_durable
                        || has_gaps && link.position.is_some_and(has_wrong_times)
                }
                LinkStatus::Loading if is_anonymous && !self.scenario.is_durable => {
                    link.message.is_some()
                }
                LinkStatus::Loading => {
                    has_gaps && !self.scenario.is_synchronous() && link.remedy.is_some()
                }
                _ => false,
            })
    }
}

/// These see what passes inside a node.
impl Checks {
    pub fn store_is_told(&mut self, host: Host, input: &txn::Input) {
        match input {
            txn::Input::Open(open) => {
                self.is_delicate = true;
                if open.is_founder {
                    let first = *self.founder.get_or_insert(host);
                    assert_eq!(first, host, "two nodes have founded a replica set");
                }
                let node = self.node(host);
                (node.may_fall_back, node.is_rejoining) = (false, false);
            }
            txn::Input::WriteFailed(_) => {
                self.count("a failed write");
                assert!(
                    self.coverage["a failed write"] < MAX_FAILED_WRITES,
                    "{host} retries without a pause"
                );
            }
            _ => {}
        }
    }

    pub fn store_is_asked(&mut self, host: Host, question: &Question, env: &dyn Environment) {
        self.is_delicate |= !matches!(question, Question::CheckPeer(..));
        match question {
            Question::Freeze => {
                self.node(host).is_rejoining = true;
                // Its source takes it to be at the end of the join, even if it dies before that is on its disk.
                self.may_rejoin_backwards(host);
            }
            Question::Thaw(replacement) => {
                self.node(host).is_rejoining = false;
                if replacement.is_some() {
                    self.count("a rejoin");
                    let folders = rejoin::unacknowledged(env.directory().unwrap()).unwrap();
                    let node = self.node(host);
                    (node.rejoins, node.may_shed_xlogs) = (node.rejoins + 1, true);
                    assert!(folders.len() >= node.rejoins, "{host} has not kept its old files");
                }
            }
            _ => {}
        }
    }

    pub fn logged(&mut self, host: Host, position: &Vclock) {
        let node = self.node(host);
        let (before, has_right) = (&node.logged, node.may_fall_back || node.is_rejoining);
        assert!(
            has_right || position.reaches(before),
            "{host} was at {before}, and is at {position}"
        );
        node.logged.clone_from(position);
    }

    pub fn appending(&mut self, host: Host, rows: &[u8]) {
        let rows = proto::Rows::of_block(rows.to_vec()).unwrap();
        self.model.note(&rows, &self.nodes[&host].logged);
        for row in rows.iter() {
            let place @ (origin, lsn) = (row.header.origin, row.header.lsn);
            let (stamp, known) = (Stamp::of(row), self.history.entry(place).or_default());
            if origin != ReplicaId::LOCAL && known.iter().all(|other| other.check(&stamp).is_err())
            {
                known.push(stamp);
                if known.len() > 1 {
                    self.reused(host, place);
                }
            }
            if let Ok(Dml { space: SHARED, write: Write::Insert { tuple } }) =
                Dml::decode(row.header.kind, row.body)
            {
                let (_, key): (u64, Key) = msgpack::deserialize(&tuple).unwrap();
                let sent = self.sent.get_mut(&key).expect("a client has sent it");
                let is_former_master = sent.place.is_none() && self.nodes[&host].is_former_master;
                assert!(!is_former_master, "{host} is a former master, and has taken a write");
                let first = *sent.place.get_or_insert(place);
                assert_eq!(first, (origin, lsn), "{key:?} has two places in the log");
            }
        }
    }

    /// Only a master that goes back to an earlier position can cross a write that all had seen.
    pub fn doubted(&mut self, host: Host, doubts: &Doubts) {
        if doubts.too_late > 0 {
            self.count("a row that came too late");
            assert!(!self.fallen_back.is_empty(), "{host} has dropped a version too early");
            self.has_doubts = true;
        }
    }

    /// An LSN may go to a second row only if no node has the first.
    fn reused(&mut self, host: Host, (origin, lsn): (ReplicaId, Lsn)) {
        self.count("an LSN that was given again");
        let is_member = |host: &Host| matches!(self.scenario.role(*host), Role::Founding);
        let mut holders = self.nodes.iter().filter(|(other, node)| {
            is_member(other)
                && !node.may_fall_back
                && !node.is_rejoining
                && node.logged.get(origin) >= lsn
        });
        if let Some((holder, _)) = holders.next().filter(|_| !self.scenario.is_impatient) {
            panic!("{host} logs a row as {origin}:{lsn}, where {holder} has another");
        }
    }

    pub fn announced(&mut self, host: Host, said: &Announcement, database: &Database) {
        let term = said.vote.term;
        self.is_delicate |= !self.leaders.contains_key(&term) && said.vote.candidate.is_some();
        if said.role != RaftRole::Leader {
            return;
        }
        if self.leaders.last_key_value().is_none_or(|(newest, _)| *newest < term) {
            self.count("an election");
            let (held, confirmed) = (database.vclock(Visibility::Latest), &self.confirmed);
            assert!(
                held.covers(confirmed),
                "{host} leads at {held}, after {confirmed} was confirmed"
            );
        }
        assert_eq!(*self.leaders.entry(term).or_insert(host), host, "term {term} has two leaders");
    }

    pub fn committed_members(&mut self, membership: &Membership) {
        for master in &membership.former_masters {
            if self.former_masters.insert(*master) {
                self.count("a former master");
            }
        }
    }

    pub fn is_followed(&mut self, host: Host, follower: InstanceUuid, now: Instant) {
        let anonymous = self.nodes[&self.scenario.host_with(Role::Anonymous)].instance;
        let node = self.node(host);
        if node.followers.insert(follower) && follower == anonymous {
            node.unstored_follower = Some((follower, now));
        }
        node.unstored_follower.take_if(|(_, since)| now - *since > Duration::from_secs(1));
    }

    pub fn relay_ended(&mut self, host: Host, follower: InstanceUuid, error: Option<&Error>) {
        match error {
            Some(error) if error.code == Code::XLOG_GAP => {
                self.count("a gap");
                let node = &self.nodes[&host];
                let is_owed =
                    node.followers.contains(&follower) && !self.fallen_back.contains(&follower);
                let has_right = node.may_shed_xlogs || self.fallen_back.contains(&node.instance);
                assert!(
                    !is_owed || has_right,
                    "{host} has not kept the xlogs of {follower}: {error}"
                );
            }
            Some(error) if error.code == Code::SPLIT_BRAIN => self.count("a divergence"),
            _ => {}
        }
    }
}

/// These see what the clients are told.
impl Checks {
    pub fn sent(&mut self, server: Host, space: SpaceId, keys: &[Key]) {
        for key in keys {
            let partner = keys.iter().find(|other| *other != key).copied();
            let (fate, place) = (Fate::Unknown, None);
            self.sent.insert(
                *key,
                Sent { server, space, partner, fate, place, may_be_lost: false, is_seen: false },
            );
        }
    }

    pub fn written(&mut self, keys: &[Key]) {
        self.count("an acknowledged write");
        for key in keys {
            let sent = self.sent.get_mut(key).expect("a client has sent it");
            sent.fate = Fate::Acknowledged;
            let Sent { server, space, place, .. } = *sent;
            if space == LOCAL {
                continue;
            }
            assert!(!self.is_twin(server), "a twin has taken a write");
            if let Some((origin, lsn)) = place.filter(|_| self.scenario.is_synchronous()) {
                self.check_quorum(*key);
                self.confirmed.set(origin, lsn.max(self.confirmed.get(origin)));
            }
        }
    }

    pub fn refused(&mut self, keys: &[Key]) {
        self.count("a refused write");
        for key in keys {
            let sent = self.sent.get_mut(key).expect("a client has sent it");
            assert!(!sent.is_seen, "{key:?} is refused, and a reader has seen it");
            sent.fate = Fate::Refused;
        }
    }

    pub fn acknowledged(&self) -> BTreeSet<Key> {
        let is_due = |sent: &Sent| sent.space == SHARED && sent.fate == Fate::Acknowledged;
        self.sent.iter().filter(|(_, sent)| is_due(sent)).map(|(key, _)| *key).collect()
    }

    fn check_quorum(&self, key: Key) {
        let (origin, lsn) = self.sent[&key].place.expect("it has been logged");
        let members =
            self.nodes.iter().filter(|(host, _)| self.scenario.role(**host) != Role::Anonymous);
        let holders = members.filter(|(_, node)| node.logged.get(origin) >= lsn).count();
        assert!(
            holders >= self.scenario.quorum(),
            "{key:?} is confirmed, and only {holders} have it"
        );
    }

    pub fn read(&mut self, server: Host, rows: &Rows, due: &BTreeSet<Key>) {
        self.count(if due.is_empty() { "a plain read" } else { "a linearizable read" });
        let keys = BTreeSet::from_iter(rows.iter().map(|(_, key)| *key));
        let missing = Vec::from_iter(due.difference(&keys));
        assert!(missing.is_empty(), "a linearizable read on {server} lacks {missing:?}");
        self.check_shown(server, &keys);
        for key in keys {
            let sent = self.sent.get_mut(&key).expect("a client has sent it");
            if !std::mem::replace(&mut sent.is_seen, true) && self.scenario.is_synchronous() {
                self.check_quorum(key);
            }
        }
    }

    fn check_shown(&self, host: Host, keys: &BTreeSet<Key>) {
        for key in keys {
            let Sent { partner, fate, .. } = self.sent[key];
            assert_ne!(fate, Fate::Refused, "{host} shows {key:?}, which was refused");
            assert!(
                partner.is_none_or(|it| keys.contains(&it)),
                "{host} shows {key:?} without {partner:?}"
            );
        }
    }

    /// If the nodes have not converged, they wait for an operator, who must find each write on one of them.
    pub fn ended(&mut self, nodes: &[Survivor], has_converged: bool) {
        for (a, b) in nodes.iter().tuple_combinations() {
            let [ours, theirs] =
                [a, b].map(|node| node.database.vclock(Visibility::Latest).replicated());
            if ours == theirs && !a.is_alarmed && !b.is_alarmed {
                let crossed = (!self.has_doubts).then_some(CROSSED);
                for space in [SHARED, system::CLUSTER, system::INDEX].into_iter().chain(crossed) {
                    let is_same = tuples(a.database, space).eq(tuples(b.database, space));
                    assert!(
                        is_same,
                        "{} and {} differ in space {space}, and no link says so",
                        a.host, b.host
                    );
                }
            }
        }
        let journal = |node: &Survivor| node.disk.read(&Path::new(DATA_DIR).join(conflicts::NAME));
        let journals =
            String::from_utf8_lossy(&nodes.iter().flat_map(journal).concat()).into_owned();
        let held = BTreeMap::from_iter(nodes.iter().map(|node| (node.host, self.keys_of(node))));
        // If two leaders in a row fail early, a plain read may have shown a write that is then undone.
        let is_due =
            |sent: &Sent| sent.fate == Fate::Acknowledged || sent.is_seen && self.leaders.len() < 3;
        for (key, sent) in self.sent.iter().filter(|(_, sent)| is_due(sent) && !sent.may_be_lost) {
            let lacking = Vec::from_iter(held.keys().filter(|host| !held[host].contains(key)));
            let is_kept = match sent.space {
                LOCAL => !lacking.contains(&&sent.server),
                CONTESTED if journals.contains(&format!(", {}]", key.0)) => true,
                _ => lacking.is_empty() || !has_converged && lacking.len() < held.len(),
            };
            assert!(is_kept, "{lacking:?} have lost {key:?} of space {}", sent.space);
        }
        if has_converged {
            self.count("a run that converged");
            self.check_crossed(nodes);
        }
        if journals.contains("overridden") {
            self.count("an overridden write");
        }
        if !journals.is_empty() {
            self.count("a conflict");
        }
    }

    fn check_crossed(&mut self, nodes: &[Survivor]) {
        if self.has_doubts || self.model.is_forked {
            return;
        }
        for Survivor { host, database, .. } in nodes {
            let expected = self.model.rows_at(database.vclock(Visibility::Latest));
            assert_eq!(
                model::rows_of(database),
                expected,
                "{host} differs from one node that runs all writes"
            );
            *self.coverage.entry("a crossed space that matches the model").or_default() +=
                u64::from(!expected.is_empty());
        }
    }

    fn keys_of(&self, Survivor { host, database, .. }: &Survivor) -> BTreeSet<Key> {
        for space in database.spaces().filter(|space| space.def.id == SHARED) {
            let is_whole = space.indexes().iter().all(|index| index.entries.len() == space.len());
            assert!(is_whole, "an index of {host} lacks tuples");
        }
        let rows = [SHARED, LOCAL, CONTESTED].into_iter().flat_map(|space| tuples(database, space));
        let keys = rows.map(|row| msgpack::deserialize::<(u64, Key)>(row).unwrap().1).collect();
        self.check_shown(*host, &keys);
        keys
    }
}

fn tuples(database: &Database, id: SpaceId) -> impl Iterator<Item = &[u8]> {
    let space = database.spaces().find(|space| space.def.id == id).expect("the schema has it");
    space.tuples().map(|tuple| tuple.bytes())
}
