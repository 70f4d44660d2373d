//! Starting fibers, running them, and ending them.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{DEFAULT_SLICE, Fiber, MAX_FIBERS, Scanned, Session, State};
use crate::lua::Runtime;
use crate::lua::failure::Result;
use crate::lua::vm::{Job, Lua, Pause, Slot, Value};
use crate::proto::{self, Code, Detail};
use crate::storage::Atomic;
use crate::storage::schema::Account;
use crate::txn::scripts::{Access, Task, Turn};

/// The ready fibers run for this long at a time. The Store then looks at its other work.
const QUANTUM: Duration = Duration::from_micros(500);
/// Reporting an error may run a script's `__tostring`, which gets this long.
const REPORT_SLICE: Duration = Duration::from_millis(50);
/// A trigger's write may fire a trigger, down to this depth.
const MAX_TRIGGER_DEPTH: usize = 4;

/// What a fiber does. It gives the array of values that its recipient gets.
pub trait Body: FnOnce(&Runtime, &mut Lua) -> Result<Vec<u8>> + 'static {}

impl<F: FnOnce(&Runtime, &mut Lua) -> Result<Vec<u8>> + 'static> Body for F {}

/// Who learns of an error that ends a fiber.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ended {
    /// Its recipient gets it.
    Answering,
    /// It is logged, or kept for `fiber.join`.
    Alone,
}

impl Runtime {
    /// The fiber has yet to be enqueued or driven. A refusal gives the task back.
    pub fn spawn(
        &self,
        (user, session): (Account, Option<Rc<Session>>),
        (task, ended): (Task, Ended),
        body: impl Body,
    ) -> Result<Rc<Fiber>, Box<(proto::Error, Task)>> {
        let scheduler = &self.scheduler;
        let worker = match scheduler.fibers.borrow().len() < MAX_FIBERS {
            true => Ok(()),
            false => Err(Code::MEMORY_ISSUE.error(format!(
                "{MAX_FIBERS} fibers are running, which is the limit; let some end first"
            ))),
        };
        let worker = match worker.and_then(|()| scheduler.take_worker(&self.vm)) {
            Ok(worker) => worker,
            Err(refusal) => return Err((refusal, task).into()),
        };
        let fiber = Rc::new(scheduler.describe(user, session, task));
        let job: Job = Box::new(move |lua| {
            let Ok(runtime) = Runtime::current() else { return };
            let outcome = runtime.attempt(lua, ended, body);
            if let Some(fiber) = runtime.scheduler.current() {
                runtime.bury(lua, &fiber, &outcome);
                fiber.outcome.set(Some(outcome));
            }
        });
        fiber.job.set(Some(job));
        fiber.worker.set(Some(worker));
        scheduler.fibers.borrow_mut().insert(fiber.id, fiber.clone());
        Ok(fiber)
    }

    /// Runs `body` in a protected call.
    #[inline]
    fn attempt<T>(
        &self,
        lua: &mut Lua,
        ended: Ended,
        body: impl FnOnce(&Self, &mut Lua) -> Result<T>,
    ) -> proto::Result<T> {
        let outcome = self.vm.protected(lua, |lua| {
            let outcome = self.follow_schema(lua).and_then(|()| body(self, lua));
            outcome.unwrap_or_else(|failure| self.raise(lua, failure))
        });
        outcome.map_err(|traceback| self.report(lua, ended, &traceback))
    }

