//! Reading, writing and waiting, from the host's own threads.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, oneshot, watch};

use super::gateway::Gateway;
use super::passing::Passing;
use super::setup::Deferred;
use super::supervisor::State;
use crate::actors::checkpointer::Checkpointer;
use crate::actors::manager::ReplicasetManager;
use crate::actors::messages::{Ask, Outcome, Transact};
use crate::actors::store::Store;
use crate::actors::streamer::Streamer;
use crate::changes::History;
use crate::client::Client;
use crate::config::{Config, Form};
use crate::consensus::RoleChange;
use crate::durability::checkpoints;
use crate::machine::ReplyToken;
use crate::proto::vshard::Values;
use crate::proto::{Code, InstanceUuid, msgpack};
use crate::replication::links::LinkState;
use crate::replication::replicaset::{self, LinkReport, Report};
use crate::storage::files::WalPosition;
use crate::txn::{Call, Events, Job, JobKind, ManagerCall, Question, SharedView};
use crate::typed::{
    Error, ErrorKind, Index, Position, Query, Result, Space, Transaction, Tuple, Update, View,
    Write, WriteRequest, Written, codec, write_methods,
};

/// Further writes and transactions wait for one of these to end.
pub const MAX_WRITES_IN_FLIGHT: usize = 4096;
/// Change streams and subscriptions to events, together.
pub const MAX_SUBSCRIPTIONS: usize = 10_000;

/// The application's way to its [`Node`](crate::Node). It is cheap to clone, and works on any thread and
/// under any executor. It acts as `admin`.
///
/// Reads are plain calls. Writes return once they are in the log, and every read that starts after that
/// sees them. Those that are awaited together share a write to the log, and may run in any order. A write that has been polled once
/// may happen even if its future is then dropped.
///
/// It does not keep the node running: once that has stopped, everything fails with
/// [`Stopped`](ErrorKind::Stopped).
#[derive(Clone)]
pub struct Handle(
    pub(super) Arc<Shared>,
    /// This is the time limit for passing a write to the leader, or `None` if none is passed.
    pub(super) Option<Duration>,
);

pub(super) struct Shared {
    pub instance: InstanceUuid,
    pub has_views: bool,
    pub view: Arc<SharedView>,
    pub history: watch::Receiver<History>,
    pub state: watch::Receiver<State>,
    pub links: watch::Receiver<Report>,
    pub events: watch::Receiver<Events>,
    pub config: watch::Receiver<Arc<Config>>,
    pub position: watch::Receiver<WalPosition>,
    pub store: Addr<Store>,
    pub manager: Addr<ReplicasetManager>,
    pub checkpointer: Addr<Checkpointer>,
    pub streamer: Addr<Streamer>,
    pub gateway: Addr<Gateway>,
    #[cfg(feature = "http")]
    pub meters: Arc<crate::txn::meters::Meters>,
    #[cfg(feature = "http")]
    pub sharder: Addr<crate::actors::sharder::Sharder>,
    #[cfg(feature = "http")]
    pub last_survey: super::http::LastSurvey,
    pub credits: Arc<Semaphore>,
    pub seats: Arc<Semaphore>,
    pub passing: Passing,
    pub deferred: tokio::sync::Mutex<Deferred>,
}

/// Reading.
impl Handle {
    /// The committed data as it is now, for several reads that must agree with each other.
    ///
    /// Like every read, it fails with [`Unavailable`](ErrorKind::Unavailable) until the node is
    /// [`ready`](Self::ready).
    #[inline]
    pub fn view(&self) -> Result<View> {
        self.0.view.load().clone().map(View).ok_or_else(|| self.absence())
    }

