//! Up to where a restore goes.

use std::collections::BTreeSet;
use std::time::SystemTime;

use tracing::warn;

use super::extent::Survey;
use super::source::{Held, Source};
use super::{ToolError, read_transactions, time_text};
use crate::proto::{Lsn, ReplicaId, Vclock};
use crate::storage::files::FileKind;

/// This says which transactions a restore takes.
#[derive(Debug, Clone)]
pub enum Goal {
    /// All.
    End,
    /// Those that end within this position.
    Position(Box<Vclock>),
    /// Those that are in the log before the one with this row.
    Before(ReplicaId, Lsn),
    /// It takes each member's transactions before its first that is later than this.
    Time(SystemTime),
}

/// The position at which a [`Goal`] lies in one log.
#[derive(Clone)]
pub(super) struct Bound {
    pub vclock: Vclock,
    /// Whether `vclock` also says where the rows of local spaces end.
    pub bounds_local: bool,
}

impl Bound {
    pub fn includes(&self, position: &Vclock) -> bool {
        if self.bounds_local { self.vclock.reaches(position) } else { self.vclock.covers(position) }
    }
}

impl Goal {
    /// `None` for the end of the log.
    pub(super) fn bound_in(
        &self,
        source: &Source,
        survey: Option<&Survey>,
    ) -> Result<Option<Bound>, ToolError> {
        let (vclock, bounds_local) = match *self {
            Self::End => return Ok(None),
            Self::Position(ref given) => {
                (Vclock::clone(given), given.get(ReplicaId::LOCAL) > Lsn(0))
            }
            Self::Before(origin, lsn) => (position_before(source, origin, lsn)?, true),
            Self::Time(time) => (position_at(source, time, survey)?, true),
        };
        Ok(Some(Bound { vclock, bounds_local }))
    }
}

fn position_before(source: &Source, origin: ReplicaId, lsn: Lsn) -> Result<Vclock, ToolError> {
    let starts_before =
        |xlog: &&Held| xlog.read().is_ok_and(|reader| reader.meta.vclock.get(origin) < lsn);
    let absent = || {
        ToolError::Impossible(format!(
            "no xlog here has the row {origin}:{lsn}; `lycosa cat` shows which they have"
        ))
    };
    let mut reader = source.xlogs.iter().rfind(starts_before).ok_or_else(absent)?.read()?;
    let (mut position, mut is_found) = (reader.meta.vclock.clone(), false);
    let read = read_transactions(&mut reader, FileKind::Xlog, |statements, _| {
        let headers = statements.iter().map(|statement| statement.row.header);
        is_found |= headers.clone().any(|header| (header.origin, header.lsn) == (origin, lsn));
        headers.filter(|_| !is_found).for_each(|header| position.set(header.origin, header.lsn));
        Ok(())
    });
    if is_found { Ok(position) } else { read.and(Err(absent())) }
}

/// A member's rows may arrive late, and so lie behind later ones of another.
fn position_at(
    source: &Source,
    time: SystemTime,
    survey: Option<&Survey>,
) -> Result<Vclock, ToolError> {
    let (mut position, mut passed) = (Vclock::default(), BTreeSet::new());
    // Whether `position` is known not to be later than `time`, and else the time that the log reaches back to.
    let (mut is_proven, mut earliest) = (false, None);
    // Why some rows are not accounted for.
    let mut obstacle = None;
    let mut extent = source.extent()?;
    // Where the log ends before them, their headers still tell when their last rows were written.
    let last_xlog = source.xlogs.last().map(|xlog| xlog.signature);
    let snapshots = source.snapshots.iter().filter(|held| Some(held.signature) > last_xlog);
    let xlogs = source.xlogs.iter().map(|xlog| (xlog, FileKind::Xlog));
    for (file, kind) in xlogs.chain(snapshots.map(|snapshot| (snapshot, FileKind::Snapshot))) {
        let mut scan = || {
            let mut reader = file.read()?;
            let start = reader.meta.vclock.clone();
            extent.note_start(&start, &reader.meta.stamps);
            let skipped =
                Vec::from_iter(start.components().filter(|(origin, lsn)| {
                    !passed.contains(origin) && *lsn > position.get(*origin)
                }));
            // A header has no time for the local rows.
            let shared = skipped.iter().filter(|(origin, _)| *origin != ReplicaId::LOCAL);
            let times = shared.map(|(origin, lsn)| {
                Some(SystemTime::from(reader.meta.stamps.at(*origin, *lsn)?.time()?))
            });
            let times = Vec::from_iter(times);
            if let Some(last) = times.iter().flatten().max().filter(|last| **last > time) {
                return Ok(Some(*last));
            }
            is_proven =
                if times.is_empty() { is_proven } else { times.iter().all(Option::is_some) };
            skipped.into_iter().for_each(|(origin, lsn)| position.set(origin, lsn));
            if kind == FileKind::Snapshot {
                return Ok(None);
            }
            read_transactions(&mut reader, kind, |statements, _| {
                extent.note(statements);
                let headers = statements.iter().map(|statement| statement.row.header);
                let later = headers
                    .clone()
                    .filter_map(|header| header.timestamp)
                    .map(SystemTime::from)
                    .find(|written| *written > time);
                earliest = earliest.or(later);
                passed.extend(
                    headers.clone().filter(|_| later.is_some()).map(|header| header.origin),
                );
                for header in headers.filter(|header| !passed.contains(&header.origin)) {
                    position.set(header.origin, header.lsn);
                    is_proven = true;
                }
                Ok(())
            })
            .map(|_| None)
        };
        match scan() {
            Ok(None) => _ = obstacle.take_if(|_| is_proven),
            Ok(start) => {
                obstacle.get_or_insert(too_early(start));
                break;
            }
            // The next file's header may show that its rows are before the goal, and a snapshot may have them.
            Err(damage) => obstacle = Some(damage),
        }
    }
    let mark = source.mark();
    let last = extent.time(mark.as_ref(), survey);
    // Without a row or a mark, or with damage, the errors below say more.
    let is_known = is_proven || last.is_some();
    if last < Some(time) && is_known && (obstacle.is_none() || !passed.is_empty()) {
        return Err(too_late(last));
    }
    match obstacle {
        None if is_proven => Ok(position),
        // No row here has a time, as in a snapshot from Tarantool, but the backup has.
        None if passed.is_empty() && last == Some(time) => Ok(extent.vclock),
        // What lies beyond the goal may be damaged, and is often the reason for restoring.
        Some(_) if is_proven && !passed.is_empty() => {
            warn!(
                "a part of the log after that time cannot be read, as `lycosa verify` shows; if earlier rows of another master arrived only then, they are left out"
            );
            Ok(position)
        }
        obstacle => Err(obstacle.unwrap_or_else(|| too_early(earliest))),
    }
}

fn too_late(last: Option<SystemTime>) -> ToolError {
    let known = match last.and_then(time_text::format) {
        Some(last) => format!("they are known to have every row only up to {last}; name that time"),
        None => "they lack rows of another master, of unknown times; use --before".into(),
    };
    ToolError::Impossible(format!(
        "the files do not reach that time: {known}, leave out --to-time to take all that they have, or use a later backup"
    ))
}

fn too_early(earliest: Option<SystemTime>) -> ToolError {
    let known = earliest
        .and_then(time_text::format)
        .map_or("it has no rows".into(), |first| format!("it is known from {first} on"));
    ToolError::Impossible(format!(
        "the log does not reach back to that time: {known}; use --before, or an older backup"
    ))
}
