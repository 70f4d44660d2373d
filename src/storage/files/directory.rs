//! The names in a data directory, and its lock.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::FileError;
use super::meta::Meta;
use super::reader::FileReader;
use crate::proto::{InstanceUuid, Vclock};
use crate::storage::disk::{Disk, Plain};

const IN_PROGRESS: &str = "inprogress";
const JOINER: &str = "joining.uuid";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Xlog,
    Snapshot,
    /// An xlog header alone: the proof that the log once reached its position.
    LossMarker,
}

impl FileKind {
    fn suffix(self) -> &'static str {
        match self {
            Self::Xlog => ".xlog",
            Self::Snapshot => ".snap",
            Self::LossMarker => ".xlog.missing",
        }
    }
}

/// A file's name: the sum of its vclock. An xlog's is the position before its first row.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature(pub u64);

impl From<&Vclock> for Signature {
    fn from(vclock: &Vclock) -> Self {
        Self(vclock.signature())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:020}", self.0)
    }
}

/// A data directory. While it is locked, no other node can use it.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    lock: File,
    is_locked: bool,
}

impl Directory {
    /// Creates the directory if need be, locks it as Tarantool does, and removes unfinished files.
    pub fn lock(path: &Path) -> Result<Self, FileError> {
        // Private, since the files hold every tuple and password hash.
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(FileError::io("create the directory", path))?;
        let lock = File::open(path).map_err(FileError::io("open", path))?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|errno| match errno {
            Errno::WOULDBLOCK => FileError::Locked { path: path.to_owned() },
            errno => FileError::io("lock", path)(errno.into()),
        })?;
        let directory = Self { path: path.to_owned(), lock, is_locked: true };
        for name in directory
            .names()?
            .iter()
            .filter(|name| Path::new(name).extension().is_some_and(|end| end == IN_PROGRESS))
        {
            remove(&path.join(name))?;
        }
        Ok(directory)
    }

    /// Opens a directory to read it, with no lock and no change. Its node may be running.
    pub fn peek(path: &Path) -> Result<Self, FileError> {
        Ok(Self {
            path: path.to_owned(),
            lock: File::open(path).map_err(FileError::io("open", path))?,
            is_locked: false,
        })
    }

    /// Only then may its files be changed.
    pub(super) fn is_locked(&self) -> bool {
        self.is_locked
    }

    /// Whether the vinyl engine's files are here, and show that it has nothing on disk.
    pub(super) fn has_empty_vinyl(&self) -> Result<bool, FileError> {
        let entries = |path: PathBuf| {
            fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let mut index_files = entries(self.path.clone()).flat_map(entries).flat_map(entries);
        let has_runs = index_files.any(|file| file.extension().is_some_and(|end| end == "run"));
        Ok(!has_runs && self.names()?.iter().any(|name| name.ends_with(".vylog")))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The open directory, for reaching files in it by a short path.
    pub fn handle(&self) -> &File {
        &self.lock
    }

    pub fn file(&self, kind: FileKind, signature: Signature) -> PathBuf {
        self.path.join(format!("{signature}{}", kind.suffix()))
    }

    fn names(&self) -> Result<Vec<String>, FileError> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        fs::read_dir(&self.path)
            .and_then(|entries| entries.map(name).collect())
            .map_err(FileError::io("list", &self.path))
    }

    /// Oldest first.
    pub fn list(&self, kind: FileKind) -> Result<Vec<Signature>, FileError> {
        let parse = |name: &String| {
            let digits = name.strip_suffix(kind.suffix())?;
            digits.parse().ok().map(Signature).filter(|signature| signature.to_string() == digits)
        };
        let mut signatures: Vec<_> = self.names()?.iter().filter_map(parse).collect();
        signatures.sort_unstable();
        Ok(signatures)
    }

    pub(super) fn open(
        &self,
        kind: FileKind,
        signature: Signature,
    ) -> Result<FileReader, FileError> {
        FileReader::open(self.file(kind, signature), kind, signature)
    }

    pub(super) fn meta(&self, kind: FileKind, signature: Signature) -> Result<Meta, FileError> {
        self.open(kind, signature).map(|reader| reader.meta)
    }

    /// The position that a snapshot holds, or at which an xlog starts.
    pub fn vclock_of(&self, kind: FileKind, signature: Signature) -> Result<Vclock, FileError> {
        self.meta(kind, signature).map(|meta| meta.vclock)
    }

    /// The node whose data this is. `None` if there is no data yet.
    pub fn owner(&self) -> Result<Option<InstanceUuid>, FileError> {
        match self.list(FileKind::Snapshot)?.last() {
            Some(newest) => Ok(Some(self.meta(FileKind::Snapshot, *newest)?.instance)),
            None if self.list(FileKind::Xlog)?.is_empty() => Ok(None),
            None => Err(FileError::NoSnapshot { path: self.path.clone() }),
        }
    }

    /// Keeps a joining node's UUID until it has a snapshot. A master registers it before then, and
    /// with a new UUID after each failed start it would use up the replica set's ids.
    pub fn remember_joiner(&self, instance: InstanceUuid) -> Result<(), FileError> {
        if self.joiner() != Some(instance) {
            create_atomically(&mut Plain, &self.path.join(JOINER), |disk, file| {
                disk.write_all(file, instance.to_string().as_bytes(), 0)
            })?;
        }
        Ok(())
    }

    pub fn joiner(&self) -> Option<InstanceUuid> {
        fs::read_to_string(self.path.join(JOINER)).ok()?.trim().parse().ok()
    }

    pub fn forget_joiner(&self) -> Result<(), FileError> {
        remove(&self.path.join(JOINER))
    }

    /// A file without a name, which goes when it is closed.
    pub fn scratch_file(&self) -> Result<File, FileError> {
        let path = self.path.join(format!("{}.{IN_PROGRESS}", uuid::Uuid::new_v4()));
        let file = File::create_new(&path).map_err(FileError::io("create", &path))?;
        remove(&path).map(|()| file)
    }

    pub fn remove(&self, kind: FileKind, signature: Signature) -> Result<(), FileError> {
        if self.is_locked { remove(&self.file(kind, signature)) } else { Ok(()) }
    }
}

/// Closing is not enough: a child that the host is just starting has a copy of the descriptor.
impl Drop for Directory {
    fn drop(&mut self) {
        _ = flock(&self.lock, FlockOperation::Unlock);
    }
}

pub(super) fn remove(path: &Path) -> Result<(), FileError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(FileError::io("remove", path)(error))
        }
        _ => Ok(()),
    }
}

pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.extend([".".as_ref(), std::ffi::OsStr::new(suffix)]);
    name.into()
}

/// Makes `path` appear with all that `fill` writes, synced, or not at all.
pub(super) fn create_atomically(
    disk: &mut dyn Disk,
    path: &Path,
    fill: impl FnOnce(&mut dyn Disk, &File) -> io::Result<()>,
) -> Result<File, FileError> {
    let draft = with_suffix(path, IN_PROGRESS);
    let create = || {
        let file = disk.create(&draft)?;
        fill(disk, &file)?;
        disk.sync(&file)?;
        disk.rename(&draft, path)?;
        Ok(file)
    };
    create().inspect_err(|_| _ = fs::remove_file(&draft)).map_err(FileError::io("write", path))
}
