//! What nodes tell each other, and their logs, of elections and of synchronous transactions.

use super::msgpack::{self, Encode, Reader, SmallMap};
use super::{Code, Header, Kind, Lsn, ReplicaId, Result, Term, Vclock, frame, key};

/// What a transaction waits for once it is in the log.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wait {
    #[default]
    Nothing,
    /// The synchronous transactions before it.
    Turn,
    Quorum,
}

/// A row that decides synchronous transactions, each of which is named by its last LSN.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    pub op: SynchroOp,
    /// The transactions are this member's. 0 if the queue has no owner.
    pub owner: ReplicaId,
    pub lsn: Lsn,
    /// In a snapshot or a join, this has the last confirmed LSN of each past owner.
    pub confirmed: Option<Box<Vclock>>,
    /// Only lycosa sends this. It is the history that a new owner continues.
    pub basis: Option<Box<Vclock>>,
    /// From lycosa only: no majority has elected its author, who may lack confirmed transactions.
    pub is_imposed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SynchroOp {
    /// Those up to this one stand.
    Confirm,
    /// This one and all after it are undone.
    Rollback,
    /// Those up to this one stand, the rest are undone, and the row's author owns the queue.
    Promote(Term),
    /// The same, but then nobody owns it.
    Demote(Term),
}

impl SynchroOp {
    pub fn kind(self) -> Kind {
        match self {
            Self::Confirm => Kind::SYNC_CONFIRM,
            Self::Rollback => Kind::SYNC_ROLLBACK,
            Self::Promote(_) => Kind::PROMOTE,
            Self::Demote(_) => Kind::DEMOTE,
        }
    }

    /// The term that it starts, if the queue changes hands.
    pub fn term(self) -> Option<Term> {
        match self {
            Self::Promote(term) | Self::Demote(term) => Some(term),
            Self::Confirm | Self::Rollback => None,
        }
    }
}

impl Decision {
    pub fn new(op: SynchroOp, owner: ReplicaId, lsn: Lsn) -> Self {
        Self { op, owner, lsn, confirmed: None, basis: None, is_imposed: false }
    }

    /// Returns `None` for a row of another kind.
    #[inline]
    pub fn decode(kind: Kind, body: &[u8]) -> Option<Result<Self>> {
        let op: fn(Term) -> SynchroOp = match kind {
            Kind::SYNC_CONFIRM => |_| SynchroOp::Confirm,
            Kind::SYNC_ROLLBACK => |_| SynchroOp::Rollback,
            Kind::PROMOTE => SynchroOp::Promote,
            Kind::DEMOTE => SynchroOp::Demote,
            _ => return None,
        };
        Some(Self::decode_body(op, body))
    }

    fn decode_body(op: fn(Term) -> SynchroOp, body: &[u8]) -> Result<Self> {
        let mut decision = Self::new(op(Term(0)), ReplicaId::LOCAL, Lsn(0));
        Reader::new(body).map()?;
        msgpack::body_entries(body, |key, reader| {
            match key {
                key::REPLICA_ID => decision.owner = ReplicaId::decode(reader)?,
                key::LSN => decision.lsn = Lsn::decode(reader)?,
                key::TERM => decision.op = op(Term::decode(reader)?),
                key::VCLOCK => decision.confirmed = Some(Vclock::decode(reader)?.into()),
                key::IS_IMPOSED => decision.is_imposed = reader.bool()?,
                key::BASIS => decision.basis = Some(Vclock::decode(reader)?.into()),
                _ => reader.skip(1)?,
            }
            Ok(())
        })?;
        Ok(decision)
    }

    pub fn encode_body(&self, out: &mut Vec<u8>) {
        let mut map = SmallMap::begin(out);
        map.key(key::REPLICA_ID).uint(self.owner.get());
        map.key(key::LSN).uint(self.lsn.0);
        if let Some(term) = self.op.term() {
            map.key(key::TERM).uint(term.0);
        }
        if let Some(confirmed) = &self.confirmed {
            confirmed.encode(map.key(key::VCLOCK));
        }
        if let Some(basis) = &self.basis {
            basis.encode(map.key(key::BASIS));
        }
        if self.is_imposed {
            map.key(key::IS_IMPOSED).bool(true);
        }
    }
}

