//! Rebuilding the database from a snapshot and the xlogs after it. [`table`] has the rules.

mod aftermath;
mod base;
mod completion;
mod scan;
mod standby;
mod table;

use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{iter, mem};

use itertools::Itertools;
use tracing::info;

use super::backup_mark::BackupMark;
use super::meta::Meta;
use super::reader::FileReader;
use super::{Directory, FileError, FileKind, Signature, manifest};
use crate::proto::{Error, ForkPoint, Header, InstanceUuid, ReplicaId, Rows, Vclock};
use crate::storage::progress::{Progress, Unit};
use crate::storage::workers::read_ahead;
use crate::storage::{Backlog, Database, Visibility};
use base::Base;
use scan::{Scan, Trail};
use table::{Action, Finding, Findings};

pub use aftermath::Loss;
pub(super) use completion::{complete_log, lacking_tail};
pub use standby::stand_by;
pub use table::Options;

/// Blocks pass between threads in groups of this many bytes, since each hand-over may cost a wake-up.
const GROUP_SIZE: usize = 1 << 20;

pub struct Recovered {
    pub instance: InstanceUuid,
    pub database: Database,
    pub loss: Option<Loss>,
}

pub fn recover(
    directory: &Directory,
    options: Options,
    cancel: &AtomicBool,
) -> Result<Recovered, FileError> {
    let mut recovery = Recovery::load(directory, options, cancel)?;
    let xlogs = recovery.usable_xlogs()?;
    match recovery.replay_from_snapshot(&xlogs, false) {
        // What is wrong with older xlogs matters only because of this.
        Err(FileError::Gap { .. }) if !recovery.passed_over.is_empty() => {
            Err(recovery.passed_over.remove(0).1)
        }
        replayed => replayed.and_then(|()| recovery.conclude()),
    }
}

struct Recovery<'a> {
    directory: &'a Directory,
    instance: InstanceUuid,
    cancel: &'a AtomicBool,
    findings: Findings,
    /// The one that was loaded.
    snapshot: Signature,
    is_snapshot_salvaged: bool,
    /// The backup that it is from.
    backup: Option<BackupMark>,
    /// The damaged snapshots after it, newest first.
    passed_over: Vec<(Signature, FileError)>,
    database: Database,
    trail: Trail,
    /// A standby goes on reading here.
    last_xlog: Option<FileReader>,
    /// That pays only for long runs, and a row that fails in one can no longer be skipped.
    sorts_runs: bool,
}

impl<'a> Recovery<'a> {
    fn load(
        directory: &'a Directory,
        options: Options,
        cancel: &'a AtomicBool,
    ) -> Result<Self, FileError> {
        let mut findings = Findings::new(options);
        let Base { mut database, meta, passed_over, is_salvaged } =
            base::load(directory, &mut findings, cancel)?;
        database.set_version_rules(options.versions);
        // The rows of a damaged snapshot may be in no peer's log, and its local ones are in none.
        findings.options.has_peers &= passed_over.is_empty();
        Ok(Self {
            directory,
            instance: meta.instance,
            cancel,
            findings,
            snapshot: Signature::from(&meta.vclock),
            is_snapshot_salvaged: is_salvaged,
            backup: meta.backup,
            passed_over,
            database,
            trail: Trail { vclock: meta.vclock, stamps: meta.stamps },
            last_xlog: None,
            sorts_runs: !options.force,
        })
    }

    fn conclude(mut self) -> Result<Recovered, FileError> {
        if let Err(flaw) = self.check_backup() {
            self.findings.meet(Finding::IncompleteBackup, flaw)?;
        }
        for (signature, damage) in mem::take(&mut self.passed_over) {
            if Signature::from(self.vclock()) >= signature {
                self.findings.meet(Finding::SnapshotWithStandIn, damage)?;
            } else {
                self.findings.meet(Finding::SnapshotWithoutStandIn, damage)?;
                let held = self.directory.vclock_of(FileKind::Snapshot, signature);
                if let Ok(held) = &held {
                    self.skip_to(held);
                }
            }
            // Counted as a checkpoint, it would get the good one removed.
            self.directory
                .shelve(&self.directory.file(FileKind::Snapshot, signature), "corrupted")?;
        }
        if let Some(backup) = self.backup.take().filter(|mark| !self.vclock().reaches(&mark.end)) {
            self.skip_to(&backup.end);
        }
        self.database.settle();
        self.database.set_stamps(&self.trail.stamps);
        self.record_salvage()?;
        manifest::remove(self.directory)?;
        Ok(Recovered {
            instance: self.instance,
            loss: self.outstanding_loss()?,
            database: self.database,
        })
    }

