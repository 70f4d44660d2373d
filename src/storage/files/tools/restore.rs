//! Rebuilding the data as it was at an earlier position, as the start of a new replica set.

use std::path::Path;
use std::sync::atomic::AtomicBool;

use tracing::warn;

use super::extent::Survey;
use super::goal::{Bound, Goal};
use super::source::{Held, Source};
use super::{Ending, ToolError, check_unused, create_directory, read_transactions};
use crate::proto::{
    Error, InstanceUuid, ReplicaId, ReplicasetUuid, RowMeta, RowRole, Statement, Vclock,
};
use crate::storage::files::{FileError, FileKind, Signature, snapshot};
use crate::storage::progress::{Progress, Unit};
use crate::storage::{Database, Visibility};

/// What [`restore`] has made.
#[derive(Debug)]
pub struct Restored {
    /// This is a position of the old replica set.
    pub position: Vclock,
    /// The new one.
    pub replicaset: ReplicasetUuid,
    /// Its one member.
    pub instance: InstanceUuid,
}

fn impossible<T>(problem: String) -> Result<T, ToolError> {
    Err(ToolError::Impossible(problem))
}

/// The result has new UUIDs and no other member, so no node of the old replica set will exchange rows with it.
/// `survey` is of the node that runs in `source`, from just before.
pub fn restore(
    source: &Path,
    goal: &Goal,
    survey: Option<&Survey>,
    out: &Path,
) -> Result<Restored, ToolError> {
    check_unused(out)?;
    let source = Source::open(source)?;
    let mut replay = Replay::load(&source, goal.bound_in(&source, survey)?)?;
    let first =
        source.xlogs.partition_point(|xlog| xlog.signature <= Signature::from(&replay.read));
    let xlogs = &source.xlogs[first.saturating_sub(1)..];
    let mut progress =
        Progress::new("replaying the xlogs", Unit::Bytes, Some(xlogs.iter().map(Held::size).sum()));
    for xlog in xlogs {
        if replay.is_done() {
            break;
        }
        // What lies beyond the goal may be damaged, and is often the reason for restoring.
        replay
            .replay(xlog, &mut progress)
            .or_else(|error| if replay.is_done() { Ok(()) } else { Err(error) })?;
    }
    drop(progress);
    match source.check_end(&replay.read) {
        Err(flaw) if replay.goal.is_none() => return Err(flaw),
        // A decision on the last transactions may be among what is lost.
        Err(flaw) if !replay.is_done() => warn!("{flaw}"),
        _ => {}
    }
    let Replay { mut database, goal: bound, read, applied, overtaken, .. } = replay;
    let newest = source.snapshots.last().map(|snapshot| snapshot.signature);
    if bound.is_none() && Some(Signature::from(&read)) < newest {
        return impossible(format!(
            "the newest snapshot is damaged, and the other files end at {}; to take just that, give it as --to-vclock",
            read.replicated()
        ));
    }
    if overtaken > 0 && matches!(goal, Goal::Position(_)) {
        warn!(
            "this position leaves out {overtaken} transactions that the log has before others that it takes; --before keeps them"
        );
    }
    if let Some(goal) = bound.map(|bound| bound.vclock).filter(|goal| !read.reaches(goal)) {
        return impossible(format!(
            "the log ends at {read}, before {goal}; name an earlier position"
        ));
    }
    database.drop_unconfirmed();
    let (instance, replicaset) = (InstanceUuid::random(), ReplicasetUuid::random());
    let view = database.committed_view().refounded(instance, replicaset);
    snapshot::write(&create_directory(out)?, instance, &view, &AtomicBool::new(false))?;
    Ok(Restored {
        position: applied.common(database.vclock(Visibility::Latest)).replicated(),
        replicaset,
        instance,
    })
}

struct Replay {
    database: Database,
    goal: Option<Bound>,
    read: Vclock,
    applied: Vclock,
    /// Once a transaction has been left out, the local rows after it go with it, unless the goal bounds them.
    left_out: u64,
    /// How many of those are in the log before one that is taken.
    overtaken: u64,
}

