//! What a node is doing, and how that changes.

use actix::Message;
use uuid::Uuid;

use super::{Handle, NodeError};
use crate::replication::links;
use crate::replication::replicaset::{LinkReport, Report};

/// A node's role, its links and its replica set, at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Whether it takes writes.
    pub role: Role,
    /// The member that has been elected, which may be this node. It is `None` during an election, and without elections.
    pub leader: Option<Member>,
    /// Each election has a higher term than the last.
    pub term: u64,
    /// One for each peer in its `replication` option, once it has loaded.
    pub links: Vec<Link>,
    /// Those that have an id, by id.
    pub members: Vec<Member>,
}

/// Whether a node takes writes.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is recovering or joining, and cannot be read yet.
    #[non_exhaustive]
    Loading {
        /// What it is doing, or what keeps it from joining.
        activity: String,
    },
    /// It takes writes.
    Writable,
    /// It can be read.
    #[non_exhaustive]
    ReadOnly {
        /// The cause, and the remedy.
        reason: String,
    },
    /// It has stopped, for good.
    Stopped,
}

/// The link over which a node follows one peer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// The address has no password in it.
    pub address: String,
    /// Who answered there last.
    pub peer: Option<Uuid>,
    /// How it is doing.
    pub state: LinkState,
    /// Why it does not work, if it does not.
    pub problem: Option<String>,
}

/// How a [`Link`] is doing. The names are those of `box.info`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// The first attempt is under way.
    Connect,
    /// It is catching up.
    Sync,
    /// It has caught up.
    Follow,
    /// The peer cannot be reached. It keeps trying.
    Disconnected,
    /// The peer refuses for now. It keeps trying.
    Loading,
    /// It cannot go on until an operator acts.
    Stopped,
    /// The peer holds other rows under the same LSNs. See [`Handle::rejoin`].
    Diverged,
}

/// A node that has an id in the replica set.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Member {
    /// An id is a number from 1 to 31.
    pub id: u32,
    /// Its instance UUID.
    pub uuid: Uuid,
    /// Its instance name, if it has one.
    pub name: Option<String>,
}

/// A change in a node's [`Status`].
#[derive(Debug, Clone, Message)]
#[rtype(result = "()")]
#[non_exhaustive]
pub enum NodeEvent {
    /// The node has this role now.
    Role(Role),
    /// This link is new, or has changed.
    Link(Link),
    /// This link's address has been taken out of `replication`.
    LinkClosed(Link),
    /// This member is in the replica set.
    MemberAdded(Member),
    /// This member is no longer.
    MemberRemoved(Member),
    /// The leader or the term has changed.
    #[non_exhaustive]
    Leader {
        /// This is as in [`Status::leader`].
        leader: Option<Member>,
        /// This is as in [`Status::term`].
        term: u64,
    },
    /// The last event: the node has been shut down, or has failed.
    Stopped(Result<(), NodeError>),
}

impl From<&LinkReport> for Link {
    fn from(LinkReport { address, peer, state }: &LinkReport) -> Self {
        let problem = state.error().map(ToString::to_string);
        let state = match state {
            links::LinkState::Connect => LinkState::Connect,
            links::LinkState::Sync => LinkState::Sync,
            links::LinkState::Follow => LinkState::Follow,
            links::LinkState::Disconnected(_) => LinkState::Disconnected,
            links::LinkState::Loading(_) => LinkState::Loading,
            links::LinkState::Diverged(_) => LinkState::Diverged,
            links::LinkState::Stopped(_) | links::LinkState::Own | links::LinkState::Duplicate => {
                LinkState::Stopped
            }
        };
        Self { address: address.clone(), peer: peer.map(|peer| peer.0), state, problem }
    }
}

impl Handle {
    /// The node's role, links and members as they are now.
    pub fn status(&self) -> Status {
        let events = self.0.events.borrow().clone();
        let Report { activity, links, .. } = self.0.links.borrow().clone();
        let role = match (events.state.read_only, events.reason) {
            _ if self.0.state.borrow().ending().is_some() => Role::Stopped,
            (None, _) => Role::Writable,
            (_, Some(reason)) => Role::ReadOnly { reason },
            (_, None) => Role::Loading { activity },
        };
        let members = events.membership.members.into_iter();
        let members = members.map(|(id, member)| Member {
            id: id.get().into(),
            uuid: member.uuid.0,
            name: member.name,
        });
        let (members, election) = (Vec::from_iter(members), events.state.election_state);
        let leader =
            election.leader.filter(|_| role != Role::Stopped).map(|id| u32::from(id.get()));
        let leader = members.iter().find(|member| Some(member.id) == leader).cloned();
        let links = links.iter().map(Link::from).collect();
        Status { role, leader, term: election.vote.term.0, links, members }
    }
}

impl Status {
    /// The events that lead here from `old`, or from knowing nothing.
    pub(super) fn events_since(&self, old: Option<&Self>) -> Vec<NodeEvent> {
        let (old_links, old_members) =
            old.map_or((&[][..], &[][..]), |old| (&old.links, &old.members));
        let is_closed = |old: &&Link| self.links.iter().all(|link| link.address != old.address);
        let mut events = Vec::new();
        events.extend(
            old_members
                .iter()
                .filter(|old| !self.members.contains(old))
                .cloned()
                .map(NodeEvent::MemberRemoved),
        );
        events.extend(
            self.members
                .iter()
                .filter(|new| !old_members.contains(new))
                .cloned()
                .map(NodeEvent::MemberAdded),
        );
        events.extend(old_links.iter().filter(is_closed).cloned().map(NodeEvent::LinkClosed));
        events.extend(
            self.links.iter().filter(|new| !old_links.contains(new)).cloned().map(NodeEvent::Link),
        );
        let (leader, term) = (self.leader.clone(), self.term);
        if old.map_or(leader.is_some(), |old| (&old.leader, old.term) != (&leader, term)) {
            events.push(NodeEvent::Leader { leader, term });
        }
        events.extend(
            old.is_none_or(|old| old.role != self.role).then(|| NodeEvent::Role(self.role.clone())),
        );
        events
    }
}
