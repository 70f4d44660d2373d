//! `backup.toml`: the files of a backup. Without it, a copy that was cut short looks like a node that has crashed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader};

use crc32c::Crc32cWriter;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::ToolError;
use crate::storage::files::directory::MANIFEST;
use crate::storage::files::{Directory, FileError, FileKind, records};

const REMEDY: &str = "copy the backup again, or delete backup.toml to use what is left of it";
const READ_SIZE: usize = 1 << 20;

#[derive(PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    size: u64,
    crc32c: u32,
}

/// By their names.
type Files = BTreeMap<String, Fingerprint>;

fn fingerprints(directory: &Directory) -> Result<Files, FileError> {
    let mut files = Files::new();
    for kind in [FileKind::Snapshot, FileKind::Xlog] {
        for signature in directory.list(kind)? {
            let (path, mut sum) = (directory.file(kind, signature), Crc32cWriter::new(io::sink()));
            let size = File::open(&path)
                .and_then(|file| io::copy(&mut BufReader::with_capacity(READ_SIZE, file), &mut sum))
                .map_err(FileError::io("read", &path))?;
            let name = path.file_name().unwrap_or_default().display().to_string();
            files.insert(name, Fingerprint { size, crc32c: sum.crc32c() });
        }
    }
    Ok(files)
}

pub fn write(backup: &Directory) -> Result<(), FileError> {
    records::store(backup, MANIFEST, Some(&fingerprints(backup)?))
}

/// Returns whether this is a backup, and fails if its files differ from those that were backed up.
/// Files that have been added, such as later xlogs, do not count.
pub fn check(directory: &Directory) -> Result<bool, ToolError> {
    let Some(listed) = records::load::<Files>(directory, MANIFEST, REMEDY)? else {
        return Ok(false);
    };
    let found = fingerprints(directory)?;
    let flaw = |(name, listed): (&String, &Fingerprint)| match found.get(name) {
        None => Some(format!("{} is missing", name.escape_debug())),
        Some(file) if file.size != listed.size => {
            Some(format!("{name} has {} bytes instead of {}", file.size, listed.size))
        }
        Some(file) => (file != listed).then(|| format!("{name} has changed")),
    };
    let empty = listed.is_empty().then(|| format!("{MANIFEST} is empty"));
    let flaws = listed.iter().filter_map(flaw).chain(empty).join(", ");
    if flaws.is_empty() {
        return Ok(true);
    }
    let path = directory.path().display();
    Err(ToolError::Impossible(format!("the backup {path} is not whole: {flaws}; {REMEDY}")))
}
