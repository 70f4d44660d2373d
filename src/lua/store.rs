//! The runtime as the Store sees it: calls, triggers, and news of the node.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use tracing::error;

use super::codec::{Encoder, Options};
use super::failure::Result;
use super::fibers::{Body, Ended, Fiber, Session};
use super::vm::{Lua, Slot, Value};
use super::{CURRENT, Exit, Runtime};
use crate::proto::msgpack::{self, EMPTY_ARRAY, Encode, Reader};
use crate::proto::{self, Kind, SpaceId};
use crate::storage::schema::Account;
use crate::storage::{Atomic, FunctionCall, RowChange, Verdict, Watch};
use crate::txn::Client;
use crate::txn::scripts::{
    Cause, Code, FiberId, Firing, Notice, Outbox, Recipient, ScriptCall, Scripts, SessionEvent,
    Task, Turn,
};

/// Clients and peers wait at most this long for the script to install its procedures and triggers.
const START_GRACE: Duration = Duration::from_secs(3);
/// A call's results take the place of its arguments, and mostly find room there.
const TYPICAL_RESULT_SIZE: usize = 128;

/// How far the operator's script has come.
#[derive(Default)]
pub struct Start {
    /// This is its fiber, until that ends or waits for something other than the log.
    fiber: Option<FiberId>,
    /// Clients and peers wait until then. It is set when the node has loaded.
    grace: Option<Instant>,
    is_open: bool,
    waiting: Vec<Box<dyn Send>>,
}

impl Runtime {
    pub(super) fn run_script(&self) {
        let Some(invocation) = &self.setup.invocation else { return };
        let arguments = msgpack::serialize(invocation);
        let fiber = self.spawn_hook("main", None, Task::default(), move |runtime, lua| {
            super::codec::Decoder { runtime, options: &Options::PLAIN }
                .value(lua, &mut Reader::new(&arguments))
        });
        match fiber {
            Some(fiber) => self.start.borrow_mut().fiber = Some(fiber.id),
            None => (self.setup.exit)(Exit::Failed("the script cannot get a fiber".into())),
        }
    }

    /// The fiber has ended, or is about to wait for something other than the log.
    #[inline]
    pub(super) fn end_start_of(&self, fiber: &Fiber) {
        let mut start = self.start.borrow_mut();
        if start.is_open && start.fiber == Some(fiber.id) {
            *start = Start { is_open: true, ..Start::default() };
        }
    }

    /// Enqueues a fiber that calls a hook as `admin`, with the values that `arguments` pushes.
    fn spawn_hook(
        &self,
        hook: &'static str,
        session: Option<Rc<Session>>,
        task: Task,
        arguments: impl FnOnce(&Self, &mut Lua) -> Result<()> + 'static,
    ) -> Option<Rc<Fiber>> {
        let fiber = self.hook_fiber(hook, session, task, arguments)?;
        self.scheduler.enqueue(fiber.clone());
        Some(fiber)
    }

    fn hook_fiber(
        &self,
        hook: &'static str,
        session: Option<Rc<Session>>,
        task: Task,
        arguments: impl FnOnce(&Self, &mut Lua) -> Result<()> + 'static,
    ) -> Option<Rc<Fiber>> {
        let body = move |runtime: &Self, lua: &mut Lua| {
            let function = runtime.push_hook(lua, hook)?;
            arguments(runtime, lua)?;
            lua.call(function, Some(0));
            Ok(EMPTY_ARRAY.into())
        };
        let spawned =
            self.spawn((Account::ADMIN, session), (task, Ended::Alone), body).map_err(|refused| {
                let (refusal, task) = *refused;
                error!("Lua cannot run its {hook} triggers: {refusal}");
                self.outbox.borrow_mut().refuse(task, refusal);
            });
        spawned.ok()
    }

    /// Runs the `on_commit` and `on_rollback` triggers that are due, ahead of whoever has waited for those transactions.
    #[inline]
    pub(super) fn tell_endings(&self, turn: &mut Option<Turn>) {
        if self.endings.1.is_empty() {
            return;
        }
        match self.hook_fiber("transactions_ended", None, Task::default(), |_, _| Ok(())) {
            Some(fiber) => self.drive(turn, fiber),
            None => self.endings.1.try_iter().for_each(drop),
        }
    }

    fn session_of(&self, client: &Arc<Client>, account: Account) -> Rc<Session> {
        let mut sessions = self.sessions.borrow_mut();
        let session = sessions.entry(client.session).or_insert_with(|| {
            let (id, client, object) = (client.session, Some(client.clone()), OnceCell::new());
            Session { id, client, kind: "binary", account: account.into(), object }.into()
        });
        session.account.set(account);
        session.clone()
    }

