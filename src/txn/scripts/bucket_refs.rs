//! Counting the routed calls that are under way in each bucket. A transfer waits for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::proto::vshard::{BucketId, Mode};

/// The counts are by bucket, and by whether the calls may write.
#[derive(Default, Clone)]
pub struct BucketRefs(Arc<Mutex<BTreeMap<(BucketId, bool), usize>>>);

pub struct BucketRef {
    refs: BucketRefs,
    pub(super) bucket: BucketId,
    pub(super) mode: Mode,
}

impl BucketRefs {
    fn counts(&self) -> MutexGuard<'_, BTreeMap<(BucketId, bool), usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self, bucket: BucketId, mode: Mode) -> BucketRef {
        *self.counts().entry((bucket, mode == Mode::Write)).or_default() += 1;
        BucketRef { refs: self.clone(), bucket, mode }
    }

    pub fn has_writers(&self, bucket: BucketId) -> bool {
        self.counts().contains_key(&(bucket, true))
    }

    pub fn has_calls(&self, bucket: BucketId) -> bool {
        self.counts().range((bucket, false)..=(bucket, true)).next().is_some()
    }
}

impl Drop for BucketRef {
    fn drop(&mut self) {
        let (mut counts, key) = (self.refs.counts(), (self.bucket, self.mode == Mode::Write));
        match counts.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.remove(&key),
        }
    }
}
