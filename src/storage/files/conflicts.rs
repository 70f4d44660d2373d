//! `conflicts.jsonl`: a line for each conflict between masters, with both tuples.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Directory, FileError};
use crate::storage::export::write_json;
use crate::storage::{Conflict, Resolution, Tuple};

pub const NAME: &str = "conflicts.jsonl";
/// A journal of this size takes the place of the one before it, and a new one is begun.
const MAX_SIZE: u64 = 256 << 20;
const PREVIOUS_NAME: &str = "conflicts.jsonl.old";

pub fn put_line(conflict: &Conflict, resolution: &Resolution, now: SystemTime, out: &mut Vec<u8>) {
    let Conflict { space, index, local, remote, origin, lsn, .. } = conflict;
    let (action, stored) = match resolution {
        Resolution::Stop => ("stopped", None),
        Resolution::Skip => ("skipped", None),
        Resolution::Replace(tuple) => ("replaced", Some(tuple)),
    };
    let (name, index) = (serde_json::Value::from(&*space.name), serde_json::Value::from(&**index));
    let time = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let mut put = || {
        write!(
            out,
            r#"{{"time": {time:.6}, "origin": {origin}, "lsn": {lsn}, "space": {}, "#,
            space.id
        )?;
        write!(out, r#""name": {name}, "index": {index}, "action": "{action}""#)?;
        for (key, tuple) in [("local", Some(local)), ("remote", Some(remote)), ("stored", stored)] {
            if let Some(tuple) = tuple.map(Tuple::bytes) {
                write!(out, r#", "{key}": "#)?;
                write_json(tuple, out)?;
            }
        }
        writeln!(out, "}}")
    };
    put().expect("a vector takes every write");
}

/// Returns once `lines` are on the disk.
pub fn append(directory: &Directory, lines: &[u8]) -> Result<(), FileError> {
    let (path, mut disk) = (directory.path().join(NAME), directory.disk());
    let mut append = || -> io::Result<()> {
        if fs::metadata(&path).is_ok_and(|file| file.len() >= MAX_SIZE) {
            disk.rename(&path, &directory.path().join(PREVIOUS_NAME))?;
        }
        let file = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(&path)?,
            opened => opened?,
        };
        let (len, mut last) = (file.metadata()?.len(), [b'\n']);
        match len.checked_sub(1) {
            Some(end) => file.read_exact_at(&mut last, end)?,
            None => disk.sync_directory(directory.path())?,
        }
        // A crash may have cut the last line short.
        let lines = [if last == [b'\n'] { &[][..] } else { b"\n" }, lines].concat();
        let written = disk.write_all(&file, &lines, len).and_then(|()| disk.sync(&file));
        written.inspect_err(|_| _ = disk.truncate(&file, len))
    };
    append().map_err(FileError::io("write", &path))
}
