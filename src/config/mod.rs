//! The options, defined once for the file, the variables, the flags and `box.cfg`.

mod address;
mod calls;
#[cfg(feature = "lua")]
mod cluster;
mod credentials;
pub mod inapplicable;
mod keys;
mod quorum;
mod script;
mod secret;
mod sessions;
mod shard_identity;
mod sources;
mod tls;
mod topology;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use toml::Value;
use tracing::Level;

use crate::proto::{InstanceUuid, ReplicasetUuid};
use crate::storage::buckets::ShardIndex;
use crate::storage::files::WalMode;
use crate::storage::versions::Rules;
use credentials::credentials;
use topology::{Distances, distances, topology};
use values::{
    addresses, amount, at_least, bucket_count, discovery, election_mode, fencing, flag,
    identification, instance_name, label, log_format, log_level, management, names, optional_count,
    optional_path, optional_period, optional_socket, optional_up_to, path, period, quorum,
    rebalancer_mode, seconds, shard_index, uuid, wal_io, wal_mode, whole,
};

pub use address::{Address, CONTROL_SOCKET, Endpoint};
pub use calls::{Form, Identity};
#[cfg(feature = "lua")]
pub use cluster::{Cluster, Process};
pub use credentials::{Credentials, Grantee, Target};
pub use quorum::QuorumFormula;
pub use secret::{Password, Secret};
pub use sessions::{MAX_IO_THREADS, SessionOptions};
pub use shard_identity::ShardIdentity;
pub use sources::ConfigError;
pub use tls::Tls;
pub use topology::{MemberConfig, SetConfig, Topology};

const MIB: usize = 1 << 20;
/// A busy disk or machine may pause for less than this, however small `replication_timeout` is.
pub const MIN_STALL: Duration = Duration::from_secs(3);

/// How the WAL reaches the kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WalIo {
    Auto,
    Ring,
    Plain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ElectionMode {
    Off,
    Voter,
    /// It stands when it is told to.
    Manual,
    Candidate,
}

impl ElectionMode {
    pub fn name(self) -> &'static str {
        values::name_of(self, values::ELECTION_MODES)
    }

    pub fn may_lead(self) -> bool {
        matches!(self, Self::Manual | Self::Candidate)
    }
}

/// When a leader that lacks a quorum of followers resigns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fencing {
    Off,
    /// When their links fail.
    Soft,
    /// After half as long a silence.
    Strict,
}

/// What the keys in `sharding` are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Identification {
    Uuid,
    Name,
}

impl Identification {
    pub fn name(self) -> &'static str {
        if self == Self::Uuid { "uuid_as_key" } else { "name_as_key" }
    }

    /// Under which vshard reports such a key.
    pub fn field(self) -> &'static str {
        if self == Self::Uuid { "uuid" } else { "name" }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RebalancerMode {
    Auto,
    /// Only where `sharding` has the flag for it.
    Manual,
    Off,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Discovery {
    On,
    /// Until all buckets are found.
    Once,
    Off,
}

/// Whether a storage sees to something itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Management {
    Auto,
    Manual,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    Plain,
    Json,
}

/// One option, for building a command line or a help page.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct OptionInfo {
    /// As in Tarantool's `box.cfg`.
    pub name: &'static str,
    /// What it does, in a sentence or two.
    pub help: &'static str,
    /// The value when none is given. Empty if there is no fixed one.
    pub default: &'static str,
    /// It is true or false.
    pub is_flag: bool,
    /// It takes a list.
    pub is_list: bool,
    /// CALL `box.cfg` can change it while the node runs.
    pub is_live: bool,
}

