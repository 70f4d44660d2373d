//! Whole replica sets in one thread, from a seed.
//!
//! The nodes are the production cores. Only their shells are replaced: [`process`] stands for the actors,
//! [`network`] for the sockets, and a simulated disk for the file system. A seed chooses a [`scenario`], the
//! [`workload`], the [`faults`] and every delay, so it always gives the same run. A broken promise is a panic
//! in [`checks`].
//!
//! `LYCOSA_SEEDS=FIRST..END cargo test --lib sim::seeds` runs other seeds. A single number also prints the log.

mod agenda;
mod checks;
mod client;
mod environment;
mod faults;
mod masters;
pub mod model;
mod network;
mod process;
mod scenario;
mod seeds;
mod shell;
mod workload;
mod world;

pub use environment::Surroundings;
