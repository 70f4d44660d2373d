//! Choosing and loading the snapshot from which recovery starts.

use std::sync::atomic::AtomicBool;

use tracing::info;

use super::table::{Finding, Findings};
use crate::proto::{ForkPoint, Lsn, ReplicaId};
use crate::storage::Database;
use crate::storage::files::meta::Meta;
use crate::storage::files::{
    Directory, FileError, FileKind, Signature, backup_mark, manifest, snapshot,
};

pub struct Base {
    pub database: Database,
    pub meta: Meta,
    /// The damaged snapshots after it, newest first.
    pub passed_over: Vec<(Signature, FileError)>,
    /// It is damaged itself.
    pub is_salvaged: bool,
}

/// The newest snapshot that is whole. Whether its xlogs make up for the newer ones shows only later.
pub fn load(
    directory: &Directory,
    findings: &mut Findings,
    cancel: &AtomicBool,
) -> Result<Base, FileError> {
    if let Err(flaw) = manifest::check_if_unused(directory) {
        findings.meet(Finding::IncompleteBackup, flaw)?;
    }
    backup_mark::warn_of_lost_files(directory)?;
    let read = |signature, salvage: Option<&mut Vec<FileError>>| {
        let reader = directory.open(FileKind::Snapshot, signature)?;
        let (meta, is_salvaged) = (reader.meta.clone(), salvage.is_some());
        info!(vclock = %meta.vclock, "loading {}", reader.path.display());
        let database = snapshot::load(reader, salvage, cancel)?;
        // Tarantool's snapshots leave vinyl tuples out, and its xlogs have only the newest.
        if let Some(space) = database.vinyl_space()
            && !meta.is_ours
            && !directory.has_empty_vinyl()?
        {
            let (path, space) = (directory.path().to_owned(), space.to_owned());
            return Err(FileError::Vinyl { path, space });
        }
        Ok(Base { database, meta, passed_over: Vec::new(), is_salvaged })
    };
    let mut passed_over = Vec::new();
    for signature in directory.list(FileKind::Snapshot)?.into_iter().rev() {
        let damage = match read(signature, None) {
            Err(FileError::Header { path, problem }) => {
                FileError::DamagedSnapshot { path, offset: 0, problem }
            }
            Err(damage @ FileError::DamagedSnapshot { .. }) => damage,
            loaded => return loaded.map(|base| Base { passed_over, ..base }),
        };
        passed_over.push((signature, damage));
    }
    let Some((newest, damage)) = passed_over.into_iter().next() else {
        let problem = FileError::NoSnapshot { path: directory.path().to_owned() };
        return Err(findings
            .meet(Finding::NoSnapshot, problem)
            .expect_err("nothing can be salvaged"));
    };
    findings.meet(Finding::SnapshotWithoutStandIn, damage)?;
    let mut damages = Vec::new();
    let base = read(newest, Some(&mut damages))?;
    damages.iter().skip(1).for_each(|damage| findings.drop_data(damage.cause()));
    // Any row may have been among the tuples.
    let origins = base.meta.vclock.components().filter(|(origin, _)| *origin != ReplicaId::LOCAL);
    origins.for_each(|(origin, _)| findings.fork_at(ForkPoint { origin, lsn: Lsn(1) }));
    Ok(base)
}
