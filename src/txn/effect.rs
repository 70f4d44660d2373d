//! What comes out of the Store's core.

use std::sync::Arc;
use std::time::Duration;

use super::{
    Authorization, BatchId, BucketView, Call, Caller, Events, RaftState, SessionId, Token, Value,
};
use crate::proto::comparison::Repaired;
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Batch, Error, Result, Stamps, SyncId, Timestamp, Vclock};
use crate::storage::files::{Notes, WalPosition};
use crate::storage::schema::Membership;
use crate::storage::{Build, Database, Doubts, Evacuation, ReadView};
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
    /// The connection is to be told this, and closed.
    Expel(SessionId, Error),
    /// A script has changed the value that clients can watch under this key.
    Broadcast(String),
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
    /// The data may differ from a peer's here, and is to be compared.
    Doubt(Box<Doubts>),
    /// A write to the log has taken this long, or with `None` has ended after all. The shell logs that, since
    /// the node's own log may be on the same disk and hang too.
    LogStalled(Option<Duration>),
    /// Every node of this process is to get [`Input::Evacuate`](super::Input::Evacuate).
    Evacuate(Arc<Evacuation>),
    /// A worker is to run one round of this build, and to send it back as [`Input::Built`](super::Input::Built).
    Build(Box<Build>),
    /// A worker is to run this, and to send the batch back as [`Input::Scanned`](super::Input::Scanned).
    Scan(Box<super::Scan>, Box<Executed>),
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
    /// So many of the requests have started a fiber, which may wait for any time.
    pub calls: usize,
    /// The bytes of replies that follow in an [`Answered`].
    pub held_size: usize,
    /// These requests are left for another turn.
    pub rest: Batch,
    pub attachment: Option<Attachment>,
}

/// A replication request that the user is allowed to make.
#[derive(Clone)]
pub struct Attachment {
    pub sync: SyncId,
    pub request: Box<Attach>,
    /// The user may register members.
    pub is_trusted: bool,
    pub authorization: Authorization,
    /// A copy has just been fetched on this connection, and has these transactions as confirmed.
    pub confirmed: Option<Box<Vclock>>,
}

impl Attachment {
    /// Whether what the peer says of the rows that it holds may make this node read-only. An anonymous
    /// replica's position may be anybody's mistake, and its rows could not be fetched back.
    pub fn is_trusted_member(&self) -> bool {
        self.is_trusted && !self.request.is_anonymous()
    }
}

#[derive(Default)]
pub struct Answered {
    pub replies: Vec<u8>,
    pub count: usize,
    /// It also answers so many of [`Executed::calls`].
    pub calls: usize,
    /// The size that [`Executed`] has announced.
    pub held_size: usize,
}

impl Answered {
    /// Answers a CALL that was passed on, with encoded values or with an error.
    pub fn to_call<'a>(
        reply: Reply,
        outcome: Result<impl IntoIterator<Item = &'a [u8]>, &Error>,
    ) -> Self {
        let mut replies = Vec::with_capacity(512);
        reply.data(&mut replies, |data| {
            for value in outcome.map_err(Error::clone)? {
                data.push(value);
            }
            Ok(())
        });
        Self { replies, count: 1, ..Self::default() }
    }
}

/// Each [`Question`](super::Question) says which of these it gives.
pub enum Answer {
    Done,
    /// The log ended here at the moment of the answer.
    Logged(Box<WalPosition>),
    View(Box<ReadView>),
    Database(Box<Database>),
    Repaired(Vec<Repaired>),
}

impl Answer {
    pub fn into_position(self) -> WalPosition {
        let Self::Logged(position) = self else { panic!("the question gives no position") };
        *position
    }

    pub fn into_view(self) -> Box<ReadView> {
        let Self::View(view) = self else { panic!("the question gives no view") };
        view
    }

    pub fn into_database(self) -> Box<Database> {
        let Self::Database(database) = self else { panic!("the question gives no data") };
        database
    }
}

/// How a batch of a peer's rows fares.
pub enum Applied {
    /// The rows are in the log, up to the one with this timestamp.
    Written(Option<Timestamp>),
    Failed(Failure),
    /// The Store has finished with the batch.
    Released,
}

/// Why one attempt to follow a peer ended.
#[derive(Debug, Clone)]
pub enum Failure {
    /// The connection broke, or the peer refused.
    Link(Error),
    /// This node could not take a row.
    Row(Error),
    /// That row was the PROMOTE of a later term.
    Promotion(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}
