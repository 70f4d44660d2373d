//! Serving SUBSCRIBE: rows and heartbeats one way, acknowledgements the other.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::mem;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::sleep;

use super::heartbeats::Heartbeats;
use super::stream::{Stream, Turn};
use super::worker::Worker;
use super::{CHUNK_SIZE, Downstream, RelayContext, RelayParams, Stop};
use crate::actors::checkpointer::Hold;
use crate::actors::manager::PeerIsAhead;
use crate::actors::now;
use crate::actors::store::{PeerHolds, Revocation};
use crate::client::{Connection, Inbox, Outbox};
use crate::config::ElectionMode;
use crate::proto::replication::{Extras, Lineage, Position, Subscribe, Subscribed};
use crate::proto::{Error, Lsn, ReplicaId, Result, Round, Vclock};
use crate::replication::consensus::Ack;
use crate::replication::lag::Lag;
use crate::replication::outflow::Outflow;
use crate::storage::Dialect;
use crate::storage::files::{Cursor, WalPosition};
use crate::txn::{Accuracy, Input};

/// Acknowledgements come with every write. The Checkpointer hears of them at most this often.
const HOLD_INTERVAL: Duration = Duration::from_millis(100);
/// How often the log's position is noted and the lag brought up to date, while the follower is behind.
const LAG_INTERVAL: Duration = Duration::from_millis(10);
/// Up to this many bytes at the end of the log are read on the relay's own thread. They take about a
/// millisecond, and a hop to another thread would add to the time of each synchronous write.
const MAX_QUICK_READ: u64 = 1 << 20;

pub struct Subscription<'a> {
    pub context: RelayContext<'a>,
    pub request: &'a Subscribe,
    pub is_believed: bool,
    /// See [`Outflow::omit_confirmations`].
    pub confirmed: Option<&'a Vclock>,
    pub params: &'a RelayParams,
    pub challenge: &'a Notify,
}

/// What the tasks of one subscription share.
struct Progress {
    /// The stream has met the follower's last rows.
    is_compared: Cell<bool>,
    lag: RefCell<Lag>,
}

impl Progress {
    /// For a follower that has just been heard.
    fn downstream(&self) -> Downstream {
        let (lag, heard) = (self.lag.borrow(), Instant::now());
        Downstream { vclock: lag.acknowledged().clone(), heard, lag: lag.at(heard) }
    }
}

