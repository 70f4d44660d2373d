//! Stopping in order: first the writes, then the log, then its readers.

use std::mem;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::followers::Followers;
use super::{Context, Effect};
use crate::durability::{checkpoints, log};
use crate::machine::Pending;
use crate::proto::Result;
use crate::replication::downstream;
use crate::storage::files::FileError;
use crate::txn::{Answer, Question};

/// Replicas have this long to take their last rows.
const RELAY_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Shutdown {
    stage: Stage,
    closed: Result<(), FileError>,
}

enum Stage {
    Draining(Pending<Result<Answer>>),
    ClosingLog(Pending<Result<(), FileError>>),
    PausingCheckpoints(Pending<()>),
    AwaitingRelays(Instant),
}

impl Shutdown {
    pub fn begin(cx: &mut Context) -> Self {
        Self { stage: Stage::Draining(cx.ask_store(Question::Drain)), closed: Ok(()) }
    }

    pub fn poll(&mut self, followers: &Followers, cx: &mut Context) -> Poll<Result<(), FileError>> {
        loop {
            self.stage = match &mut self.stage {
                Stage::Draining(drained) => {
                    _ = ready!(drained.poll());
                    Stage::ClosingLog(cx.ask(|token| Effect::Log(log::Input::Close(token))))
                }
                Stage::ClosingLog(closed) => {
                    self.closed = ready!(closed.poll());
                    for peer in followers.served() {
                        cx.emit(Effect::Relay(peer, downstream::Input::LogClosed));
                    }
                    Stage::PausingCheckpoints(
                        cx.ask(|token| Effect::Checkpointer(checkpoints::Input::Pause(token))),
                    )
                }
                Stage::PausingCheckpoints(paused) => {
                    ready!(paused.poll());
                    Stage::AwaitingRelays(cx.now() + RELAY_TIMEOUT)
                }
                Stage::AwaitingRelays(end)
                    if followers.served().is_empty() || cx.timer.has_come(*end) =>
                {
                    return Poll::Ready(mem::replace(&mut self.closed, Ok(())));
                }
                Stage::AwaitingRelays(_) => return Poll::Pending,
            }
        }
    }
}
