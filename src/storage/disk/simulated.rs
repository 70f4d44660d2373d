//! A disk for tests. It writes real files, and remembers what has been synced, so that a power cut can
//! take back or tear all the rest. It cuts all but small writes short, and fails one chosen operation.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use super::{Disk, Placed, Plain};

const BYTES_PER_WRITE: usize = 700;
const SECTOR: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// That operation fails, and the later ones work.
    Error(io::ErrorKind),
    /// Neither that operation nor any later one happens.
    Halt,
}

/// Its clones are the same disk.
#[derive(Clone)]
pub struct Simulated(Arc<Mutex<State>>);

/// Not an inode number, which the system would use again.
type FileId = usize;

#[derive(Default)]
struct State {
    root: PathBuf,
    operations: usize,
    plan: Option<(usize, Fault)>,
    struck: Option<&'static str>,
    ids: HashMap<u64, FileId>,
    files: Vec<Content>,
    synced_names: BTreeMap<PathBuf, FileId>,
    /// Each sets or clears some names, all at once.
    unsynced_names: Vec<Vec<(PathBuf, Option<FileId>)>>,
}

#[derive(Default, Clone)]
struct Content {
    synced: Vec<u8>,
    written: Vec<u8>,
    /// What a sync that has only been started will cover.
    syncing: Option<Vec<u8>>,
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

impl Simulated {
    /// What is in `root` now counts as synced.
    pub fn over(root: &Path) -> Self {
        let mut state = State { root: root.to_owned(), ..State::default() };
        for path in files_in(root) {
            let bytes = fs::read(&path).unwrap();
            let id =
                state.add(&path, Content { synced: bytes.clone(), written: bytes, syncing: None });
            state.synced_names.insert(path, id);
        }
        Self(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Lets `operations` more succeed first.
    pub fn plan(&self, operations: usize, fault: Fault) {
        let mut state = self.state();
        (state.operations, state.plan, state.struck) = (0, Some((operations, fault)), None);
    }

    /// Ends the plan, as a restart of the process does. Returns the operation that it struck, if any.
    pub fn revive(&self) -> Option<&'static str> {
        let mut state = self.state();
        state.plan = None;
        state.struck.take()
    }

    /// Leaves in the real files what might be found after one. `tears_anywhere` lets unsynced sectors
    /// arrive in any order; otherwise a file gets the first so many.
    pub fn cut_power(&self, random: &mut fastrand::Rng, tears_anywhere: bool) {
        let state = std::mem::take(&mut *self.state());
        let mut names = state.synced_names;
        // A journal commits the changes to names in their order.
        let committed = random.usize(..=state.unsynced_names.len());
        state.unsynced_names[..committed].iter().for_each(|change| apply(change, &mut names));
        files_in(&state.root).iter().for_each(|path| fs::remove_file(path).unwrap());
        for (path, id) in names {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, state.files[id].after_power_cut(random, tears_anywhere)).unwrap();
        }
        *self.state() = std::mem::take(&mut *Self::over(&state.root).state());
    }

    fn attempt(&self, operation: &'static str) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.operations += 1;
        let kind = match state.plan {
            Some((allowed, Fault::Error(kind))) if state.operations == allowed + 1 => kind,
            Some((allowed, Fault::Halt)) if state.operations > allowed => io::ErrorKind::Other,
            _ => return Ok(state),
        };
        state.struck.get_or_insert(operation);
        Err(kind.into())
    }
}

fn apply(change: &[(PathBuf, Option<FileId>)], names: &mut BTreeMap<PathBuf, FileId>) {
    for (path, id) in change {
        names.remove(path);
        names.extend(id.map(|id| (path.clone(), id)));
    }
}

impl State {
    fn add(&mut self, path: &Path, content: Content) -> FileId {
        self.ids.insert(fs::metadata(path).unwrap().ino(), self.files.len());
        self.files.push(content);
        self.files.len() - 1
    }

