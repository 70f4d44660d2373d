//! The decisions of sharding. Nothing here has a socket or reads a clock.

pub mod access;
pub mod balance;
pub mod intake;
pub mod layout;
pub mod overview;
pub mod ownership;
pub mod placement;
pub mod query;
pub mod reach;
pub mod routes;
pub mod scheduler;
pub mod schema;
