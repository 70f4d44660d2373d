//! What the cores of the actors have in common, apart from the Store's.
//!
//! A core is a plain struct. Time and input go in, and effects come out. It has no thread, socket or timer,
//! so an actor can run it, and so can a unit test or the simulator. Whoever runs it repeats these steps:
//!
//! 1. It passes the inputs that have come to [`Driver::handle`].
//! 2. It moves bytes between the core's [`Wire`]s and the network.
//! 3. It calls [`Driver::poll`].
//! 4. It carries out the [`Effect`]s in their order.
//! 5. It waits for an input, for bytes, for an answer, or until [`Driver::next_wakeup`].

mod dialog;
#[cfg(test)]
pub mod harness;
mod wire;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use tracing::error;

use crate::config::Config;
use crate::proto::Result;
use crate::storage::files::{Directory, FileError};
use crate::txn::{self, Answer, Applied, Arrivals, Claim, Environment, Question};

pub use dialog::{BallotRequest, Dialog};
pub use wire::{Wire, WireState};

pub trait StateMachine: Sized {
    type Input;
    /// These are the effects that only this kind of core has.
    type Effect;

    fn handle(&mut self, input: Self::Input, cx: &mut Context<Self>);

    /// Does all that the time, the wires and the answers so far allow.
    fn poll(&mut self, cx: &mut Context<Self>);

    /// Shows `visit` each connection that is in use. One that the core has dropped is closed.
    fn wires(&mut self, _visit: &mut dyn FnMut(&mut Wire)) {}
}

pub enum Effect<E> {
    Store(txn::Input),
    Ask(Question, ReplyToken<Result<Answer>>),
    /// The Store is to apply a peer's rows, and to tell the closure how they fare.
    Apply(Arrivals, Box<dyn Fn(Applied) + Send>),
    /// This is to run on another thread, since it may take long.
    Work(Job),
    /// This is to run at once. It reads or writes a little, or answers someone.
    Run(Job),
    Own(E),
}

pub type Job = Box<dyn FnOnce(&dyn Environment) + Send>;

/// The duty to answer someone once.
pub struct ReplyToken<T>(Box<dyn FnOnce(T) + Send>);

/// A CALL is answered with one encoded value, with none, or with an error.
pub type CallToken = ReplyToken<Result<Option<Vec<u8>>>>;

impl<T> ReplyToken<T> {
    pub fn new(deliver: impl FnOnce(T) + Send + 'static) -> Self {
        Self(Box::new(deliver))
    }

    /// A core uses [`Context::reply`] instead, so that the answer comes after its earlier effects.
    pub fn deliver(self, answer: T) {
        self.0(answer)
    }
}

/// An answer that has been asked for. If this is dropped, a late answer is dropped too.
pub struct Pending<T>(Slot<Option<T>>);

impl<T> Pending<T> {
    pub fn poll(&mut self) -> Poll<T> {
        self.0.update(Option::take).map_or(Poll::Pending, Poll::Ready)
    }
}

/// A value that one core sets and another reads, which is cheaper than a message for each change.
#[derive(Debug, Default)]
pub struct Slot<T>(Arc<Mutex<T>>);

impl<T> Slot<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value.into()))
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.update(|value| value.clone())
    }
}

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The time of one step, and the earliest time that the core waits for.
pub struct Timer {
    pub now: Instant,
    next: Option<Instant>,
}

impl Timer {
    /// If `time` has not come, the core will be polled when it has.
    pub fn has_come(&mut self, time: Instant) -> bool {
        if time > self.now {
            self.wake_at(time);
        }
        time <= self.now
    }

    pub fn has_passed(&mut self, since: Instant, duration: Duration) -> bool {
        since.checked_add(duration).is_some_and(|time| self.has_come(time))
    }

    pub fn wake_at(&mut self, time: Instant) {
        self.next = Some(self.next.map_or(time, |next| next.min(time)));
    }
}

/// What a core is given with each call.
pub struct Context<M: StateMachine> {
    pub env: Arc<dyn Environment>,
    pub timer: Timer,
    effects: VecDeque<Effect<M::Effect>>,
    waker: Arc<AtomicWaker>,
}

