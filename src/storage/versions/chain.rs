//! The remembered writes to one key, in the order of their versions.

use std::borrow::Cow;
use std::collections::VecDeque;

use itertools::Itertools;

use super::record::{Label, Op, Record, Version};
use crate::proto::{Lsn, ReplicaId, Vclock, Write};
use crate::storage::format::Format;
use crate::storage::update::{Fields, Program};

/// A chain of up to this many entries is scanned for each question. A longer one keeps the answers.
const SHORT: usize = 8;

/// The search for an earlier write that a row overrides goes back this far. The later write's author finds them all.
const MAX_LOOK_BACK: usize = 64;

pub struct Entry {
    pub version: Version,
    pub is_ordered: bool,
    pub op: Op,
    pub request: Box<[u8]>,
    /// The key holds this tuple after all earlier entries. In a stale chain, that is so only for the first stale entry.
    pub before: Option<Box<[u8]>>,
    pub fields: Fields,
    /// It failed or found no row when it last ran.
    pub is_refused: bool,
}

impl Entry {
    pub fn new(Record { label, before, request, .. }: Record, format: &Format) -> Self {
        let Label { version, is_ordered, op, .. } = label;
        let fields = op.decode(request).map(|dml| fields_of(&dml.write, format));
        Self {
            version,
            is_ordered,
            op,
            request: request.into(),
            before: before.map(Into::into),
            fields: fields.unwrap_or_default(),
            is_refused: op == Op::Update && before.is_none(),
        }
    }
}

pub fn fields_of(write: &Write, format: &Format) -> Fields {
    match write {
        Write::Update { operations, .. } | Write::Upsert { operations, .. } => {
            Program::parse(operations, format).map(|program| program.fields()).unwrap_or_default()
        }
        _ => Fields::default(),
    }
}

/// What a new row must know of a chain.
#[derive(Default, Clone)]
pub struct Summary {
    /// These are the last write of each origin, and whether that is ordered.
    heads: Vec<(ReplicaId, Lsn, bool)>,
    pub fixup: Option<Version>,
    /// Each of these sets of fields is last assigned by this version.
    assignments: Vec<(Fields, Version)>,
    /// This is the last entry whose result depends on no earlier one.
    pub last_absolute: Option<Version>,
    pub last_insert: Option<Version>,
    /// This is the last [`Op::Overwrite`]. No entry up to it can run again.
    pub last_overwrite: Option<Version>,
}

impl Summary {
    fn add(&mut self, Entry { version, is_ordered, op, fields, .. }: &Entry) {
        let (Version { origin, lsn, .. }, later) = (*version, Some(*version));
        if *op == Op::Fixup {
            self.fixup = self.fixup.max(later);
            return;
        }
        match self.heads.iter_mut().find(|(id, ..)| *id == origin) {
            Some(head) => *head = (origin, lsn, *is_ordered).max(*head),
            None => self.heads.push((origin, lsn, *is_ordered)),
        }
        for field in fields.assigned_each() {
            match self.assignments.iter_mut().find(|(known, _)| *known == field) {
                Some((_, last)) => *last = *version.max(last),
                None => self.assignments.push((field, *version)),
            }
        }
        self.last_absolute = self.last_absolute.max(later.filter(|_| op.is_absolute()));
        self.last_insert = self.last_insert.max(later.filter(|_| *op == Op::Insert));
        self.last_overwrite = self.last_overwrite.max(later.filter(|_| *op == Op::Overwrite));
    }

    /// Gives each origin that has a write here past `seen`, and whether its last write is ordered.
    pub fn unseen<'a>(&'a self, seen: &'a Vclock) -> impl Iterator<Item = (ReplicaId, bool)> + 'a {
        let heads = self.heads.iter().filter(|(origin, lsn, _)| *lsn > seen.get(*origin));
        heads.map(|(origin, _, is_ordered)| (*origin, *is_ordered))
    }

    /// Whether a write after `version` assigns one of the `fields` that it changes.
    pub fn reassigns(&self, version: Version, fields: Fields) -> bool {
        self.assignments.iter().any(|(later, last)| *last > version && later.overrides(fields))
    }
}

/// What only a long or a stale chain has.
#[derive(Default)]
struct Extras {
    summary: Summary,
    /// These belong among the entries. Putting each in its place at once would move the others each time.
    late: Vec<Entry>,
}

pub struct Chain {
    pub key: Box<[u8]>,
    pub entries: VecDeque<Entry>,
    extras: Option<Box<Extras>>,
}

impl Chain {
    pub fn new(key: &[u8]) -> Self {
        Self { key: key.into(), entries: VecDeque::with_capacity(1), extras: None }
    }

    pub fn summary(&self) -> Cow<'_, Summary> {
        let scan = || {
            let mut summary = Summary::default();
            self.entries.iter().for_each(|entry| summary.add(entry));
            Cow::Owned(summary)
        };
        self.extras.as_ref().map_or_else(scan, |extras| Cow::Borrowed(&extras.summary))
    }

    fn extras(&mut self) -> &mut Extras {
        let summary = self.extras.is_none().then(|| self.summary().into_owned());
        self.extras.get_or_insert_with(|| {
            Extras { summary: summary.unwrap_or_default(), late: Vec::new() }.into()
        })
    }

    /// Gives the number of entries before `version`.
    pub fn position_of(&self, version: Version) -> usize {
        match self.entries.back() {
            Some(last) if last.version < version => self.entries.len(),
            _ => self.entries.partition_point(|entry| entry.version < version),
        }
    }

    /// Whether the later entries give the same result if the key is deleted at `version`. None may be stale.
    pub fn is_unaffected_by_deletion_at(&self, version: Version) -> bool {
        self.summary().last_absolute > Some(version)
            || self.entries.get(self.position_of(version)).is_some_and(|next| next.before.is_none())
    }

    /// Adds an entry whose `before` is the key's value now.
    pub fn insert(&mut self, mut entry: Entry) {
        let next = self.entries.get(self.position_of(entry.version));
        let is_last = next.is_none();
        if let Some(next) = next {
            (entry.before, entry.is_refused) = (next.before.clone(), false);
        }
        if !is_last || self.extras.is_some() || self.entries.len() >= SHORT {
            self.extras().summary.add(&entry);
        }
        match is_last {
            true => self.entries.push_back(entry),
            false => self.extras().late.push(entry),
        }
    }

    /// Puts the late entries in their places.
    pub fn sort(&mut self) {
        let mut moved =
            self.extras.as_mut().map(|it| std::mem::take(&mut it.late)).unwrap_or_default();
        let Some(first) = moved.iter().map(|entry| entry.version).min() else { return };
        moved.extend(self.entries.drain(self.position_of(first)..));
        moved.sort_by_key(|entry| entry.version);
        self.entries.extend(moved);
    }

    /// Keeps only the entries for which `keep` holds, and gives the others.
    pub fn retain(&mut self, keep: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        self.sort();
        self.extras = None;
        let (kept, gone): (Vec<_>, _) = self.entries.drain(..).partition(keep);
        self.entries = kept.into();
        gone
    }

    /// Gives the writes before `version` that have had an effect, the latest first, back to one that is absolute.
    pub fn standing_before(&self, version: Version) -> impl Iterator<Item = &Entry> {
        let earlier = self.entries.range(..self.position_of(version)).rev().take(MAX_LOOK_BACK);
        let effective = earlier.filter(|entry| entry.op != Op::Fixup && !entry.is_refused);
        effective.take_while_inclusive(|entry| !entry.op.is_absolute())
    }
}