    /// Makes an error for the wire of the one on the top.
    #[cold]
    fn report(&self, lua: &mut Lua, ended: Ended, traceback: &str) -> proto::Error {
        if self.scheduler.is_closing.get() {
            return crate::txn::stopping();
        }
        let is_interrupted = self.vm.interrupts.is_expired();
        if is_interrupted {
            self.was_interrupted.set(true);
            self.vm.interrupts.begin(REPORT_SLICE);
        }
        let (is_full, memory) = (self.vm.memory.take_has_refused(), &self.vm.memory);
        let error = memory.unlimited(|| {
            if is_full {
                self.vm.collect_garbage(lua);
            }
            self.vm.keep(lua)
        });
        memory.enforce();
        let reported = self.vm.protected(lua, |lua| {
            let function = self.push_hook(lua, "report").ok()?;
            lua.push_ref(&error);
            lua.push_str(traceback);
            lua.push_bool(ended == Ended::Alone);
            lua.call(function, Some(3));
            let (Value::Str(message), Value::Str(stack)) = (lua.get(Slot(2)), lua.get(Slot(3)))
            else {
                return None;
            };
            let code = Code(lua.get(Slot(1)).count()?.min(0x7fff) as u16);
            Some(code.error(String::from_utf8_lossy(message)).with(Detail::Stack(stack.into())))
        });
        reported.ok().flatten().unwrap_or_else(|| match is_full {
            true => Code::MEMORY_ISSUE.error(self.memory_is_full()),
            false => Code::PROC_LUA
                .error("the script has raised an error that cannot be turned into text"),
        })
    }

    pub fn memory_is_full(&self) -> String {
        format!(
            "not enough memory: Lua may use {} bytes; keep less in its variables, or raise lua_memory",
            self.vm.memory.limit()
        )
    }

    /// Tells the Lua side that a fiber which it knows has ended.
    #[inline]
    fn bury(&self, lua: &mut Lua, fiber: &Fiber, outcome: &proto::Result<Vec<u8>>) {
        let Some(object) = fiber.object.get().filter(|_| !self.scheduler.is_closing.get()) else {
            return;
        };
        if self.vm.interrupts.is_expired() {
            self.vm.interrupts.begin(REPORT_SLICE);
        }
        self.vm.memory.relax();
        _ = self.vm.protected(lua, |lua| {
            let Ok(function) = self.push_hook(lua, "fiber_ended") else { return };
            lua.push_ref(object);
            lua.push_bool(outcome.is_ok());
            lua.call(function, Some(0));
        });
    }

    fn slice_of(&self, fiber: &Fiber) -> Duration {
        let default = if self.host.get().is_some() { DEFAULT_SLICE } else { Duration::MAX };
        fiber.slice.get().or(self.scheduler.slice.get()).unwrap_or(default)
    }

    /// Runs the fiber until it yields, with those that it starts by `fiber.create`. They share one slice.
    #[inline]
    pub fn drive(&self, turn: &mut Option<Turn>, mut fiber: Rc<Fiber>) {
        let (scheduler, mut parents) = (&self.scheduler, Vec::new());
        self.outbox.borrow_mut().take_trigger_pushes();
        scheduler.scanned.set(Scanned::Nothing);
        self.vm.interrupts.begin(self.slice_of(&fiber));
        loop {
            self.resume(turn, &fiber);
            fiber = match scheduler.child.take() {
                // Reporting an error may run a script's code, and that may start a fiber.
                child if self.was_interrupted.take() => {
                    parents.extend(child.into_iter().flat_map(|child| [child, fiber.clone()]));
                    break;
                }
                Some(child) => {
                    parents.push(fiber);
                    child
                }
                None => match parents.pop() {
                    Some(parent) => parent,
                    None => break,
                },
            };
        }
        self.vm.interrupts.end();
        scheduler.yielded.borrow_mut().extend(parents);
        self.pass_panic_on();
    }

    #[inline]
    fn resume(&self, turn: &mut Option<Turn>, fiber: &Rc<Fiber>) {
        let (scheduler, Some(mut worker)) = (&self.scheduler, fiber.worker.take()) else { return };
        let mut task = fiber.task.borrow_mut();
        fiber.state.set(State::Running);
        fiber.switches.update(|count| count + 1);
        self.generation.update(|count| count + 1);
        scheduler.current.replace(Some(fiber.clone()));
        self.vm.memory.enforce();
        let mut access = turn.as_mut().map(|turn| turn.access(fiber.id, &mut task));
        let pause = self.lent.lend(access.as_mut(), || worker.resume(fiber.job.take()));
        self.vm.memory.relax();
        scheduler.current.take();
        drop(access);
        if pause == Pause::Suspended {
            fiber.worker.set(Some(worker));
            return turn.iter_mut().for_each(|turn| turn.pause(fiber.id, &mut task));
        }
        scheduler.release(worker);
        scheduler.fibers.borrow_mut().remove(&fiber.id);
        self.end_start_of(fiber);
        if let Some((turn, outcome)) = turn.as_mut().zip(fiber.outcome.take()) {
            turn.finish(fiber.id, std::mem::take(&mut task), outcome);
        }
    }

