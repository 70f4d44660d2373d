//! The messages that nodes exchange around the rows themselves.

use std::time::Duration;

use super::msgpack::{self, Encode, Malformed, Reader, SmallMap};
use super::status::StatusReport;
use super::{
    Error, Gossip, Header, InstanceUuid, Kind, MemberSet, ReplicaId, ReplicasetUuid, Result, Row,
};
use super::{Holes, RowRef, RunId, Stamps, SyncId, Term, Timestamp, Vclock, Version, frame, key};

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
    /// Tarantool 2.6 leaves this empty.
    pub members: Vec<InstanceUuid>,
    /// It takes the [`Extras`] of a subscription.
    pub is_lycosa: bool,
    /// Its `election_mode` lets it lead.
    pub can_lead: bool,
    /// Only lycosa sends this. It is the term of its last PROMOTE, if a majority has elected the author.
    pub elected_term: Term,
    /// Only lycosa sends this, after a login. It is the leader's address, as in its refusal of a write.
    pub leader_address: Option<String>,
    /// Only lycosa sends this. It is `vclock` without what waits for a quorum.
    pub shown: Option<Box<Vclock>>,
    /// Only lycosa sends this.
    pub run: Option<RunId>,
    /// Only lycosa sends this. It is the node's id, while there is another master.
    pub id_among_masters: Option<ReplicaId>,
    /// Only lycosa sends this. The node is a router, and the spaces of its cluster have an index of this name.
    pub shard_index: Option<String>,
    /// Only lycosa sends this, and not with the last. The node is a router that could have spaces of its own, and has none.
    pub is_bare_router: bool,
    /// It knows [`StatusReport`]s, and a SUBSCRIBE that only delivers them.
    pub takes_reports: bool,
    /// Only lycosa sends this, beside the ballot's own map.
    pub token_digest: Option<super::TokenDigest>,
}

impl Ballot {
    const IS_RO_CFG: u64 = 1;
    const VCLOCK: u64 = 2;
    const GC_VCLOCK: u64 = 3;
    const IS_RO: u64 = 4;
    const IS_ANON: u64 = 5;
    const IS_BOOTED: u64 = 6;
    const CAN_LEAD: u64 = 7;
    const BOOTSTRAP_LEADER: u64 = 8;
    const MEMBERS: u64 = 9;
    const IS_LYCOSA: u64 = 0xe0;
    const ELECTED_TERM: u64 = 0xe1;
    const LEADER_ADDRESS: u64 = 0xe2;
    const SHOWN: u64 = 0xe3;
    const RUN: u64 = 0xe4;
    const ID_AMONG_MASTERS: u64 = 0xe5;
    const SHARD_INDEX: u64 = 0xe6;
    const IS_BARE_ROUTER: u64 = 0xe7;
    const TAKES_REPORTS: u64 = 0xe8;

    /// Every later release names its run.
    pub fn is_first_lycosa(&self) -> bool {
        self.is_lycosa && self.run.is_none()
    }

    /// The data that is asked of it is a sharded cluster's.
    pub fn stands_for_cluster(&self) -> bool {
        self.shard_index.is_some() || self.is_bare_router
    }

    pub fn is_writable(&self) -> bool {
        !self.is_read_only && !self.is_configured_read_only
    }

