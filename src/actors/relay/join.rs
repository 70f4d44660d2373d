//! Serving JOIN: every tuple of a read view, then the rows from that view up to the registration.
//! FETCH_SNAPSHOT and REGISTER are its two halves.

use std::time::Duration;

use tracing::info;

use super::stream::Stream;
use super::{CHUNK_SIZE, RelayContext, Stop};
use crate::actors::checkpointer::Hold;
use crate::actors::manager::PeerJoined;
use crate::client::{Inbox, Outbox};
use crate::proto::replication::{Join, Lineage, Position, Subscribe};
use crate::proto::{Code, Dml, Error, Header, Kind, Result, SyncId, Vclock, frame};
use crate::replication::outflow::Outflow;
use crate::storage::ReadView;
use crate::storage::files::{Cursor, WalPosition};
use crate::txn::Purpose;

/// A join has no heartbeats, and the replica stops reading while it builds indexes or writes its snapshot.
const TIMEOUT: Duration = Duration::from_secs(600);
/// A replica that reads a chunk within this time may finish its join, even if writes wait for that.
const STALL: Duration = Duration::from_secs(1);

impl RelayContext<'_> {
    pub async fn join(&self, outbox: &mut Outbox, join: &Join) -> Result<(), Stop> {
        let held = self.core.position();
        // Before the view is taken, so that no checkpoint can remove the rows that follow it.
        self.hold(join, &held.vclock, false).await;
        let start = self.send_tuples(outbox, join).await?.vclock;
        let end = self.ensure_registered(join).await?;
        Position::at(end.vclock.clone()).encode(self.sync, &mut outbox.buffer);
        let outflow = Outflow::after(&start, join.is_lycosa, self.sync);
        let stream = Stream::open(self.core, self.own, outflow, |directory, from| {
            match from.covers(&held.vclock) {
                true => Cursor::at(directory, &held),
                false => Cursor::open(directory, from, &end),
            }
        })?;
        self.send_rows(stream, &end, outbox).await?;
        info!(peer = %join.instance, vclock = %end.vclock.replicated(), "a replica has joined");
        self.core.manager.do_send(PeerJoined(join.instance));
        Ok(())
    }

    /// Returns the last transaction of each origin that the copy has as confirmed.
    pub async fn fetch(&self, outbox: &mut Outbox, join: &Join) -> Result<Vclock, Stop> {
        self.hold(join, &self.core.position().vclock, true).await;
        let ReadView { vclock, consensus_meta, .. } = self.send_tuples(outbox, join).await?;
        // Tarantool 2.6 subscribes from this position, and Tarantool 3 from the first.
        Position::at(vclock).encode(self.sync, &mut outbox.buffer);
        flush(outbox).await?;
        Ok(consensus_meta
            .summary
            .and_then(|summary| summary.confirmed)
            .map_or_else(Vclock::default, |confirmed| *confirmed))
    }

    pub async fn register(
        &self,
        outbox: &mut Outbox,
        join: &Join,
        from: &Vclock,
    ) -> Result<(), Stop> {
        self.hold(join, from, false).await;
        let end = self.ensure_registered(join).await?;
        let outflow = Outflow::after(from, join.is_lycosa, self.sync);
        let stream = Stream::open(self.core, self.own, outflow, |directory, from| {
            Cursor::open(directory, from, &end)
        })?;
        self.send_rows(stream, &end, outbox).await?;
        info!(peer = %join.instance, "a replica has registered");
        Ok(())
    }

    async fn hold(&self, join: &Join, vclock: &Vclock, is_anonymous: bool) {
        let hold = Hold { peer: join.instance, vclock: vclock.clone(), is_anonymous };
        _ = self.core.checkpointer.send(hold).await;
    }

    /// Returns a position at which the replica is a member.
    async fn ensure_registered(&self, join: &Join) -> Result<WalPosition, Stop> {
        self.authorization.check().map_err(Stop::Refusal)?;
        let registered = self.core.register(join);
        registered.await.map_err(Stop::Refusal)
    }

    async fn send_rows(
        &self,
        mut stream: Stream,
        end: &WalPosition,
        outbox: &mut Outbox,
    ) -> Result<(), Stop> {
        while !stream.read(end, &mut outbox.buffer)?.is_at_end {
            flush(outbox).await?;
        }
        Position::at(end.vclock.clone()).encode(self.sync, &mut outbox.buffer);
        flush(outbox).await
    }

    async fn send_tuples(&self, outbox: &mut Outbox, join: &Join) -> Result<ReadView, Stop> {
        let view = self.core.take_view(Purpose::Join);
        let view = view.await.map_err(Stop::Refusal)?;
        self.authorization.check().map_err(Stop::Refusal)?;
        self.core.shipped.raise(view.vclock.replicated().get(self.own));
        let lineage = join
            .is_lycosa
            .then(|| Lineage { stamps: view.stamps.clone(), holes: self.holes.clone() });
        let tuple_count = join.is_lycosa.then(|| view.replicated_len() as u64);
        Position { lineage, tuple_count, ..Position::at(view.vclock.clone()) }
            .encode(self.sync, &mut outbox.buffer);
        let consensus_meta = view.consensus_meta.rows();
        if !consensus_meta.is_empty() && join.version.has_elections() {
            let marker = |kind| (Header::of(kind), Vec::new());
            let rows = [marker(Kind::JOIN_META)].into_iter().chain(consensus_meta);
            for (header, body) in rows.chain([marker(Kind::JOIN_SNAPSHOT)]) {
                frame::put(&mut outbox.buffer, &Header { sync: self.sync, ..header }, |out| {
                    out.extend(body)
                });
            }
        }
        let header = Header { sync: self.sync, ..Header::of(Kind::INSERT) };
        for tuple in view.tuples().filter(|tuple| !tuple.is_local) {
            frame::put(&mut outbox.buffer, &header, |out| {
                Dml::encode_tuple_body(tuple.space, tuple.bytes, out)
            });
            if outbox.buffer.len() >= CHUNK_SIZE {
                self.authorization.check().map_err(Stop::Refusal)?;
                let stalled = async {
                    tokio::time::sleep(STALL).await;
                    view.revoked().await
                };
                tokio::select! {
                    biased;
                    flushed = flush(outbox) => flushed?,
                    () = stalled => return Err(Stop::Broken(held_too_much())),
                }
            }
        }
        // A replica that has gone must not be registered.
        flush(outbox).await?;
        Ok(view)
    }
}

/// The SUBSCRIBE that follows any of these, if the replica sends it on the same connection.
pub async fn sequel(inbox: &mut Inbox) -> Result<Option<(SyncId, Subscribe)>, Stop> {
    let next = inbox.next(TIMEOUT).await.ok().filter(|row| row.header.kind == Kind::SUBSCRIBE);
    next.map(|row| Ok((row.header.sync, Subscribe::decode(&row.body)?)))
        .transpose()
        .map_err(Stop::Refusal)
}

fn held_too_much() -> Error {
    Code::MEMORY_ISSUE
        .error("the join held too much old data while writes waited; raise memtx_memory")
}

async fn flush(outbox: &mut Outbox) -> Result<(), Stop> {
    outbox.flush(TIMEOUT).await.map_err(Stop::Broken)
}