macro_rules! options {
    (@is_live fixed) => { false };
    (@is_live live) => { true };
    ($($(#[doc = $help:literal])+ $when:ident $name:ident: $type:ty = $default:literal, $parse:expr;)*) => {
        /// The options of a node, under the names and in the units of Tarantool's `box.cfg`.
        #[derive(Debug, Clone)]
        pub struct Config {
            $(pub(crate) $name: $type,)*
            pub(crate) admin_password: Option<Secret>,
            /// The options have come from this file of Tarantool 3's.
            #[cfg(feature = "lua")]
            pub(crate) cluster: Option<std::sync::Arc<Cluster>>,
            pub(crate) is_router: bool,
            /// It was started as a router, and has not merely been given that role as well.
            pub(crate) only_routes: bool,
            /// The options that have been set outright, and so do not follow from others.
            given: BTreeSet<&'static str>,
            /// These are their values as they were given, but for those that may hold a password.
            spelled: BTreeMap<&'static str, Value>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($name: $parse(&Value::from($default)).expect("every default is valid"),)*
                    admin_password: None,
                    #[cfg(feature = "lua")]
                    cluster: None,
                    is_router: false,
                    only_routes: false,
                    given: BTreeSet::new(),
                    spelled: BTreeMap::new(),
                }
            }
        }

        impl Config {
            /// Every option.
            pub const OPTIONS: &[OptionInfo] = &[$(OptionInfo {
                name: stringify!($name),
                help: concat!($($help),+).trim_ascii(),
                default: $default,
                is_flag: matches!(stringify!($parse).as_bytes(), b"flag"),
                is_list: matches!(stringify!($parse).as_bytes(), b"addresses" | b"names"),
                is_live: options!(@is_live $when),
            }),*];

            /// Takes from `after` the options in which it differs from `before`, and returns their names.
            fn adopt_changes(&mut self, before: &Self, after: &Self) -> Vec<&'static str> {
                let mut names = Vec::new();
                $(if before.$name != after.$name {
                    self.$name.clone_from(&after.$name);
                    self.note_spelling(stringify!($name), after.spelled.get(stringify!($name)));
                    names.push(stringify!($name));
                })*
                names
            }

            /// Returns whether the value changed, or `None` if there is no such option.
            /// No value means the default.
            fn assign(&mut self, name: &str, value: Option<&Value>) -> Option<Result<bool, String>> {
                match name {
                    $(stringify!($name) => {
                        match value {
                            Some(_) => self.given.insert(stringify!($name)),
                            None => self.given.remove(stringify!($name)),
                        };
                        self.note_spelling(stringify!($name), value);
                        let new = $parse(value.unwrap_or(&Value::from($default)));
                        Some(new.map(|new| std::mem::replace(&mut self.$name, new) != self.$name))
                    })*
                    _ => None,
                }
            }
        }
    };
}

