//! The natives that reach the host: files, sockets, processes and the terminal. A sandbox has none of them.
//!
//! What they have opened belongs to their closures, and so is closed when the runtime ends.

mod constants;
mod descriptors;
mod files;
mod http;
mod paths;
mod processes;
mod raw;
mod remote;
mod sockets;
mod terminal;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use foldhash::HashMap;
use rustix::io::Errno;

use super::Natives;
use crate::lua::Runtime;
use crate::lua::failure::Result;
use crate::lua::fibers::blocking;

/// No one file, message or response that Lua gets at once may be longer.
const MAX_TRANSFER: usize = 512 << 20;

pub fn register(natives: &mut Natives) {
    let descriptors = Rc::default();
    constants::register(natives);
    descriptors::register(natives, &descriptors);
    files::register(natives, &descriptors);
    http::register(natives);
    paths::register(natives);
    processes::register(natives, &descriptors);
    remote::register(natives);
    sockets::register(natives, &descriptors);
    terminal::register(natives);
}

/// Makes a closure that has its own reference to some shared state.
macro_rules! sharing {
    ($state:ident, $closure:expr) => {{
        let $state = std::rc::Rc::clone(&$state);
        $closure
    }};
}
use sharing;

/// Runs system calls that may block on another thread, while the current fiber waits.
fn off_thread<T: Send + 'static, E: Into<io::Error>>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T> {
    Ok(blocking(|| work().map_err(Into::<io::Error>::into))??)
}

/// It comes before anything leaves the process, which must not show data that may yet be rolled back.
fn await_commits() -> Result<()> {
    Runtime::current()?.await_commits()
}

/// Objects that Lua knows by a number. No number is used twice.
struct Registry<T> {
    last_id: Cell<u64>,
    objects: RefCell<HashMap<u64, Rc<T>>>,
}

impl<T> Registry<T> {
    fn new() -> Rc<Self> {
        Rc::new(Self { last_id: Cell::new(0), objects: RefCell::default() })
    }

    fn add(&self, object: T) -> u64 {
        self.last_id.update(|id| id + 1);
        self.objects.borrow_mut().insert(self.last_id.get(), object.into());
        self.last_id.get()
    }

    fn get(&self, id: u64) -> Result<Rc<T>> {
        Ok(self.objects.borrow().get(&id).cloned().ok_or(Errno::BADF)?)
    }

    fn remove(&self, id: u64) {
        self.objects.borrow_mut().remove(&id);
    }
}
