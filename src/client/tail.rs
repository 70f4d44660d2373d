//! A change stream from a server's log, as an anonymous replica that holds no data.

use std::convert::Infallible;
use std::mem;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use tracing::{info, warn};

use super::definitions::{Definitions, query_all, tuples_of};
use super::directory::Directory;
use super::log_reader::LogReader;
use super::pool::RETRY_PAUSE;
use super::{Inbox, Remote, cluster_tail};
use crate::changes::{CHUNK_SIZE, ChangeEvent, Changes, Chunks, Reader, Start, Subscription};
use crate::config::Address;
use crate::proto::replication::{self, Attach, Join, Subscribe, Subscribed};
use crate::proto::{self, Code, Dml, InstanceUuid, Kind, ReplicaId, Write};
use crate::storage::schema::{Membership, system};
use crate::storage::{Author, Dialect, Selection};
use crate::typed::{Error, ErrorKind, Position, Result};

struct Tail {
    addresses: Vec<Address>,
    instance: InstanceUuid,
    time_limit: Duration,
    reader: Reader,
    out: Chunks,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The consumer gets this stream. At a router's address, that is the whole cluster's.
    Whole,
    /// It is merged with those of the other replica sets. The first address is the master's.
    Shard,
}

/// Returns once the starting point is fixed.
pub async fn open(
    mut addresses: Vec<Address>,
    Subscription { start, spaces }: Subscription,
    time_limit: Duration,
    role: Role,
) -> Result<Changes> {
    let (instance, mut failure) = (InstanceUuid::random(), Error::stopped());
    // A replica may be at a moment when a bucket was moving, or the schema was another.
    let needs_master = role == Role::Shard && !matches!(start, Start::After(_));
    for _ in 0..if needs_master { 1 } else { addresses.len() } {
        let begin = async {
            let mut remote = Remote::logged_in(&addresses[0], time_limit).await?;
            let (before, mut replies) = (remote.ballot().await?, Vec::new());
            if before.stands_for_cluster() {
                return Ok(None);
            }
            for space in Definitions::SOURCES {
                replies.push(remote.ask(Kind::SELECT, |out| out.extend(query_all(space))).await?);
            }
            let shapes =
                Definitions::parse(&replies.try_into().expect("there is one for each source"))?
                    .shapes();
            let known_at = remote.ballot().await?.vclock;
            let position = match &start {
                Start::After(position) => Position::clone(position),
                Start::Now => {
                    Position::new(None, before.shown.as_deref().unwrap_or(&before.vclock))
                }
                Start::Content => {
                    let request = Attach::Fetch(Join::by(instance, None));
                    let reply = remote.request(|out| request.encode(out)).await?;
                    Position::new(None, &replication::Position::decode(&reply)?.vclock)
                }
            };
            let start_at = position.vclock.clone();
            let mut reader =
                Reader::new(position, spaces.clone(), (shapes, known_at), Selection::default())?;
            if matches!(start, Start::Content)
                || matches!(start, Start::Now) && before.shown.is_some()
            {
                reader.learn_decided(&start_at, &start_at);
            }
            reader.needs_fixups = matches!(start, Start::After(_));
            reader.gives_marks = role == Role::Shard;
            Ok(Some((reader, remote)))
        };
        match begin.await {
            Ok(None) => {
                let (directory, subscription) =
                    (Directory::at(addresses), Subscription { start, spaces });
                return open_cluster(directory, subscription, time_limit).await;
            }
            Ok(Some((reader, remote))) => {
                let (out, changes) = Changes::channel(|| {
                    Error::new(ErrorKind::Stopped, "the client's runtime has stopped")
                });
                let tail = Tail { addresses, instance, time_limit, reader, out: out.clone() };
                let fetching = matches!(start, Start::Content).then_some(remote);
                tokio::spawn(async move {
                    tokio::select! {
                        Err(failure) = tail.run(fetching) => drop(out.send(Err(failure)).await),
                        () = out.closed() => {}
                    }
                });
                return Ok(changes);
            }
            Err(error) => failure = explain(error, &addresses[0]),
        }
        addresses.rotate_left(1);
    }
    Err(failure)
}

/// The two call each other, so one of them must name its future's type.
fn open_cluster(
    directory: Directory,
    subscription: Subscription,
    time_limit: Duration,
) -> BoxFuture<'static, Result<Changes>> {
    Box::pin(cluster_tail::open(directory, subscription, time_limit))
}

fn explain(error: Error, address: &Address) -> Error {
    match error.kind() {
        ErrorKind::AccessDenied => Error::new(
            ErrorKind::AccessDenied,
            format!(
                "{address}: {error}; give the user and password of someone with the role 'replication'"
            ),
        ),
        _ if passes(&error) => Error::new(ErrorKind::Unavailable, format!("{address}: {error}")),
        _ => error.within(address),
    }
}

/// A server that has not noticed the last connection's end takes a new one for a duplicate.
fn passes(error: &Error) -> bool {
    error.kind() == ErrorKind::Unavailable
        || error.kind() == ErrorKind::Other && error.is(Code::SYSTEM)
        || error.is(Code::CFG)
}

