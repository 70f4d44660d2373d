//! Interactive transactions.
//!
//! A transaction runs on a private copy-on-write fork of the data, so it blocks nobody and nobody
//! sees it. To commit, its statements are run again on the real data, in one go. If each gives the
//! reply that it gave before, the client cannot tell that from having run them all at that moment,
//! which makes the transaction serializable. If one does not, that is a conflict.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::quality::RandomState;

use super::forks::{ForkCell, Share, TransactionMemory, lock};
use super::{Atomic, Before, Database, Observer, Schema, Visibility};
use crate::proto::reply::{Data, Reply};
use crate::proto::{
    After, Code, Dml, Error, ReplicaId, Result, Select, SpaceId, SyncId, Timestamp, UserId, Wait,
    Write,
};
use crate::storage::dml::Writer;
use crate::storage::schema::{Privileges, system};
use crate::storage::space::SpaceMap;
use crate::storage::tuple::Tuple;

/// What a fork takes outside itself before it is changed, and what a write adds in copied tree nodes.
const FORK_SIZE: usize = 2 << 10;
const WRITE_SIZE: usize = 1 << 10;
/// A commit runs in one go, so it may hold the node up only for this long, and a little for each statement.
const MAX_COMMIT_TIME: Duration = Duration::from_millis(500);
const TIME_PER_STATEMENT: Duration = Duration::from_micros(20);

pub struct Transaction {
    pool: TransactionMemory,
    limit: usize,
    /// The first statement makes this.
    fork: Option<Arc<ForkCell>>,
    /// It waits for a quorum, whichever spaces it writes.
    pub is_synchronous: bool,
    /// Its fork was made with the pending changes in it.
    pub has_seen_pending: bool,
}

/// All that a transaction holds.
pub(super) struct Fork {
    pub database: Box<Database>,
    /// The spaces as they were before its first statement.
    base: SpaceMap,
    base_schema: Schema,
    steps: Vec<Step>,
    pub share: Share,
    pub has_writes: bool,
    /// Its schema is no longer the real one's.
    has_changed_schema: bool,
    hasher: RandomState,
    savepoints: usize,
    pub observer: Option<Observer>,
}

/// A statement, and the hash of what it showed the client.
enum Step {
    Read {
        user: UserId,
        select: Select<'static>,
        seen: u64,
    },
    Write {
        writer: Writer,
        dml: Dml<'static>,
        seen: u64,
    },
    Savepoint,
    /// Goes back to the savepoint with this number.
    RollBack(usize),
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

fn aborted_for_memory() -> Error {
    Code::TRANSACTION_CONFLICT.error(
        "Transaction has been aborted by conflict: it was among the oldest when open transactions held too much memory; run it again and end it sooner, or raise memtx_memory",
    )
}

impl Transaction {
    /// `limit` is what all transactions in `pool` may hold together.
    pub fn new(pool: TransactionMemory, limit: usize) -> Self {
        Self { pool, limit, fork: None, is_synchronous: false, has_seen_pending: false }
    }

    /// Makes the fork if this is the first statement. `grow` counts it against the limit.
    fn prepare(
        &mut self,
        database: &Database,
        visibility: Visibility,
        grow: fn(&mut Share, usize) -> Result<()>,
    ) -> Result<&ForkCell> {
        let cell = match self.fork.take() {
            Some(cell) => cell,
            None => {
                let mut share = self.pool.share(self.limit);
                let size = FORK_SIZE + size_of::<Database>() + size_of::<Fork>();
                grow(&mut share, size + database.catalog.spaces.shard_size())?;
                self.has_seen_pending = visibility == Visibility::Latest;
                let database = Box::new(database.fork(visibility));
                self.pool.register(Fork {
                    base: database.catalog.spaces.clone(),
                    base_schema: database.schema.clone(),
                    database,
                    steps: Vec::new(),
                    share,
                    has_writes: false,
                    has_changed_schema: false,
                    hasher: RandomState::default(),
                    savepoints: 0,
                    observer: None,
                })
            }
        };
        Ok(self.fork.insert(cell))
    }

    /// Fails if its fork has been taken away, to free what that held.
    pub fn check_alive(&self) -> Result<()> {
        match &self.fork {
            Some(cell) if lock(cell).is_none() => Err(aborted_for_memory()),
            _ => Ok(()),
        }
    }

