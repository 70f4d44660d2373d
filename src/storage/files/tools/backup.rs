//! Copying a node's data while it runs.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use super::source::Source;
use super::{Ending, ToolError, check_unused, create_directory, manifest, read_transactions};
use crate::proto::{Error, Header, InstanceUuid, Vclock};
use crate::storage::ReadView;
use crate::storage::disk::Disk;
use crate::storage::files::directory::create_atomically;
use crate::storage::files::reader::FileReader;
use crate::storage::files::{Directory, FileError, FileKind, snapshot};

const COPY_SIZE: usize = 1 << 20;

/// Copies every snapshot, and the xlogs up to their last whole block. Returns the position of the copy.
pub fn copy_files(source: &Path, out: &Path) -> Result<Vclock, ToolError> {
    check_unused(out)?;
    let (Source { snapshots, xlogs, .. }, out) = (Source::open(source)?, create_directory(out)?);
    let newest = snapshots.last().expect("a source has one");
    let mut position = newest.read()?.meta.vclock;
    for xlog in &xlogs {
        let reader = xlog.read()?;
        if !position.reaches(&reader.meta.vclock) {
            return Err(FileError::Gap {
                source: Error::gap(&position, &reader.meta.vclock),
                path: reader.path,
            }
            .into());
        }
        position.merge(&reader.meta.vclock);
        copy(reader, FileKind::Xlog, &out, |header| {
            position.set(header.origin, header.lsn.max(position.get(header.origin)))
        })?;
    }
    // Last, so that a backup that is cut short is refused by recovery instead of passing for an earlier one.
    snapshots
        .iter()
        .try_for_each(|snapshot| copy(snapshot.read()?, FileKind::Snapshot, &out, |_| {}))?;
    manifest::write(&out)?;
    Ok(position)
}

/// Each block is checked on the way, since a backup that cannot be read is worse than none.
fn copy(
    mut reader: FileReader,
    kind: FileKind,
    out: &Directory,
    mut note: impl FnMut(&Header),
) -> Result<(), ToolError> {
    let ending = read_transactions(&mut reader, |statements, _| {
        statements.iter().for_each(|statement| note(statement.row.header));
        Ok(())
    })?;
    if kind == FileKind::Snapshot && ending != Ending::Sealed {
        let (offset, problem) = (reader.offset(), "it has no end marker");
        return Err(FileError::DamagedSnapshot { path: reader.path, offset, problem }.into());
    }
    let (path, len) = (out.file(kind, (&reader.meta.vclock).into()), reader.whole_len());
    Ok(create_atomically(&mut *out.disk(), &path, |disk, copy| {
        copy_start(&reader, len, disk, copy)
    })
    .map(drop)?)
}

fn copy_start(from: &FileReader, len: u64, disk: &mut dyn Disk, to: &File) -> io::Result<()> {
    let mut buffer = vec![0; COPY_SIZE];
    (0..len).step_by(COPY_SIZE).try_for_each(|offset| {
        let part = &mut buffer[..COPY_SIZE.min((len - offset) as usize)];
        from.read_exact_at(part, offset)?;
        disk.write_all(to, part, offset)
    })
}

/// For data that has been fetched over a socket.
pub fn write_view(instance: InstanceUuid, view: &ReadView, out: &Path) -> Result<(), ToolError> {
    let out = create_directory(out)?;
    snapshot::write(&out, instance, view, &AtomicBool::new(false))?;
    Ok(manifest::write(&out)?)
}
