//! The messages that nodes exchange around the rows themselves.

use super::msgpack::{self, Encode, Malformed, Reader, SmallMap};
use super::{Error, Header, InstanceUuid, Kind, ReplicaId, ReplicasetUuid, Result, Row};
use super::{SyncId, Timestamp, Vclock, Version, frame, key};

/// What a node says of itself to anyone who sends VOTE, even while it is loading.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Ballot {
    /// The `read_only` option.
    pub is_configured_read_only: bool,
    /// Read-only for any reason.
    pub is_read_only: bool,
    /// The node belongs to a replica set.
    pub is_booted: bool,
    pub is_anonymous: bool,
    pub vclock: Vclock,
    /// The oldest position from which its xlogs can serve a replica.
    pub oldest_vclock: Vclock,
    /// Whom an empty node has chosen to found its replica set or to take it in. Tarantool 3 founds
    /// one only when all its peers name it.
    pub bootstrap_leader: Option<InstanceUuid>,
    /// Empty from Tarantool 2.6, which does not say.
    pub members: Vec<InstanceUuid>,
}

impl Ballot {
    const IS_RO_CFG: u64 = 1;
    const VCLOCK: u64 = 2;
    const GC_VCLOCK: u64 = 3;
    const IS_RO: u64 = 4;
    const IS_ANON: u64 = 5;
    const IS_BOOTED: u64 = 6;
    const BOOTSTRAP_LEADER: u64 = 8;
    const MEMBERS: u64 = 9;

    pub fn encode_body(&self, out: &mut Vec<u8>) {
        let mut map = SmallMap::begin(out.map(1).uint(key::BALLOT));
        map.key(Self::IS_RO_CFG).bool(self.is_configured_read_only);
        map.key(Self::IS_RO).bool(self.is_read_only);
        map.key(Self::IS_ANON).bool(self.is_anonymous);
        map.key(Self::IS_BOOTED).bool(self.is_booted);
        self.vclock.encode(map.key(Self::VCLOCK));
        self.oldest_vclock.encode(map.key(Self::GC_VCLOCK));
        if let Some(leader) = self.bootstrap_leader {
            map.key(Self::BOOTSTRAP_LEADER).str(leader.to_string());
        }
        let out = map.key(Self::MEMBERS).array(self.members.len());
        self.members.iter().for_each(|member| _ = out.str(member.to_string()));
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        let (mut ballot, mut is_booted) = (Self::default(), None);
        let mut visit = |key, reader: &mut Reader| {
            match key {
                Self::IS_RO_CFG => ballot.is_configured_read_only = reader.bool()?,
                Self::IS_RO => ballot.is_read_only = reader.bool()?,
                Self::IS_ANON => ballot.is_anonymous = reader.bool()?,
                Self::IS_BOOTED => is_booted = Some(reader.bool()?),
                Self::VCLOCK => ballot.vclock = Vclock::decode(reader)?,
                Self::GC_VCLOCK => ballot.oldest_vclock = Vclock::decode(reader)?,
                Self::MEMBERS => ballot.members = list(reader, InstanceUuid::decode)?,
                _ => reader.skip(1)?,
            }
            Ok(())
        };
        msgpack::body_entries(body, |key, reader| match key {
            key::BALLOT => reader.entries(&mut visit),
            _ => reader.skip(1),
        })?;
        // Tarantool 2.6 has no such key, and Tarantool 3 leaves it false during recovery.
        // A node that takes writes or holds rows has a replica set all the same.
        ballot.is_booted = is_booted.unwrap_or(!ballot.is_read_only) || !ballot.vclock.is_empty();
        Ok(ballot)
    }
}

fn list<T>(
    reader: &mut Reader,
    item: impl Fn(&mut Reader) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    (0..reader.array()?).map(|_| item(reader)).collect()
}

/// The body keys of every message below. Each message takes those that it needs.
#[derive(Default)]
struct Fields {
    instance: Option<InstanceUuid>,
    instance_name: Option<String>,
    replicaset: Option<ReplicasetUuid>,
    vclock: Option<Vclock>,
    version: Version,
    is_anonymous: bool,
    filter: Vec<ReplicaId>,
    vclock_sync: Option<u64>,
}