    fn check_backup(&self) -> Result<(), FileError> {
        let check = |mark: &BackupMark| mark.check_end(self.directory.path(), self.vclock());
        self.backup.as_ref().map_or(Ok(()), check)
    }

    fn vclock(&self) -> &Vclock {
        self.database.vclock(Visibility::Latest)
    }

    /// Counts the LSNs up to `position` as used, though their rows are lost.
    fn skip_to(&mut self, position: &Vclock) {
        for origin in
            ReplicaId::members().filter(|id| position.get(*id) > self.trail.vclock.get(*id))
        {
            self.findings.fork_at(ForkPoint { origin, lsn: self.trail.vclock.get(origin).next() });
        }
        self.database.skip_to(position);
        self.trail.vclock.merge(position);
    }

    fn usable_xlogs(&mut self) -> Result<Vec<Signature>, FileError> {
        let xlogs = self.directory.list(FileKind::Xlog)?;
        let mut usable = Vec::new();
        for xlog in &xlogs {
            let path = self.directory.file(FileKind::Xlog, *xlog);
            let (finding, problem) = match self.directory.meta(FileKind::Xlog, *xlog) {
                Ok(meta) if meta.instance == self.instance => {
                    usable.push(*xlog);
                    continue;
                }
                Ok(Meta { instance: found, .. }) => (
                    Finding::ForeignXlog,
                    FileError::ForeignFile { path: path.clone(), found, expected: self.instance },
                ),
                Err(problem @ FileError::Header { .. })
                    if xlogs.last() == Some(xlog) && is_unwritten(self.directory, &path) =>
                {
                    (Finding::EmptyLastXlog, problem)
                }
                Err(problem @ FileError::Header { .. }) => (Finding::BadHeader, problem),
                Err(error) => return Err(error),
            };
            match self.findings.meet(finding, problem)? {
                Action::GoOn => self.directory.remove(FileKind::Xlog, *xlog)?,
                _ => self.directory.shelve(&path, "corrupted")?,
            }
        }
        Ok(usable)
    }

    fn replay_from_snapshot(
        &mut self,
        xlogs: &[Signature],
        is_live: bool,
    ) -> Result<(), FileError> {
        let first = xlogs.partition_point(|xlog| *xlog <= self.snapshot).saturating_sub(1);
        let size = |xlog: &Signature| {
            Some(self.directory.metadata(&self.directory.file(FileKind::Xlog, *xlog)).ok()?.len)
        };
        let mut progress = Progress::new(
            "replaying the xlogs",
            Unit::Bytes,
            Some(xlogs[first..].iter().filter_map(size).sum()),
        );
        for (position, xlog) in xlogs.iter().enumerate().skip(first) {
            let reader = self.directory.open(FileKind::Xlog, *xlog)?;
            let (path, start) = (reader.path.clone(), &reader.meta.vclock);
            if !self.vclock().reaches(start) {
                let (finding, end) = self.survey(&xlogs[position..]);
                let gap = FileError::Gap { path, source: Error::gap(self.vclock(), start) };
                if self.findings.meet(finding, gap)? == Action::Refetch {
                    return self.set_aside(&xlogs[position..], end);
                }
                self.skip_to(start);
            }
            info!("replaying {}", reader.path.display());
            let before = progress.done();
            self.replay(reader, is_live, |offset| progress.reach(before + offset))?;
        }
        Ok(())
    }

