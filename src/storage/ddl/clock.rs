//! The time that a thread spends in building indexes and in checking tuples against a new format.
//!
//! Within a transaction that work cannot be suspended, and a leader must not be replaced for it.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

thread_local! {
    static CLOCK: OnceCell<Arc<BuildClock>> = const { OnceCell::new() };
}

#[derive(Debug, Default)]
pub struct BuildClock {
    is_running: AtomicBool,
    nanoseconds: AtomicU64,
}

impl BuildClock {
    /// From now on it times the builds of the calling thread.
    pub fn attach(self: &Arc<Self>) {
        CLOCK.with(|clock| _ = clock.set(self.clone()));
    }

    /// The time of all builds so far, or `None` during one.
    pub fn total(&self) -> Option<Duration> {
        let is_running = self.is_running.load(Ordering::Acquire);
        (!is_running).then(|| Duration::from_nanos(self.nanoseconds.load(Ordering::Relaxed)))
    }
}

pub(super) fn timed<T>(build: impl FnOnce() -> T) -> T {
    let Some(clock) = CLOCK.with(|clock| clock.get().cloned()) else { return build() };
    let started = Instant::now();
    clock.is_running.store(true, Ordering::Relaxed);
    let built = build();
    clock.nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Ordering::Relaxed);
    clock.is_running.store(false, Ordering::Release);
    built
}
