//! The core of a Session, which serves one client connection.
//!
//! It frames what each read brings, and sends that to the Store as one batch. Only one batch is
//! unexecuted at a time, which keeps the order and makes batches grow with the load. When a limit
//! is reached it stops reading, and the client's own socket does the queueing.
//!
//! On an I/O thread it answers SELECTs itself, while the Store owes it no reply.

mod latency;
#[cfg(test)]
mod tests;
mod watchers;

use std::mem;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use tracing::debug;

use crate::config::SessionOptions;
use crate::machine::{self, StateMachine, Wire, WireState};
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::reply::Reply;
use crate::proto::{
    Batch, Calls16, Code, Command, Detail, Error, Greeting, Header, InstanceUuid, Kind, Request,
    SyncId, Version, Watch, frame,
};
use crate::storage::schema::Account;
use crate::txn::{
    self, Answered, Attachment, Caller, Environment, Execute, Executed, Reads, Tally,
};
use latency::Latencies;
use watchers::{SHUTDOWN, Watchers};

pub use watchers::BALLOT;

/// No more requests are executed while this many bytes of replies are held or unsent.
const MAX_UNSENT: usize = 4 << 20;

/// Fibers that have begun cannot be held back so, and a connection is closed once this many bytes are unsent.
const MAX_BACKLOG: usize = 256 << 20;

/// A request may be this much larger than `memtx_max_tuple_size`.
const REQUEST_ALLOWANCE: usize = 16 << 20;

/// This is the largest request before a login, unless `guest` has been given something to do.
const MAX_REQUEST_BEFORE_LOGIN: usize = 64 << 10;

/// Open transactions are checked for their timeout this often, if no request comes to do that.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

/// After reading for so long, it lets the other connections of its thread have their turn.
const TURN: Duration = Duration::from_millis(1);

type Context = machine::Context<SessionCore>;

pub enum Input {
    /// The Store has given the batch its turn.
    Executed(Box<Executed>),
    Answered(Answered),
    /// The client is to be told this, and its connection closed.
    Expel(Error),
    /// A value that clients can watch may have changed.
    EventsChanged,
    /// The event loop has polled its sockets, as [`Effect::Yield`] asked.
    NextTurn,
    /// The node is stopping.
    Stop,
}

pub enum Effect {
    /// The client has sent its first request, or its first that only a peer would send.
    Spoke {
        is_peer: bool,
    },
    LoggedIn,
    /// [`Input::EventsChanged`] is wanted for this key from now on, or with `false` no more.
    Watching(String, bool),
    Yield,
    /// The session is over. Its connection may go on as a replication stream.
    End(Option<Box<Handover>>),
}

/// A connection on which an authorised user has asked to replicate.
pub struct Handover {
    /// Its input has what was read past the request.
    pub wire: Wire,
    pub address: String,
    pub attachment: Attachment,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// A replication request is with the Store. What follows it is not for this session.
    Paused,
    /// What has been received is answered, and then the connection closes.
    Closing,
    Ended,
}

/// Why parsing stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Parsed {
    Everything,
    /// There are as many requests as make a batch.
    Enough,
    /// It can go on only after the Store has answered or the client has read.
    Blocked,
}

pub struct SessionCore {
    pub wire: Wire,
    /// The client's address is kept for logs.
    pub address: String,
    /// It then spares the Store all the work that it can.
    pub is_on_io_thread: bool,
    /// It has spent this on reads in its turn.
    spent: Duration,
    state: State,
    /// This is `None` while a batch is with the Store.
    caller: Option<Caller>,
    is_logged_in: bool,
    /// This is the last [`Effect::Spoke`].
    has_spoken: Option<bool>,
    is_stopping: bool,
    watchers: Watchers,
    calls_16: Calls16,
    latencies: Latencies,
    next_expiry: Option<Instant>,
    received: Batch,
    /// These are left over from the last batch, and so go ahead of `received`.
    returned: Batch,
    /// This many requests have been sent to the Store and not answered.
    in_progress: usize,
    /// So many more have started a fiber. They do not count towards `net_msg_max`, since they may wait for any time.
    calls: usize,
    held_size: usize,
    attachment: Option<Attachment>,
}

