//! Reading and pushing the values of one Lua stack.
//!
//! Whatever pops takes `&mut self`, so no string or cdata that has been read can be collected while it is in use.
//! LuaJIT grows its stack at each push.

use std::ffi::{CStr, c_int, c_void};
use std::marker::PhantomData;
use std::{ptr, slice};

use mlua_sys::{self as sys, lua_State};

use super::Ref;

#[repr(C)]
struct View {
    bytes: *const u8,
    number: f64,
    size: u32,
    kind: u32,
}

/// The shim's name for a type. The first six are cdata.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[expect(dead_code, reason = "the shim makes these")]
enum Class {
    Cdata,
    Signed,
    Unsigned,
    Float,
    Boolean,
    Pointer,
    Nil,
    False,
    True,
    Number,
    String,
    Table,
    Function,
    Thread,
    Userdata,
}

unsafe extern "C-unwind" {
    fn lycosa_view(state: *mut lua_State, index: c_int, view: *mut View) -> Class;
    fn lycosa_plain_length(state: *mut lua_State, index: c_int) -> c_int;
    fn lycosa_push_bytes(state: *mut lua_State, kind: u32, size: u32) -> *mut c_void;
    fn lycosa_push_integer(state: *mut lua_State, bits: u64, is_signed: c_int);
}

pub struct Lua<'a> {
    state: *mut lua_State,
    /// It may pop only the values above this one.
    floor: c_int,
    scope: PhantomData<&'a ()>,
}

/// A place on the stack, counted from 1. One past the top reads as nil.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u32);

/// A slot that holds a table. It must not be used once that has been popped.
#[derive(Debug, Clone, Copy)]
pub struct Table(c_int);

impl Table {
    pub fn slot(self) -> Slot {
        Slot(self.0 as u32)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Value<'a> {
    Nil,
    /// This is a null pointer, such as `box.NULL`.
    Null,
    Bool(bool),
    Number(f64),
    Str(&'a [u8]),
    Table(Table),
    /// This and the next three are cdata.
    Int(i64),
    Uint(u64),
    F32(f32),
    F64(f64),
    Cdata(Cdata<'a>),
    /// It has the name of its type.
    Other(&'static str),
}

#[derive(Debug, Clone, Copy)]
pub struct Cdata<'a> {
    /// This is the id of its C type.
    pub kind: u32,
    pub bytes: &'a [u8],
}

impl Value<'_> {
    /// Gives a whole number that is not negative.
    #[inline]
    pub fn count(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number as u64).filter(|count| *count as f64 == number),
            Self::Uint(count) => Some(count),
            Self::Int(count) => count.try_into().ok(),
            _ => None,
        }
    }

    #[inline]
    pub fn is_true(self) -> bool {
        !matches!(self, Self::Nil | Self::Null | Self::Bool(false))
    }
}

fn number_in(class: Class, bytes: &[u8]) -> Option<Value<'static>> {
    let mut word = [0; 8];
    word.get_mut(..bytes.len()).filter(|_| !bytes.is_empty())?.copy_from_slice(bytes);
    let (bits, unused) = (u64::from_le_bytes(word), 64 - 8 * bytes.len() as u32);
    Some(match class {
        Class::Signed => Value::Int(((bits << unused) as i64) >> unused),
        Class::Unsigned => Value::Uint(bits),
        Class::Float if bytes.len() == 4 => Value::F32(f32::from_bits(bits as u32)),
        Class::Float => Value::F64(f64::from_bits(bits)),
        Class::Boolean => Value::Bool(bits != 0),
        Class::Pointer if bits == 0 => Value::Null,
        _ => return None,
    })
}

/// Runs calls of the C API. Each needs only a live state, and the values that its caller has checked.
macro_rules! api {
    ($($call:tt)*) => {
        // SAFETY: a `Lua` has a live state, a `Table` holds a table, and `check_owned` has counted what is popped.
        unsafe { $($call)* }
    };
}

