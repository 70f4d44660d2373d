//! Serving JOIN: every tuple of a read view, then the rows from that view up to the registration.

use std::time::Duration;

use tokio::sync::oneshot;
use tracing::info;

use super::{CHUNK_SIZE, Stop, Stream};
use crate::actors::checkpointer::Hold;
use crate::actors::store::{Register, TakeView};
use crate::actors::{Core, stopping};
use crate::client::{Connection, Outbox};
use crate::proto::replication::{Join, Position, Subscribe};
use crate::proto::{Dml, Header, Kind, Result, SyncId, Vclock, frame};
use crate::replication::outflow::Outflow;
use crate::storage::files::Cursor;

/// A join has no heartbeats, and the replica stops reading while it builds indexes or writes its snapshot.
const PATIENCE: Duration = Duration::from_secs(600);

/// Returns the SUBSCRIBE that follows, if the replica sends it on this connection.
pub async fn serve(
    core: &Core,
    connection: &mut Connection,
    join: &Join,
    sync: SyncId,
) -> Result<Option<(SyncId, Subscribe)>, Stop> {
    let (peer, outbox) = (join.instance, &mut connection.outbox);
    // Before the view is taken, so that no checkpoint can remove the rows that follow it.
    let held = core.position();
    _ = core.checkpointer.send(Hold { peer, vclock: held.vclock.clone() }).await;
    let start = send_tuples(core, outbox, sync).await?;

    ask(|reply| core.store.do_send(Register { join: join.clone(), reply })).await?;
    let end = core.position();
    Position::at(end.vclock.clone()).encode(sync, &mut outbox.buffer);
    let cursor =
        Cursor::at(core.directory.clone(), &held).map_err(|error| Stop::Refusal(error.into()))?;
    let mut stream = Stream { cursor, outflow: Outflow::after(&start, sync) };
    while !stream.read(&end, &mut outbox.buffer)? {
        flush(outbox).await?;
    }
    Position::at(end.vclock.clone()).encode(sync, &mut outbox.buffer);
    flush(outbox).await?;
    info!(%peer, vclock = %end.vclock.replicated(), "a replica has joined");

    let next =
        connection.inbox.next(PATIENCE).await.ok().filter(|row| row.header.kind == Kind::SUBSCRIBE);
    next.map(|row| Ok((row.header.sync, Subscribe::decode(&row.body)?)))
        .transpose()
        .map_err(Stop::Refusal)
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
