//! The clock, the random numbers, and what is to happen when.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::faults::Repair;
use super::network::SocketId;
use super::scenario::Host;
use super::shell::Task;
use crate::machine::Job;

pub const MICROSECOND: Duration = Duration::from_micros(1);
pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

/// A clock that moves only when it is told to. Its clones show the same time.
#[derive(Clone)]
pub struct Clock {
    start: Instant,
    nanoseconds: Arc<AtomicU64>,
}

impl Default for Clock {
    fn default() -> Self {
        Self { start: Instant::now(), nanoseconds: Arc::default() }
    }
}

impl Clock {
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Ordering::Relaxed))
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    pub fn advance_to(&self, time: Instant) {
        self.nanoseconds.fetch_max((time - self.start).as_nanos() as u64, Ordering::Relaxed);
    }
}

pub enum Event {
    /// A thread runs this actor.
    Wake(Task),
    /// A worker runs a job for this actor.
    Work(Task, Job),
    /// Segments may have reached this socket.
    Arrive(SocketId),
    /// The watchdog asks the Store of this host for its health.
    HealthCheck(Host),
    /// A stopping node has waited long enough for its clients.
    ClientsGone(Host),
    Request,
    /// A fault strikes somewhere, and the next is planned.
    Fault,
    /// A fault strikes this host, which is in the middle of something.
    Ambush(Host),
    Repair(Repair),
}

pub struct Agenda {
    pub clock: Clock,
    pub random: fastrand::Rng,
    /// Events of the same time are in the order in which they were planned.
    events: BTreeMap<(Instant, u64), Event>,
    planned: u64,
}

impl Agenda {
    pub fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { clock: Clock::default(), random, events: BTreeMap::new(), planned: 0 }
    }

    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    pub fn at(&mut self, time: Instant, event: Event) {
        self.planned += 1;
        self.events.insert((time, self.planned), event);
    }

    pub fn after(&mut self, delay: Range<Duration>, event: Event) {
        let time = self.time_within(delay);
        self.at(time, event);
    }

    /// Gives the next event up to `end`, and moves the clock there. If there is none, the clock moves to `end`.
    pub fn next_until(&mut self, end: Instant) -> Option<Event> {
        let next = self.events.first_entry().filter(|next| next.key().0 <= end);
        self.clock.advance_to(next.as_ref().map_or(end, |next| next.key().0));
        next.map(|next| next.remove())
    }

    /// Each order of magnitude in `delay` is equally likely, so short and long delays both occur.
    pub fn time_within(&mut self, delay: Range<Duration>) -> Instant {
        let (least, most) = (delay.start.as_nanos() as u64, delay.end.as_nanos() as u64);
        let doubled = least << self.random.u32(..=((most - 1) / least).ilog2());
        self.now() + Duration::from_nanos(self.random.u64(doubled..most.min(2 * doubled)))
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())]
    }
}
