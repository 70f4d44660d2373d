//! Filling in what a request leaves to the database: sequence values and field defaults.
//!
//! The log holds the filled tuple. A sequence takes no row of its own for a value that it hands
//! out: it moves on wherever such a tuple is applied.

use super::Database;
use crate::proto::msgpack::{self, Encode, Encoded, Reader, Token};
use crate::proto::{Dml, Result, SequenceId, UserId, Write};
use crate::storage::path::{self, Step};
use crate::storage::pending::Change;
use crate::storage::schema::{Privileges, integer, system};
use crate::storage::tuple::Tuple;

impl Database {
    /// A client's request with its tuple filled in, if anything was missing. A value that is taken
    /// from a sequence is spent even if the write then fails.
    pub(super) fn complete<'a>(&mut self, dml: &Dml<'a>, user: UserId) -> Result<Option<Dml<'a>>> {
        let (Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. }) =
            &dml.write
        else {
            return Ok(None);
        };
        let with_defaults = self.catalog.space(dml.space)?.format.with_defaults(tuple);
        let tuple = with_defaults.as_deref().unwrap_or(tuple);
        let Some(tuple) =
            self.run_sequence(dml, tuple, Some(user))?.or(with_defaults).map(Encoded::Owned)
        else {
            return Ok(None);
        };
        let write = match &dml.write {
            Write::Upsert { operations, .. } => {
                Write::Upsert { tuple, operations: operations.clone() }
            }
            Write::Insert { .. } => Write::Insert { tuple },
            _ => Write::Replace { tuple },
        };
        Ok(Some(Dml { space: dml.space, write }))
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
            let (value, at) = (sequence.next(last)?, tuple.len() - field.rest().len());
            self.set_sequence(id, Some(value));
            return Ok(Some(msgpack::encoded(|out| {
                out.raw(&tuple[..at]).int(value).raw(&tuple[at + 1..])
            })));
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
        id.into_iter().for_each(|id| self.set_sequence(id, value));
    }

    pub(super) fn set_sequence(&mut self, id: SequenceId, value: Option<i64>) {
        let before = self.catalog.set_sequence_value(id, value);
        self.pending.push(Change::Sequence { id, before });
    }
}
