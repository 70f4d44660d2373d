//! The writes that no row has had to be compared with, in the order of their arrival.
//!
//! A set with one writer never gets further than this, so a write costs it one short append.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::record::{Label, Op, Record, Version};
use crate::planted;
use crate::proto::msgpack::Reader;
use crate::proto::{Dml, Lsn, Vclock};

/// Records are dropped this many bytes at a time.
const CHUNK_SIZE: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Slot {
    label: Label,
    /// The overwrites of one batch differ only in their keys and LSNs, so they share a slot. This is their number.
    count: u32,
    /// The key, the tuple before and the request end at these offsets.
    ends: [u32; 3],
}

#[derive(Default, Clone)]
pub struct Chunk {
    slots: Vec<Slot>,
    len: usize,
    bytes: Vec<u8>,
    /// These two bound the versions in it.
    pub end: Vclock,
    pub newest: Version,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.slots[..])
    }

    /// Gives each slot as its first record with the keys of all, and their number.
    pub fn runs(&self) -> impl Iterator<Item = (Record<'_>, u32)> {
        let mut start = 0;
        self.slots.iter().map(move |&Slot { label, count, ends }| {
            let [key, before, request] =
                ends.map(|end| &self.bytes[mem::replace(&mut start, end as usize)..end as usize]);
            (
                Record { label, key, before: Some(before).filter(|it| !it.is_empty()), request },
                count,
            )
        })
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.runs().flat_map(|(Record { mut label, key, before, request }, count)| {
            let mut keys = Reader::new(key);
            (0..count).rev().map(move |left| {
                let key = if left == 0 { keys.rest() } else { keys.value().unwrap_or_default() };
                let record = Record { label, key, before, request };
                label.version.lsn = label.version.lsn.next();
                record
            })
        })
    }

    /// Adds an [`Op::Overwrite`]. `key` appends its key.
    #[inline]
    fn push_overwrite(&mut self, label: Label, key: impl FnOnce(&mut Vec<u8>)) {
        let continues = |last: &&mut Slot| {
            let next = Lsn(last.label.version.lsn.0 + u64::from(last.count));
            Label { version: Version { lsn: next, ..last.label.version }, ..last.label } == label
        };
        let Some(last) = self.slots.last_mut().filter(continues) else {
            return self.push_with(label, key, None, |_| {});
        };
        key(&mut self.bytes);
        (last.count, last.ends) = (last.count + 1, [self.bytes.len() as u32; 3]);
        self.note(label.version);
    }

    #[inline]
    fn note(&mut self, version @ Version { origin, lsn, .. }: Version) {
        self.len += 1;
        self.end.set(origin, lsn.max(self.end.get(origin)));
        self.newest = self.newest.max(version);
    }

    /// Each of `key` and `request` appends its part.
    #[inline]
    fn push_with(
        &mut self,
        label: Label,
        key: impl FnOnce(&mut Vec<u8>),
        before: Option<&[u8]>,
        request: impl FnOnce(&mut Vec<u8>),
    ) {
        key(&mut self.bytes);
        let key_end = self.bytes.len();
        if let Some(before) = before {
            self.bytes.extend_from_slice(before);
        }
        let before_end = self.bytes.len();
        request(&mut self.bytes);
        let ends = [key_end, before_end, self.bytes.len()].map(|end| end as u32);
        self.slots.push(Slot { label, count: 1, ends });
        self.note(label.version);
    }

    /// Drops the last records, as far as they lie past `position`.
    fn rewind(&mut self, position: &Vclock) {
        while let Some(Slot { label, count, ends }) = self.slots.pop() {
            let Version { origin, lsn, .. } = label.version;
            let kept = (position.get(origin).0 + 1).saturating_sub(lsn.0).min(count.into()) as u32;
            self.len -= (count - kept) as usize;
            let start = self.slots.last().map_or(0, |slot| slot.ends[2] as usize);
            let mut keys = Reader::new(&self.bytes[start..]);
            let ends = match kept {
                0 => continue,
                _ if kept == count => ends,
                _ => {
                    _ = keys.skip(kept.into());
                    [(self.bytes.len() - keys.rest().len()) as u32; 3]
                }
            };
            self.slots.push(Slot { label, count: kept, ends });
            break;
        }
        self.bytes.truncate(self.slots.last().map_or(0, |slot| slot.ends[2] as usize));
        self.end = self.end.common(position);
    }
}

#[derive(Default)]
pub struct Recent {
    /// The oldest is first. A snapshot may share them.
    sealed: VecDeque<Arc<Chunk>>,
    open: Chunk,
    /// These are the bytes and the records of `sealed`.
    sealed_size: usize,
    sealed_len: usize,
}

impl FromIterator<Arc<Chunk>> for Recent {
    fn from_iter<I: IntoIterator<Item = Arc<Chunk>>>(chunks: I) -> Self {
        let sealed = VecDeque::from_iter(chunks.into_iter().filter(|chunk| chunk.len() > 0));
        Self {
            sealed_size: sealed.iter().map(|chunk| chunk.size()).sum(),
            sealed_len: sealed.iter().map(|chunk| chunk.len()).sum(),
            sealed,
            open: Chunk::default(),
        }
    }
}

impl Recent {
    pub fn len(&self) -> usize {
        self.sealed_len + self.open.len()
    }

    pub fn size(&self) -> usize {
        self.sealed_size + self.open.size()
    }

