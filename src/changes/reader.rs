//! Turning committed changes, or a log's rows, into one stream's events.

use std::mem;
use std::time::{Duration, Instant, UNIX_EPOCH};

use itertools::Itertools;
use tracing::warn;

use super::form::{Form, Forms};
use super::history::Batch;
use super::schema_check::{Redefinition, SchemaCheck};
use super::withheld::{Transaction, Withheld};
use super::{Change, ChangeEvent, Commit, Operation};
use crate::proto::msgpack::Token;
use crate::proto::vshard::Mark;
use crate::proto::{
    self, Dml, Header, Lsn, Recorded, ReplicaId, RowMeta, RowRole, Rows, SpaceId, Statement,
    Timestamp, TupleEffect, Vclock, Wait,
};
use crate::storage::schema::system;
use crate::storage::{self, Author, Dialect, Selection, Shape, Shapes};
use crate::typed::{Error, ErrorKind, Position, Result, Tuple};

/// How often a position that has moved without any event is announced.
const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Reader {
    /// Everything up to here is in `events`, or has been taken.
    pub position: Position,
    /// An empty list means all spaces.
    wanted: Vec<String>,
    /// They follow the definitions that pass by.
    shapes: Shapes,
    schema_check: SchemaCheck,
    withheld: Withheld,
    forms: Forms,
    /// What the node holds.
    selection: Selection,
    /// This is set once the spaces are not what the consumer takes them for. No other source can mend that.
    doubt: Option<Error>,
    /// The consumer may have had some rows from another node, and so in another order.
    pub needs_fixups: bool,
    start: Vclock,
    /// What the current transaction is for.
    mark: Option<Box<Mark>>,
    /// A transaction with a mark is given even if it has no changes.
    pub gives_marks: bool,
    events: Vec<ChangeEvent>,
    /// The last position in an event that has been taken, and when.
    announced: Option<(Vclock, Instant)>,
}

impl Reader {
    /// `shapes` are of a moment that is no later than `known_at`.
    pub fn new(
        position: Position,
        wanted: Vec<String>,
        (shapes, known_at): (Shapes, Vclock),
        selection: Selection,
    ) -> Result<Self> {
        position.check_belongs_to(None)?;
        let schema_check = SchemaCheck::new(known_at);
        let reader = Self {
            withheld: Withheld::blind_up_to(position.vclock.clone()),
            forms: Forms::default(),
            needs_fixups: false,
            start: position.vclock.clone(),
            position,
            wanted,
            shapes,
            schema_check,
            selection,
            doubt: None,
            mark: None,
            gives_marks: false,
            events: Vec::new(),
            announced: None,
        };
        for name in &reader.wanted {
            let missing =
                || Error::new(ErrorKind::NoSuchSpace, format!("Space '{name}' does not exist"));
            if !reader.wants(reader.shapes.named(name).ok_or_else(missing)?) {
                let problem = format!(
                    "'{name}' is a system, local or temporary space, whose changes are not streamed"
                );
                return Err(Error::new(ErrorKind::Invalid, problem));
            }
        }
        Ok(reader)
    }

    pub fn wants(&self, shape: &Shape) -> bool {
        !system::contains(shape.id)
            && shape.is_replicated()
            && shape.def().map_or(!self.selection.is_partial(), |def| self.selection.has(def))
            && (self.wanted.is_empty() || self.wanted.iter().any(|name| name == shape.name()))
    }