impl Subscription<'_> {
    /// Returns without an error once the log has been closed and all of it is sent.
    pub async fn serve(&self, Connection { inbox, outbox }: &mut Connection) -> Result<(), Stop> {
        let Self {
            context: RelayContext { core, own, holes, sync, .. },
            request,
            params: RelayParams { membership, accepted, .. },
            ..
        } = *self;
        let (peer, vclock) = (request.instance, request.vclock.clone());
        let standing = match self.is_believed {
            true => core.store.send(PeerHolds { peer, vclock, accuracy: Accuracy::Exact }).await,
            false => Ok(Ok(())),
        };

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

        let unsent = membership.id_of(peer).into_iter().chain(request.filter.iter().copied());
        let lag = RefCell::new(Lag::new(&request.vclock, unsent.collect()));
        let progress = Progress { is_compared: Cell::new(false), lag };
        let send = async {
            let mut heartbeats = Heartbeats::new(self);
            let hold = core.checkpointer.send(self.hold(request.vclock.clone()));
            _ = heartbeats.during(hold, outbox).await?;
            if let Ok(Err(fork)) = standing {
                return Err(Stop::Refusal(fork.into()));
            }
            let (outflow, end) = (self.outflow(&start).map_err(Stop::Refusal)?, start.clone());
            let worker = Worker::start().map_err(|error| Stop::Refusal(error.into()))?;
            let core = core.clone();
            let open = worker.run(move || {
                Stream::open(&core, own, outflow, |directory, from| {
                    Cursor::open(directory, from, &end)
                })
            });
            let mut stream = heartbeats.during(open, outbox).await??;
            // The first release names no run.
            stream.dialect =
                self.request.extras.as_ref().and_then(|it| it.run).map(|_| Dialect::OURS);
            self.send(stream, (heartbeats, worker), (&start.vclock, &progress), outbox).await
        };
        let reported = if self.is_believed { request.vclock.get(own) } else { Lsn::MAX };
        // Acknowledgements are read even while the socket is too full to take rows.
        tokio::select! {
            sent = send => sent,
            Err(error) = self.receive(inbox, reported, &progress) => Err(Stop::Broken(error)),
            never = self.release_files() => match never {},
            never = self.measure_lag(&progress.lag) => match never {},
        }
    }

    /// Fails if the follower's data is known to differ from this node's at `start`.
    fn outflow(&self, start: &WalPosition) -> Result<Outflow, Error> {
        let (RelayContext { core, holes, sync, .. }, request) = (self.context, self.request);
        let (RelayParams { membership, accepted, .. }, peer) = (self.params, request.instance);
        if let Some(Extras { lineage: Lineage { holes: theirs, .. }, .. }) = &request.extras {
            let here = holes
                .filled_at(&request.vclock, theirs, accepted)
                .map(|hole| hole.in_data_of(core.instance));
            let there =
                theirs.filled_at(&start.vclock, holes, accepted).map(|hole| hole.in_data_of(peer));
            here.or(there).map_or(Ok(()), Err)?;
        }
        let follower = membership.id_of(peer).unwrap_or(ReplicaId::LOCAL);
        let mut outflow = Outflow::subscribed(request, follower, &start.vclock, accepted, sync);
        if let Some(confirmed) = self.confirmed {
            outflow.omit_confirmations(confirmed);
        }
        outflow.compare(&start.stamps).map(|()| outflow)
    }

    fn hold(&self, vclock: Vclock) -> Hold {
        Hold { peer: self.request.instance, vclock, is_anonymous: self.request.is_anonymous }
    }

    /// `start` is where the log was at the subscription.
    async fn send(
        &self,
        mut stream: Stream,
        (mut heartbeats, worker): (Heartbeats<'_>, Worker),
        (start, progress): (&Vclock, &Progress),
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        let core = self.context.core;
        let (mut position, mut config) = (core.position.clone(), core.config.clone());
        let (mut has_caught_up, mut is_challenged, mut is_shown) = (false, false, false);
        let (mut raft_states, mut asked) = (core.raft_state.clone(), (Round::default(), false));
        let (is_voter, mut announced_at) = (!self.request.is_anonymous, Instant::now());
        stream.outflow.announce(&raft_states.borrow().announcement, &mut outbox.buffer);
        loop {
            // In this order, so that a new term is announced after the rows that were written before it.
            let raft_state = raft_states.borrow_and_update().clone();
            let question = (raft_state.round, raft_state.wants_acks);
            is_challenged |= is_voter && mem::replace(&mut asked, question) != question;
            let end = position.borrow_and_update().clone();
            let end = match self.context.authorization.revocation() {
                None => end,
                // A member gets the rows that took the right away, or the user would live on there.
                Some(Revocation { end, .. }) if is_voter && !stream.has_reached(&end) => end,
                Some(Revocation { reason, .. }) => return Err(Stop::Refusal(reason)),
            };
            let turn = if stream.is_within(MAX_QUICK_READ, &end) {
                stream.read(&end, &mut outbox.buffer)
            } else {
                let turn;
                (stream, turn) = read_aside(stream, end, &worker, &mut heartbeats, outbox).await?;
                turn
            };
            let Turn { is_at_end, first_written } = turn?;
            if let Some(written) = first_written.filter(|_| !progress.is_compared.get()) {
                let rows = stream.outflow.vclock().common(start);
                progress.lag.borrow_mut().note_backlog(&rows, written.age(now()), Instant::now());
            }
            progress.is_compared.set(stream.outflow.vclock().covers(start));
            // Not before the first turn, so that a follower that is refused at once never seems to follow.
            if !mem::replace(&mut is_shown, true) {
                self.params.downstream.send_replace(Some(progress.downstream()));
            }
            config.mark_unchanged();
            if is_at_end || announced_at.elapsed() >= heartbeats.period() {
                stream.outflow.announce(&raft_state.announcement, &mut outbox.buffer);
                announced_at = Instant::now();
            }
            // The follower leaves `sync` on a small lag, which old rows alone would never show it.
            if mem::take(&mut is_challenged) || heartbeats.is_due() || is_at_end && !has_caught_up {
                heartbeats.put(raft_state.round, is_at_end, &mut outbox.buffer);
                has_caught_up |= is_at_end;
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
                Ok(()) = raft_states.changed(), if is_voter => {}
                () = self.challenge.notified() => is_challenged = true,
                () = heartbeats.wait() => {}
                () = self.context.authorization.revoked() => {}
            }
        }
    }

    /// `reported` is the highest own LSN that the follower has been reported to hold.
    async fn receive(
        &self,
        inbox: &mut Inbox,
        mut reported: Lsn,
        progress: &Progress,
    ) -> Result<Infallible> {
        let RelayContext { core, own, .. } = self.context;
        let mut passed_on = None;
        loop {
            let mut newest = inbox.next(core.config().disconnect_timeout()).await?;
            while let Some(row) = inbox.buffered()? {
                newest = row;
            }
            let Position { vclock, term, queue_term, vclock_sync, .. } = Position::decode(&newest)?;
            // It can have got no row from this node that was not published first.
            if vclock.get(own) > core.position.borrow().vclock.get(own).max(reported) {
                reported = vclock.get(own);
                core.manager
                    .do_send(PeerIsAhead { peer: self.request.instance, vclock: vclock.clone() });
            }
            // Rows under LSNs that this node has lost, or has not compared, say nothing of its own.
            let is_true = progress.is_compared.get()
                && vclock.get(own) <= core.position.borrow().vclock.get(own);
            let round = Round(vclock_sync.unwrap_or_default());
            let is_news = passed_on.is_none_or(|(at, last): (Instant, _)| {
                let config = core.config.borrow();
                last != (term, round)
                    || core.raft_state.borrow().wants_acks
                    || config.election_mode != ElectionMode::Off
                        && at.elapsed() >= config.replication_timeout / 2
            });
            if self.is_believed && is_true && is_news {
                passed_on = Some((Instant::now(), (term, round)));
                let ack = Some(Ack { vclock: vclock.clone(), term, queue_term, round });
                core.store.do_send(Input::Acked(self.request.instance, ack));
            }
            progress.lag.borrow_mut().acknowledge(vclock);
            self.params.downstream.send_if_modified(|shown| {
                shown.as_mut().map(|shown| *shown = progress.downstream()).is_some()
            });
        }
    }

    /// Apart from the sending, so that the lag grows also while the follower neither reads nor answers.
    async fn measure_lag(&self, lag: &RefCell<Lag>) -> Infallible {
        let mut position = self.context.core.position.clone();
        loop {
            let now = Instant::now();
            lag.borrow_mut().note_position(&position.borrow_and_update().vclock, now);
            self.params.downstream.send_if_modified(|shown| {
                if let Some(shown) = shown {
                    shown.lag = lag.borrow().at(now);
                }
                // Its watchers wait for acknowledgements.
                false
            });
            let is_in_step = lag.borrow().is_in_step();
            sleep(LAG_INTERVAL).await;
            if is_in_step {
                _ = position.changed().await;
            }
        }
    }

    async fn release_files(&self) -> Infallible {
        let (mut acks, mut held) = (self.params.downstream.subscribe(), None);
        loop {
            _ = acks.changed().await;
            let acked =
                acks.borrow_and_update().as_ref().map(|downstream| downstream.vclock.clone());
            if let Some(vclock) = acked.filter(|acked| held.as_ref() != Some(acked)) {
                self.context.core.checkpointer.do_send(self.hold(vclock.clone()));
                held = Some(vclock);
                sleep(HOLD_INTERVAL).await;
            }
        }
    }
}

/// Takes a turn on another thread, since a cold disk or one huge block may outlast the follower's timeout.
async fn read_aside(
    mut stream: Stream,
    end: WalPosition,
    worker: &Worker,
    heartbeats: &mut Heartbeats<'_>,
    outbox: &mut Outbox,
) -> Result<(Stream, Result<Turn, Stop>), Stop> {
    let read = worker.run(move || {
        let mut frames = Vec::with_capacity(2 * CHUNK_SIZE);
        let turn = stream.read(&end, &mut frames);
        (stream, turn, frames)
    });
    let (stream, turn, mut frames) = heartbeats.during(read, outbox).await?;
    match outbox.buffer.is_empty() {
        true => outbox.buffer = frames,
        false => outbox.buffer.append(&mut frames),
    }
    Ok((stream, turn))
}
