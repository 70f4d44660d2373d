//! An open file, which is the system's or a simulated one.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

/// Reading goes through this, and every change goes through a [`Disk`](super::Disk).
pub type File = Arc<dyn OpenFile>;

#[derive(Debug, Clone, Copy)]
pub struct Metadata {
    pub len: u64,
    pub inode: u64,
    pub modified: SystemTime,
    pub is_directory: bool,
}

impl From<fs::Metadata> for Metadata {
    fn from(file: fs::Metadata) -> Self {
        let modified = file.modified().unwrap_or(UNIX_EPOCH);
        Self { len: file.len(), inode: file.ino(), modified, is_directory: file.is_dir() }
    }
}

pub trait OpenFile: Send + Sync {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    fn status(&self) -> io::Result<Metadata>;

    /// A simulated file has none, and is only ever given to its own disk.
    fn system_file(&self) -> Option<&fs::File>;
}

impl dyn OpenFile {
    pub(super) fn system(&self) -> &fs::File {
        self.system_file().expect("a real disk is given real files only")
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.system().as_fd()
    }

    /// Reads the file from its start.
    pub fn reader(&self) -> impl io::Read {
        Reader(self, 0)
    }
}

impl OpenFile for fs::File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        FileExt::read_at(self, buffer, offset)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        FileExt::read_exact_at(self, buffer, offset)
    }

    fn status(&self) -> io::Result<Metadata> {
        self.metadata().map(Into::into)
    }

    fn system_file(&self) -> Option<&fs::File> {
        Some(self)
    }
}

struct Reader<'a>(&'a dyn OpenFile, u64);

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|len| self.1 += *len as u64)
    }
}
