//! Black-box tests. They start real processes on loopback and talk to them through a client that
//! shares no code with lycosa. Those in `library` use the public API instead.
//!
//! Tests marked `#[ignore]` need something more than Rust; `.ci/run` shows how to run them.

mod access;
mod anonymous;
mod backups;
mod bench;
mod chaos;
mod checkpoints;
mod clients;
mod command_line;
mod conflicts;
mod diff;
mod divergence;
mod elections;
mod examples;
mod failover;
mod fixtures;
mod freshness;
mod gaps;
mod growing_xlog;
mod health;
mod library;
mod limits;
mod linearizable;
mod links;
mod manual;
mod masters;
mod membership;
mod memory;
mod migration;
mod monitoring;
mod operations;
mod own_rows;
mod peer_rules;
mod reconfiguration;
mod recovery;
mod rejoin;
mod relays;
mod replication;
mod retention;
mod scenarios;
mod sharding;
mod standby;
mod strangers;
mod support;
mod synchronous;
mod tail;
mod tarantool;
mod tls;
mod transactions;
mod turns;
mod wal;
mod watchers;
mod wholeness;
