//! What is known of the differences between this node and one peer, and when to look again.

use std::time::{Duration, Instant};

use crate::proto::comparison::Array;
use crate::proto::status::{self, Text};
use crate::proto::{SpaceId, Timestamp};
use crate::storage::{Doubts, Keys};

/// A link is left this long to settle before its first round.
const FIRST_ROUND_DELAY: Duration = Duration::from_secs(5);
/// Doubtful keys are looked at this often, and those that are known to differ at the second period.
const DOUBT_PERIOD: Duration = Duration::from_millis(500);
const RECHECK_PERIOD: Duration = Duration::from_secs(2);
/// After a failure, nothing is tried for this long.
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// Failures are shown once they have gone on this long.
const PATIENCE: Duration = Duration::from_secs(15);
/// So many differences are remembered. `lycosa diff` lists them all.
pub const MAX_DIFFERENCES: usize = 100;

/// A round goes on past this key of this space.
pub type Bookmark = (SpaceId, Option<Array>);

#[derive(Debug, PartialEq, Eq)]
pub enum Task {
    /// These keys are to be compared one by one.
    Verify(Keys),
    /// The next slice of a round is due.
    Slice(Bookmark),
    Wait(Option<Instant>),
}

/// What a look at some keys has shown. Any others were written meanwhile.
#[derive(Default)]
pub struct Verdict {
    pub same: Keys,
    pub different: Keys,
}

/// The attempts have failed from `first` to `last`.
struct Failure {
    first: Instant,
    last: Instant,
    cause: String,
}

#[derive(Default)]
pub struct Drift {
    doubts: Keys,
    /// These have been found to differ, and not since to be the same.
    differences: Keys,
    verified_at: Option<Instant>,
    /// A round is under way.
    bookmark: Option<Bookmark>,
    /// A round is to start whatever the interval is, at this time.
    wanted_at: Option<Instant>,
    /// Some row may have left a difference anywhere, and no round has looked since.
    has_broad_doubt: bool,
    last_round_end: Option<Instant>,
    /// No slice begins before this time.
    rests_until: Option<Instant>,
    failure: Option<Failure>,
    agreed_at: Option<Timestamp>,
}

impl Drift {
    /// The link to the peer has begun to work, perhaps after the peer's data was replaced.
    pub fn connect(&mut self, now: Instant, interval: Duration) {
        if !interval.is_zero() {
            self.wanted_at = self.wanted_at.or(Some(now + FIRST_ROUND_DELAY.min(interval)));
        }
    }

    pub fn doubt(&mut self, doubts: &Doubts, now: Instant) {
        let mut all = Doubts { keys: std::mem::take(&mut self.doubts), ..Doubts::default() };
        doubts.keys.iter().for_each(|(space, key)| all.note_key(*space, key));
        self.doubts = all.keys;
        if doubts.is_broad || all.is_broad {
            self.has_broad_doubt = true;
            // A heal brings many such rows, which need not have a round each.
            let earliest = self.last_round_end.map_or(now, |end| now.max(end + RECHECK_PERIOD));
            self.wanted_at = Some(self.wanted_at.map_or(earliest, |at| at.min(earliest)));
        }
    }

    /// With an `interval` of zero, only doubts lead to rounds.
    pub fn next(&mut self, now: Instant, interval: Duration) -> Task {
        if let Some(retry) =
            self.failure.as_ref().map(|it| it.last + RETRY_DELAY).filter(|at| *at > now)
        {
            return Task::Wait(Some(retry));
        }
        let period = match () {
            () if !self.doubts.is_empty() => Some(DOUBT_PERIOD),
            () => (!self.differences.is_empty()).then_some(RECHECK_PERIOD),
        };
        let verification = period.map(|period| self.verified_at.map_or(now, |at| at + period));
        if verification.is_some_and(|due| due <= now) {
            return Task::Verify(&self.doubts | &self.differences);
        }
        let regular = self.last_round_end.filter(|_| !interval.is_zero()).map(|end| end + interval);
        let start = match self.bookmark {
            Some(_) => Some(now),
            None => self.wanted_at.into_iter().chain(regular).min(),
        };
        match start.map(|start| start.max(self.rests_until.unwrap_or(start))) {
            Some(due) if due <= now => {
                self.wanted_at.take_if(|_| self.bookmark.is_none());
                Task::Slice(self.bookmark.get_or_insert((SpaceId(0), None)).clone())
            }
            slice => Task::Wait(slice.into_iter().chain(verification).min()),
        }
    }

