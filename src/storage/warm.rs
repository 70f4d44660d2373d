//! Looking ahead in a batch: fetching what its requests will touch, before they run in order.
//!
//! This changes nothing and decides nothing. A request that is malformed, or that an earlier one of
//! the batch affects, merely finds the cache colder.

use arrayvec::ArrayVec;

use super::catalog::Catalog;
use super::index::Index;
use super::key::Probe;
use super::schema::{Access, Privileges};
use super::space::Space;
use super::tree::{self, LANES, Tree};
use super::tuple::Tuple;
use crate::proto::{Command, Dml, IndexId, Select, SpaceId, UserId, Write};

/// How many requests to warm at a time.
pub const WARM_BATCH: usize = LANES;
/// A smaller index stays in the cache by itself.
const MIN_ENTRIES: usize = 4096;

/// What one request will look for.
#[derive(Clone, Copy)]
pub struct Touch<'a> {
    pub space: SpaceId,
    index: IndexId,
    place: Place<'a>,
    pub is_write: bool,
}

#[derive(Clone, Copy)]
enum Place<'a> {
    Key(&'a [u8]),
    Tuple(&'a [u8]),
}

impl<'a> Touch<'a> {
    /// A write of `tuple`, or of another with its key.
    #[inline]
    pub fn writing(space: SpaceId, tuple: &'a [u8]) -> Self {
        Self { space, index: IndexId::PRIMARY, place: Place::Tuple(tuple), is_write: true }
    }

    #[inline]
    pub fn reading(space: SpaceId, index: IndexId, key: &'a [u8]) -> Self {
        Self { space, index, place: Place::Key(key), is_write: false }
    }

    #[inline]
    pub fn of(command: &'a Command) -> Option<Self> {
        match command {
            Command::Select(Select { space, index, key, .. }) => {
                Some(Self::reading(*space, *index, key))
            }
            Command::Write(dml) => Some(dml.into()),
            _ => None,
        }
    }
}

impl<'a> From<&'a Dml<'_>> for Touch<'a> {
    fn from(Dml { space, write }: &'a Dml) -> Self {
        let (index, place) = match write {
            Write::Insert { tuple } | Write::Replace { tuple } | Write::Upsert { tuple, .. } => {
                (IndexId::PRIMARY, Place::Tuple(tuple))
            }
            Write::Delete { index, key } | Write::Update { index, key, .. } => {
                (*index, Place::Key(key))
            }
            Write::DeleteRange { begin: key, .. } | Write::DeleteIf { key, .. } => {
                (IndexId::PRIMARY, Place::Key(key))
            }
        };
        Self { space: *space, index, place, is_write: true }
    }
}

type Descent<'a> = (&'a Tree<Tuple>, Probe<'a>);

#[inline(always)]
fn descent<'a>(index: &'a Index, place: Place<'a>) -> Option<Descent<'a>> {
    let probe = match place {
        _ if index.entries.len() < MIN_ENTRIES => None,
        Place::Key(key) => index.order.probe_for_key(key),
        Place::Tuple(tuple) => index.order.probe_for_tuple(tuple),
    };
    Some((&index.entries, probe?))
}

/// Prepares for tuples that are about to be put into `space`.
pub fn warm_tuples<'a>(space: &'a Space, tuples: impl Iterator<Item = &'a [u8]>) {
    warm(tuples.map(|tuple| Touch::writing(space.def.id, tuple)), |_| Some(space));
}

/// There is no user for rows from a log.
pub fn warm_for<'a>(
    catalog: &'a Catalog,
    (access, user): (&Access, Option<UserId>),
    touches: impl Iterator<Item = Touch<'a>>,
) {
    warm(touches, |touch| {
        let needed = if touch.is_write { Privileges::WRITE } else { Privileges::READ };
        // Not even the time taken may tell a user about data that is closed to them.
        catalog.find(touch.space).filter(|space| {
            user.is_none_or(|user| access.check_space(user, needed, &space.def).is_ok())
        })
    });
}

/// Takes the first [`WARM_BATCH`] of `touches`, but for those that are given no space.
pub fn warm<'a>(
    touches: impl Iterator<Item = Touch<'a>>,
    space_of: impl Fn(Touch) -> Option<&'a Space>,
) {
    let mut descents = ArrayVec::<_, LANES>::new();
    let mut writes = ArrayVec::<_, LANES>::new();
    let mut last: Option<(Touch, Option<(&Space, &Index)>)> = None;
    for touch in touches.take(LANES) {
        let target = |touch: Touch| (touch.space, touch.index, touch.is_write);
        last.take_if(|(last, _)| target(*last) != target(touch));
        let (_, found) = last.get_or_insert_with(|| {
            (touch, space_of(touch).and_then(|space| Some((space, space.index(touch.index).ok()?))))
        });
        if let Some((space, index)) = *found
            && let Some(descent) = descent(index, touch.place)
        {
            if touch.is_write && space.indexes().len() > 1 {
                writes.push((descents.len(), space, touch));
            }
            descents.push(descent);
        }
    }
    let found = tree::warm(&descents);
    if writes.is_empty() {
        return;
    }

    // A write goes on to the other indexes, with the tuple that it displaces and with its own.
    let mut others = ArrayVec::<_, LANES>::new();
    for (lane, space, touch) in writes {
        let old = found[lane].map(|old| Place::Tuple(old.bytes()));
        let new = Some(touch.place).filter(|place| matches!(place, Place::Tuple(_)));
        for index in space.indexes().iter().filter(|index| index.def.id != touch.index) {
            for descent in [old, new].into_iter().filter_map(|place| descent(index, place?)) {
                others.push(descent);
                if others.is_full() {
                    drop(tree::warm(&others));
                    others.clear();
                }
            }
        }
    }
    drop(tree::warm(&others));
}
