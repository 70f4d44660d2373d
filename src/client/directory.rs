//! The router that a backup or a change stream of a whole cluster asks. The data comes straight from the storages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::task::JoinSet;

use super::router::holds::{HOLD_TIMEOUT, Hold, LEASE, Members, SetMembers};
use super::{Client, Router};
use crate::config::Address;
use crate::proto::vshard::SchemaVersion;
use crate::typed::{Error, ErrorKind, Result};

const HOLD: &str = "vshard.router.hold_buckets";

#[derive(Clone)]
pub enum Directory {
    Own(Router),
    /// The login of this address is used on the storages too.
    Remote(Client, Box<Address>),
}

/// No bucket moves while this lives.
pub enum Holding {
    Own(Hold),
    Remote { client: Client, id: u64, is_intact: Arc<AtomicBool>, _renewal: JoinSet<()> },
}

impl Directory {
    pub fn at(addresses: Vec<Address>) -> Self {
        let first = addresses[0].clone().into();
        Self::Remote(Client::of(addresses), first)
    }

    pub async fn members(&self) -> Result<Members<Address>> {
        let (client, router) = match self {
            Self::Own(router) => return Ok(router.members(Address::clone).await),
            Self::Remote(client, router) => (client, router),
        };
        let Members::<String> { bucket_count, sets } =
            client.call_any("vshard.router.members", ()).await?;
        let sets = sets.into_iter().map(|SetMembers { id, addresses, state }| {
            let addresses = addresses.iter().filter_map(|it| router.neighbour(it)).collect();
            SetMembers { id, addresses, state }
        });
        Ok(Members { bucket_count, sets: sets.filter(|set| !set.addresses.is_empty()).collect() })
    }

    pub async fn hold(&self) -> Result<Holding> {
        let client = match self {
            Self::Own(router) => return Ok(Holding::Own(router.hold().await?)),
            Self::Remote(client, _) => client.clone(),
        };
        let id = client.with_timeout(HOLD_TIMEOUT + LEASE).call_any(HOLD, ()).await?;
        let (is_intact, mut renewal) = (Arc::new(AtomicBool::new(true)), JoinSet::new());
        let (renewer, flag) = (client.clone(), is_intact.clone());
        renewal.spawn(async move {
            while renewer.call_any(HOLD, (id, true)).await.unwrap_or(false) {
                tokio::time::sleep(LEASE / 5).await;
            }
            flag.store(false, Ordering::Relaxed);
        });
        Ok(Holding::Remote { client, id, is_intact, _renewal: renewal })
    }
}

impl Holding {
    /// Gives whether it has been in force all the time.
    pub async fn release(self) -> bool {
        match self {
            Self::Own(hold) => hold.is_intact(),
            Self::Remote { client, id, is_intact, .. } => {
                let was_intact = is_intact.load(Ordering::Relaxed);
                client.call_any(HOLD, (id, false)).await.unwrap_or(false) && was_intact
            }
        }
    }
}

impl<A> Members<A> {
    /// Gives `None` while a change of the schema has reached some of the sets that have buckets, and not others.
    pub fn schema_version(&self) -> Result<Option<SchemaVersion>> {
        let mut versions = Vec::new();
        for SetMembers { id, state, .. } in &self.sets {
            let state = state.as_ref().map_err(|problem| {
                Error::new(
                    ErrorKind::Unavailable,
                    format!("replica set {id} does not answer: {problem}"),
                )
            })?;
            versions.extend(state.has_buckets.then(|| state.version()));
        }
        versions.dedup();
        Ok((versions.len() <= 1).then(|| versions.pop().unwrap_or_default()))
    }
}
