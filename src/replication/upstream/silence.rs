//! Deciding whether a silent Tarantool master is dead.
//!
//! Tarantool cannot be told how often to send heartbeats, and 2.6 sends none while it searches its log.
//! So when it is silent, it is asked for its ballot on the side. A link that withholds nothing is kept.

use std::task::{Poll, ready};
use std::time::Instant;

use super::{Context, Link};
use crate::machine::{BallotRequest, Wire};
use crate::proto::Vclock;

#[derive(Default)]
pub struct Silence {
    /// The master has been excused this often since it last sent anything.
    excused: u32,
    stage: Option<Stage>,
}

enum Stage {
    /// The link withholds nothing if the master's position is within this one.
    Asking(Box<BallotRequest>, Option<Box<Vclock>>),
    /// The rows may have been sent during the asking.
    LastChance(Instant),
}

pub enum Finding {
    /// This node lacks nothing.
    Level,
    Excused,
    Dead,
}

impl Silence {
    /// `held` gives this node's position, unless it still awaits rows that it was offered.
    pub fn poll(
        &mut self,
        held: impl FnOnce(&Context) -> Option<Vclock>,
        link: &Link,
        cx: &mut Context,
    ) -> Poll<Finding> {
        let config = cx.config();
        let stage = self.stage.get_or_insert_with(|| {
            Stage::Asking(BallotRequest::at(cx.now()).into(), held(cx).map(Box::new))
        });
        loop {
            match stage {
                Stage::Asking(request, held) => {
                    let answer =
                        request.poll(&link.address, config.disconnect_timeout(), &mut cx.timer);
                    match ready!(answer) {
                        Ok((_, ballot))
                            if held.as_ref().is_some_and(|it| it.covers(&ballot.vclock)) =>
                        {
                            self.stage = None;
                            return Poll::Ready(Finding::Level);
                        }
                        Ok(_) if self.excused < link.retry.excuses() => {
                            (self.stage, self.excused) = (None, self.excused + 1);
                            return Poll::Ready(Finding::Excused);
                        }
                        _ => *stage = Stage::LastChance(cx.now() + config.replication_timeout),
                    }
                }
                Stage::LastChance(end) if cx.timer.has_come(*end) => {
                    return Poll::Ready(Finding::Dead);
                }
                Stage::LastChance(_) => return Poll::Pending,
            }
        }
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if let Some(Stage::Asking(request, _)) = &mut self.stage {
            request.wires(visit);
        }
    }
}
