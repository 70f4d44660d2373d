//! Reading the blocks of an xlog for recovery, and checking that their rows follow one another.

use super::table::{Finding, Findings};
use crate::proto::{ForkPoint, Lsn, ReplicaId, RowRef, Rows, Stamp, Stamps, Vclock};
use crate::storage::files::FileError;
use crate::storage::files::reader::{Beyond, FileReader, Next};

/// How far the rows that have been read reach.
#[derive(Debug, Default, Clone)]
pub struct Trail {
    pub vclock: Vclock,
    pub stamps: Stamps,
}

pub struct Scan<'a> {
    reader: &'a mut FileReader,
    trail: &'a mut Trail,
    /// Another process is writing the file, so its end means nothing yet.
    is_live: bool,
    pub findings: Findings,
    /// A bad block has been passed over.
    pub was_damaged: bool,
}

impl<'a> Scan<'a> {
    pub fn new(
        reader: &'a mut FileReader,
        trail: &'a mut Trail,
        findings: Findings,
        is_live: bool,
    ) -> Self {
        Self { reader, trail, is_live, findings, was_damaged: false }
    }

    /// The rows of the next block, with its offset.
    pub fn next_block(&mut self) -> Result<Option<(u64, Rows)>, FileError> {
        loop {
            let offset = self.reader.offset();
            let (finding, problem) = match self.reader.next()? {
                Next::Block(rows) => {
                    return self.follow(&rows, offset).map(|()| Some((offset, rows)));
                }
                Next::Sealed | Next::End | Next::Cut if self.is_live => return Ok(None),
                Next::Sealed | Next::End if self.reader.has_unfinished_transaction() => {
                    (Finding::UnfinishedTransaction, "its last transaction is unfinished")
                }
                Next::Sealed => return Ok(None),
                Next::End => (Finding::NoEndMarker, "it has no end marker"),
                Next::Cut => (Finding::TornTail, "a block's length runs past the end of the file"),
                Next::Damaged(problem) => (Finding::BadBlock, problem),
            };
            let is_unreadable = matches!(finding, Finding::TornTail | Finding::BadBlock);
            let beyond =
                if is_unreadable { self.reader.skip_bad_block()? } else { Beyond::Nothing };
            let finding = match beyond {
                Beyond::Zeros if !self.is_live => Finding::ZeroedTail,
                Beyond::Nothing => finding,
                _ => Finding::BadBlock,
            };
            let path = self.reader.path.clone();
            self.findings.meet(finding, FileError::Damaged { path, offset, problem })?;
            self.was_damaged |= finding == Finding::BadBlock;
            if beyond != Beyond::Block {
                return Ok(None);
            }
        }
    }

    fn follow(&mut self, rows: &Rows, offset: u64) -> Result<(), FileError> {
        let mut unstamped: Option<RowRef> = None;
        for row in rows.iter() {
            let (origin, lsn) = (row.header.origin, row.header.lsn);
            let last = self.trail.vclock.get(origin);
            if lsn <= last {
                continue;
            }
            if origin != ReplicaId::LOCAL {
                if lsn != last.next() {
                    self.meet_hole(origin, lsn, offset)?;
                }
                if let Some(earlier) =
                    unstamped.replace(row).filter(|earlier| earlier.header.origin != origin)
                {
                    self.trail.stamps.set(Stamp::of(earlier));
                }
            }
            self.trail.vclock.set(origin, lsn);
        }
        unstamped.into_iter().for_each(|row| self.trail.stamps.set(Stamp::of(row)));
        Ok(())
    }

    #[cold]
    fn meet_hole(&mut self, origin: ReplicaId, found: Lsn, offset: u64) -> Result<(), FileError> {
        if self.reader.meta.is_ours || self.was_damaged {
            let (path, first) = (self.reader.path.clone(), self.trail.vclock.get(origin).next());
            let last = Lsn(found.0 - 1);
            self.findings
                .meet(Finding::Hole, FileError::Hole { path, offset, origin, first, last })?;
            self.findings.fork_at(ForkPoint { origin, lsn: first });
        }
        Ok(())
    }
}
