//! Rebuilding the data as it was at an earlier position, as the start of a new replica set.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use super::{ToolError, backup, check_unused, read_transactions};
use crate::proto::{Error, InstanceUuid, ReplicaId, ReplicasetUuid, Statement, Vclock};
use crate::storage::files::{Directory, FileError, FileKind, Signature, snapshot};
use crate::storage::progress::Progress;
use crate::storage::{Database, Visibility};

/// Up to where the log is replayed.
#[derive(Debug, Clone)]
pub enum Goal {
    /// All of it.
    End,
    /// The transactions that end within this position.
    Position(Box<Vclock>),
    /// Those before the first that is later than this.
    Time(SystemTime),
}

/// What [`restore`] has made.
#[derive(Debug)]
pub struct Restored {
    /// Of the old replica set.
    pub position: Vclock,
    /// The new one.
    pub replicaset: ReplicasetUuid,
}

fn impossible<T>(problem: String) -> Result<T, ToolError> {
    Err(ToolError::Impossible(problem))
}

/// The result has new UUIDs and no other member, so no node of the old replica set will exchange rows with it.
pub fn restore(source: &Path, goal: &Goal, out: &Path) -> Result<Restored, ToolError> {
    check_unused(out)?;
    let source = Directory::peek(source)?;
    let goal = match goal {
        Goal::End => None,
        Goal::Position(position) => Some(position.replicated()),
        Goal::Time(time) => Some(position_at(&source, *time)?),
    };
    let mut replay = Replay::load(&source, goal)?;
    let xlogs = source.list(FileKind::Xlog)?;
    let first =
        xlogs.partition_point(|xlog| *xlog <= Signature::from(&replay.read)).saturating_sub(1);
    let mut progress =
        source.progress_through("replaying the xlogs", FileKind::Xlog, &xlogs[first..]);
    for xlog in &xlogs[first..] {
        if replay.is_done() {
            break;
        }
        // What lies beyond the goal may be damaged, and is often the reason for restoring.
        replay
            .replay(&source, *xlog, &mut progress)
            .or_else(|error| if replay.is_done() { Ok(()) } else { Err(error) })?;
    }
    drop(progress);
    let Replay { mut database, goal, read, applied, .. } = replay;
    if let Some(goal) = goal.filter(|goal| !read.covers(goal)) {
        return impossible(format!(
            "the log ends at {}, before {goal}; name an earlier position",
            read.replicated()
        ));
    }
    database.drop_unconfirmed();
    let (instance, replicaset) = (InstanceUuid::random(), ReplicasetUuid::random());
    backup::write_view(instance, &database.committed_view().refounded(instance, replicaset), out)?;
    Ok(Restored {
        position: applied.common(database.vclock(Visibility::Latest)).replicated(),
        replicaset,
    })
}

fn position_at(source: &Directory, time: SystemTime) -> Result<Vclock, ToolError> {
    let (mut position, mut later) = (None::<Vclock>, None);
    for xlog in source.list(FileKind::Xlog)? {
        let mut reader = source.open(FileKind::Xlog, xlog)?;
        let mut reached = reader.meta.vclock.clone();
        let read = read_transactions(&mut reader, |statements, _| {
            let mut times = statements
                .iter()
                .filter_map(|statement| statement.row.header.timestamp)
                .map(SystemTime::from);
            later = later.or(times.find(|written| *written > time));
            if later.is_none() {
                statements.iter().for_each(|statement| {
                    reached.set(statement.row.header.origin, statement.row.header.lsn)
                });
                position = Some(reached.replicated());
            }
            Ok(())
        });
        if later.is_some() {
            break;
        }
        read?;
    }
    position.map_or_else(
        || {
            let first = later
                .and_then(super::time_text::format)
                .map_or("it has no rows".into(), |first| format!("its first row is of {first}"));
            impossible(format!("the log does not reach back to that time: {first}"))
        },
        Ok,
    )
}

