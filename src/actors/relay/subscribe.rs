//! Serving SUBSCRIBE: rows and heartbeats one way, acknowledgements the other.

use std::cell::Cell;
use std::convert::Infallible;
use std::mem;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Downstream, Duty, Stop, Stream, Terms};
use crate::actors::checkpointer::Hold;
use crate::actors::manager::PeerIsAhead;
use crate::actors::now;
use crate::actors::store::{Acked, PeerHolds, Testimony};
use crate::client::{Connection, Inbox, Outbox};
use crate::config::ElectionMode;
use crate::proto::replication::{
    Extras, Lineage, Position, Subscribe, Subscribed, encode_heartbeat,
};
use crate::proto::{Lsn, ReplicaId, Result, Round, Vclock, Version};
use crate::replication::consensus::Ack;
use crate::replication::outflow::Outflow;
use crate::storage::files::Cursor;

/// Acknowledgements come with every write. The Checkpointer hears of them at most this often.
const HOLD_INTERVAL: Duration = Duration::from_millis(100);

pub struct Subscription<'a> {
    pub duty: Duty<'a>,
    pub request: &'a Subscribe,
    pub is_believed: bool,
    /// See [`Outflow::omit_confirmations`].
    pub confirmed: Option<&'a Vclock>,
    pub terms: &'a Terms,
    pub challenge: &'a Notify,
}

