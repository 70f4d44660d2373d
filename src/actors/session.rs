//! A Session: one client connection.
//!
//! It decodes what each read brings and sends that to the Store as one batch. Only one batch is
//! unexecuted at a time, which keeps the order and makes batches grow with the load. When a limit
//! is reached it stops reading, and the client's own socket does the queueing.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::{io, mem};

use actix::prelude::*;
use bytes::BytesMut;
use tokio::io::AsyncWrite;
use tokio::sync::watch;
use tokio_util::io::poll_read_buf;
use tracing::debug;

use super::Core;
use super::manager::Handover;
use super::store::Execute;
use super::wal_writer::BatchId;
use crate::client::socket::{Detached, Socket};
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{Command, Error, Greeting, Request, Salt, SyncId, UserId, Version, frame};

/// No more requests are executed while this many bytes of replies are held or unsent.
const MAX_UNSENT: usize = 4 << 20;
/// What a request may have beyond `memtx_max_tuple_size`.
const REQUEST_ALLOWANCE: usize = 16 << 20;

/// Who is asking. It travels to the Store and back with each batch.
pub struct Caller {
    pub user: UserId,
    /// The connection came through the control socket.
    pub is_operator: bool,
    pub salt: Salt,
    /// The newest batch in which replies to this connection were held.
    pub last_held: BatchId,
}

/// The Store's answer to an [`Execute`].
#[derive(Message)]
#[rtype(result = "()")]
pub struct Executed {
    pub caller: Caller,
    pub replies: Vec<u8>,
    pub answered: usize,
    /// The bytes of replies that follow in an [`Answered`].
    pub held_size: usize,
    /// Requests that were left for another turn.
    pub rest: VecDeque<Request>,
    /// A replication request that the user is allowed to make.
    pub attach: Option<(SyncId, Box<Attach>)>,
}

/// Replies that were not ready in their request's turn.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Answered {
    pub replies: Vec<u8>,
    pub count: usize,
    /// As announced in [`Executed`].
    pub held_size: usize,
}

/// The duty to answer one request.
pub struct Responder {
    pub session: Addr<Session>,
    pub reply: Reply,
}

impl Responder {
    pub fn respond(self, encode: impl FnOnce(Reply, &mut Vec<u8>)) {
        let mut replies = Vec::new();
        encode(self.reply, &mut replies);
        self.session.do_send(Answered { replies, count: 1, held_size: 0 });
    }