impl<M: StateMachine> Context<M> {
    pub fn now(&self) -> Instant {
        self.timer.now
    }

    pub fn config(&self) -> Arc<Config> {
        self.env.config()
    }

    pub fn emit(&mut self, effect: M::Effect) {
        self.effects.push_back(Effect::Own(effect));
    }

    pub fn tell_store(&mut self, input: txn::Input) {
        self.effects.push_back(Effect::Store(input));
    }

    pub fn claim(&mut self, claim: Claim) {
        self.tell_store(txn::Input::Claim(claim));
    }

    pub fn ask_store(&mut self, question: Question) -> Pending<Result<Answer>> {
        let (token, answer) = self.reply_token();
        self.effects.push_back(Effect::Ask(question, token));
        answer
    }

    pub fn apply(&mut self, rows: Arrivals, note: impl Fn(Applied) + Send + 'static) {
        let waker = self.waker.clone();
        let note = move |applied| {
            note(applied);
            waker.wake();
        };
        self.effects.push_back(Effect::Apply(rows, Box::new(note)));
    }

    /// Emits the effect that `request` makes of a token, and gives the answer to that.
    pub fn ask<T: Send + 'static>(
        &mut self,
        request: impl FnOnce(ReplyToken<T>) -> M::Effect,
    ) -> Pending<T> {
        let (token, answer) = self.reply_token();
        self.emit(request(token));
        answer
    }

    pub fn reply<T: Send + 'static>(&mut self, token: ReplyToken<T>, answer: T) {
        self.effects.push_back(Effect::Run(Box::new(|_| token.deliver(answer))));
    }

    /// See [`Effect::Work`].
    pub fn work<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&dyn Environment) -> T + Send + 'static,
    ) -> Pending<T> {
        let (token, result) = self.reply_token();
        self.effects.push_back(Effect::Work(Box::new(|env| token.deliver(job(env)))));
        result
    }

    /// See [`Effect::Run`].
    pub fn run<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&dyn Environment) -> T + Send + 'static,
    ) -> Pending<T> {
        let (token, result) = self.reply_token();
        self.effects.push_back(Effect::Run(Box::new(|env| token.deliver(job(env)))));
        result
    }

    /// Writes a small file, if the node has a disk. A failure is logged with its `consequence`.
    pub fn save(
        &mut self,
        consequence: &'static str,
        write: impl FnOnce(&Directory) -> Result<(), FileError> + Send + 'static,
    ) {
        self.run(move |env| {
            if let Ok(Err(failure)) = env.directory().map(|directory| write(directory)) {
                error!("{failure}; {consequence}");
            }
        });
    }

    fn reply_token<T: Send + 'static>(&self) -> (ReplyToken<T>, Pending<T>) {
        let (slot, waker) = (Slot::new(None), self.waker.clone());
        let pending = Pending(slot.clone());
        let deliver = move |answer| {
            slot.update(|slot| *slot = Some(answer));
            // If nobody waits any more, the answer is freed here.
            drop(slot);
            waker.wake();
        };
        (ReplyToken::new(deliver), pending)
    }
}

/// A core with its context.
pub struct Driver<M: StateMachine> {
    pub core: M,
    pub cx: Context<M>,
}

impl<M: StateMachine> Driver<M> {
    pub fn new(core: M, env: Arc<dyn Environment>) -> Self {
        let timer = Timer { now: env.now(), next: None };
        Self { core, cx: Context { env, timer, effects: VecDeque::new(), waker: Arc::default() } }
    }

    pub fn handle(&mut self, input: M::Input) {
        self.cx.timer.now = self.cx.env.now();
        self.core.handle(input, &mut self.cx);
    }

    pub fn poll(&mut self, now: Instant) {
        self.cx.timer = Timer { now, next: None };
        self.core.poll(&mut self.cx);
    }

    pub fn next_effect(&mut self) -> Option<Effect<M::Effect>> {
        self.cx.effects.pop_front()
    }

    pub fn next_wakeup(&self) -> Option<Instant> {
        self.cx.timer.next
    }

    /// The next answer wakes `waker`. This must be called before each [`poll`](Self::poll).
    pub fn register(&self, waker: &Waker) {
        self.cx.waker.register(waker);
    }
}
