//! The set of upstream links, kept in line with the `replication` option.
//!
//! An address says nothing of who answers there. So a link whose address has left the list is only
//! *retiring*: it runs on until every new address has been tried, and stays if one of them turns
//! out to lead to the same instance.

use crate::config::Address;
use crate::proto::status::LinkStatus;
use crate::proto::{Code, Error, InstanceUuid, ReplicaId};
use crate::txn::Failure;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(u64);

impl LinkId {
    pub fn get(self) -> u64 {
        self.0
    }
}

/// A failed state lasts through the retries, until one of them gets rows or a heartbeat.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LinkState {
    Connect,
    /// Subscribed, and catching up.
    Sync,
    Follow,
    /// The peer cannot be reached. Retried.
    Disconnected(Error),
    /// The peer cannot serve this node yet. Retried.
    Loading(Error),
    /// Trying again would fail again, until an operator acts.
    Stopped(Error),
    /// The two hold different rows under one LSN. Retried, since either may be rebuilt.
    Diverged(Error),
    /// The address is this node's own.
    Own,
    /// Another link has the same peer.
    Duplicate,
}

impl From<Failure> for LinkState {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Promotion(error) => Self::Diverged(error),
            Failure::Link(error) | Failure::Row(error) if error.code == Code::SPLIT_BRAIN => {
                Self::Diverged(error)
            }
            Failure::Link(error) => match error.code {
                Code::SYSTEM | Code::TIMEOUT | Code::NO_CONNECTION => Self::Disconnected(error),
                Code::REPLICASET_UUID_MISMATCH => Self::Stopped(error),
                _ => Self::Loading(error),
            },
            Failure::Row(error)
                if matches!(
                    error.code,
                    Code::XLOG_GAP | Code::WAL_IO | Code::UNCOMMITTED_FOREIGN_SYNC_TXNS
                ) =>
            {
                Self::Loading(error)
            }
            Failure::Row(error) => Self::Stopped(error),
        }
    }
}

impl LinkState {
    pub fn status(&self) -> LinkStatus {
        match self {
            Self::Connect => LinkStatus::Connect,
            Self::Sync => LinkStatus::Sync,
            Self::Follow => LinkStatus::Follow,
            Self::Disconnected(_) => LinkStatus::Disconnected,
            Self::Loading(_) => LinkStatus::Loading,
            Self::Stopped(_) => LinkStatus::Stopped,
            Self::Diverged(_) => LinkStatus::Diverged,
            Self::Own | Self::Duplicate => LinkStatus::Off,
        }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Disconnected(error)
            | Self::Loading(error)
            | Self::Stopped(error)
            | Self::Diverged(error) => Some(error),
            _ => None,
        }
    }

    pub fn is_working(&self) -> bool {
        matches!(self, Self::Sync | Self::Follow)
    }
}

#[derive(Debug)]
pub struct Link {
    pub id: LinkId,
    pub address: Address,
    pub state: LinkState,
    /// Who answered last.
    pub peer: Option<InstanceUuid>,
    /// The id that the peer gave, which this node's `_cluster` may not have yet.
    pub peer_id: Option<ReplicaId>,
    /// It is connected to `peer`, and the only link that may subscribe there.
    is_attached: bool,
    is_retiring: bool,
    has_caught_up: bool,
    /// The peer has no data, and so none of this node's.
    is_peer_empty: bool,
    /// This has been found since the link last worked. A gap that hides the row later does not undo it.
    divergence: Option<Error>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    Open(LinkId, Address),
    /// The link is to use this address when it next has to connect.
    Readdress(LinkId, Address),
    Close(LinkId),
}

/// How many links a starting node must catch up on before it takes writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quorum {
    /// It has just joined under a new id, so one is enough, once the others have been tried.
    AnyPeer,
    /// All of them, or as many as `replication_connect_quorum` says.
    Configured,
    /// It has just taken over an id. As `Configured`, but the members are enough: the list may still have
    /// the address of the id's last owner.
    Members,
    /// It has started on a backup. As `Configured`, but with elections its own rows count for nothing.
    Restored,
}

#[derive(Debug, Default)]
pub struct Links {
    links: Vec<Link>,
    last_id: u64,
}

impl Links {
    /// The links of the current list.
    pub fn iter(&self) -> impl Iterator<Item = &Link> + Clone {
        self.links.iter().filter(|link| !link.is_retiring)
    }

    pub fn get(&self, id: LinkId) -> Option<&Link> {
        self.links.iter().find(|link| link.id == id)
    }

