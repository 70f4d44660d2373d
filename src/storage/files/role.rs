//! `role.toml`: the value that a call has given to `read_only`, while it differs from the configured one.

use serde::{Deserialize, Serialize};

use super::{Directory, FileError, records};

pub const NAME: &str = "role.toml";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Role {
    pub read_only: bool,
}

#[derive(Serialize, Deserialize)]
struct Record {
    read_only: bool,
    /// The directory's, by which a copy is known.
    inode: Option<u64>,
}

fn inode(directory: &Directory) -> Result<u64, FileError> {
    Ok(directory.metadata(directory.path())?.inode)
}

/// A copy of a directory is not made writable by what was set on the original.
pub fn load(directory: &Directory) -> Result<Option<Role>, FileError> {
    let remedy = "delete it, and set read_only to what this node is to be";
    let (record, own) = (records::load::<Record>(directory, NAME, remedy)?, inode(directory)?);
    Ok(record.map(|Record { read_only, inode }| Role {
        read_only: read_only || inode.is_some_and(|inode| inode != own),
    }))
}

/// If `role` is `None`, this removes any that is there.
pub fn store(directory: &Directory, role: Option<Role>) -> Result<(), FileError> {
    let inode = Some(inode(directory)?);
    let record = role.map(|Role { read_only }| Record { read_only, inode });
    records::store(directory, NAME, record.as_ref())?;
    // A power cut must not bring a removed one back.
    role.map_or_else(|| directory.sync(), |_| Ok(()))
}
