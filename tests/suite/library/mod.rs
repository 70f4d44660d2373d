//! The public API, used as a host uses it. Nodes run in this process, and their masters in others.

mod actors;
pub mod client;
mod consensus;
mod fields;
mod healing;
mod memory;
mod passing;
mod procedures;
mod router;
pub mod schema;
mod scripts;
pub mod streams;
mod structs;
mod typed;
mod upgrades;
mod views;

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;

use lycosa::schema::{Schema, SpaceSchema, Type};
use lycosa::{
    Builder, Change, ChangeEvent, Changes, Commit, ErrorKind, Handle, Index, Node, Position, Space,
    Tuple,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::support::TIMEOUT;
use crate::support::server::PASSWORD;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Spider {
    pub id: u64,
    pub genus: String,
    pub name: String,
    pub legs: i64,
}

pub const SPIDERS: Space<Spider> = Space::new("spiders");
pub const BY_GENUS: Index<Spider> = SPIDERS.index("genus");
pub const BY_NAME: Index<Spider> = SPIDERS.index("name");
pub const NOTES: Space<(u64, String)> = Space::new("notes");

pub fn spider(id: u64) -> Spider {
    Spider { id, genus: format!("genus {}", id % 3), name: format!("spider {id}"), legs: 8 }
}

pub fn notes(name: &str) -> SpaceSchema {
    SpaceSchema::new(name)
        .field("id", Type::Unsigned)
        .field("text", Type::String)
        .primary_key(["id"])
}

pub fn schema() -> Schema {
    let spiders = SpaceSchema::new(SPIDERS)
        .field("id", Type::Unsigned)
        .field("genus", Type::String)
        .field("name", Type::String)
        .field("legs", Type::Integer)
        .primary_key(["id"])
        .index("genus", ["genus", "id"])
        .unique_index("name", ["name"]);
    Schema::new().space(spiders).space(notes("notes"))
}

/// Runs a test in plain tokio, and fails it instead of hanging.
pub fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(TIMEOUT, test).await.expect("the test hangs") })
}

#[track_caller]
pub fn kind<T: std::fmt::Debug>(result: lycosa::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// A node in this process, with a directory of its own.
pub struct Embedded {
    pub node: Node,
    handle: Handle,
    pub folder: TempDir,
}

impl Embedded {
    pub fn start(options: impl FnOnce(Builder) -> Builder) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), options)
    }

    fn start_in(folder: TempDir, options: impl FnOnce(Builder) -> Builder) -> Self {
        let builder =
            Node::builder().data_dir(folder.path()).listen("127.0.0.1:0").admin_password(PASSWORD);
        let node = options(builder.option("replication_timeout", 0.5)).start().unwrap();
        Self { handle: node.handle(), node, folder }
    }

    /// With [`schema`].
    pub async fn master(options: impl FnOnce(Builder) -> Builder) -> Self {
        let master = Self::start(options);
        master.declare(&schema()).await.unwrap();
        master
    }

    /// Returns while it loads.
    pub async fn restart(self, options: impl FnOnce(Builder) -> Builder) -> Self {
        self.node.stop().await.unwrap();
        Self::start_in(self.folder, options)
    }

    pub fn uri(&self) -> String {
        format!("admin:{PASSWORD}@{}", self.node.addresses()[0])
    }
}

impl Deref for Embedded {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

pub async fn fill(db: &Handle, ids: std::ops::Range<u64>) -> Position {
    let write = move |transaction: &mut lycosa::Transaction| {
        ids.clone().try_for_each(|id| transaction.replace(SPIDERS, &spider(id)).map(drop))
    };
    db.transaction(write).await.unwrap().1
}

pub async fn next_commit(changes: &mut Changes) -> Commit {
    loop {
        if let ChangeEvent::Commit(commit) = changes.recv().await.unwrap() {
            return commit;
        }
    }
}

/// What a consumer knows from a stream alone. It fails on any sign of a hole or a repeat.
#[derive(Default)]
pub struct Copy {
    spaces: BTreeMap<String, HashMap<Tuple, Tuple>>,
    pub position: Option<Position>,
    /// How many commits had old rows, and how many were requests.
    pub sources: [usize; 2],
    /// It has come from another master, whose old rows were others.
    pub has_moved: bool,
}

impl Copy {
    pub async fn follow(&mut self, changes: &mut Changes, goal: &Position) {
        while !self.position.as_ref().is_some_and(|position| position.covers(goal)) {
            self.take(changes.recv().await.unwrap());
        }
    }

    pub fn take(&mut self, event: ChangeEvent) {
        match &event {
            ChangeEvent::Content(rows) => {
                assert!(self.position.is_none(), "content after the tail");
                rows.iter().for_each(|row| self.apply(row, true));
            }
            ChangeEvent::Commit(commit) => {
                let before = self.position.as_ref().expect("a stream starts with its position");
                assert!(commit.position.covers(before) && !before.covers(&commit.position));
                let has_old = !commit.is_from_log && !self.has_moved;
                commit.changes.iter().for_each(|change| self.apply(change, has_old));
                self.sources[usize::from(commit.is_from_log)] += 1;
            }
            _ => {}
        }
        self.position = event.position().cloned();
    }

    fn apply(&mut self, change: &Change, has_old: bool) {
        let rows = self.spaces.entry(change.space().to_owned()).or_default();
        if change.operation().empties_space() {
            rows.clear();
        }
        let Some(key) = change.key() else { return };
        let previous = rows.remove(&key);
        assert!(!has_old || previous.as_ref() == change.old_tuple(), "{change} after {previous:?}");
        rows.extend(change.apply(previous.as_ref()).unwrap().map(|row| (key, row)));
    }

    pub fn rows<T: serde::de::DeserializeOwned + Ord>(&self, space: Space<T>) -> Vec<T> {
        let tuples = self.spaces.get(space.as_ref()).into_iter().flat_map(HashMap::values);
        let mut rows: Vec<T> = tuples.map(|tuple| tuple.decode().unwrap()).collect();
        rows.sort();
        rows
    }
}

/// Any kind of write to one of few keys. Some fail, and some find no row.
pub fn random_write(random: &mut fastrand::Rng) -> lycosa::Write<Spider> {
    use lycosa::{Update, Write};
    let (id, more_legs) = (random.u64(0..40), Update::new().add("legs", 1));
    match random.u8(0..6) {
        0 => Write::insert(SPIDERS, &spider(id)),
        1 => Write::replace(SPIDERS, &Spider { legs: random.i64(-9..9), ..spider(id) }),
        2 => Write::update(SPIDERS, id, more_legs),
        3 => Write::update(BY_NAME, spider(id).name, Update::new().set(1, "moved")),
        4 => Write::upsert(SPIDERS, &spider(id), more_legs),
        _ => Write::delete(SPIDERS, id),
    }
}