impl Subscription<'_> {
    /// Returns without an error once the log has been closed and all of it is sent.
    pub async fn serve(&self, Connection { inbox, outbox }: &mut Connection) -> Result<(), Stop> {
        let Self {
            duty: Duty { core, own, holes, sync },
            request,
            terms: Terms { membership, accepted, .. },
            ..
        } = *self;
        let (peer, vclock) = (request.instance, request.vclock.clone());
        let standing = match self.is_believed {
            true => core.store.send(PeerHolds { peer, vclock, testimony: Testimony::Exact }).await,
            false => Ok(Ok(())),
        };
        _ = core.checkpointer.send(self.hold(request.vclock.clone())).await;

        // A gap or a fork is reported after this reply, as Tarantool does, so the follower learns who has it.
        let start = core.position();
        let (replicaset, replicaset_name) =
            (membership.replicaset, membership.replicaset_name.clone());
        let lineage = request
            .extras
            .as_ref()
            .map(|_| Lineage { stamps: start.stamps.after(accepted), holes: holes.clone() });
        Subscribed {
            master: own,
            replicaset,
            replicaset_name,
            vclock: start.vclock.clone(),
            lineage,
        }
        .encode(sync, &mut outbox.buffer);
        if let Ok(Err(fork)) = standing {
            return Err(Stop::Refusal(fork.into()));
        }
        if let Some(Extras { lineage: Lineage { holes: theirs, .. }, .. }) = &request.extras {
            let here = holes
                .filled_at(&request.vclock, theirs, accepted)
                .map(|hole| hole.in_data_of(core.instance));
            let there =
                theirs.filled_at(&start.vclock, holes, accepted).map(|hole| hole.in_data_of(peer));
            here.or(there).map_or(Ok(()), |fork| Err(Stop::Refusal(fork)))?;
        }
        let follower = membership.id_of(peer).unwrap_or(ReplicaId::LOCAL);
        let mut outflow = Outflow::subscribed(request, follower, &start.vclock, accepted, sync);
        self.confirmed.into_iter().for_each(|confirmed| outflow.omit_confirmations(confirmed));
        outflow.compare(&start.stamps).map_err(Stop::Refusal)?;
        let stream =
            self.duty.stream(outflow, |directory, from| Cursor::open(directory, from, &start))?;

        let reported = if self.is_believed { request.vclock.get(own) } else { Lsn::MAX };
        // Acknowledgements are read even while the socket is too full to take rows.
        let is_compared = Cell::new(false);
        tokio::select! {
            sent = self.send(stream, (&start.vclock, &is_compared), outbox) => sent,
            Err(error) = self.receive(inbox, reported, &is_compared) => Err(Stop::Broken(error)),
            never = self.release_files() => match never {},
        }
    }

    fn hold(&self, vclock: Vclock) -> Hold {
        Hold { peer: self.request.instance, vclock, is_anonymous: self.request.is_anonymous }
    }

    /// Once the stream has passed `start`, it has met the follower's last rows, and `is_compared` is set.
    async fn send(
        &self,
        mut stream: Stream,
        (start, is_compared): (&Vclock, &Cell<bool>),
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        let Duty { core, own, sync, .. } = self.duty;
        let (mut position, mut config) = (core.position.clone(), core.config.clone());
        let (mut last_heartbeat, mut has_caught_up) = (Instant::now(), false);
        let (mut is_challenged, mut is_shown) = (false, false);
        let (mut bulletins, mut asked) = (core.bulletin.clone(), (Round::default(), false));
        let is_voter = !self.request.is_anonymous;
        stream.outflow.announce(&bulletins.borrow().announcement, &mut outbox.buffer);
        loop {
            // In this order, so that a new term is announced after the rows that were written before it.
            let bulletin = bulletins.borrow_and_update().clone();
            let question = (bulletin.round, bulletin.wants_acks);
            is_challenged |= is_voter && mem::replace(&mut asked, question) != question;
            let end = position.borrow_and_update().clone();
            let is_at_end = stream.read(&end, &mut outbox.buffer)?;
            is_compared.set(stream.outflow.vclock().covers(start));
            // Not before the first turn, so that a follower that is refused at once never seems to follow.
            if !mem::replace(&mut is_shown, true) {
                self.show(self.request.vclock.clone(), None);
            }
            let period = config.borrow_and_update().replication_timeout.min(self.terms.period);
            if is_at_end || last_heartbeat.elapsed() >= period {
                stream.outflow.announce(&bulletin.announcement, &mut outbox.buffer);
            }
            // The follower leaves `sync` on a small lag, which old rows alone would never show it.
            if mem::take(&mut is_challenged)
                || last_heartbeat.elapsed() >= period
                || is_at_end && !has_caught_up
            {
                // Tarantool 2.6 takes a heartbeat without a time for one sent in 1970.
                let is_old = self.request.version < Version::new(2, 11, 0);
                let round = Some(bulletin.round).filter(|round| round.0 > 0 && !is_old);
                encode_heartbeat(
                    own,
                    (is_at_end || is_old).then(now),
                    round,
                    sync,
                    &mut outbox.buffer,
                );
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
                Ok(()) = bulletins.changed(), if is_voter => {}
                () = self.challenge.notified() => is_challenged = true,
                () = sleep_until(last_heartbeat + period) => {}
            }
        }
    }

    /// `reported` is the highest own LSN that the follower has been reported to hold.
    async fn receive(
        &self,
        inbox: &mut Inbox,
        mut reported: Lsn,
        is_compared: &Cell<bool>,
    ) -> Result<Infallible> {
        let Duty { core, own, .. } = self.duty;
        let mut passed_on = None;
        loop {
            let mut newest = inbox.next(core.config().patience()).await?;
            while let Some(row) = inbox.buffered()? {
                newest = row;
            }
            let Position { vclock, timestamp, term, queue_term, vclock_sync, .. } =
                Position::decode(&newest)?;
            // It can have got no row from this node that was not published first.
            if vclock.get(own) > core.position.borrow().vclock.get(own).max(reported) {
                reported = vclock.get(own);
                core.manager
                    .do_send(PeerIsAhead { peer: self.request.instance, vclock: vclock.clone() });
            }
            // Rows under LSNs that this node has lost, or has not compared, say nothing of its own.
            let is_true =
                is_compared.get() && vclock.get(own) <= core.position.borrow().vclock.get(own);
            let round = Round(vclock_sync.unwrap_or_default());
            let is_news = passed_on.is_none_or(|(at, last): (Instant, _)| {
                let config = core.config.borrow();
                last != (term, round)
                    || core.bulletin.borrow().wants_acks
                    || config.election_mode != ElectionMode::Off
                        && at.elapsed() >= config.replication_timeout / 2
            });
            if self.is_believed && is_true && is_news {
                passed_on = Some((Instant::now(), (term, round)));
                let ack = Some(Ack { vclock: vclock.clone(), term, queue_term, round });
                core.store.do_send(Acked { peer: self.request.instance, ack });
            }
            self.show(vclock, timestamp.map(|timestamp| timestamp.age(now())));
        }
    }

    fn show(&self, vclock: Vclock, lag: Option<Duration>) {
        self.terms.downstream.send_modify(|downstream| {
            // The answer to a heartbeat repeats the time of the last row, which then says nothing new.
            let unchanged =
                downstream.as_ref().filter(|old| old.vclock == vclock).map(|old| old.lag);
            let lag = unchanged.or(lag).unwrap_or_default();
            *downstream = Some(Downstream { vclock, heard: std::time::Instant::now(), lag });
        });
    }

    async fn release_files(&self) -> Infallible {
        let (mut acks, mut held) = (self.terms.downstream.subscribe(), None);
        loop {
            _ = acks.changed().await;
            let acked =
                acks.borrow_and_update().as_ref().map(|downstream| downstream.vclock.clone());
            if let Some(vclock) = acked.filter(|acked| held.as_ref() != Some(acked)) {
                self.duty.core.checkpointer.do_send(self.hold(vclock.clone()));
                held = Some(vclock);
                sleep(HOLD_INTERVAL).await;
            }
        }
    }
}
