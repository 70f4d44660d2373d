//! The Store: the owner of the data, and its single writer.
//!
//! It runs each batch at once, sends the rows to the WalWriter, and goes on to the next. Whoever
//! waits for a batch is answered when its rows are written, and confirmed if they need it. If a write fails, every pending batch
//! is undone, since each may build on those before it.

mod alarm;
mod arrivals;
mod authorizations;
mod bucket_view;
#[cfg(feature = "http")]
mod census;
mod claims;
mod commits;
mod compactor;
mod conflicts;
mod consensus;
mod events;
mod guest;
mod held;
mod host;
mod joins;
mod memory;
mod messages;
mod outcomes;
mod publisher;
mod reads;
mod rejoin;
mod requests;
mod routed;
mod stalls;
mod streams;
mod turns;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{oneshot, watch};
use tracing::warn;

use super::manager::MembershipChanged;
use super::session::Responder;
use super::{Core, DeathGuard, now, stopping};
use crate::proto::replication::Join;
use crate::proto::{Code, InstanceUuid, Precision, ReplicaId, Result, Timestamp, Version};
use crate::replication::consensus::RoleChange;
use crate::replication::gate::{Author, Evidence, Gate, ReadOnly};
use crate::storage::{Database, Dialect, Quota, TransactionMemory, Visibility};
use authorizations::Authorizations;
use bucket_view::StorageRole;
use commits::{Commits, Waiter};
use conflicts::Conflicts;
use consensus::RaftDriver;
use publisher::Publisher;
use reads::{PendingRead, Reader};
use streams::Rollbacks;

pub use authorizations::{Authorization, Revocation};
pub use bucket_view::{Audited, BucketView, MasterEpoch, no_schema};
#[cfg(feature = "http")]
pub use census::{DescribeSpaces, SpaceSize};
pub use claims::{
    AcceptDivergence, Accuracy, Disowned, FollowersHeard, PeerHolds, Reinstate, Retract, Supersede,
    TwinFound,
};
pub use consensus::{Acked, PromoteRequest, RaftMessage, RaftState, Synchro};
pub use events::Events;
pub use guest::GuestHasRights;
pub use host::{Job, JobKind, Outcome, Transact};
pub use messages::*;
pub use publisher::HostChannels;
pub use reads::Linearize;
pub use rejoin::{Freeze, Replacement, Suspend, Thaw};
pub use routed::Rights;
pub use stalls::HealthCheck;
pub use streams::Streams;

/// How long a client's requests wait for a loading node before they are refused. Most starts are
/// shorter, and a client that connects during one need not notice.
const LOADING_GRACE: Duration = Duration::from_secs(3);

pub struct Store {
    core: Core,
    /// `None` while the node is loading.
    data: Option<Data>,
    /// Batches that wait for the data, or for room in the WAL's queue. At most one per session.
    parked: VecDeque<(Instant, Execute)>,
    /// The host's transactions that wait for room there. Its handle bounds them.
    parked_for_host: VecDeque<Transact>,
    /// Peers' rows that wait while a decision undoes something. Their credits bound them.
    parked_rows: VecDeque<Apply>,
    turns: turns::Turns,
    is_draining: bool,
    events: watch::Sender<Events>,
    raft_state: watch::Sender<RaftState>,
    bucket_view: watch::Sender<BucketView>,
    /// Until there is data to publish.
    host_channels: Option<HostChannels>,
    _death_guard: DeathGuard,
}

struct Data {
    core: Core,
    database: Database,
    gate: Gate,
    commits: Commits,
    /// `None` if the node is used over its sockets only.
    publisher: Option<Publisher>,
    /// The default of `memtx_memory`.
    default_memory: usize,
    events: watch::Sender<Events>,
    rollbacks: Rollbacks,
    raft: RaftDriver,
    storage_role: StorageRole,
    /// The outcomes of promotions that are yet to be told.
    answers: Vec<Result<()>>,
    reads: Vec<PendingRead>,
    /// Lines on their way to `undone.jsonl`.
    undone: Vec<u8>,
    /// The node is stopping.
    is_closed: bool,
    transaction_memory: TransactionMemory,
    memory: memory::Memory,
    conflicts: Conflicts,
    authorizations: Authorizations,
    /// The other members when this data was loaded, who may hold rows of an earlier run.
    members_at_boot: Vec<InstanceUuid>,
    /// The data is about to be replaced, so every write waits, local ones too.
    is_suspended: bool,
    /// The alarm that the log last told of.
    alarm: Option<&'static str>,
}