    pub fn encode_body(&self, out: &mut Vec<u8>) {
        let mut map =
            SmallMap::begin(out.map(1 + self.token_digest.iter().len()).uint(key::BALLOT));
        map.key(Self::IS_RO_CFG).bool(self.is_configured_read_only);
        map.key(Self::IS_RO).bool(self.is_read_only);
        map.key(Self::IS_ANON).bool(self.is_anonymous);
        map.key(Self::IS_BOOTED).bool(self.is_booted);
        map.key(Self::IS_LYCOSA).bool(self.is_lycosa);
        map.key(Self::CAN_LEAD).bool(self.can_lead);
        map.uint_unless_zero(Self::ELECTED_TERM, self.elected_term.0);
        if let Some(address) = &self.leader_address {
            map.key(Self::LEADER_ADDRESS).str(address);
        }
        if let Some(shown) = &self.shown {
            shown.encode(map.key(Self::SHOWN));
        }
        map.uint_unless_zero(Self::RUN, self.run.map_or(0, |run| run.0));
        if let Some(id) = self.id_among_masters {
            map.key(Self::ID_AMONG_MASTERS).uint(id.get());
        }
        if let Some(name) = &self.shard_index {
            map.key(Self::SHARD_INDEX).str(name);
        }
        map.uint_unless_zero(Self::IS_BARE_ROUTER, self.is_bare_router.into());
        map.uint_unless_zero(Self::TAKES_REPORTS, self.takes_reports.into());
        self.vclock.encode(map.key(Self::VCLOCK));
        self.oldest_vclock.encode(map.key(Self::GC_VCLOCK));
        if let Some(leader) = self.bootstrap_leader {
            map.key(Self::BOOTSTRAP_LEADER).str(leader.to_string());
        }
        let out = map.key(Self::MEMBERS).array(self.members.len());
        self.members.iter().for_each(|member| _ = out.str(member.to_string()));
        self.token_digest.inspect(|digest| digest.encode(out));
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        let (mut ballot, mut is_booted, mut token_digest) = (Self::default(), None, None);
        let mut visit = |key, reader: &mut Reader| {
            match key {
                Self::IS_RO_CFG => ballot.is_configured_read_only = reader.bool()?,
                Self::IS_RO => ballot.is_read_only = reader.bool()?,
                Self::IS_ANON => ballot.is_anonymous = reader.bool()?,
                Self::IS_BOOTED => is_booted = Some(reader.bool()?),
                Self::IS_LYCOSA => ballot.is_lycosa = reader.bool()?,
                Self::CAN_LEAD => ballot.can_lead = reader.bool()?,
                Self::ELECTED_TERM => ballot.elected_term = Term::decode(reader)?,
                Self::LEADER_ADDRESS => ballot.leader_address = Some(reader.text()?.to_owned()),
                Self::SHOWN => ballot.shown = Some(Vclock::decode(reader)?.into()),
                Self::SHARD_INDEX => ballot.shard_index = Some(reader.text()?.to_owned()),
                Self::IS_BARE_ROUTER => ballot.is_bare_router = reader.uint::<u8>()? != 0,
                Self::TAKES_REPORTS => ballot.takes_reports = reader.uint::<u8>()? != 0,
                Self::RUN => ballot.run = Some(RunId(reader.uint()?)),
                Self::ID_AMONG_MASTERS => {
                    ballot.id_among_masters = Some(ReplicaId::decode(reader)?)
                }
                Self::VCLOCK => ballot.vclock = Vclock::decode(reader)?,
                Self::GC_VCLOCK => ballot.oldest_vclock = Vclock::decode(reader)?,
                Self::MEMBERS => ballot.members = list(reader, InstanceUuid::decode)?,
                _ => reader.skip(1)?,
            }
            Ok(())
        };
        msgpack::body_entries(body, |key, reader| match key {
            key::BALLOT => reader.entries(&mut visit),
            key::TOKEN_DIGEST => {
                super::TokenDigest::decode(reader).map(|it| token_digest = Some(it))
            }
            _ => reader.skip(1),
        })?;
        ballot.token_digest = token_digest;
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
    term: Term,
    queue_term: Option<Term>,
    stamps: Option<Stamps>,
    holes: Holes,
    heartbeat_period: Option<Duration>,
    tuple_count: Option<u64>,
    wants_files: bool,
    run: Option<RunId>,
    is_master_former: bool,
    wants_effects: bool,
    gossip: Option<Gossip>,
    reports: Option<Vec<StatusReport>>,
    direct: MemberSet,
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
                key::TERM => fields.term = Term::decode(reader)?,
                key::QUEUE_TERM => fields.queue_term = Some(Term::decode(reader)?),
                key::TUPLE_COUNT => fields.tuple_count = Some(reader.uint()?),
                key::FILES => fields.wants_files = reader.bool()?,
                key::RUN => fields.run = Some(RunId(reader.uint()?)),
                key::IS_MASTER_FORMER => fields.is_master_former = reader.uint::<u64>()? != 0,
                key::GOSSIP => fields.gossip = Some(Gossip::decode(reader)?),
                key::REPORTS => fields.reports = Some(StatusReport::decode_all(reader.value()?)),
                key::DIRECT => fields.direct = MemberSet(reader.uint()?),
                key::STAMPS => fields.stamps = Some(reader.text()?.parse()?),
                key::EFFECTS => fields.wants_effects = reader.bool()?,
                key::HOLES => fields.holes = reader.text()?.parse()?,
                key::HEARTBEAT_PERIOD => {
                    fields.heartbeat_period = Some(Duration::from_micros(reader.uint()?))
                }
                _ => reader.skip(1)?,
            }
            Ok(())
        })?;
        Ok(fields)
    }
}

