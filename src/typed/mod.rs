//! The vocabulary of the public API, which an embedded node and the client share: spaces of Rust
//! values, queries, writes, positions and errors. No threads, sockets or files.

mod bounds;
pub mod codec;
mod conflict;
mod error;
mod position;
mod query;
pub mod schema;
mod transaction;
mod tuple;
pub mod values;
mod view;
mod write;

pub(crate) use bounds::Page;
pub use conflict::{Conflict, Resolution, resolver};
pub use error::{Error, ErrorKind, Result};
pub(crate) use position::ClusterPosition;
pub use position::Position;
pub use query::{Index, Query, Space};
pub use transaction::{Procedure, Transaction, Work, procedure};
pub use tuple::Tuple;
pub use view::View;
pub use write::{Field, Update, Write, Written};
pub(crate) use write::{WriteRequest, write_methods};

/// The host's code that a node runs.
#[derive(Default)]
pub struct Hooks {
    pub procedures: std::collections::HashMap<String, Procedure>,
    pub resolver: Option<crate::storage::Resolver>,
    /// This is the name and the text of a Lua script.
    pub script: Option<(String, String)>,
    /// With this, the node shows a leader that the writes which it passes on are its own.
    pub peer_token: Option<crate::proto::PeerToken>,
    /// It has the binary read its file again.
    pub reload: Option<Box<dyn Fn(Reloaded) + Send + Sync>>,
}

/// It is told whether a reload has worked.
pub type Reloaded = Box<dyn FnOnce(std::result::Result<(), String>) + Send>;
