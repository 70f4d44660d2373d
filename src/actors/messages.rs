//! What the actors send each other. Most messages are the inputs of their cores.

use actix::{Message, Recipient};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::durability::{checkpoints, log};
use crate::machine::{CallToken, ReplyToken};
use crate::proto::Result;
use crate::proto::reply::Reply;
use crate::proto::vshard::Values;
use crate::replication::{downstream, replicaset, upstream};
use crate::session;
use crate::storage::Doubts;
use crate::txn::{
    self, Answer, Applied, Arrivals, ComparisonCall, Job, Question, Rights, SessionId, Value,
    stopping,
};
use crate::typed::{self, Position};

macro_rules! messages {
    ($($message:ty),*) => {$(
        impl Message for $message {
            type Result = ();
        }
    )*};
}

messages!(txn::Input, session::Input, log::Input, checkpoints::Input);
messages!(replicaset::Input, upstream::Input, downstream::Input);
messages!(Connection, Watching, Ask, Transact, Apply, ShardCall, Route, CompareCall, Doubt);

pub type SessionAddress = Recipient<session::Input>;

/// This tells the Store that a session has started at this address, or with `None` that it has ended.
pub struct Connection(pub SessionId, pub Option<SessionAddress>);

/// This tells the Store that a session has begun to watch a key, or with `false` that it has ceased to.
pub struct Watching(pub SessionId, pub String, pub bool);

/// The Store answers this once.
pub struct Ask(pub Question, pub ReplyToken<Result<Answer>>);

/// This brings the Store a transaction of the host or of the Sharder. `credit` bounds how many are under way.
pub struct Transact {
    pub job: Job,
    pub reply: oneshot::Sender<typed::Result<(Value, Position)>>,
    pub credit: OwnedSemaphorePermit,
}

pub type Outcome = oneshot::Receiver<typed::Result<(Value, Position)>>;

/// This brings the Store a peer's rows. The closure is told how they fare.
pub struct Apply(pub Arrivals, pub Box<dyn Fn(Applied) + Send>);

/// This brings the Sharder a request for the node's router. `net_msg_max` and Lua's memory bound these.
pub struct Route(pub crate::txn::RouterCall, pub ReplyToken<Result<Values>>);

/// This brings the Sharder a CALL of `vshard.storage.*`, from a user who may make it. `net_msg_max` bounds these.
pub struct ShardCall {
    pub function: String,
    pub arguments: Values,
    pub caller: Client,
    pub reply: Reply,
}

/// This brings the Comparer a CALL, from a user who may make it. The session has no address once it has ended.
pub struct CompareCall {
    pub call: ComparisonCall,
    pub id: SessionId,
    pub session: Option<SessionAddress>,
    pub token: CallToken,
}

/// This tells the Comparer where to look first.
pub struct Doubt(pub Box<Doubts>);

#[derive(Clone)]
pub struct Client {
    pub session: SessionAddress,
    pub rights: Rights,
}

/// Sends a message that carries a reply token, and waits for the reply.
pub async fn ask<T: Send + 'static>(send: impl FnOnce(ReplyToken<Result<T>>)) -> Result<T> {
    let (reply, answer) = oneshot::channel();
    send(ReplyToken::new(|outcome| _ = reply.send(outcome)));
    answer.await.unwrap_or_else(|_| Err(stopping()))
}