/// What lycosa nodes tell each other of their data at some position, beyond the vclock.
#[derive(Debug, Default, Clone)]
pub struct Lineage {
    pub stamps: Stamps,
    pub holes: Holes,
}

impl Lineage {
    fn of(fields: &Fields) -> Option<Self> {
        Some(Self { stamps: fields.stamps.clone()?, holes: fields.holes.clone() })
    }

    fn encode(&self, map: &mut SmallMap) {
        map.key(key::STAMPS).str(self.stamps.to_string());
        map.key(key::HOLES).str(self.holes.to_string());
    }
}

fn encode_reports(reports: &[StatusReport], map: &mut SmallMap) {
    if !reports.is_empty() {
        StatusReport::encode_all(reports, map.key(key::REPORTS));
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
    Fetch(Join),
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
                let Fields { instance, stamps, version, wants_files, .. } = Fields::decode(body)?;
                let instance = instance.unwrap_or_else(InstanceUuid::random);
                let is_lycosa = stamps.is_some();
                Self::Fetch(Join { instance, name: None, version, is_lycosa, wants_files })
            }
            Kind::REGISTER => Self::Register(
                Join::decode(body)?,
                required(Fields::decode(body)?.vclock, "VCLOCK")?,
            ),
            _ => Self::Subscribe(Subscribe::decode(body)?),
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let (kind, join, vclock) = match self {
            Self::Join(join) => (Kind::JOIN, join, None),
            Self::Fetch(join) => (Kind::FETCH_SNAPSHOT, join, None),
            Self::Register(join, vclock) => (Kind::REGISTER, join, Some(vclock)),
            Self::Subscribe(subscribe) => return subscribe.encode(out),
        };
        frame::put(out, &Header::of(kind), |out| {
            let mut map = SmallMap::begin(out);
            map.key(key::INSTANCE_UUID).str(join.instance.to_string());
            map.key(key::SERVER_VERSION).uint(Version::OURS.0);
            if let Some(name) = &join.name {
                map.key(key::INSTANCE_NAME).str(name);
            }
            if let Some(vclock) = vclock {
                vclock.encode(map.key(key::VCLOCK));
            }
            if join.is_lycosa {
                map.key(key::STAMPS).str("");
            }
        });
    }

    pub fn instance(&self) -> InstanceUuid {
        match self {
            Self::Join(join) | Self::Fetch(join) | Self::Register(join, _) => join.instance,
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
    pub version: Version,
    /// It wants the [`Lineage`] of the position that it is given.
    pub is_lycosa: bool,
    /// It is a backup, which takes the [files](super::files) in the place of the tuples.
    pub wants_files: bool,
}

impl Join {
    pub fn by(instance: InstanceUuid, name: Option<String>) -> Self {
        Self { instance, name, version: Version::OURS, is_lycosa: true, wants_files: false }
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        let fields = Fields::decode(body)?;
        Ok(Self {
            instance: required(fields.instance, "INSTANCE_UUID")?,
            name: fields.instance_name.filter(|name| !name.is_empty()),
            version: fields.version,
            is_lycosa: fields.stamps.is_some(),
            wants_files: false,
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
    /// It is a change stream, which takes the rows with their [effects](super::TupleEffect).
    pub wants_effects: bool,
    pub extras: Option<Extras>,
    /// A request with these wants no rows. It is answered with one [`Heartbeat`], and the connection is closed.
    pub reports: Option<Vec<StatusReport>>,
}

/// What a lycosa replica adds to its SUBSCRIBE.
#[derive(Debug, Clone)]
pub struct Extras {
    /// The master compares this with its own.
    pub lineage: Lineage,
    /// Its `replication_timeout`.
    pub heartbeat_period: Duration,
    pub run: Option<RunId>,
    /// Its data has the master on record as a former one.
    pub is_master_former: bool,
}

impl Subscribe {
    /// For one that only reads the log: it is no replica, and has no rows to compare.
    pub fn of_reader(
        replicaset: Option<ReplicasetUuid>,
        instance: InstanceUuid,
        vclock: Vclock,
    ) -> Self {
        Self {
            replicaset,
            instance,
            vclock,
            version: Version::OURS,
            filter: Vec::new(),
            is_anonymous: true,
            wants_effects: false,
            extras: None,
            reports: None,
        }
    }

    /// The first release names no run.
    pub fn takes_reports(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.run.is_some())
    }

    pub fn delivering(
        replicaset: Option<ReplicasetUuid>,
        instance: InstanceUuid,
        reports: Vec<StatusReport>,
    ) -> Self {
        Self {
            is_anonymous: false,
            reports: Some(reports),
            ..Self::of_reader(replicaset, instance, Vclock::default())
        }
    }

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
            if self.wants_effects {
                map.key(key::EFFECTS).bool(true);
            }
            if let Some(Extras { lineage, heartbeat_period, run, is_master_former }) = &self.extras
            {
                let micros = u64::try_from(heartbeat_period.as_micros()).unwrap_or(u64::MAX);
                lineage.encode(&mut map);
                map.key(key::HEARTBEAT_PERIOD).uint(micros);
                map.uint_unless_zero(key::RUN, run.map_or(0, |run| run.0));
                map.uint_unless_zero(key::IS_MASTER_FORMER, u64::from(*is_master_former));
            }
            if let Some(reports) = &self.reports {
                StatusReport::encode_all(reports, map.key(key::REPORTS));
            }
            let out = map.key(key::ID_FILTER).array(self.filter.len());
            self.filter.iter().for_each(|id| _ = out.uint(id.get()));
        });
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        let fields = Fields::decode(body)?;
        let extras = Lineage::of(&fields).zip(fields.heartbeat_period);
        let extras = extras.map(|(lineage, heartbeat_period)| Extras {
            lineage,
            heartbeat_period,
            run: fields.run,
            is_master_former: fields.is_master_former,
        });
        Ok(Self {
            replicaset: fields.replicaset,
            instance: required(fields.instance, "INSTANCE_UUID")?,
            vclock: required(fields.vclock, "VCLOCK")?,
            version: fields.version,
            filter: fields.filter,
            is_anonymous: fields.is_anonymous,
            wants_effects: fields.wants_effects,
            extras,
            reports: fields.reports,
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
    /// Only lycosa nodes exchange this. It holds at `vclock`.
    pub lineage: Option<Lineage>,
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
            if let Some(lineage) = &self.lineage {
                lineage.encode(&mut map);
            }
            self.vclock.encode(map.key(key::VCLOCK));
        });
    }

    pub fn decode(row: &Row) -> Result<Self> {
        let fields = Fields::decode(&row.body)?;
        let (lineage, vclock) = (Lineage::of(&fields), required(fields.vclock, "VCLOCK")?);
        Ok(Self {
            master: row.header.origin,
            replicaset: fields.replicaset,
            replicaset_name: None,
            vclock,
            lineage,
        })
    }
}

