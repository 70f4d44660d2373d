//! Applying rows that some node has logged already: a peer's, or this node's own at recovery.

use std::ops::Bound;

use super::{Before, Database, OnConflict, Schema, Visibility};
use crate::proto::{
    Code, Dml, Error, ForkPoint, Header, InstanceUuid, Kind, Lsn, ReplicaId, Result, RowMeta, Rows,
    SpaceId, Stamp, Statement, Vclock, Wait, Write, msgpack,
};
use crate::storage::Author;
use crate::storage::dml::{Record, Source};
use crate::storage::limbo::{Admission, wait_of};
use crate::storage::schema::system;
use crate::storage::update::Dialect;
use crate::storage::{Direction, Span, WARM_BATCH};

/// How a peer's rows have come, and are to be taken.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub dialect: Dialect,
    pub on_conflict: OnConflict<'a>,
    /// The peer's position when it began to send, if that is known.
    pub offered: Option<&'a Vclock>,
    pub sender: Option<Sender>,
}

/// The peer that sends rows, with the id that it takes for its own.
#[derive(Debug, Clone, Copy)]
pub struct Sender {
    pub id: ReplicaId,
    pub uuid: InstanceUuid,
}

impl From<Dialect> for Arrival<'_> {
    fn from(dialect: Dialect) -> Self {
        Self { dialect, on_conflict: OnConflict::default(), offered: None, sender: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// It has stopped at [`MAX_ROWS_AT_ONCE`](super::MAX_ROWS_AT_ONCE), or at a decision that undoes something. Give the same rows again, in the
    /// second case after [`Database::apply_decision`].
    Paused,
}

/// Statements that are applied in order, with the cache warmed a little ahead of them.
struct Lookahead<'a> {
    cold: &'a [Statement<'a>],
    /// How many have been warmed and not yet applied.
    warm: usize,
}

impl Lookahead<'_> {
    /// Moves past one statement, which is about to be applied.
    #[inline]
    fn step(&mut self, database: &Database) {
        if self.warm == 0 {
            let run;
            (run, self.cold) = self.cold.split_at(WARM_BATCH.min(self.cold.len()));
            let is_new =
                |Header { origin, lsn, .. }: &Header| *lsn > database.journal.vclock.get(*origin);
            let fresh = run.iter().filter(|statement| is_new(statement.row.header));
            database.warm(None, fresh.filter_map(Statement::write).map(Into::into));
            self.warm = WARM_BATCH;
        }
        self.warm -= 1;
    }
}

pub(super) fn transactions<'a>(
    statements: &'a [Statement<'a>],
) -> impl Iterator<Item = &'a [Statement<'a>]> {
    statements.split_inclusive(|statement| statement.row.header.ends_transaction())
}

/// Whether it changes neither a definition nor the synchronous queue.
#[inline]
fn is_plain(transaction: &[Statement]) -> bool {
    transaction.iter().all(|statement| match statement.write() {
        Some(dml) => {
            let original = statement.meta.and_then(|meta| RowMeta::decode(meta).original);
            !system::contains(original.as_ref().unwrap_or(dml).space)
        }
        None => statement.row.header.kind == Kind::NOP,
    } && statement.row.header.wait() == Wait::Nothing)
}

/// A decision is a transaction by itself, and a vote is never sent as a row.
#[inline]
fn check_stands_alone(transaction: &[Statement]) -> Result<()> {
    let is_misplaced = |statement: &Statement| {
        statement.row.header.kind == Kind::RAFT
            || transaction.len() > 1 && statement.decision().is_some()
    };
    match transaction.iter().any(is_misplaced) {
        true => Err(Code::PROTOCOL.error("The peer sent a vote or a CONFIRM as part of its data")),
        false => Ok(()),
    }
}

impl Database {
    /// Applies and logs what is new in a peer's transactions, up to the first that fails: of that
    /// one, nothing. The rows of each must have one origin and consecutive LSNs.
    pub fn replicate(&mut self, rows: &Rows, arrival: Arrival) -> Result<Progress> {
        let (statements, mut schema) = (rows.statements(), self.schema.clone());
        let mut lookahead = Lookahead { cold: &statements, warm: 0 };
        let (requester, start) = (self.builds.requester, self.journal.len());
        let mut progress = Ok(Progress::Done);
        for transaction in transactions(&statements) {
            self.builds.requester = requester;
            if self.limbo.is_undoing() || self.has_logged_much_since(start) {
                progress = Ok(Progress::Paused);
                break;
            }
            if self.versions.has_stale && !is_plain(transaction) {
                self.replay_deferred(start);
            }
            schema.follow(&self.schema);
            if let Err(error) = self.replicate_one(transaction, &schema, &mut lookahead, &arrival) {
                progress = Err(error);
                break;
            }
        }
        self.replay_deferred(start);
        progress
    }

