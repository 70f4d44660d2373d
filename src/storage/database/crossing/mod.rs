//! Applying a peer's write in its place among the writes that its author had not seen.
//!
//! The row is logged as its effect here, with the author's request beside it if the two differ. So recovery, change
//! streams and Tarantool get the right data from this log by running it, and a lycosa node gets what it needs to
//! place the write among its own.

mod objects;
mod replays;
mod truncation;

use super::conflict::{Conflict, ConflictKind, Incident, OnConflict, Override, Resolution};
use super::remember::{Key, Stamped, Subject};
use super::{Arrival, Database};
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::{
    Code, Dml, Error, Header, Result, RowMeta, RowRole, SpaceId, Statement, Vclock, Write,
    has_room_for_effects,
};
use crate::storage::Author;
use crate::storage::dml::Record;
use crate::storage::schema::system;
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::{Dialect, OnFailure, Program};
use crate::storage::versions::{Place, Rank, Side};

pub(super) struct PeerRow<'a> {
    pub header: &'a Header,
    /// This is the author's request.
    pub dml: &'a Dml<'a>,
    pub stamped: Stamped,
    pub dialect: Dialect,
    pub on_conflict: OnConflict<'a>,
    /// The later writes to its key may run again at the end of its batch, instead of now.
    may_defer: bool,
    /// Its sender had it before the link began.
    is_backlog: bool,
}

/// What a row has done here.
#[derive(Default)]
pub(super) struct Outcome {
    pub record: Record,
    pub also: Vec<Dml<'static>>,
    /// This is `Write` if it has run in its turn.
    pub role: RowRole,
}

impl Outcome {
    pub fn imposed(record: Record) -> Self {
        Self { record, role: RowRole::Imposed, ..Self::default() }
    }

    fn late(record: Record) -> Self {
        Self { record, role: RowRole::Late, ..Self::default() }
    }

    fn of_writes(mut writes: Vec<Dml<'static>>) -> Self {
        match writes.len() {
            1 => Self::late(Record::Instead(writes.remove(0).write.into())),
            _ => Self { also: writes, ..Self::late(Record::Nop) },
        }
    }
}

/// A NOP has no body, so a row that must carry metadata and change nothing deletes a key that is never there.
pub(super) fn carrier() -> Dml<'static> {
    Dml::delete(system::SCHEMA, encoded(|out| out.array(1).str("")))
}

/// Any client of a Tarantool can put metadata into a row, and must gain no right by that.
fn trusted_meta<'a>(statement: &Statement<'a>, effect: &Dml, arrival: &Arrival) -> RowMeta<'a> {
    let mut meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
    if arrival.dialect.author == Author::Tarantool {
        let is_covered = |original: &Dml| {
            effect.space == system::SCHEMA
                || effect.space == original.space && !system::contains(effect.space)
        };
        meta.original = meta.original.filter(is_covered);
        if arrival.sender.is_some_and(|sender| sender.id == statement.row.header.origin) {
            meta = RowMeta::default();
        }
    }
    // This node works out the effects for itself.
    meta.also.clear();
    meta
}

