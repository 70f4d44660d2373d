//! The native stack and the Lua stack that a fiber runs on.
//!
//! With a native stack of its own, a fiber can yield from anywhere: inside `require`, a comparator, a script's own
//! coroutine or a Rust function. A Lua coroutine could do none of that.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr;

use corosensei::stack::{DefaultStack, Stack};
use corosensei::{Coroutine, CoroutineResult, Yielder};
use mlua_sys as sys;
use rustix::mm::{Advice, madvise};

use super::{Lua, Ref, Vm};
use crate::storage::prefetch;

/// Only the pages that are touched take memory.
const STACK_SIZE: usize = 8 << 20;
/// The checks stop a script at this depth. The rest is for recursion that only the size of Lua's own stack bounds.
const CHECKED_SIZE: usize = 2 << 20;
/// A fiber that waits for its commit has about this much on its stack.
const MAX_PREFETCHED: usize = 3 << 10;
/// These cover a Lua state, and its stack as it is made.
const STATE_SIZE: usize = 128;
const VALUES_SIZE: usize = 384;

unsafe extern "C" {
    fn lycosa_values_of(state: *mut sys::lua_State) -> *const u8;
    fn lycosa_swap_stack_limit(limit: usize) -> usize;
    fn lycosa_is_in_hook(state: *mut sys::lua_State) -> c_int;
}

pub type Job = Box<dyn FnOnce(&mut Lua)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    Suspended,
    /// Its job has ended, and it can take another.
    Idle,
}

pub struct Worker {
    coroutine: ManuallyDrop<Coroutine<Option<Job>, Pause, (), DefaultStack>>,
    limit: usize,
    /// Its frames lie in this range while it is suspended.
    frames: Range<usize>,
    state: *mut sys::lua_State,
    /// Its Lua stack was here when it last ran.
    values: *const u8,
    pause: Pause,
    _thread: Ref,
}

thread_local! {
    /// This belongs to the innermost worker that is running.
    static YIELDER: Cell<*const Yielder<Option<Job>, Pause>> = const { Cell::new(ptr::null()) };
    /// The worker that has last been suspended has its stack down to here.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Returns from [`Worker::resume`]. It must be called by a job.
pub fn suspend() {
    let yielder = YIELDER.get();
    DEPTH.set(ptr::from_ref(&yielder).addr());
    // SAFETY: it is on the stack of the worker that is running this.
    unsafe { yielder.as_ref() }.expect("only a job suspends").suspend(Pause::Suspended);
    YIELDER.set(yielder);
}

impl Vm {
    pub fn is_in_hook(&self) -> bool {
        // SAFETY: it only reads a flag of the open state.
        unsafe { lycosa_is_in_hook(self.main.get()) != 0 }
    }
}

/// A stack for the Store's code. Its deep frames then stay in the cache, and a fiber touches less memory of its own.
pub struct SharedStack(RefCell<DefaultStack>);

impl SharedStack {
    pub fn new() -> io::Result<Self> {
        DefaultStack::new(STACK_SIZE).map(|stack| Self(stack.into()))
    }

    /// `work` must not suspend its fiber. That of a trigger finds the stack taken, and stays on its own.
    #[inline]
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.0.try_borrow_mut() {
            Ok(mut stack) => corosensei::on_stack(&mut *stack, work),
            Err(_) => work(),
        }
    }
}

impl Worker {
    pub fn new(vm: &Vm) -> io::Result<Self> {
        let stack = DefaultStack::new(STACK_SIZE)?;
        let (top, bottom) = (stack.base().get(), stack.limit().get());
        // SAFETY: the range is this stack's mapping. With huge pages, each fiber would take 2 MiB.
        _ = unsafe {
            madvise(ptr::without_provenance_mut(bottom), top - bottom, Advice::LinuxNoHugepage)
        };
        let (state, _thread) = vm.memory.unlimited(|| {
            let mut main = vm.main();
            // SAFETY: nothing is refused now, so this raises no error.
            (unsafe { sys::lua_newthread(main.state()) }, vm.keep(&mut main))
        });
        let coroutine = Coroutine::with_stack(stack, move |yielder, mut next: Option<Job>| {
            while let Some(job) = next {
                YIELDER.set(yielder);
                // SAFETY: `_thread` keeps the state alive, and each job begins on an empty stack.
                unsafe {
                    job(&mut Lua::new(state));
                    sys::lua_settop(state, 0);
                }
                next = yielder.suspend(Pause::Idle);
            }
        });
        Ok(Self {
            coroutine: ManuallyDrop::new(coroutine),
            limit: top - CHECKED_SIZE,
            frames: top..top,
            state,
            values: ptr::null(),
            pause: Pause::Idle,
            _thread,
        })
    }

    /// With a thousand fibers, each finds its stacks out of the cache. This is called one fiber ahead.
    #[inline]
    pub fn prefetch(&self) {
        prefetch::bytes(
            ptr::without_provenance(self.frames.start),
            self.frames.len().min(MAX_PREFETCHED),
        );
        prefetch::bytes(self.state.cast(), STATE_SIZE);
        prefetch::bytes(self.values, VALUES_SIZE);
    }

    /// An idle worker needs a `job`, and a suspended one takes none.
    #[inline]
    pub fn resume(&mut self, job: Option<Job>) -> Pause {
        // SAFETY: it only swaps a number.
        let outer = (YIELDER.get(), unsafe { lycosa_swap_stack_limit(self.limit) });
        self.pause = Pause::Suspended;
        if let CoroutineResult::Yield(pause) = self.coroutine.resume(job) {
            self.pause = pause;
        }
        if self.pause == Pause::Suspended {
            self.frames.start = DEPTH.get();
        }
        // SAFETY: `_thread` keeps the state alive.
        self.values = unsafe { lycosa_values_of(self.state) };
        YIELDER.set(outer.0);
        // SAFETY: as above.
        unsafe { lycosa_swap_stack_limit(outer.1) };
        self.pause
    }
}

impl Drop for Worker {
    /// A suspended worker is leaked, since a panic cannot unwind through Lua's frames.
    fn drop(&mut self) {
        if self.pause == Pause::Idle {
            self.coroutine.resume(None);
            // SAFETY: it has returned, and is not used again.
            unsafe { ManuallyDrop::drop(&mut self.coroutine) };
        }
    }
}