    pub fn verified(&mut self, Verdict { same, different }: Verdict, now: Instant) {
        let had_differences = !self.differences.is_empty();
        self.doubts.retain(|key| !same.contains(key) && !different.contains(key));
        self.differences.retain(|key| !same.contains(key));
        self.add(different);
        (self.verified_at, self.failure) = (Some(now), None);
        // The nodes agree only if the rest is the same too.
        if had_differences && self.differences.is_empty() {
            (self.bookmark, self.wanted_at) = (None, Some(now));
        }
    }

    /// A slice has found `different`, and is to be followed by a pause of `rest`. The last has no `next`.
    pub fn sliced(
        &mut self,
        different: Keys,
        next: Option<Bookmark>,
        rest: Duration,
        (now, time): (Instant, Timestamp),
    ) {
        self.add(different);
        self.bookmark = next.filter(|_| self.differences.len() < MAX_DIFFERENCES);
        (self.rests_until, self.failure) = (Some(now + rest), None);
        if self.bookmark.is_none() {
            self.last_round_end = Some(now);
            self.has_broad_doubt &= self.wanted_at.is_some();
            self.agreed_at = self.differences.is_empty().then_some(time).or(self.agreed_at);
        }
    }

    pub fn failed(&mut self, cause: String, now: Instant) {
        let first = self.failure.as_ref().map_or(now, |it| it.first);
        self.failure = Some(Failure { first, last: now, cause });
    }

    fn add(&mut self, different: Keys) {
        self.differences.extend(different);
        while self.differences.len() > MAX_DIFFERENCES {
            self.differences.pop_last();
        }
    }

    pub fn first_difference(&self) -> Option<&(SpaceId, Box<[u8]>)> {
        self.differences.first()
    }

    /// Its holder adds the name of the space and the key.
    pub fn status(&self) -> status::Comparison {
        let seconds = |time| Timestamp::default().age(time).as_secs_f64();
        let lasting = self.failure.as_ref().filter(|it| it.last - it.first >= PATIENCE);
        status::Comparison {
            agreed_at: self.agreed_at.map(seconds),
            differences: self.differences.len(),
            message: lasting.map(|failure| Text::of(&failure.cause)),
            has_doubts: !self.doubts.is_empty() || self.has_broad_doubt,
            ..status::Comparison::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(60);
    const START: Task = Task::Slice((SpaceId(0), None));

    fn keys(ids: &[u8]) -> Keys {
        ids.iter().map(|id| (SpaceId(512), [0x91, *id].into())).collect()
    }

    #[test]
    fn a_pair_agrees_only_after_a_whole_round_without_a_difference() {
        let (mut drift, now) = (Drift::default(), Instant::now());
        let times = |at| (at, std::time::SystemTime::now().into());
        drift.connect(now, INTERVAL);
        let now = now + FIRST_ROUND_DELAY;
        assert_eq!(drift.next(now, INTERVAL), START);
        drift.sliced(keys(&[1]), None, Duration::ZERO, times(now));
        assert_eq!(drift.next(now, INTERVAL), Task::Verify(keys(&[1])));
        drift.verified(Verdict::default(), now);
        assert_eq!(
            (drift.status().differences, drift.status().agreed_at),
            (1, None),
            "a busy key stays"
        );
        drift.verified(Verdict { same: keys(&[1]), ..Verdict::default() }, now);
        assert_eq!((drift.status().differences, drift.status().agreed_at), (0, None));
        assert_eq!(drift.next(now, INTERVAL), START);
        drift.sliced(Keys::new(), None, Duration::ZERO, times(now));
        assert!(drift.status().agreed_at.is_some());
        assert_eq!(drift.next(now, INTERVAL), Task::Wait(Some(now + INTERVAL)));
    }

    #[test]
    fn only_a_failure_that_lasts_is_shown() {
        let (mut drift, now) = (Drift::default(), Instant::now());
        drift.failed("no common position".into(), now);
        assert_eq!(drift.status().message, None);
        drift.failed("no common position".into(), now + PATIENCE);
        assert!(drift.status().message.is_some());
        drift.verified(Verdict::default(), now + PATIENCE);
        assert_eq!(drift.status().message, None);
    }

    #[test]
    fn a_doubt_is_looked_at_during_the_pause_between_two_slices() {
        let (mut drift, now) = (Drift::default(), Instant::now());
        drift.doubt(&Doubts { is_broad: true, ..Doubts::default() }, now);
        assert_eq!(drift.next(now, Duration::ZERO), START);
        drift.sliced(
            Keys::new(),
            Some((SpaceId(512), None)),
            INTERVAL,
            (now, Timestamp::default()),
        );
        assert_eq!(drift.next(now, Duration::ZERO), Task::Wait(Some(now + INTERVAL)));
        drift.doubt(&Doubts { keys: keys(&[7]), ..Doubts::default() }, now);
        assert_eq!(drift.next(now, Duration::ZERO), Task::Verify(keys(&[7])));
    }
}