    /// Calls [`View::get`] on the data as it is now. Threads that do this share no counter.
    #[inline]
    pub fn get<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
    ) -> Result<Option<T>> {
        let (index, view) = (index.into(), self.0.view.load());
        index.get_in(view.as_ref().ok_or_else(|| self.absence())?.space(index.space.name)?, &key)
    }

    /// Calls [`View::select`] on the data as it is now.
    pub fn select<'a, T: DeserializeOwned>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<Vec<T>> {
        self.view()?.select(query)
    }

    /// Calls [`View::count`] on the data as it is now.
    pub fn count<'a, T>(&self, query: impl Into<Query<'a, T>>) -> Result<usize> {
        self.view()?.count(query)
    }

    /// A view with every synchronous write that any client had been answered for before this call. It works
    /// on any member, asks a quorum of the others, and waits for up to `replication_synchro_timeout`.
    pub async fn linearizable_view(&self) -> Result<View> {
        self.ready().await?;
        self.ask(|token| self.0.store.do_send(Ask(Question::Linearize, token))).await?;
        self.view()
    }

    /// How far the data has come.
    pub fn position(&self) -> Result<Position> {
        Ok(self.view()?.position())
    }

    #[cold]
    fn absence(&self) -> Error {
        let is_loading = matches!(*self.0.state.borrow(), State::Loading);
        match () {
            () if !self.0.has_views => {
                Error::new(ErrorKind::Unsupported, "this node was started without_views")
            }
            () if is_loading => Error::new(
                ErrorKind::Unavailable,
                "the node is still loading; wait until it is ready",
            ),
            () => self.stopped(),
        }
    }
}

/// Writing. While the node is loading, each of these waits for it.
///
/// A member that is not the leader passes a write or a call to the one that is, and returns once its own reads show the
/// result. If there is no leader, it waits for one, for up to its [timeout](Self::with_timeout).
///
/// | It fails with | It means |
/// |---|---|
/// | [`ReadOnly`](ErrorKind::ReadOnly) | No leader has taken it, or this node is anonymous or needs an operator. Nothing has happened, unless a Lua function has met this halfway |
/// | [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) | The leader was lost after it was sent. It is never sent twice |
/// | [`AccessDenied`](ErrorKind::AccessDenied) | The leader does not follow this node, and the login in `replication` lacks the right |
impl Handle {
    write_methods!(self: &Self, Position, async, await);

    /// Carries out any write.
    pub async fn write<T>(&self, write: Write<T>) -> Result<Written<T>> {
        let (tuple, position) = self.execute(write.request.into()).await?;
        Ok(Written::new(tuple, position))
    }

    pub(super) async fn execute(
        &self,
        request: Arc<WriteRequest>,
    ) -> Result<(Option<Tuple>, Position)> {
        let remote = |leader: Client| {
            let request = request.clone();
            async move { Ok(leader.carry_out(&request).await?.0) }
        };
        self.on_leader(|| self.run_job(statement(request.clone())), remote).await
    }

