//! A node's status, which is `box.info` on the wire.
//!
//! It has Tarantool's shape, with some fields added. Tarantool's releases differ in what they give, so a
//! field that is absent or has another type reads as its default.

mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;

use super::{ForkPoint, InstanceUuid, Lsn, ReplicaId, ReplicasetUuid, Term, Vclock};

pub use report::StatusReport;
#[cfg(feature = "http")]
pub use report::cut_tuples;

/// With this argument, `box.info` gives the [`StatusReport`]s of the other members.
pub const REPORTS: &str = "reports";

pub const DRIFT_REMEDY: &str =
    "see which is right with `lycosa diff`, then run `lycosa repair SOURCE TARGET`";

/// Declares structs whose fields are public and are read leniently.
macro_rules! records {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$field_meta])* #[serde(deserialize_with = "lenient")] pub $field: $type,)*
        }
    )*};
}

/// Declares enums that travel as words, and that keep a word which only another program uses.
macro_rules! words {
    ($($(#[$meta:meta])* enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)* })*) => {$(
        $(#[$meta])*
        #[derive(Debug, Default, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant,)*
            /// Another program has used this word.
            #[serde(untagged)]
            Other($crate::proto::status::Text),
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Self::$variant => f.write_str($word),)*
                    Self::Other(word) => write!(f, "{word}"),
                }
            }
        }
    )*};
}

#[cfg(feature = "http")]
pub(crate) use words;

words! {
    enum NodeState {
        #[default]
        Loading = "loading",
        Orphan = "orphan",
        Running = "running",
        /// Its Store does not answer, so only a report can say this.
        Stuck = "stuck",
    }

    enum ReadOnlyReason {
        #[default]
        Loading = "loading",
        Config = "config",
        Election = "election",
        Synchro = "synchro",
        Anonymous = "anonymous",
        Orphan = "orphan",
        Twin = "twin",
        Diverged = "diverged",
        Removed = "removed",
        Rejoining = "rejoining",
    }

    enum LinkStatus {
        #[default]
        Connect = "connect",
        Sync = "sync",
        Follow = "follow",
        Disconnected = "disconnected",
        Loading = "loading",
        Stopped = "stopped",
        Diverged = "diverged",
        Off = "off",
    }

    enum ShardingRole {
        #[default]
        Storage = "storage",
        Router = "router",
    }
}

