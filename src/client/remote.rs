//! A connection that carries one request at a time: how one node reaches another.

use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::connection::{Connection, within};
use super::socket;
use crate::config::Address;
use crate::proto::replication::Ballot;
use crate::proto::{Code, Greeting, Header, Kind, Result, Row, frame};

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
        read.map_err(|error| {
            if error.code == Code::TIMEOUT { address.no_greeting(time_limit) } else { error }
        })?;
        let greeting = Greeting::decode(&greeting)?;
        Ok(Self { connection: Connection::new(socket), greeting, time_limit })
    }

    pub async fn logged_in(address: &Address, time_limit: Duration) -> Result<Self> {
        let mut client = Self::greeted(address, time_limit).await?;
        client.log_in(address).await?;
        Ok(client)
    }

    pub fn with_time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    pub async fn request(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> Result<Row> {
        encode(&mut self.connection.outbox.buffer);
        self.connection.outbox.flush(self.time_limit).await?;
        self.connection.inbox.next(self.time_limit).await
    }

    pub async fn log_in(&mut self, address: &Address) -> Result<()> {
        let Some(login) = address.encode_login(&self.greeting.salt)? else { return Ok(()) };
        self.request(|out| out.extend(login)).await.map(drop)
    }

    pub async fn ballot(&mut self) -> Result<Ballot> {
        Ballot::decode(&self.ask(Kind::VOTE, |_| {}).await?.body)
    }

    pub async fn ask(&mut self, kind: Kind, body: impl FnOnce(&mut Vec<u8>)) -> Result<Row> {
        self.request(|out| frame::put(out, &Header::of(kind), body)).await
    }
}
