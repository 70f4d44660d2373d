//! The versions as a snapshot or a join carries them.
//!
//! They are a sequence of MessagePack values: the contexts by author, the bounds of all writes and of the dropped
//! ones, the number of records that are in no order, and an array for each record. The overwrites of one batch
//! share an array, which has all their keys and their number.

use std::sync::Arc;

use super::Bound;
use super::recent::{Chunk, Recent};
use super::record::{Label, Op, Record, Version};
use crate::proto::msgpack::{Encode, Malformed, Reader};
use crate::proto::{CausalContext, HybridTime, Lsn, ReplicaId, SpaceId, Vclock};

/// A part has at least this many bytes, unless it is the last.
const PART_SIZE: usize = 1 << 20;
const RECORD_FIELDS: u32 = 10;

#[derive(Default, Clone)]
pub struct Image {
    pub(super) contexts: Vec<(ReplicaId, Arc<CausalContext>)>,
    pub(super) all: Bound,
    pub(super) dropped: Bound,
    /// So many of the first records are in no order. The others follow them as they arrived.
    pub(super) unsorted: usize,
    pub(super) chunks: Vec<Arc<Chunk>>,
}

impl Image {
    /// Gives the records in an order in which they could have arrived.
    pub(super) fn to_recent(&self) -> Recent {
        if self.unsorted == 0 {
            return self.chunks.iter().cloned().collect();
        }
        let (mut records, mut recent) = (self.records(), Recent::default());
        let mut unsorted = Vec::from_iter(records.by_ref().take(self.unsorted));
        unsorted.sort_by_key(|record| (record.label.version, record.key));
        unsorted.into_iter().chain(records).for_each(|record| recent.push_record(record));
        recent
    }

    /// Gives at most `max_count` parts. A set that has never had a second member has none.
    pub fn encode(&self, max_count: usize) -> std::vec::IntoIter<bytes::Bytes> {
        let mut out = Vec::new();
        if !self.contexts.is_empty() || !self.all.vclock.is_empty() {
            self.encode_whole(&mut out);
        }
        let (size, all) = (out.len().div_ceil(max_count.max(1)), bytes::Bytes::from(out));
        Vec::from_iter(all.chunks(size.max(PART_SIZE)).map(|it| all.slice_ref(it))).into_iter()
    }

    fn encode_whole(&self, out: &mut Vec<u8>) {
        out.map(self.contexts.len());
        self.contexts.iter().for_each(|(id, context)| context.encode(out.uint(id.get())));
        for Bound { vclock, newest } in [&self.all, &self.dropped] {
            vclock.encode(out);
            put_version(*newest, out);
        }
        out.uint(self.unsorted as u64);
        for (Record { label, key, before, request }, count) in
            self.chunks.iter().flat_map(|it| it.runs())
        {
            put_version(label.version, out.array(RECORD_FIELDS as usize));
            out.bool(label.is_ordered).uint(label.space.0).uint(label.op as u8);
            out.bin(key).bin(before.unwrap_or_default()).bin(request).uint(count);
        }
    }

    fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.chunks.iter().flat_map(|chunk| chunk.records())
    }

    /// `bytes` are all the parts.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let reader = &mut Reader::new(bytes);
        let count = reader.map()?;
        let context = |_| Ok((member(reader)?, CausalContext::decode(reader)?.into()));
        let contexts = (0..count).map(context).collect::<Result<_, _>>()?;
        let mut bound = || Ok(Bound { vclock: Vclock::decode(reader)?, newest: version(reader)? });
        let (all, dropped) = (bound()?, bound()?);
        let (unsorted, mut recent) = (reader.uint()?, Recent::default());
        while !reader.rest().is_empty() {
            let (first, count) = run(reader)?;
            recent.push_run(first, count);
        }
        Ok(Self { contexts, all, dropped, unsorted, chunks: recent.share().collect() })
    }
}

fn put_version(Version { time, origin, lsn }: Version, out: &mut Vec<u8>) {
    out.uint(time.0).uint(origin.get()).uint(lsn.0);
}

fn member(reader: &mut Reader) -> Result<ReplicaId, Malformed> {
    ReplicaId::new(reader.uint()?).ok_or(Malformed)
}

fn version(reader: &mut Reader) -> Result<Version, Malformed> {
    let (time, origin) = (HybridTime(reader.uint()?), member(reader)?);
    Ok(Version { time, origin, lsn: Lsn(reader.uint()?).min(Lsn::MAX) })
}

fn run<'a>(reader: &mut Reader<'a>) -> Result<(Record<'a>, u32), Malformed> {
    if reader.array()? != RECORD_FIELDS {
        return Err(Malformed);
    }
    let (version, is_ordered, space) = (version(reader)?, reader.bool()?, SpaceId(reader.uint()?));
    let op = *Op::ALL.get(reader.uint::<usize>()?).ok_or(Malformed)?;
    let (key, before, request) = (reader.blob()?, reader.blob()?, reader.blob()?);
    let before = Some(before).filter(|before| !before.is_empty());
    let (count, mut keys) = (reader.uint::<u32>()?, Reader::new(key));
    let is_run = op == Op::Overwrite && before.is_none() && request.is_empty();
    match count {
        1 => {}
        2.. if is_run && keys.skip(count.into()).is_ok() && keys.rest().is_empty() => {}
        _ => return Err(Malformed),
    }
    Ok((Record { label: Label { version, is_ordered, space, op }, key, before, request }, count))
}
