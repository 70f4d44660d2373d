//! Putting data that has been fetched anew in the place of the old, and keeping the old.
//!
//! The new snapshot is first written into the folder that is to take the old files. Once it is whole
//! the exchange is decided, and whoever next locks the directory finishes it. So a crash at any
//! point leaves the old data or the new, and never a mixture.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use tracing::warn;

use super::directory::names_in;
use super::{Directory, FileError, FileKind, Signature, divergences, snapshot};
use crate::proto::InstanceUuid;
use crate::storage::ReadView;

const FOLDER_PREFIX: &str = "before-rejoin-";
const STAGED_SUFFIX: &str = ".joined";

/// Decides the exchange. After an error, call [`is_decided`].
pub fn stage(
    directory: &Directory,
    instance: InstanceUuid,
    view: &ReadView,
    cancel: &AtomicBool,
) -> Result<(), FileError> {
    let mut folders =
        (1u64..).map(|number| directory.path().join(format!("{FOLDER_PREFIX}{number}")));
    let folder = folders.find(|folder| !folder.exists()).expect("there are only so many");
    directory.disk().create_directory(&folder).map_err(FileError::io("create", &folder))?;
    let staged = folder.join(format!("{}.snap{STAGED_SUFFIX}", Signature::from(&view.vclock)));
    let written = directory
        .sync()
        .and_then(|()| snapshot::write_to(directory, &staged, instance, view, cancel));
    written.inspect_err(|_| _ = fs::remove_dir(&folder))
}

/// Whether a new snapshot waits to replace the old files, which must then take no more rows.
pub fn is_decided(directory: &Directory) -> Result<bool, FileError> {
    folders(directory)?
        .iter()
        .try_fold(false, |found, folder| Ok(found || staged_in(folder)?.is_some()))
}

/// Carries out an exchange that has been decided, if there is one. No xlog may be open.
pub fn finish(directory: &Directory) -> Result<(), FileError> {
    for folder in folders(directory)? {
        directory.remove_drafts(&folder)?;
        let Some(name) = staged_in(&folder)? else {
            // This fails unless it is empty.
            _ = fs::remove_dir(&folder);
            continue;
        };
        let mut old = Vec::from_iter(
            Some(directory.path().join(divergences::NAME)).filter(|file| file.exists()),
        );
        for kind in [FileKind::Xlog, FileKind::Snapshot] {
            old.extend(directory.list(kind)?.into_iter().map(|file| directory.file(kind, file)));
        }
        let mut disk = directory.disk();
        let mut exchange = || {
            disk.sync_directory(&folder)?;
            for file in &old {
                disk.rename(file, &folder.join(file.file_name().unwrap_or_default()))?;
            }
            disk.sync_directory(&folder)?;
            disk.sync_directory(directory.path())?;
            disk.rename(
                &folder.join(format!("{name}{STAGED_SUFFIX}")),
                &directory.path().join(&name),
            )?;
            disk.sync_directory(directory.path())?;
            disk.sync_directory(&folder)
        };
        exchange().map_err(FileError::io("move the old files to", &folder))?;
        warn!(
            "the files from before the rejoin are in {}; delete it once you need none of their rows",
            folder.display()
        );
    }
    Ok(())
}

/// For an operator's rejoin, which gives up this node's own rows, the lost ones too.
pub fn accept_losses(directory: &Directory) -> Result<(), FileError> {
    let markers = directory.list(FileKind::LossMarker)?;
    markers.into_iter().try_for_each(|marker| directory.remove(FileKind::LossMarker, marker))
}

fn folders(directory: &Directory) -> Result<Vec<PathBuf>, FileError> {
    let names = directory.names()?.into_iter().filter(|name| name.starts_with(FOLDER_PREFIX));
    Ok(names.map(|name| directory.path().join(name)).filter(|path| path.is_dir()).collect())
}

/// The name that the new snapshot is to have.
fn staged_in(folder: &Path) -> Result<Option<String>, FileError> {
    Ok(names_in(folder)?
        .iter()
        .find_map(|name| name.strip_suffix(STAGED_SUFFIX))
        .map(str::to_owned))
}
