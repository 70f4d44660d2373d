//! A backup of a whole sharded cluster, and restoring one.
//!
//! It has a backup of each replica set, all taken while no bucket moves, and a manifest that is written last.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Backup, Target};
use crate::client::directory::Directory;
use crate::diff::Replica;
use crate::proto::vshard::{BucketId, SchemaVersion, SetId};
use crate::sharding::schema::journal::Progress;
use crate::storage::buckets::{self, Buckets};
use crate::storage::files::tools::goal::Goal;
use crate::storage::files::tools::{self, backup, restore};
use crate::storage::schema::system;
use crate::storage::{Database, Visibility};
use crate::typed::{ClusterPosition, Position};

const MANIFEST: &str = "cluster.json";
/// A failover or a change of the schema spoils a try.
const MAX_TRIES: usize = 5;

type Outcome<T> = Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
struct Manifest {
    bucket_count: u32,
    /// How many buckets each has. Its backup is in the directory of its name.
    replicasets: BTreeMap<SetId, usize>,
}

/// What one replica set's backup has.
struct Part {
    buckets: Vec<BucketId>,
    /// Some bucket is on its way in or out.
    is_moving: bool,
    schema: SchemaVersion,
}

impl Part {
    fn of(database: &Database) -> Self {
        let rows = database.committed_space(buckets::NAME);
        let rows: Vec<_> =
            rows.iter().filter_map(Buckets::of).flat_map(|it| it.from(BucketId(0))).collect();
        let notes = database.space(system::SCHEMA).ok();
        Self {
            is_moving: rows.iter().any(|row| !row.status.is_writable()),
            buckets: rows.into_iter().map(|row| row.id).collect(),
            schema: notes.and_then(Progress::of).unwrap_or_default().version,
        }
    }
}

/// Why these do not make one cluster, if they do not.
fn flaw(parts: &[Part], bucket_count: u32) -> Option<&'static str> {
    let mut buckets: Vec<_> = parts.iter().flat_map(|part| &part.buckets).map(|id| id.0).collect();
    buckets.sort_unstable();
    let mut owners = parts.iter().filter(|part| !part.buckets.is_empty());
    let first = owners.next();
    match () {
        () if parts.iter().any(|part| part.is_moving)
            || !buckets.into_iter().eq(1..=bucket_count) =>
        {
            Some("the replica sets did not have each bucket exactly once")
        }
        () if owners.any(|part| Some(part.schema) != first.map(|it| it.schema)) => {
            Some("the schema changed meanwhile")
        }
        () => None,
    }
}

/// The key names a directory, and comes from a server or from a file.
fn check_key(id: &SetId) -> Outcome<&str> {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_".contains(it);
    match !id.as_str().is_empty() && id.as_str().chars().all(is_plain) {
        true => Ok(id.as_str()),
        false => Err(format!("the replica set {id} has a key that cannot name a directory").into()),
    }
}

impl Target {
    pub(super) async fn backup_cluster(&self, out: &Path) -> Outcome<Backup> {
        let (directory, mut tries) = (Directory::at(vec![self.address.clone()]), 0);
        loop {
            let hold = directory.hold().await.map_err(|error| error.within(&self.label))?;
            let taken = take(&directory, out).await;
            // The backups themselves show whether the hold has lasted.
            hold.release().await;
            tries += 1;
            match taken {
                Ok(backup) => return Ok(backup),
                Err((error, may_pass)) => {
                    _ = fs::read_dir(out)
                        .into_iter()
                        .flatten()
                        .flatten()
                        .try_for_each(|it| fs::remove_dir_all(it.path()));
                    if !may_pass || tries == MAX_TRIES {
                        return Err(error);
                    }
                }
            }
        }
    }
}

