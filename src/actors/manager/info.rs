//! `box.info`, in the shape that Tarantool gives it.

use std::collections::{BTreeMap, BTreeSet};

use actix::{Context, Handler};
use serde::Serialize;

use super::downstream::Follower;
use super::{DescribeUpstream, Phase, ReplicasetManager, Retained};
use crate::actors::meters::Meters;
use crate::proto::{
    Code, Error, ForkPoint, InstanceUuid, Lsn, ReplicaId, ReplicasetUuid, Term, Vclock, Version,
    vshard,
};
use crate::replication::consensus::ElectionState;
use crate::replication::links::{Link, LinkState};
use crate::replication::registration::Registration;
use crate::storage::files::conflicts;
use crate::storage::slab_memory;
use crate::txn::{self, StoreStatus};

#[derive(Serialize)]
pub struct Info<'a> {
    version: String,
    package: &'static str,
    id: Option<ReplicaId>,
    uuid: InstanceUuid,
    name: Option<String>,
    pid: u32,
    uptime: u64,
    listen: Listen,
    status: &'static str,
    ro: bool,
    ro_reason: Option<&'static str>,
    /// Why the node is read-only or still loading, in words. Not in Tarantool.
    ro_details: Option<String>,
    lsn: Lsn,
    signature: u64,
    vclock: Vclock,
    schema_version: u64,
    replicaset: Replicaset,
    /// Where clients of Tarantool 2 look for the same.
    cluster: Replicaset,
    replication: BTreeMap<ReplicaId, Replica>,
    /// The links that `replication` cannot show, as their peer's id is unknown. Not in Tarantool.
    replication_unidentified: Vec<Upstream>,
    replication_anon: Anonymous,
    election: Option<Election>,
    synchro: Option<Synchro>,
    /// This and the rest are not in Tarantool, or not in this shape.
    gc: Retained,
    conflicts: Conflicts,
    set_aside: SetAside,
    former_masters: &'a BTreeSet<InstanceUuid>,
    /// As text, since many clients have no integers of 64 bits.
    run: String,
    wal: Wal,
    memtx: Memtx,
    stat: &'a Meters,
    #[serde(skip_serializing_if = "Option::is_none")]
    sharding: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Listen {
    One(String),
    Many(Vec<String>),
    None,
}

#[derive(Serialize, Clone)]
struct Replicaset {
    uuid: Option<ReplicasetUuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}

#[derive(Serialize)]
struct Replica {
    id: ReplicaId,
    uuid: InstanceUuid,
    name: Option<String>,
    lsn: Lsn,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream: Option<Upstream>,
    #[serde(skip_serializing_if = "Option::is_none")]
    downstream: Option<Downstream>,
}

