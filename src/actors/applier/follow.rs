//! A subscription that has been accepted: taking its rows, comparing those that are held already,
//! and acknowledging.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, watch};

use super::attempt::Attempt;
use crate::actors::checkpointer::blocking;
use crate::actors::manager::LinkChanged;
use crate::actors::store::{Apply, Feed};
use crate::actors::{now, stopping};
use crate::client::{Connection, Inbox, Outbox, Remote};
use crate::config::ElectionMode;
use crate::proto::replication::{Ballot, Position, heartbeat_number};
use crate::proto::{
    Announcement, Code, Error, InstanceUuid, Kind, Lsn, ReplicaId, Row, RowRef, Stamp, Stamps,
    SyncId, Timestamp, Vclock,
};
use crate::replication::inflow::Inflow;
use crate::replication::links::{Failure, LinkState};
use crate::replication::probes::{Probes, Sifted};
use crate::storage::files::{Cursor, WalPosition};
use crate::storage::{Dialect, Sender};
use crate::txn::{Arrivals, Input, RaftMessage, RaftState};

/// The bytes of rows that one link may have between its socket and the WAL. A larger transaction
/// goes through alone.
const CREDIT: usize = 4 << 20;

/// A former follower that does not subscribe again counts as having finished with this node's old
/// rows once this many ballots in a row, at most a second apart, show no more of them.
const QUIET_BALLOTS: usize = 4;

pub fn stale_subscription() -> Failure {
    Code::LOADING.error("subscribing again, for rows that this node has lost").into()
}

/// Rows that are due and have not come after this many heartbeats are in no log of the master. One that
/// was asked for again is still compared should it come.
const HEARTBEATS_FOR_ROWS: u32 = 3;

/// Where a subscription starts.
pub struct SubscribeStart {
    pub held: WalPosition,
    pub own: Option<ReplicaId>,
    pub master: (ReplicaId, InstanceUuid),
    pub offered: Vclock,
    /// Where the master's xlogs start.
    pub oldest: Vclock,
    pub probes: Probes,
    /// Of the master's rows, to be looked up in this node's log.
    pub unchecked: Vec<Stamp>,
    /// See [`SubscribePermit::unsettled`](crate::actors::manager::SubscribePermit::unsettled).
    pub unsettled: Option<watch::Receiver<()>>,
    pub dialect: Dialect,
    pub is_lycosa: bool,
}

pub async fn follow(
    attempt: &Attempt,
    subscribe_start: SubscribeStart,
    Connection { inbox, outbox }: &mut Connection,
) -> Result<Infallible, Failure> {
    let SubscribeStart {
        held,
        own,
        master,
        offered,
        oldest,
        probes,
        unchecked,
        unsettled,
        dialect,
        is_lycosa,
    } = subscribe_start;
    let (feed, outcomes) = Feed::new();
    let gap =
        (!held.vclock.covers(&oldest)).then(|| Error::gap(&held.vclock.replicated(), &oldest));
    let subscription = Subscription {
        attempt,
        held,
        own,
        master,
        offered: offered.into(),
        announcement: Cell::default(),
        gap: RefCell::new(gap),
        dialect,
        is_lycosa,
        feed,
        credits: Arc::new(Semaphore::new(CREDIT)),
        probes: RefCell::new(probes),
        unchecked: RefCell::new(unchecked),
        has_unchecked: Notify::new(),
        heartbeat: Notify::new(),
        heartbeats: Cell::new(0),
        is_settled: Cell::new(unsettled.is_none()),
        is_close: Cell::new(false),
        heartbeat_number: Cell::new(None),
    };
    let presence = Presence(&subscription);
    let failure = tokio::select! {
        Err(failure) = subscription.receive(inbox) => failure,
        Err(failure) = subscription.look_up() => failure,
        never = subscription.measure_lag() => match never {},
        Err(failure) = subscription.await_settling(own.zip(unsettled)) => failure,
        Err(failure) = subscription.acknowledge(outbox, outcomes.clone()) => failure,
    };
    drop(presence);
    // The next attempt must start from what this one has delivered, and a row that the Store
    // refused explains more than the broken connection that may have followed.
    _ = subscription.credits.acquire_many(CREDIT as u32).await;
    let failure = outcomes.borrow().clone().err().unwrap_or(failure);
    // A fork explains more still, and the next attempt may no longer be able to see it.
    subscription.check_unchecked().await?;
    Err(failure)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Connecting,
    /// A gap is reported only after the subscription is accepted, so this is no success yet.
    Subscribed,
    Sync,
    Follow,
}

