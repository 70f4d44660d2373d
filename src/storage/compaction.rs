//! Moving one node's tuples and tree nodes out of the slabs that are being evacuated, in short steps.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;

use super::catalog::Catalog;
use super::key::KeyDef;
use super::pending::{Change, Pending};
use super::tree::LeafCursor;
use super::tuple::{self, Evacuation, Tuple};
use crate::proto::SpaceId;

/// How many tuples or leaves are looked at between two looks at the clock.
const STEP: usize = 128;

/// One walk over all the data. Spaces that are created meanwhile are in no closed slab.
pub struct Compaction {
    evacuation: Arc<Evacuation>,
    /// Those whose tuples are yet to move, the current one last.
    spaces: Vec<SpaceId>,
    /// The last tuple seen of the current space, and the order in which it was the last.
    last: Option<(Tuple, Arc<KeyDef>)>,
    /// These are the spaces and positions of the indexes whose nodes are yet to move, the current one last.
    indexes: Vec<(SpaceId, usize)>,
    leaf: LeafCursor,
    /// Tuples or nodes of these may have moved since they were last taken.
    touched: BTreeSet<SpaceId>,
}

impl Compaction {
    pub(super) fn new(evacuation: Arc<Evacuation>, catalog: &Catalog) -> Self {
        // This thread's list may have slots of the closed slabs.
        tuple::flush_free_lists();
        let indexes = catalog
            .spaces()
            .flat_map(|space| (0..space.indexes().len()).map(|position| (space.def.id, position)));
        Self {
            evacuation,
            spaces: catalog.spaces().map(|space| space.def.id).collect(),
            last: None,
            indexes: indexes.collect(),
            leaf: LeafCursor::default(),
            touched: BTreeSet::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.spaces.is_empty() && self.indexes.is_empty()
    }

    pub(super) fn take_touched(&mut self) -> BTreeSet<SpaceId> {
        std::mem::take(&mut self.touched)
    }

    /// Returns the moves. What a pending change has added stays, since it is known by its address.
    pub(super) fn move_tuples(
        &mut self,
        catalog: &mut Catalog,
        pending: &Pending,
        has_time: &impl Fn() -> bool,
    ) -> Vec<Change> {
        let mut moves = Vec::new();
        if self.spaces.is_empty() {
            return moves;
        }
        let (mut added, mut redefined) = (HashSet::default(), HashSet::default());
        for change in pending.iter() {
            match change {
                Change::Tuple { new: Some(new), .. } => _ = added.insert(new.identity()),
                Change::Space { id, .. } => _ = redefined.insert(*id),
                _ => {}
            }
        }
        self.spaces.retain(|id| !redefined.contains(id));
        while let Some(&id) = self.spaces.last() {
            self.touched.insert(id);
            for old in self.next_tuples(catalog, id) {
                if !added.contains(&old.identity()) {
                    let new = Tuple::new(old.bytes());
                    catalog.repeat(id, Some(&old), Some(&new));
                    moves.push(Change::Tuple { space: id, old: Some(old), new: Some(new) });
                }
            }
            if !has_time() {
                break;
            }
        }
        moves
    }

    /// Takes a step through the current space, and returns the tuples on it that are to move.
    fn next_tuples(&mut self, catalog: &Catalog, id: SpaceId) -> Vec<Tuple> {
        let (last, mut due) = (self.last.take(), Vec::new());
        if let Some(primary) = catalog.find(id).and_then(|space| space.indexes().first()) {
            // Another space, or this one under a new definition, is walked from its start.
            let last = last.filter(|(_, order)| Arc::ptr_eq(order, &primary.order));
            let seen = primary.after(last.as_ref().map(|(tuple, _)| tuple)).take(STEP);
            let seen = seen.inspect(|tuple| {
                if self.evacuation.covers(tuple.identity()) {
                    due.push(Tuple::clone(tuple));
                }
            });
            self.last = seen.last().map(|tuple| (tuple.clone(), primary.order.clone()));
        }
        if self.last.is_none() {
            self.spaces.pop();
        }
        due
    }

    pub(super) fn move_nodes(&mut self, catalog: &mut Catalog, has_time: &impl Fn() -> bool) {
        let Self { indexes, leaf, evacuation, touched, .. } = self;
        while let Some(&(id, position)) = indexes.last() {
            touched.insert(id);
            let has_more = catalog.modify(id, |space| {
                let must_move = |address| evacuation.covers(address);
                Ok((0..STEP).all(|_| space.relocate_nodes(position, leaf, must_move)))
            });
            if has_more != Ok(true) {
                indexes.pop();
                *leaf = LeafCursor::default();
            }
            if !has_time() {
                break;
            }
        }
    }
}
