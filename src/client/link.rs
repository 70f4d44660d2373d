//! One connection with many requests in flight.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use serde::Deserialize;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::definitions::Definitions;
use super::{Connection, Inbox, Outbox, Remote};
use crate::config::Address;
use crate::proto::{
    self, Code, Error, Header, InstanceUuid, Kind, Result, Row, SyncId, Version, frame, msgpack,
};

/// Further requests wait for a reply to one of these.
const MAX_IN_FLIGHT: usize = 4096;
/// This is the time limit for a server that has been replaced. One that has handed over in order answers a ping at once.
const REPLACED_TIME_LIMIT: Duration = Duration::from_secs(1);

pub const ELECTION: &str = "box.election";
/// A stopping server serves a connection that watches this until it closes, for up to three seconds.
pub const SHUTDOWN: &str = "box.shutdown";

/// What is known of a link's server.
#[derive(Default, Clone, Copy)]
pub struct ServerState {
    pub election: Option<Election>,
    pub is_stopping: bool,
    /// Another server knows a later leader.
    pub is_replaced: bool,
    pub is_disconnected: bool,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Election {
    pub term: u64,
    /// This is a member's id, or 0 for none.
    pub leader: u32,
    pub is_ro: bool,
}

pub struct Link {
    pub address: Address,
    pub instance: InstanceUuid,
    pub version: Version,
    /// The server has taken this node's proof that it is a peer, and so gives it the rights of `admin`.
    pub is_peer: bool,
    pub server: watch::Sender<ServerState>,
    pub definitions: ArcSwapOption<Definitions>,
    /// This is held while the definitions are fetched, so that many requests cause one fetch.
    pub fetching: tokio::sync::Mutex<()>,
    requests: mpsc::UnboundedSender<Outgoing>,
    credits: Arc<Semaphore>,
}

struct Outgoing {
    header: Header,
    body: Vec<u8>,
    waiter: Waiter,
}

struct Waiter {
    reply: oneshot::Sender<Result<Row, Broken>>,
    _credit: Option<OwnedSemaphorePermit>,
}

/// What a broken connection means for one request.
pub enum Broken {
    NotSent,
    Unanswered(Error),
}

impl Link {
    /// The connection closes when this is dropped, or after a ping that is unanswered for most of `time_limit`.
    pub fn start(address: Address, remote: Remote, time_limit: Duration) -> Self {
        Self::watching(address, remote, time_limit, &[])
    }

    /// This is like [`start`](Self::start), and keeps `server` up to date with these events, if the server has any.
    pub fn watching(
        address: Address,
        remote: Remote,
        time_limit: Duration,
        events: &[&str],
    ) -> Self {
        let (requests, queue) = mpsc::unbounded_channel();
        let (instance, version) = (remote.greeting.instance, remote.greeting.version);
        let in_flight = InFlight::default();
        for name in events.iter().filter(|_| version.has_elections()) {
            in_flight.send_own(|out| proto::encode_watch(name, out));
        }
        let server = in_flight.server.clone();
        tokio::spawn(drive(remote.connection, in_flight, queue, time_limit));
        let (definitions, fetching) = Default::default();
        Self {
            address,
            instance,
            version,
            is_peer: false,
            server,
            definitions,
            fetching,
            requests,
            credits: Semaphore::new(MAX_IN_FLIGHT).into(),
        }
    }

    pub fn user(&self) -> &str {
        if self.is_peer { "admin" } else { self.address.user() }
    }

    pub fn is_open(&self) -> bool {
        !self.requests.is_closed()
    }

    /// The reply may report an error. `on_sent` is called once the request can no longer be withdrawn.
    pub async fn exchange(
        &self,
        header: Header,
        body: Vec<u8>,
        on_sent: impl FnOnce(),
    ) -> Result<Row, Broken> {
        let credit = self.credits.clone().acquire_owned().await.ok();
        let (reply, answer) = oneshot::channel();
        let request = Outgoing { header, body, waiter: Waiter { reply, _credit: credit } };
        self.requests.send(request).map_err(|_| Broken::NotSent)?;
        on_sent();
        answer.await.unwrap_or_else(|_| {
            Err(Broken::Unanswered(Code::NO_CONNECTION.error("the client's runtime has stopped")))
        })
    }