#[derive(Serialize)]
struct Upstream {
    status: &'static str,
    peer: String,
    /// Seconds since the peer last sent anything.
    idle: f64,
    /// Absent unless the link works: an old figure would look healthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    lag: Option<f64>,
    #[serde(flatten)]
    trouble: Option<LinkError>,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
enum Downstream {
    Follow { vclock: Vclock, idle: f64, lag: f64 },
    Stopped(LinkError),
    Diverged(LinkError),
}

#[derive(Serialize)]
struct LinkError {
    message: String,
    /// Of a divergence.
    #[serde(skip_serializing_if = "Option::is_none")]
    position: Option<ForkPoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<&'static str>,
}

impl From<&Error> for LinkError {
    fn from(error: &Error) -> Self {
        let position = ForkPoint::named_by(error);
        Self { message: error.to_string(), position, remedy: position.map(|_| ForkPoint::REMEDY) }
    }
}

/// An id of 0 stands for nobody, here and in the next.
#[derive(Serialize)]
struct Election {
    /// Not in Tarantool, nor is the next.
    mode: &'static str,
    /// Neither `read_only` nor its mode keeps it from leading.
    may_stand: bool,
    state: &'static str,
    term: Term,
    vote: ReplicaId,
    leader: ReplicaId,
    leader_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    leader_idle: Option<f64>,
}

#[derive(Serialize)]
struct Synchro {
    quorum: usize,
    queue: Queue,
}

#[derive(Serialize)]
struct Queue {
    owner: ReplicaId,
    term: Term,
    len: usize,
    size: usize,
    busy: bool,
    /// Not in Tarantool.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unclaimed: bool,
}

impl From<&txn::Synchro> for Synchro {
    fn from(synchro: &txn::Synchro) -> Self {
        let &txn::Synchro { quorum, owner, term, len, size, is_busy, is_unclaimed, .. } = synchro;
        let owner = owner.unwrap_or_default();
        Self {
            quorum,
            queue: Queue { owner, term, len, size, busy: is_busy, unclaimed: is_unclaimed },
        }
    }
}

#[derive(Serialize)]
struct Conflicts {
    /// Since the start.
    count: u64,
    journal: Option<String>,
}

/// What rejoins have left, and nobody has acknowledged.
#[derive(Serialize)]
struct SetAside {
    count: usize,
    folders: Vec<String>,
}

#[derive(Serialize)]
struct Anonymous {
    count: usize,
    /// In Tarantool, these take a call of their own.
    replicas: BTreeMap<InstanceUuid, Option<Downstream>>,
}

#[derive(Serialize)]
struct Wal {
    mode: &'static str,
    io: Option<&'static str>,
    queue_size: usize,
    /// The seconds for which a write has hung, or 0.
    stalled: f64,
}

#[derive(Serialize)]
struct Memtx {
    used: usize,
    limit: usize,
    slabs: usize,
}

impl ReplicasetManager {
    pub(super) fn info(&self, store: Option<StoreStatus>) -> Info<'_> {
        let id = self.own_id();
        let vclock = store.as_ref().map(|store| store.vclock.clone()).unwrap_or_default();
        let read_only = store.as_ref().and_then(|store| store.read_only.as_ref());
        let (activity, wal_io) = match &self.phase {
            Phase::Loading { activity, .. } => (Some(activity.clone()), None),
            Phase::Running { wal_io } => (None, Some(*wal_io)),
            Phase::Stopping => (None, None),
        };
        let replicaset = Replicaset {
            uuid: self.membership.replicaset,
            name: self.membership.replicaset_name.clone(),
        };
        let (replication, replication_unidentified) = self.replicas(&vclock);
        let anonymous: BTreeMap<_, _> = self
            .anonymous_followers()
            .map(|(uuid, follower)| (*uuid, downstream(follower)))
            .collect();
        // Deleting a folder acknowledges it too.
        let folders = self.set_aside.iter().filter(|folder| folder.exists());
        let folders = Vec::from_iter(folders.map(|folder| folder.display().to_string()));
        Info {
            version: format!("{}-lycosa-{}", Version::OURS, env!("CARGO_PKG_VERSION")),
            package: "lycosa",
            id: id.or((self.registration != Registration::Member).then_some(ReplicaId::LOCAL)),
            uuid: self.core.instance,
            name: id.and_then(|id| self.membership.members[&id].name.clone()),
            pid: std::process::id(),
            uptime: self.started.elapsed().as_secs(),
            listen: match &self.listen[..] {
                [] => Listen::None,
                [only] => Listen::One(only.clone()),
                all => Listen::Many(all.to_vec()),
            },
            status: store
                .as_ref()
                .map_or("loading", |store| if store.is_orphan { "orphan" } else { "running" }),
            ro: store.is_none() || read_only.is_some(),
            ro_reason: read_only.map(|reason| reason.name()),
            ro_details: read_only.map(ToString::to_string).or(activity),
            lsn: id.map(|id| vclock.get(id)).unwrap_or_default(),
            signature: vclock.signature(),
            vclock,
            schema_version: store.as_ref().map_or(0, |store| store.schema_version),
            cluster: Replicaset { name: None, ..replicaset },
            replicaset,
            replication,
            replication_unidentified,
            replication_anon: Anonymous { count: anonymous.len(), replicas: anonymous },
            election: store.as_ref().map(|store| self.election(store.synchro.election_state)),
            synchro: store.as_ref().map(|store| Synchro::from(&store.synchro)),
            gc: self.retained.clone(),
            conflicts: Conflicts {
                count: store.as_ref().map_or(0, |store| store.conflicts),
                journal: self
                    .core
                    .directory
                    .as_ref()
                    .map(|directory| directory.path().join(conflicts::NAME).display().to_string()),
            },
            set_aside: SetAside { count: folders.len(), folders },
            former_masters: &self.membership.former_masters,
            run: self.core.run.0.to_string(),
            wal: Wal {
                mode: self.core.config().wal_mode_name(),
                io: wal_io,
                queue_size: store.as_ref().map_or(0, |store| store.unwritten),
                stalled: self.core.meters.wal_busy.stall().unwrap_or_default().as_secs_f64(),
            },
            memtx: Memtx {
                used: store.as_ref().map_or(0, |store| store.memory),
                limit: store.map_or(0, |store| store.memory_limit),
                slabs: slab_memory(),
            },
            stat: &self.core.meters,
            sharding: self.core.config().sharding_role(),
        }
    }

