//! Threads, sockets, timers and mailboxes. The actors decide nothing: each is the shell of a core, feeds it
//! its messages, and carries out its effects.
//!
//! Mailboxes bound nothing, since what must happen is sent with `do_send`. Each stream of messages is
//! bounded by its sender instead.

pub mod alarm;
mod applier;
pub mod checkpointer;
pub mod comparer;
mod growth;
pub mod io_threads;
pub mod listener;
pub mod manager;
pub mod messages;
mod published;
mod relay;
pub mod session;
pub mod sharder;
mod shell;
mod sockets;
pub mod store;
pub mod streamer;
mod threads;
pub mod wal_writer;
pub mod watchdog;

pub use published::Published;
pub use threads::{Death, Thread, mailbox};
