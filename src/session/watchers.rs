//! The event keys that one connection watches.
//!
//! An event is sent only after the client has acknowledged the last, by watching the key again. So
//! a slow client gets the newest value and costs no queue.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::proto::{Code, Result, SyncId, reply};

/// Its value turns true when the node is about to stop.
pub const SHUTDOWN: &str = "box.shutdown";
/// Tarantool 3 watches this instead of sending VOTE.
pub const BALLOT: &str = "internal.ballot";

const MAX_KEYS: usize = 1000;
const MAX_KEY_LEN: usize = 1000;

#[derive(Default)]
pub struct Watchers {
    keys: BTreeMap<String, Watcher>,
    /// A value or a watcher has changed since the last call of `notify`.
    is_stale: bool,
}

#[derive(Default)]
struct Watcher {
    /// The WATCH that has not been answered yet.
    waiting: Option<SyncId>,
    /// Its value has been looked at since anything last changed.
    is_current: bool,
    /// This is `None` before the first event.
    sent: Option<Option<Bytes>>,
}

impl Watchers {
    pub fn watch(&mut self, key: &str, sync: SyncId) -> Result<()> {
        if key.len() > MAX_KEY_LEN || self.keys.len() >= MAX_KEYS && !self.watches(key) {
            return Err(Code::ILLEGAL_PARAMS.error(format!(
                "A connection may watch {MAX_KEYS} keys of up to {MAX_KEY_LEN} bytes"
            )));
        }
        self.keys.entry(key.to_owned()).or_default().waiting = Some(sync);
        self.is_stale = true;
        Ok(())
    }

    pub fn unwatch(&mut self, key: &str) {
        self.keys.remove(key);
    }

    pub fn watches(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.keys.keys()
    }

    /// Some value may have changed.
    pub fn invalidate(&mut self) {
        self.keys.values_mut().for_each(|watcher| watcher.is_current = false);
        self.is_stale = true;
    }

    /// Appends the events that are due.
    pub fn notify(&mut self, value_of: impl Fn(&str) -> Option<Bytes>, out: &mut Vec<u8>) {
        if !std::mem::take(&mut self.is_stale) {
            return;
        }
        for (key, watcher) in self
            .keys
            .iter_mut()
            .filter(|(_, watcher)| watcher.waiting.is_some() && !watcher.is_current)
        {
            let value = value_of(key);
            watcher.is_current = true;
            if let Some(sync) = watcher.waiting.take_if(|_| watcher.sent.as_ref() != Some(&value)) {
                reply::event(sync, key, value.as_deref(), out);
                watcher.sent = Some(value);
            }
        }
    }
}