/// What a write is held to now.
struct WriteRules {
    origin: Result<ReplicaId>,
    quota: Quota,
    now: Timestamp,
}

impl WriteRules {
    fn of(data: &Data) -> Self {
        let quota = Quota {
            tuple_size: data.core.config().memtx_max_tuple_size,
            memory: data.memory_limit(),
            dialect: data.dialect(),
            oldest_peer: data.core.standing.borrow().oldest_peer,
            may_move_buckets: false,
        };
        Self { origin: data.origin().map_err(Into::into), quota, now: now() }
    }
}

impl Store {
    pub fn new(
        core: Core,
        (events, raft_state, bucket_view): (
            watch::Sender<Events>,
            watch::Sender<RaftState>,
            watch::Sender<BucketView>,
        ),
        host_channels: Option<HostChannels>,
    ) -> Self {
        Self {
            _death_guard: DeathGuard::new("Store", &core),
            core,
            data: None,
            parked: VecDeque::new(),
            parked_for_host: VecDeque::new(),
            parked_rows: VecDeque::new(),
            turns: turns::Turns::default(),
            is_draining: false,
            raft_state,
            bucket_view,
            events,
            host_channels,
        }
    }

    fn must_wait(&self, batch: &Execute) -> bool {
        match &self.data {
            _ if self.is_draining => false,
            None => batch.needs_data(),
            Some(data) => {
                data.is_congested() && batch.has_writes(&self.core.hooks)
                    || data.is_unready_for(batch)
            }
        }
    }

    fn serve(&mut self, batch: Execute) {
        if let Some(data) = self.open_data().filter(|_| batch.needs_linearizing()) {
            data.linearize(Reader::Batch(batch));
            return data.announce();
        }
        let refusal = match self.is_draining {
            true => stopping,
            false => || Code::LOADING.error("Instance bootstrap hasn't finished yet"),
        };
        self.take_turn(|store, deadline| {
            let data = store.data.as_mut().filter(|_| !store.is_draining);
            requests::serve(&store.core, data.ok_or_else(refusal), batch, deadline);
        });
    }

    fn serve_parked(&mut self, is_due: impl Fn(&Self, Instant, &Execute) -> bool) {
        while !self.is_turn_over()
            && self.parked.front().is_some_and(|(since, batch)| is_due(self, *since, batch))
        {
            if let Some((_, batch)) = self.parked.pop_front() {
                self.serve(batch);
            }
        }
    }

    fn resume(&mut self) {
        self.check_memory();
        self.apply_parked();
        // One of the host's goes first, or busy clients could keep it out for good.
        self.serve_host_once();
        self.serve_parked(|store, _, batch| !store.must_wait(batch));
        self.serve_host();
    }

    fn announce(&mut self) {
        if let Some(value) = &mut self.data {
            Data::announce(value);
        }
    }

    /// The data, unless the node is loading or stopping. Dropping a message then is an answer too:
    /// its sender sees the reply channel close.
    fn open_data(&mut self) -> Option<&mut Data> {
        self.data.as_mut().filter(|_| !self.is_draining)
    }
}

impl Data {
    /// The id under which this node may write now, or why it may not.
    fn origin(&self) -> Result<ReplicaId, ReadOnly> {
        let (config, author) = (self.core.config.borrow(), self.author());
        let author = Author { id: author.id.filter(|_| !config.replication_anon), ..author };
        match self.gate.check(config.read_only, author) {
            Err(reason) if reason.is_urgent() || author.id.is_none() => Err(reason),
            // An orphan does not stand, and that is what its operator needs to know.
            Err(reason) if self.raft.election_state.leader.is_none() && self.is_orphan() => {
                Err(reason)
            }
            Ok(_) if self.is_superseded() => Err(ReadOnly::Superseded),
            checked => self.write_block().map_or(checked, Err),
        }
    }

