//! Running a [`StateMachine`] in an actor.

use std::pin::Pin;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use actix::prelude::*;

use super::alarm::Alarm;
use super::messages::{Apply, Ask};
use super::sockets;
use super::store::Store;
use crate::machine::{Driver, Effect, Job, StateMachine};

/// After this many polls in a row, the actor's mailbox and the thread's other tasks get their turn.
const MAX_POLLS: usize = 16;

/// A thread that is this late for a timer has been held up, and has not looked at its sockets meanwhile.
const HOLD_UP: Duration = Duration::from_millis(20);

/// Such an actor spawns a [`Pump`] when it starts.
pub trait Shell: Actor<Context = Context<Self>> {
    type Core: StateMachine;

    fn parts(&mut self) -> (&mut Driver<Self::Core>, &Addr<Store>);

    fn carry_out(&mut self, effect: <Self::Core as StateMachine>::Effect, ctx: &mut Context<Self>);

    /// Has the task woken by each published value that the core waits for.
    fn watch(&mut self, _: &mut task::Context) {}

    /// Runs `job` on another thread. A panic in it becomes the actor's, and a node that stops waits for it.
    fn start_work(&mut self, job: Job, ctx: &mut Context<Self>) {
        let env = self.parts().0.cx.env.clone();
        let work = tokio::task::spawn_blocking(move || job(&*env));
        ctx.spawn(fut::wrap_future(async {
            if let Err(Ok(panic)) = work.await.map_err(|error| error.try_into_panic()) {
                std::panic::resume_unwind(panic);
            }
        }));
    }

    /// A message handler calls this. The core is polled after the last message in the mailbox.
    fn step(&mut self, input: <Self::Core as StateMachine>::Input, ctx: &mut Context<Self>) {
        self.parts().0.handle(input);
        carry_out_effects(self, ctx);
    }
}

/// Makes the inputs of an actor's core its messages.
macro_rules! handles_input {
    ($actor:ty, $input:ty) => {
        impl actix::Handler<$input> for $actor {
            type Result = ();

            fn handle(&mut self, input: $input, ctx: &mut actix::Context<Self>) {
                self.step(input, ctx);
            }
        }
    };
}
pub(super) use handles_input;

/// Returns whether a job has run whose result the core may want.
fn carry_out_effects<A: Shell>(actor: &mut A, ctx: &mut Context<A>) -> bool {
    let mut has_run = false;
    loop {
        let (driver, store) = actor.parts();
        match driver.next_effect() {
            Some(Effect::Store(input)) => store.do_send(input),
            Some(Effect::Ask(question, token)) => store.do_send(Ask(question, token)),
            Some(Effect::Apply(rows, note)) => store.do_send(Apply(rows, note)),
            Some(Effect::Work(job)) => actor.start_work(job, ctx),
            Some(Effect::Run(job)) => {
                job(&*driver.cx.env);
                has_run = true;
            }
            Some(Effect::Own(effect)) => actor.carry_out(effect, ctx),
            None => return has_run,
        }
    }
}

/// Polls the core after each run of messages, and whenever a socket, an answer or the time asks for that.
#[derive(Default)]
pub struct Pump(Alarm);

impl<A: Shell> ActorFuture<A> for Pump {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        actor: &mut A,
        ctx: &mut Context<A>,
        task: &mut task::Context,
    ) -> Poll<()> {
        actor.watch(task);
        let mut has_news = true;
        for _ in 0..MAX_POLLS {
            let (driver, _) = actor.parts();
            driver.core.wires(&mut |wire| has_news |= sockets::exchange(wire, task));
            if !has_news && self.0.poll(driver.next_wakeup(), task).is_pending() {
                return Poll::Pending;
            }
            // The timer rings only after the event loop has polled the sockets, so a peer is not timed out
            // for bytes that wait there.
            let now = Instant::now();
            if self.0.time().is_some_and(|set| now > set + HOLD_UP)
                && self.0.poll(None, task).is_pending()
            {
                return Poll::Pending;
            }
            driver.register(task.waker());
            driver.poll(now);
            let is_due = driver.next_wakeup().is_some_and(|wakeup| wakeup <= now);
            has_news = carry_out_effects(actor, ctx) || is_due;
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }
}
