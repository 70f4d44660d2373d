//! Writing a snapshot, and loading one. Blocks are independent, so several threads work on them.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, iter, thread};

use zstd::bulk::Compressor;

use super::block::{self, END_MARKER, Encoding, Unpacker};
use super::directory::create_atomically;
use super::meta::Meta;
use super::numbering::{Flaw, Numbering, Span};
use super::reader::{Beyond, FileReader, Next};
use super::{Directory, FileError, FileKind, Signature, collection};
use crate::proto::{Dml, Header, InstanceUuid, Kind, Lsn, attach_versions};
use crate::storage::disk::{Disk, File};
use crate::storage::progress::{Progress, Unit};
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
    instance: InstanceUuid,
    view: &ReadView,
    cancel: &AtomicBool,
) -> Result<PathBuf, FileError> {
    let path = directory.file(FileKind::Snapshot, Signature::from(&view.vclock));
    write_to(directory, &path, instance, view, cancel).map(|()| path)
}

pub(super) fn write_to(
    directory: &Directory,
    path: &Path,
    instance: InstanceUuid,
    view: &ReadView,
    cancel: &AtomicBool,
) -> Result<(), FileError> {
    let meta = Meta::new(instance, view.vclock.clone(), view.stamps.clone());
    write_with(directory, path, meta, view, cancel)
}

/// `meta` is of the view's position.
pub(super) fn write_with(
    directory: &Directory,
    path: &Path,
    meta: Meta,
    view: &ReadView,
    cancel: &AtomicBool,
) -> Result<(), FileError> {
    let row_count = Some((view.tuple_count() + view.consensus_meta.rows().len()) as u64);
    let header = Meta { row_count, ..meta }.encode(FileKind::Snapshot);
    let fill = |disk: &mut dyn Disk, file: &File| {
        disk.write_all(file, &header, 0)?;
        let (mut len, mut written_back) = (header.len() as u64, 0);
        map_in_order(
            ("checkpoint", NICENESS),
            view.size(),
            blocks(view),
            packer,
            |block: io::Result<Vec<u8>>| {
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
            },
        )??;
        disk.write_all(file, &END_MARKER, len)
    };
    match collection::with_room(directory, || create_atomically(&mut *directory.disk(), path, fill))
    {
        Ok(_) => Ok(()),
        Err(_) if cancel.load(Ordering::Relaxed) => Err(FileError::Cancelled),
        Err(error) => Err(error),
    }
}

/// The rows of each block, not yet compressed. The first of each has its number, for [`Numbering`].
fn blocks(view: &ReadView) -> impl Iterator<Item = Vec<u8>> {
    let (mut tuples, mut consensus_meta, mut count) =
        (view.tuples().fuse(), view.consensus_meta.rows(), 0);
    let mut versions = view.versions.encode(view.tuple_count());
    iter::from_fn(move || {
        let mut rows = Vec::with_capacity(BLOCK_SIZE + BLOCK_SIZE / 8);
        let mut put_header = |header: Header, rows: &mut Vec<u8>| {
            Header { lsn: Lsn(if rows.is_empty() { count } else { 0 }), ..header }.encode(rows);
            count += 1;
        };
        while rows.len() < BLOCK_SIZE
            && let Some(tuple) = tuples.next()
        {
            put_header(Header { is_local: tuple.is_local, ..Header::of(Kind::INSERT) }, &mut rows);
            let body = rows.len();
            Dml::encode_tuple_body(tuple.space, tuple.bytes, &mut rows);
            if let Some(part) = versions.next() {
                attach_versions(&part, body, &mut rows);
            }
        }
        if rows.is_empty() {
            for (header, body) in consensus_meta.drain(..) {
                put_header(header, &mut rows);
                rows.extend(body);
            }
        }
        (!rows.is_empty()).then_some(rows)
    })
}

fn packer() -> impl FnMut(Vec<u8>) -> io::Result<Vec<u8>> {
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

/// With `salvage`, a damaged block is put there and passed over instead of being an error.
pub(super) fn load(
    mut reader: FileReader,
    mut salvage: Option<&mut Vec<FileError>>,
    cancel: &AtomicBool,
) -> Result<Database, FileError> {
    let (path, meta) = (reader.path.clone(), reader.meta.clone());
    let unloadable = |source| FileError::Unloadable { path: path.clone(), source };
    let damaged =
        |offset, problem| FileError::DamagedSnapshot { path: path.clone(), offset, problem };
    let end = reader.end();
    let mut progress = Progress::new("loading the snapshot", Unit::Bytes, Some(end));
    let (goes_on, mut is_stuck) = (salvage.is_some(), false);
    let blocks = iter::from_fn(|| {
        if is_stuck && !(goes_on && reader.skip_bad_block().ok()? == Beyond::Block) {
            return None;
        }
        let offset = reader.offset();
        progress.reach(offset);
        let block = match reader.next_packed() {
            Ok(Next::Block(block)) => Ok((offset, block)),
            Ok(Next::Sealed) => return None,
            Ok(Next::End | Next::Cut) => Err(damaged(offset, "it has no end marker")),
            Ok(Next::Damaged(problem)) => Err(damaged(offset, problem)),
            Err(error) => Err(error),
        };
        is_stuck = block.is_err();
        Some(block)
    });
    let worker = || {
        let mut unpacker = Unpacker::default();
        move |block: Result<_, FileError>| {
            let (offset, block) = block?;
            let rows = unpacker.unpack(block).map_err(|problem| damaged(offset, problem))?;
            Ok((offset, Span::of(&rows), Loader::of_block(&rows).map_err(unloadable)?))
        }
    };
    let (mut loader, mut numbering) = (Loader::default(), Numbering::new(&meta));
    let mut meet = |error| match (error, &mut salvage) {
        (damage @ FileError::DamagedSnapshot { .. }, Some(salvage)) => {
            salvage.push(damage);
            Ok(())
        }
        (error, _) => Err(error),
    };
    let consume = |part: Result<(u64, Span, Loader), FileError>| match part {
        _ if cancel.load(Ordering::Relaxed) => Err(FileError::Cancelled),
        Err(error) => meet(error),
        Ok((offset, span, part)) => {
            let order = numbering.follow(span);
            if order != Err(Flaw::Repeated) {
                loader.append(part);
            }
            order.or_else(|flaw| meet(damaged(offset, flaw.problem())))
        }
    };
    map_in_order(("recovery", 0), end, blocks, worker, consume)
        .map_err(FileError::io("start a thread to read", &path))??;
    drop(progress);
    if let Err(flaw) = numbering.finish() {
        meet(damaged(end.saturating_sub(END_MARKER.len() as u64), flaw.problem()))?;
    }
    let mut database = loader.finish(meta.instance, meta.vclock).map_err(unloadable)?;
    database.set_stamps(&meta.stamps);
    Ok(database)
}
