//! The requests of one connection that have been framed, but whose bodies nobody has read yet.

use std::collections::VecDeque;
use std::ops::Range;

use super::{
    Command, Dml, Error, Header, IndexId, Kind, Operations, Request, Result, SpaceId, StreamId,
    SyncId, Write,
};

/// A batch that follows another starts with room for as much, up to this many bytes.
const MAX_PREPARED: usize = 64 << 10;
const MAX_PLAIN_SIZE: usize = 4096;

/// Requests borrow from their batch, for the reason given at [`Rows`](super::Rows).
#[derive(Default)]
pub struct Batch {
    bodies: Vec<u8>,
    /// An error stands for bytes in which not even a sync could be found.
    requests: VecDeque<Result<Envelope>>,
    has_begin: bool,
    /// Some request is on a stream, is long, or is neither a SELECT nor a write of a tuple.
    is_mixed: bool,
}

struct Envelope {
    kind: Kind,
    sync: SyncId,
    schema_version: u64,
    stream: Option<StreamId>,
    body: Range<usize>,
    /// See [`Batch::decode_writes`].
    write: Option<DecodedWrite>,
}

/// This says where the parts of a write lie in its body.
#[derive(Clone, Copy)]
struct DecodedWrite {
    space: SpaceId,
    index: IndexId,
    index_base: u32,
    tuple_or_key: [u32; 2],
    operations: [u32; 2],
}

impl DecodedWrite {
    /// Gives `None` for a request that has names or a flaw, which is decoded again in its turn.
    #[inline]
    fn of(kind: Kind, body: &[u8]) -> Option<Self> {
        let (Ok(Command::Write(Dml { space, write })), None) = Request::decode_body(kind, body)
        else {
            return None;
        };
        let (index, first, operations) = match &write {
            Write::Insert { tuple } | Write::Replace { tuple } => (IndexId::PRIMARY, tuple, None),
            Write::Delete { index, key } => (*index, key, None),
            Write::Update { index, key, operations } => (*index, key, Some(operations)),
            Write::Upsert { tuple, operations } => (IndexId::PRIMARY, tuple, Some(operations)),
            Write::DeleteRange { .. } | Write::DeleteIf { .. } => return None,
        };
        let place = |part: &[u8]| {
            let start = body.element_offset(part.first()?)?;
            Some([start as u32, (start + part.len()) as u32])
        };
        Some(Self {
            space,
            index,
            index_base: operations.map_or(0, |it| it.index_base),
            tuple_or_key: place(first)?,
            operations: operations.map_or(Some([0; 2]), |it| place(&it.list))?,
        })
    }

    #[inline]
    fn within(self, kind: Kind, body: &[u8]) -> Dml<'_> {
        let Self { space, index, index_base, .. } = self;
        let part = |[start, end]: [u32; 2]| body[start as usize..end as usize].into();
        let (first, operations) =
            (part(self.tuple_or_key), || Operations { list: part(self.operations), index_base });
        let write = match kind {
            Kind::INSERT => Write::Insert { tuple: first },
            Kind::REPLACE => Write::Replace { tuple: first },
            Kind::DELETE => Write::Delete { index, key: first },
            Kind::UPDATE => Write::Update { index, key: first, operations: operations() },
            Kind::UPSERT => Write::Upsert { tuple: first, operations: operations() },
            _ => unreachable!("no other kind is decoded so"),
        };
        Dml { space, write }
    }
}

impl Batch {
    #[inline]
    pub fn push(&mut self, header: &Header, body: &[u8]) {
        let Header { kind, sync, schema_version, stream, .. } = *header;
        self.has_begin |= kind == Kind::BEGIN;
        let start = self.bodies.len();
        self.bodies.extend_from_slice(body);
        let is_write = kind.is_dml();
        self.is_mixed |=
            stream.is_some() || body.len() > MAX_PLAIN_SIZE || !is_write && kind != Kind::SELECT;
        let body = start..self.bodies.len();
        self.requests.push_back(Ok(Envelope {
            kind,
            sync,
            schema_version,
            stream,
            body,
            write: None,
        }));
    }

    /// Checks and decodes the writes now, so that the thread which carries them out need not.
    pub fn decode_writes(&mut self) {
        for request in self.requests.iter_mut().flatten().filter(|it| it.kind.is_dml()) {
            request.write = DecodedWrite::of(request.kind, &self.bodies[request.body.clone()]);
        }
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

    /// Whether it has only short SELECTs and writes of tuples, outside streams.
    pub fn is_plain(&self) -> bool {
        !self.is_mixed
    }

    /// Whether the first request is a SELECT outside a stream.
    #[inline]
    pub fn starts_with_select(&self) -> bool {
        matches!(self.requests.front(), Some(Ok(Envelope { kind: Kind::SELECT, stream: None, .. })))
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
            ..Self::default()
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
            Ok(Envelope { kind, sync, schema_version, stream, ref body, write }) => {
                let body = &self.bodies[body.clone()];
                let (command, names) = match write {
                    Some(write) => (Ok(Command::Write(write.within(kind, body))), None),
                    None => Request::decode_body(kind, body),
                };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::msgpack::encoded;

    #[test]
    fn a_write_is_the_same_whichever_thread_decodes_it_and_so_is_its_error() {
        let (tuple, key, index) = (|| [0x92, 1, 2][..].into(), || [0x91, 3][..].into(), IndexId(2));
        let operations = || Operations { list: [0x91, 0x90][..].into(), index_base: 1 };
        let writes = [
            Write::Insert { tuple: tuple() },
            Write::Replace { tuple: tuple() },
            Write::Delete { index, key: key() },
            Write::Update { index, key: key(), operations: operations() },
            Write::Upsert { tuple: tuple(), operations: operations() },
        ];
        let mut batch = Batch::default();
        for dml in writes.map(|write| Dml { space: SpaceId(512), write }) {
            let body: Vec<u8> = encoded(|out| {
                dml.encode_body(out);
                out
            });
            batch.push(&Header::of(dml.kind()), &body);
            batch.push(&Header::of(dml.kind()), &body[..body.len() - 1]);
        }
        let described = |batch: &Batch| format!("{:?}", Vec::from_iter(batch.iter()));
        let before = described(&batch);
        batch.decode_writes();
        assert_eq!(batch.requests.iter().flatten().filter(|it| it.write.is_some()).count(), 5);
        assert_eq!(described(&batch), before);
    }
}
