//! Two waits that can keep a link in `sync`. Each asks for the master's ballot on the side.

use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::{Context, Link, stale_subscription};
use crate::machine::{BallotRequest, Wire};
use crate::proto::{ReplicaId, Vclock};
use crate::txn::Failure;

/// A former follower that does not subscribe again counts as having finished with this node's old
/// rows once this many ballots in a row show no more of them.
const QUIET_BALLOTS: u32 = 4;
const MAX_BALLOT_INTERVAL: Duration = Duration::from_secs(1);

/// The rows' times show the lag only if the clocks agree. This does without them: the node is close
/// behind if it reaches a position within `replication_sync_lag` of the master's having been there.
pub struct LagMeter {
    request: BallotRequest,
    /// The master was here when `request` started.
    goal: Option<Vclock>,
}

impl LagMeter {
    pub fn new(offered: &Vclock, now: Instant) -> Self {
        Self { request: BallotRequest::at(now), goal: Some(offered.clone()) }
    }

    /// It is ready when the node is close behind.
    pub fn poll(&mut self, link: &Link, cx: &mut Context) -> Poll<()> {
        let config = cx.config();
        loop {
            match &self.goal {
                Some(goal) if !cx.env.position().vclock.covers(goal) => return Poll::Pending,
                Some(_) if cx.now() - self.request.start <= config.replication_sync_lag => {
                    return Poll::Ready(());
                }
                Some(_) => self.goal = None,
                None => {
                    let time_limit = config.disconnect_timeout();
                    let answer =
                        ready!(self.request.poll(&link.address, time_limit, &mut cx.timer));
                    self.goal = answer.ok().map(|(_, ballot)| ballot.vclock);
                }
            }
            if self.goal.is_none() {
                self.request = BallotRequest::at(cx.now() + config.replication_timeout);
            }
        }
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        self.request.wires(visit);
    }
}

/// What the peer has offered may not be all, since it can have a backlog of rows from this node's last run.
/// To write before those are back would give their LSNs to other rows.
pub struct Settling {
    own: ReplicaId,
    quiet_ballots: u32,
    request: Option<BallotRequest>,
}

impl Settling {
    pub fn new(own: ReplicaId) -> Self {
        Self { own, quiet_ballots: 0, request: None }
    }

    /// It is ready when the peer will get no more of those rows.
    pub fn poll(
        &mut self,
        offered: &Vclock,
        link: &Link,
        cx: &mut Context,
    ) -> Poll<Result<(), Failure>> {
        let config = cx.config();
        while !link.is_peer_settled && self.quiet_ballots < QUIET_BALLOTS {
            let start = cx.now() + config.replication_timeout.min(MAX_BALLOT_INTERVAL);
            let request = self.request.get_or_insert(BallotRequest::at(start));
            let (_, ballot) =
                ready!(request.poll(&link.address, config.disconnect_timeout(), &mut cx.timer))?;
            let known = offered.get(self.own).max(cx.env.position().vclock.get(self.own));
            if ballot.vclock.get(self.own) > known {
                return Poll::Ready(Err(stale_subscription()));
            }
            (self.request, self.quiet_ballots) = (None, self.quiet_ballots + 1);
        }
        Poll::Ready(Ok(()))
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        if let Some(request) = &mut self.request {
            request.wires(visit);
        }
    }
}
