//! Adding many tuples to a space at once, while a node loads.

use std::sync::Arc;

use super::{OnExisting, Space, duplicate};
use crate::proto::Result;
use crate::storage::index::Arrival;
use crate::storage::schema::{IndexDef, SpaceDef};
use crate::storage::tuple::Tuple;
use crate::storage::warm::{WARM_BATCH, warm_tuples};

/// A merge moves every entry of the primary index, which costs a small part of one descent.
const RESIDENTS_PER_ARRIVAL: usize = 16;

impl Space {
    /// Builds a space with these definitions around `tuples`, which were checked when they were written.
    pub fn build(
        def: Arc<SpaceDef>,
        index_defs: Vec<Arc<IndexDef>>,
        tuples: Vec<Tuple>,
    ) -> Result<Self> {
        let mut space = Self::empty(def, index_defs)?;
        if !tuples.is_empty() {
            space.primary()?;
            // A snapshot is in the order of a primary TREE index, so usually none is left to sort.
            let mut tuples = tuples.into_iter();
            space.tuple_memory = space.indexes[0].fill_while_rising(&mut tuples);
            let memory = tuples.as_slice().iter().map(Tuple::memory).sum();
            let arrivals = tuples.map(|tuple| space.arrival(tuple, OnExisting::Refuse, 0, 0));
            space.merge(arrivals.collect(), memory, &mut 0)?;
        }
        Ok(space)
    }

    /// An empty one, from its tuple of `_space` and those of `_index`, without their collations.
    pub fn of_definitions<'a>(
        space: &Tuple,
        indexes: impl Iterator<Item = &'a Tuple>,
    ) -> Result<Self> {
        let def = Arc::new(SpaceDef::parse(space)?);
        let indexes = indexes.map(|tuple| IndexDef::parse_uncollated(tuple, &def).map(Arc::new));
        Self::empty(def.clone(), indexes.collect::<Result<_>>()?)
    }

    /// The space must have a primary index.
    #[inline]
    pub fn arrival(
        &self,
        tuple: Tuple,
        on_existing: OnExisting,
        turn: usize,
        source: u32,
    ) -> Arrival {
        self.indexes[0].arrival(tuple, on_existing, turn, source)
    }

    /// This is like [`put`](Self::put) for each of `arrivals`, whose tuples take `memory`. After an error the space is
    /// of no further use, and `culprit` is the source of the arrival at fault, if one is.
    pub fn absorb(
        &mut self,
        mut arrivals: Vec<Arrival>,
        memory: usize,
        culprit: &mut u32,
    ) -> Result<()> {
        // After a merge, the other indexes are sorted afresh.
        let worth =
            if self.indexes.len() + self.special.len() == 1 { RESIDENTS_PER_ARRIVAL } else { 1 };
        if arrivals.len() * worth >= self.indexes[0].entries.len() {
            return self.merge(arrivals, memory, culprit);
        }
        for run in arrivals.chunks_mut(WARM_BATCH) {
            warm_tuples(self, run.iter().map(|arrival| arrival.tuple.bytes()));
            for arrival in run {
                let on_existing = arrival.on_existing();
                self.put(&mut arrival.tuple, on_existing)
                    .inspect_err(|_| *culprit = arrival.source)?;
            }
        }
        Ok(())
    }

    fn merge(&mut self, arrivals: Vec<Arrival>, memory: usize, culprit: &mut u32) -> Result<()> {
        let Self { def, indexes, tuple_memory, .. } = self;
        let Some((primary, others)) = indexes.split_first_mut() else { return Ok(()) };
        others.iter_mut().for_each(|index| index.entries = Default::default());
        *tuple_memory += memory;
        if let Err((source, collision)) =
            primary.merge(arrivals, |old| *tuple_memory -= old.memory())
        {
            *culprit = source;
            return Err(duplicate(def, &primary.def, &collision));
        }
        others.iter_mut().try_for_each(|index| {
            index.fill(primary.tuples()).map_err(|collision| duplicate(def, &index.def, &collision))
        })?;
        self.fill_special(&[], false)
    }
}
