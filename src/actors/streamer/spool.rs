//! The rest of a slow stream's content, moved to a file so that it keeps no old rows in memory.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::changes::Content;
use crate::proto::msgpack::{self, Encode};
use crate::storage::disk::File;
use crate::storage::files::{Directory, FileError};
use crate::storage::{Shape, Tuple};

pub type Chunk = (Arc<Shape>, Vec<Tuple>);

/// Each chunk is one MessagePack array of its tuples.
pub struct Spool {
    file: File,
    /// Errors name this.
    directory: PathBuf,
    offset: u64,
    /// Each chunk comes with its length.
    chunks: VecDeque<(Arc<Shape>, usize)>,
}

impl Spool {
    pub fn write(
        directory: &Directory,
        content: Content,
        cancel: &AtomicBool,
    ) -> Result<Self, FileError> {
        let (mut disk, mut len) = (directory.disk(), 0);
        let (file, directory) = (directory.scratch_file()?, directory.path().to_owned());
        let mut spool = Self { file, directory, offset: 0, chunks: VecDeque::new() };
        for (shape, tuples) in content {
            if cancel.load(Ordering::Relaxed) {
                return Err(FileError::Cancelled);
            }
            let mut bytes = Vec::new();
            tuples.iter().fold(bytes.array(tuples.len()), |out, tuple| out.raw(tuple.bytes()));
            disk.write_all(&spool.file, &bytes, len).map_err(|error| spool.failure(error))?;
            len += bytes.len() as u64;
            spool.chunks.push_back((shape, bytes.len()));
        }
        Ok(spool)
    }

    pub fn read(&mut self) -> Result<Option<Chunk>, FileError> {
        let Some((shape, len)) = self.chunks.pop_front() else { return Ok(None) };
        let mut bytes = vec![0; len];
        self.file.read_exact_at(&mut bytes, self.offset).map_err(|error| self.failure(error))?;
        self.offset += len as u64;
        Ok(Some((shape, msgpack::items(&bytes).map(Tuple::new).collect())))
    }

    fn failure(&self, source: io::Error) -> FileError {
        FileError::Io {
            action: "keep a slow stream's content in",
            path: self.directory.clone(),
            source,
        }
    }
}
