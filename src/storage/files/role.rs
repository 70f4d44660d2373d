//! `role.toml`: the value that a call has given to `read_only`, while it differs from the configured one.

use serde::{Deserialize, Serialize};

use super::{Directory, FileError, records};

pub const NAME: &str = "role.toml";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub read_only: bool,
}

pub fn load(directory: &Directory) -> Result<Option<Role>, FileError> {
    records::load(directory, NAME, "delete it, and set read_only to what this node is to be")
}

/// Without a role, removes any that is there.
pub fn store(directory: &Directory, role: Option<Role>) -> Result<(), FileError> {
    records::store(directory, NAME, role.as_ref())?;
    // A power cut must not bring a removed one back.
    role.map_or_else(|| directory.sync(), |_| Ok(()))
}
