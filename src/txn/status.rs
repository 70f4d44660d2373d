//! What the Store tells of itself: its part of `box.info`, its health, and the sizes of its spaces.

use super::StoreCore;
use super::data::Data;
use crate::proto::{ForkPoint, InstanceUuid, Lsn, ReplicaId, Result, Term, Vclock};
use crate::replication::consensus::ElectionState;
use crate::replication::gate::ReadOnly;
use crate::storage::Visibility;
use crate::storage::schema::{Account, Privileges, system};

/// Further spaces are left out of the sizes, so that a scrape holds the Store up only briefly.
const MAX_SPACES: usize = 1000;
/// At most this fraction of `memtx_memory` is free on a node that counts as full.
const FULL_MARGIN: usize = 16;

#[derive(Debug, Clone)]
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
    pub synchro: Synchro,
}

/// The state of the election and of the synchronous queue.
#[derive(Debug, Clone)]
pub struct Synchro {
    pub election_state: ElectionState,
    pub quorum: usize,
    pub owner: Option<ReplicaId>,
    pub term: Term,
    pub len: usize,
    pub size: usize,
    pub is_busy: bool,
    /// There is a synchronous space, and no owner that could write to it.
    pub is_unclaimed: bool,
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
            synchro: self.synchro(),
            schema_version: self.database.schema_version(Visibility::Committed),
            read_only: self.origin().err(),
            is_orphan: self.is_orphan(),
            unwritten: self.commits.size(),
            memory: self.database.memory(),
            memory_limit: self.memory_limit(),
            conflicts: self.conflicts.count,
        }
    }
}

/// These change nothing. Those that give an option give `None` while the node loads.
impl StoreCore {
    pub fn status(&self) -> Option<StoreStatus> {
        self.data.as_ref().map(Data::status)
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

    /// Fails once the user of a relay may no longer read the log.
    pub fn check_may_replicate(&self, account: Account) -> Result<()> {
        let Some(data) = &self.data else { return Ok(()) };
        let access = data.database.access(Visibility::Committed);
        access.check_universe(access.user_of(account)?, Privileges::READ)
    }

    /// Fails if a peer at `vclock` holds other rows under this node's LSNs. `shipped` is the highest
    /// own LSN that has left this node since it started.
    pub fn check_peer(
        &self,
        peer: InstanceUuid,
        vclock: &Vclock,
        shipped: Lsn,
    ) -> Result<(), ForkPoint> {
        match &self.data {
            // Any other peer may name a position that it has merely been told of.
            Some(data) if data.members_at_boot.contains(&peer) => {
                data.author().check_peer(vclock, shipped)
            }
            _ => Ok(()),
        }
    }
}
