//! Writes and syncs through io_uring.
//!
//! Each write waits for its completion. That keeps one write in flight per file, so no hole can
//! appear, and lets the kernel borrow the caller's buffer. The Store encodes the next batch meanwhile.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use rustix::io::{Errno, ReadWriteFlags};

use super::{Disk, File, Placed, WriteFailure, check_whole, write_then_sync};

/// Two operations that are waited for, and a sync and a writeback that the kernel has not taken yet.
const QUEUE_DEPTH: u32 = 4;
/// Marks an entry whose completion nobody waits for.
const UNAWAITED: u64 = u64::MAX;
/// Marks the sync that runs in the background.
const BACKGROUND: u64 = u64::MAX - 1;
/// A length must fit the entry's 32 bits. The rest goes in further writes.
const MAX_WRITE: usize = 1 << 30;

pub struct Ring {
    ring: IoUring,
    background: Background,
}

/// The state of the last sync that was only started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Background {
    Running,
    /// This has the kernel's result, which is 0 once it has been reported.
    Ended(i32),
}

#[derive(Clone, Copy)]
enum Operation<'a> {
    Write(Placed<'a>),
    /// The next operation starts only once this one has written all its bytes.
    LinkedWrite(Placed<'a>),
    DurableWrite(Placed<'a>),
    Sync(&'a File, FsyncFlags),
}

impl Operation<'_> {
    fn entry(self) -> squeue::Entry {
        let write = |Placed { file, bytes, offset }| {
            let len = bytes.len().min(MAX_WRITE) as u32;
            opcode::Write::new(Fd(file.system().as_raw_fd()), bytes.as_ptr(), len).offset(offset)
        };
        match self {
            Self::Write(placed) => write(placed).build(),
            Self::LinkedWrite(placed) => write(placed).build().flags(squeue::Flags::IO_LINK),
            Self::DurableWrite(placed) => {
                write(placed).rw_flags(ReadWriteFlags::DSYNC.bits() as _).build()
            }
            Self::Sync(file, flags) => {
                opcode::Fsync::new(Fd(file.system().as_raw_fd())).flags(flags).build()
            }
        }
    }
}

fn outcome(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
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
        Ok(Self { ring, background: Background::Ended(0) })
    }

    /// Submits the operations together, and waits for all of them.
    fn run<const N: usize>(&mut self, operations: [Operation; N]) -> [io::Result<usize>; N] {
        let entries: [_; N] =
            std::array::from_fn(|position| operations[position].entry().user_data(position as u64));
        // SAFETY: the entries point at what `operations` borrow for this whole call, and it neither
        // returns nor unwinds until every entry has completed.
        unsafe { self.ring.submission().push_multiple(&entries) }
            .expect("at most a sync and a writeback are left between calls");
        let (mut results, mut pending) = ([0; N], N);
        while pending > 0 {
            pending -= self.wait(pending, &mut results);
        }
        results.map(outcome)
    }

    /// Waits for up to `count` completions. Returns how many of `results` it has filled in.
    fn wait(&mut self, count: usize, results: &mut [i32]) -> usize {
        match self.ring.submit_and_wait(count).map_err(|error| Errno::from_io_error(&error)) {
            Ok(_) | Err(Some(Errno::INTR | Errno::AGAIN | Errno::BUSY | Errno::NOMEM)) => {}
            Err(errno) => {
                // The kernel may still hold the buffer, so there is no safe way to go on.
                tracing::error!(
                    "io_uring stopped working ({errno:?}); restart with wal_io = \"plain\""
                );
                std::process::abort();
            }
        }
        let mut filled = 0;
        for completion in self.ring.completion() {
            match completion.user_data() {
                UNAWAITED => {}
                BACKGROUND => self.background = Background::Ended(completion.result()),
                position => {
                    results[position as usize] = completion.result();
                    filled += 1;
                }
            }
        }
        filled
    }

    /// The kernel reports a failure to one sync only, so every later sync must ask this first.
    fn join_background(&mut self) -> io::Result<()> {
        loop {
            match &mut self.background {
                Background::Running => _ = self.wait(1, &mut []),
                Background::Ended(result) => return outcome(std::mem::take(result)).map(drop),
            }
        }
    }
}

impl Disk for Ring {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let [written] = self.run([Operation::Write(Placed { file, bytes, offset })]);
        written
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        self.join_background()?;
        let [synced] = self.run([Operation::Sync(file, FsyncFlags::DATASYNC)]);
        synced.map(drop)
    }

    fn sync_directory(&mut self, path: &Path) -> io::Result<()> {
        let [synced] = self.run([Operation::Sync(&self.open(path)?, FsyncFlags::empty())]);
        synced.map(drop)
    }

    /// It is submitted with the next write.
    fn start_sync(&mut self, file: &File, _: Range<u64>) {
        assert_eq!(self.background, Background::Ended(0), "the last one has been finished");
        let entry = Operation::Sync(file, FsyncFlags::DATASYNC).entry().user_data(BACKGROUND);
        // SAFETY: it refers to no memory. Should the descriptor have been closed or reused by the
        // time the kernel looks, it fails or syncs another file, and changes no data.
        unsafe { self.ring.submission().push(&entry) }.expect("at most a writeback is there");
        self.background = Background::Running;
    }

    fn finish_sync(&mut self, _: &File) -> io::Result<()> {
        self.join_background()
    }

    /// Unlike the plain call, this returns before the pages have been queued.
    fn start_writeback(&mut self, file: &File, range: Range<u64>) {
        const SYNC_FILE_RANGE_WRITE: u32 = 2;
        let len = u32::try_from(range.end - range.start).unwrap_or(u32::MAX);
        let entry = opcode::SyncFileRange::new(Fd(file.system().as_raw_fd()), len);
        let entry =
            entry.offset(range.start).flags(SYNC_FILE_RANGE_WRITE).build().user_data(UNAWAITED);
        if self.ring.submission().is_empty() {
            // SAFETY: as for a sync, it refers to no memory and changes no data.
            _ = unsafe { self.ring.submission().push(&entry) };
        }
        self.wait(0, &mut []);
    }

    /// The copy is first, so that the device works on it while a kernel thread fills the page cache.
    fn write_with_copy(&mut self, cached: Placed, copy: Placed) -> io::Result<()> {
        let [copied, written] = self.run([Operation::DurableWrite(copy), Operation::Write(cached)]);
        let rest = cached.after(written?);
        self.write_all(rest.file, rest.bytes, rest.offset)?;
        check_whole(copy, copied?)
    }

    fn write_durably(&mut self, write: Placed) -> Result<(), WriteFailure> {
        self.join_background().map_err(WriteFailure::Sync)?;
        let sync = Operation::Sync(write.file, FsyncFlags::DATASYNC);
        let [written, synced] = self.run([Operation::LinkedWrite(write), sync]);
        let written = written.map_err(WriteFailure::Write)?;
        match synced {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::CANCELED) => {
                Err(WriteFailure::Sync(error))
            }
            Ok(_) if written == write.bytes.len() => Ok(()),
            _ => write_then_sync(self, write.after(written)),
        }
    }
}
