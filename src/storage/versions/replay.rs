//! Running the stale writes of a space again, in the order of their versions, on a copy.

use std::sync::Arc;

use itertools::Itertools;

use super::chain::{Chain, Summary};
use super::record::{Op, Version};
use super::space::SpaceVersions;
use crate::planted::Bug;
use crate::proto::{Dml, Error};
use crate::storage::dml::{self, Source};
use crate::storage::key::KeyId;
use crate::storage::space::{OnExisting, Space};
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;

/// A write that had an effect at its author, and has none in its place.
pub struct Refusal {
    pub version: Version,
    pub key: Box<[u8]>,
    pub request: Dml<'static>,
    /// An UPDATE that finds no row has none.
    pub error: Option<Error>,
}

pub type KeyValue = (Box<[u8]>, Option<Tuple>);

#[derive(Default)]
pub struct Replayed {
    /// Each key that was stale is to hold this.
    pub values: Vec<KeyValue>,
    pub refusals: Vec<Refusal>,
    /// So many writes have run.
    pub len: usize,
}

/// One chain during a replay.
struct Run {
    id: KeyId,
    chain: Chain,
    /// The entries from this one on run again.
    start: usize,
    value: Option<Tuple>,
    /// Otherwise an UPDATE that finds no row found none at its author either.
    has_absolute: bool,
}

impl Run {
    fn new(id: KeyId, mut chain: Chain, from: Version, current: &Space) -> Self {
        chain.sort();
        let Summary { last_overwrite: overwrite, last_absolute, .. } = *chain.summary();
        let is_past = |version| version < from || Some(version) <= overwrite;
        let start = chain.entries.partition_point(|entry| is_past(entry.version));
        let value = match chain.entries.get(start) {
            Some(first) => first.before.as_deref().map(Tuple::new),
            None => current.get(&chain.key).cloned(),
        };
        Self { id, chain, start, value, has_absolute: last_absolute.is_some() }
    }

    fn step(&mut self, position: usize, scratch: &mut Space) -> Option<Refusal> {
        let entry = &mut self.chain.entries[position];
        if entry.before.as_deref() != self.value.as_ref().map(Tuple::bytes) {
            entry.before = self.value.as_ref().map(|tuple| tuple.bytes().into());
        }
        let request = entry.op.decode(&entry.request)?;
        let failure = match dml::execute(scratch, &request.write, Source::Log(Dialect::OURS)) {
            Ok(effect) if effect.old.is_some() || effect.new.is_some() => {
                self.has_absolute |= entry.op == Op::DeleteIf;
                self.value = effect.new;
                None
            }
            Ok(_) => (entry.op == Op::Update && self.has_absolute).then_some(None),
            Err(error) => Some(Some(error)),
        };
        let was_refused = std::mem::replace(&mut entry.is_refused, failure.is_some());
        failure.filter(|_| !was_refused).map(|error| Refusal {
            version: entry.version,
            key: self.chain.key.clone(),
            request: request.detached().0,
            error,
        })
    }
}

impl SpaceVersions {
    /// Runs the chain `only` again, or with `None` all that are stale. With a timeline, they run together anyway.
    ///
    /// `current` holds the results so far. `others` has the rows whose unique keys the writes must keep clear of.
    pub fn replay(&mut self, only: Option<KeyId>, current: &Space, others: &Space) -> Replayed {
        let stale = self.take_stale(only);
        let scratch = match self.timeline {
            _ if stale.is_empty() => None,
            Some(_) => Some(others.clone()),
            None => self.scratch_like(current),
        };
        let Some(mut scratch) = scratch else { return Replayed::default() };
        let run = |(id, from)| Some(Run::new(id, self.chains.remove(&id)?, from, current));
        let mut runs = Vec::from_iter(stale.into_iter().filter_map(run));
        runs.sort_by(|a, b| a.chain.key.cmp(&b.chain.key));
        for Run { chain, .. } in &runs {
            scratch.exchange(scratch.get(&chain.key).cloned().as_ref(), None);
        }
        for tuple in runs.iter_mut().filter_map(|run| run.value.as_mut()) {
            // This fails only if the writes have never run together before.
            _ = scratch.put(tuple, OnExisting::Replace);
        }
        let steps = runs.iter().enumerate().map(|(number, Run { chain, start, .. })| {
            let count = if Bug::SkipLaterWrites.is_planted() { 1 } else { usize::MAX };
            let entries = chain.entries.iter().enumerate().skip(*start).take(count);
            entries.map(move |(position, entry)| (entry.version, number, position))
        });
        let steps = steps.kmerge().collect_vec().into_iter();
        let len = steps.len();
        let refusals = steps.filter_map(|(_, number, at)| runs[number].step(at, &mut scratch));
        let mut replayed = Replayed { refusals: refusals.collect(), values: Vec::new(), len };
        for Run { id, chain, value, .. } in runs {
            replayed.values.push((chain.key.clone(), value));
            self.chains.insert(id, chain);
        }
        replayed
    }

    fn take_stale(&mut self, only: Option<KeyId>) -> Vec<(KeyId, Version)> {
        match (&self.timeline, only) {
            (None, Some(id)) => Vec::from_iter(self.stale.remove_entry(&id)),
            (None, None) => self.stale.drain().collect(),
            (Some(timeline), _) => {
                let stale = Vec::from_iter(self.stale.drain());
                let Some(from) = stale.iter().map(|(_, from)| *from).min() else { return stale };
                let later = timeline.range((from, KeyId::default())..).map(|(_, id)| *id);
                later.unique().map(|id| (id, from)).collect()
            }
        }
    }

    fn scratch_like(&mut self, space: &Space) -> Option<Space> {
        if !self.scratch.as_ref().is_some_and(|it| Arc::ptr_eq(&it.format, &space.format)) {
            self.scratch = space.emptied_of_all_but_primary();
        }
        self.scratch.clone()
    }
}
