//! Passing the host's writes to the leader.
//!
//! A request is tried on this node first, and goes on only if that has refused it before it ran. It is sent again only
//! after such a refusal too, so it never runs twice.

use std::future::pending;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout, timeout_at};

use super::Handle;
use super::handle::MAX_WRITES_IN_FLIGHT;
use crate::actors::streamer::Forward;
use crate::client::{Client, Leader, MAX_TIMEOUT, RETRY_PAUSE};
use crate::config::{Address, ElectionMode};
use crate::proto::status::ReadOnlyReason;
use crate::proto::{InstanceUuid, PeerProof, PeerToken};
use crate::replication::links::LinkState;
use crate::typed::{Error, ErrorKind, Position, Result};

pub(super) struct Passing {
    token: Option<PeerToken>,
    /// It is made anew whenever its route changes.
    client: Mutex<Option<(Route, Client)>>,
    credits: Semaphore,
}

#[derive(Clone, PartialEq)]
struct Route {
    possible_leaders: Vec<Address>,
    has_elections: bool,
}

impl Passing {
    pub fn new(token: Option<PeerToken>) -> Self {
        Self { token, client: Mutex::default(), credits: Semaphore::new(MAX_WRITES_IN_FLIGHT) }
    }

    fn client_of(&self, instance: InstanceUuid, route: Route) -> Client {
        let mut client = self.client.lock().unwrap_or_else(PoisonError::into_inner);
        client.take_if(|(known, _)| *known != route);
        let has_elections = route.has_elections;
        let proof = self.token.map(|token| PeerProof { instance, token, has_elections });
        let connect = || (route.clone(), Client::with_proof(route.possible_leaders, proof));
        client.get_or_insert_with(connect).1.clone()
    }
}

fn unknown(text: String) -> Error {
    Error::new(
        ErrorKind::OutcomeUnknown,
        format!("{text}; read to find out, or repeat it if that is harmless"),
    )
}

