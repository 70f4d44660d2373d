//! Reading one xlog or snapshot, block by block.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Buf, BytesMut};

use super::block::{self, BlockHeader, END_MARKER, HEADER_LEN, Packed, Unpacker};
use super::meta::Meta;
use super::redo::Extent;
use super::{FileError, FileKind, Signature};
use crate::proto::Rows;
use crate::storage::disk::{Disk, File};

const READ_SIZE: usize = 256 << 10;
/// The least that a disk writes or loses at once.
const SECTOR: u64 = 512;
/// Fewer zeros at the end of a block are likelier to be a row's own than a sign of a torn write.
const MIN_ZEROS: usize = 4;

pub struct FileReader {
    pub path: PathBuf,
    pub meta: Meta,
    file: File,
    /// It takes the place of the file's own bytes, and may reach past them.
    overlay: Option<Arc<Extent>>,
    /// The next block starts here, and so does `buffer`.
    offset: u64,
    /// Nothing is read from here on.
    end: u64,
    buffer: BytesMut,
    /// The rows of a transaction that an earlier block began.
    unfinished: Rows,
    unpacker: Unpacker,
}

/// After anything but `Block`, the reader stays where it was.
#[derive(Debug)]
pub enum Next<T> {
    Block(T),
    /// The end marker, with nothing after it.
    Sealed,
    /// The data ends between two blocks.
    End,
    /// The data ends inside a block.
    Cut,
    Damaged(&'static str),
}

/// What lies beyond a block that cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Beyond {
    /// An intact block, at which the reader now stands.
    Block,
    EndMarker,
    /// Nothing, and the bad block has zeros for its end or for one of its sectors: what a power cut left unwritten.
    Zeros,
    Nothing,
}

impl FileReader {
    pub fn open(
        disk: &dyn Disk,
        path: PathBuf,
        kind: FileKind,
        signature: Signature,
    ) -> Result<Self, FileError> {
        let file = disk.open(&path).map_err(FileError::io("open", &path))?;
        let mut start = [0; Meta::MAX_LEN];
        let len = file.read_at(&mut start, 0).map_err(FileError::io("read", &path))?;
        let (meta, offset) = match Meta::decode(&start[..len], kind) {
            Ok((meta, offset)) if Signature::from(&meta.vclock) == signature => {
                (meta, offset as u64)
            }
            Ok(_) => {
                return Err(FileError::Header {
                    path,
                    problem: "its vclock does not add up to the file's name",
                });
            }
            Err(problem) => return Err(FileError::Header { path, problem }),
        };
        let mut reader = Self {
            path,
            meta,
            file,
            overlay: None,
            offset,
            end: 0,
            buffer: BytesMut::new(),
            unfinished: Rows::default(),
            unpacker: Unpacker::default(),
        };
        reader.read_to_end()?;
        Ok(reader)
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// Reads as far as the file is long now.
    pub fn read_to_end(&mut self) -> Result<(), FileError> {
        self.end = self.file.status().map_err(FileError::io("read", &self.path))?.len;
        self.end = self.end.max(self.overlay.as_ref().map_or(0, |overlay| overlay.end()));
        Ok(())
    }

    pub(super) fn overlay(&mut self, extent: Arc<Extent>) {
        self.end = self.end.max(extent.end());
        self.overlay = Some(extent);
    }

    /// Limits the reading of the open xlog, whose bytes past `end` may yet be taken back.
    pub fn read_up_to(&mut self, end: u64) {
        self.end = end;
    }

    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        read_overlaid(&self.file, self.overlay.as_deref(), buffer, offset)
    }

    pub fn seek(&mut self, offset: u64) {
        self.offset = offset;
        self.buffer.clear();
        self.unfinished = Rows::default();
    }

    fn remaining(&self) -> usize {
        self.end.saturating_sub(self.offset) as usize
    }

    /// Buffers at least `len` bytes, or all that remain.
    fn fill(&mut self, len: usize) -> Result<(), FileError> {
        let buffered = self.buffer.len();
        if buffered < len.min(self.remaining()) {
            self.buffer.resize(len.max(READ_SIZE).min(self.remaining()), 0);
            let (part, offset) = (&mut self.buffer[buffered..], self.offset + buffered as u64);
            let read = read_overlaid(&self.file, self.overlay.as_deref(), part, offset);
            read.inspect_err(|_| self.buffer.truncate(buffered))
                .map_err(FileError::io("read", &self.path))?;
        }
        Ok(())
    }

    /// The whole transactions that the next block ends.
    pub fn next(&mut self) -> Result<Next<Rows>, FileError> {
        let offset = self.offset;
        Ok(match self.next_packed()? {
            Next::Block(block) => match self.unpacker.unpack(block) {
                Ok(rows) => Next::Block(self.whole_transactions(rows)),
                Err(problem) => {
                    self.seek(offset);
                    Next::Damaged(problem)
                }
            },
            Next::Sealed => Next::Sealed,
            Next::End => Next::End,
            Next::Cut => Next::Cut,
            Next::Damaged(problem) => Next::Damaged(problem),
        })
    }

