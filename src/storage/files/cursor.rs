//! Following the log from file to file while it is being written.

use std::sync::Arc;

use super::reader::{FileReader, Next};
use super::{Directory, FileError, FileKind, Signature, WalPosition};
use crate::proto::{Lsn, ReplicaId, Rows, Stamp, Stamps, Vclock};
use crate::storage::Dialect;

/// A cursor hides nothing and judges nothing. Where files are missing or damaged it goes on with
/// the next one, and its owner sees the gap by comparing vclocks.
pub struct Cursor {
    directory: Arc<Directory>,
    /// `None` before the first file, and between two.
    reader: Option<FileReader>,
    /// The file to read, or the one from which to look for it.
    file: Signature,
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
    /// Starts in the newest xlog before which a reader at `from` lacks nothing, or else in the oldest.
    pub fn open(
        directory: Arc<Directory>,
        from: &Vclock,
        end: &WalPosition,
    ) -> Result<Self, FileError> {
        let mut cursor = Self { directory, reader: None, file: Signature(0) };
        for signature in cursor
            .directory
            .list(FileKind::Xlog)?
            .into_iter()
            .rev()
            .filter(|file| *file <= end.file)
        {
            let Some(mut reader) =
                cursor.open_file(signature)?.filter(|reader| from.covers(&reader.meta.vclock))
            else {
                continue;
            };
            if signature == end.file && from.covers(&end.vclock) {
                reader.seek(end.len);
            }
            (cursor.reader, cursor.file) = (Some(reader), signature);
            break;
        }
        Ok(cursor)
    }

    /// Starts at a position that the log once had, without a search through its file.
    pub fn at(directory: Arc<Directory>, position: &WalPosition) -> Result<Self, FileError> {
        let mut cursor = Self { directory, reader: None, file: position.file };
        cursor.reader = cursor.open_file(position.file)?;
        cursor.reader.iter_mut().for_each(|reader| reader.seek(position.len));
        Ok(cursor)
    }

    /// The rules of the file that the last rows came from.
    pub fn dialect(&self) -> Dialect {
        self.reader.as_ref().map_or(Dialect::Current, |reader| reader.meta.writer.into())
    }

    /// Of the last rows before the file that it is in.
    pub fn stamps_before_file(&self) -> Stamps {
        self.reader.as_ref().map(|reader| reader.meta.stamps.clone()).unwrap_or_default()
    }

    /// Of the row `lsn` of `origin`, if the log up to `end` still tells it. That may take a read of one file.
    pub fn stamp_of(
        directory: Arc<Directory>,
        (origin, lsn): (ReplicaId, Lsn),
        end: &WalPosition,
    ) -> Result<Option<Stamp>, FileError> {
        let mut from = end.vclock.clone();
        from.set(origin, lsn);
        let mut cursor = Self::open(directory, &from, end)?;
        let Some(start) = cursor.reader.as_ref().map(|reader| reader.meta.vclock.get(origin))
        else {
            return Ok(None);
        };
        if start == lsn {
            return Ok(cursor.stamps_before_file().at(origin, lsn).copied());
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

    /// `None` if the file has been removed since it was listed.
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
            } else {
                reader.read_to_end()?
            }
            match reader.next()? {
                Next::Block(rows) => return Ok(Step::Rows(rows)),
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
        for signature in self.directory.list(FileKind::Xlog)? {
            if (self.file..=end.file).contains(&signature)
                && let Some(reader) = self.open_file(signature)?
            {
                let start = reader.meta.vclock.clone();
                (self.reader, self.file) = (Some(reader), signature);
                return Ok(Step::Start(start));
            }
        }
        Ok(Step::End)
    }
}