impl SessionCore {
    pub fn new(instance: InstanceUuid, mut wire: Wire, caller: Caller) -> Self {
        wire.send(
            Greeting { version: Version::OURS, instance, salt: caller.salt.clone() }.encode(),
        );
        Self {
            wire,
            address: caller.client.address.clone(),
            is_on_io_thread: false,
            spent: Duration::ZERO,
            state: State::Open,
            is_logged_in: caller.client.is_operator,
            caller: Some(caller),
            has_spoken: None,
            is_stopping: false,
            watchers: Watchers::default(),
            calls_16: Calls16::default(),
            latencies: Latencies::default(),
            next_expiry: None,
            received: Batch::default(),
            returned: Batch::default(),
            in_progress: 0,
            calls: 0,
            held_size: 0,
            attachment: None,
        }
    }

    /// Queues the reason why the connection is about to be closed.
    pub fn expel(&mut self, reason: &Error) {
        debug!(peer = self.address, "closed a connection: {reason}");
        Reply { sync: SyncId(0), schema_version: 0 }.error(reason, &mut self.wire.output);
    }

    /// Whether the Store has executed every request that has been parsed.
    fn is_caught_up(&self) -> bool {
        self.caller.is_some() && self.received.is_empty() && self.returned.is_empty()
    }

    fn parse(&mut self, max_requests: usize, max_len: usize, cx: &mut Context) -> Parsed {
        let mut unparsed = mem::take(&mut self.wire.input);
        let mut rest = &unparsed[..];
        let parsed = self.parse_from(&mut rest, max_requests, max_len, cx);
        unparsed.advance(unparsed.len() - rest.len());
        self.wire.input = unparsed;
        parsed
    }

    fn parse_from(
        &mut self,
        input: &mut &[u8],
        max_requests: usize,
        max_len: usize,
        cx: &mut Context,
    ) -> Parsed {
        let mut is_trusted = self.is_logged_in;
        while self.state == State::Open && self.received.len() < max_requests {
            if self.wire.unsent().len() >= MAX_UNSENT {
                return Parsed::Blocked;
            }
            match frame::next(input, if is_trusted { max_len } else { MAX_REQUEST_BEFORE_LOGIN }) {
                Ok(None) => return Parsed::Everything,
                Ok(Some(frame)) => match Header::of_frame(frame) {
                    Ok((header, body)) => self.accept(&header, body, cx),
                    Err(error) => self.received.push_unreadable(error),
                },
                Err(_) if !is_trusted && cx.env.events().is_open_to_guest => is_trusted = true,
                // A login may be on its way, and raise the limit.
                Err(_) if !is_trusted && !self.is_caught_up() => return Parsed::Blocked,
                Err(mut error) => {
                    if !is_trusted && error.detail() == Some(&Detail::OverLimit) {
                        error.message = format!("{}; log in first", error.message).into();
                    }
                    self.state = State::Closing;
                    self.received.push_unreadable(error);
                }
            }
        }
        Parsed::Enough
    }

    #[inline]
    fn accept(&mut self, header: &Header, body: &[u8], cx: &mut Context) {
        self.note_request(header.kind == Kind::VOTE, cx);
        match header.kind {
            // A malformed one goes to the Store, to be refused in its turn.
            Kind::WATCH | Kind::UNWATCH | Kind::WATCH_ONCE => {
                if let (Ok(Command::Watch(watch, key)), _) = Request::decode_body(header.kind, body)
                {
                    return self.watch(watch, key, header.sync, cx);
                }
            }
            Kind::CALL_16 => self.calls_16.expect(header.sync, body),
            kind if kind.attaches() => self.state = State::Paused,
            _ => {}
        }
        self.latencies.note_request(header.sync, cx.now());
        self.received.push(header, body);
    }