    /// Answers a CALL with one encoded value, with none, or with an error.
    pub fn returns(self, result: Result<Option<&[u8]>, &Error>) {
        self.respond(|reply, out| match result {
            Ok(value) => reply.value(value, out),
            Err(error) => reply.error(error, out),
        });
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Input {
    Open,
    /// A replication request is with the Store. What follows it is not for this session.
    Paused,
    /// What has been received is answered, then the connection closes.
    Ended,
}

pub struct Session {
    core: Core,
    /// For logs.
    peer: String,
    /// `None` once it has been handed to a relay.
    socket: Option<Socket>,
    /// `None` while a batch is with the Store.
    caller: Option<Caller>,
    input: Input,
    unparsed: BytesMut,
    received: VecDeque<Request>,
    received_size: usize,
    /// Left over from the last batch, so ahead of `received`.
    returned: VecDeque<Request>,
    /// Sent to the Store and not answered.
    in_progress: usize,
    held_size: usize,
    output: Vec<u8>,
    /// How much of `output` has been written.
    sent: usize,
    attach: Option<(SyncId, Box<Attach>)>,
    /// Turns true when the node stops, which then waits for every session to drop this.
    stop: watch::Receiver<bool>,
}

impl Session {
    pub fn new(
        core: Core,
        socket: Socket,
        peer: String,
        is_operator: bool,
        stop: watch::Receiver<bool>,
    ) -> io::Result<Self> {
        let mut salt = Salt([0; 32]);
        getrandom::fill(&mut salt.0).map_err(|error| io::Error::other(error.to_string()))?;
        let greeting =
            Greeting { version: Version::OURS, instance: core.instance, salt: salt.clone() };
        let user = if is_operator { UserId::ADMIN } else { UserId::GUEST };
        Ok(Self {
            core,
            peer,
            socket: Some(socket),
            caller: Some(Caller { user, is_operator, salt, last_held: BatchId::default() }),
            input: Input::Open,
            unparsed: BytesMut::new(),
            received: VecDeque::new(),
            received_size: 0,
            returned: VecDeque::new(),
            in_progress: 0,
            held_size: 0,
            output: greeting.encode(),
            sent: 0,
            attach: None,
            stop,
        })
    }

    /// Does all the work that is possible now. Ready when the session is over.
    fn pump(&mut self, ctx: &Context<Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        let config = self.core.config();
        loop {
            self.write(task)?;
            let has_room =
                self.parse(config.net_msg_max, config.memtx_max_tuple_size + REQUEST_ALLOWANCE);
            self.submit(ctx, config.net_msg_max);
            let is_idle = self.in_progress == 0
                && self.received.is_empty()
                && self.returned.is_empty()
                && self.output.is_empty();
            match self.input {
                Input::Ended if is_idle => return Poll::Ready(Ok(())),
                Input::Paused if is_idle && self.attach.is_some() => {
                    return Poll::Ready(self.hand_over());
                }
                // The request was refused, and this is a client's connection still.
                Input::Paused if is_idle => self.input = Input::Open,
                Input::Open if has_room && self.received_size < config.readahead => {
                    ready!(self.read(task, config.readahead))?
                }
                Input::Open if self.received.is_empty() => {}
                _ => return Poll::Pending,
            }
        }
    }

    fn write(&mut self, task: &mut task::Context) -> io::Result<()> {
        while let Some(socket) = self.socket.as_mut().filter(|_| self.sent < self.output.len()) {
            match Pin::new(socket).poll_write(task, &self.output[self.sent..])? {
                Poll::Ready(written) => self.sent += written,
                Poll::Pending => return Ok(()),
            }
        }
        (self.output, self.sent) = (Vec::new(), 0);
        Ok(())
    }

    fn read(&mut self, task: &mut task::Context, readahead: usize) -> Poll<io::Result<()>> {
        let Some(socket) = &mut self.socket else { return Poll::Pending };
        if self.unparsed.capacity() - self.unparsed.len() < readahead / 4 {
            self.unparsed.reserve(readahead);
        }
        if ready!(poll_read_buf(Pin::new(socket), task, &mut self.unparsed))? == 0 {
            self.input = Input::Ended;
        }
        Poll::Ready(Ok(()))
    }

    /// Returns false if it stopped before the input ran out.
    fn parse(&mut self, max_requests: usize, max_len: usize) -> bool {
        while self.input == Input::Open && self.received.len() < max_requests {
            let request = match frame::take(&mut self.unparsed, max_len) {
                Ok(None) => return true,
                Ok(Some(frame)) => {
                    self.received_size += frame.len();
                    Request::decode(frame)
                }
                Err(error) => {
                    self.input = Input::Ended;
                    Request::unreadable(error)
                }
            };
            if matches!(request.command, Ok(Command::Attach(_))) {
                self.input = Input::Paused;
            }
            self.received.push_back(request);
        }
        false
    }

    fn submit(&mut self, ctx: &Context<Self>, max_requests: usize) {
        let is_busy = self.in_progress >= max_requests
            || self.held_size + self.output.len() - self.sent >= MAX_UNSENT;
        if is_busy || self.returned.is_empty() && self.received.is_empty() {
            return;
        }
        let Some(caller) = self.caller.take() else { return };
        let requests = if self.returned.is_empty() {
            self.received_size = 0;
            mem::take(&mut self.received)
        } else {
            mem::take(&mut self.returned)
        };
        self.in_progress += requests.len();
        self.core.store.do_send(Execute { session: ctx.address(), caller, requests });
    }

    fn queue(&mut self, replies: Vec<u8>, count: usize) {
        self.in_progress -= count;
        if self.output.is_empty() {
            self.output = replies;
            return;
        }
        if self.sent > self.output.len() / 2 {
            self.output.drain(..mem::take(&mut self.sent));
        }
        self.output.extend_from_slice(&replies);
    }

    fn hand_over(&mut self) -> io::Result<()> {
        if let (Some(socket), Some((sync, request))) = (self.socket.take(), self.attach.take()) {
            let (socket, input, address) =
                (Detached::new(socket)?, mem::take(&mut self.unparsed), self.peer.clone());
            self.core.manager.do_send(Handover { socket, input, address, sync, request: *request });
        }
        Ok(())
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
        if let Err(error) = ready!(session.pump(ctx, task)) {
            debug!(peer = session.peer, "a connection broke: {error}");
        }
        ctx.stop();
        Poll::Ready(())
    }
}

impl Actor for Session {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let mut stop = self.stop.clone();
        let stopping = async move { _ = stop.wait_for(|stop| *stop).await };
        ctx.spawn(stopping.into_actor(self).map(|(), session, _| session.input = Input::Ended));
        ctx.spawn(Pump);
    }
}

impl Handler<Executed> for Session {
    type Result = ();

    fn handle(&mut self, executed: Executed, _: &mut Context<Self>) {
        self.queue(executed.replies, executed.answered + executed.rest.len());
        self.held_size += executed.held_size;
        (self.caller, self.returned, self.attach) =
            (Some(executed.caller), executed.rest, executed.attach);
    }
}

impl Handler<Answered> for Session {
    type Result = ();

    fn handle(&mut self, Answered { replies, count, held_size }: Answered, _: &mut Context<Self>) {
        self.queue(replies, count);
        self.held_size -= held_size;
    }
}
