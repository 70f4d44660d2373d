//! The decisions of replication, as pure state machines. The actors carry them out.

pub mod admission;
pub mod bootstrap;
pub mod consensus;
pub mod gate;
pub mod inflow;
pub mod lag;
pub mod links;
pub mod outflow;
#[cfg(feature = "http")]
pub mod overview;
pub mod pace;
pub mod probes;
pub mod registration;
pub mod rejoin;
pub mod retention;