    /// Returns whether any fiber waits for the event loop to poll.
    pub fn run_ready(&self, turn: &mut Option<Turn>) -> bool {
        let (scheduler, deadline) = (&self.scheduler, Instant::now() + QUANTUM);
        loop {
            self.tell_endings(turn);
            let Some(fiber) = scheduler.pop_ready() else { break };
            self.drive(turn, fiber);
            if Instant::now() >= deadline {
                break;
            }
        }
        scheduler.is_turn_requested.set(!scheduler.yielded.borrow().is_empty());
        scheduler.is_turn_requested.get()
    }

    /// The first scan of a run does not count towards its slice. A loop of them must come to an end.
    pub fn excuse_scan(&self, place: usize) {
        let (scheduler, interrupts) = (&self.scheduler, &self.vm.interrupts);
        scheduler.scanned.update(|before| match before {
            Scanned::Nothing => Scanned::UpTo(place),
            Scanned::UpTo(last) if place > last => Scanned::UpTo(place),
            _ => Scanned::Once,
        });
        if scheduler.scanned.get() != Scanned::Once
            && scheduler.current().is_some()
            && !interrupts.is_expired()
        {
            interrupts.begin(interrupts.allowed());
        }
    }

    /// Runs `body` as a part of the statement that `atomic` is making. A write that no fiber has made gets one here.
    pub fn run_trigger<T: 'static>(
        &self,
        atomic: Atomic,
        session: impl FnOnce(Account) -> Rc<Session>,
        body: impl FnOnce(&Self, &mut Lua) -> Result<T> + 'static,
    ) -> proto::Result<T> {
        let scheduler = &self.scheduler;
        if scheduler.trigger_depth.get() >= MAX_TRIGGER_DEPTH {
            return Err(Code::SUB_STMT_MAX
                .error("Can not execute a nested statement: nesting limit reached"));
        }
        let account =
            atomic.data().access(crate::storage::Visibility::Latest).account(atomic.writer.user)?;
        let mut worker = scheduler.take_worker(&self.vm)?;
        let own = scheduler
            .current()
            .is_none()
            .then(|| Rc::new(scheduler.describe(account, Some(session(account)), Task::default())));
        if let Some(fiber) = &own {
            scheduler.current.replace(Some(fiber.clone()));
            self.vm.interrupts.begin(self.slice_of(fiber));
            self.vm.memory.enforce();
        }
        let outcome = Rc::new(Cell::new(None));
        let slot = outcome.clone();
        let job: Job = Box::new(move |lua| {
            slot.set(Runtime::current().ok().map(|it| it.attempt(lua, Ended::Answering, body)))
        });
        scheduler.trigger_depth.update(|depth| depth + 1);
        self.generation.update(|count| count + 1);
        self.lent.lend(Some(&mut Access::of_trigger(atomic)), || worker.resume(Some(job)));
        scheduler.trigger_depth.update(|depth| depth - 1);
        scheduler.release(worker);
        if own.is_some() {
            self.vm.memory.relax();
            self.vm.interrupts.end();
            self.was_interrupted.set(false);
            scheduler.current.take();
            self.pass_panic_on();
        } else if self.was_interrupted.get() {
            // The fiber that has made the write has had its time too.
            self.vm.interrupts.expire();
        }
        outcome.take().unwrap_or_else(|| Err(crate::txn::stopping()))
    }

    /// Each fiber gets an error at every instruction, until it has ended.
    pub fn end_fibers(&self) {
        let scheduler = &self.scheduler;
        scheduler.is_closing.set(true);
        for fiber in scheduler.all() {
            self.vm.interrupts.begin(Duration::ZERO);
            self.vm.interrupts.expire();
            self.resume(&mut None, &fiber);
        }
        self.vm.interrupts.end();
        scheduler.ready.take();
        scheduler.yielded.take();
        scheduler.fibers.take();
        scheduler.idle.take();
    }
}
