//! `followers.toml`: the replicas that read this node's xlogs, and how far each has come.
//!
//! It keeps their files safe across a restart. A position in it may be stale, which only keeps more.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Directory, FileError, records};
use crate::proto::{InstanceUuid, Vclock};

const NAME: &str = "followers.toml";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Follower {
    #[serde(with = "records::text")]
    pub vclock: Vclock,
    /// The Unix time at which to stop holding files: for a member that is only presumed to follow this
    /// node, and for an anonymous replica that has left.
    pub presumed_until: Option<u64>,
    #[serde(rename = "anonymous", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_anonymous: bool,
}

pub type Followers = BTreeMap<InstanceUuid, Follower>;

/// Returns `None` if the file is absent, as in a directory that Tarantool wrote, or unreadable.
pub fn load(directory: &Directory) -> Option<Followers> {
    let loaded = records::load(directory, NAME, "it will be rebuilt");
    loaded.inspect_err(|problem| tracing::warn!("{problem}")).ok()?
}

pub fn store(directory: &Directory, followers: &Followers) -> Result<(), FileError> {
    records::store(directory, NAME, Some(followers))
}
