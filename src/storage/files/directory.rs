//! The names in a data directory, and its lock.

use std::fmt;
use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::meta::Meta;
use super::reader::FileReader;
use super::redo::Extent;
use super::sparse_index::SparseIndex;
use super::{FileError, manifest, recovery, rejoin};
use crate::proto::{InstanceUuid, Vclock};
use crate::storage::disk::{Disk, File, Metadata, Plain};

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
pub struct Directory {
    path: PathBuf,
    lock: File,
    is_locked: AtomicBool,
    disks: Box<dyn Fn() -> Box<dyn Disk> + Send + Sync>,
    /// What a power cut has left out of the newest xlog, in a directory that is only read.
    lacking_tail: Option<Arc<Extent>>,
    pub(super) sparse_index: SparseIndex,
}

impl Directory {
    /// Creates the directory if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self, FileError> {
        // The directory is private, since the files hold every tuple and password hash.
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .map_err(FileError::io("create the directory", path))?;
        let directory = Self::peek(path)?;
        directory.take_lock().map(|()| directory)
    }

    /// Opens a directory to read what a start would find, with no lock and no change. Its node may be running.
    pub fn inspect(path: &Path) -> Result<Self, FileError> {
        let mut directory = Self::peek(path)?;
        directory.lacking_tail = recovery::lacking_tail(&directory)?.map(Arc::new);
        Ok(directory)
    }

    /// Opens a directory whose files are taken as they are, with no lock and no change.
    pub fn peek(path: &Path) -> Result<Self, FileError> {
        Self::peek_on(path, || Box::new(Plain))
    }

    /// All access goes through one of `disks`, but for the WAL's writes, which have a disk of their own.
    pub fn peek_on(
        path: &Path,
        disks: impl Fn() -> Box<dyn Disk> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        Ok(Self {
            path: path.to_owned(),
            lock: disks().open(path).map_err(FileError::io("open", path))?,
            is_locked: AtomicBool::new(false),
            disks: Box::new(disks),
            lacking_tail: None,
            sparse_index: SparseIndex::default(),
        })
    }

    /// Locks it as Tarantool does, and clears up after whatever its last owner left unfinished.
    pub fn take_lock(&self) -> Result<(), FileError> {
        self.disk().set_locked(&self.lock, true).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => FileError::Locked { path: self.path.clone() },
            _ => FileError::io("lock", &self.path)(error),
        })?;
        self.is_locked.store(true, Ordering::Relaxed);
        self.remove_drafts(&self.path)?;
        recovery::complete_log(self)?;
        rejoin::finish(self)
    }

    pub(super) fn remove_drafts(&self, folder: &Path) -> Result<(), FileError> {
        let is_draft =
            |name: &&String| Path::new(name).extension().is_some_and(|end| end == IN_PROGRESS);
        self.names_in(folder)?
            .iter()
            .filter(is_draft)
            .try_for_each(|name| self.unlink(&folder.join(name)))
    }

    /// Only then may its files be changed.
    pub fn is_locked(&self) -> bool {
        self.is_locked.load(Ordering::Relaxed)
    }

    pub fn disk(&self) -> Box<dyn Disk> {
        (self.disks)()
    }

    /// Whether the vinyl engine's files are here, and show that it has nothing on disk.
    pub(super) fn has_empty_vinyl(&self) -> Result<bool, FileError> {
        let entries = |path: PathBuf| {
            self.disk().list(&path).into_iter().flatten().map(move |name| path.join(name))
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

    pub(super) fn names(&self) -> Result<Vec<String>, FileError> {
        self.names_in(&self.path)
    }

    pub(super) fn names_in(&self, folder: &Path) -> Result<Vec<String>, FileError> {
        self.disk().list(folder).map_err(FileError::io("list", folder))
    }

    pub(super) fn metadata(&self, path: &Path) -> Result<Metadata, FileError> {
        self.disk().metadata(path).map_err(FileError::io("read", path))
    }

    pub fn has(&self, path: &Path) -> bool {
        self.disk().metadata(path).is_ok()
    }

    /// Adds `suffix` to `path`, and a number if that name is taken.
    pub(super) fn unused_name(&self, path: &Path, suffix: &str) -> PathBuf {
        let numbered = (2u64..).map(|number| with_suffix(path, &format!("{number}.{suffix}")));
        let mut names = [with_suffix(path, suffix)].into_iter().chain(numbered);
        names.find(|name| !self.has(name)).expect("a directory has only so many files")
    }

    /// Gives the oldest first.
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
        let mut reader =
            FileReader::open(&*self.disk(), self.file(kind, signature), kind, signature)?;
        if let Some(tail) = &self.lacking_tail
            && (kind, signature) == (FileKind::Xlog, tail.xlog)
        {
            reader.overlay(tail.clone());
        }
        Ok(reader)
    }

    pub(super) fn meta(&self, kind: FileKind, signature: Signature) -> Result<Meta, FileError> {
        self.open(kind, signature).map(|reader| reader.meta)
    }

    /// The position that a snapshot holds, or at which an xlog starts.
    pub fn vclock_of(&self, kind: FileKind, signature: Signature) -> Result<Vclock, FileError> {
        self.meta(kind, signature).map(|meta| meta.vclock)
    }

    /// Tells where the oldest readable xlog starts.
    pub fn start_of_log(&self) -> Result<Option<Vclock>, FileError> {
        let mut xlogs = self.list(FileKind::Xlog)?.into_iter();
        Ok(xlogs.find_map(|xlog| self.vclock_of(FileKind::Xlog, xlog).ok()))
    }

    /// The node whose data this is. `None` if there is no data yet.
    pub fn owner(&self) -> Result<Option<InstanceUuid>, FileError> {
        let snapshots = self.list(FileKind::Snapshot)?;
        let owners = snapshots
            .iter()
            .rev()
            .map(|snapshot| Ok(self.meta(FileKind::Snapshot, *snapshot)?.instance));
        match owners.reduce(|newer, older| newer.or_else(|damage| older.or(Err(damage)))) {
            Some(owner) => owner.map(Some),
            None if self.list(FileKind::Xlog)?.is_empty() => manifest::check(self).map(|_| None),
            None => Err(FileError::NoSnapshot { path: self.path.clone() }),
        }
    }

    /// Keeps a new node's UUID until it has a snapshot. Its peers choose a founder by it, and a master
    /// registers it, so that with a new one after each failed start it would use up the replica set's ids.
    pub fn remember_joiner(&self, instance: InstanceUuid) -> Result<(), FileError> {
        if self.joiner() == Some(instance) {
            return Ok(());
        }
        self.store_text(JOINER, Some(&instance.to_string()))
    }

    pub fn joiner(&self) -> Option<InstanceUuid> {
        self.load_text(JOINER).ok()??.trim().parse().ok()
    }

    pub fn forget_joiner(&self) -> Result<(), FileError> {
        self.store_text(JOINER, None)
    }

    /// Returns `None` if there is no such file.
    pub(super) fn load_text(&self, name: &str) -> Result<Option<String>, FileError> {
        let path = self.path.join(name);
        match self.disk().read(&path) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(FileError::io("read", &path)(error)),
        }
    }

    /// Replaces a small file, durably, or without `text` removes it.
    pub(super) fn store_text(&self, name: &str, text: Option<&str>) -> Result<(), FileError> {
        let path = self.path.join(name);
        let Some(text) = text else { return self.unlink(&path) };
        let fill = |disk: &mut dyn Disk, file: &File| disk.write_all(file, text.as_bytes(), 0);
        create_atomically(&mut *self.disk(), &path, fill).map(drop)
    }

    /// A file without a name, which goes when it is closed.
    pub fn scratch_file(&self) -> Result<File, FileError> {
        let path = self.path.join(format!("{}.{IN_PROGRESS}", uuid::Uuid::new_v4()));
        let file = self.disk().create(&path).and_then(|_| self.disk().open_to_write(&path));
        let file = file.map_err(FileError::io("create", &path))?;
        self.unlink(&path).map(|()| file)
    }

    pub fn remove(&self, kind: FileKind, signature: Signature) -> Result<(), FileError> {
        let path = self.file(kind, signature);
        // Tarantool 3.5 may write one beside a snapshot. It goes first, or nothing would ever remove it.
        let sort_data = path.with_extension("sortdata");
        if kind == FileKind::Snapshot && self.has(&sort_data) {
            self.unlink(&sort_data)?;
        }
        self.unlink(&path)
    }

    fn unlink(&self, path: &Path) -> Result<(), FileError> {
        match self.is_locked().then(|| self.disk().remove(path)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                Err(FileError::io("remove", path)(error))
            }
            _ => Ok(()),
        }
    }

    /// Takes a file out of use by adding `suffix` to its name, and a number if that is taken.
    pub(super) fn shelve(&self, path: &Path, suffix: &str) -> Result<(), FileError> {
        if !self.is_locked() {
            return Ok(());
        }
        let shelved = self.disk().rename_durably(path, &self.unused_name(path, suffix));
        shelved.map_err(FileError::io("rename", path))
    }

    pub(super) fn copy(&self, from: &Path, to: &Path) -> Result<(), FileError> {
        let source = self.disk().open(from).map_err(FileError::io("open", from))?;
        let mut buffer = vec![0; 1 << 20];
        let fill = |disk: &mut dyn Disk, file: &File| {
            let mut offset = 0;
            while let len @ 1.. = source.read_at(&mut buffer, offset)? {
                disk.write_all(file, &buffer[..len], offset)?;
                offset += len as u64;
            }
            Ok(())
        };
        create_atomically(&mut *self.disk(), to, fill).map(drop)
    }

    pub(super) fn sync(&self) -> Result<(), FileError> {
        self.disk().sync_directory(&self.path).map_err(FileError::io("sync", &self.path))
    }
}

/// Closing is not enough: a child that the host is just starting has a copy of the descriptor.
impl Drop for Directory {
    fn drop(&mut self) {
        _ = self.disk().set_locked(&self.lock, false);
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.extend([".".as_ref(), std::ffi::OsStr::new(suffix)]);
    name.into()
}

/// Makes `path` appear with all that `fill` writes, synced, or not at all.
pub(super) fn create_atomically(
    disk: &mut dyn Disk,
    path: &Path,
    mut fill: impl FnMut(&mut dyn Disk, &File) -> io::Result<()>,
) -> Result<File, FileError> {
    let draft = with_suffix(path, IN_PROGRESS);
    let mut create = || {
        let file = disk.create(&draft)?;
        fill(disk, &file)?;
        disk.sync(&file)?;
        disk.rename_durably(&draft, path)?;
        Ok(file)
    };
    create().inspect_err(|_| _ = disk.remove(&draft)).map_err(FileError::io("write", path))
}
