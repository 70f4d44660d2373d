//! A framed connection whose two directions can be used at the same time.

use std::ops::ControlFlow;
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::socket::Socket;
use crate::proto::{Code, Error, Result, Row, RowRef, frame};

const READ_SIZE: usize = 256 << 10;
/// Fails if `work` takes longer than `time_limit`. `what` completes "timed out ...".
pub async fn within<T, E>(
    time_limit: Duration,
    what: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T>
where
    Error: From<E>,
{
    match tokio::time::timeout(time_limit, work).await {
        Ok(done) => Ok(done?),
        Err(_) => Err(Error::timed_out(what, time_limit)),
    }
}

pub struct Connection {
    pub inbox: Inbox,
    pub outbox: Outbox,
}

pub struct Inbox {
    socket: ReadHalf<Socket>,
    pub buffer: BytesMut,
}

pub struct Outbox {
    socket: WriteHalf<Socket>,
    /// Frames that the next flush sends.
    pub buffer: Vec<u8>,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        let (reading, writing) = tokio::io::split(socket);
        Self {
            inbox: Inbox { socket: reading, buffer: BytesMut::new() },
            outbox: Outbox { socket: writing, buffer: Vec::new() },
        }
    }

    #[cfg(feature = "cli")]
    pub fn detach(self) -> std::io::Result<super::socket::Detached> {
        super::socket::Detached::new(self.inbox.socket.unsplit(self.outbox.socket))
    }

    /// Sends what is buffered, then waits for the peer to close. Closing first, with its bytes
    /// unread, would reset the connection and could take our last frames with it.
    pub async fn finish(mut self, time_limit: Duration) {
        let finish = async {
            self.outbox.flush(time_limit).await?;
            self.outbox.socket.shutdown().await?;
            tokio::io::copy(&mut self.inbox.socket, &mut tokio::io::sink()).await?;
            Ok::<_, Error>(())
        };
        _ = tokio::time::timeout(time_limit, finish).await;
    }
}

impl Inbox {
    /// The next row if it has arrived, or the error that the peer sent in its place.
    pub fn buffered(&mut self) -> Result<Option<Row>> {
        self.buffered_reply()?.map(Row::into_result).transpose()
    }

    /// This is like [`buffered`](Self::buffered), but a row that reports an error is a row like any other.
    pub fn buffered_reply(&mut self) -> Result<Option<Row>> {
        frame::take(&mut self.buffer, frame::MAX_LEN)?.map(Row::from_frame).transpose()
    }

    /// See [`frame::visit_rows`].
    pub fn visit_buffered<T, E: From<Error>>(
        &mut self,
        visit: impl FnMut(RowRef) -> Result<ControlFlow<T>, E>,
    ) -> Result<ControlFlow<T>, E> {
        frame::visit_rows(&mut self.buffer, visit)
    }

    /// Waits for more bytes.
    pub async fn fill(&mut self, time_limit: Duration) -> Result<()> {
        if self.buffer.capacity() - self.buffer.len() < READ_SIZE / 4 {
            self.buffer.reserve(READ_SIZE);
        }
        match within(time_limit, "waiting for the peer", self.socket.read_buf(&mut self.buffer))
            .await?
        {
            0 => Err(Code::NO_CONNECTION.error("the peer closed the connection")),
            _ => Ok(()),
        }
    }

    pub async fn next(&mut self, time_limit: Duration) -> Result<Row> {
        loop {
            match self.buffered()? {
                Some(row) => return Ok(row),
                None => self.fill(time_limit).await?,
            }
        }
    }
}

impl Outbox {
    /// `time_limit` bounds each wait for room in the socket, not the whole flush.
    pub async fn flush(&mut self, time_limit: Duration) -> Result<()> {
        let mut unsent = &self.buffer[..];
        while !unsent.is_empty() {
            within(time_limit, "waiting for the peer to read", self.socket.write_buf(&mut unsent))
                .await?;
        }
        self.buffer.clear();
        // TLS may have kept the last bytes back. Otherwise this is ready at once, and no timer is set.
        within(time_limit, "waiting for the peer to read", self.socket.flush()).await
    }
}
