//! The ReplicasetManager: owns the options, the membership, the links and the relays.

pub mod boot;
mod divergence;
mod downstream;
mod info;
mod messages;
mod options;
mod permit;
mod registration;
mod rejoin;
mod releases;
mod role;
mod twins;
mod upstream;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use actix::prelude::*;
use tokio::sync::{oneshot, watch};
use tracing::info;

use super::session::Responder;
use super::{Core, DeathGuard, Thread};
use crate::config::Config;
use crate::proto::{InstanceUuid, ReplicaId, Result, Vclock, msgpack};
use crate::replication::links::{LinkId, Links, Quorum};
use crate::replication::registration::Registration;
use crate::storage::files::divergences::Divergences;
use crate::storage::files::releases::Releases;
use crate::storage::schema::Membership;
use crate::txn::Claim;
use downstream::Follower;
use permit::Unchecked;
use rejoin::RejoinState;
use role::RoleMemory;
use upstream::{ApplierHandle, PendingCall};

pub use divergence::Resume;
pub use messages::*;
pub use rejoin::{Acknowledge, StartRejoin};

enum Phase {
    Loading { activity: String },
    Running { wal_io: &'static str },
    Stopping,
}

pub struct ReplicasetManager {
    core: Core,
    config: watch::Sender<Arc<Config>>,
    /// The addresses that the node is bound to.
    listen: Vec<String>,
    started: Instant,
    phase: Phase,
    membership: Membership,
    standing: watch::Sender<Standing>,

    links: Links,
    applier_handles: HashMap<LinkId, ApplierHandle>,
    /// All appliers share it.
    applier_thread: Thread,
    /// What the links must meet before the node stops being an orphan, while it is one.
    awaited_quorum: Option<Quorum>,
    /// See [`SubscribePermit::unsettled`].
    unsettled: HashMap<InstanceUuid, watch::Sender<()>>,
    pending_calls: Vec<PendingCall>,
    reports: watch::Sender<Report>,
    registration: Registration,
    /// The `box.cfg` call that waits for this node to get an id.
    awaiting_id: Option<Responder>,
    /// A position at which this node was a member. A peer that has come as far must know it.
    registered_by: Vclock,
    is_disowned: bool,
    has_asked_for_name: bool,
    role: RoleMemory,
    releases: Releases,
    /// What the Store has last been told with `TwinFound`.
    twin: Option<String>,

    divergences: Divergences,
    unchecked: HashMap<InstanceUuid, Unchecked>,
    rejoin_state: RejoinState,
    /// The folders that rejoins have left, and that nobody had acknowledged at the last look.
    set_aside: Vec<PathBuf>,
    retained: Retained,

    followers: BTreeMap<InstanceUuid, Follower>,
    awaiting_relays: Option<oneshot::Sender<Result<()>>>,
    _death_guard: DeathGuard,
}

impl ReplicasetManager {
    pub fn new(
        core: Core,
        config: watch::Sender<Arc<Config>>,
        listen: Vec<String>,
        standing: watch::Sender<Standing>,
        reports: watch::Sender<Report>,
        applier_thread: Thread,
    ) -> Self {
        Self {
            _death_guard: DeathGuard::new("ReplicasetManager", &core),
            role: RoleMemory::new(core.config().read_only),
            core,
            config,
            listen,
            started: Instant::now(),
            phase: Phase::Loading { activity: "starting".into() },
            membership: Membership::default(),
            standing,
            links: Links::default(),
            applier_handles: HashMap::new(),
            applier_thread,
            awaited_quorum: None,
            unsettled: HashMap::new(),
            pending_calls: Vec::new(),
            reports,
            registration: Registration::Member,
            awaiting_id: None,
            registered_by: Vclock::default(),
            is_disowned: false,
            has_asked_for_name: false,
            twin: None,
            releases: Releases::new(),
            set_aside: Vec::new(),
            divergences: Divergences::default(),
            unchecked: HashMap::new(),
            rejoin_state: RejoinState::default(),
            retained: Retained::default(),
            followers: BTreeMap::new(),
            awaiting_relays: None,
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
    }

    fn has_links(&self) -> bool {
        self.is_running() && !self.rejoin_state.is_under_way()
    }

    fn own_id(&self) -> Option<ReplicaId> {
        self.membership.id_of(self.core.instance)
    }
}

impl Actor for ReplicasetManager {
    type Context = Context<Self>;
}

impl Handler<Loading> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, Loading { activity, standing }: Loading, _: &mut Context<Self>) {
        self.reports.send_if_modified(|report| {
            std::mem::replace(&mut report.activity, activity.clone()) != activity
        });
        self.phase = Phase::Loading { activity };
        self.standing
            .send_modify(|old| *old = Standing { oldest_peer: old.oldest_peer, ..standing });
    }
}

impl Handler<StartReplication> for ReplicasetManager {
    type Result = ();

    fn handle(
        &mut self,
        StartReplication {
            membership,
            quorum,
            former_followers,
            divergences,
            wal_io,
            is_anonymous,
        }: StartReplication,
        ctx: &mut Context<Self>,
    ) {
        (self.phase, self.membership, self.awaited_quorum) =
            (Phase::Running { wal_io }, membership, quorum);
        (self.divergences, self.registered_by) = (divergences, self.core.position().vclock);
        if is_anonymous {
            self.registration = Registration::Anonymous;
        }
        self.unsettled =
            former_followers.into_iter().map(|peer| (peer, watch::Sender::new(()))).collect();
        self.await_followers(ctx);
        self.standing.send_modify(|standing| standing.recovering_to = Vclock::default());
        self.forget_departed_releases();
        self.find_set_aside();
        self.configure_links();
    }
}

impl Handler<StopReplication> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, _: StopReplication, _: &mut Context<Self>) {
        (self.phase, self.awaited_quorum) = (Phase::Stopping, None);
        self.rejoin_state = RejoinState::default();
        self.configure_links();
    }
}

impl Handler<MembershipChanged> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, MembershipChanged(new): MembershipChanged, _: &mut Context<Self>) {
        let old = &self.membership;
        for (id, member) in
            old.members.iter().filter(|(_, member)| new.id_of(member.uuid).is_none())
        {
            info!(%id, uuid = %member.uuid, "a member was removed");
            self.core.claim(Claim::Retract(member.uuid));
        }
        for (id, member) in
            new.members.iter().filter(|(_, member)| old.id_of(member.uuid).is_none())
        {
            info!(%id, uuid = %member.uuid, "a member was registered");
        }
        if old.id_of(self.core.instance) != new.id_of(self.core.instance) {
            self.registered_by = self.core.position().vclock;
        }
        self.change_divergences(|known| known.forget(|peer| new.id_of(peer).is_none()));
        self.unchecked.retain(|peer, _| new.id_of(*peer).is_some());
        self.membership = new;
        self.note_own_id();
        self.forget_departed_followers();
    }
}

impl Handler<Retained> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, retained: Retained, _: &mut Context<Self>) {
        self.standing.send_modify(|standing| standing.oldest_xlog = retained.vclock.clone());
        self.retained = retained;
    }
}

impl Handler<Describe> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, Describe { status, responder }: Describe, _: &mut Context<Self>) {
        responder.returns(Ok(Some(&msgpack::serialize(&self.info(status)))));
    }
}

#[cfg(feature = "http")]
impl Handler<EncodeInfo> for ReplicasetManager {
    type Result = Vec<u8>;

    fn handle(&mut self, EncodeInfo(status): EncodeInfo, _: &mut Context<Self>) -> Vec<u8> {
        msgpack::serialize(&self.info(status))
    }
}
