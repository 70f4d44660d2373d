//! A Session: one client connection.
//!
//! It frames what each read brings and sends that to the Store as one batch. Only one batch is
//! unexecuted at a time, which keeps the order and makes batches grow with the load. When a limit
//! is reached it stops reading, and the client's own socket does the queueing.

mod messages;
mod watchers;

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};
use std::{io, mem};

use actix::prelude::*;
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncWrite;
use tokio::sync::watch;
use tokio_util::io::poll_read_buf;
use tracing::{debug, warn};

use super::Core;
use super::listener::{Unauthenticated, descriptors};
use super::manager::{Handover, Standing};
use super::store::Connection;
use crate::client::socket::{Detached, Socket};
use crate::proto::msgpack::{Encode, encoded};
use crate::txn::{self, Answered, Caller, Events, Execute, SessionId};

use crate::proto::reply::Reply;
use crate::proto::{
    Batch, Calls16, Command, Detail, Error, Greeting, Header, Kind, Request, Salt, SyncId, Version,
    Watch, frame,
};
use crate::storage::schema::Account;
use watchers::{BALLOT, SHUTDOWN, Watchers};

pub use messages::*;

/// No more requests are executed while this many bytes of replies are held or unsent.
const MAX_UNSENT: usize = 4 << 20;
/// What a request may have beyond `memtx_max_tuple_size`.
const REQUEST_ALLOWANCE: usize = 16 << 20;
/// The largest request before a login, unless `guest` has been given something to do.
const MAX_REQUEST_BEFORE_LOGIN: usize = 64 << 10;
/// How often open transactions are checked for their timeout, if no request comes to do that.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Input {
    Open,
    /// A replication request is with the Store. What follows it is not for this session.
    Paused,
    /// What has been received is answered, then the connection closes.
    Ended,
}

/// Why parsing stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Parsed {
    Everything,
    /// As many requests as make a batch.
    Enough,
    /// It can go on only after the Store has answered or the client has read.
    Blocked,
}

pub struct Session {
    id: SessionId,
    core: Core,
    /// For logs.
    peer: String,
    /// `None` once it has been handed to a relay.
    socket: Option<Socket>,
    /// `None` while a batch is with the Store.
    caller: Option<Caller>,
    login_watch: Option<SpawnHandle>,
    watchers: Watchers,
    calls_16: Calls16,
    is_expiry_scheduled: bool,
    input: Input,
    unparsed: BytesMut,
    received: Batch,
    /// Left over from the last batch, so ahead of `received`.
    returned: Batch,
    /// Sent to the Store and not answered.
    in_progress: usize,
    held_size: usize,
    output: Vec<u8>,
    /// How much of `output` has been written.
    sent: usize,
    attach: Option<Box<Attached>>,
    /// Turns true when the node stops, which then waits for every session to drop this. The receivers
    /// are also counted against `max_connections`, so it is lent to the future that waits for it.
    stop: Option<watch::Receiver<bool>>,
    /// `None` once its user has logged in. It is last, so that whoever waits for it finds the rest gone.
    unauthenticated: Option<Unauthenticated>,
}

impl Session {
    /// Without a `unauthenticated`, it is the operator's.
    pub fn new(
        core: Core,
        socket: Socket,
        peer: String,
        unauthenticated: Option<Unauthenticated>,
        stop: watch::Receiver<bool>,
    ) -> io::Result<Self> {
        let mut salt = Salt([0; 32]);
        getrandom::fill(&mut salt.0).map_err(|error| io::Error::other(error.to_string()))?;
        let greeting =
            Greeting { version: Version::OURS, instance: core.instance, salt: salt.clone() };
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = SessionId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Ok(Self {
            id,
            core,
            peer,
            socket: Some(socket),
            caller: Some(Caller::new(id, unauthenticated.is_none(), salt)),
            login_watch: None,
            watchers: Watchers::default(),
            calls_16: Calls16::default(),
            is_expiry_scheduled: false,
            input: Input::Open,
            unparsed: BytesMut::new(),
            received: Batch::default(),
            returned: Batch::default(),
            in_progress: 0,
            held_size: 0,
            output: greeting.encode(),
            sent: 0,
            attach: None,
            stop: Some(stop),
            unauthenticated,
        })
    }

