//! Writing a snapshot, and loading one. Blocks are independent, so several threads work on them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, iter, thread};

use zstd::bulk::Compressor;

use super::block::{self, END_MARKER, Encoding, Unpacker};
use super::directory::create_atomically;
use super::meta::Meta;
use super::reader::{FileReader, Next};
use super::{Directory, FileError, FileKind, Signature};
use crate::proto::{Dml, Header, InstanceUuid, Kind};
use crate::storage::disk::Disk;
use crate::storage::workers::map_in_order;
use crate::storage::{Database, Loader, ReadView};

/// A block ends with the first row that passes this size.
const BLOCK_SIZE: usize = 128 << 10;
const ZSTD_LEVEL: i32 = 1;
/// The disk is given this much at a time. Left to the final sync, all of it would stand in the way
/// of the WAL's.
const WRITEBACK_STEP: u64 = 2 << 20;
/// How far the compressing threads give way to those that serve clients.
const NICENESS: i32 = 10;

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
        let header = Meta::new(instance, view.vclock.clone(), None).encode(FileKind::Snapshot);
        disk.write_all(file, &header, 0)?;
        let (mut len, mut written_back) = (header.len() as u64, 0);
        map_in_order("checkpoint", blocks(view), packer, |block: io::Result<Vec<u8>>| {
            if cancel.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            let block = block?;
            disk.write_all(file, &block, len)?;
            len += block.len() as u64;
            if len >= written_back + WRITEBACK_STEP {
                disk.start_writeback(file, written_back..len);
                written_back = len;
            }
            thread::yield_now();
            Ok::<_, io::Error>(())
        })??;
        disk.write_all(file, &END_MARKER, len)
    });
    match written {
        Ok(_) => Ok(path),
        Err(_) if cancel.load(Ordering::Relaxed) => Err(FileError::Cancelled),
        Err(error) => Err(error),
    }
}

/// The rows of each block, not yet compressed.
fn blocks(view: &ReadView) -> impl Iterator<Item = Vec<u8>> {
    let mut tuples = view.tuples();
    iter::from_fn(move || {
        let mut rows = Vec::with_capacity(BLOCK_SIZE + BLOCK_SIZE / 8);
        while rows.len() < BLOCK_SIZE
            && let Some(tuple) = tuples.next()
        {
            Header { is_local: tuple.is_local, ..Header::of(Kind::INSERT) }.encode(&mut rows);
            Dml::encode_tuple_body(tuple.space, tuple.bytes, &mut rows);
        }
        (!rows.is_empty()).then_some(rows)
    })
}

fn packer() -> impl FnMut(Vec<u8>) -> io::Result<Vec<u8>> {
    // On Linux this is for the calling thread alone.
    _ = rustix::process::nice(NICENESS);
    let mut compressor = None;
    move |rows| {
        let compressor = match &mut compressor {
            Some(compressor) => compressor,
            None => compressor.insert(Compressor::new(ZSTD_LEVEL)?),
        };
        let mut block = Vec::new();
        block::put(&mut block, Encoding::Zstd, [&compressor.compress(&rows)?[..]]);
        // The scheduler would let it finish a slice of some milliseconds before a client's request runs.
        thread::yield_now();
        Ok(block)
    }
}

pub(super) fn load(mut reader: FileReader, cancel: &AtomicBool) -> Result<Database, FileError> {
    let (path, meta) = (reader.path.clone(), reader.meta.clone());
    let unloadable = |source| FileError::Unloadable { path: path.clone(), source };
    let damaged =
        |offset, problem| FileError::DamagedSnapshot { path: path.clone(), offset, problem };
    let blocks = iter::from_fn(|| {
        let offset = reader.offset();
        Some(match reader.next_packed() {
            Ok(Next::Block(block)) => Ok((offset, block)),
            Ok(Next::Sealed) => return None,
            Ok(Next::End | Next::Cut) => Err(damaged(offset, "it has no end marker")),
            Ok(Next::Damaged(problem)) => Err(damaged(offset, problem)),
            Err(error) => Err(error),
        })
    });
    let worker = || {
        let mut unpacker = Unpacker::default();
        move |block: Result<_, FileError>| {
            let (offset, block) = block?;
            let rows = unpacker.unpack(block).map_err(|problem| damaged(offset, problem))?;
            Loader::of_block(&rows).map_err(unloadable)
        }
    };
    let mut loader = Loader::default();
    let consume = |part: Result<Loader, FileError>| match cancel.load(Ordering::Relaxed) {
        true => Err(FileError::Cancelled),
        false => part.map(|part| loader.append(part)),
    };
    map_in_order("recovery", blocks, worker, consume)
        .map_err(FileError::io("start a thread to read", &path))??;
    loader.finish(meta.instance, meta.vclock).map_err(unloadable)
}
