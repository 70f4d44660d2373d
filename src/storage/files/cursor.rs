//! Following the log from file to file while it is being written.

use std::sync::Arc;

use super::reader::{FileReader, Next};
use super::{Directory, FileError, FileKind, Signature, WalPosition};
use crate::proto::{Header, Lsn, ReplicaId, Rows, Stamp, Stamps, Vclock};
use crate::storage::Dialect;

/// A cursor hides nothing and judges nothing. Where files are missing or damaged it goes on with
/// the next one, and its owner sees the gap by comparing vclocks.
pub struct Cursor {
    directory: Arc<Directory>,
    /// This is `None` before the first file, and between two.
    reader: Option<FileReader>,
    /// The file to read, or the one from which to look for it.
    file: Signature,
    /// This is the position after the rows that have been read.
    vclock: Vclock,
    /// These are of the last rows before the place where it began to read its file.
    pub stamps_at_start: Stamps,
    /// The reader knows the file's final length.
    is_file_closed: bool,
}

#[derive(Debug)]
pub enum Step {
    /// The rows that follow are those after this position.
    Start(Vclock),
    /// Whole transactions.
    Rows(Rows),
    /// Nothing more can be read up to the given end.
    End,
}

impl Cursor {
    /// Starts at the last known position before which a reader at `from` lacks nothing, or else in the oldest xlog.
    pub fn open(
        directory: Arc<Directory>,
        from: &Vclock,
        end: &WalPosition,
    ) -> Result<Self, FileError> {
        let mut cursor = Self::before(directory, Signature(0));
        if let Some(reader) = cursor.search(from, end.file)? {
            cursor.enter(reader);
            if cursor.file == end.file && from.covers(&end.vclock) {
                cursor.seek(end);
            } else if let Some(position) = cursor.directory.sparse_index.find(cursor.file, from) {
                cursor.seek(&position);
            }
        }
        Ok(cursor)
    }

    /// Starts at a position that the log once had, without a search through its file.
    pub fn at(directory: Arc<Directory>, position: &WalPosition) -> Result<Self, FileError> {
        let mut cursor = Self::before(directory, position.file);
        if let Some(reader) = cursor.open_file(position.file)? {
            cursor.enter(reader);
            cursor.seek(position);
        }
        Ok(cursor)
    }

    fn before(directory: Arc<Directory>, file: Signature) -> Self {
        let (vclock, stamps_at_start) = Default::default();
        Self { directory, reader: None, file, vclock, stamps_at_start, is_file_closed: false }
    }