    /// Sends a request that has no reply worth waiting for.
    pub fn tell(&self, header: Header) {
        let waiter = Waiter { reply: oneshot::channel().0, _credit: None };
        _ = self.requests.send(Outgoing { header, body: Vec::new(), waiter });
    }
}

#[derive(Default)]
struct InFlight {
    waiters: Mutex<HashMap<u64, Waiter>>,
    /// The frames that the link sends of its own accord, and a signal that there are some.
    own: Mutex<Vec<u8>>,
    has_own: Notify,
    server: watch::Sender<ServerState>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.server.send_modify(|server| server.is_disconnected = true);
    }
}

async fn drive(
    Connection { inbox, outbox }: Connection,
    in_flight: InFlight,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    time_limit: Duration,
) {
    let failure = tokio::select! {
        Err(failure) = in_flight.receive(inbox, time_limit) => failure,
        sent = in_flight.send(outbox, &mut queue, time_limit) => match sent {
            Ok(()) => return,
            Err(failure) => failure,
        },
    };
    queue.close();
    for (_, waiter) in in_flight.waiters().drain() {
        _ = waiter.reply.send(Err(Broken::Unanswered(failure.clone())));
    }
    while let Some(Outgoing { waiter, .. }) = queue.recv().await {
        _ = waiter.reply.send(Err(Broken::NotSent));
    }
}

impl InFlight {
    fn waiters(&self) -> MutexGuard<'_, HashMap<u64, Waiter>> {
        self.waiters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn own(&self) -> MutexGuard<'_, Vec<u8>> {
        self.own.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_own(&self, encode: impl FnOnce(&mut Vec<u8>)) {
        encode(&mut self.own());
        self.has_own.notify_one();
    }

    /// Whatever has been asked for meanwhile goes out in one write.
    async fn send(
        &self,
        mut outbox: Outbox,
        queue: &mut mpsc::UnboundedReceiver<Outgoing>,
        time_limit: Duration,
    ) -> Result<()> {
        let (mut batch, mut sync) = (Vec::new(), 0);
        loop {
            tokio::select! {
                count = queue.recv_many(&mut batch, MAX_IN_FLIGHT) => if count == 0 { return Ok(()) },
                () = self.has_own.notified() => outbox.buffer.append(&mut self.own()),
            }
            for Outgoing { header, body, waiter } in batch.drain(..) {
                sync += 1;
                frame::put_with(&mut outbox.buffer, |out| {
                    Header { sync: SyncId(sync), ..header }.encode_request(out);
                    out.extend_from_slice(&body);
                });
                self.waiters().insert(sync, waiter);
            }
            outbox.flush(time_limit).await?;
        }
    }

    fn take_event(&self, body: &[u8]) -> Result<()> {
        let (name, value) = proto::decode_event(body)?;
        match name {
            ELECTION => {
                self.server.send_modify(|it| it.election = msgpack::deserialize(value).ok())
            }
            SHUTDOWN => self.server.send_modify(|it| it.is_stopping = value == msgpack::TRUE),
            _ => return Ok(()),
        }
        self.send_own(|out| proto::encode_watch(name, out));
        Ok(())
    }

    async fn receive(&self, mut inbox: Inbox, mut time_limit: Duration) -> Result<Infallible> {
        let mut server = self.server.subscribe();
        let mut replaced = pin!(server.wait_for(|server| server.is_replaced).map(drop).fuse());
        let mut is_pinged = false;
        loop {
            let filled = tokio::select! {
                biased;
                filled = inbox.fill(time_limit / if is_pinged { 2 } else { 4 }) => filled,
                () = &mut replaced => {
                    time_limit = time_limit.min(REPLACED_TIME_LIMIT);
                    continue;
                }
            };
            is_pinged =
                !is_pinged && filled.as_ref().is_err_and(|error| error.code == Code::TIMEOUT);
            if is_pinged {
                self.send_own(|out| frame::put(out, &Header::of(Kind::PING), |_| {}));
                continue;
            }
            filled?;
            while let Some(row) = inbox.buffered_reply()? {
                if row.header.kind == Kind::EVENT {
                    self.take_event(&row.body)?;
                }
                if matches!(row.header.kind, Kind::CHUNK | Kind::EVENT) {
                    continue;
                }
                let waiter = self.waiters().remove(&row.header.sync.0);
                match waiter {
                    Some(waiter) => _ = waiter.reply.send(Ok(row)),
                    // A server that cannot even tell which request it refuses is about to close.
                    None => row.header.check(&row.body)?,
                }
            }
        }
    }
}
