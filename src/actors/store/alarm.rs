//! Waking the Store at the next time that its core waits for.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Instant;

use actix::{ActorFuture, Context};
use tokio::time::{Sleep, sleep_until};

use super::Store;
use crate::txn::Input;

/// It is polled after each run of messages. The timer is only ever moved closer, which under load is rare.
#[derive(Default)]
pub struct Alarm(Option<(Instant, Pin<Box<Sleep>>)>);

impl ActorFuture<Store> for Alarm {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        store: &mut Store,
        _: &mut Context<Store>,
        task: &mut task::Context,
    ) -> Poll<()> {
        loop {
            let wanted = store.logic.next_wakeup();
            if let Some(wanted) =
                wanted.filter(|wanted| self.0.as_ref().is_none_or(|(set, _)| wanted < set))
            {
                self.0 = Some((wanted, Box::pin(sleep_until(wanted.into()))));
            }
            let Some((_, timer)) = &mut self.0 else { return Poll::Pending };
            ready!(timer.as_mut().poll(task));
            self.0 = None;
            store.step(Input::Timer);
        }
    }
}
