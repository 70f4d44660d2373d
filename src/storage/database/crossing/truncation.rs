//! A peer's truncation or drop, which meets every remembered write of its space.

use foldhash::HashSet;

use super::{Outcome, PeerRow, stopped_by_resolver};
use crate::proto::{Result, RowRole, SpaceId};
use crate::storage::database::Database;
use crate::storage::database::conflict::{Conflict, Incident, Override, Resolution};
use crate::storage::dml::Record;
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::versions::{KeyValue, Newcomer, Op, Replayed, Side};

impl Database {
    pub(super) fn merge_emptying(
        &mut self,
        row: &PeerRow,
        newcomer: Newcomer,
        space: SpaceId,
        op: Op,
    ) -> Result<Outcome> {
        let (before, at) = (self.catalog.find(space).cloned(), self.pending.count());
        let record = self.execute_logged(row.dml, row.dialect, true)?;
        let Some(before) = before else { return Ok(Outcome { record, ..Outcome::default() }) };
        let met = self.versions.empty(newcomer, row.stamped.label(space, op), &self.catalog);
        met.crossed.iter().for_each(|(key, crossed)| self.follow_up(space, key, *crossed));
        let mut replayed = self.versions.replay(None, &before, self.catalog.space(space)?);
        let kept = met.kept.into_iter().map(|key| (before.get(&key).cloned(), key));
        replayed.values.extend(kept.map(|(value, key)| (key, value)));
        for key in met.lost.into_iter().filter(|_| newcomer.is_ordered) {
            let Some(local) = before.get(&key).cloned() else { continue };
            let (key, local) = (Some(Tuple::new(&key)), Some(local));
            let lost = Override { key, local, ..self.override_by(row, space, Side::Local) };
            match self.consult(row, &lost).filter(|_| op == Op::Truncate) {
                Some((conflict, resolution)) => {
                    replayed.values.extend(self.spare(conflict, resolution, &lost)?)
                }
                None => self.incidents.push(Incident::Overridden(lost)),
            }
        }
        if newcomer.is_ordered && before.len() > 0 && self.versions.is_too_late(newcomer) {
            let lost = Override { is_guess: true, ..self.override_by(row, space, Side::Local) };
            self.incidents.push(Incident::Overridden(lost));
        }
        self.note_refusals(&before, &mut replayed);
        if let Some(gone) = self.few_rows_that_go(&before, &replayed).filter(|_| op == Op::Truncate)
        {
            self.pending.undo(at, &mut self.catalog);
            replayed.values.extend(gone);
            return Ok(Outcome {
                also: self.carry_out(space, replayed)?,
                ..Outcome::late(Record::Nop)
            });
        }
        Ok(Outcome { record, also: self.carry_out(space, replayed)?, role: RowRole::Write })
    }

    /// If most rows outlast a truncation, it is logged as the deletion of the others.
    fn few_rows_that_go(
        &self,
        before: &Space,
        Replayed { values, .. }: &Replayed,
    ) -> Option<Vec<KeyValue>> {
        if values.len() <= before.len() / 2 {
            return None;
        }
        let staying = HashSet::from_iter(values.iter().filter_map(|(key, _)| before.identify(key)));
        let keys = before.tuples().filter_map(|tuple| before.key_of(tuple));
        let gone = keys.filter(|key| before.identify(key).is_some_and(|id| !staying.contains(&id)));
        let gone = Vec::from_iter(gone.map(|key| (key.into(), None)));
        // A Tarantool learns of further effects only from a master's fixups.
        let changes_nothing = || {
            gone.is_empty()
                && values.iter().all(|(key, value)| {
                    before.get(key).map(Tuple::bytes) == value.as_ref().map(Tuple::bytes)
                })
        };
        (self.versions.rules().is_writer || changes_nothing()).then_some(gone)
    }

    /// Gives what the resolver wants a key to hold after a truncation.
    fn spare(
        &mut self,
        conflict: Conflict,
        resolution: Resolution,
        lost: &Override,
    ) -> Result<Option<KeyValue>> {
        let value = match &resolution {
            Resolution::Skip => Some(conflict.local.clone()),
            Resolution::Replace(tuple) => Some(tuple.clone()),
            _ => None,
        };
        let is_stop = matches!(resolution, Resolution::Stop);
        self.incidents.push(Incident::Settled(conflict, resolution));
        if is_stop {
            return Err(stopped_by_resolver(lost));
        }
        Ok(lost.key.as_ref().map(|key| (key.bytes().into(), value)))
    }
}
