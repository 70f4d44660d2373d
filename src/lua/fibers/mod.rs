//! The fibers, and the order in which they run.

mod run;
mod wait;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::vm::{Job, Ref, Vm, Worker};
use crate::proto::{self, Code};
use crate::storage::prefetch;
use crate::storage::schema::Account;
use crate::txn::scripts::{FiberId, Task};
use crate::txn::{Client, SessionId};

pub use run::{Body, Ended};
pub use wait::{blocking, wait};

/// Each takes two of the 65,530 mappings that Linux allows a process by default.
pub const MAX_FIBERS: usize = 30_000;
/// So many stacks are kept for the next fibers.
const MAX_IDLE: usize = 4096;
/// With the watching thread's tick, and the time to report it, this stays under a second.
pub const DEFAULT_SLICE: Duration = Duration::from_millis(900);

pub struct Fiber {
    pub id: FiberId,
    /// The rights are this user's.
    pub user: Cell<Account>,
    /// A fiber in the background gets one when it first asks.
    pub session: OnceCell<Rc<Session>>,
    pub is_cancelled: Cell<bool>,
    /// This is the table that stands for it in Lua, once that has been asked for.
    pub object: OnceCell<Ref>,
    pub slice: Cell<Option<Duration>>,
    pub switches: Cell<u64>,
    task: RefCell<Task>,
    state: Cell<State>,
    /// It has the first until it starts, and the second until it ends.
    job: Cell<Option<Job>>,
    worker: Cell<Option<Worker>>,
    commit: Cell<Option<proto::Result<()>>>,
    outcome: Cell<Option<proto::Result<Vec<u8>>>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    Running,
    Waiting,
}

/// How far the current run has held spaces to new constraints.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Scanned {
    #[default]
    Nothing,
    UpTo(usize),
    Once,
}

pub struct Session {
    pub id: SessionId,
    pub client: Option<Arc<Client>>,
    pub kind: &'static str,
    pub account: Cell<Account>,
    pub object: OnceCell<Ref>,
}

impl Session {
    /// Gives one that has no connection.
    pub fn new(kind: &'static str, account: Account) -> Rc<Self> {
        Self {
            id: SessionId::next(),
            client: None,
            kind,
            account: account.into(),
            object: OnceCell::new(),
        }
        .into()
    }
}

#[derive(Default)]
pub struct Scheduler {
    last_id: Cell<u64>,
    fibers: RefCell<HashMap<FiberId, Rc<Fiber>>>,
    ready: RefCell<VecDeque<Rc<Fiber>>>,
    /// These are ready once the event loop has polled.
    yielded: RefCell<Vec<Rc<Fiber>>>,
    is_turn_requested: Cell<bool>,
    timers: RefCell<BTreeSet<(Instant, FiberId)>>,
    wakeups: Arc<wait::Wakeups>,
    /// So many fibers wait for a socket, a process or another thread.
    awaited: Cell<usize>,
    idle: RefCell<Vec<Worker>>,
    current: RefCell<Option<Rc<Fiber>>>,
    /// The fiber that has just yielded wants this one to run first, and to go on right after it.
    child: Cell<Option<Rc<Fiber>>>,
    /// So many triggers are running, one inside the other.
    trigger_depth: Cell<usize>,
    scanned: Cell<Scanned>,
    pub slice: Cell<Option<Duration>>,
    is_closing: Cell<bool>,
}

impl Scheduler {
    /// A finalizer may run outside any fiber.
    #[inline]
    pub fn current(&self) -> Option<Rc<Fiber>> {
        self.current.borrow().clone()
    }

    #[inline]
    pub fn user(&self) -> Account {
        self.current.borrow().as_ref().map_or(Account::GUEST, |fiber| fiber.user.get())
    }