impl Database {
    /// Applies one row of a peer, and logs it under `header`.
    #[inline]
    pub(super) fn replicate_write(
        &mut self,
        header: Header,
        (statement, effect): (&Statement, &Dml),
        arrival: &Arrival,
        may_defer: bool,
    ) -> Result<()> {
        let mut meta = match statement.meta {
            Some(_) => trusted_meta(statement, effect, arrival),
            None => RowMeta::default(),
        };
        if let Some(context) = meta.context.as_ref().filter(|_| arrival.sender.is_some()) {
            self.check_own_rows(&context.seen)?;
        }
        let stamped = self.stamp_logged(&header, &meta);
        let original = meta.original.take();
        let (dml, dialect) =
            original.as_ref().map_or((effect, arrival.dialect), |it| (it, Dialect::OURS));
        let on_conflict = arrival.on_conflict;
        let may_defer = may_defer && !system::contains(dml.space);
        let is_backlog = arrival.offered.is_some_and(|it| stamped.version.is_within(it));
        let row =
            PeerRow { header: &header, dml, stamped, dialect, on_conflict, may_defer, is_backlog };
        let at = self.pending.count();
        let outcome = match meta.role {
            _ if self.is_left_out(dml.space) => Outcome::imposed(Record::Nop),
            RowRole::Fixup => self.take_fixup(&row),
            _ if !self.is_versioned() => self.run_in_turn(&row)?,
            RowRole::Withdrawal => self.take_withdrawal(&row)?,
            _ if self.versions.has_stale || self.versions.may_cross(stamped.author()) => {
                self.merge(&row)?
            }
            _ => self.run_in_turn(&row)?,
        };
        let (recorded, body) = (self.recorded_for(dml.space, at), statement.row.body);
        let header = header.recording(recorded);
        let is_verbatim = match outcome {
            Outcome { record: Record::Request, role: RowRole::Write, also }
                if statement.meta.is_none() && also.is_empty() && has_room_for_effects(body) =>
            {
                self.journal.add_replicated(header, body, dml.space, Record::Request);
                true
            }
            mut outcome => {
                let header = if original.is_some() { header.restored() } else { header };
                // A Tarantool might run the original otherwise.
                if matches!(outcome.record, Record::Request)
                    && let Some(Write::Update { .. } | Write::Upsert { .. }) =
                        original.as_ref().map(|it| &it.write)
                    && let Some(key) = self.key_of(dml)
                {
                    let value = self.value_of(dml.space, &key.bytes);
                    let effect = Dml::set(dml.space, &key.bytes, value.as_ref().map(Tuple::bytes));
                    outcome.record = Record::Instead(effect.write.into());
                }
                let is_verbatim = matches!(outcome.record, Record::Request);
                self.log_outcome(header, (dml, stamped.is_ordered), meta, outcome);
                is_verbatim
            }
        };
        self.attach_effects(recorded, (dml, is_verbatim), at);
        Ok(())
    }

    /// A peer sends this node's lost rows only as far as it had them when the link began. A row that has seen later
    /// ones must wait for a new link.
    fn check_own_rows(&self, seen: &Vclock) -> Result<()> {
        let held = &self.journal.vclock;
        match self.schema.registry.own_id.filter(|own| seen.get(*own) > held.get(*own)) {
            Some(own) => Err(Error::hole(held, own, seen.get(own).next())),
            None => Ok(()),
        }
    }

    fn log_outcome(
        &mut self,
        header: Header,
        (dml, is_ordered): (&Dml, bool),
        mut meta: RowMeta,
        Outcome { record, also, role }: Outcome,
    ) {
        let is_authors = matches!(record, Record::Request);
        meta.role = match (meta.role, role) {
            (_, RowRole::Imposed) => RowRole::Imposed,
            (RowRole::Write | RowRole::Late, _) if !is_ordered && !is_authors => RowRole::Imposed,
            (RowRole::Write | RowRole::Late, role) => role,
            (role, _) => role,
        };
        if meta.role == RowRole::Imposed && !is_authors && meta.context.is_none() && also.is_empty()
        {
            return self.journal.add_replicated(header.rewritten(), &[], dml.space, record);
        }
        self.owe_fixups_for(&also);
        let (header, effect) = match record {
            Record::Request => (header, dml.clone()),
            Record::Instead(write) => (header.rewritten(), Dml { space: dml.space, write: *write }),
            Record::Nop => (header.rewritten(), carrier()),
        };
        let has_original = !is_authors && !matches!(meta.role, RowRole::Imposed | RowRole::Fixup);
        let original = has_original.then(|| dml.clone());
        self.journal.add_effect(header, &effect, &RowMeta { original, also, ..meta });
    }

    /// Runs a write after all that are here.
    #[inline]
    fn run_in_turn(&mut self, row: &PeerRow) -> Result<Outcome> {
        let at = self.pending.count();
        match self.execute_logged(row.dml, row.dialect, true) {
            Ok(record) => {
                if self.is_versioned() {
                    self.remember_from(at, row.stamped, row.dml);
                }
                Ok(Outcome { record, ..Outcome::default() })
            }
            Err(error) => self.run_refused(row, error),
        }
    }