impl Replay {
    /// Loads the newest snapshot that is within the goal, and whole.
    fn load(source: &Source, goal: Option<Bound>) -> Result<Self, ToolError> {
        let load = |held: &Held| {
            let reader = held.read()?;
            let (read, is_ours) = (reader.meta.vclock.clone(), reader.meta.is_ours);
            if let Some(Bound { vclock: goal, .. }) =
                goal.as_ref().filter(|goal| !goal.includes(&read))
            {
                return impossible(format!(
                    "the oldest usable snapshot is at {read}, which is past {goal}; name every member's LSN, or use an older backup"
                ));
            }
            let database = snapshot::load(reader, None, &AtomicBool::new(false))
                .inspect_err(|damage| warn!("passing over a snapshot: {}", damage.cause()))?;
            if let Some(space) = database.vinyl_space().filter(|_| !is_ours) {
                return Err(FileError::Vinyl {
                    path: source.directory.path().to_owned(),
                    space: space.to_owned(),
                }
                .into());
            }
            Ok(Self {
                database,
                goal: goal.clone(),
                applied: read.clone(),
                read,
                left_out: 0,
                overtaken: 0,
            })
        };
        let (oldest, newer) = source.snapshots.split_first().expect("a source has one");
        newer.iter().rev().find_map(|held| load(held).ok()).map_or_else(|| load(oldest), Ok)
    }

    /// The decisions on the last synchronous transactions lie beyond the goal.
    fn is_done(&self) -> bool {
        self.goal.as_ref().is_some_and(|goal| self.read.reaches(&goal.vclock))
            && self.database.limbo().is_empty()
    }

    fn replay(&mut self, xlog: &Held, progress: &mut Progress) -> Result<(), ToolError> {
        let before = progress.done();
        let mut reader = xlog.read()?;
        let (path, dialect) = (reader.path.clone(), reader.meta.dialect());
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
                let has_crossed = |meta| {
                    let RowMeta { role, also, .. } = RowMeta::decode(meta);
                    role != RowRole::Write || !also.is_empty()
                };
                if self.left_out > 0 && statements.iter().filter_map(|it| it.meta).any(has_crossed)
                {
                    return impossible(
                        "a write within that position has crossed one that it leaves out, and this log holds only their joint effect; use the files of the master that was at that position, or --before".into(),
                    );
                }
                let remedy = if self.left_out > 0 {
                    "; it may need a row that the position leaves out, so try --before"
                } else {
                    ""
                };
                let failed = |_: &_, source| {
                    impossible(
                        FileError::Row { path: path.clone(), offset, source }.cause() + remedy,
                    )
                };
                self.database.replay(statements, dialect, failed)?;
                self.database.settle();
            }
            Ok(())
        };
        if read_transactions(&mut reader, FileKind::Xlog, apply)? == Ending::Cut && !self.is_done()
        {
            warn!(
                "{} ends within a block, as after a crash or during a write; if it is a copy, see that it is whole",
                path.display()
            );
        }
        Ok(())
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
        let bounds_local = self.goal.as_ref().is_some_and(|goal| goal.bounds_local);
        let last = shared.next_back().or(headers.clone().next_back().filter(|_| bounds_local));
        let is_within = match (&self.goal, last) {
            (Some(goal), Some(last)) => last.lsn <= goal.vclock.get(last.origin),
            _ => self.left_out == 0,
        };
        match is_within {
            true => self.overtaken = self.left_out,
            false => self.left_out += 1,
        }
        for header in headers {
            let advance = |vclock: &mut Vclock| {
                vclock.set(header.origin, header.lsn.max(vclock.get(header.origin)))
            };
            advance(&mut self.read);
            is_within.then(|| advance(&mut self.applied));
        }
        Ok(is_within
            || !self.database.limbo().is_empty()
                && statements.iter().all(|statement| statement.decision().is_some()))
    }
}
