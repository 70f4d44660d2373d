//! What one node has said of itself, and the problems that show in that alone.

use itertools::Itertools;
use serde_json::Value as Json;

use crate::proto::status::{
    Comparison, DRIFT_REMEDY, Link, Member, NodeState, ReadOnlyReason, ShardingRole, Status, Text,
};
use crate::proto::{InstanceUuid, ReplicaId, ReplicasetUuid};

/// A node that uses this much of its `memtx_memory` is reported.
const MAX_MEMORY_SHARE: f64 = 0.9;

#[derive(Clone)]
pub(crate) struct Answer {
    pub address: String,
    pub info: Status,
    /// This is the `info` of a router or a storage, as vshard gives it. It is null if that is not known.
    pub vshard: Json,
}

impl Answer {
    pub fn members(&self) -> impl Iterator<Item = &Member> + Clone {
        self.info.replication.0.values()
    }

    pub fn member(&self, id: ReplicaId) -> Option<&Member> {
        self.info.replication.0.get(&id)
    }

    /// Each link comes with the id of the member that it leads to, if that is known.
    pub fn upstreams(&self) -> impl Iterator<Item = (Option<ReplicaId>, &Link)> {
        let known =
            self.members().filter_map(|member| Some((Some(member.id), member.upstream.as_ref()?)));
        known.chain(self.info.replication_unidentified.iter().map(|link| (None, link)))
    }

    pub fn follower_count(&self) -> usize {
        self.members().filter(|member| member.downstream.as_ref().is_some_and(Link::works)).count()
    }

    pub fn replicaset(&self) -> Option<ReplicasetUuid> {
        self.info.replicaset.uuid.or(self.info.cluster.uuid)
    }

    /// Two answers with one UUID may come from twins.
    pub fn is_from_same_process(&self, Self { info: other, .. }: &Self) -> bool {
        (self.info.uuid, self.info.pid, &self.info.run) == (other.uuid, other.pid, &other.run)
    }

    #[cfg(feature = "cli")]
    pub fn is_lycosa(&self) -> bool {
        self.info.package.0 == "lycosa"
    }

    pub fn leader(&self) -> Option<ReplicaId> {
        self.info
            .election
            .as_ref()
            .map(|election| election.leader)
            .filter(|id| *id != ReplicaId::LOCAL)
    }

    pub fn queue_owner(&self) -> Option<ReplicaId> {
        self.info
            .synchro
            .as_ref()
            .map(|synchro| synchro.queue.owner)
            .filter(|id| *id != ReplicaId::LOCAL)
    }

    pub fn owns_queue(&self) -> bool {
        self.queue_owner().is_some_and(|owner| self.info.id == Some(owner))
    }

    pub fn has_elections(&self) -> bool {
        self.leader().is_some() || self.info.ro_reason == Some(ReadOnlyReason::Election)
    }

    pub fn keeps_no_log(&self) -> bool {
        self.info.wal.as_ref().is_some_and(|wal| wal.mode.0 == "none")
    }

    /// Whether this node's data says that another member has taken over the writes of `uuid`.
    pub fn is_former_master(&self, uuid: InstanceUuid) -> bool {
        self.info.former_masters.as_ref().is_some_and(|former| former.contains(&uuid))
    }

    /// Whether the node is read-only for another reason than its role.
    pub fn is_ailing(&self) -> bool {
        use ReadOnlyReason::{Anonymous, Config, Election, Synchro};
        !matches!(self.info.ro_reason, None | Some(Config | Election | Synchro | Anonymous))
    }

    /// Gives the problems of the node itself, apart from its role and its links.
    pub(super) fn ailments(&self, title: &str) -> Vec<String> {
        let (info, mut problems) = (&self.info, Vec::new());
        if let Some(cause) = &info.stat.wal_failure {
            problems.push(format!(
                "{title} has failed to write its log: {cause}; make room on its disk, or check that"
            ));
        }
        if let Some(wal) = info.wal.as_ref().filter(|wal| wal.stalled > 0.0) {
            problems.push(format!(
                "{title} has waited {:.0} s for a write to its log; check its disk",
                wal.stalled
            ));
        }
        if !info.set_aside.folders.is_empty() {
            let folders = info.set_aside.folders.iter().join(", ");
            problems.push(format!("{title} has rejoined, and has set its earlier data aside in {folders}; save the rows that you need with `lycosa export` of that folder, then run `lycosa acknowledge NODE`"));
        }
        if let Some(cause) = &info.stat.checkpoint_failure {
            problems.push(format!("{title} has failed to write a snapshot: {cause}; mend that, then run `lycosa checkpoint`"));
        }
        if let Some(cause) = &info.stat.credentials_failure {
            problems.push(format!("{title} cannot apply its option credentials: {cause}; mend that, then reload or restart it"));
        }
        let share = info.memtx.used as f64 / info.memtx.limit as f64;
        if info.memtx.limit > 0 && share >= MAX_MEMORY_SHARE {
            problems.push(format!("{title} uses {:.0}% of its memtx_memory, past which writes are refused; raise that, or delete tuples", 100.0 * share));
        }
        let Some(synchro) = &info.synchro else { return problems };
        let (voters, quorum) = (1 + self.follower_count(), synchro.quorum);
        if (self.owns_queue() || !info.ro && synchro.queue.len > 0) && voters < quorum {
            problems.push(format!("{title} cannot confirm synchronous writes, with {voters} of a quorum of {quorum}; bring replicas back, or lower replication_synchro_quorum"));
        }
        if !info.ro && synchro.queue.unclaimed {
            problems.push(format!("{title} refuses writes to synchronous spaces, since nobody owns their queue; run `lycosa promote`, or set election_mode"));
        }
        problems
    }

