//! One storage, and calls to it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use crate::client::Remote;
use crate::client::definitions::{query_all, tuples_of};
use crate::client::link::{Broken, Link};
use crate::config::{Address, Config, Identification, MemberConfig};
use crate::proto::msgpack::Encode;
use crate::proto::vshard::{self, Fault, Info, InfoOptions, MemberId, Values};
use crate::proto::{self, Code, Error, Header, InstanceUuid, Kind, reply};
use crate::sharding::routes::MemberHealth;
use crate::storage::schema::system;
use crate::storage::{Space, Tuple};

/// A failure to connect is repeated to all who ask within this time.
const RECONNECT_PAUSE: Duration = Duration::from_millis(20);
/// Each step of connecting has this long, and so has a connection that does not even answer a ping.
const TIMEOUT: Duration = Duration::from_secs(20);

/// The body of a CALL.
pub struct StorageCall(Vec<u8>);

impl StorageCall {
    pub fn new(function: &str, Values(arguments): &Values) -> Self {
        let mut body = Vec::with_capacity(function.len() + arguments.len() + 16);
        proto::encode_call(function, arguments, &mut body);
        Self(body)
    }

    /// `arguments` are a Rust tuple or array, here and in the next.
    pub fn storage(function: &str, arguments: &impl Serialize) -> Self {
        Self::new(&format!("vshard.storage.{function}"), &Values::of(arguments))
    }

    pub fn service(function: &str, arguments: &impl Serialize) -> Self {
        Self::encoded_service(function, Values::of(arguments).items())
    }

    pub fn encoded_service<'a>(function: &str, arguments: impl Iterator<Item = &'a [u8]>) -> Self {
        let name: Vec<u8> = proto::msgpack::encoded(|out| out.str(function));
        let mut all = vec![&name[..]];
        arguments.for_each(|argument| all.push(argument));
        Self::new(vshard::SERVICE, &Values::encoded(all))
    }
}

pub struct Peer {
    pub id: MemberId,
    pub address: Address,
    uuid: Option<InstanceUuid>,
    is_named: bool,
    line: ArcSwapOption<Link>,
    /// Has the last failure.
    connecting: tokio::sync::Mutex<Option<(Instant, Fault)>>,
    fitness: Mutex<MemberHealth>,
}

/// One connection. What is sent on it reaches one process, in order.
#[derive(Clone)]
pub struct Line {
    pub member: MemberId,
    link: Arc<Link>,
}

impl Peer {
    pub(super) fn new(config: &Config, id: &MemberId, member: &MemberConfig) -> Self {
        let (line, connecting, fitness) = Default::default();
        Self {
            id: id.clone(),
            address: member.address.clone(),
            uuid: config.uuid_of(id, member),
            is_named: config.identification_mode == Identification::Name,
            line,
            connecting,
            fitness,
        }
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        (&self.address, self.uuid, self.is_named) == (&other.address, other.uuid, other.is_named)
    }

    pub fn fitness(&self) -> MutexGuard<'_, MemberHealth> {
        self.fitness.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open_line(&self) -> Option<Line> {
        self.line
            .load_full()
            .filter(|link| link.is_open())
            .map(|link| Line { member: self.id.clone(), link })
    }

    pub(super) async fn line(&self) -> Result<Line, Fault> {
        if let Some(line) = self.open_line() {
            return Ok(line);
        }
        let mut failure = self.connecting.lock().await;
        match (self.open_line(), &*failure) {
            (Some(line), _) => Ok(line),
            (_, Some((at, fault))) if at.elapsed() < RECONNECT_PAUSE => Err(fault.clone()),
            _ => self
                .connect()
                .await
                .inspect_err(|fault| *failure = Some((Instant::now(), fault.clone()))),
        }
    }

