//! The connecting side of IPROTO: what one node uses to reach another, and the public client and router.

mod cluster_tail;
mod connection;
mod definitions;
pub mod directory;
mod failover;
mod link;
pub mod log_reader;
mod pool;
mod remote;
mod router;
pub mod shards;
pub mod socket;
mod tail;
mod tls;
mod typed;

#[cfg(feature = "http")]
pub use connection::within;
pub use connection::{Connection, Inbox, Outbox};
pub use pool::RETRY_PAUSE;
pub use remote::Remote;
pub use router::{REFRESH_INTERVAL, Router, crud};
pub use typed::{Client, ClientTransaction, DEFAULT_TIMEOUT, Leader, MAX_TIMEOUT, OnServer};
