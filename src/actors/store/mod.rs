//! The Store: the owner of the data, and its single writer.
//!
//! It runs each batch at once, sends the rows to the WalWriter, and goes on to the next. Whoever
//! waits for a batch is answered when its rows are written. If a write fails, every pending batch
//! is undone, since each may build on those before it.

mod claims;
mod commits;
mod conflicts;
mod events;
mod host;
mod messages;
mod publisher;
mod rejoin;
mod requests;
mod streams;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{oneshot, watch};
use tracing::warn;

use super::manager::MembershipChanged;
use super::wal_writer::{Append, BatchId, RolledBack, Rotate};
use super::{Core, Vital, now, stopping};
use crate::proto::replication::Join;
use crate::proto::{Code, InstanceUuid, ReplicaId, Result, Timestamp};
use crate::replication::gate::{Author, Gate, ReadOnly, Witness};
use crate::replication::links::Failure;
use crate::storage::{Database, OnConflict, Quota, TransactionMemory, Visibility};
use commits::{Commits, Waiter};
use conflicts::Conflicts;
use publisher::Publisher;

pub use claims::{AcceptDivergence, Disowned, PeerHolds, Retract, Testimony};
pub use events::Events;
pub use host::{Outcome, Transact};
pub use messages::*;
pub use publisher::Outlets;
pub use rejoin::{Freeze, Replacement, Suspend, Thaw};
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
    is_draining: bool,
    events: watch::Sender<Events>,
    /// Until there is data to publish.
    outlets: Option<Outlets>,
    _vital: Vital,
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
    /// A rejoin counts as one, since it too takes away what an open transaction has read.
    wal_failures: u64,
    transaction_memory: TransactionMemory,
    conflicts: Conflicts,
    /// The other members when this data was loaded, who may hold rows of an earlier run.
    elders: Vec<InstanceUuid>,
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
        };
        Self { origin: data.origin().map_err(Into::into), quota, now: now() }
    }
}

impl Store {
    pub fn new(core: Core, events: watch::Sender<Events>, outlets: Option<Outlets>) -> Self {
        Self {
            _vital: Vital::new("Store", &core),
            core,
            data: None,
            parked: VecDeque::new(),
            parked_for_host: VecDeque::new(),
            is_draining: false,
            events,
            outlets,
        }
    }

    fn must_wait(&self, batch: &Execute) -> bool {
        match &self.data {
            _ if self.is_draining => false,
            None => batch.needs_data(),
            Some(data) => data.is_congested() && batch.has_writes(),
        }
    }

    fn serve(&mut self, batch: Execute) {
        let data = self.data.as_mut().filter(|_| !self.is_draining);
        let refusal = match self.is_draining {
            true => stopping,
            false => || Code::LOADING.error("Instance bootstrap hasn't finished yet"),
        };
        requests::serve(&self.core, data.ok_or_else(refusal), batch);
    }

    fn serve_parked(&mut self, is_due: impl Fn(&Self, Instant, &Execute) -> bool) {
        while self.parked.front().is_some_and(|(since, batch)| is_due(self, *since, batch)) {
            self.parked.pop_front().into_iter().for_each(|(_, batch)| self.serve(batch));
        }
    }

    fn resume(&mut self) {
        // One of the host's goes first, or busy clients could keep it out for good.
        self.serve_host_once();
        self.serve_parked(|store, _, batch| !store.must_wait(batch));
        self.serve_host();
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
        self.gate.check(
            config.read_only,
            Author { id: author.id.filter(|_| !config.replication_anon), ..author },
        )
    }

