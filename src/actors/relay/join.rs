//! Serving JOIN: every tuple of a read view, then the rows from that view up to the registration.
//! FETCH_SNAPSHOT and REGISTER are its two halves.

use std::time::Duration;

use tokio::sync::oneshot;
use tracing::info;

use super::{CHUNK_SIZE, Stop, Stream};
use crate::actors::checkpointer::Hold;
use crate::actors::store::{Register, TakeView};
use crate::actors::{Core, stopping};
use crate::client::{Inbox, Outbox};
use crate::proto::replication::{Join, Position, Subscribe};
use crate::proto::{Dml, Header, InstanceUuid, Kind, Result, SyncId, Vclock, frame};
use crate::replication::outflow::Outflow;
use crate::storage::files::{Cursor, WalPosition};

/// A join has no heartbeats, and the replica stops reading while it builds indexes or writes its snapshot.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn join(core: &Core, outbox: &mut Outbox, join: &Join, sync: SyncId) -> Result<(), Stop> {
    let held = core.position();
    // Before the view is taken, so that no checkpoint can remove the rows that follow it.
    hold(core, join.instance, &held.vclock, false).await;
    let start = send_tuples(core, outbox, sync).await?;
    let end = enrol(core, join).await?;
    Position::at(end.vclock.clone()).encode(sync, &mut outbox.buffer);
    let cursor = core.directory().and_then(|directory| Cursor::at(directory.clone(), &held));
    let stream = Stream {
        cursor: cursor.map_err(|error| Stop::Refusal(error.into()))?,
        outflow: Outflow::after(&start, sync),
    };
    send_rows(stream, &end, outbox, sync).await?;
    info!(peer = %join.instance, vclock = %end.vclock.replicated(), "a replica has joined");
    Ok(())
}

pub async fn fetch(
    core: &Core,
    outbox: &mut Outbox,
    peer: InstanceUuid,
    sync: SyncId,
) -> Result<(), Stop> {
    hold(core, peer, &core.position().vclock, true).await;
    let start = send_tuples(core, outbox, sync).await?;
    // Tarantool 2.6 subscribes from this position, and Tarantool 3 from the first.
    Position::at(start).encode(sync, &mut outbox.buffer);
    flush(outbox).await
}

pub async fn register(
    core: &Core,
    outbox: &mut Outbox,
    join: &Join,
    from: &Vclock,
    sync: SyncId,
) -> Result<(), Stop> {
    hold(core, join.instance, from, false).await;
    let end = enrol(core, join).await?;
    send_rows(Stream::open(core, Outflow::after(from, sync), &end)?, &end, outbox, sync).await?;
    info!(peer = %join.instance, "an anonymous replica has registered");
    Ok(())
}

/// The SUBSCRIBE that follows any of these, if the replica sends it on the same connection.
pub async fn sequel(inbox: &mut Inbox) -> Result<Option<(SyncId, Subscribe)>, Stop> {
    let next = inbox.next(PATIENCE).await.ok().filter(|row| row.header.kind == Kind::SUBSCRIBE);
    next.map(|row| Ok((row.header.sync, Subscribe::decode(&row.body)?)))
        .transpose()
        .map_err(Stop::Refusal)
}

async fn hold(core: &Core, peer: InstanceUuid, vclock: &Vclock, is_anonymous: bool) {
    _ = core.checkpointer.send(Hold { peer, vclock: vclock.clone(), is_anonymous }).await;
}

/// Returns a position at which the replica is a member.
async fn enrol(core: &Core, join: &Join) -> Result<WalPosition, Stop> {
    ask(|reply| core.store.do_send(Register { join: join.clone(), reply })).await?;
    Ok(core.position())
}

async fn send_rows(
    mut stream: Stream,
    end: &WalPosition,
    outbox: &mut Outbox,
    sync: SyncId,
) -> Result<(), Stop> {
    while !stream.read(end, &mut outbox.buffer)? {
        flush(outbox).await?;
    }
    Position::at(end.vclock.clone()).encode(sync, &mut outbox.buffer);
    flush(outbox).await
}

/// Returns the position that the tuples stand for.
async fn send_tuples(core: &Core, outbox: &mut Outbox, sync: SyncId) -> Result<Vclock, Stop> {
    let view = ask(|reply| core.store.do_send(TakeView { ends_xlog: false, reply })).await?;
    Position::at(view.vclock.clone()).encode(sync, &mut outbox.buffer);
    let header = Header { sync, ..Header::of(Kind::INSERT) };
    for tuple in view.tuples().filter(|tuple| !tuple.is_local) {
        frame::put(&mut outbox.buffer, &header, |out| {
            Dml::encode_tuple_body(tuple.space, tuple.bytes, out)
        });
        if outbox.buffer.len() >= CHUNK_SIZE {
            flush(outbox).await?;
        }
    }
    // A replica that has gone must not be registered.
    flush(outbox).await?;
    Ok(view.vclock.clone())
}

async fn flush(outbox: &mut Outbox) -> Result<(), Stop> {
    outbox.flush(PATIENCE).await.map_err(Stop::Broken)
}

async fn ask<T>(send: impl FnOnce(oneshot::Sender<Result<T>>)) -> Result<T, Stop> {
    let (reply, answer) = oneshot::channel();
    send(reply);
    answer.await.unwrap_or_else(|_| Err(stopping())).map_err(Stop::Refusal)
}
