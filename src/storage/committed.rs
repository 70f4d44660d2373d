//! The committed data, for other threads to read.

use std::sync::Arc;

use super::catalog::{Catalog, Selection};
use super::pending::Visible;
use super::registry::Registry;
use super::schema::Access;
use super::select::{Effort, Found, get_each, select};
use super::shape::Shapes;
use super::space::Space;
use super::tree::Epoch;
use super::warm::{Touch, warm_for};
use crate::proto::reply::Data;
use crate::proto::{Names, ReplicasetUuid, Result, Select, UserId, Vclock};

/// All spaces as they were between two transactions. It has only the definitions of special indexes.
pub struct Committed {
    pub(super) catalog: Catalog,
    pub(super) registry: Arc<Registry>,
    /// It shares no node that was copied before this.
    pub epoch: Epoch,
    pub schema_version: u64,
    pub shapes: Shapes,
    pub vclock: Vclock,
}

impl Committed {
    #[inline]
    pub fn space(&self, name: &str) -> Result<&Space> {
        self.catalog.source_named(name)
    }

    pub fn spaces(&self) -> impl Iterator<Item = &Space> {
        self.catalog.spaces()
    }

    pub fn selection(&self) -> Selection {
        self.catalog.selection.clone()
    }

    pub fn access(&self) -> &Access {
        &self.registry.access
    }

    pub fn replicaset(&self) -> Option<ReplicasetUuid> {
        self.registry.membership.replicaset
    }

    /// This is like [`Database::resolve`](super::Database::resolve).
    pub fn resolve(&self, names: &Names, request: &mut Select) -> Result<()> {
        self.catalog.resolve(names, &mut request.space, Some(&mut request.index))
    }

    /// This is like [`Database::warm`](super::Database::warm).
    pub fn warm<'a>(&'a self, user: UserId, touches: impl Iterator<Item = Touch<'a>>) {
        warm_for(&self.catalog, (self.access(), Some(user)), touches);
    }

    /// This is like [`Database::get_each`](super::Database::get_each).
    #[inline]
    pub fn get_each<'r>(
        &self,
        user: UserId,
        requests: impl Iterator<Item = &'r Select<'r>>,
    ) -> Found<'_> {
        get_each(&Visible::all_of(&self.catalog), (self.access(), user), requests)
    }

    /// This is like [`Database::select_within`](super::Database::select_within) with a brief effort. It fails for a special index.
    #[inline]
    pub fn select(&self, user: UserId, request: &Select, reply: &mut Data) -> Result<()> {
        self.catalog.space(request.space)?.index(request.index)?;
        select(Effort::BRIEF, &Visible::all_of(&self.catalog), self.access(), user, request, reply)
    }
}
