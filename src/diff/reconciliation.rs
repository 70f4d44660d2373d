//! Finding the keys under which two cuts differ, by range-based set reconciliation.
//!
//! One side splits a range into parts, and both give each part's fingerprint. Only the parts that differ are split
//! again, until one is so small that its tuples cost less to send than its fingerprints would.

use std::collections::VecDeque;

use itertools::izip;

use super::Side;
use crate::proto::Result;
use crate::proto::comparison::{Difference, Finding, Fingerprint, KeyRange, Partition, Query};

/// A range is split into this many parts. That takes four levels for 10,000,000 rows.
const FAN_OUT: u64 = 64;
/// A range of up to this many bytes is sent.
const SMALL: u64 = 2 << 10;
/// One query names at most so many ranges, and gets about so many bytes of tuples.
const RANGES_PER_QUERY: usize = 256;
const BYTES_PER_QUERY: u64 = 1 << 20;

/// A range in which the two sides may differ.
pub struct Suspect {
    range: KeyRange,
    /// Until the range has been split, only the counts are known, and those roughly.
    prints: [Fingerprint; 2],
    is_measured: bool,
    /// It is only this side's, since the other has no such space, or sorts it otherwise.
    only_of: Option<usize>,
}

impl Suspect {
    /// Each side has about `counts` tuples in it.
    pub fn new(range: KeyRange, counts: [u64; 2]) -> Self {
        let prints = counts.map(|count| Fingerprint { count, ..Fingerprint::default() });
        Self { range, prints, is_measured: false, only_of: None }
    }

    /// All tuples of one side differ.
    pub fn one_sided(range: KeyRange, side: usize, count: u64) -> Self {
        let counts = [0, 1].map(|each| if each == side { count } else { 0 });
        Self { only_of: Some(side), ..Self::new(range, counts) }
    }

    fn size(&self) -> u64 {
        self.prints[0].size.saturating_add(self.prints[1].size)
    }

    /// Gives the next thing to do with it.
    fn step(&self) -> Step {
        let [a, b] = self.prints;
        let is_small = a.count.max(b.count) <= 1
            || a.size.max(b.size) <= SMALL
            || a.count.min(b.count) == 0 && self.size() <= BYTES_PER_QUERY;
        match self.only_of {
            _ if !self.is_measured || !is_small => {
                Step::Split(self.only_of.unwrap_or((b.count > a.count).into()), self.only_of)
            }
            only_of => Step::Fetch(only_of),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// This side splits it.
    Split(usize, Option<usize>),
    Fetch(Option<usize>),
}

pub struct Reconciliation {
    /// They are in the order of their keys.
    suspects: VecDeque<Suspect>,
    seed: u64,
}

impl Reconciliation {
    pub fn new(suspects: impl IntoIterator<Item = Suspect>) -> Self {
        Self { suspects: suspects.into_iter().collect(), seed: fastrand::u64(..) }
    }

    /// Gives the next differences in the order of their keys, and `None` after the last. If one of the sides has been
    /// advanced, that must be the first.
    pub async fn next(&mut self, sides: &mut [Side; 2]) -> Result<Option<Vec<Difference>>> {
        while let Some(step) = self.suspects.front().map(Suspect::step) {
            let Step::Fetch(only_of) = step else {
                self.split_some(sides).await?;
                continue;
            };
            let (mut size, mut count) = (0, 0);
            let mut fits = |suspect: &mut Suspect| {
                let has_room = size < BYTES_PER_QUERY && count < RANGES_PER_QUERY;
                (size, count) = (size + suspect.size(), count + 1);
                has_room && suspect.step() == step
            };
            let ranges = std::iter::from_fn(|| self.suspects.pop_front_if(&mut fits));
            let differences = fetch(ranges.map(|it| it.range).collect(), only_of, sides).await?;
            if !differences.is_empty() {
                return Ok(Some(differences));
            }
        }
        Ok(None)
    }

    /// Splits all of the first suspects that the same side is to split, and leaves the parts that differ in their places.
    async fn split_some(&mut self, sides: &mut [Side; 2]) -> Result<()> {
        let Some(step @ Step::Split(splitter, only_of)) = self.suspects.front().map(Suspect::step)
        else {
            return Ok(());
        };
        let first =
            Vec::from_iter(self.suspects.drain(..RANGES_PER_QUERY.min(self.suspects.len())));
        let chosen = || first.iter().filter(|suspect| suspect.step() == step);
        let ranges =
            chosen().map(|it| (it.range.clone(), it.prints[splitter].count.div_ceil(FAN_OUT)));
        let (seed, ranges) = (self.seed, ranges.collect());
        let (bounds, own): (Vec<_>, Vec<_>) = match sides[splitter]
            .ask(&Query::Split { seed, ranges })
            .await?
        {
            Finding::Parts(parts) if parts.len() == chosen().count() => parts.into_iter().unzip(),
            other => return Err(other.unexpected()),
        };
        let partition =
            |(suspect, bounds): (&Suspect, _)| Partition { range: suspect.range.clone(), bounds };
        let partitions = Vec::from_iter(chosen().zip(bounds).map(partition));
        let others = match only_of {
            Some(_) => {
                own.iter().map(|prints| vec![Fingerprint::default(); prints.len()]).collect()
            }
            None => match sides[1 - splitter]
                .ask(&Query::Sum { seed, partitions: partitions.clone() })
                .await?
            {
                Finding::Fingerprints(prints)
                    if prints.iter().map(Vec::len).eq(own.iter().map(Vec::len)) =>
                {
                    prints
                }
                other => return Err(other.unexpected()),
            },
        };
        let mut results = izip!(partitions, own, others);
        for suspect in first.into_iter().rev() {
            let Some((partition, own, others)) =
                (suspect.step() == step).then(|| results.next_back()).flatten()
            else {
                self.suspects.push_front(suspect);
                continue;
            };
            let parts =
                izip!(partition.parts(), own, others).filter(|(_, own, other)| own != other);
            for (range, own, other) in Vec::from_iter(parts).into_iter().rev() {
                let prints = if splitter == 0 { [own, other] } else { [other, own] };
                self.suspects.push_front(Suspect { range, prints, is_measured: true, only_of });
            }
        }
        Ok(())
    }
}

async fn fetch(
    ranges: Vec<KeyRange>,
    only_of: Option<usize>,
    sides: &mut [Side; 2],
) -> Result<Vec<Difference>> {
    let rows = match sides[only_of.unwrap_or(1)].ask(&Query::Rows(ranges.clone())).await? {
        Finding::Rows(rows) if rows.len() == ranges.len() => ranges.into_iter().zip(rows),
        other => return Err(other.unexpected()),
    };
    if let Some(side) = only_of {
        let each =
            rows.flat_map(|(range, rows)| rows.into_iter().map(move |row| (range.space, row)));
        let difference = |(space, (key, tuple))| Difference {
            space,
            key,
            tuples: if side == 0 { [Some(tuple), None] } else { [None, Some(tuple)] },
        };
        return Ok(each.map(difference).collect());
    }
    let tuples =
        rows.map(|(range, rows)| (range, rows.into_iter().map(|(_, tuple)| tuple).collect()));
    match sides[0].ask(&Query::Match(tuples.collect())).await? {
        Finding::Differences(differences) => Ok(differences),
        other => Err(other.unexpected()),
    }
}
