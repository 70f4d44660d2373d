//! How far a follower is behind: for how long this node has held the oldest row that it lacks.
//!
//! That is measured on this node's own clock. The time in an acknowledgement is of the last row that
//! came by this link, however long ago and by whichever clock, and Tarantool 2.6 sends none.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::proto::{Lsn, ReplicaId, Vclock};

/// Positions are noted no closer in time than this part of the lag, so a day's take about a thousand entries.
const RESOLUTION: u32 = 64;
/// More turns than this fit in no socket, so a follower that leaves them open does not acknowledge.
const MAX_BACKLOG: usize = 1024;

/// Positions that the follower has not reached, oldest first, each with the time since which it is behind that.
type Positions = VecDeque<(Vclock, Instant)>;

pub struct Lag {
    acknowledged: Vclock,
    /// The origins whose rows it is not sent, such as itself. Nothing prompts it to acknowledge those.
    unsent: Vec<ReplicaId>,
    /// These are positions from before the subscription, which have only their timestamps to go by.
    backlog: Positions,
    recent: Positions,
}

impl Lag {
    pub fn new(subscribed_at: &Vclock, unsent: Vec<ReplicaId>) -> Self {
        let (backlog, recent) = Default::default();
        Self { acknowledged: subscribed_at.clone(), unsent, backlog, recent }
    }

    pub fn acknowledged(&self) -> &Vclock {
        &self.acknowledged
    }

    /// Rows up to `position` have been sent, and the first of them was written `age` ago.
    pub fn note_backlog(&mut self, position: &Vclock, age: Duration, now: Instant) {
        let position = self.sent_part(position);
        if !self.acknowledged.covers(&position) && self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back((position, now.checked_sub(age).unwrap_or(now)));
        }
    }

    /// The log has reached `position`.
    pub fn note_position(&mut self, position: &Vclock, now: Instant) {
        let position = self.sent_part(position);
        let is_news = match self.recent.front().zip(self.recent.back()) {
            Some(((_, first), (last, noted))) => {
                !last.covers(&position) && now - *noted >= (now - *first) / RESOLUTION
            }
            None => !self.acknowledged.covers(&position),
        };
        if is_news {
            self.recent.push_back((position, now));
        }
    }

    fn sent_part(&self, position: &Vclock) -> Vclock {
        let mut part = position.clone();
        for origin in &self.unsent {
            part.set(*origin, Lsn(0));
        }
        part
    }

    pub fn acknowledge(&mut self, vclock: Vclock) {
        for positions in [&mut self.backlog, &mut self.recent] {
            positions.drain(..positions.partition_point(|(position, _)| vclock.covers(position)));
        }
        self.acknowledged = vclock;
    }

    fn since(&self) -> Option<Instant> {
        self.backlog.front().into_iter().chain(self.recent.front()).map(|(_, since)| *since).min()
    }

    pub fn is_in_step(&self) -> bool {
        self.since().is_none()
    }

    pub fn at(&self, now: Instant) -> Duration {
        self.since().map_or(Duration::ZERO, |since| now - since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vclock(text: &str) -> Vclock {
        text.parse().unwrap()
    }

    fn of_second(subscribed_at: &str) -> Lag {
        Lag::new(&vclock(subscribed_at), Vec::from_iter(ReplicaId::new(2)))
    }

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_follower_is_not_behind_on_its_own_rows_or_on_local_ones() {
        let (mut lag, start) = (of_second("{1: 5}"), Instant::now());
        lag.note_position(&vclock("{0: 3, 1: 5}"), start);
        lag.note_position(&vclock("{0: 3, 1: 5, 2: 9}"), start + seconds(60));
        assert_eq!(lag.at(start + seconds(99)), Duration::ZERO);
    }

    #[test]
    fn the_lag_is_the_age_of_the_oldest_row_that_is_not_acknowledged() {
        let (mut lag, start) = (of_second("{1: 1}"), Instant::now());
        lag.note_position(&vclock("{1: 3}"), start);
        lag.note_backlog(&vclock("{1: 2}"), seconds(50), start);
        lag.note_position(&vclock("{1: 4}"), start + seconds(7));
        let lags = ["{1: 1}", "{1: 2}", "{1: 3}", "{1: 4}"].map(|ack| {
            lag.acknowledge(vclock(ack));
            lag.at(start + seconds(10))
        });
        assert_eq!(lags, [60, 10, 3, 0].map(seconds));
    }

    #[test]
    fn a_follower_that_stands_still_for_a_day_takes_little_memory_and_its_lag_stays_exact() {
        let (mut lag, start, day) = (of_second("{}"), Instant::now(), 86_400);
        for second in 1..=day {
            lag.note_position(&vclock(&format!("{{1: {second}}}")), start + seconds(second));
        }
        assert!(lag.recent.len() < 1000);
        assert_eq!(lag.at(start + seconds(day + 1)), seconds(day));
        lag.acknowledge(vclock("{1: 43200}"));
        assert!(
            lag.at(start + seconds(day)).abs_diff(seconds(day / 2)) <= seconds(day) / RESOLUTION
        );
    }
}
