//! `anonymous.toml`: the mark of an anonymous replica's directory, and which spaces it holds.
//!
//! Without it, such a directory could pass for a removed member's, and a space that was left out for
//! an empty one.

use std::collections::BTreeSet;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::directory::{self, create_atomically};
use super::{Directory, FileError};
use crate::storage::disk::Plain;

const NAME: &str = "anonymous.toml";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// Empty for all.
    pub spaces: BTreeSet<String>,
}

pub fn load(directory: &Directory) -> Result<Option<Mark>, FileError> {
    let path = directory.path().join(NAME);
    let damaged =
        |_| io::Error::other("it is damaged; empty the directory to fetch the data again");
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => text
            .and_then(|text| toml::from_str(&text).map_err(damaged))
            .map_err(FileError::io("read", &path)),
    }
}

/// Without a mark, removes any that is there.
pub fn store(directory: &Directory, mark: Option<&Mark>) -> Result<(), FileError> {
    let path = directory.path().join(NAME);
    let Some(mark) = mark else { return directory::remove(&path) };
    create_atomically(&mut Plain, &path, |disk, file| {
        disk.write_all(file, toml::to_string(mark).map_err(io::Error::other)?.as_bytes(), 0)
    })
    .map(drop)
}
