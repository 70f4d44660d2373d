//! The ways in which a fiber waits.

use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;

use super::{Fiber, Scheduler, State};
use crate::lua::failure::{Failure, Result};
use crate::lua::{Runtime, vm};
use crate::proto::Code;
use crate::txn::scripts::{FiberId, Progress};

/// The fibers that sockets and other threads have woken, and the task that runs them.
#[derive(Default)]
pub struct Wakeups {
    woken: Mutex<Vec<FiberId>>,
    task: AtomicWaker,
}

struct FiberWaker(Arc<Wakeups>, FiberId);

impl Wake for FiberWaker {
    fn wake(self: Arc<Self>) {
        self.0.woken.lock().unwrap_or_else(PoisonError::into_inner).push(self.1);
        self.0.task.wake();
    }
}

impl Scheduler {
    pub fn poll_wakeups(&self, waker: &Waker) -> bool {
        self.wakeups.task.register(waker);
        let woken =
            std::mem::take(&mut *self.wakeups.woken.lock().unwrap_or_else(PoisonError::into_inner));
        woken.iter().for_each(|id| self.wake(*id));
        !woken.is_empty()
    }
}

/// A time that the clock cannot hold never comes.
fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

impl Runtime {
    /// Gives the fiber that is running, if it may yield.
    #[inline]
    fn yielding(&self) -> Result<Rc<Fiber>> {
        let scheduler = &self.scheduler;
        match scheduler.current() {
            _ if scheduler.is_closing.get() => Err(Failure::CANCELLED),
            _ if scheduler.trigger_depth.get() > 0 => Err(Code::TRANSACTION_YIELD
                .error("Transaction has been aborted by a fiber yield")
                .into()),
            Some(fiber) if !self.vm.is_in_hook() => Ok(fiber),
            _ => Err("a finalizer or a debug hook cannot yield; start a fiber from it".into()),
        }
    }

    #[inline]
    fn suspend(&self, fiber: &Fiber, state: State) -> Result<()> {
        fiber.state.set(state);
        vm::suspend();
        if self.scheduler.is_closing.get() { Err(Failure::CANCELLED) } else { Ok(()) }
    }

    /// Waits until the fiber is woken, or until `deadline`. Returns false if that has come.
    fn park_until(&self, deadline: Option<Instant>) -> Result<bool> {
        let (fiber, timers) = (self.yielding()?, &self.scheduler.timers);
        self.end_start_of(&fiber);
        let timer = deadline.map(|deadline| (deadline, fiber.id));
        timers.borrow_mut().extend(timer);
        let outcome = self.suspend(&fiber, State::Waiting);
        let is_early = timer.is_none_or(|timer| timers.borrow_mut().remove(&timer));
        outcome.map(|()| is_early)
    }

    /// This is like [`park_until`](Self::park_until). With no time at all, the other fibers and the sockets get a turn.
    pub fn park(&self, timeout: Option<Duration>) -> Result<bool> {
        if timeout != Some(Duration::ZERO) {
            return self.park_until(deadline_after(timeout));
        }
        let fiber = self.yielding()?;
        self.scheduler.yielded.borrow_mut().push(fiber.clone());
        self.suspend(&fiber, State::Ready).map(|()| false)
    }

    /// Lets `child` run until it first yields.
    pub fn run_first(&self, child: impl FnOnce() -> Result<Rc<Fiber>>) -> Result<()> {
        let fiber = self.yielding()?;
        self.scheduler.child.set(Some(child()?));
        self.suspend(&fiber, State::Ready)
    }

    /// A write cannot be taken back, so cancelling the fiber does not end this wait.
    #[inline]
    pub fn finish(&self, progress: Progress) -> Result<()> {
        match progress {
            Progress::Done => return Ok(()),
            Progress::Changing => return crate::lua::natives::change_schema(self),
            Progress::Logging => {}
        }
        let fiber = self.yielding()?;
        loop {
            self.suspend(&fiber, State::Waiting)?;
            if let Some(outcome) = fiber.commit.take() {
                return Ok(outcome?);
            }
        }
    }

    /// Fails unless a write could wait for its commit here.
    #[inline]
    pub fn check_may_write(&self) -> Result<()> {
        if self.vm.is_in_hook() { self.yielding().map(drop) } else { Ok(()) }
    }

    /// Waits until all that any script has seen has committed. Whatever a script sends through a socket comes after this.
    pub fn await_commits(&self) -> Result<()> {
        let may_wait = self.outbox.borrow().has_seen_pending() && self.yielding().is_ok();
        let wait = |access: &mut crate::txn::scripts::Access| {
            (!access.is_in_transaction()).then(|| access.await_pending())
        };
        may_wait
            .then(|| self.lent.with(wait))
            .flatten()
            .flatten()
            .map_or(Ok(()), |progress| self.finish(progress))
    }
}

/// Runs `future` in the current fiber, which yields while that is pending. Gives `None` after `timeout`.
pub fn wait<F: Future>(future: F, timeout: Option<Duration>) -> Result<Option<F::Output>> {
    let runtime = Runtime::current()?;
    let (scheduler, deadline, mut future) =
        (&runtime.scheduler, deadline_after(timeout), pin!(future));
    let fiber = scheduler.current().ok_or("a finalizer cannot wait; start a fiber from it")?;
    let waker = Waker::from(Arc::new(FiberWaker(scheduler.wakeups.clone(), fiber.id)));
    let mut is_early = true;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(Some(output));
        }
        if fiber.is_cancelled.get() {
            return Err(Failure::CANCELLED);
        }
        if !is_early {
            return Ok(None);
        }
        scheduler.awaited.update(|count| count + 1);
        let parked = runtime.park_until(deadline);
        scheduler.awaited.update(|count| count - 1);
        is_early = parked?;
    }
}

/// Runs `work` on another thread, while the current fiber waits.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    Runtime::current()?.yielding()?;
    let outcome = wait(tokio::task::spawn_blocking(work), None)?.expect("it has no timeout");
    outcome.map_err(|cause| format!("the work has failed on its thread: {cause}").into())
}