    /// Looks at the data as this transaction sees it, which before its first statement is `database`.
    pub fn look<T>(&self, database: &Database, look: impl FnOnce(&Database) -> T) -> T {
        let fork = self.fork.as_deref().map(lock);
        look(fork.as_deref().and_then(Option::as_ref).map_or(database, |fork| &fork.database))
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
        let mut fork = lock(self.prepare(database, visibility, Share::grow)?);
        fork.as_mut().ok_or_else(aborted_for_memory)?.select(database, user, select, reply)
    }

    /// Makes the statements that `work` gives to `atomic` a part of this transaction.
    pub fn enter<T>(
        &mut self,
        atomic: Atomic,
        visibility: Visibility,
        work: impl FnOnce(&mut Atomic) -> Result<T>,
    ) -> Result<T> {
        let mut fork = lock(self.prepare(atomic.database, visibility, Share::grow_for_write)?);
        work(&mut Atomic { fork: Some(fork.as_mut().ok_or_else(aborted_for_memory)?), ..atomic })
    }

    pub fn has_writes(&self) -> bool {
        self.fork.as_deref().is_some_and(|cell| lock(cell).as_ref().is_some_and(|it| it.has_writes))
    }

    /// On an error nothing of it has happened.
    pub fn commit(
        self,
        database: &mut Database,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        let Some(cell) = &self.fork else { return Ok(()) };
        let mut fork = lock(cell).take().ok_or_else(aborted_for_memory)?;
        // What a transaction without writes saw was true when its fork was made.
        if !fork.has_writes {
            if let Some(observer) = &mut fork.observer {
                observer.end(true);
            }
            return Ok(());
        }
        fork.commit(database, self.is_synchronous, origin, now)
    }
}

impl Fork {
    /// Gives a copy to go back to, and its number.
    pub fn save(&mut self) -> Result<(Box<Database>, usize)> {
        self.share.grow_for_write(size_of::<Step>() + size_of::<super::Savepoint>())?;
        self.steps.push(Step::Savepoint);
        self.savepoints += 1;
        Ok((self.database.fork(Visibility::Latest).into(), self.savepoints - 1))
    }

    pub fn restore(&mut self, copy: &Database, number: usize) {
        *self.database = copy.fork(Visibility::Latest);
        self.steps.push(Step::RollBack(number));
    }