    fn author(&self) -> Author<'_> {
        let database = &self.database;
        let (id, vclock) =
            (database.own_id(Visibility::Latest), database.vclock(Visibility::Latest));
        Author { id, vclock, resumed_at: database.resumed_at() }
    }

    fn is_congested(&self) -> bool {
        self.is_suspended || self.commits.size() >= self.core.config.borrow().wal_queue_max_size
    }

    fn hazard(&self) -> Option<ReadOnly> {
        self.gate.hazard(self.author()).err()
    }

    fn is_orphan(&self) -> bool {
        match self.hazard() {
            Some(ReadOnly::Orphan | ReadOnly::MissingOwnRows { .. } | ReadOnly::Rejoining) => true,
            Some(ReadOnly::Anonymous) => self.gate.is_orphan,
            _ => false,
        }
    }

    fn status(&self) -> StoreStatus {
        StoreStatus {
            vclock: self.database.vclock(Visibility::Committed).clone(),
            schema_version: self.database.schema_version(Visibility::Committed),
            read_only: self.origin().err(),
            is_orphan: self.is_orphan(),
            memory: self.database.memory(),
            memory_limit: self.memory_limit(),
            conflicts: self.conflicts.count,
        }
    }

    fn memory_limit(&self) -> usize {
        self.core.config.borrow().memtx_memory.unwrap_or(self.default_memory)
    }

    /// Sends the changes made since the last call to the WAL, and answers `waiter` once they and
    /// all before them are written.
    fn submit(&mut self, waiter: Waiter) {
        let (rows, mark) = (self.database.take_rows(), self.database.mark());
        let conflicts = self.conflicts.take_lines();
        // A view always passes through the WalWriter, so as to come out after the rotation that it asked for.
        let is_settled = rows.is_empty()
            && conflicts.is_empty()
            && self.commits.is_empty()
            && !matches!(waiter, Waiter::View { .. });
        let (vclock, stamps) = (mark.vclock.clone(), mark.stamps.clone());
        let batch = self.commits.push(mark, rows.len(), waiter);
        if is_settled {
            self.commit(batch)
        } else {
            self.core.wal.do_send(Append { batch, rows, vclock, stamps, conflicts })
        }
    }

    fn commit(&mut self, up_to: BatchId) {
        let mut waiters = Vec::new();
        while let Some((mark, waiter)) = self.commits.pop_written(up_to) {
            self.database.commit(mark);
            waiters.push(waiter);
        }
        if self.gate.is_anonymous && !self.core.config.borrow().replication_anon {
            self.gate.is_anonymous = self.database.own_id(Visibility::Committed).is_none();
        }
        // Before the waiters hear: a writer expects to read its write, and a replica subscribes as
        // soon as it learns that it is registered.
        if let Some(publisher) = &mut self.publisher {
            publisher.publish(&mut self.database, self.core.config.borrow().change_buffer_size);
        }
        self.announce();
        waiters.into_iter().for_each(|waiter| waiter.succeed(&self.database));
    }

    /// Tells the watchers and the ReplicasetManager what has changed, if anything.
    fn announce(&mut self) {
        self.log_alarm();
        let state = events::State {
            status: if self.is_orphan() { "orphan" } else { "running" },
            read_only: self.origin().err().map(|reason| reason.name()),
            is_configured_read_only: self.core.config.borrow().read_only,
            schema_version: self.database.schema_version(Visibility::Committed),
        };
        let membership = self.database.membership(Visibility::Committed);
        self.events.send_if_modified(|events| {
            let has_new_members = events.membership != *membership;
            if has_new_members {
                self.core.manager.do_send(MembershipChanged(membership.clone()));
            }
            let has_changed = has_new_members || events.state != state;
            if has_changed {
                let is_open_to_guest =
                    self.database.access(Visibility::Committed).is_open_to_guest();
                let reason = self.origin().err().map(|reason| reason.to_string());
                *events =
                    Events { state, reason, membership: membership.clone(), is_open_to_guest };
            }
            has_changed
        });
    }

    /// A member that has no name takes its `instance_name` as soon as it can write.
    fn name_itself(&mut self) {
        let (Some(name), Ok(own)) = (self.core.config().instance_name.clone(), self.origin())
        else {
            return;
        };
        if self.database.membership(Visibility::Latest).members[&own].name.is_none() {
            match self.database.register(&Join::by(self.core.instance, Some(name)), &Ok(own), now())
            {
                Ok(()) => self.submit(Waiter::Done(oneshot::channel().0)),
                Err(refusal) => {
                    warn!("this node stays without a name: {refusal}; correct instance_name")
                }
            }
        }
    }
}

impl Actor for Store {
    type Context = Context<Self>;
}

impl Handler<Open> for Store {
    type Result = ();

