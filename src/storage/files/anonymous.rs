//! `anonymous.toml`: the mark of an anonymous replica's directory, and which spaces it holds.
//!
//! Without it, such a directory could pass for a removed member's, and a space that was left out for
//! an empty one.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Directory, FileError, records};

const NAME: &str = "anonymous.toml";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    /// An empty set means all spaces.
    pub spaces: BTreeSet<String>,
}

pub fn load(directory: &Directory) -> Result<Option<Mark>, FileError> {
    records::load(directory, NAME, "empty the directory to fetch the data again")
}

/// If `mark` is `None`, this removes any that is there.
pub fn store(directory: &Directory, mark: Option<&Mark>) -> Result<(), FileError> {
    records::store(directory, NAME, mark)
}