    /// The value comes from the real sequence, or any two transactions that use it would conflict.
    pub fn complete<'a>(
        &mut self,
        database: &mut Database,
        dml: &Dml<'a>,
        user: UserId,
    ) -> Result<Option<Dml<'a>>> {
        if self.has_changed_schema { self.database.as_mut() } else { database }.complete(dml, user)
    }

    pub fn select(
        &mut self,
        database: &Database,
        user: UserId,
        select: &Select,
        reply: &mut Data,
    ) -> Result<()> {
        check_current_rights(database, user, Privileges::READ, select.space)?;
        let after = select.after.as_deref();
        let after = after.map_or(0, |(After::Position(bytes) | After::Tuple(bytes))| bytes.len());
        self.share.grow(size_of::<Step>() + select.key.len() + after)?;
        self.database.select(user, select, Visibility::Latest, reply)?;
        let seen = read_hash(reply, &self.hasher);
        self.steps.push(Step::Read { user, select: select.detached(), seen });
        Ok(())
    }

    /// Gives the old tuple and the new.
    pub fn write(
        &mut self,
        database: &mut Database,
        dml: &Dml,
        writer: Writer,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<(Option<Tuple>, Option<Tuple>)> {
        check_current_rights(database, writer.user, Privileges::WRITE, dml.space)?;
        self.database.check_order(dml, writer, || self.has_writes)?;
        let (dml, size) = dml.detached();
        self.share.grow_for_write(size_of::<Step>() + 2 * size + WRITE_SIZE)?;
        self.database.admit(&dml, writer.user, origin)?;
        let dml = self.complete(database, &dml, writer.user)?.unwrap_or(dml);
        let fork = &mut *self.database;
        let written = fork.write(&dml, writer, origin, now);
        let seen = write_hash(written.as_ref().map(|answer| fork.tuple(*answer)), &self.hasher);
        let written = written.map(|answer| fork.tuples(answer));
        let written = written.map(|(old, new)| (old.cloned(), new.cloned()));
        // A short update of a long tuple makes another long one, and the commit holds all of them at once.
        if matches!(dml.write, Write::Update { .. } | Write::Upsert { .. }) {
            self.share.grow_for_write(fork.displaced_size()).inspect_err(|_| fork.roll_back())?;
        }
        fork.settle();
        if !written.as_ref().is_err_and(is_refusal) {
            self.has_writes = true;
            self.has_changed_schema |= system::contains(dml.space);
            self.steps.push(Step::Write { writer, dml, seen });
        }
        written
    }

    /// The statements name spaces and users by id, and must not be run again on the next holders of those.
    fn has_lost_its_ids(&self, database: &Database) -> bool {
        let (then, now) = (&self.base_schema, &database.schema);
        if then.version == now.version && Arc::ptr_eq(&then.registry, &now.registry) {
            return false;
        }
        let is_replaced = |step: &Step| {
            let (user, space) = match step {
                Step::Read { user, select, .. } => (*user, select.space),
                Step::Write { writer, dml, .. } => (writer.user, dml.space),
                Step::Savepoint | Step::RollBack(_) => return false,
            };
            let spaces = self.base.get(space).zip(database.catalog.find(space));
            self.database.is_dropped_in(database, user)
                || spaces.is_some_and(|(then, now)| {
                    // A statement has passed the constraints that its space had then.
                    !then.has_become(now) || then.def.constraints != now.def.constraints
                })
        };
        // A definition may hold any id.
        self.has_changed_schema || self.steps.iter().any(is_replaced)
    }

    /// A read of a space that nobody else has written would give what it gave before. The fork goes
    /// here, since each change to the real data would copy the nodes that the two share.
    fn into_steps_to_repeat(mut self, database: &Database) -> (Vec<Step>, RandomState) {
        let has_same_rights = !self.has_changed_schema
            && Arc::ptr_eq(&self.database.schema.registry, &database.schema.registry);
        let is_untouched =
            |id| !system::contains(id) && self.base.shares(&database.catalog.spaces, id);
        self.steps.retain(|step| match step {
            Step::Read { select, .. } => !(has_same_rights && is_untouched(select.space)),
            Step::Write { .. } | Step::Savepoint | Step::RollBack(_) => true,
        });
        (self.steps, self.hasher)
    }

    fn commit(
        mut self,
        database: &mut Database,
        is_synchronous: bool,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        if self.has_lost_its_ids(database) {
            return Err(Code::TRANSACTION_CONFLICT.error(
                "Transaction has been aborted by conflict: the schema has changed; run it again",
            ));
        }
        let (observer, mut savepoints) = (self.observer.take(), Vec::new());
        let (steps, hasher) = self.into_steps_to_repeat(database);
        let time_limit = MAX_COMMIT_TIME + TIME_PER_STATEMENT * steps.len() as u32;
        let mut deadline = Instant::now() + time_limit;
        let least = match is_synchronous {
            true => database.limbo.admit_own(origin.clone()?, true)?,
            false => Wait::Nothing,
        };
        let (vclock, start) = (database.journal.vclock.clone(), database.journal.len());
        let before = Before { changes: database.pending.count(), schema: database.schema.clone() };
        let repeated = database.atomically(&before.schema, |database| {
            steps.iter().enumerate().try_for_each(|(position, step)| {
                if position > 0 && Instant::now() >= deadline {
                    return Err(Code::TRANSACTION_CONFLICT.error(format!(
                        "Transaction has been aborted by conflict: checking its statements against the current data took over {time_limit:.1?}; read less in it, or split it"
                    )));
                }
                let is_same = match step {
                    Step::Savepoint => {
                        savepoints.push(database.savepoint());
                        true
                    }
                    Step::RollBack(number) => {
                        database.roll_back_to(&savepoints[*number]);
                        true
                    }
                    Step::Read { user, select, seen } => {
                        read_again(database, *user, select, &hasher) == Some(*seen)
                    }
                    Step::Write { writer, dml, seen } => {
                        // An index build takes its time however the transaction is split.
                        let build = system::contains(dml.space).then(Instant::now);
                        let written = database.write_within(dml, *writer, origin, now);
                        deadline += build.map(|started| started.elapsed()).unwrap_or_default();
                        match written.as_ref().map(|(answer, _)| database.tuple(*answer)) {
                            Err(error) if is_refusal(error) => return Err(error.clone()),
                            written => write_hash(written, &hasher) == *seen,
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
            Ok(()) => {
                database.observer = observer;
                database.bundle_from(start, least, before)
            }
            Err(_) => {
                database.journal.vclock = vclock;
                database.rewind_versions();
            }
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

fn write_hash(written: Result<Option<&Tuple>, &Error>, hasher: &RandomState) -> u64 {
    hasher.hash_one(written.map(|tuple| tuple.map(Tuple::bytes)).map_err(|error| error.code.0))
}
