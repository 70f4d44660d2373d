//! Replication, as state machines without I/O. The three cores are [`replicaset`], [`upstream`] and [`downstream`].

mod admission;
mod bootstrap;
pub mod downstream;
pub mod drift;
mod inflow;
pub mod join;
pub mod links;
#[cfg(feature = "http")]
pub mod overview;
mod registration;
mod rejoin;
pub mod replicaset;
pub mod upstream;

/// Acknowledgements come with every write. At most this often, one tells which versions may be dropped.
const GOSSIP_INTERVAL: std::time::Duration = std::time::Duration::from_millis(50);