    /// Whether only a log can give it its changes, if that leaves out the old rows of these spaces.
    pub fn needs_log(&self, opted_out: &[String]) -> bool {
        let is_wanted = |name: &String| self.wanted.is_empty() || self.wanted.contains(name);
        self.forms.has_requests() || opted_out.iter().any(is_wanted)
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Tells when [`take`](Self::take) will give the position, if nothing else happens.
    pub fn announcement_due(&self) -> Option<Instant> {
        let stale = self.announced.as_ref().filter(|(vclock, _)| *vclock != self.position.vclock);
        stale.map(|(_, since)| *since + ANNOUNCE_INTERVAL)
    }

    /// The events so far. The first call gives the position at which the stream starts.
    pub fn take(&mut self, now: Instant) -> Vec<ChangeEvent> {
        if !self.has_events()
            && (self.announced.is_none() || self.announcement_due().is_some_and(|due| due <= now))
        {
            self.events.push(ChangeEvent::Reached(self.position.clone()));
        }
        if let Some(position) = self.events.last().and_then(ChangeEvent::position) {
            self.announced = Some((position.vclock.clone(), now));
        }
        mem::take(&mut self.events)
    }

    /// One tuple of a snapshot, in which the definitions come first.
    pub fn read_content(&mut self, space: SpaceId, tuple: &[u8]) -> Result<Option<Change>> {
        let shape = self.shapes.get(space);
        if !system::contains(space) && !self.wants(&shape) {
            return Ok(None);
        }
        let change = Change::of_effect(shape, None, Some(storage::Tuple::new(tuple)));
        Ok(self.interpret(change, false)?.filter(|change| change.operation == Operation::Insert))
    }

    pub fn read_batch(&mut self, batch: &Batch) -> Result<()> {
        self.withheld = Withheld::default();
        (self.shapes, self.schema_check.known_at) = (batch.shapes.clone(), Vclock::default());
        for transaction in
            batch.changes.split_inclusive(|change| matches!(change, storage::Change::End { .. }))
        {
            let Some(&storage::Change::End { origin, lsn, time }) = transaction.last() else {
                break;
            };
            let (is_new, mut changes) = (lsn > self.position.vclock.get(origin), Vec::new());
            self.note_order(origin, lsn);
            for change in transaction {
                if let storage::Change::Fixup(dml) = change {
                    let shape = self.shapes.get(dml.space);
                    if is_new && self.needs_fixups && self.wants(&shape) {
                        changes.push(Change::of_fixup(shape, &dml.write)?);
                    }
                }
                let storage::Change::Tuple { space, old, new } = change else { continue };
                let shape = self.shapes.get(*space);
                // What has been given already still tells what the spaces are.
                let is_given = is_new && self.wants(&shape);
                if is_given {
                    self.choose_form(&shape, Recorded::Effects)?;
                }
                if is_given || system::contains(*space) {
                    changes.extend(
                        self.interpret(Change::of_effect(shape, old.clone(), new.clone()), is_new)?,
                    );
                }
            }
            if is_new {
                self.commit(changes, (origin, lsn), time, false);
            }
        }
        self.position.vclock.merge(&batch.end.replicated());
        Ok(())
    }

    fn note_order(&mut self, origin: ReplicaId, lsn: Lsn) {
        self.needs_fixups |= lsn <= self.start.get(origin) && self.position.vclock != self.start;
    }

    /// The next rows will be those after its position, though it may have been given later ones.
    pub fn rewind(&mut self) {
        self.withheld.clear();
    }

    /// Its source, whose log ends at `logged`, shows its readers the rows up to `shown`.
    pub fn learn_decided(&mut self, shown: &Vclock, logged: &Vclock) {
        self.withheld.learn(shown, logged);
    }

    /// Checks that nothing before `position` of a log has been passed over.
    pub fn arrive_at(&self, position: &Vclock) -> Result<()> {
        let mut reached = self.withheld.reach.clone();
        reached.merge(&self.position.vclock);
        if reached.covers(position) {
            return Ok(());
        }
        Err(self.gone(proto::Error::gap(&self.position.vclock, &position.replicated())))
    }

    pub fn gone(&self, reason: impl std::fmt::Display) -> Error {
        let problem = format!(
            "the changes after {} are gone ({reason}); start again from the content",
            self.position
        );
        Error::new(ErrorKind::PositionGone, problem)
    }

    /// `rows` are whole transactions.
    pub fn read_rows(&mut self, rows: &Rows, dialect: Dialect) -> Result<()> {
        self.doubt.clone().map_or(Ok(()), Err)?;
        let statements = rows.statements();
        let mut transactions =
            statements.split_inclusive(|statement| statement.row.header.ends_transaction());
        transactions.try_for_each(|transaction| self.read_logged(transaction, dialect))
    }

    fn read_logged(&mut self, transaction: &[Statement], dialect: Dialect) -> Result<()> {
        let shared =
            transaction.iter().filter(|statement| statement.row.header.origin != ReplicaId::LOCAL);
        let (Some(first), Some(last)) = (shared.clone().next(), shared.clone().next_back()) else {
            return Ok(());
        };
        let (first, last) = (first.row.header, last.row.header);
        let held = self.position.vclock.get(last.origin).max(self.withheld.reach.get(last.origin));
        self.note_order(last.origin, last.lsn);
        if last.lsn <= held {
            return Ok(());
        }
        if first.lsn > held.next() {
            return Err(self.gone(proto::Error::hole(
                &self.position.vclock,
                first.origin,
                first.lsn,
            )));
        }
        let wait = storage::limbo::wait_of(transaction, dialect, |id| {
            self.shapes.get(id).def().is_some_and(|def| def.is_synchronous)
        });
        if wait == Wait::Nothing && self.withheld.is_idle() {
            return self.give(transaction, last, dialect);
        }
        self.withheld
            .push(transaction, (*last, wait), &self.position.vclock)
            .map_err(|_| self.gone("it may lie amid transactions that a new leader has undone"))?;
        while let Some(Transaction { rows, last, is_undone, .. }) = self.withheld.pop() {
            self.give(&if is_undone { Vec::new() } else { rows.statements() }, &last, dialect)?;
        }
        match self.withheld.size > proto::MAX_TRANSACTION_SIZE {
            true => Err(Error::new(ErrorKind::Limit, "over 1 GiB of the log waits for a quorum")),
            false => Ok(()),
        }
    }

    fn give(&mut self, transaction: &[Statement], last: &Header, dialect: Dialect) -> Result<()> {
        let (mut changes, mut has_requests) = (Vec::new(), false);
        let was_all_requests = self.forms.is_all_requests();
        for statement in transaction {
            let dml = statement.dml.as_ref().map_err(Clone::clone)?.as_ref();
            if let Some(dml) = dml.filter(|_| !statement.row.header.is_local) {
                has_requests |= self.give_row((statement, dml), dialect, &mut changes)?;
            }
        }
        if self.forms.is_all_requests() && !was_all_requests && dialect.author != Author::Tarantool
        {
            warn!(
                "a change stream starts in xlogs that an earlier release wrote without old rows, so it gives \
                 requests until it is opened again"
            );
        }
        let time = last.timestamp.unwrap_or(UNIX_EPOCH.into());
        self.commit(changes, (last.origin, last.lsn), time, has_requests);
        Ok(())
    }

    /// Returns whether any of the row's changes to a user's space is a request.
    fn give_row(
        &mut self,
        (Statement { row, meta, .. }, dml): (&Statement, &Dml),
        dialect: Dialect,
        changes: &mut Vec<Change>,
    ) -> Result<bool> {
        // Tarantool passes a row's further effects on, but does not apply them.
        let meta = meta.filter(|_| dialect.author != Author::Tarantool);
        let RowMeta { role, also, .. } = meta.map(RowMeta::decode).unwrap_or_default();
        let (mut effects, mut has_requests) =
            (row.effects(dml).map_err(proto::Error::from)?, false);
        let listed: Vec<_> = effects.iter().map(|effect| effect.space).dedup().collect();
        for (position, dml) in [dml].into_iter().chain(&also).enumerate() {
            let shape = self.shapes.get(dml.space);
            if system::contains(dml.space) {
                let change = Change::of_request(shape, &dml.write, dialect)?;
                if dml.space == system::SPACE && self.schema_check.applies_to(row.header) {
                    self.check_schema_history(&change)?;
                }
                changes.extend(self.interpret(change, true)?);
                continue;
            } else if !self.wants(&shape) {
                continue;
            }
            let recorded = match row.header.recorded() {
                Recorded::Effects if !listed.contains(&dml.space) => Recorded::OptedOut,
                recorded => recorded,
            };
            match self.choose_form(&shape, recorded)? {
                Form::Requests => {
                    has_requests = true;
                    effects.retain(|effect| effect.space != dml.space);
                    changes.push(Change::of_request(shape, &dml.write, dialect)?);
                }
                Form::Effects if role == RowRole::Fixup && position == 0 && self.needs_fixups => {
                    changes.push(Change::of_fixup(shape, &dml.write)?)
                }
                Form::Effects => {}
            }
        }
        for TupleEffect { space, old, new } in effects {
            let shape = self.shapes.get(space);
            if (old.is_some() || new.is_some()) && self.wants(&shape) {
                let [old, new] = [old.as_deref(), new].map(|it| it.map(storage::Tuple::new));
                changes.push(Change::of_effect(shape, old, new));
            }
        }
        Ok(has_requests)
    }

    /// Another node's log may have the old rows that this one lacks, so the error casts no doubt.
    fn choose_form(&mut self, shape: &Shape, recorded: Recorded) -> Result<Form> {
        let cause = match recorded {
            Recorded::OptedOut => "the space is in this node's wal_without_old_rows",
            _ => "Tarantool or an earlier release wrote it, or its transaction is over 512 MiB",
        };
        self.forms.choose(shape.id, recorded).ok_or_else(|| {
            let name = shape.name();
            self.gone(format_args!(
                "the log has no old row for the next change to '{name}': {cause}"
            ))
        })
    }

    fn commit(
        &mut self,
        changes: Vec<Change>,
        (origin, lsn): (ReplicaId, Lsn),
        time: Timestamp,
        is_from_log: bool,
    ) {
        self.position.vclock.set(origin, lsn);
        let mark = self.mark.take();
        if !changes.is_empty() || self.gives_marks && mark.is_some() {
            let (position, origin, time) =
                (self.position.clone(), origin.get().into(), time.into());
            self.events.push(ChangeEvent::Commit(Commit {
                changes,
                position,
                origin,
                time,
                is_from_log,
                mark,
            }));
        }
    }

    /// Checks a change to `_space` that is older than the definitions.
    fn check_schema_history(&mut self, change: &Change) -> Result<()> {
        let Some(id) = change.number(0).map(SpaceId) else { return Ok(()) };
        let (before, is_filtered) = (self.shapes.get(id), !self.wanted.is_empty());
        let is_chosen = |name: &String| {
            change.new.as_ref().is_some_and(|new| new.0.field(2) == Token::Str(name.as_bytes()))
        };
        let is_drop = change.operation == Operation::Delete;
        let redefinition = Redefinition {
            id,
            is_creation: change.operation == Operation::Insert,
            may_end_name: is_drop
                || change.operation == Operation::Replace
                || change.updates_field(2, "name"),
            // With all spaces given, only an id that has gone to another space misleads.
            was_taken: before.def().is_some() && self.wants(&before) && (is_filtered || is_drop),
            is_chosen: self.wanted.iter().any(is_chosen),
        };
        match self.schema_check.casts_doubt(redefinition) {
            true => Err(self.give_up(format_args!("space {id} or one of its name was dropped or redefined since, and the log does not say which rows were whose"))),
            false => Ok(()),
        }
    }

    fn give_up(&mut self, reason: impl std::fmt::Display) -> Error {
        let error = self.gone(reason);
        self.doubt.insert(error).clone()
    }

    /// For a change to a system space, notes what it means for the space that it is about, and returns
    /// that if it is wanted. Any other is returned as it is.
    fn interpret(&mut self, change: Change, is_given: bool) -> Result<Option<Change>> {
        if !system::contains(change.shape.id) {
            return Ok(Some(change));
        }
        if change.shape.id == system::SCHEMA && is_given {
            let mark = change.new.as_ref().and_then(|row| Mark::decode(row.as_bytes()));
            self.mark = mark.map(Box::new).or(self.mark.take());
        }
        let Some(id) = change.number(0).map(SpaceId) else { return Ok(None) };
        let before = self.shapes.get(id);
        let operation = match (change.shape.id, change.operation) {
            (system::SPACE, Operation::Delete) => {
                self.shapes.set(id, None);
                return Ok(self.wants(&before).then(|| Change::of_space(before, Operation::Drop)));
            }
            (system::SPACE, operation) => {
                let old = before.def().map(|def| Tuple::stored(def.tuple.clone(), None));
                // A space that is known only as it became later may not fit an older request.
                let Ok(Some(new)) = change.apply(old.as_ref()) else { return Ok(None) };
                self.shapes.set(
                    id,
                    Some(before.defined_by(&new.0).unwrap_or_else(|_| Shape::unknown(id))),
                );
                if operation == Operation::Insert { Operation::Create } else { Operation::Alter }
            }
            (system::INDEX, Operation::Delete) if change.number(1) == Some(0) => {
                Operation::Truncate
            }
            (system::INDEX, _) if change.number(1) == Some(0) => {
                if let Some(new) = &change.new {
                    self.shapes.set(id, Some(before.keyed_by(&new.0)));
                }
                return Ok(None);
            }
            (system::TRUNCATE, operation) if operation != Operation::Delete => Operation::Truncate,
            _ => return Ok(None),
        };
        let after = self.shapes.get(id);
        let is_renamed = operation == Operation::Alter
            && (before.name() != after.name() || change.updates_field(2, "name"));
        let concerns = self.wants(&after) || operation == Operation::Alter && self.wants(&before);
        // Rows would come under the name, or leave it, without a change for any of them.
        if is_given && is_renamed && concerns && !self.wanted.is_empty() {
            return Err(self.give_up(format_args!("space {id} was renamed to '{}'", after.name())));
        }
        Ok(concerns.then(|| Change::of_space(after, operation)))
    }
}