    fn session_for(&self, cause: Cause, account: Account) -> Rc<Session> {
        match cause {
            Cause::Client(client) => self.session_of(client, account),
            Cause::Peer => self.applier.get_or_init(|| Session::new("applier", account)).clone(),
            Cause::Local => Session::new("background", account),
        }
    }

    /// Pushes the old tuple and the new.
    pub(super) fn push_tuples(&self, lua: &Lua, RowChange { space, old, new, .. }: &RowChange) {
        for tuple in [old, new] {
            match tuple {
                Some(tuple) => {
                    self.types.push_tuple(lua, self.schema.format_of(*space), tuple.bytes())
                }
                None => lua.push_nil(),
            }
        }
    }

    pub(super) fn tell_change(&self) {
        if self.start.borrow().is_open && !self.is_change_due.replace(true) {
            let spawned = self.spawn_hook("node_changed", None, Task::default(), |runtime, _| {
                runtime.is_change_due.set(false);
                Ok(())
            });
            self.is_change_due.set(spawned.is_some());
        }
    }

    fn open(&self) {
        self.start.borrow_mut().is_open = true;
        self.spawn_hook("opened", None, Task::default(), |_, _| Ok(()));
        if self.setup.command.is_none() {
            self.run_script();
        }
        let mut start = self.start.borrow_mut();
        // A script that has called `box.cfg` from another fiber may be over by now.
        start.fiber.take_if(|id| self.scheduler.find(*id).is_none());
        start.grace = start.fiber.map(|_| Instant::now() + START_GRACE);
    }
}

fn body_of(call: &ScriptCall) -> impl Body + use<> {
    let (hook, code) = match call.code {
        Code::Function(name) => ("call", name.as_bytes()),
        Code::Text(text) => ("eval", text),
    };
    let takes_errors =
        !matches!(call.task.recipient(), Some(Recipient::Client { takes_errors: false, .. }));
    let (mut buffer, len) = (Vec::with_capacity(TYPICAL_RESULT_SIZE), code.len());
    buffer.raw(code).raw(call.arguments);
    move |runtime: &Runtime, lua: &mut Lua| {
        let function = runtime.push_hook(lua, hook)?;
        lua.push_str(&buffer[..len]);
        runtime.decoder().items(lua, &buffer[len..])?;
        lua.call(function, None);
        buffer.clear();
        let options = &Options { error_as_ext: takes_errors, ..Options::DEFAULT };
        Encoder { runtime, options, out: &mut buffer }.rest(lua, function)?;
        Ok(buffer)
    }
}

fn name_of(kind: Kind) -> &'static str {
    match kind {
        Kind::INSERT => "INSERT",
        Kind::UPDATE => "UPDATE",
        Kind::UPSERT => "UPSERT",
        Kind::DELETE => "DELETE",
        _ => "REPLACE",
    }
}

impl Scripts for Runtime {
    fn call(&self, turn: Turn, call: ScriptCall) {
        let mut turn = Some(turn);
        self.tell_endings(&mut turn);
        let (body, session) =
            (body_of(&call), call.client.map(|client| self.session_of(client, call.caller)));
        match self.spawn((call.effective, session), (call.task, Ended::Answering), body) {
            Ok(fiber) => self.drive(&mut turn, fiber),
            Err(refused) => {
                turn.into_iter().zip([*refused]).for_each(|(mut turn, (refusal, task))| {
                    turn.finish(FiberId(0), task, Err(refusal))
                })
            }
        }
    }

    fn run(&self, mut turn: Option<Turn>) -> bool {
        self.run_ready(&mut turn)
    }

    fn has_work(&self) -> bool {
        self.scheduler.has_ready() || self.scheduler.has_new_yields() || !self.endings.1.is_empty()
    }

    fn next_wakeup(&self) -> Option<Instant> {
        self.scheduler.next_timer().into_iter().chain(self.start.borrow().grace).min()
    }

    fn poll_wakeups(&self, waker: &Waker) -> bool {
        self.scheduler.poll_wakeups(waker)
    }

