//! Interactive transactions.
//!
//! A transaction runs on a private copy-on-write fork of the data, so it blocks nobody and nobody
//! sees it. To commit, its statements are run again on the real data, in one go. If each gives the
//! reply that it gave before, the client cannot tell that from having run them all at that moment,
//! which makes the transaction serializable. If one does not, that is a conflict.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::quality::RandomState;

use super::{Before, Database, Visibility};
use crate::proto::reply::{Data, Reply};
use crate::proto::{
    After, Code, Dml, Error, ReplicaId, Result, Select, SpaceId, SyncId, Timestamp, UserId, Wait,
};
use crate::storage::dml::Writer;
use crate::storage::schema::{Privileges, system};
use crate::storage::tuple::Tuple;

/// What a fork takes before it is changed, and what a write adds to it in copied tree nodes.
const FORK_SIZE: usize = 16 << 10;
const WRITE_SIZE: usize = 1 << 10;

/// The memory of all open transactions of one node.
#[derive(Default, Clone)]
pub struct TransactionMemory(Arc<AtomicUsize>);

/// One transaction's part of it, which is given back when the transaction ends.
struct Share {
    pool: TransactionMemory,
    size: usize,
    /// For the whole pool.
    limit: usize,
}

impl Share {
    fn grow(&mut self, size: usize) -> Result<()> {
        let add = |used: usize| Some(used + size).filter(|used| *used <= self.limit);
        self.pool.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(|_| {
            Code::MEMORY_ISSUE.error(format!(
                "Open transactions would hold over {} bytes; commit sooner, or raise memtx_memory",
                self.limit
            ))
        })?;
        self.size += size;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.0.fetch_sub(self.size, Ordering::Relaxed);
    }
}

pub struct Transaction {
    /// Made by the first statement.
    fork: Option<Box<Database>>,
    steps: Vec<Step>,
    share: Share,
    /// The fork's schema is no longer the real one's.
    has_changed_schema: bool,
    /// It waits for a quorum, whichever spaces it writes.
    pub is_synchronous: bool,
    /// Its fork was made with the pending changes in it.
    pub has_seen_pending: bool,
    hasher: RandomState,
}

