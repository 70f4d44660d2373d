//! Connections that have not logged in. Each has a deadline, and the oldest makes room for a new one.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use actix::Addr;
use tokio::sync::watch;

use crate::actors::published::Published;
use crate::actors::store::{GuestHasRights, Store};
use crate::proto::status::NodeState;
use crate::proto::{Code, Error, InstanceUuid};
use crate::txn::Environment;

/// A peer that has asked for the ballot logs in only once it has heard all the others, so it gets this
/// many times `login_timeout`.
const PEER_TIMEOUTS: u32 = 40;
/// Under `max_connections`, one that has sent a request is taken for a client for this long.
const GRACE: Duration = Duration::from_secs(5);
/// A connection that has been told to close gets this long. It may belong to another node of this process, which may be
/// busy.
const TIMEOUT: Duration = Duration::from_secs(1);

struct Entry {
    node: InstanceUuid,
    since: Instant,
    has_spoken: bool,
    is_peer: bool,
    /// Every receiver is dropped once the socket has been closed, or has been found to have rights.
    eviction: Option<watch::Sender<()>>,
}

/// Gives the entries of the whole process, since descriptors are shared too. The oldest is first. The limits on
/// connections bound them.
fn entries() -> MutexGuard<'static, BTreeMap<u64, Entry>> {
    static ENTRIES: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a new connection lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    Descriptors,
    /// This node has reached its `max_connections`.
    Connections(InstanceUuid),
}

/// Tells the oldest whose leaving would help to go, and waits for it. Returns whether there was one.
pub async fn evict(shortage: Shortage) -> bool {
    let helps = |entry: &&mut Entry| match shortage {
        Shortage::Descriptors => true,
        Shortage::Connections(node) => {
            entry.node == node && (!entry.has_spoken || entry.since.elapsed() >= GRACE)
        }
    };
    let oldest = entries().values_mut().filter(helps).find_map(|entry| entry.eviction.take());
    let Some(eviction) = oldest else { return false };
    eviction.send_replace(());
    _ = tokio::time::timeout(TIMEOUT, eviction.closed()).await;
    true
}

/// A session holds this until its user has logged in.
pub struct Unauthenticated {
    id: u64,
    eviction: watch::Receiver<()>,
}

impl Unauthenticated {
    pub fn new(node: InstanceUuid) -> Self {
        Self::listed(node, true)
    }

    /// Gives one for a connection that was found to have rights. It is not asked to make room, but its deadline starts
    /// anew.
    pub fn with_rights(node: InstanceUuid) -> Self {
        Self::listed(node, false)
    }

    fn listed(node: InstanceUuid, is_evictable: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, (sender, receiver)) =
            (NEXT_ID.fetch_add(1, Ordering::Relaxed), watch::channel(()));
        let (since, eviction) = (Instant::now(), is_evictable.then_some(sender));
        entries().insert(id, Entry { node, since, has_spoken: false, is_peer: false, eviction });
        Self { id, eviction: receiver }
    }

    /// `is_peer`: it has asked for the ballot.
    pub fn note_request(&self, is_peer: bool) {
        if let Some(entry) = entries().get_mut(&self.id) {
            (entry.has_spoken, entry.is_peer) = (true, is_peer);
        }
    }

    /// Ready when it is told to make room.
    pub fn evicted(&self) -> impl Future<Output = ()> + use<> {
        let mut eviction = self.eviction.clone();
        async move {
            if eviction.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Ready with the reason why the connection is to close, or with `None` if `guest` has rights.
    pub fn decision(
        &self,
        node: Arc<Published>,
        store: Addr<Store>,
    ) -> impl Future<Output = Option<Error>> + use<> {
        let (id, evicted) = (self.id, self.evicted());
        async move {
            let timeout = node.config().login_timeout;
            let guest_has_rights = async || store.send(GuestHasRights).await.ok().flatten();
            let is_peer = || entries().get(&id).is_some_and(|entry| entry.is_peer);
            let expired = async {
                // Nobody can log in to a node that is loading, so a whole period must follow that.
                let mut periods = 0;
                while periods < if is_peer() { PEER_TIMEOUTS } else { 1 } {
                    let is_loaded = node.events.borrow().state.status != NodeState::Loading;
                    tokio::time::sleep(timeout).await;
                    periods += u32::from(is_loaded);
                }
            };
            let reason = tokio::select! {
                () = evicted => "Too many connections: this one has not logged in, and makes room for another".into(),
                () = expired => format!("This connection has not logged in within {timeout:?}; log in first, or raise login_timeout"),
            };
            (guest_has_rights().await != Some(true)).then(|| Code::SYSTEM.error(reason))
        }
    }
}

impl Drop for Unauthenticated {
    fn drop(&mut self) {
        entries().remove(&self.id);
    }
}
