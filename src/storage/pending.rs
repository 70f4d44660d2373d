//! Changes that are in the indexes but not yet committed: how to undo them, and how to hide them.
//!
//! Writers must see them, so they go into the indexes at once. A reader must not, so it scans an
//! index together with a *shadow*: the tuples that pending changes displaced, less those that they
//! added. Shadows are built when a reader first needs them; a load of pure writes pays nothing.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use super::catalog::Catalog;
use super::database::Observer;
use super::key::{Entry, Like};
use super::mirror::Mirror;
use super::retained::Retained;
use super::space::Space;
use super::tree::{Sought, Tree};
use super::tuple::Tuple;
use crate::planted;
use crate::proto::{Dml, Lsn, ReplicaId, SequenceId, SpaceId, Timestamp};

/// By its commit, a change's tuples may have left the cache. They are fetched so many changes ahead.
const LOOK_AHEAD: usize = 8;

/// Behind so many pending changes, the copy that one reader has needed is kept for the next.
const LONG_QUEUE: usize = 4096;

pub enum Change {
    Tuple {
        space: SpaceId,
        old: Option<Tuple>,
        new: Option<Tuple>,
    },
    /// A space was created, redefined, truncated or dropped.
    Space {
        id: SpaceId,
        before: Option<Box<Space>>,
        after: Option<Box<Space>>,
    },
    Sequence {
        id: SequenceId,
        before: Option<i64>,
        after: Option<i64>,
    },
    /// A fixup has repeated a key's value. Noted only while commits are being recorded.
    Fixup(Box<Dml<'static>>),
    /// The transaction that ends here has this observer.
    Observed(Box<Observer>),
    /// A transaction ends here, with this row. Noted only while commits are being recorded, or wait for a quorum.
    End {
        origin: ReplicaId,
        lsn: Lsn,
        time: Timestamp,
    },
}

impl Change {
    /// Its tuples have their counts and their lengths in their first bytes.
    #[inline]
    pub(super) fn prefetch(&self) {
        if let Self::Tuple { old, new, .. } = self {
            old.iter().chain(new).for_each(Tuple::prefetch_header);
        }
    }

    #[inline]
    fn displaced_size(&self) -> usize {
        if let Self::Tuple { old: Some(old), .. } = self { old.bytes().len() } else { 0 }
    }
}

/// How many changes had been made at some moment, committed ones included.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeCount(usize);

#[derive(Default)]
pub struct Pending {
    /// The oldest is first.
    changes: VecDeque<Change>,
    committed: ChangeCount,
    /// How many of `changes` are [`Change::Space`].
    schema_changes: usize,
    shadows: HashMap<SpaceId, Shadow>,
    /// How many of `changes` the shadows reflect.
    shadowed: usize,
    /// Readers get this copy with everything undone instead, while a schema change is pending or the queue is long.
    settled: OnceCell<Catalog>,
    pub mirror: Option<Box<Mirror>>,
    /// The changes that have committed since they were last taken, if they are wanted.
    pub recorded: Option<Vec<Change>>,
    /// Gets what committed changes have displaced. Of recorded ones, whoever takes them adds the tuples.
    pub retained: Option<Retained>,
    /// The bytes of the tuples that `changes` have displaced.
    displaced_size: usize,
}

/// The difference between a space's indexes and its committed content.
#[derive(Default)]
pub struct Shadow {
    added: HashSet<usize>,
    /// One tree for each index, where equal keys are told apart by identity.
    displaced: Vec<Tree<Tuple>>,
    /// A special index cannot be merged with another. So its reader gets a copy of the space with the changes undone.
    settled: OnceCell<Space>,
}

impl Shadow {
    pub fn is_committed(&self, tuple: &Tuple) -> bool {
        !self.added.contains(&tuple.identity())
    }

    fn is_empty(&self) -> bool {
        self.added.is_empty() && self.displaced.iter().all(|tree| tree.len() == 0)
    }

    /// How many tuples have committed, if the primary index holds `len`.
    pub fn committed_len(&self, len: usize) -> usize {
        len + self.displaced.first().map_or(0, Tree::len) - self.added.len()
    }

    pub fn displaced(&self, index_position: usize) -> &Tree<Tuple> {
        &self.displaced[index_position]
    }

    fn add(&mut self, space: &Space, old: Option<&Tuple>, new: Option<&Tuple>) {
        self.added.extend(new.map(Tuple::identity));
        self.displaced.resize_with(space.indexes().len(), Tree::default);
        for (index, tree) in space.indexes().iter().zip(&mut self.displaced) {
            for entry in old.into_iter().flat_map(|old| index.order.entries(old)) {
                tree.insert(entry.hint, entry.tuple.clone(), &Same(Like(&index.order, entry)));
            }
        }
    }

