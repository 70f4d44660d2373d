//! Putting the node's [`Status`] together.

use std::collections::BTreeMap;
use std::time::Instant;

use super::followers::Follower;
use super::{Phase, ReplicaSet};
use crate::config::ElectionMode;
use crate::consensus::ElectionState;
use crate::proto::status::{
    Anonymous, ById, ClusterFile, Conflicts, Election, Link, LinkStatus, Listen, Member, Memtx,
    NodeState, Replicaset, SetAside, Status, Text, Wal,
};
use crate::proto::{Code, Error, ForkPoint, InstanceUuid, ReplicaId, Version};
use crate::replication::links::{self, LinkState};
use crate::storage::files::conflicts;
use crate::storage::slab_memory;
use crate::txn::gate::ReadOnly;
use crate::txn::{Environment, StoreStatus};

impl ReplicaSet {
    /// `store` is `None` while the node loads.
    pub fn status(&self, store: Option<StoreStatus>, env: &dyn Environment) -> Status {
        let (node, resources, now) = (&self.node, env.resources(), env.now());
        let (is_loading, store) = (store.is_none(), store.unwrap_or_default());
        let (activity, wal_io) = match self.phase {
            Phase::Loading(_) => (Some(Text::of(&node.report.activity)), None),
            Phase::Running { wal_io } => (None, Some(Text::of(wal_io))),
            Phase::Stopping(_) => (None, None),
        };
        let (replication, replication_unidentified) = self.members(&store, env);
        let anonymous = self.followers.anonymous().map(|(uuid, follower)| {
            let peer = follower.relay.as_ref().map(|relay| Text::of(&relay.address));
            (*uuid, downstream(follower, now).map(|link| Link { peer, ..link }))
        });
        let anonymous = BTreeMap::from_iter(anonymous);
        // Deleting a folder acknowledges it too.
        let folders = self
            .rejoining
            .set_aside
            .iter()
            .filter(|folder| env.directory().is_ok_and(|it| it.has(folder)));
        let folders = Vec::from_iter(folders.map(|folder| Text::of(folder.display())));
        let replicaset = node.membership.replicaset;
        Status {
            version: Text(format!("{}-lycosa-{}", Version::OURS, env!("CARGO_PKG_VERSION"))),
            package: Text::of("lycosa"),
            id: node.id().or(node.is_anonymous().then_some(ReplicaId::LOCAL)),
            uuid: node.uuid,
            name: node.membership.name_of(node.uuid).map(Text::of),
            pid: std::process::id(),
            uptime: (now - node.started).as_secs(),
            listen: match &node.listen[..] {
                [] => None,
                [only] => Some(Listen::One(Text::of(only))),
                all => Some(Listen::Many(all.iter().map(Text::of).collect())),
            },
            status: match (is_loading, store.is_orphan) {
                (true, _) => NodeState::Loading,
                (false, true) => NodeState::Orphan,
                (false, false) => NodeState::Running,
            },
            ro: is_loading || store.read_only.is_some(),
            ro_reason: store.read_only.as_ref().map(|reason| reason.name()),
            ro_details: store.read_only.map(Text::of).or(activity),
            lsn: node.id().map(|id| store.vclock.get(id)).unwrap_or_default(),
            signature: store.vclock.signature(),
            vclock: store.vclock,
            schema_version: store.schema_version,
            cluster: Replicaset { uuid: replicaset, name: None },
            replicaset: Replicaset {
                uuid: replicaset,
                name: node.membership.replicaset_name.clone().map(Text),
            },
            replication,
            config: node
                .config
                .has_cluster_file()
                .then(|| ClusterFile { status: Text::of("ready") }),
            replication_unidentified,
            replication_anon: Anonymous { count: anonymous.len(), replicas: anonymous },
            election: (!is_loading).then(|| self.election(store.election_state, now)),
            synchro: (!is_loading).then_some(store.synchro),
            gc: node.retained.clone(),
            conflicts: Conflicts { count: store.conflicts, journal: journal(env) },
            convergence: store.convergence,
            set_aside: SetAside { count: folders.len(), folders },
            former_masters: Some(node.membership.former_masters.clone()),
            run: Text::of(resources.run.0),
            wal: Some(Wal {
                mode: Text::of(node.config.wal_mode_name()),
                io: wal_io,
                queue_size: store.unwritten,
                stalled: resources.meters.wal_busy.stall(now).unwrap_or_default().as_secs_f64(),
            }),
            memtx: Memtx { used: store.memory, limit: store.memory_limit, slabs: slab_memory() },
            stat: resources.meters.counts(),
            sharding: node.config.sharding_role(),
        }
    }

    /// Gives the link to `master`, or if that is not known, the best link.
    pub fn upstream_to(&self, master: Option<InstanceUuid>, now: Instant) -> Option<Link> {
        let links = self.upstreams.shown().filter(|link| master.is_none() || link.peer == master);
        Some(self.upstream(links.max_by_key(|link| link.state == LinkState::Follow)?, now))
    }

    fn election(
        &self,
        ElectionState { vote, role, leader }: ElectionState,
        now: Instant,
    ) -> Election {
        let (config, member) =
            (&self.node.config, leader.and_then(|id| self.node.membership.members.get(&id)));
        let link =
            self.upstreams.links.iter().find(|link| leader.is_some() && link.peer_id == leader);
        let own = (leader.is_some() && leader == self.node.id()).then_some(0.0);
        Election {
            mode: Some(Text::of(config.election_mode.name())),
            may_stand: Some(config.election_mode.may_lead() && !config.read_only),
            state: Text::of(role.name()),
            term: vote.term,
            vote: vote.candidate.unwrap_or_default(),
            leader: leader.unwrap_or_default(),
            leader_name: member.and_then(|member| member.name.clone()).map(Text),
            leader_idle: own.or_else(|| self.upstream(link?, now).idle),
        }
    }