    /// Calls a [procedure](crate::Builder::procedure) or a script's function on the leader, which may be this node.
    /// Gives its first result, and a position that includes it. `arguments` is a Rust tuple, or `()`.
    ///
    /// ```
    /// # use lycosa::{Error, Node};
    /// #[derive(Debug, PartialEq, thiserror::Error, serde::Serialize, serde::Deserialize)]
    /// #[error("a table has {0} seats")]
    /// struct TooMany(u32);
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let seat = |_: &mut lycosa::Transaction, (guests,): (u32,)| {
    ///     6u32.checked_sub(guests).ok_or_else(|| Error::abort_with(TooMany(6)))
    /// };
    /// let node = Node::builder().in_memory().procedure("seat", seat).start()?;
    /// let db = node.handle();
    /// assert_eq!(db.call::<u32>("seat", (4,)).await?.0, 2);
    /// assert_eq!(db.call::<u32>("seat", (7,)).await.unwrap_err().cause_as(), Some(TooMany(6)));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn call<R: DeserializeOwned>(
        &self,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<(R, Position)> {
        if Call::is_built_in(procedure) {
            let problem = format!(
                "'{procedure}' is no procedure; the handle has methods for operating its node"
            );
            return Err(Code::NO_SUCH_PROC.error(problem).into());
        }
        let arguments = codec::encode_list(&arguments)?;
        let local = || {
            self.run_job(Job::Procedure {
                function: procedure.into(),
                arguments: Values(arguments.clone()),
            })
        };
        let remote = |leader: Client| {
            let (procedure, arguments) = (procedure.to_owned(), arguments.clone());
            async move { leader.call_encoded(&procedure, &arguments).await.map(Values) }
        };
        let (results, position) = self.on_leader(local, remote).await?;
        Ok((codec::decode_first(&results.0)?, position))
    }

    /// Runs `work` as one [`Transaction`]. Gives its result, and a position that includes it.
    ///
    /// A read-only node refuses it before it runs, since its data may be old and a closure cannot be passed on. For work
    /// that any member may ask for, [`call`](Self::call) a procedure.
    ///
    /// ```
    /// # use lycosa::{Error, Handle, Space};
    /// # const STOCK: Space<(u64, u32)> = Space::new("stock");
    /// # async fn example(db: Handle, item: u64) -> lycosa::Result<()> {
    /// let (left, position) = db
    ///     .transaction(move |transaction| {
    ///         let (_, count) = transaction.get(STOCK, item)?.unwrap_or_default();
    ///         let left = count.checked_sub(1).ok_or_else(|| Error::abort("sold out"))?;
    ///         transaction.replace(STOCK, &(item, left))?;
    ///         Ok(left)
    ///     })
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn transaction<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Transaction) -> Result<R> + Send + 'static,
    ) -> Result<(R, Position)> {
        self.run(Job::Write, work).await.map_err(advise_procedure)
    }

    pub(super) async fn run<R: Send + 'static>(
        &self,
        kind: JobKind,
        work: impl FnOnce(&mut Transaction) -> Result<R> + Send + 'static,
    ) -> Result<(R, Position)> {
        self.run_job(job_of(kind, work)).await
    }

    /// `R` is the type of the job's value.
    pub(super) async fn run_job<R: 'static>(&self, job: Job) -> Result<(R, Position)> {
        let (send, outcome) = self.prepare(job);
        self.while_running(send).await?;
        self.await_outcome(outcome).await
    }

    /// Sending waits for room. With that done in order, transactions run in order.
    pub(super) fn prepare(&self, job: Job) -> (impl Future<Output = Option<()>> + use<>, Outcome) {
        let (shared, (reply, outcome)) = (self.0.clone(), oneshot::channel());
        let send = async move {
            let credit = shared.credits.clone().acquire_owned().await.ok()?;
            shared.store.do_send(Transact { job, reply, credit });
            Some(())
        };
        (send, outcome)
    }

    pub(super) async fn await_outcome<R: 'static>(
        &self,
        outcome: Outcome,
    ) -> Result<(R, Position)> {
        let mut state = self.0.state.clone();
        // As long as the Store exists, it may have something truer to say than that the node has stopped.
        let is_gone =
            async { _ = state.wait_for(|state| matches!(state, State::Stopped(_))).await };
        let (value, position) = tokio::select! {
            biased;
            Ok(outcome) = outcome => outcome.map_err(Error::for_host)?,
            () = is_gone => return Err(self.stopped()),
        };
        Ok((*value.downcast().expect("it is what the closure returned"), position))
    }
}

/// Waiting. None of these has a time limit of its own. Each fails if the node stops.
impl Handle {
    /// Waits until the node has recovered, founded or joined, and so can be read. It may be read-only
    /// and behind its peers still. Until then, [`status`](Self::status) says what it is waiting for.
    pub async fn ready(&self) -> Result<()> {
        let mut state = self.0.state.clone();
        let is_serving = matches!(
            state.wait_for(|state| !matches!(state, State::Loading)).await.as_deref(),
            Ok(State::Serving)
        );
        if is_serving { Ok(()) } else { Err(self.stopped()) }
    }

    /// Waits until the node takes writes.
    pub async fn writable(&self) -> Result<()> {
        self.ready().await?;
        let mut events = self.0.events.clone();
        self.while_running(async {
            events.wait_for(|events| events.state.read_only.is_none()).await.ok().map(drop)
        })
        .await
    }

