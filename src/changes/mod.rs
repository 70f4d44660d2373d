//! Change streams: what they carry, and how that is made from memory or from a log. No threads,
//! sockets or files.

mod change;
mod content;
mod form;
mod history;
mod merge;
mod reader;
mod schema_check;
mod stream;
mod withheld;

use std::time::SystemTime;

use crate::proto::vshard::Mark;
use crate::typed::Position;

pub use change::{Change, Operation};
pub use content::Content;
pub use history::{History, Recent};
pub use merge::Merge;
pub use reader::Reader;
pub use stream::{CHUNK_SIZE, Changes, Chunks, EVENT_SIZE};

/// A subscription says where a change stream starts, and which spaces it is about.
#[derive(Debug, Clone)]
#[must_use]
pub struct Subscription {
    pub(crate) start: Start,
    /// An empty list means all spaces.
    pub(crate) spaces: Vec<String>,
}

#[derive(Debug, Clone)]
pub enum Start {
    Now,
    Content,
    After(Box<Position>),
}

impl Subscription {
    /// The transactions that commit from now on.
    pub fn from_now() -> Self {
        Self { start: Start::Now, spaces: Vec::new() }
    }

    /// Every row that exists now, and then the transactions after that very moment.
    pub fn with_content() -> Self {
        Self { start: Start::Content, ..Self::from_now() }
    }

    /// The transactions after a position that any node of the replica set gave. If this node has not
    /// come that far, the stream waits for it.
    pub fn after(position: Position) -> Self {
        Self { start: Start::After(position.into()), ..Self::from_now() }
    }

    /// Adds a space, which must exist. Without any, the stream has every replicated user space.
    pub fn space(mut self, space: impl AsRef<str>) -> Self {
        self.spaces.push(space.as_ref().to_owned());
        self
    }
}

/// What a change stream gives: any [`Content`](Self::Content), a first [`Reached`](Self::Reached), and
/// then commits.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum ChangeEvent {
    /// Some of the rows that existed at the start, as inserts, by space and primary key.
    Content(Vec<Change>),
    /// A committed transaction.
    Commit(Commit),
    /// Everything up to here has been given. It ends the content, and later comes up to once a second
    /// while only other spaces change, so that a saved position does not grow too old.
    Reached(Position),
}

impl ChangeEvent {
    /// The position to save once this event has been dealt with. There is none within the content.
    pub fn position(&self) -> Option<&Position> {
        match self {
            Self::Content(_) => None,
            Self::Commit(Commit { position, .. }) | Self::Reached(position) => Some(position),
        }
    }
}

/// One whole transaction, less its changes to other spaces.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Commit {
    /// There is at least one. They are in the order in which they were made.
    pub changes: Vec<Change>,
    /// This is the position just after the transaction.
    pub position: Position,
    /// The id of the member on which it was written.
    pub origin: u32,
    /// The member wrote it at this time, by its own clock.
    pub time: SystemTime,
    /// It has requests from a log that keeps no old rows, such as Tarantool's. See [`Change`].
    pub is_from_log: bool,
    pub(crate) mark: Option<Box<Mark>>,
}

impl Commit {
    /// Whether it only brings a bucket's rows from another replica set, or removes those of one that has left. The
    /// [stream of a whole cluster](crate::Router::changes) has no such transaction.
    pub fn is_move(&self) -> bool {
        matches!(self.mark.as_deref(), Some(Mark::Move(_)))
    }
}
