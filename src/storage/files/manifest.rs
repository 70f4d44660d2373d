//! `backup.toml`: the size and checksum of each file of a backup.

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::path::PathBuf;

use crc32c::Crc32cWriter;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Directory, FileError, FileKind, records};

const MANIFEST: &str = "backup.toml";
const RESTORED: &str = "restored";
const REMEDY: &str = "delete backup.toml to use what is left of it";
const READ_SIZE: usize = 1 << 20;

#[derive(PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    size: u64,
    crc32c: u32,
}

/// By their names.
type Files = BTreeMap<String, Fingerprint>;

/// The snapshots and xlogs, by their names.
fn paths(directory: &Directory) -> Result<BTreeMap<String, PathBuf>, FileError> {
    let mut paths = BTreeMap::new();
    for kind in [FileKind::Snapshot, FileKind::Xlog] {
        for signature in directory.list(kind)? {
            let path = directory.file(kind, signature);
            paths.insert(path.file_name().unwrap_or_default().display().to_string(), path);
        }
    }
    Ok(paths)
}

fn fingerprints(directory: &Directory) -> Result<Files, FileError> {
    let fingerprint = |(name, path): (String, PathBuf)| {
        let mut sum = Crc32cWriter::new(io::sink());
        let size = directory
            .disk()
            .open(&path)
            .and_then(|file| {
                io::copy(&mut BufReader::with_capacity(READ_SIZE, file.reader()), &mut sum)
            })
            .map_err(FileError::io("read", &path))?;
        Ok((name, Fingerprint { size, crc32c: sum.crc32c() }))
    };
    paths(directory)?.into_iter().map(fingerprint).collect()
}

#[cfg(any(test, feature = "cli"))]
pub fn write(backup: &Directory) -> Result<(), FileError> {
    records::store(backup, MANIFEST, Some(&fingerprints(backup)?))
}

/// Once a node changes its files, it is a backup no longer.
pub fn remove(directory: &Directory) -> Result<(), FileError> {
    if !directory.is_locked() || !directory.has(&directory.path().join(MANIFEST)) {
        return Ok(());
    }
    directory.store_text(RESTORED, Some(""))?;
    directory.store_text(MANIFEST, None)
}

/// Whether the node has started on a backup, and may still lack rows that it once acknowledged.
pub fn is_restored(directory: &Directory) -> bool {
    directory.has(&directory.path().join(RESTORED))
}

pub fn note_caught_up(directory: &Directory) -> Result<(), FileError> {
    if is_restored(directory) { directory.store_text(RESTORED, None) } else { Ok(()) }
}

fn load(directory: &Directory) -> Result<Option<Files>, FileError> {
    records::load(directory, MANIFEST, &format!("copy the backup again, or {REMEDY}"))
}

/// Returns whether this is a backup, and fails if its files differ from those that were backed up.
/// Files that have been added, such as later xlogs, do not count.
pub fn check(directory: &Directory) -> Result<bool, FileError> {
    let Some(listed) = load(directory)? else { return Ok(false) };
    compare(directory, &listed, &fingerprints(directory)?).map(|()| true)
}

/// This is like [`check`], unless files have been added: Tarantool leaves the manifest behind when it runs here.
pub fn check_if_unused(directory: &Directory) -> Result<(), FileError> {
    let Some(listed) = load(directory)? else { return Ok(()) };
    match paths(directory)?.keys().all(|name| listed.contains_key(name)) {
        true => compare(directory, &listed, &fingerprints(directory)?),
        false => Ok(()),
    }
}

fn compare(directory: &Directory, listed: &Files, found: &Files) -> Result<(), FileError> {
    let flaw = |(name, listed): (&String, &Fingerprint)| match found.get(name) {
        None => Some(format!("{} is missing", name.escape_debug())),
        Some(file) if file.size != listed.size => {
            Some(format!("{name} has {} bytes instead of {}", file.size, listed.size))
        }
        Some(file) => (file != listed).then(|| format!("{name} has changed")),
    };
    let empty = listed.is_empty().then(|| format!("{MANIFEST} is empty"));
    let flaw = listed.iter().filter_map(flaw).chain(empty).join(", ");
    if flaw.is_empty() {
        return Ok(());
    }
    let (path, remedy) = (directory.path().to_owned(), REMEDY.to_owned());
    Err(FileError::IncompleteBackup { path, flaw, remedy })
}
