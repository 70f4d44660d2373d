//! The connecting side of IPROTO: what one node uses to reach another, and the public client.

mod connection;
mod definitions;
mod link;
mod pool;
mod remote;
pub mod socket;
mod tail;
mod typed;

#[cfg(feature = "cli")]
pub use connection::MAX_FRAME;
pub use connection::{Connection, Inbox, Outbox};
pub use remote::Remote;
pub use typed::{Client, ClientTransaction, OnServer};
