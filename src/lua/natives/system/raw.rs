//! The calls that have no safe form in `std`, rustix or tokio.

#![expect(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_short};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::{io, mem, ptr};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::SocketAddrAny;
use rustix::process::Pid;
use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// For a call that returns -1 and sets `errno`.
fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// For a call that returns the error's number.
fn succeeded(code: c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) }
}

pub fn duplicate(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the call takes any number, and the descriptor that it gives is new.
    unsafe { Ok(OwnedFd::from_raw_fd(checked(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0))?)) }
}

/// The operator's script vouches that the descriptor is its own to give away.
pub fn claim(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the first call shows that it is open. Its ownership is the word of a script that has the FFI anyway.
    let fd = unsafe {
        checked(libc::fcntl(number, libc::F_GETFD))?;
        OwnedFd::from_raw_fd(number)
    };
    fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
    Ok(fd)
}

pub fn register(fd: Arc<OwnedFd>, interest: Interest) -> io::Result<AsyncFd<Arc<OwnedFd>>> {
    // SAFETY: the registration has a share of the descriptor, which so stays open and the same.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

pub fn socket_option(socket: &OwnedFd, level: c_int, name: c_int) -> io::Result<Vec<u8>> {
    const MAX_LEN: usize = 256;
    let (mut value, mut len) = (vec![0u8; MAX_LEN], MAX_LEN as libc::socklen_t);
    // SAFETY: the buffer has `len` bytes.
    checked(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len)
    })?;
    value.truncate(len as usize);
    Ok(value)
}

pub fn set_socket_option(
    socket: &OwnedFd,
    level: c_int,
    name: c_int,
    value: &[u8],
) -> io::Result<()> {
    let len = value.len().try_into().map_err(|_| Errno::INVAL)?;
    // SAFETY: the value has `len` bytes.
    checked(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), len)
    })
    .map(drop)
}

/// It takes any number, where rustix takes only the signals that have names. A negative `pid` is a group.
pub fn kill(pid: c_int, signal: c_int) -> io::Result<()> {
    // SAFETY: the call touches no memory.
    checked(unsafe { libc::kill(pid, signal) }).map(drop)
}

/// This is the room for the strings of one entry in the database of users or of groups.
const ENTRY_LEN: usize = 1 << 20;

pub fn user_id(name: &CStr) -> io::Result<u32> {
    let (mut strings, mut found) = (vec![0; ENTRY_LEN], ptr::null_mut());
    // SAFETY: zeroes are a valid entry, and the buffer has the length that is given.
    let entry = unsafe {
        let mut entry = mem::zeroed();
        let room = strings.as_mut_ptr();
        succeeded(libc::getpwnam_r(name.as_ptr(), &mut entry, room, ENTRY_LEN, &mut found))?;
        entry
    };
    if found.is_null() { Err(Errno::INVAL.into()) } else { Ok(entry.pw_uid) }
}

pub fn group_id(name: &CStr) -> io::Result<u32> {
    let (mut strings, mut found) = (vec![0; ENTRY_LEN], ptr::null_mut());
    // SAFETY: zeroes are a valid entry, and the buffer has the length that is given.
    let entry = unsafe {
        let mut entry = mem::zeroed();
        let room = strings.as_mut_ptr();
        succeeded(libc::getgrnam_r(name.as_ptr(), &mut entry, room, ENTRY_LEN, &mut found))?;
        entry
    };
    if found.is_null() { Err(Errno::INVAL.into()) } else { Ok(entry.gr_gid) }
}

/// A zero allows anything.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Hints {
    family: c_int,
    kind: c_int,
    protocol: c_int,
    flags: c_int,
}

pub struct Resolved {
    pub address: SocketAddrAny,
    pub kind: c_int,
    pub protocol: c_int,
}

