//! The public client.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::definitions::{Definitions, query_all, start_of, tuples_of};
use super::link::Link;
use super::pool::{Attempt, AttemptError, Need, Pool};
use super::tail;
use crate::changes::{Changes, Subscription};
use crate::config::Address;
use crate::proto::msgpack::{self, Encode};
use crate::proto::replication::Ballot;
use crate::proto::{
    self, Code, Dml, Header, InstanceUuid, Kind, PeerProof, Row, SpaceId, StreamId, Vclock,
    Version, reply,
};
use crate::storage;
use crate::storage::schema::SpaceDef;
use crate::typed::schema::{Existing, Schema};
use crate::typed::{
    Error, ErrorKind, Index, Page, Position, Query, Result, Space, Tuple, Update, Write,
    WriteRequest, Written, codec, write_methods,
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Adding more to a clock could overflow.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(1 << 30);
/// The rows first asked for of a range whose end the server cannot be told.
const FIRST_GUESS: u32 = 128;
const PAGINATION_SINCE: Version = Version::new(2, 11, 0);
/// A duplicate that comes back this often is in another index, and not a row that has just been inserted.
const MAX_RACES: u32 = 2;

/// A client of a lycosa or Tarantool replica set, with the typed reads and writes of an embedded node.
///
/// It needs a tokio runtime, such as actix's. Clones share their connections. Requests that are awaited
/// together are pipelined, up to 4,096 at a time, and may run in any order.
///
/// Writes go to whichever address is writable, or to the leader that a follower names. Reads go there too, or while there is none to any other.
/// With elections, it keeps a connection to each address, and so hears of a new leader at once, even if the old one hangs.
/// A request that meets a dead or read-only server is sent again elsewhere, until its
/// [timeout](Self::with_timeout). The exception is a write whose answer is lost: it fails with
/// [`OutcomeUnknown`](ErrorKind::OutcomeUnknown), and is never repeated.
///
/// ```no_run
/// use lycosa::{Client, Space};
///
/// const SPIDERS: Space<(u64, String)> = Space::new("spiders");
///
/// # async fn example() -> lycosa::Result<()> {
/// let client = Client::connect(["app:secret@db1:3301", "app:secret@db2:3301"]).await?;
/// client.replace(SPIDERS, &(1, "Lycosa tarantula".into())).await?;
/// let first_ten = client.select(SPIDERS.range(1..).limit(10)).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Client {
    pool: Arc<Pool>,
    timeout: Duration,
    /// This is set within a transaction.
    stream: Option<Arc<Stream>>,
    /// Every request goes over this, and is tried once.
    pinned: Option<Arc<Link>>,
}

struct Stream {
    id: StreamId,
    /// A clone of the transaction's client may outlive it.
    is_over: AtomicBool,
}

/// The server that a node passes a write to.
pub struct Leader {
    /// It sends to this server alone, and waits for as long as that answers pings.
    pub client: Client,
    link: Arc<Link>,
}

impl Leader {
    pub fn instance(&self) -> InstanceUuid {
        self.link.instance
    }

    /// The requests under way fail soon, unless it answers pings.
    pub fn note_replaced(&self) {
        self.link.server.send_modify(|server| server.is_replaced = true);
    }

    /// Gives a position that includes all that it has answered for.
    pub async fn shown(&self) -> Result<Vclock> {
        let (_, Ballot { shown, vclock, .. }) = self.client.ballot().await?;
        Ok(shown.map_or(vclock, |shown| *shown))
    }

    /// Adds the remedy to a denial. The next request opens a new connection, and so finds a remedy in force.
    pub fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::AccessDenied {
            return error;
        }
        self.client.pool.demote(&self.link, Need::Any);
        error.advising(format_args!(
            "this node passes writes to {} with its login in 'replication', so grant that user the right, or let that server follow this node",
            self.link.address
        ))
    }
}

/// The server that carried out a [`Client`]'s write, which can be asked for its position.
#[derive(Debug)]
pub struct OnServer {
    client: Client,
    instance: InstanceUuid,
}

