//! The files that this node's own recovery can do without.

use std::time::UNIX_EPOCH;

use itertools::Itertools;
use tracing::{info, warn};

use super::{Directory, FileError, FileKind, Signature};
use crate::proto::Vclock;

/// An xlog from before the oldest snapshot. Only a replica can need it.
#[derive(Debug, Clone)]
pub struct Spare {
    pub signature: Signature,
    /// The position after its last row.
    pub end: Vclock,
    pub size: u64,
    /// The Unix time of its last row.
    pub written_at: u64,
}

pub fn remove_old_snapshots(directory: &Directory, kept: usize) -> Result<(), FileError> {
    let snapshots = directory.list(FileKind::Snapshot)?;
    let old = &snapshots[..snapshots.len().saturating_sub(kept)];
    if !old.is_empty() {
        // The newest may have got its name from a checkpoint that then failed to sync it.
        directory.sync()?;
    }
    old.iter().try_for_each(|snapshot| remove(directory, FileKind::Snapshot, *snapshot))
}

pub fn remove(directory: &Directory, kind: FileKind, file: Signature) -> Result<(), FileError> {
    directory.remove(kind, file)?;
    info!("removed {}", directory.file(kind, file).display());
    Ok(())
}

/// Each spare xlog with the one after it. Oldest first, which is the order in which they must go for a
/// crash to leave no gap.
fn list_spares(directory: &Directory) -> Result<Vec<(Signature, Signature)>, FileError> {
    let oldest_snapshot = directory.list(FileKind::Snapshot)?.first().copied();
    let pairs = directory.list(FileKind::Xlog)?.into_iter().tuple_windows();
    Ok(pairs.take_while(|(_, next)| Some(*next) <= oldest_snapshot).collect())
}

/// Gives the oldest first. This opens each of them.
pub fn spare_xlogs(directory: &Directory) -> Result<Vec<Spare>, FileError> {
    let spare = |(signature, next)| {
        let file = directory.metadata(&directory.file(FileKind::Xlog, signature))?;
        let age = file.modified.duration_since(UNIX_EPOCH);
        Ok(Spare {
            signature,
            end: directory.vclock_of(FileKind::Xlog, next)?,
            size: file.len,
            written_at: age.unwrap_or_default().as_secs(),
        })
    };
    let spares = list_spares(directory)?.into_iter().map(spare);
    // Another thread may be making room.
    spares.filter(|spare| !spare.as_ref().is_err_and(FileError::is_not_found)).collect()
}

/// Runs `write`, and again for as long as the disk is full and spare xlogs can make room. Each time
/// twice as many go, so that a large write is not repeated for every file.
pub fn with_room<T>(
    directory: &Directory,
    mut write: impl FnMut() -> Result<T, FileError>,
) -> Result<T, FileError> {
    let mut count = 1usize;
    loop {
        let failure = match write() {
            Err(failure) if failure.is_disk_full() => failure,
            outcome => return outcome,
        };
        let spares = list_spares(directory).unwrap_or_default();
        let removed = spares
            .into_iter()
            .take(count)
            .take_while(|(spare, _)| directory.remove(FileKind::Xlog, *spare).is_ok());
        let report = |(spare, _)| {
            warn!(
                "the disk is full: gave up {}, which was kept only for replicas; one that needs it must join again",
                directory.file(FileKind::Xlog, spare).display()
            )
        };
        if removed.map(report).count() == 0 {
            return Err(failure);
        }
        count = count.saturating_mul(2);
    }
}

/// The bytes of the xlogs since the newest snapshot.
pub fn unsnapshotted_size(directory: &Directory) -> Result<u64, FileError> {
    let newest = directory.list(FileKind::Snapshot)?.pop();
    let later = directory.list(FileKind::Xlog)?.into_iter().filter(|xlog| Some(*xlog) >= newest);
    let files =
        later.filter_map(|xlog| directory.metadata(&directory.file(FileKind::Xlog, xlog)).ok());
    Ok(files.map(|file| file.len).sum())
}
