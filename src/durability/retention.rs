//! Which xlogs the followers still need, and how many of them they may keep.

use crate::planted::Bug;
use crate::proto::{InstanceUuid, Vclock};
use crate::storage::files::collection::Spare;
use crate::storage::files::followers::{Follower, Followers};

/// Past this many followers, the anonymous one that left first is forgotten.
const MAX_FOLLOWERS: usize = 4096;

/// The xlogs that only replicas need must stay within this.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub bytes: u64,
    pub seconds: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Unneeded,
    /// It goes, though this follower needs it, because of this option.
    GivenUp(InstanceUuid, &'static str),
    /// It stays, with all the later ones, at most until this Unix time.
    Kept {
        until: u64,
    },
}

#[derive(Debug, Default)]
pub struct Retention {
    followers: Followers,
}

impl Retention {
    /// Anonymous replicas that were connected at the last stop count until the Unix time `until`.
    pub fn recall(mut followers: Followers, until: u64) -> Self {
        let guests = followers.values_mut().filter(|follower| follower.is_anonymous);
        guests.for_each(|guest| _ = guest.presumed_until.get_or_insert(until));
        Self { followers }
    }

    /// For a directory that does not say who follows it: any member may, from any position.
    pub fn presume(members: impl Iterator<Item = InstanceUuid>, until: u64) -> Self {
        let unknown = Follower {
            vclock: Vclock::default(),
            presumed_until: Some(until),
            is_anonymous: false,
        };
        Self { followers: members.map(|member| (member, unknown.clone())).collect() }
    }

    pub fn followers(&self) -> &Followers {
        &self.followers
    }

    /// Notes that `peer` needs every row after `vclock`. Returns whether it needs more than was known.
    pub fn place(&mut self, peer: InstanceUuid, vclock: &Vclock, is_anonymous: bool) -> bool {
        let new = Follower { vclock: vclock.replicated(), presumed_until: None, is_anonymous };
        let old = self.followers.insert(peer, new);
        if self.followers.len() > MAX_FOLLOWERS {
            let guests = self.followers.iter().filter(|(_, follower)| follower.is_anonymous);
            let gone = guests.filter_map(|(peer, guest)| Some((guest.presumed_until?, *peer)));
            if let Some((_, peer)) = gone.min() {
                _ = self.followers.remove(&peer);
            }
        }
        old.is_none_or(|old| {
            old.presumed_until.is_some()
                || old.is_anonymous != is_anonymous
                || !vclock.covers(&old.vclock)
        })
    }

    pub fn forget(&mut self, peer: InstanceUuid) {
        self.followers.remove(&peer);
    }

    /// What `peer` needs is kept up to the Unix time `until`, if it is anonymous.
    pub fn see_off(&mut self, peer: InstanceUuid, until: u64) {
        if let Some(guest) = self.followers.get_mut(&peer).filter(|follower| follower.is_anonymous)
        {
            guest.presumed_until.get_or_insert(until);
        }
    }

    /// `replication_anon_ttl` may have been lowered, so no anonymous replica that has left counts past `until`.
    pub fn limit_anonymous(&mut self, until: u64) {
        for follower in self.followers.values_mut().filter(|follower| follower.is_anonymous) {
            follower.presumed_until = follower.presumed_until.map(|old| old.min(until));
        }
    }

    /// Forgets the members that are not among `peers`, and the anonymous replicas whose time is up.
    /// Returns whether there were any.
    pub fn keep_only(&mut self, peers: &[InstanceUuid], now: u64) -> bool {
        let before = self.followers.len();
        self.followers.retain(|peer, follower| match follower.is_anonymous {
            true => counts(follower, now),
            false => peers.contains(peer),
        });
        self.followers.len() < before
    }

    /// The followers that lack some of the rows before `position`, at the Unix time `now`.
    pub fn holders(
        &self,
        position: &Vclock,
        now: u64,
    ) -> impl Iterator<Item = (&InstanceUuid, &Follower)> {
        self.followers
            .iter()
            .filter(move |(_, follower)| counts(follower, now) && !follower.vclock.covers(position))
    }