    /// Stopped links start again, even if the list is the same.
    pub fn configure(&mut self, addresses: &[Address], effects: &mut Vec<Effect>) {
        self.links
            .iter_mut()
            .for_each(|link| link.is_retiring = !addresses.contains(&link.address));
        self.close(effects, |link| {
            matches!(link.state, LinkState::Stopped(_) | LinkState::Duplicate)
                || link.is_retiring && !link.state.is_working()
        });
        for address in addresses {
            if self.links.iter().all(|link| link.address != *address) {
                self.last_id += 1;
                let id = LinkId(self.last_id);
                effects.push(Effect::Open(id, address.clone()));
                self.links.push(Link {
                    id,
                    address: address.clone(),
                    state: LinkState::Connect,
                    peer: None,
                    peer_id: None,
                    is_attached: false,
                    is_retiring: false,
                    has_caught_up: false,
                    is_peer_empty: false,
                    divergence: None,
                });
            }
        }
        self.close_retiring(effects);
    }

    /// Link `id` has reached `peer`. Returns whether it may go on to subscribe.
    pub fn identified(&mut self, id: LinkId, peer: Peer, effects: &mut Vec<Effect>) -> bool {
        let Some(position) = self.links.iter().position(|link| link.id == id) else { return false };
        let holder = self
            .links
            .iter()
            .position(|link| link.id != id && link.is_attached && link.peer == Some(peer.uuid));
        let link = &mut self.links[position];
        if link.peer.replace(peer.uuid) != Some(peer.uuid) {
            (link.peer_id, link.has_caught_up, link.divergence) = (None, false, None);
        }
        link.is_peer_empty = peer.is_empty;
        let address = link.address.clone();
        match holder {
            None if !peer.is_own => {
                link.is_attached = true;
                return true;
            }
            None => link.state = LinkState::Own,
            Some(holder) if self.links[holder].is_retiring => {
                let kept = &mut self.links[holder];
                (kept.address, kept.is_retiring) = (address.clone(), false);
                effects.push(Effect::Readdress(kept.id, address));
                self.links.remove(position);
            }
            Some(_) => self.links[position].state = LinkState::Duplicate,
        }
        effects.push(Effect::Close(id));
        self.close_retiring(effects);
        false
    }

    pub fn subscribed(&mut self, id: LinkId, peer_id: ReplicaId) {
        self.links
            .iter_mut()
            .filter(|link| link.id == id)
            .for_each(|link| link.peer_id = Some(peer_id));
    }

    pub fn changed(&mut self, id: LinkId, state: LinkState, effects: &mut Vec<Effect>) {
        let Some(link) = self.links.iter_mut().find(|link| link.id == id) else { return };
        link.has_caught_up |= state == LinkState::Follow;
        link.is_attached = state.is_working();
        link.divergence.take_if(|_| state.is_working());
        link.state = match (state, &link.divergence) {
            (LinkState::Diverged(error), _) => {
                LinkState::Diverged(link.divergence.insert(error).clone())
            }
            (LinkState::Loading(gap), Some(error)) if gap.code == Code::XLOG_GAP => {
                LinkState::Diverged(error.clone())
            }
            (state, _) => state,
        };
        self.close(effects, |link| link.is_retiring && !link.state.is_working());
        self.close_retiring(effects);
    }

    pub fn forget_divergences(&mut self) {
        self.links.iter_mut().for_each(|link| link.divergence = None);
    }

    /// Every address has been tried at least once.
    pub fn is_settled(&self) -> bool {
        self.iter().all(|link| link.state != LinkState::Connect)
    }

    pub fn has_quorum(&self, quorum: Quorum, configured: Option<usize>) -> bool {
        let distinct = self.iter().filter(|link| link.state != LinkState::Duplicate);
        let done = distinct.clone().filter(|link| {
            link.has_caught_up || link.is_peer_empty || link.state == LinkState::Own
        });
        let is_one_enough = quorum == Quorum::AnyPeer
            && self.is_settled()
            && self.iter().any(|link| link.has_caught_up);
        is_one_enough || done.count() >= distinct.count().min(configured.unwrap_or(usize::MAX))
    }

    /// Every address has been tried, and it has caught up with this many peers.
    pub fn has_caught_up_with_some(&self, count: usize) -> bool {
        self.is_settled() && self.iter().filter(|link| link.has_caught_up).count() >= count
    }

    pub fn has_caught_up_with(&self, peers: &[InstanceUuid]) -> bool {
        peers
            .iter()
            .all(|peer| self.iter().any(|link| link.peer == Some(*peer) && link.has_caught_up))
    }

    fn close_retiring(&mut self, effects: &mut Vec<Effect>) {
        if self.is_settled() {
            self.close(effects, |link| link.is_retiring);
        }
    }

    fn close(&mut self, effects: &mut Vec<Effect>, is_due: impl Fn(&Link) -> bool) {
        effects.extend(
            self.links.extract_if(.., |link| is_due(link)).map(|link| Effect::Close(link.id)),
        );
    }
}

/// Who answered at a link's address.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    pub uuid: InstanceUuid,
    pub is_own: bool,
    /// It belongs to no replica set yet.
    pub is_empty: bool,
}

#[cfg(test)]
mod tests;
