//! A disk in memory, for tests. It remembers what has been synced, so that a power cut can take back or tear
//! all the rest. It cuts all but small writes short, can be full, and can fail one chosen operation.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Disk, File, Metadata, OpenFile, Placed};

const BYTES_PER_WRITE: usize = 700;
const SECTOR: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// That operation fails, and the later ones work.
    Error(ErrorKind),
    /// Neither that operation nor any later one happens.
    Halt,
}

/// Its clones are the same disk.
#[derive(Clone, Default)]
pub struct Simulated(Arc<Mutex<State>>);

/// A file's place in [`State::files`]. The first stands for every directory.
type Inode = usize;

/// Paths are kept as text, which compares far faster.
type Names = BTreeMap<String, Inode>;

#[derive(Default)]
struct State {
    operations: usize,
    plan: Option<(usize, Fault)>,
    struck: Option<&'static str>,
    /// The bytes that the files may have between them.
    capacity: Option<usize>,
    time: Option<SystemTime>,
    files: BTreeMap<Inode, Content>,
    folders: BTreeSet<PathBuf>,
    names: Names,
    synced_names: Names,
    /// Each sets or clears some names, all at once.
    unsynced_names: Vec<Vec<(String, Option<Inode>)>>,
}

#[derive(Default, Clone)]
struct Content {
    written: Vec<u8>,
    synced: Vec<u8>,
    /// Outside this range, `written` and `synced` are the same.
    dirty: Option<Range<usize>>,
    /// What a sync that has only been started will cover.
    syncing: Option<Vec<u8>>,
    modified: Option<SystemTime>,
}

struct Handle(Simulated, Inode);

fn name(path: &Path) -> &str {
    path.to_str().expect("a test's paths are text")
}

fn inode(file: &File) -> Inode {
    file.status().unwrap().inode as Inode
}

impl Simulated {
    pub fn with_directory(path: &Path) -> Self {
        let disk = Self::default();
        disk.state().folders.insert(path.to_owned());
        disk
    }

    /// Another disk with the same files, all of them synced.
    pub fn duplicate(&self) -> Self {
        let (source, copy) = (self.state(), Self::default());
        let content = |inode: &Inode| (*inode, Content::of(source.files[inode].written.clone()));
        *copy.state() = State {
            files: source.names.values().map(content).collect(),
            folders: source.folders.clone(),
            names: source.names.clone(),
            synced_names: source.names.clone(),
            ..State::default()
        };
        copy
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Files that change from now on have this time.
    pub fn set_time(&self, time: SystemTime) {
        self.state().time = Some(time);
    }

    /// Leaves room for this many more bytes, or with `None` for any number.
    pub fn set_room(&self, room: Option<usize>) {
        let mut state = self.state();
        state.capacity = room.map(|room| state.used() + room);
    }

    /// Lets `operations` more changes succeed first.
    pub fn plan(&self, operations: usize, fault: Fault) {
        let mut state = self.state();
        (state.operations, state.plan, state.struck) = (0, Some((operations, fault)), None);
    }

    pub fn has_struck(&self) -> bool {
        self.state().struck.is_some()
    }

    /// Returns the operation that the plan has struck, if any.
    pub fn end_plan(&self) -> Option<&'static str> {
        let mut state = self.state();
        state.plan = None;
        state.struck.take()
    }

    /// Nobody waits any more for the syncs that have been started.
    pub fn forget_process(&self) {
        for content in self.state().files.values_mut() {
            content.syncing = None;
        }
    }

    /// Does both, as a restart of the process does.
    pub fn revive(&self) -> Option<&'static str> {
        self.forget_process();
        self.end_plan()
    }

    /// Changes a file behind the node's back.
    pub fn edit(&self, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut state = self.state();
        let inode = state.names[name(path)];
        let content = state.files.get_mut(&inode).unwrap();
        edit(&mut content.written);
        *content = Content::of(content.written.clone());
    }

    /// Leaves what might be found after one. `tears_anywhere` lets unsynced sectors arrive in any order.
    /// Otherwise a file gets the first so many.
    pub fn cut_power(&self, random: &mut fastrand::Rng, tears_anywhere: bool) {
        let state = &mut *self.state();
        // A journal commits the changes to names in their order.
        let committed = random.u64(..=state.unsynced_names.len() as u64) as usize;
        for change in state.unsynced_names.drain(..).take(committed) {
            apply(&change, &mut state.synced_names);
        }
        state.names = state.synced_names.clone();
        for inode in state.names.values() {
            let content = state.files.get_mut(inode).unwrap();
            let bytes = content.after_power_cut(random, tears_anywhere);
            *content = Content { modified: content.modified, ..Content::of(bytes) };
        }
    }

    fn attempt(&self, operation: &'static str) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.operations += 1;
        let kind = match state.plan {
            Some((allowed, Fault::Error(kind))) if state.operations == allowed + 1 => kind,
            Some((allowed, Fault::Halt)) if state.operations > allowed => ErrorKind::Other,
            _ => return Ok(state),
        };
        state.struck.get_or_insert(operation);
        Err(kind.into())
    }

    fn change<T>(
        &self,
        operation: &'static str,
        file: &File,
        change: impl FnOnce(&mut Content) -> T,
    ) -> io::Result<T> {
        let inode = inode(file);
        Ok(change(self.attempt(operation)?.files.get_mut(&inode).unwrap()))
    }
}