/// An OK with a vclock: the border between two stages of a join, or a replica's acknowledgement.
#[derive(Debug, Clone)]
pub struct Position {
    pub vclock: Vclock,
    /// In an acknowledgement, this is the time of the last row written. The master derives its lag from it.
    pub timestamp: Option<Timestamp>,
    /// In an acknowledgement, this is the number in the last heartbeat of the master.
    pub vclock_sync: Option<u64>,
    /// In an acknowledgement, this is the replica's term. 0 if it has none.
    pub term: Term,
    /// In an acknowledgement between lycosa nodes, this is the term of the replica's last PROMOTE or DEMOTE.
    pub queue_term: Option<Term>,
    /// There too, the members whose rows it needs from no other: itself, and those that it follows.
    pub direct: MemberSet,
    /// At the start of a join, from one lycosa node to another.
    pub lineage: Option<Lineage>,
    /// There too, how many tuples will follow.
    pub tuple_count: Option<u64>,
    /// Some acknowledgements between lycosa nodes have these two.
    pub gossip: Option<Gossip>,
    pub reports: Vec<StatusReport>,
}

impl Position {
    pub fn at(vclock: Vclock) -> Self {
        Self {
            vclock,
            timestamp: None,
            vclock_sync: None,
            term: Term(0),
            queue_term: None,
            direct: MemberSet::default(),
            lineage: None,
            tuple_count: None,
            gossip: None,
            reports: Vec::new(),
        }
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
                map.uint_unless_zero(key::TERM, self.term.0);
                if let Some(term) = &self.queue_term {
                    map.key(key::QUEUE_TERM).uint(term.0);
                }
                map.uint_unless_zero(key::DIRECT, self.direct.0.into());
                if let Some(count) = &self.tuple_count {
                    map.key(key::TUPLE_COUNT).uint(*count);
                }
                if let Some(lineage) = &self.lineage {
                    lineage.encode(&mut map);
                }
                if let Some(gossip) = &self.gossip {
                    gossip.encode(map.key(key::GOSSIP));
                }
                encode_reports(&self.reports, &mut map);
            },
        );
    }

    pub fn decode(row: &Row) -> Result<Self> {
        let fields = Fields::decode(&row.body)?;
        Ok(Self {
            lineage: Lineage::of(&fields),
            vclock: required(fields.vclock, "VCLOCK")?,
            timestamp: row.header.timestamp,
            vclock_sync: fields.vclock_sync,
            term: fields.term,
            queue_term: fields.queue_term,
            direct: fields.direct,
            tuple_count: fields.tuple_count,
            gossip: fields.gossip,
            reports: fields.reports.unwrap_or_default(),
        })
    }
}

