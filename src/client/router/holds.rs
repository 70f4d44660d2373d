//! What a backup and a change stream of the whole cluster need from a router: its members, and buckets that stay in place.

use std::collections::HashMap;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Core, Router};
use crate::client::shards::{Line, Set};
use crate::config::{Config, Discovery};
use crate::proto::vshard::{Fault, SetId};
use crate::proto::{Code, Result};
use crate::sharding::schema::journal::SchemaState;

/// A client's hold ends unless it is renewed this often.
pub const LEASE: Duration = Duration::from_secs(10);
/// For the transfers under way to end, and their tuples to be collected.
pub const HOLD_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HOLDS: usize = 16;

/// The reply to `vshard.router.members`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Members<A = String> {
    pub bucket_count: u32,
    pub sets: Vec<SetMembers<A>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SetMembers<A> {
    pub id: SetId,
    /// The master's is first.
    pub addresses: Vec<A>,
    /// An error says why its master has not answered.
    pub state: std::result::Result<SchemaState, String>,
}

/// No bucket moves while this lives. Its refs have connections of their own, and so none outlasts it.
pub struct Hold {
    _router: Router,
    lines: Vec<Line>,
}

impl Hold {
    /// A storage forgets a ref with its connection.
    pub fn is_intact(&self) -> bool {
        self.lines.iter().all(Line::is_open)
    }
}

pub type Leases = HashMap<u64, (Hold, Instant)>;

impl Core {
    fn leases(&self) -> MutexGuard<'_, Leases> {
        self.leases.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn expire(self: Arc<Self>, id: u64) {
        loop {
            let end = self.leases().get(&id).map(|(_, end)| *end);
            match end.filter(|end| *end > Instant::now()) {
                Some(end) => sleep_until(end).await,
                None => return drop(self.leases().remove(&id)),
            }
        }
    }
}

impl Router {
    pub(crate) async fn members<A>(
        &self,
        address: impl Fn(&crate::config::Address) -> A,
    ) -> Members<A> {
        let cluster = self.core.cluster.load_full();
        let states =
            cluster.for_each(None, |set: Arc<Set>| async move { set.schema_state(false).await });
        let sets = states.await.into_iter().map(|(id, state)| {
            let (set, mut peers) = (&cluster.sets[&id], cluster.sets[&id].peers.clone());
            peers.sort_by_key(|peer| !set.is_master(peer));
            let addresses = peers.iter().map(|peer| address(&peer.address)).collect();
            SetMembers { id, addresses, state: state.map_err(|fault| fault.to_string()) }
        });
        Members { bucket_count: cluster.config.bucket_count, sets: sets.collect() }
    }

    pub(crate) async fn hold(&self) -> Result<Hold> {
        let mut config = Config::clone(&self.core.cluster.load().config);
        config.discovery_mode = Discovery::Off;
        let router = Router::new(&config).map_err(|error| error.into_wire())?;
        let lines = timeout(HOLD_TIMEOUT, router.core.take_lasting_refs(HOLD_TIMEOUT)).await;
        let lines =
            lines.unwrap_or_else(|_| Err(Fault::timeout("waiting for every transfer to end")));
        let lines = lines.map_err(|fault| {
            Code::TIMEOUT
                .error(format!("The buckets do not come to rest ({fault}); see 'lycosa shards'"))
        })?;
        Ok(Hold { _router: router, lines })
    }

    /// Gives the hold's id.
    pub(super) async fn lease_hold(&self) -> Result<u64> {
        let (hold, id) = (self.hold().await?, fastrand::u64(..1 << 52));
        let mut leases = self.core.leases();
        if leases.len() >= MAX_HOLDS {
            let text = format!(
                "{MAX_HOLDS} backups and streams hold the buckets already; try again later"
            );
            return Err(Code::MEMORY_ISSUE.error(text));
        }
        leases.insert(id, (hold, Instant::now() + LEASE));
        self.core.runtime.spawn(self.core.clone().expire(id));
        Ok(id)
    }

    /// Gives whether the hold has been in force all the time.
    pub(super) fn renew_hold(&self, id: u64, goes_on: bool) -> bool {
        let mut leases = self.core.leases();
        let Some((hold, _)) = leases.remove(&id).filter(|(hold, _)| hold.is_intact()) else {
            return false;
        };
        leases.extend(goes_on.then(|| (id, (hold, Instant::now() + LEASE))));
        true
    }
}
