//! Waking only those relays for which the log has new rows.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;

use futures_util::task::AtomicWaker;

use crate::proto::{MemberSet, Vclock};

#[derive(Default)]
pub struct Growth(Mutex<Vec<(Weak<AtomicWaker>, MemberSet)>>);

/// One relay's place in a [`Growth`].
#[derive(Default)]
pub struct Listener(Arc<AtomicWaker>);

impl Listener {
    pub fn register(&self, waker: &Waker) {
        self.0.register(waker);
    }
}

impl Growth {
    fn listeners(&self) -> MutexGuard<'_, Vec<(Weak<AtomicWaker>, MemberSet)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From now on, `listener` is woken by each change of the log's position but new rows of the `ignored` origins.
    pub fn listen(&self, Listener(waker): &Listener, ignored: MemberSet) {
        let mut listeners = self.listeners();
        listeners
            .retain(|(other, _)| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(waker));
        listeners.push((Arc::downgrade(waker), ignored));
        // It may have missed rows that it wants now.
        waker.wake();
    }

    pub fn announce(&self, before: &Vclock, after: &Vclock) {
        for (waker, ignored) in self.listeners().iter() {
            if ignored.is_empty() || !ignored.explains(before, after) {
                waker.upgrade().inspect(|waker| waker.wake());
            }
        }
    }
}