options! {
    /// Where the snapshots, the xlogs and the control socket are kept.
    fixed data_dir: PathBuf = "lycosa-data", path;
    /// Keep no files at all, and lose the data at every stop. With replication, it needs replication_anon.
    fixed in_memory: bool = "false", flag;
    /// Where clients and peers connect. A port alone means every interface.
    fixed listen: Vec<Address> = "127.0.0.1:3301", addresses;
    /// Where /metrics, the health checks and the status page are served, as host:port. Nowhere if unset.
    fixed http_listen: Option<Endpoint> = "", optional_socket;
    /// A file whose first line is the password that admin gets if this node founds a replica set.
    fixed admin_password_file: Option<PathBuf> = "", optional_path;
    /// The users and roles that a writable node creates, and whose passwords and rights it keeps as they stand here:
    /// a table in the file, and elsewhere inline TOML or JSON. No call can set it.
    live credentials: Credentials = "", credentials;
    /// The peers to follow. An empty node joins one of them.
    live replication: Vec<Address> = "", addresses;
    /// Refuse clients' writes to replicated spaces. Rows from peers still apply.
    live read_only: bool = "false", flag;
    /// The UUID that a new node takes, and that an existing one must have. Random if unset.
    fixed instance_uuid: Option<InstanceUuid> = "", uuid;
    /// The node's name in its replica set. A new node with the name of a dead member replaces that member.
    fixed instance_name: Option<String> = "", instance_name;
    /// The UUID that a new replica set takes, and that an existing one must have. Random if unset.
    fixed replicaset_uuid: Option<ReplicasetUuid> = "", uuid;
    /// The name that a replica set takes if it has none, and that it must have otherwise.
    fixed replicaset_name: Option<String> = "", instance_name;

    /// What an acknowledged write survives: nothing (none), a crash (write), a power cut (fsync).
    fixed wal_mode: WalMode = "fsync", wal_mode;
    /// How the WAL is written: io_uring, plain, or auto for io_uring with fsync and the faster of them otherwise.
    fixed wal_io: WalIo = "auto", wal_io;
    /// The size in bytes at which the next xlog is started.
    fixed wal_max_size: usize = "268435456", at_least::<1>;
    /// The spaces whose old and new rows the WAL leaves out, so that change streams give their requests instead.
    fixed wal_without_old_rows: Vec<String> = "", names;
    /// The bytes that may wait for the WAL before further writes wait too.
    live wal_queue_max_size: usize = "16777216", whole::<1, { 1024 * MIB }>;
    /// In a directory taken over from Tarantool, the seconds for which xlogs are kept for members
    /// that have not connected.
    fixed wal_cleanup_delay: Duration = "14400", seconds;
    /// The seconds between checkpoints; 0 for none.
    live checkpoint_interval: Duration = "3600", seconds;
    /// The bytes of xlogs since the last checkpoint at which the next one starts.
    live checkpoint_wal_threshold: usize = "4294967296", at_least::<1>;
    /// How many snapshots to keep.
    live checkpoint_count: usize = "2", at_least::<1>;
    /// Start even if xlogs are damaged or missing, keeping what is readable.
    fixed force_recovery: bool = "false", flag;
    /// If another node has the data directory, follow its files, and take over when it dies.
    fixed hot_standby: bool = "false", flag;

    /// The seconds between heartbeats and between reconnects. A link that is silent for four
    /// times as long is dropped.
    live replication_timeout: Duration = "1", period;
    /// With replication_connect_quorum set, the seconds that an empty node first waits for all its peers.
    live replication_connect_timeout: Duration = "30", seconds;
    /// How many addresses in replication a starting node must catch up with before it takes
    /// writes. If unset, all; with elections, a quorum.
    live replication_connect_quorum: Option<usize> = "", optional_count;
    /// The lag in seconds below which a link counts as caught up.
    live replication_sync_lag: Duration = "10", period;
    /// The seconds for which box.cfg waits for a new replication list to catch up.
    live replication_sync_timeout: Duration = "0", seconds;
    /// Skip a peer's row whose key is taken, instead of stopping the link. The nodes then differ.
    live replication_skip_conflict: bool = "false", flag;
    /// Let a duplicate key converge instead of stopping the link: the later write is refused, as on one node.
    live replication_resolve_conflict: bool = "false", flag;
    /// The bytes that the versions of writes may take while another master has not seen those. A quarter
    /// of memtx_memory if unset.
    live replication_versions_size: Option<usize> = "", optional_count;
    /// The seconds between two comparisons of all the data with each peer that is followed; 0 for none.
    live replication_check_interval: Duration = "60", seconds;
    /// The bytes of xlogs that may be kept for replicas alone. Past that the oldest go.
    live replication_retention_size: usize = "10737418240", at_least::<0>;
    /// The seconds for which an xlog may be kept for replicas alone.
    live replication_retention_age: Duration = "604800", seconds;
    /// The seconds for which a node that is behind every peer's WAL waits before it joins again.
    live replication_rejoin_delay: Duration = "5", seconds;
    /// Follow without an id, and so read-only. Turning it off registers the node as a member.
    live replication_anon: bool = "false", flag;
    /// The seconds for which xlogs are kept for an anonymous replica that has disconnected.
    live replication_anon_ttl: Duration = "3600", seconds;
    /// The only spaces whose tuples an anonymous replica holds. All if unset.
    fixed replication_spaces: Vec<String> = "", names;

    /// How many members must have a synchronous transaction, and vote for a leader. A number, or a
    /// formula in N, the number of members.
    live replication_synchro_quorum: QuorumFormula = "N / 2 + 1", quorum;
    /// The seconds for which a synchronous transaction or a linearizable read waits for its quorum.
    live replication_synchro_timeout: Duration = "5", period;
    /// The bytes of rows that may wait for a quorum before further writes wait too; 0 for no limit.
    live replication_synchro_queue_max_size: usize = "16777216", at_least::<0>;
    /// The node's part in elections: off, voter, manual (it stands on box.ctl.promote) or candidate.
    live election_mode: ElectionMode = "off", election_mode;
    /// The seconds after which an election that nobody has won is held again.
    live election_timeout: Duration = "5", period;
    /// Whether a leader without a quorum of followers resigns: off, soft, or strict for before they elect another.
    live election_fencing_mode: Fencing = "soft", fencing;

    /// The bytes of tuples and indexes beyond which clients' writes are refused. Half of the
    /// memory of the machine or its cgroup if unset.
    live memtx_memory: Option<usize> = "", optional_count;
    /// The size in bytes of the largest tuple that a client may write.
    live memtx_max_tuple_size: usize = "1048576", whole::<1, { 256 * MIB }>;
    /// The bytes read from a client's socket at a time.
    live readahead: usize = "65536", whole::<128, { 256 * MIB }>;
    /// The requests of one connection that may be in progress.
    live net_msg_max: usize = "4096", at_least::<1>;
    /// The threads for clients' sockets, TLS and reads. With 0, the thread that writes does that too. If unset, two
    /// fewer than the cores, and 0 with under four cores.
    fixed io_threads: Option<usize> = "", optional_up_to::<MAX_IO_THREADS>;
    /// The connections that may be open, the control socket's aside.
    live max_connections: usize = "10000", at_least::<1>;
    /// The seconds after which a connection that has not logged in is closed, unless guest has rights.
    live login_timeout: Duration = "15", period;
    /// The seconds after which a transaction is aborted, unless its BEGIN gives another limit.
    live txn_timeout: Duration = "3600", period;
    /// The bytes of recent changes that an embedded node keeps for its change streams.
    live change_buffer_size: usize = "16777216", at_least::<0>;
    /// A Lua script that runs once the node has loaded. With it, Lua may use files, processes and sockets.
    fixed app: Option<PathBuf> = "", optional_path;
    /// The bytes that Lua may allocate. If unset, 2 GiB, or a quarter of the machine's memory if that is less.
    live lua_memory: Option<usize> = "", optional_count;
    /// The least severe messages to log: error, warn, info, verbose or debug.
    fixed log_level: Level = "info", log_level;
    /// The form of the log's lines: plain or json.
    fixed log_format: LogFormat = "plain", log_format;

    // From here on they are vshard's, which its `cfg` calls set all at once.
    /// The replica sets of a sharded cluster and their members, as vshard takes them: a table in the
    /// file, and elsewhere inline TOML or JSON.
    live sharding: Topology = "", topology;
    /// What the keys in sharding are: uuid_as_key or name_as_key.
    live identification_mode: Identification = "uuid_as_key", identification;
    /// Into how many buckets the rows are divided, for the life of the cluster.
    live bucket_count: u32 = "3000", bucket_count;
    /// The name or number of the index that makes a space sharded.
    live shard_index: ShardIndex = "bucket_id", shard_index;
    /// With auto, a storage takes listen, replication and read_only from sharding unless they are set. With manual it does not.
    live box_cfg_mode: Management = "auto", management;
    /// With auto, a master creates the user of its uri, with its grants. With manual_access it does not.
    live schema_management_mode: Management = "auto", management;
    /// The seconds for which a master that is configured as a replica waits for the others to get its rows.
    live sync_timeout: Duration = "1", seconds;
    /// Who rebalances: one master (auto), only one that is flagged in sharding (manual), or nobody (off).
    live rebalancer_mode: RebalancerMode = "auto", rebalancer_mode;
    /// The percentage by which a replica set may miss its share of the buckets before a rebalance starts.
    live rebalancer_disbalance_threshold: f64 = "1", amount;
    /// How many buckets a replica set sends at once.
    live rebalancer_max_sending: usize = "1", whole::<1, 15>;
    /// How many buckets a replica set receives at once.
    live rebalancer_max_receiving: usize = "100", at_least::<1>;
    /// The seconds after which the rebalancer gives up on one bucket's transfer. A day if unset.
    live rebalancer_bucket_send_timeout: Option<Duration> = "", optional_period;
    /// How many map-reduce calls may go ahead of a transfer that waits.
    live sched_ref_quota: usize = "300", at_least::<1>;
    /// How many transfers may go ahead of a map-reduce call that waits.
    live sched_move_quota: usize = "1", at_least::<1>;
    /// Whether a router looks for buckets in the background: on, off, or once.
    live discovery_mode: Discovery = "on", discovery;
    /// A router's zone. It reads from the members that are nearest.
    live zone: Option<String> = "", label;
    /// For a router, the distance from each zone to each other, as a table of tables.
    live weights: Distances = "", distances;
    /// The seconds between a router's checks of each storage.
    live failover_interval: Duration = "1", period;
    /// The seconds after which such a check has failed.
    live failover_ping_timeout: Duration = "5", period;
    /// How many in a row must go unanswered before a router avoids the storage.
    live failover_sequential_fail_count: usize = "3", at_least::<1>;
    /// The seconds of lag beyond which a router avoids a replica.
    live failover_replica_lag_limit: Duration = "30", period;
}

