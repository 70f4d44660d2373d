//! A node's data at one position, and the answers about its ranges.

use std::ops::Bound;

use itertools::{EitherOrBoth, Itertools};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::proto::comparison::{
    Array, Difference, Finding, Fingerprint, KeyRange, Outline, Partition, Query, SpaceOutline,
};
use crate::proto::{Code, Result, SpaceId, Statement, Vclock};
use crate::storage::{Database, Dialect, Direction, Space, Span, Touched, Tuple, Visibility};

/// One query may name this many ranges, and get this many parts or bytes of tuples.
const MAX_RANGES: usize = 4096;
const MAX_PARTS: usize = 1 << 20;
const MAX_ROWS_SIZE: usize = 1 << 30;

pub struct Cut {
    database: Database,
    spaces: Vec<Space>,
    /// These keys may not have their values at this position, so no difference in them counts.
    unsure: Touched,
}

fn too_much() -> crate::proto::Error {
    Code::ILLEGAL_PARAMS.error("The query asks for too much at once")
}

fn add(print: &mut Fingerprint, tuple: &Tuple, seed: u64) {
    print.count += 1;
    print.size += tuple.bytes().len() as u64;
    print.sum = print.sum.wrapping_add(xxh3_64_with_seed(tuple.bytes(), seed));
}

fn key_of(space: &Space, tuple: &Tuple) -> Array {
    Array::new(space.key_of(tuple).unwrap_or_default())
}

impl Cut {
    pub fn new(database: Database) -> Self {
        let spaces = database.compared_spaces();
        Self { database, spaces, unsure: Touched::default() }
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn vclock(&self) -> &Vclock {
        self.database.vclock(Visibility::Latest)
    }

    pub fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    pub fn space(&self, id: SpaceId) -> Option<&Space> {
        let position = self.spaces.binary_search_by_key(&id, |space| space.def.id);
        position.ok().map(|position| &self.spaces[position])
    }

    /// Applies rows of its node's log. [`finish_advance`](Self::finish_advance) must follow the last.
    pub fn advance(&mut self, statements: &[Statement], goal: &Vclock, dialect: Dialect) {
        self.spaces.clear();
        self.database.roll_forward(statements, (goal, dialect), &mut self.unsure);
    }

    pub fn finish_advance(&mut self) {
        self.spaces = self.database.compared_spaces();
    }

    pub fn outline(&self) -> Outline {
        let outline = |space: &Space| SpaceOutline {
            id: space.def.id,
            name: space.def.name.clone(),
            len: space.len() as u64,
            key_definition: space.key_definition(),
        };
        Outline {
            replicaset: self.database.membership(Visibility::Latest).replicaset,
            position: self.vclock().into(),
            spaces: self.spaces.iter().map(outline).collect(),
            is_partial: self.database.is_partial(),
        }
    }

    /// Gives the space, and its tuples in `range`. One that is not there has none.
    fn within(&self, range: &KeyRange) -> Result<impl Iterator<Item = (&Space, &Tuple)> + use<'_>> {
        let bound = |key: &Option<Array>, bound: fn(Vec<u8>) -> Bound<Vec<u8>>| {
            key.as_ref().map_or(Bound::Unbounded, |key| bound(key.bytes().into()))
        };
        let (lower, upper) =
            (bound(&range.after, Bound::Excluded), bound(&range.through, Bound::Included));
        let span = Span { lower, upper, direction: Direction::Forward };
        let primary =
            self.space(range.space).and_then(|space| Some((space, space.indexes().first()?)));
        let tuples = primary
            .map(|(space, index)| index.within(&span).map(|it| it.map(move |it| (space, it))));
        Ok(tuples.transpose()?.into_iter().flatten())
    }

    /// Gives the range of the next `count` keys past `after`. The last range of a space is open.
    pub fn next_range(
        &self,
        space: SpaceId,
        after: Option<Array>,
        count: usize,
    ) -> Result<(KeyRange, usize)> {
        let rest = KeyRange { space, after, through: None };
        let Some((last, (found, tuple))) = self.within(&rest)?.enumerate().take(count).last()
        else {
            return Ok((rest, 0));
        };
        let through = (last + 1 == count).then(|| key_of(found, tuple));
        Ok((KeyRange { through, ..rest }, last + 1))
    }

