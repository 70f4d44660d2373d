//! The file system, by names. Every call that may reach a disk runs on another thread.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{self as unix, DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use glob::{MatchOptions, Pattern};
use itertools::Itertools;
use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps};
use serde::{Deserialize, Serialize};

use super::{off_thread, raw};
use crate::lua::natives::{Bytes, Natives};

/// A path, which need not be UTF-8.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "Bytes", into = "Bytes")]
pub struct Name(pub PathBuf);

impl From<Bytes> for Name {
    fn from(bytes: Bytes) -> Self {
        Self(OsString::from_vec(bytes.into_vec()).into())
    }
}

impl From<Name> for Bytes {
    fn from(Name(path): Name) -> Self {
        path.into_os_string().into_vec().into()
    }
}

/// The fields have the names that `fio.stat` gives them.
#[derive(Serialize)]
pub struct Metadata {
    dev: u64,
    inode: u64,
    mode: u32,
    nlink: u64,
    uid: u32,
    gid: u32,
    rdev: u64,
    size: u64,
    blksize: u64,
    blocks: u64,
    atime: f64,
    mtime: f64,
    ctime: f64,
}

impl From<fs::Metadata> for Metadata {
    fn from(it: fs::Metadata) -> Self {
        let time = |seconds: i64, nanoseconds: i64| seconds as f64 + nanoseconds as f64 / 1e9;
        Self {
            dev: it.dev(),
            inode: it.ino(),
            mode: it.mode(),
            nlink: it.nlink(),
            uid: it.uid(),
            gid: it.gid(),
            rdev: it.rdev(),
            size: it.size(),
            blksize: it.blksize(),
            blocks: it.blocks(),
            atime: time(it.atime(), it.atime_nsec()),
            mtime: time(it.mtime(), it.mtime_nsec()),
            ctime: time(it.ctime(), it.ctime_nsec()),
        }
    }
}

/// A user or a group.
#[derive(Deserialize)]
#[serde(untagged)]
enum Owner {
    /// -1 leaves it as it is.
    Id(i64),
    Name(String),
}

impl Owner {
    fn id(self, find: fn(&std::ffi::CStr) -> io::Result<u32>) -> io::Result<Option<u32>> {
        match self {
            Self::Id(id) => Ok(id.try_into().ok()),
            Self::Name(name) => find(&CString::new(name)?).map(Some),
        }
    }
}

fn list(directory: &Path) -> io::Result<Vec<Name>> {
    fs::read_dir(directory)?.map_ok(|entry| Name(entry.file_name().into())).collect()
}

/// Gives the names in `directory` that one part of a pattern stands for.
fn matching(directory: &[u8], part: &[u8]) -> Vec<Vec<u8>> {
    // To the shell, two stars are the same as one.
    let text = String::from_utf8_lossy(part);
    let text = String::from_iter(text.chars().dedup_by(|a, b| (*a, *b) == ('*', '*')));
    let Some(pattern) = Pattern::new(&text).ok().filter(|_| text.contains(['*', '?', '['])) else {
        return vec![part.to_vec()];
    };
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let names = list(&Path::new(".").join(OsStr::from_bytes(directory))).unwrap_or_default();
    let is_match = |name: &Name| pattern.matches_with(&name.0.to_string_lossy(), options);
    names.into_iter().filter(is_match).map(|name| name.0.into_os_string().into_vec()).collect()
}

/// The crate's own walk would drop a leading `./`, and find no hidden file even by `.*`.
fn glob(pattern: &[u8]) -> Vec<Bytes> {
    let mut found = vec![Vec::new()];
    for (position, part) in pattern.split(|byte| *byte == b'/').enumerate() {
        let extend = |mut directory: Vec<u8>| {
            directory.extend((position > 0).then_some(b'/'));
            let names = matching(&directory, part);
            names.into_iter().map(move |name| [&directory[..], &name].concat())
        };
        found = found.into_iter().flat_map(extend).collect();
    }
    found.retain(|path| fs::symlink_metadata(OsStr::from_bytes(path)).is_ok());
    found.into_iter().sorted().map(Bytes::from).collect()
}

fn make_temporary_directory(parent: &Path) -> io::Result<Name> {
    const RANDOM_LEN: usize = 10;
    let name = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(RANDOM_LEN));
    let path = parent.join(name);
    fs::DirBuilder::new().mode(0o700).create(&path).map(|()| Name(path))
}

fn set_times(path: &Path, accessed: f64, modified: f64) -> rustix::io::Result<()> {
    let [last_access, last_modification] = [accessed, modified].map(|time| Timespec {
        tv_sec: time.floor() as i64,
        tv_nsec: ((time - time.floor()) * 1e9) as _,
    });
    let times = Timestamps { last_access, last_modification };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let identity = |path| fs::metadata(path).map(|it| (it.dev(), it.ino()));
    // A copy onto itself would empty the file.
    if Some(identity(from)?) == identity(to).ok() {
        return Err(rustix::io::Errno::INVAL.into());
    }
    fs::copy(from, to).map(drop)
}

pub fn register(natives: &mut Natives) {
    natives.plain("path_stat", |Name(path)| off_thread(|| fs::metadata(path).map(Metadata::from)));
    natives.plain("path_lstat", |Name(path)| {
        off_thread(|| fs::symlink_metadata(path).map(Metadata::from))
    });
    natives.plain("path_list", |Name(path)| off_thread(move || list(&path)));
    natives.plain("path_glob", |pattern: Bytes| off_thread(move || io::Result::Ok(glob(&pattern))));
    natives.plain("path_mkdir", |Name(path), mode: u32| {
        off_thread(move || fs::DirBuilder::new().mode(mode).create(path))
    });
    natives.plain("path_tempdir", |Name(path)| off_thread(move || make_temporary_directory(&path)));
    natives.plain("path_rmdir", |Name(path)| off_thread(|| fs::remove_dir(path)));
    natives.plain("path_rmtree", |Name(path)| off_thread(|| fs::remove_dir_all(path)));
    natives.plain("path_unlink", |Name(path)| off_thread(|| fs::remove_file(path)));
    natives.plain("path_rename", |Name(from), Name(to)| off_thread(|| fs::rename(from, to)));
    natives.plain("path_link", |Name(from), Name(to)| off_thread(|| fs::hard_link(from, to)));
    natives.plain("path_symlink", |Name(from), Name(to)| off_thread(|| unix::symlink(from, to)));
    natives.plain("path_readlink", |Name(path)| off_thread(|| fs::read_link(path).map(Name)));
    natives.plain("path_copy", |Name(from), Name(to)| off_thread(move || copy(&from, &to)));
    natives.plain("path_truncate", |Name(path), len: u64| {
        off_thread(move || fs::File::options().write(true).open(path)?.set_len(len))
    });
    natives.plain("path_chmod", |Name(path), mode: u32| {
        off_thread(move || fs::set_permissions(path, fs::Permissions::from_mode(mode)))
    });
    natives.plain("path_chown", |Name(path), user: Owner, group: Owner| {
        off_thread(|| unix::chown(path, user.id(raw::user_id)?, group.id(raw::group_id)?))
    });
    natives.plain("path_utime", |Name(path), accessed: f64, modified: f64| {
        off_thread(move || set_times(&path, accessed, modified))
    });
    natives.plain("sync_disks", || crate::lua::fibers::blocking(rustix::fs::sync));
    natives.plain("current_directory", || Ok(Name(std::env::current_dir()?)));
    natives.plain("swap_umask", |mask: u32| {
        Ok(rustix::process::umask(Mode::from_raw_mode(mask)).as_raw_mode())
    });
}
