//! A subscription that has been accepted: taking its rows, and acknowledging them.

use std::mem;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use super::catch_up::{LagMeter, Settling};
use super::comparison::Comparison;
use super::probes::Sifted;
use super::retry::Phase;
use super::silence::{Finding, Silence};
use super::{Context, Event, Link, Permit};
use crate::config::ElectionMode;
use crate::machine::{Slot, Wire};
use crate::planted;
use crate::proto::replication::{Heartbeat, Position};
use crate::proto::status::StatusReport;
use crate::proto::{
    Announcement, Code, Error, Gossip, Kind, Lsn, ReplicaId, Result, RowRef, SyncId, Timestamp,
    Vclock, frame,
};
use crate::replication::GOSSIP_INTERVAL;
use crate::replication::inflow::Inflow;
use crate::replication::links::LinkState;
use crate::storage::{Dialect, Sender};
use crate::txn::{self, Applied, Arrivals, Failure, Heard, OwnRole, RaftMessage, RaftState};

/// Nothing is read while one link has this many bytes of rows between its socket and the WAL.
const CREDIT: usize = 4 << 20;
/// One replay of a key's later writes serves a whole batch, so with batches of a fixed size the backlog of a hot key
/// would take quadratic time. After a replay of so many writes, the next batch is gathered, up to so many bytes for each.
const LONG_REPLAY: usize = 1024;
const BYTES_PER_REPLAYED_WRITE: usize = 32;
const READ_SIZE: usize = 256 << 10;

/// Rows that are due and have not come after this many heartbeats are in no log of the master. One that
/// was asked for again is still compared should it come.
const HEARTBEATS_FOR_ROWS: u32 = 3;

pub struct Master {
    pub sender: Sender,
    /// The master was here when the subscription began.
    pub offered: Arc<Vclock>,
    pub dialect: Dialect,
    pub is_lycosa: bool,
}

/// How the batches that were given to the Store have fared.
#[derive(Default, Clone)]
struct Feed {
    /// These bytes are neither written nor refused yet.
    in_flight: usize,
    has_written: bool,
    /// This is the time of the last row that was written.
    timestamp: Option<Timestamp>,
    failure: Option<Failure>,
}

struct Heartbeats {
    count: u32,
    /// The master wants this number echoed.
    number: Option<u64>,
    /// A heartbeat, or something as good as one, has come since the last acknowledgement.
    is_unanswered: bool,
    acknowledged_at: Instant,
}

pub struct Subscription {
    master: Master,
    own: Option<ReplicaId>,
    inflow: Inflow,
    feed: Slot<Feed>,
    heartbeats: Heartbeats,
    /// This is the newest of those just decoded. It follows the rows that came before it to the Store.
    announcement: Option<Announcement>,
    /// Likewise.
    gossip: Option<Gossip>,
    /// The newest of the master's, and those that it is to get.
    heard: Vec<StatusReport>,
    pub unsent: Vec<StatusReport>,
    /// The master was last sent gossip at this time, with this role.
    told: Option<(Instant, OwnRole)>,
    /// The master's ballot leads one to expect this, until a row comes. Tarantool 2.6 sends a heartbeat
    /// before it reports a gap, and if it has no xlog at all, it sends nothing else.
    gap: Option<Error>,
    comparison: Comparison,
    silence: Silence,
    /// Each of these two is `None` once it is satisfied.
    lag_meter: Option<LagMeter>,
    settling: Option<Settling>,
    /// The subscription is over, and waits for the Store to finish with its rows.
    failure: Option<Failure>,
}

impl Subscription {
    pub fn new(
        master: Master,
        comparison: Comparison,
        gap: Option<Error>,
        permit: &Permit,
        now: Instant,
    ) -> Self {
        Self {
            own: permit.scope.own,
            inflow: Inflow::default(),
            feed: Slot::default(),
            heartbeats: Heartbeats {
                count: 0,
                number: None,
                is_unanswered: false,
                acknowledged_at: now,
            },
            announcement: None,
            gossip: None,
            heard: Vec::new(),
            unsent: Vec::new(),
            told: None,
            gap,
            comparison,
            silence: Silence::default(),
            lag_meter: Some(LagMeter::new(&master.offered, now)),
            settling: permit.scope.own.filter(|_| permit.is_unsettled).map(Settling::new),
            failure: None,
            master,
        }
    }

