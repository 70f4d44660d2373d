//! The `sharding` option: the replica sets of a cluster, and their members.

use std::collections::BTreeMap;

use itertools::Itertools;
use toml::Value;

use super::Address;
use super::keys::{Found, Keys, Mistake, by_id, table};
use super::values::{self, Parsed};
use crate::proto::vshard::{MemberId, SetId};
use crate::proto::{InstanceUuid, ReplicaId, ReplicasetUuid};

const MAX_SETS: usize = 1000;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Topology {
    pub sets: BTreeMap<SetId, SetConfig>,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct SetConfig {
    pub weight: f64,
    pub is_locked: bool,
    /// `master = "auto"`: whoever is writable is the master.
    pub is_elective: bool,
    pub rebalancer: Option<bool>,
    pub uuid: Option<ReplicasetUuid>,
    pub members: BTreeMap<MemberId, MemberConfig>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct MemberConfig {
    pub address: Address,
    /// An empty list means `address`.
    pub listen: Vec<Address>,
    pub uuid: Option<InstanceUuid>,
    pub zone: Option<String>,
    pub is_master: bool,
    pub rebalancer: Option<bool>,
}

/// This has the distance from each zone to each other.
pub type Distances = BTreeMap<String, BTreeMap<String, f64>>;

impl SetConfig {
    /// The one that the configuration names.
    pub fn master(&self) -> Option<&MemberId> {
        self.members.iter().find(|(_, member)| member.is_master).map(|(id, _)| id)
    }
}

impl Topology {
    pub fn members(&self) -> impl Iterator<Item = (&SetId, &MemberId, &MemberConfig)> {
        self.sets.iter().flat_map(|(set, config)| {
            config.members.iter().map(move |(id, member)| (set, id, member))
        })
    }

    /// The set whose master rebalances. Unless `is_automatic`, that takes a flag on it or on a member.
    pub fn rebalancer(&self, is_automatic: bool) -> Option<&SetId> {
        let is_flagged = |set: &SetConfig| {
            set.rebalancer.unwrap_or_else(|| {
                set.members.values().any(|member| member.rebalancer == Some(true))
            })
        };
        let flagged = self.sets.iter().find(|(_, set)| is_flagged(set));
        // The choice is the same as vshard's, so that a mixed cluster has one rebalancer.
        let is_willing = |set: &SetId| is_automatic && self.sets[set].rebalancer.is_none();
        let masters = self.members().filter(|(set, _, member)| {
            is_willing(set) && member.is_master && member.rebalancer.is_none()
        });
        let appointed = masters.min_by_key(|(_, id, _)| *id).map(|(set, ..)| set);
        let elective = self.sets.iter().find(|(id, set)| set.is_elective && is_willing(id));
        flagged.map(|(id, _)| id).or(appointed).or(elective.map(|(id, _)| id))
    }

    fn check(&self) -> Parsed<()> {
        let flags = self
            .sets
            .values()
            .map(|set| set.rebalancer)
            .chain(self.members().map(|(.., member)| member.rebalancer));
        if let Some(id) = self.members().map(|(_, id, _)| id).duplicates().next() {
            Err(format!("'{id}' is in two replica sets"))
        } else if let Some(endpoint) = self
            .members()
            .map(|(.., member)| member.address.endpoint.to_string())
            .duplicates()
            .next()
        {
            Err(format!("two members have the address {endpoint}"))
        } else if flags.filter(|flag| *flag == Some(true)).count() > 1 {
            Err("only one replica set or member may have rebalancer = true".into())
        } else if !self.sets.is_empty() && self.sets.values().all(|set| set.weight == 0.0) {
            Err("at least one replica set must have a weight above 0".into())
        } else if self.sets.len() > MAX_SETS {
            Err(format!("it may have at most {MAX_SETS} replica sets"))
        } else {
            Ok(())
        }
    }
}

pub fn topology(value: &Value) -> Parsed<Topology> {
    let topology = Topology { sets: by_id(value, set).map_err(Mistake::describe)? };
    topology.check().map(|()| topology)
}

/// The keys that lead to what [`topology`] refuses.
pub fn path_to_mistake(value: &Value) -> Vec<String> {
    by_id::<SetId, _>(value, set).err().map(|mistake| mistake.path).unwrap_or_default()
}

fn set(mut keys: Keys) -> Found<SetConfig> {
    let set = SetConfig {
        weight: keys.take("weight", values::amount)?.unwrap_or(1.0),
        is_locked: keys.take("lock", values::flag)?.unwrap_or_default(),
        is_elective: keys.take("master", |value| values::one_of(value, &[("auto", ())]))?.is_some(),
        rebalancer: keys.take("rebalancer", values::flag)?,
        uuid: keys.take("uuid", values::uuid)?.flatten(),
        members: keys.take("replicas", |value| by_id(value, member))?.unwrap_or_default(),
    };
    keys.finish()?;
    match set.members.values().filter(|member| member.is_master).count() {
        _ if !(1..ReplicaId::COUNT).contains(&set.members.len()) => {
            Err(format!("it needs from 1 to {} replicas", ReplicaId::COUNT - 1).into())
        }
        1.. if set.is_elective => {
            Err("with master = \"auto\", no replica may have master = true".into())
        }
        2.. => Err("only one replica may have master = true".into()),
        _ => Ok(set),
    }
}

fn member(mut keys: Keys) -> Found<MemberConfig> {
    let address = keys.take("uri", |value| {
        let addresses = values::addresses(value)?;
        addresses.into_iter().exactly_one().map_err(|_| String::from("it must be one address"))
    })?;
    let listen = keys.take("listen", values::addresses)?.unwrap_or_default();
    // vshard shows it in its logs, and that is all.
    keys.take("name", values::label)?;
    let (uuid, zone) =
        (keys.take("uuid", values::uuid)?.flatten(), keys.take("zone", values::label)?.flatten());
    let (is_master, rebalancer) = (
        keys.take("master", values::flag)?.unwrap_or_default(),
        keys.take("rebalancer", values::flag)?,
    );
    keys.finish()?;
    let address = address.ok_or("it needs a uri, such as \"storage:secret@db1:3301\"")?;
    Ok(MemberConfig { address, listen, uuid, zone, is_master, rebalancer })
}

pub fn distances(value: &Value) -> Parsed<Distances> {
    // Lua sends a table whose keys are 1, 2 and so on as an array.
    let by_zone = |value: &Value| match value {
        Value::Array(items) => {
            Ok((1..).map(|zone: u32| zone.to_string()).zip(items.iter().cloned()).collect())
        }
        _ => table(value),
    };
    let row = |value| {
        by_zone(&value)?
            .into_iter()
            .map(|(zone, distance)| Ok((zone, values::amount(&distance)?)))
            .collect::<Parsed<_>>()
    };
    by_zone(value)?.into_iter().map(|(zone, value)| Ok((zone, row(value)?))).collect()
}
