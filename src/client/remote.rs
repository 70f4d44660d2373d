//! A connection that carries one request at a time: how one node reaches another.

use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

use super::connection::{Connection, within};
use super::socket;
use crate::config::Address;
use crate::proto::replication::Ballot;
use crate::proto::{Code, Greeting, Header, Kind, Login, Result, Row, frame};

/// A connection to a server, from its greeting on.
pub struct Remote {
    pub connection: Connection,
    pub greeting: Greeting,
    time_limit: Duration,
}

impl Remote {
    /// Connects as `guest`. No step, now or later, waits longer than `time_limit` for the server.
    pub async fn greeted(address: &Address, time_limit: Duration) -> Result<Self> {
        let mut socket = within(time_limit, "connecting", socket::connect(address)).await?;
        let mut greeting = [0; Greeting::LEN];
        let read =
            within(time_limit, "waiting for the greeting", socket.read_exact(&mut greeting)).await;
        read.map_err(|error| match error.code == Code::TIMEOUT && address.tls.is_none() {
            // Such a server waits for the client to speak first.
            true => Code::TIMEOUT.error(format!("{error} (if it uses TLS, add ?transport=ssl)")),
            false => error,
        })?;
        let greeting = Greeting::decode(&greeting)?;
        Ok(Self { connection: Connection::new(socket, BytesMut::new()), greeting, time_limit })
    }

    pub async fn logged_in(address: &Address, time_limit: Duration) -> Result<Self> {
        let mut client = Self::greeted(address, time_limit).await?;
        client.log_in(address).await?;
        Ok(client)
    }

    #[cfg(feature = "cli")]
    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    pub async fn request(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> Result<Row> {
        encode(&mut self.connection.outbox.buffer);
        self.connection.outbox.flush(self.time_limit).await?;
        self.connection.inbox.next(self.time_limit).await
    }

    pub async fn log_in(&mut self, address: &Address) -> Result<()> {
        let Some((user, password)) = &address.login else { return Ok(()) };
        let password = password.get().map_err(|problem| Code::SYSTEM.error(problem))?;
        let salt = self.greeting.salt.clone();
        self.request(|out| Login::encode(user, password.expose(), &salt, out)).await.map(drop)
    }

    pub async fn ballot(&mut self) -> Result<Ballot> {
        Ballot::decode(&self.ask(Kind::VOTE, |_| {}).await?.body)
    }

    pub async fn ask(&mut self, kind: Kind, body: impl FnOnce(&mut Vec<u8>)) -> Result<Row> {
        self.request(|out| frame::put(out, &Header::of(kind), body)).await
    }
}
