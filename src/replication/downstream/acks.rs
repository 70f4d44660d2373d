//! A follower's acknowledgements: which of them count for a quorum, its lag, and the files that it releases.

use std::mem;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::lag::Lag;
use super::{Context, Effect, Event, Progress, ServedRequest};
use crate::config::ElectionMode;
use crate::consensus::Ack;
use crate::durability::checkpoints;
use crate::machine::Wire;
use crate::proto::replication::{Position, Subscribe};
use crate::proto::{Lsn, MemberSet, Result, Round, Term, Vclock};
use crate::replication::GOSSIP_INTERVAL;
use crate::txn::{self, Heard};

/// Acknowledgements come with every write. The Checkpointer hears of them at most this often.
const HOLD_INTERVAL: Duration = Duration::from_millis(100);

/// While the follower is behind, the log's position is noted and the lag is brought up to date this often.
const LAG_INTERVAL: Duration = Duration::from_millis(10);

pub struct Acks {
    pub lag: Lag,
    /// The stream has met the follower's last rows.
    pub is_compared: bool,
    /// The relay has read the log up to here.
    pub read: Vclock,
    /// The follower gets these origins' rows by other links. This node is never among them.
    pub direct: MemberSet,
    is_shown: bool,
    /// The ReplicasetManager knows that the follower holds this node's rows up to here.
    reported: Lsn,
    /// These are the time, the term and the round of the last acknowledgement that the Store was given.
    passed_on: Option<(Instant, Term, Round)>,
    /// The follower tells more than its position. The Store last heard of either at this time.
    has_gossip: bool,
    heard_at: Option<Instant>,
    /// The Checkpointer was told this position at this time.
    held: Option<(Instant, Vclock)>,
    /// The lag was measured at this time. If the follower was in step then, the log was at this position.
    measured: Option<(Instant, Option<Vclock>)>,
}

impl Acks {
    pub fn new(subscribe: &Subscribe, request: &ServedRequest) -> Self {
        let own_id = request.admission.membership.id_of(request.peer);
        let unsent = own_id.into_iter().chain(subscribe.filter.iter().copied());
        let is_trusted_member = request.attachment.is_trusted_member();
        Self {
            lag: Lag::new(&subscribe.vclock, unsent.collect()),
            is_compared: false,
            read: subscribe.vclock.clone(),
            direct: MemberSet::default(),
            is_shown: false,
            reported: if is_trusted_member { subscribe.vclock.get(request.own) } else { Lsn::MAX },
            passed_on: None,
            has_gossip: false,
            heard_at: None,
            held: None,
            measured: None,
        }
    }

    /// This runs even while the socket is too full to take rows. It fails if the follower is gone.
    pub fn poll(
        &mut self,
        request: &ServedRequest,
        wire: &mut Wire,
        cx: &mut Context,
    ) -> Result<()> {
        let (time_limit, mut newest) = (cx.config().disconnect_timeout(), None);
        let outcome = loop {
            match wire.poll_row(time_limit, &mut cx.timer) {
                Poll::Ready(Ok(row)) => {
                    let (mut ack, earlier) =
                        (Position::decode(&row)?, newest.and_then(|it: Position| it.gossip));
                    if !ack.reports.is_empty() && request.attachment.is_trusted_member() {
                        request.report(Event::Heard(mem::take(&mut ack.reports)), cx);
                    }
                    newest = Some(Position { gossip: ack.gossip.or(earlier), ..ack });
                }
                Poll::Ready(Err(error)) => break Err(error),
                Poll::Pending => break Ok(()),
            }
        };
        let logged = cx.env.position().vclock;
        if let Some(ack) = newest {
            self.take(ack, &logged, request, cx);
        }
        self.measure_lag(logged, request, cx);
        self.release_files(request, cx);
        outcome
    }

    /// This waits for the first turn, so that a follower that is refused at once never seems to follow.
    pub fn show(&mut self, request: &ServedRequest, cx: &mut Context) {
        if !mem::replace(&mut self.is_shown, true) {
            self.publish(request, cx);
        }
        self.release_files(request, cx);
    }