    pub fn find(&self, id: FiberId) -> Option<Rc<Fiber>> {
        self.fibers.borrow().get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Rc<Fiber>> {
        self.fibers.borrow().values().cloned().collect()
    }

    /// Whether a fiber can ever run again without a node.
    pub fn has_future(&self) -> bool {
        self.has_ready()
            || !self.yielded.borrow().is_empty()
            || self.next_timer().is_some()
            || self.awaited.get() > 0
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.borrow().is_empty()
    }

    /// Whether a fiber waits for a turn that nobody has asked for.
    pub fn has_new_yields(&self) -> bool {
        !self.is_turn_requested.get() && !self.yielded.borrow().is_empty()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.borrow().first().map(|(time, _)| *time)
    }

    /// The fiber is not known to the others yet, and has no stack.
    fn describe(&self, user: Account, session: Option<Rc<Session>>, task: Task) -> Fiber {
        // Tarantool keeps the first hundred ids for itself.
        self.last_id.set(self.last_id.get().max(100) + 1);
        Fiber {
            id: FiberId(self.last_id.get()),
            user: user.into(),
            session: session.map_or_else(OnceCell::new, OnceCell::from),
            is_cancelled: false.into(),
            object: OnceCell::new(),
            slice: None.into(),
            switches: 0.into(),
            task: task.into(),
            state: State::Ready.into(),
            job: None.into(),
            worker: None.into(),
            commit: None.into(),
            outcome: None.into(),
        }
    }

    fn take_worker(&self, vm: &Vm) -> proto::Result<Worker> {
        let idle = self.idle.borrow_mut().pop();
        self.idle.borrow().last().inspect(|next| next.prefetch());
        idle.map_or_else(|| Worker::new(vm), Ok).map_err(|cause| {
            Code::MEMORY_ISSUE.error(format!("Failed to allocate a fiber's stack: {cause}; raise vm.max_map_count, or start fewer fibers"))
        })
    }

    /// Takes the next fiber that is ready, and starts to fetch the two after it.
    #[inline]
    fn pop_ready(&self) -> Option<Rc<Fiber>> {
        let mut ready = self.ready.borrow_mut();
        let fiber = ready.pop_front();
        ready.get(1).inspect(|later| prefetch::value::<Fiber>(later));
        if let Some(next) = ready.front() {
            next.worker.set(next.worker.take().inspect(Worker::prefetch));
        }
        fiber
    }

    fn release(&self, worker: Worker) {
        if self.idle.borrow().len() < MAX_IDLE {
            self.idle.borrow_mut().push(worker);
        }
    }

    /// Makes a waiting fiber ready. It may find that its wait is not over.
    pub fn wake(&self, id: FiberId) {
        if let Some(fiber) = self.find(id).filter(|fiber| fiber.state.get() == State::Waiting) {
            self.enqueue(fiber);
        }
    }

    pub fn enqueue(&self, fiber: Rc<Fiber>) {
        fiber.state.set(State::Ready);
        self.ready.borrow_mut().push_back(fiber);
    }

    pub fn note_commit(&self, id: FiberId, outcome: proto::Result<()>) {
        let Some(fiber) = self.find(id) else { return };
        fiber.task.borrow_mut().note_commit(&outcome);
        fiber.commit.set(Some(outcome));
        if fiber.state.get() == State::Waiting {
            self.enqueue(fiber);
        }
    }

    pub fn note_undone(&self, id: FiberId, error: proto::Error) {
        if let Some(fiber) = self.find(id) {
            fiber.task.borrow_mut().note_undone(error);
        }
    }

    pub fn begin_turn(&self) {
        self.is_turn_requested.set(false);
        self.ready.borrow_mut().extend(self.yielded.borrow_mut().drain(..));
    }

    pub fn ring_timers(&self, now: Instant) {
        while self.next_timer().is_some_and(|time| time <= now) {
            let due = self.timers.borrow_mut().pop_first();
            due.into_iter().for_each(|(_, id)| self.wake(id));
        }
    }
}
