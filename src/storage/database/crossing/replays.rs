//! Running the later writes of a key again, and giving the data their results.

use super::{Outcome, PeerRow};
use crate::proto::{Code, Dml, Lsn, Result, SpaceId, Write};
use crate::storage::database::Database;
use crate::storage::database::conflict::{Incident, Override};
use crate::storage::database::remember::Key;
use crate::storage::dml::Source;
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;
use crate::storage::versions::Replayed;

impl Database {
    /// Runs the write in its place, and the later ones again. Its key held `local` when it came.
    pub(super) fn reorder(
        &mut self,
        row: &PeerRow,
        key: &Key,
        local: Option<&Tuple>,
    ) -> Result<Outcome> {
        self.follow_sequence(row.dml)?;
        self.insert_stale(row.stamped, row.dml, key, local);
        let space = self.catalog.space(row.dml.space)?;
        let replayed = self.versions.replay(Some(key.id), space, space);
        let result = match &replayed.values[..] {
            [(_, Some(tuple))] => Some(Write::Replace { tuple: tuple.bytes().to_vec().into() }),
            _ => None,
        };
        match (self.carry_out(row.dml.space, replayed), result) {
            (Err(error), Some(result)) if error.code == Code::TUPLE_FOUND => {
                let mut before = self.journal.vclock.clone();
                before.set(row.header.origin, Lsn(row.header.lsn.0 - 1));
                self.versions.retract(&before, &self.catalog);
                self.settle_duplicate(row, &result, error.clone())?.ok_or(error)
            }
            (writes, _) => writes.map(Outcome::of_writes),
        }
    }

    /// Runs the writes again that the rows of this batch have left stale. The last row gets the further effects.
    #[inline]
    pub(in crate::storage::database) fn replay_deferred(&mut self, batch_start: usize) {
        if !self.versions.has_stale {
            return;
        }
        if self.journal.len() == batch_start {
            return self.refresh_stale();
        }
        self.versions.has_stale = false;
        let (end, mut also) = (self.pending.take_end(), Vec::new());
        let first_change = self.pending.count();
        for id in self.versions.stale_spaces(&self.catalog) {
            let Some(space) = self.catalog.find(id) else { continue };
            let (replayed, at) = (self.versions.replay(None, space, space), self.pending.count());
            self.replayed += replayed.len;
            match self.carry_out(id, replayed) {
                Ok(writes) => also.extend(writes),
                Err(_) => {
                    self.pending.undo(at, &mut self.catalog);
                    self.doubts.note_lateness(true, true);
                }
            }
        }
        end.into_iter().for_each(|end| self.pending.push(end));
        self.owe_fixups_for(&also);
        self.amend_last_write(batch_start, also, first_change);
    }

    /// Gives how many writes have run again at the ends of batches since the last call.
    pub fn take_replayed(&mut self) -> usize {
        std::mem::take(&mut self.replayed)
    }

    /// Gives the data the results of a replay. Returns the writes that that took.
    pub(super) fn carry_out(
        &mut self,
        space: SpaceId,
        mut replayed: Replayed,
    ) -> Result<Vec<Dml<'static>>> {
        let first_refusal = self.incidents.len();
        if !replayed.refusals.is_empty() {
            self.note_refusals(&self.catalog.space(space)?.clone(), &mut replayed);
        }
        let mut values = replayed.values;
        values.retain(|(key, value)| {
            self.value_of(space, key).as_ref().map(Tuple::bytes) != value.as_ref().map(Tuple::bytes)
        });
        values.sort_by_key(|(_, value)| value.is_some());
        let (is_alone, mut writes, mut blocked) = (values.len() == 1, Vec::new(), Vec::new());
        let mut write = |dml: Dml<'static>| {
            self.execute(&dml, Source::Log(Dialect::OURS)).map(|_| writes.push(dml))
        };
        let mut written = values.iter().try_for_each(|(key, value)| {
            let dml = Dml::set(space, key, value.as_ref().map(Tuple::bytes));
            match write(dml.clone()) {
                // Another row is yet to give the unique key up, and may want one of this row's.
                Err(error) if error.code == Code::TUPLE_FOUND && !is_alone => {
                    blocked.push(dml);
                    write(Dml::set(space, key, None))
                }
                written => written,
            }
        });
        written = written.and_then(|()| blocked.into_iter().try_for_each(write));
        written.inspect_err(|_| self.incidents.truncate(first_refusal)).map(|()| writes)
    }

    /// Moves the refusals into the journal. `before` has the rows as they were before the replay.
    pub(super) fn note_refusals(
        &mut self,
        before: &Space,
        Replayed { values, refusals, .. }: &mut Replayed,
    ) {
        let own = self.schema.registry.own_id;
        for refusal in refusals.drain(..) {
            // A replay gives its values in the order of their keys.
            let position = values.binary_search_by(|(key, _)| key.cmp(&refusal.key));
            let stored = position.ok().and_then(|position| values[position].1.clone());
            self.incidents.push(Incident::Overridden(Override::of(refusal, own, before, stored)));
        }
    }
}
