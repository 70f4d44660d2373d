//! Finding a server for each request, and trying again where that is safe.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use itertools::Itertools;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::link::{Broken, ELECTION, Link, SHUTDOWN};
use super::{Remote, failover};
use crate::config::Address;
use crate::proto::replication::Ballot;
use crate::proto::{
    self, AUTHENTICATE_PEER, Code, Header, Kind, PeerProof, ReplicaId, Row, msgpack, reply,
};
use crate::typed::{Error, ErrorKind, Result};

/// The client pauses this long between two rounds of the addresses, and before it sends a refused request again.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Once some server has answered, how long a better one is waited for.
const GRACE: Duration = Duration::from_millis(250);

/// A connection is shared, so one hasty request must not make it give up on a server that pauses.
const MIN_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Any server, and the writable one if it is at hand.
    Any,
    Writable,
}

pub struct Pool {
    pub addresses: Vec<Address>,
    /// Those that followers have named, newest last. At most one for each member that there can be.
    leaders: Mutex<Vec<Address>>,
    slots: [Slot; 2],
    /// A node has this in the pool through which it passes its host's writes on.
    proof: Option<PeerProof>,
}

/// A server that has been logged in to.
struct Found {
    remote: Remote,
    ballot: Ballot,
    is_peer: bool,
}

#[derive(Default)]
struct Slot {
    link: ArcSwapOption<Link>,
    searching: tokio::sync::Mutex<()>,
    /// Why the last round found nothing.
    problem: Mutex<Option<Error>>,
}

impl Slot {
    fn open_link(&self) -> Option<Arc<Link>> {
        self.link.load_full().filter(|link| link.is_open())
    }
}

/// How one try at a request has failed.
pub enum AttemptError {
    /// Nothing has happened, and another try may do.
    Retry(Error),
    Final(Error),
}

impl<E: Into<Error>> From<E> for AttemptError {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

/// One try at a request, on one connection.
#[derive(Clone)]
pub struct Attempt {
    pub link: Arc<Link>,
    /// Something is on its way that must not be sent twice.
    is_committed: Arc<AtomicBool>,
}

impl Attempt {
    /// Sends a request that changes nothing.
    pub async fn read(&self, header: Header, body: Vec<u8>) -> Result<Row, AttemptError> {
        self.outcome(self.link.exchange(header, body, || {}).await)
    }

    pub async fn write(&self, header: Header, body: Vec<u8>) -> Result<Row, AttemptError> {
        let reply = self
            .link
            .exchange(header, body, || self.is_committed.store(true, Ordering::Relaxed))
            .await;
        self.is_committed.store(false, Ordering::Relaxed);
        match reply {
            Err(Broken::Unanswered(cause)) => {
                Err(unknown(format_args!("{}: {cause}", self.link.address)).into())
            }
            reply => self.outcome(reply),
        }
    }

    fn outcome(&self, reply: Result<Row, Broken>) -> Result<Row, AttemptError> {
        let lost = |cause: &dyn std::fmt::Display| {
            AttemptError::Retry(Error::new(
                ErrorKind::Unavailable,
                format!("lost the connection to {}: {cause}", self.link.address),
            ))
        };
        match reply {
            Ok(row) => Ok(row.into_result()?),
            Err(Broken::NotSent) => Err(lost(&"it had closed")),
            Err(Broken::Unanswered(cause)) => Err(lost(&cause)),
        }
    }
}

fn unknown(cause: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::OutcomeUnknown,
        format!("the request was sent, and may or may not have been carried out: {cause}"),
    )
}

impl Pool {
    pub fn new(addresses: Vec<Address>, proof: Option<PeerProof>) -> Self {
        Self { addresses, proof, leaders: Mutex::default(), slots: Default::default() }
    }

    /// Tries `request` until it has an outcome or `time_limit` is over; with `pinned`, on that link alone.
    pub async fn run<T, F: Future<Output = Result<T, AttemptError>>>(
        self: &Arc<Self>,
        need: Need,
        pinned: Option<&Arc<Link>>,
        time_limit: Duration,
        request: impl Fn(Attempt) -> F,
    ) -> Result<T> {
        let (is_committed, mut last) = (Arc::new(AtomicBool::new(false)), None);
        let attempts = async {
            loop {
                let link = match pinned {
                    Some(link) => link.clone(),
                    None => self.link(need, time_limit).await?,
                };
                match request(Attempt { link: link.clone(), is_committed: is_committed.clone() })
                    .await
                {
                    Ok(done) => return Ok(done),
                    Err(AttemptError::Retry(error)) if pinned.is_none() => last = Some(error),
                    Err(AttemptError::Retry(error)) => return Err(error.not_run()),
                    Err(AttemptError::Final(error)) => return Err(error),
                }
                if link.is_open() {
                    sleep(RETRY_PAUSE).await;
                }
            }
        };
        let Ok(outcome) = timeout(time_limit, attempts).await else {
            let late = format!("no answer within {time_limit:?}");
            let problem = self.slots[need as usize]
                .problem
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone();
            return Err(match problem.or(last) {
                _ if is_committed.load(Ordering::Relaxed) => unknown(late),
                Some(problem) => problem.within(late),
                None => Error::new(ErrorKind::Unavailable, late),
            });
        };
        outcome
    }

    /// `link` has turned out not to be good for `need`. Requests that are under way on it go on.
    pub fn demote(&self, link: &Arc<Link>, need: Need) {
        for slot in &self.slots[need as usize..] {
            slot.link.compare_and_swap(&Some(link.clone()), None);
        }
    }

