//! Rebuilding the database from the newest snapshot and the xlogs after it.
//!
//! | Found in the xlogs | Normally | With `force_recovery` |
//! |---|---|---|
//! | No end marker | go on | go on |
//! | A cut block, zeros or an unfinished transaction at a file's end | drop it | drop it |
//! | A last file of zero length | remove it | remove it |
//! | Missing rows, none after them, and peers to ask | wait for them | wait for them |
//! | Missing rows, only replicated ones after them, and peers to ask | wait for all | skip their LSNs |
//! | Missing rows otherwise | stop | skip their LSNs |
//! | A bad block | stop | go on at the next good one |
//! | A row that cannot be applied | stop | skip it |
//! | A row that lycosa does not support | stop | stop |
//! | A bad header, or another instance's file | stop | set the file aside |
//!
//! A dropped tail loses nothing unnoticed: if rows followed it, the next file's header shows a gap.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, iter};

use itertools::Itertools;
use tracing::{info, warn};

use super::directory::{create_atomically, with_suffix};
use super::meta::Meta;
use super::reader::{Beyond, FileReader, Next};
use super::{Directory, FileError, FileKind, Signature, snapshot};
use crate::proto::{Code, Error, InstanceUuid, Rows, Vclock};
use crate::storage::disk::{Disk, Plain};
use crate::storage::workers::read_ahead;
use crate::storage::{Backlog, Database, Undecided, Visibility};

/// Blocks pass between threads in groups of this many bytes, since each hand-over may cost a wake-up.
const GROUP_SIZE: usize = 1 << 20;

#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    pub force: bool,
    /// Rows that are missing at the end of the log may come back by replication.
    pub has_peers: bool,
}

pub struct Recovered {
    pub database: Database,
    pub loss: Option<Loss>,
}

/// Proof that the log once went further than it does now.
#[derive(Debug, Clone)]
pub struct Loss {
    pub reached: Vclock,
    /// Deleting this file accepts the loss.
    pub marker: PathBuf,
}

pub fn recover(
    directory: &Directory,
    options: Options,
    cancel: &AtomicBool,
) -> Result<Recovered, FileError> {
    let newest = directory.list(FileKind::Snapshot)?.pop();
    let snapshot =
        newest.ok_or_else(|| FileError::NoSnapshot { path: directory.path().to_owned() })?;
    let reader = directory.open(FileKind::Snapshot, snapshot)?;
    let (instance, is_ours) = (reader.meta.instance, reader.meta.is_ours);
    info!(vclock = %reader.meta.vclock, "loading {}", reader.path.display());
    let database = snapshot::load(reader, cancel)?;
    // Tarantool's snapshots leave vinyl tuples out, and its xlogs have only the newest.
    if let Some(space) = database.vinyl_space()
        && !is_ours
        && !directory.has_empty_vinyl()?
    {
        return Err(FileError::Vinyl {
            path: directory.path().to_owned(),
            space: space.to_owned(),
        });
    }
    let mut recovery = Recovery {
        database,
        undecided: Undecided::default(),
        directory,
        instance,
        options,
        cancel,
    };

    let xlogs = recovery.usable_xlogs()?;
    let first = xlogs.partition_point(|xlog| *xlog <= snapshot).saturating_sub(1);
    recovery.replay_xlogs(&xlogs[first..])?;
    // As in Tarantool, a synchronous transaction that the log leaves undecided stands.
    recovery.database.settle();
    Ok(Recovered { loss: recovery.outstanding_loss()?, database: recovery.database })
}

struct Recovery<'a> {
    directory: &'a Directory,
    instance: InstanceUuid,
    options: Options,
    cancel: &'a AtomicBool,
    database: Database,
    undecided: Undecided,
}

/// Reports what `force_recovery` goes past, and fails without it.
fn tolerate(options: Options, problem: FileError) -> Result<(), FileError> {
    if !options.force {
        return Err(problem);
    }
    warn!("force_recovery goes past this, and data may be lost: {}", problem.cause());
    Ok(())
}