    /// Waits until the node follows every peer that it can reach, and at least one, and has all that each
    /// had when their link was made. Fails if it is [`stranded`](Self::stranded). Without peers, it is as [`ready`](Self::ready).
    pub async fn caught_up(&self) -> Result<()> {
        self.ready().await?;
        let mut report = self.0.links.clone();
        let is_due = |Report { links, .. }: &Report| {
            let any = |is_so: fn(&LinkState) -> bool| links.iter().any(|link| is_so(&link.state));
            links.is_empty()
                || any(|state| *state == LinkState::Follow)
                    && !any(|state| matches!(state, LinkState::Connect | LinkState::Sync))
        };
        tokio::select! {
            biased;
            Ok(()) = async { report.wait_for(is_due).await.map(drop) } => {}
            failure = self.stranded() => return Err(failure),
        }
        // A link reports what is in the log, a moment before it can be read.
        let logged = Position::new(None, &self.0.position.borrow().vclock);
        self.wait_for(&logged).await
    }

    /// Waits until the node has peers but can follow none of them, and trying again will not help: each
    /// link has stopped or diverged, or lacks rows that no rejoin is going to make up for. Reads still work then, but grow
    /// stale, and streams are silent. Also returns if the node stops.
    pub async fn stranded(&self) -> Error {
        let hopeless = |LinkReport { address, state, .. }: &LinkReport| {
            let error = state.error().filter(|error| {
                matches!(state, LinkState::Stopped(_) | LinkState::Diverged(_))
                    || error.code == Code::XLOG_GAP
            })?;
            Some(Error::from(error.clone()).for_host().within(format_args!(
                "cannot follow {address}; mend that, or start this replica afresh"
            )))
        };
        let decision = |report: &Report| {
            report
                .links
                .iter()
                .map(hopeless)
                .collect::<Option<Vec<_>>>()?
                .pop()
                .filter(|_| !report.will_rejoin)
        };
        let mut report = self.0.links.clone();
        let stranded =
            async { decision(&*report.wait_for(|report| decision(report).is_some()).await.ok()?) };
        self.while_running(stranded).await.unwrap_or_else(|stopped| stopped)
    }

    /// Waits until reads on this node show everything up to `position`, which any node of the replica
    /// set may have given.
    pub async fn wait_for(&self, position: &Position) -> Result<()> {
        self.ready().await?;
        position.check_belongs_to(self.0.events.borrow().membership.replicaset)?;
        if self.0.has_views {
            let mut history = self.0.history.clone();
            return self
                .while_running(async {
                    history
                        .wait_for(|history| history.end().covers(&position.vclock))
                        .await
                        .ok()
                        .map(drop)
                })
                .await;
        }
        let mut logged = self.0.position.clone();
        self.while_running(async {
            logged.wait_for(|logged| logged.vclock.covers(&position.vclock)).await.ok().map(drop)
        })
        .await?;
        self.run(Job::Closure, |_| Ok(())).await.map(drop)
    }

    /// `work` gives `None` if what it waits on has gone.
    pub(super) async fn while_running<T>(
        &self,
        work: impl Future<Output = Option<T>>,
    ) -> Result<T> {
        let mut state = self.0.state.clone();
        tokio::select! {
            biased;
            Some(done) = work => Ok(done),
            // The answer waits until the state tells why.
            () = async { _ = state.wait_for(|state| state.ending().is_some()).await } => Err(self.stopped()),
        }
    }

    pub(super) fn stopped(&self) -> Error {
        match self.0.state.borrow().ending() {
            Some(Err(failure)) => {
                Error::new(ErrorKind::Stopped, format!("the node has stopped: {failure}"))
            }
            _ => Error::stopped(),
        }
    }
}

/// Operating.
impl Handle {
    /// Changes a [live option](crate::OptionInfo::is_live), as CALL `box.cfg` does. A list has commas
    /// between its items.
    pub async fn configure(&self, name: &str, value: impl fmt::Display) -> Result<()> {
        let arguments = msgpack::serialize(&[BTreeMap::from([(name, value.to_string())])]);
        self.call_manager(ManagerCall::Configure(Form::Box, arguments)).await
    }

