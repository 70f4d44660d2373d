//! LuaJIT behind a safe interface: one state, its stacks, its memory and its interrupts.
//!
//! A Lua error unwinds through Rust's frames and runs their destructors. It must never meet a `catch_unwind`, and a
//! panic must never meet a `pcall`.

#![expect(unsafe_code)]

mod interrupt;
mod memory;
mod stack;
mod worker;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::ptr;
use std::rc::Rc;

use mlua_sys::{self as sys, lua_State};

pub use interrupt::Interrupts;
pub use memory::Memory;
pub use stack::{Cdata, Lua, Slot, Table, Value};
pub use worker::{Job, Pause, SharedStack, Worker, suspend};

#[cfg(panic = "abort")]
compile_error!("the feature lua needs panic = \"unwind\", since Lua's errors unwind");

unsafe extern "C-unwind" {
    fn lycosa_open_string(state: *mut lua_State) -> c_int;
    fn lycosa_check_stack(state: *mut lua_State);
    fn luaL_traceback(state: *mut lua_State, of: *mut lua_State, text: *const c_char, level: c_int);
}

/// It returns how many values it has pushed, or `None` to raise the value on the top.
pub type Native = Box<dyn Fn(&mut Lua) -> Option<usize>>;

pub struct Vm {
    main: Rc<Cell<*mut lua_State>>,
    /// Lua has the address of each.
    #[expect(clippy::vec_box)]
    natives: RefCell<Vec<Box<Native>>>,
    /// These are the two C functions of a protected call.
    entry: Ref,
    handler: Ref,
    pub interrupts: Interrupts,
    pub memory: Box<Memory>,
}

/// Keeps a Lua value alive.
pub struct Ref {
    key: c_int,
    main: Rc<Cell<*mut lua_State>>,
}

impl Drop for Ref {
    fn drop(&mut self) {
        if !self.main.get().is_null() {
            // SAFETY: the state is open. This changes slots that exist, so it cannot fail.
            unsafe { sys::luaL_unref(self.main.get(), sys::LUA_REGISTRYINDEX, self.key) }
        }
    }
}

type Body<'a> = &'a mut dyn FnMut(&mut Lua);

thread_local! {
    /// This is the `Body` of the protected call that is just beginning.
    static BODY: Cell<*mut ()> = const { Cell::new(ptr::null_mut()) };
    static TRACEBACK: Cell<Option<String>> = const { Cell::new(None) };
}

unsafe extern "C-unwind" fn enter(state: *mut lua_State) -> c_int {
    // SAFETY: `protected` has just set it, and outlives this call. A script can get this function from the debug
    // library, and then finds it null.
    if let Some(body) = unsafe { BODY.replace(ptr::null_mut()).cast::<Body>().as_mut() } {
        // SAFETY: Lua calls this on a live state.
        body(&mut unsafe { Lua::new(state) });
    }
    0
}

unsafe extern "C-unwind" fn note_traceback(state: *mut lua_State) -> c_int {
    // SAFETY: Lua calls this with the error, which is returned. The traceback is a string until it is popped.
    unsafe {
        luaL_traceback(state, state, ptr::null(), 1);
        let text = CStr::from_ptr(sys::lua_tolstring(state, -1, ptr::null_mut()));
        TRACEBACK.set(Some(text.to_string_lossy().into_owned()));
        sys::lua_settop(state, 1);
    }
    1
}

unsafe extern "C-unwind" fn call_native(state: *mut lua_State) -> c_int {
    // SAFETY: the upvalue is the address of a box in `natives`, which outlives the state.
    unsafe {
        lycosa_check_stack(state);
        let native = &*sys::lua_touserdata(state, sys::lua_upvalueindex(1)).cast::<Native>();
        match native(&mut Lua::new(state)) {
            Some(count) => count as c_int,
            None => sys::lua_error(state),
        }
    }
}

impl Vm {
    /// The state has all of LuaJIT's libraries.
    pub fn new() -> io::Result<Self> {
        // SAFETY: these run on a new state with no limit on its memory, in the order that its manual gives.
        unsafe {
            let state = sys::luaL_newstate();
            if state.is_null() {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            let (main, memory) = (Rc::new(Cell::new(state)), Memory::attach(state));
            sys::luaL_openlibs(state);
            sys::lua_pushcclosure(state, lycosa_open_string, 0);
            sys::lua_call(state, 0, 0);
            let [entry, handler] = [enter, note_traceback].map(|function| {
                sys::lua_pushcclosure(state, function, 0);
                Ref { key: sys::luaL_ref(state, sys::LUA_REGISTRYINDEX), main: main.clone() }
            });
            let (natives, interrupts) = (RefCell::default(), Interrupts::start(state)?);
            Ok(Self { main, natives, entry, handler, interrupts, memory })
        }
    }

    /// Gives the stack that no fiber uses.
    pub fn main(&self) -> Lua<'_> {
        // SAFETY: the state is open for as long as `self` lives.
        unsafe { Lua::new(self.main.get()) }
    }

    /// Pops a value.
    pub fn keep(&self, lua: &mut Lua) -> Ref {
        lua.check_owned(1);
        // SAFETY: the stack has a value to pop.
        let key = unsafe { sys::luaL_ref(lua.state(), sys::LUA_REGISTRYINDEX) };
        Ref { key, main: self.main.clone() }
    }

    pub fn push_native(&self, lua: &Lua, native: Native) {
        let mut natives = self.natives.borrow_mut();
        natives.push(Box::new(native));
        let address = ptr::from_ref::<Native>(&natives[natives.len() - 1]).cast_mut();
        drop(natives);
        // SAFETY: the box stays where it is until the state is closed.
        unsafe {
            sys::lua_pushlightuserdata(lua.state(), address.cast());
            sys::lua_pushcclosure(lua.state(), call_native, 1);
        }
    }

    /// Runs `body` on an empty stack. If that raises an error, this pushes it and gives its traceback.
    #[inline]
    pub fn protected<T>(
        &self,
        lua: &mut Lua,
        body: impl FnOnce(&mut Lua) -> T,
    ) -> Result<T, String> {
        let (mut body, mut outcome) = (Some(body), None);
        let mut run = |lua: &mut Lua| outcome = body.take().map(|body| body(lua));
        let mut run: Body = &mut run;
        lua.push_ref(&self.handler);
        lua.push_ref(&self.entry);
        BODY.set(ptr::from_mut(&mut run).cast());
        // SAFETY: the two functions are on the stack. The handler is removed, and an error takes its place.
        unsafe {
            let status = sys::lua_pcall(lua.state(), 0, 0, -2);
            BODY.set(ptr::null_mut());
            sys::lua_remove(lua.state(), if status == 0 { -1 } else { -2 });
        }
        outcome.ok_or_else(|| TRACEBACK.take().unwrap_or_default())
    }

    pub fn collect_garbage(&self, lua: &mut Lua) {
        // SAFETY: an error in a finalizer does not leave the collector.
        unsafe { sys::lua_gc(lua.state(), sys::LUA_GCCOLLECT, 0) };
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.interrupts.stop();
        let state = self.main.replace(ptr::null_mut());
        // SAFETY: every `Lua` borrows from this or from a worker's job, and no job goes on afterwards. The allocator
        // must be LuaJIT's own again, or it would keep its arena.
        unsafe {
            self.memory.detach(state);
            sys::lua_close(state);
        }
    }
}
