//! Filling in what a request leaves to the database: sequence values and field defaults.
//!
//! The log holds the filled tuple. A sequence takes no row of its own for a value that it hands
//! out: it moves on wherever such a tuple is applied.

use super::Database;
use crate::proto::msgpack::{self, Encode, Reader, Token};
use crate::proto::{Code, Dml, Result, SequenceId, UserId, Write};
use crate::storage::path::{self, Step};
use crate::storage::pending::Change;
use crate::storage::schema::{Binding, Privileges, Scope, Sequence, integer, system};
use crate::storage::space::Space;
use crate::storage::tree::Direction;
use crate::storage::tuple::Tuple;

/// How many taken keys in a row a sequence passes over, where it cannot jump past them all.
const MAX_TAKEN: usize = 10_000;

/// The next value with which `fill` gives a tuple whose key is free. A sequence may be behind the keys
/// if it was added to a space that had tuples, or has been reset.
fn next_free(
    space: &Space,
    (sequence, binding): (&Sequence, &Binding),
    (next, last): (impl Fn(Option<i64>) -> Result<i64>, Option<i64>),
    fill: impl Fn(i64) -> Vec<u8>,
) -> Result<i64> {
    let (is_taken, mut value) = (|value| space.find_like(&fill(value)).is_some(), next(last)?);
    if !is_taken(value) && (last.is_some() || !binding.is_generated) {
        return Ok(value);
    }
    let primary = space.primary()?;
    let path = primary.def.parts[0].full_path();
    let ends = [Direction::Forward, Direction::Backward].into_iter().filter_map(|direction| {
        let (_, tuple) = primary
            .entries
            .walk(direction, None, |_, _| direction == Direction::Backward)
            .next()?;
        integer(path::follow(&path, Reader::new(tuple.bytes()))?.peek().ok()?).ok()
    });
    for end in ends.filter(|_| binding.path.is_empty() || binding.path == path) {
        if end == value || sequence.is_ahead(end, Some(value)) {
            value = next(Some(end)).unwrap_or(value);
        }
    }
    for _ in 0..MAX_TAKEN {
        if !is_taken(value) {
            return Ok(value);
        }
        value = next(Some(value))?;
    }
    Err(Code::TUPLE_FOUND.error(format!(
        "Duplicate key exists in space '{}' for the next {MAX_TAKEN} values of its sequence; set that in _sequence_data",
        space.def.name
    )))
}

impl Database {
    /// A client's request with its tuple filled in, if anything was missing. A value that is taken
    /// from a sequence is spent even if the write then fails.
    pub(super) fn complete<'a>(&mut self, dml: &Dml<'a>, user: UserId) -> Result<Option<Dml<'a>>> {
        let Some(tuple) = dml.write.offered_tuple() else { return Ok(None) };
        let with_defaults = self.catalog.space(dml.space)?.format.with_defaults(tuple);
        let tuple = with_defaults.as_deref().unwrap_or(tuple);
        if let Some(tuple) = self.run_sequence(dml, tuple, Some(user))? {
            // Even a REPLACE needs this, since the key may be taken before a transaction commits, or on another master.
            return Ok(Some(Dml {
                space: dml.space,
                write: Write::Insert { tuple: tuple.into() },
            }));
        }
        Ok(with_defaults.map(|tuple| Dml { space: dml.space, write: dml.write.with_tuple(tuple) }))
    }

    /// Gives the last value of a sequence and the one after it. The caller logs that it has taken that.
    pub fn sequence_values(
        &self,
        id: SequenceId,
        user: UserId,
    ) -> Result<(Option<i64>, Result<i64>)> {
        let (registry, last) = (&self.schema.registry, self.catalog.sequence_value(id));
        let sequence = registry.sequence(id)?;
        registry.access.check(user, Privileges::WRITE, sequence.into())?;
        Ok((last, self.next_value(sequence, self.id_among_masters(), last)))
    }

    /// Moves the space's sequence past the value in a logged tuple.
    pub(super) fn follow_sequence(&mut self, dml: &Dml) -> Result<()> {
        let (Write::Insert { tuple } | Write::Replace { tuple }) = &dml.write else {
            return Ok(());
        };
        self.run_sequence(dml, tuple, None).map(drop)
    }

    /// Returns `tuple` with the next value in place of its nil, if `user` asks for that.
    fn run_sequence(
        &mut self,
        dml: &Dml,
        tuple: &[u8],
        user: Option<UserId>,
    ) -> Result<Option<Vec<u8>>> {
        let registry = &self.schema.registry;
        let Some(binding) =
            registry.binding(dml.space).filter(|_| !matches!(dml.write, Write::Upsert { .. }))
        else {
            return Ok(None);
        };
        let sequence = registry.sequence(binding.sequence)?;
        if let Some(user) = user.filter(|_| !binding.is_generated) {
            registry.access.check(user, Privileges::WRITE, sequence.into())?;
        }
        let by_primary_key =
            || Some(self.catalog.find(dml.space)?.primary().ok()?.def.parts[0].full_path());
        let old_style: Option<Vec<Step>> = binding.path.is_empty().then(by_primary_key).flatten();
        let Some(field) =
            path::follow(old_style.as_ref().unwrap_or(&binding.path), Reader::new(tuple))
        else {
            return Ok(None);
        };

        let (id, last) = (sequence.id, self.catalog.sequence_value(sequence.id));
        if field.peek()? == Token::Nil && user.is_some() {
            let at = tuple.len() - field.rest().len();
            let fill = |value: i64| -> Vec<u8> {
                msgpack::encoded(|out| out.raw(&tuple[..at]).int(value).raw(&tuple[at + 1..]))
            };
            let space = self.catalog.space(dml.space)?;
            let master = self.id_among_masters().filter(|_| space.def.scope == Scope::Replicated);
            let next = |last| self.next_value(sequence, master, last);
            let value = next_free(space, (sequence, binding), (next, last), fill)?;
            self.set_sequence(id, Some(value));
            return Ok(Some(fill(value)));
        }
        if let Some(value) =
            integer(field.peek()?).ok().filter(|value| sequence.is_ahead(*value, last))
        {
            self.set_sequence(id, Some(value));
        }
        Ok(None)
    }

    /// Follows a statement on `_sequence_data` that has been carried out.
    pub(super) fn mirror_sequence_data(&mut self, dml: &Dml, new: Option<&Tuple>) {
        let first =
            |tuple: &[u8]| Reader::new(msgpack::items(tuple).next()?).uint().ok().map(SequenceId);
        let (id, value) = match (dml.space, &dml.write, new) {
            (system::SEQUENCE_DATA, _, Some(new)) => {
                (first(new.bytes()), integer(new.field(1)).ok())
            }
            // This resets it even if it finds no tuple, as after values that only inserts produced.
            (system::SEQUENCE_DATA, Write::Delete { key, .. }, None) => (first(key), None),
            _ => return,
        };
        if let Some(id) = id {
            self.set_sequence(id, value);
        }
    }

    pub(super) fn set_sequence(&mut self, id: SequenceId, value: Option<i64>) {
        let before = self.catalog.set_sequence_value(id, value);
        self.pending.push(Change::Sequence { id, before, after: value });
    }
}