    fn election(&self, ElectionState { vote, role, leader }: ElectionState) -> Election {
        let member = leader.and_then(|id| self.membership.members.get(&id));
        let link = self.links.iter().find(|link| leader.is_some() && link.peer_id == leader);
        let own = (leader.is_some() && leader == self.own_id()).then_some(0.0);
        Election {
            mode: self.core.config().election_mode.name(),
            may_stand: self.core.config().election_mode.may_lead() && !self.core.config().read_only,
            state: role.name(),
            term: vote.term,
            vote: vote.candidate.unwrap_or_default(),
            leader: leader.unwrap_or_default(),
            leader_name: member.and_then(|member| member.name.clone()),
            leader_idle: own.or(link.map(|link| self.upstream(link).idle)),
        }
    }

    fn replicas(&self, vclock: &Vclock) -> (BTreeMap<ReplicaId, Replica>, Vec<Upstream>) {
        let replica = |id, uuid, name| {
            let downstream = self.followers.get(&uuid).and_then(downstream);
            Replica { id, uuid, name, lsn: vclock.get(id), upstream: None, downstream }
        };
        let members = self.membership.members.iter();
        let mut replicas: BTreeMap<_, _> = members
            .map(|(id, member)| (*id, replica(*id, member.uuid, member.name.clone())))
            .collect();
        let mut unidentified = Vec::new();
        let mut links: Vec<_> = self
            .links
            .iter()
            .filter(|link| !matches!(link.state, LinkState::Own | LinkState::Duplicate))
            .collect();
        // Of two addresses that have led to one peer, the one that works is shown under its id.
        links.sort_by_key(|link| link.state.error().is_some());
        for link in links {
            // The row that registers a peer may be the very one that this node still lacks.
            let known = link
                .peer
                .and_then(|uuid| Some((self.membership.id_of(uuid).or(link.peer_id)?, uuid)))
                .filter(|(id, _)| *id != ReplicaId::LOCAL);
            let entry = known
                .map(|(id, uuid)| replicas.entry(id).or_insert_with(|| replica(id, uuid, None)));
            match entry.filter(|entry| Some(entry.uuid) == link.peer && entry.upstream.is_none()) {
                Some(entry) => entry.upstream = Some(self.upstream(link)),
                None => unidentified.push(self.upstream(link)),
            }
        }
        (replicas, unidentified)
    }

    fn upstream(&self, link: &Link) -> Upstream {
        let progress = self
            .applier_handles
            .get(&link.id)
            .map(|leader| leader.upstream.borrow().clone())
            .unwrap_or_default();
        Upstream {
            status: link.state.name(),
            peer: link.address.to_string(),
            idle: progress.heard.elapsed().as_secs_f64(),
            lag: progress.lag.filter(|_| link.state.error().is_none()).map(|lag| lag.as_secs_f64()),
            trouble: link.state.error().map(|error| match link.state {
                LinkState::Stopped(_) => LinkError {
                    remedy: Some("remove the cause, then run 'lycosa resume'"),
                    ..error.into()
                },
                _ if error.code == Code::XLOG_GAP => {
                    LinkError { remedy: Some(self.rejoin_state.remedy()), ..error.into() }
                }
                _ => error.into(),
            }),
        }
    }
}

impl Handler<DescribeUpstream> for ReplicasetManager {
    type Result = Option<vshard::Upstream>;

    fn handle(
        &mut self,
        DescribeUpstream(master): DescribeUpstream,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let links = self
            .links
            .iter()
            .filter(|link| !matches!(link.state, LinkState::Own | LinkState::Duplicate));
        let links = links.filter(|link| master.is_none() || link.peer == master);
        let Upstream { status, idle, lag, .. } =
            self.upstream(links.max_by_key(|link| link.state == LinkState::Follow)?);
        Some(vshard::Upstream { status: status.into(), idle, lag: lag.unwrap_or_default() })
    }
}

fn downstream(follower: &Follower) -> Option<Downstream> {
    match follower.relay.as_ref().and_then(|relay| relay.downstream.borrow().clone()) {
        Some(ack) => Some(Downstream::Follow {
            vclock: ack.vclock,
            idle: ack.heard.elapsed().as_secs_f64(),
            lag: ack.lag.as_secs_f64(),
        }),
        None => follower.error.as_ref().map(|error| match error.code {
            Code::SPLIT_BRAIN => Downstream::Diverged(error.into()),
            _ => Downstream::Stopped(error.into()),
        }),
    }
}
