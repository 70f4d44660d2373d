//! Telling an object from the next holder of its id.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number that this process gives out once. It is never stored, and 0 is never given.
pub fn next() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed) + 1
}