    #[inline]
    fn note_request(&mut self, is_peer: bool, cx: &mut Context) {
        if self.has_spoken < Some(is_peer) {
            self.has_spoken = Some(is_peer);
            cx.emit(Effect::Spoke { is_peer });
        }
    }

    fn watch(&mut self, watch: Watch, key: String, sync: SyncId, cx: &mut Context) {
        self.note_request(key == BALLOT, cx);
        let reply = Reply { sync, schema_version: cx.env.events().state.schema_version };
        let (out, was_watching) = (&mut self.wire.output, self.watchers.watches(&key));
        match watch {
            Watch::Next => {
                self.watchers.watch(&key, sync).unwrap_or_else(|it| reply.error(&it, out))
            }
            Watch::Stop => self.watchers.unwatch(&key),
            Watch::Once => {
                reply.value(event_value(&*cx.env, self.is_stopping, &key).as_deref(), out)
            }
        }
        if self.watchers.watches(&key) != was_watching {
            cx.emit(Effect::Watching(key, !was_watching));
        }
    }

    pub fn watched_keys(&self) -> impl Iterator<Item = &String> {
        self.watchers.keys()
    }

    fn submit(&mut self, options: &SessionOptions, cx: &mut Context) {
        let is_busy = self.spent >= TURN
            || self.in_progress >= options.net_msg_max
            || self.held_size + self.wire.unsent().len() >= MAX_UNSENT;
        if is_busy || self.returned.is_empty() && self.received.is_empty() {
            return;
        }
        let Some(caller) = self.caller.take() else { return };
        let mut requests = match self.returned.is_empty() {
            true => {
                if self.in_progress + self.calls == 0 {
                    self.latencies.forget_unanswered();
                }
                self.latencies.note_batch(self.received.len(), cx.now());
                if self.is_on_io_thread {
                    self.received.decode_writes();
                }
                self.received.take()
            }
            false => mem::take(&mut self.returned),
        };
        if self.is_on_io_thread && self.in_progress + self.calls == 0 && !options.only_routes {
            let reads = txn::read_committed(&*cx.env, &caller, &requests, cx.now() + TURN);
            let needs_store = reads.needs_store;
            requests = requests.after(reads.count);
            self.send_reads(reads, cx);
            if !needs_store {
                (self.caller, self.returned) = (Some(caller), requests);
                if !self.is_caught_up() {
                    cx.timer.wake_at(cx.now());
                }
                return;
            }
        }
        self.in_progress += requests.len();
        cx.tell_store(txn::Input::Execute(Execute::new(caller, requests)));
    }

    fn send_reads(&mut self, Reads { replies, count, .. }: Reads, cx: &mut Context) {
        if count == 0 {
            return;
        }
        let (now, meters) = (cx.env.now(), &cx.env.resources().meters);
        let mut tally = Tally::default();
        tally.count_selects(count);
        meters.traffic().requests.add(&tally);
        self.latencies.note_replies(&replies, now, meters);
        self.wire.send(replies);
        self.spent += now - cx.now();
        if self.spent >= TURN {
            cx.emit(Effect::Yield);
        }
    }

    fn queue(&mut self, replies: Vec<u8>, count: usize, cx: &Context) {
        self.in_progress -= count;
        self.latencies.note_replies(&replies, cx.now(), &cx.env.resources().meters);
        self.wire.send(self.calls_16.convert(replies));
    }

    fn expire_transactions(&mut self, cx: &mut Context) {
        let Some(caller) = self.caller.as_mut().filter(|caller| !caller.streams.is_empty()) else {
            return;
        };
        while cx.timer.has_come(*self.next_expiry.get_or_insert(cx.now() + EXPIRY_INTERVAL)) {
            caller.streams.expire(cx.now());
            self.next_expiry = None;
        }
    }

    fn end(&mut self, attachment: Option<Attachment>, cx: &mut Context) {
        self.state = State::Ended;
        let (wire, address) = (mem::take(&mut self.wire), self.address.clone());
        cx.emit(Effect::End(
            attachment.map(|attachment| Handover { wire, address, attachment }.into()),
        ));
    }
}

