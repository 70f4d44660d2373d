//! A peer's row whose key is taken here.

use std::sync::Arc;

use super::Database;
use crate::proto::{Dml, Error, Header, Lsn, ReplicaId, Result, Timestamp, Write};
use crate::storage::dml::{self, Record, Source};
use crate::storage::schema::{SpaceDef, system};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;

#[derive(Debug, Clone)]
pub struct Conflict {
    pub space: Arc<SpaceDef>,
    /// The name of the unique index in which the two meet.
    pub index: String,
    pub local: Tuple,
    /// What the peer's row would have stored.
    pub remote: Tuple,
    pub origin: ReplicaId,
    pub lsn: Lsn,
    pub time: Option<Timestamp>,
}

#[derive(Debug, Clone)]
pub enum Resolution {
    Stop,
    Skip,
    /// A REPLACE of this tuple is logged in the row's place.
    Replace(Tuple),
}

pub type Resolver = Arc<dyn Fn(&Conflict) -> Resolution + Send + Sync>;

#[derive(Default, Clone, Copy)]
pub struct OnConflict<'a> {
    /// If this is false, a conflict stops the link.
    pub skips: bool,
    /// It decides instead, for all but the system spaces.
    pub resolver: Option<&'a Resolver>,
}

impl Database {
    /// Those that [`replicate`](Self::replicate) has met since the last call.
    pub fn take_conflicts(&mut self) -> Vec<(Conflict, Resolution)> {
        std::mem::take(&mut self.conflicts)
    }

    /// Deals with a row that has failed with `duplicate`. Returns what to log for it.
    #[cold]
    pub(super) fn settle_conflict(
        &mut self,
        header: &Header,
        dml: &Dml,
        dialect: Dialect,
        on_conflict: OnConflict,
        duplicate: Error,
    ) -> Result<Record> {
        let space = self.catalog.space(dml.space)?;
        let Some(conflict) = describe(space, header, &dml.write, dialect) else {
            // No two tuples meet: the row would build a unique index over duplicates.
            return Err(duplicate);
        };
        let resolution = match on_conflict.resolver.filter(|_| !system::contains(dml.space)) {
            Some(resolver) => resolver(&conflict),
            None if on_conflict.skips => Resolution::Skip,
            None => Resolution::Stop,
        };
        let record = match &resolution {
            Resolution::Stop => Err(duplicate),
            Resolution::Skip => Ok(Record::Nop),
            Resolution::Replace(tuple) => {
                let write = Write::Replace { tuple: tuple.bytes().to_vec().into() };
                let replacement = Dml { space: dml.space, write };
                match self.execute(&replacement, Source::Log(Dialect::OURS)) {
                    Ok(_) => Ok(Record::Instead(replacement.write.into())),
                    Err(refusal) => Err(duplicate.code.error(format!(
                        "{duplicate}, and the resolver's tuple cannot be stored: {refusal}"
                    ))),
                }
            }
        };
        self.conflicts.push((conflict, if record.is_ok() { resolution } else { Resolution::Stop }));
        record
    }
}

/// Runs the write again on copies, so that the usual path need carry no tuples in its errors.
fn describe(space: &Space, header: &Header, write: &Write, dialect: Dialect) -> Option<Conflict> {
    let (replaced, remote) = match write {
        Write::Insert { tuple } => (None, Tuple::new(tuple)),
        _ => {
            let primary = vec![space.primary().ok()?.def.clone()];
            let mut unguarded = space.redefined(space.def.clone(), primary, false).ok()?;
            let effect = dml::execute(&mut unguarded, write, Source::Log(dialect)).ok()?;
            (effect.old, effect.new?)
        }
    };
    let (index, local) = space.indexes().iter().find_map(|index| {
        Some((index.def.name.clone(), index.clone().replace(replaced.as_ref(), &remote).err()?))
    })?;
    let Header { origin, lsn, timestamp: time, .. } = *header;
    Some(Conflict { space: space.def.clone(), index, local, remote, origin, lsn, time })
}