struct Subscription<'a> {
    attempt: &'a Attempt,
    held: WalPosition,
    own: Option<ReplicaId>,
    master: (ReplicaId, InstanceUuid),
    offered: Arc<Vclock>,
    /// The newest of those just decoded. It follows the rows that came before it to the Store.
    announcement: Cell<Option<Announcement>>,
    /// What the master's ballot leads one to expect, until a row comes. Tarantool 2.6 sends a heartbeat
    /// before it reports a gap, and if it has no xlog at all, nothing else.
    gap: RefCell<Option<Error>>,
    dialect: Dialect,
    is_lycosa: bool,
    feed: Feed,
    credits: Arc<Semaphore>,
    probes: RefCell<Probes>,
    /// At most three for each origin. One leaves only after its check.
    unchecked: RefCell<Vec<Stamp>>,
    has_unchecked: Notify,
    heartbeat: Notify,
    heartbeats: Cell<u32>,
    /// The peer will get no more of this node's rows from before its restart.
    is_settled: Cell<bool>,
    /// See [`Subscription::measure_lag`].
    is_close: Cell<bool>,
    heartbeat_number: Cell<Option<u64>>,
}

/// Tells the Store that the master is heard no more, however the subscription ends.
struct Presence<'a>(&'a Subscription<'a>);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.report(None);
    }
}