    #[inline]
    fn replicate_one(
        &mut self,
        transaction: &[Statement],
        schema: &Schema,
        lookahead: &mut Lookahead,
        arrival @ &Arrival { dialect, offered, sender, .. }: &Arrival,
    ) -> Result<()> {
        let Some(closing) = transaction.last().map(|statement| statement.row.header) else {
            return Ok(());
        };
        let held = self.journal.vclock.get(closing.origin);
        let (known, fresh) = transaction
            .split_at(transaction.partition_point(|statement| statement.row.header.lsn <= held));
        known.iter().for_each(|_| lookahead.step(self));
        // Another link has brought these. This one's next row must not follow a different last one.
        if let Some(last) = known.last().filter(|last| last.row.header.lsn == held) {
            self.journal.stamps.check(&Stamp::of(last.row))?;
        }
        let Some(first) = fresh.first().map(|statement| statement.row.header.lsn) else {
            return Ok(());
        };
        if let Some(sender) = sender.filter(|sender| sender.id == closing.origin)
            && !schema.registry.membership.has(sender.id, sender.uuid)
        {
            self.check_stranger(sender, offered)?;
        }
        self.check_sequel(closing.origin, first)?;
        let (closing, decision) =
            (&closing.waiting_for(self.wait_of(fresh, dialect)), fresh[0].decision());
        // NOPs that stand in for a synchronous transaction still get their decision.
        let has_writes = closing.wait() == Wait::Quorum
            || fresh.iter().any(|statement| statement.write().is_some());
        check_stands_alone(transaction)?;
        let admission = match &decision {
            Some(decision) => {
                let bound = offered.filter(|offered| offered.get(closing.origin) >= closing.lsn);
                self.limbo.admit_decision(decision, closing.origin, &self.journal.vclock, bound)?
            }
            None if has_writes => self.limbo.admit(closing.origin, closing.wait())?,
            None => Admission::Apply,
        };
        let (met, changes) = (self.incidents.len(), self.pending.count());
        let is_void = admission == Admission::Void;
        let closing = &if is_void { closing.waiting_for(Wait::Nothing) } else { *closing };
        let may_defer = is_plain(fresh);
        self.atomically(schema, |database| {
            for statement in fresh {
                lookahead.step(database);
                let mut header = *statement.row.header;
                header.place_in_transaction(first, closing.lsn, closing);
                let record = match &statement.dml {
                    _ if is_void => Record::Nop,
                    Ok(Some(dml)) => {
                        database.replicate_write(header, (statement, dml), arrival, may_defer)?;
                        continue;
                    }
                    Ok(None) => Record::Request,
                    Err(malformed) => return Err(malformed.clone()),
                };
                database.journal.add_replicated(header, statement.row.body, SpaceId(0), record);
            }
            Ok(())
        })
        .inspect_err(|_| {
            self.incidents.extract_if(met.., |incident| !incident.is_stop()).for_each(drop);
            self.rewind_versions();
        })?;
        if !self.stops.is_empty() {
            self.stops.remove(&closing.origin);
        }
        self.journal.vclock.set(closing.origin, closing.lsn);
        match decision {
            _ if is_void => {}
            Some(decision) => self.limbo.record(&decision, (closing.origin, closing.lsn)),
            None if has_writes => {
                self.enqueue((first, closing), |_| Before { changes, schema: schema.clone() })
            }
            None => {}
        }
        Ok(())
    }

    /// Whether the row `lsn` of `origin` can be the next.
    #[inline]
    fn check_sequel(&self, origin: ReplicaId, lsn: Lsn) -> Result<()> {
        if lsn != self.journal.vclock.get(origin).next() {
            return Err(Error::hole(&self.journal.vclock.replicated(), origin, lsn));
        }
        match self.resumed_at().filter(|_| self.own_id(Visibility::Latest) == Some(origin)) {
            Some(resumed) => Err(ForkPoint { origin, lsn: resumed }.into()),
            None => Ok(()),
        }
    }

