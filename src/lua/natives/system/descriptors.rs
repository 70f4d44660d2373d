//! The descriptors that scripts own, and waiting for one to be ready.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{raw, sharing};
use crate::lua::failure::Result;
use crate::lua::fibers::wait;
use crate::lua::natives::{Natives, Timeout};

/// A descriptor's number, and a serial number that tells it from a later descriptor with the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle(RawFd, u64);

#[derive(Default)]
pub struct Descriptors {
    last_serial: Cell<u64>,
    open: RefCell<HashMap<RawFd, Descriptor>>,
}

struct Descriptor {
    handle: Handle,
    /// Another thread shares it for the length of one call.
    fd: Arc<OwnedFd>,
    watches: Watches,
}

/// Dropping these wakes the fibers, and takes the descriptor from them. So a port is free as soon as it is closed.
#[derive(Default)]
struct Watches(Vec<Weak<Watch>>);

/// One wait of one fiber. Each registers anew, since tokio remembers a hangup for ever, and a socket that is not
/// connected yet reports one.
struct Watch {
    registration: RefCell<Option<AsyncFd<Arc<OwnedFd>>>>,
    waker: Cell<Option<Waker>>,
}

/// A set of directions, as `socket.iowait` numbers them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Events(u8);

impl Events {
    const NONE: Self = Self(0);
    const READ: u8 = 1;
    const WRITE: u8 = 2;

    fn interest(self) -> Interest {
        match self.0 {
            Self::READ => Interest::READABLE,
            Self::WRITE => Interest::WRITABLE,
            _ => Interest::READABLE | Interest::WRITABLE,
        }
    }

    /// Gives those of them in which `fd` would not block now.
    fn ready_on(self, fd: &OwnedFd) -> io::Result<Self> {
        let mut polled = [PollFd::new(fd, PollFlags::IN | PollFlags::OUT)];
        retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())))?;
        let has = |flag| polled[0].revents().intersects(flag | PollFlags::ERR | PollFlags::HUP);
        let bit = |flag, bit| if has(flag) { bit } else { 0 };
        Ok(Self(self.0 & (bit(PollFlags::IN, Self::READ) | bit(PollFlags::OUT, Self::WRITE))))
    }
}

impl Watch {
    fn new(fd: Arc<OwnedFd>, interest: Interest) -> io::Result<Rc<Self>> {
        // The reactor takes a number once, so a second fiber waits on a duplicate.
        let registration = match raw::register(fd.clone(), interest) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                raw::register(Arc::new(fd.try_clone()?), interest)
            }
            registration => registration,
        };
        Ok(Rc::new(Self { registration: Some(registration?).into(), waker: None.into() }))
    }

    /// An error shows as readiness to write, whatever the interest is.
    fn poll(&self, task: &mut Context) -> Poll<()> {
        self.waker.set(Some(task.waker().clone()));
        let is_pending = self.registration.borrow().as_ref().is_some_and(|fd| {
            fd.poll_read_ready(task).is_pending() && fd.poll_write_ready(task).is_pending()
        });
        if is_pending { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for Watches {
    fn drop(&mut self) {
        for watch in self.0.iter().filter_map(Weak::upgrade) {
            watch.registration.take();
            if let Some(waker) = watch.waker.take() {
                waker.wake();
            }
        }
    }
}

impl Descriptors {
    pub fn add(&self, fd: OwnedFd) -> Handle {
        self.last_serial.update(|serial| serial + 1);
        let handle = Handle(fd.as_raw_fd(), self.last_serial.get());
        let descriptor = Descriptor { handle, fd: fd.into(), watches: Watches::default() };
        // The number is here already only if a script has closed it through the FFI. It must not be closed again.
        if let Some(stale) = self.open.borrow_mut().insert(handle.0, descriptor) {
            std::mem::forget(stale.fd);
        }
        handle
    }

    pub fn get(&self, handle: Handle) -> io::Result<Arc<OwnedFd>> {
        let open = self.open.borrow();
        let found = open.get(&handle.0).filter(|descriptor| descriptor.handle == handle);
        Ok(found.ok_or(Errno::BADF)?.fd.clone())
    }

    fn remove(&self, handle: Handle) -> io::Result<Arc<OwnedFd>> {
        let fd = self.get(handle)?;
        self.open.borrow_mut().remove(&handle.0);
        Ok(fd)
    }

    /// Takes a descriptor that a script hands over by its number. An object that has it loses it.
    pub fn claim(&self, number: RawFd) -> io::Result<OwnedFd> {
        let known = self.open.borrow_mut().remove(&number);
        let Some(Descriptor { fd, watches, .. }) = known else { return raw::claim(number) };
        drop(watches);
        Arc::try_unwrap(fd).or_else(|shared| shared.try_clone())
    }

    async fn ready(&self, handle: Handle, wanted: Events) -> io::Result<Events> {
        loop {
            let fd = self.get(handle)?;
            let ready = wanted.ready_on(&fd)?;
            if ready != Events::NONE {
                return Ok(ready);
            }
            let watch = Watch::new(fd, wanted.interest())?;
            if let Some(Descriptor { watches, .. }) = self.open.borrow_mut().get_mut(&handle.0) {
                watches.0.retain(|other| other.strong_count() > 0);
                watches.0.push(Rc::downgrade(&watch));
            }
            poll_fn(|task| watch.poll(task)).await;
        }
    }

    fn wait(&self, handle: Handle, wanted: Events, Timeout(timeout): Timeout) -> Result<Events> {
        Ok(wait(self.ready(handle, wanted), timeout)?.ok_or(Errno::TIMEDOUT)??)
    }

    /// The descriptor may be one that a script has opened through the FFI.
    fn wait_by_number(&self, number: RawFd, wanted: Events, timeout: Timeout) -> Result<Events> {
        let known = self.open.borrow().get(&number).map(|descriptor| descriptor.handle);
        if let Some(handle) = known {
            return self.wait(handle, wanted, timeout);
        }
        let copy = self.add(raw::duplicate(number)?);
        let ready = self.wait(copy, wanted, timeout);
        _ = self.remove(copy);
        ready
    }
}

pub fn register(natives: &mut Natives, all: &Rc<Descriptors>) {
    natives.plain("fd_close", sharing!(all, move |it: Handle| Ok(all.remove(it).map(drop)?)));
    natives.plain(
        "fd_detach",
        sharing!(all, move |it: Handle| {
            Ok(Arc::into_inner(all.remove(it)?).map(IntoRawFd::into_raw_fd))
        }),
    );
    natives.plain("fd_claim", sharing!(all, move |number: RawFd| Ok(all.add(all.claim(number)?))));
    natives.plain(
        "fd_wait",
        sharing!(all, move |it: Handle, wanted: Events, timeout: Timeout| {
            all.wait(it, wanted, timeout)
        }),
    );
    natives.plain(
        "fd_wait_by_number",
        sharing!(all, move |number: RawFd, wanted: Events, timeout: Timeout| {
            all.wait_by_number(number, wanted, timeout)
        }),
    );
}
