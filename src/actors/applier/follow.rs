//! One connection of a link, from the greeting to its failure.

use std::cell::Cell;
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, watch};

use super::{Upstream, join};
use crate::actors::manager::{
    Clearance, Identified, LinkChanged, LinkSubscribed, RegisterAnswered,
};
use crate::actors::store::{Apply, Feed, PeerHolds};
use crate::actors::{Core, now, stopping};
use crate::client::{Connection, Inbox, Outbox, Remote};
use crate::config::Address;
use crate::proto::replication::{Position, Subscribe, Subscribed, heartbeat_number};
use crate::proto::{Code, Error, Kind, Lsn, ReplicaId, Row, SyncId, Timestamp, Vclock, Version};
use crate::replication::enrolment::{Approach, Registrar};
use crate::replication::inflow::Inflow;
use crate::replication::links::{Failure, LinkId, LinkState, Peer};
use crate::storage::Dialect;

/// The bytes of rows that one link may have between its socket and the WAL. A larger transaction
/// goes through alone.
const CREDIT: usize = 4 << 20;

/// A former follower that does not subscribe again counts as having finished with this node's old
/// rows once this many ballots in a row, at most a second apart, show no more of them.
const QUIET_BALLOTS: usize = 4;

pub fn stale_subscription() -> Failure {
    Code::LOADING.error("subscribing again, for rows that this node has lost").into()
}

#[derive(Clone)]
pub struct Attempt {
    pub core: Core,
    pub link: LinkId,
    pub address: Address,
    pub upstream: watch::Sender<Upstream>,
}

impl Attempt {
    pub async fn run(self) -> Result<Infallible, Failure> {
        let Self { core, link, address, .. } = &self;
        let mut client = Remote::greeted(address, core.config().patience()).await?;
        let (uuid, version) = (client.greeting.instance, client.greeting.version);
        let ballot = client.ballot().await?;
        let peer = Peer { uuid, is_own: uuid == core.instance, is_empty: !ballot.is_booted };
        let is_writable = !ballot.is_read_only && !ballot.is_configured_read_only;
        let registrar = Registrar {
            uuid,
            is_writable,
            lists_this_node: ballot.members.contains(&core.instance),
        };
        let Some(Clearance { replicaset, approach, unsettled }) = core
            .manager
            .send(Identified { link: *link, peer, registrar })
            .await
            .map_err(|_| stopping())?
        else {
            // The manager is closing this link.
            return std::future::pending().await;
        };
        client.log_in(address).await?;
        match approach {
            Approach::Register => self.register(&mut client).await?,
            Approach::Wait => {
                return Err(Code::LOADING
                    .error("waiting for a writable member to register this node")
                    .into());
            }
            Approach::Member | Approach::Anonymous => {}
        }
        let is_anonymous = approach == Approach::Anonymous;

        // This node's own id is never filtered out: whether it has lost rows, only the peer can tell.
        let (instance, vclock) = (core.instance, core.position().vclock);
        let request = Subscribe {
            replicaset: Some(replicaset),
            instance,
            vclock,
            version: Version::OURS,
            filter: Vec::new(),
            is_anonymous,
        };
        let Subscribed { master, replicaset: theirs, vclock: offered, .. } =
            Subscribed::decode(&client.request(|out| request.encode(out)).await?)?;
        if let Some(theirs) = theirs.filter(|theirs| *theirs != replicaset) {
            return Err(Error::other_replicaset(replicaset, theirs).into());
        }
        // A member's position turns its master read-only. Nobody heeds an anonymous replica's.
        if is_anonymous
            && master != ReplicaId::LOCAL
            && request.vclock.get(master) > offered.get(master)
        {
            let error = Code::PROTOCOL.error(format!(
                "The nodes have diverged: this replica has the master's rows up to LSN {}, and the master only to {}; \
                 unless the master gets them back before it writes, start this replica afresh",
                request.vclock.get(master),
                offered.get(master)
            ));
            return Err(if is_writable { Failure::Row(error) } else { Failure::Link(error) });
        }
        core.store.do_send(PeerHolds { peer: uuid, vclock: offered.clone() });
        core.manager.do_send(LinkSubscribed { link: *link, peer_id: master });
        self.upstream
            .send_replace(Upstream { offered: Some(offered.clone()), ..Upstream::default() });

        let (feed, outcomes) = Feed::new();
        let subscription = Subscription {
            attempt: &self,
            offered,
            dialect: version.into(),
            feed,
            credits: Arc::new(Semaphore::new(CREDIT)),
            heartbeat: Notify::new(),
            is_settled: Cell::new(unsettled.is_none()),
            heartbeat_number: Cell::new(None),
            phase: Cell::new(Phase::Subscribed),
        };
        let Connection { inbox, outbox } = &mut client.connection;
        let failure = tokio::select! {
            Err(failure) = subscription.receive(inbox) => failure,
            Err(failure) = subscription.await_settling(unsettled) => failure,
            Err(failure) = subscription.acknowledge(outbox, outcomes.clone()) => failure,
        };
        // The next attempt must start from what this one has delivered, and a row that the Store
        // refused explains more than the broken connection that may have followed.
        _ = subscription.credits.acquire_many(CREDIT as u32).await;
        Err(outcomes.borrow().clone().err().unwrap_or(failure))
    }

