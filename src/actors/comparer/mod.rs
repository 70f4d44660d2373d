//! The Comparer: it compares this node's data with that of the peers it follows, and answers those who compare
//! theirs with it. Each call and each peer is a task on its thread. [`Drift`] decides what is looked at when.

mod calls;
mod local;
mod slices;
mod windows;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use tokio::sync::Notify;
use tracing::{error, info};

use super::messages::{CompareCall, Doubt};
use super::published::Published;
use super::store::Store;
use super::threads::DeathGuard;
use crate::client::Remote;
use crate::proto::msgpack::Preview;
use crate::proto::status::{self, Text};
use crate::proto::{InstanceUuid, Result};
use crate::replication::drift::{Drift, Task};
use crate::txn::{Environment, Followed};
use calls::Cuts;
use local::Local;

/// A peer that takes longer over one step of a comparison is tried again later.
const TIMEOUT: Duration = Duration::from_secs(60);
/// A comparison waits this long for a node that lacks rows of the other and is getting none.
const WAIT: Duration = Duration::from_secs(2);

pub struct Comparer {
    shared: Rc<Shared>,
    _death_guard: DeathGuard,
}

/// What the tasks share.
struct Shared {
    local: Local,
    cuts: Cuts,
    peers: RefCell<BTreeMap<InstanceUuid, Rc<Peer>>>,
}

#[derive(Default)]
struct Peer {
    drift: RefCell<Drift>,
    /// This is the name of the space of the first difference.
    space: RefCell<Option<Text>>,
    wakeup: Notify,
}

impl Comparer {
    /// This must be called on the Comparer's own thread.
    pub fn new(node: Arc<Published>, store: Addr<Store>) -> Self {
        let _death_guard = node.death_guard("Comparer");
        let (cuts, peers) = Default::default();
        Self { shared: Shared { local: Local { node, store }, cuts, peers }.into(), _death_guard }
    }
}

impl Actor for Comparer {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.shared.spawn(self.shared.clone().follow_links());
    }
}

impl Handler<CompareCall> for Comparer {
    type Result = ();

    fn handle(&mut self, call: CompareCall, _: &mut Context<Self>) {
        self.shared.spawn(self.shared.clone().serve(call));
    }
}

impl Handler<Doubt> for Comparer {
    type Result = ();

    fn handle(&mut self, Doubt(doubts): Doubt, _: &mut Context<Self>) {
        let linked = self.shared.local.node.standing().followed.clone();
        for peer in linked.iter().map(|link| self.shared.peer(link.uuid)) {
            peer.drift.borrow_mut().doubt(&doubts, Instant::now());
            peer.wakeup.notify_one();
        }
    }
}