records! {
    struct Status {
        version: Text,
        package: Text,
        /// An anonymous replica has the id 0.
        id: Option<ReplicaId>,
        uuid: InstanceUuid,
        name: Option<Text>,
        pid: u32,
        uptime: u64,
        listen: Option<Listen>,
        status: NodeState,
        ro: bool,
        ro_reason: Option<ReadOnlyReason>,
        lsn: Lsn,
        signature: u64,
        vclock: Vclock,
        schema_version: u64,
        replicaset: Replicaset,
        /// Tarantool 2 has the replica set's UUID here.
        cluster: Replicaset,
        replication: ById<Member>,
        replication_anon: Anonymous,
        election: Option<Election>,
        synchro: Option<Synchro>,
        gc: Retained,
        config: Option<ClusterFile>,
        /// This says in words why the node is read-only or still loading. Tarantool has none of the fields from here on.
        ro_details: Option<Text>,
        /// These links lead to peers whose ids are not known, so `replication` cannot show them.
        replication_unidentified: Vec<Link>,
        conflicts: Conflicts,
        convergence: Convergence,
        set_aside: SetAside,
        former_masters: Option<BTreeSet<InstanceUuid>>,
        /// This number is given as text, since many clients have no integers of 64 bits.
        run: Text,
        wal: Option<Wal>,
        memtx: Memtx,
        stat: Counts,
        #[serde(skip_serializing_if = "Option::is_none")]
        sharding: Option<ShardingRole>,
    }

    struct Replicaset {
        uuid: Option<ReplicasetUuid>,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<Text>,
    }

    struct Member {
        id: ReplicaId,
        uuid: InstanceUuid,
        name: Option<Text>,
        lsn: Lsn,
        #[serde(skip_serializing_if = "Option::is_none")]
        upstream: Option<Link>,
        #[serde(skip_serializing_if = "Option::is_none")]
        downstream: Option<Link>,
        /// Only lycosa has this, and only for a member that it follows.
        #[serde(skip_serializing_if = "Option::is_none")]
        comparison: Option<Comparison>,
    }

    /// What the background comparison with one peer has found.
    struct Comparison {
        /// A whole round last ended without a difference at this Unix time.
        agreed_at: Option<f64>,
        /// So many keys are known to differ. There may be more.
        differences: usize,
        /// These name the first of them.
        #[serde(skip_serializing_if = "Option::is_none")]
        space: Option<Text>,
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<Text>,
        #[serde(skip_serializing_if = "Option::is_none")]
        remedy: Option<Text>,
        /// Some rows may have left a difference, and have not been looked at yet.
        has_doubts: bool,
        /// This is why the attempts fail, once that has lasted.
        #[serde(skip_serializing_if = "Option::is_none")]
        message: Option<Text>,
    }

    /// A link in either direction. Its times are in seconds.
    struct Link {
        status: LinkStatus,
        /// An upstream has the peer's address, and so has the link to an anonymous replica.
        #[serde(skip_serializing_if = "Option::is_none")]
        peer: Option<Text>,
        /// A downstream that works has the follower's last acknowledgement.
        #[serde(skip_serializing_if = "Option::is_none")]
        vclock: Option<Vclock>,
        #[serde(skip_serializing_if = "Option::is_none")]
        idle: Option<f64>,
        /// lycosa leaves this out unless the link works, since an old figure would look healthy.
        #[serde(skip_serializing_if = "Option::is_none")]
        lag: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        message: Option<Text>,
        /// It repeats the message if that is about the connection.
        #[serde(skip_serializing_if = "Option::is_none")]
        system_message: Option<Text>,
        /// This is the message of a stopped link without the tuples that it quotes.
        #[serde(skip_serializing_if = "Option::is_none")]
        summary: Option<Text>,
        /// The two nodes have diverged here.
        #[serde(skip_serializing_if = "Option::is_none")]
        position: Option<ForkPoint>,
        #[serde(skip_serializing_if = "Option::is_none")]
        remedy: Option<Text>,
    }

    struct Anonymous {
        count: usize,
        /// In Tarantool, these take a call of their own.
        replicas: BTreeMap<InstanceUuid, Option<Link>>,
    }

    /// The id 0 stands for nobody, here and in [`Queue`].
    struct Election {
        /// Tarantool has neither this nor the next.
        mode: Option<Text>,
        /// Neither `read_only` nor its mode keeps the node from leading.
        may_stand: Option<bool>,
        state: Text,
        term: Term,
        vote: ReplicaId,
        leader: ReplicaId,
        leader_name: Option<Text>,
        #[serde(skip_serializing_if = "Option::is_none")]
        leader_idle: Option<f64>,
    }

    struct Synchro {
        quorum: usize,
        queue: Queue,
    }

    struct Queue {
        owner: ReplicaId,
        term: Term,
        len: usize,
        size: usize,
        busy: bool,
        /// There is a synchronous space, and no owner that could write to it.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        unclaimed: bool,
    }

    struct ClusterFile {
        /// It is `uninitialized` on a Tarantool 3 that runs from no YAML file.
        status: Text,
    }

    /// What the xlogs hold.
    struct Retained {
        /// This is the oldest position from which they can serve a replica.
        vclock: Option<Vclock>,
        /// These are the bytes of the xlogs that only replicas need, and those replicas.
        held_size: Option<u64>,
        held_for: Vec<InstanceUuid>,
        consumers: Vec<Consumer>,
        /// Some member's position is not known yet, so all xlogs are kept.
        is_paused: bool,
    }

    /// The xlogs after this position are kept for a follower. It moves on when files are reviewed.
    struct Consumer {
        name: Text,
        vclock: Vclock,
        signature: u64,
    }

    struct Conflicts {
        count: u64,
        journal: Option<Text>,
    }

    struct Convergence {
        /// These members take writes, as far as this node knows.
        masters: Vec<ReplicaId>,
        versions_size: usize,
        versions_limit: usize,
        /// So many rows have come after the versions that order them were dropped.
        unordered: u64,
        /// The wall clocks of these masters are far ahead of this node's, by so many seconds.
        clocks_ahead: ById<f64>,
    }

    /// What rejoins have left, and nobody has acknowledged.
    struct SetAside {
        count: usize,
        folders: Vec<Text>,
    }

    struct Wal {
        mode: Text,
        io: Option<Text>,
        queue_size: usize,
        /// A write has hung for this many seconds.
        stalled: f64,
    }

    struct Memtx {
        used: usize,
        limit: usize,
        slabs: usize,
    }

    /// What the node has done since it started.
    struct Counts {
        requests: BTreeMap<String, u64>,
        /// So many replies were errors.
        request_failures: u64,
        request_times: Histogram,
        connections: u64,
        wal_writes: Histogram,
        wal_bytes: u64,
        wal_failures: u64,
        wal_failure: Option<Text>,
        checkpoints: u64,
        checkpoint_failures: u64,
        checkpoint_failure: Option<Text>,
        credentials_failure: Option<Text>,
    }

    struct Histogram {
        counts: Vec<u64>,
        nanoseconds: u64,
    }
}

