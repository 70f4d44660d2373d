//! Completing the last xlog from `wal.redo`, after a crash or a power cut.

use std::iter;

use tracing::{info, warn};

use super::aftermath::mark_loss;
use crate::planted::Bug;
use crate::proto::{Rows, Vclock};
use crate::storage::files::block::{BlockHeader, HEADER_LEN};
use crate::storage::files::reader::{FileReader, Next};
use crate::storage::files::redo::{self, Extent};
use crate::storage::files::{Directory, FileError, FileKind};

/// How the redo file's blocks stand to the xlog that they name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fit {
    /// The log has gone on past them, or they are another node's.
    Obsolete,
    /// The newest xlog has them, though maybe only in the page cache.
    Present,
    /// A power cut has left them out of the newest xlog, or torn them.
    Lacking,
    /// The xlog has been cut or deleted by hand, or another program has gone on without them.
    Orphaned,
}

/// The whole blocks at the start of `bytes`, with their headers.
fn blocks(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let header = BlockHeader::decode(bytes)?;
        let block = bytes.split_off(..HEADER_LEN + header.payload_len)?;
        header.matches(&block[HEADER_LEN..]).then_some(block)
    })
}

/// The last row of each origin in `tail`.
fn reach(tail: &Extent) -> Vclock {
    let mut reach = Vclock::default();
    for rows in blocks(&tail.bytes).flat_map(|block| Rows::of_block(block[HEADER_LEN..].to_vec())) {
        rows.iter().for_each(|row| reach.set(row.header.origin, row.header.lsn));
    }
    reach
}

/// Whether the xlog is another than the one that `tail` was written to: its blocks lie elsewhere, as in a
/// backup's copy, or a whole one differs.
fn is_another(directory: &Directory, tail: &Extent) -> Result<bool, FileError> {
    let path = directory.file(FileKind::Xlog, tail.xlog);
    let mut reader = match FileReader::open(&*directory.disk(), path, FileKind::Xlog, tail.xlog) {
        Err(FileError::Header { .. }) => return Ok(false),
        opened => opened?,
    };
    while reader.offset() < tail.offset {
        match reader.next_packed()? {
            Next::Block(_) => {}
            Next::Sealed => return Ok(true),
            // Damage is for recovery to report.
            _ => return Ok(false),
        }
    }
    if reader.offset() > tail.offset {
        return Ok(true);
    }
    for ours in blocks(&tail.bytes) {
        match reader.next_packed()? {
            Next::Block(found) if found.header.matches(&found.payload) => {
                if found.payload != ours[HEADER_LEN..] {
                    return Ok(true);
                }
            }
            _ => break,
        }
    }
    Ok(false)
}

fn fit(directory: &Directory, tail: &Extent) -> Result<Fit, FileError> {
    // Snapshots that cannot be read now may be mended, and the rows are needed then.
    let owner = directory.owner().or_else(|failure| {
        let xlog = directory.meta(FileKind::Xlog, tail.xlog);
        xlog.map(|meta| Some(meta.instance)).map_err(|_| failure)
    })?;
    if owner != Some(tail.instance) {
        return Ok(Fit::Obsolete);
    }
    let path = directory.file(FileKind::Xlog, tail.xlog);
    let Some(len) =
        directory.metadata(&path).ok().and_then(|file| file.len.checked_sub(tail.offset))
    else {
        let snapshot = directory.list(FileKind::Snapshot)?.pop();
        let held = snapshot.and_then(|newest| directory.vclock_of(FileKind::Snapshot, newest).ok());
        let is_held = held.is_some_and(|held| held.reaches(&reach(tail)));
        return Ok(if is_held { Fit::Obsolete } else { Fit::Orphaned });
    };
    let mut found = vec![0; tail.bytes.len().min(len as usize)];
    directory
        .disk()
        .open(&path)
        .and_then(|file| file.read_exact_at(&mut found, tail.offset))
        .map_err(FileError::io("read", &path))?;
    let is_newest = directory.list(FileKind::Xlog)?.pop() == Some(tail.xlog);
    Ok(match (found == tail.bytes, is_newest) {
        (true, true) => Fit::Present,
        (true, false) => Fit::Obsolete,
        (false, true) if !is_another(directory, tail)? => Fit::Lacking,
        (false, _) => Fit::Orphaned,
    })
}

/// What a reader that may change nothing must lay over the newest xlog.
pub fn lacking_tail(directory: &Directory) -> Result<Option<Extent>, FileError> {
    let Some(tail) = redo::read(directory)? else { return Ok(None) };
    Ok((fit(directory, &tail)? == Fit::Lacking).then_some(tail))
}

/// Leaves a locked directory with no redo file, and with xlogs that need none.
pub fn complete_log(directory: &Directory) -> Result<(), FileError> {
    let mut disk = directory.disk();
    let Some(tail) = redo::read(directory)? else { return redo::remove(directory, &mut *disk) };
    let path = directory.file(FileKind::Xlog, tail.xlog);
    match fit(directory, &tail)? {
        Fit::Obsolete => {}
        _ if Bug::IgnoreRedoFile.is_planted() => {}
        fit @ (Fit::Present | Fit::Lacking) => {
            let file = disk.open_to_write(&path).map_err(FileError::io("open", &path))?;
            // Even if they are there: after a failed sync, the page cache has what the disk has not.
            match disk
                .write_all(&file, &tail.bytes, tail.offset)
                .map_err(FileError::io("write", &path))
            {
                Err(failure) if fit == Fit::Present && failure.is_disk_full() => {}
                written => written?,
            }
            disk.sync(&file).map_err(FileError::io("sync", &path))?;
            if fit == Fit::Lacking {
                info!("completed {} from {}", path.display(), redo::NAME);
            }
        }
        Fit::Orphaned => {
            let (redo, reach) = (directory.path().join(redo::NAME), reach(&tail));
            warn!(
                "{} has rows up to {reach} that no longer fit {}, and is set aside",
                redo.display(),
                path.display()
            );
            mark_loss(directory, tail.instance, reach)?;
            return directory.shelve(&redo, "aside");
        }
    }
    redo::remove(directory, &mut *disk)
}