    async fn connect(&self) -> Result<Line, Fault> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            Fault::from(
                Code::NO_CONNECTION
                    .error(format!("cannot use {} at {}: {cause}", self.id, self.address)),
            )
            .undelivered()
        };
        let remote =
            Remote::logged_in(&self.address, TIMEOUT).await.map_err(|error| unreachable(&error))?;
        let found = remote.greeting.instance;
        if self.uuid.is_some_and(|expected| expected != found && !found.0.is_nil()) {
            return Err(unreachable(&format_args!(
                "the instance there is {found}; correct sharding"
            )));
        }
        let line = Line {
            member: self.id.clone(),
            link: Link::start(self.address.clone(), remote, TIMEOUT).into(),
        };
        if self.is_named {
            let info = line.info(TIMEOUT).await.map_err(|fault| unreachable(&fault))?;
            match info.name {
                Some(name) if name == self.id.as_str() => {}
                None if self.uuid.is_some() => {}
                name => {
                    return Err(Fault::other_instance(&self.id, name.as_deref().unwrap_or("nil")));
                }
            }
        }
        self.line.store(Some(line.link.clone()));
        Ok(line)
    }

    pub async fn call(&self, request: &StorageCall, time_limit: Duration) -> Result<Values, Fault> {
        Ok(self.call_on_line(request, time_limit).await?.0)
    }

    pub async fn call_on_line(
        &self,
        request: &StorageCall,
        time_limit: Duration,
    ) -> Result<(Values, Line), Fault> {
        let deadline = Instant::now() + time_limit;
        let late = |_| {
            Fault::timeout(format_args!("connecting to {} at {}", self.id, self.address))
                .undelivered()
        };
        let line = match self.open_line() {
            Some(line) => line,
            None => timeout_at(deadline, Box::pin(self.line())).await.map_err(late)??,
        };
        Ok((line.call(request, deadline - Instant::now()).await?, line))
    }

    /// Gives the UUID in its greeting.
    pub async fn instance(&self) -> Result<InstanceUuid, Fault> {
        Ok(self.line().await?.link.instance)
    }

    pub async fn info(&self, options: InfoOptions, time_limit: Duration) -> Result<Info, Fault> {
        Ok(self
            .call(&StorageCall::service("info", &[options]), time_limit)
            .await?
            .get(0, "a map")?)
    }
}

impl Line {
    pub async fn info(&self, time_limit: Duration) -> Result<Info, Fault> {
        Ok(self.call(&StorageCall::service("info", &[(); 0]), time_limit).await?.get(0, "a map")?)
    }

    pub fn is_open(&self) -> bool {
        self.link.is_open()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.link, &other.link)
    }

    /// Its spaces, without their tuples. What cannot be understood is left out.
    pub async fn spaces(&self, time_limit: Duration) -> Result<Vec<Space>, Fault> {
        let read = |space| self.exchange(Kind::SELECT, query_all(space), time_limit);
        let (spaces, indexes) = tokio::try_join!(read(system::SPACE), read(system::INDEX))?;
        let indexes = tuples_of(&indexes)?;
        let build = |tuple: &Tuple| {
            let own = indexes.iter().filter(|index| index.field(0) == tuple.field(0));
            Space::of_definitions(tuple, own).ok()
        };
        Ok(tuples_of(&spaces)?.iter().filter_map(build).collect())
    }

    pub async fn call(
        &self,
        StorageCall(body): &StorageCall,
        time_limit: Duration,
    ) -> Result<Values, Fault> {
        let row = self.exchange(Kind::CALL, body.clone(), time_limit).await?;
        Values(reply::data_of(&row.body)?.to_vec()).checked()
    }

    async fn exchange(
        &self,
        kind: Kind,
        body: Vec<u8>,
        time_limit: Duration,
    ) -> Result<proto::Row, Fault> {
        let (member, mut is_sent) = (&self.member, false);
        let exchange = self.link.exchange(Header::of(kind), body, || is_sent = true);
        let lost = |cause: &dyn std::fmt::Display| {
            Fault::from(
                Code::NO_CONNECTION.error(format!("lost the connection to {member}: {cause}")),
            )
        };
        match tokio::time::timeout(time_limit, exchange).await {
            Ok(Ok(row)) => row.into_result().map_err(|error| self.refusal(error)),
            Ok(Err(Broken::NotSent)) => Err(lost(&"it had closed").undelivered()),
            Ok(Err(Broken::Unanswered(cause))) => Err(lost(&cause).in_doubt()),
            Err(_) => {
                let late = Fault::timeout(format_args!("waiting for {member}"));
                Err(if is_sent { late.in_doubt() } else { late.undelivered() })
            }
        }
    }

    /// A storage that has not got its schema yet knows neither the functions nor the right to call them.
    fn refusal(&self, error: Error) -> Fault {
        match error.code {
            Code::NO_SUCH_PROC | Code::ACCESS_DENIED | Code::LOADING => {
                Fault::from(error.code.error(format!("{}: {error}", self.member))).undelivered()
            }
            _ => error.into(),
        }
    }
}
