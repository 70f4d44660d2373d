//! Copying a node's data while it runs.

use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use tempfile::TempDir;

use super::extent::{Extent, Survey};
use super::source::{Held, Source};
use super::{Ending, ToolError, check_unused, create_directory, read_transactions};
use crate::proto::files::FileChunk;
use crate::proto::{Error, InstanceUuid, Vclock};
use crate::storage::ReadView;
use crate::storage::disk::{Disk, File};
use crate::storage::files::backup_mark::BackupMark;
use crate::storage::files::directory::create_atomically;
use crate::storage::files::meta::{self, Meta};
use crate::storage::files::reader::FileReader;
use crate::storage::files::{Directory, FileError, FileKind, Signature, manifest, snapshot};

const COPY_SIZE: usize = 1 << 20;

/// What a backup holds.
pub struct Taken {
    pub position: Vclock,
    /// The backup is known to have every row up to this time.
    pub time: Option<SystemTime>,
    pub has_other_members: bool,
}

/// Copies every snapshot, and the xlogs up to their last whole block. `survey` is from just before.
pub fn copy_files(source: &Path, survey: Option<&Survey>, out: &Path) -> Result<Taken, ToolError> {
    check_unused(out)?;
    copy_source(&Source::open(source)?, survey, || create_directory(out))
}

/// Files that are arriving over a socket. They wait in a folder of the backup, and are then copied like a node's own.
pub struct Arrivals {
    folder: TempDir,
    out: Directory,
    current: Option<(PathBuf, fs::File)>,
}

impl Arrivals {
    pub fn new(out: &Path) -> Result<Self, ToolError> {
        let out = create_directory(out)?;
        Ok(Self { folder: TempDir::with_prefix_in("arriving-", out.path())?, out, current: None })
    }

    pub fn add(&mut self, chunk: &FileChunk) -> Result<(), ToolError> {
        let kind = if chunk.is_snapshot { FileKind::Snapshot } else { FileKind::Xlog };
        let name = self.out.file(kind, Signature(chunk.signature));
        let path = self.folder.path().join(name.file_name().unwrap_or_default());
        let (_, file) = match &mut self.current {
            Some(current) if current.0 == path => current,
            current => current.insert((path.clone(), fs::File::create_new(path)?)),
        };
        Ok(file.write_all(chunk.bytes)?)
    }

    /// `survey` is from just before the first file.
    pub fn finish(self, survey: Option<&Survey>) -> Result<Taken, ToolError> {
        copy_source(&Source::open(self.folder.path())?, survey, || Ok(self.out))
    }
}

/// It asks for the directory `out` once the files are known to be whole.
fn copy_source(
    source: &Source,
    survey: Option<&Survey>,
    out: impl FnOnce() -> Result<Directory, ToolError>,
) -> Result<Taken, ToolError> {
    let xlogs = source.xlogs.iter().map(|xlog| (xlog, FileKind::Xlog));
    // These go last, so that a backup that is cut short is refused by Tarantool too.
    let snapshots = source.snapshots.iter().map(|snapshot| (snapshot, FileKind::Snapshot));
    let (files, mut extent) = (Vec::from_iter(xlogs.chain(snapshots)), source.extent()?);
    let lengths = files.iter().map(|(file, kind)| check(file, *kind, &mut extent));
    let lengths = lengths.collect::<Result<Vec<_>, _>>()?;
    source.check_end(&extent.vclock)?;

    let time = extent.time(source.mark().as_ref(), survey);
    let mark = BackupMark { file_count: files.len(), end: extent.vclock.clone(), time };
    let out = out()?;
    for ((file, kind), len) in files.into_iter().zip(lengths) {
        let (reader, path) = (file.read()?, out.file(kind, file.signature));
        create_atomically(&mut *out.disk(), &path, |disk, to| {
            copy(&reader, reader.offset()..len, &mark, disk, to)
        })?;
    }
    finish(&out, mark, &extent)
}

/// Reads each block, since a backup that cannot be read is worse than none. Returns how much of the file is whole.
fn check(file: &Held, kind: FileKind, extent: &mut Extent) -> Result<u64, ToolError> {
    let mut reader = file.read()?;
    if !extent.vclock.reaches(&reader.meta.vclock) {
        let source = Error::gap(&extent.vclock, &reader.meta.vclock);
        return Err(FileError::Gap { source, path: reader.path }.into());
    }
    extent.note_start(&reader.meta.vclock, &reader.meta.stamps);
    let ending = read_transactions(&mut reader, kind, |statements, _| {
        if kind == FileKind::Xlog {
            extent.note(statements);
        }
        Ok(())
    })?;
    if kind == FileKind::Snapshot && ending != Ending::Sealed {
        let (offset, problem) = (reader.offset(), "it has no end marker");
        return Err(FileError::DamagedSnapshot { path: reader.path, offset, problem }.into());
    }
    Ok(reader.whole_len())
}

/// Copies `blocks`, and the header before them with `mark` in it.
fn copy(
    from: &FileReader,
    blocks: Range<u64>,
    mark: &BackupMark,
    disk: &mut dyn Disk,
    to: &File,
) -> io::Result<()> {
    let mut header = vec![0; blocks.start as usize];
    from.read_exact_at(&mut header, 0)?;
    let header = meta::with_mark(&String::from_utf8_lossy(&header), mark);
    disk.write_all(to, header.as_bytes(), 0)?;
    let len = blocks.end - blocks.start;
    let mut buffer = vec![0; COPY_SIZE.min(len as usize)];
    (0..len).step_by(COPY_SIZE).try_for_each(|done| {
        let part = &mut buffer[..COPY_SIZE.min((len - done) as usize)];
        from.read_exact_at(part, blocks.start + done)?;
        disk.write_all(to, part, header.len() as u64 + done)
    })
}

/// Writes data that has been fetched over a socket, just after `survey`.
pub fn write_view(
    instance: InstanceUuid,
    view: &ReadView,
    survey: Option<&Survey>,
    out: &Path,
) -> Result<Taken, ToolError> {
    let mut extent = Extent::new(instance);
    extent.note_start(&view.vclock, &view.stamps);
    let mark =
        BackupMark { file_count: 1, end: view.vclock.clone(), time: extent.time(None, survey) };
    let meta = Meta::new(instance, view.vclock.clone(), view.stamps.clone());
    let (meta, out) = (Meta { backup: Some(mark.clone()), ..meta }, create_directory(out)?);
    let path = out.file(FileKind::Snapshot, (&view.vclock).into());
    snapshot::write_with(&out, &path, meta, view, &AtomicBool::new(false))?;
    finish(&out, mark, &extent)
}

fn finish(out: &Directory, mark: BackupMark, extent: &Extent) -> Result<Taken, ToolError> {
    manifest::write(out)?;
    Ok(Taken { position: mark.end, time: mark.time, has_other_members: extent.has_other_members() })
}
