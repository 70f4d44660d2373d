//! Conflicts between masters, as the host's resolver sees them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use tracing::error;

use super::{Error, Result, Tuple};
use crate::storage::{self, ConflictKind, Resolver};

/// A row from another master that meets one of this node. See [`Builder::on_conflict`](crate::Builder::on_conflict).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Conflict {
    /// How the two have met.
    pub kind: ConflictKind,
    /// The name of the space.
    pub space: String,
    /// The name of the unique index in which the two rows meet.
    pub index: String,
    /// The row that is here.
    pub local: Tuple,
    /// The row that the other master has stored.
    pub remote: Tuple,
    /// The id of that master.
    pub origin: u32,
    /// The peer wrote the row at this time, by its own clock or by that of the last Tarantool that passed the row on.
    pub time: Option<SystemTime>,
}

/// What to do about a [`Conflict`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Resolution {
    /// Do what a node without a resolver does: let the later write win, or for a duplicate key what the options say.
    Default,
    /// Stop the link. Nothing of the peer's transaction is applied.
    Stop,
    /// Let the row be [`Conflict::local`].
    KeepLocal,
    /// Store [`Conflict::remote`], as a REPLACE does.
    TakeRemote,
    /// Delete the row that has the primary key of the peer's.
    Delete,
    /// Store this row instead, as a REPLACE does.
    Replace(Tuple),
}

impl Resolution {
    /// [`Replace`](Self::Replace) with `row`.
    pub fn replace(row: &impl Serialize) -> Result<Self> {
        Tuple::encode(row).map(Self::Replace)
    }
}

pub fn resolver(
    decide: impl Fn(&Conflict) -> Result<Resolution> + Send + Sync + 'static,
) -> Resolver {
    Arc::new(move |met| {
        let conflict = Conflict {
            kind: met.kind,
            space: met.space.name.clone(),
            index: met.index.clone(),
            local: Tuple::stored(met.local.clone(), Some(&met.space)),
            remote: Tuple::stored(met.remote.clone(), Some(&met.space)),
            origin: met.origin.get().into(),
            time: met.time.map(Into::into),
        };
        let decide = || match decide(&conflict)? {
            Resolution::Replace(tuple) => {
                tuple.placed(Some(&met.space), Some(&conflict.local)).map(Resolution::Replace)
            }
            other => Ok(other),
        };
        let outcome = catch_unwind(AssertUnwindSafe(decide));
        match outcome.unwrap_or_else(|panic| Err(Error::panicked("it", &*panic))) {
            Ok(Resolution::Default) => storage::Resolution::Default,
            Ok(Resolution::Stop) => storage::Resolution::Stop,
            Ok(Resolution::Delete) => storage::Resolution::Delete,
            // Beside a deletion the two rows are one, so a closure that only compares them must keep it on both masters.
            Ok(Resolution::KeepLocal) if met.kind != ConflictKind::LocalDelete => {
                storage::Resolution::Skip
            }
            Ok(Resolution::KeepLocal | Resolution::TakeRemote) => {
                storage::Resolution::Replace(conflict.remote.0)
            }
            Ok(Resolution::Replace(tuple)) => storage::Resolution::Replace(tuple.0),
            Err(failure) => {
                error!("the conflict resolver has failed, so the link stops: {failure}");
                storage::Resolution::Stop
            }
        }
    })
}
