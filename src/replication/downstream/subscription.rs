//! Serving SUBSCRIBE: sending rows, heartbeats and RAFT messages.

use std::mem;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::acks::Acks;
use super::deferral::Deferral;
use super::outflow::Outflow;
use super::stream::{Reading, Stream, Turn};
use super::{Admission, Context, Effect, ServedRequest, Stop};
use crate::machine::{Pending, Wire};
use crate::proto::replication::{Extras, Heartbeat, Lineage, Subscribe, Subscribed};
use crate::proto::{MemberSet, ReplicaId, Result, Round, Vclock, Version};
use crate::storage::Dialect;
use crate::storage::files::{Cursor, WalPosition};
use crate::txn::{OwnRole, RaftState, Revocation};

pub struct Subscription {
    subscribe: Subscribe,
    /// The log was here when the follower subscribed.
    start: WalPosition,
    stage: Stage,
    /// This is `None` unless the stage is [`Stage::Idle`].
    stream: Option<Box<Stream>>,
    acks: Acks,
    /// The last turn has sent every row up to here.
    reached: Option<WalPosition>,
    has_caught_up: bool,
    /// The rows of these origins may wait. The second is `Some` while no others are to be sent.
    deferred: MemberSet,
    deferral: Option<Deferral>,
    /// A heartbeat is to follow the rows that are due.
    wants_position: bool,
    /// These are the Raft state's `round` and `wants_acks` as last seen, and the node's role. A change sends a
    /// heartbeat, which the follower answers.
    asked: (Round, bool, OwnRole),
    heartbeat_at: Instant,
    announced_at: Instant,
}

enum Stage {
    /// The Store may have found a fork. As in Tarantool, that is reported after the answer to SUBSCRIBE.
    Holding(Pending<()>, Result<()>),
    Opening(Pending<Result<Box<Stream>>>),
    Idle,
    /// The turn goes towards this position, and the Raft state was read just before that.
    Reading(Reading, Box<(WalPosition, RaftState)>),
}

impl Subscription {
    pub fn begin(
        subscribe: &Subscribe,
        checked: Result<()>,
        request: &ServedRequest,
        wire: &mut Wire,
        cx: &mut Context,
    ) -> Self {
        let (start, Admission { membership, holes, accepted, .. }) =
            (cx.env.position(), &request.admission);
        let lineage = Lineage { stamps: start.stamps.after(accepted), holes: holes.clone() };
        let answer = Subscribed {
            master: request.own,
            replicaset: membership.replicaset,
            replicaset_name: membership.replicaset_name.clone(),
            vclock: start.vclock.clone(),
            lineage: subscribe.extras.is_some().then_some(lineage),
        };
        answer.encode(request.attachment.sync, &mut wire.output);
        Self {
            subscribe: subscribe.clone(),
            start,
            stage: Stage::Holding(request.await_hold(&subscribe.vclock, cx), checked),
            stream: None,
            acks: Acks::new(subscribe, request),
            reached: None,
            has_caught_up: false,
            deferred: MemberSet::default(),
            deferral: None,
            wants_position: false,
            asked: Default::default(),
            heartbeat_at: cx.now(),
            announced_at: cx.now(),
        }
    }

    /// It is ready without an error once the log has been closed and all of it is sent.
    pub fn poll(
        &mut self,
        request: &mut ServedRequest,
        wire: &mut Wire,
        cx: &mut Context,
    ) -> Poll<Result<(), Stop>> {
        self.acks.poll(request, wire, cx).map_err(Stop::Broken)?;
        if self.send(request, wire, cx)?.is_ready() {
            return Poll::Ready(Ok(()));
        }
        let is_slow = match &self.stage {
            Stage::Holding(..) | Stage::Opening(_) => true,
            Stage::Reading(reading, _) => reading.is_slow,
            Stage::Idle => false,
        };
        if is_slow
            && wire.output.is_empty()
            && (request.is_challenged || self.is_heartbeat_due(request, cx))
        {
            self.send_heartbeat(cx.env.raft_state().round, false, request, wire, cx);
        }
        Poll::Pending
    }