    fn content(&mut self, file: &File) -> &mut Content {
        &mut self.files[self.ids[&file.metadata().unwrap().ino()]]
    }
}

impl Content {
    fn after_power_cut(&self, random: &mut fastrand::Rng, tears_anywhere: bool) -> Vec<u8> {
        let Self { synced, written, .. } = self;
        if synced == written || random.u8(..4) == 0 {
            return synced.clone();
        }
        let common = synced.iter().zip(written).take_while(|(old, new)| old == new).count();
        // The length may reach the disk without the bytes. An overwrite leaves it alone.
        let is_whole = random.bool() || synced.len() == written.len();
        let len = if is_whole { written.len() } else { random.usize(common..=written.len()) };
        let arrived = random.usize(common..=len + SECTOR) / SECTOR;
        let mut bytes = written[..len].to_vec();
        for (number, sector) in bytes.chunks_mut(SECTOR).enumerate() {
            if if tears_anywhere { random.bool() } else { number >= arrived } {
                let old = synced.iter().skip(number * SECTOR).chain(std::iter::repeat(&0));
                sector.iter_mut().zip(old).for_each(|(byte, old)| *byte = *old);
            }
        }
        bytes
    }
}

impl Disk for Simulated {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn write_at(&mut self, file: &File, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let len = bytes.len().min(BYTES_PER_WRITE.max(bytes.len() * 7 / 8));
        let (mut state, bytes) = (self.attempt("write")?, &bytes[..len]);
        Plain.write_all(file, bytes, offset)?;
        let (written, end) = (&mut state.content(file).written, offset as usize + bytes.len());
        written.resize(end.max(written.len()), 0);
        written[offset as usize..end].copy_from_slice(bytes);
        Ok(bytes.len())
    }

    fn sync(&mut self, file: &File) -> io::Result<()> {
        let mut state = self.attempt("sync")?;
        let content = state.content(file);
        (content.synced, content.syncing) = (content.written.clone(), None);
        Ok(())
    }

    fn start_sync(&mut self, file: &File, _: std::ops::Range<u64>) {
        let mut state = self.state();
        let content = state.content(file);
        assert!(content.syncing.replace(content.written.clone()).is_none());
    }

    fn finish_sync(&mut self, file: &File) -> io::Result<()> {
        let mut state = self.attempt("finish a sync")?;
        let content = state.content(file);
        content.synced = content.syncing.take().expect("it has been started");
        Ok(())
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

    fn start_writeback(&mut self, _: &File, _: std::ops::Range<u64>) {}

    fn truncate(&mut self, file: &File, len: u64) -> io::Result<()> {
        self.attempt("truncate")?.content(file).written.resize(len as usize, 0);
        Plain.truncate(file, len)
    }

    fn create(&mut self, path: &Path) -> io::Result<File> {
        let mut state = self.attempt("create")?;
        let file = Plain.create(path)?;
        let id = state.add(path, Content::default());
        state.unsynced_names.push(vec![(path.to_owned(), Some(id))]);
        Ok(file)
    }

    fn create_directory(&mut self, path: &Path) -> io::Result<()> {
        self.attempt("create a directory").and_then(|_| Plain.create_directory(path))
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.attempt("rename")?;
        Plain.rename(from, to)?;
        let id = state.ids[&fs::metadata(to)?.ino()];
        state.unsynced_names.push(vec![(from.to_owned(), None), (to.to_owned(), Some(id))]);
        Ok(())
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        let mut state = self.attempt("remove")?;
        Plain.remove(path)?;
        state.unsynced_names.push(vec![(path.to_owned(), None)]);
        Ok(())
    }

    fn sync_directory(&mut self, folder: &Path) -> io::Result<()> {
        let State { synced_names, unsynced_names, .. } = &mut *self.attempt("sync a directory")?;
        let is_in_it = |change: &mut Vec<(PathBuf, _)>| {
            change.iter().any(|(path, _)| path.parent() == Some(folder))
        };
        unsynced_names.extract_if(.., is_in_it).for_each(|change| apply(&change, synced_names));
        Ok(())
    }
}
