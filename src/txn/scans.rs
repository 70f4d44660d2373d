//! Long reads, which a worker answers from a copy of the committed data while the Store serves others.
//!
//! The connection's later requests wait meanwhile, so it sees the same order as without a worker.

use super::data::Data;
use super::effect::Executed;
use super::input::Caller;
use super::requests::put_routed_results;
use crate::proto::reply::{self, Reply};
use crate::proto::vshard::Served;
use crate::proto::{Result, Select, UserId, msgpack};
use crate::storage::{Database, Effort, Filter, Lease, Visibility};

/// Further scans wait for one of these to end.
const MAX_RUNNING: usize = 4;

#[derive(Default)]
pub struct Scans {
    /// The executor has just suspended this read.
    pub wanted: Option<Box<LongRead>>,
    pub running: usize,
}

pub struct LongRead {
    pub user: UserId,
    pub select: Select<'static>,
    /// A router's read has this, and its reply starts with the buckets that it is of.
    pub filtered: Option<(Served, Filter)>,
}

impl LongRead {
    pub fn run(
        &self,
        database: &mut Database,
        effort: Effort,
        out: &mut reply::Data,
    ) -> Result<()> {
        let Some((served, filter)) = &self.filtered else {
            return database.select_within(
                effort,
                self.user,
                &self.select,
                Visibility::Committed,
                out,
            );
        };
        out.push(&msgpack::serialize(served));
        database.select_where(effort, self.user, (&self.select, filter), out)
    }
}

pub struct Scan {
    copy: Database,
    /// The old data in the copy counts as a checkpoint's does.
    _lease: Lease,
    read: Box<LongRead>,
    reply: Reply,
    is_routed: bool,
}

impl Scan {
    /// Adds the reply to those of the batch that ends in this read.
    pub fn run(mut self, executed: &mut Executed) {
        let mut read =
            |out: &mut reply::Data| self.read.run(&mut self.copy, Effort::UNLIMITED, out);
        self.reply.data(&mut executed.replies, |out| match self.is_routed {
            true => put_routed_results(out, |out| Ok(read(out)?)),
            false => read(out),
        });
        executed.answered += 1;
    }
}

impl Data {
    /// The copy could not show the connection its own pending writes, so a scan waits for those too.
    pub(super) fn may_scan(&self, caller: &Caller) -> bool {
        self.must_read_in_place()
            || self.scans.running < MAX_RUNNING
                && (self.database.has_unconfirmed() || !self.commits.is_pending(caller.last_held))
    }

    /// A copy would add to the old data that writers wait for, and a wait for a hung log would have no end.
    pub(super) fn must_read_in_place(&self) -> bool {
        self.memory.is_under_pressure() || self.raft.is_log_stalled
    }

    pub(super) fn begin_scan(
        &mut self,
        read: Box<LongRead>,
        reply: Reply,
        is_routed: bool,
    ) -> Box<Scan> {
        self.scans.running += 1;
        let (copy, _lease) = (self.database.fork(Visibility::Committed), self.database.lease());
        Box::new(Scan { copy, _lease, read, reply, is_routed })
    }
}
