//! Routers' map refs, and the turns that they take with transfers.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::time::timeout;

use super::{Client, Storage};
use crate::actors::messages::SessionAddress;
use crate::proto::vshard::{BucketId, Coverage, Fault, FaultKind, Moved, Values};
use crate::sharding::scheduler::{Party, Refs, Scheduler};
use crate::txn::Environment;
use crate::txn::Job;

/// How often a transfer that waits looks for refs that have expired.
const EXPIRY_FOR_MOVES: Duration = Duration::from_millis(10);
/// How often a new ref does, which only frees their memory.
const EXPIRY_FOR_MAPS: Duration = Duration::from_secs(1);
/// A ref that waits for buckets to come to rest holds up new transfers, whatever its own timeout.
const MAX_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Traffic {
    scheduler: RefCell<Scheduler>,
    has_moved: Notify,
    refs: RefCell<Refs<SessionAddress, Place>>,
    last_expiry: Cell<Option<Instant>>,
}

/// This is a place in the scheduler, or in the queue before it.
pub struct Place {
    traffic: Weak<Traffic>,
    party: Party,
    leave: fn(&mut Scheduler, Party),
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(traffic) = self.traffic.upgrade() {
            (self.leave)(&mut traffic.scheduler.borrow_mut(), self.party);
            traffic.has_moved.notify_waiters();
        }
    }
}

impl Traffic {
    fn expire(&self, interval: Duration) {
        if self.last_expiry.get().is_none_or(|last| last.elapsed() >= interval) {
            self.last_expiry.set(Some(Instant::now()));
            self.refs.borrow_mut().expire(Instant::now(), SessionAddress::connected);
        }
    }
}

impl Storage {
    pub(super) async fn enter(&self, party: Party, time_limit: Duration) -> Result<Place, Fault> {
        let (traffic, config) = (&self.traffic, self.node.config());
        let (quota, interval, rivals) = match party {
            Party::Move => (config.sched_move_quota, EXPIRY_FOR_MOVES, "map-reduce calls"),
            Party::Map => (config.sched_ref_quota, EXPIRY_FOR_MAPS, "a bucket's transfer"),
        };
        let place = |leave| Place { traffic: Rc::downgrade(traffic), party, leave };
        traffic.scheduler.borrow_mut().arrive(party);
        let _in_queue = place(Scheduler::stop_waiting);
        let turn = async {
            loop {
                traffic.expire(interval);
                if traffic.scheduler.borrow_mut().try_enter(party, quota) {
                    return place(Scheduler::leave);
                }
                _ = timeout(interval, traffic.has_moved.notified()).await;
            }
        };
        timeout(time_limit, turn)
            .await
            .map_err(|_| Fault::timeout(format_args!("waiting for {rivals} to end")))
    }

    /// Returns the number of buckets, all of which are writable and will stay here while the ref lasts.
    pub(super) async fn add_ref(
        &self,
        client: &Client,
        id: u64,
        lifetime: Duration,
    ) -> Result<usize, Fault> {
        let (started, time_limit) = (Instant::now(), lifetime.min(MAX_WAIT));
        let (place, mut bucket_view) =
            (self.enter(Party::Map, time_limit).await?, self.node.bucket_view.clone());
        let at_rest = async {
            let found = bucket_view.wait_for(|bucket_view| {
                !bucket_view
                    .buckets()
                    .is_ok_and(|buckets| buckets.has_any(|status| !status.is_writable()).is_some())
            });
            found.await.map(drop)
        };
        if !matches!(
            timeout(time_limit.saturating_sub(started.elapsed()), at_rest).await,
            Ok(Ok(()))
        ) {
            return Err(Fault::timeout("waiting for all buckets to be active or collected"));
        }
        self.traffic.refs.borrow_mut().add(
            client.session.clone(),
            id,
            started + lifetime,
            place,
        )?;
        Ok(self.bucket_view().buckets()?.len())
    }

    pub(super) fn take_ref(
        &self,
        client: &Client,
        id: u64,
        kind: FaultKind,
    ) -> Result<Option<Place>, Fault> {
        self.traffic.refs.borrow_mut().take(&client.session, id, kind, Instant::now())
    }

    fn moved(&self, ids: &[BucketId]) -> Result<Vec<Moved>, Fault> {
        let (bucket_view, sharder_state) = (self.bucket_view(), self.sharder_state.borrow());
        let buckets = bucket_view.buckets()?;
        let moved = |&id: &BucketId| match buckets.get(id) {
            None => Some(Moved {
                id,
                dst: sharder_state.hints.forwarding_address(id, Instant::now()).cloned(),
                status: None,
            }),
            Some(row) if row.status.is_gone() => {
                Some(Moved { id, dst: row.peer, status: Some(row.status.name().into()) })
            }
            Some(row) => sharder_state.hints.usurper_of(&row).map(|owner| Moved {
                id,
                dst: Some(owner.clone()),
                status: None,
            }),
        };
        Ok(ids.iter().filter_map(moved).collect())
    }

    /// Makes no ref if none of the buckets is here.
    pub(super) async fn add_ref_for(
        &self,
        client: &Client,
        id: u64,
        lifetime: Duration,
        ids: &[BucketId],
    ) -> Result<Coverage, Fault> {
        if self.moved(ids)?.len() < ids.len() {
            self.add_ref(client, id, lifetime).await?;
            let moved = self.moved(ids)?;
            if moved.len() < ids.len() {
                return Ok(Coverage { is_done: true, moved });
            }
            _ = self.take_ref(client, id, FaultKind::STORAGE_REF_DEL);
        }
        Ok(Coverage { is_done: false, moved: self.moved(ids)? })
    }

    pub(super) fn check_ref_for(
        &self,
        client: &Client,
        id: u64,
        ids: &[BucketId],
    ) -> Result<Coverage, Fault> {
        self.traffic.refs.borrow().check(
            &client.session,
            id,
            FaultKind::STORAGE_REF_USE,
            Instant::now(),
        )?;
        Ok(Coverage { is_done: false, moved: self.moved(ids)? })
    }

    /// Uses the ref up.
    pub(super) async fn map(
        &self,
        client: &Client,
        id: u64,
        function: String,
        arguments: Values,
    ) -> Result<Values, Fault> {
        let _place = self.take_ref(client, id, FaultKind::STORAGE_REF_USE)?;
        let results =
            self.run::<Values>(Job::Call { rights: client.rights, function, arguments }).await;
        let results = results.map_err(|fault| Fault::thrown(fault.to_error()))?;
        Ok(Values::encoded(Values::yes().items().chain(results.items().take(1))))
    }
}
