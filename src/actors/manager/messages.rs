//! What the ReplicasetManager is sent.

use actix::Message;
use bytes::BytesMut;
use serde::Serialize;
use tokio::sync::{oneshot, watch};

use crate::actors::relay::Downstream;
use crate::actors::session::{Attached, Responder};
use crate::client::socket::Detached;
use crate::config::{Config, Form};
use crate::proto::replication::Ballot;
use crate::proto::vshard;
use crate::proto::{Holes, InstanceUuid, ReplicaId, ReplicasetUuid, Result, Vclock, Version};
use crate::replication::links::{LinkId, LinkState, Quorum};
use crate::replication::probes::Scope;
use crate::replication::registration::Approach;
use crate::storage::files::divergences::Divergences;
use crate::storage::schema::Membership;
use crate::txn::StoreStatus;

/// The manager's part of the node's ballot.
#[derive(Debug, Default, Clone)]
pub struct Standing {
    /// The directory has a snapshot, or is about to, so the node belongs to a replica set.
    pub is_member: bool,
    pub bootstrap_leader: Option<InstanceUuid>,
    /// While it recovers, where its newest file starts. Tarantool 2.6 takes a loading peer with an
    /// empty vclock for a new one, and may found a second replica set.
    pub recovering_to: Vclock,
    pub oldest_xlog: Vclock,
    /// For the Store: the oldest release among the Tarantool peers.
    pub oldest_peer: Option<crate::proto::Version>,
}

/// What a loading node is doing or waiting for.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Loading {
    pub activity: String,
    pub standing: Standing,
}

/// The node has loaded. It is an orphan until its links meet `quorum`, if there is one.
#[derive(Message)]
#[rtype(result = "()")]
pub struct StartReplication {
    pub membership: Membership,
    pub quorum: Option<Quorum>,
    /// The peers that followed this node before it started.
    pub former_followers: Vec<InstanceUuid>,
    pub divergences: Divergences,
    pub wal_io: &'static str,
    pub is_anonymous: bool,
}

/// Closes every link, and admits no more followers.
#[derive(Message)]
#[rtype(result = "()")]
pub struct StopReplication;

/// Answered once no relay is left. They end by themselves after sending the last of a closed log.
#[derive(Message)]
#[rtype(result = "()")]
pub struct AwaitRelays(pub oneshot::Sender<Result<()>>);

/// From a rejoin: ends every relay, and admits none until the rejoin is over. Answered once none is left.
#[derive(Message)]
#[rtype(result = "()")]
pub struct DismissRelays(pub oneshot::Sender<Result<()>>);

/// From the Store: `_cluster` has changed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct MembershipChanged(pub Membership);

/// From the Checkpointer: which xlogs there are. It is `box.info.gc` too.
#[derive(Message, Default, Clone, Serialize)]
#[rtype(result = "()")]
pub struct Retained {
    /// The oldest position that they can serve.
    pub vclock: Vclock,
    /// The bytes of those that only replicas need, and those replicas.
    pub held_size: u64,
    pub held_for: Vec<InstanceUuid>,
}

/// CALL `box.info`. The status is `None` while the node is loading.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Describe {
    pub status: Option<StoreStatus>,
    pub responder: Responder,
}

/// The same for the HTTP routes.
#[cfg(feature = "http")]
#[derive(Message)]
#[rtype(result = "Vec<u8>")]
pub struct EncodeInfo(pub Option<StoreStatus>);

/// CALL `box.cfg`, or one of vshard's. A new `replication` list is answered once each address has been tried.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reconfigure {
    pub form: Form,
    pub arguments: Vec<u8>,
    pub responder: Responder,
}

/// The configuration as it was last read, and as it is now.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reload(pub Box<[Config; 2]>, pub Responder);

/// From the Sharder: for the acknowledgements of this follower, if it has a relay.
#[derive(Message)]
#[rtype(result = "Option<watch::Receiver<Option<Downstream>>>")]
pub struct WatchAcks(pub InstanceUuid);

/// From the Sharder: for the link to this master, or if that is not known, for the best link.
#[derive(Message)]
#[rtype(result = "Option<vshard::Upstream>")]
pub struct DescribeUpstream(pub Option<InstanceUuid>);

/// What a link needs in order to subscribe.
pub struct SubscribePermit {
    pub replicaset: ReplicasetUuid,
    pub approach: Approach,
    /// Set while the peer may still be applying rows that this node sent before it restarted, and
    /// has lost. It closes when the peer subscribes anew, which it does only after the last of them.
    pub unsettled: Option<watch::Receiver<()>>,
    pub scope: Scope,
    pub holes: Holes,
    /// Rows up to here may differ from the peer's.
    pub accepted: Vclock,
    pub is_master_former: bool,
}

/// From an Applier that has been greeted. Answered with `None` if the link is to go no further.
#[derive(Message)]
#[rtype(result = "Option<Result<SubscribePermit>>")]
pub struct Identified {
    pub link: LinkId,
    pub peer: InstanceUuid,
    pub version: Version,
    pub ballot: Ballot,
}

/// From an Applier: its peer has answered REGISTER.
#[derive(Message)]
#[rtype(result = "()")]
pub struct RegisterAnswered {
    pub has_id: bool,
}

/// For the host.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Report {
    /// What the node last did or waited for while it was loading.
    pub activity: String,
    pub links: Vec<LinkReport>,
    /// Or is doing so.
    pub will_rejoin: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinkReport {
    /// Without its password.
    pub address: String,
    pub peer: Option<InstanceUuid>,
    pub state: LinkState,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct LinkSubscribed {
    pub link: LinkId,
    pub peer_id: ReplicaId,
    pub ballot: Ballot,
    /// The peer has a row that `force_recovery` dropped from this node's data, and lacks none that way.
    pub fills_hole: bool,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct LinkChanged {
    pub link: LinkId,
    pub state: LinkState,
    /// It failed at the PROMOTE of a later term, which this node's rows do not fit.
    pub is_outdated: bool,
}

/// A connection on which an authorised user has asked to replicate.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Handover {
    pub socket: Detached,
    /// What had been read past the request.
    pub input: BytesMut,
    /// For logs.
    pub address: String,
    pub attached: Attached,
}

/// From a Relay: its follower holds rows of this node that this node lacks.
#[derive(Message)]
#[rtype(result = "()")]
pub struct PeerIsAhead {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
}

/// From a Relay: this member has been sent all of this node's data.
#[derive(Message)]
#[rtype(result = "()")]
pub struct PeerJoined(pub InstanceUuid);

/// From a Relay, as its last act. After a join the connection may come back with a SUBSCRIBE.
#[derive(Message)]
#[rtype(result = "()")]
pub struct RelayEnded {
    pub peer: InstanceUuid,
    pub outcome: Result<Option<Box<Handover>>>,
}
