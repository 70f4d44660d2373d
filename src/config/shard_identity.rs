//! A storage's place in `sharding`, and the options that follow from it.

use itertools::Itertools;

use super::{
    Address, Config, ConfigError, ElectionMode, Identification, Management, MemberConfig,
    RebalancerMode, SetConfig,
};
use crate::proto::status::ShardingRole;
use crate::proto::vshard::{Fault, MemberId, SetId};
use crate::proto::{InstanceUuid, ReplicasetUuid};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ShardIdentity {
    pub set: SetId,
    pub member: MemberId,
    pub is_elective: bool,
    /// The one that the configuration names.
    pub master: Option<MemberId>,
}

impl ShardIdentity {
    pub fn is_master(&self, is_writable: bool) -> bool {
        if self.is_elective { is_writable } else { self.master.as_ref() == Some(&self.member) }
    }

    pub fn non_master(&self) -> Fault {
        Fault::non_master(
            &self.member,
            &self.set,
            self.master.as_ref().filter(|master| **master != self.member),
        )
    }
}

fn invalid(name: &str, problem: impl Into<String>) -> ConfigError {
    ConfigError::Invalid { name: name.into(), problem: problem.into() }
}

impl Config {
    /// Gives the role by the word that the names of vshard's functions have.
    pub(crate) fn sharding_role(&self) -> Option<ShardingRole> {
        if self.is_router {
            Some(ShardingRole::Router)
        } else {
            self.shard_identity().map(|_| ShardingRole::Storage)
        }
    }

    /// Returns `None` unless this node is a storage.
    pub(crate) fn shard_identity(&self) -> Option<ShardIdentity> {
        let is_own = |id: &MemberId| match self.identification_mode {
            Identification::Uuid => {
                self.instance_uuid.is_some_and(|own| id.as_str().parse() == Ok(own))
            }
            Identification::Name => self.instance_name.as_deref() == Some(id.as_str()),
        };
        let (set, member, _) =
            self.sharding.members().find(|(_, id, _)| !self.is_router && is_own(id))?;
        let config = &self.sharding.sets[set];
        Some(ShardIdentity {
            set: set.clone(),
            member: member.clone(),
            is_elective: config.is_elective,
            master: config.master().cloned(),
        })
    }

    pub(crate) fn entries_of(&self, shard_identity: &ShardIdentity) -> (&SetConfig, &MemberConfig) {
        let set = &self.sharding.sets[&shard_identity.set];
        (set, &set.members[&shard_identity.member])
    }

    /// The options that all storages must agree on for a rebalance, in words.
    pub(crate) fn balance_plan(&self) -> String {
        let share = |(id, set): (&SetId, &SetConfig)| {
            format!("{id} {}", if set.is_locked { "locked".into() } else { set.weight.to_string() })
        };
        format!(
            "{} buckets for {}",
            self.bucket_count,
            self.sharding.sets.iter().map(share).join(", ")
        )
    }

    /// The replica set whose master rebalances.
    pub(crate) fn rebalancer(&self) -> Option<&SetId> {
        let chosen = self.sharding.rebalancer(self.rebalancer_mode == RebalancerMode::Auto);
        chosen.filter(|_| self.rebalancer_mode != RebalancerMode::Off)
    }

    pub(crate) fn manages_access(&self) -> bool {
        self.schema_management_mode == Management::Auto
    }

    /// The UUID that a member is known by, if it is.
    pub(crate) fn uuid_of(&self, id: &MemberId, member: &MemberConfig) -> Option<InstanceUuid> {
        match self.identification_mode {
            Identification::Uuid => id.as_str().parse().ok(),
            Identification::Name => member.uuid,
        }
    }

