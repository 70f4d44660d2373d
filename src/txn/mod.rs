//! The Store's logic: the executor, the commit pipeline, the driving of Raft, and the write gate.
//!
//! [`StoreCore`] does no I/O and knows no actor. Its shell uses it in this order:
//!
//! 1. It passes one [`Input`] to [`StoreCore::handle`].
//! 2. It carries out the [`Effect`]s in their order.
//! 3. It calls [`StoreCore::work`], and goes back to step 2 until that returns false.
//! 4. It sends [`Input::Timer`] at [`StoreCore::next_wakeup`].
//!
//! Each batch of requests runs at once. Its rows go to the log, and its replies are held until those rows are
//! written, and confirmed if they need a quorum. If a write fails, every pending batch is undone, since each
//! may build on those before it.

mod arrivals;
mod bucket_view;
mod builds;
mod claims;
mod commits;
mod compactor;
mod conflicts;
mod data;
mod effect;
mod events;
mod held;
mod host;
mod input;
mod joins;
mod memory;
mod outcomes;
mod publisher;
mod raft;
mod reads;
mod requests;
mod routed;
mod stalls;
mod status;
mod store;
mod streams;
#[cfg(test)]
mod tests;

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Config;
use crate::proto::replication::Ballot;
use crate::proto::{Code, Error, InstanceUuid, Timestamp, Version};
use crate::typed::Hooks;

pub use bucket_view::{BucketView, MasterEpoch, SharderState, no_schema};
pub use claims::{Accuracy, Claim};
pub use commits::BatchId;
pub use effect::*;
pub use events::Events;
pub use host::{Job, JobKind, Value};
pub use input::*;
pub use publisher::{HostChannels, SharedHistory};
pub use raft::{RaftMessage, RaftState};
pub use requests::{REQUEST_KINDS, Tally};
pub use routed::Rights;
pub use status::{Health, SpaceSize, StoreStatus, Synchro};
pub use store::StoreCore;
pub use streams::Streams;

/// What the core reads of the rest of the node. Nothing here blocks, and nothing changes the node.
///
/// The clock is here, and not an argument, because the core reads it within a step to cut long work short.
pub trait Environment: Send + Sync {
    fn now(&self) -> Instant;
    /// The wall clock, for the headers of rows.
    fn timestamp(&self) -> Timestamp;
    fn instance(&self) -> InstanceUuid;
    /// The data directory, which messages name.
    fn directory(&self) -> Option<&Path>;
    fn hooks(&self) -> &Hooks;
    fn config(&self) -> Arc<Config>;
    /// The oldest release among the Tarantool peers.
    fn oldest_peer(&self) -> Option<Version>;
    fn ballot(&self) -> Ballot;
    fn sharder_state(&self) -> Box<dyn Deref<Target = SharderState> + '_>;
    /// When the write to the log began that is under way now.
    fn wal_busy_since(&self) -> Option<Instant>;
    /// The time that index builds have taken so far, or `None` during one.
    fn build_time(&self) -> Option<Duration>;
}

/// The answer to whatever is still waiting when the node stops.
pub fn stopping() -> Error {
    Code::SYSTEM.error("The node is shutting down")
}
