//! The keys of an instance in Tarantool 3's file, and what each means here.

use self::{Meaning::*, Shape::*};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Flag,
    Number,
    Text,
    List,
    /// A narrower scope changes its entries down to so many levels, and replaces what lies deeper.
    Map(usize),
}

#[derive(Clone, Copy)]
pub enum Meaning {
    /// It is this option.
    Option(&'static str),
    /// It takes some work. This is its default, if it has one.
    Own(&'static str),
    /// It is ignored, for this reason.
    Unused(&'static str),
    /// Ignoring it would do harm, so it is refused with this remedy.
    Refused(&'static str),
}

pub struct Key {
    pub path: &'static str,
    pub shape: Shape,
    pub meaning: Meaning,
}

const TUNING: Meaning = Unused("it tunes a part that lycosa does not have");
const ABSENT: Meaning = Unused("lycosa has no such feature");
const PROCESS: Meaning = Unused("that is for systemd or the like");
const SERIALIZABLE: Meaning = Unused("transactions are always serializable");
const LOG: Meaning = Unused("the log goes to standard error or to a file, at one level");
const REMOTE: Meaning = Refused("lycosa reads only a local file; write the configuration into one");
const SECTION: Shape = Map(usize::MAX);

macro_rules! keys {
    ($($path:literal $shape:expr, $meaning:expr;)*) => {
        pub const KEYS: &[Key] = &[$(Key { path: $path, shape: $shape, meaning: $meaning }),*];
    };
}

keys! {
    "app.cfg" Map(1), Own("");
    "app.file" Text, Own("");
    "app.module" Text, Own("");
    "audit_log" SECTION, ABSENT;
    "compat" SECTION, Unused("lycosa behaves as Tarantool 3.3 does by default");
    "config.context" Map(2), Own("");
    "config.etcd" SECTION, REMOTE;
    "config.reload" Text, Unused("the file is read again at SIGHUP and at config:reload()");
    "config.storage" SECTION, REMOTE;
    "console.enabled" Flag, Own("true");
    "console.socket" Text, Own("var/run/{{ instance_name }}/tarantool.control");
    "credentials.roles" Map(2), Own("");
    "credentials.users" Map(2), Own("");
    "database.hot_standby" Flag, Option("hot_standby");
    "database.instance_uuid" Text, Option("instance_uuid");
    "database.mode" Text, Own("");
    "database.replicaset_uuid" Text, Option("replicaset_uuid");
    "database.txn_isolation" Text, SERIALIZABLE;
    "database.txn_timeout" Number, Option("txn_timeout");
    "database.use_mvcc_engine" Flag, SERIALIZABLE;
    "failover" SECTION, ABSENT;
    "feedback" SECTION, ABSENT;
    "fiber.io_collect_interval" Number, TUNING;
    "fiber.slice.err" Number, Own("");
    "fiber.slice.warn" Number, TUNING;
    "fiber.too_long_threshold" Number, TUNING;
    "fiber.top" SECTION, ABSENT;
    "fiber.tx_user_pool_size" Number, TUNING;
    "fiber.worker_pool_threads" Number, TUNING;
    "flightrec" SECTION, ABSENT;
    "iproto.advertise.client" Text, Own("");
    "iproto.advertise.peer" Map(2), Own("");
    "iproto.advertise.sharding" Map(2), Own("");
    "iproto.listen" List, Own("");
    "iproto.net_msg_max" Number, Option("net_msg_max");
    "iproto.readahead" Number, Option("readahead");
    "iproto.threads" Number, TUNING;
    "isolated" Flag, Own("false");
    "labels" Map(1), Own("");
    "log.file" Text, Own("var/log/{{ instance_name }}/tarantool.log");
    "log.format" Text, Option("log_format");
    "log.level" Text, Option("log_level");
    "log.modules" SECTION, LOG;
    "log.nonblock" Flag, LOG;
    "log.pipe" Text, LOG;
    "log.syslog" SECTION, LOG;
    "log.to" Text, Own("stderr");
    "lua.memory" Number, Option("lua_memory");
    "memtx.allocator" Text, TUNING;
    "memtx.max_tuple_size" Number, Option("memtx_max_tuple_size");
    "memtx.memory" Number, Option("memtx_memory");
    "memtx.min_tuple_size" Number, TUNING;
    "memtx.slab_alloc_factor" Number, TUNING;
    "memtx.slab_alloc_granularity" Number, TUNING;
    "memtx.sort_threads" Number, TUNING;
    "metrics" SECTION, Unused("the option http_listen serves the metrics");
    "process.background" Flag, PROCESS;
    "process.coredump" Flag, PROCESS;
    "process.pid_file" Text, Own("var/run/{{ instance_name }}/tarantool.pid");
    "process.strip_core" Flag, PROCESS;
    "process.title" Text, PROCESS;
    "process.username" Text, Own("");
    "process.work_dir" Text, Own("");
    "replication.anon" Flag, Option("replication_anon");
    "replication.anon_ttl" Number, Option("replication_anon_ttl");
    "replication.autoexpel" SECTION, Unused("remove a member with 'lycosa remove-member'");
    "replication.bootstrap_strategy" Text, Unused("new nodes choose their founder themselves, among those that may write");
    "replication.connect_timeout" Number, Option("replication_connect_timeout");
    "replication.election_fencing_mode" Text, Option("election_fencing_mode");
    "replication.election_mode" Text, Own("");
    "replication.election_timeout" Number, Option("election_timeout");
    "replication.failover" Text, Own("off");
    "replication.peers" List, Own("");
    "replication.skip_conflict" Flag, Option("replication_skip_conflict");
    "replication.sync_lag" Number, Option("replication_sync_lag");
    "replication.sync_timeout" Number, Option("replication_sync_timeout");
    "replication.synchro_queue_max_size" Number, Option("replication_synchro_queue_max_size");
    "replication.synchro_quorum" Text, Option("replication_synchro_quorum");
    "replication.synchro_timeout" Number, Option("replication_synchro_timeout");
    "replication.threads" Number, TUNING;
    "replication.timeout" Number, Option("replication_timeout");
    "roles" List, Own("");
    "roles_cfg" Map(1), Own("");
    "security" SECTION, ABSENT;
    "sharding.bucket_count" Number, Option("bucket_count");
    "sharding.connection_outdate_delay" Number, TUNING;
    "sharding.discovery_mode" Text, Option("discovery_mode");
    "sharding.failover_ping_timeout" Number, Option("failover_ping_timeout");
    "sharding.lock" Flag, Own("");
    "sharding.rebalancer_disbalance_threshold" Number, Option("rebalancer_disbalance_threshold");
    "sharding.rebalancer_max_receiving" Number, Option("rebalancer_max_receiving");
    "sharding.rebalancer_max_sending" Number, Option("rebalancer_max_sending");
    "sharding.rebalancer_mode" Text, Option("rebalancer_mode");
    "sharding.roles" List, Own("");
    "sharding.sched_move_quota" Number, Option("sched_move_quota");
    "sharding.sched_ref_quota" Number, Option("sched_ref_quota");
    "sharding.shard_index" Text, Option("shard_index");
    "sharding.sync_timeout" Number, Option("sync_timeout");
    "sharding.weight" Number, Own("1");
    "sharding.zone" Number, Option("zone");
    "snapshot.by.interval" Number, Option("checkpoint_interval");
    "snapshot.by.wal_size" Number, Option("checkpoint_wal_threshold");
    "snapshot.count" Number, Option("checkpoint_count");
    "snapshot.dir" Text, Own("var/lib/{{ instance_name }}");
    "snapshot.snap_io_rate_limit" Number, TUNING;
    "sql" SECTION, Unused("there is no SQL");
    "vinyl" SECTION, Unused("all data is in memory");
    "wal.cleanup_delay" Number, Option("wal_cleanup_delay");
    "wal.dir" Text, Own("var/lib/{{ instance_name }}");
    "wal.dir_rescan_delay" Number, TUNING;
    "wal.ext" SECTION, ABSENT;
    "wal.max_size" Number, Option("wal_max_size");
    "wal.mode" Text, Option("wal_mode");
    "wal.queue_max_size" Number, Option("wal_queue_max_size");
    "wal.retention_period" Number, Unused("see the option replication_retention_age");
}

/// Their values are the application's own, and hold no templates.
pub const OPAQUE: [&str; 2] = ["app.cfg", "roles_cfg"];

pub fn key(path: &str) -> std::option::Option<&'static Key> {
    KEYS.iter().find(|key| key.path == path)
}

/// Whether there are keys below `path`.
pub fn is_section(path: &str) -> bool {
    KEYS.iter().any(|key| key.path.strip_prefix(path).is_some_and(|rest| rest.starts_with('.')))
}

pub fn nearest(path: &str) -> &'static str {
    let path: String = path.chars().take(128).collect();
    let prefixes = |key: &Key| {
        let whole: &'static str = key.path;
        whole.match_indices('.').map(move |(at, _)| &whole[..at]).chain([whole])
    };
    let known = KEYS.iter().flat_map(prefixes).chain(["groups"]);
    known.min_by_key(|known| strsim::damerau_levenshtein(&path, known)).unwrap_or_default()
}
