//! A place for one future or timer of an actor.
//!
//! actix polls a cancelled future once more, so a timer that is due fires though it has been cancelled.

use std::time::Duration;

use actix::prelude::*;
use futures_util::future::{AbortHandle, abortable};

/// What is put in it cancels what was there, which then runs no further.
#[derive(Default)]
pub struct Slot(Option<AbortHandle>);

impl Slot {
    pub fn cancel(&mut self) {
        if let Some(running) = self.0.take() {
            running.abort();
        }
    }

    pub fn run<A: Actor<Context = Context<A>>, T>(
        &mut self,
        ctx: &mut Context<A>,
        work: impl Future<Output = T> + 'static,
        then: impl FnOnce(&mut A, T, &mut Context<A>) + 'static,
    ) {
        self.cancel();
        let (work, running) = abortable(work);
        self.0 = Some(running);
        ctx.spawn(
            fut::wrap_future(work)
                .map(|done, actor, ctx| _ = done.map(|value| then(actor, value, ctx))),
        );
    }

    pub fn after<A: Actor<Context = Context<A>>>(
        &mut self,
        ctx: &mut Context<A>,
        delay: Duration,
        then: fn(&mut A, &mut Context<A>),
    ) {
        self.run(ctx, tokio::time::sleep(delay), move |actor, (), ctx| then(actor, ctx));
    }
}
