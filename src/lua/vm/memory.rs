//! Counting what Lua allocates, and refusing it past a limit.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use mlua_sys::{self as sys, lua_Alloc, lua_State};

/// A full heap must not keep out the call that would empty it. So each run may take this much more, up to the next.
const ALLOWANCE: usize = 256 << 10;
const RESERVE: usize = 16 << 20;

pub struct Memory {
    /// This is LuaJIT's own allocator, and its state.
    inner: (lua_Alloc, *mut c_void),
    used: Cell<usize>,
    limit: Cell<usize>,
    ceiling: Cell<usize>,
    has_refused: Cell<bool>,
}

unsafe extern "C" fn allocate(
    memory: *mut c_void,
    block: *mut c_void,
    old: usize,
    new: usize,
) -> *mut c_void {
    // SAFETY: `attach` has given Lua this address, and `detach` takes it back before the box goes.
    let memory = unsafe { &*memory.cast::<Memory>() };
    let used = (memory.used.get() - old).saturating_add(new);
    if new > old && used > memory.ceiling.get() {
        memory.has_refused.set(true);
        return ptr::null_mut();
    }
    // SAFETY: the arguments are Lua's own.
    let block = unsafe { memory.inner.0(memory.inner.1, block, old, new) };
    if !block.is_null() || new == 0 {
        memory.used.set(used);
    }
    block
}

impl Memory {
    /// # Safety
    ///
    /// The state must be open, and [`detach`](Self::detach) must come before the box is dropped.
    pub(super) unsafe fn attach(state: *mut lua_State) -> Box<Self> {
        // SAFETY: see above.
        unsafe {
            let mut arena = ptr::null_mut();
            let inner = (sys::lua_getallocf(state, &raw mut arena), arena);
            let [kib, bytes] = [sys::LUA_GCCOUNT, sys::LUA_GCCOUNTB]
                .map(|what| sys::lua_gc(state, what, 0) as usize);
            let (used, unlimited) = (Cell::new((kib << 10) + bytes), Cell::new(usize::MAX));
            let memory = Box::new(Self {
                inner,
                used,
                limit: unlimited.clone(),
                ceiling: unlimited,
                has_refused: Cell::new(false),
            });
            sys::lua_setallocf(state, allocate, ptr::from_ref(&*memory).cast_mut().cast());
            memory
        }
    }

    /// # Safety
    ///
    /// The state must be the one that this is attached to.
    pub(super) unsafe fn detach(&self, state: *mut lua_State) {
        // SAFETY: every block has come from that allocator.
        unsafe { sys::lua_setallocf(state, self.inner.0, self.inner.1) }
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn limit(&self) -> usize {
        self.limit.get()
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.set(limit);
    }

    /// Lua may now be refused, so it must run in a protected call.
    #[inline]
    pub fn enforce(&self) {
        let limit = self.limit.get();
        self.ceiling.set((self.used.get() + ALLOWANCE).clamp(limit, limit.saturating_add(RESERVE)));
    }

    #[inline]
    pub fn relax(&self) {
        self.ceiling.set(usize::MAX);
    }

    pub fn unlimited<T>(&self, work: impl FnOnce() -> T) -> T {
        let ceiling = self.ceiling.replace(usize::MAX);
        let outcome = work();
        self.ceiling.set(ceiling);
        outcome
    }

    /// Whether it has refused anything since the last call.
    #[inline]
    pub fn take_has_refused(&self) -> bool {
        self.has_refused.take()
    }
}
