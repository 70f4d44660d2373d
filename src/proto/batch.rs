//! The requests of one connection that have been framed, but whose bodies nobody has read yet.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Error, Header, Kind, Request, Result, StreamId, SyncId};

/// A batch that follows another starts with room for as much, up to this many bytes.
const MAX_PREPARED: usize = 64 << 10;

/// Bodies are decoded where they are carried out, by borrowing, for the reason given at [`Rows`](super::Rows).
#[derive(Default)]
pub struct Batch {
    bodies: Vec<u8>,
    /// An error stands for bytes in which not even a sync could be found.
    requests: VecDeque<Result<Envelope>>,
    has_begin: bool,
}

struct Envelope {
    kind: Kind,
    sync: SyncId,
    schema_version: u64,
    stream: Option<StreamId>,
    body: Range<usize>,
}

impl Batch {
    #[inline]
    pub fn push(&mut self, header: &Header, body: &[u8]) {
        let Header { kind, sync, schema_version, stream, .. } = *header;
        self.has_begin |= kind == Kind::BEGIN;
        let start = self.bodies.len();
        self.bodies.extend_from_slice(body);
        let body = start..self.bodies.len();
        self.requests.push_back(Ok(Envelope { kind, sync, schema_version, stream, body }));
    }

    pub fn push_unreadable(&mut self, error: Error) {
        self.requests.push_back(Err(error));
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// If not, none of its requests is a BEGIN.
    pub fn may_begin(&self) -> bool {
        self.has_begin
    }

    /// The bytes of the bodies.
    pub fn size(&self) -> usize {
        self.bodies.len()
    }

    /// Takes all requests out.
    pub fn take(&mut self) -> Self {
        let next = Self {
            bodies: Vec::with_capacity(self.size().min(MAX_PREPARED)),
            requests: VecDeque::with_capacity(self.len().min(MAX_PREPARED / size_of::<Envelope>())),
            has_begin: false,
        };
        std::mem::replace(self, next)
    }

    /// What is left without the first `count` requests.
    pub fn after(mut self, count: usize) -> Self {
        self.requests.drain(..count);
        if self.is_empty() { Self::default() } else { self }
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Request<'_>> {
        self.requests.iter().map(|request| match *request {
            Ok(Envelope { kind, sync, schema_version, stream, ref body }) => {
                let (command, names) = Request::decode_body(kind, &self.bodies[body.clone()]);
                Request { sync, schema_version, stream, names, command }
            }
            Err(ref error) => Request {
                sync: SyncId(0),
                schema_version: 0,
                stream: None,
                names: None,
                command: Err(error.clone()),
            },
        })
    }
}