    /// For SIGHUP in `lycosa run`: applies, all or none, the options in which `after` differs from `before`.
    #[doc(hidden)]
    pub async fn reload(&self, before: Config, after: Config) -> Result<()> {
        self.call_manager(ManagerCall::Reload([before, after].into())).await
    }

    /// Writes a snapshot, as CALL `box.snapshot` does.
    pub async fn checkpoint(&self) -> Result<()> {
        self.ready().await?;
        self.ask(|token| self.0.checkpointer.do_send(checkpoints::Input::Checkpoint(token))).await
    }

    /// Tries each link that has stopped again, as CALL `box.ctl.resume` does.
    pub async fn resume(&self) -> Result<()> {
        self.ready().await?;
        self.call_manager(ManagerCall::Resume { accepts_divergence: false }).await
    }

    /// This is like [`resume`](Self::resume), and the rows that the peers hold so far are compared no more. For nodes
    /// whose differences have been mended by hand. Call it on each.
    pub async fn accept_divergence(&self) -> Result<()> {
        self.ready().await?;
        self.call_manager(ManagerCall::Resume { accepts_divergence: true }).await
    }

    /// Replaces the node's data with a peer's, as CALL `box.ctl.rejoin` does. `source` is the address, UUID
    /// or name of a peer in `replication`; without it, one that the node cannot follow is preferred.
    ///
    /// Rows that the peer lacks stay only in the old files, which are set aside. Local spaces are kept.
    /// Change streams end with [`PositionGone`](ErrorKind::PositionGone).
    pub async fn rejoin(&self, source: Option<&str>) -> Result<()> {
        self.ready().await?;
        let source = source.map(str::to_owned);
        self.call_manager(ManagerCall::Rejoin(source)).await
    }

    /// Makes this node the one that writes, as CALL `box.ctl.promote` does: by an election, if they are on.
    pub async fn promote(&self) -> Result<()> {
        self.ready().await?;
        self.ask(|token| {
            self.0.store.do_send(Ask(Question::ChangeRole(RoleChange::Promote), token))
        })
        .await
    }

    /// Finishes the writes in progress and steps down, as CALL `box.ctl.demote` does.
    pub async fn demote(&self) -> Result<()> {
        self.ready().await?;
        self.ask(|token| self.0.store.do_send(Ask(Question::ChangeRole(RoleChange::Demote), token)))
            .await
    }

    /// The node's UUID.
    pub fn instance_uuid(&self) -> uuid::Uuid {
        self.0.instance.0
    }

    async fn call_manager(&self, call: ManagerCall) -> Result<()> {
        self.ask(|token| self.0.manager.do_send(replicaset::Input::Call(call, token))).await
    }

    async fn ask<T>(&self, send: impl FnOnce(ReplyToken<crate::proto::Result<T>>)) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        send(ReplyToken::new(|outcome: crate::proto::Result<T>| _ = reply.send(outcome.map(drop))));
        self.while_running(async { answer.await.ok() })
            .await?
            .map_err(|error| Error::from(error).for_host())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("instance", &self.0.instance.0).finish_non_exhaustive()
    }
}

pub(super) fn job_of<R: Send + 'static>(
    kind: JobKind,
    work: impl FnOnce(&mut Transaction) -> Result<R> + Send + 'static,
) -> Job {
    kind(Box::new(|transaction: &mut Transaction| Ok(Box::new(work(transaction)?) as _)))
}

pub(super) fn statement(request: Arc<WriteRequest>) -> Job {
    job_of(Job::Statement, move |transaction| transaction.execute(&request))
}

pub(super) fn advise_procedure(error: Error) -> Error {
    match error.has_not_run() {
        true => error.advising(
            "a closure runs only on the leader, so make it a procedure and use Handle::call",
        ),
        false => error,
    }
}