/// An error is the resolver's text.
pub fn resolve(
    host: Option<&CStr>,
    service: Option<&CStr>,
    hints: &Hints,
) -> Result<Vec<Resolved>, String> {
    let [host, service] = [host, service].map(|text| text.map_or(ptr::null(), CStr::as_ptr));
    let (mut first, mut found) = (ptr::null_mut(), Vec::new());
    // SAFETY: zeroes are valid hints, and both strings are null or outlive the call. The list is read only after a
    // success and before it is freed, and each of its addresses has the length that it states.
    unsafe {
        let mut wanted: libc::addrinfo = mem::zeroed();
        (wanted.ai_family, wanted.ai_socktype) = (hints.family, hints.kind);
        (wanted.ai_protocol, wanted.ai_flags) = (hints.protocol, hints.flags);
        let code = libc::getaddrinfo(host, service, &wanted, &mut first);
        if code != 0 {
            return Err(CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy().into());
        }
        let mut next = first;
        while let Some(entry) = next.as_ref() {
            let address = SocketAddrAny::read(entry.ai_addr.cast(), entry.ai_addrlen);
            found.push(Resolved { address, kind: entry.ai_socktype, protocol: entry.ai_protocol });
            next = entry.ai_next;
        }
        libc::freeaddrinfo(first);
    }
    Ok(found)
}

/// What a child does to its descriptors before it runs its program.
pub enum FileAction {
    /// A descriptor that is copied onto itself is inherited.
    Copy {
        from: RawFd,
        to: RawFd,
    },
    Close(RawFd),
}

pub struct Program<'a> {
    pub path: &'a CStr,
    pub arguments: &'a [CString],
    pub environment: &'a [CString],
    pub actions: &'a [FileAction],
    pub starts_session: bool,
    pub restores_signals: bool,
}

/// `std` would fork to do all this, which copies the page tables of the whole database.
pub fn spawn(program: &Program) -> io::Result<Pid> {
    let pointers = |strings: &[CString]| -> Vec<*mut c_char> {
        strings.iter().map(|it| it.as_ptr().cast_mut()).chain([ptr::null_mut()]).collect()
    };
    let (argv, envp) = (pointers(program.arguments), pointers(program.environment));
    let mut flags = 0;
    if program.starts_session {
        flags |= libc::POSIX_SPAWN_SETSID as c_short;
    }
    if program.restores_signals {
        flags |= (libc::POSIX_SPAWN_SETSIGDEF | libc::POSIX_SPAWN_SETSIGMASK) as c_short;
    }
    let mut pid = 0;
    // SAFETY: each structure is initialised before its use, which cannot fail on Linux, and destroyed once after it.
    // Both lists end in a null, and their strings outlive the call.
    let spawned = unsafe {
        let (mut actions, mut attributes) = (mem::zeroed(), mem::zeroed());
        let (mut all, mut none) = (mem::zeroed(), mem::zeroed());
        libc::posix_spawn_file_actions_init(&mut actions);
        libc::posix_spawnattr_init(&mut attributes);
        libc::sigfillset(&mut all);
        libc::sigemptyset(&mut none);
        libc::posix_spawnattr_setsigdefault(&mut attributes, &all);
        libc::posix_spawnattr_setsigmask(&mut attributes, &none);
        libc::posix_spawnattr_setflags(&mut attributes, flags);
        let added = program.actions.iter().try_for_each(|action| {
            succeeded(match *action {
                FileAction::Copy { from, to } => {
                    libc::posix_spawn_file_actions_adddup2(&mut actions, from, to)
                }
                FileAction::Close(fd) => libc::posix_spawn_file_actions_addclose(&mut actions, fd),
            })
        });
        let (path, argv, envp) = (program.path.as_ptr(), argv.as_ptr(), envp.as_ptr());
        let spawned = added.and_then(|()| {
            succeeded(libc::posix_spawn(&mut pid, path, &actions, &attributes, argv, envp))
        });
        libc::posix_spawnattr_destroy(&mut attributes);
        libc::posix_spawn_file_actions_destroy(&mut actions);
        spawned
    };
    spawned.and_then(|()| Pid::from_raw(pid).ok_or(Errno::SRCH.into()))
}
