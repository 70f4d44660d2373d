//! The values that clients can watch.

use std::sync::Arc;

use bytes::Bytes;

use crate::consensus::ElectionState;
use crate::proto::InstanceUuid;
use crate::proto::msgpack::{EXT_UUID, Encode, NIL, encoded};
use crate::proto::status::{NodeState, ReadOnlyReason};
use crate::storage::schema::Membership;

/// What sessions need to know of the node without asking. The Store publishes it when it changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Events {
    pub state: State,
    /// Why it is read-only, in words.
    pub reason: Option<String>,
    /// That reason says to write here instead.
    pub leader_address: Option<Arc<str>>,
    pub membership: Membership,
    /// Then a connection need not log in to send large requests.
    pub is_open_to_guest: bool,
}

/// The part that is cheap enough to compare after every commit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct State {
    pub status: NodeState,
    pub read_only: Option<ReadOnlyReason>,
    pub is_configured_read_only: bool,
    pub schema_version: u64,
    pub election_state: ElectionState,
}

impl Events {
    pub const KEYS: [&str; 4] = ["box.schema", "box.status", "box.election", "box.id"];

    pub fn loading(is_configured_read_only: bool) -> Self {
        let state = State {
            status: NodeState::Loading,
            read_only: Some(ReadOnlyReason::Loading),
            is_configured_read_only,
            schema_version: 0,
            election_state: ElectionState::default(),
        };
        Self {
            state,
            reason: None,
            leader_address: None,
            membership: Membership::default(),
            is_open_to_guest: false,
        }
    }

    /// Gives the value in the shape that Tarantool gives it.
    pub fn value(&self, key: &str, instance: InstanceUuid) -> Option<Bytes> {
        let Self { state, membership, .. } = self;
        let id = membership.id_of(instance);
        let text =
            |text: Option<&String>| text.map_or(NIL.to_vec(), |text| encoded(|out| out.str(text)));
        Some(match key {
            "box.schema" => encoded(|out| out.map(1).str("version").uint(state.schema_version)),
            "box.status" => encoded(|out| {
                out.map(4)
                    .str("is_ro")
                    .bool(state.read_only.is_some())
                    .str("is_ro_cfg")
                    .bool(state.is_configured_read_only);
                out.str("status")
                    .str(state.status.to_string())
                    .str("dd_version")
                    .str(&membership.schema_label)
            }),
            "box.election" => encoded(|out| {
                out.map(4)
                    .str("term")
                    .uint(state.election_state.vote.term.0)
                    .str("role")
                    .str(state.election_state.role.name())
                    .str("is_ro")
                    .bool(state.read_only.is_some())
                    .str("leader")
                    .uint(state.election_state.leader.map_or(0, |id| id.get()))
            }),
            "box.id" => encoded(|out| {
                let replicaset = membership.replicaset.map(|uuid| uuid.0).unwrap_or_default();
                out.map(6)
                    .str("id")
                    .uint(id.map_or(0, |id| id.get()))
                    .str("instance_uuid")
                    .ext(EXT_UUID, instance.0.as_bytes());
                out.str("instance_name")
                    .raw(&text(id.and_then(|id| membership.members[&id].name.as_ref())));
                out.str("replicaset_uuid").ext(EXT_UUID, replicaset.as_bytes());
                out.str("replicaset_name").raw(&text(membership.replicaset_name.as_ref()));
                out.str("cluster_name").raw(&text(membership.cluster_name.as_ref()))
            }),
            _ => return None,
        })
    }
}
