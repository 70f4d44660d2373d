//! A client that opens one connection, and sends its requests one after another.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::task::{Poll, ready};

use serde_json::Value as Json;

use super::agenda::SECOND;
use super::scenario::Host;
use crate::machine::{Context, Dialog, StateMachine, Wire};
use crate::proto::msgpack::{self, EMPTY_ARRAY};
use crate::proto::{
    Dml, Header, IndexId, Kind, Query, Result, SpaceId, StreamId, encode_call, encode_linearizable,
    frame, reply,
};

pub struct ClientRequest {
    header: Header,
    body: Vec<u8>,
}

impl ClientRequest {
    fn new(kind: Kind, encode: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut body = Vec::new();
        encode(&mut body);
        Self { header: Header::of(kind), body }
    }

    /// `kind` is INSERT or REPLACE.
    pub fn put(kind: Kind, space: SpaceId, tuple: &Json) -> Self {
        Self::new(kind, |out| Dml::encode_tuple_body(space, &msgpack::serialize(tuple), out))
    }

    pub fn write(dml: &Dml) -> Self {
        Self::new(dml.kind(), |out| dml.encode_body(out))
    }

    pub fn select_all(space: SpaceId) -> Self {
        let query = Query::by_key(space, IndexId::PRIMARY, EMPTY_ARRAY);
        Self::new(Kind::SELECT, |out| query.encode_body(out))
    }

    pub fn call(function: &str, arguments: Json) -> Self {
        Self::new(Kind::CALL, |out| encode_call(function, &msgpack::serialize(&arguments), out))
    }

    pub fn transaction(statements: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let border = |kind| [Self::new(kind, |_| {})];
        Self::stream(border(Kind::BEGIN).into_iter().chain(statements).chain(border(Kind::COMMIT)))
    }

    pub fn linearizable(read: Self) -> Vec<Self> {
        Self::stream([Self::new(Kind::BEGIN, encode_linearizable), read])
    }

    fn stream(requests: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let stream = Some(StreamId(NonZeroU64::MIN));
        let enter = |it: Self| Self { header: Header { stream, ..it.header }, ..it };
        requests.into_iter().map(enter).collect()
    }
}

/// This is the data of the last reply, or the first error.
pub type Outcome = Result<Vec<u8>>;

pub struct Client {
    dialog: Dialog,
    requests: VecDeque<ClientRequest>,
}

impl Client {
    pub fn new(server: Host, requests: Vec<ClientRequest>) -> Self {
        let address = server.address().parse().unwrap();
        Self { dialog: Dialog::dial(&address, 15 * SECOND), requests: requests.into() }
    }

    fn converse(&mut self, cx: &mut Context<Self>) -> Poll<Outcome> {
        loop {
            let ClientRequest { header, body } = &self.requests[0];
            let encode = |out: &mut Vec<u8>| {
                frame::put_with(out, |out| {
                    header.encode_request(out);
                    out.extend(body);
                })
            };
            let answer = ready!(self.dialog.poll_request(&mut cx.timer, encode))?;
            self.requests.pop_front();
            if self.requests.is_empty() {
                return Poll::Ready(Ok(reply::data_of(&answer.body).unwrap_or(EMPTY_ARRAY).into()));
            }
        }
    }
}

impl StateMachine for Client {
    type Input = ();
    /// A client has one effect, after which it must be dropped.
    type Effect = Outcome;

    fn handle(&mut self, (): (), _: &mut Context<Self>) {}

    fn poll(&mut self, cx: &mut Context<Self>) {
        if let Poll::Ready(outcome) = self.converse(cx) {
            cx.emit(outcome);
        }
    }

    fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        visit(&mut self.dialog.wire);
    }
}