impl<T> Written<T, OnServer> {
    /// A position that includes this write, for any node of the replica set to
    /// [wait for](crate::Handle::wait_for). A server's reply has none, so this takes another request.
    /// Within a transaction, ask [`Client::position`] after the commit instead.
    pub async fn position(&self) -> Result<Position> {
        let OnServer { client, instance } = &self.at;
        if client.stream.is_some() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a write in a transaction has no position; ask the client after the commit",
            ));
        }
        match client.ballot().await? {
            (answering, ballot) if answering == *instance => {
                Ok(Position::new(None, &ballot.vclock))
            }
            _ => Err(Error::new(
                ErrorKind::Unavailable,
                "the write is done, but its server is no longer the one in use",
            )),
        }
    }
}

impl Client {
    /// Takes addresses such as `user:password@host:3301`, and returns once one of them has answered.
    pub async fn connect(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let client = Self::new(addresses)?;
        client.run(Need::Any, async |_| Ok(())).await.map(|()| client)
    }

    /// This is like [`connect`](Self::connect), but leaves connecting to the first request.
    pub fn new(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let invalid =
            |problem| Error::new(ErrorKind::Invalid, format!("an address is invalid: {problem}"));
        let addresses: Result<Vec<Address>> =
            addresses.into_iter().map(|text| text.as_ref().parse().map_err(invalid)).collect();
        let addresses = Some(addresses?)
            .filter(|all| !all.is_empty())
            .ok_or_else(|| invalid("none is given".into()))?;
        Ok(Self::of(addresses))
    }

    pub(crate) fn of(addresses: Vec<Address>) -> Self {
        Self::with_proof(addresses, None)
    }

    pub(crate) fn with_proof(addresses: Vec<Address>, proof: Option<PeerProof>) -> Self {
        let pool = Pool::new(addresses, proof).into();
        Self { pool, timeout: DEFAULT_TIMEOUT, stream: None, pinned: None }
    }

    /// Finds the writable server.
    pub(crate) async fn leader(&self) -> Result<Leader> {
        let link = self.run(Need::Writable, |attempt| async move { Ok(attempt.link) }).await?;
        let client = Self { timeout: MAX_TIMEOUT, pinned: Some(link.clone()), ..self.clone() };
        Ok(Leader { client, link })
    }