    async fn link(self: &Arc<Self>, need: Need, time_limit: Duration) -> Result<Arc<Link>> {
        let at_hand = || self.slots[need as usize..].iter().rev().find_map(Slot::open_link);
        if let Some(link) = at_hand() {
            return Ok(link);
        }
        let slot = &self.slots[need as usize];
        let _turn = slot.searching.lock().await;
        loop {
            let found = match at_hand() {
                Some(link) => Ok(link),
                None => self.search(need, time_limit).await,
            };
            *slot.problem.lock().unwrap_or_else(PoisonError::into_inner) =
                found.as_ref().err().cloned();
            match found {
                Err(error) if error.kind() != ErrorKind::AccessDenied => sleep(RETRY_PAUSE).await,
                found => return found,
            }
        }
    }

    /// The leader that `follower` names, if it is a new address. The same login is used there.
    fn learn(&self, follower: &Address, ballot: &Ballot) -> Option<Address> {
        let leader = follower.neighbour(ballot.leader_address.as_ref()?)?;
        let mut leaders = self.leaders.lock().unwrap_or_else(PoisonError::into_inner);
        if self.addresses.contains(&leader) || leaders.contains(&leader) {
            return None;
        }
        if leaders.len() == ReplicaId::COUNT {
            leaders.remove(0);
        }
        leaders.push(leader.clone());
        Some(leader)
    }

    /// Asks all addresses at once.
    async fn search(self: &Arc<Self>, need: Need, time_limit: Duration) -> Result<Arc<Link>> {
        let learnt = self.leaders.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let mut asked = [self.addresses.clone(), learnt].concat();
        let mut probes: FuturesUnordered<_> =
            asked.iter().map(|address| probe(address.clone(), self.proof, time_limit)).collect();
        let (mut fallback, mut problems, mut deadline) =
            (None, Vec::new(), Instant::now() + time_limit.max(MIN_TIMEOUT) / 4);
        while let Ok(Some((address, outcome))) = timeout_at(deadline, probes.next()).await {
            match outcome {
                Ok(found) if found.ballot.is_writable() => {
                    return Ok(self.adopt(Need::Writable, (&address, found), asked, time_limit));
                }
                Ok(found) => {
                    if let Some(leader) = self.learn(&address, &found.ballot) {
                        asked.push(leader.clone());
                        probes.push(probe(leader, self.proof, time_limit));
                    }
                    if need == Need::Any && fallback.is_none() {
                        (fallback, deadline) =
                            (Some((address.clone(), found)), Instant::now() + GRACE);
                    }
                    problems.push((address, Code::READONLY.error("it is read-only")));
                }
                Err(error) => problems.push((address, error)),
            }
        }
        if let Some((address, found)) = fallback {
            return Ok(self.adopt(Need::Any, (&address, found), asked, time_limit));
        }
        let kinds: Vec<_> =
            problems.iter().map(|(_, error)| Error::from(error.clone()).kind()).collect();
        let kind = match () {
            () if kinds.contains(&ErrorKind::ReadOnly) => ErrorKind::ReadOnly,
            () if kinds == vec![ErrorKind::AccessDenied; asked.len()] => ErrorKind::AccessDenied,
            () => ErrorKind::Unavailable,
        };
        let describe = |address: &Address| match problems.iter().find(|(known, _)| known == address)
        {
            Some((_, error)) => format!("{address}: {error}"),
            None => format!("{address}: it does not answer"),
        };
        Err(Error::new(kind, asked.iter().map(describe).join("; ")))
    }

    /// `others` are all the addresses that have been asked.
    fn adopt(
        self: &Arc<Self>,
        role: Need,
        (address, Found { remote, ballot, is_peer }): (&Address, Found),
        mut others: Vec<Address>,
        time_limit: Duration,
    ) -> Arc<Link> {
        // A host may block its runtime while it stops a server, which would then wait for the client in vain.
        let events: &[_] = if self.proof.is_some() { &[ELECTION, SHUTDOWN] } else { &[ELECTION] };
        let time_limit = time_limit.max(MIN_TIMEOUT);
        let mut link = Link::watching(address.clone(), remote, time_limit, events);
        link.is_peer = is_peer;
        let link = Arc::new(link);
        self.slots[role as usize].link.store(Some(link.clone()));
        if role == Need::Writable {
            // A node hears of a new leader by itself.
            others.retain(|other| other != address && ballot.can_lead && self.proof.is_none());
            let (pool, current) = (Arc::downgrade(self), Arc::downgrade(&link));
            let end_of_lead = failover::end_of_lead(link.server.clone(), others, time_limit);
            tokio::spawn(async move {
                end_of_lead.await;
                if let Some((pool, link)) = pool.upgrade().zip(current.upgrade()) {
                    pool.demote(&link, Need::Writable);
                }
            });
        }
        link
    }
}

async fn probe(
    address: Address,
    proof: Option<PeerProof>,
    time_limit: Duration,
) -> (Address, proto::Result<Found>) {
    let outcome = async {
        let mut remote = Remote::logged_in(&address, time_limit).await?;
        let ballot = remote.ballot().await?;
        if !ballot.is_booted && !ballot.is_configured_read_only {
            return Err(Code::LOADING.error("it is still loading"));
        }
        let mut is_peer = false;
        if let Some(proof) = proof.filter(|_| ballot.is_writable() && ballot.token_digest.is_some())
        {
            let call =
                |out: &mut Vec<u8>| proto::encode_call(AUTHENTICATE_PEER, &proof.arguments(), out);
            let answer = remote.ask(Kind::CALL, call).await?;
            is_peer = msgpack::items(reply::data_of(&answer.body)?).eq([msgpack::TRUE]);
        }
        Ok(Found { remote, ballot, is_peer })
    };
    let outcome = outcome.await;
    (address, outcome)
}
