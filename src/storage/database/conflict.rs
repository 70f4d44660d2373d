//! Conflicts between masters: what is known of each, and what becomes of a row whose key is taken.

use std::sync::Arc;

use super::crossing::{Outcome, PeerRow};
use super::remember::Stamped;
use super::{Database, Replacement};
use crate::proto::{Dml, Error, Header, Lsn, ReplicaId, Result, SpaceId, Timestamp, Write};
use crate::storage::dml::{self, Record, Source};
use crate::storage::schema::{SpaceDef, system};
use crate::storage::space::Space;
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;
use crate::storage::versions::{Refusal, Side, Version};

/// How the writes of two masters have met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConflictKind {
    /// The peer's row has a key that another row has here, in the primary index or in a unique one.
    Duplicate,
    /// Both have changed the row, and one change would undo the other.
    Overwrite,
    /// The row has been deleted or truncated here, and the peer has written it. Both tuples are the peer's.
    LocalDelete,
    /// The peer has deleted or truncated the row, and it has been written here. Both tuples are this node's.
    RemoteDelete,
}

#[derive(Debug, Clone)]
pub struct Conflict {
    pub kind: ConflictKind,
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

impl Conflict {
    pub(super) fn new(
        kind: ConflictKind,
        space: &Space,
        index: String,
        [local, remote]: [Tuple; 2],
        &Header { origin, lsn, timestamp: time, .. }: &Header,
    ) -> Self {
        Self { kind, space: space.def.clone(), index, local, remote, origin, lsn, time }
    }
}

#[derive(Debug, Clone)]
pub enum Resolution {
    /// The options decide, as if there were no resolver.
    Default,
    Stop,
    Skip,
    /// A REPLACE of this tuple is logged in the row's place.
    Replace(Tuple),
    /// A DELETE of the local row is.
    Delete,
}

pub type Resolver = Arc<dyn Fn(&Conflict) -> Resolution + Send + Sync>;

#[derive(Default, Clone, Copy)]
pub struct OnConflict<'a> {
    /// If this is false, a duplicate key that does not converge stops the link.
    pub skips: bool,
    /// It decides instead, for all but the system spaces.
    pub resolver: Option<&'a Resolver>,
}

/// A write that has lost all or part of its effect to the order of versions.
#[derive(Debug, Clone)]
pub struct Override {
    pub space: SpaceId,
    pub name: String,
    /// The row that has arrived has this version, or the write that is now refused does.
    pub version: Version,
    /// This is that write, unless it is a truncation.
    pub request: Option<Write<'static>>,
    pub loser: Side,
    /// The versions that would tell are gone, so the loser may have been the later write, or no conflict at all.
    pub is_guess: bool,
    pub key: Option<Tuple>,
    /// The key held `local`, would hold `remote` by the order of arrival, and now holds `stored`.
    pub local: Option<Tuple>,
    pub remote: Option<Tuple>,
    pub stored: Option<Tuple>,
    pub reason: Option<String>,
}

impl Override {
    pub(super) fn new(
        (space, name): (SpaceId, String),
        version: Version,
        loser: Side,
        request: Option<Write<'static>>,
    ) -> Self {
        let (is_guess, key, local, remote, stored, reason) = Default::default();
        Self { space, name, version, request, loser, is_guess, key, local, remote, stored, reason }
    }

    pub(super) fn of(
        Refusal { version, key, request, error }: Refusal,
        own: Option<ReplicaId>,
        before: &Space,
        stored: Option<Tuple>,
    ) -> Self {
        let loser = if own == Some(version.origin) { Side::Local } else { Side::Remote };
        let space = (before.def.id, before.def.name.clone());
        Self {
            key: Some(Tuple::new(&key)),
            local: before.get(&key).cloned(),
            stored,
            reason: Some(error.map_or("its row has been deleted".into(), |it| it.to_string())),
            ..Self::new(space, version, loser, Some(request.write))
        }
    }
}

/// One line of the conflict journal.
#[derive(Debug, Clone)]
pub enum Incident {
    Settled(Conflict, Resolution),
    Overridden(Override),
    Repaired(Replacement),
}