    fn author(&self) -> Author<'_> {
        let database = &self.database;
        let (id, vclock) =
            (database.own_id(Visibility::Latest), database.vclock(Visibility::Latest));
        Author { id, vclock, resumed_at: database.resumed_at() }
    }

    fn is_congested(&self) -> bool {
        let config = self.core.config.borrow();
        self.is_suspended
            || self.gate.awaits_followers && self.origin().is_ok()
            || self.database.limbo().is_undoing()
            || self.commits.is_in_write_barrier()
            || self.is_short_of_memory(config.wal_queue_max_size)
            || self.commits.size() >= config.wal_queue_max_size
            || (1..=self.commits.unconfirmed_size())
                .contains(&config.replication_synchro_queue_max_size)
    }

    /// Such a refusal shows nothing of the data, so it need not wait for a quorum. The writer had better
    /// go to the leader at once.
    fn is_misdirected(&self, is_refused_as_read_only: bool) -> bool {
        is_refused_as_read_only && (self.database.has_unconfirmed() || self.raft.is_log_stalled)
    }

    fn hazard(&self) -> Option<ReadOnly> {
        self.gate.hazard(self.author()).err()
    }

    fn is_orphan(&self) -> bool {
        match self.hazard() {
            Some(ReadOnly::Orphan | ReadOnly::MissingOwnRows { .. } | ReadOnly::Rejoining) => true,
            Some(ReadOnly::Twin(_)) => true,
            Some(ReadOnly::Anonymous) => self.gate.is_orphan,
            _ => false,
        }
    }

    fn status(&self) -> StoreStatus {
        StoreStatus {
            vclock: self.database.logged_vclock().clone(),
            synchro: self.synchro(),
            schema_version: self.database.schema_version(Visibility::Committed),
            read_only: self.origin().err(),
            is_orphan: self.is_orphan(),
            unwritten: self.commits.size(),
            memory: self.database.memory(),
            memory_limit: self.memory_limit(),
            conflicts: self.conflicts.count,
        }
    }

    /// A schema is upgraded only once every member has been, so its label vouches for those that this node never sees.
    fn dialect(&self) -> Dialect {
        let label = Version::parse(&self.database.membership(Visibility::Committed).schema_label);
        let oldest = self
            .core
            .standing
            .borrow()
            .oldest_peer
            .into_iter()
            .chain([label.unwrap_or_default()])
            .min();
        if oldest >= Some(Precision::WIDE_SINCE) { Dialect::WIDE } else { Dialect::OURS }
    }

    fn memory_limit(&self) -> usize {
        self.core.config.borrow().memtx_memory.unwrap_or(self.default_memory)
    }

    /// Draws the consequences of whatever has changed, and tells the watchers and the ReplicasetManager.
    fn announce(&mut self) {
        let was_blocked = self.raft.block.is_some();
        self.step_raft();
        if was_blocked && self.raft.block.is_none() {
            self.name_itself();
        }
        self.review_authorizations();
        self.log_alarm();
        self.reinstate();
        self.publish_buckets(false);
        let refusal = self.origin().err();
        let leader_address = refusal.as_ref().and_then(ReadOnly::leader_address);
        let state = events::State {
            election_state: self.raft.election_state,
            status: if self.is_orphan() { "orphan" } else { "running" },
            read_only: refusal.as_ref().map(ReadOnly::name),
            is_configured_read_only: self.core.config.borrow().read_only,
            schema_version: self.database.schema_version(Visibility::Committed),
        };
        let membership = self.database.membership(Visibility::Committed);
        self.events.send_if_modified(|events| {
            let has_new_members = events.membership != *membership;
            if has_new_members {
                self.core.manager.do_send(MembershipChanged(membership.clone()));
            }
            let has_changed = has_new_members
                || events.state != state
                || events.leader_address.as_ref() != leader_address;
            if has_changed {
                let is_open_to_guest =
                    self.database.access(Visibility::Committed).is_open_to_guest();
                let (reason, leader_address) =
                    (refusal.as_ref().map(ToString::to_string), leader_address.cloned());
                *events = Events {
                    state,
                    reason,
                    leader_address,
                    membership: membership.clone(),
                    is_open_to_guest,
                };
            }
            has_changed
        });
        self.answer_promote_callers();
    }

    /// A member that has no name takes its `instance_name` as soon as it can write.
    fn name_itself(&mut self) {
        let (Some(name), Ok(own)) = (self.core.config().instance_name.clone(), self.origin())
        else {
            return;
        };
        if self.database.membership(Visibility::Latest).members[&own].name.is_none()
            && !self.database.limbo().is_undoing()
        {
            match self.database.register(&Join::by(self.core.instance, Some(name)), &Ok(own), now())
            {
                Ok(()) => _ = self.append(Waiter::Nobody),
                Err(refusal) => {
                    warn!("this node stays without a name: {refusal}; correct instance_name")
                }
            }
        }
    }
}