    fn remove(&mut self, space: &Space, old: Option<&Tuple>, new: Option<&Tuple>) {
        if let Some(settled) = self.settled.get_mut() {
            settled.repeat(old, new);
        }
        if let Some(new) = new {
            _ = self.added.remove(&new.identity());
        }
        let Some(old) = old else { return };
        for (index, tree) in space.indexes().iter().zip(&mut self.displaced) {
            index
                .order
                .entries(old)
                .for_each(|sought| _ = tree.remove(&Same(Like(&index.order, sought))));
        }
    }
}

/// The place of one very tuple, among others with its key.
struct Same<'a>(Like<'a, Entry<'a>>);

impl Sought<Tuple> for Same<'_> {
    fn hint(&self) -> Option<u64> {
        self.0.hint()
    }

    fn break_tie(&self, hint: u64, tuple: &Tuple) -> Ordering {
        let Self(like @ Like(_, entry)) = self;
        like.break_tie(hint, tuple).then_with(|| tuple.identity().cmp(&entry.tuple.identity()))
    }
}

/// What a reader scans.
pub struct Visible<'a> {
    pub catalog: &'a Catalog,
    pending: Option<&'a Pending>,
}

impl<'a> Visible<'a> {
    pub fn all_of(catalog: &'a Catalog) -> Self {
        Self { catalog, pending: None }
    }

    pub fn shadow(&self, space: SpaceId) -> Option<&'a Shadow> {
        self.pending?.shadows.get(&space)
    }

    pub fn without_pending(&self, space: &'a Space) -> &'a Space {
        match self.pending.zip(self.shadow(space.def.id)) {
            Some((pending, shadow)) => shadow.settled.get_or_init(|| pending.undone_in(space)),
            None => space,
        }
    }
}

impl Pending {
    pub fn count(&self) -> ChangeCount {
        ChangeCount(self.committed.0 + self.changes.len())
    }

    pub fn is_pending(&self, change: ChangeCount) -> bool {
        (self.committed_count()..self.count().0).contains(&change.0)
    }

    pub fn committed_count(&self) -> usize {
        self.committed.0
    }

    pub fn displaced_size(&self) -> usize {
        self.displaced_size
    }

    pub fn iter(&self) -> impl Iterator<Item = &Change> {
        self.changes.iter()
    }

    /// The old and the new tuple of the change that was made at `count`, which is still pending.
    #[inline]
    pub fn tuples_at(&self, count: ChangeCount) -> (Option<&Tuple>, Option<&Tuple>) {
        match &self.changes[count.0 - self.committed.0] {
            Change::Tuple { old, new, .. } => (old.as_ref(), new.as_ref()),
            _ => (None, None),
        }
    }

    #[inline]
    pub fn push(&mut self, change: Change) {
        if matches!(change, Change::Space { .. }) {
            self.schema_changes += 1;
            self.forget_shadows();
        }
        if let Some(mirror) = &mut self.mirror {
            mirror.note(&change);
        }
        self.displaced_size += change.displaced_size();
        self.changes.push_back(change);
    }

    /// Takes out the end of the last transaction, if that is noted, so that more changes can join it.
    pub fn take_end(&mut self) -> Option<Change> {
        let end = self.changes.pop_back_if(|last| matches!(last, Change::End { .. }));
        self.shadowed = self.shadowed.min(self.changes.len());
        end
    }

    /// Gives the change that was made at `count`, if none has been made since.
    #[inline]
    pub fn only_since(&self, count: ChangeCount) -> Option<&Change> {
        self.changes.back().filter(|_| count.0 + 1 == self.count().0)
    }

    /// Gives the oldest first.
    #[inline]
    pub fn since(&self, count: ChangeCount) -> impl DoubleEndedIterator<Item = &Change> {
        self.changes.range(count.0 - self.committed.0..)
    }

