//! The numbered changes that routers have made to a cluster's schema. Each replica set keeps the last of them in `_schema`.
//!
//! One replica set logs a change first, which gives it its number. From then on, whoever finds a set that lacks it passes it on.
//! A change that a set's tuples do not allow is reverted by the next.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Description, Edit, field};
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::vshard::{SCHEMA_MARK, SchemaVersion, SetId};
use crate::proto::{Code, Dml, Error, Result};
use crate::storage::schema::system;
use crate::storage::{Atomic, Space};

/// A replica set that lacks an older change cannot catch up. Only one that was out of `sharding` can lack any but the last.
const KEPT: u64 = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub number: u64,
    /// It tells two changes apart that have got the same number.
    pub id: u64,
    pub edits: Vec<Edit>,
    /// Why it reverts the one before it.
    pub reverts: Option<Failure>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    code: u16,
    message: String,
}

impl Failure {
    pub fn new(set: &SetId, error: &Error) -> Self {
        Self { code: error.code.0, message: format!("{} (on replica set {set})", error.message) }
    }

    pub fn to_error(&self) -> Error {
        Code(self.code).error(self.message.clone())
    }
}

impl Entry {
    /// The edits from `done` on that make one transaction, and whether that may have to build an index.
    pub fn step(&self, done: usize) -> (Range<usize>, bool) {
        let builds = |at: &usize| self.edits[*at].may_build(&self.edits[..*at]);
        match (done..self.edits.len()).find(builds) {
            Some(at) if at == done => (at..at + 1, true),
            next => (done..next.unwrap_or(self.edits.len()), false),
        }
    }

    /// Tuples that are deleted on one replica set cannot come back, so such a change is tried until it works.
    pub fn can_be_reverted(&self) -> bool {
        self.reverts.is_none() && self.edits.iter().all(|edit| edit.emptied_space().is_none())
    }

    /// It is the same whoever makes it.
    pub fn reversion(&self, failure: Failure) -> Self {
        let edits = self.edits.iter().rev().map(Edit::inverse).collect();
        Self { number: self.number + 1, id: !self.id, edits, reverts: Some(failure) }
    }
}

/// How far one replica set has come.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub version: SchemaVersion,
    /// The number and the id of the last change that it has logged.
    pub logged: u64,
    pub id: u64,
    /// The next change has failed here, and is to be reverted.
    pub failure: Option<Failure>,
}

fn key(name: &str) -> Vec<u8> {
    encoded(|out| out.array(1).str(name))
}

fn read<T: DeserializeOwned>(notes: &Space, name: &str) -> Option<T> {
    msgpack::deserialize(field(notes.get(&key(name))?.bytes(), 1)).ok()
}

fn write(atomic: &mut Atomic, name: &str, value: Option<&impl Serialize>) -> Result<()> {
    let row = value.map(|value| msgpack::serialize(&(name, value)));
    atomic.write_unmetered(&Dml::set(system::SCHEMA, &key(name), row.as_deref())).map(drop)
}

fn name_of(number: u64) -> String {
    format!("{SCHEMA_MARK}/{number}")
}

/// `notes` is `_schema`, here and below.
pub fn entry(notes: &Space, number: u64) -> Option<Entry> {
    read(notes, &name_of(number))
}

impl Progress {
    /// Gives `None` if no change has come through a router yet.
    pub fn of(notes: &Space) -> Option<Self> {
        read(notes, SCHEMA_MARK)
    }

    pub fn store(&self, atomic: &mut Atomic) -> Result<()> {
        write(atomic, SCHEMA_MARK, Some(self))
    }

    /// Goes on with the reversion of `entry`, from the last of its edits that this replica set has made.
    pub fn turn_back(&mut self, entry: &Entry) {
        self.version = match self.version.edits {
            0 => SchemaVersion::after(entry.number + 1),
            done => SchemaVersion { changes: entry.number, edits: entry.edits.len() - done },
        };
        self.failure = None;
    }

    /// Returns false if the number belongs to another change, or is not the next.
    pub fn log(&mut self, atomic: &mut Atomic, new: &Entry) -> Result<bool> {
        if new.number != self.logged + 1 {
            let found = entry(atomic.space("_schema")?, new.number);
            return Ok(found.map_or(new.number <= self.logged, |found| found.id == new.id));
        }
        write(atomic, &name_of(new.number), Some(new))?;
        write(atomic, &name_of(new.number.saturating_sub(KEPT)), None::<&Entry>)?;
        (self.logged, self.id) = (new.number, new.id);
        self.store(atomic).map(|()| true)
    }
}

/// What a master says of its schema.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct SchemaState {
    pub progress: Option<Progress>,
    pub has_buckets: bool,
    /// Its position just before its first bucket came.
    pub first_bucket: Option<String>,
    pub digest: u64,
    /// It is sent on request.
    pub description: Option<Description>,
}

impl SchemaState {
    pub fn version(&self) -> SchemaVersion {
        self.progress.as_ref().map(|it| it.version).unwrap_or_default()
    }

    pub fn logged(&self) -> u64 {
        self.progress.as_ref().map_or(0, |it| it.logged)
    }

    pub fn is_at(&self, number: u64) -> bool {
        self.version() == SchemaVersion::after(number)
    }
}

/// The replica set whose word counts. One without buckets may be new, and unknown to other routers.
pub fn foremost(states: &BTreeMap<SetId, SchemaState>) -> Option<(&SetId, &SchemaState)> {
    states
        .iter()
        .rev()
        .max_by_key(|(_, state)| (state.logged(), state.version(), state.has_buckets))
}

/// A problem for each replica set whose schema is not, or not yet, that of the others.
pub fn problems(states: &BTreeMap<SetId, SchemaState>) -> Vec<String> {
    let Some((first, SchemaState { progress: Some(newest), .. })) = foremost(states) else {
        return Vec::new();
    };
    let describe = |(set, state): (&SetId, &SchemaState)| match &state.progress {
        Some(own) if own.logged == newest.logged && own.id != newest.id => Some(format!(
            "{first} and {set} have made different changes to the schema at the same moment; make both again through one router"
        )),
        _ => (!state.is_at(newest.logged)).then(|| {
            format!(
                "{set} has yet to make change {} of the schema; if that lasts, see its log",
                newest.logged
            )
        }),
    };
    states.iter().filter_map(describe).collect()
}