    pub fn next_packed(&mut self) -> Result<Next<Packed>, FileError> {
        self.fill(HEADER_LEN)?;
        let header = match (BlockHeader::decode(&self.buffer), self.remaining()) {
            (_, 0) => return Ok(Next::End),
            (Some(header), _) => header,
            (None, len) if len == END_MARKER.len() && self.buffer[..] == END_MARKER => {
                return Ok(Next::Sealed);
            }
            (None, _) if self.buffer.starts_with(&END_MARKER) => {
                return Ok(Next::Damaged("data after the end marker"));
            }
            (None, ..HEADER_LEN) => return Ok(Next::Cut),
            (None, _) => return Ok(Next::Damaged("no block starts here")),
        };
        let len = HEADER_LEN + header.payload_len;
        if len > self.remaining() {
            return Ok(Next::Cut);
        }
        self.fill(len)?;
        let payload = self.buffer[HEADER_LEN..len].to_vec();
        self.buffer.advance(len);
        self.offset += len as u64;
        Ok(Next::Block(Packed { header, payload }))
    }

    /// Neither lycosa nor Tarantool splits a transaction between blocks, but the format allows it.
    fn whole_transactions(&mut self, rows: Rows) -> Rows {
        if self.unfinished.is_empty() {
            self.unfinished = rows;
        } else {
            rows.iter().for_each(|row| self.unfinished.push(row));
        }
        self.unfinished.take_transactions()
    }

    pub fn has_unfinished_transaction(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Looks past the block at which [`next`](Self::next) stopped.
    pub fn skip_bad_block(&mut self) -> Result<Beyond, FileError> {
        self.fill(self.remaining())?;
        if let Some(at) = self.buffer.get(1..).and_then(block::find_intact) {
            self.seek(self.offset + 1 + at as u64);
            return Ok(Beyond::Block);
        }
        let (head, later) =
            self.buffer.split_at(self.buffer.len().min((SECTOR - self.offset % SECTOR) as usize));
        let tail = &self.buffer[self.buffer.len().saturating_sub(MIN_ZEROS)..];
        let mut parts = later.chunks(SECTOR as usize).chain([head, tail]);
        Ok(match () {
            () if self.buffer.ends_with(&END_MARKER) => Beyond::EndMarker,
            () if parts.any(|part| part.iter().all(|byte| *byte == 0)) => Beyond::Zeros,
            () => Beyond::Nothing,
        })
    }

    /// Looks again at a file that another process writes, and may cut back. Returns whether it has
    /// grown, or `None` if what has been read is no longer there.
    pub fn refresh(&mut self) -> Result<Option<bool>, FileError> {
        self.buffer.clear();
        self.read_to_end()?;
        Ok((self.end >= self.offset).then(|| self.remaining() > END_MARKER.len()))
    }

    /// Whether its path still leads to it.
    pub fn is_in_place(&self, disk: &dyn Disk) -> bool {
        let files = self.file.status().ok().zip(disk.metadata(&self.path).ok());
        files.is_some_and(|(open, named)| open.inode == named.inode)
    }

    /// Makes what is in the file survive a power cut.
    pub fn sync(&self, disk: &mut dyn Disk) -> Result<(), FileError> {
        disk.sync(&self.file).map_err(FileError::io("sync", &self.path))
    }
}

fn read_overlaid(
    file: &File,
    overlay: Option<&Extent>,
    buffer: &mut [u8],
    offset: u64,
) -> io::Result<()> {
    let Some(overlay) = overlay else { return file.read_exact_at(buffer, offset) };
    let [start, end] = [overlay.offset, overlay.end()]
        .map(|at| (at.saturating_sub(offset) as usize).min(buffer.len()));
    if start < end {
        let skipped = offset.saturating_sub(overlay.offset) as usize;
        buffer[start..end].copy_from_slice(&overlay.bytes[skipped..skipped + end - start]);
    }
    file.read_exact_at(&mut buffer[..start], offset)?;
    file.read_exact_at(&mut buffer[end..], offset + end as u64)
}

#[cfg(feature = "cli")]
impl FileReader {
    /// Opens a file whatever its name.
    pub fn open_any(path: PathBuf) -> Result<(Self, FileKind), FileError> {
        let mut start = [0; Meta::MAX_LEN];
        let disk = crate::storage::disk::Plain;
        let len = disk
            .open(&path)
            .and_then(|file| file.read_at(&mut start, 0))
            .map_err(FileError::io("read", &path))?;
        let kind = if start.starts_with(b"SNAP") { FileKind::Snapshot } else { FileKind::Xlog };
        let signature =
            Meta::decode(&start[..len], kind).map(|(meta, _)| Signature::from(&meta.vclock));
        Ok((Self::open(&disk, path, kind, signature.unwrap_or_default())?, kind))
    }

    /// Another reader of the same file, at the same place and with the same end.
    pub fn duplicate(&self) -> Self {
        let (buffer, unfinished, unpacker) = Default::default();
        Self {
            path: self.path.clone(),
            meta: self.meta.clone(),
            file: self.file.clone(),
            overlay: self.overlay.clone(),
            buffer,
            unfinished,
            unpacker,
            ..*self
        }
    }

    /// Gives the length of what has been read, with the end marker if that comes next.
    pub fn whole_len(&self) -> u64 {
        self.offset + if self.buffer[..] == END_MARKER { END_MARKER.len() as u64 } else { 0 }
    }
}
