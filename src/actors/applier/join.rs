//! Joining: fetching all the data of a replica set, and an id in it.
//!
//! Nothing is written until it is whole, so a join that fails leaves the directory empty.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use tracing::info;

use crate::client::{Connection, Inbox, Remote};
use crate::config::Address;
use crate::proto::replication::{Attach, Join, Position};
use crate::proto::{Code, Error, InstanceUuid, Kind, Result, RowRef, Vclock};
use crate::replication::inflow::Inflow;
use crate::storage::{Database, Dialect, Loader, OnConflict, Selection, Visibility};

/// A join has no heartbeats, and a master may pause between its stages.
const PATIENCE: Duration = Duration::from_secs(60);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Joined {
    pub database: Database,
    /// The replica set knew this UUID before, so its members may hold rows of this node's id.
    pub was_member: bool,
}

pub enum JoinFailure {
    /// The connection broke, or the master refused. Another try may do.
    Link(Error),
    /// This node cannot hold the data.
    Data(Error),
}

impl From<Error> for JoinFailure {
    fn from(error: Error) -> Self {
        Self::Link(error)
    }
}

/// The first stage of a join, which is all of an anonymous replica's. Also returns the position in its last row.
async fn load(
    address: &Address,
    request: Attach,
    selection: Selection,
) -> Result<(Remote, Database, Vclock), JoinFailure> {
    let mut remote = Remote::logged_in(address, PATIENCE).await?;
    let start = Position::decode(&remote.request(|out| request.encode(out)).await?)?.vclock;
    info!(vclock = %start, "joining {address}");
    let mut loader = Loader::selecting(selection);
    let end = stage(&mut remote.connection.inbox, |row| loader.add_row(row)).await?;
    Ok((remote, loader.finish(request.instance(), start).map_err(JoinFailure::Data)?, end))
}

pub async fn fetch(
    address: &Address,
    instance: InstanceUuid,
    selection: Selection,
) -> Result<Joined, JoinFailure> {
    let (_, database, _) = load(address, Attach::Fetch(instance), selection).await?;
    Ok(Joined { database, was_member: false })
}

/// Asks for an id. The rows that come with it are dropped, and fetched by the subscription that
/// follows: Tarantool 2.6 would leave out those that this node has not had yet.
pub async fn register(remote: &mut Remote, instance: InstanceUuid, vclock: Vclock) -> Result<()> {
    let Connection { inbox, outbox } = &mut remote.connection;
    Attach::Register(Join { instance, name: None }, vclock).encode(&mut outbox.buffer);
    outbox.flush(PATIENCE).await?;
    stage(inbox, |_| Ok(()))
        .await
        .map(drop)
        .map_err(|(JoinFailure::Link(error) | JoinFailure::Data(error))| error)
}

pub async fn join(address: &Address, instance: InstanceUuid) -> Result<Joined, JoinFailure> {
    let request = Attach::Join(Join { instance, name: None });
    let (mut remote, mut database, registered) =
        load(address, request, Selection::default()).await?;
    let (inbox, dialect) = (&mut remote.connection.inbox, Dialect::from(remote.greeting.version));
    let was_member = database.own_id(Visibility::Latest).is_some();

    let mut inflow = Inflow::default();
    stage(inbox, |row| {
        inflow.push(row)?;
        database.replicate(&inflow.take(), dialect, OnConflict::Stop)?;
        database.settle();
        Ok(())
    })
    .await?;
    let reached = database.vclock(Visibility::Latest);
    if !reached.covers(&registered) {
        return Err(Error::gap(reached, &registered).into());
    }
    if database.own_id(Visibility::Latest).is_none() {
        return Err(Code::PROTOCOL
            .error("the master ended the join without registering this node")
            .into());
    }
    Ok(Joined { database, was_member })
}

/// Takes rows up to the OK that ends the stage, and returns the position in it.
async fn stage(
    inbox: &mut Inbox,
    mut take: impl FnMut(RowRef) -> Result<()>,
) -> Result<Vclock, JoinFailure> {
    let (mut count, mut reported) = (0u64, Instant::now());
    loop {
        let visited = inbox.visit_buffered(|row| {
            if row.header.kind == Kind::OK {
                return Ok(ControlFlow::Break(Position::decode(&row.into())?.vclock));
            }
            count += 1;
            match take(row) {
                Ok(()) => Ok(ControlFlow::Continue(())),
                Err(error) if error.code == Code::XLOG_GAP => Err(JoinFailure::Link(error)),
                Err(error) => Err(JoinFailure::Data(error)),
            }
        });
        if let ControlFlow::Break(position) = visited? {
            return Ok(position);
        }
        if reported.elapsed() >= PROGRESS_INTERVAL {
            info!("joining: {count} rows of this stage received");
            reported = Instant::now();
        }
        inbox.fill(PATIENCE).await?;
    }
}
