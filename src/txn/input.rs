//! What goes into the Store's core.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::routed::Function;
use super::{Accuracy, BatchId, Call, Claim, Heard, Job, RaftMessage, Streams};
use crate::consensus::{Ack, RoleChange};
use crate::proto::comparison::Repair;
use crate::proto::replication::Join;
use crate::proto::vshard::{self, Routed, RowsCall};
use crate::proto::{Batch, Command, InstanceUuid, Result, Rows, Salt, StreamId, Vclock};
use crate::storage::files::recovery::Loss;
use crate::storage::schema::Account;
use crate::storage::{Build, Database, Dialect, Evacuation, Sender};
use crate::typed::Hooks;

/// Names someone who waits for an answer. The shell keeps the way to reach them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// Names one client connection for as long as the process runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

impl SessionId {
    pub fn next() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Ordering::Relaxed) + 1)
    }
}

/// Names one subscription of an Applier for as long as the process runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SubscriptionId(pub u64);

pub enum Input {
    /// The node has loaded, and the WAL is open at the database's position.
    Open(Box<Open>),
    /// A client has sent requests. It sends no more before their [`Executed`](super::Executed).
    Execute(Execute),
    Connected(Arc<Client>),
    /// The connection has closed, and none of its requests is left to run. It had this user.
    Disconnected(Arc<Client>, Account),
    /// This is for the runtime of scripts. It is dropped if that is not running.
    Script(ScriptRequest),
    /// The host has a transaction. It is answered once all that it has seen and written has committed.
    Transact(Token, Job),
    /// A peer has sent transactions.
    Apply(Token, Arrivals),
    /// This batch and all before it are in the log.
    Written(BatchId),
    /// No batch after the last written one is in the log, or will be. Its writers get this error.
    WriteFailed(crate::proto::Error),
    /// An Applier has received a RAFT message, or its subscription has ended.
    Raft(RaftMessage),
    /// A member has acknowledged rows. `None` means that its subscription has ended.
    Acked(InstanceUuid, Option<Ack>),
    /// A peer has said what it has seen, and perhaps what others have.
    Heard(InstanceUuid, Heard),
    /// The ReplicasetManager has learnt something that bears on whether this node may write.
    Claim(Claim),
    /// The options have changed.
    OptionsChanged,
    /// The Sharder has ended its first audit, so the writes that have waited for that may go on.
    Audited,
    /// Someone asks for something, and gets one [`Effect::Reply`](super::Effect::Reply).
    Ask(Token, Question),
    /// A node of this process has begun to empty sparse slabs, which all of them share.
    Evacuate(Arc<Evacuation>),
    /// A worker has run one round of a build.
    Built(Box<Build>),
    /// A worker has answered the long read with which this batch ends.
    Scanned(Box<super::Executed>),
    /// The watchdog or a health check has asked. The core then looks at a log that may have hung.
    HealthCheck,
    /// The event loop has polled its sockets, as [`Effect::Yield`](super::Effect::Yield) asked.
    NextTurn,
    /// The time of [`next_wakeup`](super::StoreCore::next_wakeup) has come.
    Timer,
}

/// Each holds something that is dropped when it is done.
pub enum ScriptRequest {
    AwaitStart(Box<dyn Send>),
    RunShutdownTriggers(Box<dyn Send>),
}

pub enum Question {
    /// Gives a view of the committed data.
    TakeView(Purpose),
    /// Gives a joining node an id. It gives the log's end at the moment when that node's row in `_cluster` has committed.
    Register(Box<Join>),
    /// It is answered once reads here show every synchronous write that was acknowledged before.
    Linearize,
    /// Promotes or demotes this node.
    ChangeRole(RoleChange),
    /// Stops replicated writes until [`Question::Thaw`]. It is answered once the last has committed.
    Freeze,
    /// Stops all writes until [`Question::Thaw`], and gives the data as that leaves it.
    Suspend,
    /// Ends a rejoin. The node goes on with the old data, or with this, at whose position the log is open.
    Thaw(Option<Replacement>),
    /// This is [`Claim::PeerHolds`] with an answer. It fails if this node has given the peer's LSNs to other rows.
    /// The answer waits while rows of the peer that the peer itself lacks are on their way to the log.
    CheckPeer(InstanceUuid, Box<Vclock>, Accuracy),
    /// Gives a copy of the data as it is now, once that has committed.
    Copy,
    /// Carries out one batch of a repair, and gives its outcomes.
    Repair(Box<Repair>),
    /// Refuses all further work. It is answered once what is pending has been written or undone.
    Drain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The view has all the data as it is now, once that has committed. An xlog ends at its position.
    Snapshot,
    /// The view leaves out what waits for a quorum, since the joining node may be needed for that.
    Join,
}

pub struct Open {
    pub database: Database,
    pub is_orphan: bool,
    /// The node has started on a backup, so it does not vote while it is an orphan.
    pub is_restored: bool,
    pub is_anonymous: bool,
    /// The node has just founded its replica set.
    pub is_founder: bool,
    /// Writes wait until [`Claim::FollowersHeard`].
    pub awaits_followers: bool,
    pub loss: Option<Loss>,
    /// The default of `memtx_memory`.
    pub default_memory: usize,
    /// The seed of the random election timeouts.
    pub seed: u64,
}

