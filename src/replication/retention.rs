//! Which xlogs the followers still need.

use std::collections::BTreeMap;

use crate::proto::{InstanceUuid, Vclock};
use crate::storage::files::followers::{Follower, Followers};

/// Past this many anonymous replicas, the one that left first is forgotten.
const MAX_GUESTS: usize = 4096;

#[derive(Debug, Default)]
pub struct Retention {
    followers: Followers,
    /// Anonymous replicas, which a restart forgets.
    guests: Followers,
}

impl Retention {
    pub fn new(followers: Followers) -> Self {
        Self { followers, guests: BTreeMap::new() }
    }

    /// For a directory that does not say who follows it: any member may, from any position.
    pub fn presume(members: impl Iterator<Item = InstanceUuid>, until: u64) -> Self {
        let unknown = Follower { vclock: Vclock::default(), presumed_until: Some(until) };
        Self::new(members.map(|member| (member, unknown.clone())).collect())
    }

    pub fn followers(&self) -> &Followers {
        &self.followers
    }

    /// Notes that `peer` needs every row after `vclock`. Returns whether it needs more than was
    /// known, which must be on disk before it is served.
    pub fn place(&mut self, peer: InstanceUuid, vclock: &Vclock) -> bool {
        self.guests.remove(&peer);
        let old = self
            .followers
            .insert(peer, Follower { vclock: vclock.replicated(), presumed_until: None });
        old.is_none_or(|old| old.presumed_until.is_some() || !vclock.covers(&old.vclock))
    }

    pub fn place_guest(&mut self, peer: InstanceUuid, vclock: &Vclock) {
        self.guests.insert(peer, Follower { vclock: vclock.replicated(), presumed_until: None });
        if self.guests.len() > MAX_GUESTS {
            let gone =
                self.guests.iter().filter_map(|(peer, guest)| Some((guest.presumed_until?, *peer)));
            gone.min().into_iter().for_each(|(_, peer)| _ = self.guests.remove(&peer));
        }
    }

    /// What `peer` needs is kept up to the Unix time `until`, if it is anonymous.
    pub fn see_off(&mut self, peer: InstanceUuid, until: u64) {
        self.guests
            .get_mut(&peer)
            .into_iter()
            .for_each(|guest| _ = guest.presumed_until.get_or_insert(until));
    }

    /// Forgets the followers that are not among `peers`. Returns whether there were any.
    pub fn keep_only(&mut self, peers: &[InstanceUuid]) -> bool {
        let before = self.followers.len();
        self.followers.retain(|peer, _| peers.contains(peer));
        self.followers.len() < before
    }

    /// A follower that lacks some of the rows before `position`, at the Unix time `now`.
    pub fn holder(&self, position: &Vclock, now: u64) -> Option<InstanceUuid> {
        let counts = |follower: &Follower| follower.presumed_until.is_none_or(|until| now < until);
        self.followers
            .iter()
            .chain(&self.guests)
            .find(|(_, follower)| counts(follower) && !follower.vclock.covers(position))
            .map(|(peer, _)| *peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vclock(text: &str) -> Vclock {
        text.parse().unwrap()
    }

    #[test]
    fn a_follower_holds_files_until_it_has_every_replicated_component() {
        let (peer, border) = (InstanceUuid::random(), vclock("{0: 50, 1: 5, 2: 3}"));
        let mut retention = Retention::default();
        assert!(retention.place(peer, &vclock("{1: 99, 2: 2}")));
        assert_eq!(retention.holder(&border, 0), Some(peer));
        assert!(!retention.place(peer, &vclock("{1: 99, 2: 3}")));
        assert_eq!(retention.holder(&border, 0), None);
        assert!(
            retention.place(peer, &vclock("{1: 4}")),
            "it lost rows, so it needs more than is on disk"
        );
        assert!(retention.keep_only(&[]));
        assert_eq!(retention.holder(&border, 0), None);
    }

    #[test]
    fn an_anonymous_replica_holds_files_while_it_is_here_and_for_a_time_after() {
        let (peer, mut retention) = (InstanceUuid::random(), Retention::default());
        retention.place_guest(peer, &vclock("{1: 1}"));
        assert!(!retention.keep_only(&[]) && retention.followers().is_empty());
        assert_eq!(retention.holder(&vclock("{1: 2}"), u64::MAX), Some(peer));
        retention.see_off(peer, 100);
        assert_eq!(
            [99, 100].map(|now| retention.holder(&vclock("{1: 2}"), now)),
            [Some(peer), None]
        );
    }

    #[test]
    fn a_presumed_follower_holds_everything_until_its_time_is_up() {
        let peer = InstanceUuid::random();
        let retention = Retention::presume([peer].into_iter(), 100);
        assert_eq!(retention.holder(&vclock("{1: 1}"), 99), Some(peer));
        assert_eq!(retention.holder(&vclock("{1: 1}"), 100), None);
    }
}
