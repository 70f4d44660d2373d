//! Every operation that changes a file, behind one trait: on the ring, plain, or simulated.

mod ring;
#[cfg(test)]
pub mod simulated;

use std::fs::{self, File};
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

pub use ring::Ring;

/// Which half of a durable write failed. After a failed sync the kernel may have dropped earlier
/// data and forgotten the error, so unlike a failed write it must not be retried.
#[derive(Debug)]
pub enum WriteFailure {
    Write(io::Error),
    Sync(io::Error),
}

/// The provided methods make plain system calls.
pub trait Disk: Send {
    fn name(&self) -> &'static str;

    /// May write fewer bytes than given.
    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        file.write_at(bytes, offset)
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        file.sync_data()
    }

    /// Reserves space without changing the file's length, which readers take for the end of its data.
    fn reserve(&mut self, file: &File, offset: u64, len: u64) -> io::Result<()> {
        Ok(fallocate(file, FallocateFlags::KEEP_SIZE, offset, len)?)
    }

    /// Has the disk begin on bytes that were just written, so that a later sync is short. It promises
    /// nothing, and a failure shows in that sync.
    fn start_writeback(&mut self, file: &File, range: Range<u64>) {
        // For dirty pages, this advice starts their writing and no more.
        _ = fadvise(file, range.start, NonZeroU64::new(range.end - range.start), Advice::DontNeed);
    }

    fn truncate(&mut self, file: &File, len: u64) -> io::Result<()> {
        file.set_len(len)
    }

    fn create(&mut self, path: &Path) -> io::Result<File> {
        File::create(path)
    }

    fn create_directory(&mut self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    /// Until then, a power cut may undo any change to the names in it.
    fn sync_directory(&mut self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    /// Within one directory.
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

    fn write_durably(
        &mut self,
        file: &File,
        bytes: &[u8],
        offset: u64,
    ) -> Result<(), WriteFailure> {
        write_then_sync(self, file, bytes, offset)
    }
}

fn write_then_sync(
    disk: &mut (impl Disk + ?Sized),
    file: &File,
    bytes: &[u8],
    offset: u64,
) -> Result<(), WriteFailure> {
    disk.write_all(file, bytes, offset).map_err(WriteFailure::Write)?;
    disk.sync(file).map_err(WriteFailure::Sync)
}

/// The ring for what nobody waits for, and plain calls for the rest. On ext4 the ring hands every
/// buffered write and every sync to a kernel thread, which adds two wake-ups to each commit.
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
