//! Whether a node that cannot catch up is to fetch all its data anew, and from whom.

use std::time::{Duration, Instant};

use super::links::{LinkId, LinkState};
use crate::proto::replication::Ballot;
use crate::proto::{Code, ReplicaId, Vclock};

/// A peer that is down may have the rows, so it is given this many delays to come back.
const DELAYS_FOR_ABSENT_PEER: u32 = 3;

/// Each failed rejoin doubles the delay, since it may have cost the source all of its data.
const MAX_DOUBLINGS: u32 = 6;

/// One link, and what its peer last said.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub link: LinkId,
    pub state: &'a LinkState,
    pub ballot: Option<&'a Ballot>,
    /// It holds rows that `force_recovery` dropped here.
    pub has_dropped_rows: bool,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum RejoinPlan {
    /// The logs of the peers will do, or a rejoin is no remedy.
    #[default]
    NotNeeded,
    /// The node rejoins unless a peer supplies the rows first.
    Soon,
    Now(LinkId),
    /// Needed, but this node holds rows that the peers in question do not.
    Blocked,
}

#[derive(Debug, Default)]
pub struct Rejoin {
    stall: Option<Stall>,
    /// This counts the failures in a row.
    failures: u32,
}

#[derive(Debug)]
struct Stall {
    since: Instant,
    /// This node's position then. A peer that follows it has had the time to get that far.
    held: Vclock,
}

impl Candidate<'_> {
    /// Its ballot, if only a join can bring a node at `held` level with it.
    fn out_of_reach(&self, held: &Vclock) -> Option<&Ballot> {
        let is_gap = self.state.error().is_some_and(|error| error.code == Code::XLOG_GAP);
        self.ballot
            .filter(|ballot| self.has_dropped_rows || is_gap && !held.covers(&ballot.oldest_vclock))
    }

    fn can_bridge_to(&self, position: &Vclock) -> bool {
        self.state.error().is_none()
            && self.ballot.is_some_and(|ballot| ballot.vclock.covers(position))
    }
}

impl Rejoin {
    pub fn ended(&mut self, has_failed: bool) {
        let failures = if has_failed { MAX_DOUBLINGS.min(self.failures + 1) } else { 0 };
        *self = Self { stall: None, failures };
    }

    pub fn review(
        &mut self,
        peers: &[Candidate],
        held: &Vclock,
        delay: Duration,
        now: Instant,
    ) -> RejoinPlan {
        let needs_join = |(peer, ballot): &(&Candidate, &Ballot)| {
            peer.has_dropped_rows
                || !peers.iter().any(|other| other.can_bridge_to(&ballot.oldest_vclock))
        };
        let sources = peers.iter().filter_map(|peer| Some((peer, peer.out_of_reach(held)?)));
        let sources: Vec<_> = sources.filter(needs_join).collect();
        let is_closing_in = |stall: &mut Stall| {
            let lacked = |id| {
                sources.iter().any(|(_, ballot)| stall.held.get(id) < ballot.oldest_vclock.get(id))
            };
            ReplicaId::members().any(|id| held.get(id) > stall.held.get(id) && lacked(id))
        };
        self.stall.take_if(|stall| sources.is_empty() || is_closing_in(stall));
        if sources.is_empty() {
            return RejoinPlan::NotNeeded;
        }
        let stall = self.stall.get_or_insert_with(|| Stall { since: now, held: held.clone() });
        if peers
            .iter()
            .any(|peer| matches!(peer.state, LinkState::Diverged(_)) && !peer.has_dropped_rows)
        {
            return RejoinPlan::Blocked;
        }
        let is_absent = |peer: &Candidate| {
            matches!(peer.state, LinkState::Connect | LinkState::Disconnected(_))
        };
        let delays = if peers.iter().any(is_absent) { DELAYS_FOR_ABSENT_PEER } else { 1 };
        if now.duration_since(stall.since) < delay * (delays << self.failures) {
            return RejoinPlan::Soon;
        }
        let complete = sources.iter().filter(|(_, ballot)| ballot.vclock.covers(&stall.held));
        let best =
            complete.max_by_key(|(_, ballot)| (!ballot.is_anonymous, ballot.vclock.signature()));
        best.map_or(RejoinPlan::Blocked, |(peer, _)| RejoinPlan::Now(peer.link))
    }
}

