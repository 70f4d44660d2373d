//! Building a large space's indexes, and checking its format, on a copy while the space itself goes on changing.
//!
//! The statement that needs a build is suspended: it fails with [`Code::SUSPENDED`], and is run again once the build is ready.
//! A worker thread builds on the copy. It then repeats what has changed in the space meanwhile, in rounds, until so
//! little is left that the statement can do the rest itself.

use std::mem;
use std::sync::Arc;

use super::{OnExisting, Space};
use crate::planted;
use crate::proto::{Code, Result};
use crate::storage::read_view::Lease;
use crate::storage::schema::{IndexDef, SpaceDef};
use crate::storage::tuple::Tuple;

/// A smaller space is redefined or freed at once, which takes at most about 10 ms with a collated index.
const MIN_TUPLES: usize = 4000;
/// A build is ready when no more leaves than this have changed since its last round. Repeating them takes a few ms.
const MAX_CHANGED_LEAVES: usize = 200;

/// What a row of `_space` or `_index` asks of a space.
pub struct Definitions {
    /// The row that asks for it. An UPDATE that is run again may give another.
    pub row: Option<Tuple>,
    pub def: Arc<SpaceDef>,
    pub indexes: Vec<Arc<IndexDef>>,
    pub checks_tuples: bool,
}

/// Who has sent a statement, and will run it again if it is suspended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requester {
    Connection(u64),
    /// The host or a peer.
    Token(u64),
    Fiber(u64),
}

pub struct Build {
    owner: Requester,
    target: Definitions,
    /// The copy that `built` agrees with, and a later one that the next round is to reach.
    base: Space,
    next: Option<Space>,
    built: Option<Result<Space>>,
    /// The old data that it holds counts as a checkpoint's does.
    _reader: Lease,
}

/// One build runs at a time. Other statements that need one wait for it.
#[derive(Default)]
pub struct Builds {
    state: State,
    /// Who has sent the statement that is running. Without one, it builds at once.
    pub requester: Option<Requester>,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    /// A worker is to run its next round.
    Due(Box<Build>),
    Running,
    Ready(Box<Build>),
}

impl Space {
    pub fn is_large(&self) -> bool {
        self.len() >= planted::scaled(MIN_TUPLES)
    }

    /// Whether the new definitions take a pass over the tuples.
    fn must_scan_for(&self, target: &Definitions) -> Result<bool> {
        let empty = Self::empty(target.def.clone(), target.indexes.clone())?;
        let is_kept = |new: &super::Index| self.indexes.iter().any(|old| old.order == new.order);
        let has_stand_in = |new| self.special.iter().any(|old| old.can_stand_for(new));
        Ok(!empty.indexes.iter().all(is_kept)
            || !empty.special.iter().all(has_stand_in)
            || target.checks_tuples && (empty.format != self.format || empty.may_have_twins))
    }

    /// Whether only tuples have changed since `self` was copied from `later`.
    fn is_earlier_copy_of(&self, later: &Self) -> bool {
        let same = |(a, b): (&Arc<IndexDef>, &Arc<IndexDef>)| Arc::ptr_eq(a, b);
        let (ours, theirs) = (self.index_defs(), later.index_defs());
        Arc::ptr_eq(&self.content, &later.content)
            && Arc::ptr_eq(&self.def, &later.def)
            && ours.len() == theirs.len()
            && ours.iter().zip(&theirs).all(same)
    }
}

impl Build {
    /// Runs one round. The first builds, and each later one catches up.
    pub fn run(&mut self) {
        match self.next.take() {
            Some(next) => self.catch_up(next),
            None => {
                let Definitions { def, indexes, checks_tuples, .. } = &self.target;
                self.built =
                    Some(self.base.redefined(def.clone(), indexes.clone(), *checks_tuples));
            }
        }
    }

