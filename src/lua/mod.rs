//! The Lua runtime, and Tarantool's API in it.
//!
//! Lua runs on the Store's thread, and reaches the data only through an [`Access`]. The API is written in Lua, under
//! `lib/`, over the Rust functions of [`natives`]. Those call back through named *hooks*.
//!
//! A runtime that has no script of the operator's is a *sandbox*: it lacks the natives and the libraries that reach the
//! host.

mod codec;
mod failure;
mod fibers;
mod host;
mod keys;
mod lent;
mod library;
mod natives;
mod schema;
mod store;
mod vm;

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use crossbeam_channel::{Receiver, Sender};
use foldhash::HashMap;

use crate::proto::{self, Code, SpaceId};
use crate::storage::{Ending, Watch};
use crate::txn::scripts::{Access, Outbox};
use crate::txn::{Events, SessionId, StoreStatus};
use codec::{Decoder, Encoder, Options, Types};
use failure::{Failure, Result};
use fibers::{Scheduler, Session};
use vm::{Lua, Ref, SharedStack, Slot, Vm};

#[cfg(feature = "cli")]
pub use host::{Command, Completer, Input, OpenTerminal, Step, Terminal};
pub use host::{Exit, Host, Invocation, LogSettings, Setup};
pub use keys::serve_indexes;
pub use library::MISSING_MODULES;

type Channel<T> = (Sender<T>, Receiver<T>);

pub struct Runtime {
    scheduler: Scheduler,
    lent: lent::Lent,
    stack: SharedStack,
    outbox: RefCell<Outbox>,
    types: Types,
    hooks: RefCell<HashMap<String, Ref>>,
    schema: schema::Mirror,
    /// The spaces that have triggers.
    watched: RefCell<HashMap<SpaceId, Watch>>,
    /// Whether there are triggers for each [`SessionEvent`](crate::txn::scripts::SessionEvent).
    session_triggers: [Cell<bool>; 3],
    /// The connections that Lua has met, and the one session of all peers' rows.
    sessions: RefCell<HashMap<SessionId, Rc<Session>>>,
    applier: OnceCell<Rc<Session>>,
    /// The transactions that have ended, and have triggers for that.
    endings: Channel<(u64, Ending)>,
    /// It moves whenever the data may have changed, so an iterator knows what it has read ahead to be stale.
    generation: Cell<u64>,
    /// These are as the Store last told them.
    events: RefCell<Option<Events>>,
    status: RefCell<Option<StoreStatus>>,
    /// A fiber has been started to tell the Lua side that the node has changed.
    is_change_due: Cell<bool>,
    start: RefCell<store::Start>,
    setup: Setup,
    host: OnceCell<Box<dyn Host>>,
    /// This is spare room for encoding.
    buffers: RefCell<Vec<Vec<u8>>>,
    was_interrupted: Cell<bool>,
    /// A panic in the Store's code waits here until Lua's frames have unwound.
    panic: Cell<Option<Box<dyn Any + Send>>>,
    /// This is last, since the others hold its values.
    vm: Vm,
}

thread_local! {
    static CURRENT: RefCell<Option<Rc<Runtime>>> = const { RefCell::new(None) };
}

impl Runtime {
    /// Makes this thread's runtime. Its script runs once the first fibers do.
    pub fn start(setup: Setup) -> proto::Result<Rc<Self>> {
        let runtime = Rc::new(Self {
            scheduler: Scheduler::default(),
            lent: lent::Lent::default(),
            stack: SharedStack::new()?,
            outbox: RefCell::default(),
            types: Types::default(),
            hooks: RefCell::default(),
            schema: schema::Mirror::default(),
            watched: RefCell::default(),
            session_triggers: Default::default(),
            sessions: RefCell::default(),
            applier: OnceCell::new(),
            endings: crossbeam_channel::unbounded(),
            generation: Cell::new(0),
            events: RefCell::default(),
            status: RefCell::default(),
            is_change_due: Cell::new(false),
            start: RefCell::default(),
            setup,
            host: OnceCell::new(),
            buffers: RefCell::default(),
            was_interrupted: Cell::new(false),
            panic: Cell::new(None),
            vm: Vm::new()?,
        });
        CURRENT.set(Some(runtime.clone()));
        if let Err(problem) = library::load(&runtime) {
            CURRENT.take();
            return Err(Code::SYSTEM.error(format!("Lua cannot start: {problem}")));
        }
        if runtime.setup.command.is_some() {
            runtime.run_script();
        }
        Ok(runtime)
    }

