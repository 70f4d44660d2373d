//! `releases.toml`: the release that each Tarantool among this node's peers was last seen to run.

use std::collections::BTreeMap;

use super::{Directory, FileError, records};
use crate::proto::{InstanceUuid, Version};

const NAME: &str = "releases.toml";

pub type Releases = BTreeMap<InstanceUuid, Version>;

pub fn load(directory: &Directory) -> Releases {
    let loaded = records::load::<BTreeMap<_, String>>(directory, NAME, "it will be rebuilt");
    let texts = loaded.inspect_err(|problem| tracing::warn!("{problem}")).ok().flatten();
    let parse = |(peer, text): (_, String)| Some((peer, Version::parse(&text)?));
    texts.into_iter().flatten().filter_map(parse).collect()
}

pub fn store(directory: &Directory, releases: &Releases) -> Result<(), FileError> {
    let texts: BTreeMap<_, _> = releases.iter().map(|(peer, it)| (peer, it.to_string())).collect();
    records::store(directory, NAME, Some(&texts).filter(|texts| !texts.is_empty()))
}
