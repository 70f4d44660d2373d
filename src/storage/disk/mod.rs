//! Every operation on the files of a data directory, behind one trait: on the ring, plain, or simulated.

mod file;
mod ring;
#[cfg(test)]
pub mod simulated;

use std::fs;
use std::io::{self, IoSlice};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Advice, FallocateFlags, FlockOperation, OFlags};
use rustix::fs::{fadvise, fallocate, fcntl_setfl, flock};
use rustix::io::{ReadWriteFlags, pwritev2, retry_on_intr};

pub use file::{File, Metadata, OpenFile};
pub use ring::Ring;

/// This says which half of a durable write failed. After a failed sync the kernel may have dropped earlier data and
/// forgotten the error, so unlike a failed write it must not be retried.
#[derive(Debug)]
pub enum WriteFailure {
    Write(io::Error),
    Sync(io::Error),
}

/// Bytes, and where they are to be written.
#[derive(Clone, Copy)]
pub struct Placed<'a> {
    pub file: &'a File,
    pub bytes: &'a [u8],
    pub offset: u64,
}

impl Placed<'_> {
    /// What is left once `len` bytes are written.
    fn after(self, len: usize) -> Self {
        Self { bytes: &self.bytes[len..], offset: self.offset + len as u64, ..self }
    }
}

/// The provided methods make plain system calls.
pub trait Disk: Send {
    fn name(&self) -> &'static str;

    /// Opens a file or a directory for reading.
    fn open(&self, path: &Path) -> io::Result<File> {
        Ok(Arc::new(fs::File::open(path)?))
    }

    fn open_to_write(&self, path: &Path) -> io::Result<File> {
        Ok(Arc::new(fs::File::options().read(true).write(true).open(path)?))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        fs::metadata(path).map(Into::into)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let file = self.open(path)?;
        let mut bytes = Vec::with_capacity(file.status()?.len as usize);
        io::Read::read_to_end(&mut file.reader(), &mut bytes)?;
        Ok(bytes)
    }

    /// Locks as Tarantool does. It fails with `WouldBlock` if another process has the lock.
    fn set_locked(&self, file: &File, is_locked: bool) -> io::Result<()> {
        let lock = FlockOperation::NonBlockingLockExclusive;
        Ok(flock(file.system(), if is_locked { lock } else { FlockOperation::Unlock })?)
    }

    /// This may write fewer bytes than it is given.
    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.system().write_at(bytes, offset)
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        file.system().sync_data()
    }

    /// Begins a sync of what has been written so far, which is at least `range`.
    /// [`finish_sync`](Self::finish_sync) or a later sync tells how it went.
    fn start_sync(&mut self, file: &File, range: Range<u64>) {
        self.start_writeback(file, range);
    }

    fn finish_sync(&mut self, file: &File) -> io::Result<()> {
        self.sync(file)
    }

    /// Makes later writes go straight to the device, for which they must be aligned to its blocks.
    /// Where the file system refuses that, they are as durable through the cache.
    fn bypass_cache(&mut self, file: &File) {
        _ = fadvise(file.system(), 0, None, Advice::DontNeed);
        _ = fcntl_setfl(file.system(), OFlags::DIRECT);
    }

    /// Writes `cached` as far as the page cache, and `copy` durably.
    fn write_with_copy(&mut self, cached: Placed, copy: Placed) -> io::Result<()> {
        self.write_all(cached.file, cached.bytes, cached.offset)?;
        let (bytes, flags) = ([IoSlice::new(copy.bytes)], ReadWriteFlags::DSYNC);
        check_whole(
            copy,
            retry_on_intr(|| pwritev2(copy.file.system(), &bytes, copy.offset, flags))?,
        )
    }

    /// Reserves space without changing the file's length, which readers take for the end of its data.
    fn reserve(&mut self, file: &File, offset: u64, len: u64) -> io::Result<()> {
        Ok(fallocate(file.system(), FallocateFlags::KEEP_SIZE, offset, len)?)
    }

    /// Has the disk begin on bytes that were just written, so that a later sync is short. It promises
    /// nothing, and a failure shows in that sync.
    fn start_writeback(&mut self, file: &File, range: Range<u64>) {
        // For dirty pages, this advice starts their writing and no more.
        _ = fadvise(
            file.system(),
            range.start,
            NonZeroU64::new(range.end - range.start),
            Advice::DontNeed,
        );
    }

    fn truncate(&mut self, file: &File, len: u64) -> io::Result<()> {
        file.system().set_len(len)
    }

    fn create(&mut self, path: &Path) -> io::Result<File> {
        Ok(Arc::new(fs::File::create(path)?))
    }

    fn create_directory(&mut self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    /// This fails unless the directory is empty.
    fn remove_directory(&mut self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    /// Until then, a power cut may undo any change to the names in it.
    fn sync_directory(&mut self, path: &Path) -> io::Result<()> {
        fs::File::open(path)?.sync_all()
    }

    /// Both names must be in one directory.
    fn rename_durably(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.rename(from, to)?;
        to.parent().map_or(Ok(()), |directory| self.sync_directory(directory))
    }

    fn write_all(&mut self, file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.write_at(file, bytes, offset) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => (bytes, offset) = (&bytes[written..], offset + written as u64),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn write_durably(&mut self, write: Placed) -> Result<(), WriteFailure> {
        write_then_sync(self, write)
    }
}

fn write_then_sync(disk: &mut (impl Disk + ?Sized), write: Placed) -> Result<(), WriteFailure> {
    disk.write_all(write.file, write.bytes, write.offset).map_err(WriteFailure::Write)?;
    disk.sync(write.file).map_err(WriteFailure::Sync)
}

/// The rest of a direct write may not be aligned, so a short one is not continued.
fn check_whole(write: Placed, written: usize) -> io::Result<()> {
    if written == write.bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// For `wal_mode = write`: the ring for what nobody waits for, and plain calls for the rest. On ext4 the
/// ring hands every buffered write to a kernel thread, which adds two wake-ups to each commit.
pub struct Mixed(pub Ring);

impl Disk for Mixed {
    fn name(&self) -> &'static str {
        "io_uring+plain"
    }

    fn start_writeback(&mut self, file: &File, range: Range<u64>) {
        self.0.start_writeback(file, range);
    }
}

pub struct Plain;

impl Disk for Plain {
    fn name(&self) -> &'static str {
        "plain"
    }
}
