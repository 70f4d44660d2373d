//! Child processes and their pipes. A child's end is seen through its pidfd, so no signal is caught.

use std::cell::Cell;
use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;
use std::{fs, io, thread};

use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, WaitOptions, pidfd_open, waitpid};
use serde::{Deserialize, Serialize};

use super::descriptors::{Descriptors, Handle};
use super::raw::{self, FileAction, Program};
use super::{Registry, await_commits, off_thread, sharing};
use crate::lua::failure::Result;
use crate::lua::natives::{Bytes, Natives};

/// This is what a pipe holds by default.
const READ_SIZE: usize = 64 << 10;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stream {
    Inherit,
    Devnull,
    Close,
    Pipe,
}

/// The fields have the names of `popen.new`'s options.
#[derive(Deserialize)]
struct Options {
    stdin: Stream,
    stdout: Stream,
    stderr: Stream,
    setsid: bool,
    close_fds: bool,
    restore_signals: bool,
    group_signal: bool,
    keep_child: bool,
}

struct Child {
    pid: Pid,
    /// Signals go to its whole group.
    leads_group: bool,
    /// It outlives its handle.
    is_kept: bool,
    /// It is as `wait(2)` gives it. Once it is known, the pid may be another process's.
    status: Cell<Option<i32>>,
}

impl Child {
    fn status(&self) -> io::Result<Option<i32>> {
        if self.status.get().is_none() {
            let ended = waitpid(Some(self.pid), WaitOptions::NOHANG)?;
            self.status.set(ended.map(|(_, status)| status.as_raw()));
        }
        Ok(self.status.get())
    }

    fn signal(&self, signal: i32) -> io::Result<()> {
        if self.status()?.is_some() {
            return Err(Errno::SRCH.into());
        }
        let pid = self.pid.as_raw_pid();
        raw::kill(if self.leads_group { -pid } else { pid }, signal)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.is_kept {
            _ = self.signal(libc::SIGKILL);
        }
        // It would stay a zombie if nobody waited for it.
        if let (Ok(None), pid) = (self.status(), self.pid) {
            let reap = move || retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
            _ = thread::Builder::new().name("lua-reaper".into()).spawn(reap);
        }
    }
}

struct Spawned {
    child: Child,
    pidfd: OwnedFd,
    /// These are the parent's ends, by the numbers of the streams.
    pipes: [Option<OwnedFd>; 3],
}

#[derive(Serialize)]
struct Description {
    id: u64,
    pid: i32,
    /// It becomes readable when the child ends.
    pidfd: Handle,
    stdin: Option<Handle>,
    stdout: Option<Handle>,
    stderr: Option<Handle>,
}

/// Lua's own `io.open` leaves its descriptors to every child.
fn open_descriptors() -> impl Iterator<Item = RawFd> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn spawn(
    arguments: &[CString],
    environment: &[CString],
    options: &Options,
    inherited: &[RawFd],
) -> io::Result<Spawned> {
    let (mut actions, mut pipes, mut given) = (Vec::new(), [None, None, None], Vec::new());
    for (to, stream) in (0..).zip([options.stdin, options.stdout, options.stderr]) {
        let theirs: OwnedFd = match stream {
            Stream::Inherit => continue,
            Stream::Close => {
                actions.push(FileAction::Close(to));
                continue;
            }
            Stream::Devnull => fs::File::options().read(true).write(true).open("/dev/null")?.into(),
            Stream::Pipe => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                let (ours, theirs) = if to == 0 { (writer, reader) } else { (reader, writer) };
                ioctl_fionbio(&ours, true)?;
                pipes[to as usize] = Some(ours);
                theirs
            }
        };
        actions.push(FileAction::Copy { from: theirs.as_raw_fd(), to });
        given.push(theirs);
    }
    actions.extend(inherited.iter().map(|&fd| FileAction::Copy { from: fd, to: fd }));
    if options.close_fds {
        let others = open_descriptors().filter(|fd| *fd > 2 && !inherited.contains(fd));
        actions.extend(others.map(FileAction::Close));
    }
    let pid = raw::spawn(&Program {
        path: arguments.first().ok_or(Errno::INVAL)?,
        arguments,
        environment,
        actions: &actions,
        starts_session: options.setsid,
        restores_signals: options.restore_signals,
    })?;
    let leads_group = options.setsid && options.group_signal;
    let child = Child { pid, leads_group, is_kept: options.keep_child, status: None.into() };
    Ok(Spawned { pidfd: pidfd_open(pid, PidfdFlags::empty())?, child, pipes })
}

fn c_strings(strings: Vec<Bytes>) -> Result<Vec<CString>> {
    let convert = |bytes: Bytes| CString::new(bytes.into_vec()).map_err(|_| Errno::INVAL.into());
    strings.into_iter().map(convert).collect()
}

pub fn register(natives: &mut Natives, all: &Rc<Descriptors>) {
    let children = Registry::<Child>::new();
    let (own_all, own_children) = (all.clone(), children.clone());
    natives.plain(
        "process_spawn",
        move |arguments: Vec<Bytes>, environment: Vec<Bytes>, options: Options, fds: Vec<RawFd>| {
            let (arguments, environment) = (c_strings(arguments)?, c_strings(environment)?);
            await_commits()?;
            let Spawned { child, pidfd, pipes } =
                off_thread(move || spawn(&arguments, &environment, &options, &fds))?;
            let [stdin, stdout, stderr] = pipes.map(|pipe| pipe.map(|pipe| own_all.add(pipe)));
            let (pid, pidfd) = (child.pid.as_raw_pid(), own_all.add(pidfd));
            Ok(Description { id: own_children.add(child), pid, pidfd, stdin, stdout, stderr })
        },
    );
    natives.plain(
        "process_status",
        sharing!(children, move |id: u64| Ok(children.get(id)?.status()?)),
    );
    natives.plain(
        "process_signal",
        sharing!(children, move |id: u64, signal: i32| Ok(children.get(id)?.signal(signal)?)),
    );
    natives.plain("process_release", move |id: u64| {
        children.remove(id);
        Ok(())
    });
    natives.plain(
        "pipe_read",
        sharing!(all, move |it: Handle| {
            let mut bytes = Vec::with_capacity(READ_SIZE);
            rustix::io::read(all.get(it)?, rustix::buffer::spare_capacity(&mut bytes))?;
            Ok(Bytes::from(bytes))
        }),
    );
    natives.plain(
        "pipe_write",
        sharing!(all, move |it: Handle, bytes: Bytes| {
            await_commits()?;
            Ok(rustix::io::write(all.get(it)?, &bytes)?)
        }),
    );
    natives.plain("environment", || {
        let pairs = std::env::vars_os().map(|(name, value)| [name, value]);
        Ok(Vec::from_iter(pairs.map(|pair| pair.map(|text| Bytes::from(text.into_vec())))))
    });
}