impl Tail {
    async fn run(mut self, fetching: Option<Remote>) -> Result<Infallible> {
        if let Some(mut remote) = fetching {
            let fetched = self.fetch(&mut remote.connection.inbox).await;
            fetched.map_err(|error| {
                explain(error, &self.addresses[0]).within("the content was cut short")
            })?;
        }
        // The addresses that have refused to go on from the current position, and the first refusal.
        let (mut refusers, mut refusal, mut is_troubled) = (Vec::new(), None, false);
        loop {
            let before = self.reader.position.clone();
            let Err(failure) = self.follow(&mut is_troubled).await;
            if self.out.is_closed() {
                return Err(failure);
            }
            let is_passing = passes(&failure);
            let failure = explain(failure, &self.addresses[0]);
            let was_served = is_passing && !is_troubled;
            if was_served || self.reader.position != before {
                (refusers, refusal) = (Vec::new(), None);
            }
            if !is_passing && !refusers.contains(&self.addresses[0]) {
                refusers.push(self.addresses[0].clone());
                refusal.get_or_insert((failure.clone(), Instant::now()));
            }
            // What one server no longer has, another may, but one that is down is not awaited for ever.
            let is_hopeless = self.addresses.iter().all(|address| refusers.contains(address));
            if let Some((refusal, _)) =
                refusal.take_if(|(_, since)| is_hopeless || since.elapsed() > self.time_limit)
            {
                return Err(refusal);
            }
            if !mem::replace(&mut is_troubled, true) {
                warn!("a change stream is interrupted, and will go on where it was: {failure}");
            }
            self.addresses.rotate_left(1);
            self.reader.needs_fixups = true;
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn send(&self, events: Vec<ChangeEvent>) -> Result<()> {
        if !events.is_empty() {
            self.out.send(Ok(events)).await.map_err(|_| Error::stopped())?;
        }
        Ok(())
    }

    async fn fetch(&mut self, inbox: &mut Inbox) -> Result<()> {
        let (mut rows, mut size) = (Vec::new(), 0);
        loop {
            let flow = inbox.visit_buffered(|row| {
                match row.header.kind {
                    Kind::OK => return Ok(ControlFlow::Break(())),
                    Kind::INSERT => {
                        if let Dml { space, write: Write::Insert { tuple } } =
                            Dml::decode(Kind::INSERT, row.body)?
                        {
                            rows.extend(
                                self.reader
                                    .read_content(space, &tuple)?
                                    .inspect(|_| size += tuple.len()),
                            );
                        }
                    }
                    _ => {}
                }
                Ok::<_, Error>(ControlFlow::Continue(()))
            })?;
            if !rows.is_empty() && (flow.is_break() || size >= CHUNK_SIZE) {
                self.send(vec![ChangeEvent::Content(mem::take(&mut rows))]).await?;
                size = 0;
            }
            if flow.is_break() {
                return Ok(());
            }
            inbox.fill(self.time_limit).await?;
        }
    }

    async fn follow(&mut self, is_troubled: &mut bool) -> Result<Infallible> {
        let mut remote = Remote::logged_in(&self.addresses[0], self.time_limit).await?;
        self.reader.rewind();
        let ballot = remote.ballot().await?;
        if let Some(shown) = &ballot.shown {
            self.reader.learn_decided(shown, &ballot.vclock);
        }
        let position = &mut self.reader.position;
        // Tarantool 3 serves only those who can name its replica set.
        let schema = tuples_of(
            &remote.ask(Kind::SELECT, |out| out.extend(query_all(system::SCHEMA))).await?,
        )?;
        let replicaset = Membership::parse(schema.iter(), [].into_iter())?.replicaset;
        position.check_belongs_to(replicaset)?;
        position.replicaset = replicaset;
        let request = Subscribe::of_reader(replicaset, self.instance, position.vclock.clone());
        let request = Subscribe { wants_effects: true, ..request };
        let dialect = Dialect::new(remote.greeting.version, Author::new(ballot.is_lycosa, false));
        let (mut log, Subscribed { master, vclock, .. }) =
            LogReader::subscribe(remote, &request, self.time_limit).await?;
        if master != ReplicaId::LOCAL {
            // One that is read-only may be fetching its own rows back.
            position.check_not_ahead_of(master, &vclock).map_err(|error| {
                match ballot.is_read_only {
                    true => Error::new(ErrorKind::Unavailable, error.to_string()),
                    false => error,
                }
            })?;
        }
        if mem::take(is_troubled) {
            info!("a change stream goes on from {position}");
        }
        loop {
            let (rows, taken) = log.take(|_| true);
            let events = self.reader.take(Instant::now());
            self.send(events).await?;
            // What was read before a failure still counts.
            let read = self.reader.read_rows(&rows, dialect);
            let events = self.reader.take(Instant::now());
            self.send(events).await?;
            read?;
            taken.map_err(|error| {
                if error.code == Code::XLOG_GAP { self.reader.gone(error) } else { error.into() }
            })?;
            if log.unfinished.size() > proto::MAX_TRANSACTION_SIZE {
                return Err(Error::new(
                    ErrorKind::Limit,
                    "a transaction is over the limit of 1 GiB",
                ));
            }
            log.reach(&self.reader.position.vclock);
            log.inbox.fill(self.time_limit).await?;
        }
    }
}
