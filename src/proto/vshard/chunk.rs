//! The arguments of `bucket_recv`. Tuples pass through as the bytes that they are.

use serde::{Deserialize, Serialize};

use super::{BucketId, Generation, Handover, PAGE, SetId, Values, misuse};
use crate::proto::Result;
use crate::proto::msgpack::{self, EXT_TUPLE, Encode, Malformed, Reader, Token};

/// Even with one more tuple, this is well within what a server takes in one request.
const MAX_SIZE: usize = 4 << 20;

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default)]
pub struct Label {
    pub generation: Generation,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_last: bool,
    /// Only lycosa sends this. It counts the chunks before this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
}

pub struct Chunk {
    pub bucket: BucketId,
    pub sender: SetId,
    pub label: Label,
    pub handover: Option<Handover>,
    arguments: Values,
}

impl Chunk {
    pub fn decode(arguments: Values) -> Result<Self> {
        let chunk = Self {
            bucket: arguments.get(0, "a bucket id")?,
            sender: arguments.get(1, "a replica set's id")?,
            label: arguments.get::<Option<_>>(3, "a map of options")?.unwrap_or_default(),
            handover: arguments.get(4, "a map")?,
            arguments,
        };
        let check = |part| part_of(part)?.1.try_for_each(|tuple| tuple.map(drop));
        match chunk.arguments.list(2).map(|data| msgpack::items(data).try_for_each(check)) {
            Ok(Ok(())) => Ok(chunk),
            _ => Err(misuse("the data of a bucket must be [[space name, [tuples]], ...]")),
        }
    }

    /// Each space's name and tuples.
    pub fn parts(&self) -> impl Iterator<Item = (&str, impl Iterator<Item = &[u8]>)> {
        let parts = msgpack::items(self.arguments.raw(2)).flat_map(part_of);
        parts.map(|(space, tuples)| (space, tuples.flatten()))
    }
}

fn part_of(
    part: &[u8],
) -> Result<(&str, impl Iterator<Item = Result<&[u8], Malformed>>), Malformed> {
    let mut reader = Reader::new(part);
    reader.array()?;
    Ok((reader.text()?, msgpack::items(reader.array_value()?).map(unwrapped)))
}

fn unwrapped(tuple: &[u8]) -> Result<&[u8], Malformed> {
    let Token::Ext(EXT_TUPLE, payload) = Reader::new(tuple).token()? else {
        return Reader::new(tuple).array_value();
    };
    let mut reader = Reader::new(payload);
    reader.uint::<u64>()?;
    // Nothing has looked inside the extension yet.
    reader
        .array_value()
        .and_then(|tuple| crate::proto::check_values(tuple).map(|()| tuple).map_err(|_| Malformed))
}

/// Gathers `[[space name, [tuples]], ...]`.
#[derive(Default)]
pub struct ChunkBuilder {
    parts: Vec<(String, usize, Vec<u8>)>,
}

impl ChunkBuilder {
    pub fn begin_space(&mut self, name: &str) {
        self.parts.push((name.to_owned(), 0, Vec::new()));
    }

    /// Adds a tuple to the space that was begun last.
    pub fn push(&mut self, tuple: &[u8]) {
        if let Some((_, count, tuples)) = self.parts.last_mut() {
            *count += 1;
            tuples.raw(tuple);
        }
    }

    pub fn size(&self) -> usize {
        self.parts.iter().map(|(_, _, tuples)| tuples.len()).sum()
    }

    pub fn is_full(&self) -> bool {
        self.parts.iter().map(|(_, count, _)| count).sum::<usize>() >= PAGE
            || self.size() >= MAX_SIZE
    }

    pub fn take_data(&mut self) -> Vec<u8> {
        let mut data = Vec::new();
        data.array(self.parts.len());
        for (name, count, tuples) in self.parts.drain(..) {
            data.array(2).str(name).array(count).raw(&tuples);
        }
        data
    }

    pub fn take(
        &mut self,
        bucket: BucketId,
        sender: &SetId,
        label: Label,
        handover: &Handover,
    ) -> Values {
        Values(msgpack::encoded(|out| {
            out.array(5)
                .uint(bucket.0)
                .str(sender.as_str())
                .raw(&self.take_data())
                .raw(&msgpack::serialize(&label))
                .raw(&msgpack::serialize(handover))
        }))
    }
}
