//! What comes out of the Store's core.

use std::sync::Arc;
use std::time::Duration;

use super::{BatchId, BucketView, Caller, Events, RaftState, Rights, SessionId};
use super::{StoreStatus, Tally, Token, Value};
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Batch, Result, Stamps, SyncId, Timestamp, Vclock};
use crate::replication::consensus::RoleChange;
use crate::replication::links::Failure;
use crate::storage::files::Notes;
use crate::storage::schema::Membership;
use crate::storage::{Build, Database, Evacuation, ReadView};
use crate::typed::{self, Position};

/// The order of effects matters. The node's state is always published before anyone is answered by it.
pub enum Effect {
    /// The log is to take these rows, and to answer with `Written` or `WriteFailed`.
    Append(Box<Append>),
    /// The log is to end its xlog after the batches so far, so that no file spans a snapshot.
    Rotate,
    /// Everything after a failed write is undone, so the log may take batches again.
    RolledBack,

    /// A batch of requests has had its turn.
    Executed(Box<Executed>),
    /// Replies that were held may go out now.
    Answered(SessionId, Answered),
    /// Another actor is to answer this CALL, which the user is allowed to make.
    Forward(SessionId, Reply, Box<Call>),
    /// This answers a [`Question`](super::Question).
    Reply(Token, Result<Answer>),
    /// This answers a transaction of the host.
    Finished(Token, Box<typed::Result<(Value, Position)>>),
    /// A peer's rows are in the log, up to the one with this timestamp, or their subscription has failed.
    Applied(Token, Result<Option<Timestamp>, Failure>),
    /// The token gets no further answer.
    Release(Token),

    PublishEvents(Box<Events>),
    PublishRaftState(Box<RaftState>),
    PublishBuckets(Box<BucketView>),
    MembershipChanged(Box<Membership>),
    /// Users or grants have changed, so each relay's right to go on is to be checked.
    AccessChanged,
    /// A write to the log has taken this long, or with `None` has ended after all. The shell logs that, since
    /// the node's own log may be on the same disk and hang too.
    LogStalled(Option<Duration>),
    /// Every node of this process is to get [`Input::Evacuate`](super::Input::Evacuate).
    Evacuate(Arc<Evacuation>),
    /// A worker is to run one round of this build, and to send it back as [`Input::Built`](super::Input::Built).
    Build(Box<Build>),
    /// A worker is to drop this, since that takes long.
    Free(Box<dyn Send>),
    /// The shell is to let its event loop poll, and then to send [`Input::NextTurn`](super::Input::NextTurn).
    Yield,
}

/// Whole transactions in commit order, or none at all. The unanswered ones stay within `wal_queue_max_size`.
pub struct Append {
    pub batch: BatchId,
    pub rows: Vec<u8>,
    /// The position after these rows.
    pub vclock: Vclock,
    pub stamps: Stamps,
    /// These must be on the disk before the rows are.
    pub notes: Notes,
}

pub struct Executed {
    pub caller: Caller,
    pub replies: Vec<u8>,
    /// How many requests `replies` answers.
    pub answered: usize,
    /// The bytes of replies that follow in an [`Answered`].
    pub held_size: usize,
    /// These requests are left for another turn.
    pub rest: Batch,
    pub attachment: Option<Attachment>,
    pub tally: Tally,
}

/// A replication request that the user is allowed to make.
pub struct Attachment {
    pub sync: SyncId,
    pub request: Box<Attach>,
    /// The user may register members.
    pub is_trusted: bool,
}

pub struct Answered {
    pub replies: Vec<u8>,
    pub count: usize,
    /// The size that [`Executed`] has announced.
    pub held_size: usize,
}

/// A built-in function that another actor serves. The byte strings are its encoded arguments.
pub enum Call {
    /// The status is `None` while the node loads.
    Info(Option<Box<StoreStatus>>),
    Configure(Vec<u8>),
    Resume(Vec<u8>),
    Rejoin(Vec<u8>),
    Acknowledge,
    ChangeRole(RoleChange),
    Snapshot,
    Vshard {
        function: String,
        arguments: Vec<u8>,
        rights: Rights,
    },
}

pub enum Answer {
    Done,
    View(Box<ReadView>),
    Database(Box<Database>),
}
