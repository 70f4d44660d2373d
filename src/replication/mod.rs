//! Replication, as state machines without I/O. The three cores are [`replicaset`], [`upstream`] and [`downstream`].

mod admission;
mod bootstrap;
pub mod downstream;
mod inflow;
pub mod join;
pub mod links;
#[cfg(feature = "http")]
pub mod overview;
mod registration;
mod rejoin;
pub mod replicaset;
pub mod upstream;