    /// `key` appends the key. The request is kept if the label's operation needs it.
    #[inline]
    pub fn push(
        &mut self,
        label: Label,
        key: impl FnOnce(&mut Vec<u8>),
        before: Option<&[u8]>,
        dml: &Dml,
    ) {
        match label.op.kind() {
            _ if label.op == Op::Overwrite => self.open.push_overwrite(label, key),
            Some(_) => self.open.push_with(label, key, before, |out| dml.encode_body(out)),
            None => self.open.push_with(label, key, before, |_| {}),
        }
        self.seal_if_full();
    }

    pub fn push_record(&mut self, Record { label, key, before, request }: Record) {
        // The keys in one slot are told apart as MessagePack values.
        let is_key_alone =
            || before.is_none() && request.is_empty() && Reader::new(key).value() == Ok(key);
        match label.op == Op::Overwrite && is_key_alone() {
            true => self.open.push_overwrite(label, |out| out.extend(key)),
            false => {
                self.open.push_with(label, |out| out.extend(key), before, |out| out.extend(request))
            }
        }
        self.seal_if_full();
    }

    /// Adds one of [`Chunk::runs`].
    pub fn push_run(&mut self, Record { label, key, before, request }: Record, count: u32) {
        let open = &mut self.open;
        open.push_with(label, |out| out.extend(key), before, |out| out.extend(request));
        if count > 1 {
            open.slots.last_mut().expect("it has just been added").count = count;
            open.note(Version {
                lsn: Lsn(label.version.lsn.0 + u64::from(count - 1)),
                ..label.version
            });
            open.len += count as usize - 2;
        }
        self.seal_if_full();
    }

    #[inline]
    fn seal_if_full(&mut self) {
        if self.open.size() >= planted::scaled(CHUNK_SIZE) {
            self.seal();
        }
    }

    #[cold]
    fn seal(&mut self) {
        let next = Chunk {
            slots: Vec::with_capacity(self.open.slots.len() + 1),
            bytes: Vec::with_capacity(self.open.bytes.len().min(CHUNK_SIZE) * 9 / 8),
            ..Chunk::default()
        };
        self.sealed_size += self.open.size();
        self.sealed_len += self.open.len();
        self.sealed.push_back(mem::replace(&mut self.open, next).into());
    }

    pub fn oldest(&self) -> Option<&Chunk> {
        self.sealed.front().map(Arc::as_ref).or(Some(&self.open).filter(|open| open.len() > 0))
    }

    /// Shows `visit` the oldest chunk, and drops that.
    pub fn pop(&mut self, visit: impl FnOnce(&Chunk)) {
        if let Some(chunk) = self.sealed.pop_front() {
            self.sealed_size -= chunk.size();
            self.sealed_len -= chunk.len();
            return visit(&chunk);
        }
        visit(&self.open);
        self.open.slots.clear();
        self.open.bytes.clear();
        (self.open.len, self.open.end) = (0, Vclock::default());
    }

    /// Drops the records of rows past `position`, which are the last to have arrived.
    pub fn rewind(&mut self, position: &Vclock) {
        loop {
            self.open.rewind(position);
            let is_undone = |chunk: &mut Arc<Chunk>| !position.covers(&chunk.end);
            let Some(chunk) = self.sealed.pop_back_if(|it| self.open.len() == 0 && is_undone(it))
            else {
                return;
            };
            self.sealed_size -= chunk.size();
            self.sealed_len -= chunk.len();
            self.open = Arc::unwrap_or_clone(chunk);
        }
    }

    /// Gives all records, as later changes do not reach them.
    pub fn share(&self) -> impl Iterator<Item = Arc<Chunk>> {
        self.sealed.iter().cloned().chain([self.open.clone().into()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{HybridTime, ReplicaId, SpaceId};

    #[test]
    fn overwrites_that_share_a_slot_are_read_and_undone_one_by_one() {
        let (mut recent, origin) = (Recent::default(), ReplicaId::new(1).unwrap());
        let dml = Dml::delete(SpaceId(512), [0x90][..].into());
        for (lsn, time) in [(1, 7), (2, 7), (3, 7), (4, 8), (6, 8), (7, 8)] {
            let version = Version { time: HybridTime(time), origin, lsn: Lsn(lsn) };
            let label = Label { version, is_ordered: true, space: dml.space, op: Op::Overwrite };
            recent.push(label, |out| out.extend([0x91, lsn as u8]), None, &dml);
        }
        assert_eq!(recent.open.slots.len(), 3);
        // They take no more room after a restart.
        let (mut by_records, mut by_runs) = (Recent::default(), Recent::default());
        recent.open.records().for_each(|record| by_records.push_record(record));
        recent.open.runs().for_each(|(first, count)| by_runs.push_run(first, count));
        let summary = |it: &Recent| (it.len(), it.size(), it.open.end.clone(), it.open.newest);
        assert!(summary(&by_records) == summary(&recent) && summary(&by_runs) == summary(&recent));
        for (last, expected) in [(9, &[1, 2, 3, 4, 6, 7][..]), (6, &[1, 2, 3, 4, 6]), (2, &[1, 2])]
        {
            recent.rewind(&format!("{{1: {last}}}").parse().unwrap());
            let found = recent.open.records().map(|it| (it.label.version.lsn, it.key.to_vec()));
            assert!(found.eq(expected.iter().map(|lsn| (Lsn(*lsn), vec![0x91, *lsn as u8]))));
            assert_eq!(recent.len(), expected.len());
        }
    }
}