impl Fields {
    fn decode(body: &[u8]) -> Result<Self> {
        let mut fields = Self::default();
        msgpack::body_entries(body, |key, reader| {
            match key {
                key::INSTANCE_UUID => fields.instance = Some(InstanceUuid::decode(reader)?),
                key::INSTANCE_NAME => fields.instance_name = Some(reader.text()?.to_owned()),
                key::REPLICASET_UUID => fields.replicaset = Some(ReplicasetUuid::decode(reader)?),
                key::VCLOCK => fields.vclock = Some(Vclock::decode(reader)?),
                key::SERVER_VERSION => fields.version = Version(reader.uint()?),
                key::REPLICA_ANON => fields.is_anonymous = reader.bool()?,
                key::ID_FILTER => fields.filter = list(reader, ReplicaId::decode)?,
                key::VCLOCK_SYNC => fields.vclock_sync = Some(reader.uint()?),
                _ => reader.skip(1)?,
            }
            Ok(())
        })?;
        Ok(fields)
    }
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Error::missing_field(name))
}

/// A request that turns a connection into a replication stream.
#[derive(Debug, Clone)]
pub enum Attach {
    Join(Join),
    /// An anonymous replica asks for all the data.
    Fetch(InstanceUuid),
    /// An anonymous replica at this position asks for an id.
    Register(Join, Vclock),
    Subscribe(Subscribe),
}