    /// What kind of gap comes before `later`, and where they end.
    fn survey(&self, later: &[Signature]) -> (Finding, Vclock) {
        let (mut trail, mut finding) = (Trail::default(), Finding::GapAtEnd);
        let mut read = |xlog: &Signature| {
            let mut reader = self.directory.open(FileKind::Xlog, *xlog).ok()?;
            trail.vclock.merge(&reader.meta.vclock);
            let mut scan = Scan::new(&mut reader, &mut trail, Findings::default(), false);
            while let Some((_, rows)) = scan.next_block().ok()? {
                rows.iter().all(|row| !row.header.is_local).then_some(())?;
                finding = Finding::GapBeforeReplicatedRows;
            }
            Some(())
        };
        let is_replaceable = self.findings.options.has_peers
            && self.check_backup().is_ok()
            && later.iter().all(|xlog| read(xlog).is_some());
        (if is_replaceable { finding } else { Finding::Gap }, trail.vclock)
    }

    fn replay(
        &mut self,
        mut reader: FileReader,
        is_live: bool,
        mut reach: impl FnMut(u64),
    ) -> Result<(), FileError> {
        let (path, dialect, size) = (reader.path.clone(), reader.meta.dialect(), reader.end());
        let Self { database, cancel, findings, trail, sorts_runs, .. } = self;
        let mut scan = Scan::new(&mut reader, trail, Findings::new(findings.options), is_live);
        let mut backlog = Backlog::default();
        let bad_row = |(offset, source)| FileError::Row { path: path.clone(), offset, source };
        let mut apply = |offset, rows: Rows| {
            let statements = rows.statements();
            // A row in a backlog cannot be undone.
            let is_deferred = *sorts_runs
                && database.limbo().is_empty()
                && database.defer((&statements, dialect), offset, &mut backlog);
            if !is_deferred || backlog.is_full() {
                database.flush(&mut backlog).map_err(bad_row)?;
            }
            if !is_deferred {
                database.replay(&statements, dialect, |&Header { origin, lsn, .. }, source| {
                    match source.code {
                        code if code.is_beyond_lycosa() => findings.meet(
                            Finding::UnsupportedRow,
                            FileError::Unloadable { path: path.clone(), source },
                        ),
                        _ => findings.meet(Finding::BadRow, bad_row((offset, source))),
                    }?;
                    (origin != ReplicaId::LOCAL)
                        .then(|| findings.fork_at(ForkPoint { origin, lsn }));
                    Ok(())
                })?;
                database.settle();
            }
            Ok(())
        };
        let blocks = iter::from_fn(|| scan.next_block().transpose()).fuse();
        let groups = blocks.take_while_inclusive(Result::is_ok).batching(|blocks| {
            let mut size = 0;
            let group = blocks.take_while_inclusive(|block| {
                size += block.as_ref().map_or(0, |(_, rows)| rows.size().max(1));
                size < GROUP_SIZE
            });
            Some(group.collect_vec()).filter(|group| !group.is_empty())
        });
        let replayed = read_ahead("recovery", size, groups, |group| {
            if cancel.load(Ordering::Relaxed) {
                return Err(FileError::Cancelled);
            }
            let end = group.iter().flatten().next_back().map(|(offset, _)| *offset);
            group
                .into_iter()
                .try_for_each(|block| block.and_then(|(offset, rows)| apply(offset, rows)))?;
            if let Some(end) = end {
                reach(end);
            }
            Ok(())
        });
        replayed.map_err(FileError::io("start a thread to read", &path))??;
        database.flush(&mut backlog).map_err(bad_row)?;
        let Scan { findings: scanned, was_damaged, .. } = scan;
        findings.absorb(scanned);
        // The next xlog will take this name, and must not destroy what might yet be salvaged.
        if was_damaged && *self.vclock() == reader.meta.vclock {
            self.directory.shelve(&path, "corrupted")?;
        }
        self.last_xlog = Some(reader);
        Ok(())
    }
}

/// Whether a file has only zeros, or the start of a header and then only zeros.
pub(super) fn is_unwritten(directory: &Directory, path: &Path) -> bool {
    let Ok(file) = directory.disk().open(path) else { return false };
    let mut bytes = std::io::BufReader::new(file.reader()).bytes().map(|byte| byte.unwrap_or(0xff));
    let text: Vec<u8> = bytes.by_ref().take_while(|byte| *byte != 0).take(Meta::MAX_LEN).collect();
    let is_start =
        text.is_ascii() && text.iter().zip(b"XLOG\n").all(|(found, expected)| found == expected);
    is_start && !text.windows(2).any(|pair| pair == b"\n\n") && bytes.all(|byte| byte == 0)
}
