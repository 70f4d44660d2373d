//! What the ReplicasetManager is sent.

use actix::Message;
use bytes::BytesMut;

use crate::actors::session::Responder;
use crate::actors::store::StoreStatus;
use crate::client::socket::Detached;
use crate::proto::replication::Attach;
use crate::proto::{InstanceUuid, ReplicaId, ReplicasetUuid, Result, SyncId, Vclock};
use crate::replication::links::{LinkId, LinkState, Peer, Quorum};
use crate::storage::schema::Membership;

/// What a loading node is doing or waiting for.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Loading {
    pub activity: String,
    /// The directory has a snapshot, so the node belongs to a replica set.
    pub is_member: bool,
}

/// The node has loaded. It is an orphan until its links meet `quorum`, if there is one.
#[derive(Message)]
#[rtype(result = "()")]
pub struct StartReplication {
    pub membership: Membership,
    pub quorum: Option<Quorum>,
    pub wal_io: &'static str,
}

/// Closes every link, and admits no more followers.
#[derive(Message)]
#[rtype(result = "()")]
pub struct StopReplication;

/// Answered once no relay is left. They end by themselves after sending the last of a closed log.
#[derive(Message)]
#[rtype(result = "()")]
pub struct AwaitRelays(pub tokio::sync::oneshot::Sender<()>);

/// From the Store: `_cluster` has changed.
#[derive(Message)]
#[rtype(result = "()")]
pub struct MembershipChanged(pub Membership);

/// From the Checkpointer: the oldest position that the xlogs can serve.
#[derive(Message)]
#[rtype(result = "()")]
pub struct OldestXlog(pub Vclock);

/// VOTE. The status is `None` while the node is loading.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Vote {
    pub status: Option<StoreStatus>,
    pub responder: Responder,
}

/// CALL `box.info`. The status is `None` while the node is loading.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Describe {
    pub status: Option<StoreStatus>,
    pub responder: Responder,
}

/// CALL `box.cfg`. A new `replication` list is answered once each address has been tried.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Reconfigure {
    pub arguments: Vec<u8>,
    pub responder: Responder,
}

/// From an Applier that has been greeted. Answered with the replica set to subscribe for, or with
/// `None` if the link is to go no further.
#[derive(Message)]
#[rtype(result = "Option<ReplicasetUuid>")]
pub struct Identified {
    pub link: LinkId,
    pub peer: Peer,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct LinkSubscribed {
    pub link: LinkId,
    pub peer_id: ReplicaId,
}

#[derive(Message)]
#[rtype(result = "()")]
pub struct LinkChanged {
    pub link: LinkId,
    pub state: LinkState,
}

/// A connection on which an authorised user has sent JOIN or SUBSCRIBE.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Handover {
    pub socket: Detached,
    /// What had been read past the request.
    pub input: BytesMut,
    /// For logs.
    pub address: String,
    pub sync: SyncId,
    pub request: Attach,
}

/// From a Relay: its follower holds rows of this node that this node lacks.
#[derive(Message)]
#[rtype(result = "()")]
pub struct PeerIsAhead {
    pub peer: InstanceUuid,
    pub vclock: Vclock,
}

/// From a Relay, as its last act. After a join the connection may come back with a SUBSCRIBE.
#[derive(Message)]
#[rtype(result = "()")]
pub struct RelayEnded {
    pub peer: InstanceUuid,
    pub outcome: Result<Option<Box<Handover>>>,
}
