//! Who belongs to the replica set: `_cluster`, and the set's own rows in `_schema`.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::proto::msgpack::{self, Preview, Reader, Token};
use crate::proto::replication::Join;
use crate::proto::{Code, Error, InstanceUuid, Lsn, ReplicaId, ReplicasetUuid, Result, Vclock};
use crate::storage::tuple::Tuple;

/// Starts the key of a row in `_schema`. A UUID follows, which is the row's value too.
pub const FORMER_MASTER: &str = "former_master:";
/// Likewise, followed by an id. The value is the UUID that last had it.
pub const REMOVED_MEMBER: &str = "removed_member:";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub uuid: InstanceUuid,
    pub name: Option<String>,
}

impl Member {
    pub fn refuse_namesake(&self) -> Error {
        let Self { uuid, name } = self;
        let name = name.as_deref().unwrap_or_default();
        Code::INSTANCE_NAME_DUPLICATE
            .error(format!("Duplicate replica name {name}, already occupied by {uuid}"))
    }
}

/// Tarantool 3 takes no other into `_cluster`.
pub fn is_instance_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Membership {
    pub replicaset: Option<ReplicasetUuid>,
    pub replicaset_name: Option<String>,
    pub cluster_name: Option<String>,
    /// The release whose system spaces the replica set has, such as `2.11.5`.
    pub schema_label: String,
    pub members: BTreeMap<ReplicaId, Member>,
    /// Those whose writes another member has taken over.
    pub former_masters: BTreeSet<InstanceUuid>,
    /// The last node that was removed from under each id.
    pub removed: BTreeMap<ReplicaId, InstanceUuid>,
}

impl Membership {
    /// The keys in `_schema` that matter here start with one of these.
    pub const KEY_PREFIXES: [&str; 5] =
        ["cluster", FORMER_MASTER, REMOVED_MEMBER, "replicaset_", "version"];

    pub fn parse<'a>(
        schema: impl Iterator<Item = &'a Tuple>,
        cluster: impl Iterator<Item = &'a Tuple>,
    ) -> Result<Self> {
        let mut membership = Self::default();
        for tuple in schema {
            match tuple.field(0) {
                Token::Str(b"cluster" | b"replicaset_uuid") => {
                    membership.replicaset = Some(uuid(tuple)?)
                }
                Token::Str(b"cluster_name") => membership.cluster_name = text(tuple, 1),
                Token::Str(b"version") => {
                    membership.schema_label =
                        msgpack::items(tuple.bytes()).skip(1).map(Preview).join(".")
                }
                Token::Str(b"replicaset_name") => membership.replicaset_name = text(tuple, 1),
                Token::Str(key) if key.starts_with(FORMER_MASTER.as_bytes()) => {
                    membership.former_masters.extend(uuid::<InstanceUuid>(tuple))
                }
                Token::Str(key) => membership.removed.extend(removed_id(key).zip(uuid(tuple).ok())),
                _ => {}
            }
        }
        for tuple in cluster {
            let mut reader = Reader::new(tuple.bytes());
            reader.array()?;
            let id = ReplicaId::new(reader.uint()?)
                .filter(|id| *id != ReplicaId::LOCAL)
                .ok_or_else(|| {
                    Code::REPLICA_MAX
                        .error(format!("A member's id must be from 1 to {}", ReplicaId::COUNT - 1))
                })?;
            membership.members.insert(id, Member { uuid: uuid(tuple)?, name: text(tuple, 2) });
        }
        Ok(membership)
    }

    pub fn id_of(&self, uuid: InstanceUuid) -> Option<ReplicaId> {
        self.members.iter().find(|(_, member)| member.uuid == uuid).map(|(id, _)| *id)
    }

    #[inline]
    pub fn has(&self, id: ReplicaId, uuid: InstanceUuid) -> bool {
        self.members.get(&id).is_some_and(|member| member.uuid == uuid)
    }

    pub fn others(&self, own: InstanceUuid) -> Vec<InstanceUuid> {
        self.members.values().map(|member| member.uuid).filter(|uuid| *uuid != own).collect()
    }

    pub fn name_of(&self, uuid: InstanceUuid) -> Option<&str> {
        self.members.values().find(|member| member.uuid == uuid)?.name.as_deref()
    }

    pub fn named(&self, name: &str) -> Option<(ReplicaId, &Member)> {
        let mut members = self.members.iter().map(|(id, member)| (*id, member));
        members.find(|(_, member)| member.name.as_deref() == Some(name))
    }

    /// A new node with a member's name takes that member's place. `held` is the data's position.
    pub fn id_for(&self, Join { instance, name, .. }: &Join, held: &Vclock) -> Result<ReplicaId> {
        if let Some(name) = name.as_deref().filter(|name| !is_instance_name(name)) {
            return Err(Code::ILLEGAL_PARAMS.error(format!("Invalid instance name {name:.80?}")));
        }
        match (self.id_of(*instance), name.as_deref().and_then(|name| self.named(name))) {
            (Some(own), Some((id, holder))) if id != own => Err(holder.refuse_namesake()),
            (Some(id), _) | (None, Some((id, _))) => Ok(id),
            (None, None) => self.free_id(held),
        }
    }

    /// A removed node may still write under its id, so such ids are given last.
    fn free_id(&self, held: &Vclock) -> Result<ReplicaId> {
        let free = ReplicaId::members().filter(|id| !self.members.contains_key(id));
        free.min_by_key(|id| self.removed.contains_key(id) || held.get(*id) > Lsn(0)).ok_or_else(|| {
            Code::REPLICA_MAX.error(format!(
                "Replica count limit reached: {}; run 'lycosa remove-member' for those that are gone",
                self.members.len()
            ))
        })
    }
}

fn removed_id(key: &[u8]) -> Option<ReplicaId> {
    ReplicaId::new(str::from_utf8(key).ok()?.strip_prefix(REMOVED_MEMBER)?.parse().ok()?)
}

fn text(tuple: &Tuple, field: u32) -> Option<String> {
    match tuple.field(field) {
        Token::Str(bytes) => Some(String::from_utf8_lossy(bytes).into_owned()),
        _ => None,
    }
}

/// Both spaces keep a UUID in their second field.
fn uuid<T: std::str::FromStr>(tuple: &Tuple) -> Result<T> {
    let text = text(tuple, 1).unwrap_or_default();
    text.parse().map_err(|_| Code::INVALID_UUID.error(format!("Invalid UUID: {text}")))
}
