//! What every core may read of the rest of its node.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use arc_swap::ArcSwap;
use bytes::Bytes;

use super::meters::Meters;
use super::scripts::BucketRefs;
use super::{Events, Hearsay, RaftState, SharderState, SharedView};
use crate::config::{Address, Config, SessionOptions};
use crate::proto::replication::Ballot;
use crate::proto::status::{Comparison, ReadOnlyReason};
use crate::proto::{Gossip, InstanceUuid, Lsn, MemberSet, RunId, Term, Timestamp, Vclock, Version};
use crate::storage::files::{Directory, FileError, WalPosition};
use crate::typed::Hooks;

/// A published value. It must be dropped before the next one is asked for.
pub type Borrowed<'a, T> = Box<dyn Deref<Target = T> + 'a>;

/// The clocks, and the values that the actors publish. Nothing here blocks, and nothing changes the node.
pub trait Environment: Send + Sync {
    fn now(&self) -> Instant;

    /// The wall clock, which may be wrong and may jump.
    fn timestamp(&self) -> Timestamp;

    fn resources(&self) -> &Resources;

    /// The ReplicasetManager publishes this and the next.
    fn config(&self) -> Arc<Config>;

    fn standing(&self) -> Borrowed<'_, Standing>;

    /// The WalWriter publishes this.
    fn position(&self) -> WalPosition;

    /// The Store publishes this and the next.
    fn events(&self) -> Borrowed<'_, Events>;

    fn raft_state(&self) -> RaftState;

    /// The Sharder publishes this.
    fn sharder_state(&self) -> Borrowed<'_, SharderState>;

    /// Sessions ask for this all the time, so it should write no memory that threads share.
    fn session_options(&self) -> SessionOptions {
        SessionOptions::of(&self.config())
    }

    fn instance(&self) -> InstanceUuid {
        self.resources().instance
    }

    fn hooks(&self) -> &Hooks {
        &self.resources().hooks
    }

    fn directory(&self) -> Result<&Arc<Directory>, FileError> {
        self.resources().directory.as_ref().ok_or(FileError::NoDisk)
    }

    fn gossip(&self) -> Gossip {
        self.resources().hearsay.load().to_gossip(self.position().vclock, self.timestamp())
    }

    /// The ballot is made from published values alone, so that it is at hand while the node loads.
    fn ballot(&self) -> Ballot {
        let (standing, config) = (self.standing().clone(), self.config());
        let RaftState { queue_term, is_imposed, .. } = self.raft_state();
        let mut vclock = self.position().vclock;
        vclock.merge(&standing.recovering_to);
        let events = self.events();
        let is_anonymous =
            config.replication_anon || events.state.read_only == Some(ReadOnlyReason::Anonymous);
        Ballot {
            is_bare_router: false,
            shard_index: self.config().only_routes.then(|| self.config().shard_index.name().into()),
            is_configured_read_only: config.never_writes() || is_anonymous,
            can_lead: config.election_mode.may_lead(),
            elected_term: if is_imposed { Term(0) } else { queue_term },
            leader_address: None,
            shown: None,
            token_digest: None,
            run: Some(self.resources().run),
            id_among_masters: self.resources().hearsay.load().id_among_masters,
            is_read_only: events.state.read_only.is_some(),
            is_booted: standing.is_member,
            is_anonymous,
            is_lycosa: true,
            takes_reports: true,
            vclock,
            oldest_vclock: standing.oldest_xlog,
            bootstrap_leader: standing.bootstrap_leader,
            members: events.membership.members.values().map(|member| member.uuid).collect(),
        }
    }
}

/// What a node has from its start to its stop.
pub struct Resources {
    pub instance: InstanceUuid,
    pub run: RunId,
    /// A node that is `in_memory` has none.
    pub directory: Option<Arc<Directory>>,
    pub hooks: Hooks,
    /// This tells long work on other threads that the node is stopping.
    pub cancel: AtomicBool,
    pub shipped: Shipped,
    /// The Store publishes this. Nobody needs waking for it.
    pub hearsay: ArcSwap<Hearsay>,
    /// A recent batch of a peer's rows has made the Store run so many later writes again.
    pub replayed: AtomicUsize,
    /// The Comparer publishes this, by peer.
    pub comparisons: ArcSwap<BTreeMap<InstanceUuid, Comparison>>,
    pub meters: Arc<Meters>,
    pub view: Arc<SharedView>,
    pub broadcasts: Broadcasts,
    pub bucket_refs: BucketRefs,
}

/// The values of `box.broadcast`.
#[derive(Default)]
pub struct Broadcasts(Mutex<BTreeMap<String, Bytes>>);

impl Broadcasts {
    pub fn get(&self, key: &str) -> Option<Bytes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(key).cloned()
    }

    pub(super) fn set(&self, key: String, value: Option<Bytes>) {
        let mut values = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match value {
            Some(value) => values.insert(key, value),
            None => values.remove(&key),
        };
    }
}

impl Resources {
    pub fn new(
        instance: InstanceUuid,
        run: RunId,
        directory: Option<Directory>,
        hooks: Hooks,
    ) -> Self {
        let (cancel, shipped, hearsay, replayed, comparisons, meters) = Default::default();
        let directory = directory.map(Arc::new);
        Self {
            instance,
            run,
            directory,
            hooks,
            cancel,
            shipped,
            hearsay,
            replayed,
            comparisons,
            meters,
            view: Arc::default(),
            broadcasts: Broadcasts::default(),
            bucket_refs: BucketRefs::default(),
        }
    }
}

/// The highest own LSN that has left this node since it started. Each relay raises it before it sends.
#[derive(Default)]
pub struct Shipped(AtomicU64);

impl Shipped {
    pub fn get(&self) -> Lsn {
        Lsn(self.0.load(Ordering::SeqCst))
    }

    pub fn raise(&self, lsn: Lsn) {
        self.0.fetch_max(lsn.0, Ordering::SeqCst);
    }

    pub fn reset(&self) {
        self.0.store(0, Ordering::SeqCst);
    }
}

/// The ReplicasetManager's part of the node's ballot.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Standing {
    /// The directory has a snapshot, or is about to, so the node belongs to a replica set.
    pub is_member: bool,
    pub bootstrap_leader: Option<InstanceUuid>,
    /// While the node recovers, this is where its newest file starts. Tarantool 2.6 takes a loading peer
    /// with an empty vclock for a new one, and may found a second replica set.
    pub recovering_to: Vclock,
    pub oldest_xlog: Vclock,
    /// The Store refuses writes that the oldest release among the Tarantool peers could not apply.
    pub oldest_peer: Option<Version>,
    pub followed: Vec<Followed>,
    /// This node, and the members from which it gets their own rows as they write them.
    pub direct: MemberSet,
}

/// A peer that some link has led to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Followed {
    pub uuid: InstanceUuid,
    pub address: Address,
    /// The link works, and has caught up.
    pub is_following: bool,
    /// It gives fingerprints of its data, as neither Tarantool nor lycosa's first release does.
    pub answers_queries: bool,
    pub token_digest: Option<crate::proto::TokenDigest>,
}
