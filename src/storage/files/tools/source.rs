//! The files of a directory as they were at one moment, while its node may go on.

use std::path::Path;

use tracing::warn;

use super::extent::Extent;
use super::{ToolError, read_system_spaces, with_remedy};
use crate::proto::Vclock;
use crate::storage::files::backup_mark::{self, BackupMark};
use crate::storage::files::reader::FileReader;
use crate::storage::files::recovery::is_unwritten;
use crate::storage::files::{Directory, FileError, FileKind, Signature, anonymous, manifest};
use crate::storage::schema::system;

/// How often the files are listed again if a checkpoint comes in between.
const MAX_LISTINGS: usize = 20;
pub const NO_XLOG: &str = "has no xlog, so it ends at its last snapshot. That is as it should be for a backup from a router or from Tarantool's address; \
    with wal_mode none or Tarantool's wal_dir, later writes are missing";

/// An open file can still be read after the node has collected it.
pub struct Held {
    pub signature: Signature,
    /// An error says why the file cannot be opened, which matters only if it is needed.
    reader: Result<FileReader, String>,
}

impl Held {
    /// From its start, up to the length that it had.
    pub fn read(&self) -> Result<FileReader, ToolError> {
        Ok(self.reader.as_ref().map_err(|cause| ToolError::Impossible(cause.clone()))?.duplicate())
    }

    pub fn size(&self) -> u64 {
        self.reader.as_ref().map_or(0, FileReader::end)
    }
}

pub struct Source {
    pub directory: Directory,
    /// The oldest is first, here and in the next. There is at least one.
    pub snapshots: Vec<Held>,
    pub xlogs: Vec<Held>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self, ToolError> {
        let directory = Directory::inspect(path)?;
        let refuse =
            |problem: &str| Err(ToolError::Impossible(format!("{} {problem}", path.display())));
        if anonymous::load(&directory)?.is_some_and(|mark| !mark.spaces.is_empty()) {
            return refuse("holds only some of the spaces; use the directory of a whole replica");
        }
        manifest::check(&directory)?;
        backup_mark::warn_of_lost_files(&directory)?;
        let opened =
            (0..MAX_LISTINGS).find_map(|_| open_all(&directory).transpose()).transpose()?;
        let Some([snapshots, xlogs]) = opened else {
            return refuse("keeps changing; try again between two checkpoints");
        };
        if snapshots.is_empty() {
            return refuse(
                "has no snapshot; name a backup, or the data directory of a node that has started",
            );
        }
        if xlogs.is_empty() {
            warn!("{} {NO_XLOG}", path.display());
        }
        if !directory.list(FileKind::LossMarker)?.is_empty() {
            warn!("the log in {} once went further; `lycosa verify` says more", path.display());
        }
        Ok(Self { directory, snapshots, xlogs })
    }

    fn newest_snapshot(&self) -> Result<FileReader, ToolError> {
        let readers = self.snapshots.iter().rev().map(Held::read);
        readers.reduce(|newer, older| newer.or(older)).expect("a source has one")
    }

    /// The backup that its newest snapshot is from.
    pub fn mark(&self) -> Option<BackupMark> {
        self.newest_snapshot().ok()?.meta.backup
    }

    /// Fails if it is a backup whose rows went further than `reached`.
    pub fn check_end(&self, reached: &Vclock) -> Result<(), ToolError> {
        let check = |mark: BackupMark| mark.check_end(self.directory.path(), reached);
        self.mark().map_or(Ok(()), check).map_err(with_remedy)
    }

    /// Tells how far the newest snapshot goes.
    pub fn extent(&self) -> Result<Extent, ToolError> {
        let mut snapshot = self.newest_snapshot()?;
        let mut extent = Extent::new(snapshot.meta.instance);
        extent.note_start(&snapshot.meta.vclock, &snapshot.meta.stamps);
        read_system_spaces(&mut snapshot, system::CLUSTER, |dml| extent.note_member(dml))?;
        Ok(extent)
    }
}

/// Returns `None` if a checkpoint has come in between.
fn open_all(directory: &Directory) -> Result<Option<[Vec<Held>; 2]>, FileError> {
    let (snapshots, mut xlogs) =
        (directory.list(FileKind::Snapshot)?, directory.list(FileKind::Xlog)?);
    xlogs.pop_if(|last| is_torn(directory, *last));
    let open = |kind, signatures: &[Signature]| {
        let hold = |&signature| match directory.open(kind, signature) {
            Err(error) if error.is_not_found() => None,
            reader => Some(Held { signature, reader: reader.map_err(|error| error.cause()) }),
        };
        signatures.iter().map(hold).collect::<Option<Vec<_>>>()
    };
    let opened = open(FileKind::Snapshot, &snapshots).zip(open(FileKind::Xlog, &xlogs));
    let is_unchanged = directory.list(FileKind::Snapshot)? == snapshots;
    Ok(opened.filter(|_| is_unchanged).map(Into::into))
}

/// Whether a crash has come before the header of this xlog was written. Recovery drops the last one then.
pub fn is_torn(directory: &Directory, xlog: Signature) -> bool {
    is_unwritten(directory, &directory.file(FileKind::Xlog, xlog))
}
