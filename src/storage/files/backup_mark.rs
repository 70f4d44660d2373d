//! What the header of each file in a backup says about the whole backup. So whichever files are lost,
//! the manifest included, the rest show it.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use itertools::Itertools;
use tracing::warn;

use super::{Directory, FileError, FileKind};
use crate::proto::Vclock;
use crate::proto::msgpack::Malformed;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BackupMark {
    /// How many snapshots and xlogs it has.
    pub file_count: usize,
    /// The position after its last row.
    pub end: Vclock,
    /// The backup is known to have every row up to this time.
    pub time: Option<SystemTime>,
}

impl BackupMark {
    /// This stays true of a directory in which a node has run since, as its log only grows.
    pub fn check_end(&self, directory: &Path, reached: &Vclock) -> Result<(), FileError> {
        if reached.reaches(&self.end) {
            return Ok(());
        }
        Err(FileError::IncompleteBackup {
            path: directory.to_owned(),
            flaw: format!("its files end at {reached}, but it was taken at {}", self.end),
            remedy: format!(
                "keep what is left of it with force_recovery or `lycosa restore --to-vclock {}`",
                pairs(reached)
            ),
        })
    }
}

/// Returns whether this is a backup, and fails if it has lost files. Once a node has run here, and may
/// have removed some, it is none: that shows in a file without the mark.
pub fn count_files(directory: &Directory) -> Result<bool, FileError> {
    let (mut mark, mut count) = (None::<BackupMark>, 0);
    for kind in [FileKind::Xlog, FileKind::Snapshot] {
        let newest_first = directory.list(kind)?.into_iter().rev();
        for meta in newest_first.filter_map(|signature| directory.meta(kind, signature).ok()) {
            match meta.backup {
                Some(own) if *mark.get_or_insert_with(|| own.clone()) == own => count += 1,
                _ => return Ok(false),
            }
        }
    }
    match mark {
        Some(BackupMark { file_count, .. }) if count < file_count => {
            Err(FileError::IncompleteBackup {
                path: directory.path().to_owned(),
                flaw: format!("it has {count} of its {file_count} snapshots and xlogs"),
                remedy: "keep what is left of it with `lycosa restore`".into(),
            })
        }
        mark => Ok(mark.is_some()),
    }
}

/// The rest may still have every row, which [`BackupMark::check_end`] decides.
pub fn warn_of_lost_files(directory: &Directory) -> Result<(), FileError> {
    match count_files(directory) {
        Err(flaw @ FileError::IncompleteBackup { .. }) => warn!("{}", flaw.cause()),
        counted => _ = counted?,
    }
    Ok(())
}

fn pairs(vclock: &Vclock) -> String {
    vclock.components().map(|(origin, lsn)| format!("{origin}:{lsn}")).join(",")
}

/// `FILES/TIME/ORIGIN:LSN,...`, as one word. The time is in nanoseconds since 1970, or empty.
impl fmt::Display for BackupMark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let age = self.time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let nanos = age.and_then(|age| u64::try_from(age.as_nanos()).ok());
        write!(f, "{}/{}/{}", self.file_count, nanos.iter().format(""), pairs(&self.end))
    }
}

impl FromStr for BackupMark {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let (file_count, nanos, end) = text.split('/').collect_tuple().ok_or(Malformed)?;
        Ok(Self {
            file_count: file_count.parse().map_err(|_| Malformed)?,
            end: format!("{{{end}}}").parse()?,
            time: nanos.parse().ok().map(|nanos| UNIX_EPOCH + Duration::from_nanos(nanos)),
        })
    }
}