impl Lua<'_> {
    /// # Safety
    ///
    /// The state must outlive the result.
    pub(super) unsafe fn new(state: *mut lua_State) -> Self {
        Self { state, floor: 0, scope: PhantomData }
    }

    pub(super) fn state(&self) -> *mut lua_State {
        self.state
    }

    /// Gives a stack that cannot pop the values that are there now, so they may be borrowed meanwhile.
    #[inline]
    pub fn above(&self) -> Lua<'_> {
        Lua { state: self.state, floor: self.top().0 as c_int, scope: PhantomData }
    }

    #[inline]
    pub(super) fn check_owned(&self, count: c_int) {
        debug_assert!(self.top().0 as c_int - count >= self.floor, "it pops a value of its caller");
    }

    #[inline]
    pub fn top(&self) -> Slot {
        Slot(api!(sys::lua_gettop(self.state)) as u32)
    }

    /// Pops the values above `top`, or fills up to it with nils.
    #[inline]
    pub fn set_top(&mut self, top: Slot) {
        assert!(top.0 as c_int >= self.floor);
        api!(sys::lua_settop(self.state, top.0 as c_int))
    }

    #[inline]
    pub fn pop(&mut self) {
        self.check_owned(1);
        api!(sys::lua_settop(self.state, -2))
    }

    #[inline(always)]
    pub fn get(&self, Slot(index): Slot) -> Value<'_> {
        let (mut view, index) =
            (View { bytes: ptr::null(), number: 0.0, size: 0, kind: 0 }, index.max(1) as c_int);
        let class = api!(lycosa_view(self.state, index, &raw mut view));
        let bytes = || api!(slice::from_raw_parts(view.bytes, view.size as usize));
        let cdata = || Value::Cdata(Cdata { kind: view.kind, bytes: bytes() });
        match class {
            Class::Nil => Value::Nil,
            Class::Number => Value::Number(view.number),
            Class::False | Class::True => Value::Bool(class == Class::True),
            Class::Table => Value::Table(Table(index)),
            Class::String => Value::Str(bytes()),
            Class::Function => Value::Other("function"),
            Class::Thread => Value::Other("thread"),
            Class::Userdata => Value::Other("userdata"),
            Class::Cdata => cdata(),
            _ => number_in(class, bytes()).unwrap_or_else(cdata),
        }
    }

    /// Gives the length of most tables that have only the keys 1 to N, and no metatable.
    #[inline]
    pub fn plain_length(&self, table: Table) -> Option<u32> {
        api!(lycosa_plain_length(self.state, table.0)).try_into().ok()
    }

    #[inline]
    pub fn last(&self) -> Value<'_> {
        self.get(self.top())
    }

    #[inline]
    pub fn push_nil(&self) {
        api!(sys::lua_pushnil(self.state))
    }

    #[inline]
    pub fn push_bool(&self, value: bool) {
        api!(sys::lua_pushboolean(self.state, value.into()))
    }

    #[inline]
    pub fn push_number(&self, value: impl Into<f64>) {
        api!(sys::lua_pushnumber(self.state, value.into()))
    }

    /// Pushes `uint64_t` or `int64_t`.
    pub fn push_wide(&self, bits: u64, is_signed: bool) {
        api!(lycosa_push_integer(self.state, bits, is_signed.into()))
    }

    #[inline]
    pub fn push_str(&self, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        api!(sys::lua_pushlstring_(self.state, value.as_ptr().cast(), value.len()))
    }

    /// Pushes cdata that holds `head` and then `tail`. The type `kind` must have no fields.
    #[inline]
    pub fn push_cdata(&self, kind: u32, head: &[u8], tail: &[u8]) {
        let size = u32::try_from(head.len() + tail.len()).expect("no value has 4 GiB");
        let start = api!(lycosa_push_bytes(self.state, kind, size)).cast::<u8>();
        api!(ptr::copy_nonoverlapping(head.as_ptr(), start, head.len()));
        api!(ptr::copy_nonoverlapping(tail.as_ptr(), start.add(head.len()), tail.len()));
    }

    #[inline]
    pub fn push_copy(&self, slot: Slot) {
        api!(sys::lua_pushvalue(self.state, slot.0.max(1) as c_int))
    }

    #[inline]
    pub fn push_ref(&self, kept: &Ref) {
        api!(sys::lua_rawgeti_(self.state, sys::LUA_REGISTRYINDEX, kept.key))
    }

    /// The counts are a hint.
    #[inline]
    pub fn push_table(&self, items: u32, pairs: u32) -> Table {
        const MAX_HINT: u32 = 1 << 20;
        api!(sys::lua_createtable(
            self.state,
            items.min(MAX_HINT) as c_int,
            pairs.min(MAX_HINT) as c_int
        ));
        Table(self.top().0 as c_int)
    }

    /// This and the others that take a table pass by its metatable.
    #[inline]
    pub fn push_item(&self, table: Table, position: u32) {
        api!(sys::lua_rawgeti_(self.state, table.0, position as c_int))
    }

    /// Pops the item.
    #[inline]
    pub fn set_item(&mut self, table: Table, position: u32) {
        self.check_owned(1);
        api!(sys::lua_rawseti_(self.state, table.0, position as c_int))
    }

    /// Pops a value, and the key below it.
    #[inline]
    pub fn set_pair(&mut self, table: Table) {
        self.check_owned(2);
        api!(sys::lua_rawset(self.state, table.0))
    }

    /// Replaces the key on the top with the next key and its value. Returns false, and pushes nothing, at the end.
    #[inline]
    pub fn next(&mut self, table: Table) -> bool {
        self.check_owned(1);
        api!(sys::lua_next(self.state, table.0)) != 0
    }

    /// Pushes the field of the value's metatable, if there is one.
    #[inline]
    pub fn push_metafield(&self, slot: Slot, name: &CStr) -> bool {
        api!(sys::luaL_getmetafield_(self.state, slot.0.max(1) as c_int, name.as_ptr())) != 0
    }

    /// `metatable` must hold a table.
    #[inline]
    pub fn set_metatable(&self, table: Table, metatable: &Ref) {
        self.push_ref(metatable);
        assert!(api!(sys::lua_type(self.state, -1)) == sys::LUA_TTABLE);
        api!(sys::lua_setmetatable(self.state, table.0));
    }

    /// Calls the value in `function` with those above it, and leaves `results` values in their place, or with `None` all.
    #[inline]
    pub fn call(&mut self, function: Slot, results: Option<u32>) {
        let arguments = self.top().0 as c_int - function.0 as c_int;
        assert!(arguments >= 0 && function.0 as c_int > self.floor);
        api!(sys::lua_call(
            self.state,
            arguments,
            results.map_or(sys::LUA_MULTRET, |count| count as c_int)
        ))
    }

    /// Raises the value on the top.
    pub fn raise(&mut self) -> ! {
        self.check_owned(1);
        api!(sys::lua_error(self.state))
    }

    /// Pushes the compiled `source`, or raises its error.
    pub fn load(&mut self, source: &str, name: &CStr) {
        if api!(sys::luaL_loadbuffer(
            self.state,
            source.as_ptr().cast(),
            source.len(),
            name.as_ptr()
        )) != 0
        {
            self.raise();
        }
    }
}
