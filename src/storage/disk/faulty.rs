//! A disk for tests: it moves a few bytes per write, and fails one chosen operation.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::Disk;

const BYTES_PER_WRITE: usize = 23;

pub struct Faulty {
    inner: Box<dyn Disk>,
    operations_left: usize,
    /// The name of the operation that failed, once one has.
    pub failed: Arc<OnceLock<&'static str>>,
}

impl Faulty {
    pub fn failing_after(operations: usize, inner: Box<dyn Disk>) -> Self {
        Self { inner, operations_left: operations, failed: Arc::default() }
    }

    fn attempt(&mut self, operation: &'static str) -> io::Result<&mut dyn Disk> {
        if self.operations_left == 0 && self.failed.set(operation).is_ok() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.operations_left = self.operations_left.saturating_sub(1);
        Ok(&mut *self.inner)
    }
}

impl Disk for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        self.attempt("write")?.write_at(file, &bytes[..bytes.len().min(BYTES_PER_WRITE)], offset)
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        self.attempt("sync")?.sync(file)
    }

    fn reserve(&mut self, file: &File, offset: u64, len: u64) -> io::Result<()> {
        self.attempt("reserve")?.reserve(file, offset, len)
    }

    fn truncate(&mut self, file: &File, len: u64) -> io::Result<()> {
        self.attempt("truncate")?.truncate(file, len)
    }

    fn create(&mut self, path: &Path) -> io::Result<File> {
        self.attempt("create")?.create(path)
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.attempt("rename")?.rename(from, to)
    }
}
