//! A replicated in-memory store with a write-ahead log. It speaks Tarantool's protocol and file
//! formats, so Tarantool's clients work unchanged and a node can join a live Tarantool replica set.
//!
//! As a library it puts a node inside your process: a replica that is read without any message hop, and
//! that tells of every change.
//!
//! ```
//! use lycosa::schema::{Schema, SpaceSchema};
//! use lycosa::{ChangeEvent, Node, Space, Subscription};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Debug, PartialEq, Serialize, Deserialize)]
//! struct Spider {
//!     id: u64,
//!     name: String,
//! }
//!
//! const SPIDERS: Space<Spider> = Space::new("spiders");
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! #   let directory = tempfile::tempdir()?;
//!     // A master. It could as well be another process, or Tarantool.
//!     let master = Node::builder().data_dir(directory.path()).listen("127.0.0.1:0").admin_password("secret").start()?;
//!     let spiders = SpaceSchema::of(SPIDERS).primary_key(["id"]);
//!     master.handle().declare(&Schema::new().space(spiders)).await?;
//!
//!     // A replica with no disk, and no id in the replica set.
//!     let address = format!("admin:secret@{}", master.addresses()[0]);
//!     let node = Node::builder().replication([address]).anonymous().in_memory().start()?;
//!     let replica = node.handle();
//!     replica.caught_up().await?;
//!     let mut changes = replica.changes(Subscription::from_now().space(SPIDERS))?;
//!
//!     // Write there, and read it here.
//!     let spider = Spider { id: 1, name: "Lycosa tarantula".into() };
//!     let written = master.handle().insert(SPIDERS, &spider).await?;
//!     replica.wait_for(written.position()).await?;
//!     assert_eq!(replica.get(SPIDERS, 1)?.as_ref(), Some(&spider));
//!
//!     loop {
//!         if let ChangeEvent::Commit(commit) = changes.recv().await? {
//!             assert_eq!(commit.changes[0].new_row()?, Some(spider));
//!             break;
//!         }
//!     }
//!     node.stop().await?;
//!     Ok(master.stop().await?)
//! }
//! ```
//!
//! | To | See |
//! |---|---|
//! | Start and stop a node, and register procedures | [`Builder`], [`Node`] |
//! | Declare spaces, indexes and users, and migrate | [`schema`], [`Handle::declare`], [`Handle::once`] |
//! | Read and write, on any member | [`Space`], [`Query`], [`Handle`], [`Handle::call`], [`View`], [`Transaction`] |
//! | Follow changes | [`Handle::changes`], [`Subscription`], [`Change`] |
//! | Settle conflicts, and mend a link | [`Builder::on_conflict`], [`Handle::resume`], [`Handle::rejoin`] |
//! | Survive the loss of a leader | [`schema::SpaceSchema::synchronous`], [`Handle::promote`], [`Handle::linearizable_view`] |
//! | Use it from actors | [`Gateway`], [`Handle::send_changes`], [`Handle::send_events`] |
//! | Serve metrics, health checks and a status page | `Handle::http_scope`, with the feature `http` |
//! | Use a server in another process | [`Client`] |
//! | Spread the data over several replica sets | [`Builder::sharding`], [`Router`] |
//!
//! A node runs on threads of its own, so the host may use actix, tokio or neither, and may run several
//! nodes. The library installs no signal handler, allocator or log subscriber; it logs through `tracing`.
//! Depend on it with `default-features = false` to leave out the crates that only the `lycosa` binary needs.

#![warn(missing_debug_implementations)]
#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, unused_imports, reason = "some code serves only scripts, or their commands")
)]

#[cfg(not(target_os = "linux"))]
compile_error!("lycosa runs on Linux only");

mod actors;
#[cfg(feature = "cli")]
#[allow(missing_debug_implementations, reason = "it is not part of the API")]
mod admin;
mod changes;
mod client;
mod config;
mod consensus;
mod diff;
mod durability;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(feature = "cli")]
#[allow(missing_debug_implementations, reason = "it is not part of the API")]
mod load;
#[cfg(feature = "lua")]
mod lua;
mod machine;
mod node;
mod planted;
mod proto;
mod replication;
mod session;
mod sharding;
#[cfg(test)]
mod sim;
mod storage;
mod txn;
mod typed;

pub use changes::{Change, ChangeEvent, Changes, Commit, Operation, Subscription};
pub use client::{Client, ClientTransaction, OnServer, Router};
pub use config::{Config, ConfigError, OptionInfo};
pub use node::{
    Builder, Changed, Gateway, Handle, Link, LinkState, Member, Node, NodeError, NodeEvent, Role,
    Status, Subscribe, Transact, WaitFor,
};
pub use proto::vshard::BucketId;
pub use storage::ConflictKind;
pub use typed::{
    Conflict, Error, ErrorKind, Field, Index, Position, Query, Resolution, Result, Space,
    Transaction, Tuple, Update, View, Write, Written, schema, values,
};

/// This is for the crate's own binary and benches. Not part of the API: it may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::diff::{Comparison, Differences, SpacePair};
    pub use crate::proto::comparison::Difference;
    pub use crate::sharding::overview::{Overview, SetOverview};
    pub use crate::storage::export::ExportError;
    pub use crate::storage::progress::Progress;

    /// This does the work of the operator's commands.
    #[cfg(feature = "cli")]
    pub mod admin {
        pub use crate::admin::*;
        pub use crate::config::CONTROL_SOCKET;
        pub use crate::replication::overview::{LinkStatus, MemberStatus, ReplicasetStatus, Role};
        pub use crate::storage::files::tools::ToolError;
        pub use crate::storage::files::tools::cat::{Filter, cat};
        pub use crate::storage::files::tools::goal::Goal;
        pub use crate::storage::files::tools::time_text::parse as parse_time;
        pub use crate::storage::files::tools::verify::{Verification, VerifiedFile, verify};
    }

    /// This runs `lycosa lua`.
    #[cfg(feature = "cli")]
    pub mod interpreter {
        pub use crate::node::interpreter::*;
    }

    #[cfg(feature = "cli")]
    pub use crate::{config::Process, typed::Reloaded};

    /// The load generator behind `lycosa bench`.
    #[cfg(feature = "cli")]
    pub mod load {
        pub use crate::load::*;
    }
}