    async fn register(&self, remote: &mut Remote) -> Result<(), Error> {
        let core = &self.core;
        let outcome = join::register(remote, core.instance, core.position().vclock).await;
        let has_id = match outcome.as_ref().map_err(|error| error.code) {
            Ok(()) | Err(Code::REPLICA_NOT_ANON) => true,
            Err(Code::READONLY | Code::ACCESS_DENIED | Code::REPLICA_MAX | Code::UNSUPPORTED) => {
                false
            }
            Err(_) => return outcome,
        };
        core.manager.do_send(RegisterAnswered { has_id });
        outcome
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// A gap is reported only after the subscription is accepted, so this is no success yet.
    Subscribed,
    Sync,
    Follow,
}

struct Subscription<'a> {
    attempt: &'a Attempt,
    offered: Vclock,
    dialect: Dialect,
    feed: Feed,
    credits: Arc<Semaphore>,
    heartbeat: Notify,
    /// The peer will get no more of this node's rows from before its restart.
    is_settled: Cell<bool>,
    heartbeat_number: Cell<Option<u64>>,
    phase: Cell<Phase>,
}

impl Subscription<'_> {
    async fn receive(&self, inbox: &mut Inbox) -> Result<Infallible, Failure> {
        let Attempt { core, upstream, .. } = self.attempt;
        let mut inflow = Inflow::default();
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
                let credit =
                    self.credits.clone().acquire_many_owned(transactions.size().min(CREDIT) as u32);
                let credit = credit.await.map_err(|_| stopping())?;
                core.store.do_send(Apply {
                    transactions,
                    dialect: self.dialect,
                    feed: self.feed.clone(),
                    credit,
                });
            }
            decoded?;
            inbox.fill(core.config().patience()).await?;
        }
    }

    fn decode(
        &self,
        inbox: &mut Inbox,
        inflow: &mut Inflow,
        sent_at: &mut Option<Timestamp>,
    ) -> Result<(), Failure> {
        let visited = inbox.visit_buffered(|row| {
            *sent_at = row.header.timestamp.or(*sent_at);
            match (row.header.kind, row.header.lsn) {
                (Kind::OK, Lsn(0)) => self.note_heartbeat(&row.into())?,
                // Tarantool 3 announces its election state, in which this node takes no part.
                (Kind::RAFT, Lsn(0)) => {}
                _ => inflow.push(row).map_err(Failure::Row)?,
            }
            Ok(ControlFlow::<()>::Continue(()))
        });
        visited.map(drop)
    }

    fn note_heartbeat(&self, row: &Row) -> Result<(), Error> {
        self.heartbeat_number.set(heartbeat_number(row)?.or(self.heartbeat_number.get()));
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
            if has_news {
                self.enter(if is_recent && self.is_settled.get() && vclock.covers(&self.offered) {
                    Phase::Follow
                } else {
                    Phase::Sync
                });
            }
            Position { vclock, timestamp, vclock_sync: self.heartbeat_number.get() }
                .encode(SyncId(0), &mut outbox.buffer);
            outbox.flush(config.patience()).await?;
        }
    }

    /// What the peer offered may not be all: it can have a backlog of rows from this node's last run.
    /// To write before those are back would give their LSNs to other rows.
    async fn await_settling(
        &self,
        unsettled: Option<(ReplicaId, watch::Receiver<()>)>,
    ) -> Result<(), Failure> {
        let Some((own, mut resubscribed)) = unsettled else { return Ok(()) };
        let Attempt { core, address, .. } = self.attempt;
        let stays_quiet = async {
            for _ in 0..QUIET_BALLOTS {
                tokio::time::sleep(core.config().replication_timeout.min(Duration::from_secs(1)))
                    .await;
                let ballot =
                    Remote::greeted(address, core.config().patience()).await?.ballot().await?;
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
        if phase > self.phase.get() {
            self.phase.set(phase);
            let state = if phase == Phase::Follow { LinkState::Follow } else { LinkState::Sync };
            self.attempt.core.manager.do_send(LinkChanged { link: self.attempt.link, state });
        }
    }
}
