//! Appending to the write-ahead log.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::block::{self, END_MARKER, Encoding};
use super::directory::create_atomically;
use super::meta::Meta;
use super::redo::{self, Redo};
use super::{Directory, FileError, FileKind, Signature, collection};
use crate::planted::Bug;
use crate::proto::{InstanceUuid, Stamps, Vclock};
use crate::storage::disk::{Disk, File, Placed, WriteFailure};

/// Space is reserved this far ahead, so that a file is laid out in few pieces.
const RESERVE: u64 = 1 << 20;
/// The disk is given this much at a time. Writes wait for the sync that ends a file, and that would
/// otherwise have all of the file left to do.
const WRITEBACK_STEP: u64 = 8 << 20;
/// The same beside a redo file, whose writes queue behind the xlog's. In one piece, a half of that file
/// keeps the device busy for 3 ms. This much leaves the Store work enough, and gives 6% more writes a second.
const REDO_WRITEBACK_STEP: u64 = 256 << 10;
/// The encoding buffer is not kept larger than this.
const MAX_IDLE_BUFFER: usize = 4 << 20;
/// Its name makes a start remove it, should a crash leave it behind.
const PROBE: &str = "probe.inprogress";
/// A disk with less room than this would only fail again at once.
const MIN_PROBE: usize = 64 << 10;

/// What has happened to a write by the time it is acknowledged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WalMode {
    /// Nothing: it lasts only if a snapshot follows.
    None,
    /// It is with the kernel, and survives the death of the process.
    Write,
    /// It is on the disk, and survives a power cut.
    Fsync,
}

/// The end of what has been written. Nothing before it will be taken back.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct WalPosition {
    pub vclock: Vclock,
    pub stamps: Stamps,
    /// The newest xlog. Those before it no longer change.
    pub file: Signature,
    pub len: u64,
}

pub struct Wal {
    directory: Arc<Directory>,
    disk: Box<dyn Disk>,
    instance: InstanceUuid,
    mode: WalMode,
    max_file_size: u64,
    position: WalPosition,
    /// This is `None` between files: with `WalMode::None`, or until a new one can be created.
    open: Option<OpenFile>,
    /// `WalMode::Fsync` has this, unless it has failed or found no room. The xlog itself is then synced for each block.
    redo: Option<Redo>,
    /// The vclock in the newest xlog's header.
    newest_start: Option<Vclock>,
    /// A failure that leaves the content of the file unknown sets this.
    poison: Option<String>,
    buffer: Vec<u8>,
    /// The bytes since the last checkpoint began, those from before a restart included.
    unsnapshotted: u64,
    /// Spare xlogs have been given up for room.
    has_shed: bool,
}

struct OpenFile {
    file: File,
    path: PathBuf,
    reserved: u64,
    written_back: u64,
}

impl Wal {
    /// Starts a new xlog at `vclock`. One with the same name can hold no whole block, and is replaced.
    /// On a full disk the first write starts it instead.
    pub fn open(
        directory: Arc<Directory>,
        mut disk: Box<dyn Disk>,
        instance: InstanceUuid,
        (vclock, stamps): (Vclock, Stamps),
        mode: WalMode,
        max_file_size: u64,
    ) -> Result<Self, FileError> {
        let signature = Signature::from(&vclock);
        let mut newest_start = None;
        // A rejoin has put other files under the old names.
        directory.sparse_index.clear();
        if let Some(previous) =
            directory.list(FileKind::Xlog)?.into_iter().rfind(|other| *other < signature)
        {
            let previous = directory.open(FileKind::Xlog, previous)?;
            // Its writer may have been killed; the new file must not reach the disk before it.
            previous.sync(&mut *disk)?;
            newest_start = Some(previous.meta.vclock);
        }
        let position = WalPosition { vclock, stamps, file: signature, len: 0 };
        let (open, poison, buffer) = (None, None, Vec::new());
        let mut wal = Self {
            unsnapshotted: collection::unsnapshotted_size(&directory)?,
            has_shed: false,
            directory,
            disk,
            instance,
            mode,
            max_file_size,
            position,
            open,
            redo: None,
            newest_start,
            poison,
            buffer,
        };
        if mode != WalMode::None {
            match wal.with_room(Self::start_file) {
                Err(failure) if failure.is_disk_full() => {
                    tracing::error!("{failure}; writes fail until there is room")
                }
                started => started?,
            }
        }
        Ok(wal)
    }

    pub fn position(&self) -> &WalPosition {
        &self.position
    }

    pub fn unsnapshotted_size(&self) -> u64 {
        self.unsnapshotted
    }

    /// Whether spare xlogs have been given up since the last call.
    pub fn take_has_shed(&mut self) -> bool {
        std::mem::take(&mut self.has_shed)
    }

