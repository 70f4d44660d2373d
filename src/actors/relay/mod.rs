//! A Relay: serves one request to replicate, on a thread of its own.
//!
//! It reads rows from the xlog files, never from the Store, so a slow follower costs no memory and
//! holds nobody up.

mod heartbeats;
mod join;
mod stream;
mod subscribe;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::{Notify, watch};

use super::manager::{Handover, RelayEnded};
use super::session::Attached;
use super::{Core, DeathGuard};
use crate::client::Connection;
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Error, Holes, InstanceUuid, ReplicaId, Result, SyncId, Vclock};
use crate::replication::admission;
use crate::storage::files::FileError;
use crate::storage::schema::Membership;
use crate::txn::Input;

/// The bytes of frames that are gathered for one write to the socket.
const CHUNK_SIZE: usize = 256 << 10;

/// What the follower last acknowledged.
#[derive(Debug, Clone)]
pub struct Downstream {
    pub vclock: Vclock,
    pub heard: Instant,
    /// For how long this node has held the oldest row that the follower lacks.
    pub lag: Duration,
}

/// Sends a heartbeat now, which a live follower answers.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Challenge;

/// Ends the relay at once, for this reason.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Dismiss(pub Error);

/// What the manager knew when it admitted the request.
pub struct RelayParams {
    pub membership: Membership,
    pub holes: Holes,
    /// Rows up to here may differ from the follower's.
    pub accepted: Vclock,
    /// The longest that the follower is thought to wait for a heartbeat.
    pub period: Duration,
    pub downstream: watch::Sender<Option<Downstream>>,
}

pub struct Relay {
    peer: InstanceUuid,
    core: Core,
    /// Taken when the actor starts.
    work: Option<(Handover, RelayParams)>,
    challenge: Arc<Notify>,
    vital: DeathGuard,
}

impl Relay {
    pub fn new(core: Core, handover: Handover, params: RelayParams) -> Self {
        let (peer, vital) = (handover.attached.request.instance(), DeathGuard::new("Relay", &core));
        Self { peer, core, work: Some((handover, params)), challenge: Arc::default(), vital }
    }

    fn end(&mut self, outcome: Result<Option<Box<Handover>>>, ctx: &mut Context<Self>) {
        self.vital.release();
        self.core.store.do_send(Input::Acked(self.peer, None));
        self.core.manager.do_send(RelayEnded { peer: self.peer, outcome });
        ctx.terminate();
    }
}

impl Actor for Relay {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let Some((handover, params)) = self.work.take() else { return };
        let serve = serve(self.core.clone(), handover, params, self.challenge.clone());
        ctx.spawn(serve.into_actor(self).map(|outcome, relay, ctx| relay.end(outcome, ctx)));
    }
}

impl Handler<Challenge> for Relay {
    type Result = ();

    fn handle(&mut self, _: Challenge, _: &mut Context<Self>) {
        self.challenge.notify_one();
    }
}

impl Handler<Dismiss> for Relay {
    type Result = ();

    fn handle(&mut self, Dismiss(reason): Dismiss, ctx: &mut Context<Self>) {
        self.end(Err(reason), ctx);
    }
}

/// Returns the connection if a SUBSCRIBE follows a join on it.
async fn serve(
    core: Core,
    handover: Handover,
    params: RelayParams,
    challenge: Arc<Notify>,
) -> Result<Option<Box<Handover>>> {
    let Handover { socket, input, address, attached } = handover;
    let Attached { sync, is_trusted, .. } = attached;
    let mut connection = Connection::new(socket.attach()?, input);
    let mut confirmed = None;
    let outcome = async {
        let outbox = &mut connection.outbox;
        let context = RelayContext {
            core: &core,
            own: params.membership.id_of(core.instance).unwrap_or(ReplicaId::LOCAL),
            holes: &params.holes,
            authorization: &attached.authorization,
            sync,
        };
        context.authorization.check().map_err(Stop::Refusal)?;
        match &attached.request {
            Attach::Join(join) => context.join(outbox, join).await?,
            Attach::Fetch(join) => confirmed = Some(context.fetch(outbox, join).await?.into()),
            Attach::Register(join, from) => context.register(outbox, join, from).await?,
            Attach::Subscribe(request) => {
                let is_believed = attached.is_believed();
                let subscription = subscribe::Subscription {
                    context,
                    request,
                    is_believed,
                    confirmed: attached.confirmed.as_deref(),
                    params: &params,
                    challenge: &challenge,
                };
                return subscription.serve(&mut connection).await.map(|()| None);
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
                attached: Attached {
                    sync,
                    request: Attach::Subscribe(subscribe),
                    authorization: attached.authorization,
                    is_trusted,
                    confirmed,
                },
            })))
        }
        Ok(None) => {
            connection.finish(core.config().disconnect_timeout()).await;
            Ok(None)
        }
        Err(Stop::Refusal(error)) => {
            refuse(connection, &attached, error.clone(), core.config().disconnect_timeout()).await;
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

impl From<FileError> for Stop {
    fn from(error: FileError) -> Self {
        Self::Refusal(error.into())
    }
}

/// Sends `error` as the last thing on the connection.
pub async fn refuse(
    mut connection: Connection,
    Attached { sync, request, .. }: &Attached,
    error: Error,
    time_limit: Duration,
) {
    Reply { sync: *sync, schema_version: 0 }
        .error(&admission::phrase_for(request, error), &mut connection.outbox.buffer);
    connection.finish(time_limit).await;
}

/// What serving any request takes.
#[derive(Clone, Copy)]
struct RelayContext<'a> {
    core: &'a Core,
    /// 0 on an anonymous replica.
    own: ReplicaId,
    holes: &'a Holes,
    authorization: &'a super::store::Authorization,
    sync: SyncId,
}
