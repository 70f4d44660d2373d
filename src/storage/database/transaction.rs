//! Interactive transactions.
//!
//! A transaction runs on a private copy-on-write fork of the data, so it blocks nobody and nobody
//! sees it. To commit, its statements are run again on the real data, in one go. If each gives the
//! reply that it gave before, the client cannot tell that from having run them all at that moment,
//! which makes the transaction serializable. If one does not, that is a conflict.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::{Database, Visibility};
use crate::proto::reply::{Data, Reply};
use crate::proto::{Code, Dml, Error, ReplicaId, Result, Select, SyncId, Timestamp, UserId};
use crate::storage::dml::Writer;
use crate::storage::schema::system;
use crate::storage::tuple::Tuple;

/// The most bytes of requests that one transaction may hold.
const MAX_SIZE: usize = 256 << 20;

#[derive(Default)]
pub struct Transaction {
    /// Made by the first statement.
    fork: Option<Box<Database>>,
    steps: Vec<Step>,
    size: usize,
    /// The fork's schema is no longer the real one's.
    has_changed_schema: bool,
    hasher: RandomState,
}

/// A statement, and the hash of what it showed the client.
enum Step {
    Read { user: UserId, select: Select, seen: u64 },
    Write { writer: Writer, dml: Dml, seen: u64 },
}

/// A refusal that depends on rights and limits, not on the data, and so shows nothing of it.
fn is_refusal(error: &Error) -> bool {
    matches!(error.code, Code::READONLY | Code::ACCESS_DENIED | Code::MEMORY_ISSUE)
}

impl Transaction {
    /// Counts `size` against the limit, and makes the fork ready for a statement.
    fn prepare(
        &mut self,
        database: &Database,
        visibility: Visibility,
        size: usize,
    ) -> Result<&mut Database> {
        let size = self.size + size + size_of::<Step>();
        if size > MAX_SIZE {
            return Err(Code::MEMORY_ISSUE.error(format!(
                "The transaction is over the limit of {MAX_SIZE} bytes; commit it and begin another"
            )));
        }
        self.size = size;
        let fork = self.fork.get_or_insert_with(|| Box::new(database.fork(visibility)));
        if !self.has_changed_schema {
            // So that a revoked right is gone at once.
            fork.schema.registry = database.schema(visibility).registry.clone();
        }
        Ok(fork)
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
        let hasher = self.hasher.clone();
        let fork = self.prepare(database, visibility, select.key.len())?;
        let seen = read_hash(fork, user, select, &hasher);
        fork.select(user, select, Visibility::Latest, reply)
            .inspect(|()| self.steps.push(Step::Read { user, select: select.detached(), seen }))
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
        let ((dml, size), has_changed_schema) = (dml.detached(), self.has_changed_schema);
        let fork = self.prepare(database, visibility, size)?;
        fork.admit(&dml, writer.user, origin)?;
        // The value comes from the real sequence, or any two transactions that use it would conflict.
        let completed = if has_changed_schema {
            fork.complete(&dml, writer.user)?
        } else {
            database.complete(&dml, writer.user)?
        };
        let dml = completed.unwrap_or(dml);
        let written = fork.write(&dml, writer, origin, now);
        fork.settle();
        if !written.as_ref().is_err_and(is_refusal) {
            self.has_changed_schema |= system::contains(dml.space);
            self.steps.push(Step::Write { writer, dml, seen: write_hash(&written, &self.hasher) });
        }
        written
    }

    /// On an error nothing of it has happened.
    pub fn commit(
        self,
        database: &mut Database,
        origin: &Result<ReplicaId>,
        now: Timestamp,
    ) -> Result<()> {
        let Self { steps, hasher, fork, .. } = self;
        // While the fork lives, each change below would copy the nodes that it touches.
        drop(fork);
        // What a transaction without writes saw was true when its fork was made.
        if steps.iter().all(|step| matches!(step, Step::Read { .. })) {
            return Ok(());
        }
        let (vclock, start) = (database.journal.vclock.clone(), database.journal.rows.len());
        let repeated = database.atomically(|database| {
            steps.iter().try_for_each(|step| {
                let is_same = match step {
                    Step::Read { user, select, seen } => {
                        read_hash(database, *user, select, &hasher) == *seen
                    }
                    Step::Write { writer, dml, seen } => {
                        match database.write(dml, *writer, origin, now) {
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
            Ok(()) => database.journal.bundle_from(start),
            Err(_) => database.journal.vclock = vclock,
        }
        repeated
    }
}

fn read_hash(database: &mut Database, user: UserId, select: &Select, hasher: &RandomState) -> u64 {
    let mut reply = Vec::new();
    Reply { sync: SyncId(0), schema_version: 0 }
        .data(&mut reply, |data| database.select(user, select, Visibility::Latest, data));
    hasher.hash_one(reply)
}

fn write_hash(written: &Result<Option<Tuple>>, hasher: &RandomState) -> u64 {
    hasher.hash_one(
        written
            .as_ref()
            .map(|tuple| tuple.as_ref().map(Tuple::bytes))
            .map_err(|error| error.code.0),
    )
}