    fn take(&mut self, ack: Position, logged: &Vclock, request: &ServedRequest, cx: &mut Context) {
        let Position { vclock, term, queue_term, vclock_sync, gossip, direct, .. } = ack;
        self.direct = direct.without(Some(request.own));
        let (theirs, ours) = (vclock.get(request.own), logged.get(request.own));
        // The follower can have got no row from this node that was not published first.
        if theirs > ours.max(self.reported) {
            self.reported = theirs;
            request.report(Event::Ahead(vclock.clone().into()), cx);
        }
        // Rows under LSNs that this node has lost, or has not compared, say nothing of its own.
        let counts = request.attachment.is_trusted_member() && self.is_compared && theirs <= ours;
        let round = Round(vclock_sync.unwrap_or_default());
        if counts && self.is_news(term, round, cx) {
            self.passed_on = Some((cx.now(), term, round));
            let ack = Ack { vclock: vclock.clone(), term, queue_term, round };
            cx.tell_store(txn::Input::Acked(request.peer, Some(ack)));
        }
        let is_due = self.heard_at.is_none_or(|at| cx.now() - at >= GOSSIP_INTERVAL);
        let position = || Heard::Position(vclock.clone().into());
        let heard = gossip.map(Heard::Gossip).or((!self.has_gossip && is_due).then(position));
        if let Some(heard) = heard.filter(|_| request.attachment.is_trusted_member()) {
            self.has_gossip |= matches!(heard, Heard::Gossip(_));
            self.heard_at = Some(cx.now());
            cx.tell_store(txn::Input::Heard(request.peer, heard));
        }
        self.lag.acknowledge(vclock);
        if self.is_shown {
            self.publish(request, cx);
        }
    }

    /// The Store is spared the acknowledgements that nothing waits for.
    fn is_news(&self, term: Term, round: Round, cx: &Context) -> bool {
        let Some((at, last_term, last_round)) = self.passed_on else { return true };
        let config = cx.config();
        (last_term, last_round) != (term, round)
            || cx.env.raft_state().wants_acks
            || config.election_mode != ElectionMode::Off
                && cx.now() - at >= config.replication_timeout / 2
    }

    fn publish(&self, request: &ServedRequest, cx: &mut Context) {
        let (vclock, heard) = (self.lag.acknowledged().clone(), cx.now());
        cx.emit(Effect::Acknowledged(vclock.clone().into()));
        let progress = Progress { vclock, heard, lag: self.lag.at(heard) };
        request.admission.progress.update(|shown| *shown = Some(progress));
    }

    /// The lag grows also while the follower neither reads nor answers.
    fn measure_lag(&mut self, logged: Vclock, request: &ServedRequest, cx: &mut Context) {
        while self.measured.as_ref().is_none_or(|(at, in_step_at)| {
            in_step_at.as_ref() != Some(&logged) && cx.timer.has_passed(*at, LAG_INTERVAL)
        }) {
            // Nothing prompts the follower to acknowledge the rows that come to it by other links.
            let mut awaited = logged.clone();
            self.direct.iter().for_each(|origin| awaited.set(origin, Lsn(0)));
            self.lag.note_position(&awaited, cx.now());
            request.admission.progress.update(|shown| {
                if let Some(shown) = shown {
                    shown.lag = self.lag.at(cx.now());
                }
            });
            self.measured = Some((cx.now(), self.lag.is_in_step().then(|| logged.clone())));
        }
    }

    /// A follower may have rows from elsewhere that the relay is yet to read past, so both hold the files.
    fn release_files(&mut self, request: &ServedRequest, cx: &mut Context) {
        let needed = self.lag.acknowledged().common(&self.read);
        let is_due = |(at, held): &(Instant, Vclock)| {
            *held != needed && cx.timer.has_passed(*at, HOLD_INTERVAL)
        };
        if self.is_shown && self.held.as_ref().is_none_or(is_due) {
            cx.emit(Effect::Checkpointer(checkpoints::Input::Hold(request.hold(&needed), None)));
            self.held = Some((cx.now(), needed));
        }
    }
}