    #[cold]
    fn run_refused(&mut self, row: &PeerRow, error: Error) -> Result<Outcome> {
        if error.code != Code::TUPLE_FOUND {
            return Err(error);
        }
        if let Some(outcome) = self.settle_duplicate(row, &row.dml.write, error.clone())? {
            return Ok(outcome);
        }
        let key = self.key_of(row.dml).ok_or(error)?;
        let local = self.value_of(row.dml.space, &key.bytes);
        self.reorder(row, &key, local.as_ref())
    }

    fn merge(&mut self, row: &PeerRow) -> Result<Outcome> {
        let seen = self.versions.seen_by(row.stamped.author());
        let (newcomer, subject) = (self.newcomer(row.stamped, &seen), Subject::of(row.dml));
        let space = if let Subject::Space(space, _) = subject { space } else { row.dml.space };
        let is_definition = system::contains(row.dml.space);
        if self.versions.is_dropped_for(newcomer, space, &self.catalog)
            || is_definition && self.is_of_dropped_object(row.stamped, row.dml, &seen)
        {
            let key = self.key_of(row.dml).map(|key| Tuple::new(&key.bytes));
            let reason = Some("what it is about has been dropped".into());
            let lost = Override { key, reason, ..self.override_by(row, space, Side::Remote) };
            self.incidents.push(Incident::Overridden(lost));
            return Ok(Outcome::late(Record::Nop));
        }
        if is_definition && newcomer.is_ordered {
            self.check_drop(row.dml)?;
            self.forget_changes_of_dropped(row.dml);
        }
        let is_too_late = self.versions.is_too_late(newcomer);
        self.doubts.note_lateness(is_too_late, newcomer.is_ordered);
        // No write is run again under another format or key, so those that have crossed one may have had other effects.
        self.doubts.is_broad |= matches!(row.dml.space, system::SPACE | system::INDEX);
        match (subject, self.key_of(row.dml)) {
            (Subject::Space(space, op), _) => self.merge_emptying(row, newcomer, space, op),
            (Subject::Key, Some(key)) => {
                let place = self.versions.place(newcomer, key.id, row.dml, &self.catalog);
                self.merge_key(row, &key, place, is_too_late && newcomer.is_ordered)
            }
            _ => self.run_in_turn(row),
        }
    }

    fn merge_key(
        &mut self,
        row: &PeerRow,
        key: &Key,
        place: Place,
        is_too_late: bool,
    ) -> Result<Outcome> {
        let (space, write) = (row.dml.space, &row.dml.write);
        // Whoever gets the later write last is right, and the author of this one looks after the others.
        if place.rank != Rank::Moot || place.crossed.unordered {
            self.follow_up(space, &key.bytes, place.crossed);
        }
        if place.rank == Rank::Last && !place.crossed.any && !is_too_late {
            return match self.run_in_turn(row) {
                // The write that has made the row differ from the author's may be dropped, or be of another key.
                Err(error) if error.code != Code::TUPLE_FOUND && is_refusal(&error, row) => {
                    self.reorder(row, key, self.value_of(space, &key.bytes).as_ref())
                }
                outcome => outcome,
            };
        }
        let local = self.value_of(space, &key.bytes);
        let finds_no_row = matches!(write, Write::Update { .. }) && local.is_none();
        let loser =
            place.loser.or((finds_no_row && place.follows_replacement).then_some(Side::Remote));
        let lost = match loser.filter(|side| *side == Side::Remote || !place.crossed.unordered) {
            Some(loser) => self.loss(row, key, local.as_ref(), loser),
            // Only of a Tarantool's backlog is it known that it had not seen the writes here.
            None if local.is_some() && (is_too_late || loser.is_some() && row.is_backlog) => {
                let lost = self.loss(row, key, local.as_ref(), loser.unwrap_or(Side::Local));
                lost.map(|lost| Override { is_guess: true, ..lost })
            }
            None => None,
        };
        if let Some(lost) = lost.as_ref().filter(|lost| !lost.is_guess)
            && let Some((conflict, resolution)) = self.consult(row, lost)
        {
            return self.impose(row, conflict, resolution, stopped_by_resolver(lost));
        }
        let first_refusal = self.incidents.len();
        let outcome = self.place_write(row, key, Place { loser, ..place }, local.as_ref())?;
        if let Some(lost) = lost.filter(|_| outcome.role != RowRole::Imposed) {
            // A write that loses in two ways is one conflict.
            let is_own =
                |it: &mut Incident| lost.loser == Side::Remote && it.is_loss_of(row.header);
            self.incidents.extract_if(first_refusal.., is_own).for_each(drop);
            let stored = self.value_of(space, &key.bytes);
            self.incidents.push(Incident::Overridden(Override { stored, ..lost }));
        }
        Ok(outcome)
    }