    /// Decides on the first of `spares`, which are oldest first.
    pub fn fate(&self, spares: &[Spare], budget: Budget, now: u64) -> Option<Fate> {
        let oldest = spares.first()?;
        let last_holder =
            self.holders(&oldest.end, now).max_by_key(|(_, holder)| leaves_at(holder));
        let expiry = oldest.written_at.saturating_add(budget.seconds);
        Some(match last_holder {
            None => Fate::Unneeded,
            Some((peer, _))
                if spares.iter().map(|spare| spare.size).sum::<u64>() > budget.bytes =>
            {
                Fate::GivenUp(*peer, "replication_retention_size")
            }
            Some((peer, _)) if now >= expiry => Fate::GivenUp(*peer, "replication_retention_age"),
            Some((_, holder)) => Fate::Kept { until: expiry.min(leaves_at(holder)) },
        })
    }
}

fn leaves_at(follower: &Follower) -> u64 {
    follower.presumed_until.unwrap_or(u64::MAX)
}

fn counts(follower: &Follower, now: u64) -> bool {
    now < leaves_at(follower) && !Bug::IgnoreFollowers.is_planted()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::files::Signature;

    fn vclock(text: &str) -> Vclock {
        text.parse().unwrap()
    }

    fn is_held(retention: &Retention, border: &str, now: u64) -> bool {
        retention.holders(&vclock(border), now).next().is_some()
    }

    #[test]
    fn a_follower_holds_files_until_it_has_every_replicated_component() {
        let (peer, border) = (InstanceUuid::random(), "{0: 50, 1: 5, 2: 3}");
        let mut retention = Retention::default();
        assert!(retention.place(peer, &vclock("{1: 99, 2: 2}"), false));
        assert!(is_held(&retention, border, 0));
        assert!(!retention.place(peer, &vclock("{1: 99, 2: 3}"), false));
        assert!(!is_held(&retention, border, 0));
        assert!(
            retention.place(peer, &vclock("{1: 4}"), false),
            "it lost rows, so it needs more than is on disk"
        );
        assert!(retention.keep_only(&[], 0));
        assert!(!is_held(&retention, border, 0));
    }

    #[test]
    fn an_anonymous_replica_holds_files_while_it_is_here_and_for_a_time_after() {
        let (peer, mut retention) = (InstanceUuid::random(), Retention::default());
        retention.place(peer, &vclock("{1: 1}"), true);
        assert!(!retention.keep_only(&[], 999) && is_held(&retention, "{1: 2}", 999));
        let restarted = Retention::recall(retention.followers().clone(), 100);
        retention.see_off(peer, 100);
        for retention in [retention, restarted] {
            assert_eq!([99, 100].map(|now| is_held(&retention, "{1: 2}", now)), [true, false]);
        }
    }

    #[test]
    fn a_lower_ttl_holds_for_an_anonymous_replica_that_has_already_left() {
        let (peer, mut retention) = (InstanceUuid::random(), Retention::default());
        retention.place(peer, &vclock("{1: 1}"), true);
        retention.see_off(peer, 3600);
        retention.limit_anonymous(100);
        assert_eq!([99, 100].map(|now| is_held(&retention, "{1: 2}", now)), [true, false]);
    }

    #[test]
    fn a_presumed_follower_holds_everything_until_its_time_is_up() {
        let retention = Retention::presume([InstanceUuid::random()].into_iter(), 100);
        assert_eq!([99, 100].map(|now| is_held(&retention, "{1: 1}", now)), [true, false]);
    }

    #[test]
    fn a_needed_file_is_given_up_past_either_budget() {
        let (peer, mut retention) = (InstanceUuid::random(), Retention::default());
        retention.place(peer, &vclock("{1: 5}"), false);
        let spare =
            |end| Spare { signature: Signature(0), end: vclock(end), size: 10, written_at: 1000 };
        let spares = ["{1: 5}", "{1: 6}", "{1: 7}"].map(spare);
        let fate = |from: usize, bytes, now| {
            retention.fate(&spares[from..], Budget { bytes, seconds: 60 }, now).unwrap()
        };
        assert_eq!(fate(0, 99, 1000), Fate::Unneeded);
        assert_eq!(fate(1, 20, 1059), Fate::Kept { until: 1060 });
        assert_eq!(fate(1, 19, 1000), Fate::GivenUp(peer, "replication_retention_size"));
        assert_eq!(fate(1, 20, 1060), Fate::GivenUp(peer, "replication_retention_age"));
    }
}
