//! `wal.redo`: a small circular file that makes each block of the open xlog durable.
//!
//! Syncing an append is slow, because the file's length must reach the disk too. So a block goes to
//! the xlog unsynced, and at the same time over bytes of this file that were written before. The file has
//! two halves. While one fills, the xlog is synced up to the end of the other, which can then be reused.
//!
//! A record is padded to whole pages, so that no write touches an acknowledged one. Its numbers are
//! little-endian:
//!
//! | Bytes | Hold |
//! |---|---|
//! | 4 | The CRC-32C of all that follows, less the padding |
//! | 4 | The length of the block |
//! | 8 | The file's salt |
//! | 16 | The instance UUID |
//! | 8 | The xlog's signature |
//! | 8 | The block's offset in it |
//! | any | The block |

use std::io;

use bytes::{Buf, BufMut};

use super::directory::create_atomically;
use super::{Directory, FileError, Signature};
use crate::proto::InstanceUuid;
use crate::storage::disk::{Disk, File, Placed, WriteFailure};

pub(super) const NAME: &str = "wal.redo";
/// Direct I/O needs addresses, offsets and lengths that are multiples of the device's block.
const PAGE: usize = 4096;
const HEADER_LEN: usize = 48;
const MAX_HALF: usize = 4 << 20;

/// Bytes of an xlog, with their place in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Extent<B = Vec<u8>> {
    pub instance: InstanceUuid,
    pub xlog: Signature,
    pub offset: u64,
    pub bytes: B,
}

impl<B: AsRef<[u8]>> Extent<B> {
    pub fn end(&self) -> u64 {
        self.offset + self.bytes.as_ref().len() as u64
    }

    fn is_continued_by(&self, next: &Extent<impl AsRef<[u8]>>) -> bool {
        (self.instance, self.xlog, self.end()) == (next.instance, next.xlog, next.offset)
    }
}

pub struct Redo {
    file: File,
    instance: InstanceUuid,
    /// Clients do not know it, so no tuple that an earlier lap has left can pass for a record.
    salt: u64,
    half: usize,
    /// Where the half that is being filled starts, and how much of it is used.
    start: usize,
    used: usize,
    /// The xlog is being synced up to the end of the other half.
    is_syncing: bool,
    buffer: Vec<u8>,
}

impl Redo {
    /// All of the xlog must be synced.
    pub fn create(
        directory: &Directory,
        disk: &mut dyn Disk,
        instance: InstanceUuid,
        max_xlog_size: u64,
    ) -> Result<Self, FileError> {
        let half = (max_xlog_size as usize).clamp(2 * PAGE, MAX_HALF).next_multiple_of(PAGE);
        // Space that is only reserved would need a change of metadata at its first write.
        let zeros = vec![0; half];
        let file = create_atomically(disk, &directory.path().join(NAME), |disk, file| {
            [0, half as u64].into_iter().try_for_each(|at| disk.write_all(file, &zeros, at))
        })?;
        disk.bypass_cache(&file);
        let (salt, buffer) = (uuid::Uuid::new_v4().as_u64_pair().1, Vec::new());
        Ok(Self { file, instance, salt, half, start: 0, used: 0, is_syncing: false, buffer })
    }

    pub fn can_hold(&self, block: &[u8]) -> bool {
        HEADER_LEN + block.len() <= self.half
    }

    /// Appends `block` to the xlog, and makes it durable here. After a failed write it may be in either file.
    pub fn write(
        &mut self,
        disk: &mut dyn Disk,
        xlog: Signature,
        block: Placed,
    ) -> Result<(), WriteFailure> {
        let len = (HEADER_LEN + block.bytes.len()).next_multiple_of(PAGE);
        if self.used + len > self.half {
            if self.is_syncing {
                disk.finish_sync(block.file).map_err(WriteFailure::Sync)?;
            }
            // The half has at least as many bytes as its blocks.
            disk.start_sync(
                block.file,
                block.offset.saturating_sub(self.used as u64)..block.offset,
            );
            self.switch_halves();
            self.is_syncing = true;
        }
        self.buffer.resize(self.buffer.len().max(len + PAGE), 0);
        let aligned = self.buffer.as_ptr().align_offset(PAGE);
        let record = &mut self.buffer[aligned..aligned + len];
        let extent =
            Extent { instance: self.instance, xlog, offset: block.offset, bytes: block.bytes };
        encode(&extent, self.salt, record);
        let offset = (self.start + self.used) as u64;
        let record = Placed { file: &self.file, bytes: record, offset };
        disk.write_with_copy(block, record).map_err(WriteFailure::Write)?;
        self.used += len;
        Ok(())
    }

