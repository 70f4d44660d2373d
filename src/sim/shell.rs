//! Running one core: its mailbox, its wires and its timer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use super::agenda::{Agenda, Event};
use super::network::Network;
use super::scenario::Host;
use crate::machine::{Driver, Slot, StateMachine};
use crate::proto::InstanceUuid;
use crate::replication::links::LinkId;
use crate::txn::{Environment, SessionId};

/// A core that asks to be polled this often within one instant will never stop.
const MAX_POLLS: u32 = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Actor {
    Store,
    WalWriter,
    Checkpointer,
    Manager,
    Applier(LinkId),
    Relay(InstanceUuid),
    Session(SessionId),
    Client(u64),
}

/// Names one actor of one process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task {
    pub host: Host,
    /// This counts the processes of a host, so that nothing reaches a successor.
    pub process: u32,
    pub actor: Actor,
}

/// The tasks that have something new to see, and are yet to be given a time for that.
pub type RunQueue = Slot<Vec<Task>>;

struct Bell(Task, RunQueue);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.1.update(|queue| queue.push(self.0));
    }
}

/// Messages for one task. Sending one wakes it.
pub struct Mailbox<T> {
    messages: Slot<VecDeque<T>>,
    pub waker: Waker,
}

impl<T> Mailbox<T> {
    pub fn new(task: Task, queue: &RunQueue) -> Self {
        Self { messages: Slot::default(), waker: Arc::new(Bell(task, queue.clone())).into() }
    }

    pub fn send(&self, message: T) {
        self.messages.update(|messages| messages.push_back(message));
        self.waker.wake_by_ref();
    }

    pub fn receive(&self) -> Option<T> {
        self.messages.update(VecDeque::pop_front)
    }

    pub fn is_empty(&self) -> bool {
        self.messages.update(|messages| messages.is_empty())
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { messages: self.messages.clone(), waker: self.waker.clone() }
    }
}

/// A timer that is only ever moved closer, as the real one is.
#[derive(Default)]
pub struct Alarm(Option<Instant>);

impl Alarm {
    pub fn set(&mut self, wanted: Option<Instant>, task: Task, agenda: &mut Agenda) {
        self.0.take_if(|set| *set <= agenda.now());
        if let Some(wanted) = wanted.filter(|wanted| self.0.is_none_or(|set| *wanted < set)) {
            self.0 = Some(wanted);
            agenda.at(wanted, Event::Wake(task));
        }
    }
}

pub struct Shell<M: StateMachine> {
    pub driver: Driver<M>,
    pub mailbox: Mailbox<M::Input>,
    task: Task,
    alarm: Alarm,
    /// The core has been polled this often since it was woken.
    polls: u32,
}

impl<M: StateMachine> Shell<M> {
    pub fn start(core: M, env: Arc<dyn Environment>, task: Task, queue: &RunQueue) -> Self {
        let mailbox = Mailbox::new(task, queue);
        mailbox.waker.wake_by_ref();
        Self { driver: Driver::new(core, env), mailbox, task, alarm: Alarm::default(), polls: 0 }
    }

    /// Gives the core one input or one poll. Returns false instead if it has nothing more to do.
    pub fn step(&mut self, network: &mut Network, agenda: &mut Agenda) -> bool {
        if let Some(input) = self.mailbox.receive() {
            self.driver.handle(input);
            self.polls = 0;
            return true;
        }
        let (now, reader) = (agenda.now(), (self.task.host, &self.mailbox.waker));
        let mut has_news = self.polls == 0 || self.driver.next_wakeup().is_some_and(|it| it <= now);
        self.driver.core.wires(&mut |wire| has_news |= network.exchange(wire, reader, agenda));
        if has_news {
            self.polls += 1;
            assert!(self.polls < MAX_POLLS, "{:?} spins", self.task);
            self.driver.register(&self.mailbox.waker);
            self.driver.poll(now);
        } else {
            self.polls = 0;
            self.alarm.set(self.driver.next_wakeup(), self.task, agenda);
        }
        has_news
    }
}
