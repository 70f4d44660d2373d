//! What the Store tells of itself: its part of `box.info`, its health, and the sizes of its spaces.

use super::StoreCore;
use super::data::Data;
use crate::consensus::ElectionState;
use crate::proto::Vclock;
use crate::proto::status::{Convergence, Synchro};
use crate::storage::Visibility;
use crate::storage::schema::system;
use crate::txn::gate::ReadOnly;

/// Further spaces are left out of the sizes, so that a scrape holds the Store up only briefly.
const MAX_SPACES: usize = 1000;
/// At most this fraction of `memtx_memory` is free on a node that counts as full.
const FULL_MARGIN: usize = 16;

#[derive(Debug, Default, Clone)]
pub struct StoreStatus {
    pub vclock: Vclock,
    pub schema_version: u64,
    pub read_only: Option<ReadOnly>,
    pub is_orphan: bool,
    /// The bytes of rows that are on their way to the log.
    pub unwritten: usize,
    pub memory: usize,
    pub memory_limit: usize,
    /// The conflicts since the node started.
    pub conflicts: u64,
    pub convergence: Convergence,
    pub election_state: ElectionState,
    pub synchro: Synchro,
}

#[derive(Debug, Default, Clone, Copy)]
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only a health check reads it"))]
pub struct Health {
    /// A tuple of an allowed size may not fit, or readers hold so much old data that writes are refused.
    pub is_memory_full: bool,
}

/// The sizes include writes that are still pending.
#[cfg_attr(not(feature = "http"), expect(dead_code, reason = "only the HTTP routes read it"))]
pub struct SpaceSize {
    pub name: String,
    pub tuples: usize,
    pub bytes: usize,
}

impl Data {
    pub(super) fn status(&self) -> StoreStatus {
        StoreStatus {
            vclock: self.database.logged_vclock().clone(),
            election_state: self.raft.election_state,
            synchro: self.synchro(),
            schema_version: self.database.schema_version(Visibility::Committed),
            read_only: self.origin().err(),
            is_orphan: self.is_orphan(),
            unwritten: self.commits.size(),
            memory: self.database.memory(),
            memory_limit: self.memory_limit(),
            conflicts: self.conflicts.count,
            convergence: self.convergence_status(),
        }
    }
}

/// These change nothing. Those that give an option give `None` while the node loads.
impl StoreCore {
    pub fn status(&self) -> Option<StoreStatus> {
        self.data.as_ref().map(Data::status)
    }

    #[cfg(test)]
    pub fn database(&self) -> Option<&crate::storage::Database> {
        self.data.as_ref().map(|data| &data.database)
    }

    pub fn health(&self) -> Health {
        let Some(data) = &self.data else { return Health::default() };
        let (used, limit) = (data.database.memory(), data.memory_limit());
        let margin = self.env.config().memtx_max_tuple_size.min(limit / FULL_MARGIN);
        Health { is_memory_full: used + margin > limit || data.memory.refuses_writes() }
    }

    pub fn space_sizes(&self) -> Vec<SpaceSize> {
        let spaces = self.data.iter().flat_map(|data| data.database.spaces());
        let spaces = spaces.filter(|space| !system::contains(space.def.id)).take(MAX_SPACES);
        spaces
            .map(|it| SpaceSize { name: it.def.name.clone(), tuples: it.len(), bytes: it.memory() })
            .collect()
    }

    pub fn guest_has_rights(&self) -> Option<bool> {
        self.data.as_ref().map(|data| data.database.guest_has_rights())
    }
}