/// Writing on a follower.
impl Handle {
    /// A clone whose writes and calls wait at most this long for a leader, and as long again for this node to show
    /// their result. The default is 10 seconds.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self(self.0.clone(), Some(timeout.min(MAX_TIMEOUT)))
    }

    /// A clone that passes nothing to the leader, and fails with [`ReadOnly`](ErrorKind::ReadOnly) instead. It is for
    /// work that only one member is to do.
    #[must_use]
    pub fn local(&self) -> Self {
        Self(self.0.clone(), None)
    }

    /// Runs `local`, and if this node refuses that, `remote` on the leader.
    pub(super) async fn on_leader<T, L, R>(
        &self,
        local: impl Fn() -> L,
        remote: impl Fn(Client) -> R,
    ) -> Result<(T, Position)>
    where
        T: Send + 'static,
        L: Future<Output = Result<(T, Position)>>,
        R: Future<Output = Result<T>> + Send + 'static,
    {
        let mut deadline = None;
        loop {
            let (refusal, time_limit) = match (local().await, self.1) {
                (Err(refusal), Some(limit)) if refusal.has_not_run() && self.may_pass() => {
                    (refusal, limit)
                }
                (outcome, _) => return outcome,
            };
            let give_up = |problem: &str| {
                refusal.advising(format_args!(
                    "no leader has taken it within {time_limit:?}: {problem}"
                ))
            };
            // The first try is made however long it has waited behind other writes.
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(give_up("none has stayed writable"));
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + time_limit);
            let _credit = self.0.passing.credits.acquire().await;
            let leader = match self.on_node(self.clone().find_leader(deadline)).await? {
                Ok(Some(leader)) => leader,
                Ok(None) => continue,
                Err(problem) => return Err(give_up(&problem)),
            };
            let request = remote(leader.client.clone());
            match self.on_node(self.clone().pass(leader, request, time_limit)).await {
                Ok(Err(error)) if error.has_not_run() => {}
                Ok(outcome) => return outcome,
                Err(stopped) => {
                    return Err(unknown(format!("it was passed to the leader, and {stopped}")));
                }
            }
        }
    }

    /// Runs `work` on one of the node's threads, since the host's executor may have no sockets or clock.
    pub(super) async fn on_node<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        let (mut reply, answer) = oneshot::channel();
        let task = async move {
            let done = tokio::select! {
                done = work => done,
                () = reply.closed() => return,
            };
            _ = reply.send(done);
        };
        self.0.streamer.do_send(Forward(task.boxed()));
        self.while_running(answer.map(Result::ok)).await
    }

    /// A node that needs an operator might never show the write, and an anonymous replica is no member.
    fn may_pass(&self) -> bool {
        use ReadOnlyReason::*;
        let reason = self.0.events.borrow().state.read_only.clone();
        self.expects_leader()
            && !self.0.config.borrow().replication_anon
            && matches!(reason, None | Some(Config | Election | Synchro | Orphan))
    }

    /// A lone candidate is read-only too, until it has elected itself.
    pub(super) fn expects_leader(&self) -> bool {
        !self.0.config.borrow().replication.is_empty() || self.can_lead()
    }

    pub(super) fn can_lead(&self) -> bool {
        let config = self.0.config.borrow();
        config.election_mode == ElectionMode::Candidate && !config.read_only
    }

    pub(super) fn would_pass(&self) -> bool {
        !self.is_writable() && self.may_pass()
    }

    pub(super) fn is_writable(&self) -> bool {
        self.0.events.borrow().state.read_only.is_none()
    }

    fn has_elections(&self) -> bool {
        self.0.config.borrow().election_mode != ElectionMode::Off
    }

    fn elected(&self) -> Option<InstanceUuid> {
        let events = self.0.events.borrow();
        Some(events.membership.members.get(&events.state.election_state.leader?)?.uuid)
    }

    /// Gives the peers that this node has caught up with.
    fn followed(&self) -> Vec<(InstanceUuid, Address)> {
        let (config, report) = (self.0.config.borrow().clone(), self.0.links.borrow());
        let links = report.links.iter().filter(|link| link.state == LinkState::Follow);
        let address =
            |text: &String| config.replication.iter().find(|it| it.to_string() == *text).cloned();
        links.filter_map(|link| link.peer.zip(address(&link.address))).collect()
    }

    /// Gives the addresses at which the leader is to be looked for.
    pub(super) fn possible_leaders(&self) -> Vec<Address> {
        let (mut peers, leader) = (self.followed(), self.elected());
        if peers.iter().any(|(peer, _)| Some(*peer) == leader)
            || leader.is_none() && self.has_elections()
        {
            peers.retain(|(peer, _)| Some(*peer) == leader);
        }
        peers.into_iter().map(|(_, address)| address).collect()
    }

    /// Waits until the node's role or links are such that `is_due` holds.
    async fn until(&self, is_due: impl Fn() -> bool) {
        let (mut events, mut links) = (self.0.events.clone(), self.0.links.clone());
        while !is_due() {
            tokio::select! {
                Ok(()) = events.changed() => {}
                Ok(()) = links.changed() => {}
                else => pending().await,
            }
        }
    }

    /// Gives `None` if this node is to be tried again first.
    async fn find_leader(self, deadline: Instant) -> Result<Option<Leader>, String> {
        if self.is_writable() {
            sleep(RETRY_PAUSE).await;
            return Ok(None);
        }
        let addresses = self.possible_leaders();
        let changed = self.until(|| self.is_writable() || self.possible_leaders() != addresses);
        if addresses.is_empty() {
            let changed = timeout_at(deadline.into(), changed).await;
            return changed.map(|()| None).map_err(|_| "this node follows none".into());
        }
        let route =
            Route { possible_leaders: addresses.clone(), has_elections: self.has_elections() };
        let client = self.0.passing.client_of(self.0.instance, route);
        let client = client.with_timeout(deadline.saturating_duration_since(Instant::now()));
        tokio::select! {
            biased;
            leader = client.leader() => leader.map(Some).map_err(|error| error.to_string()),
            () = changed => Ok(None),
        }
    }

    /// Waits for the leader's answer, and then until this node shows all that the leader did at that time.
    async fn pass<T>(
        self,
        leader: Leader,
        request: impl Future<Output = Result<T>>,
        time_limit: Duration,
    ) -> Result<(T, Position)> {
        let peer = leader.instance();
        let is_replaced = || self.is_writable() || self.elected().is_some_and(|it| it != peer);
        // A leader that hands over in order still answers what it has begun, and is still followed.
        let hurry = async {
            self.until(is_replaced).await;
            leader.note_replaced();
            pending().await
        };
        let outcome = tokio::select! {
            biased;
            outcome = request => outcome.map_err(|error| leader.explain(error)),
            never = hurry => never,
        };
        let outcome = match outcome {
            Err(error) if error.has_not_run() => {
                sleep(RETRY_PAUSE).await;
                return Err(error);
            }
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => return Err(error),
            outcome => outcome,
        };
        let shown = async {
            let vclock = leader.shown().await.ok()?;
            drop(leader);
            let position = Position::new(self.0.events.borrow().membership.replicaset, &vclock);
            self.wait_for(&position).await.ok().map(|()| position)
        };
        let position = tokio::select! {
            biased;
            shown = timeout(time_limit, shown) => shown.ok().flatten(),
            () = self.until(|| is_replaced() && self.followed().iter().all(|(it, _)| *it != peer)) => None,
        };
        // A failure waits too, so that a read shows its reason, such as the row that has the key.
        let value = outcome?;
        let missing = || {
            unknown(
                "the leader has carried it out, but has gone or is far ahead of this node".into(),
            )
        };
        Ok((value, position.ok_or_else(missing)?))
    }
}