impl Attach {
    pub(super) fn decode(kind: Kind, body: &[u8]) -> Result<Self> {
        Ok(match kind {
            Kind::JOIN => Self::Join(Join::decode(body)?),
            // Tarantool 2.6 does not say who it is.
            Kind::FETCH_SNAPSHOT => {
                Self::Fetch(Fields::decode(body)?.instance.unwrap_or_else(InstanceUuid::random))
            }
            Kind::REGISTER => Self::Register(
                Join::decode(body)?,
                required(Fields::decode(body)?.vclock, "VCLOCK")?,
            ),
            _ => Self::Subscribe(Subscribe::decode(body)?),
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let (kind, vclock) = match self {
            Self::Join(_) => (Kind::JOIN, None),
            Self::Fetch(_) => (Kind::FETCH_SNAPSHOT, None),
            Self::Register(_, vclock) => (Kind::REGISTER, Some(vclock)),
            Self::Subscribe(subscribe) => return subscribe.encode(out),
        };
        frame::put(out, &Header::of(kind), |out| {
            let mut map = SmallMap::begin(out);
            map.key(key::INSTANCE_UUID).str(self.instance().to_string());
            map.key(key::SERVER_VERSION).uint(Version::OURS.0);
            vclock.into_iter().for_each(|vclock| vclock.encode(map.key(key::VCLOCK)));
        });
    }

    pub fn instance(&self) -> InstanceUuid {
        match self {
            Self::Join(join) | Self::Register(join, _) => join.instance,
            Self::Fetch(instance) => *instance,
            Self::Subscribe(subscribe) => subscribe.instance,
        }
    }

    /// Whether it comes from a replica that neither has an id nor wants one.
    pub fn is_anonymous(&self) -> bool {
        matches!(self, Self::Fetch(_) | Self::Subscribe(Subscribe { is_anonymous: true, .. }))
    }
}

/// An empty node asks for all the data and for an id.
#[derive(Debug, Clone)]
pub struct Join {
    pub instance: InstanceUuid,
    pub name: Option<String>,
}

impl Join {
    pub fn decode(body: &[u8]) -> Result<Self> {
        let fields = Fields::decode(body)?;
        Ok(Self {
            instance: required(fields.instance, "INSTANCE_UUID")?,
            name: fields.instance_name,
        })
    }
}

/// A replica asks for every row after its vclock, now and in future.
#[derive(Debug, Clone)]
pub struct Subscribe {
    pub replicaset: Option<ReplicasetUuid>,
    pub instance: InstanceUuid,
    pub vclock: Vclock,
    pub version: Version,
    /// Origins whose rows it does not want.
    pub filter: Vec<ReplicaId>,
    pub is_anonymous: bool,
}

impl Subscribe {
    pub fn encode(&self, out: &mut Vec<u8>) {
        frame::put(out, &Header::of(Kind::SUBSCRIBE), |out| {
            let mut map = SmallMap::begin(out);
            if let Some(replicaset) = self.replicaset {
                map.key(key::REPLICASET_UUID).str(replicaset.to_string());
            }
            map.key(key::INSTANCE_UUID).str(self.instance.to_string());
            self.vclock.encode(map.key(key::VCLOCK));
            map.key(key::SERVER_VERSION).uint(self.version.0);
            map.key(key::REPLICA_ANON).bool(self.is_anonymous);
            let out = map.key(key::ID_FILTER).array(self.filter.len());
            self.filter.iter().for_each(|id| _ = out.uint(id.get()));
        });
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        let fields = Fields::decode(body)?;
        Ok(Self {
            replicaset: fields.replicaset,
            instance: required(fields.instance, "INSTANCE_UUID")?,
            vclock: required(fields.vclock, "VCLOCK")?,
            version: fields.version,
            filter: fields.filter,
            is_anonymous: fields.is_anonymous,
        })
    }
}

/// The master's answer to SUBSCRIBE.
#[derive(Debug, Clone)]
pub struct Subscribed {
    pub master: ReplicaId,
    pub replicaset: Option<ReplicasetUuid>,
    pub replicaset_name: Option<String>,
    pub vclock: Vclock,
}

impl Subscribed {
    pub fn encode(&self, sync: SyncId, out: &mut Vec<u8>) {
        frame::put(out, &Header { sync, origin: self.master, ..Header::of(Kind::OK) }, |out| {
            let mut map = SmallMap::begin(out);
            if let Some(replicaset) = self.replicaset {
                map.key(key::REPLICASET_UUID).str(replicaset.to_string());
            }
            if let Some(name) = &self.replicaset_name {
                map.key(key::REPLICASET_NAME).str(name);
            }
            self.vclock.encode(map.key(key::VCLOCK));
        });
    }

    pub fn decode(row: &Row) -> Result<Self> {
        let fields = Fields::decode(&row.body)?;
        let vclock = required(fields.vclock, "VCLOCK")?;
        Ok(Self {
            master: row.header.origin,
            replicaset: fields.replicaset,
            replicaset_name: None,
            vclock,
        })
    }
}

/// An OK with a vclock: the border between two stages of a join, or a replica's acknowledgement.
#[derive(Debug, Clone)]
pub struct Position {
    pub vclock: Vclock,
    /// In an acknowledgement, the time of the last row written; the master derives its lag from it.
    pub timestamp: Option<Timestamp>,
    /// In an acknowledgement, the number in the last heartbeat of a Tarantool 3 master.
    pub vclock_sync: Option<u64>,
}

impl Position {
    pub fn at(vclock: Vclock) -> Self {
        Self { vclock, timestamp: None, vclock_sync: None }
    }

    pub fn encode(&self, sync: SyncId, out: &mut Vec<u8>) {
        frame::put(
            out,
            &Header { sync, timestamp: self.timestamp, ..Header::of(Kind::OK) },
            |out| {
                let mut map = SmallMap::begin(out);
                self.vclock.encode(map.key(key::VCLOCK));
                if let Some(number) = self.vclock_sync {
                    map.key(key::VCLOCK_SYNC).uint(number);
                }
            },
        );
    }

    pub fn decode(row: &Row) -> Result<Self> {
        let Fields { vclock, vclock_sync, .. } = Fields::decode(&row.body)?;
        Ok(Self {
            vclock: required(vclock, "VCLOCK")?,
            timestamp: row.header.timestamp,
            vclock_sync,
        })
    }
}

/// Without a timestamp, a heartbeat leaves the replica's lag as the last row set it.
pub fn encode_heartbeat(
    master: ReplicaId,
    timestamp: Option<Timestamp>,
    sync: SyncId,
    out: &mut Vec<u8>,
) {
    frame::put(out, &Header { sync, origin: master, timestamp, ..Header::of(Kind::OK) }, |_| {});
}

/// The number that a heartbeat asks to have echoed, if any.
pub fn heartbeat_number(heartbeat: &Row) -> Result<Option<u64>> {
    Ok(Fields::decode(&heartbeat.body)?.vclock_sync)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ballot as Tarantool 2.6 sends it: keys 1 to 4 only.
    fn old_ballot(is_read_only: bool, vclock: &str) -> Ballot {
        let mut body = Vec::new();
        body.map(1).uint(key::BALLOT).map(2).uint(Ballot::IS_RO).bool(is_read_only);
        vclock.parse::<Vclock>().unwrap().encode(body.uint(Ballot::VCLOCK));
        Ballot::decode(&body).unwrap()
    }

    #[test]
    fn a_peer_that_does_not_say_is_booted_if_it_is_writable_or_has_rows() {
        assert!(!old_ballot(true, "{}").is_booted);
        assert!(old_ballot(false, "{}").is_booted);
        assert!(old_ballot(true, "{1: 2}").is_booted);
    }

    #[test]
    fn a_ballot_leaves_local_rows_out() {
        let members = vec![InstanceUuid::random()];
        let vclock: Vclock = "{0: 9, 2: 4}".parse().unwrap();
        let ballot = Ballot { is_booted: true, vclock, members, ..Ballot::default() };
        let mut body = Vec::new();
        ballot.encode_body(&mut body);
        assert_eq!(
            Ballot::decode(&body),
            Ok(Ballot { vclock: ballot.vclock.replicated(), ..ballot })
        );
    }
}
