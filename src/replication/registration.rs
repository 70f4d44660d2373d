//! As what a node subscribes: as a member, anonymously, or after asking for an id.

use crate::proto::{InstanceUuid, ReplicaId, Vclock};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Approach {
    Member,
    Anonymous,
    /// It is to ask this peer for an id, and then subscribe as a member.
    Register,
    /// It wants an id, which this peer is not to give.
    Wait,
}

/// What a peer's ballot says.
#[derive(Debug, Clone, Copy)]
pub struct Registrar {
    pub uuid: InstanceUuid,
    pub is_writable: bool,
    pub lists_this_node: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Registration {
    #[default]
    Member,
    Anonymous,
    /// Only this peer may be asked, even if its answer is lost: two could give two ids, or one twice.
    Asking(InstanceUuid),
    /// It has an id, but not yet the row that says so.
    Registered,
}

impl Registration {
    pub fn approach(&mut self, wants_id: bool, peer: Registrar) -> Approach {
        match *self {
            _ if !wants_id => Approach::Anonymous,
            Self::Member | Self::Registered => Approach::Member,
            _ if peer.lists_this_node => {
                *self = Self::Registered;
                Approach::Member
            }
            Self::Asking(asked) if asked != peer.uuid => Approach::Wait,
            _ if peer.is_writable => {
                *self = Self::Asking(peer.uuid);
                Approach::Register
            }
            _ => Approach::Wait,
        }
    }

    /// The peer that was asked has given an id or has refused, or the operator has given up on it.
    pub fn answered(&mut self, has_id: bool) {
        if matches!(self, Self::Asking(_)) {
            *self = if has_id { Self::Registered } else { Self::Anonymous };
        }
    }
}

/// Whether a peer at `vclock` has the row that registered `own`, which was a member at `registered_by`.
/// Whoever wrote that row, it was not the member itself.
pub fn must_know(vclock: &Vclock, own: ReplicaId, registered_by: &Vclock) -> bool {
    ReplicaId::members().all(|id| id == own || vclock.get(id) >= registered_by.get(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_writable_peer_is_asked_until_it_has_answered() {
        let peer = |is_writable| Registrar {
            uuid: InstanceUuid::random(),
            is_writable,
            lists_this_node: false,
        };
        let (read_only, first, second, mut node) =
            (peer(false), peer(true), peer(true), Registration::Anonymous);
        assert_eq!(node.approach(false, first), Approach::Anonymous);
        let approaches = [read_only, first, second, first].map(|peer| node.approach(true, peer));
        assert_eq!(
            approaches,
            [Approach::Wait, Approach::Register, Approach::Wait, Approach::Register]
        );
        node.answered(false);
        assert_eq!(node.approach(true, second), Approach::Register);
        node.answered(true);
        assert_eq!(node.approach(true, first), Approach::Member);

        let knowing = Registrar { lists_this_node: true, ..read_only };
        assert_eq!(Registration::Asking(first.uuid).approach(true, knowing), Approach::Member);
    }
}
