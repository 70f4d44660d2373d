//! A Relay: serves one request to replicate, on a thread of its own.
//!
//! It reads rows from the xlog files, never from the Store, so a slow follower costs no memory and
//! holds nobody up.

mod join;
mod subscribe;

use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::watch;

use super::manager::{Handover, RelayEnded};
use super::session::Attached;
use super::{Core, Vital};
use crate::client::Connection;
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Error, Result, Vclock};
use crate::replication::admission;
use crate::replication::outflow::Outflow;
use crate::storage::files::{Cursor, Step, WalPosition};
use crate::storage::schema::Membership;

/// The bytes of frames that are gathered for one write to the socket.
const CHUNK_SIZE: usize = 256 << 10;
/// The blocks read in one turn even if none has rows to send, so that acks and heartbeats keep flowing.
const BLOCKS_PER_TURN: usize = 256;

/// What the follower last acknowledged.
#[derive(Debug, Clone)]
pub struct Downstream {
    pub vclock: Vclock,
    pub heard: Instant,
    pub lag: Duration,
}

pub struct Relay {
    core: Core,
    /// Taken when the actor starts.
    work: Option<Work>,
    vital: Vital,
}

struct Work {
    handover: Handover,
    membership: Membership,
    downstream: watch::Sender<Option<Downstream>>,
}

impl Relay {
    /// For a request that has been admitted against `membership`.
    pub fn new(
        core: Core,
        handover: Handover,
        membership: Membership,
        downstream: watch::Sender<Option<Downstream>>,
    ) -> Self {
        Self {
            vital: Vital::new("Relay", &core),
            core,
            work: Some(Work { handover, membership, downstream }),
        }
    }
}

impl Actor for Relay {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let Some(work) = self.work.take() else { return };
        let peer = work.handover.attached.request.instance();
        ctx.spawn(serve(self.core.clone(), work).into_actor(self).map(
            move |outcome, relay, ctx| {
                relay.vital.release();
                relay.core.manager.do_send(RelayEnded { peer, outcome });
                ctx.stop();
            },
        ));
    }
}

/// Returns the connection if a SUBSCRIBE follows a join on it.
async fn serve(
    core: Core,
    Work { handover, membership, downstream }: Work,
) -> Result<Option<Box<Handover>>> {
    let Handover { socket, input, address, attached } = handover;
    let Attached { sync, is_trusted, .. } = attached;
    let mut connection = Connection::new(socket.attach()?, input);
    let outcome = async {
        let outbox = &mut connection.outbox;
        match &attached.request {
            Attach::Join(join) => join::join(&core, outbox, join, sync).await?,
            Attach::Fetch(peer) => join::fetch(&core, outbox, *peer, sync).await?,
            Attach::Register(join, from) => join::register(&core, outbox, join, from, sync).await?,
            Attach::Subscribe(request) => {
                let is_believed = attached.is_believed();
                subscribe::serve(
                    &core,
                    &mut connection,
                    request,
                    sync,
                    is_believed,
                    &membership,
                    &downstream,
                )
                .await?;
                return Ok(None);
            }
        }
        join::sequel(&mut connection.inbox).await
    }
    .await;
    match outcome {
        Ok(Some((sync, subscribe))) => {
            let (socket, input) = connection.detach()?;
            Ok(Some(Box::new(Handover {
                socket,
                input,
                address,
                attached: Attached { sync, request: Attach::Subscribe(subscribe), is_trusted },
            })))
        }
        Ok(None) => {
            connection.finish(core.config().patience()).await;
            Ok(None)
        }
        Err(Stop::Refusal(error)) => {
            refuse(connection, &attached, error.clone(), core.config().patience()).await;
            Err(error)
        }
        Err(Stop::Broken(error)) => Err(error),
    }
}

/// Why a relay ends early.
enum Stop {
    /// This node cannot go on. The follower is told why, after the rows that were gathered for it.
    Refusal(Error),
    /// The connection failed, maybe in the middle of a frame.
    Broken(Error),
}

/// Sends `error` as the last thing on the connection.
pub async fn refuse(
    mut connection: Connection,
    Attached { sync, request, .. }: &Attached,
    error: Error,
    patience: Duration,
) {
    Reply { sync: *sync, schema_version: 0 }
        .error(&admission::phrase_for(request, error), &mut connection.outbox.buffer);
    connection.finish(patience).await;
}

/// The log as one follower is to see it.
struct Stream {
    cursor: Cursor,
    outflow: Outflow,
}

impl Stream {
    fn open(core: &Core, outflow: Outflow, end: &WalPosition) -> Result<Self, Stop> {
        let cursor = core
            .directory()
            .and_then(|directory| Cursor::open(directory.clone(), outflow.vclock(), end));
        Ok(Self { cursor: cursor.map_err(|error| Stop::Refusal(error.into()))?, outflow })
    }

    /// Appends one turn's frames. Returns whether they reach `end`.
    fn read(&mut self, end: &WalPosition, out: &mut Vec<u8>) -> Result<bool, Stop> {
        let mut read = || {
            for _ in 0..BLOCKS_PER_TURN {
                match self.cursor.step(end)? {
                    Step::Start(position) => self.outflow.arrive_at(&position)?,
                    Step::Rows(rows) => self.outflow.forward(&rows, out)?,
                    Step::End => return self.outflow.arrive_at(&end.vclock).map(|()| true),
                }
                if out.len() >= CHUNK_SIZE {
                    break;
                }
            }
            Ok(false)
        };
        read().map_err(Stop::Refusal)
    }
}
