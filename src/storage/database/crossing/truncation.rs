//! A peer's truncation or drop, which meets every remembered write of its space.

use super::{Outcome, PeerRow, stopped_by_resolver};
use crate::proto::{Result, RowRole, SpaceId};
use crate::storage::database::Database;
use crate::storage::database::conflict::{Conflict, Incident, Override, Resolution};
use crate::storage::tuple::Tuple;
use crate::storage::versions::{KeyValue, Newcomer, Op, Side};

impl Database {
    pub(super) fn merge_emptying(
        &mut self,
        row: &PeerRow,
        newcomer: Newcomer,
        space: SpaceId,
        op: Op,
    ) -> Result<Outcome> {
        let before = self.catalog.find(space).cloned();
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
        self.note_refusals(&before, &mut replayed);
        Ok(Outcome { record, also: self.carry_out(space, replayed)?, role: RowRole::Write })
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