/// Chooses for an operator who names no source. A peer that this node cannot follow goes before one that it agrees
/// with.
pub fn source_for_operator(peers: &[Candidate]) -> Option<LinkId> {
    if let [only] = peers {
        return Some(only.link);
    }
    let reached = peers.iter().filter(|peer| !matches!(peer.state, LinkState::Disconnected(_)));
    let booted =
        reached.filter_map(|peer| Some((peer, peer.ballot.filter(|ballot| ballot.is_booted)?)));
    let rank = |(peer, ballot): &(&Candidate, &Ballot)| {
        (!ballot.is_anonymous, peer.state.error().is_some(), ballot.vclock.signature())
    };
    booted.max_by_key(rank).map(|(peer, _)| peer.link)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DELAY: Duration = Duration::from_secs(5);

    fn peer(state: LinkState, oldest: &str, vclock: &str) -> Candidate<'static> {
        let (oldest_vclock, vclock) = (oldest.parse().unwrap(), vclock.parse().unwrap());
        let ballot =
            Some(&*Box::leak(Ballot { oldest_vclock, vclock, ..Ballot::default() }.into()));
        Candidate {
            link: LinkId::default(),
            state: Box::leak(state.into()),
            ballot,
            has_dropped_rows: false,
        }
    }

    fn gap(oldest: &str, vclock: &str) -> Candidate<'static> {
        peer(LinkState::Loading(Code::XLOG_GAP.error("")), oldest, vclock)
    }

    /// Gives the plan after reviews at each of these positions, one delay apart.
    fn plan(peers: &[Candidate], positions: &[&str]) -> RejoinPlan {
        let (mut rejoin, start) = (Rejoin::default(), Instant::now());
        let review = |(held, step): (&&str, u32)| {
            rejoin.review(peers, &held.parse().unwrap(), DELAY, start + DELAY * step)
        };
        positions.iter().zip(0..).map(review).fold(RejoinPlan::NotNeeded, |_, last| last)
    }

    #[test]
    fn a_node_behind_the_oldest_xlog_rejoins_once_it_has_stopped_closing_in() {
        let (peers, now) = ([gap("{1: 50}", "{1: 90, 2: 7}")], RejoinPlan::Now(LinkId::default()));
        assert_eq!(plan(&peers, &["{1: 5}"]), RejoinPlan::Soon);
        assert_eq!(plan(&peers, &["{1: 5}", "{1: 6}"]), RejoinPlan::Soon);
        assert_eq!(plan(&peers, &["{1: 5, 2: 7}", "{1: 5, 2: 9}"]), now);
        assert_eq!(plan(&peers, &["{1: 50}", "{1: 50}"]), RejoinPlan::NotNeeded);
    }

    #[test]
    fn another_peer_puts_it_off_only_if_it_may_have_the_rows() {
        let with = |other| plan(&[gap("{1: 50}", "{1: 90}"), other], &["{1: 5}"; 2]);
        assert_eq!(with(peer(LinkState::Sync, "{}", "{1: 60}")), RejoinPlan::NotNeeded);
        assert_eq!(
            with(peer(LinkState::Disconnected(Code::SYSTEM.error("")), "{}", "{}")),
            RejoinPlan::Soon
        );
        assert_eq!(
            with(peer(LinkState::Follow, "{}", "{1: 5}")),
            RejoinPlan::Now(LinkId::default())
        );
    }

    #[test]
    fn rows_that_the_source_lacks_bar_it() {
        let source = gap("{1: 50}", "{1: 90, 2: 7}");
        assert_eq!(plan(&[source], &["{1: 5, 2: 8}"; 9]), RejoinPlan::Blocked);
        let diverged = peer(LinkState::Diverged(Code::SPLIT_BRAIN.error("")), "{}", "{1: 90}");
        assert_eq!(plan(&[source, diverged], &["{1: 5}"; 9]), RejoinPlan::Blocked);
    }
}