    fn send(
        &mut self,
        request: &mut ServedRequest,
        wire: &mut Wire,
        cx: &mut Context,
    ) -> Poll<Result<()>> {
        loop {
            match &mut self.stage {
                Stage::Holding(held, checked) => {
                    ready!(held.poll());
                    checked.clone()?;
                    let (outflow, end) = (self.outflow(request, cx)?, self.start.clone());
                    let open = move |directory, from: &Vclock| Cursor::open(directory, from, &end);
                    self.stage = Stage::Opening(Stream::open(request.own, outflow, open, cx));
                }
                Stage::Opening(opened) => {
                    let mut stream = ready!(opened.poll())?;
                    // The first release names no run, and knows no dialects.
                    let run = self.subscribe.extras.as_ref().and_then(|extras| extras.run);
                    stream.dialect = run.map(|_| Dialect::OURS);
                    stream.outflow.announce(&cx.env.raft_state().announcement, &mut wire.output);
                    (self.stream, self.stage) = (Some(stream), Stage::Idle);
                }
                // A follower that is slow but alive goes on acknowledging, so this wait needs no limit.
                Stage::Idle if !wire.output.is_empty() => return Poll::Pending,
                Stage::Idle => {
                    // The Raft state is read first, so that a new term is announced after the rows written before it.
                    let (raft_state, end) = (cx.env.raft_state(), self.end(request, cx)?);
                    let goal = self.goal(end, &raft_state, request, cx);
                    let Some(end) = goal.filter(|goal| self.reached.as_ref() != Some(goal)) else {
                        self.end_turn(true, &raft_state, request, wire, cx);
                        return if request.is_log_closed {
                            Poll::Ready(Ok(()))
                        } else {
                            Poll::Pending
                        };
                    };
                    let mut stream =
                        self.stream.take().expect("an idle subscription has its stream");
                    // Before that, a follower may have asked again for rows that it holds.
                    if self.has_caught_up {
                        stream
                            .outflow
                            .omit_acknowledged(self.acks.direct, self.acks.lag.acknowledged());
                    }
                    self.stage =
                        Stage::Reading(stream.read(end.clone(), cx), (end, raft_state).into());
                }
                Stage::Reading(reading, goal) => {
                    let (stream, turn) = ready!(reading.poll(wire))?;
                    let (end, raft_state) = mem::take(&mut **goal);
                    self.note_turn(&stream, &turn, request, cx);
                    (self.stream, self.stage) = (Some(stream), Stage::Idle);
                    self.reached = turn.is_at_end.then_some(end);
                    self.end_turn(turn.is_at_end, &raft_state, request, wire, cx);
                }
            }
        }
    }

    /// Fails if the follower's data is known to differ from this node's.
    fn outflow(&self, request: &ServedRequest, cx: &Context) -> Result<Outflow> {
        let (Self { subscribe, start, .. }, ServedRequest { attachment, admission, peer, .. }) =
            (self, request);
        let Admission { membership, holes, accepted, .. } = admission;
        if let Some(Extras { lineage: Lineage { holes: theirs, .. }, .. }) = &subscribe.extras {
            let here = holes.filled_at(&subscribe.vclock, theirs, accepted);
            let there = theirs.filled_at(&start.vclock, holes, accepted);
            let here = here.map(|hole| hole.in_data_of(cx.env.instance()));
            here.or(there.map(|hole| hole.in_data_of(*peer))).map_or(Ok(()), Err)?;
        }
        let follower = membership.id_of(*peer).unwrap_or(ReplicaId::LOCAL);
        let mut outflow =
            Outflow::subscribed(subscribe, follower, &start.vclock, accepted, attachment.sync);
        if let Some(confirmed) = &attachment.confirmed {
            outflow.omit_confirmations(confirmed);
        }
        outflow.compare(&start.stamps).map(|()| outflow)
    }

    /// Gives the position up to which the follower may be sent rows now.
    fn end(&self, request: &ServedRequest, cx: &Context) -> Result<WalPosition> {
        // The position is read first, so that it has no row from after a revocation that is not seen.
        let position = cx.env.position();
        let lacks = |end| self.stream.as_ref().is_some_and(|stream| !stream.has_reached(end));
        match request.attachment.authorization.revocation() {
            None => Ok(position),
            // A member gets the rows that took the right away, or the user would live on there.
            Some(Revocation { end, .. }) if !self.subscribe.is_anonymous && lacks(end) => {
                Ok(end.clone())
            }
            Some(Revocation { reason, .. }) => Err(reason.clone()),
        }
    }

