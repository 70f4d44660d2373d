//! Copying a node's data while it runs.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use super::{ToolError, check_unused, create_directory, read_transactions};
use crate::proto::{InstanceUuid, Vclock};
use crate::storage::ReadView;
use crate::storage::disk::Disk;
use crate::storage::files::directory::create_atomically;
use crate::storage::files::reader::FileReader;
use crate::storage::files::{Directory, FileError, FileKind, snapshot};

/// How often the files are listed again if the node collects one before it is open.
const MAX_LISTINGS: usize = 5;
const COPY_SIZE: usize = 1 << 20;

/// Copies every snapshot, and the xlogs up to their last whole block. Returns the position of the copy.
pub fn copy_files(source: &Path, out: &Path) -> Result<Vclock, ToolError> {
    check_unused(out)?;
    let source = Directory::peek(source)?;
    let mut opened = std::iter::repeat_with(|| open_all(&source)).take(MAX_LISTINGS);
    let files = opened
        .find(|files| !files.as_ref().is_err_and(FileError::is_not_found))
        .unwrap_or_else(|| open_all(&source))?;
    if !files.iter().any(|(kind, _)| *kind == FileKind::Snapshot) {
        return Err(ToolError::Impossible(format!(
            "{} has no snapshot; name the data directory of a node that has started",
            source.path().display()
        )));
    }
    let (out, mut position) = (create_directory(out)?, Vclock::default());
    for (kind, mut reader) in files {
        position.merge(&reader.meta.vclock);
        reader.read_to_end()?;
        // Each block is checked on the way, since a backup that cannot be read is worse than none.
        read_transactions(&mut reader, |statements, _| {
            let headers = statements
                .iter()
                .map(|statement| statement.row.header)
                .filter(|_| kind == FileKind::Xlog);
            headers.for_each(|header| {
                position.set(header.origin, header.lsn.max(position.get(header.origin)))
            });
            Ok(())
        })?;
        let (path, len) = (out.file(kind, (&reader.meta.vclock).into()), reader.whole_len());
        create_atomically(&mut *out.disk(), &path, |disk, copy| {
            copy_start(reader.file(), len, disk, copy)
        })?;
    }
    Ok(position)
}

/// An open file can still be read after the node has collected it. The snapshots are copied last, so a
/// backup that is cut short is refused by recovery instead of passing for an earlier one.
fn open_all(source: &Directory) -> Result<Vec<(FileKind, FileReader)>, FileError> {
    let mut files = Vec::new();
    for kind in [FileKind::Snapshot, FileKind::Xlog] {
        for signature in source.list(kind)? {
            files.push((kind, source.open(kind, signature)?));
        }
    }
    files.sort_by_key(|(kind, reader)| {
        (*kind == FileKind::Snapshot, reader.meta.vclock.signature())
    });
    Ok(files)
}

fn copy_start(from: &File, len: u64, disk: &mut dyn Disk, to: &File) -> io::Result<()> {
    let mut buffer = vec![0; COPY_SIZE];
    (0..len).step_by(COPY_SIZE).try_for_each(|offset| {
        let part = &mut buffer[..COPY_SIZE.min((len - offset) as usize)];
        from.read_exact_at(part, offset)?;
        disk.write_all(to, part, offset)
    })
}

/// For data that has been fetched over a socket.
pub fn write_view(instance: InstanceUuid, view: &ReadView, out: &Path) -> Result<(), ToolError> {
    Ok(snapshot::write(&create_directory(out)?, instance, view, &AtomicBool::new(false))
        .map(drop)?)
}