    fn notify(&self, notice: Notice) {
        match notice {
            Notice::Opened => self.open(),
            Notice::NextTurn => self.scheduler.begin_turn(),
            Notice::Timer => {
                let now = Instant::now();
                self.scheduler.ring_timers(now);
                self.start.borrow_mut().grace.take_if(|end| *end <= now);
            }
            Notice::Events(events) => {
                self.events.replace(Some(*events));
                self.tell_change();
            }
            Notice::OptionsChanged => {
                self.limit_memory();
                self.tell_change();
            }
            Notice::Committed(fiber, outcome) => self.scheduler.note_commit(fiber, outcome),
            Notice::Undone(fiber, error) => self.scheduler.note_undone(fiber, error),
            Notice::Connected(client, task) => {
                self.spawn_hook(
                    "connected",
                    Some(self.session_of(&client, Account::GUEST)),
                    task,
                    |_, _| Ok(()),
                );
            }
            Notice::Login { client, account, name, is_accepted, task } => {
                self.spawn_hook(
                    "authenticated",
                    Some(self.session_of(&client, account)),
                    task,
                    move |_, lua| {
                        lua.push_str(name);
                        lua.push_bool(is_accepted);
                        Ok(())
                    },
                );
            }
            Notice::Disconnected(client, account) => {
                let is_known =
                    !client.is_operator || self.sessions.borrow().contains_key(&client.session);
                if is_known && self.has_trigger(SessionEvent::Disconnect) {
                    self.spawn_hook(
                        "disconnected",
                        Some(self.session_of(&client, account)),
                        Task::default(),
                        |_, _| Ok(()),
                    );
                }
                self.sessions.borrow_mut().remove(&client.session);
            }
            Notice::AwaitStart(done) => {
                let mut start = self.start.borrow_mut();
                if start.fiber.is_some() {
                    start.waiting.push(done);
                }
            }
            Notice::Stopping(done) => {
                let body = move |runtime: &Self, lua: &mut Lua| {
                    let (_done, function) = (done, runtime.push_hook(lua, "stopping")?);
                    lua.call(function, Some(0));
                    Ok(Vec::new())
                };
                if let Ok(fiber) =
                    self.spawn((Account::ADMIN, None), (Task::default(), Ended::Alone), body)
                {
                    self.scheduler.enqueue(fiber);
                }
            }
        }
    }

    fn outbox(&self) -> &RefCell<Outbox> {
        &self.outbox
    }

    fn is_starting(&self) -> bool {
        self.start.borrow().grace.is_some()
    }

    fn has_trigger(&self, event: SessionEvent) -> bool {
        self.session_triggers[event as usize].get()
    }

    fn watches_any(&self) -> bool {
        !self.watched.borrow().is_empty()
    }

    fn watch(&self, space: SpaceId) -> Watch {
        self.watched.borrow().get(&space).copied().unwrap_or_default()
    }

    fn fire(
        &self,
        atomic: Atomic,
        Firing { cause, is_before, change }: Firing,
    ) -> proto::Result<Verdict> {
        let change = change.clone();
        self.run_trigger(
            atomic,
            |account| self.session_for(cause, account),
            move |runtime, lua| {
                let function = runtime
                    .push_hook(lua, if is_before { "before_replace" } else { "on_replace" })?;
                lua.push_number(change.space.0);
                runtime.push_tuples(lua, &change);
                lua.push_str(name_of(change.kind));
                lua.call(function, Some(2));
                // The hook gives the verdict's name, and then the tuple that is wanted instead.
                Ok(match lua.get(function) {
                    Value::Str(b"skip") => Verdict::Skip,
                    Value::Str(_) => {
                        let tuple = runtime.types.tuple(lua.get(Slot(function.0 + 1)));
                        Verdict::Instead(tuple.map(|(_, array)| array.into()))
                    }
                    _ => Verdict::Proceed,
                })
            },
        )
    }

    fn call_function(
        &self,
        atomic: Atomic,
        cause: Cause,
        call: FunctionCall,
    ) -> proto::Result<Vec<u8>> {
        call.place_in_scan.into_iter().for_each(|place| self.excuse_scan(place));
        self.run_trigger(
            atomic,
            |account| self.session_for(cause, account),
            move |runtime, lua| {
                let function = runtime.push_hook(lua, "stored_function")?;
                lua.push_number(call.function.0);
                if let Some((space, tuple)) = &call.tuple {
                    runtime.types.push_tuple(lua, runtime.schema.format_of(*space), tuple.bytes());
                }
                runtime.decoder().items(lua, &call.arguments)?;
                lua.call(function, Some(1));
                let mut value = Vec::new();
                runtime.encoder(&mut value).value(lua, function).map(|()| value)
            },
        )
    }

    fn close(&self) {
        self.end_fibers();
        self.start.take();
        _ = CURRENT.try_with(RefCell::take);
    }
}
