//! The Rust functions that the Lua side of the API is built on. No script can reach them.
//!
//! Most are *plain*: they take and give serde's types, by way of MessagePack, and never touch Lua. A string that need not be
//! UTF-8 is [`Bytes`], and a nil is `None`. Those that run for every row are *raw*, and use the stack themselves.

mod clock;
mod cluster;
mod data;
mod fiber;
mod formats;
mod node;
mod session;
mod system;
mod tuple;
mod values;

pub use node::change_schema;

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use super::Runtime;
use super::codec::{Decoder, Options};
use super::failure::{Failure, Result};
use super::vm::{Lua, Slot};
use crate::proto::msgpack::{self, Reader};

pub use serde_bytes::ByteBuf as Bytes;

/// It returns how many values it has pushed.
type Function = Box<dyn Fn(&Runtime, &mut Lua) -> Result<usize>>;

type OnEncodings = Box<dyn Fn(&[u8]) -> Result<Vec<u8>>>;

#[derive(Default)]
pub struct Natives(Vec<(&'static str, Function)>);

/// Pushes the table of all natives. A sandbox gets none that reaches the host.
pub fn push_all(runtime: &Runtime, lua: &mut Lua) {
    let mut natives = Natives::default();
    clock::register(&mut natives);
    cluster::register(&mut natives);
    data::register(&mut natives);
    fiber::register(&mut natives);
    formats::register(&mut natives);
    node::register(&mut natives);
    session::register(&mut natives);
    tuple::register(&mut natives);
    values::register(&mut natives);
    if runtime.is_trusted() {
        node::register_trusted(&mut natives);
        system::register(&mut natives);
    }
    let table = lua.push_table(0, natives.0.len() as u32);
    for (name, function) in natives.0 {
        lua.push_str(name);
        runtime.vm.push_native(lua, Box::new(move |lua| call(&function, lua)));
        lua.set_pair(table);
    }
}

#[inline]
fn call(function: &Function, lua: &mut Lua) -> Option<usize> {
    let Some(runtime) = Runtime::of_this_thread() else {
        lua.push_str("the node has stopped");
        return None;
    };
    let outcome = function(&runtime, lua);
    // It may have written a definition, or yielded to someone who has.
    match runtime.follow_schema(lua).and(outcome) {
        Ok(count) => Some(count),
        Err(Failure::System(error)) => {
            let errno = error.raw_os_error().unwrap_or(rustix::io::Errno::INVAL.raw_os_error());
            let text = error.to_string();
            lua.push_nil();
            lua.push_number(errno);
            lua.push_str(text.strip_suffix(&format!(" (os error {errno})")).unwrap_or(&text));
            Some(3)
        }
        Err(failure) => {
            runtime.push_failure(lua, failure);
            None
        }
    }
}

impl Natives {
    pub fn raw(&mut self, name: &'static str, function: fn(&Runtime, &mut Lua) -> Result<usize>) {
        self.0.push((name, Box::new(function)));
    }

    /// `function` gives one value. It may wait, by [`wait`](super::fibers::wait) or [`blocking`](super::fibers::blocking).
    pub fn plain<A, F: Plain<A>>(&mut self, name: &'static str, function: F) {
        self.erased(name, F::ARITY, Box::new(move |arguments| function.call(arguments)));
    }

    fn erased(&mut self, name: &'static str, arity: u32, function: OnEncodings) {
        let native = move |runtime: &Runtime, lua: &mut Lua| {
            let mut arguments = Vec::new();
            (1..=arity)
                .try_for_each(|slot| runtime.encoder(&mut arguments).value(lua, Slot(slot)))?;
            // It shares no state with the node, so a panic in it, or in a crate behind it, need not end that.
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| function(&arguments)));
            let result = outcome
                .unwrap_or_else(|_| Err(format!("{name} has panicked, which is a bug").into()))?;
            Decoder { runtime, options: &Options::PLAIN }
                .value(lua, &mut Reader::new(&result))
                .map(|()| 1)
        };
        self.0.push((name, Box::new(native)));
    }
}

pub trait Plain<A>: 'static {
    const ARITY: u32;

    fn call(&self, arguments: &[u8]) -> Result<Vec<u8>>;
}

fn argument<T: DeserializeOwned>(reader: &mut Reader, position: &mut u32) -> Result<T> {
    *position += 1;
    let value = reader.value().expect("it has just been encoded");
    msgpack::deserialize(value)
        .map_err(|problem| format!("bad argument #{position}: {problem}").into())
}

macro_rules! plain {
    ($arity:literal: $($argument:ident)*) => {
        impl<F, R, $($argument),*> Plain<($($argument,)*)> for F
        where
            F: Fn($($argument),*) -> Result<R> + 'static,
            R: Serialize,
            $($argument: DeserializeOwned,)*
        {
            const ARITY: u32 = $arity;

            fn call(&self, arguments: &[u8]) -> Result<Vec<u8>> {
                let (_reader, _position) = (&mut Reader::new(arguments), &mut 0);
                Ok(msgpack::serialize(&self($(argument::<$argument>(_reader, _position)?),*)?))
            }
        }
    };
}

plain!(0:);
plain!(1: A);
plain!(2: A B);
plain!(3: A B C);
plain!(4: A B C D);
plain!(5: A B C D E);

/// A number of seconds. A nil, and more than a century, mean no limit.
#[derive(Debug, Default, Clone, Copy)]
pub struct Timeout(pub Option<Duration>);

impl Timeout {
    pub fn of(seconds: Option<f64>) -> Self {
        const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
        Self(
            seconds
                .filter(|seconds| *seconds < CENTURY)
                .map(|seconds| Duration::from_secs_f64(seconds.max(0.0))),
        )
    }
}

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Option::deserialize(deserializer).map(Self::of)
    }
}

/// Gives a raw native's argument that must be an id or a count.
#[inline]
fn count<T: TryFrom<u64>>(lua: &Lua, slot: u32) -> Result<T> {
    let count = lua.get(Slot(slot)).count().and_then(|count| count.try_into().ok());
    count.ok_or_else(|| {
        format!("bad argument #{slot}: it must be a whole number that is not negative").into()
    })
}

/// Gives a raw native's argument that must be a string.
#[inline]
fn text<'a>(lua: &'a Lua, slot: u32) -> Result<&'a [u8]> {
    match lua.get(Slot(slot)) {
        super::vm::Value::Str(text) => Ok(text),
        _ => Err(format!("bad argument #{slot}: it must be a string").into()),
    }
}
