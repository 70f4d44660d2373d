//! Serving SUBSCRIBE: rows and heartbeats one way, acknowledgements the other.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Downstream, Stop, Stream};
use crate::actors::checkpointer::Hold;
use crate::actors::manager::PeerIsAhead;
use crate::actors::{Core, now};
use crate::client::{Connection, Inbox, Outbox};
use crate::proto::replication::{Position, Subscribe, Subscribed, encode_heartbeat};
use crate::proto::{InstanceUuid, Lsn, ReplicaId, Result, SyncId, Vclock, Version};
use crate::replication::outflow::Outflow;
use crate::storage::schema::Membership;

/// Acknowledgements come with every write. The Checkpointer hears of them at most this often.
const HOLD_INTERVAL: Duration = Duration::from_millis(100);

struct Subscription<'a> {
    core: &'a Core,
    own: ReplicaId,
    peer: InstanceUuid,
    is_anonymous: bool,
    version: Version,
    sync: SyncId,
    downstream: &'a watch::Sender<Option<Downstream>>,
}

/// Returns without an error once the log has been closed and all of it is sent.
pub async fn serve(
    core: &Core,
    Connection { inbox, outbox }: &mut Connection,
    request: &Subscribe,
    sync: SyncId,
    is_believed: bool,
    membership: &Membership,
    downstream: &watch::Sender<Option<Downstream>>,
) -> Result<(), Stop> {
    let id_of = |instance| membership.id_of(instance).unwrap_or(ReplicaId::LOCAL);
    let (own, peer) = (id_of(core.instance), request.instance);
    let subscription = Subscription {
        core,
        own,
        peer,
        is_anonymous: request.is_anonymous,
        version: request.version,
        sync,
        downstream,
    };
    // The manager has seen the position in the request.
    let mut reported = if is_believed { request.vclock.get(own) } else { Lsn::MAX };
    subscription.note(request.vclock.clone(), None, &mut reported);
    _ = core.checkpointer.send(subscription.hold(request.vclock.clone())).await;

    // A gap is reported after this reply, as Tarantool does, so the follower learns who has it.
    let start = core.position();
    let (replicaset, replicaset_name) = (membership.replicaset, membership.replicaset_name.clone());
    Subscribed { master: own, replicaset, replicaset_name, vclock: start.vclock.clone() }
        .encode(sync, &mut outbox.buffer);
    let stream =
        Stream::open(core, Outflow::subscribed(request, id_of(peer), &start.vclock, sync), &start)?;

    // Acknowledgements are read even while the socket is too full to take rows.
    tokio::select! {
        sent = subscription.send(stream, outbox) => sent,
        Err(error) = subscription.receive(inbox, reported) => Err(Stop::Broken(error)),
        never = subscription.release_files() => match never {},
    }
}

impl Subscription<'_> {
    fn hold(&self, vclock: Vclock) -> Hold {
        Hold { peer: self.peer, vclock, is_anonymous: self.is_anonymous }
    }

    async fn send(&self, mut stream: Stream, outbox: &mut Outbox) -> Result<(), Stop> {
        let (mut position, mut config) = (self.core.position.clone(), self.core.config.clone());
        let (mut last_heartbeat, mut has_caught_up) = (Instant::now(), false);
        loop {
            let end = position.borrow_and_update().clone();
            let is_at_end = stream.read(&end, &mut outbox.buffer)?;
            let period = config.borrow_and_update().replication_timeout;
            // The follower leaves `sync` on a small lag, which old rows alone would never show it.
            if last_heartbeat.elapsed() >= period || is_at_end && !has_caught_up {
                // Tarantool 2.6 takes a heartbeat without a time for one sent in 1970.
                let timestamp = (is_at_end || self.version < Version::new(2, 11, 0)).then(now);
                encode_heartbeat(self.own, timestamp, self.sync, &mut outbox.buffer);
                (last_heartbeat, has_caught_up) = (Instant::now(), has_caught_up || is_at_end);
            }
            // A follower that is slow but alive goes on acknowledging; `receive` notices a dead one.
            outbox.flush(Duration::MAX).await.map_err(Stop::Broken)?;
            if !is_at_end {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                changed = position.changed() => if changed.is_err() { return Ok(()) },
                Ok(()) = config.changed() => {}
                () = sleep_until(last_heartbeat + period) => {}
            }
        }
    }

    async fn receive(&self, inbox: &mut Inbox, mut reported: Lsn) -> Result<Infallible> {
        loop {
            let mut newest = inbox.next(self.core.config().patience()).await?;
            while let Some(row) = inbox.buffered()? {
                newest = row;
            }
            let ack = Position::decode(&newest)?;
            self.note(
                ack.vclock,
                ack.timestamp.map(|timestamp| timestamp.age(now())),
                &mut reported,
            );
        }
    }

    /// `reported` is the highest own LSN that the follower has been reported to hold.
    fn note(&self, vclock: Vclock, lag: Option<Duration>, reported: &mut Lsn) {
        // It can have got no row from this node that was not published first.
        if vclock.get(self.own) > self.core.position.borrow().vclock.get(self.own).max(*reported) {
            *reported = vclock.get(self.own);
            self.core.manager.do_send(PeerIsAhead { peer: self.peer, vclock: vclock.clone() });
        }
        self.downstream.send_modify(|downstream| {
            // The answer to a heartbeat repeats the time of the last row, which then says nothing new.
            let unchanged =
                downstream.as_ref().filter(|old| old.vclock == vclock).map(|old| old.lag);
            let lag = unchanged.or(lag).unwrap_or_default();
            *downstream = Some(Downstream { vclock, heard: std::time::Instant::now(), lag });
        });
    }

    async fn release_files(&self) -> Infallible {
        let (mut acks, mut held) = (self.downstream.subscribe(), None);
        loop {
            _ = acks.changed().await;
            let acked =
                acks.borrow_and_update().as_ref().map(|downstream| downstream.vclock.clone());
            if let Some(vclock) = acked.filter(|acked| held.as_ref() != Some(acked)) {
                self.core.checkpointer.do_send(self.hold(vclock.clone()));
                held = Some(vclock);
                sleep(HOLD_INTERVAL).await;
            }
        }
    }
}
