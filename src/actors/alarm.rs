//! Waking an actor at the next time that its core waits for.

use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Instant;

use tokio::time::{Sleep, sleep_until};

/// A timer that is only ever moved closer, which under load is rare.
#[derive(Default)]
pub struct Alarm(Option<(Instant, Pin<Box<Sleep>>)>);

impl Alarm {
    pub fn time(&self) -> Option<Instant> {
        self.0.as_ref().map(|(time, _)| *time)
    }

    /// It is ready at `wanted`, or at an earlier time that was wanted before.
    pub fn poll(&mut self, wanted: Option<Instant>, task: &mut task::Context) -> Poll<()> {
        if let Some(wanted) = wanted.filter(|wanted| self.time().is_none_or(|set| *wanted < set)) {
            self.0 = Some((wanted, Box::pin(sleep_until(wanted.into()))));
        }
        let rung = self.0.take_if(|(_, timer)| timer.as_mut().poll(task).is_ready());
        if rung.is_some() { Poll::Ready(()) } else { Poll::Pending }
    }
}