    /// The queries that open, move or close a cut are its holder's to answer.
    pub fn answer(&self, query: &Query) -> Result<Finding> {
        fn each<T, U>(items: &[T], answer: impl FnMut(&T) -> Result<U>) -> Result<Vec<U>> {
            if items.len() > MAX_RANGES {
                Err(too_much())
            } else {
                items.iter().map(answer).collect()
            }
        }
        let (mut parts, mut size) = (0, 0);
        Ok(match query {
            Query::Split { seed, ranges } => Finding::Parts(each(ranges, |(range, step)| {
                self.split(range, *step, *seed, &mut parts)
            })?),
            Query::Sum { seed, partitions } => {
                Finding::Fingerprints(each(partitions, |it| self.sum(it, *seed))?)
            }
            Query::Rows(ranges) => {
                Finding::Rows(each(ranges, |range| self.rows(range, &mut size))?)
            }
            Query::Match(ranges) => {
                let differences =
                    each(ranges, |(range, theirs)| self.differences(range, theirs, &mut size))?;
                Finding::Differences(differences.concat())
            }
            // A copy follows no log.
            Query::Written(keys) => Finding::Written(vec![false; keys.len()]),
            Query::Open { .. } | Query::Advance { .. } | Query::Close => Finding::Nothing,
        })
    }

    fn split(
        &self,
        range: &KeyRange,
        step: u64,
        seed: u64,
        parts: &mut usize,
    ) -> Result<(Vec<Array>, Vec<Fingerprint>)> {
        let (mut bounds, mut prints, mut print) = (Vec::new(), Vec::new(), Fingerprint::default());
        for (space, tuple) in self.within(range)? {
            add(&mut print, tuple, seed);
            if print.count >= step {
                *parts += 1;
                if *parts > MAX_PARTS {
                    return Err(too_much());
                }
                bounds.push(key_of(space, tuple));
                prints.push(std::mem::take(&mut print));
            }
        }
        prints.push(print);
        Ok((bounds, prints))
    }

    fn sum(&self, partition: &Partition, seed: u64) -> Result<Vec<Fingerprint>> {
        let sum = |part| {
            let mut print = Fingerprint::default();
            self.within(&part)?.for_each(|(_, tuple)| add(&mut print, tuple, seed));
            Ok(print)
        };
        partition.parts().map(sum).collect()
    }

    pub fn rows(&self, range: &KeyRange, size: &mut usize) -> Result<Vec<(Array, Array)>> {
        let row = |(space, tuple): (_, &Tuple)| {
            *size += tuple.bytes().len();
            (*size <= MAX_ROWS_SIZE)
                .then(|| (key_of(space, tuple), Array::new(tuple.bytes())))
                .ok_or_else(too_much)
        };
        self.within(range)?.map(row).collect()
    }

    /// `theirs` are in the order of their keys.
    pub fn differences(
        &self,
        range: &KeyRange,
        theirs: &[Array],
        size: &mut usize,
    ) -> Result<Vec<Difference>> {
        let Some(space) = self.space(range.space) else { return Ok(Vec::new()) };
        let (order, theirs) =
            (&space.primary()?.order, theirs.iter().map(|it| Tuple::new(it.bytes())));
        let ours = self.within(range)?.map(|(_, tuple)| tuple.clone());
        let pairs =
            ours.merge_join_by(theirs, |a, b| order.sort_order(order.entry(a), order.entry(b)));
        let mut differences = Vec::new();
        for pair in
            pairs.filter(|pair| !matches!(pair, EitherOrBoth::Both(a, b) if a.bytes() == b.bytes()))
        {
            let key = key_of(space, pair.as_ref().reduce(|ours, _| ours));
            let tuples: [_; 2] = pair.left_and_right().into();
            *size += tuples[0].as_ref().map_or(0, |ours| ours.bytes().len());
            if *size > MAX_ROWS_SIZE {
                return Err(too_much());
            }
            if !self.unsure.contains(space, key.bytes()) {
                let tuples = tuples.map(|tuple| tuple.map(|it| Array::new(it.bytes())));
                differences.push(Difference { space: range.space, key, tuples });
            }
        }
        Ok(differences)
    }
}