    /// Gives the problems that lie between the node and another member, and adds to `notes`. `title_of` names one.
    pub(super) fn disagreements(
        &self,
        title: &str,
        title_of: impl Fn(ReplicaId) -> String,
        notes: &mut Vec<String>,
    ) -> Vec<String> {
        let mut problems = Vec::new();
        for (member, found) in
            self.members().filter_map(|it| Some((it.id, it.comparison.as_ref()?)))
        {
            let Comparison { differences, space, key, message, has_doubts, .. } = found;
            if let Some(cause) = message {
                let failure = format!(
                    "{title} cannot compare its data with that of {}: {cause}",
                    title_of(member)
                );
                match has_doubts {
                    true => problems.push(format!("{failure}. Crossing writes may have left a difference; mend that, or run `lycosa diff`")),
                    false => notes.push(failure),
                }
            }
            let more = match differences {
                0 => continue,
                1 => String::new(),
                _ => format!(", and in at least {} more", differences - 1),
            };
            let space = space.clone().unwrap_or_default();
            let key = key.as_ref().map_or("one key".into(), |key| format!("key {key}"));
            problems.push(format!(
                "{title} and {} differ in {key} of space \"{space}\"{more}; {DRIFT_REMEDY}",
                title_of(member)
            ));
        }
        for (member, seconds) in &self.info.convergence.clocks_ahead.0 {
            problems.push(format!(
                "the clock of {} is {seconds:.0} s ahead of that of {title}, so crossing writes may be put in the wrong order; set both by NTP",
                title_of(*member)
            ));
        }
        problems
    }

    /// Gives the alerts of a router or a storage.
    pub(super) fn alerts(&self, title: &str) -> impl Iterator<Item = String> {
        let is_router = self.info.sharding == Some(ShardingRole::Router);
        self.vshard["alerts"].as_array().into_iter().flatten().filter_map(move |alert| {
            let remedy = match alert[0].as_str()? {
                // The storage's link has said so already.
                "UNREACHABLE_MASTER" if !is_router => return None,
                "UNREACHABLE_MASTER" | "UNREACHABLE_REPLICASET" => {
                    "start that set's master or switch to another, and check the addresses and logins in sharding"
                }
                "UNKNOWN_BUCKETS" => "a new cluster needs `lycosa shards --bootstrap`, and otherwise `lycosa shards` says why",
                _ => "`lycosa shards` shows the whole cluster",
            };
            Some(format!("{title} has an alert: {}; {remedy}", Text::of(alert[1].as_str()?)))
        })
    }

    pub(super) fn role(&self) -> Role {
        let info = &self.info;
        let is_leader = info.election.as_ref().is_some_and(|election| election.state.0 == "leader");
        match &info.status {
            NodeState::Running if info.sharding == Some(ShardingRole::Router) => Role::Router,
            NodeState::Running if info.id == Some(ReplicaId::LOCAL) => Role::Anonymous,
            NodeState::Running if !info.ro && is_leader => Role::Leader,
            NodeState::Running if !info.ro => Role::Master,
            NodeState::Running if self.has_elections() => Role::Follower,
            NodeState::Running => Role::Replica,
            NodeState::Loading => Role::Loading,
            NodeState::Orphan => Role::Orphan,
            NodeState::Other(word) => Role::Other(word.clone()),
        }
    }
}

crate::proto::status::words! {
    /// What a node does in its replica set.
    enum Role {
        /// It takes writes, without elections.
        Master = "master",
        /// It takes writes, having been elected.
        Leader = "leader",
        /// It is read-only, without elections.
        Replica = "replica",
        /// It is read-only, with elections.
        Follower = "follower",
        /// It has not caught up with its peers.
        Orphan = "orphan",
        /// It has no data yet.
        #[default]
        Loading = "loading",
        /// It follows without an id.
        Anonymous = "anonymous",
        /// It routes calls to storages.
        Router = "router",
    }
}
