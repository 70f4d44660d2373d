//! Which xlogs the followers still need.

use crate::proto::{InstanceUuid, Vclock};
use crate::storage::files::followers::{Follower, Followers};

#[derive(Debug, Default)]
pub struct Retention {
    followers: Followers,
}

impl Retention {
    pub fn new(followers: Followers) -> Self {
        Self { followers }
    }

    /// For a directory that does not say who follows it: any member may, from any position.
    pub fn presume(members: impl Iterator<Item = InstanceUuid>, until: u64) -> Self {
        let unknown = Follower { vclock: Vclock::default(), presumed_until: Some(until) };
        Self { followers: members.map(|member| (member, unknown.clone())).collect() }
    }

    pub fn followers(&self) -> &Followers {
        &self.followers
    }

    /// Notes that `peer` needs every row after `vclock`. Returns whether it needs more than was
    /// known, which must be on disk before it is served.
    pub fn place(&mut self, peer: InstanceUuid, vclock: &Vclock) -> bool {
        let old = self
            .followers
            .insert(peer, Follower { vclock: vclock.replicated(), presumed_until: None });
        old.is_none_or(|old| old.presumed_until.is_some() || !vclock.covers(&old.vclock))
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
    fn a_presumed_follower_holds_everything_until_its_time_is_up() {
        let peer = InstanceUuid::random();
        let retention = Retention::presume([peer].into_iter(), 100);
        assert_eq!(retention.holder(&vclock("{1: 1}"), 99), Some(peer));
        assert_eq!(retention.holder(&vclock("{1: 1}"), 100), None);
    }
}
