//! What one node has said of itself, and the problems that show in that alone.

use std::time::Duration;

use itertools::Itertools;
use serde_json::Value as Json;

use super::member::{Vclock, vclock};
use crate::proto::status::{
    Comparison, DRIFT_REMEDY, Link, LinkStatus, Listen, Member, NodeState, ReadOnlyReason,
    ShardingRole, Status, StatusReport, Text,
};
use crate::proto::{InstanceUuid, ReplicaId, ReplicasetUuid};

/// A node that uses this much of its `memtx_memory` is reported.
const MAX_MEMORY_SHARE: f64 = 0.9;
/// Of the links that have failed in the same way, so many are named.
const MAX_NAMED: usize = 3;

#[derive(Clone)]
pub(crate) struct Answer {
    /// It is empty for a node that was not asked, and listens nowhere.
    pub address: String,
    pub info: Status,
    /// This is the `info` of a router or a storage, as vshard gives it. It is null if that is not known.
    pub vshard: Json,
    /// The node was not asked. A peer has this from its report, which lists only the members that it has links with.
    pub age: Option<Duration>,
}

impl Answer {
    pub fn of_report(report: &StatusReport) -> Option<Self> {
        let info = report.status()?;
        let address = info.listen.as_ref().and_then(Listen::first).unwrap_or_default();
        Some(Self { address, info, vshard: Json::Null, age: Some(report.age) })
    }