impl Shared {
    /// A panic in a task would otherwise go unnoticed.
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let mut death_guard = self.local.node.death_guard("Comparer");
        actix_rt::spawn(async move {
            task.await;
            death_guard.release();
        });
    }

    fn peer(&self, uuid: InstanceUuid) -> Rc<Peer> {
        self.peers.borrow_mut().entry(uuid).or_default().clone()
    }

    /// Keeps one task for each link that follows its peer.
    async fn follow_links(self: Rc<Self>) {
        let (mut standing, mut config) =
            (self.local.node.standing.clone(), self.local.node.config.clone());
        let mut tasks = Vec::<(Followed, tokio::sync::oneshot::Sender<()>)>::new();
        loop {
            let links = standing.borrow_and_update().followed.clone();
            // What is known of a peer outlasts its link's failures.
            self.peers.borrow_mut().retain(|uuid, _| links.iter().any(|link| link.uuid == *uuid));
            tasks.retain(|(link, _)| links.contains(link));
            for link in links.into_iter().filter(|link| link.is_following) {
                if tasks.iter().all(|(known, _)| *known != link) {
                    let ((stop, stopped), watch) =
                        (tokio::sync::oneshot::channel(), self.clone().watch(link.clone()));
                    self.spawn(async {
                        tokio::select! { () = watch => {}, _ = stopped => {} }
                    });
                    tasks.push((link, stop));
                }
            }
            self.publish();
            let changed = tokio::select! {
                changed = standing.changed() => changed,
                // The interval may be another now, so the tasks start anew.
                changed = config.changed() => changed.map(|()| tasks.clear()),
            };
            if changed.is_err() {
                return;
            }
        }
    }

    async fn watch(self: Rc<Self>, link: Followed) {
        let (peer, config, mut remote) = (self.peer(link.uuid), self.local.node.config(), None);
        if !config.has_log() {
            return;
        }
        peer.drift.borrow_mut().connect(Instant::now(), config.replication_check_interval);
        loop {
            let task =
                peer.drift.borrow_mut().next(Instant::now(), config.replication_check_interval);
            let had_differences = peer.drift.borrow().first_difference().is_some();
            if let Task::Wait(until) = task {
                // A connection is not kept through the long pause between two rounds.
                let pause = until.map_or(Duration::MAX, |until| until - Instant::now());
                remote.take_if(|_| pause > WAIT * 2);
                _ = tokio::time::timeout(pause, peer.wakeup.notified()).await;
                continue;
            }
            if let Err(failure) = self.carry_out(task, &link, &peer, &mut remote).await {
                remote = None;
                peer.drift.borrow_mut().failed(failure.without_tuples(), Instant::now());
            }
            self.log_change(&link, &peer, had_differences);
            self.publish();
        }
    }

    async fn carry_out(
        &self,
        task: Task,
        link: &Followed,
        peer: &Peer,
        kept: &mut Option<Remote>,
    ) -> Result<()> {
        let mut remote = match kept.take() {
            Some(remote) => remote,
            None => Remote::logged_in(&link.address, TIMEOUT).await?,
        };
        if remote.greeting.instance != link.uuid {
            return Err(
                crate::proto::Code::NO_CONNECTION.error("another node answers at its address")
            );
        }
        let remote = match task {
            Task::Verify(keys) => {
                let verdict = windows::verify(&self.local, &mut remote, keys).await?;
                peer.drift.borrow_mut().verified(verdict, Instant::now());
                remote
            }
            Task::Slice(bookmark) => {
                let (slice, remote) = match link.answers_queries {
                    true => slices::compare(&self.local, remote, bookmark).await?,
                    false => (windows::compare(&self.local, &mut remote, bookmark).await?, remote),
                };
                // All peers together get the share of one.
                let rest = slice.rest * self.peers.borrow().len() as u32;
                let now = (Instant::now(), self.local.node.timestamp());
                peer.drift.borrow_mut().sliced(slice.different, slice.next, rest, now);
                remote
            }
            Task::Wait(_) => remote,
        };
        *kept = Some(remote);
        let first = peer.drift.borrow().first_difference().map(|(space, _)| *space);
        let name = match first {
            Some(space) => self.local.name_of(space).await?,
            None => None,
        };
        peer.space.replace(name.map(Text));
        Ok(())
    }

    fn log_change(&self, link: &Followed, peer: &Peer, had_differences: bool) {
        let address = &link.address;
        match (peer.drift.borrow().first_difference(), had_differences) {
            (Some(_), false) => {
                let space = peer.space.borrow().clone().unwrap_or_default();
                error!(%space, "the data differs from that of {address}; {}", status::DRIFT_REMEDY)
            }
            (None, true) => {
                info!("the keys that differed from those of {address} are the same now")
            }
            _ => {}
        }
    }

    fn publish(&self) {
        let status = |peer: &Peer| {
            let drift = peer.drift.borrow();
            let key = drift.first_difference().map(|(_, key)| Text::of(Preview(key)));
            let remedy = key.as_ref().map(|_| Text::of(status::DRIFT_REMEDY));
            status::Comparison { space: peer.space.borrow().clone(), key, remedy, ..drift.status() }
        };
        let all = self.peers.borrow().iter().map(|(uuid, peer)| (*uuid, status(peer))).collect();
        self.local.node.resources.comparisons.store(Arc::new(all));
    }
}
