//! The Store's side of running scripts. The runtime itself is behind the trait [`Scripts`].
//!
//! A fiber runs on the real data, through an [`Access`], until it yields. Its rows then go to the log with those of
//! the other fibers of that turn. Whatever a script sends to a client waits in the [`Outbox`] for as long as any
//! script has seen a change that is still pending, since fibers share their variables.

mod access;
mod bucket_refs;
mod habits;
mod outbox;
mod sessions;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::data::{Data, WriteRules};
use super::{Client, Events};
use crate::proto::{Error, Result, SpaceId};
use crate::storage::schema::Account;
use crate::storage::{Atomic, FunctionCall, RowChange, Triggers, Verdict, Watch};

pub use access::{Access, Progress, Task, Turn};
pub use bucket_refs::{BucketRef, BucketRefs};
pub use habits::Habits;
pub use outbox::{Outbox, Recipient, Waiting};
pub use sessions::ScriptedSessions;

/// It is never given to a second fiber.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FiberId(pub u64);

pub trait Scripts {
    /// Starts a fiber, and runs it until it first yields.
    fn call(&self, turn: Turn, call: ScriptCall);

    /// Runs the fibers that are ready. There is no `turn` while the node loads. Returns whether any are to go on
    /// once the event loop has polled.
    fn run(&self, turn: Option<Turn>) -> bool;

    fn has_work(&self) -> bool;

    fn next_wakeup(&self) -> Option<Instant>;

    /// Returns whether another thread or a socket has woken a fiber. If not, the next will wake `waker`.
    fn poll_wakeups(&self, waker: &Waker) -> bool;

    /// This runs no script.
    fn notify(&self, notice: Notice);

    fn outbox(&self) -> &RefCell<Outbox>;

    /// The node's script has yet to install its procedures and triggers, so clients and peers wait.
    fn is_starting(&self) -> bool;

    fn has_trigger(&self, event: SessionEvent) -> bool;

    fn watches_any(&self) -> bool;

    fn watch(&self, space: SpaceId) -> Watch;

    fn fire(&self, atomic: Atomic, firing: Firing) -> Result<Verdict>;

    /// This is [`Triggers::call`].
    fn call_function(&self, atomic: Atomic, cause: Cause, call: FunctionCall) -> Result<Vec<u8>>;

    /// Ends every fiber. The runtime is not used afterwards.
    fn close(&self);
}

pub struct ScriptCall<'a> {
    pub code: Code<'a>,
    pub arguments: &'a [u8],
    /// A map-reduce has none.
    pub client: Option<&'a Arc<Client>>,
    pub caller: Account,
    /// This is the function's owner, if it is `setuid`.
    pub effective: Account,
    pub task: Task,
}

#[derive(Clone, Copy)]
pub enum Code<'a> {
    Function(&'a str),
    Text(&'a [u8]),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SessionEvent {
    Connect,
    Login,
    Disconnect,
}

pub enum Notice {
    /// The node has loaded.
    Opened,
    NextTurn,
    Timer,
    Events(Box<Events>),
    OptionsChanged,
    /// The fiber's transaction has committed, or has failed.
    Committed(FiberId, Result<()>),
    /// The fiber has read changes that have not committed after all.
    Undone(FiberId, Error),
    /// The client waits for the verdict of the triggers of this and the next.
    Connected(Arc<Client>, Task),
    Login {
        client: Arc<Client>,
        account: Account,
        name: String,
        is_accepted: bool,
        task: Task,
    },
    Disconnected(Arc<Client>, Account),
    /// This is dropped once the node's script has ended, or waits for something other than the log.
    AwaitStart(Box<dyn Send>),
    /// This is dropped once the shutdown triggers have run.
    Stopping(Box<dyn Send>),
}

pub struct Firing<'a> {
    pub cause: Cause<'a>,
    pub is_before: bool,
    pub change: &'a RowChange,
}

/// Who has made a write.
#[derive(Clone, Copy)]
pub enum Cause<'a> {
    Client(&'a Arc<Client>),
    Peer,
    /// It is the host, or the fiber that is running.
    Local,
}

/// The triggers for the writes of one cause.
pub(super) struct TriggersOf<'a>(&'a dyn Scripts, Cause<'a>);