impl Config {
    /// The options of a node that has no buckets, and serves plain requests, `crud.*` and `vshard.router.*`. It needs
    /// `sharding`, and keeps no files unless it is given a `data_dir`.
    pub fn for_router() -> Self {
        Self { is_router: true, only_routes: true, ..Self::default() }
    }

    /// Whether a router's own users and grants outlast a restart, or its operator has said that they need not.
    pub(crate) fn keeps_users(&self) -> bool {
        !self.in_memory || self.is_given("in_memory")
    }

    /// vshard's own, which are the last.
    pub(crate) fn vshard_options() -> impl Iterator<Item = &'static str> {
        Self::OPTIONS.iter().map(|option| option.name).skip_while(|name| *name != "sharding")
    }

    /// Sets the options that follow from others, for a node that is about to start.
    pub(crate) fn complete(&mut self) -> Result<(), ConfigError> {
        self.check_sharding()?;
        self.derive_from_shard_identity(true)?;
        self.in_memory |=
            self.is_router && !self.is_given("data_dir") && !self.is_given("in_memory");
        self.check_combinations()?;
        self.check_peer_files(&[])
    }

    /// For a node that has no data yet, since the file may be gone afterwards.
    pub(crate) fn read_admin_password(&mut self) -> Result<(), ConfigError> {
        if let Some(path) = &self.admin_password_file {
            let invalid =
                |problem| ConfigError::Invalid { name: "admin_password_file".into(), problem };
            self.admin_password = Some(Secret::read("file", path).map_err(invalid)?);
        }
        Ok(())
    }

    /// Of the addresses in `replication` that are not among `old`.
    fn check_peer_files(&self, old: &[Address]) -> Result<(), ConfigError> {
        self.replication.iter().filter(|address| !old.contains(address)).try_for_each(|address| {
            let invalid = |problem| ConfigError::Invalid { name: "replication".into(), problem };
            address.check_files().map_err(invalid)
        })
    }

    pub(crate) fn has_cluster_file(&self) -> bool {
        #[cfg(feature = "lua")]
        return self.cluster.is_some();
        #[cfg(not(feature = "lua"))]
        false
    }

    pub(crate) fn is_given(&self, name: &str) -> bool {
        self.given.contains(name)
    }

    /// Sets the password that `admin` gets if this node founds a replica set.
    pub fn set_admin_password(&mut self, password: impl Into<String>) {
        self.admin_password = Some(Secret::new(password));
    }

    /// The `log_level` option. The library installs no subscriber, so its host applies this.
    pub fn log_level(&self) -> Level {
        self.log_level
    }

    /// Whether the `log_format` option is `json`. That too is for the host to apply.
    pub fn logs_json(&self) -> bool {
        self.log_format == LogFormat::Json
    }

    /// Checks the options that depend on each other.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.clone().complete()
    }

    fn check_combinations(&self) -> Result<(), ConfigError> {
        let (name, problem) = match () {
            () if self.hot_standby && self.in_memory => {
                ("hot_standby", "it follows files, so it does not go with in_memory")
            }
            () if self.app.is_some() && !cfg!(feature = "lua") => {
                ("app", "lycosa has been built without its feature lua")
            }
            () if self.replication_anon && self.election_mode != ElectionMode::Off => (
                "election_mode",
                "an anonymous replica takes no part in elections, so it must be off",
            ),
            () if self.replication_anon => return Ok(()),
            () if !self.replication_spaces.is_empty() => (
                "replication_spaces",
                "it needs replication_anon, since a member must hold every space",
            ),
            () if self.in_memory && !self.replication.is_empty() => (
                "in_memory",
                "with replication it needs replication_anon, or each start would use up one of the 31 ids",
            ),
            () => return Ok(()),
        };
        Err(ConfigError::Invalid { name: name.into(), problem: problem.into() })
    }

    pub(crate) fn set_data_dir(&mut self, path: PathBuf) {
        self.data_dir = path;
        self.given.insert("data_dir");
    }

    /// Such a node can neither found a replica set nor register a member.
    pub(crate) fn never_writes(&self) -> bool {
        self.read_only || self.election_mode == ElectionMode::Voter
    }

    pub(crate) fn has_log(&self) -> bool {
        !self.in_memory && self.wal_mode != WalMode::None
    }

    /// `default_memory` is the default of `memtx_memory`. The Store knows more of the node's role and peers.
    pub(crate) fn version_rules(&self, default_memory: usize) -> Rules {
        let default_limit = self.memtx_memory.unwrap_or(default_memory) / 4;
        Rules {
            limit: self.replication_versions_size.unwrap_or(default_limit),
            resolves: self.replication_resolve_conflict,
            // With elections, one member writes at a time, and its successor has seen its rows.
            is_writer: !self.read_only
                && !self.replication_anon
                && self.election_mode == ElectionMode::Off,
            has_tarantool: false,
        }
    }

    /// How long a peer may be silent before its link is dropped.
    pub(crate) fn disconnect_timeout(&self) -> Duration {
        4 * self.replication_timeout
    }

    /// How long its Store or its disk may be stuck before a leader makes way.
    pub(crate) fn stall_limit(&self) -> Duration {
        self.disconnect_timeout().max(MIN_STALL)
    }

    /// Sets it as the call did that the node remembers.
    pub(crate) fn recall_read_only(&mut self, read_only: bool) {
        self.read_only = read_only;
        self.given.insert("read_only");
    }

    pub(crate) fn wal_mode_name(&self) -> &'static str {
        values::name_of(self.wal_mode, values::WAL_MODES)
    }
}

#[cfg(test)]
mod tests;