struct Replay {
    database: Database,
    goal: Option<Vclock>,
    read: Vclock,
    applied: Vclock,
    /// A transaction has been left out. The local rows after it go with it.
    is_past_goal: bool,
}

impl Replay {
    fn load(source: &Directory, goal: Option<Vclock>) -> Result<Self, ToolError> {
        let mut problem = None;
        for signature in source.list(FileKind::Snapshot)?.into_iter().rev() {
            let loaded = source.open(FileKind::Snapshot, signature).map_err(ToolError::from).and_then(|reader| {
                let read = reader.meta.vclock.clone();
                if let Some(goal) = goal.as_ref().filter(|goal| !goal.covers(&read)) {
                    let held = read.replicated();
                    return impossible(format!("the oldest usable snapshot is at {held}, which is past {goal}; name every member's LSN, or use an older backup"));
                }
                let is_ours = reader.meta.is_ours;
                let database = snapshot::load(reader, None, &AtomicBool::new(false))?;
                if let Some(space) = database.vinyl_space().filter(|_| !is_ours) {
                    return Err(FileError::Vinyl { path: source.path().to_owned(), space: space.to_owned() }.into());
                }
                Ok(Self { database, goal: goal.clone(), applied: read.clone(), read, is_past_goal: false })
            });
            match loaded {
                Ok(replay) => return Ok(replay),
                Err(error) => problem = Some(error),
            }
        }
        Err(problem.unwrap_or_else(|| {
            ToolError::Impossible(format!(
                "{} has no snapshot; name a data directory or a backup",
                source.path().display()
            ))
        }))
    }

    /// The verdicts on the last synchronous transactions lie beyond the goal.
    fn is_done(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| self.read.covers(goal))
            && self.database.ledger().is_empty()
    }

    fn replay(
        &mut self,
        source: &Directory,
        xlog: Signature,
        progress: &mut Progress,
    ) -> Result<(), ToolError> {
        let before = progress.done();
        let mut reader = source.open(FileKind::Xlog, xlog)?;
        let (path, dialect) = (reader.path.clone(), reader.meta.writer.into());
        if !self.read.reaches(&reader.meta.vclock) {
            return Err(FileError::Gap {
                path,
                source: Error::gap(&self.read, &reader.meta.vclock),
            }
            .into());
        }
        let apply = |statements: &[Statement], offset| {
            if before + offset > progress.done() {
                progress.reach(before + offset);
            }
            if self
                .take(statements)
                .map_err(|source| FileError::Gap { path: path.clone(), source })?
            {
                let failed =
                    |_: &_, source| Err(FileError::Row { path: path.clone(), offset, source });
                self.database.replay(statements, dialect, failed)?;
                self.database.settle();
            }
            Ok(())
        };
        read_transactions(&mut reader, apply).map(drop)
    }

    /// Returns whether the transaction is to be applied.
    fn take(&mut self, statements: &[Statement]) -> Result<bool, Error> {
        let headers = statements.iter().map(|statement| statement.row.header);
        let mut shared = headers.clone().filter(|header| header.origin != ReplicaId::LOCAL);
        if let Some(first) =
            shared.clone().next().filter(|first| first.lsn > self.read.get(first.origin).next())
        {
            return Err(Error::hole(&self.read, first.origin, first.lsn));
        }
        let is_within = match (&self.goal, shared.next_back()) {
            (Some(goal), Some(last)) => last.lsn <= goal.get(last.origin),
            _ => !self.is_past_goal,
        };
        self.is_past_goal |= !is_within;
        for header in headers {
            let advance = |vclock: &mut Vclock| {
                vclock.set(header.origin, header.lsn.max(vclock.get(header.origin)))
            };
            advance(&mut self.read);
            is_within.then(|| advance(&mut self.applied));
        }
        Ok(is_within
            || !self.database.ledger().is_empty()
                && statements.iter().all(|statement| statement.verdict().is_some()))
    }
}