    /// Describes what `loser` loses, unless the two writes have the same result, or the newcomer is an expiry.
    fn loss(
        &self,
        row: &PeerRow,
        key: &Key,
        local: Option<&Tuple>,
        loser: Side,
    ) -> Option<Override> {
        let Dml { space, write } = row.dml;
        if matches!(write, Write::DeleteIf { .. }) {
            return None;
        }
        let remote = self.catalog.find(*space).and_then(|it| preview(it, write, local));
        let is_lost_update = matches!(write, Write::Update { .. }) && local.is_none();
        let is_news =
            is_lost_update || local.map(Tuple::bytes) != remote.as_ref().map(Tuple::bytes);
        let (key, local) = (is_news.then(|| Tuple::new(&key.bytes))?, local.cloned());
        Some(Override { key: Some(key), local, remote, ..self.override_by(row, *space, loser) })
    }

    fn place_write(
        &mut self,
        row: &PeerRow,
        key: &Key,
        place: Place,
        local: Option<&Tuple>,
    ) -> Result<Outcome> {
        let (dml, at) = (row.dml, self.pending.count());
        let defers = place.rank == Rank::Far && row.may_defer && self.may_defer(dml, place, local);
        let is_tried = place.rank == Rank::Last
            || defers && place.loser != Some(Side::Remote) && !place.was_free;
        let tried = match (place.rank, &dml.write) {
            (Rank::Moot, _) => {
                return self.follow_sequence(dml).map(|()| Outcome::late(Record::Nop));
            }
            _ if is_tried => Some(self.execute_logged(dml, row.dialect, true)),
            (_, Write::Insert { tuple }) if !place.is_replaced && !place.was_free => {
                self.catalog.space(dml.space)?.check_vacant(&Tuple::new(tuple)).err().map(Err)
            }
            _ => None,
        };
        let record = match tried {
            Some(Ok(record)) if place.rank == Rank::Last => {
                self.remember_from(at, row.stamped, dml);
                return Ok(Outcome { record, ..Outcome::default() });
            }
            Some(Ok(record)) => record,
            Some(Err(error)) if error.code == Code::TUPLE_FOUND => {
                match self.settle_duplicate(row, &dml.write, error)? {
                    Some(outcome) => return Ok(outcome),
                    None => Record::Nop,
                }
            }
            Some(Err(error)) if !is_refusal(&error, row) => return Err(error),
            Some(Err(_)) | None => Record::Nop,
        };
        if !defers {
            return self.reorder(row, key, local);
        }
        self.follow_sequence(dml)?;
        self.insert_stale(row.stamped, dml, key, local);
        self.versions.has_stale = true;
        Ok(Outcome::late(record))
    }

    /// The replay at the end of a batch cannot stop the link, so it must meet no unique key by surprise.
    fn may_defer(&self, dml: &Dml, place: Place, local: Option<&Tuple>) -> bool {
        let Some(space) = self.catalog.find(dml.space) else { return false };
        let unique = || space.unique_secondaries().flat_map(|index| &index.def.parts);
        let spares_keys = |operations| {
            Program::parse(operations, &space.format)
                .is_ok_and(|program| !unique().any(|part| program.may_change(part.field)))
        };
        let has_same_keys = |tuple| {
            let field = |tuple, number: u32| msgpack::items(tuple).nth(number as usize);
            local.is_some_and(|it| {
                unique().all(|part| field(it.bytes(), part.field) == field(tuple, part.field))
            })
        };
        match &dml.write {
            _ if self.versions.rules().resolves || !space.has_unique_secondary() => true,
            _ if place.is_replaced => true,
            // A function may make its key of any field.
            _ if space.has_unique_function() => false,
            Write::Update { operations, .. } => spares_keys(operations),
            Write::Upsert { tuple, operations } => has_same_keys(tuple) && spares_keys(operations),
            Write::Replace { tuple } => has_same_keys(tuple),
            _ => false,
        }
    }

