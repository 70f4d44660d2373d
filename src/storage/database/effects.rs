//! Keeping each row's old and new tuples in the log, so that a change stream is the same from any source.

use std::sync::Arc;

use super::Database;
use crate::proto::{Dml, EffectsWriter, MAX_TRANSACTION_SIZE, Recorded, SpaceId, TupleEffect};
use crate::storage::catalog::Catalog;
use crate::storage::pending::{Change, ChangeCount, Pending};
use crate::storage::schema::system;
use crate::storage::tuple::Tuple;

/// Rows that come after so many bytes of one batch get no effects, which keeps a transaction within its limit.
const MAX_RECORDED: usize = MAX_TRANSACTION_SIZE / 2;

/// A short UPDATE is logged with its whole tuple, so a peer's batch is cut once it has made so many bytes of rows.
pub const MAX_ROWS_AT_ONCE: usize = 64 << 20;

/// Which rows get their effects. By default none do.
#[derive(Default)]
pub struct Recording {
    opted_out: Option<Arc<[String]>>,
}

impl Recording {
    #[inline]
    fn of(&self, space: SpaceId, catalog: &Catalog) -> Recorded {
        let is_named =
            |names: &[String]| catalog.find(space).is_some_and(|it| names.contains(&it.def.name));
        match self.opted_out.as_deref().filter(|_| !system::contains(space)) {
            None => Recorded::Nothing,
            Some(names) if !names.is_empty() && is_named(names) => Recorded::OptedOut,
            Some(_) => Recorded::Effects,
        }
    }

    /// Gives the effects of the changes from `at` on.
    #[inline]
    fn since<'a>(
        &'a self,
        at: ChangeCount,
        pending: &'a Pending,
        catalog: &'a Catalog,
    ) -> impl Iterator<Item = TupleEffect<'a>> {
        pending.since(at).filter_map(|change| self.effect_of(change, catalog))
    }

    #[inline(always)]
    fn effect_of<'a>(&self, change: &'a Change, catalog: &Catalog) -> Option<TupleEffect<'a>> {
        match change {
            Change::Tuple { space, old, new } if self.of(*space, catalog) == Recorded::Effects => {
                let (old, new) = (old.as_ref().map(Tuple::bytes), new.as_ref().map(Tuple::bytes));
                Some(TupleEffect { space: *space, old: old.map(Into::into), new })
            }
            _ => None,
        }
    }
}

impl Database {
    /// From now on, the rows of all spaces but these are logged with their effects.
    pub fn record_effects_except(&mut self, spaces: &[String]) {
        self.recording = Recording { opted_out: Some(spaces.into()) };
    }

    #[inline]
    pub(super) fn has_logged_much_since(&self, start: usize) -> bool {
        self.journal.len() - start >= MAX_ROWS_AT_ONCE && self.recording.opted_out.is_some()
    }

    /// Tells what a row for `space` is to record, if its changes start at `at`.
    #[inline]
    pub(super) fn recorded_for(&self, space: SpaceId, at: ChangeCount) -> Recorded {
        let (mut has_effects, mut size) = (false, self.journal.len());
        for TupleEffect { old, new, .. } in self.recording.since(at, &self.pending, &self.catalog) {
            has_effects = true;
            size += old.map_or(0, |old| old.len()) + new.map_or(0, <[u8]>::len);
        }
        match has_effects {
            true if size > MAX_RECORDED => Recorded::Nothing,
            true => Recorded::Effects,
            false => self.recording.of(space, &self.catalog),
        }
    }

    /// Completes the row that has just been logged for `request`. `is_verbatim` says that it holds that very request.
    #[inline]
    pub(super) fn attach_effects(
        &mut self,
        recorded: Recorded,
        (request, is_verbatim): (&Dml, bool),
        at: ChangeCount,
    ) {
        let Self { journal, recording, pending, catalog, .. } = self;
        let Some((rows, body)) = journal.last_body().filter(|_| recorded == Recorded::Effects)
        else {
            return;
        };
        let (len, verbatim) = (rows.len(), is_verbatim.then_some(request));
        match pending.only_since(at).and_then(|change| recording.effect_of(change, catalog)) {
            Some(only)
                if is_verbatim && EffectsWriter::is_implied(&rows[body..], request, &only) =>
            {
                return;
            }
            // This is the commonest case, and needs no walk over the changes.
            Some(only) if only.space == request.space => {
                EffectsWriter::attach(rows, body, verbatim, |writer| writer.push(&only))
            }
            _ => {
                let mut effects = recording.since(at, pending, catalog).peekable();
                let first = effects.next();
                if let Some(only) =
                    first.as_ref().filter(|_| is_verbatim && effects.peek().is_none())
                    && EffectsWriter::is_implied(&rows[body..], request, only)
                {
                    return;
                }
                EffectsWriter::attach(rows, body, verbatim, |writer| {
                    let mut has_own = false;
                    for effect in first.into_iter().chain(effects) {
                        has_own |= effect.space == request.space;
                        writer.push(&effect);
                    }
                    // This tells a request that has found no tuple from one whose space has opted out.
                    if !has_own && recording.of(request.space, catalog) == Recorded::Effects {
                        writer.push(&TupleEffect { space: request.space, old: None, new: None });
                    }
                })
            }
        }
        journal.effects_len = MAX_RECORDED.min(journal.effects_len + journal.len() - len);
    }

    /// Gives the changes from `at` on, which `also` repeats, to the last write among the rows from `start` on.
    pub(super) fn amend_last_write(&mut self, start: usize, also: Vec<Dml>, at: ChangeCount) {
        let Some(first) = also.first() else { return };
        let is_recorded = self.recorded_for(first.space, at) != Recorded::Nothing;
        let effects = self.recording.since(at, &self.pending, &self.catalog);
        self.journal.amend_last_write(start, also, is_recorded.then(|| effects.collect()));
    }
}
