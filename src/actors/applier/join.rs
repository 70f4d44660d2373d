//! Joining: fetching all the data of a replica set, and an id in it.
//!
//! Nothing is written until it is whole, so a join that fails leaves the directory empty.

use std::ops::ControlFlow;
use std::time::Duration;

use tracing::info;

use crate::actors::Core;
use crate::client::{Connection, Inbox, Remote};
use crate::config::Address;
use crate::proto::replication::{Attach, Join, Lineage, Position};
use crate::proto::{Code, Error, Kind, Lsn, Result, RowRef, Vclock};
use crate::replication::inflow::Inflow;
use crate::replication::links::Quorum;
use crate::storage::progress::{Progress, Unit};
use crate::storage::{Database, Dialect, Loader, Selection, Visibility};

/// A join has no heartbeats, and a master may pause between its stages.
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Joined {
    pub database: Database,
    /// What its links must meet, which depends on whether the peers may hold rows under its id.
    pub quorum: Quorum,
    /// The master's, when the join began.
    pub lineage: Lineage,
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

impl JoinFailure {
    pub fn into_error(self) -> Error {
        let (Self::Link(error) | Self::Data(error)) = self;
        error
    }
}

/// Fetches all the data from `address`, and unless `is_anonymous` an id.
pub async fn join(
    core: &Core,
    address: &Address,
    is_anonymous: bool,
) -> Result<Joined, JoinFailure> {
    let config = core.config();
    if !is_anonymous {
        return join_as_member(address, Join::by(core.instance, config.instance_name.clone()))
            .await;
    }
    let request = Attach::Fetch(Join::by(core.instance, None));
    let (_, joined, _) = load(address, request, Selection::of(&config.replication_spaces)).await?;
    Ok(joined)
}

/// The first stage of a join, which is all of an anonymous replica's. Also returns the position in its last row.
pub async fn load(
    address: &Address,
    request: Attach,
    selection: Selection,
) -> Result<(Remote, Joined, Vclock), JoinFailure> {
    let mut remote = Remote::logged_in(address, TIMEOUT).await?;
    let Position { vclock: start, lineage, tuple_count, .. } =
        Position::decode(&remote.request(|out| request.encode(out)).await?)?;
    info!(vclock = %start, "joining {address}");
    let mut loader = Loader::selecting(selection);
    let progress = Progress::new("fetching the data", Unit::Rows, tuple_count);
    let end = stage(&mut remote.connection.inbox, progress, |row| loader.add_row(row)).await?;
    let mut database = loader.finish(request.instance(), start).map_err(JoinFailure::Data)?;
    let lineage = lineage.unwrap_or_default();
    database.set_stamps(&lineage.stamps);
    database.forget_vote();
    Ok((remote, Joined { database, quorum: Quorum::AnyPeer, lineage }, end))
}

/// Asks for an id or a name. The rows that come with it are dropped, and fetched by the subscription that
/// follows: Tarantool 2.6 would leave out those that this node has not had yet.
pub async fn register(remote: &mut Remote, join: Join, vclock: Vclock) -> Result<()> {
    let Connection { inbox, outbox } = &mut remote.connection;
    Attach::Register(join, vclock).encode(&mut outbox.buffer);
    outbox.flush(TIMEOUT).await?;
    stage(inbox, Progress::new("registering", Unit::Rows, None), |_| Ok(()))
        .await
        .map(drop)
        .map_err(JoinFailure::into_error)
}

async fn join_as_member(address: &Address, join: Join) -> Result<Joined, JoinFailure> {
    let instance = join.instance;
    let (mut remote, Joined { mut database, lineage, .. }, registered) =
        load(address, Attach::Join(join), Selection::default()).await?;
    let (inbox, dialect) = (&mut remote.connection.inbox, Dialect::from(remote.greeting.version));
    let before = database.membership(Visibility::Latest).clone();

    let mut inflow = Inflow::default();
    stage(inbox, Progress::new("fetching the rows written meanwhile", Unit::Rows, None), |row| {
        inflow.push(row)?;
        database.replicate(&inflow.take(), dialect.into())?;
        database.settle();
        database.apply_decision();
        Ok(())
    })
    .await?;
    let reached = database.vclock(Visibility::Latest);
    if !reached.covers(&registered) {
        return Err(Error::gap(reached, &registered).into());
    }
    // The first snapshot cannot hold them.
    database.drop_unconfirmed();
    let reached = database.vclock(Visibility::Latest);
    let unregistered =
        || Code::PROTOCOL.error("the master ended the join without registering this node");
    let own = database.own_id(Visibility::Latest).ok_or_else(unregistered)?;
    let quorum = match before.members.get(&own) {
        Some(member) if member.uuid == instance => Quorum::Configured,
        // An id below another member's has been freed, even if none of its rows has come here.
        None if reached.get(own) == Lsn(0) && before.members.range(own..).next().is_none() => {
            Quorum::AnyPeer
        }
        _ => Quorum::Members,
    };
    Ok(Joined { database, quorum, lineage })
}

/// Takes rows up to the OK that ends the stage, and returns the position in it.
async fn stage(
    inbox: &mut Inbox,
    mut progress: Progress,
    mut take: impl FnMut(RowRef) -> Result<()>,
) -> Result<Vclock, JoinFailure> {
    let mut count = 0;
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
        progress.reach(count);
        inbox.fill(TIMEOUT).await?;
    }
}