/// All that a node must remember of elections through a crash.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Vote {
    pub term: Term,
    pub candidate: Option<ReplicaId>,
}

impl Default for Vote {
    fn default() -> Self {
        Self::uncast(Term::FIRST)
    }
}

impl Vote {
    pub fn uncast(term: Term) -> Self {
        Self { term, candidate: None }
    }

    pub fn decode(body: &[u8]) -> Result<Self> {
        Reader::new(body).map()?;
        Announcement::decode(body).map(|announcement| announcement.vote)
    }

    pub fn encode_body(self, out: &mut Vec<u8>) {
        self.encode_into(&mut SmallMap::begin(out));
    }

    fn encode_into(self, map: &mut SmallMap) {
        map.key(TERM).uint(self.term.0);
        if let Some(id) = self.candidate {
            map.key(VOTE).uint(id.get());
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum RaftRole {
    #[default]
    Follower = 1,
    Candidate = 2,
    Leader = 3,
}

impl RaftRole {
    pub fn name(self) -> &'static str {
        match self {
            Self::Follower => "follower",
            Self::Candidate => "candidate",
            Self::Leader => "leader",
        }
    }
}

// The keys of a RAFT message.
const TERM: u64 = 0;
const VOTE: u64 = 1;
const STATE: u64 = 2;
const VCLOCK: u64 = 3;
const LEADER_ID: u64 = 4;
const IS_LEADER_SEEN: u64 = 5;

/// A RAFT message: the sender's whole state. Each takes the place of the one before.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Announcement {
    pub vote: Vote,
    pub role: RaftRole,
    /// A candidate gives its position.
    pub vclock: Option<Box<Vclock>>,
    pub leader: Option<ReplicaId>,
    /// The sender follows the leader directly.
    pub sees_leader: bool,
}

impl Announcement {
    pub fn follower(vote: Vote) -> Self {
        Self { vote, ..Self::default() }
    }

    /// Appends a whole frame.
    pub fn encode(&self, out: &mut Vec<u8>) {
        frame::put(out, &Header { is_local: true, ..Header::of(Kind::RAFT) }, |out| {
            let mut map = SmallMap::begin(out);
            self.vote.encode_into(&mut map);
            map.key(STATE).uint(self.role as u8);
            if let Some(vclock) = &self.vclock {
                vclock.encode(map.key(VCLOCK));
            }
            if let Some(id) = self.leader {
                map.key(LEADER_ID).uint(id.get());
            }
            if self.sees_leader {
                map.key(IS_LEADER_SEEN).bool(true);
            }
        });
    }

    /// Decodes one that the member `sender` has sent.
    pub fn decode_from(sender: ReplicaId, body: &[u8]) -> Result<Self> {
        let announcement = Self::decode(body)?;
        let Self { vote, role, vclock, .. } = &announcement;
        let problem = match role {
            _ if sender == ReplicaId::LOCAL => "its sender has no id",
            _ if vote.term == Term(0) => "term can't be zero",
            RaftRole::Candidate if vote.candidate != Some(sender) || vclock.is_none() => {
                "a candidate must vote for itself and send its vclock"
            }
            _ => return Ok(announcement),
        };
        Err(Code::PROTOCOL.error(format!("Invalid RAFT message: {problem}")))
    }

    fn decode(body: &[u8]) -> Result<Self> {
        let mut message = Self::follower(Vote::uncast(Term(0)));
        let member = |reader: &mut Reader| {
            ReplicaId::decode(reader).map(|id| (id != ReplicaId::LOCAL).then_some(id))
        };
        msgpack::body_entries(body, |key, reader| {
            match key {
                TERM => message.vote.term = Term::decode(reader)?,
                VOTE => message.vote.candidate = member(reader)?,
                STATE => {
                    let number = reader.uint::<u8>()?;
                    let mut roles =
                        [RaftRole::Follower, RaftRole::Candidate, RaftRole::Leader].into_iter();
                    message.role =
                        roles.find(|role| *role as u8 == number).ok_or(msgpack::Malformed)?;
                }
                VCLOCK => message.vclock = Some(Vclock::decode(reader)?.into()),
                LEADER_ID => message.leader = member(reader)?,
                IS_LEADER_SEEN => message.sees_leader = reader.bool()?,
                _ => reader.skip(1)?,
            }
            Ok(())
        })?;
        Ok(message)
    }
}