    /// `found` is the name in the node's data.
    pub(crate) fn check_set_name(&self, found: Option<&str>) -> Result<(), ConfigError> {
        if let Some((own, found)) =
            self.replicaset_name.as_deref().zip(found).filter(|(own, found)| own != found)
        {
            return Err(invalid(
                "replicaset_name",
                format!("it is '{own}', but this node's data is of the replica set {found:?}"),
            ));
        }
        let shard_identity =
            self.shard_identity().filter(|_| self.identification_mode == Identification::Name);
        match shard_identity
            .zip(found)
            .filter(|(shard_identity, found)| shard_identity.set.as_str() != *found)
        {
            Some((shard_identity, found)) => Err(invalid(
                "sharding",
                format!(
                    "it puts this node into '{}', but its data is of the replica set {found:?}",
                    shard_identity.set
                ),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check_sharding(&self) -> Result<(), ConfigError> {
        match (self.is_router, self.sharding.sets.is_empty()) {
            (true, true) => {
                return Err(invalid("sharding", "a router needs it; see docs/sharding.md"));
            }
            (false, false) => {}
            _ => return Ok(()),
        }
        let ids = || self.sharding.members().map(|(_, id, _)| id);
        let (option, is_by_uuid) = match self.identification_mode {
            Identification::Uuid => ("instance_uuid", true),
            Identification::Name => ("instance_name", false),
        };
        if let Some(id) =
            ids().find(|id| is_by_uuid && id.as_str().parse::<InstanceUuid>().is_err())
        {
            return Err(invalid(
                "sharding",
                format!(
                    "'{id}' is no UUID; to use names, set identification_mode = \"name_as_key\""
                ),
            ));
        }
        let shard_identity = self.shard_identity().ok_or_else(|| {
            invalid(
                option,
                format!(
                    "a storage must be one of the replicas in sharding: {}",
                    ids().take(32).join(", ")
                ),
            )
        })?;
        match () {
            () if self.replication_anon => {
                Err(invalid("replication_anon", "a storage must be a member of its replica set"))
            }
            () if self.manages_access()
                && self.entries_of(&shard_identity).1.address.login.is_none() =>
            {
                Err(invalid(
                    "sharding",
                    format!(
                        "the uri of '{}' needs a user:password@, which the master then creates",
                        shard_identity.member
                    ),
                ))
            }
            () => Ok(()),
        }
    }

    /// Sets the options that follow from this storage's place and have not been given outright.
    /// Those that a running node cannot change are left alone unless it `is_starting`.
    pub(crate) fn derive_from_shard_identity(
        &mut self,
        is_starting: bool,
    ) -> Result<(), ConfigError> {
        let Some(shard_identity) =
            self.shard_identity().filter(|_| self.box_cfg_mode == Management::Auto)
        else {
            return Ok(());
        };
        let (set, member) = self.entries_of(&shard_identity);
        let (set, member) = (set.clone(), member.clone());
        if !self.is_given("replication") {
            // A node that is alone needs no link, and may then be `in_memory`.
            let members = set.members.values().filter(|_| set.members.len() > 1);
            self.replication = members.map(|member| member.address.clone()).collect();
        }
        if !self.is_given("read_only")
            && (!set.is_elective || self.election_mode != ElectionMode::Off)
        {
            self.read_only = !set.is_elective && !member.is_master;
        }
        if is_starting && !self.is_given("listen") {
            let own = vec![Address { login: None, ..member.address.clone() }];
            self.listen = if member.listen.is_empty() { own } else { member.listen.clone() };
        }
        let set_uuid: Option<ReplicasetUuid> =
            set.uuid.or(shard_identity.set.as_str().parse().ok());
        let instance = self.uuid_of(&shard_identity.member, &member);
        agree("replicaset_uuid", &mut self.replicaset_uuid, set_uuid)?;
        agree("instance_uuid", &mut self.instance_uuid, instance)
    }
}

fn agree<T: PartialEq + Copy + std::fmt::Display>(
    name: &str,
    own: &mut Option<T>,
    listed: Option<T>,
) -> Result<(), ConfigError> {
    match (*own, listed) {
        (Some(own), Some(listed)) if own != listed => {
            Err(invalid(name, format!("this node's is {own}, but sharding gives it {listed}")))
        }
        _ => {
            *own = own.or(listed);
            Ok(())
        }
    }
}