impl Actor for Store {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.core.meters.builds.attach();
        ctx.spawn(alarm::Alarm::default());
    }
}

impl Handler<Open> for Store {
    type Result = ();

    fn handle(
        &mut self,
        Open {
            mut database,
            is_orphan,
            is_restored,
            is_anonymous,
            is_founder,
            awaits_followers,
            loss,
            default_memory,
        }: Open,
        _: &mut Context<Self>,
    ) {
        let mut gate = Gate::default();
        gate.awaits_followers = awaits_followers;
        (gate.is_orphan, gate.is_restored, gate.is_anonymous) =
            (is_orphan, is_restored, is_anonymous);
        let publisher = self
            .host_channels
            .take()
            .map(|host_channels| Publisher::new(host_channels, &mut database));
        let (events, raft) =
            (self.events.clone(), RaftDriver::new(&self.core, &database, self.raft_state.clone()));
        let (core, commits) = (self.core.clone(), Commits::default());
        let data = self.data.insert(Data {
            members_at_boot: database.membership(Visibility::Committed).others(core.instance),
            core,
            database,
            gate,
            commits,
            publisher,
            default_memory,
            events,
            rollbacks: Rollbacks::default(),
            raft,
            storage_role: StorageRole::new(self.bucket_view.clone()),
            answers: Vec::new(),
            reads: Vec::new(),
            undone: Vec::new(),
            is_closed: false,
            transaction_memory: TransactionMemory::default(),
            memory: memory::Memory::default(),
            conflicts: Conflicts::default(),
            authorizations: Authorizations::default(),
            is_suspended: false,
            alarm: None,
        });
        if let Some(loss) = loss {
            data.evidence(&loss.reached, Evidence::Marker(loss.marker));
        }
        if is_founder && data.core.config().election_mode.may_lead() {
            // Only a leader can register the others.
            data.request_promotion(RoleChange::Promote, Responder::Host(oneshot::channel().0));
        }
        data.announce();
        data.name_itself();
        data.revise_shard_identity();
        self.review_memory();
        self.resume();
    }
}

impl Handler<Execute> for Store {
    type Result = ();

    fn handle(&mut self, batch: Execute, ctx: &mut Context<Self>) {
        let waits_for_data = self.data.is_none() && self.must_wait(&batch);
        self.admit(batch);
        if waits_for_data {
            ctx.run_later(LOADING_GRACE, |store, _| {
                store.serve_parked(|store, since, _| {
                    store.data.is_none() && since.elapsed() >= LOADING_GRACE
                });
            });
        }
    }
}

impl Handler<Written> for Store {
    type Result = ();

    fn handle(&mut self, Written { up_to }: Written, _: &mut Context<Self>) {
        if let Some(data) = &mut self.data {
            data.commit(up_to);
        }
        self.resume();
    }
}

impl Handler<WriteFailed> for Store {
    type Result = ();

    fn handle(&mut self, WriteFailed { cause }: WriteFailed, _: &mut Context<Self>) {
        if let Some(data) = &mut self.data {
            data.undo_unwritten(&cause);
        }
        self.resume();
    }
}

impl Handler<CaughtUp> for Store {
    type Result = ();

    fn handle(&mut self, _: CaughtUp, _: &mut Context<Self>) {
        self.with_gate(|data| {
            (data.gate.is_orphan, data.gate.is_restored) = (false, false);
            data.name_itself();
        });
    }
}

impl Handler<OptionsChanged> for Store {
    type Result = ();

    fn handle(&mut self, _: OptionsChanged, _: &mut Context<Self>) {
        if let Some(data) = self.open_data() {
            data.revise_rules();
            data.revise_shard_identity();
            data.announce();
            data.name_itself();
        }
        self.review_memory();
        self.resume();
    }
}

impl Handler<Drain> for Store {
    type Result = ();

    fn handle(&mut self, Drain(reply): Drain, _: &mut Context<Self>) {
        self.is_draining = true;
        self.resume();
        if let Some(data) = &mut self.data {
            data.is_closed = true;
            data.raft.dismiss_promote_callers(Err(&stopping()));
            data.submit(Waiter::Done(reply));
        }
    }
}
