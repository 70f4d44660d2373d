//! One rejoin, step by step. The node's links are closed meanwhile, and it can be read until the very end.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use tracing::{info, warn};

use super::busy;
use crate::config::Address;
use crate::durability::{checkpoints, log};
use crate::machine::{BallotRequest, Pending, Wire};
use crate::proto::{Code, Error, InstanceUuid, Result, Vclock};
use crate::replication::join::{Fetch, JoinFailure, Joined};
use crate::replication::replicaset::followers::Followers;
use crate::replication::replicaset::this_node::ThisNode;
use crate::replication::replicaset::{Context, Effect, Lifecycle};
use crate::storage::files::divergences::Divergences;
use crate::storage::files::{FileError, WalPosition, rejoin};
use crate::storage::{Database, Visibility};
use crate::txn::{Answer, Environment, Question, Replacement};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Behind,
    Operator,
    /// The source has the PROMOTE of a later term.
    Outdated,
}

impl Reason {
    /// Whether the rows that the source lacks are given up.
    pub fn drops_rows(self) -> bool {
        self != Self::Behind
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Behind => "since no peer's WAL can make this node whole",
            Self::Operator => "as the operator asks",
            Self::Outdated => "since a later leader was elected without rows that this node has",
        })
    }
}

/// The new data, and the old, which is kept so that the Store's thread need not free it.
type Databases = (Box<Database>, Box<Database>);

