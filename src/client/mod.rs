//! The connecting side of IPROTO: what one node uses to reach another.

mod connection;
pub mod socket;

use std::time::Duration;

use bytes::BytesMut;
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

use crate::config::Address;
use crate::proto::replication::Ballot;
use crate::proto::{self, Code, Dml, Greeting, Header, Kind, Login, Query, Result, Row, SpaceId};
use crate::proto::{IndexId, frame, msgpack, reply};

#[cfg(feature = "cli")]
pub use connection::MAX_FRAME;
pub use connection::{Connection, Inbox, Outbox, within};

/// How many requests are sent before their replies are read. Few enough that neither side's
/// buffers fill while the other is not reading.
const PIPELINE_DEPTH: usize = 512;

/// A connection to a server, from its greeting on.
pub struct Client {
    pub(crate) connection: Connection,
    pub(crate) greeting: Greeting,
    patience: Duration,
}

impl Client {
    /// Connects as `guest`. No step, now or later, waits longer than `patience` for the server.
    pub(crate) async fn greeted(address: &Address, patience: Duration) -> Result<Self> {
        let mut socket = within(patience, "connecting", socket::connect(&address.endpoint)).await?;
        let mut greeting = [0; Greeting::LEN];
        within(patience, "waiting for the greeting", socket.read_exact(&mut greeting)).await?;
        let greeting = Greeting::decode(&greeting)?;
        Ok(Self { connection: Connection::new(socket, BytesMut::new()), greeting, patience })
    }

    /// Connects, and logs in if the address has a user.
    pub async fn connect(address: &str, patience: Duration) -> Result<Self> {
        let address =
            address.parse().map_err(|problem: String| Code::ILLEGAL_PARAMS.error(problem))?;
        Self::logged_in(&address, patience).await
    }

    pub(crate) async fn logged_in(address: &Address, patience: Duration) -> Result<Self> {
        let mut client = Self::greeted(address, patience).await?;
        client.log_in(address).await?;
        Ok(client)
    }

    pub(crate) async fn request(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> Result<Row> {
        encode(&mut self.connection.outbox.buffer);
        self.connection.outbox.flush(self.patience).await?;
        self.connection.inbox.next(self.patience).await
    }

    pub(crate) async fn log_in(&mut self, address: &Address) -> Result<()> {
        let Some((user, password)) = &address.login else { return Ok(()) };
        let salt = self.greeting.salt.clone();
        self.request(|out| Login::encode(user, password.expose(), &salt, out)).await.map(drop)
    }

    pub(crate) async fn ballot(&mut self) -> Result<Ballot> {
        Ballot::decode(&self.ask(Kind::VOTE, |_| {}).await?.body)
    }

    /// Calls a function. The arguments and the result are sequences.
    pub async fn call<R: DeserializeOwned>(
        &mut self,
        function: &str,
        arguments: impl Serialize,
    ) -> Result<R> {
        data(
            &self
                .request(|out| proto::encode_call(function, &msgpack::serialize(&arguments), out))
                .await?,
        )
    }

    /// The tuples whose primary key starts with `key`.
    pub async fn select<T: DeserializeOwned>(
        &mut self,
        space: u32,
        key: impl Serialize,
    ) -> Result<Vec<T>> {
        let key = msgpack::serialize(&key);
        self.query(Query::by_key(SpaceId(space), IndexId::PRIMARY, &key)).await
    }

    pub(crate) async fn query<T: DeserializeOwned>(&mut self, query: Query<'_>) -> Result<Vec<T>> {
        data(&self.ask(Kind::SELECT, |out| query.encode_body(out)).await?)
    }

    pub(crate) async fn ask(&mut self, kind: Kind, body: impl FnOnce(&mut Vec<u8>)) -> Result<Row> {
        self.request(|out| frame::put(out, &Header::of(kind), body)).await
    }

    /// Stores the tuples, many at a time. After an error the connection must not be used again.
    pub async fn replace<T: Serialize>(
        &mut self,
        space: u32,
        tuples: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        let Connection { inbox, outbox } = &mut self.connection;
        for tuples in &tuples.into_iter().chunks(PIPELINE_DEPTH) {
            let mut unanswered = 0;
            for tuple in tuples {
                let body = |out: &mut Vec<u8>| {
                    Dml::encode_tuple_body(SpaceId(space), &msgpack::serialize(&tuple), out)
                };
                frame::put(&mut outbox.buffer, &Header::of(Kind::REPLACE), body);
                unanswered += 1;
            }
            outbox.flush(self.patience).await?;
            for _ in 0..unanswered {
                inbox.next(self.patience).await?;
            }
        }
        Ok(())
    }
}

fn data<T: DeserializeOwned>(reply: &Row) -> Result<T> {
    msgpack::deserialize(reply::data_of(&reply.body)?).map_err(|error| {
        Code::INVALID_MSGPACK.error(format!("the reply has another shape than expected: {error}"))
    })
}
