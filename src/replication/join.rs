//! The joining side of JOIN and FETCH_SNAPSHOT: fetching all the data of a replica set, and an id in it.
//!
//! Nothing is written until the data is whole, so a join that fails leaves the directory as it was.

use std::mem;
use std::ops::ControlFlow;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use tracing::info;

use super::inflow::Inflow;
use super::links::Quorum;
use crate::config::{Address, Config};
use crate::machine::{Context, Dialog, Pending, StateMachine, Timer, Wire};
use crate::proto::replication::{Attach, Join, Lineage, Position};
use crate::proto::{Code, Error, InstanceUuid, Kind, Lsn, Result, Row, RowRef, Vclock, frame};
use crate::storage::progress::{Progress, Unit};
use crate::storage::schema::Membership;
use crate::storage::{Database, Dialect, Loader, Selection, Visibility};

/// A join has no heartbeats, and a master may pause between its stages.
pub const TIMEOUT: Duration = Duration::from_secs(60);
const READ_SIZE: usize = 256 << 10;

pub struct Joined {
    pub database: Database,
    /// The node's links must meet this, which depends on whether the peers may hold rows under its id.
    pub quorum: Quorum,
    /// This is the master's, from when the join began.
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

/// Takes the rows that have arrived. It breaks at the OK that ends the stage, with the position in that.
pub fn read_stage(
    input: &mut BytesMut,
    mut take: impl FnMut(RowRef) -> Result<()>,
) -> Result<ControlFlow<Vclock>, JoinFailure> {
    frame::visit_rows(input, |row| {
        if row.header.kind == Kind::OK {
            return Ok(ControlFlow::Break(Position::decode(&row.into())?.vclock));
        }
        match take(row) {
            Ok(()) => Ok(ControlFlow::Continue(())),
            Err(error) if error.code == Code::XLOG_GAP => Err(JoinFailure::Link(error)),
            Err(error) => Err(JoinFailure::Data(error)),
        }
    })
}

pub fn poll_stage(
    wire: &mut Wire,
    timer: &mut Timer,
    take: impl FnMut(RowRef) -> Result<()>,
) -> Poll<Result<Vclock, JoinFailure>> {
    if let ControlFlow::Break(position) = read_stage(&mut wire.input, take)? {
        wire.pause();
        return Poll::Ready(Ok(position));
    }
    wire.wait(READ_SIZE, TIMEOUT, timer)?;
    Poll::Pending
}

/// The first stage of a join, which is all of an anonymous replica's.
pub struct Tuples {
    start: Position,
    loader: Loader,
    count: u64,
    progress: Progress,
}

impl Tuples {
    /// `reply` is the master's first answer.
    pub fn begin(reply: &Row, address: &Address, selection: Selection) -> Result<Self> {
        let start = Position::decode(reply)?;
        info!(vclock = %start.vclock, "joining {address}");
        let progress = Progress::new("fetching the data", Unit::Rows, start.tuple_count);
        Ok(Self { start, loader: Loader::selecting(selection), count: 0, progress })
    }

    #[inline]
    pub fn add(&mut self, row: RowRef) -> Result<()> {
        self.count += 1;
        self.loader.add_row(row)
    }

    pub fn show_progress(&mut self) {
        self.progress.reach(self.count);
    }

    /// This builds the indexes, and so may take long.
    pub fn finish(self, instance: InstanceUuid) -> Result<Joined> {
        drop(self.progress);
        let mut database = self.loader.finish(instance, self.start.vclock)?;
        let lineage = self.start.lineage.unwrap_or_default();
        database.set_stamps(&lineage.stamps);
        database.forget_vote();
        Ok(Joined { database, quorum: Quorum::AnyPeer, lineage })
    }
}

/// The second stage: the rows that were written between the master's read view and the registration.
struct FinalRows {
    joined: Joined,
    /// The node is a member at this position.
    registered: Vclock,
    members_before: Membership,
    dialect: Dialect,
    inflow: Inflow,
}

impl FinalRows {
    fn add(&mut self, row: RowRef) -> Result<()> {
        let database = &mut self.joined.database;
        self.inflow.push(row)?;
        database.replicate(&self.inflow.take(), self.dialect.into())?;
        database.settle();
        database.apply_decision();
        Ok(())
    }