    /// Gives the position up to which rows are to be sent now, of those up to `end`.
    fn goal(
        &mut self,
        end: WalPosition,
        raft_state: &RaftState,
        request: &ServedRequest,
        cx: &mut Context,
    ) -> Option<WalPosition> {
        let outflow = &self.stream.as_ref()?.outflow;
        // An election or a quorum may depend on the follower's having all rows.
        let is_urgent = raft_state.wants_acks
            || outflow.is_news(&raft_state.announcement)
            || request.is_log_closed
            || request.attachment.authorization.revocation().is_some();
        // An author that this node has lost may be dead, and the follower its successor.
        let deferred = match self.has_caught_up && !is_urgent && !self.acks.direct.is_empty() {
            true => self.acks.direct.common(cx.env.standing().direct),
            false => MemberSet::default(),
        };
        if mem::replace(&mut self.deferred, deferred) != deferred {
            cx.emit(Effect::Defer(deferred));
        }
        if deferred.is_empty() || !deferred.explains(outflow.vclock(), &end.vclock) {
            self.deferral = None;
            return Some(end);
        }
        let deferral = self.deferral.get_or_insert_with(|| Deferral::new(cx.now()));
        let is_time = deferral.review(&end, period(request, cx), cx.now(), &mut cx.timer);
        self.wants_position |= is_time && self.reached.as_ref() != Some(&end);
        deferral.due.clone()
    }

    fn note_turn(
        &mut self,
        stream: &Stream,
        turn: &Turn,
        request: &ServedRequest,
        cx: &mut Context,
    ) {
        let (sent, start) = (stream.outflow.vclock(), &self.start.vclock);
        if let Some(written) = turn.first_written.filter(|_| !self.acks.is_compared) {
            self.acks.lag.note_backlog(
                &sent.common(start),
                written.age(cx.env.timestamp()),
                cx.now(),
            );
        }
        self.acks.is_compared = sent.covers(start);
        self.acks.read.clone_from(sent);
        self.acks.show(request, cx);
    }

    fn end_turn(
        &mut self,
        is_at_end: bool,
        raft_state: &RaftState,
        request: &mut ServedRequest,
        wire: &mut Wire,
        cx: &mut Context,
    ) {
        if let Some(stream) = &mut self.stream
            && (is_at_end || cx.now() - self.announced_at >= period(request, cx))
        {
            stream.outflow.announce(&raft_state.announcement, &mut wire.output);
            self.announced_at = cx.now();
        }
        let question =
            (raft_state.round, raft_state.wants_acks, cx.env.resources().hearsay.load().role());
        let is_asked =
            !self.subscribe.is_anonymous && mem::replace(&mut self.asked, question) != question;
        // The follower leaves `sync` on a small lag, which old rows alone would never show it.
        let has_just_caught_up = is_at_end && !mem::replace(&mut self.has_caught_up, true);
        let wants_position = is_at_end && mem::take(&mut self.wants_position);
        if is_asked
            || wants_position
            || has_just_caught_up
            || !request.unsent.is_empty()
            || request.is_challenged
            || self.is_heartbeat_due(request, cx)
        {
            self.send_heartbeat(raft_state.round, is_at_end, request, wire, cx);
        }
    }

    fn is_heartbeat_due(&self, request: &ServedRequest, cx: &mut Context) -> bool {
        let period = period(request, cx);
        cx.timer.has_passed(self.heartbeat_at, period)
    }

    /// A heartbeat has the time only if the follower has been sent every row.
    fn send_heartbeat(
        &mut self,
        round: Round,
        is_at_end: bool,
        request: &mut ServedRequest,
        wire: &mut Wire,
        cx: &Context,
    ) {
        // Tarantool 2.6 takes a heartbeat without a time for one sent in 1970.
        let is_old = self.subscribe.version < Version::new(2, 11, 0);
        let heartbeat = Heartbeat {
            timestamp: (is_at_end || is_old).then(|| cx.env.timestamp()),
            round: Some(round.0).filter(|round| *round > 0 && !is_old),
            gossip: self.subscribe.extras.is_some().then(|| cx.env.gossip()),
            reports: mem::take(&mut request.unsent),
        };
        heartbeat.encode(request.own, request.attachment.sync, &mut wire.output);
        (self.heartbeat_at, request.is_challenged) = (cx.now(), false);
    }
}

fn period(request: &ServedRequest, cx: &Context) -> Duration {
    cx.config().replication_timeout.min(request.admission.period)
}