pub struct Replacement {
    pub database: Box<Database>,
    /// The new data may lack own rows that the old had, so the peers must be heard anew before a write.
    pub is_forced: bool,
}

/// Whole transactions from one subscription, in order.
pub struct Arrivals {
    pub subscription: SubscriptionId,
    pub sender: Sender,
    pub transactions: Rows,
    pub dialect: Dialect,
    /// The peer's position when the subscription began.
    pub offered: Arc<Vclock>,
}

/// What never changes of a connection.
pub struct Client {
    pub session: SessionId,
    pub address: String,
    /// It came through the control socket.
    pub is_operator: bool,
}

/// The state of one connection. It travels to the Store and back with each batch.
pub struct Caller {
    pub session: SessionId,
    pub account: Account,
    /// This says why the account is `admin`, if that is not by a login.
    pub(super) peer: Option<Peer>,
    pub client: Arc<Client>,
    /// This is given [`Input::Disconnected`] when the caller is dropped, which is after its last batch.
    pub on_end: Option<Box<dyn FnOnce(Input) + Send>>,
    /// The `on_connect` triggers have let it in, or there were none.
    pub(super) is_admitted: bool,
    /// The client can decode an error as a value.
    pub(super) takes_errors: bool,
    pub salt: Salt,
    /// The newest batch in which replies to this connection were held.
    pub last_held: BatchId,
    /// The newest batch with a write of this connection that waits for the log alone.
    pub(super) last_unqueued: BatchId,
    pub streams: Streams,
    /// Its next request has been suspended, and waits for this.
    pub(super) suspension: Option<Suspension>,
}

/// A member that this node follows, and that has shown a connection to be its own.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    pub instance: InstanceUuid,
    pub login: Account,
}

#[derive(Clone, Copy)]
pub(super) enum Suspension {
    Build,
    Scan,
    /// The batch `last_unqueued` is to be written.
    OwnWrite,
    /// A session trigger is running.
    Verdict,
    /// An earlier call on this stream is running.
    Stream(StreamId),
}

impl Drop for Caller {
    fn drop(&mut self) {
        // Its transactions end before the Store hears that it has gone.
        self.streams = Streams::default();
        if let Some(tell) = self.on_end.take() {
            tell(Input::Disconnected(self.client.clone(), self.account));
        }
    }
}

impl Caller {
    pub fn new(client: Client, salt: Salt) -> Self {
        let account = if client.is_operator { Account::ADMIN } else { Account::GUEST };
        let (last_held, last_unqueued, streams) = Default::default();
        Self {
            session: client.session,
            account,
            peer: None,
            client: client.into(),
            on_end: None,
            is_admitted: false,
            takes_errors: false,
            salt,
            last_held,
            last_unqueued,
            streams,
            suspension: None,
        }
    }
}

/// Requests of one connection, in order.
pub struct Execute {
    pub caller: Caller,
    pub requests: Batch,
    /// How the wait of a linearizable BEGIN among the requests has ended, once it has.
    pub(super) linearized: Option<Result<()>>,
}

/// A routed call counts by its function, whatever mode it names.
fn is_bucket_write(command: &Command, hooks: &Hooks) -> bool {
    let Command::Call { function, arguments } = command else { return false };
    function == vshard::SERVICE
        && RowsCall::is_in(arguments)
        && RowsCall::decode(arguments).is_ok_and(|call| !call.only_reads())
        || function == vshard::CALL
            && Routed::decode(arguments)
                .and_then(|routed| Function::named(routed.function, routed.arguments, hooks))
                .is_ok_and(|function| !function.only_reads())
}

impl Execute {
    pub fn new(caller: Caller, requests: Batch) -> Self {
        Self { caller, requests, linearized: None }
    }

    fn commands(&self) -> impl Iterator<Item = Command<'_>> {
        self.requests.iter().filter_map(|request| request.command.ok())
    }

    /// It has only short reads and writes of tuples, outside streams, and can run now.
    pub(super) fn is_plain(&self) -> bool {
        self.requests.is_plain() && self.caller.is_admitted && self.caller.suspension.is_none()
    }

    pub(super) fn has_writes(&self, hooks: &Hooks) -> bool {
        self.commands().any(|command| match command {
            Command::Write(_) | Command::Truncate(_) | Command::Commit { .. } => true,
            Command::Eval { .. } => true,
            Command::Call { ref function, .. }
                if hooks.procedures.contains_key(function) || !Call::is_built_in(function) =>
            {
                true
            }
            command => is_bucket_write(&command, hooks),
        })
    }

    pub(super) fn has_bucket_writes(&self, hooks: &Hooks) -> bool {
        self.commands().any(|command| is_bucket_write(&command, hooks))
    }

    pub(super) fn needs_linearizing(&self) -> bool {
        self.linearized.is_none()
            && self.requests.may_begin()
            && self
                .commands()
                .any(|command| matches!(command, Command::Begin { is_linearizable: true, .. }))
    }

    /// A peer's VOTE must never wait: the node may be loading because it waits for that peer.
    pub(super) fn needs_data(&self) -> bool {
        self.commands().any(|command| match command {
            Command::Ping | Command::Id { .. } | Command::Vote => false,
            Command::Call { function, .. } => {
                !self.caller.client.is_operator || !Call::is_built_in(&function)
            }
            _ => true,
        })
    }
}
