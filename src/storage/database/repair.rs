//! The data's side of a comparison and of a repair.

use std::collections::BTreeSet;

use foldhash::HashSet;

use super::conflict::Incident;
use super::{Database, Visibility};
use crate::proto::comparison::{Array, Difference, Repaired};
use crate::proto::{
    Code, Dml, Header, Kind, Recorded, ReplicaId, Result, RowMeta, RowRole, SpaceId, Statement,
    Timestamp, Vclock, Wait,
};
use crate::storage::dml::{self, Record, Source, Writer};
use crate::storage::key::KeyId;
use crate::storage::schema::{Scope, system};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;

/// What these hold differs between healthy nodes: cached values, and counts of local truncations.
const UNCOMPARED: [SpaceId; 2] = [system::SEQUENCE_DATA, system::TRUNCATE];

/// One batch skips at most this many rows.
const SKIPS_PER_BATCH: usize = 1 << 16;

/// The keys and the whole spaces that some rows have written.
#[derive(Default)]
pub struct Touched {
    keys: HashSet<(SpaceId, KeyId)>,
    spaces: BTreeSet<SpaceId>,
}

impl Touched {
    pub fn contains(&self, space: &Space, key: &[u8]) -> bool {
        let is_listed = |id| self.keys.contains(&(space.def.id, id));
        self.spaces.contains(&space.def.id) || space.identify(key).is_some_and(is_listed)
    }
}

/// A row that a repair has changed.
#[derive(Debug, Clone)]
pub struct Replacement {
    pub space: SpaceId,
    pub name: String,
    pub key: Tuple,
    pub old: Option<Tuple>,
    pub new: Option<Tuple>,
}

impl Replacement {
    pub fn of(Difference { space, key, tuples }: &Difference, name: &str) -> Self {
        let [new, old] =
            tuples.each_ref().map(|tuple| tuple.as_ref().map(|it| Tuple::new(it.bytes())));
        Self { space: *space, name: name.into(), key: Tuple::new(key.bytes()), old, new }
    }
}

/// How the writes of a repair are logged.
#[derive(Clone, Copy)]
pub enum Reach<'a> {
    /// No peer gets them, since the peers are right already.
    Local,
    Replicated(Writer, &'a Result<ReplicaId>),
}

fn set(difference: &Difference, tuple: Option<&Array>) -> Dml<'static> {
    Dml::set(difference.space, difference.key.bytes(), tuple.map(Array::bytes))
}

impl Database {
    /// Gives the spaces that must be the same on all members, by rising id.
    pub fn compared_spaces(&self) -> Vec<Space> {
        let is_compared = |space: &&Space| {
            space.def.scope == Scope::Replicated
                && !UNCOMPARED.contains(&space.def.id)
                && self.catalog.selection.has(&space.def)
        };
        let mut spaces =
            Vec::from_iter(self.spaces().filter(is_compared).map(|it| self.catalog.as_stored(it)));
        spaces.sort_by_key(|space| space.def.id);
        spaces
    }

    pub fn is_partial(&self) -> bool {
        self.catalog.selection.is_partial()
    }

    /// Notes what a row of this node's log has written.
    pub fn note_touched(&self, statement: &Statement, touched: &mut Touched) {
        let meta = statement.meta.map(RowMeta::decode).unwrap_or_default();
        let writes = statement.write().into_iter().chain(&meta.original).chain(&meta.also);
        for dml in writes.filter(|_| meta.role != RowRole::Fixup || !meta.also.is_empty()) {
            if matches!(dml.space, system::SPACE | system::INDEX | system::TRUNCATE) {
                touched.spaces.extend(Self::subject_of(dml));
            }
            match self.key_of(dml) {
                Some(key) => _ = touched.keys.insert((dml.space, key.id)),
                None => _ = touched.spaces.insert(dml.space),
            }
        }
    }

    /// Applies to a copy those transactions of its node's log that lie within `goal`.
    ///
    /// The effect of a late row depends on rows that may lie beyond `goal`, so its keys are noted as `unsure`.
    pub fn roll_forward(
        &mut self,
        statements: &[Statement],
        (goal, dialect): (&Vclock, Dialect),
        unsure: &mut Touched,
    ) {
        let is_within = |it: &Statement| {
            it.row.header.is_local || it.row.header.lsn <= goal.get(it.row.header.origin)
        };
        for transaction in statements.split_inclusive(|it| it.row.header.ends_transaction()) {
            let is_late = |meta| {
                !RowMeta { context: None, timestamp: None, ..RowMeta::decode(meta) }.is_empty()
            };
            let mut is_sure = !transaction.iter().any(|it| it.meta.is_some_and(is_late));
            if transaction.iter().all(is_within) {
                _ = self.replay(transaction, dialect, |_, _| {
                    is_sure = false;
                    Ok::<_, ()>(())
                });
            }
            if !is_sure {
                transaction.iter().for_each(|statement| self.note_touched(statement, unsure));
            }
        }
        self.settle();
    }

