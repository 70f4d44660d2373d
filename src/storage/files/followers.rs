//! `followers.toml`: the replicas that read this node's xlogs, and how far each has come.
//!
//! It keeps their files safe across a restart. A position in it may be stale, which only keeps more.

use std::collections::BTreeMap;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::directory::create_atomically;
use super::{Directory, FileError};
use crate::proto::{InstanceUuid, Vclock};
use crate::storage::disk::Plain;

const NAME: &str = "followers.toml";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Follower {
    pub vclock: Vclock,
    /// Set for a member that is only presumed to follow this node: the Unix time at which to stop.
    pub presumed_until: Option<u64>,
}

pub type Followers = BTreeMap<InstanceUuid, Follower>;

#[derive(Serialize, Deserialize)]
struct Record {
    vclock: String,
    presumed_until: Option<u64>,
}

/// `None` if the file is absent, as in a directory that Tarantool wrote, or unreadable.
pub fn load(directory: &Directory) -> Option<Followers> {
    let path = directory.path().join(NAME);
    let parse = |text: String| {
        let records: BTreeMap<String, Record> = toml::from_str(&text).ok()?;
        let follower = |(uuid, Record { vclock, presumed_until }): (String, Record)| {
            Some((uuid.parse().ok()?, Follower { vclock: vclock.parse().ok()?, presumed_until }))
        };
        records.into_iter().map(follower).collect()
    };
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        text => text.ok().and_then(parse).or_else(|| {
            tracing::warn!("{} is unreadable and will be rebuilt", path.display());
            None
        }),
    }
}

pub fn store(directory: &Directory, followers: &Followers) -> Result<(), FileError> {
    let record = |(uuid, follower): (&InstanceUuid, &Follower)| {
        (
            uuid.to_string(),
            Record { vclock: follower.vclock.to_string(), presumed_until: follower.presumed_until },
        )
    };
    let records: BTreeMap<_, _> = followers.iter().map(record).collect();
    create_atomically(&mut Plain, &directory.path().join(NAME), |disk, file| {
        disk.write_all(file, toml::to_string(&records).map_err(io::Error::other)?.as_bytes(), 0)
    })
    .map(drop)
}