impl Triggers for TriggersOf<'_> {
    fn watch(&self, space: SpaceId) -> Watch {
        self.0.watch(space)
    }

    fn before_replace(&self, atomic: Atomic, change: &RowChange) -> Result<Verdict> {
        self.0.outbox().borrow_mut().note_seen();
        self.0.fire(atomic, Firing { cause: self.1, is_before: true, change })
    }

    fn on_replace(&self, atomic: Atomic, change: &RowChange) -> Result<()> {
        self.0.outbox().borrow_mut().note_seen();
        self.0.fire(atomic, Firing { cause: self.1, is_before: false, change }).map(drop)
    }

    fn call(&self, atomic: Atomic, call: FunctionCall) -> Result<Vec<u8>> {
        self.0.outbox().borrow_mut().note_seen();
        self.0.call_function(atomic, self.1, call)
    }
}

impl TriggersOf<'_> {
    pub(super) fn watches_any(&self) -> bool {
        self.0.watches_any()
    }

    pub(super) fn erased(triggers: &Option<Self>) -> Option<&dyn Triggers> {
        triggers.as_ref().map(|triggers| triggers as _)
    }
}

type Start = Box<dyn Fn() -> Result<Rc<dyn Scripts>>>;

/// A node's runtime, which is started when it is first needed.
#[derive(Default)]
pub struct LazyScripts {
    runtime: OnceCell<Rc<dyn Scripts>>,
    /// A build without Lua has none.
    start: Option<Start>,
}

impl LazyScripts {
    pub fn new(start: Start) -> Self {
        Self { runtime: OnceCell::new(), start: Some(start) }
    }

    #[inline]
    pub fn get(&self) -> Option<&dyn Scripts> {
        self.runtime.get().map(|runtime| &**runtime)
    }

    /// Gives `None` in a build without Lua.
    pub fn start(&self) -> Option<Result<Rc<dyn Scripts>>> {
        let start = self.start.as_ref()?;
        let runtime = self.runtime.get().cloned().map_or_else(start, Ok);
        Some(runtime.map(|runtime| self.runtime.get_or_init(|| runtime).clone()))
    }

    #[inline]
    pub(super) fn notify(&self, notice: impl FnOnce() -> Notice) {
        if let Some(scripts) = self.get() {
            scripts.notify(notice());
        }
    }

    #[inline]
    pub(super) fn triggers<'a>(&'a self, cause: Cause<'a>) -> Option<TriggersOf<'a>> {
        self.get().map(|scripts| TriggersOf(scripts, cause))
    }

    #[inline]
    pub(super) fn take_trigger_pushes(&self) -> Vec<Vec<u8>> {
        self.get()
            .map_or_else(Vec::new, |scripts| scripts.outbox().borrow_mut().take_trigger_pushes())
    }

    #[inline]
    pub(super) fn is_starting(&self) -> bool {
        self.get().is_some_and(Scripts::is_starting)
    }
}

impl Data {
    /// Gives the runtime that is to run `code`.
    pub(super) fn start_scripts(&mut self, code: Code) -> Result<Rc<dyn Scripts>> {
        let is_new = self.scripts.get().is_none();
        let scripts = self.scripts.start().unwrap_or_else(|| match code {
            Code::Function(name) => Err(Error::no_such_procedure(name)),
            Code::Text(_) => Err(Error::unsupported("EVAL in a build without its feature lua")),
        })?;
        if is_new {
            scripts.notify(Notice::Events(self.published.events.clone().into()));
            scripts.notify(Notice::Opened);
            scripts.run(Some(Turn::new(self, &*scripts, &mut None)));
        }
        Ok(scripts)
    }

    /// A write that finds no runtime afterwards is refused, with the reason.
    #[cold]
    pub(super) fn start_scripts_for_functions(&mut self) {
        if self.scripts.get().is_none() {
            _ = self.start_scripts(Code::Text(b""));
        }
    }

    pub(super) fn call_script(
        &mut self,
        scripts: &dyn Scripts,
        rules: &mut Option<WriteRules>,
        mut call: ScriptCall,
    ) {
        if let Code::Function(name) = call.code {
            call.task.lesson = self.habits.lesson(name, call.arguments);
        }
        scripts.call(Turn::new(self, scripts, rules), call);
    }
}