    pub fn was_asked(&self) -> bool {
        self.age.is_none()
    }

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
        self.leader().is_some()
            || self.info.ro_reason == Some(ReadOnlyReason::Election)
            || self.election_mode().is_some_and(|mode| mode != "off")
    }

    /// Tarantool does not tell its mode.
    pub(super) fn election_mode(&self) -> Option<&str> {
        Some(&self.info.election.as_ref()?.mode.as_ref()?.0)
    }

    pub(super) fn may_stand(&self) -> bool {
        self.info.election.as_ref().is_none_or(|election| election.may_stand != Some(false))
    }

    pub(super) fn memory_share(&self) -> Option<f64> {
        let memtx = &self.info.memtx;
        (memtx.limit > 0).then(|| memtx.used as f64 / memtx.limit as f64)
    }

    /// It is read-only, and has no link by which rows could come.
    pub(super) fn is_cut_off(&self) -> bool {
        let has_peers = self.members().count() > 1 || !self.was_asked();
        self.upstreams().next().is_none() && self.info.ro && has_peers
    }

    /// Gives its vclock, without the stray writes of a replica that they have stopped. No other member is to get those.
    pub(super) fn rows_to_get(&self) -> Vclock {
        let has_stopped = self.upstreams().any(|(_, link)| link.status == LinkStatus::Stopped);
        let mut rows = vclock(&self.info.vclock);
        rows.retain(|id, _| !(self.info.ro && has_stopped && self.info.id == Some(*id)));
        rows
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

    /// Gives the problems of its state and of its links, apart from the links to the members that are `down`.
    pub(super) fn link_problems(
        &self,
        title: &str,
        title_of: impl Fn(ReplicaId) -> String,
        down: &[ReplicaId],
    ) -> Vec<String> {
        let (info, mut problems) = (&self.info, Vec::new());
        if info.status != NodeState::Running || self.is_ailing() {
            let details =
                info.ro_details.as_ref().filter(|_| info.ro_reason.is_none() || self.is_ailing());
            let details = details.map_or(
                "it waits for its peers; bring them up, or take them off its replication".into(),
                Text::to_string,
            );
            let state = match info.status {
                NodeState::Loading => "is loading",
                NodeState::Stuck => "is stuck",
                _ => "takes no writes",
            };
            problems.push(format!("{title} {state}: {details}"));
        }
        // In a mesh, one bad row stops every link of a node.
        let mut failures = Vec::<(String, Vec<String>)>::new();
        for (id, link) in self.upstreams().filter(|(_, link)| !link.works()) {
            if link.status == LinkStatus::Disconnected && id.is_some_and(|id| down.contains(&id)) {
                continue;
            }
            let (failure, address) = (explain_failure(link), link.address());
            let peer = id.map_or(address.clone(), |id| format!("{} at {address}", title_of(id)));
            match failures.iter_mut().find(|(known, _)| *known == failure) {
                Some((_, peers)) => peers.push(peer),
                None => failures.push((failure, vec![peer])),
            }
        }
        for (failure, peers) in failures {
            let more = peers.len().checked_sub(MAX_NAMED).filter(|more| *more > 0);
            let named = peers.iter().take(MAX_NAMED).cloned();
            let named = named.chain(more.map(|more| format!("{more} more"))).join(" or ");
            let links = if peers.len() == 1 { "its link is" } else { "each link is" };
            problems.push(format!("{title} does not follow {named}, {links} {failure}"));
        }
        if self.is_cut_off() {
            problems
                .push(format!("{title} follows nobody; run `lycosa set NODE replication=ADDRESS`"));
        }
        problems
    }

    pub(super) fn notes(&self, title: &str) -> Vec<String> {
        let (info, mut notes) = (&self.info, Vec::new());
        if let Some(role) =
            info.sharding.as_ref().filter(|_| self.vshard.is_null() && self.was_asked())
        {
            notes.push(format!(
                "{title} is a {role}, whose alerts are not known here; `lycosa shards` shows them"
            ));
        }
        if let count @ 1.. = info.conflicts.count {
            let journal = info.conflicts.journal.as_ref();
            let journal = journal.map(|path| format!("{path} on that node has each key, and "));
            notes.push(format!("{title} has met conflicts since its start ({count}); {}`lycosa diff` shows whether the nodes differ", journal.unwrap_or_default()));
        }
        if let count @ 1.. = info.convergence.unordered {
            notes.push(format!("{title} has applied rows without the versions that order them ({count}); raise replication_versions_size"));
        }
        notes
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
        if let Some(share) = self.memory_share().filter(|share| *share >= MAX_MEMORY_SHARE) {
            let consequence = match info.ro {
                true => {
                    "it could not take over the writes; raise that, or delete tuples on the node that writes"
                }
                false => "writes are refused; raise that, or delete tuples",
            };
            problems.push(format!(
                "{title} uses {:.0}% of its memtx_memory, past which {consequence}",
                100.0 * share
            ));
        }
        let Some(synchro) = &info.synchro else { return problems };
        let (voters, quorum) = (1 + self.follower_count(), synchro.quorum);
        if (self.owns_queue() || !info.ro && synchro.queue.len > 0) && voters < quorum {
            // A smaller quorum could elect two leaders.
            let otherwise =
                if self.has_elections() { "" } else { ", or lower replication_synchro_quorum" };
            problems.push(format!("{title} cannot confirm synchronous writes, with {voters} of a quorum of {quorum}; bring replicas back{otherwise}"));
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
            NodeState::Stuck => Role::Stuck,
            NodeState::Other(word) => Role::Other(word.clone()),
        }
    }
}

/// Gives the status of a link that does not work, with the cause and the remedy.
fn explain_failure(link: &Link) -> String {
    let cause = link.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
    let remedy = match (&link.remedy, &link.status) {
        // The message of a fork has the remedy in it.
        _ if link.position.is_some() => String::new(),
        (Some(remedy), _) => format!("; {remedy}"),
        (None, LinkStatus::Stopped) => "; that node's log has the whole message. Remove the cause, then set its replication anew".into(),
        (None, LinkStatus::Loading) => "; it is tried again until that cause is gone".into(),
        (None, _) => "; check that node, the network and the login, or take it off replication".into(),
    };
    format!("{}{cause}{remedy}", link.status)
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
        /// It serves no request, though its links work.
        Stuck = "stuck",
        /// It has no data yet.
        #[default]
        Loading = "loading",
        /// It follows without an id.
        Anonymous = "anonymous",
        /// It routes calls to storages.
        Router = "router",
    }
}