fn lenient<'a, T: DeserializeOwned + Default, D: Deserializer<'a>>(
    input: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(Json::deserialize(input)?).unwrap_or_default())
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Listen {
    One(Text),
    Many(Vec<Text>),
}

#[cfg(feature = "http")]
impl Listen {
    pub fn first(&self) -> Option<String> {
        match self {
            Self::One(address) => Some(address.to_string()),
            Self::Many(addresses) => addresses.first().map(Text::to_string),
        }
    }
}

/// Words that a node or its user has chosen. They are displayed with control characters escaped.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text(pub String);

impl Text {
    pub fn of(value: impl fmt::Display) -> Self {
        Self(value.to_string())
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::error::write_escaped(&self.0, f)
    }
}

/// A table by member id. Lua gives one whose keys run from 1 as an array.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct ById<T>(pub BTreeMap<ReplicaId, T>);

impl<'a, T: DeserializeOwned> Deserialize<'a> for ById<T> {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        let entries: Vec<_> = match Json::deserialize(input)? {
            Json::Array(items) => (1..).map(Some).zip(items).collect(),
            Json::Object(map) => map.into_iter().map(|(id, it)| (id.parse().ok(), it)).collect(),
            _ => return Err(serde::de::Error::custom("not a table")),
        };
        let entry = |(id, value): (Option<u64>, Json)| {
            Some((ReplicaId::new(id?)?, T::deserialize(value).ok()?))
        };
        Ok(Self(entries.into_iter().filter_map(entry).collect()))
    }
}

impl<'a> Deserialize<'a> for Vclock {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        let mut vclock = Self::default();
        for (id, lsn) in ById::deserialize(input)?.0 {
            vclock.set(id, Lsn::MAX.min(lsn));
        }
        Ok(vclock)
    }
}

#[cfg(feature = "http")]
impl Status {
    pub fn of_reply(info: Json) -> Self {
        Self::deserialize(info).unwrap_or_default()
    }
}

impl Link {
    /// Tarantool keeps showing the last lag of a link that has failed.
    #[cfg(feature = "http")]
    pub fn working_lag(&self) -> Option<f64> {
        self.lag.filter(|_| self.works())
    }

    #[cfg(feature = "http")]
    pub fn address(&self) -> String {
        self.peer.clone().unwrap_or_default().to_string()
    }

    pub fn works(&self) -> bool {
        matches!(self.status, LinkStatus::Sync | LinkStatus::Follow)
    }
}
