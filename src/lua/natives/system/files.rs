//! Open files. Every call runs on another thread.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::fs::{self, Mode, OFlags, SeekFrom};
use rustix::io::{self, Errno, retry_on_intr};

use super::descriptors::{Descriptors, Handle};
use super::paths::{Metadata, Name};
use super::{MAX_TRANSFER, await_commits, off_thread, sharing};
use crate::lua::failure::Result;
use crate::lua::natives::{Bytes, Natives};

/// Without a count, it reads to the end. Without an offset, it uses and moves the file's own.
fn read(file: &OwnedFd, count: Option<usize>, offset: Option<u64>) -> io::Result<Bytes> {
    const STEP: usize = 256 << 10;
    let mut bytes = Vec::new();
    loop {
        let start = bytes.len();
        let wanted = count.map_or(STEP, |count| STEP.min(count - start));
        bytes.resize(start + wanted, 0);
        let len = retry_on_intr(|| match offset {
            Some(offset) => io::pread(file, &mut bytes[start..], offset + start as u64),
            None => io::read(file, &mut bytes[start..]),
        })?;
        bytes.truncate(start + len);
        if bytes.len() > MAX_TRANSFER {
            return Err(Errno::FBIG);
        }
        // A pipe gives what it has, and would block if it were asked again.
        if len == 0 || count.is_some_and(|count| len < wanted || bytes.len() == count) {
            return Ok(bytes.into());
        }
    }
}

fn write(file: &OwnedFd, bytes: &[u8], offset: Option<u64>) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let len = retry_on_intr(|| match offset {
            Some(offset) => io::pwrite(file, &bytes[done..], offset + done as u64),
            None => io::write(file, &bytes[done..]),
        })?;
        done += Some(len).filter(|len| *len > 0).ok_or(Errno::IO)?;
    }
    Ok(())
}

fn seek(file: &OwnedFd, offset: i64, origin: i32) -> io::Result<u64> {
    let position = match origin {
        libc::SEEK_SET => SeekFrom::Start(offset as u64),
        libc::SEEK_CUR => SeekFrom::Current(offset),
        libc::SEEK_END => SeekFrom::End(offset),
        libc::SEEK_DATA => SeekFrom::Data(offset as u64),
        libc::SEEK_HOLE => SeekFrom::Hole(offset as u64),
        _ => return Err(Errno::INVAL),
    };
    fs::seek(file, position)
}

fn on_file<T: Send + 'static>(
    all: &Descriptors,
    handle: Handle,
    work: impl FnOnce(&OwnedFd) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let file = all.get(handle)?;
    off_thread(move || work(&file))
}

pub fn register(natives: &mut Natives, all: &Rc<Descriptors>) {
    natives.plain(
        "file_open",
        sharing!(all, move |Name(path): Name, flags: u32, mode: u32| {
            let flags = OFlags::from_bits_retain(flags) | OFlags::CLOEXEC;
            Ok(all.add(off_thread(move || fs::open(path, flags, Mode::from_raw_mode(mode)))?))
        }),
    );
    natives.plain(
        "file_read",
        sharing!(all, move |it: Handle, count: Option<usize>, offset: Option<i64>| {
            on_file(&all, it, move |file| read(file, count, offset.map(|at| at as u64)))
        }),
    );
    natives.plain(
        "file_write",
        sharing!(all, move |it: Handle, bytes: Bytes, offset: Option<i64>| {
            let file = all.get(it)?;
            await_commits()?;
            off_thread(move || write(&file, &bytes, offset.map(|at| at as u64)))
        }),
    );
    natives.plain(
        "file_seek",
        sharing!(all, move |it: Handle, offset: i64, origin: i32| {
            on_file(&all, it, move |file| seek(file, offset, origin))
        }),
    );
    natives.plain(
        "file_truncate",
        sharing!(all, move |it: Handle, len: i64| {
            on_file(&all, it, move |file| fs::ftruncate(file, len as u64))
        }),
    );
    natives.plain(
        "file_sync",
        sharing!(all, move |it: Handle, is_data_only: bool| {
            on_file(
                &all,
                it,
                move |file| {
                    if is_data_only { fs::fdatasync(file) } else { fs::fsync(file) }
                },
            )
        }),
    );
    natives.plain(
        "file_stat",
        sharing!(all, move |it: Handle| {
            let file = std::fs::File::from(all.get(it)?.try_clone()?);
            off_thread(move || file.metadata().map(Metadata::from))
        }),
    );
}