    /// Writes whole transactions as one block, which brings the log to `vclock`. On an error the
    /// log is as it was, unless the error says that it takes no more writes.
    pub fn append<'a>(
        &mut self,
        rows: impl IntoIterator<Item = &'a [u8]>,
        vclock: &Vclock,
        stamps: &Stamps,
    ) -> Result<(), FileError> {
        assert!(vclock.reaches(&self.position.vclock), "the WAL cannot move backwards");
        let mut len = 0;
        if self.mode != WalMode::None {
            if self.position.len >= self.max_file_size && self.has_rows() {
                self.seal();
            }
            block::put(&mut self.buffer, Encoding::Plain, rows);
            len = self.buffer.len();
            let written = self.with_room(Self::write_block);
            self.buffer.clear();
            self.buffer.shrink_to(MAX_IDLE_BUFFER);
            written?;
        }
        (self.position.vclock, self.position.stamps) = (vclock.clone(), stamps.clone());
        self.directory.sparse_index.note_block(len, &self.position);
        Ok(())
    }

    #[inline]
    fn with_room(
        &mut self,
        write: fn(&mut Self) -> Result<(), FileError>,
    ) -> Result<(), FileError> {
        let mut is_retry = false;
        collection::with_room(&self.directory.clone(), || {
            self.has_shed |= std::mem::replace(&mut is_retry, true);
            write(self)
        })
    }

    fn start_file(&mut self) -> Result<(), FileError> {
        self.open = Some(self.create_file()?);
        self.prepare_redo();
        Ok(())
    }

    /// This follows the creation of an xlog, all of which is synced.
    fn prepare_redo(&mut self) {
        if self.mode == WalMode::Fsync && self.redo.is_none() {
            let Self { directory, disk, instance, max_file_size, .. } = self;
            let created = Redo::create(directory, &mut **disk, *instance, *max_file_size);
            self.redo = created.inspect_err(warn_of_slow_writes).ok();
        }
    }

    fn write_block(&mut self) -> Result<(), FileError> {
        self.check_poison()?;
        let mut open = match self.open.take() {
            Some(open) => open,
            None => self.create_file().inspect(|_| self.prepare_redo())?,
        };
        let written = self.write_buffer(&mut open);
        self.open = Some(open);
        written
    }

    fn write_buffer(&mut self, open: &mut OpenFile) -> Result<(), FileError> {
        let (start, len) = (self.position.len, self.buffer.len() as u64);
        if start + len > open.reserved {
            open.reserved = start + len + RESERVE.min(self.max_file_size);
            // Not every file system can, and a nearly full one may still take this block.
            _ = self.disk.reserve(&open.file, start, open.reserved - start);
        }
        let written = match self.mode {
            WalMode::Fsync if !Bug::AcknowledgeBeforeSync.is_planted() => self.write_durably(open),
            _ => self.disk.write_all(&open.file, &self.buffer, start).map_err(WriteFailure::Write),
        };
        let Err(failure) = written else {
            self.position.len += len;
            self.unsnapshotted += len;
            self.write_back(open);
            return Ok(());
        };
        open.reserved = start;
        if let Err(error) = self.cut_back(open, start) {
            self.poison("truncate", open, error);
        }
        match failure {
            WriteFailure::Write(error) if self.poison.is_none() => {
                return Err(FileError::io("write", &open.path)(error));
            }
            WriteFailure::Write(_) => {}
            WriteFailure::Sync(error) => self.poison("sync", open, error),
        }
        // The block may have reached the disk, and nothing can make sure that it is gone.
        Err(FileError::InDoubt { cause: self.poison.clone().unwrap_or_default() })
    }

    /// With `WalMode::Fsync`, the refused block may have been synced, and must not come back after a power cut.
    fn cut_back(&mut self, open: &OpenFile, len: u64) -> io::Result<()> {
        self.disk.truncate(&open.file, len)?;
        if self.mode == WalMode::Fsync {
            self.disk.sync(&open.file)?;
            if let Some(redo) = &mut self.redo {
                redo.note_synced();
            }
        }
        Ok(())
    }

    /// This covers only whole steps, so that the page which is still being filled is not written twice.
    fn write_back(&mut self, open: &mut OpenFile) {
        let step = if self.redo.is_some() { REDO_WRITEBACK_STEP } else { WRITEBACK_STEP };
        let end = self.position.len - self.position.len % step;
        if end > open.written_back && (self.mode == WalMode::Write || self.redo.is_some()) {
            self.disk.start_writeback(&open.file, open.written_back..end);
            open.written_back = end;
        }
    }

    fn write_durably(&mut self, open: &OpenFile) -> Result<(), WriteFailure> {
        let block = Placed { file: &open.file, bytes: &self.buffer, offset: self.position.len };
        if let Some(redo) = self.redo.as_mut().filter(|redo| redo.can_hold(block.bytes)) {
            let error = match redo.write(&mut *self.disk, self.position.file, block) {
                Err(WriteFailure::Write(error)) => error,
                outcome => return outcome,
            };
            // The block may be in the redo file, and must not come back from there if it is refused.
            // Removing the file also makes room on a full disk.
            self.redo = None;
            self.disk.sync(&open.file).map_err(WriteFailure::Sync)?;
            redo::remove(&self.directory, &mut *self.disk)
                .map_err(|failure| WriteFailure::Sync(io::Error::other(failure)))?;
            warn_of_slow_writes(&FileError::io("write", &open.path)(error));
        }
        self.disk.write_durably(block)?;
        if let Some(redo) = &mut self.redo {
            redo.note_synced();
        }
        Ok(())
    }

    /// Tries whether `len` bytes could be written now, without touching the log.
    pub fn probe(&mut self, len: usize) -> Result<(), FileError> {
        self.check_poison()?;
        let path = self.directory.path().join(PROBE);
        // A sync on the log's own ring would take the outcome of the xlog's sync for its own.
        let mut disk = self.directory.disk();
        let written = disk.create(&path).and_then(|file| {
            let zeros = vec![0; len.clamp(MIN_PROBE, MAX_IDLE_BUFFER)];
            disk.write_all(&file, &zeros, self.position.len)?;
            disk.sync(&file)
        });
        _ = disk.remove(&path);
        written.map_err(FileError::io("write", &path))
    }

    /// For a checkpoint: ends the current xlog if it has rows, so that later rows go to another.
    pub fn rotate(&mut self) -> Result<(), FileError> {
        self.unsnapshotted = 0;
        if self.mode != WalMode::None && self.has_rows() {
            self.seal();
            self.check_poison()?;
            self.with_room(Self::start_file)?;
        }
        Ok(())
    }

    /// Leaves a last xlog without rows. Its name records how far the log went, so that the loss of
    /// the file before it is noticed.
    pub fn close(&mut self) -> Result<(), FileError> {
        // The last xlog is a courtesy, for which a full disk may have no room.
        self.rotate()
            .or_else(|failure| if failure.is_disk_full() { Ok(()) } else { Err(failure) })?;
        self.seal();
        // After a failed sync the redo file stays, for the next start to complete the xlog from it.
        self.check_poison()?;
        self.redo.take().map_or(Ok(()), |_| redo::remove(&self.directory, &mut *self.disk))
    }

    fn has_rows(&self) -> bool {
        self.position.file != Signature::from(&self.position.vclock)
    }

    fn create_file(&mut self) -> Result<OpenFile, FileError> {
        let vclock = self.position.vclock.clone();
        let signature = Signature::from(&vclock);
        let path = self.directory.file(FileKind::Xlog, signature);
        let meta = Meta::new(self.instance, vclock.clone(), self.position.stamps.clone());
        let header = Meta { previous: self.newest_start.clone(), ..meta }.encode(FileKind::Xlog);
        let file = create_atomically(&mut *self.disk, &path, |disk, file| {
            disk.write_all(file, &header, 0)
        })?;
        (self.position.file, self.position.len) = (signature, header.len() as u64);
        self.newest_start = Some(vclock);
        Ok(OpenFile { file, path, reserved: 0, written_back: 0 })
    }

    /// Syncs in every mode: a power cut must not leave a later file whole and this one short.
    fn seal(&mut self) {
        let Some(open) = self.open.take().filter(|_| self.poison.is_none()) else { return };
        let end = self.position.len;
        // Recovery does without the marker, and takes part of one for a torn tail.
        let marker_len =
            self.disk.write_all(&open.file, &END_MARKER, end).map_or(0, |()| END_MARKER.len());
        // This gives back the reserved space.
        _ = self.disk.truncate(&open.file, end + marker_len as u64);
        if let Err(error) = self.disk.sync(&open.file) {
            self.poison("sync", &open, error);
        }
        if let Some(redo) = &mut self.redo {
            redo.note_synced();
        }
    }

    fn poison(&mut self, action: &'static str, open: &OpenFile, error: io::Error) {
        self.poison.get_or_insert_with(|| FileError::io(action, &open.path)(error).to_string());
    }

    fn check_poison(&self) -> Result<(), FileError> {
        self.poison.clone().map_or(Ok(()), |cause| Err(FileError::Poisoned { cause }))
    }
}

fn warn_of_slow_writes(failure: &FileError) {
    tracing::warn!(
        "{failure}; until the next xlog, writes do without {}, and are as safe but slower",
        redo::NAME
    );
}