    /// Does all the work that is possible now. Ready when the session is over.
    fn pump(&mut self, task: &mut task::Context) -> Poll<io::Result<()>> {
        let config = self.core.config();
        loop {
            self.write(task)?;
            let parsed =
                self.parse(config.net_msg_max, config.memtx_max_tuple_size + REQUEST_ALLOWANCE);
            let (core, is_stopping) = (&self.core, self.stop.is_some());
            self.watchers.notify(|key| event_value(core, is_stopping, key), &mut self.output);
            self.write(task)?;
            self.submit(config.net_msg_max);
            let is_idle = self.in_progress == 0 && self.is_caught_up() && self.output.is_empty();
            match self.input {
                Input::Ended if is_idle => return Poll::Ready(Ok(())),
                Input::Paused if is_idle && self.attach.is_some() => {
                    return Poll::Ready(self.hand_over());
                }
                // The request was refused, and this is a client's connection still.
                Input::Paused if is_idle => self.input = Input::Open,
                Input::Open
                    if parsed == Parsed::Everything && self.received.size() < config.readahead =>
                {
                    ready!(self.read(task, config.readahead))?
                }
                Input::Open if parsed == Parsed::Enough && self.received.is_empty() => {}
                Input::Open if is_idle => {}
                _ => return Poll::Pending,
            }
        }
    }

    /// The Store has executed every request that has been parsed.
    fn is_caught_up(&self) -> bool {
        self.caller.is_some() && self.received.is_empty() && self.returned.is_empty()
    }

    fn write(&mut self, task: &mut task::Context) -> io::Result<()> {
        let Some(socket) = self.socket.as_mut().filter(|_| !self.output.is_empty()) else {
            return Ok(());
        };
        while self.sent < self.output.len() {
            match Pin::new(&mut *socket).poll_write(task, &self.output[self.sent..])? {
                Poll::Ready(written) => self.sent += written,
                Poll::Pending => return Ok(()),
            }
        }
        if Pin::new(socket).poll_flush(task)?.is_pending() {
            return Ok(());
        }
        (self.output, self.sent) = (Vec::new(), 0);
        Ok(())
    }

    fn read(&mut self, task: &mut task::Context, readahead: usize) -> Poll<io::Result<()>> {
        let Some(socket) = &mut self.socket else { return Poll::Pending };
        // Going back to the buffer's start keeps it in the cache.
        _ = self.unparsed.try_reclaim(readahead.saturating_sub(self.unparsed.len()));
        if self.unparsed.capacity() - self.unparsed.len() < readahead / 4 {
            self.unparsed.reserve(readahead);
        }
        if ready!(poll_read_buf(Pin::new(socket), task, &mut self.unparsed))? == 0 {
            self.input = Input::Ended;
        }
        Poll::Ready(Ok(()))
    }

    fn parse(&mut self, max_requests: usize, max_len: usize) -> Parsed {
        let mut unparsed = mem::take(&mut self.unparsed);
        let mut rest = &unparsed[..];
        let parsed = self.parse_from(&mut rest, max_requests, max_len);
        unparsed.advance(unparsed.len() - rest.len());
        self.unparsed = unparsed;
        parsed
    }

    fn parse_from(&mut self, input: &mut &[u8], max_requests: usize, max_len: usize) -> Parsed {
        let is_trusted =
            self.unauthenticated.is_none() || self.core.events.borrow().is_open_to_guest;
        let max_len = if is_trusted { max_len } else { MAX_REQUEST_BEFORE_LOGIN };
        while self.input == Input::Open && self.received.len() < max_requests {
            if self.output.len() - self.sent >= MAX_UNSENT {
                return Parsed::Blocked;
            }
            match frame::next(input, max_len) {
                Ok(None) => return Parsed::Everything,
                Ok(Some(frame)) => match Header::of_frame(frame) {
                    Ok((header, body)) => self.accept(&header, body),
                    Err(error) => self.received.push_unreadable(error),
                },
                // A login may be on its way, and raise the limit.
                Err(_) if !is_trusted && !self.is_caught_up() => return Parsed::Blocked,
                Err(mut error) => {
                    if !is_trusted && error.detail() == Some(&Detail::OverLimit) {
                        error.message = format!("{}; log in first", error.message).into();
                    }
                    self.input = Input::Ended;
                    self.received.push_unreadable(error);
                }
            }
        }
        Parsed::Enough
    }

