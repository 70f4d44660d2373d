//! Writing a snapshot.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use super::block::{self, END_MARKER, Encoding};
use super::directory::create_atomically;
use super::meta::Meta;
use super::{Directory, FileError, FileKind, Signature};
use crate::proto::{Dml, Header, InstanceUuid, Kind};
use crate::storage::ReadView;
use crate::storage::disk::Disk;

/// A block ends with the first row that passes this size.
const BLOCK_SIZE: usize = 128 << 10;
const ZSTD_LEVEL: i32 = 1;

/// The file appears whole and synced, or not at all. Setting `cancel` stops the work within a block.
pub fn write(
    directory: &Directory,
    disk: &mut dyn Disk,
    instance: InstanceUuid,
    view: &ReadView,
    cancel: &AtomicBool,
) -> Result<PathBuf, FileError> {
    let path = directory.file(FileKind::Snapshot, Signature::from(&view.vclock));
    let written = create_atomically(disk, &path, |disk, file| {
        let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        let mut out = Meta::new(instance, view.vclock.clone(), None).encode(FileKind::Snapshot);
        let (mut rows, mut offset) = (Vec::new(), 0);
        let mut tuples = view.tuples().peekable();
        while let Some(tuple) = tuples.next() {
            Header { is_local: tuple.is_local, ..Header::of(Kind::INSERT) }.encode(&mut rows);
            Dml::encode_tuple_body(tuple.space, tuple.bytes, &mut rows);
            if rows.len() < BLOCK_SIZE && tuples.peek().is_some() {
                continue;
            }
            if cancel.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            block::put(&mut out, Encoding::Zstd, [&compressor.compress(&rows)?[..]]);
            disk.write_all(file, &out, offset)?;
            offset += out.len() as u64;
            out.clear();
            rows.clear();
        }
        out.extend(END_MARKER);
        disk.write_all(file, &out, offset)
    });
    match written {
        Ok(_) => Ok(path),
        Err(_) if cancel.load(Ordering::Relaxed) => Err(FileError::Cancelled),
        Err(error) => Err(error),
    }
}