    /// Whether this replica holds no tuples of the space.
    #[inline]
    pub(super) fn is_left_out(&self, space: SpaceId) -> bool {
        let selection = &self.catalog.selection;
        selection.is_partial() && self.catalog.find(space).is_some_and(|it| !selection.has(&it.def))
    }

    #[inline]
    pub(super) fn execute_logged(
        &mut self,
        dml: &Dml,
        dialect: Dialect,
        is_from_peer: bool,
    ) -> Result<Record> {
        if self.is_left_out(dml.space) {
            return Ok(Record::Nop);
        }
        self.follow_sequence(dml)?;
        if let Write::DeleteRange { begin, end } = &dml.write {
            return self.delete_range(dml.space, begin, end).map(|()| Record::Request);
        }
        let respelled = match dialect.author {
            Author::FirstLycosa => self.execute_respelled(dml, is_from_peer),
            Author::Tarantool if is_from_peer => self.check_spelling(dml).err().map(Err),
            _ => None,
        };
        respelled
            .unwrap_or_else(|| self.execute(dml, Source::Log(dialect)).map(|(_, record)| record))
    }

    #[cold]
    fn delete_range(&mut self, id: SpaceId, begin: &[u8], end: &[u8]) -> Result<()> {
        let space = self.catalog.space(id)?;
        let is_open = msgpack::items(end).next().is_none();
        let upper = if is_open { Bound::Unbounded } else { Bound::Excluded(end.to_vec()) };
        let span =
            Span { lower: Bound::Included(begin.to_vec()), upper, direction: Direction::Forward };
        let keys: Vec<_> =
            space.primary()?.within(&span)?.filter_map(|it| space.key_of(it)).collect();
        keys.into_iter().try_for_each(|key| {
            self.execute(&Dml::delete(id, key.into()), Source::Log(Dialect::OURS)).map(drop)
        })
    }

    #[inline]
    fn wait_of(&self, transaction: &[Statement], dialect: Dialect) -> Wait {
        wait_of(transaction, dialect, |id| {
            self.catalog.find(id).is_some_and(|space| space.def.is_synchronous)
        })
    }

    /// Applies transactions of this node's own log, less the rows that are applied already.
    /// `on_error` decides whether a row that fails ends the replay; its LSN counts as used either way.
    pub fn replay<E>(
        &mut self,
        statements: &[Statement],
        dialect: Dialect,
        mut on_error: impl FnMut(&Header, Error) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut lookahead, mut schema) =
            (Lookahead { cold: statements, warm: 0 }, self.schema.clone());
        for transaction in transactions(statements) {
            let (changes, wait) = (self.pending.count(), self.wait_of(transaction, dialect));
            schema.follow(&self.schema);
            let (mut has_writes, mut shared) = (false, None::<(Lsn, &Header)>);
            for statement in transaction {
                lookahead.step(self);
                let header @ &Header { origin, lsn, is_local, .. } = statement.row.header;
                if lsn <= self.journal.vclock.get(origin) {
                    continue;
                }
                self.journal.vclock.set(origin, lsn);
                if !is_local {
                    shared = Some((shared.map_or(lsn, |(first, _)| first), header));
                    has_writes |= statement.write().is_some();
                }
                if let Some(decision) = statement.decision() {
                    self.limbo.record(&decision, (origin, lsn));
                    self.undo_rejected();
                }
                self.vote = statement.vote().unwrap_or(self.vote);
                let applied = match &statement.dml {
                    Ok(Some(effect)) => self.recover_write(statement, effect, dialect),
                    other => other.as_ref().map(drop).map_err(Error::clone),
                };
                applied.or_else(|error| on_error(header, error))?;
            }
            if let Some((first, last)) = shared.filter(|_| has_writes || wait == Wait::Quorum) {
                // Only a node that had let the queued transactions stand can have logged this after them.
                if self.limbo.oldest().is_some_and(|entry| entry.origin != last.origin) {
                    self.limbo.confirm_all();
                }
                let before = |_: &Self| Before { changes, schema: schema.clone() };
                self.enqueue((first, &last.waiting_for(wait)), before);
            }
        }
        self.refresh_stale();
        Ok(())
    }

    /// Commits all that is decided and drops the rows, which are in a file already or will be in a snapshot.
    pub fn settle(&mut self) {
        if self.journal.len() > 0 {
            self.journal.take();
        }
        self.commit(self.mark());
    }

    /// Counts the LSNs up to `vclock` as used, though their rows are lost.
    pub fn skip_to(&mut self, vclock: &Vclock) {
        self.journal.vclock.merge(vclock);
    }
}