impl Subscription<'_> {
    fn report(&self, announcement: Option<Announcement>) {
        let Attempt { core, address, .. } = self.attempt;
        let (peer, address) = (self.master.1, address.endpoint.to_string().into());
        core.store.do_send(Input::Raft(RaftMessage { peer, address, announcement }));
    }

    /// Not before the link is known to work, or one that fails at each attempt would count as healthy.
    fn pass_announcement_on(&self) {
        if self.attempt.upstream.borrow().phase >= Phase::Sync
            && let Some(newest) = self.announcement.take()
        {
            self.report(Some(newest));
        }
    }

    async fn receive(&self, inbox: &mut Inbox) -> Result<Infallible, Failure> {
        let Attempt { core, upstream, .. } = self.attempt;
        let (mut inflow, mut dialect) = (Inflow::default(), self.dialect);
        loop {
            let mut sent_at = None;
            // The rows that came before an error still count.
            let decoded = self.decode(inbox, &mut inflow, &mut sent_at);
            upstream.send_modify(|upstream| {
                upstream.heard = Instant::now();
                upstream.lag = sent_at.map(|sent_at| sent_at.age(now())).or(upstream.lag);
            });
            let transactions = inflow.take();
            if !transactions.is_empty() {
                self.gap.take();
                let credit =
                    self.credits.clone().acquire_many_owned(transactions.size().min(CREDIT) as u32);
                let credit = credit.await.map_err(|_| stopping())?;
                let rows = Arrivals {
                    subscription: self.feed.subscription,
                    transactions,
                    dialect,
                    offered: self.offered.clone(),
                    sender: Sender { id: self.master.0, uuid: self.master.1 },
                };
                core.store.do_send(Apply { rows, feed: self.feed.clone(), credit });
            }
            self.pass_announcement_on();
            match decoded? {
                ControlFlow::Break(next) => dialect = next,
                ControlFlow::Continue(()) => self.fill(inbox).await?,
            }
        }
    }

    /// Tarantool cannot be told how often to send heartbeats, and 2.6 sends none while it searches its
    /// log. So when it is silent it is asked on the side, and a link that withholds nothing is kept.
    async fn fill(&self, inbox: &mut Inbox) -> Result<(), Error> {
        let Attempt { core, retry_state, .. } = self.attempt;
        // In elections, a link that has gone silent must not pass for one to a live leader.
        let (mut excuses, is_lenient) = (
            retry_state.excuses(),
            !self.is_lycosa && core.config().election_mode == ElectionMode::Off,
        );
        loop {
            let silence = match inbox.fill(core.config().disconnect_timeout()).await {
                Err(silence) if silence.code == Code::TIMEOUT && is_lenient => silence,
                filled => return filled,
            };
            let mut held = core.position().vclock;
            let has_all_offered = held.covers(&self.offered) && !self.probes.borrow().is_awaiting();
            if let Some(own) = self.own {
                held.set(own, Lsn::MAX);
            }
            match self.ballot().await {
                Ok(ballot) if has_all_offered && held.covers(&ballot.vclock) => self.note_level(),
                Ok(_) if excuses > 0 => excuses -= 1,
                // Its rows may have come during the asking.
                _ => return inbox.fill(core.config().replication_timeout).await.or(Err(silence)),
            }
        }
    }

    /// This node lacks nothing, which is as good as a heartbeat with the time in it.
    fn note_level(&self) {
        self.attempt.upstream.send_modify(|upstream| upstream.lag = Some(Duration::ZERO));
        self.heartbeat.notify_one();
    }

    async fn ballot(&self) -> Result<Ballot, Error> {
        let Attempt { core, address, .. } = self.attempt;
        Remote::greeted(address, core.config().disconnect_timeout()).await?.ballot().await
    }

    /// Stops early where the dialect changes.
    fn decode(
        &self,
        inbox: &mut Inbox,
        inflow: &mut Inflow,
        sent_at: &mut Option<Timestamp>,
    ) -> Result<ControlFlow<Dialect>, Failure> {
        let mut probes = self.probes.borrow_mut();
        inbox.visit_buffered(|row| {
            if row.header.kind == Kind::DIALECT {
                return Ok(ControlFlow::Break(Dialect::decode(row.body).map_err(Error::from)?));
            }
            match probes.sift(row) {
                Sifted::Fresh => {
                    *sent_at = row.header.timestamp.or(*sent_at);
                    self.take(row, inflow)?
                }
                Sifted::Probe(theirs) => self.compare(theirs)?,
                Sifted::Sample(theirs) if self.unchecked.borrow().is_empty() => {
                    self.compare(theirs)?
                }
                Sifted::Sample(_) | Sifted::Repeat => {}
            }
            Ok(ControlFlow::Continue(()))
        })
    }

    #[inline]
    fn take(&self, row: RowRef, inflow: &mut Inflow) -> Result<(), Failure> {
        match (row.header.kind, row.header.lsn) {
            (Kind::OK, Lsn(0)) => Ok(self.note_heartbeat(&row.into())?),
            (Kind::RAFT, Lsn(0)) => {
                self.announcement.set(Some(Announcement::decode_from(self.master.0, row.body)?));
                Ok(())
            }
            _ => inflow.push(row).map_err(Failure::Row),
        }
    }

    /// A row that later ones could follow is this node's last, and so is compared at once.
    fn compare(&self, theirs: Stamp) -> Result<(), Error> {
        match self.held.stamps.at(theirs.origin, theirs.lsn) {
            Some(ours) => ours.check(&theirs)?,
            None => self.unchecked.borrow_mut().push(theirs),
        }
        self.has_unchecked.notify_one();
        // After rows, Tarantool 3 leaves the time out of its next heartbeat.
        if self.held.vclock.covers(&self.offered) {
            self.note_level();
        }
        Ok(())
    }

    /// Beside the stream, since a search of the log may outlast the master's timeout.
    async fn look_up(&self) -> Result<Infallible, Failure> {
        loop {
            self.check_unchecked().await?;
            self.heartbeat.notify_one();
            self.has_unchecked.notified().await;
        }
    }

    async fn check_unchecked(&self) -> Result<(), Error> {
        let first = || self.unchecked.borrow().first().copied();
        while let Some(theirs) = first() {
            let ours = blocking(&self.attempt.core, move |core| match &core.directory {
                Some(directory) => Cursor::stamp_of(
                    directory.clone(),
                    (theirs.origin, theirs.lsn),
                    &core.position(),
                ),
                None => Ok(None),
            });
            match ours.await? {
                Some(ours) => ours.check(&theirs)?,
                None => Stamps::from_iter([theirs]).check_order(&self.held.stamps)?,
            }
            self.unchecked.borrow_mut().remove(0);
        }
        Ok(())
    }

    fn is_compared(&self) -> bool {
        let is_awaiting =
            self.probes.borrow().is_awaiting() && self.heartbeats.get() < HEARTBEATS_FOR_ROWS;
        !is_awaiting && self.unchecked.borrow().is_empty()
    }

    fn note_heartbeat(&self, row: &Row) -> Result<(), Error> {
        self.heartbeat_number.set(heartbeat_number(row)?.or(self.heartbeat_number.get()));
        self.heartbeats.set(self.heartbeats.get().saturating_add(1));
        self.heartbeat.notify_one();
        Ok(())
    }

    /// Acknowledges what is in the WAL: after each write, after each heartbeat, and in between if
    /// those are far apart, since the peer may be less patient than this node.
    async fn acknowledge(
        &self,
        outbox: &mut Outbox,
        mut outcomes: watch::Receiver<Result<Option<Timestamp>, Failure>>,
    ) -> Result<Infallible, Failure> {
        let core = &self.attempt.core;
        loop {
            let config = core.config();
            let has_news = tokio::select! {
                _ = outcomes.changed() => true,
                () = self.heartbeat.notified() => self.attempt.upstream.borrow().lag.is_some(),
                () = tokio::time::sleep(config.replication_timeout) => false,
            };
            let timestamp = outcomes.borrow_and_update().clone()?;
            let vclock = core.position().vclock;
            let is_recent = self
                .attempt
                .upstream
                .borrow()
                .lag
                .is_some_and(|lag| lag <= config.replication_sync_lag);
            let gap = self.gap.borrow().clone().filter(|_| !vclock.covers(&self.offered));
            if let Some(gap) = gap.clone().filter(|_| self.heartbeats.get() >= HEARTBEATS_FOR_ROWS)
            {
                return Err(gap.into());
            }
            // A link that is about to fail must not seem to work first.
            if has_news && gap.is_none() && self.is_compared() {
                let is_level = (is_recent || self.is_close.get())
                    && self.is_settled.get()
                    && vclock.covers(&self.offered);
                self.enter(if is_level { Phase::Follow } else { Phase::Sync });
            }
            // After the vclock: rows that were taken after a vote must not be acknowledged in the old term.
            let RaftState { term, queue_term, .. } = *core.raft_state.borrow();
            Position {
                timestamp,
                vclock_sync: self.heartbeat_number.get(),
                term,
                queue_term: self.is_lycosa.then_some(queue_term),
                ..Position::at(vclock)
            }
            .encode(SyncId(0), &mut outbox.buffer);
            outbox.flush(config.disconnect_timeout()).await?;
        }
    }

    /// The rows' times show the lag only if the clocks agree. Without them: this node is close behind if it
    /// reaches a position within `replication_sync_lag` of the master's having been there.
    async fn measure_lag(&self) -> Infallible {
        let Attempt { core, upstream, .. } = self.attempt;
        let mut position = core.position.clone();
        let mut goal = Some((Instant::now(), Vclock::clone(&self.offered)));
        while upstream.borrow().phase < Phase::Follow {
            if let Some((asked, goal)) = goal {
                _ = position.wait_for(|position| position.vclock.covers(&goal)).await;
                if asked.elapsed() <= core.config().replication_sync_lag {
                    self.is_close.set(true);
                    self.heartbeat.notify_one();
                    break;
                }
            }
            tokio::time::sleep(core.config().replication_timeout).await;
            goal = Some(Instant::now()).zip(self.ballot().await.ok().map(|ballot| ballot.vclock));
        }
        std::future::pending().await
    }

    /// What the peer offered may not be all: it can have a backlog of rows from this node's last run.
    /// To write before those are back would give their LSNs to other rows.
    async fn await_settling(
        &self,
        unsettled: Option<(ReplicaId, watch::Receiver<()>)>,
    ) -> Result<(), Failure> {
        let Some((own, mut resubscribed)) = unsettled else { return Ok(()) };
        let core = &self.attempt.core;
        let stays_quiet = async {
            for _ in 0..QUIET_BALLOTS {
                tokio::time::sleep(core.config().replication_timeout.min(Duration::from_secs(1)))
                    .await;
                let ballot = self.ballot().await?;
                if ballot.vclock.get(own)
                    > self.offered.get(own).max(core.position().vclock.get(own))
                {
                    return Err(stale_subscription());
                }
            }
            Ok(())
        };
        tokio::select! {
            _ = resubscribed.changed() => {}
            quiet = stays_quiet => quiet?,
        }
        self.is_settled.set(true);
        self.heartbeat.notify_one();
        Ok(())
    }

    fn enter(&self, phase: Phase) {
        if phase > self.attempt.upstream.borrow().phase {
            self.attempt.upstream.send_modify(|upstream| upstream.phase = phase);
            self.pass_announcement_on();
            let state = if phase == Phase::Follow { LinkState::Follow } else { LinkState::Sync };
            self.attempt.core.manager.do_send(LinkChanged {
                link: self.attempt.link,
                state,
                is_outdated: false,
            });
        }
    }
}