enum Stage {
    Start,
    Freezing(Pending<Result<Answer>>),
    /// This node's last rows may still be on their way to the source, which has until this time to get them.
    AwaitingSource(Instant, BallotRequest),
    Fetching(Box<Fetch>),
    DismissingRelays,
    PausingCheckpoints(Pending<()>),
    Suspending(Pending<Result<Answer>>),
    /// The inner error leaves the old files in use. After the outer one, the exchange may be decided.
    Staging(Pending<Result<Result<Databases, FileError>, FileError>>),
    ClosingLog(Pending<Result<(), FileError>>),
    Exchanging(Pending<Result<(), FileError>>),
    OpeningLog(Pending<Result<&'static str, FileError>>),
    /// The list has the other members of the data that the Store goes on with.
    Thawing(Pending<Result<Answer>>, Vec<InstanceUuid>),
    /// This comes after the thaw, since a checkpoint that waits must not get a view of the old data.
    StartingCheckpoints(Pending<Vec<InstanceUuid>>),
    /// The node is stopping at once.
    Broken,
}

pub struct Run {
    pub source: Address,
    pub reason: Reason,
    stage: Stage,
    /// The node was here when its writes stopped.
    held: WalPosition,
    new: Option<Box<Database>>,
    old: Option<Box<Database>>,
    inherited: Divergences,
    is_exchanging: bool,
    failure: Option<Error>,
}

enum Halt {
    /// The node goes on with its old data.
    Failed(Error),
    Broken(FileError),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Run {
    pub fn new(source: Address, reason: Reason) -> Self {
        let (held, new, old, inherited, is_exchanging, failure) = Default::default();
        Self {
            source,
            reason,
            stage: Stage::Start,
            held,
            new,
            old,
            inherited,
            is_exchanging,
            failure,
        }
    }

    /// Whether the files are about to be exchanged, so that no relay may read them.
    pub fn is_exchanging(&self) -> bool {
        self.is_exchanging
    }

    pub fn poll(
        &mut self,
        followers: &Followers,
        node: &mut ThisNode,
        cx: &mut Context,
    ) -> Poll<Result<()>> {
        loop {
            match ready!(self.advance(followers, node, cx)) {
                Ok(()) => return Poll::Ready(self.failure.take().map_or(Ok(()), Err)),
                Err(Halt::Failed(failure)) => {
                    self.failure = Some(failure);
                    if let Some(unused) = self.new.take() {
                        cx.work(move |_| drop(unused));
                    }
                    self.stage = self.thaw(node, cx);
                }
                Err(Halt::Broken(failure)) => {
                    cx.emit(Effect::Lifecycle(Lifecycle::Broken(failure)));
                    self.stage = Stage::Broken;
                }
            }
        }
    }

    fn advance(
        &mut self,
        followers: &Followers,
        node: &mut ThisNode,
        cx: &mut Context,
    ) -> Poll<Result<(), Halt>> {
        let is_fetching = matches!(
            self.stage,
            Stage::Freezing(_) | Stage::AwaitingSource(..) | Stage::Fetching(_)
        );
        if is_fetching && !node.config.replication.contains(&self.source) {
            return Poll::Ready(Err(Code::CFG.error("it has been taken off 'replication'").into()));
        }
        let (is_forced, time_limit) = (self.reason.drops_rows(), node.config.disconnect_timeout());
        loop {
            self.stage = match &mut self.stage {
                Stage::Start => Stage::Freezing(cx.ask_store(Question::Freeze)),
                Stage::Freezing(frozen) => {
                    ready!(frozen.poll())?;
                    self.held = cx.env.position();
                    match is_forced {
                        true => self.fetch(node),
                        false => Stage::AwaitingSource(
                            cx.now() + time_limit,
                            BallotRequest::at(cx.now()),
                        ),
                    }
                }
                Stage::AwaitingSource(deadline, request) => {
                    let (_, ballot) =
                        ready!(request.poll(&self.source, time_limit, &mut cx.timer))?;
                    match check_cover(&ballot.vclock, &self.held.vclock) {
                        Err(_) if cx.now() < *deadline => Stage::AwaitingSource(
                            *deadline,
                            BallotRequest::at(cx.now() + POLL_INTERVAL),
                        ),
                        covered => covered.map(|()| self.fetch(node))?,
                    }
                }
                Stage::Fetching(fetch) => {
                    let joined = ready!(fetch.poll(cx)).map_err(JoinFailure::into_error)?;
                    let checked = self.check(&joined, node, cx);
                    (self.new, self.inherited) = (
                        Some(joined.database.into()),
                        Divergences::inherited(joined.lineage.holes),
                    );
                    checked?;
                    self.is_exchanging = true;
                    for peer in followers.served() {
                        followers.dismiss(peer, busy(), cx);
                    }
                    Stage::DismissingRelays
                }
                Stage::DismissingRelays if !followers.served().is_empty() => return Poll::Pending,
                Stage::DismissingRelays => Stage::PausingCheckpoints(
                    cx.ask(|token| Effect::Checkpointer(checkpoints::Input::Pause(token))),
                ),
                Stage::PausingCheckpoints(paused) => {
                    ready!(paused.poll());
                    Stage::Suspending(cx.ask_store(Question::Suspend))
                }
                Stage::Suspending(suspended) => {
                    let old = ready!(suspended.poll())?.into_database();
                    let (new, inherited) =
                        (self.new.take().expect("it has been fetched"), self.inherited.clone());
                    Stage::Staging(cx.work(move |env| stage(env, (new, old), &inherited)))
                }
                Stage::Staging(staged) => {
                    let (new, old) =
                        ready!(staged.poll()).map_err(Halt::Broken)?.map_err(Error::from)?;
                    (self.new, self.old) = (Some(new), Some(old));
                    Stage::ClosingLog(cx.ask(|token| Effect::Log(log::Input::Close(token))))
                }
                Stage::ClosingLog(closed) => {
                    // The old log is to be set aside, so it matters little whether it ends well.
                    _ = ready!(closed.poll());
                    Stage::Exchanging(cx.work(move |env| exchange(env, is_forced)))
                }
                Stage::Exchanging(exchanged) => {
                    ready!(exchanged.poll()).map_err(Halt::Broken)?;
                    let new = self.new.as_ref().expect("it has been staged");
                    let start = (new.vclock(Visibility::Committed).clone(), new.stamps().clone());
                    Stage::OpeningLog(
                        cx.ask(|token| Effect::Log(log::Input::Open(start.into(), token))),
                    )
                }
                Stage::OpeningLog(opened) => {
                    ready!(opened.poll()).map_err(Halt::Broken)?;
                    info!(vclock = %cx.env.position().vclock, "this node has joined again");
                    self.thaw(node, cx)
                }
                Stage::Thawing(thawed, peers) => {
                    _ = ready!(thawed.poll());
                    if let Some(old) = self.old.take() {
                        cx.work(move |_| drop(old));
                        node.divergences = mem::take(&mut self.inherited);
                        node.registered_by = cx.env.position().vclock;
                    }
                    if !self.is_exchanging {
                        return Poll::Ready(Ok(()));
                    }
                    let peers = mem::take(peers);
                    Stage::StartingCheckpoints(cx.ask(|token| {
                        Effect::Checkpointer(checkpoints::Input::Start {
                            peers,
                            is_new: false,
                            token,
                        })
                    }))
                }
                Stage::StartingCheckpoints(started) => return started.poll().map(|_| Ok(())),
                Stage::Broken => return Poll::Pending,
            }
        }
    }

    fn fetch(&self, node: &ThisNode) -> Stage {
        Stage::Fetching(
            Fetch::new(&self.source, node.uuid, &node.config, node.is_anonymous()).into(),
        )
    }

    fn check(
        &self,
        Joined { database, lineage, .. }: &Joined,
        node: &ThisNode,
        cx: &Context,
    ) -> Result<()> {
        if let Some((ours, theirs)) =
            node.membership.replicaset.zip(database.membership(Visibility::Latest).replicaset)
            && ours != theirs
        {
            return Err(Error::other_replicaset(ours, theirs));
        }
        let ownership = database.limbo().ownership();
        match self.reason {
            Reason::Outdated
                if ownership.is_imposed || ownership.term <= cx.env.raft_state().queue_term =>
            {
                Err(Code::LOADING
                    .error("its data is not of a leader who was elected after this node's"))
            }
            Reason::Outdated | Reason::Operator => Ok(()),
            Reason::Behind => {
                self.held.stamps.check_all(&lineage.stamps)?;
                check_cover(database.vclock(Visibility::Latest), &self.held.vclock)
            }
        }
    }

    fn thaw(&mut self, node: &ThisNode, cx: &mut Context) -> Stage {
        let membership =
            self.new.as_ref().map_or(&node.membership, |new| new.membership(Visibility::Committed));
        let peers = membership.others(node.uuid);

        let replacement = self
            .new
            .take()
            .map(|database| Replacement { database, is_forced: self.reason.drops_rows() });
        Stage::Thawing(cx.ask_store(Question::Thaw(replacement)), peers)
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        match &mut self.stage {
            Stage::AwaitingSource(_, request) => request.wires(visit),
            Stage::Fetching(fetch) => visit(&mut fetch.dialog.wire),
            _ => {}
        }
    }
}

fn check_cover(theirs: &Vclock, ours: &Vclock) -> Result<()> {
    match theirs.covers(ours) {
        true => Ok(()),
        false => Err(Code::LOADING.error(format!(
            "it is at {theirs}, and lacks rows of this node at {}",
            ours.replicated()
        ))),
    }
}

/// Writes the new snapshot beside the old files, which decides the exchange.
fn stage(
    env: &dyn Environment,
    (mut new, old): Databases,
    inherited: &Divergences,
) -> Result<Result<Databases, FileError>, FileError> {
    for (space, count) in new.take_over_from(&old) {
        warn!(
            "{count} tuples of the local space {space:?} do not fit the new schema, and are only in the old files"
        );
    }
    let Ok(directory) = env.directory() else { return Ok(Ok((new, old))) };
    match rejoin::stage(directory, env.instance(), &new.view(), inherited, &env.resources().cancel)
    {
        Err(failure) if !rejoin::is_decided(directory)? => Ok(Err(failure)),
        _ => Ok(Ok((new, old))),
    }
}

fn exchange(env: &dyn Environment, is_forced: bool) -> Result<(), FileError> {
    let Ok(directory) = env.directory() else { return Ok(()) };
    rejoin::finish(directory)?;
    if is_forced { rejoin::accept_losses(directory) } else { Ok(()) }
}
