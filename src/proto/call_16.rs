//! The CALL of Tarantool 1.6, which differs from today's only in its reply: every result is a tuple.

use std::collections::HashMap;

use super::msgpack::{self, Encode, Reader};
use super::{Header, Kind, SyncId, frame, key, reply};

/// The calls of one connection that have not been answered, oldest first for each sync.
#[derive(Default)]
pub struct Calls16(HashMap<SyncId, Vec<Shape>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    /// A method that gives one tuple, whose first field may well be an array.
    Tuple,
    Any,
}

impl Calls16 {
    pub fn expect(&mut self, sync: SyncId, body: &[u8]) {
        let name = msgpack::pairs(body)
            .find(|(name, _)| Reader::new(name).uint() == Ok(key::FUNCTION_NAME))
            .and_then(|(_, name)| Reader::new(name).text().ok());
        let gives_tuple =
            name.is_some_and(|name| name.starts_with("box.space.") && !name.ends_with(":select"));
        self.0.entry(sync).or_default().push(if gives_tuple { Shape::Tuple } else { Shape::Any });
    }

    /// Gives `replies`, which are whole frames, with those to the expected calls in the old form.
    #[inline]
    pub fn convert(&mut self, replies: Vec<u8>) -> Vec<u8> {
        if self.0.is_empty() { replies } else { self.convert_each(&replies) }
    }

    fn convert_each(&mut self, mut replies: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(replies.len());
        while let Ok(Some(payload)) = frame::next(&mut replies, usize::MAX) {
            let call = Header::of_frame(payload).ok().and_then(|(header, body)| {
                let is_reply = header.kind != Kind::CHUNK;
                let shape = is_reply
                    .then(|| self.take(header.sync))?
                    .filter(|_| header.kind == Kind::OK)?;
                Some((&payload[..payload.len() - body.len()], reply::data_of(body).ok()?, shape))
            });
            frame::put_with(&mut out, |out| match call {
                Some((header, results, shape)) => {
                    put_tuples(results, shape, out.raw(header).map(1).uint(key::DATA))
                }
                None => out.extend_from_slice(payload),
            });
        }
        out
    }

    fn take(&mut self, sync: SyncId) -> Option<Shape> {
        let shapes = self.0.get_mut(&sync)?;
        let shape = shapes.remove(0);
        if shapes.is_empty() {
            self.0.remove(&sync);
        }
        Some(shape)
    }
}

fn is_array(value: &[u8]) -> bool {
    Reader::new(value).array().is_ok()
}

/// A lone result that starts with an array is a list of tuples. Any value but an array gets one around it.
fn put_tuples(results: &[u8], shape: Shape, out: &mut Vec<u8>) {
    let mut values: Vec<_> = msgpack::items(results).collect();
    if let (&[only], Shape::Any) = (&values[..], shape)
        && msgpack::items(only).next().is_some_and(is_array)
    {
        values = msgpack::items(only).collect();
    }
    out.array(values.len());
    for value in values {
        if is_array(value) {
            out.raw(value)
        } else {
            out.array(1).raw(value)
        };
    }
}
