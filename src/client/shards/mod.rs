//! The connections to a sharded cluster's storages, for routers and for other storages.

mod overview;
mod peer;
mod schema;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use crate::config::Config;
use crate::proto::vshard::{Fault, FaultKind, MemberId, SetId, Values};

pub use overview::rows_of;
pub use peer::{Line, Peer, StorageCall};
pub use schema::{States, state_in, state_request};

/// How long a member that hangs can hold up the search for a master.
const SEARCH_TIME: Duration = Duration::from_millis(500);

/// A cluster belongs to one configuration. Nothing is connected before it is needed.
#[derive(Default)]
pub struct Cluster {
    pub config: Arc<Config>,
    pub sets: BTreeMap<SetId, Arc<Set>>,
}

pub struct Set {
    pub id: SetId,
    pub peers: Vec<Arc<Peer>>,
    is_elective: bool,
    /// The configuration names this master.
    appointed: Option<Arc<Peer>>,
    /// The last word of the appointed one was that it is no master. Without that, another member that claims
    /// to be one may be a predecessor which has not heard of the change, and writing to it would fork the data.
    has_declined: AtomicBool,
    /// This is the master as far as is known.
    master: ArcSwapOption<Peer>,
    searching: tokio::sync::Mutex<()>,
}

impl Cluster {
    /// The connections to members whose addresses stay the same are kept.
    pub fn reconfigured(&self, config: Arc<Config>) -> Self {
        let sets = config.sharding.sets.iter().map(|(id, set)| {
            let old = self.sets.get(id);
            let peer = |(id, member)| {
                let new = Peer::new(&config, id, member);
                let same = old.and_then(|old| old.peer(id)).filter(|old| old.is_same_as(&new));
                same.cloned().unwrap_or_else(|| new.into())
            };
            let peers: Vec<_> = set.members.iter().map(peer).collect();
            let named = |id: &MemberId| peers.iter().find(|peer| peer.id == *id).cloned();
            let appointed = set.master().and_then(named);
            let elected =
                old.and_then(|old| named(&old.known_master()?.id)).filter(|_| set.is_elective);
            let (master, searching) = (appointed.clone().or(elected).into(), Default::default());
            (
                id.clone(),
                Arc::new(Set {
                    id: id.clone(),
                    peers,
                    is_elective: set.is_elective,
                    appointed,
                    has_declined: false.into(),
                    master,
                    searching,
                }),
            )
        });
        Self { sets: sets.collect(), config }
    }

    pub fn set(&self, id: &SetId) -> Result<&Arc<Set>, Fault> {
        self.sets.get(id).ok_or_else(|| Fault::no_such_set(id))
    }

    /// Does `work` for all sets at once, but for `except`.
    pub async fn for_each<T, F: Future<Output = T>>(
        &self,
        except: Option<&SetId>,
        work: impl Fn(Arc<Set>) -> F,
    ) -> BTreeMap<SetId, T> {
        let sets: Vec<_> =
            self.sets.values().filter(|set| Some(&set.id) != except).cloned().collect();
        let outcomes = join_all(sets.iter().cloned().map(work).collect::<Vec<_>>()).await;
        sets.iter().map(|set| set.id.clone()).zip(outcomes).collect()
    }
}

impl Set {
    pub fn peer(&self, id: &MemberId) -> Option<&Arc<Peer>> {
        self.peers.iter().find(|peer| peer.id == *id)
    }

    pub fn known_master(&self) -> Option<Arc<Peer>> {
        self.master.load_full()
    }

    pub fn is_master(&self, peer: &Peer) -> bool {
        self.master.load().as_ref().is_some_and(|master| master.id == peer.id)
    }

    /// `is_master` is what `peer` has said of itself, if it has answered.
    pub fn learn(&self, peer: &Arc<Peer>, is_master: Option<bool>) {
        let is_appointed = self.appointed.as_ref().is_some_and(|appointed| appointed.id == peer.id);
        if let Some(is_master) = is_master.filter(|_| is_appointed) {
            self.has_declined.store(!is_master, Ordering::Relaxed);
        }
        match is_master {
            Some(true) if is_appointed => self.master.store(Some(peer.clone())),
            Some(true) if self.standing_appointee().is_none() => {
                self.master.compare_and_swap(&None::<Arc<Peer>>, Some(peer.clone()));
            }
            _ => _ = self.master.compare_and_swap(&Some(peer.clone()), None),
        }
    }

    fn standing_appointee(&self) -> Option<Arc<Peer>> {
        self.appointed.clone().filter(|_| !self.has_declined.load(Ordering::Relaxed))
    }

    /// If none is known, all members are asked.
    pub async fn master(&self) -> Result<Arc<Peer>, Fault> {
        let at_hand = || self.known_master().or_else(|| self.standing_appointee());
        if let Some(master) = at_hand() {
            return Ok(master);
        }
        let _turn = self.searching.lock().await;
        let ask = |peer: Arc<Peer>| async move {
            (peer.info(Default::default(), SEARCH_TIME).await, peer)
        };
        let mut answers: FuturesUnordered<_> = self.peers.iter().cloned().map(ask).collect();
        let mut problems = Vec::new();
        while at_hand().is_none()
            && let Some((info, peer)) = answers.next().await
        {
            self.learn(&peer, info.as_ref().ok().map(|info| info.is_master));
            problems.push(info.map_or_else(
                |fault| fault.to_string(),
                |_| format!("{} is not the master", peer.id),
            ));
        }
        // The refusal of the appointed one says more than this could.
        at_hand().or(self.appointed.clone()).ok_or_else(|| match self.is_elective {
            true => Fault::unreachable_master(&self.id, problems.join("; ")),
            false => Fault::missing_master(&self.id),
        })
    }

    /// Tries again, once, if the first try was certainly not carried out and another master turns up.
    /// Also gives the connection that answered.
    pub async fn call_master(
        &self,
        request: &StorageCall,
        time_limit: Duration,
    ) -> Result<(Values, Line), Fault> {
        let (deadline, mut first) =
            (tokio::time::Instant::now() + time_limit, None::<(Arc<Peer>, Fault)>);
        loop {
            let found = match self.known_master() {
                Some(master) => Ok(Ok(master)),
                None => tokio::time::timeout_at(deadline, Box::pin(self.master())).await,
            };
            let master = found.map_err(|_| {
                Fault::timeout(format_args!("looking for the master of {}", self.id))
            })??;
            if let Some((_, fault)) = first.take_if(|(tried, _)| tried.id == master.id) {
                return Err(fault);
            }
            let fault =
                match master.call_on_line(request, deadline - tokio::time::Instant::now()).await {
                    Err(fault) => fault,
                    answered => return answered,
                };
            if fault.is_in_doubt() || is_misdirected(&fault) {
                self.learn(&master, fault.is(FaultKind::NON_MASTER).then_some(false));
                fault
                    .master()
                    .and_then(|named| self.peer(named))
                    .inspect(|named| self.learn(named, Some(true)));
            }
            if !is_misdirected(&fault) || first.is_some() {
                return Err(fault);
            }
            first = Some((master, fault));
        }
    }
}

/// The call was not carried out, and another member or a later moment may do.
pub fn is_misdirected(fault: &Fault) -> bool {
    let kinds = [
        FaultKind::NON_MASTER,
        FaultKind::UNREACHABLE_MASTER,
        FaultKind::STORAGE_IS_DISABLED,
        FaultKind::INSTANCE_NAME_MISMATCH,
    ];
    fault.is_undelivered() || kinds.into_iter().any(|kind| fault.is(kind))
}
