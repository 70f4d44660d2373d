//! Keeping a clone of the committed data, at little cost to the writer.
//!
//! At the end of each batch, the spaces that it has changed are cloned. That *cut* waits until the batch has committed,
//! and then takes the place of those spaces. So no write is made twice, and the mirror shares all nodes with the
//! indexes but those on the paths of pending changes. The trees defer their counts, which makes copying those paths cheap.
//!
//! Changes that commit without a cut are repeated on the mirror, until the next cut comes. That happens when a quorum
//! confirms only a part of a batch, when the queue is long, and when memory is short or being compacted.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::catalog::Catalog;
use super::pending::{Change, ChangeCount};
use super::shape::Shapes;
use super::space::Space;
use super::tree::Epoch;
use super::warm::{Touch, WARM_BATCH, warm};
use crate::planted;
use crate::proto::SpaceId;

/// Behind so many cuts, a batch gets none, since each holds nodes of its own.
const MAX_CUTS: usize = 64;

/// How a space differs from the last cut.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    Tuples,
    Definition,
}

struct Cut {
    changes: ChangeCount,
    epoch: Epoch,
    /// A space that has been dropped is `None`.
    spaces: Vec<(SpaceId, Difference, Option<Space>)>,
}

pub struct Mirror {
    pub catalog: Catalog,
    pub shapes: Shapes,
    /// This is that of the last cut that `catalog` has taken.
    pub epoch: Epoch,
    /// It has changed since this was last cleared.
    pub has_news: bool,
    /// These are the spaces for the next cut. The last that was noted is kept apart too, since it mostly comes again.
    changed: BTreeMap<SpaceId, Difference>,
    last_changed: Option<SpaceId>,
    cuts: VecDeque<Cut>,
    last_cut: Epoch,
    /// Each of these spaces was told to defer at that epoch, and has yet to settle what came before it.
    unsettled: VecDeque<(Epoch, SpaceId)>,
}

impl Mirror {
    pub fn of(committed: &Catalog) -> Self {
        let mut catalog = committed.clone();
        committed.spaces().for_each(|space| catalog.refresh(space.with_ordered_indexes()));
        Self {
            shapes: catalog.spaces().map(Into::into).collect(),
            changed: BTreeMap::new(),
            catalog,
            epoch: Epoch::default(),
            has_news: true,
            last_changed: None,
            cuts: VecDeque::new(),
            last_cut: Epoch::default(),
            unsettled: VecDeque::new(),
        }
    }

    #[inline]
    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Tuple { space, .. } if self.last_changed == Some(*space) => {}
            Change::Tuple { space, .. } => self.note_space(*space, Difference::Tuples),
            Change::Space { id, .. } => self.note_space(*id, Difference::Definition),
            _ => {}
        }
    }

    pub fn note_space(&mut self, id: SpaceId, difference: Difference) {
        let noted = self.changed.entry(id).or_insert(difference);
        (*noted, self.last_changed) = (difference.max(*noted), Some(id));
    }

    /// `latest` has had so many `changes`.
    pub fn cut(&mut self, latest: &mut Catalog, changes: ChangeCount) {
        if self.changed.is_empty() || self.cuts.len() >= planted::scaled(MAX_CUTS).max(2) {
            return;
        }
        let epoch = self.last_cut.next();
        (self.last_cut, self.last_changed) = (epoch, None);
        let mut spaces = Vec::with_capacity(self.changed.len());
        while let Some((id, difference)) = self.changed.pop_first() {
            let clone = latest.spaces.get_mut(id).map(|space| {
                space.defer_counts(epoch);
                space.with_ordered_indexes()
            });
            self.unsettled.push_back((epoch, id));
            spaces.push((id, difference, clone));
        }
        self.cuts.push_back(Cut { changes, epoch, spaces });
    }

    /// Drops the newest cuts for as long as `is_lost` says so of their changes.
    pub fn drop_cuts(&mut self, is_lost: impl Fn(ChangeCount) -> bool) {
        while let Some(cut) = self.cuts.pop_back_if(|cut| is_lost(cut.changes)) {
            cut.spaces.into_iter().for_each(|(id, difference, _)| self.note_space(id, difference));
        }
    }

    /// Takes the cuts that have no more than `committed` changes. Returns how many the last of them has.
    pub fn take_cuts(&mut self, committed: ChangeCount) -> Option<ChangeCount> {
        let mut reached = None;
        while let Some(cut) = self.cuts.pop_front_if(|cut| cut.changes <= committed) {
            (reached, self.epoch, self.has_news) = (Some(cut.changes), cut.epoch, true);
            // These all go first, since one may have taken the name of another.
            for (id, ..) in cut.spaces.iter().filter(|it| it.1 == Difference::Definition) {
                self.catalog.install(*id, None);
            }
            for (id, difference, space) in cut.spaces {
                match (difference, space) {
                    (Difference::Definition, space) => self.install(id, space),
                    (Difference::Tuples, Some(space)) => self.catalog.refresh(space),
                    (Difference::Tuples, None) => {}
                }
            }
        }
        reached
    }

    fn install(&mut self, id: SpaceId, space: Option<Space>) {
        self.shapes.set(id, space.as_ref().map(Into::into));
        self.catalog.install(id, space);
    }

    /// Makes committed changes that no cut has.
    pub fn repeat<'a>(&mut self, mut changes: impl Iterator<Item = &'a Change> + Clone) {
        let mut deferring = None;
        while changes.clone().next().is_some() {
            self.has_news = true;
            let touches = changes.clone().take(WARM_BATCH).filter_map(|change| match change {
                Change::Tuple { space, old, new } => {
                    Some(Touch::writing(*space, new.as_ref().or(old.as_ref())?.bytes()))
                }
                _ => None,
            });
            warm(touches, |touch| self.catalog.find(touch.space));
            for change in changes.by_ref().take(WARM_BATCH) {
                match change {
                    Change::Tuple { space: id, old, new } => {
                        let repeated = self.catalog.modify(*id, |space| {
                            // It settles when it is dropped, which is after the clone before it.
                            if deferring.replace(*id) != Some(*id) {
                                space.defer_counts(self.epoch);
                            }
                            space.repeat_in_ordered_indexes(old.as_ref(), new.as_ref());
                            Ok(())
                        });
                        repeated.expect("the mirror has had every change before this one");
                    }
                    Change::Space { id, after, .. } => {
                        self.install(*id, after.as_deref().map(Space::with_ordered_indexes))
                    }
                    _ => {}
                }
            }
        }
    }

    /// Has the trees of `latest` settle what they deferred before `epoch`.
    pub fn settle(&mut self, latest: &mut Catalog, epoch: Epoch) {
        while let Some((since, id)) = self.unsettled.pop_front_if(|(since, _)| *since <= epoch) {
            latest.spaces.get_mut(id).into_iter().for_each(|space| space.settle_counts(since));
        }
    }

    /// No tree of `latest` defers afterwards.
    pub fn close(mut self, latest: &mut Catalog) {
        let never = self.last_cut.next();
        self.unsettled = latest
            .spaces()
            .filter(|space| space.defers_counts())
            .map(|space| (never, space.def.id))
            .collect();
        drop((mem::take(&mut self.catalog), mem::take(&mut self.cuts)));
        self.settle(latest, never);
    }
}
