//! The files of JSON lines that keep what the data loses to a conflict or to a new leader.

use std::io::{self, Write};

use super::{Directory, FileError, collection, conflicts, undone};
use crate::storage::Tuple;
use crate::storage::export::write_json;

/// A file of this size takes the place of the one before it, and a new one is begun.
const MAX_SIZE: u64 = 256 << 20;

/// Whole lines for each file.
#[derive(Default)]
pub struct Notes {
    pub conflicts: Vec<u8>,
    pub undone: Vec<u8>,
}

impl Notes {
    pub fn is_empty(&self) -> bool {
        self.conflicts.is_empty() && self.undone.is_empty()
    }

    pub fn extend(&mut self, later: &Self) {
        self.conflicts.extend(&later.conflicts);
        self.undone.extend(&later.undone);
    }

    /// Returns once they are on the disk.
    pub fn write(&self, directory: &Directory) -> Result<(), FileError> {
        let files = [(conflicts::NAME, &self.conflicts), (undone::NAME, &self.undone)];
        files.into_iter().filter(|(_, lines)| !lines.is_empty()).try_for_each(|(name, lines)| {
            collection::with_room(directory, || append(directory, name, lines))
        })
    }
}

/// Ends a line with those of `tuples` that exist.
pub(super) fn put_tuples(tuples: &[(&str, Option<&Tuple>)], out: &mut Vec<u8>) -> io::Result<()> {
    for (key, tuple) in tuples.iter().filter_map(|(key, tuple)| Some((key, (*tuple)?))) {
        write!(out, r#", "{key}": "#)?;
        write_json(tuple.bytes(), out)?;
    }
    writeln!(out, "}}")
}

fn append(directory: &Directory, name: &str, lines: &[u8]) -> Result<(), FileError> {
    let (path, mut disk) = (directory.path().join(name), directory.disk());
    let mut append = || -> io::Result<()> {
        if disk.metadata(&path).is_ok_and(|file| file.len >= MAX_SIZE) {
            disk.rename(&path, &directory.path().join(format!("{name}.old")))?;
        }
        let file = match disk.open_to_write(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(&path)?,
            opened => opened?,
        };
        let (len, mut last) = (file.status()?.len, [b'\n']);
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