    #[inline]
    fn accept(&mut self, header: &Header, body: &[u8]) {
        self.note_request(header.kind == Kind::VOTE);
        match header.kind {
            // One that is malformed goes to the Store, to be refused in its turn.
            Kind::WATCH | Kind::UNWATCH | Kind::WATCH_ONCE => {
                if let (Ok(Command::Watch(watch, key)), _) = Request::decode_body(header.kind, body)
                {
                    return self.watch(watch, key, header.sync);
                }
            }
            Kind::CALL_16 => self.calls_16.expect(header.sync, body),
            kind if kind.attaches() => self.input = Input::Paused,
            _ => {}
        }
        self.received.push(header, body);
    }

    fn watch(&mut self, watch: Watch, key: String, sync: SyncId) {
        let reply = Reply { sync, schema_version: self.core.events.borrow().state.schema_version };
        if key == BALLOT {
            self.note_request(true);
        }
        match watch {
            Watch::Next => self
                .watchers
                .watch(key, sync)
                .unwrap_or_else(|error| reply.error(&error, &mut self.output)),
            Watch::Stop => self.watchers.unwatch(&key),
            Watch::Once => reply.value(
                event_value(&self.core, self.stop.is_some(), &key).as_deref(),
                &mut self.output,
            ),
        }
    }

    /// The receivers are passed on from one wait to the next, so that no change falls in between.
    fn await_events(
        &mut self,
        mut sources: (watch::Receiver<Events>, watch::Receiver<Standing>),
        ctx: &mut Context<Self>,
    ) {
        let changed = async move {
            tokio::select! {
                changed = sources.0.changed() => changed,
                changed = sources.1.changed() => changed,
            }
            .map(|()| sources)
        };
        ctx.spawn(changed.into_actor(self).map(|sources, session, ctx| {
            session.watchers.invalidate();
            sources.into_iter().for_each(|sources| session.await_events(sources, ctx));
        }));
    }

    #[inline]
    fn note_request(&mut self, is_peer: bool) {
        if let Some(unauthenticated) = &mut self.unauthenticated {
            unauthenticated.note_request(is_peer);
        }
    }

    /// Closes the connection if it has no rights when its time is up, or when another needs its place.
    fn await_login(&mut self, ctx: &mut Context<Self>) {
        let Some(unauthenticated) = &self.unauthenticated else { return };
        let decision = unauthenticated.decision(self.core.clone()).into_actor(self);
        self.login_watch = Some(ctx.spawn(decision.map(|decision, session, ctx| match decision {
            _ if session.unauthenticated.is_none() => {}
            Some(reason) => session.expel(&reason, ctx),
            None => {
                // It is looked at again later, since `guest` may lose its rights.
                session.unauthenticated = Some(Unauthenticated::with_rights(session.core.instance));
                session.await_login(ctx);
            }
        })));
    }

    /// The reason goes out only if the socket takes it at once.
    fn expel(&mut self, reason: &Error, ctx: &mut Context<Self>) {
        debug!(peer = self.peer, "closed a connection: {reason}");
        Reply { sync: SyncId(0), schema_version: 0 }.error(reason, &mut self.output);
        _ = self.write(&mut task::Context::from_waker(task::Waker::noop()));
        self.socket = None;
        ctx.stop();
    }

    fn schedule_expiry(&mut self, ctx: &mut Context<Self>) {
        if self.caller.as_ref().is_some_and(|caller| !caller.streams.is_empty())
            && !mem::replace(&mut self.is_expiry_scheduled, true)
        {
            ctx.run_later(EXPIRY_INTERVAL, |session, ctx| {
                if let Some(caller) = &mut session.caller {
                    caller.streams.expire(Instant::now());
                }
                session.is_expiry_scheduled = false;
                session.schedule_expiry(ctx);
            });
        }
    }

