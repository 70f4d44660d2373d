//! The committed data, for other threads to read.
//!
//! Handing out a clone of the live indexes after each commit would make every write copy its path, at
//! several times its own cost. Instead there are two more copies of the indexes, which share the tuples.
//! One is shown while the other is brought up to date in place, and then they swap. A reader that still
//! has the hidden one is not waited for: the nodes are copied on write for that one turn.

use std::mem;
use std::sync::Arc;

use super::catalog::{Catalog, Selection};
use super::compaction::Compaction;
use super::pending::Change;
use super::shape::Shapes;
use super::space::Space;
use super::warm::{Touch, WARM_BATCH, warm};
use crate::proto::{ReplicasetUuid, Result, Vclock};

/// All spaces as they were between two transactions.
#[derive(Clone)]
pub struct Committed {
    catalog: Catalog,
    pub shapes: Shapes,
    pub vclock: Vclock,
    pub replicaset: Option<ReplicasetUuid>,
}

impl Committed {
    #[inline]
    pub fn space(&self, name: &str) -> Result<&Space> {
        self.catalog.source_named(name)
    }

    pub fn spaces(&self) -> impl Iterator<Item = &Space> {
        self.catalog.spaces()
    }

    pub fn selection(&self) -> Selection {
        self.catalog.selection.clone()
    }

    fn apply(&mut self, changes: &[Change]) {
        for run in changes.chunks(WARM_BATCH) {
            let touches = run.iter().filter_map(|change| match change {
                Change::Tuple { space, old, new } => {
                    Some(Touch::writing(*space, new.as_ref().or(old.as_ref())?.bytes()))
                }
                _ => None,
            });
            warm(touches, |touch| self.catalog.find(touch.space));
            for change in run {
                match change {
                    Change::Space { id, after, .. } => {
                        self.shapes.set(*id, after.as_deref().map(Into::into))
                    }
                    // No reader of a mirror asks for one.
                    Change::Sequence { .. } => continue,
                    _ => {}
                }
                self.catalog.redo(change);
            }
        }
    }
}

pub struct Mirror {
    shown: Arc<Committed>,
    hidden: Arc<Committed>,
    /// What the hidden copy lacks.
    missed: Arc<[Change]>,
    /// This says which copy of the indexes is hidden: 1 or 2, since 0 is the database's own.
    hidden_copy: usize,
}

impl Mirror {
    pub(super) const COPIES: usize = 2;

    pub(super) fn new(
        catalog: &Catalog,
        vclock: &Vclock,
        replicaset: Option<ReplicasetUuid>,
    ) -> Self {
        let shapes = catalog.spaces().map(Into::into).collect();
        let shown = Arc::new(Committed {
            catalog: catalog.clone(),
            shapes,
            vclock: vclock.clone(),
            replicaset,
        });
        Self { hidden: shown.clone(), shown, missed: Arc::default(), hidden_copy: 1 }
    }

    pub fn shown(&self) -> &Arc<Committed> {
        &self.shown
    }

    /// Moves nodes of the hidden copy, repeats the `moves` of tuples, and swaps the copies.
    pub fn compact(
        &mut self,
        compaction: &mut Compaction,
        moves: Vec<Change>,
        has_time: &impl Fn() -> bool,
    ) -> Arc<[Change]> {
        let (vclock, hidden) = (self.shown.vclock.clone(), Arc::make_mut(&mut self.hidden));
        compaction.move_nodes(&mut hidden.catalog, self.hidden_copy, has_time);
        self.advance(moves, &vclock)
    }

    /// Shows the data after `changes`, which bring it to `vclock`. Returns them, less those that hold
    /// whole spaces.
    pub fn advance(&mut self, mut changes: Vec<Change>, vclock: &Vclock) -> Arc<[Change]> {
        let next = Arc::make_mut(&mut self.hidden);
        next.apply(&mem::take(&mut self.missed));
        next.apply(&changes);
        next.vclock = vclock.clone();
        mem::swap(&mut self.shown, &mut self.hidden);
        self.hidden_copy = self.hidden_copy % Self::COPIES + 1;

        let is_redefinition = |change: &Change| matches!(change, Change::Space { .. });
        if !changes.iter().any(is_redefinition) {
            self.missed = changes.into();
            return self.missed.clone();
        }
        // At once, or a dropped space would stay in memory until the next write.
        Arc::make_mut(&mut self.hidden).apply(&changes);
        changes.retain(|change| !is_redefinition(change));
        changes.into()
    }
}
