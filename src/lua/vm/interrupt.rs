//! Stopping Lua code that has run for too long without a yield.
//!
//! A hook that is always set would keep the code from being compiled. So a thread watches, and sets the hook only
//! when the time is up. The hook then raises an error at every instruction, which no `pcall` can outlast.

use std::cell::RefCell;
use std::io;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mlua_sys::{self as sys, lua_Debug, lua_Hook, lua_State};

/// Time is counted in these, so a pause of the whole process counts as one.
const TICK: Duration = Duration::from_millis(25);
const MESSAGE: &str = "fiber slice is exceeded: the code has run too long without a yield; call fiber.yield() in long loops, or fiber.set_max_slice(seconds) before one that must not yield";

unsafe extern "C" {
    fn lycosa_set_interrupt(hook: lua_Hook);
    fn lycosa_leave_hook(state: *mut lua_State);
}

#[derive(Default)]
struct Shared {
    state: AtomicPtr<lua_State>,
    /// Counts the starts and ends of runs, so it is odd during one.
    run: AtomicU64,
    /// The current run may take so many ticks.
    allowed: AtomicU64,
    /// This run has had its time.
    expired: AtomicU64,
    is_stopping: AtomicBool,
}

impl Shared {
    fn is_expired(&self) -> bool {
        let run = self.run.load(Relaxed);
        run % 2 == 1 && self.expired.load(Relaxed) == run
    }

    fn expire(&self, run: u64) {
        self.expired.store(run, Relaxed);
        // SAFETY: LuaJIT allows this from another thread, and the state outlives this one.
        unsafe { sys::lua_sethook(self.state.load(Relaxed), Some(hook), sys::LUA_MASKCOUNT, 1) };
    }

    fn watch(&self) {
        let (mut watched, mut ticks) = (0, 0);
        while !self.is_stopping.load(Relaxed) {
            thread::park_timeout(TICK);
            let run = self.run.load(Relaxed);
            (watched, ticks) = (run, if run == watched { ticks + 1 } else { 0 });
            // The hook is set again at each tick, since the collector may have put the old one back.
            if run % 2 == 1 && ticks >= self.allowed.load(Relaxed) {
                self.expire(run);
            }
        }
    }
}

thread_local! {
    static SHARED: RefCell<Option<Arc<Shared>>> = const { RefCell::new(None) };
}

unsafe extern "C-unwind" fn hook(state: *mut lua_State, _: *mut lua_Debug) {
    let is_expired = SHARED.with_borrow(|shared| shared.as_deref().is_some_and(Shared::is_expired));
    // SAFETY: a hook may change the hook, and may raise an error.
    unsafe {
        if !is_expired {
            sys::lua_sethook(state, None, 0, 0);
            return;
        }
        lycosa_leave_hook(state);
        sys::lua_checkstack(state, 1);
        sys::lua_pushlstring_(state, MESSAGE.as_ptr().cast(), MESSAGE.len());
        sys::lua_error(state);
    }
}

pub struct Interrupts {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Interrupts {
    /// # Safety
    ///
    /// The state must stay open until [`stop`](Self::stop).
    pub(super) unsafe fn start(state: *mut lua_State) -> io::Result<Self> {
        let shared = Arc::new(Shared { state: state.into(), ..Shared::default() });
        let watcher = shared.clone();
        let thread =
            thread::Builder::new().name("lua-slices".into()).spawn(move || watcher.watch())?;
        SHARED.set(Some(shared.clone()));
        // SAFETY: it only stores the address.
        unsafe { lycosa_set_interrupt(hook) };
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Of a thread's runtimes, this one's is about to run.
    pub fn make_current(&self) {
        SHARED.set(Some(self.shared.clone()));
    }

    pub(super) fn stop(&mut self) {
        self.shared.is_stopping.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
        self.shared.state.store(ptr::null_mut(), Relaxed);
    }

    /// Lua is about to run, and may take this long. Any earlier run has ended.
    #[inline]
    pub fn begin(&self, slice: Duration) {
        self.allow(slice);
        self.shared.run.store((self.shared.run.load(Relaxed) + 1) | 1, Relaxed);
    }

    /// Changes the time that the current run may take in all.
    #[inline]
    pub fn allow(&self, slice: Duration) {
        let ticks = slice.as_secs_f64() / TICK.as_secs_f64();
        self.shared.allowed.store((ticks as u64).max(1), Relaxed);
    }

    pub fn allowed(&self) -> Duration {
        TICK.saturating_mul(self.shared.allowed.load(Relaxed).try_into().unwrap_or(u32::MAX))
    }

    #[inline]
    pub fn end(&self) {
        self.shared.run.store((self.shared.run.load(Relaxed) + 1) & !1, Relaxed);
    }

    /// Ends the current run at its next instruction.
    pub fn expire(&self) {
        self.shared.expire(self.shared.run.load(Relaxed));
    }

    #[inline]
    pub fn is_expired(&self) -> bool {
        self.shared.is_expired()
    }

    /// This is what an interrupted run is told.
    pub fn message() -> &'static str {
        MESSAGE
    }
}