    fn finish(self, instance: InstanceUuid) -> Result<Joined> {
        let Self {
            joined: Joined { mut database, lineage, .. }, registered, members_before, ..
        } = self;
        if !database.vclock(Visibility::Latest).covers(&registered) {
            return Err(Error::gap(database.vclock(Visibility::Latest), &registered));
        }
        // The first snapshot cannot hold transactions that wait for a quorum.
        database.drop_unconfirmed();
        let unregistered =
            || Code::PROTOCOL.error("the master ended the join without registering this node");
        let own = database.own_id(Visibility::Latest).ok_or_else(unregistered)?;
        let has_rows = database.vclock(Visibility::Latest).get(own) > Lsn(0);
        let quorum = match members_before.members.get(&own) {
            Some(member) if member.uuid == instance => Quorum::Configured,
            // An id below another member's has been freed, even if none of its rows has come here.
            None if !has_rows && members_before.members.range(own..).next().is_none() => {
                Quorum::AnyPeer
            }
            _ => Quorum::Members,
        };
        Ok(Joined { database, quorum, lineage })
    }
}

#[derive(Default)]
enum Stage {
    #[default]
    LoggingIn,
    Requesting,
    Tuples(Box<Tuples>),
    /// The position is the one that ended the first stage.
    Building(Pending<Result<Joined>>, Box<Vclock>),
    FinalRows(Box<FinalRows>),
}

pub struct Fetch {
    pub address: Address,
    pub dialog: Dialog,
    request: Attach,
    selection: Selection,
    stage: Stage,
}

impl Fetch {
    pub fn new(
        address: &Address,
        instance: InstanceUuid,
        config: &Config,
        is_anonymous: bool,
    ) -> Self {
        let (request, selection) = match is_anonymous {
            true => {
                (Attach::Fetch(Join::by(instance, None)), Selection::of(&config.replication_spaces))
            }
            false => (
                Attach::Join(Join::by(instance, config.instance_name.clone())),
                Selection::default(),
            ),
        };
        let dialog = Dialog::dial(address, TIMEOUT);
        Self { address: address.clone(), dialog, request, selection, stage: Stage::LoggingIn }
    }

    pub fn poll<M: StateMachine>(
        &mut self,
        cx: &mut Context<M>,
    ) -> Poll<Result<Joined, JoinFailure>> {
        let (Self { address, dialog, request, selection, stage }, instance) =
            (self, cx.env.instance());
        loop {
            *stage = match stage {
                Stage::LoggingIn => {
                    ready!(dialog.poll_login(&mut cx.timer))?;
                    Stage::Requesting
                }
                Stage::Requesting => {
                    let reply =
                        ready!(dialog.poll_request(&mut cx.timer, |out| request.encode(out)))?;
                    Stage::Tuples(Tuples::begin(&reply, address, selection.clone())?.into())
                }
                Stage::Tuples(tuples) => {
                    let end = poll_stage(&mut dialog.wire, &mut cx.timer, |row| tuples.add(row));
                    tuples.show_progress();
                    let end = ready!(end)?;
                    let Stage::Tuples(tuples) = mem::take(stage) else { unreachable!() };
                    Stage::Building(cx.work(move |_| tuples.finish(instance)), end.into())
                }
                Stage::Building(built, registered) => {
                    let mut joined = ready!(built.poll()).map_err(JoinFailure::Data)?;
                    // The last rows must be put in order as on the master. The Store sets the limit later.
                    joined.database.set_version_rules(cx.config().version_rules(usize::MAX));
                    if request.is_anonymous() {
                        return Poll::Ready(Ok(joined));
                    }
                    Stage::FinalRows(Box::new(FinalRows {
                        registered: Vclock::clone(registered),
                        members_before: joined.database.membership(Visibility::Latest).clone(),
                        dialect: ready!(dialog.poll_greeting(&mut cx.timer))?.version.into(),
                        inflow: Inflow::default(),
                        joined,
                    }))
                }
                Stage::FinalRows(rows) => {
                    ready!(poll_stage(&mut dialog.wire, &mut cx.timer, |row| rows.add(row)))?;
                    let Stage::FinalRows(rows) = mem::take(stage) else { unreachable!() };
                    return Poll::Ready(Ok(rows.finish(instance)?));
                }
            }
        }
    }
}