impl StateMachine for SessionCore {
    type Input = Input;
    type Effect = Effect;

    fn handle(&mut self, input: Input, cx: &mut Context) {
        match input {
            Input::Executed(executed) => {
                let Executed { caller, replies, answered, calls, held_size, rest, attachment } =
                    *executed;
                self.queue(replies, answered + calls + rest.len(), cx);
                self.calls += calls;
                if caller.account != Account::GUEST && !mem::replace(&mut self.is_logged_in, true) {
                    cx.emit(Effect::LoggedIn);
                }
                self.held_size += held_size;
                (self.caller, self.returned, self.attachment) = (Some(caller), rest, attachment);
            }
            Input::Answered(Answered { replies, count, calls, held_size }) => {
                if count == 0 && self.wire.unsent().len() > MAX_BACKLOG {
                    let text = format!(
                        "its client has left over {MAX_BACKLOG} bytes of a script's replies unread"
                    );
                    self.wire.state = WireState::Broken(Code::MEMORY_ISSUE.error(text));
                }
                self.queue(replies, count, cx);
                (self.held_size, self.calls) = (self.held_size - held_size, self.calls - calls);
            }
            Input::Expel(reason) if self.state != State::Ended => {
                self.expel(&reason);
                self.state = State::Closing;
            }
            Input::Expel(_) => {}
            Input::NextTurn => self.spent = Duration::ZERO,
            Input::EventsChanged => self.watchers.invalidate(),
            Input::Stop => {
                self.is_stopping = true;
                match self.watchers.watches(SHUTDOWN) {
                    // Such a client finishes its work and closes by itself.
                    true => self.watchers.invalidate(),
                    false if self.state == State::Ended => {}
                    false => self.state = State::Closing,
                }
            }
        }
    }

    fn poll(&mut self, cx: &mut Context) {
        if self.state == State::Ended {
            return;
        }
        if let WireState::Broken(error) = &self.wire.state {
            debug!(peer = self.address, "a connection broke: {error}");
            return self.end(None, cx);
        }
        self.expire_transactions(cx);
        let config = cx.env.session_options();
        loop {
            let max_len = config.memtx_max_tuple_size + REQUEST_ALLOWANCE;
            let parsed = self.parse(config.net_msg_max, max_len, cx);
            if self.wire.state == WireState::Ended && parsed == Parsed::Everything {
                self.state = State::Closing;
            }
            let value_of = |key: &str| event_value(&*cx.env, self.is_stopping, key);
            self.watchers.notify(value_of, &mut self.wire.output);
            self.submit(&config, cx);
            let is_idle =
                self.in_progress == 0 && self.is_caught_up() && self.wire.output.is_empty();
            // A call may wait for ever, and its script is to hear at once that the client has gone.
            let awaits_calls =
                self.is_stopping && self.calls > 0 && self.wire.state != WireState::Ended;
            match (self.state, parsed) {
                (State::Closing, _) if is_idle && !awaits_calls => return self.end(None, cx),
                (State::Paused, _) if is_idle => match self.attachment.take() {
                    Some(attachment) => return self.end(Some(attachment), cx),
                    // The request was refused, and this is a client's connection still.
                    None => self.state = State::Open,
                },
                (State::Open, Parsed::Everything) if self.received.size() < config.readahead => {
                    self.wire.read_size = config.readahead;
                    return;
                }
                (State::Open, Parsed::Enough) if self.received.is_empty() => {}
                (State::Open, _) if is_idle => {}
                _ => return self.wire.pause(),
            }
        }
    }

    fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if self.state != State::Ended {
            visit(&mut self.wire);
        }
    }
}

fn event_value(env: &dyn Environment, is_stopping: bool, key: &str) -> Option<Bytes> {
    match key {
        SHUTDOWN => is_stopping.then(|| encoded(|out| out.bool(true))),
        BALLOT => Some(encoded(|out| {
            env.ballot().encode_body(out);
            out
        })),
        _ => {
            env.events().value(key, env.instance()).or_else(|| env.resources().broadcasts.get(key))
        }
    }
}