    /// A clone whose requests take at most this long, finding a server included. The default is 10
    /// seconds. A connection that it opens counts as dead once it has been silent for three quarters
    /// of that, and at least 3 seconds.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(MAX_TIMEOUT), ..self.clone() }
    }

    /// This is like [`View::get`](crate::View::get).
    pub async fn get<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
    ) -> Result<Option<T>> {
        let (index, key) = (index.into(), &codec::encode_key(&key)?);
        let found = self.run_on(
            Need::Any,
            (index.space.name, index.name),
            |attempt, header, space, index| async move {
                let key = &codec::native_key(key, &index.def.parts);
                index.order.exact(key)?;
                let mut body = Vec::new();
                proto::Query::by_key(space.id, index.def.id, key).encode_body(&mut body);
                Ok((attempt.read(Header { kind: Kind::SELECT, ..header }, body).await?, space))
            },
        );
        let (reply, space) = found.await?;
        let tuple = msgpack::items(reply::data_of(&reply.body)?).next();
        tuple.map(|tuple| codec::decode_row(tuple, &space.fields)).transpose()
    }

    /// This is like [`View::select`](crate::View::select). The rows are those of one moment.
    pub async fn select<'a, T: DeserializeOwned>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<Vec<T>> {
        self.tuples(query).await?.iter().map(Tuple::decode).collect()
    }

    /// This is like [`select`](Self::select), but gives the rows as they are stored.
    pub async fn tuples<'a, T>(&self, query: impl Into<Query<'a, T>>) -> Result<Vec<Tuple>> {
        let Query { index, bounds, limit } = query.into();
        let bounds = &bounds?;
        let tuples = self.run_on(
            Need::Any,
            (index.space.name, index.name),
            |attempt, header, space, index| async move {
                let page = bounds.page_of(&space, &index)?;
                Ok((attempt.select(header, (space.id, &index), page, limit).await?, space))
            },
        );
        let (tuples, space) = tuples.await?;
        Ok(tuples.into_iter().map(|tuple| Tuple::stored(tuple, Some(&space))).collect())
    }

    write_methods!(self: &Self, OnServer, async, await);

    /// Carries out any write.
    pub async fn write<T>(&self, Write { request, .. }: Write<T>) -> Result<Written<T, OnServer>> {
        let (tuple, instance) = self.carry_out(&request).await?;
        Ok(Written::new(tuple, OnServer { client: self.clone(), instance }))
    }

    /// Gives the tuple of the reply, and the server.
    pub(crate) async fn carry_out(
        &self,
        request: &WriteRequest,
    ) -> Result<(Option<Tuple>, InstanceUuid)> {
        let names = (request.space.as_str(), request.index.as_deref());
        let written =
            self.run_on(Need::Writable, names, |attempt, header, space, index| async move {
                let dml = request.resolved(&space, index.def.id, &index.def.parts)?;
                let reply =
                    match request.replacement(&space)?.filter(|row| row.fields.contains(&None)) {
                        Some(row) => {
                            self.replace_some(&attempt, header, (space.id, &index), &row).await?
                        }
                        None => self.send(&attempt, header, &dml).await?,
                    };
                let tuple =
                    tuples_of(&reply)?.pop().map(|tuple| Tuple::stored(tuple, Some(&space)));
                Ok((tuple, attempt.link.instance))
            });
        written.await
    }

    /// A REPLACE that leaves some fields as they are: an UPDATE of the others, or else an INSERT.
    async fn replace_some(
        &self,
        attempt: &Attempt,
        header: Header,
        (space, primary): (SpaceId, &storage::Index),
        row: &codec::Placed<'_>,
    ) -> Result<Row, AttemptError> {
        let tuple = row.over(None);
        let key = primary.order.position_of(primary.order.entry(&storage::Tuple::new(&tuple)));
        let known =
            || (0u32..).zip(&row.fields).filter_map(|(at, value)| Some((at, value.as_deref()?)));
        let list = msgpack::encoded(|out| {
            known().fold(out.array(known().count()), |out, (at, value)| {
                out.array(3).str("=").uint(at).raw(value)
            })
        });
        // A null key is for a sequence to fill in.
        let is_whole = primary.order.exact(&key).is_ok();
        let (index, operations) = (primary.def.id, proto::Operations { list, index_base: 0 });
        let update =
            Dml { space, write: proto::Write::Update { index, key: key.into(), operations } };
        let insert = Dml { space, write: proto::Write::Insert { tuple: tuple.into() } };
        let mut races = 0;
        loop {
            if is_whole {
                let reply = self.send(attempt, header, &update).await?;
                if !tuples_of(&reply)?.is_empty() {
                    return Ok(reply);
                }
            }
            match self.send(attempt, header, &insert).await {
                Err(AttemptError::Final(error))
                    if error.kind() == ErrorKind::DuplicateKey && is_whole && races < MAX_RACES =>
                {
                    races += 1
                }
                outcome => return outcome,
            }
        }
    }

    /// Calls a procedure on the writable server, and gives its first result. `arguments` is a Rust tuple,
    /// or `()`.
    ///
    /// A lycosa node that has become read-only refuses the call before it runs, and it is then sent to the next leader.
    /// A Lua function that meets a read-only error halfway is not called again, since it may have done some of its work.
    pub async fn call<R: DeserializeOwned>(
        &self,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<R> {
        codec::decode_first(&self.call_encoded(procedure, &codec::encode_list(&arguments)?).await?)
    }

    /// Gives the array of all results.
    pub(crate) async fn call_encoded(&self, procedure: &str, arguments: &[u8]) -> Result<Vec<u8>> {
        self.call_on(Need::Writable, procedure, arguments).await
    }

    /// This is like [`call`](Self::call), on the server that reads go to.
    pub async fn call_any<R: DeserializeOwned>(
        &self,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<R> {
        codec::decode_first(
            &self.call_on(Need::Any, procedure, &codec::encode_list(&arguments)?).await?,
        )
    }

    /// This is like [`Handle::declare`](crate::Handle::declare). The user needs the rights to make what is missing.
    pub async fn declare(&self, schema: &Schema) -> Result<()> {
        let existing = self.existing(Need::Any).await?;
        if schema.plan(&existing)?.is_empty() {
            return Ok(());
        }
        if existing.shard_index.is_some() && self.stream.is_none() {
            return self.declare_at_once(schema).await;
        }
        let write = |dml: Dml<'static>| async move {
            let dml = &dml;
            self.run(Need::Writable, |attempt| async move {
                self.send(&attempt, self.header(0), dml).await.map(drop)
            })
            .await
        };
        schema.carry_out(|| self.existing(Need::Writable), write).await
    }

    /// A router makes a transaction one change, which the cluster completes if the router dies. Half a sharded space
    /// would keep every bucket from moving.
    async fn declare_at_once(&self, schema: &Schema) -> Result<()> {
        const MAX_TRIES: usize = 20;
        let declare = async || {
            let (writes, transaction) =
                (schema.plan(&self.existing(Need::Writable).await?)?, self.begin().await?);
            for dml in &writes {
                let client = &transaction.0;
                client
                    .run(Need::Writable, |attempt| async move {
                        client.send(&attempt, client.header(0), dml).await
                    })
                    .await?;
            }
            transaction.commit().await
        };
        let is_race = |error: &Error| {
            error.kind() == ErrorKind::DuplicateKey || error.is(Code::TRANSACTION_CONFLICT)
        };
        for _ in 1..MAX_TRIES {
            match declare().await {
                Err(error) if is_race(&error) => {}
                outcome => return outcome,
            }
        }
        declare().await
    }

    /// Starts a transaction on the writable server. Tarantool needs release 2.10 and its MVCC engine for that.
    pub async fn begin(&self) -> Result<ClientTransaction> {
        self.begin_with(&[]).await
    }

    /// This is like [`begin`](Self::begin), and its reads show every synchronous write that any client had been
    /// answered for before, even if the server has been deposed and does not know it yet.
    pub async fn begin_linearizable(&self) -> Result<ClientTransaction> {
        let mut body = Vec::new();
        proto::encode_linearizable(&mut body);
        self.begin_with(&body).await
    }

    async fn begin_with(&self, body: &[u8]) -> Result<ClientTransaction> {
        static LAST_STREAM: AtomicU64 = AtomicU64::new(0);
        let begun = self.run(Need::Writable, |attempt| async move {
            let stream = StreamId(
                NonZeroU64::MIN.saturating_add(LAST_STREAM.fetch_add(1, Ordering::Relaxed)),
            );
            let transaction = ClientTransaction(Self {
                stream: Some(Stream { id: stream, is_over: false.into() }.into()),
                pinned: Some(attempt.link.clone()),
                ..self.clone()
            });
            attempt
                .read(Header { kind: Kind::BEGIN, ..transaction.header(0) }, body.to_vec())
                .await?;
            Ok(transaction)
        });
        begun.await
    }

    /// A position that includes all that the server has written so far.
    pub async fn position(&self) -> Result<Position> {
        Ok(Position::new(None, &self.ballot().await?.1.vclock))
    }

    /// A change stream straight from a server's log, on a connection of its own, which it opens again
    /// at any of the addresses if it breaks. To open it, each address is tried once.
    /// The user needs the role `replication`. At a router, it is [the whole cluster's](crate::Router::changes), and the same
    /// user logs in to the storages.
    pub async fn changes(&self, subscription: Subscription) -> Result<Changes> {
        tail::open(self.pool.addresses.clone(), subscription, self.timeout, tail::Role::Whole).await
    }

    fn header(&self, schema_version: u64) -> Header {
        Header {
            schema_version,
            stream: self.stream.as_ref().map(|stream| stream.id),
            ..Header::default()
        }
    }

    async fn run<T, F: Future<Output = Result<T, AttemptError>>>(
        &self,
        need: Need,
        request: impl Fn(Attempt) -> F,
    ) -> Result<T> {
        let request = &request;
        let checked = |attempt: Attempt| async move {
            let link = attempt.link.clone();
            match request(attempt).await {
                Err(AttemptError::Final(error)) if error.is(Code::LOADING) => {
                    self.pool.demote(&link, Need::Any);
                    Err(AttemptError::Retry(error))
                }
                outcome => outcome,
            }
        };
        if self.stream.as_ref().is_some_and(|stream| stream.is_over.load(Ordering::Relaxed)) {
            return Err(Error::new(
                ErrorKind::Invalid,
                "this client is a clone of a transaction that has ended",
            ));
        }
        self.pool.run(need, self.pinned.as_ref(), self.timeout, checked).await
    }

    /// Looks the names up, in newer definitions if the server's have changed.
    async fn run_on<T, F: Future<Output = Result<T, AttemptError>>>(
        &self,
        need: Need,
        (space, index): (&str, Option<&str>),
        request: impl Fn(Attempt, Header, Arc<SpaceDef>, storage::Index) -> F,
    ) -> Result<T> {
        let request = &request;
        self.run(need, |attempt| async move {
            let mut definitions = attempt.link.definitions.load_full();
            loop {
                if definitions.as_ref().is_none_or(|known| known.find(space, index).is_err()) {
                    definitions = Some(attempt.definitions_after(definitions).await?);
                }
                let known = definitions.expect("they have just been fetched");
                let (space, index) = known.find(space, index)?;
                match request(
                    attempt.clone(),
                    self.header(known.version),
                    space.clone(),
                    index.clone(),
                )
                .await
                {
                    Err(AttemptError::Final(error)) if error.is(Code::WRONG_SCHEMA_VERSION) => {}
                    outcome => return outcome,
                }
                definitions = Some(attempt.definitions_after(Some(known)).await?);
            }
        })
        .await
    }

    async fn send(
        &self,
        attempt: &Attempt,
        header: Header,
        dml: &Dml<'_>,
    ) -> Result<Row, AttemptError> {
        let (header, mut body) = (Header { kind: dml.kind(), ..header }, Vec::new());
        dml.encode_body(&mut body);
        // What is lost within a transaction is undone with it.
        let reply = if self.stream.is_some() {
            attempt.read(header, body).await
        } else {
            attempt.write(header, body).await
        };
        match reply {
            Err(AttemptError::Final(error)) if error.kind() == ErrorKind::ReadOnly => {
                self.pool.demote(&attempt.link, Need::Writable);
                Err(AttemptError::Retry(error))
            }
            reply => reply,
        }
    }

    async fn call_on(&self, need: Need, procedure: &str, arguments: &[u8]) -> Result<Vec<u8>> {
        let reply = self.run(need, |attempt| async move {
            let mut body = Vec::new();
            match need == Need::Writable && self.stream.is_none() {
                true => proto::encode_call_for_writable(procedure, arguments, &mut body),
                false => proto::encode_call(procedure, arguments, &mut body),
            }
            let reply = attempt.write(Header { kind: Kind::CALL, ..self.header(0) }, body).await;
            match reply {
                Err(AttemptError::Final(error)) if error.has_not_run() => {
                    self.pool.demote(&attempt.link, Need::Writable);
                    Err(AttemptError::Retry(error))
                }
                // A Lua function may have done some of its work before it met either of the next two.
                Err(AttemptError::Final(error)) if error.is(Code::LOADING) => {
                    self.pool.demote(&attempt.link, Need::Any);
                    Err(Error::new(
                        ErrorKind::OutcomeUnknown,
                        format!("the call met a node that is loading: {error}"),
                    )
                    .into())
                }
                Err(AttemptError::Final(error)) if error.kind() == ErrorKind::ReadOnly => {
                    self.pool.demote(&attempt.link, Need::Writable);
                    Err(error.into())
                }
                reply => reply,
            }
        });
        Ok(reply::data_of(&reply.await?.body)?.to_vec())
    }

    async fn ballot(&self) -> Result<(InstanceUuid, Ballot)> {
        self.run(Need::Any, |attempt| async move {
            let ballot =
                Ballot::decode(&attempt.read(Header::of(Kind::VOTE), Vec::new()).await?.body)?;
            Ok((attempt.link.instance, ballot))
        })
        .await
    }

    async fn existing(&self, need: Need) -> Result<Existing> {
        self.run(need, |attempt| async move {
            let attempt = &attempt;
            let tuples = Existing::SPACES.map(|space| async move {
                match attempt.read(Header::of(Kind::SELECT), query_all(space)).await {
                    Err(AttemptError::Final(error)) if error.kind() == ErrorKind::AccessDenied => {
                        Ok(Vec::new())
                    }
                    reply => Ok::<_, AttemptError>(tuples_of(&reply?)?),
                }
            });
            let tuples =
                try_join_all(tuples).await?.try_into().expect("there is one for each space");
            let ballot = attempt.read(Header::of(Kind::VOTE), Vec::new()).await?;
            let Ballot { id_among_masters, shard_index, .. } = Ballot::decode(&ballot.body)?;
            let mut existing = Existing::new(attempt.link.user(), id_among_masters, tuples)?;
            if let Some(keys) = existing.sharding_keys() {
                let reply = attempt.read(Header::of(Kind::SELECT), query_all(keys)).await?;
                existing.add(keys, tuples_of(&reply)?);
            }
            existing.shard_index = shard_index;
            Ok(existing)
        })
        .await
    }
}

