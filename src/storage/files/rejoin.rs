//! Putting data that has been fetched anew in the place of the old, and keeping the old.
//!
//! The new snapshot is first written into the folder that is to take the old files. Once it is whole
//! the exchange is decided, and whoever next locks the directory finishes it. So a crash at any
//! point leaves the old data or the new, and never a mixture.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use itertools::Itertools;
use tracing::warn;

use super::divergences::Divergences;
use super::{Directory, FileError, FileKind, Signature, divergences, redo, snapshot};
use crate::proto::InstanceUuid;
use crate::storage::ReadView;

const FOLDER_PREFIX: &str = "before-rejoin-";
const STAGED_SUFFIX: &str = ".joined";
/// This file marks a folder whose files the operator has seen to.
const ACKNOWLEDGED: &str = "acknowledged";

/// Decides the exchange. After an error, call [`is_decided`].
pub fn stage(
    directory: &Directory,
    instance: InstanceUuid,
    view: &ReadView,
    inherited: &Divergences,
    cancel: &AtomicBool,
) -> Result<(), FileError> {
    let mut folders =
        (1u64..).map(|number| directory.path().join(format!("{FOLDER_PREFIX}{number}")));
    let folder = folders.find(|folder| !directory.has(folder)).expect("there are only so many");
    directory.disk().create_directory(&folder).map_err(FileError::io("create", &folder))?;
    let staged = folder.join(format!("{}.snap{STAGED_SUFFIX}", Signature::from(&view.vclock)));
    let written = directory
        .sync()
        .and_then(|()| inherited.store_as(directory, &staged_record(&folder)))
        .and_then(|()| snapshot::write_to(directory, &staged, instance, view, cancel));
    written.inspect_err(|_| {
        if staged_in(directory, &folder).is_ok_and(|snapshot| snapshot.is_none()) {
            _ = tidy(directory, &folder);
        }
    })
}

/// The name, within the directory, of the new data's `diverged.toml`.
fn staged_record(folder: &Path) -> String {
    format!(
        "{}/{}{STAGED_SUFFIX}",
        folder.file_name().unwrap_or_default().display(),
        divergences::NAME
    )
}

/// Clears up a folder with no new snapshot in it.
fn tidy(directory: &Directory, folder: &Path) -> Result<(), FileError> {
    directory.store_text(&staged_record(folder), None)?;
    _ = directory.disk().remove_directory(folder);
    Ok(())
}

/// Whether a new snapshot waits to replace the old files, which must then take no more rows.
pub fn is_decided(directory: &Directory) -> Result<bool, FileError> {
    folders(directory)?
        .iter()
        .try_fold(false, |found, folder| Ok(found || staged_in(directory, folder)?.is_some()))
}

/// Carries out an exchange that has been decided, if there is one. No xlog may be open.
pub fn finish(directory: &Directory) -> Result<(), FileError> {
    for folder in folders(directory)? {
        directory.remove_drafts(&folder)?;
        let Some(name) = staged_in(directory, &folder)? else {
            tidy(directory, &folder)?;
            continue;
        };
        let record = directory.load_text(&staged_record(&folder))?;
        let mut old = Vec::new();
        for kind in [FileKind::Xlog, FileKind::Snapshot] {
            old.extend(directory.list(kind)?.into_iter().map(|file| directory.file(kind, file)));
        }
        // It is left only if the log could not be closed, and then it belongs with the old xlogs.
        old.extend(Some(directory.path().join(redo::NAME)).filter(|redo| directory.has(redo)));
        let mut disk = directory.disk();
        disk.sync_directory(&folder).map_err(FileError::io("sync", &folder))?;
        directory.store_text(divergences::NAME, record.as_deref())?;
        let mut exchange = || {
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
        tidy(directory, &folder)?;
        warn!(
            "the files from before the rejoin are in {}; save the rows that you need, then run 'lycosa acknowledge' or delete it",
            folder.display()
        );
    }
    Ok(())
}

/// An operator's rejoin gives up this node's own rows, the lost ones too.
pub fn accept_losses(directory: &Directory) -> Result<(), FileError> {
    let markers = directory.list(FileKind::LossMarker)?;
    markers.into_iter().try_for_each(|marker| directory.remove(FileKind::LossMarker, marker))
}

/// The folders with old files that the operator has not seen to.
pub fn unacknowledged(directory: &Directory) -> Result<Vec<PathBuf>, FileError> {
    let has_old_files = |folder: &PathBuf| {
        let names = directory.names_in(folder).unwrap_or_default();
        names.iter().any(|name| name.ends_with(".snap"))
            && !names.iter().any(|name| name == ACKNOWLEDGED)
    };
    Ok(folders(directory)?.into_iter().filter(has_old_files).sorted().collect())
}

pub fn acknowledge(directory: &Directory, folder: &Path) -> Result<(), FileError> {
    let name = format!("{}/{ACKNOWLEDGED}", folder.file_name().unwrap_or_default().display());
    directory.store_text(&name, Some(""))
}

fn folders(directory: &Directory) -> Result<Vec<PathBuf>, FileError> {
    let names = directory.names()?.into_iter().filter(|name| name.starts_with(FOLDER_PREFIX));
    Ok(names
        .map(|name| directory.path().join(name))
        .filter(|path| directory.metadata(path).is_ok_and(|it| it.is_directory))
        .collect())
}

/// The name that the new snapshot is to have.
fn staged_in(directory: &Directory, folder: &Path) -> Result<Option<String>, FileError> {
    let names = directory.names_in(folder)?;
    Ok(names
        .iter()
        .filter_map(|name| name.strip_suffix(STAGED_SUFFIX))
        .find(|name| name.ends_with(".snap"))
        .map(str::to_owned))
}