    fn submit(&mut self, max_requests: usize) {
        let is_busy = self.in_progress >= max_requests
            || self.held_size + self.output.len() - self.sent >= MAX_UNSENT;
        if is_busy || self.returned.is_empty() && self.received.is_empty() {
            return;
        }
        let Some(caller) = self.caller.take() else { return };
        let requests = if self.returned.is_empty() {
            self.received.take()
        } else {
            mem::take(&mut self.returned)
        };
        self.in_progress += requests.len();
        self.core.store.do_send(txn::Input::Execute(Execute::new(caller, requests)));
    }

    fn queue(&mut self, replies: Vec<u8>, count: usize) {
        self.in_progress -= count;
        let replies = self.calls_16.convert(replies);
        if self.output.is_empty() {
            self.output = replies;
            return;
        }
        // Never all of it, since an empty buffer means that the socket has been flushed.
        if self.sent > self.output.len() / 2 && !replies.is_empty() {
            self.output.drain(..mem::take(&mut self.sent));
        }
        self.output.extend_from_slice(&replies);
    }

    fn hand_over(&mut self) -> io::Result<()> {
        if let (Some(socket), Some(attached)) = (self.socket.take(), self.attach.take()) {
            let (socket, input, address) =
                (Detached::new(socket)?, mem::take(&mut self.unparsed), self.peer.clone());
            if !descriptors::has_room_for_relay(&socket) {
                warn!(
                    peer = address,
                    "cannot serve a replica: too few descriptors are left; raise the open file limit"
                );
                return Ok(());
            }
            self.core.manager.do_send(Handover { socket, input, address, attached: *attached });
        }
        Ok(())
    }
}

fn event_value(core: &Core, is_stopping: bool, key: &str) -> Option<Bytes> {
    match key {
        SHUTDOWN => is_stopping.then(|| encoded(|out| out.bool(true))),
        BALLOT => Some(encoded(|out| {
            core.ballot().encode_body(out);
            out
        })),
        _ => core.events.borrow().value(key, core.instance),
    }
}

/// Polled on socket events and after each run of messages, so one write carries all their replies.
struct Pump;

impl ActorFuture<Session> for Pump {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        session: &mut Session,
        ctx: &mut Context<Session>,
        task: &mut task::Context,
    ) -> Poll<()> {
        if let Err(error) = ready!(session.pump(task)) {
            debug!(peer = session.peer, "a connection broke: {error}");
        }
        ctx.stop();
        Poll::Ready(())
    }
}

impl Actor for Session {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.core.meters.connections.add(1);
        self.core.store.do_send(Connection(self.id, Some(ctx.address())));
        let mut stop = self.stop.take().expect("an actor starts once");
        let stopping = async move {
            _ = stop.wait_for(|stop| *stop).await;
            stop
        };
        ctx.spawn(stopping.into_actor(self).map(|stop, session, _| {
            session.stop = Some(stop);
            match session.watchers.watches(SHUTDOWN) {
                // Such a client finishes its work and closes by itself.
                true => session.watchers.invalidate(),
                false => session.input = Input::Ended,
            }
        }));
        self.await_events((self.core.events.clone(), self.core.standing.clone()), ctx);
        self.await_login(ctx);
        ctx.spawn(Pump);
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.core.meters.connections.subtract(1);
        self.core.store.do_send(Connection(self.id, None));
    }
}

impl Handler<BatchExecuted> for Session {
    type Result = ();

    fn handle(
        &mut self,
        BatchExecuted(executed, attached): BatchExecuted,
        ctx: &mut Context<Self>,
    ) {
        self.queue(executed.replies, executed.answered + executed.rest.len());
        if executed.caller.account != Account::GUEST
            && let Some(login_watch) = self.login_watch.take()
        {
            self.unauthenticated = None;
            ctx.cancel_future(login_watch);
        }
        self.held_size += executed.held_size;
        (self.caller, self.returned, self.attach) =
            (Some(executed.caller), executed.rest, attached);
        self.schedule_expiry(ctx);
    }
}

impl Handler<Answered> for Session {
    type Result = ();

    fn handle(&mut self, Answered { replies, count, held_size }: Answered, _: &mut Context<Self>) {
        self.queue(replies, count);
        self.held_size -= held_size;
    }
}
