//! The writes that no row has had to be compared with, in the order of their arrival.
//!
//! A set with one writer never gets further than this, so a write costs it one short append.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::record::{Label, Record, Version};
use crate::planted;
use crate::proto::{Dml, Vclock};

/// Records are dropped this many bytes at a time.
const CHUNK_SIZE: usize = 64 << 10;

#[derive(Clone, Copy)]
struct Slot {
    label: Label,
    /// The key, the tuple before and the request end at these offsets.
    ends: [u32; 3],
}

#[derive(Default, Clone)]
pub struct Chunk {
    slots: Vec<Slot>,
    bytes: Vec<u8>,
    /// These two bound the versions in it.
    pub end: Vclock,
    pub newest: Version,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len() + size_of_val(&self.slots[..])
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.slots.iter().scan(0, |start, Slot { label, ends }| {
            let [key, before, request] =
                ends.map(|end| &self.bytes[mem::replace(start, end as usize)..end as usize]);
            let before = Some(before).filter(|before| !before.is_empty());
            Some(Record { label: *label, key, before, request })
        })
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
        self.slots.push(Slot { label, ends });
        let Version { origin, lsn, .. } = label.version;
        self.end.set(origin, lsn.max(self.end.get(origin)));
        self.newest = self.newest.max(label.version);
    }

    /// Drops the last records, as far as they lie past `position`.
    fn rewind(&mut self, position: &Vclock) {
        while self.slots.pop_if(|slot| !slot.label.version.is_within(position)).is_some() {}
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
            Some(_) => self.open.push_with(label, key, before, |out| dml.encode_body(out)),
            None => self.open.push_with(label, key, before, |_| {}),
        }
        self.seal_if_full();
    }

    pub fn push_record(&mut self, Record { label, key, before, request }: Record) {
        self.open.push_with(label, |out| out.extend(key), before, |out| out.extend(request));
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
            slots: Vec::with_capacity(self.open.len() + 1),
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
        self.open.rewind(&Vclock::default());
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
