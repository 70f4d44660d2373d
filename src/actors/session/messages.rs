//! What passes between a Session and the actors that answer its requests.

use actix::{Addr, Message};
use tokio::sync::oneshot;

use super::Session;
use crate::actors::store::Authorization;
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Error, SyncId, Vclock};
use crate::txn::{Answered, Executed};

/// The Store has given a batch its turn. A replication request that was among it comes along.
#[derive(Message)]
#[rtype(result = "()")]
pub struct BatchExecuted(pub Box<Executed>, pub Option<Box<Attached>>);

/// A replication request that the user is allowed to make.
#[derive(Debug, Clone)]
pub struct Attached {
    pub sync: SyncId,
    pub request: Attach,
    pub authorization: Authorization,
    /// Its user may register members.
    pub is_trusted: bool,
    /// What the copy that has just been fetched on this connection has as confirmed.
    pub confirmed: Option<Box<Vclock>>,
}

impl Attached {
    /// Whether what it says of the rows that it holds may make this node read-only. An anonymous
    /// replica's position may be anybody's mistake, and its rows could not be fetched back.
    pub fn is_believed(&self) -> bool {
        self.is_trusted && !self.request.is_anonymous()
    }
}

impl Message for Answered {
    type Result = ();
}

/// The duty to answer one request.
pub enum Responder {
    Client { session: Addr<Session>, reply: Reply },
    Host(oneshot::Sender<Result<(), Error>>),
}

impl Responder {
    /// Answers a CALL with one encoded value, with none, or with an error.
    pub fn returns(self, result: Result<Option<&[u8]>, &Error>) {
        self.returns_each(result);
    }

    /// The same with any number of values.
    pub fn returns_each<'a>(self, result: Result<impl IntoIterator<Item = &'a [u8]>, &Error>) {
        match self {
            Self::Client { session, reply } => {
                let mut replies = Vec::new();
                reply.data(&mut replies, |data| {
                    result.map_err(Error::clone)?.into_iter().for_each(|value| data.push(value));
                    Ok(())
                });
                session.do_send(Answered { replies, count: 1, held_size: 0 });
            }
            Self::Host(reply) => _ = reply.send(result.map(drop).map_err(Error::clone)),
        }
    }
}