/// A statement, and the hash of what it showed the client.
enum Step {
    Read { user: UserId, select: Select<'static>, seen: u64 },
    Write { writer: Writer, dml: Dml<'static>, seen: u64 },
}

/// A refusal that depends on rights and limits, not on the data, and so shows nothing of it.
fn is_refusal(error: &Error) -> bool {
    matches!(
        error.code,
        Code::READONLY
            | Code::ACCESS_DENIED
            | Code::MEMORY_ISSUE
            | Code::SYNC_QUEUE_UNCLAIMED
            | Code::SYNC_QUEUE_FOREIGN
            | Code::UNCOMMITTED_FOREIGN_SYNC_TXNS
    )
}

impl Transaction {
    /// `limit` is what all transactions in `pool` may hold together.
    pub fn new(pool: TransactionMemory, limit: usize) -> Self {
        Self {
            fork: None,
            steps: Vec::new(),
            share: Share { pool, size: 0, limit },
            has_changed_schema: false,
            is_synchronous: false,
            has_seen_pending: false,
            hasher: RandomState::default(),
        }
    }

    /// Counts `size` against the limit, and makes the fork if this is the first statement.
    fn prepare(
        &mut self,
        database: &Database,
        visibility: Visibility,
        size: usize,
    ) -> Result<&mut Database> {
        self.share
            .grow(size + size_of::<Step>() + if self.fork.is_none() { FORK_SIZE } else { 0 })?;
        self.has_seen_pending |= self.fork.is_none() && visibility == Visibility::Latest;
        Ok(self.fork.get_or_insert_with(|| Box::new(database.fork(visibility))))
    }

    /// The data as this transaction sees it, once it has run a statement.
    pub fn fork(&self) -> Option<&Database> {
        self.fork.as_deref()
    }

    /// `visibility` says what a first statement starts from.
    pub fn select(
        &mut self,
        database: &Database,
        visibility: Visibility,
        user: UserId,
        select: &Select,
        reply: &mut Data,
    ) -> Result<()> {
        check_current_rights(database, user, Privileges::READ, select.space)?;

        let fork = self.prepare(
            database,
            visibility,
            select.key.len()
                + select
                    .after
                    .as_deref()
                    .map_or(0, |(After::Position(bytes) | After::Tuple(bytes))| bytes.len()),
        )?;
        fork.select(user, select, Visibility::Latest, reply)?;
        let seen = read_hash(reply, &self.hasher);
        self.steps.push(Step::Read { user, select: select.detached(), seen });
        Ok(())
    }

    pub fn write(
        &mut self,
        database: &mut Database,
        visibility: Visibility,
        dml: &Dml,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<Option<Tuple>> {
        check_current_rights(database, writer.user, Privileges::WRITE, dml.space)?;
        if let Some(fork) = &self.fork {
            fork.check_order(dml, || self.has_writes())?;
        }
        let ((dml, size), has_changed_schema) = (dml.detached(), self.has_changed_schema);
        let fork = self.prepare(database, visibility, 2 * size + WRITE_SIZE)?;
        fork.admit(&dml, writer.user, origin)?;
        // The value comes from the real sequence, or any two transactions that use it would conflict.
        let completed = if has_changed_schema {
            fork.complete(&dml, writer.user)?
        } else {
            database.complete(&dml, writer.user)?
        };
        let dml = completed.unwrap_or(dml);
        let written =
            fork.write(&dml, writer, origin, now).map(|answer| fork.tuple(answer).cloned());
        fork.settle();
        if !written.as_ref().is_err_and(is_refusal) {
            self.has_changed_schema |= system::contains(dml.space);
            self.steps.push(Step::Write { writer, dml, seen: write_hash(&written, &self.hasher) });
        }
        written
    }

    pub fn has_writes(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Write { .. }))
    }

    /// On an error nothing of it has happened.
    pub fn commit(
        self,
        database: &mut Database,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        // What a transaction without writes saw was true when its fork was made.
        if !self.has_writes() {
            return Ok(());
        }
        let Self { steps, hasher, fork, is_synchronous, .. } = self;
        // While the fork lives, each change below would copy the nodes that it touches.
        drop(fork);
        let least = match is_synchronous {
            true => database.ledger.admit_own(origin.clone()?, true)?,
            false => Wait::Nothing,
        };
        let (vclock, start) = (database.journal.vclock.clone(), database.journal.len());
        let before = Before { changes: database.pending.count(), schema: database.schema.clone() };
        let repeated = database.atomically(&before.schema, |database| {
            steps.iter().try_for_each(|step| {
                let is_same = match step {
                    Step::Read { user, select, seen } => {
                        read_again(database, *user, select, &hasher) == Some(*seen)
                    }
                    Step::Write { writer, dml, seen } => {
                        match database
                            .write_within(dml, *writer, origin, now)
                            .map(|(answer, _)| database.tuple(answer).cloned())
                        {
                            Err(error) if is_refusal(&error) => return Err(error),
                            written => write_hash(&written, &hasher) == *seen,
                        }
                    }
                };
                if is_same {
                    Ok(())
                } else {
                    Err(Code::TRANSACTION_CONFLICT
                        .error("Transaction has been aborted by conflict"))
                }
            })
        });
        match repeated {
            Ok(()) => database.bundle_from(start, least, before),
            Err(_) => database.journal.vclock = vclock,
        }
        repeated
    }
}

/// The fork has the grants of when it was made, and a revoked right must be gone at once.
fn check_current_rights(
    database: &Database,
    user: UserId,
    needed: Privileges,
    space: SpaceId,
) -> Result<()> {
    let access = database.access(Visibility::Latest);
    database
        .catalog
        .find(space)
        .map_or(Ok(()), |space| access.check_space(user, needed, &space.def))
}

/// The hash of what `select` gives now, or `None` if it fails.
fn read_again(
    database: &mut Database,
    user: UserId,
    select: &Select,
    hasher: &RandomState,
) -> Option<u64> {
    let mut hash = None;
    Reply { sync: SyncId(0), schema_version: 0 }.data(&mut Vec::new(), |reply| {
        database.select(user, select, Visibility::Latest, reply)?;
        hash = Some(read_hash(reply, hasher));
        Ok(())
    });
    hash
}

fn read_hash(reply: &Data, hasher: &RandomState) -> u64 {
    hasher.hash_one((reply.values(), &reply.position))
}

fn write_hash(written: &Result<Option<Tuple>>, hasher: &RandomState) -> u64 {
    hasher.hash_one(
        written
            .as_ref()
            .map(|tuple| tuple.as_ref().map(Tuple::bytes))
            .map_err(|error| error.code.0),
    )
}
