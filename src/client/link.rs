//! One connection with many requests in flight.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::definitions::Definitions;
use super::{Connection, Inbox, Outbox, Remote};
use crate::config::Address;
use crate::proto::{Code, Error, Header, InstanceUuid, Kind, Result, Row, SyncId, frame};

/// Further requests wait for a reply to one of these.
const MAX_IN_FLIGHT: usize = 4096;

pub struct Link {
    pub address: Address,
    pub instance: InstanceUuid,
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
        let (requests, queue) = mpsc::unbounded_channel();
        let instance = remote.greeting.instance;
        tokio::spawn(drive(remote.connection, queue, time_limit));
        let (definitions, fetching) = Default::default();
        Self {
            address,
            instance,
            definitions,
            fetching,
            requests,
            credits: Semaphore::new(MAX_IN_FLIGHT).into(),
        }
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
    silence: Notify,
}

async fn drive(
    Connection { inbox, outbox }: Connection,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
    time_limit: Duration,
) {
    let in_flight = InFlight::default();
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
                () = self.silence.notified() => frame::put(&mut outbox.buffer, &Header::of(Kind::PING), |_| {}),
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

    async fn receive(&self, mut inbox: Inbox, time_limit: Duration) -> Result<Infallible> {
        loop {
            match inbox.fill(time_limit / 4).await {
                Err(error) if error.code == Code::TIMEOUT => {
                    self.silence.notify_one();
                    inbox.fill(time_limit / 2).await?;
                }
                filled => filled?,
            }
            while let Some(row) = inbox.buffered_reply()? {
                if row.header.kind == Kind::CHUNK {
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