impl Recovery<'_> {
    fn vclock(&self) -> &Vclock {
        self.database.vclock(Visibility::Latest)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<(), FileError> {
        if self.directory.is_locked() {
            Plain.rename(from, to).map_err(FileError::io("rename", from))
        } else {
            Ok(())
        }
    }

    fn usable_xlogs(&self) -> Result<Vec<Signature>, FileError> {
        let xlogs = self.directory.list(FileKind::Xlog)?;
        let mut usable = Vec::new();
        for xlog in &xlogs {
            let path = self.directory.file(FileKind::Xlog, *xlog);
            let problem = match self.directory.meta(FileKind::Xlog, *xlog) {
                Ok(meta) if meta.instance == self.instance => {
                    usable.push(*xlog);
                    continue;
                }
                Ok(meta) => FileError::ForeignFile {
                    path: path.clone(),
                    found: meta.instance,
                    expected: self.instance,
                },
                Err(_)
                    if xlogs.last() == Some(xlog)
                        && fs::metadata(&path).is_ok_and(|file| file.len() == 0) =>
                {
                    warn!("removing {}, which is empty", path.display());
                    self.directory.remove(FileKind::Xlog, *xlog)?;
                    continue;
                }
                Err(problem @ FileError::Header { .. }) => problem,
                Err(error) => return Err(error),
            };
            tolerate(self.options, problem)?;
            self.rename(&path, &with_suffix(&path, "corrupted"))?;
        }
        Ok(usable)
    }

    fn replay_xlogs(&mut self, xlogs: &[Signature]) -> Result<(), FileError> {
        for (position, xlog) in xlogs.iter().enumerate() {
            let reader = self.directory.open(FileKind::Xlog, *xlog)?;
            let (path, start) = (reader.path.clone(), reader.meta.vclock.clone());
            if !self.vclock().reaches(&start) {
                let gap = Error::gap(self.vclock(), &start);
                if let Some(end) = self.refetchable_end(&start, &xlogs[position..]) {
                    warn!("{gap}: the peers will be asked for every row after {}", self.vclock());
                    return self.set_aside(&xlogs[position..], end);
                }
                tolerate(self.options, FileError::Gap { path: path.clone(), source: gap })?;
                warn!(
                    "the missing rows will never be fetched, so this node may differ from its peers for good"
                );
                self.database.skip_to(&start);
            }
            let was_damaged = self.replay(reader)?;
            // The next xlog will take this name, and must not destroy what might yet be salvaged.
            if was_damaged && Signature::from(self.vclock()) == *xlog {
                self.rename(&path, &with_suffix(&path, "corrupted"))?;
            }
        }
        Ok(())
    }

    /// Where `later`, the xlogs from `start` on, end, if peers can send all their rows again.
    fn refetchable_end(&self, start: &Vclock, later: &[Signature]) -> Option<Vclock> {
        let mut end = Some(start.clone()).filter(|_| self.options.has_peers)?;
        for xlog in later {
            let mut reader = self.directory.open(FileKind::Xlog, *xlog).ok()?;
            end.merge(&reader.meta.vclock);
            while let Some((_, rows)) =
                next_block(&mut reader, Options::default(), &mut false).ok()?
            {
                // To force recovery is to ask for what is here, and local rows are nowhere else.
                if self.options.force || rows.iter().any(|row| row.header.is_local) {
                    return None;
                }
                rows.iter().for_each(|row| end.set(row.header.origin, row.header.lsn));
            }
        }
        Some(end)
    }

    /// The marker comes first, so that a crash in between cannot hide how far the log went.
    fn set_aside(&self, xlogs: &[Signature], end: Vclock) -> Result<(), FileError> {
        let (marker, header) = (
            self.directory.file(FileKind::LossMarker, Signature::from(&end)),
            Meta::new(self.instance, end, None),
        );
        create_atomically(&mut Plain, &marker, |disk, file| {
            disk.write_all(file, &header.encode(FileKind::LossMarker), 0)
        })?;
        for xlog in xlogs.iter().rev() {
            let mut reader = self.directory.open(FileKind::Xlog, *xlog)?;
            match reader.next()? {
                Next::Block(_) => self.rename(&reader.path, &with_suffix(&reader.path, "aside"))?,
                _ => self.directory.remove(FileKind::Xlog, *xlog)?,
            }
        }
        Ok(())
    }

    /// Returns whether `force_recovery` had to pass a bad block.
    fn replay(&mut self, mut reader: FileReader) -> Result<bool, FileError> {
        let (path, dialect, options) =
            (reader.path.clone(), reader.meta.writer.into(), self.options);
        info!("replaying {}", path.display());
        let (mut was_damaged, mut backlog) = (false, Backlog::default());
        let Self { database, undecided, cancel, .. } = self;
        let bad_row = |(offset, source)| FileError::Row { path: path.clone(), offset, source };
        let mut apply = |offset, rows: Rows| {
            let statements = rows.statements();
            // A row that fails in a backlog can no longer be skipped, nor one that is there be undone.
            let is_deferred = !options.force
                && undecided.is_empty()
                && database.defer(&statements, offset, &mut backlog);
            if !is_deferred || backlog.is_full() {
                database.flush(&mut backlog).map_err(bad_row)?;
            }
            if !is_deferred {
                database.replay(&statements, dialect, undecided, |source| match source.code {
                    // Nothing is wrong with such a row, so skipping it would salvage nothing.
                    Code::UNSUPPORTED => Err(FileError::Unloadable { path: path.clone(), source }),
                    _ => tolerate(options, bad_row((offset, source))),
                })?;
                database.settle_before(undecided);
            }
            Ok(())
        };
        let blocks =
            iter::from_fn(|| next_block(&mut reader, options, &mut was_damaged).transpose());
        let groups = blocks.take_while_inclusive(Result::is_ok).batching(|blocks| {
            let mut size = 0;
            let group = blocks.take_while_inclusive(|block| {
                size += block.as_ref().map_or(0, |(_, rows)| rows.size().max(1));
                size < GROUP_SIZE
            });
            Some(group.collect_vec()).filter(|group| !group.is_empty())
        });
        let replayed =
            read_ahead("recovery", groups, |group| match cancel.load(Ordering::Relaxed) {
                true => Err(FileError::Cancelled),
                false => group
                    .into_iter()
                    .try_for_each(|block| block.and_then(|(offset, rows)| apply(offset, rows))),
            });
        replayed.map_err(FileError::io("start a thread to read", &path))??;
        database.flush(&mut backlog).map_err(bad_row)?;
        Ok(was_damaged)
    }

    /// Only this node's own rows can be waited for; markers that it has passed are removed.
    fn outstanding_loss(&self) -> Result<Option<Loss>, FileError> {
        let own = self.database.own_id(Visibility::Latest);
        let mut loss = None;
        for marker in self.directory.list(FileKind::LossMarker)? {
            let reached = self.directory.vclock_of(FileKind::LossMarker, marker)?;
            if own.is_some_and(|own| reached.get(own) > self.vclock().get(own)) {
                loss = Some(Loss {
                    reached,
                    marker: self.directory.file(FileKind::LossMarker, marker),
                });
            } else {
                self.directory.remove(FileKind::LossMarker, marker)?;
            }
        }
        Ok(loss)
    }
}

/// The rows of the next block with its offset, by the table above.
fn next_block(
    reader: &mut FileReader,
    options: Options,
    was_damaged: &mut bool,
) -> Result<Option<(u64, Rows)>, FileError> {
    loop {
        let offset = reader.offset();
        let (problem, is_cut) = match reader.next()? {
            Next::Block(rows) => return Ok(Some((offset, rows))),
            Next::Sealed | Next::End => {
                if reader.has_unfinished_transaction() {
                    warn!(
                        "dropping an unfinished transaction at the end of {}",
                        reader.path.display()
                    );
                }
                return Ok(None);
            }
            Next::Cut => ("a block's length runs past the end of the file", true),
            Next::Damaged(problem) => (problem, false),
        };
        let beyond = reader.skip_bad_block()?;
        if beyond == Beyond::Zeros || is_cut && beyond == Beyond::Nothing {
            warn!("dropping a torn write at byte {offset}, the end of {}", reader.path.display());
            return Ok(None);
        }
        tolerate(options, FileError::Damaged { path: reader.path.clone(), offset, problem })?;
        *was_damaged = true;
        if beyond != Beyond::Block {
            return Ok(None);
        }
    }
}
