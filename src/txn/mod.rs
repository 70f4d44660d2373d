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
mod authorizations;
mod bucket_view;
mod builds;
mod calls;
mod claims;
mod commits;
mod compactor;
mod conflicts;
mod convergence;
mod credentials;
mod data;
mod effect;
mod environment;
mod events;
mod executor;
mod expiry;
pub mod gate;
mod held;
mod host;
mod input;
mod joins;
mod memory;
pub mod meters;
mod outcomes;
mod publisher;
mod raft;
mod reads;
mod repairs;
mod requests;
mod routed;
mod router_role;
mod rows;
mod scans;
pub mod scripts;
mod stalls;
mod status;
mod store;
mod streams;
#[cfg(test)]
mod tests;

use crate::proto::{Code, Error};

pub use authorizations::{Authorization, Revocation};
pub use bucket_view::{BucketView, MasterEpoch, SharderState, no_schema};
pub use calls::{Call, ComparisonCall, ManagerCall};
pub use claims::{Accuracy, Claim};
pub use commits::BatchId;
pub use convergence::{Heard, Hearsay, OwnRole};
pub use effect::*;
pub use environment::{Borrowed, Environment, Followed, Resources, Standing};
pub use events::Events;
pub use host::{Job, JobKind, Value, position};
pub use input::*;
pub use publisher::{Audience, SharedHistory, SharedView};
pub use raft::{RaftMessage, RaftState};
pub use requests::{Reads, Tally, read_committed};
pub use routed::Rights;
pub use router_role::{RouterCall, RouterRequest, router_user};
pub use rows::MAX_KEYS;
pub use scans::Scan;
pub use status::{Health, SpaceSize, StoreStatus};
pub use store::StoreCore;
pub use streams::Streams;

/// The answer to whatever is still waiting when the node stops.
pub fn stopping() -> Error {
    Code::SYSTEM.error("The node is shutting down")
}