/// An error says whether another try may work. It has one replica set in memory at a time.
async fn take(directory: &Directory, out: &Path) -> Result<Backup, (Box<dyn Error>, bool)> {
    fn lasting(error: impl Into<Box<dyn Error>>) -> (Box<dyn Error>, bool) {
        (error.into(), false)
    }
    let members = directory.members().await.map_err(lasting)?;
    let (mut parts, mut replicasets, mut sets) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    for set in &members.sets {
        let (address, place) = (&set.addresses[0], out.join(check_key(&set.id).map_err(lasting)?));
        let master =
            Target { address: address.clone(), directory: None, label: address.to_string() };
        let fetch = async {
            let instance = master.connect().await?.greeting.instance;
            Outcome::Ok((instance, Replica::fetch(address).await?))
        };
        let (instance, Replica { mut database, .. }) = fetch.await.map_err(|error| {
            let remedy = "the same user must have the role 'replication' on the storages";
            (format!("cannot fetch replica set {} ({error}); {remedy}", set.id).into(), true)
        })?;
        database.forget_vote();
        let (view, part) = (database.committed_view(), Part::of(&database));
        let taken = backup::write_view(instance, &view, None, &place).map_err(lasting)?;
        let replicaset = database.membership(Visibility::Committed).replicaset;
        sets.insert(set.id.clone(), Position::new(replicaset, &taken.position).into());
        replicasets.insert(set.id.clone(), part.buckets.len());
        parts.push(part);
    }
    if let Some(flaw) = flaw(&parts, members.bucket_count) {
        return Err((format!("{flaw}; see 'lycosa shards', and try again").into(), true));
    }
    let write = || -> Outcome<()> {
        let mut file = File::create(out.join(MANIFEST))?;
        let manifest = Manifest { bucket_count: members.bucket_count, replicasets };
        writeln!(file, "{}", serde_json::to_string_pretty(&manifest)?)?;
        Ok(file.sync_all().and_then(|()| File::open(out)?.sync_all())?)
    };
    write().map_err(lasting)?;
    let schema = parts.iter().map(|part| part.schema).max().unwrap_or_default();
    let position = Position::of_cluster(ClusterPosition { schema, sets });
    Ok(Backup { position, time: None, warnings: Vec::new() })
}

/// One replica set of a restored cluster.
#[derive(Debug, Serialize)]
pub struct RestoredSet {
    /// Its key in the old cluster, and its directory.
    pub key: String,
    /// How many it has.
    pub buckets: usize,
    /// This UUID and the next are new.
    pub replicaset: String,
    /// It is the set's one member.
    pub instance: String,
}

/// The directories of a cluster's backup. Gives `None` for any other directory.
pub fn sets_in(backup: &Path) -> Outcome<Option<BTreeMap<String, usize>>> {
    let path = backup.join(MANIFEST);
    if !path.exists() {
        return Ok(None);
    }
    let damaged = |problem: &dyn std::fmt::Display| {
        format!("{} is damaged ({problem}); use another backup", path.display())
    };
    let manifest: Manifest =
        serde_json::from_slice(&fs::read(&path)?).map_err(|error| damaged(&error))?;
    if manifest.replicasets.values().sum::<usize>() != manifest.bucket_count as usize {
        return Err(damaged(&"it does not list all buckets").into());
    }
    let sets =
        manifest.replicasets.iter().map(|(id, count)| Ok((check_key(id)?.to_owned(), *count)));
    sets.collect::<Outcome<_>>().map(Some)
}

/// Restores each of [`sets_in`] into a directory of `out`.
pub fn restore_cluster(
    backup: &Path,
    sets: BTreeMap<String, usize>,
    out: &Path,
) -> Outcome<Vec<RestoredSet>> {
    tools::check_unused(out)?;
    let restore_set = |(key, buckets): (String, usize)| {
        let restored = restore::restore(&backup.join(&key), &Goal::End, None, &out.join(&key))?;
        Ok(RestoredSet {
            key,
            buckets,
            replicaset: restored.replicaset.to_string(),
            instance: restored.instance.to_string(),
        })
    };
    // Some of the sets must not pass for the cluster.
    sets.into_iter().map(restore_set).collect::<Outcome<_>>().inspect_err(|_| {
        _ = fs::read_dir(out)
            .into_iter()
            .flatten()
            .flatten()
            .try_for_each(|it| fs::remove_dir_all(it.path()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_has_each_bucket_once_and_one_schema() {
        let part = |ids: &[u32], changes| Part {
            buckets: ids.iter().copied().map(BucketId).collect(),
            is_moving: false,
            schema: SchemaVersion::after(changes),
        };
        assert_eq!(flaw(&[part(&[3], 5), part(&[1, 2], 5), part(&[], 0)], 3), None);
        for parts in [
            [part(&[1], 5), part(&[3], 5)],
            [part(&[1, 2], 5), part(&[2, 3], 5)],
            [part(&[1, 2], 5), part(&[3], 6)],
            [part(&[1, 2], 5), Part { is_moving: true, ..part(&[3], 5) }],
        ] {
            assert!(flaw(&parts, 3).is_some());
        }
    }
}