impl Incident {
    pub fn is_stop(&self) -> bool {
        matches!(self, Self::Settled(_, Resolution::Stop))
    }

    pub(super) fn is_loss_of(&self, row: &Header) -> bool {
        let Self::Overridden(Override { version, .. }) = self else { return false };
        (version.origin, version.lsn) == (row.origin, row.lsn)
    }
}

impl Database {
    /// Those that [`replicate`](Self::replicate) has met since the last call.
    pub fn take_incidents(&mut self) -> Vec<Incident> {
        std::mem::take(&mut self.incidents)
    }

    /// Deals with a row whose `write` has failed with `duplicate`. Returns `None` if it is to converge.
    #[cold]
    pub(super) fn settle_duplicate(
        &mut self,
        row: &PeerRow,
        write: &Write,
        duplicate: Error,
    ) -> Result<Option<Outcome>> {
        let space = self.catalog.space(row.dml.space)?;
        let Some(conflict) = describe(space, row.header, write, row.dialect) else {
            // No two tuples meet: the row would build a unique index over duplicates.
            return Err(duplicate);
        };
        let is_system = system::contains(row.dml.space);
        let resolver = row.on_conflict.resolver.filter(|_| !is_system);
        // Two definitions under one id are different things, and the rows of one must not go to the other.
        let converges = self.versions.rules().resolves
            && self.is_versioned()
            && (!is_system || conflict.local.bytes() == conflict.remote.bytes());
        let resolution = match resolver.map_or(Resolution::Default, |decide| decide(&conflict)) {
            Resolution::Default if converges => return Ok(None),
            Resolution::Default if row.on_conflict.skips => Resolution::Skip,
            Resolution::Default => Resolution::Stop,
            resolution => resolution,
        };
        let key = self.key_of(row.dml).filter(|key| space.get(&key.bytes).is_some());
        if let (Resolution::Stop, Write::Insert { .. }, Some(key)) = (&resolution, write, key) {
            self.stops.insert(row.header.origin, (row.dml.space, key.id));
        }
        self.impose(row, conflict, resolution, duplicate).map(Some)
    }

    /// Carries out a decision that the other nodes may not share. With [`Resolution::Stop`], it fails with `refusal`.
    pub(super) fn impose(
        &mut self,
        row: &PeerRow,
        conflict: Conflict,
        resolution: Resolution,
        refusal: Error,
    ) -> Result<Outcome> {
        let space = row.dml.space;
        let key = self.key_of(row.dml).map(|key| key.bytes).unwrap_or_default();
        let mut put = |tuple: Option<&Tuple>| {
            let (dml, at) = (Dml::set(space, &key, tuple.map(Tuple::bytes)), self.pending.count());
            self.execute(&dml, Source::Log(Dialect::OURS)).map_err(|cause| {
                refusal
                    .code
                    .error(format!("{refusal}, and the resolver's tuple cannot be stored: {cause}"))
            })?;
            if self.is_versioned() {
                let version = self.versions.after_all(row.stamped.version);
                self.remember_from(at, Stamped { version, is_ordered: false }, &dml);
            }
            Ok(Record::Instead(dml.write.into()))
        };
        let record = match &resolution {
            Resolution::Stop | Resolution::Default => Err(refusal.clone()),
            Resolution::Skip => Ok(Record::Nop),
            Resolution::Replace(tuple) => put(Some(tuple)),
            Resolution::Delete => put(None),
        };
        if record.is_ok() {
            self.doubts.note_key(space, &key);
        }
        let resolution = if record.is_ok() { resolution } else { Resolution::Stop };
        self.incidents.push(Incident::Settled(conflict, resolution));
        record.map(Outcome::imposed)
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
    let found = space.indexes().iter().find_map(|index| {
        Some((index.def.name.clone(), index.clone().replace(replaced.as_ref(), &remote).err()?))
    });
    let (index, local) = found.or_else(|| {
        let (index, local) = space.special_collision(replaced.as_ref(), &remote)?;
        Some((index.name.clone(), local.clone()))
    })?;
    Some(Conflict::new(ConflictKind::Duplicate, space, index, [local, remote], header))
}