impl Attempt {
    async fn select(
        &self,
        header: Header,
        (space, index): (SpaceId, &storage::Index),
        Page { span, after }: Page,
        limit: usize,
    ) -> Result<Vec<storage::Tuple>, AttemptError> {
        let limit = u32::try_from(limit).unwrap_or(u32::MAX);
        let (span, after) = match after {
            Some(after) => index.resumed(span, after)?,
            None => (span, None),
        };
        let ([_, end], (iterator, key, is_exact)) = (index.cuts(&span)?, start_of(&span, index)?);
        let is_due = |tuple: &storage::Tuple| is_exact || end.is_ahead_of(index.order.entry(tuple));
        let is_repeated = |tuple: &storage::Tuple| {
            after.as_ref().is_some_and(|after| {
                !index.is_past(index.order.entry(tuple), after, span.direction)
            })
        };
        // An older server starts at the first row with the same key.
        let position = after.as_ref().filter(|_| self.link.version >= PAGINATION_SINCE);
        // Asking anew for more, and not for the next page, keeps the rows those of one moment.
        let mut asked = if is_exact { limit } else { limit.min(FIRST_GUESS) };
        loop {
            let (query, mut body) = (
                proto::Query { space, index: index.def.id, iterator, limit: asked, key },
                Vec::new(),
            );
            query.encode_body_after(position.map(storage::Tuple::bytes), &mut body);
            let mut tuples =
                tuples_of(&self.read(Header { kind: Kind::SELECT, ..header }, body).await?)?;
            tuples.truncate(tuples.partition_point(is_due));
            let is_last = tuples.len() < asked as usize;
            tuples.drain(..tuples.partition_point(is_repeated));
            if is_last || tuples.len() >= limit as usize {
                tuples.truncate(limit as usize);
                return Ok(tuples);
            }
            asked = asked.saturating_mul(4).min(if after.is_some() { u32::MAX } else { limit });
        }
    }