    /// Also gives the links whose peers have no known id.
    fn members(&self, store: &StoreStatus, env: &dyn Environment) -> (ById<Member>, Vec<Link>) {
        let (membership, now) = (&self.node.membership, env.now());
        let comparisons = env.resources().comparisons.load();
        let member = |id, uuid| {
            let downstream =
                self.followers.peers.get(&uuid).and_then(|follower| downstream(follower, now));
            let name = membership.name_of(uuid).map(Text::of);
            let comparison = comparisons.get(&uuid).cloned();
            Member {
                id,
                uuid,
                name,
                lsn: store.vclock.get(id),
                upstream: None,
                downstream,
                comparison,
            }
        };
        let mut members = BTreeMap::from_iter(
            membership.members.iter().map(|(id, it)| (*id, member(*id, it.uuid))),
        );
        let (mut unidentified, mut links) = (Vec::new(), Vec::from_iter(self.upstreams.shown()));
        // Of two addresses that have led to one peer, the one that works is shown under its id.
        links.sort_by_key(|link| link.state.error().is_some());
        for link in links {
            // The row that registers a peer may be the very one that this node still lacks.
            let known =
                link.peer.and_then(|uuid| Some((membership.id_of(uuid).or(link.peer_id)?, uuid)));
            let known = known.filter(|(id, _)| *id != ReplicaId::LOCAL);
            let entry =
                known.map(|(id, uuid)| members.entry(id).or_insert_with(|| member(id, uuid)));
            let mut upstream = self.upstream(link, now);
            if let LinkState::Stopped(error) = &link.state {
                upstream.remedy = Some(Text(remedy_for_stop(error, store, env)));
            }
            match entry.filter(|entry| Some(entry.uuid) == link.peer && entry.upstream.is_none()) {
                Some(entry) => entry.upstream = Some(upstream),
                None => unidentified.push(upstream),
            }
        }
        (ById(members), unidentified)
    }

    fn upstream(&self, link: &links::Link, now: Instant) -> Link {
        let progress = self.upstreams.appliers.get(&link.id).map(|applier| applier.progress.get());
        let details = match &link.state {
            LinkState::Stopped(error) => {
                Link { summary: Some(Text(error.without_tuples())), ..failed(error) }
            }
            state => match state.error() {
                Some(error) if error.code == Code::XLOG_GAP => {
                    Link { remedy: Some(Text::of(self.rejoining.remedy())), ..failed(error) }
                }
                Some(error) => failed(error),
                None => Link {
                    lag: progress.and_then(|it| it.lag).map(|lag| lag.as_secs_f64()),
                    ..Link::default()
                },
            },
        };
        let idle = progress.map_or(0.0, |progress| (now - progress.heard).as_secs_f64());
        Link {
            status: link.state.status(),
            peer: Some(Text::of(&link.address)),
            idle: Some(idle),
            ..details
        }
    }
}

fn journal(env: &dyn Environment) -> Option<Text> {
    env.directory().ok().map(|it| Text::of(it.path().join(conflicts::NAME).display()))
}

/// Some readers are shown no tuple, so this says where a duplicate key can be found.
fn remedy_for_stop(error: &Error, store: &StoreStatus, env: &dyn Environment) -> String {
    if error.code != Code::TUPLE_FOUND {
        return "remove the cause, then run `lycosa resume`".into();
    }
    let place = match journal(env).filter(|_| store.conflicts > 0) {
        Some(journal) => format!("the last \"stopped\" line of {journal}"),
        None => "the log".into(),
    };
    let config = env.config();
    // A rejoin would take from a master the writes that only it has.
    let is_master = !config.read_only && config.election_mode == ElectionMode::Off;
    let delete = "its own tuple there with `lycosa delete`, run `lycosa resume`, and since the delete replicates, write the right tuple again";
    let cure = match store.read_only {
        None => format!("Remove {delete}"),
        Some(ReadOnly::Orphan) if is_master => format!(
            "Let that orphan write for now with `lycosa set NODE replication_connect_quorum=0`. Then remove {delete}"
        ),
        Some(_) => {
            "It is read-only, so run `lycosa rejoin` there, which sets its own data aside".into()
        }
    };
    format!("the key is in {place} on that node, with both tuples. {cure}")
}

fn failed(error: &Error) -> Link {
    let position = ForkPoint::named_by(error);
    let remedy = position.map(|_| Text::of(ForkPoint::REMEDY));
    let is_system = matches!(error.code, Code::SYSTEM | Code::NO_CONNECTION);
    let system_message = is_system.then(|| Text::of(error));
    Link { message: Some(Text::of(error)), system_message, position, remedy, ..Link::default() }
}

fn downstream(follower: &Follower, now: Instant) -> Option<Link> {
    let Some(progress) = follower.relay.as_ref().and_then(|relay| relay.progress.get()) else {
        let Some(error) = &follower.error else {
            // Scripts read a new member's `downstream.status` with no test, since Tarantool has one by then.
            return (follower.relay.is_some() || follower.has_joined).then(Link::default);
        };
        let status = if error.code == Code::SPLIT_BRAIN {
            LinkStatus::Diverged
        } else {
            LinkStatus::Stopped
        };
        return Some(Link { status, ..failed(error) });
    };
    Some(Link {
        status: LinkStatus::Follow,
        vclock: Some(progress.vclock),
        idle: Some((now - progress.heard).as_secs_f64()),
        lag: Some(progress.lag.as_secs_f64()),
        ..Link::default()
    })
}
