//! Keeping map-reduce and the moving of buckets apart, with a fair turn for each.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Instant;

use crate::proto::vshard::{Fault, FaultKind};

const MAX_REFS: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Party {
    Map,
    Move,
}

impl Party {
    fn other(self) -> Self {
        if self == Self::Map { Self::Move } else { Self::Map }
    }
}

#[derive(Default)]
struct Queue {
    inside: usize,
    waiting: usize,
    /// How many have entered in a row while the other party waited.
    streak: usize,
}

#[derive(Default)]
pub struct Scheduler([Queue; 2]);

impl Scheduler {
    pub fn arrive(&mut self, party: Party) {
        self.0[party as usize].waiting += 1;
    }

    /// This follows each arrival, whether the party has entered since or not.
    pub fn stop_waiting(&mut self, party: Party) {
        self.0[party as usize].waiting -= 1;
    }

    /// `quota` is how many of this party may go ahead of a waiting one of the other.
    pub fn try_enter(&mut self, party: Party, quota: usize) -> bool {
        let [own, other] =
            self.0.get_disjoint_mut([party as usize, party.other() as usize]).expect("they differ");
        if other.inside > 0 || other.waiting > 0 && own.streak >= quota {
            return false;
        }
        own.inside += 1;
        own.streak = if other.waiting > 0 { own.streak + 1 } else { 0 };
        other.streak = 0;
        true
    }

    pub fn leave(&mut self, party: Party) {
        self.0[party as usize].inside -= 1;
    }
}

/// Routers' map refs, by connection `C` and their own number. Each holds a `T`, its place in the scheduler.
pub struct Refs<C, T> {
    connections: HashMap<C, HashMap<u64, (Instant, T)>>,
    len: usize,
}

impl<C, T> Default for Refs<C, T> {
    fn default() -> Self {
        Self { connections: HashMap::new(), len: 0 }
    }
}

impl<C: Hash + Eq, T> Refs<C, T> {
    pub fn add(
        &mut self,
        connection: C,
        id: u64,
        deadline: Instant,
        place: T,
    ) -> Result<(), Fault> {
        let refs = self.connections.entry(connection).or_default();
        let problem = match refs.contains_key(&id) {
            true => "duplicate ref",
            false if self.len >= MAX_REFS => {
                "too many refs; use them, or give them shorter timeouts"
            }
            false => {
                refs.insert(id, (deadline, place));
                self.len += 1;
                return Ok(());
            }
        };
        Err(Fault::of_ref(FaultKind::STORAGE_REF_ADD, problem))
    }

    /// `kind` is the error if there is no such ref.
    pub fn check(
        &self,
        connection: &C,
        id: u64,
        kind: FaultKind,
        now: Instant,
    ) -> Result<(), Fault> {
        let refs =
            self.connections.get(connection).ok_or_else(|| Fault::of_ref(kind, "no session"))?;
        refs.get(&id)
            .filter(|(deadline, _)| now < *deadline)
            .map(drop)
            .ok_or_else(|| Fault::of_ref(kind, "no ref"))
    }

    pub fn take(
        &mut self,
        connection: &C,
        id: u64,
        kind: FaultKind,
        now: Instant,
    ) -> Result<Option<T>, Fault> {
        self.check(connection, id, kind, now)?;
        self.len -= 1;
        Ok(self
            .connections
            .get_mut(connection)
            .and_then(|refs| refs.remove(&id))
            .map(|(_, place)| place))
    }

    pub fn expire(&mut self, now: Instant, is_open: impl Fn(&C) -> bool) {
        self.connections.retain(|connection, _| is_open(connection));
        self.connections
            .values_mut()
            .for_each(|refs| refs.retain(|_, (deadline, _)| now < *deadline));
        self.len = self.connections.values().map(HashMap::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn while_both_wait_each_gets_its_quota_in_turn_and_never_both_are_inside() {
        let (mut scheduler, mut order) = (Scheduler::default(), String::new());
        [Party::Map, Party::Move].into_iter().for_each(|party| scheduler.arrive(party));
        for (party, quota, mark) in [(Party::Map, 3, 'r'), (Party::Move, 1, 'm')].repeat(2) {
            let entered =
                std::iter::from_fn(|| scheduler.try_enter(party, quota).then_some(mark)).count();
            assert!(!scheduler.try_enter(party.other(), 9));
            order.extend((0..entered).inspect(|_| scheduler.leave(party)).map(|_| mark));
        }
        assert_eq!(order, "rrrmrrrm");
    }

    #[test]
    fn a_ref_ends_at_its_deadline_or_with_its_connection() {
        let (mut refs, now) = (Refs::default(), Instant::now());
        for (connection, id, seconds) in [(1, 0, 1), (1, 1, 3), (2, 1, 3)] {
            refs.add(connection, id, now + Duration::from_secs(seconds), ()).unwrap();
        }
        assert!(refs.add(1, 1, now, ()).is_err());
        refs.expire(now + Duration::from_secs(2), |connection| *connection == 1);
        let has =
            |(connection, id)| refs.check(&connection, id, FaultKind::STORAGE_REF_USE, now).is_ok();
        assert_eq!([(1, 0), (1, 1), (2, 1)].map(has), [false, true, false]);
    }
}
