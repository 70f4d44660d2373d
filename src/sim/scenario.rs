//! What a seed chooses before its run: the nodes, their options, and the kinds of fault.

use std::fmt;
use std::time::Duration;

use super::agenda::{Agenda, MICROSECOND, MILLISECOND};
use super::faults::Fault;
use crate::config::{Address, Config, Endpoint};

/// A machine, which is also the port that its node listens on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(pub u16);

impl Host {
    /// No fault touches this machine or its links.
    pub const CLIENTS: Self = Self(0);

    pub fn address(self) -> String {
        format!("admin:secret@{}", self.0)
    }

    pub fn at(address: &Address) -> Self {
        let Endpoint::Tcp { port, .. } = address.endpoint else { panic!("{address} has no port") };
        Self(port)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {}", self.0)
    }
}

/// Who writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writers {
    /// The others are `read_only`, until the operator makes one of them the master.
    OneMaster,
    AllMasters,
    /// The first node owns the synchronous queue, and there are no elections.
    QueueOwner,
    ElectedLeader,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Founding,
    /// It becomes a member while the faults go on.
    Latecomer,
    Anonymous,
    /// It runs from a copy of a member's directory.
    Twin,
}

#[derive(Debug, Clone)]
pub struct Scenario {
    pub writers: Writers,
    /// The first so many hosts found the replica set. The next three have the other roles.
    pub size: u16,
    pub has_latecomer: bool,
    pub has_anonymous: bool,
    /// Otherwise `wal_mode` is `write`.
    pub is_durable: bool,
    /// No xlog is kept for replicas, so they must rejoin.
    pub retains_nothing: bool,
    /// A node that restarts writes without waiting for its peers, and so may fork.
    pub is_impatient: bool,
    /// Masters insert the same keys. The duplicates are skipped, unless they converge.
    pub has_conflicts: bool,
    pub resolves_conflicts: bool,
    pub has_unique_tags: bool,
    pub has_faults_at_birth: bool,
    /// Each run has only some kinds, since some hide others.
    pub faults: Vec<Fault>,
    pub max_latency: Duration,
    pub max_write_time: Duration,
    pub window: usize,
    wal_max_size: usize,
    fencing: &'static str,
}

impl Scenario {
    pub fn choose(agenda: &mut Agenda) -> Self {
        use Writers::*;
        let writers = agenda.pick(&[
            OneMaster,
            AllMasters,
            AllMasters,
            QueueOwner,
            ElectedLeader,
            ElectedLeader,
        ]);
        let size = match writers {
            ElectedLeader => agenda.pick(&[3, 3, 3, 3, 4, 5]),
            _ => agenda.pick(&[2, 2, 3, 3, 3]),
        };
        let is_durable = matches!(writers, QueueOwner | ElectedLeader) || !agenda.one_in(3);
        let has_conflicts = writers == AllMasters && is_durable && !agenda.one_in(3);
        let resolves_conflicts = has_conflicts && agenda.one_in(2);
        let mut scenario = Self {
            writers,
            size,
            has_latecomer: agenda.one_in(4),
            has_anonymous: agenda.one_in(6),
            is_durable,
            retains_nothing: agenda.one_in(4),
            is_impatient: !is_durable && writers == AllMasters && agenda.one_in(2),
            has_conflicts,
            resolves_conflicts,
            has_unique_tags: resolves_conflicts && agenda.one_in(2),
            has_faults_at_birth: agenda.one_in(4),
            faults: Vec::new(),
            max_latency: agenda.pick(&[200 * MICROSECOND, 5 * MILLISECOND, 150 * MILLISECOND]),
            max_write_time: agenda.pick(&[200 * MICROSECOND, 20 * MILLISECOND]),
            window: agenda.pick(&[4 << 10, 1 << 20, 1 << 20]),
            wal_max_size: agenda.pick(&[300, 2000, 20_000]),
            fencing: agenda.pick(&["soft", "soft", "strict", "off"]),
        };
        while scenario.faults.is_empty() {
            let fitting = Fault::ALL.into_iter().filter(|fault| fault.fits(&scenario));
            scenario.faults = fitting.filter(|_| agenda.one_in(2)).collect();
        }
        if scenario.is_impatient {
            // A fork takes a power cut at the right time, so half of the faults are power cuts.
            scenario.faults.extend(vec![Fault::PowerCut; scenario.faults.len()]);
        }
        scenario
    }

    pub fn is_synchronous(&self) -> bool {
        matches!(self.writers, Writers::QueueOwner | Writers::ElectedLeader)
    }

    /// A latecomer can only raise it.
    pub fn quorum(&self) -> usize {
        usize::from(self.size / 2 + 1)
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> + use<> {
        (1..=self.size + 3).map(Host)
    }

    pub fn founders(&self) -> impl Iterator<Item = Host> + use<> {
        (1..=self.size).map(Host)
    }

    pub fn role(&self, host: Host) -> Role {
        match host.0.saturating_sub(self.size) {
            0 => Role::Founding,
            1 => Role::Latecomer,
            2 => Role::Anonymous,
            _ => Role::Twin,
        }
    }

    pub fn host_with(&self, role: Role) -> Host {
        self.hosts().find(|host| self.role(*host) == role).expect("each role has a host")
    }

    /// Gives what the file of `host` says, if it is to follow `peers`. Timeouts have their defaults.
    pub fn config(&self, host: Host, peers: &[Host]) -> Config {
        let (mut config, role) = (Config::default(), self.role(host));
        config.set_admin_password("secret");
        config.set_list("replication", peers.iter().map(|peer| peer.address())).unwrap();
        let mut set = |name, value: &str| config.set(name, value).unwrap();
        // With this, a second replica set would take the first one's rows, and so could not go unnoticed.
        set("replicaset_uuid", "00000000-0000-4000-8000-000000000001");
        set("wal_mode", if self.is_durable { "fsync" } else { "write" });
        set("wal_max_size", &self.wal_max_size.to_string());
        set("checkpoint_count", "1");
        // With any, its sessions answer reads themselves.
        set("io_threads", &(host.0 % 2).to_string());
        set("replication_skip_conflict", &self.has_conflicts.to_string());
        set("replication_resolve_conflict", &self.resolves_conflicts.to_string());
        if self.retains_nothing {
            set("replication_retention_size", "0");
        }
        if self.is_impatient && role == Role::Founding {
            set("replication_connect_quorum", "0");
            set("replication_connect_timeout", "1000");
        }
        match self.writers {
            _ if role == Role::Anonymous => set("replication_anon", "true"),
            Writers::OneMaster | Writers::QueueOwner if host != Host(1) && role != Role::Twin => {
                set("read_only", "true")
            }
            Writers::ElectedLeader => {
                // A member may be removed only once its last rows have spread, so that one writes none.
                let is_voter = host == Host(4) && role == Role::Founding
                    || role == Role::Latecomer && self.faults.contains(&Fault::Removal);
                set("election_mode", if is_voter { "voter" } else { "candidate" });
                set("election_fencing_mode", self.fencing);
            }
            _ => {}
        }
        config.complete().unwrap();
        config
    }
}
