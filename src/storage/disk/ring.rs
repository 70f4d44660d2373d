//! Writes and syncs through io_uring.
//!
//! Each write and sync waits for its completion. That keeps one write in flight per file, so no hole can
//! appear, and lets the kernel borrow the caller's buffer. The Store encodes the next batch meanwhile.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use rustix::io::Errno;

use super::{Disk, WriteFailure, write_then_sync};

/// A write, the sync linked to it, and a writeback that the kernel has not taken yet.
const QUEUE_DEPTH: u32 = 4;
/// Marks an entry whose completion nobody waits for.
const UNAWAITED: u64 = u64::MAX;
/// A length must fit the entry's 32 bits. The rest goes in further writes.
const MAX_WRITE: usize = 1 << 30;

pub struct Ring(IoUring);

enum Operation<'a> {
    Write { bytes: &'a [u8], offset: u64 },
    Sync,
}

impl Ring {
    /// Fails where the kernel is too old, or a sandbox forbids any part of io_uring.
    pub fn new() -> io::Result<Self> {
        let mut ring = IoUring::new(QUEUE_DEPTH)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !(probe.is_supported(opcode::Write::CODE) && probe.is_supported(opcode::Fsync::CODE)) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // SAFETY: a no-op refers to no memory and no file.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
        ring.submit_and_wait(1)?;
        ring.completion().for_each(drop);
        Ok(Self(ring))
    }

    /// Runs the operations in order. One that fails or falls short cancels those after it.
    fn run<const N: usize>(
        &mut self,
        file: &File,
        operations: [Operation; N],
    ) -> [io::Result<usize>; N] {
        let fd = Fd(file.as_raw_fd());
        let entries: [_; N] = std::array::from_fn(|position| {
            let entry = match operations[position] {
                Operation::Write { bytes, offset } => {
                    opcode::Write::new(fd, bytes.as_ptr(), bytes.len().min(MAX_WRITE) as u32)
                        .offset(offset)
                        .build()
                }
                Operation::Sync => opcode::Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
            };
            let link =
                if position + 1 < N { squeue::Flags::IO_LINK } else { squeue::Flags::empty() };
            entry.flags(link).user_data(position as u64)
        });
        // SAFETY: the entries point into `operations` and at `file`, which are borrowed for this
        // whole call, and it neither returns nor unwinds until every entry has completed.
        unsafe { self.0.submission().push_multiple(&entries) }
            .expect("at most a writeback is left between calls");

        let mut results = [0; N];
        let mut completed = 0;
        while completed < N {
            match self
                .0
                .submit_and_wait(N - completed)
                .map_err(|error| Errno::from_io_error(&error))
            {
                Ok(_) | Err(Some(Errno::INTR | Errno::AGAIN | Errno::BUSY | Errno::NOMEM)) => {}
                Err(errno) => {
                    // The kernel may still hold the buffer, so there is no safe way to go on.
                    tracing::error!(
                        "io_uring stopped working ({errno:?}); restart with wal_io = \"plain\""
                    );
                    std::process::abort();
                }
            }
            for completion in self.0.completion().filter(|done| done.user_data() != UNAWAITED) {
                results[completion.user_data() as usize] = completion.result();
                completed += 1;
            }
        }
        results.map(|result| {
            usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
        })
    }
}

impl Disk for Ring {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let [written] = self.run(file, [Operation::Write { bytes, offset }]);
        written
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        let [synced] = self.run(file, [Operation::Sync]);
        synced.map(drop)
    }

    /// Unlike the plain call, this returns before the pages have been queued.
    fn start_writeback(&mut self, file: &File, range: Range<u64>) {
        const SYNC_FILE_RANGE_WRITE: u32 = 2;
        let len = u32::try_from(range.end - range.start).unwrap_or(u32::MAX);
        let entry = opcode::SyncFileRange::new(Fd(file.as_raw_fd()), len);
        let entry =
            entry.offset(range.start).flags(SYNC_FILE_RANGE_WRITE).build().user_data(UNAWAITED);
        self.0.completion().for_each(drop);
        if self.0.submission().is_empty() {
            // SAFETY: it refers to no memory. Should the descriptor have been closed or reused by the
            // time the kernel looks, it fails or starts another file's writeback, and changes no data.
            _ = unsafe { self.0.submission().push(&entry) };
        }
        _ = self.0.submit();
    }

    fn write_durably(
        &mut self,
        file: &File,
        bytes: &[u8],
        offset: u64,
    ) -> Result<(), WriteFailure> {
        let [written, synced] =
            self.run(file, [Operation::Write { bytes, offset }, Operation::Sync]);
        let written = written.map_err(WriteFailure::Write)?;
        match synced {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::CANCELED) => {
                Err(WriteFailure::Sync(error))
            }
            Ok(_) if written == bytes.len() => Ok(()),
            _ => write_then_sync(self, file, &bytes[written..], offset + written as u64),
        }
    }
}