    fn handle(
        &mut self,
        Open { mut database, is_orphan, is_anonymous, loss, default_memory }: Open,
        _: &mut Context<Self>,
    ) {
        let mut gate = Gate::default();
        (gate.is_orphan, gate.is_anonymous) = (is_orphan, is_anonymous);
        let publisher = self.outlets.take().map(|outlets| Publisher::new(outlets, &mut database));
        let (events, wal_failures) = (self.events.clone(), 0);
        let (core, commits) = (self.core.clone(), Commits::default());
        let data = self.data.insert(Data {
            elders: database.membership(Visibility::Committed).others(core.instance),
            core,
            database,
            gate,
            commits,
            publisher,
            default_memory,
            events,
            wal_failures,
            transaction_memory: TransactionMemory::default(),
            conflicts: Conflicts::default(),
            is_suspended: false,
            alarm: None,
        });
        if let Some(loss) = loss {
            data.witness(&loss.reached, Witness::Marker(loss.marker));
        }
        data.name_itself();
        data.announce();
        self.resume();
    }
}

impl Handler<Execute> for Store {
    type Result = ();

    fn handle(&mut self, batch: Execute, ctx: &mut Context<Self>) {
        if !self.must_wait(&batch) {
            return self.serve(batch);
        }
        self.parked.push_back((Instant::now(), batch));
        if self.data.is_none() {
            ctx.run_later(LOADING_GRACE, |store, _| {
                store.serve_parked(|store, since, _| {
                    store.data.is_none() && since.elapsed() >= LOADING_GRACE
                });
            });
        }
    }
}

impl Handler<Apply> for Store {
    type Result = ();

    fn handle(
        &mut self,
        Apply { transactions, dialect, feed, credit }: Apply,
        _: &mut Context<Self>,
    ) {
        let Some(data) = self.open_data().filter(|_| !feed.has_failed()) else { return };
        if data.gate.is_rejoining {
            return feed.fail(Failure::Link(Code::LOADING.error("this node is joining again")));
        }
        let skips = data.core.config.borrow().replication_skip_conflict;
        let on_conflict = OnConflict { skips, resolver: data.core.hooks.resolver.as_ref() };
        if let Err(error) = data.database.replicate(&transactions, dialect, on_conflict) {
            feed.fail(Failure::Row(error));
        }
        data.conflicts.note(data.database.take_conflicts());
        let timestamp = transactions.last_header().and_then(|header| header.timestamp);
        data.submit(Waiter::Applier { feed, timestamp, _credit: credit });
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
        let Some(data) = &mut self.data else { return };
        data.database.roll_back();
        data.wal_failures += 1;
        data.conflicts.forget_stops();
        self.core.wal.do_send(RolledBack);
        let error = Code::WAL_IO.error(format!("Failed to write to disk: {cause}"));
        for waiter in data.commits.take_all() {
            waiter.fail(&error, &mut data.database);
        }
        self.resume();
    }
}

impl Handler<TakeView> for Store {
    type Result = ();

    fn handle(&mut self, TakeView { ends_xlog, reply }: TakeView, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        if ends_xlog {
            data.core.wal.do_send(Rotate);
        }
        data.submit(Waiter::View { view: data.database.view(), reply });
    }
}

impl Handler<Register> for Store {
    type Result = ();

    fn handle(&mut self, Register { join, reply }: Register, _: &mut Context<Self>) {
        let Some(data) = self.open_data() else { return };
        match data.database.register(&join, &data.origin().map_err(Into::into), now()) {
            Ok(()) => data.submit(Waiter::Done(reply)),
            Err(error) => _ = reply.send(Err(error)),
        }
    }
}

impl Handler<CaughtUp> for Store {
    type Result = ();

    fn handle(&mut self, _: CaughtUp, _: &mut Context<Self>) {
        self.with_gate(|data| {
            data.gate.is_orphan = false;
            data.name_itself();
        });
    }
}

impl Handler<OptionsChanged> for Store {
    type Result = ();

    fn handle(&mut self, _: OptionsChanged, _: &mut Context<Self>) {
        if let Some(data) = self.open_data() {
            data.name_itself();
            data.announce();
        }
        self.resume();
    }
}

impl Handler<Drain> for Store {
    type Result = ();

    fn handle(&mut self, Drain(reply): Drain, _: &mut Context<Self>) {
        self.is_draining = true;
        self.resume();
        if let Some(data) = &mut self.data {
            data.submit(Waiter::Done(reply));
        }
    }
}