    /// Makes the changes before `count` final.
    pub fn commit(&mut self, count: ChangeCount, catalog: &Catalog) {
        let len = count.0 - self.committed.0;
        if let Some(mirror) = &mut self.mirror {
            let reached = mirror.take_cuts(count).unwrap_or(self.committed);
            mirror.repeat(self.changes.range(reached.0 - self.committed.0..len));
        }
        if len == 0 {
            return;
        }
        self.committed = count;
        if !is_long(self.changes.len() - len) {
            self.forget_copy();
        }
        if len >= self.shadowed {
            self.forget_shadows();
        }
        for _ in 0..len {
            let Some(mut change) = self.changes.pop_front() else { break };
            self.changes.get(LOOK_AHEAD).inspect(|later| later.prefetch());
            if self.shadowed > 0 {
                self.shadowed -= 1;
                if let Change::Tuple { space, old, new } = &change
                    && let (Some(shadow), Some(space)) =
                        (self.shadows.get_mut(space), catalog.find(*space))
                {
                    shadow.remove(space, old.as_ref(), new.as_ref());
                }
            }
            if let Some(settled) = self.settled.get_mut() {
                settled.redo(&change);
            }
            match &mut change {
                Change::Observed(observer) => {
                    observer.end(true);
                    continue;
                }
                Change::Tuple { old: Some(old), .. } => {
                    self.displaced_size -= old.bytes().len();
                    if let (Some(retained), None) = (&mut self.retained, &self.recorded) {
                        retained.add(old);
                    }
                }
                Change::Space { before, after, .. } => {
                    self.schema_changes -= 1;
                    if let (Some(retained), Some(before)) = (&mut self.retained, before) {
                        retained.add_space(before, after.as_deref());
                    }
                }
                _ => {}
            }
            if let Some(recorded) = &mut self.recorded {
                recorded.push(change);
            }
        }
    }

    /// A copy of `catalog` with every pending change undone.
    pub fn without(&self, catalog: &Catalog) -> Catalog {
        match self.schema_changes > 0 || is_long(self.changes.len()) {
            true => self.settled(catalog).clone(),
            false => self.undone(catalog),
        }
    }

    fn settled(&self, catalog: &Catalog) -> &Catalog {
        self.settled.get_or_init(|| self.undone(catalog))
    }

    fn undone(&self, catalog: &Catalog) -> Catalog {
        let mut settled = catalog.clone();
        self.changes.iter().rev().for_each(|change| settled.undo(change));
        settled
    }

    /// Lets go of the nodes and the tuples that only the copy for readers holds.
    pub fn forget_copy(&mut self) {
        self.settled.take();
    }

    /// This is like [`without`](Self::without), at less cost, for one space.
    pub fn space_without(&self, catalog: &Catalog, name: &str) -> Option<Space> {
        if self.schema_changes > 0 || is_long(self.changes.len()) {
            return self.settled(catalog).find_named(name).cloned();
        }
        Some(self.undone_in(catalog.find_named(name)?))
    }

    /// No schema change may be pending.
    fn undone_in(&self, space: &Space) -> Space {
        let mut settled = space.clone();
        for change in self.changes.iter().rev() {
            if let Change::Tuple { space, old, new } = change
                && *space == settled.def.id
            {
                settled.exchange(new.as_ref(), old.as_ref());
            }
        }
        settled
    }

    /// Undoes the changes from `count` on, newest first.
    pub fn undo(&mut self, count: ChangeCount, catalog: &mut Catalog) {
        let kept = count.0 - self.committed.0;
        if kept < self.shadowed {
            self.forget_shadows();
        }
        if let Some(mirror) = &mut self.mirror {
            mirror.drop_cuts(|changes| changes > count);
            self.changes.range(kept..).for_each(|change| mirror.note(change));
        }
        for change in self.changes.drain(kept..).rev() {
            self.schema_changes -= usize::from(matches!(change, Change::Space { .. }));
            self.displaced_size -= change.displaced_size();
            catalog.undo(&change);
        }
        if self.changes.is_empty() {
            self.forget_copy();
        }
    }

    /// The committed content of `catalog`.
    pub fn hide<'a>(&'a mut self, catalog: &'a Catalog) -> Visible<'a> {
        if self.changes.is_empty() {
            return Visible::all_of(catalog);
        }
        if self.schema_changes > 0 || self.settled.get().is_some() {
            return Visible::all_of(self.settled(catalog));
        }
        self.extend_shadows(catalog);
        Visible { catalog, pending: Some(self) }
    }

    /// No schema change may be pending.
    fn extend_shadows(&mut self, catalog: &Catalog) {
        for change in self.changes.range(self.shadowed..) {
            if let Change::Tuple { space: id, old, new } = change
                && let Some(space) = catalog.find(*id)
            {
                self.shadows.entry(*id).or_default().add(space, old.as_ref(), new.as_ref());
            }
        }
        self.shadowed = self.changes.len();
    }

    /// Whether the schema has a pending change, or a space whose id `is_wanted`.
    pub fn has_changed(&mut self, catalog: &Catalog, is_wanted: impl Fn(SpaceId) -> bool) -> bool {
        self.schema_changes > 0 || {
            self.extend_shadows(catalog);
            self.shadows.iter().any(|(id, shadow)| is_wanted(*id) && !shadow.is_empty())
        }
    }

    fn forget_shadows(&mut self) {
        self.shadows.clear();
        self.shadowed = 0;
    }
}

fn is_long(len: usize) -> bool {
    len >= planted::scaled(LONG_QUEUE)
}