    fn catch_up(&mut self, next: Space) {
        let (base, checks_tuples) = (mem::replace(&mut self.base, next), self.target.checks_tuples);
        let [before, after] = base.differences(&self.base);
        let repeat = |mut space: Space| {
            // All go out before any comes in, since two tuples may have swapped a unique key.
            for gone in &before {
                space.exchange(Some(gone), None);
            }
            for added in &after {
                if checks_tuples {
                    space.format.check(added.bytes())?;
                    space.check_special(added.bytes())?;
                    space.check_twins(added, None)?;
                }
                space.put(&mut Tuple::clone(added), OnExisting::Refuse)?;
            }
            Ok(space)
        };
        self.built = self.built.take().map(|built| built.and_then(repeat));
    }

    fn serves(&self, space: &Space, target: &Definitions) -> bool {
        let row = |target: &Definitions| target.row.as_ref().map(|row| row.bytes().to_vec());
        (row(&self.target), self.target.checks_tuples) == (row(target), target.checks_tuples)
            && self.base.is_earlier_copy_of(space)
    }
}

impl Builds {
    /// Gives `space` under new definitions. `reader` registers a reader of old data.
    pub fn redefine(
        &mut self,
        space: &Space,
        target: Definitions,
        reader: impl FnOnce() -> Lease,
    ) -> Result<Space> {
        let owner = match self.requester {
            Some(owner) if space.is_large() && space.must_scan_for(&target)? => owner,
            _ => return space.redefined(target.def, target.indexes, target.checks_tuples),
        };
        if !self.blocks(owner) {
            if let Some(mut build) = self.take_ready().filter(|build| build.serves(space, &target))
            {
                // A second suspension would undo the transaction, and so waste this build for ever.
                self.requester = None;
                build.catch_up(space.clone());
                return build.built.expect("a ready build has had a round");
            }
            let (base, _reader) = (space.clone(), reader());
            self.state =
                State::Due(Build { owner, target, base, next: None, built: None, _reader }.into());
        }
        Err(Code::SUSPENDED.error("The statement waits for an index to be built"))
    }

    /// Whether a suspended statement of `requester` must go on waiting. A build that is ready is kept for its owner.
    pub fn blocks(&self, requester: Requester) -> bool {
        self.is_running() || self.owner().is_some_and(|owner| owner != requester)
    }

    /// The owner of the build that is ready.
    pub fn owner(&self) -> Option<Requester> {
        if let State::Ready(build) = &self.state { Some(build.owner) } else { None }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Due(_) | State::Running)
    }

    /// Gives a build whose next round is to run on a worker. It comes back through [`finish_round`](Self::finish_round).
    pub fn take_due(&mut self) -> Option<Box<Build>> {
        match mem::take(&mut self.state) {
            State::Due(build) => {
                self.state = State::Running;
                Some(build)
            }
            other => {
                self.state = other;
                None
            }
        }
    }

    /// `find` gives the space that has this definition's id now. If that has been truncated, altered or dropped, the
    /// build is of no use, and is given back to be freed.
    pub fn finish_round<'a>(
        &mut self,
        mut build: Box<Build>,
        find: impl FnOnce(&SpaceDef) -> Option<&'a Space>,
    ) -> Option<Box<Build>> {
        let base = &build.base;
        let Some(space) = find(&base.def).filter(|space| base.is_earlier_copy_of(space)) else {
            self.state = State::Idle;
            return Some(build);
        };
        let changes =
            base.indexes[0].entries.unshared(&space.indexes[0].entries, MAX_CHANGED_LEAVES);
        // Even a build that has failed catches up, since it would otherwise hold old data.
        build.next = changes.is_none().then(|| space.clone());
        self.state = if build.next.is_some() { State::Due(build) } else { State::Ready(build) };
        None
    }

    pub fn take_ready(&mut self) -> Option<Box<Build>> {
        match mem::take(&mut self.state) {
            State::Ready(build) => Some(build),
            other => {
                self.state = other;
                None
            }
        }
    }
}
