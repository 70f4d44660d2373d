//! The ReplicasetManager: owns the options, the membership, the links and the relays.

pub mod boot;
mod downstream;
mod enrolment;
mod info;
mod messages;
mod upstream;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use actix::prelude::*;
use tokio::sync::{oneshot, watch};
use tracing::{error, info};

use super::checkpointer::Reschedule;
use super::session::Responder;
use super::store::OptionsChanged;
use super::{Core, Thread, Vital};
use crate::config::Config;

use crate::proto::{InstanceUuid, Vclock, msgpack};
use crate::replication::enrolment::Enrolment;
use crate::replication::links::{LinkId, Links, Quorum};
use crate::storage::schema::Membership;
use downstream::Follower;
use upstream::{Leader, PendingCall};

pub use messages::*;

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
    leaders: HashMap<LinkId, Leader>,
    /// All appliers share it.
    applier_thread: Thread,
    /// What the links must meet before the node stops being an orphan, while it is one.
    awaited_quorum: Option<Quorum>,
    /// See [`Clearance::unsettled`].
    unsettled: HashMap<InstanceUuid, watch::Sender<()>>,
    pending_calls: Vec<PendingCall>,
    reports: watch::Sender<Report>,
    enrolment: Enrolment,
    /// The `box.cfg` call that waits for this node to get an id.
    awaiting_id: Option<Responder>,

    followers: BTreeMap<InstanceUuid, Follower>,
    awaiting_relays: Option<oneshot::Sender<()>>,
    _vital: Vital,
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
            _vital: Vital::new("ReplicasetManager", &core),
            core,
            config,
            listen,
            started: Instant::now(),
            phase: Phase::Loading { activity: "starting".into() },
            membership: Membership::default(),
            standing,
            links: Links::default(),
            leaders: HashMap::new(),
            applier_thread,
            awaited_quorum: None,
            unsettled: HashMap::new(),
            pending_calls: Vec::new(),
            reports,
            enrolment: Enrolment::Member,
            awaiting_id: None,
            followers: BTreeMap::new(),
            awaiting_relays: None,
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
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
        self.standing.send_replace(standing);
    }
}

impl Handler<StartReplication> for ReplicasetManager {
    type Result = ();

    fn handle(
        &mut self,
        StartReplication { membership, quorum, former_followers, wal_io, is_anonymous }: StartReplication,
        _: &mut Context<Self>,
    ) {
        (self.phase, self.membership, self.awaited_quorum) =
            (Phase::Running { wal_io }, membership, quorum);
        if is_anonymous {
            self.enrolment = Enrolment::Anonymous;
        }
        self.unsettled =
            former_followers.into_iter().map(|peer| (peer, watch::Sender::new(()))).collect();
        self.standing.send_modify(|standing| standing.recovering_to = Vclock::default());
        self.configure_links();
    }
}

impl Handler<StopReplication> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, _: StopReplication, _: &mut Context<Self>) {
        (self.phase, self.awaited_quorum) = (Phase::Stopping, None);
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
            match member.uuid == self.core.instance {
                true => error!(
                    "this node was deleted from _cluster and takes no more writes; empty its data directory to join again"
                ),
                false => info!(%id, uuid = %member.uuid, "a member was removed"),
            }
        }
        for (id, member) in
            new.members.iter().filter(|(_, member)| old.id_of(member.uuid).is_none())
        {
            info!(%id, uuid = %member.uuid, "a member was registered");
        }
        self.membership = new;
        self.note_own_id();
        self.forget_departed_followers();
    }
}

impl Handler<OldestXlog> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, OldestXlog(vclock): OldestXlog, _: &mut Context<Self>) {
        self.standing.send_modify(|standing| standing.oldest_xlog = vclock);
    }
}

impl Handler<Describe> for ReplicasetManager {
    type Result = ();

    fn handle(&mut self, Describe { status, responder }: Describe, _: &mut Context<Self>) {
        responder.returns(Ok(Some(&msgpack::serialize(&self.info(status)))));
    }
}

impl Handler<Reconfigure> for ReplicasetManager {
    type Result = ();

    fn handle(
        &mut self,
        Reconfigure { arguments, responder }: Reconfigure,
        ctx: &mut Context<Self>,
    ) {
        let (config, names) = match self.core.config().changed_by_call(&arguments) {
            Ok(changed) => changed,
            Err(error) => return responder.returns(Err(&error)),
        };
        if !names.is_empty() {
            info!("box.cfg set {}", names.join(", "));
        }
        let wants_id = !config.replication_anon;
        let starts_registering =
            self.config.send_replace(Arc::new(config)).replication_anon && wants_id;
        self.core.checkpointer.do_send(Reschedule);
        self.core.store.do_send(OptionsChanged);
        if self.is_running() && starts_registering {
            self.configure_links();
            self.register(responder, ctx);
        } else if self.is_running() && names.iter().any(|name| name == "replication") {
            self.enrolment.answered(false);
            self.answer_when_linked(responder, ctx);
            self.configure_links();
        } else {
            self.review_links();
            responder.returns(Ok(None));
        }
    }
}
