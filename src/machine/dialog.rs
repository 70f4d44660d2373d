//! The calling side of a connection that carries one request at a time.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use bytes::Buf;

use super::{Timer, Wire, WireState};
use crate::config::Address;
use crate::proto::replication::Ballot;
use crate::proto::{Code, Greeting, Header, Kind, Result, Row, frame};

/// Each `poll_` method must be called until it is ready, before another one is.
pub struct Dialog {
    pub wire: Wire,
    address: Address,
    /// No step waits longer than this for the server.
    time_limit: Duration,
    greeting: Option<Greeting>,
    is_asking: bool,
}

impl Dialog {
    pub fn dial(address: &Address, time_limit: Duration) -> Self {
        let (wire, address) = (Wire::dial(address), address.clone());
        Self { wire, address, time_limit, greeting: None, is_asking: false }
    }

    pub fn poll_greeting(&mut self, timer: &mut Timer) -> Poll<Result<Greeting>> {
        if let Some(greeting) = &self.greeting {
            return Poll::Ready(Ok(greeting.clone()));
        }
        let Some(bytes) = self.wire.input.first_chunk() else {
            let waited = self.wire.wait(Greeting::LEN, self.time_limit, timer);
            waited.map_err(|error| match self.wire.state {
                WireState::Open if error.code == Code::TIMEOUT => {
                    self.address.no_greeting(self.time_limit)
                }
                _ => error,
            })?;
            return Poll::Pending;
        };
        let greeting = Greeting::decode(bytes)?;
        self.wire.input.advance(Greeting::LEN);
        Poll::Ready(Ok(self.greeting.insert(greeting).clone()))
    }

    /// Sends what `encode` writes, once, and gives the reply.
    pub fn poll_request(
        &mut self,
        timer: &mut Timer,
        encode: impl FnOnce(&mut Vec<u8>),
    ) -> Poll<Result<Row>> {
        if !self.is_asking {
            ready!(self.poll_greeting(timer))?;
            encode(&mut self.wire.output);
            self.is_asking = true;
        }
        let reply = ready!(self.wire.poll_row(self.time_limit, timer));
        self.is_asking = false;
        self.wire.pause();
        Poll::Ready(reply)
    }

    pub fn poll_login(&mut self, timer: &mut Timer) -> Poll<Result<()>> {
        let Greeting { salt, .. } = ready!(self.poll_greeting(timer))?;
        let login = match self.is_asking {
            true => Vec::new(),
            false => match self.address.encode_login(&salt)? {
                Some(login) => login,
                None => return Poll::Ready(Ok(())),
            },
        };
        self.poll_request(timer, |out| out.extend(login)).map_ok(drop)
    }

    pub fn poll_ballot(&mut self, timer: &mut Timer) -> Poll<Result<(Greeting, Ballot)>> {
        let greeting = ready!(self.poll_greeting(timer))?;
        let vote = |out: &mut Vec<u8>| frame::put(out, &Header::of(Kind::VOTE), |_| {});
        let reply = ready!(self.poll_request(timer, vote))?;
        Poll::Ready(Ok((greeting, Ballot::decode(&reply.body)?)))
    }
}

/// Asks a node for its ballot on a connection of its own, which is opened at `start`.
pub struct BallotRequest {
    pub start: Instant,
    dialog: Option<Dialog>,
}

impl BallotRequest {
    pub fn at(start: Instant) -> Self {
        Self { start, dialog: None }
    }

    pub fn poll(
        &mut self,
        address: &Address,
        time_limit: Duration,
        timer: &mut Timer,
    ) -> Poll<Result<(Greeting, Ballot)>> {
        if !timer.has_come(self.start) {
            return Poll::Pending;
        }
        let dialog = self.dialog.get_or_insert_with(|| Dialog::dial(address, time_limit));
        let answer = ready!(dialog.poll_ballot(timer));
        self.dialog = None;
        Poll::Ready(answer)
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if let Some(dialog) = &mut self.dialog {
            visit(&mut dialog.wire);
        }
    }
}
