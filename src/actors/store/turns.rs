//! Sharing the Store's thread.
//!
//! Sessions, listeners and timers run on it too, and only when the Store lets the event loop poll. So the
//! Store works for clients and for the host in turns. What is left at the end of one waits for the next,
//! while every other message, such as an acknowledgement or a vote, is handled as it comes.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use actix::{Context, Handler, Message};

use super::{Execute, Store};

/// Longer than a full batch of simple requests takes, and far shorter than any timeout.
const TURN: Duration = Duration::from_millis(10);
/// About one write to the log. While one is under way a turn ends after this, so that its replies go out
/// between two batches. Otherwise the clients fall into step, and the Store idles while all of them wait.
const SHORT_TURN: Duration = Duration::from_micros(150);

#[derive(Default)]
pub struct Turns {
    /// Since the event loop was last known to have polled.
    spent: Duration,
    is_spent: bool,
    is_next_requested: bool,
    /// Which queue goes first in the next turn.
    first: usize,
    /// Batches that came after the end of the turn. At most one per session.
    waiting: VecDeque<Execute>,
}

/// The event loop has polled its sockets and timers.
#[derive(Message)]
#[rtype(result = "()")]
struct NextTurn;

impl Store {
    /// A node that is loading or stopping only refuses, which takes no time.
    pub(super) fn is_turn_over(&self) -> bool {
        self.turns.is_spent && !self.is_draining && self.data.is_some()
    }

    /// Counts `work` towards this turn. It is given the time at which it should stop.
    pub(super) fn take_turn(&mut self, work: impl FnOnce(&mut Self, Instant)) {
        let started = Instant::now();
        work(self, started + TURN);
        self.check_memory();
        self.turns.spent += started.elapsed();
        let is_logging = self.data.as_ref().is_some_and(|data| !data.commits.is_empty());
        if self.turns.spent >= if is_logging { SHORT_TURN } else { TURN } {
            self.turns.is_spent = true;
            self.request_turn();
        }
    }

    pub(super) fn request_turn(&mut self) {
        if mem::replace(&mut self.turns.is_next_requested, true) {
            return;
        }
        let store = self.core.store.clone();
        // In a task of its own, since a yield ends early if anything else wakes its task.
        actix_rt::spawn(async move {
            tokio::task::yield_now().await;
            store.do_send(NextTurn);
        });
    }

    /// Serves `batch` now, or queues it for a turn or for whatever else it must wait for.
    pub(super) fn admit(&mut self, batch: Execute) {
        if self.is_turn_over() {
            self.turns.waiting.push_back(batch);
        } else if self.must_wait(&batch) {
            self.parked.push_back((Instant::now(), batch));
        } else {
            self.serve(batch);
        }
    }

    fn serve_waiting(&mut self) {
        while !self.is_turn_over()
            && let Some(batch) = self.turns.waiting.pop_front()
        {
            self.admit(batch);
        }
    }
}

impl Handler<NextTurn> for Store {
    type Result = ();

    fn handle(&mut self, _: NextTurn, _: &mut Context<Self>) {
        let turns = &mut self.turns;
        (turns.spent, turns.is_spent, turns.is_next_requested) = (Duration::ZERO, false, false);
        self.tidy_memory();
        // Any one of them may fill every turn that it begins, so each begins one in three.
        let mut queues: [fn(&mut Self); 3] = [Self::serve_waiting, Self::serve_host, |store| {
            store.serve_parked(|store, _, batch| !store.must_wait(batch))
        }];
        self.turns.first = (self.turns.first + 1) % queues.len();
        queues.rotate_left(self.turns.first);
        for serve in queues {
            serve(self);
        }
    }
}