    /// Puts the first tuple of each difference in the place of the second, unless the key holds another by now.
    pub fn repair(
        &mut self,
        differences: &[Difference],
        reach: Reach,
        now: Timestamp,
    ) -> Vec<Repaired> {
        let mut outcomes = vec![Repaired::Spared; differences.len()];
        let outcome_of = |written: Result<()>| {
            written.map_or_else(|it| Repaired::Refused(it.without_tuples()), |()| Repaired::Done)
        };
        let mut blocked = Vec::new();
        for (position, difference) in differences.iter().enumerate() {
            let Difference { space, key, tuples: [new, old] } = difference;
            let current = self.value_of(*space, key.bytes());
            if current.as_ref().map(Tuple::bytes) == old.as_ref().map(Array::bytes) {
                let written = self.write_repair(&set(difference, new.as_ref()), reach, now);
                if written.as_ref().is_err_and(|it| it.code == Code::TUPLE_FOUND)
                    && !system::contains(*space)
                {
                    blocked.push(position);
                }
                outcomes[position] = outcome_of(written);
            }
        }
        // These may wait for each other's unique keys. So all give theirs up, unless that would leave a key without its row.
        self.keep_those_that_fit(&mut blocked, differences);
        for position in &blocked {
            _ = self.write_repair(&set(&differences[*position], None), reach, now);
        }
        for position in blocked {
            let difference @ Difference { tuples: [new, _], .. } = &differences[position];
            outcomes[position] =
                outcome_of(self.write_repair(&set(difference, new.as_ref()), reach, now));
        }
        for (difference, _) in
            differences.iter().zip(&outcomes).filter(|(_, it)| matches!(it, Repaired::Done))
        {
            let name = self.catalog.find(difference.space).map_or("", |it| &it.def.name);
            self.incidents.push(Incident::Repaired(Replacement::of(difference, name)));
        }
        outcomes
    }

    /// Leaves those of `blocked` that can be repaired together, as a trial on a copy shows. They are of one space.
    fn keep_those_that_fit(&self, blocked: &mut Vec<usize>, differences: &[Difference]) {
        while let Some(space) =
            blocked.first().and_then(|it| self.catalog.find(differences[*it].space))
        {
            let (mut copy, count) = (space.clone(), blocked.len());
            let mut fits = |position: usize, tuple: Option<&Array>| {
                let dml = set(&differences[position], tuple);
                dml.space == space.def.id
                    && dml::execute(&mut copy, &dml.write, Source::Log(Dialect::OURS)).is_ok()
            };
            blocked.retain(|it| fits(*it, None));
            blocked.retain(|it| fits(*it, differences[*it].tuples[0].as_ref()));
            if blocked.len() == count {
                return;
            }
        }
    }

    fn write_repair(&mut self, dml: &Dml, reach: Reach, now: Timestamp) -> Result<()> {
        if let Reach::Replicated(writer, origin) = reach {
            return self.write(dml, writer, origin, now).map(drop);
        }
        self.catalog.selection.check(&self.catalog.space(dml.space)?.def)?;
        self.follow_sequence(dml)?;
        self.execute(dml, Source::Log(Dialect::OURS))?;
        self.journal.add_own(
            (ReplicaId::LOCAL, Wait::Nothing),
            dml,
            (Record::Request, Recorded::Nothing),
            now,
        );
        Ok(())
    }

    /// Logs NOPs for some of the rows up to `goal` that this node lacks.
    pub fn skip_rows(&mut self, goal: &Vclock, now: Timestamp) -> Result<()> {
        if self.limbo.ownership().owner.is_some() || !self.limbo.is_empty() {
            return Err(Code::UNSUPPORTED.error(
                "Rows cannot be skipped while the synchronous queue is in use; run 'lycosa rejoin' instead",
            ));
        }
        let held = self.vclock(Visibility::Latest).clone();
        let lacking = goal.replicated().components().collect::<Vec<_>>().into_iter();
        let lacking = lacking.flat_map(|(id, lsn)| (held.get(id).0..lsn.0).map(move |_| id));
        for origin in lacking.take(SKIPS_PER_BATCH) {
            let lsn = self.journal.vclock.advance(origin);
            let header = Header { origin, lsn, timestamp: Some(now), ..Header::of(Kind::NOP) };
            self.journal.add_replicated(header, &[], SpaceId(0), Record::Nop);
        }
        Ok(())
    }
}
