//! What recovery does about each thing that it can find.
//!
//! | Finding | Normally | With peers | With `force_recovery` |
//! |---|---|---|---|
//! | `NoEndMarker` | go on | go on | go on |
//! | `TornTail` | go on | go on | go on |
//! | `ZeroedTail` | go on | go on | go on |
//! | `UnfinishedTransaction` | go on | go on | go on |
//! | `EmptyLastXlog` | go on | go on | go on |
//! | `SnapshotWithStandIn` | go on | go on | go on |
//! | `GapAtEnd` | stop | refetch | salvage, or with peers refetch |
//! | `GapBeforeReplicatedRows` | stop | refetch | salvage |
//! | `Gap` | stop | stop | salvage |
//! | `Hole` | stop | stop | salvage |
//! | `BadBlock` | stop | stop | salvage |
//! | `BadRow` | stop | stop | salvage |
//! | `BadHeader` | stop | stop | salvage |
//! | `ForeignXlog` | stop | stop | salvage |
//! | `SnapshotWithoutStandIn` | stop | stop | salvage |
//! | `IncompleteBackup` | stop | stop | salvage |
//! | `UnsupportedRow` | stop | stop | stop |
//! | `NoSnapshot` | stop | stop | stop |
//!
//! A dropped tail loses nothing unnoticed: if rows followed it, the next file's header shows a gap.

use tracing::warn;

use crate::proto::ForkPoint;
use crate::storage::files::FileError;
use crate::storage::versions::Rules;

#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    pub force: bool,
    /// Rows that are missing may come back by replication.
    pub has_peers: bool,
    pub versions: Rules,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    NoEndMarker,
    /// The file ends inside a block.
    TornTail,
    /// The last block has zeros where a write never arrived, or zeros follow it.
    ZeroedTail,
    UnfinishedTransaction,
    /// It has no bytes, only zeros, or part of a header.
    EmptyLastXlog,
    /// The newest snapshot is damaged, and an older one and its xlogs reach as far.
    SnapshotWithStandIn,
    /// Rows are missing between two files, and none comes after them.
    GapAtEnd,
    GapBeforeReplicatedRows,
    /// Some of the later rows are local or unreadable, so no peer could replace them.
    Gap,
    /// Rows are missing inside a file of lycosa's. Tarantool's may have such holes by right.
    Hole,
    BadBlock,
    /// It cannot be applied.
    BadRow,
    BadHeader,
    ForeignXlog,
    SnapshotWithoutStandIn,
    /// The files differ from their manifest, or end before the position at which they were backed up.
    IncompleteBackup,
    /// Nothing is wrong with such a row, so skipping it would salvage nothing.
    UnsupportedRow,
    NoSnapshot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// No acknowledged write is lost beyond what `wal_mode` allows.
    GoOn,
    /// Set the later xlogs aside, and take no writes until the peers have sent the rows.
    Refetch,
    /// Keep what is readable, and report the rest.
    Salvage,
    Stop,
}

pub fn decide(finding: Finding, Options { force, has_peers, .. }: Options) -> Action {
    use Finding::*;
    match finding {
        NoEndMarker
        | TornTail
        | ZeroedTail
        | UnfinishedTransaction
        | EmptyLastXlog
        | SnapshotWithStandIn => Action::GoOn,
        GapAtEnd if has_peers => Action::Refetch,
        // To force recovery is to ask for the rows that are here.
        GapBeforeReplicatedRows if has_peers && !force => Action::Refetch,
        UnsupportedRow | NoSnapshot => Action::Stop,
        _ if force => Action::Salvage,
        _ => Action::Stop,
    }
}

/// What one thread of a recovery has gone past.
#[derive(Debug, Default)]
pub struct Findings {
    pub options: Options,
    /// This says in words what has been dropped.
    pub dropped: Vec<String>,
    /// This has the first row of each origin that is left out while its LSN counts as held.
    pub forks: Vec<ForkPoint>,
}

/// Further ones are only logged.
const MAX_REPORTED: usize = 10_000;

impl Findings {
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    /// Fails with `problem` where the table says to stop.
    pub fn meet(&mut self, finding: Finding, problem: FileError) -> Result<Action, FileError> {
        let (action, cause) = (decide(finding, self.options), problem.cause());
        match (action, finding) {
            (Action::Stop, _) => return Err(problem),
            (Action::GoOn, Finding::NoEndMarker) => {}
            (Action::GoOn, Finding::SnapshotWithStandIn) => {
                warn!(
                    "{cause}; an older snapshot and its xlogs stand in for it, and nothing is lost"
                )
            }
            (Action::GoOn, _) => warn!("dropping a torn write: {cause}"),
            (Action::Refetch, _) => warn!("{cause}: the peers will be asked for the rows"),
            (Action::Salvage, _) => self.drop_data(cause),
        }
        Ok(action)
    }

    pub fn drop_data(&mut self, what: String) {
        warn!("force_recovery dropped data: {what}");
        if self.dropped.len() < MAX_REPORTED {
            self.dropped.push(what);
        }
    }

    pub fn fork_at(&mut self, fork: ForkPoint) {
        match self.forks.iter_mut().find(|known| known.origin == fork.origin) {
            Some(known) => known.lsn = fork.lsn.min(known.lsn),
            None => self.forks.push(fork),
        }
    }

    pub fn absorb(&mut self, other: Self) {
        let room = MAX_REPORTED.saturating_sub(self.dropped.len());
        self.dropped.extend(other.dropped.into_iter().take(room));
        other.forks.into_iter().for_each(|fork| self.fork_at(fork));
    }
}