    /// A binary search, since each xlog starts after the one before it.
    fn search(&self, from: &Vclock, newest: Signature) -> Result<Option<FileReader>, FileError> {
        let is_early = |reader: &FileReader| from.covers(&reader.meta.vclock);
        if let Some(reader) = self.open_file(newest)?.filter(is_early) {
            return Ok(Some(reader));
        }
        let mut xlogs = self.directory.list(FileKind::Xlog)?;
        xlogs.retain(|xlog| *xlog < newest);
        let (mut left, mut found) = (0..xlogs.len(), None);
        while !left.is_empty() {
            let middle = left.start.midpoint(left.end);
            match self.open_file(xlogs[middle]) {
                Ok(Some(reader)) if is_early(&reader) => {
                    (left.start, found) = (middle + 1, Some(reader))
                }
                Ok(Some(_)) => left.end = middle,
                // A bad header matters only if the cursor comes to its file.
                Ok(None) | Err(FileError::Header { .. }) => {
                    xlogs.remove(middle);
                    left.end -= 1;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }

    fn enter(&mut self, reader: FileReader) {
        (self.file, self.vclock) =
            (Signature::from(&reader.meta.vclock), reader.meta.vclock.clone());
        self.stamps_at_start = reader.meta.stamps.clone();
        (self.reader, self.is_file_closed) = (Some(reader), false);
    }

    fn seek(&mut self, position: &WalPosition) {
        if let Some(reader) = &mut self.reader {
            reader.seek(position.len);
            (self.vclock, self.stamps_at_start) =
                (position.vclock.clone(), position.stamps.clone());
        }
    }

    /// The bytes up to `end`, if they are all in the file that it has open.
    pub fn distance_to(&self, end: &WalPosition) -> Option<u64> {
        let reader = self.reader.as_ref().filter(|_| self.file == end.file)?;
        Some(end.len.saturating_sub(reader.offset()))
    }

    /// The rules of the file that the last rows came from.
    pub fn dialect(&self) -> Dialect {
        self.reader.as_ref().map_or(Dialect::OURS, |reader| reader.meta.dialect())
    }

    /// Gives the stamp of the row `lsn` of `origin`, if the log up to `end` still tells it. That may take a read of one
    /// file.
    pub fn stamp_of(
        directory: Arc<Directory>,
        (origin, lsn): (ReplicaId, Lsn),
        end: &WalPosition,
    ) -> Result<Option<Stamp>, FileError> {
        let mut from = end.vclock.clone();
        from.set(origin, lsn);
        let mut cursor = Self::open(directory, &from, end)?;
        if cursor.reader.is_none() {
            return Ok(None);
        }
        if cursor.vclock.get(origin) == lsn {
            return Ok(cursor.stamps_at_start.at(origin, lsn).copied());
        }
        while let Step::Rows(rows) = cursor.step(end)? {
            if let Some(row) =
                rows.iter().find(|row| (row.header.origin, row.header.lsn) == (origin, lsn))
            {
                return Ok(Some(Stamp::of(row)));
            }
        }
        Ok(None)
    }

    /// Returns `None` if the file has been removed since it was listed.
    fn open_file(&self, signature: Signature) -> Result<Option<FileReader>, FileError> {
        match self.directory.open(FileKind::Xlog, signature) {
            Err(error) if error.is_not_found() => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Reads at most one block, and nothing past `end`.
    pub fn step(&mut self, end: &WalPosition) -> Result<Step, FileError> {
        if let Some(reader) = &mut self.reader {
            let is_newest = self.file == end.file;
            if is_newest {
                reader.read_up_to(end.len)
            } else if !std::mem::replace(&mut self.is_file_closed, true) {
                reader.read_to_end()?
            }
            match reader.next()? {
                Next::Block(rows) => {
                    for &Header { origin, lsn, .. } in rows.iter().map(|row| row.header) {
                        self.vclock.set(origin, lsn.max(self.vclock.get(origin)));
                    }
                    return Ok(Step::Rows(rows));
                }
                Next::Damaged(problem) => {
                    tracing::warn!(
                        "{} is damaged at byte {}: {problem}",
                        reader.path.display(),
                        reader.offset()
                    );
                }
                Next::Sealed | Next::End | Next::Cut => {}
            }
            if is_newest {
                return Ok(Step::End);
            }
            (self.reader, self.file) = (None, Signature(self.file.0 + 1));
        }
        let Some(reader) = self.next_file(end.file)? else { return Ok(Step::End) };
        self.enter(reader);
        Ok(Step::Start(self.vclock.clone()))
    }

    /// An xlog is named after the position at which the one before it ends. So only a gap takes a
    /// listing, which for each of many files would cost more than their rows.
    fn next_file(&self, newest: Signature) -> Result<Option<FileReader>, FileError> {
        let (range, due) = (self.file..=newest, Signature::from(&self.vclock));
        if range.contains(&due)
            && let Some(reader) = self.open_file(due)?
        {
            return Ok(Some(reader));
        }
        let later = self.directory.list(FileKind::Xlog)?.into_iter();
        later
            .filter(|xlog| range.contains(xlog))
            .find_map(|xlog| self.open_file(xlog).transpose())
            .transpose()
    }
}