    pub fn offered(&self) -> &Vclock {
        &self.master.offered
    }

    /// It is ready when the subscription is over.
    pub fn poll(&mut self, wire: &mut Wire, link: &mut Link, cx: &mut Context) -> Poll<Failure> {
        if self.failure.is_none() {
            let Err(failure) = self.follow(wire, link, cx) else { return Poll::Pending };
            wire.pause();
            self.leave(link, cx);
            self.failure = Some(failure);
        }
        // The next attempt must start from what this one has delivered.
        let feed = self.feed.get();
        if feed.in_flight > 0 {
            return Poll::Pending;
        }
        // A fork explains more than a refused row, and that explains more than the broken connection
        // that may have followed. The next attempt may no longer be able to see the fork.
        let fork = ready!(self.comparison.poll(cx)).err().map(Failure::from);
        fork.or(feed.failure).or(self.failure.clone()).map_or(Poll::Pending, Poll::Ready)
    }

    /// Tells the Store that the master is heard no more.
    pub fn leave(&mut self, link: &Link, cx: &mut Context) {
        if self.failure.is_none() {
            self.report(None, link, cx);
            (self.silence, self.lag_meter, self.settling) = Default::default();
        }
    }

    pub fn side_wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        self.silence.wires(visit);
        if let Some(meter) = &mut self.lag_meter {
            meter.wires(visit);
        }
        if let Some(settling) = &mut self.settling {
            settling.wires(visit);
        }
    }

    fn follow(
        &mut self,
        wire: &mut Wire,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Failure> {
        if wire.take_has_received() {
            self.receive(wire, link, cx)?;
        }
        if self.size_to_gather(cx).is_none() {
            self.submit(link, cx);
        }
        self.await_rows(wire, link, cx)?;
        let mut has_news = self.comparison.poll(cx)? == Poll::Ready(true);
        if let Some(meter) = &mut self.lag_meter
            && meter.poll(link, cx).is_ready()
        {
            (self.lag_meter, has_news) = (None, true);
        }
        if let Some(settling) = &mut self.settling
            && settling.poll(&self.master.offered, link, cx)?.is_ready()
        {
            (self.settling, has_news) = (None, true);
        }
        self.heartbeats.is_unanswered |= has_news;
        self.acknowledge(wire, link, cx)
    }

    fn receive(&mut self, wire: &mut Wire, link: &Link, cx: &mut Context) -> Result<(), Failure> {
        self.silence = Silence::default();
        loop {
            let mut sent_at = None;
            let decoded =
                frame::visit_rows(&mut wire.input, |row| self.take(row, &mut sent_at, link));
            let lag = sent_at.map(|sent_at| sent_at.age(cx.env.timestamp()));
            link.progress.update(|it| (it.heard, it.lag) = (cx.now(), lag.or(it.lag)));
            // The rows that came before an error still count.
            if !matches!(decoded, Ok(ControlFlow::Continue(())))
                || self.size_to_gather(cx).is_none()
            {
                self.submit(link, cx);
            }
            self.pass_announcement_on(link, cx);
            if let Some(gossip) = self.gossip.take() {
                cx.tell_store(txn::Input::Heard(self.master.sender.uuid, Heard::Gossip(gossip)));
            }
            if !self.heard.is_empty() {
                link.report(Event::Heard(mem::take(&mut self.heard)), cx);
            }
            match decoded? {
                ControlFlow::Break(dialect) => self.master.dialect = dialect,
                ControlFlow::Continue(()) => return Ok(()),
            }
        }
    }

    /// It breaks where the dialect changes.
    #[inline]
    fn take(
        &mut self,
        row: RowRef,
        sent_at: &mut Option<Timestamp>,
        link: &Link,
    ) -> Result<ControlFlow<Dialect>, Failure> {
        if row.header.kind == Kind::DIALECT {
            return Ok(ControlFlow::Break(Dialect::decode(row.body).map_err(Error::from)?));
        }
        match self.comparison.probes.sift(row) {
            Sifted::Fresh => {
                *sent_at = row.header.timestamp.or(*sent_at);
                self.take_fresh(row)?
            }
            Sifted::Sample(_) if !self.comparison.is_idle() => {}
            Sifted::Probe(theirs) | Sifted::Sample(theirs) => {
                self.comparison.compare(theirs)?;
                // After rows, Tarantool 3 leaves the time out of its next heartbeat.
                if self.comparison.held.vclock.covers(&self.master.offered) {
                    self.note_level(link);
                }
            }
            Sifted::Repeat => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    #[inline]
    fn take_fresh(&mut self, row: RowRef) -> Result<(), Failure> {
        match (row.header.kind, row.header.lsn) {
            (Kind::OK, Lsn(0)) => {
                let Heartbeats { count, number, is_unanswered, .. } = &mut self.heartbeats;
                let Heartbeat { round, gossip, reports, .. } = Heartbeat::decode(row)?;
                if !reports.is_empty() {
                    self.heard = reports;
                }
                (*number, self.gossip) = (round.or(*number), gossip.or(self.gossip.take()));
                (*count, *is_unanswered) = (count.saturating_add(1), true);
            }
            (Kind::RAFT, Lsn(0)) => {
                self.announcement =
                    Some(Announcement::decode_from(self.master.sender.id, row.body)?)
            }
            _ => self.inflow.push(row).map_err(Failure::Row)?,
        }
        Ok(())
    }

    fn size_to_gather(&self, cx: &Context) -> Option<usize> {
        let replayed = cx.env.resources().replayed.load(Ordering::Relaxed);
        let is_due =
            replayed >= planted::scaled(LONG_REPLAY) && self.feed.update(|feed| feed.in_flight) > 0;
        is_due.then(|| CREDIT.max(replayed * BYTES_PER_REPLAYED_WRITE))
    }

    fn submit(&mut self, link: &Link, cx: &mut Context) {
        let transactions = self.inflow.take();
        if transactions.is_empty() {
            return;
        }
        self.gap = None;
        let (size, feed) = (transactions.size().max(1), self.feed.clone());
        feed.update(|feed| feed.in_flight += size);
        let Master { sender, ref offered, dialect, .. } = self.master;
        let subscription = link.subscription_id();
        let rows =
            Arrivals { subscription, sender, transactions, dialect, offered: offered.clone() };
        cx.apply(rows, move |applied| {
            feed.update(|feed| match applied {
                Applied::Written(timestamp) => {
                    (feed.timestamp, feed.has_written) = (timestamp.or(feed.timestamp), true)
                }
                Applied::Failed(failure) => _ = feed.failure.get_or_insert(failure),
                Applied::Released => feed.in_flight -= size,
            })
        });
    }

    fn await_rows(&mut self, wire: &mut Wire, link: &Link, cx: &mut Context) -> Result<()> {
        let in_flight = self.feed.update(|feed| feed.in_flight);
        let is_full = match self.size_to_gather(cx) {
            Some(size) => self.inflow.whole_size() >= size || in_flight >= 2 * size,
            None => in_flight >= CREDIT,
        };
        if is_full {
            wire.pause();
            return Ok(());
        }
        let config = cx.config();
        // In elections, a link that has gone silent must not pass for one to a live leader.
        let is_lenient = !self.master.is_lycosa && config.election_mode == ElectionMode::Off;
        while let Err(error) = wire.wait(READ_SIZE, config.disconnect_timeout(), &mut cx.timer) {
            if error.code != Code::TIMEOUT || !is_lenient {
                return Err(error);
            }
            let held = |cx: &Context| {
                let mut held = cx.env.position().vclock;
                let has_all =
                    held.covers(&self.master.offered) && !self.comparison.probes.is_awaiting();
                if let Some(own) = self.own {
                    held.set(own, Lsn::MAX);
                }
                has_all.then_some(held)
            };
            match self.silence.poll(held, link, cx) {
                Poll::Ready(Finding::Level) => self.note_level(link),
                Poll::Ready(Finding::Excused) => {}
                Poll::Ready(Finding::Dead) => return Err(error),
                Poll::Pending => break,
            }
            // The next wait counts from now.
            wire.pause();
        }
        Ok(())
    }

    /// This node lacks nothing, which is as good as a heartbeat with the time in it.
    fn note_level(&mut self, link: &Link) {
        link.progress.update(|progress| progress.lag = Some(Duration::ZERO));
        self.heartbeats.is_unanswered = true;
    }

    /// Acknowledges what is in the WAL: after each write, after each heartbeat, and in between if those are
    /// far apart, since the peer's timeout may be shorter than this node's.
    fn acknowledge(
        &mut self,
        wire: &mut Wire,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<(), Failure> {
        let (config, feed) = (cx.config(), self.feed.get());
        feed.failure.map_or(Ok(()), Err)?;
        let Heartbeats { is_unanswered, acknowledged_at, number, .. } = self.heartbeats;
        let role = cx.env.resources().hearsay.load().role();
        let has_new_role = self.told.is_some_and(|(_, told)| told != role);
        let is_due = wire.output.is_empty()
            && (feed.has_written
                || has_new_role
                || is_unanswered
                || !self.unsent.is_empty()
                || cx.timer.has_passed(acknowledged_at, config.replication_timeout));
        if is_due {
            // The flag is cleared before the position is read, so that no write goes unacknowledged.
            let has_written = self.feed.update(|feed| mem::take(&mut feed.has_written));
            (self.heartbeats.is_unanswered, self.heartbeats.acknowledged_at) = (false, cx.now());
            let (vclock, lag) = (cx.env.position().vclock, link.progress.get().lag);
            self.review_phase(has_written || is_unanswered && lag.is_some(), &vclock, link, cx)?;
            // This is read after the vclock. Rows that were taken after a vote must not be acknowledged in the old term.
            let RaftState { term, queue_term, .. } = cx.env.raft_state();
            let queue_term = self.master.is_lycosa.then_some(queue_term);
            let is_recent = |(at, _): (Instant, _)| cx.now() - at < GOSSIP_INTERVAL;
            let gossips =
                self.master.is_lycosa && (has_new_role || !self.told.is_some_and(is_recent));
            if gossips {
                self.told = Some((cx.now(), role));
            }
            let direct = self.master.is_lycosa.then(|| cx.env.standing().direct);
            Position {
                direct: direct.unwrap_or_default(),
                gossip: gossips.then(|| cx.env.gossip()),
                reports: mem::take(&mut self.unsent),
                timestamp: feed.timestamp,
                vclock_sync: number,
                term,
                queue_term,
                ..Position::at(vclock)
            }
            .encode(SyncId(0), &mut wire.output);
        }
        _ = wire.poll_flush(config.disconnect_timeout(), &mut cx.timer)?;
        Ok(())
    }

    fn review_phase(
        &mut self,
        has_news: bool,
        vclock: &Vclock,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<()> {
        let has_all_offered = vclock.covers(&self.master.offered);
        let is_overdue = self.heartbeats.count >= HEARTBEATS_FOR_ROWS;
        // A link that is about to fail must not seem to work first.
        if let Some(gap) = self.gap.as_ref().filter(|_| !has_all_offered) {
            return if is_overdue { Err(gap.clone()) } else { Ok(()) };
        }
        let is_compared =
            self.comparison.is_idle() && (is_overdue || !self.comparison.probes.is_awaiting());
        let is_recent =
            link.progress.get().lag.is_some_and(|lag| lag <= cx.config().replication_sync_lag);
        let is_level =
            (is_recent || self.lag_meter.is_none()) && self.settling.is_none() && has_all_offered;
        let (phase, state) = match is_level {
            true => (Phase::Follow, LinkState::Follow),
            false => (Phase::Sync, LinkState::Sync),
        };
        if has_news && is_compared && phase > link.phase {
            link.phase = phase;
            self.lag_meter.take_if(|_| is_level);
            self.pass_announcement_on(link, cx);
            link.report(Event::Changed { state, is_outdated: false }, cx);
        }
        Ok(())
    }

    /// This waits until the link is known to work, or one that fails at each attempt would count as healthy.
    fn pass_announcement_on(&mut self, link: &Link, cx: &mut Context) {
        if let Some(newest) = self.announcement.take_if(|_| link.phase >= Phase::Sync) {
            self.report(Some(newest), link, cx);
        }
    }

    fn report(&self, announcement: Option<Announcement>, link: &Link, cx: &mut Context) {
        let (peer, address) = (self.master.sender.uuid, link.address.endpoint.to_string().into());
        cx.tell_store(txn::Input::Raft(RaftMessage { peer, address, announcement }));
    }
}