    pub fn of_this_thread() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    #[inline]
    fn current() -> Result<Rc<Self>> {
        Self::of_this_thread().ok_or(Failure::CANCELLED)
    }

    /// From now on the node's Store runs the fibers.
    pub fn attach(&self, host: Box<dyn Host>) {
        _ = self.host.set(host);
        self.limit_memory();
    }

    fn limit_memory(&self) {
        if let Some(host) = self.host.get() {
            self.vm.memory.set_limit(host.env().config().lua_limit(host.default_memory()));
        }
    }

    /// Whether any fiber can go on without a node.
    pub fn has_future(&self) -> bool {
        self.scheduler.has_future()
    }

    fn host(&self) -> Result<&dyn Host> {
        self.host.get().map(|host| &**host).ok_or_else(Failure::unconfigured)
    }

    /// The operator has given the node a script, and so has opened the host to Lua.
    fn is_trusted(&self) -> bool {
        self.setup.invocation.is_some()
    }

    /// Runs `work` on the Store's data. It must not call Lua, other than through a trigger.
    #[inline]
    fn access<T>(&self, work: impl FnOnce(&mut Access) -> proto::Result<T>) -> Result<T> {
        match self.stack.run(|| panic::catch_unwind(AssertUnwindSafe(|| self.lent.with(work)))) {
            Ok(Some(outcome)) => Ok(outcome?),
            Ok(None) if self.events.borrow().is_some() => {
                Err("a finalizer cannot use the data here; start a fiber from it".into())
            }
            Ok(None) => Err(Failure::unconfigured()),
            Err(payload) => {
                self.panic.set(Some(payload));
                self.vm.interrupts.expire();
                Err(Failure::CANCELLED)
            }
        }
    }

    #[inline]
    fn pass_panic_on(&self) {
        if let Some(payload) = self.panic.take() {
            panic::resume_unwind(payload);
        }
    }

    /// Returns its slot.
    #[inline]
    fn push_hook(&self, lua: &Lua, name: &str) -> Result<Slot> {
        lua.push_ref(
            self.hooks.borrow().get(name).ok_or_else(|| format!("the hook {name} is not set"))?,
        );
        Ok(lua.top())
    }

    /// Pushes the value that is raised for `failure`.
    #[cold]
    fn push_failure(&self, lua: &mut Lua, failure: Failure) {
        let (hook, first, second) = match failure {
            Failure::Box(error) => ("raised_error", error.stack(), Vec::new()),
            Failure::Typed(class, message) => ("typed_error", class.into(), message.into()),
            Failure::System(error) => return lua.push_str(error.to_string()),
            Failure::Text(text) => return lua.push_str(text),
        };
        let Ok(function) = self.push_hook(lua, hook) else { return lua.push_str(first) };
        lua.push_str(first);
        lua.push_str(second);
        lua.call(function, Some(1));
    }

    fn raise(&self, lua: &mut Lua, failure: Failure) -> ! {
        self.push_failure(lua, failure);
        lua.raise()
    }

    /// Lends an empty buffer.
    #[inline]
    fn with_buffer<T>(&self, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        const MAX_KEPT: (usize, usize) = (16, 64 << 10);
        let mut buffer = self.buffers.borrow_mut().pop().unwrap_or_default();
        let outcome = work(&mut buffer);
        if self.buffers.borrow().len() < MAX_KEPT.0 && buffer.capacity() <= MAX_KEPT.1 {
            buffer.clear();
            self.buffers.borrow_mut().push(buffer);
        }
        outcome
    }

    #[inline]
    fn encoder<'a>(&'a self, out: &'a mut Vec<u8>) -> Encoder<'a> {
        Encoder { runtime: self, options: &Options::DEFAULT, out }
    }

    #[inline]
    fn decoder(&self) -> Decoder<'_> {
        Decoder { runtime: self, options: &Options::DEFAULT }
    }

    fn current_fiber(&self) -> Result<Rc<fibers::Fiber>> {
        self.scheduler
            .current()
            .ok_or_else(|| "a finalizer runs in no fiber; start one from it".into())
    }
}
