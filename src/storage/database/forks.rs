//! The forks of one node's open transactions: their memory, and taking the oldest away.
//!
//! A transaction travels with its connection, but the Store must be able to free its fork while the
//! client is silent. The connection's thread only checks on a fork or drops it, so no wait for these locks is long.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::transaction::Fork;
use crate::proto::{Code, Result};

/// This is empty once the transaction has been aborted.
pub(super) type ForkCell = Mutex<Option<Fork>>;

#[derive(Default)]
struct Pool {
    size: AtomicUsize,
    next_id: AtomicU64,
    /// The oldest is first. Each takes some of `size`, which bounds them.
    forks: Mutex<BTreeMap<u64, Weak<ForkCell>>>,
}

/// The memory of all open transactions of one node.
#[derive(Default, Clone)]
pub struct TransactionMemory(Arc<Pool>);

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl TransactionMemory {
    /// The bytes of their statements and of the tuples that they have written.
    pub fn size(&self) -> usize {
        self.0.size.load(Ordering::Relaxed)
    }

    /// `limit` is for the whole pool.
    pub(super) fn share(&self, limit: usize) -> Share {
        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        Share { pool: self.clone(), id, size: 0, limit }
    }

    pub(super) fn register(&self, fork: Fork) -> Arc<ForkCell> {
        let id = fork.share.id;
        let cell = Arc::new(Mutex::new(Some(fork)));
        lock(&self.0.forks).insert(id, Arc::downgrade(&cell));
        cell
    }

    /// Returns how many there were, of the `count` oldest.
    pub fn abort_oldest(&self, count: usize) -> usize {
        (0..count).take_while(|_| self.abort_first(|_| true)).count()
    }

    /// Passes over a transaction that is in the middle of a statement.
    pub(super) fn abort_first(&self, is_eligible: impl Fn(&Fork) -> bool) -> bool {
        // Dropping a fork takes the lock of the list, and any cell here may be the last reference to one.
        let after = |id: Bound<u64>| {
            let forks = lock(&self.0.forks);
            forks.range((id, Bound::Unbounded)).next().map(|(id, cell)| (*id, cell.clone()))
        };
        let mut cells =
            iter::successors(after(Bound::Unbounded), |(id, _)| after(Bound::Excluded(*id)));
        let take =
            |cell: Weak<ForkCell>| cell.upgrade()?.try_lock().ok()?.take_if(|it| is_eligible(it));
        cells.any(|(_, cell)| take(cell).is_some())
    }
}

/// One transaction's part of the pool, which is given back when its fork goes.
pub(super) struct Share {
    pool: TransactionMemory,
    id: u64,
    size: usize,
    limit: usize,
}

impl Share {
    pub fn grow(&mut self, size: usize) -> Result<()> {
        if self.pool.size() + size > self.limit {
            return Err(Code::MEMORY_ISSUE.error(format!(
                "Open transactions would hold over {} bytes; commit sooner, or raise memtx_memory",
                self.limit
            )));
        }
        self.pool.0.size.fetch_add(size, Ordering::Relaxed);
        self.size += size;
        Ok(())
    }

    /// Idle readers must not keep a writer out, so the oldest of them make room.
    pub fn grow_for_write(&mut self, size: usize) -> Result<()> {
        while self.size + size <= self.limit
            && self.pool.size() + size > self.limit
            && self.pool.abort_first(|fork| !fork.has_writes)
        {}
        self.grow(size)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.0.size.fetch_sub(self.size, Ordering::Relaxed);
        lock(&self.pool.0.forks).remove(&self.id);
    }
}
