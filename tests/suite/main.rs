//! Black-box tests. They start real processes on loopback and talk to them through a client that
//! shares no code with lycosa. Those in `library` use the public API instead.
//!
//! Tests marked `#[ignore]` need something more than Rust; `.ci/run` shows how to run them.

mod access;
mod anonymous;
mod bench;
mod checkpoints;
mod clients;
mod command_line;
mod examples;
mod fixtures;
mod gaps;
mod growing_xlog;
mod library;
mod limits;
mod own_rows;
mod peer_rules;
mod reconfiguration;
mod recovery;
mod replication;
mod support;
mod tail;
mod tarantool;
mod transactions;
mod wal;
mod watchers;