/// What a master sends when it has no row to send, and in between.
#[derive(Debug, Default, Clone)]
pub struct Heartbeat {
    /// Without this, the replica's lag stays as the last row set it.
    pub timestamp: Option<Timestamp>,
    /// The replica is to repeat this number.
    pub round: Option<u64>,
    /// Only a lycosa replica is sent these two.
    pub gossip: Option<Gossip>,
    pub reports: Vec<StatusReport>,
}

impl Heartbeat {
    pub fn encode(&self, master: ReplicaId, sync: SyncId, out: &mut Vec<u8>) {
        let Self { timestamp, round, gossip, reports } = self;
        let header = Header { sync, origin: master, timestamp: *timestamp, ..Header::of(Kind::OK) };
        frame::put(out, &header, |out| {
            if round.is_some() || gossip.is_some() || !reports.is_empty() {
                let mut map = SmallMap::begin(out);
                if let Some(round) = round {
                    map.key(key::VCLOCK_SYNC).uint(*round);
                }
                if let Some(gossip) = gossip {
                    gossip.encode(map.key(key::GOSSIP));
                }
                encode_reports(reports, &mut map);
            }
        });
    }

    pub fn decode(RowRef { header, body }: RowRef) -> Result<Self> {
        let Fields { vclock_sync, gossip, reports, .. } = Fields::decode(body)?;
        Ok(Self {
            timestamp: header.timestamp,
            round: vclock_sync,
            gossip,
            reports: reports.unwrap_or_default(),
        })
    }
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
