//! A replicated in-memory store with a write-ahead log. It speaks Tarantool's protocol and file
//! formats, so Tarantool's clients work unchanged and a node can join a live Tarantool replica set.
//!
//! A [`Node`] runs on threads of its own, and is used over its sockets:
//!
//! ```
//! use lycosa::{Config, Node};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let data_dir = directory.path().to_str().unwrap();
//! let mut config = Config::default();
//! config.set("data_dir", data_dir)?;
//! config.set("listen", "127.0.0.1:0")?;
//! config.set_admin_password("secret");
//!
//! let node = Node::start(config)?;
//! tokio::runtime::Builder::new_current_thread().build()?.block_on(node.loaded())?;
//! println!("any Tarantool client can connect to {}", node.addresses()[0]);
//! node.shutdown()?;
//! # Ok(())
//! # }
//! ```
//!
//! The library installs no signal handler, allocator or log subscriber. It logs through `tracing`.

#[cfg(not(target_os = "linux"))]
compile_error!("lycosa runs on Linux only");

mod actors;
mod client;
mod config;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(feature = "cli")]
mod load;
mod node;
mod proto;
mod replication;
mod storage;

pub use config::{Config, ConfigError, OptionInfo};
pub use node::{Node, NodeError};

/// For this crate's own binary and benches. Not part of the API: it may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::client::Client;
    pub use crate::storage::export::{ExportError, export};

    /// The load generator behind `lycosa bench`.
    #[cfg(feature = "cli")]
    pub mod load {
        pub use crate::load::*;
    }
}