    /// Newer ones than `stale`.
    async fn definitions_after(
        &self,
        stale: Option<Arc<Definitions>>,
    ) -> Result<Arc<Definitions>, AttemptError> {
        let _turn = self.link.fetching.lock().await;
        let is_newer =
            |known: &Arc<_>| stale.as_ref().is_none_or(|stale| !Arc::ptr_eq(stale, known));
        if let Some(known) = self.link.definitions.load_full().filter(is_newer) {
            return Ok(known);
        }
        let replies =
            Definitions::SOURCES.map(|space| self.read(Header::of(Kind::SELECT), query_all(space)));
        let replies =
            try_join_all(replies).await?.try_into().expect("there is one for each source");
        let definitions = Arc::new(Definitions::parse(&replies)?);
        self.link.definitions.store(Some(definitions.clone()));
        Ok(definitions)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("addresses", &self.pool.addresses).finish_non_exhaustive()
    }
}

/// A transaction on a server, with the reads and writes of its [`Client`]. Dropping it undoes it.
#[derive(Debug)]
#[must_use]
pub struct ClientTransaction(Client);

impl ClientTransaction {
    /// Fails with [`Conflict`](ErrorKind::Conflict) if another write has changed what it read.
    pub async fn commit(self) -> Result<()> {
        let (Client { pool, timeout, .. }, header) =
            (&self.0, Header { kind: Kind::COMMIT, ..self.header(0) });
        let commit =
            |attempt: Attempt| async move { attempt.write(header, Vec::new()).await.map(drop) };
        pool.run(Need::Writable, self.end(), *timeout, commit).await
    }

    /// Gives its connection, unless it has ended before.
    fn end(&self) -> Option<&Arc<Link>> {
        let stream =
            self.0.stream.as_ref().filter(|stream| !stream.is_over.swap(true, Ordering::Relaxed));
        stream.and(self.0.pinned.as_ref())
    }
}

impl Deref for ClientTransaction {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Drop for ClientTransaction {
    fn drop(&mut self) {
        if let Some(link) = self.end() {
            link.tell(Header { kind: Kind::ROLLBACK, ..self.0.header(0) });
        }
    }
}