    fn take_withdrawal(&mut self, row: &PeerRow) -> Result<Outcome> {
        let (space, seen) = (row.dml.space, self.versions.seen_by(row.stamped.author()));
        let key = self.key_of(row.dml);
        let contested =
            key.filter(|key| self.versions.withdraw(space, key.id, &seen, &self.catalog));
        let Some(key) = contested else {
            let record = self.execute_logged(row.dml, row.dialect, true)?;
            return Ok(Outcome { record, ..Outcome::default() });
        };
        self.owe_fixup(space, &key.bytes);
        let current = self.catalog.space(space)?;
        let replayed = self.versions.replay(Some(key.id), current, current);
        self.carry_out(space, replayed).map(Outcome::of_writes)
    }

    /// Asks the resolver about a write that is to be overridden. Returns `None` if it has no objection.
    fn consult(&self, row: &PeerRow, lost: &Override) -> Option<(Conflict, Resolution)> {
        let resolver = row.on_conflict.resolver.filter(|_| !system::contains(lost.space))?;
        let (kind, local, remote) = match (&lost.local, &lost.remote) {
            (Some(local), Some(remote)) => (ConflictKind::Overwrite, local, remote),
            (Some(local), None) => (ConflictKind::RemoteDelete, local, local),
            (None, Some(remote)) => (ConflictKind::LocalDelete, remote, remote),
            (None, None) => return None,
        };
        let space = self.catalog.find(lost.space)?;
        let index = space.indexes().first().map(|it| it.def.name.clone()).unwrap_or_default();
        let conflict =
            Conflict::new(kind, space, index, [local.clone(), remote.clone()], row.header);
        let resolution = resolver(&conflict);
        (!matches!(resolution, Resolution::Default)).then_some((conflict, resolution))
    }

    fn override_by(&self, row: &PeerRow, space: SpaceId, loser: Side) -> Override {
        let name = self.catalog.find(space).map(|it| it.def.name.clone()).unwrap_or_default();
        let request = (row.dml.space == space).then(|| row.dml.detached().0.write);
        Override::new((space, name), row.stamped.version, loser, request)
    }
}

/// Whether a write may have failed for what a crossing one has done to its row. The link then goes on.
fn is_refusal(error: &Error, PeerRow { dml, stamped, .. }: &PeerRow) -> bool {
    matches!(dml.write, Write::Update { .. } | Write::Upsert { .. })
        && stamped.is_ordered
        && !system::contains(dml.space)
        && !error.code.is_beyond_lycosa()
}

/// Gives what `write` would make of a key that holds `local`.
fn preview(space: &Space, write: &Write, local: Option<&Tuple>) -> Option<Tuple> {
    let (operations, on_failure, local) = match (write, local) {
        (Write::Insert { tuple } | Write::Replace { tuple }, _)
        | (Write::Upsert { tuple, .. }, None) => return Some(Tuple::new(tuple)),
        (Write::Update { operations, .. }, Some(local)) => (operations, OnFailure::Fail, local),
        (Write::Upsert { operations, .. }, Some(local)) => (operations, OnFailure::Skip, local),
        _ => return None,
    };
    let program = Program::parse(operations, &space.format).ok();
    let rules = (on_failure, Dialect::OURS);
    let updated = program.and_then(|it| it.run(local.bytes(), &space.format, rules, false).ok());
    Some(updated.map_or_else(|| local.clone(), |updated| Tuple::new(&updated.tuple)))
}

fn stopped_by_resolver(lost: &Override) -> Error {
    Code::TUPLE_FOUND.error(format!(
        "Two masters have changed one row of space \"{}\", and the resolver has stopped the link",
        lost.name
    ))
}