    /// The xlog has been synced past the last record, or sealed. The next record does not continue
    /// this half, so it must begin one.
    pub fn note_synced(&mut self) {
        self.is_syncing = false;
        if self.used > 0 {
            self.switch_halves();
        }
    }

    fn switch_halves(&mut self) {
        (self.start, self.used) = (self.half - self.start, 0);
    }
}

fn encode(Extent { instance, xlog, offset, bytes }: &Extent<&[u8]>, salt: u64, record: &mut [u8]) {
    let (checksum, rest) = record.split_at_mut(4);
    let mut out = &mut *rest;
    out.put_u32_le(bytes.len() as u32);
    out.put_u64_le(salt);
    out.put_slice(instance.0.as_bytes());
    out.put_u64_le(xlog.0);
    out.put_u64_le(*offset);
    out.put_slice(bytes);
    out.fill(0);
    checksum.copy_from_slice(&crc32c::crc32c(&rest[..HEADER_LEN - 4 + bytes.len()]).to_le_bytes());
}

/// The salt and the block of the record at the start of `bytes`, if one is there and whole.
fn decode(bytes: &[u8]) -> Option<(u64, Extent<&[u8]>)> {
    let mut header = bytes.get(..HEADER_LEN)?;
    let (checksum, len) = (header.get_u32_le(), header.get_u32_le() as usize);
    let (salt, instance) = (header.get_u64_le(), uuid::Uuid::from_u128(header.get_u128()));
    let (xlog, offset) = (Signature(header.get_u64_le()), header.get_u64_le());
    let record = bytes.get(..HEADER_LEN + len)?;
    let extent =
        Extent { instance: InstanceUuid(instance), xlog, offset, bytes: &record[HEADER_LEN..] };
    (crc32c::crc32c(&record[4..]) == checksum).then_some((salt, extent))
}

/// The blocks that follow each other from the start of one half. What comes after them is of an earlier lap.
fn read_half(half: &[u8]) -> Option<Extent> {
    let (salt, Extent { instance, xlog, offset, .. }) = decode(half)?;
    let (mut run, mut at) = (Extent { instance, xlog, offset, bytes: Vec::new() }, 0);
    while let Some((found, next)) = half.get(at..).and_then(decode)
        && found == salt
        && run.is_continued_by(&next)
    {
        run.bytes.extend_from_slice(next.bytes);
        at += (HEADER_LEN + next.bytes.len()).next_multiple_of(PAGE);
    }
    Some(run)
}

/// The last blocks that were logged. The xlog had been synced up to the first of them.
pub(super) fn read(directory: &Directory) -> Result<Option<Extent>, FileError> {
    let path = directory.path().join(NAME);
    let bytes = match directory.disk().read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(FileError::io("read", &path))?,
    };
    let (first, second) = bytes.split_at(bytes.len() / 2);
    let mut runs = Vec::from_iter([first, second].into_iter().filter_map(read_half));
    runs.sort_by_key(|run| (run.xlog, run.offset));
    Ok(runs.into_iter().reduce(|mut older, newer| {
        if !older.is_continued_by(&newer) {
            return newer;
        }
        older.bytes.extend(newer.bytes);
        older
    }))
}

/// Durably, or a power cut could bring back a record of a write that was refused.
pub(super) fn remove(directory: &Directory, disk: &mut dyn Disk) -> Result<(), FileError> {
    let path = directory.path().join(NAME);
    match disk.remove(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed
            .and_then(|()| disk.sync_directory(directory.path()))
            .map_err(FileError::io("remove", &path)),
    }
}