fn apply(change: &[(String, Option<Inode>)], names: &mut Names) {
    for (path, inode) in change {
        names.remove(path);
        names.extend(inode.map(|inode| (path.clone(), inode)));
    }
}

impl State {
    fn used(&self) -> usize {
        self.names.values().map(|inode| self.files[inode].written.len()).sum()
    }

    fn find(&self, path: &Path) -> io::Result<Inode> {
        let found = self.names.get(name(path)).copied();
        found.or_else(|| self.folders.contains(path).then_some(0)).ok_or(ErrorKind::NotFound.into())
    }

    fn metadata(&self, inode: Inode) -> Metadata {
        let content = self.files.get(&inode);
        Metadata {
            len: content.map_or(0, |content| content.written.len() as u64),
            inode: inode as u64,
            modified: content.and_then(|content| content.modified).unwrap_or(UNIX_EPOCH),
            is_directory: content.is_none(),
        }
    }

    fn rename(&mut self, change: Vec<(String, Option<Inode>)>) {
        apply(&change, &mut self.names);
        self.unsynced_names.push(change);
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        let prefix = format!("{}/", name(folder));
        let files = self.names.keys().filter_map(|path| path.strip_prefix(&prefix));
        let folders = self.folders.iter().filter(|path| path.parent() == Some(folder));
        let folders = folders.filter_map(|path| path.file_name().and_then(OsStr::to_str));
        files.filter(|name| !name.contains('/')).chain(folders).map(str::to_owned).collect()
    }
}

impl Content {
    fn of(bytes: Vec<u8>) -> Self {
        Self { synced: bytes.clone(), written: bytes, ..Self::default() }
    }

    fn touch(&mut self, range: Range<usize>) {
        let dirty = self.dirty.get_or_insert(range.clone());
        *dirty = dirty.start.min(range.start)..dirty.end.max(range.end);
    }

    fn sync(&mut self) {
        self.synced.resize(self.written.len(), 0);
        if let Some(Range { start, end }) = self.dirty.take() {
            let range = start.min(self.written.len())..end.min(self.written.len());
            self.synced[range.clone()].copy_from_slice(&self.written[range]);
        }
        self.syncing = None;
    }

    fn after_power_cut(&self, random: &mut fastrand::Rng, tears_anywhere: bool) -> Vec<u8> {
        let Self { synced, written, .. } = self;
        let Some(dirty) = self.dirty.clone().filter(|_| random.u8(..4) != 0) else {
            return synced.clone();
        };
        let common = match self.synced.len() < dirty.end && written.starts_with(synced) {
            true => synced.len(),
            false => dirty.start.min(written.len()),
        };
        // The length may reach the disk without the bytes. An overwrite leaves it alone.
        let is_whole = random.bool() || synced.len() == written.len();
        let len = if is_whole { written.len() } else { random.usize(common..=written.len()) };
        let arrived = random.usize(common..=len.min(dirty.end) + SECTOR) / SECTOR;
        let mut bytes = written[..len].to_vec();
        for (number, sector) in bytes.chunks_mut(SECTOR).enumerate().skip(common / SECTOR) {
            if if tears_anywhere { random.bool() } else { number >= arrived } {
                let old = synced.iter().skip(number * SECTOR).chain(std::iter::repeat(&0));
                sector.iter_mut().zip(old).for_each(|(byte, old)| *byte = *old);
            }
        }
        bytes
    }
}

impl OpenFile for Handle {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let state = self.0.state();
        let mut rest = state.files[&self.1].written.get(offset as usize..).unwrap_or_default();
        io::Read::read(&mut rest, buffer)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let is_whole = self.read_at(buffer, offset)? == buffer.len();
        if is_whole { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    fn status(&self) -> io::Result<Metadata> {
        Ok(self.0.state().metadata(self.1))
    }

    fn system_file(&self) -> Option<&std::fs::File> {
        None
    }
}

impl Disk for Simulated {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn open(&self, path: &Path) -> io::Result<File> {
        Ok(Arc::new(Handle(self.clone(), self.state().find(path)?)))
    }

    fn open_to_write(&self, path: &Path) -> io::Result<File> {
        self.open(path)
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let state = self.state();
        Ok(state.metadata(state.find(path)?))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let state = self.state();
        state.find(folder).map(|_| state.list(folder))
    }

    fn set_locked(&self, _: &File, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(BYTES_PER_WRITE.max(bytes.len() * 7 / 8))];
        let (inode, range) = (inode(file), offset as usize..offset as usize + bytes.len());
        let mut state = self.attempt("write")?;
        let (len, time) = (state.files[&inode].written.len(), state.time);
        if range.end > len && state.capacity.is_some_and(|it| state.used() + range.end - len > it) {
            return Err(ErrorKind::StorageFull.into());
        }
        let content = state.files.get_mut(&inode).unwrap();
        content.written.resize(range.end.max(len), 0);
        content.written[range.clone()].copy_from_slice(bytes);
        content.touch(range.start.min(len)..range.end);
        content.modified = time;
        Ok(bytes.len())
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        self.change("sync", file, Content::sync)
    }

    fn start_sync(&mut self, file: &File, _: Range<u64>) {
        let inode = inode(file);
        let mut state = self.state();
        let content = state.files.get_mut(&inode).unwrap();
        assert!(content.syncing.replace(content.written.clone()).is_none());
    }

    fn finish_sync(&mut self, file: &File) -> io::Result<()> {
        self.change("finish a sync", file, |content| {
            content.synced = content.syncing.take().expect("it has been started");
        })
    }

    fn bypass_cache(&mut self, _: &File) {}

    /// As on the ring, each write goes ahead whatever happens to the other.
    fn write_with_copy(&mut self, cached: Placed, copy: Placed) -> io::Result<()> {
        let copied = self.write_all(copy.file, copy.bytes, copy.offset);
        let copied = copied.and_then(|()| self.sync(copy.file));
        self.write_all(cached.file, cached.bytes, cached.offset).and(copied)
    }

    fn reserve(&mut self, _: &File, _: u64, _: u64) -> io::Result<()> {
        self.attempt("reserve").map(drop)
    }

    fn start_writeback(&mut self, _: &File, _: Range<u64>) {}

    fn truncate(&mut self, file: &File, len: u64) -> io::Result<()> {
        self.change("truncate", file, |content| {
            let (old, new) = (content.written.len(), len as usize);
            content.written.resize(new, 0);
            content.touch(old.min(new)..old.max(new));
        })
    }

    fn create(&mut self, path: &Path) -> io::Result<File> {
        let mut state = self.attempt("create")?;
        let inode = state.files.last_key_value().map_or(1, |(last, _)| last + 1);
        let content = Content { modified: state.time, ..Content::default() };
        state.files.insert(inode, content);
        state.rename(vec![(name(path).into(), Some(inode))]);
        Ok(Arc::new(Handle(self.clone(), inode)))
    }

    fn create_directory(&mut self, path: &Path) -> io::Result<()> {
        self.attempt("create a directory")?.folders.insert(path.to_owned());
        Ok(())
    }

    fn remove_directory(&mut self, path: &Path) -> io::Result<()> {
        let mut state = self.state();
        let is_empty = |folder: &Path| {
            let is_inside = |name: &String| Path::new(name).parent() == Some(folder);
            !state.names.keys().chain(state.synced_names.keys()).any(is_inside)
        };
        if !is_empty(path) {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        state.folders.remove(path);
        Ok(())
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.attempt("rename")?;
        let inode = state.find(from)?;
        state.rename(vec![(name(from).into(), None), (name(to).into(), Some(inode))]);
        Ok(())
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let mut state = self.attempt("remove")?;
        state.find(path)?;
        state.rename(vec![(name(path).into(), None)]);
        Ok(())
    }

    fn sync_directory(&mut self, folder: &Path) -> io::Result<()> {
        let State { synced_names, unsynced_names, .. } = &mut *self.attempt("sync a directory")?;
        let is_in_it = |change: &mut Vec<(String, _)>| {
            change.iter().any(|(path, _)| Path::new(path).parent() == Some(folder))
        };
        for change in unsynced_names.extract_if(.., is_in_it) {
            apply(&change, synced_names);
        }
        Ok(())
    }
}
